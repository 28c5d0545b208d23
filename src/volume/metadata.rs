//! Watching a dataset's metadata, and following the dataset as it grows.
//!
//! Each check reads the metadata again, and has [`Identity`] judge it. New attributes change
//! nothing. A larger shape makes a new [`OpenArray`], through which all volumes then read and write,
//! because some formats name and size their edge chunks by the shape. Anything else is another
//! dataset: from then on this one is `Stale`, and its unpublished writes stay in the journal.
//!
//! The storage is asked without the lock. A check whose result comes after another's is repeated,
//! or an old reading would look like a dataset that has shrunk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::Changes;
use super::reading::{Reader, Readers};
use crate::error::{Kind, Result, fail};
use crate::format::{Array, Continuity, Description, Identity, Node, Source};
use crate::index::{Grid, Lattice, Position};
use crate::storage::Deadline;

/// Gathering evidence takes several requests, so a server is not asked for it after every write.
const REMOTE_EVIDENCE_AGE: Duration = Duration::from_secs(5);

/// Where a dataset was found, and is looked for again.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) source: Source,
    pub(super) path: String,
}

impl Origin {
    fn open(&self, deadline: Option<&Deadline>) -> Result<Arc<dyn Array>> {
        let node = match deadline {
            Some(deadline) => self.source.with_deadline(deadline).node(&self.path)?,
            None => self.source.node(&self.path)?,
        };
        match node {
            Some(Node::Array(array)) => Ok(array),
            // It may be in the middle of being rewritten, so this verdict is not final.
            Some(Node::Broken(error)) => fail!(Stale, "{error}"),
            _ => fail!(
                Stale,
                "{}: this dataset is gone from the store",
                crate::storage::join(&self.source.address(), &self.path)
            ),
        }
    }
}

/// The dataset in one shape: its array, and the reader that caches it.
pub(super) struct OpenArray {
    pub(super) array: Arc<dyn Array>,
    pub(super) reader: Arc<Reader>,
    /// `None` where objects are not boxes.
    pub(super) object_grid: Option<Grid>,
    pub(super) origin: Option<Origin>,
}

impl OpenArray {
    fn new(
        readers: &Arc<Readers>,
        array: &Arc<dyn Array>,
        origin: Option<Origin>,
        refresh: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            array: array.clone(),
            reader: Reader::new(readers, array.clone(), refresh),
            object_grid: array.description().object_grid(),
            origin,
        })
    }

    pub(super) fn description(&self) -> &Description {
        self.array.description()
    }

    pub(super) fn item_size(&self) -> usize {
        self.description().dtype.size()
    }

    pub(super) fn has_one_chunk_per_object(&self) -> bool {
        self.object_grid.as_ref() == Some(&self.description().grid)
    }

    /// A grid whose cells each lie in one object: that of the objects, or else of the chunks.
    pub(super) fn cell_grid(&self) -> &Grid {
        let chunks = &self.description().grid;
        self.object_grid.as_ref().unwrap_or(chunks)
    }

    /// The object that a cell of [`Self::cell_grid`] lies in.
    pub(super) fn object_of_cell(&self, cell: &Position) -> Position {
        match self.object_grid {
            Some(_) => cell.clone(),
            None => self.array.object_of(cell),
        }
    }

    /// The objects that hold voxels of `lattice`, sorted, and how many each holds.
    pub(super) fn objects_touching(&self, lattice: &Lattice) -> Vec<(Position, u64)> {
        let grid = self.cell_grid();
        let cells = grid.cells_touching(lattice).map(|cell| {
            let part = lattice.clip(&grid.region(&cell));
            (cell, part.map_or(0, |part| part.count()))
        });
        if self.object_grid.is_some() {
            return cells.collect();
        }
        let mut objects = BTreeMap::new();
        for (chunk, count) in cells {
            *objects.entry(self.array.object_of(&chunk)).or_default() += count;
        }
        objects.into_iter().collect()
    }

    /// Whether appending sections or time points would put more voxels into `object`.
    pub(super) fn has_room_to_grow(&self, object: &[u64]) -> bool {
        let Some(grid) = &self.object_grid else {
            return false;
        };
        let (region, axes) = (grid.region(object), &self.description().axes);
        (0..axes.len()).any(|axis| {
            !matches!(&*axes[axis].name, "x" | "y" | "c")
                && region.end[axis] == grid.shape[axis]
                && region.end[axis] - region.start[axis] < grid.cell[axis]
        })
    }

    /// All of `lattice` where objects are not boxes.
    pub(super) fn part_in_object(&self, lattice: &Lattice, object: &[u64]) -> Option<Lattice> {
        match &self.object_grid {
            Some(grid) => lattice.clip(&grid.region(object)),
            None => Some(lattice.clone()),
        }
    }
}

