//! The one mapping from errors to what a program sees.

use fuser::Errno;

use crate::error::{Error, Kind};

pub(super) fn errno(error: &Error) -> Errno {
    log::debug!("{error}");
    match error.kind() {
        Kind::NotFound => Errno::ENOENT,
        Kind::Invalid | Kind::Usage | Kind::Unsupported => Errno::EINVAL,
        // The store's refusal is not about the caller's rights in the mount.
        Kind::Corrupt | Kind::Io | Kind::Conflict | Kind::Denied => Errno::EIO,
        Kind::NoSpace => Errno::ENOSPC,
        Kind::ReadOnly => Errno::EROFS,
        Kind::Stale => Errno::ESTALE,
        Kind::Busy => Errno::EBUSY,
        Kind::TooLarge => Errno::EFBIG,
        Kind::NotPermitted => Errno::EPERM,
        Kind::Forbidden => Errno::EACCES,
        Kind::NotEmpty => Errno::ENOTEMPTY,
        Kind::Exists => Errno::EEXIST,
        Kind::NotDirectory => Errno::ENOTDIR,
        Kind::IsDirectory => Errno::EISDIR,
        Kind::Interrupted => Errno::EINTR,
    }
}
