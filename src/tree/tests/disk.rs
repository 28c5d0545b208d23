//! Disks that fail, and disks that remember what was synced.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Bench;
use crate::disk::Step;
use crate::disk::watch::{Watcher, watch};

type Rule = Box<dyn Fn(Step, &Path) -> bool + Send>;

/// Fails the steps that its rule picks. The rule sees paths within the scratch directory.
pub(super) struct Faults {
    root: PathBuf,
    pub(super) rule: Option<Rule>,
    pub(super) count: usize,
}

impl Faults {
    pub(super) fn on(scratch: &Path, rule: Option<Rule>) -> Arc<Mutex<Self>> {
        let faults = Arc::new(Mutex::new(Self {
            root: scratch.into(),
            rule,
            count: 0,
        }));
        watch(scratch, faults.clone());
        faults
    }

    /// Lets that many more changes through, and then none. To the disk, that is a killed program.
    pub(super) fn after(scratch: &Path, changes: usize) -> Arc<Mutex<Self>> {
        let made = AtomicUsize::new(0);
        let rule =
            move |step, _: &Path| step != Step::Read && made.fetch_add(1, Relaxed) >= changes;
        Self::on(scratch, Some(Box::new(rule)))
    }
}

impl Watcher for Faults {
    fn before(&mut self, step: Step, path: &Path) -> io::Result<()> {
        let fails = self
            .rule
            .as_ref()
            .is_some_and(|rule| rule(step, path.strip_prefix(&self.root).unwrap()));
        self.count += usize::from(fails);
        if fails {
            Err(io::Error::from_raw_os_error(libc::EIO))
        } else {
            Ok(())
        }
    }

    fn after(&mut self, _: Step, _: &Path) {}
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Item {
    Directory,
    Bytes(Vec<u8>),
    /// An object is restored as a hard link, because its inode and time are its version.
    Link(PathBuf),
}

/// A directory as a crash leaves it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Snapshot(BTreeMap<PathBuf, Item>);

impl Snapshot {
    pub(super) fn restore(&self) {
        fs::remove_dir_all(self.0.keys().next().unwrap()).unwrap();
        for (path, item) in &self.0 {
            match item {
                Item::Directory => fs::create_dir(path),
                Item::Bytes(bytes) => fs::write(path, bytes),
                Item::Link(original) => fs::hard_link(original, path),
            }
            .unwrap();
        }
    }
}

/// What a crash keeps of the changes that were never synced.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kept {
    All,
    Names,
    Nothing,
}

/// Paths, each with its inode unless it is a directory.
type Entries = Vec<(PathBuf, Option<u64>)>;

fn entries(directory: &Path) -> Entries {
    let entry = |entry: io::Result<fs::DirEntry>| {
        let (path, metadata) = entry
            .and_then(|entry| Ok((entry.path(), entry.metadata()?)))
            .unwrap();
        (path, metadata.is_file().then(|| metadata.ino()))
    };
    fs::read_dir(directory).unwrap().map(entry).collect()
}

/// The names and bytes that have been synced, and so survive a power loss.
pub(super) struct Synced {
    root: PathBuf,
    directories: HashMap<PathBuf, Entries>,
    files: HashMap<u64, Vec<u8>>,
}

impl Synced {
    /// All that the bench holds now counts as synced.
    pub(super) fn new(bench: &Bench) -> Self {
        fs::create_dir_all(bench.path("inodes")).unwrap();
        let mut synced = Self {
            root: bench.root().into(),
            directories: HashMap::new(),
            files: HashMap::new(),
        };
        let mut waiting = vec![(bench.path("store"), None), (bench.path("state"), None)];
        while let Some((path, inode)) = waiting.pop() {
            synced.after(
                if inode.is_some() {
                    Step::SyncFile
                } else {
                    Step::SyncDirectory
                },
                &path,
            );
            waiting.extend(synced.directories.get(&path).cloned().unwrap_or_default());
        }
        synced
    }

    pub(super) fn after(&mut self, step: Step, path: &Path) {
        match step {
            Step::SyncDirectory => drop(self.directories.insert(path.into(), entries(path))),
            Step::SyncFile => {
                let inode = path.metadata().unwrap().ino();
                self.files.insert(inode, fs::read(path).unwrap());
                if !self.original(inode).exists() {
                    fs::hard_link(path, self.original(inode)).unwrap();
                }
            }
            Step::Read | Step::Write => {}
        }
    }

    fn original(&self, inode: u64) -> PathBuf {
        self.root.join(format!("inodes/{inode}"))
    }

    /// Of `store` or `state`.
    pub(super) fn snapshot(&self, name: &str, kept: Kept) -> Snapshot {
        let (mut snapshot, mut waiting) = (Snapshot::default(), vec![(self.root.join(name), None)]);
        while let Some((path, inode)) = waiting.pop() {
            let Some(inode) = inode else {
                let synced = || self.directories.get(&path).cloned().unwrap_or_default();
                waiting.extend(if kept == Kept::Nothing {
                    synced()
                } else {
                    entries(&path)
                });
                snapshot.0.insert(path, Item::Directory);
                continue;
            };
            let synced = self.files.get(&inode);
            let bytes = if kept == Kept::All {
                fs::read(&path).unwrap()
            } else {
                synced.cloned().unwrap_or_default()
            };
            let is_object = name == "store"
                && synced == Some(&bytes)
                && path.extension() != Some("__lock".as_ref());
            snapshot.0.insert(
                path,
                if is_object {
                    Item::Link(self.original(inode))
                } else {
                    Item::Bytes(bytes)
                },
            );
        }
        snapshot
    }
}
