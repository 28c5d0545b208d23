//! What the calls on a handle that may write do to its file's draft.
//!
//! A handle *joins* its file's writers before it changes anything, and the save is over when the
//! last of them has left. It joins when it is opened, but on a shared mount only when it is first
//! written to: clients keep files open for writing that they never change.

use std::sync::Arc;

use super::caller::Caller;
use super::commit::MOST_RANGES;
use super::draft::Draft;
use super::file::FileState;
use super::open_files::{Handle, HandleId};
use super::parse::check_header;
use super::reports::Stage;
use super::save_rules::{Event, Interruption, Save};
use super::saves::Saves;
use super::target::Target;
use crate::error::{Result, error};
use crate::limits::MAX_FILE_BYTES;

/// Journals a file on its writer's behalf, as a `close` by another process would.
const fn implicit_close(writers_are_done: bool) -> Event {
    Event::Closed {
        by_opener: false,
        is_read_write: false,
        writers_are_done,
    }
}

/// One call on an open slice or scratch file.
pub(super) struct Writing<'a> {
    pub(super) saves: &'a Saves,
    pub(super) handle: &'a Handle,
}

impl Writing<'_> {
    /// For every `open`, also one that only reads.
    pub(super) fn open(&self, target: Option<&Arc<Target>>) -> Result<()> {
        let Handle { node, access, .. } = self.handle;
        if let Some(target) = target {
            self.journal_unmapped_files(target);
            self.end_other_users_draft(&mut node.file()?.write());
        }
        if !access.writes {
            return Ok(());
        }
        self.saves.writeback()?;
        if let Some(target) = target {
            target.check_writable()?;
        }
        let joins_later = self.saves.is_shared && target.is_some();
        if joins_later && !access.truncates {
            return Ok(());
        }
        let emptied = if access.truncates {
            Some(self.new_save(Some(self.handle.id))?)
        } else {
            None
        };
        self.join()?;
        if let Some(emptied) = emptied {
            self.start_save(&mut node.file()?.write(), emptied);
        }
        if joins_later {
            self.leave();
        }
        Ok(())
    }

    /// After `munmap`, the RELEASE that would journal a file's pages may still be on its way.
    fn journal_unmapped_files(&self, target: &Target) {
        for mapped in self.saves.writers.mapped(target) {
            if mapped.ino != self.handle.node.ino || self.handle.access.writes {
                let event = implicit_close(self.saves.writers_are_done(&mapped));
                // A failure is for that file's own writer to hear.
                let _ = self.saves.notify(&mapped, &event);
            }
        }
    }

    /// On a shared mount, a save that was not stored is neither shown to others nor theirs to
    /// finish.
    fn end_other_users_draft(&self, state: &mut FileState) {
        let is_other_users =
            |draft: &Draft| draft.user != self.handle.user && !draft.save.is_journalled();
        let is_closed_slice = state.writers == 0 && state.target().is_some();
        if self.saves.is_shared
            && is_closed_slice
            && state.draft.as_deref().is_some_and(is_other_users)
        {
            self.saves.end_draft(&self.handle.node, state);
        }
    }

    /// Says whether the handle has joined only now.
    fn join(&self) -> Result<bool> {
        let mut has_joined = self.handle.has_joined.lock();
        if *has_joined {
            return Ok(false);
        }
        let (node, writers) = (&self.handle.node, &self.saves.writers);
        let (target, is_failed) = {
            let state = node.file()?.read();
            let draft = state.draft.as_deref();
            let is_failed = draft.is_some_and(|draft| draft.save.is_failed());
            (state.target().cloned(), is_failed)
        };
        // Or these writes would become part of the failed save, and fail with it.
        if is_failed && !self.handle.access.truncates {
            writers.wait_for_release(node.ino);
        }
        if let Some(target) = &target {
            let holder = (self.handle.user, self.handle.process);
            writers.claim(node, target, self.saves.is_shared.then_some(holder))?;
        }
        let mut state = node.file()?.write();
        self.end_other_users_draft(&mut state);
        if target.is_some() {
            writers.enter(node.ino);
        }
        state.writers += 1;
        *has_joined = true;
        if self.handle.access.truncates {
            self.saves.confirm_placeholder(node, &mut state);
        }
        self.saves.advance_file(node, &mut state, &Event::Opened)?;
        // Its RELEASE may be late, and writes in place must not become part of a finished save.
        if state.draft_adds_nothing() {
            state.draft = None;
        }
        if let Some(draft) = &mut state.draft {
            draft.note_process(self.handle.process);
        }
        Ok(true)
    }

    /// Before a write or a truncation.
    fn join_late(&self) -> Result<()> {
        let Handle { node, access, .. } = self.handle;
        self.saves.writeback()?;
        let has_just_joined = self.join().inspect_err(|reason| {
            let reports = &self.saves.reports;
            reports.refuse_open(&node.path(), self.handle.user, reason);
        })?;
        if has_just_joined && access.truncates {
            // Somebody else may have saved since this handle emptied the file.
            let mut state = node.file()?.write();
            let saver = Some(self.handle.id);
            if state
                .draft
                .as_ref()
                .is_none_or(|draft| draft.saver != saver)
            {
                self.start_save(&mut state, self.new_save(saver)?);
            }
        }
        Ok(())
    }

    /// For the handle's RELEASE.
    pub(super) fn leave(&self) {
        let node = &self.handle.node;
        let mut has_joined = self.handle.has_joined.lock();
        let (true, Ok(file)) = (*has_joined, node.file()) else {
            return;
        };
        let mut state = file.write();
        // The end of the mount finishes the drafts of files that still count as open.
        if self.saves.is_closed() {
            return;
        }
        *has_joined = false;
        state.writers -= 1;
        let target = state.target().cloned();
        let has_journalled = state.writers == 0 && self.saves.finish(node, &mut state);
        drop(state);
        if let (true, Some(target)) = (has_journalled, target) {
            self.saves.end_superseded(node, &target);
        }
    }

    fn new_save(&self, saver: Option<HandleId>) -> Result<Box<Draft>> {
        let bytes = self.saves.empty_bytes()?;
        let mut draft = Draft::new(bytes, Save::Writing(None), self.handle.user);
        draft.saver = saver;
        draft.note_process(self.handle.process);
        Ok(draft)
    }

    fn start_save(&self, state: &mut FileState, mut emptied: Box<Draft>) {
        self.saves.confirm_placeholder(&self.handle.node, state);
        if let Some(mut earlier) = state.draft.take() {
            emptied.commits.inherit(&mut earlier.commits);
            // Its own RELEASE will come too late to report it.
            let refusal = earlier.save.refusal().filter(|_| earlier.kept.is_none());
            if let (Some(reason), Some(target)) = (refusal.cloned(), state.target()) {
                let (reports, path) = (&self.saves.reports, self.handle.node.path());
                reports.keep(&path, &mut earlier, Some(target), &reason, Stage::Refused);
            }
        }
        state.draft = Some(emptied);
        state.pages = None;
    }

    /// The file's draft. One in place is first journalled if it cannot take a write at `offset`.
    fn draft_around<'a>(
        &self,
        state: &'a mut FileState,
        target: &Target,
        offset: u64,
    ) -> Result<&'a mut Draft> {
        let disk_bytes = self.saves.disk_bytes();
        if let Some(draft) = state
            .draft
            .as_ref()
            .filter(|draft| draft.save.is_in_place())
        {
            let fills_disk = draft.len() > disk_bytes / 2 && draft.bytes.charged() > disk_bytes / 4;
            let is_scattered = draft.bytes.written().len() >= MOST_RANGES;
            if fills_disk || is_scattered || !draft.bytes.reaches(offset) {
                let event = implicit_close(false);
                self.saves.advance_file(&self.handle.node, state, &event)?;
                state.draft = None;
            }
        }
        let draft = match state.draft.take() {
            Some(draft) => draft,
            None => {
                let bytes = self.saves.empty_bytes()?;
                let bytes = bytes.over_view(target.file.len(), offset);
                Draft::new(bytes, Save::InPlace, self.handle.user)
            }
        };
        Ok(state.draft.insert(draft))
    }

    /// `writer` is `None` for the pages of a mapping, which arrive on any handle.
    pub(super) fn write(&self, offset: u64, bytes: &[u8], writer: Option<Caller>) -> Result<()> {
        self.join_late()?;
        let Handle { node, access, .. } = self.handle;
        let mut state = node.file()?.write();
        let writeback = self.saves.writeback()?;
        let draft = state.draft.as_deref();
        let is_save = draft.is_some_and(|draft| !draft.save.is_in_place());
        // The kernel appends at the size that it last saw, which may be that of a failed save.
        let appends = access.appends && writer.is_some() && !is_save;
        let offset = if appends { state.len() } else { offset };
        let end = offset.saturating_add(bytes.len() as u64);
        if end > MAX_FILE_BYTES {
            return Err(error!(TooLarge, "{}: the offset is too large", node.path()));
        }
        let target = state.target().cloned();
        let mut fits = Ok(());
        let mut reshapes = false;
        if let Some(target) = &target {
            target.volume().check_metadata()?;
            fits = target.check_len(end);
            if !is_save {
                fits.clone()?;
                reshapes = end > target.file.len() || target.changes_header(offset, bytes)?;
            }
            self.draft_around(&mut state, target, if reshapes { 0 } else { offset })?;
        }
        self.change(&mut state, reshapes, |draft| {
            self.saves.check_quota(draft, end)?;
            // Written even if it is wrong, so that the file that is kept has it.
            let outcome = draft.write(writeback, offset, bytes);
            fits.and(outcome)?;
            match &target {
                Some(target) if is_save || reshapes => check_header(&draft.bytes, target, offset),
                _ => Ok(()),
            }
        })?;
        self.note_writer(&mut state, writer);
        Ok(())
    }

    /// Remembers whose death would interrupt the save.
    fn note_writer(&self, state: &mut FileState, writer: Option<Caller>) {
        let node = &self.handle.node;
        if writer.is_none() {
            self.saves.writers.note_mapping(node.ino);
        }
        let Some(draft) = state.draft.as_deref_mut() else {
            return;
        };
        if self.saves.is_shared || draft.save.is_in_place() {
            return;
        }
        draft.note_process(self.handle.process);
        match writer {
            Some(writer) => draft.note_process(self.handle.process_of(writer)),
            // A process that has closed the file and kept a mapping sends no FLUSH when it dies,
            // only its last pages.
            None if Caller::of_process(self.handle.process).was_killed() => {
                self.saves.interrupt(node, state, Interruption::Killed);
            }
            None => {}
        }
    }

    /// Changes the file's draft, and tells its save how that went.
    fn change(
        &self,
        state: &mut FileState,
        reshapes: bool,
        change: impl FnOnce(&mut Draft) -> Result<()>,
    ) -> Result<()> {
        let (saves, node) = (self.saves, &self.handle.node);
        saves.advance_file(node, state, &Event::Changed { reshapes })?;
        let Some(draft) = state.draft.as_deref_mut() else {
            return Ok(());
        };
        draft.user = self.handle.user;
        let Err(error) = change(draft) else {
            return Ok(());
        };
        if draft.save.is_in_place() {
            saves.report_error(&error.clone().within(node.path()));
        }
        if state.target().is_some() {
            saves.advance_file(node, state, &Event::WriteFailed(error.clone()))?;
        } else {
            saves.interrupt(node, state, Interruption::WriteFailed);
        }
        Err(error)
    }

    /// `is_by_path` if the handle was opened only for this call.
    pub(super) fn truncate(&self, len: u64, is_by_path: bool) -> Result<()> {
        self.join_late()?;
        let node = &self.handle.node;
        let mut state = node.file()?.write();
        let writeback = self.saves.writeback()?;
        let sizer = (!is_by_path).then_some(self.handle.id);
        if len == 0 {
            self.start_save(&mut state, self.new_save(sizer)?);
            return Ok(());
        }
        if len == state.len() {
            return Ok(());
        }
        let mut fits = Ok(());
        if let Some(target) = state.target().cloned() {
            fits = target.check_len(len);
            let draft = state.draft.as_deref();
            if draft.is_none_or(|draft| draft.save.is_in_place()) {
                fits.clone()?;
            }
            self.draft_around(&mut state, &target, 0)?;
        }
        // The `truncate` command sets the size through a handle of its own. If another handle
        // emptied the file, that counts as setting the size by path.
        let is_bystander = state.target().is_some()
            && (state.draft.as_deref())
                .is_some_and(|draft| draft.len() == 0 && draft.saver != sizer);
        self.change(&mut state, true, |draft| {
            fits?;
            self.saves.check_quota(draft, len)?;
            draft.set_len(writeback, len)
        })?;
        if is_by_path || (is_bystander && !self.saves.is_shared) {
            self.saves
                .interrupt(node, &mut state, Interruption::SizeSetByPath);
        }
        Ok(())
    }

    /// One `close`, by the opener or by any process that inherited the descriptor.
    pub(super) fn flush(&self, process: u32, was_killed: bool) -> Result<()> {
        let Handle { node, access, .. } = self.handle;
        let (true, Ok(file)) = (*self.handle.has_joined.lock(), node.file()) else {
            return Ok(());
        };
        let is_writer = |draft: &Draft| draft.processes().contains(&process);
        let is_writer = file.read().draft.as_deref().is_some_and(is_writer);
        if is_writer && was_killed {
            self.saves
                .interrupt(node, &mut file.write(), Interruption::Killed);
        }
        let event = Event::Closed {
            by_opener: process == self.handle.process,
            is_read_write: access.reads,
            writers_are_done: is_writer && self.saves.writers_are_done(node),
        };
        self.saves.notify(node, &event)?;
        // What was journalled before the end of the mount is published by it, but nothing later is.
        self.saves.writeback()?;
        Ok(())
    }

    pub(super) fn fsync(&self) -> Result<()> {
        let node = &self.handle.node;
        let target = node
            .file()
            .ok()
            .and_then(|file| file.read().target().cloned());
        let (Some(writeback), Some(target)) = (self.saves.journal(), target) else {
            return Ok(());
        };
        let by_writer = *self.handle.has_joined.lock();
        let event = Event::Fsync {
            by_writer,
            writers_are_done: !by_writer && self.saves.writers_are_done(node),
        };
        self.saves.notify(node, &event)?;
        writeback.sync(Some((target.volume(), &target.core)))?;
        // The end of the mount lets go of what it could not publish, so that sync may have seen
        // none of it.
        self.saves.writeback()?;
        Ok(())
    }
}
