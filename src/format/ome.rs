//! OME-NGFF 0.1 to 0.6: what a group's attributes say about the arrays below it.
//!
//! Up to 0.5 a multiscale lists its `axes`, and a level's transformations are followed by the
//! multiscale's own. In 0.6 a level has one transformation, whose `output` names one of the
//! `coordinateSystems`, and that holds the axes. The multiscale's own transformations lead on from
//! there to other systems, so they are no part of the calibration.

pub(super) mod create;

use serde_json::Value;

use super::json::{items, numbers};
use super::{Description, Pyramid, axes};
use crate::index::Channel;
use crate::storage::join;

/// The last version that slicefs knows.
const LAST_VERSION: (u64, u64) = (0, 6);

/// Version 0.5 moved everything under one key.
pub(super) fn section(attributes: &Value) -> &Value {
    attributes.get("ome").unwrap_or(attributes)
}

/// The version that a group states, if slicefs does not know it. Drafts count as their release.
pub(super) fn unknown_version(attributes: &Value) -> Option<String> {
    let in_multiscale = &section(attributes)["multiscales"][0]["version"];
    let stated = attributes["ome"].get("version").unwrap_or(in_multiscale);
    let text = match stated {
        Value::Null => return None,
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let mut parts = text.split(|it: char| !it.is_ascii_digit());
    let mut next_number = || parts.next()?.parse::<u64>().ok();
    match next_number().zip(next_number()) {
        Some(version) if version <= LAST_VERSION => None,
        _ => Some(format!("{text:.40}")),
    }
}

/// A path from metadata in its plain spelling; `None` unless it leads to somewhere below its group.
pub(super) fn path_below(path: &Value) -> Option<String> {
    let parts: Vec<_> = path
        .as_str()?
        .split('/')
        .filter(|part| !["", "."].contains(part))
        .collect();
    (!parts.is_empty() && !parts.contains(&"..")).then(|| parts.join("/"))
}

/// The paths that a group names: levels, label images, wells, fields and the images of a scene.
pub(super) fn member_paths(attributes: &Value) -> Vec<String> {
    let ome = section(attributes);
    let mut described = Vec::new();
    for multiscale in items(&ome["multiscales"]) {
        described.extend(items(&multiscale["datasets"]));
    }
    described.extend(items(&ome["plate"]["wells"]));
    described.extend(items(&ome["well"]["images"]));
    for transform in items(&ome["scene"]["coordinateTransformations"]) {
        described.extend([&transform["input"], &transform["output"]]);
    }
    let paths = described.into_iter().map(|member| &member["path"]);
    paths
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

/// Sets axes, calibration, channels and pyramid if the group at `group` lists the array at `key` as
/// a level, and says whether it does. Lists are taken in the order of the description's axes.
pub(super) fn describe(
    attributes: &Value,
    group: &str,
    key: &str,
    description: &mut Description,
) -> bool {
    let ome = section(attributes);
    if let Some(version) = unknown_version(attributes) {
        description.note_later_version(format_args!("OME-Zarr {version}"));
    }
    for multiscale in items(&ome["multiscales"]) {
        let mut levels = Vec::new();
        let mut own = None;
        for dataset in items(&multiscale["datasets"]) {
            let Some(path) = path_below(&dataset["path"]) else {
                continue;
            };
            let level = join(group, &path);
            if level == key && own.is_none() {
                own = Some((levels.len(), dataset));
            }
            levels.push(level);
        }
        let Some((level, dataset)) = own else {
            continue;
        };
        if calibrate(multiscale, dataset, description).is_none() {
            description.warn(
                "the axes or coordinateTransformations in its group's multiscales do not give a \
                 name or a number for each of its axes, and are not used; correct them",
            );
        }
        let axes = stated_axes(multiscale, dataset).unwrap_or_default();
        description.channels = channels(items(&ome["omero"]["channels"]), description);
        warn_of_channels_by_another_name(axes, description);
        description.pyramid = Some(Pyramid { levels, level });
        description.is_labels =
            ome.get("image-label").is_some() || group.rsplit('/').nth(1) == Some("labels");
        return true;
    }
    false
}

/// Layouts and `downsample` know channels only by the name `c`.
fn warn_of_channels_by_another_name(listed: &[Value], description: &mut Description) {
    let channel = listed.iter().position(|axis| axis["type"] == "channel");
    if let Some(axis) = channel.and_then(|number| description.axes.get(number))
        && axis.name != "c"
    {
        let name = axis.name.clone();
        description.warn(format_args!(
            "its channels lie along '{name}', and only an axis named c is taken for channels; \
             rename it, or use a view such as axes_czyx"
        ));
    }
}

/// Whether a multiscale has the form of 0.6.
fn has_coordinate_systems(multiscale: &Value) -> bool {
    multiscale["coordinateSystems"].is_array()
}

/// The name of the system that a transformation of 0.6 leads to. Drafts gave it as a bare string.
fn output_name(transform: &Value) -> &Value {
    let output = &transform["output"];
    output.get("name").unwrap_or(output)
}

/// The axes that a level is placed in; `None` if it names a system that is not there.
pub(super) fn stated_axes<'a>(multiscale: &'a Value, dataset: &Value) -> Option<&'a [Value]> {
    if !has_coordinate_systems(multiscale) {
        return Some(items(&multiscale["axes"]));
    }
    let name = output_name(&dataset["coordinateTransformations"][0]);
    let system = match items(&multiscale["coordinateSystems"]) {
        [only] if name.is_null() => only,
        systems => systems.iter().find(|system| system["name"] == *name)?,
    };
    Some(items(&system["axes"]))
}

