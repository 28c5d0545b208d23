//! The handles of open files, and reading through them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use super::caller::Caller;
use super::node::{Body, Node, Text};
use super::saves::Saves;
use super::target::ReadRequest;
use super::writing::Writing;
use crate::error::{Result, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HandleId(pub(crate) u64);

/// The flags of an `open`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    pub(crate) reads: bool,
    pub(crate) writes: bool,
    pub(crate) truncates: bool,
    pub(crate) appends: bool,
}

pub(crate) struct Opened {
    pub(crate) handle: HandleId,
    /// Pages that the kernel has cached for this file are still right.
    pub(crate) keeps_pages: bool,
}

pub(super) struct Handle {
    pub(super) id: HandleId,
    pub(super) node: Arc<Node>,
    pub(super) access: Access,
    /// Who opened it. The process is known only if it may write.
    pub(super) user: u32,
    pub(super) process: u32,
    /// Whether it counts among the file's writers.
    pub(super) has_joined: Mutex<bool>,
    opened: Instant,
    /// Where a sequential read would start.
    next_offset: AtomicU64,
    /// The thread that wrote last, and its process.
    last_writer: Mutex<(u32, u32)>,
}

impl Handle {
    /// As [`Caller::process`], without a look into `/proc` for every write.
    pub(super) fn process_of(&self, writer: Caller) -> u32 {
        let mut last = self.last_writer.lock();
        if last.0 != writer.thread {
            *last = (writer.thread, writer.process());
        }
        last.1
    }

    /// A copied `.info.json` is accepted, and changes nothing.
    pub(super) fn discards_writes(&self) -> bool {
        matches!(self.node.body, Body::Text(Text::Info, _))
    }
}

#[derive(Default)]
pub(super) struct OpenFiles {
    handles: RwLock<HashMap<HandleId, Arc<Handle>>>,
    last_id: AtomicU64,
    bytes_served: AtomicU64,
}

impl OpenFiles {
    pub(super) fn open(
        &self,
        saves: &Saves,
        node: &Arc<Node>,
        access: Access,
        caller: Caller,
    ) -> Result<Opened> {
        let process = if access.writes { caller.process() } else { 0 };
        let mut handle = Handle {
            id: HandleId(self.last_id.fetch_add(1, Relaxed) + 1),
            node: node.clone(),
            access,
            user: caller.uid,
            process,
            has_joined: Mutex::new(false),
            opened: Instant::now(),
            next_offset: u64::MAX.into(),
            last_writer: Mutex::new((caller.thread, process)),
        };
        let mut keeps_pages = false;
        let reads_text = matches!(node.body, Body::Text(..)) && !access.writes;
        if !reads_text && !handle.discards_writes() {
            keeps_pages = open_file(saves, &handle)?;
        }
        // Only a handle that is younger than the decision to drop pages proves that they are gone.
        handle.opened = Instant::now();
        let id = handle.id;
        self.handles.write().insert(id, Arc::new(handle));
        Ok(Opened {
            handle: id,
            keeps_pages,
        })
    }

    pub(super) fn get(&self, id: HandleId) -> Result<Arc<Handle>> {
        let handle = self.handles.read().get(&id).cloned();
        handle.ok_or_else(|| error!(Stale, "the file is not open"))
    }

    pub(super) fn release(&self, saves: &Saves, id: HandleId) {
        let Some(handle) = self.handles.write().remove(&id) else {
            return;
        };
        let handle = &*handle;
        if handle.access.writes {
            let leave = || Writing { saves, handle }.leave();
            saves.writers.while_leaving(handle.node.ino, leave);
        }
        if let Ok(file) = handle.node.file() {
            file.write().note_release(handle.opened);
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.handles.read().len() as u64
    }

    pub(super) fn bytes_served(&self) -> u64 {
        self.bytes_served.load(Relaxed)
    }

    /// Returns how many bytes there were.
    pub(super) fn read(
        &self,
        id: HandleId,
        offset: u64,
        out: &mut [u8],
        request: Option<ReadRequest>,
    ) -> Result<usize> {
        let handle = self.get(id)?;
        let room = out.len() as u64;
        let within = |len: u64| len.saturating_sub(offset).min(room) as usize;
        let len;
        if let Body::Text(_, text) = &handle.node.body {
            len = within(text.len() as u64);
            out[..len].copy_from_slice(&text[text.len().min(offset as usize)..][..len]);
        } else {
            let state = handle.node.file()?.read();
            len = within(state.len());
            let out = &mut out[..len];
            let is_sequential = handle.next_offset.swap(offset + len as u64, Relaxed) == offset;
            match (state.shown_draft(), state.target().cloned()) {
                _ if len == 0 => {}
                (Some(draft), target) => draft.bytes.read(target.as_deref(), offset, out)?,
                (None, Some(target)) => {
                    drop(state);
                    target.serve(offset, out, is_sequential, request)?;
                }
                (None, None) => return Err(error!(Stale, "the file is not open")),
            }
        }
        self.bytes_served.fetch_add(len as u64, Relaxed);
        Ok(len)
    }

    /// The paths of the open files that may be mapped, with pages that are out of date.
    pub(super) fn outdated(&self) -> Vec<Arc<str>> {
        let handles: Vec<_> = self.handles.read().values().cloned().collect();
        let mut outdated = Vec::new();
        for handle in handles {
            let Ok(file) = handle.node.file() else {
                continue;
            };
            let Some(volume) = file.try_read().and_then(|state| state.volume().cloned()) else {
                continue;
            };
            if handle.opened.elapsed() < volume.refresh() || volume.check_metadata().is_err() {
                continue;
            }
            volume.look_for_outside_changes();
            if let Some(mut state) = file.try_write()
                && state.draft.is_none()
                && state.has_outdated_pages(&volume)
            {
                state.drop_pages(&volume);
                outdated.push(handle.node.path());
            }
        }
        outdated
    }
}

/// Says whether the kernel may keep the file's pages.
fn open_file(saves: &Saves, handle: &Handle) -> Result<bool> {
    let file = handle.node.file()?;
    let target = {
        let mut state = file.write();
        let target = state.resolve(&handle.node.path())?;
        // From here on the file keeps its target.
        state.handles += 1;
        target
    };
    let prepare = || {
        if let Some(target) = &target {
            target.volume().check_metadata()?;
        }
        Writing { saves, handle }.open(target.as_ref())
    };
    let prepared = prepare();
    let mut state = file.write();
    if let Err(error) = prepared {
        state.handles -= 1;
        state.shrink_if_unused();
        return Err(error);
    }
    Ok(target.is_some_and(|target| state.keeps_pages(&target)))
}
