//! Axis names and calibration, from an array's own attributes and from the groups above it.

use serde_json::Value;

use super::group;
use crate::error::{Kind, Result};
use crate::format::json::{items, numbers};
use crate::format::metadata::split;
use crate::format::{Description, axes, ome};
use crate::storage::Storage;

/// How far above an array its multiscale group is looked for. `scale0/image` needs two.
const ANCESTORS: usize = 3;
/// Attributes of N5 and HDF5 that converters copy into Zarr, where their order of axes is in doubt.
const OTHER_CALIBRATIONS: [&str; 4] = [
    "transform",
    "pixelResolution",
    "pixelWidth",
    "element_size_um",
];

pub(super) fn apply(
    storage: &dyn Storage,
    key: &str,
    document: &Value,
    own: &Value,
    description: &mut Description,
) -> Result<()> {
    let own_names = name_axes(document, own, description).then(|| names_of(description));
    calibrate_as_tensorstore(own, description);
    calibrate_as_funlib(own, description);
    warn_of_other_values(own, description);

    let mut group = key;
    for height in 0..ANCESTORS {
        let Some((above, _)) = split(group) else {
            break;
        };
        group = above;
        match group::attributes(storage, group, description.format == "zarr3") {
            Ok(attributes) => {
                if ome::describe(&attributes, group, key, description) {
                    break;
                }
                if height == 0 && attributes["multiscales"]["layout"].is_array() {
                    description
                        .warn("the multiscales of its group are not OME's, and are not used");
                }
            }
            // Further up may lie outside the store, where a server answers as it likes.
            Err(error) if height > 0 && error.kind() == Kind::Io => {
                log::warn!("{error} (no calibration is taken from it)")
            }
            Err(error) => description.do_without(error)?,
        }
    }
    let used = names_of(description);
    if let Some(own) =
        own_names.filter(|own| *own != used && own.iter().all(|it| used.contains(it)))
    {
        description.warn(format_args!(
            "it names its axes {}, but its group says {}, which is used; correct one of them",
            own.join(","),
            used.join(",")
        ));
    }
    if description.axes.iter().all(|axis| axis.scale.is_none())
        && let Some(field) = OTHER_CALIBRATIONS.iter().find(|it| own.get(it).is_some())
    {
        description.warn(format_args!(
            "the voxel size in its \"{field}\" is not used"
        ));
    }
    Ok(())
}

/// xarray and NetCDF readers show such an array's values multiplied, shifted or unsigned.
fn warn_of_other_values(own: &Value, description: &mut Description) {
    let differs = |field: &str, neutral: f64| own[field].as_f64().is_some_and(|it| it != neutral);
    let is_signed = description.dtype.kind() == 'i';
    for (field, matters) in [
        ("scale_factor", differs("scale_factor", 1.0)),
        ("add_offset", differs("add_offset", 0.0)),
        ("_Unsigned", is_signed && own["_Unsigned"] == "true"),
    ] {
        if matters {
            description.warn(format_args!(
                "its \"{field}\" of {} is not applied: the values are shown as they are stored",
                own[field]
            ));
        }
    }
}

fn names_of(description: &Description) -> Vec<String> {
    description.axes.iter().map(|it| it.name.clone()).collect()
}

/// Says whether the array names its axes itself.
fn name_axes(document: &Value, own: &Value, description: &mut Description) -> bool {
    let conventions = [
        (document, "dimension_names"),
        (own, "_ARRAY_DIMENSIONS"),
        (own, "axis_names"),
    ];
    for (owner, field) in conventions {
        let names = items(&owner[field]);
        if names.len() == description.axes.len() {
            description.axes = axes::named(names.iter().map(Value::as_str));
            return names.iter().all(Value::is_string);
        }
        if !names.is_empty() {
            description.warn(format_args!(
                "its \"{field}\" do not give one name for each axis, and are not used; correct them"
            ));
        }
    }
    false
}

/// `dimension_units` has a text such as `4 nm`, or null, for each axis.
fn calibrate_as_tensorstore(attributes: &Value, description: &mut Description) {
    let stated = items(&attributes["dimension_units"]);
    if stated.len() != description.axes.len() {
        return;
    }
    for (axis, length) in description.axes.iter_mut().zip(stated) {
        let Some(text) = length.as_str() else {
            continue;
        };
        let number = text.trim_end_matches(char::is_alphabetic);
        let step = match number.trim() {
            "" => Some(1.0),
            digits => digits.parse().ok(),
        };
        let unit = &text[number.len()..];
        if let Some(step) = step.filter(|_| !text.is_empty()) {
            axis.scale = axes::corner_scale(step, 0.0, Some(unit));
        }
    }
}

/// `resolution` or `voxel_size`, with `offset` and `units`, cover the last axes: channels come first.
fn calibrate_as_funlib(attributes: &Value, description: &mut Description) {
    let rank = description.axes.len();
    // Other programs use these names too, but not for lists.
    let Some(field) = ["voxel_size", "resolution"]
        .into_iter()
        .find(|field| attributes[field].is_array())
    else {
        return;
    };
    let Some(steps) = description.voxel_size(&attributes[field], field, 1..=rank) else {
        return;
    };
    let offsets = numbers(&attributes["offset"]).filter(|offsets| offsets.len() == steps.len());
    if offsets.is_none() && attributes["offset"].is_array() {
        description.warn(format_args!(
            "its \"offset\" does not give a number for each of \"{field}\", and is not used; correct it"
        ));
    }
    let units = &attributes["units"];
    let first = rank - steps.len();
    for (number, axis) in description.axes[first..].iter_mut().enumerate() {
        let unit = units.get(number).unwrap_or(units).as_str();
        let corner = offsets.as_ref().map_or(0.0, |offsets| offsets[number]);
        axis.scale = axes::corner_scale(steps[number], corner, unit);
    }
}
