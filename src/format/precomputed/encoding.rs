//! The encodings of a chunk. A chunk at an edge is stored clipped, and holds all the channels.

use std::borrow::Cow;

use image::ImageFormat;
use serde_json::Value;

use super::segmentation::Blocks;
use crate::error::{Result, fail};
use crate::format::compression::Compression;
use crate::format::metadata::field;
use crate::format::{packing, picture};
use crate::index::{Dtype, Grid, element_count};
use crate::limits::MAX_CHUNK_BYTES;

pub(super) enum Encoding {
    Raw,
    Image(ImageFormat),
    /// With the block size in z, y, x.
    Segmentation([u64; 3]),
}

/// The channels of a chunk whose shape is z, y, x or c, z, y, x.
fn channels_of(shape: &[u64]) -> usize {
    shape[..shape.len() - 3].iter().product::<u64>() as usize
}

fn blocks_of(shape: &[u64], block_size: &[u64]) -> Blocks {
    Blocks(Grid::new(&shape[shape.len() - 3..], block_size))
}

impl Encoding {
    pub(super) fn parse(name: &str, scale: &Value, dtype: Dtype, channels: u64) -> Result<Self> {
        Ok(match (name, dtype, channels) {
            ("raw", ..) => Self::Raw,
            ("jpeg", Dtype::U8, 1 | 3) => Self::Image(ImageFormat::Jpeg),
            ("png", Dtype::U8 | Dtype::U16, 1..=4) => Self::Image(ImageFormat::Png),
            ("compressed_segmentation", Dtype::U32 | Dtype::U64, _) => {
                let [x, y, z] = field(scale, "compressed_segmentation_block_size")?;
                let voxels = element_count(&[x, y, z]).unwrap_or(u64::MAX);
                if !(1..=MAX_CHUNK_BYTES / 8).contains(&voxels) {
                    fail!(
                        Corrupt,
                        "its segmentation blocks of {:?} are empty or too large; repair the file",
                        [x, y, z]
                    );
                }
                Self::Segmentation([z, y, x])
            }
            _ => fail!(
                Unsupported,
                "the encoding '{name}' is not supported for {channels} x {dtype}; convert it to raw"
            ),
        })
    }

    pub(super) fn is_lossy(&self) -> bool {
        matches!(self, Self::Image(ImageFormat::Jpeg))
    }

    /// Zeros for an encoding that has no blocks.
    pub(super) fn block_size(&self) -> [u64; 3] {
        match self {
            Self::Segmentation(size) => *size,
            _ => [0; 3],
        }
    }

    /// An encoded chunk of `shape`, which decodes to `chunk_bytes`, is damaged if it is longer.
    pub(super) fn most_bytes(&self, shape: &[u64], chunk_bytes: usize) -> u64 {
        let usual = chunk_bytes as u64 * 4 + (1 << 20);
        let Self::Segmentation(size) = self else {
            return usual;
        };
        // Blocks that overhang the chunk are stored whole.
        let words = blocks_of(shape, size).most_words();
        let bytes = words.saturating_mul(4 * channels_of(shape) as u64);
        usual + bytes.min(64 << 20)
    }

    /// Fills `out`, which has `shape`.
    pub(super) fn decode(
        &self,
        encoded: &[u8],
        shape: &[u64],
        item_size: usize,
        out: &mut [u8],
    ) -> Result<()> {
        let channels = channels_of(shape);
        match self {
            Self::Raw => Compression::None.decompress_into(encoded, out),
            Self::Image(format) => packing::decode_interleaved(channels, item_size, out, |out| {
                picture::decode(*format, encoded, channels, item_size, out)
            }),
            Self::Segmentation(size) if item_size == 4 => {
                blocks_of(shape, size).decode::<4>(encoded, out)
            }
            Self::Segmentation(size) => blocks_of(shape, size).decode::<8>(encoded, out),
        }
    }

    pub(super) fn encode<'a>(
        &self,
        voxels: Cow<'a, [u8]>,
        shape: &[u64],
        item_size: usize,
    ) -> Result<Cow<'a, [u8]>> {
        let (channels, width) = (channels_of(shape), shape[shape.len() - 1]);
        let encoded = match self {
            Self::Raw => return Ok(voxels),
            Self::Image(ImageFormat::Png) => {
                let pixels = packing::interleave(channels, item_size, &voxels);
                picture::encode_png(&pixels, width, channels, item_size)?
            }
            Self::Image(_) => fail!(ReadOnly, "{}", picture::LOSSY),
            Self::Segmentation(size) if item_size == 4 => {
                blocks_of(shape, size).encode::<4>(&voxels)?
            }
            Self::Segmentation(size) => blocks_of(shape, size).encode::<8>(&voxels)?,
        };
        Ok(encoded.into())
    }
}
