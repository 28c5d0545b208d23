//! A grey stack that Octave has saved page by page. Its first page is grey, but GraphicsMagick
//! writes every appended one in colour, with the grey in each of the three colours.

use std::io::{Read, Seek, Write};

use crate::error::{IoContext, Result, fail};
use crate::image::{Decoder, FileKind, Header, allocate};
use crate::view::layout::Contents;

const COLOURS: u64 = 3;
// To the parser, the file holds two images.
const GREY_PAGE: usize = 0;
const COLOUR_PAGES: usize = 1;

/// `None` unless the file has this form, with the planes and the type of `contents`.
pub(super) fn page_count<R: Read + Seek>(contents: &Contents, saved: &mut R) -> Option<u64> {
    if contents.image.rgb || Decoder::image_count(FileKind::Tiff, &mut *saved).ok()? != 2 {
        return None;
    }
    let mut header_of = |image: usize| {
        let decoder = Decoder::open_image(FileKind::Tiff, &mut *saved, image).ok()?;
        Some(decoder.header().clone())
    };
    let (grey, colour) = (header_of(GREY_PAGE)?, header_of(COLOUR_PAGES)?);
    let holds_values = |header: &Header| {
        header.dtype == contents.dtype && !(header.shifted || header.widened || header.indexed)
    };
    let (rows, columns) = (contents.rows(), contents.columns());
    let fits = grey.shape[..] == [rows, columns]
        && colour.split_shape().1 == [rows, columns, COLOURS]
        && colour.axes.last().is_some_and(|axis| axis.name == "c");
    (fits && holds_values(&grey) && holds_values(&colour)).then(|| 1 + colour.plane_count())
}

/// Writes the voxels of a file that has `page_count` pages to `decoded`.
pub(super) fn decode<R: Read + Seek>(
    contents: &Contents,
    page_count: u64,
    saved: &mut R,
    decoded: &mut dyn Write,
) -> Result<()> {
    if page_count != contents.plane_count() {
        fail!(
            Invalid,
            "the file has {page_count} pages, not {}; save the whole image at its own size",
            contents.plane_count()
        );
    }
    let mut write = |grey: &[u8]| decoded.write_all(grey).at("keeping the decoded voxels");
    Decoder::open_image(FileKind::Tiff, &mut *saved, GREY_PAGE)?.stream(&mut |grey| write(grey))?;

    let mut decoder = Decoder::open_image(FileKind::Tiff, saved, COLOUR_PAGES)?;
    let size = contents.dtype.size();
    let mut pixels = allocate(decoder.plane_bytes())?;
    let mut plane = allocate(decoder.plane_bytes() / COLOURS)?;
    for number in 0..decoder.plane_count() {
        decoder.read_plane(number, &mut pixels)?;
        let pixels = pixels.chunks(size * COLOURS as usize);
        for (grey, pixel) in plane.chunks_mut(size).zip(pixels) {
            grey.copy_from_slice(&pixel[..size]);
            if pixel.chunks(size).any(|colour| colour != grey) {
                fail!(
                    Invalid,
                    "page {} of the file is in colour; save every page as greyscale",
                    number + 2
                );
            }
        }
        write(&plane)?;
    }
    Ok(())
}
