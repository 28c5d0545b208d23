//! The OME-NGFF attributes of a new image, and the entries of its levels.

use serde_json::{Value, json};

use super::Mapping;
use crate::error::{Result, fail};
use crate::format::create::{NewImage, coarser_placement, object};
use crate::index::{Axis, Channel, Dtype};

/// What a new image of version 0.6 calls its one coordinate system.
const SYSTEM: &str = "intrinsic";

/// The OME section of an image called `name`, whose one level is at `path`.
pub(in crate::format) fn section(image: &NewImage, version: &str, name: &str, path: &str) -> Value {
    let (steps, centres) = image.placement();
    let axes: Vec<_> = image.axes.iter().map(axis).collect();
    let mut multiscale = json!({"name": name});
    let transforms = if has_systems(version) {
        multiscale["coordinateSystems"] = json!([{"name": SYSTEM, "axes": axes}]);
        let (input, output) = (json!({"path": path}), json!({"name": SYSTEM}));
        sequence(&steps, &centres, input, output)
    } else {
        multiscale["axes"] = json!(axes);
        scale_and_translation(&steps, &centres)
    };
    multiscale["datasets"] = json!([{"path": path, "coordinateTransformations": transforms}]);

    // Up to 0.4 each part states its own version.
    let (mut section, mut label) = (json!({}), json!({}));
    if version == "0.4" {
        multiscale["version"] = json!(version);
        label["version"] = json!(version);
    } else {
        section["version"] = json!(version);
    }
    section["multiscales"] = json!([multiscale]);
    if image.is_labels {
        section["image-label"] = label;
    }
    if !image.channels.is_empty() {
        let channels = image.channels.iter().map(|it| channel(it, image.dtype));
        section["omero"] = json!({"channels": channels.collect::<Vec<_>>()});
    }
    section
}

fn has_systems(version: &str) -> bool {
    version.starts_with("0.6")
}

fn axis(axis: &Axis) -> Value {
    let mut entry = json!({"name": axis.name});
    match &*axis.name {
        "t" => entry["type"] = json!("time"),
        "c" => entry["type"] = json!("channel"),
        "z" | "y" | "x" => entry["type"] = json!("space"),
        _ => {}
    }
    if let Some(scale) = &axis.scale
        && let Some(unit) = scale.unit.as_deref()
    {
        entry["unit"] = json!(match (scale.length_unit(), unit) {
            (Some(length), _) if axis.name != "t" => length.name(),
            (_, "s" | "sec") => "second",
            (_, "ms") => "millisecond",
            (_, "min") => "minute",
            (_, "h") => "hour",
            _ => unit,
        });
    }
    entry
}

/// OME-NGFF asks for a colour and a window, so a channel without them is white over the type's range.
fn channel(channel: &Channel, dtype: Dtype) -> Value {
    let count = 2f64.powi(8 * dtype.size() as i32);
    let [low, high] = match dtype.kind() {
        'u' => [0.0, count - 1.0],
        'i' => [-count / 2.0, count / 2.0 - 1.0],
        _ => channel.range.unwrap_or([0.0, 1.0]),
    };
    let [start, end] = channel.range.unwrap_or([low, high]);
    let [red, green, blue] = channel.color.unwrap_or([255; 3]);
    let mut entry = json!({
        "color": format!("{red:02X}{green:02X}{blue:02X}"),
        "window": {"min": low.min(start), "max": high.max(end), "start": start, "end": end},
        "active": true,
    });
    if let Some(name) = &channel.name {
        entry["label"] = json!(name);
    }
    entry
}

fn scale_and_translation(steps: &[f64], centres: &[f64]) -> Value {
    json!([{"type": "scale", "scale": steps}, {"type": "translation", "translation": centres}])
}

fn sequence(steps: &[f64], centres: &[f64], input: Value, output: Value) -> Value {
    let transformations = scale_and_translation(steps, centres);
    json!([{
        "type": "sequence",
        "input": input,
        "output": output,
        "transformations": transformations,
    }])
}

/// Gives `level`, an entry of a multiscale's `datasets`, the transformations of one that is
/// `factors` times coarser than the entry `finest`, in the form that those of `finest` have.
pub(in crate::format) fn place_level(
    finest: &Value,
    level: &mut Value,
    factors: &[u64],
) -> Result<()> {
    // Before 0.4 there are no transformations.
    let Some(first) = finest["coordinateTransformations"].get(0) else {
        return Ok(());
    };
    let mut mapping = Mapping::identity(factors.len());
    if mapping
        .apply_all(&finest["coordinateTransformations"])
        .is_none()
    {
        fail!(
            Unsupported,
            "the coordinateTransformations of its finest level are not a scale and a translation \
             along each axis, so no coarser level can be placed; correct them"
        );
    }
    let Mapping {
        mut steps,
        mut centres,
        ..
    } = mapping;
    for (axis, &factor) in factors.iter().enumerate() {
        (steps[axis], centres[axis]) = coarser_placement(steps[axis], centres[axis], factor);
    }
    let level = object(Some(level))?;
    let output = first["output"].clone();
    level["coordinateTransformations"] = match &first["input"] {
        Value::Null => scale_and_translation(&steps, &centres),
        // Drafts of 0.6 name the level by a bare string.
        Value::String(_) => sequence(&steps, &centres, level["path"].clone(), output),
        _ => sequence(&steps, &centres, json!({"path": level["path"]}), output),
    };
    Ok(())
}
