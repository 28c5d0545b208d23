//! Axis names, voxel sizes and pyramids by the conventions of COSEM, n5-viewer and Neuroglancer.
//! They are attributes like any other, so one that makes no sense is passed over, a voxel size with a warning.

use std::collections::HashSet;

use serde_json::Value;

use super::ATTRIBUTES;
use crate::error::Result;
use crate::format::axes::{centred_scale, safe_name};
use crate::format::json::{self, items, numbers};
use crate::format::metadata::{is_within, pyramid, resolve, split};
use crate::format::{Description, Pyramid};
use crate::index::{Axis, Scale};
use crate::storage::{Storage, join};

const MOST_LEVELS: usize = 64;

pub(super) fn apply(
    storage: &dyn Storage,
    key: &str,
    own: &Value,
    description: &mut Description,
) -> Result<()> {
    let (group, name) = split(key).unwrap_or_default();
    let parent = json::read(storage, &join(group, ATTRIBUTES))
        .or_else(|error| description.do_without(error).map(|()| None));
    let parent = &parent?.unwrap_or_default();
    let listed = items(&parent["multiscales"][0]["datasets"]);
    let key_of =
        |level: &Value| resolve(group, level["path"].as_str()?).filter(|key| is_within(key, group));
    let number = name
        .strip_prefix('s')
        .and_then(|number| number.parse::<usize>().ok());

    let axes = &mut description.axes;
    let named = [own, parent]
        .into_iter()
        .find_map(|group| names(&group["axes"], axes.len()));
    if let Some(names) = &named {
        *axes = names.iter().rev().map(Axis::named).collect();
    }
    let entry = listed
        .iter()
        .find(|level| key_of(level).as_deref() == Some(key))
        .unwrap_or(&Value::Null);
    let transforms = [own, entry].map(|level| &level["transform"]);
    if !transforms
        .into_iter()
        .any(|transform| apply_transform(transform, named.is_some(), description).is_some())
    {
        let by_parent = |list: &str| numbers(&parent[list][number?]);
        let factors = numbers(&own["downsamplingFactors"]);
        let inherited = factors
            .clone()
            .or_else(|| by_parent("scales"))
            .or_else(|| by_parent("downsamplingFactors"));
        apply_resolution(own, factors, description)
            .or_else(|| apply_resolution(parent, inherited, description));
    }

    description.pyramid = pyramid(listed.iter().filter_map(key_of).collect(), key)
        .or_else(|| number.and(numbered_levels(storage, group, key)));
    description.is_labels = [own, parent].into_iter().any(|group| {
        group["painteraData"]["type"] == "label"
            || !group["maxId"].is_null()
            || !group["image-label"].is_null()
    });
    Ok(())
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

/// One distinct name for each axis.
fn names(list: &Value, rank: usize) -> Option<Vec<String>> {
    let name = |name: &Value| name.as_str().and_then(safe_name);
    let names: Vec<_> = list.as_array()?.iter().map(name).collect::<Option<_>>()?;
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
