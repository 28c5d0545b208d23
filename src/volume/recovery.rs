//! Taking over the journals of daemons that are gone, without replaying over newer work.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::journal::format::{Base, CommitRecord, DatasetRecord, Log, Record};
use super::journal::{Journal, Payload};
use super::pending::{Commit, Piece};
use super::rewrite::Change;
use super::{Volume, WriteBack, fan_out};
use crate::error::{Error, IoContext, Kind, Result, error, fail};
use crate::format::{Node, Source};
use crate::index::Position;
use crate::storage::Receipt;

/// What to do with records that cannot be replayed safely.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Held {
    Keep,
    Apply,
    Discard,
}

#[derive(Default)]
pub(crate) struct Recovered {
    /// Commits that are pending again.
    pub(crate) writes: usize,
    /// Why each of the others stays in its journal, or was discarded.
    pub(crate) held: Vec<Error>,
}

/// What the log says about one object.
#[derive(Default)]
struct Trail {
    base: Option<Base>,
    published_through: u64,
    /// Replacements that may or may not have happened.
    staged: Vec<(u64, Receipt)>,
}

#[derive(Default)]
struct History {
    datasets: BTreeMap<u64, DatasetRecord>,
    commits: BTreeMap<u64, CommitRecord>,
    objects: HashMap<(u64, Position), Trail>,
}

impl History {
    fn of(log: Log) -> Self {
        let mut history = Self::default();
        for record in log.records {
            match record {
                Record::Dataset(dataset) => drop(history.datasets.insert(dataset.dataset, dataset)),
                Record::Commit(mut commit) => {
                    for (object, base) in std::mem::take(&mut commit.bases) {
                        history
                            .objects
                            .entry((commit.dataset, object))
                            .or_default()
                            .base = Some(base);
                    }
                    history.commits.insert(commit.time, commit);
                }
                Record::Staged {
                    dataset,
                    object,
                    through,
                    receipt,
                } => {
                    history
                        .objects
                        .entry((dataset, object))
                        .or_default()
                        .staged
                        .push((through, receipt));
                }
                Record::Published {
                    dataset,
                    object,
                    through,
                    version,
                } => {
                    let trail = Trail {
                        base: Some(Base::Version(version)),
                        published_through: through,
                        staged: Vec::new(),
                    };
                    history.objects.insert((dataset, object), trail);
                }
                Record::Settled { time } => drop(history.commits.remove(&time)),
            }
        }
        history
    }
}

/// A commit to make pending again, with the present state of the objects that wait for it.
struct Replay {
    volume: Arc<Volume>,
    commit: Arc<Commit>,
    shares: Vec<(Position, Piece)>,
    bases: HashMap<Position, Base>,
}

struct Recovery<'a> {
    writeback: &'a WriteBack,
    policy: Held,
    replays: BTreeMap<u64, Replay>,
    held: Vec<Error>,
}

impl WriteBack {
    /// Makes the writes in abandoned journals pending in this process. Publishing must not have
    /// started: it would make the objects of one journal look changed to the next.
    pub(crate) fn recover(&self, policy: Held) -> Result<Recovered> {
        let mut recovery = Recovery {
            writeback: self,
            policy,
            replays: BTreeMap::new(),
            held: Vec::new(),
        };
        for directory in self.state.journals()? {
            if let Err(error) = recovery.adopt(&directory) {
                recovery.held.push(error);
            }
        }
        let mut writes = 0;
        for Replay {
            volume,
            commit,
            shares,
            bases,
        } in recovery.replays.into_values()
        {
            writes += usize::from(!shares.is_empty());
            self.last_time.fetch_max(commit.time, Relaxed);
            let is_held = commit.unpublished.load(Relaxed) > 0;
            commit
                .out()
                .iter()
                .for_each(|(name, region)| volume.records(name).expect(region));
            let mut pending = volume.pending.lock();
            pending.add(&volume, &commit, shares, |object| bases[object].clone());
            if is_held {
                // It will never settle here, and must not keep its journal locked against `recover`.
                pending.commits.remove(&commit.time);
            }
            drop(pending);
            self.track(&volume);
        }
        Ok(Recovered {
            writes,
            held: recovery.held,
        })
    }
}

