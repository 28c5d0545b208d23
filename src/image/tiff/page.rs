//! The samples of one TIFF page. A piece is a strip or a tile, and a band is a row of pieces.

use std::fmt;
use std::io::{Read, Seek};

use weezl::{BitOrder, LzwStatus};

use super::directory::{Directory, tag};
use crate::error::{Result, fail};
use crate::image::{Input, MAX_COMPRESSION_RATIO, allocate, damaged, picture, unpack_bits};
use crate::index::{Dtype, element_count};

const MAX_PIECES: u64 = 1 << 24;
const PHOTOMETRIC_YCBCR: u64 = 6;

/// What all pages of a stack have in common.
#[derive(Clone, PartialEq)]
pub(super) struct Form {
    pub(super) rows: u64,
    pub(super) columns: u64,
    pub(super) samples: u64,
    pub(super) planar: bool,
    pub(super) dtype: Dtype,
    bits: u64,
}

impl Form {
    pub(super) fn bytes(&self) -> u64 {
        element_count(&[
            self.rows,
            self.columns,
            self.samples,
            self.dtype.size() as u64,
        ])
        .unwrap_or(u64::MAX)
    }

    pub(super) fn is_packed(&self) -> bool {
        self.bits != 8 * self.dtype.size() as u64
    }

    fn interleaved_samples(&self) -> u64 {
        if self.planar { 1 } else { self.samples }
    }

    fn pixel_bytes(&self) -> u64 {
        self.interleaved_samples() * self.dtype.size() as u64
    }
}

impl fmt::Display for Form {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} x {} x {} {}",
            self.rows, self.columns, self.samples, self.dtype
        )
    }
}

#[derive(Clone, PartialEq)]
enum Codec {
    None,
    Lzw,
    Deflate,
    PackBits,
    Zstd,
    Jpeg { tables: Vec<u8> },
}

#[derive(Clone, Copy, PartialEq)]
enum Predictor {
    None,
    Horizontal,
    Float,
}

#[derive(Clone)]
pub(super) struct Page {
    pub(super) form: Form,
    big_endian: bool,
    reversed_bits: bool,
    codec: Codec,
    predictor: Predictor,
    tiled: bool,
    piece_rows: u64,
    piece_columns: u64,
    /// Offset and stored length.
    pieces: Vec<(u64, u64)>,
}

impl Page {
    /// Checks that every piece lies within the file.
    pub(super) fn read<R: Read + Seek>(
        input: &mut Input<R>,
        directory: &Directory,
    ) -> Result<Self> {
        let mut number = |tag, default| {
            directory
                .number(input, tag)
                .map(|found| found.unwrap_or(default))
        };
        let (rows, columns, samples) = (
            number(tag::LENGTH, 0)?,
            number(tag::WIDTH, 0)?,
            number(tag::SAMPLES_PER_PIXEL, 1)?,
        );
        let (bits, planar) = (
            number(tag::BITS_PER_SAMPLE, 1)?,
            number(tag::PLANAR, 1)? == 2 && samples > 1,
        );
        let form = Form {
            rows,
            columns,
            samples,
            planar,
            dtype: dtype(number(tag::SAMPLE_FORMAT, 1)?, bits)?,
            bits,
        };
        let tiled = number(tag::TILE_WIDTH, 0)? != 0;
        let (piece_rows, piece_columns, offsets, lengths) = match tiled {
            true => (
                number(tag::TILE_LENGTH, 0)?,
                number(tag::TILE_WIDTH, 0)?,
                tag::TILE_OFFSETS,
                tag::TILE_BYTE_COUNTS,
            ),
            false => (
                number(tag::ROWS_PER_STRIP, rows)?.min(rows),
                columns,
                tag::STRIP_OFFSETS,
                tag::STRIP_BYTE_COUNTS,
            ),
        };
        let (compression, predictor) = (number(tag::COMPRESSION, 1)?, number(tag::PREDICTOR, 1)?);
        let (reversed_bits, photometric) = (
            number(tag::FILL_ORDER, 1)? == 2,
            number(tag::PHOTOMETRIC, 1)?,
        );
        let codec = match compression {
            1 => Codec::None,
            5 => Codec::Lzw,
            7 if bits == 8 => Codec::Jpeg {
                tables: directory.bytes(input, tag::JPEG_TABLES)?,
            },
            8 | 32946 => Codec::Deflate,
            32773 => Codec::PackBits,
            50000 => Codec::Zstd,
            code => fail!(
                Unsupported,
                "TIFF compression {code} is not supported; save it with none, LZW or deflate"
            ),
        };
        let predictor = match (predictor, &codec) {
            // libtiff applies a predictor only within the codecs that have one.
            (1, _) | (_, Codec::None | Codec::Jpeg { .. }) => Predictor::None,
            (2, _) if !form.is_packed() && form.dtype.kind() != 'c' => Predictor::Horizontal,
            (3, _) if form.dtype.kind() == 'f' => Predictor::Float,
            (code, _) => fail!(
                Unsupported,
                "TIFF predictor {code} is not supported for {form}; save it without one"
            ),
        };
        let subsampled = photometric == PHOTOMETRIC_YCBCR
            && directory.numbers(input, tag::CHROMA_SUBSAMPLING, 2)? != [1, 1];
        if subsampled && compression != 7
            || directory
                .numbers(input, tag::BITS_PER_SAMPLE, 4)?
                .iter()
                .any(|&each| each != bits)
        {
            fail!(
                Unsupported,
                "its channels differ in size or depth; save it as plain RGB or grey"
            );
        }
        let sizes = [rows, columns, samples, piece_rows, piece_columns];
        let piece_bytes = element_count(&[piece_rows, piece_columns, samples, 16]);
        if sizes
            .iter()
            .any(|&size| u32::try_from(size).is_err() || size == 0)
            || piece_bytes.is_none()
            || form.bytes() == u64::MAX
        {
            return Err(damaged("a size in its header is 0 or too large"));
        }
        let big_endian = directory.dialect.big_endian;
        let mut page = Self {
            form,
            big_endian,
            reversed_bits,
            codec,
            predictor,
            tiled,
            piece_rows,
            piece_columns,
            pieces: vec![],
        };
        let count = page.band_count() * page.pieces_across();
        let offsets = directory.numbers(input, offsets, count.min(MAX_PIECES))?;
        let mut lengths = directory.numbers(input, lengths, count.min(MAX_PIECES))?;
        if page.codec == Codec::None && lengths.is_empty() {
            lengths = vec![u64::MAX; offsets.len()];
        }
        for (piece, (offset, length)) in (0..).zip(offsets.into_iter().zip(lengths)) {
            let needed = page.piece_bytes(piece / page.pieces_across());
            let (length, enough) = match page.codec {
                Codec::None => (needed, length >= needed),
                _ => (length, length > needed / MAX_COMPRESSION_RATIO),
            };
            input.check(offset, length)?;
            page.pieces
                .extend((offset != 0 && enough).then_some((offset, length)));
        }
        if page.piece_count() != count {
            return Err(damaged("some of its strips or tiles are missing"));
        }
        Ok(page)
    }

