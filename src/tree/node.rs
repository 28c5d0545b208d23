//! Files and folders. A node is made when its name is looked up, so nothing is walked at mount.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, RwLock};

use super::file::{FileState, Role};
use super::folder::Folder;
use super::inodes::Inodes;
use crate::error::{Result, fail};
use crate::storage;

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
    /// On a shared mount, the owner, group and mode to show in place of the mount's own.
    pub(crate) owner: Option<storage::Access>,
    pub(crate) len: u64,
    pub(crate) modified: SystemTime,
    /// How long the kernel may rely on these.
    pub(crate) valid_for: Duration,
    /// How long it may rely on the name that led here.
    pub(crate) name_valid_for: Duration,
}

impl Attributes {
    /// The owner, group and mode to show, in a mount whose own are `usual`.
    pub(crate) fn access(&self, usual: storage::Access) -> storage::Access {
        let mut mode = if self.is_directory { 0o555 } else { 0o444 };
        if self.is_writable {
            mode |= 0o222;
        }
        self.owner.unwrap_or(storage::Access {
            mode: mode & usual.mode,
            ..usual
        })
    }
}

/// It lives as long as the kernel, a handle, a draft, a scratch name or a child refers to it.
pub(super) struct Node {
    pub(super) ino: Ino,
    place: Mutex<Place>,
    pub(super) body: Body,
    inodes: Weak<Inodes>,
}

#[derive(Clone)]
pub(super) struct Place {
    /// From the root of the mount.
    pub(super) path: Arc<str>,
    /// `None` for the root.
    pub(super) parent: Option<Arc<Node>>,
}

impl Place {
    pub(super) fn within(parent: &Arc<Node>, name: &str) -> Self {
        Self {
            path: storage::join(&parent.path(), name).into(),
            parent: Some(parent.clone()),
        }
    }
}

pub(super) enum Body {
    Directory(Directory),
    Text(Text, Box<[u8]>),
    File(RwLock<FileState>),
}

pub(super) enum Directory {
    /// A folder of the source or of a view, and when that was found out.
    Stored(Box<Mutex<(Folder, Instant)>>),
    /// Made by `mkdir`. All its files are scratch files.
    Scratch { author: u32 },
    /// It lists the stray files of the folder at this path.
    Unsaved(Arc<str>),
}

/// The kinds of small computed file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Text {
    /// `.info.json`. Copying a folder back writes over it, which is accepted and changes nothing.
    Info,
    /// `NAME.NOT-SAVED.txt`, which can be removed.
    Note,
    ReadOnly,
}

impl Body {
    pub(super) fn folder(folder: Folder) -> Self {
        let shown = Mutex::new((folder, Instant::now()));
        Self::Directory(Directory::Stored(Box::new(shown)))
    }

    pub(super) fn file(role: Role) -> Self {
        Self::File(RwLock::new(FileState::new(role)))
    }
}

impl Node {
    pub(super) fn new(ino: Ino, place: Place, body: Body, inodes: Weak<Inodes>) -> Self {
        Self {
            ino,
            place: Mutex::new(place),
            body,
            inodes,
        }
    }

    pub(super) fn path(&self) -> Arc<str> {
        self.place.lock().path.clone()
    }

    pub(super) fn parent(&self) -> Option<Arc<Self>> {
        self.place.lock().parent.clone()
    }

    /// Returns the place that it had.
    pub(super) fn move_to(&self, place: Place) -> Place {
        std::mem::replace(&mut self.place.lock(), place)
    }

    pub(super) fn is_directory(&self) -> bool {
        matches!(self.body, Body::Directory(_))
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
            Body::Directory(_) => fail!(
                IsDirectory,
                "{}: this is a folder; name a file in it, such as volume.raw",
                self.path()
            ),
            Body::Text(..) => fail!(
                ReadOnly,
                "{}: this file is computed, and cannot be changed",
                self.path()
            ),
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(inodes) = self.inodes.upgrade() {
            inodes.note_drop(self);
        }
    }
}
