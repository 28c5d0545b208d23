//! The cache of clean, decoded voxels.
//!
//! It holds one kind of thing, the [`Block`]: a run of neighbouring chunks, or some planes of them,
//! in memory or in the spill file. Readers choose the [`Form`] of the blocks that they load, but
//! every block is found through the chunks that it holds. So any reader can use any block, a poor
//! choice of form is merely slow, and a change to a region finds the blocks to drop without looking
//! at others.
//!
//! A block enters the cache before it is loaded, so that readers who miss together share one
//! [`Load`]. To invalidate a block is to remove it: a load under way then reaches only those who
//! already wait for it. Each block's memory is paid for by its own reservation, which lasts as long
//! as anyone holds the block, and the budget evicts the least recently used when it needs room.
//!
//! The cache has one lock. Nothing is reserved, freed or read from a disk under it.

mod block;
mod entries;
mod table;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::budget::{Budget, Reclaim};
use crate::error::Result;
use crate::index::{Grid, Lattice, Region};
pub(super) use block::{
    Block, BlockOrder, Data, Form, Load, Memory, Part, Voxels, bookkeeping_bytes,
};
use table::{Shelf, Table};

/// Even a tiny cache may spend this much on remembering absent chunks, and as much on spilled ones.
const LEAST_BOOKKEEPING: u64 = 4 << 20;

/// Names a dataset of one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct DatasetId(pub(super) u64);

/// Why voxels are looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Read,
    /// A block of several chunks has failed, so the read tries them one by one.
    Retry,
    Prefetch,
    /// Gives what is loaded, and starts nothing.
    Peek,
}

pub(super) struct Query<'a> {
    pub(super) dataset: DatasetId,
    pub(super) grid: &'a Grid,
    /// For the blocks that have to be loaded.
    pub(super) form: &'a Form,
    pub(super) growth: Option<Growth<'a>>,
    pub(super) purpose: Purpose,
    pub(super) now: Instant,
    /// How long what was read is trusted.
    pub(super) refresh: Duration,
    /// What was asked of the storage before this is not trusted either.
    pub(super) not_before: Option<Instant>,
    /// Whether the reader can do without these voxels of one chunk. It is called under the lock.
    pub(super) is_hidden: &'a dyn Fn(&Lattice) -> bool,
}

/// Lets a new block take in further rows of chunks from the same object, which saves requests.
#[derive(Clone, Copy)]
pub(super) struct Growth<'a> {
    pub(super) objects: &'a Grid,
    /// Every chunk that this touches is about to be looked up.
    pub(super) wanted: &'a Region,
    pub(super) most_chunks: u64,
}

/// Some of the voxels that were looked up, and where they come from.
pub(super) struct Piece {
    pub(super) lattice: Lattice,
    pub(super) source: Source,
}

pub(super) enum Source {
    Loaded(Arc<Voxels>),
    Loading(Arc<Load>),
}

#[derive(Default)]
pub(super) struct Found {
    /// No two share a voxel. A prefetch gets none.
    pub(super) pieces: Vec<Piece>,
    /// For the caller to queue: new loads, and prefetches that a read has caught up with.
    pub(super) loads: Vec<Arc<Load>>,
}

/// A chunk that was cached as a block by itself before it was rewritten.
pub(super) struct CachedChunk {
    dataset: DatasetId,
    block_id: u64,
    pub(super) block: Block,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counts {
    pub(super) memory_bytes: u64,
    /// Chunks that a read found cached or on their way, and that it had to ask for.
    pub(super) hits: u64,
    pub(super) misses: u64,
    pub(super) prefetched_bytes: u64,
    /// The part of those that no read has touched, whether or not it is still cached.
    pub(super) unused_bytes: u64,
}

pub(super) struct Cache {
    table: Mutex<Table>,
}

impl Cache {
    pub(super) fn new(budget: &Budget) -> Arc<Self> {
        let most = |bytes: u64| bytes.max(LEAST_BOOKKEEPING);
        let table = Table::new(most(budget.limit() / 12), most(budget.limit() / 4));
        let cache = Arc::new(Self {
            table: Mutex::new(table),
        });
        let reclaimer: Weak<Self> = Arc::downgrade(&cache);
        budget.add_reclaimer(reclaimer);
        cache
    }

    /// Runs `change` under the lock, and frees what it has evicted after the lock is released.
    fn update<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.table.lock();
        let result = change(&mut table);
        let evicted = table.take_evicted();
        drop(table);
        drop(evicted);
        result
    }

    pub(super) fn counts(&self) -> Counts {
        self.table.lock().counts()
    }

    /// Looks up `rows`, which [`Form::rows`] has cut. Blocks that are missing or too old get a load.
    pub(super) fn find(&self, query: &Query, rows: &[Lattice]) -> Found {
        let mut found = Found::default();
        self.update(|table| {
            for row in rows {
                table.find(query, row, &mut found);
            }
        });
        found
    }

    /// The voxels that `load` is to check against the storage, if it is not their first.
    pub(super) fn outdated(&self, load: &Load) -> Option<Arc<Voxels>> {
        self.table.lock().outdated(load)
    }

    /// Ends a load. A failure is handed to those who wait, and never kept.
    pub(super) fn finish(&self, load: &Load, outcome: Result<Arc<Voxels>>, asked: Instant) {
        self.update(|table| table.finish(load, outcome.as_ref().ok(), asked));
        load.set_outcome(outcome);
    }

    /// Withdraws those of `loads` that have not started, and that no other read waits for.
    pub(super) fn cancel(&self, loads: Vec<Arc<Load>>) {
        self.update(|table| {
            for load in loads {
                table.cancel(load);
            }
        });
    }

    /// `None` unless this chunk is cached as a block by itself.
    pub(super) fn cached_chunk(&self, dataset: DatasetId, chunk: &[u64]) -> Option<CachedChunk> {
        self.table.lock().cached_chunk(dataset, chunk)
    }

    /// Invalidates a chunk, and caches the `voxels` that the storage got at `asked` or later. They
    /// are dropped if `old` has left the cache, since a later write may be what removed it.
    pub(super) fn replace(&self, old: &CachedChunk, voxels: Voxels, asked: Instant) {
        let voxels = Arc::new(voxels);
        self.update(|table| table.replace(old, &voxels, asked));
    }

    /// Drops every block that holds some of a chunk that `region` touches.
    pub(super) fn invalidate(&self, dataset: DatasetId, region: &Region) {
        self.update(|table| table.invalidate(dataset, region));
    }

    /// Loads for those of a dataset's `at_most` most recently used blocks that are due for a check.
    pub(super) fn recheck(
        &self,
        dataset: DatasetId,
        refresh: Duration,
        at_most: usize,
    ) -> Vec<Arc<Load>> {
        self.update(|table| table.recheck(dataset, refresh, at_most))
    }

    pub(super) fn evict_from_disk(&self, bytes: u64) {
        self.update(|table| table.evict(Shelf::Disk, bytes));
    }
}

impl Reclaim for Cache {
    fn reclaim(&self, bytes: u64) -> bool {
        self.update(|table| table.evict(Shelf::Memory, bytes))
    }
}
