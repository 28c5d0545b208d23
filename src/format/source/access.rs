//! The owners and modes that stand between a user and a group or dataset on disk.

use super::site::Site;
use crate::error::Result;
use crate::format::{Array, table};
use crate::storage::{Access, join};

/// Each list starts with the place itself, and goes on with the folders above its real place.
#[derive(Default)]
pub(crate) struct Accesses {
    /// A file that shows as a folder may be searched by whoever may read it.
    pub(crate) folder: Vec<Access>,
    /// Further folders that lead to it, where its metadata says that it lies elsewhere.
    pub(crate) on_the_way: Vec<Access>,
    /// Its metadata, and the files that it is read from.
    pub(crate) files: Vec<Vec<Access>>,
}

impl Accesses {
    pub(super) fn of(site: &Site, array: Option<&dyn Array>) -> Result<Self> {
        let (storage, mut key) = (&site.storage, site.key.as_str());
        let mut found = Self {
            folder: storage.access(key)?,
            ..Self::default()
        };
        if site.in_zip || site.container.is_some() {
            if let Some(file) = found.folder.first_mut() {
                file.mode = file.mode & 0o666 | (file.mode & 0o444) >> 2;
            }
        } else {
            if let Some(array) = array.filter(|array| array.directory() != key) {
                key = array.directory();
                found.on_the_way = std::mem::replace(&mut found.folder, storage.access(key)?);
            }
            for marker in table::markers().map(|marker| join(key, marker)) {
                if matches!(storage.stat(&marker), Ok(Some(_))) {
                    found.files.push(storage.access(&marker)?);
                }
            }
        }
        if let Some(array) = array {
            for file in array.linked_files()? {
                found.files.push(storage.access(&file)?);
            }
        }
        Ok(found)
    }
}
