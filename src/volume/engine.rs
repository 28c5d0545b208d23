//! What all the datasets of one mount share: settings, memory, the cache and the counters.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::buffers::Pool;
use super::dataset::Dataset;
use super::metadata::Origin;
use super::pyramids::{Pyramids, RefreshLevels, finest_address};
use super::reading::{Readers, Tuning};
use super::spill::Spill;
use super::workers::Permits;
use super::{Volume, marks};
use crate::budget::Budget;
use crate::error::{Error, error};
use crate::format::{Array, Identity, Source};
use crate::storage::Location;

/// Requests in flight to a remote store.
pub(super) const REMOTE_REQUESTS: usize = 64;
/// How many different errors `status` shows.
const ERRORS_KEPT: usize = 100;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Settings {
    pub(crate) cache_bytes: u64,
    /// For journal and spill together.
    pub(crate) disk_bytes: u64,
    pub(crate) spill_dir: PathBuf,
    /// That decode or encode.
    pub(crate) threads: usize,
    /// How long what was read is trusted. `None` picks by the kind of storage.
    pub(crate) refresh: Option<Duration>,
    #[serde(skip)]
    pub(crate) tuning: Tuning,
}

impl Default for Settings {
    fn default() -> Self {
        let temporary = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
        Self {
            cache_bytes: 2 << 30,
            disk_bytes: 20 << 30,
            spill_dir: temporary.unwrap_or("/var/tmp".into()).into(),
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            refresh: None,
            tuning: Tuning::default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) chunks_encoded: AtomicU64,
}

pub(crate) struct Engine {
    pub(crate) settings: Settings,
    pub(crate) counters: Counters,
    pub(crate) budget: Arc<Budget>,
    pub(crate) readers: Arc<Readers>,
    pub(super) pool: Arc<Pool>,
    pub(super) spill: Arc<Spill>,
    pub(super) encoders: Permits,
    pub(super) pyramids: Pyramids,
    /// What the journal's payloads are charged against `--disk-size`.
    pub(super) journal_bytes: Arc<AtomicU64>,
    /// The watched datasets. A location has several only if one has replaced another, or if they
    /// show different parts of the same files.
    datasets: Mutex<HashMap<Location, Vec<Weak<Dataset>>>>,
    next_dataset: AtomicU64,
    errors: Mutex<VecDeque<String>>,
}

impl Engine {
    pub(crate) fn new(settings: Settings) -> Arc<Self> {
        let budget = Budget::for_cache_size(settings.cache_bytes);
        budget.pay_for_indexes();
        let pool = Pool::new(&budget);
        let spill = Spill::new(settings.spill_dir.clone(), settings.disk_bytes);
        Arc::new(Self {
            counters: Counters::default(),
            readers: Readers::new(&settings, &budget, &pool, &spill),
            budget,
            pool,
            spill,
            encoders: Permits::new(settings.threads),
            pyramids: Pyramids::default(),
            journal_bytes: Arc::default(),
            datasets: Mutex::default(),
            next_dataset: AtomicU64::new(0),
            errors: Mutex::default(),
            settings,
        })
    }

    /// Has the coarser levels of pyramids follow the finest, and makes them read-only. It comes
    /// before any dataset is opened.
    pub(crate) fn follow_pyramids(&self, refresh_levels: RefreshLevels) {
        self.pyramids.follow(refresh_levels);
    }

    /// A volume whose metadata is taken to stay as it is. It shares nothing with other volumes.
    pub(crate) fn volume(self: &Arc<Self>, array: Arc<dyn Array>) -> Arc<Volume> {
        let dataset = self.new_dataset(&array, None);
        dataset.make_own();
        dataset.volume(array)
    }

    /// A volume for `array`, which was found at `path` in `source` and is watched there. All the
    /// volumes of one dataset share its cache and its pending writes, by whichever path they came.
    pub(crate) fn watched_volume(
        self: &Arc<Self>,
        source: &Source,
        path: &str,
        array: Arc<dyn Array>,
    ) -> Arc<Volume> {
        let origin = Origin {
            source: source.clone(),
            path: path.to_owned(),
        };
        let dataset = self.watched_dataset(origin, &array);
        if !dataset.is_own() {
            dataset.make_own();
            self.pyramids.note_written(&array);
        }
        dataset.volume(array)
    }

    pub(super) fn watched_dataset(
        self: &Arc<Self>,
        origin: Origin,
        array: &Arc<dyn Array>,
    ) -> Arc<Dataset> {
        let location = Identity::of(&**array).location().clone();
        let mut refused = Vec::new();
        loop {
            let mut datasets = self.datasets.lock();
            if datasets.len() == datasets.capacity() {
                datasets.retain(|_, known| known.iter().any(|each| each.strong_count() > 0));
            }
            let known = datasets.entry(location.clone()).or_default();
            known.retain(|dataset| dataset.strong_count() > 0);
            let mut newest_first = known.iter().rev().filter_map(Weak::upgrade);
            let Some(dataset) = newest_first.find(|each| !refused.contains(&each.number)) else {
                let dataset = self.new_dataset(array, Some(origin));
                known.push(Arc::downgrade(&dataset));
                return dataset;
            };
            // Comparing may wait for a server, which must not hold up other datasets.
            drop(datasets);
            let has_writes = !dataset.pending.is_empty();
            if dataset.metadata.accept(array, &origin, has_writes) {
                return dataset;
            }
            refused.push(dataset.number);
        }
    }

    fn new_dataset(
        self: &Arc<Self>,
        array: &Arc<dyn Array>,
        origin: Option<Origin>,
    ) -> Arc<Dataset> {
        Dataset::new(self, self.next_dataset.fetch_add(1, Relaxed), array, origin)
    }

    /// The coarser levels of the pyramid with this finest level may have been recomputed.
    pub(super) fn note_refreshed(&self, finest: &str) {
        let datasets: Vec<_> = self.datasets.lock().values().flatten().cloned().collect();
        for dataset in datasets.iter().filter_map(Weak::upgrade) {
            let array = &*dataset.metadata.current().array;
            if marks::level_of(array) > 0 && finest_address(array).as_deref() == Some(finest) {
                dataset.note_outside_write();
            }
        }
    }

    pub(crate) fn refresh(&self, is_remote: bool) -> Duration {
        let usual = Duration::from_secs(if is_remote { 60 } else { 2 });
        self.settings.refresh.unwrap_or(usual)
    }

    /// Tells the cache how much of `--disk-size` the journal leaves for spilling.
    pub(super) fn share_disk(&self) {
        let journal_bytes = self.journal_bytes.load(Relaxed);
        self.readers.set_journal_bytes(journal_bytes);
    }

    /// Logs an error and keeps it for `status`, once however often it recurs.
    pub(crate) fn report(&self, error: &Error) {
        let message = error.to_string();
        {
            let mut errors = self.errors.lock();
            if errors.contains(&message) {
                return;
            }
            if errors.len() == ERRORS_KEPT {
                errors.pop_front();
            }
            errors.push_back(message);
        }
        log::error!("{error}");
    }

    /// Reports why a dead mount's write stays in its journal.
    pub(crate) fn report_held(&self, reason: &Error) {
        self.report(&error!(
            Conflict,
            "an earlier write is held back: {reason}; see `slicefs recover`"
        ));
    }

    pub(crate) fn recent_errors(&self) -> Vec<String> {
        self.errors.lock().iter().cloned().collect()
    }
}
