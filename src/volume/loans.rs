//! Cached voxels that a read points at in place of copying them, for the kernel to take from there.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use super::cache::{Content, Slot};
use crate::index::Transfer;

/// The kernel takes longer over a shorter piece than copying it would.
pub(super) const SHORTEST_LOAN: usize = 2048;

/// The parts of a read's buffer that were left unwritten, and where their bytes are.
#[derive(Default)]
pub(crate) struct Loans {
    /// Holding a slot keeps it counted in the cache.
    slots: Vec<Arc<Slot>>,
    pinned: usize,
    pieces: Vec<Piece>,
    /// Where the selection that is being read starts in the buffer.
    pub(crate) offset: usize,
}

struct Piece {
    at: usize,
    slot: usize,
    bytes: Range<usize>,
}

impl Loans {
    /// Takes the place of `transfer`, whose source is the memory of `slot`, if that pays and keeps no
    /// more than `most_pinned` bytes from being evicted.
    pub(super) fn try_add(
        &mut self,
        slot: &Arc<Slot>,
        transfer: &Transfer,
        most_pinned: usize,
    ) -> bool {
        let (number, len) = (self.slots.len(), transfer.piece_len());
        if len < SHORTEST_LOAN || self.pinned + voxels_of(slot).len() > most_pinned {
            return false;
        }
        let piece = |(from, to)| Piece {
            at: self.offset + to,
            slot: number,
            bytes: from..from + len,
        };
        self.pieces.extend(transfer.pieces().into_iter().map(piece));
        self.slots.push(slot.clone());
        self.pinned += voxels_of(slot).len();
        true
    }

    /// All that was read, in order.
    pub(crate) fn complete<'a>(&'a mut self, buffer: &'a [u8]) -> Vec<IoSlice<'a>> {
        self.pieces.sort_unstable_by_key(|piece| piece.at);
        let (mut slices, mut done) = (Vec::new(), 0);
        for Piece { at, slot, bytes } in &self.pieces {
            // A strip and a band may both hold the same voxels.
            let start = done.clamp(*at, at + bytes.len());
            let lent = &voxels_of(&self.slots[*slot])[bytes.clone()];
            slices.extend([&buffer[done.min(start)..start], &lent[start - at..]]);
            done = done.max(at + bytes.len());
        }
        slices.push(&buffer[done..]);
        slices
            .into_iter()
            .filter(|slice| !slice.is_empty())
            .map(IoSlice::new)
            .collect()
    }
}

fn voxels_of(slot: &Slot) -> &[u8] {
    match slot
        .value
        .get()
        .and_then(|(loaded, _)| loaded.as_ref().ok())
        .map(|loaded| &loaded.content)
    {
        Some(Content::Memory(voxels)) => voxels,
        _ => &[],
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::super::buffers::Pool;
    use super::super::cache::Loaded;
    use super::*;
    use crate::index::{Placement, Region, Selection};

    #[test]
    fn loans_that_overlap_or_leave_gaps_give_each_byte_once() {
        let placed = |range: Range<u64>| {
            let region = Region {
                start: [range.start][..].into(),
                end: [range.end][..].into(),
            };
            Placement::dense(&Selection::of_region(&region), 1)
        };
        let whole: Vec<u8> = (0..20_000).map(|at| (at % 251) as u8).collect();
        let (mut buffer, mut loans) = (whole.clone(), Loans::default());
        for range in [
            12_000..15_000,
            1000..9000,
            2000..5000,
            8000..11_000,
            12_000..15_000,
        ] {
            let mut voxels = Pool::new(0).take(range.len()).unwrap();
            voxels.copy_from_slice(&whole[range.clone()]);
            buffer[range.clone()].fill(0);
            let placement = placed(range.start as u64..range.end as u64);
            let transfer = placement.transfer(&placed(0..20_000)).unwrap();
            let loaded = Loaded {
                content: Content::Memory(voxels),
                placement,
                versions: Vec::new(),
            };
            let slot = Slot {
                job: Arc::default(),
                value: (Ok(Arc::new(loaded)), Instant::now()).into(),
            };
            assert!(loans.try_add(&Arc::new(slot), &transfer, usize::MAX));
        }
        assert_eq!(
            loans
                .complete(&buffer)
                .iter()
                .flat_map(|slice| slice.to_vec())
                .collect::<Vec<_>>(),
            whole
        );
    }
}
