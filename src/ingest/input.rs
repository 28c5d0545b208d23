//! What `import` reads: image files on a local disk, or a dataset through a view.

mod chunks;
mod dataset;
mod files;

use std::path::Path;

use serde_json::Value;

use super::import::Import;
use super::reduce::Method;
use super::stack;
use super::transfer::{Frame, Sheet};
use super::work::Resources;
use crate::error::{Result, fail};
use crate::format::create::Format;
use crate::index::{Axis, Channel, Dtype, Grid, Region};
use crate::storage::{self, Location};
pub(super) use chunks::Versions;
use dataset::{DatasetInput, Found};
use files::ImageFiles;

/// An image file is read as a dataset, tile by tile, if a plane is larger than this or the cache.
const LARGEST_WHOLE_PLANE: u64 = 256 << 20;

/// What a new image takes from its input.
pub(super) struct Contents {
    /// With their lengths, and without a `c` that `--channel` has picked from.
    pub(super) axes: Vec<(Axis, u64)>,
    pub(super) dtype: Dtype,
    pub(super) channels: Vec<Channel>,
    pub(super) is_labels: bool,
    /// As `--fill` would spell it.
    pub(super) fill: Option<String>,
    /// Its origin is a place in a store's world, which even a format of whole voxels should keep.
    pub(super) has_place: bool,
    /// It is a pyramid, which the new image is to be too.
    pub(super) has_levels: bool,
    /// The method that made those levels, if that is known.
    pub(super) level_method: Option<Method>,
    /// The names of the axes whose order matters for reading, slowest first.
    pub(super) stored_order: Vec<String>,
    /// How many of those are the axes of a plane.
    pub(super) plane_rank: usize,
    pub(super) is_remote: bool,
}

/// The smallest boxes of the array that can be read apart without decoding anything twice.
pub(super) struct Units {
    pub(super) grid: Grid,
    /// What is decoded for one of them.
    pub(super) decoded_bytes: u64,
    /// What a thread holds beside its output while it reads one.
    pub(super) working_bytes: u64,
}

/// Regions here are parts of [`Frame::placed`].
pub(super) trait Input: Sync {
    fn contents(&self) -> &Contents;

    /// Stands for the input in an import record. It is the same on every host, and also after the
    /// input's voxels have changed.
    fn summary(&self) -> Value;

    /// All the files and folders that it is read from.
    fn locations(&self) -> Result<Vec<Location>>;

    /// Differs once any voxel may have changed.
    fn whole_stamp(&self) -> Result<u32>;

    /// Differs once a voxel of `region` may have changed. `versions` are those that were read.
    fn stamp(&self, frame: &Frame, region: &Region, versions: &Versions) -> Result<u32>;

    fn units(&self, frame: &Frame) -> Units;

    /// Puts the voxels of `region` on `out`, in the array's type. It may return false instead, if
    /// nothing is stored there, that means the array's fill value, and the frame reduces nothing.
    fn read(
        &self,
        frame: &Frame,
        region: &Region,
        out: &mut Sheet,
        versions: &Versions,
    ) -> Result<bool>;
}

pub(super) fn open<'a>(options: &Import, resources: &'a Resources) -> Result<Box<dyn Input + 'a>> {
    if let Some(text) = lone_source(options) {
        let is_file = Path::new(text).is_file();
        if !stack::takes(&options.sources) || is_store(text) || (is_file && options.view.is_some())
        {
            let found = Found::at(text)?;
            return Ok(Box::new(DatasetInput::new(found, options, resources)?));
        }
        // If it cannot be mounted, reading it as an image file works, or says why not.
        let largest_plane = LARGEST_WHOLE_PLANE.min(4 * resources.quarter());
        if is_file
            && let Ok(found) = Found::at(text)
            && (found.has_levels || found.plane_bytes() > largest_plane)
        {
            return Ok(Box::new(DatasetInput::new(found, options, resources)?));
        }
    }
    if options.view.is_some() {
        fail!(
            Usage,
            "--view needs one SOURCE that can be mounted; import the image files first, and then \
             a view of the result"
        );
    }
    Ok(Box::new(ImageFiles::open(options, resources)?))
}

/// One image file can be read both as image files and as a dataset, and an import has to go on in
/// the way that it began. Gives the way that `is_as_begun`, if there is one.
pub(super) fn reopen<'a>(
    options: &Import,
    resources: &'a Resources,
    is_as_begun: impl Fn(&dyn Input) -> bool,
) -> Option<Box<dyn Input + 'a>> {
    let text = lone_source(options).filter(|text| Path::new(text).is_file())?;
    if options.view.is_none()
        && let Ok(files) = ImageFiles::open(options, resources)
        && is_as_begun(&files)
    {
        return Some(Box::new(files));
    }
    let dataset = DatasetInput::new(Found::at(text).ok()?, options, resources).ok()?;
    if is_as_begun(&dataset) {
        return Some(Box::new(dataset));
    }
    None
}

/// The SOURCE, if it may be a dataset.
fn lone_source(options: &Import) -> Option<&str> {
    match &options.sources[..] {
        [only] if options.pattern.is_none() => only.to_str(),
        _ => None,
    }
}

/// A store may have a preview or a mask lying in it, which does not make it a folder of images.
fn is_store(text: &str) -> bool {
    storage::open(text).is_ok_and(|(storage, key)| Format::of_store(&*storage, &key).is_some())
}

/// Fails unless `--channel` can pick `channel` from these axes.
fn check_channel(axes: &[(Axis, u64)], channel: u64) -> Result<()> {
    let found = axes.iter().find(|(axis, _)| axis.name == "c");
    let count = found.map_or(1, |(_, len)| *len);
    if channel >= count {
        let last = count.saturating_sub(1);
        fail!(
            Invalid,
            "it has no channel {channel}; choose one from 0 to {last}"
        );
    }
    Ok(())
}
