//! What a track reads next: the rest of its footprint in this band, and then in the bands that follow.

use std::ops::Range;

use super::keeping::Keeping;
use super::track::{Step, Track};
use crate::index::{Lattice, Region};
use crate::volume::cache::Form;
use crate::volume::reading::read_ahead;
use crate::volume::reading::sizes::Sizes;

/// Bounds the time that one read spends on queueing.
const MOST_AT_ONCE: u64 = 4096;
/// A reader that started in the middle of a plane may want only a box, until it has read this much.
const LONG_RUN_BYTES: u64 = 4 << 20;
/// More than a program reads at once when it looks for a header.
const BULK_READ_BYTES: u64 = 512 << 10;

/// How far a track's prefetch has got, so that nothing is asked for twice.
#[derive(Default)]
pub(super) struct Cursor {
    /// The chunks and the depth of the bands that the following refers to.
    cut: Option<(Region, Option<u64>)>,
    /// Where the band that the reader is in starts.
    band: u64,
    /// Where a band starts, and how many of its chunks were asked for. So were all bands before it.
    reached: Option<(u64, u64)>,
    /// The plane and the chunk after which spilled planes were last read ahead.
    read_ahead: Option<(u64, u64)>,
}

/// The chunks under a footprint, numbered in the order in which they are read.
struct Footprint<'a> {
    sizes: &'a Sizes,
    form: &'a Form,
    axis: usize,
    cells: Region,
    count: u64,
    voxels: u64,
}

impl<'a> Footprint<'a> {
    fn new(sizes: &'a Sizes, step: &Step, form: &'a Form, part: &Region) -> Self {
        let cells = sizes.grid.cells_of(part);
        Self {
            sizes,
            form,
            axis: step.axis,
            count: cells.count(),
            cells,
            voxels: step.voxels_in(part),
        }
    }

    /// How many chunks come before the end of `part`.
    fn done_with(&self, part: &Region) -> Option<u64> {
        let touched = self.sizes.grid.cells_of(part).intersect(&self.cells)?;
        Some(self.cells.number_of(&touched.nth(touched.count() - 1)) + 1)
    }

    /// How many chunks of one plane hold as many voxels of the file as `asked`.
    fn chunks_for(&self, asked: u64) -> u64 {
        let chunks = u128::from(asked) * u128::from(self.count) / u128::from(self.voxels);
        chunks.try_into().unwrap_or(u64::MAX)
    }

    /// Adds `planes` of the whole blocks among the chunks `numbers`, and gives the number after them.
    fn add_blocks(
        &self,
        numbers: Range<u64>,
        planes: &Range<u64>,
        blocks: &mut Vec<Lattice>,
    ) -> u64 {
        let (grid, row_axis) = (&self.sizes.grid, self.form.row_axis);
        let mut number = numbers.start;
        while number < numbers.end {
            let first = self.cells.nth(number);
            let end = (first[row_axis] + 1).next_multiple_of(self.form.join);
            let end = end.min(self.cells.end[row_axis]);
            if number + (end - first[row_axis]) > numbers.end {
                break;
            }
            number += end - first[row_axis];
            let mut region = grid.region(&first);
            region.end[row_axis] = grid.range_along(row_axis, end - 1).end;
            blocks.push((&region.with_range(self.axis, planes.clone())).into());
        }
        number
    }
}

