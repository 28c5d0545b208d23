//! Bytes by key. Keys are `/`-separated and relative to a root; this layer knows nothing of arrays.
//!
//! An *object* is what is stored under one key. Every read gives the object's [`Version`], and every
//! write is on condition of one, so a writer that loses a race finds out and can merge again. There
//! are three kinds of [`Storage`]: `local` folders, `remote` buckets and web servers, and a `zip`
//! file in either. `conformance` holds them to one suite.

#[cfg(test)]
mod conformance;
mod deadline;
mod local;
mod location;
mod policy;
mod remote;
mod settings;
#[cfg(test)]
pub(crate) mod testing;
mod zip;

use std::fmt::Display;
use std::io::{Seek, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[cfg(any(test, fuzzing))]
pub(crate) use self::remote::fuzzing::fuzz;
use crate::error::{Error, IoContext, Kind, Result, error, fail};
use crate::random;
pub(crate) use deadline::Deadline;
pub(crate) use local::{LocalStorage, SharedSync};
pub(crate) use location::{Access, Creation, Location};
pub(crate) use policy::Policy;
#[cfg(any(test, fuzzing))]
pub(crate) use remote::fuzz as fuzz_remote;
use settings::Settings;
pub(crate) use zip::ZipStorage;

/// One state of an object. Any replacement gives another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version(pub(crate) Arc<str>);

/// Lets [`Storage::holds`] tell later whether a replacement went through.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Receipt(pub(crate) String);

#[derive(Clone, Debug)]
pub(crate) struct Stat {
    pub(crate) version: Version,
    pub(crate) len: u64,
    pub(crate) modified: SystemTime,
}

/// Which bytes of an object to get.
#[derive(Clone, Debug)]
pub(crate) enum Part {
    /// A longer object is `Corrupt`, and is not read.
    Whole { at_most: u64 },
    /// Bytes past the object's end are left out: the caller checks the length.
    Range(Range<u64>),
    /// The last bytes, or all of a shorter object.
    Tail(u64),
}

impl Part {
    /// The bytes that this stands for in an object of `len` bytes. The caller names the object in
    /// the error.
    pub(crate) fn within(&self, len: u64) -> Result<Range<u64>> {
        Ok(match self {
            Part::Whole { at_most } if len > *at_most => fail!(
                Corrupt,
                "its {len} bytes are over the limit of {at_most} for such a file"
            ),
            Part::Whole { .. } => 0..len,
            Part::Range(range) => range.start.min(len)..range.end.max(range.start).min(len),
            Part::Tail(count) => len.saturating_sub(*count)..len,
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Fetched {
    pub(crate) bytes: Bytes,
    /// Of the whole object, as it was when these bytes were read.
    pub(crate) stat: Stat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) is_directory: bool,
}

/// Where a new object is written. Seeking past the end and writing leaves a hole of zeros.
pub(crate) trait ObjectWriter: Write + Seek {}
impl<T: Write + Seek> ObjectWriter for T {}

/// A conditional replacement of one object.
pub(crate) struct Replacement<'a> {
    /// The version to replace; `None` if the object must not exist.
    pub(crate) expected: Option<&'a Version>,
    /// Writes the new content. It is called at most once.
    pub(crate) write: &'a mut dyn FnMut(&mut dyn ObjectWriter) -> Result<()>,
    /// Called after `write` and before the new content can become visible.
    pub(crate) staged: &'a mut dyn FnMut(Receipt),
    /// With this, the replacement is durable only once that is finished.
    pub(crate) shared_sync: Option<&'a SharedSync>,
}

/// In every method, only "not found" is `None`: any other failure is an error that names the key.
pub(crate) trait Storage: Send + Sync {
    /// The absolute path or URL of `key`, free of secrets. Opening it again finds the same place.
    fn address(&self, key: &str) -> String;

    /// Where `key` really is, whichever way it was reached. It need not exist.
    fn location(&self, key: &str) -> Result<Location> {
        Ok(Location {
            address: self.address(key),
            endpoint: None,
        })
    }

    /// `None` if nothing is at `key`, or if the storage cannot tell, as buckets cannot.
    fn creation(&self, _key: &str) -> Result<Option<Creation>> {
        Ok(None)
    }

    /// Of the real place of `key`, and then of each folder above that, up to `/`. Empty where the
    /// storage has no owners.
    fn access(&self, _key: &str) -> Result<Vec<Access>> {
        Ok(Vec::new())
    }

    /// A handle on the same storage whose requests keep to `deadline`; `None` if this storage
    /// never waits for a server. Callers use `with_deadline`.
    fn limited(&self, _deadline: &Deadline) -> Option<Arc<dyn Storage>> {
        None
    }

    /// The key of the file that the file at `from` names as `target`: an HDF5 link, or the data
    /// file of a header. Only local files may name an absolute path, and none may name a URL.
    /// `Denied` if the [`Policy`] confines this process to a source that does not hold the file.
    fn follow_link(&self, from: &str, target: &str) -> Result<String> {
        linked_key(from, target, false).map_err(|error| error.within(self.address(from)))
    }

    /// For a key that a store's metadata names, beyond the store's own folder. `Denied` if the
    /// [`Policy`] confines this process to a source that does not hold it.
    fn check_linked(&self, _key: &str) -> Result<()> {
        Ok(())
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>>;

    /// `None` also for a directory.
    fn stat(&self, key: &str) -> Result<Option<Stat>>;

    /// Unlike [`Self::stat`], this is for a key that has to be an object, so anything in its way is `Corrupt`.
    fn version(&self, key: &str) -> Result<Option<Version>> {
        Ok(self.stat(key)?.map(|stat| stat.version))
    }

    /// The entries directly under `directory` (`""` is the root), sorted by name; none if it does
    /// not exist. `Unsupported` where the storage cannot list.
    fn list(&self, directory: &str) -> Result<Vec<Entry>>;

    /// Whether anything may lie under `key`. Storage that cannot tell says yes.
    fn is_directory(&self, key: &str) -> Result<bool>;

    /// Replaces an object atomically and durably. `Conflict` if its version is not the expected one.
    fn replace(&self, key: &str, replacement: Replacement) -> Result<Version>;

    /// Whether `key` now holds what the replacement with this receipt wrote.
    fn holds(&self, key: &str, receipt: &Receipt) -> Result<bool>;

    /// Deleting what does not exist succeeds.
    fn delete(&self, key: &str) -> Result<()>;

    /// Deletes an object on condition of its version; `Conflict` if it has another, or is gone.
    /// Storage that cannot do that atomically deletes nothing, and gives `false`.
    fn delete_if(&self, _key: &str, _expected: &Version) -> Result<bool> {
        Ok(false)
    }

    /// Deletes `key` and everything under it, without following links.
    fn delete_tree(&self, key: &str) -> Result<()> {
        for entry in self.list(key)? {
            let key = join(key, &entry.name);
            if entry.is_directory {
                self.delete_tree(&key)?;
            } else {
                self.delete(&key)?;
            }
        }
        // In a bucket, an object may have the same name as a folder.
        if self.stat(key)?.is_some() {
            self.delete(key)?;
        }
        Ok(())
    }

    /// Why nothing can be written here, if so.
    fn read_only_reason(&self) -> Option<&'static str> {
        None
    }

    /// Why this process cannot write objects under `directory`, if so. Beyond
    /// [`Self::read_only_reason`], this checks a local folder's permissions and locks. It changes
    /// nothing.
    fn write_refusal(&self, _directory: &str) -> Option<String> {
        self.read_only_reason().map(str::to_owned)
    }

    /// Whether requests have enough latency that many should be in flight.
    fn is_remote(&self) -> bool {
        false
    }
}

impl dyn Storage {
    /// A handle on this storage whose requests keep to `deadline`, for as long as that exists.
    pub(crate) fn with_deadline(self: &Arc<Self>, deadline: &Deadline) -> Arc<dyn Storage> {
        self.limited(deadline).unwrap_or_else(|| self.clone())
    }
}

impl dyn Storage + '_ {
    /// Replaces a small object on condition of its version.
    pub(crate) fn put_if(
        &self,
        key: &str,
        expected: Option<&Version>,
        bytes: &[u8],
    ) -> Result<Version> {
        let write = &mut |out: &mut dyn ObjectWriter| out.write_all(bytes).at(self.address(key));
        self.replace(
            key,
            Replacement {
                expected,
                write,
                staged: &mut |_| {},
                shared_sync: None,
            },
        )
    }

    /// Writes a small object, whatever was there.
    pub(crate) fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        retry_conflicts(|| self.put_if(key, self.version(key)?.as_ref(), bytes))?;
        Ok(())
    }
}

/// Runs `attempt` again for as long as it loses races, within reason.
pub(crate) fn retry_conflicts<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    const ATTEMPTS: u64 = 200;
    let mut lost = 0;
    loop {
        match attempt() {
            Err(error) if error.kind() == Kind::Conflict && lost < ATTEMPTS => lost += 1,
            outcome => return outcome,
        }
        // An uneven pause keeps rivals from retrying in step.
        let jitter = random::number();
        std::thread::sleep(Duration::from_micros(jitter % (500 * lost)));
    }
}

