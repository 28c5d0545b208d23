//! One dataset, shared by all the volumes that show it: through links, and before and after growth.
//!
//! It mostly holds the parts together, and each part has its own locks.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::metadata::{Metadata, Origin};
use super::records::appending::{self, Append};
use super::records::out::{OutFolders, Records, TrustedSince};
use super::writing::{Committer, Overlay, Pending, Publisher};
use super::{Engine, Volume};
use crate::budget::Account;
use crate::error::{Kind, Result, fail};
use crate::format::Array;
use crate::index::Lattice;
use crate::storage::Deadline;

const APPEND_PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Dataset {
    pub(super) engine: Arc<Engine>,
    /// Unique in the engine. Journals name the dataset by it.
    pub(super) number: u64,
    pub(super) metadata: Metadata,
    pub(super) pending: Pending,
    pub(super) committer: Committer,
    pub(super) publisher: Publisher,
    /// The memory for rewriting its chunks.
    pub(super) account: Account,
    pub(super) trusted_since: Arc<TrustedSince>,
    out_folders: OutFolders,
    volumes: Mutex<Vec<Weak<Volume>>>,
    /// False for a dataset of another store, which is open only to publish what a dead mount left.
    is_own: AtomicBool,
}

impl Dataset {
    pub(super) fn new(
        engine: &Arc<Engine>,
        number: u64,
        array: &Arc<dyn Array>,
        origin: Option<Origin>,
    ) -> Arc<Self> {
        let refresh = engine.refresh(array.is_remote());
        let trusted_since = Arc::new(TrustedSince::default());
        Arc::new(Self {
            engine: engine.clone(),
            number,
            metadata: Metadata::new(&engine.readers, array, origin, refresh),
            pending: Pending::new(&engine.budget),
            committer: Committer::default(),
            publisher: Publisher::default(),
            account: engine.budget.account(),
            out_folders: OutFolders::new(refresh, trusted_since.clone()),
            trusted_since,
            volumes: Mutex::default(),
            is_own: false.into(),
        })
    }

    /// The volume that shows this dataset as `array` does. There is one for each path and shape.
    pub(super) fn volume(self: &Arc<Self>, array: Arc<dyn Array>) -> Arc<Volume> {
        let mut volumes = self.volumes.lock();
        volumes.retain(|volume| volume.strong_count() > 0);
        for volume in volumes.iter().filter_map(Weak::upgrade) {
            if volume.array.address() == array.address()
                && volume.description().shape() == array.description().shape()
                && volume.array.read_only_reason() == array.read_only_reason()
            {
                return volume;
            }
        }
        let dataset = self.clone();
        let volume = Arc::new(Volume { dataset, array });
        volumes.push(Arc::downgrade(&volume));
        volume
    }

    pub(super) fn is_own(&self) -> bool {
        self.is_own.load(Relaxed)
    }

    pub(super) fn make_own(&self) {
        self.is_own.store(true, Relaxed);
    }

    /// `Stale` if the dataset has become another, as of the last refresh. Storage that is out of
    /// reach says nothing either way, and writes can still go to the journal meanwhile.
    pub(super) fn check_metadata(&self) -> Result<()> {
        let refresh = self.metadata.refresh();
        if self.metadata.is_fresh(refresh) {
            return Ok(());
        }
        let has_writes = !self.pending.is_empty();
        match self.metadata.check(Some(&Deadline::brief()), has_writes) {
            Err(error) if error.kind() == Kind::Stale => return Err(error),
            Err(_) => self.metadata.put_off_checking(),
            Ok(_) => {}
        }
        Ok(())
    }

    /// The dataset as it is now, for writing to it. `Stale` if it has become another.
    pub(super) fn latest_array(&self) -> Result<Arc<dyn Array>> {
        self.metadata.check(None, !self.pending.is_empty())
    }

    /// Waits until no append is running, and takes on the shape that it has left. `Busy` if it has
    /// been left unfinished.
    pub(super) fn wait_for_append(&self) -> Result<()> {
        let (array, began) = (self.metadata.current().array.clone(), Instant::now());
        let mut is_announced = false;
        while appending::look_up(&*array)? == Append::Running {
            if !std::mem::replace(&mut is_announced, true) {
                log::warn!("{}: waiting for `import --append` to end", array.address());
            }
            if began.elapsed() > APPEND_PATIENCE {
                fail!(
                    Busy,
                    "{}: `import --append` is filling its last chunks; try again when it has ended",
                    array.address()
                );
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        appending::check_not_paused(&*self.latest_array()?)
    }

    pub(super) fn overlay(&self, wanted: &Lattice) -> Overlay {
        if self.pending.is_empty() {
            return Overlay::default();
        }
        self.pending.overlay(&self.metadata.current(), wanted)
    }

    pub(super) fn out_records(&self, name: &str) -> Arc<Records> {
        self.out_folders
            .named(name, &*self.metadata.current().array)
    }

    /// Makes readers check what is cached, after the store was written past this dataset.
    pub(super) fn note_outside_write(&self) {
        self.trusted_since.set_to_now();
        self.metadata.note_change();
    }
}
