//! The formats that slicefs can create, and what each of them can hold.

use std::fmt;
use std::ops::Deref;

use super::{Documents, Level, Multiscale, NewImage};
use crate::error::Result;
use crate::format::table::STORE_FORMATS;
use crate::format::{json, zarr};
use crate::index::Dtype;
use crate::storage::{Storage, join};

/// All that `create`, `import` and `downsample` need to know of a format.
pub(crate) struct Creator {
    /// As in `--format` and [`crate::format::Description::format`].
    pub(crate) name: &'static str,
    /// The documents at the root of such a store, each with the fields of which it has at least one.
    pub(in crate::format) marks: &'static [(&'static str, &'static [&'static str])],
    /// An ending of DEST that makes people expect this format.
    pub(crate) ending: Option<&'static str>,
    /// The codecs for new images, the default first.
    pub(crate) codecs: &'static [&'static str],
    /// The types that it cannot hold.
    pub(crate) lacks: &'static [Dtype],
    /// For a format whose chunks are always `c,z,y,x` with every channel, in a world of whole
    /// voxels: the lowest voxel coordinate of that world.
    pub(crate) lowest_voxel: Option<i64>,
    pub(crate) has_fill_value: bool,
    pub(crate) has_voxel_size: bool,
    /// The versions of OME-Zarr that it can be, the default first.
    pub(crate) ome_versions: &'static [&'static str],
    pub(crate) grouping: Grouping,
    pub(crate) layers: Layers,
    /// Adds an image at a key, and gives the key of its level.
    pub(in crate::format) describe: fn(&NewImage, &mut Documents, &str) -> Result<String>,
    /// See [`Multiscale::set_level`].
    pub(in crate::format) set_level: fn(&Multiscale, &mut Documents, &Level) -> Result<String>,
}

/// How the chunks of a new image can be put together into larger objects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grouping {
    None,
    /// Boxes of any number of chunks, if wanted.
    Shards,
    /// Always cubes, whose sides are powers of two, as are those of the chunks.
    Cubes,
}

/// How a store holds further images, which `--layer` names.
#[derive(Clone, Copy)]
pub(crate) enum Layers {
    None,
    /// Every image is a webKnossos layer, which a document at the root lists.
    Listed,
    /// Each is a group beside the store's own image. The function gives its key from the store's
    /// root, its name, and whether it holds labels.
    Groups(fn(&dyn Storage, &str, &str, bool) -> Result<String>),
}

/// One of the table's creators.
#[derive(Clone, Copy)]
pub(crate) struct Format(&'static Creator);

impl Format {
    pub(crate) const DEFAULT: Self = Self(&zarr::create::VERSION_3);
    /// What cellmap-data reads its classes from.
    pub(crate) const OF_CLASSES: Self = Self(&zarr::create::VERSION_2);

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let creators = STORE_FORMATS.iter().flat_map(|format| format.creators);
        creators.map(Self)
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::all().find(|format| format.name.eq_ignore_ascii_case(name))
    }

    /// The format whose metadata lies directly in `directory`. A file that merely has such a name
    /// does not count, because `--overwrite` goes by this.
    pub(crate) fn of_store(storage: &dyn Storage, directory: &str) -> Option<Self> {
        let is_there = |(name, fields): &(&str, &[&str])| {
            let Ok(Some(document)) = json::read(storage, &join(directory, name)) else {
                return false;
            };
            fields.iter().any(|field| document.get(field).is_some())
        };
        Self::all().find(|format| format.marks.iter().any(is_there))
    }

    pub(crate) fn name(self) -> &'static str {
        self.0.name
    }

    pub(crate) fn is_volumetric(self) -> bool {
        self.lowest_voxel.is_some()
    }

    pub(crate) fn lists_layers(self) -> bool {
        matches!(self.layers, Layers::Listed)
    }
}

impl Deref for Format {
    type Target = Creator;

    fn deref(&self) -> &Creator {
        self.0
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Format {}

impl fmt::Debug for Format {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}
