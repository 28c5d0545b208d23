//! Inodes. They are made at lookup and freed at forget, so nothing is walked at mount.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::fast::RandomState;
use parking_lot::{Mutex, RwLock};

use super::Tree;
use super::draft::Draft;
use super::folder::{Child, Folder, Target, ViewFolder};
use super::pages::Pages;
use crate::error::{Result, error, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ino(pub(crate) u64);

impl Ino {
    pub(crate) const ROOT: Self = Self(1);
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attributes {
    pub(crate) ino: Ino,
    pub(crate) is_directory: bool,
    pub(crate) is_writable: bool,
    pub(crate) len: u64,
    pub(crate) modified: SystemTime,
    /// How long the kernel may rely on these, and on the name.
    pub(crate) valid_for: Duration,
}

pub(super) struct Node {
    pub(super) ino: Ino,
    /// From the root of the mount. Only a scratch file's changes.
    pub(super) path: Mutex<Arc<str>>,
    pub(super) body: Body,
}

pub(super) enum Body {
    Directory(Box<Directory>),
    Info(Arc<[u8]>),
    File(RwLock<FileState>),
}

pub(super) struct Directory {
    pub(super) parent: Option<Arc<Node>>,
    /// And when that was found out.
    pub(super) shown: Mutex<(Folder, Instant)>,
}

pub(super) enum Role {
    /// From a listing. Its name is resolved only if it is opened.
    Listed {
        folder: Arc<ViewFolder>,
        len: u64,
        is_writable: bool,
    },
    Voxels(Arc<Target>),
    Scratch,
}

pub(super) struct FileState {
    pub(super) role: Role,
    pub(super) draft: Option<Box<Draft>>,
    pub(super) handles: u32,
    pub(super) writers: u32,
    pub(super) pages: Option<Pages>,
}

impl FileState {
    pub(super) fn body(role: Role) -> Body {
        Body::File(RwLock::new(Self {
            role,
            draft: None,
            handles: 0,
            writers: 0,
            pages: None,
        }))
    }

    pub(super) fn target(&self) -> Option<&Arc<Target>> {
        if let Role::Voxels(target) = &self.role {
            Some(target)
        } else {
            None
        }
    }

    pub(super) fn folder(&self) -> Option<&Arc<ViewFolder>> {
        match &self.role {
            Role::Listed { folder, .. } => Some(folder),
            Role::Voxels(target) => Some(&target.folder),
            Role::Scratch => None,
        }
    }

    /// A save that has failed for good is over, although its RELEASE may come after the next read.
    pub(super) fn shown_draft(&self) -> Option<&Draft> {
        self.draft.as_deref().filter(|draft| !draft.is_doomed)
    }

    pub(super) fn len(&self) -> u64 {
        match (self.shown_draft(), &self.role) {
            (Some(draft), _) => draft.len(),
            (None, Role::Listed { len, .. }) => *len,
            (None, Role::Voxels(target)) => target.file.len(),
            (None, Role::Scratch) => 0,
        }
    }
}

impl Node {
    pub(super) fn path(&self) -> Arc<str> {
        self.path.lock().clone()
    }

    pub(super) fn directory(&self) -> Result<&Directory> {
        match &self.body {
            Body::Directory(directory) => Ok(directory),
            _ => fail!(
                NotDirectory,
                "{}: this is a file, not a folder",
                self.path()
            ),
        }
    }

    pub(super) fn file(&self) -> Result<&RwLock<FileState>> {
        match &self.body {
            Body::File(state) => Ok(state),
            Body::Directory(_) => {
                fail!(
                    IsDirectory,
                    "{}: this is a folder; name a file in it, such as volume.raw",
                    self.path()
                )
            }
            Body::Info(_) => fail!(
                ReadOnly,
                "{}: this file is computed, and cannot be changed",
                self.path()
            ),
        }
    }
}

#[derive(Default)]
pub(super) struct Inodes {
    /// With the number of lookups that the kernel has not forgotten.
    known: HashMap<Ino, (Arc<Node>, u64), RandomState>,
    named: HashMap<Arc<str>, Arc<Node>, RandomState>,
    last: u64,
}

impl Inodes {
    pub(super) fn add_root(&mut self, folder: Folder) {
        let directory = Directory {
            parent: None,
            shown: Mutex::new((folder, Instant::now())),
        };
        let root = self.add("", Body::Directory(Box::new(directory)), None);
        self.remember(&root);
    }

    pub(super) fn get(&self, ino: Ino) -> Option<Arc<Node>> {
        self.known.get(&ino).map(|(node, _)| node.clone())
    }

    pub(super) fn named(&self, path: &str) -> Option<Arc<Node>> {
        self.named.get(path).cloned()
    }

    /// Puts a new node at `path` in the place of `old`, unless another thread was quicker.
    pub(super) fn add(&mut self, path: &str, body: Body, old: Option<&Arc<Node>>) -> Arc<Node> {
        if let Some(current) = self
            .named
            .get(path)
            .filter(|current| old.is_none_or(|old| old.ino != current.ino))
        {
            return current.clone();
        }
        self.last += 1;
        let node = Arc::new(Node {
            ino: Ino(self.last),
            path: Mutex::new(path.into()),
            body,
        });
        self.name(&node);
        node
    }

    pub(super) fn name(&mut self, node: &Arc<Node>) {
        self.named.insert(node.path(), node.clone());
    }

    pub(super) fn unname(&mut self, node: &Node) {
        let path = node.path();
        if self
            .named
            .get(&path)
            .is_some_and(|named| named.ino == node.ino)
        {
            self.named.remove(&path);
        }
    }

    pub(super) fn remember(&mut self, node: &Arc<Node>) {
        self.known
            .entry(node.ino)
            .or_insert_with(|| (node.clone(), 0))
            .1 += 1;
        self.named
            .entry(node.path())
            .or_insert_with(|| node.clone());
    }

    pub(super) fn unname_if_forgotten(&mut self, node: &Node) {
        if !self.known.contains_key(&node.ino) {
            self.unname(node);
        }
    }
}

impl Tree {
    pub(crate) fn forget(&self, ino: Ino, lookups: u64) {
        let mut inodes = self.inodes.lock();
        let Some((_, count)) = inodes.known.get_mut(&ino).filter(|_| ino != Ino::ROOT) else {
            return;
        };
        *count = count.saturating_sub(lookups);
        let Some((node, _)) = (*count == 0).then(|| inodes.known.remove(&ino)).flatten() else {
            return;
        };
        drop(inodes);
        // A draft outlives the kernel's interest in it.
        let state = node.file().ok().map(|state| state.read());
        if state.as_ref().is_none_or(|state| state.draft.is_none()) {
            self.inodes.lock().unname_if_forgotten(&node);
        }
    }

    pub(crate) fn attributes(&self, ino: Ino) -> Result<Attributes> {
        Ok(self.attributes_of(&*self.node(ino)?))
    }

    pub(super) fn attributes_of(&self, node: &Node) -> Attributes {
        let valid_for = self.engine.refresh(self.source.is_remote());
        let (ino, modified) = (node.ino, self.started);
        let plain = Attributes {
            ino,
            is_directory: false,
            is_writable: false,
            len: 0,
            modified,
            valid_for,
        };
        let state = match &node.body {
            Body::Directory(_) => {
                return Attributes {
                    is_directory: true,
                    is_writable: self.is_writable(),
                    ..plain
                };
            }
            Body::Info(text) => {
                return Attributes {
                    len: text.len() as u64,
                    valid_for: Duration::ZERO,
                    ..plain
                };
            }
            Body::File(state) => state.read(),
        };
        let dataset_changed = || {
            state
                .folder()
                .and_then(|folder| folder.volume.changes().last)
        };
        let changed = state
            .target()
            .map_or_else(dataset_changed, |target| target.changed());
        let is_passing =
            state.draft.is_some() || state.folder().is_some_and(|folder| folder.is_filtered());
        // Or a `stat` would keep the kernel from asking before a `read`.
        let open = state.target().filter(|_| state.handles > 0);
        let valid_for = open.map_or(valid_for, |target| state.life_of_pages(target.volume()));
        let is_writable = match &state.role {
            Role::Listed { is_writable, .. } => *is_writable,
            Role::Voxels(target) => self.is_writable() && target.check_writable().is_ok(),
            Role::Scratch => true,
        };
        Attributes {
            is_writable,
            len: state.len(),
            modified: changed
                .max(state.draft.as_ref().map(|draft| draft.modified))
                .map_or(modified, |time| time.max(modified)),
            valid_for: if is_passing {
                Duration::ZERO
            } else {
                valid_for
            },
            ..plain
        }
    }

    /// The voxels of a file, working them out if it came from a listing. `None` for a scratch file.
    pub(super) fn resolve(
        &self,
        node: &Node,
        state: &mut FileState,
    ) -> Result<Option<Arc<Target>>> {
        if let Role::Listed { folder, .. } = &state.role {
            let path = node.path();
            match self.child(
                &Folder::View(folder.clone()),
                path.rsplit('/').next().unwrap_or_default(),
            )? {
                Some(Child::File(target)) => state.role = Role::Voxels(target),
                _ => return Err(error!(NotFound, "{path}: this is no file of its view")),
            }
        }
        Ok(state.target().cloned())
    }
}
