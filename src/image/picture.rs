//! PNG, JPEG and BMP: one plane each.

use std::io::{BufReader, Read, Seek};

use ::image::ImageDecoder;
use ::image::codecs::bmp::BmpDecoder;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::{ZByteReaderTrait, ZCursor};
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{FileKind, Header, Input, allocate, damaged, unpack_bits, unreadable};
use crate::error::Result;
use crate::index::Dtype;

pub(super) fn header<R: Read + Seek>(kind: FileKind, input: &mut Input<R>) -> Result<Header> {
    let mut dtype = Dtype::U8;
    let ((columns, rows), samples) = match kind {
        FileKind::Png => {
            let tail = input.len.min(1 << 16);
            if !input
                .bytes(input.len - tail, tail)?
                .windows(4)
                .rev()
                .any(|name| name == b"IEND")
            {
                input.check(input.len, 1)?;
            }
            let reader = png(input)?;
            if reader.info().bit_depth == png::BitDepth::Sixteen {
                dtype = Dtype::U16;
            }
            (reader.info().size(), reader.info().color_type.samples())
        }
        FileKind::Jpeg => {
            let (decoder, colours) = jpeg(rewound(input)?)?;
            let (columns, rows) = decoder.dimensions().unwrap_or_default();
            ((columns as u32, rows as u32), colours.num_components())
        }
        _ => {
            let decoder = BmpDecoder::new(rewound(input)?).map_err(damaged)?;
            let samples = if decoder.get_palette().is_some() {
                1
            } else {
                decoder.color_type().channel_count()
            };
            (decoder.dimensions(), samples.into())
        }
    };
    let mut plane = vec![("y", rows.into()), ("x", columns.into())];
    plane.extend((samples > 1).then_some(("c", samples as u64)));
    Ok(Header::new(&[], &plane, dtype))
}

pub(super) fn read<R: Read + Seek>(
    kind: FileKind,
    input: &mut Input<R>,
    out: &mut [u8],
) -> Result<()> {
    match kind {
        FileKind::Png => read_png(input, out),
        FileKind::Jpeg => read_jpeg(&input.bytes(0, input.len)?, out),
        _ => read_bmp(input, out),
    }
}

fn rewound<R: Read + Seek>(input: &mut Input<R>) -> Result<BufReader<&mut R>> {
    input.file.rewind().map_err(unreadable)?;
    Ok(BufReader::with_capacity(1 << 16, &mut input.file))
}

fn png<R: Read + Seek>(input: &mut Input<R>) -> Result<png::Reader<BufReader<&mut R>>> {
    png::Decoder::new(rewound(input)?)
        .read_info()
        .map_err(damaged)
}

fn read_png<R: Read + Seek>(input: &mut Input<R>, out: &mut [u8]) -> Result<()> {
    let mut reader = png(input)?;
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
    for (packed, row) in packed
        .chunks(frame.line_size)
        .zip(out.chunks_mut(frame.width as usize))
    {
        unpack_bits(packed, bits, 1, row);
    }
    Ok(())
}

/// Strict, or a file that is cut short would end in grey.
fn jpeg<T: ZByteReaderTrait>(source: T) -> Result<(JpegDecoder<T>, ColorSpace)> {
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_max_width(1 << 16)
        .set_max_height(1 << 16);
    let mut decoder = JpegDecoder::new_with_options(source, options);
    decoder.decode_headers().map_err(damaged)?;
    let colours = if decoder.input_colorspace() == Some(ColorSpace::Luma) {
        ColorSpace::Luma
    } else {
        ColorSpace::RGB
    };
    decoder.set_options(options.jpeg_set_out_colorspace(colours));
    Ok((decoder, colours))
}

pub(super) fn read_jpeg(encoded: &[u8], out: &mut [u8]) -> Result<()> {
    let (mut decoder, _) = jpeg(ZCursor::new(encoded))?;
    if decoder.output_buffer_size() != Some(out.len()) {
        return Err(damaged(
            "its JPEG data has another size than its header says",
        ));
    }
    decoder.decode_into(out).map_err(damaged)
}

fn read_bmp<R: Read + Seek>(input: &mut Input<R>, out: &mut [u8]) -> Result<()> {
    let is_plain_bytes = input
        .bytes(28, 6)
        .is_ok_and(|bits_and_compression| bits_and_compression == [8, 0, 0, 0, 0, 0]);
    let mut decoder = BmpDecoder::new(rewound(input)?).map_err(damaged)?;
    // The decoder gives indices only for uncompressed 8-bit files; those of others are looked up again.
    let palette = decoder.get_palette().map(<[_]>::to_vec);
    decoder.set_indexed_color(palette.is_some() && is_plain_bytes);
    if decoder.total_bytes() == out.len() as u64 {
        return decoder.read_image(out).map_err(damaged);
    }
    let (mut colours, stride) = (
        allocate(decoder.total_bytes())?,
        decoder.color_type().channel_count().into(),
    );
    decoder.read_image(&mut colours).map_err(damaged)?;
    for (index, colour) in out.iter_mut().zip(colours.chunks(stride)) {
        *index = palette
            .iter()
            .flatten()
            .position(|entry| colour.starts_with(entry))
            .unwrap_or(0) as u8;
    }
    Ok(())
}
