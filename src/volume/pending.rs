//! The commits of a volume that are not published yet, indexed by the objects that they change.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::journal::format::{Base, CommitRecord, Record};
use super::journal::{Journal, Payload};
use super::{Patch, Volume};
use crate::error::{Error, Result};
use crate::index::{Lattice, Placement, Position, Region};
use crate::storage::Receipt;

/// An incomplete object is published when nothing has been written to it for this long. The wait
/// doubles each time, or a slow writer would rewrite a deep shard once for every slice.
const IDLE: Duration = Duration::from_secs(2);
const MOST_DOUBLINGS: u32 = 7;
/// Reads scan an object's pieces, so their number is bounded.
const MOST_PIECES: usize = 1 << 15;
/// Writers may add this many pieces during a round of publishing, or as many as that round has.
const LONGEST_LEAD: usize = 1 << 14;

/// What one `close`, `fsync` or `rename` added to the journal.
pub(crate) struct Commit {
    pub(super) time: u64,
    /// The dataset's number in the payload's journal.
    pub(super) dataset: u64,
    pub(super) payload: Arc<Payload>,
    pub(super) patches: Vec<Arc<Patch>>,
    out: Option<(String, Region)>,
    /// Recovery held some of it back, so it earns no `out` record.
    pub(super) is_partial: AtomicBool,
    pub(super) bytes: u64,
    /// A save whose writer may go on: readers see it, but it is not published and can be withdrawn.
    pub(super) is_provisional: AtomicBool,
    /// Objects that it is still missing from.
    pub(super) unpublished: AtomicUsize,
}

impl Commit {
    pub(super) fn new(
        record: &CommitRecord,
        payload: Arc<Payload>,
        item_size: usize,
        is_provisional: bool,
    ) -> Arc<Self> {
        payload.unsettled.fetch_add(1, Relaxed);
        payload.journal.unsettled.fetch_add(1, Relaxed);
        let patch = |written: &super::Written| {
            Patch::in_journal(written.selection.clone(), payload.clone(), written.offset)
        };
        Arc::new(Self {
            time: record.time,
            dataset: record.dataset,
            patches: record.written.iter().map(patch).map(Arc::new).collect(),
            out: record
                .out
                .clone()
                .map(|(name, start, end)| (name, Region { start, end })),
            bytes: record
                .written
                .iter()
                .map(|written| written.selection.count() * item_size as u64)
                .sum(),
            is_provisional: is_provisional.into(),
            is_partial: false.into(),
            unpublished: 0.into(),
            payload,
        })
    }

    /// The `out` name and the box to record under it, once all its voxels are stored.
    pub(super) fn out(&self) -> Option<&(String, Region)> {
        self.out.as_ref().filter(|_| !self.is_partial.load(Relaxed))
    }

    pub(super) fn journal(&self) -> &Arc<Journal> {
        &self.payload.journal
    }

    /// Lets go of the journal's files.
    pub(super) fn settle(&self) {
        self.journal().note(&Record::Settled { time: self.time });
        self.payload.unsettled.fetch_sub(1, Relaxed);
        self.journal().unsettled.fetch_sub(1, Relaxed);
    }

    /// Each object that it changes, with the patches that reach it and the voxels that they write.
    pub(super) fn shares(self: &Arc<Self>, volume: &Volume) -> Vec<(Position, Piece)> {
        let shares = self.patches.iter().enumerate().flat_map(|(patch, each)| {
            let objects = volume.objects_touching(&each.lattice).into_iter();
            objects.map(move |(object, voxels)| {
                (
                    object,
                    Piece {
                        commit: self.clone(),
                        patch,
                        voxels,
                    },
                )
            })
        });
        shares.collect()
    }
}

/// One patch of a commit, as far as it concerns one object.
#[derive(Clone)]
pub(super) struct Piece {
    pub(super) commit: Arc<Commit>,
    patch: usize,
    voxels: u64,
}

impl Piece {
    pub(super) fn patch(&self) -> &Arc<Patch> {
        &self.commit.patches[self.patch]
    }
}

