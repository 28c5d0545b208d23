//! ImageJ's dialect: lines of `key=value` in the description, and a field of its own for the
//! labels of planes and for the colours and display ranges of channels.

use super::coding::Form;
use super::directory::{Directory, Variant, tag};
use super::meaning::{AxisScale, Keys, Meaning, Omission, palette, pixel_sizes};
use crate::error::Result;
use crate::image::ByteSource;
use crate::index::{Channel, Dtype};

/// What ImageJ adds to int16 to store it as uint16.
const SHIFT: f64 = 32768.0;
const MAX_CHANNELS: u64 = 1024;
const MAX_ENTRIES: u64 = 1 << 22;
/// A longer label is a file's whole header, and no name.
const MAX_ENTRY_BYTES: u64 = 16 * MAX_CHANNELS;

pub(super) fn read(
    source: &dyn ByteSource,
    directory: &Directory,
    form: &Form,
    text: &str,
) -> Result<Meaning> {
    let keys = Keys::of_lines(text.lines());
    let count = |key| keys.get(key).unwrap_or(1u64).max(1);
    let images: Option<u64> = keys.get("images");
    // A composite of three 16-bit channels is saved as one RGB page.
    let channels_are_samples =
        images.is_none() && count("channels") == form.samples && form.dtype != Dtype::U8;
    let channel_pages = if channels_are_samples {
        1
    } else {
        count("channels")
    };
    let mut pages = [
        ("t", count("frames")),
        ("z", count("slices")),
        ("c", channel_pages),
    ];
    if let Some(order) = keys.text("order").map(str::to_lowercase)
        && pages.iter().all(|(axis, _)| order.contains(axis))
    {
        // The order is given fastest first.
        pages.sort_by_key(|(axis, _)| std::cmp::Reverse(order.find(axis)));
    }
    let mut meaning = Meaning::of_axes(&pages);
    let described = meaning.page_count();
    if described == 1 || images.is_some_and(|images| images != described) {
        if count("frames") > 1 || channel_pages > 1 {
            let warning = "its frames, slices and channels do not add up to the images that it \
                           counts; all are taken as z";
            meaning.warnings.push(warning.into());
        }
        meaning.named = false;
        meaning.pages = vec![("z".into(), count("images"))];
    }
    meaning.omission = Omission::IfDirectoryIsFirst;
    let function = ["cf", "c0", "c1"].map(|key| keys.get::<f64>(key));
    meaning.shifted = form.dtype == Dtype::U16 && function == [0.0, -SHIFT, 1.0].map(Some);
    if function[0].is_some() && !meaning.shifted && function != [0.0, 0.0, 1.0].map(Some) {
        let warning =
            "ImageJ shows its values through a calibration function, which is not applied";
        meaning.warnings.push(warning.into());
    }
    meaning.scales = scales(&keys, pixel_sizes(source, directory));
    if count("channels") <= MAX_CHANNELS {
        meaning.channels = vec![Channel::default(); count("channels") as usize];
        describe_channels(source, directory, form, &keys, &mut meaning)?;
    }
    Ok(meaning)
}

fn scales(keys: &Keys, [width, height]: [f64; 2]) -> Vec<AxisScale> {
    let mut scales = Vec::new();
    if let Some(unit) = keys.text("unit") {
        // ImageJ leaves out a spacing of 1.
        let has_slices = keys.get::<u64>("slices") > Some(1);
        let spacing = keys
            .get("spacing")
            .unwrap_or(if has_slices { 1.0 } else { f64::NAN });
        for (axis, step) in [("x", width), ("y", height), ("z", f64::abs(spacing))] {
            let unit = keys.text(&format!("{axis}unit")).unwrap_or(unit);
            let origin: f64 = keys.get(&format!("{axis}origin")).unwrap_or(0.0);
            scales.push(AxisScale {
                centre: -origin * step,
                ..AxisScale::new(axis, step, &unescaped(unit))
            });
        }
    }
    if let Some(step) = keys.get("finterval") {
        let unit = unescaped(keys.text("tunit").unwrap_or("sec"));
        scales.push(AxisScale::new("t", step, &unit));
    }
    scales
}

/// Undoes Java's `\u00B5`.
fn unescaped(text: &str) -> String {
    let mut parts = text.split("\\u");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let code = part
            .get(..4)
            .and_then(|code| u32::from_str_radix(code, 16).ok());
        match code.and_then(char::from_u32) {
            Some(character) => plain += &format!("{character}{}", &part[4..]),
            None => plain += &format!("\\u{part}"),
        }
    }
    plain
}

