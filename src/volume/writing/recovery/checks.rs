//! What recovery asks of the store and the payloads before it replays a commit. Nothing is changed.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::error::{IoContext, Kind, Result, fail};
use crate::format::{Array, Located, Node, Source};
use crate::index::Position;
use crate::storage::Location;
use crate::volume::journal::Payload;
use crate::volume::journal::format::{Base, CommitEntry, CommitSet, DatasetEntry};
use crate::volume::journal::history::ObjectHistory;
use crate::volume::metadata::{OpenArray, Origin};
use crate::volume::writing::commit::Piece;
use crate::volume::writing::compose::Composer;
use crate::volume::writing::rewrite::Change;

/// Opens the dataset by the path that it was written through. If a link on that path has since been
/// changed or removed, it is opened where it really lay.
pub(super) fn find(entry: &DatasetEntry) -> Result<(Origin, Arc<dyn Array>)> {
    let open = |source: Result<Source>, path: &str| {
        let (source, path) = (source?, path.to_owned());
        match source.node(&path)? {
            Some(Node::Array(array)) => Ok((Origin { source, path }, array)),
            Some(Node::Broken(error)) => Err(error),
            _ => fail!(
                NotFound,
                "{}/{path} is no longer a dataset",
                source.address()
            ),
        }
    };
    let Some(identity) = &entry.identity else {
        return open(Source::open(&entry.source), &entry.path);
    };
    let source = Location {
        address: entry.source.clone(),
        endpoint: entry.endpoint.clone(),
    };
    let found = open(Source::open_location(&source), &entry.path);
    let real = identity.location();
    let is_right = match &found {
        Ok((_, array)) => array.storage().location(array.directory())? == *real,
        Err(error) => error.kind() != Kind::NotFound,
    };
    if is_right {
        return found;
    }
    open(Source::open_location(real), "").or(found)
}

pub(super) fn check_payload(
    current: &OpenArray,
    entry: &CommitEntry,
    payload: &Payload,
) -> Result<()> {
    let shape = current.description().shape();
    let record_fits = entry.out.as_ref().is_none_or(|(_, start, end)| {
        start.len() == shape.len()
            && end.len() == shape.len()
            && (0..shape.len()).all(|axis| start[axis] < end[axis] && end[axis] <= shape[axis])
    });
    let mut selections = entry.written.iter().map(|written| &written.selection);
    if !record_fits || !selections.all(|selection| selection.fits(shape)) {
        fail!(Stale, "it no longer fits in {}", current.array.address());
    }
    let path = payload.path();
    let present = match path.metadata() {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => 0,
        metadata => metadata.at(path.display())?.len(),
    };
    for written in &entry.written {
        let len = written.selection.count() * current.item_size() as u64;
        if written.offset.saturating_add(len) > present {
            fail!(
                Corrupt,
                "its voxels are missing from {}, as after a power loss; write it again",
                path.display()
            );
        }
        if payload.checksum(written.offset, len)? != written.crc32 {
            fail!(
                Corrupt,
                "its voxels in {} are damaged; write it again",
                path.display()
            );
        }
    }
    Ok(())
}

pub(super) struct ObjectChecker<'a> {
    pub(super) composer: Composer<'a>,
    pub(super) is_forced: bool,
}

impl ObjectChecker<'_> {
    /// Which commits the object already has, and its present state if the others may be replayed
    /// on it. The state is `None` where the log alone shows that it has them all.
    pub(super) fn check(
        &self,
        object: &Position,
        pieces: &[Piece],
        known: &ObjectHistory,
    ) -> (CommitSet, Result<Option<Base>>) {
        let mut waiting = pieces.to_vec();
        waiting.retain(|piece| !known.published.contains(piece.commit.time));
        if waiting.is_empty() {
            return (known.published.clone(), Ok(None));
        }
        match self.look_at(object, &waiting, known) {
            Ok((found, base)) => (known.published.union(&found), Ok(Some(base))),
            Err(error) => (known.published.clone(), Err(error)),
        }
    }

    /// Gives the commits that the object turns out to have, and its present state.
    fn look_at(
        &self,
        object: &Position,
        waiting: &[Piece],
        known: &ObjectHistory,
    ) -> Result<(CommitSet, Base)> {
        let array = &self.composer.target.array;
        let now = array.sink()?.locate(object)?;
        let present = Base::of(&**array, object, &now)?;
        let is_unchanged = match &known.base {
            Some(Base::Unknown) => is_older(&**array, &now, waiting[0].commit.time)?,
            base => base.as_ref() == Some(&present),
        };
        if is_unchanged {
            return Ok((CommitSet::default(), present));
        }
        for (commits, receipt) in known.staged.iter().rev() {
            if array.storage().holds(&now.key, receipt)? {
                return Ok((commits.clone(), present));
            }
        }
        // A power loss or a full disk can cost the log its entry for our own replacement.
        let change = Change {
            object: object.clone(),
            patches: waiting.iter().map(|piece| piece.patch().clone()).collect(),
            precondition: None,
        };
        if self.composer.is_stored(&change, &now).unwrap_or(false) {
            let newest = &waiting[waiting.len() - 1];
            return Ok((CommitSet::through(newest.commit.time), present));
        }
        if !self.is_forced {
            fail!(
                Conflict,
                "someone else changed {} after this write",
                array.storage().address(&now.key)
            );
        }
        Ok((CommitSet::default(), present))
    }
}

/// Whether an object is absent, or was last changed before the commit with this `time`.
fn is_older(array: &dyn Array, object: &Located, time: u64) -> Result<bool> {
    let committed = SystemTime::UNIX_EPOCH + Duration::from_nanos(time);
    // Server clocks count in whole seconds, so only a clear margin is trusted.
    let margin = Duration::from_secs(1);
    let stat = array.storage().stat(&object.key)?;
    Ok(stat.is_none_or(|stat| stat.modified + margin <= committed))
}
