//! Written voxels that are not in the store yet, and reading parts of them back.

use std::fs::File;
use std::sync::Arc;

use bytes::Bytes;

use crate::error::{IoContext, Result};
use crate::index::{Lattice, Placement, Region, Selection};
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
            Values::File(file) => visit_file(file, &part, visit).at("a spilled section")?,
            // Opened for the occasion: there may be more pending files than descriptors.
            Values::Journal(payload) => {
                visit_file(&payload.open()?, &part, visit).at(payload.path().display())?
            }
        }
        Ok(())
    }
}
