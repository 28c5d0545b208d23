//! The Zarr 3 array that holds the edits of one dataset.
//!
//! It has the dataset's type and chunks, and one more axis in front: index 0 holds the values, and
//! index 1 the mask. Both lie in one chunk, so they are replaced together.
//!
//! Chunks are put together into small shards, each of which lies within one object of the original.
//! So what the original gives in one request still takes one, and a shard costs an index of at most
//! 16 KiB beyond its edited chunks. The functions here count chunks and objects as the dataset does.

use std::sync::Arc;

use bytes::Bytes;

use super::ChunkEdits;
use super::geometry::Geometry;
use crate::error::{Error, Result, error, fail};
use crate::format::array::changed_meanwhile;
use crate::format::{
    Array, ChangedChunks, Description, Located, MetadataEdit, Place, StoredChunks, json, zarr,
};
use crate::index::{Dtype, Grid, Position, Region};
use crate::storage::{ObjectWriter, Replacement, Storage, Version, join};

pub(in crate::format) const ARRAY: &str = "slicefs-edits.zarr";
const METADATA: &str = "zarr.json";
/// The chunks of a shard are read in groups of about this many decoded bytes.
const GROUP_BYTES: usize = 32 << 20;

pub(crate) struct StoredEdits {
    array: Arc<dyn Array>,
    geometry: Geometry,
    /// The dataset's index of the array's first shard.
    first_shard: Position,
}

impl StoredEdits {
    /// The edits in the dataset's folder `directory`, as they were stored; `None` if none ever were.
    pub(crate) fn open(storage: &Arc<dyn Storage>, directory: &str) -> Result<Option<Self>> {
        let place = Place::new(storage, join(directory, ARRAY));
        let key = join(place.directory(), METADATA);
        let Some(document) = json::read(&**storage, &key)? else {
            return Ok(None);
        };
        let geometry = Geometry::parse(&document, place.clone())
            .map_err(|error| error.within(storage.address(&key)))?;
        Self::new(place, geometry).map(Some)
    }

    /// Deletes the whole array, for one that cannot be opened.
    pub(crate) fn remove(storage: &Arc<dyn Storage>, directory: &str) -> Result<()> {
        storage.delete_tree(&join(directory, ARRAY))
    }

    /// The edits of `original`, which need not exist yet. `Stale` if they no longer fit it.
    pub(super) fn of(
        storage: &Arc<dyn Storage>,
        directory: &str,
        original: &dyn Array,
    ) -> Result<Self> {
        let mut geometry = Geometry::of(original);
        if let Some(stored) = Self::open(storage, directory)? {
            match stored.geometry.misfit(original) {
                None => geometry.chunks_per_shard = stored.geometry.chunks_per_shard,
                Some(_) if stored.remove_if_empty()? => {}
                Some(change) => fail!(
                    Stale,
                    "{}: these edits no longer fit {}: {change}; restore that, or discard the edits",
                    storage.address(directory),
                    original.address()
                ),
            }
        }
        Self::new(Place::new(storage, join(directory, ARRAY)), geometry)
            .map_err(|error| error.within(format_args!("the edits of {}", original.address())))
    }

    fn new(place: Place, geometry: Geometry) -> Result<Self> {
        let shards = geometry.grid.coarsened(&geometry.chunks_per_shard);
        let offsets = shards.offset.iter().zip(&shards.cell);
        Ok(Self {
            array: zarr::array_of(place, &geometry.document())?,
            first_shard: offsets.map(|(offset, len)| offset / len).collect(),
            geometry,
        })
    }

    /// What a dataset with these edits over it keeps of the original's description.
    pub(super) fn describe(&self, original: &Description) -> Description {
        let reason = "it is edits beside a source, whose metadata they never change";
        Description {
            chunks_per_object: Some(self.geometry.chunks_per_shard.clone()),
            read_only_reason: None,
            keeps_outside: false,
            fixed_metadata_reason: Some(reason.into()),
            keys_state_extent: false,
            tracks_largest_id: false,
            ..original.clone()
        }
    }

    /// Of the dataset, with its chunks.
    pub(crate) fn grid(&self) -> &Grid {
        &self.geometry.grid
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.geometry.dtype
    }

    /// The dataset's voxels within an object.
    pub(crate) fn region(&self, object: &[u64]) -> Region {
        let shards = self.grid().coarsened(&self.geometry.chunks_per_shard);
        shards.region(object)
    }

