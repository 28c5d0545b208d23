//! The attributes that Fiji's N5 export calls "ImageJ". The data is in ImageJ's order, x, y, c, z, t,
//! without the axes of length 1.

use serde_json::{Value, json};

use crate::format::axes::centred_scale;
use crate::format::{Description, json};
use crate::index::Axis;

/// Each spatial axis, with the fields of its voxel size and its origin.
const SPATIAL: [(&str, &str, &str); 3] = [
    ("x", "pixelWidth", "xOrigin"),
    ("y", "pixelHeight", "yOrigin"),
    ("z", "pixelDepth", "zOrigin"),
];
/// The other axes, fastest first, with the field of their length.
const COUNTED: [(&str, &str); 3] = [("c", "numChannels"), ("z", "numSlices"), ("t", "numFrames")];
/// ImageJ's number for an image of packed colours.
const COLOR_RGB: u64 = 4;

pub(super) fn name_axes(attributes: &Value, description: &mut Description) {
    if COUNTED.iter().all(|(_, field)| attributes[field].is_null()) {
        return;
    }
    let rank = description.axes.len();
    let mut names = vec!["x", "y"];
    for (name, field) in COUNTED {
        if rank == 5 || json::whole(&attributes[field]).is_some_and(|len| len > 1) {
            names.push(name);
        }
    }
    if names.len() == rank {
        description.axes = names.into_iter().rev().map(Axis::named).collect();
    } else if names.len() > 2 || rank > 3 {
        description.warn(format_args!(
            "its numChannels, numSlices and numFrames do not fit its {rank} axes, and are not used"
        ));
    }
}

pub(super) fn calibrate(attributes: &Value, description: &mut Description) {
    if json::whole(&attributes["ImagePlusType"]) == Some(COLOR_RGB) {
        description.warn("each of its voxels is a colour that ImageJ packed into one number");
    }
    let unit = attributes["pixelUnit"].as_str();
    let is_uncalibrated =
        matches!(unit, Some("pixel" | "pixels")) && attributes["pixelWidth"] == 1.0;
    for axis in &mut description.axes {
        if axis.name == "t" {
            let interval = attributes["frameInterval"].as_f64();
            axis.scale = interval.and_then(|interval| centred_scale(interval, 0.0, None));
        } else if let Some((_, size, origin)) = SPATIAL.iter().find(|it| it.0 == axis.name)
            && let Some(step) = attributes[size].as_f64().filter(|_| !is_uncalibrated)
        {
            // ImageJ's origin is the index of the voxel that lies at 0.
            let centre = 0.0 - attributes[origin].as_f64().unwrap_or(0.0) * step;
            axis.scale = centred_scale(step, centre, unit);
        }
    }
}

/// Turns a copy of the finest level's attributes into those of a coarser level.
pub(super) fn coarsen(attributes: &mut Value, axes: &[Axis], factors: &[u64], shape: &[u64]) {
    if attributes["pixelWidth"].is_null() && attributes["numSlices"].is_null() {
        return;
    }
    for (number, axis) in axes.iter().enumerate() {
        let factor = factors[number] as f64;
        if let Some((_, size, origin)) = SPATIAL.iter().find(|it| it.0 == axis.name)
            && let Some(step) = attributes[size].as_f64()
        {
            let index = attributes[origin].as_f64().unwrap_or(0.0);
            attributes[size] = json!(step * factor);
            attributes[origin] = json!((index - (factor - 1.0) / 2.0) / factor);
        }
        if let Some((_, field)) = COUNTED.iter().find(|it| it.0 == axis.name) {
            attributes[field] = json!(shape[number]);
        }
    }
    // An axis that has shrunk to one voxel could not be told from the counts.
    if attributes["axes"].is_null() {
        attributes["axes"] = axes.iter().rev().map(|axis| &*axis.name).collect();
    }
}
