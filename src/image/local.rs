//! An image file on a local disk, as `import` reads it.

use std::fs::File;
use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::reader::Reader;
use super::source::unreadable;
use super::{ByteSource, FileKind, Header, Linked, Options, PageIndex};
use crate::error::{IoContext, Result, fail};

/// The linked files that stay open, with the pages that were found in them.
const OPEN_LINKS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// Gives planes of values, in any order and to many threads at once. Errors name the file.
pub(crate) struct LocalImage {
    file: LocalFile,
    reader: Reader,
}

impl LocalImage {
    /// Reads the headers alone, and checks that every plane is there. With `follows_sets`, a TIFF
    /// that is one of a set stands for the whole set.
    pub(crate) fn open(
        kind: FileKind,
        path: &Path,
        follows_sets: bool,
        spill_dir: &Path,
    ) -> Result<Self> {
        let file = LocalFile::open(path)?;
        let options = Options {
            follows_sets,
            ..Options::OWN_PAGES
        };
        let reader = Reader::open(kind, &file, None, options, Some(spill_dir))
            .and_then(|mut reader| reader.check(&file).map(|()| reader))
            .map_err(|error| error.within(path.display()))?;
        Ok(Self { file, reader })
    }

    pub(crate) fn header(&self) -> &Header {
        self.reader.header()
    }

    /// The other files that its samples lie in.
    pub(crate) fn linked_paths(&self) -> Vec<PathBuf> {
        let names = self.reader.linked_names().iter();
        names.map(|name| self.file.path_of(name)).collect()
    }

    /// `out` has the size of one plane of [`Header::value_dtype`].
    pub(crate) fn read_plane(&self, number: u64, out: &mut [u8]) -> Result<()> {
        let read = |samples: &mut [u8]| self.reader.read_plane(&self.file, number, samples);
        let outcome = self.header().read_values(out, read);
        outcome.map_err(|error| error.within(self.file.path.display()))
    }
}

struct LocalFile {
    path: PathBuf,
    name: String,
    file: File,
    len: u64,
    page_index: PageIndex,
    links: Mutex<LruCache<String, Linked>>,
}

impl LocalFile {
    fn open(path: &Path) -> Result<Self> {
        // Opening a FIFO would wait for ever.
        if !path.metadata().at(path.display())?.is_file() {
            fail!(
                Invalid,
                "{}: it is not a regular file; move it away",
                path.display()
            );
        }
        let file = File::open(path).at(path.display())?;
        let name = path.file_name().unwrap_or_default();
        Ok(Self {
            path: path.to_owned(),
            name: name.to_string_lossy().into_owned(),
            len: file.metadata().at(path.display())?.len(),
            file,
            page_index: PageIndex::default(),
            links: Mutex::new(LruCache::new(OPEN_LINKS)),
        })
    }

    /// An absolute path stops being true once files are copied, so a file of that name beside
    /// this one stands in for it.
    fn path_of(&self, name: &str) -> PathBuf {
        let as_written = self.path.with_file_name("").join(name);
        let is_absolute = name.starts_with(['/', '\\']) || name.get(1..2) == Some(":");
        match name.rsplit_once(['/', '\\']) {
            Some((_, bare)) if is_absolute && !as_written.exists() => {
                self.path.with_file_name(bare)
            }
            _ => as_written,
        }
    }
}

impl ByteSource for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn len(&self) -> Option<u64> {
        Some(self.len)
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        let count = self.len.saturating_sub(offset).min(out.len() as u64) as usize;
        let outcome = self.file.read_exact_at(&mut out[..count], offset);
        outcome.map_err(unreadable)?;
        Ok(count)
    }

    fn linked(&self, name: &str) -> Result<Option<Linked>> {
        if let Some(file) = self.links.lock().get(name) {
            return Ok(Some(file.clone()));
        }
        let path = self.path_of(name);
        if matches!(path.metadata(), Err(cause) if cause.kind() == ErrorKind::NotFound) {
            return Ok(None);
        }
        let file: Linked = Arc::new(Self::open(&path)?);
        self.links.lock().put(name.to_owned(), file.clone());
        Ok(Some(file))
    }

    fn page_index(&self) -> &PageIndex {
        &self.page_index
    }
}
