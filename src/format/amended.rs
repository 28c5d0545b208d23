//! An array with a description that its surroundings have changed.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;

use super::webknossos::LargestId;
use super::{Array, ChangedChunks, Description, Located, MetadataEdit, StoredChunks};
use crate::error::Result;
use crate::index::Position;
use crate::storage::{Sink, Storage};

pub(super) struct Amended {
    pub(super) inner: Arc<dyn Array>,
    /// It has the grid and the type of the inner one.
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
        inner,
        description,
        largest_id: None,
    })
}

impl Array for Amended {
    fn description(&self) -> &Description {
        &self.description
    }

    fn storage(&self) -> &Arc<dyn Storage> {
        self.inner.storage()
    }

    fn directory(&self) -> &str {
        self.inner.directory()
    }

    fn object_key(&self, object: &[u64]) -> String {
        self.inner.object_key(object)
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        self.inner.stored_objects()
    }

    fn decode(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        self.inner.decode(chunk, encoded, voxels)
    }

    fn encode(&self, chunk: &[u64], voxels: &[u8]) -> Result<Bytes> {
        if let Some(largest_id) = &self.largest_id {
            largest_id.observe(self.description.dtype, voxels);
        }
        self.inner.encode(chunk, voxels)
    }

    fn object_of(&self, chunk: &[u64]) -> Position {
        self.inner.object_of(chunk)
    }

    fn locate(&self, object: &[u64]) -> Result<Located> {
        self.inner.locate(object)
    }

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        self.inner.fetch(object, chunks)
    }

    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        self.inner.assemble(old, changed, sink)
    }

    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        self.largest_id.as_ref().map_or_else(
            || self.inner.metadata_edit(),
            |id| id.edit(&**self.storage()),
        )
    }

    fn sample_rank(&self) -> Option<usize> {
        self.inner.sample_rank()
    }

    fn sample_shape(&self, sample: &[u64]) -> Result<Position> {
        self.inner.sample_shape(sample)
    }
}
