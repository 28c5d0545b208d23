//! MRC, with rows in the order in which they are stored.

use super::header::decimal;
use super::kind::Parser;
use super::orientation::Orientation;
use super::samples::Samples;
use super::{ByteSource, Header, ImageFile, Options, damaged};
use crate::error::{Result, fail};
use crate::index::Dtype;

const HEADER_BYTES: u64 = 1024;
const IMOD_STAMP: i32 = 1146047817;
const MODE_RGB: i32 = 16;
/// The 16 bits at byte 96 of a DeltaVision file.
const DELTAVISION_ID: u16 = 0xc0a0;

/// The header's fields, in words of four bytes. Most are the first of three.
mod word {
    pub(super) const COUNTS: usize = 0;
    pub(super) const MODE: usize = 3;
    pub(super) const FIRST_INDEXES: usize = 4;
    pub(super) const CELL_COUNTS: usize = 7;
    pub(super) const CELL_LENGTHS: usize = 10;
    /// The axes of the world that columns, rows and sections run along, from 1.
    pub(super) const WORLD_AXES: usize = 16;
    pub(super) const SPACE_GROUP: usize = 22;
    pub(super) const EXTENDED_BYTES: usize = 23;
    pub(super) const CREATOR: usize = 24;
    pub(super) const IMOD_STAMP: usize = 38;
    pub(super) const IMOD_FLAGS: usize = 39;
    pub(super) const ORIGIN: usize = 49;
    pub(super) const MACHINE_STAMP: usize = 53;
}

pub(super) const PARSER: Parser = Parser {
    name: "an MRC",
    format: Some("mrc"),
    endings: &[
        ".mrc", ".mrcs", ".rec", ".st", ".ali", ".preali", ".map", ".ccp4",
    ],
    may_start_with,
    recognises: |start| start.get(208..212) == Some(b"MAP ") && may_start_with(start),
    parse,
};

/// MRC has no magic at its start, but its mode, the fourth word, is small in one byte order or the other.
fn may_start_with(start: &[u8]) -> bool {
    matches!(start.get(12..16), None | Some([_, 0, 0, 0] | [0, 0, 0, _]))
}

struct Words {
    words: Vec<[u8; 4]>,
    big_endian: bool,
}

impl Words {
    fn read(source: &dyn ByteSource) -> Result<Self> {
        let words = source.bytes(0, HEADER_BYTES)?.as_chunks::<4>().0.to_vec();
        // The machine stamp is often missing or wrong, so small numbers decide where they can.
        let big_endian = match (words[word::MODE], words[word::WORLD_AXES]) {
            ([0, 0, 0, 1..=255], _) | ([0, ..], [0, 0, 0, 1..=255]) => true,
            ([1..=255, ..], _) | (_, [1..=255, ..]) => false,
            _ => words[word::MACHINE_STAMP][0] == 0x11,
        };
        Ok(Self { words, big_endian })
    }

    fn integer(&self, word: usize) -> i32 {
        if self.big_endian {
            i32::from_be_bytes(self.words[word])
        } else {
            i32::from_le_bytes(self.words[word])
        }
    }

    fn float(&self, word: usize) -> f32 {
        f32::from_bits(self.integer(word) as u32)
    }

    fn count(&self, word: usize) -> Result<u64> {
        u64::try_from(self.integer(word)).map_err(|_| damaged("a size in its header is negative"))
    }

    fn dtype(&self) -> Result<Dtype> {
        let has_unsigned_bytes =
            self.integer(word::IMOD_STAMP) == IMOD_STAMP && self.integer(word::IMOD_FLAGS) & 1 == 0;
        Ok(match self.integer(word::MODE) {
            0 if has_unsigned_bytes => Dtype::U8,
            0 => Dtype::I8,
            1 => Dtype::I16,
            2 => Dtype::F32,
            4 => Dtype::C64,
            6 => Dtype::U16,
            12 => Dtype::F16,
            MODE_RGB => Dtype::U8,
            mode => fail!(
                Unsupported,
                "MRC mode {mode} is not supported; save it in mode 0, 1, 2, 4, 6 or 12"
            ),
        })
    }

