//! Keeps the tables of `ids` views.
//!
//! A table is the object `<dataset>/.slicefs/ids/v1/<voxels>.csv`, named after the voxels that its
//! view selects, as in `0..64_all_100..200by2`. After the line `number,id` it has one for each pair.
//!
//! Pairs are only ever added, so a copy in memory is never wrong, but may lack some. It is read
//! again when something is not found in it. New pairs are stored, on condition that the object is
//! still the one that was read, before anyone sees them. So mounts that race agree on every pair.
//!
//! `issued.csv` beside the tables lists the ranges of ids that `ids_N` has given out. It keeps two
//! crops from giving one id to two objects.
//!
//! A mount that cannot write reads a table once, and adds its own pairs in memory alone.
//!
//! Locks: that of [`IdTables`], and then a table's. A table's is held while its object is stored.

pub(super) mod csv;

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::error::{Error, Kind, Result, error, fail};
use crate::format::Array;
use crate::index::Lattice;
use crate::limits::MAX_METADATA_BYTES;
use crate::storage::{Part, Storage, Version, join};
use crate::view::{IdTable, too_many_ids};

const FOLDER: &str = ".slicefs/ids/v1";
/// All the tables of a mount together hold about this many pairs in memory, at 32 bytes each.
const MOST_PAIRS: usize = 1 << 19;
/// An empty table takes as much memory as this many pairs.
const TABLE_OVERHEAD: usize = 64;
const MOST_SCANS_REMEMBERED: usize = 8;
const MOST_ATTEMPTS: usize = 100;

/// The tables that a mount has used, by their objects' addresses.
#[derive(Default)]
pub(super) struct IdTables(Mutex<HashMap<String, Arc<Table>>>);

impl IdTables {
    pub(super) fn get(
        &self,
        array: &dyn Array,
        name: &str,
        is_writable: bool,
    ) -> Result<Arc<Table>> {
        let folder = join(array.directory(), FOLDER);
        let key = join(&folder, &format!("{name}.csv"));
        let address = array.storage().address(&key);
        let mut tables = self.0.lock();
        if let Some(table) = tables.get(&address) {
            return Ok(table.clone());
        }
        let is_full = |tables: &HashMap<String, Arc<Table>>| {
            let sizes = tables
                .values()
                .map(|table| table.len.load(Relaxed) + TABLE_OVERHEAD);
            sizes.sum::<usize>() > MOST_PAIRS
        };
        if is_full(&tables) {
            tables.retain(|_, table| !table.is_writable);
        }
        if is_full(&tables) {
            fail!(
                Unsupported,
                "this read-only mount has numbered as many ids as it can remember; mount it \
                 again, or with --edits"
            );
        }
        let table = Arc::new(Table {
            storage: array.storage().clone(),
            issued_key: join(&folder, "issued.csv"),
            key,
            is_writable,
            len: AtomicUsize::new(0),
            state: Mutex::default(),
        });
        tables.insert(address, table.clone());
        Ok(table)
    }
}

pub(super) struct Table {
    storage: Arc<dyn Storage>,
    key: String,
    issued_key: String,
    is_writable: bool,
    /// How many pairs there are, for those who must not wait for `state`.
    len: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_loaded: bool,
    /// Of the object that `pairs` were read from; `None` if there was none.
    version: Option<Version>,
    /// Id and number, sorted.
    pairs: Vec<(i128, u16)>,
    scanned: Vec<Lattice>,
}

impl State {
    fn number_of(&self, id: i128) -> Option<u16> {
        let index = self.pairs.binary_search_by_key(&id, |pair| pair.0).ok()?;
        Some(self.pairs[index].1)
    }

    fn by_number(&self) -> BTreeMap<u16, i128> {
        self.pairs
            .iter()
            .map(|&(id, number)| (number, id))
            .collect()
    }
}

impl Table {
    /// What `parse` makes of an object, and the object's version. An absent one is empty.
    fn read<T: Default>(
        &self,
        key: &str,
        parse: fn(&[u8]) -> Option<T>,
    ) -> Result<(T, Option<Version>)> {
        let at_most = MAX_METADATA_BYTES;
        let Some(fetched) = self.storage.get(key, Part::Whole { at_most })? else {
            return Ok((T::default(), None));
        };
        let parsed = parse(&fetched.bytes).ok_or_else(|| self.damaged(key))?;
        Ok((parsed, Some(fetched.stat.version)))
    }

    /// `None` if someone else has changed the object since `version`.
    fn write(&self, key: &str, text: &str, version: Option<&Version>) -> Result<Option<Version>> {
        match self.storage.put_if(key, version, text.as_bytes()) {
            Err(error) if error.kind() == Kind::Conflict => Ok(None),
            stored => stored.map(Some),
        }
    }

    fn damaged(&self, key: &str) -> Error {
        error!(
            Corrupt,
            "{}: this table of ids is damaged; restore it, or delete it and open the view's \
             files afresh",
            self.storage.address(key)
        )
    }

