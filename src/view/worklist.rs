//! A folder's slices or tiles as jobs.

use serde_json::{Map, Value, json};

use super::layout::Layout;
use super::{View, VoxelFile};
use crate::error::{Result, error};
use crate::index::{Cut, Grid, Parts, Position, Region, Tiling, partition_point};

impl View {
    pub(crate) fn tiling(&self) -> &Tiling {
        &self.tiling
    }

    /// The cell of a listed name, with any extension or none.
    pub(crate) fn cell_of(&self, name: &str) -> Result<Position> {
        let stem = name.split('.').next().unwrap_or_default();
        let cell = self.cell_named(&self.tiling, stem)?;
        cell.ok_or_else(|| {
            error!(
                NotFound,
                "'{name}' is not a tile of this view; give a name that it lists"
            )
        })
    }

    /// The cells whose cores reach into a box of the dataset.
    pub(crate) fn cells_touching(&self, stored: &Region) -> Option<Region> {
        let reach = |selection| self.values.source(&selection).lattice().bounds();
        reach(self.selection.clone()).intersect(stored)?;
        let cells = self.tiling.cells();
        Some(Region::from_ranges(cells.end.iter().enumerate().map(
            |(axis, &len)| {
                let Some(source) = self.selection.axes()[axis] else {
                    return 0..len;
                };
                let along = |index: u64| {
                    let mut cell = cells.start.clone();
                    cell[axis] = index;
                    let bounds = reach(self.selection.crop(&self.tiling.core(&cell)));
                    (bounds.start[source], bounds.end[source])
                };
                let is_below = |index| along(index).1 <= stored.start[source];
                let is_above = |index| along(index).0 >= stored.end[source];
                if along(0) <= along(len - 1) {
                    partition_point(len, is_below)..partition_point(len, |index| !is_above(index))
                } else {
                    partition_point(len, is_above)..partition_point(len, |index| !is_below(index))
                }
            },
        )))
    }

    /// `objects` is the dataset's grid of stored objects.
    pub(crate) fn parts(&self, count: u32, objects: Option<&Grid>) -> Parts {
        self.tiling.parts(
            count,
            objects
                .filter(|_| !self.values.is_resampled())
                .map(|grid| (&self.selection, grid)),
        )
    }

    /// The name, the neighbours' names, and along each axis the half-open ranges of the core and of
    /// the whole file, counted as names count.
    pub(crate) fn describe(&self, cell: &[u64]) -> Result<Value> {
        let VoxelFile {
            shape, core: kept, ..
        } = self.file(&self.selection, &self.tiling, cell, Layout::Raw)?;
        let mut in_file = shape.iter().zip(&kept.start);
        let own = self.tiling.core(cell);
        let (mut core, mut extent) = (Map::new(), Map::new());
        for (axis, dimension) in self.dimensions.iter().enumerate() {
            let span = self.span(axis);
            let (first, step) = (
                i128::from(dimension.number(span, own.start[axis])),
                i128::from(span.step.max(1)),
            );
            let range = |before: u64, len: u64| {
                let start = first - i128::from(before) * step;
                json!([
                    start as i64,
                    (start + (i128::from(len) - 1) * step + 1) as i64
                ])
            };
            let (&len, &before) = (self.tiling.cuts[axis] != Cut::Each)
                .then(|| in_file.next())
                .flatten()
                .unwrap_or((&1, &0));
            core.insert(
                dimension.name().into(),
                range(0, own.end[axis] - own.start[axis]),
            );
            extent.insert(dimension.name().into(), range(before, len));
        }
        let neighbours: Vec<_> = self
            .tiling
            .neighbours(cell)
            .map(|other| self.name_of(&other))
            .collect();
        Ok(
            json!({ "name": self.name_of(cell), "core": core, "extent": extent, "neighbours": neighbours }),
        )
    }
}
