//! Filling the cache: fetching and decoding chunks and bands.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;

use super::Volume;
use super::buffers::Buffer;
use super::cache::{Band, Content, Loaded, Miss, Slot, Unit};
use super::workers::Workers;
use crate::error::{Error, Kind, Result, error};
use crate::index::{Placement, Position, Region, Selection, Transfer, fill};
use crate::storage::Version;

/// A band's chunks are decoded a few at a time: as many as stay in the processor's cache.
const JOINED_BYTES: usize = 1 << 20;
const MOST_JOINED: usize = 8;

impl Volume {
    pub(super) fn workers(&self) -> &Workers {
        if self.is_remote() {
            &self.engine.remote_workers
        } else {
            &self.engine.local_workers
        }
    }

    pub(super) fn unit_bytes(&self, unit: &Unit) -> u64 {
        match unit {
            Unit::Chunk(_) => self.chunk_bytes as u64,
            Unit::Band(band) => band.region.count() * self.item_size() as u64,
        }
    }

    /// The decoded bytes that one job fetches together: enough to pay for a request.
    pub(super) fn job_bytes(&self) -> u64 {
        let share = self.engine.settings.cache_bytes / (4 * self.workers().count as u64);
        share.min(if self.is_remote() { 4 << 20 } else { 512 << 10 })
    }

    /// The slots of `units`, with jobs under way for those that are missing or due for a check.
    pub(super) fn request(self: &Arc<Self>, units: &[Unit], is_prefetch: bool) -> Vec<Arc<Slot>> {
        let job_chunks = (self.job_bytes() / self.chunk_bytes as u64) as usize;
        let share_job = |misses: &[Miss], next: &Unit| match (&misses[0].unit, next) {
            (Unit::Chunk(first), Unit::Chunk(next)) => {
                misses.len() < job_chunks
                    && self.array.object_of(first) == self.array.object_of(next)
            }
            _ => false,
        };
        let (mut jobs, mut missing) = (Vec::new(), 0);
        let charged = units
            .iter()
            .map(|unit| (unit.clone(), self.unit_bytes(unit)));
        let trusted_for = self
            .record_last_found()
            .map_or(self.refresh, |found| found.elapsed().min(self.refresh));
        let slots =
            self.engine
                .cache
                .slots(self.id, charged, trusted_for, share_job, |job, misses| {
                    missing += misses.iter().filter(|miss| miss.expired.is_none()).count() as u64;
                    // Weak, because the cache that holds this job is itself held by the volume.
                    let volume = Arc::downgrade(self);
                    job.assign(move || volume.upgrade().map_or((), |volume| volume.load(&misses)));
                    jobs.push(job.clone());
                });
        self.workers().submit(&jobs, is_prefetch);
        if !is_prefetch {
            self.engine
                .counters
                .cache_misses
                .fetch_add(missing, Relaxed);
            self.engine
                .counters
                .cache_hits
                .fetch_add(units.len() as u64 - missing, Relaxed);
        }
        slots
    }

    fn load(&self, misses: &[Miss]) {
        let asked = Instant::now();
        let wanted: Vec<_> = misses
            .iter()
            .filter_map(|miss| Some((miss, miss.slot.upgrade()?)))
            .collect();
        let mut current = None;
        let (unchanged, changed): (Vec<_>, Vec<_>) = wanted.into_iter().partition(|(miss, _)| {
            miss.expired
                .as_ref()
                .is_some_and(|old| self.is_current(old, &mut current))
        });
        for (miss, slot) in unchanged {
            miss.expired.iter().for_each(|old| {
                self.engine
                    .cache
                    .fill(self.id, &miss.unit, &slot, Ok(old.clone()), asked)
            });
        }
        let units: Vec<_> = changed.iter().map(|(miss, _)| &miss.unit).collect();
        // Readers wait on these slots, so even a codec that panics has to yield an answer.
        let outcomes = catch_unwind(AssertUnwindSafe(|| self.load_units(&units)));
        let outcomes = outcomes.unwrap_or_else(|_| {
            Err(error!(
                Corrupt,
                "{}: a decoder failed",
                self.array.address()
            ))
        });
        let outcomes =
            outcomes.unwrap_or_else(|error| units.iter().map(|_| Err(error.clone())).collect());
        for ((miss, slot), outcome) in changed.iter().zip(outcomes) {
            if miss
                .expired
                .as_ref()
                .is_some_and(|old| !outcome.as_ref().is_ok_and(|new| is_same_content(old, new)))
            {
                self.note_change();
            }
            self.engine
                .cache
                .fill(self.id, &miss.unit, slot, outcome.map(Arc::new), asked);
        }
    }

    /// `last` remembers the previous answer, since neighbours mostly share an object.
    fn is_current(&self, loaded: &Loaded, last: &mut Option<(Position, Option<Version>)>) -> bool {
        loaded.versions.iter().all(|known| {
            if last.as_ref().is_none_or(|(object, _)| *object != known.0) {
                *last = self
                    .array
                    .version(&known.0)
                    .ok()
                    .map(|version| (known.0.clone(), version));
            }
            last.as_ref() == Some(known)
        })
    }

