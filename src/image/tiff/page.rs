//! Where the tiles of one page lie. Its tables are read in the parts that are needed, so a page of
//! millions of tiles costs no memory.

use std::ops::Range;

use super::codec::Codec;
use super::coding::Coding;
use super::directory::{Directory, Field, tag};
use crate::error::{Error, Result};
use crate::image::{ByteSource, allocate, damaged};

/// The entries of a table that are read at once, when all are needed.
const ENTRIES_AT_ONCE: u64 = 2048;
const MAX_JPEG_TABLE_BYTES: u64 = 64 << 10;
/// The markers that start and end a JPEG stream are this long.
const JPEG_MARKER_BYTES: u64 = 2;

pub(super) struct Page {
    pub(super) coding: Coding,
    table: TileTable,
    /// What each of its JPEG tiles lacks at its start.
    pub(super) prefix: Vec<u8>,
}

enum TileTable {
    /// Uncompressed rows without gaps, from this offset on.
    Plain(u64),
    Fields {
        offsets: Field,
        lengths: Option<Field>,
        /// LSM states the lengths that compressed strips have when they are decoded.
        lengths_are_decoded: bool,
    },
}

fn missing_tiles() -> Error {
    damaged("some of its strips or tiles are missing")
}

impl Page {
    pub(super) fn read(source: &dyn ByteSource, directory: &Directory) -> Result<Self> {
        let coding = Coding::read(source, directory)?;
        let [offsets, lengths] = if coding.is_tiled {
            [tag::TILE_OFFSETS, tag::TILE_BYTE_COUNTS]
        } else {
            [tag::STRIP_OFFSETS, tag::STRIP_BYTE_COUNTS]
        };
        let offsets = directory.field(offsets);
        let offsets = offsets.filter(|field| field.count >= coding.tile_count());
        let offsets = offsets.ok_or_else(missing_tiles)?;
        // The last entry shows that the table is as long as it claims.
        offsets.bytes(source, coding.tile_count() - 1..coding.tile_count())?;
        let mut prefix = Vec::new();
        if let (Codec::Jpeg { .. }, Some(tables)) =
            (coding.codec, directory.field(tag::JPEG_TABLES))
        {
            // Tables and tiles are both framed as whole images, so one's end and the other's start go.
            prefix = tables.bytes(source, 0..MAX_JPEG_TABLE_BYTES)?;
            prefix.truncate(if prefix.len() < 4 {
                0
            } else {
                prefix.len() - 2
            });
        }
        let table = TileTable::Fields {
            offsets,
            lengths: directory.field(lengths),
            lengths_are_decoded: directory.variant.is_lsm,
        };
        let mut page = Self {
            coding,
            table,
            prefix,
        };
        if let Some(offset) = page.start_without_gaps(source)? {
            page.table = TileTable::Plain(offset);
            page.coding.recut();
        }
        Ok(page)
    }

    fn start_without_gaps(&self, source: &dyn ByteSource) -> Result<Option<u64>> {
        if !self.coding.is_plain() {
            return Ok(None);
        }
        let (mut start, mut end) = (None, None);
        for tiles in self.all_tiles() {
            for range in self.locate_stored(source, tiles)? {
                if end.is_some_and(|end| end != range.start) {
                    return Ok(None);
                }
                (start, end) = (start.or(Some(range.start)), Some(range.end));
            }
        }
        Ok(start)
    }

    fn all_tiles(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let count = self.coding.tile_count();
        let firsts = (0..count).step_by(ENTRIES_AT_ONCE as usize);
        firsts.map(move |first| first..count.min(first + ENTRIES_AT_ONCE))
    }

    /// Where the samples start, if they lie in order and without gaps.
    pub(super) fn plain_offset(&self) -> Option<u64> {
        match self.table {
            TileTable::Plain(offset) => Some(offset),
            TileTable::Fields { .. } => None,
        }
    }

    /// Fails unless every tile lies within the file.
    pub(super) fn check(&self, source: &dyn ByteSource) -> Result<()> {
        if self.plain_offset().is_none() {
            for tiles in self.all_tiles() {
                self.locate_stored(source, tiles)?;
            }
        }
        Ok(())
    }

