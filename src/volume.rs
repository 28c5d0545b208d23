//! Reading and writing selections of a dataset: cache, prefetch, spill, journal and publishing.
//!
//! The cache holds only clean voxels, and the journal is the only dirty state. Lock order:
//! a volume's `publishing` or `committing`, its `pending`, a journal's log, the cache.

mod buffers;
mod cache;
mod chunks;
mod compose;
mod engine;
mod journal;
mod marks;
mod patch;
mod pending;
mod publish;
mod reading;
mod records;
mod recovery;
mod rewrite;
mod spill;
mod workers;
mod writeback;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::error::{Kind, Result, fail};
use crate::format::{Array, Description, Node, Source};
use crate::index::{Grid, Lattice, Placement, Position, Selection};
pub(crate) use buffers::HUGE_PAGE;
pub(crate) use engine::{Engine, Settings};
#[cfg(fuzzing)]
pub(crate) use journal::format::fuzz as fuzz_journal;
pub(crate) use journal::{Payload, StateDir, Written};
pub(crate) use marks::{clear_stale, is_stale, mark_coarser_levels};
pub(crate) use patch::Patch;
pub(crate) use pending::Commit;
pub(crate) use reading::{LentRows as Loans, Reading};
pub(crate) use records::Records;
pub(crate) use recovery::Held;
pub(crate) use workers::fan_out;
pub(crate) use writeback::{NewCommit, WriteBack};

/// One dataset, as long as its shape, type and encoding stay the same.
pub(crate) struct Volume {
    engine: Arc<Engine>,
    id: u64,
    array: Arc<dyn Array>,
    chunk_bytes: usize,
    object_grid: Option<Grid>,
    refresh: Duration,
    /// Where to look for changes to its metadata.
    origin: Option<(Source, String)>,
    metadata: Mutex<Metadata>,
    changes: Mutex<Changes>,
    reader: Arc<reading::Reader>,
    records: Mutex<HashMap<String, Arc<Records>>>,
    pending: Mutex<pending::Pending>,
    committing: Mutex<()>,
    publishing: Mutex<()>,
}

struct Metadata {
    /// The newest reading, whose attributes may differ. `None` once more than those did.
    latest: Option<Arc<dyn Array>>,
    checked: Instant,
}

/// Writes, and the outside changes that were noticed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Changes {
    pub(crate) count: u64,
    pub(crate) last: Option<SystemTime>,
}

impl Volume {
    fn new(
        engine: Arc<Engine>,
        id: u64,
        array: Arc<dyn Array>,
        origin: Option<(Source, String)>,
    ) -> Self {
        Self {
            id,
            chunk_bytes: array.description().chunk_bytes(),
            object_grid: array.description().object_grid(),
            refresh: engine.refresh(array.is_remote()),
            origin,
            metadata: Mutex::new(Metadata {
                latest: Some(array.clone()),
                checked: Instant::now(),
            }),
            changes: Mutex::default(),
            reader: reading::Reader::new(
                &engine.readers,
                array.clone(),
                engine.refresh(array.is_remote()),
            ),
            records: Mutex::default(),
            pending: Mutex::default(),
            committing: Mutex::default(),
            publishing: Mutex::default(),
            array,
            engine,
        }
    }

    pub(crate) fn array(&self) -> &Arc<dyn Array> {
        &self.array
    }

    pub(crate) fn description(&self) -> &Description {
        self.array.description()
    }

    pub(crate) fn refresh(&self) -> Duration {
        self.refresh
    }

    pub(crate) fn changes(&self) -> Changes {
        let (own, (count, last)) = (*self.changes.lock(), self.reader.outside_changes());
        Changes {
            count: own.count + count,
            last: own.last.max(last),
        }
    }

    /// Fills `out` with the selection, in C order and little-endian.
    pub(crate) fn read(self: &Arc<Self>, selection: &Selection, out: &mut [u8]) -> Result<()> {
        self.read_part(selection, out, None, None)
    }

    /// As [`Self::read`]. Knowing the file that is being read allows prefetch. With `lent`, parts
    /// of `out` may be left to it.
    pub(crate) fn read_part(
        self: &Arc<Self>,
        selection: &Selection,
        out: &mut [u8],
        reading: Option<Reading>,
        lent: Option<&mut Loans>,
    ) -> Result<()> {
        if selection.count() == 0 {
            return Ok(());
        }
        self.check_metadata()?;
        let target = Placement::dense(selection, self.item_size());
        // Taken first, so that a write which is published meanwhile is in one of the two.
        let overlay = self.pending.lock().overlay(self, target.lattice());
        if !overlay.covers(target.lattice()) {
            let request = reading::Request {
                target: &target,
                reading,
                not_before: self.record_last_found(),
                is_hidden: &|part| !overlay.is_empty() && overlay.covers(part),
            };
            let lent = lent.filter(|_| overlay.is_empty());
            if let Err(error) = self.reader.read(&request, out, lent) {
                if error.kind() != Kind::Interrupted {
                    self.engine.report(&error);
                }
                return Err(error);
            }
        }
        overlay.apply(self.item_size(), &target, out)
    }

