//! Bringing mappings up to date. The kernel never asks whether a mapped page is still right, but it
//! drops a file's pages when the file is opened, so the daemon opens it through its own mount.

use std::fs::OpenOptions;
use std::mem::MaybeUninit;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;

/// Opens and closes each file that arrives. It must have a new thread to itself.
pub(super) fn reopen_all(paths: &Receiver<PathBuf>) {
    // If the daemon is killed, this thread may be waiting for an answer. That wait ends when the
    // last descriptor of /dev/fuse is closed, so the thread must not hold one.
    if !leave_descriptors() {
        return;
    }
    for path in paths {
        // This fails for a file that has lost its name, which then keeps its pages.
        let _ = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
            .open(path);
    }
}

/// Gives this thread an empty table of descriptors, which Linux can from 5.9. It must not log
/// afterwards.
pub(super) fn leave_descriptors() -> bool {
    // A signal handler writes to a pipe. On this thread there would be none, and the signal would
    // be lost.
    let mut signals = MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: the first call fills the set in, and the second only reads it.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
    let flags = libc::CLOSE_RANGE_UNSHARE;
    // SAFETY: this closes descriptors only in a private copy of the table, and the thread neither
    // owns nor uses any of them.
    unsafe { libc::syscall(libc::SYS_close_range, 0u32, u32::MAX, flags) == 0 }
}
