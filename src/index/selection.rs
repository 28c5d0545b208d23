//! Selections with NumPy's meaning. A selection of a selection is a selection.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Lattice, Position, Region, Run, element_count};
use crate::error::{Result, error, fail};
use crate::limits::MAX_RANK;

/// One item of a NumPy subscript.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Index {
    At(i64),
    Slice {
        start: Option<i64>,
        stop: Option<i64>,
        step: i64,
    },
    Ellipsis,
    NewAxis,
}

impl Index {
    pub(crate) const ALL: Self = Self::Slice {
        start: None,
        stop: None,
        step: 1,
    };

    /// Parses what stands between NumPy's brackets, such as `10:20, ..., ::-2, None`.
    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>> {
        let text = text.trim();
        text.strip_suffix(',')
            .unwrap_or(text)
            .split(',')
            .map(|item| Self::parse(item.trim()))
            .collect()
    }

    fn parse(item: &str) -> Result<Self> {
        let wrong = || {
            error!(
                Invalid,
                "'{item}' is not an integer, start:stop:step, ... or None"
            )
        };
        let number = |part: &str| match part.trim() {
            "" | "None" => Ok(None),
            digits => digits.parse::<i64>().map(Some).map_err(|_| wrong()),
        };
        let slice = |start, stop, step| {
            Ok(Self::Slice {
                start: number(start)?,
                stop: number(stop)?,
                step: number(step)?.unwrap_or(1),
            })
        };
        match item.split(':').collect::<Vec<_>>()[..] {
            ["..."] => Ok(Self::Ellipsis),
            ["None"] => Ok(Self::NewAxis),
            [at] => number(at)?.map(Self::At).ok_or_else(wrong),
            [start, stop] => slice(start, stop, ""),
            [start, stop, step] => slice(start, stop, step),
            _ => Err(wrong()),
        }
    }
}

/// The positions `start, start + step, ...` of one source axis, in the order they are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) start: u64,
    pub(crate) step: i64,
    pub(crate) len: u64,
}

impl Span {
    pub(crate) fn whole(len: u64) -> Self {
        Self {
            start: 0,
            step: 1,
            len,
        }
    }

    /// The source position of element `number`, which must be below `len`.
    pub(crate) fn at(self, number: u64) -> u64 {
        (i128::from(self.start) + i128::from(number) * i128::from(self.step)) as u64
    }

    /// The elements of `self` that `inner` picks.
    pub(crate) fn compose(self, inner: Self) -> Self {
        // Two elements that both lie in the source are less than 2^63 apart, so only the step of
        // a shorter span can overflow, and there it means nothing but a direction.
        let step = self.step.saturating_mul(inner.step).max(-i64::MAX);
        Self {
            start: if inner.len == 0 {
                0
            } else {
                self.at(inner.start)
            },
            step,
            len: inner.len,
        }
    }

    pub(crate) fn ascending(self) -> Run {
        match self.len {
            0 | 1 => Run {
                start: self.start,
                step: 1,
                len: self.len,
            },
            len => Run {
                start: self.start.min(self.at(len - 1)),
                step: self.step.unsigned_abs(),
                len,
            },
        }
    }

    /// What Python's `slice.indices(len)` picks.
    fn of_slice(start: Option<i64>, stop: Option<i64>, step: i64, len: u64) -> Result<Self> {
        if step == 0 {
            fail!(Invalid, "the step is 0; use a positive or negative step");
        }
        let len = i128::from(len);
        let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
        let resolve = |at: i64| (i128::from(at) + if at < 0 { len } else { 0 }).clamp(low, high);
        let (first, last) = if step > 0 { (low, high) } else { (high, low) };
        let (first, last) = (start.map_or(first, resolve), stop.map_or(last, resolve));
        let distance = ((last - first) * i128::from(step.signum())).max(0) as u64;
        Ok(Self {
            start: first.max(0) as u64,
            step,
            len: distance.div_ceil(step.unsigned_abs()),
        })
    }
}

/// An array made of the voxels of a source array: cropped, stepped, flipped, transposed, and with
/// axes dropped or added.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Selection {
    /// One per source axis. A dropped axis has a span of length 1.
    spans: SmallVec<[Span; 5]>,
    /// One per result axis: the source axis it runs along, or `None` for an added axis of length 1.
    axes: SmallVec<[Option<usize>; 5]>,
}

impl Selection {
    pub(crate) fn whole(shape: &[u64]) -> Self {
        Self::of_region(&Region::whole(shape))
    }

    pub(crate) fn of_region(region: &Region) -> Self {
        Self::of_lattice(&region.into())
    }

    pub(crate) fn of_lattice(lattice: &Lattice) -> Self {
        let spans = lattice.0.iter().map(|run| Span {
            start: run.start,
            step: run.step as i64,
            len: run.len,
        });
        Self {
            spans: spans.collect(),
            axes: (0..lattice.0.len()).map(Some).collect(),
        }
    }

