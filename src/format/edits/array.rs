//! A dataset with edits over it.
//!
//! Its objects are the shards of the edits. An encoded chunk is the original's own, untouched and
//! uncopied, unless the chunk has edits: then it is both, packed together in memory. A version is
//! likewise made of the shard's and the original's, so a change to either is noticed.
//!
//! The edits are always asked first. `edits apply` writes the original before it clears them, so
//! in this order an edited voxel is in at least one of the two.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use super::{ChunkEdits, StoredEdits};
use crate::error::{Kind, Result};
use crate::format::{
    Array, ChangedChunks, ChunkSink, Description, Located, MetadataEdit, Place, StoredChunks,
};
use crate::index::{Placement, Position, fill};
use crate::storage::{ObjectWriter, Storage, Version};

/// How a packed chunk begins. A chunk of the original that begins so is packed too.
const PACKED: &[u8] = b"\xffslicefs edits\xff";

/// The two encoded parts of a chunk. Either may be absent.
struct Parts {
    edits: Option<Bytes>,
    original: Option<Bytes>,
}

impl Parts {
    fn pack(self) -> Option<Bytes> {
        let looks_packed = |bytes: &Bytes| bytes.starts_with(PACKED);
        if self.edits.is_none() && !self.original.as_ref().is_some_and(looks_packed) {
            return self.original;
        }
        let edits = self.edits.unwrap_or_default();
        let mut packed = PACKED.to_vec();
        packed.put_u64_le(edits.len() as u64);
        packed.put_u8(self.original.is_some().into());
        packed.put(edits);
        packed.put(self.original.unwrap_or_default());
        Some(packed.into())
    }

    fn unpack(encoded: Option<&Bytes>) -> Self {
        let Some(packed) = encoded.filter(|bytes| bytes.starts_with(PACKED)) else {
            return Self {
                edits: None,
                original: encoded.cloned(),
            };
        };
        let mut rest = packed.slice(PACKED.len()..);
        let (len, has_original) = (rest.get_u64_le() as usize, rest.get_u8() != 0);
        let edits = rest.split_to(len);
        Self {
            edits: (len > 0).then_some(edits),
            original: has_original.then_some(rest),
        }
    }
}

/// `None` only if both objects are absent.
fn join_versions(edits: Option<Version>, original: Option<Version>) -> Option<Version> {
    if edits.is_none() && original.is_none() {
        return None;
    }
    let [edits, original] = [&edits, &original].map(|it| it.as_ref().map_or("", |it| &it.0));
    Some(Version([edits, original].join("\n").into()))
}

pub(super) struct EditedArray {
    place: Place,
    description: Description,
    original: Arc<dyn Array>,
    stored: StoredEdits,
}

impl EditedArray {
    pub(super) fn open(
        place: Place,
        description: Description,
        original: Arc<dyn Array>,
        stored: StoredEdits,
    ) -> Arc<dyn Array> {
        Arc::new(Self {
            place,
            description,
            original,
            stored,
        })
    }

    /// The original's object that `object` lies in.
    fn original_object(&self, object: &[u64]) -> Position {
        let chunks = self.description.grid.cells_of(&self.stored.region(object));
        self.original.object_of(&chunks.start)
    }

    fn decode_original(&self, chunk: &[u64], parts: &Parts, voxels: &mut [u8]) -> Result<()> {
        match &parts.original {
            Some(encoded) => self.original.decode(chunk, encoded, voxels)?,
            None => fill(voxels, &self.description.fill),
        }
        Ok(())
    }

    fn decode_edits(&self, chunk: &[u64], parts: &Parts) -> Result<ChunkEdits> {
        let object = self.object_of(chunk);
        let edits = self.stored.decode(parts.edits.as_ref());
        edits.map_err(|error| error.within(self.stored.object_address(&object)))
    }
}

impl Array for EditedArray {
    fn description(&self) -> &Description {
        &self.description
    }

    fn place(&self) -> &Place {
        &self.place
    }

    fn object_of(&self, chunk: &[u64]) -> Position {
        self.description.object_of(chunk)
    }

    fn object_address(&self, object: &[u64]) -> String {
        let original = self.original.object_address(&self.original_object(object));
        format!("{original} (with the edits in {})", self.place.address())
    }

