//! What the pages of a TIFF are and how large its voxels are. Each program and instrument says so
//! in its own dialect, and the modules beside this one turn that into a [`Meaning`].

use std::collections::HashMap;
use std::str::FromStr;

use super::coding::Form;
use super::directory::{Directory, tag};
use super::{imagej, instruments, ome, tifffile};
use crate::error::Result;
use crate::image::{ByteSource, Header, Options};
use crate::index::{Channel, Dtype};

/// A resolution that is coarser than this, in micrometres a pixel, is that of a screen or a printer.
const COARSEST_PLAIN_PIXEL: f64 = 10.0;
const PHOTOMETRIC_PALETTE: u64 = 3;

/// The keys and values of a description.
#[derive(Default)]
pub(super) struct Keys(pub(super) HashMap<String, String>);

impl Keys {
    /// From lines of `key=value`. Of equal keys, the last counts.
    pub(super) fn of_lines<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        let pairs = lines.filter_map(|line| line.split_once('='));
        let pairs = pairs.map(|(key, value)| (key.trim().into(), value.trim().into()));
        Self(pairs.collect())
    }

    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub(super) fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.trim().parse().ok()
    }
}

/// What a file's description says, in the dialects that count its pages.
pub(super) enum Description {
    Stack(Meaning),
    Ome(ome::Document),
    None,
}

impl Description {
    pub(super) fn read(
        source: &dyn ByteSource,
        directory: &Directory,
        form: &Form,
        options: Options,
    ) -> Result<Self> {
        for field in directory.fields(tag::DESCRIPTION).take(2) {
            let text = field.text(source)?;
            if text.starts_with("ImageJ=") || text.starts_with("SCIFIO=") {
                return Ok(Self::Stack(imagej::read(source, directory, form, &text)?));
            } else if text.starts_with('{')
                && let Some(meaning) = tifffile::read(&text, form)
            {
                return Ok(Self::Stack(meaning));
            } else if text.starts_with('<')
                && let Some(document) = ome::Document::read(source, &text, options)?
            {
                return Ok(Self::Ome(document));
            }
        }
        Ok(Self::None)
    }
}

/// Whether one directory may stand for many planes, which follow its own.
#[derive(Clone, Copy, Default)]
pub(super) enum Omission {
    #[default]
    Never,
    IfDirectoryIsFirst,
    Always,
}

#[derive(Clone)]
pub(super) struct AxisScale {
    pub(super) axis: &'static str,
    pub(super) step: f64,
    pub(super) centre: f64,
    pub(super) unit: String,
}

