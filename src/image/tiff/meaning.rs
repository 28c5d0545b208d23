//! What the pages of a TIFF are and how large its voxels are, as ImageJ, OME or tifffile describe it.

use std::collections::HashMap;
use std::io::{Read, Seek};

use quick_xml::events::Event;
use serde::Deserialize;

use super::directory::{Directory, tag};
use super::page::Form;
use crate::error::{Result, fail};
use crate::image::{Header, Input, damaged};
use crate::index::{Axis, Dtype, Unit};
use crate::limits::MAX_RANK;

/// A resolution that is coarser than this, in micrometres a pixel, is that of a screen or a printer.
const COARSEST_PLAIN_PIXEL: f64 = 10.0;

type Fields = HashMap<String, String>;

fn parsed<T: std::str::FromStr>(fields: &Fields, key: &str) -> Option<T> {
    fields.get(key)?.trim().parse().ok()
}

#[derive(Default)]
pub(super) struct Meaning {
    /// Slowest first.
    pages: Vec<(String, u64)>,
    named: bool,
    pub(super) may_omit_directories: bool,
    shifted: bool,
    /// Axis, step, first centre and unit.
    scales: Vec<(&'static str, f64, f64, Option<String>)>,
    /// OME's `TiffData` elements, which say where planes lie.
    placements: Vec<Fields>,
    image_count: usize,
}

impl Meaning {
    pub(super) fn read<R: Read + Seek>(
        input: &mut Input<R>,
        directory: &Directory,
        form: &Form,
    ) -> Result<Self> {
        let mut pixel = [f64::NAN; 2];
        for (size, tag) in pixel.iter_mut().zip([tag::X_RESOLUTION, tag::Y_RESOLUTION]) {
            if let Ok([pixels, units]) = directory.numbers(input, tag, 1).as_deref() {
                *size = *units as f64 / *pixels as f64;
            }
        }
        let text = directory.bytes(input, tag::DESCRIPTION)?;
        let text = String::from_utf8_lossy(&text);
        let text = text.trim_matches(['\0', '\u{feff}', ' ', '\r', '\n']);
        let mut meaning = Self::default();
        match text.as_bytes().first() {
            Some(b'<') => meaning.read_ome(text, form)?,
            Some(b'{') => meaning.read_tifffile(text, form).unwrap_or_default(),
            _ if text.starts_with("ImageJ=") || text.starts_with("SCIFIO=") => {
                meaning.read_imagej(text, pixel, form)
            }
            _ => {}
        }
        let micrometres = match directory.number(input, tag::RESOLUTION_UNIT)? {
            Some(2) => 25400.0,
            Some(3) => 10000.0,
            _ => f64::NAN,
        };
        if meaning.scales.is_empty() && pixel[0] * micrometres < COARSEST_PLAIN_PIXEL {
            let scale = |(axis, size): (_, f64)| {
                (
                    axis,
                    size * micrometres,
                    0.0,
                    Some(Unit::Micrometer.name().into()),
                )
            };
            meaning
                .scales
                .extend(["x", "y"].into_iter().zip(pixel).map(scale));
        }
        Ok(meaning)
    }

    fn read_imagej(&mut self, text: &str, pixel: [f64; 2], form: &Form) {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let fields: Fields = pairs
            .map(|(key, value)| (key.into(), unescaped(value.trim())))
            .collect();
        let count = |key| parsed(&fields, key).unwrap_or(1u64).max(1);
        self.pages = [("t", "frames"), ("z", "slices"), ("c", "channels")]
            .map(|(axis, key)| (axis.into(), count(key)))
            .into();
        self.named = self.plane_count() > 1
            && parsed(&fields, "images").is_none_or(|images: u64| images == self.plane_count());
        if !self.named {
            self.pages = vec![("z".into(), count("images"))];
        }
        self.may_omit_directories = true;
        let number = |key: &str| parsed::<f64>(&fields, key);
        self.shifted = form.dtype == Dtype::U16
            && ["cf", "c0", "c1"].map(number) == [0.0, -32768.0, 1.0].map(Some);
        if let Some(unit) = fields.get("unit") {
            // ImageJ leaves out a spacing of 1.
            let spacing = number("spacing")
                .unwrap_or(if count("slices") > 1 { 1.0 } else { f64::NAN })
                .abs();
            for (axis, step) in [("x", pixel[0]), ("y", pixel[1]), ("z", spacing)] {
                let centre = -number(&format!("{axis}origin")).unwrap_or(0.0) * step;
                self.scales.push((
                    axis,
                    step,
                    centre,
                    unit_name(fields.get(&format!("{axis}unit")).unwrap_or(unit)),
                ));
            }
        }
        let time_unit = unit_name(fields.get("tunit").map_or("sec", String::as_str));
        self.scales
            .extend(number("finterval").map(|step| ("t", step, 0.0, time_unit)));
    }