    /// Brings the pairs up to date, unless this mount has pairs of its own that they could clash with.
    fn load(&self, state: &mut State) -> Result<()> {
        if state.is_loaded && !self.is_writable {
            return Ok(());
        }
        let (pairs, version) = match self.read(&self.key, csv::parse_pairs) {
            // A public bucket may answer so for an object that does not exist.
            Err(error) if error.kind() == Kind::Denied && !self.is_writable => (Vec::new(), None),
            read => read?,
        };
        let is_kept = |known| pairs.binary_search(known).is_ok();
        if !state.pairs.iter().all(is_kept) {
            fail!(
                Stale,
                "{}: this table of ids was deleted or changed while in use; mount again, and \
                 open the view's files afresh",
                self.storage.address(&self.key)
            );
        }
        self.len.store(pairs.len(), Relaxed);
        (state.is_loaded, state.version, state.pairs) = (true, version, pairs);
        Ok(())
    }

    /// Adds the pairs that `missing` finds, given the latest table.
    fn grow(
        &self,
        state: &mut State,
        missing: impl Fn(&State) -> Result<Vec<(i128, u16)>>,
    ) -> Result<()> {
        for _ in 0..MOST_ATTEMPTS {
            self.load(state)?;
            let mut pairs = missing(state)?;
            if pairs.is_empty() {
                return Ok(());
            }
            pairs.extend(&state.pairs);
            if self.is_writable {
                match self.write(&self.key, &csv::pairs_text(&pairs), state.version.as_ref())? {
                    Some(version) => state.version = Some(version),
                    None => continue,
                }
            }
            pairs.sort_unstable();
            self.len.store(pairs.len(), Relaxed);
            state.pairs = pairs;
            return Ok(());
        }
        Err(self.contended(&self.key))
    }

    fn contended(&self, key: &str) -> Error {
        let address = self.storage.address(key);
        error!(Busy, "{address}: other mounts keep changing it; try again")
    }

    /// Takes the lowest `count` of `allowed` that no table was given and that this one lacks.
    fn issue(
        &self,
        state: &State,
        count: usize,
        allowed: &RangeInclusive<i128>,
    ) -> Result<Vec<i128>> {
        for _ in 0..MOST_ATTEMPTS {
            let (mut issued, version) = self.read(&self.issued_key, csv::parse_issued)?;
            let free = issued.gaps(allowed).flatten();
            let ids: Vec<i128> = free
                .filter(|&id| state.number_of(id).is_none())
                .take(count)
                .collect();
            if ids.len() < count {
                fail!(
                    Invalid,
                    "the type has too few unused ids from {} on; start the new ones lower",
                    allowed.start()
                );
            }
            issued.extend(ids.iter().map(|&id| id..=id));
            let stored = self.write(
                &self.issued_key,
                &csv::issued_text(&issued),
                version.as_ref(),
            )?;
            if stored.is_some() {
                return Ok(ids);
            }
        }
        Err(self.contended(&self.issued_key))
    }
}

impl IdTable for Table {
    fn numbers_of(&self, ids: &[i128]) -> Result<Vec<u16>> {
        let mut state = self.state.lock();
        if ids.iter().any(|&id| state.number_of(id).is_none()) {
            self.grow(&mut state, |state| {
                let taken = state.by_number();
                let mut free = (1..=u16::MAX).filter(|number| !taken.contains_key(number));
                let mut pairs = Vec::new();
                for &id in ids.iter().filter(|&&id| state.number_of(id).is_none()) {
                    pairs.push((id, free.next().ok_or_else(too_many_ids)?));
                }
                Ok(pairs)
            })?;
        }
        Ok(ids.iter().filter_map(|&id| state.number_of(id)).collect())
    }

    fn ids_of(&self, numbers: &[u16], new_ids: Option<RangeInclusive<i128>>) -> Result<Vec<i128>> {
        let unknown = |state: &State| -> Vec<u16> {
            let known = state.by_number();
            let numbers = numbers.iter().copied();
            numbers
                .filter(|number| !known.contains_key(number))
                .collect()
        };
        let mut state = self.state.lock();
        if !unknown(&state).is_empty() {
            self.grow(&mut state, |state| {
                let unknown = unknown(state);
                match (unknown.first(), &new_ids) {
                    (None, _) => Ok(Vec::new()),
                    (Some(_), Some(allowed)) if self.is_writable => {
                        let ids = self.issue(state, unknown.len(), allowed)?;
                        Ok(ids.into_iter().zip(unknown).collect())
                    }
                    (Some(number), _) => fail!(
                        Invalid,
                        "the number {number} is not in ids.csv; to make new objects, save under \
                         a term such as ids_9000000, which says where their ids start"
                    ),
                }
            })?;
        }
        let known = state.by_number();
        Ok(numbers.iter().map(|number| known[number]).collect())
    }

    fn pairs(&self) -> Result<Vec<(u16, i128)>> {
        let mut state = self.state.lock();
        self.load(&mut state)?;
        Ok(state.by_number().into_iter().collect())
    }

    fn was_scanned(&self, voxels: &Lattice) -> bool {
        let state = self.state.lock();
        state.scanned.iter().any(|scanned| scanned.contains(voxels))
    }

    fn note_scanned(&self, voxels: &Lattice) {
        let scanned = &mut self.state.lock().scanned;
        scanned.truncate(MOST_SCANS_REMEMBERED - 1);
        scanned.insert(0, voxels.clone());
    }
}
