//! Loading one block: fetching its chunks, decoding them, and putting the voxels where they belong.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;

use super::Readers;
use super::loaders::Latency;
use super::sizes::Sizes;
use crate::budget::{Account, Reservation, Use};
use crate::error::{Result, error};
use crate::index::{Placement, Position, Transfer};
use crate::storage::Version;
use crate::volume::buffers::{Buffer, capacity_for};
use crate::volume::cache::{Block, Data, Load, Memory, Part, Voxels, bookkeeping_bytes};
use crate::volume::chunks::Chunks;

/// One run of one [`Load`].
pub(super) struct Loading<'a> {
    shared: &'a Readers,
    chunks: &'a Chunks,
    sizes: &'a Sizes,
    /// Pays for everything that the load holds, until its block does.
    work: Reservation,
    latency: Latency,
}

/// A block that its chunks are being copied into.
struct Joined {
    placement: Placement,
    voxels: Buffer,
    /// Where chunks are decoded first.
    scratch: Buffer,
    is_begun: bool,
}

impl<'a> Loading<'a> {
    pub(super) fn new(shared: &'a Readers, chunks: &'a Chunks, sizes: &'a Sizes) -> Self {
        Self {
            shared,
            chunks,
            sizes,
            work: shared.budget.empty(Use::Work),
            latency: Latency::Unknown,
        }
    }

    /// Runs `load`, unless another thread has. `note_change` is called, before any reader sees the
    /// result, if voxels that were cached have turned out to be others now.
    pub(super) fn run(mut self, load: &Load, account: &Account, note_change: impl Fn()) -> Latency {
        let Some(asked) = load.start() else {
            return Latency::Unknown;
        };
        let outdated = self.shared.cache.outdated(load);
        // Readers wait for this load, so even a codec that panics has to yield an answer.
        let outcome = catch_unwind(AssertUnwindSafe(|| match &outdated {
            Some(old) if self.is_current(&load.block, old) => Ok(old.clone()),
            _ => self.load(&load.block, account).map(Arc::new),
        }));
        let outcome = outcome.unwrap_or_else(|_| {
            let address = self.chunks.array().address();
            Err(error!(Corrupt, "{address}: a decoder failed"))
        });
        if let Some(old) = outdated {
            // A shard gets a new version when any of its chunks changes, which says nothing of these.
            let is_same = |new: &Arc<Voxels>| Arc::ptr_eq(new, &old) || new.is_same_as(&old);
            if !outcome.as_ref().is_ok_and(is_same) {
                note_change();
            }
        }
        self.shared.cache.finish(load, outcome, asked);
        self.latency
    }

    /// Whether every object that `voxels` were read from still has the version that it had then.
    fn is_current(&self, block: &Block, voxels: &Voxels) -> bool {
        let array = self.chunks.array();
        let chunks = self.sizes.grid.cells_of(&block.region).positions();
        let mut last: Option<(Position, Option<Version>)> = None;
        for (chunk, known) in chunks.zip(&voxels.versions) {
            let object = array.object_of(&chunk);
            let current = match last {
                Some((same, version)) if same == object => version,
                _ => match array.version(&object) {
                    Ok(version) => version,
                    Err(_) => return false,
                },
            };
            if current != *known {
                return false;
            }
            last = Some((object, current));
        }
        true
    }

    fn load(&mut self, block: &Block, account: &Account) -> Result<Voxels> {
        let sizes = self.sizes;
        let chunks: Vec<Position> = sizes.grid.cells_of(&block.region).positions().collect();
        let count = chunks.len() as u64;
        let bookkeeping = bookkeeping_bytes(count, count);
        if self.is_one_plain_chunk(block, &chunks) {
            self.work = account.reserve(2 * sizes.chunk_bytes + sizes.chunk_padding + bookkeeping);
            return self.load_chunk(block, &chunks);
        }
        let decoded = sizes.decoded_together.min(count);
        let fetched = sizes.most_fetched.max(decoded).min(count);
        let block_bytes = block.region.count() * sizes.item_size;
        let in_hand = (decoded + (fetched + decoded).min(count)) * sizes.chunk_bytes;
        self.work = account.reserve(capacity_for(block_bytes) + in_hand + bookkeeping);
        // Taken at once, while the buffers of the blocks that have just been evicted are spare.
        let joined = Joined {
            placement: block.placement(sizes.item_size as usize),
            voxels: self.shared.pool.take(block_bytes as usize)?,
            scratch: self
                .shared
                .pool
                .take((decoded * sizes.chunk_bytes) as usize)?,
            is_begun: false,
        };
        self.load_joined(block, &chunks, fetched as usize, joined)
    }

    /// Whether the block can be a chunk just as it is decoded.
    fn is_one_plain_chunk(&self, block: &Block, chunks: &[Position]) -> bool {
        let grid = &self.sizes.grid;
        let is_in_order = grid.cell[..block.order.slowest].iter().all(|len| *len == 1);
        matches!(chunks, [chunk] if grid.region(chunk) == block.region)
            && (is_in_order || self.sizes.has_huge_chunks())
    }

    fn load_chunk(&mut self, block: &Block, chunks: &[Position]) -> Result<Voxels> {
        let mut voxels = self.shared.pool.take(self.sizes.chunk_bytes as usize)?;
        let mut versions = Vec::with_capacity(1);
        let Some(encoded) = self.fetch(chunks, &mut versions)?.pop().flatten() else {
            return Ok(self.voxels(Vec::new(), true, versions));
        };
        let permit = self.shared.decoders.acquire();
        self.chunks.decode_into(&chunks[0], &encoded, &mut voxels)?;
        drop((permit, encoded));
        let part = self.keep(block, self.chunks.placement(&chunks[0]), voxels);
        Ok(self.voxels(vec![part], false, versions))
    }

