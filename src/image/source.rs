//! What parsers read from: a local file, the draft of a save, or an object in storage.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use super::{PageIndex, allocate};
use crate::error::{Error, Result, error};

/// A file that another one names.
pub(crate) type Linked = Arc<dyn ByteSource + Send + Sync>;

/// One state of a file, read by offset.
pub(crate) trait ByteSource {
    /// The file's name without its folder; empty if it has none.
    fn name(&self) -> &str;

    /// `None` for a compressed stream, whose length is known only at its end.
    fn len(&self) -> Option<u64>;

    /// Fills `out`, or as much of it as lies before the end, and says how much that was.
    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize>;

    /// The file of this name, relative to this one's folder. `None` if it is missing.
    fn linked(&self, name: &str) -> Result<Option<Linked>>;

    /// Where the TIFF parser keeps the pages that it has found in this file.
    fn page_index(&self) -> &PageIndex;

    /// Fails if the file is known to end before these bytes do.
    fn check(&self, offset: u64, count: u64) -> Result<()> {
        match (offset.checked_add(count), self.len()) {
            (Some(end), Some(len)) if end <= len => Ok(()),
            (Some(_), None) => Ok(()),
            _ => Err(cut_short(self.len(), offset.saturating_add(count))),
        }
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.check(offset, out.len() as u64)?;
        if self.read_some(offset, out)? < out.len() {
            return Err(cut_short(None, offset + out.len() as u64));
        }
        Ok(())
    }

    fn bytes(&self, offset: u64, count: u64) -> Result<Vec<u8>> {
        self.check(offset, count)?;
        let mut bytes = allocate(count)?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// The first `at_most` bytes, or all of a shorter file.
    fn start(&self, at_most: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; at_most];
        let count = self.read_some(0, &mut bytes)?;
        bytes.truncate(count);
        Ok(bytes)
    }
}

fn cut_short(len: Option<u64>, needed: u64) -> Error {
    let has = len.map_or(String::new(), |len| format!("has {len} bytes and "));
    error!(
        Corrupt,
        "the file is cut short: it {has}needs {needed} bytes; save or copy it again"
    )
}

/// Calls `read` with the file of that name, or without a name with `source` itself.
pub(super) fn with_file<T>(
    source: &dyn ByteSource,
    name: Option<&str>,
    read: impl FnOnce(&dyn ByteSource) -> Result<T>,
) -> Result<T> {
    let Some(name) = name else {
        return read(source);
    };
    match source.linked(name)? {
        Some(file) => read(&*file).map_err(|error| error.within(name)),
        None => Err(error!(
            Corrupt,
            "it needs the file '{name}', which is missing; put that back beside it"
        )),
    }
}

/// A source as a stream, for code that reads it in order.
pub(super) struct Cursor<'a> {
    source: &'a dyn ByteSource,
    position: u64,
}

impl<'a> Cursor<'a> {
    pub(super) fn buffered(source: &'a dyn ByteSource, position: u64) -> BufReader<Self> {
        BufReader::with_capacity(32 << 10, Self { source, position })
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read_some(self.position, out);
        let count = count.map_err(io::Error::other)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
            SeekFrom::End(by) => self.source.len().and_then(|len| len.checked_add_signed(by)),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// The error of a read, with its own kind if it came through a [`Cursor`].
pub(super) fn unreadable(cause: io::Error) -> Error {
    match cause.downcast::<Error>() {
        Ok(error) => error,
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
            error!(Corrupt, "the file is cut short; save or copy it again")
        }
        Err(cause) => Error::io("reading it", cause),
    }
}
