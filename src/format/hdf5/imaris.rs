//! Imaris files, shown as one pyramid.
//!
//! The voxels lie in `DataSet/ResolutionLevel L/TimePoint T/Channel C/Data`, padded past the size
//! that the channel's group states. The extent in the world and the channels are described under
//! `DataSetInfo`.

use std::sync::Arc;

use super::array::Hdf5Array;
use super::attributes::Attributes;
use super::dataset::Opening;
use super::group::{Members, find, require};
use super::is_lasting;
use super::object::Object;
use super::stack::Stack;
use crate::error::{Result, error};
use crate::format::axes::centred_scale;
use crate::format::{Array, Description, Pyramid};
use crate::index::Channel;
use crate::storage::join;

/// The groups that are asked for the image's size, in case the first ones' files are missing.
const SIZE_ATTEMPTS: u64 = 4;

/// The numbers of the levels. None if this is no Imaris file.
pub(super) fn levels(root: &Object) -> Result<Vec<u64>> {
    let members = Members::of(root)?;
    if !members.links.contains_key("DataSet") || !members.links.contains_key("DataSetInfo") {
        return Ok(Vec::new());
    }
    let levels = Members::of(&require(root, "DataSet")?)?;
    Ok(levels.numbers_after("ResolutionLevel "))
}

/// Opens `levels[level]`.
pub(super) fn open(root: &Object, levels: &[u64], level: usize) -> Result<Arc<dyn Array>> {
    let group = require(root, &format!("DataSet/ResolutionLevel {}", levels[level]))?;
    let count_in = |group: &Object, prefix: &str| -> Result<u64> {
        let numbers = Members::of(group)?.numbers_after(prefix);
        Ok(numbers.last().map_or(1, |last| last + 1))
    };
    let time_points = count_in(&group, "TimePoint ")?;
    let channels = count_in(&require(&group, "TimePoint 0")?, "Channel ")?;
    let size = image_size(&group, time_points, channels)?;
    let level_group = group.clone();
    let stack = Stack {
        time_points,
        channels,
        size,
        is_padded: true,
        opening: Opening::default(),
        find: Box::new(move |t, c| {
            require(&level_group, &format!("TimePoint {t}/Channel {c}/Data")).map(Some)
        }),
    };
    let (dataset, axes) = stack.open(&group)?;

    let file = &root.container.file;
    let mut description = dataset.form().describe("imaris");
    description.axes = axes;
    let key_of = |number: &u64| join(file.key(), &number.to_string());
    description.pyramid = Some(Pyramid {
        levels: levels.iter().map(key_of).collect(),
        level,
    });
    let calibrated = calibrate(root, &mut description);
    super::warn_if_failed(&mut description, calibrated)?;
    let described = read_channels(root, channels).map(|read| description.channels = read);
    super::warn_if_failed(&mut description, described)?;
    if Members::of(root)?.links.contains_key("DataSet1") {
        description.warn(format!(
            "{root}: it holds further images; open them by their paths, such as DataSet1"
        ));
    }
    let name = levels[level].to_string();
    Ok(Hdf5Array::open(file, &name, &group, dataset, description))
}

/// The true size of a level, as `z,y,x`.
fn image_size(level: &Object, time_points: u64, channels: u64) -> Result<[u64; 3]> {
    let size_of_volume = |number: u64| -> Result<[u64; 3]> {
        let (t, c) = (number / channels, number % channels);
        let group = require(level, &format!("TimePoint {t}/Channel {c}"))?;
        let attributes = Attributes::of(&group)?;
        let mut size = [0; 3];
        for (len, name) in size
            .iter_mut()
            .zip(["ImageSizeZ", "ImageSizeY", "ImageSizeX"])
        {
            *len = match attributes.numbers(name)?.as_deref() {
                Some(&[len]) if (1.0..=u32::MAX.into()).contains(&len) => len as u64,
                _ => return Err(attributes.unusable(name, "is missing, or is not a size")),
            };
        }
        Ok(size)
    };
    let first = size_of_volume(0);
    if first.as_ref().is_err_and(is_lasting) {
        let count = time_points.saturating_mul(channels).min(SIZE_ATTEMPTS);
        if let Some(size) = (1..count).find_map(|number| size_of_volume(number).ok()) {
            return Ok(size);
        }
    }
    first
}

/// Every level spans the same extent, from the outer edge of its first voxel to that of its last.
fn calibrate(root: &Object, description: &mut Description) -> Result<()> {
    let attributes = Attributes::of(&require(root, "DataSetInfo/Image")?)?;
    let unit = attributes.text("Unit")?;
    let edge = |name: String| match attributes.numbers(&name)?.as_deref() {
        Some(&[edge]) => Ok(edge),
        _ => Err(attributes.unusable(&name, "is missing, or is not a number")),
    };
    // Imaris counts its axes from x.
    for (number, axis) in (0..description.axes.len()).rev().take(3).enumerate() {
        let low = edge(format!("ExtMin{number}"))?;
        let high = edge(format!("ExtMax{number}"))?;
        let step = (high - low) / description.shape()[axis] as f64;
        let scale = centred_scale(step, low + step / 2.0, unit.as_deref());
        let name = format!("ExtMax{number}");
        let reason = || attributes.unusable(&name, &format!("is not above ExtMin{number}"));
        description.axes[axis].scale = Some(scale.ok_or_else(reason)?);
    }
    Ok(())
}

fn read_channels(root: &Object, count: u64) -> Result<Vec<Channel>> {
    const MAX_CHANNELS: u64 = 4096;
    if count > MAX_CHANNELS {
        return Err(error!(Unsupported, "{root}: it has {count} channels"));
    }
    let mut channels = Vec::new();
    for number in 0..count {
        let Some(group) = find(root, &format!("DataSetInfo/Channel {number}"))? else {
            channels.push(Channel::default());
            continue;
        };
        let attributes = Attributes::of(&group)?;
        let is_a_name = |name: &String| !name.is_empty() && name != "(name not specified)";
        let color = match attributes.numbers("Color")?.as_deref() {
            Some(&[red, green, blue]) => {
                Some([red, green, blue].map(|share| (share * 255.0).round() as u8))
            }
            _ => None,
        };
        let range = match attributes.numbers("ColorRange")?.as_deref() {
            Some(&[low, high]) if low.is_finite() && high.is_finite() => Some([low, high]),
            _ => None,
        };
        channels.push(Channel {
            name: attributes.text("Name")?.filter(is_a_name),
            color,
            range,
        });
    }
    Ok(channels)
}
