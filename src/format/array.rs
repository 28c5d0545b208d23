//! What a format provides for one dataset. The defaults suit a format with one chunk per object.
//!
//! A *chunk* is what is decoded as one, and is named by its index in the description's grid. An
//! *object* is what is stored under one key: a chunk, a shard or a WKW cube.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;

use super::Description;
use crate::error::{IoContext, Result};
use crate::index::Position;
use crate::storage::{Part, Sink, Storage, Version};

/// Where an object is stored, and in which version; `None` if it is absent.
#[derive(Clone, Debug)]
pub(crate) struct Located {
    pub(crate) key: String,
    pub(crate) version: Option<Version>,
}

/// Encoded chunks, all read from one version of one object.
pub(crate) struct StoredChunks {
    pub(crate) version: Option<Version>,
    /// In the order asked for. `None` is an absent chunk; an error concerns that chunk alone.
    pub(crate) chunks: Vec<Result<Option<Bytes>>>,
}

/// The newly encoded chunks of one object. They may be more than fits in memory.
pub(crate) trait ChangedChunks {
    /// Sorted, and never empty.
    fn indexes(&self) -> &[Position];
    /// The bytes that [`Array::encode`] gave for `indexes()[number]`.
    fn encoded(&self, number: usize) -> Result<Bytes>;
}

/// A conditional replacement of a metadata document.
pub(crate) struct MetadataEdit {
    pub(crate) key: String,
    pub(crate) expected: Option<Version>,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) trait Array: Send + Sync {
    fn description(&self) -> &Description;

    fn storage(&self) -> &Arc<dyn Storage>;

    /// The storage key of the dataset's directory.
    fn directory(&self) -> &str;

    /// The usual storage key of an object. Messages name objects by it.
    fn object_key(&self, object: &[u64]) -> String;

    /// Every object that is stored, and perhaps a few that stray files are named like. `None` where
    /// objects are not boxes.
    fn stored_objects(&self) -> Result<Option<HashSet<Position>>>;

    /// Decodes into `voxels`, which has the chunk's full shape and stale content. The result is in
    /// C order and little-endian, and every byte is set. Anything of the wrong size is `Corrupt`,
    /// and is found out without allocating much more than a chunk. The caller adds the key to errors.
    fn decode(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()>;

    /// The inverse of [`Self::decode`].
    fn encode(&self, chunk: &[u64], voxels: &[u8]) -> Result<Bytes>;

    /// The object that holds `chunk`.
    fn object_of(&self, chunk: &[u64]) -> Position {
        let factors = self
            .description()
            .chunks_per_object
            .as_deref()
            .unwrap_or_default();
        chunk
            .iter()
            .zip(factors)
            .map(|(index, factor)| index / factor)
            .collect()
    }

    /// Finds an object without reading it. The key is the one that a write has to replace.
    fn locate(&self, object: &[u64]) -> Result<Located> {
        let key = self.object_key(object);
        Ok(Located {
            version: self.storage().version(&key)?,
            key,
        })
    }

    /// Reads some chunks of one object. `Conflict` if it changed between two requests.
    fn fetch(&self, object: &[u64], _chunks: &[Position]) -> Result<StoredChunks> {
        let at_most = self.description().chunk_bytes() as u64 * 4 + (1 << 20);
        let fetched = self
            .storage()
            .get(&self.object_key(object), Part::Whole { at_most })?;
        let (bytes, version) = fetched
            .map(|fetched| (fetched.bytes, fetched.stat.version))
            .unzip();
        Ok(StoredChunks {
            version,
            chunks: vec![Ok(bytes)],
        })
    }

    /// Writes the object that results from putting `changed` into `old`, copying the other chunks
    /// as bytes and in bounded memory. When every in-bounds chunk is changed, a damaged `old` is
    /// no obstacle. `Conflict` if `old` is no longer current.
    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        sink.write_all(&changed.encoded(0)?)
            .at(self.storage().address(&old.key))
    }

    /// The metadata change that the chunks encoded so far call for, such as a larger
    /// `largestSegmentId`. It is applied before they are stored, and asked for again on conflict.
    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        Ok(None)
    }

    /// For a ragged array, how many leading axes number its samples.
    fn sample_rank(&self) -> Option<usize> {
        None
    }

    /// The real extent of one sample along the remaining axes, within the shape.
    fn sample_shape(&self, sample: &[u64]) -> Result<Position> {
        Ok(self.description().shape()[sample.len()..].into())
    }
}

impl dyn Array + '_ {
    /// The absolute path or URL of the dataset.
    pub(crate) fn address(&self) -> String {
        self.storage().address(self.directory())
    }
}
