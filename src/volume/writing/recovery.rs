//! Taking over the journals of daemons that are gone, without replaying over newer work.
//!
//! A commit is replayed only into the dataset that it was made for, and there only into objects
//! that nobody else has changed since. Whatever fails a check is *held*: it stays in its journal
//! until the user applies or discards it. Objects are checked here, and again at the moment that
//! they are replaced, because other writers go on in between.

mod checks;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use super::commit::{Commit, Overtaken, Piece, Provenance};
use super::compose::Composer;
use crate::error::{Error, Kind, Result, error, fail};
use crate::format::Continuity;
use crate::index::Position;
use crate::storage::Location;
use crate::volume::dataset::Dataset;
use crate::volume::engine::REMOTE_REQUESTS;
use crate::volume::journal::format::{Base, CommitEntry, DatasetEntry, Entry, Replaced};
use crate::volume::journal::history::{History, ObjectHistory};
use crate::volume::journal::{HeartbeatWatch, Journal, Payload};
use crate::volume::{Engine, fan_out};
use checks::{ObjectChecker, check_payload, find};

/// What to do with commits that cannot be replayed safely.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Held {
    Keep,
    Apply,
    Discard,
}

pub(crate) struct Recovered {
    /// Commits that are pending again.
    pub(crate) writes: usize,
    /// Why each of the others stays in its journal, or was discarded.
    pub(crate) held: Vec<Error>,
    overtaken: Overtaken,
}

impl Recovered {
    /// Why some of the pending commits have since been held after all, when they were published.
    pub(crate) fn overtaken(&self) -> Vec<Error> {
        self.overtaken.lock().clone()
    }
}

/// A commit to make pending again, with the present state of the objects that wait for it.
struct Replay {
    dataset: Arc<Dataset>,
    commit: Arc<Commit>,
    pieces: Vec<(Position, Piece)>,
    bases: HashMap<Position, Base>,
}

pub(super) struct Recovery<'a> {
    engine: &'a Arc<Engine>,
    policy: Held,
    /// What is mounted. `None` makes every dataset this process's own.
    own: Option<Location>,
    /// By time, so that the commits of several journals are replayed in order.
    replays: BTreeMap<u64, Replay>,
    held: Vec<Error>,
    overtaken: Overtaken,
    watch: HeartbeatWatch,
}

/// One dataset of one journal, opened.
struct Found {
    dataset: Arc<Dataset>,
    /// False if `--apply` writes into another dataset, of whose objects the log knows nothing.
    is_same: bool,
}

impl<'a> Recovery<'a> {
    pub(super) fn new(engine: &'a Arc<Engine>, policy: Held, own: Option<Location>) -> Self {
        Self {
            engine,
            policy,
            own,
            replays: BTreeMap::new(),
            held: Vec::new(),
            overtaken: Overtaken::default(),
            watch: HeartbeatWatch::default(),
        }
    }

    /// Makes what was adopted pending, and tells `added` each commit's dataset and time.
    pub(super) fn finish(self, mut added: impl FnMut(&Arc<Dataset>, u64)) -> Recovered {
        let mut writes = 0;
        for (time, replay) in self.replays {
            writes += usize::from(!replay.pieces.is_empty());
            let Dataset {
                pending, metadata, ..
            } = &*replay.dataset;
            let current = metadata.current();
            pending.add_recovered(&current, &replay.commit, replay.pieces, &replay.bases);
            added(&replay.dataset, time);
        }
        Recovered {
            writes,
            held: self.held,
            overtaken: self.overtaken,
        }
    }

