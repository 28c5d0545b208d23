//! NIfTI-1 in one file. Time is its fourth axis and channels are its fifth.

use super::calibration::{step_and_centre, time_symbol};
use super::{Contents, PADDED_HEADER, put};
use crate::error::{Result, fail};
use crate::index::{Dtype, Unit};

const HEADER_BYTES: usize = 348;
const INTENT_VECTOR: i16 = 1007;
const TRANSFORM_SCANNER: i16 = 1;

fn type_code(contents: &Contents) -> Result<i16> {
    Ok(
        match (contents.dtype, contents.length(contents.roles.samples)) {
            (Dtype::U8, 3) => 128,
            (Dtype::U8, 4) => 2304,
            (dtype, 2..) => fail!(
                Unsupported,
                "NIfTI's colour is uint8, not {dtype}; leave rgb out of the view"
            ),
            (Dtype::U8, _) => 2,
            (Dtype::I16, _) => 4,
            (Dtype::I32, _) => 8,
            (Dtype::F32, _) => 16,
            (Dtype::C64, _) => 32,
            (Dtype::F64, _) => 64,
            (Dtype::I8, _) => 256,
            (Dtype::U16, _) => 512,
            (Dtype::U32, _) => 768,
            (Dtype::I64, _) => 1024,
            (Dtype::U64, _) => 1280,
            (Dtype::C128, _) => 1792,
            (Dtype::F16 | Dtype::Bool, _) => return contents.refuse_dtype("NIfTI"),
        },
    )
}

fn lengths(contents: &Contents) -> [u64; 5] {
    let roles = &contents.roles;
    let [x, y, z, c] =
        [roles.columns, roles.rows, roles.depth, roles.channel].map(|axis| contents.length(axis));
    [x, y, z, contents.frame_count(), c]
}

pub(super) fn check(contents: &Contents) -> Result<()> {
    type_code(contents)?;
    lengths(contents)
        .into_iter()
        .try_for_each(|length| contents.check_length("NIfTI", length, i16::MAX as u64))
}

pub(super) fn header(contents: &Contents) -> Vec<u8> {
    let roles = &contents.roles;
    let rank: i16 = match (roles.channel, roles.frames.len(), roles.depth) {
        (Some(_), ..) => 5,
        (_, 1.., _) => 4,
        (.., Some(_)) => 3,
        _ => 2,
    };
    let (unit, unit_code) = match contents.length_unit() {
        None => (None, 0),
        Some(Unit::Meter) => (Some(Unit::Meter), 1),
        Some(Unit::Millimeter | Unit::Centimeter) => (Some(Unit::Millimeter), 2),
        Some(_) => (Some(Unit::Micrometer), 3),
    };
    let (time_factor, time_code) = match contents.time().and_then(time_symbol) {
        Some("h") => (3600.0, 8),
        Some("min") => (60.0, 8),
        Some("s") => (1.0, 8),
        Some("ms") => (1.0, 16),
        Some("µs") => (1.0, 24),
        _ => (1.0, 0),
    };
    let interval = contents
        .time()
        .map_or(1.0, |time| time.step.abs() * time_factor);
    let space = contents.space_in(unit).map(|scale| step_and_centre(&scale));
    let float = |value: f64| (value as f32).to_le_bytes();
    let bits = 8 * contents.dtype.size() as i16 * contents.length(roles.samples) as i16;
    let intent = if roles.channel.is_some() {
        INTENT_VECTOR
    } else {
        0
    };

    let mut header = vec![0; HEADER_BYTES];
    put(&mut header, 0, [(HEADER_BYTES as i32).to_le_bytes()]);
    put(
        &mut header,
        40,
        [rank, 1, 1, 1, 1, 1, 1, 1].map(i16::to_le_bytes),
    );
    put(
        &mut header,
        42,
        lengths(contents).map(|length| (length as i16).to_le_bytes()),
    );
    put(
        &mut header,
        68,
        [intent, type_code(contents).unwrap_or_default(), bits].map(i16::to_le_bytes),
    );
    put(
        &mut header,
        76,
        [
            1.0, space[0].0, space[1].0, space[2].0, interval, 1.0, 1.0, 1.0,
        ]
        .map(|x| float(x.abs())),
    );
    put(&mut header, 108, [float(PADDED_HEADER as f64)]);
    header[123] = unit_code | time_code;
    put(&mut header, 254, [TRANSFORM_SCANNER.to_le_bytes()]);
    for (axis, (step, centre)) in space.into_iter().enumerate() {
        let mut row = [0.0, 0.0, 0.0, centre];
        row[axis] = step;
        put(&mut header, 280 + 16 * axis, row.map(float));
    }
    put(&mut header, 344, [*b"n+1\0"]);
    header
}