    pub(crate) fn look_for_outside_changes(&self) {
        self.reader.look_for_outside_changes();
    }

    /// Whether both show the same stored voxels.
    pub(crate) fn is_same_dataset(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// Whether the dataset was last seen with another shape than this volume has.
    pub(crate) fn has_grown(&self) -> bool {
        self.metadata.lock().latest.is_none()
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.array.sink()?;
        Ok(())
    }

    /// What has been saved under `out_NAME`.
    pub(crate) fn records(&self, name: &str) -> Arc<Records> {
        let new = || Arc::new(Records::new(self.array.clone(), name, self.refresh));
        self.records
            .lock()
            .entry(name.to_owned())
            .or_insert_with(new)
            .clone()
    }

    /// `Stale` if the dataset has become another, as of the last refresh. Storage that is out of
    /// reach says nothing either way, and writes can still go to the journal meanwhile.
    pub(crate) fn check_metadata(&self) -> Result<()> {
        match crate::storage::briefly(|| self.latest_array(self.refresh)) {
            Err(error) if error.kind() == Kind::Stale => return Err(error),
            Err(_) => self.metadata.lock().checked = Instant::now(),
            Ok(_) => {}
        }
        Ok(())
    }

    /// The dataset with its attributes as they were at most `age` ago.
    pub(crate) fn latest_array(&self, age: Duration) -> Result<Arc<dyn Array>> {
        let is_due =
            |metadata: &Metadata| metadata.latest.is_some() && metadata.checked.elapsed() >= age;
        if let Some((source, path)) = &self.origin
            && is_due(&self.metadata.lock())
        {
            match source.node(path)? {
                Some(Node::Array(array)) => drop(self.accept_metadata(&array)),
                // Perhaps caught in the middle of being rewritten, so this verdict is not final.
                Some(Node::Broken(error)) => return Err(error.with_kind(Kind::Stale)),
                _ => fail!(
                    Stale,
                    "{}: this dataset is gone from the store",
                    self.array.address()
                ),
            }
        }
        match self.metadata.lock().latest.clone() {
            Some(array) => Ok(array),
            None => fail!(
                Stale,
                "{}: its shape, type or encoding was changed by someone else",
                self.array.address()
            ),
        }
    }

    /// Takes note of a fresh reading of the metadata, and says whether it is still this volume's.
    fn accept_metadata(&self, array: &Arc<dyn Array>) -> bool {
        let is_same = array.description().fingerprint() == self.description().fingerprint();
        let mut metadata = self.metadata.lock();
        *metadata = Metadata {
            latest: metadata
                .latest
                .take()
                .filter(|_| is_same)
                .map(|_| array.clone()),
            checked: Instant::now(),
        };
        metadata.latest.is_some()
    }

    fn note_change(&self) {
        let mut changes = self.changes.lock();
        *changes = Changes {
            count: changes.count + 1,
            last: Some(SystemTime::now()),
        };
    }

    fn is_remote(&self) -> bool {
        self.array.is_remote()
    }

    fn item_size(&self) -> usize {
        self.description().dtype.size()
    }

    fn chunk_placement(&self, chunk: &[u64]) -> Placement {
        self.reader.chunks().placement(chunk)
    }

    fn is_one_chunk_per_object(&self) -> bool {
        self.object_grid.as_ref() == Some(&self.description().grid)
    }

    fn object_address(&self, object: &[u64]) -> String {
        self.array.object_address(object)
    }

    /// The objects that hold voxels of `lattice`, sorted, and how many each holds.
    fn objects_touching(&self, lattice: &Lattice) -> Vec<(Position, u64)> {
        let grid = self
            .object_grid
            .as_ref()
            .unwrap_or(&self.description().grid);
        let cells = grid.cells_touching(lattice).map(|cell| {
            let count = lattice
                .clip(&grid.region(&cell))
                .map_or(0, |part| part.count());
            (cell, count)
        });
        if self.object_grid.is_some() {
            return cells.collect();
        }
        let mut objects = BTreeMap::new();
        cells.for_each(|(chunk, count)| {
            *objects.entry(self.array.object_of(&chunk)).or_default() += count
        });
        objects.into_iter().collect()
    }

    /// All of `lattice` where objects are not boxes.
    fn part_in_object(&self, lattice: &Lattice, object: &[u64]) -> Option<Lattice> {
        self.object_grid.as_ref().map_or_else(
            || Some(lattice.clone()),
            |grid| lattice.clip(&grid.region(object)),
        )
    }
}
