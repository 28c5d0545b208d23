//! The files of a journal that hold voxels.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Journal, remove_file};
use crate::disk::{Step, step};
use crate::error::{IoContext, Result};

/// A file in a journal. Bytes that a commit refers to are never changed.
pub(crate) struct Payload {
    journal: Arc<Journal>,
    number: u64,
    /// How many unsettled commits refer to it. Without any, it is deleted when it is dropped.
    commits: AtomicU64,
    /// What it is charged against `--disk-size`.
    charged: AtomicU64,
}

impl Payload {
    pub(in crate::volume) fn new(journal: &Arc<Journal>, number: u64) -> Arc<Self> {
        Arc::new(Self {
            journal: journal.clone(),
            number,
            commits: 0.into(),
            charged: 0.into(),
        })
    }

    pub(in crate::volume) fn journal(&self) -> &Arc<Journal> {
        &self.journal
    }

    pub(in crate::volume) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn path(&self) -> PathBuf {
        let name = format!("{}.data", self.number);
        self.journal.directory().join(name)
    }

    pub(in crate::volume) fn open(&self) -> Result<File> {
        let path = self.path();
        step(Step::Read, &path, || File::open(&path)).at(path.display())
    }

    /// Whether an unsettled commit refers to it.
    pub(crate) fn is_committed(&self) -> bool {
        self.commits.load(Relaxed) > 0
    }

    /// Keeps the file and its journal on disk, even after they are dropped.
    pub(in crate::volume) fn pin(&self) {
        self.commits.fetch_add(1, Relaxed);
        self.journal.pin();
    }

    /// Undoes one [`Self::pin`].
    pub(in crate::volume) fn unpin(&self) {
        self.commits.fetch_sub(1, Relaxed);
        self.journal.unpin();
    }

    /// Charges it `bytes` more, unless all payloads together would then pass `limit`.
    pub(in crate::volume) fn try_charge(&self, bytes: u64, limit: u64) -> bool {
        let within = |used: u64| used.checked_add(bytes).filter(|used| *used <= limit);
        let usage = &self.journal.usage;
        if usage.fetch_update(Relaxed, Relaxed, within).is_err() {
            return false;
        }
        self.charged.fetch_add(bytes, Relaxed);
        true
    }

    /// The checksum of `len` bytes at `offset`.
    pub(crate) fn checksum(&self, offset: u64, len: u64) -> Result<u32> {
        const LONGEST_READ: u64 = 256 << 10;
        let file = self.open()?;
        let mut hasher = crc32fast::Hasher::new();
        let mut buffer = vec![0; len.min(LONGEST_READ) as usize];
        for done in (0..len).step_by(LONGEST_READ as usize) {
            let part = &mut buffer[..(len - done).min(LONGEST_READ) as usize];
            file.read_exact_at(part, offset.saturating_add(done))
                .at(self.path().display())?;
            hasher.update(part);
        }
        Ok(hasher.finalize())
    }
}

impl Drop for Payload {
    fn drop(&mut self) {
        if !self.is_committed() {
            // If this fails, the file goes with the journal's directory.
            let _ = remove_file(&self.path());
            // On a full disk, the log may have been waiting for this room.
            self.journal.catch_up();
        }
        let charged = self.charged.load(Relaxed);
        self.journal.usage.fetch_sub(charged, Relaxed);
    }
}
