//! An array with a description that its surroundings have changed.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;

use super::webknossos::largest_id::LargestId;
use super::{
    Array, ChangedChunks, ChunkSink, Description, Located, MetadataEdit, Place, StoredChunks,
};
use crate::error::Result;
use crate::index::Position;
use crate::storage::{ObjectWriter, Storage, Version};

pub(super) struct Amended {
    pub(super) inner: Arc<dyn Array>,
    pub(super) place: Place,
    /// It has the type and the chunks of the inner one, and is all of it or a box within it.
    pub(super) description: Description,
    pub(super) largest_id: Option<LargestId>,
}

/// For an array that a path in metadata leads to, and that lies outside what the user named.
pub(super) fn outside(inner: Arc<dyn Array>) -> Arc<dyn Array> {
    let reason = format!(
        "it lies outside the store, at {}; mount a folder that holds it to write",
        inner.address()
    );
    let description = Description {
        read_only_reason: Some(reason),
        ..inner.description().clone()
    };
    Arc::new(Amended {
        place: inner.place().clone(),
        inner,
        description,
        largest_id: None,
    })
}

impl Array for Amended {
    fn description(&self) -> &Description {
        &self.description
    }

    fn place(&self) -> &Place {
        &self.place
    }

    fn linked_files(&self) -> Result<Vec<String>> {
        let mut keys = self.inner.linked_files()?;
        if self.inner.directory() != self.place.directory() {
            keys.push(self.inner.directory().to_owned());
        }
        Ok(keys)
    }

    fn object_of(&self, chunk: &[u64]) -> Position {
        self.inner.object_of(chunk)
    }

    fn object_address(&self, object: &[u64]) -> String {
        self.inner.object_address(object)
    }

    fn version(&self, object: &[u64]) -> Result<Option<Version>> {
        self.inner.version(object)
    }

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        self.inner.fetch(object, chunks)
    }

    fn decode(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        self.inner.decode(chunk, encoded, voxels)
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        let mut objects = self.inner.stored_objects()?;
        if let (Some(objects), Some(grid)) = (&mut objects, self.description.object_grid()) {
            objects.retain(|object| grid.region(object).count() > 0);
        }
        Ok(objects)
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        self.inner.as_sink()?;
        Some(self)
    }

    fn sample_shape(&self, sample: &[u64]) -> Result<Position> {
        self.inner.sample_shape(sample)
    }
}

impl ChunkSink for Amended {
    fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located> {
        self.inner.sink()?.locate_in(storage, object)
    }

    fn stored_version(&self, fetched: Option<Version>) -> Option<Version> {
        self.inner.as_sink()?.stored_version(fetched)
    }

    fn needs_old_chunks(&self) -> bool {
        self.inner
            .as_sink()
            .is_some_and(ChunkSink::needs_old_chunks)
    }

    fn encode(&self, chunk: &[u64], voxels: &[u8], old: Option<&Bytes>) -> Result<Bytes> {
        if let Some(largest_id) = &self.largest_id {
            largest_id.observe(self.description.dtype, voxels);
        }
        self.inner.sink()?.encode(chunk, voxels, old)
    }

    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        self.inner.sink()?.assemble(old, changed, out)
    }

    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        match &self.largest_id {
            Some(largest_id) => largest_id.edit(&**self.inner.storage()),
            None => self.inner.sink()?.metadata_edit(),
        }
    }
}