    fn version(&self, object: &[u64]) -> Result<Option<Version>> {
        let edits = self.stored.version(object)?;
        let original = self.original.version(&self.original_object(object))?;
        Ok(join_versions(edits, original))
    }

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        let edits = self.stored.fetch(object, chunks)?;
        if edits.version.is_none() {
            self.place.check_folder()?;
        }
        let original = self.original.read(&self.original_object(object), chunks)?;
        let pack = |(edits, original): (Result<_>, Result<_>)| {
            let (edits, original) = (edits?, original?);
            Ok(Parts { edits, original }.pack())
        };
        let pairs = edits.chunks.into_iter().zip(original.chunks);
        Ok(StoredChunks {
            version: join_versions(edits.version, original.version),
            chunks: pairs.map(pack).collect(),
        })
    }

    fn decode(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        let parts = Parts::unpack(Some(encoded));
        let decoded = self.decode_original(chunk, &parts, voxels);
        if parts.edits.is_none() {
            return decoded;
        }
        let edits = self.decode_edits(chunk, &parts)?;
        if let Err(error) = decoded {
            // Edits of every voxel mend a chunk that is damaged in the original.
            if edits.count() < self.description.grid.region(chunk).count() {
                return Err(error);
            }
            fill(voxels, &self.description.fill);
        }
        edits.lay_over(voxels);
        Ok(())
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        let listed = match self.original.stored_objects() {
            Err(error) if error.kind() == Kind::Unsupported => None,
            listed => listed?,
        };
        let theirs = self.original.description().object_grid();
        let (Some(listed), Some(theirs), Some(ours)) =
            (listed, theirs, self.description.object_grid())
        else {
            return Ok(None);
        };
        let mut objects: HashSet<Position> = self.stored.objects()?.into_iter().collect();
        for object in listed {
            objects.extend(ours.cells_of(&theirs.region(&object)).positions());
        }
        Ok(Some(objects))
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        Some(self)
    }

    fn original(&self) -> Option<&Arc<dyn Array>> {
        Some(&self.original)
    }

    fn sample_shape(&self, sample: &[u64]) -> Result<Position> {
        self.original.sample_shape(sample)
    }
}

impl ChunkSink for EditedArray {
    fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located> {
        self.stored.locate_in(storage, object)
    }

    fn stored_version(&self, fetched: Option<Version>) -> Option<Version> {
        let fetched = fetched?;
        let (edits, _) = fetched.0.split_once('\n')?;
        (!edits.is_empty()).then(|| Version(edits.into()))
    }

    fn needs_old_chunks(&self) -> bool {
        true
    }

    fn encode(&self, chunk: &[u64], voxels: &[u8], old: Option<&Bytes>) -> Result<Bytes> {
        let parts = Parts::unpack(old);
        let mut shown = vec![0; voxels.len()];
        let decoded = self.decode_original(chunk, &parts, &mut shown);
        let edits = match decoded.and_then(|()| self.decode_edits(chunk, &parts)) {
            Ok(mut edits) => {
                edits.lay_over(&mut shown);
                edits.add_differences(&shown, voxels);
                edits
            }
            // Only a chunk whose every voxel is written or edited gets here with a damaged part.
            Err(_) => {
                let Description { grid, dtype, .. } = &self.description;
                let mut edits = self.stored.decode(None)?;
                edits.add_all(&Placement::chunk(grid, chunk, dtype.size()), voxels);
                edits
            }
        };
        self.stored.encode(&edits)
    }

    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        self.stored.assemble(old, changed, out)
    }

    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        self.stored.metadata_edit(&*self.original)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_come_back_as_they_were_packed() {
        let originals: [Option<&[u8]>; 4] = [None, Some(b""), Some(b"voxels"), Some(PACKED)];
        for original in originals.map(|it| it.map(Bytes::from_static)) {
            for edits in [None, Some(Bytes::from_static(b"edits"))] {
                let parts = Parts {
                    edits: edits.clone(),
                    original: original.clone(),
                };
                let unpacked = Parts::unpack(parts.pack().as_ref());
                assert_eq!((unpacked.edits, &unpacked.original), (edits, &original));
            }
        }
    }
}
