//! What has to happen to an image's stored objects when it gains sections. Whoever stores the first
//! slab does it. If another part writes to the same object, conditional replacement merges the two.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::pending::renamed_objects;
use super::work::{Resources, buffer};
use crate::error::Result;
use crate::format::Array;
use crate::index::{Region, Selection};
use crate::volume::Patch;

/// The axis z, and where along it the last layer of objects would end, if `old` fills that layer
/// only in part and a write to it could undo an append or be undone by one.
pub(super) fn shared_layer_end(old: &dyn Array) -> Option<(usize, u64)> {
    let description = old.description();
    let z = description.axes.iter().position(|axis| axis.name == "z")?;
    let objects = description.object_grid()?;
    let (sections, depth) = (objects.shape[z], objects.cell[z]);
    let filled = (objects.offset[z] + sections) % depth;
    (filled > 0 && !description.keeps_outside).then(|| (z, sections + (depth - filled)))
}

/// Copies the edge chunks that growth renames.
pub(super) fn carry_over(
    old: &Arc<dyn Array>,
    new: &Arc<dyn Array>,
    resources: &Resources,
) -> Result<()> {
    let (from, to) = (resources.volume(old.clone()), resources.volume(new.clone()));
    for object in renamed_objects(&**old, &**new) {
        let region = old.description().grid.region(&object);
        if old.version(&object)?.is_some() {
            let selection = Selection::of_region(&region);
            let mut voxels = buffer(selection.count() * old.description().dtype.size() as u64)?;
            from.read(&selection, &mut voxels)?;
            to.store(&[Patch::in_memory(selection, voxels.into())])?;
        }
    }
    Ok(())
}

/// Restores the fill value in the sections that `--start-z` skips. A failed append may have left
/// voxels there.
pub(super) fn clear_gap(
    array: &Arc<dyn Array>,
    z: usize,
    sections: Range<u64>,
    resources: &Resources,
) -> Result<()> {
    let description = array.description();
    let Some(objects) = description.object_grid().filter(|_| !sections.is_empty()) else {
        return Ok(());
    };
    let gap = Region::whole(description.shape()).with_range(z, sections);
    let volume = resources.volume(array.clone());
    for object in array.stored_objects()?.unwrap_or_default() {
        let Some(mut plane) = objects.region(&object).intersect(&gap) else {
            continue;
        };
        let depth = plane.range(z);
        let plane_voxels = plane.count() / (depth.end - depth.start);
        let mut voxels = buffer(plane_voxels * description.fill.len() as u64)?;
        let empty = Bytes::from(description.fill.repeat(plane_voxels as usize));
        let mut patches = Vec::new();
        for section in depth {
            plane = plane.with_range(z, section..section + 1);
            let selection = Selection::of_region(&plane);
            volume.read(&selection, &mut voxels)?;
            if voxels != empty {
                patches.push(Patch::in_memory(selection, empty.clone()));
            }
        }
        volume.store(&patches)?;
    }
    Ok(())
}
