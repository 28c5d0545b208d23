//! The lock on one object. It is tensorstore's, so the two programs can write one store together.
//!
//! The lock on `key` is the file `key.__lock`. The new content is written into that file, which is
//! then renamed to `key`. tensorstore holds the file in one of two ways: by an open-file-description
//! lock on it, or in its `lockfile` mode just by having created it. We honour both:
//!
//! 1. Create the file exclusively, and lock it. (`flock` is local to one node on some clusters.)
//! 2. Check that it is still empty and still has its name. Between creating and locking it, a writer
//!    of the first kind may have used it and renamed it to `key`.
//!
//! We never write to a lock file that we did not create. On NFS a name can be answered from a cache,
//! so such a file may already be the live object. One that a dead writer left is removed instead:
//!
//! - on a local disk, as soon as no process has it open;
//! - elsewhere, where that cannot be known, once it is unlocked and has not changed for a minute.

use std::collections::VecDeque;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::version_of;
use crate::disk::{Step, step};
use crate::error::{Error, IoContext, Result, fail};
use crate::storage::Version;

pub(super) const SUFFIX: &str = ".__lock";
pub(super) const NO_LOCKS: &str = "its file system has no locks, so two writers could undo each \
    other; have it mounted with them (on Lustre, -o flock), or if nothing else writes here, set \
    SLICEFS_SINGLE_WRITER=true";

const PATIENCE: Duration = Duration::from_secs(120);
/// For how long we must have seen a lock file unchanged to take its writer for dead.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// The same by the file's own time, which comes from another machine's clock.
const ABANDONED_AT_AGE: Duration = Duration::from_secs(600);

/// The locked, empty file `key.__lock`. Dropping it unrenamed removes it.
pub(super) struct Lock {
    pub(super) file: File,
    pub(super) path: PathBuf,
    is_renamed: bool,
}

/// One writer's wait for one lock.
struct Waiter {
    path: PathBuf,
    /// The user vouches that nothing else writes here, so a file system without locks will do.
    is_single_writer: bool,
    /// Created by us, and locked by somebody else before we could.
    created: Option<File>,
    /// Another's lock file, and since when we have seen it so.
    watched: Option<(Version, Instant)>,
}

impl Lock {
    /// Waits for the lock on the object at `target`. `None` if its folder does not exist.
    pub(super) fn take(target: &Path, is_single_writer: bool) -> Result<Option<Self>> {
        let mut waiter = Waiter::new(target, is_single_writer);
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            match waiter.try_take() {
                Ok(Some(lock)) => return Ok(Some(lock)),
                Ok(None) => {}
                Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
                Err(cause) if means_no_locks(&cause) => {
                    fail!(Unsupported, "{}: {NO_LOCKS}", target.display())
                }
                Err(cause) => return Err(Error::io(target.display(), cause)),
            }
            std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(50)));
        }
        fail!(
            Busy,
            "{}: another writer has held this lock for minutes; end that program",
            waiter.path.display()
        )
    }

    pub(super) fn rename_to(mut self, target: &Path) -> Result<()> {
        step(Step::Write, target, || fs::rename(&self.path, target)).at(target.display())?;
        self.is_renamed = true;
        Ok(())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_renamed {
            // A leftover is harmless: listings hide it and the next writer removes it.
            let _ = step(Step::Write, &self.path, || fs::remove_file(&self.path));
        }
    }
}

impl Waiter {
    fn new(target: &Path, is_single_writer: bool) -> Self {
        let mut path = target.as_os_str().to_owned();
        path.push(SUFFIX);
        Self {
            path: path.into(),
            is_single_writer,
            created: None,
            watched: None,
        }
    }

    fn try_take(&mut self) -> io::Result<Option<Lock>> {
        let Some(file) = self.create()? else {
            return Ok(None);
        };
        match self.try_lock(&file, libc::F_WRLCK) {
            Ok(true) => {}
            Ok(false) => {
                self.created = Some(file);
                return Ok(None);
            }
            Err(cause) => {
                let _ = fs::remove_file(&self.path);
                return Err(cause);
            }
        }
        // Locking makes NFS ask the server again, so the length is true even if the name is not.
        let Some(metadata) = self.metadata_if_named(&file)? else {
            return Ok(None);
        };
        Ok((metadata.len() == 0).then(|| Lock {
            file,
            path: self.path.clone(),
            is_renamed: false,
        }))
    }

