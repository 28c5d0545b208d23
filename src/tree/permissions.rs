//! Who may do what on a shared mount: whatever they could do to the store on disk.
//!
//! Every file and view of a dataset shows the owner, group and mode of the dataset's folder, and
//! the kernel checks those. It cannot know of the folders above a link's target or above the
//! source, nor of the files that a dataset reads from elsewhere. So each request that opens, lists
//! or changes something is also checked here, against all of those.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::process::geteuid;

use super::caller::Caller;
use super::dataset::Mounted;
use super::folder::Folder;
use crate::error::Result;
use crate::format::{Array, Source};
use crate::storage::{Access, join};

const READ: u32 = 4;
const WRITE: u32 = 2;
const SEARCH: u32 = 1;
const MOST_REMEMBERED: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// To see that the folder is there.
    Reach,
    /// To look names up in it.
    Search,
    /// To list it, and read its files.
    Read,
    Write,
}

/// Of one group or dataset.
#[derive(Default)]
pub(super) struct Rights {
    /// Of its folder. `None` in remote storage, where the mount's own modes apply.
    own: Option<Access>,
    /// Every folder above the real place of it, and of the files below.
    above: Vec<Access>,
    /// Its metadata, and the files that it links to.
    files: Vec<Access>,
}

impl Rights {
    /// For a place that cannot be examined. Only root gets past it.
    fn closed() -> Self {
        let own = Access {
            uid: 0,
            gid: 0,
            mode: 0o700,
        };
        Self {
            own: Some(own),
            ..Self::default()
        }
    }

    pub(super) fn allows(&self, caller: Caller, need: Need) -> bool {
        let grants = |access: &Access, bits: u32| {
            let mode = if access.uid == caller.uid {
                access.mode >> 6
            } else if (access.mode >> 3 ^ access.mode) & bits != 0 && caller.is_in_group(access.gid)
            {
                access.mode >> 3
            } else {
                access.mode
            };
            mode & bits == bits
        };
        let (own_bits, file_bits) = match need {
            Need::Reach => (0, 0),
            Need::Search => (SEARCH, 0),
            Need::Read => (READ | SEARCH, READ),
            Need::Write => (READ | WRITE | SEARCH, READ),
        };
        caller.uid == 0
            || (self.above.iter().all(|folder| grants(folder, SEARCH))
                && self.own.iter().all(|own| grants(own, own_bits))
                && self.files.iter().all(|file| grants(file, file_bits)))
    }

    /// What a reader has to get past, each with the bits that it must grant.
    fn guards(&self) -> impl Iterator<Item = (&Access, u32)> {
        let own = self.own.iter().map(|own| (own, READ | SEARCH));
        own.chain(self.above.iter().map(|folder| (folder, SEARCH)))
            .chain(self.files.iter().map(|file| (file, READ)))
    }

    /// Whether the kernel, which sees only the folder's own mode, would let too many people in.
    pub(super) fn is_behind_closed_folder(&self) -> bool {
        self.above.iter().any(|folder| folder.mode & 0o111 != 0o111)
    }

    /// What a file or folder here shows. A scratch file belongs to its `author`.
    pub(super) fn shown(
        &self,
        is_directory: bool,
        is_writable: bool,
        author: Option<u32>,
    ) -> Option<Access> {
        let mut shown = self.own?;
        shown.mode &= 0o777;
        if let Some(author) = author {
            shown.uid = author;
            shown.mode |= 0o700;
        }
        if !is_directory {
            shown.mode &= !0o111;
        }
        if !is_writable {
            shown.mode &= !0o222;
        }
        Some(shown)
    }
}

/// The rights of the groups and datasets in use, by their paths in the source.
#[derive(Default)]
pub(super) struct Permissions(Mutex<HashMap<Box<str>, Known>>);

struct Known {
    examined: Instant,
    rights: Arc<Rights>,
}

