//! All that the cache's lock guards: the blocks of every dataset, and their order of eviction.
//!
//! Every operation costs in proportion to the chunks that it is about, whatever else is cached.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::entries::{Blocks, Entry, Prefetch};
use super::{
    Block, CachedChunk, Counts, DatasetId, Found, Growth, Load, Piece, Purpose, Query, Source,
    Voxels,
};
use crate::index::{Grid, Lattice, Position, Region, Run};

/// Loaded blocks are evicted from three lists, since each runs short of something else.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shelf {
    Memory,
    Disk,
    /// Blocks with no stored chunk. They are cheap to keep, but not free.
    Absent,
}

impl Shelf {
    fn of(voxels: &Voxels) -> Self {
        match voxels.bytes() {
            (0, 0) => Self::Absent,
            (0, _) => Self::Disk,
            _ => Self::Memory,
        }
    }
}

type BlockKey = (DatasetId, u64);

/// The loaded blocks of one [`Shelf`].
struct Order {
    /// In the order of their last use.
    blocks: LruCache<BlockKey, ()>,
    bookkeeping: u64,
    most_bookkeeping: u64,
}

/// What a row's next chunk needs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Nothing,
    Block(u64),
    NewBlock,
}

pub(super) struct Table {
    datasets: HashMap<DatasetId, Blocks, foldhash::fast::FixedState>,
    shelves: [Order; 3],
    blocks_made: u64,
    counts: Counts,
    evicted: Vec<Arc<Voxels>>,
}

impl Table {
    /// Takes the most bookkeeping that absent and spilled blocks may have.
    pub(super) fn new(for_absent: u64, for_spilled: u64) -> Self {
        Self {
            datasets: HashMap::default(),
            shelves: [u64::MAX, for_spilled, for_absent].map(|most_bookkeeping| Order {
                blocks: LruCache::unbounded(),
                bookkeeping: 0,
                most_bookkeeping,
            }),
            blocks_made: 0,
            counts: Counts::default(),
            evicted: Vec::new(),
        }
    }

    pub(super) fn counts(&self) -> Counts {
        self.counts
    }

    #[cfg(test)]
    pub(super) fn steps(&self) -> u64 {
        self.datasets
            .values()
            .map(|blocks| blocks.steps.get())
            .sum()
    }

    /// For the caller to free, once it has released the lock.
    pub(super) fn take_evicted(&mut self) -> Vec<Arc<Voxels>> {
        std::mem::take(&mut self.evicted)
    }

    fn entry(&mut self, (dataset, id): BlockKey) -> Option<&mut Entry> {
        self.datasets.get_mut(&dataset)?.entries.peek_mut(&id)
    }

    fn add(&mut self, dataset: DatasetId, grid: &Grid, entry: Entry) -> u64 {
        self.blocks_made += 1;
        let blocks = self.datasets.entry(dataset);
        let blocks = blocks.or_insert_with(|| Blocks::new(grid));
        blocks.add(self.blocks_made, entry);
        self.blocks_made
    }

    fn remove(&mut self, key: BlockKey) {
        self.unload(key);
        let (dataset, id) = key;
        if let Some(blocks) = self.datasets.get_mut(&dataset) {
            blocks.remove(id);
            if blocks.entries.is_empty() {
                self.datasets.remove(&dataset);
            }
        }
    }

    /// Takes a block's voxels away, and leaves its entry.
    fn unload(&mut self, key: BlockKey) {
        let Some((voxels, _)) = self.entry(key).and_then(|entry| entry.loaded.take()) else {
            return;
        };
        let order = &mut self.shelves[Shelf::of(&voxels) as usize];
        order.blocks.pop(&key);
        order.bookkeeping -= voxels.bookkeeping.bytes();
        self.counts.memory_bytes -= voxels.bytes().0;
        self.evicted.push(voxels);
    }

