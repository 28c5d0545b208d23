//! Directory listings. A view's entries are computed from their number, so any size lists in
//! constant memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::file::Role;
use super::folder::{Child, Folder, ViewFolder};
use super::gaps::Gaps;
use super::names::{Names, UNSAVED};
use super::node::{Attributes, Body, Directory, Node, Place};
use super::open_files::HandleId;
use super::scratch::Worth;
use super::writers::Writers;
use crate::error::{Result, error};

/// Each entry with attributes becomes an inode that the kernel may keep for long.
const MOST_WITH_ATTRIBUTES: u64 = 200_000;

pub(crate) struct Listed<'a> {
    pub(crate) name: &'a str,
    pub(crate) is_directory: bool,
    /// Where the listing goes on after this entry.
    pub(crate) next: u64,
    /// If present, the entry counts as a lookup.
    pub(crate) attributes: Option<Attributes>,
}

#[derive(Default)]
pub(super) struct Listings {
    open: Mutex<HashMap<HandleId, Arc<Listing>>>,
    last_id: AtomicU64,
}

impl Listings {
    pub(super) fn add(&self, listing: Listing) -> HandleId {
        let id = HandleId(self.last_id.fetch_add(1, Relaxed) + 1);
        self.open.lock().insert(id, Arc::new(listing));
        id
    }

    pub(super) fn get(&self, id: HandleId) -> Result<Arc<Listing>> {
        let listing = self.open.lock().get(&id).cloned();
        listing.ok_or_else(|| error!(Stale, "the folder is not open"))
    }

    pub(super) fn remove(&self, id: HandleId) {
        self.open.lock().remove(&id);
    }
}

pub(super) struct Listing {
    directory: Arc<Node>,
    /// Names and whether they are folders. A view's own entries follow them.
    fixed: Vec<(String, bool)>,
    view: Option<Arc<ViewFolder>>,
    /// The size of each of the view's files and whether it is writable, if those are all alike.
    uniform: Option<(u64, bool)>,
    gaps: Gaps,
}

impl Listing {
    pub(super) fn open(names: &Names, directory: Arc<Node>) -> Result<Self> {
        let mut fixed = vec![(".".to_owned(), true), ("..".to_owned(), true)];
        let (mut view, path) = (None, directory.path());
        match directory.directory()? {
            Directory::Stored(_) => {
                let folder = names.folder(&directory)?;
                view = folder.view().cloned();
                if let Folder::Group(path) = &folder {
                    let children = names.mounted.source.children(path)?;
                    fixed.extend(children.into_iter().map(|name| (name, true)));
                } else {
                    fixed.push((".info.json".to_owned(), false));
                }
                fixed.extend(added_names(names, &path, view.is_some()));
            }
            Directory::Scratch { .. } => fixed.extend(added_names(names, &path, false)),
            Directory::Unsaved(folder) => {
                for (name, worth) in names.scratch.below(folder) {
                    if !name.contains('/') && matches!(worth, Worth::Stray | Worth::Folder) {
                        fixed.push((name, worth == Worth::Folder));
                    }
                }
            }
        }
        Ok(Self {
            directory,
            fixed,
            uniform: view.as_ref().and_then(uniform_files),
            view,
            gaps: Gaps::default(),
        })
    }

    /// Hands entries to `add`, from `offset` on, until it says that it had no room for one.
    pub(super) fn list(
        &self,
        names: &Names,
        writers: &Writers,
        offset: u64,
        wants_attributes: bool,
        add: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let fixed = self.fixed.len() as u64;
        let count = self.view.as_ref().map_or(0, |it| it.view.listed_count());
        let wants_attributes =
            wants_attributes && count <= MOST_WITH_ATTRIBUTES && !names.inodes.is_crowded();
        if offset == 0 {
            self.gaps.forget();
        }
        let (mut numbers, mut missed) = (offset..fixed.saturating_add(count), 0);
        while let Some(number) = numbers.next() {
            let view = self.view.as_ref().filter(|_| number >= fixed);
            let (name, is_directory) = match view {
                Some(folder) => folder.view.listed(number - fixed),
                None => self.fixed[number as usize].clone(),
            };
            let place = Place::within(&self.directory, &name);
            if !is_present(names, view, &name, &place.path)? {
                missed += 1;
                if let Some(folder) = view {
                    let (path, next) = (self.directory.path(), number + 1 - fixed);
                    numbers.start = fixed + self.gaps.skip(folder, &path, writers, next, missed)?;
                }
                continue;
            }
            missed = 0;
            let attributes = view
                .filter(|_| wants_attributes)
                .and_then(|folder| self.introduce(names, folder, &name, place));
            let is_full = add(Listed {
                name: &name,
                is_directory,
                next: number + 1,
                attributes,
            });
            if is_full {
                if let Some(attributes) = attributes {
                    names.inodes.forget(attributes.ino, 1);
                }
                break;
            }
        }
        Ok(())
    }

    /// Saves the kernel a lookup, where that is cheap and needs no waiting.
    fn introduce(
        &self,
        names: &Names,
        folder: &Arc<ViewFolder>,
        name: &str,
        place: Place,
    ) -> Option<Attributes> {
        let (len, is_writable) = self.uniform?;
        let role = Role::Voxels {
            folder: folder.clone(),
            len,
            is_writable,
            target: None,
        };
        let node = names.inodes.add(place, Body::file(role), None);
        let is_current = (node.file().ok()?.try_read()?.folder()?).shows_the_same_as(folder);
        is_current.then(|| names.introduce(&node, name))
    }
}

/// The scratch names and notes to list in the folder at `path`.
fn added_names(names: &Names, path: &str, holds_slices: bool) -> Vec<(String, bool)> {
    let (mut added, mut has_strays) = (Vec::new(), false);
    for (name, worth) in names.scratch.below(path) {
        // Importers take any other name in a slice folder for a slice.
        if !name.contains('/') && (!holds_slices || name.starts_with('.')) {
            added.push((name, worth == Worth::Folder));
        } else {
            has_strays |= holds_slices && worth == Worth::Stray;
        }
    }
    // Its users can only click their way to things.
    if names.is_shared() {
        let notes = names.reports.notes_in(path);
        added.extend(notes.into_iter().map(|name| (name, false)));
        if has_strays {
            added.push((UNSAVED.to_owned(), true));
        }
    }
    added
}

fn uniform_files(folder: &Arc<ViewFolder>) -> Option<(u64, bool)> {
    let len = folder.view.uniform_file_len()?;
    if folder.is_filtered() {
        return None;
    }
    let Ok(Child::File(first)) = folder.child(&folder.view.listed(0).0) else {
        return None;
    };
    let is_writable = folder.dataset.mounted.is_writable && first.check_writable().is_ok();
    Some((len, is_writable))
}

fn is_present(
    names: &Names,
    view: Option<&Arc<ViewFolder>>,
    name: &str,
    path: &str,
) -> Result<bool> {
    if names.scratch.is_hidden(path) {
        return Ok(false);
    }
    let Some(folder) = view.filter(|folder| folder.is_filtered()) else {
        return Ok(true);
    };
    if let Some(node) = names.inodes.named(path)
        && node.file().is_ok_and(|file| file.read().is_being_saved())
    {
        return Ok(true);
    }
    match folder.child(name)? {
        Child::File(target) => target.is_listed(),
        _ => Ok(true),
    }
}
