//! A zip file in another storage, read-only. Every entry has the version of the whole file.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use zip::read::ZipArchiveMetadata;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::{
    Access, Creation, Deadline, Entry, Fetched, Location, Part, Receipt, Replacement, Stat,
    Storage, Version, folder_prefix, join,
};
use crate::error::{Error, Kind, Result, error, fail};

const READ_ONLY: &str = "it is inside a zip file; unzip the store to edit it";
const SMALLEST_REQUEST_BYTES: u64 = 64 << 10;
const LARGEST_REQUEST_BYTES: u64 = 4 << 20;

pub(crate) struct ZipStorage {
    outer: Arc<dyn Storage>,
    key: Arc<str>,
    /// Shared by the handles that have other deadlines.
    contents: Arc<Mutex<Option<Arc<Contents>>>>,
}

/// The directory of one version of the file.
struct Contents {
    directory: Arc<ZipArchiveMetadata>,
    stat: Stat,
    /// The number and length of each file. Zarr rewrites by appending, so the last of a name counts.
    files: BTreeMap<String, (usize, u64)>,
}

impl ZipStorage {
    /// Nothing is read until it is asked for.
    pub(crate) fn new(outer: Arc<dyn Storage>, key: String) -> Self {
        Self {
            outer,
            key: key.into(),
            contents: Arc::default(),
        }
    }

    /// Notices at once that a local file was replaced, and a remote one at the next read from it.
    fn contents(&self) -> Result<Arc<Contents>> {
        let mut cached = self.contents.lock();
        if let Some(contents) = &*cached
            && self.outer.is_remote()
        {
            return Ok(contents.clone());
        }
        let Some(stat) = self.outer.stat(&self.key)? else {
            fail!(Io, "{}: it is gone", self.address(""));
        };
        if let Some(contents) = &*cached
            && contents.stat.version == stat.version
        {
            return Ok(contents.clone());
        }
        let contents = Arc::new(self.read_directory(stat)?);
        *cached = Some(contents.clone());
        Ok(contents)
    }

    fn read_directory(&self, stat: Stat) -> Result<Contents> {
        let archive = ZipArchive::new(self.reader(&stat));
        let archive = archive.map_err(|cause| self.failure("", cause))?;
        let mut files = BTreeMap::new();
        for number in 0..archive.len() {
            if let Ok(entry) = archive.by_index_data(number)
                && !entry.is_dir()
                && let Ok(name) = entry.name()
            {
                let name = name.replace('\\', "/");
                let name = name.trim_start_matches("./").to_owned();
                files.insert(name, (number, entry.size()));
            }
        }
        Ok(Contents {
            directory: archive.metadata(),
            stat,
            files,
        })
    }

    fn reader(&self, stat: &Stat) -> Reader {
        Reader {
            outer: self.outer.clone(),
            key: self.key.clone(),
            stat: stat.clone(),
            position: 0,
            buffer: Bytes::new(),
            buffer_start: 0,
        }
    }

    /// Reads `range` of the file with this number.
    fn read(
        &self,
        contents: &Contents,
        number: usize,
        range: Range<u64>,
    ) -> Result<Bytes, ZipError> {
        let reader = self.reader(&contents.stat);
        // SAFETY: the reader fails unless it reads the version that the directory was read from.
        let mut archive =
            unsafe { ZipArchive::unsafe_new_with_metadata(reader, contents.directory.clone()) };
        let mut file = archive.by_index(number)?;
        let count = range.end - range.start;
        let is_whole = count == file.size();
        let mut bytes = Vec::new();
        if let Some(data_start) = file.data_start()
            && file.compression() == CompressionMethod::Stored
            && !is_whole
        {
            // The file borrows the archive, whose reader may already hold the bytes.
            drop(file);
            let mut reader = archive.into_inner();
            reader.position = data_start.saturating_add(range.start);
            reader.take(count).read_to_end(&mut bytes)?;
        } else {
            io::copy(&mut file.by_ref().take(range.start), &mut io::sink())?;
            // Reading on past the end verifies the checksum.
            let limit = count.saturating_add(u64::from(is_whole));
            file.take(limit).read_to_end(&mut bytes)?;
        }
        if bytes.len() as u64 != count {
            return Err(
                io::Error::other("its length is not the one in the zip's directory").into(),
            );
        }
        Ok(bytes.into())
    }

    /// An error of the outer storage comes back as it was. Any other means a damaged zip file.
    fn failure(&self, key: &str, cause: ZipError) -> Error {
        if let ZipError::Io(cause) = &cause
            && let Some(outer) = cause
                .get_ref()
                .and_then(|inner| inner.downcast_ref::<Error>())
        {
            return outer.clone();
        }
        error!(
            Corrupt,
            "{}: {cause}; copy the zip file again, or unzip it",
            self.address(key)
        )
    }
}

