//! How a page is cut into tiles, and how the bytes of one become samples.
//!
//! A strip counts as a tile of full width. A page is one or more *sheets* of rows and columns: one
//! for each section if it has a depth, and that for each sample if the samples lie apart.

use std::fmt;

use super::codec::Codec;
use super::directory::{Directory, tag};
use crate::error::{Result, fail};
use crate::image::{ByteSource, PLAIN_TILE_BYTES, allocate, damaged, guarded, unpack_bits};
use crate::index::{Dtype, Position, element_count};
use crate::limits::MAX_FILE_BYTES;

/// What all pages of a stack have in common.
#[derive(Clone, PartialEq)]
pub(super) struct Form {
    pub(super) rows: u64,
    pub(super) columns: u64,
    pub(super) depth: u64,
    pub(super) samples: u64,
    /// Each sample has its own tiles.
    pub(super) planar: bool,
    pub(super) dtype: Dtype,
    pub(super) bits: u64,
}

impl Form {
    pub(super) fn read(source: &dyn ByteSource, directory: &Directory) -> Result<Self> {
        let number =
            |tag, default| -> Result<u64> { Ok(directory.number(source, tag)?.unwrap_or(default)) };
        let samples = number(tag::SAMPLES_PER_PIXEL, 1)?;
        let bits = bits(source, directory, samples)?;
        let form = Self {
            rows: number(tag::LENGTH, 0)?,
            columns: number(tag::WIDTH, 0)?,
            depth: number(tag::IMAGE_DEPTH, 1)?,
            samples,
            planar: number(tag::PLANAR, 1)? == 2 && samples > 1,
            dtype: dtype(number(tag::SAMPLE_FORMAT, 1)?, bits)?,
            bits,
        };
        check_sizes([form.rows, form.columns, form.depth, samples])?;
        Ok(form)
    }

    /// Of one decoded page.
    pub(super) fn bytes(&self) -> u64 {
        self.sheet_count() * self.rows * self.columns * self.pixel_bytes()
    }

    pub(super) fn sheet_count(&self) -> u64 {
        self.depth * self.samples / self.interleaved_samples()
    }

    /// Whether the samples have fewer bits than their type.
    pub(super) fn is_packed(&self) -> bool {
        self.bits != 8 * self.dtype.size() as u64
    }

    pub(super) fn interleaved_samples(&self) -> u64 {
        if self.planar { 1 } else { self.samples }
    }

    /// Of one decoded pixel of a sheet.
    pub(super) fn pixel_bytes(&self) -> u64 {
        self.interleaved_samples() * self.dtype.size() as u64
    }
}

impl fmt::Display for Form {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.depth > 1 {
            write!(out, "{} x ", self.depth)?;
        }
        let (rows, columns, samples) = (self.rows, self.columns, self.samples);
        write!(out, "{rows} x {columns} x {samples} {}", self.dtype)
    }
}

/// Leaves room to multiply their product by the bits of any type.
fn check_sizes(sizes: [u64; 4]) -> Result<()> {
    let count = element_count(&sizes).filter(|count| (1..MAX_FILE_BYTES / 128).contains(count));
    if count.is_none() || sizes.iter().any(|&size| size > u32::MAX.into()) {
        return Err(damaged("a size in its header is 0 or too large"));
    }
    Ok(())
}

