//! Looking up, creating, removing and renaming names. None of these but a rename changes a voxel.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::draft::Draft;
use super::folder::{Child, Folder, Target};
use super::io::{Access, Opened};
use super::node::{Attributes, Body, Directory, FileState, Ino, Node, Role};
use super::{Tree, info};
use crate::error::{Kind, Result, error, fail};
use crate::limits::MAX_NESTING;
use crate::storage::join;
use crate::view::View;

/// How the mount's names differ from what the store and the views give, by path.
#[derive(Default)]
pub(super) struct Names {
    pub(super) hidden: HashSet<Arc<str>>,
    pub(super) scratch: BTreeMap<Arc<str>, Arc<Node>>,
}

impl Tree {
    /// Counts as one lookup, to be forgotten. The reason for an error is kept for `status`.
    pub(crate) fn lookup(&self, parent: Ino, name: &str) -> Result<Option<Attributes>> {
        let parent = self.node(parent)?;
        let found = self
            .find(&parent, name)
            .inspect_err(|error| self.engine.report(error))?;
        Ok(found.map(|node| self.introduce(&node)))
    }

    pub(super) fn introduce(&self, node: &Arc<Node>) -> Attributes {
        self.inodes.lock().remember(node);
        self.attributes_of(node)
    }

    pub(super) fn find(&self, parent: &Arc<Node>, name: &str) -> Result<Option<Arc<Node>>> {
        let path = join(&parent.path(), name);
        let names = self.names.lock();
        if names.hidden.contains(&*path) || names.scratch.contains_key(&*path) {
            return Ok(names.scratch.get(&*path).cloned());
        }
        drop(names);
        if path.matches('/').count() > 2 * MAX_NESTING {
            fail!(
                NotFound,
                "a path is nested more than {} deep",
                2 * MAX_NESTING
            );
        }
        let folder = self.folder(parent)?;
        let old = self.inodes.lock().named(&path);
        if let Some(old) = old
            .as_ref()
            .filter(|old| old.directory().is_ok() && self.folder(old).is_ok())
        {
            return Ok(Some(old.clone()));
        }
        let body = match self
            .child(&folder, name)
            .map_err(|error| error.within(&path))?
        {
            None => {
                if let Folder::View(folder) = &folder {
                    folder
                        .view
                        .explain_typo(name)
                        .inspect(|typo| self.engine.report(&typo.clone().within(&path)));
                }
                return Ok(None);
            }
            Some(Child::Folder(folder)) => Body::Directory(Box::new(Directory {
                parent: Some(parent.clone()),
                shown: Mutex::new((folder, Instant::now())),
            })),
            Some(Child::Info) => {
                let text = info::render(&folder)?;
                if old
                    .as_ref()
                    .is_some_and(|old| matches!(&old.body, Body::Info(known) if **known == *text))
                {
                    return Ok(old);
                }
                Body::Info(text.into())
            }
            Some(Child::File(target)) => {
                let same = old.as_ref().filter(|old| shows(old, &target));
                let is_written = same
                    .and_then(|node| node.file().ok())
                    .is_some_and(|state| is_being_saved(&state.read()));
                if !is_written && !target.is_listed()? {
                    return Ok(None);
                } else if same.is_some() {
                    return Ok(old);
                }
                FileState::body(Role::Voxels(target))
            }
        };
        Ok(Some(self.inodes.lock().add(&path, body, old.as_ref())))
    }

    /// The voxels that a file of this name would hold. `None` makes it a scratch file.
    fn destination(&self, parent: &Node, name: &str) -> Result<Option<Arc<Target>>> {
        let path = join(&parent.path(), name);
        let found = match self.folder(parent)? {
            Folder::Broken(error) => Err(error.with_kind(Kind::ReadOnly)),
            // A random name such as `tmpk3v_41` can parse as a term.
            folder => match self.child(&folder, name) {
                Err(error) if error.kind() == Kind::NotFound && View::is_view_name(name) => {
                    Ok(None)
                }
                found => found,
            },
        };
        let checked = found.and_then(|child| match child {
            None => Ok(None),
            Some(Child::File(target)) => target.check_writable().map(|()| Some(target)),
            Some(Child::Info) => Err(error!(
                NotPermitted,
                "this file is computed, and cannot be replaced"
            )),
            Some(Child::Folder(_)) => Err(error!(IsDirectory, "this is a folder")),
        });
        checked
            .map_err(|error| error.within(path))
            .inspect_err(|error| self.engine.report(error))
    }