    pub(crate) fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// Picks other positions of one source axis.
    pub(crate) fn set_span(&mut self, axis: usize, span: Span) {
        self.spans[axis] = span;
    }

    pub(crate) fn axes(&self) -> &[Option<usize>] {
        &self.axes
    }

    pub(crate) fn shape(&self) -> Position {
        self.axes
            .iter()
            .map(|axis| axis.map_or(1, |axis| self.spans[axis].len))
            .collect()
    }

    pub(crate) fn count(&self) -> u64 {
        element_count(&self.shape()).unwrap_or(u64::MAX)
    }

    /// The selected voxels, without their order.
    pub(crate) fn lattice(&self) -> Lattice {
        Lattice(self.spans.iter().map(|span| span.ascending()).collect())
    }

    /// Whether this is a well-formed selection within `shape`; for one that was read from a file.
    pub(crate) fn fits(&self, shape: &[u64]) -> bool {
        let inside = |span: &Span, &len: &u64| {
            let last = i128::from(span.start) + (i128::from(span.len) - 1) * i128::from(span.step);
            span.len > 0
                && span.step != 0
                && span.start < len
                && (0..i128::from(len)).contains(&last)
        };
        let shown = |axis| {
            self.axes
                .iter()
                .filter(|&&shown| shown == Some(axis))
                .count()
        };
        self.spans.len() == shape.len()
            && self
                .spans
                .iter()
                .zip(shape)
                .all(|(span, len)| span.len <= *len && inside(span, len))
            && self.axes.iter().flatten().all(|&axis| axis < shape.len())
            && (0..shape.len())
                .all(|axis| shown(axis) == 1 || (shown(axis) == 0 && self.spans[axis].len == 1))
    }

    /// NumPy's `self[indexes]`.
    pub(crate) fn select(&self, indexes: &[Index]) -> Result<Self> {
        let consumed = indexes
            .iter()
            .filter(|index| matches!(index, Index::At(_) | Index::Slice { .. }))
            .count();
        let Some(spare) = self.axes.len().checked_sub(consumed) else {
            fail!(
                Invalid,
                "{consumed} indexes were given for {} axes",
                self.axes.len()
            );
        };
        let mut parts = indexes.split(|index| *index == Index::Ellipsis);
        let (before, after) = (
            parts.next().unwrap_or_default(),
            parts.next().unwrap_or_default(),
        );
        if parts.next().is_some() {
            fail!(Invalid, "only one ... is allowed");
        }
        let mut result = Self {
            spans: self.spans.clone(),
            axes: SmallVec::new(),
        };
        let mut sources = self.axes.iter().copied().zip(self.shape());
        for &index in before
            .iter()
            .chain(std::iter::repeat_n(&Index::ALL, spare))
            .chain(after)
        {
            let source = if index == Index::NewAxis {
                None
            } else {
                sources.next()
            };
            let (axis, len) = source.unwrap_or((None, 1));
            let picked = match index {
                Index::At(at) => {
                    let start = if at < 0 {
                        len.checked_add_signed(at)
                    } else {
                        Some(at as u64)
                    };
                    let start = start.filter(|&start| start < len);
                    let start = start.ok_or_else(|| {
                        error!(Invalid, "position {at} is outside an axis of length {len}")
                    })?;
                    Span {
                        start,
                        step: 1,
                        len: 1,
                    }
                }
                Index::Slice { start, stop, step } => Span::of_slice(start, stop, step, len)?,
                Index::Ellipsis | Index::NewAxis => Span::whole(1),
            };
            match axis {
                Some(axis) => result.spans[axis] = self.spans[axis].compose(picked),
                None if picked.len == 0 => {
                    fail!(Invalid, "the selection is empty along an added axis")
                }
                None => {}
            }
            if !matches!(index, Index::At(_)) {
                result.axes.push(axis);
            }
        }
        if result.axes.len() > MAX_RANK {
            fail!(
                Unsupported,
                "the selection has {} axes; the limit is {MAX_RANK}",
                result.axes.len()
            );
        }
        Ok(result)
    }

    /// The part of the result within `region`, which must lie inside [`Self::shape`].
    pub(crate) fn crop(&self, region: &Region) -> Self {
        let mut result = self.clone();
        for (shown, axis) in self.axes.iter().enumerate() {
            if let Some(axis) = *axis {
                let (start, end) = (region.start[shown], region.end[shown]);
                result.spans[axis] = self.spans[axis].compose(Span {
                    start,
                    step: 1,
                    len: end - start,
                });
            }
        }
        result
    }

    /// Shows the result axes in `order`. Axes that it leaves out must have length 1.
    pub(crate) fn transpose(&self, order: &[usize]) -> Self {
        Self {
            spans: self.spans.clone(),
            axes: order.iter().map(|&shown| self.axes[shown]).collect(),
        }
    }
}