    fn is_deltavision(&self) -> bool {
        let [first, second, ..] = self.words[word::CREATOR];
        [[first, second], [second, first]].contains(&DELTAVISION_ID.to_le_bytes())
    }
}

fn parse(source: &dyn ByteSource, _: Options) -> Result<ImageFile> {
    let words = Words::read(source)?;
    let sections = words.count(word::COUNTS + 2)?;
    let per_volume = words.count(word::CELL_COUNTS + 2).unwrap_or(0);
    let is_volume_stack = (401..=630).contains(&words.integer(word::SPACE_GROUP))
        && per_volume > 0
        && sections.is_multiple_of(per_volume);
    let depth = if is_volume_stack {
        per_volume
    } else {
        sections.max(1)
    };
    let mut plane = vec![
        ("y", words.count(word::COUNTS + 1)?),
        ("x", words.count(word::COUNTS)?),
    ];
    if words.integer(word::MODE) == MODE_RGB {
        plane.push(("c", 3));
    }
    let pages = [("t", sections / depth), ("z", depth)];
    let mut header = Header::new(&pages, &plane, words.dtype()?);
    header.named_axes = is_volume_stack;
    place(&words, &mut header);
    if words.is_deltavision() && sections > 1 {
        header.warnings.push(
            "it is a DeltaVision file, whose channels and time points are not told apart; \
             all its sections are taken as z"
                .into(),
        );
    }
    let offset = HEADER_BYTES + words.count(word::EXTENDED_BYTES)?;
    Samples::plain(offset, words.big_endian).into_file(source, header)
}

fn place(words: &Words, header: &mut Header) {
    let world_axes = [0, 1, 2].map(|stored| match words.integer(word::WORLD_AXES + stored) {
        axis @ 1..=3 => axis as usize - 1,
        _ => stored,
    });
    for (stored, name) in ["x", "y", "z"].into_iter().enumerate() {
        let axis = world_axes[stored];
        let cell = f64::from(words.float(word::CELL_LENGTHS + axis));
        let step = as_meant(cell / f64::from(words.integer(word::CELL_COUNTS + axis)));
        let origin = decimal(words.float(word::ORIGIN + axis));
        let centre = if origin.is_normal() {
            origin
        } else {
            f64::from(words.integer(word::FIRST_INDEXES + stored)) * step
        };
        header.calibrate(name, step, centre, Some("angstrom"));
    }
    if world_axes != [0, 1, 2] {
        let direction = |axis: usize| (0..3).map(|part| f64::from(part == axis)).collect();
        header.orientation = Some(Orientation {
            directions: world_axes.map(direction).to_vec(),
        });
        let [columns, rows, sections] = world_axes.map(|axis| ["X", "Y", "Z"][axis]);
        header.warnings.push(format!(
            "its axes are swapped: columns run along {columns}, rows along {rows} and sections \
             along {sections}; they are taken in the file's order, as x, y and z"
        ));
    }
}

/// The shortest decimal within the rounding of a float32 size and of the cell made from it: 13.48,
/// not 13.4800005.
fn as_meant(step: f64) -> f64 {
    let mut decimals = (0..9).filter_map(|digits| format!("{step:.digits$e}").parse::<f64>().ok());
    decimals
        .find(|decimal| (decimal / step - 1.0).abs() <= f64::from(f32::EPSILON))
        .unwrap_or(step)
}

#[test]
fn a_voxel_size_comes_back_from_its_cell() {
    for size in [13.48, 2.31245, 9.999, 0.8275, 1.0, 2500.0] {
        for count in 1..300u16 {
            assert_eq!(
                as_meant(f64::from(size as f32 * f32::from(count)) / f64::from(count)),
                size
            );
        }
    }
}
