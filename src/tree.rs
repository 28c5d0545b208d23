//! The file system as a library: nodes, handles, drafts and scratch files. It needs no kernel.
//!
//! Lock order: a file's `state`, then any one of `inodes`, `names`, `writers` and `rejections`.
//! No two files' states are held together.

mod dataset;
mod draft;
mod folder;
mod gaps;
mod info;
mod io;
mod listing;
mod names;
mod node;
mod pages;
mod rejected;
mod save;
mod startup;
#[cfg(test)]
mod tests;
mod writers;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::error::{Result, error, fail};
use crate::format::Source;
use crate::volume::{Engine, WriteBack};
pub(crate) use folder::Folder;
pub(crate) use info::describe;
use io::Handle;
pub(crate) use io::{Access, HandleId, Opened};
pub(crate) use node::{Attributes, Ino};
use node::{Inodes, Node};
pub(crate) use startup::{Options, Started, start};

pub(crate) struct Tree {
    source: Source,
    engine: Arc<Engine>,
    /// `None` in a read-only tree.
    writeback: Option<Arc<WriteBack>>,
    mounted: Arc<dataset::Mounted>,
    started: SystemTime,
    inodes: Mutex<Inodes>,
    names: Mutex<names::Names>,
    handles: RwLock<HashMap<HandleId, Arc<Handle>>>,
    listings: Mutex<HashMap<HandleId, Arc<listing::Listing>>>,
    next_handle: AtomicU64,
    writers: writers::Writers,
    rejections: Mutex<rejected::Rejections>,
    is_closed: AtomicBool,
}

/// The fields of `status --json`. Scripts depend on them.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) pid: u32,
    pub(crate) source: String,
    pub(crate) writable: bool,
    pub(crate) cache_bytes: u64,
    pub(crate) cache_limit: u64,
    pub(crate) cache_hits: u64,
    pub(crate) cache_misses: u64,
    pub(crate) spill_bytes: u64,
    #[serde(default)]
    pub(crate) prefetched_bytes: u64,
    #[serde(default)]
    pub(crate) prefetch_unused_bytes: u64,
    pub(crate) chunks_decoded: u64,
    pub(crate) chunks_encoded: u64,
    pub(crate) pending_bytes: u64,
    pub(crate) pending_objects: u64,
    pub(crate) rejected: Vec<String>,
    pub(crate) errors: Vec<String>,
}

impl Tree {
    /// Fails if the source is itself a dataset that cannot be shown.
    pub(crate) fn new(
        source: Source,
        engine: Arc<Engine>,
        writeback: Option<Arc<WriteBack>>,
        view: &str,
    ) -> Result<Self> {
        let tree = Self {
            mounted: dataset::Mounted::new(
                source.clone(),
                engine.clone(),
                writeback.is_some(),
                view,
            ),
            source,
            engine,
            writeback,
            started: SystemTime::now(),
            inodes: Mutex::default(),
            names: Mutex::default(),
            handles: RwLock::default(),
            listings: Mutex::default(),
            next_handle: 1.into(),
            writers: Default::default(),
            rejections: Mutex::default(),
            is_closed: false.into(),
        };
        let root = tree.open_root()?;
        match &root {
            Folder::Broken(error) => return Err(error.clone()),
            Folder::View(folder) if tree.writeback.is_some() => folder
                .volume
                .check_writable()
                .unwrap_or_else(|error| log::warn!("{error}")),
            Folder::Group(_) if tree.writeback.is_some() => {
                if let Some(reason) = tree.source.read_only_reason() {
                    log::warn!("{}: it is read-only: {reason}", tree.source.address());
                }
            }
            _ => {}
        }
        tree.inodes.lock().add_root(root);
        Ok(tree)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.mounted.is_writable
    }

    fn writeback(&self) -> Result<&WriteBack> {
        if self.is_closed.load(Relaxed) {
            fail!(
                Io,
                "the mount is ending; mount it again and repeat this write"
            );
        }
        self.journal()
    }

    /// As [`Self::writeback`], but also while the last drafts are committed.
    fn journal(&self) -> Result<&WriteBack> {
        self.writeback
            .as_deref()
            .ok_or_else(|| error!(ReadOnly, "the mount is read-only; mount it with --rw"))
    }

    fn node(&self, ino: Ino) -> Result<Arc<Node>> {
        self.inodes
            .lock()
            .get(ino)
            .ok_or_else(|| error!(Stale, "{ino:?} has been forgotten"))
    }

    /// The size and the free part of the room for writes, in bytes.
    pub(crate) fn space(&self) -> (u64, u64) {
        let size = self.engine.settings.disk_bytes;
        (
            size,
            self.writeback
                .as_ref()
                .map_or(size, |writeback| writeback.room()),
        )
    }

    pub(crate) fn status(&self) -> Status {
        let reads = self.engine.readers.statistics();
        Status {
            pid: std::process::id(),
            source: self.source.address(),
            writable: self.is_writable(),
            cache_bytes: reads.cache_bytes,
            cache_limit: self.engine.settings.cache_bytes,
            cache_hits: reads.cache_hits,
            cache_misses: reads.cache_misses,
            spill_bytes: reads.spill_bytes,
            prefetched_bytes: reads.prefetched_bytes,
            prefetch_unused_bytes: reads.prefetch_unused_bytes,
            chunks_decoded: reads.chunks_decoded,
            chunks_encoded: self.engine.counters.chunks_encoded.load(Relaxed),
            pending_bytes: self
                .writeback
                .as_ref()
                .map_or(0, |writeback| writeback.pending_bytes()),
            pending_objects: self
                .writeback
                .as_ref()
                .map_or(0, |writeback| writeback.pending_objects()),
            rejected: self.unstored_files(),
            errors: self.engine.recent_errors(),
        }
    }

    /// Puts into the store everything that has been written and can be.
    pub(crate) fn sync(&self) -> Result<()> {
        let Some(writeback) = &self.writeback else {
            return Ok(());
        };
        let committed: Vec<_> = self
            .writers
            .nodes()
            .iter()
            .map(|node| self.commit_for_sync(node))
            .collect();
        writeback.sync(None).and(committed.into_iter().collect())
    }

    /// Ends the tree's life, and returns one message for each thing that was not stored.
    pub(crate) fn close(&self) -> Vec<String> {
        self.is_closed.store(true, Relaxed);
        let Some(writeback) = &self.writeback else {
            return Vec::new();
        };
        // Unmounting drops the RELEASE requests that were still queued.
        for node in self.writers.nodes() {
            self.finish_writing(&node);
            self.end_draft(&node, |_| true);
        }
        self.keep_scratch_files();
        let mut failures = self.rejections.lock().messages();
        if let Err(error) = writeback.sync(None) {
            let state = writeback.state.path().display();
            failures
                .push(format!("{error}; the unpublished writes are kept: run `slicefs recover --state-dir {state}`"));
        }
        writeback.close();
        failures
    }

    /// To be called a few times a second. Returns the paths of the open files whose pages in the
    /// kernel's cache are out of date.
    pub(crate) fn tick(&self) -> Vec<Arc<str>> {
        self.end_expired_drafts();
        self.outdated_open_files()
    }
}
