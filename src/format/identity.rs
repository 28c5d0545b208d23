//! Which dataset this is: where it lies, and which of the datasets ever made there.
//!
//! A write that waits in a journal must go into the dataset that it was meant for, also after that
//! has grown, and never into another that was made in its place. No format records that, so it is
//! judged from evidence, the strongest first:
//!
//! 1. Another type, chunking or encoding, or a smaller shape, means another dataset.
//! 2. Where folders have no birth times, as in buckets, a dataset that slicefs made has a random
//!    creation id in `.slicefs/creation.json`.
//! 3. Nobody makes a dataset anew without writing its metadata document again.
//! 4. Whoever makes it anew deletes the old chunks, so one that is still there, or the local folder
//!    that it lay in, shows that the dataset was only resized or given attributes.
//! 5. A new local folder holds a new dataset. The same folder proves little, because tensorstore
//!    empties a folder and uses it again.

#[cfg(test)]
mod tests;

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::metadata::{below, parent};
use super::{Array, json};
use crate::error::{Kind, Result};
use crate::index::Position;
use crate::random;
use crate::storage::{Creation, Fetched, Location, Stat, Storage, Version, join};

const CREATION_ID: &str = ".slicefs/creation.json";
/// How many objects are looked for, and how many of those found are remembered.
const PROBES: u64 = 8;
const SAMPLES: usize = 3;

/// How a fresh reading of a dataset relates to an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Continuity {
    /// At most its attributes have changed.
    Same,
    /// It is longer along some axes, and every old voxel is where it was.
    Grown,
    /// Another dataset has taken its place.
    Recreated,
    /// Its metadata was written again, and nothing shows whether it is still the same dataset.
    Unknown,
}

/// Journals store it, so its fields are part of their format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    location: Location,
    /// [`super::Description::layout`].
    layout: String,
    shape: Position,
    /// `None` for a dataset that cannot be written, where a wrong guess loses nothing, and for
    /// edits, whose layout holds the id of their folder.
    document: Option<DocumentState>,
    folder: Option<Creation>,
    creation_id: Option<String>,
    samples: Vec<Sample>,
}

/// One state of an object. A bucket's version depends on the content alone, hence the time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    version: Version,
    modified_seconds: u64,
}

impl Stamp {
    fn of(stat: &Stat) -> Self {
        let modified = stat.modified.duration_since(SystemTime::UNIX_EPOCH);
        Self {
            version: stat.version.clone(),
            modified_seconds: modified.unwrap_or_default().as_secs(),
        }
    }
}

/// The metadata document that a dataset was opened from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DocumentState {
    stamp: Stamp,
    crc32: u32,
    /// It lies above the dataset's folder, so making the dataset anew removes that folder.
    is_above: bool,
}

impl DocumentState {
    pub(super) fn of(fetched: &Fetched) -> Self {
        Self {
            stamp: Stamp::of(&fetched.stat),
            crc32: crc32fast::hash(&fetched.bytes),
            is_above: false,
        }
    }

    pub(super) fn lying_above(self) -> Self {
        Self {
            is_above: true,
            ..self
        }
    }

    pub(super) fn version(&self) -> &Version {
        &self.stamp.version
    }
}

/// A stored object that was seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Sample {
    /// Below the dataset's directory.
    path: String,
    stamp: Stamp,
    /// See [`folder_of`].
    folder: Option<Creation>,
}

impl Sample {
    fn take(array: &dyn Array, path: &str) -> Result<Option<Self>> {
        let Some(stat) = array.storage().stat(&join(array.directory(), path))? else {
            return Ok(None);
        };
        Ok(Some(Self {
            path: path.to_owned(),
            stamp: Stamp::of(&stat),
            folder: folder_of(array, path)?,
        }))
    }

    /// Whether the object or its folder is still the one that was seen.
    fn survives_in(&self, array: &dyn Array) -> Result<bool> {
        if self.folder.is_some() && folder_of(array, &self.path)? == self.folder {
            return Ok(true);
        }
        let now = Self::take(array, &self.path)?;
        Ok(now.is_some_and(|now| now.stamp == self.stamp))
    }
}

/// The folder that the object at `path` lies in, if it has a birth time and would be removed with
/// the dataset.
fn folder_of(array: &dyn Array, path: &str) -> Result<Option<Creation>> {
    let is_below_document = array.place().document().is_some_and(|it| it.is_above);
    if !path.contains('/') && !is_below_document {
        return Ok(None);
    }
    let folder = array
        .storage()
        .creation(&join(array.directory(), parent(path)))?;
    Ok(folder.filter(|folder| folder.born.is_some()))
}

