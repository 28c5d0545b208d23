//! Finding the node for a name, and what `stat` says of it. Nothing here changes a name.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::caller::Caller;
use super::dataset::Mounted;
use super::file::Role;
use super::folder::{Child, Folder, ViewFolder};
use super::info;
use super::inodes::Inodes;
use super::node::{Attributes, Body, Directory, Ino, Node, Place, Text};
use super::permissions::{Need, Permissions, Rights};
use super::reports::{NOTE_ENDING, Reports};
use super::scratch::{Scratch, Worth};
use super::target::Target;
use crate::error::{Kind, Result, error, fail};
use crate::format;
use crate::limits::MAX_NESTING;
use crate::storage::{Deadline, join};

/// The folder in which each folder's stray files are listed.
pub(super) const UNSAVED: &str = ".unsaved";

pub(super) struct Names {
    pub(super) mounted: Arc<Mounted>,
    pub(super) inodes: Arc<Inodes>,
    pub(super) scratch: Scratch,
    pub(super) reports: Arc<Reports>,
    /// Only a shared mount has them.
    permissions: Option<Permissions>,
    started: SystemTime,
}

impl Names {
    pub(super) fn new(mounted: Arc<Mounted>, root: Folder, reports: Arc<Reports>) -> Self {
        let inodes = Inodes::new(&mounted.engine.budget);
        let place = Place {
            path: "".into(),
            parent: None,
        };
        let root = inodes.add(place, Body::folder(root), None);
        inodes.remember(&root, Duration::ZERO);
        Self {
            permissions: mounted.is_shared.then(Permissions::default),
            mounted,
            inodes,
            scratch: Scratch::default(),
            reports,
            started: SystemTime::now(),
        }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.permissions.is_some()
    }

    pub(super) fn node(&self, ino: Ino) -> Result<Arc<Node>> {
        let forgotten = || error!(Stale, "{ino:?} has been forgotten");
        self.inodes.get(ino).ok_or_else(forgotten)
    }

    fn refresh(&self) -> Duration {
        self.mounted.engine.refresh(self.mounted.source.is_remote())
    }

    /// Of the group or dataset that `node` is, or is in. `None` unless the mount is shared.
    fn rights(&self, node: &Node) -> Option<Arc<Rights>> {
        let permissions = self.permissions.as_ref()?;
        let Body::Directory(Directory::Stored(shown)) = &node.body else {
            return self.rights(&*node.parent()?);
        };
        let folder = shown.lock().0.clone();
        Some(permissions.of(&self.mounted, &folder, &node.path()))
    }

    pub(super) fn permit(&self, node: &Node, caller: Caller, need: Need) -> Result<()> {
        match self.rights(node) {
            Some(rights) if !rights.allows(caller, need) => fail!(
                Forbidden,
                "/{}: the store's owner and mode do not allow this to user {}",
                node.path(),
                caller.uid
            ),
            _ => Ok(()),
        }
    }

    /// Counts as one lookup, to be forgotten. The reason for an error is kept for `status`.
    pub(super) fn lookup(
        &self,
        parent: Ino,
        name: &str,
        caller: Caller,
    ) -> Result<Option<Attributes>> {
        let parent = self.node(parent)?;
        self.permit(&parent, caller, Need::Search)?;
        let found = self.find(&parent, name);
        let Some(node) = found.inspect_err(|error| self.mounted.engine.report(error))? else {
            return Ok(None);
        };
        if node.is_directory() {
            self.permit(&node, caller, Need::Reach)?;
        }
        Ok(Some(self.introduce(&node, name)))
    }

    /// Tells the kernel of a node that it reached by `name`. Counts as one lookup.
    pub(super) fn introduce(&self, node: &Arc<Node>, name: &str) -> Attributes {
        let mut attributes = self.attributes(node);
        let path = node.path();
        // The kernel would not know that a second name is gone with the first.
        let is_second_name = path.rsplit('/').next() != Some(name);
        // And it would let everybody use a name that one person has looked up.
        let is_guarded = (node.is_directory() || !path.contains('/'))
            && (self.rights(node)).is_some_and(|rights| rights.is_behind_closed_folder());
        if is_second_name || is_guarded {
            attributes.name_valid_for = Duration::ZERO;
        }
        attributes.name_valid_for = self.inodes.remember(node, attributes.name_valid_for);
        attributes
    }

    /// On a shared mount, the slice or volume that `name` is another spelling of; or else `name`.
    pub(super) fn usual_name(&self, folder: &Folder, name: &str) -> String {
        let view = folder.view().filter(|_| self.is_shared());
        view.and_then(|folder| folder.view.usual_spelling(name))
            .unwrap_or_else(|| name.to_owned())
    }

