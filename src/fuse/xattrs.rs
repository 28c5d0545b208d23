//! The rules of the calls on extended attributes. None of them waits.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use fuser::{Errno, ReplyXattr};

use super::errno::errno;
use crate::tree::{Ino, Tree};

/// An access control list or an SELinux label that was accepted would seem to be in force. Told
/// so once, `ls -l` also stops asking for them, which would be a round trip for every file.
fn checked(name: &OsStr) -> Result<&[u8], Errno> {
    if name.as_bytes().starts_with(b"system.") || name == "security.selinux" {
        return Err(Errno::ENOTSUP);
    }
    Ok(name.as_bytes())
}

pub(super) fn get(tree: &Tree, ino: Ino, name: &OsStr) -> Result<Vec<u8>, Errno> {
    let value = tree.xattr(ino, checked(name)?);
    value.map_err(|error| errno(&error))?.ok_or(Errno::ENODATA)
}

/// `None` removes the attribute. `flags` are those of `setxattr`.
pub(super) fn set(
    tree: &Tree,
    ino: Ino,
    name: &OsStr,
    value: Option<&[u8]>,
    flags: i32,
) -> Result<(), Errno> {
    match get(tree, ino, name) {
        Ok(_) if flags & libc::XATTR_CREATE != 0 => return Err(Errno::EEXIST),
        Err(error) if value.is_none() || flags & libc::XATTR_REPLACE != 0 => return Err(error),
        _ => {}
    }
    tree.set_xattr(ino, checked(name)?, value)
        .map_err(|error| errno(&error))
}

/// A caller that gives no `room` asks for the size.
pub(super) fn reply(reply: ReplyXattr, room: u32, bytes: Result<Vec<u8>, Errno>) {
    match bytes {
        Ok(bytes) if room == 0 => reply.size(bytes.len() as u32),
        Ok(bytes) if bytes.len() <= room as usize => reply.data(&bytes),
        Ok(_) => reply.error(Errno::ERANGE),
        Err(error) => reply.error(error),
    }
}
