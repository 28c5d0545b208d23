//! What the entries of a log add up to.

use std::collections::{BTreeMap, HashMap};

use super::format::{Base, CommitEntry, CommitSet, DatasetEntry, Entry, Replaced};
use crate::index::Position;
use crate::storage::Receipt;

/// The state of one object, as far as a journal knows it.
#[derive(Default)]
pub(in crate::volume) struct ObjectHistory {
    pub(in crate::volume) base: Option<Base>,
    /// The commits that are known to be in it.
    pub(in crate::volume) published: CommitSet,
    /// Replacements of `base` that may or may not have happened.
    pub(in crate::volume) staged: Vec<(CommitSet, Receipt)>,
}

#[derive(Default)]
pub(in crate::volume) struct History {
    /// By number. A dataset that has grown is here as it was last logged.
    pub(in crate::volume) datasets: BTreeMap<u64, DatasetEntry>,
    /// Those that are not settled, by time.
    pub(in crate::volume) commits: BTreeMap<u64, CommitEntry>,
    pub(in crate::volume) objects: HashMap<(u64, Position), ObjectHistory>,
}

impl History {
    pub(in crate::volume) fn of(entries: Vec<Entry>) -> Self {
        let mut history = Self::default();
        for entry in entries {
            history.add(entry);
        }
        history
    }

    fn add(&mut self, entry: Entry) {
        match entry {
            Entry::Dataset(dataset) => {
                self.datasets.insert(dataset.dataset, *dataset);
            }
            Entry::Commit(mut commit) => {
                for (object, base) in std::mem::take(&mut commit.bases) {
                    self.object(commit.dataset, object).base = Some(base);
                }
                self.commits.insert(commit.time, commit);
            }
            Entry::Staged { replaced, receipt } => {
                let Replaced {
                    dataset,
                    object,
                    commits,
                } = replaced;
                self.object(dataset, object).staged.push((commits, receipt));
            }
            Entry::Published { replaced, version } => {
                let object = self.object(replaced.dataset, replaced.object);
                if let Some(version) = version {
                    object.base = Some(Base::Version(version));
                }
                object.published = object.published.union(&replaced.commits);
                object.staged.clear();
            }
            Entry::Settled { time } => {
                self.commits.remove(&time);
            }
        }
    }

    fn object(&mut self, dataset: u64, object: Position) -> &mut ObjectHistory {
        self.objects.entry((dataset, object)).or_default()
    }
}
