//! An image's voxel size and position, and text from its store, in the terms that headers use.

use super::Contents;
use super::contents::is_time;
use crate::index::{Scale, Unit};

/// These keep a header within its room, whatever a store calls its units and channels.
const MAX_LABEL_CHARS: usize = 24;
pub(super) const MAX_CHANNEL_NAME_CHARS: usize = 200;

pub(super) fn scale(contents: &Contents, axis: Option<usize>) -> Option<&Scale> {
    contents.image.axes[axis?].scale.as_ref()
}

/// The scales of columns, rows and depth.
fn spatial_scales(contents: &Contents) -> [Option<&Scale>; 3] {
    let (roles, cut_from) = (&contents.roles, contents.image.depth.as_ref());
    [
        scale(contents, roles.columns),
        scale(contents, roles.rows),
        scale(contents, roles.depth).or(cut_from.and_then(|axis| axis.scale.as_ref())),
    ]
}

/// The unit of length of the first spatial axis that has one.
pub(super) fn length_unit(contents: &Contents) -> Option<Unit> {
    let mut scales = spatial_scales(contents).into_iter().flatten();
    scales.find_map(Scale::length_unit)
}

/// The scales of columns, rows and depth, with lengths converted to `unit`.
pub(super) fn space_in(contents: &Contents, unit: Option<Unit>) -> [Option<Scale>; 3] {
    spatial_scales(contents).map(|scale| Some(converted(scale?, unit)))
}

/// The scale of frames, if they are time alone.
pub(super) fn time(contents: &Contents) -> Option<&Scale> {
    let [axis] = contents.roles.frames[..] else {
        return None;
    };
    scale(contents, Some(axis)).filter(|_| is_time(&contents.image.axes[axis].name))
}

/// Step and first centre of any axis, with lengths in the image's one unit.
pub(super) fn along(contents: &Contents, axis: usize) -> (f64, f64) {
    let unit = length_unit(contents);
    step_and_centre(&scale(contents, Some(axis)).map(|scale| converted(scale, unit)))
}

/// An axis of a file that runs along one of the world's, as ITK sees them.
#[derive(Clone, Copy)]
pub(super) struct WorldAxis {
    pub(super) len: u64,
    /// The coordinate falls from one voxel to the next.
    pub(super) is_reversed: bool,
}

impl WorldAxis {
    /// Stands for an axis that the image lacks.
    pub(super) const SINGLE: Self = Self {
        len: 1,
        is_reversed: false,
    };

    pub(super) fn new(len: u64, step: f64) -> Self {
        Self {
            len,
            is_reversed: step < 0.0,
        }
    }
}

/// Every axis but the channels, fastest first.
pub(super) fn world_axes(contents: &Contents) -> Vec<WorldAxis> {
    let world_axis = |axis: usize| {
        let (step, _) = along(contents, axis);
        WorldAxis::new(contents.image.shape[axis], step)
    };
    let axes = contents.axes_but_channels();
    axes.into_iter().map(world_axis).collect()
}

/// 1 and 0 for an axis that has no scale.
pub(super) fn step_and_centre(scale: &Option<Scale>) -> (f64, f64) {
    match scale {
        Some(scale) => (scale.step, scale.centre),
        None => (1.0, 0.0),
    }
}

fn converted(scale: &Scale, unit: Option<Unit>) -> Scale {
    let Some((from, to)) = scale.length_unit().zip(unit) else {
        return scale.clone();
    };
    Scale {
        step: from.convert(scale.step, to),
        centre: from.convert(scale.centre, to),
        unit: Some(to.symbol().into()),
        ..*scale
    }
}

/// The units of time that headers know.
#[derive(Clone, Copy)]
pub(super) enum TimeUnit {
    Hour,
    Minute,
    Second,
    Millisecond,
    Microsecond,
}

impl TimeUnit {
    pub(super) fn of(scale: &Scale) -> Option<Self> {
        Some(match scale.unit.as_deref()?.to_lowercase().as_str() {
            "h" | "hour" | "hours" => Self::Hour,
            "min" | "minute" | "minutes" => Self::Minute,
            "s" | "sec" | "second" | "seconds" => Self::Second,
            "ms" | "millisecond" | "milliseconds" => Self::Millisecond,
            // The micro sign, and the Greek letter.
            "us" | "µs" | "μs" | "microsecond" | "microseconds" => Self::Microsecond,
            _ => return None,
        })
    }

    pub(super) fn symbol(self) -> &'static str {
        match self {
            Self::Hour => "h",
            Self::Minute => "min",
            Self::Second => "s",
            Self::Millisecond => "ms",
            Self::Microsecond => "µs",
        }
    }
}

/// Text from a store, with `escape` applied to each character that could mean something in a header.
pub(super) fn label(text: &str, escape: fn(char) -> String) -> String {
    let mut label = String::new();
    for character in text.chars().take(MAX_LABEL_CHARS) {
        if character.is_ascii_alphanumeric() || "_-/".contains(character) {
            label.push(character);
        } else {
            label += &escape(character);
        }
    }
    label
}

/// A channel's name on one line, without the characters that XML cannot hold.
pub(super) fn channel_name(name: &str) -> String {
    let name: String = name.chars().take(MAX_CHANNEL_NAME_CHARS).collect();
    name.replace(
        |each: char| each.is_control() || "\u{FFFE}\u{FFFF}".contains(each),
        " ",
    )
}

/// A number in the fewest digits that give it back, which stays short at any magnitude.
pub(super) fn number(value: f64) -> String {
    // Adding 0 turns -0 into 0.
    format!("{:?}", value + 0.0)
}
