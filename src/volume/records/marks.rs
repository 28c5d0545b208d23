//! What the levels of a pyramid lack of the finer ones. `docs/pyramids.md` describes the files.
//!
//! Writers and `downsample` run at the same time, on any hosts, and either may die at any point.
//! This protocol sees to it that a level is right or else counts as stale:
//!
//! 1. Before it changes a level, a writer posts an open note there with the boxes that it will
//!    change, and closes it afterwards ([`Announcement`]).
//! 2. A level is stale if a finer level has any note, or if it has a `stale` mark itself. Writers
//!    set that mark too, for readers that cannot list the notes.
//! 3. To refresh a level, `downsample` reads the notes of the next finer one, recomputes their
//!    boxes, and deletes the notes that were closed before it began ([`Refresh`]). It is itself a
//!    writer of the level, so the boxes move up the pyramid, and are noted there before they go here.
//! 4. Two that refresh one level at once could put old voxels over new ones. So each posts a claim,
//!    and one that finds another's claim deletes no notes.
//! 5. Notes are needed only where a coarser level exists or is being built. `downsample` records its
//!    method in the finer level before it reads any of it. A writer that found no such record looks
//!    again afterwards, and then posts its note late.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::claim::Claim;
use super::note::{self, OpenNote};
use crate::error::{Kind, Result};
use crate::format::Array;
use crate::index::Region;
use crate::random;
use crate::storage::{Part, Storage, join};
use crate::volume::fan_out;

const STALE: &str = ".slicefs/stale";
const EDITED: &str = ".slicefs/edited";
const METHOD: &str = ".slicefs/downsampled";
const NOTES: &str = ".slicefs/changed";
const CLAIMS: &str = ".slicefs/downsampling/whole";
const CLAIMS_OF_PARTS: &str = ".slicefs/downsampling/part";

/// The `stale` mark of a level of which any voxel may be out of date.
const ALL_STALE: &[u8] = b"{\"version\": 1}\n";
/// That of a level which lacks only what the notes of the finer levels say.
const PARTLY_STALE: &[u8] = b"{\"version\": 2}\n";
/// How long one refresh waits for another of the same level to end.
const PATIENCE: Duration = Duration::from_secs(10);

/// Which level of its pyramid `array` is. The finest is 0, and so is a dataset on its own.
pub(crate) fn level_of(array: &dyn Array) -> usize {
    let pyramid = array.description().pyramid.as_ref();
    pyramid.map_or(0, |pyramid| pyramid.level)
}

/// The directories of the finer levels, and of the coarser ones.
fn other_levels(array: &dyn Array) -> (&[String], &[String]) {
    let Some(pyramid) = &array.description().pyramid else {
        return (&[], &[]);
    };
    let (levels, own) = (&pyramid.levels, pyramid.level);
    (
        levels.get(..own).unwrap_or_default(),
        levels.get(own + 1..).unwrap_or_default(),
    )
}

fn exists(array: &dyn Array, name: &str) -> Result<bool> {
    let key = join(array.directory(), name);
    Ok(array.storage().stat(&key)?.is_some())
}

fn read_small(storage: &dyn Storage, key: &str) -> Result<Option<bytes::Bytes>> {
    let fetched = storage.get(key, Part::Range(0..4096))?;
    Ok(fetched.map(|fetched| fetched.bytes))
}

fn put_if_absent(storage: &dyn Storage, key: &str, bytes: &[u8]) -> Result<()> {
    if storage.stat(key)?.is_some() {
        return Ok(());
    }
    match storage.put_if(key, None, bytes) {
        Err(error) if error.kind() != Kind::Conflict => Err(error),
        _ => Ok(()),
    }
}

fn put_unless_equal(storage: &dyn Storage, key: &str, bytes: &[u8]) -> Result<()> {
    if read_small(storage, key)?.as_deref() == Some(bytes) {
        return Ok(());
    }
    storage.put(key, bytes)
}

