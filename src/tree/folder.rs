//! What the source and the views put in each folder. Nothing here knows of inodes or drafts.

use std::sync::Arc;
use std::time::Duration;

use super::dataset::{Dataset, Mounted};
use super::target::Target;
use crate::error::{Error, Kind, Result, error, fail};
use crate::format::{self, Array};
use crate::index::Sieve;
use crate::storage::join;
use crate::view::{Entry, View, Voxels};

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
    pub(crate) dataset: Arc<Dataset>,
    pub(crate) view: View,
    /// Why this process may not write a dataset that could otherwise be written.
    pub(super) write_refusal: Option<Arc<str>>,
    /// False below the dataset's own folder.
    is_top: bool,
}

/// What a name in a folder stands for.
pub(super) enum Child {
    Folder(Folder),
    Info,
    Text(Vec<u8>),
    File(Arc<Target>),
    /// It reads as a view or a slice, but the dataset has no such thing.
    Impossible(Error),
    /// The name is free for a scratch file.
    Unknown,
}

impl Folder {
    pub(super) fn root(mounted: &Arc<Mounted>) -> Result<Self> {
        let gone = || error!(NotFound, "{}: the store is gone", mounted.source.address());
        Self::open(mounted, "")?.ok_or_else(gone)
    }

    /// The group or dataset at `path` in the source.
    fn open(mounted: &Arc<Mounted>, path: &str) -> Result<Option<Self>> {
        Ok(mounted.source.node(path)?.map(|node| match node {
            format::Node::Group => Self::Group(path.into()),
            format::Node::Broken(error) => Self::Broken(error),
            format::Node::Array(array) => {
                match ViewFolder::of(Dataset::open(mounted, path, array)) {
                    Ok(folder) => Self::View(Arc::new(folder)),
                    Err(error) => {
                        mounted.engine.report(&error);
                        Self::Broken(error)
                    }
                }
            }
        }))
    }

    pub(super) fn child(&self, mounted: &Arc<Mounted>, name: &str) -> Result<Child> {
        match self {
            Self::Group(_) if name.starts_with('.') => Ok(Child::Unknown),
            Self::Group(path) => {
                let folder = Self::open(mounted, &join(path, name))?;
                Ok(folder.map_or(Child::Unknown, Child::Folder))
            }
            Self::Broken(_) if name == ".info.json" => Ok(Child::Info),
            Self::Broken(_) => Ok(Child::Unknown),
            Self::View(folder) => folder.child(name),
        }
    }

    pub(super) fn view(&self) -> Option<&Arc<ViewFolder>> {
        match self {
            Self::View(folder) => Some(folder),
            Self::Group(_) | Self::Broken(_) => None,
        }
    }
}

impl ViewFolder {
    fn of(dataset: Arc<Dataset>) -> Result<Self> {
        let array = &dataset.array;
        let mut write_refusal = None;
        if dataset.mounted.is_writable && array.read_only_reason().is_none() {
            write_refusal = array.storage().write_refusal(array.directory());
        }
        Ok(Self {
            view: dataset.view()?,
            write_refusal: write_refusal.map(Arc::from),
            dataset,
            is_top: true,
        })
    }

    pub(super) fn child(self: &Arc<Self>, name: &str) -> Result<Child> {
        let is_about_the_name = |error: &Error| {
            use Kind::{Invalid, NotFound, ReadOnly, TooLarge, Unsupported, Usage};
            matches!(
                error.kind(),
                Invalid | NotFound | ReadOnly | TooLarge | Unsupported | Usage
            )
        };
        Ok(match self.view.lookup(name, &self.voxels()) {
            Err(error) if is_about_the_name(&error) => Child::Impossible(error),
            Err(error) => return Err(error),
            Ok(Some(Entry::Info)) => Child::Info,
            Ok(Some(Entry::Text(text))) => Child::Text(text),
            Ok(Some(Entry::File(file))) => Child::File(Target::new(self.clone(), file)),
            Ok(Some(Entry::Folder(view))) => Child::Folder(Folder::View(Arc::new(Self {
                dataset: self.dataset.clone(),
                view,
                write_refusal: self.write_refusal.clone(),
                is_top: false,
            }))),
            Ok(None) => self.inner_array(name)?,
        })
    }

