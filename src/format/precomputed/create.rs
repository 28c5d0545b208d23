//! Neuroglancer precomputed, unsharded.

use serde_json::{Value, json};

use super::{INFO, resolution};
use crate::error::{Result, fail};
use crate::format::create::{
    Creator, Documents, Grouping, Layers, Level, Multiscale, NewImage, not_multiscale, object, xyz,
};
use crate::format::json;
use crate::format::metadata::parent;
use crate::index::{Axis, Dtype};
use crate::storage::join;

pub(super) const CREATOR: Creator = Creator {
    name: "precomputed",
    marks: &[(INFO, &["scales"])],
    ending: None,
    codecs: &["none", "compressed_segmentation", "png"],
    lacks: &[
        Dtype::Bool,
        Dtype::F16,
        Dtype::C64,
        Dtype::C128,
        Dtype::F64,
        Dtype::I64,
    ],
    lowest_voxel: Some(i32::MIN as i64),
    has_fill_value: false,
    has_voxel_size: true,
    ome_versions: &[],
    grouping: Grouping::None,
    layers: Layers::None,
    describe,
    set_level,
};

fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
    let mut scale = json!({"chunk_sizes": [xyz(&image.chunk)], "encoding": image.codec.name});
    match image.codec.name {
        "none" => scale["encoding"] = json!("raw"),
        "png" => scale["png_level"] = json!(image.codec.level),
        _ => scale["compressed_segmentation_block_size"] = json!([8, 8, 8]),
    }
    let name = place(
        &mut scale,
        &xyz(&image.nanometres()),
        &image.axes,
        &image.mag,
    );
    scale["size"] = json!(xyz(&image.level_shape()));
    let info = json!({
        "@type": "neuroglancer_multiscale_volume",
        "type": if image.is_labels { "segmentation" } else { "image" },
        "data_type": image.dtype.name(),
        "num_channels": image.channel_count(),
        "scales": [scale],
    });
    documents.set(&join(root, INFO), &info)?;
    Ok(join(root, &name))
}

fn voxel_offset(axes: &[Axis], factors: &[u64]) -> Value {
    let offsets = axes
        .iter()
        .zip(factors)
        .map(|(axis, &factor)| axis.voxel_offset.div_euclid(factor as i64));
    json!(xyz(&offsets.collect::<Vec<_>>()))
}

/// Makes `scale` the one that is `factors` times coarser than `resolution`, and gives its key.
fn place(scale: &mut Value, resolution: &[f64], axes: &[Axis], factors: &[u64]) -> String {
    let resolution: Vec<_> = resolution
        .iter()
        .zip(xyz(factors))
        .map(|(edge, factor)| edge * factor as f64)
        .collect();
    let name = resolution
        .iter()
        .map(f64::to_string)
        .collect::<Vec<_>>()
        .join("_");
    scale["key"] = json!(name);
    scale["resolution"] = json!(resolution);
    scale["voxel_offset"] = voxel_offset(axes, factors);
    name
}

fn set_level(image: &Multiscale, documents: &mut Documents, level: &Level) -> Result<String> {
    let mut root = parent(&image.levels[0]);
    while !root.is_empty() && documents.storage().stat(&join(root, INFO))?.is_none() {
        root = parent(root);
    }
    let mut info = documents.require(&join(root, INFO))?;
    let Some(scales) = info["scales"].as_array_mut() else {
        return not_multiscale();
    };
    if let Some(scale) = scales
        .iter()
        .find(|scale| level.number > 0 && resolution(scale).is_none())
    {
        fail!(
            Corrupt,
            "the resolution of scale {} is not three numbers above zero; correct it",
            scale["key"]
        );
    }
    let find = |scales: &[Value], key: &str| {
        scales.iter().position(|scale| {
            scale["key"]
                .as_str()
                .is_some_and(|name| join(root, name.trim_end_matches('/')) == key)
        })
    };
    let existing = image.levels.get(level.number);
    let Some(number) = find(scales, existing.unwrap_or(&image.levels[0])) else {
        return not_multiscale();
    };
    let axes = &image.finest.description().axes;
    let (mut scale, size) = (
        object(scales.get_mut(number))?.clone(),
        json!(xyz(level.shape)),
    );
    let key = if let Some(key) = existing {
        let offset = scale
            .get("voxel_offset")
            .map_or(json!([0, 0, 0]), json::with_whole_numbers);
        if offset != voxel_offset(axes, level.factors) {
            fail!(
                Unsupported,
                "the voxel_offset of scale {} does not follow from the finest; remove that scale",
                scale["key"]
            );
        }
        if json::with_whole_numbers(&scale["size"]) != size && !scale["sharding"].is_null() {
            fail!(
                Unsupported,
                "the sharded scale {} cannot change its size; import into a new store",
                scale["key"]
            );
        }
        scales[number]["size"] = size;
        key.clone()
    } else {
        let resolution = resolution(&scale).unwrap_or_default();
        let key = join(root, &place(&mut scale, &resolution, axes, level.factors));
        scale["size"] = size;
        scale["chunk_sizes"] = json!([scale["chunk_sizes"][0]]);
        if let Some(entries) = scale.as_object_mut() {
            entries.shift_remove("sharding");
            entries.shift_remove("locked");
        }
        if find(scales, &key).is_none() {
            scales.push(scale);
        }
        key
    };
    documents.set(&join(root, INFO), &info)?;
    Ok(key)
}
