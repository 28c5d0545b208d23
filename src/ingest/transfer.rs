//! Moving the voxels of an input into an array.
//!
//! The input is read in *pieces*, and the array is written in *batches* of whole objects. A piece
//! is read for the first batch that needs it, and kept until the last one has it, in memory or in
//! a spill file. So whatever the two chunk shapes are, nothing is decoded twice, and each object is
//! written once. Batches are grouped into *slabs*, which have no piece in common. A slab is what an
//! import records as done, and what its parts share out. `plan` chooses these three shapes.
//!
//! One thread reads the pieces of the next batch while two others store the batches before it.
//! Each of them fans out over all cores. Two store, so that one encodes while the other waits for
//! the disk.

mod frame;
mod plan;
mod slots;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use indicatif::ProgressBar;
use parking_lot::Mutex;

use super::destination::Mark;
use super::input::{Input, Versions};
use super::reduce::Method;
use super::work::{Resources, buffer, progress_bar};
use crate::error::Result;
use crate::format::Array;
use crate::index::{Position, Region, Selection};
use crate::volume::{Patch, Volume, fan_out};
pub(super) use frame::{BAND_VOXELS, Frame, bands, dense};
use plan::{Plan, Sizes};
pub(super) use slots::Sheet;
use slots::{Filled, Slots};

/// Requests in flight to a remote input.
const REMOTE_READERS: usize = 64;
/// A batch has this much for each thread, where memory allows.
const BATCH_BYTES_PER_THREAD: u64 = 16 << 20;

/// Is told of each slab once it is stored, with the largest id in it.
pub(super) type SlabStored<'a> = &'a (dyn Fn(Mark, u64) -> Result<()> + Sync);

pub(super) struct Transfer<'a> {
    input: &'a dyn Input,
    array: Arc<dyn Array>,
    resources: &'a Resources,
    frame: Frame,
    plan: Plan,
    /// Threads that read pieces.
    readers: usize,
}

/// `None` where the input stores nothing, and the array's fill value says the same.
type Piece = Option<Arc<Filled>>;

struct Batch {
    region: Region,
    pieces: Vec<(Region, Piece)>,
    slab: Arc<OpenSlab>,
}

/// A slab whose batches are on their way.
struct OpenSlab {
    batches_left: AtomicU64,
    /// Its mark and its largest id, known once its last batch has been read.
    outcome: OnceLock<(Mark, u64)>,
}

/// What the threads of one run share.
struct Run<'a> {
    volume: Arc<Volume>,
    slots: Slots<'a>,
    /// Each byte counts half when it is read, and half when it is stored.
    progress: ProgressBar,
    may_hold_voxels: bool,
    has_failed: AtomicBool,
    slab_stored: SlabStored<'a>,
}

impl<'a> Transfer<'a> {
    /// `placed` is where the input lies before `factors` reduce it. Both have the array's axes.
    pub(super) fn new(
        input: &'a dyn Input,
        array: Arc<dyn Array>,
        placed: &Region,
        factors: &[u64],
        method: Method,
        resources: &'a Resources,
    ) -> Self {
        let frame = Frame::new(
            input.contents(),
            array.description(),
            placed,
            factors,
            method,
        );
        let units = input.units(&frame);
        let is_remote = input.contents().is_remote;
        let threads = if is_remote {
            resources.threads(0).max(4)
        } else {
            resources.threads(0)
        };
        let sizes = Sizes {
            item_size: frame.dtype().size() as u64,
            unit_bytes: units.decoded_bytes,
            batch_bytes: (threads as u64 * BATCH_BYTES_PER_THREAD).min(resources.quarter() / 2),
            page_rank: frame.page_rank,
        };
        let plan = Plan::new(frame.written(), frame.objects.clone(), &units.grid, sizes);
        let unreduced = plan.piece_bytes().saturating_mul(frame.block_voxels());
        let held = units
            .working_bytes
            .saturating_add(unreduced)
            .saturating_mul(2);
        let readers = if is_remote {
            resources.threads_up_to(REMOTE_READERS, held)
        } else {
            resources.threads(held)
        };
        Self {
            input,
            array,
            resources,
            frame,
            plan,
            readers,
        }
    }

    pub(super) fn slab_count(&self) -> u64 {
        self.plan.slab_count()
    }

    /// Where slab `number` lies in the array.
    pub(super) fn slab(&self, number: u64) -> Region {
        self.frame.in_array_order(&self.plan.slab(number))
    }

