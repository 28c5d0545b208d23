//! The codecs of one chunk, as a chain of stages from voxels to stored bytes.
//!
//! Each stage knows how long its decoded side may be and is held to that, so that no chunk can
//! expand beyond what the metadata allows.

use std::borrow::Cow;
use std::fmt;

use super::checksum::Checksum;
use super::compressor;
use super::filter::Filter;
use super::metadata::{Codec, malformed};
use super::shard::WholeShard;
use crate::error::{Result, fail};
use crate::format::compression::Compression;
use crate::format::{json, packing};
use crate::index::{Dtype, Placement, Position, Selection};
use crate::limits::{MAX_CHUNK_BYTES, MAX_CODECS};

pub(super) struct Chain {
    /// In the order of encoding. Codecs that change nothing have none.
    stages: Vec<Stage>,
    names: Vec<String>,
    /// The encoded length: exact if `is_fixed`, and otherwise more than a compressor needs.
    len: usize,
    is_fixed: bool,
    read_only_reason: Option<String>,
}

struct Stage {
    step: Step,
    /// The decoded length, or a bound on it if a compressor comes earlier.
    len: usize,
}

enum Step {
    Transpose {
        decoded: Box<Placement>,
        encoded: Box<Placement>,
    },
    SwapBytes(Dtype),
    Filter(Filter),
    Compress(Compression),
    /// numcodecs puts the decoded length before an LZ4 block.
    SizedLz4,
    Checksum(Checksum),
    /// All first bytes of the items of this size, then all second bytes, and so on.
    Shuffle(usize),
    Shard(Box<WholeShard>),
}

impl Chain {
    /// `shape` has passed the limit on chunks.
    pub(super) fn new(
        codecs: &[Codec],
        shape: &[u64],
        mut dtype: Dtype,
        fill: &[u8],
    ) -> Result<Self> {
        if codecs.len() > MAX_CODECS {
            fail!(
                Unsupported,
                "its {} codecs are over the limit of {MAX_CODECS}",
                codecs.len()
            );
        }
        let mut shape = Position::from(shape);
        let len = shape.iter().product::<u64>() as usize * dtype.size();
        let mut chain = Self {
            stages: Vec::new(),
            names: Vec::new(),
            len,
            is_fixed: true,
            read_only_reason: None,
        };
        // Whether the data is still an array of `shape` and `dtype`, or already bytes.
        let mut is_array = true;
        for codec in codecs {
            let mut name = codec.name.clone();
            match &*codec.name {
                "transpose" | "bytes" | "endian" | "sharding_indexed" if !is_array => {
                    return Err(malformed(format_args!(
                        "codec '{name}' comes after the array has become bytes"
                    )));
                }
                "transpose" => shape = chain.push_transpose(codec, &shape, dtype)?,
                "bytes" | "endian" => {
                    codec.check_settings(&["endian"])?;
                    match codec.settings["endian"].as_str() {
                        Some("big") => chain.push(Step::SwapBytes(dtype), chain.len),
                        Some("little") => {}
                        None if codec.settings["endian"].is_null() => {}
                        _ => return Err(codec.misconfigured("endian")),
                    }
                    is_array = false;
                    continue;
                }
                "sharding_indexed" => {
                    name = chain.push_shard(WholeShard::new(codec, &shape, dtype, fill)?)?;
                    is_array = false;
                }
                "bitround" => chain.refuse_writes(&name),
                "delta" | "fixedscaleoffset" | "quantize" | "astype" => {
                    dtype = chain.push_filter(codec, dtype, is_array)?;
                }
                _ => {
                    name = chain.push_bytes_codec(codec, dtype.size())?;
                    if is_array {
                        return Err(malformed(format_args!(
                            "codec '{name}' comes before the 'bytes' codec"
                        )));
                    }
                }
            }
            if chain.len as u64 > 2 * MAX_CHUNK_BYTES {
                fail!(
                    Unsupported,
                    "codec '{name}' takes its chunks over the limit of {MAX_CHUNK_BYTES} bytes"
                );
            }
            chain.names.push(name);
        }
        if is_array {
            Err(malformed("its codecs lack 'bytes'"))
        } else {
            Ok(chain)
        }
    }

    /// Gives the shape that results.
    fn push_transpose(&mut self, codec: &Codec, shape: &[u64], dtype: Dtype) -> Result<Position> {
        let order = transpose_order(codec, shape.len())?;
        if !order.is_sorted() {
            let whole = Selection::whole(shape);
            let decoded = Box::new(Placement::dense(&whole, dtype.size()));
            let encoded = Box::new(Placement::dense(&whole.transpose(&order), dtype.size()));
            self.push(Step::Transpose { decoded, encoded }, self.len);
        }
        Ok(order.iter().map(|&axis| shape[axis]).collect())
    }

