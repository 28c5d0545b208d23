//! Turning blocks of voxels into the voxels of a coarser level.

use std::ops::Range;

use super::numbers::{Number, with_number};
use crate::error::{Result, fail};
use crate::index::{Dtype, Position, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// The average; integers round to nearest, halves to even
    Mean,
    /// The most frequent value; of several, the smallest
    Mode,
    /// The middle value; of two, the smaller
    Median,
    /// The voxel nearest the centre; of two, the first
    Nearest,
    /// The largest value
    Max,
    /// The smallest value
    Min,
}

impl Method {
    pub(crate) const ALL: [Self; 6] = [
        Self::Mean,
        Self::Mode,
        Self::Median,
        Self::Nearest,
        Self::Max,
        Self::Min,
    ];

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|method| method.name().eq_ignore_ascii_case(name))
    }

    /// The method that was asked for, or else the one that suits the data.
    pub(super) fn choose(asked: Option<Self>, dtype: Dtype, is_labels: bool) -> Result<Self> {
        match (asked, dtype.kind()) {
            (None | Some(Self::Nearest), 'c') => Ok(Self::Nearest),
            (_, 'c') => {
                fail!(
                    Unsupported,
                    "{dtype} voxels can only be downsampled with --method nearest"
                )
            }
            (Some(method), _) => Ok(method),
            // No detector gives 64-bit integers, so they are probably ids.
            _ if is_labels || matches!(dtype, Dtype::Bool | Dtype::U64 | Dtype::I64) => {
                Ok(Self::Mode)
            }
            _ => Ok(Self::Mean),
        }
    }

    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn apply<T: Number>(self, values: &mut [T]) -> T {
        let first = values[0];
        if !matches!(self, Self::Mean | Self::Mode)
            && let Some(nan) = values.iter().find(|value| value.is_nan())
        {
            return *nan;
        }
        match self {
            Self::Mean => T::mean(values),
            Self::Nearest => first,
            Self::Max => values.iter().copied().max_by(T::order).unwrap_or(first),
            Self::Min => values.iter().copied().min_by(T::order).unwrap_or(first),
            Self::Median => {
                let middle = (values.len() - 1) / 2;
                values.select_nth_unstable_by(middle, T::order);
                values[middle]
            }
            Self::Mode => {
                values.sort_unstable_by(T::order);
                let runs = values.chunk_by(|a, b| a.order(b).is_eq());
                // Of equally long runs `max_by_key` gives the last, so they go in reverse.
                let longest = runs.rev().max_by_key(|run| run.len());
                longest.map_or(first, |run| run[0])
            }
        }
    }
}

/// How the voxels of a level follow from those of a finer one.
pub(super) struct Reduction {
    pub(super) method: Method,
    pub(super) dtype: Dtype,
    pub(super) factors: Position,
    /// How far the first block starts before the finer level's first voxel.
    pub(super) phase: Position,
}

impl Reduction {
    fn span(&self, axis: usize, coarse: Range<u64>, within: &Region) -> Range<u64> {
        let edge = |at: u64| {
            at.saturating_mul(self.factors[axis])
                .saturating_sub(self.phase[axis])
                .clamp(within.start[axis], within.end[axis])
        };
        edge(coarse.start)..edge(coarse.end)
    }

    /// The finer voxels, of those `within`, that make up `target`.
    pub(super) fn source_of(&self, target: &Region, within: &Region) -> Region {
        Region::from_ranges(
            (0..target.rank())
                .map(|axis| self.span(axis, target.start[axis]..target.end[axis], within)),
        )
    }

    /// The coarser voxels that those of `source` go into.
    pub(super) fn target_of(&self, source: &Region) -> Region {
        Region::from_ranges((0..source.rank()).map(|axis| {
            let (factor, phase) = (self.factors[axis], self.phase[axis]);
            (source.start[axis] + phase) / factor..(source.end[axis] + phase).div_ceil(factor)
        }))
    }

