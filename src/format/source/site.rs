//! One key that a path leads to, and what can be told of it without opening a dataset.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::container::{self, Container};
use super::zips::ZIP_ENDINGS;
use super::{ends_with_any, is_plain_name};
use crate::error::{Kind, Result, fail};
use crate::format::create::IMPORT_RECORD;
use crate::format::edits;
use crate::format::metadata::{below, parent};
use crate::format::{table, zarr};
use crate::storage::{Deadline, Storage, join};

/// A key in a storage, and how it was reached.
#[derive(Clone)]
pub(super) struct Site {
    pub(super) storage: Arc<dyn Storage>,
    pub(super) key: String,
    /// The file that the key lies in, or is.
    pub(super) container: Option<Container>,
    pub(super) in_zip: bool,
    /// A path in metadata led here, out of the store.
    pub(super) outside: bool,
    /// Its group's metadata says that it exists.
    pub(super) is_member: bool,
}

impl Site {
    pub(super) fn new(storage: Arc<dyn Storage>, key: String) -> Self {
        Self {
            storage,
            key,
            container: None,
            in_zip: false,
            outside: false,
            is_member: false,
        }
    }

    pub(super) fn at(&self, key: String) -> Self {
        Self {
            key,
            is_member: false,
            ..self.clone()
        }
    }

    pub(super) fn child(&self, name: &str) -> Self {
        self.at(join(&self.key, name))
    }

    pub(super) fn address(&self) -> String {
        self.storage.address(&self.key)
    }

    fn is_marked(&self) -> Result<bool> {
        for marker in table::markers() {
            if self.storage.stat(&join(&self.key, marker))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// An import writes its metadata last, and its record first.
    pub(super) fn check_imported(&self) -> Result<()> {
        let deadline = Deadline::brief();
        let storage = self.storage.with_deadline(&deadline);
        let record = storage.stat(&join(&self.key, IMPORT_RECORD));
        if matches!(record, Ok(Some(_))) && !self.is_marked()? {
            fail!(
                Invalid,
                "{}: this import is unfinished; run `slicefs import` again to finish it",
                self.address()
            );
        }
        Ok(())
    }

    /// Whether this is a local folder of edits.
    pub(super) fn holds_edits(&self) -> bool {
        let record = || self.storage.stat(&join(&self.key, edits::RECORD));
        !self.storage.is_remote() && matches!(record(), Ok(Some(_)))
    }

    /// Whether stores lie directly inside, which a stray or damaged document here must not hide.
    pub(super) fn has_marked_child(&self) -> bool {
        const FOLDERS_TRIED: usize = 8;
        let entries = self.storage.list(&self.key).unwrap_or_default();
        // A ragged Hub array keeps its sample shapes in an array of its own.
        let folders = entries
            .iter()
            .filter(|entry| entry.is_directory && entry.name != "darray");
        folders
            .take(FOLDERS_TRIED)
            .any(|entry| self.child(&entry.name).is_marked().unwrap_or(false))
    }

    /// Looks breadth first. A folder too large to search quickly gets the benefit of the doubt.
    pub(super) fn holds_store(&self) -> Result<bool> {
        let most_folders = if self.storage.is_remote() { 8 } else { 1000 };
        let mut waiting = VecDeque::from([self.key.clone()]);
        for searched in 0..most_folders {
            let Some(directory) = waiting.pop_front() else {
                return Ok(false);
            };
            let entries = match self.storage.list(&directory) {
                Err(error) if error.kind() == Kind::Unsupported => return self.is_marked(),
                Err(_) if searched > 0 => continue,
                entries => entries?,
            };
            // Edits are no store by themselves, although they are kept in Zarr arrays.
            if entries.iter().any(|entry| entry.name == edits::RECORD) {
                continue;
            }
            for entry in entries {
                if entry.is_directory {
                    if is_plain_name(&entry.name) && entry.name != edits::ARRAY {
                        waiting.push_back(join(&directory, &entry.name));
                    }
                } else if table::markers().any(|marker| marker == entry.name)
                    || ends_with_any(&entry.name, &ZIP_ENDINGS)
                    || container::is_listed(&entry.name)
                {
                    return Ok(true);
                }
            }
        }
        Ok(true)
    }

    /// Whether this is a link to a directory that it lies in, which would be listed without end.
    pub(super) fn loops(&self) -> bool {
        if self.in_zip || self.storage.is_remote() {
            return false;
        }
        let Ok(target) = self.storage.location(&self.key) else {
            return false;
        };
        if target.address == self.address() {
            return false;
        }
        let mut above = self.key.as_str();
        while !above.is_empty() {
            above = parent(above);
            if self.storage.location(above).is_ok_and(|it| it == target) {
                return true;
            }
        }
        false
    }

    /// For storage that cannot list: what this group's metadata names, or else that of one above.
    pub(super) fn named_children(&self) -> Result<BTreeSet<String>> {
        const GROUPS_TRIED: usize = 3;
        let mut names = BTreeSet::new();
        let mut group = self.key.as_str();
        for height in 0..GROUPS_TRIED {
            let paths = match zarr::member_paths(&*self.storage, group) {
                Err(_) if height > 0 => break,
                paths => paths?,
            };
            for path in paths {
                let key = join(group, &path);
                if let Some(rest) = below(&key, &self.key)
                    && let Some(name) = rest.split('/').next()
                    && is_plain_name(name)
                {
                    names.insert(name.to_owned());
                }
            }
            if !names.is_empty() || group.is_empty() {
                break;
            }
            group = parent(group);
        }
        Ok(names)
    }
}
