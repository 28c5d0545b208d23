//! Sets of voxels that are evenly spaced along each axis.

use smallvec::SmallVec;

use super::{Position, Region};

/// The positions `start, start + step, ...`, ascending. `step` is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub(crate) start: u64,
    pub(crate) step: u64,
    pub(crate) len: u64,
}

impl Run {
    pub(crate) fn at(self, number: u64) -> u64 {
        self.start + number * self.step
    }

    /// One past the last position.
    pub(crate) fn end(self) -> u64 {
        if self.len == 0 {
            return self.start;
        }
        self.at(self.len - 1) + 1
    }

    /// The positions within `low..high`.
    pub(crate) fn clip(self, low: u64, high: u64) -> Option<Self> {
        let mut first = low.saturating_sub(self.start);
        let mut end = high.min(self.end()).saturating_sub(self.start);
        // Every read comes here for each of its chunks, and dividing is slow.
        if self.step > 1 {
            (first, end) = (first.div_ceil(self.step), end.div_ceil(self.step));
        }
        (first < end).then(|| Self {
            start: self.at(first),
            step: self.step,
            len: end - first,
        })
    }

    pub(crate) fn intersect(self, other: Self) -> Option<Self> {
        let (sparse, dense) = if self.step >= other.step {
            (self, other)
        } else {
            (other, self)
        };
        let sparse = sparse.clip(dense.start, dense.end())?;
        if dense.step == 1 {
            return Some(sparse);
        }
        // Shared positions recur every `period` steps of the sparser run.
        let period = dense.step / gcd(sparse.step, dense.step);
        let is_shared =
            |&number: &u64| (sparse.at(number) - dense.start).is_multiple_of(dense.step);
        let first = (0..period.min(sparse.len)).find(is_shared)?;
        let len = (sparse.len - first).div_ceil(period);
        Some(Self {
            start: sparse.at(first),
            step: if len == 1 { 1 } else { sparse.step * period },
            len,
        })
    }
}

pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// One [`Run`] per axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lattice(pub(crate) SmallVec<[Run; 5]>);

impl Lattice {
    pub(crate) fn shape(&self) -> Position {
        self.0.iter().map(|run| run.len).collect()
    }

    pub(crate) fn count(&self) -> u64 {
        let lens = self.0.iter().map(|run| run.len);
        lens.fold(1, u64::saturating_mul)
    }

    pub(crate) fn bounds(&self) -> Region {
        Region::from_ranges(self.0.iter().map(|run| run.start..run.end()))
    }

    pub(crate) fn is_within(&self, region: &Region) -> bool {
        let mut runs = self.0.iter().enumerate();
        runs.all(|(axis, run)| region.start[axis] <= run.start && run.end() <= region.end[axis])
    }

    pub(crate) fn clip(&self, region: &Region) -> Option<Self> {
        let mut runs = SmallVec::new();
        for (axis, run) in self.0.iter().enumerate() {
            runs.push(run.clip(region.start[axis], region.end[axis])?);
        }
        Some(Self(runs))
    }

    pub(crate) fn intersect(&self, other: &Self) -> Option<Self> {
        let mut runs = SmallVec::new();
        for (ours, theirs) in self.0.iter().zip(&other.0) {
            runs.push(ours.intersect(*theirs)?);
        }
        Some(Self(runs))
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.intersect(other).map_or(0, |shared| shared.count()) == other.count()
    }
}

impl From<&Region> for Lattice {
    fn from(region: &Region) -> Self {
        let run = |axis: usize| Run {
            start: region.start[axis],
            step: 1,
            len: region.end[axis] - region.start[axis],
        };
        Self((0..region.rank()).map(run).collect())
    }
}
