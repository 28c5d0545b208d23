//! A directory on a local or network file system.
//!
//! Replacing `key` follows tensorstore's protocol, so the two can write one store together:
//!
//! 1. Open or create `key.__lock` and take an open-file-description lock on it (`flock` is local to
//!    one node on some clusters).
//! 2. If that name no longer leads to the locked file, its last holder renamed it: start again.
//! 3. Compare the version of `key`.
//! 4. Write the new content into the lock file, sync it, and rename it to `key`.
//! 5. Sync the directory, and the first time also those above it. Neighbours may share this step.
//!
//! A crash leaves at worst an unlocked `key.__lock`, which the next writer reuses, or removes if
//! it may not write to it.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::{
    Access, Creation, Entry, Fetched, Location, Part, Receipt, Replacement, Stat, Storage, Version,
    check_key,
};
use crate::disk::{Step, step, sync_directory, sync_file};
use crate::error::{Error, IoContext, Result, error, fail};

const LOCK_SUFFIX: &str = ".__lock";
const LOCK_PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct LocalStorage {
    root: PathBuf,
    /// Directories whose own names, and those of all above them, are known to be on the disk.
    durable: Mutex<HashSet<PathBuf>>,
}

/// Directories that replacements have left to be synced, each once for all of them.
#[derive(Default)]
pub(crate) struct SharedSync(Mutex<BTreeSet<PathBuf>>);

impl SharedSync {
    pub(crate) fn finish(self) -> Result<()> {
        self.0
            .into_inner()
            .iter()
            .try_for_each(|directory| sync_directory(directory).at(directory.display()))
    }
}

impl LocalStorage {
    /// `root` should be absolute. It need not exist until something is written.
    pub(crate) fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            durable: Mutex::default(),
        }
    }

    /// Whoever made a directory above `path`, be it another thread, host or crashed run, may not
    /// have synced its name, and a power loss would then take everything in it.
    fn sync_name(&self, path: &Path, shared: Option<&SharedSync>) -> io::Result<()> {
        const REMEMBERED: usize = 1 << 16;
        match shared {
            Some(shared) => shared.0.lock().extend(path.parent().map(Path::to_owned)),
            None => sync_parent(path)?,
        }
        let unknown = path
            .ancestors()
            .skip(1)
            .take_while(|directory| !self.durable.lock().contains(*directory));
        let unknown: Vec<_> = unknown.collect();
        for (directory, parent) in unknown
            .iter()
            .filter_map(|directory| Some((directory, directory.parent()?)))
        {
            if directory.metadata()?.dev() != parent.metadata()?.dev() {
                break;
            }
            match sync_directory(parent) {
                // A folder that can only be passed through is above the store.
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => break,
                synced => synced?,
            }
        }
        let mut durable = self.durable.lock();
        if durable.len() > REMEMBERED {
            durable.clear();
        }
        durable.extend(unknown.into_iter().map(Path::to_owned));
        Ok(())
    }

    fn path(&self, key: &str) -> Result<PathBuf> {
        check_key(key)?;
        Ok(if key.is_empty() {
            self.root.clone()
        } else {
            self.root.join(key)
        })
    }
}

/// Turns "not found" into `None`. A link whose target is gone is data that cannot be read.
fn found<T>(path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            match path
                .ancestors()
                .find_map(|place| Some((place, place.symlink_metadata().ok()?)))
            {
                Some((link, metadata)) if metadata.is_symlink() && !link.exists() => {
                    fail!(
                        Io,
                        "{}: this link leads nowhere; restore its target",
                        link.display()
                    )
                }
                _ => Ok(None),
            }
        }
        Err(cause) if cause.kind() == ErrorKind::NotADirectory => Ok(None),
        Err(cause) => Err(Error::io(path.display(), cause)),
    }
}

fn misplaced(path: &Path, expected: &str) -> Error {
    error!(
        Corrupt,
        "{}: a {expected} was expected here; move this out of the store",
        path.display()
    )
}

