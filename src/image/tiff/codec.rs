//! The compressions of TIFF.

use std::io::Read;

use hayro_ccitt::EncodingMode;
use weezl::{BitOrder, LzwStatus};

use super::coding::{Coding, Form};
use super::directory::{Directory, tag};
use crate::error::{Error, Result, fail};
use crate::image::picture::{JpegColours, read_jpeg};
use crate::image::{ByteSource, Wrapper, damaged, inflate};

const PHOTOMETRIC_RGB: u64 = 2;
const PHOTOMETRIC_YCBCR: u64 = 6;
/// What an xz decoder may allocate: twice the dictionary of its highest preset.
const XZ_MEMORY_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Codec {
    None,
    Lzw,
    Deflate,
    PackBits,
    Zstd,
    Xz,
    Jpeg {
        /// The TIFF says that the components are red, green and blue, not luma and chroma.
        is_rgb: bool,
    },
    Jpeg2000,
    Fax {
        mode: EncodingMode,
        /// Rows start on a byte, and not after an end-of-line code.
        is_aligned: bool,
    },
}

impl Codec {
    pub(super) fn read(
        source: &dyn ByteSource,
        directory: &Directory,
        form: &Form,
    ) -> Result<Self> {
        let photometric = directory.number(source, tag::PHOTOMETRIC)?;
        let is_bilevel = form.bits == 1 && form.samples == 1;
        let fax = |mode, is_aligned| Self::Fax { mode, is_aligned };
        let codec = match directory.number(source, tag::COMPRESSION)?.unwrap_or(1) {
            1 => Self::None,
            2 if is_bilevel => fax(EncodingMode::Group3_1D, true),
            3 if is_bilevel => match directory.number(source, tag::GROUP_3_OPTIONS)? {
                Some(options) if options & 1 == 1 => fax(EncodingMode::Group3_2D, false),
                _ => fax(EncodingMode::Group3_1D, false),
            },
            4 if is_bilevel => fax(EncodingMode::Group4, false),
            5 => Self::Lzw,
            7 if form.bits == 8 => Self::Jpeg {
                is_rgb: photometric == Some(PHOTOMETRIC_RGB),
            },
            8 | 32946 => Self::Deflate,
            32773 => Self::PackBits,
            33003..=33005 | 34712 if form.bits <= 16 && form.dtype.kind() != 'f' => Self::Jpeg2000,
            34925 => Self::Xz,
            34926 | 50000 => Self::Zstd,
            code => fail!(
                Unsupported,
                "TIFF compression {code} is not supported for {}-bit samples; save it with none, \
                 LZW or deflate",
                form.bits
            ),
        };
        if photometric == Some(PHOTOMETRIC_YCBCR)
            && !codec.gives_samples()
            && directory.numbers(source, tag::CHROMA_SUBSAMPLING, 2)? != [1, 1]
        {
            fail!(
                Unsupported,
                "its channels differ in size; save it as plain RGB or grey"
            );
        }
        Ok(codec)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Lzw => "lzw",
            Self::Deflate => "zlib",
            Self::PackBits => "packbits",
            Self::Zstd => "zstd",
            Self::Xz => "xz",
            Self::Jpeg { .. } => "jpeg",
            Self::Jpeg2000 => "jpeg2000",
            Self::Fax { .. } => "ccitt",
        }
    }

    /// A codec for pictures gives whole little-endian samples, and the others the stored bytes.
    pub(super) fn gives_samples(self) -> bool {
        matches!(self, Self::Jpeg { .. } | Self::Jpeg2000 | Self::Fax { .. })
    }

    /// libtiff applies a predictor only within some codecs.
    pub(super) fn has_predictor(self) -> bool {
        self != Self::None && !self.gives_samples()
    }

    /// No tile shrinks further, so a shorter one is damaged, and gets no buffer.
    pub(super) fn greatest_ratio(self) -> u64 {
        if self == Self::Jpeg2000 {
            1 << 20
        } else {
            1 << 16
        }
    }

    /// Fills `out`.
    pub(super) fn decode(self, coding: &Coding, mut encoded: &[u8], out: &mut [u8]) -> Result<()> {
        match self {
            Self::None => encoded.read_exact(out).map_err(damaged),
            Self::Lzw => lzw(encoded, out),
            Self::Deflate => zlib(encoded, out),
            Self::PackBits => pack_bits(encoded, out),
            Self::Zstd => zstd::Decoder::with_buffer(encoded)
                .and_then(|mut stream| stream.read_exact(out))
                .map_err(damaged),
            Self::Xz => {
                let stream = liblzma::stream::Stream::new_auto_decoder(XZ_MEMORY_BYTES, 0);
                liblzma::bufread::XzDecoder::new_stream(encoded, stream.map_err(damaged)?)
                    .read_exact(out)
                    .map_err(damaged)
            }
            Self::Jpeg { is_rgb } => {
                // Aperio's RGB tiles do not say that they are not luma and chroma. A JFIF marker
                // says that they are, whatever the TIFF claims.
                let start = &encoded[..encoded.len().min(2048)];
                let is_jfif = start.windows(5).any(|name| name == b"JFIF\0");
                let colours = if is_rgb && !is_jfif {
                    JpegColours::Stored
                } else {
                    JpegColours::Encoded
                };
                let full = coding.tile_rows * coding.decoded_row_bytes();
                read_jpeg(encoded, colours, Some((coding.tile_columns, full)), out)
            }
            Self::Jpeg2000 => jpeg_2000(coding, encoded, out),
            Self::Fax { mode, is_aligned } => fax(mode, is_aligned, coding, encoded, out),
        }
    }
}

