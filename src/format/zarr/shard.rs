//! The `sharding_indexed` codec: inner chunks in any order, and an offset and a length for each.
//!
//! A shard that is a stored object is read one inner chunk at a time, through its cached index, and
//! is rebuilt by copying the inner chunks that did not change ([`Shards`]). A shard inside another
//! codec can only be decoded as a whole ([`WholeShard`]).

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::SeekFrom;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::chain::{Chain, transpose_order};
use super::metadata::Codec;
use crate::error::{IoContext, Kind, Result, error, fail};
use crate::format::ranges::{IndexCache, Object};
use crate::format::{ChangedChunks, Description, Located, StoredChunks, json};
use crate::index::{Dtype, Grid, Placement, Position, Region, Selection, element_count, fill};
use crate::limits::MAX_CHUNKS_PER_OBJECT;
use crate::storage::{Fetched, ObjectWriter, Part, Storage, Version};

const ABSENT: [u64; 2] = [u64::MAX; 2];

/// The offset and length of each inner chunk, in C order.
type Index = Vec<[u64; 2]>;

/// How a shard is divided, and where and how its index is stored.
struct ShardLayout {
    /// Inner chunks in a shard, with axes as the codec sees them.
    grid: Grid,
    index_chain: Chain,
    index_len: u64,
    index_first: bool,
}

impl ShardLayout {
    fn new(codec: &Codec, shape: &[u64]) -> Result<Self> {
        codec.check_settings(&["chunk_shape", "codecs", "index_codecs", "index_location"])?;
        let divides = |inner: &Position| {
            inner.len() == shape.len()
                && shape
                    .iter()
                    .zip(inner)
                    .all(|(len, inner)| len.checked_rem(*inner) == Some(0))
        };
        let Some(inner) = json::integers(&codec.settings["chunk_shape"]).filter(divides) else {
            return Err(codec
                .misconfigured("chunk_shape")
                .within(format_args!("in shards of {shape:?}")));
        };
        let grid = Grid::new(shape, &inner);
        let mut counts = grid.cells().shape();
        if element_count(&counts).is_none_or(|count| count > MAX_CHUNKS_PER_OBJECT) {
            fail!(
                Unsupported,
                "its shards of {counts:?} chunks are over the limit of {MAX_CHUNKS_PER_OBJECT} chunks"
            );
        }
        counts.push(2);
        let index_chain = Chain::new(
            &Codec::list(&codec.settings["index_codecs"]),
            &counts,
            Dtype::U64,
            &[0xff; 8],
        )?;
        let index_len = index_chain
            .fixed_len()
            .ok_or_else(|| codec.misconfigured("index_codecs"))? as u64;
        let index_first = match codec.settings["index_location"].as_str() {
            Some("start") => true,
            Some("end") => false,
            None if codec.settings["index_location"].is_null() => false,
            _ => return Err(codec.misconfigured("index_location")),
        };
        Ok(Self {
            grid,
            index_chain,
            index_len,
            index_first,
        })
    }

    fn count(&self) -> usize {
        self.grid.cells().count() as usize
    }

    fn decode_index(&self, bytes: &[u8]) -> Result<Index> {
        if bytes.len() as u64 != self.index_len {
            fail!(
                Corrupt,
                "the shard is shorter than its index of {} bytes; restore it",
                self.index_len
            );
        }
        let mut index = vec![[0; 2]; self.count()];
        self.index_chain
            .decode(bytes, bytemuck::cast_slice_mut(&mut index))
            .map_err(|error| error.within("the shard's index"))?;
        Ok(index)
    }

    /// Where inner chunks may lie in a shard of `len` bytes, which is at least its index.
    fn body(&self, len: u64) -> Range<u64> {
        if self.index_first {
            self.index_len..len
        } else {
            0..len - self.index_len
        }
    }

