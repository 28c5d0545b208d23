//! What the cache holds: the shape of a block, its voxels, and the load that fetches them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::DatasetId;
use crate::budget::Reservation;
use crate::error::Result;
use crate::index::{Grid, Lattice, Placement, Position, Region, Selection};
use crate::storage::Version;
use crate::volume::buffers::Buffer;
use crate::volume::spill::Extent;

/// About the most chunks that [`Form::rows`] puts in one row.
const LONGEST_ROW: u64 = 1024;

/// The memory that it takes to keep track of one block of `chunks`, of which `stored` exist.
pub(in crate::volume) fn bookkeeping_bytes(chunks: u64, stored: u64) -> u64 {
    768 + 112 * chunks + 96 * stored
}

/// In which order a block's voxels are kept, and where.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::volume) struct BlockOrder {
    /// The axis that varies slowest. The others keep the dataset's order.
    pub(in crate::volume) slowest: usize,
    /// That axis is the one that varies fastest within a chunk, so the block has other rows.
    pub(in crate::volume) is_transposed: bool,
    pub(in crate::volume) on_disk: bool,
}

/// A box of voxels that is loaded, cached and evicted as one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::volume) struct Block {
    pub(in crate::volume) region: Region,
    pub(in crate::volume) order: BlockOrder,
}

impl Block {
    /// Where the voxels lie in a buffer that holds exactly this block.
    pub(in crate::volume) fn placement(&self, item_size: usize) -> Placement {
        let slowest = self.order.slowest;
        let mut order = vec![slowest];
        order.extend((0..self.region.rank()).filter(|axis| *axis != slowest));
        Placement::dense(
            &Selection::of_region(&self.region).transpose(&order),
            item_size,
        )
    }
}

/// How missing chunks are made into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::volume) struct Form {
    pub(in crate::volume) order: BlockOrder,
    /// Up to `join` neighbours along this axis become one block, if all of them are asked for.
    pub(in crate::volume) row_axis: usize,
    pub(in crate::volume) join: u64,
    /// A block holds only this many of its chunks' planes along the slowest axis: a *band*.
    pub(in crate::volume) depth: Option<u64>,
    /// Decoding again is cheaper than gathering from a block that is transposed the other way.
    pub(in crate::volume) needs_same_rows: bool,
}

impl Form {
    /// The positions along `axis` that a block holds along with `position`.
    pub(in crate::volume) fn band(&self, grid: &Grid, axis: usize, position: u64) -> Range<u64> {
        let chunk = grid.range_along(axis, grid.index_along(axis, position));
        match self.depth {
            Some(depth) if axis == self.order.slowest => {
                let start = position - (position - chunk.start) % depth;
                start..chunk.end.min(start + depth)
            }
            _ => chunk,
        }
    }

    /// Cuts `wanted` into parts that each lie in one row of chunks, and in one band.
    pub(in crate::volume) fn rows(
        &self,
        grid: &Grid,
        wanted: &Lattice,
    ) -> impl Iterator<Item = Lattice> {
        let mut factors: Position = grid.cell.iter().map(|_| 1).collect();
        factors[self.row_axis] = LONGEST_ROW.next_multiple_of(self.join);
        let rows = grid.coarsened(&factors);
        let mut cells = rows.cells_touching(wanted);
        let mut rest: Option<Lattice> = None;
        let axis = self.order.slowest;
        std::iter::from_fn(move || {
            while rest.is_none() {
                rest = wanted.clip(&rows.region(&cells.next()?));
            }
            let mut row = rest.take()?;
            if self.depth.is_some() {
                let run = row.0[axis];
                let end = self.band(grid, axis, run.start).end;
                if let Some(later) = run.clip(end, u64::MAX) {
                    let mut later_bands = row.clone();
                    later_bands.0[axis] = later;
                    rest = Some(later_bands);
                }
                row.0[axis] = run.clip(0, end)?;
            }
            Some(row)
        })
    }
}

/// A buffer, and the reservation that pays for it.
pub(in crate::volume) struct Memory {
    pub(in crate::volume) buffer: Buffer,
    pub(in crate::volume) _reservation: Reservation,
}

pub(in crate::volume) enum Data {
    Memory(Arc<Memory>),
    Disk(Extent),
}

pub(in crate::volume) struct Part {
    pub(in crate::volume) placement: Placement,
    pub(in crate::volume) data: Data,
}

/// The content of a block.
pub(in crate::volume) struct Voxels {
    /// One part that holds everything, unless the block is sparse.
    pub(in crate::volume) parts: Vec<Part>,
    /// Most chunks are absent. Each of the others is a part, whole even if the block is a band.
    pub(in crate::volume) is_sparse: bool,
    /// For each chunk, the version of the object that it was read from.
    pub(in crate::volume) versions: Vec<Option<Version>>,
    pub(in crate::volume) bookkeeping: Reservation,
}

impl Voxels {
    /// The bytes in memory, and on disk.
    pub(super) fn bytes(&self) -> (u64, u64) {
        let (mut in_memory, mut on_disk) = (0, 0);
        for part in &self.parts {
            match &part.data {
                Data::Memory(memory) => in_memory += memory.buffer.len() as u64,
                Data::Disk(extent) => on_disk += extent.len(),
            }
        }
        (in_memory, on_disk)
    }

    /// Whether two loads of one block are known to have found the same voxels.
    pub(in crate::volume) fn is_same_as(&self, other: &Self) -> bool {
        let is_same = |(ours, theirs): (&Part, &Part)| match (&ours.data, &theirs.data) {
            (Data::Memory(a), Data::Memory(b)) => {
                ours.placement.lattice() == theirs.placement.lattice()
                    && a.buffer[..] == b.buffer[..]
            }
            _ => false,
        };
        self.parts.len() == other.parts.len() && self.parts.iter().zip(&other.parts).all(is_same)
    }
}

/// One attempt to get a block's voxels. It may be queued twice, and runs once.
pub(in crate::volume) struct Load {
    pub(super) dataset: DatasetId,
    pub(super) block_id: u64,
    pub(in crate::volume) block: Block,
    started: OnceLock<Instant>,
    outcome: OnceLock<Result<Arc<Voxels>>>,
}

impl Load {
    pub(super) fn new(dataset: DatasetId, block_id: u64, block: Block) -> Arc<Self> {
        Arc::new(Self {
            dataset,
            block_id,
            block,
            started: OnceLock::new(),
            outcome: OnceLock::new(),
        })
    }

    /// Gives the time to its first caller, who must not have asked the storage yet.
    pub(in crate::volume) fn start(&self) -> Option<Instant> {
        let now = Instant::now();
        self.started.set(now).ok().map(|()| now)
    }

    pub(super) fn has_started(&self) -> bool {
        self.started.get().is_some()
    }

    pub(super) fn started_before(&self, time: Instant) -> bool {
        self.started.get().is_some_and(|started| *started < time)
    }

    pub(in crate::volume) fn outcome(&self) -> Option<&Result<Arc<Voxels>>> {
        self.outcome.get()
    }

    pub(super) fn set_outcome(&self, outcome: Result<Arc<Voxels>>) {
        self.outcome.get_or_init(|| outcome);
    }
}