impl AxisScale {
    pub(super) fn new(axis: &'static str, step: f64, unit: &str) -> Self {
        Self {
            axis,
            step,
            centre: 0.0,
            unit: unit.into(),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Meaning {
    /// The axes that the pages run through, slowest first.
    pub(super) pages: Vec<(String, u64)>,
    /// The names of those axes are stated, and not guessed.
    pub(super) named: bool,
    pub(super) omission: Omission,
    /// Further pages in strips are the thumbnail, the label and the overview of a slide.
    pub(super) has_previews: bool,
    /// int16 is stored as uint16, with 32768 added.
    pub(super) shifted: bool,
    pub(super) scales: Vec<AxisScale>,
    pub(super) channels: Vec<Channel>,
    pub(super) warnings: Vec<String>,
}

impl Meaning {
    pub(super) fn of_axes(pages: &[(&str, u64)]) -> Self {
        let pages = pages.iter().map(|&(name, length)| (name.into(), length));
        Self {
            pages: pages.collect(),
            named: true,
            ..Self::default()
        }
    }

    pub(super) fn page_count(&self) -> u64 {
        let lengths = self.pages.iter().map(|(_, length)| *length);
        lengths.fold(1, u64::saturating_mul)
    }

    /// The header of `count` pages like that of `directory`. A description of any other number of
    /// pages does not name their axes.
    pub(super) fn header(
        &self,
        source: &dyn ByteSource,
        directory: &Directory,
        count: u64,
    ) -> Result<Header> {
        let form = Form::read(source, directory)?;
        let mut described: Vec<_> = self
            .pages
            .iter()
            .map(|(name, len)| (&**name, *len))
            .collect();
        described.retain(|&(_, length)| length != 1);
        let fits = self.page_count() == count;
        let pages = if fits {
            described.clone()
        } else {
            vec![("z", count)]
        };
        let mut header = with_page_axes(pages, &form);
        header.named_axes = self.named && fits;
        header.shifted = self.shifted;
        header.widened = form.is_packed() && form.dtype != Dtype::Bool;
        header.warnings.clone_from(&self.warnings);
        if lists_greys(source, directory)? {
            header.set_indexed();
        }
        if !fits && self.named {
            let described = described.iter().map(|&(name, len)| (name.into(), len));
            header.described_pages = described.collect();
        } else if !fits && (described.len() > 1 || self.page_count() > count) {
            header.warnings.push(format!(
                "its description counts {} planes, but it has {count}, which are taken as z",
                self.page_count()
            ));
        }
        if let Some(code @ 2..=8) = directory.number(source, tag::ORIENTATION)? {
            header.warnings.push(format!(
                "it asks to be shown flipped or turned (orientation {code}); its rows and columns \
                 are taken as they are stored"
            ));
        }
        let mut scales = self.scales.clone();
        if scales.iter().all(|scale| scale.axis != "x") {
            scales.extend(pixel_scales(source, directory)?);
        }
        for scale in scales {
            header.calibrate(scale.axis, scale.step, scale.centre, Some(&scale.unit));
        }
        header.set_channels(&self.channels);
        Ok(header)
    }
}

/// Adds the axes within a page, in the order that [`super::coding::Coding::tile_shape`] has.
fn with_page_axes(mut pages: Vec<(&str, u64)>, form: &Form) -> Header {
    pages.retain(|&(_, length)| length != 1);
    let has = |pages: &[(&str, u64)], name: &str| pages.iter().any(|page| page.0 == name);
    let samples = (if has(&pages, "c") { "s" } else { "c" }, form.samples);
    let mut plane = vec![("y", form.rows), ("x", form.columns)];
    if form.depth > 1 {
        // The depth is z, so pages that were taken for z are something else.
        let other = if has(&pages, "t") { "p" } else { "t" };
        for page in pages.iter_mut().filter(|page| page.0 == "z") {
            page.0 = other;
        }
        if form.planar {
            pages.push(samples);
        }
        pages.push(("z", form.depth));
    } else if form.planar {
        plane.insert(0, samples);
    }
    if form.interleaved_samples() > 1 {
        plane.push(samples);
    }
    Header::new(&pages, &plane, form.dtype)
}

/// Units for each pixel along x and y, by the resolution fields. NaN where they are absent.
pub(super) fn pixel_sizes(source: &dyn ByteSource, directory: &Directory) -> [f64; 2] {
    [tag::X_RESOLUTION, tag::Y_RESOLUTION].map(|tag| {
        match directory.numbers(source, tag, 1).as_deref() {
            Ok([pixels, units]) => *units as f64 / *pixels as f64,
            _ => f64::NAN,
        }
    })
}

/// For a file whose description gives no pixel size.
fn pixel_scales(source: &dyn ByteSource, directory: &Directory) -> Result<Vec<AxisScale>> {
    if let Some(scales) = instruments::sem_pixel(source, directory)? {
        return Ok(scales.into());
    }
    let micrometres = match directory.number(source, tag::RESOLUTION_UNIT)? {
        Some(2) => 25400.0,
        Some(3) => 10000.0,
        _ => return Ok(Vec::new()),
    };
    let [x, y] = pixel_sizes(source, directory).map(|size| size * micrometres);
    Ok(if x < COARSEST_PLAIN_PIXEL {
        vec![AxisScale::new("x", x, "um"), AxisScale::new("y", y, "um")]
    } else {
        Vec::new()
    })
}

/// All the reds of a palette, then its greens, then its blues. Empty if the page has none.
pub(super) fn palette(source: &dyn ByteSource, directory: &Directory) -> Result<Vec<u64>> {
    directory.numbers(source, tag::COLOUR_MAP, 3 << 16)
}

/// A colour table that only displays the samples has colours, or is a ramp.
fn lists_greys(source: &dyn ByteSource, directory: &Directory) -> Result<bool> {
    if directory.number(source, tag::PHOTOMETRIC)? != Some(PHOTOMETRIC_PALETTE) {
        return Ok(false);
    }
    let table = palette(source, directory)?;
    let reds = &table[..table.len() / 3];
    Ok(table == reds.repeat(3) && !reds.is_sorted() && !reds.iter().rev().is_sorted())
}
