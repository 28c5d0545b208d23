//! The kernel's side of a mount: the adapter, the life cycle, and the channel that commands use.

mod adapter;
mod caching;
mod connection;
pub(crate) mod control;
mod dispatch;
mod entries;
mod errno;
mod forgetting;
pub(crate) mod handover;
mod interrupts;
mod mappings;
mod mount;
mod options;
mod preflight;
mod replies;
pub(crate) mod table;
mod xattrs;

pub use mount::Mount;
pub(crate) use mount::detach;
pub(crate) use options::Options;
pub(crate) use preflight::check_outside;

fn caller_of(request: &fuser::Request) -> crate::tree::Caller {
    // The kernel leaves the ids out only on mounts with mapped ids, which this never is.
    const NOBODY: u32 = 65534;
    crate::tree::Caller {
        thread: request.pid(),
        uid: request.uid().unwrap_or(NOBODY),
        gid: request.gid().unwrap_or(NOBODY),
    }
}
