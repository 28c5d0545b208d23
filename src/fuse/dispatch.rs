//! Choosing the thread that serves a request.
//!
//! Almost any request can wait: for a store that does not answer, for room in the journal, for
//! another writer. Only a few threads read the kernel's requests, and if they all waited, the whole
//! mount would stop. So at most half of them serve requests at any time, and further requests go to
//! extra threads, which are started as needed and end when they have been idle for a while.
//!
//! A queue for a fixed number of threads would not do: a writer may be waiting for the room that a
//! later request frees.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const LONGEST_IDLE: Duration = Duration::from_secs(5);
/// Each stands for a program that waits, or for one that gave up on a store that has yet to time
/// out.
const MOST_EXTRA_THREADS: usize = 4096;

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Dispatcher {
    /// How many more of the kernel's threads may serve a request.
    free: AtomicUsize,
    extra: Arc<ExtraThreads>,
}

impl Dispatcher {
    pub(super) fn new(kernel_threads: usize) -> Self {
        Self {
            free: (kernel_threads / 2).into(),
            extra: Arc::default(),
        }
    }

    /// Every job is run. The reply of one that panics goes out as EIO.
    pub(super) fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.run_on(&[], |_| job());
    }

    /// The bytes are copied only if the job moves to another thread.
    pub(super) fn run_on(&self, bytes: &[u8], job: impl FnOnce(&[u8]) + Send + 'static) {
        let take_one = |free: usize| free.checked_sub(1);
        if self.free.fetch_update(Relaxed, Relaxed, take_one).is_ok() {
            survive_panic(|| job(bytes));
            self.free.fetch_add(1, Relaxed);
        } else {
            let bytes = bytes.to_vec();
            self.extra.run(Box::new(move || job(&bytes)));
        }
    }
}

/// The panic hook has already logged it.
fn survive_panic(job: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(job));
}

#[derive(Default)]
struct ExtraThreads {
    state: Mutex<State>,
    has_job: Condvar,
}

#[derive(Default)]
struct State {
    /// Never more than there are idle threads.
    jobs: VecDeque<Job>,
    threads: usize,
    /// Those that are not in a job, including any that are still starting.
    idle: usize,
}

impl ExtraThreads {
    fn run(self: &Arc<Self>, job: Job) {
        let mut state = self.state.lock();
        if state.jobs.len() == state.idle {
            if let Err(cause) = self.start_thread(state.threads) {
                drop(state);
                log::warn!("a request has no thread of its own: {cause}; use fewer programs");
                // This may hold up other requests. But a save that lost a WRITE would be stored
                // with a hole, and a file that lost its RELEASE would stay open.
                survive_panic(job);
                return;
            }
            state.threads += 1;
            state.idle += 1;
        }
        state.jobs.push_back(job);
        self.has_job.notify_one();
    }

    fn start_thread(self: &Arc<Self>, running: usize) -> std::io::Result<()> {
        if running == MOST_EXTRA_THREADS {
            return Err(std::io::Error::other("too many others are waiting"));
        }
        let this = self.clone();
        let thread = std::thread::Builder::new().name("request".into());
        thread.spawn(move || this.work())?;
        Ok(())
    }

    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.idle -= 1;
                drop(state);
                survive_panic(job);
                state = self.state.lock();
                state.idle += 1;
            } else if self.has_job.wait_for(&mut state, LONGEST_IDLE).timed_out()
                && state.jobs.is_empty()
            {
                state.idle -= 1;
                state.threads -= 1;
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn jobs_that_wait_for_each_other_all_end() {
        let dispatcher = Dispatcher::new(0);
        let (done, results) = mpsc::channel();
        for _round in 0..3 {
            let everyone = Arc::new(Barrier::new(20));
            for number in 0..20 {
                let (everyone, done) = (everyone.clone(), done.clone());
                dispatcher.run_on(&[number], move |bytes| {
                    everyone.wait();
                    done.send(bytes[0]).unwrap();
                });
            }
            let mut numbers: Vec<u8> = results.iter().take(20).collect();
            numbers.sort_unstable();
            assert_eq!(numbers, Vec::from_iter(0..20));
        }
    }

    #[test]
    fn a_job_that_gets_no_thread_runs_on_the_calling_one() {
        let dispatcher = Dispatcher::new(0);
        dispatcher.extra.state.lock().threads = MOST_EXTRA_THREADS;
        let (done, result) = mpsc::channel();
        dispatcher.run(move || done.send(std::thread::current().id()).unwrap());
        assert_eq!(result.try_recv(), Ok(std::thread::current().id()));
    }

    #[test]
    fn a_panic_costs_no_thread() {
        let dispatcher = Dispatcher::new(2);
        dispatcher.run(|| panic!("on purpose"));
        assert_eq!(dispatcher.free.load(Relaxed), 1);
    }
}
