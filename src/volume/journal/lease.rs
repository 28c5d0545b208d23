//! Who may use a journal, also where several hosts share the state directory.
//!
//! The owner of a journal does three things:
//!
//! 1. It holds `flock` on the log. That settles the matter among the processes of one host, but
//!    many shared file systems keep such locks local to each host, and some have none.
//! 2. It has its host in the directory's name: `RANDOM@HOST@BOOT@DEVICE.journal`. Others can then
//!    tell whether they would see its lock.
//! 3. It sets the directory's modification time every few seconds. Whoever would not see the lock
//!    takes the journal for abandoned only when this heartbeat has been silent for a minute.
//!
//! A journal is taken over from another host by renaming it. Only one taker can succeed, and an
//! owner that was merely suspended finds its journal gone, and fails instead of writing to it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};
use rustix::io::Errno;

use crate::disk::{Step, step};
use crate::volume::host::Host;

const HEARTBEAT: Duration = Duration::from_secs(2);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const LOCK_ATTEMPTS: u32 = 1000;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Keeps up a journal's heartbeat until it is dropped.
pub(super) struct Lease {
    directory: PathBuf,
    stop: mpsc::Sender<()>,
    heartbeat: Option<JoinHandle<()>>,
}

impl Lease {
    /// Claims the new directory `unnamed`, and only then names it as a journal. Otherwise
    /// recovery could take it for abandoned.
    pub(super) fn of_new(unnamed: &Path, log: &File) -> io::Result<Self> {
        try_lock(log)?;
        let directory = name_as_ours(unnamed)?;
        step(Step::Write, &directory, || fs::rename(unnamed, &directory))?;
        Self::start(directory)
    }

    /// Claims an existing journal, unless it is in use. Finding that out takes up to a minute if
    /// the journal has writes and its owner has just died on another host.
    pub(super) fn take_over(
        directory: &Path,
        log: &File,
        watch: &mut HeartbeatWatch,
    ) -> io::Result<Option<Self>> {
        if !lock_unless_owned(log)? {
            return Ok(None);
        }
        let outcome = Self::take_over_locked(directory, watch);
        if !matches!(outcome, Ok(Some(_))) {
            // A program that is being started has a copy of the file, and would keep it locked.
            let _ = log.unlock();
        }
        match outcome {
            // Its owner has finished with it, or somebody else was first.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome,
        }
    }

    fn take_over_locked(directory: &Path, watch: &mut HeartbeatWatch) -> io::Result<Option<Self>> {
        let second_handle = File::open(directory.join("log"))?;
        let has_locks = matches!(second_handle.try_lock(), Err(TryLockError::WouldBlock));
        let is_abandoned = match owner_of(directory)? {
            Owner::Unnamed => return Self::start(directory.to_owned()).map(Some),
            Owner::ThisHost => has_locks || watch.falls_silent(directory)?,
            Owner::ThisHostBeforeRestart => true,
            Owner::AnotherHost => watch.falls_silent(directory)?,
        };
        if !is_abandoned {
            return Ok(None);
        }
        touch(directory)?;
        let ours = name_as_ours(directory)?;
        if ours != directory {
            step(Step::Write, &ours, || fs::rename(directory, &ours))?;
        }
        Self::start(ours).map(Some)
    }

    fn start(directory: PathBuf) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let touched = directory.clone();
        let beat = move || {
            while stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                if let Err(cause) = touch(&touched) {
                    log::debug!("{}: {cause}", touched.display());
                }
            }
        };
        let heartbeat = std::thread::Builder::new()
            .name("heartbeat".into())
            .spawn(beat)?;
        Ok(Self {
            directory,
            stop,
            heartbeat: Some(heartbeat),
        })
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        if let Some(heartbeat) = self.heartbeat.take() {
            let _ = heartbeat.join();
        }
        // If the journal stays, an old heartbeat spares other hosts the wait.
        if let Ok(directory) = File::open(&self.directory) {
            let _ = directory.set_modified(SystemTime::now() - 10 * LONGEST_SILENCE);
        }
    }
}

/// False only if somebody else holds the lock. A file system without locks is left to the heartbeat.
fn try_lock(log: &File) -> io::Result<bool> {
    match log.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => match Errno::from_io_error(&cause) {
            Some(Errno::NOSYS | Errno::NOLCK | Errno::OPNOTSUPP) => Ok(true),
            _ => Err(cause),
        },
    }
}

/// As [`try_lock`], but it waits for a shared lock to go. An owner's is exclusive, and
/// [`looks_abandoned`] holds a shared one for a moment.
fn lock_unless_owned(log: &File) -> io::Result<bool> {
    for _ in 0..LOCK_ATTEMPTS {
        if try_lock(log)? {
            return Ok(true);
        }
        if log.try_lock_shared().is_err() {
            return Ok(false);
        }
        log.unlock()?;
        std::thread::sleep(LOCK_PAUSE);
    }
    Err(io::Error::other(
        "another program keeps a shared lock on it; end that program",
    ))
}

