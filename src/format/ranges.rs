//! Objects that hold many chunks behind an index: Zarr shards, WKW cubes and precomputed shards.

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;

use super::StoredChunks;
use super::array::changed_meanwhile;
use crate::error::{Error, IoContext, Kind, Result, fail};
use crate::storage::{ObjectWriter, Part, Storage, Version};

/// Merging and copying ask for no more than this at once.
const PIECE_BYTES: u64 = 8 << 20;

/// One version of one object. Every read is `Conflict` once the object has another, or is gone.
#[derive(Clone, Copy)]
pub(crate) struct Object<'a> {
    pub(crate) storage: &'a dyn Storage,
    pub(crate) key: &'a str,
    pub(crate) version: &'a Version,
}

impl Object<'_> {
    /// `Corrupt` if the object ends before the range does. The caller bounds the range's length.
    pub(crate) fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.cut(&self.get(range.clone())?, range.start, &range)
    }

    /// Reads ranges that touch with one request. The results are in the order of `ranges`, and an
    /// inner error concerns that range alone.
    pub(crate) fn read_many(&self, ranges: &[Range<u64>]) -> Result<Vec<Result<Bytes>>> {
        let mut order: Vec<usize> = (0..ranges.len()).collect();
        order.sort_by_key(|&number| ranges[number].start);
        let mut results = vec![Ok(Bytes::new()); ranges.len()];
        let mut rest = &order[..];
        while let Some(&first) = rest.first() {
            let mut merged = ranges[first].clone();
            let mut count = 1;
            while let Some(next) = rest.get(count).map(|&number| &ranges[number])
                && next.start <= merged.end
                && next.end.saturating_sub(merged.start) <= PIECE_BYTES
            {
                merged.end = merged.end.max(next.end);
                count += 1;
            }
            let bytes = self.get(merged.clone())?;
            for &number in &rest[..count] {
                results[number] = self.cut(&bytes, merged.start, &ranges[number]);
            }
            rest = &rest[count..];
        }
        Ok(results)
    }

    /// Reads the chunks at `places`, passing on those that are absent or could not be located.
    pub(crate) fn read_chunks(
        &self,
        places: Vec<Result<Option<Range<u64>>>>,
    ) -> Result<Vec<Result<Option<Bytes>>>> {
        let ranges: Vec<_> = places.iter().flatten().flatten().cloned().collect();
        let mut read = self.read_many(&ranges)?.into_iter();
        Ok(places
            .into_iter()
            .map(|place| place?.and_then(|_| read.next()).transpose())
            .collect())
    }

    /// Copies a range of any length in bounded memory.
    pub(crate) fn copy(&self, range: Range<u64>, sink: &mut dyn ObjectWriter) -> Result<()> {
        for start in range.clone().step_by(PIECE_BYTES as usize) {
            let piece = self.read(start..range.end.min(start.saturating_add(PIECE_BYTES)))?;
            sink.write_all(&piece).at(self.storage.address(self.key))?;
        }
        Ok(())
    }

    /// The `Conflict` that says this version is no longer the current one.
    pub(crate) fn changed(&self) -> Error {
        changed_meanwhile(self.storage, self.key)
    }

    fn get(&self, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let fetched = self.storage.get(self.key, Part::Range(range))?;
        Ok(fetched
            .filter(|fetched| fetched.stat.version == *self.version)
            .ok_or_else(|| self.changed())?
            .bytes)
    }

    /// Takes `range` of the object from `bytes`, which were read at `start`.
    fn cut(&self, bytes: &Bytes, start: u64, range: &Range<u64>) -> Result<Bytes> {
        if range.end < range.start || range.end - start > bytes.len() as u64 {
            let address = self.storage.address(self.key);
            fail!(
                Corrupt,
                "{address}: it has no bytes {range:?}, so it is cut short or damaged; restore it"
            );
        }
        Ok(bytes.slice((range.start - start) as usize..(range.end - start) as usize))
    }
}

/// Has `read` fetch `count` chunks from the current version of `key`. `guess` is the version of a
/// cached index, which saves a request whenever reading a chunk confirms it.
pub(crate) fn fetch_indexed(
    storage: &dyn Storage,
    key: &str,
    guess: Option<Version>,
    count: usize,
    read: impl Fn(Object) -> Result<Vec<Result<Option<Bytes>>>>,
) -> Result<StoredChunks> {
    if let Some(version) = &guess {
        match read(Object {
            storage,
            key,
            version,
        }) {
            Ok(chunks)
                if chunks
                    .iter()
                    .flatten()
                    .flatten()
                    .any(|chunk| !chunk.is_empty()) =>
            {
                return Ok(StoredChunks {
                    version: guess,
                    chunks,
                });
            }
            Err(error) if !matches!(error.kind(), Kind::Conflict | Kind::Corrupt) => {
                return Err(error);
            }
            _ => {}
        }
    }
    let version = storage.version(key)?;
    let chunks = match version.as_ref().map(|version| {
        read(Object {
            storage,
            key,
            version,
        })
    }) {
        None => vec![Ok(None); count],
        Some(Err(error)) if error.kind() == Kind::Corrupt => vec![Err(error); count],
        Some(chunks) => chunks?,
    };
    Ok(StoredChunks { version, chunks })
}

/// Parsed indexes, each with the version that it was read from, bounded in bytes. The newest one
/// stays even if it alone is over the bound.
pub(crate) struct IndexCache<K, T> {
    capacity: usize,
    state: Mutex<(LruCache<K, Cached<T>>, usize)>,
}

struct Cached<T> {
    version: Version,
    index: Arc<T>,
    bytes: usize,
}

impl<K: Hash + Eq, T> IndexCache<K, T> {
    pub(crate) fn new(capacity_bytes: usize) -> Self {
        Self {
            capacity: capacity_bytes,
            state: Mutex::new((LruCache::unbounded(), 0)),
        }
    }

    /// The index last seen, which may be out of date: reading through [`Object`] finds that out.
    pub(crate) fn latest(&self, key: &K) -> Option<(Version, Arc<T>)> {
        self.state
            .lock()
            .0
            .get(key)
            .map(|cached| (cached.version.clone(), cached.index.clone()))
    }

    pub(crate) fn get(&self, key: &K, version: &Version) -> Option<Arc<T>> {
        self.latest(key)
            .filter(|(seen, _)| seen == version)
            .map(|(_, index)| index)
    }

    pub(crate) fn remove(&self, key: &K) {
        let (entries, used) = &mut *self.state.lock();
        *used -= entries.pop(key).map_or(0, |old| old.bytes);
    }

    pub(crate) fn insert(&self, key: K, version: Version, index: T, bytes: usize) -> Arc<T> {
        const ENTRY_BYTES: usize = 256;
        let (index, bytes) = (Arc::new(index), bytes + ENTRY_BYTES);
        let (entries, used) = &mut *self.state.lock();
        *used += bytes;
        *used -= entries
            .put(
                key,
                Cached {
                    version,
                    index: index.clone(),
                    bytes,
                },
            )
            .map_or(0, |old| old.bytes);
        while *used > self.capacity && entries.len() > 1 {
            *used -= entries.pop_lru().map_or(0, |(_, old)| old.bytes);
        }
        index
    }
}