    /// Gives the codec's name for people.
    fn push_shard(&mut self, shard: WholeShard) -> Result<String> {
        // An absent inner chunk is the fill value as the filters before would encode it.
        let is_filter = |stage: &Stage| matches!(stage.step, Step::Filter(_));
        if self.stages.iter().any(is_filter) {
            fail!(
                Unsupported,
                "a filter before sharding is not supported; move it into the shard"
            );
        }
        let (name, len) = (format!("sharded({})", shard.inner), shard.encoded_limit());
        if self.read_only_reason.is_none() {
            self.read_only_reason = shard.inner.read_only_reason();
        }
        self.is_fixed = false;
        self.push(Step::Shard(Box::new(shard)), len);
        Ok(name)
    }

    /// Gives the type that results.
    fn push_filter(&mut self, codec: &Codec, dtype: Dtype, is_array: bool) -> Result<Dtype> {
        let filter = Filter::new(codec, dtype)?;
        let size = filter.decoded.dtype.size();
        if !self.is_fixed || !self.len.is_multiple_of(size) || (is_array && size != dtype.size()) {
            return Err(codec.misconfigured("dtype"));
        }
        if !filter.is_lossless() {
            self.refuse_writes(&codec.name);
        }
        let (encoded, len) = (filter.encoded.dtype, filter.encoded_len(self.len));
        self.push(Step::Filter(filter), len);
        Ok(encoded)
    }

    /// Gives the codec's name for people.
    fn push_bytes_codec(&mut self, codec: &Codec, item_size: usize) -> Result<String> {
        let (step, added) = match &*codec.name {
            "crc32c" if codec.settings["location"] == "start" => {
                return Err(codec.misconfigured("location"));
            }
            "crc32c" => (Step::Checksum(Checksum::Crc32c), Some(4)),
            "fletcher32" => (Step::Checksum(Checksum::Fletcher32), Some(4)),
            "shuffle" => match json::whole(&codec.settings["elementsize"]).unwrap_or(4) {
                size @ ..=0xffff => (Step::Shuffle(size.max(1) as usize), Some(0)),
                _ => return Err(codec.misconfigured("elementsize")),
            },
            "lz4" => (Step::SizedLz4, None),
            _ => (Step::Compress(compressor::parse(codec, item_size)?), None),
        };
        if codec.name == "lzma" && codec.settings["format"] == 2 {
            self.read_only_reason =
                Some("slicefs reads the legacy .lzma container but does not write it".into());
        }
        let name = if let Step::Compress(compression) = &step {
            compression.to_string()
        } else {
            codec.name.clone()
        };
        self.is_fixed &= added.is_some();
        self.push(step, self.len + added.unwrap_or(self.len / 6 + 1024));
        Ok(name)
    }

    fn push(&mut self, step: Step, encoded_len: usize) {
        self.stages.push(Stage {
            step,
            len: std::mem::replace(&mut self.len, encoded_len),
        });
    }

    fn refuse_writes(&mut self, name: &str) {
        self.read_only_reason = Some(format!(
            "its '{name}' filter is lossy; copy it to a lossless array to edit it"
        ));
    }

    pub(super) fn read_only_reason(&self) -> Option<String> {
        self.read_only_reason.clone()
    }

    /// The encoded length, if it is always the same.
    pub(super) fn fixed_len(&self) -> Option<usize> {
        self.is_fixed.then_some(self.len)
    }

    pub(super) fn encoded_limit(&self) -> usize {
        self.len
    }

    /// A stored chunk that is longer is refused unread.
    pub(super) fn stored_limit(&self) -> u64 {
        2 * self.len as u64 + (1 << 16)
    }

    /// The first stage writes straight into `out`, so a lone compressor copies nothing.
    pub(super) fn decode(&self, encoded: &[u8], out: &mut [u8]) -> Result<()> {
        // Bytes are swapped in place, at the end.
        let (swap, stages) = match &self.stages[..] {
            [
                Stage {
                    step: Step::SwapBytes(dtype),
                    ..
                },
                rest @ ..,
            ] => (Some(dtype), rest),
            all => (None, all),
        };
        let mut bytes = Cow::Borrowed(encoded);
        for stage in stages.iter().skip(1).rev() {
            bytes = stage.decode(&bytes)?.into();
        }
        match stages.first() {
            Some(stage) => stage.decode_into(&bytes, out)?,
            None => Compression::None.decompress_into(&bytes, out)?,
        }
        if let Some(dtype) = swap {
            dtype.swap_bytes(out);
        }
        Ok(())
    }

