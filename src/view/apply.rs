//! What each term does to a view.

use std::sync::Arc;

use super::View;
use super::dimension::{Dimension, snap, stepped, width_for};
use super::resample::Stretch;
use super::term::{Amount, Length, Term};
use super::typo;
use crate::error::{Result, error, fail};
use crate::index::{Axis, Cut, Index, Scale, Span, Tiling, element_count};
use crate::limits::MAX_FILE_BYTES;

impl View {
    pub(super) fn apply(&mut self, term: Term) -> Result<()> {
        match term {
            Term::Layout(layout) => (self.layout, self.menu) = (layout, false),
            Term::Menu => (self.menu, self.out, self.ready) = (true, None, None),
            Term::Plane(plane) => {
                plane
                    .iter()
                    .try_for_each(|name| self.axis_named(name).map(drop))?;
                self.restore_stored_order();
                self.plane = plane;
            }
            Term::Brackets(indexes) => self.select(&indexes)?,
            Term::At { axis, at } => {
                let axis = self.axis_named(&axis)?;
                let at = match at {
                    Amount::Voxels(at) => at,
                    _ => self.dimensions[axis].holding(self.span(axis), at)? as i64,
                };
                self.select_along(axis, Index::At(at))?;
            }
            Term::Crop {
                axis,
                start,
                stop,
                step,
            } => self.crop(self.axis_named(&axis)?, start, stop, step)?,
            Term::Axes(letters) => self.rename_axes(&letters)?,
            Term::Spacing(sizes) => self.declare_spacing(&sizes)?,
            Term::Rgb if !self.dimensions.iter().any(Dimension::is_channel) => {
                fail!(
                    Invalid,
                    "rgb needs an axis named c; declare the axes first, as in axes_zyxc"
                )
            }
            Term::Rgb => self.rgb = true,
            Term::BigEndian => self.big_endian = true,
            Term::As(dtype) => Arc::make_mut(&mut self.values).convert_to(dtype)?,
            Term::Range(low, high) => Arc::make_mut(&mut self.values).stretch_range(low, high)?,
            Term::Voxel(sizes) => self.resample(&sizes)?,
            Term::Linear => Arc::make_mut(&mut self.values).interpolate(),
            Term::Tiles(sizes) => self
                .per_spatial_axis(&sizes)?
                .into_iter()
                .for_each(|(axis, size)| self.dimensions[axis].tile = Some(size)),
            Term::Halo(sizes) => self
                .per_spatial_axis(&sizes)?
                .into_iter()
                .for_each(|(axis, size)| self.dimensions[axis].halo = Some(size)),
            Term::Pad => self.pad = true,
            Term::Out(name) => (self.out, self.menu) = (Some(name), false),
            Term::Ready(name) => (self.ready, self.menu) = (Some(name), false),
        }
        self.arrange();
        if self.rgb && !matches!(self.selection.shape().last(), Some(3 | 4)) {
            fail!(
                Invalid,
                "rgb needs 3 or 4 channels; pick them first, as in c_..3"
            );
        }
        let bytes = element_count(&self.source_shape)
            .and_then(|count| count.checked_mul(self.dtype().size() as u64));
        if bytes.is_none_or(|bytes| bytes > MAX_FILE_BYTES) {
            fail!(
                Unsupported,
                "the view is over the limit of {MAX_FILE_BYTES} bytes; use larger voxels or a smaller type"
            );
        }
        Ok(())
    }

    /// Puts the axes in the order of `volume.raw`: those of the name, rows, columns, samples.
    pub(super) fn arrange(&mut self) {
        let find = |name| {
            self.dimensions
                .iter()
                .position(|dimension| dimension.name() == name)
        };
        let plane = [self.plane, ["y", "x"]]
            .into_iter()
            .find_map(|[rows, columns]| Some([find(rows)?, find(columns)?]));
        let samples = self
            .dimensions
            .iter()
            .position(Dimension::is_channel)
            .filter(|_| self.rgb);
        let last: Vec<usize> = plane.into_iter().flatten().chain(samples).collect();
        let others = (0..self.dimensions.len()).filter(|axis| !last.contains(axis));
        self.transpose(&others.chain(last.iter().copied()).collect::<Vec<_>>());
        self.rgb = samples.is_some();
    }

    pub(super) fn slices(&self) -> Tiling {
        let rank = self.dimensions.len();
        let named = rank.saturating_sub(2 + usize::from(self.rgb));
        let cuts = (0..rank)
            .map(|axis| if axis < named { Cut::Each } else { Cut::Whole })
            .collect();
        Tiling {
            shape: self.selection.shape(),
            cuts,
        }
    }

