//! Keeping writers away from the objects that `import --append` is filling.
//!
//! An append stores its sections first and the new shape last. In between, the objects that the old
//! shape cuts short hold voxels that other writers know nothing of, and would drop. So the append
//! has a note open meanwhile, and writers put off those objects until it is gone.

use std::sync::Arc;

use super::note::{self, OpenNote};
use crate::error::{Kind, Result};
use crate::format::Array;
use crate::storage::join;

const NOTES: &str = ".slicefs/appending";

/// An append that is under way. It ends when this is dropped.
pub(crate) struct Appending(OpenNote);

impl Appending {
    /// Comes before any object of `array` is read or written.
    pub(crate) fn begin(array: &Arc<dyn Array>) -> Result<Self> {
        let (storage, folder) = (array.storage(), join(array.directory(), NOTES));
        for left in note::read_all(&**storage, &folder)? {
            if !left.is_open {
                storage.delete(&join(&folder, &left.name))?;
            }
        }
        OpenNote::post(storage, &folder, None).map(Self)
    }

    /// To be called now and then. It is cheap.
    pub(crate) fn keep_alive(&self) {
        self.0.keep_alive();
    }
}

impl Drop for Appending {
    fn drop(&mut self) {
        if let Err(error) = self.0.delete() {
            log::warn!("{error}");
        }
    }
}

pub(in crate::volume) fn is_under_way(array: &dyn Array) -> Result<bool> {
    match note::read_all(&**array.storage(), &join(array.directory(), NOTES)) {
        // A writer that may not list its bucket has no way to know.
        Err(error) if error.kind() == Kind::Denied => Ok(false),
        notes => Ok(notes?.iter().any(|note| note.is_open)),
    }
}
