//! Keeping other processes, on any host, from doing the same work at the same time.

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
        let ours = Self(OpenNote::post(storage, folder, None)?);
        for other in note::read_all(&**storage, folder)? {
            if !other.is_open {
                storage.delete(&join(folder, &other.name))?;
            } else if other.name != ours.0.name() {
                return Ok(None);
            }
        }
        Ok(Some(ours))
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
