//! The journal on disk: a directory with a log of entries, and payload files that hold the voxels.
//!
//! A draft is written straight into a payload file, so a commit adds one line to the log and
//! copies nothing. Files are deleted when their last user drops them, unless they are *pinned* by
//! a commit that is not settled yet. What stays behind is for recovery. `docs/journal.md`
//! describes the format.
//!
//! The log's lock is taken last: no other lock is taken while it is held.

pub(super) mod format;
pub(super) mod history;
mod lease;
mod payload;
mod state_dir;

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use crate::disk::{Step, step, sync_directory, sync_file};
use crate::error::{IoContext, Result, fail};
use crate::format::Identity;
pub(crate) use format::Written;
use format::{DatasetEntry, Entry, HEADER, Log};
pub(super) use lease::HeartbeatWatch;
use lease::Lease;
pub(crate) use payload::Payload;
pub(crate) use state_dir::StateDir;

/// Log space that is reserved ahead, so that publishing can be logged when the disk is full.
const RESERVED: u64 = 128 << 10;

pub(super) struct Journal {
    /// It comes before the log, so that it ends while the log is still locked.
    lease: Lease,
    log: Mutex<LogFile>,
    next_payload: AtomicU64,
    /// Unsettled commits, and other reasons to keep the directory.
    pins: AtomicU64,
    /// The bytes that all payloads of this mount are charged.
    usage: Arc<AtomicU64>,
}

struct LogFile {
    file: File,
    len: u64,
    reserved: u64,
    /// The identity with which each dataset was last logged.
    datasets: HashMap<u64, Option<Identity>>,
    /// Entries that the disk refused. They go before any later one, so the log never has a gap.
    backlog: String,
    /// A commit has been withdrawn since the log was last synced.
    has_withdrawal: bool,
}

impl Journal {
    fn new(lease: Lease, file: File, len: u64, usage: Arc<AtomicU64>) -> Arc<Self> {
        let log = LogFile {
            file,
            len,
            reserved: len,
            datasets: HashMap::new(),
            backlog: String::new(),
            has_withdrawal: false,
        };
        Arc::new(Self {
            lease,
            log: Mutex::new(log),
            next_payload: 0.into(),
            pins: 0.into(),
            usage,
        })
    }

    pub(super) fn create(state: &StateDir, usage: Arc<AtomicU64>) -> Result<Arc<Self>> {
        let folder = state.folder("journals")?;
        let (lease, file) = create_directory(&folder).at(folder.display())?;
        let journal = Self::new(lease, file, HEADER.len() as u64, usage);
        journal.log.lock().reserve();
        Ok(journal)
    }

    /// Takes over an abandoned journal, and pins it once. `None` if it is in use.
    pub(super) fn adopt(
        directory: &Path,
        usage: Arc<AtomicU64>,
        watch: &mut HeartbeatWatch,
    ) -> Result<Option<(Arc<Self>, Log)>> {
        let path = directory.join("log");
        let mut file = match OpenOptions::new().read(true).write(true).open(&path) {
            // Whoever was deleting it got as far as the log, which goes last.
            Err(cause)
                if cause.kind() == io::ErrorKind::NotFound
                    && (fs::remove_dir(directory).is_ok() || !directory.exists()) =>
            {
                return Ok(None);
            }
            opened => opened.at(path.display())?,
        };
        let Some(lease) = Lease::take_over(directory, &file, watch).at(path.display())? else {
            return Ok(None);
        };
        let path = lease.directory().join("log");
        let (log, len) = match read_log(&mut file, &path) {
            Ok(read) => read,
            Err(error) => {
                drop(lease);
                // Closing would not do: a program that is being started has a copy of the file.
                let _ = file.unlock();
                return Err(error);
            }
        };
        let journal = Self::new(lease, file, len, usage);
        journal.pin();
        Ok(Some((journal, log)))
    }

    pub(super) fn directory(&self) -> &Path {
        self.lease.directory()
    }

    pub(super) fn log_len(&self) -> u64 {
        self.log.lock().len
    }

    /// Keeps the directory on disk, even after this is dropped.
    pub(super) fn pin(&self) {
        self.pins.fetch_add(1, Relaxed);
    }

    /// Undoes one [`Self::pin`].
    pub(super) fn unpin(&self) {
        self.pins.fetch_sub(1, Relaxed);
    }

    /// Logs an entry that counts only if this succeeds.
    pub(super) fn append(&self, entry: &Entry) -> Result<()> {
        let directory = self.directory();
        if !directory.try_exists().at(directory.display())? {
            fail!(
                Io,
                "{}: this journal was deleted, or taken over by another host while this mount \
                 was suspended; save the file again",
                directory.display()
            );
        }
        let line = entry.to_line().at(directory.display())?;
        self.write(&mut self.log.lock(), &line)
    }

    /// Logs something that has happened in any case: now, or once there is room.
    pub(super) fn note(&self, entry: &Entry) {
        if let Ok(line) = entry.to_line() {
            self.log.lock().backlog.push_str(&line);
        }
        self.catch_up();
    }

    fn catch_up(&self) {
        let mut log = self.log.lock();
        if !log.backlog.is_empty()
            && let Err(error) = self.write(&mut log, "")
        {
            log::debug!("{error}");
        }
    }