/// The blocks to ask for now, beyond those of the read itself.
pub(super) fn prefetch(
    sizes: &Sizes,
    step: &Step,
    keeping: &Keeping,
    track: &mut Track,
) -> Vec<Lattice> {
    let mut blocks = Vec::new();
    let Some(part) = part_to_prefetch(sizes, step, track) else {
        return blocks;
    };
    let (grid, form) = (&sizes.grid, &keeping.form);
    let footprint = Footprint::new(sizes, step, form, &part);
    let mut band = form.band(grid, step.axis, track.front);
    let is_in_band = step.positions.start < band.end && band.start < step.positions.end;
    let Some(done) = footprint.done_with(&step.part).filter(|_| is_in_band) else {
        return blocks;
    };

    let count = footprint.count;
    let depth = form.depth.unwrap_or(grid.cell[step.axis]);
    let mut bytes_each = (sizes.chunk_bytes / grid.cell[step.axis] * depth).max(1);
    if keeping.is_whole_in_memory() {
        bytes_each += sizes.chunk_padding;
    }
    let earned = footprint.chunks_for(track.asked);
    let mut in_band = earned;
    if keeping.overflows {
        in_band = in_band.min(sizes.cache_bytes / 4 / bytes_each);
    }
    let mut beyond = 0;
    if track.direction != 0 && track.asked >= footprint.voxels && !keeping.overflows {
        let useful = count.max(4 * sizes.busy_lanes() * form.join);
        // A box is likelier than a sweep to end where the layer does.
        let is_box = !step.is_slice && 2 * footprint.voxels <= step.plane.count();
        let earned = earned / depth / if is_box { 2 } else { 1 };
        beyond = earned.min(useful).min(keeping.spare / bytes_each);
    }

    let cursor = &mut track.cursor;
    let cut = Some((footprint.cells.clone(), form.depth));
    // With little room, what was prefetched is asked for again when the reader gets to it. That
    // makes it newer than the band just left, which is then the one to be evicted.
    let is_tight = keeping.spare / bytes_each < count;
    if cursor.cut != cut || (cursor.band != band.start && is_tight) {
        (cursor.cut, cursor.reached) = (cut, None);
    }
    cursor.band = band.start;

    let mut numbers = done..done.saturating_add(in_band).min(count);
    let mut left = MOST_AT_ONCE;
    loop {
        match cursor.reached {
            Some((start, asked)) if start == band.start => numbers.start = numbers.start.max(asked),
            Some((start, _)) if (start > band.start) == (track.direction >= 0) => {
                numbers.start = count
            }
            _ => {}
        }
        if numbers.start < count {
            let end = numbers.end.min(numbers.start + left);
            let reached = footprint.add_blocks(numbers.start..end, &band, &mut blocks);
            cursor.reached = Some((band.start, reached));
            left -= reached - numbers.start;
            if reached < count {
                return blocks;
            }
        }
        let next = match track.direction {
            1 => Some(band.end),
            _ => band.start.checked_sub(1),
        };
        match next.filter(|next| beyond > 0 && step.reach.contains(next)) {
            Some(next) => band = form.band(grid, step.axis, next),
            None => return blocks,
        }
        numbers = 0..beyond.min(count);
        beyond -= numbers.end;
    }
}

/// The part of each plane that is worth prefetching, if the reader has shown enough to tell.
fn part_to_prefetch(sizes: &Sizes, step: &Step, track: &Track) -> Option<Region> {
    let mut steps = step.file.spans().iter().zip(&sizes.grid.cell);
    let skips_chunks = steps.any(|(span, cell)| span.len > 1 && span.step.unsigned_abs() > *cell);
    if skips_chunks {
        return None;
    }
    let plane = step.plane.bounds();
    if track.reads < 2 {
        // Waiting for the second read of a slice would leave loaders idle at the end of the first.
        // It earns no more than any read does: about as many chunks again.
        let is_bulk = step.voxels.saturating_mul(sizes.item_size) >= BULK_READ_BYTES;
        return (step.is_slice && is_bulk && step.part.start == plane.start).then_some(plane);
    }
    if track.direction != 0 {
        let part = track.expected_part(step)?;
        // Rows of one tile of a tiled file say nothing of the tile below.
        let is_tile = step.planes_are_rows && part.count() < plane.count() / 2;
        return (!is_tile).then_some(part);
    }
    let is_from_start = track.footprint().start == plane.start;
    let is_long = track.asked.saturating_mul(sizes.item_size) >= LONG_RUN_BYTES;
    (step.is_sequential && (is_from_start || is_long)).then_some(plane)
}

/// The parts of spilled planes that the next two reads will want.
pub(super) fn spilled_planes(
    sizes: &Sizes,
    step: &Step,
    keeping: &Keeping,
    track: &mut Track,
) -> Vec<Lattice> {
    let mut parts = Vec::new();
    let form = &keeping.form;
    let position = step.positions.start;
    if !form.order.on_disk || track.direction == 0 || step.positions.end != position + 1 {
        return parts;
    }
    let footprint = Footprint::new(sizes, step, form, &track.footprint());
    let Some(done) = footprint.done_with(&step.part) else {
        return parts;
    };
    let ahead = (2 * step.chunks.max(form.join)).min(footprint.count);
    let bytes = ahead.saturating_mul(sizes.chunk_bytes / sizes.grid.cell[step.axis]);
    let room = read_ahead::most_bytes(sizes.cache_bytes).min(keeping.free_memory / 2);
    // A reader that takes a small part of its chunks would leave most of each window unread.
    let is_dense =
        footprint.voxels.saturating_mul(2 * sizes.item_size) >= keeping.claim.plane_bytes;
    if 2 * bytes > room || !is_dense || track.cursor.read_ahead == Some((position, done)) {
        return parts;
    }
    track.cursor.read_ahead = Some((position, done));
    let end = done + ahead;
    let plane = position..position + 1;
    footprint.add_blocks(done..end.min(footprint.count), &plane, &mut parts);
    let next = position.checked_add_signed(track.direction);
    if let Some(next) = next.filter(|next| end > footprint.count && step.reach.contains(next)) {
        footprint.add_blocks(0..end - footprint.count, &(next..next + 1), &mut parts);
    }
    parts
}
