//! Reading the clean voxels of a dataset. Writes that are not published yet are the caller's affair.
//!
//! A read takes four steps:
//!
//! 1. The planner (`plan`) looks at what this reader has read so far. It says in which form missing
//!    chunks are best cached, and what to prefetch.
//! 2. The cache says which block holds each part of the read, and which blocks have to be loaded.
//! 3. The loaders (`loaders`) run those loads (`load`), in a queue for each dataset. The reader
//!    itself never waits on storage, so it can be abandoned.
//! 4. Each part is copied out as soon as its block is there, or lent to the reply (`lent`).
//!
//! Nothing that the planner says can change what a read returns. No lock of this module is held
//! while another is taken, but for the budget's.

mod lent;
mod load;
mod loaders;
mod plan;
mod read_ahead;
mod reader;
mod sizes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::Settings;
use super::buffers::Pool;
use super::cache::Cache;
use super::spill::Spill;
use super::workers::Permits;
use crate::budget::Budget;
use crate::index::{Lattice, Placement, Selection};
pub(crate) use lent::LentRows;
use loaders::Loaders;
use plan::Planner;
use read_ahead::ReadAhead;
pub(super) use reader::Reader;
pub(crate) use sizes::Tuning;

/// The file that a read is part of.
#[derive(Clone, Copy)]
pub(crate) struct Reading<'a> {
    /// Its voxels, in its own order.
    pub(crate) file: &'a Selection,
    /// This read starts where the last one ended.
    pub(crate) is_sequential: bool,
    /// Once this is set, a read that waits ends with `Interrupted`.
    pub(crate) abandoned: Option<&'a AtomicBool>,
}

pub(super) struct Request<'a> {
    /// The voxels to read, and where each belongs in the output.
    pub(super) target: &'a Placement,
    /// Knowing the file allows prefetch, and blocks that suit it.
    pub(super) reading: Option<Reading<'a>>,
    /// What was asked of the storage before this time is checked again.
    pub(super) not_before: Option<Instant>,
    /// Whether the caller will overwrite these voxels anyway. Their chunk is then not loaded.
    pub(super) is_hidden: &'a dyn Fn(&Lattice) -> bool,
}

/// Counts for `status`, of all datasets together.
pub(crate) struct Statistics {
    pub(crate) cache_bytes: u64,
    pub(crate) spill_bytes: u64,
    pub(crate) cache_hits: u64,
    pub(crate) cache_misses: u64,
    pub(crate) chunks_decoded: u64,
    pub(crate) prefetched_bytes: u64,
    pub(crate) prefetch_unused_bytes: u64,
}

/// How many blocks of each form were loaded, and how often rows were lent.
#[cfg(test)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PathsTaken {
    pub(crate) strips: u64,
    pub(crate) bands: u64,
    pub(crate) spilled: u64,
    pub(crate) lent: u64,
}

/// What the readers of all datasets share.
pub(crate) struct Readers {
    threads: usize,
    tuning: Tuning,
    budget: Arc<Budget>,
    pool: Arc<Pool>,
    spill: Arc<Spill>,
    cache: Arc<Cache>,
    planner: Mutex<Planner>,
    loaders: Loaders,
    /// Held only while decoding, and never while waiting for storage or memory.
    decoders: Permits,
    read_ahead: ReadAhead,
    chunks_decoded: Arc<AtomicU64>,
    datasets_opened: AtomicU64,
    #[cfg(test)]
    paths_taken: Mutex<PathsTaken>,
}

impl Readers {
    pub(super) fn new(
        settings: &Settings,
        budget: &Arc<Budget>,
        pool: &Arc<Pool>,
        spill: &Arc<Spill>,
    ) -> Arc<Self> {
        let threads = settings.threads.max(1);
        Arc::new(Self {
            threads,
            tuning: settings.tuning,
            budget: budget.clone(),
            pool: pool.clone(),
            spill: spill.clone(),
            cache: Cache::new(budget),
            planner: Mutex::default(),
            loaders: Loaders::new(threads),
            decoders: Permits::new(threads),
            read_ahead: ReadAhead::new(budget, pool),
            chunks_decoded: Arc::default(),
            datasets_opened: AtomicU64::new(0),
            #[cfg(test)]
            paths_taken: Mutex::default(),
        })
    }

    pub(crate) fn statistics(&self) -> Statistics {
        let counts = self.cache.counts();
        Statistics {
            cache_bytes: counts.memory_bytes,
            spill_bytes: self.spill.used(),
            cache_hits: counts.hits,
            cache_misses: counts.misses,
            chunks_decoded: self.chunks_decoded.load(Relaxed),
            prefetched_bytes: counts.prefetched_bytes,
            prefetch_unused_bytes: counts.unused_bytes,
        }
    }

    #[cfg(test)]
    pub(crate) fn paths_taken(&self) -> PathsTaken {
        *self.paths_taken.lock()
    }

    #[cfg(test)]
    pub(crate) fn are_idle(&self) -> bool {
        self.loaders.are_idle()
    }

    #[cfg(test)]
    fn note_path(&self, note: impl FnOnce(&mut PathsTaken)) {
        note(&mut self.paths_taken.lock());
    }

    /// The journal comes first on the disk, and spilled blocks make way for it.
    pub(super) fn set_journal_bytes(&self, bytes: u64) {
        self.spill.set_journal_bytes(bytes);
        self.make_disk_room(0);
    }

    /// Evicts spilled blocks so that `bytes` more fit, and says whether they ever can.
    fn make_disk_room(&self, bytes: u64) -> bool {
        let room = self.spill.room();
        if bytes > room {
            return false;
        }
        let lacking = (self.spill.used() + bytes).saturating_sub(room);
        if lacking > 0 {
            self.cache.evict_from_disk(lacking);
        }
        true
    }
}
