//! Translates FUSE requests into calls on the tree. It decides nothing about voxels.
//!
//! Whatever may wait goes through [`Adapter::serve`], so that one slow dataset never stops another.
//! Requests that only read can also be interrupted.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
    Request, RequestId, TimeOrNow, WriteFlags,
};

use super::caching::SmallReaders;
use super::connection::{self, kernel_threads};
use super::dispatch::Dispatcher;
use super::entries::{self, BLOCK, file_attr};
use super::errno::errno;
use super::forgetting::Forgetter;
use super::interrupts::Interrupts;
use super::replies::Replies;
use super::{Options, caller_of, xattrs};
use crate::error::{Result, error};
use crate::storage;
use crate::tree::{Access, Attributes, Caller, HandleId, Ino, Opened, ReadRequest, Tree};
use crate::volume::LentRows;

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

fn access(flags: i32) -> Access {
    let writes = flags & libc::O_ACCMODE != libc::O_RDONLY;
    Access {
        reads: flags & libc::O_ACCMODE != libc::O_WRONLY,
        writes,
        truncates: writes && flags & libc::O_TRUNC != 0,
        appends: flags & libc::O_APPEND != 0,
    }
}

#[derive(Clone)]
pub(super) struct Adapter {
    tree: Arc<Tree>,
    ownership: storage::Access,
    allows_direct_io: bool,
    replies: Arc<Replies>,
    small_readers: Arc<SmallReaders>,
    dispatcher: Arc<Dispatcher>,
    interrupts: Interrupts,
    forgetter: Arc<Forgetter>,
}

impl Adapter {
    pub(super) fn new(tree: Arc<Tree>, options: &Options, forgetter: Arc<Forgetter>) -> Self {
        Self {
            tree,
            ownership: options.ownership(),
            allows_direct_io: !options.buffered,
            replies: Arc::default(),
            small_readers: Arc::new(SmallReaders::new()),
            dispatcher: Arc::new(Dispatcher::new(kernel_threads(options))),
            interrupts: Interrupts::default(),
            forgetter,
        }
    }

    /// Serves a request that may wait for a store, for room in the journal or for another writer.
    fn serve(&self, serve: impl FnOnce(&Self) + Send + 'static) {
        let this = self.clone();
        self.dispatcher.run(move || serve(&this));
    }

    fn reply_entry(&self, reply: ReplyEntry, found: &Attributes) {
        let attr = file_attr(found, self.ownership);
        reply.entry_with_ttls(
            &found.valid_for,
            &found.name_valid_for,
            &attr,
            Generation(0),
        );
    }

    fn reply_opened(
        &self,
        reply: ReplyOpen,
        opened: Result<Opened>,
        caller: Caller,
        access: Access,
    ) {
        answer!(reply, opened, |opened| {
            let flags = self.open_flags(caller, &opened, access);
            reply.opened(FileHandle(opened.handle.0), flags);
        });
    }

    fn reply_attributes(&self, reply: ReplyAttr, outcome: Result<Attributes>) {
        answer!(reply, outcome, |found| {
            reply.attr(&found.valid_for, &file_attr(&found, self.ownership));
        });
    }

