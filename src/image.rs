//! Parses image files, for saves, for `import` and for files that are mounted in place.
//!
//! A parser reads headers through a [`ByteSource`] and gives an [`ImageFile`]: images, each with one
//! or more levels. A [`Level`] is a [`Header`], which says what the samples are, and a table of
//! where they lie. It holds no open file, so it can be cached and shared. There are three ways to
//! get the samples, which always come out little-endian:
//!
//! - [`Decoder`] streams a file that a program has saved.
//! - [`LocalImage`] gives `import` whole planes, in any order and to many threads.
//! - `tiles` says where each tile lies and decodes it, and leaves the fetching to `format`.
//!
//! A new kind of file is a module beside `mrc`, and a line in the table in `kind`.

mod decoder;
mod expand;
#[cfg(any(test, fuzzing))]
mod fuzzing;
mod header;
mod identify;
mod inflate;
mod kind;
mod local;
mod metaimage;
mod mrc;
mod nifti;
mod npy;
mod nrrd;
mod orientation;
mod picture;
mod reader;
mod samples;
mod source;
mod text;
mod tiff;
mod tiles;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::samples::Samples;
use crate::error::{Error, Result, error, fail};
use crate::limits::MAX_CHUNK_BYTES;
pub(crate) use decoder::{Decoder, awaits_page, peek};
#[cfg(any(test, fuzzing))]
pub(crate) use fuzzing::fuzz;
pub(crate) use header::Header;
pub(crate) use identify::identify;
pub(crate) use inflate::{Wrapper, inflate};
pub(crate) use kind::FileKind;
pub(crate) use local::LocalImage;
pub(crate) use source::{ByteSource, Linked};
pub(crate) use tiff::PageIndex;
pub(crate) use tiles::Tiles;

/// The size of the tiles that uncompressed samples are cut into.
const PLAIN_TILE_BYTES: u64 = 256 << 10;

/// How far a parser looks.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// Whether a TIFF that is one of a set stands for the whole set, or for its own pages.
    pub(crate) follows_sets: bool,
    /// Past this many pages, a TIFF's description is trusted to say how many there are.
    pub(crate) pages_to_scan: u64,
}

impl Options {
    /// Every page of this one file.
    const OWN_PAGES: Self = Self {
        follows_sets: false,
        pages_to_scan: u64::MAX,
    };
}

/// The images that a file describes. There is at least one.
pub(crate) struct ImageFile {
    images: Vec<Entry>,
    /// Why the file is not one image, for a message.
    difference: Option<String>,
}

enum Entry {
    /// An image that cannot be read does not hide the others.
    Parsed(Result<Vec<Level>>),
    /// Its pages may lie in other files, which are opened only when it is asked for.
    Ome(Box<tiff::OmeImage>),
}

impl ImageFile {
    pub(crate) fn parse(kind: FileKind, source: &dyn ByteSource, options: Options) -> Result<Self> {
        let start = source.start(16)?;
        if start.is_empty() {
            fail!(
                Corrupt,
                "it is a file of 0 bytes, so it is cut short; save or copy it again"
            );
        }
        if let Err(error) = kind.check_start(&start) {
            // A save has no name of its own to correct.
            return match identify::identify_misnamed(&source.start(4096)?) {
                Some(truth) if !source.name().is_empty() => {
                    fail!(Corrupt, "it is not {} file but {truth}", kind.name())
                }
                _ => Err(error),
            };
        }
        kind.parse(source, options)
    }

    fn of(header: Header, body: Body) -> Self {
        Self::of_entries(vec![Entry::Parsed(Ok(vec![Level { header, body }]))])
    }

    fn of_entries(images: Vec<Entry>) -> Self {
        Self {
            images,
            difference: None,
        }
    }

    pub(crate) fn image_count(&self) -> usize {
        self.images.len()
    }

