//! What a mount says about itself.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::names::Names;
use super::open_files::OpenFiles;
use super::reports::{Refusal, Stage};
use super::saves::Saves;
use super::strays;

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
    pub(crate) prefetched_bytes: u64,
    pub(crate) prefetch_unused_bytes: u64,
    pub(crate) chunks_decoded: u64,
    pub(crate) chunks_encoded: u64,
    pub(crate) open_files: u64,
    pub(crate) bytes_served: u64,
    /// The files and folders that the daemon holds in memory.
    pub(crate) names: u64,
    pub(crate) pending_bytes: u64,
    pub(crate) pending_objects: u64,
    /// `None` if no write is unpublished.
    pub(crate) oldest_pending_seconds: Option<f64>,
    /// One sentence for each of `refusals`.
    pub(crate) rejected: Vec<String>,
    pub(crate) refusals: Vec<Refusal>,
    pub(crate) errors: Vec<String>,
}

impl Status {
    pub(super) fn of(names: &Names, open_files: &OpenFiles, saves: &Saves) -> Self {
        let (mounted, journal) = (&names.mounted, saves.journal());
        let engine = &mounted.engine;
        let reads = engine.readers.statistics();
        let oldest_pending = journal.and_then(|journal| journal.oldest_pending());
        let mut reports = saves.reports.all();
        let strays = strays::unreported(names).into_iter();
        reports.extend(strays.map(|refusal| (refusal, Stage::Stray)));
        let message = |(refusal, stage): &(Refusal, Stage)| refusal.message(*stage);
        Self {
            pid: std::process::id(),
            source: mounted.source.address(),
            writable: mounted.is_writable && mounted.source.read_only_reason().is_none(),
            cache_bytes: reads.cache_bytes,
            cache_limit: engine.settings.cache_bytes,
            cache_hits: reads.cache_hits,
            cache_misses: reads.cache_misses,
            spill_bytes: reads.spill_bytes,
            prefetched_bytes: reads.prefetched_bytes,
            prefetch_unused_bytes: reads.prefetch_unused_bytes,
            chunks_decoded: reads.chunks_decoded,
            chunks_encoded: engine.counters.chunks_encoded.load(Relaxed),
            open_files: open_files.count(),
            bytes_served: open_files.bytes_served(),
            names: names.inodes.count(),
            pending_bytes: journal.map_or(0, |journal| journal.pending_bytes()),
            pending_objects: journal.map_or(0, |journal| journal.pending_objects()),
            oldest_pending_seconds: oldest_pending.map(|age| age.as_secs_f64()),
            rejected: reports.iter().map(message).collect(),
            refusals: reports.into_iter().map(|(refusal, _)| refusal).collect(),
            errors: engine.recent_errors(),
        }
    }
}
