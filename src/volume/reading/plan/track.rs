//! Following one reader from plane to plane.
//!
//! Regions that describe a part of every plane are *flat*: they have the range `0..1` along the
//! axis that the reader moves along. Reads may arrive out of order, as they do from the kernel's
//! readahead and from several processes, so a track keeps sums and hulls and not a sequence.

use std::ops::Range;
use std::time::Instant;

use super::Read;
use super::ahead::Cursor;
use super::keeping::Claim;
use crate::index::{Lattice, Region, Run, Selection};
use crate::volume::cache::DatasetId;
use crate::volume::reading::sizes::Sizes;

/// An axis this short holds colour samples, and is neither rows nor columns.
pub(super) const SAMPLES: u64 = 4;
/// More than a program reads when it looks for a header.
const GLANCE_VOXELS: u64 = 1 << 16;

/// One read, in terms of the planes of its file.
pub(super) struct Step<'a> {
    pub(super) file: &'a Selection,
    pub(super) is_sequential: bool,
    /// The axis that a reader of this file moves along.
    pub(super) axis: usize,
    /// The image is flat, or its planes are huge and share no chunks, so rows stand in for planes.
    pub(super) planes_are_rows: bool,
    /// The file's plane, flat.
    pub(super) plane: Lattice,
    /// The voxels of all the chunks that the plane touches, flat.
    pub(super) extent: Region,
    /// The part of the plane that is read, flat.
    pub(super) part: Region,
    /// The planes that are read, and those that the reader may get to.
    pub(super) positions: Range<u64>,
    pub(super) reach: Range<u64>,
    /// The file has only one plane, and is likely to be followed by its neighbours.
    pub(super) is_slice: bool,
    pub(super) voxels: u64,
    pub(super) chunks: u64,
}

impl<'a> Step<'a> {
    pub(super) fn new(sizes: &Sizes, read: &Read<'a>) -> Option<Self> {
        let (grid, file) = (&sizes.grid, read.file.lattice());
        let bounds = read.wanted.bounds();
        if file.0.len() != bounds.rank() || !file.bounds().contains(&bounds) {
            return None;
        }
        let shares_no_chunks = |(plane, axis): &(Lattice, usize)| {
            let bytes = grid.count_touching(plane).saturating_mul(sizes.chunk_bytes);
            grid.cell[*axis].min(grid.shape[*axis]) == 1 && bytes > sizes.cache_bytes / 4
        };
        let planes = plane_of(sizes, read, 2).filter(|planes| !shares_no_chunks(planes));
        let planes_are_rows = planes.is_none();
        let (plane, axis) = planes
            .or_else(|| plane_of(sizes, read, 1))
            .or_else(|| plane_of(sizes, read, 0))?;
        let run = file.0[axis];
        Some(Self {
            file: read.file,
            is_sequential: read.is_sequential,
            axis,
            planes_are_rows,
            extent: grid.enclosing(&plane.bounds()).with_range(axis, 0..1),
            part: bounds
                .clone()
                .with_range(axis, 0..1)
                .intersect(&plane.bounds())?,
            plane,
            positions: bounds.range(axis),
            reach: if run.len > 1 {
                run.start..run.end()
            } else {
                0..grid.shape[axis]
            },
            is_slice: run.len == 1,
            voxels: read.wanted.count(),
            chunks: grid.count_touching(read.wanted),
        })
    }

    /// How many voxels of one plane of the file lie in `part`.
    pub(super) fn voxels_in(&self, part: &Region) -> u64 {
        let runs = self.plane.0.iter().zip(part.shape());
        let lens = runs.map(|(run, len)| len.div_ceil(run.step));
        lens.fold(1, u64::saturating_mul)
    }

    /// Whether the read takes whole rows of the file, as a reader of whole planes does.
    fn has_whole_rows(&self) -> bool {
        let mut axes = self.file.axes().iter().rev().flatten();
        match axes.find(|axis| self.plane.0[**axis].len > SAMPLES) {
            Some(&axis) => self.part.range(axis) == self.plane.bounds().range(axis),
            None => true,
        }
    }
}

