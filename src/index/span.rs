//! Evenly spaced positions along one axis, in either direction.

use serde::{Deserialize, Serialize};

use super::Run;
use crate::error::{Result, error, fail};

/// The positions `start, start + step, ...` of one source axis, in the order they are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) start: u64,
    pub(crate) step: i64,
    pub(crate) len: u64,
}

impl Span {
    pub(crate) fn whole(len: u64) -> Self {
        Self::dense(0, len)
    }

    /// `len` neighbouring positions from `start` on.
    pub(crate) fn dense(start: u64, len: u64) -> Self {
        Self {
            start,
            step: 1,
            len,
        }
    }

    /// What Python's `sequence[at]` picks from `len` elements.
    pub(super) fn of_position(at: i64, len: u64) -> Result<Self> {
        let from = if at < 0 { len } else { 0 };
        let start = from.checked_add_signed(at).filter(|&start| start < len);
        let outside = || error!(Invalid, "position {at} is outside an axis of length {len}");
        Ok(Self::dense(start.ok_or_else(outside)?, 1))
    }

    /// What Python's `sequence[start:stop:step]` picks from `len` elements.
    pub(super) fn of_slice(
        start: Option<i64>,
        stop: Option<i64>,
        step: i64,
        len: u64,
    ) -> Result<Self> {
        if step == 0 {
            fail!(Invalid, "the step is 0; use a positive or negative step");
        }
        let len = i128::from(len);
        let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
        let resolve = |at: i64| {
            let from = if at < 0 { len } else { 0 };
            (from + i128::from(at)).clamp(low, high)
        };
        let (usual_start, usual_stop) = if step > 0 { (low, high) } else { (high, low) };
        let start = start.map_or(usual_start, resolve);
        let stop = stop.map_or(usual_stop, resolve);
        let distance = ((stop - start) * i128::from(step.signum())).max(0) as u64;
        Ok(Self {
            start: start.max(0) as u64,
            step,
            len: distance.div_ceil(step.unsigned_abs()),
        })
    }

    /// The source position of element `number`, which must be below `len`.
    pub(crate) fn at(self, number: u64) -> u64 {
        (i128::from(self.start) + i128::from(number) * i128::from(self.step)) as u64
    }

    /// The elements of `self` that `inner` picks.
    pub(crate) fn compose(self, inner: Self) -> Self {
        // The product can overflow only if `inner` has under two elements, and then the step
        // means nothing but a direction.
        let step = self.step.saturating_mul(inner.step).max(-i64::MAX);
        let start = if inner.len == 0 {
            0
        } else {
            self.at(inner.start)
        };
        Self {
            start,
            step,
            len: inner.len,
        }
    }

    pub(crate) fn ascending(self) -> Run {
        let len = self.len;
        let (start, step) = if len < 2 {
            (self.start, 1)
        } else {
            (self.start.min(self.at(len - 1)), self.step.unsigned_abs())
        };
        Run { start, step, len }
    }

    /// Whether it has elements, and all are positions of an axis of `len`.
    pub(super) fn fits(self, len: u64) -> bool {
        if !(1..=len).contains(&self.len) || self.step == 0 || self.start >= len {
            return false;
        }
        let last = i128::from(self.start) + i128::from(self.len - 1) * i128::from(self.step);
        (0..i128::from(len)).contains(&last)
    }

    /// This span continued both ways as far as an axis of `len` allows, and the number that its
    /// first element has there.
    pub(crate) fn continued(self, len: u64) -> (Self, u64) {
        if self.len == 0 {
            return (self, 0);
        }
        let stride = self.step.unsigned_abs();
        let (below, above) = (self.start / stride, (len - 1 - self.start) / stride);
        let (before, start) = if self.step > 0 {
            (below, self.start - below * stride)
        } else {
            (above, self.start + above * stride)
        };
        let longer = Self {
            start,
            step: self.step,
            len: below + 1 + above,
        };
        (longer, before)
    }

    /// The elements whose source position is below `end`.
    pub(crate) fn below(self, end: u64) -> Self {
        let (low, stride) = (self.ascending().start, self.step.unsigned_abs());
        let len = end.saturating_sub(low).div_ceil(stride).min(self.len);
        let first = if self.step > 0 { 0 } else { self.len - len };
        self.compose(Self::dense(first, len))
    }
}
