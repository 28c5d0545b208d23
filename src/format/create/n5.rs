//! N5 in n5-viewer's layout, with COSEM's `transform` where there is an origin to state.

use serde_json::{Value, json};

use super::{
    Codec, Documents, Level, Multiscale, NewImage, coarser_placement, file_name, parent, reversed,
};
use crate::error::Result;
use crate::index::{Axis, Scale};
use crate::storage::join;

const ATTRIBUTES: &str = "attributes.json";

pub(super) fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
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

pub(super) fn set_level(
    image: &Multiscale,
    documents: &mut Documents,
    level: &Level,
) -> Result<String> {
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
        return documents
            .set(&join(&key, ATTRIBUTES), &dataset)
            .map(|()| key);
    }
    let own: Vec<u64> =
        serde_json::from_value(finest["downsamplingFactors"].clone()).unwrap_or_default();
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
        documents.add(&join(&key, ATTRIBUTES), &dataset)
    } else {
        documents.set(&join(&key, ATTRIBUTES), &dataset)
    }?;

    let group_key = join(parent(&key), ATTRIBUTES);
    let Some(mut group) = documents.get(&group_key)? else {
        return Ok(key);
    };
    let mut listed = json!({"path": file_name(&key)});
    if let Some(transform) = dataset.get("transform") {
        listed["transform"] = transform.clone();
    }
    for (pointer, entry) in [
        ("/scales", json!(factors)),
        ("/downsamplingFactors", json!(factors)),
        ("/multiscales/0/datasets", listed),
    ] {
        if let Some(list) = group.pointer_mut(pointer).and_then(Value::as_array_mut)
            && list.len() == level.number
            && !list[0].is_number()
        {
            list.push(entry);
        }
    }
    documents.set(&group_key, &group).map(|()| key)
}
