//! A slice, tile or volume as the bytes of a file, and those bytes as voxels again.
//!
//! The file's [`Container`] knows the layout: headers, framing and the order of axes. This module
//! knows the voxels: which of the dataset's they are, how they are converted, and what is padding.

use std::io::{Read, Seek, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::layout::{Container, Samples, Unfinished};
use super::levels::LevelView;
use super::statistics::{self, Statistics};
use super::values::{Inexactness, ReadStored, Values};
use super::{Dataset, Voxels};
use crate::error::{IoContext, Result, fail};
use crate::image::FileKind;
use crate::index::{
    self, Lattice, Placement, Position, Region, Selection, Span, flat_range_to_regions,
};

/// Voxels that are converted at a time.
const PIECE: u64 = 1 << 18;
/// A write in place looks this far to either side for voxels that the file shows inexactly.
const INEXACT_SEARCH_VOXELS: u64 = 1 << 26;

/// Boxes within the file have their axes in the file's order.
#[derive(Clone)]
pub(crate) struct VoxelFile {
    pub(super) dataset: Arc<Dataset>,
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
    pub(super) levels: Vec<LevelView>,
    /// What the file shows of its view.
    pub(super) in_view: Selection,
    pub(super) saved_box: Region,
    pub(super) would_leave_seams: bool,
    pub(super) progress: Arc<Progress>,
}

/// Tells a copy of a tiled file, which gains from reading ahead, from a viewer's scattered tiles.
#[derive(Default)]
pub(super) struct Progress {
    run_start: AtomicU64,
    run_end: AtomicU64,
}

impl Progress {
    /// Requests of one reader can overtake each other by this much.
    const SLACK: u64 = 1 << 20;
    /// More than one row of tiles on a screen.
    const LONG_RUN: u64 = 16 << 20;

    /// Notes a read, and says whether it continues a long run.
    fn is_streaming(&self, offset: u64, len: u64) -> bool {
        if self.run_end.swap(offset + len, Relaxed).abs_diff(offset) > Self::SLACK {
            self.run_start.store(offset, Relaxed);
        }
        offset.saturating_sub(self.run_start.load(Relaxed)) >= Self::LONG_RUN
    }
}

impl VoxelFile {
    pub(crate) fn len(&self) -> u64 {
        self.container.len()
    }

    /// Of one voxel in the file.
    pub(crate) fn item_size(&self) -> u64 {
        self.container.dtype().size() as u64
    }

    /// Of all voxels, without headers and framing.
    pub(crate) fn voxel_bytes(&self) -> u64 {
        self.container.voxel_bytes()
    }

    /// Where the voxels lie, if they lie in C order without gaps. Only then can a part of the file
    /// be written in place.
    pub(crate) fn plain_range(&self) -> Option<Range<u64>> {
        self.container.plain_range()
    }

    /// Whether the file is nothing but voxels, so that a save has to have exactly its length.
    pub(crate) fn is_raw(&self) -> bool {
        self.container.is_raw()
    }

    /// Whether programs take this file's header for that of another, or the other way round. Given
    /// `volume.nii.gz`, ITK looks for the voxels in `volume.nii`. So once a save of either is whole,
    /// both have to show the computed header, or the voxels would be sought in the wrong place.
    pub(crate) fn shares_header(&self) -> bool {
        self.container.saved_kind() == Some(FileKind::Nifti)
    }

    /// Whether the file can change although the dataset does not.
    pub(crate) fn reads_other_levels(&self) -> bool {
        !self.levels.is_empty()
    }

    /// The dataset's voxels that the file reads, in its order of axes; a hull, if resampled.
    pub(crate) fn source(&self) -> Selection {
        let source = self.values.source(&self.selection);
        if !self.values.is_resampled() {
            return source;
        }
        // One interpolated slice lies between two stored ones, so a dropped axis may come back.
        let mut order: Vec<usize> = (0..source.spans().len()).collect();
        order.retain(|&axis| !source.axes().contains(&Some(axis)));
        order.extend(source.axes().iter().flatten());
        Selection::of_lattice(&source.lattice()).transpose(&order)
    }

    /// The dataset's voxels that a write may change.
    pub(crate) fn core(&self) -> Lattice {
        self.values.source(&self.select(&self.core)).lattice()
    }

    /// What `out_` records: the bounds of the core, which in a strided view reach up to the next
    /// tile's.
    pub(crate) fn saved_box(&self) -> &Region {
        &self.saved_box
    }

    /// What `ready_` waits for.
    pub(crate) fn needed(&self) -> Region {
        self.values.source(&self.in_view).lattice().bounds()
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.values.check_writable()?;
        if self.would_leave_seams {
            fail!(
                ReadOnly,
                "filtering tiles with a halo in place would leave seams; save them under out"
            );
        }
        Ok(())
    }

    /// Reads any bytes within [`Self::len`].
    pub(crate) fn read(&self, offset: u64, out: &mut [u8], voxels: &dyn Voxels) -> Result<()> {
        let reader = Reader {
            file: self,
            voxels,
            is_streaming: self.progress.is_streaming(offset, out.len() as u64),
        };
        self.container.read(offset, out, &reader)
    }

    /// Fails if the first bytes of a save, however few, prove that it has another format, another
    /// type or another size of plane.
    pub(crate) fn check_start(&self, first_bytes: &[u8]) -> Result<()> {
        self.container.check_start(first_bytes)
    }

    /// For a save that [`Self::parse_save`] refuses: whether it is right as far as it goes.
    pub(crate) fn unfinished<R: Read + Seek>(&self, saved: &mut R, len: u64) -> Option<Unfinished> {
        self.container.unfinished(saved, len)
    }

    /// Checks that a saved file is complete and has this one's shape and type.
    ///
    /// Gives the offset of its voxels if they lie there in this file's order and type, without gaps.
    /// Otherwise it writes them to `decoded` in that form.
    pub(crate) fn parse_save<R: Read + Seek>(
        &self,
        saved: &mut R,
        len: u64,
        decoded: &mut dyn Write,
    ) -> Result<Option<u64>> {
        self.container.parse_save(saved, len, decoded)
    }

    /// The boxes that `range` is made of, each with its offset, if its bytes are the dataset's as
    /// they stand. Both count bytes from the file's first voxel, in whole voxels.
    pub(crate) fn extents(&self, range: Range<u64>) -> Option<Vec<(Selection, u64)>> {
        let (size, whole) = (self.item_size(), Region::whole(&self.shape));
        let is_swapped = self.container.big_endian() && size > 1;
        if !self.values.is_plain() || self.core != whole || is_swapped {
            return None;
        }
        let regions = flat_range_to_regions(&self.shape, range.start / size..range.end / size);
        let extent = |region: &Region| (self.select(region), whole.number_of(&region.start) * size);
        Some(regions.iter().map(extent).collect())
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
        let written = range.start / size..range.end / size;
        let mut known = None;
        let mut inexactness = || match known {
            Some(found) => Ok(found),
            None => Ok(*known.insert(self.find_inexact(&written, voxels)?)),
        };
        for region in pieces(&self.shape, written.clone()) {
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
            let stored = self
                .values
                .to_stored(&selection, shown, voxels, &mut inexactness)?;
            store(selection, &stored)?;
        }
        Ok(())
    }

    /// Looks through the voxels `written`, counted in the file's order, and those around them.
    fn find_inexact(&self, written: &Range<u64>, voxels: &dyn Voxels) -> Result<Inexactness> {
        let start = written.start.saturating_sub(INEXACT_SEARCH_VOXELS);
        let end = written.end.saturating_add(INEXACT_SEARCH_VOXELS);
        let mut found = Inexactness::default();
        for region in pieces(&self.shape, start..end) {
            if let Some(shown) = region.intersect(&self.filled) {
                self.values
                    .find_inexact(&self.select(&shown), voxels, &mut found)?;
            }
            if found.raised {
                break;
            }
        }
        Ok(found)
    }

    /// What a box within `filled` shows.
    fn select(&self, region: &Region) -> Selection {
        let without_padding = |axis: usize| {
            let padding = self.filled.start[axis];
            region.start[axis] - padding..region.end[axis] - padding
        };
        let region = Region::from_ranges((0..region.rank()).map(without_padding));
        self.selection.crop(&region)
    }

    fn place(&self, region: &Region) -> Placement {
        Placement::dense(&Selection::of_region(region), self.item_size() as usize)
    }

    fn swap_if_big_endian(&self, bytes: &mut [u8]) {
        if self.container.big_endian() {
            self.container.dtype().swap_bytes(bytes);
        }
    }
}

/// The C-order elements `range` of an array as boxes of bounded size, in order.
pub(super) fn pieces(shape: &[u64], range: Range<u64>) -> impl Iterator<Item = Region> + use<> {
    // Whole rows and planes make the fewest boxes.
    let mut unit = 1u64;
    for &len in shape.iter().rev() {
        if !(1..=PIECE).contains(&unit.saturating_mul(len)) {
            break;
        }
        unit *= len;
    }
    let (shape, piece) = (Position::from(shape), PIECE / unit * unit);
    let end = range.end.min(Region::whole(&shape).count());
    (range.start..end)
        .step_by(piece as usize)
        .flat_map(move |first| flat_range_to_regions(&shape, first..end.min(first + piece)))
}

/// One read of a file, which gives its layout the voxels that it asks for.
struct Reader<'a> {
    file: &'a VoxelFile,
    voxels: &'a dyn Voxels,
    is_streaming: bool,
}

