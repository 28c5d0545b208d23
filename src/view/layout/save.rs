//! Finds the voxels in a file that a program has saved in its own way.
//!
//! `image` parses the file. This module compares what it found with the file that is replaced:
//! first the type, then the shape, then where the axes point. Nothing is guessed. A file whose
//! samples would have to be flipped, transposed or scaled to mean the same is refused.

use std::io::{Read, Seek, Write};

use super::Contents;
use crate::error::{Error, IoContext, Kind, Result, error, fail};
use crate::image::{Decoder, FileKind, Header, allocate};
use crate::index::{Dtype, element_count};

/// What a layout takes as a save.
#[derive(Clone, Copy)]
pub(super) enum SaveRules {
    /// Exactly the voxels.
    Raw,
    Parsed(Parsed),
}

#[derive(Clone, Copy)]
pub(super) struct Parsed {
    pub(super) kind: FileKind,
    pub(super) pages: Pages,
    /// For formats that say where their axes point. Gives, fastest axis first, which of the
    /// layout's own run against the world's, as ITK sees it.
    pub(super) reversed_axes: Option<fn(&Contents) -> Vec<bool>>,
}

/// How a format tells what its planes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pages {
    /// It has a shape, which must be the image's.
    Shaped,
    /// The same, but the channels may also be the fastest axis, where ITK puts them.
    ShapedWithChannelsAnywhere,
    /// It counts sections, which are taken in the file's order.
    Sections,
    /// It counts pages, and may describe them as frames, slices and channels.
    Hyperstack,
}

/// How a save that is no whole image may still become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unfinished {
    /// A correct header alone, which some programs close and reopen before they add voxels.
    BareHeader,
    /// A valid TIFF with the right planes, to which some programs add one page at each open.
    TooFewPages,
    /// It cannot be read to its end so far.
    CutShort,
}

impl SaveRules {
    pub(super) fn check_start(self, contents: &Contents, first_bytes: &[u8]) -> Result<()> {
        let Self::Parsed(rules) = self else {
            return Ok(());
        };
        // Zeros are room for a header that comes later.
        if first_bytes.iter().take(16).all(|&byte| byte == 0) {
            return Ok(());
        }
        rules.kind.check_start(first_bytes).map_err(as_invalid)?;
        let Ok(decoder) = Decoder::open_unfinished(rules.kind, std::io::Cursor::new(first_bytes))
        else {
            return Ok(());
        };
        let mut header = decoder.header().clone();
        // The description in which ImageJ marks its int16 may be yet to come.
        let (found, wanted) = (header.dtype, contents.dtype);
        header.shifted |=
            rules.kind == FileKind::Tiff && (found, wanted) == (Dtype::U16, Dtype::I16);
        check_type(contents, &header)?;
        rules.check_plane(contents, &header)
    }

    pub(super) fn unfinished<R: Read + Seek>(
        self,
        contents: &Contents,
        saved: &mut R,
        len: u64,
    ) -> Option<Unfinished> {
        let Self::Parsed(rules) = self else {
            return (len < contents.voxel_bytes).then_some(Unfinished::CutShort);
        };
        let mut decoder = match Decoder::open_unfinished(rules.kind, saved) {
            Ok(decoder) => decoder,
            Err(error) => {
                return (error.kind() != Kind::Unsupported).then_some(Unfinished::CutShort);
            }
        };
        let header = decoder.header();
        check_type(contents, header).ok()?;
        rules.check_plane(contents, header).ok()?;
        let is_tiff = rules.pages == Pages::Hyperstack;
        if element_count(&header.shape) < element_count(&contents.image.shape) {
            // Some programs count an MRC's sections only when they have written them.
            return match rules.pages {
                Pages::Hyperstack => Some(Unfinished::TooFewPages),
                Pages::Sections => Some(Unfinished::CutShort),
                Pages::Shaped | Pages::ShapedWithChannelsAnywhere => None,
            };
        }
        rules.check(contents, header).ok()?;
        if !is_tiff && decoder.plain_offset() >= Some(len) {
            return Some(Unfinished::BareHeader);
        }
        let is_whole = match decoder.plain_offset() {
            Some(offset) => {
                len.saturating_sub(offset) >= decoder.plane_count() * decoder.plane_bytes()
            }
            None => decoder.stream(&mut |_| Ok(())).is_ok(),
        };
        (!is_whole).then_some(Unfinished::CutShort)
    }

