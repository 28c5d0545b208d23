//! Files that could not be stored. Many programs ignore a failed `close`, so their work is kept.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::Tree;
use super::draft::Draft;
use super::folder::Target;
use crate::error::{Error, IoContext, Result, printable};

/// Above this, only the written parts of a patched file are kept.
const LARGEST_COPY: u64 = 256 << 20;

/// For how long a program whose rename was refused may still be at work on that name.
const AFTERMATH: Duration = Duration::from_secs(5);

struct Report {
    message: String,
    /// When the file was refused, if it came under another name.
    renamed: Option<Instant>,
}

/// A report for each path in the mount.
#[derive(Default)]
pub(super) struct Rejections(BTreeMap<String, Report>);

impl Rejections {
    pub(super) fn messages(&self) -> Vec<String> {
        self.0
            .values()
            .map(|report| report.message.clone())
            .collect()
    }

    pub(super) fn has_just_refused_rename(&self, path: &str) -> bool {
        self.0
            .get(path)
            .and_then(|report| report.renamed)
            .is_some_and(|time| time.elapsed() < AFTERMATH)
    }

    /// After a good save. `unfinished` is the copy of an earlier state of that same save.
    pub(super) fn clear(&mut self, path: &str, unfinished: Option<PathBuf>) {
        self.0.remove(path);
        unfinished
            .into_iter()
            .for_each(|copy| drop(fs::remove_file(copy)));
    }
}

impl Tree {
    /// What `status` shows: the saves that failed, and the closed scratch files, which would fail the unmount.
    pub(super) fn unstored_files(&self) -> Vec<String> {
        let scratch: Vec<_> = self.names.lock().scratch.values().cloned().collect();
        let strays = scratch
            .iter()
            .filter(|node| node.file().is_ok_and(|state| state.read().writers == 0));
        let strays = strays.map(|node| {
            let advice =
                "rename or remove it, or the unmount will keep it in the state directory and fail";
            printable(&format!(
                "{} is not stored: this is not the name of a slice or a volume; {advice}",
                node.path()
            ))
        });
        let mut messages = self.rejections.lock().messages();
        messages.extend(strays);
        messages
    }

    /// A scratch file has no `target`.
    pub(super) fn reject(
        &self,
        path: &str,
        draft: &mut Draft,
        target: Option<&Target>,
        reason: &Error,
    ) {
        let message = printable(&match self.keep(path, draft, target) {
            Ok(copy) => format!(
                "{path} was not stored: {reason}; the file is kept as {}",
                copy.display()
            ),
            Err(error) => format!("{path} was not stored: {reason}; nor could it be kept: {error}"),
        });
        log::error!("{message}");
        self.rejections.lock().0.insert(
            path.to_owned(),
            Report {
                message,
                renamed: target.is_none().then(Instant::now),
            },
        );
    }

    fn keep(&self, path: &str, draft: &mut Draft, target: Option<&Target>) -> Result<PathBuf> {
        let folder = self.journal()?.state.folder("rejected")?;
        let name = path.rsplit('/').next().unwrap_or_default();
        let suffix = format!(
            "-{}",
            &name[name.ceil_char_boundary(name.len().saturating_sub(200))..]
        );
        let make = |copy: &std::path::Path| {
            if draft.old_len == 0 || draft.len() > LARGEST_COPY {
                // A link needs no room, but not every file system has them.
                return fs::hard_link(draft.payload.path(), copy).or_else(|cause| {
                    match cause.kind() {
                        std::io::ErrorKind::AlreadyExists => Err(cause),
                        _ => fs::copy(draft.payload.path(), copy).map(drop),
                    }
                });
            }
            std::io::copy(
                &mut draft.reader(target, 0),
                &mut fs::File::create_new(copy)?,
            )
            .map(drop)
        };
        let kept = tempfile::Builder::new()
            .prefix("")
            .suffix(&suffix)
            .disable_cleanup(true)
            .make_in(&folder, make);
        let kept = kept.at(folder.display())?.path().to_owned();
        draft
            .kept
            .replace(kept.clone())
            .into_iter()
            .for_each(|earlier| drop(fs::remove_file(earlier)));
        Ok(kept)
    }
}
