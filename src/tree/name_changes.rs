//! Creating, removing and renaming names. Only a rename onto a slice changes voxels.
//!
//! The kernel lets one of these at a time into a folder, so they need no lock of their own.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::caller::Caller;
use super::draft::Draft;
use super::file::{FileState, Role};
use super::folder::{Child, Folder};
use super::info;
use super::names::{Names, UNSAVED};
use super::node::{Body, Directory, Ino, Node, Place, Text};
use super::open_files::{Access, OpenFiles, Opened};
use super::permissions::Need;
use super::reports::{NOTE_ENDING, Stage};
use super::save_rules::{Event, Interruption, Save};
use super::saves::Saves;
use super::scratch::Worth;
use super::target::Target;
use super::xattrs::Xattrs;
use crate::error::{Error, Kind, Result, error, fail};
use crate::view::View;

/// How long `rm` hides a slice on a shared mount, where it is hidden from everybody.
const HIDDEN_WHEN_SHARED: Duration = Duration::from_secs(30);

/// What a file becomes by taking a name.
enum Destination {
    Voxels(Arc<Target>),
    Scratch(Worth),
    /// With the text that stays in spite of it.
    Info(Vec<u8>),
}

/// One call that changes a name.
pub(super) struct NameChange<'a> {
    pub(super) names: &'a Names,
    pub(super) saves: &'a Saves,
    pub(super) xattrs: &'a Xattrs,
    pub(super) caller: Caller,
}

