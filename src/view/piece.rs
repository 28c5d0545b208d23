//! The slices and tiles of a view: their names, and the files that they are.

use std::sync::Arc;

use super::layout::{Container, Image, Layout};
use super::{View, VoxelFile, Voxels};
use crate::error::{Result, error, fail};
use crate::index::{Cut, Position, Region, Selection, Span, Tiling};

impl View {
    /// The name of a listed slice or tile.
    pub(crate) fn name_of(&self, cell: &[u64]) -> String {
        let mut name = String::with_capacity(32);
        for (axis, dimension) in self.dimensions.iter().enumerate() {
            if self.tiling.cuts[axis] == Cut::Whole {
                continue;
            }
            if !name.is_empty() {
                name.push('_');
            }
            name.push_str(dimension.name());
            let number = dimension.number(self.span(axis), cell[axis] * self.tiling.size(axis));
            name.extend(
                (0..dimension.width as u32)
                    .rev()
                    .map(|place| char::from(b'0' + (number / 10u64.pow(place) % 10) as u8)),
            );
        }
        name.push_str(if name.is_empty() { "slice." } else { "." });
        name + self.layout.extension()
    }

    /// The cell that a name without its extension stands for; `None` if it has another form.
    pub(super) fn cell_named(&self, tiling: &Tiling, stem: &str) -> Result<Option<Position>> {
        let Some(numbers) = self.numbers_in(tiling, stem) else {
            return Ok(None);
        };
        let cell = numbers.into_iter().enumerate().map(|(axis, number)| {
            if tiling.cuts[axis] == Cut::Whole {
                return Ok(0);
            }
            let (dimension, size) = (&self.dimensions[axis], tiling.size(axis));
            let index = dimension
                .index(self.span(axis), number)
                .filter(|index| index.is_multiple_of(size));
            index.map(|index| index / size).ok_or_else(|| {
                error!(
                    Invalid,
                    "no slice or tile of this view starts at {} = {number}; list the folder",
                    dimension.name()
                )
            })
        });
        cell.collect::<Result<_>>().map(Some)
    }

    fn numbers_in(&self, tiling: &Tiling, stem: &str) -> Option<Position> {
        let (mut numbers, mut rest, mut separator) = (Position::new(), stem, "");
        for (dimension, cut) in self.dimensions.iter().zip(&tiling.cuts) {
            if *cut == Cut::Whole {
                numbers.push(0);
                continue;
            }
            rest = rest
                .strip_prefix(separator)?
                .strip_prefix(dimension.name())?;
            let (digits, after) =
                rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
            if digits.len() < dimension.width
                || (digits.len() > dimension.width && digits.starts_with('0'))
            {
                return None;
            }
            numbers.push(digits.parse().ok()?);
            (rest, separator) = (after, "_");
        }
        (rest == if separator.is_empty() { "slice" } else { "" }).then_some(numbers)
    }

    pub(super) fn volume(&self, layout: Layout) -> Result<VoxelFile> {
        let shape = self.selection.shape();
        let whole = Tiling {
            cuts: shape.iter().map(|_| Cut::Whole).collect(),
            shape,
        };
        self.file(&self.selection, &whole, &whole.cells().start, layout)
    }

    pub(super) fn piece(
        &self,
        tiling: &Tiling,
        cell: &[u64],
        layout: Layout,
        voxels: &dyn Voxels,
    ) -> Result<VoxelFile> {
        let padded = self.file(&self.selection, tiling, cell, layout)?;
        let Some(rank) = self
            .sample_rank
            .filter(|_| !self.is_tiled() && !self.values.is_resampled())
        else {
            return Ok(padded);
        };
        let (sample, within) = padded
            .selection
            .spans()
            .split_at(rank.min(self.source_shape.len()));
        if sample.iter().any(|span| span.len != 1) {
            return Ok(padded);
        }
        let extent =
            voxels.sample_shape(&sample.iter().map(|span| span.start).collect::<Position>())?;
        let is_outside = within
            .iter()
            .zip(&extent)
            .any(|(span, &end)| span.below(end).len == 0);
        if is_outside && !matches!(layout, Layout::Raw | Layout::Npy) {
            // An image file cannot be empty.
            return Ok(padded);
        }
        let mut real = self.selection.clone();
        for &source in padded.selection.axes().iter().flatten() {
            if let Some(&end) = source.checked_sub(rank).and_then(|axis| extent.get(axis)) {
                real.set_span(
                    source,
                    real.spans()[source].below(if is_outside { 0 } else { end }),
                );
            }
        }
        self.file(
            &real,
            &Tiling {
                shape: real.shape(),
                cuts: tiling.cuts.clone(),
            },
            cell,
            layout,
        )
    }

