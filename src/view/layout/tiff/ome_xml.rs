//! OME-XML, in the schema of June 2016: axes, physical sizes and channels.
//!
//! Text is plain UTF-8, because Bio-Formats does not understand references such as `&#181;`.

use quick_xml::escape::escape;

use super::directory::space;
use crate::index::{Channel, Dtype, Unit};
use crate::view::layout::Contents;
use crate::view::layout::calibration::{
    self, MAX_CHANNEL_NAME_CHARS, TimeUnit, channel_name, number,
};

/// Beyond this, channels are counted and not described.
const MAX_CHANNELS: u64 = 8192;
const ROOM_WITHOUT_CHANNELS: u64 = 2032;
/// A character takes six bytes at most, as `&quot;`.
const ROOM_FOR_A_CHANNEL: u64 = (400 + 6 * MAX_CHANNEL_NAME_CHARS as u64).next_multiple_of(8);
/// The schema has no place for a display range, so each is an annotation of its channel.
const RANGE_NAMESPACE: &str = "slicefs/display-range";

pub(in crate::view::layout) fn pixel_type(dtype: Dtype) -> Option<&'static str> {
    match dtype {
        Dtype::F32 => Some("float"),
        Dtype::F64 => Some("double"),
        Dtype::C64 => Some("complex"),
        Dtype::C128 => Some("double-complex"),
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::I8 | Dtype::I16 | Dtype::I32 => {
            Some(dtype.name())
        }
        Dtype::Bool | Dtype::U64 | Dtype::I64 | Dtype::F16 => None,
    }
}

fn described_channels(contents: &Contents) -> u64 {
    let count = contents.channel_count();
    if count <= MAX_CHANNELS { count } else { 0 }
}

/// More bytes than [`describe`] gives. It is the same for all slices of a view, and cheap to find.
pub(in crate::view::layout) fn room(contents: &Contents) -> u64 {
    ROOM_WITHOUT_CHANNELS + described_channels(contents) * ROOM_FOR_A_CHANNEL
}

/// `None` if OME lacks the type.
pub(in crate::view::layout) fn describe(contents: &Contents) -> Option<String> {
    let pixel_type = pixel_type(contents.dtype)?;
    let (x, y, z) = (contents.columns(), contents.rows(), contents.depth());
    let (c, t) = (
        contents.channel_count() * contents.samples(),
        contents.frame_count(),
    );
    let (planes, interleaved) = (contents.plane_count(), contents.image.rgb);
    let (sizes, position) = sizes_and_position(contents);
    let (channels, annotations) = channels_and_annotations(contents);
    Some(format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"
 xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
 xsi:schemaLocation="http://www.openmicroscopy.org/Schemas/OME/2016-06 http://www.openmicroscopy.org/Schemas/OME/2016-06/ome.xsd"
 Creator="slicefs"><Image ID="Image:0">
<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="{pixel_type}" BigEndian="false" Interleaved="{interleaved}"
 SizeX="{x}" SizeY="{y}" SizeZ="{z}" SizeC="{c}" SizeT="{t}"{sizes}>
{channels}<TiffData IFD="0" PlaneCount="{planes}"/><Plane TheZ="0" TheC="0" TheT="0"{position}/>
</Pixels></Image>{annotations}</OME>"#
    ))
}

/// Attributes of `Pixels`, and of the first `Plane`.
fn sizes_and_position(contents: &Contents) -> (String, String) {
    let measure = |name: &str, value: f64, unit: &str| {
        format!(r#" {name}="{}" {name}Unit="{unit}""#, number(value))
    };
    let (mut sizes, mut position) = (String::new(), String::new());
    for (axis, scale) in ["X", "Y", "Z"].into_iter().zip(space(contents)) {
        let Some(scale) = scale else { continue };
        let unit = match scale.length_unit() {
            Some(Unit::Micrometer) => "µm",
            Some(Unit::Angstrom) => "Å",
            Some(unit) => unit.symbol(),
            // An absent unit would mean micrometres.
            None => "reference frame",
        };
        sizes += &measure(&format!("PhysicalSize{axis}"), scale.step.abs(), unit);
        position += &measure(&format!("Position{axis}"), scale.centre, unit);
    }
    if let Some(time) = calibration::time(contents)
        && let Some(unit) = TimeUnit::of(time)
    {
        sizes += &measure("TimeIncrement", time.step.abs(), unit.symbol());
    }
    (sizes, position)
}

fn channels_and_annotations(contents: &Contents) -> (String, String) {
    let known = contents
        .channels()
        .into_iter()
        .flat_map(|channels| channels.iter());
    let channels = known.chain(std::iter::repeat(Channel::default()));
    let (mut elements, mut annotations) = (String::new(), String::new());
    for (index, channel) in (0..described_channels(contents)).zip(channels) {
        let samples = contents.samples();
        elements += &format!(r#"<Channel ID="Channel:0:{index}" SamplesPerPixel="{samples}""#);
        if let Some(name) = &channel.name {
            elements += &format!(r#" Name="{}""#, escape(channel_name(name)));
        }
        if let Some([red, green, blue]) = channel.color {
            elements += &format!(
                r#" Color="{}""#,
                i32::from_be_bytes([red, green, blue, 255])
            );
        }
        elements += ">";
        if let Some([low, high]) = channel.range.map(|range| range.map(number)) {
            let id = format!("Annotation:{index}");
            elements += &format!(r#"<AnnotationRef ID="{id}"/>"#);
            annotations += &format!(
                r#"<MapAnnotation ID="{id}" Namespace="{RANGE_NAMESPACE}"><Value><M K="min">{low}</M><M K="max">{high}</M></Value></MapAnnotation>"#
            );
        }
        elements += "</Channel>\n";
    }
    if !annotations.is_empty() {
        annotations = format!("\n<StructuredAnnotations>{annotations}</StructuredAnnotations>");
    }
    (elements, annotations)
}
