//! NIfTI-1 in one file, plain or gzipped. Time is its fourth axis and channels are its fifth.

use super::bytes::{Window, set_fields};
use super::calibration::{self, TimeUnit, WorldAxis, step_and_centre};
use super::frames::{Frames, stored_block_head};
use super::save::{Pages, Parsed};
use super::{
    Body, Contents, Layout, Names, PADDED_HEADER, PADDING, Roles, Samples, SaveRules, bool_as_uint8,
};
use crate::error::{Result, fail};
use crate::image::FileKind;
use crate::index::{Dtype, Unit};

const PLAIN: Layout = Layout {
    extension: "nii",
    names: Names::Volume,
    is_in_menu: false,
    holds_levels: false,
    may_be_empty: false,
    order,
    dtype: bool_as_uint8,
    body: Body::Plain,
    measure,
    compute,
    saves: SaveRules::Parsed(Parsed {
        kind: FileKind::Nifti,
        pages: Pages::ShapedWithOneTime,
        world_axes: Some(world_axes),
    }),
};

pub(super) static NIFTI: Layout = PLAIN;

/// The plain file as a row of gzip members, which readers join. One member would need a checksum
/// of the whole volume at its end, and a look at the file's tail would then decode every chunk.
pub(super) static GZIPPED_NIFTI: Layout = Layout {
    extension: "nii.gz",
    body: Body::Computed,
    measure: |contents| {
        measure(contents)?;
        Ok(gzip_members(contents)
            .end()
            .saturating_add(EMPTY_MEMBERS * EMPTY_MEMBER_BYTES))
    },
    compute: compute_gzipped,
    ..PLAIN
};

const HEADER_BYTES: usize = 348;
const INTENT_NONE: i16 = 0;
const INTENT_VECTOR: i16 = 1007;
const TRANSFORM_SCANNER: i16 = 1;
const MEMBER_HEAD: usize = 15;
const MEMBER_TAIL: usize = 8;
const EMPTY_MEMBER_BYTES: u64 = (MEMBER_HEAD + MEMBER_TAIL) as u64;
/// These pad the end of the gzipped file.
const EMPTY_MEMBERS: u64 = PADDING.div_ceil(EMPTY_MEMBER_BYTES);

/// Where the header's fields begin, by their names in the standard.
mod at {
    pub(super) const SIZEOF_HDR: usize = 0;
    pub(super) const DIM: usize = 40;
    pub(super) const INTENT_CODE: usize = 68;
    pub(super) const PIXDIM: usize = 76;
    pub(super) const VOX_OFFSET: usize = 108;
    pub(super) const XYZT_UNITS: usize = 123;
    pub(super) const QFORM_CODE: usize = 252;
    pub(super) const QUATERN_B: usize = 256;
    pub(super) const QOFFSET_X: usize = 268;
    pub(super) const SROW_X: usize = 280;
    pub(super) const MAGIC: usize = 344;
}

fn order(roles: &Roles) -> Vec<usize> {
    let mut order = Vec::from_iter(roles.channel);
    order.extend(roles.frames_then(&[roles.depth, roles.rows, roles.columns, roles.samples]));
    order
}

fn type_code(contents: &Contents) -> Result<i16> {
    Ok(match (contents.dtype, contents.samples()) {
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
    })
}

fn lengths(contents: &Contents) -> [u64; 5] {
    [
        contents.columns(),
        contents.rows(),
        contents.depth(),
        contents.frame_count(),
        contents.channel_count(),
    ]
}

fn measure(contents: &Contents) -> Result<u64> {
    type_code(contents)?;
    contents.check_lengths("NIfTI", &lengths(contents), i16::MAX as u64)?;
    Ok(PADDED_HEADER)
}

/// NIfTI's x and y grow the other way than those of ITK's world, in which saves are compared.
fn world_axes(contents: &Contents) -> Vec<WorldAxis> {
    let [x, y, z] = calibration::space_in(contents, None).map(|scale| step_and_centre(&scale).0);
    vec![
        WorldAxis::new(contents.columns(), -x),
        WorldAxis::new(contents.rows(), -y),
        WorldAxis::new(contents.depth(), z),
    ]
}

fn float(value: f64) -> [u8; 4] {
    (value as f32).to_le_bytes()
}

