//! Every format that slicefs knows. A new one is a module of its own and one line here.

use std::sync::Arc;

use super::create::Creator;
use super::file::SourceFile;
use super::source::Member;
use super::{Node, hdf5, hub, image_file, n5, precomputed, webknossos, wkw, zarr};
use crate::error::Result;
use crate::image::FileKind;
use crate::storage::Storage;

/// Formats whose datasets are folders. The first that claims a folder opens it. webKnossos comes
/// first because it describes arrays of the others.
pub(super) static STORE_FORMATS: &[StoreFormat] = &[
    webknossos::FORMAT,
    zarr::FORMAT,
    n5::FORMAT,
    hub::FORMAT,
    wkw::FORMAT,
    precomputed::FORMAT,
];

/// Formats whose datasets lie inside one file, or inside the files that it names.
pub(super) static FILE_FORMATS: &[FileFormat] = &[
    hdf5::HDF5,
    hdf5::BIG_DATA_VIEWER_XML,
    image_file::format(FileKind::Tiff),
    image_file::format(FileKind::Mrc),
    image_file::format(FileKind::Nrrd),
    image_file::format(FileKind::MetaImage),
    image_file::format(FileKind::Nifti),
    image_file::format(FileKind::Npy),
];

pub(super) struct StoreFormat {
    /// The files that show a folder to be part of such a store.
    pub(super) markers: &'static [&'static str],
    /// What is at a key; `None` if this format does not claim it.
    pub(super) open: fn(&Arc<dyn Storage>, &str) -> Result<Option<Node>>,
    /// For a format whose groups name their children, so that their folders are not listed.
    pub(super) members: Option<ReadMembers>,
    /// One for each name of `--format` that makes such a store.
    pub(super) creators: &'static [Creator],
}

/// The children of the group at a key; `None` if it is no group of this format.
type ReadMembers = fn(&dyn Storage, &str) -> Result<Option<Vec<Member>>>;

pub(super) struct FileFormat {
    /// How such files are named, in lower case and with the dot. They open by name.
    pub(super) endings: &'static [&'static str],
    /// Those of `endings` that also show in the listing of a folder.
    pub(super) listed_endings: &'static [&'static str],
    /// Whether a file that begins with these bytes, at most 4 KiB, is of this format. It is asked
    /// about a SOURCE with an ending that no format has.
    pub(super) recognises: fn(&[u8]) -> bool,
    /// What is at a path inside the file; `""` is the file itself. `None` for `""` says that the
    /// file is not of this format after all.
    pub(super) open: fn(&Arc<SourceFile>, &str) -> Result<Option<Node>>,
    /// The names in the group at a path inside the file.
    pub(super) children: fn(&Arc<SourceFile>, &str) -> Result<Vec<String>>,
}

/// What the first of `formats` that claims `key` finds there.
pub(super) fn open_first(
    formats: &[StoreFormat],
    storage: &Arc<dyn Storage>,
    key: &str,
) -> Result<Option<Node>> {
    for format in formats {
        if let Some(node) = (format.open)(storage, key)? {
            return Ok(Some(node));
        }
    }
    Ok(None)
}

/// The members of the group at `key`, if the metadata of any format names them.
pub(super) fn members(storage: &dyn Storage, key: &str) -> Result<Vec<Member>> {
    for read_members in STORE_FORMATS.iter().filter_map(|format| format.members) {
        if let Some(members) = read_members(storage, key)? {
            return Ok(members);
        }
    }
    Ok(Vec::new())
}

/// The files that show a folder to be part of a store of any format.
pub(super) fn markers() -> impl Iterator<Item = &'static str> {
    STORE_FORMATS
        .iter()
        .flat_map(|format| format.markers.iter().copied())
}
