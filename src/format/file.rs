//! Ranged access to one file that holds datasets: HDF5, TIFF, MRC.
//!
//! A [`SourceFile`] stands for one version of the file. Addresses that were parsed from one version
//! mean nothing in another, so every read checks the version, and is `Stale` once it differs.
//!
//! Structure is read in blocks, because parsers ask for a few bytes at a time. Blocks, and what was
//! parsed from them, are cached by the file's address and version, within the memory budget. So
//! opening a file again costs one `stat`, for as long as it is unchanged.

#[cfg(any(test, fuzzing))]
mod memory;

use std::any::{Any, TypeId};
use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

use super::ranges::Object;
use crate::budget::Indexes;
use crate::error::{Error, Kind, Result, error, fail};
use crate::storage::{Stat, Storage, Version};
#[cfg(any(test, fuzzing))]
pub(super) use memory::file_in_memory;

/// Several nodes of a chunk index or a TIFF directory, and yet little to waste on a slow line.
const BLOCK_BYTES: u64 = 32 << 10;

/// The most that one read of structure may ask for. A garbled length ends here.
const MAX_STRUCTURE_BYTES: u64 = 64 << 20;

/// A file's address and version.
type Identity = Arc<str>;

/// The threads that miss a block at the same time share one request for it, and its outcome.
type Block = Arc<OnceLock<Result<Bytes>>>;

type Parsed = Arc<dyn Any + Send + Sync>;

/// The lock makes "look, then insert" one step. It is not held while reading.
static BLOCKS: LazyLock<Mutex<Indexes<(Identity, u64), Block>>> = LazyLock::new(Mutex::default);
static PARSED: LazyLock<Indexes<(Identity, TypeId, u64), Parsed>> = LazyLock::new(Indexes::default);

pub(crate) struct SourceFile {
    storage: Arc<dyn Storage>,
    key: String,
    stat: Stat,
    identity: Identity,
}

impl SourceFile {
    /// The file as it is now. `None` if no file is at `key`.
    pub(crate) fn open(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Arc<Self>>> {
        let Some(stat) = storage.stat(key)? else {
            return Ok(None);
        };
        let identity = format!("{}\0{}\0{}", storage.address(key), stat.version.0, stat.len);
        Ok(Some(Arc::new(Self {
            storage: storage.clone(),
            key: key.to_owned(),
            stat,
            identity: identity.into(),
        })))
    }

    pub(crate) fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }

    pub(crate) fn key(&self) -> &str {
        &self.key
    }

    pub(crate) fn address(&self) -> String {
        self.storage.address(&self.key)
    }

    pub(crate) fn len(&self) -> u64 {
        self.stat.len
    }

    pub(crate) fn version(&self) -> &Version {
        &self.stat.version
    }

