//! Finds the voxels in a file that a program has saved in its own way.

use std::io::{Read, Seek, Write};

use super::{Container, Contents, Layout};
use crate::error::{Error, IoContext, Kind, Result, fail};
use crate::image::{Decoder, FileKind, Header, allocate};
use crate::index::Dtype;

impl Container {
    fn file_kind(&self) -> Option<FileKind> {
        match self.0.layout {
            Layout::Npy => Some(FileKind::Npy),
            Layout::Tif | Layout::ImageJTif => Some(FileKind::Tiff),
            Layout::Mrc => Some(FileKind::Mrc),
            _ => None,
        }
    }

    /// Fails if a save that starts so, however few the bytes are, is certainly not in this layout.
    pub(crate) fn check_start(&self, first_bytes: &[u8]) -> Result<()> {
        // Zeros are room for a header that comes later.
        let kind = self
            .file_kind()
            .filter(|_| first_bytes.iter().take(16).any(|&byte| byte != 0));
        kind.map_or(Ok(()), |kind| {
            kind.check_start(first_bytes).map_err(as_invalid)
        })
    }

    /// Whether the file is a correct header alone, which some programs close and reopen before they add voxels.
    pub(crate) fn is_bare_header<R: Read + Seek>(&self, file: &mut R, len: u64) -> bool {
        let Some(kind @ (FileKind::Npy | FileKind::Mrc)) = self.file_kind() else {
            return false;
        };
        Decoder::open_unfinished(kind, file).is_ok_and(|decoder| {
            decoder.plain_offset() >= Some(len) && self.0.conversion(decoder.header()).is_ok()
        })
    }

    /// Checks that a saved file is complete and has the image's shape and type.
    ///
    /// Gives the offset of its voxels if they lie there as this container holds them,
    /// and otherwise writes them to `decoded` in that form.
    pub(crate) fn parse_save<R: Read + Seek>(
        &self,
        file: &mut R,
        len: u64,
        decoded: &mut dyn Write,
    ) -> Result<Option<u64>> {
        let (contents, expected) = (&self.0, self.0.voxel_bytes);
        match self.file_kind() {
            Some(kind) => Decoder::open(kind, file)
                .and_then(|decoder| contents.decode(decoder, decoded))
                .map_err(as_invalid),
            None if !contents.layout.accepts_saves() => {
                fail!(
                    ReadOnly,
                    ".{} files are read-only; save as .tif, .mrc, .npy or .raw",
                    contents.layout.extension()
                )
            }
            None if len == expected => Ok(Some(0)),
            None => fail!(
                Invalid,
                "the file has {len} bytes, and {} of shape {:?} takes {expected}; save exactly those, with no header",
                contents.dtype,
                contents.file_shape()
            ),
        }
    }
}

/// A wrong file is the saver's mistake, and a failing disk is not.
fn as_invalid(error: Error) -> Error {
    if matches!(error.kind(), Kind::Corrupt | Kind::Unsupported) {
        error.with_kind(Kind::Invalid)
    } else {
        error
    }
}

/// What lies between a file's samples and the container's.
#[derive(Default, PartialEq)]
struct Conversion {
    unshift: bool,
    widen: bool,
    interleave: bool,
}

impl Contents {
    pub(super) fn file_shape(&self) -> Vec<u64> {
        self.order
            .iter()
            .map(|&axis| self.image.shape[axis])
            .collect()
    }

