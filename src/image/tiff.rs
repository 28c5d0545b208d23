//! TIFF and BigTIFF.
//!
//! The `tiff` crate gives colours, not samples: it refuses palettes, inverts min-is-white and drops extra samples.

mod directory;
mod meaning;
mod page;

use std::collections::HashSet;
use std::io::{Read, Seek};

use self::directory::{Dialect, tag};
use self::meaning::Meaning;
use self::page::Page;
use super::{Body, Header, Input, allocate, damaged};
use crate::error::{Result, fail};

const PHOTOMETRIC_PALETTE: u64 = 3;

/// The pages of a file whose samples need decoding.
pub(super) struct Pages {
    dialect: Dialect,
    /// Where each plane's directory lies.
    directories: Vec<u64>,
}

pub(super) fn open<R: Read + Seek>(input: &mut Input<R>) -> Result<(Header, Body)> {
    let (dialect, mut offset) = Dialect::read(input)?;
    let (mut directories, mut seen, mut pieces) = (Vec::new(), HashSet::new(), 0);
    let mut first: Option<(directory::Directory, Page)> = None;
    let mut back_to_back = true;
    while offset != 0 {
        let directory = dialect.directory(input, offset)?;
        let this = std::mem::replace(&mut offset, directory.next);
        pieces += directory.field_count();
        if !seen.insert(this) || pieces > input.len {
            return Err(damaged("its pages overlap or form a loop"));
        }
        let is_thumbnail = directory
            .number(input, tag::SUBFILE_TYPE)?
            .is_some_and(|flags| flags & 1 == 1);
        if is_thumbnail && (first.is_some() || offset != 0) {
            continue;
        }
        let page = Page::read(input, &directory)?;
        pieces += page.piece_count();
        let (_, model) = first.get_or_insert_with(|| (directory, page.clone()));
        if page.form != model.form {
            let number = directories.len() + 1;
            fail!(
                Unsupported,
                "page {number} is {}, and page 1 is {}; save them apart",
                page.form,
                model.form
            );
        }
        let expected = |start: u64| {
            start.checked_add(model.form.bytes().checked_mul(directories.len() as u64)?)
        };
        back_to_back &= page
            .plain_offset()
            .is_some_and(|start| Some(start) == model.plain_offset().and_then(expected));
        directories.push(this);
    }
    let Some((directory, model)) = first else {
        return Err(damaged("it has no page"));
    };

    let meaning = Meaning::read(input, &directory, &model.form)?;
    let mut count = directories.len() as u64;
    let start = model.plain_offset().filter(|_| back_to_back);
    // ImageJ and tifffile may leave out later directories, but then the first comes before the pixels.
    // Otherwise a count that does not fit was copied from another file along with the description.
    if meaning.may_omit_directories && count == 1 && start > Some(directories[0]) {
        count = meaning.plane_count();
    }
    let reordered = meaning.reorder(&mut directories)?;
    let header = Header {
        indexed: lists_greys(input, &directory)?,
        ..meaning.header(count, &model.form)
    };
    Ok(match start {
        Some(offset) if !reordered => (
            header,
            Body::Plain {
                offset,
                big_endian: dialect.big_endian,
            },
        ),
        _ => (
            header,
            Body::Tiff(Pages {
                dialect,
                directories,
            }),
        ),
    })
}

/// A colour table that only displays the samples has colours, or is a ramp.
fn lists_greys<R: Read + Seek>(
    input: &mut Input<R>,
    directory: &directory::Directory,
) -> Result<bool> {
    if directory.number(input, tag::PHOTOMETRIC)? != Some(PHOTOMETRIC_PALETTE) {
        return Ok(false);
    }
    let table = directory.numbers(input, tag::COLOUR_MAP, 3 << 16)?;
    let reds = &table[..table.len() / 3];
    Ok(table == reds.repeat(3) && !reds.is_sorted() && !reds.iter().rev().is_sorted())
}

impl Pages {
    fn page<R: Read + Seek>(&self, input: &mut Input<R>, number: u64) -> Result<Page> {
        let directory = self
            .dialect
            .directory(input, self.directories[number as usize])?;
        Page::read(input, &directory)
    }

    pub(super) fn read_plane<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        number: u64,
        mut out: &mut [u8],
    ) -> Result<()> {
        let page = self.page(input, number)?;
        (0..page.band_count()).try_for_each(|band| {
            let rows = out
                .split_off_mut(..page.band_bytes(band) as usize)
                .ok_or_else(|| damaged("it has changed"))?;
            page.read_band(input, band, rows)
        })
    }

    pub(super) fn stream_plane<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        number: u64,
        take: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let page = self.page(input, number)?;
        let mut buffer = allocate(page.band_bytes(0))?;
        (0..page.band_count()).try_for_each(|band| {
            let rows = &mut buffer[..page.band_bytes(band) as usize];
            page.read_band(input, band, rows).and_then(|()| take(rows))
        })
    }
}