    fn read_ome(&mut self, text: &str, form: &Form) -> Result<()> {
        let (mut reader, mut pixels, mut plane) =
            (quick_xml::Reader::from_str(text), Fields::new(), None);
        loop {
            let element = match reader.read_event() {
                Ok(Event::Start(element) | Event::Empty(element)) => element,
                Err(cause) if text.contains("openmicroscopy.org") => {
                    return Err(damaged(format_args!("OME-XML: {cause}")));
                }
                Ok(Event::Eof) | Err(_) => break,
                Ok(_) => continue,
            };
            let fields = || -> Fields {
                let attributes = element
                    .attributes()
                    .with_checks(false)
                    .map_while(Result::ok)
                    .collect::<Vec<_>>();
                let text = |bytes: &[u8]| {
                    Some(
                        quick_xml::escape::unescape(str::from_utf8(bytes).ok()?)
                            .ok()?
                            .into_owned(),
                    )
                };
                attributes
                    .iter()
                    .filter_map(|each| text(each.key.as_ref()).zip(text(&each.value)))
                    .collect()
            };
            self.image_count += usize::from(element.local_name().as_ref() == b"Pixels");
            match (element.local_name().as_ref(), self.image_count) {
                (b"Pixels", 1) => pixels = fields(),
                (b"TiffData", 1) => self.placements.push(fields()),
                (b"Plane", 1) if plane.is_none() => plane = Some(fields()),
                _ => {}
            }
        }
        let Some(order) = pixels.get("DimensionOrder") else {
            return Ok(());
        };
        let mut letters = ['Z', 'C', 'T'];
        letters.sort_by_key(|&letter| std::cmp::Reverse(order.find(letter)));
        for letter in letters {
            let length = parsed(&pixels, &format!("Size{letter}")).unwrap_or(1u64);
            let length = if letter == 'C' {
                length / form.samples
            } else {
                length
            };
            self.pages
                .push((letter.to_ascii_lowercase().into(), length.max(1)));
        }
        self.named = true;
        let plane = plane.unwrap_or_default();
        for (axis, letter) in [("x", 'X'), ("y", 'Y'), ("z", 'Z')] {
            let Some(step) = parsed(&pixels, &format!("PhysicalSize{letter}")) else {
                continue;
            };
            let unit = pixels
                .get(&format!("PhysicalSize{letter}Unit"))
                .map_or("um", String::as_str);
            let centre = || {
                let from = Unit::parse(plane.get(&format!("Position{letter}Unit"))?)?;
                Some(from.convert(
                    parsed(&plane, &format!("Position{letter}"))?,
                    Unit::parse(unit)?,
                ))
            };
            self.scales
                .push((axis, step, centre().unwrap_or(0.0), unit_name(unit)));
        }
        let time_unit = unit_name(pixels.get("TimeIncrementUnit").map_or("s", String::as_str));
        self.scales
            .extend(parsed(&pixels, "TimeIncrement").map(|step| ("t", step, 0.0, time_unit)));
        Ok(())
    }

    fn read_tifffile(&mut self, text: &str, form: &Form) -> Option<()> {
        #[derive(Deserialize)]
        struct Shaped {
            shape: Vec<u64>,
            #[serde(default)]
            axes: String,
            #[serde(default)]
            truncated: bool,
        }
        let Shaped {
            mut shape,
            axes,
            truncated,
        } = serde_json::from_str(text).ok()?;
        let mut in_plane = form.bytes() / form.dtype.size() as u64;
        while in_plane > 1 {
            let length = shape
                .pop()
                .filter(|&length| length > 0 && in_plane.is_multiple_of(length))?;
            in_plane /= length;
        }
        let letters = axes
            .to_lowercase()
            .chars()
            .chain(std::iter::repeat('?'))
            .take(shape.len())
            .collect::<Vec<_>>();
        let pages: Vec<_> = letters
            .into_iter()
            .zip(shape)
            .filter(|(_, length)| *length != 1)
            .take(MAX_RANK)
            .collect();
        let known = ['t', 'c', 'z']
            .into_iter()
            .filter(|known| pages.iter().any(|(letter, _)| letter == known))
            .count();
        self.named = known == pages.len() && known > 0;
        let name = |letter: char, default: Axis| {
            if self.named {
                letter.into()
            } else {
                default.name
            }
        };
        let defaults = Axis::defaults(pages.len() + 2);
        self.pages = pages
            .into_iter()
            .zip(defaults)
            .map(|((letter, length), axis)| (name(letter, axis), length))
            .collect();
        self.may_omit_directories = truncated;
        Some(())
    }

