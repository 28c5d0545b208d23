//! PNG, JPEG and BMP: one plane each.

use std::io::{BufReader, Read};

use ::image::ImageDecoder;
use ::image::codecs::bmp::BmpDecoder;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::{ZByteReaderTrait, ZCursor};
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::kind::{Parser, agrees_with};
use super::source::{Cursor, unreadable};
use super::{
    Body, ByteSource, FileKind, Header, ImageFile, allocate, damaged, guarded, unpack_bits,
};
use crate::error::{Result, fail};
use crate::index::Dtype;
use crate::limits::MAX_CHUNK_BYTES;

pub(super) const PNG: Parser = Parser {
    name: "a PNG",
    format: None,
    endings: &[".png"],
    may_start_with: |start| agrees_with(start, &[b"\x89PNG"]),
    recognises: |start| start.starts_with(b"\x89PNG"),
    parse: |source, _| {
        check_png_end(source)?;
        parse(FileKind::Png, source)
    },
};

pub(super) const JPEG: Parser = Parser {
    name: "a JPEG",
    format: None,
    endings: &[".jpg", ".jpeg"],
    may_start_with: |start| agrees_with(start, &[b"\xff\xd8"]),
    recognises: |start| start.starts_with(b"\xff\xd8\xff"),
    parse: |source, _| parse(FileKind::Jpeg, source),
};

pub(super) const BMP: Parser = Parser {
    name: "a BMP",
    format: None,
    endings: &[".bmp"],
    may_start_with: |start| agrees_with(start, &[b"BM"]),
    recognises: |start| start.starts_with(b"BM") && start.get(6..10) == Some(&[0; 4]),
    parse: |source, _| parse(FileKind::Bmp, source),
};

fn parse(kind: FileKind, source: &dyn ByteSource) -> Result<ImageFile> {
    Ok(ImageFile::of(header(kind, source)?, Body::Picture(kind)))
}

pub(super) fn header(kind: FileKind, source: &dyn ByteSource) -> Result<Header> {
    guarded(|| match kind {
        FileKind::Png => png_header(source),
        FileKind::Jpeg => jpeg_header(source),
        _ => bmp_header(source),
    })
}

pub(super) fn read(kind: FileKind, source: &dyn ByteSource, out: &mut [u8]) -> Result<()> {
    guarded(|| match kind {
        FileKind::Png => read_png(source, out),
        FileKind::Jpeg => {
            let mut encoded = Vec::new();
            let mut file = Cursor::buffered(source, 0).take(MAX_CHUNK_BYTES);
            file.read_to_end(&mut encoded).map_err(unreadable)?;
            read_jpeg(&encoded, JpegColours::GreyOrRgb, None, out)
        }
        _ => read_bmp(source, out),
    })
}

fn one_plane((columns, rows): (u32, u32), samples: usize, dtype: Dtype) -> Header {
    let mut plane = vec![("y", rows.into()), ("x", columns.into())];
    if samples > 1 {
        plane.push(("c", samples as u64));
    }
    Header::new(&[], &plane, dtype)
}

fn png_header(source: &dyn ByteSource) -> Result<Header> {
    let reader = png(source)?;
    let info = reader.info();
    let bits = info.bit_depth as u8;
    let dtype = if bits == 16 { Dtype::U16 } else { Dtype::U8 };
    let mut header = one_plane(info.size(), info.color_type.samples(), dtype);
    header.widened = bits < 8;
    if info.color_type == png::ColorType::Indexed
        && let Some(palette) = &info.palette
        && lists_greys(palette.as_chunks().0)
    {
        header.set_indexed();
    }
    Ok(header)
}

/// Programs that make files small list the greys that occur. A table that only displays the
/// samples has colours, or is a whole ramp, or gives each sample its own grey.
fn lists_greys(palette: &[[u8; 3]]) -> bool {
    let greys: Vec<_> = palette.iter().map(|colour| colour[0]).collect();
    let is_grey = palette.iter().all(|colour| *colour == [colour[0]; 3]);
    let is_ramp = greys.len() == 256 && (greys.is_sorted() || greys.iter().rev().is_sorted());
    let is_identity = greys
        .iter()
        .zip(0..=255)
        .all(|(grey, index)| *grey == index);
    is_grey && !is_ramp && !is_identity
}

fn jpeg_header(source: &dyn ByteSource) -> Result<Header> {
    let (decoder, colours) = jpeg(Cursor::buffered(source, 0), JpegColours::GreyOrRgb)?;
    let (columns, rows) = decoder.dimensions().unwrap_or_default();
    let size = (columns as u32, rows as u32);
    Ok(one_plane(size, colours.num_components(), Dtype::U8))
}

fn bmp_header(source: &dyn ByteSource) -> Result<Header> {
    let decoder = BmpDecoder::new(Cursor::buffered(source, 0)).map_err(damaged)?;
    let samples = match decoder.get_palette() {
        Some(_) => 1,
        None => decoder.color_type().channel_count(),
    };
    Ok(one_plane(decoder.dimensions(), samples.into(), Dtype::U8))
}