fn describe_channels(
    source: &dyn ByteSource,
    directory: &Directory,
    form: &Form,
    keys: &Keys,
    meaning: &mut Meaning,
) -> Result<()> {
    let extras = Extras::read(source, directory)?;
    let names = channel_names(source, &extras, meaning)?;
    let mut ranges: Vec<f64> = Vec::new();
    if let Some(bytes) = extras.entry(source, b"rang", 0)? {
        let number = |bytes: &[u8]| f64::from_bits(extras.variant.number(bytes));
        ranges = bytes.chunks_exact(8).map(number).collect();
    } else if meaning.channels.len() == 1 {
        ranges = ["min", "max"]
            .iter()
            .filter_map(|key| keys.get(key))
            .collect();
    }
    // ImageJ holds all int16 shifted, however the file stores it, and counts ranges that way.
    let is_signed = meaning.shifted || form.dtype == Dtype::I16;
    let shift = if is_signed { SHIFT } else { 0.0 };
    for (number, (channel, name)) in meaning.channels.iter_mut().zip(names).enumerate() {
        channel.name = name;
        if let Some(table) = extras.entry(source, b"luts", number as u64)? {
            channel.color = ramp_colour(&table);
        }
        if let Some(&[low, high]) = ranges.get(2 * number..2 * number + 2)
            && (high - low).is_normal()
        {
            channel.range = Some([low - shift, high - shift]);
        }
    }
    if let [only] = &mut meaning.channels[..]
        && only.color.is_none()
    {
        let table = palette(source, directory)?;
        only.color = ramp_colour(&Vec::from_iter(
            table.iter().map(|level| (level >> 8) as u8),
        ));
    }
    Ok(())
}

/// ImageJ has a label for each plane. It names a channel if the channel's next plane has the same
/// label, or none.
fn channel_names(
    source: &dyn ByteSource,
    extras: &Extras,
    meaning: &Meaning,
) -> Result<Vec<Option<String>>> {
    let count = meaning.channels.len() as u64;
    let faster = meaning.pages.iter().rev().take_while(|page| page.0 != "c");
    let step = match count {
        1 => 1,
        _ => faster.fold(1, |step: u64, page| step.saturating_mul(page.1)),
    };
    let label = |plane: u64| -> Result<Option<String>> {
        let bytes = extras.entry(source, b"labl", plane)?.unwrap_or_default();
        let units = bytes
            .chunks_exact(2)
            .map(|unit| extras.variant.number(unit) as u16);
        let text = String::from_utf16_lossy(&units.collect::<Vec<_>>());
        // Bio-Formats labels each plane with its position, as in `c:1/3 z:1/20`.
        Ok(Some(text).filter(|text| !text.is_empty() && !text.starts_with("c:")))
    };
    let mut names = Vec::new();
    for channel in 0..count {
        let first = channel.saturating_mul(step);
        let name = label(first)?;
        let next = label(first.saturating_add(if step > 1 { 1 } else { count }))?;
        // The label of a lone plane is the name of the file that it came from.
        let is_name = (next.is_none() || next == name) && (count > 1 || meaning.page_count() > 1);
        names.push(name.filter(|_| is_name));
    }
    Ok(names)
}

/// The colour of a table of 256 reds, greens and blues that rises evenly from black.
fn ramp_colour(table: &[u8]) -> Option<[u8; 3]> {
    let ([red, green, blue], []) = table.as_chunks::<256>() else {
        return None;
    };
    let is_ramp = |part: &[u8; 256]| {
        let expected = |level: usize| level * usize::from(part[255]) / 255;
        (0..256).all(|level| usize::from(part[level]).abs_diff(expected(level)) <= 2)
    };
    let parts = [red, green, blue];
    parts
        .into_iter()
        .all(is_ramp)
        .then(|| parts.map(|part| part[255]))
}

/// ImageJ's own field: a header that counts the entries of each type, and then the entries.
struct Extras {
    variant: Variant,
    /// The four letters of each type, as a number, and how many entries it has.
    types: Vec<(u64, u64)>,
    /// Where each entry starts in the file, and where the last one ends.
    offsets: Vec<u64>,
}

impl Extras {
    fn read(source: &dyn ByteSource, directory: &Directory) -> Result<Self> {
        let variant = directory.variant;
        let mut extras = Self {
            variant,
            types: Vec::new(),
            offsets: Vec::new(),
        };
        let lengths = directory.numbers(source, tag::IMAGEJ_BYTE_COUNTS, MAX_ENTRIES)?;
        let (Some(field), Some(&header_bytes @ 12..=1024)) =
            (directory.field(tag::IMAGEJ_METADATA), lengths.first())
        else {
            return Ok(extras);
        };
        let header = source.bytes(field.offset(), header_bytes)?;
        for pair in header[4..].chunks_exact(8) {
            extras
                .types
                .push((variant.number(&pair[..4]), variant.number(&pair[4..])));
        }
        let mut end = field.offset();
        for length in lengths {
            end = end.saturating_add(length);
            extras.offsets.push(end);
        }
        Ok(extras)
    }

    fn entry(
        &self,
        source: &dyn ByteSource,
        name: &[u8; 4],
        number: u64,
    ) -> Result<Option<Vec<u8>>> {
        let mut before = 0;
        for &(letters, count) in &self.types {
            if letters == u64::from(u32::from_be_bytes(*name)) && number < count {
                let at = (before + number) as usize;
                return match self.offsets.get(at..at + 2) {
                    Some(&[start, end]) if end - start <= MAX_ENTRY_BYTES => {
                        source.bytes(start, end - start).map(Some)
                    }
                    _ => Ok(None),
                };
            }
            before += count;
        }
        Ok(None)
    }
}
