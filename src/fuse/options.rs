//! Everything that can be chosen about a mount.

use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use crate::storage::Access;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Options {
    /// What is shown, and how it is read and written.
    pub(crate) tree: crate::tree::Options,
    pub(crate) allow_other: bool,
    /// Never use direct I/O, as on kernels that cannot combine it with `mmap`.
    pub(crate) buffered: bool,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) umask: Option<u16>,
}

impl Options {
    /// The owner and group of the files, and the most that their modes allow.
    pub(super) fn ownership(&self) -> Access {
        Access {
            uid: self.uid.unwrap_or_else(|| geteuid().as_raw()),
            gid: self.gid.unwrap_or_else(|| getegid().as_raw()),
            mode: 0o777 & !u32::from(self.umask.unwrap_or(0o022)),
        }
    }
}
