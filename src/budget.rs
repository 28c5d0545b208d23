//! The one memory budget. Everything that grows with use holds a [`Reservation`] from it.
//!
//! The limit comes from `--cache-size`. Cached voxels fill what nobody else needs, and are evicted
//! when somebody does. Every other [`Use`] has a largest share, so that none can starve the cache.
//! There are three ways to get memory:
//!
//! - [`Budget::try_reserve`] evicts if it must, and never waits. It suits a caller that has another
//!   way: to use the disk, to forget something of its own, or to skip a prefetch.
//! - [`Account::reserve`] waits. It is for work that ends by itself, such as coding a chunk.
//! - [`Budget::charge`] always succeeds. It is for memory that is already in use; its owner
//!   must shrink when it passes its share.
//!
//! Lock order: the budget's lock is innermost, and is not held while evicting. So any lock may be
//! held while reserving, but for those of a [`Reclaim`] itself.

mod allocator;
mod indexes;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

pub(crate) use allocator::{release_free_memory, tune_allocator};
pub(crate) use indexes::Indexes;

/// How long an idle account waits while no other account gives anything back. The others may be
/// stuck on storage that does not answer, so it then goes over the limit.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long it waits while the others keep working, and so may never leave it enough room.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// What memory is reserved for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    /// Clean voxels, and spare buffers for them.
    Cached,
    /// What the cache knows of chunks that are absent or spilled.
    Bookkeeping,
    /// Chunks in the hands of decoders and encoders.
    Work,
    /// Encoded chunks that wait for the rest of their object.
    Staged,
    /// The bookkeeping of writes that are not published yet.
    Ranges,
    /// Names that the kernel has looked up.
    Names,
    /// Parsed shard indexes, chunk indexes and image directories.
    Indexes,
}

const USES: usize = Use::Indexes as usize + 1;

/// Holds memory that it can give up at any time.
pub(crate) trait Reclaim: Send + Sync {
    /// Drops reservations of about `bytes`, and says whether it dropped any.
    fn reclaim(&self, bytes: u64) -> bool;
}

pub(crate) struct Budget {
    limit: u64,
    state: Mutex<State>,
    released: Condvar,
    reclaimers: RwLock<Vec<Weak<dyn Reclaim>>>,
}

struct State {
    used: [u64; USES],
    peak: u64,
    /// The part of `used` that accounts hold, and that will therefore come back.
    in_accounts: u64,
    /// When an account last took or returned memory.
    last_progress: Instant,
}

impl State {
    fn total(&self) -> u64 {
        self.used.iter().sum()
    }

    fn add(&mut self, purpose: Use, bytes: u64) {
        self.used[purpose as usize] += bytes;
        self.peak = self.peak.max(self.total());
    }
}

impl Budget {
    /// A large cache leaves some of its size unused, for the freed memory that the allocator keeps
    /// when names, encoded chunks and voxels take turns in it.
    pub(crate) fn for_cache_size(bytes: u64) -> Arc<Self> {
        let unused = (bytes.saturating_sub(128 << 20) / 4).min(64 << 20);
        Self::new(bytes - unused)
    }