    /// The mark that slab `number` would get if it were stored now.
    pub(super) fn mark(&self, number: u64) -> Result<Mark> {
        self.mark_with(number, &Versions::default())
    }

    fn mark_with(&self, number: u64, versions: &Versions) -> Result<Mark> {
        let source = self.frame.source_of(&self.plan.slab(number));
        let stamp = self.input.stamp(&self.frame, &source, versions)?;
        Ok(Mark {
            slab: number,
            stamp,
        })
    }

    /// Stores these slabs. With `may_hold_voxels`, an earlier run may have written there.
    pub(super) fn run(
        &self,
        slabs: &[u64],
        may_hold_voxels: bool,
        slab_stored: SlabStored,
    ) -> Result<()> {
        let bytes = |number: &u64| self.frame.bytes(&self.plan.slab(*number));
        let run = &Run {
            volume: self.resources.volume(self.array.clone()),
            slots: Slots::new(self.plan.piece_bytes(), self.resources),
            progress: progress_bar(slabs.iter().map(bytes).sum()),
            may_hold_voxels,
            has_failed: AtomicBool::new(false),
            slab_stored,
        };
        // A third batch in hand is not worth spilling for.
        let has_room = self.plan.batch_bytes().saturating_mul(3) <= run.slots.memory_bytes();
        std::thread::scope(|scope| {
            let (sender, receiver) = sync_channel(0);
            let receiver = Arc::new(Mutex::new(receiver));
            let mut storers = Vec::new();
            for _ in 0..if has_room { 2 } else { 1 } {
                let receiver = receiver.clone();
                storers.push(scope.spawn(move || self.store_batches(run, &receiver)));
            }
            drop(receiver);
            let read = self.read_slabs(run, slabs, sender);
            for storer in storers {
                match storer.join() {
                    Ok(stored) => stored?,
                    Err(panic) => std::panic::resume_unwind(panic),
                }
            }
            read
        })
    }