    pub(super) fn plane_count(&self) -> u64 {
        self.pages
            .iter()
            .fold(1, |count, (_, length)| count.saturating_mul(*length))
    }

    /// Puts the directories in the order of the planes, and says whether that moved any.
    pub(super) fn reorder(&self, directories: &mut Vec<u64>) -> Result<bool> {
        let count = directories.len();
        if self.image_count > 1 && count as u64 > self.plane_count() {
            fail!(
                Unsupported,
                "the OME-TIFF holds {} separate images; save each to its own file",
                self.image_count
            );
        }
        if self.placements.len() < 2 || count as u64 != self.plane_count() {
            return Ok(false);
        }
        let misplaced = || damaged("its OME-XML does not place each plane once");
        let (mut ordered, mut placed) = (vec![0; count], 0usize);
        for fields in &self.placements {
            let first = self.pages.iter().fold(0usize, |first, (axis, length)| {
                let position =
                    parsed(fields, &format!("First{}", axis.to_uppercase())).unwrap_or(0);
                first
                    .saturating_mul(*length as usize)
                    .saturating_add(position)
            });
            let (page, run) = (
                parsed(fields, "IFD").unwrap_or(0usize),
                parsed(fields, "PlaneCount").unwrap_or(1),
            );
            placed = placed.saturating_add(run);
            if placed > count || first.max(page).saturating_add(run) > count {
                return Err(misplaced());
            }
            ordered[first..][..run].copy_from_slice(&directories[page..][..run]);
        }
        if ordered.contains(&0) {
            return Err(misplaced());
        }
        Ok(std::mem::replace(directories, ordered) != *directories)
    }

    /// The header of a file with `count` planes. A description of any other number does not name their axes.
    pub(super) fn header(&self, count: u64, form: &Form) -> Header {
        let fits = self.plane_count() == count;
        let pages: Vec<_> = self
            .pages
            .iter()
            .map(|(axis, length)| (axis.as_str(), *length))
            .collect();
        let pages = if fits { pages } else { vec![("z", count)] };
        let mut plane = vec![("y", form.rows), ("x", form.columns)];
        if form.samples > 1 {
            let name = if pages
                .iter()
                .any(|&(axis, length)| axis == "c" && length > 1)
            {
                "s"
            } else {
                "c"
            };
            plane.insert(if form.planar { 0 } else { 2 }, (name, form.samples));
        }
        let mut header = Header::new(&pages, &plane, form.dtype);
        (header.named_axes, header.shifted) = (self.named && fits, self.shifted);
        if self.named && !fits {
            header.described_pages = self
                .pages
                .iter()
                .filter(|(_, length)| *length != 1)
                .cloned()
                .collect();
        }
        header.widened = form.is_packed() && form.dtype != Dtype::Bool;
        for (axis, step, centre, unit) in &self.scales {
            header.calibrate(axis, *step, *centre, unit.as_deref());
        }
        header
    }
}

/// A unit as OME-NGFF spells it, where it is known.
fn unit_name(unit: &str) -> Option<String> {
    let name = match unit {
        "" | "pixel" | "pixels" | "frame" | "reference frame" => return None,
        "s" | "sec" => "second",
        "ms" | "msec" => "millisecond",
        "us" | "µs" => "microsecond",
        "min" => "minute",
        "h" | "hr" => "hour",
        other => Unit::parse(other).map_or(other, |unit| unit.name()),
    };
    Some(name.into())
}

/// Undoes Java's `\u00B5`.
fn unescaped(text: &str) -> String {
    let mut parts = text.split("\\u");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        match part
            .get(..4)
            .and_then(|code| char::from_u32(u32::from_str_radix(code, 16).ok()?))
        {
            Some(character) => text + &character.to_string() + &part[4..],
            None => text + "\\u" + part,
        }
    })
}