    /// Takes over the journal in `directory`, unless it is in use.
    pub(super) fn adopt(&mut self, directory: &Path) {
        let usage = self.engine.journal_bytes.clone();
        let (journal, log) = match Journal::adopt(directory, usage, &mut self.watch) {
            Ok(Some(adopted)) => adopted,
            Ok(None) => return,
            Err(error) => return self.held.push(error),
        };
        match log.damaged_line {
            // The lost entry may have withdrawn or overwritten any of the others.
            Some(line) if self.policy != Held::Apply => {
                let reason = error!(
                    Corrupt,
                    "{}/log is damaged at line {line}, so none of it is replayed",
                    journal.directory().display()
                );
                self.hold(&journal, reason);
            }
            _ => self.adopt_history(&journal, &History::of(log.entries)),
        }
        journal.unpin();
    }

    fn hold(&mut self, journal: &Journal, reason: Error) {
        if self.policy != Held::Discard {
            journal.pin();
        }
        self.held.push(reason);
    }

    fn adopt_history(&mut self, journal: &Arc<Journal>, history: &History) {
        let mut payloads = HashMap::new();
        let mut by_dataset = BTreeMap::<u64, Vec<_>>::new();
        for entry in history.commits.values() {
            let new_payload = || Payload::new(journal, entry.payload);
            let payload = payloads.entry(entry.payload).or_insert_with(new_payload);
            let commits = by_dataset.entry(entry.dataset).or_default();
            commits.push((entry, payload.clone()));
        }
        for (number, commits) in by_dataset {
            let found = match history.datasets.get(&number) {
                Some(entry) => self.open(entry),
                None => Err(error!(
                    Corrupt,
                    "{}/log no longer names its dataset",
                    journal.directory().display()
                )),
            };
            match found {
                Ok(found) => {
                    let objects = self.adopt_commits(&found.dataset, commits);
                    self.check_objects(&found, number, history, objects);
                }
                Err(error) => {
                    for (entry, payload) in commits {
                        self.hold_commit(entry, &payload, error.clone());
                    }
                }
            }
        }
    }

    fn hold_commit(&mut self, entry: &CommitEntry, payload: &Payload, reason: Error) {
        if self.policy == Held::Discard {
            payload.journal().note(&Entry::Settled { time: entry.time });
        } else {
            payload.pin();
        }
        self.held.push(reason.within(&entry.file));
    }

    /// Finds the dataset that `entry` describes.
    fn open(&self, entry: &DatasetEntry) -> Result<Found> {
        let (origin, array) = find(entry).map_err(|error| match error.kind() {
            Kind::NotFound => error!(NotFound, "{error}; if it was moved, put it back"),
            _ => error,
        })?;
        array.sink()?;
        let address = array.address();
        let continuity = match &entry.identity {
            Some(identity) => identity.compare(&*array)?,
            None if array.description().fingerprint() == entry.fingerprint => Continuity::Same,
            None => Continuity::Recreated,
        };
        let is_same = match continuity {
            Continuity::Same => true,
            // Growth moves chunks to other objects where a hash assigns them.
            Continuity::Grown => array.description().object_grid().is_some(),
            Continuity::Recreated | Continuity::Unknown => false,
        };
        let can_apply =
            self.policy == Held::Apply && array.description().dtype.name() == entry.dtype;
        if !is_same && !can_apply {
            if array.description().fingerprint() != entry.fingerprint {
                fail!(
                    Stale,
                    "the shape, type or encoding of {address} changed after this write"
                );
            }
            let verb = match continuity {
                Continuity::Unknown => "may have been",
                _ => "was",
            };
            fail!(Stale, "{address} {verb} made anew after this write");
        }

        let is_in_own =
            |location: &Location| self.own.as_ref().is_none_or(|own| own.contains(location));
        let is_own = is_in_own(&origin.source.location()?);
        let dataset = self.engine.watched_dataset(origin, &array);
        if is_own || is_in_own(dataset.metadata.identified().1.location()) {
            dataset.make_own();
        }
        dataset.metadata.gather_first_evidence();
        Ok(Found { dataset, is_same })
    }