    pub(super) fn parse<R: Read + Seek>(
        self,
        contents: &Contents,
        saved: &mut R,
        len: u64,
        decoded: &mut dyn Write,
    ) -> Result<Option<u64>> {
        match self {
            Self::Raw if len == contents.voxel_bytes => Ok(Some(0)),
            Self::Raw => fail!(
                Invalid,
                "the file has {len} bytes, and {} of shape {:?} takes {}; save exactly those, with no header",
                contents.dtype,
                contents.file_shape(),
                contents.voxel_bytes
            ),
            Self::Parsed(rules) => rules.decode(contents, saved, decoded).map_err(as_invalid),
        }
    }
}

/// A file that does not decode is the saver's mistake, whereas a failing disk is not.
fn as_invalid(error: Error) -> Error {
    match error.kind() {
        Kind::Corrupt | Kind::Unsupported => Error::new(Kind::Invalid, error),
        _ => error,
    }
}

/// What has to be done to each sample.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Recoding {
    None,
    /// From ImageJ's int16, which is uint16 with 32768 added.
    Unshift,
    /// From uint8 to the uint16 that MRC shows it as.
    Widen,
}

/// Where the saved file has the channels, if not where they belong.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rearrangement {
    None,
    /// Each page has its colours one after the other, and they belong into each pixel.
    Interleave,
    /// Each pixel has all channels, and they belong into planes of their own.
    Separate,
}

fn check_type(contents: &Contents, header: &Header) -> Result<Recoding> {
    let (wanted, is_uint8) = (contents.dtype, contents.image.dtype == Dtype::U8);
    if header.widened {
        fail!(
            Invalid,
            "the file has packed samples, not {wanted}; save it at full depth"
        );
    }
    if header.indexed {
        fail!(
            Invalid,
            "the file holds indexes into a palette of colours, not the values; save it as greyscale"
        );
    }
    let found = if header.shifted {
        Dtype::I16
    } else {
        header.dtype
    };
    match (found, wanted) {
        (Dtype::I16, Dtype::I16) if header.shifted => Ok(Recoding::Unshift),
        (Dtype::U8, Dtype::U16) if is_uint8 => Ok(Recoding::Widen),
        (Dtype::I8, Dtype::U16) if is_uint8 => fail!(
            Invalid,
            "the file is in MRC mode 0, whose sign programs disagree on; save it as uint16 (mode 6), or as .tif"
        ),
        (Dtype::Bool, _) if contents.image.dtype == Dtype::Bool => Ok(Recoding::None),
        (Dtype::Bool, _) => fail!(
            Invalid,
            "the file has one bit a pixel, not {wanted}; save it as {wanted}"
        ),
        _ if found == wanted => Ok(Recoding::None),
        _ => fail!(
            Invalid,
            "the file holds {found}, not {wanted}; save it as {wanted}, or through an as_{found} view"
        ),
    }
}

/// Axes of length 1 move no voxel, and programs add and drop them freely.
fn squeezed(shape: &[u64]) -> Vec<u64> {
    shape
        .iter()
        .copied()
        .filter(|&length| length != 1)
        .collect()
}

impl Parsed {
    fn rearrangement(self, contents: &Contents, header: &Header) -> Rearrangement {
        let plane = &header.axes[header.axes.len() - header.plane_rank..];
        let [first, _, last] = plane else {
            return Rearrangement::None;
        };
        if contents.image.rgb && first.name != "y" {
            Rearrangement::Interleave
        } else if self.pages == Pages::ShapedWithChannelsAnywhere
            && contents.channel_count() > 1
            && last.name == "c"
        {
            Rearrangement::Separate
        } else {
            Rearrangement::None
        }
    }

