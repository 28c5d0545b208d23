//! Edits beside a source: a folder that holds the edited voxels of datasets that it never changes.
//!
//! The folder mirrors the paths of its source, which is called the *original* here:
//!
//! ```text
//! slicefs-edits.json          the version, and where the original is           `record`
//! 0/slicefs-edits.zarr/       the edited voxels of dataset 0, and their mask   `stored`
//! 0/.slicefs/                 out records, id tables and stale marks, as in any store
//! ```
//!
//! To the layers above, it is one more [`Source`]. Its datasets (`array`) have their place in the
//! folder, read the original's chunks with the edits laid over them, and encode a changed chunk as
//! its edits. So journalling, publishing and recovery need to know nothing of it.

mod array;
mod chunk;
mod geometry;
mod record;
mod stored;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::metadata::{below, parent, pyramid};
use super::{Array, Node, Place, Source};
use crate::error::{Kind, Result, error, fail};
use crate::limits::MAX_NESTING;
use crate::storage::{self, Deadline, Location, Storage, join};
use array::EditedArray;
pub(crate) use chunk::{ChunkEdits, for_each_difference};
pub(super) use record::RECORD;
use record::Record;
pub(super) use stored::ARRAY;
pub(crate) use stored::StoredEdits;

/// How many folders of edits may lie one over another.
const MOST_STACKED: usize = 8;
const IF_MOVED: &str = "if the source has moved, correct \"address\" in DIR/slicefs-edits.json";

/// The record leaves out a URL's password and query. So a process that was given them opens the
/// same folder again, as recovery does, with the original that it has.
static WITH_GIVEN_ORIGINAL: Mutex<Vec<Weak<Edits>>> = Mutex::new(Vec::new());

/// A folder of edits, before its original is opened.
#[derive(Clone)]
pub(crate) struct EditsFolder {
    storage: Arc<dyn Storage>,
    key: String,
    record: Record,
}

impl EditsFolder {
    /// Opens the folder that the user named.
    pub(crate) fn open(text: &str) -> Result<Self> {
        let (storage, key) = storage::open(text)?;
        match Record::read(&*storage, &key)? {
            Some(record) => Ok(Self {
                storage,
                key,
                record,
            }),
            None => fail!(
                NotFound,
                "{}: this is no folder of edits; give the DIR of `slicefs mount --edits DIR`",
                storage.address(&key)
            ),
        }
    }

    /// The folder that `key` is or lies in, if there is one.
    pub(super) fn around(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Self>> {
        let mut folder = key;
        loop {
            match Record::read(&**storage, folder) {
                Ok(Some(record)) => {
                    return Ok(Some(Self {
                        storage: storage.clone(),
                        key: folder.to_owned(),
                        record,
                    }));
                }
                Ok(None) if !folder.is_empty() => folder = parent(folder),
                Err(error) if folder == key && error.kind() != Kind::Denied => return Err(error),
                // Further up may lie a place that is closed to us, or answers as it likes.
                _ => return Ok(None),
            }
        }
    }

    /// Opens the folder for the edits of `original`, and makes it on first use.
    fn of(original: &Source, text: &str) -> Result<Self> {
        let (storage, key) = storage::open_root(text)?;
        let (address, source) = (storage.address(&key), original.location()?);
        let own = storage.location(&key)?;
        if own == source {
            fail!(
                Invalid,
                "{address}: it is both SOURCE and --edits; give another DIR, or --rw to write to it"
            );
        }
        if source.contains(&own) || own.contains(&source) {
            fail!(
                Invalid,
                "{address}: the edits and their source, {source}, must not lie one in the other; \
                 give a DIR beside the source"
            );
        }
        if let Some(reason) = storage.read_only_reason() {
            fail!(ReadOnly, "{address}: it cannot hold edits: {reason}");
        }
        let record = Record::read_or_create(&*storage, &key, &source)?;
        if !record.is_of(&source) {
            fail!(
                Invalid,
                "{address}: it holds the edits of {}, not of {source}; {IF_MOVED}; otherwise give another DIR",
                record.source
            );
        }
        Ok(Self {
            storage,
            key,
            record,
        })
    }

    pub(crate) fn address(&self) -> String {
        self.storage.address(&self.key)
    }

    pub(crate) fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }

    /// Where the original is.
    pub(crate) fn source(&self) -> &Location {
        &self.record.source
    }

    /// The key of the folder that stands for the dataset at `path`.
    pub(crate) fn key_of(&self, path: &str) -> String {
        join(&self.key, path)
    }

