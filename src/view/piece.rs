//! Makes the file for one slice, one tile or the whole of a view.

use std::sync::Arc;

use super::dimension::is_channel_name;
use super::geometry::span_of;
use super::layout::{Channels, Container, Image, Layout};
use super::levels::{self, LevelView};
use super::{View, VoxelFile, Voxels};
use crate::error::{Result, fail};
use crate::index::{Axis, Cut, Position, Region, Selection, Span, Tiling, element_count};

/// Where one cell's file lies. Everything here has the view's axes, in the view's order.
pub(super) struct Outline {
    /// With the halo and the padding.
    pub(super) shape: Position,
    /// The box of the file that is not padding, and what that shows.
    filled: Region,
    selection: Selection,
    /// The box of the file that is neither padding nor halo.
    pub(super) core: Region,
    /// See [`VoxelFile::saved_box`].
    saved_box: Region,
}

pub(super) fn volume(
    view: &View,
    layout: &'static Layout,
    voxels: &dyn Voxels,
) -> Result<VoxelFile> {
    let whole = view.geometry.uncut();
    let selection = view.geometry.selection();
    let cell = whole.cells().start;
    file(view, selection, &whole, &cell, layout, Some(voxels))
}

pub(super) fn fits_as_volume(view: &View, layout: &'static Layout) -> bool {
    let whole = view.geometry.uncut();
    let selection = view.geometry.selection();
    file(view, selection, &whole, &whole.cells().start, layout, None).is_ok()
}

/// The first listed file, as far as it is known without asking the dataset.
pub(super) fn first(view: &View, layout: &'static Layout) -> Result<VoxelFile> {
    let (selection, tiling) = (view.geometry.selection(), &view.tiling);
    file(view, selection, tiling, &tiling.cells().start, layout, None)
}

pub(super) fn slice_or_tile(
    view: &View,
    tiling: &Tiling,
    cell: &[u64],
    layout: &'static Layout,
    voxels: &dyn Voxels,
) -> Result<VoxelFile> {
    if let Some(sample) = ragged_sample(view, tiling, cell, layout, voxels)? {
        let tiling = Tiling {
            shape: sample.shape(),
            cuts: tiling.cuts.clone(),
        };
        return file(view, &sample, &tiling, cell, layout, None);
    }
    let selection = view.geometry.selection();
    file(view, selection, tiling, cell, layout, Some(voxels))
}

/// If `cell` is a slice of one sample of a ragged array: the view's selection, with its rows and
/// columns cut to that sample's real size.
fn ragged_sample(
    view: &View,
    tiling: &Tiling,
    cell: &[u64],
    layout: &Layout,
    voxels: &dyn Voxels,
) -> Result<Option<Selection>> {
    let Some(rank) = view.dataset.sample_rank else {
        return Ok(None);
    };
    if view.geometry.is_tiled() || view.values.is_resampled() {
        return Ok(None);
    }
    let mut real = view.geometry.selection().clone();
    let padded = real.crop(&tiling.core(cell));
    let (sample, within) = padded.spans().split_at(rank.min(padded.spans().len()));
    if sample.iter().any(|span| span.len != 1) {
        return Ok(None);
    }
    let sample: Position = sample.iter().map(|span| span.start).collect();
    let extent = voxels.sample_shape(&sample)?;
    let mut ends = within.iter().zip(&extent);
    let is_outside = ends.any(|(span, &end)| span.below(end).len == 0);
    if is_outside && !layout.may_be_empty {
        return Ok(None);
    }
    for (&source, cut) in padded.axes().iter().zip(&tiling.cuts) {
        if *cut != Cut::Each
            && let Some(source) = source
            && let Some(&end) = source.checked_sub(rank).and_then(|axis| extent.get(axis))
        {
            let end = if is_outside { 0 } else { end };
            real.set_span(source, real.spans()[source].below(end));
        }
    }
    Ok(Some(real))
}

/// `whole` is the view's selection, or a ragged sample's part of it.
pub(super) fn outline(
    view: &View,
    whole: &Selection,
    tiling: &Tiling,
    cell: &[u64],
) -> Result<Outline> {
    let core = tiling.core(cell);
    let selection = whole.crop(&core);
    let mut outline = Outline {
        shape: core.shape(),
        filled: Region::whole(&core.shape()),
        core: Region::whole(&core.shape()),
        saved_box: view.values.source(&selection).lattice().bounds(),
        selection,
    };
    for (axis, cut) in tiling.cuts.iter().enumerate() {
        let Cut::Blocks { size, halo } = *cut else {
            continue;
        };
        // A halo reaches past the view's edge, as far as the source goes. `line` is all that it
        // may reach, and the core is `len` positions of that from `start` on.
        let (source, span) = (whole.axes()[axis], view.geometry.span(axis));
        let (line, view_start) = match source {
            Some(source) if tiling.has_halo() => {
                span.continued(view.geometry.source_shape()[source])
            }
            Some(_) | None => (span, 0),
        };
        let (start, len) = (view_start + core.start[axis], outline.shape[axis]);
        let halo_before = halo.min(start);
        let wanted_from_start = if view.pad { size } else { len } + halo;
        let shown = halo_before + wanted_from_start.min(line.len - start);
        let padding_before = if view.pad { halo - halo_before } else { 0 };

        outline.shape[axis] = if view.pad { size + 2 * halo } else { shown };
        outline.filled.start[axis] = padding_before;
        outline.filled.end[axis] = padding_before + shown;
        outline.core.start[axis] = padding_before + halo_before;
        outline.core.end[axis] = padding_before + halo_before + len;
        let Some(source) = source else { continue };
        let part = Span::dense(start - halo_before, shown);
        outline.selection.set_span(source, line.compose(part));
        if !view.values.is_resampled() {
            let skipped = span.step.unsigned_abs() - 1;
            let next_tile = outline.saved_box.end[source].saturating_add(skipped);
            outline.saved_box.end[source] = next_tile.min(span.ascending().end());
        }
    }
    if element_count(&outline.shape).is_none() {
        fail!(
            Unsupported,
            "a padded tile of {:?} voxels is too large for a file; use smaller tiles",
            outline.shape
        );
    }
    Ok(outline)
}

