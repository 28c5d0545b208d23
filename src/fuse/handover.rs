//! Lets a new mount wait for the daemon of an earlier one.
//!
//! A plain `umount` returns while the daemon is still publishing. A mount that started then would
//! show old voxels, and the old daemon could overwrite its writes. So each writable mount keeps a
//! locked notice in the state directory until it has published. The notice holds the mount point
//! and the source, is named after the boot that it belongs to, and means nothing once unlocked.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::table;
use crate::error::{IoContext, Result};
use crate::volume::StateDir;

const FOLDER: &str = "mounts";
const SERVING: &str = "serving";
const ENDING: &str = "ending";
/// How long a daemon gets to notice that it was unmounted. After `umount -l` it may serve for ever.
const PATIENCE: Duration = Duration::from_secs(3);

/// The state directory may be shared with other hosts, whose mounts are not in our table.
fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .to_owned()
}

pub(super) struct Notice {
    path: PathBuf,
    locked: File,
}

impl Notice {
    /// To be called once the mount is in the kernel's table. A full state disk must not prevent a
    /// mount, so a failure is only logged.
    pub(super) fn post(state: &StateDir, mountpoint: &Path, source: &str) -> Option<Self> {
        let post = || -> Result<Self> {
            let folder = state.folder(FOLDER)?;
            let mut file = NamedTempFile::with_prefix_in(boot(), &folder).at(folder.display())?;
            let (path, text) = (
                file.path().with_extension(SERVING),
                [mountpoint.as_os_str().as_bytes(), source.as_bytes()].join(&0),
            );
            file.as_file()
                .lock()
                .and_then(|()| file.write_all(&text))
                .at(path.display())?;
            Ok(Self {
                locked: file.persist(&path).at(path.display())?,
                path,
            })
        };
        post()
            .inspect_err(|error| {
                log::warn!("{error}; end this mount with `slicefs unmount`, not `umount`")
            })
            .ok()
    }

    /// Runs the mount's last publishing, for which new mounts wait however long it takes.
    pub(super) fn end_with<T>(notice: Option<&Self>, publish: impl FnOnce() -> T) -> T {
        let Some(Self { path, locked }) = notice else {
            return publish();
        };
        let ending = path.with_extension(ENDING);
        let _ = fs::rename(path, &ending);
        let outcome = publish();
        let _ = fs::remove_file(ending);
        let _ = locked.unlock();
        outcome
    }
}

/// Waits for the daemons that were unmounted from `source`, or from any store, to finish.
pub(crate) fn wait_for_unmounted(state: &StateDir, source: Option<&str>) {
    let (started, boot) = (Instant::now(), boot());
    let is_awaited = |notice: &PathBuf| {
        let Some((mountpoint, theirs)) = read(notice, &boot) else {
            return false;
        };
        if let Some(ours) = source
            && !theirs.starts_with(ours)
            && !Path::new(ours).starts_with(&theirs)
        {
            return false;
        }
        let is_publishing = notice.extension() == Some(ENDING.as_ref());
        is_publishing || (started.elapsed() < PATIENCE && is_unmounted(&mountpoint))
    };
    let entries = fs::read_dir(state.path().join(FOLDER))
        .into_iter()
        .flatten()
        .flatten();
    for notice in entries.map(|entry| entry.path()) {
        // In this order, so that its renaming cannot hide it.
        while [SERVING, ENDING]
            .map(|stage| notice.with_extension(stage))
            .iter()
            .any(is_awaited)
        {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

fn is_unmounted(mountpoint: &Path) -> bool {
    table::all().is_ok_and(|mounts| mounts.iter().all(|mounted| mounted.path != mountpoint))
}

/// The mount point and source of a living daemon on this host. A dead one's notice is deleted.
fn read(notice: &Path, boot: &str) -> Option<(PathBuf, PathBuf)> {
    // Another host's lock may not show here, so its notices are left alone.
    if !notice.file_name()?.as_bytes().starts_with(boot.as_bytes()) {
        return None;
    }
    match File::open(notice).ok()?.try_lock_shared() {
        Err(TryLockError::WouldBlock) => {}
        Err(TryLockError::Error(_)) => return None,
        Ok(()) => {
            let _ = fs::remove_file(notice);
            return None;
        }
    }
    let text = fs::read(notice).ok()?;
    let mut fields = text.split(|byte| *byte == 0).map(OsStr::from_bytes);
    Some((fields.next()?.into(), fields.next()?.into()))
}
