//! The write path of a mount: commits go to the journal, and a thread publishes them.

use std::collections::HashMap;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex};

use super::engine::REMOTE_REQUESTS;
use super::journal::format::{Base, CommitRecord, DatasetRecord, Record};
use super::journal::{Journal, Payload, StateDir, Written};
use super::pending::{Commit, Piece, Scope};
use super::{Engine, Volume, fan_out};
use crate::error::{IoContext, Kind, Result, error};
use crate::index::{Lattice, Position, Region};
use crate::storage::briefly;

/// A log is never compacted. Past this length new drafts go to a new journal, and the old one is
/// deleted when it has drained.
const LONGEST_LOG: u64 = 4 << 20;
/// How long a writer waits for room that publishing does not free.
const PATIENCE: Duration = Duration::from_secs(4);
const TICK: Duration = Duration::from_millis(250);

pub(crate) struct NewCommit<'a> {
    pub(crate) file: &'a str,
    pub(crate) payload: &'a Arc<Payload>,
    pub(crate) written: Vec<Written>,
    /// The `out` name and the box to record under it.
    pub(crate) out: Option<(String, Region)>,
    pub(crate) is_provisional: bool,
}

pub(crate) struct WriteBack {
    pub(super) engine: Arc<Engine>,
    pub(crate) state: StateDir,
    journal: Mutex<Option<Arc<Journal>>>,
    pub(super) usage: Arc<AtomicU64>,
    pub(super) last_time: AtomicU64,
    /// The volumes that have unsettled commits.
    dirty: Mutex<HashMap<u64, Arc<Volume>>>,
    has_news: Arc<(Mutex<bool>, Condvar)>,
    /// Held by the publishing thread for a round, during which it keeps even settled journals alive.
    round: Mutex<()>,
}

impl WriteBack {
    /// Nothing is published unasked before [`Self::start_publishing`].
    pub(crate) fn new(engine: Arc<Engine>, state: StateDir) -> Arc<Self> {
        let (journal, usage, last_time, dirty, has_news, round) = Default::default();
        Arc::new(Self {
            engine,
            state,
            journal,
            usage,
            last_time,
            dirty,
            has_news,
            round,
        })
    }

    pub(crate) fn start_publishing(self: &Arc<Self>) -> Result<()> {
        let (this, has_news) = (Arc::downgrade(self), self.has_news.clone());
        let publisher = move || {
            // Failures are reported and retried object by object.
            while Weak::upgrade(&this)
                .map(|this| this.publish_round())
                .is_some()
            {
                let mut news = has_news.0.lock();
                has_news.1.wait_while_for(&mut news, |news| !*news, TICK);
                *news = false;
            }
        };
        std::thread::Builder::new()
            .name("publish".into())
            .spawn(publisher)
            .map(drop)
            .at("the publishing thread")
    }

    fn publish_round(&self) -> Result<()> {
        let _round = self.round.lock();
        self.publish(Scope::Due)
    }

    fn wake_publisher(&self) {
        *self.has_news.0.lock() = true;
        self.has_news.1.notify_one();
    }

    pub(super) fn track(&self, volume: &Arc<Volume>) {
        self.dirty.lock().insert(volume.id, volume.clone());
    }

    fn dirty_volumes(&self) -> Vec<Arc<Volume>> {
        let mut dirty = self.dirty.lock();
        dirty.retain(|_, volume| !volume.pending.lock().is_empty());
        dirty.values().cloned().collect()
    }

    fn commits(&self) -> Vec<Arc<Commit>> {
        let commits = |volume: &Arc<Volume>| {
            volume
                .pending
                .lock()
                .commits
                .values()
                .cloned()
                .collect::<Vec<_>>()
        };
        self.dirty_volumes().iter().flat_map(commits).collect()
    }

    /// Voxel bytes that are committed and not yet wholly in the store.
    pub(crate) fn pending_bytes(&self) -> u64 {
        self.commits().iter().map(|commit| commit.bytes).sum()
    }

    pub(crate) fn pending_objects(&self) -> u64 {
        self.dirty_volumes()
            .iter()
            .map(|volume| volume.pending.lock().objects.len() as u64)
            .sum()
    }

    /// What is left of `--disk-size`.
    pub(crate) fn room(&self) -> u64 {
        self.engine
            .settings
            .disk_bytes
            .saturating_sub(self.usage.load(Relaxed))
    }

