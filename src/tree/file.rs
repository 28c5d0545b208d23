//! The state of one slice, volume or scratch file, and when the kernel must drop its pages.
//!
//! The kernel drops a file's cached pages when the file is opened, and when it sees a new mtime
//! before a `read`. Both happen in the caller's thread. The daemon never sends the notice that
//! drops pages: that waits for the reads under way, and a daemon killed meanwhile could not exit.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::draft::Draft;
use super::folder::{Child, ViewFolder};
use super::save_rules::{Flaw, Save};
use super::target::Target;
use crate::error::{Result, fail};
use crate::volume::Volume;

/// Only chunks that are still cached are checked for outside changes, so a mapping's pages are
/// dropped after this many refresh times in any case. More often would slow down large mappings.
const REFRESHES_MAPPED: u32 = 30;

pub(super) enum Role {
    /// A file of a view.
    Voxels {
        folder: Arc<ViewFolder>,
        len: u64,
        is_writable: bool,
        /// It is large and there may be many names, so it is kept only while the file is in use.
        target: Option<Arc<Target>>,
    },
    Scratch {
        author: u32,
    },
}

impl Role {
    /// For a file that is not in use yet.
    pub(super) fn of(target: &Target) -> Self {
        Self::Voxels {
            folder: target.folder.clone(),
            len: target.file.len(),
            is_writable: target.folder.dataset.mounted.is_writable
                && target.check_writable().is_ok(),
            target: None,
        }
    }
}

pub(super) struct FileState {
    pub(super) role: Role,
    pub(super) draft: Option<Box<Draft>>,
    pub(super) handles: u32,
    /// The handles that have joined in writing it.
    pub(super) writers: u32,
    pub(super) pages: Option<Pages>,
    /// The last save under this name, or else the dataset's last change before it was looked up.
    pub(super) saved: Option<SystemTime>,
}

/// The last time that the kernel was told to drop a file's pages.
#[derive(Clone, Copy)]
pub(super) struct Pages {
    /// The volume's count of changes then.
    changes: u64,
    since: Instant,
    /// The kernel drops them after it has our answer, so only the end of a later handle proves it.
    are_dropped: bool,
}

impl FileState {
    pub(super) fn new(role: Role) -> Self {
        let mut state = Self {
            role,
            draft: None,
            handles: 0,
            writers: 0,
            pages: None,
            saved: None,
        };
        state.saved = state.volume().and_then(|volume| volume.changes().last);
        state
    }

    /// `None` for a scratch file, and for a file that is not in use.
    pub(super) fn target(&self) -> Option<&Arc<Target>> {
        match &self.role {
            Role::Voxels { target, .. } => target.as_ref(),
            Role::Scratch { .. } => None,
        }
    }

    pub(super) fn folder(&self) -> Option<&Arc<ViewFolder>> {
        match &self.role {
            Role::Voxels { folder, .. } => Some(folder),
            Role::Scratch { .. } => None,
        }
    }

    pub(super) fn volume(&self) -> Option<&Arc<Volume>> {
        Some(&self.folder()?.dataset.volume)
    }

    /// Works out the voxels of the file at `path`, if need be. `None` for a scratch file.
    pub(super) fn resolve(&mut self, path: &str) -> Result<Option<Arc<Target>>> {
        if let Role::Voxels {
            folder,
            len,
            target: target @ None,
            ..
        } = &mut self.role
        {
            match folder.child(path.rsplit('/').next().unwrap_or_default())? {
                Child::File(found) if found.file.len() == *len => *target = Some(found),
                // The kernel answers this by looking the name up again.
                _ => fail!(Stale, "{path}: it has changed since it was looked up"),
            }
        }
        Ok(self.target().cloned())
    }

    /// Makes a scratch file the file of `target`.
    pub(super) fn become_file_of(&mut self, new: &Arc<Target>) {
        self.role = Role::of(new);
        if let Role::Voxels { target, .. } = &mut self.role {
            *target = Some(new.clone());
        }
    }

    /// Lets go of what only an open file needs.
    pub(super) fn shrink_if_unused(&mut self) {
        match (self.handles, &mut self.draft, &mut self.role) {
            (0, Some(draft), _) => draft.bytes.close_descriptor(),
            (0, None, Role::Voxels { target, .. }) => *target = None,
            _ => {}
        }
    }

    /// The draft, unless readers are to see the view's bytes in spite of it.
    pub(super) fn shown_draft(&self) -> Option<&Draft> {
        let draft = self.draft.as_deref()?;
        let is_hidden = match (&draft.save, &self.role) {
            // The save is over, although its RELEASE may come after the next read.
            (Save::Failed(_), _) => true,
            // It was only truncated and extended again.
            (Save::Invalid { flaw, .. }, Role::Voxels { len, .. }) => {
                *flaw == Flaw::Empty && draft.len() == *len
            }
            _ => self.must_show_the_view(),
        };
        (!is_hidden).then_some(draft)
    }