/// `directory/name`, where either may be empty.
pub(crate) fn join(directory: &str, name: &str) -> String {
    match (directory, name) {
        ("", key) | (key, "") => key.to_owned(),
        _ => format!("{directory}/{name}"),
    }
}

/// What the keys under `directory` start with.
fn folder_prefix(directory: &str) -> String {
    if directory.is_empty() {
        String::new()
    } else {
        format!("{directory}/")
    }
}

/// Whether `key` is `directory` or lies under it.
pub(crate) fn is_within(key: &str, directory: &str) -> bool {
    key == directory || key.starts_with(&folder_prefix(directory))
}

fn conflict(address: impl Display) -> Error {
    error!(
        Conflict,
        "{address}: another writer keeps changing it; try again"
    )
}

fn outside_source(address: impl Display) -> Error {
    error!(
        Denied,
        "{address}: a link leads outside the source here, and is not followed for other users \
         (--allow-other); mount a folder that holds both ends"
    )
}

/// Refuses a key that could lead outside the root.
fn check_key(key: &str) -> Result<()> {
    if key.starts_with('/') || key.split('/').any(|part| part == "..") {
        fail!(Denied, "{key}: this path leads outside the store");
    }
    Ok(())
}

/// Resolves `target` against the folder of `from`, by its text alone.
fn linked_key(from: &str, target: &str, may_be_absolute: bool) -> Result<String> {
    let is_absolute = target.starts_with('/');
    if target.contains("://") || target.contains('\0') || (is_absolute && !may_be_absolute) {
        fail!(
            Denied,
            "its link to '{target}' leads to another machine; copy the files into one folder"
        );
    }
    let mut names = Vec::new();
    if !is_absolute {
        names.extend(from.split('/'));
        names.pop();
    }
    for name in target.split('/') {
        if name == ".." {
            if names.pop().is_none() {
                fail!(Denied, "its link to '{target}' leads outside the storage");
            }
        } else if !matches!(name, "" | ".") {
            names.push(name);
        }
    }
    Ok(names.join("/"))
}