    /// A new, empty file in the journal.
    pub(crate) fn new_payload(&self) -> Result<(Arc<Payload>, File)> {
        self.with_room(|| {
            let mut current = self.journal.lock();
            // Someone may have cleared the state directory.
            let is_usable = |journal: &Arc<Journal>| {
                journal.log_len() < LONGEST_LOG && journal.directory.exists()
            };
            let journal = match current.clone().filter(is_usable) {
                Some(journal) => journal,
                None => current
                    .insert(Journal::create(&self.state, self.usage.clone())?)
                    .clone(),
            };
            drop(current);
            journal.new_payload()
        })
    }

    /// Counts `bytes` more of `payload` against `--disk-size`.
    pub(crate) fn charge(&self, payload: &Payload, bytes: u64) -> Result<()> {
        let limit = self.engine.settings.disk_bytes;
        let full = || {
            error!(
                NoSpace,
                "{}: unpublished writes would pass --disk-size ({limit} bytes); raise it",
                self.state.path().display()
            )
        };
        if bytes > limit {
            return Err(full());
        }
        self.with_room(|| {
            if payload.try_charge(bytes, limit) {
                Ok(())
            } else {
                Err(full())
            }
        })?;
        self.engine
            .readers
            .set_journal_bytes(self.usage.load(Relaxed));
        Ok(())
    }