    pub(crate) fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self {
            limit,
            state: Mutex::new(State {
                used: [0; USES],
                peak: 0,
                in_accounts: 0,
                last_progress: Instant::now(),
            }),
            released: Condvar::new(),
            reclaimers: RwLock::default(),
        })
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    /// The most that `purpose` may take.
    pub(crate) fn share(&self, purpose: Use) -> u64 {
        match purpose {
            Use::Cached | Use::Work => self.limit,
            Use::Staged | Use::Bookkeeping => self.limit / 3,
            Use::Ranges | Use::Names | Use::Indexes => self.limit / 8,
        }
    }

    pub(crate) fn used(&self, purpose: Use) -> u64 {
        self.state.lock().used[purpose as usize]
    }

    /// What the lasting uses leave to cached voxels and to work.
    pub(crate) fn room_for_voxels(&self) -> u64 {
        let state = self.state.lock();
        let voxels = state.used[Use::Cached as usize] + state.used[Use::Work as usize];
        self.limit.saturating_sub(state.total() - voxels)
    }

    /// The most that was ever reserved at once.
    #[cfg(test)]
    pub(crate) fn peak(&self) -> u64 {
        self.state.lock().peak
    }

    /// Reclaimers are asked in the order in which they were added.
    pub(crate) fn add_reclaimer(&self, reclaimer: Weak<dyn Reclaim>) {
        self.reclaimers.write().push(reclaimer);
    }

    /// A reservation of no bytes, to be resized.
    pub(crate) fn empty(self: &Arc<Self>, purpose: Use) -> Reservation {
        Reservation {
            budget: self.clone(),
            purpose,
            bytes: 0,
            account: None,
        }
    }

    /// `None` if `purpose` would pass its share, or if too little can be evicted.
    pub(crate) fn try_reserve(self: &Arc<Self>, purpose: Use, bytes: u64) -> Option<Reservation> {
        let mut reservation = self.empty(purpose);
        reservation.try_resize(bytes).then_some(reservation)
    }

    /// Reserves even beyond the limit, after evicting what it can.
    pub(crate) fn charge(self: &Arc<Self>, purpose: Use, bytes: u64) -> Reservation {
        let mut reservation = self.empty(purpose);
        reservation.resize(bytes);
        reservation
    }

    /// One for each dataset's reads, and one for its writes.
    pub(crate) fn account(self: &Arc<Self>) -> Account {
        Account {
            budget: self.clone(),
            held: Arc::default(),
        }
    }

    /// Adds `bytes` to `purpose` if they fit in its share and, after evicting, in the limit.
    fn try_add(&self, purpose: Use, bytes: u64) -> bool {
        loop {
            let mut state = self.state.lock();
            if state.used[purpose as usize].saturating_add(bytes) > self.share(purpose) {
                return false;
            }
            let lacking = state
                .total()
                .saturating_add(bytes)
                .saturating_sub(self.limit);
            if lacking == 0 {
                state.add(purpose, bytes);
                return true;
            }
            drop(state);
            if !self.reclaim(lacking) {
                return false;
            }
        }
    }

    /// Evicts until `bytes` more would fit, or nothing is left to evict.
    fn make_room(&self, bytes: u64) {
        loop {
            let wanted = self.state.lock().total().saturating_add(bytes);
            if wanted <= self.limit || !self.reclaim(wanted - self.limit) {
                return;
            }
        }
    }

    fn reclaim(&self, bytes: u64) -> bool {
        let reclaimers = self.reclaimers.read_recursive();
        reclaimers
            .iter()
            .filter_map(Weak::upgrade)
            .any(|reclaimer| reclaimer.reclaim(bytes))
    }
}

/// The memory for one dataset's work. Datasets have an account each, so that one whose storage
/// stalls holds at most half of the budget, or one reservation, and nobody waits long for it.
#[derive(Clone)]
pub(crate) struct Account {
    budget: Arc<Budget>,
    /// Changed only under the budget's lock.
    held: Arc<AtomicU64>,
}

impl Account {
    /// Waits until `bytes` fit. More than can ever fit is granted once no other work is under way,
    /// or after [`LONGEST_WAIT`].
    ///
    /// The caller must hold no other reservation of this account, or it may wait for itself. To
    /// get more in the middle of a job, use [`Reservation::resize`].
    pub(crate) fn reserve(&self, bytes: u64) -> Reservation {
        let began = Instant::now();
        loop {
            if let Some(reservation) = self.reserve_waiting_since(bytes, began) {
                return reservation;
            }
        }
    }

