//! One dataset's chunks, fetched and decoded with no cache in between. Reads and writes share this.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;

use super::buffers::{Buffer, Pool};
use crate::error::{Kind, Result};
use crate::format::{Array, StoredChunks};
use crate::index::{Placement, Position, fill};

#[derive(Clone)]
pub(super) struct Chunks {
    array: Arc<dyn Array>,
    pool: Arc<Pool>,
    /// Counts for all datasets.
    decoded: Arc<AtomicU64>,
}

impl Chunks {
    pub(super) fn new(array: Arc<dyn Array>, pool: Arc<Pool>, decoded: Arc<AtomicU64>) -> Self {
        Self {
            array,
            pool,
            decoded,
        }
    }

    pub(super) fn array(&self) -> &Arc<dyn Array> {
        &self.array
    }

    /// Encoded chunks of one object, from one version of it.
    pub(super) fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        self.array.read(object, chunks)
    }

    pub(super) fn decode(&self, chunk: &[u64], encoded: &Bytes) -> Result<Buffer> {
        let mut voxels = self.pool.take(self.array.description().chunk_bytes())?;
        self.decode_into(chunk, encoded, &mut voxels)?;
        Ok(voxels)
    }

    pub(super) fn decode_into(&self, chunk: &[u64], encoded: &Bytes, out: &mut [u8]) -> Result<()> {
        self.decoded.fetch_add(1, Relaxed);
        self.array.decode(chunk, encoded, out).map_err(|cause| {
            let object = self.array.object_address(&self.array.object_of(chunk));
            cause.with_kind(Kind::Corrupt).within(object)
        })
    }

    /// A chunk of the fill value.
    pub(super) fn blank(&self) -> Result<Buffer> {
        let description = self.array.description();
        let mut voxels = self.pool.take(description.chunk_bytes())?;
        fill(&mut voxels, &description.fill);
        Ok(voxels)
    }

    /// Where the voxels lie in a decoded chunk.
    pub(super) fn placement(&self, chunk: &[u64]) -> Placement {
        let description = self.array.description();
        Placement::chunk(&description.grid, chunk, description.dtype.size())
    }
}
