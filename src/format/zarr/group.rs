//! Zarr groups, and how their members are found where storage cannot list.

use serde_json::Value;

use crate::error::Result;
use crate::format::{json, ome};
use crate::storage::{Storage, join};

/// `Null` if there are none.
pub(super) fn attributes(storage: &dyn Storage, key: &str, version_3: bool) -> Result<Value> {
    let document = json::read(
        storage,
        &join(key, if version_3 { "zarr.json" } else { ".zattrs" }),
    )?;
    let mut document = document.unwrap_or_default();
    Ok(if version_3 {
        document
            .get_mut("attributes")
            .map(Value::take)
            .unwrap_or_default()
    } else {
        document
    })
}

/// The paths below `key`, at any depth, that its OME-NGFF or consolidated metadata names.
pub(in crate::format) fn member_paths(storage: &dyn Storage, key: &str) -> Result<Vec<String>> {
    let read = |name| json::read(storage, &join(key, name));
    let names = |listing: &Value| {
        listing["metadata"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|it| it.0.clone())
            .collect()
    };
    let (attributes, marker, mut paths): (_, _, Vec<String>) = match read("zarr.json")? {
        Some(group) => (
            group["attributes"].clone(),
            "zarr.json",
            names(&group["consolidated_metadata"]),
        ),
        None => (
            read(".zattrs")?.unwrap_or_default(),
            ".zattrs",
            names(&read(".zmetadata")?.unwrap_or_default()),
        ),
    };
    paths.extend(ome::member_paths(&attributes));
    for name in ome::likely_members(&attributes) {
        if storage
            .stat(&join(&join(key, name), marker))
            .is_ok_and(|stat| stat.is_some())
        {
            paths.push((*name).to_owned());
        }
    }
    Ok(paths)
}