pub(super) struct Metadata {
    readers: Arc<Readers>,
    refresh: Duration,
    state: Mutex<State>,
}

struct State {
    current: Arc<OpenArray>,
    /// The newest reading, whose attributes may differ from those of `current`.
    latest: Arc<dyn Array>,
    /// Replaced whenever it changes, so that its address tells whether it has.
    identity: Arc<Identity>,
    /// The identity before any evidence was gathered.
    plain_identity: Identity,
    /// When evidence was last gathered. Only a dataset that is written has any.
    gathered: Option<Instant>,
    checked: Instant,
    is_replaced: bool,
    /// Writes, and the outside changes that earlier readers noticed.
    changes: Changes,
}

/// What became of a fresh reading.
#[derive(PartialEq)]
enum Verdict {
    Accepted,
    AnotherDataset,
    /// Another check finished first.
    Outdated,
}

impl Metadata {
    /// Without an origin, the metadata is taken to stay as it is.
    pub(super) fn new(
        readers: &Arc<Readers>,
        array: &Arc<dyn Array>,
        origin: Option<Origin>,
        refresh: Duration,
    ) -> Self {
        let identity = Identity::of(&**array);
        let state = State {
            current: OpenArray::new(readers, array, origin, refresh),
            latest: array.clone(),
            identity: Arc::new(identity.clone()),
            plain_identity: identity,
            gathered: None,
            checked: Instant::now(),
            is_replaced: false,
            changes: Changes::default(),
        };
        Self {
            readers: readers.clone(),
            refresh,
            state: Mutex::new(state),
        }
    }

    pub(super) fn refresh(&self) -> Duration {
        self.refresh
    }

    pub(super) fn current(&self) -> Arc<OpenArray> {
        self.state.lock().current.clone()
    }

    /// The current array, and the identity that goes with it.
    pub(super) fn identified(&self) -> (Arc<OpenArray>, Arc<Identity>) {
        let state = self.state.lock();
        (state.current.clone(), state.identity.clone())
    }

    pub(super) fn changes(&self) -> Changes {
        let (own, current) = {
            let state = self.state.lock();
            (state.changes, state.current.clone())
        };
        let (count, last) = current.reader.outside_changes();
        Changes {
            count: own.count + count,
            last: own.last.max(last),
        }
    }

    pub(super) fn note_change(&self) {
        self.state.lock().note_change();
    }

    /// Whether it was still the same dataset less than `age` ago.
    pub(super) fn is_fresh(&self, age: Duration) -> bool {
        let state = self.state.lock();
        !state.is_replaced && (state.current.origin.is_none() || state.checked.elapsed() < age)
    }

    pub(super) fn latest(&self) -> Arc<dyn Array> {
        self.state.lock().latest.clone()
    }

    pub(super) fn put_off_checking(&self) {
        self.state.lock().checked = Instant::now();
    }

    /// Reads the metadata again, and gives the array with its latest attributes. `has_writes` says
    /// that unpublished writes are at stake, so that a doubt counts as another dataset.
    pub(super) fn check(
        &self,
        deadline: Option<&Deadline>,
        has_writes: bool,
    ) -> Result<Arc<dyn Array>> {
        loop {
            let (current, known) = self.identified();
            if self.state.lock().is_replaced {
                fail!(
                    Stale,
                    "{}: someone else replaced it, or changed its shape, type or encoding",
                    current.array.address()
                );
            }
            let Some(origin) = &current.origin else {
                return Ok(current.array.clone());
            };
            let array = origin.open(deadline)?;
            match self.judge(&known, &array, origin, has_writes)? {
                Verdict::Accepted => return Ok(array),
                Verdict::AnotherDataset => self.state.lock().is_replaced = true,
                Verdict::Outdated => {}
            }
        }
    }

    /// Whether `array`, which somebody found at the same location, is this dataset.
    pub(super) fn accept(&self, array: &Arc<dyn Array>, origin: &Origin, has_writes: bool) -> bool {
        let known = self.identified().1;
        if let Ok(Verdict::Accepted) = self.judge(&known, array, origin, has_writes) {
            return true;
        }
        // The reading may be older than what is known here, so only a new one can decide.
        let checked = self.check(Some(&Deadline::brief()), has_writes);
        if checked.is_err_and(|error| error.kind() == Kind::Stale) {
            return false;
        }
        let (theirs, current) = (array.description(), self.current());
        let mut lengths = theirs.shape().iter().zip(current.description().shape());
        theirs.layout() == current.description().layout() && lengths.all(|(old, new)| old <= new)
    }

