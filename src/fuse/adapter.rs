//! Translates FUSE requests into calls on the tree. It decides nothing about voxels.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen,
    ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};

use super::Options;
use super::caching::Habits;
use super::overflow::Overflow;
use super::replies::Replies;
use crate::error::{Error, Kind, Result, error};
use crate::tree::{Access, Attributes, HandleId, Ino, Opened, Tree};
use crate::volume::Loans;

/// Larger blocks make programs read megabytes when they only want a header.
const BLOCK: u32 = 4096;
/// For an entry that is listed without being looked up. `readdir` skips entries numbered 0.
const UNKNOWN_INO: INodeNo = INodeNo(0xffff_ffff);

fn errno(error: &Error) -> Errno {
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
        Kind::Exists => Errno::EEXIST,
        Kind::NotDirectory => Errno::ENOTDIR,
        Kind::IsDirectory => Errno::EISDIR,
    }
}

/// `answer!(reply, outcome, |value| ...)` sends the error, or else what the last part says.
macro_rules! answer {
    ($reply:ident, $outcome:expr) => {
        answer!($reply, $outcome, |()| $reply.ok())
    };
    ($reply:ident, $outcome:expr, |$value:pat_param| $success:expr) => {
        match $outcome {
            Ok($value) => $success,
            Err(error) => $reply.error(errno(&error)),
        }
    };
}

fn text(name: &OsStr) -> Result<&str> {
    name.to_str()
        .ok_or_else(|| error!(NotFound, "{name:?}: names in a mount are UTF-8"))
}

/// Requests name a thread, and any thread of a process may close what another opened.
fn process_of(thread: u32) -> u32 {
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    status
        .lines()
        .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
        .unwrap_or(thread)
}

fn access(thread: u32, flags: i32) -> Access {
    let writes = flags & libc::O_ACCMODE != libc::O_RDONLY;
    let process = if writes { process_of(thread) } else { 0 };
    Access {
        writes,
        truncates: writes && flags & libc::O_TRUNC != 0,
        appends: flags & libc::O_APPEND != 0,
        process,
    }
}

fn file_type(is_directory: bool) -> FileType {
    if is_directory {
        FileType::Directory
    } else {
        FileType::RegularFile
    }
}

/// Most of them wait for decoders or for the storage.
pub(super) fn request_threads(options: &Options) -> usize {
    (2 * options.settings.threads).clamp(8, 32)
}

#[derive(Clone)]
pub(super) struct Adapter {
    tree: Arc<Tree>,
    uid: u32,
    gid: u32,
    umask: u16,
    allows_direct_io: bool,
    replies: Arc<Replies>,
    habits: Arc<Habits>,
    writes: Arc<Overflow>,
}

impl Adapter {
    pub(super) fn new(tree: Arc<Tree>, options: &Options) -> Self {
        Self {
            tree,
            uid: options
                .uid
                .unwrap_or_else(|| rustix::process::geteuid().as_raw()),
            gid: options
                .gid
                .unwrap_or_else(|| rustix::process::getegid().as_raw()),
            umask: options.umask.unwrap_or(0o022),
            allows_direct_io: !options.buffered,
            replies: Arc::default(),
            habits: Arc::new(Habits::new()),
            writes: Arc::new(Overflow::after(request_threads(options) / 2)),
        }
    }

    /// Serves a request that may wait for room in the journal, for the store or for another writer.
    fn patiently(&self, serve: impl FnOnce(&Self) + Send + 'static) {
        let this = self.clone();
        self.writes.run(move || serve(&this));
    }

    fn attr(&self, attributes: &Attributes) -> FileAttr {
        let &Attributes {
            ino,
            is_directory,
            is_writable,
            len,
            modified,
            ..
        } = attributes;
        let mode =
            0o444 | if is_directory { 0o111 } else { 0 } | if is_writable { 0o222 } else { 0 };
        FileAttr {
            ino: INodeNo(ino.0),
            size: len,
            // With fewer, `tar -S` takes the file for a hole and archives zeros.
            blocks: len.div_ceil(512),
            atime: modified,
            mtime: modified,
            ctime: modified,
            crtime: modified,
            kind: file_type(is_directory),
            perm: mode & !self.umask,
            // For a directory, 1 tells `find` that the number of subdirectories is unknown.
            nlink: 1,
            uid: self.uid,
            gid: self.gid,
            rdev: 0,
            blksize: BLOCK,
            flags: 0,
        }
    }

