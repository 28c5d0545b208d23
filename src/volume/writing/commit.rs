//! A commit, and making one: the step after which written voxels survive the daemon.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Patch;
use crate::budget::{Reservation, Use};
use crate::error::{Error, Result};
use crate::format::Identity;
use crate::index::{Position, Region};
use crate::storage::Deadline;
use crate::volume::dataset::Dataset;
use crate::volume::engine::REMOTE_REQUESTS;
use crate::volume::fan_out;
use crate::volume::journal::format::{Base, CommitEntry, DatasetEntry, Entry};
use crate::volume::journal::{Journal, Payload, Written};
use crate::volume::metadata::OpenArray;
use crate::volume::records::out::ExpectedRecord;

pub(crate) struct NewCommit<'a> {
    /// The name in the mount, for messages.
    pub(crate) file: &'a str,
    pub(crate) payload: &'a Arc<Payload>,
    /// It may be empty if there is an `out` record to make.
    pub(crate) written: Vec<Written>,
    /// The `out` name and the box to record under it.
    pub(crate) out: Option<(String, Region)>,
    /// Its save may yet go on or fail. Readers see it and recovery replays it, but it is not
    /// published until it is confirmed, and can be withdrawn until then.
    pub(crate) is_provisional: bool,
}

/// Collects why recovered commits had to be held back when they were due to be published.
pub(super) type Overtaken = Arc<Mutex<Vec<Error>>>;

/// How a commit came to be pending.
pub(super) enum Provenance {
    /// This mount made it. It goes over whatever others have written, as the later write.
    Own,
    /// A dead mount left it. It may go only into the versions of its objects that recovery saw,
    /// since any later change to them is newer work.
    Recovered(Overtaken),
    /// `recover --apply` publishes it, over newer work if need be.
    Forced,
}

/// What one `close`, `fsync` or `rename` added to the journal.
///
/// Its flags and its count change only under the lock of its dataset's `Pending`.
pub(crate) struct Commit {
    pub(super) time: u64,
    pub(super) file: String,
    /// The dataset's number in this process, and in the commit's journal.
    pub(super) dataset: u64,
    pub(super) dataset_in_journal: u64,
    pub(super) provenance: Provenance,
    pub(super) patches: Vec<Arc<Patch>>,
    /// Of voxels.
    pub(super) bytes: u64,
    payload: Arc<Payload>,
    record: Mutex<Option<Arc<ExpectedRecord>>>,
    is_provisional: AtomicBool,
    is_held: AtomicBool,
    /// How many of its pieces wait on objects.
    pieces: AtomicUsize,
    _memory: Reservation,
}

impl Commit {
    pub(super) fn new(
        dataset: &Dataset,
        entry: &CommitEntry,
        payload: Arc<Payload>,
        provenance: Provenance,
        is_provisional: bool,
    ) -> Arc<Self> {
        payload.pin();
        let mut patches = Vec::with_capacity(entry.written.len());
        let mut voxels = 0;
        for written in &entry.written {
            let selection = written.selection.clone();
            voxels += selection.count();
            let patch = Patch::in_journal(selection, payload.clone(), written.offset);
            patches.push(Arc::new(patch));
        }
        let record = entry.out.clone().map(|(name, start, end)| {
            Arc::new(dataset.out_records(&name).expect(Region { start, end }))
        });
        // Each allocation is counted with a few words for the allocator.
        let memory = size_of::<Self>() + 512 + patches.len() * (size_of::<Patch>() + 48);
        Arc::new(Self {
            time: entry.time,
            file: entry.file.clone(),
            dataset: dataset.number,
            dataset_in_journal: entry.dataset,
            provenance,
            patches,
            bytes: voxels * dataset.metadata.current().item_size() as u64,
            payload,
            record: Mutex::new(record),
            is_provisional: is_provisional.into(),
            is_held: false.into(),
            pieces: 0.into(),
            _memory: dataset.engine.budget.charge(Use::Ranges, memory as u64),
        })
    }

    pub(super) fn journal(&self) -> &Arc<Journal> {
        self.payload.journal()
    }

    pub(super) fn is_provisional(&self) -> bool {
        self.is_provisional.load(Relaxed)
    }

    /// Says whether it was provisional.
    pub(super) fn confirm(&self) -> bool {
        self.is_provisional.swap(false, Relaxed)
    }

    /// The `out` record to make once all its voxels are stored.
    pub(super) fn record(&self) -> Option<Arc<ExpectedRecord>> {
        self.record.lock().clone()
    }

    /// For a commit of which some part will never be stored.
    pub(super) fn cancel_record(&self) {
        self.record.lock().take();
    }