    /// Runs something that needs room in the journal. While there is none, the caller is blocked
    /// and publishes to make some.
    pub(crate) fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut since: Option<Instant> = None;
        loop {
            match attempt() {
                Err(error)
                    if error.kind() == Kind::NoSpace
                        && since.is_none_or(|since| since.elapsed() < PATIENCE) => {}
                outcome => return outcome,
            }
            let before = self.usage.load(Relaxed);
            // Complete objects go first, since they are encoded only once.
            let _ = self.publish(if since.is_none() {
                Scope::Due
            } else {
                Scope::All
            });
            if since.is_none() || self.usage.load(Relaxed) < before {
                since = Some(Instant::now());
            } else {
                std::thread::sleep(TICK / 5);
            }
        }
    }

    /// Once this returns, the voxels survive the daemon and every read sees them.
    pub(crate) fn commit(&self, volume: &Arc<Volume>, new: NewCommit) -> Result<Weak<Commit>> {
        volume.check_writable()?;
        volume.check_metadata()?;
        volume.keep_pace();
        let commit = self.with_room(|| self.try_commit(volume, &new))?;
        volume.note_change();
        self.track(volume);
        if !new.is_provisional {
            self.wake_publisher();
        }
        Ok(Arc::downgrade(&commit))
    }

    fn try_commit(&self, volume: &Arc<Volume>, new: &NewCommit) -> Result<Arc<Commit>> {
        let _in_order = volume.committing.lock();
        let journal = &new.payload.journal;
        journal.introduce(volume.id, || {
            let (source, path) = volume
                .origin
                .as_ref()
                .map_or((volume.array.address(), ""), |(source, path)| {
                    (source.address(), path)
                });
            let (dtype, fingerprint) = (
                volume.description().dtype.name().into(),
                volume.description().fingerprint(),
            );
            DatasetRecord {
                dataset: volume.id,
                source,
                path: path.into(),
                dtype,
                fingerprint,
            }
        })?;
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_nanos() as u64;
        let later = |last: u64| now.max(last + 1);
        let mut record = CommitRecord {
            time: later(
                self.last_time
                    .fetch_update(Relaxed, Relaxed, |last| Some(later(last)))
                    .unwrap_or(now),
            ),
            dataset: volume.id,
            file: new.file.to_owned(),
            payload: new.payload.number,
            written: new.written.clone(),
            bases: Vec::new(),
            out: new
                .out
                .clone()
                .map(|(name, region)| (name, region.start, region.end)),
        };
        let commit = Commit::new(
            &record,
            new.payload.clone(),
            volume.item_size(),
            new.is_provisional,
        );
        let shares = commit.shares(volume);
        let mut objects: Vec<&Position> = shares.iter().map(|(object, _)| object).collect();
        objects.sort();
        objects.dedup();
        let mut bases = HashMap::new();
        let mut pending = volume.pending.lock();
        // The storage is asked without the lock, and meanwhile more objects may become clean.
        loop {
            let is_unknown = |object: &&Position| {
                !pending.objects.contains_key(*object) && !bases.contains_key(*object)
            };
            let unknown: Vec<Position> = objects
                .iter()
                .copied()
                .filter(is_unknown)
                .cloned()
                .collect();
            if unknown.is_empty() {
                break;
            }
            parking_lot::MutexGuard::unlocked(&mut pending, || {
                bases.extend(unknown.iter().cloned().zip(volume.bases(&unknown)))
            });
        }
        let is_here = |piece: &Piece| Arc::ptr_eq(piece.commit.journal(), journal);
        for object in objects {
            match pending.objects.get(object) {
                None => record.bases.push((object.clone(), bases[object].clone())),
                Some(dirty) if dirty.pieces.iter().rev().any(is_here) => {}
                // It waits in other journals, and may be in the middle of being replaced.
                Some(dirty) => {
                    record.bases.push((object.clone(), dirty.base.clone()));
                    for (through, receipt) in dirty.staged.iter().cloned() {
                        journal.note(&Record::Staged {
                            dataset: volume.id,
                            object: object.clone(),
                            through,
                            receipt,
                        });
                    }
                }
            }
        }
        journal
            .append(&Record::Commit(record))
            .inspect_err(|_| commit.settle())?;
        new.out
            .iter()
            .for_each(|(name, region)| volume.records(name).expect(region));
        pending.add(volume, &commit, shares, |object| bases[object].clone());
        Ok(commit)
    }

    /// Lets a provisional commit be published.
    pub(crate) fn confirm(&self, commit: &Weak<Commit>) {
        commit
            .upgrade()
            .inspect(|commit| commit.is_provisional.store(false, Relaxed));
        self.wake_publisher();
    }

    /// Takes back a commit that is still provisional.
    pub(crate) fn withdraw(&self, volume: &Volume, commit: &Weak<Commit>) {
        let Some(commit) = commit.upgrade() else {
            return;
        };
        let shares = commit.shares(volume);
        let mut pending = volume.pending.lock();
        if commit.is_provisional.load(Relaxed) {
            shares.iter().for_each(|(object, _)| {
                drop(pending.remove(object, |each| each.time == commit.time))
            });
            // Under the same lock, or a sync could take it for stored and give it an `out` record.
            let withdrawn = pending.commits.remove(&commit.time);
            drop(pending);
            withdrawn.inspect(|commit| volume.settle(commit));
            volume.note_change();
        }
    }

    fn publish(&self, scope: Scope) -> Result<()> {
        let outcomes: Vec<_> = self
            .dirty_volumes()
            .iter()
            .map(|volume| volume.publish(scope))
            .collect();
        self.engine
            .readers
            .set_journal_bytes(self.usage.load(Relaxed));
        outcomes.into_iter().collect()
    }

    /// Publishes everything that has been committed, or only some voxels of one volume.
    pub(crate) fn sync(&self, only: Option<(&Arc<Volume>, &Lattice)>) -> Result<()> {
        // RELEASE comes after `close` has returned, so a provisional save may be a finished one.
        for volume in only.map_or_else(|| self.dirty_volumes(), |(volume, _)| vec![volume.clone()])
        {
            volume
                .pending
                .lock()
                .commits
                .values()
                .for_each(|commit| commit.is_provisional.store(false, Relaxed));
        }
        let outcome = only.map_or_else(
            || self.publish(Scope::All),
            |(volume, voxels)| volume.publish(Scope::Within(voxels)),
        );
        if outcome.is_err() {
            let commits = self.commits();
            let journals: HashMap<_, _> = commits
                .iter()
                .map(|commit| (&commit.journal().directory, commit.journal()))
                .collect();
            for (directory, journal) in journals {
                journal
                    .make_durable()
                    .at(directory.display())
                    .unwrap_or_else(|error| self.engine.report(&error));
            }
        }
        outcome
    }

    /// Lets go of the current journal, which is deleted unless something in it is unpublished.
    pub(crate) fn close(&self) {
        let _between_rounds = self.round.lock();
        self.journal.lock().take();
        for volume in std::mem::take(&mut *self.dirty.lock()).into_values() {
            let _alone = volume.publishing.lock();
            *volume.pending.lock() = Default::default();
        }
    }
}

impl Volume {
    /// Lets publishing catch up with a writer that is far ahead, since every pending piece takes memory.
    fn keep_pace(&self) {
        if self.pending.lock().is_far_ahead() {
            drop(self.publishing.try_lock_for(PATIENCE));
            self.pending.lock().lead = 0;
        }
    }

    /// The present state of each object. A commit must neither fail nor wait long for want of the storage.
    fn bases(&self, objects: &[Position]) -> Vec<Base> {
        let is_down = std::sync::atomic::AtomicBool::new(false);
        fan_out(
            if self.is_remote() { REMOTE_REQUESTS } else { 1 },
            objects,
            |object| {
                let located = (!is_down.load(Relaxed))
                    .then(|| briefly(|| self.array.sink()?.locate(object)).ok())
                    .flatten();
                is_down.fetch_or(located.is_none() && self.is_remote(), Relaxed);
                located.map_or(Base::Unknown, |located| located.version.into())
            },
        )
    }
}
