//! Reading and writing the voxels of a dataset.
//!
//! | Module | Its job |
//! |---|---|
//! | `engine` | What all datasets of a mount share |
//! | `dataset`, `metadata` | One dataset, however many paths lead to it, and watching it for change |
//! | `reading`, `cache` | The voxels that are in the store |
//! | `writing` | The voxels that are not yet: committing, publishing and recovering them |
//! | `journal` | Where those wait on disk |
//! | `records` | What is kept in the store beside voxels: `out` records, stale marks and claims |
//! | `pyramids` | When `mount --downsample` refreshes coarser levels |
//!
//! The cache holds only what is in the store, and the journal everything else. A read takes the
//! first and lays the second over it.

mod buffers;
mod cache;
mod chunks;
mod dataset;
mod engine;
mod host;
mod journal;
mod metadata;
mod pyramids;
mod reading;
mod records;
mod spill;
mod workers;
mod writing;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::error::{Kind, Result, fail};
use crate::format::{Array, Description};
use crate::index::{Lattice, Placement, Selection};
pub(crate) use buffers::{HUGE_PAGE, PAGE_OFFSET};
use dataset::Dataset;
pub(crate) use engine::{Engine, Settings};
#[cfg(any(test, fuzzing))]
pub(crate) use journal::format::fuzz as fuzz_journal;
pub(crate) use journal::{Payload, StateDir, Written};
pub(crate) use pyramids::RefreshLevels;
use reading::Request;
#[cfg(test)]
pub(crate) use reading::Tuning;
pub(crate) use reading::{LentRows, Reading};
pub(crate) use records::appending::{Reservation, claim_append, claim_only_append};
pub(crate) use records::claim::Claim;
pub(crate) use records::marks::{self, is_stale, mark_coarser_levels};
pub(crate) use records::out::{OUT_RECORDS, Records};
pub(crate) use workers::fan_out;
pub(crate) use writing::{Commit, Held, NewCommit, Patch, WriteBack};

/// A dataset as it was opened. If the dataset grows, this keeps its shape and goes on working.
pub(crate) struct Volume {
    dataset: Arc<Dataset>,
    array: Arc<dyn Array>,
}

/// Writes, and the outside changes that were noticed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Changes {
    pub(crate) count: u64,
    pub(crate) last: Option<SystemTime>,
}

impl Volume {
    pub(crate) fn array(&self) -> &Arc<dyn Array> {
        &self.array
    }

    pub(crate) fn description(&self) -> &Description {
        self.array.description()
    }

    /// How long what was read is trusted.
    pub(crate) fn refresh(&self) -> Duration {
        self.dataset.metadata.refresh()
    }

    pub(crate) fn changes(&self) -> Changes {
        self.dataset.metadata.changes()
    }

    /// Whether both show the same stored voxels.
    pub(crate) fn is_same_dataset(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.dataset, &other.dataset)
    }

    /// Whether the dataset was last seen with another shape than this volume has.
    pub(crate) fn has_grown(&self) -> bool {
        self.dataset.metadata.current().description().shape() != self.description().shape()
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.array.sink()?;
        if self.dataset.engine.pyramids.is_following() && marks::level_of(&*self.array) > 0 {
            fail!(
                ReadOnly,
                "{}: it is read-only: --downsample computes it; write to the finest level",
                self.array.address()
            );
        }
        Ok(())
    }

    /// `Stale` if the dataset has become another, as of the last refresh.
    pub(crate) fn check_metadata(&self) -> Result<()> {
        self.dataset.check_metadata()
    }

    /// The dataset with its shape and attributes as they were at most `age` ago.
    pub(crate) fn latest_array(&self, age: Duration) -> Result<Arc<dyn Array>> {
        if self.dataset.metadata.is_fresh(age) {
            return Ok(self.dataset.metadata.latest());
        }
        self.dataset.latest_array()
    }

    /// What has been saved under `out_NAME`.
    pub(crate) fn records(&self, name: &str) -> Arc<Records> {
        self.dataset.out_records(name)
    }

    /// Fills `out` with the selection, in C order and little-endian.
    pub(crate) fn read(&self, selection: &Selection, out: &mut [u8]) -> Result<()> {
        self.read_part(selection, out, None, None)
    }

    /// As [`Self::read`]. Knowing the file that is being read allows prefetch. With `lent`, rows
    /// that are cached may be put there instead of being copied to `out`.
    pub(crate) fn read_part(
        &self,
        selection: &Selection,
        out: &mut [u8],
        reading: Option<Reading>,
        lent: Option<&mut LentRows>,
    ) -> Result<()> {
        if selection.count() == 0 {
            return Ok(());
        }
        self.check_metadata()?;
        let dataset = &self.dataset;
        let item_size = self.description().dtype.size();
        let target = Placement::dense(selection, item_size);
        // The pending voxels are looked up first. If they are published in between, they are in
        // both the overlay and the store. The other way round they would be in neither.
        let overlay = dataset.overlay(target.lattice());
        if !overlay.covers(target.lattice()) {
            let request = Request {
                target: &target,
                reading,
                not_before: dataset.trusted_since.get(),
                is_hidden: &|part: &Lattice| overlay.covers(part),
            };
            let lent = lent.filter(|_| overlay.is_empty());
            if let Err(error) = dataset.metadata.current().reader.read(&request, out, lent) {
                if error.kind() != Kind::Interrupted {
                    dataset.engine.report(&error);
                }
                return Err(error);
            }
        }
        overlay.apply(item_size, &target, out)
    }

    /// Checks recently used chunks against the storage, for files that stay open and that the
    /// kernel serves from its own cache. A difference shows in [`Self::changes`].
    pub(crate) fn look_for_outside_changes(&self) {
        let current = self.dataset.metadata.current();
        current.reader.look_for_outside_changes();
    }

    /// Stores patches at once and durably, with no journal, and marks the coarser levels of a
    /// pyramid as stale. Later patches win.
    pub(crate) fn write(&self, patches: &[Patch]) -> Result<()> {
        self.check_writable()?;
        let latest = self.dataset.latest_array()?;
        let boxes = patches.iter().map(Patch::bounds).collect();
        let announcement = marks::Announcement::of_edit(&latest, boxes)?;
        let stored = self.store(patches);
        stored.and(announcement.finish())
    }

    /// As [`Self::write`], for a caller that sees to the marks itself.
    pub(crate) fn store(&self, patches: &[Patch]) -> Result<()> {
        self.array.sink()?;
        let stored = writing::store(&self.dataset, patches);
        self.dataset.metadata.note_change();
        stored
    }
}
