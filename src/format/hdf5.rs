//! HDF5 files as read-only sources, and the Imaris and BigDataViewer layouts within them.
//!
//! The `rust-hdf5` crate decodes single structures from bytes: headers, messages, heaps and the
//! nodes of indexes. We walk from one to the next through a [`SourceFile`], so a file may be remote
//! and is read only as far as it is used. Voxels go through our own codecs.
//!
//! From the bottom up: a `container` is a file, and an `object` is a group or a dataset in it. A
//! `dataset` finds its chunks in a `chunk_index` and undoes their `filters`. A `mosaic` is a dataset
//! made of others. `array` presents any of them to the rest of slicefs.

mod array;
mod attributes;
mod big_data_viewer;
mod calibration;
mod chunk_index;
mod container;
mod dataset;
mod datatype;
mod filters;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod group;
mod imaris;
mod mosaic;
mod object;
mod spim_data;
mod stack;
mod virtual_dataset;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rust_hdf5::format::superblock::HDF5_SIGNATURE;

use super::table::FileFormat;
use super::{Description, Node, SourceFile};
use crate::error::{Error, Kind, Result, fail};
use array::Hdf5Array;
use attributes::Attributes;
use big_data_viewer::BigDataViewer;
use container::Container;
use dataset::Opening;
use group::Members;
use object::Object;
use spim_data::SpimData;

const ENDINGS: &[&str] = &[
    ".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx", ".nx5", ".cxi", ".emd", ".ims", ".mat", ".nc",
    ".nc4",
];

/// Part of the error that stands for a panic in the crate.
const PARSER_FAILED: &str = "the HDF5 parser failed on it";

pub(super) const HDF5: FileFormat = FileFormat {
    endings: ENDINGS,
    listed_endings: ENDINGS,
    recognises: |head| {
        let starts_at = |start: usize| head.get(start..start + 8) == Some(&HDF5_SIGNATURE);
        [0, 512, 1024, 2048].into_iter().any(starts_at)
    },
    open: |file, path| guarded(file, || open(file, path)),
    children: |file, path| guarded(file, || children(file, path)),
};

pub(super) const BIG_DATA_VIEWER_XML: FileFormat = FileFormat {
    endings: &[".xml"],
    listed_endings: &[],
    recognises: SpimData::starts,
    open: |file, path| guarded(file, || BigDataViewer::from_xml(file)?.node(path)),
    children: |file, path| {
        let children = guarded(file, || BigDataViewer::from_xml(file)?.children(path))?;
        Ok(children.unwrap_or_default())
    },
};

/// The groups of an Imaris or BigDataViewer file are not listed, but they open by name.
fn open(file: &Arc<SourceFile>, path: &str) -> Result<Option<Node>> {
    let root = Object::root(Container::open(file)?)?;
    let levels = imaris::levels(&root)?;
    if let Some(level) = levels.iter().position(|level| level.to_string() == path) {
        return Ok(Some(Node::Array(imaris::open(&root, &levels, level)?)));
    }
    if let Some(viewer) = BigDataViewer::from_hdf5(&root)?
        && let Some(node) = viewer.node(path)?
    {
        return Ok(Some(node));
    }
    let Some((groups, object)) = descend(root, path)? else {
        return Ok(None);
    };
    if object.is_group() {
        return Ok(Some(Node::Group));
    }
    let dataset = dataset::open(&object, Opening::default())?;
    // Such a dataset holds the lengths of the empty matrix.
    if Attributes::of(&object).is_ok_and(|attributes| attributes.has("MATLAB_empty")) {
        fail!(Unsupported, "{object}: it is an empty MATLAB matrix");
    }
    let mut description = dataset.form().describe("hdf5");
    let name = path.rsplit('/').next().unwrap_or_default();
    calibration::describe(&object, &groups, name, &mut description)?;
    let array = Hdf5Array::open(file, path, &object, dataset, description);
    Ok(Some(Node::Array(array)))
}

fn children(file: &Arc<SourceFile>, path: &str) -> Result<Vec<String>> {
    let root = Object::root(Container::open(file)?)?;
    let levels = imaris::levels(&root)?;
    if path.is_empty() && !levels.is_empty() {
        return Ok(levels.iter().map(u64::to_string).collect());
    }
    if let Some(viewer) = BigDataViewer::from_hdf5(&root)?
        && let Some(children) = viewer.children(path)?
    {
        return Ok(children);
    }
    let Some((_, group)) = descend(root, path)? else {
        return Ok(Vec::new());
    };
    let members = Members::of(&group)?;
    if let Some(error) = &members.unreadable {
        log::warn!("{error} (a member of {group} is not listed)");
    }
    Ok(members.links.keys().cloned().collect())
}

/// The groups on the way to `path`, and the object there.
fn descend(root: Object, path: &str) -> Result<Option<(Vec<Object>, Object)>> {
    let (mut groups, mut object) = (Vec::new(), root);
    for name in path.split('/').filter(|name| !name.is_empty()) {
        if !Members::of(&object)?.links.contains_key(name) {
            return Ok(None);
        }
        let member = group::require(&object, name)?;
        groups.push(object);
        // A program that walks the folders would never come to an end.
        if groups.iter().any(|group| group.is_same(&member)) {
            fail!(
                Unsupported,
                "{}: '{path}' is a link back to a group that it lies in; open that group instead",
                groups[0]
            );
        }
        object = member;
    }
    Ok(Some((groups, object)))
}

/// Whether an error is a fact about the file. Any other is trouble that may pass, such as a server
/// that is down, and must not decide what a dataset looks like.
fn is_lasting(error: &Error) -> bool {
    matches!(
        error.kind(),
        Kind::Corrupt | Kind::Unsupported | Kind::Denied
    )
}

/// For metadata that the voxels can be read without.
fn warn_if_failed(description: &mut Description, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if is_lasting(&error) => description.warn(format!("{error} (it is not used)")),
        outcome => outcome?,
    }
    Ok(())
}

/// The crate is young, so a file that makes it panic has to cost no more than an error.
fn guarded<T>(file: &SourceFile, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome,
        Err(_) => fail!(
            Corrupt,
            "{}: {PARSER_FAILED}; if it is damaged, restore it",
            file.address()
        ),
    }
}
