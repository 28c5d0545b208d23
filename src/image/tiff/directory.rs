//! The fields of a TIFF directory.

use std::io::{Read, Seek};

use crate::error::Result;
use crate::image::{Input, damaged};
use crate::limits::MAX_METADATA_BYTES;

pub(super) mod tag {
    pub(crate) const SUBFILE_TYPE: u16 = 254;
    pub(crate) const WIDTH: u16 = 256;
    pub(crate) const LENGTH: u16 = 257;
    pub(crate) const BITS_PER_SAMPLE: u16 = 258;
    pub(crate) const COMPRESSION: u16 = 259;
    pub(crate) const PHOTOMETRIC: u16 = 262;
    pub(crate) const FILL_ORDER: u16 = 266;
    pub(crate) const DESCRIPTION: u16 = 270;
    pub(crate) const STRIP_OFFSETS: u16 = 273;
    pub(crate) const SAMPLES_PER_PIXEL: u16 = 277;
    pub(crate) const ROWS_PER_STRIP: u16 = 278;
    pub(crate) const STRIP_BYTE_COUNTS: u16 = 279;
    pub(crate) const X_RESOLUTION: u16 = 282;
    pub(crate) const Y_RESOLUTION: u16 = 283;
    pub(crate) const PLANAR: u16 = 284;
    pub(crate) const RESOLUTION_UNIT: u16 = 296;
    pub(crate) const PREDICTOR: u16 = 317;
    pub(crate) const COLOUR_MAP: u16 = 320;
    pub(crate) const TILE_WIDTH: u16 = 322;
    pub(crate) const TILE_LENGTH: u16 = 323;
    pub(crate) const TILE_OFFSETS: u16 = 324;
    pub(crate) const TILE_BYTE_COUNTS: u16 = 325;
    pub(crate) const SAMPLE_FORMAT: u16 = 339;
    pub(crate) const JPEG_TABLES: u16 = 347;
    pub(crate) const CHROMA_SUBSAMPLING: u16 = 530;
}

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub(super) big_endian: bool,
    /// The bytes of an offset: 4, or 8 in a BigTIFF.
    word: usize,
}

impl Dialect {
    /// Also gives the offset of the first directory.
    pub(super) fn read<R: Read + Seek>(input: &mut Input<R>) -> Result<(Self, u64)> {
        let magic = input.bytes(0, 4)?;
        let dialect = Self {
            big_endian: magic[0] == b'M',
            word: if magic.contains(&b'+') { 8 } else { 4 },
        };
        Ok((
            dialect,
            dialect.number(&input.bytes(dialect.word as u64, dialect.word as u64)?),
        ))
    }

    fn number(self, bytes: &[u8]) -> u64 {
        let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        if self.big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rev().fold(0, append)
        }
    }

    fn field_bytes(self) -> usize {
        4 + 2 * self.word
    }

    pub(super) fn directory<R: Read + Seek>(
        self,
        input: &mut Input<R>,
        offset: u64,
    ) -> Result<Directory> {
        let count_bytes = if self.word == 8 { 8 } else { 2 };
        let count = self.number(&input.bytes(offset, count_bytes)?);
        let count = u16::try_from(count).map_err(|_| damaged("a directory has too many fields"))?;
        let fields_bytes = usize::from(count) * self.field_bytes();
        let mut fields = input.bytes(offset + count_bytes, (fields_bytes + self.word) as u64)?;
        let next = self.number(&fields.split_off(fields_bytes));
        Ok(Directory {
            dialect: self,
            fields,
            next,
        })
    }
}

pub(super) struct Directory {
    pub(super) dialect: Dialect,
    fields: Vec<u8>,
    pub(super) next: u64,
}

impl Directory {
    pub(super) fn field_count(&self) -> u64 {
        (self.fields.len() / self.dialect.field_bytes()) as u64
    }

    /// The first `at_most` values of a field, and the size of each number in them. An absent field has none.
    fn values<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        tag: u16,
        at_most: u64,
    ) -> Result<(Vec<u8>, usize)> {
        let dialect = self.dialect;
        let mut fields = self.fields.chunks(dialect.field_bytes());
        let Some(field) = fields.find(|field| dialect.number(&field[..2]) == u64::from(tag)) else {
            return Ok((vec![], 1));
        };
        let (count, place) = field[4..].split_at(dialect.word);
        let (value_bytes, number_bytes) = match dialect.number(&field[2..4]) {
            1 | 2 | 6 | 7 => (1, 1),
            3 | 8 => (2, 2),
            4 | 9 => (4, 4),
            5 | 10 => (8, 4),
            16 | 17 => (8, 8),
            _ => return Err(damaged(format_args!("field {tag} has a wrong type"))),
        };
        let count = dialect.number(count);
        let wanted = count.min(at_most).saturating_mul(value_bytes);
        if count.saturating_mul(value_bytes) <= place.len() as u64 {
            return Ok((place[..wanted as usize].to_vec(), number_bytes));
        }
        Ok((input.bytes(dialect.number(place), wanted)?, number_bytes))
    }

    /// A rational is two numbers.
    pub(super) fn numbers<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        tag: u16,
        at_most: u64,
    ) -> Result<Vec<u64>> {
        let (bytes, size) = self.values(input, tag, at_most)?;
        Ok(bytes
            .chunks(size)
            .map(|number| self.dialect.number(number))
            .collect())
    }

    pub(super) fn number<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        tag: u16,
    ) -> Result<Option<u64>> {
        Ok(self.numbers(input, tag, 1)?.first().copied())
    }

    pub(super) fn bytes<R: Read + Seek>(&self, input: &mut Input<R>, tag: u16) -> Result<Vec<u8>> {
        Ok(self.values(input, tag, MAX_METADATA_BYTES)?.0)
    }
}
