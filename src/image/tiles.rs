//! A level as a grid of tiles, for files that are mounted in place.
//!
//! A *tile* is what is decoded as one: a TIFF's tile or strip, or a stretch of uncompressed
//! samples. The caller fetches its bytes, so that it can merge requests and decode elsewhere.
//! Positions and shapes have the axes of the level's header.

use std::ops::Range;

use super::samples::Samples;
use super::{Body, ByteSource, Header, Level, PLAIN_TILE_BYTES, tiff};
use crate::error::{Result, fail};
use crate::index::{Position, Region};

pub(crate) struct Tiles {
    header: Header,
    body: TiledBody,
    /// The header's axes in the order of a decoded tile, slowest first.
    pub(crate) stored_order: Vec<usize>,
    pub(crate) tile_shape: Position,
    /// The tiles along each axis that lie in one page, and so in one file.
    pub(crate) tiles_per_page: Position,
}

enum TiledBody {
    Samples(Samples),
    Tiff(tiff::Pages),
}

/// Where some tiles of one page lie in its file.
pub(crate) struct TileRanges {
    /// `None` is a tile that its writer left out because it is all zeros.
    pub(crate) ranges: Vec<Result<Option<Range<u64>>>>,
    /// What has to be put in front of the bytes of each: the tables that a page's JPEG tiles share.
    pub(crate) prefix: Vec<u8>,
}

impl Tiles {
    /// Fails for a level whose samples can only be read from their start.
    pub(crate) fn new(level: Level, source: &dyn ByteSource) -> Result<Self> {
        let Level { header, body } = level;
        let rank = header.shape.len();
        let mut stored_order: Vec<_> = (0..rank).collect();
        let (body, tile_shape, page_rank) = match body {
            Body::Samples(samples) if samples.compression.is_none() => {
                if samples.files.name(0).is_none() {
                    samples.offset_in(source, 0, header.bytes())?;
                }
                if samples.fortran_order {
                    stored_order.reverse();
                }
                let tile_shape = plain_tile(&header, &samples, &stored_order);
                (TiledBody::Samples(samples), tile_shape, header.plane_rank)
            }
            Body::Tiff(pages) => {
                let within_page = pages.tile_shape();
                let mut tile_shape: Position = (within_page.len()..rank).map(|_| 1).collect();
                tile_shape.extend_from_slice(&within_page);
                (TiledBody::Tiff(pages), tile_shape, within_page.len())
            }
            Body::Samples(_) | Body::Picture(_) => fail!(
                Unsupported,
                "it is compressed as a whole, so it cannot be read in parts; convert it with \
                 `slicefs import`"
            ),
        };
        let mut tiles_per_page: Position = (0..rank).map(|_| 1).collect();
        for axis in rank - page_rank..rank {
            tiles_per_page[axis] = header.shape[axis].div_ceil(tile_shape[axis]);
        }
        Ok(Self {
            header,
            body,
            stored_order,
            tile_shape,
            tiles_per_page,
        })
    }

    pub(crate) fn header(&self) -> &Header {
        &self.header
    }

    /// For people, such as `lzw`.
    pub(crate) fn codec(&self) -> &'static str {
        match &self.body {
            TiledBody::Samples(_) => "none",
            TiledBody::Tiff(pages) => pages.codec_name(),
        }
    }

    /// The name of the file that holds `tile`, unless it is the header's own.
    pub(crate) fn file_of(&self, tile: &[u64]) -> Result<Option<String>> {
        match &self.body {
            TiledBody::Samples(samples) => {
                let number = self.byte_range(tile).start / samples.share(&self.header);
                Ok(samples.files.name(number))
            }
            TiledBody::Tiff(pages) => pages.file_of(self.numbers(tile).0),
        }
    }

    /// `tiles` lie in one page, and `file` is the one that [`Self::file_of`] names for them.
    pub(crate) fn locate(&self, file: &dyn ByteSource, tiles: &[Position]) -> Result<TileRanges> {
        match &self.body {
            TiledBody::Samples(samples) => {
                let share = samples.share(&self.header);
                let place = |tile: &Position| {
                    let Range { start, end } = self.byte_range(tile);
                    let offset = samples.offset_in(file, start / share, share)? + start % share;
                    Ok(Some(offset..offset + (end - start)))
                };
                Ok(TileRanges {
                    ranges: tiles.iter().map(place).collect(),
                    prefix: Vec::new(),
                })
            }
            TiledBody::Tiff(pages) => {
                let numbers: Vec<_> = tiles.iter().map(|tile| self.numbers(tile)).collect();
                pages.locate(file, &numbers)
            }
        }
    }

    /// Sets `out`, which has the tile's full shape in stored order, to values of
    /// [`Header::value_dtype`].
    pub(crate) fn decode(&self, tile: &[u64], encoded: &[u8], out: &mut [u8]) -> Result<()> {
        self.header.read_values(out, |out| match &self.body {
            TiledBody::Samples(samples) => {
                let Some((own, beyond)) = out.split_at_mut_checked(encoded.len()) else {
                    return Err(super::damaged("a tile is larger than its header says"));
                };
                own.copy_from_slice(encoded);
                beyond.fill(0);
                if samples.big_endian {
                    self.header.dtype.swap_bytes(own);
                }
                Ok(())
            }
            TiledBody::Tiff(pages) => pages.decode(self.numbers(tile).1, encoded, out),
        })
    }

    /// The number of a tile's page, and its own number within that page.
    fn numbers(&self, tile: &[u64]) -> (u64, u64) {
        let counts = self.header.shape.iter().zip(&self.tile_shape);
        let counts: Position = counts.map(|(len, tile)| len.div_ceil(*tile)).collect();
        let number = Region::whole(&counts).number_of(tile);
        let per_page: u64 = self.tiles_per_page.iter().product();
        (number / per_page, number % per_page)
    }

    /// Where an uncompressed tile lies among all the samples.
    fn byte_range(&self, tile: &[u64]) -> Range<u64> {
        let (mut start, mut count) = (0, 1);
        for &axis in &self.stored_order {
            let (len, first) = (self.header.shape[axis], tile[axis] * self.tile_shape[axis]);
            start = start * len + first;
            count *= self.tile_shape[axis].min(len - first);
        }
        let size = self.header.dtype.size() as u64;
        start * size..(start + count) * size
    }
}

/// A tile takes whole axes from the fastest on, and a part of one more, so that it is one stretch
/// of one file.
fn plain_tile(header: &Header, samples: &Samples, stored_order: &[usize]) -> Position {
    let mut room = PLAIN_TILE_BYTES;
    if samples.files.count() > 1 {
        room = room.min(header.plane_bytes());
    }
    room /= header.dtype.size() as u64;
    let mut tile = header.shape.clone();
    for &axis in stored_order.iter().rev() {
        tile[axis] = room.clamp(1, header.shape[axis]);
        room /= header.shape[axis];
    }
    tile
}