    /// The tiles, with their sizes in the voxels that the view has by now, or else the slices.
    pub(super) fn cut(&self) -> Result<Tiling> {
        if !self.is_tiled() {
            return Ok(self.slices());
        }
        let cuts = self.dimensions.iter().enumerate().map(|(axis, dimension)| {
            let Some(tile) = dimension.tile else {
                return Ok(if dimension.is_channel() {
                    Cut::Whole
                } else {
                    Cut::Each
                });
            };
            let size = dimension.voxels_in(self.span(axis), tile)?;
            let halo = dimension
                .halo
                .map_or(Ok(0.0), |halo| dimension.voxels_in(self.span(axis), halo))?;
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
        });
        Ok(Tiling {
            shape: self.selection.shape(),
            cuts: cuts.collect::<Result<_>>()?,
        })
    }

    /// `x`, `y`, `z` and whatever is measured in lengths; failing those, the last three that can be.
    pub(super) fn spatial_axes(&self) -> Vec<usize> {
        let such = |test: &dyn Fn(&Dimension) -> bool| -> Vec<usize> {
            (0..self.dimensions.len())
                .filter(|&axis| test(&self.dimensions[axis]))
                .collect()
        };
        let declared = such(&|dimension| {
            matches!(dimension.name(), "x" | "y" | "z")
                || (!dimension.is_channel()
                    && dimension
                        .axis
                        .scale
                        .as_ref()
                        .and_then(Scale::length_unit)
                        .is_some())
        });
        if !declared.is_empty() {
            return declared;
        }
        let mut others =
            such(&|dimension| !dimension.is_channel() && !matches!(dimension.name(), "t" | "n"));
        others.split_off(others.len().saturating_sub(3))
    }

    fn per_spatial_axis<T: Copy>(&self, sizes: &[T]) -> Result<Vec<(usize, T)>> {
        let axes = self.spatial_axes();
        if axes.is_empty() {
            fail!(
                Invalid,
                "the view has no spatial axis; declare the axes first, as in axes_zyx"
            );
        }
        if sizes.len() != 1 && sizes.len() != axes.len() {
            let names: Vec<_> = axes
                .iter()
                .map(|&axis| self.dimensions[axis].name())
                .collect();
            fail!(
                Invalid,
                "{} sizes were given; give one, or one for each of {}",
                sizes.len(),
                names.join(", ")
            );
        }
        Ok(axes
            .into_iter()
            .zip(sizes.iter().copied().cycle())
            .collect())
    }

    fn axis_named(&self, name: &str) -> Result<usize> {
        self.dimensions
            .iter()
            .position(|dimension| dimension.name() == name)
            .ok_or_else(|| {
                let names: Vec<_> = self.dimensions.iter().map(Dimension::name).collect();
                let hint = typo::term_like_axis(name).map_or(String::new(), |term| {
                    format!("; the nearest term is '{term}'")
                });
                error!(
                    NotFound,
                    "there is no axis {name}; the axes are [{}]{hint}",
                    names.join(", ")
                )
            })
    }

    fn transpose(&mut self, order: &[usize]) {
        self.selection = self.selection.transpose(order);
        self.dimensions = order
            .iter()
            .map(|&axis| self.dimensions[axis].clone())
            .collect();
    }

    fn restore_stored_order(&mut self) {
        let sources = self.selection.axes();
        if !sources.contains(&None) {
            let mut order: Vec<usize> = (0..sources.len()).collect();
            order.sort_by_key(|&axis| sources[axis]);
            self.transpose(&order);
        }
    }

    fn select(&mut self, indexes: &[Index]) -> Result<()> {
        let selection = self.selection.select(indexes)?;
        if selection.count() == 0 && self.selection.count() > 0 {
            fail!(
                Invalid,
                "the selection is empty; see shape and origin in .info.json"
            );
        }
        let spare = self.dimensions.len()
            - indexes
                .iter()
                .filter(|index| matches!(index, Index::At(_) | Index::Slice { .. }))
                .count();
        let spatial = self.spatial_axes();
        let mut old = self.dimensions.iter().cloned().enumerate();
        let mut kept = Vec::new();
        for index in indexes {
            match index {
                Index::Slice { .. } => kept.extend(old.next().map(|(_, dimension)| dimension)),
                Index::Ellipsis => {
                    kept.extend(old.by_ref().take(spare).map(|(_, dimension)| dimension))
                }
                Index::NewAxis => {
                    let name = unused_name("n", self.dimensions.iter().chain(&kept));
                    kept.push(Dimension::new(Axis::named(name), 1));
                }
                Index::At(_) => {
                    if let Some((axis, dimension)) =
                        old.next().filter(|(axis, _)| spatial.contains(axis))
                        && let Some(source) = self.selection.axes()[axis]
                    {
                        let span = Span {
                            step: self.span(axis).step,
                            ..selection.spans()[source]
                        };
                        self.depth = Some(dimension.shown(span, 0));
                    }
                }
            }
        }
        kept.extend(old.map(|(_, dimension)| dimension));
        (self.selection, self.dimensions) = (selection, kept);
        Ok(())
    }