impl Recovery<'_> {
    fn adopt(&mut self, directory: &Path) -> Result<()> {
        let Some((journal, log)) = Journal::adopt(directory, self.writeback.usage.clone())? else {
            return Ok(());
        };
        if let Some(line) = log.damaged_line
            && self.policy != Held::Apply
        {
            // The lost record may have withdrawn or overwritten any of the others.
            self.hold(
                &journal,
                error!(
                    Corrupt,
                    "{}/log is damaged at line {line}, so none of it is replayed",
                    directory.display()
                ),
            );
        } else {
            let history = History::of(log);
            let mut payloads = HashMap::new();
            for dataset in history.datasets.values() {
                self.adopt_dataset(&journal, &history, dataset, &mut payloads);
            }
            for commit in history
                .commits
                .values()
                .filter(|commit| !history.datasets.contains_key(&commit.dataset))
            {
                self.hold(
                    &journal,
                    error!(
                        Corrupt,
                        "{}: {}/log no longer names its dataset",
                        commit.file,
                        directory.display()
                    ),
                );
            }
        }
        journal.unsettled.fetch_sub(1, Relaxed);
        Ok(())
    }

    fn hold(&mut self, journal: &Journal, reason: Error) {
        journal
            .unsettled
            .fetch_add(u64::from(self.policy != Held::Discard), Relaxed);
        self.held.push(reason);
    }

    fn adopt_dataset(
        &mut self,
        journal: &Arc<Journal>,
        history: &History,
        dataset: &DatasetRecord,
        payloads: &mut HashMap<u64, Arc<Payload>>,
    ) {
        let records: Vec<_> = history
            .commits
            .values()
            .filter(|commit| commit.dataset == dataset.dataset)
            .collect();
        if records.is_empty() {
            return;
        }
        let volume = self.open(dataset);
        let mut objects = BTreeMap::<Position, Vec<Piece>>::new();
        let check = |record: &&CommitRecord| {
            let payload = payloads
                .entry(record.payload)
                .or_insert_with(|| journal.payload(record.payload))
                .clone();
            (
                volume
                    .clone()
                    .and_then(|volume| check_payload(&volume, record, &payload).map(|()| volume)),
                payload,
            )
        };
        let checks: Vec<_> = records.iter().map(check).collect();
        // A payload may be readable next time, and would count as published if later ones were.
        let mut obstacle = None;
        for (record, (checked, payload)) in records.into_iter().zip(checks) {
            if let Err(error) = &checked
                && matches!(error.kind(), Kind::Io | Kind::Denied)
                && self.policy != Held::Discard
            {
                obstacle = Some(error.clone());
            }
            let volume = match obstacle.clone().map_or(checked, Err) {
                Ok(volume) => volume,
                Err(error) => {
                    payload.unsettled.fetch_add(1, Relaxed);
                    self.hold(journal, error.within(&record.file));
                    continue;
                }
            };
            let commit = Commit::new(record, payload, volume.item_size(), false);
            commit.payload.try_charge(commit.bytes, u64::MAX);
            commit
                .shares(&volume)
                .into_iter()
                .for_each(|(object, piece)| objects.entry(object).or_default().push(piece));
            self.replays.insert(
                commit.time,
                Replay {
                    volume,
                    commit,
                    shares: Vec::new(),
                    bases: HashMap::new(),
                },
            );
        }
        let Ok(volume) = volume else { return };
        let objects: Vec<_> = objects.into_iter().collect();
        let is_forced = self.policy == Held::Apply;
        // Objects were numbered on another grid if the metadata has changed.
        let is_same = volume.description().fingerprint() == dataset.fingerprint;
        let verdicts = fan_out(
            if volume.is_remote() {
                super::engine::REMOTE_REQUESTS
            } else {
                volume.engine.settings.threads
            },
            &objects,
            |(object, pieces)| {
                let trail = history
                    .objects
                    .get(&(dataset.dataset, object.clone()))
                    .filter(|_| is_same);
                judge(
                    &volume,
                    object,
                    pieces,
                    trail.unwrap_or(&Trail::default()),
                    is_forced,
                )
            },
        );
        let mut reasons = BTreeMap::<u64, Vec<Error>>::new();
        for ((object, pieces), (waiting, verdict)) in objects.iter().zip(verdicts) {
            // Once the object has been written again, the store can no longer show this.
            if let Ok(Base::Version(version)) = &verdict
                && let Some(newest) = pieces[..pieces.len() - waiting.len()].last()
            {
                let (dataset, object, through) =
                    (dataset.dataset, object.clone(), newest.commit.time);
                journal.note(&Record::Published {
                    dataset,
                    object,
                    through,
                    version: version.clone(),
                });
            }
            for piece in waiting {
                let Some(replay) = self.replays.get_mut(&piece.commit.time) else {
                    continue;
                };
                match &verdict {
                    Ok(base) => {
                        replay.bases.insert(object.clone(), base.clone());
                        replay.shares.push((object.clone(), piece));
                    }
                    Err(reason) => reasons
                        .entry(piece.commit.time)
                        .or_default()
                        .push(reason.clone()),
                }
            }
        }
        for (time, reasons) in reasons {
            let more = if reasons.len() > 1 {
                format!(" (and {} more)", reasons.len() - 1)
            } else {
                String::new()
            };
            self.held.push(error!(
                Conflict,
                "{}: {}{more}", history.commits[&time].file, reasons[0]
            ));
            let Some(replay) = self.replays.get(&time) else {
                continue;
            };
            replay.commit.is_partial.store(true, Relaxed);
            replay
                .commit
                .unpublished
                .fetch_add(usize::from(self.policy != Held::Discard), Relaxed);
        }
    }

    fn open(&self, dataset: &DatasetRecord) -> Result<Arc<Volume>> {
        let source = Source::open(&dataset.source)?;
        let array = match source.node(&dataset.path)? {
            Some(Node::Array(array)) => array,
            Some(Node::Broken(error)) => return Err(error),
            _ => fail!(
                NotFound,
                "{}/{} is no longer a dataset",
                dataset.source,
                dataset.path
            ),
        };
        let description = array.description();
        let can_apply = self.policy == Held::Apply && description.dtype.name() == dataset.dtype;
        if description.fingerprint() != dataset.fingerprint && !can_apply {
            fail!(
                Stale,
                "the shape, type or encoding of {} changed after this write",
                array.address()
            );
        }
        let volume = self
            .writeback
            .engine
            .watched_volume(&source, &dataset.path, array);
        volume.check_writable().map(|()| volume)
    }
}

