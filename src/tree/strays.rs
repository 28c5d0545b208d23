//! What becomes of scratch files that nobody renames or removes.
//!
//! They take room in the journal that saves need. So a stray file that has lain closed for a while
//! is counted among the kept files, or dropped with a report if it does not fit there.

use std::time::{Duration, Instant};

use super::names::Names;
use super::node::{Body, Directory, Node};
use super::reports::{Refusal, Stage};
use super::saves::Saves;
use super::scratch::{Entry, Worth, not_a_slice};
use crate::error::{Error, error};

/// Until then a file is taken for a temporary one.
const GRACE: Duration = Duration::from_secs(30);
/// The most digits that a suggested name is tried with.
const MOST_DIGITS: usize = 10;

pub(super) fn keep_or_drop_old_files(names: &Names, saves: &Saves, now: Instant) {
    let mut room_for_litter = saves.disk_bytes() / 16;
    for Entry { node, worth } in names.scratch.all() {
        // A file that is busy is not waited for; its turn comes again.
        let Some(mut state) = node.file().ok().and_then(|file| file.try_write()) else {
            continue;
        };
        let is_closed = state.writers == 0;
        let Some(draft) = state.draft.as_deref_mut() else {
            continue;
        };
        if !is_closed || now < draft.touched + GRACE || draft.kept.is_some() {
            continue;
        }
        let stays = match worth {
            Worth::Stray => {
                let (path, reason) = (node.path(), reason_for(&node));
                saves
                    .reports
                    .keep(&path, draft, None, &reason, Stage::Stray)
            }
            Worth::Litter if draft.len() > room_for_litter => false,
            Worth::Litter => {
                room_for_litter -= draft.len();
                true
            }
            Worth::Backup(_) | Worth::Folder => true,
        };
        if !stays {
            names.scratch.remove(&node);
            names.inodes.unname(&node);
            // The kernel may remember the node for long, and its room is needed now.
            if state.handles == 0 {
                state.draft = None;
            }
        }
    }
}

/// The closed stray files that have no report yet. They would fail the unmount.
pub(super) fn unreported(names: &Names) -> Vec<Refusal> {
    let mut refusals = Vec::new();
    for Entry { node, worth } in names.scratch.all() {
        let state = node.file().ok().and_then(|file| file.try_read());
        if let Some(state) = state.filter(|state| worth == Worth::Stray && state.writers == 0)
            && let Some(draft) = state.draft.as_ref().filter(|draft| draft.kept.is_none())
        {
            let (path, reason) = (node.path(), reason_for(&node));
            refusals.push(Refusal::new(&path, draft.user, draft.modified, &reason));
        }
    }
    refusals
}

/// At the end of the mount. Litter and backups are simply dropped.
pub(super) fn keep_all(names: &Names, saves: &Saves) {
    for Entry { node, worth } in names.scratch.all() {
        names.scratch.remove(&node);
        let draft = node.file().ok().and_then(|file| file.write().draft.take());
        if let (Some(mut draft), Worth::Stray) = (draft, worth) {
            let (path, reason) = (node.path(), reason_for(&node));
            saves
                .reports
                .keep(&path, &mut draft, None, &reason, Stage::Refused);
        }
    }
}

/// Why a stray file is not stored.
fn reason_for(node: &Node) -> Error {
    match intended_name(node) {
        Some(name) => error!(Invalid, "{} (did you mean {name}?)", not_a_slice()),
        None => not_a_slice(),
    }
}

/// The slice's name that the file's differs from only in case, `.tiff` or leading zeros.
fn intended_name(node: &Node) -> Option<String> {
    let (parent, path) = (node.parent()?, node.path());
    let Body::Directory(Directory::Stored(shown)) = &parent.body else {
        return None;
    };
    let folder = shown.lock().0.clone();
    let view = &folder.view()?.view;
    let name = path.rsplit('/').next()?;
    // In upper case, since a name that is spelt as usual gets no answer.
    let upper_case = name.to_uppercase();
    let (stem, extension) = upper_case.split_once('.')?;
    let spelling = |digits| view.usual_spelling(&format!("{}.{extension}", padded(stem, digits)));
    let intended = view.usual_spelling(&upper_case);
    let intended = intended.or_else(|| (1..=MOST_DIGITS).find_map(spelling));
    intended.filter(|intended| intended != name)
}

/// Gives each number in a stem such as `t2_z7` at least `digits` digits.
fn padded(stem: &str, digits: usize) -> String {
    let pad = |part: &str| {
        let axis = part.trim_end_matches(|letter: char| letter.is_ascii_digit());
        match part[axis.len()..].parse::<u64>() {
            Ok(number) => format!("{axis}{number:0digits$}"),
            Err(_) => part.to_owned(),
        }
    };
    stem.split('_').map(pad).collect::<Vec<_>>().join("_")
}
