//! Telling other processes, on any host, that some work is under way.

use std::sync::Arc;

use super::note::{self, OpenNote};
use crate::error::Result;
use crate::storage::{Storage, join};

/// It ends when it is dropped, or when its process dies.
pub(crate) struct Claim(OpenNote);

impl Claim {
    /// Posts a claim in `folder`. `None` if there is another. Of two that start at the same
    /// moment, both may give way.
    pub(crate) fn take(storage: &Arc<dyn Storage>, folder: &str) -> Result<Option<Self>> {
        let ours = Self::post(storage, folder)?;
        Ok((!ours.has_rival_in(&**storage, folder)?).then_some(ours))
    }

    /// Posts a claim, whatever others there are.
    pub(super) fn post(storage: &Arc<dyn Storage>, folder: &str) -> Result<Self> {
        OpenNote::post(storage, folder, None).map(Self)
    }

    /// Whether `folder` has another claim. Those that dead processes have left are deleted.
    pub(super) fn has_rival_in(&self, storage: &dyn Storage, folder: &str) -> Result<bool> {
        let mut has_rival = false;
        for other in note::read_all(storage, folder)? {
            if !other.is_open {
                storage.delete(&join(folder, &other.name))?;
            } else if other.name != self.0.name() {
                has_rival = true;
            }
        }
        Ok(has_rival)
    }

    /// To be called now and then during long work. It is cheap.
    pub(crate) fn keep_alive(&self) {
        self.0.keep_alive();
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Err(error) = self.0.delete() {
            log::warn!("{error}");
        }
    }
}