    fn conversion(&self, header: &Header) -> Result<Conversion> {
        let mut conversion = Conversion::default();
        match (
            if header.shifted {
                Dtype::I16
            } else {
                header.dtype
            },
            self.dtype,
        ) {
            _ if header.widened => {
                fail!(
                    Invalid,
                    "the file has packed samples, not {}; save it at full depth",
                    self.dtype
                )
            }
            _ if header.indexed => {
                fail!(
                    Invalid,
                    "the file holds indexes into a palette of greys, not the values; save it as greyscale"
                )
            }
            (Dtype::I16, Dtype::I16) => conversion.unshift = header.shifted,
            (Dtype::I8, Dtype::U16) if self.image.dtype == Dtype::U8 => fail!(
                Invalid,
                "the file is in MRC mode 0, whose sign programs disagree on; save it as uint16 (mode 6), or as .tif"
            ),
            (Dtype::Bool, wanted) if self.image.dtype != Dtype::Bool => {
                fail!(
                    Invalid,
                    "the file has one bit a pixel, not {wanted}; save it as {wanted}"
                )
            }
            (Dtype::U8, Dtype::U16) if self.image.dtype == Dtype::U8 => conversion.widen = true,
            (Dtype::Bool, _) => {}
            (found, wanted) if found == wanted => {}
            (found, wanted) => {
                fail!(
                    Invalid,
                    "the file holds {found}, not {wanted}; save it as {wanted}, or through an as_{found} view"
                )
            }
        }

        let squeezed = |shape: &[u64]| {
            shape
                .iter()
                .copied()
                .filter(|&length| length != 1)
                .collect::<Vec<_>>()
        };
        let (pages, plane) = header.split_shape();
        let (mut plane, wanted) = (plane.to_vec(), self.file_shape());
        conversion.interleave =
            self.image.rgb && header.plane_rank == 3 && header.axes[pages.len()].name != "y";
        if conversion.interleave {
            plane.rotate_left(1);
        }
        let (wanted_pages, wanted_plane) =
            wanted.split_at(wanted.len().saturating_sub(2 + usize::from(self.image.rgb)));
        // Pages that a format can only count, or a program has only counted, are taken in the file's order.
        let is_counted =
            self.layout == Layout::Mrc || self.layout != Layout::Npy && pages.len() == 1;
        let count = |shape: &[u64]| crate::index::element_count(shape);
        let fits = squeezed(&[pages, &plane].concat()) == squeezed(&wanted)
            || is_counted && count(pages) == count(wanted_pages) && plane == wanted_plane
            || self.layout != Layout::Npy
                && plane == wanted_plane
                && squeezed(pages) == squeezed(&self.hyperstack_shape());
        if !fits {
            fail!(
                Invalid,
                "the file has shape {:?}, not {wanted:?}; save the whole image at its own size",
                header.shape
            );
        }
        let names = header.axes[..pages.len()]
            .iter()
            .map(|axis| axis.name.as_str());
        let places: Vec<_> = names
            .filter_map(|name| ["t", "z", "c"].iter().position(|each| *each == name))
            .collect();
        if header.named_axes && !places.is_sorted() {
            fail!(
                Invalid,
                "the file's pages are in another order; save them with c fastest, then z, then t"
            );
        }
        Ok(conversion)
    }

    fn hyperstack_shape(&self) -> [u64; 3] {
        [
            self.frame_count(),
            self.length(self.roles.depth),
            self.length(self.roles.channel),
        ]
    }

    fn decode<R: Read + Seek>(
        &self,
        mut decoder: Decoder<R>,
        decoded: &mut dyn Write,
    ) -> Result<Option<u64>> {
        let conversion = self.conversion(decoder.header())?;
        if conversion == Conversion::default() && decoder.plain_offset().is_some() {
            return Ok(decoder.plain_offset());
        }
        let mut write = |samples: &mut [u8]| {
            if conversion.unshift {
                samples
                    .iter_mut()
                    .skip(1)
                    .step_by(2)
                    .for_each(|high_byte| *high_byte ^= 0x80);
            }
            let wide: Option<Vec<u8>> = conversion
                .widen
                .then(|| samples.iter().flat_map(|&low| [low, 0]).collect());
            decoded
                .write_all(wide.as_deref().unwrap_or(samples))
                .at("keeping the decoded voxels")
        };
        if !conversion.interleave {
            return decoder.stream(&mut write).map(|()| None);
        }
        let (size, samples) = (self.dtype.size(), self.length(self.roles.samples) as usize);
        let (mut planar, mut pixels) = (
            allocate(decoder.plane_bytes())?,
            allocate(decoder.plane_bytes())?,
        );
        for number in 0..decoder.plane_count() {
            decoder.read_plane(number, &mut planar)?;
            for (sample, values) in planar.chunks(planar.len() / samples).enumerate() {
                let places = pixels.chunks_mut(size).skip(sample).step_by(samples);
                places
                    .zip(values.chunks(size))
                    .for_each(|(place, value)| place.copy_from_slice(value));
            }
            write(&mut pixels)?;
        }
        Ok(None)
    }
}