    /// Writes a shard. `write_chunk` writes an inner chunk and gives its length, or `None` if absent.
    fn write(
        &self,
        name: &str,
        out: &mut dyn ObjectWriter,
        mut write_chunk: impl FnMut(usize, &mut dyn ObjectWriter) -> Result<Option<u64>>,
    ) -> Result<()> {
        let mut offset = if self.index_first {
            out.seek(SeekFrom::Start(self.index_len)).at(name)?
        } else {
            0
        };
        let mut index = vec![ABSENT; self.count()];
        for (number, entry) in index.iter_mut().enumerate() {
            if let Some(len) = write_chunk(number, out)? {
                *entry = [offset, len];
                offset += len;
            }
        }
        if self.index_first {
            out.rewind().at(name)?;
        }
        out.write_all(&self.index_chain.encode(bytemuck::cast_slice(&index))?)
            .at(name)
    }
}

/// The bytes of an inner chunk, which must lie in `body` and be no longer than `at_most`.
fn range_of(entry: [u64; 2], body: &Range<u64>, at_most: u64) -> Result<Option<Range<u64>>> {
    let [start, len] = entry;
    match start.checked_add(len) {
        _ if entry == ABSENT => Ok(None),
        Some(end) if start >= body.start && end <= body.end && (1..=at_most).contains(&len) => {
            Ok(Some(start..end))
        }
        _ => Err(error!(
            Corrupt,
            "the shard's index puts a chunk of {len} bytes at {start}, which cannot be; restore it"
        )),
    }
}

/// The index of one version of a shard.
struct Loaded {
    index: Index,
    body: Range<u64>,
}

/// A version of a shard, and its index or what is wrong with that.
type Found = (Version, Result<Arc<Loaded>>);

/// Shards that are stored objects, and so are read and rebuilt by inner chunk.
pub(super) struct Shards {
    layout: ShardLayout,
    /// The dataset's axis for each of the codec's; transposing before sharding reorders them.
    order: Vec<usize>,
    /// The dataset's inner chunks, by shard.
    chunks: Grid,
    indexes: IndexCache<String, Loaded>,
    /// Threads that miss the same index wait for one request.
    loading: [Mutex<()>; 64],
    hasher: RandomState,
}

impl Shards {
    /// If inner chunks can be read alone, makes them the description's chunks and gives their codecs.
    pub(super) fn split(
        codecs: &[Codec],
        description: &mut Description,
    ) -> Result<Option<(Self, Vec<Codec>)>> {
        let Some((sharding, before)) = codecs.split_last() else {
            return Ok(None);
        };
        if sharding.name != "sharding_indexed"
            || before
                .iter()
                .any(|it| !["transpose", "bitround"].contains(&&*it.name))
        {
            return Ok(None);
        }
        let outer = description.grid.cell.clone();
        let mut order: Vec<usize> = (0..outer.len()).collect();
        for codec in before.iter().filter(|codec| codec.name == "transpose") {
            order = transpose_order(codec, order.len())?
                .into_iter()
                .map(|axis| order[axis])
                .collect();
        }
        let layout = ShardLayout::new(
            sharding,
            &order.iter().map(|&axis| outer[axis]).collect::<Position>(),
        )?;
        for (&axis, &len) in order.iter().zip(&layout.grid.cell) {
            description.grid.cell[axis] = len;
        }
        let factors = Grid::new(&outer, &description.grid.cell).cells().shape();
        let chunks = Grid::new(&description.grid.cells().shape(), &factors);
        description.chunks_per_object = Some(factors);
        let inner = [before, &Codec::list(&sharding.settings["codecs"])].concat();
        let shards = Self {
            layout,
            order,
            chunks,
            indexes: IndexCache::default(),
            loading: std::array::from_fn(|_| Mutex::new(())),
            hasher: RandomState::new(),
        };
        Ok(Some((shards, inner)))
    }

    /// The place of a chunk in its shard's index.
    fn number_of(&self, chunk: &[u64]) -> usize {
        let within: Position = self
            .order
            .iter()
            .map(|&axis| chunk[axis] % self.chunks.cell[axis])
            .collect();
        self.layout.grid.cells().number_of(&within) as usize
    }

