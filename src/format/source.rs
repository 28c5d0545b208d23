//! Finds the groups and datasets under what the user named. Nothing is read until it is asked for.
//!
//! A path is followed name by name. Each step goes into a folder, to wherever a group's metadata
//! says that its member lies, into a zip, or into a container file. The [`Site`] that it ends at is
//! then offered to the formats of the table. A folder of edits passes every question on to its
//! original instead.

mod access;
mod container;
mod site;
#[cfg(test)]
mod tests;
mod zips;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::edits::{Edits, EditsFolder};
use super::image_file::{explain_file, explain_folder, is_remote_file};
use super::metadata::{below, is_within};
use super::table::{self, STORE_FORMATS};
use super::{Array, amended};
use crate::error::{Error, Kind, Result, error, fail};
use crate::limits::MAX_NESTING;
use crate::storage::{self, Deadline, Location, Storage, join};
use access::Accesses;
use container::Container;
use site::Site;
use zips::Zips;

const REMEMBERED_GROUPS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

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

impl Member {
    /// For a format that follows its own paths when the member is opened.
    pub(super) fn under(group: &str, name: String) -> Self {
        Self {
            key: join(group, &name),
            name,
            outside: false,
        }
    }
}

/// A store, a group, a dataset, a container file or a plain folder of them. Paths are relative to
/// it; `""` is itself.
#[derive(Clone)]
pub(crate) struct Source {
    root: Site,
    zips: Arc<Zips>,
    /// By the address of a group, as of the last look at it. Saves asking every ancestor of a path.
    members: Arc<Mutex<LruCache<String, Arc<[Member]>>>>,
    /// Set if the root is a folder of edits, or lies in one.
    edits: Option<Arc<Edits>>,
}

impl Source {
    /// Opens a path or URL. Fails if there is no such place, or no store in it.
    pub(crate) fn open(text: &str) -> Result<Self> {
        let (storage, key) = storage::open(text)?;
        Self::open_in(storage, key, 0)
    }

    /// Like [`Self::open`], but a local folder that holds no store yet is no error.
    pub(crate) fn open_even_if_empty(text: &str) -> Result<Self> {
        let (storage, key) = storage::open(text)?;
        match Self::open_in(storage.clone(), key.clone(), 0) {
            Err(error)
                if error.kind() == Kind::NotFound
                    && !storage.is_remote()
                    && storage.is_directory(&key)?
                    && EditsFolder::around(&storage, &key)?.is_none() =>
            {
                Ok(Self::at(storage, key))
            }
            opened => opened,
        }
    }

    /// Like [`Self::open`], for what [`Self::location`] gave.
    pub(crate) fn open_location(location: &Location) -> Result<Self> {
        let (storage, key) = location.open()?;
        Self::open_in(storage, key, 0)
    }

    /// This source with the edits in the folder `text` over it. The folder is made on first use.
    pub(crate) fn with_edits(self, text: &str) -> Result<Self> {
        Edits::over(self, text)
    }

    /// `depth` counts the folders of edits that led here.
    pub(super) fn open_in(storage: Arc<dyn Storage>, key: String, depth: usize) -> Result<Self> {
        let error = match Self::open_store(storage.clone(), key.clone()) {
            Err(error) if error.kind() == Kind::NotFound => error,
            opened => return opened,
        };
        let Some(folder) = EditsFolder::around(&storage, &key)? else {
            return Err(error);
        };
        let source = folder.over_original_at(&key, depth)?;
        if source.node("")?.is_none() {
            fail!(
                NotFound,
                "{}: the source of these edits, {}, has no '{}'; check the path",
                source.address(),
                folder.source(),
                folder.path_of(&key)
            );
        }
        Ok(source)
    }

    fn open_store(storage: Arc<dyn Storage>, key: String) -> Result<Self> {
        let mut source = Self::at(storage, key);
        source.enter_files_by_name()?;
        if source.root.container.is_none() {
            match source.check_holds_store() {
                Ok(()) => return Ok(source),
                Err(error) if !matches!(error.kind(), Kind::NotFound | Kind::Invalid) => {
                    return Err(error);
                }
                Err(error) => source.root.container = Some(source.sniff_container().ok_or(error)?),
            }
        }
        if let Some(container) = &source.root.container {
            container.check_named(&source.root)?;
        }
        Ok(source)
    }

