//! Making the kernel forget names, when the tree holds too many.
//!
//! The notice that is meant for this takes the folder's lock, which a caller may hold while it
//! waits for the daemon. A daemon that is killed then can never exit. So a thread that holds no
//! descriptor looks each expired name up through the mount, and that thread alone is told that the
//! name does not exist. The kernel then drops it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::mappings::leave_descriptors;
use crate::error::Result;
use crate::tree::{Attributes, Caller, Ino, Tree};

/// Lets forgetting catch up with programs that look up very many names.
const LOOKUP_DELAY: Duration = Duration::from_micros(500);

/// The mount point, and paths from there.
pub(super) type Batch = (PathBuf, Vec<Arc<str>>);

#[derive(Default)]
pub(super) struct Forgetter {
    thread: AtomicU32,
    /// The path that is being looked up.
    current: Mutex<Option<Arc<str>>>,
    /// Held during a lookup, which makes the mount busy.
    in_mount: Mutex<()>,
    is_idle: AtomicBool,
    is_stopped: AtomicBool,
}

impl Forgetter {
    /// It must have a new thread to itself.
    pub(super) fn run(&self, batches: &Receiver<Batch>) {
        if !leave_descriptors() {
            return;
        }
        // SAFETY: this call has no arguments, and cannot fail. glibc has no function for it
        // before 2.30.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) };
        self.thread.store(thread as u32, Relaxed);
        self.is_idle.store(true, Relaxed);
        for (root, paths) in batches {
            for path in paths {
                let _in_mount = self.in_mount.lock();
                if self.is_stopped.load(Relaxed) {
                    return;
                }
                *self.current.lock() = Some(path.clone());
                // It fails unless the name has been used again meanwhile.
                let _ = root.join(&*path).symlink_metadata();
            }
            self.is_idle.store(true, Relaxed);
        }
    }

    /// Whether it waits for a batch. It never does on a kernel that is too old.
    pub(super) fn is_idle(&self) -> bool {
        self.is_idle.load(Relaxed)
    }

    pub(super) fn note_batch(&self) {
        self.is_idle.store(false, Relaxed);
    }

    /// Every lookup passes through here on its way to the tree.
    pub(super) fn look_up(
        &self,
        tree: &Tree,
        parent: Ino,
        name: &str,
        caller: Caller,
    ) -> Result<Option<Attributes>> {
        match self.path_wanted_by(caller) {
            Some(path) if tree.is_idle_name(parent, name, &path) => return Ok(None),
            None if tree.has_far_too_many_names() => std::thread::sleep(LOOKUP_DELAY),
            _ => {}
        }
        tree.lookup(parent, name, caller)
    }

    /// The path that is to be forgotten, if `caller` is the thread that does so.
    fn path_wanted_by(&self, caller: Caller) -> Option<Arc<str>> {
        let is_own = caller.thread != 0 && caller.thread == self.thread.load(Relaxed);
        is_own.then(|| self.current.lock().clone()).flatten()
    }

    /// Keeps it out of the mount while the guard lives, unless it is stuck there.
    pub(super) fn pause(&self) -> Option<MutexGuard<'_, ()>> {
        self.in_mount.try_lock_for(Duration::from_secs(5))
    }

    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }
}
