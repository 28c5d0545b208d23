//! The file system as a library. It needs no kernel.
//!
//! [`Tree`] only hands each call to the part that owns the state:
//!
//! | Part | Owns |
//! |---|---|
//! | `names` | the nodes (`inodes`), scratch and hidden names (`scratch`), and `permissions` |
//! | `open_files`, `listing` | the handles of files and of folders |
//! | `saves` | who is writing which voxels (`writers`), and the `reports` of what was not stored |
//! | `xattrs` | extended attributes |
//!
//! Each file's own state, with its `draft`, is in its node. `save` has the rules for when a draft
//! is stored. `writing` and `name_changes` carry out the calls that change a file or a name.
//!
//! Lock order: a handle's `has_joined`, its file's state, then the lock of one part at a time.
//! No two files' states are held together. A file's lock is the only one that is held while
//! waiting for a store, so one slow dataset does not hold up another.

mod caller;
mod commit;
mod dataset;
mod draft;
mod file;
mod folder;
mod gaps;
mod info;
mod inodes;
mod kept;
mod listing;
mod name_changes;
mod names;
mod node;
mod open_files;
mod parse;
mod permissions;
mod quotas;
mod reports;
mod save_rules;
mod saves;
mod scratch;
mod startup;
mod status;
mod strays;
mod target;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod timed_tests;
mod writers;
mod writing;
mod xattrs;

use std::sync::Arc;
use std::time::Instant;

use crate::error::{Kind, Result, fail};
use crate::format::Source;
use crate::storage;
use crate::view::View;
use crate::volume::{Engine, WriteBack};
pub(crate) use caller::Caller;
use dataset::Mounted;
#[cfg(any(test, fuzzing))]
pub(crate) use dataset::fuzz_id_tables;
pub(crate) use folder::{Folder, ViewFolder};
pub(crate) use info::describe;
use listing::{Listed, Listing, Listings};
use name_changes::NameChange;
use names::Names;
pub(crate) use node::{Attributes, Ino};
pub(crate) use open_files::{Access, HandleId, Opened};
use open_files::{Handle, OpenFiles};
use permissions::Need;
use reports::Reports;
use saves::Saves;
pub(crate) use startup::{Options, Started, start};
pub(crate) use status::Status;
pub(crate) use target::ReadRequest;
use writing::Writing;
use xattrs::Xattrs;

pub(crate) struct Tree {
    names: Names,
    open_files: OpenFiles,
    listings: Listings,
    saves: Saves,
    xattrs: Xattrs,
}

impl Tree {
    /// Fails if the source is itself a dataset that cannot be shown.
    pub(crate) fn new(
        source: Source,
        engine: Arc<Engine>,
        writeback: Option<Arc<WriteBack>>,
        view: &str,
    ) -> Result<Self> {
        let mounted = Mounted::new(source, engine, writeback.is_some(), false, view);
        Self::of(mounted, writeback)
    }

    fn of(mounted: Arc<Mounted>, writeback: Option<Arc<WriteBack>>) -> Result<Self> {
        let root = Folder::root(&mounted)?;
        match &root {
            Folder::Broken(error) => return Err(error.clone()),
            Folder::Group(_) if View::may_be_misspelt(&mounted.terms) => {
                folder::check_view(&mounted)?;
            }
            _ => {}
        }
        let mut reports = Reports::default();
        if let Some(writeback) = &writeback {
            warn_if_read_only(&mounted.source, &root);
            let disk_bytes = mounted.engine.settings.disk_bytes;
            reports = Reports::open(&writeback.state, mounted.source.address(), disk_bytes);
        }
        let reports = Arc::new(reports);
        Ok(Self {
            names: Names::new(mounted.clone(), root, reports.clone()),
            open_files: OpenFiles::default(),
            listings: Listings::default(),
            saves: Saves::new(mounted, writeback, reports),
            xattrs: Xattrs::new(),
        })
    }