    /// Opens the dataset at `key`, which may lie inside a container file.
    pub(crate) fn open_key(storage: &Arc<dyn Storage>, key: &str) -> Result<Arc<dyn Array>> {
        let mut source = Self::at(storage.clone(), key.to_owned());
        source.enter_files_by_name()?;
        match source.node("")? {
            Some(Node::Array(array)) => return Ok(array),
            _ if source.root.container.is_none() => {
                source.root.container = source.sniff_container();
            }
            _ => {}
        }
        source.own_array()
    }

    /// The dataset that this source is.
    pub(super) fn own_array(&self) -> Result<Arc<dyn Array>> {
        match self.node("")? {
            Some(Node::Array(array)) => Ok(array),
            Some(Node::Broken(error)) => Err(error),
            _ => fail!(
                NotFound,
                "{}: no dataset is here; restore it",
                self.address()
            ),
        }
    }

    /// The folder at `key`, without a look at it.
    pub(crate) fn at(storage: Arc<dyn Storage>, key: String) -> Self {
        Self {
            root: Site::new(storage, key),
            zips: Arc::default(),
            members: Arc::new(Mutex::new(LruCache::new(REMEMBERED_GROUPS))),
            edits: None,
        }
    }

    /// What is at `key` in a folder of edits.
    pub(super) fn of_edits(edits: &Arc<Edits>, key: &str) -> Self {
        Self {
            edits: Some(edits.clone()),
            ..Self::at(edits.folder().storage().clone(), key.to_owned())
        }
    }

    /// For a folder of edits, the source that they lie over.
    pub(crate) fn original(&self) -> Option<&Self> {
        Some(self.edits.as_ref()?.original())
    }

    /// For a folder of edits, the path in their original that `path` stands for.
    fn in_edits(&self, path: &str) -> Option<(&Arc<Edits>, String)> {
        let edits = self.edits.as_ref()?;
        Some((edits, join(edits.folder().path_of(&self.root.key), path)))
    }

    /// The same source, whose requests keep to `deadline` for as long as that exists.
    pub(crate) fn with_deadline(&self, deadline: &Deadline) -> Self {
        let mut limited = self.clone();
        limited.root.storage = self.root.storage.with_deadline(deadline);
        limited.edits = self.edits.as_ref().map(|it| it.with_deadline(deadline));
        limited
    }

    /// [`Self::open`] finds the same place by it.
    pub(crate) fn address(&self) -> String {
        self.root.address()
    }

    /// The same for every path or URL that leads here.
    pub(crate) fn location(&self) -> Result<Location> {
        self.root.storage.location(&self.root.key)
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.root.storage.is_remote() || self.original().is_some_and(Self::is_remote)
    }