impl Identity {
    /// What is known without asking a server.
    pub(crate) fn of(array: &dyn Array) -> Self {
        let (storage, directory) = (array.storage(), array.directory());
        let as_named = |_| Location {
            address: array.address(),
            endpoint: None,
        };
        let is_writable = array.read_only_reason().is_none();
        Self {
            location: storage.location(directory).unwrap_or_else(as_named),
            layout: array.description().layout(),
            shape: array.description().shape().into(),
            document: array.place().document().filter(|_| is_writable).cloned(),
            folder: storage.creation(directory).ok().flatten(),
            creation_id: None,
            samples: Vec::new(),
        }
    }

    /// The same for every path that leads to the dataset.
    pub(crate) fn location(&self) -> &Location {
        &self.location
    }

    /// Notes what can show later that the dataset is still this one. That takes a few requests, so
    /// only writers do it: before their first write, and again after replacing objects.
    pub(crate) fn gather_evidence(&mut self, array: &dyn Array) -> Result<()> {
        if self.document.is_none() {
            return Ok(());
        }
        if self.creation_id.is_none() {
            self.creation_id = read_creation_id(array)?;
        }
        if self.creation_id.is_some() {
            return Ok(());
        }
        let sink = array.sink()?;
        let chunks = array.description().grid.cells();
        let step = chunks.count().div_ceil(PROBES).max(1);
        let mut probed = Vec::new();
        let mut samples = Vec::new();
        // An odd step does not keep to one edge of the volume, which is often empty.
        for number in (0..chunks.count()).step_by(step as usize | 1) {
            let object = array.object_of(&chunks.nth(number));
            if probed.contains(&object) {
                continue;
            }
            let located = sink.locate(&object)?;
            probed.push(object);
            if located.version.is_some()
                && let Some(path) = below(&located.key, array.directory())
            {
                samples.extend(Sample::take(array, path)?);
            }
            if samples.len() == SAMPLES {
                break;
            }
        }
        self.samples = samples;
        Ok(())
    }

    /// Judges `array`, a fresh reading of the same path. `Err` is trouble that may pass.
    pub(crate) fn compare(&self, array: &dyn Array) -> Result<Continuity> {
        let now = Self::of(array);
        let has_shrunk = self
            .shape
            .iter()
            .zip(&now.shape)
            .any(|(old, new)| new < old);
        if now.location != self.location || now.layout != self.layout || has_shrunk {
            return Ok(Continuity::Recreated);
        }
        let continued = if now.shape == self.shape {
            Continuity::Same
        } else {
            Continuity::Grown
        };
        let (Some(old_document), Some(new_document)) = (&self.document, &now.document) else {
            return Ok(continued);
        };
        let is_rewritten = new_document != old_document;
        if let Some(id) = &self.creation_id {
            return Ok(match read_creation_id(array)? {
                Some(found) if found == *id => continued,
                None if !is_rewritten => continued,
                _ => Continuity::Recreated,
            });
        }
        if !is_rewritten {
            return Ok(continued);
        }
        for sample in &self.samples {
            if sample.survives_in(array)? {
                return Ok(continued);
            }
        }
        let (Some(old_folder), Some(new_folder)) = (&self.folder, &now.folder) else {
            return Ok(Continuity::Unknown);
        };
        if old_folder != new_folder {
            return Ok(Continuity::Recreated);
        }
        // With no chunk to go by, the same folder counts if the document was written for a reason.
        let has_changed = new_document.crc32 != old_document.crc32;
        if self.samples.is_empty() && old_folder.born.is_some() && has_changed {
            return Ok(continued);
        }
        Ok(Continuity::Unknown)
    }
}

fn read_creation_id(array: &dyn Array) -> Result<Option<String>> {
    let record = json::read(&**array.storage(), &join(array.directory(), CREATION_ID))?;
    Ok(record.and_then(|record| Some(record["id"].as_str()?.to_owned())))
}

/// Gives the dataset that is being made at `directory` a creation id, unless it has one, or a birth time
/// that does as well.
pub(crate) fn record_creation(storage: &dyn Storage, directory: &str) -> Result<()> {
    // A precomputed scale has no folder before its first chunk.
    let folder = match storage.creation(directory)? {
        None => storage.creation(parent(directory))?,
        folder => folder,
    };
    if folder.is_some_and(|folder| folder.born.is_some()) {
        return Ok(());
    }
    write_creation_id(storage, directory)
}

pub(super) fn random_id() -> String {
    format!("{:016x}", random::number())
}

fn write_creation_id(storage: &dyn Storage, directory: &str) -> Result<()> {
    let key = join(directory, CREATION_ID);
    let record = format!("{}\n", json!({"version": 1, "id": random_id()}));
    match storage.put_if(&key, None, record.as_bytes()) {
        Err(error) if error.kind() != Kind::Conflict => Err(error),
        _ => Ok(()),
    }
}
