//! NRRD with an attached header, padded with an empty comment.

use super::bytes::{Window, padded_text, spaced};
use super::calibration::{self, label, number};
use super::save::{Pages, Parsed};
use super::{
    Body, Contents, Layout, Names, PADDED_HEADER, Roles, Samples, SaveRules, bool_as_uint8,
};
use crate::error::{Result, fail};
use crate::image::FileKind;
use crate::index::Dtype;

pub(super) static NRRD: Layout = Layout {
    extension: "nrrd",
    names: Names::Volume,
    is_in_menu: false,
    holds_levels: false,
    may_be_empty: false,
    order: Roles::unchanged,
    dtype: bool_as_uint8,
    body: Body::Plain,
    measure,
    compute,
    saves: SaveRules::Parsed(Parsed {
        kind: FileKind::Nrrd,
        pages: Pages::ShapedWithChannelsAnywhere,
        world_axes: Some(calibration::world_axes),
    }),
};

/// The most axes that NRRD's space can have.
const MAX_SPACE_RANK: usize = 8;

fn type_name(contents: &Contents) -> Result<&'static str> {
    Ok(match contents.dtype {
        Dtype::F32 => "float",
        Dtype::F64 => "double",
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => contents.dtype.name(),
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => contents.dtype.name(),
        Dtype::Bool | Dtype::F16 | Dtype::C64 | Dtype::C128 => {
            return contents.refuse_dtype("NRRD");
        }
    })
}

fn measure(contents: &Contents) -> Result<u64> {
    let rank = contents.axes_but_channels().len();
    if !(1..=MAX_SPACE_RANK).contains(&rank) {
        fail!(
            Unsupported,
            "NRRD holds 1 to {MAX_SPACE_RANK} axes besides channels, not {rank}; use .npy"
        );
    }
    type_name(contents)?;
    Ok(PADDED_HEADER)
}

fn compute(contents: &Contents, offset: u64, out: &mut [u8], _: &dyn Samples) -> Result<()> {
    // Time is an axis of the space, because ITK takes only one axis outside it.
    let (image, space) = (&contents.image, contents.axes_but_channels());
    let axes = || contents.order.iter().rev().copied();
    let origin = space
        .iter()
        .map(|&axis| calibration::along(contents, axis).1);
    let directions = axes().map(|axis| direction(contents, &space, axis));
    let mut lines = vec![
        "NRRD0004".into(),
        format!("type: {}", type_name(contents)?),
        format!("dimension: {}", image.shape.len()),
        format!("space dimension: {}", space.len()),
        format!("sizes: {}", spaced(axes().map(|axis| image.shape[axis]))),
        format!("space directions: {}", spaced(directions)),
        format!("space origin: {}", vector(origin)),
        format!(
            "kinds: {}",
            spaced(axes().map(|axis| kind(contents, &space, axis)))
        ),
        format!(
            "labels: {}",
            spaced(axes().map(|axis| quoted(&image.axes[axis].name)))
        ),
        "endian: little".into(),
        "encoding: raw".into(),
    ];
    let units: Vec<_> = space.iter().map(|&axis| unit(contents, axis)).collect();
    if units.iter().any(Option::is_some) {
        let units = units.iter().map(|unit| quoted(unit.unwrap_or_default()));
        lines.push(format!("space units: {}", spaced(units)));
    }
    // Bio-Formats is slow over each line, so the padding is a single one.
    let header = padded_text(lines.join("\n") + "\n", b'#', PADDED_HEADER as usize, "\n");
    Window::new(offset, out).put(0, &header);
    Ok(())
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", label(text, |_| "_".into()))
}

fn vector(parts: impl Iterator<Item = f64>) -> String {
    format!("({})", parts.map(number).collect::<Vec<_>>().join(","))
}

fn direction(contents: &Contents, space: &[usize], axis: usize) -> String {
    if !space.contains(&axis) {
        return "none".into();
    }
    let (step, _) = calibration::along(contents, axis);
    vector(
        space
            .iter()
            .map(|&other| if other == axis { step } else { 0.0 }),
    )
}

fn kind(contents: &Contents, space: &[usize], axis: usize) -> &'static str {
    if space.contains(&axis) {
        "domain"
    } else if contents.roles.samples != Some(axis) {
        "list"
    } else if contents.samples() == 3 {
        "RGB-color"
    } else {
        "RGBA-color"
    }
}

/// The image's one unit of length, or else the axis's own unit.
fn unit(contents: &Contents, axis: usize) -> Option<&str> {
    let scale = calibration::scale(contents, Some(axis))?;
    match scale.length_unit().and(calibration::length_unit(contents)) {
        Some(unit) => Some(unit.symbol()),
        None => scale.unit.as_deref(),
    }
}
