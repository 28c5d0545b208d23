//! Bringing spilled planes back into memory just before they are read.
//!
//! Once a wide layer is spilled, a sweep has nothing left to decode: it copies each plane from the
//! spill file, and the kernel copies it again to the reader. Doing the first copy on another thread
//! leaves only the second in the reader's way. A reader never waits for a window. If it is not
//! ready, the reader goes to the file itself.

use std::sync::{Arc, OnceLock, Weak};

use lru::LruCache;
use parking_lot::Mutex;

use super::sizes::Sizes;
use crate::budget::{Budget, Use};
use crate::index::{Lattice, Placement};
use crate::volume::buffers::{Pool, capacity_for};
use crate::volume::cache::{Data, Memory, Voxels};
use crate::volume::spill::Extent;

/// The most that all windows together hold, of a cache of `cache_bytes`.
pub(super) fn most_bytes(cache_bytes: u64) -> u64 {
    (cache_bytes / 16).min(32 << 20)
}

/// An extent, and a position along the axis of the sweep. An extent never changes, and so a window
/// is never out of date.
type Key = (u64, u64);

/// One plane of one spilled block.
pub(super) struct Window {
    /// Within the extent.
    placement: Placement,
    block: Weak<Voxels>,
    memory: OnceLock<Arc<Memory>>,
}

impl Window {
    fn len(&self) -> u64 {
        let range = self.placement.byte_range();
        range.end - range.start
    }
}

struct Windows {
    by_key: LruCache<Key, Arc<Window>>,
    bytes: u64,
}

pub(super) struct ReadAhead {
    budget: Arc<Budget>,
    pool: Arc<Pool>,
    windows: Mutex<Windows>,
}

impl ReadAhead {
    pub(super) fn new(budget: &Arc<Budget>, pool: &Arc<Pool>) -> Self {
        Self {
            budget: budget.clone(),
            pool: pool.clone(),
            windows: Mutex::new(Windows {
                by_key: LruCache::unbounded(),
                bytes: 0,
            }),
        }
    }

    /// A new window for `plane` of `block`, to be filled, if that is spilled and worth it.
    pub(super) fn open(
        &self,
        sizes: &Sizes,
        block: &Arc<Voxels>,
        plane: &Lattice,
        axis: usize,
    ) -> Option<Weak<Window>> {
        let (placement, extent) = spilled(block)?;
        let window = Window {
            placement: placement.restrict(plane)?,
            block: Arc::downgrade(block),
            memory: OnceLock::new(),
        };
        let is_compact = window.len() <= 2 * plane.count() * sizes.item_size;
        if !is_compact || window.len() < sizes.tuning.smallest_read_ahead {
            return None;
        }
        let key = (extent.id, plane.0[axis].start);
        let window = Arc::new(window);
        // Declared before the lock is taken, so that they are freed after it is released.
        let mut abandoned = Vec::new();
        let mut windows = self.windows.lock();
        if windows.by_key.contains(&key) {
            return None;
        }
        windows.bytes += window.len();
        windows.by_key.put(key, window.clone());
        while windows.bytes > most_bytes(sizes.cache_bytes)
            && let Some((_, oldest)) = windows.by_key.pop_lru()
        {
            windows.bytes -= oldest.len();
            abandoned.push(oldest);
        }
        Some(Arc::downgrade(&window))
    }

    /// `None` if it stays empty. The reader then meets any error by itself.
    pub(super) fn fill(&self, window: &Weak<Window>) -> Option<()> {
        let window = window.upgrade()?;
        let block = window.block.upgrade()?;
        let (_, extent) = spilled(&block)?;
        let mut memory = Memory {
            _reservation: self
                .budget
                .try_reserve(Use::Cached, capacity_for(window.len()))?,
            buffer: self.pool.take(window.len() as usize).ok()?,
        };
        let start = window.placement.byte_range().start;
        extent.read_at(start, &mut memory.buffer).ok()?;
        window.memory.set(Arc::new(memory)).ok()
    }

    /// The memory that holds `part` of `extent`, and how it is laid out, if a window is ready.
    pub(super) fn take(
        &self,
        extent: &Extent,
        part: &Placement,
        axis: usize,
    ) -> Option<(Placement, Arc<Memory>)> {
        let key = (extent.id, part.lattice().0[axis].start);
        let mut windows = self.windows.lock();
        let window = windows.by_key.peek(&key)?.clone();
        let range = window.placement.byte_range();
        if part.byte_range().end >= range.end {
            windows.by_key.pop(&key);
            windows.bytes -= window.len();
        }
        drop(windows);
        let memory = window.memory.get()?.clone();
        let is_within = window.placement.lattice().contains(part.lattice());
        is_within.then(|| (part.clone().shifted(-(range.start as i64)), memory))
    }
}

fn spilled(block: &Voxels) -> Option<(&Placement, &Extent)> {
    let part = block.parts.first().filter(|_| !block.is_sparse)?;
    match &part.data {
        Data::Disk(extent) => Some((&part.placement, extent)),
        Data::Memory(_) => None,
    }
}
