//! Moving a volume's commits from the journal into the store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::journal::format::{Base, Record};
use super::pending::{Commit, Scope};
use super::rewrite::{Change, Witness};
use super::{Volume, fan_out, mark_coarser_levels};
use crate::error::Result;
use crate::storage::{Receipt, Version};

struct Publication<'a> {
    volume: &'a Volume,
    changes: Vec<Change>,
    /// The time of the newest commit in each change.
    through: Vec<u64>,
    outcome: Mutex<Result<()>>,
}

// Each record is logged under the same lock as the change it describes, since a commit in another
// journal copies the object's state from there.
impl Witness for Publication<'_> {
    fn staged(&self, change: usize, receipt: Receipt) {
        let (object, through) = (&self.changes[change].object, self.through[change]);
        if let Some(dirty) = self.volume.pending.lock().objects.get_mut(object) {
            dirty.note(|dataset| Record::Staged {
                dataset,
                object: object.clone(),
                through,
                receipt: receipt.clone(),
            });
            dirty.staged.push((through, receipt));
        }
    }

    fn finished(&self, change: usize, outcome: Result<Version>) {
        let (object, through) = (&self.changes[change].object, self.through[change]);
        let mut pending = self.volume.pending.lock();
        let Some(dirty) = pending.objects.get_mut(object) else {
            return;
        };
        match &outcome {
            Ok(version) => {
                dirty.note(|dataset| Record::Published {
                    dataset,
                    object: object.clone(),
                    through,
                    version: version.clone(),
                });
                (dirty.base, dirty.staged, dirty.failure) =
                    (Base::Version(version.clone()), Vec::new(), None);
                let published = pending.remove(object, |commit| commit.time <= through);
                drop(pending);
                let done = published.iter().map(|piece| &piece.commit);
                done.filter(|commit| commit.out().is_none())
                    .for_each(|commit| self.volume.settle_if_stored(commit));
            }
            Err(error) => {
                let failures = dirty
                    .failure
                    .as_ref()
                    .map_or(0, |(_, failures, _)| failures + 1)
                    .min(6);
                dirty.failure = Some((
                    error.clone(),
                    failures,
                    Instant::now() + Duration::from_secs(1 << failures),
                ));
                drop(pending);
                self.volume.engine.report(error);
            }
        }
        self.outcome.finished(change, outcome);
    }
}

impl Volume {
    /// Publishes the objects in `scope`. What fails stays pending, and is tried again later.
    pub(super) fn publish(&self, scope: Scope) -> Result<()> {
        let _alone = self.publishing.lock();
        let mut pending = self.pending.lock();
        let (changes, through) = (pending.select(self, scope).into_iter())
            .map(|object| {
                let pieces = pending.objects[&object].publishable();
                let through = pieces.last().map_or(0, |piece| piece.commit.time);
                (
                    Change {
                        patches: pieces.iter().map(|piece| piece.patch().clone()).collect(),
                        object,
                    },
                    through,
                )
            })
            .unzip();
        drop(pending);
        let publication = Publication {
            volume: self,
            changes,
            through,
            outcome: Mutex::new(Ok(())),
        };
        if !publication.changes.is_empty() {
            match self
                .latest_array(Duration::ZERO)
                .and_then(|latest| mark_coarser_levels(&*latest))
            {
                Ok(()) => self.rewrite(&publication.changes, &publication),
                Err(error) => (0..publication.changes.len())
                    .for_each(|change| publication.finished(change, Err(error.clone()))),
            }
        }
        publication
            .outcome
            .into_inner()
            .and(self.record_stored_commits())
    }

    /// Writes the `out` records of the commits whose voxels are all stored.
    fn record_stored_commits(&self) -> Result<()> {
        let is_stored = |commit: &&Arc<Commit>| {
            commit.unpublished.load(Relaxed) == 0 && !commit.is_provisional.load(Relaxed)
        };
        let stored: Vec<_> = self
            .pending
            .lock()
            .commits
            .values()
            .filter(is_stored)
            .cloned()
            .collect();
        let outcomes = fan_out(16, &stored, |commit| {
            if let Some((name, region)) = commit.out() {
                self.records(name)
                    .add(region)
                    .inspect_err(|error| self.engine.report(error))?;
            }
            self.settle_if_stored(commit);
            Ok(())
        });
        outcomes.into_iter().collect()
    }

    fn settle_if_stored(&self, commit: &Commit) {
        if commit.unpublished.load(Relaxed) == 0
            && self.pending.lock().commits.remove(&commit.time).is_some()
        {
            self.settle(commit);
        }
    }

    pub(super) fn settle(&self, commit: &Commit) {
        commit.settle();
        commit
            .out()
            .iter()
            .for_each(|(name, region)| self.records(name).unexpect(region));
    }
}