    /// The file that shows one cell of `view`, which is the view's selection or a ragged sample's part of it.
    pub(super) fn file(
        &self,
        view: &Selection,
        tiling: &Tiling,
        cell: &[u64],
        layout: Layout,
    ) -> Result<VoxelFile> {
        let core = tiling.core(cell);
        let mut selection = view.crop(&core);
        let mut saved_box = self.values.source(&selection).lattice().bounds();
        let mut shape = core.shape();
        let (mut filled, mut kept) = (Region::whole(&shape), Region::whole(&shape));
        for (axis, cut) in tiling.cuts.iter().enumerate() {
            let Cut::Blocks { size, halo } = *cut else {
                continue;
            };
            let source = view.axes()[axis];
            let span = self.span(axis);
            let (line, first) = match source {
                Some(source) if tiling.has_halo() => span.continued(self.source_shape[source]),
                _ => (span, 0),
            };
            let (start, len) = (first + core.start[axis], shape[axis]);
            let before = halo.min(start);
            let shown = before + (if self.pad { size } else { len } + halo).min(line.len - start);
            let padding = if self.pad { halo - before } else { 0 };
            shape[axis] = if self.pad { size + 2 * halo } else { shown };
            (filled.start[axis], filled.end[axis]) = (padding, padding + shown);
            (kept.start[axis], kept.end[axis]) = (padding + before, padding + before + len);
            if let Some(source) = source {
                selection.set_span(
                    source,
                    line.compose(Span {
                        start: start - before,
                        step: 1,
                        len: shown,
                    }),
                );
                if !self.values.is_resampled() {
                    let next = saved_box.end[source].saturating_add(span.step.unsigned_abs() - 1);
                    saved_box.end[source] = next.min(span.ascending().end());
                }
            }
        }

        let shown = |axis: usize| {
            let span =
                selection.axes()[axis].map_or(Span::whole(1), |source| selection.spans()[source]);
            self.dimensions[axis].shown(span, filled.start[axis])
        };
        let (dropped, present): (Vec<usize>, Vec<usize>) =
            (0..shape.len()).partition(|&axis| tiling.cuts[axis] == Cut::Each);
        let depth = self
            .spatial_axes()
            .into_iter()
            .rfind(|axis| dropped.contains(axis))
            .map(shown);
        let image = Image {
            shape: present.iter().map(|&axis| shape[axis]).collect(),
            axes: present.iter().map(|&axis| shown(axis)).collect(),
            dtype: self.dtype(),
            rgb: self.rgb,
            big_endian: self.big_endian,
            depth: depth.or_else(|| self.depth.clone()),
        };
        if crate::index::element_count(&image.shape).is_none() {
            fail!(
                Unsupported,
                "a padded tile of {:?} voxels is too large for a file; use smaller tiles",
                image.shape
            );
        }
        let container = Container::new(layout, image)?;
        let order: Vec<usize> = container
            .order()
            .iter()
            .map(|&axis| present[axis])
            .collect();
        let ordered = |region: &Region| {
            Region::from_ranges(
                order
                    .iter()
                    .map(|&axis| region.start[axis]..region.end[axis]),
            )
        };
        let values = match container.dtype() {
            dtype if dtype == self.dtype() => self.values.clone(),
            wider => Arc::new(self.values.widened(wider)?),
        };
        Ok(VoxelFile {
            container,
            values,
            shape: order.iter().map(|&axis| shape[axis]).collect(),
            filled: ordered(&filled),
            selection: selection.transpose(&order),
            core: ordered(&kept),
            in_view: view.crop(&tiling.reach(cell)),
            saved_box,
            would_leave_seams: tiling.has_halo() && self.out.is_none(),
        })
    }
}
