//! Reads the planes of a file's one image, for saves and for `import`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::expand::{Compression, Expanded, Expander, GZIP_MAGIC};
use super::samples::Samples;
use super::source::with_file;
use super::{Body, ByteSource, FileKind, Header, ImageFile, Level, Options};
use super::{allocate, npy, picture};
use crate::error::{Result, fail};
use crate::limits::MAX_METADATA_BYTES;

/// No codec here shrinks a whole file further, so a header that promises more is wrong.
const MAX_COMPRESSION_RATIO: u64 = 1 << 20;
/// What [`Reader::stream`] hands over at once, where it has the choice.
const PIECE_BYTES: u64 = 1 << 20;
/// The compressed data files that stay expanded.
const OPEN_STREAMS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// Every method takes the file that the reader was opened with.
pub(super) struct Reader {
    level: Level,
    linked_names: Vec<String>,
    /// Set if the whole file is gzipped.
    outer: Option<Expander>,
    /// For samples that are compressed behind a plain header, by the number of their file.
    inner: Mutex<LruCache<u64, Arc<Expander>>>,
    spill_dir: Option<PathBuf>,
    fortran: npy::Batches,
}

/// The expander for a file that is gzipped as a whole. Browsers unpack downloads and keep the
/// name, and NIfTI's programs do not go by the name at all.
pub(super) fn outer_expander(
    kind: FileKind,
    file: &dyn ByteSource,
    spill_dir: Option<&Path>,
) -> Result<Option<Expander>> {
    let may_be_gzip = kind == FileKind::Nifti || file.name().to_ascii_lowercase().ends_with(".gz");
    let is_gzip = may_be_gzip && file.start(GZIP_MAGIC.len())? == GZIP_MAGIC;
    Ok(is_gzip.then(|| Expander::new(Compression::Deflate, 0, spill_dir)))
}

impl Reader {
    /// Reads headers alone. Without `spill_dir`, compressed samples have to be read in order.
    /// Without `image`, the file has to have only one.
    pub(super) fn open(
        kind: FileKind,
        file: &dyn ByteSource,
        image: Option<usize>,
        options: Options,
        spill_dir: Option<&Path>,
    ) -> Result<Self> {
        let outer = outer_expander(kind, file, spill_dir)?;
        let source = Expanded {
            file,
            expander: outer.as_ref(),
        };
        let images = ImageFile::parse(kind, &source, options)?;
        let number = match image {
            Some(number) if number < images.image_count() => number,
            Some(number) => fail!(Invalid, "it has no image {number}; it may have changed"),
            None => images.only_image()?,
        };
        Ok(Self {
            level: images.levels(&source, number)?.swap_remove(0),
            linked_names: images.linked_names(number),
            outer,
            inner: Mutex::new(LruCache::new(OPEN_STREAMS)),
            spill_dir: spill_dir.map(Path::to_owned),
            fortran: npy::Batches::default(),
        })
    }

    /// Checks that every plane is there, as far as headers can tell. Samples are read only after this.
    pub(super) fn check(&mut self, file: &dyn ByteSource) -> Result<()> {
        let source = Expanded {
            file,
            expander: self.outer.as_ref(),
        };
        let bytes = self.level.header.bytes();
        let mut own_offset = None;
        match &self.level.body {
            Body::Samples(samples) => {
                let share = samples.share(&self.level.header);
                for number in 0..samples.files.count() {
                    with_file(&source, samples.files.name(number).as_deref(), |file| {
                        samples.offset_in(file, number, share)
                    })?;
                }
                own_offset = samples.own_offset();
            }
            Body::Tiff(pages) => {
                if let Some(samples) = pages.check(&source)? {
                    self.level.body = Body::Samples(samples);
                }
            }
            Body::Picture(_) => {}
        }
        if self.linked_names.is_empty() {
            file.check(0, bytes / MAX_COMPRESSION_RATIO)?;
        }
        if let Some(outer) = &self.outer {
            // Only a header followed by samples states a size. Other files get room for coarser
            // levels, padded tiles and metadata.
            let is_tiff = FileKind::Tiff.check_start(&source.start(4)?).is_ok();
            outer.limit_to(match own_offset {
                Some(offset) if !is_tiff => offset.saturating_add(bytes),
                _ => bytes.saturating_mul(4).saturating_add(MAX_METADATA_BYTES),
            });
        }
        Ok(())
    }

