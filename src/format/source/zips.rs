//! Zip files, which a path leads through as it does through folders.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::ends_with_any;
use super::site::Site;
use crate::error::Result;
use crate::storage::{Storage, ZipStorage};

pub(super) const ZIP_ENDINGS: [&str; 2] = [".zip", ".ozx"];
/// Zip files with these endings are listed without a look inside.
const STORE_ENDINGS: [&str; 3] = [".zarr.zip", ".n5.zip", ".ozx"];
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// The zips that were last entered, by address, since a zip's directory is slow to read.
pub(super) struct Zips(Mutex<LruCache<String, Arc<dyn Storage>>>);

impl Default for Zips {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(REMEMBERED)))
    }
}

impl Zips {
    /// The root of the zip file at `site`, if it is one.
    pub(super) fn enter(&self, site: &Site) -> Result<Option<Site>> {
        if site.in_zip
            || !ends_with_any(&site.key, &ZIP_ENDINGS)
            || site.storage.stat(&site.key)?.is_none()
        {
            return Ok(None);
        }
        let open = || -> Arc<dyn Storage> {
            Arc::new(ZipStorage::new(site.storage.clone(), site.key.clone()))
        };
        let storage = self.0.lock().get_or_insert(site.address(), open).clone();
        Ok(Some(Site {
            storage,
            key: String::new(),
            in_zip: true,
            ..site.clone()
        }))
    }

    /// Whether `file` is a zip of a store.
    pub(super) fn holds_store(&self, file: &Site) -> bool {
        let Ok(Some(zip)) = self.enter(file) else {
            return false;
        };
        ends_with_any(&file.key, &STORE_ENDINGS) || zip.holds_store().unwrap_or(false)
    }
}