    /// The levels of one image, finest first.
    pub(crate) fn levels(&self, source: &dyn ByteSource, image: usize) -> Result<Vec<Level>> {
        let levels = match &self.images[image] {
            Entry::Parsed(levels) => levels.clone()?,
            Entry::Ome(image) => image.levels(source)?,
        };
        for level in &levels {
            level.header.check()?;
            if let Body::Samples(samples) = &level.body {
                samples.check_shares(&level.header)?;
            }
        }
        Ok(levels)
    }

    /// The other files that one image's samples lie in, sorted.
    pub(crate) fn linked_names(&self, image: usize) -> Vec<String> {
        let mut names = match &self.images[image] {
            Entry::Parsed(Ok(levels)) => match &levels[0].body {
                Body::Samples(samples) => samples.files.names(),
                Body::Tiff(_) | Body::Picture(_) => Vec::new(),
            },
            Entry::Parsed(Err(_)) => Vec::new(),
            Entry::Ome(image) => image.linked_names(),
        };
        names.sort();
        names.dedup();
        names
    }

    /// The image that the file stands for when it is saved or imported. Each file of a set may
    /// describe all the set's images, so those that lie wholly in other files do not count.
    fn only_image(&self) -> Result<usize> {
        let mut own = Vec::new();
        for (number, entry) in self.images.iter().enumerate() {
            match entry {
                Entry::Ome(image) if !image.has_own_pages() => {}
                _ => own.push(number),
            }
        }
        match (&own[..], self.images.len()) {
            (_, 1) => Ok(0),
            ([only], _) => Ok(*only),
            (_, count) => fail!(
                Unsupported,
                "it holds {count} separate images{}; save each to its own file, or name one by \
                 adding /s00, /s01 ... to the file's path",
                self.difference.as_deref().unwrap_or_default()
            ),
        }
    }

    /// About what it holds in memory.
    pub(crate) fn heap_bytes(&self) -> usize {
        let bytes = |entry: &Entry| match entry {
            Entry::Parsed(levels) => levels.iter().flatten().map(Level::heap_bytes).sum(),
            Entry::Ome(image) => image.heap_bytes(),
        };
        self.images.iter().map(bytes).sum()
    }
}

/// One array of samples.
#[derive(Clone)]
pub(crate) struct Level {
    pub(crate) header: Header,
    body: Body,
}

/// How a file keeps its samples.
#[derive(Clone)]
enum Body {
    /// One after the other, without gaps.
    Samples(Samples),
    /// In the strips or tiles of pages.
    Tiff(tiff::Pages),
    /// As one coded picture.
    Picture(FileKind),
}

impl Level {
    /// About what it holds in memory.
    pub(crate) fn heap_bytes(&self) -> usize {
        let table = match &self.body {
            Body::Samples(samples) => samples.files.heap_bytes(),
            Body::Tiff(pages) => pages.heap_bytes(),
            Body::Picture(_) => 0,
        };
        table + 1024 + 128 * self.header.channels.len()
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

fn damaged(cause: impl Display) -> Error {
    error!(
        Corrupt,
        "the file is damaged ({cause}); save or copy it again"
    )
}

/// Runs a decoder of another crate. A file that makes it panic costs no more than an error.
fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(damaged("its decoder failed")))
}

/// Unpacks samples of `bits` each, most significant bit first, into little-endian ones of `size` bytes.
fn unpack_bits(packed: &[u8], bits: usize, size: usize, out: &mut [u8]) {
    let mut bytes = packed.iter();
    let (mut held, mut held_bits) = (0u64, 0);
    for sample in out.chunks_exact_mut(size) {
        while held_bits < bits {
            held = held << 8 | u64::from(*bytes.next().unwrap_or(&0));
            held_bits += 8;
        }
        held_bits -= bits;
        let value = held >> held_bits & ((1 << bits) - 1);
        sample.copy_from_slice(&value.to_le_bytes()[..size]);
    }
}