impl Reader<'_> {
    /// A box of the file, with the fill value where it is padding.
    fn read_box(&self, region: &Region, out: &mut [u8], read: ReadStored) -> Result<()> {
        let (file, voxels) = (self.file, self.voxels);
        let shown = region.intersect(&file.filled);
        if shown.as_ref() == Some(region) {
            return file.values.read(&file.select(region), out, read, voxels);
        }
        index::fill(out, &file.values.fill(voxels)?);
        if let Some(shown) = shown {
            let mut inner = vec![0; (shown.count() * file.item_size()) as usize];
            file.values
                .read(&file.select(&shown), &mut inner, read, voxels)?;
            file.place(&shown).copy(&inner, &file.place(region), out);
        }
        Ok(())
    }

    /// Whole voxels in the file's order, from the one with the number `first` on.
    fn read_voxels(&self, first: u64, mut out: &mut [u8]) -> Result<()> {
        let size = self.file.item_size();
        let read = &|selection: &Selection, out: &mut [u8]| self.voxels.read(selection, out);
        let range = first..first + out.len() as u64 / size;
        for region in flat_range_to_regions(&self.file.shape, range) {
            let (part, rest) = out.split_at_mut((region.count() * size) as usize);
            self.read_box(&region, part, read)?;
            self.file.swap_if_big_endian(part);
            out = rest;
        }
        Ok(())
    }
}

