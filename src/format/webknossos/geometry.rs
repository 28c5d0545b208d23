//! What a layer says about the axes, voxel size and channels of the array of one of its mags.

use std::collections::HashSet;

use serde_json::Value;

use super::Mag;
use crate::error::{Result, fail};
use crate::format::json::{self, items};
use crate::format::metadata::optional;
use crate::format::{Array, Description, axes};
use crate::index::{Axis, Region};
use crate::storage::join;

const SPATIAL: [&str; 3] = ["x", "y", "z"];

/// `axisOrder` counts in the order of the array's own metadata. Without it, an array that names no
/// axes is c, x, y, z in that order.
pub(super) fn name_axes(
    array: &dyn Array,
    layer: &Value,
    mag: &Mag,
    description: &mut Description,
) {
    let rank = description.axes.len();
    let mut names: Vec<String> = (0..rank).map(|number| format!("d{number}")).collect();
    if let Some(order) = mag.entry["axisOrder"].as_object() {
        let additional = items(&layer["additionalAxes"])
            .iter()
            .filter_map(|axis| Some((axis["name"].as_str()?, &axis["index"])));
        for (name, index) in
            additional.chain(order.iter().map(|(name, index)| (name.as_str(), index)))
        {
            if let Some(slot) = json::whole(index).and_then(|index| names.get_mut(index as usize)) {
                *slot = axes::safe_name(name).unwrap_or_else(|| slot.clone());
            }
        }
    } else if names_its_axes(array) || rank < 2 {
        return;
    } else {
        let usual = &["c", "x", "y", "z"][usize::from(rank < 4)..(rank + 1).min(4)];
        names.splice(rank - usual.len().., usual.iter().map(ToString::to_string));
    }
    if description.format == "n5" {
        names.reverse();
    }
    if names.iter().collect::<HashSet<_>>().len() != rank {
        description.warn("the axisOrder of its mag names an axis twice, and is not used");
    } else {
        for (axis, name) in description.axes.iter_mut().zip(names) {
            axis.name = name;
        }
    }
}

fn names_its_axes(array: &dyn Array) -> bool {
    let Description { axes, format, .. } = array.description();
    let (file, list) = match *format {
        "zarr3" => ("zarr.json", "dimension_names"),
        "zarr2" => (".zattrs", "_ARRAY_DIMENSIONS"),
        _ => ("attributes.json", "axes"),
    };
    let is_listed = || {
        json::read(&**array.storage(), &join(array.directory(), file))
            .is_ok_and(|it| it.is_some_and(|it| it[list].is_array()))
    };
    *axes != Axis::defaults(axes.len()) || is_listed()
}

pub(super) fn calibrate(scale: &Value, mag: &Mag, bounds: &Region, description: &mut Description) {
    let steps = description.voxel_size(scale.get("factor").unwrap_or(scale), "scale", 3..=3);
    let mut data = Region::whole(description.shape());
    for (number, axis) in description.axes.iter_mut().enumerate() {
        let Some(spatial) = SPATIAL.iter().position(|name| *name == axis.name) else {
            continue;
        };
        if let Some(steps) = &steps {
            let unit = scale["unit"].as_str().unwrap_or("nanometer");
            axis.scale = axes::grid_scale(
                steps[spatial] * mag.factors[spatial] as f64,
                axis.voxel_offset,
                unit,
            );
        }
        let len = data.end[number];
        let position = |at: u64| {
            (at as i64)
                .saturating_sub(axis.voxel_offset)
                .clamp(0, len as i64) as u64
        };
        (data.start[number], data.end[number]) = (
            position(bounds.start[spatial]),
            position(bounds.end[spatial]),
        );
    }
    description.data_region =
        (data != Region::whole(description.shape()) && data.count() > 0).then_some(data);
}

/// Layers that share an array each name their first channel in `channelIndex`. Narrows the
/// description to the layer's own channels, and says whether that leaves any out.
pub(super) fn select_channels(
    layer: &Value,
    mag: &Mag,
    description: &mut Description,
) -> Result<bool> {
    let Some(first) = optional::<u32>(mag.entry, "channelIndex")? else {
        return Ok(false);
    };
    let usual = if layer["elementClass"] == "uint24" {
        3
    } else {
        1
    };
    let count = optional::<u32>(layer, "numChannels")?.unwrap_or(usual);
    let (first, count) = (u64::from(first), u64::from(count));
    let axis = description.axes.iter().position(|axis| axis.name == "c");
    let stored = axis.map_or(1, |axis| description.shape()[axis]);
    if count == 0 || first + count > stored {
        fail!(
            Corrupt,
            "it takes {count} channels from channelIndex {first}, but its array has {stored}; repair the file"
        );
    }
    let Some(axis) = axis.filter(|_| count < stored) else {
        return Ok(false);
    };
    description.grid.shape[axis] = count;
    description.grid.offset[axis] = first;
    description.keeps_outside = true;
    description.fixed_metadata_reason = Some("it shares its array with other layers".into());
    if !description.channels.is_empty() {
        description.channels = description.channels[first as usize..][..count as usize].to_vec();
    }
    Ok(true)
}
