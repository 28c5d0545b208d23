//! Files in storage, as the `image` layer reads them.

use std::cell::RefCell;
use std::sync::Arc;

use crate::error::{Error, Kind, Result, error, fail};
use crate::format::SourceFile;
use crate::image::{ByteSource, Linked, PageIndex};
use crate::storage::Version;

/// An image with more linked files than this is opened without a look at each.
const MAX_PINNED_LINKS: usize = 32;
/// What a page index is charged to the budget. Its level is charged for its growth.
const PAGE_INDEX_BYTES: usize = 1024;

pub(super) struct StoredFile {
    source: Arc<SourceFile>,
    page_index: Arc<PageIndex>,
}

impl StoredFile {
    pub(super) fn new(source: Arc<SourceFile>) -> Result<Arc<Self>> {
        let page_index = cached_page_index(&source, Arc::default())?;
        Ok(Arc::new(Self { source, page_index }))
    }

    /// A long walk through directories pushes everything else out of the cache, and so also the
    /// index that it has filled. This puts that back, so that the walk is not repeated.
    pub(super) fn keep_page_index(&self) -> Result<()> {
        cached_page_index(&self.source, self.page_index.clone()).map(drop)
    }

    pub(super) fn source(&self) -> &SourceFile {
        &self.source
    }

    /// Names this file in an error, unless storage has done so.
    pub(super) fn blame(&self, error: Error) -> Error {
        let address = self.source.address();
        if error.to_string().starts_with(&address) {
            error
        } else {
            error.within(address)
        }
    }

    fn open_linked(&self, name: &str) -> Result<Option<Arc<Self>>> {
        self.source.find_linked(name)?.map(Self::new).transpose()
    }
}

/// The file's index in the cache. If there is none, `fallback` becomes it.
fn cached_page_index(source: &SourceFile, fallback: Arc<PageIndex>) -> Result<Arc<PageIndex>> {
    let cached = source.parsed(0, || Ok((fallback, PAGE_INDEX_BYTES)))?;
    Ok(Arc::clone(&*cached))
}

impl ByteSource for StoredFile {
    fn name(&self) -> &str {
        self.source.key().rsplit('/').next().unwrap_or_default()
    }

    fn len(&self) -> Option<u64> {
        Some(self.source.len())
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        let count = self
            .source
            .len()
            .saturating_sub(offset)
            .min(out.len() as u64);
        if count > 0 {
            out[..count as usize].copy_from_slice(&self.source.read(offset..offset + count)?);
        }
        Ok(count as usize)
    }

    fn linked(&self, name: &str) -> Result<Option<Linked>> {
        Ok(self.open_linked(name)?.map(|file| file as Linked))
    }

    fn page_index(&self) -> &PageIndex {
        &self.page_index
    }
}

/// A file that notes the names of the other files that a parser asks for.
pub(super) struct NotingLinks<'a> {
    pub(super) file: &'a StoredFile,
    pub(super) names: RefCell<Vec<String>>,
}

impl ByteSource for NotingLinks<'_> {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn len(&self) -> Option<u64> {
        self.file.len()
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.file.read_some(offset, out)
    }

    fn linked(&self, name: &str) -> Result<Option<Linked>> {
        self.names.borrow_mut().push(name.to_owned());
        self.file.linked(name)
    }

    fn page_index(&self) -> &PageIndex {
        self.file.page_index()
    }
}

/// The other files that an image lies in.
///
/// A few are part of the dataset's identity, as the first file is: when one changes, open files are
/// stale. Looking at thousands on every refresh would cost too much, so those are treated like the
/// chunks of a store, and are read as they are at the time.
pub(super) struct Links {
    /// Sorted.
    names: Vec<String>,
    /// The version of each, if they are few. `None` is a file that is missing or may not be read.
    pinned: Vec<Option<Version>>,
}

impl Links {
    pub(super) fn new(file: &StoredFile, mut names: Vec<String>) -> Result<Self> {
        names.sort();
        names.dedup();
        let mut pinned = Vec::new();
        if names.len() <= MAX_PINNED_LINKS {
            for name in &names {
                pinned.push(match file.source.find_linked(name) {
                    Ok(linked) => linked.map(|linked| linked.version().clone()),
                    Err(error) if error.kind() == Kind::Io => return Err(error),
                    // Reading its voxels gives the error again.
                    Err(_) => None,
                });
            }
        }
        Ok(Self { names, pinned })
    }

    pub(super) fn names(&self) -> &[String] {
        &self.names
    }

    /// Differs once a pinned file has changed.
    pub(super) fn summary(&self) -> String {
        let versions = self.pinned.iter();
        let versions = versions.map(|version| version.as_ref().map_or("", |version| &*version.0));
        versions.collect::<Vec<_>>().join(" ")
    }

    /// The file of this name as it is now.
    pub(super) fn open(&self, file: &StoredFile, name: &str) -> Result<Arc<StoredFile>> {
        let linked = file.open_linked(name)?;
        let version = linked.as_ref().map(|linked| linked.source.version());
        let number = self
            .names
            .binary_search_by(|known| known.as_str().cmp(name));
        let pinned = number.ok().and_then(|number| self.pinned.get(number));
        let address = file.source.address();
        if pinned.is_some_and(|pinned| pinned.as_ref() != version) {
            fail!(
                Stale,
                "{address}: its file '{name}' has been replaced, rewritten or deleted; open it again"
            );
        }
        linked.ok_or_else(|| {
            error!(
                Corrupt,
                "{address}: it needs the file '{name}', which is missing; put that back beside it"
            )
        })
    }
}
