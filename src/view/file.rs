//! A slice, tile or volume as the bytes of a file, and those bytes as voxels again.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use super::Voxels;
use super::layout::Container;
use super::values::Values;
use crate::error::{IoContext, Result, fail};
use crate::index::{self, Lattice, Placement, Position, Region, Selection, flat_range_to_regions};

/// Voxels that are converted at a time.
const PIECE: u64 = 1 << 18;

/// Boxes within the file have their axes in the file's order.
#[derive(Clone)]
pub(crate) struct VoxelFile {
    pub(super) container: Container,
    /// These give the container's type.
    pub(super) values: Arc<Values>,
    pub(super) shape: Position,
    /// The box of the file that is not padding.
    pub(super) filled: Region,
    /// What that box shows.
    pub(super) selection: Selection,
    /// The box of the file that a write stores.
    pub(super) core: Region,
    /// What the file shows of its view.
    pub(super) in_view: Selection,
    pub(super) saved_box: Region,
    pub(super) would_leave_seams: bool,
}

impl VoxelFile {
    pub(crate) fn len(&self) -> u64 {
        self.container.voxel_range().end
    }

    pub(crate) fn container(&self) -> &Container {
        &self.container
    }

    /// The dataset's voxels that the file reads, in its order of axes; a hull, if resampled.
    pub(crate) fn source(&self) -> Selection {
        let source = self.values.source(&self.selection);
        if !self.values.is_resampled() {
            return source;
        }
        // One interpolated slice lies between two stored ones, so a dropped axis may come back.
        let shown = source.axes().iter().flatten().copied();
        let dropped =
            (0..source.spans().len()).filter(|&axis| !source.axes().contains(&Some(axis)));
        Selection::of_lattice(&source.lattice())
            .transpose(&dropped.chain(shown).collect::<Vec<_>>())
    }

    /// The dataset's voxels that a write may change.
    pub(crate) fn core(&self) -> Lattice {
        self.values.source(&self.select(&self.core)).lattice()
    }

    /// What `out_` records: the bounds of the core, which in a strided view reach up to the next tile's.
    pub(crate) fn saved_box(&self) -> &Region {
        &self.saved_box
    }

    /// What `ready_` waits for.
    pub(crate) fn needed(&self) -> Region {
        self.values.source(&self.in_view).lattice().bounds()
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        let layout = self.container.layout();
        if let Some(reason) = self.values.read_only_reason() {
            fail!(ReadOnly, "{reason}");
        } else if !layout.accepts_saves() {
            fail!(
                ReadOnly,
                ".{} files are read-only; save as .raw, .npy, .tif or .mrc",
                layout.extension()
            );
        } else if self.would_leave_seams {
            fail!(
                ReadOnly,
                "filtering tiles with a halo in place would leave seams; save them under out"
            );
        }
        Ok(())
    }

    fn item_size(&self) -> u64 {
        self.container.dtype().size() as u64
    }

    /// What a box within `filled` shows.
    fn select(&self, region: &Region) -> Selection {
        let ends = region.start.iter().zip(&region.end).zip(&self.filled.start);
        self.selection.crop(&Region::from_ranges(
            ends.map(|((start, end), padding)| start - padding..end - padding),
        ))
    }

    fn place(&self, region: &Region) -> Placement {
        Placement::dense(&Selection::of_region(region), self.item_size() as usize)
    }

    fn swap_if_big_endian(&self, bytes: &mut [u8]) {
        if self.container.big_endian() {
            self.container.dtype().swap_bytes(bytes);
        }
    }

