//! A small file in a store by which one process tells others what it is doing, or has done.
//!
//! A note is *open* while its writer is at work, and then names that process. It is *closed* when
//! the writer says so, or is seen to have died, or has not renewed it for an hour. A closed note
//! never changes again, so whoever has dealt with it can delete it without a condition.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{IoContext, Kind, Result, fail};
use crate::index::{Position, Region};
use crate::random;
use crate::storage::{Part, Storage, join};
use crate::volume::fan_out;
use crate::volume::host::Process;

const VERSION: u64 = 2;
const LONGEST_NOTE: u64 = 64 << 20;
const LIFETIME: Duration = Duration::from_secs(3600);
const RENEWAL: Duration = Duration::from_secs(300);
const NAME_DIGITS: usize = 24;
const READS_AT_ONCE: usize = 16;

/// The names of the notes that this process has open. It is alive, so it has to be asked.
static OPEN_HERE: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

#[derive(Clone, Default, Serialize, Deserialize)]
struct Content {
    version: u64,
    writer: Option<Process>,
    /// The start and end of each. `None` stands for the whole dataset.
    boxes: Option<Vec<(Position, Position)>>,
}

/// A note of this process. If it is dropped, it stays open to others until the process ends.
pub(super) struct OpenNote {
    storage: Arc<dyn Storage>,
    name: String,
    key: String,
    content: Content,
    renewed: Mutex<Instant>,
}

impl OpenNote {
    pub(super) fn post(
        storage: &Arc<dyn Storage>,
        folder: &str,
        boxes: Option<&[Region]>,
    ) -> Result<Self> {
        let note = Self::unposted(storage, folder, boxes);
        storage.put_if(&note.key, None, &note.bytes(&note.content)?)?;
        Ok(note)
    }

    /// For work that is over already, and needs only [`Self::close`].
    pub(super) fn unposted(
        storage: &Arc<dyn Storage>,
        folder: &str,
        boxes: Option<&[Region]>,
    ) -> Self {
        let seconds = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        let random = random::number();
        let name = format!("{:08x}{random:016x}", seconds as u32);
        OPEN_HERE.lock().insert(name.clone());
        let corners = |region: &Region| (region.start.clone(), region.end.clone());
        Self {
            storage: storage.clone(),
            key: join(folder, &name),
            name,
            content: Content {
                version: VERSION,
                writer: Some(Process::this()),
                boxes: boxes.map(|boxes| boxes.iter().map(corners).collect()),
            },
            renewed: Mutex::new(Instant::now()),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    fn bytes(&self, content: &Content) -> Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec(content).at(self.storage.address(&self.key))?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    fn put(&self, content: &Content) -> Result<()> {
        self.storage.put(&self.key, &self.bytes(content)?)
    }

    /// To be called now and then during long work. It is cheap.
    pub(super) fn keep_alive(&self) {
        if let Some(mut renewed) = self.renewed.try_lock()
            && renewed.elapsed() > RENEWAL
        {
            *renewed = Instant::now();
            if let Err(error) = self.put(&self.content) {
                log::warn!("{error}");
            }
        }
    }

    pub(super) fn close(self) -> Result<()> {
        self.put(&Content {
            writer: None,
            ..self.content.clone()
        })
    }

    pub(super) fn delete(&self) -> Result<()> {
        self.storage.delete(&self.key)
    }
}

impl Drop for OpenNote {
    fn drop(&mut self) {
        OPEN_HERE.lock().remove(&self.name);
    }
}

/// Anybody's note, as it was read.
pub(super) struct Note {
    pub(super) name: String,
    pub(super) is_open: bool,
    /// `None` stands for the whole dataset.
    pub(super) boxes: Option<Vec<(Position, Position)>>,
}

/// The names of the notes in `folder`. A plain web server, which cannot list, shows none.
pub(super) fn names(storage: &dyn Storage, folder: &str) -> Result<Vec<String>> {
    let entries = match storage.list(folder) {
        Err(error) if error.kind() == Kind::Unsupported => Vec::new(),
        entries => entries?,
    };
    let mut names: Vec<String> = entries.into_iter().map(|entry| entry.name).collect();
    names.retain(|name| {
        name.len() == NAME_DIGITS && name.bytes().all(|byte| byte.is_ascii_hexdigit())
    });
    Ok(names)
}

pub(super) fn read_all(storage: &dyn Storage, folder: &str) -> Result<Vec<Note>> {
    let names = names(storage, folder)?;
    let notes = fan_out(READS_AT_ONCE, &names, |name| read(storage, folder, name));
    notes.into_iter().filter_map(Result::transpose).collect()
}

/// `None` if it has been deleted.
fn read(storage: &dyn Storage, folder: &str, name: &str) -> Result<Option<Note>> {
    let key = join(folder, name);
    let whole = Part::Whole {
        at_most: LONGEST_NOTE,
    };
    let Some(fetched) = storage.get(&key, whole)? else {
        return Ok(None);
    };
    // A damaged note may have said anything, so it counts for the whole dataset.
    let content: Content = serde_json::from_slice(&fetched.bytes).unwrap_or_default();
    if content.version > VERSION {
        fail!(
            Unsupported,
            "{}: a newer slicefs wrote it; use that one",
            storage.address(&key)
        );
    }
    let is_open = match content.writer {
        None => false,
        Some(writer) if writer == Process::this() => OPEN_HERE.lock().contains(name),
        Some(writer) => {
            let age = fetched.stat.modified.elapsed().unwrap_or_default();
            age < LIFETIME && !writer.has_ended()
        }
    };
    Ok(Some(Note {
        name: name.to_owned(),
        is_open,
        boxes: content.boxes,
    }))
}
