//! The kernel's side of a mount: the adapter, the life cycle, and the channel that commands use.

mod adapter;
mod caching;
mod caller;
pub(crate) mod control;
mod dispatch;
mod errno;
pub(crate) mod handover;
mod interrupts;
mod mappings;
mod mount;
mod options;
mod preflight;
mod replies;
pub(crate) mod table;

pub use mount::Mount;
pub(crate) use mount::detach;
pub(crate) use options::Options;
pub(crate) use preflight::check_outside;
