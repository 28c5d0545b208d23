//! Finding a dataset's stored objects by listing, which in a sparse one beats asking for each.

use std::collections::HashSet;

use super::Array;
use super::metadata::is_within;
use crate::error::Result;
use crate::index::Position;
use crate::storage::join;

/// The objects that the files below `directory` stand for. `parse` gets each file's path from there.
pub(super) fn objects(
    array: &dyn Array,
    directory: &str,
    object_key: impl Fn(&[u64]) -> String,
    parse: impl Fn(&str) -> Option<Position>,
) -> Result<Option<HashSet<Position>>> {
    let Some(cells) = array.description().object_grid().map(|grid| grid.cells()) else {
        return Ok(None);
    };
    let exists = |at: &Position| {
        at.len() == cells.rank()
            && (0..at.len()).all(|axis| (cells.start[axis]..cells.end[axis]).contains(&at[axis]))
    };
    // What stands in the way of an object counts as that object, so that reading it fails.
    let obstructed = |path: &str, is_directory: bool| {
        let (key, levels) = (
            join(directory, path),
            if is_directory { 0..1 } else { 1..cells.rank() },
        );
        let mut below = levels
            .filter_map(|levels| parse(&format!("{path}{}", "/0".repeat(levels))).filter(exists));
        below.find(|object| is_within(&object_key(object), &key))
    };
    let (mut found, mut waiting) = (HashSet::new(), vec![(String::new(), 0)]);
    while let Some((path, depth)) = waiting.pop() {
        let key = if path.is_empty() {
            directory.to_owned()
        } else {
            join(directory, &path)
        };
        for entry in array
            .storage()
            .list(&key)?
            .into_iter()
            .filter(|entry| !entry.name.starts_with('.'))
        {
            let path = join(&path, &entry.name);
            let stored = if entry.is_directory {
                None
            } else {
                parse(&path).filter(exists)
            };
            found.extend(stored.or_else(|| obstructed(&path, entry.is_directory)));
            if entry.is_directory && depth < cells.rank() {
                waiting.push((path, depth + 1));
            }
        }
    }
    Ok(Some(found))
}

/// The runs of digits in a path.
pub(super) fn numbers(path: &str) -> impl DoubleEndedIterator<Item = u64> {
    path.split(|it: char| !it.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
}
