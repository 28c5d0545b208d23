//! Publishing unasked.
//!
//! One thread watches the datasets that have pending commits, and starts a worker for each that has
//! something due. So a store that does not answer holds up nobody else's writes.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::pending::Scope;
use crate::budget::release_free_memory;
use crate::error::{IoContext, Result};
use crate::volume::dataset::Dataset;

const TICK: Duration = Duration::from_millis(250);
/// When freed memory is returned after a spell of writing: soon, and again when the threads that
/// have encoded have ended, and their codecs with them.
const TRIMMING_TICKS: [u32; 3] = [4, 24, 60];
const MOST_WORKERS: usize = 32;

/// The datasets that have pending commits.
#[derive(Default)]
pub(super) struct Active {
    state: Mutex<State>,
    woken: Condvar,
}

#[derive(Default)]
struct State {
    datasets: HashMap<u64, Arc<Dataset>>,
    with_worker: HashSet<u64>,
    has_news: bool,
}

impl Active {
    /// To be called after a commit has been added to `dataset`.
    pub(super) fn add(&self, dataset: &Arc<Dataset>) {
        let mut state = self.state.lock();
        state.datasets.insert(dataset.number, dataset.clone());
    }

    pub(super) fn get(&self, number: u64) -> Option<Arc<Dataset>> {
        self.state.lock().datasets.get(&number).cloned()
    }

    /// A dataset stays until its worker has ended, so that whoever syncs waits for that too.
    pub(super) fn all(&self) -> Vec<Arc<Dataset>> {
        let state = &mut *self.state.lock();
        state.datasets.retain(|number, dataset| {
            state.with_worker.contains(number) || !dataset.pending.is_empty()
        });
        state.datasets.values().cloned().collect()
    }

    pub(super) fn wake(&self) {
        self.state.lock().has_news = true;
        self.woken.notify_one();
    }

    /// The thread ends when this is dropped.
    pub(super) fn start_publishing(self: &Arc<Self>) -> Result<()> {
        let this = Arc::downgrade(self);
        let watch = move || {
            let mut idle_ticks = u32::MAX;
            while let Some(this) = Weak::upgrade(&this) {
                this.start_workers();
                let mut state = this.state.lock();
                this.woken
                    .wait_while_for(&mut state, |state| !state.has_news, TICK);
                let is_busy = std::mem::take(&mut state.has_news) || !state.datasets.is_empty();
                drop(state);
                idle_ticks = if is_busy {
                    0
                } else {
                    idle_ticks.saturating_add(1)
                };
                if TRIMMING_TICKS.contains(&idle_ticks) {
                    release_free_memory();
                }
            }
        };
        let thread = std::thread::Builder::new().name("schedule".into());
        thread.spawn(watch).at("the publishing thread")?;
        Ok(())
    }

    fn start_workers(self: &Arc<Self>) {
        for dataset in self.all() {
            let number = dataset.number;
            if !dataset.pending.has_due() || !self.claim_worker(number) {
                continue;
            }
            let this = self.clone();
            let work = move || {
                while dataset.pending.has_due() {
                    publish_due(&dataset);
                }
                this.state.lock().with_worker.remove(&number);
                this.wake();
            };
            let thread = std::thread::Builder::new().name("publish".into());
            if thread.spawn(work).is_err() {
                // The next tick tries again.
                self.state.lock().with_worker.remove(&number);
            }
        }
    }

    fn claim_worker(&self, number: u64) -> bool {
        let with_worker = &mut self.state.lock().with_worker;
        with_worker.len() < MOST_WORKERS && with_worker.insert(number)
    }
}

pub(super) fn publish_due(dataset: &Dataset) {
    // Failures are reported where they happen.
    let _ = dataset.publisher.publish(dataset, Scope::Due);
}
