//! Writes one TIFF directory: the fields that describe a page.

use std::collections::BTreeMap;

use super::DESCRIPTION_START;
use crate::index::{Dtype, Scale, Unit};
use crate::view::layout::Contents;
use crate::view::layout::calibration::{self, step_and_centre};

pub(in crate::view) mod tag {
    pub(crate) const SUBFILE_TYPE: u16 = 254;
    pub(crate) const WIDTH: u16 = 256;
    pub(crate) const LENGTH: u16 = 257;
    pub(crate) const BITS_PER_SAMPLE: u16 = 258;
    pub(crate) const COMPRESSION: u16 = 259;
    pub(crate) const PHOTOMETRIC: u16 = 262;
    pub(crate) const DESCRIPTION: u16 = 270;
    pub(crate) const STRIP_OFFSETS: u16 = 273;
    pub(crate) const SAMPLES_PER_PIXEL: u16 = 277;
    pub(crate) const ROWS_PER_STRIP: u16 = 278;
    pub(crate) const STRIP_BYTE_COUNTS: u16 = 279;
    pub(crate) const X_RESOLUTION: u16 = 282;
    pub(crate) const Y_RESOLUTION: u16 = 283;
    pub(crate) const PLANAR_CONFIGURATION: u16 = 284;
    pub(crate) const RESOLUTION_UNIT: u16 = 296;
    pub(crate) const TILE_WIDTH: u16 = 322;
    pub(crate) const TILE_LENGTH: u16 = 323;
    pub(crate) const TILE_OFFSETS: u16 = 324;
    pub(crate) const TILE_BYTE_COUNTS: u16 = 325;
    pub(crate) const SUB_IFDS: u16 = 330;
    pub(crate) const EXTRA_SAMPLES: u16 = 338;
    pub(crate) const SAMPLE_FORMAT: u16 = 339;
    pub(crate) const IMAGEJ_BYTE_COUNTS: u16 = 50838;
    pub(crate) const IMAGEJ_METADATA: u16 = 50839;
}

const UNCOMPRESSED: u64 = 1;
const BLACK_IS_ZERO: u64 = 1;
const RGB: u64 = 2;
const INTERLEAVED: u64 = 1;
const UNASSOCIATED_ALPHA: u64 = 2;
const NO_UNIT: u64 = 1;
const CENTIMETRE: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::view) enum Variant {
    Classic,
    Big,
}

impl Variant {
    pub(in crate::view) fn offset_type(self) -> FieldType {
        match self {
            Self::Classic => FieldType::Long,
            Self::Big => FieldType::Long8,
        }
    }

    pub(in crate::view) fn file_header(self, first_directory: u64) -> Vec<u8> {
        let magic: &[u8] = match self {
            Self::Classic => b"II*\0",
            Self::Big => b"II+\0\x08\0\0\0",
        };
        [magic, &first_directory.to_le_bytes()].concat()
    }
}

/// With TIFF's codes.
#[derive(Clone, Copy)]
pub(in crate::view) enum FieldType {
    Byte = 1,
    Ascii = 2,
    Short = 3,
    Long = 4,
    /// A numerator in the low half of a value, and a denominator in the high half.
    Rational = 5,
    Long8 = 16,
}

impl FieldType {
    pub(in crate::view) fn size(self) -> u64 {
        match self {
            Self::Byte | Self::Ascii => 1,
            Self::Short => 2,
            Self::Long => 4,
            Self::Rational | Self::Long8 => 8,
        }
    }
}

enum Values {
    /// They go into the field if they fit, and otherwise behind the directory.
    Here(Vec<u64>),
    Elsewhere {
        count: u64,
        offset: u64,
    },
}

pub(in crate::view) struct Directory {
    variant: Variant,
    fields: BTreeMap<u16, (FieldType, Values)>,
}

impl Directory {
    /// With all that is said of a plane of these rows and columns, but for where its pixels lie.
    /// The resolution has no unit, since the description names it.
    pub(in crate::view) fn of_plane(
        variant: Variant,
        contents: &Contents,
        plane: [u64; 2],
    ) -> Self {
        let samples = contents.samples();
        let for_each_sample = |value: u64| vec![value; samples as usize];
        let sample_format = sample_format(contents.dtype);
        let photometric = if samples > 1 { RGB } else { BLACK_IS_ZERO };
        let bits = 8 * contents.dtype.size() as u64;
        let mut directory = Self {
            variant,
            fields: BTreeMap::new(),
        };
        directory.add(tag::LENGTH, FieldType::Long, [plane[0]]);
        directory.add(tag::WIDTH, FieldType::Long, [plane[1]]);
        directory.add(
            tag::BITS_PER_SAMPLE,
            FieldType::Short,
            for_each_sample(bits),
        );
        directory.add(
            tag::SAMPLE_FORMAT,
            FieldType::Short,
            for_each_sample(sample_format),
        );
        directory.add(tag::SAMPLES_PER_PIXEL, FieldType::Short, [samples]);
        directory.add(tag::COMPRESSION, FieldType::Short, [UNCOMPRESSED]);
        directory.add(tag::PHOTOMETRIC, FieldType::Short, [photometric]);
        directory.add(tag::PLANAR_CONFIGURATION, FieldType::Short, [INTERLEAVED]);
        if samples == 4 {
            directory.add(tag::EXTRA_SAMPLES, FieldType::Short, [UNASSOCIATED_ALPHA]);
        }
        let [x, y, _] = space(contents).map(|scale| step_and_centre(&scale).0.abs());
        directory.set_resolution([y, x], NO_UNIT);
        directory
    }