    /// On a shared mount, the kernel may still know a slice that was removed or replaced under
    /// another spelling of its name.
    pub(super) fn was_removed_under_another_name(&self, node: &Node) -> bool {
        let is_slice = || node.file().is_ok_and(|file| file.read().folder().is_some());
        self.is_shared() && !self.inodes.is_named(node) && is_slice()
    }

    pub(super) fn find(&self, parent: &Arc<Node>, name: &str) -> Result<Option<Arc<Node>>> {
        let place = Place::within(parent, name);
        if place.path.matches('/').count() > 2 * MAX_NESTING {
            let most = 2 * MAX_NESTING;
            fail!(NotFound, "a path is nested more than {most} deep");
        }
        let directory = parent.directory()?;
        if let Directory::Unsaved(folder) = directory {
            return Ok(match self.scratch.get(&join(folder, name)) {
                Some(entry) if entry.worth == Worth::Stray => Some(entry.node),
                Some(entry) if entry.worth == Worth::Folder => {
                    Some(self.unsaved_folder(place, entry.node.path()))
                }
                _ => None,
            });
        }
        if let Some(entry) = self.scratch.get(&place.path) {
            return Ok(Some(entry.node));
        }
        if name == UNSAVED && self.mounted.is_writable {
            return Ok(Some(self.unsaved_folder(place, parent.path())));
        }
        if self.is_shared()
            && let Some(subject) = place.path.strip_suffix(NOTE_ENDING)
            && let Some(text) = self.reports.note_text(subject)
        {
            return Ok(Some(self.text(place, Text::Note, text.into_bytes())));
        }
        if matches!(directory, Directory::Scratch { .. }) {
            return Ok(None);
        }
        let folder = self.folder(parent)?;
        let usual = self.usual_name(&folder, name);
        if usual == name {
            self.find_stored(place, &folder, name)
        } else {
            self.find_stored(Place::within(parent, &usual), &folder, &usual)
        }
    }

    fn find_stored(&self, place: Place, folder: &Folder, name: &str) -> Result<Option<Arc<Node>>> {
        let path = place.path.clone();
        if self.scratch.is_hidden(&path) {
            return Ok(None);
        }
        let old = self.inodes.named(&path);
        if let Some(old) = old.as_ref().filter(|old| old.is_directory())
            && self.folder(old).is_ok()
        {
            return Ok(Some(old.clone()));
        }
        let child = folder.child(&self.mounted, name);
        match child.map_err(|error| error.within(&path))? {
            Child::Folder(folder) => {
                let body = Body::folder(folder);
                Ok(Some(self.inodes.add(place, body, old.as_ref())))
            }
            Child::Info => Ok(Some(self.text(place, Text::Info, info::render(folder)?))),
            Child::Text(text) => Ok(Some(self.text(place, Text::ReadOnly, text))),
            Child::File(target) => {
                let node = self.file(place, &target);
                let is_there = node.file()?.read().is_being_saved() || target.is_listed()?;
                Ok(is_there.then_some(node))
            }
            Child::Impossible(reason) => fail!(NotFound, "{path}: {reason}"),
            Child::Unknown => {
                if let Some(typo) = folder.view().and_then(|each| each.view.explain_typo(name)) {
                    self.mounted.engine.report(&typo.within(&path));
                }
                Ok(None)
            }
        }
    }

    /// The node for a file of a view: the one that it has, unless that shows something else.
    pub(super) fn file(&self, place: Place, target: &Target) -> Arc<Node> {
        let shows = |old: &Node| old.file().is_ok_and(|file| file.read().shows(target));
        match self.inodes.named(&place.path) {
            Some(old) if shows(&old) => old,
            old => self
                .inodes
                .add(place, Body::file(Role::of(target)), old.as_ref()),
        }
    }

    pub(super) fn text(&self, place: Place, kind: Text, text: Vec<u8>) -> Arc<Node> {
        match self.inodes.named(&place.path) {
            Some(old) if matches!(&old.body, Body::Text(_, known) if **known == *text) => old,
            old => self
                .inodes
                .add(place, Body::Text(kind, text.into()), old.as_ref()),
        }
    }

    fn unsaved_folder(&self, place: Place, of: Arc<str>) -> Arc<Node> {
        let body = Body::Directory(Directory::Unsaved(of));
        self.inodes.add(place, body, None)
    }

    /// What a folder of the source or of a view shows now. It keeps its inode when the store
    /// changes under it.
    pub(super) fn folder(&self, node: &Node) -> Result<Folder> {
        let path = node.path();
        let Directory::Stored(shown) = node.directory()? else {
            fail!(NotFound, "{path}: this folder is not in the store");
        };
        let (folder, checked) = shown.lock().clone();
        let is_fresh = checked.elapsed() < self.refresh();
        let is_current = match &folder {
            // Its owner may be mending its permissions.
            Folder::View(view) => view.is_current() && (view.write_refusal.is_none() || is_fresh),
            Folder::Group(_) | Folder::Broken(_) => is_fresh,
        };
        if is_current {
            return Ok(folder);
        }
        let folder = match &folder {
            Folder::Group(group) if self.is_remote_group_or_out_of_reach(group) => folder,
            _ => self.reopen(node)?,
        };
        *shown.lock() = (folder.clone(), Instant::now());
        Ok(folder)
    }