fn check_payload(volume: &Volume, record: &CommitRecord, payload: &Payload) -> Result<()> {
    let shape = volume.description().shape();
    let is_box = |start: &[u64], end: &[u64]| {
        start.len() == shape.len()
            && end.len() == shape.len()
            && (0..shape.len()).all(|axis| start[axis] < end[axis] && end[axis] <= shape[axis])
    };
    let out_fits = record
        .out
        .as_ref()
        .is_none_or(|(_, start, end)| is_box(start, end));
    if !out_fits
        || !record
            .written
            .iter()
            .all(|written| written.selection.fits(shape))
    {
        fail!(Stale, "it no longer fits in {}", volume.array.address());
    }
    let path = payload.path();
    let present = match path.try_exists().at(path.display())? {
        true => path.metadata().at(path.display())?.len(),
        false => 0,
    };
    for written in &record.written {
        let len = written.selection.count() * volume.item_size() as u64;
        if written.offset.saturating_add(len) > present {
            fail!(
                Corrupt,
                "its voxels are missing from {}, as after a power loss; write it again",
                path.display()
            );
        } else if payload.checksum(written.offset, len)? != written.crc32 {
            fail!(
                Corrupt,
                "its voxels in {} are damaged; write it again",
                path.display()
            );
        }
    }
    Ok(())
}

/// The pieces that `object` still waits for, and its present state if they may be replayed on it.
fn judge(
    volume: &Volume,
    object: &Position,
    pieces: &[Piece],
    trail: &Trail,
    is_forced: bool,
) -> (Vec<Piece>, Result<Base>) {
    let after = |through: u64| {
        pieces
            .iter()
            .filter(|piece| piece.commit.time > through)
            .cloned()
            .collect::<Vec<_>>()
    };
    let mut waiting = after(trail.published_through);
    let mut verdict = || {
        let Some(oldest) = waiting.first().map(|piece| piece.commit.time) else {
            return Ok(Base::Unknown);
        };
        let storage = volume.array.storage();
        let now = volume.array.sink()?.locate(object)?;
        let present = Base::from(now.version.clone());
        let is_unchanged = match &trail.base {
            Some(Base::Unknown) => {
                // Server clocks count in whole seconds, so only a clear margin is trusted.
                let committed = SystemTime::UNIX_EPOCH + Duration::from_nanos(oldest);
                storage
                    .stat(&now.key)?
                    .is_none_or(|stat| stat.modified + Duration::from_secs(1) <= committed)
            }
            base => base.as_ref() == Some(&present),
        };
        if is_unchanged {
            return Ok(present);
        }
        for (through, receipt) in trail.staged.iter().rev() {
            if storage.holds(&now.key, receipt)? {
                waiting = after(*through);
                return Ok(present);
            }
        }
        // A power loss or a full disk can cost the log its record of our own publish.
        let change = Change {
            object: object.clone(),
            patches: waiting.iter().map(|piece| piece.patch().clone()).collect(),
        };
        if volume.is_stored(&change, &now).unwrap_or(false) {
            waiting.clear();
        } else if !is_forced {
            fail!(
                Conflict,
                "someone else changed {} after this write",
                storage.address(&now.key)
            );
        }
        Ok(present)
    };
    let verdict = verdict();
    (waiting, verdict)
}