    fn set_voxels(&mut self, key: BlockKey, voxels: &Arc<Voxels>, asked: Instant) {
        self.unload(key);
        let Some(entry) = self.entry(key) else { return };
        entry.loaded = Some((voxels.clone(), asked));
        self.counts.memory_bytes += voxels.bytes().0;
        let shelf = Shelf::of(voxels);
        let order = &mut self.shelves[shelf as usize];
        order.blocks.put(key, ());
        order.bookkeeping += voxels.bookkeeping.bytes();
        loop {
            let order = &self.shelves[shelf as usize];
            if order.bookkeeping <= order.most_bookkeeping || !self.evict(shelf, 1) {
                return;
            }
        }
    }

    /// Evicts about `bytes` of what `shelf` holds, and says whether it held anything.
    pub(super) fn evict(&mut self, shelf: Shelf, bytes: u64) -> bool {
        let mut freed = 0;
        while freed < bytes
            && let Some((key, ())) = self.shelves[shelf as usize].blocks.pop_lru()
        {
            let Some(entry) = self.entry(key) else {
                continue;
            };
            if let Some((voxels, _)) = &entry.loaded {
                freed += match shelf {
                    Shelf::Disk => voxels.bytes().1,
                    _ => voxels.bytes().0 + voxels.bookkeeping.bytes(),
                };
            }
            // A check that is queued for these voxels becomes an ordinary load.
            if entry.load.is_some() {
                self.unload(key);
            } else {
                self.remove(key);
            }
        }
        freed > 0
    }

    /// Walks along `row`, and gives each stretch of it the block that holds it, or a new one.
    pub(super) fn find(&mut self, query: &Query, row: &Lattice, found: &mut Found) {
        let (grid, axis) = (query.grid, query.form.row_axis);
        let mut rest = Some(row.0[axis]);
        let mut chunk = grid.cells_of(&row.bounds()).start;
        while let Some(run) = rest {
            let first = grid.index_along(axis, run.start);
            chunk[axis] = first;
            let (id, end) = match self.need(query, row, &chunk) {
                Need::Nothing => (None, grid.range_along(axis, first).end),
                Need::Block(id) => {
                    let entry = self.entry((query.dataset, id));
                    (
                        Some(id),
                        entry.map_or(u64::MAX, |entry| entry.block.region.end[axis]),
                    )
                }
                Need::NewBlock => {
                    let block = self.new_block(query, row, &chunk);
                    let end = block.region.end[axis];
                    let mut entry = Entry::new(block);
                    if query.purpose == Purpose::Prefetch {
                        entry.prefetch = Prefetch::Loading { is_used: false };
                    }
                    (Some(self.add(query.dataset, grid, entry)), end)
                }
            };
            if let (Some(id), Some(stretch)) = (id, run.clip(0, end)) {
                self.use_block(query, id, along(row, axis, stretch), found);
            }
            rest = run.clip(end, u64::MAX);
        }
    }

    fn need(&self, query: &Query, row: &Lattice, chunk: &[u64]) -> Need {
        let axis = query.form.row_axis;
        let range = query.grid.range_along(axis, chunk[axis]);
        let Some(run) = row.0[axis].clip(range.start, range.end) else {
            return Need::Nothing;
        };
        let part = along(row, axis, run);
        let blocks = self.datasets.get(&query.dataset);
        match blocks.and_then(|blocks| blocks.serving(query, chunk, &part)) {
            Some(id) => Need::Block(id),
            None if query.purpose == Purpose::Peek || (query.is_hidden)(&part) => Need::Nothing,
            None => Need::NewBlock,
        }
    }

