//! Whether a source can be read and written, and whether its layers of chunks fit the cache.

use std::path::Path;
use std::sync::Arc;

use indicatif::HumanBytes;

use super::Report;
use super::file_system::FileSystem;
use crate::error::Result;
use crate::format::{Array, Description, Node, Source};
use crate::index::Position;
use crate::random;
use crate::storage::join;

/// A plate has thousands of datasets that are all alike.
const MOST_DATASETS: usize = 8;
const MOST_PATHS: usize = 200;
const CHECK_ACCESS: &str = "check the address, and your permissions or credentials";

/// Where a layer of chunks can be kept while its slices are read.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) cache_bytes: u64,
    pub(super) spill_bytes: u64,
}

pub(super) fn check(report: &mut Report, text: &str, for_writing: bool, room: Room) {
    let source = match Source::open(text) {
        Ok(source) => source,
        Err(error) => return report.failure("source", error, CHECK_ACCESS),
    };
    report.ok("source", format!("{} opens", source.address()));
    if for_writing && !source.is_remote() {
        check_shared_locks(report, Path::new(&source.address()));
    }
    for (subject, array) in first_datasets(report, &source) {
        match read_first_chunk(&*array) {
            Ok(true) => report.ok(&subject, "its first chunk can be read"),
            Ok(false) => report.ok(
                &subject,
                "it can be read, and its first chunk is not stored",
            ),
            Err(error) => report.failure(&subject, error, CHECK_ACCESS),
        }
        if let Some(warning) = &array.description().warning {
            report.warning(&subject, warning, "correct the store's metadata");
        }
        if for_writing {
            check_writing(report, &subject, &*array);
        }
        if let Some(layer_bytes) = layer_bytes(array.description()) {
            check_layer(report, &subject, layer_bytes, room);
        }
    }
}

/// The datasets that open, each with its subject in the report. The others are reported.
fn first_datasets(report: &mut Report, source: &Source) -> Vec<(String, Arc<dyn Array>)> {
    let mut datasets = Vec::new();
    let mut unvisited = vec![String::new()];
    let mut visited = 0;
    while let Some(path) = unvisited.pop() {
        if datasets.len() == MOST_DATASETS || visited == MOST_PATHS {
            report.ok(
                "source",
                "it has more; give a dataset's own path to check that one",
            );
            break;
        }
        visited += 1;
        let subject = format!("dataset {path}").trim_end().to_owned();
        match source.node(&path) {
            Ok(Some(Node::Array(array))) => datasets.push((subject, array)),
            Ok(Some(Node::Group)) => match source.children(&path) {
                Ok(names) => unvisited.extend(names.iter().rev().map(|name| join(&path, name))),
                Err(error) => report.failure("source", error, CHECK_ACCESS),
            },
            Ok(Some(Node::Broken(error))) | Err(error) => {
                report.failure(&subject, error, CHECK_ACCESS);
            }
            Ok(None) => {}
        }
    }
    datasets
}

/// Whether that chunk is stored. Metadata is often open to more people than the voxels are.
fn read_first_chunk(array: &dyn Array) -> Result<bool> {
    let shape = array.description().shape();
    if shape.contains(&0) {
        return Ok(false);
    }
    let first: Position = shape.iter().map(|_| 0).collect();
    let mut stored = array.read(&array.object_of(&first), &[first])?;
    Ok(stored.chunks.pop().transpose()?.flatten().is_some())
}

fn check_shared_locks(report: &mut Report, store: &Path) {
    if let Some(option) = FileSystem::of(store).local_locks_option() {
        report.warning(
            "source",
            format!("its file system is mounted with {option}, so other machines see no locks"),
            "write from one machine at a time, or have it mounted without that option",
        );
    }
}

fn check_writing(report: &mut Report, subject: &str, array: &dyn Array) {
    const EDITS: &str = "mount it with --edits DIR, which keeps your changes beside it";
    let (storage, directory) = (array.storage(), array.directory());
    let refusal = match array.read_only_reason() {
        Some(reason) => Some(reason.to_owned()),
        None => storage.write_refusal(directory),
    };
    if let Some(reason) = refusal {
        return report.failure(subject, format!("it cannot be written: {reason}"), EDITS);
    }
    // Only trying shows what a bucket lets these credentials do.
    let name = format!(".slicefs-probe-{:x}", random::number());
    let scratch = join(directory, &name);
    if let Err(error) = storage.put_if(&scratch, None, b"probe") {
        return report.failure(subject, error, EDITS);
    }
    report.ok(subject, "it can be written");
    if let Err(error) = storage.delete(&scratch) {
        let message = format!("a scratch file is left: {error}");
        report.warning(subject, message, "have somebody who may delete it do so");
    }
}

/// The bytes of all the chunks that one slice passes through. `None` if there are no slices.
fn layer_bytes(description: &Description) -> Option<u64> {
    let shape = description.shape();
    let rows_axis = shape.len().checked_sub(2)?;
    let mut bytes = description.dtype.size() as u64;
    for (axis, &length) in shape.iter().enumerate() {
        if axis < rows_axis {
            bytes = bytes.saturating_mul(length.min(description.grid.cell[axis]));
        } else {
            bytes = bytes.saturating_mul(length);
        }
    }
    Some(bytes)
}

fn check_layer(report: &mut Report, subject: &str, layer_bytes: u64, room: Room) {
    let layer = format!("a layer of chunks takes {}", HumanBytes(layer_bytes));
    let cache = HumanBytes(room.cache_bytes);
    // A second layer is decoded while the first is read.
    let enough = size_flag(layer_bytes.saturating_mul(2));
    if layer_bytes <= room.cache_bytes {
        report.ok(subject, format!("{layer}, and fits the cache of {cache}"));
    } else if layer_bytes <= room.spill_bytes {
        report.warning(
            subject,
            format!("{layer}, more than the cache of {cache}, so slices pass through the disk"),
            &format!("give --cache-size {enough} if the machine has that much memory"),
        );
    } else {
        report.warning(
            subject,
            format!(
                "{layer}, more than the cache of {cache} or the room to spill, so reading whole \
                 slices decodes chunks many times"
            ),
            &format!(
                "open a coarser level or a crop, such as y_..2048+x_..2048, or give --disk-size \
                 {enough} and a --spill-dir with that much room"
            ),
        );
    }
}

/// At least `bytes`, as `--cache-size` takes it.
fn size_flag(bytes: u64) -> String {
    if bytes > 1 << 30 {
        format!("{}G", bytes.div_ceil(1 << 30))
    } else {
        format!("{}M", bytes.div_ceil(1 << 20))
    }
}
