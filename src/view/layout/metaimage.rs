//! MetaImage (`.mha`), padded with blank lines. Its channels are interleaved.

use super::calibration::number;
use super::{Contents, padded_text, spaced};
use crate::error::{Result, fail};
use crate::index::Dtype;

const MAX_DIMENSIONS: usize = 10;

fn type_name(contents: &Contents) -> Result<&'static str> {
    Ok(match contents.dtype {
        Dtype::U8 => "UCHAR",
        Dtype::U16 => "USHORT",
        Dtype::U32 => "UINT",
        Dtype::U64 => "ULONG_LONG",
        Dtype::I8 => "CHAR",
        Dtype::I16 => "SHORT",
        Dtype::I32 => "INT",
        Dtype::I64 => "LONG_LONG",
        Dtype::F32 => "FLOAT",
        Dtype::F64 => "DOUBLE",
        _ => return contents.refuse_dtype("MetaImage"),
    })
}

pub(super) fn check(contents: &Contents) -> Result<()> {
    let axes = contents.axes_but_channels();
    if !(1..=MAX_DIMENSIONS).contains(&axes.len()) {
        fail!(
            Unsupported,
            "MetaImage holds 1 to {MAX_DIMENSIONS} axes besides channels, not {}; use .npy",
            axes.len()
        );
    }
    type_name(contents)?;
    contents
        .image
        .shape
        .iter()
        .try_for_each(|&length| contents.check_length("MetaImage", length, i32::MAX as u64))
}

pub(super) fn header(contents: &Contents) -> Vec<u8> {
    let axes = contents.axes_but_channels();
    let (steps, centres): (Vec<_>, Vec<_>) = axes
        .iter()
        .map(|&axis| contents.step_and_centre(axis))
        .unzip();
    let directions = steps.iter().enumerate().flat_map(|(row, step)| {
        (0..steps.len()).map(move |column| if row == column { step.signum() } else { 0.0 })
    });
    let channels =
        contents.length(contents.roles.channel) * contents.length(contents.roles.samples);
    let mut fields = vec![
        ("ObjectType", "Image".into()),
        ("NDims", axes.len().to_string()),
        ("BinaryData", "True".into()),
        ("BinaryDataByteOrderMSB", "False".into()),
        ("CompressedData", "False".into()),
        ("TransformMatrix", spaced(directions)),
        ("Offset", spaced(centres.into_iter().map(number))),
        (
            "ElementSpacing",
            spaced(steps.iter().map(|step| number(step.abs()))),
        ),
        (
            "DimSize",
            spaced(axes.iter().map(|&axis| contents.image.shape[axis])),
        ),
        ("ElementNumberOfChannels", channels.to_string()),
        (
            "ElementType",
            format!("MET_{}", type_name(contents).unwrap_or_default()),
        ),
    ];
    fields.extend(
        contents
            .length_unit()
            .map(|unit| ("Unit", unit.symbol().into())),
    );
    let lines = fields
        .iter()
        .map(|(key, value)| format!("{key} = {value}\n"))
        .collect();
    padded_text(lines, b' ', "ElementDataFile = LOCAL\n")
}
