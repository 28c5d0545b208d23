//! One axis of a view, and lengths along it.

use std::ops::Range;

use super::term::{self, Amount, Length};
use crate::error::{Result, fail};
use crate::index::{Axis, Scale, Span};

const MAX_AXIS_NAME_CHARS: usize = 32;

/// Everything here is counted in source positions, so a crop changes none of it.
#[derive(Clone, Debug)]
pub(super) struct Dimension {
    pub(super) axis: Axis,
    /// Where the voxels lie in the store's own voxel coordinates.
    pub(super) stored: Scale,
    /// The source position that names call 0.
    pub(super) zero: u64,
    /// The digits of a number in a name.
    pub(super) width: usize,
    /// No term has set an end, so the view grows with the dataset.
    pub(super) is_open_ended: bool,
    pub(super) tile: Option<Amount>,
    pub(super) halo: Option<Amount>,
}

/// The whole number that `count` is meant to be, allowing for voxel sizes that were once float32.
pub(super) fn snap(count: f64) -> f64 {
    let whole = count.round();
    if (count - whole).abs() <= (1e-6 + 2e-7 * count.abs()).min(0.02) {
        whole
    } else {
        count
    }
}

pub(super) fn is_channel_name(name: &str) -> bool {
    matches!(name, "c" | "channel")
}

/// The digits that every position along an axis of this length gets in names.
pub(super) fn width_for(len: u64) -> usize {
    (len.saturating_sub(1).max(1000).ilog10() + 1) as usize
}

/// The scale of the elements that are `step` apart from position `first` on.
pub(super) fn stepped(scale: &Scale, first: f64, step: f64) -> Scale {
    Scale {
        centre: scale.centre + first * scale.step,
        step: scale.step * step,
        ..scale.clone()
    }
}

