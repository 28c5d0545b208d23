//! NRRD with an attached header, padded with empty comments.

use super::calibration::{label, number};
use super::{Contents, padded_text, spaced};
use crate::error::{Result, fail};
use crate::index::Dtype;

/// The most axes that NRRD's space can have.
const MAX_SPACE_RANK: usize = 8;

fn type_name(contents: &Contents) -> Result<&'static str> {
    Ok(match contents.dtype {
        Dtype::F32 => "float",
        Dtype::F64 => "double",
        dtype if matches!(dtype.kind(), 'i' | 'u') => dtype.name(),
        _ => return contents.refuse_dtype("NRRD"),
    })
}

pub(super) fn check(contents: &Contents) -> Result<()> {
    let rank = contents.axes_but_channels().len();
    if !(1..=MAX_SPACE_RANK).contains(&rank) {
        fail!(
            Unsupported,
            "NRRD holds 1 to {MAX_SPACE_RANK} axes besides channels, not {rank}; use .npy"
        );
    }
    type_name(contents).map(drop)
}

/// Time is an axis of the space, because ITK takes only one axis outside it.
pub(super) fn header(contents: &Contents) -> Vec<u8> {
    let (image, space) = (&contents.image, contents.axes_but_channels());
    let axes = || contents.order.iter().rev().copied();
    let quoted = |text: &str| format!("\"{}\"", label(text, |_| "_".into()));
    let vector = |part: &dyn Fn(usize) -> f64| {
        format!(
            "({})",
            space
                .iter()
                .map(|&axis| number(part(axis)))
                .collect::<Vec<_>>()
                .join(",")
        )
    };
    let direction = |axis| match space.contains(&axis) {
        true => vector(&|other| {
            if other == axis {
                contents.step_and_centre(axis).0
            } else {
                0.0
            }
        }),
        false => "none".into(),
    };
    let kind = |axis| match image.shape[axis] {
        _ if space.contains(&axis) => "domain",
        3 if contents.roles.samples == Some(axis) => "RGB-color",
        4 if contents.roles.samples == Some(axis) => "RGBA-color",
        _ => "list",
    };
    let unit = |&axis: &usize| {
        let scale = contents.scale(Some(axis))?;
        scale
            .length_unit()
            .and(contents.length_unit())
            .map(|unit| unit.symbol())
            .or(scale.unit.as_deref())
    };
    let mut fields = vec![
        ("type", type_name(contents).unwrap_or_default().into()),
        ("dimension", image.shape.len().to_string()),
        ("space dimension", space.len().to_string()),
        ("sizes", spaced(axes().map(|axis| image.shape[axis]))),
        ("space directions", spaced(axes().map(direction))),
        (
            "space origin",
            vector(&|axis| contents.step_and_centre(axis).1),
        ),
        ("kinds", spaced(axes().map(kind))),
        (
            "labels",
            spaced(axes().map(|axis| quoted(&image.axes[axis].name))),
        ),
        ("endian", "little".into()),
        ("encoding", "raw".into()),
    ];
    if space.iter().any(|axis| unit(axis).is_some()) {
        fields.push((
            "space units",
            spaced(
                space
                    .iter()
                    .map(|axis| quoted(unit(axis).unwrap_or_default())),
            ),
        ));
    }
    let lines: String = fields
        .iter()
        .map(|(key, value)| format!("{key}: {value}\n"))
        .collect();
    padded_text(format!("NRRD0004\n{lines}"), b'#', "\n")
}