pub(super) struct Dirty {
    /// Oldest first.
    pub(super) pieces: Vec<Piece>,
    pub(super) base: Base,
    /// Our replacements of `base` that may have gone through, each with its newest commit's time.
    pub(super) staged: Vec<(u64, Receipt)>,
    /// Voxels left to write. Overlapping pieces count twice, which only publishes early.
    missing: i128,
    written: Instant,
    /// The last failure, how many came in a row, and when to try again.
    pub(super) failure: Option<(Error, u32, Instant)>,
}

impl Dirty {
    /// Logs in every journal that has a commit waiting here. `record` is given the dataset's number.
    pub(super) fn note(&self, record: impl Fn(u64) -> Record) {
        let mut noted: Vec<&Arc<Journal>> = Vec::new();
        for Piece { commit, .. } in &self.pieces {
            if !noted
                .iter()
                .any(|other| Arc::ptr_eq(other, commit.journal()))
            {
                commit.journal().note(&record(commit.dataset));
                noted.push(commit.journal());
            }
        }
    }

    /// The pieces before the first provisional one.
    pub(super) fn publishable(&self) -> &[Piece] {
        let count = self
            .pieces
            .iter()
            .take_while(|piece| !piece.commit.is_provisional.load(Relaxed))
            .count();
        &self.pieces[..count]
    }
}

/// Which objects a round of publishing takes.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    /// Those that are complete, idle or to be retried.
    Due,
    All,
    Within(&'a Lattice),
}

#[derive(Default)]
pub(super) struct Pending {
    pub(super) objects: HashMap<Position, Dirty, foldhash::fast::RandomState>,
    /// Every unsettled commit, by time.
    pub(super) commits: BTreeMap<u64, Arc<Commit>>,
    /// How often each object has been published incomplete.
    doublings: HashMap<Position, u32>,
    /// The pieces that the latest round of publishing took, and those that came since.
    in_round: usize,
    pub(super) lead: usize,
}

impl Pending {
    /// A commit that recovery holds in part is not among `commits`, but its other pieces wait.
    pub(super) fn is_empty(&self) -> bool {
        self.commits.is_empty() && self.objects.is_empty()
    }

    pub(super) fn is_far_ahead(&self) -> bool {
        self.lead >= self.in_round.max(LONGEST_LEAD)
    }

    /// `base` is asked about objects that have nothing pending yet.
    pub(super) fn add(
        &mut self,
        volume: &Volume,
        commit: &Arc<Commit>,
        shares: Vec<(Position, Piece)>,
        base: impl Fn(&Position) -> Base,
    ) {
        let written = Instant::now();
        commit.unpublished.fetch_add(shares.len(), Relaxed);
        self.lead += shares.len();
        for (object, piece) in shares {
            let dirty = self.objects.entry(object).or_insert_with_key(|object| {
                let missing = volume
                    .object_grid
                    .as_ref()
                    .map_or(u64::MAX, |grid| grid.region(object).count())
                    .into();
                Dirty {
                    pieces: Vec::new(),
                    base: base(object),
                    staged: Vec::new(),
                    missing,
                    written,
                    failure: None,
                }
            });
            dirty.missing -= i128::from(piece.voxels);
            dirty.written = written;
            dirty.pieces.push(piece);
        }
        self.commits.insert(commit.time, commit.clone());
    }

    /// Takes pieces off an object, which is forgotten with its last.
    pub(super) fn remove(
        &mut self,
        object: &Position,
        is_removed: impl Fn(&Commit) -> bool,
    ) -> Vec<Piece> {
        let Some(dirty) = self.objects.get_mut(object) else {
            return Vec::new();
        };
        let removed: Vec<Piece> = dirty
            .pieces
            .extract_if(.., |piece| is_removed(&piece.commit))
            .collect();
        for piece in &removed {
            dirty.missing += i128::from(piece.voxels);
            piece.commit.unpublished.fetch_sub(1, Relaxed);
        }
        if dirty.pieces.is_empty() {
            self.objects.remove(object);
        }
        removed
    }