fn calibrate(multiscale: &Value, dataset: &Value, description: &mut Description) -> Option<()> {
    let rank = description.axes.len();
    // Version 0.3 lists bare names. Earlier ones list none, and mean the default t, c, z, y, x.
    let listed = stated_axes(multiscale, dataset)?;
    if listed.len() == rank {
        let names = listed.iter().map(|axis| axis.get("name").unwrap_or(axis));
        description.axes = axes::named(names.map(Value::as_str));
    } else if !listed.is_empty() {
        return None;
    }

    let mut mapping = Mapping::identity(rank);
    mapping.apply_all(&dataset["coordinateTransformations"])?;
    let further = &multiscale["coordinateTransformations"];
    // SpatialData lists one for each of several systems. They are alternatives, not steps.
    let has_own_systems = items(further).iter().filter(|it| it["output"].is_object());
    if has_coordinate_systems(multiscale) || has_own_systems.count() > 1 {
        mapping.is_stated |= has_coordinate_systems(multiscale);
        warn_of_further_systems(items(further), description);
    } else {
        mapping.apply_all(further)?;
    }
    if !mapping.is_stated {
        return Some(());
    }
    for number in 0..rank {
        let stated = listed.get(number).unwrap_or(&Value::Null);
        let (step, centre) = (mapping.steps[number], mapping.centres[number]);
        let mut scale = axes::centred_scale(step, centre, stated["unit"].as_str());
        if stated["type"] == "channel" {
            scale = None;
        } else if scale.is_none() {
            let name = description.axes[number].name.clone();
            description.warn(format_args!(
                "its scale of {step} along {name} is not a length above zero, and is not used"
            ));
        }
        description.axes[number].scale = scale;
    }
    Some(())
}

fn warn_of_further_systems(transforms: &[Value], description: &mut Description) {
    let Some(transform) = transforms.iter().find(|it| it["type"] != "identity") else {
        return;
    };
    description.warn(format_args!(
        "its sizes are those of its own coordinate system; the {:.40} transformation to '{:.40}' \
         is not applied",
        transform["type"].as_str().unwrap_or("further"),
        output_name(transform).as_str().unwrap_or_default()
    ));
}

/// Puts voxel `i` of each axis at `centre + i * step`.
struct Mapping {
    steps: Vec<f64>,
    centres: Vec<f64>,
    /// Whether any transformation gave a scale.
    is_stated: bool,
}

impl Mapping {
    fn identity(rank: usize) -> Self {
        Self {
            steps: vec![1.0; rank],
            centres: vec![0.0; rank],
            is_stated: false,
        }
    }

    /// Follows a list of transformations. `None` if one is of another kind than a scale or a
    /// translation, or lacks a number: half a calibration would be a wrong one.
    fn apply_all(&mut self, transforms: &Value) -> Option<()> {
        for transform in items(transforms) {
            let kind = transform["type"].as_str()?;
            let values = numbers(&transform[kind]).filter(|it| it.len() == self.steps.len());
            match kind {
                "identity" => {}
                "sequence" => self.apply_all(&transform["transformations"])?,
                "scale" => {
                    for (axis, factor) in values?.into_iter().enumerate() {
                        self.steps[axis] *= factor;
                        self.centres[axis] *= factor;
                    }
                    self.is_stated = true;
                }
                "translation" => {
                    for (centre, shift) in self.centres.iter_mut().zip(values?) {
                        *centre += shift;
                    }
                }
                _ => return None,
            }
        }
        Some(())
    }
}

/// None unless `omero` lists as many as the array has.
fn channels(listed: &[Value], description: &Description) -> Vec<Channel> {
    let axis = description.axes.iter().position(|axis| axis.name == "c");
    if listed.len() as u64 != axis.map_or(1, |axis| description.shape()[axis]) {
        return Vec::new();
    }
    let channel = |entry: &Value| {
        let window = &entry["window"];
        let range = window["start"].as_f64().zip(window["end"].as_f64());
        Channel {
            name: entry["label"].as_str().map(str::to_owned),
            color: entry["color"].as_str().and_then(parse_color),
            range: range.map(<[f64; 2]>::from),
        }
    };
    listed.iter().map(channel).collect()
}

/// `RRGGBB` in hexadecimal.
fn parse_color(text: &str) -> Option<[u8; 3]> {
    let digits = Some(text.trim_start_matches('#')).filter(|digits| digits.len() == 6)?;
    let [_, color @ ..] = u32::from_str_radix(digits, 16).ok()?.to_be_bytes();
    Some(color)
}
