//! The table of the kinds of image file.

use super::{ByteSource, ImageFile, Options, metaimage, mrc, nifti, npy, nrrd, picture, tiff};
use crate::error::{Result, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Tiff,
    Png,
    Jpeg,
    Bmp,
    Mrc,
    Npy,
    Nrrd,
    MetaImage,
    Nifti,
}

/// What the module of one kind provides.
pub(super) struct Parser {
    /// With its article, as in "it is not a TIFF file".
    pub(super) name: &'static str,
    /// What `info` calls the format. `None` if such files cannot be read in parts, and so not mounted.
    pub(super) format: Option<&'static str>,
    /// In lower case, with the dot.
    pub(super) endings: &'static [&'static str],
    /// False if no such file starts with these bytes, however few they are.
    pub(super) may_start_with: fn(&[u8]) -> bool,
    /// Whether a file's first kilobytes show it to be of this kind, whatever its name.
    pub(super) recognises: fn(&[u8]) -> bool,
    pub(super) parse: fn(&dyn ByteSource, Options) -> Result<ImageFile>,
}

impl FileKind {
    pub(super) const ALL: [Self; 9] = {
        use FileKind::*;
        [Tiff, Png, Jpeg, Bmp, Mrc, Npy, Nrrd, MetaImage, Nifti]
    };

    const fn parser(self) -> &'static Parser {
        match self {
            Self::Tiff => &tiff::PARSER,
            Self::Png => &picture::PNG,
            Self::Jpeg => &picture::JPEG,
            Self::Bmp => &picture::BMP,
            Self::Mrc => &mrc::PARSER,
            Self::Npy => &npy::PARSER,
            Self::Nrrd => &nrrd::PARSER,
            Self::MetaImage => &metaimage::PARSER,
            Self::Nifti => &nifti::PARSER,
        }
    }

    /// By the ending, in any letter case and with or without a further `.gz`.
    pub(crate) fn of_name(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let name = name.strip_suffix(".gz").unwrap_or(&name);
        Self::ALL
            .into_iter()
            .find(|kind| kind.endings().iter().any(|ending| name.ends_with(ending)))
    }

    /// By the first kilobytes, for a file whose name does not tell.
    pub(crate) fn of_start(start: &[u8]) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|kind| (kind.parser().recognises)(start))
    }

    /// With its article.
    pub(super) fn name(self) -> &'static str {
        self.parser().name
    }

    pub(crate) fn is_mountable(self) -> bool {
        self.parser().format.is_some()
    }

    pub(crate) fn format_name(self) -> &'static str {
        self.parser().format.unwrap_or_default()
    }

    pub(crate) const fn endings(self) -> &'static [&'static str] {
        self.parser().endings
    }

    /// Fails if no file of this kind starts so, however few the bytes are.
    pub(crate) fn check_start(self, start: &[u8]) -> Result<()> {
        let parser = self.parser();
        if !(parser.may_start_with)(start) {
            fail!(
                Corrupt,
                "it is not {} file; save it in the format that its name says",
                parser.name
            );
        }
        Ok(())
    }

    pub(super) fn parse(self, source: &dyn ByteSource, options: Options) -> Result<ImageFile> {
        (self.parser().parse)(source, options)
    }
}

/// Whether `start` agrees with one of `magics` as far as both go.
pub(super) fn agrees_with(start: &[u8], magics: &[&[u8]]) -> bool {
    magics
        .iter()
        .any(|magic| magic.starts_with(start) || start.starts_with(magic))
}
