//! What views need from a dataset.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::error::Result;
use crate::index::{Axis, Channel, Dtype, Lattice, Position, Selection};

/// What is known of a dataset without reading a voxel.
pub(crate) struct Dataset {
    pub(crate) shape: Position,
    pub(crate) axes: Vec<Axis>,
    pub(crate) dtype: Dtype,
    /// One voxel: what an absent chunk reads as.
    pub(crate) fill: Vec<u8>,
    /// The shape of a chunk. It only guides what is read together, and never changes a voxel.
    pub(crate) chunk: Position,
    /// One for each position along the axis `c`, one if there is no such axis, or none.
    pub(crate) channels: Vec<Channel>,
    /// In a ragged array, how many leading axes pick a sample.
    pub(crate) sample_rank: Option<usize>,
}

/// A coarser level of the dataset's pyramid. It has the dataset's type and rank.
pub(crate) struct Level {
    /// What [`Voxels::read_level`] calls it; never 0.
    pub(crate) number: usize,
    pub(crate) shape: Position,
    pub(crate) axes: Vec<Axis>,
}

/// Reads a dataset. Voxels come in C order, little-endian.
pub(crate) trait Voxels {
    /// May read ahead, on the guess that the rest of the plane will be wanted too.
    fn read(&self, selection: &Selection, out: &mut [u8]) -> Result<()>;

    /// Decodes only the chunks under `selection`. Level 0 is the dataset itself.
    fn read_level(&self, level: usize, selection: &Selection, out: &mut [u8]) -> Result<()>;

    /// Finest first.
    fn coarser_levels(&self) -> Result<Vec<Level>>;

    /// Asked only of ragged arrays.
    fn sample_shape(&self, sample: &[u64]) -> Result<Position>;

    /// The table of the `ids` views that have this name for it, which is fit to name a file.
    fn id_table(&self, name: &str) -> Result<Arc<dyn IdTable>>;
}

/// Pairs of a number and the id that it stands for. A pair never changes, and 0 is in none.
pub(crate) trait IdTable {
    /// The numbers of distinct `ids`. Those that have none get one, or all fail if too few are left.
    fn numbers_of(&self, ids: &[i128]) -> Result<Vec<u16>>;

    /// The ids of distinct `numbers`. Those that have none get an unused one from `new_ids`, or all
    /// fail if that is `None`.
    fn ids_of(&self, numbers: &[u16], new_ids: Option<RangeInclusive<i128>>) -> Result<Vec<i128>>;

    /// In the order of their numbers.
    fn pairs(&self) -> Result<Vec<(u16, i128)>>;

    /// Whether [`Self::note_scanned`] was called with voxels that include these.
    fn was_scanned(&self, voxels: &Lattice) -> bool;

    fn note_scanned(&self, voxels: &Lattice);
}
