//! Directory listings. A view's entries are computed from their number, so any size lists in
//! constant memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::folder::{Child, Folder, ViewFolder};
use super::gaps::Gaps;
use super::names::is_being_saved;
use super::node::{Attributes, FileState, Ino, Node, Role};
use super::{HandleId, Tree};
use crate::error::{Result, error};
use crate::storage::join;

/// Each entry with attributes becomes an inode that the kernel may keep for long.
const MOST_WITH_ATTRIBUTES: u64 = 200_000;

pub(super) struct Listing {
    directory: Arc<Node>,
    /// Names and whether they are folders. A view's own entries follow them.
    names: Vec<(String, bool)>,
    view: Option<Arc<ViewFolder>>,
    /// The size of each of the view's files and whether it is writable, if those are all alike.
    uniform: Option<(u64, bool)>,
    gaps: Gaps,
}

pub(crate) struct Listed<'a> {
    pub(crate) name: &'a str,
    pub(crate) is_directory: bool,
    /// Where the listing goes on after this entry.
    pub(crate) next: u64,
    /// If present, the entry counts as a lookup.
    pub(crate) attributes: Option<Attributes>,
}

impl Tree {
    pub(crate) fn open_directory(&self, ino: Ino) -> Result<HandleId> {
        let directory = self.node(ino)?;
        let folder = self
            .folder(&directory)
            .inspect_err(|error| self.engine.report(error))?;
        let mut names = vec![(".".to_owned(), true), ("..".to_owned(), true)];
        let view = if let Folder::View(view) = &folder {
            Some(view.clone())
        } else {
            None
        };
        match &folder {
            Folder::Group(path) => {
                let children = self
                    .source
                    .children(path)
                    .inspect_err(|error| self.engine.report(error))?;
                names.extend(children.into_iter().map(|name| (name, true)));
            }
            _ => names.push((".info.json".to_owned(), false)),
        }
        // Importers take any other name in a slice folder for a slice.
        let is_shown =
            |name: &&str| !name.contains('/') && (view.is_none() || name.starts_with('.'));
        let prefix = join(&directory.path(), "-");
        let prefix = &prefix[..prefix.len() - 1];
        let scratch: Vec<_> = self.names.lock().scratch.keys().cloned().collect();
        names.extend(
            scratch
                .iter()
                .filter_map(|path| path.strip_prefix(prefix))
                .filter(is_shown)
                .map(|name| (name.to_owned(), false)),
        );
        let uniform = view
            .as_ref()
            .filter(|view| !view.is_filtered())
            .and_then(|view| {
                let len = view.view.uniform_file_len()?;
                let Ok(Some(Child::File(first))) = self.child(&folder, &view.view.listed(0).0)
                else {
                    return None;
                };
                Some((len, self.is_writable() && first.check_writable().is_ok()))
            });
        let handle = HandleId(self.next_handle.fetch_add(1, Relaxed));
        self.listings.lock().insert(
            handle,
            Arc::new(Listing {
                directory,
                names,
                view,
                uniform,
                gaps: Gaps::default(),
            }),
        );
        Ok(handle)
    }

    pub(crate) fn release_directory(&self, handle: HandleId) {
        self.listings.lock().remove(&handle);
    }

    /// Hands entries to `add`, from `offset` on, until it says that it had no room for one.
    pub(crate) fn list(
        &self,
        handle: HandleId,
        offset: u64,
        wants_attributes: bool,
        add: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let listing = self
            .listings
            .lock()
            .get(&handle)
            .cloned()
            .ok_or_else(|| error!(Stale, "the folder is not open"))?;
        let (parent, fixed) = (listing.directory.path(), listing.names.len() as u64);
        let count = listing
            .view
            .as_ref()
            .map_or(0, |folder| folder.view.listed_count());
        if offset == 0 {
            listing.gaps.forget();
        }
        let (mut numbers, mut missed) = (offset..fixed.saturating_add(count), 0);
        while let Some(number) = numbers.next() {
            let view = listing.view.as_ref().filter(|_| number >= fixed);
            let (name, is_directory) = view.map_or_else(
                || listing.names[number as usize].clone(),
                |folder| folder.view.listed(number - fixed),
            );
            let path = join(&parent, &name);
            if self.names.lock().hidden.contains(&*path)
                || !view.map_or(Ok(true), |folder| self.is_present(folder, &name, &path))?
            {
                missed += 1;
                if let Some(folder) = view {
                    numbers.start = fixed
                        + self.after_gap(
                            folder,
                            &parent,
                            &listing.gaps,
                            number + 1 - fixed,
                            missed,
                        )?;
                }
                continue;
            }
            missed = 0;
            let uniform = view
                .zip(listing.uniform)
                .filter(|_| wants_attributes && count <= MOST_WITH_ATTRIBUTES);
            let attributes = uniform.and_then(|(folder, (len, is_writable))| {
                let body = FileState::body(Role::Listed {
                    folder: folder.clone(),
                    len,
                    is_writable,
                });
                let node = self.inodes.lock().add(&path, body, None);
                let is_current = node
                    .file()
                    .ok()?
                    .try_read()?
                    .folder()?
                    .shows_the_same_as(folder);
                is_current.then(|| self.introduce(&node))
            });
            if add(Listed {
                name: &name,
                is_directory,
                next: number + 1,
                attributes,
            }) {
                attributes.inspect(|attributes| self.forget(attributes.ino, 1));
                break;
            }
        }
        Ok(())
    }

    fn is_present(&self, folder: &Arc<ViewFolder>, name: &str, path: &str) -> Result<bool> {
        if !folder.is_filtered() {
            return Ok(true);
        }
        let node = self.inodes.lock().named(path);
        if node.is_some_and(|node| node.file().is_ok_and(|state| is_being_saved(&state.read()))) {
            return Ok(true);
        }
        match self.child(&Folder::View(folder.clone()), name)? {
            Some(Child::File(target)) => target.is_listed(),
            _ => Ok(true),
        }
    }
}
