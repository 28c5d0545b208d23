//! The journal on disk: a locked directory with a log, and payload files that hold the voxels.
//!
//! A draft is written straight into a payload file, so a commit adds one line and copies nothing.
//! Files are deleted when their last user drops them, unless a commit in them is still unsettled.

pub(super) mod format;

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use crate::disk::{Step, step, sync_directory, sync_file};
use crate::error::{IoContext, Result, error, fail};
pub(crate) use format::Written;
use format::{DatasetRecord, HEADER, Log, Record};

/// Log space that is reserved ahead, so that publishing can be logged when the disk is full.
const RESERVED: u64 = 128 << 10;

/// The state directory: journals, rejected files and logs, each in a private folder.
#[derive(Clone, Debug)]
pub(crate) struct StateDir(PathBuf);

impl StateDir {
    pub(crate) fn new(chosen: Option<&Path>) -> Result<Self> {
        let xdg = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute());
        let usual = xdg
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
            .map(|base| base.join("slicefs"));
        let path = chosen.map(Path::to_owned).or(usual);
        let path = path.ok_or_else(|| {
            error!(
                Invalid,
                "there is no home directory to keep state in; give --state-dir"
            )
        })?;
        Ok(Self(std::path::absolute(&path).at(path.display())?))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Creates a folder that only this user can enter, and refuses one that is somebody else's.
    pub(crate) fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        let subject = format!("the state directory {} (--state-dir)", path.display());
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .at(&subject)?;
        let metadata = path.metadata().at(&subject)?;
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            fail!(
                Denied,
                "{subject} belongs to another user; run as that user, or choose a directory of your own"
            );
        }
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&path, PermissionsExt::from_mode(0o700)).at(&subject)?;
        }
        Ok(path)
    }

    pub(super) fn journals(&self) -> Result<Vec<PathBuf>> {
        if !self.0.join("journals").try_exists().at(self.0.display())? {
            return Ok(Vec::new());
        }
        let folder = self.folder("journals")?;
        let entries = fs::read_dir(&folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = entries.at(folder.display())?;
        paths.retain(|path| {
            path.extension()
                .is_some_and(|extension| extension == "journal")
        });
        paths.sort();
        Ok(paths)
    }

    /// Whether a daemon that is gone has left writes behind.
    pub(crate) fn has_abandoned_writes(&self) -> bool {
        let is_abandoned = |path: &PathBuf| {
            File::open(path.join("log")).is_ok_and(|log| log.try_lock_shared().is_ok())
        };
        let has_payloads =
            |path: &PathBuf| fs::read_dir(path).is_ok_and(|entries| entries.count() > 1);
        self.journals().is_ok_and(|paths| {
            paths
                .iter()
                .any(|path| has_payloads(path) && is_abandoned(path))
        })
    }
}

struct LogFile {
    /// Locked for as long as the journal is in use.
    file: File,
    len: u64,
    reserved: u64,
    datasets: HashSet<u64>,
    /// Notes that the disk refused. They go before any later record, so the log never has a gap.
    backlog: String,
}

pub(super) struct Journal {
    pub(super) directory: PathBuf,
    log: Mutex<LogFile>,
    next_payload: AtomicU64,
    /// Commits that are not stored yet, and other reasons to keep the directory.
    pub(super) unsettled: AtomicU64,
    /// The bytes in the payloads of all of this process's journals.
    usage: Arc<AtomicU64>,
}

impl Journal {
    fn new(
        directory: PathBuf,
        file: File,
        len: u64,
        usage: Arc<AtomicU64>,
        unsettled: u64,
    ) -> Arc<Self> {
        let log = Mutex::new(LogFile {
            file,
            len,
            reserved: len,
            datasets: HashSet::new(),
            backlog: String::new(),
        });
        Arc::new(Self {
            directory,
            log,
            next_payload: 0.into(),
            unsettled: unsettled.into(),
            usage,
        })
    }

    pub(super) fn create(state: &StateDir, usage: Arc<AtomicU64>) -> Result<Arc<Self>> {
        let folder = state.folder("journals")?;
        // It gets its name only once it is locked, or recovery could take it for abandoned.
        let create = || {
            let unnamed = tempfile::Builder::new()
                .prefix("")
                .rand_bytes(10)
                .permissions(PermissionsExt::from_mode(0o700))
                .tempdir_in(&folder)?;
            let file = create_private(&unnamed.path().join("log"))?;
            file.lock()?;
            step(Step::Write, unnamed.path(), || {
                file.write_all_at(HEADER.as_bytes(), 0)
            })?;
            let directory = unnamed.path().with_extension("journal");
            step(Step::Write, &directory, || {
                fs::rename(unnamed.path(), &directory)
            })?;
            io::Result::Ok((directory, file))
        };
        let (directory, file) = create().at(folder.display())?;
        let journal = Self::new(directory, file, HEADER.len() as u64, usage, 0);
        journal.log.lock().reserve();
        Ok(journal)
    }

