//! Reports of the files that were not stored. Many programs ignore a failed `close`, and network
//! clients never see one, so a refusal is also listed by `status` and fails the unmount.
//!
//! There is one report for each path in the mount, and a good save under that path clears it.

mod ledger;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::caller::user_name;
use super::draft::Draft;
use super::kept::KeptFiles;
use super::scratch::prefix_of;
use super::target::Target;
use crate::error::{Error, printable};
use crate::volume::StateDir;
use ledger::{Ledger, Line};

/// On a shared mount, a file with this ending explains why its namesake was not stored.
pub(super) const NOTE_ENDING: &str = ".NOT-SAVED.txt";
/// For how long a program whose rename was refused may still be at work on that name.
const AFTERMATH: Duration = Duration::from_secs(30);
/// Further ones are only logged and counted.
const MOST_REPORTS: usize = 10_000;

/// An entry of `refusals` in `status --json`, and of a ledger. Scripts depend on its fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Refusal {
    /// From the root of the mount.
    pub(crate) path: String,
    pub(crate) uid: u32,
    pub(crate) user: String,
    /// As in RFC 3339.
    pub(crate) time: String,
    pub(crate) cause: String,
    /// Where the file is kept, if it is.
    pub(crate) kept: Option<String>,
}

impl Refusal {
    pub(super) fn new(path: &str, uid: u32, time: SystemTime, cause: &Error) -> Self {
        Self {
            path: path.to_owned(),
            uid,
            user: user_name(uid),
            time: humantime::format_rfc3339_seconds(time).to_string(),
            cause: cause.to_string(),
            kept: None,
        }
    }