    fn chunks_of(&self, object: &[u64]) -> Vec<Position> {
        let cells = self.grid().cells_of(&self.region(object));
        cells.positions().collect()
    }

    /// The array's own index for a shard of the dataset.
    fn own_object(&self, object: &[u64]) -> Position {
        let indexes = object.iter().zip(&self.first_shard);
        std::iter::once(0)
            .chain(indexes.map(|(index, first)| index - first))
            .collect()
    }

    fn own_chunks(&self, chunks: &[Position]) -> Vec<Position> {
        let first = |axis: usize| self.first_shard[axis] * self.geometry.chunks_per_shard[axis];
        let own = |chunk: &Position| {
            let indexes = (0..chunk.len()).map(|axis| chunk[axis] - first(axis));
            std::iter::once(0).chain(indexes).collect()
        };
        chunks.iter().map(own).collect()
    }

    /// The objects that are stored, sorted.
    pub(crate) fn objects(&self) -> Result<Vec<Position>> {
        let mut objects = Vec::new();
        for own in self.array.stored_objects()?.unwrap_or_default() {
            let indexes = own[1..].iter().zip(&self.first_shard);
            objects.push(indexes.map(|(index, first)| index + first).collect());
        }
        objects.sort_unstable();
        Ok(objects)
    }

    pub(super) fn object_address(&self, object: &[u64]) -> String {
        self.array.object_address(&self.own_object(object))
    }

    pub(super) fn version(&self, object: &[u64]) -> Result<Option<Version>> {
        self.array.version(&self.own_object(object))
    }

