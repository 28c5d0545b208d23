//! The one loop that changes stored objects, for every format and storage.
//!
//! For each object: note its version; read the chunks that the patches do not cover; lay the
//! patches over them; encode; replace the object if its version still holds, and otherwise start
//! again. So writers of different voxels never undo each other.
//!
//! For speed the work is cut twice. A *group* is the objects that are replaced together: one shard,
//! or a run of single chunks. A *batch* is the chunks that are composed together: a run along a
//! row, for which each patch's file is read in one go. A batch reserves its memory before it starts.
//! Encoded chunks are *staged* until their object is complete.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Patch;
use super::compose::{Composer, OldChunk, Task};
use super::staged::{Encoded, StagedChunk, StagedObject};
use crate::budget::Use;
use crate::error::{Kind, Result, fail};
use crate::format::{ChunkSink, Located};
use crate::index::Position;
use crate::storage::{ObjectWriter, Receipt, Replacement, SharedSync, Version, retry_conflicts};
use crate::volume::buffers::Buffer;

use crate::volume::dataset::Dataset;
use crate::volume::engine::REMOTE_REQUESTS;
use crate::volume::fan_out;
use crate::volume::journal::format::Base;
use crate::volume::metadata::OpenArray;
use crate::volume::records::appending::{self, Append};

const LARGEST_BATCH: u64 = 16 << 20;
/// Files that are written and synced at once on a local disk.
const LOCAL_REQUESTS: usize = 32;

/// The patches for one object, oldest first. They may reach beyond it.
#[derive(Clone)]
pub(super) struct Change {
    pub(super) object: Position,
    pub(super) patches: Vec<Arc<Patch>>,
    pub(super) precondition: Option<Precondition>,
}

/// The states of an object that a change may be made to.
#[derive(Clone)]
pub(super) struct Precondition {
    pub(super) base: Base,
    /// Of earlier attempts at the same change.
    pub(super) receipts: Vec<Receipt>,
}

#[derive(Clone)]
pub(super) enum Outcome {
    Replaced(Version),
    /// The object is absent and stays so, because the change makes no edit.
    Needless,
    /// The precondition did not hold, and nothing was written.
    Overtaken,
    /// The dataset is growing into this object, so the change has to be made again afterwards.
    Postponed,
}

/// Hears how each change, known by its number, gets on.
pub(super) trait Progress: Sync {
    /// The new object is complete, and about to replace the old one.
    fn staged(&self, number: usize, receipt: Receipt);
    fn finished(&self, number: usize, outcome: Result<Outcome>);
}

/// Makes `changes`, which are sorted by object. One that fails does not hold up the others, and is
/// told to `progress`. An error here means that none was tried.
pub(super) fn rewrite(
    dataset: &Dataset,
    changes: &[Change],
    progress: &dyn Progress,
) -> Result<()> {
    let (settings, target) = (&dataset.engine.settings, dataset.metadata.current());
    let threads = settings.threads.max(1);
    let chunk_bytes = target.description().chunk_bytes() as u64;
    let batch_bytes = LARGEST_BATCH.min(settings.cache_bytes / (6 * threads as u64));
    let batch_chunks = (batch_bytes / chunk_bytes).max(1);

    let numbers: Vec<usize> = (0..changes.len()).collect();
    let groups = if target.has_one_chunk_per_object() {
        runs_along_rows(&target, &numbers, batch_chunks, |at| &changes[*at].object)
    } else {
        numbers.chunks(1).collect()
    };
    // Twice as many groups as encoders, so that some encode while others wait for the storage.
    let (wanted, requests) = if target.array.is_remote() {
        ((2 * threads).max(8), REMOTE_REQUESTS)
    } else {
        (2 * threads, LOCAL_REQUESTS)
    };
    let affordable = (settings.cache_bytes / 2 / (batch_chunks * chunk_bytes)).max(2);
    let lanes = wanted.min(affordable as usize);
    let groups_at_once = lanes.min(groups.len()).max(1);
    let rewrite = Rewrite {
        dataset,
        target: &target,
        sink: target.array.sink()?,
        changes,
        progress,
        batch_chunks,
        encoders: lanes.div_ceil(groups_at_once).min(threads),
        requests: (requests / groups_at_once).max(1),
    };
    fan_out(groups_at_once, &groups, |group| rewrite.group(group));
    Ok(())
}

