//! A mount's reports on disk, so that they outlive a daemon that is killed.
//!
//! A ledger is a file in `reports/` in the state directory. It is locked while its mount lives,
//! and deleted when that ends in order. Each line is JSON: first a [`Header`], then a [`Line`] for
//! each report that was made or cleared. The next writable mount of the same source takes it over.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::Refusal;
use crate::error::{IoContext, Result};
use crate::volume::StateDir;

const VERSION: u32 = 1;
const FOLDER: &str = "reports";
/// A ledger is written afresh when it has this many lines more than twice its reports.
const SLACK_LINES: usize = 256;

#[derive(PartialEq, Serialize, Deserialize)]
struct Header {
    version: u32,
    source: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Line {
    Refused(Refusal),
    /// With the path.
    Cleared(String),
}

pub(super) struct Ledger {
    state: StateDir,
    header: Header,
    /// `None` while there is nothing to report. Dropping it deletes it.
    file: Option<NamedTempFile>,
    lines: usize,
}

impl Ledger {
    /// Also gives the reports that dead mounts of `source` have left.
    pub(super) fn open(state: StateDir, source: String) -> (Self, Vec<Refusal>) {
        let mut ledger = Self {
            header: Header {
                version: VERSION,
                source,
            },
            state,
            file: None,
            lines: 0,
        };
        let (mut left, mut adopted) = (BTreeMap::new(), Vec::new());
        let entries = fs::read_dir(ledger.state.path().join(FOLDER));
        for entry in entries.into_iter().flatten().flatten() {
            if let Some(lock) = ledger.read_if_abandoned(&entry.path(), &mut left) {
                adopted.push((entry.path(), lock));
            }
        }
        let left: Vec<_> = left.into_values().collect();
        if ledger.rewrite(left.iter().cloned()).is_ok() {
            for (path, _lock) in adopted {
                // One that stays is only listed again by the next mount.
                let _ = fs::remove_file(path);
            }
        }
        (ledger, left)
    }

    /// Returns the locked file, unless it is in use, another source's or of another version.
    fn read_if_abandoned(
        &self,
        path: &Path,
        reports: &mut BTreeMap<String, Refusal>,
    ) -> Option<File> {
        let file = File::options().read(true).write(true).open(path).ok()?;
        // An empty one is about to be locked by its maker.
        if file.metadata().ok()?.len() == 0 {
            return None;
        }
        file.try_lock().ok()?;
        let mut lines = io::BufRead::split(io::BufReader::new(&file), b'\n').map_while(Result::ok);
        if serde_json::from_slice::<Header>(&lines.next()?).ok()? != self.header {
            return None;
        }
        // The last line may be unfinished.
        for line in lines.map_while(|line| serde_json::from_slice(&line).ok()) {
            match line {
                Line::Refused(refusal) => reports.insert(refusal.path.clone(), refusal),
                Line::Cleared(path) => reports.remove(&path),
            };
        }
        Some(file)
    }

    /// Notes one change. `all` is the reports as they are after it.
    pub(super) fn note(&mut self, line: &Line, all: impl ExactSizeIterator<Item = Refusal>) {
        let is_compact = all.len() > 0 && self.lines < 2 * all.len() + SLACK_LINES;
        let outcome = match &mut self.file {
            Some(file) if is_compact => {
                self.lines += 1;
                append(file, line).at(file.path().display())
            }
            _ => self.rewrite(all),
        };
        if let Err(error) = outcome {
            log::debug!("{error}");
        }
    }

    fn rewrite(&mut self, all: impl ExactSizeIterator<Item = Refusal>) -> Result<()> {
        self.lines = all.len();
        if self.lines == 0 {
            self.file = None;
            return Ok(());
        }
        let folder = self.state.folder(FOLDER)?;
        let write = || {
            let mut file = NamedTempFile::with_prefix_in("", &folder)?;
            file.as_file().lock()?;
            append(&mut file, &self.header)?;
            for refusal in all {
                append(&mut file, &Line::Refused(refusal))?;
            }
            io::Result::Ok(file)
        };
        self.file = Some(write().at(folder.display())?);
        Ok(())
    }
}

fn append(file: &mut NamedTempFile, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    file.write_all(&line)
}
