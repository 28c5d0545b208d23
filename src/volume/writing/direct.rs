//! Storing patches at once, with no journal.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Patch;
use super::rewrite::{Change, Outcome, Progress, rewrite};
use crate::error::{Error, Result};
use crate::index::Position;
use crate::storage::Receipt;
use crate::volume::dataset::Dataset;

#[derive(Default)]
struct Results {
    first_error: Mutex<Option<Error>>,
    postponed: Mutex<Vec<usize>>,
}

impl Progress for Results {
    fn staged(&self, _: usize, _: Receipt) {}

    fn finished(&self, number: usize, outcome: Result<Outcome>) {
        match outcome {
            Ok(Outcome::Replaced(_) | Outcome::Needless | Outcome::Overtaken) => {}
            Ok(Outcome::Postponed) => self.postponed.lock().push(number),
            Err(error) => {
                self.first_error.lock().get_or_insert(error);
            }
        }
    }
}

/// Later patches win. When this succeeds, the voxels are durable.
pub(in crate::volume) fn store(dataset: &Dataset, patches: &[Patch]) -> Result<()> {
    let current = dataset.metadata.current();
    let mut objects = BTreeMap::<Position, Vec<_>>::new();
    for patch in patches.iter().cloned().map(Arc::new) {
        for (object, _) in current.objects_touching(&patch.lattice) {
            objects.entry(object).or_default().push(patch.clone());
        }
    }
    let change = |(object, patches)| Change {
        object,
        patches,
        precondition: None,
    };
    let mut changes: Vec<Change> = objects.into_iter().map(change).collect();
    loop {
        let results = Results::default();
        rewrite(dataset, &changes, &results)?;
        if let Some(error) = results.first_error.into_inner() {
            return Err(error);
        }
        let mut postponed = results.postponed.into_inner();
        if postponed.is_empty() {
            return Ok(());
        }
        dataset.wait_for_append()?;
        postponed.sort_unstable();
        changes = postponed.iter().map(|at| changes[*at].clone()).collect();
    }
}