    /// Fills `out`, the voxels of `target`, from `voxels`, those of `source`. That is the target's
    /// [`Self::source_of`].
    pub(super) fn apply(&self, source: &Region, voxels: &[u8], target: &Region, out: &mut [u8]) {
        if self.method == Method::Nearest {
            return self.pick(source, voxels, target, out);
        }
        with_number!(
            self.dtype,
            T => self.combine::<T>(source, voxels, target, out),
            self.pick(source, voxels, target, out)
        )
    }

    /// Copies one voxel of each block.
    fn pick(&self, source: &Region, voxels: &[u8], target: &Region, out: &mut [u8]) {
        let size = self.dtype.size();
        self.for_each_block(source, target, out, |rows, columns, out| {
            out.copy_from_slice(&voxels[(rows[0] + columns.start) * size..][..size]);
        });
    }

    fn combine<T: Number>(&self, source: &Region, voxels: &[u8], target: &Region, out: &mut [u8]) {
        let size = size_of::<T>();
        let mut values = Vec::new();
        self.for_each_block(source, target, out, |rows, columns, out| {
            values.clear();
            for row in rows {
                let bytes = &voxels[(row + columns.start) * size..(row + columns.end) * size];
                values.extend(bytes.chunks_exact(size).map(T::load));
            }
            self.method.apply(&mut values).save(out);
        });
    }

    /// Gives `reduce` each block, as the first elements of its rows and its columns in them.
    fn for_each_block(
        &self,
        source: &Region,
        target: &Region,
        out: &mut [u8],
        mut reduce: impl FnMut(&[usize], Range<usize>, &mut [u8]),
    ) {
        let block = |axis: usize, at: u64| {
            let span = self.span(axis, at..at + 1, source);
            let middle = span.start + (span.end - span.start - 1) / 2;
            if self.method == Method::Nearest {
                middle..middle + 1
            } else {
                span
            }
        };
        let (last, size) = (target.rank() - 1, self.dtype.size());
        let mut columns = Vec::new();
        for column in target.range(last) {
            let (span, edge) = (block(last, column), source.start[last]);
            columns.push((span.start - edge) as usize..(span.end - edge) as usize);
        }
        let lines = target.clone().with_range(last, 0..1);
        let mut rows = Vec::new();
        for (line, out) in lines
            .positions()
            .zip(out.chunks_exact_mut(columns.len() * size))
        {
            let first_column = source.start[last]..source.start[last] + 1;
            let ranges = (0..last).map(|axis| block(axis, line[axis]));
            rows.clear();
            for start in Region::from_ranges(ranges.chain([first_column])).positions() {
                rows.push(source.number_of(&start) as usize);
            }
            for (columns, out) in columns.iter().zip(out.chunks_exact_mut(size)) {
                reduce(&rows, columns.clone(), out);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn methods_break_ties_as_documented() {
        use Method::*;
        let results =
            [Mean, Mode, Median, Max, Min].map(|method| method.apply(&mut [7i8, -4, 7, -4]));
        assert_eq!(results, [2, -4, -4, 7, -4]);
        assert_eq!(
            [[0, 1], [1, 2], [-1, -2]].map(|mut pair: [i16; 2]| Mean.apply(&mut pair)),
            [0, 2, -2]
        );
        assert_eq!(Mean.apply(&mut [u64::MAX, u64::MAX - 2]), u64::MAX - 1);
        assert!(Min.apply(&mut [1.0, f32::NAN]).is_nan());
    }

    #[test]
    fn partial_blocks_at_both_edges_count() {
        let (factors, phase) = ([2, 2][..].into(), [0, 1][..].into());
        let reduction = Reduction {
            method: Method::Mean,
            dtype: Dtype::U8,
            factors,
            phase,
        };
        let (target, mut out) = (Region::whole(&[1, 3]), [0; 3]);
        let source = reduction.source_of(&target, &Region::whole(&[1, 4]));
        reduction.apply(&source, &[10, 20, 30, 40], &target, &mut out);
        assert_eq!(out, [10, 25, 40]);
    }
}
