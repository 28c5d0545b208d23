//! The parts of OME-XML that bear on voxels, axes and channels.

use std::collections::HashMap;
use std::sync::Arc;

use quick_xml::events::{BytesStart, Event};

use crate::error::Result;
use crate::image::damaged;
use crate::image::tiff::meaning::Keys;
use crate::index::Channel;

/// OME has no place for a display range, so slicefs writes it as a map with `min` and `max`.
const RANGE_NAMESPACE: &str = "slicefs/display-range";
const MAX_IMAGES: usize = 1 << 16;
/// Of one element.
const MAX_ATTRIBUTES: usize = 64;

#[derive(Default)]
pub(super) struct Parsed {
    /// That of the file which carries the text.
    pub(super) uuid: Option<String>,
    /// The file that has the description, if this one does not.
    pub(super) metadata_file: Option<String>,
    pub(super) images: Vec<Pixels>,
    /// By the name of each file that holds pages.
    pub(super) uuids: HashMap<Arc<str>, String>,
}

/// One image.
#[derive(Default)]
pub(super) struct Pixels {
    pub(super) attributes: Keys,
    pub(super) first_plane: Option<Keys>,
    pub(super) tiff_data: Vec<TiffData>,
    pub(super) channels: Vec<Channel>,
    /// The axis that a "modulo" annotation divides in two.
    pub(super) folded_axis: Option<String>,
}

/// Some planes that follow each other, and their pages.
pub(super) struct TiffData {
    /// The first plane, along t, c and z.
    first: [u64; 3],
    pub(super) file: Option<Arc<str>>,
    pub(super) page: u64,
    /// `None` is all of the file's pages.
    pub(super) count: Option<u64>,
}

impl TiffData {
    fn new(keys: &Keys) -> Self {
        let page = keys.get("IFD");
        let count = keys.get("PlaneCount").or(keys.get("NumPlanes"));
        Self {
            first: ["FirstT", "FirstC", "FirstZ"].map(|key| keys.get(key).unwrap_or(0)),
            file: None,
            page: page.unwrap_or(0),
            count: count.or(page.and(Some(1))),
        }
    }

    pub(super) fn position(&self, axis: &str) -> u64 {
        match axis {
            "t" => self.first[0],
            "c" => self.first[1],
            _ => self.first[2],
        }
    }
}

/// The element whose text comes next.
enum Awaited {
    Uuid(Arc<str>),
    RangeValue(String),
}

#[derive(Default)]
struct Parser {
    parsed: Parsed,
    awaited: Option<Awaited>,
    /// Inside `Pixels`, and inside one of its channels.
    in_pixels: bool,
    in_channel: bool,
    /// The id of each annotation that a channel refers to, with the numbers of image and channel.
    references: Vec<(String, usize, usize)>,
    /// The id of the display range that is being read.
    range_id: Option<String>,
    ranges: HashMap<String, Keys>,
    folded_axis: Option<String>,
}

/// Other XML gives no images. Only OME's own has to be well formed.
pub(super) fn parse(text: &str) -> Result<Parsed> {
    let mut reader = quick_xml::Reader::from_str(text);
    let mut parser = Parser::default();
    loop {
        match reader.read_event() {
            Ok(Event::Start(element)) => parser.open(&element)?,
            Ok(Event::Empty(element)) => {
                parser.open(&element)?;
                parser.close(element.local_name().as_ref());
            }
            Ok(Event::End(element)) => parser.close(element.local_name().as_ref()),
            Ok(Event::Text(text)) => parser.text(String::from_utf8_lossy(&text).trim()),
            Err(cause) if text.contains("openmicroscopy.org") => {
                return Err(damaged(format_args!("OME-XML: {cause}")));
            }
            Ok(Event::Eof) | Err(_) => return Ok(parser.finish()),
            Ok(_) => {}
        }
    }
}

fn attributes(element: &BytesStart) -> Keys {
    let text = |bytes: &[u8]| {
        let escaped = String::from_utf8_lossy(bytes);
        Some(quick_xml::escape::unescape(&escaped).ok()?.into_owned())
    };
    let mut keys = Keys::default();
    let mut attributes = element.attributes();
    for attribute in attributes
        .with_checks(false)
        .map_while(Result::ok)
        .take(MAX_ATTRIBUTES)
    {
        if let (Some(key), Some(value)) = (text(attribute.key.as_ref()), text(&attribute.value)) {
            keys.0.insert(key, value);
        }
    }
    keys
}