/// The flat plane that the read starts in, which has the file's last `long_axes` long axes, and the
/// axis across it along which the chunks are deepest.
fn plane_of(sizes: &Sizes, read: &Read, long_axes: usize) -> Option<(Lattice, usize)> {
    let mut plane = read.file.lattice();
    let (mut in_plane, mut long) = (smallvec::SmallVec::<[usize; 4]>::new(), 0);
    for &axis in read.file.axes().iter().rev().flatten() {
        if long < long_axes {
            in_plane.push(axis);
            long += usize::from(plane.0[axis].len > SAMPLES);
        }
    }
    let across = (0..plane.0.len()).filter(|axis| !in_plane.contains(axis));
    let grid = &sizes.grid;
    let depth = |axis: usize| (grid.cell[axis].min(grid.shape[axis]), grid.shape[axis] > 1);
    let deepest = across.clone().max_by_key(|axis| depth(*axis))?;
    for axis in across {
        let start = if axis == deepest {
            0
        } else {
            read.wanted.0[axis].start
        };
        plane.0[axis] = Run {
            start,
            step: 1,
            len: 1,
        };
    }
    Some((plane, deepest))
}

pub(super) struct Track {
    pub(super) dataset: DatasetId,
    axis: usize,
    extent: Region,
    /// The first plane that was read, and the furthest from it.
    origin: u64,
    pub(super) front: u64,
    /// 1 or -1 once it has moved.
    pub(super) direction: i64,
    /// The positions of the layer that `front` is in.
    pub(super) layer: Range<u64>,
    /// What was read in this layer, and in the one before.
    current: Visit,
    previous: Option<Visit>,
    /// What was read since `front` last moved, and before that. These soon forget a stray read,
    /// such as that of a program which looks for a header at several offsets.
    recent: [Visit; 2],
    /// Voxels that were read since it set out in this direction. They are what prefetch is earned by.
    pub(super) asked: u64,
    pub(super) reads: u64,
    /// It was seen to read whole rows, or in order.
    pub(super) reads_whole_planes: bool,
    pub(super) claim: Claim,
    pub(super) cursor: Cursor,
    /// The time, and the planner's count of bytes.
    pub(super) last_use: (Instant, u64),
}

/// The reads of one layer, or of about one plane.
struct Visit {
    /// Their hull, flat.
    seen: Region,
    voxels: u64,
    /// A chunk counts each time that it is touched.
    chunks: u64,
}

impl Visit {
    fn new(step: &Step) -> Self {
        Self {
            seen: step.part.clone(),
            voxels: 0,
            chunks: 0,
        }
    }

    fn add(&mut self, step: &Step, layer: &Range<u64>) {
        let Range { start, end } = step.positions;
        let planes = end.min(layer.end).saturating_sub(start.max(layer.start));
        if planes > 0 {
            self.seen = self.seen.hull(&step.part);
            self.voxels += step.voxels / (end - start) * planes;
            self.chunks += step.chunks;
        }
    }
}

fn layer_at(sizes: &Sizes, axis: usize, position: u64) -> Range<u64> {
    sizes
        .grid
        .range_along(axis, sizes.grid.index_along(axis, position))
}

impl Track {
    pub(super) fn new(sizes: &Sizes, step: &Step, time: Instant) -> Self {
        let is_flipped = step.file.spans()[step.axis].step < 0;
        let origin = if is_flipped {
            step.positions.end - 1
        } else {
            step.positions.start
        };
        Self {
            dataset: sizes.dataset,
            axis: step.axis,
            extent: step.extent.clone(),
            origin,
            front: origin,
            direction: 0,
            layer: layer_at(sizes, step.axis, origin),
            current: Visit::new(step),
            previous: None,
            recent: [Visit::new(step), Visit::new(step)],
            asked: 0,
            reads: 0,
            reads_whole_planes: false,
            claim: Claim::default(),
            cursor: Cursor::default(),
            last_use: (time, 0),
        }
    }

    /// How far `step` is from this track, if near enough to continue it.
    pub(super) fn distance(&self, dataset: DatasetId, step: &Step) -> Option<u64> {
        if (self.dataset, self.axis) != (dataset, step.axis) || self.extent != step.extent {
            return None;
        }
        // A glance into a volume's file says nothing of a later read that is far from it.
        let is_glance = !step.is_slice && self.asked < GLANCE_VOXELS;
        if self.is_in_layer(step) && !is_glance {
            return Some(0);
        }
        let (first, last) = (step.positions.start, step.positions.end - 1);
        let distance = self.front.abs_diff(first).min(self.front.abs_diff(last));
        // Several processes that share a sweep are a few planes apart.
        let planes_read = self.asked / step.voxels_in(&self.footprint());
        (distance <= 2 + planes_read.min(16)).then_some(distance)
    }