impl Permissions {
    /// `mount_path` is where `folder` is in the mount. The answer is at most `--refresh` old.
    pub(super) fn of(&self, mounted: &Mounted, folder: &Folder, mount_path: &str) -> Arc<Rights> {
        let path = match folder {
            Folder::View(folder) => &*folder.dataset.path,
            Folder::Group(_) | Folder::Broken(_) => mount_path,
        };
        if let Some(Known { examined, rights }) = self.0.lock().get(path)
            && examined.elapsed() < mounted.engine.refresh(false)
        {
            return rights.clone();
        }
        let examined = Instant::now();
        let array = folder.view().map(|folder| &*folder.dataset.array);
        let rights = Arc::new(
            examine(&mounted.source, path, array).unwrap_or_else(|error| {
                mounted.engine.report(&error);
                Rights::closed()
            }),
        );
        let mut known = self.0.lock();
        if known.len() >= MOST_REMEMBERED {
            known.clear();
        }
        let entry = Known {
            examined,
            rights: rights.clone(),
        };
        known.insert(path.into(), entry);
        rights
    }
}

/// `source` has `array`, or else a group, at `path`.
fn examine(source: &Source, path: &str, array: Option<&dyn Array>) -> Result<Rights> {
    let mut rights = Rights::default();
    if !source.has_owners() {
        return Ok(rights);
    }
    let found = source.access(path, array)?;
    let Some((own, above)) = found.folder.split_first() else {
        return Ok(Rights::closed());
    };
    rights.own = Some(*own);
    rights.above = above.to_vec();
    rights.above.extend(found.on_the_way);
    for chain in &found.files {
        if let Some((file, above)) = chain.split_first() {
            rights.files.push(*file);
            rights.above.extend(above);
        }
    }
    for list in [&mut rights.above, &mut rights.files] {
        list.sort_unstable_by_key(|access| (access.uid, access.gid, access.mode));
        list.dedup();
    }
    Ok(rights)
}

/// Whether everybody who may read `dataset` may also read `level`. In doubt, the answer is no.
pub(super) fn is_as_open(level: &dyn Array, dataset: &dyn Array) -> Result<bool> {
    let rights_of = |array: &dyn Array| examine(&array.place().source(), "", Some(array));
    let (level, dataset) = (rights_of(level)?, rights_of(dataset)?);
    let is_passed = |guard| dataset.guards().any(|passed| admits_as_many(guard, passed));
    Ok(level.guards().all(is_passed))
}

/// Whether whoever has got past `passed` also gets past `guard`.
fn admits_as_many(guard: (&Access, u32), passed: (&Access, u32)) -> bool {
    let classes =
        |(access, bits): (&Access, u32)| [6, 3, 0].map(|at| access.mode >> at & bits == bits);
    match (classes(guard), classes(passed)) {
        ([true, true, true], _) => true,
        ([true, true, _], [_, _, false]) if guard.0.gid == passed.0.gid => true,
        ([true, ..], [_, false, false]) => guard.0.uid == passed.0.uid,
        _ => false,
    }
}

/// The address of the source, or of one of the first stores in it, if its mode keeps out somebody
/// whom a mount that shows every file as `shown` would let in.
pub(super) fn store_closed_to(mounted: &Mounted, is_group: bool, shown: Access) -> Option<String> {
    const MOST_TRIED: usize = 256;
    const STRANGER: u32 = u32::MAX - 1;
    let source = &mounted.source;
    if !source.has_owners() {
        return None;
    }
    let of = |own| Rights {
        own: Some(own),
        ..Rights::default()
    };
    let people = [
        (shown.uid, shown.gid),
        (STRANGER, shown.gid),
        (STRANGER, STRANGER),
    ];
    let needs = [Some(Need::Read), mounted.is_writable.then_some(Need::Write)];
    let mut paths = vec![String::new()];
    if is_group {
        paths.extend(source.children("").ok()?.into_iter().take(MOST_TRIED));
    }
    for path in paths {
        let Some(&own) = source.access(&path, None).ok()?.folder.first() else {
            continue;
        };
        // The mounter gains nothing by the mount.
        for (uid, gid) in people.into_iter().filter(|who| who.0 != geteuid().as_raw()) {
            let thread = 0;
            let caller = Caller { thread, uid, gid };
            let gains = |need| of(shown).allows(caller, need) && !of(own).allows(caller, need);
            if needs.into_iter().flatten().any(gains) {
                return Some(join(&source.address(), &path));
            }
        }
    }
    None
}