    fn open_flags(&self, thread: u32, opened: &Opened, access: Access) -> FopenFlags {
        let mut flags = FopenFlags::empty();
        flags.set(
            FopenFlags::FOPEN_DIRECT_IO,
            self.allows_direct_io && self.habits.prefers_direct(opened.handle, thread),
        );
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, opened.keeps_pages);
        flags.set(FopenFlags::FOPEN_NOFLUSH, !access.writes);
        flags
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        use InitFlags as Flags;
        // Without this, `O_TRUNC` arrives as a truncation that no handle is the saver of.
        config
            .add_capabilities(Flags::FUSE_ATOMIC_O_TRUNC)
            .map_err(|_| std::io::ErrorKind::Unsupported)?;
        for optional in [
            Flags::FUSE_AUTO_INVAL_DATA,
            Flags::FUSE_DO_READDIRPLUS,
            Flags::FUSE_PARALLEL_DIROPS,
        ] {
            let _ = config.add_capabilities(optional);
        }
        self.allows_direct_io &= config
            .add_capabilities(Flags::FUSE_DIRECT_IO_ALLOW_MMAP)
            .is_ok();
        let _ = config.set_max_write(1 << 20);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        answer!(
            reply,
            text(name).and_then(|name| self.tree.lookup(Ino(parent.0), name)),
            |found| match found {
                Some(found) => reply.entry(&found.valid_for, &self.attr(&found), Generation(0)),
                None => reply.error(Errno::ENOENT),
            }
        );
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.tree.forget(Ino(ino.0), lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        let outcome = match handle {
            Some(_) => self.tree.attributes_for_reading(Ino(ino.0)),
            None => self.tree.attributes(Ino(ino.0)),
        };
        answer!(reply, outcome, |found| reply
            .attr(&found.valid_for, &self.attr(&found)));
    }

