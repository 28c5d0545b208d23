//! Whether the state directory and the spill folder can be written, and have room and locks.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use indicatif::HumanBytes;
use tempfile::NamedTempFile;

use super::Report;
use super::file_system::FileSystem;
use crate::volume::{Settings, StateDir};

/// A folder that has been found to be writable. If it does not exist yet, the nearest one above
/// it stands in for it.
struct Writable {
    scratch: NamedTempFile,
    free_bytes: u64,
    file_system: FileSystem,
}

impl Writable {
    fn check(folder: &Path) -> io::Result<Self> {
        let mut above = folder.ancestors();
        let existing = above.find(|place| place.exists()).unwrap_or(folder);
        let mut scratch = NamedTempFile::with_prefix_in(".slicefs-doctor-", existing)
            .map_err(|cause| io::Error::from(cause.kind()))?;
        // A quota that is used up shows only when something is written.
        scratch.as_file_mut().write_all(&[0; 4096])?;
        scratch.as_file().sync_all()?;
        let space = rustix::fs::statvfs(existing)?;
        Ok(Self {
            scratch,
            free_bytes: space.f_bavail.saturating_mul(space.f_frsize),
            file_system: FileSystem::of(existing),
        })
    }

    /// Whether a lock through one descriptor keeps another out.
    fn has_locks(&self) -> bool {
        let second = File::options().write(true).open(self.scratch.path());
        self.scratch.as_file().try_lock().is_ok()
            && second.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    }

    fn report_room(&self, report: &mut Report, subject: &str, disk_bytes: u64, flag: &str) {
        let free = HumanBytes(self.free_bytes);
        if self.free_bytes >= disk_bytes {
            report.ok(subject, format!("it can be written, and has {free} free"));
        } else {
            report.warning(
                subject,
                format!(
                    "it has {free} free, and a mount may use {}",
                    HumanBytes(disk_bytes)
                ),
                &format!("free some space, give a smaller --disk-size, or choose another {flag}"),
            );
        }
    }
}

pub(super) fn check_state(report: &mut Report, chosen: Option<&Path>, disk_bytes: u64) {
    const ELSEWHERE: &str = "give --state-dir a folder of your own, on a disk with room";
    let state = match StateDir::new(chosen) {
        Ok(state) => state,
        Err(error) => return report.failure("state directory", error, ELSEWHERE),
    };
    let subject = &format!("state directory {}", state.path().display());
    let journals = state.path().join("journals");
    let user = rustix::process::geteuid().as_raw();
    if journals.metadata().is_ok_and(|found| found.uid() != user) {
        return report.problem(subject, "it belongs to another user", ELSEWHERE);
    }
    let folder = match Writable::check(state.path()) {
        Ok(folder) => folder,
        Err(cause) => {
            let message = format!("it cannot be written ({cause}), so mounts cannot be writable");
            return report.problem(subject, message, ELSEWHERE);
        }
    };
    folder.report_room(report, subject, disk_bytes, "--state-dir");
    if folder.has_locks() {
        report.ok(subject, "locks work");
    } else {
        report.warning(
            subject,
            "its file system has no locks, so recovery after a crash waits for a minute",
            "give --state-dir a folder on a local disk",
        );
    }
    if folder.file_system.is_in_memory() {
        report.warning(
            subject,
            "it is in memory, so saves that are not yet in the store end with a restart",
            "give --state-dir a folder on a disk",
        );
    }
    if state.has_abandoned_writes() {
        report.warning(
            subject,
            "a mount that has died left saves here that are not in their store",
            "run `slicefs recover`",
        );
    }
}

/// Gives the bytes that can be spilled. Spill files have no names, and so need no locks.
pub(super) fn check_spill(report: &mut Report, settings: &Settings) -> u64 {
    const ELSEWHERE: &str = "give --spill-dir a folder on a local disk";
    let subject = &format!("spill folder {}", settings.spill_dir.display());
    let folder = match Writable::check(&settings.spill_dir) {
        Ok(folder) => folder,
        Err(cause) => {
            let message = format!("it cannot be written ({cause}), so wide datasets read slowly");
            report.warning(subject, message, ELSEWHERE);
            return 0;
        }
    };
    folder.report_room(report, subject, settings.disk_bytes, "--spill-dir");
    if folder.file_system.is_in_memory() {
        let message = "it is in memory, so spilling takes memory beyond --cache-size";
        report.warning(subject, message, ELSEWHERE);
    } else if folder.file_system.is_on_the_network() {
        let kind = &folder.file_system.kind;
        report.warning(
            subject,
            format!("it is on {kind}, which is slow"),
            ELSEWHERE,
        );
    }
    folder.free_bytes
}
