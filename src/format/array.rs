//! What a format provides for one dataset: an [`Array`] to read, and a [`ChunkSink`] if it can
//! be written.
//!
//! A *chunk* is what is decoded as one, and is named by its index in the description's grid. An
//! *object* is what is stored under one key: a chunk, a shard, a WKW cube or a part of a container
//! file. Formats never write. A sink says which bytes an object should hold, and `volume` stores
//! them on condition that the object has not changed meanwhile.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;

use super::{Description, Place};
use crate::error::{Error, IoContext, Result, error, fail};
use crate::index::Position;
use crate::storage::{Deadline, ObjectWriter, Part, Storage, Version, retry_conflicts};

/// The chunks of one dataset, for reading.
pub(crate) trait Array: Send + Sync {
    fn description(&self) -> &Description;

    fn place(&self) -> &Place;

    /// The object that holds `chunk`. Where objects are boxes, [`Description::object_of`] gives it.
    fn object_of(&self, chunk: &[u64]) -> Position;

    /// What messages call an object.
    fn object_address(&self, object: &[u64]) -> String;

    /// The version that [`Self::fetch`] would give now, found without reading any chunk.
    fn version(&self, object: &[u64]) -> Result<Option<Version>>;

    /// Reads some chunks of one object. `Conflict` if it changed between two requests, and `Stale`
    /// if the dataset has to be opened again. Callers use `read`.
    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks>;

    /// Decodes into `voxels`, which has the chunk's full shape and stale content. The result is in
    /// C order and little-endian, and every byte is set. Anything of the wrong size is `Corrupt`,
    /// and is found out without allocating much more than a chunk. The caller names the object in
    /// errors.
    fn decode(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()>;

    /// Every object that is stored, and perhaps a few that stray files are named like. `None` if
    /// the format cannot say, so that any object may be.
    fn stored_objects(&self) -> Result<Option<HashSet<Position>>>;

    /// `None` for a format that slicefs only reads. Callers use `sink`.
    fn as_sink(&self) -> Option<&dyn ChunkSink>;

    /// For a dataset with edits over it, the dataset without them.
    fn original(&self) -> Option<&Arc<dyn Array>> {
        None
    }

    /// A grid of boxes, in chunks, of which none reaches into two objects.
    fn chunks_read_together(&self) -> Position {
        let description = self.description();
        let single = || description.shape().iter().map(|_| 1).collect();
        description.chunks_per_object.clone().unwrap_or_else(single)
    }

    /// The keys of the files that a dataset inside a file is read from, so that their permissions
    /// can count. It may have to follow every link. A store's objects all lie in its own folder.
    fn linked_files(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The real extent of one sample of a ragged array, along the axes after
    /// [`Description::sample_rank`]. Other arrays are never asked.
    fn sample_shape(&self, _sample: &[u64]) -> Result<Position> {
        fail!(Unsupported, "{}: it has no samples", self.place().address())
    }
}

/// What it takes to change the chunks of an [`Array`].
pub(crate) trait ChunkSink: Array {
    /// Finds the stored object that a write has to replace, asking through `storage`, which is a
    /// handle on the array's own. Callers use `locate`.
    fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located>;

    /// The version of the stored object, given the one that [`Array::fetch`] reported. The two
    /// differ only for edits, whose chunks also depend on their source.
    fn stored_version(&self, fetched: Option<Version>) -> Option<Version>;

    /// Whether [`Self::encode`] needs the old chunk even when every voxel is written, and even when
    /// no object is stored yet.
    fn needs_old_chunks(&self) -> bool;

    /// Encodes a chunk's new voxels. If [`Self::needs_old_chunks`], `old` is what `read_old` gave.
    /// Edits give no bytes for a chunk that has none, which then need not be stored.
    fn encode(&self, chunk: &[u64], voxels: &[u8], old: Option<&Bytes>) -> Result<Bytes>;

    /// Writes the object that results from putting `changed` into `old`, copying the other chunks
    /// as bytes and in bounded memory. When every in-bounds chunk is changed, a damaged `old` is
    /// no obstacle. `Conflict` if `old` is no longer current.
    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()>;

    /// The metadata change that the chunks encoded so far call for, such as a larger
    /// `largestSegmentId`. It is applied before they are stored, and asked for again on conflict.
    fn metadata_edit(&self) -> Result<Option<MetadataEdit>>;
}

impl dyn Array + '_ {
    /// The storage that writes go to, and that holds slicefs' own records of this dataset.
    pub(crate) fn storage(&self) -> &Arc<dyn Storage> {
        self.place().storage()
    }

    /// The key of the dataset in [`Self::storage`].
    pub(crate) fn directory(&self) -> &str {
        self.place().directory()
    }

    /// The absolute path or URL of the dataset.
    pub(crate) fn address(&self) -> String {
        self.place().address()
    }

    /// Whether reading or writing it waits for a server.
    pub(crate) fn is_remote(&self) -> bool {
        self.place().is_remote()
    }

    /// Why the dataset cannot be written, if so.
    pub(crate) fn read_only_reason(&self) -> Option<&str> {
        if let Some(reason) = &self.description().read_only_reason {
            return Some(reason);
        }
        if self.as_sink().is_none() {
            return Some("slicefs does not write this format; mount it with --edits to edit it");
        }
        self.storage().read_only_reason()
    }

    /// `ReadOnly` if the dataset cannot be written.
    pub(crate) fn sink(&self) -> Result<&dyn ChunkSink> {
        match (self.as_sink(), self.read_only_reason()) {
            (Some(sink), None) => Ok(sink),
            (_, reason) => fail!(
                ReadOnly,
                "{}: it is read-only: {}",
                self.address(),
                reason.unwrap_or_default()
            ),
        }
    }

    /// Encoded chunks of one object, all from one version of it.
    pub(crate) fn read(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        let stored = retry_conflicts(|| self.fetch(object, chunks))?;
        // An object is not found, and yet not absent, if a folder on its way is gone or has become
        // a file. Asking for its version fails in the second case.
        if stored.version.is_none() && self.place().had_folder() {
            self.place().check_folder()?;
            self.version(object)?;
        }
        Ok(stored)
    }

    /// Like [`Self::read`], for a write that will replace `old`. `Conflict` if that has changed.
    pub(crate) fn read_old(
        &self,
        old: &Located,
        chunks: &[Position],
    ) -> Result<Vec<Result<Option<Bytes>>>> {
        let Some(first) = chunks.first() else {
            return Ok(Vec::new());
        };
        let stored = self.read(&self.object_of(first), chunks)?;
        if self.sink()?.stored_version(stored.version) != old.version {
            return Err(changed_meanwhile(&**self.storage(), &old.key));
        }
        Ok(stored.chunks)
    }

    /// Opens level `number` of the pyramid that this dataset is a level of.
    pub(crate) fn open_level(&self, number: usize) -> Result<Arc<dyn Array>> {
        let pyramid = self.description().pyramid.as_ref();
        match pyramid.and_then(|pyramid| pyramid.levels.get(number)) {
            Some(key) => self.place().open_beside(key),
            None => fail!(NotFound, "{}: it has no level {number}", self.address()),
        }
    }
}

impl dyn ChunkSink + '_ {
    /// Finds the stored object that a write has to replace, without reading it.
    pub(crate) fn locate(&self, object: &[u64]) -> Result<Located> {
        self.locate_in(&**self.place().storage(), object)
    }

