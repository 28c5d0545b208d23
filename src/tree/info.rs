//! The content of `.info.json`.

use serde_json::{Map, Value, json};

use super::Folder;
use crate::error::Result;
use crate::volume::is_stale;

/// Scripts depend on these fields.
pub(crate) fn describe(folder: &Folder) -> Result<Map<String, Value>> {
    let folder = match folder {
        Folder::View(folder) => folder,
        Folder::Broken(error) => {
            return Ok(Map::from_iter([("error".into(), json!(error.to_string()))]));
        }
        Folder::Group(_) => return Ok(Map::new()),
    };
    let array = &folder.dataset.array;
    let (about, mut info) = (array.description(), folder.view.info());
    let mut add = |key: &str, value: Value| info.insert(key.into(), value);
    add("format", json!(about.format));
    add("codec", json!(about.codec));
    add(
        "stored_axes",
        about.axes.iter().map(|axis| json!(axis.name)).collect(),
    );
    add("chunks", json!(about.grid.cell));
    // A folder of edits has a layout of its own, which is of no interest here.
    let stored = array.original().unwrap_or(array);
    if let Some(objects) = stored.description().object_grid()
        && objects != about.grid
    {
        add("shards", json!(objects.cell));
    }
    if let Some(region) = &about.data_region {
        let mut terms = Vec::new();
        for (number, axis) in about.axes.iter().enumerate() {
            let (start, end) = (region.start[number], region.end[number]);
            if end - start != about.shape()[number] {
                terms.push(format!("{}_{start}..{end}", axis.name));
            }
        }
        if !terms.is_empty() {
            add("crop", json!(terms.join("+")));
        }
    }
    if let Some(reason) = array.read_only_reason() {
        add("read_only", json!(reason));
    }
    if let Some(warning) = &about.warning {
        add("warning", json!(warning));
    }
    let original = array.original();
    if is_stale(&**array)? || original.map_or(Ok(false), |original| is_stale(&**original))? {
        add("stale", json!(true));
    }
    Ok(info)
}

pub(super) fn render(folder: &Folder) -> Result<Vec<u8>> {
    let fields: Vec<_> = describe(folder)?
        .iter()
        .map(|(key, value)| format!("  {}: {value}", json!(key)))
        .collect();
    Ok(format!("{{\n{}\n}}\n", fields.join(",\n")).into_bytes())
}
