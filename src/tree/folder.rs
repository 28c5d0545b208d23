//! What a directory shows, and finding the things in it by name.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::Tree;
use super::dataset::Dataset;
use super::node::{Directory, Node};
use crate::error::{Error, Kind, Result, error, fail};
use crate::format::{self, Array};
use crate::index::{Lattice, Selection};
use crate::storage::{briefly, join};
use crate::view::{Entry, View, VoxelFile, Voxels};
use crate::volume::{Loans, Reading, Volume};

/// The groups and datasets that are opened at mount to check `--view`.
const MOST_TRIED: usize = 64;

#[derive(Clone)]
pub(crate) enum Folder {
    /// With its path in the source.
    Group(Arc<str>),
    /// A dataset that cannot be opened.
    Broken(Error),
    View(Arc<ViewFolder>),
}

/// A dataset, or a view of one.
pub(crate) struct ViewFolder {
    pub(crate) volume: Arc<Volume>,
    /// The reading of the metadata that `view` was made from.
    pub(crate) array: Arc<dyn Array>,
    pub(crate) view: View,
    pub(crate) dataset: Arc<Dataset>,
    /// False below the dataset's own folder.
    is_top: bool,
}

impl ViewFolder {
    fn is_current(&self) -> bool {
        let latest = self
            .volume
            .check_metadata()
            .and_then(|()| self.volume.latest_array(Duration::MAX));
        latest.is_ok_and(|latest| latest.description().axes == self.array.description().axes)
            && !self.volume.has_grown()
    }

    pub(super) fn shows_the_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.volume, &other.volume)
            && self.array.description().axes == other.array.description().axes
    }

    /// Whether files exist here only by what has been saved.
    pub(super) fn is_filtered(&self) -> bool {
        self.view.out_name().or(self.view.ready_name()).is_some()
    }

    pub(crate) fn voxels(&self) -> impl Voxels {
        self.dataset.voxels(None)
    }
}

/// The voxels that a file's name stands for.
pub(super) struct Target {
    pub(super) folder: Arc<ViewFolder>,
    pub(super) file: VoxelFile,
    source: Selection,
    pub(super) core: Lattice,
    /// The last save under this name, or else the dataset's last change before the name was looked up.
    saved: Mutex<Option<SystemTime>>,
}

impl Target {
    pub(super) fn volume(&self) -> &Arc<Volume> {
        &self.folder.volume
    }

    pub(super) fn read(&self, offset: u64, out: &mut [u8], is_sequential: bool) -> Result<()> {
        let reading = Some(Reading {
            file: &self.source,
            abandoned: None,
            is_sequential,
        });
        let voxels = self.folder.dataset.voxels(reading);
        self.file.read(offset, out, &voxels)
    }

    /// As [`Self::read`], but where the file shows voxels as they are stored, parts may be left to `loans`.
    pub(super) fn read_or_lend(
        &self,
        offset: u64,
        out: &mut [u8],
        is_sequential: bool,
        loans: &mut Loans,
    ) -> Result<()> {
        let Some(voxels) = self.file.plain_range() else {
            return self.read(offset, out, is_sequential);
        };
        let (first, item_size) = (voxels.start, self.file.item_size());
        let [start, end] = [offset, offset + out.len() as u64].map(|at| at.saturating_sub(first));
        let is_whole_voxels =
            start < end && start.is_multiple_of(item_size) && end.is_multiple_of(item_size);
        let Some(extents) = is_whole_voxels
            .then(|| self.file.extents(start..end))
            .flatten()
        else {
            return self.read(offset, out, is_sequential);
        };
        self.read(
            offset,
            &mut out[..first.saturating_sub(offset) as usize],
            is_sequential,
        )?;
        for (selection, at) in extents {
            loans.offset = (first + at - offset) as usize;
            let out = &mut out[loans.offset..][..(selection.count() * item_size) as usize];
            self.volume().read_part(
                &selection,
                out,
                Some(Reading {
                    file: &self.source,
                    abandoned: None,
                    is_sequential,
                }),
                Some(loans),
            )?;
        }
        Ok(())
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        self.volume()
            .check_writable()
            .and_then(|()| self.file.check_writable())
    }

