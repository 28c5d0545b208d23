//! Spreading work over threads that last, and a limit on busy cores.
//!
//! [`fan_out`] lends its caller's closure to helper threads. Helpers wait a few seconds for the next
//! call before they end. Each place in the code that fans out has helpers of its own: a thread that
//! has coded a chunk keeps the codec's memory, and so the many threads that only make requests must
//! never take a turn at coding.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

const IDLE_LIFE: Duration = Duration::from_secs(5);

/// One call of [`fan_out`], as its helpers see it.
struct Call {
    state: Mutex<CallState>,
    helper_left: Condvar,
}

struct CallState {
    /// `None` once the caller wants no more help. It lives only as long as the call.
    work: Option<&'static (dyn Fn() + Sync)>,
    helpers: usize,
    panic: Option<Box<dyn Any + Send>>,
}

impl Call {
    fn help(&self) {
        let mut state = self.state.lock();
        let Some(work) = state.work else { return };
        state.helpers += 1;
        let outcome = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(work)));
        if let Err(panic) = outcome {
            state.panic = Some(panic);
        }
        state.helpers -= 1;
        self.helper_left.notify_all();
    }

    /// Turns latecomers away, and waits for the helpers that are at work. Gives a panic of theirs.
    fn close(&self) -> Option<Box<dyn Any + Send>> {
        let mut state = self.state.lock();
        state.work = None;
        self.helper_left
            .wait_while(&mut state, |state| state.helpers > 0);
        state.panic.take()
    }
}

/// The helper threads of one place in the code.
#[derive(Default)]
struct Helpers {
    state: Mutex<HelpersState>,
    wanted: Condvar,
}

#[derive(Default)]
struct HelpersState {
    /// A call is here once for each helper that it still wants.
    calls: VecDeque<Arc<Call>>,
    idle: usize,
}

impl Helpers {
    fn of(place: &'static Location<'static>) -> Arc<Self> {
        type ByPlace = HashMap<&'static Location<'static>, Arc<Helpers>>;
        static ALL: LazyLock<Mutex<ByPlace>> = LazyLock::new(Mutex::default);
        ALL.lock().entry(place).or_default().clone()
    }

    fn invite(self: &Arc<Self>, call: &Arc<Call>, count: usize) {
        let mut state = self.state.lock();
        for _ in 0..count {
            if state.idle <= state.calls.len() {
                let helpers = self.clone();
                let thread = std::thread::Builder::new().name("helper".into());
                // With no thread to be had, the others do its share.
                if thread.spawn(move || helpers.serve()).is_err() {
                    return;
                }
                state.idle += 1;
            }
            state.calls.push_back(call.clone());
            self.wanted.notify_one();
        }
    }

    fn withdraw(&self, call: &Arc<Call>) {
        let mut state = self.state.lock();
        state.calls.retain(|other| !Arc::ptr_eq(other, call));
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(call) = state.calls.pop_front() {
                state.idle -= 1;
                MutexGuard::unlocked(&mut state, || call.help());
                state.idle += 1;
            } else if self.wanted.wait_for(&mut state, IDLE_LIFE).timed_out()
                && state.calls.is_empty()
            {
                state.idle -= 1;
                return;
            }
        }
    }
}

/// Maps `items` on up to `threads` threads, this one included. Unlike a work-stealing pool it never
/// nests one item inside another, so the memory in use is `threads` items' worth. It never waits
/// for a free thread, so a call that is stuck on storage holds up no other.
#[track_caller]
pub(crate) fn fan_out<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let helpers = threads.min(items.len()).saturating_sub(1);
    if helpers == 0 {
        return items.iter().map(work).collect();
    }
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::with_capacity(items.len()));
    run_with_helpers(Location::caller(), helpers, &|| loop {
        let number = next.fetch_add(1, Relaxed);
        let Some(item) = items.get(number) else { break };
        let result = work(item);
        results.lock().push((number, result));
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs `work` here and on up to `count` helpers, and returns when all of them have.
fn run_with_helpers(place: &'static Location<'static>, count: usize, work: &(dyn Fn() + Sync)) {
    // SAFETY: this only lengthens the lifetime. Helpers use the reference between raising and
    // lowering `helpers`, and `close`, which runs below whether or not anything panics, takes the
    // reference away and waits for that count to reach zero.
    let lent =
        unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let call = Arc::new(Call {
        state: Mutex::new(CallState {
            work: Some(lent),
            helpers: 0,
            panic: None,
        }),
        helper_left: Condvar::new(),
    });
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let helpers = Helpers::of(place);
        helpers.invite(&call, count);
        work();
        helpers.withdraw(&call);
    }));
    let helper_panic = call.close();
    if let Some(panic) = outcome.err().or(helper_panic) {
        resume_unwind(panic);
    }
}

/// A counting semaphore.
pub(super) struct Permits {
    free: Mutex<usize>,
    returned: Condvar,
}

pub(super) struct Permit<'a>(&'a Permits);

impl Permits {
    pub(super) fn new(count: usize) -> Self {
        Self {
            free: Mutex::new(count.max(1)),
            returned: Condvar::new(),
        }
    }

    pub(super) fn acquire(&self) -> Permit<'_> {
        let mut free = self.free.lock();
        self.returned.wait_while(&mut free, |free| *free == 0);
        *free -= 1;
        Permit(self)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        *self.0.free.lock() += 1;
        self.0.returned.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn items_run_side_by_side_and_come_back_in_order() {
        // Each round passes only if all nine innermost items run at once.
        for _ in 0..3 {
            let all = Barrier::new(9);
            let sums = fan_out(3, &[0, 10, 20], |tens| {
                fan_out(3, &[1, 2, 3], |ones| {
                    all.wait();
                    tens + ones
                })
            });
            assert_eq!(sums, [[1, 2, 3], [11, 12, 13], [21, 22, 23]]);
        }
    }

    #[test]
    fn a_helper_that_panics_fails_the_call() {
        let (both, caller) = (Barrier::new(2), std::thread::current().id());
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            fan_out(2, &[(), ()], |()| {
                both.wait();
                assert_eq!(std::thread::current().id(), caller, "a helper, as planned");
            })
        }));
        assert!(outcome.is_err());
    }
}
