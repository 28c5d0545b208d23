//! Sets of voxels that are evenly spaced along each axis.

use smallvec::SmallVec;

use super::{Position, Region, element_count};

/// The positions `start, start + step, ...`, ascending. `step` is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub(crate) start: u64,
    pub(crate) step: u64,
    pub(crate) len: u64,
}

impl Run {
    /// One past the last position.
    pub(crate) fn end(self) -> u64 {
        self.len
            .checked_sub(1)
            .map_or(self.start, |last| self.start + last * self.step + 1)
    }

    /// The positions within `low..high`.
    pub(crate) fn clip(self, low: u64, high: u64) -> Option<Self> {
        let (low, high) = (
            low.max(self.start) - self.start,
            high.min(self.end()).saturating_sub(self.start),
        );
        let (first, end) = if self.step == 1 {
            (low, high)
        } else {
            (low.div_ceil(self.step), high.div_ceil(self.step))
        };
        (first < end).then(|| Self {
            start: self.start + first * self.step,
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
        let at = |number: u64| sparse.start + number * sparse.step;
        let first = (0..period.min(sparse.len))
            .find(|&number| (at(number) - dense.start).is_multiple_of(dense.step))?;
        let len = (sparse.len - first).div_ceil(period);
        Some(Self {
            start: at(first),
            step: if len == 1 { 1 } else { sparse.step * period },
            len,
        })
    }
}

pub(super) fn gcd(a: u64, b: u64) -> u64 {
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
        element_count(&self.shape()).unwrap_or(u64::MAX)
    }

    pub(crate) fn bounds(&self) -> Region {
        Region::from_ranges(self.0.iter().map(|run| run.start..run.end()))
    }

    pub(crate) fn clip(&self, region: &Region) -> Option<Self> {
        let runs = self
            .0
            .iter()
            .enumerate()
            .map(|(axis, run)| run.clip(region.start[axis], region.end[axis]));
        runs.collect::<Option<_>>().map(Self)
    }

    pub(crate) fn intersect(&self, other: &Self) -> Option<Self> {
        self.0
            .iter()
            .zip(&other.0)
            .map(|(a, b)| a.intersect(*b))
            .collect::<Option<_>>()
            .map(Self)
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.intersect(other).map_or(0, |shared| shared.count()) == other.count()
    }
}

impl From<&Region> for Lattice {
    fn from(region: &Region) -> Self {
        Self(
            region
                .start
                .iter()
                .zip(&region.end)
                .map(|(&start, end)| Run {
                    start,
                    step: 1,
                    len: end - start,
                })
                .collect(),
        )
    }
}
