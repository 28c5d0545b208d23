//! A dataset as an input, seen through a view. A unit is a chunk.
//!
//! Mostly each voxel of the new image comes from one chunk, and chunks are decoded straight into
//! pieces. A view that resamples, and `--target-mag`, combine voxels of neighbouring chunks, so
//! they read through a cache.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::chunks::Chunks;
use super::{Contents, Input, Units, Versions, check_channel};
use crate::error::{Result, fail};
use crate::format::{Array, Node, Source};
use crate::index::{Axis, Dtype, Grid, Placement, Region, Selection, fill, gcd};
use crate::ingest::design::describe;
use crate::ingest::images::find_main_image;
use crate::ingest::import::Import;
use crate::ingest::numbers::{convert, to_text};
use crate::ingest::reduce::Method;
use crate::ingest::transfer::{BAND_VOXELS, Frame, Sheet, bands};
use crate::ingest::work::{Resources, buffer};
use crate::storage::Location;
use crate::view::{self, View, WholeView};
use crate::volume::{Volume, marks};

/// The dataset that a SOURCE stands for.
pub(super) struct Found {
    array: Arc<dyn Array>,
    /// The SOURCE is an image with coarser levels, and this is its finest.
    pub(super) has_levels: bool,
    /// What else is in the SOURCE, and is not imported.
    others: Option<String>,
}

impl Found {
    pub(super) fn at(text: &str) -> Result<Self> {
        let source = Source::open(text)?;
        if let Some(Node::Array(array)) = source.node("")? {
            return Ok(Self {
                array,
                has_levels: false,
                others: None,
            });
        }
        let (array, others) = find_main_image(&source)?;
        let pyramid = array.description().pyramid.as_ref();
        Ok(Self {
            has_levels: pyramid.is_some_and(|pyramid| pyramid.levels.len() > 1),
            array,
            others,
        })
    }

    pub(super) fn plane_bytes(&self) -> u64 {
        let description = self.array.description();
        let lengths = description.shape().iter().rev().take(2);
        lengths.product::<u64>() * description.dtype.size() as u64
    }

    fn warn(&self) {
        let (address, description) = (self.array.address(), self.array.description());
        for warning in [&description.warning, &self.others].into_iter().flatten() {
            log::warn!(
                "{}",
                crate::error::printable(&format!("{address}: {warning}"))
            );
        }
        if description.sample_rank.is_some() {
            log::warn!("{address}: its samples differ in size, and are padded to the largest");
        }
    }

    /// With the terms of `--view` and `--channel`.
    fn view(&self, options: &Import) -> Result<WholeView> {
        let about = self.array.description();
        let mut view = View::new(view::Dataset {
            shape: about.shape().into(),
            axes: about.axes.clone(),
            dtype: about.dtype,
            fill: about.fill.clone(),
            chunk: about.grid.cell.clone(),
            channels: about.channels.clone(),
            sample_rank: about.sample_rank,
        });
        if let Some(terms) = &options.view {
            let chosen = view.with_terms(terms);
            view = chosen.map_err(|error| error.within(format_args!("--view {terms}")))?;
        }
        let whole = WholeView::of(&view)?;
        if let Some(channel) = options.channel {
            check_channel(&axes_of(&whole), channel)?;
            if whole.axes.iter().any(|axis| axis.name == "c") {
                return WholeView::of(&view.with_terms(&format!("c_{channel}"))?);
            }
        }
        Ok(whole)
    }
}

/// No store has a negative voxel size, so a reversed axis keeps its extent and loses its direction.
fn axes_of(view: &WholeView) -> Vec<(Axis, u64)> {
    let mut axes: Vec<_> = view
        .axes
        .iter()
        .cloned()
        .zip(view.selection.shape())
        .collect();
    for (axis, len) in &mut axes {
        if let Some(scale) = axis.scale.as_mut().filter(|scale| scale.step < 0.0) {
            scale.centre += scale.step * (*len as f64 - 1.0);
            scale.step = -scale.step;
        }
    }
    axes
}

pub(super) struct DatasetInput<'a> {
    array: Arc<dyn Array>,
    view: WholeView,
    terms: Option<String>,
    /// One voxel: what an absent chunk shows as.
    fill: Vec<u8>,
    contents: Contents,
    resources: &'a Resources,
    cached: OnceLock<Arc<Volume>>,
}

