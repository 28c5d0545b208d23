//! Which voxels a view selects, in what order, and where they lie.

use super::dimension::{Dimension, safe_name, snap, stepped, unused_name, width_for};
use super::resample::Stretch;
use super::term::{Amount, Length};
use super::typo;
use crate::error::{Error, Result, error, fail};
use crate::index::{Axis, Cut, Index, Position, Scale, Selection, Span, Tiling};

/// The names of the rows' and the columns' axes, unless a term asks for another plane.
const USUAL_PLANE: [&str; 2] = ["y", "x"];

#[derive(Clone)]
pub(super) struct Geometry {
    /// Of the *source*, which `selection` picks from: the dataset, or the dataset resampled.
    source_shape: Position,
    selection: Selection,
    /// One for each axis of the selection.
    dimensions: Vec<Dimension>,
    /// The spatial axis that was dropped last.
    depth: Option<Axis>,
    plane: [&'static str; 2],
    /// The channels are the last axis, as the samples of each pixel.
    rgb: bool,
}

impl Geometry {
    pub(super) fn new(shape: &[u64], axes: &[Axis]) -> Self {
        let mut dimensions: Vec<Dimension> = Vec::new();
        for (axis, &len) in axes.iter().zip(shape) {
            let name = unused_name(&safe_name(&axis.name), &[&dimensions]);
            let axis = Axis {
                name,
                ..axis.clone()
            };
            dimensions.push(Dimension::new(axis, len));
        }
        let mut geometry = Self {
            source_shape: shape.into(),
            selection: Selection::whole(shape),
            dimensions,
            depth: None,
            plane: USUAL_PLANE,
            rgb: false,
        };
        geometry.arrange();
        geometry
    }

    pub(super) fn source_shape(&self) -> &[u64] {
        &self.source_shape
    }

    pub(super) fn selection(&self) -> &Selection {
        &self.selection
    }

    pub(super) fn shape(&self) -> Position {
        self.selection.shape()
    }

    pub(super) fn dimensions(&self) -> &[Dimension] {
        &self.dimensions
    }

    pub(super) fn depth(&self) -> Option<&Axis> {
        self.depth.as_ref()
    }

    pub(super) fn is_rgb(&self) -> bool {
        self.rgb
    }

    pub(super) fn is_side_plane(&self) -> bool {
        self.plane != USUAL_PLANE
    }

    pub(super) fn is_tiled(&self) -> bool {
        self.dimensions.iter().any(|each| each.tile.is_some())
    }

    /// The source positions along one of the view's axes.
    pub(super) fn span(&self, axis: usize) -> Span {
        span_of(&self.selection, axis)
    }

    pub(super) fn find_axis(&self, name: &str) -> Option<usize> {
        self.dimensions.iter().position(|each| each.name() == name)
    }

    pub(super) fn channel_axis(&self) -> Option<usize> {
        self.dimensions.iter().position(Dimension::is_channel)
    }

    /// Whether the view grows with the source along one of the source's axes.
    pub(super) fn is_open_ended(&self, source_axis: usize) -> bool {
        let mut axes = self.selection.axes().iter().zip(&self.dimensions);
        axes.any(|(source, dimension)| *source == Some(source_axis) && dimension.is_open_ended)
    }

    fn axis_named(&self, name: &str) -> Result<usize> {
        if let Some(axis) = self.find_axis(name) {
            return Ok(axis);
        }
        let names: Vec<_> = self.dimensions.iter().map(Dimension::name).collect();
        let hint = match typo::term_like_axis(name) {
            Some(term) => format!("; the nearest term is '{term}'"),
            None => String::new(),
        };
        fail!(
            NotFound,
            "there is no axis {name}; the axes are [{}]{hint}",
            names.join(", ")
        )
    }

    /// `x`, `y`, `z` and whatever is measured in lengths; failing those, the last three that can be.
    pub(super) fn spatial_axes(&self) -> Vec<usize> {
        let (mut declared, mut possible) = (Vec::new(), Vec::new());
        for (axis, dimension) in self.dimensions.iter().enumerate() {
            if dimension.is_channel() {
                continue;
            }
            let unit = dimension.axis.scale.as_ref().and_then(Scale::length_unit);
            if unit.is_some() || matches!(dimension.name(), "x" | "y" | "z") {
                declared.push(axis);
            } else if !matches!(dimension.name(), "t" | "n") {
                possible.push(axis);
            }
        }
        if declared.is_empty() {
            possible.split_off(possible.len().saturating_sub(3))
        } else {
            declared
        }
    }

