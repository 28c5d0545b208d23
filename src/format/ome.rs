//! OME-NGFF 0.1 to 0.5: what a group's attributes say about the arrays below it.

use serde_json::Value;

use super::json::{items, numbers};
use super::{Description, Pyramid, axes};
use crate::storage::join;

/// Version 0.5 moved everything under one key.
fn section(attributes: &Value) -> &Value {
    attributes.get("ome").unwrap_or(attributes)
}

/// A path from metadata in its plain spelling; `None` unless it leads to somewhere below its group.
fn path_below(path: &Value) -> Option<String> {
    let parts: Vec<_> = path
        .as_str()?
        .split('/')
        .filter(|part| !["", "."].contains(part))
        .collect();
    (!parts.is_empty() && !parts.contains(&"..")).then(|| parts.join("/"))
}

/// The paths that a group names: levels, label images, wells, fields and series.
pub(super) fn member_paths(attributes: &Value) -> Vec<String> {
    let ome = section(attributes);
    let levels = items(&ome["multiscales"])
        .iter()
        .flat_map(|multiscale| items(&multiscale["datasets"]));
    let described = levels
        .chain(items(&ome["plate"]["wells"]))
        .chain(items(&ome["well"]["images"]));
    described
        .map(|member| &member["path"])
        .chain(items(&ome["labels"]))
        .filter_map(path_below)
        .collect()
}

/// Members that such a group may have without naming them.
pub(super) fn likely_members(attributes: &Value) -> &'static [&'static str] {
    match section(attributes) {
        ome if ome.get("bioformats2raw.layout").is_some() => &["0"],
        ome if ome.get("multiscales").is_some() && ome.get("image-label").is_none() => &["labels"],
        _ => &[],
    }
}

/// Sets axes, calibration and pyramid if the group at `group` lists the array at `key` as a level.
pub(super) fn describe(
    attributes: &Value,
    group: &str,
    key: &str,
    description: &mut Description,
) -> bool {
    let ome = section(attributes);
    for multiscale in items(&ome["multiscales"]) {
        let (levels, datasets): (Vec<_>, Vec<_>) = items(&multiscale["datasets"])
            .iter()
            .filter_map(|dataset| Some((join(group, &path_below(&dataset["path"])?), dataset)))
            .unzip();
        let Some(level) = levels.iter().position(|level| level == key) else {
            continue;
        };
        if calibrate(multiscale, datasets[level], description).is_none() {
            let cause = "the axes or coordinateTransformations in its group's multiscales do not give a name or a number";
            description.warning = Some(format!(
                "{cause} for each of its axes, and are not used; correct them"
            ));
        }
        description.pyramid = Some(Pyramid { levels, level });
        description.is_labels =
            ome.get("image-label").is_some() || group.rsplit('/').nth(1) == Some("labels");
        return true;
    }
    false
}

fn calibrate(multiscale: &Value, dataset: &Value, description: &mut Description) -> Option<()> {
    let rank = description.axes.len();
    // Version 0.3 lists bare names. Earlier ones list none, and mean the default t, c, z, y, x.
    let listed = items(&multiscale["axes"]);
    if listed.len() == rank {
        description.axes = axes::named(
            listed
                .iter()
                .map(|axis| axis.get("name").unwrap_or(axis).as_str()),
        );
    } else if !listed.is_empty() {
        return None;
    }
    let transforms = [dataset, multiscale].map(|owner| items(&owner["coordinateTransformations"]));
    let (mut steps, mut centres, mut is_scaled) = (vec![1.0; rank], vec![0.0; rank], false);
    for transform in transforms
        .into_iter()
        .flatten()
        .filter(|transform| transform["type"] != "identity")
    {
        let kind = transform["type"].as_str().unwrap_or_default();
        // Half a calibration would be a wrong one.
        let values = numbers(&transform[kind]).filter(|values| values.len() == rank)?;
        for (axis, value) in values.into_iter().enumerate() {
            match kind {
                "scale" => {
                    (steps[axis], centres[axis], is_scaled) =
                        (steps[axis] * value, centres[axis] * value, true)
                }
                "translation" => centres[axis] += value,
                _ => return None,
            }
        }
    }
    for (number, axis) in description
        .axes
        .iter_mut()
        .enumerate()
        .filter(|_| is_scaled)
    {
        let stated = listed.get(number).unwrap_or(&Value::Null);
        let scale = axes::centred_scale(steps[number], centres[number], stated["unit"].as_str());
        axis.scale = scale.filter(|_| stated["type"] != "channel");
    }
    Some(())
}