    pub(super) fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        let (object, chunks) = (self.own_object(object), self.own_chunks(chunks));
        self.array.read(&object, &chunks)
    }

    fn chunk_bytes(&self) -> usize {
        self.array.description().chunk_bytes() / 2
    }

    fn group_len(&self) -> usize {
        (GROUP_BYTES / self.chunk_bytes()).max(1)
    }

    /// `None` gives a chunk with no edits.
    pub(super) fn decode(&self, encoded: Option<&Bytes>) -> Result<ChunkEdits> {
        let mut edits = ChunkEdits::none(self.chunk_bytes(), self.dtype());
        if let Some(encoded) = encoded {
            // Zarr codes every chunk alike, whatever its index.
            self.array.decode(&[], encoded, &mut edits.bytes)?;
        }
        Ok(edits)
    }

    /// No bytes for a chunk with no edits, which is then left out of its shard.
    pub(crate) fn encode(&self, edits: &ChunkEdits) -> Result<Bytes> {
        if edits.is_empty() {
            return Ok(Bytes::new());
        }
        self.array.sink()?.encode(&[], &edits.bytes, None)
    }

    /// Calls `visit` with each edited chunk of an object, and gives the version that they are from.
    /// `Conflict` if the object changes meanwhile.
    pub(crate) fn for_each_chunk(
        &self,
        object: &[u64],
        mut visit: impl FnMut(&Position, ChunkEdits) -> Result<()>,
    ) -> Result<Option<Version>> {
        let version = self.version(object)?;
        let in_object = |error: Error| error.within(self.object_address(object));
        for chunks in self.chunks_of(object).chunks(self.group_len()) {
            let stored = self.fetch(object, chunks)?;
            if stored.version != version {
                return Err(in_object(error!(Conflict, "it keeps changing; try again")));
            }
            for (chunk, encoded) in chunks.iter().zip(stored.chunks) {
                if let Some(encoded) = encoded? {
                    visit(chunk, self.decode(Some(&encoded)).map_err(in_object)?)?;
                }
            }
        }
        Ok(version)
    }

    /// Whether no voxel is edited.
    pub(crate) fn is_empty(&self) -> Result<bool> {
        for object in self.objects()? {
            if self.holds_chunks(&object)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Deletes the shards if all are empty, and says whether they were. With another geometry they
    /// would read as damaged.
    fn remove_if_empty(&self) -> Result<bool> {
        if !self.is_empty()? {
            return Ok(false);
        }
        for object in self.objects()? {
            // A bucket deletes on no condition, so each shard is looked at again just before.
            if self.holds_chunks(&object)? {
                return Ok(false);
            }
            self.delete(&object)?;
        }
        Ok(true)
    }

    /// False for a shard that was cleared and could not be deleted.
    fn holds_chunks(&self, object: &[u64]) -> Result<bool> {
        for chunks in self.chunks_of(object).chunks(self.group_len()) {
            let stored = self.fetch(object, chunks)?;
            if !stored.chunks.iter().all(|chunk| matches!(chunk, Ok(None))) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located> {
        let object = self.own_object(object);
        self.array.sink()?.locate_in(storage, &object)
    }

    pub(super) fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        let renumbered = Renumbered {
            indexes: self.own_chunks(changed.indexes()),
            changed,
        };
        self.array.sink()?.assemble(old, &renumbered, out)
    }

    /// The array's metadata, if that is not stored yet or the dataset has grown.
    pub(super) fn metadata_edit(&self, original: &dyn Array) -> Result<Option<MetadataEdit>> {
        let (storage, place) = (self.array.storage(), self.array.place());
        let key = join(place.directory(), METADATA);
        let mut expected = None;
        if let Some((document, state)) = json::read_with_state(&**storage, &key)? {
            let in_file = |error: Error| error.within(storage.address(&key));
            let stored = Geometry::parse(&document, place.clone()).map_err(in_file)?;
            let (ours, theirs) = (&self.geometry, &stored);
            let has_same_shards = theirs.chunks_per_shard == ours.chunks_per_shard;
            let fits = has_same_shards && theirs.misfit(original).is_none();
            if fits && theirs.grid == ours.grid {
                return Ok(None);
            }
            if !fits && !Self::new(place.clone(), stored)?.remove_if_empty()? {
                let cause = error!(Stale, "it is for another shape or type of the source");
                return Err(in_file(cause));
            }
            expected = Some(state.version().clone());
        }
        let bytes = format!("{:#}\n", self.geometry.document()).into_bytes();
        Ok(Some(MetadataEdit {
            key,
            expected,
            bytes,
        }))
    }

    /// Puts `changed`, which [`Self::encode`] gave and which is sorted, into this version of an
    /// object. `Conflict` if the object has another by now.
    pub(crate) fn replace(
        &self,
        object: &[u64],
        version: &Version,
        changed: Vec<(Position, Bytes)>,
    ) -> Result<()> {
        let storage = &**self.array.storage();
        let old = self.locate_in(storage, object)?;
        if old.version.as_ref() != Some(version) {
            return Err(changed_meanwhile(storage, &old.key));
        }
        let (indexes, chunks) = changed.into_iter().unzip();
        let changed = InMemory { indexes, chunks };
        let replacement = Replacement {
            expected: Some(version),
            write: &mut |out: &mut dyn ObjectWriter| self.assemble(&old, &changed, out),
            staged: &mut |_| {},
            shared_sync: None,
        };
        storage.replace(&old.key, replacement)?;
        Ok(())
    }

    /// Removes all the edits in this version of an object. `Conflict` if it has another by now.
    ///
    /// A bucket cannot delete on that condition, so there the shard stays, with no chunks in it.
    pub(crate) fn clear(&self, object: &[u64], version: &Version) -> Result<()> {
        let storage = &**self.array.storage();
        if storage.delete_if(&self.locate_in(storage, object)?.key, version)? {
            return Ok(());
        }
        let chunks = self.chunks_of(object).into_iter();
        let nothing = chunks.map(|chunk| (chunk, Bytes::new())).collect();
        self.replace(object, version, nothing)
    }

    /// Deletes an object, whatever it holds, and even if it is damaged.
    pub(crate) fn delete(&self, object: &[u64]) -> Result<()> {
        let storage = &**self.array.storage();
        let Located { key, version } = self.locate_in(storage, object)?;
        // On a disk this waits for a writer, who would otherwise put the old edits back.
        if let Some(version) = version
            && !storage.delete_if(&key, &version)?
        {
            storage.delete(&key)?;
        }
        Ok(())
    }
}

struct Renumbered<'a> {
    indexes: Vec<Position>,
    changed: &'a dyn ChangedChunks,
}

impl ChangedChunks for Renumbered<'_> {
    fn indexes(&self) -> &[Position] {
        &self.indexes
    }

    fn encoded(&self, number: usize) -> Result<Bytes> {
        self.changed.encoded(number)
    }
}

struct InMemory {
    indexes: Vec<Position>,
    chunks: Vec<Bytes>,
}

impl ChangedChunks for InMemory {
    fn indexes(&self) -> &[Position] {
        &self.indexes
    }

    fn encoded(&self, number: usize) -> Result<Bytes> {
        Ok(self.chunks[number].clone())
    }
}
