//! Moving the commits of a dataset from the journal into the store.
//!
//! The records of jobs hang on the two ends of a round: coarser levels are marked as stale before
//! any object is replaced, and `out` records are made after all of a commit's objects are.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::commit::{Commit, Provenance};
use super::pending::Scope;
use super::rewrite::{Change, Outcome, Progress, rewrite};
use crate::error::{Error, Result, error};
use crate::format::Array;
use crate::index::{Position, Region};
use crate::storage::Receipt;
use crate::volume::dataset::Dataset;
use crate::volume::fan_out;
use crate::volume::journal::format::CommitSet;
use crate::volume::marks::{Announcement, Boxes};
use crate::volume::metadata::OpenArray;

/// A round takes its objects in batches, which bounds the memory for its plans.
const BATCH_OBJECTS: usize = 4096;
const RECORDS_AT_ONCE: usize = 16;

/// Publishes one dataset, one round at a time.
#[derive(Default)]
pub(in crate::volume) struct Publisher {
    round: Mutex<()>,
}

impl Publisher {
    /// Publishes the objects in `scope`. What fails stays pending, and is tried again later.
    ///
    /// After a failure in another store, the dataset's recovered commits are let go instead, so
    /// that a mount of that store, or `recover`, can take their journals over.
    pub(super) fn publish(&self, dataset: &Dataset, scope: Scope) -> Result<()> {
        let _round = self.round.lock();
        let objects = dataset.pending.select(&dataset.metadata.current(), scope);
        let mut outcome = Ok(());
        for objects in objects.chunks(BATCH_OBJECTS) {
            let mut left = objects.to_vec();
            // An object whose recovered commits were held back may have others to publish.
            while !left.is_empty() {
                let results = Batch::plan(dataset, &left, scope).publish();
                outcome = outcome.and(results.first_error.map_or(Ok(()), Err));
                left = results.overtaken;
                // When nobody is waiting for them, the schedule brings these back.
                if !results.postponed.is_empty() && !matches!(scope, Scope::Due) {
                    match dataset.wait_for_append() {
                        Ok(()) => left.extend(results.postponed),
                        Err(error) => outcome = outcome.and(Err(error)),
                    }
                }
                left.sort_unstable();
            }
        }
        outcome = outcome.and(make_out_records(dataset, scope));
        if outcome.is_err() && !dataset.is_own() {
            let is_recovered = |commit: &Commit| !matches!(commit.provenance, Provenance::Own);
            dataset.pending.leave(is_recovered);
        }
        dataset.engine.share_disk();
        outcome
    }

    /// Waits for the round under way, and leaves every commit to recovery.
    pub(super) fn leave(&self, dataset: &Dataset) {
        let _round = self.round.lock();
        dataset.pending.leave(|_| true);
    }
}

struct Batch<'a> {
    dataset: &'a Dataset,
    changes: Vec<Change>,
    /// For each change, the commits that it finishes.
    commits: Vec<CommitSet>,
    announcement: Option<Announcement>,
    results: Mutex<Results>,
}

struct Results {
    is_finished: Vec<bool>,
    first_error: Option<Error>,
    /// The objects whose recovered commits were held back.
    overtaken: Vec<Position>,
    /// Those that an append is filling.
    postponed: Vec<Position>,
}

impl<'a> Batch<'a> {
    fn plan(dataset: &'a Dataset, objects: &[Position], scope: Scope) -> Self {
        let plans = dataset.pending.plan(objects, scope).into_iter();
        let (changes, commits): (Vec<_>, _) =
            plans.map(|plan| (plan.change, plan.finished)).unzip();
        let results = Results {
            is_finished: vec![false; changes.len()],
            first_error: None,
            overtaken: Vec::new(),
            postponed: Vec::new(),
        };
        Self {
            dataset,
            changes,
            commits,
            announcement: None,
            results: Mutex::new(results),
        }
    }

    fn publish(mut self) -> Results {
        if !self.changes.is_empty()
            && let Err(error) = without_panic(self.dataset, || self.announce_and_rewrite())
        {
            self.dataset.engine.report(&error);
            let is_finished = self.results.get_mut().is_finished.clone();
            for number in (0..is_finished.len()).filter(|number| !is_finished[*number]) {
                self.finished(number, Err(error.clone()));
            }
            self.results.get_mut().first_error.get_or_insert(error);
        }
        self.results.into_inner()
    }

