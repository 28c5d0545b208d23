//! Open files: reading, writing, truncating, flushing and releasing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::Tree;
use super::draft::Draft;
use super::folder::Target;
use super::node::{Attributes, Body, FileState, Ino, Node};
use super::writers::is_shown_by_view;
use crate::error::{Error, Kind, Result, error, fail};
use crate::limits::MAX_FILE_BYTES;
use crate::volume::Loans;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HandleId(pub(crate) u64);

#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    pub(crate) writes: bool,
    pub(crate) truncates: bool,
    pub(crate) appends: bool,
    /// The process that opens.
    pub(crate) process: u32,
}

pub(crate) struct Opened {
    pub(crate) handle: HandleId,
    /// Pages that the kernel has cached for this file are still right.
    pub(crate) keeps_pages: bool,
}

pub(super) struct Handle {
    pub(super) node: Arc<Node>,
    access: Access,
    pub(super) opened: Instant,
    /// Where a sequential read would start.
    next_offset: AtomicU64,
}

impl Tree {
    pub(crate) fn open(&self, ino: Ino, access: Access) -> Result<Opened> {
        self.open_node(&self.node(ino)?, access)
            .inspect_err(|error| {
                // The kernel answers ESTALE by looking the name up again.
                if error.kind() != Kind::Stale {
                    self.engine.report(error);
                }
            })
    }

    pub(super) fn open_node(&self, node: &Arc<Node>, access: Access) -> Result<Opened> {
        let handle = HandleId(self.next_handle.fetch_add(1, Relaxed));
        let keeps_pages = match node.body {
            Body::Info(_) if !access.writes => true,
            _ => self.open_file(node, access, handle)?,
        };
        let opened = Handle {
            node: node.clone(),
            access,
            opened: Instant::now(),
            next_offset: u64::MAX.into(),
        };
        self.handles.write().insert(handle, Arc::new(opened));
        Ok(Opened {
            handle,
            keeps_pages,
        })
    }

    fn open_file(&self, node: &Arc<Node>, access: Access, handle: HandleId) -> Result<bool> {
        let target = self.resolve(node, &mut node.file()?.write())?;
        if let Some(target) = &target {
            target.volume().check_metadata()?;
            // After `munmap`, the RELEASE that would commit its pages may still be on its way.
            let needs_commit = |mapped: &&Arc<Node>| mapped.ino != node.ino || access.truncates;
            for mapped in self.writers.mapped(target).iter().filter(needs_commit) {
                let _ = self.commit_for_sync(mapped);
            }
        }
        if access.writes
            && !access.truncates
            && node
                .file()?
                .read()
                .draft
                .as_ref()
                .is_some_and(|draft| draft.is_doomed)
        {
            self.writers.wait_for_release(node.ino);
        }
        let emptied = match access.writes {
            true => {
                self.prepare_to_write(node, target.as_ref(), access.truncates.then_some(handle))?
            }
            false => None,
        };
        let mut state = node.file()?.write();
        if access.writes {
            target
                .iter()
                .for_each(|target| self.writers.reopen(node, target));
            // Whoever made the provisional commit may have been told by `close` that it is safe.
            state.draft.iter().for_each(|draft| {
                self.writeback
                    .iter()
                    .for_each(|writeback| writeback.confirm(&draft.provisional))
            });
            // Its RELEASE may be late, and these writes in place must not become part of a finished save.
            state.draft.take_if(|draft| {
                target
                    .as_ref()
                    .is_some_and(|target| is_shown_by_view(draft, target))
            });
            state.writers += 1;
        }
        if let Some(emptied) = emptied {
            self.replace_draft(node, &mut state, emptied);
        }
        state.handles += 1;
        Ok(target.is_some_and(|target| state.keeps_pages(target.volume())))
    }

    /// Claims the file's voxels, and makes the draft for `saver` if there is one.
    fn prepare_to_write(
        &self,
        node: &Arc<Node>,
        target: Option<&Arc<Target>>,
        saver: Option<HandleId>,
    ) -> Result<Option<Box<Draft>>> {
        let (writeback, path) = (self.writeback()?, node.path());
        target.map_or(Ok(()), |target| {
            target.check_writable().map_err(|error| error.within(&path))
        })?;
        let emptied = saver
            .map(|saver| Draft::new_save(writeback, Some(saver)))
            .transpose()?;
        target.map_or(Ok(()), |target| self.writers.claim(node, target, &path))?;
        Ok(emptied)
    }

