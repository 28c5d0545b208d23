//! What a TIFF says about axes and calibration: in ImageJ's words, or as OME-XML in a BigTIFF.

use crate::index::{Dtype, Scale, Unit};
use crate::view::layout::Contents;
use crate::view::layout::calibration::{label, number, step_and_centre, time_symbol};

/// Columns, rows and depth in one unit. Metres give way, or pixels per unit would not fit a TIFF rational.
fn space(contents: &Contents) -> [Option<Scale>; 3] {
    contents.space_in(contents.length_unit().map(|unit| {
        if unit == Unit::Meter {
            Unit::Millimeter
        } else {
            unit
        }
    }))
}

/// Pixels per unit along x and y, each as a numerator in the low half and a denominator in the high half.
pub(super) fn resolution(contents: &Contents) -> [u64; 2] {
    let [x, y, _] = space(contents);
    [x, y].map(|scale| {
        let (units, pixels) = fraction(step_and_centre(&scale).0.abs());
        pixels | units << 32
    })
}

/// The last convergent of the continued fraction whose terms fit 31 bits.
fn fraction(value: f64) -> (u64, u64) {
    const LIMIT: f64 = i32::MAX as f64;
    let mut rest = value.clamp(2.0 / LIMIT, LIMIT);
    let (mut before, mut best) = ((0.0, 1.0), (1.0, 0.0));
    loop {
        let next = (
            rest.floor() * best.0 + before.0,
            rest.floor() * best.1 + before.1,
        );
        if !(next.0 <= LIMIT && next.1 <= LIMIT) {
            return (best.0 as u64, best.1 as u64);
        }
        (before, best, rest) = (best, next, rest.fract().recip());
    }
}

pub(super) fn imagej(contents: &Contents) -> String {
    // ImageJ reads these lines as Java properties.
    let escaped = |text: &str| {
        label(text, |each| {
            format!("\\u{:04X}", u16::try_from(each).unwrap_or(0xFFFD))
        })
    };
    let unit = |scale: &Option<Scale>| match scale.as_ref()?.unit.as_deref()? {
        "A" => Some(escaped("Å")),
        unit => Some(escaped(unit)),
    };
    let (channels, frames) = (
        contents.length(contents.roles.channel),
        contents.frame_count(),
    );
    let mut lines = vec![
        "ImageJ=1.11a".into(),
        format!("images={}", contents.plane_count()),
    ];
    let counts = [
        ("channels", channels),
        ("slices", contents.length(contents.roles.depth)),
        ("frames", frames),
    ];
    lines.extend(
        counts
            .iter()
            .filter(|(_, count)| *count > 1)
            .map(|(key, count)| format!("{key}={count}")),
    );
    lines.extend((channels > 1 || frames > 1).then(|| "hyperstack=true".into()));
    lines.extend((channels > 1).then(|| "mode=grayscale".into()));
    let space = space(contents);
    let units = space.each_ref().map(unit);
    if space.iter().any(Option::is_some) {
        // Without a unit ImageJ takes the resolution for that of a printer.
        lines.push(format!("unit={}", units[0].as_deref().unwrap_or("pixel")));
    }
    for ((name, scale), unit) in ["x", "y", "z"].iter().zip(&space).zip(&units) {
        let Some(scale) = scale else { continue };
        if *unit != units[0] {
            lines.push(format!("{name}unit={}", unit.as_deref().unwrap_or("pixel")));
        }
        // ImageJ's origin is the pixel at which the coordinate is 0, and its axes cannot run backwards.
        if scale.step > 0.0 && scale.centre != 0.0 {
            lines.push(format!(
                "{name}origin={}",
                number(-scale.centre / scale.step)
            ));
        }
    }
    lines.extend(
        space[2]
            .as_ref()
            .map(|depth| format!("spacing={}", number(depth.step.abs()))),
    );
    if let Some(time) = contents.time() {
        lines.push(format!("finterval={}", number(time.step.abs())));
        let unit = time_symbol(time).map(|symbol| if symbol == "s" { "sec" } else { symbol });
        lines.push(format!(
            "tunit={}",
            escaped(unit.or(time.unit.as_deref()).unwrap_or("frame"))
        ));
    }
    lines.join("\n") + "\n"
}

pub(super) fn ome(contents: &Contents) -> String {
    let roles = &contents.roles;
    let pixel_type = match contents.dtype {
        Dtype::F32 => "float",
        Dtype::F64 => "double",
        Dtype::C64 => "complex",
        Dtype::C128 => "double-complex",
        // OME has no such types, so the shape is given in tifffile's way.
        Dtype::U64 | Dtype::I64 | Dtype::F16 => {
            return format!("{{\"shape\": {:?}}}", contents.file_shape());
        }
        dtype => dtype.name(),
    };
    let (mut sizes, mut position) = (String::new(), String::new());
    for (name, scale) in ["X", "Y", "Z"].iter().zip(space(contents)) {
        let Some(scale) = scale else { continue };
        // An absent unit would mean micrometres.
        let unit = match scale.length_unit() {
            Some(Unit::Micrometer) => "&#181;m",
            Some(Unit::Angstrom) => "&#197;",
            Some(unit) => unit.symbol(),
            None => "reference frame",
        };
        sizes += &format!(
            r#" PhysicalSize{name}="{}" PhysicalSize{name}Unit="{unit}""#,
            number(scale.step.abs())
        );
        position += &format!(
            r#" Position{name}="{}" Position{name}Unit="{unit}""#,
            number(scale.centre)
        );
    }
    if let Some((time, unit)) = contents
        .time()
        .and_then(|time| Some((time, time_symbol(time)?)))
    {
        let unit = unit.replace('µ', "&#181;");
        sizes += &format!(
            r#" TimeIncrement="{}" TimeIncrementUnit="{unit}""#,
            number(time.step.abs())
        );
    }
    let [x, y, z, channels, samples] = [
        roles.columns,
        roles.rows,
        roles.depth,
        roles.channel,
        roles.samples,
    ]
    .map(|axis| contents.length(axis));
    let (c, t, planes) = (
        channels * samples,
        contents.frame_count(),
        contents.plane_count(),
    );
    let colour = if samples > 1 {
        format!(r#"<Channel ID="Channel:0:0" SamplesPerPixel="{samples}"/>"#)
    } else {
        "".into()
    };
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" Creator="slicefs"><Image ID="Image:0">
<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="{pixel_type}" BigEndian="false"
 SizeX="{x}" SizeY="{y}" SizeZ="{z}" SizeC="{c}" SizeT="{t}"{sizes}>
{colour}<TiffData IFD="0" PlaneCount="{planes}"/><Plane TheZ="0" TheC="0" TheT="0"{position}/>
</Pixels></Image></OME>"#
    )
}
