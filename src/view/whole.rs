//! A view as one array, for a caller that copies boxes of it and needs no file.

use std::sync::Arc;

use super::values::{ReadStored, Values};
use super::{IdTable, Level, View, Voxels, piece};
use crate::error::{Result, fail};
use crate::index::{Axis, Channel, Dtype, Position, Selection};

/// What `volume.raw` shows. Lists have that file's axes.
pub(crate) struct WholeView {
    pub(crate) axes: Vec<Axis>,
    /// One for each position along `c`, one if there is no such axis, or none.
    pub(crate) channels: Vec<Channel>,
    /// Any crop or transposition of it can be read.
    pub(crate) selection: Selection,
    values: Arc<Values>,
}

impl WholeView {
    pub(crate) fn of(view: &View) -> Result<Self> {
        if view.values.numbering().is_some() {
            return needs_mount();
        }
        let geometry = &view.geometry;
        let mut axes = Vec::new();
        for (axis, dimension) in geometry.dimensions().iter().enumerate() {
            axes.push(dimension.shown(geometry.span(axis), 0));
        }
        let channels = piece::channels(view, geometry.selection());
        Ok(Self {
            axes,
            channels: channels.map_or(Vec::new(), |channels| channels.iter().collect()),
            selection: geometry.selection().clone(),
            values: view.values.clone(),
        })
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.values.dtype()
    }

    /// Whether it shows the stored bytes.
    pub(crate) fn is_plain(&self) -> bool {
        self.values.is_plain()
    }

    pub(crate) fn is_resampled(&self) -> bool {
        self.values.is_resampled()
    }

    /// Whether a shown value is on the scale of the stored one.
    pub(crate) fn keeps_meaning(&self) -> bool {
        self.values.keeps_meaning()
    }

    /// One voxel: what an absent chunk shows as.
    pub(crate) fn fill(&self) -> Result<Vec<u8>> {
        self.values.fill(&NoMount)
    }

    /// The dataset's voxels that `part` of the selection is made from; a hull, if resampled.
    pub(crate) fn stored(&self, part: &Selection) -> Selection {
        self.values.source(part)
    }

    /// Fills `out` with what `part` shows. `read` is asked for parts of [`Self::stored`].
    pub(crate) fn read(&self, part: &Selection, out: &mut [u8], read: ReadStored) -> Result<()> {
        self.values.read(part, out, read, &NoMount)
    }
}

fn needs_mount<T>() -> Result<T> {
    fail!(
        Unsupported,
        "the numbers under ids mean nothing without their table, which only a mount keeps; leave \
         ids out"
    )
}

/// Conversions ask for [`Voxels`] only under `ids`, which is refused above.
struct NoMount;

impl Voxels for NoMount {
    fn read(&self, _: &Selection, _: &mut [u8]) -> Result<()> {
        needs_mount()
    }

    fn read_level(&self, _: usize, _: &Selection, _: &mut [u8]) -> Result<()> {
        needs_mount()
    }

    fn coarser_levels(&self) -> Result<Vec<Level>> {
        needs_mount()
    }

    fn sample_shape(&self, _: &[u64]) -> Result<Position> {
        needs_mount()
    }

    fn id_table(&self, _: &str) -> Result<Arc<dyn IdTable>> {
        needs_mount()
    }
}
