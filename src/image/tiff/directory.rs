//! The fields of a TIFF directory.

use std::ops::Range;

use crate::error::Result;
use crate::image::{ByteSource, damaged};
use crate::limits::MAX_METADATA_BYTES;

/// Real directories have a few dozen.
const MAX_FIELDS: u64 = 4096;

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
    pub(crate) const ORIENTATION: u16 = 274;
    pub(crate) const SAMPLES_PER_PIXEL: u16 = 277;
    pub(crate) const ROWS_PER_STRIP: u16 = 278;
    pub(crate) const STRIP_BYTE_COUNTS: u16 = 279;
    pub(crate) const X_RESOLUTION: u16 = 282;
    pub(crate) const Y_RESOLUTION: u16 = 283;
    pub(crate) const PLANAR: u16 = 284;
    pub(crate) const GROUP_3_OPTIONS: u16 = 292;
    pub(crate) const RESOLUTION_UNIT: u16 = 296;
    pub(crate) const SOFTWARE: u16 = 305;
    pub(crate) const PREDICTOR: u16 = 317;
    pub(crate) const COLOUR_MAP: u16 = 320;
    pub(crate) const TILE_WIDTH: u16 = 322;
    pub(crate) const TILE_LENGTH: u16 = 323;
    pub(crate) const TILE_OFFSETS: u16 = 324;
    pub(crate) const TILE_BYTE_COUNTS: u16 = 325;
    pub(crate) const SUB_DIRECTORIES: u16 = 330;
    pub(crate) const SAMPLE_FORMAT: u16 = 339;
    pub(crate) const JPEG_TABLES: u16 = 347;
    pub(crate) const CHROMA_SUBSAMPLING: u16 = 530;
    pub(crate) const IMAGE_DEPTH: u16 = 32997;
    pub(crate) const TILE_DEPTH: u16 = 32998;
    pub(crate) const METAMORPH_SETTINGS: u16 = 33628;
    pub(crate) const METAMORPH_PLANES: u16 = 33629;
    pub(crate) const ZEISS_SEM: u16 = 34118;
    pub(crate) const FLUOVIEW: u16 = 34361;
    pub(crate) const ZEISS_LSM: u16 = 34412;
    pub(crate) const FEI_SFEG: u16 = 34680;
    pub(crate) const FEI_HELIOS: u16 = 34682;
    pub(crate) const IMAGEJ_BYTE_COUNTS: u16 = 50838;
    pub(crate) const IMAGEJ_METADATA: u16 = 50839;
    pub(crate) const HAMAMATSU: u16 = 65420;
}

/// How one file writes its directories.
#[derive(Clone, Copy)]
pub(super) struct Variant {
    pub(super) big_endian: bool,
    /// The bytes of an offset: 4, or 8 in a BigTIFF.
    word: usize,
    /// Zeiss' LSM breaks the rules for two fields.
    pub(super) is_lsm: bool,
}

impl Variant {
    /// Also gives the offset of the first directory.
    pub(super) fn read(source: &dyn ByteSource) -> Result<(Self, u64)> {
        let magic = source.bytes(0, 4)?;
        crate::image::FileKind::Tiff.check_start(&magic)?;
        let variant = Self {
            big_endian: magic[0] == b'M',
            word: if magic.contains(&b'+') { 8 } else { 4 },
            is_lsm: false,
        };
        let word = variant.word as u64;
        Ok((variant, variant.number(&source.bytes(word, word)?)))
    }

    /// The unsigned integer in up to eight bytes.
    pub(super) fn number(self, bytes: &[u8]) -> u64 {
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
}

pub(super) struct Directory {
    pub(super) variant: Variant,
    pub(super) offset: u64,
    fields: Vec<u8>,
    /// The offset of the next directory; 0 after the last.
    pub(super) next: u64,
}

impl Directory {
    pub(super) fn read(source: &dyn ByteSource, mut variant: Variant, offset: u64) -> Result<Self> {
        let count_bytes = if variant.word == 8 { 8 } else { 2 };
        let count = variant.number(&source.bytes(offset, count_bytes)?);
        if count > MAX_FIELDS {
            return Err(damaged("a directory has too many fields"));
        }
        let fields_bytes = count as usize * variant.field_bytes();
        let mut fields =
            source.bytes(offset + count_bytes, (fields_bytes + variant.word) as u64)?;
        let next = variant.number(&fields.split_off(fields_bytes));
        let mut tags = fields.chunks(variant.field_bytes());
        variant.is_lsm |=
            tags.any(|field| variant.number(&field[..2]) == u64::from(tag::ZEISS_LSM));
        Ok(Self {
            variant,
            offset,
            fields,
            next,
        })
    }

