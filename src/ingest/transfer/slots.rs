//! Room for pieces: in memory while half of `--cache-size` lasts, and then in a spill file.
//!
//! All slots have one size and are used again, because page faults on fresh memory cost as much as
//! a fast codec.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

use crate::error::{IoContext, Result};
use crate::index::{Dtype, Placement, Selection};
use crate::ingest::numbers::largest;
use crate::ingest::work::{Resources, buffer};
use crate::volume::Patch;

const PAGE_BYTES: u64 = 4096;

type FreeList<T> = Arc<Mutex<Vec<T>>>;

pub(super) struct Slots<'a> {
    resources: &'a Resources,
    slot_bytes: u64,
    free_memory: FreeList<MmapMut>,
    /// Offsets in the spill file.
    free_spill: FreeList<u64>,
    made: Mutex<Made>,
}

/// All slots so far, whether free or not.
#[derive(Default)]
struct Made {
    memory_bytes: u64,
    spill_bytes: u64,
    spill: Option<Arc<File>>,
}

pub(super) enum Slot {
    Memory(Taken<MmapMut>),
    Spill(Arc<File>, Taken<u64>),
}

/// Goes back to its free list when it is dropped.
pub(super) struct Taken<T> {
    /// `None` only while it is being dropped.
    value: Option<T>,
    free: FreeList<T>,
}

/// The voxels of a piece. Copies of the patch must not outlive this.
pub(super) struct Filled {
    pub(super) patch: Patch,
    _spilled: Option<Taken<u64>>,
}

impl<'a> Slots<'a> {
    pub(super) fn new(slot_bytes: u64, resources: &'a Resources) -> Self {
        Self {
            resources,
            slot_bytes: slot_bytes.next_multiple_of(PAGE_BYTES),
            free_memory: FreeList::default(),
            free_spill: FreeList::default(),
            made: Mutex::default(),
        }
    }

    /// The most that the slots in memory take.
    pub(super) fn memory_bytes(&self) -> u64 {
        2 * self.resources.quarter()
    }

    /// Its content is whatever the last piece left.
    pub(super) fn take(&self) -> Result<Slot> {
        let mut made = self.made.lock();
        let mut memory = self.free_memory.lock().pop();
        if memory.is_none()
            && made.memory_bytes + self.slot_bytes <= self.memory_bytes()
            && let Ok(mapping) = MmapMut::map_anon(self.slot_bytes as usize)
        {
            // Without huge pages it is only slower.
            let _ = mapping.advise(Advice::HugePage);
            made.memory_bytes += self.slot_bytes;
            memory = Some(mapping);
        }
        if let Some(mapping) = memory {
            return Ok(Slot::Memory(Taken::new(mapping, &self.free_memory)));
        }
        let file = match &made.spill {
            Some(file) => file.clone(),
            None => made.spill.insert(self.resources.spill_file()?).clone(),
        };
        let offset = self.free_spill.lock().pop().unwrap_or(made.spill_bytes);
        made.spill_bytes = made.spill_bytes.max(offset + self.slot_bytes);
        Ok(Slot::Spill(file, Taken::new(offset, &self.free_spill)))
    }
}

impl Slot {
    /// `ids` is the type of the voxels, if they are ids whose largest is wanted.
    pub(super) fn sheet<'a>(
        &'a mut self,
        resources: &'a Resources,
        ids: Option<Dtype>,
    ) -> Sheet<'a> {
        let room = match self {
            Self::Memory(taken) => Room::Memory(taken.value.as_deref_mut().unwrap_or_default()),
            Self::Spill(file, taken) => Room::Spill(file, taken.offset()),
        };
        Sheet {
            ids,
            ..Sheet::new(room, resources)
        }
    }

    /// For a slot that holds the voxels of `selection`.
    pub(super) fn into_filled(self, selection: Selection) -> Filled {
        match self {
            Self::Memory(taken) => Filled {
                patch: Patch::in_memory(selection, Bytes::from_owner(taken)),
                _spilled: None,
            },
            Self::Spill(file, taken) => Filled {
                patch: Patch::in_file(selection, file, taken.offset()),
                _spilled: Some(taken),
            },
        }
    }
}

impl<T> Taken<T> {
    fn new(value: T, free: &FreeList<T>) -> Self {
        Self {
            value: Some(value),
            free: free.clone(),
        }
    }
}

impl Taken<u64> {
    fn offset(&self) -> u64 {
        self.value.unwrap_or_default()
    }
}

impl AsRef<[u8]> for Taken<MmapMut> {
    fn as_ref(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }
}

impl<T> Drop for Taken<T> {
    fn drop(&mut self) {
        self.free.lock().extend(self.value.take());
    }
}

/// Where an input puts voxels, in C order.
pub(in crate::ingest) struct Sheet<'a> {
    room: Room<'a>,
    resources: &'a Resources,
    ids: Option<Dtype>,
    largest_id: u64,
}

enum Room<'a> {
    Memory(&'a mut [u8]),
    /// From this byte of a spill file on.
    Spill(&'a File, u64),
}

impl<'a> Sheet<'a> {
    fn new(room: Room<'a>, resources: &'a Resources) -> Self {
        Self {
            room,
            resources,
            ids: None,
            largest_id: 0,
        }
    }

    pub(super) fn in_memory(voxels: &'a mut [u8], resources: &'a Resources) -> Self {
        Self::new(Room::Memory(voxels), resources)
    }

    pub(super) fn in_file(file: &'a File, resources: &'a Resources) -> Self {
        Self::new(Room::Spill(file, 0), resources)
    }

    pub(super) fn largest_id(&self) -> u64 {
        self.largest_id
    }

    /// Lets `make` set all `len` bytes at `offset`.
    pub(in crate::ingest) fn put(
        &mut self,
        offset: u64,
        len: u64,
        make: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut unspilled;
        let (voxels, spill) = match &mut self.room {
            Room::Memory(voxels) => (&mut voxels[offset as usize..][..len as usize], None),
            Room::Spill(file, start) => {
                unspilled = buffer(len)?;
                (&mut unspilled[..], Some((*file, *start)))
            }
        };
        make(voxels)?;
        if let Some(dtype) = self.ids {
            self.largest_id = self.largest_id.max(largest(dtype, voxels));
        }
        if let Some((file, start)) = spill {
            let written = file.write_all_at(voxels, start + offset);
            written.at(self.resources.spill_name())?;
        }
        Ok(())
    }

    /// Copies the voxels that lie here as `part` says.
    pub(super) fn get(&self, part: Placement, to: &Placement, out: &mut [u8]) -> Result<()> {
        match &self.room {
            Room::Memory(voxels) => part.copy(voxels, to, out),
            Room::Spill(file, start) => {
                let range = part.byte_range();
                let mut voxels = buffer(range.end - range.start)?;
                let read = file.read_exact_at(&mut voxels, start + range.start);
                read.at(self.resources.spill_name())?;
                part.shifted(-(range.start as i64)).copy(&voxels, to, out);
            }
        }
        Ok(())
    }
}