/// Cuts items that are sorted by chunk into runs of even length, each within one row of chunks.
fn runs_along_rows<'a, 'c, T>(
    target: &OpenArray,
    items: &'a [T],
    at_most: u64,
    chunk: impl Fn(&'a T) -> &'c Position,
) -> Vec<&'a [T]> {
    let cells = target.description().grid.cells().shape();
    let row_axis = cells.iter().rposition(|count| *count > 1).unwrap_or(0);
    let mut runs = Vec::new();
    let mut rest = items;
    while let Some(first) = rest.first() {
        let row_of = |item| &chunk(item)[..row_axis];
        let in_row = rest.iter().take_while(|item| row_of(item) == row_of(first));
        let row;
        (row, rest) = rest.split_at(in_row.count());
        let count = row.len().div_ceil(at_most as usize);
        runs.extend(row.chunks(row.len().div_ceil(count)));
    }
    runs
}

struct Rewrite<'a> {
    dataset: &'a Dataset,
    target: &'a OpenArray,
    sink: &'a dyn ChunkSink,
    changes: &'a [Change],
    progress: &'a dyn Progress,
    batch_chunks: u64,
    /// Threads that each group may use for encoding, and for requests.
    encoders: usize,
    requests: usize,
}

impl Rewrite<'_> {
    fn composer(&self) -> Composer<'_> {
        Composer {
            engine: &self.dataset.engine,
            target: self.target,
        }
    }

    /// Reading from a local disk gains nothing from threads.
    fn readers(&self) -> usize {
        if self.target.array.is_remote() {
            self.requests
        } else {
            1
        }
    }

    /// Tries the changes with these numbers until none is left that lost a race.
    fn group(&self, numbers: &[usize]) {
        let mut left = numbers.to_vec();
        let outcome = retry_conflicts(|| {
            let mut conflict = Ok(());
            for (number, outcome) in self.attempt(&std::mem::take(&mut left)) {
                match outcome {
                    Err(error) if error.kind() == Kind::Conflict => {
                        left.push(number);
                        conflict = Err(error);
                    }
                    outcome => self.progress.finished(number, outcome),
                }
            }
            left.sort_unstable();
            conflict
        });
        if let Err(error) = outcome {
            for number in left {
                self.progress.finished(number, Err(error.clone()));
            }
        }
    }

    fn attempt(&self, numbers: &[usize]) -> Vec<(usize, Result<Outcome>)> {
        let mut outcomes = Vec::new();
        let mut members = Vec::new();
        let located = fan_out(self.readers(), numbers, |number| self.locate(*number));
        for (&number, located) in numbers.iter().zip(located) {
            match located {
                Ok(Some(old)) => members.push((number, old)),
                Ok(None) => outcomes.push((number, Ok(Outcome::Overtaken))),
                Err(error) => outcomes.push((number, Err(error))),
            }
        }
        // After locating, so that an append that comes later changes a version that we expect.
        let is_growing = self.is_growing_into(&members);
        if !matches!(is_growing, Ok(false)) {
            for (number, _) in members.extract_if(.., |(at, _)| self.has_room_to_grow(*at)) {
                outcomes.push((number, is_growing.clone().and(Ok(Outcome::Postponed))));
            }
        }

        let staged = self.stage(&members);
        let (mut changed, mut contents) = (Vec::new(), Vec::new());
        for ((number, old), staged) in members.into_iter().zip(staged) {
            match staged {
                Ok(staged) if old.version.is_none() && staged.has_no_bytes() => {
                    // The cache may still hold edits that have since been discarded.
                    self.update_cache(staged, None, Instant::now());
                    outcomes.push((number, Ok(Outcome::Needless)));
                }
                Ok(staged) => {
                    changed.push((number, old));
                    contents.push(staged);
                }
                Err(error) => outcomes.push((number, Err(error))),
            }
        }
        if !changed.is_empty() {
            let replaced = self.replace_all(&changed, contents);
            outcomes.extend(changed.iter().map(|(number, _)| *number).zip(replaced));
        }
        outcomes
    }

    /// Stores the new objects, with one sync of each folder that they lie in.
    fn replace_all(
        &self,
        members: &[(usize, Located)],
        staged: Vec<StagedObject>,
    ) -> Vec<Result<Outcome>> {
        let edited = self.edit_metadata();
        // What is stored may be another writer's at any time after this.
        let before_replacing = Instant::now();
        let sync = SharedSync::default();
        let work: Vec<_> = members.iter().zip(&staged).collect();
        let versions = fan_out(self.requests, &work, |((number, old), staged)| {
            edited.clone()?;
            self.replace(*number, old, staged, &sync)
        });
        let synced = sync.finish();
        // Where growth renames an object, an append may have copied it just before we replaced it.
        let mut is_left_behind = Ok(false);
        if self.target.description().keys_state_extent {
            is_left_behind = self.is_growing_into(members);
        }
        let mut outcomes = Vec::new();
        for (staged, version) in staged.into_iter().zip(versions) {
            let version = version.and_then(|version| synced.clone().and(Ok(version)));
            // Also after a failure, which may have come when the object was already replaced.
            self.update_cache(staged, version.as_ref().ok(), before_replacing);
            outcomes.push(match (version, is_left_behind.clone()) {
                (Err(error), _) | (_, Err(error)) => Err(error),
                (Ok(_), Ok(true)) => Ok(Outcome::Postponed),
                (Ok(version), Ok(false)) => Ok(Outcome::Replaced(version)),
            });
        }
        outcomes
    }

    fn has_room_to_grow(&self, number: usize) -> bool {
        self.target.has_room_to_grow(&self.changes[number].object)
    }

    /// Whether these objects may have voxels by now that lie beyond the shape that we know.
    fn is_growing_into(&self, members: &[(usize, Located)]) -> Result<bool> {
        let target = self.target;
        // The append's own volume has no origin.
        if target.origin.is_none() || !members.iter().any(|(at, _)| self.has_room_to_grow(*at)) {
            return Ok(false);
        }
        // In this order, because an append stores the new shape before it ends.
        Ok(appending::look_up(&*target.array)? != Append::None
            || self.dataset.latest_array()?.description().shape() != target.description().shape())
    }

    /// `None` if the change's precondition does not hold.
    fn locate(&self, number: usize) -> Result<Option<Located>> {
        let change = &self.changes[number];
        let old = self.sink.locate(&change.object)?;
        let Some(Precondition { base, receipts }) = &change.precondition else {
            return Ok(Some(old));
        };
        if *base == Base::of(&*self.target.array, &change.object, &old)? {
            return Ok(Some(old));
        }
        for receipt in receipts {
            if self.target.array.storage().holds(&old.key, receipt)? {
                return Ok(Some(old));
            }
        }
        Ok(None)
    }

    /// Encodes the new chunks of each member of a group.
    fn stage(&self, members: &[(usize, Located)]) -> Vec<Result<StagedObject>> {
        let mut tasks = Vec::new();
        for (member, (number, old)) in members.iter().enumerate() {
            tasks.extend(self.composer().tasks(&self.changes[*number], member, old));
        }
        let batches = runs_along_rows(self.target, &tasks, self.batch_chunks, |task| &task.chunk);
        let keeps_decoded = batches.len() == 1;
        let encoded = fan_out(self.encoders, &batches, |batch| {
            self.stage_batch(batch, keeps_decoded)
        });

        let mut objects: Vec<Result<StagedObject>> = Vec::new();
        objects.resize_with(members.len(), || Ok(StagedObject::default()));
        for (task, chunk) in tasks.iter().zip(encoded.into_iter().flatten()) {
            match (&mut objects[task.member], chunk) {
                (Ok(object), Ok(chunk)) => {
                    object.indexes.push(task.chunk.clone());
                    object.chunks.push(chunk);
                }
                (object, Err(error)) => *object = Err(error),
                (Err(_), Ok(_)) => {}
            }
        }
        objects
    }

    fn stage_batch(&self, batch: &[Task], keeps_decoded: bool) -> Vec<Result<StagedChunk>> {
        // The new voxels and the old bytes of each chunk, and the output of one encoder.
        let chunk_bytes = self.target.description().chunk_bytes();
        let with_old = batch.iter().filter(|task| task.old.version.is_some());
        let bytes = (batch.len() + with_old.count() + 1) * chunk_bytes;
        let _memory = self.dataset.account.reserve(bytes as u64);

        let old = self.composer().read_old(batch, self.readers());
        let _encoder = self.dataset.engine.encoders.acquire();
        let composed = self.composer().compose(batch, &old);
        let mut staged = Vec::with_capacity(batch.len());
        for ((task, old), voxels) in batch.iter().zip(old).zip(composed) {
            staged.push(voxels.and_then(|new| self.stage_chunk(task, old, new, keeps_decoded)));
        }
        staged
    }

    fn stage_chunk(
        &self,
        task: &Task,
        old: OldChunk,
        voxels: Buffer,
        keeps_decoded: bool,
    ) -> Result<StagedChunk> {
        let engine = &self.dataset.engine;
        let old = if self.sink.needs_old_chunks() {
            old.encoded?
        } else {
            None
        };
        let bytes = self
            .sink
            .encode(&task.chunk, &voxels, old.as_ref())
            .map_err(|cause| cause.within(self.target.array.storage().address(&task.old.key)))?;
        if !bytes.is_empty() {
            engine.counters.chunks_encoded.fetch_add(1, Relaxed);
        }

        let encoded = Encoded::keep(engine, bytes)?;
        let mut decoded = None;
        if keeps_decoded
            && let Some(cached) = self.target.reader.cached_chunk(&task.chunk)
            && let Some(memory) = engine.budget.try_reserve(Use::Staged, voxels.len() as u64)
        {
            decoded = Some((cached, voxels, memory));
        }
        Ok(StagedChunk { encoded, decoded })
    }

    /// Makes the change of metadata that the encoded chunks call for, if any.
    fn edit_metadata(&self) -> Result<()> {
        retry_conflicts(|| {
            if let Some(edit) = self.sink.metadata_edit()? {
                let storage = self.target.array.storage();
                storage.put_if(&edit.key, edit.expected.as_ref(), &edit.bytes)?;
            }
            Ok(())
        })
    }

    fn replace(
        &self,
        number: usize,
        old: &Located,
        staged: &StagedObject,
        sync: &SharedSync,
    ) -> Result<Version> {
        let storage = self.target.array.storage();
        if staged.indexes.is_empty() {
            fail!(
                Invalid,
                "{}: the write touches none of its chunks",
                storage.address(&old.key)
            );
        }
        let replacement = Replacement {
            expected: old.version.as_ref(),
            write: &mut |out: &mut dyn ObjectWriter| self.sink.assemble(old, staged, out),
            staged: &mut |receipt| self.progress.staged(number, receipt),
            shared_sync: Some(sync),
        };
        storage.replace(&old.key, replacement)
    }

    fn update_cache(&self, staged: StagedObject, version: Option<&Version>, asked: Instant) {
        // If the dataset has grown meanwhile, it is read through another reader.
        let reader = self.dataset.metadata.current().reader.clone();
        let is_same_reader = Arc::ptr_eq(&reader, &self.target.reader);
        // The chunks of edits are cached under a version that depends on their source too.
        let version = version.filter(|_| is_same_reader && !self.sink.needs_old_chunks());
        for (index, chunk) in staged.indexes.iter().zip(staged.chunks) {
            if let (Some((cached, voxels, memory)), Some(version)) = (chunk.decoded, version) {
                drop(memory);
                reader.replace(&cached, voxels, version.clone(), asked);
            } else {
                reader.invalidate(&self.target.description().grid.region(index));
            }
        }
    }
}
