//! Finds a file's voxels in the coarser levels of a pyramid.
//!
//! OME-TIFF gives every plane its own smaller copies, so only rows and columns shrink. Where a level
//! is coarser along z too, each plane takes the level's plane that holds it.

use super::dimension::is_channel_name;
use super::{Dataset, Level};
use crate::index::{Axis, Selection, Span};

/// Viewers assume that rows and columns shrink alike. This much difference passes for rounding.
const MOST_DISTORTION: f64 = 1.25;

/// How positions along one axis of the dataset map to those of a level.
#[derive(Clone, Copy, Debug)]
struct Reduction {
    /// The dataset's voxels for each of the level's.
    factor: f64,
    /// The level's position at which the dataset's first voxel begins.
    shift: f64,
    /// Of the level.
    len: u64,
}

impl Reduction {
    fn new((fine, fine_len): (&Axis, u64), (coarse, len): (&Axis, u64)) -> Self {
        let by_length = fine_len as f64 / len as f64;
        // Writers round a level's length up or down, and some move it by a voxel to align it.
        let explains_length = |factor: &f64| (fine_len as f64 / factor - len as f64).abs() < 2.0;
        let by_voxel_size = (fine.scale.as_ref().zip(coarse.scale.as_ref()))
            .filter(|(fine, coarse)| fine.unit == coarse.unit)
            .map(|(fine, coarse)| coarse.step / fine.step);
        let factor = by_voxel_size
            .filter(explains_length)
            .or(Some(by_length.round()).filter(explains_length))
            .unwrap_or(by_length);
        Self {
            factor,
            shift: fine.voxel_offset as f64 / factor - coarse.voxel_offset as f64,
            len,
        }
    }

    /// The level's voxel that holds the centre of the dataset's voxel at `position`.
    fn holding(self, position: u64) -> u64 {
        let at = (position as f64 + 0.5) / self.factor + self.shift;
        (at as u64).min(self.len - 1)
    }

    /// The level's voxels that cover `span`, with the same step.
    fn covering(self, span: Span) -> Span {
        let start = self.holding(span.start);
        let beyond = if span.step > 0 {
            self.len - 1 - start
        } else {
            start
        };
        let available = beyond / span.step.unsigned_abs() + 1;
        // The factor may have been a float32, which must not add a voxel.
        let wanted = (span.len as f64 / self.factor - 0.01).ceil() as u64;
        Span {
            start,
            step: span.step,
            len: wanted.clamp(1, available),
        }
    }
}

/// What one level shows of a file.
#[derive(Clone, Debug)]
pub(super) struct LevelView {
    /// As [`super::Voxels::read_level`] counts.
    pub(super) number: usize,
    /// One for each axis of the dataset.
    reductions: Vec<Reduction>,
    /// For the rows and the columns: the dataset's axis, and the level's positions along it.
    plane: [(usize, Span); 2],
}

impl LevelView {
    pub(super) fn plane_shape(&self) -> [u64; 2] {
        self.plane.map(|(_, span)| span.len)
    }

    /// The level's voxels for some rows and columns, counted in the level, of the plane that
    /// `plane` selects in the dataset.
    pub(super) fn select(&self, plane: &Selection, parts: [Span; 2]) -> Selection {
        let mut selection = plane.clone();
        for (axis, (span, reduction)) in plane.spans().iter().zip(&self.reductions).enumerate() {
            // Longer spans are the rows, the columns, and samples, which no level shrinks.
            if span.len == 1 {
                let start = reduction.holding(span.start);
                selection.set_span(axis, Span { start, ..*span });
            }
        }
        for ((axis, span), part) in self.plane.into_iter().zip(parts) {
            selection.set_span(axis, span.compose(part));
        }
        selection
    }
}

/// The levels that give ever smaller copies of the planes of `selection`, whose rows and columns
/// run along the dataset's axes `plane`.
pub(super) fn find(
    dataset: &Dataset,
    levels: &[Level],
    selection: &Selection,
    plane: [usize; 2],
) -> Vec<LevelView> {
    let mut found = Vec::new();
    let mut previous = plane.map(|axis| selection.spans()[axis].len);
    for level in levels {
        let mut reductions = Vec::new();
        let mut is_usable = !level.shape.contains(&0) && !previous.contains(&0);
        for (axis, fine) in dataset.axes.iter().enumerate() {
            let (fine_len, len) = (dataset.shape[axis], level.shape[axis]);
            is_usable &= len == fine_len || !is_channel_name(&fine.name);
            reductions.push(Reduction::new((fine, fine_len), (&level.axes[axis], len)));
        }
        // `axes_` and `rgb` can make samples of any axis, and then that must not shrink either.
        if let Some(&Some(last)) = selection.axes().last() {
            is_usable &= plane.contains(&last) || level.shape[last] == dataset.shape[last];
        }
        let [rows, columns] = plane.map(|axis| reductions[axis].factor);
        if !is_usable || rows.max(columns) > MOST_DISTORTION * rows.min(columns) {
            continue;
        }
        let view = LevelView {
            number: level.number,
            plane: plane.map(|axis| (axis, reductions[axis].covering(selection.spans()[axis]))),
            reductions,
        };
        let shape = view.plane_shape();
        if shape[0] < previous[0] && shape[1] < previous[1] {
            previous = shape;
            found.push(view);
        }
    }
    found
}
