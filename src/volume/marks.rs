//! The mark on a pyramid level that is older than a finer one: the key `<level>/.slicefs/stale`.

use crate::error::Result;
use crate::format::Array;
use crate::storage::join;

const MARK: &[u8] = b"{\"version\": 1}\n";

fn key(level: &str) -> String {
    join(level, ".slicefs/stale")
}

pub(crate) fn is_stale(array: &dyn Array) -> Result<bool> {
    let is_coarse = array
        .description()
        .pyramid
        .as_ref()
        .is_some_and(|pyramid| pyramid.level > 0);
    Ok(is_coarse && array.storage().stat(&key(array.directory()))?.is_some())
}

pub(crate) fn clear_stale(array: &dyn Array) -> Result<()> {
    array.storage().delete(&key(array.directory()))
}

/// Comes before the write that it announces, so that a crash cannot leave a stale level unmarked.
pub(crate) fn mark_coarser_levels(array: &dyn Array) -> Result<()> {
    let storage = array.storage();
    for level in array
        .description()
        .pyramid
        .iter()
        .flat_map(|pyramid| pyramid.levels.iter().skip(pyramid.level + 1))
    {
        if storage.stat(&key(level))?.is_none() {
            storage.put(&key(level), MARK)?;
        }
    }
    Ok(())
}
