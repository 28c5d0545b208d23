//! Reads a file that a program has saved. It never leads to another file.

use std::cell::RefCell;
use std::io::{self, Read, Seek, SeekFrom};

use super::expand::Expanded;
use super::reader::{Reader, outer_expander};
use super::source::unreadable;
use super::{ByteSource, FileKind, Header, ImageFile, Linked, Options, PageIndex, tiff};
use crate::error::{Result, fail};

/// Gives samples as they are stored. The header says if they stand for other values.
pub(crate) struct Decoder<R> {
    draft: Draft<R>,
    reader: Reader,
}

impl<R: Read + Seek> Decoder<R> {
    /// Reads the headers alone, and checks that the file is long enough.
    pub(crate) fn open(kind: FileKind, file: R) -> Result<Self> {
        let mut decoder = Self::open_unfinished(kind, file)?;
        decoder.reader.check(&decoder.draft)?;
        Ok(decoder)
    }

    /// The separate images in a file. [`Self::open`] takes only a file of one.
    pub(crate) fn image_count(kind: FileKind, file: R) -> Result<usize> {
        let draft = Draft::new(file)?;
        let expander = outer_expander(kind, &draft, None)?;
        let source = Expanded {
            file: &draft,
            expander: expander.as_ref(),
        };
        Ok(ImageFile::parse(kind, &source, Options::OWN_PAGES)?.image_count())
    }

    /// Like [`Self::open`], for one of a file's images. They are in the order of their first pages.
    pub(crate) fn open_image(kind: FileKind, file: R, image: usize) -> Result<Self> {
        let draft = Draft::new(file)?;
        let mut reader = Reader::open(kind, &draft, Some(image), Options::OWN_PAGES, None)?;
        reader.check(&draft)?;
        Ok(Self { draft, reader })
    }

    /// For a look at the header of a file whose voxels may be yet to come.
    pub(crate) fn open_unfinished(kind: FileKind, file: R) -> Result<Self> {
        let draft = Draft::new(file)?;
        let reader = Reader::open(kind, &draft, None, Options::OWN_PAGES, None)?;
        Ok(Self { draft, reader })
    }

    pub(crate) fn header(&self) -> &Header {
        self.reader.header()
    }

    pub(crate) fn plane_count(&self) -> u64 {
        self.header().plane_count()
    }

    pub(crate) fn plane_bytes(&self) -> u64 {
        self.header().plane_bytes()
    }

    /// `out` has the size of one plane. A compressed stream's checksum is tested with the last plane.
    pub(crate) fn read_plane(&mut self, number: u64, out: &mut [u8]) -> Result<()> {
        self.reader.read_plane(&self.draft, number, out)
    }

    /// Where the samples start, if they lie in the file just as they would be decoded.
    pub(crate) fn plain_offset(&self) -> Option<u64> {
        self.reader.plain_offset()
    }

    /// Hands over all samples in order, in pieces of whole samples: small ones where the file allows.
    pub(crate) fn stream(&mut self, take: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.reader.stream(&self.draft, take)
    }
}

/// The header of a file of which only the first bytes have been written. `None` if they do not
/// tell yet, and an error only if the file cannot be of this kind.
///
/// A TIFF's pages cannot be counted yet, so its header is that of the first page alone.
pub(crate) fn peek(kind: FileKind, first_bytes: &[u8]) -> Result<Option<Header>> {
    kind.check_start(first_bytes)?;
    let draft = Draft::new(io::Cursor::new(first_bytes))?;
    let expander = outer_expander(kind, &draft, None)?;
    let source = &Expanded {
        file: &draft,
        expander: expander.as_ref(),
    };
    let header = || match kind {
        FileKind::Tiff => tiff::first_page(source),
        FileKind::Png | FileKind::Jpeg | FileKind::Bmp => super::picture::header(kind, source),
        _ => {
            let images = ImageFile::parse(kind, source, Options::OWN_PAGES)?;
            Ok(images.levels(source, 0)?.swap_remove(0).header)
        }
    };
    Ok(header().ok().filter(|header| header.check().is_ok()))
}

/// Whether the file is a TIFF that says that its next page follows at its end. bfconvert closes it
/// like that after the header, and after each page.
pub(crate) fn awaits_page(file: impl Read + Seek) -> bool {
    Draft::new(file).is_ok_and(|draft| tiff::leads_to_end(&draft))
}

struct Draft<R> {
    file: RefCell<R>,
    len: u64,
    page_index: PageIndex,
}

impl<R: Read + Seek> Draft<R> {
    fn new(mut file: R) -> Result<Self> {
        Ok(Self {
            len: file.seek(SeekFrom::End(0)).map_err(unreadable)?,
            file: RefCell::new(file),
            page_index: PageIndex::default(),
        })
    }
}

impl<R: Read + Seek> ByteSource for Draft<R> {
    fn name(&self) -> &str {
        ""
    }

    fn len(&self) -> Option<u64> {
        Some(self.len)
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        let count = self.len.saturating_sub(offset).min(out.len() as u64) as usize;
        if count > 0 {
            let mut file = self.file.borrow_mut();
            file.seek(SeekFrom::Start(offset)).map_err(unreadable)?;
            file.read_exact(&mut out[..count]).map_err(unreadable)?;
        }
        Ok(count)
    }

    fn linked(&self, name: &str) -> Result<Option<Linked>> {
        fail!(
            Unsupported,
            "its voxels lie in another file, '{name}'; save header and voxels as one file"
        )
    }

    fn page_index(&self) -> &PageIndex {
        &self.page_index
    }
}