/// Looks at the finest first. Notes move the other way, so none is missed.
fn has_finer_notes(array: &dyn Array) -> Result<bool> {
    for level in other_levels(array).0 {
        if !note::names(&**array.storage(), &join(level, NOTES))?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) fn is_stale(array: &dyn Array) -> Result<bool> {
    if level_of(array) == 0 {
        return Ok(false);
    }
    match has_finer_notes(array) {
        Ok(true) => Ok(true),
        // A reader that may not list a bucket still has the mark.
        Err(error) if error.kind() != Kind::Denied => Err(error),
        _ => exists(array, STALE),
    }
}

/// Marks every voxel of the coarser levels as out of date. It comes before the change itself.
pub(crate) fn mark_coarser_levels(array: &dyn Array) -> Result<()> {
    for level in other_levels(array).1 {
        put_unless_equal(&**array.storage(), &join(level, STALE), ALL_STALE)?;
    }
    Ok(())
}

/// For a change to a dataset that cannot be opened, so that its coarser levels are not known. If it
/// has any, they count as stale. Without `boxes`, any voxel may change.
pub(crate) fn note_change_at(
    storage: &Arc<dyn Storage>,
    directory: &str,
    boxes: Option<&[Region]>,
) -> Result<()> {
    OpenNote::unposted(storage, &join(directory, NOTES), boxes).close()
}

/// Whether a mount or the library has written to this coarser level since it was last built.
pub(crate) fn was_edited(level: &dyn Array) -> Result<bool> {
    exists(level, EDITED)
}

pub(crate) fn forget_edits(level: &dyn Array) -> Result<()> {
    level.storage().delete(&join(level.directory(), EDITED))
}

/// The name of the method by which the next coarser level is made from `finer`, if it is known.
pub(crate) fn method_above(finer: &dyn Array) -> Result<Option<String>> {
    let bytes = read_small(&**finer.storage(), &join(finer.directory(), METHOD))?;
    let record: Value = serde_json::from_slice(&bytes.unwrap_or_default()).unwrap_or_default();
    let method = record["method"].as_str().filter(|_| record["version"] == 1);
    match (method, finer.original()) {
        // Edits are refreshed as their source was made.
        (None, Some(original)) => method_above(&**original),
        (method, _) => Ok(method.map(str::to_owned)),
    }
}

/// To be called before `finer` is read to build the next level.
pub(crate) fn record_method_above(finer: &dyn Array, method: &str) -> Result<()> {
    let record = format!("{}\n", json!({"version": 1, "method": method}));
    let key = join(finer.directory(), METHOD);
    put_unless_equal(&**finer.storage(), &key, record.as_bytes())
}

/// A write to a level that is under way. It is made before the write, and finished after it,
/// whether or not the write succeeded.
pub(crate) struct Announcement {
    array: Arc<dyn Array>,
    boxes: Option<Vec<Region>>,
    note: Option<OpenNote>,
}

impl Announcement {
    /// For a user's write.
    pub(crate) fn of_edit(array: &Arc<dyn Array>, boxes: Vec<Region>) -> Result<Self> {
        if level_of(&**array) > 0 {
            let key = join(array.directory(), EDITED);
            put_if_absent(&**array.storage(), &key, b"{\"version\": 1}\n")?;
        }
        Self::new(array, Some(boxes))
    }

    /// Without `boxes`, any voxel may change.
    pub(crate) fn new(array: &Arc<dyn Array>, boxes: Option<Vec<Region>>) -> Result<Self> {
        let (storage, coarser) = (array.storage(), other_levels(&**array).1);
        let mut note = None;
        if !coarser.is_empty() || exists(&**array, METHOD)? {
            let folder = join(array.directory(), NOTES);
            note = Some(OpenNote::post(storage, &folder, boxes.as_deref())?);
        }
        let requests = if storage.is_remote() { 16 } else { 1 };
        let marked = fan_out(requests, coarser, |level| {
            put_if_absent(&**storage, &join(level, STALE), PARTLY_STALE)
        });
        if let Err(error) = marked.into_iter().collect::<Result<()>>() {
            // Nothing will be written, and each new try would leave another note.
            if let Some(note) = note {
                let _ = note.delete();
            }
            return Err(error);
        }
        Ok(Self {
            array: array.clone(),
            boxes,
            note,
        })
    }

    /// To be called now and then during a long write. It is cheap.
    pub(crate) fn keep_alive(&self) {
        if let Some(note) = &self.note {
            note.keep_alive();
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        match self.note {
            Some(note) => note.close(),
            None if exists(&*self.array, METHOD)? => {
                let folder = join(self.array.directory(), NOTES);
                OpenNote::unposted(self.array.storage(), &folder, self.boxes.as_deref()).close()
            }
            None => Ok(()),
        }
    }
}

/// The recomputing of one level from the next finer one.
pub(crate) struct Refresh {
    finer: Arc<dyn Array>,
    claim: Claim,
    is_alone: bool,
    /// What the level lacks, in the finer one's voxels. `None` stands for everything.
    pub(crate) boxes: Option<Vec<Region>>,
    /// The notes that are dealt with once those boxes are recomputed.
    pub(crate) notes: BTreeSet<String>,
}

impl Refresh {
    /// Comes before any voxel of `finer` is read. The parts of one run do not wait for each other.
    pub(crate) fn begin(finer: &Arc<dyn Array>, level: &dyn Array, is_part: bool) -> Result<Self> {
        let (claim, is_alone) = claim(&**finer, is_part)?;
        let mut refresh = Self {
            finer: finer.clone(),
            claim,
            is_alone,
            boxes: None,
            notes: BTreeSet::new(),
        };
        let storage = &**finer.storage();
        let mark = read_small(storage, &join(level.directory(), STALE))?;
        let mut is_everything = mark.is_some_and(|mark| mark != PARTLY_STALE);
        let whole = Region::whole(finer.description().shape());
        let mut boxes = Boxes::default();
        for note in note::read_all(storage, &join(finer.directory(), NOTES))? {
            is_everything |= note.boxes.is_none();
            for (start, end) in note.boxes.unwrap_or_default() {
                if start.len() != whole.rank() || end.len() != whole.rank() {
                    is_everything = true;
                } else if let Some(region) = whole.intersect(&Region { start, end }) {
                    boxes.add(region);
                }
            }
            if is_alone && !note.is_open {
                refresh.notes.insert(note.name);
            }
        }
        refresh.boxes = (!is_everything).then(|| boxes.into_vec());
        Ok(refresh)
    }

    pub(crate) fn keep_alive(&self) {
        self.claim.keep_alive();
    }

    /// To be called once the boxes are recomputed. Says whether `level` is now up to date.
    pub(crate) fn finish(self, level: &dyn Array) -> Result<bool> {
        let storage = &**self.finer.storage();
        let folder = join(self.finer.directory(), NOTES);
        let names: Vec<&String> = self.notes.iter().collect();
        let deleted = fan_out(16, &names, |name| storage.delete(&join(&folder, name)));
        deleted.into_iter().collect::<Result<()>>()?;
        let mark = join(level.directory(), STALE);
        if !self.is_alone {
            put_if_absent(storage, &mark, PARTLY_STALE)?;
            return Ok(false);
        }
        let lacks_something = || -> Result<bool> {
            let finer_is_marked = level_of(&*self.finer) > 0 && exists(&*self.finer, STALE)?;
            Ok(finer_is_marked || has_finer_notes(level)?)
        };
        if !lacks_something()? {
            storage.delete(&mark)?;
            // A writer that began just now may have found the mark, and so not have set it.
            if !lacks_something()? {
                return Ok(true);
            }
        }
        match self.boxes {
            Some(_) => put_if_absent(storage, &mark, PARTLY_STALE)?,
            None => put_unless_equal(storage, &mark, PARTLY_STALE)?,
        }
        Ok(false)
    }
}

/// Posts a claim on the level above `finer`, and says whether it is the only one.
fn claim(finer: &dyn Array, is_part: bool) -> Result<(Claim, bool)> {
    let storage = finer.storage();
    let [wholes, parts] = [CLAIMS, CLAIMS_OF_PARTS].map(|name| join(finer.directory(), name));
    let began = Instant::now();
    loop {
        let ours = Claim::post(storage, if is_part { &parts } else { &wholes })?;
        let has_rival = ours.has_rival_in(&**storage, &wholes)?
            || (!is_part && ours.has_rival_in(&**storage, &parts)?);
        if !has_rival || began.elapsed() > PATIENCE {
            return Ok((ours, !has_rival));
        }
        drop(ours);
        // An uneven pause keeps two rivals from trying again in step.
        let random = random::number();
        std::thread::sleep(Duration::from_millis(20 + random % 256));
    }
}

/// Collects boxes, and joins each with those before it wherever the two make up one box.
#[derive(Default)]
pub(crate) struct Boxes(Vec<Region>);

impl Boxes {
    pub(crate) fn add(&mut self, mut region: Region) {
        while let Some(last) = self.0.last() {
            let hull = last.hull(&region);
            let shared = last.intersect(&region).map_or(0, |shared| shared.count());
            if hull.count() > (last.count() - shared).saturating_add(region.count()) {
                break;
            }
            self.0.pop();
            region = hull;
        }
        self.0.push(region);
    }

    pub(crate) fn into_vec(self) -> Vec<Region> {
        self.0
    }

    /// The boxes if they are few, and otherwise one that holds them all.
    pub(crate) fn into_few(self) -> Vec<Region> {
        const FEW: usize = 16;
        if self.0.len() <= FEW {
            return self.0;
        }
        let hull = self.0.into_iter().reduce(|hull, next| hull.hull(&next));
        hull.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boxes_are_joined_only_where_nothing_is_added() {
        let mut boxes = Boxes::default();
        for y in [0, 4] {
            for x in [0, 4, 6] {
                boxes.add(Region::from_ranges([y..y + 4, x..x + 4]));
            }
        }
        boxes.add(Region::from_ranges([1..2, 1..2]));
        boxes.add(Region::from_ranges([8..9, 0..3]));
        let expected = [[0..8, 0..10], [8..9, 0..3]].map(Region::from_ranges);
        assert_eq!(boxes.into_vec(), expected);
    }
}