    fn is_in_layer(&self, step: &Step) -> bool {
        step.positions.start < self.layer.end && self.layer.start < step.positions.end
    }

    /// Takes in a read. Gives the layer that it has just left, if nearly all of that was read.
    pub(super) fn follow(&mut self, sizes: &Sizes, step: &Step) -> Option<Region> {
        let (first, last) = (step.positions.start, step.positions.end - 1);
        if self.previous.is_none() {
            self.find_direction(first, last);
        }
        let front = match self.direction {
            1 => self.front.max(last),
            _ => self.front.min(first),
        };
        if front != self.front {
            self.front = front;
            self.recent[1] = std::mem::replace(&mut self.recent[0], Visit::new(step));
        }
        self.recent[0].add(step, &(first..first + 1));
        self.asked = self.asked.saturating_add(step.voxels);
        self.reads += 1;
        self.reads_whole_planes |= step.is_sequential || step.has_whole_rows();
        self.current.add(step, &self.layer);
        if self.layer.contains(&self.front) {
            return None;
        }
        let layer = std::mem::replace(&mut self.layer, layer_at(sizes, self.axis, self.front));
        let visit = std::mem::replace(&mut self.current, Visit::new(step));
        self.current.add(step, &self.layer);

        let chunks = sizes
            .grid
            .enclosing(&visit.seen)
            .with_range(self.axis, layer.clone());
        let all_planes = step
            .voxels_in(&visit.seen)
            .saturating_mul(layer.end - layer.start);
        // Otherwise other channels or tiles in the same chunks are still to be read.
        let is_read = visit.voxels >= all_planes && all_planes >= chunks.count() / 4 * 3;
        self.previous = Some(visit);
        is_read.then_some(chunks)
    }

    /// Within its first layer, a track heads for the side on which it has got furthest.
    fn find_direction(&mut self, first: u64, last: u64) {
        let reached = self.front.abs_diff(self.origin);
        let (up, down) = (
            last.saturating_sub(self.origin),
            self.origin.saturating_sub(first),
        );
        if up.max(down) <= reached {
            return;
        }
        let direction = if up >= down { 1 } else { -1 };
        if direction == -self.direction {
            // What it had earned was spent on the other side.
            (self.asked, self.cursor) = (0, Cursor::default());
        }
        self.direction = direction;
    }

    /// The part of each plane that it has been seen to read, flat.
    pub(super) fn footprint(&self) -> Region {
        match &self.previous {
            Some(previous) => previous.seen.hull(&self.current.seen),
            None => self.current.seen.clone(),
        }
    }

    /// The part of the next planes that it is likely to read, flat. `None` if its reads are so
    /// scattered that most of their hull would be fetched in vain.
    pub(super) fn expected_part(&self, step: &Step) -> Option<Region> {
        let [latest, earlier] = &self.recent;
        // Processes that share out slice files may all be in the same part of theirs.
        let part = if step.is_slice {
            self.footprint()
        } else {
            latest.seen.hull(&earlier.seen)
        };
        let read = latest.voxels.max(earlier.voxels);
        (read >= step.voxels_in(&part).div_ceil(2)).then_some(part)
    }

    /// Whether all of the plane is likely to be read, whatever has been seen so far.
    pub(super) fn expects_whole_plane(&self, step: &Step) -> bool {
        self.reads_whole_planes && (step.is_slice || self.direction == 0)
    }

    /// At least as many chunks as it has touched in one layer.
    pub(super) fn chunks_touched(&self) -> u64 {
        let before = self.previous.as_ref().map_or(0, |visit| visit.chunks);
        self.current.chunks.max(before)
    }

    /// Whether `step` reads the end of the last plane that there is to read.
    pub(super) fn has_ended(&self, step: &Step) -> bool {
        let is_last_plane = match self.direction {
            1 => step.positions.end == step.reach.end,
            -1 => step.positions.start == step.reach.start,
            _ => false,
        };
        is_last_plane && step.part.end == step.plane.bounds().end
    }
}
