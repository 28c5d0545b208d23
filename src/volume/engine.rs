//! What all the volumes of one process share: settings, the cache, the workers and the counters.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Volume;
use super::buffers::Pool;
use super::reading::{Readers, Tuning};
use super::spill::Spill;
use super::workers::Permits;
use crate::budget::Budget;
use crate::error::Error;
use crate::format::{Array, Source};

/// Requests in flight to a remote store.
pub(super) const REMOTE_REQUESTS: usize = 64;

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
        Self {
            cache_bytes: 2 << 30,
            disk_bytes: 20 << 30,
            spill_dir: std::env::var_os("TMPDIR")
                .filter(|dir| !dir.is_empty())
                .unwrap_or("/var/tmp".into())
                .into(),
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
    #[allow(dead_code)]
    pub(crate) budget: Arc<Budget>,
    pub(crate) readers: Arc<Readers>,
    pub(super) pool: Arc<Pool>,
    pub(super) spill: Arc<Spill>,
    pub(super) encoders: Permits,
    volumes: Mutex<HashMap<String, Weak<Volume>>>,
    next_volume: AtomicU64,
    errors: Mutex<VecDeque<String>>,
}

impl Engine {
    pub(crate) fn new(settings: Settings) -> Arc<Self> {
        let budget = Budget::new(settings.cache_bytes);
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
            volumes: Mutex::default(),
            next_volume: AtomicU64::new(0),
            errors: Mutex::default(),
            settings,
        })
    }

    /// A volume whose metadata is taken to stay as it is.
    pub(crate) fn volume(self: &Arc<Self>, array: Arc<dyn Array>) -> Arc<Volume> {
        Arc::new(Volume::new(
            self.clone(),
            self.next_volume.fetch_add(1, Relaxed),
            array,
            None,
        ))
    }

    /// The volume for `array`, which was found at `path` in `source` and is watched there. A dataset
    /// that is reached by several paths is one volume, so that all of them see its pending writes.
    pub(crate) fn watched_volume(
        self: &Arc<Self>,
        source: &Source,
        path: &str,
        array: Arc<dyn Array>,
    ) -> Arc<Volume> {
        let address = array.address();
        let mut volumes = self.volumes.lock();
        if let Some(known) = volumes.get(&address).and_then(Weak::upgrade)
            && known.accept_metadata(&array)
        {
            return known;
        }
        if volumes.len() == volumes.capacity() {
            volumes.retain(|_, volume| volume.strong_count() > 0);
        }
        let origin = Some((source.clone(), path.to_owned()));
        let volume = Arc::new(Volume::new(
            self.clone(),
            self.next_volume.fetch_add(1, Relaxed),
            array,
            origin,
        ));
        volumes.insert(address, Arc::downgrade(&volume));
        volume
    }

    pub(crate) fn refresh(&self, is_remote: bool) -> Duration {
        self.settings
            .refresh
            .unwrap_or(Duration::from_secs(if is_remote { 60 } else { 2 }))
    }

    /// Logs an error and keeps it for `status`, once however often it recurs.
    pub(crate) fn report(&self, error: &Error) {
        const KEPT: usize = 100;
        let message = error.to_string();
        let mut errors = self.errors.lock();
        if !errors.contains(&message) {
            if errors.len() == KEPT {
                errors.pop_front();
            }
            errors.push_back(message);
            drop(errors);
            log::error!("{error}");
        }
    }

    pub(crate) fn recent_errors(&self) -> Vec<String> {
        self.errors.lock().iter().cloned().collect()
    }
}