    fn open_flags(&self, caller: Caller, opened: &Opened, access: Access) -> FopenFlags {
        let mut flags = FopenFlags::empty();
        flags.set(
            FopenFlags::FOPEN_DIRECT_IO,
            self.allows_direct_io && self.small_readers.choose_direct(opened.handle, caller),
        );
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, opened.keeps_pages);
        flags.set(FopenFlags::FOPEN_NOFLUSH, !access.writes);
        flags
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        self.allows_direct_io &= connection::negotiate(config)?.maps_direct_files;
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.interrupts.interrupt(id)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (name, reply) = (name.to_owned(), self.interrupts.allow(request, reply));
        let caller = caller_of(request);
        self.serve(move |this| {
            let look_up = |name| {
                this.forgetter
                    .look_up(&this.tree, Ino(parent.0), name, caller)
            };
            let outcome = text(&name).and_then(look_up);
            match (reply.take(), outcome) {
                (Some(reply), Ok(Some(found))) => this.reply_entry(reply, &found),
                (Some(reply), Ok(None)) => reply.error(Errno::ENOENT),
                (Some(reply), Err(error)) => reply.error(errno(&error)),
                (None, Ok(Some(found))) => this.tree.forget(found.ino, 1),
                (None, _) => {}
            }
        });
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.tree.forget(Ino(ino.0), lookups);
    }

    fn getattr(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: Option<FileHandle>,
        reply: ReplyAttr,
    ) {
        let reply = self.interrupts.allow(request, reply);
        self.serve(move |this| {
            let outcome = match handle {
                Some(_) => this.tree.attributes_for_reading(Ino(ino.0)),
                None => this.tree.attributes(Ino(ino.0)),
            };
            if let Some(reply) = reply.take() {
                this.reply_attributes(reply, outcome);
            }
        });
    }

    /// Modes, owners and times are accepted and not kept: savers fail if they are refused.
    fn setattr(
        &self,
        request: &Request,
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
        let (handle, caller) = (handle.map(|handle| HandleId(handle.0)), caller_of(request));
        self.serve(move |this| {
            let outcome = match size {
                Some(len) => this.tree.truncate(Ino(ino.0), handle, len, caller),
                None => this.tree.attributes(Ino(ino.0)),
            };
            this.reply_attributes(reply, outcome);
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
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let (name, caller) = (name.to_owned(), caller_of(request));
        self.serve(move |this| {
            let make = |name| this.tree.make_directory(Ino(parent.0), name, caller);
            answer!(reply, text(&name).and_then(make), |made| {
                this.reply_entry(reply, &made);
            });
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, caller) = (name.to_owned(), caller_of(request));
        self.serve(move |this| {
            let remove = |name| this.tree.remove_directory(Ino(parent.0), name, caller);
            answer!(reply, text(&name).and_then(remove));
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, caller) = (name.to_owned(), caller_of(request));
        self.serve(move |this| {
            let unlink = |name| this.tree.unlink(Ino(parent.0), name, caller);
            answer!(reply, text(&name).and_then(unlink));
        });
    }

    fn rename(
        &self,
        request: &Request,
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
        let caller = caller_of(request);
        self.serve(move |this| {
            let rename = |name| {
                this.tree.rename(
                    Ino(parent.0),
                    name,
                    Ino(new_parent.0),
                    text(&new_name)?,
                    caller,
                )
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
        let (name, caller) = (name.to_owned(), caller_of(request));
        self.serve(move |this| {
            let access = access(flags);
            let outcome =
                text(&name).and_then(|name| this.tree.create(Ino(parent.0), name, access, caller));
            answer!(reply, outcome, |(found, opened)| {
                let flags = this.open_flags(caller, &opened, access);
                reply.created(
                    &found.name_valid_for,
                    &file_attr(&found, this.ownership),
                    Generation(0),
                    FileHandle(opened.handle.0),
                    flags,
                );
            });
        });
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let caller = caller_of(request);
        let access = access(flags.0);
        if access.writes {
            return self.serve(move |this| {
                this.reply_opened(
                    reply,
                    this.tree.open(Ino(ino.0), access, caller),
                    caller,
                    access,
                );
            });
        }
        let reply = self.interrupts.allow(request, reply);
        self.serve(move |this| {
            let opened = this.tree.open(Ino(ino.0), access, caller);
            if let Some(reply) = reply.take() {
                this.reply_opened(reply, opened, caller, access);
            } else if let Ok(opened) = opened {
                this.tree.release(opened.handle);
            }
        });
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let handle = HandleId(handle.0);
        self.small_readers.note_read(handle, offset, size);
        let mut buffer = match self.replies.take(size as usize) {
            Ok(buffer) => buffer,
            Err(error) => return reply.error(errno(&error)),
        };
        let reply = self.interrupts.allow(request, reply);
        self.serve(move |this| {
            let (out, mut lent) = (buffer.bytes(), LentRows::default());
            let request = ReadRequest {
                lent: &mut lent,
                abandoned: reply.abandoned(),
            };
            let outcome = this.tree.serve_read(handle, offset, out, request);
            if let Some(reply) = reply.take() {
                answer!(reply, outcome, |len| {
                    reply.data_vectored(&lent.complete(&out[..len]));
                });
            }
            this.replies.give_back(buffer);
        });
    }

    fn write(
        &self,
        request: &Request,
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
        let syncs = open_flags.0 & libc::O_DSYNC != 0 && !is_mapped;
        let (tree, writer) = (self.tree.clone(), (!is_mapped).then(|| caller_of(request)));
        self.dispatcher.run_on(bytes, move |bytes| {
            let mut outcome = tree.write(HandleId(handle.0), offset, bytes, writer);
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
        let caller = caller_of(request);
        self.serve(move |this| answer!(reply, this.tree.flush(HandleId(handle.0), caller)));
    }

    /// Nobody waits for this, and its errors are lost.
    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.small_readers.note_release(HandleId(handle.0));
        self.serve(move |this| {
            this.tree.release(HandleId(handle.0));
            reply.ok();
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve(move |this| answer!(reply, this.tree.fsync(HandleId(handle.0))));
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let reply = self.interrupts.allow(request, reply);
        let caller = caller_of(request);
        self.serve(move |this| {
            let outcome = this.tree.open_directory(Ino(ino.0), caller);
            if let Some(reply) = reply.take() {
                answer!(reply, outcome, |handle| {
                    reply.opened(FileHandle(handle.0), FopenFlags::empty());
                });
            } else if let Ok(handle) = outcome {
                this.tree.release_directory(handle);
            }
        });
    }

    fn readdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        let reply = self.interrupts.allow(request, reply);
        let handle = HandleId(handle.0);
        self.serve(move |this| entries::list_names(&this.tree, handle, offset, reply));
    }

    fn readdirplus(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let reply = self.interrupts.allow(request, reply);
        let handle = HandleId(handle.0);
        self.serve(move |this| {
            entries::list_with_attributes(&this.tree, this.ownership, handle, offset, reply);
        });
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
        self.serve(|this| answer!(reply, this.tree.sync()));
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        xattrs::reply(reply, room, xattrs::get(&self.tree, Ino(ino.0), name));
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        let names = self.tree.xattr_names(Ino(ino.0));
        xattrs::reply(reply, room, names.map_err(|error| errno(&error)));
    }

    fn setxattr(
        &self,
        _: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        match xattrs::set(&self.tree, Ino(ino.0), name, Some(value), flags) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error),
        }
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        match xattrs::set(&self.tree, Ino(ino.0), name, None, 0) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let (size, free) = self.tree.space();
        let (size, free) = (size / u64::from(BLOCK), free / u64::from(BLOCK));
        reply.statfs(size, free, free, 0, 0, BLOCK, 255, BLOCK);
    }
}
