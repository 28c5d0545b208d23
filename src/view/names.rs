//! The names of slices and tiles, such as `t0002_z0007`: each cut axis, and where the piece starts.

use std::fmt::Write;

use super::View;
use super::geometry::Geometry;
use super::layout::Layout;
use crate::error::{Result, fail};
use crate::index::{Cut, Position, Tiling};

pub(super) const VOLUME: &str = "volume";
/// The name of the only slice of a view that has no axis to cut.
const ONLY_SLICE: &str = "slice";

/// The name of a cell, without an extension.
pub(super) fn stem(geometry: &Geometry, tiling: &Tiling, cell: &[u64]) -> String {
    let mut stem = String::with_capacity(32);
    for (axis, dimension) in geometry.dimensions().iter().enumerate() {
        if tiling.cuts[axis] == Cut::Whole {
            continue;
        }
        if !stem.is_empty() {
            stem.push('_');
        }
        let (name, width) = (dimension.name(), dimension.width);
        let number = dimension.number(geometry.span(axis), cell[axis] * tiling.size(axis));
        // Writing to a string cannot fail.
        let _ = write!(stem, "{name}{number:0width$}");
    }
    if stem.is_empty() {
        stem.push_str(ONLY_SLICE);
    }
    stem
}

/// The cell that `stem` stands for. `None` if it has another form, and an error if it has this
/// form and no such cell exists.
pub(super) fn cell_named(
    geometry: &Geometry,
    tiling: &Tiling,
    stem: &str,
) -> Result<Option<Position>> {
    let Some(numbers) = numbers_in(geometry, tiling, stem) else {
        return Ok(None);
    };
    let mut cell = Position::new();
    for (axis, number) in numbers.into_iter().enumerate() {
        if tiling.cuts[axis] == Cut::Whole {
            cell.push(0);
            continue;
        }
        let (dimension, size) = (&geometry.dimensions()[axis], tiling.size(axis));
        match dimension.index(geometry.span(axis), number) {
            Some(index) if index.is_multiple_of(size) => cell.push(index / size),
            Some(_) | None => fail!(
                Invalid,
                "no slice or tile of this view starts at {} = {number}; list the folder",
                dimension.name()
            ),
        }
    }
    Ok(Some(cell))
}

/// The number that `stem` gives each axis, with 0 for those that are not cut.
fn numbers_in(geometry: &Geometry, tiling: &Tiling, stem: &str) -> Option<Position> {
    let (mut numbers, mut rest, mut separator) = (Position::new(), stem, "");
    for (dimension, cut) in geometry.dimensions().iter().zip(&tiling.cuts) {
        if *cut == Cut::Whole {
            numbers.push(0);
            continue;
        }
        rest = rest.strip_prefix(separator)?;
        rest = rest.strip_prefix(dimension.name())?;
        let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
        let has_extra_zero = digits.len() > dimension.width && digits.starts_with('0');
        if digits.len() < dimension.width || has_extra_zero {
            return None;
        }
        numbers.push(digits.parse().ok()?);
        (rest, separator) = (after, "_");
    }
    let expected_rest = if separator.is_empty() { ONLY_SLICE } else { "" };
    (rest == expected_rest).then_some(numbers)
}

/// `name` as the view spells it, if it has the form of a slice, tile or volume in any letter case.
/// Axis names are lower case already.
pub(super) fn usual_spelling(view: &View, name: &str) -> Option<String> {
    let mut name = name.to_lowercase();
    if name.ends_with(".tiff") {
        name.pop();
    }
    let (stem, extension) = name.split_once('.')?;
    let layout = Layout::with_extension(extension)?;
    let is_cell = |tiling: &Tiling| numbers_in(&view.geometry, tiling, stem).is_some();
    let is_known = if stem == VOLUME {
        layout.has_volume()
    } else {
        layout.has_slices_beside(view.layout)
            && (is_cell(&view.tiling) || is_cell(&view.geometry.slices()))
    };
    is_known.then_some(name)
}