    /// One try for a caller that has waited since `began`. Gives `None` after a short wait.
    fn reserve_waiting_since(&self, bytes: u64, began: Instant) -> Option<Reservation> {
        if let Some(reservation) = self.try_reserve(bytes) {
            return Some(reservation);
        }
        let mut state = self.budget.state.lock();
        let others_are_stuck = began.max(state.last_progress).elapsed() >= PATIENCE;
        let has_waited_long = began.elapsed() >= LONGEST_WAIT;
        // Of the accounts that have waited long, one at a time passes the limit.
        let is_overdue = |state: &State| {
            others_are_stuck || (has_waited_long && state.in_accounts <= self.budget.limit)
        };
        if self.held.load(Relaxed) == 0 && (state.in_accounts == 0 || is_overdue(&state)) {
            MutexGuard::unlocked(&mut state, || self.budget.make_room(bytes));
        }
        // What could not be evicted is in the hands of readers, who will soon let go of it.
        let is_in_use = state.used[Use::Cached as usize] >= (self.budget.limit / 2).max(1);
        let is_alone = state.in_accounts == 0 && !is_in_use;
        if self.held.load(Relaxed) == 0 && (is_alone || is_overdue(&state)) {
            return Some(self.grant(&mut state, bytes));
        }
        // The timeout also notices memory that has become evictable, which wakes nobody.
        self.budget.released.wait_for(&mut state, PATIENCE / 25);
        None
    }

    /// Never waits, and never passes the limit.
    pub(crate) fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        let budget = &self.budget;
        loop {
            let mut state = budget.state.lock();
            let held = self.held.load(Relaxed);
            if held > 0 && held.saturating_add(bytes) > budget.limit / 2 {
                return None;
            }
            // Evicting would only cost the others their cache.
            if state.in_accounts.saturating_add(bytes) > budget.limit {
                return None;
            }
            let lacking = state
                .total()
                .saturating_add(bytes)
                .saturating_sub(budget.limit);
            if lacking == 0 {
                return Some(self.grant(&mut state, bytes));
            }
            drop(state);
            if !budget.reclaim(lacking) {
                return None;
            }
        }
    }

    fn grant(&self, state: &mut State, bytes: u64) -> Reservation {
        state.add(Use::Work, bytes);
        state.in_accounts += bytes;
        state.last_progress = Instant::now();
        self.held.fetch_add(bytes, Relaxed);
        Reservation {
            budget: self.budget.clone(),
            purpose: Use::Work,
            bytes,
            account: Some(self.held.clone()),
        }
    }
}

/// Bytes of the budget, which go back when this is dropped.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    purpose: Use,
    bytes: u64,
    account: Option<Arc<AtomicU64>>,
}

impl Reservation {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Grows as [`Budget::try_reserve`] does, and says whether it could. Shrinking always works.
    pub(crate) fn try_resize(&mut self, bytes: u64) -> bool {
        if bytes <= self.bytes {
            self.release(self.bytes - bytes);
        } else if self.budget.try_add(self.purpose, bytes - self.bytes) {
            self.note_growth(bytes - self.bytes);
        }
        self.bytes == bytes
    }

    /// Grows as [`Budget::charge`] does, or shrinks.
    pub(crate) fn resize(&mut self, bytes: u64) {
        if bytes <= self.bytes {
            self.release(self.bytes - bytes);
            return;
        }
        let more = bytes - self.bytes;
        self.budget.make_room(more);
        self.budget.state.lock().add(self.purpose, more);
        self.note_growth(more);
    }

    /// Grows only into memory that is free, and so evicts nothing. A [`Reclaim`] may call this
    /// under its own lock.
    pub(crate) fn grow_into_free(&mut self, more: u64) -> bool {
        let mut state = self.budget.state.lock();
        if state.total().saturating_add(more) > self.budget.limit {
            return false;
        }
        state.add(self.purpose, more);
        drop(state);
        self.note_growth(more);
        true
    }

    /// Moves up to `bytes` into a reservation for `purpose`, outside any account. This is how work
    /// pays for a result that outlives it.
    pub(crate) fn split_off(&mut self, purpose: Use, bytes: u64) -> Reservation {
        let mut part = self.budget.empty(purpose);
        part.bytes = bytes.min(self.bytes);
        let budget = self.budget.clone();
        let mut state = budget.state.lock();
        self.subtract(&mut state, part.bytes);
        state.add(purpose, part.bytes);
        part
    }

    fn note_growth(&mut self, more: u64) {
        self.bytes += more;
        if let Some(held) = &self.account {
            let mut state = self.budget.state.lock();
            state.in_accounts += more;
            held.fetch_add(more, Relaxed);
        }
    }

