//! Taking drafts through their lives. [`Save`] decides, and this module acts: it journals,
//! withdraws, keeps and reports, and ends the drafts that have lingered long enough.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use super::caller::{Caller, user_name};
use super::commit::Journalling;
use super::dataset::Mounted;
use super::draft::{Draft, DraftBytes};
use super::file::FileState;
use super::node::Node;
use super::parse::{Found, parse};
use super::quotas::Quotas;
use super::reports::{Reports, Stage};
use super::save_rules::{Action, Contents, Event, Extent, Interruption, LINGER, Save};
use super::scratch::not_a_slice;
use super::target::Target;
use super::writers::Writers;
use crate::error::{Error, Result, error, fail, printable};
use crate::volume::WriteBack;

/// Each lingering draft holds room in the journal, and is looked at by every `open` for writing.
const MOST_LINGERING: usize = 128;

pub(super) struct Saves {
    mounted: Arc<Mounted>,
    /// `None` in a read-only tree.
    writeback: Option<Arc<WriteBack>>,
    pub(super) reports: Arc<Reports>,
    pub(super) writers: Writers,
    pub(super) is_shared: bool,
    quotas: Quotas,
    is_closed: AtomicBool,
}

impl Saves {
    pub(super) fn new(
        mounted: Arc<Mounted>,
        writeback: Option<Arc<WriteBack>>,
        reports: Arc<Reports>,
    ) -> Self {
        Self {
            is_shared: mounted.is_shared,
            quotas: Quotas::new(mounted.engine.settings.disk_bytes),
            mounted,
            writeback,
            reports,
            writers: Writers::default(),
            is_closed: false.into(),
        }
    }

    /// `None` in a read-only tree.
    pub(super) fn journal(&self) -> Option<&WriteBack> {
        self.writeback.as_deref()
    }

