//! Objects that hold many chunks behind an index: Zarr shards, WKW cubes and precomputed shards.

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::StoredChunks;
use super::array::changed_meanwhile;
use crate::budget::Indexes;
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
        let mut chunks = Vec::with_capacity(places.len());
        for place in places {
            chunks.push(match place {
                Ok(Some(_)) => read.next().transpose(),
                Ok(None) => Ok(None),
                Err(error) => Err(error),
            });
        }
        Ok(chunks)
    }

    /// Copies a range of any length in bounded memory.
    pub(crate) fn copy(&self, range: Range<u64>, sink: &mut dyn ObjectWriter) -> Result<()> {
        for start in range.clone().step_by(PIECE_BYTES as usize) {
            let piece = self.read(start..range.end.min(start.saturating_add(PIECE_BYTES)))?;
            sink.write_all(&piece).at(self.storage.address(self.key))?;
        }
        Ok(())
    }

    /// `Corrupt` if the object is shorter than `len`.
    pub(crate) fn check_reaches(&self, len: u64) -> Result<()> {
        self.read(len.saturating_sub(1)..len)?;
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
        match self.storage.get(self.key, Part::Range(range))? {
            Some(fetched) if fetched.stat.version == *self.version => Ok(fetched.bytes),
            _ => Err(self.changed()),
        }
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
    let read_version = |version: &Version| {
        read(Object {
            storage,
            key,
            version,
        })
    };
    if let Some(version) = guess {
        match read_version(&version) {
            Ok(chunks) if chunks.iter().any(holds_bytes) => {
                let version = Some(version);
                return Ok(StoredChunks { version, chunks });
            }
            Err(error) if !matches!(error.kind(), Kind::Conflict | Kind::Corrupt) => {
                return Err(error);
            }
            // Nothing was read from the object, so the guess is not confirmed.
            _ => {}
        }
    }
    let Some(version) = storage.version(key)? else {
        return Ok(StoredChunks::absent(count));
    };
    let chunks = match read_version(&version) {
        Err(error) if error.kind() == Kind::Corrupt => vec![Err(error); count],
        chunks => chunks?,
    };
    let version = Some(version);
    Ok(StoredChunks { version, chunks })
}

fn holds_bytes(chunk: &Result<Option<Bytes>>) -> bool {
    matches!(chunk, Ok(Some(bytes)) if !bytes.is_empty())
}

/// Parsed indexes, each with the version that it was read from. They count against the budget.
pub(crate) struct IndexCache<K, T>(Indexes<K, (Version, Arc<T>)>);

impl<K, T> Default for IndexCache<K, T> {
    fn default() -> Self {
        Self(Indexes::default())
    }
}

impl<K: Hash + Eq + Send + 'static, T: Send + Sync + 'static> IndexCache<K, T> {
    /// The index last seen, which may be out of date: reading through [`Object`] finds that out.
    pub(crate) fn latest(&self, key: &K) -> Option<(Version, Arc<T>)> {
        self.0.get(key)
    }

    pub(crate) fn get(&self, key: &K, version: &Version) -> Option<Arc<T>> {
        let (seen, index) = self.latest(key)?;
        (seen == *version).then_some(index)
    }

    pub(crate) fn remove(&self, key: &K) {
        self.0.remove(key);
    }

    pub(crate) fn insert(&self, key: K, version: Version, index: T, bytes: usize) -> Arc<T> {
        let index = Arc::new(index);
        self.0.insert(key, (version, index.clone()), bytes);
        index
    }
}