    fn load_joined(
        &mut self,
        block: &Block,
        chunks: &[Position],
        fetched_together: usize,
        mut joined: Joined,
    ) -> Result<Voxels> {
        let array = self.chunks.array();
        let mut versions = Vec::with_capacity(chunks.len());
        let (mut waiting, mut absent) = (Vec::new(), Vec::new());
        for group in chunks.chunks(fetched_together) {
            for of_object in group.chunk_by(|a, b| array.object_of(a) == array.object_of(b)) {
                for (chunk, encoded) in of_object.iter().zip(self.fetch(of_object, &mut versions)?)
                {
                    let Some(encoded) = encoded else {
                        absent.push(chunk);
                        continue;
                    };
                    if waiting.len() as u64 == self.sizes.decoded_together {
                        self.join(&waiting, &mut joined)?;
                        waiting.clear();
                    }
                    waiting.push((chunk, encoded));
                }
            }
        }
        if !joined.is_begun && 4 * waiting.len() <= chunks.len() {
            drop(joined);
            let mut parts = Vec::new();
            for (chunk, encoded) in waiting {
                let permit = self.shared.decoders.acquire();
                let voxels = self.chunks.decode(chunk, &encoded)?;
                drop(permit);
                parts.push(self.keep(block, self.chunks.placement(chunk), voxels));
            }
            return Ok(self.voxels(parts, true, versions));
        }
        self.join(&waiting, &mut joined)?;
        for chunk in absent {
            let part = (&self.sizes.grid.region(chunk)).into();
            let fill = &array.description().fill;
            joined.placement.fill(&part, fill, &mut joined.voxels);
        }
        let part = self.keep(block, joined.placement, joined.voxels);
        Ok(self.voxels(vec![part], false, versions))
    }

    /// Fetches chunks of one object, and adds a version for each to `versions`.
    fn fetch(
        &mut self,
        chunks: &[Position],
        versions: &mut Vec<Option<Version>>,
    ) -> Result<Vec<Option<Bytes>>> {
        let object = self.chunks.array().object_of(&chunks[0]);
        let sleeps_before = matches!(self.latency, Latency::Unknown).then(times_slept);
        let stored = self.chunks.fetch(&object, chunks)?;
        if let Some(before) = sleeps_before {
            let has_waited = times_slept() > before;
            self.latency = if has_waited {
                Latency::Slow
            } else {
                Latency::Quick
            };
        }
        versions.extend(std::iter::repeat_n(stored.version, chunks.len()));
        stored.chunks.into_iter().collect()
    }

    /// Decodes some chunks, and copies them into their block row by row.
    fn join(&self, chunks: &[(&Position, Bytes)], joined: &mut Joined) -> Result<()> {
        let _permit = self.shared.decoders.acquire();
        let chunk_bytes = self.sizes.chunk_bytes as usize;
        let mut transfers = Vec::with_capacity(chunks.len());
        for (number, (chunk, encoded)) in chunks.iter().enumerate() {
            let start = number * chunk_bytes;
            let out = &mut joined.scratch[start..][..chunk_bytes];
            self.chunks.decode_into(chunk, encoded, out)?;
            let decoded = self.chunks.placement(chunk).shifted(start as i64);
            transfers.extend(decoded.transfer(&joined.placement));
        }
        for transfer in Transfer::interleave(transfers.into_iter()) {
            transfer.copy_past_cache(&joined.scratch, &mut joined.voxels);
        }
        joined.is_begun = true;
        Ok(())
    }

    /// Voxels that the disk does not take stay in memory, for as long as the budget lets them.
    fn keep(&mut self, block: &Block, placement: Placement, buffer: Buffer) -> Part {
        #[cfg(test)]
        self.shared.note_path(|paths| {
            let (grid, held) = (&self.sizes.grid, placement.lattice().bounds());
            paths.strips += u64::from(grid.cells_of(&held).count() > 1);
            paths.bands += u64::from(grid.enclosing(&held) != held);
            paths.spilled += u64::from(block.order.on_disk);
        });
        if block.order.on_disk
            && self.shared.make_disk_room(buffer.len() as u64)
            && let Ok(extent) = self.shared.spill.write(&buffer)
        {
            let data = Data::Disk(extent);
            return Part { placement, data };
        }
        // A chunk that is larger than half the budget is charged only that half. If it filled the
        // budget, the next small reservation would evict it, and each read would decode it again.
        // Only one chunk is undercharged at a time, since loading another evicts this one.
        let bytes = buffer.capacity().min(self.sizes.cache_bytes / 2);
        let memory = Memory {
            buffer,
            _reservation: self.work.split_off(Use::Cached, bytes),
        };
        let data = Data::Memory(Arc::new(memory));
        Part { placement, data }
    }

    fn voxels(
        &mut self,
        parts: Vec<Part>,
        is_sparse: bool,
        versions: Vec<Option<Version>>,
    ) -> Voxels {
        let stored = versions.iter().flatten().count() as u64;
        let bytes = bookkeeping_bytes(versions.len() as u64, stored);
        let is_in_memory = parts
            .iter()
            .any(|part| matches!(part.data, Data::Memory(_)));
        let purpose = if is_in_memory {
            Use::Cached
        } else {
            Use::Bookkeeping
        };
        Voxels {
            parts,
            is_sparse,
            versions,
            bookkeeping: self.work.split_off(purpose, bytes),
        }
    }
}

/// How often this thread has had to wait for something. A read from the page cache does not.
fn times_slept() -> libc::c_long {
    // SAFETY: `rusage` is plain numbers, for which zeros are valid, and `getrusage` writes only there.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nvcsw
    }
}
