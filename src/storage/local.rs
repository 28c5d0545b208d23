//! A directory on a local or network file system.
//!
//! An object is never changed in place. To replace it:
//!
//! 1. Take its lock, which is an empty file beside it (see `lock`).
//! 2. Compare the object's version.
//! 3. Write the new content into the lock file, sync it, and rename it over the object.
//! 4. Sync the directory, and the first time also those above it. Neighbours may share this step.
//!
//! A crash leaves at worst a lock file, which the next writer removes.

mod boundary;
mod folders;
mod lock;
mod owners;

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use rustix::io::Errno;

use super::settings::Settings;
use super::{
    Access, Creation, Entry, Fetched, Location, Part, Receipt, Replacement, Stat, Storage, Version,
    check_key, conflict, linked_key,
};
use crate::disk::{Step, step, sync_file};
use crate::error::{Error, IoContext, Result, error, fail};
use crate::index::CACHE_LINE;
use boundary::Boundary;
use folders::DurableFolders;
pub(crate) use folders::SharedSync;
use lock::Lock;

pub(crate) struct LocalStorage {
    root: PathBuf,
    durable: DurableFolders,
    boundary: Option<Boundary>,
    /// New files and folders get the owner, group and mode of the folder they are made in.
    inherit_owner: bool,
    /// The user vouches that nothing else writes here.
    is_single_writer: bool,
}

impl LocalStorage {
    /// `root` should be absolute. It need not exist until something is written.
    pub(crate) fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            durable: DurableFolders::default(),
            boundary: None,
            inherit_owner: false,
            is_single_writer: false,
        }
    }

    /// Everything under `/`.
    pub(super) fn whole(settings: &Settings) -> Self {
        let inherit_owner = settings.policy.inherit_owner;
        let source = settings.policy.confined_to.as_deref();
        Self {
            boundary: source.map(|source| Boundary::new(Path::new(source), inherit_owner)),
            inherit_owner,
            is_single_writer: settings.is_single_writer(),
            ..Self::new("/")
        }
    }

    fn unchecked_path(&self, key: &str) -> PathBuf {
        if key.is_empty() {
            self.root.clone()
        } else {
            self.root.join(key)
        }
    }

    fn path(&self, key: &str) -> Result<PathBuf> {
        check_key(key)?;
        let path = self.unchecked_path(key);
        if let Some(boundary) = &self.boundary {
            boundary.check(&path)?;
        }
        Ok(path)
    }

    fn check_opened(&self, path: &Path, file: &File) -> Result<()> {
        match &self.boundary {
            Some(boundary) => boundary.check_opened(path, file),
            None => Ok(()),
        }
    }

    fn lock(&self, path: &Path) -> Result<Lock> {
        // More than once, since the folders may be deleted again before they are used.
        for _ in 0..8 {
            if let Some(lock) = Lock::take(path, self.is_single_writer)? {
                self.check_opened(&lock.path, &lock.file)?;
                return Ok(lock);
            }
            if let Some(link) = broken_link_in(path) {
                return Err(leads_nowhere(link));
            }
            found(path, folders::create_parents(path, self.inherit_owner))?;
        }
        fail!(
            Io,
            "{}: its folder cannot be made; check the path",
            path.display()
        )
    }
}

impl Storage for LocalStorage {
    fn address(&self, key: &str) -> String {
        self.unchecked_path(key).display().to_string()
    }

    fn location(&self, key: &str) -> Result<Location> {
        Ok(Location {
            address: format!("/{}", key_of(&self.path(key)?)?),
            endpoint: None,
        })
    }

    fn creation(&self, key: &str) -> Result<Option<Creation>> {
        let path = self.path(key)?;
        let Some(metadata) = found(&path, path.metadata())? else {
            return Ok(None);
        };
        let born = metadata.created().ok();
        let born = born.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Ok(Some(Creation {
            inode: metadata.ino(),
            born: born.map(|age| age.as_nanos() as u64),
        }))
    }

    fn access(&self, key: &str) -> Result<Vec<Access>> {
        let path = PathBuf::from(self.location(key)?.address);
        let mut chain = Vec::new();
        for place in path.ancestors() {
            // A key inside a container file has the access of that file.
            if let Some(metadata) = found(place, place.metadata())? {
                chain.push(Access::effective(place, &metadata));
            }
        }
        Ok(chain)
    }

    fn follow_link(&self, from: &str, target: &str) -> Result<String> {
        let key =
            linked_key(from, target, true).map_err(|error| error.within(self.address(from)))?;
        self.check_linked(&key)?;
        Ok(key)
    }

