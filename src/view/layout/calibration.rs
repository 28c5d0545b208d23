//! An image's voxel size and position, in the terms that headers use.

use super::{Contents, is_time};
use crate::index::{Scale, Unit};

/// Keeps a header within its room, whatever a store calls its unit.
const MAX_LABEL_CHARS: usize = 24;

impl Contents {
    pub(super) fn scale(&self, axis: Option<usize>) -> Option<&Scale> {
        self.image.axes[axis?].scale.as_ref()
    }

    /// The scales of columns, rows and depth.
    fn spatial_scales(&self) -> [Option<&Scale>; 3] {
        let cut_from = self
            .image
            .depth
            .as_ref()
            .and_then(|axis| axis.scale.as_ref());
        [
            self.scale(self.roles.columns),
            self.scale(self.roles.rows),
            self.scale(self.roles.depth).or(cut_from),
        ]
    }

    /// The unit of length of the first spatial axis that has one.
    pub(super) fn length_unit(&self) -> Option<Unit> {
        self.spatial_scales()
            .into_iter()
            .flatten()
            .find_map(Scale::length_unit)
    }

    /// The scales of columns, rows and depth, with lengths converted to `unit`.
    pub(super) fn space_in(&self, unit: Option<Unit>) -> [Option<Scale>; 3] {
        self.spatial_scales()
            .map(|scale| scale.map(|scale| converted(scale, unit)))
    }

    /// The scale of frames, if they are time alone.
    pub(super) fn time(&self) -> Option<&Scale> {
        match self.roles.frames[..] {
            [axis] if is_time(&self.image.axes[axis].name) => self.scale(Some(axis)),
            _ => None,
        }
    }

    /// Step and first centre of any axis, with lengths in the image's one unit; 1 and 0 if it has no scale.
    pub(super) fn step_and_centre(&self, axis: usize) -> (f64, f64) {
        step_and_centre(
            &self
                .scale(Some(axis))
                .map(|scale| converted(scale, self.length_unit())),
        )
    }
}

pub(super) fn step_and_centre(scale: &Option<Scale>) -> (f64, f64) {
    scale
        .as_ref()
        .map_or((1.0, 0.0), |scale| (scale.step, scale.centre))
}

fn converted(scale: &Scale, unit: Option<Unit>) -> Scale {
    let Some((from, to)) = scale.length_unit().zip(unit) else {
        return scale.clone();
    };
    let (step, centre) = (from.convert(scale.step, to), from.convert(scale.centre, to));
    Scale {
        step,
        centre,
        unit: Some(to.symbol().into()),
        ..*scale
    }
}

/// The symbol of a unit of time that headers know.
pub(super) fn time_symbol(scale: &Scale) -> Option<&'static str> {
    Some(match scale.unit.as_deref()?.to_lowercase().as_str() {
        "h" | "hour" | "hours" => "h",
        "min" | "minute" | "minutes" => "min",
        "s" | "sec" | "second" | "seconds" => "s",
        "ms" | "millisecond" | "milliseconds" => "ms",
        "us" | "µs" | "microsecond" | "microseconds" => "µs",
        _ => return None,
    })
}

/// Text from a store, with each character that could mean something in a header put through `escape`.
pub(super) fn label(text: &str, escape: fn(char) -> String) -> String {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-/".contains(character);
    text.chars()
        .take(MAX_LABEL_CHARS)
        .map(|each| {
            if is_plain(each) {
                each.into()
            } else {
                escape(each)
            }
        })
        .collect()
}

/// A number in the fewest digits that give it back, which stays short at any magnitude.
pub(super) fn number(value: f64) -> String {
    // Adding 0 turns -0 into 0.
    format!("{:?}", value + 0.0)
}
