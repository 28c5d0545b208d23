//! What an `out_NAME` folder has saved, kept in the store so that every mount sees it.
//!
//! A record is the empty object `<dataset>/.slicefs/out/NAME/v1/<size>_<phase>/<start>`: the saved
//! box's size, its start modulo that size, and its start, each a list such as
//! `64x256x256`. The boxes in one directory are thus cells of one grid, a tiling makes only a few
//! directories, and the records that could hold a voxel can be named without listing them.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::error::{Kind, Result};
use crate::format::Array;
use crate::index::{Grid, Position, Region};
use crate::storage::{Storage, join};

/// The folder, within a dataset's, that holds the records of every `out` name.
pub(crate) const OUT_RECORDS: &str = ".slicefs/out";
/// Remote directories that cannot hold more records than this are listed instead of probed.
const MAX_LISTED: u64 = 1 << 17;
/// Of how many `out` names, beyond those in use, the listings are kept.
const NAMES_KEPT: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// The time before which nothing that was read of a dataset is trusted.
///
/// A record vouches for the voxels in the store. So when one is found that may be new to this
/// mount, the chunks that were cached before have to be checked again.
#[derive(Default)]
pub(in crate::volume) struct TrustedSince(Mutex<Option<Instant>>);

impl TrustedSince {
    pub(in crate::volume) fn get(&self) -> Option<Instant> {
        *self.0.lock()
    }

    pub(in crate::volume) fn set_to_now(&self) {
        let mut since = self.0.lock();
        *since = Some(Instant::now());
    }
}

/// The [`Records`] of one dataset, by their `out` name.
pub(in crate::volume) struct OutFolders {
    refresh: Duration,
    trusted_since: Arc<TrustedSince>,
    names: Mutex<Names>,
}

struct Names {
    in_use: HashMap<String, Weak<Records>>,
    recent: LruCache<String, Arc<Records>>,
}

impl OutFolders {
    /// Other hosts' records may take `refresh` to show.
    pub(in crate::volume) fn new(refresh: Duration, trusted_since: Arc<TrustedSince>) -> Self {
        let names = Names {
            in_use: HashMap::new(),
            recent: LruCache::new(NAMES_KEPT),
        };
        Self {
            refresh,
            trusted_since,
            names: Mutex::new(names),
        }
    }

    pub(in crate::volume) fn named(&self, name: &str, array: &dyn Array) -> Arc<Records> {
        let mut names = self.names.lock();
        let known = names.in_use.get(name).and_then(Weak::upgrade);
        let records = known.unwrap_or_else(|| {
            if names.in_use.len() == names.in_use.capacity() {
                names.in_use.retain(|_, other| other.strong_count() > 0);
            }
            let records = Arc::new(Records {
                storage: array.storage().clone(),
                directory: join(array.directory(), &format!("{OUT_RECORDS}/{name}/v1")),
                refresh: self.refresh,
                trusted_since: self.trusted_since.clone(),
                shape: Mutex::default(),
                expected: Mutex::default(),
                listings: Mutex::default(),
            });
            names.in_use.insert(name.into(), Arc::downgrade(&records));
            records
        });
        *records.shape.lock() = array.description().shape().into();
        names.recent.put(name.into(), records.clone());
        records
    }
}

/// What has been saved under one `out` name.
pub(crate) struct Records {
    storage: Arc<dyn Storage>,
    directory: String,
    refresh: Duration,
    trusted_since: Arc<TrustedSince>,
    /// The dataset's, which may grow.
    shape: Mutex<Position>,
    /// How many commits of each cell still wait to be stored.
    expected: Mutex<HashMap<Family, HashMap<Position, usize>>>,
    listings: Mutex<Listings>,
}

/// The record of a commit that is not stored yet. While this lives, the box counts as saved on
/// this mount.
pub(in crate::volume) struct ExpectedRecord {
    records: Arc<Records>,
    saved: Region,
}

impl ExpectedRecord {
    /// To be called once the voxels are in the store.
    pub(in crate::volume) fn make(&self) -> Result<()> {
        self.records.add(&self.saved)
    }
}

impl Drop for ExpectedRecord {
    fn drop(&mut self) {
        let saved = &self.saved;
        let mut expected = self.records.expected.lock();
        if saved.count() > 0
            && let Some(cells) = expected.get_mut(&Family::of(saved))
            && let Some(count) = cells.get_mut(&saved.start)
        {
            *count -= 1;
            if *count == 0 {
                cells.remove(&saved.start);
                expected.retain(|_, cells| !cells.is_empty());
            }
        }
    }
}

/// Boxes of one size that are cells of one grid.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Family {
    size: Position,
    phase: Position,
}