fn compute(contents: &Contents, offset: u64, out: &mut [u8], _: &dyn Samples) -> Result<()> {
    let roles = &contents.roles;
    let (rank, intent) = if roles.channel.is_some() {
        (5, INTENT_VECTOR)
    } else if !roles.frames.is_empty() {
        (4, INTENT_NONE)
    } else if roles.depth.is_some() {
        (3, INTENT_NONE)
    } else {
        (2, INTENT_NONE)
    };
    let [x, y, z, t, c] = lengths(contents).map(|length| length as i16);
    let bits = 8 * contents.dtype.size() as i16 * contents.samples() as i16;
    let kind = [intent, type_code(contents)?, bits];

    let header = &mut [0; HEADER_BYTES];
    set_fields(
        header,
        at::SIZEOF_HDR,
        &[(HEADER_BYTES as i32).to_le_bytes()],
    );
    set_fields(
        header,
        at::DIM,
        &[rank, x, y, z, t, c, 1, 1].map(i16::to_le_bytes),
    );
    set_fields(header, at::INTENT_CODE, &kind.map(i16::to_le_bytes));
    set_fields(header, at::VOX_OFFSET, &[float(PADDED_HEADER as f64)]);
    set_fields(header, at::MAGIC, &[*b"n+1\0"]);
    set_calibration(header, contents);
    Window::new(offset, out).put(0, header);
    Ok(())
}

/// Gives the same transform as a matrix (the sform) and as a rotation (the qform). Older ITK
/// rejects the matrix of very small voxels, and then needs the rotation.
fn set_calibration(header: &mut [u8], contents: &Contents) {
    let (unit, unit_code) = match calibration::length_unit(contents) {
        None => (None, 0),
        Some(Unit::Meter) => (Some(Unit::Meter), 1),
        Some(Unit::Millimeter | Unit::Centimeter) => (Some(Unit::Millimeter), 2),
        Some(Unit::Micrometer | Unit::Nanometer | Unit::Angstrom | Unit::Picometer) => {
            (Some(Unit::Micrometer), 3)
        }
    };
    let time = calibration::time(contents);
    let (time_factor, time_code) = match time.and_then(TimeUnit::of) {
        Some(TimeUnit::Hour) => (3600.0, 8),
        Some(TimeUnit::Minute) => (60.0, 8),
        Some(TimeUnit::Second) => (1.0, 8),
        Some(TimeUnit::Millisecond) => (1.0, 16),
        Some(TimeUnit::Microsecond) => (1.0, 24),
        None => (1.0, 0),
    };
    header[at::XYZT_UNITS] = unit_code | time_code;
    let interval = time.map_or(1.0, |time| time.step.abs() * time_factor);
    let space = calibration::space_in(contents, unit).map(|scale| step_and_centre(&scale));
    let [x, y, z] = space.map(|(step, _)| step);

    // A half turn about one axis reverses the other two, and `qfac` reverses z once more.
    let quaternion = match (x < 0.0, y < 0.0) {
        (false, false) => [0.0, 0.0, 0.0],
        (false, true) => [1.0, 0.0, 0.0],
        (true, false) => [0.0, 1.0, 0.0],
        (true, true) => [0.0, 0.0, 1.0],
    };
    let qfac = x.signum() * y.signum() * z.signum();
    let pixdim = [qfac, x.abs(), y.abs(), z.abs(), interval, 1.0, 1.0, 1.0];
    set_fields(header, at::PIXDIM, &pixdim.map(float));
    set_fields(
        header,
        at::QFORM_CODE,
        &[TRANSFORM_SCANNER.to_le_bytes(); 2],
    );
    set_fields(header, at::QUATERN_B, &quaternion.map(float));
    set_fields(
        header,
        at::QOFFSET_X,
        &space.map(|(_, centre)| float(centre)),
    );
    for (axis, (step, centre)) in space.into_iter().enumerate() {
        let mut row = [0.0, 0.0, 0.0, centre];
        row[axis] = step;
        set_fields(header, at::SROW_X + 16 * axis, &row.map(float));
    }
}

fn gzip_members(contents: &Contents) -> Frames<MEMBER_HEAD, MEMBER_TAIL> {
    Frames {
        start: 0,
        stream_len: contents.voxel_bytes.saturating_add(PADDED_HEADER),
        head: |len| {
            // Deflate, with no name and no time, made on Unix.
            let mut head = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0];
            head[10..].copy_from_slice(&stored_block_head(len, true));
            head
        },
        tail: |_, payload| {
            let mut tail = [0; MEMBER_TAIL];
            let fields = [crc32fast::hash(payload), payload.len() as u32];
            set_fields(&mut tail, 0, &fields.map(u32::to_le_bytes));
            tail
        },
    }
}

fn compute_gzipped(
    contents: &Contents,
    offset: u64,
    out: &mut [u8],
    samples: &dyn Samples,
) -> Result<()> {
    let (members, mut window) = (gzip_members(contents), Window::new(offset, out));
    // The tail of an empty member is zeros, which the window holds already.
    for number in window.records(members.end(), EMPTY_MEMBER_BYTES, EMPTY_MEMBERS) {
        window.put(
            members.end() + number * EMPTY_MEMBER_BYTES,
            &(members.head)(0),
        );
    }
    members.fill(&mut window, |offset, out| {
        let in_header = PADDED_HEADER.saturating_sub(offset).min(out.len() as u64);
        let (header, voxels) = out.split_at_mut(in_header as usize);
        compute(contents, offset, header, samples)?;
        samples.read_bytes(offset.saturating_sub(PADDED_HEADER), voxels)
    })
}
