//! Axis names and calibration, from an array's own attributes and from the groups above it.

use std::iter::successors;

use serde_json::Value;

use super::group;
use crate::error::{Kind, Result};
use crate::format::json::{items, numbers};
use crate::format::metadata::split;
use crate::format::{Description, axes, ome};
use crate::storage::Storage;

/// How far above an array its multiscale group is looked for. `scale0/image` needs two.
const ANCESTORS: usize = 3;

pub(super) fn apply(
    storage: &dyn Storage,
    key: &str,
    document: &Value,
    own: &Value,
    description: &mut Description,
) -> Result<()> {
    let rank = description.axes.len();
    let names = [
        &document["dimension_names"],
        &own["_ARRAY_DIMENSIONS"],
        &own["axis_names"],
    ];
    if let Some(names) = names
        .into_iter()
        .map(items)
        .find(|names| names.len() == rank)
    {
        description.axes = axes::named(names.iter().map(Value::as_str));
    }
    calibrate_as_funlib(own, description);
    for (height, above) in successors(Some(key), |key| Some(split(key)?.0))
        .skip(1)
        .take(ANCESTORS)
        .enumerate()
    {
        match group::attributes(storage, above, description.format == "zarr3") {
            Ok(attributes) if ome::describe(&attributes, above, key, description) => break,
            Ok(_) => {}
            // Further up may lie outside the store, where a server answers as it likes.
            Err(error) if height > 0 && error.kind() == Kind::Io => {
                log::warn!("{error} (no calibration is taken from it)")
            }
            Err(error) => description.do_without(error)?,
        }
    }
    Ok(())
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
    let first = rank - steps.len();
    let offsets = numbers(&attributes["offset"]).filter(|offsets| offsets.len() == steps.len());
    for (number, axis) in description.axes[first..].iter_mut().enumerate() {
        let unit = attributes["units"]
            .get(number)
            .unwrap_or(&attributes["units"])
            .as_str();
        let corner = offsets.as_ref().map_or(0.0, |offsets| offsets[number]);
        axis.scale = axes::centred_scale(steps[number], corner + steps[number] / 2.0, unit);
        axis.scale
            .iter_mut()
            .for_each(|scale| scale.from_corner = true);
    }
}