fn stat_of(metadata: &Metadata) -> Stat {
    // The change time is left out because the rename that publishes a file alters it.
    let version = format!(
        "{:x}-{:x}-{:x}.{:x}",
        metadata.ino(),
        metadata.len(),
        metadata.mtime(),
        metadata.mtime_nsec()
    );
    let modified = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    Stat {
        version: Version(version.into()),
        len: metadata.len(),
        modified,
    }
}

impl Storage for LocalStorage {
    fn address(&self, key: &str) -> String {
        if key.is_empty() {
            self.root.display().to_string()
        } else {
            self.root.join(key).display().to_string()
        }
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
                chain.push(Access {
                    uid: metadata.uid(),
                    gid: metadata.gid(),
                    mode: metadata.mode() & 0o7777,
                });
            }
        }
        Ok(chain)
    }

    fn follow_link(&self, from: &str, target: &str) -> Result<String> {
        super::linked_key(from, target, true).map_err(|error| error.within(self.address(from)))
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        let path = self.path(key)?;
        // Without O_NONBLOCK, opening a FIFO would wait for a writer for ever.
        let opened = step(Step::Read, &path, || {
            OpenOptions::new()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(&path)
        });
        let Some(mut file) = found(&path, opened)? else {
            return Ok(None);
        };
        let metadata = file.metadata().at(path.display())?;
        if !metadata.is_file() {
            return Err(misplaced(&path, "file"));
        }
        let len = metadata.len();
        let range = match part {
            Part::Whole { at_most } if len > at_most => {
                fail!(
                    Corrupt,
                    "{}: its {len} bytes are over the limit of {at_most} for such a file",
                    path.display()
                )
            }
            Part::Whole { .. } => 0..len,
            Part::Range(range) => range.start.min(len)..range.end.min(len),
            Part::Tail(count) => len.saturating_sub(count)..len,
        };
        if range.start > 0 {
            file.seek(SeekFrom::Start(range.start)).at(path.display())?;
        }
        let count = range.end.saturating_sub(range.start);
        let mut bytes = Vec::with_capacity(count as usize);
        while bytes.len() < count as usize {
            let missing = count as usize - bytes.len();
            if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))
                .at(path.display())?
                == 0
            {
                fail!(
                    Conflict,
                    "{}: it became {missing} bytes shorter while it was read",
                    path.display()
                );
            }
        }
        bytes.truncate(count as usize);
        Ok(Some(Fetched {
            bytes: bytes.into(),
            stat: stat_of(&metadata),
        }))
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        let path = self.path(key)?;
        Ok(found(&path, step(Step::Read, &path, || path.metadata()))?
            .filter(|metadata| !metadata.is_dir())
            .as_ref()
            .map(stat_of))
    }

    fn version(&self, key: &str) -> Result<Option<Version>> {
        let path = self.path(key)?;
        match step(Step::Read, &path, || path.metadata()) {
            Ok(metadata) if !metadata.is_file() => Err(misplaced(&path, "file")),
            Err(cause) if cause.kind() == ErrorKind::NotADirectory => Err(misplaced(
                path.ancestors()
                    .find(|place| place.exists())
                    .unwrap_or(&path),
                "folder",
            )),
            outcome => Ok(found(&path, outcome)?.map(|metadata| stat_of(&metadata).version)),
        }
    }

    fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        let path = self.path(directory)?;
        let mut entries = Vec::new();
        for entry in found(&path, fs::read_dir(&path))?.into_iter().flatten() {
            let entry = entry.at(path.display())?;
            let kind = entry.file_type().at(path.display())?;
            match entry.file_name().into_string() {
                Ok(name) if name.ends_with(LOCK_SUFFIX) => {}
                Ok(name) => {
                    let is_directory =
                        kind.is_dir() || (kind.is_symlink() && entry.path().is_dir());
                    entries.push(Entry { name, is_directory });
                }
                Err(_) => log::warn!(
                    "{:?} is passed over because its name is not UTF-8; rename it",
                    entry.path()
                ),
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
        let lock = Lock::take(&path)?;
        let old = found(&path, path.metadata())?;
        if old.as_ref().map(|old| stat_of(old).version).as_ref() != replacement.expected {
            fail!(
                Conflict,
                "{}: another writer keeps changing it; try again",
                path.display()
            );
        }
        old.iter().for_each(|old| inherit_access(&lock.file, old));
        let mut sink = BufWriter::new(&lock.file);
        (replacement.write)(&mut sink)?;
        step(Step::Write, &lock.path, || sink.flush()).at(path.display())?;
        drop(sink);
        let version = seal(&lock).at(path.display())?;
        (replacement.staged)(Receipt(version.0.to_string()));
        lock.rename_to(&path).at(path.display())?;
        self.sync_name(&path, replacement.shared_sync)
            .at(path.display())?;
        Ok(version)
    }

    fn holds(&self, key: &str, receipt: &Receipt) -> Result<bool> {
        let holds = self
            .stat(key)?
            .is_some_and(|stat| *stat.version.0 == receipt.0);
        if holds {
            // Its writer may have died before the last step.
            self.sync_name(&self.path(key)?, None)
                .at(self.address(key))?;
        }
        Ok(holds)
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key)?;
        if found(&path, step(Step::Write, &path, || fs::remove_file(&path)))?.is_some() {
            sync_parent(&path).at(path.display())?;
        }
        Ok(())
    }

    fn delete_tree(&self, key: &str) -> Result<()> {
        let path = self.path(key)?;
        if !path
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir())
        {
            return self.delete(key);
        }
        found(
            &path,
            fs::remove_dir_all(&path).and_then(|()| sync_parent(&path)),
        )
        .map(drop)
    }
}

