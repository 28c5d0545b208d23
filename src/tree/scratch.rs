//! How the mount's names differ from what the source and the views give: scratch files and
//! folders, which live only in the journal, and slices that `rm` has hidden.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::node::Node;
use crate::error::{Error, Result, error, fail};

/// Both bound the memory that names take.
const MOST_SCRATCH: usize = 1 << 16;
const MOST_HIDDEN: usize = 1 << 18;

/// What would be lost with a scratch name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Worth {
    /// Somebody's work, under a name that cannot be stored.
    Stray,
    /// Something that a file manager or a reader leaves behind by itself.
    Litter,
    /// A slice that was renamed away, with its size.
    Backup(u64),
    Folder,
}

impl Worth {
    pub(super) fn of_file(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let is_litter = [".ds_store", "thumbs.db", "desktop.ini", ".info.json"].contains(&&*name)
            || name.starts_with("._")
            || name.ends_with(".aux.xml")
            || name.ends_with(":zone.identifier");
        if is_litter { Self::Litter } else { Self::Stray }
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) node: Arc<Node>,
    pub(super) worth: Worth,
}

#[derive(Default)]
struct Paths {
    scratch: BTreeMap<Arc<str>, Entry>,
    /// With the time at which the name comes back, if it does.
    hidden: HashMap<Arc<str>, Option<Instant>>,
}

#[derive(Default)]
pub(super) struct Scratch(Mutex<Paths>);

impl Scratch {
    pub(super) fn get(&self, path: &str) -> Option<Entry> {
        self.0.lock().scratch.get(path).cloned()
    }

    pub(super) fn all(&self) -> Vec<Entry> {
        self.0.lock().scratch.values().cloned().collect()
    }

    /// The entries at any depth below `folder`, each with its path from there.
    pub(super) fn below(&self, folder: &str) -> Vec<(String, Worth)> {
        let prefix = prefix_of(folder);
        let paths = self.0.lock();
        let from = (Bound::Included(&*prefix), Bound::Unbounded);
        let entries = paths.scratch.range::<str, _>(from);
        entries
            .map_while(|(path, entry)| Some((path.strip_prefix(&prefix)?.to_owned(), entry.worth)))
            .collect()
    }

    /// Fails if no scratch name may be added.
    pub(super) fn check_room(&self) -> Result<()> {
        if self.0.lock().scratch.len() >= MOST_SCRATCH {
            fail!(
                NoSpace,
                "the mount holds {MOST_SCRATCH} files that are not slices; remove some"
            );
        }
        Ok(())
    }

    pub(super) fn insert(&self, node: &Arc<Node>, worth: Worth) {
        let node = node.clone();
        let (path, entry) = (node.path(), Entry { node, worth });
        // A draft that goes with it is deleted from the disk, after the lock is released.
        let _replaced = self.0.lock().scratch.insert(path, entry);
    }

    /// Does nothing if another node has taken its name.
    pub(super) fn remove(&self, node: &Node) -> Option<Entry> {
        let (mut paths, path) = (self.0.lock(), node.path());
        if paths.scratch.get(&path)?.node.ino != node.ino {
            return None;
        }
        paths.scratch.remove(&path)
    }

    /// A backup that is written to holds more than the old voxels.
    pub(super) fn note_writer(&self, node: &Node) {
        if let Some(entry) = self.0.lock().scratch.get_mut(&node.path())
            && matches!(entry.worth, Worth::Backup(_))
        {
            entry.worth = Worth::Stray;
        }
    }

    pub(super) fn backup_bytes(&self) -> u64 {
        let size = |entry: &Entry| match entry.worth {
            Worth::Backup(len) => len,
            _ => 0,
        };
        self.0.lock().scratch.values().map(size).sum()
    }

    pub(super) fn is_hidden(&self, path: &str) -> bool {
        self.0.lock().hidden.contains_key(path)
    }

    /// Until it is created again or, if given, for the time `lasts`.
    pub(super) fn hide(&self, path: Arc<str>, lasts: Option<Duration>) -> Result<()> {
        let mut paths = self.0.lock();
        if paths.hidden.len() >= MOST_HIDDEN {
            fail!(
                NotPermitted,
                "{path}: {MOST_HIDDEN} names are hidden already; `rm` never erases voxels"
            );
        }
        let until = lasts.map(|lasts| Instant::now() + lasts);
        paths.hidden.insert(path, until);
        Ok(())
    }

    pub(super) fn unhide(&self, path: &str) {
        self.0.lock().hidden.remove(path);
    }

    pub(super) fn unhide_expired(&self, now: Instant) {
        let hidden = &mut self.0.lock().hidden;
        hidden.retain(|_, until| until.is_none_or(|until| now < until));
    }
}

/// What the paths of the things in `folder` start with.
pub(super) fn prefix_of(folder: &str) -> String {
    if folder.is_empty() {
        String::new()
    } else {
        format!("{folder}/")
    }
}

pub(super) fn not_a_slice() -> Error {
    error!(Invalid, "this is not the name of a slice or a volume")
}
