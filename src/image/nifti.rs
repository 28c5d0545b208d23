//! NIfTI-1 and NIfTI-2, as one file (`.nii`) or as a pair (`.hdr` and `.img`), and Analyze 7.5,
//! which is NIfTI-1's pair without an orientation.

use super::expand::{Compression, GZIP_MAGIC};
use super::header::{Rescale, decimal};
use super::kind::{Parser, agrees_with};
use super::orientation::{Frame, WorldAxes};
use super::samples::{DataFiles, Samples, Start};
use super::{ByteSource, Header, ImageFile, Options, damaged};
use crate::error::{Result, fail};
use crate::index::Dtype;

/// A file starts with the size of its header, 348 or 540, in its own byte order.
const STARTS: &[&[u8]] = &[
    b"\x5c\x01\0\0",
    b"\0\0\x01\x5c",
    b"\x1c\x02\0\0",
    b"\0\0\x02\x1c",
    GZIP_MAGIC,
];

pub(super) const PARSER: Parser = Parser {
    name: "a NIfTI",
    format: Some("nifti"),
    endings: &[".nii", ".hdr"],
    may_start_with: |start| agrees_with(start, STARTS),
    recognises: |start| start.get(344..348) == Some(b"n+1\0") || start.get(4..8) == Some(b"n+2\0"),
    parse,
};

/// Where the fields lie in one version's header.
struct Offsets {
    header_bytes: u64,
    magic: usize,
    datatype: usize,
    /// `dim`, and the bytes of each of its eight integers.
    lengths: (usize, usize),
    /// The bytes of each real number.
    real_bytes: usize,
    pixdim: usize,
    vox_offset: usize,
    /// The intercept follows.
    slope: usize,
    /// `xyzt_units`, and its bytes.
    units: (usize, usize),
    /// `qform_code`, which `sform_code` follows, and the bytes of each.
    codes: (usize, usize),
    /// Three parts of the quaternion, its three offsets, and then the sform's three rows of four.
    transforms: usize,
}

const VERSION_1: Offsets = Offsets {
    header_bytes: 348,
    magic: 344,
    datatype: 70,
    lengths: (40, 2),
    real_bytes: 4,
    pixdim: 76,
    vox_offset: 108,
    slope: 112,
    units: (123, 1),
    codes: (252, 2),
    transforms: 256,
};

const VERSION_2: Offsets = Offsets {
    header_bytes: 540,
    magic: 4,
    datatype: 12,
    lengths: (16, 8),
    real_bytes: 8,
    pixdim: 104,
    vox_offset: 168,
    slope: 176,
    units: (500, 4),
    codes: (344, 4),
    transforms: 352,
};

struct Fields {
    bytes: Vec<u8>,
    big_endian: bool,
    at: &'static Offsets,
}

impl Fields {
    /// Element `number` of the signed integers of `size` bytes at `offset`.
    fn integer(&self, (offset, size): (usize, usize), number: usize) -> i64 {
        let mut bytes = self.bytes[offset + number * size..][..size].to_vec();
        if !self.big_endian {
            bytes.reverse();
        }
        let sign = i64::from(bytes[0] as i8);
        (bytes[1..].iter()).fold(sign, |value, byte| value << 8 | i64::from(*byte))
    }

    /// Element `number` of the real numbers at `offset`, exactly.
    fn exact(&self, offset: usize, number: usize) -> f64 {
        let bits = self.integer((offset, self.at.real_bytes), number);
        match self.at.real_bytes {
            4 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits as u64),
        }
    }

    /// The same, as the decimal that the writer meant.
    fn real(&self, offset: usize, number: usize) -> f64 {
        match self.at.real_bytes {
            4 => decimal(self.exact(offset, number) as f32),
            _ => self.exact(offset, number),
        }
    }

    /// `+` in one file, `i` in a pair, and nothing in Analyze.
    fn form(&self) -> Option<u8> {
        match self.bytes[self.at.magic..][..4] {
            [b'n', form @ (b'+' | b'i'), b'1' | b'2', 0] => Some(form),
            _ => None,
        }
    }
}

fn parse(source: &dyn ByteSource, _: Options) -> Result<ImageFile> {
    let start = source.bytes(0, 4)?;
    let Some(variant) = STARTS.iter().position(|known| *known == start) else {
        fail!(
            Unsupported,
            "it is gzipped, so it cannot be read in parts; convert it with `slicefs import`"
        );
    };
    let at = if variant < 2 { &VERSION_1 } else { &VERSION_2 };
    let fields = Fields {
        bytes: source.bytes(0, at.header_bytes)?,
        big_endian: variant % 2 == 1,
        at,
    };
    let (dtype, colours) = dtype(fields.integer((at.datatype, 2), 0))?;
    let rank @ 1..=7 = fields.integer(at.lengths, 0) else {
        return Err(damaged("it has no axes, or over 7"));
    };
    let mut axes = Vec::new();
    for (number, name) in (1..=rank as usize).zip(["x", "y", "z", "t", "c", "d0", "d1"]) {
        let length = u64::try_from(fields.integer(at.lengths, number));
        axes.push((name, length.map_err(|_| damaged("a size is negative"))?));
    }
    let has_channels = axes.get(4).is_some_and(|(_, length)| *length > 1);
    axes.insert(0, (if has_channels { "s" } else { "c" }, colours));
    let mut header = Header::from_fastest(&axes, dtype);
    place(&fields, &mut header);
    if rank < 3 {
        header.depth = None;
    }
    // The standard says that colours are never scaled.
    if colours == 1 {
        header.rescale = Rescale::new(fields.exact(at.slope, 0), fields.exact(at.slope, 1));
    }
    if header.rescale.is_some() && dtype.kind() == 'c' {
        fail!(
            Unsupported,
            "it has a scale slope for complex values; save it without one"
        );
    }
    samples(&fields, source.name())?.into_file(source, header)
}