fn ends_early() -> Error {
    damaged("a strip or tile ends early")
}

fn zlib(encoded: &[u8], out: &mut [u8]) -> Result<()> {
    if inflate(Wrapper::Zlib, encoded, out) == Some(out.len()) {
        return Ok(());
    }
    let mut stream = flate2::bufread::ZlibDecoder::new(encoded);
    stream.read_exact(out).map_err(damaged)?;
    // One more read reaches the checksum. Some writers leave it out, or code rows beyond the image.
    match stream.read(&mut [0]) {
        Err(cause) if cause.kind() != std::io::ErrorKind::UnexpectedEof => Err(damaged(cause)),
        _ => Ok(()),
    }
}

fn lzw(mut encoded: &[u8], mut out: &mut [u8]) -> Result<()> {
    let options = weezl::decode::Configuration::with_tiff_size_switch(BitOrder::Msb, 8);
    let mut decoder = options.with_yield_on_full_buffer(true).build();
    while !out.is_empty() {
        let step = decoder.decode_bytes(encoded, out);
        (encoded, out) = (&encoded[step.consumed_in..], &mut out[step.consumed_out..]);
        if !out.is_empty() && !matches!(step.status.map_err(damaged)?, LzwStatus::Ok) {
            return Err(ends_early());
        }
    }
    Ok(())
}

fn pack_bits(mut encoded: &[u8], mut out: &mut [u8]) -> Result<()> {
    while !out.is_empty() {
        let code = *encoded.split_off_first().ok_or_else(ends_early)? as i8;
        if code == i8::MIN {
            continue;
        }
        let count = out.len().min(usize::from(code.unsigned_abs()) + 1);
        let run = out.split_off_mut(..count).ok_or_else(ends_early)?;
        if code < 0 {
            run.fill(*encoded.split_off_first().ok_or_else(ends_early)?);
        } else {
            run.copy_from_slice(encoded.split_off(..count).ok_or_else(ends_early)?);
        }
    }
    Ok(())
}

fn jpeg_2000(coding: &Coding, encoded: &[u8], out: &mut [u8]) -> Result<()> {
    use hayro_jpeg2000::{DecodeSettings, DecoderContext, Image};
    let (dtype, samples) = (coding.form.dtype, coding.form.interleaved_samples());
    let settings = DecodeSettings {
        resolve_palette_indices: false,
        strict: true,
        ..DecodeSettings::default()
    };
    // Left to itself, the decoder turns subsampled luma and chroma into RGB, as slides need.
    let image = match u8::try_from(samples) {
        Ok(count @ (2 | 4..)) if encoded.starts_with(b"\xff\x4f") => {
            Image::from_codestream(encoded, count, &settings)
        }
        _ => Image::new(encoded, &settings),
    };
    let image = image.map_err(damaged)?;
    let other_size = || damaged("its JPEG 2000 data has another size than its header says");
    let rows = out.len() as u64 / coding.decoded_row_bytes();
    let components = u64::from(image.color_space().num_channels()) + u64::from(image.has_alpha());
    if u64::from(image.width()) != coding.tile_columns
        || ![rows, coding.tile_rows].contains(&image.height().into())
        || u64::from(image.height()) < rows
        || components != samples
    {
        return Err(other_size());
    }
    let mut context = DecoderContext::default();
    let decoded = image.decode(&mut context).map_err(damaged)?;
    let (size, pixel_bytes) = (dtype.size(), coding.form.pixel_bytes() as usize);
    if decoded.components().len() as u64 != samples {
        return Err(other_size());
    }
    for (number, component) in decoded.components().iter().enumerate() {
        let (bits, values) = (usize::from(component.bit_depth()), component.samples());
        if !(1..=8 * size).contains(&bits) || values.len() < out.len() / pixel_bytes {
            return Err(other_size());
        }
        // The decoder shifts signed samples into the unsigned range.
        let shift = if dtype.kind() == 'i' {
            1 << (bits - 1)
        } else {
            0
        };
        for (pixel, value) in out.chunks_exact_mut(pixel_bytes).zip(values) {
            let sample = ((value + 0.5) as i32).clamp(0, (1 << bits) - 1) - shift;
            pixel[number * size..][..size].copy_from_slice(&sample.to_le_bytes()[..size]);
        }
    }
    Ok(())
}

fn fax(
    mode: EncodingMode,
    is_aligned: bool,
    coding: &Coding,
    encoded: &[u8],
    out: &mut [u8],
) -> Result<()> {
    struct Rows<'a>(std::slice::ChunksExactMut<'a, u8>);

    impl hayro_ccitt::Decoder for Rows<'_> {
        /// The runs that a fax calls black are the samples that are 1.
        fn push_row(&mut self, changes: &[u32]) {
            let Some(row) = self.0.next() else { return };
            row.fill(0);
            for black in changes.chunks(2) {
                let end = black
                    .get(1)
                    .map_or(row.len(), |&end| row.len().min(end as usize));
                row[end.min(black[0] as usize)..end].fill(1);
            }
        }
    }

    let mut rows = Rows(out.chunks_exact_mut(coding.tile_columns as usize));
    let settings = hayro_ccitt::DecodeSettings {
        columns: coding.tile_columns as u32,
        rows: rows.0.len() as u32,
        end_of_block: !is_aligned,
        end_of_line: !is_aligned && mode != EncodingMode::Group4,
        rows_are_byte_aligned: is_aligned,
        encoding: mode,
        strict: true,
        cancel: None,
    };
    hayro_ccitt::decode(encoded, &mut rows, &settings).map_err(damaged)?;
    if rows.0.len() > 0 {
        return Err(ends_early());
    }
    Ok(())
}
