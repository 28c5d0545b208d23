//! Zarr groups, and how their members are found where storage cannot list.

use serde_json::Value;

use super::metadata::{brief, check_extensions};
use crate::error::{Result, fail};
use crate::format::{json, ome};
use crate::storage::{Storage, join};

/// `Null` if there are none.
pub(super) fn attributes(storage: &dyn Storage, key: &str, version_3: bool) -> Result<Value> {
    if !version_3 {
        return Ok(json::read(storage, &join(key, ".zattrs"))?.unwrap_or_default());
    }
    let key = join(key, "zarr.json");
    let Some(mut document) = json::read(storage, &key)? else {
        return Ok(Value::Null);
    };
    check_group(&document).map_err(|error| error.within(storage.address(&key)))?;
    let attributes = document.get_mut("attributes");
    Ok(attributes.map(Value::take).unwrap_or_default())
}

/// Refuses the `zarr.json` of a group that may mean more than slicefs understands.
pub(super) fn check_group(document: &Value) -> Result<()> {
    let version = &document["zarr_format"];
    if json::whole(version).is_some_and(|version| version > 3) {
        fail!(
            Unsupported,
            "its zarr_format is {}; slicefs reads 2 and 3",
            brief(version)
        );
    }
    if document["node_type"] != "group" {
        return Ok(());
    }
    check_extensions(document, &["consolidated_metadata"])
}

/// The paths below `key`, at any depth, that its OME-NGFF or consolidated metadata names.
pub(in crate::format) fn member_paths(storage: &dyn Storage, key: &str) -> Result<Vec<String>> {
    let read = |name| json::read(storage, &join(key, name));
    let (marker, attributes, consolidated) = match read("zarr.json")? {
        Some(group) => (
            "zarr.json",
            group["attributes"].clone(),
            group["consolidated_metadata"].clone(),
        ),
        None => (
            ".zattrs",
            read(".zattrs")?.unwrap_or_default(),
            read(".zmetadata")?.unwrap_or_default(),
        ),
    };
    let mut paths = ome::member_paths(&attributes);
    if let Some(members) = consolidated["metadata"].as_object() {
        paths.extend(members.keys().cloned());
    }
    for name in ome::likely_members(&attributes) {
        if matches!(storage.stat(&join(&join(key, name), marker)), Ok(Some(_))) {
            paths.push((*name).to_owned());
        }
    }
    Ok(paths)
}
