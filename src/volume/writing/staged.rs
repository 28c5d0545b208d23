//! Encoded chunks that wait for the rest of their object: in memory while the budget allows, and
//! otherwise in the spill file.

use bytes::Bytes;

use crate::budget::{Reservation, Use};
use crate::error::Result;
use crate::format::ChangedChunks;
use crate::index::Position;
use crate::volume::Engine;
use crate::volume::buffers::Buffer;
use crate::volume::cache::CachedChunk;
use crate::volume::spill::Extent;

/// This much may be staged in memory however small the budget is.
const LEAST_STAGED: u64 = 4 << 20;

pub(super) enum Encoded {
    Memory { bytes: Bytes, _memory: Reservation },
    Spilled { extent: Extent, len: usize },
}

impl Encoded {
    pub(super) fn keep(engine: &Engine, bytes: Bytes) -> Result<Self> {
        let (budget, len) = (&engine.budget, bytes.len());
        let memory = if len == 0 || budget.used(Use::Staged) + len as u64 <= LEAST_STAGED {
            Some(budget.charge(Use::Staged, len as u64))
        } else {
            budget.try_reserve(Use::Staged, len as u64)
        };
        if let Some(_memory) = memory {
            return Ok(Self::Memory { bytes, _memory });
        }
        let extent = engine.spill.write(&bytes)?;
        Ok(Self::Spilled { extent, len })
    }
}

pub(super) struct StagedChunk {
    pub(super) encoded: Encoded,
    /// Kept for the cache, where a reader had the old chunk there.
    pub(super) decoded: Option<(CachedChunk, Buffer, Reservation)>,
}

/// The encoded chunks of one object.
#[derive(Default)]
pub(super) struct StagedObject {
    pub(super) indexes: Vec<Position>,
    pub(super) chunks: Vec<StagedChunk>,
}

impl StagedObject {
    /// True for chunks of a folder of edits that have no edit.
    pub(super) fn has_no_bytes(&self) -> bool {
        let is_empty = |chunk: &StagedChunk| match &chunk.encoded {
            Encoded::Memory { bytes, .. } => bytes.is_empty(),
            Encoded::Spilled { len, .. } => *len == 0,
        };
        !self.chunks.is_empty() && self.chunks.iter().all(is_empty)
    }
}

impl ChangedChunks for StagedObject {
    fn indexes(&self) -> &[Position] {
        &self.indexes
    }

    fn encoded(&self, number: usize) -> Result<Bytes> {
        match &self.chunks[number].encoded {
            Encoded::Memory { bytes, .. } => Ok(bytes.clone()),
            Encoded::Spilled { extent, len } => Ok(extent.read_bytes(*len)?.into()),
        }
    }
}