/// Gives a staged file the owner and mode of the one it replaces, before it has any content.
fn inherit_access(file: &File, old: &Metadata) {
    // Only root may give a file away, and only a member may give it to a group. Some file
    // systems have neither owners nor modes. None of that is a reason to lose the voxels.
    let owned = fchown(file, Some(old.uid()), Some(old.gid()))
        .or_else(|_| fchown(file, None, Some(old.gid())));
    if let Err(cause) = owned.and(file.set_permissions(old.permissions())) {
        log::warn!("a replaced file could not keep its group or mode: {cause}");
    }
}

/// Makes a staged file durable, and gives the version that it will have.
fn seal(Lock { file, path, .. }: &Lock) -> io::Result<Version> {
    // The kernel's clock ticks in milliseconds and inode numbers are reused at once, so two quick
    // replacements could otherwise share a version. Only a file's owner may set the time.
    let _ = file.set_modified(SystemTime::now());
    sync_file(file, path)?;
    Ok(stat_of(&file.metadata()?).version)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), sync_directory)
}

fn create_parents(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .skip(1)
        .take_while(|directory| !directory.exists())
        .collect();
    for directory in missing.into_iter().rev() {
        match step(Step::Write, directory, || fs::create_dir(directory)) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
            _ => sync_parent(directory)?,
        }
    }
    Ok(())
}

/// The locked, empty file `key.__lock`. Dropping it unrenamed removes it.
struct Lock {
    file: File,
    path: PathBuf,
    is_renamed: bool,
}