    /// Creates a file and opens it. Under a view's name that starts a save.
    pub(crate) fn create(
        &self,
        parent: Ino,
        name: &str,
        access: Access,
    ) -> Result<(Attributes, Opened)> {
        self.writeback()?;
        let parent = self.node(parent)?;
        let path = join(&parent.path(), name);
        let target = self.destination(&parent, name)?;
        let old = self.inodes.lock().named(&path);
        // A save that failed has left an `out` folder, but `>>` may still complete it.
        let continued = old
            .clone()
            .filter(|old| target.as_ref().is_some_and(|target| shows(old, target)));
        let has_draft = continued
            .as_ref()
            .and_then(|node| node.file().ok())
            .is_some_and(|state| state.read().draft.is_some());
        let role = target.clone().map_or(Role::Scratch, Role::Voxels);
        let node = continued.unwrap_or_else(|| {
            self.inodes
                .lock()
                .add(&path, FileState::body(role), old.as_ref())
        });
        let truncates = access.truncates || !(has_draft && access.appends);
        let opened = self
            .open_node(
                &node,
                Access {
                    writes: true,
                    truncates,
                    ..access
                },
            )
            .inspect_err(|_| self.inodes.lock().unname_if_forgotten(&node))?;
        let mut names = self.names.lock();
        names.hidden.remove(&*path);
        if target.is_none() {
            names.scratch.insert(node.path(), node.clone());
        }
        drop(names);
        Ok((self.introduce(&node), opened))
    }

    fn existing(&self, parent: Ino, name: &str) -> Result<Arc<Node>> {
        self.writeback()?;
        self.find(&self.node(parent)?, name)?
            .ok_or_else(|| error!(NotFound, "{name}: there is no such file"))
    }

    pub(crate) fn unlink(&self, parent: Ino, name: &str) -> Result<()> {
        let node = self.existing(parent, name)?;
        let target = match &node.body {
            Body::Info(_) => None,
            _ => self.resolve(&node, &mut node.file()?.write())?,
        };
        if let Some((target, out)) = target
            .as_ref()
            .and_then(|target| Some((target, target.folder.view.out_name()?)))
        {
            // A record that is still to be written would bring the name back.
            self.writeback()?
                .sync(Some((target.volume(), &target.core)))?;
            target
                .volume()
                .records(out)
                .forget(target.file.saved_box())?;
        } else {
            // `cp -f` and `mv` unlink what they cannot overwrite, and could not create it again.
            target.map_or(Ok(()), |target| target.check_writable())?;
            let mut names = self.names.lock();
            if names.scratch.remove(&node.path()).is_none() {
                names.hidden.insert(node.path());
            }
        }
        self.inodes.lock().unname(&node);
        Ok(())
    }

    /// Only scratch files move. Onto a view's name, the file is parsed and committed at once.
    pub(crate) fn rename(
        &self,
        parent: Ino,
        name: &str,
        new_parent: Ino,
        new_name: &str,
    ) -> Result<()> {
        let node = self.existing(parent, name)?;
        let old_path = node.path();
        if !self.names.lock().scratch.contains_key(&old_path) {
            fail!(
                NotPermitted,
                "{old_path}: a slice cannot be renamed; copy it"
            );
        }
        let new_parent = self.node(new_parent)?;
        let path: Arc<str> = join(&new_parent.path(), new_name).into();
        let target = self.destination(&new_parent, new_name)?;
        if let Some(target) = &target {
            self.writers.claim(&node, target, &path)?;
        }
        let mut state = node.file()?.write();
        if let Some(target) = &target {
            let saved = state
                .draft
                .as_deref_mut()
                .map_or(Ok(()), |draft| self.save_renamed(&path, draft, target));
            if saved.is_err() {
                self.writers.remove(node.ino);
                return saved;
            }
            state.role = Role::Voxels(target.clone());
        }
        let mut names = self.names.lock();
        names.scratch.remove(&old_path);
        names.hidden.remove(&path);
        if target.is_none() {
            names.scratch.insert(path.clone(), node.clone());
        }
        drop(names);
        let mut inodes = self.inodes.lock();
        inodes.unname(&node);
        *node.path.lock() = path;
        inodes.name(&node);
        drop(inodes);
        if state.writers == 0 {
            self.finish_locked(&node, &mut state);
        }
        drop(state);
        target.inspect(|target| self.end_superseded_drafts(&node, target));
        Ok(())
    }

    fn save_renamed(&self, path: &str, draft: &mut Draft, target: &Target) -> Result<()> {
        draft.is_changed = true;
        self.commit(path, draft, target)
            .inspect_err(|reason| self.reject(path, draft, None, reason))
    }

    pub(super) fn keep_scratch_files(&self) {
        let scratch = std::mem::take(&mut self.names.lock().scratch);
        let reason = error!(Invalid, "this is not the name of a slice or a volume");
        for (path, node) in scratch {
            if let Some(mut draft) = node
                .file()
                .ok()
                .and_then(|state| state.write().draft.take())
            {
                self.reject(&path, &mut draft, None, &reason);
            }
        }
    }
}

/// Whether `node` is still the file for `target`, which has its name.
fn shows(node: &Node, target: &Target) -> bool {
    node.file().is_ok_and(|state| {
        let state = state.read();
        let is_resized = state.draft.is_none() && state.len() != target.file.len();
        !is_resized
            && state
                .folder()
                .is_some_and(|folder| folder.shows_the_same_as(&target.folder))
    })
}

/// What makes a file exist in an `out` folder before it has a record.
pub(super) fn is_being_saved(state: &FileState) -> bool {
    state
        .draft
        .as_ref()
        .is_some_and(|draft| !draft.has_failed() && (state.writers > 0 || draft.is_bare_header))
}