    /// Modes, owners and times are accepted and not kept: savers fail if they are refused.
    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        self.patiently(move |this| {
            let outcome = match size {
                Some(len) => {
                    this.tree
                        .truncate(Ino(ino.0), handle.map(|handle| HandleId(handle.0)), len)
                }
                None => this.tree.attributes(Ino(ino.0)),
            };
            answer!(reply, outcome, |found| reply
                .attr(&found.valid_for, &this.attr(&found)));
        });
    }

    fn mknod(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        reply.error(Errno::EPERM);
    }

    fn mkdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        reply.error(Errno::EPERM);
    }

    fn rmdir(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        reply.error(Errno::EPERM);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(
            reply,
            text(name).and_then(|name| self.tree.unlink(Ino(parent.0), name))
        );
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        // The kernel has already seen to RENAME_NOREPLACE.
        if !flags.difference(RenameFlags::RENAME_NOREPLACE).is_empty() {
            return reply.error(Errno::EINVAL);
        }
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        self.patiently(move |this| {
            let rename = |name| {
                this.tree
                    .rename(Ino(parent.0), name, Ino(new_parent.0), text(&new_name)?)
            };
            answer!(reply, text(&name).and_then(rename));
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let (name, thread) = (name.to_owned(), request.pid());
        self.patiently(move |this| {
            let access = access(thread, flags);
            let outcome =
                text(&name).and_then(|name| this.tree.create(Ino(parent.0), name, access));
            answer!(reply, outcome, |(found, opened)| {
                let flags = this.open_flags(thread, &opened, access);
                reply.created(
                    &found.valid_for,
                    &this.attr(&found),
                    Generation(0),
                    FileHandle(opened.handle.0),
                    flags,
                );
            });
        });
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (thread, access) = (request.pid(), access(request.pid(), flags.0));
        let serve = move |this: &Self| {
            answer!(reply, this.tree.open(Ino(ino.0), access), |opened| {
                reply.opened(
                    FileHandle(opened.handle.0),
                    this.open_flags(thread, &opened, access),
                );
            });
        };
        if access.writes {
            self.patiently(serve)
        } else {
            serve(self)
        }
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.habits.note_read(HandleId(handle.0), size);
        answer!(reply, self.replies.take(size as usize), |mut buffer| {
            let (out, mut loans) = (&mut buffer[..size as usize], Loans::default());
            let outcome = self
                .tree
                .read_or_lend(HandleId(handle.0), offset, out, Some(&mut loans));
            answer!(reply, outcome, |len| reply
                .data_vectored(&loans.complete(&out[..len])));
            self.replies.give_back(buffer);
        });
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        flags: WriteFlags,
        open_flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let is_mapped = flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        // With direct I/O, the kernel sends no FSYNC for `O_SYNC` and `O_DSYNC`.
        let (tree, syncs) = (
            self.tree.clone(),
            open_flags.0 & libc::O_DSYNC != 0 && !is_mapped,
        );
        self.writes.run_on(bytes, move |bytes| {
            let mut outcome = tree.write(HandleId(handle.0), offset, bytes, is_mapped);
            if syncs {
                outcome = outcome.and_then(|()| tree.fsync(HandleId(handle.0)));
            }
            answer!(reply, outcome, |()| reply.written(bytes.len() as u32));
        });
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        reply: ReplyEmpty,
    ) {
        let thread = request.pid();
        self.patiently(move |this| {
            answer!(
                reply,
                this.tree.flush(HandleId(handle.0), || process_of(thread))
            )
        });
    }

    /// Nobody waits for this, and its errors are lost.
    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        flags: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.habits.forget(HandleId(handle.0));
        let serve = move |this: &Self| {
            this.tree.release(HandleId(handle.0));
            reply.ok();
        };
        if flags.0 & libc::O_ACCMODE == libc::O_RDONLY {
            serve(self)
        } else {
            self.patiently(serve)
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.patiently(move |this| answer!(reply, this.tree.fsync(HandleId(handle.0))));
    }

    fn opendir(&self, _: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        answer!(reply, self.tree.open_directory(Ino(ino.0)), |handle| reply
            .opened(FileHandle(handle.0), FopenFlags::empty()));
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let outcome = self
            .tree
            .list(HandleId(handle.0), offset, false, &mut |entry| {
                reply.add(
                    UNKNOWN_INO,
                    entry.next,
                    file_type(entry.is_directory),
                    entry.name,
                )
            });
        answer!(reply, outcome);
    }

    fn readdirplus(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let outcome = self
            .tree
            .list(HandleId(handle.0), offset, true, &mut |entry| {
                // Node 0 would say "no attributes", but fuser also sends it as the entry's number. The
                // root's has the same effect: the kernel lists the name and drops the rest.
                let (ino, is_directory, modified, valid_for) = (
                    Ino::ROOT,
                    entry.is_directory,
                    SystemTime::UNIX_EPOCH,
                    Duration::ZERO,
                );
                let found = entry.attributes.unwrap_or(Attributes {
                    ino,
                    is_directory,
                    is_writable: false,
                    len: 0,
                    modified,
                    valid_for,
                });
                reply.add(
                    INodeNo(found.ino.0),
                    entry.next,
                    entry.name,
                    &found.valid_for,
                    &self.attr(&found),
                    Generation(0),
                )
            });
        answer!(reply, outcome);
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.tree.release_directory(HandleId(handle.0));
        reply.ok();
    }

    /// `sync MOUNTPOINT` arrives as this. A bare `sync` never reaches a FUSE daemon.
    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.patiently(|this| answer!(reply, this.tree.sync()));
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let (size, free) = self.tree.space();
        let (size, free) = (size / u64::from(BLOCK), free / u64::from(BLOCK));
        reply.statfs(size, free, free, 0, 0, BLOCK, 255, BLOCK);
    }
}
