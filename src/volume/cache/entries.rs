//! The cached blocks of one dataset, found through the chunks that they hold.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use lru::LruCache;
use smallvec::SmallVec;

use super::{Block, BlockOrder, Load, Purpose, Query, Voxels};
use crate::index::{Grid, Lattice, Region};

/// A block has voxels, a load, or both while the voxels are checked against the storage.
pub(super) struct Entry {
    pub(super) block: Block,
    /// With the time at which the storage was asked.
    pub(super) loaded: Option<(Arc<Voxels>, Instant)>,
    pub(super) load: Option<Arc<Load>>,
    /// A read waits for `load`, which therefore is in the queue that is served first.
    pub(super) is_urgent: bool,
    pub(super) prefetch: Prefetch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Prefetch {
    /// A read asked for the block, or has used it since.
    None,
    Loading {
        is_used: bool,
    },
    Unused {
        bytes: u64,
    },
}

impl Entry {
    pub(super) fn new(block: Block) -> Self {
        Self {
            block,
            loaded: None,
            load: None,
            is_urgent: false,
            prefetch: Prefetch::None,
        }
    }

    pub(super) fn trusted_voxels(&self, query: &Query) -> Option<&Arc<Voxels>> {
        let (voxels, asked) = self.loaded.as_ref()?;
        let is_fresh = query.now.duration_since(*asked) < query.refresh
            && query.not_before.is_none_or(|time| *asked >= time);
        is_fresh.then_some(voxels)
    }

    pub(super) fn has_load_for(&self, query: &Query) -> bool {
        match (&self.load, query.not_before) {
            (Some(load), Some(time)) => !load.started_before(time),
            (load, _) => load.is_some(),
        }
    }
}

/// The blocks of one dataset.
pub(super) struct Blocks {
    pub(super) grid: Grid,
    cells: Region,
    /// In the order of their last use.
    pub(super) entries: LruCache<u64, Entry>,
    /// By the number of a chunk within `cells`.
    by_chunk: HashMap<u64, SmallVec<[u64; 2]>, foldhash::fast::FixedState>,
    /// How many chunks and blocks have been looked at in searches.
    #[cfg(test)]
    pub(super) steps: std::cell::Cell<u64>,
}

impl Blocks {
    pub(super) fn new(grid: &Grid) -> Self {
        Self {
            grid: grid.clone(),
            cells: grid.cells(),
            entries: LruCache::unbounded(),
            by_chunk: HashMap::default(),
            #[cfg(test)]
            steps: 0.into(),
        }
    }

    pub(super) fn add(&mut self, id: u64, entry: Entry) {
        for chunk in self.grid.cells_of(&entry.block.region).positions() {
            let holders = self.by_chunk.entry(self.cells.number_of(&chunk));
            holders.or_default().push(id);
        }
        self.entries.put(id, entry);
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.entries.pop(&id)?;
        for chunk in self.grid.cells_of(&entry.block.region).positions() {
            let number = self.cells.number_of(&chunk);
            if let Some(holders) = self.by_chunk.get_mut(&number) {
                holders.retain(|holder| *holder != id);
                if holders.is_empty() {
                    self.by_chunk.remove(&number);
                }
            }
        }
        // Or a dataset that once filled the cache would keep its table, which nothing pays for.
        if self.by_chunk.capacity() > 1024 + 8 * self.by_chunk.len() {
            self.by_chunk.shrink_to(2 * self.by_chunk.len());
        }
        Some(entry)
    }

    fn holders(&self, chunk: &[u64]) -> &[u64] {
        #[cfg(test)]
        self.steps.update(|steps| steps + 1);
        match self.by_chunk.get(&self.cells.number_of(chunk)) {
            Some(holders) => holders,
            None => &[],
        }
    }

    /// A block that can serve `needed`, which lies within `chunk`.
    pub(super) fn serving(&self, query: &Query, chunk: &[u64], needed: &Lattice) -> Option<u64> {
        let serves = |entry: &Entry| {
            let is_sparse = matches!(&entry.loaded, Some((voxels, _)) if voxels.is_sparse);
            let has_other_rows = entry.block.order.is_transposed != query.form.order.is_transposed;
            if query.form.needs_same_rows && has_other_rows && !is_sparse {
                return false;
            }
            // A retry must not wait for another load that a neighbouring chunk can fail.
            if query.purpose == Purpose::Retry
                && entry.trusted_voxels(query).is_none()
                && self.grid.cells_of(&entry.block.region).count() > 1
            {
                return false;
            }
            needed.is_within(&entry.block.region)
        };
        let mut holders = self.holders(chunk).iter().copied();
        holders.find(|id| self.entries.peek(id).is_some_and(serves))
    }

    /// Whether some block holds part of a chunk in `cells`.
    pub(super) fn holds_any(&self, cells: &Region) -> bool {
        let mut chunks = cells.positions();
        chunks.any(|chunk| !self.holders(&chunk).is_empty())
    }

    /// The block that holds just this chunk, in memory and as it was decoded.
    pub(super) fn alone(&self, chunk: &[u64]) -> Option<(u64, Block)> {
        if !(0..chunk.len()).all(|axis| self.cells.range(axis).contains(&chunk[axis])) {
            return None;
        }
        let alone = Block {
            region: self.grid.region(chunk),
            order: BlockOrder::default(),
        };
        let is_alone = |entry: &Entry| entry.block == alone;
        let mut holders = self.holders(chunk).iter().copied();
        let id = holders.find(|id| self.entries.peek(id).is_some_and(is_alone))?;
        Some((id, alone))
    }

    /// The blocks that hold some of a chunk that `region` touches. One may be named twice.
    pub(super) fn touching(&self, region: &Region) -> Vec<u64> {
        let mut ids = Vec::new();
        // A writer that sees the dataset with a larger shape may name voxels beyond this one.
        let Some(touched) = self.grid.cells_of(region).intersect(&self.cells) else {
            return ids;
        };
        // Whichever is shorter is gone through: the region's chunks, or the cached ones.
        if touched.count() <= self.by_chunk.len() as u64 {
            for chunk in touched.positions() {
                ids.extend_from_slice(self.holders(&chunk));
            }
            ids.dedup();
        } else {
            for (id, entry) in &self.entries {
                #[cfg(test)]
                self.steps.update(|steps| steps + 1);
                let held = self.grid.cells_of(&entry.block.region);
                if held.intersect(&touched).is_some() {
                    ids.push(*id);
                }
            }
        }
        ids
    }
}