    /// Gives the pixel size of a plane with these rows and columns in centimetres, if it has a unit
    /// of length. Slide viewers look for it there.
    pub(in crate::view) fn use_centimetres(&mut self, contents: &Contents, plane: [u64; 2]) {
        if let [Some(x), Some(y), _] = calibration::space_in(contents, Some(Unit::Centimeter))
            && x.length_unit().and(y.length_unit()).is_some()
        {
            let height = y.step.abs() * (contents.rows() as f64 / plane[0] as f64);
            let width = x.step.abs() * (contents.columns() as f64 / plane[1] as f64);
            self.set_resolution([height, width], CENTIMETRE);
        }
    }

    fn set_resolution(&mut self, pixel_size: [f64; 2], unit: u64) {
        for (tag, size) in [tag::Y_RESOLUTION, tag::X_RESOLUTION]
            .into_iter()
            .zip(pixel_size)
        {
            let (units, pixels) = fraction(size);
            self.add(tag, FieldType::Rational, [pixels | units << 32]);
        }
        self.add(tag::RESOLUTION_UNIT, FieldType::Short, [unit]);
    }

    pub(in crate::view) fn add(
        &mut self,
        tag: u16,
        kind: FieldType,
        values: impl IntoIterator<Item = u64>,
    ) {
        let values = Values::Here(values.into_iter().collect());
        self.fields.insert(tag, (kind, values));
    }

    /// For values that lie elsewhere in the file. They must be too many to fit into the field.
    pub(in crate::view) fn point_to(&mut self, tag: u16, kind: FieldType, count: u64, offset: u64) {
        self.fields
            .insert(tag, (kind, Values::Elsewhere { count, offset }));
    }

    /// The zero that follows the text in the file counts as part of it.
    pub(in crate::view) fn point_to_description(&mut self, text: &str) {
        let count = text.len() as u64 + 1;
        self.point_to(tag::DESCRIPTION, FieldType::Ascii, count, DESCRIPTION_START);
    }

    /// The directory as it lies at `start`, followed by the values that do not fit into its fields.
    pub(in crate::view) fn encode(self, start: u64, next: u64) -> Vec<u8> {
        let push = |bytes: &mut Vec<u8>, value: u64, size: u64| {
            bytes.extend(&value.to_le_bytes()[..size as usize]);
        };
        let (word, field_count) = (self.variant.offset_type().size(), self.fields.len() as u64);
        let count_size = if self.variant == Variant::Big { 8 } else { 2 };
        let overflow_start = start + count_size + field_count * (4 + 2 * word) + word;
        let (mut bytes, mut overflow) = (Vec::new(), Vec::new());
        push(&mut bytes, field_count, count_size);
        for (tag, (kind, values)) in self.fields {
            let (count, content) = match values {
                Values::Elsewhere { count, offset } => (count, offset),
                Values::Here(values) if values.len() as u64 * kind.size() <= word => {
                    let shifts = (0..).step_by(8 * kind.size() as usize);
                    let packed = values
                        .iter()
                        .zip(shifts)
                        .map(|(value, shift)| value << shift);
                    (values.len() as u64, packed.sum())
                }
                Values::Here(values) => {
                    let offset = overflow_start + overflow.len() as u64;
                    for &value in &values {
                        push(&mut overflow, value, kind.size());
                    }
                    (values.len() as u64, offset)
                }
            };
            push(&mut bytes, tag.into(), 2);
            push(&mut bytes, kind as u64, 2);
            push(&mut bytes, count, word);
            push(&mut bytes, content, word);
        }
        push(&mut bytes, next, word);
        bytes.extend(overflow);
        bytes
    }
}

fn sample_format(dtype: Dtype) -> u64 {
    match dtype {
        Dtype::Bool | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => 1,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => 2,
        Dtype::F16 | Dtype::F32 | Dtype::F64 => 3,
        Dtype::C64 | Dtype::C128 => 6,
    }
}

/// Columns, rows and depth in one unit. Metres give way to millimetres, or pixels per unit would
/// not fit a TIFF rational.
pub(super) fn space(contents: &Contents) -> [Option<Scale>; 3] {
    let unit = match calibration::length_unit(contents) {
        Some(Unit::Meter) => Some(Unit::Millimeter),
        unit => unit,
    };
    calibration::space_in(contents, unit)
}

/// The nearest fraction whose terms fit 31 bits: the last such convergent of the continued fraction.
fn fraction(value: f64) -> (u64, u64) {
    const LIMIT: f64 = i32::MAX as f64;
    let mut rest = value.clamp(2.0 / LIMIT, LIMIT);
    let (mut before, mut best) = ((0.0, 1.0), (1.0, 0.0));
    loop {
        let whole = rest.floor();
        let next = (whole * best.0 + before.0, whole * best.1 + before.1);
        if !(next.0 <= LIMIT && next.1 <= LIMIT) {
            return (best.0 as u64, best.1 as u64);
        }
        (before, best, rest) = (best, next, rest.fract().recip());
    }
}
