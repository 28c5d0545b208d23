//! The chunk grid.

use std::ops::Range;

use super::{Lattice, Position, Region};

/// Equal cells laid over a dataset. Cells at the edges reach past it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    /// The dataset's extent.
    pub(crate) shape: Position,
    /// The extent of a cell; no length is 0.
    pub(crate) cell: Position,
    /// Where the dataset's first voxel lies, counted from the corner of cell 0. Only WKW, whose
    /// grid starts at the world's origin, has one.
    pub(crate) offset: Position,
}

impl Grid {
    pub(crate) fn new(shape: &[u64], cell: &[u64]) -> Self {
        Self {
            shape: shape.into(),
            cell: cell.into(),
            offset: shape.iter().map(|_| 0).collect(),
        }
    }

    /// The grid whose cells are `factors` of these cells along each axis.
    pub(crate) fn coarsened(&self, factors: &[u64]) -> Self {
        let cell = self
            .cell
            .iter()
            .zip(factors)
            .map(|(len, factor)| len.saturating_mul(*factor))
            .collect();
        Self {
            cell,
            ..self.clone()
        }
    }

    /// The indexes of the cells that `region` touches.
    pub(crate) fn cells_of(&self, region: &Region) -> Region {
        Region::from_ranges((0..self.shape.len()).map(|axis| {
            let (start, end) = (
                region.start[axis] + self.offset[axis],
                region.end[axis] + self.offset[axis],
            );
            if start == end {
                0..0
            } else {
                start / self.cell[axis]..end.div_ceil(self.cell[axis])
            }
        }))
    }

    /// The index along `axis` of the cells that hold `position`.
    pub(crate) fn index_along(&self, axis: usize, position: u64) -> u64 {
        (position + self.offset[axis]) / self.cell[axis]
    }

    /// The dataset's positions along `axis` within the cells of that `index`.
    pub(crate) fn range_along(&self, axis: usize, index: u64) -> Range<u64> {
        let edge = |index: u64| {
            index
                .saturating_mul(self.cell[axis])
                .saturating_sub(self.offset[axis])
                .min(self.shape[axis])
        };
        edge(index)..edge(index + 1)
    }

    /// How many cells [`Self::cells_touching`] gives.
    pub(crate) fn count_touching(&self, lattice: &Lattice) -> u64 {
        let hull = self.cells_of(&lattice.bounds()).shape();
        let counts = hull
            .iter()
            .zip(&lattice.0)
            .map(|(cells, run)| run.len.min(*cells));
        counts.fold(1, u64::saturating_mul)
    }

    /// The indexes of all cells that hold voxels.
    pub(crate) fn cells(&self) -> Region {
        self.cells_of(&Region::whole(&self.shape))
    }

    /// The cells that hold a voxel of `lattice`, in C order. A long step skips cells.
    pub(crate) fn cells_touching(
        &self,
        lattice: &Lattice,
    ) -> impl Iterator<Item = Position> + use<> {
        let hull = self.cells_of(&lattice.bounds());
        let skips = |axis: usize| lattice.0[axis].step > self.cell[axis];
        let counts: Position = (0..hull.rank())
            .map(|axis| {
                if skips(axis) {
                    lattice.0[axis].len
                } else {
                    hull.end[axis] - hull.start[axis]
                }
            })
            .collect();
        let (grid, lattice) = (self.clone(), lattice.clone());
        Region::whole(&counts).positions().map(move |mut cell| {
            for (axis, (index, run)) in cell.iter_mut().zip(&lattice.0).enumerate() {
                *index = match run.step > grid.cell[axis] {
                    true => (run.start + *index * run.step + grid.offset[axis]) / grid.cell[axis],
                    false => hull.start[axis] + *index,
                };
            }
            cell
        })
    }

    /// The dataset's voxels within all the cells that `region`, which is not empty, touches.
    pub(crate) fn enclosing(&self, region: &Region) -> Region {
        let cells = self.cells_of(region);
        let last: Position = cells.end.iter().map(|end| end - 1).collect();
        self.region(&cells.start).hull(&self.region(&last))
    }

    /// The dataset's voxels within the cell `index`.
    pub(crate) fn region(&self, index: &[u64]) -> Region {
        Region::from_ranges((0..index.len()).map(|axis| self.range_along(axis, index[axis])))
    }
}
