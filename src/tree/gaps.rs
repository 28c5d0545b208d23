//! Passing over the tiles that an `out` or `ready` folder lacks, of which there may be billions.
//!
//! A listing must not go long without an answer, since it keeps others out of its folder.

use parking_lot::Mutex;

use super::folder::ViewFolder;
use super::writers::Writers;
use crate::error::Result;
use crate::index::{Region, Sieve};

/// Reading all records is not worth it for a gap that is shorter than this.
const SHORTEST_GAP: u64 = 256;

/// What one open folder knows of where its files can be.
#[derive(Default)]
pub(super) struct Gaps(Mutex<Option<Sieve>>);

impl Gaps {
    pub(super) fn forget(&self) {
        *self.0.lock() = None;
    }

    /// The first entry that may exist from number `from` on, after `missed` in a row did not.
    /// `folder` is at `path` in the mount.
    pub(super) fn skip(
        &self,
        folder: &ViewFolder,
        path: &str,
        writers: &Writers,
        from: u64,
        missed: u64,
    ) -> Result<u64> {
        let (view, mut known) = (&folder.view, self.0.lock());
        if known.is_none()
            && missed >= SHORTEST_GAP
            && let Some(name) = view.out_name().or(view.ready_name())
        {
            // A file has its record before it stops being written, so this order misses none.
            let written = writers.nodes();
            *known = folder.recorded_cells(name)?;
            for file in written.iter().map(|node| node.path()) {
                let (parent, name) = file.rsplit_once('/').unwrap_or(("", &file));
                if parent == path
                    && let (Some(sieve), Ok(cell)) = (known.as_mut(), view.cell_of(name))
                {
                    let ranges = cell.iter().map(|&index| index..index + 1);
                    sieve.add(&Region::from_ranges(ranges));
                }
            }
        }
        Ok(match known.as_mut() {
            Some(sieve) => sieve.next(from).unwrap_or(view.listed_count()),
            None => from,
        })
    }
}