impl Storage for ZipStorage {
    fn address(&self, key: &str) -> String {
        self.outer.address(&join(&self.key, key))
    }

    fn location(&self, key: &str) -> Result<Location> {
        self.outer.location(&join(&self.key, key))
    }

    fn creation(&self, _key: &str) -> Result<Option<Creation>> {
        self.outer.creation(&self.key)
    }

    fn access(&self, _key: &str) -> Result<Vec<Access>> {
        self.outer.access(&self.key)
    }

    fn limited(&self, deadline: &Deadline) -> Option<Arc<dyn Storage>> {
        Some(Arc::new(Self {
            outer: self.outer.limited(deadline)?,
            key: self.key.clone(),
            contents: self.contents.clone(),
        }))
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        let contents = self.contents()?;
        let Some(&(number, len)) = contents.files.get(key) else {
            return Ok(None);
        };
        let range = part
            .within(len)
            .map_err(|error| error.within(self.address(key)))?;
        match self.read(&contents, number, range) {
            Ok(bytes) => {
                let stat = Stat {
                    len,
                    ..contents.stat.clone()
                };
                Ok(Some(Fetched { bytes, stat }))
            }
            Err(cause) => {
                let error = self.failure(key, cause);
                if error.kind() == Kind::Conflict {
                    *self.contents.lock() = None;
                }
                Err(error)
            }
        }
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        let contents = self.contents()?;
        Ok(contents.files.get(key).map(|&(_, len)| Stat {
            len,
            ..contents.stat.clone()
        }))
    }

    fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        let contents = self.contents()?;
        let prefix = folder_prefix(directory);
        let mut entries = Vec::new();
        let mut from = prefix.clone();
        while let Some((key, _)) = contents.files.range(from..).next()
            && let Some(rest) = key.strip_prefix(&prefix)
        {
            let (name, is_directory) = match rest.split_once('/') {
                Some((name, _)) => (name, true),
                None => (rest, false),
            };
            // '0' follows '/', so this passes over all that lies in a directory.
            from = format!("{prefix}{name}{}", if is_directory { '0' } else { '\0' });
            entries.push(Entry {
                name: name.to_owned(),
                is_directory,
            });
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    fn is_directory(&self, key: &str) -> Result<bool> {
        let contents = self.contents()?;
        let prefix = folder_prefix(key);
        let first = contents.files.range(prefix.clone()..).next();
        Ok(first.is_some_and(|(key, _)| key.starts_with(&prefix)))
    }

    fn replace(&self, key: &str, _replacement: Replacement) -> Result<Version> {
        fail!(ReadOnly, "{}: {READ_ONLY}", self.address(key))
    }

    fn holds(&self, _key: &str, _receipt: &Receipt) -> Result<bool> {
        Ok(false)
    }

    fn delete(&self, key: &str) -> Result<()> {
        fail!(ReadOnly, "{}: {READ_ONLY}", self.address(key))
    }

    fn read_only_reason(&self) -> Option<&'static str> {
        Some(READ_ONLY)
    }

    fn is_remote(&self) -> bool {
        self.outer.is_remote()
    }
}

/// One version of an object as a buffered file.
struct Reader {
    outer: Arc<dyn Storage>,
    key: Arc<str>,
    stat: Stat,
    position: u64,
    /// The bytes last fetched.
    buffer: Bytes,
    buffer_start: u64,
}

impl Reader {
    fn buffered(&self) -> Range<u64> {
        self.buffer_start..self.buffer_start + self.buffer.len() as u64
    }

    fn refill(&mut self) -> Result<()> {
        // Requests grow while reading goes straight on, as it does through the directory.
        let count = if self.position == self.buffered().end {
            (self.buffer.len() as u64 * 4).clamp(SMALLEST_REQUEST_BYTES, LARGEST_REQUEST_BYTES)
        } else {
            SMALLEST_REQUEST_BYTES
        };
        let range = self.position..self.stat.len.min(self.position.saturating_add(count));
        match self.outer.get(&self.key, Part::Range(range))? {
            Some(fetched) if fetched.stat.version == self.stat.version => {
                self.buffer = fetched.bytes;
                self.buffer_start = self.position;
                Ok(())
            }
            _ => fail!(
                Conflict,
                "{}: it changed while it was read",
                self.outer.address(&self.key)
            ),
        }
    }
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.stat.len {
            return Ok(0);
        }
        if !self.buffered().contains(&self.position) {
            self.refill().map_err(io::Error::other)?;
        }
        let mut unread = &self.buffer[(self.position - self.buffer_start) as usize..];
        let count = unread.read(out)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.stat.len.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
