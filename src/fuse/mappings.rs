//! Bringing mappings up to date. The kernel never asks whether a mapped page is still right, but it
//! drops a file's pages when the file is opened, so the daemon opens it through its own mount.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;

/// Opens and closes each file that arrives. It must have a new thread to itself.
pub(super) fn reopen_all(paths: &Receiver<PathBuf>) {
    // If the daemon is killed, this thread may be waiting for an answer. That wait ends when the last
    // descriptor of /dev/fuse is closed, so the thread must not hold one.
    // SAFETY: this closes descriptors only in a private copy of the table, and the thread neither owns
    // nor uses any of them. That is why it does not log.
    if unsafe {
        libc::syscall(
            libc::SYS_close_range,
            0u32,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE,
        )
    } == 0
    {
        for path in paths {
            // A file that has lost its name keeps its pages.
            let _ = OpenOptions::new()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
                .open(path);
        }
    }
}