    pub(super) fn piece_count(&self) -> u64 {
        self.pieces.len() as u64
    }

    /// Where the samples start, if they lie in order and without gaps.
    pub(super) fn plain_offset(&self) -> Option<u64> {
        let is_plain = self.codec == Codec::None
            && !self.tiled
            && !self.form.is_packed()
            && !self.reversed_bits;
        (is_plain
            && self
                .pieces
                .windows(2)
                .all(|pair| pair[0].0 + pair[0].1 == pair[1].0))
        .then(|| self.pieces[0].0)
    }

    fn pieces_across(&self) -> u64 {
        self.form.columns.div_ceil(self.piece_columns)
    }

    pub(super) fn band_count(&self) -> u64 {
        self.form.rows.div_ceil(self.piece_rows) * self.form.samples
            / self.form.interleaved_samples()
    }

    fn band_rows(&self, band: u64) -> u64 {
        self.piece_rows
            .min(self.form.rows - band % self.form.rows.div_ceil(self.piece_rows) * self.piece_rows)
    }

    pub(super) fn band_bytes(&self, band: u64) -> u64 {
        self.band_rows(band) * self.form.columns * self.form.pixel_bytes()
    }

    fn piece_row_bytes(&self) -> u64 {
        (u128::from(self.piece_columns * self.form.interleaved_samples())
            * u128::from(self.form.bits))
        .div_ceil(8) as u64
    }

    /// Tiles overhang the image, and strips do not.
    fn piece_bytes(&self, band: u64) -> u64 {
        self.piece_row_bytes()
            * if self.tiled {
                self.piece_rows
            } else {
                self.band_rows(band)
            }
    }