    fn release(&mut self, bytes: u64) {
        if bytes > 0 {
            let budget = self.budget.clone();
            self.subtract(&mut budget.state.lock(), bytes);
        }
    }

    fn subtract(&mut self, state: &mut State, bytes: u64) {
        self.bytes -= bytes;
        state.used[self.purpose as usize] -= bytes;
        if let Some(held) = &self.account {
            held.fetch_sub(bytes, Relaxed);
            state.in_accounts -= bytes;
            state.last_progress = Instant::now();
        }
        self.budget.released.notify_all();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Reclaim for Mutex<Vec<Reservation>> {
        fn reclaim(&self, _: u64) -> bool {
            // Dropped under the lock, so that an empty list means that all of it is given back.
            let mut pieces = self.lock();
            pieces.pop().is_some()
        }
    }

    /// A budget of 800 bytes, all of them cached in pieces of 100.
    fn full_budget() -> (Arc<Budget>, Arc<dyn Reclaim>) {
        let budget = Budget::new(800);
        let pieces: Vec<_> = (0..8).map(|_| budget.charge(Use::Cached, 100)).collect();
        let cache: Arc<dyn Reclaim> = Arc::new(Mutex::new(pieces));
        budget.add_reclaimer(Arc::downgrade(&cache));
        (budget, cache)
    }

    #[test]
    fn other_uses_evict_the_cache_up_to_their_share() {
        let (budget, _cache) = full_budget();
        let mut staged = budget.try_reserve(Use::Staged, 150).unwrap();
        assert_eq!(budget.used(Use::Cached), 600);
        assert!(!staged.try_resize(300));
        assert!(budget.try_reserve(Use::Names, 101).is_none());
        assert_eq!((budget.used(Use::Cached), staged.bytes()), (600, 150));

        let names = budget.charge(Use::Names, 101);
        assert_eq!(budget.used(Use::Names), 101);
        drop(names);
        assert_eq!(budget.used(Use::Names), 0);
        assert_eq!(budget.peak(), 800);
    }

    #[test]
    fn work_larger_than_the_budget_runs_alone() {
        let (budget, _cache) = full_budget();
        let account = budget.account();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50).map(|_| account.reserve(1000).bytes()).sum::<u64>());
            }
        });
        assert_eq!((budget.peak(), budget.used(Use::Work)), (1000, 0));
    }

    #[test]
    fn work_larger_than_the_budget_evicts_only_when_its_turn_has_come() {
        let (budget, _cache) = full_budget();
        let (busy, large) = (budget.account(), budget.account());
        let _work = busy.reserve(100);
        // The busy account never seems stuck, however slowly this test runs.
        let later = Instant::now() + Duration::from_secs(3600);
        budget.state.lock().last_progress = later;
        assert!(large.reserve_waiting_since(1000, later).is_none());
        assert_eq!(budget.used(Use::Cached), 700);

        let long_ago = Instant::now() - LONGEST_WAIT;
        let granted = large.reserve_waiting_since(1000, long_ago);
        assert!(granted.is_some());
        assert_eq!(budget.used(Use::Cached), 0);

        budget.state.lock().last_progress = later;
        let third = budget.account();
        assert!(third.reserve_waiting_since(1000, long_ago).is_none());
    }

    #[test]
    fn a_stalled_account_leaves_room_for_others() {
        let (budget, _cache) = full_budget();
        let (stalled, healthy) = (budget.account(), budget.account());
        let mut held = stalled.reserve(400);
        assert!(stalled.try_reserve(1).is_none());
        assert!(healthy.try_reserve(400).is_some());
        held.resize(800);
        assert!(healthy.try_reserve(400).is_none());
        assert_eq!(healthy.reserve(400).bytes(), 400);
    }

    #[test]
    fn a_result_leaves_the_account_that_paid_for_it() {
        let budget = Budget::new(800);
        let account = budget.account();
        let result = account.reserve(400).split_off(Use::Cached, 300);
        assert_eq!((budget.used(Use::Work), budget.used(Use::Cached)), (0, 300));
        assert!(account.try_reserve(500).is_some());
        drop(result);
        assert_eq!(budget.used(Use::Cached), 0);
    }
}
