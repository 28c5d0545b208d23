//! The reads of one dataset: from a plan, through the cache and the loaders, into the output.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex};

use super::load::Loading;
use super::loaders::{Job, Latency};
use super::plan::{Plan, Read, Recycling, Room};
use super::sizes::Sizes;
use super::{LentRows, Readers, Request};
use crate::budget::{Account, Use};
use crate::error::{Kind, Result, fail};
use crate::format::Array;
use crate::index::{Grid, Lattice, Placement, Position, Region};
use crate::storage::Version;
use crate::volume::buffers::Buffer;
use crate::volume::cache::{
    BlockOrder, CachedChunk, Data, DatasetId, Form, Growth, Load, Memory, Part, Piece, Purpose,
    Query, Source, Voxels, bookkeeping_bytes,
};
use crate::volume::chunks::Chunks;

/// About how many chunks are looked up under one hold of the cache's lock, and then waited for.
const BATCH_CHUNKS: u64 = 2048;
/// How many of the chunks used last are checked for files that stay open.
const WATCHED_CHUNKS: usize = 4096;
/// How often a read that waits looks whether it has been abandoned.
const POLL: Duration = Duration::from_millis(100);

/// Reads one dataset, of one shape.
pub(in crate::volume) struct Reader {
    shared: Arc<Readers>,
    chunks: Chunks,
    sizes: Sizes,
    refresh: Duration,
    account: Account,
    loads_ended: Mutex<u64>,
    load_ended: Condvar,
    recycling: Mutex<Recycling>,
    /// How often cached voxels were found to have changed, and when last.
    outside_changes: Mutex<(u64, Option<SystemTime>)>,
    /// When open files last had the cache checked.
    watched: Mutex<Instant>,
}

/// Where a read puts its voxels.
struct Output<'a> {
    placement: &'a Placement,
    bytes: &'a mut [u8],
    lent: Option<&'a mut LentRows>,
}

impl Reader {
    /// What it reads is trusted for `refresh`.
    pub(in crate::volume) fn new(
        shared: &Arc<Readers>,
        array: Arc<dyn Array>,
        refresh: Duration,
    ) -> Arc<Self> {
        let sizes = Sizes::new(
            DatasetId(shared.datasets_opened.fetch_add(1, Relaxed)),
            array.description(),
            array.is_remote(),
            shared.budget.limit(),
            shared.threads,
            shared.tuning,
        );
        Arc::new(Self {
            shared: shared.clone(),
            chunks: Chunks::new(array, shared.pool.clone(), shared.chunks_decoded.clone()),
            sizes,
            refresh,
            account: shared.budget.account(),
            loads_ended: Mutex::new(0),
            load_ended: Condvar::new(),
            recycling: Mutex::default(),
            outside_changes: Mutex::default(),
            watched: Mutex::new(Instant::now()),
        })
    }

    pub(in crate::volume) fn chunks(&self) -> &Chunks {
        &self.chunks
    }

    /// Fills `out`, but for hidden voxels and for rows that are left to `lent`.
    pub(in crate::volume) fn read(
        self: &Arc<Self>,
        request: &Request,
        out: &mut [u8],
        lent: Option<&mut LentRows>,
    ) -> Result<()> {
        let wanted = request.target.lattice();
        if wanted.0.is_empty() {
            return self.read_scalar(out);
        }
        let plan = self.plan(request);
        let mut out = Output {
            placement: request.target,
            bytes: out,
            lent,
        };
        let mut rows = plan.form.rows(&self.sizes.grid, wanted).peekable();
        while rows.peek().is_some() {
            let (mut batch, mut chunks) = (Vec::new(), 0);
            while chunks < BATCH_CHUNKS
                && let Some(row) = rows.next()
            {
                chunks += self.sizes.grid.count_touching(&row);
                batch.push(row);
            }
            let pieces = self.find(request, &plan.form, Purpose::Read, &batch, plan.lanes);
            if rows.peek().is_none() {
                self.prefetch(request, &plan, out.lent.is_some());
            } else {
                // The next batch may wait for memory, which lent rows would hold on to.
                out.lent = None;
            }
            let failed = self.deliver_all(request, &plan, pieces, &mut out)?;
            if !failed.is_empty() {
                let form = Form {
                    join: 1,
                    ..plan.form
                };
                let pieces = self.find(request, &form, Purpose::Retry, &failed, plan.lanes);
                self.deliver_all(request, &plan, pieces, &mut out)?;
            }
        }
        Ok(())
    }