    pub(super) fn read_band<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        band: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let form = &self.form;
        if !self.tiled && !form.is_packed() {
            return self.read_piece(input, band, out);
        }
        let mut piece = allocate(self.piece_bytes(band))?;
        for across in 0..self.pieces_across() {
            self.read_piece(input, band * self.pieces_across() + across, &mut piece)?;
            let [start, end] = [across, across + 1].map(|edge| {
                ((edge * self.piece_columns).min(form.columns) * form.pixel_bytes()) as usize
            });
            let rows = out.chunks_mut((form.columns * form.pixel_bytes()) as usize);
            for (row, stored) in rows.zip(piece.chunks(self.piece_row_bytes() as usize)) {
                if form.is_packed() {
                    unpack_bits(
                        stored,
                        form.bits as usize,
                        form.dtype.size(),
                        &mut row[start..end],
                    );
                } else {
                    row[start..end].copy_from_slice(&stored[..end - start]);
                }
            }
        }
        Ok(())
    }

    fn read_piece<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        piece: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let (offset, length) = self.pieces[piece as usize];
        if self.codec == Codec::None && !self.reversed_bits {
            input.read_at(offset, out)?;
        } else {
            let mut encoded = input.bytes(offset, length)?;
            if self.reversed_bits {
                encoded
                    .iter_mut()
                    .for_each(|byte| *byte = byte.reverse_bits());
            }
            self.codec.decode(&encoded, out)?;
        }
        let (dtype, stride) = (self.form.dtype, self.form.interleaved_samples() as usize);
        if self.big_endian && self.predictor != Predictor::Float && !self.form.is_packed() {
            dtype.swap_bytes(out);
        }
        for row in out.chunks_mut(self.piece_row_bytes() as usize) {
            match (self.predictor, dtype.size()) {
                (Predictor::None, _) => break,
                (Predictor::Horizontal, 1) => accumulate::<1>(row, stride),
                (Predictor::Horizontal, 2) => accumulate::<2>(row, stride),
                (Predictor::Horizontal, 4) => accumulate::<4>(row, stride),
                (Predictor::Horizontal, _) => accumulate::<8>(row, stride),
                (Predictor::Float, size) => {
                    accumulate::<1>(row, stride);
                    // The row holds the most significant byte of every sample, then the next, and so on.
                    for (place, bytes) in row.to_vec().rchunks(row.len() / size).enumerate() {
                        row[place..]
                            .iter_mut()
                            .step_by(size)
                            .zip(bytes)
                            .for_each(|(to, from)| *to = *from);
                    }
                }
            }
        }
        Ok(())
    }
}

fn dtype(sample_format: u64, bits: u64) -> Result<Dtype> {
    let (kind, bytes) = match (sample_format, bits) {
        (1 | 4, 1) => return Ok(Dtype::Bool),
        (1 | 4, 2..=15) => ('u', bits.div_ceil(8)),
        (_, _) if !bits.is_multiple_of(8) => ('?', 0),
        (1 | 4, _) => ('u', bits / 8),
        (2, _) => ('i', bits / 8),
        (3, _) => ('f', bits / 8),
        (6, _) => ('c', bits / 8),
        _ => ('?', 0),
    };
    match Dtype::ALL
        .into_iter()
        .find(|dtype| dtype.kind() == kind && dtype.size() as u64 == bytes)
    {
        Some(dtype) => Ok(dtype),
        None => fail!(
            Unsupported,
            "TIFF sample format {sample_format} with {bits} bits is not supported; use 8, 16, 32 or 64"
        ),
    }
}

/// Turns differences between little-endian samples, `stride` apart, back into samples.
fn accumulate<const N: usize>(row: &mut [u8], stride: usize) {
    let widen = |sample: [u8; N]| {
        u64::from_le_bytes(std::array::from_fn(
            |byte| if byte < N { sample[byte] } else { 0 },
        ))
    };
    let samples = row.as_chunks_mut::<N>().0;
    for at in stride..samples.len() {
        let sum = widen(samples[at]).wrapping_add(widen(samples[at - stride]));
        samples[at].copy_from_slice(&sum.to_le_bytes()[..N]);
    }
}

impl Codec {
    fn decode(&self, mut encoded: &[u8], mut out: &mut [u8]) -> Result<()> {
        let too_short = || damaged("a strip or tile ends early");
        match self {
            Self::None => encoded.read_exact(out).map_err(damaged)?,
            Self::Deflate => flate2::bufread::ZlibDecoder::new(encoded)
                .read_exact(out)
                .map_err(damaged)?,
            Self::Zstd => zstd::Decoder::with_buffer(encoded)
                .and_then(|mut data| data.read_exact(out))
                .map_err(damaged)?,
            Self::Jpeg { tables } if tables.len() < 4 => picture::read_jpeg(encoded, out)?,
            // Both are framed as whole images, so the end of one and the start of the other go.
            Self::Jpeg { tables } => {
                picture::read_jpeg(
                    &[
                        &tables[..tables.len() - 2],
                        encoded.get(2..).ok_or_else(too_short)?,
                    ]
                    .concat(),
                    out,
                )?;
            }
            Self::Lzw => {
                let options = weezl::decode::Configuration::with_tiff_size_switch(BitOrder::Msb, 8);
                let mut decoder = options.with_yield_on_full_buffer(true).build();
                while !out.is_empty() {
                    let step = decoder.decode_bytes(encoded, out);
                    (encoded, out) = (&encoded[step.consumed_in..], &mut out[step.consumed_out..]);
                    if !out.is_empty() && !matches!(step.status.map_err(damaged)?, LzwStatus::Ok) {
                        return Err(too_short());
                    }
                }
            }
            Self::PackBits => {
                while !out.is_empty() {
                    let code = *encoded.split_off_first().ok_or_else(too_short)? as i8;
                    if code == i8::MIN {
                        continue;
                    }
                    let count = out.len().min(usize::from(code.unsigned_abs()) + 1);
                    let source = encoded
                        .split_off(..if code < 0 { 1 } else { count })
                        .ok_or_else(too_short)?;
                    let run = out.split_off_mut(..count).ok_or_else(too_short)?;
                    if code < 0 {
                        run.fill(source[0])
                    } else {
                        run.copy_from_slice(source)
                    }
                }
            }
        }
        Ok(())
    }
}