    /// The cached index, if its version `is_usable`, and otherwise the stored one. `None` if the
    /// shard is absent.
    fn load(
        &self,
        storage: &dyn Storage,
        key: &str,
        is_usable: impl Fn(&Version) -> bool,
    ) -> Result<Option<Found>> {
        let _turn = self.loading[self.hasher.hash_one(key) as usize % self.loading.len()].lock();
        let key = key.to_owned();
        if let Some((version, loaded)) = self.indexes.latest(&key)
            && is_usable(&version)
        {
            return Ok(Some((version, Ok(loaded))));
        }
        let index_len = self.layout.index_len;
        let part = if self.layout.index_first {
            Part::Range(0..index_len)
        } else {
            Part::Tail(index_len)
        };
        let Some(Fetched { bytes, stat }) = storage.get(&key, part)? else {
            self.indexes.remove(&key);
            return Ok(None);
        };
        let loaded = match self.layout.decode_index(&bytes) {
            Ok(index) => {
                let body = self.layout.body(stat.len.max(index_len));
                let (version, loaded) = (stat.version.clone(), Loaded { index, body });
                Ok(self.indexes.insert(key, version, loaded, bytes.len()))
            }
            Err(error) => {
                self.indexes.remove(&key);
                Err(error)
            }
        };
        Ok(Some((stat.version, loaded)))
    }

    pub(super) fn fetch(
        &self,
        storage: &dyn Storage,
        key: &str,
        chunks: &[Position],
        at_most: u64,
    ) -> Result<StoredChunks> {
        // The first attempt trusts the cached index. If the shard has changed, the second reads it.
        let mut outdated = None;
        loop {
            let is_usable = |version: &Version| Some(version) != outdated.as_ref();
            let Some((version, loaded)) = self.load(storage, key, is_usable)? else {
                return Ok(StoredChunks::absent(chunks.len()));
            };
            let object = Object {
                storage,
                key,
                version: &version,
            };
            match self.read(object, &loaded, chunks, at_most) {
                Err(error) if error.kind() == Kind::Conflict && outdated.is_none() => {
                    outdated = Some(version);
                }
                outcome => return outcome,
            }
        }
    }

    fn read(
        &self,
        object: Object,
        loaded: &Result<Arc<Loaded>>,
        chunks: &[Position],
        at_most: u64,
    ) -> Result<StoredChunks> {
        let mut places = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            let place = match loaded {
                Ok(loaded) => range_of(loaded.index[self.number_of(chunk)], &loaded.body, at_most),
                Err(error) => Err(error.clone()),
            };
            places.push(place.map_err(|error| error.within(object.storage.address(object.key))));
        }
        // With nothing to read, nothing else would show that a cached index is out of date.
        let reads_nothing = places.iter().flatten().all(Option::is_none);
        if reads_nothing && object.storage.version(object.key)?.as_ref() != Some(object.version) {
            return Err(object.changed());
        }
        Ok(StoredChunks {
            version: Some(object.version.clone()),
            chunks: object.read_chunks(places)?,
        })
    }

    /// Whether `changed` holds every chunk of its shard that lies within the array.
    fn covers_shard(&self, changed: &[Position]) -> bool {
        let first = Region::from_ranges(changed[0].iter().map(|&at| at..at + 1));
        let shard = self.chunks.cells_of(&first).start;
        self.chunks.region(&shard).count() == changed.len() as u64
    }

    /// The index of exactly this version.
    fn index_of(&self, object: Object) -> Result<Arc<Loaded>> {
        let Object { storage, key, .. } = object;
        match self.load(storage, key, |version| version == object.version)? {
            Some((version, loaded)) if version == *object.version => {
                loaded.map_err(|error| error.within(storage.address(key)))
            }
            _ => Err(object.changed()),
        }
    }

    /// A changed chunk of no bytes is left out.
    pub(super) fn assemble(
        &self,
        storage: &dyn Storage,
        old: &Located,
        changed: &dyn ChangedChunks,
        at_most: u64,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        let (key, name) = (old.key.as_str(), storage.address(&old.key));
        let mut kept = None;
        if let Some(version) = &old.version
            && !self.covers_shard(changed.indexes())
        {
            let object = Object {
                storage,
                key,
                version,
            };
            kept = Some((object, self.index_of(object)?));
        }
        let copy = |range: Range<u64>, out: &mut dyn ObjectWriter| match &kept {
            Some((object, _)) => object.copy(range, out),
            None => Ok(()),
        };
        // Each changed chunk's place in the index, and its number in `changed`.
        let numbers = changed.indexes().iter().map(|chunk| self.number_of(chunk));
        let changes: BTreeMap<usize, usize> = numbers.zip(0..).collect();

        // Untouched chunks that follow one another are copied as one range.
        let mut uncopied = 0..0;
        let last = self.layout.count() - 1;
        self.layout.write(&name, out, |number, out| {
            if let Some(&change) = changes.get(&number) {
                copy(std::mem::take(&mut uncopied), out)?;
                let bytes = changed.encoded(change)?;
                out.write_all(&bytes).at(&name)?;
                return Ok((!bytes.is_empty()).then_some(bytes.len() as u64));
            }
            let Some((_, loaded)) = &kept else {
                return Ok(None);
            };
            let range = range_of(loaded.index[number], &loaded.body, at_most)
                .map_err(|error| error.within(&name))?;
            match &range {
                Some(range) if range.start == uncopied.end => uncopied.end = range.end,
                Some(range) => copy(std::mem::replace(&mut uncopied, range.clone()), out)?,
                None => {}
            }
            if number == last {
                copy(uncopied.clone(), out)?;
            }
            Ok(range.map(|range| range.end - range.start))
        })
    }
}