impl Samples for Reader<'_> {
    fn read_bytes(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let size = self.file.item_size();
        // Conversions hold copies, so they get a bounded part at a time.
        let most_voxels = if self.file.values.is_plain() {
            u64::MAX
        } else {
            PIECE
        };
        while !out.is_empty() {
            let (skipped, whole_voxels) = ((offset % size) as usize, out.len() as u64 / size);
            let len;
            if skipped == 0 && whole_voxels > 0 {
                len = (whole_voxels.min(most_voxels) * size) as usize;
                self.read_voxels(offset / size, &mut out[..len])?;
            } else {
                // The read starts or ends within a voxel.
                let voxel = &mut [0; 16][..size as usize];
                self.read_voxels(offset / size, voxel)?;
                len = out.len().min(voxel.len() - skipped);
                out[..len].copy_from_slice(&voxel[skipped..][..len]);
            }
            (out, offset) = (&mut out[len..], offset + len as u64);
        }
        Ok(())
    }

    fn read_tile(&self, level: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        let (file, voxels) = (self.file, self.voxels);
        let Some(coarser) = level.checked_sub(1).map(|index| &file.levels[index]) else {
            let read = &|selection: &Selection, out: &mut [u8]| {
                if self.is_streaming {
                    voxels.read(selection, out)
                } else {
                    voxels.read_level(0, selection, out)
                }
            };
            return self.read_box(region, out, read);
        };
        let rows = region.rank() - 2 - usize::from(file.container.is_rgb());
        let mut plane = region.clone();
        let parts = [rows, rows + 1].map(|axis| {
            (plane.start[axis], plane.end[axis]) = (0, file.shape[axis]);
            Span::dense(region.start[axis], region.end[axis] - region.start[axis])
        });
        let selection = coarser.select(&file.select(&plane), parts);
        let read = &|selection: &Selection, out: &mut [u8]| {
            voxels.read_level(coarser.number, selection, out)
        };
        file.values.read(&selection, out, read, voxels)
    }

    fn statistics(&self) -> Result<Option<Statistics>> {
        let (file, voxels) = (self.file, self.voxels);
        let read = &|selection: &Selection, out: &mut [u8]| voxels.read_level(0, selection, out);
        statistics::estimate(
            &file.selection,
            &file.dataset.chunk,
            file.container.dtype(),
            |selection, out| file.values.read(selection, out, read, voxels),
        )
    }
}
