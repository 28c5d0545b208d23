//! Micro-Manager's NDTiff. Its pages lie in the order in which they were taken, in one or more
//! files, and `NDTiff.index` beside them gives each page's place along the axes.

use std::collections::BTreeMap;

use serde_json::Value;

use super::directory::Directory;
use super::meaning::{AxisScale, Meaning};
use super::page::Page;
use crate::error::Result;
use crate::image::samples::{DataFiles, Samples};
use crate::image::{Body, ByteSource, Entry, Level, damaged};
use crate::index::Channel;
use crate::limits::MAX_METADATA_BYTES;

/// It follows the TIFF header, with the version and the settings of the acquisition.
const MAGIC: u32 = 483729;
const SETTINGS_MAGIC: u32 = 2355492;
const INDEX: &str = "NDTiff.index";
/// The index's names for t, c and z. Any other axis, such as the position, tells images apart.
const AXES: [&str; 3] = ["time", "channel", "z"];

struct Plane {
    /// Its value along each of [`AXES`].
    place: [Label; 3],
    file: String,
    offset: u64,
}

/// Numbers sort by value, and names by their first appearance.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Number(i64),
    Name(usize, String),
}

/// `None` if the file is no NDTiff, or with a warning if its index is of no use.
pub(super) fn images(
    source: &dyn ByteSource,
    directory: &Directory,
    warnings: &mut Vec<String>,
) -> Result<Option<Vec<Entry>>> {
    let start = source.start(28)?;
    if start.get(8..12) != Some(&MAGIC.to_le_bytes()) {
        return Ok(None);
    }
    let mut do_without = |cause: &str| {
        warnings.push(format!(
            "its axes are stated in {INDEX}, which {cause}; the file's own pages are taken as z, \
             though they may be channels or time points"
        ));
        Ok(None)
    };
    let Some(index) = source.linked(INDEX)? else {
        return do_without("is missing");
    };
    let page = Page::read(source, directory)?;
    let form = &page.coding.form;
    let len = index.len().unwrap_or(0);
    if len > MAX_METADATA_BYTES || page.plain_offset().is_none() {
        return do_without("is too long, or names compressed planes");
    }
    let Some(images) = parse_index(&index.bytes(0, len)?, [form.columns, form.rows]) else {
        return do_without("is damaged, or names planes of several sizes");
    };
    let scales = scales(source, &start)?;
    let mut entries = Vec::new();
    for mut planes in images {
        planes.sort_by(|a, b| a.place.cmp(&b.place));
        // A plane that was taken again replaces the earlier one.
        planes.reverse();
        planes.dedup_by(|a, b| a.place == b.place);
        planes.reverse();
        let mut meaning = meaning(&planes);
        if meaning.page_count() != planes.len() as u64 {
            return do_without("lacks some planes, as after an acquisition that was stopped");
        }
        meaning.scales.clone_from(&scales);
        let header = meaning.header(source, directory, planes.len() as u64)?;
        let files = planes.into_iter().map(|plane| (plane.file, plane.offset));
        let body = Body::Samples(Samples {
            files: DataFiles::Listed(files.collect()),
            ..Samples::plain(0, directory.variant.big_endian)
        });
        entries.push(Entry::Parsed(Ok(vec![Level { header, body }])));
    }
    Ok(Some(entries))
}

fn meaning(planes: &[Plane]) -> Meaning {
    let [times, channels, sections] = [0, 1, 2].map(|axis| {
        let mut labels: Vec<_> = planes.iter().map(|plane| &plane.place[axis]).collect();
        labels.sort();
        labels.dedup();
        labels
    });
    let lengths = [("t", &times), ("c", &channels), ("z", &sections)];
    let mut meaning = Meaning::of_axes(&lengths.map(|(axis, all)| (axis, all.len() as u64)));
    for label in channels {
        let mut channel = Channel::default();
        if let Label::Name(_, name) = label {
            channel.name = Some(name.clone());
        }
        meaning.channels.push(channel);
    }
    meaning
}

/// The planes of each image. `None` unless the index is whole, and all have this width and height.
fn parse_index(mut bytes: &[u8], size: [u64; 2]) -> Option<Vec<Vec<Plane>>> {
    fn word(bytes: &mut &[u8]) -> Option<u64> {
        Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?).into())
    }
    let mut names: BTreeMap<String, usize> = BTreeMap::new();
    let mut label = |value: Value| match value {
        Value::String(name) => {
            let count = names.len();
            Some(Label::Name(
                *names.entry(name.clone()).or_insert(count),
                name,
            ))
        }
        value => value.as_i64().map(Label::Number),
    };
    let mut images: BTreeMap<Vec<(String, Label)>, Vec<Plane>> = BTreeMap::new();
    // The index is made with room to spare, which is zeros.
    while let Some(length @ 1..) = word(&mut bytes) {
        let text = bytes.split_off(..length as usize)?;
        let mut axes: BTreeMap<String, Value> = serde_json::from_slice(text).ok()?;
        let length = word(&mut bytes)?;
        let file = String::from_utf8_lossy(bytes.split_off(..length as usize)?).into_owned();
        // Offset, width and height; then the type, the compression and where the notes lie.
        let mut fields = bytes.split_off(..32)?;
        let offset = word(&mut fields)?;
        if [word(&mut fields)?, word(&mut fields)?] != size {
            return None;
        }
        let [t, c, z] = AXES.map(|axis| label(axes.remove(axis).unwrap_or(0.into())));
        let place = [t?, c?, z?];
        let others = axes
            .into_iter()
            .map(|(axis, value)| Some((axis, label(value)?)));
        let planes = images.entry(others.collect::<Option<_>>()?).or_default();
        planes.push(Plane {
            place,
            file,
            offset,
        });
    }
    (!images.is_empty()).then(|| images.into_values().collect())
}

/// From the settings, which follow `start` as JSON. Version 3 has one more word before them than 2.
fn scales(source: &dyn ByteSource, start: &[u8]) -> Result<Vec<AxisScale>> {
    let words = start.as_chunks::<4>().0.iter();
    let words: Vec<_> = words.map(|word| u32::from_le_bytes(*word)).collect();
    let Some(at) = words.windows(2).position(|pair| pair[0] == SETTINGS_MAGIC) else {
        return Ok(Vec::new());
    };
    let length = u64::from(words[at + 1]);
    if length > 1 << 20 {
        return Err(damaged("its settings are too long"));
    }
    let text = source.bytes(4 * at as u64 + 8, length)?;
    let settings: Value = serde_json::from_slice(&text).unwrap_or_default();
    let keys = [
        ("x", "PixelSize_um", "um"),
        ("y", "PixelSize_um", "um"),
        ("z", "z-step_um", "um"),
        ("t", "Interval_ms", "ms"),
    ];
    let scale = |(axis, key, unit): (&'static str, &str, &str)| {
        Some(AxisScale::new(axis, settings[key].as_f64()?.abs(), unit))
    };
    Ok(keys.into_iter().filter_map(scale).collect())
}