type Listings = HashMap<String, (Instant, Arc<HashSet<String>>)>;

fn spell(numbers: &[u64]) -> String {
    match numbers {
        [] => "scalar".into(),
        _ => numbers
            .iter()
            .map(u64::to_string)
            .collect::<Vec<_>>()
            .join("x"),
    }
}

fn parse(text: &str, rank: usize) -> Option<Position> {
    let numbers: Position = text
        .split('x')
        .map_while(|number| number.parse().ok())
        .collect();
    (numbers.len() == rank && spell(&numbers) == text).then_some(numbers)
}

impl Family {
    /// Of a box that is not empty.
    fn of(region: &Region) -> Self {
        let size = region.shape();
        Self {
            phase: region
                .start
                .iter()
                .zip(&size)
                .map(|(start, len)| start % len)
                .collect(),
            size,
        }
    }

    fn name(&self) -> String {
        format!("{}_{}", spell(&self.size), spell(&self.phase))
    }

    fn named(name: &str, shape: &[u64]) -> Option<Self> {
        let (size, phase) = name.split_once('_')?;
        let (size, phase) = (parse(size, shape.len())?, parse(phase, shape.len())?);
        (0..shape.len())
            .all(|axis| phase[axis] < size[axis] && size[axis] <= shape[axis])
            .then_some(Self { size, phase })
    }

    fn grid(&self, shape: &[u64]) -> Grid {
        let offset = self
            .size
            .iter()
            .zip(&self.phase)
            .map(|(len, phase)| (len - phase) % len)
            .collect();
        Grid {
            shape: shape.into(),
            cell: self.size.clone(),
            offset,
        }
    }

    fn cell_at(&self, start: &[u64]) -> Region {
        Region::from_ranges(
            start
                .iter()
                .zip(&self.size)
                .map(|(&start, len)| start..start.saturating_add(*len)),
        )
    }

    /// The boxes of this family that overlap `region`, whether recorded or not.
    fn overlapping(&self, shape: &[u64], region: &Region) -> impl Iterator<Item = Region> + use<> {
        let (grid, size) = (self.grid(shape), self.size.clone());
        grid.cells_of(region)
            .positions()
            .map(move |cell| grid.region(&cell))
            .filter(move |cell| cell.shape() == size)
    }
}

impl Records {
    fn shape(&self) -> Position {
        self.shape.lock().clone()
    }

    /// The storage key of a family's directory.
    fn directory_of(&self, family: &Family) -> String {
        join(&self.directory, &family.name())
    }

    fn add(&self, saved: &Region) -> Result<()> {
        if saved.count() == 0 {
            return Ok(());
        }
        let family = Family::of(saved);
        let (directory, name) = (self.directory_of(&family), spell(&saved.start));
        match self.storage.put_if(&join(&directory, &name), None, &[]) {
            Err(error) if error.kind() != Kind::Conflict => return Err(error),
            _ => {}
        }
        let mut listings = self.listings.lock();
        for (directory, name) in [(&self.directory, family.name()), (&directory, name)] {
            if let Some((_, names)) = listings.get_mut(directory) {
                Arc::make_mut(names).insert(name);
            }
        }
        Ok(())
    }

    pub(in crate::volume) fn expect(self: Arc<Self>, saved: Region) -> ExpectedRecord {
        if saved.count() > 0 {
            let mut expected = self.expected.lock();
            let cells = expected.entry(Family::of(&saved)).or_default();
            *cells.entry(saved.start.clone()).or_default() += 1;
        }
        ExpectedRecord {
            records: self,
            saved,
        }
    }

    /// Whether every voxel of `region` has been saved, by whatever tiling.
    pub(crate) fn covers(&self, region: &Region) -> Result<bool> {
        if region.count() == 0 {
            return Ok(true);
        }
        let mut uncovered = vec![region.clone()];
        while let Some(piece) = uncovered.pop() {
            let Some(saved) = self.holding(&piece)? else {
                return Ok(false);
            };
            uncovered.extend(piece.without(&saved));
        }
        Ok(true)
    }

    /// A saved box that holds the first voxel of `piece`.
    fn holding(&self, piece: &Region) -> Result<Option<Region>> {
        let shape = self.shape();
        let corner = Region::from_ranges(piece.start.iter().map(|&at| at..at + 1));
        let candidate = |family: &Family| family.overlapping(&shape, &corner).next();
        // A box stops being expected after it is recorded, so looking in this order misses none.
        for (family, cells) in self.expected.lock().iter() {
            if let Some(cell) = candidate(family)
                && cells.contains_key(&cell.start)
            {
                return Ok(Some(cell));
            }
        }
        // The piece was most likely saved as it is asked for.
        let own = Family::of(piece);
        let mut families = self.families()?;
        families.sort_by_key(|family| *family != own);
        for family in &families {
            if let Some(cell) = candidate(family)
                && self.is_recorded(family, &cell)?
            {
                return Ok(Some(cell));
            }
        }
        Ok(None)
    }