    fn check_linked(&self, key: &str) -> Result<()> {
        match &self.boundary {
            Some(boundary) => boundary.check_target(&self.unchecked_path(key)),
            None => Ok(()),
        }
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        let path = self.path(key)?;
        let Some(file) = found(&path, step(Step::Read, &path, || open_to_read(&path)))? else {
            return Ok(None);
        };
        self.check_opened(&path, &file)?;
        let metadata = file.metadata().at(path.display())?;
        if !metadata.is_file() {
            return Err(misplaced(&path, "file"));
        }
        let bytes = part
            .within(metadata.len())
            .and_then(|range| read_range(&file, range));
        Ok(Some(Fetched {
            bytes: bytes.map_err(|error| error.within(path.display()))?,
            stat: stat_of(&metadata),
        }))
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        let path = self.path(key)?;
        match found(&path, step(Step::Read, &path, || path.metadata()))? {
            Some(metadata) if !metadata.is_dir() => Ok(Some(stat_of(&metadata))),
            _ => Ok(None),
        }
    }

    fn version(&self, key: &str) -> Result<Option<Version>> {
        let path = self.path(key)?;
        match step(Step::Read, &path, || path.metadata()) {
            Ok(metadata) if !metadata.is_file() => Err(misplaced(&path, "file")),
            Err(cause) if cause.kind() == ErrorKind::NotADirectory => {
                Err(misplaced(nearest_existing(&path), "folder"))
            }
            outcome => Ok(found(&path, outcome)?.as_ref().map(version_of)),
        }
    }

    fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        let path = self.path(directory)?;
        let Some(listing) = found(&path, fs::read_dir(&path))? else {
            return Ok(Vec::new());
        };
        let mut entries = Vec::new();
        for entry in listing {
            let entry = entry.at(path.display())?;
            let Ok(name) = entry.file_name().into_string() else {
                log::warn!(
                    "{:?} is passed over because its name is not UTF-8; rename it",
                    entry.path()
                );
                continue;
            };
            if !name.ends_with(lock::SUFFIX) {
                let kind = entry.file_type().at(path.display())?;
                let is_directory = kind.is_dir() || (kind.is_symlink() && entry.path().is_dir());
                entries.push(Entry { name, is_directory });
            }
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    fn is_directory(&self, key: &str) -> Result<bool> {
        let path = self.path(key)?;
        Ok(found(&path, path.metadata())?.is_some_and(|metadata| metadata.is_dir()))
    }

    fn replace(&self, key: &str, replacement: Replacement) -> Result<Version> {
        let path = self.path(key)?;
        let lock = self.lock(&path)?;
        let old = found(&path, current_metadata(&path))?;
        if old.as_ref().map(version_of).as_ref() != replacement.expected {
            return Err(conflict(path.display()));
        }
        // Before it has any content, so that nobody reads what the old mode forbade.
        if let Some(old) = &old {
            Access::of(old).give_to(&lock.file);
        } else if self.inherit_owner {
            let folder = folders::inherited_access(&path).at(path.display())?;
            folder.for_new_file().give_to(&lock.file);
        }
        {
            let mut writer = BufWriter::new(&lock.file);
            (replacement.write)(&mut writer)?;
            step(Step::Write, &lock.path, || writer.flush()).at(path.display())?;
        }
        let version = make_durable(&lock).at(path.display())?;
        (replacement.staged)(Receipt(version.0.to_string()));
        lock.rename_to(&path)?;
        let synced = self.durable.sync_name(&path, replacement.shared_sync);
        synced.at(path.display())?;
        Ok(version)
    }

    fn holds(&self, key: &str, receipt: &Receipt) -> Result<bool> {
        let stat = self.stat(key)?;
        let holds = stat.is_some_and(|stat| *stat.version.0 == receipt.0);
        if holds {
            // Its writer may have died before the last step.
            let path = self.path(key)?;
            self.durable.sync_name(&path, None).at(path.display())?;
        }
        Ok(holds)
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key)?;
        if found(&path, step(Step::Write, &path, || fs::remove_file(&path)))?.is_some() {
            folders::sync_parent(&path).at(path.display())?;
        }
        Ok(())
    }

    fn delete_if(&self, key: &str, expected: &Version) -> Result<bool> {
        let path = self.path(key)?;
        let _lock = self.lock(&path)?;
        let current = found(&path, current_metadata(&path))?;
        if current.as_ref().map(version_of).as_ref() != Some(expected) {
            return Err(conflict(path.display()));
        }
        self.delete(key)?;
        Ok(true)
    }

