//! Axis names, voxel sizes and pyramids. N5 itself has none, so every program has its convention.
//! The first that a dataset follows counts: COSEM's `transform`, OME-NGFF, the `pixelResolution` or
//! `resolution` of n5-viewer and Neuroglancer, and ImageJ's fields.

use std::collections::HashSet;

use serde_json::Value;

use super::{ATTRIBUTES, imagej};
use crate::error::Result;
use crate::format::axes::{centred_scale, safe_name};
use crate::format::json::{self, items, numbers};
use crate::format::metadata::{is_within, pyramid, resolve, split};
use crate::format::{Description, Pyramid, ome};
use crate::index::{Axis, Channel, Scale};
use crate::storage::{Storage, join};

const MOST_LEVELS: usize = 64;
/// The last major version of N5 that slicefs knows.
const LAST_VERSION: u64 = 4;
/// How far above a dataset's group the root of its store, which states the version, is looked for.
const ANCESTORS: usize = 3;

pub(super) fn apply(
    storage: &dyn Storage,
    key: &str,
    own: &Value,
    description: &mut Description,
) -> Result<()> {
    let (group, name) = split(key).unwrap_or_default();
    let parent = match json::read(storage, &join(group, ATTRIBUTES)) {
        Ok(parent) => parent.unwrap_or_default(),
        Err(error) => {
            description.do_without(error)?;
            Value::Null
        }
    };
    let parent = &parent;
    check_version(storage, group, [own, parent], description);

    let listed = items(&ome::section(parent)["multiscales"][0]["datasets"]);
    let key_of =
        |level: &Value| resolve(group, level["path"].as_str()?).filter(|key| is_within(key, group));
    let entry = listed
        .iter()
        .find(|level| key_of(level).as_deref() == Some(key))
        .unwrap_or(&Value::Null);
    let number = name
        .strip_prefix('s')
        .and_then(|number| number.parse::<usize>().ok());

    let is_named = name_axes(own, parent, description);
    if !is_named {
        imagej::name_axes(own, description);
    }
    let is_calibrated = apply_transform(&own["transform"], is_named, description).is_some()
        || apply_transform(&entry["transform"], is_named, description).is_some()
        || apply_ome(parent, group, key, description)
        || apply_resolutions(own, parent, number, description);
    if !is_calibrated {
        imagej::calibrate(own, description);
    }

    name_channels(own, parent, description);

    description.pyramid = pyramid(listed.iter().filter_map(key_of).collect(), key);
    if description.pyramid.is_none() && number.is_some() {
        description.pyramid = numbered_levels(storage, group, key);
    }
    description.is_labels |= [own, parent].into_iter().any(|group| {
        group["painteraData"]["type"] == "label"
            || !group["maxId"].is_null()
            || !group["image-label"].is_null()
    });
    Ok(())
}

/// `nearest` are the attributes of the dataset and of its group, which is at `group`.
fn check_version(
    storage: &dyn Storage,
    mut group: &str,
    nearest: [&Value; 2],
    description: &mut Description,
) {
    let version_in = |attributes: &Value| attributes["n5"].as_str().map(str::to_owned);
    let mut version = nearest.into_iter().find_map(version_in);
    for _ in 0..ANCESTORS {
        let Some((above, _)) = split(group).filter(|_| version.is_none()) else {
            break;
        };
        group = above;
        // This may already be outside the store, where anything can be.
        let Ok(attributes) = json::read(storage, &join(group, ATTRIBUTES)) else {
            break;
        };
        version = attributes.as_ref().and_then(version_in);
    }
    if let Some(version) = version
        && let Some(Ok(major)) = version.split('.').next().map(str::parse::<u64>)
        && major > LAST_VERSION
    {
        description.note_later_version(format_args!("N5 {version:.40}"));
    }
}

/// Says whether either has usable `axes`.
fn name_axes(own: &Value, parent: &Value, description: &mut Description) -> bool {
    for stated in [&own["axes"], &parent["axes"]] {
        if let Some(names) = names(stated, description.axes.len()) {
            description.axes = names.iter().rev().map(Axis::named).collect();
            return true;
        }
    }
    if own["axes"].is_array() {
        description.warn("its \"axes\" do not give one name for each axis, and are not used");
    }
    false
}

/// Neuroglancer's `coordinateArrays` give a label for each position along an axis.
fn name_channels(own: &Value, parent: &Value, description: &mut Description) {
    let Some(axis) = description.axes.iter().position(|axis| axis.name == "c") else {
        return;
    };
    for attributes in [own, parent] {
        let labels = items(&attributes["coordinateArrays"]["c"]);
        if description.channels.is_empty() && labels.len() as u64 == description.shape()[axis] {
            let channel = |label: &Value| Channel {
                name: label.as_str().map(str::to_owned),
                color: None,
                range: None,
            };
            description.channels = labels.iter().map(channel).collect();
        }
    }
}