    /// Of all its fields.
    pub(super) fn field_bytes(&self) -> u64 {
        self.fields.len() as u64
    }

    /// A tag should occur once, but some programs write two descriptions.
    pub(super) fn fields(&self, tag: u16) -> impl Iterator<Item = Field> {
        let variant = self.variant;
        let fields = self.fields.chunks(variant.field_bytes());
        let tagged = fields.filter(move |field| variant.number(&field[..2]) == u64::from(tag));
        tagged.map(move |field| {
            let (count, place) = field[4..].split_at(variant.word);
            let mut inline = [0; 8];
            inline[..place.len()].copy_from_slice(place);
            Field {
                variant,
                tag,
                value_type: variant.number(&field[2..4]),
                count: variant.number(count),
                inline,
            }
        })
    }

    pub(super) fn field(&self, tag: u16) -> Option<Field> {
        self.fields(tag).next()
    }

    /// The first `at_most` values. A rational is two numbers, and an absent field has none.
    pub(super) fn numbers(
        &self,
        source: &dyn ByteSource,
        tag: u16,
        at_most: u64,
    ) -> Result<Vec<u64>> {
        match self.field(tag) {
            Some(field) => field.numbers(source, 0..at_most),
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn number(&self, source: &dyn ByteSource, tag: u16) -> Result<Option<u64>> {
        Ok(self.numbers(source, tag, 1)?.first().copied())
    }

    pub(super) fn bytes(&self, source: &dyn ByteSource, tag: u16) -> Result<Vec<u8>> {
        match self.field(tag) {
            Some(field) => field.bytes(source, 0..MAX_METADATA_BYTES),
            None => Ok(Vec::new()),
        }
    }

    /// Empty for an absent field.
    pub(super) fn text(&self, source: &dyn ByteSource, tag: u16) -> Result<String> {
        match self.field(tag) {
            Some(field) => field.text(source),
            None => Ok(String::new()),
        }
    }
}

/// Where the values of one tag lie. They are read when they are asked for.
#[derive(Clone, Copy)]
pub(super) struct Field {
    variant: Variant,
    tag: u16,
    value_type: u64,
    pub(super) count: u64,
    /// The values if they fit here, and otherwise their offset.
    inline: [u8; 8],
}

impl Field {
    /// The bytes of a value, and those of each number in it.
    fn sizes(&self) -> Result<(u64, usize)> {
        Ok(match self.value_type {
            1 | 2 | 6 | 7 => (1, 1),
            3 | 8 => (2, 2),
            4 | 9 | 13 => (4, 4),
            5 | 10 => (8, 4),
            16..=18 => (8, 8),
            _ => return Err(damaged(format_args!("field {} has a wrong type", self.tag))),
        })
    }

    /// Meaningful if the values do not fit in the field itself.
    pub(super) fn offset(&self) -> u64 {
        self.variant.number(&self.inline[..self.variant.word])
    }

    /// The bytes of these values, as far as the field has them.
    pub(super) fn bytes(&self, source: &dyn ByteSource, values: Range<u64>) -> Result<Vec<u8>> {
        let (size, _) = self.sizes()?;
        let start = values.start.min(self.count).saturating_mul(size);
        let end = values.end.min(self.count).saturating_mul(size);
        if self.count.saturating_mul(size) <= self.variant.word as u64 {
            return Ok(self.inline[start as usize..end as usize].to_vec());
        }
        if end - start > MAX_METADATA_BYTES {
            return Err(damaged(format_args!("field {} is too long", self.tag)));
        }
        source.bytes(self.offset().saturating_add(start), end - start)
    }

    /// These values, as far as the field has them. A rational is two numbers.
    pub(super) fn numbers(&self, source: &dyn ByteSource, values: Range<u64>) -> Result<Vec<u64>> {
        let (_, size) = self.sizes()?;
        let bytes = self.bytes(source, values)?;
        let numbers = bytes.chunks(size).map(|bytes| self.variant.number(bytes));
        Ok(numbers.collect())
    }

    pub(super) fn text(&self, source: &dyn ByteSource) -> Result<String> {
        let bytes = self.bytes(source, 0..MAX_METADATA_BYTES)?;
        let text = String::from_utf8_lossy(&bytes);
        Ok(text
            .trim_matches(['\0', '\u{feff}', ' ', '\r', '\n'])
            .into())
    }
}
