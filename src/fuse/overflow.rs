//! Keeping threads free for readers while writers wait.
//!
//! A queue would not do: a writer may be waiting for the room or the voxels that a later request frees.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Runs jobs on the calling thread while few are under way, and otherwise on one thread each. Each
/// stands for a caller that the kernel has put to sleep, which bounds their number.
pub(super) struct Overflow {
    free: AtomicUsize,
}

impl Overflow {
    pub(super) fn after(jobs: usize) -> Self {
        Self { free: jobs.into() }
    }

    pub(super) fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.run_on(&[], |_| job());
    }

    /// The bytes are copied only if the job moves to another thread.
    pub(super) fn run_on(&self, bytes: &[u8], job: impl FnOnce(&[u8]) + Send + 'static) {
        if self
            .free
            .fetch_update(Relaxed, Relaxed, |free| free.checked_sub(1))
            .is_ok()
        {
            job(bytes);
            self.free.fetch_add(1, Relaxed);
            return;
        }
        let bytes = bytes.to_vec();
        // A reply that is dropped with its job goes out as EIO.
        if let Err(cause) = std::thread::Builder::new()
            .name("writer".into())
            .spawn(move || job(&bytes))
        {
            log::error!(
                "a request has failed for want of a thread: {cause}; use fewer writers at a time"
            );
        }
    }
}
