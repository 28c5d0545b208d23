//! Attributes and directory entries in the kernel's form.

use std::time::{Duration, SystemTime};

use fuser::{FileAttr, FileType, Generation, INodeNo, ReplyDirectory, ReplyDirectoryPlus};

use super::errno::errno;
use super::interrupts::Interruptible;
use crate::storage::Access;
use crate::tree::{Attributes, HandleId, Ino, Tree};

/// Larger blocks make programs read megabytes when they only want a header.
pub(super) const BLOCK: u32 = 4096;
/// For an entry that is listed without being looked up. `readdir` skips entries numbered 0.
const UNKNOWN_INO: INodeNo = INodeNo(0xffff_ffff);

/// `ownership` is the mount's own, for files that bring none.
pub(super) fn file_attr(attributes: &Attributes, ownership: Access) -> FileAttr {
    let (access, modified) = (attributes.access(ownership), attributes.modified);
    FileAttr {
        ino: INodeNo(attributes.ino.0),
        size: attributes.len,
        // With fewer, `tar -S` takes the file for a hole and archives zeros.
        blocks: attributes.len.div_ceil(512),
        atime: modified,
        mtime: modified,
        ctime: modified,
        crtime: modified,
        kind: file_type(attributes.is_directory),
        perm: access.mode as u16,
        // For a directory, 1 tells `find` that the number of subdirectories is unknown.
        nlink: 1,
        uid: access.uid,
        gid: access.gid,
        rdev: 0,
        blksize: BLOCK,
        flags: 0,
    }
}

fn file_type(is_directory: bool) -> FileType {
    if is_directory {
        FileType::Directory
    } else {
        FileType::RegularFile
    }
}

/// For an entry that is listed without its attributes. Node 0 would say so, but fuser also sends
/// it as the entry's number. The root's has the same effect: the kernel keeps only the name.
fn name_only(is_directory: bool) -> Attributes {
    Attributes {
        ino: Ino::ROOT,
        is_directory,
        is_writable: false,
        owner: None,
        len: 0,
        modified: SystemTime::UNIX_EPOCH,
        valid_for: Duration::ZERO,
        name_valid_for: Duration::ZERO,
    }
}

/// Answers READDIR.
pub(super) fn list_names(
    tree: &Tree,
    handle: HandleId,
    offset: u64,
    reply: Interruptible<ReplyDirectory>,
) {
    let outcome = tree.list(handle, offset, false, &mut |entry| {
        let kind = file_type(entry.is_directory);
        let is_full = reply.fill(|reply| reply.add(UNKNOWN_INO, entry.next, kind, entry.name));
        is_full.unwrap_or(true)
    });
    match (reply.take(), outcome) {
        (Some(reply), Ok(())) => reply.ok(),
        (Some(reply), Err(error)) => reply.error(errno(&error)),
        (None, _) => {}
    }
}

/// Answers READDIRPLUS.
pub(super) fn list_with_attributes(
    tree: &Tree,
    ownership: Access,
    handle: HandleId,
    offset: u64,
    reply: Interruptible<ReplyDirectoryPlus>,
) {
    let mut looked_up = Vec::new();
    let outcome = tree.list(handle, offset, true, &mut |entry| {
        let found = entry.attributes.unwrap_or(name_only(entry.is_directory));
        let (attr, valid_for) = (file_attr(&found, ownership), &found.name_valid_for);
        let (next, name) = (entry.next, entry.name);
        let is_full =
            reply.fill(|reply| reply.add(attr.ino, next, name, valid_for, &attr, Generation(0)));
        if is_full == Some(false) && found.ino != Ino::ROOT {
            looked_up.push(found.ino);
        }
        is_full.unwrap_or(true)
    });
    match (reply.take(), outcome) {
        (Some(reply), Ok(())) => return reply.ok(),
        (Some(reply), Err(error)) => reply.error(errno(&error)),
        (None, _) => {}
    }
    // The kernel has not seen these entries, and so will never forget them.
    for ino in looked_up {
        tree.forget(ino, 1);
    }
}