impl NameChange<'_> {
    fn folder_to_change(&self, ino: Ino) -> Result<Arc<Node>> {
        self.saves.writeback()?;
        let folder = self.names.node(ino)?;
        self.names.permit(&folder, self.caller, Need::Write)?;
        Ok(folder)
    }

    fn existing(&self, parent: Ino, name: &str) -> Result<Arc<Node>> {
        let found = self.names.find(&self.folder_to_change(parent)?, name)?;
        found.ok_or_else(|| error!(NotFound, "{name}: there is no such file"))
    }

    /// Reports a save that was refused before it began, and names the file in the error.
    pub(super) fn refuse(&self, path: &str, reason: Error) -> Error {
        // The kernel answers ESTALE by looking the name up and trying again.
        if reason.kind() == Kind::Stale {
            return reason;
        }
        let name = path.rsplit('/').next().unwrap_or_default();
        if Worth::of_file(name) != Worth::Litter {
            self.saves
                .reports
                .refuse_open(path, self.caller.uid, &reason);
        }
        let error = reason.within(path);
        self.saves.report_error(&error);
        error
    }

    fn destination(&self, parent: &Arc<Node>, name: &str) -> Result<(Place, Destination)> {
        let scratch = Destination::Scratch(Worth::of_file(name));
        let folder = match parent.directory()? {
            Directory::Stored(_) => self.names.folder(parent)?,
            Directory::Scratch { .. } => return Ok((Place::within(parent, name), scratch)),
            Directory::Unsaved(_) => fail!(NotPermitted, "nothing can be put into {UNSAVED}"),
        };
        let name = &self.names.usual_name(&folder, name);
        let place = Place::within(parent, name);
        let child = match &folder {
            Folder::Broken(error) => Err(error!(ReadOnly, "{error}")),
            _ => folder.child(&self.names.mounted, name),
        };
        let destination = child.and_then(|child| match child {
            Child::Unknown => Ok(scratch),
            // A random name such as `tmpk3v_41` can parse as a term.
            Child::Impossible(_) if View::is_view_name(name) => Ok(scratch),
            Child::Impossible(reason) => Err(error!(NotFound, "{reason}")),
            Child::File(target) => {
                target.check_writable()?;
                Ok(Destination::Voxels(target))
            }
            Child::Info => Ok(Destination::Info(info::render(&folder)?)),
            Child::Text(_) => Err(error!(
                NotPermitted,
                "this file is computed, and cannot be replaced"
            )),
            Child::Folder(_) => Err(error!(IsDirectory, "this is a folder")),
        });
        match destination {
            Ok(destination) => Ok((place, destination)),
            Err(reason) => Err(self.refuse(&place.path, reason)),
        }
    }

    /// Creates a file and opens it. Under a view's name that starts a save.
    pub(super) fn create(
        &self,
        open_files: &OpenFiles,
        parent: Ino,
        name: &str,
        access: Access,
    ) -> Result<(Arc<Node>, Opened)> {
        let names = self.names;
        let (place, destination) = self.destination(&self.folder_to_change(parent)?, name)?;
        let path = place.path.clone();
        let node = match &destination {
            Destination::Voxels(target) => names.file(place, target),
            Destination::Info(text) => names.text(place, Text::Info, text.clone()),
            Destination::Scratch(_) => {
                names.scratch.check_room()?;
                let author = self.caller.uid;
                let (body, old) = (Role::Scratch { author }, names.inodes.named(&path));
                names.inodes.add(place, Body::file(body), old.as_ref())
            }
        };
        // An unfinished save is not listed in an `out` folder, but `>>` may still complete it.
        let has_draft = node.file().is_ok_and(|file| file.read().draft.is_some());
        let access = Access {
            writes: true,
            truncates: access.truncates || !(has_draft && access.appends),
            ..access
        };
        let opened = open_files.open(self.saves, &node, access, self.caller);
        let opened = opened.map_err(|reason| self.refuse(&path, reason))?;
        names.scratch.unhide(&path);
        if let Destination::Scratch(worth) = destination {
            names.scratch.insert(&node, worth);
        }
        Ok((node, opened))
    }

    /// Programs make a temporary folder beside a slice, and rename the new file out of it.
    pub(super) fn make_folder(&self, parent: Ino, name: &str) -> Result<Arc<Node>> {
        let place = self.place_for_folder(&self.folder_to_change(parent)?, name)?;
        self.names.scratch.check_room()?;
        let author = self.caller.uid;
        let body = Body::Directory(Directory::Scratch { author });
        let old = self.names.inodes.named(&place.path);
        let node = self.names.inodes.add(place, body, old.as_ref());
        self.names.scratch.insert(&node, Worth::Folder);
        Ok(node)
    }

    fn place_for_folder(&self, parent: &Arc<Node>, name: &str) -> Result<Place> {
        let place = Place::within(parent, name);
        let is_free = match parent.directory()? {
            Directory::Scratch { .. } => true,
            Directory::Unsaved(_) => false,
            // In a group, it would look like a new store and be none.
            Directory::Stored(_) => match self.names.folder(parent)?.view() {
                Some(folder) => {
                    matches!(folder.child(name)?, Child::Unknown | Child::Impossible(_))
                }
                None => false,
            },
        };
        if !is_free {
            fail!(
                NotPermitted,
                "{}: a folder can be made only beside slices, under a name of its own",
                place.path
            );
        }
        Ok(place)
    }

    pub(super) fn remove_folder(&self, parent: Ino, name: &str) -> Result<()> {
        let node = self.existing(parent, name)?;
        let path = match node.directory()? {
            Directory::Stored(_) => fail!(NotPermitted, "{name}: this folder is in the store"),
            Directory::Scratch { .. } => node.path(),
            Directory::Unsaved(folder) => folder.clone(),
        };
        let scratch = &self.names.scratch;
        let inside = scratch.below(&path);
        match scratch.get(&path).filter(|_| name != UNSAVED) {
            Some(entry) if inside.is_empty() => self.remove_scratch(&entry.node),
            None if inside.iter().all(|(_, worth)| *worth != Worth::Stray) => {}
            _ => fail!(NotEmpty, "{path}: the folder is not empty"),
        }
        self.names.inodes.unname(&node);
        Ok(())
    }

    fn remove_scratch(&self, node: &Node) {
        self.names.scratch.remove(node);
        self.names.inodes.unname(node);
        self.xattrs.remove_file(&node.path());
        if let Ok(file) = node.file() {
            self.clear_stray_report(node, &mut file.write());
        }
    }

    /// For a file that is about to be opened for writing.
    pub(super) fn note_writer(&self, node: &Node) {
        self.names.scratch.note_writer(node);
        if let Ok(file) = node.file() {
            self.clear_stray_report(node, &mut file.write());
        }
    }

    /// For a scratch file that is being used again.
    fn clear_stray_report(&self, node: &Node, state: &mut FileState) {
        if let (Role::Scratch { .. }, Some(draft)) = (&state.role, &mut state.draft)
            && draft.kept.is_some()
        {
            self.saves.reports.clear(&node.path(), draft.kept.take());
        }
    }

    pub(super) fn unlink(&self, parent: Ino, name: &str) -> Result<()> {
        let node = self.existing(parent, name)?;
        let path = node.path();
        match &node.body {
            Body::Text(Text::Note, _) => {
                let subject = path.strip_suffix(NOTE_ENDING).unwrap_or_default();
                self.saves.reports.remove_note(subject);
            }
            Body::Text(..) => self.hide(&path)?,
            _ => match resolve(&node)? {
                Some(target) => self.unlink_slice(&node, &target)?,
                None => self.remove_scratch(&node),
            },
        }
        self.names.inodes.unname(&node);
        self.xattrs.remove_file(&path);
        Ok(())
    }

    fn hide(&self, path: &Arc<str>) -> Result<()> {
        let lasts = self.saves.is_shared.then_some(HIDDEN_WHEN_SHARED);
        self.names.scratch.hide(path.clone(), lasts)
    }

    fn unlink_slice(&self, node: &Node, target: &Target) -> Result<()> {
        if let Some(out) = target.folder.view.out_name() {
            // A record that is still to be written would bring the name back.
            if node.file()?.read().is_journalled() {
                let writers_are_done = self.saves.writers_are_done(node);
                self.saves.notify(node, &Event::Sync { writers_are_done })?;
            }
            let voxels = Some((target.volume(), &target.core));
            self.saves.writeback()?.sync(voxels)?;
            let records = target.volume().records(out);
            records.forget(target.file.saved_box())?;
        } else {
            // `cp -f` and `mv` unlink what they cannot overwrite, and could not create it again.
            target.check_writable()?;
            self.hide(&node.path())?;
        }
        // The RELEASE of a file that is closed and unmapped may still be on its way.
        let writers_are_done = self.saves.writers_are_done(node);
        let mut state = node.file()?.write();
        let is_closed = state.is_placeholder() || self.saves.writers.is_mapped(node.ino);
        if state.writers > 0 && !(writers_are_done && is_closed) {
            self.saves
                .interrupt(node, &mut state, Interruption::Unlinked);
        }
        Ok(())
    }

    pub(super) fn rename(&self, from: (Ino, &str), to: (Ino, &str)) -> Result<()> {
        let node = self.existing(from.0, from.1)?;
        let (old_path, new_parent) = (node.path(), self.folder_to_change(to.0)?);
        let is_empty_folder = matches!(node.body, Body::Directory(Directory::Scratch { .. }))
            && self.names.scratch.below(&old_path).is_empty();
        if is_empty_folder {
            let place = self.place_for_folder(&new_parent, to.1)?;
            if !self.names.scratch.below(&place.path).is_empty() {
                fail!(NotEmpty, "{}: the folder is not empty", place.path);
            }
            self.move_node(&node, place, Some(Worth::Folder));
            return Ok(());
        }
        if node.file().is_err() {
            fail!(NotPermitted, "{old_path}: it cannot be renamed; copy it");
        }
        let source = resolve(&node)?;
        let (place, destination) = self.destination(&new_parent, to.1)?;
        if place.path == old_path {
            return Ok(());
        }
        match (source, destination) {
            (Some(source), Destination::Scratch(_)) => self.rename_away(&node, &source, place),
            (Some(_), _) => fail!(
                NotPermitted,
                "{old_path}: a slice cannot be renamed to another; copy it"
            ),
            (None, Destination::Voxels(target)) => self.rename_in(&node, &target, place),
            (None, Destination::Info(_)) => {
                self.remove_scratch(&node);
                self.names.scratch.unhide(&place.path);
                Ok(())
            }
            (None, Destination::Scratch(worth)) => {
                let worth = match self.names.scratch.get(&old_path) {
                    Some(entry) if matches!(entry.worth, Worth::Backup(_)) => entry.worth,
                    _ => worth,
                };
                self.clear_stray_report(&node, &mut node.file()?.write());
                self.move_node(&node, place, Some(worth));
                Ok(())
            }
        }
    }

    /// With a `worth`, the new name is a scratch name. No file's lock may be held then.
    fn move_node(&self, node: &Arc<Node>, place: Place, worth: Option<Worth>) {
        let scratch = &self.names.scratch;
        if worth.is_some()
            && let Some(replaced) = scratch.get(&place.path)
        {
            self.remove_scratch(&replaced.node);
        }
        scratch.remove(node);
        scratch.unhide(&place.path);
        self.xattrs.move_file(&node.path(), place.path.clone());
        self.names.inodes.rename(node, place);
        if let Some(worth) = worth {
            scratch.insert(node, worth);
        }
    }

    /// A scratch file is parsed and journalled at once, so that a wrong one fails the rename.
    fn rename_in(&self, node: &Arc<Node>, target: &Arc<Target>, place: Place) -> Result<()> {
        let (saves, path, file) = (self.saves, place.path.clone(), node.file()?);
        let holder = saves
            .is_shared
            .then(|| (self.caller.uid, self.caller.process()));
        let claimed = saves.writers.claim(node, target, holder);
        claimed.map_err(|reason| self.refuse(&path, reason))?;
        let writers_are_done = saves.writers_are_done(node);
        let mut state = file.write();
        saves.writers.enter(node.ino);
        let writers_are_done = writers_are_done || state.writers == 0;
        let Some(draft) = state.draft.as_deref_mut() else {
            saves.writers.remove(node.ino);
            fail!(Stale, "{path}: the file is gone");
        };
        // The copy of a stray file goes only with its report, below.
        let (as_scratch, copy) = (draft.save.clone(), draft.kept.take());
        let outcome = saves.advance(
            &path,
            draft,
            Some(target),
            &Event::Renamed { writers_are_done },
        );
        draft.kept = copy;
        if let Err(reason) = outcome {
            // It stays a scratch file, and may suit another name.
            draft.save = as_scratch;
            let stage = Stage::RenameRefused(Instant::now());
            saves.reports.keep(&path, draft, None, &reason, stage);
            saves.writers.remove(node.ino);
            return Err(reason.within(path));
        }
        self.clear_stray_report(node, &mut state);
        state.become_file_of(target);
        state.saved = Some(SystemTime::now());
        self.move_node(node, place, None);
        if state.writers == 0 {
            saves.finish(node, &mut state);
        }
        drop(state);
        saves.end_superseded(node, target);
        Ok(())
    }

    /// The slice becomes a backup with its own copy of the bytes, and its name is hidden.
    fn rename_away(&self, node: &Arc<Node>, target: &Arc<Target>, place: Place) -> Result<()> {
        let (saves, path, file) = (self.saves, node.path(), node.file()?);
        target.check_writable()?;
        self.names.scratch.check_room()?;
        saves.writers.wait_for_release(node.ino);
        let mut state = file.write();
        if state.writers > 0 {
            fail!(Busy, "{path}: it is open for writing; close it first");
        }
        let backup = self.copy(&state, target).map_err(|cause| {
            // Programs answer this error by saving in place.
            error!(NotPermitted, "{path}: it cannot be renamed: {cause}")
        })?;
        self.hide(&path)?;
        saves.end_draft(node, &mut state);
        let worth = Worth::Backup(backup.len());
        state.role = Role::Scratch {
            author: self.caller.uid,
        };
        state.draft = Some(backup);
        state.shrink_if_unused();
        drop(state);
        self.move_node(node, place, Some(worth));
        Ok(())
    }

    /// A draft with the file's stored voxels.
    fn copy(&self, state: &FileState, target: &Target) -> Result<Box<Draft>> {
        let saved = state.draft.as_deref().filter(|_| state.is_journalled());
        let len = saved.map_or(target.file.len(), Draft::len);
        // The other half is for the files that replace them.
        if self.names.scratch.backup_bytes().saturating_add(len) > self.saves.disk_bytes() / 2 {
            fail!(NoSpace, "backups may take half of --disk-size");
        }
        let bytes = self.saves.empty_bytes()?;
        let mut copy = Draft::new(bytes, Save::Writing(None), self.caller.uid);
        self.saves.check_quota(&mut copy, len)?;
        let mut buffer = vec![0; 1 << 20];
        for offset in (0..len).step_by(buffer.len()) {
            let piece = (len - offset).min(buffer.len() as u64) as usize;
            let piece = &mut buffer[..piece];
            match saved {
                Some(draft) => draft.bytes.read(Some(target), offset, piece)?,
                None => target.serve(offset, piece, true, None)?,
            }
            copy.write(self.saves.writeback()?, offset, piece)?;
        }
        Ok(copy)
    }
}

/// The voxels of a file that need not be open. `None` for a scratch file.
fn resolve(node: &Node) -> Result<Option<Arc<Target>>> {
    let mut state = node.file()?.write();
    let target = state.resolve(&node.path());
    state.shrink_if_unused();
    target
}
