//! The term `ids`: labels of any size, shown as uint16 numbers.
//!
//! The voxels that were selected when the term was applied have one [`IdTable`], which later terms
//! keep. A view of moderate size is scanned when it is looked up, so that its ids are numbered in
//! ascending order and a view with too many is refused at once. Any id that the scan did not see,
//! because it is new or lies in a halo or the view is too large, gets its number when it is read.

use std::collections::BTreeSet;

use super::Voxels;
use super::file::pieces;
use super::geometry::Geometry;
use super::number::{from_integers, limits, to_integers};
use crate::error::{Error, Result, error, fail};
use crate::index::{Dtype, Grid, Lattice, Selection};

pub(super) const CSV: &str = "ids.csv";
/// A lookup must end in reasonable time, so a larger view is not scanned.
const MOST_SCANNED_VOXELS: u64 = 1 << 28;

#[derive(Clone, Debug)]
pub(super) struct Numbering {
    /// Of the ids.
    dtype: Dtype,
    /// See [`table_name`].
    table: String,
    /// The lowest id that a saved number may get which the table lacks.
    first_new: Option<u64>,
}

impl Numbering {
    pub(super) fn new(dtype: Dtype, table: String, first_new: Option<u64>) -> Result<Self> {
        let Some((_, highest)) = limits(dtype) else {
            fail!(Invalid, "ids needs labels of an integer type, not {dtype}");
        };
        if first_new.is_some_and(|id| id == 0 || i128::from(id) > highest) {
            fail!(
                Invalid,
                "new ids must start between 1 and {highest}, which {dtype} holds"
            );
        }
        Ok(Self {
            dtype,
            table,
            first_new,
        })
    }

    /// The same table, with another start for new ids.
    pub(super) fn with_first_new(&self, first_new: Option<u64>) -> Result<Self> {
        let first_new = first_new.or(self.first_new);
        Self::new(self.dtype, self.table.clone(), first_new)
    }

    /// Numbers every id among the dataset's voxels `wanted`, unless that was done before.
    pub(super) fn scan(&self, wanted: &Lattice, chunk: &[u64], voxels: &dyn Voxels) -> Result<()> {
        if !(1..=MOST_SCANNED_VOXELS).contains(&wanted.count()) {
            return Ok(());
        }
        let table = voxels.id_table(&self.table)?;
        if table.was_scanned(wanted) {
            return Ok(());
        }
        // Chunk by chunk, so that each is decoded once however small the cache is.
        let grid = Grid::new(&wanted.bounds().end, chunk);
        let mut ids = BTreeSet::new();
        for cell in grid.cells_touching(wanted) {
            let Some(part) = wanted.clip(&grid.region(&cell)) else {
                continue;
            };
            let part = Selection::of_lattice(&part);
            for region in pieces(&part.shape(), 0..part.count()) {
                let piece = part.crop(&region);
                let mut stored = vec![0; piece.count() as usize * self.dtype.size()];
                voxels.read_level(0, &piece, &mut stored)?;
                ids.extend(distinct(&to_integers(self.dtype, &stored)));
                if ids.len() > u16::MAX.into() {
                    return Err(too_many_ids());
                }
            }
        }
        table.numbers_of(&Vec::from_iter(ids))?;
        table.note_scanned(wanted);
        Ok(())
    }

    /// Turns stored ids into little-endian numbers.
    pub(super) fn show(&self, stored: &[u8], out: &mut [u8], voxels: &dyn Voxels) -> Result<()> {
        let values = to_integers(self.dtype, stored);
        let ids = distinct(&values);
        let numbers = voxels.id_table(&self.table)?.numbers_of(&ids)?;
        let numbers: Vec<i128> = numbers.into_iter().map(i128::from).collect();
        from_integers(Dtype::U16, &replaced(values, &ids, &numbers), out);
        Ok(())
    }

    /// The inverse of [`Self::show`].
    pub(super) fn store(&self, shown: &[u8], voxels: &dyn Voxels) -> Result<Vec<u8>> {
        let values = to_integers(Dtype::U16, shown);
        let numbers = distinct(&values);
        let narrow: Vec<u16> = numbers.iter().map(|&number| number as u16).collect();
        let highest = limits(self.dtype).map_or(0, |(_, highest)| highest);
        let new_ids = self.first_new.map(|first| i128::from(first)..=highest);
        let ids = voxels.id_table(&self.table)?.ids_of(&narrow, new_ids)?;
        if let Some(id) = ids.iter().find(|&&id| !self.holds(id)) {
            fail!(
                Invalid,
                "the table gives the id {id}, which {} cannot hold",
                self.dtype
            );
        }
        let mut stored = vec![0; values.len() * self.dtype.size()];
        from_integers(self.dtype, &replaced(values, &numbers, &ids), &mut stored);
        Ok(stored)
    }

    fn holds(&self, id: i128) -> bool {
        limits(self.dtype).is_some_and(|(lowest, highest)| (lowest..=highest).contains(&id))
    }

    pub(super) fn csv(&self, voxels: &dyn Voxels) -> Result<String> {
        let mut text = String::from("number,id\n0,0\n");
        for (number, id) in voxels.id_table(&self.table)?.pairs()? {
            text += &format!("{number},{id}\n");
        }
        Ok(text)
    }
}

pub(crate) fn too_many_ids() -> Error {
    error!(
        Unsupported,
        "the view has more than 65,535 ids; crop it first, as in z_..10+y_..1000+x_..1000+ids"
    )
}

/// Spells the voxels that a view selects, as in `0..64_all_100..endby2`. Where no term has set an
/// end the name has none either, so that it stays the same when the dataset grows.
pub(super) fn table_name(geometry: &Geometry) -> String {
    let mut axes = Vec::new();
    for (axis, run) in geometry.selection().lattice().0.iter().enumerate() {
        let mut text = if geometry.is_open_ended(axis) {
            format!("{}..end", run.start)
        } else {
            format!("{}..{}", run.start, run.end())
        };
        let step = geometry.selection().spans()[axis].step.unsigned_abs();
        if step > 1 {
            text += &format!("by{step}");
        }
        axes.push(if text == "0..end" { "all".into() } else { text });
    }
    if axes.is_empty() {
        return "scalar".into();
    }
    axes.join("_")
}

/// The values other than 0, ascending.
fn distinct(values: &[i128]) -> Vec<i128> {
    // Labels come in runs, so there is little left to sort once those are shortened.
    let mut distinct: Vec<i128> = values.chunk_by(i128::eq).map(|run| run[0]).collect();
    distinct.sort_unstable();
    distinct.dedup();
    distinct.retain(|&value| value != 0);
    distinct
}

/// Replaces each value in `from`, which is sorted, by its partner in `to`. 0 stays.
fn replaced(mut values: Vec<i128>, from: &[i128], to: &[i128]) -> Vec<i128> {
    for run in values.chunk_by_mut(|a, b| a == b) {
        if let Ok(index) = from.binary_search(&run[0]) {
            run.fill(to[index]);
        }
    }
    values
}
