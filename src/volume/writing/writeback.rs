//! The write path as a mount sees it: room in the journal, commits, and `sync`.
//!
//! A mount also publishes what dead mounts left for other stores. Those writes take none of its
//! room, are not counted as pending, and fail none of its calls.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::background::{Active, publish_due};
use super::pending::{Backlog, Scope};
use super::recovery::{Held, Recovered, Recovery};
use super::{Commit, NewCommit};
use crate::budget::Use;
use crate::error::{IoContext, Kind, Result, error, fail};
use crate::format::Source;
use crate::index::Lattice;
use crate::volume::dataset::Dataset;
use crate::volume::journal::{Journal, Payload, StateDir};
use crate::volume::{Engine, Volume, fan_out};

/// A log is never compacted. Past this length new drafts go to a new journal, and the old one is
/// deleted when all of it is settled.
const LONGEST_LOG: u64 = 4 << 20;
/// How long a writer waits for room that publishing does not free.
const PATIENCE: Duration = Duration::from_secs(4);
const PATIENCE_STEPS: u32 = 80;
/// The memory that pending commits may take however small the budget is.
const LEAST_MEMORY: u64 = 12 << 20;
const DATASETS_AT_ONCE: usize = 8;

pub(crate) struct WriteBack {
    engine: Arc<Engine>,
    pub(crate) state: StateDir,
    /// The journal that new payloads go to.
    journal: Mutex<Option<Arc<Journal>>>,
    last_time: AtomicU64,
    active: Arc<Active>,
}

impl WriteBack {
    /// Nothing is published unasked before [`Self::start_publishing`].
    pub(crate) fn new(engine: Arc<Engine>, state: StateDir) -> Arc<Self> {
        Arc::new(Self {
            engine,
            state,
            journal: Mutex::default(),
            last_time: 0.into(),
            active: Arc::default(),
        })
    }

    /// Makes the writes in abandoned journals pending here. Those to datasets outside `own` are
    /// another store's; without it, all count as this one's.
    ///
    /// It comes before any commit and before publishing starts, which would make the objects of
    /// one journal look changed to the next.
    pub(crate) fn recover(&self, policy: Held, own: Option<&Source>) -> Result<Recovered> {
        let own = own.map(Source::location).transpose()?;
        let mut recovery = Recovery::new(&self.engine, policy, own);
        for directory in self.state.journals()? {
            recovery.adopt(&directory);
        }
        Ok(recovery.finish(|dataset, time| {
            self.last_time.fetch_max(time, Relaxed);
            self.active.add(dataset);
        }))
    }

    pub(crate) fn start_publishing(&self) -> Result<()> {
        self.engine.pyramids.start_refreshing(&self.engine)?;
        self.active.start_publishing()
    }

    fn own_datasets(&self) -> Vec<Arc<Dataset>> {
        let mut datasets = self.active.all();
        datasets.retain(|dataset| dataset.is_own());
        datasets
    }

    fn backlogs(&self) -> impl Iterator<Item = Backlog> {
        let datasets = self.own_datasets().into_iter();
        datasets.map(|dataset| dataset.pending.backlog())
    }

    /// Voxel bytes that are committed and not yet wholly in the store.
    pub(crate) fn pending_bytes(&self) -> u64 {
        self.backlogs().map(|backlog| backlog.bytes).sum()
    }

    pub(crate) fn pending_objects(&self) -> u64 {
        self.backlogs().map(|backlog| backlog.objects).sum()
    }

    /// The age of the oldest commit that is not yet wholly in the store.
    pub(crate) fn oldest_pending(&self) -> Option<Duration> {
        let oldest = self.backlogs().filter_map(|backlog| backlog.oldest).min()?;
        Some(Duration::from_nanos(now().saturating_sub(oldest)))
    }

    /// What is left of `--disk-size`.
    pub(crate) fn room(&self) -> u64 {
        let limit = self.engine.settings.disk_bytes;
        limit.saturating_sub(self.engine.journal_bytes.load(Relaxed))
    }

    /// A new, empty file in the journal.
    pub(crate) fn new_payload(&self) -> Result<(Arc<Payload>, File)> {
        self.with_room(|| self.current_journal()?.new_payload())
    }

    fn current_journal(&self) -> Result<Arc<Journal>> {
        let mut current = self.journal.lock();
        // Someone may have cleared the state directory.
        if let Some(journal) = &*current
            && journal.log_len() < LONGEST_LOG
            && journal.directory().exists()
        {
            return Ok(journal.clone());
        }
        let journal = Journal::create(&self.state, self.engine.journal_bytes.clone())?;
        Ok(current.insert(journal).clone())
    }

    /// Counts `bytes` more of `payload` against `--disk-size`.
    pub(crate) fn charge(&self, payload: &Payload, bytes: u64) -> Result<()> {
        let limit = self.engine.settings.disk_bytes;
        let try_to_charge = || {
            if !payload.try_charge(bytes, limit) {
                fail!(
                    NoSpace,
                    "{}: unpublished writes would pass --disk-size ({limit} bytes); raise it",
                    self.state.path().display()
                );
            }
            Ok(())
        };
        if bytes > limit {
            // No amount of waiting would help.
            return try_to_charge();
        }
        self.with_room(try_to_charge)?;
        self.engine.share_disk();
        Ok(())
    }