/// A shard that is coded as one chunk, because it lies inside another or is itself compressed.
pub(super) struct WholeShard {
    layout: ShardLayout,
    pub(super) inner: Chain,
    fill: Vec<u8>,
}

impl WholeShard {
    pub(super) fn new(codec: &Codec, shape: &[u64], dtype: Dtype, fill: &[u8]) -> Result<Self> {
        let layout = ShardLayout::new(codec, shape)?;
        let inner = Chain::new(
            &Codec::list(&codec.settings["codecs"]),
            &layout.grid.cell,
            dtype,
            fill,
        )?;
        Ok(Self {
            layout,
            inner,
            fill: fill.to_vec(),
        })
    }

    pub(super) fn encoded_limit(&self) -> usize {
        self.inner.encoded_limit() * self.layout.count() + self.layout.index_len as usize
    }

    /// Where the voxels lie in the shard and in inner chunk `number`.
    fn placements(&self, number: usize) -> (Placement, Placement) {
        let (grid, size) = (&self.layout.grid, self.fill.len());
        let whole = Placement::dense(&Selection::whole(&grid.shape), size);
        (
            whole,
            Placement::chunk(grid, &grid.cells().nth(number as u64), size),
        )
    }

    pub(super) fn decode(&self, bytes: &[u8], out: &mut [u8]) -> Result<()> {
        let len = bytes.len().min(self.layout.index_len as usize);
        let index = if self.layout.index_first {
            &bytes[..len]
        } else {
            &bytes[bytes.len() - len..]
        };
        let index = self.layout.decode_index(index)?;
        let body = self.layout.body(bytes.len() as u64);
        let mut voxels = vec![0; out.len() / index.len()];
        for (number, entry) in index.into_iter().enumerate() {
            match range_of(entry, &body, self.inner.stored_limit())? {
                Some(range) => self.inner.decode(
                    &bytes[range.start as usize..range.end as usize],
                    &mut voxels,
                )?,
                None => fill(&mut voxels, &self.fill),
            }
            let (whole, part) = self.placements(number);
            part.copy(&voxels, &whole, out);
        }
        Ok(())
    }

    pub(super) fn encode(&self, all: &[u8]) -> Result<Vec<u8>> {
        let mut shard = std::io::Cursor::new(Vec::new());
        let mut voxels = vec![0; all.len() / self.layout.count()];
        self.layout.write("a shard", &mut shard, |number, out| {
            let (whole, part) = self.placements(number);
            whole.copy(all, &part, &mut voxels);
            let bytes = self.inner.encode(&voxels)?;
            out.write_all(&bytes).at("a shard")?;
            Ok(Some(bytes.len() as u64))
        })?;
        Ok(shard.into_inner())
    }
}