enum Owner {
    /// Version 1 names no owner and has no heartbeat, so the lock is all that there is.
    Unnamed,
    /// The same kernel, through the same mount of the file system.
    ThisHost,
    ThisHostBeforeRestart,
    AnotherHost,
}

fn stem(directory: &Path) -> String {
    let stem = directory.file_stem().unwrap_or_default();
    stem.to_string_lossy().into_owned()
}

fn name_as_ours(directory: &Path) -> io::Result<PathBuf> {
    let stem = stem(directory);
    let random = stem.split('@').next().unwrap_or_default();
    let Host { name, boot_id, .. } = Host::this();
    let device = directory.metadata()?.dev();
    Ok(directory.with_file_name(format!("{random}@{name}@{boot_id}@{device}.journal")))
}

fn owner_of(directory: &Path) -> io::Result<Owner> {
    let stem = stem(directory);
    let [_, name, boot_id, device] = stem.split('@').collect::<Vec<_>>()[..] else {
        return Ok(Owner::Unnamed);
    };
    let (this, metadata) = (Host::this(), directory.metadata()?);
    if this.has_boot_id(boot_id) && device == metadata.dev().to_string() {
        return Ok(Owner::ThisHost);
    }
    // Two machines may have one name, but the other's heartbeat would be later than our start.
    let last_beat = metadata.modified()?;
    if name == this.name && this.booted.is_some_and(|booted| last_beat < booted) {
        return Ok(Owner::ThisHostBeforeRestart);
    }
    Ok(Owner::AnotherHost)
}

/// Sets the modification time by the file server's clock, which all hosts then agree on.
fn touch(path: &Path) -> io::Result<()> {
    let now = Timespec {
        tv_sec: 0,
        tv_nsec: UTIME_NOW,
    };
    let times = Timestamps {
        last_access: now,
        last_modification: now,
    };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())?)
}

/// Opens the directory, because NFS answers a plain `stat` from its cache.
fn modified(directory: &Path) -> io::Result<SystemTime> {
    File::open(directory)?.metadata()?.modified()
}

/// Watches the heartbeats of the journals that one recovery looks at.
#[derive(Default)]
pub(in crate::volume) struct HeartbeatWatch {
    /// By the file server's clock. A beat after this shows a living owner, so the journals of a
    /// thousand hosts take no longer to pass over than one.
    began: Option<SystemTime>,
}

impl HeartbeatWatch {
    /// Waits until the heartbeat beats, or has been silent for long enough.
    fn falls_silent(&mut self, directory: &Path) -> io::Result<bool> {
        let last_beat = modified(directory)?;
        let folder = directory.parent().unwrap_or(directory);
        touch(folder)?;
        let now = modified(folder)?;
        if last_beat > *self.began.get_or_insert(now) && last_beat <= now {
            return Ok(false);
        }
        let silent_before = now.duration_since(last_beat).unwrap_or_default();
        let waiting = Instant::now();
        let mut is_announced = false;
        while silent_before + waiting.elapsed() < LONGEST_SILENCE {
            // A journal without writes is not worth waiting for.
            if !has_payloads(directory) || modified(directory)? != last_beat {
                return Ok(false);
            }
            if !is_announced && waiting.elapsed() > 2 * HEARTBEAT {
                is_announced = true;
                log::warn!(
                    "{}: waiting up to a minute to be sure that its host has stopped",
                    directory.display()
                );
            }
            std::thread::sleep(HEARTBEAT / 20);
        }
        Ok(modified(directory)? == last_beat)
    }
}

/// Whether there is more in a journal than its log.
pub(super) fn has_payloads(directory: &Path) -> bool {
    fs::read_dir(directory).is_ok_and(|mut entries| entries.nth(1).is_some())
}

/// A guess that changes nothing and never waits. It is good enough for a warning.
pub(super) fn looks_abandoned(directory: &Path) -> bool {
    let Ok(log) = File::open(directory.join("log")) else {
        return false;
    };
    match (log.try_lock_shared(), owner_of(directory)) {
        (Err(TryLockError::WouldBlock), _) | (_, Err(_)) => false,
        (Err(_), _) | (_, Ok(Owner::AnotherHost)) => modified(directory)
            .is_ok_and(|last_beat| last_beat.elapsed().unwrap_or_default() > LONGEST_SILENCE),
        (Ok(()), Ok(_)) => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exclusive_lock_shows_an_owner() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let [looker, taker, rival] = [(); 3].map(|()| log.reopen().unwrap());
        looker.lock_shared().unwrap();
        std::thread::scope(|scope| {
            let taking = scope.spawn(|| lock_unless_owned(&taker).unwrap());
            std::thread::sleep(5 * LOCK_PAUSE);
            looker.unlock().unwrap();
            assert!(taking.join().unwrap());
        });
        assert!(!lock_unless_owned(&rival).unwrap());
    }
}
