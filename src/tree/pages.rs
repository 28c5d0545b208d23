//! Deciding when the kernel must drop the pages that it has cached of a file.
//!
//! It does so when the file is opened, and when it sees a new mtime before a `read`. Both happen in
//! the caller's thread. The daemon never sends the notice that drops pages: that waits for the reads
//! under way, and a daemon killed during the wait could not exit.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::Tree;
use super::node::{Attributes, FileState, Ino};
use crate::error::Result;
use crate::volume::Volume;

/// Only chunks that are still cached are checked for outside changes, so a mapping's pages are dropped
/// after this many refresh times in any case. More often would slow down those larger than the cache.
const REFRESHES_MAPPED: u32 = 30;

/// The last time that the kernel was told to drop a file's pages.
#[derive(Clone, Copy)]
pub(super) struct Pages {
    /// The volume's count of changes then.
    changes: u64,
    since: Instant,
    /// The kernel drops them after it has our answer, so only the end of a later handle proves it.
    are_dropped: bool,
}

impl Pages {
    fn dropping(volume: &Volume) -> Self {
        Self {
            changes: volume.changes().count,
            since: Instant::now(),
            are_dropped: false,
        }
    }

    pub(super) fn note_release(&mut self, opened: Instant) {
        self.are_dropped |= opened >= self.since;
    }
}

impl FileState {
    /// How much longer `read` may be served from the file's pages.
    pub(super) fn life_of_pages(&self, volume: &Volume) -> Duration {
        let unchanged = self
            .pages
            .filter(|pages| pages.changes == volume.changes().count);
        unchanged.map_or(Duration::ZERO, |pages| {
            volume.refresh().saturating_sub(pages.since.elapsed())
        })
    }

    /// For an `open`.
    pub(super) fn keeps_pages(&mut self, volume: &Volume) -> bool {
        if self.life_of_pages(volume).is_zero() {
            self.pages = Some(Pages::dropping(volume));
        }
        self.pages.is_some_and(|pages| pages.are_dropped)
    }
}

impl Tree {
    /// What the kernel is told when it asks on behalf of a `read` or `lseek`, never of a `stat`.
    pub(crate) fn attributes_for_reading(&self, ino: Ino) -> Result<Attributes> {
        let node = self.node(ino)?;
        let attributes = self.attributes_of(&node);
        let Ok(state) = node.file() else {
            return Ok(attributes);
        };
        let Some(target) = state.read().target().cloned() else {
            return Ok(attributes);
        };
        target.volume().check_metadata()?;
        let mut state = state.write();
        let life = state.life_of_pages(target.volume());
        if !life.is_zero() {
            // Even where the name may come and go, the size is the view's.
            return Ok(Attributes {
                valid_for: if state.draft.is_none() {
                    life
                } else {
                    Duration::ZERO
                },
                ..attributes
            });
        }
        state.pages = Some(Pages::dropping(target.volume()));
        // This mtime expires at once, so no program sees it.
        Ok(Attributes {
            modified: SystemTime::now(),
            valid_for: Duration::ZERO,
            ..attributes
        })
    }

    /// The paths of the open files that may be mapped, with pages that are out of date.
    pub(super) fn outdated_open_files(&self) -> Vec<Arc<str>> {
        let handles: Vec<_> = self.handles.read().values().cloned().collect();
        let mut outdated = Vec::new();
        for handle in handles {
            let Ok(file) = handle.node.file() else {
                continue;
            };
            let volume = file
                .try_read()
                .and_then(|state| Some(state.target()?.volume().clone()));
            let is_due = |volume: &Arc<Volume>| handle.opened.elapsed() >= volume.refresh();
            let Some(volume) = volume
                .filter(is_due)
                .filter(|volume| volume.check_metadata().is_ok())
            else {
                continue;
            };
            volume.look_for_outside_changes();
            let Some(mut state) = file.try_write().filter(|state| state.draft.is_none()) else {
                continue;
            };
            let is_outdated = |pages: Pages| {
                let refreshes = if pages.changes == volume.changes().count {
                    REFRESHES_MAPPED
                } else {
                    1
                };
                pages.since.elapsed() >= volume.refresh().saturating_mul(refreshes)
            };
            if state.pages.is_none_or(is_outdated) {
                state.pages = Some(Pages::dropping(&volume));
                outdated.push(handle.node.path());
            }
        }
        outdated
    }
}