/// Opens the storage that a path or URL lies in, and gives the key of that place within it.
///
/// The storage is rooted at `/`, the bucket or the host, so that formats can look at the ancestors
/// of a source. The place need not exist.
pub(crate) fn open(source: &str) -> Result<(Arc<dyn Storage>, String)> {
    open_with(source, &Settings::from_environment())
}

/// Like [`open`], for a second place that the user has named, such as a folder of edits. If links
/// are confined at all, those in this storage are confined to that place.
pub(crate) fn open_root(place: &str) -> Result<(Arc<dyn Storage>, String)> {
    let mut settings = Settings::from_environment();
    if settings.policy.confined_to.is_some() {
        settings.policy.confine_to(place)?;
    }
    open_with(place, &settings)
}

fn open_with(source: &str, settings: &Settings) -> Result<(Arc<dyn Storage>, String)> {
    match Target::parse(source)? {
        Target::Url { scheme, rest } => remote::open(scheme, rest, settings),
        Target::Path(path) => Ok((
            Arc::new(LocalStorage::whole(settings)),
            local::key_of(&path)?,
        )),
    }
}

/// What the user named.
enum Target<'a> {
    Path(PathBuf),
    Url { scheme: &'a str, rest: &'a str },
}

impl<'a> Target<'a> {
    fn parse(source: &'a str) -> Result<Self> {
        if let Some((scheme, rest)) = source.split_once("://")
            && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && !scheme.eq_ignore_ascii_case("file")
        {
            return Ok(Self::Url { scheme, rest });
        }
        match url::Url::parse(source) {
            Ok(url) if url.scheme() == "file" => match url.to_file_path() {
                Ok(path) => Ok(Self::Path(path)),
                Err(()) => fail!(Invalid, "{source}: write a local URL as file:///path"),
            },
            _ => Ok(Self::Path(source.into())),
        }
    }
}
