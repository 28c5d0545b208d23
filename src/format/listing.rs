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
    let is_in_grid = |at: &Position| {
        at.len() == cells.rank() && (0..at.len()).all(|axis| cells.range(axis).contains(&at[axis]))
    };
    let object_at = |path: &str| parse(path).filter(is_in_grid);
    // A folder in an object's place, or a file in the place of one of its folders, counts as that
    // object, so that reading it fails.
    let obstructed = |path: &str, is_directory: bool| {
        let missing_names = if is_directory { 0..1 } else { 1..cells.rank() };
        for count in missing_names {
            if let Some(object) = object_at(&format!("{path}{}", "/0".repeat(count)))
                && is_within(&object_key(&object), &join(directory, path))
            {
                return Some(object);
            }
        }
        None
    };

    let mut found = HashSet::new();
    let mut waiting = vec![(String::new(), 0)];
    while let Some((folder, depth)) = waiting.pop() {
        for entry in array.storage().list(&join(directory, &folder))? {
            if entry.name.starts_with('.') {
                continue;
            }
            let path = join(&folder, &entry.name);
            let stored = object_at(&path).filter(|_| !entry.is_directory);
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
