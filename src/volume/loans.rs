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
    pub(super) fn try_add(&mut self, slot: &Arc<Slot>, transfer: &Transfer, most_pinned: usize) -> bool {
        let (number, len) = (self.slots.len(), transfer.piece_len());
        if len < SHORTEST_LOAN || self.pinned + voxels_of(slot).len() > most_pinned {
            return false;
        }
        let piece = |(from, to)| Piece { at: self.offset + to, slot: number, bytes: from..from + len };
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
            slices.extend([&buffer[done..*at], &voxels_of(&self.slots[*slot])[bytes.clone()]]);
            done = at + bytes.len();
        }
        slices.push(&buffer[done..]);
        slices.into_iter().filter(|slice| !slice.is_empty()).map(IoSlice::new).collect()
    }
}

fn voxels_of(slot: &Slot) -> &[u8] {
    match slot.value.get().and_then(|(loaded, _)| loaded.as_ref().ok()).map(|loaded| &loaded.content) {
        Some(Content::Memory(voxels)) => voxels,
        _ => &[],
    }
}