    /// A dataset without axes has one voxel, and no rows for the cache to find it by.
    fn read_scalar(&self, out: &mut [u8]) -> Result<()> {
        let (array, chunk) = (self.chunks.array(), Position::new());
        let mut stored = self.chunks.fetch(&array.object_of(&chunk), &[chunk])?;
        match stored.chunks.pop().transpose()?.flatten() {
            Some(encoded) => self.chunks.decode_into(&[], &encoded, out)?,
            None => out.copy_from_slice(&array.description().fill),
        }
        Ok(())
    }

    fn plan(&self, request: &Request) -> Plan {
        let wanted = request.target.lattice();
        let Some(reading) = request.reading else {
            return Plan::plain(&self.sizes);
        };
        let room = Room {
            memory: self.shared.budget.room_for_voxels(),
            disk: self.shared.spill.room(),
        };
        let read = Read {
            wanted,
            file: reading.file,
            is_sequential: reading.is_sequential,
            time: Instant::now(),
        };
        let plan = self.shared.planner.lock().plan(&self.sizes, room, &read);
        let dropped = self.recycling.lock().follow(wanted, plan.passed.as_ref());
        if let Some(layer) = dropped {
            self.invalidate(layer);
        }
        plan
    }

    /// Looks `rows` up, and queues the loads that they need.
    fn find(
        self: &Arc<Self>,
        request: &Request,
        form: &Form,
        purpose: Purpose,
        rows: &[Lattice],
        lanes: u64,
    ) -> Vec<Piece> {
        let is_read = matches!(purpose, Purpose::Read | Purpose::Retry);
        let is_plain = form.order == BlockOrder::default() && purpose != Purpose::Retry;
        let shards = self.sizes.shards.as_ref().filter(|_| is_plain);
        let wanted = shards.and_then(|_| box_of_chunks(&self.sizes.grid, rows));
        let growth = shards.zip(wanted.as_ref()).map(|(objects, wanted)| Growth {
            objects,
            wanted,
            most_chunks: self.sizes.most_fetched,
        });
        let query = Query {
            dataset: self.sizes.dataset,
            grid: &self.sizes.grid,
            form,
            growth,
            purpose,
            now: Instant::now(),
            refresh: self.refresh,
            not_before: request.not_before,
            is_hidden: if is_read {
                request.is_hidden
            } else {
                &|_| false
            },
        };
        let found = self.shared.cache.find(&query, rows);
        self.queue(&found.loads, lanes, is_read);
        found.pieces
    }

    fn queue(self: &Arc<Self>, loads: &[Arc<Load>], lanes: u64, is_urgent: bool) {
        let job = |load: &Arc<Load>| {
            // Weak, so that a load which nobody wants any more just disappears.
            let (reader, load) = (Arc::downgrade(self), Arc::downgrade(load));
            Job {
                lanes: lanes as usize,
                is_remote: self.sizes.is_remote,
                work: Box::new(move || match (reader.upgrade(), load.upgrade()) {
                    (Some(reader), Some(load)) => reader.run(load),
                    _ => Latency::Unknown,
                }),
            }
        };
        let jobs = loads.iter().map(job).collect();
        self.shared
            .loaders
            .submit(self.sizes.dataset, jobs, is_urgent);
    }

    fn run(&self, load: Arc<Load>) -> Latency {
        let loading = Loading::new(&self.shared, &self.chunks, &self.sizes);
        let latency = loading.run(&load, &self.account, || {
            let mut changes = self.outside_changes.lock();
            *changes = (changes.0 + 1, Some(SystemTime::now()));
        });
        *self.loads_ended.lock() += 1;
        self.load_ended.notify_all();
        latency
    }