    pub(super) fn message(&self, stage: Stage) -> String {
        let Self { path, cause, .. } = self;
        let kept = match &self.kept {
            Some(copy) => format!("; the file is kept as {copy}"),
            None => String::new(),
        };
        printable(&match stage {
            Stage::Stray => format!(
                "{path} is not stored: {cause}; rename or remove it, or the unmount will keep it \
                 in the state directory and fail"
            ),
            Stage::Earlier => format!("{path} was not stored by an earlier mount: {cause}{kept}"),
            _ => format!("{path} was not stored: {cause}{kept}"),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Its writer is expected to complete it, so it is listed and not yet logged.
    Awaited,
    /// A scratch file that is still there.
    Stray,
    Refused,
    /// A scratch file that could not take the name, at this time.
    RenameRefused(Instant),
    /// A mount that died left it. It fails nothing.
    Earlier,
}

struct Report {
    refusal: Refusal,
    stage: Stage,
    /// False once somebody has removed its note.
    has_note: bool,
}

#[derive(Default)]
struct Listed {
    by_path: BTreeMap<String, Report>,
    /// How many did not fit in the list.
    left_out: u64,
    ledger: Option<Ledger>,
}

impl Listed {
    fn note(&mut self, line: &Line) {
        if let Some(ledger) = &mut self.ledger {
            let all = self.by_path.values().map(|report| report.refusal.clone());
            ledger.note(line, all);
        }
    }
}

#[derive(Default)]
pub(super) struct Reports {
    listed: Mutex<Listed>,
    /// `None` in a read-only tree.
    kept: Option<KeptFiles>,
}

impl Reports {
    /// Starts with what dead mounts of `source` have left.
    pub(super) fn open(state: &StateDir, source: String, disk_bytes: u64) -> Self {
        let (ledger, earlier) = Ledger::open(state.clone(), source);
        let mut listed = Listed {
            ledger: Some(ledger),
            ..Listed::default()
        };
        for refusal in earlier.into_iter().take(MOST_REPORTS / 2) {
            let path = refusal.path.clone();
            let report = Report {
                refusal,
                stage: Stage::Earlier,
                has_note: true,
            };
            listed.by_path.insert(path, report);
        }
        Self {
            listed: Mutex::new(listed),
            kept: Some(KeptFiles {
                state: state.clone(),
                most_bytes: disk_bytes / 4,
            }),
        }
    }

    /// Keeps and reports a draft, and says whether it could be kept. A scratch file has no
    /// `target`.
    pub(super) fn keep(
        &self,
        path: &str,
        draft: &mut Draft,
        target: Option<&Target>,
        reason: &Error,
        mut stage: Stage,
    ) -> bool {
        let Some(kept) = &self.kept else {
            return false;
        };
        // After a refused rename the scratch file lives on, and may get a report of its own.
        let owns_copy = !matches!(stage, Stage::RenameRefused(_));
        if owns_copy {
            remove_copy(draft.kept.take());
        }
        let mut refusal = Refusal::new(path, draft.user, SystemTime::now(), reason);
        match kept.keep(path, &draft.bytes, target) {
            Ok(copy) => {
                refusal.kept = Some(copy.display().to_string());
                if owns_copy {
                    draft.kept = Some(copy);
                }
            }
            Err(error) => {
                refusal.cause += &format!("; nor could it be kept: {error}");
                if stage == Stage::Stray {
                    stage = Stage::Refused;
                }
            }
        }
        let is_kept = refusal.kept.is_some();
        self.add(refusal, stage);
        is_kept
    }

    /// Reports a save that was refused before it had any bytes.
    pub(super) fn refuse_open(&self, path: &str, user: u32, reason: &Error) {
        // A report that leads to a kept file is worth more.
        let leads_to_copy =
            |report: &Report| report.refusal.kept.is_some() && report.stage != Stage::Earlier;
        if !(self.listed.lock().by_path.get(path)).is_some_and(leads_to_copy) {
            let refusal = Refusal::new(path, user, SystemTime::now(), reason);
            self.add(refusal, Stage::Refused);
        }
    }

    fn add(&self, refusal: Refusal, stage: Stage) {
        if !matches!(stage, Stage::Awaited | Stage::Stray) {
            log::error!("{}", refusal.message(stage));
        }
        let mut listed = self.listed.lock();
        if listed.by_path.len() >= MOST_REPORTS && !listed.by_path.contains_key(&refusal.path) {
            listed.left_out += u64::from(!matches!(stage, Stage::Awaited | Stage::Stray));
            return;
        }
        let report = Report {
            refusal: refusal.clone(),
            stage,
            has_note: true,
        };
        listed.by_path.insert(refusal.path.clone(), report);
        listed.note(&Line::Refused(refusal));
    }

    /// For an unfinished save that can no longer be completed.
    pub(super) fn stop_awaiting(&self, path: &str) {
        if let Some(report) = self.listed.lock().by_path.get_mut(path)
            && report.stage == Stage::Awaited
        {
            report.stage = Stage::Refused;
            log::error!("{}", report.refusal.message(report.stage));
        }
    }

    /// After a good save. `unfinished` is the copy of an earlier state of that same save.
    pub(super) fn clear(&self, path: &str, unfinished: Option<PathBuf>) {
        remove_copy(unfinished);
        let mut listed = self.listed.lock();
        if listed.by_path.remove(path).is_some() {
            listed.note(&Line::Cleared(path.to_owned()));
        }
    }

    pub(super) fn has_just_refused_rename(&self, path: &str) -> bool {
        let stage = self.listed.lock().by_path.get(path).map(|each| each.stage);
        matches!(stage, Some(Stage::RenameRefused(time)) if time.elapsed() < AFTERMATH)
    }

    /// The text of the note for the file at `path`.
    pub(super) fn note_text(&self, path: &str) -> Option<String> {
        let listed = self.listed.lock();
        let report = listed.by_path.get(path).filter(|each| each.shows_note())?;
        let Refusal {
            user, time, cause, ..
        } = &report.refusal;
        let name = printable(path.rsplit('/').next().unwrap_or_default());
        let advice = match (report.stage, &report.refusal.kept) {
            (Stage::Stray, _) => {
                "The file is in the folder .unsaved. Copy it elsewhere, or give it the name \
                 of a slice."
            }
            (_, Some(_)) => {
                "Correct the file and save it again. The server's administrator has a copy of it."
            }
            (_, None) => "Correct the file and save it again.",
        };
        let lines = [
            &format!("{name} was not saved: {cause}."),
            "",
            &format!("It was written by {user} at {time}."),
            advice,
            "You can delete this note.",
            "",
        ];
        // Notepad before 2018 knows no other line ending.
        Some(lines.join("\r\n"))
    }

    /// The names of the notes in `folder`.
    pub(super) fn notes_in(&self, folder: &str) -> Vec<String> {
        let (listed, prefix) = (self.listed.lock(), prefix_of(folder));
        let mut names = Vec::new();
        for (path, report) in listed.by_path.range(prefix.clone()..) {
            let Some(name) = path.strip_prefix(&prefix) else {
                break;
            };
            if report.shows_note() && !name.contains('/') && name.len() + NOTE_ENDING.len() <= 255 {
                names.push(format!("{name}{NOTE_ENDING}"));
            }
        }
        names
    }

    pub(super) fn remove_note(&self, path: &str) {
        if let Some(report) = self.listed.lock().by_path.get_mut(path) {
            report.has_note = false;
        }
    }

    pub(super) fn all(&self) -> Vec<(Refusal, Stage)> {
        let listed = self.listed.lock();
        let reports = listed.by_path.values();
        reports
            .map(|report| (report.refusal.clone(), report.stage))
            .collect()
    }

    /// Deletes the ledger, and returns a message for each report that fails the mount.
    pub(super) fn close(&self) -> Vec<String> {
        let mut listed = self.listed.lock();
        listed.ledger = None;
        let mut messages = Vec::new();
        for report in listed.by_path.values() {
            if report.stage != Stage::Earlier {
                messages.push(report.refusal.message(report.stage));
            }
        }
        if listed.left_out > 0 {
            let count = listed.left_out;
            messages.push(format!("{count} more files were not stored; see the log"));
        }
        messages
    }
}

impl Report {
    fn shows_note(&self) -> bool {
        self.has_note && self.stage != Stage::Awaited
    }
}

fn remove_copy(copy: Option<PathBuf>) {
    if let Some(copy) = copy {
        // Its owner may have moved it already.
        let _ = fs::remove_file(copy);
    }
}
