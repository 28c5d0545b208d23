//! Undoing a dataset's filters.

use std::borrow::Cow;
use std::fmt::Display;

use bytes::Bytes;
use rust_hdf5::format::messages::filter::{self as stated, FilterPipeline};

use super::datatype::VoxelType;
use crate::error::{Error, Result, error, fail};
use crate::format::compression::Compression;

/// The mask of a chunk to which no filter was applied.
pub(super) const ALL_SKIPPED: u32 = u32::MAX;

/// The values of bitshuffle's fifth parameter.
const BITSHUFFLE_LZ4: u32 = 2;
const BITSHUFFLE_ZSTD: u32 = 3;

const ZSTD: Compression = Compression::Zstd {
    level: 0,
    checksum: false,
};

/// All that decides what the bytes of a fetched chunk mean.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Coding {
    pub(super) voxel: VoxelType,
    /// In the order in which they were applied.
    filters: Vec<Filter>,
}

#[derive(Clone, Debug, PartialEq)]
enum Filter {
    Compress(Compression),
    Shuffle {
        item_size: usize,
    },
    Lz4,
    Bitshuffle {
        item_size: usize,
        compression: Compression,
    },
    /// One that only HDF5 has, and that the crate undoes.
    OfCrate {
        name: &'static str,
        pipeline: FilterPipeline,
    },
}

impl Coding {
    /// `Unsupported` names a filter that cannot be read.
    pub(super) fn new(voxel: VoxelType, filters: &[stated::Filter]) -> Result<Self> {
        let filters = filters.iter().map(|filter| Filter::new(filter, voxel));
        Ok(Self {
            voxel,
            filters: filters.collect::<Result<_>>()?,
        })
    }

    pub(super) fn is_filtered(&self) -> bool {
        !self.filters.is_empty()
    }

    /// For people, such as `shuffle+gzip`.
    pub(super) fn name(&self) -> String {
        if !self.is_filtered() {
            return "raw".into();
        }
        let names: Vec<_> = self.filters.iter().map(Filter::name).collect();
        names.join("+")
    }

    /// What [`Self::decode`] takes: the stored bytes and, if there are filters, the mask of those
    /// that were skipped. The index holds that mask, and decoding must not need the file.
    pub(super) fn with_mask(&self, stored: Bytes, skipped_filters: u32) -> Bytes {
        if !self.is_filtered() {
            return stored;
        }
        let mask = skipped_filters.to_le_bytes();
        [&stored[..], &mask[..]].concat().into()
    }

    /// What [`Self::decode`] turns into these little-endian voxels.
    pub(super) fn without_filters(&self, mut voxels: Vec<u8>) -> Bytes {
        self.voxel.to_little_endian(&mut voxels);
        if self.is_filtered() {
            voxels.extend(ALL_SKIPPED.to_le_bytes());
        }
        voxels.into()
    }

    pub(super) fn decode(&self, encoded: &[u8], voxels: &mut [u8]) -> Result<()> {
        let (stored, skipped) = match encoded.split_last_chunk() {
            Some((stored, mask)) if self.is_filtered() => (stored, u32::from_le_bytes(*mask)),
            _ => (encoded, ALL_SKIPPED),
        };
        let mut applied = Vec::new();
        for (bit, filter) in (0..u32::BITS).zip(&self.filters) {
            if skipped & (1 << bit) == 0 {
                applied.push(filter);
            }
        }
        let mut bytes = Cow::Borrowed(stored);
        for number in (1..applied.len()).rev() {
            let keeps_len = |filter: &&Filter| matches!(filter, Filter::Shuffle { .. });
            bytes = Cow::Owned(if applied[..number].iter().all(keeps_len) {
                let mut shuffled = vec![0; voxels.len()];
                applied[number].undo_into(&bytes, &mut shuffled)?;
                shuffled
            } else {
                applied[number].undo(&bytes, max_stored_len(voxels.len() as u64) as usize)?
            });
        }
        match applied.first() {
            Some(first) => first.undo_into(&bytes, voxels)?,
            None => Compression::None.decompress_into(&bytes, voxels)?,
        }
        self.voxel.to_little_endian(voxels);
        Ok(())
    }
}

/// More than any filter makes of a chunk.
pub(super) fn max_stored_len(chunk_bytes: u64) -> u64 {
    2 * chunk_bytes + 4096
}