    pub(super) fn header(&self) -> &Header {
        &self.level.header
    }

    pub(super) fn linked_names(&self) -> &[String] {
        &self.linked_names
    }

    /// Where the samples start, if they lie in the file just as they would be decoded.
    pub(super) fn plain_offset(&self) -> Option<u64> {
        let Body::Samples(samples) = &self.level.body else {
            return None;
        };
        let is_swapped = samples.big_endian && self.header().dtype.size() > 1;
        let is_plain = self.outer.is_none() && !samples.fortran_order && !is_swapped;
        samples.own_offset().filter(|_| is_plain)
    }

    fn expanded<'a>(&'a self, file: &'a dyn ByteSource) -> Expanded<'a> {
        let expander = self.outer.as_ref();
        Expanded { file, expander }
    }

    /// `out` has the size of one plane.
    pub(super) fn read_plane(
        &self,
        file: &dyn ByteSource,
        number: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let (header, source) = (self.header(), &self.expanded(file));
        if number >= header.plane_count() || out.len() as u64 != header.plane_bytes() {
            fail!(
                Invalid,
                "the file has no plane {number} of {} bytes; it may have changed meanwhile",
                out.len()
            );
        }
        match &self.level.body {
            Body::Samples(samples) if samples.fortran_order => self
                .fortran
                .read_plane(source, samples, header, number, out),
            Body::Samples(samples) => {
                self.read_samples(source, samples, number * out.len() as u64, out)
            }
            Body::Tiff(pages) => pages.read_plane(source, number, out),
            Body::Picture(kind) => picture::read(*kind, source, out),
        }
    }

    /// Hands over all samples in order, in pieces of whole samples: small ones where the file allows.
    pub(super) fn stream(
        &self,
        file: &dyn ByteSource,
        take: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (header, source) = (self.header(), &self.expanded(file));
        match &self.level.body {
            Body::Samples(samples) if !samples.fortran_order && samples.files.count() == 1 => {
                let total = header.bytes();
                let mut buffer = allocate(total.min(PIECE_BYTES))?;
                for start in (0..total).step_by(PIECE_BYTES as usize) {
                    let piece = &mut buffer[..PIECE_BYTES.min(total - start) as usize];
                    self.read_samples(source, samples, start, piece)?;
                    take(piece)?;
                }
            }
            Body::Tiff(pages) => pages.stream(source, take)?,
            Body::Samples(_) | Body::Picture(_) => {
                let mut plane = allocate(header.plane_bytes())?;
                for number in 0..header.plane_count() {
                    self.read_plane(file, number, &mut plane)?;
                    take(&mut plane)?;
                }
            }
        }
        Ok(())
    }

    /// The samples from byte `start` of the image on, which all lie in one file.
    fn read_samples(
        &self,
        source: &dyn ByteSource,
        samples: &Samples,
        start: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let share = samples.share(self.header());
        let (number, within) = (start / share, start % share);
        with_file(source, samples.files.name(number).as_deref(), |file| {
            let offset = samples.offset_in(file, number, share)?;
            let Some(compression) = samples.compression else {
                return file.read_at(offset + within, out);
            };
            let open = || {
                let expander = Expander::new(compression, offset, self.spill_dir.as_deref());
                expander.limit_to(samples.skipped_bytes + share);
                Arc::new(expander)
            };
            let expander = self.inner.lock().get_or_insert(number, open).clone();
            let expander = Some(&*expander);
            Expanded { file, expander }.read_at(samples.skipped_bytes + within, out)
        })?;
        if samples.big_endian {
            self.header().dtype.swap_bytes(out);
        }
        Ok(())
    }
}