    fn delete_tree(&self, key: &str) -> Result<()> {
        let path = self.path(key)?;
        let is_folder = path
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir());
        if !is_folder {
            return self.delete(key);
        }
        if found(&path, fs::remove_dir_all(&path))?.is_some() {
            folders::sync_parent(&path).at(path.display())?;
        }
        Ok(())
    }

    fn write_refusal(&self, directory: &str) -> Option<String> {
        let path = self.path(directory).ok()?;
        let folder = nearest_existing(&path);
        // Unlike a look at the mode, this heeds ACLs and what a file server makes of our user.
        let reason = match rustix::fs::access(folder, rustix::fs::Access::WRITE_OK) {
            Err(Errno::ACCESS | Errno::PERM) => {
                "the user who mounted it has no permission to write there; check its owner and mode"
            }
            Err(Errno::ROFS) => "its file system is mounted read-only",
            _ if !self.is_single_writer && lock::are_missing_in(folder) => lock::NO_LOCKS,
            _ => return None,
        };
        Some(reason.to_owned())
    }
}

/// Turns "not found" into `None`. A link whose target is gone is data that cannot be read.
fn found<T>(path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
    let cause = match outcome {
        Ok(value) => return Ok(Some(value)),
        Err(cause) => cause,
    };
    match cause.kind() {
        ErrorKind::NotADirectory => Ok(None),
        ErrorKind::NotFound => match broken_link_in(path) {
            Some(link) => Err(leads_nowhere(link)),
            None => Ok(None),
        },
        _ => Err(Error::io(path.display(), cause)),
    }
}

fn broken_link_in(path: &Path) -> Option<&Path> {
    for place in path.ancestors() {
        if let Ok(metadata) = place.symlink_metadata() {
            return (metadata.is_symlink() && !place.exists()).then_some(place);
        }
    }
    None
}

fn leads_nowhere(link: &Path) -> Error {
    error!(
        Io,
        "{}: this link leads nowhere; restore its target",
        link.display()
    )
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors()
        .find(|place| place.exists())
        .unwrap_or(path)
}

fn misplaced(path: &Path, expected: &str) -> Error {
    error!(
        Corrupt,
        "{}: a {expected} was expected here; move this out of the store",
        path.display()
    )
}

fn version_of(metadata: &Metadata) -> Version {
    // The change time is left out because the rename that publishes a file alters it.
    let text = format!(
        "{:x}-{:x}-{:x}.{:x}",
        metadata.ino(),
        metadata.len(),
        metadata.mtime(),
        metadata.mtime_nsec()
    );
    Version(text.into())
}

fn stat_of(metadata: &Metadata) -> Stat {
    Stat {
        version: version_of(metadata),
        len: metadata.len(),
        modified: metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH),
    }
}

fn open_to_read(path: &Path) -> io::Result<File> {
    // Without O_NONBLOCK, opening a FIFO would wait for a writer for ever.
    OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

/// NFS answers `stat` from a cache for up to a minute, but asks the server when a file is opened.
fn current_metadata(path: &Path) -> io::Result<Metadata> {
    match open_to_read(path) {
        Ok(file) => file.metadata(),
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => path.metadata(),
        Err(cause) => Err(cause),
    }
}

fn read_range(file: &File, range: Range<u64>) -> Result<Bytes> {
    let count = (range.end - range.start) as usize;
    let mut bytes: Vec<u8> = Vec::with_capacity(CACHE_LINE + count);
    // The kernel copies fastest if the bytes keep their places within cache lines.
    let padding = (range.start as usize).wrapping_sub(bytes.as_ptr().addr()) % CACHE_LINE;
    bytes.resize(padding, 0);
    while bytes.len() < padding + count {
        let at = range.start + (bytes.len() - padding) as u64;
        match rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), at) {
            // On NFS, a file that another host replaces is gone even for those who have it open.
            Ok(0) | Err(Errno::STALE) => fail!(Conflict, "it changed while it was read"),
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(Error::io("reading it", cause.into())),
        }
    }
    Ok(Bytes::from(bytes).slice(padding..padding + count))
}

/// Syncs a filled lock file, and gives the version that it will have as the object.
fn make_durable(lock: &Lock) -> io::Result<Version> {
    // The kernel's clock ticks in milliseconds and inode numbers are reused at once, so two quick
    // replacements could otherwise share a version. Only a file's owner may set the time.
    let _ = lock.file.set_modified(SystemTime::now());
    sync_file(&lock.file, &lock.path)?;
    Ok(version_of(&lock.file.metadata()?))
}