    /// A lock file of our own making; `None` if another's is in the way.
    fn create(&mut self) -> io::Result<Option<File>> {
        if let Some(file) = self.created.take() {
            return Ok(Some(file));
        }
        match step(Step::Write, &self.path, || File::create_new(&self.path)) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            created => return created.map(Some),
        }
        match self.remove_if_abandoned() {
            Err(cause) if means_no_locks(&cause) => Err(cause),
            Err(cause) if !is_gone_or_busy(&cause) => Err(io::Error::new(
                cause.kind(),
                format!("{} is in the way: {cause}", self.path.display()),
            )),
            _ => Ok(None),
        }
    }

    fn remove_if_abandoned(&mut self) -> io::Result<()> {
        let file = match open(&self.path, OpenOptions::new().write(true)) {
            Ok(file) => self.try_lock(&file, libc::F_WRLCK)?.then_some(file),
            // It is read-only, or a colleague's.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => self.hold_read_only()?,
            Err(cause) => return Err(cause),
        };
        let Some(file) = file else {
            self.watched = None;
            return Ok(());
        };
        // Its holder may just have made it the object, and a lease on that would fail its readers.
        if self.metadata_if_named(&file)?.is_none() {
            return Ok(());
        }
        let is_abandoned = match is_open_elsewhere(&file) {
            Some(is_open) => !is_open,
            None => self.has_lain_unchanged(&file.metadata()?),
        };
        if is_abandoned && self.metadata_if_named(&file)?.is_some() {
            step(Step::Write, &self.path, || fs::remove_file(&self.path))?;
        }
        Ok(())
    }

    /// A shared lock keeps writers away, and `flock` others who would remove the file.
    fn hold_read_only(&self) -> io::Result<Option<File>> {
        let file = open(&self.path, OpenOptions::new().read(true))?;
        // NFS refuses `flock` on a file that is not open for writing, so only a rival counts.
        let is_held = self.try_lock(&file, libc::F_RDLCK)?
            && !matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
        Ok(is_held.then_some(file))
    }

    fn has_lain_unchanged(&mut self, metadata: &Metadata) -> bool {
        let version = version_of(metadata);
        let since = match self.watched.take() {
            Some((watched, since)) if watched == version => since,
            _ => Instant::now(),
        };
        self.watched = Some((version, since));
        let age = metadata
            .modified()
            .ok()
            .and_then(|time| time.elapsed().ok());
        since.elapsed() > ABANDONED_AFTER || age.is_some_and(|age| age > ABANDONED_AT_AGE)
    }

    /// The metadata of `file`, if the lock's name still leads to it.
    fn metadata_if_named(&self, file: &File) -> io::Result<Option<Metadata>> {
        // NFS asks the server when a name is opened, but not when it is only looked at.
        let named = match open(&self.path, OpenOptions::new().read(true)) {
            Ok(named) => named.metadata(),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                self.path.symlink_metadata()
            }
            Err(cause) => Err(cause),
        };
        match (named, file.metadata()) {
            (Ok(named), Ok(own)) => Ok((named.ino() == own.ino()).then_some(own)),
            (Err(cause), _) | (_, Err(cause)) if is_gone_or_busy(&cause) => Ok(None),
            (Err(cause), _) | (_, Err(cause)) => Err(cause),
        }
    }

    fn try_lock(&self, file: &File, kind: libc::c_int) -> io::Result<bool> {
        match try_lock(file, kind) {
            Err(cause) if self.is_single_writer && means_no_locks(&cause) => Ok(true),
            outcome => outcome,
        }
    }
}

/// Whether the file system of `directory` refuses locks. This tries a shared lock on a file that is
/// there already, because a mount that is only read must change nothing.
pub(super) fn are_missing_in(directory: &Path) -> bool {
    const MOST_FOLDERS: usize = 16;
    const MOST_ENTRIES: usize = 64;
    let mut unvisited = VecDeque::from([directory.to_owned()]);
    for _ in 0..MOST_FOLDERS {
        let Some(folder) = unvisited.pop_front() else {
            break;
        };
        let Ok(entries) = fs::read_dir(folder) else {
            continue;
        };
        for entry in entries.flatten().take(MOST_ENTRIES) {
            let Ok(kind) = entry.file_type() else {
                continue;
            };
            if kind.is_dir() {
                unvisited.push_back(entry.path());
            } else if kind.is_file()
                && !entry.file_name().to_string_lossy().ends_with(SUFFIX)
                && let Ok(file) = open(&entry.path(), OpenOptions::new().read(true))
            {
                return try_lock(&file, libc::F_RDLCK).is_err_and(|cause| means_no_locks(&cause));
            }
        }
    }
    false
}

fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    options
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
}

/// Lustre gives the first, NFS without its lock service the second.
fn means_no_locks(cause: &io::Error) -> bool {
    matches!(
        cause.raw_os_error(),
        Some(libc::ENOSYS | libc::ENOLCK | libc::EOPNOTSUPP)
    )
}

