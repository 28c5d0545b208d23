//! What an `out_NAME` folder has saved, kept in the store so that every mount sees it.
//!
//! A record is the empty object `<dataset>/.slicefs/out/NAME/v1/<size>_<phase>/<start>`: the saved
//! box's size, its start modulo that size, and its start, each a list such as
//! `64x256x256`. The boxes in one directory are thus cells of one grid, a tiling makes only a few
//! directories, and the records that could hold a voxel can be named without listing them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Volume;
use crate::error::{Kind, Result};
use crate::format::Array;
use crate::index::{Grid, Position, Region};
use crate::storage::join;

/// Remote directories that cannot hold more records than this are listed instead of probed.
const MAX_LISTED: u64 = 1 << 17;

pub(crate) struct Records {
    array: Arc<dyn Array>,
    directory: String,
    refresh: Duration,
    /// How many commits of each cell still wait to be stored.
    expected: Mutex<HashMap<Family, HashMap<Position, usize>>>,
    listings: Mutex<Listings>,
    /// When a record that may be new to this mount was last found.
    found: Mutex<Option<Instant>>,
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

impl Volume {
    /// A record vouches for the voxels in the store, so chunks that were read before this must be checked again.
    pub(super) fn record_last_found(&self) -> Option<Instant> {
        self.records
            .lock()
            .values()
            .filter_map(|records| *records.found.lock())
            .max()
    }
}

impl Records {
    /// Other hosts' records may take `refresh` to show.
    pub(crate) fn new(array: Arc<dyn Array>, name: &str, refresh: Duration) -> Self {
        let directory = join(array.directory(), &format!(".slicefs/out/{name}/v1"));
        Self {
            array,
            directory,
            refresh,
            expected: Mutex::default(),
            listings: Mutex::default(),
            found: None.into(),
        }
    }

    fn shape(&self) -> &[u64] {
        self.array.description().shape()
    }

    /// The family's directory name, its key, and the record's name within it.
    fn place(&self, saved: &Region) -> (String, String, String) {
        let Family { size, phase } = Family::of(saved);
        let family = format!("{}_{}", spell(&size), spell(&phase));
        (
            family.clone(),
            join(&self.directory, &family),
            spell(&saved.start),
        )
    }

    /// Call this once the voxels are in the store.
    pub(crate) fn add(&self, saved: &Region) -> Result<()> {
        if saved.count() == 0 {
            return Ok(());
        }
        let (family, directory, name) = self.place(saved);
        match self
            .array
            .storage()
            .put_if(&join(&directory, &name), None, &[])
        {
            Err(error) if error.kind() != Kind::Conflict => return Err(error),
            _ => {}
        }
        let mut listings = self.listings.lock();
        for (directory, name) in [(&self.directory, family), (&directory, name)] {
            if let Some((_, names)) = listings.get_mut(directory) {
                Arc::make_mut(names).insert(name);
            }
        }
        Ok(())
    }

    /// Counts a box as saved that is committed on this mount and not stored yet.
    pub(crate) fn expect(&self, saved: &Region) {
        if saved.count() > 0 {
            *self
                .expected
                .lock()
                .entry(Family::of(saved))
                .or_default()
                .entry(saved.start.clone())
                .or_default() += 1;
        }
    }

