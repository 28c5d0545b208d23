//! The one loop that changes stored objects, for every format and storage.
//!
//! For each object: note its version; fetch the chunks that the patches do not cover; overlay the
//! written voxels; encode; replace the object if its version still holds, and otherwise start again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

use super::buffers::Buffer;
use super::compose::Task;
use super::engine::REMOTE_REQUESTS;
use super::spill::Extent;
use super::{Patch, Volume, fan_out};
use crate::error::{Error, Kind, Result, error};
use crate::format::{ChangedChunks, Located};
use crate::index::Position;
use crate::storage::{Receipt, Replacement, SharedSync, Sink, Version, retry_conflicts};

/// The patches for one object, oldest first. They may reach beyond it.
pub(super) struct Change {
    pub(super) object: Position,
    pub(super) patches: Vec<Arc<Patch>>,
}

/// Hears how each change, known by its number, gets on.
pub(super) trait Witness: Sync {
    fn staged(&self, change: usize, receipt: Receipt);
    fn finished(&self, change: usize, outcome: Result<Version>);
}

/// Keeps the first failure.
impl Witness for Mutex<Result<()>> {
    fn staged(&self, _: usize, _: Receipt) {}

    fn finished(&self, _: usize, outcome: Result<Version>) {
        let mut first = self.lock();
        if first.is_ok() {
            *first = outcome.map(drop);
        }
    }
}

/// One call's share of the machine.
struct Round<'a> {
    volume: &'a Volume,
    changes: &'a [Change],
    witness: &'a dyn Witness,
    batch_chunks: usize,
    /// Threads that each group may use for encoding, and for requests.
    encoders: usize,
    requests: usize,
    /// Encoded bytes that may still wait in memory. The rest waits in the spill file.
    memory_left: AtomicU64,
}

enum Parked {
    Memory(Bytes),
    Disk(Extent, usize),
}

/// The encoded chunks of one object.
#[derive(Default)]
struct Staging {
    indexes: Vec<Position>,
    encoded: Vec<Parked>,
    /// Decoded as well, where a reader has the old chunk in the cache.
    decoded: Vec<Option<Buffer>>,
}

impl ChangedChunks for Staging {
    fn indexes(&self) -> &[Position] {
        &self.indexes
    }

    fn encoded(&self, number: usize) -> Result<Bytes> {
        match &self.encoded[number] {
            Parked::Memory(bytes) => Ok(bytes.clone()),
            Parked::Disk(extent, len) => Ok(extent.read_bytes(*len)?.into()),
        }
    }
}

impl Volume {
    /// Stores patches at once and durably, with no journal. Later patches win.
    pub(crate) fn store(self: &Arc<Self>, patches: &[Patch]) -> Result<()> {
        self.check_writable()?;
        let mut objects = BTreeMap::<Position, Vec<_>>::new();
        for patch in patches.iter().cloned().map(Arc::new) {
            for (object, _) in self.objects_touching(&patch.lattice) {
                objects.entry(object).or_default().push(patch.clone());
            }
        }
        let changes: Vec<_> = objects
            .into_iter()
            .map(|(object, patches)| Change { object, patches })
            .collect();
        let outcome = Mutex::new(Ok(()));
        self.rewrite(&changes, &outcome);
        self.note_change();
        outcome.into_inner()
    }

    /// Applies `changes`, which are sorted by object. One that fails does not hold up the others.
    pub(super) fn rewrite(&self, changes: &[Change], witness: &dyn Witness) {
        let settings = &self.engine.settings;
        let batch_bytes = (settings.cache_bytes / (6 * settings.threads as u64)).min(16 << 20);
        let batch_chunks = (batch_bytes as usize / self.chunk_bytes).max(1);
        let numbers: Vec<usize> = (0..changes.len()).collect();
        let groups: Vec<&[usize]> = match self.is_one_chunk_per_object() {
            true => self
                .batches(&numbers, batch_chunks, |number| &changes[*number].object)
                .collect(),
            false => numbers.chunks(1).collect(),
        };
        // Twice the encoders, so that some groups encode while others wait for the storage.
        let affordable =
            (settings.cache_bytes / 4 / (batch_chunks * self.chunk_bytes) as u64).max(1) as usize;
        let lanes = if self.is_remote() {
            (2 * settings.threads).max(8)
        } else {
            2 * settings.threads
        };
        let lanes = lanes.min(affordable.saturating_mul(2));
        let at_once = lanes.min(groups.len()).max(1);
        let staging_bytes = (settings.cache_bytes / 3).max(8 << 20);
        let round = Round {
            volume: self,
            changes,
            witness,
            batch_chunks,
            encoders: lanes.div_ceil(at_once).min(settings.threads),
            requests: (if self.is_remote() {
                REMOTE_REQUESTS
            } else {
                32
            } / at_once)
                .max(1),
            memory_left: staging_bytes.into(),
        };
        let _memory = self.engine.budget.charge(
            crate::budget::Use::Work,
            (3 * batch_bytes * settings.threads as u64).min(if self.is_one_chunk_per_object() {
                2 * (changes.len() * self.chunk_bytes) as u64
            } else {
                u64::MAX
            }),
        );
        fan_out(at_once, &groups, |group| round.rewrite_group(group));
    }

