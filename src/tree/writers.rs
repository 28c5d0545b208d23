//! The files that are open for writing, and the drafts that linger after them.
//!
//! Programs close a file, reopen it and patch it, so a save keeps its own bytes for some seconds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Tree;
use super::draft::Draft;
use super::folder::Target;
use super::node::{FileState, Ino, Node};
use crate::error::{Result, fail};

const LINGER: Duration = Duration::from_secs(5);
/// Each lingering draft holds a descriptor and room in the journal.
const MOST_LINGERING: usize = 128;
/// RELEASE comes after `close` has returned, so a file that seems open may be as good as closed.
const PATIENCE: Duration = Duration::from_secs(2);

struct Writer {
    node: Arc<Node>,
    target: Arc<Target>,
    /// When its last writing handle was released.
    closed: Option<Instant>,
    /// It has had pages written back from a mapping, which no `close` follows.
    is_mapped: bool,
}

#[derive(Default)]
pub(super) struct Writers {
    all: Mutex<HashMap<Ino, Writer>>,
    released: Condvar,
}

impl Writers {
    /// Makes `node` the only file that is open for writing on its voxels.
    pub(super) fn claim(&self, node: &Arc<Node>, target: &Arc<Target>, path: &str) -> Result<()> {
        let mut all = self.all.lock();
        let is_rival = |other: &&Writer| {
            other.closed.is_none() && other.node.ino != node.ino && other.target.overlaps(target)
        };
        self.released.wait_while_for(
            &mut all,
            |all| all.values().any(|other| is_rival(&other)),
            PATIENCE,
        );
        if let Some(rival) = all.values().find(is_rival) {
            fail!(
                Busy,
                "{path}: the same voxels are open for writing as {}; close that file first",
                rival.node.path()
            );
        }
        let is_mapped = all.get(&node.ino).is_some_and(|writer| writer.is_mapped);
        all.insert(
            node.ino,
            Writer {
                node: node.clone(),
                target: target.clone(),
                closed: None,
                is_mapped,
            },
        );
        Ok(())
    }

    /// Undoes a `close` that came between [`Self::claim`] and the opening of the new handle.
    pub(super) fn reopen(&self, node: &Arc<Node>, target: &Arc<Target>) {
        let new = || Writer {
            node: node.clone(),
            target: target.clone(),
            closed: None,
            is_mapped: false,
        };
        self.all.lock().entry(node.ino).or_insert_with(new).closed = None;
    }

    /// Keeps writes that follow a failed save from becoming part of it, and failing with it.
    pub(super) fn wait_for_release(&self, ino: Ino) {
        let is_open = |all: &mut HashMap<Ino, Writer>| {
            all.get(&ino).is_some_and(|writer| writer.closed.is_none())
        };
        self.released
            .wait_while_for(&mut self.all.lock(), is_open, PATIENCE);
    }

    pub(super) fn note_mapping(&self, ino: Ino) {
        self.all
            .lock()
            .entry(ino)
            .and_modify(|writer| writer.is_mapped = true);
    }

    fn close(&self, ino: Ino) {
        self.all
            .lock()
            .entry(ino)
            .and_modify(|writer| writer.closed = Some(Instant::now()));
        self.released.notify_all();
    }

    pub(super) fn remove(&self, ino: Ino) {
        let _dropped_after_the_lock = self.all.lock().remove(&ino);
        self.released.notify_all();
    }

    fn matching(&self, matches: impl Fn(&Writer) -> bool) -> Vec<Arc<Node>> {
        self.all
            .lock()
            .values()
            .filter(|writer| matches(writer))
            .map(|writer| writer.node.clone())
            .collect()
    }

    pub(super) fn nodes(&self) -> Vec<Arc<Node>> {
        self.matching(|_| true)
    }

    pub(super) fn mapped(&self, target: &Target) -> Vec<Arc<Node>> {
        self.matching(|writer| {
            writer.is_mapped
                && writer.closed.is_none()
                && writer.target.volume().is_same_dataset(target.volume())
        })
    }
}

/// Whether a draft is committed, and its file would read the same without it.
pub(super) fn is_shown_by_view(draft: &Draft, target: &Target) -> bool {
    let is_plain = target.file.is_raw() && target.file.extents(0..0).is_some();
    is_plain && !draft.is_changed && draft.problem.is_none()
}

impl Tree {
    pub(super) fn finish_writing(&self, node: &Arc<Node>) {
        let Ok(state) = node.file() else { return };
        let mut state = state.write();
        if state.writers > 0 {
            self.finish_locked(node, &mut state);
        }
    }

    /// The last writer is gone: what is valid may be published, and what is not is kept and reported.
    pub(super) fn finish_locked(&self, node: &Node, state: &mut FileState) {
        let Some(target) = state.target().cloned() else {
            return;
        };
        let path = node.path();
        let lingers = state.draft.as_deref_mut().is_some_and(|draft| {
            let outcome = self.commit(&path, draft, &target);
            self.writeback
                .iter()
                .for_each(|writeback| writeback.confirm(&draft.provisional));
            match &outcome {
                Err(reason) if draft.len() > 0 || draft.is_doomed => {
                    self.reject(&path, draft, Some(&target), reason)
                }
                _ => {}
            }
            draft.touched = Instant::now();
            draft.is_save && !draft.is_doomed && !is_shown_by_view(draft, &target)
        });
        if lingers {
            self.writers.close(node.ino);
        } else {
            self.drop_draft(node, state);
        }
    }

    fn drop_draft(&self, node: &Node, state: &mut FileState) {
        if state.draft.take().is_some() {
            state.pages = None;
        }
        self.writers.remove(node.ino);
        self.inodes.lock().unname_if_forgotten(node);
    }

    /// Lets a file show the view's bytes again.
    pub(super) fn end_draft(&self, node: &Node, is_over: impl Fn(&FileState) -> bool) {
        let Ok(state) = node.file() else { return };
        let mut state = state.write();
        if is_over(&state) {
            self.drop_draft(node, &mut state);
        }
    }

    /// After a commit through `node`.
    pub(super) fn end_superseded_drafts(&self, node: &Node, target: &Target) {
        let is_superseded = |other: &Writer| {
            other.closed.is_some() && other.node.ino != node.ino && other.target.overlaps(target)
        };
        for other in self.writers.matching(is_superseded) {
            self.end_draft(&other, |state| state.writers == 0);
        }
    }

    pub(super) fn end_expired_drafts(&self) {
        let is_short_of_room = self
            .writeback
            .as_ref()
            .is_some_and(|writeback| writeback.room() < self.engine.settings.disk_bytes / 4);
        let mut closed: Vec<Instant> = self
            .writers
            .all
            .lock()
            .values()
            .filter_map(|writer| writer.closed)
            .collect();
        closed.sort_unstable();
        let crowded_until = closed.iter().rev().nth(MOST_LINGERING);
        let linger = if is_short_of_room {
            LINGER / 20
        } else {
            LINGER
        };
        let is_old = |writer: &Writer| {
            writer
                .closed
                .is_some_and(|closed| closed.elapsed() >= linger || Some(&closed) <= crowded_until)
        };
        for node in self.writers.matching(is_old) {
            let is_unused =
                |draft: &Draft| draft.touched.elapsed() >= linger || crowded_until.is_some();
            self.end_draft(&node, |state| {
                state.handles == 0 && state.draft.as_deref().is_none_or(is_unused)
            });
        }
    }
}