    pub(super) fn note_saved(&self) {
        *self.saved.lock() = Some(SystemTime::now());
    }

    /// Snakemake fails a job whose input gets newer than its output, so an `out` file's time ignores other tiles.
    pub(super) fn changed(&self) -> Option<SystemTime> {
        if self.folder.view.out_name().is_some() {
            *self.saved.lock()
        } else {
            self.volume().changes().last
        }
    }

    /// Whether a write to one can change what the other shows.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.volume().is_same_dataset(other.volume()) && self.core.intersect(&other.core).is_some()
    }

    /// False for what an `out` folder has not saved, and for what a `ready` folder still waits for.
    pub(super) fn is_listed(&self) -> Result<bool> {
        Ok(self.is_saved()? && self.is_ready()?)
    }

    fn is_saved(&self) -> Result<bool> {
        self.folder.view.out_name().map_or(Ok(true), |name| {
            self.volume().records(name).covers(self.file.saved_box())
        })
    }

    fn is_ready(&self) -> Result<bool> {
        self.folder.view.ready_name().map_or(Ok(true), |name| {
            self.volume().records(name).covers(&self.file.needed())
        })
    }
}

pub(super) enum Child {
    Folder(Folder),
    Info,
    File(Arc<Target>),
}

impl Tree {
    pub(super) fn open_root(&self) -> Result<Folder> {
        let root = self.reopen_root()?;
        if matches!(root, Folder::Group(_)) && View::may_be_misspelt(&self.mounted.terms) {
            self.check_view()?;
        }
        Ok(root)
    }

    /// Only the datasets can tell a misspelt keyword from an axis, so `--view` must suit one of the first few.
    fn check_view(&self) -> Result<()> {
        let (mut waiting, mut refusal) = (vec![String::new()], None);
        for _ in 0..MOST_TRIED {
            let Some(path) = waiting.pop() else { break };
            match self.source.node(&path)? {
                Some(format::Node::Group) => waiting.extend(
                    self.source
                        .children(&path)?
                        .iter()
                        .rev()
                        .map(|name| join(&path, name)),
                ),
                Some(format::Node::Array(array)) => {
                    match Dataset::open(&self.mounted, &path, array).view() {
                        Ok(_) => return Ok(()),
                        Err(error) => refusal = refusal.or(Some(error)),
                    }
                }
                _ => {}
            }
        }
        refusal.map_or(Ok(()), Err)
    }

    fn reopen_root(&self) -> Result<Folder> {
        self.open_folder("")?
            .ok_or_else(|| error!(NotFound, "{}: the store is gone", self.source.address()))
    }

    fn open_folder(&self, path: &str) -> Result<Option<Folder>> {
        Ok(self.source.node(path)?.map(|node| match node {
            format::Node::Group => Folder::Group(path.into()),
            format::Node::Broken(error) => Folder::Broken(error),
            format::Node::Array(array) => {
                let dataset = Dataset::open(&self.mounted, path, array);
                match dataset.view() {
                    Ok(view) => Folder::View(Arc::new(ViewFolder {
                        volume: dataset.volume.clone(),
                        array: dataset.array.clone(),
                        view,
                        dataset,
                        is_top: true,
                    })),
                    Err(error) => {
                        self.engine.report(&error);
                        Folder::Broken(error)
                    }
                }
            }
        }))
    }

