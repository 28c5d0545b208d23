//! Finding the voxels in which the edits differ from their source as it is now.

use std::collections::BTreeMap;

use super::{Edited, SHARDS_AT_ONCE, boxes_of_run};
use crate::error::{Kind, Result};
use crate::format::Array;
use crate::format::edits::{ChunkEdits, EditsFolder, for_each_difference};
use crate::index::{Axis, Position, Region, fill};
use crate::storage::retry_conflicts;
use crate::volume::fan_out;

/// Beyond this many boxes, one that holds them all says more.
const MOST_BOXES: usize = 256;

/// How one dataset differs from its source.
#[derive(Default)]
pub(crate) struct Difference {
    pub(crate) axes: Vec<Axis>,
    pub(crate) changed_voxels: u64,
    /// A box around the changes of each slice that has any, in stored order.
    pub(crate) slices: Vec<Region>,
    /// They hold every changed voxel, and none touches another.
    pub(crate) boxes: Vec<Region>,
}

/// Each dataset that differs, by its path. One that cannot be compared does not hide the others.
pub(crate) fn list_edits(folder: &EditsFolder) -> Result<Vec<(String, Result<Difference>)>> {
    let source = folder.over_original()?;
    let mut found = Vec::new();
    for path in folder.edited_paths()? {
        let difference = match Edited::open(folder, &source, &path) {
            Ok(Some(edited)) => compare(&edited),
            Ok(None) => continue,
            Err(error) => Err(error),
        };
        if !difference.as_ref().is_ok_and(|it| it.changed_voxels == 0) {
            found.push((path, difference));
        }
    }
    Ok(found)
}

/// The changes in one chunk.
#[derive(Default)]
struct ChunkChanges {
    voxels: u64,
    /// By the position of the slice, which is 0 along the axes of its plane.
    slices: BTreeMap<Position, Region>,
}

fn compare(edited: &Edited) -> Result<Difference> {
    let mut difference = Difference {
        axes: edited.array.description().axes.clone(),
        ..Difference::default()
    };
    let compare_shard = |object: &Position| {
        let mut chunks = Vec::new();
        edited.stored.for_each_chunk(object, |chunk, edits| {
            chunks.push(compare_chunk(&*edited.original, chunk, &edits)?);
            Ok(())
        })?;
        Ok(chunks)
    };
    let mut slices = BTreeMap::new();
    for objects in edited.stored.objects()?.chunks(SHARDS_AT_ONCE) {
        let compared = fan_out(SHARDS_AT_ONCE, objects, |object| {
            retry_conflicts(|| compare_shard(object))
        });
        for chunks in compared {
            for changes in chunks? {
                difference.changed_voxels += changes.voxels;
                for (slice, region) in changes.slices {
                    add_box(&mut difference.boxes, region.clone());
                    extend(&mut slices, slice, region);
                }
            }
        }
    }
    difference.slices = slices.into_values().collect();
    difference.boxes.sort_by(|a, b| a.start.cmp(&b.start));
    Ok(difference)
}

fn compare_chunk(
    original: &dyn Array,
    chunk: &Position,
    edits: &ChunkEdits,
) -> Result<ChunkChanges> {
    let description = original.description();
    let (grid, size) = (&description.grid, description.dtype.size());
    let plane = plane_axes(&description.axes);
    let mut changes = ChunkChanges::default();
    let note_run = |bytes: std::ops::Range<usize>| {
        let run = (bytes.start / size) as u64..(bytes.end / size) as u64;
        for region in boxes_of_run(grid, chunk, run) {
            changes.voxels += region.count();
            let mut slices = region.clone();
            for &axis in &plane {
                slices = slices.with_range(axis, 0..1);
            }
            for slice in slices.positions() {
                let mut part = region.clone();
                for axis in (0..slice.len()).filter(|axis| !plane.contains(axis)) {
                    part = part.with_range(axis, slice[axis]..slice[axis] + 1);
                }
                extend(&mut changes.slices, slice, part);
            }
        }
    };
    match read_chunk(original, chunk) {
        Ok(theirs) => {
            let mut shown = theirs.clone();
            edits.lay_over(&mut shown);
            for_each_difference(&theirs, &shown, size, note_run);
        }
        // Every edit differs from a damaged chunk.
        Err(error) if error.kind() == Kind::Corrupt => edits.for_each_run(note_run),
        Err(error) => return Err(error),
    }
    Ok(changes)
}

fn read_chunk(array: &dyn Array, chunk: &Position) -> Result<Vec<u8>> {
    let mut voxels = vec![0; array.description().chunk_bytes()];
    let mut stored = array.read(&array.object_of(chunk), std::slice::from_ref(chunk))?;
    match stored.chunks.pop().transpose()?.flatten() {
        Some(encoded) => array.decode(chunk, &encoded, &mut voxels)?,
        None => fill(&mut voxels, &array.description().fill),
    }
    Ok(voxels)
}

/// The axes of a slice file: y and x, or else the last two.
fn plane_axes(axes: &[Axis]) -> Vec<usize> {
    let named = |name: &str| axes.iter().position(|axis| axis.name == name);
    match (named("y"), named("x")) {
        (Some(y), Some(x)) => vec![y, x],
        _ => (axes.len().saturating_sub(2)..axes.len()).collect(),
    }
}

fn extend(slices: &mut BTreeMap<Position, Region>, slice: Position, region: Region) {
    let known = slices.entry(slice).or_insert_with(|| region.clone());
    *known = known.hull(&region);
}

/// Adds `region`, joined with every box that it touches.
fn add_box(boxes: &mut Vec<Region>, mut region: Region) {
    let touch = |a: &Region, b: &Region| {
        (0..a.rank()).all(|axis| a.start[axis] <= b.end[axis] && b.start[axis] <= a.end[axis])
    };
    let is_full = boxes.len() >= MOST_BOXES;
    while let Some(number) = boxes.iter().position(|it| is_full || touch(it, &region)) {
        region = region.hull(&boxes.swap_remove(number));
    }
    boxes.push(region);
}