impl<'a> DatasetInput<'a> {
    pub(super) fn new(found: Found, options: &Import, resources: &'a Resources) -> Result<Self> {
        let array = found.array.clone();
        let view = found.view(options);
        let view = view.map_err(|error| error.within(array.address()))?;
        if view.selection.count() == 0 {
            fail!(
                Invalid,
                "{}: it has no voxels; import another dataset",
                array.address()
            );
        }
        found.warn();
        let mut stored: Vec<_> = view.selection.axes().iter().zip(&view.axes).collect();
        stored.sort_by_key(|(source_axis, _)| **source_axis);
        let stored_order: Vec<_> = stored.iter().map(|(_, axis)| axis.name.clone()).collect();
        let has_samples = stored_order.last().is_some_and(|name| name == "c");
        let mut level_method = None;
        if found.has_levels && array.as_sink().is_some() {
            let recorded = marks::method_above(&*array).unwrap_or_default();
            level_method = recorded.as_deref().and_then(Method::from_name);
        }
        let (dtype, fill) = (view.dtype(), view.fill()?);
        let holds_ids = view.keeps_meaning() && matches!(dtype.kind(), 'i' | 'u');
        let contents = Contents {
            axes: axes_of(&view),
            dtype,
            channels: view.channels.clone(),
            is_labels: array.description().is_labels && holds_ids,
            fill: to_text(dtype, &fill),
            has_place: true,
            has_levels: found.has_levels,
            level_method,
            plane_rank: stored_order.len().min(2 + usize::from(has_samples)),
            stored_order,
            is_remote: array.is_remote(),
        };
        Ok(Self {
            array,
            view,
            terms: options.view.clone(),
            fill,
            contents,
            resources,
            cached: OnceLock::new(),
        })
    }

    /// The view's axis that runs along an axis of the frame. Either may have some of length 1 that
    /// the other lacks.
    fn view_axis(&self, frame: &Frame, axis: usize) -> Option<usize> {
        let name = &frame.names[axis];
        self.view.axes.iter().position(|own| own.name == *name)
    }

    /// The part of `region` that is not padding, and what the view shows there.
    fn select(&self, frame: &Frame, region: &Region) -> Option<(Region, Selection)> {
        let (mut inner, mut order) = (region.clone(), Vec::new());
        let mut crop = Region::whole(&self.view.selection.shape());
        for axis in 0..region.rank() {
            let Some(own) = self.view_axis(frame, axis) else {
                continue;
            };
            let corner = frame.placed.start[axis];
            inner.end[axis] = region.end[axis].min(corner + crop.end[own]);
            if inner.end[axis] <= inner.start[axis] {
                return None;
            }
            crop = crop.with_range(own, inner.start[axis] - corner..inner.end[axis] - corner);
            order.push(own);
        }
        Some((inner, self.view.selection.crop(&crop).transpose(&order)))
    }

    /// How long units are along an axis of the frame, and where one starts. `None` if one spans it.
    fn seams(&self, frame: &Frame, axis: usize) -> Option<(u64, u64)> {
        let (grid, own) = (&self.array.description().grid, self.view_axis(frame, axis)?);
        let source_axis = self.view.selection.axes()[own]?;
        let span = self.view.stored(&self.view.selection).spans()[source_axis];
        let chunk_of = |number: u64| grid.index_along(source_axis, span.at(number));
        if chunk_of(0) == chunk_of(span.len - 1) {
            return None;
        }
        let (chunk, step) = (grid.cell[source_axis], span.step.unsigned_abs());
        let (len, factor) = (self.contents.axes[own].1, frame.reduction.factors[axis]);
        if self.view.is_resampled() {
            let per_chunk = chunk as f64 * len as f64 / (span.len * step) as f64 / factor as f64;
            return Some(((per_chunk.round() as u64).clamp(1, chunk), 0));
        }
        if step >= chunk {
            return Some((1, 0));
        }
        let period = chunk / gcd(chunk, step * factor);
        let corner = frame.placed.start[axis];
        for position in (corner / factor + 1..).take(period as usize) {
            let number = position * factor - corner;
            if number < len && chunk_of(number - 1) != chunk_of(number) {
                return Some((period, position));
            }
        }
        // Every chunk ends in the middle of a block that is reduced.
        Some((period, 0))
    }

    /// Whether an absent chunk may stay absent.
    fn has_same_fill(&self, frame: &Frame) -> bool {
        let mut fill = vec![0; frame.fill.len()];
        convert(self.view.dtype(), &self.fill, frame.dtype(), &mut fill).is_ok()
            && fill == frame.fill
    }

