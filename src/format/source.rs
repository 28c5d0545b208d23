//! Finds the groups and datasets under what the user named. Nothing is read until it is asked for.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::create::IMPORT_RECORD;
use super::metadata::is_within;
use super::{Array, amended, hub, n5, precomputed, webknossos, wkw, zarr};
use crate::error::{Error, Kind, Result, error, fail};
use crate::limits::MAX_NESTING;
use crate::storage::{self, Storage, ZipStorage, join};

/// The files that show a directory to be part of a store.
const MARKERS: [&str; 8] = [
    "zarr.json",
    ".zarray",
    ".zgroup",
    "attributes.json",
    "info",
    "info.json",
    "header.wkw",
    "datasource-properties.json",
];
const ZIP_ENDINGS: [&str; 2] = [".zip", ".ozx"];
/// Zip files with these endings are listed without a look inside.
const STORE_ZIP_ENDINGS: [&str; 3] = [".zarr.zip", ".n5.zip", ".ozx"];

pub(crate) enum Node {
    Group,
    Array(Arc<dyn Array>),
    /// A dataset that cannot be opened.
    Broken(Error),
}

/// A child that a group's metadata names. It need not lie in the group's directory.
#[derive(Clone, Debug)]
pub(super) struct Member {
    pub(super) name: String,
    pub(super) key: String,
    /// It lies outside the store, and so must not be written.
    pub(super) outside: bool,
}

/// A store, a group, a dataset or a plain folder of them. Paths are relative to it; `""` is itself.
#[derive(Clone)]
pub(crate) struct Source {
    root: Place,
    /// By address, since a zip's directory is slow to read.
    zips: Memo<Arc<dyn Storage>>,
    /// By the address of a group, as of the last look at it. Saves asking every ancestor of a path.
    members: Memo<Arc<[Member]>>,
}

type Memo<T> = Arc<Mutex<LruCache<String, T>>>;

#[derive(Clone)]
struct Place {
    storage: Arc<dyn Storage>,
    key: String,
    in_zip: bool,
    outside: bool,
    /// Its group's metadata says that it exists.
    is_member: bool,
}

/// The dataset at a place, in whichever format claims it.
fn open_dataset(place: &Place) -> Result<Option<Node>> {
    let Place { storage, key, .. } = place;
    let open_array = |key: &str| {
        Ok(
            if let Some(Node::Array(array)) = open_stored(storage, key)? {
                Some(array)
            } else {
                None
            },
        )
    };
    match webknossos::open(storage, key, open_array)? {
        Some(array) => Ok(Some(Node::Array(array))),
        None => open_stored(storage, key),
    }
}

