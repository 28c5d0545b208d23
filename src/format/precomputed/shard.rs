//! Neuroglancer's shards. A hash of a chunk's id picks its file and its minishard. A file opens
//! with the byte range of each minishard's index, and an index lists ids and their byte ranges.

use std::collections::BTreeMap;
use std::io::SeekFrom;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Buf;
use serde_json::Value;

use crate::error::{IoContext, Kind, Result, error, fail};
use crate::format::compression::Compression;
use crate::format::metadata::{field, optional};
use crate::format::packing::morton;
use crate::format::ranges::{self, IndexCache, Object};
use crate::format::{ChangedChunks, Located, StoredChunks};
use crate::index::{Position, Region};
use crate::limits::MAX_CHUNKS_PER_OBJECT;
use crate::storage::{ObjectWriter, Storage};

/// An id, a gap and a size.
const ENTRY_BYTES: usize = 24;

/// Chunk ids in ascending order, each with its bytes in the file.
type Minishard = Vec<(u64, Range<u64>)>;

pub(super) struct Sharding {
    preshift_bits: u32,
    minishard_bits: u32,
    shard_bits: u32,
    is_hashed: bool,
    index_compression: Compression,
    pub(super) data_compression: Compression,
    /// All chunks of the scale, and how many bits each axis gives to an id.
    cells: Region,
    id_bits: Vec<u32>,
    most_chunk_bytes: u64,
    /// By shard and minishard.
    minishards: IndexCache<(u64, u64), Minishard>,
    /// Whether a `.shard` file has been seen, which rules out the obsolete layout.
    has_shard_files: AtomicBool,
}

enum Content {
    Kept(Range<u64>),
    /// A number in [`ChangedChunks`].
    Changed(usize),
}

fn low_bits(number: u64, bits: u32) -> u64 {
    number & !u64::MAX.unbounded_shl(bits)
}

impl Sharding {
    pub(super) fn parse(settings: &Value, cells: Region, most_chunk_bytes: u64) -> Result<Self> {
        let choice = |name: &str, given: String, choices: &[&str]| {
            let found = choices
                .iter()
                .position(|choice| choice.eq_ignore_ascii_case(&given));
            found.ok_or_else(|| {
                error!(
                    Unsupported,
                    "the sharding {name} '{given}' is not supported; use one of {choices:?}"
                )
            })
        };
        let compression = |name| -> Result<_> {
            let given = optional(settings, name)?.unwrap_or_else(|| "raw".into());
            Ok(if choice(name, given, &["raw", "gzip"])? == 0 {
                Compression::None
            } else {
                Compression::Gzip { level: 6 }
            })
        };
        let bits = |name, most: u32| match field(settings, name)? {
            bits if bits <= most => Ok(bits),
            bits => Err(error!(
                Unsupported,
                "its {name} of {bits} is over the limit of {most}; reshard it"
            )),
        };
        choice(
            "@type",
            field(settings, "@type")?,
            &["neuroglancer_uint64_sharded_v1"],
        )?;
        let id_bits: Vec<_> = cells
            .end
            .iter()
            .map(|count| u64::BITS - count.saturating_sub(1).leading_zeros())
            .collect();
        if id_bits.iter().sum::<u32>() > u64::BITS {
            fail!(
                Unsupported,
                "it has too many chunks for ids of 64 bits; use larger chunks"
            );
        }
        Ok(Self {
            preshift_bits: bits("preshift_bits", 64)?,
            minishard_bits: bits("minishard_bits", MAX_CHUNKS_PER_OBJECT.ilog2())?,
            shard_bits: bits("shard_bits", 64)?,
            is_hashed: choice(
                "hash",
                field(settings, "hash")?,
                &["identity", "murmurhash3_x86_128"],
            )? == 1,
            index_compression: compression("minishard_index_encoding")?,
            data_compression: compression("data_encoding")?,
            cells,
            id_bits,
            most_chunk_bytes,
            minishards: IndexCache::default(),
            has_shard_files: AtomicBool::new(false),
        })
    }

    pub(super) fn fingerprint(&self) -> String {
        let Self {
            preshift_bits,
            minishard_bits,
            shard_bits,
            is_hashed,
            index_compression,
            data_compression,
            ..
        } = self;
        format!(
            "{preshift_bits} {minishard_bits} {shard_bits} {is_hashed} {index_compression} {data_compression}"
        )
    }

    pub(super) fn file_name(&self, shard: u64) -> String {
        format!(
            "{shard:0digits$x}.shard",
            digits = self.shard_bits.div_ceil(4) as usize
        )
    }

    /// The shard, the minishard and the id of a chunk.
    pub(super) fn place(&self, chunk: &[u64]) -> (u64, u64, u64) {
        self.place_of(morton(chunk, &self.id_bits))
    }

