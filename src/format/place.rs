//! Where a dataset is.

use std::sync::Arc;

use super::identity::DocumentState;
use super::{Array, Source};
use crate::error::{Result, fail};
use crate::storage::Storage;

/// A dataset's key in its storage, and what was seen there when it was opened.
#[derive(Clone)]
pub(crate) struct Place {
    storage: Arc<dyn Storage>,
    directory: String,
    had_folder: bool,
    document: Option<DocumentState>,
}

impl Place {
    /// For a dataset inside a file, `key` is the file's followed by the path within it.
    pub(crate) fn new(storage: &Arc<dyn Storage>, key: impl Into<String>) -> Self {
        Self {
            storage: storage.clone(),
            directory: key.into(),
            had_folder: false,
            document: None,
        }
    }

    /// For a dataset that is a folder of objects, and was opened from `document`.
    pub(super) fn of_folder(
        storage: &Arc<dyn Storage>,
        key: &str,
        document: DocumentState,
    ) -> Self {
        Self {
            had_folder: !storage.is_remote() && storage.is_directory(key).unwrap_or(true),
            document: Some(document),
            ..Self::new(storage, key)
        }
    }

    pub(crate) fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }

    pub(crate) fn directory(&self) -> &str {
        &self.directory
    }

    pub(crate) fn address(&self) -> String {
        self.storage.address(&self.directory)
    }

    pub(super) fn is_remote(&self) -> bool {
        self.storage.is_remote()
    }

    pub(super) fn document(&self) -> Option<&DocumentState> {
        self.document.as_ref()
    }

    /// Whether the dataset was a local folder when it was opened.
    pub(super) fn had_folder(&self) -> bool {
        self.had_folder
    }

    /// A folder that goes missing takes its chunks with it, which does not make them absent.
    pub(super) fn check_folder(&self) -> Result<()> {
        if !self.storage.is_directory(&self.directory)? {
            fail!(
                Io,
                "{}: this folder is gone; put it back, or reconnect its disk",
                self.address()
            );
        }
        Ok(())
    }

    /// Opens the dataset at another key of the same storage, such as a coarser level.
    pub(crate) fn open_beside(&self, key: &str) -> Result<Arc<dyn Array>> {
        Source::open_key(&self.storage, key)
    }
}