    /// Undoes one [`Self::expect`].
    pub(crate) fn unexpect(&self, saved: &Region) {
        let mut expected = self.expected.lock();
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

    /// Whether every voxel of `region` has been saved, by whatever tiling.
    pub(crate) fn covers(&self, region: &Region) -> Result<bool> {
        let mut open = Vec::from_iter((region.count() > 0).then(|| region.clone()));
        while let Some(piece) = open.pop() {
            let Some(saved) = self.holding(&piece)? else {
                return Ok(false);
            };
            open.extend(piece.without(&saved));
        }
        Ok(true)
    }

    /// A saved box that holds the first voxel of `piece`.
    fn holding(&self, piece: &Region) -> Result<Option<Region>> {
        let corner = Region::from_ranges(piece.start.iter().map(|&at| at..at + 1));
        let candidate = |family: &Family| family.overlapping(self.shape(), &corner).next();
        // A box stops being expected after it is recorded, so looking in this order misses none.
        let expected = (self.expected.lock().iter()).find_map(|(family, cells)| {
            candidate(family).filter(|cell| cells.contains_key(&cell.start))
        });
        if expected.is_some() {
            return Ok(expected);
        }
        let (own, mut families) = (Family::of(piece), self.families()?);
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
        Ok(self
            .listing(&self.directory)?
            .iter()
            .filter_map(|name| Family::named(name, self.shape()))
            .collect())
    }

    fn stored(&self, family: &Family) -> Result<impl Iterator<Item = Region>> {
        let (_, directory, _) = self.place(&family.cell_at(&family.phase));
        let entries = self.array.storage().list(&directory)?.into_iter();
        Ok(entries
            .filter_map(|entry| Some(family.cell_at(&parse(&entry.name, family.size.len())?))))
    }

    /// Visits every saved box, some perhaps twice.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&Region)) -> Result<()> {
        for (family, cells) in self.expected.lock().iter() {
            cells.keys().for_each(|start| visit(&family.cell_at(start)));
        }
        for family in self.families()? {
            self.stored(&family)?.for_each(|saved| visit(&saved));
        }
        Ok(())
    }

    fn is_recorded(&self, family: &Family, cell: &Region) -> Result<bool> {
        let (storage, (_, directory, name)) = (self.array.storage(), self.place(cell));
        if storage.is_remote() && family.grid(self.shape()).cells().count() <= MAX_LISTED {
            return Ok(self.listing(&directory)?.contains(&name));
        }
        let exists = storage.stat(&join(&directory, &name))?.is_some();
        if exists {
            *self.found.lock() = Some(Instant::now());
        }
        Ok(exists)
    }

    fn listing(&self, directory: &str) -> Result<Arc<HashSet<String>>> {
        // The lock is held while listing, so that a record added meanwhile is not lost from the copy.
        let mut listings = self.listings.lock();
        if let Some((_, names)) = listings
            .get(directory)
            .filter(|(when, _)| when.elapsed() < self.refresh)
        {
            return Ok(names.clone());
        }
        let names: HashSet<_> = self
            .array
            .storage()
            .list(directory)?
            .into_iter()
            .map(|entry| entry.name)
            .collect();
        if !names.is_empty()
            && listings
                .get(directory)
                .is_none_or(|(_, known)| !names.is_subset(known))
        {
            *self.found.lock() = Some(Instant::now());
        }
        Ok(listings
            .entry(directory.into())
            .insert_entry((Instant::now(), Arc::new(names)))
            .get()
            .1
            .clone())
    }

    /// Afterwards no voxel of `region` counts as saved. What a record held beyond it still does.
    pub(crate) fn forget(&self, region: &Region) -> Result<()> {
        for (family, cells) in self.expected.lock().iter_mut() {
            cells.retain(|start, _| family.cell_at(start).intersect(region).is_none());
        }
        self.listings.lock().clear();
        for family in self.families()? {
            let cells: Vec<Region> =
                if family.grid(self.shape()).cells_of(region).count() <= MAX_LISTED {
                    family.overlapping(self.shape(), region).collect()
                } else {
                    self.stored(&family)?
                        .filter(|cell| cell.intersect(region).is_some())
                        .collect()
                };
            for cell in cells {
                if self.is_recorded(&family, &cell)? {
                    cell.without(region)
                        .iter()
                        .try_for_each(|rest| self.add(rest))?;
                    let (_, directory, name) = self.place(&cell);
                    self.array.storage().delete(&join(&directory, &name))?;
                }
            }
        }
        self.listings.lock().clear();
        Ok(())
    }
}