    /// Pairs each spatial axis with its own size, or with the only one.
    fn per_spatial_axis<T: Copy>(&self, sizes: &[T]) -> Result<Vec<(usize, T)>> {
        let axes = self.spatial_axes();
        if axes.is_empty() {
            fail!(
                Invalid,
                "the view has no spatial axis; declare the axes first, as in axes_zyx"
            );
        }
        if sizes.len() != 1 && sizes.len() != axes.len() {
            let name = |&axis: &usize| self.dimensions[axis].name();
            fail!(
                Invalid,
                "{} sizes were given; give one, or one for each of {}",
                sizes.len(),
                axes.iter().map(name).collect::<Vec<_>>().join(", ")
            );
        }
        let sizes = sizes.iter().copied().cycle();
        Ok(axes.into_iter().zip(sizes).collect())
    }

    /// One file for each plane.
    pub(super) fn slices(&self) -> Tiling {
        let rank = self.dimensions.len();
        let named = rank.saturating_sub(2 + usize::from(self.rgb));
        let cut = |axis| if axis < named { Cut::Each } else { Cut::Whole };
        Tiling {
            shape: self.shape(),
            cuts: (0..rank).map(cut).collect(),
        }
    }

    /// One file for everything.
    pub(super) fn uncut(&self) -> Tiling {
        Tiling {
            shape: self.shape(),
            cuts: self.dimensions.iter().map(|_| Cut::Whole).collect(),
        }
    }

    /// The tiles, with their sizes in the voxels that the view has by now, or else the slices.
    pub(super) fn tiles_or_slices(&self) -> Result<Tiling> {
        if !self.is_tiled() {
            return Ok(self.slices());
        }
        let cuts = (0..self.dimensions.len()).map(|axis| self.tile_cut(axis));
        Ok(Tiling {
            shape: self.shape(),
            cuts: cuts.collect::<Result<_>>()?,
        })
    }

    fn tile_cut(&self, axis: usize) -> Result<Cut> {
        let (dimension, span) = (&self.dimensions[axis], self.span(axis));
        let size = match dimension.tile {
            Some(tile) => dimension.voxels_in(span, tile)?,
            None if dimension.is_channel() => return Ok(Cut::Whole),
            None => return Ok(Cut::Each),
        };
        let halo = match dimension.halo {
            Some(halo) => dimension.voxels_in(span, halo)?,
            None => 0.0,
        };
        if !(size > 0.0 && halo >= 0.0) {
            fail!(
                Invalid,
                "a tile needs a size above 0, and a halo one of 0 or more"
            );
        }
        // No axis is this long, and the cap lets a size and two halos be added.
        let cap = |voxels: f64| (voxels as u64).min(1 << 62);
        Ok(Cut::Blocks {
            size: cap(size.round()).max(1),
            halo: cap(snap(halo).ceil()),
        })
    }

    /// Puts the axes in the order of `volume.raw`: those in a slice's name, rows, columns, samples.
    pub(super) fn arrange(&mut self) {
        let mut last = Vec::new();
        for [rows, columns] in [self.plane, USUAL_PLANE] {
            if let (Some(rows), Some(columns)) = (self.find_axis(rows), self.find_axis(columns)) {
                last = vec![rows, columns];
                break;
            }
        }
        let samples = self.channel_axis().filter(|_| self.rgb);
        self.rgb = samples.is_some();
        last.extend(samples);
        let mut order: Vec<usize> = (0..self.dimensions.len()).collect();
        order.retain(|axis| !last.contains(axis));
        order.extend(last);
        self.transpose(&order);
    }

    fn transpose(&mut self, order: &[usize]) {
        self.selection = self.selection.transpose(order);
        let dimension = |&axis: &usize| self.dimensions[axis].clone();
        self.dimensions = order.iter().map(dimension).collect();
    }