    /// The journal, if it takes new writes.
    pub(super) fn writeback(&self) -> Result<&WriteBack> {
        if self.is_closed() {
            fail!(
                Io,
                "the mount is ending; mount it again and repeat this write"
            );
        }
        self.journal()
            .ok_or_else(|| error!(ReadOnly, "the mount is read-only; mount it with --rw"))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub(super) fn disk_bytes(&self) -> u64 {
        self.mounted.engine.settings.disk_bytes
    }

    /// Logs an error, and lists it in `status`.
    pub(super) fn report_error(&self, error: &Error) {
        self.mounted.engine.report(error);
    }

    pub(super) fn empty_bytes(&self) -> Result<DraftBytes> {
        DraftBytes::empty(self.writeback()?, &self.mounted.engine.budget)
    }

    /// Before a draft grows to `len` bytes. Only a shared mount has quotas.
    pub(super) fn check_quota(&self, draft: &mut Draft, len: u64) -> Result<()> {
        // Writes in place are journalled in parts, and so get published.
        if !self.is_shared || draft.save.is_in_place() {
            return Ok(());
        }
        let room = if draft.bytes.is_over_view() {
            draft.bytes.charged()
        } else {
            len
        };
        self.quotas.extend(&mut draft.quota, draft.user, room)
    }

    /// Takes one step of a save, and says whether that journalled voxels. `path` and `target` are
    /// those that the draft is for; a scratch file has no target.
    pub(super) fn advance(
        &self,
        path: &str,
        draft: &mut Draft,
        target: Option<&Target>,
        event: &Event,
    ) -> Result<bool> {
        let (Some(writeback), Some(target)) = (self.journal(), target) else {
            let refuse = || Contents::refused(not_a_slice());
            draft.save = draft.save.next(event, self.is_shared, refuse).save;
            return Ok(false);
        };
        let mut found = None;
        let mut step = draft.save.next(event, self.is_shared, || {
            let contents;
            (contents, found) = parse(writeback, draft, target);
            contents
        });
        let mut has_journalled = false;
        if let (Action::Journal(extent), Some(found)) = (step.action, found) {
            let journalling = Journalling {
                writeback,
                path,
                target,
                extent,
            };
            match self.journal_draft(&journalling, draft, found) {
                Ok(has_voxels) => has_journalled = has_voxels,
                Err(error) => {
                    let refuse = || Contents::refused(error);
                    step = draft.save.next(event, self.is_shared, refuse);
                }
            }
        }
        match step.action {
            Action::Confirm => draft.commits.confirm(writeback),
            Action::Withdraw => draft.commits.withdraw(writeback, target),
            Action::Nothing | Action::Journal(_) => {}
        }
        draft.save = step.save;
        if draft.save.is_journalled() {
            draft.quota = None;
        }
        if let Some(reason) = &step.report {
            let stage = if draft.save.expects_more() {
                Stage::Awaited
            } else {
                Stage::Refused
            };
            self.reports.keep(path, draft, Some(target), reason, stage);
        }
        step.reply.map(|()| has_journalled)
    }

    /// Journals a draft, and clears the report that a good save makes obsolete.
    fn journal_draft(&self, job: &Journalling, draft: &mut Draft, found: Found) -> Result<bool> {
        let is_whole_file = match draft.save {
            Save::InPlace => draft.bytes.is_all_written(&(0..draft.len())),
            _ => job.extent != Extent::Written,
        };
        // After a refused rename, GIMP puts its metadata into the old file, and other programs
        // rename their backup back. Neither is a good save, and neither changes a voxel.
        let is_suspect = is_whole_file && self.reports.has_just_refused_rename(job.path);
        let before = is_suspect.then(|| job.target.checksum()).flatten();
        let has_voxels = job.run(draft, found)?;
        if is_whole_file && (before.is_none() || before != job.target.checksum()) {
            self.reports.clear(job.path, draft.kept.take());
        }
        if has_voxels && self.is_shared {
            log_save(job.path, draft.user);
        }
        Ok(has_voxels)
    }

    /// As [`Self::advance`], for a file's own draft if it has one.
    pub(super) fn advance_file(
        &self,
        node: &Node,
        state: &mut FileState,
        event: &Event,
    ) -> Result<bool> {
        let target = state.target().cloned();
        let Some(draft) = state.draft.as_deref_mut() else {
            return Ok(false);
        };
        let has_journalled = self.advance(&node.path(), draft, target.as_deref(), event)?;
        if has_journalled {
            state.saved = Some(SystemTime::now());
            // The view shows these writes from now on.
            state.draft.take_if(|draft| draft.save.is_in_place());
        }
        Ok(has_journalled)
    }

    /// Tells a slice that is open for writing of a `close` or a sync.
    pub(super) fn notify(&self, node: &Node, event: &Event) -> Result<()> {
        let Ok(file) = node.file() else {
            return Ok(());
        };
        let mut state = file.write();
        if state.writers == 0 && matches!(event, Event::Sync { .. } | Event::Fsync { .. }) {
            self.confirm_placeholder(node, &mut state);
        }
        let Some(target) = state.target().cloned().filter(|_| state.writers > 0) else {
            return Ok(());
        };
        let outcome = self.advance_file(node, &mut state, event);
        drop(state);
        if outcome.map_err(|error| error.within(node.path()))? {
            self.end_superseded(node, &target);
        }
        Ok(())
    }

    /// For a file whose writer is no longer expected to come back and fill it.
    pub(super) fn confirm_placeholder(&self, node: &Node, state: &mut FileState) {
        if state.is_placeholder() {
            // Only a reopened one can fail, and its writer is emptying it.
            let _ = self.advance_file(
                node,
                state,
                &Event::Sync {
                    writers_are_done: true,
                },
            );
        }
    }

    pub(super) fn interrupt(&self, node: &Node, state: &mut FileState, why: Interruption) {
        // No rule answers this event with an error.
        let _ = self.advance_file(node, state, &Event::Interrupted(why));
    }

    /// Whether the processes that wrote a save with holes have all closed and unmapped it.
    ///
    /// The file's lock must not be held: a process's mappings cannot be read while it waits, in
    /// `munmap`, for its pages to be written.
    pub(super) fn writers_are_done(&self, node: &Node) -> bool {
        let Ok(file) = node.file() else {
            return true;
        };
        let processes = match file.read().draft.as_deref() {
            Some(draft) if self.may_store_holes(draft) => draft.processes().to_vec(),
            // A save that gets holes from here on is certainly still being written.
            _ => return false,
        };
        let is_writing = |process: u32| {
            let process = Caller::of_process(process);
            // A killed process has let go of everything, but its `close` is still to come.
            process.can_write(node.ino) || process.was_killed()
        };
        if processes.into_iter().any(is_writing) {
            self.writers.note_mapping(node.ino);
            return false;
        }
        true
    }

    fn may_store_holes(&self, draft: &Draft) -> bool {
        let has_gaps = !draft.bytes.is_all_written(&(0..draft.len()));
        has_gaps && !self.is_shared && !draft.save.is_in_place()
    }

    /// The last writer is gone: what is valid may be published, and what is not is reported.
    /// Says whether voxels were journalled.
    pub(super) fn finish(&self, node: &Node, state: &mut FileState) -> bool {
        if let Some(draft) = &mut state.draft {
            draft.touched = Instant::now();
        }
        if state.target().is_none() {
            return false;
        }
        // Nobody waits for the answer, and a failure has been reported.
        let outcome = self.advance_file(node, state, &Event::Released);
        self.writers.close(node.ino);
        let linger = state.draft.as_ref().and_then(|draft| draft.save.linger());
        if linger.is_none() || state.draft_adds_nothing() {
            self.end_draft(node, state);
        }
        outcome.unwrap_or(false)
    }

    /// Lets a file that has no writer show the view's bytes again.
    pub(super) fn end_draft(&self, node: &Node, state: &mut FileState) {
        self.confirm_placeholder(node, state);
        if state.draft.take().is_some() {
            state.pages = None;
            self.reports.stop_awaiting(&node.path());
        }
        state.shrink_if_unused();
        self.writers.remove(node.ino);
    }

    fn end_if_closed(&self, node: &Node) {
        if let Ok(file) = node.file() {
            let mut state = file.write();
            if state.writers == 0 && state.target().is_some() {
                self.end_draft(node, &mut state);
            }
        }
    }

    /// After voxels were journalled through `node`. No file's lock may be held.
    pub(super) fn end_superseded(&self, node: &Node, target: &Target) {
        for other in self.writers.superseded_by(node.ino, target) {
            self.end_if_closed(&other);
        }
    }

    pub(super) fn end_expired(&self, now: Instant) {
        let room = self.journal().map_or(u64::MAX, WriteBack::room);
        let is_short_of_room = room < self.disk_bytes() / 4;
        for (newer, node) in self.writers.lingering().into_iter().enumerate() {
            // A file that is busy is not waited for; its turn comes again.
            let Some(mut state) = node.file().ok().and_then(|file| file.try_write()) else {
                continue;
            };
            let is_due = state.draft.as_deref().is_none_or(|draft| {
                let linger = match draft.save.linger() {
                    Some(LINGER) if is_short_of_room => LINGER / 20,
                    linger => linger.unwrap_or_default(),
                };
                now >= draft.touched + linger || newer >= MOST_LINGERING
            });
            if !is_due || state.writers > 0 {
                continue;
            }
            self.confirm_placeholder(&node, &mut state);
            // A file must not change under its reader. But on a shared mount, one reader must not
            // keep everybody else looking at a save that was never stored.
            let is_unstored = self.is_shared && !state.is_journalled();
            if state.handles == 0 || state.draft.is_none() || is_unstored {
                self.end_draft(&node, &mut state);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn end_lingering(&self) {
        for node in self.writers.lingering() {
            self.end_if_closed(&node);
        }
    }

    /// Puts into the store everything that has been written and can be.
    pub(super) fn sync(&self) -> Result<()> {
        let Some(writeback) = self.journal() else {
            return Ok(());
        };
        let mut journalled = Ok(());
        for node in self.writers.nodes() {
            let writers_are_done = self.writers_are_done(&node);
            journalled = journalled.and(self.notify(&node, &Event::Sync { writers_are_done }));
        }
        writeback.sync(None).and(journalled)
    }

    /// Takes no more writes, and finishes every draft: unmounting drops the RELEASE requests that
    /// were still queued.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        for node in self.writers.nodes() {
            let writers_are_done = self.writers_are_done(&node);
            let Ok(file) = node.file() else { continue };
            let mut state = file.write();
            if state.writers > 0 {
                if !writers_are_done {
                    self.interrupt(&node, &mut state, Interruption::Unmounted);
                }
                self.finish(&node, &mut state);
            }
            if state.target().is_some() {
                self.end_draft(&node, &mut state);
            }
        }
    }
}

/// This goes into the log whatever its level, which would otherwise leave out all that went well.
fn log_save(path: &str, user: u32) {
    let line = printable(&format!("{path} was saved by {}", user_name(user)));
    log::logger().log(
        &log::Record::builder()
            .level(log::Level::Info)
            .target(module_path!())
            .args(format_args!("{line}"))
            .build(),
    );
}