    fn announce_and_rewrite(&mut self) -> Result<()> {
        let dataset = self.dataset;
        let latest: Arc<dyn Array> = dataset.latest_array()?;
        let pyramids = dataset.is_own().then_some(&dataset.engine.pyramids);
        if let Some(pyramids) = pyramids {
            pyramids.note_writing(&latest);
        }
        let boxes = written_boxes(&dataset.metadata.current(), &self.changes);
        self.announcement = Some(Announcement::of_edit(&latest, boxes)?);
        let rewritten = rewrite(dataset, &self.changes, self);
        let announced = self
            .announcement
            .take()
            .map_or(Ok(()), Announcement::finish);
        dataset.metadata.renew_evidence(&*latest);
        if let Some(pyramids) = pyramids {
            pyramids.note_written(&latest);
        }
        rewritten.and(announced)
    }

    fn hold_recovered(&self, object: &Position) {
        let dataset = self.dataset;
        let address = dataset.metadata.current().array.object_address(object);
        for commit in dataset.pending.hold_recovered(object) {
            let reason = error!(
                Conflict,
                "{}: someone else changed {address} after this write", commit.file
            );
            dataset.engine.report_held(&reason);
            if let Provenance::Recovered(overtaken) = &commit.provenance {
                overtaken.lock().push(reason);
            }
        }
        // Readers saw those commits, and no longer do.
        dataset.note_outside_write();
        self.results.lock().overtaken.push(object.clone());
    }
}

impl Progress for Batch<'_> {
    fn staged(&self, number: usize, receipt: Receipt) {
        let (object, commits) = (&self.changes[number].object, &self.commits[number]);
        self.dataset.pending.note_staged(object, commits, receipt);
    }

    fn finished(&self, number: usize, outcome: Result<Outcome>) {
        let (object, commits) = (&self.changes[number].object, &self.commits[number]);
        let pending = &self.dataset.pending;
        match outcome {
            Ok(Outcome::Replaced(version)) => {
                pending.note_published(object, commits, Some(version))
            }
            Ok(Outcome::Needless) => pending.note_published(object, commits, None),
            Ok(Outcome::Overtaken) => self.hold_recovered(object),
            Ok(Outcome::Postponed) => {
                pending.note_failure(object);
                self.results.lock().postponed.push(object.clone());
            }
            Err(error) => {
                pending.note_failure(object);
                self.dataset.engine.report(&error);
                self.results.lock().first_error.get_or_insert(error);
            }
        }
        self.results.lock().is_finished[number] = true;
        if let Some(announcement) = &self.announcement {
            announcement.keep_alive();
        }
    }
}

/// Turns a panic into an error like any other, so that the writes stay pending and publishing goes on.
fn without_panic(dataset: &Dataset, work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        Err(error!(
            Io,
            "{}: publishing failed because of a bug in slicefs; the writes stay in the journal",
            dataset.metadata.current().array.address()
        ))
    })
}

/// Boxes that cover every voxel of `changes`, and not many more.
fn written_boxes(current: &OpenArray, changes: &[Change]) -> Vec<Region> {
    let mut all = Boxes::default();
    for change in changes {
        let mut in_object = Boxes::default();
        for patch in &change.patches {
            if let Some(part) = current.part_in_object(&patch.lattice, &change.object) {
                in_object.add(part.bounds());
            }
        }
        for region in in_object.into_few() {
            all.add(region);
        }
    }
    all.into_vec()
}

/// Makes the `out` records of the commits whose voxels are all stored.
fn make_out_records(dataset: &Dataset, scope: Scope) -> Result<()> {
    let commits = dataset.pending.unrecorded(scope);
    if commits.is_empty() {
        return Ok(());
    }
    // A record must not go into a dataset that has replaced the one with the voxels.
    let is_same_dataset = without_panic(dataset, || dataset.latest_array().and(Ok(())));
    let outcomes = fan_out(RECORDS_AT_ONCE, &commits, |commit| {
        let outcome = is_same_dataset.clone().and_then(|()| {
            without_panic(dataset, || {
                commit.record().map_or(Ok(()), |record| record.make())
            })
        });
        dataset.pending.note_recorded(commit, outcome.is_ok());
        outcome.inspect_err(|error| dataset.engine.report(error))
    });
    outcomes.into_iter().collect()
}
