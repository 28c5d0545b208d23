//! Hub: a dataset at the root of its bucket, whose members `0`, `1` ... are the levels.

use serde_json::json;

use super::INFO;
use crate::error::{Result, fail};
use crate::format::create::{
    Codec, Creator, Documents, Grouping, Layers, Level, Multiscale, NewImage,
};
use crate::format::metadata::{file_name, parent};
use crate::storage::join;

pub(super) const CREATOR: Creator = Creator {
    name: "hub",
    marks: &[(INFO, &["chunk_shape", "multiScale"])],
    ending: None,
    codecs: &["zlib", "gzip", "lz4", "none"],
    lacks: &[],
    lowest_voxel: None,
    has_fill_value: false,
    has_voxel_size: false,
    ome_versions: &[],
    grouping: Grouping::None,
    layers: Layers::None,
    describe,
    set_level,
};

fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
    let Codec { name, level } = image.codec;
    // Hub states a level as a fraction, which each codec scales in its own way.
    let fraction = match (name, f64::from(level)) {
        ("gzip", level) => level / 18.0,
        ("zlib", level) if level < 6.0 => level / 12.0,
        ("zlib", level) => ((level - 4.5) / 3.0).min(1.0),
        _ => 0.5,
    };
    let array = json!({
        "shape": image.level_shape(),
        "chunk_shape": image.chunk,
        "dtype": image.dtype.type_string(),
        "compress": if name == "none" { "default" } else { name },
        "compresslevel": fraction,
        "axes": image.axes.iter().map(|axis| &axis.name).collect::<Vec<_>>(),
    });
    let key = join(root, "0");
    documents.set(&join(&key, INFO), &array)?;
    let mut dataset = json!({"paths": {"0": "0"}, "multiScale": true});
    if image.is_labels {
        dataset["image-label"] = json!({});
    }
    documents.set(&join(root, INFO), &dataset)?;
    Ok(key)
}

fn set_level(image: &Multiscale, documents: &mut Documents, level: &Level) -> Result<String> {
    if image.finest.description().sample_rank.is_some() {
        fail!(
            Unsupported,
            "its samples differ in shape; import them with --pad"
        );
    }
    let key = image.numbered_key("", level.number)?;
    let existing = image.levels.get(level.number);
    let mut array = documents.require(&join(existing.unwrap_or(&image.levels[0]), INFO))?;
    array["shape"] = json!(level.shape);
    if existing.is_some() {
        documents.set(&join(&key, INFO), &array)?;
        return Ok(key);
    }
    documents.add(&join(&key, INFO), &array)?;
    let dataset_key = join(parent(&key), INFO);
    if let Some(mut dataset) = documents.get(&dataset_key)?
        && let Some(finest) = dataset["paths"]["0"].as_str()
    {
        dataset["paths"][file_name(&key)] = json!(join(parent(finest), file_name(&key)));
        documents.set(&dataset_key, &dataset)?;
    }
    Ok(key)
}