    /// Programs read such a file's voxels by another file's header, so the saver's own bytes would
    /// give them wrong voxels.
    fn must_show_the_view(&self) -> bool {
        let (Some(draft), Some(target)) = (&self.draft, self.target()) else {
            return false;
        };
        matches!(draft.save, Save::Journalled { has_holes: false }) && target.file.shares_header()
    }

    pub(super) fn len(&self) -> u64 {
        match (self.shown_draft(), &self.role) {
            (Some(draft), _) => draft.len(),
            (None, Role::Voxels { len, .. }) => *len,
            (None, Role::Scratch { .. }) => 0,
        }
    }

    pub(super) fn is_journalled(&self) -> bool {
        self.draft
            .as_ref()
            .is_some_and(|draft| draft.save.is_journalled())
    }

    pub(super) fn is_placeholder(&self) -> bool {
        (self.draft.as_ref()).is_some_and(|draft| draft.save.is_placeholder())
    }

    /// Whether the draft is journalled, and the file reads the same without it.
    pub(super) fn draft_adds_nothing(&self) -> bool {
        let (Some(draft), Some(target)) = (&self.draft, self.target()) else {
            return false;
        };
        let is_plain = target.file.is_raw() && target.file.extents(0..0).is_some();
        (is_plain && matches!(draft.save, Save::Journalled { .. })) || self.must_show_the_view()
    }

    /// What makes a file exist in an `out` folder before it has a record.
    pub(super) fn is_being_saved(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| {
            // On a shared mount, the handle that emptied it is not a writer yet.
            let is_open = self.writers > 0 || (self.handles > 0 && draft.len() == 0);
            draft.save.refusal().is_none() && (is_open || draft.save.expects_more())
        })
    }

    /// Whether this is still the file for `target`, which has its name.
    pub(super) fn shows(&self, target: &Target) -> bool {
        let Role::Voxels { folder, len, .. } = &self.role else {
            return false;
        };
        match &self.draft {
            // A save that takes several opens goes on although the dataset has grown.
            Some(_) if *len == target.file.len() => {
                folder.dataset.volume.is_same_dataset(target.volume())
            }
            Some(_) => folder.shows_the_same_as(&target.folder),
            None => *len == target.file.len() && folder.shows_the_same_as(&target.folder),
        }
    }

    pub(super) fn modified(&self) -> Option<SystemTime> {
        let changed = match self.folder() {
            // Snakemake fails a job whose input gets newer than its output, so the time of an `out`
            // file ignores other tiles.
            Some(folder) if folder.view.out_name().is_some() => self.saved,
            Some(folder) => folder.dataset.volume.changes().last,
            None => None,
        };
        changed.max(self.draft.as_ref().map(|draft| draft.modified))
    }

    /// How much longer `read` may be served from the file's pages.
    pub(super) fn life_of_pages(&self, volume: &Volume) -> Duration {
        match self.pages {
            Some(pages) if pages.changes == volume.changes().count => {
                volume.refresh().saturating_sub(pages.since.elapsed())
            }
            _ => Duration::ZERO,
        }
    }

    /// Notes that the kernel is about to be told to drop the pages.
    pub(super) fn drop_pages(&mut self, volume: &Volume) {
        self.pages = Some(Pages {
            changes: volume.changes().count,
            since: Instant::now(),
            are_dropped: false,
        });
    }

    /// For an `open`.
    pub(super) fn keeps_pages(&mut self, target: &Target) -> bool {
        if self.life_of_pages(target.volume()).is_zero() || target.file.reads_other_levels() {
            self.drop_pages(target.volume());
        }
        self.pages.is_some_and(|pages| pages.are_dropped)
    }

    /// Whether a mapping of the file may show pages that are out of date.
    pub(super) fn has_outdated_pages(&self, volume: &Volume) -> bool {
        self.pages.is_none_or(|pages| {
            let is_unchanged = pages.changes == volume.changes().count;
            let refreshes = if is_unchanged { REFRESHES_MAPPED } else { 1 };
            pages.since.elapsed() >= volume.refresh().saturating_mul(refreshes)
        })
    }

    /// For the RELEASE of a handle that was opened at `opened`.
    pub(super) fn note_release(&mut self, opened: Instant) {
        if let Some(pages) = &mut self.pages {
            pages.are_dropped |= opened >= pages.since;
        }
        self.handles -= 1;
        self.shrink_if_unused();
    }
}