    fn select_along(&mut self, axis: usize, index: Index) -> Result<()> {
        let mut indexes = vec![Index::ALL; axis];
        indexes.push(index);
        self.select(&indexes)
    }

    fn crop(
        &mut self,
        axis: usize,
        start: Option<Amount>,
        stop: Option<Amount>,
        step: i64,
    ) -> Result<()> {
        let plain = |end| match end {
            None => Some(None),
            Some(Amount::Voxels(at)) => Some(Some(at)),
            Some(_) => None,
        };
        if let (Some(start), Some(stop)) = (plain(start), plain(stop)) {
            return self.select_along(axis, Index::Slice { start, stop, step });
        }
        let range = self.dimensions[axis].between(self.span(axis), start, stop)?;
        self.select_along(
            axis,
            Index::Slice {
                start: Some(range.start as i64),
                stop: Some(range.end as i64),
                step: 1,
            },
        )?;
        self.select_along(
            axis,
            Index::Slice {
                start: None,
                stop: None,
                step,
            },
        )
    }

    fn rename_axes(&mut self, letters: &str) -> Result<()> {
        let rank = self.dimensions.len();
        if letters.len() != rank
            || letters
                .chars()
                .any(|letter| letters.matches(letter).count() > 1)
        {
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

    fn declare_spacing(&mut self, sizes: &[Length]) -> Result<()> {
        for (axis, Length(size, unit)) in self.per_spatial_axis(sizes)? {
            let step = size / self.span(axis).step.unsigned_abs() as f64;
            if !(step.is_normal() && step > 0.0) {
                fail!(Invalid, "a voxel needs a size above 0");
            }
            // The origin stays where it was, counted in voxels.
            let dimension = &mut self.dimensions[axis];
            let unscaled = Scale {
                centre: dimension.stored.centre - 0.5,
                from_corner: false,
                ..dimension.stored.clone()
            };
            let old = dimension.axis.scale.take().unwrap_or(unscaled);
            let (step, centre) = (step.copysign(old.step), old.centre / old.step.abs() * step);
            dimension.axis.scale = Some(Scale {
                step,
                centre,
                unit: Some(unit.symbol().into()),
                ..old
            });
        }
        Ok(())
    }

    /// Replaces the source by a finer or coarser one that spans as much, and selects the view in it.
    fn resample(&mut self, sizes: &[Length]) -> Result<()> {
        let mut stretches = vec![None; self.source_shape.len()];
        for (axis, size) in self.per_spatial_axis(sizes)? {
            let Some(source) = self.selection.axes()[axis] else {
                continue;
            };
            let (span, dimension) = (self.span(axis), &mut self.dimensions[axis]);
            let ratio = dimension.voxels_in(span, Amount::World(size))?;
            let stretch =
                Stretch::new(span, self.source_shape[source], ratio).ok_or_else(|| {
                    error!(
                        Invalid,
                        "no voxel of this size fits along axis {}; see voxel_size in .info.json",
                        dimension.name()
                    )
                })?;
            let (first, step) = stretch.grid();
            dimension.axis.scale = dimension
                .axis
                .scale
                .as_ref()
                .map(|scale| stepped(scale, first, step));
            dimension.stored = stepped(&dimension.stored, first, step);
            (dimension.zero, dimension.width) =
                (stretch.view().start, width_for(stretch.view().len));
            self.selection.set_span(source, stretch.view());
            self.source_shape[source] = stretch.len();
            stretches[source] = Some(stretch);
        }
        Arc::make_mut(&mut self.values).resample(stretches)
    }
}

/// `name`, or with a number behind it if one of `taken` has it.
pub(super) fn unused_name<'a>(
    name: &str,
    taken: impl Iterator<Item = &'a Dimension> + Clone,
) -> String {
    let mut candidates =
        std::iter::once(name.to_owned()).chain((2u32..).map(|number| format!("{name}{number}")));
    candidates
        .find(|candidate| taken.clone().all(|dimension| dimension.name() != candidate))
        .unwrap_or_default()
}
