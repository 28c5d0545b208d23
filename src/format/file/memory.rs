//! A file in memory, for the fuzzers. No link in it can reach a real file.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use bytes::Bytes;

use super::SourceFile;
use crate::error::{Result, fail};
use crate::storage::{Entry, Fetched, Part, Receipt, Replacement, Stat, Storage, Version};

struct OneFile {
    name: &'static str,
    bytes: Bytes,
    stat: Stat,
}

/// Each has a version of its own, so that nothing cached for another is taken for it.
pub(crate) fn file_in_memory(name: &'static str, bytes: &[u8]) -> Arc<SourceFile> {
    static VERSIONS: AtomicU64 = AtomicU64::new(0);
    let storage: Arc<dyn Storage> = Arc::new(OneFile {
        name,
        bytes: Bytes::copy_from_slice(bytes),
        stat: Stat {
            version: Version(VERSIONS.fetch_add(1, Relaxed).to_string().into()),
            len: bytes.len() as u64,
            modified: SystemTime::UNIX_EPOCH,
        },
    });
    let file = SourceFile::open(&storage, name);
    file.ok().flatten().expect("the storage holds this file")
}

impl Storage for OneFile {
    fn address(&self, key: &str) -> String {
        key.to_owned()
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        let Some(stat) = self.stat(key)? else {
            return Ok(None);
        };
        let range = part.within(stat.len)?;
        let bytes = self.bytes.slice(range.start as usize..range.end as usize);
        Ok(Some(Fetched { bytes, stat }))
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        Ok((key == self.name).then(|| self.stat.clone()))
    }

    fn list(&self, _directory: &str) -> Result<Vec<Entry>> {
        Ok(Vec::new())
    }

    fn is_directory(&self, _key: &str) -> Result<bool> {
        Ok(false)
    }

    fn replace(&self, key: &str, _replacement: Replacement) -> Result<Version> {
        fail!(ReadOnly, "{key}: sources are not written")
    }

    fn holds(&self, _key: &str, _receipt: &Receipt) -> Result<bool> {
        Ok(false)
    }

    fn delete(&self, key: &str) -> Result<()> {
        fail!(ReadOnly, "{key}: sources are not written")
    }
}