/// The key of `path` under `/`, with links resolved as far as the path exists.
pub(super) fn key_of(path: &Path) -> Result<String> {
    let absolute = std::path::absolute(path).at(format_args!("'{}'", path.display()))?;
    let mut resolved = absolute.clone();
    for existing in absolute.ancestors() {
        if let (Ok(real), Ok(rest)) = (existing.canonicalize(), absolute.strip_prefix(existing)) {
            resolved = real.join(rest);
            break;
        }
    }
    match resolved.to_str() {
        Some(text) => Ok(text.trim_matches('/').to_owned()),
        None => fail!(
            Invalid,
            "{}: this path is not UTF-8; rename it",
            path.display()
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;
    use crate::disk::watch::{Watcher, watch};

    #[test]
    fn what_lies_behind_a_broken_link_is_not_taken_for_absent() {
        let root = tempfile::tempdir().unwrap();
        let storage = LocalStorage::new(root.path());
        symlink("unplugged", root.path().join("c")).unwrap();
        for key in ["c", "c/0", "c/0/0"] {
            assert!(
                storage
                    .get(key, Part::Tail(1))
                    .unwrap_err()
                    .to_string()
                    .contains("/c: this link leads nowhere")
            );
            assert!(storage.stat(key).is_err());
        }
        fs::create_dir(root.path().join("unplugged")).unwrap();
        assert!(storage.get("c/0/0", Part::Tail(1)).unwrap().is_none());
    }

    #[test]
    fn new_objects_can_take_the_access_of_their_folder() {
        let root = tempfile::tempdir().unwrap();
        // This fails for any user but root, and then only the modes show anything.
        let _ = std::os::unix::fs::chown(root.path(), Some(1234), Some(5678));
        fs::set_permissions(root.path(), PermissionsExt::from_mode(0o770)).unwrap();
        let storage: &dyn Storage = &LocalStorage {
            inherit_owner: true,
            ..LocalStorage::new(root.path())
        };
        storage.put("c/0/0", b"voxels").unwrap();
        let chain = storage.access("c/0/0").unwrap();
        let folder = Access::of(&root.path().metadata().unwrap());
        let file = Access {
            mode: 0o660,
            ..folder
        };
        assert_eq!(chain[..4], [file, folder, folder, folder]);
    }

    #[test]
    fn every_path_to_a_folder_gives_one_location_and_creation() {
        let root = tempfile::tempdir().unwrap();
        let storage = LocalStorage::new(root.path());
        fs::create_dir(root.path().join("a")).unwrap();
        symlink("a", root.path().join("link")).unwrap();
        for (key, other) in [("a", "link"), ("a/new", "link/new")] {
            assert_eq!(
                storage.location(key).unwrap(),
                storage.location(other).unwrap()
            );
        }
        let first = storage.creation("a").unwrap();
        assert_eq!(storage.creation("link").unwrap(), first);
        fs::rename(root.path().join("a"), root.path().join("old")).unwrap();
        assert_eq!(storage.creation("a").unwrap(), None);
        fs::create_dir(root.path().join("a")).unwrap();
        assert_ne!(storage.creation("a").unwrap(), first);
    }

    struct SyncedDirectories(Vec<PathBuf>);

    impl Watcher for SyncedDirectories {
        fn before(&mut self, _: Step, _: &Path) -> io::Result<()> {
            Ok(())
        }

        fn after(&mut self, step: Step, path: &Path) {
            if step == Step::SyncDirectory {
                self.0.push(path.to_owned());
            }
        }
    }

    #[test]
    fn directories_that_someone_else_made_are_synced_once() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        fs::create_dir_all(root.join("c/0")).unwrap();
        let synced = Arc::new(Mutex::new(SyncedDirectories(Vec::new())));
        watch(root, synced.clone());
        let storage: &dyn Storage = &LocalStorage::new(root);
        storage.put_if("c/0/0", None, b"first").unwrap();
        storage.put_if("c/0/1", None, b"second").unwrap();
        assert_eq!(
            synced.lock().0,
            ["c/0", "c", "", "c/0"].map(|directory| root.join(directory))
        );

        synced.lock().0.clear();
        let shared = SharedSync::default();
        for key in ["c/0/2", "c/0/3"] {
            let (write, staged) = (
                &mut |_: &mut dyn crate::storage::ObjectWriter| Ok(()),
                &mut drop,
            );
            storage
                .replace(
                    key,
                    Replacement {
                        expected: None,
                        write,
                        staged,
                        shared_sync: Some(&shared),
                    },
                )
                .unwrap();
        }
        shared.finish().unwrap();
        assert_eq!(synced.lock().0, [root.join("c/0")]);
    }
}
