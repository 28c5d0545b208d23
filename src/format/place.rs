//! Where a dataset is.

use std::sync::Arc;

use super::edits::Edits;
use super::identity::DocumentState;
use super::{Array, Source};
use crate::error::{Result, fail};
use crate::storage::Storage;

/// A dataset's key in its storage, and what was seen there when it was opened.
#[derive(Clone)]
pub(crate) struct Place {
    storage: Arc<dyn Storage>,
    directory: String,
    /// The key of the local folder that held its objects when it was opened.
    folder: Option<String>,
    document: Option<DocumentState>,
    /// Set if the place is in a folder of edits.
    edits: Option<Arc<Edits>>,
}

impl Place {
    /// For a dataset inside a file, `key` is the file's followed by the path within it.
    pub(crate) fn new(storage: &Arc<dyn Storage>, key: impl Into<String>) -> Self {
        Self {
            storage: storage.clone(),
            directory: key.into(),
            folder: None,
            document: None,
            edits: None,
        }
    }

    /// For a dataset that is a folder of objects, and was opened from `document`.
    pub(super) fn of_folder(
        storage: &Arc<dyn Storage>,
        key: &str,
        document: DocumentState,
    ) -> Self {
        let has_folder = !storage.is_remote() && storage.is_directory(key).unwrap_or(true);
        Self {
            folder: has_folder.then(|| key.to_owned()),
            document: Some(document),
            ..Self::new(storage, key)
        }
    }

    /// For the dataset at `key` in the folder of edits at `root`.
    pub(super) fn of_edits(edits: &Arc<Edits>, root: &str, key: String) -> Self {
        let storage = edits.folder().storage();
        Self {
            folder: (!storage.is_remote()).then(|| root.to_owned()),
            edits: Some(edits.clone()),
            ..Self::new(storage, key)
        }
    }

    /// For a dataset that is a part of this one, and has a key of its own.
    pub(super) fn shown_at(&self, directory: String) -> Self {
        Self {
            directory,
            ..self.clone()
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
        let has_remote_original = |edits: &Arc<Edits>| edits.original().is_remote();
        self.storage.is_remote() || self.edits.as_ref().is_some_and(has_remote_original)
    }

    pub(super) fn document(&self) -> Option<&DocumentState> {
        self.document.as_ref()
    }

    /// Whether the dataset was a local folder when it was opened.
    pub(super) fn had_folder(&self) -> bool {
        self.folder.is_some()
    }

    /// A folder that goes missing takes its chunks with it, which does not make them absent.
    pub(super) fn check_folder(&self) -> Result<()> {
        if let Some(folder) = &self.folder
            && !self.storage.is_directory(folder)?
        {
            fail!(
                Io,
                "{}: this folder is gone; put it back, or reconnect its disk",
                self.storage.address(folder)
            );
        }
        Ok(())
    }

    /// Opens the dataset at another key of the same storage, such as a coarser level.
    pub(crate) fn open_beside(&self, key: &str) -> Result<Arc<dyn Array>> {
        match &self.edits {
            Some(edits) => Source::of_edits(edits, key).own_array(),
            None => Source::open_key(&self.storage, key),
        }
    }

    /// A source that is this dataset alone.
    pub(crate) fn source(&self) -> Source {
        match &self.edits {
            Some(edits) => Source::of_edits(edits, &self.directory),
            None => Source::at(self.storage.clone(), self.directory.clone()),
        }
    }
}
