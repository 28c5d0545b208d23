//! The order in which tiles are worked on, and who works on which.

use std::collections::BTreeSet;

use super::lattice::gcd;
use super::{
    Cut, Grid, Position, Region, Selection, Sieve, Tiling, flat_range_to_regions, partition_point,
};

/// The cells of a tiling, shared out in near-equal runs that never divide a group.
pub(crate) struct Parts {
    groups: Grid,
    count: u64,
}

impl Parts {
    /// The part of a cell, from 0.
    pub(crate) fn of(&self, cell: &[u64]) -> u64 {
        let at = Region::from_ranges(cell.iter().map(|&index| index..index + 1));
        let group = self.groups.region(&self.groups.cells_of(&at).start);
        // The cells in earlier groups, and half of this group's, say where its middle is.
        let (mut before, mut inside, mut total) = (0u128, 1u128, 1u128);
        for (axis, &len) in self.groups.shape.iter().enumerate() {
            before = before * u128::from(len) + inside * u128::from(group.start[axis]);
            inside *= u128::from(group.end[axis] - group.start[axis]);
            total *= u128::from(len);
        }
        ((2 * before + inside) * u128::from(self.count) / (2 * total)) as u64
    }

    /// The cells of one part, found without a look at the others.
    pub(crate) fn cells(&self, part: u64) -> Sieve {
        let groups = self.groups.cells();
        let first_of = |part| {
            partition_point(groups.count(), |number| {
                self.of(&self.groups.region(&groups.nth(number)).start) < part
            })
        };
        let mut sieve = Sieve::new(Region::whole(&self.groups.shape));
        for run in flat_range_to_regions(&groups.shape(), first_of(part)..first_of(part + 1)) {
            sieve.add(
                &self
                    .groups
                    .region(&run.start)
                    .hull(&self.groups.region(&run.nth(run.count() - 1))),
            );
        }
        sieve
    }
}

impl Tiling {
    /// Keeps the cells that share a stored object in one part, if there are objects enough.
    /// `stored` is the selection that is tiled, with its dataset's grid of objects.
    pub(crate) fn parts(&self, count: u32, stored: Option<(&Selection, &Grid)>) -> Parts {
        let (count, cells) = (u64::from(count), self.cells().end);
        let single = Grid::new(&cells, &cells.iter().map(|_| 1).collect::<Position>());
        let mut objects = single.clone();
        for (axis, &len) in cells.iter().enumerate() {
            let Some((selection, grid)) = stored else {
                break;
            };
            let Some(source) = selection.axes()[axis] else {
                continue;
            };
            let (span, size, edge) = (
                selection.spans()[source],
                self.size(axis),
                grid.cell[source],
            );
            let object = |index: u64| (span.at(index) + grid.offset[source]) / edge;
            let period = edge / gcd(edge, size.saturating_mul(span.step.unsigned_abs()));
            let first = (1..len.min(period.saturating_add(1)))
                .find(|cell| object(cell * size - 1) != object(cell * size));
            match first {
                Some(first) => {
                    (objects.cell[axis], objects.offset[axis]) = (period, period - first)
                }
                None if len > 1 && object(0) == object(span.len - 1) => objects.cell[axis] = len,
                None => {}
            }
        }
        // Whole layers of objects are also runs of the folder's listing, so they come first.
        let mut layers = objects.clone();
        for axis in (0..cells.len())
            .skip_while(|&axis| objects.cell[axis] == 1)
            .skip(1)
        {
            (layers.cell[axis], layers.offset[axis]) = (cells[axis].max(1), 0);
        }
        let layer_count = layers.cells().count();
        let is_even = layers
            .shape
            .iter()
            .zip(&layers.cell)
            .all(|(len, cell)| len.is_multiple_of(*cell));
        let groups = if layer_count >= 4 * count || (is_even && layer_count.is_multiple_of(count)) {
            layers
        } else if objects.cells().count() >= count {
            objects
        } else {
            single
        };
        Parts { groups, count }
    }

    /// Every cell: `first`, its neighbours, theirs and so on, and last those of other time points.
    pub(crate) fn breadth_first(&self, first: Position) -> impl Iterator<Item = Position> {
        let start = (BTreeSet::new(), BTreeSet::from([first.clone()]));
        let rings = std::iter::successors(
            Some(start),
            |(inner, ring): &(BTreeSet<Position>, BTreeSet<Position>)| {
                let around = ring.iter().flat_map(|cell| self.neighbours(cell));
                let outer: BTreeSet<_> = around
                    .filter(|cell| !ring.contains(cell) && !inner.contains(cell))
                    .collect();
                (!outer.is_empty()).then(|| (ring.clone(), outer))
            },
        );
        let apart: Vec<usize> = (0..first.len())
            .filter(|&axis| self.is_tiled() && self.cuts[axis] == Cut::Each)
            .collect();
        let unreached = self
            .cells()
            .positions()
            .filter(move |cell| apart.iter().any(|&axis| cell[axis] != first[axis]));
        rings.flat_map(|(_, ring)| ring).chain(unreached)
    }
}