    /// Cuts sorted chunks into runs along a row, which a patch's file serves in one read.
    fn batches<'a, T>(
        &self,
        items: &'a [T],
        at_most: usize,
        chunk: impl Fn(&T) -> &'a Position,
    ) -> impl Iterator<Item = &'a [T]> {
        let row_axis = self
            .description()
            .grid
            .cells()
            .shape()
            .iter()
            .rposition(|cells| *cells > 1)
            .unwrap_or(0);
        let rows = items.chunk_by(move |a, b| chunk(a)[..row_axis] == chunk(b)[..row_axis]);
        rows.flat_map(move |row| row.chunks(row.len().div_ceil(row.len().div_ceil(at_most))))
    }

    fn apply_metadata_edit(&self) -> Result<()> {
        retry_conflicts(|| match self.array.sink()?.metadata_edit()? {
            Some(edit) => self
                .array
                .storage()
                .put_if(&edit.key, edit.expected.as_ref(), &edit.bytes)
                .map(drop),
            None => Ok(()),
        })
    }
}

impl Round<'_> {
    fn rewrite_group(&self, group: &[usize]) {
        let mut left = group.to_vec();
        let outcome = retry_conflicts(|| {
            let mut conflict: Result<()> = Ok(());
            let outcomes = self.attempt(&left);
            for (number, outcome) in std::mem::take(&mut left).into_iter().zip(outcomes) {
                match outcome {
                    Err(error) if error.kind() == Kind::Conflict => {
                        left.push(number);
                        conflict = Err(error);
                    }
                    outcome => self.witness.finished(number, outcome),
                }
            }
            conflict
        });
        if let Err(error) = outcome {
            left.into_iter()
                .for_each(|number| self.witness.finished(number, Err(error.clone())));
        }
    }

    fn attempt(&self, numbers: &[usize]) -> Vec<Result<Version>> {
        let volume = self.volume;
        let lookups = if volume.is_remote() { self.requests } else { 1 };
        let located = fan_out(lookups, numbers, |number| {
            volume.array.sink()?.locate(&self.changes[*number].object)
        });
        let mut tasks = Vec::new();
        for (member, (number, old)) in numbers.iter().zip(&located).enumerate() {
            tasks.extend(
                old.iter()
                    .flat_map(|old| volume.tasks(&self.changes[*number], member, old)),
            );
        }
        let batches: Vec<_> = self.batches(&tasks);
        let keeps_decoded = batches.len() == 1;
        let encoded = fan_out(self.encoders, &batches, |batch| {
            self.encode(batch, lookups, keeps_decoded)
        });

        let mut parked_bytes = 0;
        let mut staged: Vec<Result<Staging>> = located
            .iter()
            .map(|old| old.clone().map(|_| Staging::default()))
            .collect();
        for (task, outcome) in tasks.iter().zip(encoded.into_iter().flatten()) {
            if let Ok((Parked::Memory(bytes), _)) = &outcome {
                parked_bytes += bytes.len() as u64;
            }
            match (&mut staged[task.member], outcome) {
                (Ok(staging), Ok((encoded, decoded))) => {
                    staging.indexes.push(task.chunk.clone());
                    staging.encoded.push(encoded);
                    staging.decoded.push(decoded);
                }
                (staging, Err(error)) => *staging = Err(error),
                (Err(_), Ok(_)) => {}
            }
        }
        let edited = volume.apply_metadata_edit();
        let members: Vec<_> = numbers.iter().zip(&located).zip(&staged).collect();
        let sync = SharedSync::default();
        let asked = std::time::Instant::now();
        let outcomes = fan_out(self.requests, &members, |((number, old), staging)| {
            edited.clone()?;
            let (old, staging) = (
                old.as_ref().map_err(Error::clone)?,
                staging.as_ref().map_err(Error::clone)?,
            );
            self.replace(**number, old, staging, &sync)
        });
        let synced = sync.finish();
        let outcomes: Vec<_> = outcomes
            .into_iter()
            .map(|outcome| outcome.and_then(|version| synced.clone().map(|()| version)))
            .collect();
        for (staging, outcome) in staged.into_iter().zip(&outcomes) {
            // Also after a failure, which may have come when the object was already replaced.
            staging
                .into_iter()
                .for_each(|staging| self.update_cache(staging, outcome.as_ref().ok(), asked));
        }
        self.memory_left.fetch_add(parked_bytes, Relaxed);
        outcomes
    }

    fn batches<'t>(&self, tasks: &'t [Task<'t>]) -> Vec<&'t [Task<'t>]> {
        let numbers: Vec<usize> = (0..tasks.len()).collect();
        let runs = self
            .volume
            .batches(&numbers, self.batch_chunks, |number| &tasks[*number].chunk);
        runs.map(|run| &tasks[run[0]..][..run.len()]).collect()
    }

    fn encode(
        &self,
        batch: &[Task],
        lookups: usize,
        keeps_decoded: bool,
    ) -> Vec<Result<(Parked, Option<Buffer>)>> {
        let (volume, engine) = (self.volume, &self.volume.engine);
        let bases = volume.fetch_bases(batch, lookups);
        let _permit = engine.encoders.acquire();
        let olds = bases.clone();
        let encode = |((task, voxels), old): ((&Task, Result<Buffer>), Result<Option<Bytes>>)| {
            let voxels = voxels?;
            let encoded =
                volume
                    .array
                    .sink()?
                    .encode(&task.chunk, &voxels, old.ok().flatten().as_ref());
            let encoded = encoded
                .map_err(|cause| cause.within(volume.array.storage().address(&task.old.key)))?;
            engine.counters.chunks_encoded.fetch_add(1, Relaxed);
            let is_read = keeps_decoded && volume.reader.holds(&task.chunk);
            Ok((self.park(encoded)?, is_read.then_some(voxels)))
        };
        batch
            .iter()
            .zip(volume.compose(batch, bases))
            .zip(olds)
            .map(encode)
            .collect()
    }

    fn park(&self, encoded: Bytes) -> Result<Parked> {
        match self.memory_left.fetch_update(Relaxed, Relaxed, |left| {
            left.checked_sub(encoded.len() as u64)
        }) {
            Ok(_) => Ok(Parked::Memory(encoded)),
            Err(_) => Ok(Parked::Disk(
                self.volume.engine.spill.write(&encoded)?,
                encoded.len(),
            )),
        }
    }

    fn replace(
        &self,
        number: usize,
        old: &Located,
        staging: &Staging,
        sync: &SharedSync,
    ) -> Result<Version> {
        let array = &self.volume.array;
        if staging.indexes.is_empty() {
            return Err(error!(
                Invalid,
                "{}: the write touches none of its chunks",
                array.storage().address(&old.key)
            ));
        }
        let write = &mut |sink: &mut dyn Sink| array.sink()?.assemble(old, staging, sink);
        let staged = &mut |receipt| self.witness.staged(number, receipt);
        let expected = old.version.as_ref();
        array.storage().replace(
            &old.key,
            Replacement {
                expected,
                write,
                staged,
                shared_sync: Some(sync),
            },
        )
    }

    fn update_cache(&self, staging: Staging, version: Option<&Version>, asked: std::time::Instant) {
        let reader = &self.volume.reader;
        for (chunk, voxels) in staging.indexes.iter().zip(staging.decoded) {
            reader.invalidate(&self.volume.description().grid.region(chunk));
            if let (Some(voxels), Some(version)) = (voxels, version) {
                reader.offer(chunk, voxels, version.clone(), asked);
            }
        }
    }
}