    /// `units` are one band, or chunks of one object.
    fn load_units(&self, units: &[&Unit]) -> Result<Vec<Result<Loaded>>> {
        let mut chunks = Vec::new();
        for unit in units {
            match unit {
                Unit::Band(band) => return Ok(vec![self.load_band(band)]),
                Unit::Chunk(chunk) => chunks.push(chunk.clone()),
            }
        }
        let Some(object) = chunks.first().map(|chunk| self.array.object_of(chunk)) else {
            return Ok(Vec::new());
        };
        let stored = self.array.read(&object, &chunks)?;
        let load = |(chunk, encoded): (&Position, Result<Option<Bytes>>)| {
            let voxels = encoded?
                .map(|encoded| self.decode(chunk, &encoded))
                .transpose()?;
            Ok(self.loaded_chunk(chunk, voxels, stored.version.clone()))
        };
        Ok(chunks.iter().zip(stored.chunks).map(load).collect())
    }

    pub(super) fn loaded_chunk(
        &self,
        chunk: &[u64],
        voxels: Option<Buffer>,
        version: Option<Version>,
    ) -> Loaded {
        let (content, placement) = (
            voxels.map_or(Content::Fill, Content::Memory),
            self.chunk_placement(chunk),
        );
        Loaded {
            content,
            placement,
            versions: vec![(self.array.object_of(chunk), version)],
        }
    }

    fn load_band(&self, band: &Band) -> Result<Loaded> {
        let order: Vec<usize> = [band.axis]
            .into_iter()
            .chain((0..band.region.rank()).filter(|axis| *axis != band.axis))
            .collect();
        let placement = Placement::dense(
            &Selection::of_region(&band.region).transpose(&order),
            self.item_size(),
        );
        let chunks: Vec<Position> = self
            .description()
            .grid
            .cells_of(&band.region)
            .positions()
            .collect();
        let mut voxels = self
            .engine
            .pool
            .take(band.region.count() as usize * self.item_size())?;
        let (mut versions, mut absent) = (Vec::new(), Vec::new());
        let together = (JOINED_BYTES / self.chunk_bytes).clamp(1, MOST_JOINED);
        let mut decoded = self.engine.pool.take(together * self.chunk_bytes)?;
        for chunks in chunks.chunks(together) {
            let mut transfers = Vec::new();
            for chunks in chunks.chunk_by(|a, b| self.array.object_of(a) == self.array.object_of(b))
            {
                let object = self.array.object_of(&chunks[0]);
                let stored = self.array.read(&object, chunks)?;
                versions.push((object, stored.version));
                for (chunk, encoded) in chunks.iter().zip(stored.chunks) {
                    let Some(encoded) = encoded? else {
                        absent.push(chunk);
                        continue;
                    };
                    let start = transfers.len() * self.chunk_bytes;
                    self.decode_into(chunk, &encoded, &mut decoded[start..][..self.chunk_bytes])?;
                    transfers.extend(
                        self.chunk_placement(chunk)
                            .shifted(start as i64)
                            .transfer(&placement),
                    );
                }
            }
            Transfer::interleave(transfers.into_iter())
                .for_each(|transfer| transfer.copy(&decoded, &mut voxels));
        }
        versions.dedup();
        if absent.len() == chunks.len() {
            return Ok(Loaded {
                content: Content::Fill,
                placement,
                versions,
            });
        }
        for chunk in absent {
            self.copy_fill(
                self.chunk_placement(chunk).lattice(),
                &placement,
                &mut voxels,
            );
        }
        if !band.on_disk {
            return Ok(Loaded {
                content: Content::Memory(voxels),
                placement,
                versions,
            });
        }
        let extent = self.engine.spill.write(&voxels).inspect_err(|error| {
            log::warn!("{error}; wide layers are read more slowly without it");
            self.engine.cache.stop_disk_growth();
        })?;
        Ok(Loaded {
            placement: placement.shifted(extent.offset as i64),
            content: Content::Disk(extent),
            versions,
        })
    }

    pub(super) fn decode(&self, chunk: &[u64], encoded: &Bytes) -> Result<Buffer> {
        let mut voxels = self.engine.pool.take(self.chunk_bytes)?;
        self.decode_into(chunk, encoded, &mut voxels)
            .map(|()| voxels)
    }

    fn decode_into(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        self.engine.counters.chunks_decoded.fetch_add(1, Relaxed);
        let named = |cause: Error| {
            cause
                .with_kind(Kind::Corrupt)
                .within(self.object_address(&self.array.object_of(chunk)))
        };
        self.array.decode(chunk, encoded, voxels).map_err(named)
    }

    /// Drops what is cached of `chunks`, which are sorted and lie in `hull`, and takes the new content
    /// of those that bring it.
    pub(super) fn replace_cached(&self, hull: &Region, chunks: Vec<(Position, Option<Loaded>)>) {
        let strips = self
            .strips
            .iter()
            .flat_map(|strips| strips.holding(chunks.iter().map(|(chunk, _)| chunk)));
        let mut units: Vec<_> = strips.map(|strip| (strip, None)).collect();
        units.extend(
            chunks
                .into_iter()
                .map(|(chunk, loaded)| (Unit::Chunk(chunk), loaded)),
        );
        self.engine
            .cache
            .replace(self.id, units, self.has_bands.load(Relaxed).then_some(hull));
    }

    pub(super) fn blank_chunk(&self) -> Result<Buffer> {
        let mut voxels = self.engine.pool.take(self.chunk_bytes)?;
        fill(&mut voxels, &self.description().fill);
        Ok(voxels)
    }
}

/// A shard gets a new version when any of its chunks changes, which says nothing of the others.
fn is_same_content(old: &Loaded, new: &Loaded) -> bool {
    match (&old.content, &new.content) {
        (Content::Fill, Content::Fill) => true,
        (Content::Memory(old), Content::Memory(new)) => old[..] == new[..],
        _ => false,
    }
}