    /// `None` leaves the name free for a scratch file. A name that cannot be served is `NotFound`.
    pub(super) fn child(&self, folder: &Folder, name: &str) -> Result<Option<Child>> {
        let parent = match folder {
            Folder::Group(_) if name.starts_with('.') => return Ok(None),
            Folder::Group(path) => {
                return Ok(self.open_folder(&join(path, name))?.map(Child::Folder));
            }
            Folder::Broken(_) => return Ok((name == ".info.json").then_some(Child::Info)),
            Folder::View(parent) => parent,
        };
        let unservable = |error: Error| match error.kind() {
            Kind::Invalid | Kind::Usage | Kind::Unsupported | Kind::ReadOnly | Kind::TooLarge => {
                error.with_kind(Kind::NotFound)
            }
            _ => error,
        };
        Ok(
            match parent
                .view
                .lookup(name, &parent.voxels())
                .map_err(unservable)?
            {
                Some(Entry::Info | Entry::Text(_)) => Some(Child::Info),
                Some(Entry::File(file)) => Some(Child::File(Arc::new(Target {
                    folder: parent.clone(),
                    source: file.source(),
                    core: file.core(),
                    saved: parent.volume.changes().last.into(),
                    file,
                }))),
                Some(Entry::Folder(view)) => {
                    let folder = ViewFolder {
                        volume: parent.volume.clone(),
                        array: parent.array.clone(),
                        view,
                        dataset: parent.dataset.clone(),
                        is_top: false,
                    };
                    Some(Child::Folder(Folder::View(Arc::new(folder))))
                }
                // A ragged array keeps the sizes of its samples in an array inside it.
                None => {
                    match parent.is_top.then_some(&parent.dataset.path).filter(|_| {
                        parent.array.description().sample_rank.is_some() && !name.starts_with('.')
                    }) {
                        Some(path) => self
                            .open_folder(&join(path, name))?
                            .filter(|inner| matches!(inner, Folder::View(_)))
                            .map(Child::Folder),
                        None => None,
                    }
                }
            },
        )
    }

    /// What a directory shows now. It keeps its inode when the store changes under it.
    pub(super) fn folder(&self, node: &Node) -> Result<Folder> {
        let Directory { parent, shown } = node.directory()?;
        let (folder, checked) = shown.lock().clone();
        let is_current = match &folder {
            Folder::View(folder) => folder.is_current(),
            _ => checked.elapsed() < self.engine.refresh(self.source.is_remote()),
        };
        if is_current {
            return Ok(folder);
        }
        let path = node.path();
        let reopen = || match parent {
            None => self.reopen_root(),
            Some(parent) => match self.child(
                &self.folder(parent)?,
                path.rsplit('/').next().unwrap_or_default(),
            )? {
                Some(Child::Folder(folder)) => Ok(folder),
                _ => fail!(NotFound, "{path}: it is gone from the store"),
            },
        };
        let folder = match folder {
            // While a server is down, the datasets below must still be reached to save into the journal.
            Folder::Group(_) if self.source.is_remote() => match briefly(reopen) {
                Err(error) if error.kind() == Kind::Io => folder,
                reopened => reopened?,
            },
            _ => reopen()?,
        };
        *shown.lock() = (folder.clone(), Instant::now());
        Ok(folder)
    }

    /// Follows a whole path, and explains a name that is not there.
    pub(crate) fn walk(&self, path: &str) -> Result<super::Ino> {
        let mut ino = super::Ino::ROOT;
        for name in path.split('/').filter(|name| !["", "."].contains(name)) {
            let folder = self
                .folder(&*self.node(ino)?)
                .map_err(|error| error.within(path))?;
            ino = match (self.lookup(ino, name)?, folder) {
                (Some(found), _) => found.ino,
                (None, Folder::Broken(error)) => return Err(error),
                (None, Folder::Group(_)) => {
                    fail!(
                        NotFound,
                        "{path}: there is no '{name}'; `slicefs info` lists the datasets"
                    )
                }
                (None, folder) if self.child(&folder, name)?.is_some() => {
                    fail!(
                        NotFound,
                        "{path}: it has not been saved yet, or is not ready"
                    )
                }
                (None, Folder::View(folder)) => {
                    return Err(folder.view.explain_unknown(name).within(path));
                }
            };
        }
        Ok(ino)
    }

    /// Whether a file of `folder` is ready and, if `only_unsaved`, not yet saved under its `out`.
    pub(crate) fn is_job(
        &self,
        folder: &Arc<ViewFolder>,
        name: &str,
        only_unsaved: bool,
    ) -> Result<bool> {
        let depends_on_records = only_unsaved || folder.view.ready_name().is_some();
        match depends_on_records
            .then(|| self.child(&Folder::View(folder.clone()), name))
            .transpose()?
            .flatten()
        {
            Some(Child::File(target)) => {
                Ok(!(only_unsaved && target.is_saved()?) && target.is_ready()?)
            }
            _ => Ok(true),
        }
    }

    pub(crate) fn folder_at(&self, path: &str) -> Result<Folder> {
        self.folder(&*self.node(self.walk(path)?)?)
    }
}
