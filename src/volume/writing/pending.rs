//! The commits of a dataset that are not published yet, indexed by the objects that they change.
//!
//! Every change of state is logged in the journal under the same lock that makes it, so the log
//! has the same order as the changes. No operation looks at more than the objects that it
//! concerns: a schedule, sorted by time, tells which are due.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Overlay;
use super::commit::{Commit, Piece, Provenance};
use super::waiting::{Plan, Waiting};
use crate::budget::{Budget, Reservation, Use};
use crate::error::Result;
use crate::index::{Lattice, Position};
use crate::storage::{Receipt, Version};
use crate::volume::journal::Journal;
use crate::volume::journal::format::{Base, CommitEntry, CommitSet, Entry, Replaced};
use crate::volume::metadata::OpenArray;

/// Each time that an object is published incomplete, its next wait is twice as long. Otherwise a
/// slow writer would rewrite a deep shard once for every slice.
const MOST_DOUBLINGS: u32 = 7;
/// For how many objects that is remembered.
const MOST_DOUBLED: usize = 1 << 16;
/// How long after a failure `out` records are tried again.
const RECORD_RETRY: Duration = Duration::from_secs(2);

/// Which objects a round of publishing takes.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    /// Those that are complete, idle, recovered or to be tried again.
    Due,
    All,
    Within(&'a Lattice),
}

/// How much is pending.
#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub(super) bytes: u64,
    pub(super) objects: u64,
    /// The time of the oldest commit.
    pub(super) oldest: Option<u64>,
}

pub(in crate::volume) struct Pending {
    state: Mutex<State>,
}

struct State {
    objects: HashMap<Position, Waiting, foldhash::fast::RandomState>,
    /// Every unsettled commit, by time.
    commits: BTreeMap<u64, Arc<Commit>>,
    /// When to look at an object again. It may turn out to be due later, but never earlier.
    schedule: BTreeSet<(Instant, Position)>,
    /// Commits that are in the store, and lack only their `out` record.
    unrecorded: BTreeMap<u64, Arc<Commit>>,
    records_due: Instant,
    doublings: HashMap<Position, u32>,
    pieces: usize,
    bytes: u64,
    memory: Reservation,
}