    /// The shape of the saved file's pages and that of its planes, after any rearrangement.
    fn rearranged_shape(self, contents: &Contents, header: &Header) -> (Vec<u64>, Vec<u64>) {
        let (pages, plane) = header.split_shape();
        let (mut pages, mut plane) = (pages.to_vec(), plane.to_vec());
        match self.rearrangement(contents, header) {
            Rearrangement::None => {}
            Rearrangement::Interleave => plane.rotate_left(1),
            Rearrangement::Separate => {
                let (wanted, channel) =
                    (contents.file_shape(), contents.roles.channel.unwrap_or(0));
                let place = squeezed(&wanted[..channel]).len().min(pages.len());
                pages.insert(place, plane.pop().unwrap_or(1));
            }
        }
        (pages, plane)
    }

    /// What can be told from one page.
    fn check_plane(self, contents: &Contents, header: &Header) -> Result<()> {
        let (_, plane) = self.rearranged_shape(contents, header);
        if !squeezed(&contents.file_shape()).ends_with(&squeezed(&plane)) {
            return Err(wrong_shape(contents, header));
        }
        Ok(())
    }

    fn check_shape(self, contents: &Contents, header: &Header) -> Result<()> {
        let (pages, plane) = self.rearranged_shape(contents, header);
        let wanted = contents.file_shape();
        let page_rank = wanted
            .len()
            .saturating_sub(2 + usize::from(contents.image.rgb));
        let (wanted_pages, wanted_plane) = wanted.split_at(page_rank);
        let has_all_pages = element_count(&pages) == element_count(wanted_pages);
        let hyperstack = [
            contents.frame_count(),
            contents.depth(),
            contents.channel_count(),
        ];
        let pages_fit = match self.pages {
            Pages::Shaped | Pages::ShapedWithChannelsAnywhere => false,
            Pages::Sections => has_all_pages,
            Pages::Hyperstack => {
                (has_all_pages && pages.len() == 1) || squeezed(&pages) == squeezed(&hyperstack)
            }
        };
        let is_same_shape = squeezed(&[&pages[..], &plane].concat()) == squeezed(&wanted);
        if !(is_same_shape || (pages_fit && plane == wanted_plane)) {
            return Err(wrong_shape(contents, header));
        }

        let page_axes = &header.axes[..header.axes.len() - header.plane_rank];
        let place = |name: &str| ["t", "z", "c"].into_iter().position(|each| each == name);
        if header.named_axes
            && !page_axes
                .iter()
                .filter_map(|axis| place(&axis.name))
                .is_sorted()
        {
            fail!(
                Invalid,
                "the file's pages are in another order; save them with c fastest, then z, then t"
            );
        }
        // Equal lengths can hide that the channels have changed places with an axis of space.
        let is_channel =
            |axis: usize| [contents.roles.channel, contents.roles.samples].contains(&Some(axis));
        let wanted_axes = contents
            .order
            .iter()
            .filter(|&&axis| contents.image.shape[axis] != 1);
        let found_axes = header
            .axes
            .iter()
            .zip(&header.shape)
            .filter(|(_, len)| **len != 1);
        if self.reversed_axes.is_some()
            && self.rearrangement(contents, header) == Rearrangement::None
            && contents.channel_count() * contents.samples() > 1
            && wanted_axes
                .zip(found_axes)
                .any(|(&wanted, (found, _))| found.name == "c" && !is_channel(wanted))
        {
            fail!(
                Invalid,
                "the file has its channels on another axis; keep the order of the file that was read"
            );
        }
        Ok(())
    }

