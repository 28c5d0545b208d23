//! Making the new voxels of chunks from their old voxels and the patches.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::Patch;
use super::rewrite::Change;
use crate::error::{Kind, Result};
use crate::format::Located;
use crate::index::{Lattice, Placement, Position, Region, Selection};
use crate::volume::buffers::Buffer;
use crate::volume::metadata::OpenArray;
use crate::volume::{Engine, fan_out};

/// One chunk to rewrite.
pub(super) struct Task<'a> {
    /// Which of the objects that are rewritten together it belongs to.
    pub(super) member: usize,
    pub(super) old: &'a Located,
    pub(super) chunk: Position,
    /// Oldest first.
    patches: Vec<&'a Arc<Patch>>,
}

/// A chunk before it is rewritten.
pub(super) struct OldChunk {
    /// `None` where it is absent or need not be read.
    pub(super) encoded: Result<Option<Bytes>>,
    /// The patches write all its voxels that are within the dataset.
    is_covered: bool,
}

pub(super) struct Composer<'a> {
    pub(super) engine: &'a Engine,
    pub(super) target: &'a OpenArray,
}

impl Composer<'_> {
    /// The chunks that `change` touches, sorted.
    pub(super) fn tasks<'t>(
        &self,
        change: &'t Change,
        member: usize,
        old: &'t Located,
    ) -> Vec<Task<'t>> {
        let target = self.target;
        let task = |(chunk, patches)| Task {
            member,
            old,
            chunk,
            patches,
        };
        if target.has_one_chunk_per_object() {
            let patches = change.patches.iter().collect();
            return vec![task((change.object.clone(), patches))];
        }
        let mut chunks = BTreeMap::<Position, Vec<_>>::new();
        for patch in &change.patches {
            let Some(part) = target.part_in_object(&patch.lattice, &change.object) else {
                continue;
            };
            for chunk in target.description().grid.cells_touching(&part) {
                if target.array.object_of(&chunk) == change.object {
                    chunks.entry(chunk).or_default().push(patch);
                }
            }
        }
        chunks.into_iter().map(task).collect()
    }

    fn region(&self, task: &Task) -> Region {
        self.target.description().grid.region(&task.chunk)
    }

    fn is_at_edge(&self, task: &Task) -> bool {
        self.region(task).shape() != self.target.description().grid.cell
    }

    fn is_covered(&self, task: &Task) -> bool {
        let mut region = self.region(task);
        let dense = task.patches.iter().filter(|patch| patch.is_dense());
        let lattices = dense.map(|patch| &patch.lattice);
        let parts: Vec<Lattice> = lattices.filter_map(|all| all.clip(&region)).collect();
        if parts.iter().map(Lattice::count).sum::<u64>() < region.count() {
            return false;
        }
        // The parts may overlap, so they are drawn into a mask. An axis that all of them span needs
        // only one position there, which makes the mask for a stack of slices a single line.
        for (axis, len) in region.shape().into_iter().enumerate() {
            if parts.iter().all(|part| part.0[axis].len == len) {
                region.end[axis] = region.start[axis] + 1;
            }
        }
        let mask = Placement::dense(&Selection::of_region(&region), 1);
        let mut is_written = vec![0; region.count() as usize];
        let ones = vec![1; is_written.len()];
        for part in parts.iter().filter_map(|part| part.clip(&region)) {
            let part = Placement::dense(&Selection::of_lattice(&part), 1);
            part.copy(&ones, &mask, &mut is_written);
        }
        !is_written.contains(&0)
    }

    /// Reads those old chunks of `batch` that the new ones depend on.
    pub(super) fn read_old(&self, batch: &[Task], requests: usize) -> Vec<OldChunk> {
        let objects: Vec<&[Task]> = batch.chunk_by(|a, b| a.member == b.member).collect();
        let read = fan_out(requests, &objects, |tasks| self.read_old_object(tasks));
        read.into_iter().flatten().collect()
    }

    fn read_old_object(&self, tasks: &[Task]) -> Vec<OldChunk> {
        let array = &self.target.array;
        let is_always_needed = array.sink().is_ok_and(|sink| sink.needs_old_chunks());
        let mut chunks = Vec::with_capacity(tasks.len());
        let mut needed = Vec::new();
        for (number, task) in tasks.iter().enumerate() {
            let is_covered = self.is_covered(task);
            let holds_outside = array.description().keeps_outside && self.is_at_edge(task);
            if is_always_needed || (task.old.version.is_some() && (holds_outside || !is_covered)) {
                needed.push(number);
            }
            chunks.push(OldChunk {
                encoded: Ok(None),
                is_covered,
            });
        }
        let indexes: Vec<Position> = needed.iter().map(|at| tasks[*at].chunk.clone()).collect();
        let read = array.read_old(tasks[0].old, &indexes);
        let read = read.unwrap_or_else(|error| vec![Err(error); needed.len()]);
        for (number, encoded) in needed.into_iter().zip(read) {
            chunks[number].encoded = encoded;
        }
        chunks
    }

    /// The voxels that the patches are laid over.
    fn decode_old(&self, task: &Task, old: &OldChunk) -> Result<Buffer> {
        let chunks = self.target.reader.chunks();
        let decoded = match &old.encoded {
            Ok(Some(encoded)) => chunks.decode(&task.chunk, encoded),
            // Every byte is about to be written, so the buffer need not be cleared.
            Ok(None) if old.is_covered && !self.is_at_edge(task) => {
                let len = self.target.description().chunk_bytes();
                self.engine.pool.take(len)
            }
            Ok(None) => chunks.blank(),
            Err(error) => Err(error.clone()),
        };
        match decoded {
            // Writing all of a damaged chunk is the way to mend it.
            Err(error) if error.kind() == Kind::Corrupt && old.is_covered => chunks.blank(),
            decoded => decoded,
        }
    }

    /// The new voxels of each chunk. A patch is read once for all the chunks that it reaches.
    pub(super) fn compose(&self, batch: &[Task], old: &[OldChunk]) -> Vec<Result<Buffer>> {
        let mut chunks = Vec::with_capacity(batch.len());
        let mut placements = Vec::with_capacity(batch.len());
        for (task, old) in batch.iter().zip(old) {
            chunks.push(self.decode_old(task, old));
            placements.push(self.target.reader.chunks().placement(&task.chunk));
        }
        let regions: Vec<Region> = batch.iter().map(|task| self.region(task)).collect();
        let mut patches_left: Vec<&[&Arc<Patch>]> =
            batch.iter().map(|task| &task.patches[..]).collect();
        for first in 0..batch.len() {
            while let Some(&patch) = patches_left[first].first() {
                // It goes only into chunks where it is next, so that each gets its patches in order.
                let mut receivers = Vec::new();
                let mut hull = regions[first].clone();
                for number in first..batch.len() {
                    if let [next, later @ ..] = patches_left[number]
                        && Arc::ptr_eq(next, patch)
                    {
                        patches_left[number] = later;
                        receivers.push(number);
                        extend(&mut hull, &regions[number]);
                    }
                }
                let item_size = self.target.item_size();
                let outcome = patch.visit(&(&hull).into(), item_size, &mut |part, values| {
                    for &number in &receivers {
                        if let Ok(voxels) = &mut chunks[number] {
                            part.copy(values, &placements[number], voxels);
                        }
                    }
                });
                if let Err(error) = outcome {
                    for number in receivers {
                        chunks[number] = Err(error.clone());
                    }
                }
            }
        }
        chunks
    }

    /// Whether the object already holds every voxel of `change`.
    pub(super) fn is_stored(&self, change: &Change, old: &Located) -> Result<bool> {
        let chunks = self.target.reader.chunks();
        for task in self.tasks(change, 0, old) {
            let index = std::slice::from_ref(&task.chunk);
            let read = self.target.array.read_old(old, index)?;
            let encoded = read.into_iter().next().transpose()?.flatten();
            let before = match &encoded {
                Some(encoded) => chunks.decode(&task.chunk, encoded)?,
                None => chunks.blank()?,
            };
            let old = OldChunk {
                encoded: Ok(encoded),
                is_covered: false,
            };
            for after in self.compose(&[task], &[old]) {
                if before[..] != after?[..] {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// Makes `hull` hold `region` too. It runs for every chunk of every patch, and so works in place.
fn extend(hull: &mut Region, region: &Region) {
    for axis in 0..hull.rank() {
        hull.start[axis] = hull.start[axis].min(region.start[axis]);
        hull.end[axis] = hull.end[axis].max(region.end[axis]);
    }
}