fn channel(keys: &Keys) -> Channel {
    // Red, green, blue and alpha, as one number that is usually signed.
    let colour = keys
        .get::<i64>("Color")
        .map(|number| (number as u32).to_be_bytes());
    Channel {
        name: keys
            .text("Name")
            .filter(|name| !name.is_empty())
            .map(Into::into),
        color: colour.map(|[red, green, blue, _]| [red, green, blue]),
        range: None,
    }
}

impl Parser {
    fn open(&mut self, element: &BytesStart) -> Result<()> {
        let attribute = |key: &str| attributes(element).0.remove(key);
        let name = element.local_name();
        match name.as_ref() {
            b"OME" => self.parsed.uuid = attribute("UUID"),
            b"BinaryOnly" => self.parsed.metadata_file = attribute("MetadataFile"),
            b"Pixels" if attribute("DimensionOrder").is_some() => {
                if self.parsed.images.len() == MAX_IMAGES {
                    return Err(damaged(format_args!(
                        "it describes over {MAX_IMAGES} images"
                    )));
                }
                self.parsed.images.push(Pixels {
                    attributes: attributes(element),
                    ..Pixels::default()
                });
                (self.in_pixels, self.in_channel) = (true, false);
            }
            b"MapAnnotation" if attribute("Namespace").as_deref() == Some(RANGE_NAMESPACE) => {
                self.range_id = attribute("ID");
            }
            b"M" => self.awaited = attribute("K").map(Awaited::RangeValue),
            b"ModuloAlongZ" => self.folded_axis = Some("z".into()),
            b"ModuloAlongC" => self.folded_axis = Some("c".into()),
            b"ModuloAlongT" => self.folded_axis = Some("t".into()),
            name if self.in_pixels => self.open_in_pixels(name, element),
            _ => {}
        }
        Ok(())
    }

    fn open_in_pixels(&mut self, name: &[u8], element: &BytesStart) {
        let image_number = self.parsed.images.len() - 1;
        let image = &mut self.parsed.images[image_number];
        match name {
            b"TiffData" => image.tiff_data.push(TiffData::new(&attributes(element))),
            b"Plane" if image.first_plane.is_none() => {
                image.first_plane = Some(attributes(element))
            }
            b"Channel" => {
                image.channels.push(channel(&attributes(element)));
                self.in_channel = true;
            }
            b"AnnotationRef" if self.in_channel => {
                if let Some(id) = attributes(element).0.remove("ID") {
                    self.references
                        .push((id, image_number, image.channels.len() - 1));
                }
            }
            b"UUID" => {
                let keys = attributes(element);
                if let (Some(entry), Some(name)) =
                    (image.tiff_data.last_mut(), keys.text("FileName"))
                {
                    // Thousands of elements share a few names.
                    let known = self.parsed.uuids.get_key_value(name);
                    let name = known.map_or_else(|| name.into(), |(name, _)| name.clone());
                    entry.file = Some(name.clone());
                    self.awaited = Some(Awaited::Uuid(name));
                }
            }
            _ => {}
        }
    }

    fn text(&mut self, text: &str) {
        match (self.awaited.take(), &self.range_id) {
            (Some(Awaited::Uuid(name)), _) => {
                self.parsed.uuids.insert(name, text.into());
            }
            (Some(Awaited::RangeValue(key)), Some(id)) => {
                self.ranges
                    .entry(id.clone())
                    .or_default()
                    .0
                    .insert(key, text.into());
            }
            _ => {}
        }
    }

    fn close(&mut self, name: &[u8]) {
        self.awaited = None;
        match name {
            b"Pixels" => (self.in_pixels, self.in_channel) = (false, false),
            b"Channel" => self.in_channel = false,
            b"MapAnnotation" => self.range_id = None,
            _ => {}
        }
    }

    fn finish(mut self) -> Parsed {
        for (id, image, channel) in self.references {
            if let Some(range) = self.ranges.get(&id)
                && let (Some(low), Some(high)) = (range.get::<f64>("min"), range.get::<f64>("max"))
                && (high - low).is_finite()
            {
                self.parsed.images[image].channels[channel].range = Some([low, high]);
            }
        }
        for image in &mut self.parsed.images {
            image.folded_axis.clone_from(&self.folded_axis);
        }
        self.parsed
    }
}