    /// Why nothing in it can be written, if so.
    pub(crate) fn read_only_reason(&self) -> Option<&'static str> {
        if self.root.container.is_some() {
            return Some("slicefs does not write into such files; give --edits DIR to edit it");
        }
        self.root.storage.read_only_reason()
    }

    /// Why its folder cannot be written after all. See [`Storage::write_refusal`].
    pub(crate) fn write_refusal(&self) -> Option<String> {
        match self.read_only_reason() {
            Some(_) => None,
            None => self.root.storage.write_refusal(&self.root.key),
        }
    }

    /// Reads metadata afresh. An array has passed the limits. `Err` is trouble that may pass.
    pub(crate) fn node(&self, path: &str) -> Result<Option<Node>> {
        if let Some((edits, path)) = self.in_edits(path) {
            return edits.node(&path);
        }
        let Some(site) = self.find(path)? else {
            return Ok(None);
        };
        if path.split('/').count() > MAX_NESTING {
            let error = error!(
                Unsupported,
                "it is nested over the limit of {MAX_NESTING} groups; mount one further in"
            );
            return Ok(Some(Node::Broken(error.within(site.address()))));
        }
        match self.examine(&site) {
            Err(error) if error.may_pass() => Err(error),
            Err(error) if site.container.is_none() && site.has_marked_child() => {
                log::warn!("{error} (the folder is shown as a plain one)");
                Ok(Some(Node::Group))
            }
            Err(error) => Ok(Some(Node::Broken(error))),
            node => node,
        }
    }

    /// Whether [`Self::access`] has anything to say, as it has of local files.
    pub(crate) fn has_owners(&self) -> bool {
        match self.original() {
            Some(original) => original.has_owners(),
            None => !self.is_remote(),
        }
    }

    /// The owners and modes that guard the group at `path`, or the dataset `array` there.
    pub(crate) fn access(&self, path: &str, array: Option<&dyn Array>) -> Result<Accesses> {
        // Whoever may change a store may edit it, so that applying the edits gives nobody more.
        if let Some((edits, path)) = self.in_edits(path) {
            let original = array.and_then(Array::original).map(Arc::as_ref);
            return edits.original().access(&path, original);
        }
        match self.find(path)? {
            Some(site) => Accesses::of(&site, array),
            None => Ok(Accesses::default()),
        }
    }

    /// The names in a group, sorted, without dotfiles and stray files.
    pub(crate) fn children(&self, path: &str) -> Result<Vec<String>> {
        if let Some((edits, path)) = self.in_edits(path) {
            return edits.original().children(&path);
        }
        let Some(site) = self.find(path)? else {
            return Ok(Vec::new());
        };
        let mut names = match &site.container {
            Some(container) => container.children(&site)?.into_iter().collect(),
            None => self.folder_children(&site)?,
        };
        names.retain(|name| is_plain_name(name));
        Ok(names.into_iter().collect())
    }

    /// The real path of `key`, which is in the same storage as the dataset at `beside`. `None` if
    /// it lies outside this source.
    pub(super) fn path_of(&self, key: &str, beside: &str) -> Result<Option<String>> {
        let (mut root, mut prefix) = (self.root.clone(), String::new());
        if self.edits.is_none() && !root.in_zip && self.find(beside)?.is_some_and(|it| it.in_zip) {
            // The keys in a zip start again from its root.
            for name in beside.split('/') {
                prefix = join(&prefix, name);
                if let Some(zip) = self.find(&prefix)?.filter(|site| site.in_zip) {
                    root = zip;
                    break;
                }
            }
        }
        if !root.storage.is_remote()
            && let (Ok(real), Ok(top)) =
                (root.storage.location(key), root.storage.location(&root.key))
            && let Some(path) = below(&real.address, &top.address)
        {
            return Ok(Some(join(&prefix, path)));
        }
        Ok(below(key, &root.key).map(|path| join(&prefix, path)))
    }

    fn folder_children(&self, site: &Site) -> Result<BTreeSet<String>> {
        let members = self.refresh_members(site).unwrap_or_default();
        if !members.is_empty() {
            return Ok(members.iter().map(|member| member.name.clone()).collect());
        }
        let entries = match site.storage.list(&site.key) {
            Err(error) if error.kind() == Kind::Unsupported => return site.named_children(),
            entries => entries?,
        };
        let mut names = BTreeSet::new();
        for entry in entries {
            let child = site.child(&entry.name);
            let is_shown = if entry.is_directory {
                !child.loops()
            } else {
                container::is_listed(&entry.name) || self.zips.holds_store(&child)
            };
            if is_shown {
                names.insert(entry.name);
            }
        }
        Ok(names)
    }

    /// Moves the root into the zip and the container file that its key leads through, if any.
    fn enter_files_by_name(&mut self) -> Result<()> {
        let mut site = self.root.at(String::new());
        for name in self.root.key.split('/') {
            site = self.enter(site.child(name))?;
        }
        if site.in_zip || site.container.is_some() {
            self.root = site;
        }
        Ok(())
    }

    /// The file that the root is or lies in, if its content is that of a container.
    fn sniff_container(&self) -> Option<Container> {
        let mut key = self.root.key.as_str();
        while !key.is_empty() {
            if matches!(self.root.storage.stat(key), Ok(Some(_))) {
                return Container::by_content(&self.root.at(key.to_owned())).ok()?;
            }
            key = super::metadata::parent(key);
        }
        None
    }

    fn check_holds_store(&self) -> Result<()> {
        let Site { storage, key, .. } = &self.root;
        let address = self.address();
        if !storage.is_remote() && !storage.is_directory(key)? && storage.stat(key)?.is_some() {
            fail!(Invalid, "{address}: {}", explain_file(&**storage, key));
        }
        self.root.check_imported()?;
        let is_claimed = match table::open_first(STORE_FORMATS, storage, key) {
            // A server that is down would be waited for again.
            Err(error) if error.kind() == Kind::Io && storage.is_remote() => return Err(error),
            node => !matches!(node, Ok(None)),
        };
        if is_claimed || self.root.holds_store()? {
            return Ok(());
        }
        if is_remote_file(&**storage, key) {
            fail!(Invalid, "{address}: {}", explain_file(&**storage, key));
        }
        if !storage.is_directory(key)? {
            fail!(
                NotFound,
                "{address}: there is no such store or folder; check the path"
            );
        }
        fail!(
            NotFound,
            "{address}: no Zarr, N5, WKW, precomputed or Hub store was found here; {}",
            explain_folder(&**storage, key)
        )
    }

    /// `None` for a path with a name that no child can have.
    fn find(&self, path: &str) -> Result<Option<Site>> {
        let mut site = self.root.clone();
        for name in path.split('/').filter(|name| !name.is_empty()) {
            if !is_plain_name(name) {
                return Ok(None);
            }
            let members = match self.known_members(&site) {
                Err(error) if error.kind() == Kind::Io => return Err(error),
                members => members.unwrap_or_default(),
            };
            let child = match members.iter().find(|member| member.name == name) {
                Some(member) => Site {
                    outside: site.outside || member.outside,
                    is_member: true,
                    ..site.at(member.key.clone())
                },
                None => site.child(name),
            };
            site = self.enter(child)?;
        }
        Ok(Some(site))
    }

    /// Goes into the zip or the container file at `site`, if it is one.
    fn enter(&self, mut site: Site) -> Result<Site> {
        if site.container.is_some() {
            return Ok(site);
        }
        if let Some(zip) = self.zips.enter(&site)? {
            return Ok(zip);
        }
        site.container = Container::by_name(&site)?;
        Ok(site)
    }

    fn examine(&self, site: &Site) -> Result<Option<Node>> {
        let node = match &site.container {
            Some(container) => container.node(site)?,
            None => table::open_first(STORE_FORMATS, &site.storage, &site.key)?,
        };
        if let Some(Node::Array(array)) = node {
            let checked = array.description().check_limits();
            checked.map_err(|error| error.within(site.address()))?;
            let is_inside = site.in_zip || is_within(&site.key, &self.root.key);
            if site.outside || !is_inside {
                site.storage.check_linked(&site.key)?;
                return Ok(Some(Node::Array(amended::outside(array))));
            }
            return Ok(Some(Node::Array(array)));
        }
        if site.container.is_some() {
            return Ok(node);
        }
        if node.is_none() {
            site.check_imported()?;
            if site.holds_edits() {
                let error = error!(Unsupported, "it is a folder of edits; mount it by itself");
                return Ok(Some(Node::Broken(error.within(site.address()))));
            }
        }
        let is_group = !self.refresh_members(site)?.is_empty()
            || node.is_some()
            || site.storage.is_directory(&site.key)?;
        if site.is_member && !is_group {
            fail!(
                NotFound,
                "{}: its group's metadata names it, but it is missing; restore it",
                site.address()
            );
        }
        Ok(is_group.then_some(Node::Group))
    }

    fn known_members(&self, site: &Site) -> Result<Arc<[Member]>> {
        if site.container.is_some() {
            return Ok(Arc::default());
        }
        let known = self.members.lock().get(&site.address()).cloned();
        match known {
            Some(members) => Ok(members),
            None => self.refresh_members(site),
        }
    }

    fn refresh_members(&self, site: &Site) -> Result<Arc<[Member]>> {
        let members: Arc<[Member]> = table::members(&*site.storage, &site.key)?.into();
        self.members.lock().put(site.address(), members.clone());
        Ok(members)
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
