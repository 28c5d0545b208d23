//! Reads image files, for saves and for import. Samples come out as they are stored, little-endian.

mod mrc;
mod npy;
mod picture;
mod tiff;

use std::io::{self, Read, Seek, SeekFrom};

use crate::error::{Error, Result, error, fail};
use crate::index::{Axis, Dtype, Position, Scale, element_count};
use crate::limits::{MAX_CHUNK_BYTES, MAX_RANK};

/// No codec here shrinks data further, so a header that promises more is wrong.
const MAX_COMPRESSION_RATIO: u64 = 1 << 16;
const PIECE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Tiff,
    Png,
    Jpeg,
    Bmp,
    Mrc,
    Npy,
}

impl FileKind {
    pub(crate) fn from_extension(extension: &str) -> Option<Self> {
        Some(match extension.to_ascii_lowercase().as_str() {
            "tif" | "tiff" | "btf" | "tf2" | "tf8" => Self::Tiff,
            "png" => Self::Png,
            "jpg" | "jpeg" => Self::Jpeg,
            "bmp" => Self::Bmp,
            "mrc" | "mrcs" | "rec" | "st" | "ali" | "preali" | "map" | "ccp4" => Self::Mrc,
            "npy" => Self::Npy,
            _ => return None,
        })
    }

    /// Fails if no file of this kind starts so, however few the bytes are.
    pub(crate) fn check_start(self, start: &[u8]) -> Result<()> {
        let (name, magics): (_, &[&[u8]]) = match self {
            Self::Tiff => ("a TIFF", &[b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"]),
            Self::Png => ("a PNG", &[b"\x89PNG"]),
            Self::Jpeg => ("a JPEG", &[b"\xff\xd8"]),
            Self::Bmp => ("a BMP", &[b"BM"]),
            Self::Npy => ("a NumPy", &[b"\x93NUMPY"]),
            Self::Mrc => return mrc::check_start(start),
        };
        if !magics.iter().any(|magic| {
            magic
                .iter()
                .zip(start)
                .all(|(expected, found)| expected == found)
        }) {
            fail!(
                Corrupt,
                "it is not {name} file; save it in the format that its name says"
            );
        }
        Ok(())
    }
}

/// What a file holds. Axes are in the file's own order, and none in front of the plane has length 1.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub(crate) shape: Position,
    pub(crate) axes: Vec<Axis>,
    pub(crate) dtype: Dtype,
    /// A plane is this many last axes: `y x`, `y x c` or `c y x`.
    pub(crate) plane_rank: usize,
    /// The file says what its pages are, so `z` is not a guess.
    pub(crate) named_axes: bool,
    /// The pages that the description names, if the file has another number: it is one of a set, or cut short.
    pub(crate) described_pages: Vec<(String, u64)>,
    /// The scale along z, which a lone section may state too.
    pub(crate) depth: Option<Scale>,
    /// The samples had fewer bits than their type.
    pub(crate) widened: bool,
    /// ImageJ saved int16 as uint16, with 32768 added.
    pub(crate) shifted: bool,
    /// The samples are places in a list of the greys that occur, and not the greys themselves.
    pub(crate) indexed: bool,
}

impl Header {
    fn new(pages: &[(&str, u64)], plane: &[(&str, u64)], dtype: Dtype) -> Self {
        let axes = pages.iter().filter(|(_, length)| *length != 1).chain(plane);
        let (axes, shape) = axes
            .map(|&(name, length)| (Axis::named(name), length))
            .unzip();
        let plane_rank = plane.len();
        Self {
            shape,
            axes,
            dtype,
            plane_rank,
            named_axes: false,
            described_pages: Vec::new(),
            depth: None,
            widened: false,
            shifted: false,
            indexed: false,
        }
    }