    /// The block for `first` and the missing chunks that follow it in `row`. Blocks end at multiples
    /// of the form's `join`, so that they do not straddle the objects of a sharded store.
    fn new_block(&self, query: &Query, row: &Lattice, first: &Position) -> Block {
        let (grid, form) = (query.grid, query.form);
        let mut region = grid.region(first);
        let mut next = first.clone();
        next[form.row_axis] += 1;
        while !next[form.row_axis].is_multiple_of(form.join)
            && self.need(query, row, &next) == Need::NewBlock
        {
            region.end[form.row_axis] = grid.range_along(form.row_axis, next[form.row_axis]).end;
            next[form.row_axis] += 1;
        }
        if form.depth.is_some() {
            let axis = form.order.slowest;
            region = region.with_range(axis, form.band(grid, axis, row.0[axis].start));
        } else if let Some(growth) = query.growth {
            region = self.grown(query, growth, region);
        }
        Block {
            region,
            order: form.order,
        }
    }

    /// `region`, and as many of the missing rows and planes of chunks after it as `growth` allows.
    fn grown(&self, query: &Query, growth: Growth, mut region: Region) -> Region {
        let (grid, blocks) = (query.grid, self.datasets.get(&query.dataset));
        let Some(allowed) = growth.objects.enclosing(&region).intersect(growth.wanted) else {
            return region;
        };
        let allowed = grid.cells_of(&allowed);
        let mut cells = grid.cells_of(&region);
        for axis in (0..query.form.row_axis).rev() {
            while cells.end[axis] < allowed.end[axis] {
                let next = cells.end[axis];
                let more = cells.clone().with_range(axis, next..next + 1);
                if cells.count() + more.count() > growth.most_chunks
                    || blocks.is_some_and(|blocks| blocks.holds_any(&more))
                {
                    return region;
                }
                cells.end[axis] += 1;
                region.end[axis] = grid.range_along(axis, next).end;
            }
        }
        region
    }

    /// Marks a block as used, sees that it is or will be loaded, and notes that in `found`.
    fn use_block(&mut self, query: &Query, id: u64, lattice: Lattice, found: &mut Found) {
        let blocks = self.datasets.get_mut(&query.dataset);
        let Some(entry) = blocks.and_then(|blocks| blocks.entries.get_mut(&id)) else {
            return;
        };
        if let Some((voxels, _)) = &entry.loaded {
            let order = &mut self.shelves[Shelf::of(voxels) as usize];
            order.blocks.promote(&(query.dataset, id));
        }
        let is_read = matches!(query.purpose, Purpose::Read | Purpose::Retry);
        if is_read {
            let chunks = query.grid.count_touching(&lattice);
            if entry.loaded.is_none() && entry.load.is_none() {
                self.counts.misses += chunks;
            } else {
                self.counts.hits += chunks;
            }
            entry.prefetch = match entry.prefetch {
                Prefetch::Loading { .. } => Prefetch::Loading { is_used: true },
                Prefetch::Unused { bytes } => {
                    self.counts.unused_bytes -= bytes;
                    Prefetch::None
                }
                Prefetch::None => Prefetch::None,
            };
        }
        if let Some(voxels) = entry.trusted_voxels(query) {
            if query.purpose != Purpose::Prefetch {
                let source = Source::Loaded(voxels.clone());
                found.pieces.push(Piece { lattice, source });
            }
            return;
        }
        if query.purpose == Purpose::Peek {
            return;
        }
        let load = match &entry.load {
            Some(load) if entry.has_load_for(query) => {
                if is_read && !entry.is_urgent {
                    found.loads.push(load.clone());
                }
                entry.is_urgent |= is_read;
                load.clone()
            }
            _ => {
                let load = Load::new(query.dataset, id, entry.block.clone());
                (entry.load, entry.is_urgent) = (Some(load.clone()), is_read);
                found.loads.push(load.clone());
                load
            }
        };
        if is_read {
            let source = Source::Loading(load);
            found.pieces.push(Piece { lattice, source });
        }
    }

    pub(super) fn outdated(&mut self, load: &Load) -> Option<Arc<Voxels>> {
        let (voxels, _) = self.entry((load.dataset, load.block_id))?.loaded.as_ref()?;
        Some(voxels.clone())
    }

