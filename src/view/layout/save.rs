//! Finds the voxels in a file that a program has saved in its own way.
//!
//! `image` parses the file. `compare` checks what it found against the file that is replaced, and
//! `recode` brings the samples into that file's order and type. Nothing is guessed: a file whose
//! samples would have to be flipped, transposed or scaled to mean the same is refused.

mod appended;
mod compare;
mod recode;

use std::io::{Read, Seek, Write};

use super::Contents;
use super::calibration::WorldAxis;
use crate::error::{Error, Kind, Result, fail};
use crate::image::{self, Decoder, FileKind};
use crate::index::{Dtype, element_count};
use compare::Comparison;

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
    /// For formats that say where their axes point: what the layout's own header says, fastest
    /// axis first.
    pub(super) world_axes: Option<fn(&Contents) -> Vec<WorldAxis>>,
}

/// How a format tells what its planes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pages {
    /// It has a shape, which must be the image's.
    Shaped,
    /// The same, but the channels may also be the fastest axis, where ITK puts them.
    ShapedWithChannelsAnywhere,
    /// It has a shape in which one axis of time stands for all the image's further axes.
    ShapedWithOneTime,
    /// It counts sections, which are taken in the file's order.
    Sections,
    /// The same, and programs add them one at a time.
    Images,
    /// It counts pages, and may describe them as frames, slices and channels.
    Hyperstack,
}

/// How a save that is no whole image may still become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unfinished {
    /// A correct header alone, which some programs close and reopen before they add voxels.
    BareHeader,
    /// The first image of an `.mrcs`, which RELION writes alone before it opens the file again.
    FirstImage,
    /// A TIFF or `.mrcs` with the right planes, to which some programs add one at each open.
    TooFewPages,
    /// It cannot be read to its end so far.
    CutShort,
}

impl SaveRules {
    pub(super) fn check_start(self, contents: &Contents, first_bytes: &[u8]) -> Result<()> {
        match self {
            Self::Raw => Ok(()),
            Self::Parsed(rules) => rules.check_start(contents, first_bytes).map_err(as_invalid),
        }
    }

    pub(super) fn unfinished<R: Read + Seek>(
        self,
        contents: &Contents,
        saved: &mut R,
        len: u64,
    ) -> Option<Unfinished> {
        match self {
            Self::Raw => (len < contents.voxel_bytes).then_some(Unfinished::CutShort),
            Self::Parsed(rules) => rules.unfinished(contents, saved, len),
        }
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
                "the file has {len} bytes, and {} of shape {:?} takes {}; save exactly those, \
                 with no header",
                contents.dtype,
                contents.file_shape(),
                contents.voxel_bytes
            ),
            Self::Parsed(rules) => rules.parse(contents, saved, decoded).map_err(as_invalid),
        }
    }
}

/// A file that does not decode is the saver's mistake, whereas a failing disk is not.
fn as_invalid(error: Error) -> Error {
    if matches!(error.kind(), Kind::Corrupt | Kind::Unsupported) {
        Error::new(Kind::Invalid, error)
    } else {
        error
    }
}

impl Parsed {
    fn check_start(self, contents: &Contents, first_bytes: &[u8]) -> Result<()> {
        // Zeros are room for a header that comes later.
        if first_bytes.iter().take(16).all(|&byte| byte == 0) {
            return Ok(());
        }
        let Some(mut header) = image::peek(self.kind, first_bytes)? else {
            return Ok(());
        };
        // The description in which ImageJ marks its int16 may be yet to come.
        let types = (header.dtype, contents.dtype);
        header.shifted |= self.kind == FileKind::Tiff && types == (Dtype::U16, Dtype::I16);
        Comparison::new(self, contents, &header).check_one_plane()
    }

    fn unfinished<R: Read + Seek>(
        self,
        contents: &Contents,
        saved: &mut R,
        len: u64,
    ) -> Option<Unfinished> {
        if self.kind == FileKind::Tiff {
            // Bio-Formats closes its file before each page, with the place for that page marked.
            if image::awaits_page(&mut *saved) {
                return Some(Unfinished::TooFewPages);
            }
            if let Some(pages) = appended::page_count(contents, saved) {
                return (pages < contents.plane_count()).then_some(Unfinished::TooFewPages);
            }
        }
        let decoder = match Decoder::open_unfinished(self.kind, &mut *saved) {
            Ok(decoder) => decoder,
            Err(error) if error.kind() == Kind::Unsupported => return None,
            Err(_) => return Some(Unfinished::CutShort),
        };
        let comparison = Comparison::new(self, contents, decoder.header());
        comparison.check_one_plane().ok()?;
        if element_count(&decoder.header().shape) < element_count(&contents.image.shape) {
            return match self.pages {
                Pages::Images if decoder.plane_count() == 1 => Some(Unfinished::FirstImage),
                Pages::Images | Pages::Hyperstack => Some(Unfinished::TooFewPages),
                // Some programs count an MRC's sections only when they have written them.
                Pages::Sections => Some(Unfinished::CutShort),
                Pages::Shaped | Pages::ShapedWithChannelsAnywhere | Pages::ShapedWithOneTime => {
                    None
                }
            };
        }
        comparison.check().ok()?;
        if self.kind != FileKind::Tiff && decoder.plain_offset() >= Some(len) {
            return Some(Unfinished::BareHeader);
        }
        drop(decoder);
        (!self.is_whole(saved)).then_some(Unfinished::CutShort)
    }

    /// Whether every sample that the header promises can be read.
    fn is_whole<R: Read + Seek>(self, saved: R) -> bool {
        let Ok(mut decoder) = Decoder::open(self.kind, saved) else {
            return false;
        };
        decoder.plain_offset().is_some() || decoder.stream(&mut |_| Ok(())).is_ok()
    }

    fn parse<R: Read + Seek>(
        self,
        contents: &Contents,
        saved: &mut R,
        decoded: &mut dyn Write,
    ) -> Result<Option<u64>> {
        let mut decoder = match Decoder::open(self.kind, &mut *saved) {
            Ok(decoder) => decoder,
            Err(error) if self.kind == FileKind::Tiff && error.kind() == Kind::Unsupported => {
                let pages = appended::page_count(contents, saved).ok_or(error)?;
                appended::decode(contents, pages, saved, decoded)?;
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let recoding = Comparison::new(self, contents, decoder.header()).check()?;
        if recoding.changes_nothing()
            && let Some(offset) = decoder.plain_offset()
        {
            return Ok(Some(offset));
        }
        recoding.run(contents, &mut decoder, decoded)?;
        Ok(None)
    }
}