    fn calibrate(&mut self, name: &str, step: f64, centre: f64, unit: Option<&str>) {
        if !(step.is_finite() && step > 0.0 && centre.is_finite()) {
            return;
        }
        let scale = Some(Scale {
            step,
            centre: centre + 0.0,
            unit: unit.map(Into::into),
            from_corner: false,
        });
        if name == "z" {
            self.depth = scale.clone();
        }
        if let Some(axis) = self.axes.iter_mut().find(|axis| axis.name == name) {
            axis.scale = scale;
        }
    }

    /// The shape of the pages, and that of one plane.
    pub(crate) fn split_shape(&self) -> (&[u64], &[u64]) {
        self.shape.split_at(self.shape.len() - self.plane_rank)
    }

    fn bytes(&self) -> Option<u64> {
        element_count(&self.shape)?.checked_mul(self.dtype.size() as u64)
    }
}

/// How a file keeps its samples.
enum Body {
    /// In C order, without gaps.
    Plain {
        offset: u64,
        big_endian: bool,
    },
    Fortran(npy::Fortran),
    Tiff(tiff::Pages),
    Picture(FileKind),
}

pub(crate) struct Decoder<R> {
    input: Input<R>,
    header: Header,
    body: Body,
}

impl<R: Read + Seek> Decoder<R> {
    /// Reads the headers alone, and checks that the file is long enough.
    pub(crate) fn open(kind: FileKind, file: R) -> Result<Self> {
        let decoder = Self::open_unfinished(kind, file)?;
        let (len, bytes) = (
            decoder.input.len,
            decoder.header.bytes().unwrap_or(u64::MAX),
        );
        let needed = match decoder.body {
            Body::Plain { offset, .. } | Body::Fortran(npy::Fortran { offset, .. }) => {
                offset.saturating_add(bytes)
            }
            _ => bytes / MAX_COMPRESSION_RATIO,
        };
        if len < needed {
            fail!(
                Corrupt,
                "the file is cut short: it has {len} bytes and needs {needed}; save or copy it again"
            );
        }
        Ok(decoder)
    }

    /// For a look at the header of a file whose voxels may be yet to come.
    pub(crate) fn open_unfinished(kind: FileKind, mut file: R) -> Result<Self> {
        let len = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
        let mut input = Input { file, len };
        kind.check_start(&input.bytes(0, len.min(16))?)?;
        let (header, body) = match kind {
            FileKind::Tiff => tiff::open(&mut input)?,
            FileKind::Mrc => mrc::open(&mut input)?,
            FileKind::Npy => npy::open(&mut input)?,
            _ => (picture::header(kind, &mut input)?, Body::Picture(kind)),
        };
        if header.shape.contains(&0) || header.shape.len() > MAX_RANK {
            fail!(
                Unsupported,
                "an image of shape {:?} is empty or has over {MAX_RANK} axes",
                header.shape
            );
        }
        Ok(Self {
            input,
            header,
            body,
        })
    }

    pub(crate) fn header(&self) -> &Header {
        &self.header
    }

    pub(crate) fn plane_count(&self) -> u64 {
        self.header.split_shape().0.iter().product()
    }

    pub(crate) fn plane_bytes(&self) -> u64 {
        self.header.split_shape().1.iter().product::<u64>() * self.header.dtype.size() as u64
    }

    /// `out` has the size of one plane.
    pub(crate) fn read_plane(&mut self, number: u64, out: &mut [u8]) -> Result<()> {
        if number >= self.plane_count() || out.len() as u64 != self.plane_bytes() {
            fail!(
                Invalid,
                "the file has no plane {number} of {} bytes; it may have changed meanwhile",
                out.len()
            );
        }
        match &mut self.body {
            Body::Plain { .. } => self.read_plain(number * out.len() as u64, out),
            Body::Fortran(array) => array.read_plane(&mut self.input, &self.header, number, out),
            Body::Tiff(pages) => pages.read_plane(&mut self.input, number, out),
            Body::Picture(kind) => picture::read(*kind, &mut self.input, out),
        }
    }

    fn read_plain(&mut self, start: u64, out: &mut [u8]) -> Result<()> {
        if let Body::Plain { offset, big_endian } = self.body {
            self.input.read_at(offset + start, out)?;
            if big_endian {
                self.header.dtype.swap_bytes(out);
            }
        }
        Ok(())
    }

