//! The coordinates that a transfer works in.

use crate::error::Result;
use crate::format::Description;
use crate::index::{
    Axis, Dtype, Grid, Placement, Position, Region, Selection, fill, flat_range_to_regions,
};
use crate::ingest::input::Contents;
use crate::ingest::numbers::convert;
use crate::ingest::reduce::{Method, Reduction};
use crate::ingest::work::buffer;

/// How many voxels are converted, padded or reduced at a time.
pub(in crate::ingest) const BAND_VOXELS: u64 = 1 << 17;

/// The array's voxels, with its axes in the order that the input holds them in. Pieces are kept in
/// this order, so that they can be decoded in place. Every region of a transfer has these axes.
pub(in crate::ingest) struct Frame {
    /// The number of each axis in the array.
    order: Vec<usize>,
    pub(in crate::ingest) names: Vec<String>,
    /// This many axes count planes, and the others are those of a plane.
    pub(in crate::ingest) page_rank: usize,
    /// Where the input lies, with its padding, before it is reduced.
    pub(in crate::ingest) placed: Region,
    pub(in crate::ingest) reduction: Reduction,
    /// Its cells are the array's stored objects.
    pub(super) objects: Grid,
    /// One voxel of the array.
    pub(in crate::ingest) fill: Vec<u8>,
}

impl Frame {
    /// `placed` and `factors` have the array's axes in its own order.
    pub(super) fn new(
        input: &Contents,
        array: &Description,
        placed: &Region,
        factors: &[u64],
        method: Method,
    ) -> Self {
        let stored = &input.stored_order;
        let place_of = |axis: &Axis| stored.iter().position(|name| *name == axis.name);
        let mut order: Vec<usize> = (0..array.axes.len()).collect();
        order.sort_by_key(|&axis| place_of(&array.axes[axis]));
        let first_in_plane = Some(stored.len() - input.plane_rank);
        let pages = array
            .axes
            .iter()
            .filter(|axis| place_of(axis) < first_in_plane);
        let arranged =
            |list: &[u64]| -> Position { order.iter().map(|&axis| list[axis]).collect() };
        let objects = array.object_grid().unwrap_or_else(|| array.grid.clone());
        Self {
            names: order
                .iter()
                .map(|&axis| array.axes[axis].name.clone())
                .collect(),
            page_rank: pages.count(),
            placed: Region {
                start: arranged(&placed.start),
                end: arranged(&placed.end),
            },
            reduction: Reduction {
                method,
                dtype: array.dtype,
                factors: arranged(factors),
                phase: order.iter().map(|_| 0).collect(),
            },
            objects: Grid {
                shape: arranged(&objects.shape),
                cell: arranged(&objects.cell),
                offset: arranged(&objects.offset),
            },
            fill: array.fill.clone(),
            order,
        }
    }

    pub(in crate::ingest) fn dtype(&self) -> Dtype {
        self.reduction.dtype
    }

    pub(in crate::ingest) fn bytes(&self, region: &Region) -> u64 {
        region.count().saturating_mul(self.dtype().size() as u64)
    }

    /// The byte at which `part` starts among the voxels of `region`.
    pub(in crate::ingest) fn offset(&self, region: &Region, part: &Region) -> u64 {
        region.number_of(&part.start) * self.dtype().size() as u64
    }

    /// How many of the input's voxels make one of the array's.
    pub(in crate::ingest) fn block_voxels(&self) -> u64 {
        Region::whole(&self.reduction.factors).count()
    }

    /// The array's voxels that the input becomes.
    pub(in crate::ingest) fn written(&self) -> Region {
        self.reduction.target_of(&self.placed)
    }

    /// The part of [`Self::placed`] that some of the array's voxels are made from.
    pub(super) fn source_of(&self, region: &Region) -> Region {
        self.reduction.source_of(region, &self.placed)
    }

    pub(super) fn in_array_order(&self, region: &Region) -> Region {
        let mut own = region.clone();
        for (number, &axis) in self.order.iter().enumerate() {
            own = own.with_range(axis, region.range(number));
        }
        own
    }

    /// The voxels of `region` as a selection of the array.
    pub(super) fn selection(&self, region: &Region) -> Selection {
        Selection::of_region(&self.in_array_order(region)).transpose(&self.order)
    }

    /// In C order.
    pub(in crate::ingest) fn planes(
        &self,
        region: &Region,
    ) -> impl Iterator<Item = Region> + use<> {
        let (region, page_rank) = (region.clone(), self.page_rank);
        let pages = Region::from_ranges((0..page_rank).map(|axis| region.range(axis)));
        pages.positions().map(move |page| {
            let mut plane = region.clone();
            for (axis, &index) in page.iter().enumerate() {
                plane = plane.with_range(axis, index..index + 1);
            }
            plane
        })
    }

    /// Fills `out`, the voxels of `region`, from `voxels`, which are those of `inner` and have the
    /// type `from`. The rest of the region is padding.
    pub(in crate::ingest) fn convert_and_pad(
        &self,
        from: Dtype,
        voxels: &[u8],
        inner: &Region,
        region: &Region,
        out: &mut [u8],
    ) -> Result<()> {
        let to = self.dtype();
        if inner == region {
            return convert(from, voxels, to, out);
        }
        let mut converted = buffer(self.bytes(inner))?;
        convert(from, voxels, to, &mut converted)?;
        fill(out, &self.fill);
        dense(inner, to.size()).copy(&converted, &dense(region, to.size()), out);
        Ok(())
    }
}

/// Cuts `region` into boxes of at most `voxels` that follow each other in C order.
pub(in crate::ingest) fn bands(region: &Region, voxels: u64) -> impl Iterator<Item = Region> {
    let shape = region.shape();
    let row = shape[shape.len() - 1];
    let step = if row < voxels {
        voxels / row * row
    } else {
        voxels
    };
    let firsts = (0..region.count()).step_by(step as usize);
    let bands = firsts.flat_map(move |first| flat_range_to_regions(&shape, first..first + step));
    bands.map(|mut band| {
        for (axis, corner) in region.start.iter().enumerate() {
            band.start[axis] += corner;
            band.end[axis] += corner;
        }
        band
    })
}

/// The voxels of `region` in C order.
pub(in crate::ingest) fn dense(region: &Region, item_size: usize) -> Placement {
    Placement::dense(&Selection::of_region(region), item_size)
}