    fn prefetch(self: &Arc<Self>, request: &Request, plan: &Plan, can_lend: bool) {
        let (shared, sizes) = (&self.shared, &self.sizes);
        let form = &plan.prefetch_form;
        let rows_of = |guesses: &[Lattice]| -> Vec<Lattice> {
            let rows = guesses
                .iter()
                .flat_map(|guess| form.rows(&sizes.grid, guess));
            rows.collect()
        };
        if !plan.prefetch.is_empty() && shared.loaders.takes_prefetches(sizes.dataset) {
            let rows = rows_of(&plan.prefetch);
            self.find(request, form, Purpose::Prefetch, &rows, plan.lanes);
        }
        if plan.read_ahead.is_empty() || !can_lend {
            return;
        }
        let rows = rows_of(&plan.read_ahead);
        let mut windows = Vec::new();
        for piece in self.find(request, form, Purpose::Peek, &rows, plan.lanes) {
            if let Source::Loaded(block) = &piece.source {
                let axis = form.order.slowest;
                windows.extend(shared.read_ahead.open(sizes, block, &piece.lattice, axis));
            }
        }
        if !windows.is_empty() {
            let shared = Arc::downgrade(shared);
            let job = Job {
                lanes: sizes.lanes as usize,
                is_remote: false,
                work: Box::new(move || {
                    if let Some(shared) = shared.upgrade() {
                        for window in &windows {
                            shared.read_ahead.fill(window);
                        }
                    }
                    Latency::Unknown
                }),
            };
            self.shared.loaders.submit(sizes.dataset, vec![job], true);
        }
    }

    /// Delivers `pieces`, and gives the parts to try again: a block fails as a whole, but a bad
    /// chunk may fail only the reads that touch it.
    fn deliver_all(
        &self,
        request: &Request,
        plan: &Plan,
        pieces: Vec<Piece>,
        out: &mut Output,
    ) -> Result<Vec<Lattice>> {
        let mut loaded = Vec::with_capacity(pieces.len());
        let mut waiting = Vec::new();
        for Piece { lattice, source } in pieces {
            match source {
                Source::Loaded(voxels) => loaded.push((voxels, lattice)),
                Source::Loading(load) => waiting.push((load, lattice)),
            }
        }
        if !waiting.is_empty() {
            // The loads may need the memory that lent rows would hold on to.
            out.lent = None;
        }
        let outcome = loaded
            .into_iter()
            .try_for_each(|(voxels, lattice)| self.deliver(plan, &voxels, &lattice, out))
            .and_then(|()| self.deliver_as_loaded(request, plan, &mut waiting, out));
        if !waiting.is_empty() {
            // The read has failed or was interrupted.
            let loads = waiting.into_iter().map(|(load, _)| load).collect();
            self.shared.cache.cancel(loads);
        }
        outcome
    }

    /// Takes the parts out of `waiting` in the order in which their blocks arrive, and lets go of
    /// each block at once, since the other loads may be waiting for its memory.
    fn deliver_as_loaded(
        &self,
        request: &Request,
        plan: &Plan,
        waiting: &mut Vec<(Arc<Load>, Lattice)>,
        out: &mut Output,
    ) -> Result<Vec<Lattice>> {
        let grid = &self.sizes.grid;
        let mut failed = Vec::new();
        while !waiting.is_empty() {
            let loads_ended = *self.loads_ended.lock();
            for number in (0..waiting.len()).rev() {
                let (load, lattice) = &waiting[number];
                match load.outcome() {
                    None => continue,
                    Some(Ok(voxels)) => self.deliver(plan, voxels, lattice, out)?,
                    Some(Err(error)) => {
                        let held = grid.cells_of(&load.block.region).count();
                        let needs_all = grid.count_touching(lattice) == held;
                        // The good neighbours of a damaged chunk are worth caching in any case.
                        if held == 1 || (needs_all && error.kind() != Kind::Corrupt) {
                            return Err(error.clone());
                        }
                        failed.push(lattice.clone());
                    }
                }
                waiting.swap_remove(number);
            }
            if !waiting.is_empty() {
                self.wait_for_a_load(request, loads_ended)?;
            }
        }
        Ok(failed)
    }

    /// Waits until more than `ended` loads have ended.
    fn wait_for_a_load(&self, request: &Request, ended: u64) -> Result<()> {
        let abandoned = request.reading.and_then(|reading| reading.abandoned);
        let mut loads_ended = self.loads_ended.lock();
        loop {
            if abandoned.is_some_and(|flag| flag.load(Relaxed)) {
                let address = self.chunks.array().address();
                fail!(Interrupted, "{address}: the read was interrupted");
            }
            if *loads_ended != ended {
                return Ok(());
            }
            self.load_ended.wait_for(&mut loads_ended, POLL);
        }
    }