    /// Where the samples start, if they lie in the file just as they would be decoded.
    pub(crate) fn plain_offset(&self) -> Option<u64> {
        match self.body {
            Body::Plain { offset, big_endian } if !big_endian || self.header.dtype.size() == 1 => {
                Some(offset)
            }
            _ => None,
        }
    }

    /// Hands over all samples in order, in pieces of whole samples: small ones where the file allows.
    pub(crate) fn stream(&mut self, take: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        let (planes, plane_bytes) = (self.plane_count(), self.plane_bytes());
        match &self.body {
            Body::Plain { .. } => {
                let total = planes * plane_bytes;
                let mut buffer = allocate(total.min(PIECE_BYTES))?;
                (0..total)
                    .step_by(PIECE_BYTES as usize)
                    .try_for_each(|start| {
                        let piece = &mut buffer[..PIECE_BYTES.min(total - start) as usize];
                        self.read_plain(start, piece).and_then(|()| take(piece))
                    })
            }
            Body::Tiff(pages) => {
                (0..planes).try_for_each(|number| pages.stream_plane(&mut self.input, number, take))
            }
            _ => {
                let mut plane = allocate(plane_bytes)?;
                (0..planes).try_for_each(|number| {
                    self.read_plane(number, &mut plane)
                        .and_then(|()| take(&mut plane))
                })
            }
        }
    }
}

/// A file that is read by offset, never past its end.
struct Input<R> {
    file: R,
    len: u64,
}

impl<R: Read + Seek> Input<R> {
    fn check(&self, offset: u64, count: u64) -> Result<()> {
        if offset.saturating_add(count) > self.len {
            fail!(
                Corrupt,
                "the file is cut short at {} bytes; save or copy it again",
                self.len
            );
        }
        Ok(())
    }

    fn read_at(&mut self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.check(offset, out.len() as u64)?;
        self.file
            .seek(SeekFrom::Start(offset))
            .and_then(|_| self.file.read_exact(out))
            .map_err(unreadable)
    }

    fn bytes(&mut self, offset: u64, count: u64) -> Result<Vec<u8>> {
        self.check(offset, count)?;
        let mut bytes = allocate(count)?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }
}

pub(crate) fn allocate(bytes: u64) -> Result<Vec<u8>> {
    if bytes > MAX_CHUNK_BYTES {
        fail!(
            Unsupported,
            "it needs {bytes} bytes decoded at once; save it uncompressed, or in strips or tiles"
        );
    }
    Ok(vec![0; bytes as usize])
}

fn unreadable(cause: io::Error) -> Error {
    Error::io("reading it", cause)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(
        Corrupt,
        "the file is damaged ({cause}); save or copy it again"
    )
}

/// Unpacks samples of `bits` each, most significant bit first, into little-endian ones of `size` bytes.
fn unpack_bits(packed: &[u8], bits: usize, size: usize, out: &mut [u8]) {
    let (mut bytes, mut held, mut held_bits) = (packed.iter(), 0u64, 0);
    for sample in out.chunks_exact_mut(size) {
        while held_bits < bits {
            held = held << 8 | u64::from(*bytes.next().unwrap_or(&0));
            held_bits += 8;
        }
        held_bits -= bits;
        sample.copy_from_slice(&(held >> held_bits & ((1 << bits) - 1)).to_le_bytes()[..size]);
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(data: &[u8]) {
    use FileKind::*;
    for kind in [Tiff, Png, Jpeg, Bmp, Mrc, Npy] {
        let Ok(mut decoder) = Decoder::open(kind, io::Cursor::new(data)) else {
            continue;
        };
        if decoder.header.bytes() < Some(PIECE_BYTES) {
            let _ = decoder.read_plane(
                decoder.plane_count() - 1,
                &mut vec![0; decoder.plane_bytes() as usize],
            );
            let _ = decoder.stream(&mut |_| Ok(()));
        }
    }
}
