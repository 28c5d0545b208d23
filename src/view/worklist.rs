//! A folder's slices or tiles as jobs.

use std::ops::Range;

use serde_json::{Map, Value, json};

use super::{View, piece};
use crate::error::Result;
use crate::index::{Region, Selection, partition_point};

/// The cells whose cores reach into a box of the dataset.
pub(super) fn cells_touching(view: &View, stored: &Region) -> Option<Region> {
    stored_bounds(view, view.geometry.selection()).intersect(stored)?;
    let axes = 0..view.tiling.cuts.len();
    Some(Region::from_ranges(
        axes.map(|axis| cells_touching_along(view, axis, stored)),
    ))
}

fn stored_bounds(view: &View, selection: &Selection) -> Region {
    view.values.source(selection).lattice().bounds()
}

/// Cells follow each other along an axis, upwards or downwards, so two searches find the ends.
fn cells_touching_along(view: &View, axis: usize, stored: &Region) -> Range<u64> {
    let (selection, cells) = (view.geometry.selection(), view.tiling.cells());
    let len = cells.end[axis];
    let Some(source) = selection.axes()[axis] else {
        return 0..len;
    };
    let ends = |index: u64| {
        let mut cell = cells.start.clone();
        cell[axis] = index;
        let bounds = stored_bounds(view, &selection.crop(&view.tiling.core(&cell)));
        (bounds.start[source], bounds.end[source])
    };
    let is_below = |index| ends(index).1 <= stored.start[source];
    let is_above = |index| ends(index).0 >= stored.end[source];
    if ends(0) <= ends(len - 1) {
        partition_point(len, is_below)..partition_point(len, |index| !is_above(index))
    } else {
        partition_point(len, is_above)..partition_point(len, |index| !is_below(index))
    }
}

/// The name, the neighbours' names, and along each axis the half-open ranges of the core and of
/// the whole file, counted as names count.
pub(super) fn describe(view: &View, cell: &[u64]) -> Result<Value> {
    let (geometry, tiling) = (&view.geometry, &view.tiling);
    let outline = piece::outline(view, geometry.selection(), tiling, cell)?;
    let own = tiling.core(cell);
    let (mut core, mut extent) = (Map::new(), Map::new());
    for (axis, dimension) in geometry.dimensions().iter().enumerate() {
        let span = geometry.span(axis);
        let first = i128::from(dimension.number(span, own.start[axis]));
        let step = i128::from(span.step.max(1));
        let range = |before: u64, len: u64| {
            let start = first - i128::from(before) * step;
            let stop = start + (i128::from(len) - 1) * step + 1;
            json!([start as i64, stop as i64])
        };
        let name = dimension.name();
        core.insert(name.into(), range(0, own.end[axis] - own.start[axis]));
        extent.insert(
            name.into(),
            range(outline.core.start[axis], outline.shape[axis]),
        );
    }
    let neighbours = tiling.neighbours(cell).map(|other| view.name_of(&other));
    Ok(json!({
        "name": view.name_of(cell),
        "core": core,
        "extent": extent,
        "neighbours": neighbours.collect::<Vec<_>>(),
    }))
}