impl Pending {
    pub(in crate::volume) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            state: Mutex::new(State::new(budget.empty(Use::Ranges))),
        }
    }

    pub(in crate::volume) fn is_empty(&self) -> bool {
        self.state.lock().commits.is_empty()
    }

    pub(super) fn backlog(&self) -> Backlog {
        let state = self.state.lock();
        Backlog {
            bytes: state.bytes,
            objects: state.objects.len() as u64,
            oldest: state.commits.keys().next().copied(),
        }
    }

    /// The journals that its commits are in.
    pub(super) fn journals(&self) -> Vec<Arc<Journal>> {
        let mut journals: Vec<Arc<Journal>> = Vec::new();
        for commit in self.state.lock().commits.values() {
            let journal = commit.journal();
            if !journals.iter().any(|other| Arc::ptr_eq(other, journal)) {
                journals.push(journal.clone());
            }
        }
        journals
    }

    pub(in crate::volume) fn overlay(&self, current: &OpenArray, wanted: &Lattice) -> Overlay {
        let mut overlay = Overlay::default();
        let grid = current.cell_grid();
        let state = self.state.lock();
        for cell in grid.cells_touching(wanted) {
            if let Some(waiting) = state.objects.get(&current.object_of_cell(&cell))
                && let Some(part) = wanted.clip(&grid.region(&cell))
            {
                overlay.add(&waiting.pieces, &part);
            }
        }
        overlay
    }

    /// Logs a new commit with the base of each object that it changes, and makes it pending.
    /// `look_up` asks the storage for the bases of objects that have nothing pending.
    pub(super) fn log_and_add(
        &self,
        current: &OpenArray,
        commit: &Arc<Commit>,
        mut entry: CommitEntry,
        look_up: impl Fn(&[Position]) -> Vec<Base>,
    ) -> Result<()> {
        let pieces = commit.pieces(current);
        let mut objects: Vec<&Position> = pieces.iter().map(|(object, _)| object).collect();
        objects.sort_unstable();
        objects.dedup();
        let mut bases = HashMap::new();
        let mut state = self.state.lock();
        // The storage is asked without the lock, and meanwhile more objects may be published.
        loop {
            let mut unknown = Vec::new();
            for &object in &objects {
                if !state.objects.contains_key(object) && !bases.contains_key(object) {
                    unknown.push(object.clone());
                }
            }
            if unknown.is_empty() {
                break;
            }
            let found = MutexGuard::unlocked(&mut state, || look_up(&unknown));
            bases.extend(unknown.into_iter().zip(found));
        }

        let journal = commit.journal();
        let is_in_journal = |piece: &Piece| Arc::ptr_eq(piece.commit.journal(), journal);
        for object in objects {
            let Some(waiting) = state.objects.get(object) else {
                entry.bases.push((object.clone(), bases[object].clone()));
                continue;
            };
            if waiting.pieces.iter().rev().any(is_in_journal) {
                continue;
            }
            // It waits in other journals only, and may be in the middle of being replaced.
            entry.bases.push((object.clone(), waiting.base.clone()));
            for (commits, receipt) in waiting.staged.iter().cloned() {
                let replaced = Replaced {
                    dataset: entry.dataset,
                    object: object.clone(),
                    commits,
                };
                journal.note(&Entry::Staged { replaced, receipt });
            }
        }
        journal.append(&Entry::Commit(entry))?;
        state.add(current, commit, pieces, &bases);
        Ok(())
    }

    /// Adds a commit that is in a journal already. `bases` has each object of `pieces`.
    pub(super) fn add_recovered(
        &self,
        current: &OpenArray,
        commit: &Arc<Commit>,
        pieces: Vec<(Position, Piece)>,
        bases: &HashMap<Position, Base>,
    ) {
        self.state.lock().add(current, commit, pieces, bases);
    }

    /// Lets a provisional commit be published.
    pub(super) fn confirm(&self, current: &OpenArray, commit: &Arc<Commit>) {
        let pieces = commit.pieces(current);
        let mut state = self.state.lock();
        if commit.confirm() {
            for (object, _) in &pieces {
                state.schedule(object);
            }
            state.settle_if_stored(commit);
        }
    }

    /// Takes back a commit if it is still provisional, and says whether it was.
    pub(super) fn withdraw(&self, current: &OpenArray, commit: &Arc<Commit>) -> bool {
        let pieces = commit.pieces(current).into_iter();
        let objects: BTreeSet<Position> = pieces.map(|(object, _)| object).collect();
        let mut state = self.state.lock();
        if !commit.is_provisional() {
            return false;
        }
        for object in &objects {
            state.remove(object, |piece| piece.commit.time == commit.time);
        }
        state.settle(commit);
        true
    }

    /// Whether a round of [`Scope::Due`] may find work.
    pub(super) fn has_due(&self) -> bool {
        let (state, now) = (self.state.lock(), Instant::now());
        state.schedule.first().is_some_and(|(due, _)| *due <= now) || state.has_due_records(now)
    }

    /// The objects in `scope`, sorted.
    pub(super) fn select(&self, current: &OpenArray, scope: Scope) -> Vec<Position> {
        let mut state = self.state.lock();
        let mut objects = match scope {
            Scope::Due => state.take_due(),
            Scope::All => state.objects.keys().cloned().collect(),
            Scope::Within(voxels) => state.objects_within(current, voxels),
        };
        drop(state);
        objects.sort_unstable();
        objects.dedup();
        objects
    }

    /// The rewrites that `objects` call for now.
    pub(super) fn plan(&self, objects: &[Position], scope: Scope) -> Vec<Plan> {
        let state = self.state.lock();
        let mut plans = Vec::new();
        for object in objects {
            if let Some(waiting) = state.objects.get(object)
                && let Some(plan) = waiting.plan(object)
                && (plan.finishes_any || !matches!(scope, Scope::Due))
            {
                plans.push(plan);
            }
        }
        plans
    }

    /// A new version of the object is about to replace the old one.
    pub(super) fn note_staged(&self, object: &Position, commits: &CommitSet, receipt: Receipt) {
        if let Some(waiting) = self.state.lock().objects.get_mut(object) {
            waiting.log(object, commits, |replaced| Entry::Staged {
                replaced,
                receipt: receipt.clone(),
            });
            waiting.staged.push((commits.clone(), receipt));
        }
    }

    /// It has replaced it, so `commits` wait on the object no longer.
    /// Without a `version`, the commits changed nothing, and the object is still absent.
    pub(super) fn note_published(
        &self,
        object: &Position,
        commits: &CommitSet,
        version: Option<Version>,
    ) {
        let mut state = self.state.lock();
        let Some(waiting) = state.objects.get_mut(object) else {
            return;
        };
        waiting.log(object, commits, |replaced| Entry::Published {
            replaced,
            version: version.clone(),
        });
        let base = version.map_or(waiting.base.clone(), Base::Version);
        waiting.note_success(base);
        for piece in state.remove(object, |piece| commits.contains(piece.commit.time)) {
            state.settle_if_stored(&piece.commit);
        }
    }

    pub(super) fn note_failure(&self, object: &Position) {
        let mut state = self.state.lock();
        if let Some(waiting) = state.objects.get_mut(object) {
            waiting.note_failure();
            state.schedule(object);
        }
    }

    /// Leaves the recovered pieces of `object` in their journals. Gives the commits that had no
    /// part held before.
    pub(super) fn hold_recovered(&self, object: &Position) -> Vec<Arc<Commit>> {
        let is_recovered = |piece: &Piece| !matches!(piece.commit.provenance, Provenance::Own);
        let mut state = self.state.lock();
        let mut newly_held = Vec::new();
        for Piece { commit, .. } in state.remove(object, is_recovered) {
            if commit.hold() {
                newly_held.push(commit.clone());
            }
            state.settle_if_stored(&commit);
        }
        newly_held
    }

    /// The commits whose `out` records are to be made now.
    pub(super) fn unrecorded(&self, scope: Scope) -> Vec<Arc<Commit>> {
        let state = self.state.lock();
        if matches!(scope, Scope::Due) && !state.has_due_records(Instant::now()) {
            return Vec::new();
        }
        state.unrecorded.values().cloned().collect()
    }

    pub(super) fn note_recorded(&self, commit: &Commit, has_succeeded: bool) {
        let mut state = self.state.lock();
        if has_succeeded {
            state.settle(commit);
        } else {
            state.records_due = Instant::now() + RECORD_RETRY;
        }
    }

    /// Leaves in their journals, for a later recovery, all commits that `is_left` picks.
    pub(super) fn leave(&self, is_left: impl Fn(&Commit) -> bool) {
        let mut state = self.state.lock();
        let objects: Vec<Position> = state.objects.keys().cloned().collect();
        for object in &objects {
            state.remove(object, |piece| is_left(&piece.commit));
        }
        let commits: Vec<Arc<Commit>> = state.commits.values().cloned().collect();
        for commit in commits.iter().filter(|commit| is_left(commit)) {
            commit.hold();
            state.settle(commit);
        }
    }
}