    /// Leaves some part of it in the journal, for `recover` to decide. Says whether that is new.
    pub(super) fn hold(&self) -> bool {
        self.cancel_record();
        !self.is_held.swap(true, Relaxed)
    }

    pub(super) fn count_piece(&self) {
        self.pieces.fetch_add(1, Relaxed);
    }

    pub(super) fn uncount_piece(&self) {
        self.pieces.fetch_sub(1, Relaxed);
    }

    pub(super) fn has_pieces(&self) -> bool {
        self.pieces.load(Relaxed) > 0
    }

    /// Ends its life. Unless some of it is held, the journal no longer keeps it.
    pub(super) fn settle(&self) {
        self.cancel_record();
        if !self.is_held.load(Relaxed) {
            self.journal().note(&Entry::Settled { time: self.time });
            self.payload.unpin();
        }
    }

    /// Each object that it changes, with a piece for each patch that reaches it.
    pub(super) fn pieces(self: &Arc<Self>, current: &OpenArray) -> Vec<(Position, Piece)> {
        let mut pieces = Vec::new();
        for (number, patch) in self.patches.iter().enumerate() {
            for (object, voxels) in current.objects_touching(&patch.lattice) {
                let piece = Piece {
                    commit: self.clone(),
                    patch: number,
                    voxels,
                };
                pieces.push((object, piece));
            }
        }
        pieces
    }
}

/// One patch of a commit, as far as it concerns one object.
#[derive(Clone)]
pub(super) struct Piece {
    pub(super) commit: Arc<Commit>,
    /// Its number among the commit's patches.
    pub(super) patch: usize,
    /// How many of the object's voxels it writes.
    pub(super) voxels: u64,
}

impl Piece {
    pub(super) fn patch(&self) -> &Arc<Patch> {
        &self.commit.patches[self.patch]
    }
}

/// Makes the commits of one dataset, one at a time, so that they are pending in order of time.
#[derive(Default)]
pub(in crate::volume) struct Committer {
    turn: Mutex<()>,
}

impl Committer {
    pub(super) fn commit(
        &self,
        dataset: &Dataset,
        new: &NewCommit,
        next_time: impl FnOnce() -> u64,
    ) -> Result<Arc<Commit>> {
        let _turn = self.turn.lock();
        let (current, identity) = dataset.metadata.identified();
        let journal = new.payload.journal();
        if !journal.knows(dataset.number, &identity) {
            journal.introduce(describe(dataset.number, &current, &identity))?;
        }
        let entry = CommitEntry {
            time: next_time(),
            dataset: dataset.number,
            file: new.file.to_owned(),
            payload: new.payload.number(),
            written: new.written.clone(),
            bases: Vec::new(),
            out: (new.out.clone()).map(|(name, region)| (name, region.start, region.end)),
        };
        let payload = new.payload.clone();
        let commit = Commit::new(
            dataset,
            &entry,
            payload,
            Provenance::Own,
            new.is_provisional,
        );
        let look_up = |objects: &[Position]| look_up_bases(&current, objects);
        if let Err(error) = dataset
            .pending
            .log_and_add(&current, &commit, entry, look_up)
        {
            commit.settle();
            return Err(error);
        }
        Ok(commit)
    }
}

/// What recovery needs to find the dataset again, and to know that it is the same.
fn describe(number: u64, current: &OpenArray, identity: &Identity) -> DatasetEntry {
    let (source, path) = match &current.origin {
        Some(origin) => (origin.source.address(), origin.path.clone()),
        None => (current.array.address(), String::new()),
    };
    DatasetEntry {
        dataset: number,
        source,
        path,
        dtype: current.description().dtype.name().into(),
        fingerprint: current.description().fingerprint(),
        endpoint: identity.location().endpoint.clone(),
        identity: Some(identity.clone()),
    }
}

/// The present state of each object. A commit must neither fail nor wait long for want of a server.
fn look_up_bases(current: &OpenArray, objects: &[Position]) -> Vec<Base> {
    let is_remote = current.array.is_remote();
    let requests = if is_remote { REMOTE_REQUESTS } else { 1 };
    let deadline = Deadline::brief();
    let is_down = AtomicBool::new(false);
    fan_out(requests, objects, |object| {
        if is_down.load(Relaxed) {
            return Base::Unknown;
        }
        let sink = current.array.sink();
        let located = sink.and_then(|sink| sink.locate_by(object, &deadline));
        match located.and_then(|located| Base::of(&*current.array, object, &located)) {
            Ok(base) => base,
            Err(_) => {
                is_down.store(is_remote, Relaxed);
                Base::Unknown
            }
        }
    })
}
