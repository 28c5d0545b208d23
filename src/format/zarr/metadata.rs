//! `.zarray` and an array's `zarr.json`, brought to one form.

use std::fmt::Display;

use serde_json::{Value, json};

use super::fill;
use super::keys::ChunkKeys;
use crate::error::{Error, Result, error, fail};
use crate::format::{Description, json};
use crate::index::{Dtype, Grid};

/// The fields that Zarr 3 defines for an array, beside those of every node.
const ARRAY_FIELDS: [&str; 8] = [
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "storage_transformers",
    "dimension_names",
];

pub(super) struct Metadata {
    /// Its grid is that of the stored objects, and has not been checked against the limits.
    pub(super) description: Description,
    pub(super) keys: ChunkKeys,
    /// In the order of encoding.
    pub(super) codecs: Vec<Codec>,
}

/// One codec of either version. The name has no `numcodecs.` in front.
#[derive(Clone)]
pub(super) struct Codec {
    pub(super) name: String,
    pub(super) settings: Value,
}

impl Codec {
    fn new(name: &str, settings: Value) -> Self {
        Self {
            name: name.strip_prefix("numcodecs.").unwrap_or(name).to_owned(),
            settings,
        }
    }

    /// A list of version 3 codecs.
    pub(super) fn list(codecs: &Value) -> Vec<Self> {
        let parse = |codec: &Value| {
            let name = name_of(codec).unwrap_or_default();
            Self::new(name, codec["configuration"].clone())
        };
        json::items(codecs).iter().map(parse).collect()
    }

    /// A filter or compressor of version 2, whose settings lie beside its `id`.
    fn version_2(codec: &Value) -> Result<Self> {
        let (Some(id), Some(fields)) = (codec["id"].as_str(), codec.as_object()) else {
            return Err(malformed(format_args!(
                "its codec {} has no id",
                brief(codec)
            )));
        };
        let mut settings = fields.clone();
        settings.shift_remove("id");
        Ok(Self::new(id, settings.into()))
    }

    /// For the codecs that arrange voxels, where a setting that is passed over could move them.
    pub(super) fn check_settings(&self, known: &[&str]) -> Result<()> {
        check_settings(&format!("codec '{}'", self.name), &self.settings, known)
    }

    pub(super) fn misconfigured(&self, setting: &str) -> Error {
        malformed(format_args!(
            "codec '{}' cannot have {} as its {setting}",
            self.name,
            brief(&self.settings[setting])
        ))
    }
}

impl Metadata {
    pub(super) fn parse(document: &Value) -> Result<Self> {
        let mut metadata = match json::whole(&document["zarr_format"]) {
            Some(2) => Self::version_2(document)?,
            Some(3) => Self::version_3(document)?,
            _ => fail!(
                Unsupported,
                "its zarr_format is {}; slicefs reads 2 and 3",
                brief(&document["zarr_format"])
            ),
        };
        let codecs: Vec<_> = metadata
            .codecs
            .iter()
            .map(|codec| json!([codec.name, codec.settings]))
            .collect();
        let mut encoding = json!([metadata.keys.key(&[0, 0]), codecs]);
        encoding.sort_all_objects();
        metadata.description.encoding = encoding.to_string();
        Ok(metadata)
    }

    fn version_2(document: &Value) -> Result<Self> {
        let dtype = &document["dtype"];
        let (dtype, big_endian) = dtype
            .as_str()
            .and_then(Dtype::from_type_string)
            .ok_or_else(|| not_numeric(dtype))?;
        let description = describe("zarr2", document, &document["chunks"], dtype)?;
        let mut codecs = Vec::new();
        match document["order"].as_str() {
            Some("C") => {}
            Some("F") => codecs.push(Codec::new("transpose", json!({"order": "F"}))),
            _ => {
                return Err(malformed(format_args!(
                    "its order {} is neither C nor F",
                    brief(&document["order"])
                )));
            }
        }
        let endian = if big_endian { "big" } else { "little" };
        codecs.push(Codec::new("bytes", json!({"endian": endian})));
        let filters = &document["filters"];
        if !filters.is_null() && !filters.is_array() {
            return Err(malformed("its filters are not a list"));
        }
        for filter in json::items(filters) {
            codecs.push(Codec::version_2(filter)?);
        }
        if !document["compressor"].is_null() {
            codecs.push(Codec::version_2(&document["compressor"])?);
        }
        let rank = description.shape().len();
        let keys = ChunkKeys::version_2(&document["dimension_separator"], rank)?;
        Ok(Self {
            description,
            keys,
            codecs,
        })
    }

