//! Estimates the minimum, maximum, mean and deviation of a file from a few of its chunks.

use super::geometry::span_of;
use super::number::to_floats;
use crate::error::Result;
use crate::index::{Dtype, Region, Selection};

/// Boxes are taken from this many chunks at most.
const SAMPLED_CHUNKS: u64 = 32;
const VOXELS_PER_BOX: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Statistics {
    pub(super) minimum: f64,
    pub(super) maximum: f64,
    pub(super) mean: f64,
    pub(super) deviation: f64,
}

/// `None` for complex voxels, and if no sampled voxel is finite.
///
/// `read` gives the voxels of a part of `selection`. The sample is the same on every call, and is
/// everything if the selection has few, small chunks.
pub(super) fn estimate(
    selection: &Selection,
    chunk: &[u64],
    dtype: Dtype,
    read: impl Fn(&Selection, &mut [u8]) -> Result<()>,
) -> Result<Option<Statistics>> {
    if dtype.kind() == 'c' {
        return Ok(None);
    }
    let (mut minimum, mut maximum) = (f64::INFINITY, f64::NEG_INFINITY);
    // Welford's method, which stays exact where the mean is far larger than the deviation.
    let (mut count, mut mean, mut squares) = (0.0, 0.0, 0.0);
    for region in sample(selection, chunk) {
        let mut voxels = vec![0; region.count() as usize * dtype.size()];
        read(&selection.crop(&region), &mut voxels)?;
        for value in to_floats(dtype, &voxels) {
            if !value.is_finite() {
                continue;
            }
            (minimum, maximum) = (minimum.min(value), maximum.max(value));
            count += 1.0;
            let distance = value - mean;
            mean += distance / count;
            squares += distance * (value - mean);
        }
    }
    Ok((count > 0.0).then(|| Statistics {
        minimum,
        maximum,
        mean,
        deviation: (squares / count).sqrt(),
    }))
}

/// Boxes of the selection's result that are spread evenly over it, each within one chunk.
fn sample(selection: &Selection, chunk: &[u64]) -> Vec<Region> {
    let shape = selection.shape();
    // Along each axis, the result is cut into blocks: its positions that share a chunk. The first
    // block is short by `missing` positions, which lie before the selection.
    let (mut block, mut missing) = (Vec::new(), Vec::new());
    for (axis, source) in selection.axes().iter().enumerate() {
        let span = span_of(selection, axis);
        let chunk_len = source.map_or(1, |source| chunk[source]);
        let (in_chunk, stride) = (span.start % chunk_len, span.step.unsigned_abs());
        let before = if span.step > 0 {
            in_chunk
        } else {
            chunk_len - 1 - in_chunk
        };
        block.push((chunk_len / stride).max(1));
        missing.push((before / stride).min(block[axis] - 1));
    }
    let axes = 0..shape.len();
    let counts = axes
        .clone()
        .map(|axis| 0..(missing[axis] + shape[axis]).div_ceil(block[axis]));
    let blocks = Region::from_ranges(counts);

    let mut regions = Vec::new();
    for number in 0..blocks.count().min(SAMPLED_CHUNKS) {
        let index = if blocks.count() <= SAMPLED_CHUNKS {
            blocks.nth(number)
        } else {
            let along = |axis: usize| (spread(number, axis) * blocks.end[axis] as f64) as u64;
            axes.clone()
                .map(|axis| along(axis).min(blocks.end[axis] - 1))
                .collect()
        };
        let region = Region::from_ranges(axes.clone().map(|axis| {
            let edge = |index: u64| (index * block[axis]).saturating_sub(missing[axis]);
            edge(index[axis])..edge(index[axis] + 1).min(shape[axis])
        }));
        // A selection of few chunks can afford more of each.
        let room = VOXELS_PER_BOX * SAMPLED_CHUNKS / blocks.count().min(SAMPLED_CHUNKS);
        regions.push(middle(region, room));
    }
    regions
}

/// A fraction between 0 and 1. Successive numbers fill that range evenly, differently on each axis.
fn spread(number: u64, axis: usize) -> f64 {
    const PRIMES: [f64; 6] = [2.0, 3.0, 5.0, 7.0, 11.0, 13.0];
    (0.5 + number as f64 * PRIMES[axis % PRIMES.len()].sqrt()).fract()
}

/// The middle of `region`, with `room` voxels at most.
fn middle(mut region: Region, room: u64) -> Region {
    while region.count() > room {
        let shape = region.shape();
        let longest = (0..shape.len())
            .max_by_key(|&axis| shape[axis])
            .unwrap_or(0);
        region.start[longest] += shape[longest] / 4;
        region.end[longest] = region.start[longest] + shape[longest] / 2;
    }
    region
}