    fn deliver(
        &self,
        plan: &Plan,
        block: &Voxels,
        wanted: &Lattice,
        out: &mut Output,
    ) -> Result<()> {
        if block.is_sparse {
            let fill = &self.chunks.array().description().fill;
            out.placement.fill(wanted, fill, out.bytes);
        }
        for part in &block.parts {
            let Some(placement) = part.placement.restrict(wanted) else {
                continue;
            };
            match &part.data {
                Data::Memory(memory) => self.lend_or_copy(&placement, memory, out),
                Data::Disk(extent) => {
                    let axis = plan.form.order.slowest;
                    match self.shared.read_ahead.take(extent, &placement, axis) {
                        Some((placement, memory)) => self.lend_or_copy(&placement, &memory, out),
                        None => extent.read_voxels(&placement, out.placement, out.bytes)?,
                    }
                }
            }
        }
        Ok(())
    }

    fn lend_or_copy(&self, placement: &Placement, memory: &Arc<Memory>, out: &mut Output) {
        let Some(transfer) = placement.transfer(out.placement) else {
            return;
        };
        if let Some(lent) = &mut out.lent
            && lent.try_add(memory, &transfer, &self.sizes)
        {
            #[cfg(test)]
            self.shared.note_path(|paths| paths.lent += 1);
            return;
        }
        transfer.copy(&memory.buffer, out.bytes);
    }

    /// Forgets the chunks that `region` touches. The cost follows the region, and not the cache.
    pub(in crate::volume) fn invalidate(&self, region: &Region) {
        self.shared.cache.invalidate(self.sizes.dataset, region);
    }

    /// Asked before a chunk is rewritten. If a reader has it cached by itself, its new voxels are
    /// worth keeping for [`Self::replace`].
    pub(in crate::volume) fn cached_chunk(&self, chunk: &[u64]) -> Option<CachedChunk> {
        self.shared.cache.cached_chunk(self.sizes.dataset, chunk)
    }

    /// Invalidates a chunk that has just been stored in `version` of its object, and caches its new
    /// voxels if there is room. `asked` is a time before it was stored: another writer may have
    /// replaced it right after.
    pub(in crate::volume) fn replace(
        &self,
        old: &CachedChunk,
        buffer: Buffer,
        version: Version,
        asked: Instant,
    ) {
        let bookkeeping = bookkeeping_bytes(1, 1);
        let bytes = buffer.capacity() + bookkeeping;
        let Some(mut reservation) = self.shared.budget.try_reserve(Use::Cached, bytes) else {
            return self.invalidate(&old.block.region);
        };
        let bookkeeping = reservation.split_off(Use::Cached, bookkeeping);
        let chunk = self.sizes.grid.cells_of(&old.block.region).start;
        let part = Part {
            placement: self.chunks.placement(&chunk),
            data: Data::Memory(Arc::new(Memory {
                buffer,
                _reservation: reservation,
            })),
        };
        let voxels = Voxels {
            parts: vec![part],
            is_sparse: false,
            versions: vec![Some(version)],
            bookkeeping,
        };
        self.shared.cache.replace(old, voxels, asked);
    }

    /// How often voxels that were cached have turned out to be others, and when last.
    pub(in crate::volume) fn outside_changes(&self) -> (u64, Option<SystemTime>) {
        *self.outside_changes.lock()
    }

    /// Starts to check recently used blocks against the storage, for files that stay open and that
    /// the kernel serves from its own cache. A difference shows in [`Self::outside_changes`].
    pub(in crate::volume) fn look_for_outside_changes(self: &Arc<Self>) {
        let mut watched = self.watched.lock();
        if watched.elapsed() < self.refresh {
            return;
        }
        *watched = Instant::now();
        drop(watched);
        let cache = &self.shared.cache;
        let loads = cache.recheck(self.sizes.dataset, self.refresh, WATCHED_CHUNKS);
        self.queue(&loads, self.sizes.lanes, false);
    }
}

/// The hull of `rows`, which share no chunk, if they touch all of its chunks.
fn box_of_chunks(grid: &Grid, rows: &[Lattice]) -> Option<Region> {
    let hull = rows.iter().map(Lattice::bounds).reduce(|a, b| a.hull(&b))?;
    let touched: u64 = rows.iter().map(|row| grid.count_touching(row)).sum();
    (touched == grid.cells_of(&hull).count()).then_some(hull)
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.shared.loaders.forget(self.sizes.dataset);
        self.shared.planner.lock().forget(self.sizes.dataset);
        self.invalidate(&Region::whole(&self.sizes.grid.shape));
    }
}
