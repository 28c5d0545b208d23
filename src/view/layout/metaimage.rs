//! MetaImage (`.mha`), padded with blank lines. Its channels are interleaved.

use super::bytes::{Window, padded_text, spaced};
use super::calibration::{self, number};
use super::save::{Pages, Parsed};
use super::{
    Body, Contents, Layout, Names, PADDED_HEADER, Roles, Samples, SaveRules, bool_as_uint8,
};
use crate::error::{Result, fail};
use crate::image::FileKind;
use crate::index::Dtype;

pub(super) static METAIMAGE: Layout = Layout {
    extension: "mha",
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
        kind: FileKind::MetaImage,
        pages: Pages::Shaped,
        world_axes: Some(calibration::world_axes),
    }),
};

const MAX_DIMENSIONS: usize = 10;
const BLANK_LINE_BYTES: usize = 128;

fn order(roles: &Roles) -> Vec<usize> {
    roles.frames_then(&[
        roles.depth,
        roles.rows,
        roles.columns,
        roles.channel,
        roles.samples,
    ])
}

fn type_name(contents: &Contents) -> Result<&'static str> {
    Ok(match contents.dtype {
        Dtype::U8 => "MET_UCHAR",
        Dtype::U16 => "MET_USHORT",
        Dtype::U32 => "MET_UINT",
        Dtype::U64 => "MET_ULONG_LONG",
        Dtype::I8 => "MET_CHAR",
        Dtype::I16 => "MET_SHORT",
        Dtype::I32 => "MET_INT",
        Dtype::I64 => "MET_LONG_LONG",
        Dtype::F32 => "MET_FLOAT",
        Dtype::F64 => "MET_DOUBLE",
        Dtype::Bool | Dtype::F16 | Dtype::C64 | Dtype::C128 => {
            return contents.refuse_dtype("MetaImage");
        }
    })
}

fn measure(contents: &Contents) -> Result<u64> {
    let rank = contents.axes_but_channels().len();
    if !(1..=MAX_DIMENSIONS).contains(&rank) {
        fail!(
            Unsupported,
            "MetaImage holds 1 to {MAX_DIMENSIONS} axes besides channels, not {rank}; use .npy"
        );
    }
    type_name(contents)?;
    contents.check_lengths("MetaImage", &contents.image.shape, i32::MAX as u64)?;
    Ok(PADDED_HEADER)
}

fn compute(contents: &Contents, offset: u64, out: &mut [u8], _: &dyn Samples) -> Result<()> {
    let axes = contents.axes_but_channels();
    let (mut directions, mut centres, mut spacings) = (Vec::new(), Vec::new(), Vec::new());
    for &axis in &axes {
        let (step, centre) = calibration::along(contents, axis);
        directions.extend(
            axes.iter()
                .map(|&other| if other == axis { step.signum() } else { 0.0 }),
        );
        centres.push(number(centre));
        spacings.push(number(step.abs()));
    }
    let sizes = axes.iter().map(|&axis| contents.image.shape[axis]);
    let channels = contents.channel_count() * contents.samples();
    let mut lines = vec![
        "ObjectType = Image".into(),
        format!("NDims = {}", axes.len()),
        "BinaryData = True".into(),
        "BinaryDataByteOrderMSB = False".into(),
        "CompressedData = False".into(),
        format!("TransformMatrix = {}", spaced(directions)),
        format!("Offset = {}", spaced(centres)),
        format!("ElementSpacing = {}", spaced(spacings)),
        format!("DimSize = {}", spaced(sizes)),
        format!("ElementNumberOfChannels = {channels}"),
        format!("ElementType = {}", type_name(contents)?),
    ];
    if let Some(unit) = calibration::length_unit(contents) {
        lines.push(format!("Unit = {}", unit.symbol()));
    }
    let fields = lines.join("\n") + "\n";
    let header = padded_text(fields, b' ', BLANK_LINE_BYTES, "ElementDataFile = LOCAL\n");
    Window::new(offset, out).put(0, &header);
    Ok(())
}