    /// `Stale` if the file has been replaced, rewritten or deleted.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        match self.storage.stat(&self.key)? {
            Some(stat) if stat.version == self.stat.version => Ok(()),
            _ => Err(self.changed()),
        }
    }

    /// Bytes of the file's structure, through the cache. `Corrupt` if the file ends before them.
    pub(crate) fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.check_within(&range)?;
        let len = range.end - range.start;
        if len > MAX_STRUCTURE_BYTES {
            fail!(
                Corrupt,
                "{}: a table in it claims {len} bytes, over the limit of {MAX_STRUCTURE_BYTES}; \
                 if it is damaged, restore it",
                self.address()
            );
        }
        if len == 0 || len > BLOCK_BYTES {
            return self.read_uncached(range);
        }
        let number = range.start / BLOCK_BYTES;
        let start = (range.start % BLOCK_BYTES) as usize;
        let end = start + len as usize;
        let block = self.block(number)?;
        if end <= block.len() {
            return Ok(block.slice(start..end));
        }
        let next = self.block(number + 1)?;
        Ok([&block[start..], &next[..end - block.len()]]
            .concat()
            .into())
    }

    /// Encoded voxels, past the cache. Ranges that touch share a request. An inner error concerns
    /// that range alone. The caller bounds the ranges' lengths.
    pub(crate) fn read_chunks(&self, ranges: &[Range<u64>]) -> Result<Vec<Result<Bytes>>> {
        let mut asked = ranges.to_vec();
        for range in &mut asked {
            if self.check_within(range).is_err() {
                *range = 0..0;
            }
        }
        let mut chunks = self.unless_changed(self.object().read_many(&asked))?;
        for (chunk, range) in chunks.iter_mut().zip(ranges) {
            if let Err(error) = self.check_within(range) {
                *chunk = Err(error);
            }
        }
        Ok(chunks)
    }

    /// What `parse` makes of this version of the file, which it gives with the bytes that it holds.
    /// `number`, usually an offset, tells apart several values of one type. The value may be
    /// forgotten at any time, and a failure is not kept.
    pub(crate) fn parsed<T: Send + Sync + 'static>(
        &self,
        number: u64,
        parse: impl FnOnce() -> Result<(T, usize)>,
    ) -> Result<Arc<T>> {
        let key = (self.identity.clone(), TypeId::of::<T>(), number);
        if let Some(known) = PARSED.get(&key)
            && let Ok(known) = known.downcast()
        {
            return Ok(known);
        }
        let (value, bytes) = parse()?;
        let value = Arc::new(value);
        PARSED.insert(key, value.clone(), bytes + size_of::<T>());
        Ok(value)
    }

    /// The file that this one names, relative to its own folder. Storage decides where a link may
    /// lead. A missing file is an error, so that its voxels never pass for unwritten ones.
    pub(crate) fn linked(&self, name: &str) -> Result<Arc<Self>> {
        self.find_linked(name)?.ok_or_else(|| {
            error!(
                Corrupt,
                "{}: it needs the file '{name}', which is missing; put that back beside it",
                self.address()
            )
        })
    }

    /// Like [`Self::linked`], for a caller that can do without the file.
    pub(crate) fn find_linked(&self, name: &str) -> Result<Option<Arc<Self>>> {
        // Instruments write absolute paths, which stop being true once the files are copied. So
        // the bare name is tried too, beside this file, as the HDF5 library does.
        let is_absolute = name.starts_with(['/', '\\']) || name.get(1..2) == Some(":");
        let as_written = self.open_linked(name);
        if is_absolute
            && !matches!(as_written, Ok(Some(_)))
            && let Some((_, bare_name)) = name.rsplit_once(['/', '\\'])
            && let Some(file) = self.open_linked(bare_name)?
        {
            return Ok(Some(file));
        }
        as_written
    }

    fn open_linked(&self, name: &str) -> Result<Option<Arc<Self>>> {
        Self::open(&self.storage, &self.storage.follow_link(&self.key, name)?)
    }

    fn block(&self, number: u64) -> Result<Bytes> {
        let key = (self.identity.clone(), number);
        let range = number * BLOCK_BYTES..self.len().min((number + 1) * BLOCK_BYTES);
        let block = {
            let blocks = BLOCKS.lock();
            blocks.get(&key).unwrap_or_else(|| {
                let block = Block::default();
                blocks.insert(key.clone(), block.clone(), BLOCK_BYTES as usize);
                block
            })
        };
        let outcome = block.get_or_init(|| {
            let outcome = self.read_uncached(range);
            if outcome.is_err() {
                BLOCKS.lock().remove(&key);
            }
            outcome
        });
        outcome.clone()
    }

    fn read_uncached(&self, range: Range<u64>) -> Result<Bytes> {
        self.unless_changed(self.object().read(range))
    }

    fn object(&self) -> Object<'_> {
        Object {
            storage: &*self.storage,
            key: &self.key,
            version: &self.stat.version,
        }
    }

    /// A shard that changed can be read again, but what was parsed from a changed file is void.
    fn unless_changed<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if error.kind() == Kind::Conflict => Err(self.changed()),
            outcome => outcome,
        }
    }

    fn changed(&self) -> Error {
        error!(
            Stale,
            "{}: the file has been replaced, rewritten or deleted; open it again",
            self.address()
        )
    }

    fn check_within(&self, range: &Range<u64>) -> Result<()> {
        if range.start > range.end || range.end > self.len() {
            fail!(
                Corrupt,
                "{}: it has {} bytes but refers to bytes {range:?}, so it is cut short or damaged; \
                 restore it",
                self.address(),
                self.len()
            );
        }
        Ok(())
    }
}