    /// The objects to publish now, sorted.
    pub(super) fn select(&mut self, volume: &Volume, scope: Scope) -> Vec<Position> {
        let now = Instant::now();
        let is_due = |object: &Position, dirty: &Dirty| {
            let wait = || IDLE * (1 << self.doublings.get(object).copied().unwrap_or(0));
            let is_full = dirty.missing <= 0 || dirty.pieces.len() > MOST_PIECES;
            let idle = now.duration_since(dirty.written);
            match &dirty.failure {
                Some((_, _, retry)) => now >= *retry,
                None => {
                    (is_full && dirty.publishable().len() == dirty.pieces.len())
                        || (idle >= IDLE && idle >= wait())
                }
            }
        };
        let is_in_scope = |object: &Position, dirty: &Dirty| match scope {
            Scope::Due => is_due(object, dirty),
            Scope::All => true,
            Scope::Within(voxels) => volume.part_in_object(voxels, object).is_some(),
        };
        let chosen = self.objects.iter().filter(|(object, dirty)| {
            is_in_scope(object, dirty) && !dirty.publishable().is_empty()
        });
        let mut chosen: Vec<Position> = chosen.map(|(object, _)| object.clone()).collect();
        chosen.sort_unstable();
        (self.in_round, self.lead) = (
            chosen
                .iter()
                .map(|object| self.objects[object].pieces.len())
                .sum(),
            0,
        );
        if self.doublings.len() > 1 << 17 {
            self.doublings.clear();
        }
        for object in chosen.iter().filter(|_| matches!(scope, Scope::Due)) {
            let count = self.doublings.remove(object).unwrap_or(0);
            if self.objects[object].missing > 0 {
                self.doublings
                    .insert(object.clone(), (count + 1).min(MOST_DOUBLINGS));
            }
        }
        chosen
    }

    pub(super) fn overlay(&self, volume: &Volume, wanted: &Lattice) -> Overlay {
        let mut layers = BTreeMap::new();
        let grid = volume
            .object_grid
            .as_ref()
            .unwrap_or(&volume.description().grid);
        for cell in (!self.objects.is_empty())
            .then(|| grid.cells_touching(wanted))
            .into_iter()
            .flatten()
        {
            let object = if volume.object_grid.is_some() {
                cell.clone()
            } else {
                volume.array.object_of(&cell)
            };
            let Some((dirty, here)) = self
                .objects
                .get(&object)
                .zip(wanted.clip(&grid.region(&cell)))
            else {
                continue;
            };
            // A patch counts only within objects that still wait for it: elsewhere the store may
            // already hold something newer.
            for piece in dirty.pieces.iter().rev() {
                let Some(part) = piece.patch().lattice.intersect(&here) else {
                    continue;
                };
                let hides_older = part.count() == here.count();
                let layer = layers
                    .entry((piece.commit.time, piece.patch))
                    .or_insert_with(|| (piece.patch().clone(), Vec::new()));
                layer.1.push(part);
                if hides_older {
                    break;
                }
            }
        }
        Overlay(layers.into_values().collect())
    }
}

/// The pending voxels within one read: patches, oldest first, and their disjoint parts that count.
pub(super) struct Overlay(Vec<(Arc<Patch>, Vec<Lattice>)>);

impl Overlay {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn covers(&self, wanted: &Lattice) -> bool {
        let shared = |part: &Lattice| part.intersect(wanted).map_or(0, |shared| shared.count());
        let is_whole = |(patch, parts): &(Arc<Patch>, Vec<Lattice>)| {
            patch.lattice.contains(wanted)
                && parts.iter().map(shared).sum::<u64>() == wanted.count()
        };
        self.0.iter().any(is_whole)
    }

    pub(super) fn apply(&self, item_size: usize, target: &Placement, out: &mut [u8]) -> Result<()> {
        for (patch, parts) in &self.0 {
            let targets: Vec<Placement> = parts
                .iter()
                .filter_map(|part| target.restrict(part))
                .collect();
            patch.visit(target.lattice(), item_size, &mut |source, values| {
                targets
                    .iter()
                    .for_each(|target| source.copy(values, target, out));
            })?;
        }
        Ok(())
    }
}