    fn place_of(&self, id: u64) -> (u64, u64, u64) {
        let mut hash = id.unbounded_shr(self.preshift_bits);
        if self.is_hashed {
            // Reading from a slice cannot fail.
            hash = murmur3::murmur3_x86_128(&mut &hash.to_le_bytes()[..], 0).unwrap_or_default()
                as u64;
        }
        (
            low_bits(hash >> self.minishard_bits, self.shard_bits),
            low_bits(hash, self.minishard_bits),
            id,
        )
    }

    /// The length of the table that opens a file. All offsets count from its end.
    fn table_bytes(&self) -> u64 {
        16 << self.minishard_bits
    }

    /// `entry` is a minishard's part of the table.
    fn read_minishard(
        &self,
        file: Object,
        shard: u64,
        number: u64,
        mut entry: &[u8],
    ) -> Result<Minishard> {
        let address = || file.storage.address(file.key);
        let damaged = || {
            error!(
                Corrupt,
                "{}: the index of minishard {number} is damaged; restore the file",
                address()
            )
        };
        let [start, end] = [entry.get_u64_le(), entry.get_u64_le()]
            .map(|at| at.saturating_add(self.table_bytes()));
        let at_most = self.cells.count().min(MAX_CHUNKS_PER_OBJECT / 4) as usize * ENTRY_BYTES;
        if end < start || end == u64::MAX || end - start > 2 * at_most as u64 + 1024 {
            return Err(damaged());
        } else if start == end {
            return Ok(Vec::new());
        }
        let index = self
            .index_compression
            .decompress(&file.read(start..end)?, at_most);
        self.parse_minishard(
            &index.map_err(|error| error.within(address()))?,
            (shard, number),
        )
        .ok_or_else(damaged)
    }

    fn parse_minishard(&self, index: &[u8], place: (u64, u64)) -> Option<Minishard> {
        let (numbers, count) = (index.as_chunks::<8>().0, index.len() / ENTRY_BYTES);
        let (mut id, mut end, mut chunks) = (0u64, self.table_bytes(), Vec::with_capacity(count));
        for at in 0..count {
            // The format's sums wrap, which lets a writer store chunks in any order.
            let [step, gap, size] =
                [0, 1, 2].map(|run| u64::from_le_bytes(numbers[run * count + at]));
            let start = end.wrapping_add(gap);
            (id, end) = (id.wrapping_add(step), start.checked_add(size)?);
            // A garbled id would otherwise make its chunk look absent.
            let belongs = self.place_of(id) == (place.0, place.1, id)
                && low_bits(id, self.id_bits.iter().sum()) == id;
            if !belongs || start < self.table_bytes() || size > self.most_chunk_bytes {
                return None;
            }
            chunks.push((id, start..end));
        }
        chunks.sort_by_key(|(id, _)| *id);
        (index.len() == count * ENTRY_BYTES && chunks.windows(2).all(|pair| pair[0].0 < pair[1].0))
            .then_some(chunks)
    }

    fn minishard(&self, file: Object, shard: u64, number: u64) -> Result<Arc<Minishard>> {
        if let Some(minishard) = self.minishards.get(&(shard, number), file.version) {
            return Ok(minishard);
        }
        let minishard = self.read_minishard(
            file,
            shard,
            number,
            &file.read(16 * number..16 * (number + 1))?,
        )?;
        let bytes = minishard.len() * ENTRY_BYTES;
        Ok(self
            .minishards
            .insert((shard, number), file.version.clone(), minishard, bytes))
    }

    pub(super) fn fetch(
        &self,
        storage: &dyn Storage,
        key: &str,
        chunks: &[Position],
    ) -> Result<StoredChunks> {
        let places: Vec<_> = chunks.iter().map(|chunk| self.place(chunk)).collect();
        let guess = places
            .iter()
            .find_map(|&(shard, number, _)| Some(self.minishards.latest(&(shard, number))?.0));
        let stored = ranges::fetch_indexed(storage, key, guess, chunks.len(), |file| {
            let mut ranges = Vec::with_capacity(places.len());
            for &(shard, number, id) in &places {
                ranges.push(match self.minishard(file, shard, number) {
                    Ok(index) => Ok(index
                        .binary_search_by_key(&id, |(id, _)| *id)
                        .ok()
                        .map(|at| index[at].1.clone())),
                    Err(error) if error.kind() == Kind::Corrupt => Err(error),
                    Err(error) => return Err(error),
                });
            }
            file.read_chunks(ranges)
        })?;
        self.check_layout(storage, key, stored.version.is_some())?;
        Ok(stored)
    }

    /// Early writers split a shard into `.index` and `.data`, which must not pass for an absent one.
    pub(super) fn check_layout(
        &self,
        storage: &dyn Storage,
        key: &str,
        exists: bool,
    ) -> Result<()> {
        if self.has_shard_files.fetch_or(exists, Relaxed) || exists {
            return Ok(());
        }
        let index = format!("{}.index", key.trim_end_matches(".shard"));
        if storage.stat(&index)?.is_some() {
            fail!(
                Io,
                "{}: shards in two files are not supported; join each .index and .data into a .shard",
                storage.address(&index)
            );
        }
        Ok(())
    }

