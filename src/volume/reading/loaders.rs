//! The threads that load blocks.
//!
//! Each dataset has a queue of its own, and runs a limited number of jobs at once. Threads are
//! started as jobs need them, so a dataset whose storage hangs keeps only its own jobs waiting.
//! A local dataset runs one job for each core until its jobs are seen to wait for the disk; then it
//! runs more, so that the cores stay busy. Within a queue, what a read waits for comes first.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::volume::cache::DatasetId;

/// Of a thread beyond the first `cores`.
const IDLE_LIFE: Duration = Duration::from_secs(30);
/// A dataset with this many prefetches queued gets no more.
const LONGEST_QUEUE: usize = 8192;
/// A job that waited adds two to its dataset's score, and one that did not takes one away.
const SLOW_SCORE: u8 = 3;
const HIGHEST_SCORE: u8 = 8;

/// Whether a job had to wait for the storage.
#[derive(Clone, Copy)]
pub(super) enum Latency {
    Unknown,
    Quick,
    Slow,
}

pub(super) struct Job {
    /// It starts only while its dataset runs fewer jobs than this.
    pub(super) lanes: usize,
    pub(super) is_remote: bool,
    /// Must not panic.
    pub(super) work: Box<dyn FnOnce() -> Latency + Send>,
}

#[derive(Default)]
struct Queue {
    urgent: VecDeque<Job>,
    prefetches: VecDeque<Job>,
    running: usize,
    score: u8,
}

impl Queue {
    fn start_next(&mut self, cores: usize) -> Option<Job> {
        let jobs = if self.urgent.is_empty() {
            &mut self.prefetches
        } else {
            &mut self.urgent
        };
        let job = jobs.front()?;
        let is_slow = job.is_remote || self.score >= SLOW_SCORE;
        let lanes = if is_slow {
            job.lanes
        } else {
            job.lanes.min(cores)
        };
        if self.running >= lanes.max(1) {
            return None;
        }
        self.running += 1;
        jobs.pop_front()
    }

    fn note_end(&mut self, latency: Latency) {
        self.running -= 1;
        self.score = match latency {
            Latency::Unknown => self.score,
            Latency::Quick => self.score.saturating_sub(1),
            Latency::Slow => (self.score + 2).min(HIGHEST_SCORE),
        };
    }
}

#[derive(Default)]
struct State {
    queues: HashMap<DatasetId, Queue>,
    /// Jobs that have left their queue, and that the next free thread takes.
    started: VecDeque<(DatasetId, Job)>,
    threads: usize,
    idle: usize,
    is_closed: bool,
}

struct Shared {
    cores: usize,
    nice: i32,
    state: Mutex<State>,
    job_started: Condvar,
}

pub(super) struct Loaders(Arc<Shared>);

impl Loaders {
    pub(super) fn new(cores: usize) -> Self {
        Self(Arc::new(Shared {
            cores,
            // Serving what is decoded comes before decoding more.
            nice: rustix::process::getpriority_process(None).unwrap_or(0) + 5,
            state: Mutex::default(),
            job_started: Condvar::new(),
        }))
    }

    pub(super) fn submit(&self, dataset: DatasetId, jobs: Vec<Job>, is_urgent: bool) {
        if jobs.is_empty() {
            return;
        }
        let mut state = self.0.state.lock();
        let queue = state.queues.entry(dataset).or_default();
        if is_urgent {
            queue.urgent.extend(jobs);
        } else {
            queue.prefetches.extend(jobs);
        }
        self.0.start_jobs(&mut state, dataset, 0);
        // With no thread to be had, the caller does the work.
        while state.threads == 0
            && let Some((dataset, job)) = state.started.pop_front()
        {
            self.0.run(&mut state, dataset, job);
        }
    }

    pub(super) fn takes_prefetches(&self, dataset: DatasetId) -> bool {
        let state = self.0.state.lock();
        let queue = state.queues.get(&dataset);
        queue.is_none_or(|queue| queue.prefetches.len() < LONGEST_QUEUE)
    }

    #[cfg(test)]
    pub(super) fn are_idle(&self) -> bool {
        // A queue with jobs in it always runs at least one.
        let state = self.0.state.lock();
        state.queues.values().all(|queue| queue.running == 0)
    }

