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
        let mut cell = self.cell.clone();
        for (len, factor) in cell.iter_mut().zip(factors) {
            *len = len.saturating_mul(*factor);
        }
        Self {
            cell,
            ..self.clone()
        }
    }

    /// The indexes of the cells that `region` touches.
    pub(crate) fn cells_of(&self, region: &Region) -> Region {
        Region::from_ranges((0..self.shape.len()).map(|axis| {
            let start = region.start[axis] + self.offset[axis];
            let end = region.end[axis] + self.offset[axis];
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
            let in_grid = index.saturating_mul(self.cell[axis]);
            let in_dataset = in_grid.saturating_sub(self.offset[axis]);
            in_dataset.min(self.shape[axis])
        };
        edge(index)..edge(index + 1)
    }

    /// How many cells [`Self::cells_touching`] gives.
    pub(crate) fn count_touching(&self, lattice: &Lattice) -> u64 {
        let hull = self.cells_of(&lattice.bounds()).shape();
        let mut count = 1u64;
        for (cells, run) in hull.into_iter().zip(&lattice.0) {
            count = count.saturating_mul(run.len.min(cells));
        }
        count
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
        // Where the step is longer than a cell, each voxel has a cell of its own.
        let mut counts = hull.shape();
        for (axis, run) in lattice.0.iter().enumerate() {
            if run.step > self.cell[axis] {
                counts[axis] = run.len;
            }
        }
        let (grid, lattice) = (self.clone(), lattice.clone());
        Region::whole(&counts).positions().map(move |mut cell| {
            for (axis, run) in lattice.0.iter().enumerate() {
                if run.step > grid.cell[axis] {
                    cell[axis] = grid.index_along(axis, run.at(cell[axis]));
                } else {
                    cell[axis] += hull.start[axis];
                }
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
