//! `slicefs edits`: listing, discarding and applying the edits in a folder.
//!
//! Mounts may write to the folder meanwhile. So, as in publishing, a shard of edits is changed only
//! on condition that it is still the one that was read.

mod apply;
mod discard;
mod list;

use std::sync::Arc;

use crate::error::{Result, fail};
use crate::format::edits::{ChunkEdits, EditsFolder, StoredEdits};
use crate::format::{Array, Node, Source};
use crate::index::{Grid, Region, flat_range_to_regions};
pub(crate) use apply::apply_edits;
pub(crate) use discard::{discard_edits, discard_part};
pub(crate) use list::{Difference, list_edits};

/// Shards that are read or cleared side by side, which hides the latency of a server.
const SHARDS_AT_ONCE: usize = 8;

/// A dataset that has edits.
struct Edited {
    /// With the edits over it.
    array: Arc<dyn Array>,
    original: Arc<dyn Array>,
    stored: StoredEdits,
}

impl Edited {
    /// `source` is the whole of `folder`. `None` if the dataset at `path` has no edits.
    fn open(folder: &EditsFolder, source: &Source, path: &str) -> Result<Option<Self>> {
        let Some(stored) = StoredEdits::open(folder.storage(), &folder.key_of(path))? else {
            return Ok(None);
        };
        if stored.is_empty()? {
            return Ok(None);
        }
        let array = match source.node(path)? {
            Some(Node::Array(array)) => Some(array),
            Some(Node::Broken(error)) => return Err(error),
            _ => None,
        };
        let array = array.filter(|array| array.directory() == folder.key_of(path));
        let Some((original, array)) = array.and_then(|it| Some((it.original()?.clone(), it)))
        else {
            fail!(
                NotFound,
                "{}: it has edits of '{path}', which {} no longer has; restore that, or discard them",
                folder.address(),
                folder.source()
            );
        };
        Ok(Some(Self {
            array,
            original,
            stored,
        }))
    }
}

/// The boxes of the dataset that a run of a chunk's voxels makes up.
fn boxes_of_run(grid: &Grid, chunk: &[u64], run: std::ops::Range<u64>) -> Vec<Region> {
    let within = grid.region(chunk);
    let mut boxes = Vec::new();
    for part in flat_range_to_regions(&grid.cell, run) {
        let moved = Region::from_ranges((0..chunk.len()).map(|axis| {
            let corner = chunk[axis] * grid.cell[axis];
            let at = |position: u64| (corner + position).saturating_sub(grid.offset[axis]);
            at(part.start[axis])..at(part.end[axis])
        }));
        boxes.extend(moved.intersect(&within));
    }
    boxes
}

/// The smallest box that holds the edited voxels of a chunk; `None` if there are none.
fn hull_of(stored: &StoredEdits, chunk: &[u64], edits: &ChunkEdits) -> Option<Region> {
    let size = stored.dtype().size();
    let mut hull: Option<Region> = None;
    edits.for_each_run(|bytes| {
        let run = (bytes.start / size) as u64..(bytes.end / size) as u64;
        for part in boxes_of_run(stored.grid(), chunk, run) {
            hull = Some(hull.take().map_or(part.clone(), |hull| hull.hull(&part)));
        }
    });
    hull
}