    /// While a server is down, the datasets below must still be reached to save into the journal.
    fn is_remote_group_or_out_of_reach(&self, path: &str) -> bool {
        let source = &self.mounted.source;
        source.is_remote()
            && match source.with_deadline(&Deadline::brief()).node(path) {
                Ok(node) => matches!(node, Some(format::Node::Group)),
                Err(error) => error.kind() == Kind::Io,
            }
    }

    fn reopen(&self, folder: &Node) -> Result<Folder> {
        let (Some(parent), path) = (folder.parent(), folder.path()) else {
            return Folder::root(&self.mounted);
        };
        let name = path.rsplit('/').next().unwrap_or_default();
        match self.folder(&parent)?.child(&self.mounted, name)? {
            Child::Folder(folder) => Ok(folder),
            _ => fail!(NotFound, "{path}: it is gone from the store"),
        }
    }

    /// Follows a whole path, and explains a name that is not there.
    pub(super) fn walk(&self, path: &str) -> Result<Ino> {
        let mut ino = Ino::ROOT;
        for name in path.split('/').filter(|name| !["", "."].contains(name)) {
            let parent = self.node(ino)?;
            parent.directory().map_err(|error| error.within(path))?;
            if let Some(found) = self.lookup(ino, name, Caller::default())? {
                ino = found.ino;
                continue;
            }
            return Err(match self.folder(&parent)? {
                Folder::Broken(error) => error,
                Folder::Group(_) => error!(
                    NotFound,
                    "{path}: there is no '{name}'; `slicefs info` lists the datasets"
                ),
                Folder::View(folder) => match folder.child(name)? {
                    Child::Unknown => folder.view.explain_unknown(name).within(path),
                    _ => error!(
                        NotFound,
                        "{path}: it has not been saved yet, or is not ready"
                    ),
                },
            });
        }
        Ok(ino)
    }

    pub(super) fn attributes(&self, node: &Node) -> Attributes {
        let (mut is_writable, mut author) = (self.mounted.is_writable, None);
        let (mut len, mut modified, mut valid_for) = (0, self.started, Duration::ZERO);
        match &node.body {
            Body::Directory(Directory::Stored(shown)) => {
                let refuses = |view: &Arc<ViewFolder>| view.check_writable().is_err();
                is_writable &= !shown.lock().0.view().is_some_and(refuses);
                valid_for = self.refresh();
            }
            Body::Directory(Directory::Scratch { author: uid }) => author = Some(*uid),
            Body::Directory(Directory::Unsaved(_)) => {}
            Body::Text(kind, text) => {
                is_writable &= *kind != Text::ReadOnly;
                len = text.len() as u64;
            }
            Body::File(state) => {
                let state = state.read();
                len = state.len();
                modified = modified.max(state.modified().unwrap_or(modified));
                match &state.role {
                    Role::Scratch { author: uid } => author = Some(*uid),
                    Role::Voxels {
                        folder,
                        is_writable: can_be_saved,
                        ..
                    } => {
                        is_writable = *can_be_saved;
                        valid_for = if state.draft.is_some() || folder.is_filtered() {
                            Duration::ZERO
                        } else if state.handles > 0 {
                            // Or a `stat` would keep the kernel from asking before a `read`.
                            state.life_of_pages(&folder.dataset.volume)
                        } else {
                            self.refresh()
                        };
                    }
                }
            }
        }
        let is_directory = node.is_directory();
        let rights = self.rights(node);
        Attributes {
            ino: node.ino,
            is_directory,
            is_writable,
            owner: rights.and_then(|rights| rights.shown(is_directory, is_writable, author)),
            len,
            modified,
            valid_for,
            name_valid_for: valid_for,
        }
    }

    /// What the kernel is told when it asks on behalf of a `read` or `lseek`, never of a `stat`.
    pub(super) fn attributes_for_reading(&self, node: &Node) -> Result<Attributes> {
        let mut attributes = self.attributes(node);
        let Ok(file) = node.file() else {
            return Ok(attributes);
        };
        let Some(volume) = file.read().volume().cloned() else {
            return Ok(attributes);
        };
        volume.check_metadata()?;
        let mut state = file.write();
        let life = state.life_of_pages(&volume);
        if life.is_zero() {
            state.drop_pages(&volume);
            // This mtime expires at once, so no program sees it.
            attributes.modified = SystemTime::now();
        }
        // Even where the name may come and go, the size is the view's.
        attributes.valid_for = match state.draft {
            Some(_) => Duration::ZERO,
            None => life,
        };
        Ok(attributes)
    }
}
