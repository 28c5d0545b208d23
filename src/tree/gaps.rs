//! Passing over the tiles that an `out` or `ready` folder lacks, of which there may be billions.
//!
//! The kernel lets nothing interrupt a listing, so one must not go long without an answer.

use parking_lot::Mutex;

use super::Tree;
use super::folder::ViewFolder;
use crate::error::Result;
use crate::index::Sieve;

/// Reading all records is not worth it for a folder of fewer tiles than this.
const FEWEST_TILES: u64 = 4096;
/// Nor for a gap that is shorter than this.
const SHORTEST_GAP: u64 = 256;

/// What one open folder knows of where its files can be.
#[derive(Default)]
pub(super) struct Gaps(Mutex<Option<Sieve>>);

impl Gaps {
    pub(super) fn forget(&self) {
        *self.0.lock() = None;
    }
}

impl ViewFolder {
    /// The cells that the records of `out_{name}` touch. `None` if it is quicker to try every cell.
    pub(crate) fn recorded_cells(&self, name: &str) -> Result<Option<Sieve>> {
        let cells = self.view.tiling().cells();
        if cells.count() < FEWEST_TILES {
            return Ok(None);
        }
        let mut sieve = Sieve::new(cells);
        self.volume.records(name).for_each(|saved| {
            self.view
                .cells_touching(saved)
                .iter()
                .for_each(|part| sieve.add(part))
        })?;
        Ok(Some(sieve))
    }
}

impl Tree {
    /// The first entry of the folder at `path`, from number `from` on, that may exist, after `missed` in a row did not.
    pub(super) fn after_gap(
        &self,
        folder: &ViewFolder,
        path: &str,
        gaps: &Gaps,
        from: u64,
        missed: u64,
    ) -> Result<u64> {
        let (view, mut known) = (&folder.view, gaps.0.lock());
        if let Some(name) = view
            .out_name()
            .or(view.ready_name())
            .filter(|_| known.is_none() && missed >= SHORTEST_GAP)
        {
            // A file has its record before it stops being written, so looking in this order misses none.
            let written = self.writers.nodes();
            *known = folder.recorded_cells(name)?;
            for file in written.iter().map(|node| node.path()) {
                let (parent, name) = file.rsplit_once('/').unwrap_or(("", &file));
                if let (Some(sieve), true, Ok(cell)) =
                    (known.as_mut(), parent == path, view.cell_of(name))
                {
                    sieve.add(&crate::index::Region::from_ranges(
                        cell.iter().map(|&index| index..index + 1),
                    ));
                }
            }
        }
        Ok(known.as_mut().map_or(from, |sieve| {
            sieve.next(from).unwrap_or(view.listed_count())
        }))
    }
}
