//! `.zarray` and an array's `zarr.json`, brought to one form.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::{Value, json};
use zarrs::array::chunk_key_encoding::V2ChunkKeyEncoding;
use zarrs::array::{
    ArrayMetadataV2, ArrayMetadataV3, ChunkKeyEncoding, DataType, FillValueMetadata,
};
use zarrs::metadata::v3::MetadataV3;

use crate::error::{Error, Result, error, fail};
use crate::format::{Description, json};
use crate::index::{Dtype, Grid};

pub(super) struct Metadata {
    /// Its grid is that of the stored objects, and has not been checked against the limits.
    pub(super) description: Description,
    pub(super) keys: ChunkKeyEncoding,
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
        let name = |codec: &'_ Value| {
            codec
                .get("name")
                .unwrap_or(codec)
                .as_str()
                .unwrap_or_default()
                .to_owned()
        };
        json::items(codecs)
            .iter()
            .map(|codec| Self::new(&name(codec), codec["configuration"].clone()))
            .collect()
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
        let mut metadata = match document["zarr_format"].as_u64() {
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
        let mut encoding = json!([metadata.keys.encode(&[0, 0]).as_str(), codecs]);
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
        let mut fields = document.as_object().cloned().unwrap_or_default();
        fields.retain(|name, value| name != "dimension_separator" || !value.is_null());
        let parsed = ArrayMetadataV2::deserialize(Value::Object(fields)).map_err(malformed)?;
        let mut codecs = vec![Codec::new(
            "bytes",
            json!({"endian": if big_endian { "big" } else { "little" }}),
        )];
        if document["order"] == "F" {
            codecs.insert(0, Codec::new("transpose", json!({"order": "F"})));
        }
        let listed = parsed.filters.iter().flatten().chain(&parsed.compressor);
        codecs.extend(listed.map(|codec| Codec::new(codec.id(), json!(codec.configuration()))));
        let keys = ChunkKeyEncoding::new(V2ChunkKeyEncoding::new(parsed.dimension_separator));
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
        let mut fields = document.as_object().cloned().unwrap_or_default();
        fields.retain(|_, value| !value.is_null());
        fields.insert("fill_value".into(), 0.into());
        let parsed = ArrayMetadataV3::deserialize(Value::Object(fields)).map_err(malformed)?;
        let extensions = parsed
            .additional_fields
            .iter()
            .filter(|(_, field)| field.must_understand());
        let transformers = parsed.storage_transformers.iter().map(MetadataV3::name);
        if let Some(name) = extensions
            .map(|(name, _)| name.as_str())
            .chain(transformers)
            .next()
        {
            fail!(
                Unsupported,
                "it needs the extension '{name}', which is not supported; rewrite it without"
            );
        }
        let keys =
            ChunkKeyEncoding::from_metadata(&parsed.chunk_key_encoding).map_err(malformed)?;
        if !["default", "v2"].contains(&parsed.chunk_key_encoding.name()) {
            fail!(
                Unsupported,
                "its chunk key encoding '{}' is not supported",
                parsed.chunk_key_encoding.name()
            );
        }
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
    description.fill = fill_value(fill, dtype).ok_or_else(|| {
        malformed(format_args!(
            "its fill_value {} is not a {dtype}",
            brief(fill)
        ))
    })?;
    Ok(description)
}

fn fill_value(fill: &Value, dtype: Dtype) -> Option<Vec<u8>> {
    // Writers are loose about the JSON type: 0.0 for an integer, 1 for a bool, 0 for a complex number.
    let fill = match (dtype.kind(), fill.as_f64()) {
        _ if fill.is_null() => return Some(vec![0; dtype.size()]),
        ('b', Some(number)) => json!(number != 0.0),
        ('i' | 'u', Some(number)) if fill.is_f64() && number as i64 as f64 == number => {
            json!(number as i64)
        }
        ('c', _) if !fill.is_array() => json!([fill, 0]),
        _ => fill.clone(),
    };
    let data_type = DataType::from_metadata(&MetadataV3::new(dtype.name())).ok()?;
    Some(
        data_type
            .fill_value_v3(&FillValueMetadata::deserialize(fill).ok()?)
            .ok()?
            .as_ne_bytes()
            .to_vec(),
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

fn brief(value: &Value) -> String {
    format!("{:.100}", value.to_string())
}