    /// Starts a save. What another handle leaves unfinished is kept, since its RELEASE comes too late.
    fn replace_draft(&self, node: &Node, state: &mut FileState, emptied: Box<Draft>) {
        let earlier = state.draft.replace(emptied).zip(state.target());
        if let Some((mut earlier, target)) =
            earlier.filter(|(earlier, _)| earlier.has_failed() && earlier.kept.is_none())
            && let Some(reason) = earlier.problem.clone()
        {
            self.reject(&node.path(), &mut earlier, Some(target), &reason);
        }
        state.pages = None;
    }

    fn handle(&self, handle: HandleId) -> Result<Arc<Handle>> {
        self.handles
            .read()
            .get(&handle)
            .cloned()
            .ok_or_else(|| error!(Stale, "the file is not open"))
    }

    /// Returns how many bytes there were.
    pub(crate) fn read(&self, handle: HandleId, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.read_or_lend(handle, offset, out, None)
    }

    /// With `loans`, parts of `out` may be left to them.
    pub(crate) fn read_or_lend(
        &self,
        handle: HandleId,
        offset: u64,
        out: &mut [u8],
        loans: Option<&mut Loans>,
    ) -> Result<usize> {
        let handle = self.handle(handle)?;
        let within = |len: u64| len.saturating_sub(offset).min(out.len() as u64) as usize;
        if let Body::Info(text) = &handle.node.body {
            let len = within(text.len() as u64);
            out[..len].copy_from_slice(&text[text.len().min(offset as usize)..][..len]);
            return Ok(len);
        }
        let state = handle.node.file()?.read();
        let len = within(state.len());
        let is_sequential = handle.next_offset.swap(offset + len as u64, Relaxed) == offset;
        match (state.shown_draft(), state.target().cloned()) {
            _ if len == 0 => {}
            (Some(draft), target) => draft.read(target.as_deref(), offset, &mut out[..len])?,
            (None, Some(target)) => {
                drop(state);
                match loans {
                    Some(loans) => {
                        target.read_or_lend(offset, &mut out[..len], is_sequential, loans)?
                    }
                    None => target.read(offset, &mut out[..len], is_sequential)?,
                }
            }
            (None, None) => {}
        }
        Ok(len)
    }

    /// `is_mapped` says that these are pages of a mapping, which arrive on any handle.
    pub(crate) fn write(
        &self,
        handle: HandleId,
        offset: u64,
        bytes: &[u8],
        is_mapped: bool,
    ) -> Result<()> {
        let Handle { node, access, .. } = &*self.handle(handle)?;
        let mut state = node.file()?.write();
        let writeback = self.writeback()?;
        let is_save = state.draft.as_ref().is_some_and(|draft| draft.is_save);
        // The kernel appends at the size that it last saw, which may be that of a save that has failed.
        let offset = if access.appends && !is_mapped && !is_save {
            state.len()
        } else {
            offset
        };
        let end = offset
            .checked_add(bytes.len() as u64)
            .filter(|end| *end <= MAX_FILE_BYTES);
        let end =
            end.ok_or_else(|| error!(TooLarge, "{}: the offset is too large", node.path()))?;
        let Some(target) = state.target().cloned() else {
            return state
                .draft
                .as_mut()
                .map_or(Ok(()), |draft| draft.write(writeback, offset, bytes));
        };
        if is_mapped {
            self.writers.note_mapping(node.ino);
        }
        target.volume().check_metadata()?;
        let fits = check_len(&target, end);
        let changes_shape = !is_save
            && fits
                .clone()
                .map(|()| end > target.file.len() || changes_header(&target, offset, bytes))?;
        let draft = self.draft_around(
            node,
            &mut state,
            &target,
            if changes_shape { 0 } else { offset },
        )?;
        draft.is_save |= changes_shape;
        if let Some(problem) = draft.problem.as_ref().filter(|_| draft.is_doomed) {
            return Err(problem.clone());
        }
        // Written even if it is wrong, so that the file that is kept has it.
        let outcome = draft.write(writeback, offset, bytes);
        let outcome = fits
            .and(outcome)
            .and_then(|()| check_start(draft, &target, offset));
        outcome.inspect_err(|error| self.doom(node, draft, &target, error))
    }

