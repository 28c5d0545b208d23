//! The state directory: journals, rejected files and logs, each in a private folder.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::lease;
use crate::error::{IoContext, Result, fail};

#[derive(Clone, Debug)]
pub(crate) struct StateDir(PathBuf);

impl StateDir {
    pub(crate) fn new(chosen: Option<&Path>) -> Result<Self> {
        let Some(path) = chosen.map(Path::to_owned).or_else(usual_path) else {
            fail!(
                Invalid,
                "there is no home directory to keep state in; give --state-dir"
            );
        };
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
                "{subject} belongs to another user; run as that user, or choose a directory of \
                 your own"
            );
        }
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&path, PermissionsExt::from_mode(0o700)).at(&subject)?;
        }
        Ok(path)
    }

    /// The directories of all journals, whether in use or not.
    pub(in crate::volume) fn journals(&self) -> Result<Vec<PathBuf>> {
        if !self.0.join("journals").try_exists().at(self.0.display())? {
            return Ok(Vec::new());
        }
        let folder = self.folder("journals")?;
        let mut paths = Vec::new();
        for entry in fs::read_dir(&folder).at(folder.display())? {
            let path = entry.at(folder.display())?.path();
            if path.extension() == Some("journal".as_ref()) {
                paths.push(path);
            }
        }
        paths.sort();
        Ok(paths)
    }

    /// Whether a daemon that is gone has left writes behind.
    pub(crate) fn has_abandoned_writes(&self) -> bool {
        let journals = self.journals().unwrap_or_default();
        journals
            .iter()
            .any(|journal| lease::has_payloads(journal) && lease::looks_abandoned(journal))
    }
}

fn usual_path() -> Option<PathBuf> {
    let base = match std::env::var_os("XDG_STATE_HOME").map(PathBuf::from) {
        Some(base) if base.is_absolute() => base,
        _ => std::env::home_dir()?.join(".local/state"),
    };
    Some(base.join("slicefs"))
}
