//! The sizes that reading one dataset works with. They decide its speed, and never its result.

use crate::format::Description;
use crate::index::{Grid, Position};
use crate::volume::buffers::capacity_for;
use crate::volume::cache::{BlockOrder, DatasetId, Form};

/// Requests in flight to a remote dataset.
const REMOTE_REQUESTS: u64 = 64;
/// The most chunks in one block.
pub(super) const MOST_JOINED: u64 = 256;

/// The thresholds of reading. Tests lower them, so that small volumes take every path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// A smaller layer stays in the processor's cache, however it is laid out.
    pub(super) smallest_rearranged_layer: u64,
    /// Below this, reusing a layer's memory saves little time.
    pub(super) smallest_recycled_layer: u64,
    pub(super) largest_block: u64,
    /// The kernel takes longer over a shorter piece of a reply than copying it would.
    pub(super) shortest_lent_row: u64,
    /// Less of a spilled plane is not worth another thread's time.
    pub(super) smallest_read_ahead: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            smallest_rearranged_layer: 8 << 20,
            smallest_recycled_layer: 32 << 20,
            largest_block: 16 << 20,
            shortest_lent_row: 2048,
            smallest_read_ahead: 64 << 10,
        }
    }
}

#[cfg(test)]
impl Tuning {
    pub(crate) fn tiny() -> Self {
        Self {
            smallest_rearranged_layer: 0,
            smallest_recycled_layer: 0,
            largest_block: 4096,
            shortest_lent_row: 12,
            smallest_read_ahead: 0,
        }
    }
}

pub(super) struct Sizes {
    pub(super) dataset: DatasetId,
    pub(super) tuning: Tuning,
    pub(super) grid: Grid,
    /// How many chunks there are along each axis.
    pub(super) cells: Position,
    pub(super) item_size: u64,
    pub(super) chunk_bytes: u64,
    /// What a chunk takes beyond its bytes, if it is cached by itself.
    pub(super) chunk_padding: u64,
    pub(super) is_remote: bool,
    pub(super) cache_bytes: u64,
    pub(super) threads: u64,
    /// The most loads at once. They outnumber the threads only while they wait for storage.
    pub(super) lanes: u64,
    /// The memory that those loads need, beside the blocks that they make.
    pub(super) work_bytes: u64,
    /// How many chunks are decoded before they are copied into their block: as many as stay in the
    /// processor's cache.
    pub(super) decoded_together: u64,
    /// For each axis, how many neighbours are worth fetching at once because they share an object.
    pub(super) fetched_together: Position,
    /// The most chunks that are fetched at once.
    pub(super) most_fetched: u64,
    /// The shards of a remote dataset, of which one request may fetch several rows of chunks.
    pub(super) shards: Option<Grid>,
}

impl Sizes {
    pub(super) fn new(
        dataset: DatasetId,
        description: &Description,
        is_remote: bool,
        cache_bytes: u64,
        threads: usize,
        tuning: Tuning,
    ) -> Self {
        let threads = threads as u64;
        let chunk_bytes = (description.chunk_bytes() as u64).max(1);
        let cells = description.grid.cells().shape();
        let scratch_bytes = (cache_bytes / 64 / threads).min(1 << 20);
        let decoded_together = (scratch_bytes / chunk_bytes).clamp(1, 8);
        let request_bytes = if is_remote {
            (cache_bytes / 4 / REMOTE_REQUESTS).min(4 << 20)
        } else {
            scratch_bytes.min(512 << 10)
        };
        let most = (request_bytes / chunk_bytes).clamp(1, MOST_JOINED);
        let fetched_along = |axis: usize| match &description.chunks_per_object {
            Some(factors) if factors[axis] >= cells[axis] => most.min(cells[axis]).max(1),
            Some(factors) => {
                let mut counts = (1..=most).rev();
                counts
                    .find(|count| factors[axis].is_multiple_of(*count))
                    .unwrap_or(1)
            }
            // Neighbours may lie anywhere, and a server should get their requests side by side.
            None if is_remote => 1,
            None => most,
        };
        let fetched_together: Position = (0..cells.len()).map(fetched_along).collect();

        let shards = description.object_grid();
        let shards = shards.filter(|objects| is_remote && *objects != description.grid);
        let most_fetched = match shards {
            Some(_) => most,
            None => fetched_together.iter().copied().max().unwrap_or(1),
        };

        // A load holds its chunks encoded, decoded, and in their block until that is cached.
        let (lane_bytes, lanes);
        if is_remote {
            lane_bytes = (2 * most_fetched + decoded_together.min(most_fetched)) * chunk_bytes;
            lanes = (cache_bytes / 4 / lane_bytes).clamp(2, REMOTE_REQUESTS);
        } else {
            lane_bytes = 3 * decoded_together.max(most_fetched) * chunk_bytes;
            let for_cores = (cache_bytes / 2 / lane_bytes).max(2).min(threads);
            lanes = (cache_bytes / 8 / lane_bytes).clamp(for_cores, 4 * threads);
        }
        Self {
            dataset,
            tuning,
            grid: description.grid.clone(),
            cells,
            item_size: description.dtype.size() as u64,
            chunk_bytes,
            chunk_padding: capacity_for(chunk_bytes) - chunk_bytes,
            is_remote,
            cache_bytes,
            threads,
            lanes,
            work_bytes: (lanes * lane_bytes).min(cache_bytes / 2),
            decoded_together,
            fetched_together,
            most_fetched,
            shards,
        }
    }

    /// How many loads it takes to keep the machine or the connection busy.
    pub(super) fn busy_lanes(&self) -> u64 {
        if self.is_remote {
            self.lanes
        } else {
            self.lanes.min(self.threads)
        }
    }

    /// The last axis but `except` that has several chunks.
    pub(super) fn row_axis(&self, except: Option<usize>) -> Option<usize> {
        let mut axes = (0..self.cells.len()).rev();
        axes.find(|axis| self.cells[*axis] > 1 && Some(*axis) != except)
    }

    /// Chunks as they are decoded, but for neighbours that one request fetches.
    pub(super) fn plain_form(&self, row_axis: usize) -> Form {
        Form {
            order: BlockOrder::default(),
            row_axis,
            // A scalar has no axes.
            join: self.fetched_together.get(row_axis).copied().unwrap_or(1),
            depth: None,
            needs_same_rows: false,
        }
    }

    /// Such a chunk is not rearranged, which would take a third copy of it.
    pub(super) fn has_huge_chunks(&self) -> bool {
        self.chunk_bytes > self.cache_bytes / 2
    }
}
