//! The planner: how to cache what a read needs, and what to prefetch.
//!
//! It is a pure function of the reads so far, the dataset's sizes and the room that there is. It
//! does no I/O and never looks into the cache, and whatever it says, a read returns the same voxels.
//!
//! A plane needs a little of every chunk in a *layer*. A [`Track`] follows one reader from plane to
//! plane, and learns which part of each plane it really reads: its *footprint*. From that come
//!
//! - the form of new blocks (`keeping`), chosen so that the footprint's layer is decoded once;
//! - the prefetch (`ahead`): the chunks that the footprint meets next.
//!
//! A [`Path`] follows a reader from file to file, and prefetches the next tiles in line.
//!
//! Prefetch is earned. It never reaches further ahead, in the reader's own planes, rows or tiles,
//! than the reader has come, so a wrong guess costs at most as much as the reads before it.

mod ahead;
mod keeping;
mod path;
#[cfg(test)]
mod tests;
mod track;

use std::time::{Duration, Instant};

use super::sizes::Sizes;
use crate::index::{Lattice, Region, Selection};
use crate::volume::cache::{DatasetId, Form};
use path::Path;
use track::{Step, Track};

/// The most readers that are followed at once.
const FOLLOWED: usize = 32;
/// A reader that pauses for this long no longer has room kept for it.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Read<'a> {
    pub(super) wanted: &'a Lattice,
    /// The file that it is part of.
    pub(super) file: &'a Selection,
    pub(super) is_sequential: bool,
    pub(super) time: Instant,
}

/// Bytes that all readers together may fill with voxels.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Room {
    pub(super) memory: u64,
    pub(super) disk: u64,
}

pub(super) struct Plan {
    /// For the blocks that the read itself lacks.
    pub(super) form: Form,
    pub(super) prefetch: Vec<Lattice>,
    pub(super) prefetch_form: Form,
    /// How many of those loads may run at once.
    pub(super) lanes: u64,
    /// Parts of spilled planes that are read next.
    pub(super) read_ahead: Vec<Lattice>,
    /// A layer that has been read through, and whose memory could serve the next.
    pub(super) passed: Option<Region>,
}

impl Plan {
    /// For a read of which nothing more is known.
    pub(super) fn plain(sizes: &Sizes) -> Self {
        let form = sizes.plain_form(sizes.row_axis(None).unwrap_or(0));
        Self {
            form,
            prefetch: Vec::new(),
            prefetch_form: form,
            lanes: sizes.lanes,
            read_ahead: Vec::new(),
            passed: None,
        }
    }
}

/// What is known of the readers of all datasets, since they share the room.
#[derive(Default)]
pub(super) struct Planner {
    /// The one that was used last comes last, here and in `paths`.
    tracks: Vec<Track>,
    paths: Vec<Path>,
    /// All the bytes that were ever asked for. It tells how much has happened since a track's last use.
    bytes_asked: u64,
}

impl Planner {
    pub(super) fn plan(&mut self, sizes: &Sizes, room: Room, read: &Read) -> Plan {
        let Some(step) = Step::new(sizes, read) else {
            return Plan::plain(sizes);
        };
        let mut track = self.take_track(sizes, &step, read.time);
        let left = track.follow(sizes, &step);
        let keeping = keeping::choose(sizes, room, &step, &track, &self.tracks);
        track.claim = keeping.claim;

        let mut plan = Plan {
            form: keeping.form,
            prefetch: ahead::prefetch(sizes, &step, &keeping, &mut track),
            prefetch_form: keeping.form,
            lanes: keeping.lanes,
            read_ahead: ahead::spilled_planes(sizes, &step, &keeping, &mut track),
            passed: left.filter(|layer| self.is_recyclable(sizes, &step, &track, &keeping, layer)),
        };
        if plan.prefetch.is_empty() {
            // Nothing else keeps the loaders busy, so the read's own chunks are shared out.
            let least =
                sizes.fetched_together[plan.form.row_axis].min(step.chunks.div_ceil(sizes.threads));
            let each = step.chunks.div_ceil(sizes.busy_lanes()).max(least);
            plan.form.join = plan.form.join.min(each).max(1);
        }
        let tiles = self
            .path_of(sizes.dataset)
            .follow(sizes, &step, keeping.spare);
        if keeping.is_whole_in_memory() {
            plan.prefetch.extend(tiles);
        }

        self.bytes_asked = self.bytes_asked.wrapping_add(step.voxels * sizes.item_size);
        track.last_use = (read.time, self.bytes_asked);
        if !track.has_ended(&step) {
            self.tracks.push(track);
        }
        plan
    }