    /// Ends early, and without an error of its own, once a batch could not be stored.
    fn read_slabs(&self, run: &Run, slabs: &[u64], batches: SyncSender<Batch>) -> Result<()> {
        for &number in slabs {
            let slab = self.plan.slab(number);
            let count = self.plan.batch_count(&slab);
            let open = Arc::new(OpenSlab {
                batches_left: AtomicU64::new(count),
                outcome: OnceLock::new(),
            });
            let mut reader = SlabReader {
                transfer: self,
                slab: &slab,
                kept: HashMap::new(),
                versions: Versions::default(),
                largest_id: 0,
            };
            for (region, batch_number) in self.plan.batches(&slab).zip(1..) {
                let pieces = reader.pieces_of(&region, run)?;
                if batch_number == count {
                    let mark = self.mark_with(number, &reader.versions)?;
                    open.outcome.get_or_init(|| (mark, reader.largest_id));
                }
                let batch = Batch {
                    region,
                    pieces,
                    slab: open.clone(),
                };
                if run.has_failed.load(Ordering::Relaxed) || batches.send(batch).is_err() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Gives the piece, and the largest id in it.
    fn read_piece(&self, region: &Region, run: &Run, versions: &Versions) -> Result<(Piece, u64)> {
        let mut slot = run.slots.take()?;
        let tracks_ids = self.array.description().tracks_largest_id;
        let ids = tracks_ids.then_some(self.frame.dtype());
        let mut sheet = slot.sheet(self.resources, ids);
        let mut is_stored = true;
        if self.frame.block_voxels() == 1 {
            is_stored = self.input.read(&self.frame, region, &mut sheet, versions)?;
        } else {
            self.read_reduced(region, &mut sheet, versions)?;
        }
        let largest_id = sheet.largest_id();
        run.progress.inc(self.frame.bytes(region) / 2);
        let piece = is_stored.then(|| Arc::new(slot.into_filled(self.frame.selection(region))));
        Ok((piece, largest_id))
    }

    /// The voxels that a piece is reduced from wait in a spill file if they are many.
    fn read_reduced(&self, region: &Region, out: &mut Sheet, versions: &Versions) -> Result<()> {
        let (frame, size) = (&self.frame, self.frame.dtype().size());
        let source = frame.source_of(region);
        let (mut memory, file);
        let mut unreduced = if frame.bytes(&source) > self.resources.quarter() {
            file = self.resources.spill_file()?;
            Sheet::in_file(&file, self.resources)
        } else {
            memory = buffer(frame.bytes(&source))?;
            Sheet::in_memory(&mut memory, self.resources)
        };
        self.input.read(frame, &source, &mut unreduced, versions)?;
        for band in bands(region, (BAND_VOXELS / frame.block_voxels()).max(1)) {
            let needed = frame.source_of(&band);
            let mut voxels = buffer(frame.bytes(&needed))?;
            for plane in frame.planes(&needed) {
                let wanted = Selection::of_region(&plane).lattice();
                if let Some(part) = dense(&source, size).restrict(&wanted) {
                    unreduced.get(part, &dense(&needed, size), &mut voxels)?;
                }
            }
            out.put(frame.offset(region, &band), frame.bytes(&band), |out| {
                frame.reduction.apply(&needed, &voxels, &band, out);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn store_batches(&self, run: &Run, batches: &Mutex<Receiver<Batch>>) -> Result<()> {
        loop {
            let Ok(batch) = batches.lock().recv() else {
                return Ok(());
            };
            if let Err(error) = self.store(batch, run) {
                run.has_failed.store(true, Ordering::Relaxed);
                return Err(error);
            }
        }
    }

    fn store(&self, batch: Batch, run: &Run) -> Result<()> {
        let region = self.frame.in_array_order(&batch.region);
        let has_gaps = batch.pieces.iter().any(|(_, piece)| piece.is_none());
        let mut blank = None;
        if has_gaps && run.may_hold_voxels && self.holds_any_object(&region)? {
            let voxels = self.plan.piece_bytes() as usize / self.frame.fill.len();
            blank = Some(Bytes::from(self.frame.fill.repeat(voxels)));
        }
        let mut patches = Vec::new();
        for (extent, piece) in &batch.pieces {
            let patch = match (piece, &blank) {
                (Some(filled), _) => filled.patch.clone(),
                (None, Some(blank)) => {
                    Patch::in_memory(self.frame.selection(extent), blank.clone())
                }
                (None, None) => continue,
            };
            patches.extend(patch.within(&region));
        }
        run.volume.store(&patches)?;
        run.progress.inc(self.frame.bytes(&batch.region) / 2);
        if batch.slab.batches_left.fetch_sub(1, Ordering::AcqRel) == 1
            && let Some(&(mark, largest_id)) = batch.slab.outcome.get()
        {
            (run.slab_stored)(mark, largest_id)?;
        }
        Ok(())
    }

    /// `region` has the array's axes.
    fn holds_any_object(&self, region: &Region) -> Result<bool> {
        let description = self.array.description();
        let Some(grid) = description.object_grid() else {
            return Ok(true);
        };
        let objects: Vec<Position> = grid.cells_of(region).positions().collect();
        let threads = if self.array.is_remote() {
            REMOTE_READERS
        } else {
            1
        };
        let versions = fan_out(threads, &objects, |object| self.array.version(object));
        let versions = versions.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(versions.iter().any(Option::is_some))
    }
}

/// Reads the pieces of one slab, batch by batch.
struct SlabReader<'a> {
    transfer: &'a Transfer<'a>,
    slab: &'a Region,
    /// The pieces that later batches need too.
    kept: HashMap<Region, Piece>,
    versions: Versions,
    largest_id: u64,
}

impl SlabReader<'_> {
    fn pieces_of(&mut self, batch: &Region, run: &Run) -> Result<Vec<(Region, Piece)>> {
        let transfer = self.transfer;
        let (mut pieces, mut unread) = (Vec::new(), Vec::new());
        for region in transfer.plan.pieces(batch, self.slab) {
            match self.kept.remove(&region) {
                Some(piece) => pieces.push((region, piece)),
                None => unread.push(region),
            }
        }
        // After a failure the rest is passed over, since each piece may wait for a dead server.
        let has_failed = AtomicBool::new(false);
        let read = fan_out(transfer.readers, &unread, |region| {
            if has_failed.load(Ordering::Relaxed) {
                return Ok((None, 0));
            }
            let outcome = transfer.read_piece(region, run, &self.versions);
            outcome.inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
        });
        for (region, outcome) in unread.into_iter().zip(read) {
            let (piece, largest_id) = outcome?;
            self.largest_id = self.largest_id.max(largest_id);
            pieces.push((region, piece));
        }
        for (region, piece) in &pieces {
            if Plan::is_needed_after(region, batch) {
                self.kept.insert(region.clone(), piece.clone());
            }
        }
        Ok(pieces)
    }
}
