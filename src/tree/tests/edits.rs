//! A folder of edits over a test's store, and a check that nothing but `apply` changes the store.

use parking_lot::Mutex;

use super::place::{Folder, Objects};
use super::*;
use crate::format::edits::EditsFolder;
use crate::ingest::{Resources, apply_edits, discard_part};

pub(super) struct Edits {
    pub(super) address: String,
    store: Folder,
    /// The part of `store` that has the edited datasets.
    path: &'static str,
    /// Its objects, as of the last `apply`.
    objects: Mutex<Objects>,
}

impl Edits {
    pub(super) fn new(directory: &Path, store: &Folder, path: &'static str) -> Self {
        Self {
            address: directory.display().to_string(),
            store: store.clone(),
            path,
            objects: Mutex::new(store.objects_under(path)),
        }
    }

    pub(super) fn assert_source_is_untouched(&self) {
        assert_eq!(*self.objects.lock(), self.store.objects_under(self.path));
    }

    /// Runs something that may change the store.
    pub(super) fn allow<T>(&self, change: impl FnOnce() -> T) -> T {
        let outcome = change();
        *self.objects.lock() = self.store.objects_under(self.path);
        outcome
    }

    pub(super) fn apply(&self) -> Result<()> {
        self.allow(|| apply(&self.address))
    }
}

pub(super) fn apply(address: &str) -> Result<()> {
    let resources = Resources::new(Some(1 << 20), None);
    apply_edits(&EditsFolder::open(address)?, &resources, &mut drop)
}

pub(super) fn discard(array: &Arc<dyn Array>, region: &Region) {
    discard_part(array, &region.into()).unwrap();
}

/// The voxels that lie under the edits of `array`.
pub(super) fn original_voxels(array: &dyn Array, settings: Settings) -> Vec<u16> {
    read_all(array.original().unwrap().clone(), settings)
}