impl Filter {
    fn new(filter: &stated::Filter, voxel: VoxelType) -> Result<Self> {
        let parameter = |number: usize| filter.cd_values.get(number).copied().unwrap_or(0);
        let item_size = |number: usize| match parameter(number) {
            0 => voxel.dtype.size(),
            size => size as usize,
        };
        let of_crate = |name| Self::OfCrate {
            name,
            pipeline: FilterPipeline {
                filters: vec![filter.clone()],
            },
        };
        let bitshuffle = |compression| Self::Bitshuffle {
            item_size: item_size(2),
            compression,
        };
        Ok(match filter.id {
            stated::FILTER_DEFLATE => Self::Compress(Compression::Zlib { level: 0 }),
            stated::FILTER_BZIP2 => Self::Compress(Compression::Bzip2 { level: 0 }),
            stated::FILTER_ZSTD => Self::Compress(ZSTD),
            stated::FILTER_BLOSC => {
                let names = ["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"];
                let name = names.get(parameter(6) as usize).unwrap_or(&"unknown");
                Self::Compress(Compression::Blosc {
                    cname: name.to_string(),
                    level: 0,
                    shuffle: 0,
                    typesize: 0,
                    blocksize: 0,
                })
            }
            stated::FILTER_SHUFFLE => Self::Shuffle {
                item_size: item_size(0),
            },
            stated::FILTER_LZ4 => Self::Lz4,
            stated::FILTER_BSHUF => match parameter(4) {
                0 => of_crate("bitshuffle"),
                BITSHUFFLE_LZ4 => bitshuffle(Compression::Lz4Block),
                BITSHUFFLE_ZSTD => bitshuffle(ZSTD),
                _ => return Err(unknown(filter)),
            },
            stated::FILTER_FLETCHER32 => of_crate("fletcher32"),
            stated::FILTER_LZF => of_crate("lzf"),
            stated::FILTER_SZIP => of_crate("szip"),
            stated::FILTER_NBIT => of_crate("nbit"),
            stated::FILTER_SCALEOFFSET => of_crate("scaleoffset"),
            _ => return Err(unknown(filter)),
        })
    }

    fn name(&self) -> String {
        match self {
            // Deflate is a zlib stream, but HDF5's users know it as gzip.
            Self::Compress(Compression::Zlib { .. }) => "gzip".into(),
            Self::Compress(compression) => compression.to_string(),
            Self::Shuffle { .. } => "shuffle".into(),
            Self::Lz4 => "lz4".into(),
            Self::Bitshuffle { compression, .. } => format!("bitshuffle({compression})"),
            Self::OfCrate { name, .. } => name.to_string(),
        }
    }

    /// For a result whose length is known.
    fn undo_into(&self, bytes: &[u8], out: &mut [u8]) -> Result<()> {
        match self {
            Self::Compress(compression) => compression.decompress_into(bytes, out),
            Self::Shuffle { .. } if bytes.len() != out.len() => Err(wrong_length("shuffle")),
            Self::Shuffle { item_size } => {
                unshuffle(bytes, *item_size, out);
                Ok(())
            }
            Self::Lz4 => undo_lz4(bytes, out),
            Self::Bitshuffle {
                item_size,
                compression,
            } => undo_bitshuffle(bytes, *item_size, compression, out),
            Self::OfCrate { name, .. } => {
                let undone = self.undo(bytes, out.len())?;
                if undone.len() != out.len() {
                    return Err(wrong_length(name));
                }
                out.copy_from_slice(&undone);
                Ok(())
            }
        }
    }

    fn undo(&self, bytes: &[u8], at_most: usize) -> Result<Vec<u8>> {
        let len = match self {
            Self::Compress(compression) => return compression.decompress(bytes, at_most),
            Self::OfCrate { name, pipeline } => {
                return stated::reverse_filters_masked_bounded(pipeline, bytes, 0, at_most)
                    .map_err(|cause| damaged(name, cause));
            }
            Self::Shuffle { .. } => bytes.len(),
            Self::Lz4 | Self::Bitshuffle { .. } => Blocks::new(bytes)?.total_len,
        };
        if len > at_most {
            return Err(wrong_length(&self.name()));
        }
        let mut out = vec![0; len];
        self.undo_into(bytes, &mut out)?;
        Ok(out)
    }
}

fn unknown(filter: &stated::Filter) -> Error {
    let name = match (filter.id, filter.name.as_deref()) {
        (stated::FILTER_ZFP, _) => "zfp",
        (stated::FILTER_BLOSC2, _) => "blosc2",
        (_, name) => name.unwrap_or("unnamed"),
    };
    error!(
        Unsupported,
        "slicefs cannot read its filter {} ({name:.100}); rewrite it with `h5repack -f GZIP=4`",
        filter.id
    )
}

fn damaged(filter: &str, cause: impl Display) -> Error {
    error!(Corrupt, "damaged {filter} data ({cause}); restore the file")
}

fn wrong_length(filter: &str) -> Error {
    damaged(filter, "it does not have the chunk's length")
}

/// The framing that the LZ4 and bitshuffle filters share. Its numbers are big-endian.
struct Blocks<'a> {
    total_len: usize,
    /// Of each decoded block but the last.
    block_len: usize,
    rest: &'a [u8],
}

