//! What to tell someone who named a file or a folder in which no dataset was found.

use crate::format::table;
use crate::image::{FileKind, identify};
use crate::storage::{Part, Storage, join};

/// Enough to hold the mark of any kind of file.
const START: Part = Part::Range(0..4096);

/// A web server may answer for a folder too, but then with text.
pub(in crate::format) fn is_remote_file(storage: &dyn Storage, key: &str) -> bool {
    storage.is_remote()
        && !key.is_empty()
        && matches!(storage.get(key, START), Ok(Some(start)) if start.bytes.contains(&0))
}

/// What the file at `key` is, and which command takes it.
pub(in crate::format) fn explain_file(storage: &dyn Storage, key: &str) -> String {
    let name = key.rsplit('/').next().unwrap_or_default();
    if table::markers().any(|marker| marker == name) {
        return "it is the metadata of a store; give the folder that it lies in".into();
    }
    match storage.get(key, START) {
        Ok(start) => identify(name, &start.map(|start| start.bytes).unwrap_or_default()),
        Err(error) => error.to_string(),
    }
}

/// What to do about the folder at `key`, which holds no store.
pub(in crate::format) fn explain_folder(storage: &dyn Storage, key: &str) -> String {
    let entries = storage.list(key).unwrap_or_default();
    let files = entries.iter().filter(|entry| !entry.is_directory);
    let mut names = files
        .map(|entry| &*entry.name)
        .filter(|name| !name.starts_with('.'));
    if let Some(image) = names.clone().find(|name| FileKind::of_name(name).is_some()) {
        let alone = match FileKind::of_name(image) {
            Some(kind) if kind.is_mountable() => ", or give one of them alone",
            _ => "",
        };
        return format!(
            "it holds images such as {image}; make a store of them with `slicefs import FOLDER \
             DEST`, from a local disk{alone}"
        );
    }
    match names.next() {
        Some(name) => format!(
            "nor is there an image file. Its first file is {name}: {}",
            explain_file(storage, &join(key, name))
        ),
        None => "check the path, or convert the images in a folder below it with `slicefs import`"
            .into(),
    }
}
