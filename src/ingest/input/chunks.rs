//! Reading the chunks of a dataset with no cache in between, and telling whether they have changed.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::iter::Peekable;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::error::{Kind, Result};
use crate::format::Array;
use crate::index::{Lattice, Placement, Position, Selection, fill};
use crate::ingest::work::buffer;
use crate::storage::Version;
use crate::volume::fan_out;

/// Chunks of one object are fetched together up to this size, counted as they are when decoded.
const FETCH_BYTES: usize = 1 << 20;
/// How many objects are asked for their versions at a time.
const REMOTE_REQUESTS: usize = 64;
const OBJECTS_PER_ROUND: usize = 1024;

/// The version in which each stored object was first seen, as a hash. Reading gives these for free,
/// so the stamp of what has just been read takes no requests.
#[derive(Default)]
pub(in crate::ingest) struct Versions(Mutex<HashMap<Position, u32>>);

impl Versions {
    fn note(&self, object: &Position, version: Option<&Version>) {
        let hash = hash_of(object, version);
        self.0.lock().entry(object.clone()).or_insert(hash);
    }

    /// Notes the present version of each object under `voxels` that has none yet.
    pub(super) fn note_all(&self, array: &dyn Array, voxels: &Lattice) -> Result<()> {
        self.visit(array, voxels, |object, hash| {
            self.0.lock().entry(object).or_insert(hash);
        })
    }

    /// Stands for the objects under `voxels`, as they were noted or else as they are now.
    pub(super) fn stamp(&self, array: &dyn Array, voxels: &Lattice) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        self.visit(array, voxels, |_, hash| hasher.update(&hash.to_le_bytes()))?;
        Ok(hasher.finalize())
    }

    fn visit(
        &self,
        array: &dyn Array,
        voxels: &Lattice,
        mut visit: impl FnMut(Position, u32),
    ) -> Result<()> {
        let threads = if array.is_remote() {
            REMOTE_REQUESTS
        } else {
            1
        };
        let mut objects = objects_under(array, voxels).peekable();
        while objects.peek().is_some() {
            let round: Vec<Position> = objects.by_ref().take(OBJECTS_PER_ROUND).collect();
            let hashes = fan_out(threads, &round, |object| -> Result<u32> {
                if let Some(hash) = self.0.lock().get(object) {
                    return Ok(*hash);
                }
                Ok(hash_of(object, array.version(object)?.as_ref()))
            });
            for (object, hash) in round.into_iter().zip(hashes) {
                visit(object, hash?);
            }
        }
        Ok(())
    }
}

fn hash_of(object: &[u64], version: Option<&Version>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for index in object {
        hasher.update(&index.to_le_bytes());
    }
    if let Some(version) = version {
        hasher.update(b"=");
        hasher.update(version.0.as_bytes());
    }
    hasher.finalize()
}

/// Sorted, and each once.
fn objects_under(array: &dyn Array, voxels: &Lattice) -> Box<dyn Iterator<Item = Position>> {
    let description = array.description();
    if let Some(objects) = description.object_grid() {
        return Box::new(objects.cells_touching(voxels));
    }
    let mut objects = BTreeSet::new();
    for chunk in description.grid.cells_touching(voxels) {
        objects.insert(array.object_of(&chunk));
    }
    Box::new(objects.into_iter())
}

/// The chunks under a selection, fetched a few at a time.
pub(super) struct Chunks<'a> {
    array: &'a dyn Array,
    selection: &'a Selection,
    versions: &'a Versions,
    unfetched: Peekable<Box<dyn Iterator<Item = Position>>>,
    fetched: VecDeque<(Position, Bytes)>,
}

impl<'a> Chunks<'a> {
    /// Fetches as far as the first chunk that is stored.
    pub(super) fn under(
        array: &'a dyn Array,
        selection: &'a Selection,
        versions: &'a Versions,
    ) -> Result<Self> {
        let indexes = array
            .description()
            .grid
            .cells_touching(&selection.lattice());
        let indexes: Box<dyn Iterator<Item = Position>> = Box::new(indexes);
        let mut chunks = Self {
            array,
            selection,
            versions,
            unfetched: indexes.peekable(),
            fetched: VecDeque::new(),
        };
        chunks.fetch_more()?;
        Ok(chunks)
    }

    pub(super) fn are_all_absent(&self) -> bool {
        self.fetched.is_empty()
    }

    /// Leaves `fetched` empty only if no stored chunk is left.
    fn fetch_more(&mut self) -> Result<()> {
        let array = self.array;
        let most = FETCH_BYTES / array.description().chunk_bytes();
        while self.fetched.is_empty()
            && let Some(first) = self.unfetched.next()
        {
            let object = array.object_of(&first);
            let mut indexes = vec![first];
            while indexes.len() < most
                && let Some(next) = self.unfetched.next_if(|it| array.object_of(it) == object)
            {
                indexes.push(next);
            }
            let stored = array.read(&object, &indexes)?;
            self.versions.note(&object, stored.version.as_ref());
            for (index, encoded) in indexes.into_iter().zip(stored.chunks) {
                if let Some(encoded) = encoded? {
                    self.fetched.push_back((index, encoded));
                }
            }
        }
        Ok(())
    }

    /// Fills `out` with the selection.
    pub(super) fn decode(mut self, out: &mut [u8]) -> Result<()> {
        if self.is_one_whole_chunk()
            && let Some((index, encoded)) = self.fetched.front()
        {
            return self.decode_chunk(index, encoded, out);
        }
        let description = self.array.description();
        let size = description.dtype.size();
        let target = Placement::dense(self.selection, size);
        fill(out, &description.fill);
        let mut decoded = buffer(description.chunk_bytes() as u64)?;
        while let Some((index, encoded)) = self.fetched.pop_front() {
            self.decode_chunk(&index, &encoded, &mut decoded)?;
            drop(encoded);
            Placement::chunk(&description.grid, &index, size).copy(&decoded, &target, out);
            self.fetch_more()?;
        }
        Ok(())
    }

    /// Whether the selection is a chunk just as it is decoded.
    fn is_one_whole_chunk(&self) -> bool {
        let (grid, spans) = (&self.array.description().grid, self.selection.spans());
        let voxels = self.selection.lattice();
        let shown = self.selection.axes().iter().flatten();
        grid.cells_of(&voxels.bounds()).count() == 1
            && voxels.shape() == grid.cell
            && spans.iter().all(|span| span.step > 0 || span.len == 1)
            && shown.filter(|axis| spans[**axis].len > 1).is_sorted()
    }

    fn decode_chunk(&self, index: &[u64], encoded: &Bytes, out: &mut [u8]) -> Result<()> {
        self.array.decode(index, encoded, out).map_err(|cause| {
            let object = self.array.object_address(&self.array.object_of(index));
            cause.with_kind(Kind::Corrupt).within(object)
        })
    }
}