    /// Every chunk of a stored shard that is not in `contents` yet, by minishard and id.
    fn add_kept(
        &self,
        file: Object,
        shard: u64,
        contents: &mut BTreeMap<(u64, u64), Content>,
    ) -> Result<()> {
        let mut end = 0;
        for (number, entry) in (0..).zip(file.read(0..self.table_bytes())?.chunks(16)) {
            for (id, range) in self.read_minishard(file, shard, number, entry)? {
                contents.entry((number, id)).or_insert_with(|| {
                    end = end.max(range.end);
                    Content::Kept(range)
                });
            }
        }
        file.check_reaches(end)
    }

    /// Whether `changed` holds every chunk of its shard. Only a search can tell, so in a huge scale it does not.
    fn covers_shard(&self, changed: &[Position]) -> bool {
        let shard = self.place(&changed[0]).0;
        let mut members = self
            .cells
            .positions()
            .filter(|chunk| self.place(chunk).0 == shard);
        self.cells.count() <= MAX_CHUNKS_PER_OBJECT && members.nth(changed.len()).is_none()
    }

    pub(super) fn assemble(
        &self,
        storage: &dyn Storage,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        let places = changed
            .indexes()
            .iter()
            .map(|chunk| self.place(chunk))
            .enumerate();
        let mut contents: BTreeMap<_, _> = places
            .map(|(at, (_, number, id))| ((number, id), Content::Changed(at)))
            .collect();
        let file = old.version.as_ref().map(|version| Object {
            storage,
            key: &old.key,
            version,
        });
        if let Some(file) = file {
            let shard = self.place(&changed.indexes()[0]).0;
            match self.add_kept(file, shard, &mut contents) {
                Err(error)
                    if error.kind() == Kind::Corrupt && self.covers_shard(changed.indexes()) =>
                {
                    contents.retain(|_, content| matches!(content, Content::Changed(_)));
                }
                outcome => outcome?,
            }
        }
        let mut minishards = BTreeMap::<u64, Vec<(u64, Content)>>::new();
        for ((number, id), content) in contents {
            minishards.entry(number).or_default().push((id, content));
        }

        // Each minishard's chunks are followed by its index. The table is written last.
        let address = storage.address(&old.key);
        let mut table = vec![0; self.table_bytes() as usize];
        let mut written = 0;
        out.seek(SeekFrom::Start(self.table_bytes())).at(&address)?;
        for (number, chunks) in minishards {
            let sizes = write_chunks(&chunks, file, changed, out, &address)?;
            let index = minishard_index(&chunks, written, &sizes);
            let index = self.index_compression.compress(&index)?;
            out.write_all(&index).at(&address)?;
            let start = written + sizes.iter().sum::<u64>();
            written = start + index.len() as u64;
            let entry = [start, written].map(u64::to_le_bytes);
            table[16 * number as usize..][..16].copy_from_slice(entry.as_flattened());
        }
        out.rewind().at(&address)?;
        out.write_all(&table).at(&address)?;
        out.seek(SeekFrom::Start(self.table_bytes() + written))
            .at(&address)?;
        Ok(())
    }
}

/// Writes the chunks of one minishard, and gives their sizes. Kept chunks that follow one another
/// in `old` are copied as one range.
fn write_chunks(
    chunks: &[(u64, Content)],
    old: Option<Object>,
    changed: &dyn ChangedChunks,
    out: &mut dyn ObjectWriter,
    address: &str,
) -> Result<Vec<u64>> {
    let copy = |range: Range<u64>, out: &mut dyn ObjectWriter| match old {
        Some(old) => old.copy(range, out),
        None => Ok(()),
    };
    let mut sizes = Vec::with_capacity(chunks.len());
    let mut uncopied = 0..0;
    for (_, content) in chunks {
        match content {
            Content::Kept(range) => {
                if range.start == uncopied.end {
                    uncopied.end = range.end;
                } else {
                    copy(std::mem::replace(&mut uncopied, range.clone()), out)?;
                }
                sizes.push(range.end - range.start);
            }
            Content::Changed(number) => {
                copy(std::mem::take(&mut uncopied), out)?;
                let bytes = changed.encoded(*number)?;
                out.write_all(&bytes).at(address)?;
                sizes.push(bytes.len() as u64);
            }
        }
    }
    copy(uncopied, out)?;
    Ok(sizes)
}

/// The index of chunks that lie one after another from `start`: the steps from id to id, the gaps
/// before the chunks, and their sizes.
fn minishard_index(chunks: &[(u64, Content)], start: u64, sizes: &[u64]) -> Vec<u8> {
    let mut numbers = Vec::with_capacity(3 * chunks.len());
    let mut previous = 0;
    for (id, _) in chunks {
        numbers.push(id - previous);
        previous = *id;
    }
    numbers.push(start);
    numbers.resize(2 * chunks.len(), 0);
    numbers.extend(sizes);
    numbers.into_iter().flat_map(u64::to_le_bytes).collect()
}