    /// Puts `region` band by band. `read` gives the stored voxels of any selection.
    fn put_bands(
        &self,
        frame: &Frame,
        region: &Region,
        out: &mut Sheet,
        read: &dyn Fn(&Selection, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        for band in bands(region, BAND_VOXELS) {
            out.put(frame.offset(region, &band), frame.bytes(&band), |out| {
                let Some((inner, part)) = self.select(frame, &band) else {
                    fill(out, &frame.fill);
                    return Ok(());
                };
                let mut shown = buffer_for(&part, self.view.dtype())?;
                self.view.read(&part, &mut shown, read)?;
                let outcome = frame.convert_and_pad(self.view.dtype(), &shown, &inner, &band, out);
                outcome.map_err(|error| error.within(self.array.address()))
            })?;
        }
        Ok(())
    }
}

fn buffer_for(selection: &Selection, dtype: Dtype) -> Result<Vec<u8>> {
    buffer(selection.count().saturating_mul(dtype.size() as u64))
}

impl Input for DatasetInput<'_> {
    fn contents(&self) -> &Contents {
        &self.contents
    }

    /// The chunks are in it because the slabs depend on them.
    fn summary(&self) -> Value {
        let about = self.array.description();
        // Hosts may find one source under different folders.
        let name: Vec<_> = self.array.directory().rsplit('/').take(2).collect();
        json!({
            "name": name,
            "dataset": describe(&about.axes, about.shape(), about.dtype),
            "chunks": [&about.grid.cell, &about.grid.offset],
            "fill": about.fill,
            "view": self.terms,
        })
    }

    fn locations(&self) -> Result<Vec<Location>> {
        let mut locations = Vec::new();
        for array in std::iter::successors(Some(&self.array), |array| array.original()) {
            let mut keys = array.linked_files()?;
            keys.push(array.directory().to_owned());
            for key in keys {
                locations.push(array.storage().location(&key)?);
            }
        }
        Ok(locations)
    }

    fn whole_stamp(&self) -> Result<u32> {
        let stored = self.view.stored(&self.view.selection);
        Versions::default().stamp(&*self.array, &stored.lattice())
    }

    fn stamp(&self, frame: &Frame, region: &Region, versions: &Versions) -> Result<u32> {
        match self.select(frame, region) {
            Some((_, part)) => versions.stamp(&*self.array, &self.view.stored(&part).lattice()),
            None => Ok(0),
        }
    }

    fn units(&self, frame: &Frame) -> Units {
        let description = self.array.description();
        let shape = frame.written().end;
        let mut grid = Grid::new(&shape, &shape);
        let mut one_unit = frame.placed.clone();
        for axis in 0..shape.len() {
            if let Some((len, start)) = self.seams(frame, axis) {
                (grid.cell[axis], grid.offset[axis]) = (len, (len - start % len) % len);
                let end = one_unit.start[axis] + len * frame.reduction.factors[axis];
                one_unit.end[axis] = end.min(frame.placed.end[axis]);
            }
        }
        let chunks = self.select(frame, &one_unit).map_or(1, |(_, part)| {
            let stored = self.view.stored(&part).lattice();
            description.grid.count_touching(&stored)
        });
        let chunk_bytes = description.chunk_bytes() as u64;
        Units {
            grid,
            decoded_bytes: chunks.saturating_mul(chunk_bytes),
            working_bytes: chunk_bytes,
        }
    }

    fn read(
        &self,
        frame: &Frame,
        region: &Region,
        out: &mut Sheet,
        versions: &Versions,
    ) -> Result<bool> {
        let Some((inner, part)) = self.select(frame, region) else {
            // It is all padding, so nothing is read.
            self.put_bands(frame, region, out, &|_, _| Ok(()))?;
            return Ok(true);
        };
        let stored = self.view.stored(&part);
        if self.view.is_resampled() || frame.block_voxels() > 1 {
            versions.note_all(&*self.array, &stored.lattice())?;
            let volume = self
                .cached
                .get_or_init(|| self.resources.cached(self.array.clone()));
            self.put_bands(frame, region, out, &|wanted, out| volume.read(wanted, out))?;
            return Ok(true);
        }
        let chunks = Chunks::under(&*self.array, &stored, versions)?;
        if chunks.are_all_absent() && self.has_same_fill(frame) {
            return Ok(false);
        }
        let dtype = self.array.description().dtype;
        if self.view.is_plain() && dtype == frame.dtype() && inner == *region {
            out.put(0, frame.bytes(region), |out| chunks.decode(out))?;
            return Ok(true);
        }
        let mut voxels = buffer_for(&stored, dtype)?;
        chunks.decode(&mut voxels)?;
        let decoded = Placement::dense(&stored, dtype.size());
        self.put_bands(frame, region, out, &|wanted, out| {
            decoded.copy(&voxels, &Placement::dense(wanted, dtype.size()), out);
            Ok(())
        })?;
        Ok(true)
    }
}