/// Fiji lists the axes of an OME multiscale in N5's order, and Python programs in Zarr's. In both,
/// x is the fastest axis.
pub(super) fn lists_fastest_first(multiscale: &Value) -> bool {
    let axes = ome::stated_axes(multiscale, &multiscale["datasets"][0]).unwrap_or_default();
    axes.last().and_then(name_of).as_deref() != Some("x")
}

/// Says whether the group's OME multiscale calibrates this level.
fn apply_ome(parent: &Value, group: &str, key: &str, description: &mut Description) -> bool {
    let is_reversed = lists_fastest_first(&ome::section(parent)["multiscales"][0]);
    let turn = |description: &mut Description| {
        if is_reversed {
            description.axes.reverse();
            description.grid.shape.reverse();
        }
    };
    turn(description);
    ome::describe(parent, group, key, description);
    turn(description);
    description.axes.iter().any(|axis| axis.scale.is_some())
}

/// Says whether level `number` or its group states a resolution.
fn apply_resolutions(
    own: &Value,
    parent: &Value,
    number: Option<usize>,
    description: &mut Description,
) -> bool {
    let by_parent = |list: &str| numbers(&parent[list][number?]);
    let factors = numbers(&own["downsamplingFactors"]);
    let inherited = factors
        .clone()
        .or_else(|| by_parent("scales"))
        .or_else(|| by_parent("downsamplingFactors"));
    apply_resolution(own, factors, description).is_some()
        || apply_resolution(parent, inherited, description).is_some()
}

fn numbered_levels(storage: &dyn Storage, group: &str, own: &str) -> Option<Pyramid> {
    let exists = |level: &String| {
        level == own || matches!(storage.stat(&join(level, ATTRIBUTES)), Ok(Some(_)))
    };
    pyramid(
        (0..MOST_LEVELS)
            .map(|number| join(group, &format!("s{number}")))
            .take_while(exists)
            .collect(),
        own,
    )
}

/// An axis is a bare name or, as in OME-NGFF, an object with one.
fn name_of(axis: &Value) -> Option<String> {
    safe_name(axis.get("name").unwrap_or(axis).as_str()?)
}

/// One distinct name for each axis.
fn names(list: &Value, rank: usize) -> Option<Vec<String>> {
    let names: Vec<_> = list
        .as_array()?
        .iter()
        .map(name_of)
        .collect::<Option<_>>()?;
    (names.len() == rank && names.iter().collect::<HashSet<_>>().len() == rank).then_some(names)
}

fn scale(step: f64, centre: f64, unit: &Value) -> Option<Scale> {
    centred_scale(step, centre, unit.as_str())
}

/// COSEM's `transform` describes this very level, and lists the slowest axis first.
fn apply_transform(transform: &Value, is_named: bool, description: &mut Description) -> Option<()> {
    let rank = description.axes.len();
    let steps = description.voxel_size(&transform["scale"], "scale", rank..=rank)?;
    let axes = &mut description.axes;
    let names = names(&transform["axes"], rank);
    let by_name = |name: &String| axes.iter().position(|axis| axis.name == *name);
    let paired: Option<Vec<usize>> = names
        .as_ref()
        .and_then(|names| names.iter().map(by_name).collect());
    for (number, step) in steps.into_iter().enumerate() {
        let in_order = if transform["ordering"] == "F" {
            rank - 1 - number
        } else {
            number
        };
        let axis = &mut axes[paired.as_ref().map_or(in_order, |paired| paired[number])];
        if let Some(names) = names.as_ref().filter(|_| !is_named) {
            axis.name.clone_from(&names[number]);
        }
        axis.scale = scale(
            step,
            transform["translate"][number].as_f64().unwrap_or(0.0),
            &transform["units"][number],
        );
    }
    Some(())
}

/// `pixelResolution` and `resolution` give the voxel of the level whose `factors` are all 1.
fn apply_resolution(
    group: &Value,
    factors: Option<Vec<f64>>,
    description: &mut Description,
) -> Option<()> {
    let pixel = &group["pixelResolution"];
    let stated = [
        ("pixelResolution", pixel.get("dimensions").unwrap_or(pixel)),
        ("resolution", &group["resolution"]),
    ];
    let count = 1..=description.axes.len();
    let steps = stated
        .into_iter()
        .find_map(|(field, steps)| description.voxel_size(steps, field, count.clone()))?;
    for (number, (axis, step)) in description.axes.iter_mut().rev().zip(steps).enumerate() {
        let factor = factors
            .as_ref()
            .and_then(|factors| factors.get(number).copied())
            .unwrap_or(1.0);
        let centre = group["offset"][number].as_f64().unwrap_or(0.0) + step * (factor - 1.0) / 2.0;
        let unit = [&pixel["unit"], &group["units"][number], &group["unit"]]
            .into_iter()
            .find(|unit| unit.is_string());
        axis.scale = scale(step * factor, centre, unit.unwrap_or(&Value::Null));
    }
    Some(())
}
