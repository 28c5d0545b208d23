//! Following a reader from file to file. Tiles that were read in a line are likely to go on in it.

use smallvec::SmallVec;

use super::track::Step;
use crate::index::{Lattice, Region};
use crate::volume::cache::DatasetId;
use crate::volume::reading::sizes::Sizes;

const MOST_TILES: u64 = 8;
const MOST_CHUNKS: u64 = 4096;

/// From the corner of one tile to that of the next.
type Stride = SmallVec<[i64; 5]>;

pub(super) struct Path {
    pub(super) dataset: DatasetId,
    /// The file that is being read, and how many voxels of it have been.
    tile: Option<Lattice>,
    asked: u64,
    /// The last stride, and the last other one: a scan goes back to it at the start of each row.
    stride: Stride,
    earlier_stride: Stride,
    /// How often in a row the stride has been foreseen, and how many tiles ahead are asked for.
    foreseen: u64,
    prefetched: u64,
}

impl Path {
    pub(super) fn new(dataset: DatasetId) -> Self {
        Self {
            dataset,
            tile: None,
            asked: 0,
            stride: Stride::new(),
            earlier_stride: Stride::new(),
            foreseen: 0,
            prefetched: 0,
        }
    }

    /// Takes in a read, and gives the tiles to prefetch into `room` bytes of memory.
    pub(super) fn follow(&mut self, sizes: &Sizes, step: &Step, room: u64) -> Vec<Lattice> {
        let tile = step.file.lattice();
        let mut tiles = Vec::new();
        if self.tile.as_ref() == Some(&tile) {
            self.asked = self.asked.saturating_add(step.voxels);
            return tiles;
        }
        let asked = std::mem::replace(&mut self.asked, step.voxels);
        let Some(before) = self.tile.replace(tile.clone()) else {
            return tiles;
        };
        let corners = tile.0.iter().zip(&before.0);
        let stride: Stride = corners
            .map(|(now, then)| now.start as i64 - then.start as i64)
            .collect();
        if stride == self.stride {
            self.foreseen += 1;
            self.prefetched = self.prefetched.saturating_sub(1);
        } else {
            (self.foreseen, self.prefetched) = (u64::from(stride == self.earlier_stride), 0);
            self.earlier_stride = std::mem::replace(&mut self.stride, stride);
        }
        if asked < before.count().div_ceil(2) {
            self.foreseen = 0;
        }
        // Slices that follow each other closely are a track's affair.
        let is_near =
            |(axis, len): (usize, &i64)| *len == 0 || (axis == step.axis && len.abs() <= 2);
        if step.is_slice && self.stride.iter().enumerate().all(is_near) {
            return tiles;
        }
        let chunks = sizes.grid.count_touching(&tile).max(1);
        let fitting = (room / 2 / sizes.chunk_bytes).min(MOST_CHUNKS) / chunks;
        while self.prefetched < self.foreseen.min(fitting).min(MOST_TILES) {
            self.prefetched += 1;
            tiles.extend(self.tile_ahead(sizes, &tile, self.prefetched as i64));
        }
        tiles
    }

    fn tile_ahead(&self, sizes: &Sizes, tile: &Lattice, strides: i64) -> Option<Lattice> {
        let mut ahead = tile.clone();
        for (axis, run) in ahead.0.iter_mut().enumerate() {
            let start = run
                .start
                .checked_add_signed(self.stride[axis].checked_mul(strides)?)?;
            run.start = Some(start).filter(|start| *start < sizes.grid.shape[axis])?;
        }
        ahead.clip(&Region::whole(&sizes.grid.shape))
    }
}
