//! The one routine that copies voxels between buffers, as nested loops over contiguous pieces.

use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Loop {
    pub(super) count: usize,
    /// The bytes that each turn moves on in the source, and in the target.
    pub(super) from: isize,
    pub(super) to: isize,
}

const ONCE: Loop = Loop {
    count: 1,
    from: 0,
    to: 0,
};
/// The processor does not foresee writes that jump from row to row, so it is told this far ahead.
const ROWS_AHEAD: isize = 8;
const CACHE_LINE: usize = 64;
/// Stands for a length of piece that has no copy routine of its own.
const ANY_LENGTH: usize = 0;

/// Which bytes of one buffer go where in another.
pub(crate) struct Transfer {
    /// Where the first piece starts in the source, and in the target.
    from: isize,
    to: isize,
    /// Bytes that are contiguous on both sides.
    piece: usize,
    /// In the target's order, slowest first.
    loops: SmallVec<[Loop; 6]>,
}

impl Transfer {
    pub(super) fn new(
        from: isize,
        to: isize,
        mut piece: usize,
        mut loops: SmallVec<[Loop; 6]>,
    ) -> Self {
        loops.sort_by_key(|each| std::cmp::Reverse(each.to.abs()));
        // A loop whose pieces follow each other on both sides makes one longer piece.
        while let Some(inner) = loops.last()
            && inner.from == piece as isize
            && inner.to == piece as isize
        {
            piece *= inner.count;
            loops.pop();
        }
        Self {
            from,
            to,
            piece,
            loops,
        }
    }

    /// Joins evenly spaced transfers of one shape, so that neighbouring chunks fill the target row
    /// by row. One chunk at a time, each short row would be a miss in the processor's cache.
    pub(crate) fn interleave(transfers: impl Iterator<Item = Self>) -> impl Iterator<Item = Self> {
        let mut transfers = transfers.peekable();
        std::iter::from_fn(move || {
            let (mut first, mut across) = (transfers.next()?, ONCE);
            while let Some(next) = transfers.peek()
                && next.piece == first.piece
                && next.loops == first.loops
            {
                let (from, to) = (next.from - first.from, next.to - first.to);
                // The second one sets the spacing, and the others have to keep it.
                if across.count == 1 {
                    (across.from, across.to) = (from, to);
                }
                let turns = across.count as isize;
                if (from, to) != (turns * across.from, turns * across.to) {
                    break;
                }
                across.count += 1;
                transfers.next();
            }
            if across.count > 1 {
                first.loops.push(across);
            }
            Some(Self::new(first.from, first.to, first.piece, first.loops))
        })
    }

    pub(crate) fn piece_len(&self) -> usize {
        self.piece
    }

    /// Where each piece starts in the source and in the target.
    pub(crate) fn pieces(&self) -> Vec<(usize, usize)> {
        let mut starts = vec![(self.from as usize, self.to as usize)];
        for each in &self.loops {
            let mut inner_starts = Vec::with_capacity(starts.len() * each.count);
            for (mut from, mut to) in starts {
                for _ in 0..each.count {
                    inner_starts.push((from, to));
                    from = from.wrapping_add_signed(each.from);
                    to = to.wrapping_add_signed(each.to);
                }
            }
            starts = inner_starts;
        }
        starts
    }

    pub(crate) fn copy(&self, source: &[u8], target: &mut [u8]) {
        // A length known to the compiler becomes plain moves: single voxels and common chunk rows.
        let run = match self.piece {
            1 => Self::run::<1>,
            2 => Self::run::<2>,
            4 => Self::run::<4>,
            8 => Self::run::<8>,
            32 => Self::run::<32>,
            64 => Self::run::<64>,
            128 => Self::run::<128>,
            _ => Self::run::<ANY_LENGTH>,
        };
        run(self, &self.loops, (source, self.from), (target, self.to));
    }

    /// Runs the two innermost `loops` itself, and calls itself for each turn of an outer one.
    fn run<const PIECE: usize>(
        &self,
        loops: &[Loop],
        (source, from): (&[u8], isize),
        (target, to): (&mut [u8], isize),
    ) {
        let piece = if PIECE == ANY_LENGTH {
            self.piece
        } else {
            PIECE
        };
        let (outer, inner) = match *loops {
            [] => (ONCE, ONCE),
            [inner] => (ONCE, inner),
            [outer, inner] => (outer, inner),
            [outer, ..] => {
                for step in 0..outer.count as isize {
                    self.run::<PIECE>(
                        &loops[1..],
                        (source, from + step * outer.from),
                        (target, to + step * outer.to),
                    );
                }
                return;
            }
        };
        for step in 0..outer.count as isize {
            let (mut from, mut to) = (from + step * outer.from, to + step * outer.to);
            for _ in 0..inner.count {
                if PIECE >= 32 {
                    let ahead = target.as_ptr().wrapping_offset(to + ROWS_AHEAD * outer.to);
                    for line in (0..PIECE).step_by(CACHE_LINE) {
                        prefetch(ahead.wrapping_add(line));
                    }
                }
                target[to as usize..][..piece].copy_from_slice(&source[from as usize..][..piece]);
                from += inner.from;
                to += inner.to;
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn prefetch(address: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has this instruction, which is a hint and faults on no address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: *const u8) {}
