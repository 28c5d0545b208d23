//! The LRU of clean, decoded voxels, bounded in bytes.
//!
//! A slot enters the cache before it is loaded, so that concurrent misses share one fetch. To
//! invalidate a slot is to remove it: a load under way then reaches only those who already wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::buffers::Buffer;
use super::spill::Extent;
use super::workers::Job;
use crate::error::Result;
use crate::index::{Placement, Position, Region};
use crate::storage::Version;

/// The bookkeeping of a slot, charged so that absent chunks cannot pile up without bound.
pub(super) const SLOT_BYTES: u64 = 512;

/// What is cached as one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Unit {
    Chunk(Position),
    Band(Box<Band>),
}

/// Some planes of a few neighbouring chunks, laid out plane by plane.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Band {
    pub(super) region: Region,
    /// The axis that the planes are stacked along.
    pub(super) axis: usize,
    pub(super) on_disk: bool,
}

impl Unit {
    fn shelf(&self) -> usize {
        usize::from(matches!(self, Self::Band(band) if band.on_disk))
    }
}

pub(super) enum Content {
    /// Every chunk is absent.
    Fill,
    Memory(Buffer),
    Disk(Extent),
}

pub(super) struct Loaded {
    pub(super) content: Content,
    pub(super) placement: Placement,
    /// The objects that it was read from.
    pub(super) versions: Vec<(Position, Option<Version>)>,
}

pub(super) struct Slot {
    pub(super) job: Arc<Job>,
    /// The outcome, and when the storage was asked.
    pub(super) value: OnceLock<(Result<Arc<Loaded>>, Instant)>,
}

impl Slot {
    /// The content, if it was read more than `refresh` ago.
    fn expired(&self, now: Instant, refresh: Duration) -> Option<Arc<Loaded>> {
        let (loaded, asked) = self.value.get()?;
        loaded
            .as_ref()
            .ok()
            .filter(|_| now.duration_since(*asked) >= refresh)
            .cloned()
    }
}

/// A new slot that its job has to fill, and what it replaces.
pub(super) struct Miss {
    pub(super) unit: Unit,
    pub(super) slot: std::sync::Weak<Slot>,
    pub(super) expired: Option<Arc<Loaded>>,
}

type Key = (u64, Unit);

struct Shelf {
    slots: LruCache<Key, (Arc<Slot>, u64)>,
    used: u64,
}

impl Shelf {
    fn insert(&mut self, key: Key, slot: Arc<Slot>, bytes: u64) {
        self.used += bytes;
        self.used -= self
            .slots
            .put(key, (slot, bytes))
            .map_or(0, |(_, bytes)| bytes);
    }

    fn remove(&mut self, key: &Key) -> Option<Arc<Slot>> {
        let (slot, bytes) = self.slots.pop(key)?;
        self.used -= bytes;
        Some(slot)
    }

    /// Slots in use are passed over, since evicting them would free nothing.
    fn trim(&mut self, limit: u64, evicted: &mut Vec<Arc<Slot>>) {
        for _ in 0..self.slots.len() {
            let Some((key, (slot, _))) = self.slots.peek_lru().filter(|_| self.used > limit) else {
                break;
            };
            let (key, in_use) = (key.clone(), Arc::strong_count(slot) > 1);
            if in_use {
                self.slots.promote(&key);
            } else {
                evicted.extend(self.remove(&key));
            }
        }
    }
}

const MEMORY: usize = 0;
const DISK: usize = 1;

pub(super) struct Cache {
    shelves: Mutex<[Shelf; 2]>,
    limits: [AtomicU64; 2],
    /// What encoding has taken from the memory limit and the journal from the disk limit.
    lent: [AtomicU64; 2],
}

/// Gives its bytes back to the cache when dropped.
pub(super) struct Loan<'a>(&'a Cache, u64);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.lent[MEMORY].fetch_sub(self.1, Relaxed);
    }
}

impl Cache {
    pub(super) fn new(memory_bytes: u64, disk_bytes: u64) -> Self {
        let shelf = || Shelf {
            slots: LruCache::unbounded(),
            used: 0,
        };
        let limits = [memory_bytes.into(), disk_bytes.into()];
        Self {
            shelves: Mutex::new([shelf(), shelf()]),
            limits,
            lent: Default::default(),
        }
    }

    pub(super) fn used(&self) -> (u64, u64) {
        let shelves = self.shelves.lock();
        (shelves[MEMORY].used, shelves[DISK].used)
    }

    fn room(&self, shelf: usize) -> u64 {
        self.limits[shelf]
            .load(Relaxed)
            .saturating_sub(self.lent[shelf].load(Relaxed))
    }

    pub(super) fn disk_room(&self) -> u64 {
        self.room(DISK)
    }

    /// After the spill disk refused a write: plan with no more than what it took.
    pub(super) fn stop_disk_growth(&self) {
        let shelves = self.shelves.lock();
        let loaded = shelves[DISK]
            .slots
            .iter()
            .filter(|(_, (slot, _))| slot.value.get().is_some());
        self.limits[DISK].fetch_min(loaded.map(|(_, (_, bytes))| bytes).sum(), Relaxed);
    }

