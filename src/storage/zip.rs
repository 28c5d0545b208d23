//! A zip file in another storage, read-only. Every entry has the version of the whole file.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::{
    Access, Creation, Entry, Fetched, Location, Part, Receipt, Replacement, Stat, Storage, Version,
    join,
};
use crate::error::{Error, Kind, Result, error, fail};

const READ_ONLY: &str = "it is inside a zip file; unzip the store to edit it";

pub(crate) struct ZipStorage {
    outer: Arc<dyn Storage>,
    key: String,
    contents: Mutex<Option<Arc<Contents>>>,
}

/// The directory of one version of the file.
struct Contents {
    archive: ZipArchive<Reader>,
    stat: Stat,
    /// The number and length of each file. Zarr rewrites by appending, so the last of a name counts.
    files: BTreeMap<String, (usize, u64)>,
}

impl ZipStorage {
    /// Nothing is read until it is asked for.
    pub(crate) fn new(outer: Arc<dyn Storage>, key: String) -> Self {
        Self {
            outer,
            key,
            contents: Mutex::new(None),
        }
    }

    /// Notices at once that a local file was replaced, and a remote one at the next read from it.
    fn contents(&self) -> Result<Arc<Contents>> {
        let mut cached = self.contents.lock();
        if let Some(contents) = cached.as_ref().filter(|_| self.outer.is_remote()) {
            return Ok(contents.clone());
        }
        let stat = self
            .outer
            .stat(&self.key)?
            .ok_or_else(|| error!(Io, "{}: it is gone", self.address("")))?;
        if let Some(contents) = cached
            .as_ref()
            .filter(|contents| contents.stat.version == stat.version)
        {
            return Ok(contents.clone());
        }
        let (outer, key) = (self.outer.clone(), self.key.as_str().into());
        let reader = Reader {
            outer,
            key,
            stat: stat.clone(),
            position: 0,
            buffered: (0, Bytes::new()),
        };
        let archive = ZipArchive::new(reader).map_err(|cause| self.failure("", cause))?;
        let file = |number| {
            let entry = archive
                .by_index_data(number)
                .ok()
                .filter(|entry| !entry.is_dir())?;
            let name = entry.name().ok()?.replace('\\', "/");
            Some((
                name.trim_start_matches("./").to_owned(),
                (number, entry.size()),
            ))
        };
        let mut files = BTreeMap::new();
        files.extend((0..archive.len()).filter_map(file));
        Ok(cached
            .insert(Arc::new(Contents {
                archive,
                stat,
                files,
            }))
            .clone())
    }

    fn read(contents: &Contents, number: usize, start: u64, count: u64) -> Result<Bytes, ZipError> {
        let mut archive = contents.archive.clone();
        let mut file = archive.by_index(number)?;
        let is_whole = count == file.size();
        let mut bytes = Vec::new();
        if let (Some(first), CompressionMethod::Stored, false) =
            (file.data_start(), file.compression(), is_whole)
        {
            drop(file);
            let mut reader = archive.into_inner();
            reader.position = first.saturating_add(start);
            reader.take(count).read_to_end(&mut bytes)?;
        } else {
            io::copy(&mut file.by_ref().take(start), &mut io::sink())?;
            // Reading on to the end verifies the checksum.
            file.take(count.saturating_add(is_whole.into()))
                .read_to_end(&mut bytes)?;
        }
        if bytes.len() as u64 != count {
            return Err(
                io::Error::other("its length is not the one in the zip's directory").into(),
            );
        }
        Ok(bytes.into())
    }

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

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        let contents = self.contents()?;
        let Some(&(number, len)) = contents.files.get(key) else {
            return Ok(None);
        };
        let range = match part {
            Part::Whole { at_most } if len > at_most => {
                fail!(
                    Corrupt,
                    "{}: its {len} bytes are over the limit of {at_most} for such a file",
                    self.address(key)
                )
            }
            Part::Whole { .. } => 0..len,
            Part::Range(range) => range.start.min(len)..range.end.min(len),
            Part::Tail(count) => len.saturating_sub(count)..len,
        };
        let bytes = Self::read(
            &contents,
            number,
            range.start,
            range.end.saturating_sub(range.start),
        );
        let bytes = bytes.map_err(|cause| self.failure(key, cause));
        if bytes
            .as_ref()
            .is_err_and(|error| error.kind() == Kind::Conflict)
        {
            self.contents.lock().take();
        }
        Ok(Some(Fetched {
            bytes: bytes?,
            stat: Stat {
                len,
                ..contents.stat.clone()
            },
        }))
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        let contents = self.contents()?;
        Ok(contents.files.get(key).map(|&(_, len)| Stat {
            len,
            ..contents.stat.clone()
        }))
    }

    fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        let (contents, prefix) = (self.contents()?, prefix_of(directory));
        let mut entries = Vec::new();
        let mut from = prefix.clone();
        while let Some(rest) = contents
            .files
            .range(from..)
            .next()
            .and_then(|(key, _)| key.strip_prefix(&prefix))
        {
            let (name, is_directory) = rest
                .split_once('/')
                .map_or((rest, false), |(name, _)| (name, true));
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
        let prefix = prefix_of(key);
        Ok(self
            .contents()?
            .files
            .range(prefix.clone()..)
            .next()
            .is_some_and(|(key, _)| key.starts_with(&prefix)))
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

fn prefix_of(directory: &str) -> String {
    if directory.is_empty() {
        String::new()
    } else {
        format!("{directory}/")
    }
}

/// One version of an object as a buffered file.
#[derive(Clone)]
struct Reader {
    outer: Arc<dyn Storage>,
    key: Arc<str>,
    stat: Stat,
    position: u64,
    /// The bytes last fetched, and where they start.
    buffered: (u64, Bytes),
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.stat.len {
            return Ok(0);
        }
        let (start, end) = (
            self.buffered.0,
            self.buffered.0 + self.buffered.1.len() as u64,
        );
        if !(start..end).contains(&self.position) {
            // Requests grow while reading goes straight on, as it does through the directory.
            let grown = if self.position == end {
                (end - start) * 4
            } else {
                0
            };
            let range = self.position
                ..self
                    .stat
                    .len
                    .min(self.position + grown.clamp(64 << 10, 4 << 20));
            let fetched = self
                .outer
                .get(&self.key, Part::Range(range))
                .map_err(io::Error::other)?;
            let changed = || {
                error!(
                    Conflict,
                    "{}: it changed while it was read",
                    self.outer.address(&self.key)
                )
            };
            let fetched = fetched.filter(|fetched| fetched.stat.version == self.stat.version);
            self.buffered = (
                self.position,
                fetched.ok_or_else(|| io::Error::other(changed()))?.bytes,
            );
        }
        let count = (&self.buffered.1[(self.position - self.buffered.0) as usize..]).read(out)?;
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