fn open_stored(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Node>> {
    if let Some(node) = zarr::open(storage, key)? {
        return Ok(Some(node));
    }
    let others = [
        n5::open,
        hub::open,
        |storage: &_, key: &_| wkw::open(storage, key, None),
        precomputed::open,
    ];
    others
        .into_iter()
        .find_map(|open| open(storage, key).transpose())
        .map(|array| array.map(Node::Array))
        .transpose()
}

/// The members of the group at a place, if its metadata names them.
fn read_members(place: &Place) -> Result<Option<Vec<Member>>> {
    let (storage, key) = (&*place.storage, &place.key);
    // These two formats follow their own paths when a member is opened.
    for members in [webknossos::members, precomputed::members] {
        if let Some(names) = members(storage, key)? {
            return Ok(Some(
                names
                    .into_iter()
                    .map(|name| Member {
                        key: join(key, &name),
                        name,
                        outside: false,
                    })
                    .collect(),
            ));
        }
    }
    hub::members(storage, key)
}

impl Source {
    /// Fails if there is no such place, or no store in it.
    pub(crate) fn open(text: &str) -> Result<Self> {
        let (storage, key) = storage::open(text)?;
        let mut source = Self::at(storage, key.clone());
        for end in key
            .match_indices('/')
            .map(|(end, _)| end)
            .chain([key.len()])
        {
            if let Some(zip) = source.enter_zip(&source.root.at(key[..end].to_owned()))? {
                source.root = zip.at(key[end..].trim_start_matches('/').to_owned());
                break;
            }
        }
        let Place { storage, key, .. } = &source.root;
        let address = source.address();
        if !storage.is_remote() && !storage.is_directory(key)? && storage.stat(key)?.is_some() {
            fail!(
                Invalid,
                "{address}: this is a file; give the folder of a store, or convert images with `slicefs import`"
            );
        }
        source.root.check_imported()?;
        let is_unclaimed = match open_dataset(&source.root) {
            // A server that is down would be waited for again.
            Err(error) if error.kind() == Kind::Io && storage.is_remote() => return Err(error),
            node => matches!(node, Ok(None)),
        };
        if is_unclaimed && !source.root.holds_store()? {
            if !storage.is_directory(key)? {
                fail!(
                    NotFound,
                    "{address}: there is no such store or folder; check the path"
                );
            }
            fail!(
                NotFound,
                "{address}: no Zarr, N5, WKW, precomputed or Hub store was found here; \
                 check the path, or convert images with `slicefs import`"
            );
        }
        Ok(source)
    }

    pub(crate) fn at(storage: Arc<dyn Storage>, key: String) -> Self {
        fn memo<T>(entries: usize) -> Memo<T> {
            Arc::new(Mutex::new(LruCache::new(
                NonZeroUsize::MIN.saturating_add(entries),
            )))
        }
        Self {
            root: Place {
                storage,
                key,
                in_zip: false,
                outside: false,
                is_member: false,
            },
            zips: memo(16),
            members: memo(1024),
        }
    }

    /// [`Self::open`] finds the same place by it.
    pub(crate) fn address(&self) -> String {
        self.root.address()
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.root.storage.is_remote()
    }

    pub(crate) fn read_only_reason(&self) -> Option<&'static str> {
        self.root.storage.read_only_reason()
    }

    /// Reads metadata afresh. An array has passed the limits. `Err` is trouble that may pass.
    pub(crate) fn node(&self, path: &str) -> Result<Option<Node>> {
        let Some(place) = self.find(path)? else {
            return Ok(None);
        };
        if path.split('/').count() > MAX_NESTING {
            let error = error!(
                Unsupported,
                "it is nested over the limit of {MAX_NESTING} groups; mount one further in"
            );
            return Ok(Some(Node::Broken(error.within(place.address()))));
        }
        match self.examine(&place) {
            Err(error) if matches!(error.kind(), Kind::Io | Kind::Conflict | Kind::Busy) => {
                Err(error)
            }
            Err(error) if place.has_marked_child() => {
                log::warn!("{error} (the folder is shown as a plain one)");
                Ok(Some(Node::Group))
            }
            Err(error) => Ok(Some(Node::Broken(error))),
            node => node,
        }
    }

    /// The names in a group, sorted, without dotfiles and stray files.
    pub(crate) fn children(&self, path: &str) -> Result<Vec<String>> {
        let Some(place) = self.find(path)? else {
            return Ok(Vec::new());
        };
        let members = self.refresh_members(&place).unwrap_or_default();
        let mut names: BTreeSet<_> = members.iter().map(|member| member.name.clone()).collect();
        if names.is_empty() {
            match place.storage.list(&place.key) {
                Ok(entries) => names.extend(entries.into_iter().filter_map(|entry| {
                    let child = place.child(&entry.name);
                    let is_shown = if entry.is_directory {
                        !child.loops()
                    } else {
                        self.is_zipped_store(&child)
                    };
                    is_shown.then_some(entry.name)
                })),
                Err(error) if error.kind() == Kind::Unsupported => {
                    names = place.named_children()?
                }
                Err(error) => return Err(error),
            }
        }
        Ok(names
            .into_iter()
            .filter(|name| is_plain_name(name))
            .collect())
    }

    fn find(&self, path: &str) -> Result<Option<Place>> {
        let mut place = self.root.clone();
        for name in path.split('/').filter(|name| !name.is_empty()) {
            if !is_plain_name(name) {
                return Ok(None);
            }
            let known = self.members.lock().get(&place.address()).cloned();
            let members = match known.map_or_else(|| self.refresh_members(&place), Ok) {
                Err(error) if error.kind() == Kind::Io => return Err(error),
                members => members.unwrap_or_default(),
            };
            place = match members.iter().find(|member| member.name == name) {
                Some(member) => Place {
                    outside: place.outside || member.outside,
                    is_member: true,
                    ..place.at(member.key.clone())
                },
                None => place.child(name),
            };
            place = self.enter_zip(&place)?.unwrap_or(place);
        }
        Ok(Some(place))
    }

    fn examine(&self, place: &Place) -> Result<Option<Node>> {
        let node = open_dataset(place)?;
        if let Some(Node::Array(array)) = &node {
            array
                .description()
                .check_limits()
                .map_err(|error| error.within(place.address()))?;
            let is_outside =
                place.outside || !(place.in_zip || is_within(&place.key, &self.root.key));
            return Ok(if is_outside {
                Some(Node::Array(amended::outside(array.clone())))
            } else {
                node
            });
        }
        if node.is_none() {
            place.check_imported()?;
        }
        let is_group = !self.refresh_members(place)?.is_empty()
            || node.is_some()
            || place.storage.is_directory(&place.key)?;
        if place.is_member && !is_group {
            fail!(
                NotFound,
                "{}: its group's metadata names it, but it is missing; restore it",
                place.address()
            );
        }
        Ok(is_group.then_some(Node::Group))
    }

    fn refresh_members(&self, place: &Place) -> Result<Arc<[Member]>> {
        let members: Arc<[Member]> = read_members(place)?.unwrap_or_default().into();
        self.members.lock().put(place.address(), members.clone());
        Ok(members)
    }

    /// The root of the zip file at `place`, if it is one.
    fn enter_zip(&self, place: &Place) -> Result<Option<Place>> {
        if place.in_zip
            || !ends_with_any(&place.key, &ZIP_ENDINGS)
            || place.storage.stat(&place.key)?.is_none()
        {
            return Ok(None);
        }
        let open = || {
            Arc::new(ZipStorage::new(place.storage.clone(), place.key.clone())) as Arc<dyn Storage>
        };
        let storage = self
            .zips
            .lock()
            .get_or_insert(place.address(), open)
            .clone();
        Ok(Some(Place {
            storage,
            key: String::new(),
            in_zip: true,
            ..*place
        }))
    }

    fn is_zipped_store(&self, file: &Place) -> bool {
        let Ok(Some(zip)) = self.enter_zip(file) else {
            return false;
        };
        ends_with_any(&file.key, &STORE_ZIP_ENDINGS) || zip.holds_store().unwrap_or(false)
    }
}

