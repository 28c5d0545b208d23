//! MRC2014. An empty extended header is the padding.

use super::bytes::{Window, set_fields};
use super::calibration::{self, step_and_centre};
use super::save::{Pages, Parsed};
use super::{Body, Contents, Layout, Names, PADDED_HEADER, Roles, Samples, SaveRules};
use crate::error::{Result, fail};
use crate::image::FileKind;
use crate::index::{Dtype, Unit};
use crate::view::statistics::Statistics;

const VOLUME: Layout = Layout {
    extension: "mrc",
    names: Names::VolumeAndSlices { term: "mrc" },
    is_in_menu: false,
    holds_levels: false,
    may_be_empty: false,
    order,
    dtype,
    body: Body::Plain,
    measure,
    compute: |contents, offset, out, samples| {
        let depth = contents.roles.depth.map(|_| contents.depth());
        compute(contents, depth, offset, out, samples)
    },
    saves: saves(Pages::Sections),
};

pub(super) static MRC: Layout = VOLUME;

/// RELION takes the sections of an `.mrcs` for separate images.
pub(super) static MRC_STACK: Layout = Layout {
    extension: "mrcs",
    names: Names::Volume,
    compute: |contents, offset, out, samples| compute(contents, None, offset, out, samples),
    saves: saves(Pages::Images),
    ..VOLUME
};

const fn saves(pages: Pages) -> SaveRules {
    SaveRules::Parsed(Parsed {
        kind: FileKind::Mrc,
        pages,
        world_axes: None,
    })
}

const HEADER_BYTES: usize = 1024;
const IMOD_STAMP: i32 = 1146047817;
const IMOD_SIGNED_BYTES: i32 = 1;
// The space group says what the sections are.
const IMAGE_STACK: i32 = 0;
const ONE_VOLUME: i32 = 1;
const VOLUME_STACK: i32 = 401;

/// Where the header's fields begin, by their names in the standard.
mod at {
    pub(super) const NX: usize = 0;
    pub(super) const MODE: usize = 12;
    pub(super) const MX: usize = 28;
    pub(super) const CELLA: usize = 40;
    pub(super) const CELLB: usize = 52;
    pub(super) const MAPC: usize = 64;
    pub(super) const DMIN: usize = 76;
    pub(super) const ISPG: usize = 88;
    pub(super) const EXTTYP: usize = 104;
    pub(super) const IMOD_STAMP: usize = 152;
    pub(super) const ORIGIN: usize = 196;
    pub(super) const MAP: usize = 208;
    pub(super) const RMS: usize = 216;
}

fn order(roles: &Roles) -> Vec<usize> {
    roles.frames_then(&[
        roles.channel,
        roles.depth,
        roles.rows,
        roles.columns,
        roles.samples,
    ])
}

fn dtype(dtype: Dtype) -> Dtype {
    match dtype {
        // Programs disagree on whether MRC's bytes are signed.
        Dtype::U8 => Dtype::U16,
        Dtype::Bool => Dtype::I8,
        dtype => dtype,
    }
}

fn mode(contents: &Contents) -> Result<i32> {
    Ok(match contents.dtype {
        Dtype::I8 => 0,
        Dtype::I16 => 1,
        Dtype::F32 => 2,
        Dtype::C64 => 4,
        Dtype::U16 => 6,
        Dtype::F16 => 12,
        // `dtype` has widened the first two.
        Dtype::Bool
        | Dtype::U8
        | Dtype::U32
        | Dtype::U64
        | Dtype::I32
        | Dtype::I64
        | Dtype::F64
        | Dtype::C128 => return contents.refuse_dtype("MRC"),
    })
}

fn counts(contents: &Contents) -> [u64; 3] {
    [contents.columns(), contents.rows(), contents.plane_count()]
}