impl Lock {
    fn take(target: &Path) -> Result<Self> {
        let mut path = target.as_os_str().to_owned();
        path.push(LOCK_SUFFIX);
        let path = PathBuf::from(path);
        let started = Instant::now();
        while started.elapsed() < LOCK_PATIENCE {
            match Self::try_take(&path).at(target.display())? {
                Some(file) => {
                    return Ok(Self {
                        file,
                        path,
                        is_renamed: false,
                    });
                }
                None => std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(50))),
            }
        }
        Err(error!(
            Busy,
            "{}: another writer has held this lock for minutes; end that program",
            path.display()
        ))
    }

    fn try_take(path: &Path) -> io::Result<Option<File>> {
        let create = || OpenOptions::new().write(true).create_new(true).open(path);
        let file = match step(Step::Write, path, create) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                return create_parents(path).map(|()| None);
            }
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                match Self::open_existing(path) {
                    Ok(Some(file)) => file,
                    Err(cause) if cause.kind() != ErrorKind::NotFound => {
                        return Err(io::Error::new(
                            cause.kind(),
                            format!("{} is in the way: {cause}", path.display()),
                        ));
                    }
                    _ => return Ok(None),
                }
            }
            created => created?,
        };
        if !try_lock(&file, libc::F_WRLCK)? || !leads_to(path, &file)? {
            return Ok(None);
        }
        if file.metadata()?.len() > 0 {
            file.set_len(0)?;
        }
        Ok(Some(file))
    }

    /// One that cannot be written, being read-only or a colleague's, is removed if nobody holds it.
    fn open_existing(path: &Path) -> io::Result<Option<File>> {
        let open = |options: &mut OpenOptions| {
            options
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(path)
        };
        let file = match open(OpenOptions::new().write(true)) {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                open(OpenOptions::new().read(true))?
            }
            opened => return opened.map(Some),
        };
        // The shared lock keeps writers away, and `flock` others who would remove it.
        if try_lock(&file, libc::F_RDLCK)? {
            match file.try_lock() {
                Ok(()) if leads_to(path, &file)? => fs::remove_file(path)?,
                Err(fs::TryLockError::Error(cause)) => return Err(cause),
                _ => {}
            }
        }
        Ok(None)
    }

    fn rename_to(mut self, target: &Path) -> io::Result<()> {
        step(Step::Write, target, || fs::rename(&self.path, target))?;
        self.is_renamed = true;
        Ok(())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_renamed {
            // A leftover is harmless: listings hide it and the next writer reuses it.
            let _ = step(Step::Write, &self.path, || fs::remove_file(&self.path));
        }
    }
}

fn leads_to(path: &Path, file: &File) -> io::Result<bool> {
    let inode = file.metadata()?.ino();
    Ok(path
        .symlink_metadata()
        .is_ok_and(|named| named.ino() == inode))
}

fn try_lock(file: &File, kind: libc::c_int) -> io::Result<bool> {
    let whole_file = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the kernel only reads `whole_file` during the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &whole_file) } == 0 {
        return Ok(true);
    }
    let cause = io::Error::last_os_error();
    if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
        Ok(false)
    } else {
        Err(cause)
    }
}

/// The key of `path` under `/`, with links resolved as far as the path exists.
pub(super) fn key_of(path: &Path) -> Result<String> {
    let absolute = std::path::absolute(path).at(format_args!("'{}'", path.display()))?;
    let resolved = absolute
        .ancestors()
        .find_map(|existing| {
            Some(
                existing
                    .canonicalize()
                    .ok()?
                    .join(absolute.strip_prefix(existing).ok()?),
            )
        })
        .unwrap_or(absolute);
    let text = resolved.to_str().ok_or_else(|| {
        error!(
            Invalid,
            "{}: this path is not UTF-8; rename it",
            path.display()
        )
    })?;
    Ok(text.trim_matches('/').to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::sync::Arc;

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
    fn a_lock_file_that_cannot_be_written_is_removed_once_nobody_holds_it() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("0.__lock");
        let holder = Lock::try_take(&path).unwrap().unwrap();
        holder
            .set_permissions(PermissionsExt::from_mode(0o444))
            .unwrap();
        fs::set_permissions(root.path(), PermissionsExt::from_mode(0o777)).unwrap();
        let colleague = move || {
            // SAFETY: it takes no pointer. It holds this thread of root's to file modes, and fails for other users.
            unsafe { libc::setfsuid(65534) };
            assert!(Lock::try_take(&path).unwrap().is_none() && path.exists());
            drop(holder);
            (&LocalStorage::new(root.path()) as &dyn Storage)
                .put("0", b"new")
                .unwrap();
            assert!(!path.exists());
            root
        };
        assert_eq!(
            fs::read(
                std::thread::spawn(colleague)
                    .join()
                    .unwrap()
                    .path()
                    .join("0")
            )
            .unwrap(),
            b"new"
        );
    }

    struct SyncedDirectories(Vec<PathBuf>);

    impl Watcher for SyncedDirectories {
        fn before(&mut self, _: Step, _: &Path) -> io::Result<()> {
            Ok(())
        }

        fn after(&mut self, step: Step, path: &Path) {
            self.0
                .extend((step == Step::SyncDirectory).then(|| path.to_owned()));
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