impl<'a> Blocks<'a> {
    fn new(bytes: &'a [u8]) -> Result<Self> {
        if let Some((total_len, rest)) = bytes.split_first_chunk()
            && let Some((block_len, rest)) = rest.split_first_chunk()
            && *block_len != [0; 4]
        {
            return Ok(Self {
                total_len: u64::from_be_bytes(*total_len) as usize,
                block_len: u32::from_be_bytes(*block_len) as usize,
                rest,
            });
        }
        fail!(Corrupt, "a chunk's header is damaged; restore the file")
    }

    fn next_block(&mut self) -> Result<&'a [u8]> {
        if let Some((len, rest)) = self.rest.split_first_chunk()
            && let Some((block, rest)) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)
        {
            self.rest = rest;
            return Ok(block);
        }
        fail!(Corrupt, "a chunk is cut short; restore the file")
    }
}

fn undo_lz4(bytes: &[u8], out: &mut [u8]) -> Result<()> {
    let mut blocks = Blocks::new(bytes)?;
    if blocks.total_len != out.len() {
        return Err(wrong_length("lz4"));
    }
    for part in out.chunks_mut(blocks.block_len) {
        let block = blocks.next_block()?;
        // A block that would not shrink is stored as it is.
        if block.len() == part.len() {
            part.copy_from_slice(block);
        } else {
            Compression::Lz4Block.decompress_into(block, part)?;
        }
    }
    Ok(())
}

/// Items are shuffled eight at a time, and the few that are left over follow the last block.
fn undo_bitshuffle(
    bytes: &[u8],
    item_size: usize,
    compression: &Compression,
    out: &mut [u8],
) -> Result<()> {
    let mut blocks = Blocks::new(bytes)?;
    let group_len = 8 * item_size;
    if blocks.total_len != out.len() || !blocks.block_len.is_multiple_of(group_len) {
        return Err(wrong_length("bitshuffle"));
    }
    let (grouped, left_over) = out.split_at_mut(blocks.total_len / group_len * group_len);
    let longest = blocks.block_len.min(grouped.len());
    let (mut by_bits, mut by_bytes) = (vec![0; longest], vec![0; longest]);
    for part in grouped.chunks_mut(blocks.block_len) {
        let (by_bits, by_bytes) = (&mut by_bits[..part.len()], &mut by_bytes[..part.len()]);
        compression.decompress_into(blocks.next_block()?, by_bits)?;
        let items = part.len() / item_size;
        for (bits, bytes) in by_bits.chunks(items).zip(by_bytes.chunks_mut(items)) {
            join_bit_rows(bits, bytes);
        }
        unshuffle(by_bytes, item_size, part);
    }
    Compression::None.decompress_into(blocks.rest, left_over)
}

/// `rows` are eight rows: bit 0 of each byte of `out`, then bit 1 of each, and so on.
fn join_bit_rows(rows: &[u8], out: &mut [u8]) {
    let row_len = rows.len() / 8;
    let rows: [&[u8]; 8] = std::array::from_fn(|bit| &rows[bit * row_len..][..row_len]);
    for (column, bytes) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let mut square = u64::from_le_bytes(rows.map(|row| row[column]));
        // Transposes 8 x 8 bits, by swapping the corners of squares of side 2, then 4, then 8.
        for (distance, corner) in [
            (7, 0x00aa_00aa_00aa_00aa),
            (14, 0x0000_cccc_0000_cccc),
            (28, 0x0000_0000_f0f0_f0f0),
        ] {
            let differences = (square ^ (square >> distance)) & corner;
            square ^= differences ^ (differences << distance);
        }
        *bytes = square.to_le_bytes();
    }
}

/// `shuffled` has the first byte of each item, then the second of each, and so on.
fn unshuffle(shuffled: &[u8], item_size: usize, out: &mut [u8]) {
    /// With a constant size, the compiler makes this a vector loop.
    fn interleave<const SIZE: usize>(shuffled: &[u8], out: &mut [u8]) {
        let items = out.as_chunks_mut::<SIZE>().0;
        let count = items.len();
        let rows: [&[u8]; SIZE] = std::array::from_fn(|byte| &shuffled[byte * count..][..count]);
        for (number, item) in items.iter_mut().enumerate() {
            *item = rows.map(|row| row[number]);
        }
    }
    let count = out.len() / item_size;
    match item_size {
        2 => interleave::<2>(shuffled, out),
        4 => interleave::<4>(shuffled, out),
        8 => interleave::<8>(shuffled, out),
        _ => {
            for (number, item) in out.chunks_exact_mut(item_size).enumerate() {
                for (byte, slot) in item.iter_mut().enumerate() {
                    *slot = shuffled[byte * count + number];
                }
            }
        }
    }
    out[count * item_size..].copy_from_slice(&shuffled[count * item_size..]);
}
