//! The file that makes a folder one of edits, and names their source.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Kind, Result, error, fail};
use crate::format::identity::random_id;
use crate::format::json;
use crate::storage::{self, Location, Storage, join};

pub(in crate::format) const RECORD: &str = "slicefs-edits.json";
/// Of the whole folder's format.
const VERSION: u64 = 1;
/// What file managers and file systems leave in a folder that is otherwise empty.
const LITTER: [&str; 4] = [".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"];

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    version: u64,
    /// Tells the folder from an earlier one of the same name, for writes that wait in a journal.
    pub(super) id: String,
    pub(super) source: Location,
}

impl Record {
    pub(super) fn read(storage: &dyn Storage, folder: &str) -> Result<Option<Self>> {
        let key = join(folder, RECORD);
        let Some(document) = json::read(storage, &key)? else {
            return Ok(None);
        };
        let address = storage.address(&key);
        if let Some(version) = json::whole(&document["version"]).filter(|it| *it != VERSION) {
            fail!(
                Unsupported,
                "{address}: it has version {version}; use the slicefs that wrote it"
            );
        }
        let mut record: Self = serde_json::from_value(document)
            .map_err(|cause| error!(Corrupt, "{address}: {cause}; repair or restore it"))?;
        // Only someone who corrects the record by hand writes a relative path.
        let source = &mut record.source.address;
        if !source.starts_with('/') && !source.starts_with("file:") && !source.contains("://") {
            if storage.is_remote() {
                fail!(
                    Corrupt,
                    "{address}: its address is relative; write the whole URL or path"
                );
            }
            let path = Path::new(&storage.location(folder)?.address).join(&source);
            *source = path.canonicalize().unwrap_or(path).display().to_string();
        }
        Ok(Some(record))
    }

    /// The folder's record. An empty or missing folder gets one for `source`.
    pub(super) fn read_or_create(
        storage: &dyn Storage,
        folder: &str,
        source: &Location,
    ) -> Result<Self> {
        // The record is read last, because another mount writes it before anything else.
        let mut entries = storage.list(folder)?;
        entries.retain(|entry| !LITTER.contains(&entry.name.as_str()));
        if entries.is_empty() && storage.stat(folder)?.is_none() {
            let record = Self {
                version: VERSION,
                id: random_id(),
                source: source.clone(),
            };
            let text = format!("{:#}\n", serde_json::json!(record));
            match storage.put_if(&join(folder, RECORD), None, text.as_bytes()) {
                Ok(_) => return Ok(record),
                Err(error) if error.kind() == Kind::Conflict => {}
                Err(error) => return Err(error),
            }
        }
        Self::read(storage, folder)?.ok_or_else(|| {
            error!(
                Exists,
                "{}: it is neither empty nor a folder of edits, and is left alone; give another DIR",
                storage.address(folder)
            )
        })
    }

    /// A local source that has moved is still the same if a link leads from its old place.
    pub(super) fn is_of(&self, source: &Location) -> bool {
        let resolved = || {
            let (storage, key) = storage::open(&self.source.address).ok()?;
            storage.location(&key).ok()
        };
        self.source == *source
            || (self.source.address.starts_with('/') && resolved().as_ref() == Some(source))
    }
}
