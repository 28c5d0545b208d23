//! What a TIFF tells ImageJ: axes and calibration in its description, and channels in a private tag.

use super::directory::{Directory, FieldType, space, tag};
use crate::index::{Channel, Dtype, Scale};
use crate::view::layout::Contents;
use crate::view::layout::calibration::{self, TimeUnit, channel_name, label, number};

const MAX_CHANNELS: u64 = 1024;
/// Each plane has its own label, and a program that opens the file reads them all.
const MAX_LABELS: u64 = 16384;

/// ImageJ reads the description as Java properties.
fn escaped(text: &str) -> String {
    label(text, |each| {
        format!("\\u{:04X}", u16::try_from(each).unwrap_or(0xFFFD))
    })
}

fn unit(scale: &Option<Scale>) -> Option<String> {
    match scale.as_ref()?.unit.as_deref()? {
        "A" => Some(escaped("Å")),
        unit => Some(escaped(unit)),
    }
}

/// Empty if nothing is known of them, or if they are too many.
fn channels(contents: &Contents) -> Vec<Channel> {
    match contents.channels() {
        Some(channels) if contents.channel_count() <= MAX_CHANNELS => channels.iter().collect(),
        Some(_) | None => Vec::new(),
    }
}

/// ImageJ keeps int16 as uint16 with 32768 added, and counts display ranges in those numbers.
fn display_range(contents: &Contents, channel: &Channel) -> Option<[f64; 2]> {
    let shift = if contents.dtype == Dtype::I16 {
        32768.0
    } else {
        0.0
    };
    Some(channel.range?.map(|end| end + shift))
}

pub(super) fn description(contents: &Contents) -> String {
    let mut lines = vec![
        "ImageJ=1.11a".into(),
        format!("images={}", contents.plane_count()),
    ];
    let (channel_count, frames) = (contents.channel_count(), contents.frame_count());
    for (key, count) in [
        ("channels", channel_count),
        ("slices", contents.depth()),
        ("frames", frames),
    ] {
        if count > 1 {
            lines.push(format!("{key}={count}"));
        }
    }
    if channel_count > 1 || frames > 1 {
        lines.push("hyperstack=true".into());
    }
    let channels = channels(contents);
    if channel_count > 1 {
        let has_colours = channels.iter().any(|channel| channel.color.is_some());
        let mode = if has_colours {
            "composite"
        } else {
            "grayscale"
        };
        lines.push(format!("mode={mode}"));
    }
    add_space(&mut lines, contents);
    if let Some(time) = calibration::time(contents) {
        let unit = match TimeUnit::of(time) {
            Some(TimeUnit::Second) => "sec",
            Some(unit) => unit.symbol(),
            None => time.unit.as_deref().unwrap_or("frame"),
        };
        lines.push(format!("finterval={}", number(time.step.abs())));
        lines.push(format!("tunit={}", escaped(unit)));
    }
    if let [channel] = &channels[..]
        && let Some([low, high]) = display_range(contents, channel)
    {
        lines.push(format!("min={}", number(low)));
        lines.push(format!("max={}", number(high)));
    }
    lines.join("\n") + "\n"
}

fn add_space(lines: &mut Vec<String>, contents: &Contents) {
    let space = space(contents);
    let units = space.each_ref().map(unit);
    if space.iter().any(Option::is_some) {
        // Without a unit ImageJ takes the resolution for that of a printer.
        lines.push(format!("unit={}", units[0].as_deref().unwrap_or("pixel")));
    }
    for (axis, name) in ["x", "y", "z"].into_iter().enumerate() {
        let Some(scale) = &space[axis] else { continue };
        if units[axis] != units[0] {
            lines.push(format!(
                "{name}unit={}",
                units[axis].as_deref().unwrap_or("pixel")
            ));
        }
        // ImageJ's origin is the pixel at which the coordinate is 0, and its axes cannot run
        // backwards.
        if scale.step > 0.0 && scale.centre != 0.0 {
            lines.push(format!(
                "{name}origin={}",
                number(-scale.centre / scale.step)
            ));
        }
    }
    if let Some(depth) = &space[2] {
        lines.push(format!("spacing={}", number(depth.step.abs())));
    }
}