    fn name_change(&self, caller: Caller) -> NameChange<'_> {
        NameChange {
            names: &self.names,
            saves: &self.saves,
            xattrs: &self.xattrs,
            caller,
        }
    }

    /// Runs `call` unless the handle's writes are discarded.
    fn writing(&self, id: HandleId, call: impl FnOnce(Writing) -> Result<()>) -> Result<()> {
        let handle: &Handle = &*self.open_files.get(id)?;
        if handle.discards_writes() {
            return Ok(());
        }
        let saves = &self.saves;
        call(Writing { saves, handle })
    }

    // Names

    /// Counts as one lookup, to be forgotten.
    pub(crate) fn lookup(
        &self,
        parent: Ino,
        name: &str,
        caller: Caller,
    ) -> Result<Option<Attributes>> {
        self.names.lookup(parent, name, caller)
    }

    pub(crate) fn forget(&self, ino: Ino, lookups: u64) {
        self.names.inodes.forget(ino, lookups);
    }

    /// The paths that the kernel should be made to forget, if it knows too many.
    pub(crate) fn surplus_names(&self) -> Vec<Arc<str>> {
        self.names.inodes.surplus()
    }

    /// Whether lookups should be slowed down, so that forgetting can catch up.
    pub(crate) fn has_far_too_many_names(&self) -> bool {
        self.names.inodes.is_overflowing()
    }

    /// Whether `name` in `parent` is `path`, and no handle or draft needs it.
    pub(crate) fn is_idle_name(&self, parent: Ino, name: &str, path: &str) -> bool {
        let is_path = |parent: Arc<node::Node>| *node::Place::within(&parent, name).path == *path;
        self.names.node(parent).is_ok_and(is_path) && self.names.inodes.is_idle(path)
    }

    /// Follows a whole path, and explains a name that is not there.
    pub(crate) fn walk(&self, path: &str) -> Result<Ino> {
        self.names.walk(path)
    }

    pub(crate) fn folder_at(&self, path: &str) -> Result<Folder> {
        self.names.folder(&*self.names.node(self.walk(path)?)?)
    }

    pub(crate) fn attributes(&self, ino: Ino) -> Result<Attributes> {
        Ok(self.names.attributes(&*self.names.node(ino)?))
    }

    /// What the kernel is told when it asks on behalf of a `read` or `lseek`, never of a `stat`.
    pub(crate) fn attributes_for_reading(&self, ino: Ino) -> Result<Attributes> {
        self.names.attributes_for_reading(&*self.names.node(ino)?)
    }

    /// Creates a file and opens it. Counts as one lookup.
    pub(crate) fn create(
        &self,
        parent: Ino,
        name: &str,
        access: Access,
        caller: Caller,
    ) -> Result<(Attributes, Opened)> {
        let change = self.name_change(caller);
        let (node, opened) = change.create(&self.open_files, parent, name, access)?;
        Ok((self.names.introduce(&node, name), opened))
    }

    pub(crate) fn unlink(&self, parent: Ino, name: &str, caller: Caller) -> Result<()> {
        self.name_change(caller).unlink(parent, name)
    }

    pub(crate) fn rename(
        &self,
        parent: Ino,
        name: &str,
        new_parent: Ino,
        new_name: &str,
        caller: Caller,
    ) -> Result<()> {
        let change = self.name_change(caller);
        change.rename((parent, name), (new_parent, new_name))
    }

    /// Counts as one lookup.
    pub(crate) fn make_directory(
        &self,
        parent: Ino,
        name: &str,
        caller: Caller,
    ) -> Result<Attributes> {
        let node = self.name_change(caller).make_folder(parent, name)?;
        Ok(self.names.introduce(&node, name))
    }

    pub(crate) fn remove_directory(&self, parent: Ino, name: &str, caller: Caller) -> Result<()> {
        self.name_change(caller).remove_folder(parent, name)
    }

    // Listings

    pub(crate) fn open_directory(&self, ino: Ino, caller: Caller) -> Result<HandleId> {
        let node = self.names.node(ino)?;
        self.names.permit(&node, caller, Need::Read)?;
        let listing = Listing::open(&self.names, node);
        let listing = listing.inspect_err(|error| self.saves.report_error(error))?;
        Ok(self.listings.add(listing))
    }

    /// Hands entries to `add`, from `offset` on, until it says that it had no room for one.
    pub(crate) fn list(
        &self,
        handle: HandleId,
        offset: u64,
        wants_attributes: bool,
        add: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let (listing, writers) = (self.listings.get(handle)?, &self.saves.writers);
        listing.list(&self.names, writers, offset, wants_attributes, add)
    }

    pub(crate) fn release_directory(&self, handle: HandleId) {
        self.listings.remove(handle);
    }

    // Files

    pub(crate) fn open(&self, ino: Ino, access: Access, caller: Caller) -> Result<Opened> {
        let node = self.names.node(ino)?;
        let need = if access.writes {
            Need::Write
        } else {
            Need::Read
        };
        self.names.permit(&node, caller, need)?;
        if self.names.was_removed_under_another_name(&node) {
            fail!(Stale, "{}: it has been replaced", node.path());
        }
        let change = self.name_change(caller);
        if access.writes {
            change.note_writer(&node);
        }
        let opened = self.open_files.open(&self.saves, &node, access, caller);
        opened.map_err(|error| match error.kind() {
            _ if access.truncates => change.refuse(&node.path(), error),
            // The kernel answers ESTALE by looking the name up again.
            Kind::Stale => error,
            _ => {
                let error = error.within(node.path());
                self.saves.report_error(&error);
                error
            }
        })
    }

    /// Returns how many bytes there were.
    pub(crate) fn read(&self, handle: HandleId, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.open_files.read(handle, offset, out, None)
    }

    /// As [`Self::read`], for the kernel.
    pub(crate) fn serve_read(
        &self,
        handle: HandleId,
        offset: u64,
        out: &mut [u8],
        request: ReadRequest,
    ) -> Result<usize> {
        self.open_files.read(handle, offset, out, Some(request))
    }

    /// `writer` is `None` for the pages of a mapping, which arrive on any handle.
    pub(crate) fn write(
        &self,
        handle: HandleId,
        offset: u64,
        bytes: &[u8],
        writer: Option<Caller>,
    ) -> Result<()> {
        self.writing(handle, |file| file.write(offset, bytes, writer))
    }

    pub(crate) fn truncate(
        &self,
        ino: Ino,
        handle: Option<HandleId>,
        len: u64,
        caller: Caller,
    ) -> Result<Attributes> {
        if let Some(handle) = handle {
            self.writing(handle, |file| file.truncate(len, false))?;
        } else {
            let access = Access {
                writes: true,
                ..Access::default()
            };
            let handle = self.open(ino, access, caller)?.handle;
            let outcome = self.writing(handle, |file| file.truncate(len, true));
            self.release(handle);
            outcome?;
        }
        self.attributes(ino)
    }

    /// One `close`.
    pub(crate) fn flush(&self, handle: HandleId, caller: Caller) -> Result<()> {
        let (process, was_killed) = (caller.process(), caller.was_killed());
        self.writing(handle, |file| file.flush(process, was_killed))
    }

    pub(crate) fn fsync(&self, handle: HandleId) -> Result<()> {
        self.writing(handle, |file| file.fsync())
    }

    pub(crate) fn release(&self, handle: HandleId) {
        self.open_files.release(&self.saves, handle);
    }

    // Extended attributes. The kernel checks a file's mode before it asks for them.

    pub(crate) fn xattr(&self, ino: Ino, name: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.xattrs.get(&self.names.node(ino)?.path(), name))
    }

    /// Each is followed by a zero byte.
    pub(crate) fn xattr_names(&self, ino: Ino) -> Result<Vec<u8>> {
        Ok(self.xattrs.names(&self.names.node(ino)?.path()))
    }

    /// `None` removes the attribute.
    pub(crate) fn set_xattr(&self, ino: Ino, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.xattrs.set(self.names.node(ino)?.path(), name, value)
    }

    // The whole mount

    /// The size and the free part of the room for writes, in bytes.
    pub(crate) fn space(&self) -> (u64, u64) {
        let size = self.saves.disk_bytes();
        (size, self.saves.journal().map_or(size, WriteBack::room))
    }

    /// The address of a store whose own mode keeps out somebody whom `shown` would let in.
    pub(crate) fn store_closed_to(&self, shown: storage::Access) -> Option<String> {
        let is_group = matches!(self.folder_at(""), Ok(Folder::Group(_)));
        permissions::store_closed_to(&self.names.mounted, is_group, shown)
    }

    pub(crate) fn status(&self) -> Status {
        Status::of(&self.names, &self.open_files, &self.saves)
    }

    /// Puts into the store everything that has been written and can be.
    pub(crate) fn sync(&self) -> Result<()> {
        self.saves.sync()
    }

    /// To be called a few times a second. It never waits for a store.
    pub(crate) fn tick(&self, now: Instant) {
        self.saves.end_expired(now);
        strays::keep_or_drop_old_files(&self.names, &self.saves, now);
        if self.saves.is_shared {
            self.names.scratch.unhide_expired(now);
        }
        self.names.inodes.pay();
    }

    /// The paths of the open files whose pages in the kernel's cache are out of date.
    pub(crate) fn outdated_files(&self) -> Vec<Arc<str>> {
        self.open_files.outdated()
    }

    /// Ends the tree's life, and returns one message for each thing that was not stored.
    pub(crate) fn close(&self) -> Vec<String> {
        self.saves.close();
        let Some(writeback) = self.saves.journal() else {
            return Vec::new();
        };
        strays::keep_all(&self.names, &self.saves);
        let published = writeback.sync(None);
        let mut failures = self.saves.reports.close();
        if let Err(error) = published {
            let state = writeback.state.path().display();
            failures.push(format!(
                "{error}; \
                 the unpublished writes are kept: run `slicefs recover --state-dir {state}`"
            ));
        }
        writeback.close();
        failures
    }
}

#[cfg(test)]
impl Tree {
    /// Lets the time pass for which a closed save keeps its own bytes.
    fn end_lingering(&self) {
        self.saves.end_lingering();
    }

    fn has_draft(&self, ino: Ino) -> bool {
        let node = self.names.node(ino).unwrap();
        node.file().unwrap().read().draft.is_some()
    }

    /// The `close` of a writer that a signal has killed.
    fn flush_as_killed(&self, handle: HandleId) -> Result<()> {
        self.writing(handle, |file| file.flush(file.handle.process, true))
    }
}

fn warn_if_read_only(source: &Source, root: &Folder) {
    if let Some(folder) = root.view() {
        if let Err(error) = folder.dataset.volume.check_writable() {
            log::warn!("{error}");
        }
    } else if let Some(reason) = source.read_only_reason() {
        log::warn!("{}: it is read-only: {reason}", source.address());
    }
}