fn bits(source: &dyn ByteSource, directory: &Directory, samples: u64) -> Result<u64> {
    let Some(field) = directory.field(tag::BITS_PER_SAMPLE) else {
        return Ok(1);
    };
    let variant = directory.variant;
    let mut each = field.numbers(source, 0..samples.min(4))?;
    // LSM gives an offset even for two values, which would fit in the field.
    if variant.is_lsm && each.len() == 2 && each[0] != each[1] {
        let bytes = source.bytes(field.offset(), 4)?;
        each = bytes.chunks(2).map(|bytes| variant.number(bytes)).collect();
    }
    let bits = each.first().copied().unwrap_or(1);
    if each.iter().any(|&other| other != bits) {
        fail!(
            Unsupported,
            "its channels differ in depth; save it as plain RGB or grey"
        );
    }
    Ok(bits)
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
    let matches = |dtype: &Dtype| dtype.kind() == kind && dtype.size() as u64 == bytes;
    match Dtype::ALL.into_iter().find(matches) {
        Some(dtype) => Ok(dtype),
        None => fail!(
            Unsupported,
            "TIFF sample format {sample_format} with {bits} bits is not supported; use 8, 16, 32 or 64"
        ),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Predictor {
    None,
    Horizontal,
    Float,
}

/// All that decoding a page's tiles takes, but for their bytes.
#[derive(Clone, PartialEq)]
pub(super) struct Coding {
    pub(super) form: Form,
    pub(super) big_endian: bool,
    reversed_bits: bool,
    pub(super) codec: Codec,
    predictor: Predictor,
    /// Tiles overhang the image, and strips do not.
    pub(super) is_tiled: bool,
    pub(super) tile_depth: u64,
    pub(super) tile_rows: u64,
    pub(super) tile_columns: u64,
}

impl Coding {
    pub(super) fn read(source: &dyn ByteSource, directory: &Directory) -> Result<Self> {
        let number =
            |tag, default| -> Result<u64> { Ok(directory.number(source, tag)?.unwrap_or(default)) };
        let form = Form::read(source, directory)?;
        let is_tiled = number(tag::TILE_WIDTH, 0)? != 0;
        let (tile_depth, tile_rows, tile_columns) = if is_tiled {
            let depth = if form.depth > 1 {
                number(tag::TILE_DEPTH, 1)?
            } else {
                1
            };
            (
                depth,
                number(tag::TILE_LENGTH, 0)?,
                number(tag::TILE_WIDTH, 0)?,
            )
        } else {
            let rows = number(tag::ROWS_PER_STRIP, form.rows)?;
            (1, rows.min(form.rows), form.columns)
        };
        check_sizes([tile_depth, tile_rows, tile_columns, form.samples])?;
        let codec = Codec::read(source, directory, &form)?;
        let predictor = match number(tag::PREDICTOR, 1)? {
            code if code == 1 || !codec.has_predictor() => Predictor::None,
            2 if !form.is_packed() && form.dtype.kind() != 'c' => Predictor::Horizontal,
            3 if form.dtype.kind() == 'f' => Predictor::Float,
            code => fail!(
                Unsupported,
                "TIFF predictor {code} is not supported for {form}; save it without one"
            ),
        };
        Ok(Self {
            form,
            big_endian: directory.variant.big_endian,
            reversed_bits: number(tag::FILL_ORDER, 1)? == 2,
            codec,
            predictor,
            is_tiled,
            tile_depth,
            tile_rows,
            tile_columns,
        })
    }

    /// Whether the strips hold samples that need at most their bytes swapped.
    pub(super) fn is_plain(&self) -> bool {
        self.codec == Codec::None && !self.is_tiled && !self.form.is_packed() && !self.reversed_bits
    }

    /// For plain strips without gaps, which can be cut at any row.
    pub(super) fn recut(&mut self) {
        self.tile_rows = (PLAIN_TILE_BYTES / self.stored_row_bytes()).clamp(1, self.form.rows);
    }

    /// Along the axes that a page adds to a header: `c` first if its samples lie apart, `z` if it
    /// has a depth, `y`, `x`, and `c` last if its samples are interleaved.
    pub(super) fn tile_shape(&self) -> Position {
        let mut shape = Position::new();
        if self.form.planar {
            shape.push(1);
        }
        if self.form.depth > 1 {
            shape.push(self.tile_depth);
        }
        shape.extend([self.tile_rows, self.tile_columns]);
        if self.form.interleaved_samples() > 1 {
            shape.push(self.form.samples);
        }
        shape
    }

    pub(super) fn tiles_across(&self) -> u64 {
        self.form.columns.div_ceil(self.tile_columns)
    }

    pub(super) fn tiles_down(&self) -> u64 {
        self.form.rows.div_ceil(self.tile_rows)
    }

    fn tiles_deep(&self) -> u64 {
        self.form.depth.div_ceil(self.tile_depth)
    }

    pub(super) fn tile_count(&self) -> u64 {
        let samples_apart = self.form.samples / self.form.interleaved_samples();
        samples_apart * self.tiles_deep() * self.tiles_down() * self.tiles_across()
    }

    /// The first tile that a sheet passes through, and the sheet's place within such tiles.
    pub(super) fn start_of_sheet(&self, sheet: u64) -> (u64, u64) {
        let (sample, section) = (sheet / self.form.depth, sheet % self.form.depth);
        let layer = sample * self.tiles_deep() + section / self.tile_depth;
        let first = layer * self.tiles_down() * self.tiles_across();
        (first, section % self.tile_depth)
    }

    /// The rows of the image in the tiles that are `down` tiles from the top.
    pub(super) fn image_rows(&self, down: u64) -> u64 {
        self.tile_rows.min(self.form.rows - down * self.tile_rows)
    }

    /// The rows that are stored for a tile, in all of its sections.
    fn stored_rows(&self, tile: u64) -> u64 {
        if self.is_tiled {
            self.tile_depth * self.tile_rows
        } else {
            self.image_rows(tile % self.tiles_down())
        }
    }

    pub(super) fn stored_row_bytes(&self) -> u64 {
        (self.tile_columns * self.form.interleaved_samples() * self.form.bits).div_ceil(8)
    }

    /// Of a tile before compression.
    pub(super) fn stored_bytes(&self, tile: u64) -> u64 {
        self.stored_rows(tile) * self.stored_row_bytes()
    }

    pub(super) fn decoded_row_bytes(&self) -> u64 {
        self.tile_columns * self.form.pixel_bytes()
    }

    pub(super) fn decoded_bytes(&self, tile: u64) -> u64 {
        self.stored_rows(tile) * self.decoded_row_bytes()
    }

    /// `out` has [`Self::decoded_bytes`].
    pub(super) fn decode(&self, tile: u64, encoded: &[u8], out: &mut [u8]) -> Result<()> {
        let reversed: Vec<u8>;
        let mut encoded = encoded;
        if self.reversed_bits {
            reversed = encoded.iter().map(|byte| byte.reverse_bits()).collect();
            encoded = &reversed;
        }
        if self.codec.gives_samples() {
            return guarded(|| self.codec.decode(self, encoded, out));
        }
        if !self.form.is_packed() {
            self.codec.decode(self, encoded, out)?;
            self.restore_samples(out);
            return Ok(());
        }
        let mut packed = allocate(self.stored_bytes(tile))?;
        self.codec.decode(self, encoded, &mut packed)?;
        let rows = out.chunks_mut(self.decoded_row_bytes() as usize);
        for (packed, row) in packed.chunks(self.stored_row_bytes() as usize).zip(rows) {
            unpack_bits(packed, self.form.bits as usize, self.form.dtype.size(), row);
        }
        Ok(())
    }

    /// Undoes the byte order and the predictor, in whole rows.
    pub(super) fn restore_samples(&self, rows: &mut [u8]) {
        let (dtype, stride) = (self.form.dtype, self.form.interleaved_samples() as usize);
        if self.big_endian && self.predictor != Predictor::Float {
            dtype.swap_bytes(rows);
        }
        for row in rows.chunks_mut(self.stored_row_bytes() as usize) {
            match (self.predictor, dtype.size()) {
                (Predictor::None, _) => break,
                (Predictor::Horizontal, 1) => accumulate::<1>(row, stride),
                (Predictor::Horizontal, 2) => accumulate::<2>(row, stride),
                (Predictor::Horizontal, 4) => accumulate::<4>(row, stride),
                (Predictor::Horizontal, _) => accumulate::<8>(row, stride),
                (Predictor::Float, size) => {
                    accumulate::<1>(row, stride);
                    gather_bytes(row, size);
                }
            }
        }
    }
}

/// Turns differences between little-endian samples, `stride` apart, back into samples.
fn accumulate<const N: usize>(row: &mut [u8], stride: usize) {
    let widen = |sample: [u8; N]| {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&sample);
        u64::from_le_bytes(wide)
    };
    let samples = row.as_chunks_mut::<N>().0;
    for at in stride..samples.len() {
        let sum = widen(samples[at]).wrapping_add(widen(samples[at - stride]));
        samples[at].copy_from_slice(&sum.to_le_bytes()[..N]);
    }
}

/// The row holds the most significant byte of every sample, then the next, and so on.
fn gather_bytes(row: &mut [u8], size: usize) {
    let apart = row.to_vec();
    for (place, bytes) in apart.rchunks(row.len() / size).enumerate() {
        for (sample, byte) in row.chunks_exact_mut(size).zip(bytes) {
            sample[place] = *byte;
        }
    }
}
