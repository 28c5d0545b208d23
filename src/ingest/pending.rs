//! Writing voxels under metadata that is not yet stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use crate::error::Result;
use crate::format::create::Documents;
use crate::format::{Array, Source, record_creation};
use crate::index::Position;
use crate::storage::{
    Creation, Entry, Fetched, Location, Part, Receipt, Replacement, Stat, Storage, Version, join,
    retry_conflicts,
};

/// A change of metadata. It gives the key of the array that it concerns.
pub(super) type Change<'a> = &'a dyn Fn(&mut Documents) -> Result<String>;

/// The array as it will be after `change`. Its chunks are those of the real storage.
pub(super) fn preview(storage: &Arc<dyn Storage>, change: Change) -> Result<Arc<dyn Array>> {
    let mut documents = Documents::new(&**storage);
    let key = change(&mut documents)?;
    let edits = documents.into_edits().into_iter();
    let pending: Arc<dyn Storage> = Arc::new(Pending {
        storage: storage.clone(),
        documents: edits.map(|edit| (edit.key, edit.bytes.into())).collect(),
    });
    let array = Source::open_key(&pending, &key)?;
    array.sink()?;
    Ok(array)
}

/// Stores `change`, keeping whatever others have changed since.
pub(super) fn publish(storage: &dyn Storage, change: Change) -> Result<()> {
    retry_conflicts(|| {
        let mut documents = Documents::new(storage);
        let key = change(&mut documents)?;
        let edits = documents.into_edits();
        for edit in &edits {
            storage.put_if(&edit.key, edit.expected.as_ref(), &edit.bytes)?;
        }
        if edits.is_empty() {
            return Ok(());
        }
        record_creation(storage, &key)
    })
}

/// The objects of `old` that `new` names otherwise. Hub and precomputed put an edge chunk's extent
/// in its name, so growing an array renames it.
pub(super) fn renamed_objects<'a>(
    old: &'a dyn Array,
    new: &'a dyn Array,
) -> impl Iterator<Item = Position> + 'a {
    let is_renamed = |object: &Position| old.object_address(object) != new.object_address(object);
    let before = old.description();
    let may_rename = before.keys_state_extent && before.shape() != new.description().shape();
    let grid = before.object_grid().filter(|_| may_rename);
    let objects = grid.into_iter().flat_map(|grid| grid.cells().positions());
    objects.filter(is_renamed)
}

pub(super) fn delete_renamed(old: &dyn Array, new: &dyn Array) -> Result<()> {
    for object in renamed_objects(old, new) {
        old.storage().delete(&old.sink()?.locate(&object)?.key)?;
    }
    Ok(())
}

/// A storage with some documents laid over it.
struct Pending {
    storage: Arc<dyn Storage>,
    documents: BTreeMap<String, Bytes>,
}

impl Pending {
    fn stat_of(bytes: &Bytes) -> Stat {
        Stat {
            version: Version("pending".into()),
            len: bytes.len() as u64,
            modified: SystemTime::UNIX_EPOCH,
        }
    }

    fn entries(&self, directory: &str) -> impl Iterator<Item = Entry> {
        let prefix = join(directory, "/").replace("//", "/");
        self.documents.keys().filter_map(move |key| {
            let rest = key.strip_prefix(prefix.trim_start_matches('/'))?;
            Some(Entry {
                name: rest.split('/').next()?.to_owned(),
                is_directory: rest.contains('/'),
            })
        })
    }
}

impl Storage for Pending {
    fn address(&self, key: &str) -> String {
        self.storage.address(key)
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        let Some(bytes) = self.documents.get(key) else {
            return self.storage.get(key, part);
        };
        let stat = Self::stat_of(bytes);
        let range = part.within(stat.len)?;
        Ok(Some(Fetched {
            bytes: bytes.slice(range.start as usize..range.end as usize),
            stat,
        }))
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        match self.documents.get(key) {
            Some(bytes) => Ok(Some(Self::stat_of(bytes))),
            None => self.storage.stat(key),
        }
    }

    fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        let mut entries = self.storage.list(directory)?;
        entries.extend(self.entries(directory));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries.dedup();
        Ok(entries)
    }

    fn is_directory(&self, key: &str) -> Result<bool> {
        Ok(self.entries(key).next().is_some() || self.storage.is_directory(key)?)
    }

    /// An edit that chunks call for, such as a larger `largestSegmentId`, is dropped. No one host
    /// sees all the chunks, so [`publish`] makes it from the progress records.
    fn replace(&self, key: &str, replacement: Replacement) -> Result<Version> {
        match self.documents.get(key) {
            Some(bytes) => Ok(Self::stat_of(bytes).version),
            None => self.storage.replace(key, replacement),
        }
    }

    fn holds(&self, key: &str, receipt: &Receipt) -> Result<bool> {
        self.storage.holds(key, receipt)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.storage.delete(key)
    }

    fn location(&self, key: &str) -> Result<Location> {
        self.storage.location(key)
    }

    fn creation(&self, key: &str) -> Result<Option<Creation>> {
        self.storage.creation(key)
    }

    fn write_refusal(&self, directory: &str) -> Option<String> {
        self.storage.write_refusal(directory)
    }

    fn read_only_reason(&self) -> Option<&'static str> {
        self.storage.read_only_reason()
    }

    fn is_remote(&self) -> bool {
        self.storage.is_remote()
    }
}
