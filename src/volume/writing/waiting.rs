//! One object that commits wait on: when it is due, and which of them a rewrite takes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::commit::{Piece, Provenance};
use super::rewrite::{Change, Precondition};
use crate::index::Position;
use crate::storage::Receipt;
use crate::volume::journal::Journal;
use crate::volume::journal::format::{Base, CommitSet, Entry, Replaced};

/// An incomplete object is published when nothing has been written to it for this long.
const IDLE: Duration = Duration::from_secs(2);
/// After a failure the next try comes in a second, and then twice as late each time, up to this.
const LONGEST_RETRY: Duration = Duration::from_secs(64);
/// Reads go through an object's pieces, so one that has this many is due even if incomplete.
const MOST_PIECES: usize = 1 << 15;

pub(super) struct Waiting {
    /// Oldest first.
    pub(super) pieces: Vec<Piece>,
    /// Its state when the oldest piece came, or as we last published it.
    pub(super) base: Base,
    /// Our replacements of `base` that may have gone through.
    pub(super) staged: Vec<(CommitSet, Receipt)>,
    /// Its place in the schedule, if it has one.
    pub(super) scheduled: Option<Instant>,
    /// Voxels left to write. Overlapping pieces count twice, which only publishes early.
    missing: i128,
    last_written: Instant,
    /// After a failure: when to try again, and how long that wait is.
    retry: Option<(Instant, Duration)>,
}

/// One rewrite of an object.
pub(super) struct Plan {
    pub(super) change: Change,
    /// The commits that need not wait on the object afterwards.
    pub(super) finished: CommitSet,
    /// Whether there is any such commit.
    pub(super) finishes_any: bool,
}

impl Waiting {
    pub(super) fn new(base: Base, voxels: u64) -> Self {
        Self {
            pieces: Vec::new(),
            base,
            staged: Vec::new(),
            scheduled: None,
            missing: voxels.into(),
            last_written: Instant::now(),
            retry: None,
        }
    }

    pub(super) fn add(&mut self, piece: Piece, now: Instant) {
        self.missing -= i128::from(piece.voxels);
        self.last_written = now;
        self.pieces.push(piece);
    }

    pub(super) fn remove(&mut self, is_removed: impl Fn(&Piece) -> bool) -> Vec<Piece> {
        let removed: Vec<Piece> = self
            .pieces
            .extract_if(.., |piece| is_removed(piece))
            .collect();
        for piece in &removed {
            self.missing += i128::from(piece.voxels);
        }
        removed
    }

    pub(super) fn is_complete(&self) -> bool {
        self.missing <= 0
    }

    /// Recovered pieces are older than any of this mount's, so they come first.
    fn has_recovered_pieces(&self) -> bool {
        let oldest = self.pieces.first();
        oldest.is_some_and(|piece| !matches!(piece.commit.provenance, Provenance::Own))
    }

    /// When it should be published unasked. The wait for an idle object is doubled `doublings` times.
    pub(super) fn due(&self, doublings: u32) -> Instant {
        if let Some((retry, _)) = self.retry {
            return retry;
        }
        let is_full = self.is_complete() || self.pieces.len() > MOST_PIECES;
        let mut newest_first = self.pieces.iter().rev();
        // Until recovered pieces are published, any other writer can overtake them.
        if self.has_recovered_pieces()
            || (is_full && !newest_first.any(|piece| piece.commit.is_provisional()))
        {
            return self.last_written;
        }
        self.last_written + IDLE * (1 << doublings)
    }

    pub(super) fn note_failure(&mut self) {
        let wait = match self.retry {
            Some((_, wait)) => LONGEST_RETRY.min(2 * wait),
            None => Duration::from_secs(1),
        };
        self.retry = Some((Instant::now() + wait, wait));
    }

    pub(super) fn note_success(&mut self, base: Base) {
        self.base = base;
        self.staged.clear();
        self.retry = None;
    }

    /// Takes every commit that is not provisional. `None` if there is none.
    ///
    /// A provisional commit is passed over, and is published later although it is older. So a
    /// commit that writes some of the same voxels is taken, but also goes on waiting: it has to be
    /// written again, over the older one.
    pub(super) fn plan(&self, object: &Position) -> Option<Plan> {
        let mut finished = CommitSet::through(self.pieces.last()?.commit.time);
        let mut finishes_any = false;
        let mut patches = Vec::new();
        let mut staying: Vec<&Piece> = Vec::new();
        for pieces in self.pieces.chunk_by(|a, b| a.commit.time == b.commit.time) {
            let commit = &pieces[0].commit;
            let overlaps = |older: &&Piece| {
                let older = &older.patch().lattice;
                let mut lattices = pieces.iter().map(|piece| &piece.patch().lattice);
                lattices.any(|lattice| lattice.intersect(older).is_some())
            };
            if !commit.is_provisional() {
                patches.extend(pieces.iter().map(|piece| piece.patch().clone()));
            }
            if commit.is_provisional() || staying.iter().any(overlaps) {
                finished.except.insert(commit.time);
                staying.extend(pieces);
            } else {
                finishes_any = true;
            }
        }
        if patches.is_empty() {
            return None;
        }
        let change = Change {
            object: object.clone(),
            patches,
            precondition: self.precondition(),
        };
        Some(Plan {
            change,
            finished,
            finishes_any,
        })
    }

    fn precondition(&self) -> Option<Precondition> {
        let Provenance::Recovered(_) = self.pieces.first()?.commit.provenance else {
            return None;
        };
        let receipts = self.staged.iter().map(|(_, receipt)| receipt.clone());
        Some(Precondition {
            base: self.base.clone(),
            receipts: receipts.collect(),
        })
    }

    /// Logs a replacement of the object in every journal that has a commit waiting on it.
    pub(super) fn log(
        &self,
        object: &Position,
        commits: &CommitSet,
        entry: impl Fn(Replaced) -> Entry,
    ) {
        let mut journals: Vec<&Arc<Journal>> = Vec::new();
        for Piece { commit, .. } in &self.pieces {
            let journal = commit.journal();
            if journals.iter().any(|other| Arc::ptr_eq(other, journal)) {
                continue;
            }
            journals.push(journal);
            // An adopted journal has no provisional commits, and may be of version 1, which
            // cannot list exceptions.
            let commits = match commit.provenance {
                Provenance::Own => commits.clone(),
                _ => CommitSet::through(commits.through),
            };
            journal.note(&entry(Replaced {
                dataset: commit.dataset_in_journal,
                object: object.clone(),
                commits,
            }));
        }
    }
}
