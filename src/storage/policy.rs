//! What the command line decides for all storage in the process.
//!
//! Storage is opened from many places: by a mount, by recovery, by a format that follows a path.
//! These choices hold for all of them, so they are set once, before anything is opened.

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{Target, local};
use crate::error::Result;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Policy {
    /// A bucket may ask the cloud machine for credentials when there are no others.
    pub(crate) instance_metadata: bool,
    /// A server's 403 may mean that an object is absent.
    pub(crate) absent_on_403: bool,
    /// Set by [`Self::confine_to`] when other users read a source through this process: its real
    /// path, or the scheme of its URL.
    pub(crate) confined_to: Option<String>,
    /// New local files and folders get the owner, group and mode of the folder they are made in.
    pub(crate) inherit_owner: bool,
}

static POLICY: RwLock<Policy> = RwLock::new(Policy {
    instance_metadata: false,
    absent_on_403: false,
    confined_to: None,
    inherit_owner: false,
});

impl Policy {
    pub(crate) fn current() -> Self {
        POLICY.read().clone()
    }

    /// Keeps links from leading out of `source`, a path or a URL.
    pub(crate) fn confine_to(&mut self, source: &str) -> Result<()> {
        self.confined_to = Some(match Target::parse(source)? {
            Target::Path(path) => format!("/{}", local::key_of(&path)?),
            // Each remote storage keeps to the key that it was opened with.
            Target::Url { scheme, .. } => format!("{scheme}://"),
        });
        Ok(())
    }

    /// Applies to storage that is opened from now on.
    pub(crate) fn update(change: impl FnOnce(&mut Self)) {
        change(&mut POLICY.write());
    }
}