impl State {
    fn new(memory: Reservation) -> Self {
        Self {
            objects: HashMap::default(),
            commits: BTreeMap::new(),
            schedule: BTreeSet::new(),
            unrecorded: BTreeMap::new(),
            records_due: Instant::now(),
            doublings: HashMap::new(),
            pieces: 0,
            bytes: 0,
            memory,
        }
    }

    fn add(
        &mut self,
        current: &OpenArray,
        commit: &Arc<Commit>,
        mut pieces: Vec<(Position, Piece)>,
        bases: &HashMap<Position, Base>,
    ) {
        let now = Instant::now();
        self.commits.insert(commit.time, commit.clone());
        self.bytes += commit.bytes;
        self.pieces += pieces.len();
        // The sort is stable, so the pieces of one object stay in order.
        pieces.sort_by(|(a, _), (b, _)| a.cmp(b));
        for pieces in pieces.chunk_by(|(a, _), (b, _)| a == b) {
            let object = &pieces[0].0;
            let waiting = self.objects.entry(object.clone()).or_insert_with(|| {
                // An object that is no box is never known to be complete.
                let grid = current.object_grid.as_ref();
                let voxels = grid.map_or(u64::MAX, |grid| grid.region(object).count());
                Waiting::new(bases[object].clone(), voxels)
            });
            for (_, piece) in pieces {
                commit.count_piece();
                waiting.add(piece.clone(), now);
            }
            self.schedule(object);
        }
        self.settle_if_stored(commit);
        self.charge_memory();
    }