    fn version_3(document: &Value) -> Result<Self> {
        let dtype = document["data_type"]
            .get("name")
            .unwrap_or(&document["data_type"]);
        let dtype = dtype
            .as_str()
            .and_then(Dtype::from_name)
            .ok_or_else(|| not_numeric(dtype))?;
        let grid = &document["chunk_grid"];
        if grid["name"] != "regular" {
            fail!(
                Unsupported,
                "its chunk grid {} is not supported; rechunk it to a regular one",
                brief(&grid["name"])
            );
        }
        let description = describe(
            "zarr3",
            document,
            &grid["configuration"]["chunk_shape"],
            dtype,
        )?;
        check_settings("chunk grid", &grid["configuration"], &["chunk_shape"])?;
        if document["node_type"] != "array" {
            return Err(malformed(format_args!(
                "its node_type {} is neither array nor group",
                brief(&document["node_type"])
            )));
        }
        check_extensions(document, &ARRAY_FIELDS)?;
        if let Some(transformer) = json::items(&document["storage_transformers"]).first() {
            return Err(needs_extension(name_of(transformer).unwrap_or_default()));
        }
        let keys = ChunkKeys::version_3(&document["chunk_key_encoding"])?;
        Ok(Self {
            description,
            keys,
            codecs: Codec::list(&document["codecs"]),
        })
    }
}

fn describe(
    format: &'static str,
    document: &Value,
    chunks: &Value,
    dtype: Dtype,
) -> Result<Description> {
    let lengths = |name, list| {
        json::integers(list).ok_or_else(|| {
            malformed(format_args!(
                "its {name} {} is not a list of 64-bit lengths",
                brief(list)
            ))
        })
    };
    let grid = Grid::new(
        &lengths("shape", &document["shape"])?,
        &lengths("chunk shape", chunks)?,
    );
    let mut description = Description::new(format, grid, dtype);
    // A shard may be far larger than a chunk, so its size is checked once the two are told apart.
    let mut unit = description.clone();
    if unit.grid.cell.len() == unit.grid.shape.len() && !unit.grid.cell.contains(&0) {
        unit.grid.cell.fill(1);
    }
    unit.check_limits()?;
    let fill = &document["fill_value"];
    description.fill = fill::parse(fill, dtype).ok_or_else(|| {
        malformed(format_args!(
            "its fill_value {} is not a {dtype}",
            brief(fill)
        ))
    })?;
    Ok(description)
}

/// The name of a Zarr 3 extension, which is an object or, without settings, a bare string.
pub(super) fn name_of(extension: &Value) -> Option<&str> {
    extension.get("name").unwrap_or(extension).as_str()
}

/// Refuses a Zarr 3 document with a field beyond `known`, unless the field says that it is optional.
pub(super) fn check_extensions(document: &Value, known: &[&str]) -> Result<()> {
    const COMMON: [&str; 3] = ["zarr_format", "node_type", "attributes"];
    let Some(fields) = document.as_object() else {
        return Ok(());
    };
    for (name, value) in fields {
        let is_known = COMMON.contains(&name.as_str()) || known.contains(&name.as_str());
        if !is_known && !value.is_null() && value["must_understand"] != false {
            return Err(needs_extension(name));
        }
    }
    Ok(())
}

pub(super) fn check_settings(owner: &str, settings: &Value, known: &[&str]) -> Result<()> {
    let Some(settings) = settings.as_object() else {
        return Ok(());
    };
    match settings.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => fail!(
            Unsupported,
            "its {owner} has the setting '{name:.100}', which is not supported; rewrite it without"
        ),
        None => Ok(()),
    }
}

fn needs_extension(name: &str) -> Error {
    error!(
        Unsupported,
        "it needs the extension '{name:.100}', which is not supported; rewrite it without"
    )
}

fn not_numeric(dtype: &Value) -> Error {
    error!(
        Unsupported,
        "its dtype {} is not supported; only bool, integer, float and complex arrays are",
        brief(dtype)
    )
}

pub(super) fn malformed(cause: impl Display) -> Error {
    error!(
        Corrupt,
        "{cause:.300}; correct the metadata",
        cause = cause.to_string()
    )
}

pub(super) fn brief(value: &Value) -> String {
    format!("{:.100}", value.to_string())
}
