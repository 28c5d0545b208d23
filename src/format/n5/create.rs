//! N5 in n5-viewer's layout, with COSEM's `transform` where there is an origin to state.

use serde_json::{Value, json};

use super::calibration::lists_fastest_first;
use super::{ATTRIBUTES, imagej};
use crate::error::Result;
use crate::format::create::{
    Codec, Creator, Documents, Grouping, Layers, Level, Multiscale, NewImage, coarser_placement,
    reversed,
};
use crate::format::metadata::{file_name, parent};
use crate::format::{json, ome};
use crate::index::{Axis, Dtype, Scale};
use crate::storage::join;

pub(super) const CREATOR: Creator = Creator {
    name: "n5",
    marks: &[(ATTRIBUTES, &["n5", "blockSize"])],
    ending: Some("n5"),
    codecs: &["gzip", "zstd", "zlib", "blosc", "bzip2", "xz", "none"],
    lacks: &[Dtype::Bool, Dtype::F16, Dtype::C64, Dtype::C128],
    lowest_voxel: None,
    has_fill_value: false,
    has_voxel_size: true,
    ome_versions: &[],
    grouping: Grouping::None,
    layers: Layers::Groups(|_, root, name, _| Ok(join(root, name))),
    describe,
    set_level,
};

fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
    let Codec { name, level } = image.codec;
    let compression = match name {
        "none" => json!({"type": "raw"}),
        "gzip" | "zlib" => json!({"type": "gzip", "level": level, "useZlib": name == "zlib"}),
        "bzip2" => json!({"type": name, "blockSize": level}),
        "xz" => json!({"type": name, "preset": level}),
        "blosc" => {
            json!({"type": name, "cname": "lz4", "clevel": level, "shuffle": 1, "blocksize": 0})
        }
        _ => json!({"type": name, "level": level}),
    };
    let mut dataset = json!({
        "dimensions": reversed(&image.level_shape()),
        "blockSize": reversed(&image.chunk),
        "dataType": image.dtype.name(),
        "compression": compression,
        "axes": image.axes.iter().rev().map(|axis| &axis.name).collect::<Vec<_>>(),
    });
    // `pixelResolution` covers the last axes, as far as they share a unit.
    let last = &image.axes[image.axes.len() - 1];
    let plain = image
        .axes
        .iter()
        .rev()
        .take_while(|axis| axis.scale.is_some() && unit(axis) == unit(last))
        .count();
    let (steps, centres) = image.placement();
    if plain > 0 {
        dataset["pixelResolution"] =
            json!({"dimensions": reversed(&steps)[..plain], "unit": unit(last)});
    }
    let calibrated = || {
        image
            .axes
            .iter()
            .zip(&centres)
            .filter(|(axis, _)| axis.scale.is_some())
    };
    if calibrated().count() > plain || calibrated().any(|(_, centre)| *centre != 0.0) {
        dataset["transform"] = transform(&image.axes, &image.mag);
    }
    let key = join(root, "s0");
    documents.set(&join(&key, ATTRIBUTES), &dataset)?;
    let mut group = json!({"n5": "2.0.0", "multiScale": true});
    if image.is_labels {
        group["image-label"] = json!({});
    }
    documents.set(&join(root, ATTRIBUTES), &group)?;
    Ok(key)
}

fn unit(axis: &Axis) -> &str {
    let Some(scale) = &axis.scale else { return "" };
    scale
        .length_unit()
        .map(|unit| unit.symbol())
        .or(scale.unit.as_deref())
        .unwrap_or_default()
}

fn transform(axes: &[Axis], factors: &[u64]) -> Value {
    let place = |(axis, &factor): (&Axis, &u64)| {
        let (step, centre) = axis
            .scale
            .as_ref()
            .map_or((1.0, 0.0), |&Scale { step, centre, .. }| (step, centre));
        coarser_placement(step, centre, factor)
    };
    let (scale, translate): (Vec<_>, Vec<_>) = axes.iter().zip(factors).map(place).unzip();
    let (names, units): (Vec<_>, Vec<_>) = axes.iter().map(|axis| (&axis.name, unit(axis))).unzip();
    json!({"axes": names, "scale": scale, "translate": translate, "units": units})
}

fn set_level(image: &Multiscale, documents: &mut Documents, level: &Level) -> Result<String> {
    let key = image.numbered_key("s", level.number)?;
    let is_new = level.number >= image.levels.len();
    let finest = documents.require(&join(&image.levels[0], ATTRIBUTES))?;
    let mut dataset = if is_new {
        finest.clone()
    } else {
        documents.require(&join(&key, ATTRIBUTES))?
    };
    dataset["dimensions"] = json!(reversed(level.shape));
    if level.number == 0 {
        documents.set(&join(&key, ATTRIBUTES), &dataset)?;
        return Ok(key);
    }
    let own = json::integers(&finest["downsamplingFactors"]).unwrap_or_default();
    let factors = level.factors.iter().rev().enumerate();
    let factors: Vec<_> = factors
        .map(|(axis, factor)| factor.saturating_mul(*own.get(axis).unwrap_or(&1)))
        .collect();
    // An existing level without factors may state a resolution that is already scaled.
    if is_new || dataset.get("downsamplingFactors").is_some() {
        dataset["downsamplingFactors"] = json!(factors);
    }
    if dataset.get("transform").or(dataset.get("offset")).is_some() {
        dataset["transform"] = transform(&image.finest.description().axes, level.factors);
    }
    if is_new {
        let axes = &image.finest.description().axes;
        imagej::coarsen(&mut dataset, axes, level.factors, level.shape);
        // Fiji repeats a level's OME transformations in the level itself.
        ome::create::place_level(&finest, &mut dataset, &reversed(level.factors))?;
        documents.add(&join(&key, ATTRIBUTES), &dataset)?;
    } else {
        documents.set(&join(&key, ATTRIBUTES), &dataset)?;
    }

    let group_key = join(parent(&key), ATTRIBUTES);
    let Some(mut group) = documents.get(&group_key)? else {
        return Ok(key);
    };
    let mut listed = json!({"path": file_name(&key)});
    if let Some(transform) = dataset.get("transform") {
        listed["transform"] = transform.clone();
    }
    let multiscale = &ome::section(&group)["multiscales"][0];
    let in_list_order = if lists_fastest_first(multiscale) {
        reversed(level.factors)
    } else {
        level.factors.to_vec()
    };
    ome::create::place_level(&multiscale["datasets"][0], &mut listed, &in_list_order)?;
    for (pointer, entry) in [
        ("/scales", json!(factors)),
        ("/downsamplingFactors", json!(factors)),
        ("/multiscales/0/datasets", listed.clone()),
        ("/ome/multiscales/0/datasets", listed),
    ] {
        if let Some(list) = group.pointer_mut(pointer).and_then(Value::as_array_mut)
            && list.len() == level.number
            && !list[0].is_number()
        {
            list.push(entry);
        }
    }
    documents.set(&group_key, &group)?;
    Ok(key)
}