    pub(super) fn lend_memory(&self, bytes: u64) -> Loan<'_> {
        self.lent[MEMORY].fetch_add(bytes, Relaxed);
        self.update(|_| ());
        Loan(self, bytes)
    }

    pub(super) fn set_journal_bytes(&self, bytes: u64) {
        self.lent[DISK].store(bytes, Relaxed);
        self.update(|_| ());
    }

    /// Runs `change` under the lock, then evicts. Memory and disk are freed outside the lock.
    fn update<T>(&self, change: impl FnOnce(&mut [Shelf; 2]) -> T) -> T {
        let mut evicted = Vec::new();
        let mut shelves = self.shelves.lock();
        let result = change(&mut shelves);
        for shelf in [MEMORY, DISK] {
            // One chunk stays even if it is larger than the whole cache.
            let newest = shelves[shelf]
                .slots
                .peek_mru()
                .filter(|_| shelf == MEMORY)
                .map_or(0, |(_, (_, bytes))| *bytes);
            shelves[shelf].trim(self.room(shelf).max(newest), &mut evicted);
        }
        drop(shelves);
        result
    }

    pub(super) fn contains(&self, volume: u64, unit: &Unit) -> bool {
        self.shelves.lock()[unit.shelf()]
            .slots
            .contains(&(volume, unit.clone()))
    }

    /// The slot of each unit, which is charged the bytes beside it. A unit that must be loaded
    /// joins the misses before it if `share_job` says so, and `assign` gives each job its work.
    pub(super) fn slots(
        &self,
        volume: u64,
        units: impl IntoIterator<Item = (Unit, u64)>,
        refresh: Duration,
        mut share_job: impl FnMut(&[Miss], &Unit) -> bool,
        mut assign: impl FnMut(&Arc<Job>, Vec<Miss>),
    ) -> Vec<Arc<Slot>> {
        let now = Instant::now();
        self.update(|shelves| {
            let mut jobs: Vec<(Arc<Job>, Vec<Miss>)> = Vec::new();
            let slots = units.into_iter().map(|(unit, bytes)| {
                let shelf = &mut shelves[unit.shelf()];
                let key = (volume, unit);
                let known = shelf
                    .slots
                    .get(&key)
                    .map(|(slot, _)| (slot.clone(), slot.expired(now, refresh)));
                let expired = match known {
                    Some((slot, None)) => return slot,
                    known => known.and_then(|(_, expired)| expired),
                };
                let (job, mut misses) = jobs
                    .pop_if(|(_, misses)| share_job(misses, &key.1))
                    .unwrap_or_default();
                let slot = Arc::new(Slot {
                    job: job.clone(),
                    value: OnceLock::new(),
                });
                misses.push(Miss {
                    unit: key.1.clone(),
                    slot: Arc::downgrade(&slot),
                    expired,
                });
                jobs.push((job, misses));
                shelf.insert(key, slot.clone(), bytes + SLOT_BYTES);
                slot
            });
            let slots = slots.collect();
            jobs.into_iter()
                .for_each(|(job, misses)| assign(&job, misses));
            slots
        })
    }

    /// Completes a slot. A failure is handed to those who wait, and never kept.
    pub(super) fn fill(
        &self,
        volume: u64,
        unit: &Unit,
        slot: &Arc<Slot>,
        outcome: Result<Arc<Loaded>>,
        asked: Instant,
    ) {
        if !outcome
            .as_ref()
            .is_ok_and(|loaded| !matches!(loaded.content, Content::Fill))
        {
            let key = (volume, unit.clone());
            let shelf = &mut self.shelves.lock()[unit.shelf()];
            if shelf
                .slots
                .peek(&key)
                .is_some_and(|(current, _)| Arc::ptr_eq(current, slot))
            {
                shelf.remove(&key);
                if outcome.is_ok() {
                    shelf.insert(key, slot.clone(), SLOT_BYTES);
                }
            }
        }
        let _ = slot.value.set((outcome, asked));
    }

    /// Drops `units`, taking the new content of those that bring it, and any band that touches `hull`.
    pub(super) fn replace(
        &self,
        volume: u64,
        units: Vec<(Unit, Option<Loaded>)>,
        hull: Option<&Region>,
    ) {
        let _freed_outside_the_lock = self.update(|shelves| {
            let mut dropped = Vec::new();
            for (unit, loaded) in units {
                let key = (volume, unit);
                dropped.extend(shelves[MEMORY].remove(&key));
                if let Some(loaded) = loaded
                    && let Content::Memory(voxels) = &loaded.content
                {
                    let bytes = voxels.len() as u64 + SLOT_BYTES;
                    let slot = Slot {
                        job: Arc::default(),
                        value: (Ok(Arc::new(loaded)), Instant::now()).into(),
                    };
                    shelves[MEMORY].insert(key, Arc::new(slot), bytes);
                }
            }
            for (shelf, hull) in shelves.iter_mut().filter_map(|shelf| Some((shelf, hull?))) {
                let is_hit = |(owner, unit): &&Key| {
                    *owner == volume
                        && matches!(unit, Unit::Band(band) if band.region.intersect(hull).is_some())
                };
                let keys: Vec<Key> = shelf
                    .slots
                    .iter()
                    .map(|(key, _)| key)
                    .filter(is_hit)
                    .cloned()
                    .collect();
                dropped.extend(keys.iter().filter_map(|key| shelf.remove(key)));
            }
            dropped
        });
    }

    /// The most recently used of a volume's units that are due to be checked against the storage.
    pub(super) fn expired(&self, volume: u64, refresh: Duration, at_most: usize) -> Vec<Unit> {
        let now = Instant::now();
        let shelves = self.shelves.lock();
        let slots = shelves.iter().flat_map(|shelf| shelf.slots.iter());
        let due = slots.filter(|((owner, _), (slot, _))| {
            *owner == volume && slot.expired(now, refresh).is_some()
        });
        due.map(|((_, unit), _)| unit.clone())
            .take(at_most)
            .collect()
    }
}
