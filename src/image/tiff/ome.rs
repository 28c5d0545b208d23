//! OME-TIFF: an XML description of one or more images, which says for each plane in which page of
//! which file it lies. Every file of a set carries the whole description, or names the one that does.

mod xml;

use std::collections::HashSet;
use std::sync::Arc;

use self::xml::{Pixels, TiffData};
use super::chain;
use super::coding::Form;
use super::directory::tag;
use super::meaning::{AxisScale, Meaning};
use super::page::Page;
use super::pages::{Pages, Run};
use super::pyramid::with_sub_levels;
use crate::error::{Result, fail};
use crate::image::source::with_file;
use crate::image::{ByteSource, FileKind, Level, Options, damaged};
use crate::index::Unit;
use crate::limits::MAX_METADATA_BYTES;

pub(super) struct Document {
    /// Never empty. A `TiffData` without a file lies in the file that was parsed.
    images: Vec<Pixels>,
}

impl Document {
    /// `None` if `text` is some other XML, or describes no image.
    pub(super) fn read(
        source: &dyn ByteSource,
        text: &str,
        options: Options,
    ) -> Result<Option<Self>> {
        let mut parsed = xml::parse(text)?;
        let own_uuid = parsed.uuid.clone();
        let describer = parsed.metadata_file.take().filter(|_| options.follows_sets);
        if let Some(name) = &describer {
            parsed = with_file(source, Some(name), |file| xml::parse(&text_of(file)?))?;
        }
        let tiff_data = parsed.images.iter().flat_map(|image| &image.tiff_data);
        let files: HashSet<_> = tiff_data.map(|entry| &entry.file).collect();
        // A file that is alone may have been renamed since it was written.
        let is_alone = files.len() == 1 && describer.is_none();
        let describer: Option<Arc<str>> = describer.map(Into::into);
        for entry in parsed
            .images
            .iter_mut()
            .flat_map(|image| &mut image.tiff_data)
        {
            let Some(name) = entry.file.clone().or(describer.clone()) else {
                continue;
            };
            let has_own_uuid = own_uuid.is_some() && parsed.uuids.get(&name) == own_uuid.as_ref();
            let is_own = is_alone || has_own_uuid || *name == *source.name();
            entry.file = Some(name).filter(|_| !is_own);
        }
        let images = parsed.images;
        Ok((!images.is_empty()).then_some(Self { images }))
    }

    fn own_images(&self) -> Vec<&Pixels> {
        self.images
            .iter()
            .filter(|image| has_own_pages(image))
            .collect()
    }

    fn first_own_image(&self) -> &Pixels {
        self.own_images()
            .first()
            .copied()
            .unwrap_or(&self.images[0])
    }

    /// What the description says of the file's own pages, taken in their order.
    pub(super) fn own_meaning(&self, form: &Form) -> Meaning {
        meaning(self.first_own_image(), form)
    }

    /// Whether pages have to be found through the description. Otherwise they simply lie in order,
    /// or it does not fit them because a program copied it from another file. `pages` is how many
    /// the file has, if they have been counted.
    pub(super) fn places_pages(&self, pages: Option<u64>, form: &Form, options: Options) -> bool {
        let is_linked = |image: &Pixels| image.tiff_data.iter().any(|each| each.file.is_some());
        if options.follows_sets && self.images.iter().any(is_linked) {
            return true;
        }
        let first = self.first_own_image();
        let described = meaning(first, form).page_count();
        if self.own_images().len() > 1 && pages.is_none_or(|pages| pages > described) {
            return true;
        }
        first.tiff_data.len() > 1 && !is_linked(first) && pages.is_none_or(|all| all == described)
    }

    /// The images that [`Self::places_pages`] was true for.
    pub(super) fn into_images(mut self, pages: Option<u64>, options: Options) -> Vec<OmeImage> {
        self.images.retain(|image| !image.tiff_data.is_empty());
        if !options.follows_sets {
            self.images.retain(has_own_pages);
        }
        let tiff_data = self.images.iter().flat_map(|image| &image.tiff_data);
        let own = tiff_data.filter(|entry| entry.file.is_none());
        let own_end = own.map(|each| Some(each.page.saturating_add(each.count?)));
        let described = own_end
            .collect::<Option<Vec<_>>>()
            .and_then(|ends| ends.into_iter().max());
        // A copy of the description of several images may come with the pages of the first alone.
        if let (Some(pages), Some(described)) = (pages, described)
            && pages < described
            && !options.follows_sets
        {
            let starts_within =
                |image: &Pixels| image.tiff_data.iter().any(|each| each.page < pages);
            if self.images.iter().any(starts_within) {
                self.images.retain(starts_within);
            }
        }
        let image = |pixels| OmeImage {
            pixels,
            counted_pages: pages,
            described_pages: described,
        };
        self.images.into_iter().map(image).collect()
    }
}

