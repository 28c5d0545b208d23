//! Written voxels that are not in the store yet, and reading parts of them back.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::error::{IoContext, Result};
use crate::index::{Lattice, Placement, Region, Selection, flat_range_to_regions};
use crate::volume::journal::Payload;
use crate::volume::spill::visit_file;

/// The new values of a selection, in its C order.
#[derive(Clone)]
pub(crate) struct Patch {
    selection: Selection,
    pub(super) lattice: Lattice,
    offset: u64,
    values: Values,
}

#[derive(Clone)]
enum Values {
    Memory(Bytes),
    /// Of a box, with the runs of its voxels that are written.
    Masked(Bytes, Arc<[Range<u64>]>),
    File(Arc<File>),
    Journal(Arc<Payload>),
}

impl Patch {
    fn new(selection: Selection, offset: u64, values: Values) -> Self {
        Self {
            lattice: selection.lattice(),
            selection,
            offset,
            values,
        }
    }

    pub(crate) fn in_memory(selection: Selection, voxels: Bytes) -> Self {
        Self::new(selection, 0, Values::Memory(voxels))
    }

    /// Writes only some voxels of `region`: those in `runs`, which count them in C order.
    pub(crate) fn masked(region: &Region, voxels: Bytes, runs: Vec<Range<u64>>) -> Self {
        let values = match &runs[..] {
            [only] if *only == (0..region.count()) => Values::Memory(voxels),
            _ => Values::Masked(voxels, runs.into()),
        };
        Self::new(Selection::of_region(region), 0, values)
    }

    /// Whether it writes every voxel of its lattice.
    pub(super) fn is_dense(&self) -> bool {
        !matches!(self.values, Values::Masked(..))
    }

    pub(crate) fn in_file(selection: Selection, file: Arc<File>, offset: u64) -> Self {
        Self::new(selection, offset, Values::File(file))
    }

    pub(super) fn in_journal(selection: Selection, payload: Arc<Payload>, offset: u64) -> Self {
        Self::new(selection, offset, Values::Journal(payload))
    }

    /// The same values, of which only those in `region` are written. `None` if it has none there.
    pub(crate) fn within(mut self, region: &Region) -> Option<Self> {
        self.lattice = self.lattice.clip(region)?;
        Some(self)
    }

    pub(crate) fn bounds(&self) -> Region {
        self.lattice.bounds()
    }

    /// Hands `visit` buffers that together hold the patch's voxels within `wanted`.
    pub(super) fn visit(
        &self,
        wanted: &Lattice,
        item_size: usize,
        visit: &mut dyn FnMut(&Placement, &[u8]),
    ) -> Result<()> {
        let whole = Placement::dense(&self.selection, item_size).shifted(self.offset as i64);
        let Some(part) = self
            .lattice
            .intersect(wanted)
            .and_then(|own| whole.restrict(&own))
        else {
            return Ok(());
        };
        match &self.values {
            Values::Memory(voxels) => visit(&part, voxels),
            Values::Masked(voxels, runs) => {
                let region = self.selection.lattice().bounds();
                let shape = region.shape();
                for run in runs.iter() {
                    for mut written in flat_range_to_regions(&shape, run.clone()) {
                        for (axis, start) in region.start.iter().enumerate() {
                            written.start[axis] += start;
                            written.end[axis] += start;
                        }
                        if let Some(written) = part.restrict(&(&written).into()) {
                            visit(&written, voxels);
                        }
                    }
                }
            }
            Values::File(file) => visit_file(file, &part, visit).at("a spilled section")?,
            // Opened for the occasion: there may be more pending files than descriptors.
            Values::Journal(payload) => {
                visit_file(&payload.open()?, &part, visit).at(payload.path().display())?
            }
        }
        Ok(())
    }
}