    /// The path of a key that lies in this folder.
    pub(crate) fn path_of<'a>(&self, key: &'a str) -> &'a str {
        below(key, &self.key).unwrap_or_default()
    }

    /// The paths of the datasets that have been written to, sorted.
    pub(crate) fn edited_paths(&self) -> Result<Vec<String>> {
        let (mut found, mut waiting) = (Vec::new(), vec![String::new()]);
        while let Some(path) = waiting.pop() {
            for entry in self.storage.list(&self.key_of(&path))? {
                if entry.name == ARRAY {
                    found.push(path.clone());
                } else if entry.is_directory
                    && !entry.name.starts_with('.')
                    && path.matches('/').count() < MAX_NESTING
                {
                    waiting.push(join(&path, &entry.name));
                }
            }
        }
        found.sort();
        Ok(found)
    }

    /// The original with these edits over it.
    pub(crate) fn over_original(&self) -> Result<Source> {
        self.over_original_at(&self.key, 0)
    }

    /// The same, from `key` on. `depth` counts the folders of edits that led here.
    pub(super) fn over_original_at(&self, key: &str, depth: usize) -> Result<Source> {
        let original = self.open_original(depth).map_err(|error| {
            error.within(format_args!(
                "{}: its source cannot be read",
                self.address()
            ))
        })?;
        let folder = self.clone();
        Ok(Source::of_edits(&Arc::new(Edits { folder, original }), key))
    }

    fn open_original(&self, depth: usize) -> Result<Source> {
        for known in WITH_GIVEN_ORIGINAL.lock().iter().filter_map(Weak::upgrade) {
            if known.folder.record == self.record {
                return Ok(known.original.clone());
            }
        }
        let source = self.source();
        if depth >= MOST_STACKED {
            fail!(
                Unsupported,
                "{source}: edits lie over edits more than {MOST_STACKED} deep; apply some of them"
            );
        }
        // The record may be a stranger's, so it does not choose the server that gets credentials.
        let (storage, key) = storage::open_root(&source.address)?;
        let found = storage.location(&key)?;
        if found.endpoint != source.endpoint {
            fail!(
                Invalid,
                "it is {source}, but the environment leads to {found}; set the bucket's endpoint"
            );
        }
        Source::open_in(storage, key, depth + 1).map_err(|error| match error.kind() {
            Kind::NotFound => error!(NotFound, "{error}; {IF_MOVED}"),
            _ => error,
        })
    }

    /// Without the folder its datasets would show unedited, and writes would go astray.
    fn check_unchanged(&self) -> Result<()> {
        if Record::read(&*self.storage, &self.key)?.is_none_or(|now| now.id != self.record.id) {
            fail!(
                NotFound,
                "{}: this folder of edits is gone; put it back, or mount again",
                self.address()
            );
        }
        Ok(())
    }
}

/// A folder of edits and its original. Paths are relative to both.
pub(crate) struct Edits {
    folder: EditsFolder,
    original: Source,
}

impl Edits {
    /// `original` with the edits in the folder `text` over it.
    pub(super) fn over(original: Source, text: &str) -> Result<Source> {
        let folder = EditsFolder::of(&original, text)?;
        let edits = Arc::new(Self { folder, original });
        let mut known = WITH_GIVEN_ORIGINAL.lock();
        known.retain(|other| other.strong_count() > 0);
        known.push(Arc::downgrade(&edits));
        Ok(Source::of_edits(&edits, &edits.folder.key))
    }

    pub(crate) fn folder(&self) -> &EditsFolder {
        &self.folder
    }

    pub(crate) fn original(&self) -> &Source {
        &self.original
    }

    pub(super) fn with_deadline(&self, deadline: &Deadline) -> Arc<Self> {
        let mut folder = self.folder.clone();
        folder.storage = folder.storage.with_deadline(deadline);
        let original = self.original.with_deadline(deadline);
        Arc::new(Self { folder, original })
    }

    pub(super) fn node(self: &Arc<Self>, path: &str) -> Result<Option<Node>> {
        let opened = match self.original.node(path)? {
            Some(Node::Array(original)) => self.open_array(path, original),
            other => return Ok(other),
        };
        match opened {
            Ok(array) => Ok(Some(Node::Array(array))),
            Err(error) if error.may_pass() => Err(error),
            Err(error) => Ok(Some(Node::Broken(error))),
        }
    }

    fn open_array(self: &Arc<Self>, path: &str, found: Arc<dyn Array>) -> Result<Arc<dyn Array>> {
        self.folder.check_unchanged()?;
        let (path, original) = self.by_real_path(path, found)?;
        let key = self.folder.key_of(&path);
        let stored = StoredEdits::of(&self.folder.storage, &key, &*original)?;

        let mut description = stored.describe(original.description());
        description.encoding += &self.folder.record.id;
        // A level that lies outside the original has no place in the folder.
        let mut levels = Vec::new();
        for level in description.pyramid.iter().flat_map(|all| &all.levels) {
            let found = self.original.path_of(level, &path)?;
            levels.push(found.map(|level| self.folder.key_of(&level)));
        }
        let levels: Option<Vec<String>> = levels.into_iter().collect();
        description.pyramid = levels.and_then(|levels| pyramid(levels, &key));

        let place = Place::of_edits(self, &self.folder.key, key);
        Ok(EditedArray::open(place, description, original, stored))
    }

    /// Links give a dataset several paths, which have to share its edits.
    fn by_real_path(&self, path: &str, array: Arc<dyn Array>) -> Result<(String, Arc<dyn Array>)> {
        if let Some(real) = self.original.path_of(array.directory(), path)?
            && real != path
            && let Some(Node::Array(same)) = self.original.node(&real)?
            && same.description().fingerprint() == array.description().fingerprint()
            && same.description().axes == array.description().axes
        {
            return Ok((real, same));
        }
        Ok((path.to_owned(), array))
    }
}