    fn check(self, contents: &Contents, header: &Header) -> Result<Recoding> {
        let recoding = check_type(contents, header)?;
        self.check_shape(contents, header)?;
        if self.reversed_axes.is_some() {
            fail!(
                Invalid,
                "this layout takes no saves; save as .tif, .mrc, .npy or .raw"
            );
        }
        Ok(recoding)
    }

    fn decode<R: Read + Seek>(
        self,
        contents: &Contents,
        saved: R,
        decoded: &mut dyn Write,
    ) -> Result<Option<u64>> {
        let mut decoder = Decoder::open(self.kind, saved)?;
        let recoding = self.check(contents, decoder.header())?;
        let write = &mut |samples: &mut [u8]| write_recoded(samples, recoding, decoded);
        match self.rearrangement(contents, decoder.header()) {
            Rearrangement::None
                if recoding == Recoding::None && decoder.plain_offset().is_some() =>
            {
                return Ok(decoder.plain_offset());
            }
            Rearrangement::None => decoder.stream(write)?,
            Rearrangement::Interleave => interleave(contents, &mut decoder, write)?,
            Rearrangement::Separate => separate(contents, &mut decoder, write)?,
        }
        Ok(None)
    }
}

fn wrong_shape(contents: &Contents, header: &Header) -> Error {
    error!(
        Invalid,
        "the file has shape {:?}, not {:?}; save the whole image at its own size",
        header.shape,
        contents.file_shape()
    )
}

fn write_recoded(samples: &mut [u8], recoding: Recoding, decoded: &mut dyn Write) -> Result<()> {
    let outcome = match recoding {
        Recoding::None => decoded.write_all(samples),
        Recoding::Unshift => {
            for high_byte in samples.iter_mut().skip(1).step_by(2) {
                *high_byte ^= 0x80;
            }
            decoded.write_all(samples)
        }
        Recoding::Widen => {
            let wide: Vec<u8> = samples.iter().flat_map(|&low| [low, 0]).collect();
            decoded.write_all(&wide)
        }
    };
    outcome.at("keeping the decoded voxels")
}

fn interleave<R: Read + Seek>(
    contents: &Contents,
    decoder: &mut Decoder<R>,
    write: &mut dyn FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let (size, samples) = (contents.dtype.size(), contents.samples() as usize);
    let mut planar = allocate(decoder.plane_bytes())?;
    let mut pixels = allocate(decoder.plane_bytes())?;
    for number in 0..decoder.plane_count() {
        decoder.read_plane(number, &mut planar)?;
        for (sample, values) in planar.chunks(planar.len() / samples).enumerate() {
            let places = pixels.chunks_mut(size).skip(sample).step_by(samples);
            for (place, value) in places.zip(values.chunks(size)) {
                place.copy_from_slice(value);
            }
        }
        write(&mut pixels)?;
    }
    Ok(())
}

/// Reads each saved plane once for each channel, so that only one is in memory at a time.
fn separate<R: Read + Seek>(
    contents: &Contents,
    decoder: &mut Decoder<R>,
    write: &mut dyn FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let (size, channels) = (contents.dtype.size(), contents.channel_count());
    let shape = contents.file_shape();
    let after_channels = &shape[contents.roles.channel.unwrap_or(0) + 1..shape.len() - 2];
    // How many planes of one channel follow each other.
    let run: u64 = after_channels.iter().product();
    let mut pixels = allocate(decoder.plane_bytes())?;
    let mut plane = allocate(decoder.plane_bytes() / channels)?;
    for number in 0..decoder.plane_count() * channels {
        let (outer, channel) = (number / run / channels, number / run % channels);
        decoder.read_plane(outer * run + number % run, &mut pixels)?;
        let values = pixels
            .chunks(size)
            .skip(channel as usize)
            .step_by(channels as usize);
        for (place, value) in plane.chunks_mut(size).zip(values) {
            place.copy_from_slice(value);
        }
        write(&mut plane)?;
    }
    Ok(())
}