    fn judge(
        &self,
        known: &Arc<Identity>,
        array: &Arc<dyn Array>,
        origin: &Origin,
        has_writes: bool,
    ) -> Result<Verdict> {
        let plain_identity = Identity::of(&**array);
        let (is_unchanged, has_evidence) = {
            let state = self.state.lock();
            let is_unchanged = state.plain_identity == plain_identity;
            (is_unchanged, state.gathered.is_some())
        };
        // In a bucket, only the evidence shows a dataset that was made again within a second.
        let is_continued = (is_unchanged && !has_evidence)
            || match known.compare(&**array)? {
                Continuity::Same | Continuity::Grown => true,
                Continuity::Unknown => !has_writes,
                Continuity::Recreated => false,
            };
        let mut identity = plain_identity.clone();
        if is_continued && !is_unchanged && has_evidence && array.read_only_reason().is_none() {
            identity.gather_evidence(&**array)?;
        }

        let mut state = self.state.lock();
        if !Arc::ptr_eq(&state.identity, known) {
            return Ok(Verdict::Outdated);
        }
        let old = state.current.clone();
        let has_grown = array.description().shape() != old.description().shape();
        // Growth moves chunks to other objects where a hash assigns them.
        if state.is_replaced || !is_continued || (has_grown && old.object_grid.is_none()) {
            return Ok(Verdict::AnotherDataset);
        }
        state.checked = Instant::now();
        let is_writable = |array: &dyn Array| array.read_only_reason().is_none();
        if is_writable(&*old.array) && !is_writable(&**array) && !has_grown {
            // A link from outside a store is read-only. It must not take the place of a real path.
            return Ok(Verdict::Accepted);
        }
        state.latest = array.clone();
        if has_grown || shows_more(&**array, &*old.array) {
            state.changes.count += old.reader.outside_changes().0;
            state.note_change();
            let origin = Some(origin.clone());
            state.current = OpenArray::new(&self.readers, array, origin, self.refresh);
        }
        if !is_unchanged {
            state.identity = Arc::new(identity);
            state.plain_identity = plain_identity;
        }
        Ok(Verdict::Accepted)
    }

    /// Gathers evidence of which dataset this is, before the first write goes to the journal.
    /// Without it the write is still safe, but is sooner held back.
    pub(super) fn gather_first_evidence(&self) {
        if self.state.lock().gathered.is_none() {
            let deadline = Deadline::brief();
            if let Ok(array) = self.check(Some(&deadline), false) {
                self.gather_evidence(&*array, Some(&deadline));
            }
            self.state.lock().gathered = Some(Instant::now());
        }
    }

    /// Gathers it again after publishing, which may have replaced the objects that served as such.
    pub(super) fn renew_evidence(&self, array: &dyn Array) {
        let gathered = self.state.lock().gathered;
        let is_recent = gathered.is_some_and(|when| when.elapsed() < REMOTE_EVIDENCE_AGE);
        if !(is_recent && array.is_remote()) {
            self.gather_evidence(array, None);
            self.state.lock().gathered = Some(Instant::now());
        }
    }

    fn gather_evidence(&self, array: &dyn Array, deadline: Option<&Deadline>) {
        let (current, known) = self.identified();
        let mut identity = Identity::clone(&known);
        if identity.gather_evidence(array).is_err() || identity == *known {
            return;
        }
        // If the metadata has been rewritten meanwhile, the evidence may be another dataset's.
        let Some(Ok(afterwards)) = current.origin.as_ref().map(|origin| origin.open(deadline))
        else {
            return;
        };
        let afterwards = Identity::of(&*afterwards);
        let mut state = self.state.lock();
        if Arc::ptr_eq(&state.identity, &known) && state.plain_identity == afterwards {
            state.identity = Arc::new(identity);
        }
    }
}

impl State {
    fn note_change(&mut self) {
        self.changes.count += 1;
        self.changes.last = Some(SystemTime::now());
    }
}

/// Whether a second path to a dataset suits writing better than the first: only it allows writes,
/// or only it lies in a pyramid, whose other levels have to be marked.
fn shows_more(second: &dyn Array, first: &dyn Array) -> bool {
    let has_pyramid = |array: &dyn Array| array.description().pyramid.is_some();
    second.read_only_reason().is_none()
        && (first.read_only_reason().is_some() || (has_pyramid(second) && !has_pyramid(first)))
}
