//! MRC, with rows in the order in which they are stored.

use std::io::{Read, Seek};

use super::{Body, Header, Input, damaged};
use crate::error::{Result, fail};
use crate::index::Dtype;

const HEADER_BYTES: u64 = 1024;
const IMOD_STAMP: i32 = 1146047817;
const MODE_RGB: i32 = 16;

/// MRC has no magic at its start, but its mode, the fourth word, is small in one byte order or the other.
pub(super) fn check_start(start: &[u8]) -> Result<()> {
    if start
        .get(12..16)
        .is_some_and(|mode| !matches!(mode, [_, 0, 0, 0] | [0, 0, 0, _]))
    {
        fail!(
            Corrupt,
            "it is not an MRC file; save it in the format that its name says"
        );
    }
    Ok(())
}

/// The shortest decimal within the rounding of a float32 size and of the cell made from it: 13.48, not 13.4800005.
fn as_meant(step: f64) -> f64 {
    let mut decimals = (0..9).filter_map(|digits| format!("{step:.digits$e}").parse::<f64>().ok());
    decimals
        .find(|decimal| (decimal / step - 1.0).abs() <= f64::from(f32::EPSILON))
        .unwrap_or(step)
}

pub(super) fn open<R: Read + Seek>(input: &mut Input<R>) -> Result<(Header, Body)> {
    let bytes = input.bytes(0, HEADER_BYTES)?;
    let words = bytes.as_chunks::<4>().0;
    // The machine stamp is often missing or wrong, so small numbers decide: the mode and the columns' axis.
    let big_endian = match (words[3], words[16]) {
        ([0, 0, 0, 1..=255], _) | ([0, ..], [0, 0, 0, 1..=255]) => true,
        ([1..=255, ..], _) | (_, [1..=255, ..]) => false,
        _ => bytes[212] == 0x11,
    };
    let integer = |word: usize| {
        if big_endian {
            i32::from_be_bytes(words[word])
        } else {
            i32::from_le_bytes(words[word])
        }
    };
    let float = |word: usize| f32::from_bits(integer(word) as u32);
    let count = |word: usize| {
        u64::try_from(integer(word)).map_err(|_| damaged("a size in its header is negative"))
    };
    let dtype = match integer(3) {
        0 if integer(38) == IMOD_STAMP && integer(39) & 1 == 0 => Dtype::U8,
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
    };
    let (sections, per_volume) = (count(2)?, count(9).unwrap_or(0));
    let is_volume_stack =
        (401..=630).contains(&integer(22)) && per_volume > 0 && sections % per_volume == 0;
    let depth = if is_volume_stack {
        per_volume
    } else {
        sections.max(1)
    };
    let mut plane = vec![("y", count(1)?), ("x", count(0)?)];
    plane.extend((integer(3) == MODE_RGB).then_some(("c", 3)));
    let mut header = Header::new(&[("t", sections / depth), ("z", depth)], &plane, dtype);
    header.named_axes = is_volume_stack;
    for (stored, name) in ["x", "y", "z"].into_iter().enumerate() {
        let axis = if let axis @ 1..=3 = integer(16 + stored) {
            axis as usize - 1
        } else {
            stored
        };
        let step = as_meant(f64::from(float(10 + axis)) / f64::from(integer(7 + axis)));
        let origin = float(49 + axis).to_string().parse().unwrap_or(f64::NAN);
        let centre = if origin.is_normal() {
            origin
        } else {
            f64::from(integer(4 + stored)) * step
        };
        header.calibrate(name, step, centre, Some("angstrom"));
    }
    Ok((
        header,
        Body::Plain {
            offset: HEADER_BYTES + count(23)?,
            big_endian,
        },
    ))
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
