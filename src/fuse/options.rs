//! Everything that can be chosen about a mount.

use serde::{Deserialize, Serialize};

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