    /// The bytes of these tiles, all within the file. `None` is a tile that its writer left out.
    pub(super) fn locate(
        &self,
        source: &dyn ByteSource,
        tiles: Range<u64>,
    ) -> Result<Vec<Option<Range<u64>>>> {
        let coding = &self.coding;
        let (offsets, lengths, lengths_are_decoded) = match self.table {
            TileTable::Plain(offset) => {
                let place = |tile: u64| {
                    let (sheet, down) = (tile / coding.tiles_down(), tile % coding.tiles_down());
                    let row = sheet * coding.form.rows + down * coding.tile_rows;
                    let start = offset + row * coding.stored_row_bytes();
                    Some(start..start + coding.stored_bytes(tile))
                };
                return Ok(tiles.map(place).collect());
            }
            TileTable::Fields {
                offsets,
                lengths,
                lengths_are_decoded,
            } => (offsets, lengths, lengths_are_decoded),
        };
        let offsets = offsets.numbers(source, tiles.clone())?;
        let lengths = match lengths {
            Some(lengths) => lengths.numbers(source, tiles.clone())?,
            None if coding.codec == Codec::None => vec![u64::MAX; offsets.len()],
            None => Vec::new(),
        };
        if offsets.len().min(lengths.len()) < (tiles.end - tiles.start) as usize {
            return Err(missing_tiles());
        }
        let mut ranges = Vec::new();
        for (tile, (offset, mut length)) in tiles.zip(offsets.into_iter().zip(lengths)) {
            if coding.is_tiled && (offset, length) == (0, 0) {
                ranges.push(None);
                continue;
            }
            let needed = coding.stored_bytes(tile);
            // More than this cannot be needed, so a wrong length does not fill the memory.
            let most = 4 * needed + (64 << 10);
            let least = if coding.codec == Codec::None {
                length = length.min(needed);
                needed
            } else {
                if lengths_are_decoded {
                    let left = source.len().unwrap_or(0).saturating_sub(offset);
                    length = left.min(2 * needed + 64);
                }
                needed / coding.codec.greatest_ratio() + 1
            };
            source.check(offset, length)?;
            let skipped = if self.prefix.is_empty() {
                0
            } else {
                JPEG_MARKER_BYTES
            };
            if offset == 0 || length < least + skipped {
                return Err(missing_tiles());
            }
            ranges.push(Some(offset + skipped..offset + length.min(most)));
        }
        Ok(ranges)
    }

    /// For a file that is saved or imported. There a tile that is left out is one not yet written.
    fn locate_stored(&self, source: &dyn ByteSource, tiles: Range<u64>) -> Result<Vec<Range<u64>>> {
        let ranges: Option<_> = self.locate(source, tiles)?.into_iter().collect();
        ranges.ok_or_else(missing_tiles)
    }

    /// The decoded bytes of the rows of the image in the tiles that are `down` tiles from the top.
    pub(super) fn rows_bytes(&self, down: u64) -> u64 {
        let form = &self.coding.form;
        self.coding.image_rows(down) * form.columns * form.pixel_bytes()
    }

    /// Reads those rows of one sheet. `out` has [`Self::rows_bytes`].
    pub(super) fn read_rows(
        &self,
        source: &dyn ByteSource,
        sheet: u64,
        down: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let coding = &self.coding;
        let (first_of_sheet, section) = coding.start_of_sheet(sheet);
        let first = first_of_sheet + down * coding.tiles_across();
        let ranges = self.locate_stored(source, first..first + coding.tiles_across())?;
        if !coding.is_tiled {
            return self.read_tile(source, first, &ranges[0], out);
        }
        let row_bytes = (coding.form.columns * coding.form.pixel_bytes()) as usize;
        let tile_row_bytes = coding.decoded_row_bytes() as usize;
        let mut decoded = allocate(coding.decoded_bytes(first))?;
        for (across, range) in ranges.iter().enumerate() {
            self.read_tile(source, first + across as u64, range, &mut decoded)?;
            let start = across * tile_row_bytes;
            let count = tile_row_bytes.min(row_bytes - start);
            let tile_rows = decoded.chunks(tile_row_bytes);
            let tile_rows = tile_rows.skip((section * coding.tile_rows) as usize);
            for (row, tile_row) in out.chunks_mut(row_bytes).zip(tile_rows) {
                row[start..][..count].copy_from_slice(&tile_row[..count]);
            }
        }
        Ok(())
    }

    fn read_tile(
        &self,
        source: &dyn ByteSource,
        tile: u64,
        range: &Range<u64>,
        out: &mut [u8],
    ) -> Result<()> {
        if self.coding.is_plain() {
            source.read_at(range.start, out)?;
            self.coding.restore_samples(out);
            return Ok(());
        }
        let mut encoded = allocate(self.prefix.len() as u64 + (range.end - range.start))?;
        let (prefix, own) = encoded.split_at_mut(self.prefix.len());
        prefix.copy_from_slice(&self.prefix);
        source.read_at(range.start, own)?;
        self.coding.decode(tile, &encoded, out)
    }
}