    fn restore_stored_order(&mut self) {
        let sources = self.selection.axes();
        if !sources.contains(&None) {
            let mut order: Vec<usize> = (0..sources.len()).collect();
            order.sort_by_key(|&axis| sources[axis]);
            self.transpose(&order);
        }
    }

    /// `xz` and `yz`.
    pub(super) fn show_plane(&mut self, plane: [&'static str; 2]) -> Result<()> {
        for name in plane {
            self.axis_named(name)?;
        }
        self.restore_stored_order();
        self.plane = plane;
        Ok(())
    }

    /// `rgb`.
    pub(super) fn interleave_channels(&mut self) -> Result<()> {
        if self.channel_axis().is_none() {
            fail!(
                Invalid,
                "rgb needs an axis named c; declare the axes first, as in axes_zyxc"
            );
        }
        self.rgb = true;
        Ok(())
    }

    /// `tiles_`.
    pub(super) fn set_tile(&mut self, sizes: &[Amount]) -> Result<()> {
        for (axis, size) in self.per_spatial_axis(sizes)? {
            self.dimensions[axis].tile = Some(size);
        }
        Ok(())
    }

    /// `halo_`.
    pub(super) fn set_halo(&mut self, sizes: &[Amount]) -> Result<()> {
        for (axis, size) in self.per_spatial_axis(sizes)? {
            self.dimensions[axis].halo = Some(size);
        }
        Ok(())
    }

    /// NumPy's `view[indexes]`.
    pub(super) fn select(&mut self, indexes: &[Index]) -> Result<()> {
        let selection = self.selection.select(indexes)?;
        if selection.count() == 0 && self.selection.count() > 0 {
            return Err(self.explain_empty(&selection));
        }
        let spatial = self.spatial_axes();
        let (mut kept, mut axis) = (Vec::new(), 0);
        for index in Index::spelt_out(indexes, self.dimensions.len())? {
            match index {
                Index::Slice { start, stop, step } => {
                    let mut dimension = self.dimensions[axis].clone();
                    dimension.is_open_ended &=
                        start.unwrap_or(0) >= 0 && stop.is_none() && step > 0;
                    kept.push(dimension);
                    axis += 1;
                }
                Index::Ellipsis => {}
                Index::NewAxis => {
                    let name = unused_name("n", &[&self.dimensions, &kept]);
                    kept.push(Dimension::new(Axis::named(name), 1));
                }
                Index::At(_) => {
                    if spatial.contains(&axis)
                        && let Some(source) = self.selection.axes()[axis]
                    {
                        let span = Span {
                            step: self.span(axis).step,
                            ..selection.spans()[source]
                        };
                        self.depth = Some(self.dimensions[axis].shown(span, 0));
                    }
                    axis += 1;
                }
            }
        }
        (self.selection, self.dimensions) = (selection, kept);
        Ok(())
    }

    /// Names the axis along which `empty` has lost all its voxels, with the range that has some.
    fn explain_empty(&self, empty: &Selection) -> Error {
        let is_empty = |&axis: &usize| {
            self.selection.axes()[axis].is_some_and(|source| empty.spans()[source].len == 0)
        };
        let axis = (0..self.dimensions.len()).find(is_empty).unwrap_or(0);
        let dimension = &self.dimensions[axis];
        error!(
            Invalid,
            "the selection is empty along {}; the whole axis is {}",
            dimension.name(),
            dimension.valid_range(self.span(axis))
        )
    }

    fn select_along(&mut self, axis: usize, index: Index) -> Result<()> {
        let mut indexes = vec![Index::ALL; axis];
        indexes.push(index);
        self.select(&indexes)
    }

    /// `z_7`, `z_2um`.
    pub(super) fn pick(&mut self, name: &str, at: Amount) -> Result<()> {
        let axis = self.axis_named(name)?;
        let at = match at {
            Amount::Voxels(at) => at,
            Amount::Stored(_) | Amount::World(_) => {
                self.dimensions[axis].holding(self.span(axis), at)? as i64
            }
        };
        self.select_along(axis, Index::At(at))
    }

    /// `z_10..20by2`, `z_1um..2um`.
    pub(super) fn crop(
        &mut self,
        name: &str,
        start: Option<Amount>,
        stop: Option<Amount>,
        step: i64,
    ) -> Result<()> {
        let axis = self.axis_named(name)?;
        let slice = |start, stop, step| Index::Slice { start, stop, step };
        let has_unit = |end| matches!(end, Some(Amount::Stored(_) | Amount::World(_)));
        if has_unit(start) || has_unit(stop) {
            let range = self.dimensions[axis].between(self.span(axis), start, stop)?;
            let is_open_ended = stop.is_none() && range.end == self.span(axis).len;
            let stop = (!is_open_ended).then_some(range.end as i64);
            self.select_along(axis, slice(Some(range.start as i64), stop, 1))?;
            return self.select_along(axis, slice(None, None, step));
        }
        let (start, stop) = (
            start.and_then(Amount::voxels),
            stop.and_then(Amount::voxels),
        );
        self.select_along(axis, slice(start, stop, step))
    }

    /// `axes_`.
    pub(super) fn rename_axes(&mut self, letters: &str) -> Result<()> {
        let rank = self.dimensions.len();
        let is_repeated = |letter: char| letters.matches(letter).count() > 1;
        if letters.len() != rank || letters.chars().any(is_repeated) {
            fail!(
                Invalid,
                "axes_{letters} must have {rank} different letters, one for each axis"
            );
        }
        self.restore_stored_order();
        for (dimension, letter) in self.dimensions.iter_mut().zip(letters.chars()) {
            dimension.axis.name = letter.into();
        }
        Ok(())
    }

    /// `spacing_`. The origin stays where it was, counted in voxels.
    pub(super) fn declare_spacing(&mut self, sizes: &[Length]) -> Result<()> {
        for (axis, Length(size, unit)) in self.per_spatial_axis(sizes)? {
            let step = size / self.span(axis).step.unsigned_abs() as f64;
            if !(step.is_normal() && step > 0.0) {
                fail!(Invalid, "a voxel needs a size above 0");
            }
            let dimension = &mut self.dimensions[axis];
            let unscaled = Scale {
                centre: dimension.stored.centre - 0.5,
                from_corner: false,
                ..dimension.stored.clone()
            };
            let old = dimension.axis.scale.take().unwrap_or(unscaled);
            dimension.axis.scale = Some(Scale {
                step: step.copysign(old.step),
                centre: old.centre / old.step.abs() * step,
                unit: Some(unit.symbol().into()),
                ..old
            });
        }
        Ok(())
    }

    /// `voxel_`. Replaces the source by a finer or coarser one that spans as much, and selects the
    /// view in it. Returns how each source axis was stretched.
    pub(super) fn resample(&mut self, sizes: &[Length]) -> Result<Vec<Option<Stretch>>> {
        let mut stretches = vec![None; self.source_shape.len()];
        for (axis, size) in self.per_spatial_axis(sizes)? {
            let Some(source) = self.selection.axes()[axis] else {
                continue;
            };
            let span = self.span(axis);
            let dimension = &mut self.dimensions[axis];
            let ratio = dimension.voxels_in(span, Amount::World(size))?;
            let Some(stretch) = Stretch::new(span, self.source_shape[source], ratio) else {
                fail!(
                    Invalid,
                    "no voxel of this size fits along axis {}; see voxel_size in .info.json",
                    dimension.name()
                );
            };
            let (first, step) = stretch.grid();
            if let Some(scale) = &mut dimension.axis.scale {
                *scale = stepped(scale, first, step);
            }
            dimension.stored = stepped(&dimension.stored, first, step);
            dimension.zero = stretch.view().start;
            dimension.width = width_for(stretch.view().len);
            self.selection.set_span(source, stretch.view());
            self.source_shape[source] = stretch.len();
            stretches[source] = Some(stretch);
        }
        Ok(stretches)
    }
}

/// The source positions along one of the axes that `selection` shows.
pub(super) fn span_of(selection: &Selection, axis: usize) -> Span {
    match selection.axes()[axis] {
        Some(source) => selection.spans()[source],
        None => Span::whole(1),
    }
}