    /// Takes over an abandoned journal, with one reason to keep it. `None` if it is in use.
    pub(super) fn adopt(
        directory: &Path,
        usage: Arc<AtomicU64>,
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
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.at(path.display())?,
        }
        if !path.exists() {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).at(path.display())?;
        let log = Log::parse(&bytes).map_err(|error| error.within(path.display()))?;
        if log.intact_len < bytes.len() as u64 && log.damaged_line.is_none() {
            log::warn!(
                "{}: its last record was never finished, and is dropped",
                path.display()
            );
            step(Step::Write, &path, || file.set_len(log.intact_len)).at(path.display())?;
        }
        let len = file.metadata().at(path.display())?.len();
        Ok(Some((
            Self::new(directory.to_owned(), file, len, usage, 1),
            log,
        )))
    }

    pub(super) fn log_len(&self) -> u64 {
        self.log.lock().len
    }

    pub(super) fn append(&self, record: &Record) -> Result<()> {
        let line = record.to_line().at(self.directory.display())?;
        self.write(&mut self.log.lock(), &line)
    }

    /// Logs what has happened in any case, now or once there is room.
    pub(super) fn note(&self, record: &Record) {
        self.log.lock().backlog.extend(record.to_line());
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
        let path = self.directory.join("log");
        step(Step::Write, &path, || log.append(line)).at(path.display())
    }

    /// Logs a dataset unless that has been done. Commits to one dataset come one at a time.
    pub(super) fn introduce(
        &self,
        dataset: u64,
        record: impl FnOnce() -> DatasetRecord,
    ) -> Result<()> {
        if !self.log.lock().datasets.contains(&dataset) {
            self.append(&Record::Dataset(record()))?;
            self.log.lock().datasets.insert(dataset);
        }
        Ok(())
    }

    pub(super) fn new_payload(self: &Arc<Self>) -> Result<(Arc<Payload>, File)> {
        let payload = self.payload(self.next_payload.fetch_add(1, Relaxed));
        let file = create_private(&payload.path()).at(payload.path().display())?;
        Ok((payload, file))
    }

    pub(super) fn payload(self: &Arc<Self>, number: u64) -> Arc<Payload> {
        Arc::new(Payload {
            journal: self.clone(),
            number,
            unsettled: 0.into(),
            bytes: 0.into(),
        })
    }

    /// Makes what is journalled survive a power loss, for when it cannot be published.
    pub(super) fn make_durable(&self) -> io::Result<()> {
        self.catch_up();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            match File::open(&path) {
                // A payload may be deleted meanwhile.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                opened => sync_file(&opened?, &path)?,
            }
        }
        self.directory
            .ancestors()
            .take(3)
            .try_for_each(sync_directory)
    }

    fn delete(&self) -> io::Result<()> {
        // Emptied first, so that an interruption never leaves records without their payloads.
        let log = self.log.lock();
        step(Step::Write, &self.directory, || log.file.set_len(0))?;
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if entry.file_name() != "log" {
                remove_file(&entry.path())?;
            }
        }
        remove_file(&self.directory.join("log"))?;
        // Once the log is gone, a recovery that passes by may remove the directory first.
        step(Step::Write, &self.directory, || {
            fs::remove_dir(&self.directory)
        })
        .or_else(|cause| {
            if cause.kind() == io::ErrorKind::NotFound {
                Ok(())
            } else {
                Err(cause)
            }
        })
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.unsettled.load(Relaxed) > 0 {
            self.catch_up();
        } else if let Err(cause) = self.delete() {
            log::warn!(
                "{}: this finished journal could not be deleted: {cause}",
                self.directory.display()
            );
        }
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
            let _ =
                rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.len, RESERVED);
        }
    }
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

/// A file in a journal. Bytes that a commit refers to are never changed.
pub(crate) struct Payload {
    pub(super) journal: Arc<Journal>,
    pub(super) number: u64,
    pub(super) unsettled: AtomicU64,
    /// What it is charged against `--disk-size`.
    bytes: AtomicU64,
}

impl Payload {
    pub(crate) fn path(&self) -> PathBuf {
        self.journal.directory.join(format!("{}.data", self.number))
    }

    pub(super) fn open(&self) -> Result<File> {
        let path = self.path();
        step(Step::Read, &path, || File::open(&path)).at(path.display())
    }

    /// Whether an unsettled commit refers to it.
    pub(crate) fn is_committed(&self) -> bool {
        self.unsettled.load(Relaxed) > 0
    }

    /// Charges it `bytes` more, unless all payloads together would then pass `limit`.
    pub(super) fn try_charge(&self, bytes: u64, limit: u64) -> bool {
        let within = |used: u64| used.checked_add(bytes).filter(|used| *used <= limit);
        let is_charged = self
            .journal
            .usage
            .fetch_update(Relaxed, Relaxed, within)
            .is_ok();
        self.bytes
            .fetch_add(if is_charged { bytes } else { 0 }, Relaxed);
        is_charged
    }

    /// The checksum of `len` bytes at `offset`.
    pub(crate) fn checksum(&self, offset: u64, len: u64) -> Result<u32> {
        let (file, mut hasher) = (self.open()?, crc32fast::Hasher::new());
        let mut window = vec![0; len.min(256 << 10) as usize];
        for done in (0..len).step_by(window.len().max(1)) {
            let window = &mut window[..(len - done).min(256 << 10) as usize];
            file.read_exact_at(window, offset.saturating_add(done))
                .at(self.path().display())?;
            hasher.update(window);
        }
        Ok(hasher.finalize())
    }
}

impl Drop for Payload {
    fn drop(&mut self) {
        if !self.is_committed() {
            // Whatever stays goes with the journal's directory.
            let _ = remove_file(&self.path());
            self.journal.catch_up();
        }
        self.journal
            .usage
            .fetch_sub(self.bytes.load(Relaxed), Relaxed);
    }
}
