//! Typed fields of metadata documents, and the paths that they name.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::identity::DocumentState;
use super::{Pyramid, json};
use crate::error::{Kind, Result, error};
use crate::index::Dtype;
use crate::storage::{Part, Storage};

pub(super) fn field<T: DeserializeOwned>(object: &Value, name: &str) -> Result<T> {
    optional(object, name)?
        .ok_or_else(|| error!(Corrupt, "\"{name}\" is missing; repair or restore the file"))
}

/// `None` for a field that is absent or null.
pub(super) fn optional<T: DeserializeOwned>(object: &Value, name: &str) -> Result<Option<T>> {
    serde_json::from_value(json::with_whole_numbers(&object[name])).map_err(|cause| {
        error!(
            Corrupt,
            "\"{name}\" is wrong ({cause}); repair or restore the file"
        )
    })
}

/// A type by NumPy's name, if it is an integer or a float of 32 bits or more.
pub(super) fn plain_dtype(name: &str) -> Result<Dtype> {
    let dtype =
        Dtype::from_name(name).filter(|dtype| "uif".contains(dtype.kind()) && *dtype != Dtype::F16);
    dtype.ok_or_else(|| {
        error!(
            Unsupported,
            "the data type '{name}' is not supported; convert it to a numeric one"
        )
    })
}

/// Reads a document whose name other programs use too, such as `info`. One that does not parse is
/// damaged metadata if it is empty or holds one of `marks`, and otherwise somebody else's file.
pub(super) fn read_if_ours(
    storage: &dyn Storage,
    key: &str,
    marks: &[&str],
) -> Result<Option<(Value, DocumentState)>> {
    match json::read_with_state(storage, key) {
        Err(error) if matches!(error.kind(), Kind::Corrupt | Kind::Unsupported) => {
            let Ok(Some(start)) = storage.get(key, Part::Range(0..4096)) else {
                return Ok(None);
            };
            let text = String::from_utf8_lossy(&start.bytes);
            if text.is_empty() || marks.iter().any(|mark| text.contains(mark)) {
                Err(error)
            } else {
                Ok(None)
            }
        }
        outcome => outcome,
    }
}

/// A user may be let into a directory and not into the one above it.
pub(super) fn unless_denied<T>(outcome: Result<Option<T>>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == Kind::Denied => Ok(None),
        outcome => outcome,
    }
}

/// The parent directory and the last name of `key`; `None` for the root.
pub(super) fn split(key: &str) -> Option<(&str, &str)> {
    key.rsplit_once('/')
        .or((!key.is_empty()).then_some(("", key)))
}

/// The key that `path` leads to from `directory`; `None` for a URL or a place above the root.
pub(super) fn resolve(directory: &str, path: &str) -> Option<String> {
    let mut names = Vec::new();
    let start = if path.starts_with('/') { "" } else { directory };
    for name in start.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => {
                names.pop()?;
            }
            _ => names.push(name),
        }
    }
    (!path.contains("://") && !path.contains('\0')).then(|| names.join("/"))
}

/// The path from `directory` to `key`, which is empty if they are the same; `None` unless `key`
/// lies within it.
pub(super) fn below<'a>(key: &'a str, directory: &str) -> Option<&'a str> {
    let rest = key.strip_prefix(directory)?;
    if directory.is_empty() || rest.is_empty() {
        return Some(rest);
    }
    rest.strip_prefix('/')
}

pub(super) fn is_within(key: &str, directory: &str) -> bool {
    below(key, directory).is_some()
}

/// The directory that `key` lies in. The root lies in itself.
pub(super) fn parent(key: &str) -> &str {
    key.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// The last name of `key`.
pub(super) fn file_name(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

/// A name from metadata as one visible directory entry.
pub(super) fn entry_name(text: &str) -> String {
    let names: Vec<_> = text
        .split(['/', '\0'])
        .filter(|name| !matches!(*name, "" | "." | ".."))
        .collect();
    let name = names.join("_");
    if name.is_empty() || name.starts_with('.') {
        format!("_{name}")
    } else {
        name
    }
}

/// The pyramid of `levels`, finest first, if `own` is one of them.
pub(super) fn pyramid(levels: Vec<String>, own: &str) -> Option<Pyramid> {
    Some(Pyramid {
        level: levels.iter().position(|level| level == own)?,
        levels,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_leave_a_store_are_recognised() {
        let inside = |path| resolve("data/store", path).map(|key| is_within(&key, "data/store"));
        assert_eq!(
            ["./a/1", "a/../b", "../store/a"].map(inside),
            [Some(true); 3]
        );
        assert_eq!(
            ["../store2", "/etc", "a/../.."].map(inside),
            [Some(false); 3]
        );
        assert_eq!(["../../..", "s3://bucket/a"].map(inside), [None; 2]);
        assert_eq!(
            ["./4_4_40/", "../b/c", "..", ".a"].map(entry_name),
            ["4_4_40", "b_c", "_", "_.a"]
        );
    }
}
