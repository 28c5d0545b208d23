//! MRC2014. An empty extended header is the padding.

use super::calibration::step_and_centre;
use super::{Contents, PADDED_HEADER, put};
use crate::error::{Result, fail};
use crate::index::{Dtype, Unit};

fn mode(contents: &Contents) -> Result<i32> {
    Ok(match contents.dtype {
        Dtype::I8 => 0,
        Dtype::I16 => 1,
        Dtype::F32 => 2,
        Dtype::C64 => 4,
        Dtype::U16 => 6,
        Dtype::F16 => 12,
        _ => return contents.refuse_dtype("MRC"),
    })
}

fn counts(contents: &Contents) -> [u64; 3] {
    [
        contents.length(contents.roles.columns),
        contents.length(contents.roles.rows),
        contents.plane_count(),
    ]
}

pub(super) fn check(contents: &Contents) -> Result<()> {
    if contents.image.rgb {
        fail!(
            Unsupported,
            "MRC has no colour; leave rgb out of the view, or use .tif"
        );
    }
    mode(contents)?;
    counts(contents)
        .into_iter()
        .try_for_each(|count| contents.check_length("MRC", count, i32::MAX as u64))
}

pub(super) fn header(contents: &Contents) -> Vec<u8> {
    let counts = counts(contents).map(|count| count as i32);
    let cell = [
        counts[0],
        counts[1],
        contents.length(contents.roles.depth) as i32,
    ];
    let space_group: i32 = match contents.roles.depth {
        None => 0,
        Some(_) if cell[2] == counts[2] => 1,
        Some(_) => 401,
    };
    let mut header = vec![0; 1024];
    put(&mut header, 0, counts.map(i32::to_le_bytes));
    put(&mut header, 12, mode(contents).map(i32::to_le_bytes));
    put(&mut header, 28, cell.map(i32::to_le_bytes));
    // MRC's lengths are Angstrom, so without a unit the cell stays 0, which means unknown.
    if contents.length_unit().is_some() {
        let space = contents.space_in(Some(Unit::Angstrom));
        for (axis, scale) in space.into_iter().enumerate() {
            let (step, centre) =
                step_and_centre(&scale.filter(|scale| scale.length_unit().is_some()));
            put(
                &mut header,
                40 + 4 * axis,
                [((step.abs() * f64::from(cell[axis])) as f32).to_le_bytes()],
            );
            put(
                &mut header,
                196 + 4 * axis,
                (step > 0.0).then(|| (centre as f32).to_le_bytes()),
            );
        }
    }
    put(&mut header, 52, [90f32; 3].map(f32::to_le_bytes));
    put(&mut header, 64, [1, 2, 3].map(i32::to_le_bytes));
    // A maximum below the minimum, a mean below both and a negative deviation mean "not determined".
    put(&mut header, 76, [0.0, -1.0, -2.0].map(f32::to_le_bytes));
    put(&mut header, 216, [(-1f32).to_le_bytes()]);
    put(
        &mut header,
        88,
        [space_group, PADDED_HEADER as i32 - 1024].map(i32::to_le_bytes),
    );
    put(&mut header, 104, [*b"MRCO", 20141i32.to_le_bytes()]);
    put(&mut header, 208, [*b"MAP ", [0x44, 0x44, 0, 0]]);
    header
}
