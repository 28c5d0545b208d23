//! The one routine that copies voxels between buffers, as nested loops over contiguous pieces.

use smallvec::SmallVec;

use super::processor::{self, CACHE_LINE};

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
            1 => Self::run::<1, false>,
            2 => Self::run::<2, false>,
            4 => Self::run::<4, false>,
            8 => Self::run::<8, false>,
            32 => Self::run::<32, false>,
            64 => Self::run::<64, false>,
            128 => Self::run::<128, false>,
            _ => Self::run::<ANY_LENGTH, false>,
        };
        run(self, &self.loops, (source, self.from), (target, self.to));
    }

    /// As [`Self::copy`], for a target that is not read again soon, such as a block of the cache.
    /// Its old bytes are not fetched just to be overwritten, which halves the time for a large one.
    pub(crate) fn copy_past_cache(&self, source: &[u8], target: &mut [u8]) {
        let start = target.as_ptr().addr().wrapping_add_signed(self.to);
        if !start.is_multiple_of(CACHE_LINE) || !self.writes_whole_lines_once() {
            return self.copy(source, target);
        }
        let _fence = processor::Fence;
        self.run::<ANY_LENGTH, true>(&self.loops, (source, self.from), (target, self.to));
    }

    /// Whether the pieces are whole cache lines if the first starts at one, and none overlaps another.
    fn writes_whole_lines_once(&self) -> bool {
        let mut span = self.piece;
        for each in self.loops.iter().rev().filter(|each| each.count > 1) {
            let step = each.to.unsigned_abs();
            if step < span || !step.is_multiple_of(CACHE_LINE) {
                return false;
            }
            span += step * (each.count - 1);
        }
        self.piece.is_multiple_of(CACHE_LINE)
    }

    /// Runs the two innermost `loops` itself, and calls itself for each turn of an outer one.
    fn run<const PIECE: usize, const PAST_CACHE: bool>(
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
                    self.run::<PIECE, PAST_CACHE>(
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
                        processor::prefetch(ahead.wrapping_add(line));
                    }
                }
                let bytes = &source[from as usize..][..piece];
                let place = &mut target[to as usize..][..piece];
                if PAST_CACHE {
                    // SAFETY: `copy_past_cache` has checked that no two pieces overlap, and keeps
                    // `target` borrowed until it drops its fence.
                    unsafe { processor::write_past_cache(bytes, place) };
                } else {
                    place.copy_from_slice(bytes);
                }
                from += inner.from;
                to += inner.to;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copying_past_the_cache_moves_the_same_bytes() {
        let source: Vec<u8> = (0..1 << 14).map(|at| (at % 251) as u8).collect();
        // The piece, where it starts in the target, the step of each loop there, and whether the
        // pieces are whole lines that are written once.
        let cases = [
            (128, 0, [1024, 256], true),
            (64, 3072, [-1024, 64], true),
            (64, 16, [1024, 256], true),
            (96, 0, [1024, 256], false),
            (64, 0, [1024, 80], false),
            (128, 0, [256, 128], false),
        ];
        for (piece, to, [outer, inner], is_streamed) in cases {
            let turns = |from, to| Loop { count: 3, from, to };
            let loops = SmallVec::from_slice(&[turns(4099, outer), turns(301, inner)]);
            let transfer = Transfer::new(5, to, piece, loops);
            assert_eq!(transfer.writes_whole_lines_once(), is_streamed);
            let (mut expected, mut memory) = (vec![0; 8192], vec![0; 8192 + CACHE_LINE]);
            let aligned = memory.as_ptr().align_offset(CACHE_LINE);
            let found = &mut memory[aligned..][..8192];
            transfer.copy(&source, &mut expected);
            transfer.copy_past_cache(&source, found);
            assert_eq!(found, expected);
        }
    }
}