    /// Checks the payloads of a dataset's commits, and sorts the good ones' pieces by object.
    fn adopt_commits(
        &mut self,
        dataset: &Arc<Dataset>,
        commits: Vec<(&CommitEntry, Arc<Payload>)>,
    ) -> Vec<(Position, Vec<Piece>)> {
        let current = dataset.metadata.current();
        let mut objects = BTreeMap::<Position, Vec<Piece>>::new();
        // A payload that cannot be read now may be next time. If later commits were published
        // meanwhile, it would count as published with them, so they are held too.
        let mut unreadable: Option<Error> = None;
        for (entry, payload) in commits {
            let checked = match &unreadable {
                Some(error) => Err(error.clone()),
                None => check_payload(&current, entry, &payload),
            };
            if let Err(error) = checked {
                if matches!(error.kind(), Kind::Io | Kind::Denied) && self.policy != Held::Discard {
                    unreadable = Some(error.clone());
                }
                self.hold_commit(entry, &payload, error);
                continue;
            }
            let provenance = match self.policy {
                Held::Apply => Provenance::Forced,
                Held::Keep | Held::Discard => Provenance::Recovered(self.overtaken.clone()),
            };
            let commit = Commit::new(dataset, entry, payload.clone(), provenance, false);
            if dataset.is_own() {
                payload.try_charge(commit.bytes, u64::MAX);
            }
            for (object, piece) in commit.pieces(&current) {
                objects.entry(object).or_default().push(piece);
            }
            let replay = Replay {
                dataset: dataset.clone(),
                commit,
                pieces: Vec::new(),
                bases: HashMap::new(),
            };
            self.replays.insert(entry.time, replay);
        }
        objects.into_iter().collect()
    }

    /// Gives each replay the pieces that may be published, and holds the commits that have others.
    fn check_objects(
        &mut self,
        found: &Found,
        number: u64,
        history: &History,
        objects: Vec<(Position, Vec<Piece>)>,
    ) {
        let current = found.dataset.metadata.current();
        let checker = ObjectChecker {
            composer: Composer {
                engine: self.engine,
                target: &current,
            },
            is_forced: self.policy == Held::Apply,
        };
        let threads = if current.array.is_remote() {
            REMOTE_REQUESTS
        } else {
            self.engine.settings.threads
        };
        let unknown = ObjectHistory::default();
        let verdicts = fan_out(threads, &objects, |(object, pieces)| {
            let known = history.objects.get(&(number, object.clone()));
            let known = known.filter(|_| found.is_same).unwrap_or(&unknown);
            checker.check(object, pieces, known)
        });

        let mut conflicts = BTreeMap::<u64, (Error, usize)>::new();
        for ((object, pieces), (published, base)) in objects.into_iter().zip(verdicts) {
            // Once the object has been written again, the store can no longer show this.
            if let Ok(Some(Base::Version(version))) = &base
                && pieces
                    .iter()
                    .any(|piece| published.contains(piece.commit.time))
            {
                let replaced = Replaced {
                    dataset: number,
                    object: object.clone(),
                    commits: published.clone(),
                };
                let version = Some(version.clone());
                let journal = pieces[0].commit.journal();
                journal.note(&Entry::Published { replaced, version });
            }
            for piece in pieces {
                let time = piece.commit.time;
                match (&base, self.replays.get_mut(&time)) {
                    _ if published.contains(time) => {}
                    (Ok(Some(base)), Some(replay)) => {
                        replay.bases.insert(object.clone(), base.clone());
                        replay.pieces.push((object.clone(), piece));
                    }
                    (Err(reason), _) => conflicts.entry(time).or_insert((reason.clone(), 0)).1 += 1,
                    _ => {}
                }
            }
        }
        for (time, (reason, count)) in conflicts {
            let commit = &self.replays[&time].commit;
            let more = match count {
                1 => String::new(),
                _ => format!(" (and {} more)", count - 1),
            };
            self.held
                .push(error!(Conflict, "{}: {reason}{more}", commit.file));
            if self.policy == Held::Discard {
                commit.cancel_record();
            } else {
                commit.hold();
            }
        }
    }
}