impl Place {
    fn at(&self, key: String) -> Self {
        Self {
            key,
            storage: self.storage.clone(),
            is_member: false,
            ..*self
        }
    }

    fn child(&self, name: &str) -> Self {
        self.at(join(&self.key, name))
    }

    fn address(&self) -> String {
        self.storage.address(&self.key)
    }

    fn is_marked(&self) -> Result<bool> {
        for marker in MARKERS {
            if self.storage.stat(&join(&self.key, marker))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// An import writes its metadata last, and its record first.
    fn check_imported(&self) -> Result<()> {
        let record = storage::briefly(|| self.storage.stat(&join(&self.key, IMPORT_RECORD)));
        if matches!(record, Ok(Some(_))) && !self.is_marked()? {
            fail!(
                Invalid,
                "{}: this import is unfinished; run `slicefs import` again to finish it",
                self.address()
            );
        }
        Ok(())
    }

    /// Whether stores lie directly inside, which a stray or damaged document here must not hide.
    fn has_marked_child(&self) -> bool {
        let entries = self.storage.list(&self.key).unwrap_or_default();
        // A ragged Hub array keeps its sample shapes in an array of its own.
        let directories = entries
            .iter()
            .filter(|entry| entry.is_directory && entry.name != "darray");
        directories
            .take(8)
            .any(|entry| self.child(&entry.name).is_marked().unwrap_or(false))
    }

    /// Looks breadth first. A folder too large to search quickly gets the benefit of the doubt.
    fn holds_store(&self) -> Result<bool> {
        let mut waiting = VecDeque::from([self.key.clone()]);
        for searched in 0..if self.storage.is_remote() { 8 } else { 1000 } {
            let Some(directory) = waiting.pop_front() else {
                return Ok(false);
            };
            let entries = match self.storage.list(&directory) {
                Err(error) if error.kind() == Kind::Unsupported => return self.is_marked(),
                Err(_) if searched > 0 => continue,
                entries => entries?,
            };
            for entry in entries {
                if !entry.is_directory
                    && (MARKERS.contains(&&*entry.name) || ends_with_any(&entry.name, &ZIP_ENDINGS))
                {
                    return Ok(true);
                } else if entry.is_directory && is_plain_name(&entry.name) {
                    waiting.push_back(join(&directory, &entry.name));
                }
            }
        }
        Ok(true)
    }

    /// Whether this is a link to a directory that it lies in, which would be listed without end.
    fn loops(&self) -> bool {
        if self.in_zip || self.storage.is_remote() {
            return false;
        }
        let address = self.address();
        let resolved = |address: &str| {
            storage::open(address)
                .ok()
                .map(|(_, key)| format!("/{key}"))
        };
        let Some(target) = resolved(&address).filter(|target| *target != address) else {
            return false;
        };
        let mut above = address
            .rmatch_indices('/')
            .filter_map(|(end, _)| resolved(&address[..end.max(1)]));
        above.any(|directory| directory == target)
    }

    /// For storage that cannot list: what this group's metadata names, or else that of one above.
    fn named_children(&self) -> Result<BTreeSet<String>> {
        let mut group = self.key.as_str();
        for height in 0..3 {
            let paths = match zarr::member_paths(&*self.storage, group) {
                Err(_) if height > 0 => break,
                paths => paths?,
            };
            let below = |path: &String| {
                let key = join(group, path);
                let rest = if self.key.is_empty() {
                    &key
                } else {
                    key.strip_prefix(&self.key)?.strip_prefix('/')?
                };
                rest.split('/')
                    .next()
                    .filter(|name| is_plain_name(name))
                    .map(str::to_owned)
            };
            let names: BTreeSet<_> = paths.iter().filter_map(below).collect();
            if !names.is_empty() || group.is_empty() {
                return Ok(names);
            }
            group = group.rsplit_once('/').map_or("", |(parent, _)| parent);
        }
        Ok(BTreeSet::new())
    }
}

/// Whether a directory can have this name, and it is not hidden or an archiver's leftover.
fn is_plain_name(name: &str) -> bool {
    (1..=255).contains(&name.len())
        && !name.starts_with('.')
        && !name.contains(['/', '\0'])
        && name != "__MACOSX"
}

fn ends_with_any(name: &str, endings: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    endings.iter().any(|ending| name.ends_with(ending))
}
