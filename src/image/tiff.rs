//! TIFF and BigTIFF.
//!
//! A TIFF is a chain of *directories*, each of which describes one *page*. What the pages are, the
//! format leaves open: sections, channels, coarser levels, previews or separate images. So parsing
//! has three steps. `scan` sorts the pages into groups of one size and type. `meaning` asks the
//! writer's dialect what the first group's pages are. This module then decides which of the other
//! groups are levels, and makes a table of pages for each.
//!
//! The `tiff` crate gives colours, not samples: it refuses palettes, inverts min-is-white and drops
//! extra samples.

mod chain;
mod codec;
mod coding;
mod directory;
mod imagej;
mod instruments;
mod meaning;
mod ndtiff;
mod ome;
mod page;
mod pages;
mod pyramid;
mod scan;
mod tifffile;

use self::coding::Form;
use self::directory::{Directory, tag};
use self::meaning::{Description, Meaning, Omission};
use self::page::Page;
use self::scan::{Group, Scan};
use super::kind::{Parser, agrees_with};
use super::samples::Samples;
use super::{Body, ByteSource, Entry, Header, ImageFile, Level, Options, damaged};
use crate::error::{Result, fail};
pub(crate) use chain::PageIndex;
pub(super) use chain::leads_to_end;
pub(super) use ome::OmeImage;
pub(super) use pages::Pages;