impl Dimension {
    pub(super) fn new(axis: Axis, len: u64) -> Self {
        let stored = Scale {
            step: 1.0,
            centre: axis.voxel_offset as f64 + 0.5,
            unit: None,
            from_corner: true,
        };
        Self {
            axis,
            stored,
            zero: 0,
            width: width_for(len),
            is_open_ended: true,
            tile: None,
            halo: None,
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.axis.name
    }

    pub(super) fn is_channel(&self) -> bool {
        is_channel_name(self.name())
    }

    /// The axis of a file that shows `span` after `padding` voxels of fill.
    pub(super) fn shown(&self, span: Span, padding: u64) -> Axis {
        let first = span.start as f64 - padding as f64 * span.step as f64;
        Axis {
            name: self.axis.name.clone(),
            scale: self
                .axis
                .scale
                .as_ref()
                .map(|scale| stepped(scale, first, span.step as f64)),
            voxel_offset: stepped(&self.stored, first, 1.0).centre.floor() as i64,
        }
    }

    /// What names call element `index` of `span`.
    pub(super) fn number(&self, span: Span, index: u64) -> u64 {
        if span.step > 0 {
            span.at(index) - self.zero
        } else {
            index
        }
    }

    /// The inverse of [`Self::number`].
    pub(super) fn index(&self, span: Span, number: u64) -> Option<u64> {
        let index = if span.step > 0 {
            let distance = number.checked_add(self.zero)?.checked_sub(span.start)?;
            if !distance.is_multiple_of(span.step as u64) {
                return None;
            }
            distance / span.step as u64
        } else {
            number
        };
        (index < span.len).then_some(index)
    }

    /// The crops that select all of `span`, in each way of counting that the axis has.
    pub(super) fn valid_range(&self, span: Span) -> String {
        let name = self.name();
        let edges = |scale: &Scale| {
            let scale = stepped(scale, span.start as f64, span.step as f64);
            let [first, last] =
                [-0.5, span.len as f64 - 0.5].map(|at| scale.centre + at * scale.step);
            // float32 drops the noise in the last digits.
            (first.min(last) as f32, first.max(last) as f32)
        };
        let mut text = format!("{name}_0..{}", span.len);
        if self.axis.voxel_offset != 0 {
            let (low, high) = edges(&self.stored);
            text += &format!(", or {name}_{}vx..{}vx", low.floor(), high.ceil());
        }
        if let Some(scale) = &self.axis.scale
            && let Some(unit) = scale.length_unit()
        {
            let ((low, high), unit) = (edges(scale), unit.symbol());
            text += &format!(", or {name}_{low}{unit}..{high}{unit}");
        }
        text
    }

    /// The scale of `span` in which `amount` is given, and the amount in that scale's unit.
    fn measure(&self, span: Span, amount: Amount) -> Result<(Scale, f64)> {
        let (scale, value) = match amount {
            Amount::Voxels(_) => fail!(
                Invalid,
                "only one end of the range has a unit; give it on both"
            ),
            Amount::Stored(value) => (&self.stored, value as f64),
            Amount::World(Length(value, unit)) => {
                let scale = self.axis.scale.as_ref();
                let (Some(scale), Some(own)) = (scale, scale.and_then(Scale::length_unit)) else {
                    fail!(
                        Invalid,
                        "axis {} has no voxel size with a unit; declare one first, as in \
                         spacing_8nm",
                        self.name()
                    );
                };
                (scale, unit.convert(value, own))
            }
        };
        Ok((stepped(scale, span.start as f64, span.step as f64), value))
    }

    /// How many elements of `span` are as long as `size`.
    pub(super) fn voxels_in(&self, span: Span, size: Amount) -> Result<f64> {
        if let Amount::Voxels(count) = size {
            return Ok(count as f64);
        }
        let (scale, value) = self.measure(span, size)?;
        Ok(value / scale.step.abs())
    }

    /// The element of `span` that holds the coordinate `at`.
    pub(super) fn holding(&self, span: Span, at: Amount) -> Result<u64> {
        let (scale, value) = self.measure(span, at)?;
        // A stored coordinate names a voxel by its low corner.
        let value = if matches!(at, Amount::Stored(_)) {
            value + 0.5
        } else {
            value
        };
        let index = snap((value - scale.centre) / scale.step + 0.5).floor();
        if !(0.0..span.len as f64).contains(&index) {
            fail!(
                Invalid,
                "this coordinate lies outside axis {}; the whole axis is {}",
                self.name(),
                self.valid_range(span)
            );
        }
        Ok(index as u64)
    }

    /// The elements of `span` whose centres lie in `low..high`.
    pub(super) fn between(
        &self,
        span: Span,
        low: Option<Amount>,
        high: Option<Amount>,
    ) -> Result<Range<u64>> {
        let mut range = 0..span.len;
        for (end, is_low) in [(low, true), (high, false)] {
            let Some(end) = end else { continue };
            let (scale, value) = self.measure(span, end)?;
            let index = snap((value - scale.centre) / scale.step);
            let edge = if scale.step > 0.0 {
                index.ceil()
            } else {
                index.floor() + 1.0
            };
            let edge = (edge as u64).min(span.len);
            // Along a reversed axis, the low coordinate is at the far end.
            if is_low == (scale.step > 0.0) {
                range.start = edge;
            } else {
                range.end = edge;
            }
        }
        Ok(range)
    }
}

/// An axis's name becomes part of file names, whatever the store calls it.
pub(super) fn safe_name(name: &str) -> String {
    let name: String = name.chars().take(MAX_AXIS_NAME_CHARS).collect();
    let name = name.replace(|letter| !term::is_axis_character(letter), "_");
    match name.trim_start_matches('-') {
        "" => "d".into(),
        name => name.into(),
    }
}

/// `name`, or with a number behind it if one of `taken` has it.
pub(super) fn unused_name(name: &str, taken: &[&[Dimension]]) -> String {
    let is_taken = |name: &str| {
        let mut dimensions = taken.iter().copied().flatten();
        dimensions.any(|each| each.name() == name)
    };
    let (mut candidate, mut number) = (name.to_owned(), 1);
    while is_taken(&candidate) {
        number += 1;
        candidate = format!("{name}{number}");
    }
    candidate
}