fn measure(contents: &Contents) -> Result<u64> {
    if contents.image.rgb {
        fail!(
            Unsupported,
            "MRC has no colour; leave rgb out of the view, or use .tif"
        );
    }
    mode(contents)?;
    contents.check_lengths("MRC", &counts(contents), i32::MAX as u64)?;
    Ok(PADDED_HEADER)
}

/// `depth` is the number of sections in each volume, or `None` if they are separate images.
fn compute(
    contents: &Contents,
    depth: Option<u64>,
    offset: u64,
    out: &mut [u8],
    samples: &dyn Samples,
) -> Result<()> {
    if offset >= HEADER_BYTES as u64 {
        return Ok(());
    }
    let counts = counts(contents).map(|count| count as i32);
    let cell = [counts[0], counts[1], depth.unwrap_or(1) as i32];
    let space_group = match depth {
        None => IMAGE_STACK,
        Some(_) if cell[2] == counts[2] => ONE_VOLUME,
        Some(_) => VOLUME_STACK,
    };
    let extended_bytes = PADDED_HEADER as i32 - HEADER_BYTES as i32;

    let header = &mut [0; HEADER_BYTES];
    set_fields(header, at::NX, &counts.map(i32::to_le_bytes));
    set_fields(header, at::MODE, &[mode(contents)?.to_le_bytes()]);
    set_fields(header, at::MX, &cell.map(i32::to_le_bytes));
    set_fields(header, at::CELLB, &[90f32.to_le_bytes(); 3]);
    set_fields(header, at::MAPC, &[1, 2, 3].map(i32::to_le_bytes));
    set_fields(
        header,
        at::ISPG,
        &[space_group, extended_bytes].map(i32::to_le_bytes),
    );
    set_fields(header, at::EXTTYP, &[*b"MRCO", 20141i32.to_le_bytes()]);
    set_fields(header, at::MAP, &[*b"MAP ", [0x44, 0x44, 0, 0]]);
    set_calibration(header, contents, cell);
    let estimate = if contents.image.has_statistics {
        samples.statistics()?
    } else {
        None
    };
    set_statistics(header, contents, estimate);
    Window::new(offset, out).put(0, header);
    Ok(())
}

/// MRC's lengths are Angstrom, so without a unit the cell stays 0, which means unknown.
fn set_calibration(header: &mut [u8], contents: &Contents, cell: [i32; 3]) {
    if calibration::length_unit(contents).is_none() {
        return;
    }
    let space = calibration::space_in(contents, Some(Unit::Angstrom));
    for (axis, scale) in space.into_iter().enumerate() {
        let (step, centre) = step_and_centre(&scale.filter(|scale| scale.length_unit().is_some()));
        let length = step.abs() * f64::from(cell[axis]);
        set_fields(
            header,
            at::CELLA + 4 * axis,
            &[(length as f32).to_le_bytes()],
        );
        if step > 0.0 {
            set_fields(
                header,
                at::ORIGIN + 4 * axis,
                &[(centre as f32).to_le_bytes()],
            );
        }
    }
}

fn set_statistics(header: &mut [u8], contents: &Contents, estimate: Option<Statistics>) {
    // A maximum below the minimum, a mean below both and a negative deviation mean "not determined".
    let mut values = match estimate {
        Some(each) => [each.minimum, each.maximum, each.mean, each.deviation],
        None => [0.0, -1.0, -2.0, -1.0],
    };
    if contents.image.dtype == Dtype::I8 {
        // IMOD takes bytes for signed if this flag says so, and ITK if the minimum is negative.
        let flag = [IMOD_STAMP, IMOD_SIGNED_BYTES];
        set_fields(header, at::IMOD_STAMP, &flag.map(i32::to_le_bytes));
        match estimate {
            Some(_) => values[0] = values[0].min(-1.0),
            None => values = [-128.0, 127.0, -129.0, -1.0],
        }
    }
    let [minimum, maximum, mean, deviation] = values.map(|value| (value as f32).to_le_bytes());
    set_fields(header, at::DMIN, &[minimum, maximum, mean]);
    set_fields(header, at::RMS, &[deviation]);
}