    /// Drops the jobs that have not started.
    pub(super) fn forget(&self, dataset: DatasetId) {
        let queue = self.0.state.lock().queues.remove(&dataset);
        drop(queue);
    }
}

impl Drop for Loaders {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.job_started.notify_all();
    }
}

impl Shared {
    /// Starts what the dataset may run, and finds threads for all but the `taken` that the caller
    /// will run itself.
    fn start_jobs(self: &Arc<Self>, state: &mut State, dataset: DatasetId, taken: usize) {
        while let Some(queue) = state.queues.get_mut(&dataset)
            && let Some(job) = queue.start_next(self.cores)
        {
            state.started.push_back((dataset, job));
            let waiting = state.started.len() - taken;
            if waiting > state.idle {
                self.add_thread(state);
            } else if waiting > 0 {
                self.job_started.notify_one();
            }
        }
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) {
        // The later threads exist only because others wait for storage.
        let is_extra = state.threads >= self.cores;
        let name = if is_extra { "fetch" } else { "decode" };
        let shared = self.clone();
        let thread = std::thread::Builder::new().name(name.into());
        if thread.spawn(move || shared.serve(is_extra)).is_ok() {
            state.threads += 1;
            state.idle += 1;
        }
    }

    fn run(self: &Arc<Self>, state: &mut MutexGuard<State>, dataset: DatasetId, job: Job) {
        let latency = MutexGuard::unlocked(state, job.work);
        if let Some(queue) = state.queues.get_mut(&dataset) {
            queue.note_end(latency);
        }
        self.start_jobs(state, dataset, 1);
    }

    fn serve(self: &Arc<Self>, is_extra: bool) {
        // On Linux this affects this thread alone.
        let _ = rustix::process::setpriority_process(None, self.nice);
        let mut state = self.state.lock();
        while !state.is_closed {
            if let Some((dataset, job)) = state.started.pop_front() {
                state.idle -= 1;
                self.run(&mut state, dataset, job);
                state.idle += 1;
            } else if !is_extra {
                self.job_started.wait(&mut state);
            } else if self.job_started.wait_for(&mut state, IDLE_LIFE).timed_out()
                && state.started.is_empty()
            {
                break;
            }
        }
        state.idle -= 1;
        state.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    fn job(lanes: usize, work: impl FnOnce() + Send + 'static) -> Job {
        Job {
            lanes,
            is_remote: false,
            work: Box::new(move || {
                work();
                Latency::Quick
            }),
        }
    }

    #[test]
    fn a_stuck_dataset_holds_up_only_its_own_jobs_and_reads_come_first() {
        let loaders = Loaders::new(1);
        let (stuck, healthy) = (DatasetId(0), DatasetId(1));
        let ((open, gate), (done, order)) = (channel(), channel());
        let named = |name: &'static str| {
            let done = done.clone();
            vec![job(4, move || done.send(name).unwrap())]
        };
        loaders.submit(stuck, vec![job(4, move || gate.recv().unwrap())], true);
        loaders.submit(stuck, named("prefetch"), false);
        loaders.submit(stuck, named("read"), true);
        loaders.submit(healthy, named("healthy"), false);
        assert_eq!(order.recv(), Ok("healthy"));
        open.send(()).unwrap();
        assert_eq!([order.recv(), order.recv()], [Ok("read"), Ok("prefetch")]);
    }

    #[test]
    fn more_jobs_run_while_they_wait_for_the_disk() {
        use Latency::{Quick, Slow, Unknown};
        let cases: [(&[Latency], usize); 4] = [
            (&[], 2),
            (&[Slow, Quick, Quick, Slow], 2),
            (&[Slow, Slow, Unknown], 8),
            (&[Slow, Slow, Quick, Quick], 2),
        ];
        for (history, expected) in cases {
            let mut queue = Queue::default();
            for latency in history {
                queue.running += 1;
                queue.note_end(*latency);
            }
            queue.urgent.extend((0..20).map(|_| job(8, || ())));
            assert_eq!(std::iter::from_fn(|| queue.start_next(2)).count(), expected);
        }
    }
}