/// The channels' names, display ranges and colours. In the file this is a list of the entries'
/// sizes, and then the entries, of which the first lists the kinds of the others.
pub(super) struct Metadata {
    sections: Vec<Section>,
}

/// `count` entries of one kind, which repeat `entries`.
struct Section {
    kind: [u8; 4],
    count: usize,
    entries: Vec<Vec<u8>>,
}

impl Metadata {
    /// `None` for a single plane. ImageJ would put its label in place of its file name in an image
    /// sequence, and could then not save the sequence under the names that it had.
    pub(super) fn of(contents: &Contents) -> Option<Self> {
        if contents.plane_count() == 1 {
            return None;
        }
        let channels = channels(contents);
        let mut sections = Vec::new();
        if channels.iter().any(|channel| channel.name.is_some()) {
            sections.push(Section {
                kind: *b"labl",
                count: contents.plane_count().min(MAX_LABELS) as usize,
                entries: channels.iter().map(plane_label).collect(),
            });
        }
        // ImageJ takes ranges and colours only for several channels, and ranges only for them all.
        let ranges = channels
            .iter()
            .map(|channel| display_range(contents, channel));
        if channels.len() > 1
            && let Some(ranges) = ranges.collect::<Option<Vec<_>>>()
        {
            let ends = ranges.into_iter().flatten();
            sections.push(Section {
                kind: *b"rang",
                count: 1,
                entries: vec![ends.flat_map(f64::to_le_bytes).collect()],
            });
        }
        if channels.len() > 1 && channels.iter().any(|channel| channel.color.is_some()) {
            sections.push(Section {
                kind: *b"luts",
                count: channels.len(),
                entries: channels.iter().map(colour_table).collect(),
            });
        }
        (!sections.is_empty()).then_some(Self { sections })
    }

    fn first_entry(&self) -> Vec<u8> {
        // The names are numbers, so a little-endian file has them backwards.
        let name = |letters: [u8; 4]| u32::from_be_bytes(letters).to_le_bytes();
        let mut entry = name(*b"IJIJ").to_vec();
        for section in &self.sections {
            entry.extend(name(section.kind));
            entry.extend((section.count as u32).to_le_bytes());
        }
        entry
    }

    fn other_entries(&self) -> impl Iterator<Item = &Vec<u8>> {
        let sections = self.sections.iter();
        sections.flat_map(|section| section.entries.iter().cycle().take(section.count))
    }

    fn entry_count(&self) -> u64 {
        1 + self
            .sections
            .iter()
            .map(|section| section.count as u64)
            .sum::<u64>()
    }

    fn entry_bytes(&self) -> u64 {
        (self.first_entry().len() + self.other_entries().map(Vec::len).sum::<usize>()) as u64
    }

    pub(super) fn len(&self) -> u64 {
        4 * self.entry_count() + self.entry_bytes()
    }

    pub(super) fn bytes(&self) -> Vec<u8> {
        let first = self.first_entry();
        let (mut sizes, mut entries) = (Vec::new(), Vec::new());
        for entry in std::iter::once(&first).chain(self.other_entries()) {
            sizes.extend((entry.len() as u32).to_le_bytes());
            entries.extend_from_slice(entry);
        }
        [sizes, entries].concat()
    }

    /// `start` is where [`Self::bytes`] lie in the file.
    pub(super) fn add_fields(&self, directory: &mut Directory, start: u64) {
        let count = self.entry_count();
        directory.point_to(tag::IMAGEJ_BYTE_COUNTS, FieldType::Long, count, start);
        let entries_start = start + 4 * count;
        directory.point_to(
            tag::IMAGEJ_METADATA,
            FieldType::Byte,
            self.entry_bytes(),
            entries_start,
        );
    }
}

fn plane_label(channel: &Channel) -> Vec<u8> {
    let name = channel_name(channel.name.as_deref().unwrap_or_default());
    name.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// From black to the channel's colour: 256 reds, then the greens, then the blues.
fn colour_table(channel: &Channel) -> Vec<u8> {
    let ramp = |full: u8| (0..=255).map(move |step: u16| (step * u16::from(full) / 255) as u8);
    channel
        .color
        .unwrap_or([255; 3])
        .into_iter()
        .flat_map(ramp)
        .collect()
}
