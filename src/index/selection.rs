//! Selections with NumPy's meaning. A selection of a selection is a selection.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Lattice, Position, Region, Span, element_count};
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
        let items = text.strip_suffix(',').unwrap_or(text).split(',');
        items.map(|item| Self::parse(item.trim())).collect()
    }

    /// Whether it applies to one axis of the array that is indexed.
    fn takes_axis(&self) -> bool {
        match self {
            Self::At(_) | Self::Slice { .. } => true,
            Self::Ellipsis | Self::NewAxis => false,
        }
    }

    /// The same subscript for an array of `rank` axes, with a slice for each that it passes over,
    /// and so without an ellipsis.
    pub(crate) fn spelt_out(indexes: &[Self], rank: usize) -> Result<Vec<Self>> {
        let taken = indexes.iter().filter(|index| index.takes_axis()).count();
        if taken > rank {
            fail!(Invalid, "{taken} indexes were given for {rank} axes");
        }
        let mut parts = indexes.split(|index| *index == Self::Ellipsis);
        let before = parts.next().unwrap_or_default();
        let after = parts.next().unwrap_or_default();
        if parts.next().is_some() {
            fail!(Invalid, "only one ... is allowed");
        }
        Ok([before, &vec![Self::ALL; rank - taken], after].concat())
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
        let len = |axis: &Option<usize>| axis.map_or(1, |axis| self.spans[axis].len);
        self.axes.iter().map(len).collect()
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
        let is_known = |&axis: &usize| axis < shape.len();
        if self.spans.len() != shape.len() || !self.axes.iter().flatten().all(is_known) {
            return false;
        }
        (0..shape.len()).all(|axis| {
            let span = self.spans[axis];
            let times_shown = self.axes.iter().filter(|&&each| each == Some(axis)).count();
            let is_dropped = times_shown == 0 && span.len == 1;
            span.fits(shape[axis]) && (times_shown == 1 || is_dropped)
        })
    }

    /// NumPy's `self[indexes]`.
    pub(crate) fn select(&self, indexes: &[Index]) -> Result<Self> {
        let mut result = Self {
            spans: self.spans.clone(),
            axes: SmallVec::new(),
        };
        let shape = self.shape();
        let mut shown = 0;
        for index in Index::spelt_out(indexes, shape.len())? {
            let picked = match index {
                Index::At(at) => Span::of_position(at, shape[shown])?,
                Index::Slice { start, stop, step } => {
                    result.axes.push(self.axes[shown]);
                    Span::of_slice(start, stop, step, shape[shown])?
                }
                Index::NewAxis => {
                    result.axes.push(None);
                    continue;
                }
                Index::Ellipsis => continue,
            };
            if let Some(axis) = self.axes[shown] {
                result.spans[axis] = self.spans[axis].compose(picked);
            } else if picked.len == 0 {
                fail!(Invalid, "the selection is empty along an added axis");
            }
            shown += 1;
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
                result.spans[axis] = self.spans[axis].compose(Span::dense(start, end - start));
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