/// The description in a companion file, or in the first file of a set.
fn text_of(file: &dyn ByteSource) -> Result<String> {
    if FileKind::of_start(&file.start(4)?) == Some(FileKind::Tiff) {
        return chain::directory(file, 0)?.text(file, tag::DESCRIPTION);
    }
    let bytes = file.bytes(0, file.len().unwrap_or(0).min(MAX_METADATA_BYTES))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn has_own_pages(image: &Pixels) -> bool {
    image.tiff_data.iter().any(|each| each.file.is_none())
}

/// One image of a description.
pub(in crate::image) struct OmeImage {
    pixels: Pixels,
    /// The pages of the file that was parsed: as counted, and as all images together describe them.
    counted_pages: Option<u64>,
    described_pages: Option<u64>,
}

impl OmeImage {
    pub(in crate::image) fn has_own_pages(&self) -> bool {
        has_own_pages(&self.pixels)
    }

    pub(in crate::image) fn linked_names(&self) -> Vec<String> {
        let tiff_data = self.pixels.tiff_data.iter();
        let names: HashSet<_> = tiff_data.filter_map(|each| each.file.as_deref()).collect();
        names.into_iter().map(str::to_owned).collect()
    }

    pub(in crate::image) fn heap_bytes(&self) -> usize {
        self.pixels.tiff_data.len() * size_of::<TiffData>() + 4096
    }

    pub(in crate::image) fn levels(&self, source: &dyn ByteSource) -> Result<Vec<Level>> {
        // A page in this file is the model for the others, so that a missing file spoils no more
        // than its own planes.
        let tiff_data = &self.pixels.tiff_data;
        let own = tiff_data.iter().find(|each| each.file.is_none());
        let model = own.unwrap_or(&tiff_data[0]);
        with_file(source, model.file.as_deref(), |file| {
            let directory = chain::directory(file, model.page)?;
            let page = Page::read(file, &directory)?;
            let mut meaning = meaning(&self.pixels, &page.coding.form);
            let count = meaning.page_count();
            if let (Some(counted), Some(described)) = (self.counted_pages, self.described_pages)
                && counted > described
            {
                meaning.warnings.push(format!(
                    "it has {counted} pages, but its description names {described}; the others \
                     are left out"
                ));
            }
            let header = meaning.header(file, &directory, count)?;
            header.check()?;
            let mut pages = Pages::new(&page, self.runs(&meaning)?, count);
            if let (None, Some(described)) = (self.counted_pages, self.described_pages) {
                pages.expect_end_after(described);
            }
            with_sub_levels(file, &directory, header, pages)
        })
    }

    fn runs(&self, meaning: &Meaning) -> Result<Vec<Run>> {
        let total = meaning.page_count();
        let misplaced = || damaged("its OME-XML does not place each plane once");
        let mut runs = Vec::new();
        for entry in &self.pixels.tiff_data {
            let mut first = 0;
            for (axis, length) in &meaning.pages {
                let position = entry.position(axis);
                if position >= *length {
                    return Err(misplaced());
                }
                first = first * length + position;
            }
            // Without a count, a file's pages reach to where the next file's start.
            let count = entry.count.unwrap_or(0);
            if count > total - first || entry.page > u32::MAX.into() {
                return Err(misplaced());
            }
            if entry.count != Some(0) {
                let (file, page) = (entry.file.clone(), entry.page);
                runs.push(Run {
                    first,
                    count,
                    file,
                    page,
                });
            }
        }
        runs.sort_by_key(|run| run.first);
        let mut end = total;
        for run in runs.iter_mut().rev() {
            if run.count == 0 {
                run.count = end - run.first;
            }
            if run.count == 0 || run.end() > end {
                return Err(misplaced());
            }
            end = run.first;
        }
        if runs.is_empty() {
            fail!(
                Corrupt,
                "its OME-XML places no plane; save or copy it again"
            );
        }
        Ok(runs)
    }
}

fn meaning(image: &Pixels, form: &Form) -> Meaning {
    let keys = &image.attributes;
    let size = |letter: &str| keys.get(&format!("Size{letter}")).unwrap_or(1u64);
    let mut pages = [
        ("t", size("T")),
        ("c", size("C") / form.samples),
        ("z", size("Z") / form.depth),
    ];
    // The order is given fastest first.
    let order = keys
        .text("DimensionOrder")
        .unwrap_or_default()
        .to_lowercase();
    pages.sort_by_key(|(axis, _)| std::cmp::Reverse(order.find(axis)));
    let mut meaning = Meaning::of_axes(&pages.map(|(axis, length)| (axis, length.max(1))));
    for (axis, letter) in [("x", 'X'), ("y", 'Y'), ("z", 'Z')] {
        let Some(step) = keys.get(&format!("PhysicalSize{letter}")) else {
            continue;
        };
        let unit = keys
            .text(&format!("PhysicalSize{letter}Unit"))
            .unwrap_or("um");
        let centre = || {
            let plane = image.first_plane.as_ref()?;
            let from = Unit::parse(plane.text(&format!("Position{letter}Unit"))?)?;
            Some(from.convert(plane.get(&format!("Position{letter}"))?, Unit::parse(unit)?))
        };
        meaning.scales.push(AxisScale {
            centre: centre().unwrap_or(0.0),
            ..AxisScale::new(axis, step, unit)
        });
    }
    if let Some(step) = keys.get("TimeIncrement") {
        let unit = keys.text("TimeIncrementUnit").unwrap_or("s");
        meaning.scales.push(AxisScale::new("t", step, unit));
    }
    meaning.channels.clone_from(&image.channels);
    if let Some(axis) = &image.folded_axis {
        meaning.warnings.push(format!(
            "its description folds a further axis, such as lifetime or angle, into {axis}; \
             they are taken as one"
        ));
    }
    meaning
}
