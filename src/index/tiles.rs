//! How a view is cut into files: slices, tiles and their halos.

use smallvec::SmallVec;

use super::{Position, Region};

/// How one axis is shared out among files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// Every file holds all of it.
    Whole,
    /// A file holds one position, and lacks the axis.
    Each,
    /// A file holds a core of `size` positions, which is not 0, and `halo` more on each side.
    Blocks { size: u64, halo: u64 },
}

/// A partition of an array into cores, which are named by their index in [`Self::cells`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Tiling {
    pub(crate) shape: Position,
    pub(crate) cuts: SmallVec<[Cut; 5]>,
}

impl Tiling {
    /// The length of a full core.
    pub(crate) fn size(&self, axis: usize) -> u64 {
        match self.cuts[axis] {
            Cut::Whole => self.shape[axis],
            Cut::Each => 1,
            Cut::Blocks { size, .. } => size,
        }
    }

    pub(crate) fn halo(&self, axis: usize) -> u64 {
        match self.cuts[axis] {
            Cut::Whole | Cut::Each => 0,
            Cut::Blocks { halo, .. } => halo,
        }
    }

    pub(crate) fn is_tiled(&self) -> bool {
        let mut cuts = self.cuts.iter();
        cuts.any(|cut| matches!(cut, Cut::Blocks { .. }))
    }

    pub(crate) fn has_halo(&self) -> bool {
        (0..self.cuts.len()).any(|axis| self.halo(axis) > 0)
    }

    pub(crate) fn cells(&self) -> Region {
        Region::from_ranges(self.cuts.iter().enumerate().map(|(axis, cut)| match cut {
            Cut::Whole => 0..1,
            Cut::Each | Cut::Blocks { .. } => 0..self.shape[axis].div_ceil(self.size(axis)),
        }))
    }

    pub(crate) fn core(&self, cell: &[u64]) -> Region {
        Region::from_ranges(cell.iter().enumerate().map(|(axis, index)| {
            let start = index * self.size(axis);
            start..start.saturating_add(self.size(axis)).min(self.shape[axis])
        }))
    }

    /// The core and its halo, as far as they lie in the array.
    pub(crate) fn reach(&self, cell: &[u64]) -> Region {
        let core = self.core(cell);
        Region::from_ranges((0..cell.len()).map(|axis| {
            let halo = self.halo(axis);
            let end = core.end[axis].saturating_add(halo);
            core.start[axis].saturating_sub(halo)..end.min(self.shape[axis])
        }))
    }

    /// The other cells whose cores touch this core, at a face, edge or corner, or lie in its halo.
    /// Slices have those before and after them.
    pub(crate) fn neighbours(&self, cell: &[u64]) -> impl Iterator<Item = Position> + use<> {
        let (cells, cell) = (self.cells(), Position::from(cell));
        let around = Region::from_ranges(self.cuts.iter().enumerate().map(|(axis, cut)| {
            let steps = match cut {
                Cut::Blocks { size, halo } => halo.div_ceil(*size).max(1),
                Cut::Whole | Cut::Each => u64::from(!self.is_tiled()),
            };
            let end = (cell[axis] + 1).saturating_add(steps);
            cell[axis].saturating_sub(steps)..end.min(cells.end[axis])
        }));
        around.positions().filter(move |other| *other != cell)
    }
}