    /// A ragged array keeps the sizes of its samples in an array inside it.
    fn inner_array(&self, name: &str) -> Result<Child> {
        let dataset = &self.dataset;
        let is_ragged = dataset.array.description().sample_rank.is_some();
        if !self.is_top || !is_ragged || name.starts_with('.') {
            return Ok(Child::Unknown);
        }
        match Folder::open(&dataset.mounted, &join(&dataset.path, name))? {
            Some(inner @ Folder::View(_)) => Ok(Child::Folder(inner)),
            _ => Ok(Child::Unknown),
        }
    }

    /// Whether the dataset still has the shape and axes that the view was made from.
    pub(super) fn is_current(&self) -> bool {
        let Dataset { volume, array, .. } = &*self.dataset;
        if volume.check_metadata().is_err() || volume.has_grown() {
            return false;
        }
        let latest = volume.latest_array(Duration::MAX);
        latest.is_ok_and(|latest| are_shown_alike(&*latest, &**array))
    }

    pub(super) fn shows_the_same_as(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.dataset, &other.dataset);
        Arc::ptr_eq(&ours.volume, &theirs.volume)
            && are_shown_alike(&*ours.array, &*theirs.array)
            && self.write_refusal == other.write_refusal
    }

    /// Of the dataset. A view of it may still be read-only.
    pub(super) fn check_writable(&self) -> Result<()> {
        self.dataset.volume.check_writable()?;
        if let Some(reason) = &self.write_refusal {
            let address = self.dataset.array.address();
            fail!(ReadOnly, "{address}: it is read-only: {reason}");
        }
        Ok(())
    }

    /// Whether files exist here only by what has been saved.
    pub(super) fn is_filtered(&self) -> bool {
        self.view.out_name().or(self.view.ready_name()).is_some()
    }

    /// Whether a file is ready and, if `only_unsaved`, not yet saved under its `out`.
    pub(crate) fn is_job(self: &Arc<Self>, name: &str, only_unsaved: bool) -> Result<bool> {
        if !only_unsaved && self.view.ready_name().is_none() {
            return Ok(true);
        }
        match self.child(name)? {
            Child::File(target) => Ok(!(only_unsaved && target.is_saved()?) && target.is_ready()?),
            Child::Impossible(error) => Err(error),
            _ => Ok(true),
        }
    }

    pub(crate) fn voxels(&self) -> impl Voxels {
        self.dataset.voxels(None)
    }

    /// The cells that the records of `out_{name}` touch. `None` if it is quicker to try every cell.
    pub(crate) fn recorded_cells(&self, name: &str) -> Result<Option<Sieve>> {
        /// Reading all records is not worth it for a folder of fewer tiles than this.
        const FEWEST_TILES: u64 = 4096;
        let cells = self.view.tiling().cells();
        if cells.count() < FEWEST_TILES {
            return Ok(None);
        }
        let mut sieve = Sieve::new(cells);
        self.dataset.volume.records(name).for_each(|saved| {
            for part in self.view.cells_touching(saved).iter() {
                sieve.add(part);
            }
        })?;
        Ok(Some(sieve))
    }
}

/// Whether two readings of one dataset's metadata give the same headers.
fn are_shown_alike(one: &dyn Array, other: &dyn Array) -> bool {
    let (one, other) = (one.description(), other.description());
    one.axes == other.axes && one.channels == other.channels
}

/// Only the datasets can tell a misspelt keyword from an axis, so `--view` must suit one of the
/// first few.
pub(super) fn check_view(mounted: &Arc<Mounted>) -> Result<()> {
    let (mut waiting, mut refusal) = (vec![String::new()], None);
    for _ in 0..MOST_TRIED {
        let Some(path) = waiting.pop() else { break };
        match mounted.source.node(&path)? {
            Some(format::Node::Group) => {
                let children = mounted.source.children(&path)?;
                waiting.extend(children.iter().rev().map(|name| join(&path, name)));
            }
            Some(format::Node::Array(array)) => match Dataset::open(mounted, &path, array).view() {
                Ok(_) => return Ok(()),
                Err(error) => refusal = refusal.or(Some(error)),
            },
            _ => {}
        }
    }
    refusal.map_or(Ok(()), Err)
}
