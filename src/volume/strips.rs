//! Strips: rows of chunks that are cached as one band, in the dataset's own order.
//!
//! Decoders join the chunks' short rows, on every core. A read then lends its voxels as they lie,
//! and has no gathering left to do while its caller waits. Every reader cuts the same strips, and
//! takes voxels in whichever form is cached, so nothing is decoded or kept twice.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use smallvec::{SmallVec, smallvec};

use super::Volume;
use super::cache::{Band, Unit};
use super::engine::Settings;
use super::loans::SHORTEST_LOAN;
use crate::format::Array;
use crate::index::{Grid, Lattice, Position, Region, Selection};

const LARGEST_STRIP: u64 = 16 << 20;

pub(super) struct Strips {
    pub(super) grid: Grid,
    /// The last axis that has several chunks, and how many of them a strip takes.
    axis: usize,
    chunks: u64,
    are_used: AtomicBool,
}

impl Strips {
    /// `None` where strips would not pay. A remote store needs its chunks fetched side by side.
    pub(super) fn new(array: &dyn Array, settings: &Settings) -> Option<Self> {
        let about = array.description();
        let cells = about.grid.cells().shape();
        let axis = cells.iter().rposition(|cells| *cells > 1)?;
        let row_bytes = about.grid.cell[axis..].iter().product::<u64>() * about.dtype.size() as u64;
        let bytes = (settings.cache_bytes / 8 / settings.threads.max(1) as u64).min(LARGEST_STRIP);
        let chunks = (bytes / about.chunk_bytes() as u64).min(cells[axis]);
        let is_lent = |chunks: u64| chunks * row_bytes >= SHORTEST_LOAN as u64;
        let factors: Position = (0..cells.len())
            .map(|along| if along == axis { chunks } else { 1 })
            .collect();
        (!array.is_remote() && !is_lent(1) && (is_lent(chunks) || chunks == cells[axis])).then(
            || Self {
                grid: about.grid.coarsened(&factors),
                axis,
                chunks,
                are_used: false.into(),
            },
        )
    }

    /// Whether a reader of `file` needs whole strips of `layer`, and enough to keep `threads` busy.
    pub(super) fn suit(&self, file: &Selection, layer: &Region, threads: usize) -> bool {
        let suit = layer.shape()[self.axis] == self.grid.shape[self.axis]
            && file.axes().iter().flatten().is_sorted()
            && file.spans()[self.axis..].iter().all(|span| span.step == 1)
            && file
                .spans()
                .iter()
                .zip(&self.grid.cell)
                .all(|(span, cell)| span.step.unsigned_abs() <= *cell)
            && self.grid.cells_of(layer).count() >= 2 * threads as u64;
        self.are_used.fetch_or(suit, Relaxed);
        suit
    }

    fn cell_of(&self, chunk: &[u64]) -> Position {
        let mut cell = Position::from(chunk);
        cell[self.axis] /= self.chunks;
        cell
    }

    fn unit(&self, cell: &[u64]) -> Unit {
        Unit::Band(Box::new(Band {
            region: self.grid.region(cell),
            axis: 0,
            on_disk: false,
        }))
    }

    fn is_strip(&self, unit: &Unit) -> bool {
        matches!(unit, Unit::Band(band) if *unit == self.unit(&self.grid.cells_of(&band.region).start))
    }

    /// The strips that hold `chunks`, which are sorted.
    pub(super) fn holding<'a>(&self, chunks: impl Iterator<Item = &'a Position>) -> Vec<Unit> {
        let mut cells: Vec<Position> = chunks.map(|chunk| self.cell_of(chunk)).collect();
        cells.dedup();
        cells.iter().map(|cell| self.unit(cell)).collect()
    }
}

impl Volume {
    /// Exchanges chunks for their strip, or a strip for its chunks within `wanted`, if those are
    /// what the cache has.
    pub(super) fn as_cached<'a>(
        &'a self,
        units: impl Iterator<Item = Unit> + 'a,
        wanted: Option<&'a Lattice>,
    ) -> Box<dyn Iterator<Item = Unit> + 'a> {
        let Some(strips) = self
            .strips
            .as_ref()
            .filter(|strips| strips.are_used.load(Relaxed))
        else {
            return Box::new(units);
        };
        let (grid, is_cached) = (&self.description().grid, |unit: &Unit| {
            self.engine.cache.contains(self.id, unit)
        });
        let mut last: Option<(Position, bool)> = None;
        Box::new(units.flat_map(move |unit| -> SmallVec<[Unit; 1]> {
            match &unit {
                Unit::Chunk(chunk) => {
                    let cell = strips.cell_of(chunk);
                    if let Some((_, is_exchanged)) =
                        last.as_ref().filter(|(known, _)| *known == cell)
                    {
                        return (!is_exchanged).then_some(unit).into_iter().collect();
                    }
                    let strip = Some(strips.unit(&cell)).filter(is_cached);
                    last = Some((cell, strip.is_some()));
                    smallvec![strip.unwrap_or(unit)]
                }
                Unit::Band(band) if !is_cached(&unit) && strips.is_strip(&unit) => {
                    let chunks = |part: &Lattice| grid.cells_touching(part).map(Unit::Chunk);
                    let whole = Lattice::from(&band.region);
                    if !chunks(&whole).any(|chunk| is_cached(&chunk)) {
                        return smallvec![unit];
                    }
                    whole
                        .intersect(wanted.unwrap_or(&whole))
                        .iter()
                        .flat_map(chunks)
                        .collect()
                }
                Unit::Band(_) => smallvec![unit],
            }
        }))
    }
}