/// What the dataset says about the channels in `selection`, which has the view's axes.
pub(super) fn channels(view: &View, selection: &Selection) -> Option<Channels> {
    let dataset = &view.dataset;
    let is_channel = |axis: &Axis| is_channel_name(&axis.name);
    let stored_axis = dataset.axes.iter().position(is_channel);
    if dataset.channels.len() as u64 != stored_axis.map_or(1, |axis| dataset.shape[axis]) {
        return None;
    }
    let span = stored_axis.map_or(Span::whole(1), |axis| selection.spans()[axis]);
    // `axes_` may have given the name `c` to another axis, or another name to the channels.
    let is_meaningful = match view.geometry.channel_axis() {
        Some(axis) => stored_axis.is_some() && selection.axes()[axis] == stored_axis,
        None => span.len == 1,
    };
    let is_in_range = span.ascending().end() <= dataset.channels.len() as u64;
    (is_meaningful && is_in_range).then(|| Channels {
        dataset: dataset.clone(),
        span,
        has_ranges: view.values.keeps_meaning(),
    })
}

/// Without `voxels`, the file has no coarser levels.
fn file(
    view: &View,
    whole: &Selection,
    tiling: &Tiling,
    cell: &[u64],
    layout: &'static Layout,
    voxels: Option<&dyn Voxels>,
) -> Result<VoxelFile> {
    let geometry = &view.geometry;
    let outline = outline(view, whole, tiling, cell)?;
    let (dropped, present): (Vec<usize>, Vec<usize>) =
        (0..outline.shape.len()).partition(|&axis| tiling.cuts[axis] == Cut::Each);
    let shown_axis = |axis: usize| {
        let span = span_of(&outline.selection, axis);
        geometry.dimensions()[axis].shown(span, outline.filled.start[axis])
    };
    let mut spatial = geometry.spatial_axes().into_iter();
    let cut_from = spatial.rfind(|axis| dropped.contains(axis)).map(shown_axis);

    let mut levels = Vec::new();
    if layout.holds_levels
        && let Some(voxels) = voxels
        && view.values.works_on_levels()
        && outline.filled == Region::whole(&outline.shape)
        && let [.., rows, columns] = present[..present.len() - usize::from(geometry.is_rgb())]
        && let [Some(rows), Some(columns)] = [rows, columns].map(|axis| whole.axes()[axis])
    {
        let coarser = voxels.coarser_levels()?;
        levels = levels::find(&view.dataset, &coarser, &outline.selection, [rows, columns]);
    }
    let image = Image {
        shape: present.iter().map(|&axis| outline.shape[axis]).collect(),
        axes: present.iter().map(|&axis| shown_axis(axis)).collect(),
        dtype: view.values.dtype(),
        rgb: geometry.is_rgb(),
        big_endian: view.big_endian,
        depth: cut_from.or_else(|| geometry.depth().cloned()),
        channels: channels(view, &outline.selection),
        coarser_planes: levels.iter().map(LevelView::plane_shape).collect(),
        has_statistics: view.stats,
    };
    let container = Container::new(layout, image)?;

    let in_view = |&axis: &usize| present[axis];
    let order: Vec<usize> = container.order().iter().map(in_view).collect();
    let in_file_order =
        |region: &Region| Region::from_ranges(order.iter().map(|&axis| region.range(axis)));
    let values = if container.dtype() == view.values.dtype() {
        view.values.clone()
    } else {
        Arc::new(view.values.widened(container.dtype())?)
    };
    Ok(VoxelFile {
        dataset: view.dataset.clone(),
        container,
        values,
        shape: order.iter().map(|&axis| outline.shape[axis]).collect(),
        filled: in_file_order(&outline.filled),
        selection: outline.selection.transpose(&order),
        core: in_file_order(&outline.core),
        levels,
        in_view: whole.crop(&tiling.reach(cell)),
        saved_box: outline.saved_box,
        would_leave_seams: tiling.has_halo() && view.out.is_none(),
        progress: Arc::default(),
    })
}