    pub(super) fn encode(&self, voxels: &[u8]) -> Result<Vec<u8>> {
        if let Some(reason) = &self.read_only_reason {
            fail!(ReadOnly, "{reason}");
        }
        let mut bytes = Cow::Borrowed(voxels);
        for stage in &self.stages {
            bytes = stage.encode(bytes)?.into();
        }
        Ok(bytes.into_owned())
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.names.is_empty() {
            out.write_str("raw")
        } else {
            out.write_str(&self.names.join("+"))
        }
    }
}

impl Stage {
    fn decode(&self, encoded: &[u8]) -> Result<Vec<u8>> {
        match &self.step {
            Step::Compress(compression) => compression.decompress(encoded, self.len),
            Step::SizedLz4 => {
                Compression::Lz4Block.decompress(encoded.get(4..).unwrap_or_default(), self.len)
            }
            Step::Checksum(checksum) => Ok(checksum.verify(encoded)?.to_vec()),
            Step::Shuffle(size) => {
                check_whole_items(encoded.len(), *size)?;
                Ok(transpose_bytes(encoded, encoded.len() / size))
            }
            _ => {
                let mut out = vec![0; self.len];
                self.decode_into(encoded, &mut out)?;
                Ok(out)
            }
        }
    }

    fn decode_into(&self, bytes: &[u8], out: &mut [u8]) -> Result<()> {
        match &self.step {
            Step::Transpose { decoded, encoded } => {
                check_len(bytes, out.len())?;
                encoded.copy(bytes, decoded, out);
            }
            Step::SwapBytes(dtype) => {
                Compression::None.decompress_into(bytes, out)?;
                dtype.swap_bytes(out);
            }
            Step::Filter(filter) => {
                check_len(bytes, filter.encoded_len(out.len()))?;
                filter.decode(bytes, out);
            }
            Step::Compress(compression) => compression.decompress_into(bytes, out)?,
            Step::SizedLz4 => {
                Compression::Lz4Block.decompress_into(bytes.get(4..).unwrap_or_default(), out)?
            }
            Step::Checksum(checksum) => {
                Compression::None.decompress_into(checksum.verify(bytes)?, out)?
            }
            Step::Shuffle(_) => Compression::None.decompress_into(&self.decode(bytes)?, out)?,
            Step::Shard(shard) => shard.decode(bytes, out)?,
        }
        Ok(())
    }

    fn encode(&self, bytes: Cow<[u8]>) -> Result<Vec<u8>> {
        Ok(match &self.step {
            Step::Transpose { decoded, encoded } => {
                let mut out = vec![0; bytes.len()];
                decoded.copy(&bytes, encoded, &mut out);
                out
            }
            Step::SwapBytes(dtype) => {
                let mut out = bytes.into_owned();
                dtype.swap_bytes(&mut out);
                out
            }
            Step::Filter(filter) => filter.encode(&bytes),
            Step::Compress(compression) => compression.compress(&bytes)?,
            Step::SizedLz4 => lz4_flex::block::compress_prepend_size(&bytes),
            Step::Checksum(checksum) => [&bytes[..], &checksum.of(&bytes)].concat(),
            Step::Shuffle(size) => {
                check_whole_items(bytes.len(), *size)?;
                transpose_bytes(&bytes, *size)
            }
            Step::Shard(shard) => shard.encode(&bytes)?,
        })
    }
}

fn check_len(bytes: &[u8], expected: usize) -> Result<()> {
    if bytes.len() != expected {
        fail!(
            Corrupt,
            "it holds {} bytes where {expected} are expected; restore or overwrite it",
            bytes.len()
        );
    }
    Ok(())
}

fn check_whole_items(len: usize, item_size: usize) -> Result<()> {
    if !len.is_multiple_of(item_size) {
        fail!(
            Corrupt,
            "its {len} bytes cannot be shuffled as items of {item_size}; restore or overwrite it"
        );
    }
    Ok(())
}

/// The columns, one after another, of a matrix of bytes whose rows are `row_len` long.
fn transpose_bytes(matrix: &[u8], row_len: usize) -> Vec<u8> {
    let mut columns = vec![0; matrix.len()];
    if !matrix.is_empty() {
        packing::transpose(matrix, row_len, 1, &mut columns);
    }
    columns
}

/// Encoded axis `n` is decoded axis `order[n]`. Early version 3 writers gave `"C"` or `"F"`.
pub(super) fn transpose_order(codec: &Codec, rank: usize) -> Result<Vec<usize>> {
    codec.check_settings(&["order"])?;
    let order: Vec<usize> = match &codec.settings["order"] {
        order if order == "C" => (0..rank).collect(),
        order if order == "F" => (0..rank).rev().collect(),
        order => json::integers(order)
            .into_iter()
            .flatten()
            .map(|axis| axis as usize)
            .collect(),
    };
    let is_permutation = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
    if is_permutation {
        Ok(order)
    } else {
        Err(codec.misconfigured("order"))
    }
}
