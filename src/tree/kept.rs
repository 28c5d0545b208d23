//! Copies of the files that could not be stored, under `rejected/` in the state directory.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::draft::DraftBytes;
use super::target::Target;
use crate::error::{IoContext, Result, fail};
use crate::volume::StateDir;

/// Above this, only the written parts of a patched file are kept.
const LARGEST_COPY: u64 = 256 << 20;
/// Leaves room for the random part within the longest name that a file can have.
const LONGEST_NAME: usize = 200;

pub(super) struct KeptFiles {
    pub(super) state: StateDir,
    /// For everything in the folder, whichever mount put it there.
    pub(super) most_bytes: u64,
}

impl KeptFiles {
    /// A scratch file has no `target`.
    pub(super) fn keep(
        &self,
        path: &str,
        bytes: &DraftBytes,
        target: Option<&Target>,
    ) -> Result<PathBuf> {
        let folder = self.state.folder("rejected")?;
        let name = path.rsplit('/').next().unwrap_or_default();
        let name = &name[name.ceil_char_boundary(name.len().saturating_sub(LONGEST_NAME))..];
        let is_filled_in = bytes.is_over_view() && bytes.len() <= LARGEST_COPY.min(self.most_bytes);
        let make = |copy: &Path| {
            if is_filled_in {
                let mut file = File::create_new(copy)?;
                if io::copy(&mut bytes.reader(target, 0), &mut file).is_ok() {
                    return Ok(());
                }
                // The dataset may be gone. What was written is still worth keeping.
                fs::remove_file(copy)?;
            }
            link_or_copy(&bytes.payload().path(), copy)
        };
        let kept = tempfile::Builder::new()
            .prefix("")
            .suffix(&format!("-{name}"))
            .make_in(&folder, make)
            .at(folder.display())?;
        // Checked afterwards, so that no lock is needed. Dropping `kept` deletes it.
        if bytes_in(&folder).at(folder.display())? > self.most_bytes {
            fail!(
                NoSpace,
                "kept files may take a quarter of --disk-size ({} bytes); raise it, or empty {}",
                self.most_bytes,
                folder.display()
            );
        }
        kept.into_temp_path().keep().at(folder.display())
    }
}

/// A link needs no room, but not every file system has them.
fn link_or_copy(original: &Path, copy: &Path) -> io::Result<()> {
    match fs::hard_link(original, copy) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
            fs::copy(original, copy)?;
            Ok(())
        }
        linked => linked,
    }
}

fn bytes_in(folder: &Path) -> io::Result<u64> {
    let mut by_inode = HashMap::new();
    for entry in fs::read_dir(folder)? {
        // It may have been removed meanwhile.
        if let Ok(file) = entry?.metadata() {
            by_inode.insert(file.ino(), file.len().min(file.blocks() * 512));
        }
    }
    Ok(by_inode.values().sum())
}