    /// Takes pieces off an object, which is forgotten with its last.
    fn remove(&mut self, object: &Position, is_removed: impl Fn(&Piece) -> bool) -> Vec<Piece> {
        let Some(waiting) = self.objects.get_mut(object) else {
            return Vec::new();
        };
        let removed = waiting.remove(is_removed);
        for piece in &removed {
            piece.commit.uncount_piece();
        }
        self.pieces -= removed.len();
        if waiting.pieces.is_empty() {
            if let Some(scheduled) = waiting.scheduled {
                self.schedule.remove(&(scheduled, object.clone()));
            }
            self.objects.remove(object);
            if self.objects.len() < self.objects.capacity() / 8 {
                self.objects.shrink_to(2 * self.objects.len());
            }
        } else {
            self.schedule(object);
        }
        self.charge_memory();
        removed
    }

    fn charge_memory(&mut self) {
        // Tables and lists have room to spare, so their elements count one and a half times.
        let object = size_of::<(Position, Waiting)>() + size_of::<(Instant, Position)>() + 64;
        let bytes = self.objects.len() * object + self.pieces * size_of::<Piece>();
        self.memory.resize(bytes as u64 * 3 / 2);
    }

    /// Settles a commit that waits on no object, or queues it for its `out` record.
    fn settle_if_stored(&mut self, commit: &Arc<Commit>) {
        if commit.has_pieces() || commit.is_provisional() {
            return;
        }
        if commit.record().is_some() {
            self.unrecorded.insert(commit.time, commit.clone());
        } else {
            self.settle(commit);
        }
    }

    fn settle(&mut self, commit: &Commit) {
        self.unrecorded.remove(&commit.time);
        if self.commits.remove(&commit.time).is_some() {
            self.bytes -= commit.bytes;
            commit.settle();
        }
    }

    fn has_due_records(&self, now: Instant) -> bool {
        !self.unrecorded.is_empty() && self.records_due <= now
    }

    /// Sees to it that the object is looked at when it is due, or before.
    fn schedule(&mut self, object: &Position) {
        let Some(waiting) = self.objects.get_mut(object) else {
            return;
        };
        let due = waiting.due(self.doublings.get(object).copied().unwrap_or(0));
        if waiting.scheduled.is_some_and(|scheduled| scheduled <= due) {
            return;
        }
        if let Some(later) = waiting.scheduled.replace(due) {
            self.schedule.remove(&(later, object.clone()));
        }
        self.schedule.insert((due, object.clone()));
    }

    /// Takes the objects that are due off the schedule. Whatever happens to one next puts it back.
    fn take_due(&mut self) -> Vec<Position> {
        if self.doublings.len() > MOST_DOUBLED {
            self.doublings = HashMap::new();
        }
        let now = Instant::now();
        let mut objects = Vec::new();
        while self.schedule.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, object)) = self.schedule.pop_first()
            && let Some(waiting) = self.objects.get_mut(&object)
        {
            waiting.scheduled = None;
            let doublings = self.doublings.get(&object).copied().unwrap_or(0);
            if waiting.due(doublings) > now {
                self.schedule(&object);
                continue;
            }
            if waiting.is_complete() {
                self.doublings.remove(&object);
            } else {
                let doublings = MOST_DOUBLINGS.min(doublings + 1);
                self.doublings.insert(object.clone(), doublings);
            }
            objects.push(object);
        }
        objects
    }

    /// Goes through the cells of `voxels` or through the waiting objects, whichever are fewer.
    fn objects_within(&self, current: &OpenArray, voxels: &Lattice) -> Vec<Position> {
        let grid = current.cell_grid();
        let mut objects: Vec<Position>;
        if grid.cells_of(&voxels.bounds()).count() <= self.objects.len() as u64 {
            let cells = grid.cells_touching(voxels);
            objects = cells.map(|cell| current.object_of_cell(&cell)).collect();
            objects.retain(|object| self.objects.contains_key(object));
        } else {
            objects = self.objects.keys().cloned().collect();
            objects.retain(|object| current.part_in_object(voxels, object).is_some());
        }
        objects
    }
}