    pub(super) fn finish(&mut self, load: &Load, voxels: Option<&Arc<Voxels>>, asked: Instant) {
        let key = (load.dataset, load.block_id);
        let Some(blocks) = self.datasets.get_mut(&load.dataset) else {
            return;
        };
        let Some(entry) = blocks.entries.peek_mut(&load.block_id) else {
            return;
        };
        // A later load may have taken this one's place.
        if entry
            .load
            .take_if(|current| std::ptr::eq(&**current, load))
            .is_none()
        {
            return;
        }
        let Some(voxels) = voxels else {
            return self.remove(key);
        };
        if voxels.is_sparse {
            entry.block.region = blocks.grid.enclosing(&entry.block.region);
        }
        if let Prefetch::Loading { is_used } = entry.prefetch {
            let bytes = voxels.bytes().0 + voxels.bytes().1;
            self.counts.prefetched_bytes += bytes;
            entry.prefetch = Prefetch::None;
            if !is_used {
                self.counts.unused_bytes += bytes;
                entry.prefetch = Prefetch::Unused { bytes };
            }
        }
        self.set_voxels(key, voxels, asked);
    }

    /// Withdraws a load that has not started, if only its entry and the caller still hold it.
    pub(super) fn cancel(&mut self, load: Arc<Load>) {
        let key = (load.dataset, load.block_id);
        let Some(entry) = self.entry(key) else { return };
        let is_unwanted = |current: &mut Arc<Load>| {
            Arc::ptr_eq(current, &load) && Arc::strong_count(&load) == 2 && !load.has_started()
        };
        if entry.load.take_if(is_unwanted).is_some() && entry.loaded.is_none() {
            self.remove(key);
        }
    }

    pub(super) fn cached_chunk(&self, dataset: DatasetId, chunk: &[u64]) -> Option<CachedChunk> {
        let (block_id, block) = self.datasets.get(&dataset)?.alone(chunk)?;
        Some(CachedChunk {
            dataset,
            block_id,
            block,
        })
    }

    pub(super) fn replace(&mut self, old: &CachedChunk, voxels: &Arc<Voxels>, asked: Instant) {
        let dataset = old.dataset;
        let blocks = self.datasets.get(&dataset);
        let still_held = blocks.filter(|blocks| blocks.entries.contains(&old.block_id));
        let grid = still_held.map(|blocks| blocks.grid.clone());
        self.invalidate(dataset, &old.block.region);
        if let Some(grid) = grid {
            let id = self.add(dataset, &grid, Entry::new(old.block.clone()));
            self.set_voxels((dataset, id), voxels, asked);
        }
    }

    pub(super) fn invalidate(&mut self, dataset: DatasetId, region: &Region) {
        let Some(blocks) = self.datasets.get(&dataset) else {
            return;
        };
        for id in blocks.touching(region) {
            self.remove((dataset, id));
        }
    }

    pub(super) fn recheck(
        &mut self,
        dataset: DatasetId,
        refresh: Duration,
        at_most: usize,
    ) -> Vec<Arc<Load>> {
        let mut loads = Vec::new();
        let Some(blocks) = self.datasets.get_mut(&dataset) else {
            return loads;
        };
        let mut chunks = 0;
        for (id, entry) in blocks.entries.iter_mut() {
            if chunks >= at_most as u64 {
                break;
            }
            chunks += blocks.grid.cells_of(&entry.block.region).count();
            let is_due = matches!(&entry.loaded, Some((_, asked)) if asked.elapsed() >= refresh);
            if is_due && entry.load.is_none() {
                let load = Load::new(dataset, *id, entry.block.clone());
                (entry.load, entry.is_urgent) = (Some(load.clone()), false);
                loads.push(load);
            }
        }
        loads
    }
}

/// `row` with other positions along `axis`.
fn along(row: &Lattice, axis: usize, run: Run) -> Lattice {
    let mut part = row.clone();
    part.0[axis] = run;
    part
}