    fn write(&self, log: &mut LogFile, line: &str) -> Result<()> {
        let path = self.directory().join("log");
        step(Step::Write, &path, || log.append(line)).at(path.display())
    }

    /// Whether the log names this dataset, as it is now.
    pub(super) fn knows(&self, dataset: u64, identity: &Identity) -> bool {
        let log = self.log.lock();
        let logged = log.datasets.get(&dataset);
        logged.is_some_and(|logged| logged.as_ref() == Some(identity))
    }

    pub(super) fn introduce(&self, entry: DatasetEntry) -> Result<()> {
        let (dataset, identity) = (entry.dataset, entry.identity.clone());
        self.append(&Entry::Dataset(Box::new(entry)))?;
        self.log.lock().datasets.insert(dataset, identity);
        Ok(())
    }

    pub(super) fn new_payload(self: &Arc<Self>) -> Result<(Arc<Payload>, File)> {
        let payload = Payload::new(self, self.next_payload.fetch_add(1, Relaxed));
        let file = create_private(&payload.path()).at(payload.path().display())?;
        Ok((payload, file))
    }

    /// Makes what is journalled survive a power loss, for when it cannot be published.
    pub(super) fn make_durable(&self) -> io::Result<()> {
        self.catch_up();
        for entry in fs::read_dir(self.directory())? {
            let path = entry?.path();
            match File::open(&path) {
                // A payload may be deleted meanwhile.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                opened => sync_file(&opened?, &path)?,
            }
        }
        // The journal, the folder of journals and the state directory may all be new.
        for directory in self.directory().ancestors().take(3) {
            sync_directory(directory)?;
        }
        Ok(())
    }

    pub(super) fn note_withdrawal(&self) {
        self.log.lock().has_withdrawal = true;
    }

    /// A withdrawn commit leaves no trace in the store. If a power loss kept its entry and lost the
    /// one that withdraws it, recovery would put it over voxels that were synced since.
    pub(super) fn sync_withdrawals(&self) -> io::Result<()> {
        if !std::mem::take(&mut self.log.lock().has_withdrawal) {
            return Ok(());
        }
        let path = self.directory().join("log");
        let synced = File::open(&path).and_then(|file| sync_file(&file, &path));
        synced.inspect_err(|_| self.note_withdrawal())
    }

    fn delete(&self) -> io::Result<()> {
        let directory = self.directory();
        let files = fs::read_dir(directory)?;
        // Emptied first, so that an interruption never leaves entries without their payloads.
        step(Step::Write, directory, || self.log.lock().file.set_len(0))?;
        for file in files {
            let file = file?;
            if file.file_name() != "log" {
                remove_file(&file.path())?;
            }
        }
        remove_file(&directory.join("log"))?;
        match step(Step::Write, directory, || fs::remove_dir(directory)) {
            // Once the log is gone, a recovery that passes by may remove the directory first.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.pins.load(Relaxed) > 0 {
            self.catch_up();
        } else if let Err(cause) = self.delete() {
            log::warn!(
                "{}: this finished journal could not be deleted: {cause}",
                self.directory().display()
            );
        }
    }
}

impl Drop for LogFile {
    /// Closing would not do: a program that is being started has copies of all descriptors.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

impl LogFile {
    fn append(&mut self, line: &str) -> io::Result<()> {
        let lines = self.backlog.clone() + line;
        if let Err(cause) = self.file.write_all_at(lines.as_bytes(), self.len) {
            self.file.set_len(self.len)?;
            return Err(cause);
        }
        self.len += lines.len() as u64;
        self.backlog.clear();
        self.reserve();
        Ok(())
    }

    fn reserve(&mut self) {
        if self.len + RESERVED / 2 > self.reserved {
            self.reserved = self.len + RESERVED;
            let keep_size = FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, keep_size, self.len, RESERVED);
        }
    }
}

/// Drops a last entry that was never finished, and also gives the length that is left.
fn read_log(file: &mut File, path: &Path) -> Result<(Log, u64)> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).at(path.display())?;
    let log = Log::parse(&bytes).map_err(|error| error.within(path.display()))?;
    if log.intact_len < bytes.len() as u64 && log.damaged_line.is_none() {
        log::warn!(
            "{}: its last entry was never finished, and is dropped",
            path.display()
        );
        step(Step::Write, path, || file.set_len(log.intact_len)).at(path.display())?;
    }
    let len = file.metadata().at(path.display())?.len();
    Ok((log, len))
}

/// Makes an empty journal in `folder`, and gives its log.
fn create_directory(folder: &Path) -> io::Result<(Lease, File)> {
    let unnamed = tempfile::Builder::new()
        .prefix("")
        .rand_bytes(10)
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(folder)?;
    let log = create_private(&unnamed.path().join("log"))?;
    step(Step::Write, unnamed.path(), || {
        log.write_all_at(HEADER.as_bytes(), 0)
    })?;
    Ok((Lease::of_new(unnamed.path(), &log)?, log))
}

fn create_private(path: &Path) -> io::Result<File> {
    step(Step::Write, path, || {
        OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
    })
}

fn remove_file(path: &Path) -> io::Result<()> {
    step(Step::Write, path, || fs::remove_file(path))
}