    fn families(&self) -> Result<Vec<Family>> {
        let (names, shape) = (self.listing(&self.directory)?, self.shape());
        let families = names.iter().filter_map(|name| Family::named(name, &shape));
        Ok(families.collect())
    }

    fn stored(&self, family: &Family) -> Result<impl Iterator<Item = Region>> {
        let entries = self.storage.list(&self.directory_of(family))?.into_iter();
        let starts = entries.filter_map(|entry| parse(&entry.name, family.size.len()));
        Ok(starts.map(|start| family.cell_at(&start)))
    }

    /// Visits every saved box, some perhaps twice.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&Region)) -> Result<()> {
        for (family, cells) in self.expected.lock().iter() {
            for start in cells.keys() {
                visit(&family.cell_at(start));
            }
        }
        for family in self.families()? {
            for saved in self.stored(&family)? {
                visit(&saved);
            }
        }
        Ok(())
    }

    fn is_recorded(&self, family: &Family, cell: &Region) -> Result<bool> {
        let (directory, name) = (self.directory_of(family), spell(&cell.start));
        if self.storage.is_remote() && family.grid(&self.shape()).cells().count() <= MAX_LISTED {
            return Ok(self.listing(&directory)?.contains(&name));
        }
        let exists = self.storage.stat(&join(&directory, &name))?.is_some();
        if exists {
            self.trusted_since.set_to_now();
        }
        Ok(exists)
    }

    fn listing(&self, directory: &str) -> Result<Arc<HashSet<String>>> {
        // The lock is held while listing, so that a record added meanwhile is not lost from the copy.
        let mut listings = self.listings.lock();
        let known = listings.get(directory);
        if let Some((listed, names)) = known
            && listed.elapsed() < self.refresh
        {
            return Ok(names.clone());
        }
        let entries = self.storage.list(directory)?.into_iter();
        let names: Arc<HashSet<_>> = Arc::new(entries.map(|entry| entry.name).collect());
        if !names.is_empty() && known.is_none_or(|(_, known)| !names.is_subset(known)) {
            self.trusted_since.set_to_now();
        }
        listings.insert(directory.into(), (Instant::now(), names.clone()));
        Ok(names)
    }

    /// Afterwards no voxel of `region` counts as saved. What a record held beyond it still does.
    pub(crate) fn forget(&self, region: &Region) -> Result<()> {
        for (family, cells) in self.expected.lock().iter_mut() {
            cells.retain(|start, _| family.cell_at(start).intersect(region).is_none());
        }
        self.listings.lock().clear();
        let shape = self.shape();
        for family in self.families()? {
            let mut cells: Vec<Region>;
            if family.grid(&shape).cells_of(region).count() <= MAX_LISTED {
                cells = family.overlapping(&shape, region).collect();
            } else {
                cells = self.stored(&family)?.collect();
                cells.retain(|cell| cell.intersect(region).is_some());
            }
            for cell in cells {
                if !self.is_recorded(&family, &cell)? {
                    continue;
                }
                for rest in cell.without(region) {
                    self.add(&rest)?;
                }
                let key = join(&self.directory_of(&family), &spell(&cell.start));
                self.storage.delete(&key)?;
            }
        }
        self.listings.lock().clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Source;
    use crate::storage::LocalStorage;

    #[test]
    fn of_many_names_only_the_latest_and_those_in_use_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let storage: Arc<dyn Storage> = Arc::new(LocalStorage::new(folder.path()));
        let metadata = serde_json::json!({
            "zarr_format": 2, "shape": [2, 2], "chunks": [2, 2], "dtype": "|u1", "order": "C",
        });
        let document = metadata.to_string();
        storage.put("a/.zarray", document.as_bytes()).unwrap();
        let array = Source::open_key(&storage, "a").unwrap();

        let folders = OutFolders::new(Duration::ZERO, Arc::default());
        let held = folders.named("held", &*array);
        for job in 0..10_000 {
            folders.named(&format!("job{job}"), &*array);
        }
        assert!(Arc::ptr_eq(&held, &folders.named("held", &*array)));
        let names = folders.names.lock();
        let alive = names.in_use.values().filter_map(Weak::upgrade);
        assert_eq!(alive.count(), NAMES_KEPT.get());
        assert!(names.in_use.len() <= 8 * NAMES_KEPT.get());
    }
}
