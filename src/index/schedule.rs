//! The order in which tiles are worked on, and who works on which.
//!
//! Two workers that write into one stored object have to take turns, and each encodes it again. So
//! the cells that share objects form a *group*, and groups are dealt out whole, in runs.

use std::collections::BTreeSet;

use super::lattice::gcd;
use super::{
    Cut, Grid, Position, Region, Selection, Sieve, Tiling, flat_range_to_regions, partition_point,
};

/// The cells of a tiling, shared out in near-equal runs that never divide a group.
pub(crate) struct Parts {
    /// A grid over the tiling's cells.
    groups: Grid,
    count: u64,
}

impl Parts {
    /// The part of a cell, from 0. It is the one in which the middle of the cell's group would
    /// lie, if the cells were shared out evenly in the order of their groups.
    pub(crate) fn of(&self, cell: &[u64]) -> u64 {
        let (mut in_earlier_groups, mut in_group, mut in_all) = (0u128, 1u128, 1u128);
        for (axis, &len) in self.groups.shape.iter().enumerate() {
            let index = self.groups.index_along(axis, cell[axis]);
            let group = self.groups.range_along(axis, index);
            in_earlier_groups =
                in_earlier_groups * u128::from(len) + in_group * u128::from(group.start);
            in_group *= u128::from(group.end - group.start);
            in_all *= u128::from(len);
        }
        ((2 * in_earlier_groups + in_group) * u128::from(self.count) / (2 * in_all)) as u64
    }

    /// The cells of one part, found without a look at the others.
    pub(crate) fn cells(&self, part: u64) -> Sieve {
        let groups = self.groups.cells();
        let part_of_group = |number| self.of(&self.groups.region(&groups.nth(number)).start);
        let first_group =
            |part| partition_point(groups.count(), |number| part_of_group(number) < part);
        let mut sieve = Sieve::new(Region::whole(&self.groups.shape));
        let numbers = first_group(part)..first_group(part + 1);
        for run in flat_range_to_regions(&groups.shape(), numbers) {
            let first = self.groups.region(&run.start);
            let last = self.groups.region(&run.nth(run.count() - 1));
            sieve.add(&first.hull(&last));
        }
        sieve
    }
}

/// A grid in which each cell is a group of its own.
fn ungrouped(cells: &[u64]) -> Grid {
    Grid::new(cells, &vec![1; cells.len()])
}

/// Joins the groups along all axes after the first on which they hold several cells.
fn in_layers(groups: &Grid) -> Grid {
    let (mut layers, rank) = (groups.clone(), groups.shape.len());
    let first = groups.cell.iter().position(|&len| len > 1).unwrap_or(rank);
    for axis in first + 1..rank {
        (layers.cell[axis], layers.offset[axis]) = (groups.shape[axis].max(1), 0);
    }
    layers
}

impl Tiling {
    /// Keeps the cells that share a stored object in one part, if there are objects enough.
    /// `stored` is the selection that is tiled, with its dataset's grid of objects.
    pub(crate) fn parts(&self, count: u32, stored: Option<(&Selection, &Grid)>) -> Parts {
        let (count, cells) = (u64::from(count), self.cells().end);
        let by_object = match stored {
            Some((selection, objects)) => self.grouped_by_object(selection, objects),
            None => ungrouped(&cells),
        };
        // Layers are best, since they are also runs of the folder's listing. But if they are few
        // and do not divide evenly, the parts would differ too much in size.
        let layers = in_layers(&by_object);
        let layer_count = layers.cells().count();
        let are_equal = (0..cells.len()).all(|axis| cells[axis].is_multiple_of(layers.cell[axis]));
        let divide_evenly = are_equal && layer_count.is_multiple_of(count);
        let groups = if divide_evenly || layer_count >= 4 * count {
            layers
        } else if by_object.cells().count() >= count {
            by_object
        } else {
            ungrouped(&cells)
        };
        Parts { groups, count }
    }

    /// Groups that end where the edge of a cell is also the edge of an object.
    fn grouped_by_object(&self, selection: &Selection, objects: &Grid) -> Grid {
        let cells = self.cells().end;
        let mut groups = ungrouped(&cells);
        for (axis, &len) in cells.iter().enumerate() {
            let Some(source) = selection.axes()[axis] else {
                continue;
            };
            let (span, size) = (selection.spans()[source], self.size(axis));
            let object_of = |voxel: u64| objects.index_along(source, span.at(voxel));
            // After this many cells, the edges of cells and of objects lie as they did before.
            let (object_len, stride) = (objects.cell[source], span.step.unsigned_abs());
            let period = object_len / gcd(object_len, size.saturating_mul(stride));
            let starts_object = |cell: &u64| object_of(cell * size - 1) != object_of(cell * size);
            if let Some(first) = (1..len.min(period.saturating_add(1))).find(starts_object) {
                (groups.cell[axis], groups.offset[axis]) = (period, period - first);
            } else if len > 1 && object_of(0) == object_of(span.len - 1) {
                groups.cell[axis] = len;
            }
        }
        groups
    }

    /// Every cell: `first`, its neighbours, theirs and so on, and last those of other time points.
    pub(crate) fn breadth_first(&self, first: Position) -> impl Iterator<Item = Position> {
        // A ring is the cells at one distance. Only the last two are needed to find the next.
        let (mut inner, mut ring) = (BTreeSet::new(), BTreeSet::from([first.clone()]));
        let rings = std::iter::from_fn(move || {
            if ring.is_empty() {
                return None;
            }
            let mut outer = BTreeSet::new();
            for cell in ring.iter().flat_map(|cell| self.neighbours(cell)) {
                if !ring.contains(&cell) && !inner.contains(&cell) {
                    outer.insert(cell);
                }
            }
            inner = std::mem::replace(&mut ring, outer);
            Some(inner.clone())
        });
        // Tiles have no neighbours along the axes that they lack.
        let mut apart: Vec<usize> = (0..first.len()).collect();
        apart.retain(|&axis| self.is_tiled() && self.cuts[axis] == Cut::Each);
        let is_unreached =
            move |cell: &Position| apart.iter().any(|&axis| cell[axis] != first[axis]);
        let unreached = self.cells().positions().filter(is_unreached);
        rings.flatten().chain(unreached)
    }
}
