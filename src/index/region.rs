//! Boxes, and the boxes that a run of C-order elements makes up.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

/// One number per axis, slowest first: a voxel, a chunk index or a shape.
pub(crate) type Position = SmallVec<[u64; 5]>;

/// The number of elements in `shape`, unless it overflows.
pub(crate) fn element_count(shape: &[u64]) -> Option<u64> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().copied().try_fold(1, u64::checked_mul)
}

/// A half-open box. `start <= end` on every axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub(crate) start: Position,
    pub(crate) end: Position,
}

impl Region {
    pub(crate) fn whole(shape: &[u64]) -> Self {
        Self {
            start: smallvec![0; shape.len()],
            end: shape.into(),
        }
    }

    pub(crate) fn from_ranges(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let (mut start, mut end) = (Position::new(), Position::new());
        for range in ranges {
            start.push(range.start);
            end.push(range.end.max(range.start));
        }
        Self { start, end }
    }

    pub(crate) fn rank(&self) -> usize {
        self.start.len()
    }

    pub(crate) fn shape(&self) -> Position {
        let ends = self.start.iter().zip(&self.end);
        ends.map(|(start, end)| end - start).collect()
    }

    /// Saturates, so a box too large to count never passes for a small one.
    pub(crate) fn count(&self) -> u64 {
        let ends = self.start.iter().zip(&self.end);
        ends.fold(1, |count, (start, end)| count.saturating_mul(end - start))
    }

    pub(crate) fn intersect(&self, other: &Self) -> Option<Self> {
        let shared = Self::from_ranges((0..self.rank()).map(|axis| {
            self.start[axis].max(other.start[axis])..self.end[axis].min(other.end[axis])
        }));
        (shared.count() > 0).then_some(shared)
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        (0..self.rank())
            .all(|axis| self.start[axis] <= other.start[axis] && other.end[axis] <= self.end[axis])
    }

    pub(crate) fn range(&self, axis: usize) -> Range<u64> {
        self.start[axis]..self.end[axis]
    }

    /// The same box, but for its extent along `axis`.
    pub(crate) fn with_range(mut self, axis: usize, range: Range<u64>) -> Self {
        (self.start[axis], self.end[axis]) = (range.start, range.end);
        self
    }

    /// The smallest box that holds both.
    pub(crate) fn hull(&self, other: &Self) -> Self {
        Self::from_ranges((0..self.rank()).map(|axis| {
            self.start[axis].min(other.start[axis])..self.end[axis].max(other.end[axis])
        }))
    }

    /// Disjoint boxes that make up what `other` leaves of this one.
    pub(crate) fn without(&self, other: &Self) -> Vec<Self> {
        let Some(shared) = self.intersect(other) else {
            return vec![self.clone()];
        };
        let (mut rest, mut pieces) = (self.clone(), Vec::new());
        for axis in 0..self.rank() {
            let (mut low, mut high) = (rest.clone(), rest.clone());
            (low.end[axis], high.start[axis]) = (shared.start[axis], shared.end[axis]);
            pieces.extend([low, high].into_iter().filter(|piece| piece.count() > 0));
            (rest.start[axis], rest.end[axis]) = (shared.start[axis], shared.end[axis]);
        }
        pieces
    }

    /// The position that comes `number`th in C order.
    pub(crate) fn nth(&self, mut number: u64) -> Position {
        let mut position = self.start.clone();
        for axis in (0..self.rank()).rev() {
            let len = (self.end[axis] - self.start[axis]).max(1);
            position[axis] += number % len;
            number /= len;
        }
        position
    }

    /// The inverse of [`Self::nth`].
    pub(crate) fn number_of(&self, position: &[u64]) -> u64 {
        let mut number = 0;
        for (axis, at) in position[..self.rank()].iter().enumerate() {
            number = number * (self.end[axis] - self.start[axis]) + (at - self.start[axis]);
        }
        number
    }

    /// Every position, in C order.
    pub(crate) fn positions(&self) -> impl Iterator<Item = Position> + use<> {
        let region = self.clone();
        (0..self.count()).map(move |number| region.nth(number))
    }
}

/// Splits the C-order elements `range` of an array into boxes, in order. There are at most
/// `2 * rank - 1`, and each is contiguous: it starts at `Region::whole(shape).number_of(start)`.
pub(crate) fn flat_range_to_regions(shape: &[u64], range: Range<u64>) -> Vec<Region> {
    let whole = Region::whole(shape);
    let end = range.end.min(whole.count());
    let mut regions = Vec::new();
    let mut next = range.start;
    while next < end {
        let start = whole.nth(next);
        let mut region = Region {
            end: start.iter().map(|at| at + 1).collect(),
            start,
        };
        // The box grows along each axis, fastest first, for as long as it spans the faster ones.
        let mut count = 1;
        for axis in (0..shape.len()).rev() {
            let taken = (shape[axis] - region.start[axis]).min((end - next) / count);
            region.end[axis] = region.start[axis] + taken;
            count *= taken;
            if taken < shape[axis] {
                break;
            }
        }
        next += count;
        regions.push(region);
    }
    regions
}