    /// Reads any bytes within [`Self::len`].
    pub(crate) fn read(&self, offset: u64, out: &mut [u8], voxels: &dyn Voxels) -> Result<()> {
        let (first, size) = (self.container.voxel_range().start, self.item_size());
        let (header, mut out) =
            out.split_at_mut(first.saturating_sub(offset).min(out.len() as u64) as usize);
        if !header.is_empty() {
            self.container.read_header(offset, header);
        }
        let mut at = offset.saturating_sub(first);
        while !out.is_empty() {
            let (skipped, whole) = ((at % size) as usize, out.len() as u64 / size);
            let len = if skipped == 0 && whole > 0 {
                let len = (if self.values.is_plain() {
                    whole
                } else {
                    whole.min(PIECE)
                } * size) as usize;
                self.read_voxels(at / size, &mut out[..len], voxels)?;
                len
            } else {
                let voxel = &mut [0; 16][..size as usize];
                self.read_voxels(at / size, voxel, voxels)?;
                let len = out.len().min(voxel.len() - skipped);
                out[..len].copy_from_slice(&voxel[skipped..][..len]);
                len
            };
            (out, at) = (&mut out[len..], at + len as u64);
        }
        Ok(())
    }

    fn read_voxels(&self, first: u64, out: &mut [u8], voxels: &dyn Voxels) -> Result<()> {
        let size = self.item_size();
        let mut done = 0;
        for region in flat_range_to_regions(&self.shape, first..first + out.len() as u64 / size) {
            let out = &mut out[done..][..(region.count() * size) as usize];
            done += out.len();
            let shown = region.intersect(&self.filled);
            if shown.as_ref() == Some(&region) {
                self.values.read(&self.select(&region), out, voxels)?;
                continue;
            }
            index::fill(out, &self.values.fill());
            if let Some(shown) = shown {
                let mut inner = vec![0; (shown.count() * size) as usize];
                self.values.read(&self.select(&shown), &mut inner, voxels)?;
                self.place(&shown).copy(&inner, &self.place(&region), out);
            }
        }
        self.swap_if_big_endian(out);
        Ok(())
    }

    /// The boxes that `range` is made of, each with its offset, if its bytes are the dataset's as
    /// they stand. Both count bytes from the file's first voxel, in whole voxels.
    pub(crate) fn extents(&self, range: Range<u64>) -> Option<Vec<(Selection, u64)>> {
        let (size, whole) = (self.item_size(), Region::whole(&self.shape));
        if !self.values.is_plain()
            || self.core != whole
            || (self.container.big_endian() && size > 1)
        {
            return None;
        }
        let regions = flat_range_to_regions(&self.shape, range.start / size..range.end / size);
        Some(
            regions
                .iter()
                .map(|region| (self.select(region), whole.number_of(&region.start) * size))
                .collect(),
        )
    }

    /// Turns the `bytes` of `range`, counted as in [`Self::extents`], into the dataset's voxels.
    /// Pieces may have been handed to `store` before a value is refused.
    pub(crate) fn convert(
        &self,
        range: Range<u64>,
        bytes: &mut dyn Read,
        voxels: &dyn Voxels,
        store: &mut dyn FnMut(Selection, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.check_writable()?;
        let size = self.item_size();
        let end = range.end / size;
        // Whole rows and planes make the fewest boxes.
        let products = self.shape.iter().rev().scan(1u64, |product, len| {
            *product = product.saturating_mul(*len);
            Some(*product)
        });
        let unit = products
            .filter(|product| (1..=PIECE).contains(product))
            .last()
            .unwrap_or(1);
        let piece = PIECE / unit * unit;
        for first in (range.start / size..end).step_by(piece as usize) {
            for region in flat_range_to_regions(&self.shape, first..end.min(first + piece)) {
                let mut shown = vec![0; (region.count() * size) as usize];
                bytes.read_exact(&mut shown).at("the saved file")?;
                let Some(kept) = region.intersect(&self.core) else {
                    continue;
                };
                if kept != region {
                    let mut inner = vec![0; (kept.count() * size) as usize];
                    self.place(&region)
                        .copy(&shown, &self.place(&kept), &mut inner);
                    shown = inner;
                }
                self.swap_if_big_endian(&mut shown);
                let selection = self.select(&kept);
                let stored = self.values.to_stored(&selection, shown, voxels)?;
                store(selection, &stored)?;
            }
        }
        Ok(())
    }
}