const MAGICS: &[&[u8]] = &[b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"];

pub(super) const PARSER: Parser = Parser {
    name: "a TIFF",
    format: Some("tiff"),
    endings: &[
        ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".stk", ".lsm", ".svs", ".qptiff",
    ],
    may_start_with: |start| agrees_with(start, MAGICS),
    recognises: |start| start.len() >= 4 && agrees_with(start, MAGICS),
    parse,
};

fn parse(source: &dyn ByteSource, options: Options) -> Result<ImageFile> {
    let mut scan = Scan::start(source)?;
    let (directory, form) = scan.first_image(source)?;
    let mut warnings = Vec::new();
    if options.follows_sets
        && let Some(images) = ndtiff::images(source, &directory, &mut warnings)?
    {
        return Ok(ImageFile::of_entries(images));
    }
    let description = Description::read(source, &directory, &form, options)?;
    if let Description::Stack(meaning) = &description
        && options.pages_to_scan < u64::MAX
        && let Some(level) = contiguous_stack(source, &directory, meaning)?
    {
        return Ok(ImageFile::of_entries(vec![Entry::Parsed(Ok(vec![level]))]));
    }
    scan.advance_to(source, options.pages_to_scan)?;
    let stated = match description {
        Description::Stack(meaning) => Some(meaning),
        Description::Ome(document) => {
            let pages = scan.is_complete().then(|| scan.image_pages());
            if document.places_pages(pages, &form, options) {
                let images = document.into_images(pages, options);
                let entries = images.into_iter().map(|image| Entry::Ome(Box::new(image)));
                return Ok(ImageFile::of_entries(entries.collect()));
            }
            Some(document.own_meaning(&form))
        }
        Description::None => None,
    };
    // A long file is walked only as far as it is read, if its description says how long it is.
    let stated_pages = stated.as_ref().map_or(0, Meaning::page_count);
    let is_trusted = scan.trust(stated_pages);
    if !is_trusted {
        scan.advance_to(source, u64::MAX)?;
    }
    let count = scan.first_group().count();
    let mut meaning = match stated {
        Some(meaning) => meaning,
        None => instruments::read(source, &directory, &form, count)?,
    };
    meaning.warnings.append(&mut warnings);
    assemble(source, &scan, meaning, is_trusted)
}

/// Makes images and their levels from the groups of pages. `meaning` is that of the first.
fn assemble(
    source: &dyn ByteSource,
    scan: &Scan,
    mut meaning: Meaning,
    is_trusted: bool,
) -> Result<ImageFile> {
    let pyramids = pyramid::sort(&scan.groups, meaning.has_previews);
    let first = pyramids[0][0];
    if (scan.groups.iter()).any(|group| group.is_reduced && group.form == first.form)
        && !first.is_reduced
    {
        let warning = "its pages that are marked as previews are left out, though of full size";
        meaning.warnings.push(warning.into());
    }
    let mut entries = Vec::new();
    for groups in &pyramids {
        let own = std::mem::take(&mut meaning);
        entries.push(Entry::Parsed(levels(source, groups, &own, is_trusted)));
    }
    let mut file = ImageFile::of_entries(entries);
    if let Some(second) = pyramids.get(1).map(|groups| groups[0]) {
        file.difference = Some(format!(
            " (page {} is {}, and page {} is {})",
            second.runs[0].page + 1,
            second.form,
            first.runs[0].page + 1,
            first.form
        ));
    }
    Ok(file)
}

/// The levels of one image, from the groups that hold them.
fn levels(
    source: &dyn ByteSource,
    groups: &[&Group],
    meaning: &Meaning,
    is_trusted: bool,
) -> Result<Vec<Level>> {
    let finest = groups[0];
    let directory = chain::directory(source, finest.runs[0].page)?;
    let page = Page::read(source, &directory)?;
    if finest.count() == 1 && meaning.page_count() > 1 {
        let big_endian = directory.variant.big_endian;
        // ImageJ and tifffile put a lone directory before the samples. Otherwise a count that does
        // not fit was copied from another file, along with the description.
        match (meaning.omission, page.plain_offset()) {
            (Omission::IfDirectoryIsFirst, Some(offset)) if offset < directory.offset => {}
            (Omission::Always | Omission::IfDirectoryIsFirst, Some(offset)) => {
                let header = meaning.header(source, &directory, meaning.page_count())?;
                let body = Body::Samples(Samples::plain(offset, big_endian));
                return Ok(vec![Level { header, body }]);
            }
            (Omission::Always, None) => fail!(
                Unsupported,
                "its {} planes are compressed behind one directory; save it uncompressed",
                meaning.page_count()
            ),
            (Omission::Never, _) | (Omission::IfDirectoryIsFirst, None) => {}
        }
    }
    let header = meaning.header(source, &directory, finest.count())?;
    let mut pages = Pages::new(&page, finest.runs.clone(), finest.count());
    if is_trusted {
        pages.expect_end_after(finest.count());
    }
    let mut levels = pyramid::with_sub_levels(source, &directory, header, pages)?;
    if levels.len() == 1 {
        for group in &groups[1..] {
            let page = Page::read(source, &chain::directory(source, group.runs[0].page)?)?;
            let pages = Pages::new(&page, group.runs.clone(), group.count());
            levels.push(pyramid::coarser_level(&levels[0].header, pages));
        }
    }
    Ok(levels)
}

/// ImageJ and tifffile write an uncompressed stack's samples in one piece, and its later
/// directories at even steps behind them. If the last one is where that predicts, and ends the
/// chain, the others need not be read.
fn contiguous_stack(
    source: &dyn ByteSource,
    first: &Directory,
    meaning: &Meaning,
) -> Result<Option<Level>> {
    let (count, variant) = (meaning.page_count(), first.variant);
    if count < 4 || first.next == 0 {
        return Ok(None);
    }
    let page = Page::read(source, first)?;
    let Some(start) = page.plain_offset() else {
        return Ok(None);
    };
    let predict = || {
        let second = Directory::read(source, variant, first.next).ok()?;
        let step = second.next.checked_sub(second.offset)?;
        let offset = step.checked_mul(count - 2)?.checked_add(second.offset)?;
        let last = Directory::read(source, variant, offset).ok()?;
        let last_page = Page::read(source, &last).ok()?;
        let before = page.coding.form.bytes().checked_mul(count - 1)?;
        let is_last = last.next == 0 && last_page.coding == page.coding;
        let is_in_place = last_page.plain_offset() == start.checked_add(before);
        Some(is_last && is_in_place && second.offset > last_page.plain_offset()?)
    };
    // A wrong guess reads bytes that are no directory, so its errors only mean "no".
    if predict() != Some(true) || first.field(tag::SUB_DIRECTORIES).is_some() {
        return Ok(None);
    }
    Ok(Some(Level {
        header: meaning.header(source, first, count)?,
        body: Body::Samples(Samples::plain(start, variant.big_endian)),
    }))
}

/// The header of the first page alone, whose samples need not be there yet.
pub(super) fn first_page(source: &dyn ByteSource) -> Result<Header> {
    let directory = chain::directory(source, 0)?;
    if scan::is_reduced(source, &directory)? {
        return Err(damaged("it starts with a preview"));
    }
    let form = Form::read(source, &directory)?;
    let shifted = match Description::read(source, &directory, &form, Options::OWN_PAGES)? {
        Description::Stack(meaning) => meaning.shifted,
        Description::Ome(_) | Description::None => false,
    };
    let mut header = Meaning::default().header(source, &directory, 1)?;
    header.shifted = shifted;
    Ok(header)
}