/// The file's holder has renamed or removed it, or another waiter has a lease on it.
fn is_gone_or_busy(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle | ErrorKind::WouldBlock
    )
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
    match cause.raw_os_error() {
        Some(libc::EAGAIN | libc::EACCES) => Ok(false),
        _ => Err(cause),
    }
}

/// Whether any other descriptor has `file` open, in which case the kernel refuses a write lease.
/// `None` on a file system that other machines may use, and for another user's file.
fn is_open_elsewhere(file: &File) -> Option<bool> {
    const F_SETSIG: libc::c_int = 10;
    const LOCAL_FILE_SYSTEMS: [u32; 8] = [
        0x0000_ef53, // ext4
        0x5846_5342, // XFS
        0x9123_683e, // Btrfs
        0x2fc1_2fc1, // ZFS
        0xf2f5_2010, // F2FS
        0xca45_1a4e, // bcachefs
        0x0102_1994, // tmpfs
        0x794c_7630, // overlayfs
    ];
    let kind = rustix::fs::fstatfs(file).ok()?.f_type as u32;
    if !LOCAL_FILE_SYSTEMS.contains(&kind) {
        return None;
    }
    let control = |command: libc::c_int, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and each command used here takes a plain integer.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // Opening a leased file signals the holder. SIGIO would end this process; SIGURG is ignored.
    control(F_SETSIG, libc::SIGURG).ok()?;
    match control(libc::F_SETLEASE, libc::F_WRLCK) {
        Ok(()) => {
            // Closing the file would end the lease too.
            let _ = control(libc::F_SETLEASE, libc::F_UNLCK);
            Some(false)
        }
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Some(true),
        Err(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;
    use std::time::SystemTime;

    use super::*;

    fn assert_waits(waiter: &mut Waiter) {
        for _ in 0..3 {
            assert!(waiter.try_take().unwrap().is_none());
        }
    }

    #[test]
    fn a_file_that_is_open_but_not_locked_is_waited_for_and_never_written() {
        let root = tempfile::tempdir().unwrap();
        let target = root.path().join("0");
        let mut waiter = Waiter::new(&target, false);
        let mut rival = File::create_new(&waiter.path).unwrap();
        rival.write_all(b"theirs").unwrap();
        assert_waits(&mut waiter);
        assert_eq!(fs::read(&waiter.path).unwrap(), b"theirs");

        // Its writer dies. A second name shows what becomes of the file.
        fs::hard_link(&waiter.path, root.path().join("same")).unwrap();
        let long_ago = SystemTime::now() - 2 * ABANDONED_AT_AGE;
        rival.set_modified(long_ago).unwrap();
        drop(rival);
        let lock = Lock::take(&target, false).unwrap().unwrap();
        assert_eq!(lock.file.metadata().unwrap().len(), 0);
        assert_eq!(fs::read(root.path().join("same")).unwrap(), b"theirs");
    }

    #[test]
    fn our_own_file_is_given_up_if_a_rival_has_used_it() {
        let root = tempfile::tempdir().unwrap();
        let target = root.path().join("0");
        let mut waiter = Waiter::new(&target, false);
        waiter.created = Some(File::create_new(&waiter.path).unwrap());
        fs::write(&waiter.path, b"theirs").unwrap();
        // With two names, it looks as a renamed file does through a stale cache.
        fs::hard_link(&waiter.path, &target).unwrap();
        assert!(waiter.try_take().unwrap().is_none());
        assert_eq!(fs::read(&target).unwrap(), b"theirs");
    }

    #[test]
    fn a_colleagues_file_is_removed_once_it_is_old_and_nobody_holds_it() {
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(root.path(), PermissionsExt::from_mode(0o777)).unwrap();
        let target = root.path().join("0");
        let mut waiter = Waiter::new(&target, false);
        let holder = File::create_new(&waiter.path).unwrap();
        assert!(try_lock(&holder, libc::F_WRLCK).unwrap());
        let long_ago = SystemTime::now() - 2 * ABANDONED_AT_AGE;
        holder.set_modified(long_ago).unwrap();
        holder
            .set_permissions(PermissionsExt::from_mode(0o444))
            .unwrap();
        let colleague = move || {
            // SAFETY: it takes no pointer. It holds this thread of root's to file modes, and does
            // nothing for other users.
            unsafe { libc::setfsuid(65534) };
            assert_waits(&mut waiter);
            drop(holder);
            assert!(Lock::take(&target, false).unwrap().is_some());
        };
        std::thread::spawn(colleague).join().unwrap();
    }
}
