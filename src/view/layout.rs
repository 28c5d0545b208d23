//! File layouts: the ways in which an image becomes a file.
//!
//! Each layout is one [`Layout`] value, in a file of its own, and one line of [`LAYOUTS`]. Names,
//! terms, the menu, `.info.json` and saves all follow from that table.
//!
//! No file is ever assembled. A layout says how long its file is, and computes whatever range of it
//! is asked for. Most layouts compute only a header, behind which the voxels lie plainly.

mod bytes;
mod calibration;
mod container;
mod contents;
mod frames;
mod metaimage;
mod mrc;
mod nifti;
mod npy;
mod nrrd;
mod ome_tiff;
mod png;
mod raw;
mod save;
#[cfg(test)]
mod tests;
mod tiff;

use super::statistics::Statistics;
use crate::error::Result;
use crate::index::{Dtype, Region};
pub(super) use container::Container;
pub(super) use contents::{Channels, Image};
use contents::{Contents, Roles};
use save::SaveRules;
pub(crate) use save::Unfinished;

/// In the order in which they are listed.
static LAYOUTS: &[&Layout] = &[
    &raw::RAW,
    &tiff::TIFF,
    &tiff::IMAGEJ_TIFF,
    &npy::NPY,
    &mrc::MRC,
    &mrc::MRC_STACK,
    &ome_tiff::OME_TIFF,
    &png::PNG,
    &nrrd::NRRD,
    &metaimage::METAIMAGE,
    &nifti::NIFTI,
    &nifti::GZIPPED_NIFTI,
];

/// What a folder lists unless a term says otherwise.
pub(super) static RAW: &Layout = &raw::RAW;

/// Voxels start no earlier than this, so that the kernel's readahead after a header probe decodes
/// no chunk. TIFF needs more.
const PADDED_HEADER: u64 = 64 << 10;
/// For the same reason, layouts that can have padding after their voxels have this much.
const PADDING: u64 = 64 << 10;

pub(super) struct Layout {
    /// What follows the first dot of a file's name.
    pub(super) extension: &'static str,
    names: Names,
    /// The menu lists the folder of its slices.
    pub(super) is_in_menu: bool,
    /// Its files also hold the dataset's coarser levels.
    pub(super) holds_levels: bool,
    /// It can hold an image without voxels.
    pub(super) may_be_empty: bool,
    /// The image's axes in the file's order, slowest first.
    order: fn(&Roles) -> Vec<usize>,
    /// The type in which it shows an image's type. That must hold every value.
    dtype: fn(Dtype) -> Dtype,
    body: Body,
    /// Checks that the layout can hold the image, and gives the length of what it computes. The
    /// error says why not, and what to do.
    measure: fn(&Contents) -> Result<u64>,
    /// Fills a range of what it computes, given its offset. The range arrives zeroed.
    compute: fn(&Contents, u64, &mut [u8], &dyn Samples) -> Result<()>,
    saves: SaveRules,
}

/// The files that exist in a layout. A term makes a folder list the slices.
#[derive(Clone, Copy)]
enum Names {
    Volume,
    VolumeAndSlices {
        term: &'static str,
    },
    /// Only slices, and only in the term's own folder.
    SlicesUnder {
        term: &'static str,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Body {
    /// The layout computes a header, and the voxels follow it in C order, without gaps.
    Plain,
    /// The layout computes the whole file.
    Computed,
}

/// The voxels of the image, little-endian and in the file's type and order of axes.
pub(super) trait Samples {
    /// Any range of their bytes.
    fn read_bytes(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// A box within one plane. Above level 0, its rows and columns count in that level's plane.
    fn read_tile(&self, level: usize, region: &Region, out: &mut [u8]) -> Result<()>;

    fn statistics(&self) -> Result<Option<Statistics>>;
}

impl Layout {
    pub(super) fn all() -> impl Iterator<Item = &'static Self> {
        LAYOUTS.iter().copied()
    }

    pub(super) fn with_extension(extension: &str) -> Option<&'static Self> {
        Self::all().find(|layout| layout.extension == extension)
    }

    pub(super) fn with_term(term: &str) -> Option<&'static Self> {
        Self::all().find(|layout| layout.term() == Some(term))
    }

    /// The term that lists slices in this layout.
    pub(super) fn term(&self) -> Option<&'static str> {
        match self.names {
            Names::Volume => None,
            Names::VolumeAndSlices { term } | Names::SlicesUnder { term } => Some(term),
        }
    }

    pub(super) fn has_volume(&self) -> bool {
        match self.names {
            Names::Volume | Names::VolumeAndSlices { .. } => true,
            Names::SlicesUnder { .. } => false,
        }
    }

    /// Whether slices in this layout exist in a folder that lists `listed`.
    pub(super) fn has_slices_beside(&self, listed: &Self) -> bool {
        match self.names {
            Names::Volume => false,
            Names::VolumeAndSlices { .. } => true,
            Names::SlicesUnder { .. } => self.extension == listed.extension,
        }
    }
}

/// For the layouts that have every type but bool.
fn bool_as_uint8(dtype: Dtype) -> Dtype {
    if dtype == Dtype::Bool {
        Dtype::U8
    } else {
        dtype
    }
}