    /// Runs something that needs room in the journal. While there is none, the caller is blocked
    /// and publishes to make some.
    pub(crate) fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        // Complete objects go first, since they are encoded only once.
        let mut scope = Scope::Due;
        let mut last_progress: Option<Instant> = None;
        let (mut steps, mut is_last_try) = (0, false);
        loop {
            let outcome = attempt();
            let is_full = matches!(&outcome, Err(error) if error.kind() == Kind::NoSpace);
            if !is_full || is_last_try {
                return outcome;
            }
            let before = self.engine.journal_bytes.load(Relaxed);
            // Failures are reported where they happen, and show here as a lack of progress.
            let has_failed = self.publish(scope).is_err();
            scope = Scope::All;
            if last_progress.is_none() || self.engine.journal_bytes.load(Relaxed) < before {
                (last_progress, steps) = (Some(Instant::now()), 0);
                continue;
            }
            std::thread::sleep(PATIENCE / PATIENCE_STEPS);
            steps += 1;
            // The time that a successful round takes does not count. It may be long, and other
            // writers may have taken the room that it freed.
            let has_waited_long = last_progress.is_some_and(|when| when.elapsed() >= PATIENCE);
            is_last_try = steps == PATIENCE_STEPS || (has_failed && has_waited_long);
        }
    }

    /// Blocks a writer that is far ahead of publishing, since whatever is pending takes memory.
    fn keep_within_memory(&self) -> Result<()> {
        let budget = &self.engine.budget;
        let limit = budget.share(Use::Ranges).max(LEAST_MEMORY);
        let mut outcome = Ok(());
        for scope in [Scope::Due, Scope::All] {
            if budget.used(Use::Ranges) <= limit {
                return Ok(());
            }
            outcome = self.publish(scope);
        }
        match outcome {
            Err(cause) if budget.used(Use::Ranges) > limit => Err(error!(
                NoSpace,
                "too many writes are unpublished for this --cache-size: {cause}"
            )),
            // What is left is provisional, or has just come from another writer.
            _ => Ok(()),
        }
    }

    /// Once this returns, the voxels survive the daemon and every read sees them.
    pub(crate) fn commit(&self, volume: &Arc<Volume>, new: NewCommit) -> Result<Weak<Commit>> {
        let dataset = &volume.dataset;
        volume.check_writable()?;
        dataset.metadata.gather_first_evidence();
        volume.check_metadata()?;
        self.keep_within_memory()?;
        let commit =
            self.with_room(|| dataset.committer.commit(dataset, &new, || self.next_time()))?;
        dataset.metadata.note_change();
        self.active.add(dataset);
        if !new.is_provisional {
            self.active.wake();
        }
        Ok(Arc::downgrade(&commit))
    }

    /// The present time, made later than that of any commit so far.
    fn next_time(&self) -> u64 {
        self.last_time.fetch_max(now(), Relaxed);
        self.last_time.fetch_add(1, Relaxed).saturating_add(1)
    }

    /// Lets a provisional commit be published.
    pub(crate) fn confirm(&self, commit: &Weak<Commit>) {
        if let Some(commit) = commit.upgrade()
            && commit.is_provisional()
            && let Some(dataset) = self.active.get(commit.dataset)
        {
            let current = dataset.metadata.current();
            dataset.pending.confirm(&current, &commit);
            self.active.wake();
        }
    }

    /// Takes back a commit that is still provisional.
    pub(crate) fn withdraw(&self, volume: &Volume, commit: &Weak<Commit>) {
        let Dataset {
            pending, metadata, ..
        } = &*volume.dataset;
        if let Some(commit) = commit.upgrade()
            && pending.withdraw(&metadata.current(), &commit)
        {
            commit.journal().note_withdrawal();
            metadata.note_change();
        }
    }

    fn publish(&self, scope: Scope) -> Result<()> {
        let outcomes = fan_out(DATASETS_AT_ONCE, &self.own_datasets(), |dataset| {
            dataset.publisher.publish(dataset, scope)
        });
        outcomes.into_iter().collect()
    }

    /// Publishes all commits but the provisional ones, or only those on some voxels of one volume.
    pub(crate) fn sync(&self, only: Option<(&Arc<Volume>, &Lattice)>) -> Result<()> {
        let outcome = match only {
            Some((volume, voxels)) => {
                let dataset = &volume.dataset;
                dataset.publisher.publish(dataset, Scope::Within(voxels))
            }
            None => self.publish(Scope::All),
        };
        if outcome.is_err() {
            self.make_journals_durable();
        }
        let journal = self.journal.lock().clone();
        if let Some(journal) = journal
            && let Err(cause) = journal.sync_withdrawals()
        {
            log::debug!("{}: {cause}", journal.directory().display());
        }
        if only.is_some() {
            return outcome;
        }
        for dataset in self.active.all() {
            if !dataset.is_own() {
                publish_due(&dataset);
            }
        }
        outcome.and(self.engine.pyramids.refresh_all(&self.engine))
    }

    /// What could not be published should at least survive a power loss.
    fn make_journals_durable(&self) {
        let mut journals = Vec::new();
        for dataset in self.own_datasets() {
            journals.extend(dataset.pending.journals());
        }
        journals.sort_by_key(Arc::as_ptr);
        journals.dedup_by(|a, b| Arc::ptr_eq(a, b));
        for journal in journals {
            if let Err(error) = journal.make_durable().at(journal.directory().display()) {
                self.engine.report(&error);
            }
        }
    }

    /// Lets go of all journals. Each is deleted unless something in it is unpublished.
    pub(crate) fn close(&self) {
        self.engine.pyramids.stop();
        self.journal.lock().take();
        for dataset in self.active.all() {
            dataset.publisher.leave(&dataset);
        }
    }
}

/// Nanoseconds since 1970.
fn now() -> u64 {
    let age = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    age.as_nanos() as u64
}
