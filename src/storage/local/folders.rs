//! Makes folders, and makes the names in them survive a power loss.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::disk::{Step, step, sync_directory};
use crate::error::{IoContext, Result};
use crate::storage::Access;

const REMEMBERED_FOLDERS: usize = 1 << 16;

/// Held between making a folder and giving it away, so that nothing inherits from it meanwhile.
static MAKING_FOLDER: Mutex<()> = Mutex::new(());

/// Directories that replacements have left to be synced, each once for all of them.
#[derive(Default)]
pub(crate) struct SharedSync(Mutex<BTreeSet<PathBuf>>);

impl SharedSync {
    pub(crate) fn finish(self) -> Result<()> {
        for directory in self.0.into_inner() {
            sync_directory(&directory).at(directory.display())?;
        }
        Ok(())
    }
}

/// Folders whose own names, and those of all above them, are known to be on the disk.
#[derive(Default)]
pub(super) struct DurableFolders(Mutex<HashSet<PathBuf>>);

impl DurableFolders {
    /// Syncs the name of `path`, or leaves that to `shared`, and the first time also the names above.
    ///
    /// Whoever made a folder above `path`, be it another thread, host or crashed run, may not have
    /// synced its name, and a power loss would then take everything in it.
    pub(super) fn sync_name(&self, path: &Path, shared: Option<&SharedSync>) -> io::Result<()> {
        let Some(parent) = path.parent() else {
            return Ok(());
        };
        if let Some(shared) = shared {
            shared.0.lock().insert(parent.to_owned());
        } else {
            sync_directory(parent)?;
        }
        let unknown: Vec<&Path> = parent
            .ancestors()
            .take_while(|folder| !self.0.lock().contains(*folder))
            .collect();
        for folder in &unknown {
            let Some(above) = folder.parent() else { break };
            let is_mount_point = folder.metadata()?.dev() != above.metadata()?.dev();
            if is_mount_point {
                break;
            }
            match sync_directory(above) {
                // A folder that can only be passed through is above the store.
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => break,
                synced => synced?,
            }
        }
        let mut durable = self.0.lock();
        if durable.len() > REMEMBERED_FOLDERS {
            durable.clear();
        }
        durable.extend(unknown.into_iter().map(Path::to_owned));
        Ok(())
    }
}

pub(super) fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), sync_directory)
}

/// Makes the missing folders above `path`. With `inherit_owner`, each gets its parent's access.
pub(super) fn create_parents(path: &Path, inherit_owner: bool) -> io::Result<()> {
    let missing: Vec<&Path> = path
        .ancestors()
        .skip(1)
        .take_while(|folder| !folder.exists())
        .collect();
    for folder in missing.into_iter().rev() {
        let create = || {
            if inherit_owner {
                create_like_parent(folder)
            } else {
                fs::create_dir(folder)
            }
        };
        match step(Step::Write, folder, create) {
            Ok(()) => {}
            // Another writer made it, unless this is a link that leads nowhere.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists && folder.exists() => {}
            Err(cause) => return Err(cause),
        }
        sync_parent(folder)?;
    }
    Ok(())
}

fn create_like_parent(folder: &Path) -> io::Result<()> {
    let _making = MAKING_FOLDER.lock();
    fs::create_dir(folder)?;
    // A link that was put in its place must not have its target given away.
    let made = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY)
        .open(folder)?;
    access_of_parent(folder)?.give_to(&made);
    Ok(())
}

/// The access of the folder that holds `path`.
pub(super) fn inherited_access(path: &Path) -> io::Result<Access> {
    let _no_folder_is_half_made = MAKING_FOLDER.lock();
    access_of_parent(path)
}

fn access_of_parent(path: &Path) -> io::Result<Access> {
    let parent = path.parent().unwrap_or(path);
    Ok(Access::effective(parent, &parent.metadata()?))
}