/// Also gives the samples of each voxel.
fn dtype(code: i64) -> Result<(Dtype, u64)> {
    let dtype = match code {
        128 => return Ok((Dtype::U8, 3)),
        2304 => return Ok((Dtype::U8, 4)),
        2 => Dtype::U8,
        4 => Dtype::I16,
        8 => Dtype::I32,
        16 => Dtype::F32,
        32 => Dtype::C64,
        64 => Dtype::F64,
        256 => Dtype::I8,
        512 => Dtype::U16,
        768 => Dtype::U32,
        1024 => Dtype::I64,
        1280 => Dtype::U64,
        1792 => Dtype::C128,
        _ => fail!(
            Unsupported,
            "the NIfTI type {code} is not supported; save it as integers or floats of up to 64 bits"
        ),
    };
    Ok((dtype, 1))
}

fn samples(fields: &Fields, own_name: &str) -> Result<Samples> {
    let at = fields.at;
    let offset = match at.real_bytes {
        4 => fields.exact(at.vox_offset, 0) as i64,
        _ => fields.integer((at.vox_offset, 8), 0),
    };
    let offset = u64::try_from(offset).map_err(|_| damaged("its samples have no start"))?;
    if fields.form() == Some(b'+') {
        // Some writers leave the offset 0. Four bytes after the header announce extensions.
        let offset = offset.max(at.header_bytes + 4);
        if offset > crate::limits::MAX_METADATA_BYTES {
            return Err(damaged("its samples start too far behind its header"));
        }
        return Ok(Samples::plain(offset, fields.big_endian));
    }
    let (stem, ending) =
        own_name.split_at(own_name.to_ascii_lowercase().rfind(".hdr").unwrap_or(0));
    let image = if ending.starts_with(".HDR") {
        ".IMG"
    } else {
        ".img"
    };
    let gzip = ending
        .get(4..)
        .filter(|rest| rest.eq_ignore_ascii_case(".gz"));
    let mut samples = Samples::plain(offset, fields.big_endian);
    samples.files = DataFiles::named([format!("{stem}{image}{}", gzip.unwrap_or_default())]);
    if gzip.is_some() {
        samples.compression = Some(Compression::Deflate);
        (samples.start, samples.skipped_bytes) = (Start::At(0), offset);
    }
    Ok(samples)
}

fn place(fields: &Fields, header: &mut Header) {
    let at = fields.at;
    let is_analyze = fields.form().is_none();
    let units = if is_analyze {
        0
    } else {
        fields.integer(at.units, 0)
    };
    let length_unit = match units & 7 {
        1 => Some("m"),
        2 => Some("mm"),
        3 => Some("um"),
        _ => None,
    };
    let time_unit = match units & 56 {
        8 => Some("s"),
        16 => Some("ms"),
        24 => Some("us"),
        _ => None,
    };
    let step = |number: usize| fields.real(at.pixdim, number).abs();
    header.calibrate("t", step(4), 0.0, time_unit);
    let transform = |number: usize| fields.real(at.transforms, number);
    let (directions, origin) = if !is_analyze && fields.integer(at.codes, 1) > 0 {
        let column = |column: usize| [6, 10, 14].map(|row| transform(row + column));
        ([0, 1, 2].map(column), column(3))
    } else if !is_analyze && fields.integer(at.codes, 0) > 0 {
        let rotation = rotation([0, 1, 2].map(transform));
        // A negative first `pixdim` mirrors z, which no rotation can.
        let mirror = if fields.real(at.pixdim, 0) < 0.0 {
            -1.0
        } else {
            1.0
        };
        let steps = [step(1), step(2), step(3) * mirror];
        let column = |column: usize| rotation.map(|row| row[column] * steps[column]);
        ([0, 1, 2].map(column), [3, 4, 5].map(transform))
    } else {
        for (number, name) in [(1, "x"), (2, "y"), (3, "z")] {
            header.calibrate(name, step(number), 0.0, length_unit);
        }
        return;
    };
    let axes = ["x", "y", "z"].into_iter().zip(directions);
    let world_axes = WorldAxes {
        frame: Frame::Ras,
        axes: (axes.map(|(name, step)| (name, step.to_vec(), length_unit))).collect(),
        origin: origin.to_vec(),
    };
    world_axes.apply(header);
}

/// The matrix of the unit quaternion with these last three parts.
fn rotation([b, c, d]: [f64; 3]) -> [[f64; 3]; 3] {
    // What is left below this comes from rounding the other parts to float32.
    let rest = 1.0 - (b * b + c * c + d * d);
    let a = if rest < 1e-7 { 0.0 } else { rest.sqrt() };
    [
        [
            a * a + b * b - c * c - d * d,
            2.0 * (b * c - a * d),
            2.0 * (b * d + a * c),
        ],
        [
            2.0 * (b * c + a * d),
            a * a + c * c - b * b - d * d,
            2.0 * (c * d - a * b),
        ],
        [
            2.0 * (b * d - a * c),
            2.0 * (c * d + a * b),
            a * a + d * d - b * b - c * c,
        ],
    ]
}
