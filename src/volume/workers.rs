//! Threads: jobs that whoever comes first may run, scoped fan-out, and a limit on busy cores.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once, Weak};

use parking_lot::{Condvar, Mutex};

/// Work that runs once: on a worker, or on a reader that would otherwise wait for it.
#[derive(Default)]
pub(super) struct Job(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Job {
    pub(super) fn assign(&self, work: impl FnOnce() + Send + 'static) {
        *self.0.lock() = Some(Box::new(work));
    }

    pub(super) fn run_unless_started(&self) {
        let work = self.0.lock().take();
        if let Some(work) = work {
            work();
        }
    }
}

#[derive(Default)]
struct Queue {
    /// Weak, so that a prefetch whose chunks were evicted meanwhile just disappears.
    demanded: VecDeque<Weak<Job>>,
    prefetched: VecDeque<Weak<Job>>,
    closed: bool,
}

/// A pool that starts its threads on first use.
pub(super) struct Workers {
    shared: Arc<(Mutex<Queue>, Condvar)>,
    pub(super) count: usize,
    started: Once,
}

impl Workers {
    pub(super) fn new(count: usize) -> Self {
        Self {
            shared: Arc::default(),
            count: count.max(1),
            started: Once::new(),
        }
    }

    pub(super) fn submit(&self, jobs: &[Arc<Job>], is_prefetch: bool) {
        if jobs.is_empty() {
            return;
        }
        self.started.call_once(|| {
            for _ in 0..self.count {
                let shared = self.shared.clone();
                // With no thread to be had, readers run their own jobs.
                let _ = std::thread::Builder::new()
                    .name("decode".into())
                    .spawn(move || work(&shared));
            }
        });
        let mut queue = self.shared.0.lock();
        let queue = if is_prefetch {
            &mut queue.prefetched
        } else {
            &mut queue.demanded
        };
        if queue.len() + jobs.len() > queue.capacity() {
            queue.retain(|job| job.strong_count() > 0);
        }
        queue.extend(jobs.iter().map(Arc::downgrade));
        self.shared.1.notify_all();
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.0.lock().closed = true;
        self.shared.1.notify_all();
    }
}

fn work((queue, wake): &(Mutex<Queue>, Condvar)) {
    // Serving what is decoded comes before decoding more. On Linux this affects this thread alone.
    let _ = rustix::process::nice(5);
    let mut queue = queue.lock();
    while !queue.closed {
        match queue
            .demanded
            .pop_front()
            .or_else(|| queue.prefetched.pop_front())
        {
            Some(job) => parking_lot::MutexGuard::unlocked(&mut queue, || {
                job.upgrade().inspect(|job| job.run_unless_started());
            }),
            None => wake.wait(&mut queue),
        }
    }
}

/// Maps `items` on up to `threads` threads, this one included. Unlike a work-stealing pool it never
/// nests one item inside another, so the memory in use is `threads` items' worth.
pub(crate) fn fan_out<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::with_capacity(items.len()));
    let drain = || {
        loop {
            let number = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(number) else { break };
            let result = work(item);
            results.lock().push((number, result));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // With no thread to be had, the others do its share.
            let _ = std::thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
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
