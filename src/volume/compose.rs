//! Making the new content of chunks from their old content and the patches.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::buffers::Buffer;
use super::rewrite::Change;
use super::{Patch, Volume, fan_out};
use crate::error::{Kind, Result};
use crate::format::Located;
use crate::index::{Lattice, Placement, Position, Region, Selection};

/// One chunk to rewrite.
pub(super) struct Task<'a> {
    /// Which of the objects that are rewritten together it belongs to.
    pub(super) member: usize,
    pub(super) old: &'a Located,
    pub(super) chunk: Position,
    /// Oldest first.
    patches: Vec<&'a Arc<Patch>>,
}

/// A chunk's old bytes, or `None` where it is absent or need not be read.
type Base = Result<Option<Bytes>>;

impl Volume {
    /// The chunks that `change` touches, sorted.
    pub(super) fn tasks<'a>(
        &self,
        change: &'a Change,
        member: usize,
        old: &'a Located,
    ) -> Vec<Task<'a>> {
        if self.is_one_chunk_per_object() {
            return vec![Task {
                member,
                old,
                chunk: change.object.clone(),
                patches: change.patches.iter().collect(),
            }];
        }
        let mut chunks = BTreeMap::<Position, Vec<_>>::new();
        for patch in &change.patches {
            let within = self.part_in_object(&patch.lattice, &change.object);
            for chunk in within
                .iter()
                .flat_map(|part| self.description().grid.cells_touching(part))
            {
                if self.array.object_of(&chunk) == change.object {
                    chunks.entry(chunk).or_default().push(patch);
                }
            }
        }
        chunks
            .into_iter()
            .map(|(chunk, patches)| Task {
                member,
                old,
                chunk,
                patches,
            })
            .collect()
    }

    /// Whether every in-bounds voxel of the chunk is written.
    fn is_covered(&self, task: &Task) -> bool {
        let mut region = self.description().grid.region(&task.chunk);
        let parts: Vec<Lattice> = task
            .patches
            .iter()
            .filter_map(|patch| patch.lattice.clip(&region))
            .collect();
        if parts.iter().map(Lattice::count).sum::<u64>() < region.count() {
            return false;
        }
        // One position stands for an axis that every part spans, so slices need a mask of one line.
        for (axis, len) in region.shape().into_iter().enumerate() {
            if parts.iter().all(|part| part.0[axis].len == len) {
                region.end[axis] = region.start[axis] + 1;
            }
        }
        let parts: Vec<Lattice> = parts.iter().filter_map(|part| part.clip(&region)).collect();
        let mask = Placement::dense(&Selection::of_region(&region), 1);
        let mut is_written = vec![0; region.count() as usize];
        let ones = vec![1; parts.iter().map(Lattice::count).max().unwrap_or(0) as usize];
        for part in &parts {
            Placement::dense(&Selection::of_lattice(part), 1).copy(&ones, &mask, &mut is_written);
        }
        !is_written.contains(&0)
    }

    fn is_at_edge(&self, task: &Task) -> bool {
        self.description().grid.region(&task.chunk).shape() != self.description().grid.cell
    }

    fn needs_base(&self, task: &Task) -> bool {
        if self.array.sink().is_ok_and(|sink| sink.needs_old_chunks()) {
            return true;
        }
        let holds_outside = self.description().keeps_outside && self.is_at_edge(task);
        task.old.version.is_some() && (holds_outside || !self.is_covered(task))
    }

    pub(super) fn fetch_bases(&self, batch: &[Task], requests: usize) -> Vec<Base> {
        let objects: Vec<&[Task]> = batch.chunk_by(|a, b| a.member == b.member).collect();
        let fetch = |tasks: &&[Task]| {
            let is_needed: Vec<bool> = tasks.iter().map(|task| self.needs_base(task)).collect();
            let needed = tasks
                .iter()
                .zip(&is_needed)
                .filter(|(_, is_needed)| **is_needed);
            let chunks: Vec<Position> = needed.map(|(task, _)| task.chunk.clone()).collect();
            let fetched = self.array.read_old(tasks[0].old, &chunks);
            let mut fetched = fetched
                .unwrap_or_else(|error| vec![Err(error); chunks.len()])
                .into_iter();
            is_needed
                .iter()
                .map(|&is_needed| {
                    is_needed
                        .then(|| fetched.next())
                        .flatten()
                        .unwrap_or(Ok(None))
                })
                .collect::<Vec<_>>()
        };
        fan_out(requests, &objects, fetch)
            .into_iter()
            .flatten()
            .collect()
    }

    fn decode_base(&self, task: &Task, base: Base) -> Result<Buffer> {
        match base.and_then(|base| {
            base.map(|encoded| self.reader.chunks().decode(&task.chunk, &encoded))
                .transpose()
        }) {
            Ok(Some(voxels)) => Ok(voxels),
            Ok(None) if !self.is_at_edge(task) && self.is_covered(task) => {
                self.engine.pool.take(self.chunk_bytes)
            }
            Ok(None) => self.reader.chunks().blank(),
            Err(error) if error.kind() == Kind::Corrupt && self.is_covered(task) => {
                self.reader.chunks().blank()
            }
            Err(error) => Err(error),
        }
    }

    /// The new voxels of each chunk. A patch is read once for all the chunks that it reaches.
    pub(super) fn compose(&self, batch: &[Task], bases: Vec<Base>) -> Vec<Result<Buffer>> {
        let mut chunks: Vec<_> = batch
            .iter()
            .zip(bases)
            .map(|(task, base)| self.decode_base(task, base))
            .collect();
        let placements: Vec<_> = batch
            .iter()
            .map(|task| self.chunk_placement(&task.chunk))
            .collect();
        let mut applied = vec![0; batch.len()];
        let next =
            |applied: &[usize], number: usize| batch[number].patches.get(applied[number]).copied();
        let mut first = 0;
        while first < batch.len() {
            let Some(patch) = next(&applied, first) else {
                first += 1;
                continue;
            };
            // Only where it is next in line, so that every chunk gets its patches in order.
            let is_next = |number: &usize| {
                next(&applied, *number).is_some_and(|next| Arc::ptr_eq(next, patch))
            };
            let targets: Vec<usize> = (first..batch.len()).filter(is_next).collect();
            let bounds = |number: usize| placements[number].lattice().bounds();
            let hull: Region = bounds(first).hull(&bounds(targets[targets.len() - 1]));
            let outcome = patch.visit(&(&hull).into(), self.item_size(), &mut |part, values| {
                for &number in &targets {
                    chunks[number]
                        .iter_mut()
                        .for_each(|voxels| part.copy(values, &placements[number], voxels));
                }
            });
            for number in targets {
                applied[number] += 1;
                if let Err(error) = &outcome {
                    chunks[number] = Err(error.clone());
                }
            }
        }
        chunks
    }

    /// Whether the object already holds every voxel of `change`.
    pub(super) fn is_stored(&self, change: &Change, old: &Located) -> Result<bool> {
        for task in self.tasks(change, 0, old).chunks(1) {
            let bases = self.array.read_old(old, &[task[0].chunk.clone()])?;
            let before = bases.iter().map(|base| {
                base.clone()?.map_or_else(
                    || self.reader.chunks().blank(),
                    |old| self.reader.chunks().decode(&task[0].chunk, &old),
                )
            });
            for (before, after) in before.zip(self.compose(task, bases.clone())) {
                if before?[..] != after?[..] {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