/// A PNG that is cut short is found out before any of it is decoded.
fn check_png_end(source: &dyn ByteSource) -> Result<()> {
    let Some(len) = source.len() else {
        return Ok(());
    };
    let count = len.min(1 << 16);
    let tail = source.bytes(len - count, count)?;
    if !tail.windows(4).rev().any(|name| name == b"IEND") {
        fail!(
            Corrupt,
            "the file is cut short at {len} bytes; save or copy it again"
        );
    }
    Ok(())
}

fn png(source: &dyn ByteSource) -> Result<png::Reader<BufReader<Cursor<'_>>>> {
    let decoder = png::Decoder::new(Cursor::buffered(source, 0));
    let reader = decoder.read_info().map_err(damaged)?;
    if let Some(animation) = reader.info().animation_control
        && animation.num_frames > 1
    {
        fail!(
            Unsupported,
            "it is an animation of {} frames; save them as a TIFF, or each to its own file",
            animation.num_frames
        );
    }
    Ok(reader)
}

fn read_png(source: &dyn ByteSource, out: &mut [u8]) -> Result<()> {
    let mut reader = png(source)?;
    let bits = reader.info().bit_depth as usize;
    if bits >= 8 {
        reader.next_frame(out).map_err(damaged)?;
        if bits == 16 {
            Dtype::U16.swap_bytes(out);
        }
        return Ok(());
    }
    let mut packed = allocate(reader.output_buffer_size().unwrap_or(usize::MAX) as u64)?;
    let frame = reader.next_frame(&mut packed).map_err(damaged)?;
    let rows = out.chunks_mut(frame.width as usize);
    for (packed, row) in packed.chunks(frame.line_size).zip(rows) {
        unpack_bits(packed, bits, 1, row);
    }
    Ok(())
}

/// What the components of a JPEG are turned into.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum JpegColours {
    GreyOrRgb,
    /// The colours that were encoded: luma and chroma become RGB, and CMYK stays.
    Encoded,
    /// The components as they are, whatever the stream claims about them.
    Stored,
}

/// Strict, or a file that is cut short would end in grey.
fn jpeg<T: ZByteReaderTrait>(
    source: T,
    wanted: JpegColours,
) -> Result<(JpegDecoder<T>, ColorSpace)> {
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_max_width(1 << 16)
        .set_max_height(1 << 16);
    let mut decoder = JpegDecoder::new_with_options(source, options);
    decoder.decode_headers().map_err(damaged)?;
    let colours = match (decoder.input_colorspace(), wanted) {
        (Some(ColorSpace::Luma), _) => ColorSpace::Luma,
        (Some(stored), JpegColours::Stored) => stored,
        (Some(ColorSpace::CMYK | ColorSpace::YCCK), JpegColours::Encoded) => ColorSpace::CMYK,
        _ => ColorSpace::RGB,
    };
    decoder.set_options(options.jpeg_set_out_colorspace(colours));
    Ok((decoder, colours))
}

/// A TIFF's last strip may be coded with as many rows as the others. `strip` gives its columns, and
/// the bytes of a full one.
pub(super) fn read_jpeg(
    encoded: &[u8],
    colours: JpegColours,
    strip: Option<(u64, u64)>,
    out: &mut [u8],
) -> Result<()> {
    let (mut decoder, _) = jpeg(ZCursor::new(encoded), colours)?;
    let (columns, _) = decoder.dimensions().unwrap_or_default();
    let bytes = decoder.output_buffer_size().unwrap_or(0);
    let has_columns = strip.is_none_or(|strip| strip.0 == columns as u64);
    if has_columns && bytes == out.len() {
        return decoder.decode_into(out).map_err(damaged);
    }
    if strip != Some((columns as u64, bytes as u64)) || bytes < out.len() {
        return Err(damaged(
            "its JPEG data has another size than its header says",
        ));
    }
    out.copy_from_slice(&decoder.decode().map_err(damaged)?[..out.len()]);
    Ok(())
}

fn read_bmp(source: &dyn ByteSource, out: &mut [u8]) -> Result<()> {
    let is_plain_bytes = source
        .bytes(28, 6)
        .is_ok_and(|bits_and_compression| bits_and_compression == [8, 0, 0, 0, 0, 0]);
    let mut decoder = BmpDecoder::new(Cursor::buffered(source, 0)).map_err(damaged)?;
    // The decoder gives indices only for uncompressed 8-bit files; those of others are looked up again.
    let palette = decoder.get_palette().map(<[_]>::to_vec);
    decoder.set_indexed_color(palette.is_some() && is_plain_bytes);
    if decoder.total_bytes() == out.len() as u64 {
        return decoder.read_image(out).map_err(damaged);
    }
    let palette = palette.unwrap_or_default();
    let stride = decoder.color_type().channel_count().into();
    let mut colours = allocate(decoder.total_bytes())?;
    decoder.read_image(&mut colours).map_err(damaged)?;
    for (index, colour) in out.iter_mut().zip(colours.chunks(stride)) {
        let found = palette.iter().position(|entry| colour.starts_with(entry));
        *index = found.unwrap_or(0) as u8;
    }
    Ok(())
}