    /// A save with a write missing must never count as whole, since its holes would be stored as zeros.
    fn doom(&self, node: &Node, draft: &mut Draft, target: &Target, reason: &Error) {
        if draft.is_save {
            (draft.is_doomed, draft.problem) = (true, Some(reason.clone()));
            self.writeback
                .iter()
                .for_each(|writeback| writeback.withdraw(target.volume(), &draft.provisional));
        } else {
            self.engine.report(&reason.clone().within(node.path()));
        }
    }

    /// The file's draft. An in-place one is first committed if it cannot take a write at `offset`.
    fn draft_around<'a>(
        &self,
        node: &Node,
        state: &'a mut FileState,
        target: &Target,
        offset: u64,
    ) -> Result<&'a mut Draft> {
        let disk_bytes = self.engine.settings.disk_bytes;
        let is_full =
            |draft: &Draft| draft.len() > disk_bytes / 2 && draft.charged() > disk_bytes / 4;
        if state
            .draft
            .as_ref()
            .is_some_and(|draft| !draft.is_save && (!draft.reaches(offset) || is_full(draft)))
        {
            self.commit_locked(node, state)?;
        }
        let draft = state.draft.take().map_or_else(
            || Draft::in_place(self.writeback()?, target.file.len(), offset),
            Ok,
        )?;
        Ok(state.draft.insert(draft))
    }

    pub(crate) fn truncate(
        &self,
        ino: Ino,
        handle: Option<HandleId>,
        len: u64,
    ) -> Result<Attributes> {
        let node = self.node(ino)?;
        if handle.is_some() {
            self.truncate_open(&node, handle, len)?;
        } else {
            let opened = self.open(
                ino,
                Access {
                    writes: true,
                    ..Access::default()
                },
            )?;
            let outcome = self.truncate_open(&node, None, len);
            self.release(opened.handle);
            outcome?;
        }
        Ok(self.attributes_of(&node))
    }

    fn truncate_open(&self, node: &Node, handle: Option<HandleId>, len: u64) -> Result<()> {
        let mut state = node.file()?.write();
        let writeback = self.writeback()?;
        let Some(target) = state.target().cloned() else {
            return state
                .draft
                .as_mut()
                .map_or(Ok(()), |draft| draft.set_len(writeback, len));
        };
        let is_bystander = |draft: &Draft| {
            draft.is_save && draft.len() == 0 && (handle.is_none() || draft.saver != handle)
        };
        if let Err(error) = check_len(&target, len) {
            state
                .draft
                .iter_mut()
                .for_each(|draft| self.doom(node, draft, &target, &error));
            return Err(error);
        } else if len == 0 {
            let mut emptied = Draft::new_save(writeback, handle)?;
            emptied.provisional = state
                .draft
                .as_mut()
                .map(|draft| std::mem::take(&mut draft.provisional))
                .unwrap_or_default();
            self.replace_draft(node, &mut state, emptied);
            return Ok(());
        } else if let Some(emptied) = state.draft.take_if(|draft| is_bystander(draft)) {
            // Only the saver who emptied a file writes zeros by extending it.
            writeback.confirm(&emptied.provisional);
        }
        if len != state.len() {
            let draft = self.draft_around(node, &mut state, &target, 0)?;
            draft
                .set_len(writeback, len)
                .inspect_err(|error| self.doom(node, draft, &target, error))?;
        }
        Ok(())
    }

    /// Commits the file's draft. An in-place draft is then done with.
    fn commit_locked(&self, node: &Node, state: &mut FileState) -> Result<()> {
        let Some((target, draft)) = state.target().cloned().zip(state.draft.as_deref_mut()) else {
            return Ok(());
        };
        self.commit(&node.path(), draft, &target)?;
        state.draft.take_if(|draft| !draft.is_save);
        Ok(())
    }

    /// Commits, and lets `judge` say whether a failure is this caller's to hear.
    fn commit_file(&self, node: &Node, judge: impl FnOnce(&mut Draft) -> bool) -> Result<()> {
        let Ok(state) = node.file() else {
            return Ok(());
        };
        let mut state = state.write();
        let Some(target) = state
            .target()
            .cloned()
            .filter(|_| state.draft.is_some() && state.writers > 0)
        else {
            return Ok(());
        };
        if let Err(error) = self.commit_locked(node, &mut state) {
            let is_unfinished =
                |draft: &Draft| draft.is_save && !draft.is_doomed && error.kind() == Kind::Invalid;
            let is_heard = state
                .draft
                .as_deref_mut()
                .is_none_or(|draft| !is_unfinished(draft) || judge(draft));
            return if is_heard {
                Err(error.within(node.path()))
            } else {
                Ok(())
            };
        }
        drop(state);
        self.end_superseded_drafts(node, &target);
        Ok(())
    }

    /// An unfinished save is no failure here: `dd oflag=dsync` syncs after every block.
    pub(super) fn commit_for_sync(&self, node: &Node) -> Result<()> {
        self.commit_file(node, |_| false)?;
        if let (Ok(state), Some(writeback)) = (node.file(), &self.writeback)
            && let Some(draft) = &state.read().draft
        {
            writeback.confirm(&draft.provisional);
        }
        Ok(())
    }

    /// One `close`. A shell's children close a file that it builds in pieces, so an unfinished save
    /// is an error only for the process that opened it, which `process` is asked for.
    pub(crate) fn flush(&self, handle: HandleId, process: impl FnOnce() -> u32) -> Result<()> {
        let handle = self.handle(handle)?;
        if !handle.access.writes {
            return Ok(());
        }
        self.commit_file(&handle.node, |draft| {
            let is_heard =
                draft.len() > 0 && !draft.is_bare_header && process() == handle.access.process;
            draft.is_refused |= is_heard;
            is_heard
        })?;
        // What was committed before the end is published by it, but nothing later is.
        self.writeback().map(drop)
    }

    pub(crate) fn fsync(&self, handle: HandleId) -> Result<()> {
        let node = &self.handle(handle)?.node;
        self.commit_for_sync(node)?;
        let target = node
            .file()
            .ok()
            .and_then(|state| state.read().target().cloned());
        match self.writeback.as_ref().zip(target) {
            Some((writeback, target)) => {
                writeback.sync(Some((target.volume(), &target.core)))?;
                // The end of the mount lets go of what it could not publish, so this may have seen none of it.
                self.writeback().map(drop)
            }
            None => Ok(()),
        }
    }

    pub(crate) fn release(&self, handle: HandleId) {
        let Some(handle) = self.handles.write().remove(&handle) else {
            return;
        };
        let Ok(state) = handle.node.file() else {
            return;
        };
        let mut state = state.write();
        // The end of the mount finishes the drafts of files that still count as open.
        if self.is_closed.load(Relaxed) {
            return;
        }
        state
            .pages
            .iter_mut()
            .for_each(|pages| pages.note_release(handle.opened));
        state.handles -= 1;
        state.writers -= u32::from(handle.access.writes);
        if handle.access.writes && state.writers == 0 {
            let is_changed = state.draft.as_ref().is_some_and(|draft| draft.is_changed);
            self.finish_locked(&handle.node, &mut state);
            let target = state.target().cloned().filter(|_| is_changed);
            drop(state);
            target.inspect(|target| self.end_superseded_drafts(&handle.node, target));
        }
    }
}

fn check_len(target: &Target, len: u64) -> Result<()> {
    if target.file.is_raw() && len > target.file.len() {
        fail!(
            TooLarge,
            "a raw file of this view has exactly {} bytes, and cannot grow",
            target.file.len()
        );
    }
    Ok(())
}

fn changes_header(target: &Target, offset: u64, bytes: &[u8]) -> bool {
    let Some(voxels) = target.file.plain_range() else {
        return true;
    };
    let mut header = vec![0; voxels.start.saturating_sub(offset).min(bytes.len() as u64) as usize];
    target.read(offset, &mut header, false).is_err() || !bytes.starts_with(&header)
}

/// Refuses a save whose first bytes, once a write at `offset` has touched them, are another format's.
fn check_start(draft: &Draft, target: &Target, offset: u64) -> Result<()> {
    const LOOKED_AT: u64 = 1024;
    let Some(start) = draft
        .written
        .get(&0)
        .filter(|_| draft.is_save && offset < LOOKED_AT)
    else {
        return Ok(());
    };
    let mut first_bytes = vec![0; start.end.min(LOOKED_AT) as usize];
    draft.read(None, 0, &mut first_bytes)?;
    target.file.check_start(&first_bytes)
}
