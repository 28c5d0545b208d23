//! Taking edits back.
//!
//! To the rest of a dataset's folder this is a write like any other: coarser levels become stale.
//! The `out` records of the voxels go too, since what those jobs saved is gone. Tables of ids stay,
//! because files that are open in an editor still use their numbers.

use std::sync::Arc;

use super::{SHARDS_AT_ONCE, hull_of};
use crate::error::Result;
use crate::format::edits::{EditsFolder, StoredEdits};
use crate::format::{Array, Node, Source};
use crate::index::{Lattice, Placement, Position, Region};
use crate::storage::{is_within, join, retry_conflicts};
use crate::volume::marks::{self, Announcement, Boxes, Refresh};
use crate::volume::{Engine, OUT_RECORDS, Settings, fan_out};

/// Discards the edits of every dataset at or below `path`, and says how many datasets had any.
///
/// This is the way out of every trouble, so it works without the source, and on damaged edits.
pub(crate) fn discard_edits(folder: &EditsFolder, path: &str) -> Result<usize> {
    let source = folder.over_original().ok();
    let storage = folder.storage();
    let (mut count, mut levels) = (0, Vec::new());
    for edited in folder.edited_paths()? {
        if !is_within(&edited, path) {
            continue;
        }
        let directory = folder.key_of(&edited);
        storage.delete_tree(&join(&directory, OUT_RECORDS))?;
        let array = source.as_ref().and_then(|it| open_array(it, &edited));
        // `None` for edits that are damaged, and so may lie anywhere.
        let stored = StoredEdits::open(storage, &directory).ok().flatten();
        let (mut objects, mut boxes) = (Vec::new(), None);
        if let Some(stored) = &stored {
            objects = stored.objects()?;
            boxes = Some(
                objects
                    .iter()
                    .map(|it| stored.region(it))
                    .collect::<Vec<_>>(),
            );
        }
        let delete = || match &stored {
            Some(stored) => for_each_shard(&objects, |object| stored.delete(object)),
            None => StoredEdits::remove(storage, &directory),
        };
        if stored.is_none() || !objects.is_empty() {
            match &array {
                Some(array) => announced(array, boxes, delete)?,
                None => {
                    marks::note_change_at(storage, &directory, boxes.as_deref())?;
                    delete()?;
                }
            }
            count += 1;
        }
        levels.extend(array);
    }
    for level in &levels {
        unmark_unedited_levels(level)?;
    }
    Ok(count)
}

/// Discards the edits of `array`, a dataset of a folder of edits, within `part`. Says how many
/// voxels were edited there.
pub(crate) fn discard_part(array: &Arc<dyn Array>, part: &Lattice) -> Result<u64> {
    forget_out_records(array, &part.bounds())?;
    let Some(stored) = StoredEdits::open(array.storage(), array.directory())? else {
        return Ok(0);
    };
    let mut objects = stored.objects()?;
    objects.retain(|object| part.clip(&stored.region(object)).is_some());
    let mut count = 0;
    for object in &objects {
        count += retry_conflicts(|| discard_in_shard(array, &stored, object, part))?;
    }
    unmark_unedited_levels(array)?;
    Ok(count)
}

fn discard_in_shard(
    array: &Arc<dyn Array>,
    stored: &StoredEdits,
    object: &[u64],
    part: &Lattice,
) -> Result<u64> {
    let (mut changed, mut boxes) = (Vec::new(), Boxes::default());
    let (mut count, mut keeps_some) = (0, false);
    let version = stored.for_each_chunk(object, |chunk, mut edits| {
        if let Some(hit) = hull_of(stored, chunk, &edits).and_then(|hull| part.clip(&hull)) {
            let before = edits.count();
            let placement = Placement::chunk(stored.grid(), chunk, stored.dtype().size());
            edits.remove(&placement, &hit);
            let removed = before - edits.count();
            if removed > 0 {
                count += removed;
                boxes.add(hit.bounds());
                changed.push((chunk.clone(), stored.encode(&edits)?));
            }
        }
        keeps_some |= !edits.is_empty();
        Ok(())
    })?;
    if let Some(version) = version.filter(|_| count > 0) {
        announced(array, Some(boxes.into_vec()), || {
            if keeps_some {
                stored.replace(object, &version, changed)
            } else {
                stored.clear(object, &version)
            }
        })?;
    }
    Ok(count)
}

fn open_array(source: &Source, path: &str) -> Option<Arc<dyn Array>> {
    match source.node(path) {
        Ok(Some(Node::Array(array))) => Some(array),
        _ => None,
    }
}

fn for_each_shard(
    objects: &[Position],
    change: impl Fn(&Position) -> Result<()> + Sync,
) -> Result<()> {
    let outcomes = fan_out(SHARDS_AT_ONCE, objects, |object| {
        retry_conflicts(|| change(object))
    });
    outcomes.into_iter().collect()
}

/// Makes `change` to `boxes` of a dataset, or anywhere in it, with its coarser levels marked.
fn announced(
    array: &Arc<dyn Array>,
    boxes: Option<Vec<Region>>,
    change: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let announcement = Announcement::new(array, boxes)?;
    change().and(announcement.finish())
}

fn forget_out_records(array: &Arc<dyn Array>, region: &Region) -> Result<()> {
    let volume = Engine::new(Settings::default()).volume(array.clone());
    let folder = join(array.directory(), OUT_RECORDS);
    for entry in array.storage().list(&folder)? {
        volume.records(&entry.name).forget(region)?;
    }
    Ok(())
}

fn has_edits(array: &dyn Array) -> Result<bool> {
    let Some(stored) = StoredEdits::open(array.storage(), array.directory())? else {
        return Ok(false);
    };
    Ok(!stored.is_empty()?)
}

/// Two levels without edits are the source's own, so the coarser lacks nothing of the finer.
fn unmark_unedited_levels(array: &Arc<dyn Array>) -> Result<()> {
    let Some(pyramid) = &array.description().pyramid else {
        return Ok(());
    };
    if !has_edits(&**array)? {
        marks::forget_edits(&**array)?;
    }
    let mut finer = array.open_level(0)?;
    for number in 1..pyramid.levels.len() {
        // A level that cannot be opened keeps its mark, as do those above it.
        let Ok(level) = array.open_level(number) else {
            break;
        };
        if marks::is_stale(&*level)? {
            // It begins before the look at the edits, so that a later write keeps its note.
            let refresh = Refresh::begin(&finer, &*level, false)?;
            if has_edits(&*finer)? || has_edits(&*level)? {
                break;
            }
            refresh.finish(&*level)?;
        }
        finer = level;
    }
    Ok(())
}