    pub(super) fn forget(&mut self, dataset: DatasetId) {
        self.tracks.retain(|track| track.dataset != dataset);
        self.paths.retain(|path| path.dataset != dataset);
    }

    /// Takes out the track that `step` continues, or starts one.
    fn take_track(&mut self, sizes: &Sizes, step: &Step, time: Instant) -> Track {
        let distances = self
            .tracks
            .iter()
            .enumerate()
            .filter_map(|(number, track)| {
                let distance = track.distance(sizes.dataset, step)?;
                Some((distance, number))
            });
        let track = match distances.min() {
            Some((_, number)) => self.tracks.remove(number),
            None => Track::new(sizes, step, time),
        };
        // Once others have read as much as the cache holds, a resting reader's layer is gone anyway.
        let bytes_asked = self.bytes_asked;
        self.tracks.retain(|other| {
            let (used, asked_then) = other.last_use;
            let since = bytes_asked.wrapping_sub(asked_then);
            time.duration_since(used) < FORGOTTEN_AFTER
                && since
                    <= sizes
                        .cache_bytes
                        .max(other.claim.plane_bytes.saturating_mul(FOLLOWED as u64))
        });
        if self.tracks.len() >= FOLLOWED {
            self.tracks.remove(0);
        }
        track
    }

    fn path_of(&mut self, dataset: DatasetId) -> &mut Path {
        let path = match self.paths.iter().position(|path| path.dataset == dataset) {
            Some(number) => self.paths.remove(number),
            None => Path::new(dataset),
        };
        if self.paths.len() >= FOLLOWED {
            self.paths.remove(0);
        }
        let last = self.paths.len();
        self.paths.push(path);
        &mut self.paths[last]
    }

    /// Whether dropping `layer`, which `track` has read through, risks little and gains something.
    fn is_recyclable(
        &self,
        sizes: &Sizes,
        step: &Step,
        track: &Track,
        keeping: &keeping::Keeping,
        layer: &Region,
    ) -> bool {
        let is_last = if track.direction > 0 {
            track.layer.end >= step.reach.end
        } else {
            track.layer.start <= step.reach.start
        };
        let has_company = self.tracks.iter().any(|other| {
            other.dataset == track.dataset
                && (other.direction != 0 || other.layer == layer.range(step.axis))
        });
        // What was fetched from afar or spilled to disk is too dear to risk.
        !sizes.is_remote
            && keeping.is_whole_in_memory()
            && keeping.claim.memory >= sizes.tuning.smallest_recycled_layer
            && keeping.spare >= keeping.claim.memory
            && !is_last
            && !has_company
    }
}

/// Reusing the memory of the layers that a sweep has left behind.
///
/// The kernel takes about as long to hand out fresh pages as a fast codec takes to fill them, and
/// most sweeps never come back. Once a reader does, the dataset keeps its layers from then on.
#[derive(Default)]
pub(super) enum Recycling {
    #[default]
    NotBegun,
    /// The hull of the layers that were dropped.
    Dropped(Region),
    Stopped,
}

impl Recycling {
    /// Notes a read of `wanted`, and gives `passed` back if it is to be dropped from the cache.
    pub(super) fn follow<'a>(
        &mut self,
        wanted: &Lattice,
        passed: Option<&'a Region>,
    ) -> Option<&'a Region> {
        if matches!(self, Self::Dropped(hull) if wanted.clip(hull).is_some()) {
            *self = Self::Stopped;
        }
        // A read that straddles two layers still needs the end of the first.
        let passed = passed.filter(|layer| wanted.clip(layer).is_none())?;
        *self = match self {
            Self::NotBegun => Self::Dropped(passed.clone()),
            Self::Dropped(hull) => Self::Dropped(hull.hull(passed)),
            Self::Stopped => return None,
        };
        Some(passed)
    }
}