    /// Like [`Self::locate`], giving up at `deadline`.
    pub(crate) fn locate_by(&self, object: &[u64], deadline: &Deadline) -> Result<Located> {
        self.locate_in(&*self.place().storage().with_deadline(deadline), object)
    }
}

/// Where an object is stored, and in which version; `None` if it is absent.
#[derive(Clone, Debug)]
pub(crate) struct Located {
    pub(crate) key: String,
    pub(crate) version: Option<Version>,
}

impl Located {
    pub(super) fn at(storage: &dyn Storage, key: String) -> Result<Self> {
        let version = storage.version(&key)?;
        Ok(Self { key, version })
    }
}

/// Encoded chunks, all read from one version of one object.
pub(crate) struct StoredChunks {
    pub(crate) version: Option<Version>,
    /// In the order asked for. `None` is an absent chunk; an error concerns that chunk alone.
    pub(crate) chunks: Vec<Result<Option<Bytes>>>,
}

impl StoredChunks {
    /// What `count` chunks of an object that does not exist read as.
    pub(super) fn absent(count: usize) -> Self {
        Self {
            version: None,
            chunks: vec![Ok(None); count],
        }
    }

    /// Reads an object that is one chunk of at most `at_most` bytes.
    pub(super) fn single(storage: &dyn Storage, key: &str, at_most: u64) -> Result<Self> {
        let Some(fetched) = storage.get(key, Part::Whole { at_most })? else {
            return Ok(Self::absent(1));
        };
        Ok(Self {
            version: Some(fetched.stat.version),
            chunks: vec![Ok(Some(fetched.bytes))],
        })
    }
}

/// The newly encoded chunks of one object. They may be more than fits in memory.
pub(crate) trait ChangedChunks {
    /// Sorted, and never empty.
    fn indexes(&self) -> &[Position];
    /// The bytes that [`ChunkSink::encode`] gave for `indexes()[number]`.
    fn encoded(&self, number: usize) -> Result<Bytes>;
}

/// Assembles an object that is one chunk.
pub(super) fn write_single(
    place: &Place,
    old: &Located,
    changed: &dyn ChangedChunks,
    out: &mut dyn ObjectWriter,
) -> Result<()> {
    out.write_all(&changed.encoded(0)?)
        .at(place.storage().address(&old.key))
}

/// The `Conflict` for an object that no longer has the version that was read.
pub(super) fn changed_meanwhile(storage: &dyn Storage, key: &str) -> Error {
    error!(
        Conflict,
        "{}: another writer keeps changing it; try again",
        storage.address(key)
    )
}

/// A conditional replacement of a metadata document.
pub(crate) struct MetadataEdit {
    pub(crate) key: String,
    pub(crate) expected: Option<Version>,
    pub(crate) bytes: Vec<u8>,
}
