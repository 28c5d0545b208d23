//! Storing edits in their source.
//!
//! A shard of edits is cleared only after all its voxels are durably in the source, and only if no
//! mount has changed it since it was read. Until then it hides those voxels with the same values.
//! So the folder shows the same at every moment, and a run that fails or dies can be repeated.

use std::sync::Arc;

use super::{Edited, SHARDS_AT_ONCE, hull_of};
use crate::error::{Kind, Result, fail};
use crate::format::Array;
use crate::format::edits::{ChunkEdits, EditsFolder, for_each_difference};
use crate::index::{Placement, Position, Selection};
use crate::ingest::downsample::refresh_levels;
use crate::ingest::work::Resources;
use crate::storage::{Version, retry_conflicts};
use crate::volume::marks::{self, Announcement};
use crate::volume::{Claim, Engine, Patch, Settings, Volume, fan_out};

/// Two runs at once could put an older edit over a newer one, so each posts a claim here.
const CLAIMS: &str = ".slicefs/applying";
/// How often the shards that mounts have changed meanwhile are applied again.
const ROUNDS: usize = 3;

/// Calls `report` with a line for each dataset.
pub(crate) fn apply_edits(
    folder: &EditsFolder,
    resources: &Resources,
    report: &mut dyn FnMut(String),
) -> Result<()> {
    let source = folder.over_original()?;
    let mut datasets = Vec::new();
    for path in folder.edited_paths()? {
        datasets.extend(Edited::open(folder, &source, &path)?);
    }
    for Edited {
        array, original, ..
    } in &datasets
    {
        let own = original.read_only_reason().map(str::to_owned);
        if let Some(reason) = own.or_else(|| original.storage().write_refusal(original.directory()))
        {
            // The advice that follows the cause is for those who mount the source.
            let cause = reason.split_once("; ").map_or(&*reason, |(cause, _)| cause);
            fail!(
                ReadOnly,
                "{}: nothing is applied, because it is read-only ({cause}); \
                 `slicefs import {} new.zarr` makes a new store with the edits in it",
                original.address(),
                array.address()
            );
        }
    }
    let Some(claim) = Claim::take(folder.storage(), &folder.key_of(CLAIMS))? else {
        fail!(
            Busy,
            "{}: another `slicefs edits apply` is at work on it; wait for that",
            folder.address()
        );
    };

    datasets.sort_by_key(|edited| marks::level_of(&*edited.array));
    let mut to_refresh = Vec::new();
    for edited in &datasets {
        if is_fresh_pyramid(&*edited.array)? {
            to_refresh.push(edited.original.clone());
        }
    }
    for edited in &datasets {
        let mut run = Run::new(edited, resources, &claim)?;
        let is_empty = run.all_shards()?;
        let address = edited.original.address();
        let mut line = format!("stored {} edited voxels in {address}", run.voxels);
        if !is_empty {
            line.push_str("; a mount is still writing, and its latest edits stay where they are");
        }
        report(line);
    }
    // Writing the finest level has marked the others, although they have been given their part.
    for finest in &to_refresh {
        refresh_levels(&Engine::new(Settings::default()), finest)?;
    }
    Ok(())
}

/// Whether `array` is the finest level of a pyramid whose other levels follow from it, by the
/// source's own methods.
fn is_fresh_pyramid(array: &dyn Array) -> Result<bool> {
    let levels = match &array.description().pyramid {
        Some(pyramid) if pyramid.level == 0 && pyramid.levels.len() > 1 => pyramid.levels.len(),
        _ => return Ok(false),
    };
    for number in 0..levels {
        let Ok(level) = array.open_level(number) else {
            return Ok(false);
        };
        let Some(original) = level.original() else {
            return Ok(false);
        };
        for each in [&*level, &**original] {
            if marks::is_stale(each)? || marks::was_edited(each)? {
                return Ok(false);
            }
        }
        if original.read_only_reason().is_some()
            || marks::method_above(&*level)? != marks::method_above(&**original)?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The work on one dataset.
struct Run<'a> {
    edited: &'a Edited,
    claim: &'a Claim,
    volume: Arc<Volume>,
    /// False for a coarser level whose edits `downsample` computed.
    is_users_edit: bool,
    most_bytes: u64,
    /// Voxels that are to be stored together, and the memory that they take.
    patches: Vec<Patch>,
    bytes: u64,
    /// The shards whose voxels are all stored or among `patches`.
    read: Vec<(Position, Version)>,
    has_lost_race: bool,
    voxels: u64,
}

impl<'a> Run<'a> {
    fn new(edited: &'a Edited, resources: &Resources, claim: &'a Claim) -> Result<Self> {
        let array = &*edited.array;
        Ok(Self {
            edited,
            claim,
            volume: resources.volume(edited.original.clone()),
            is_users_edit: marks::level_of(array) == 0 || marks::was_edited(array)?,
            most_bytes: resources.quarter(),
            patches: Vec::new(),
            bytes: 0,
            read: Vec::new(),
            has_lost_race: false,
            voxels: 0,
        })
    }

    /// Says whether no edits are left.
    fn all_shards(&mut self) -> Result<bool> {
        let Edited {
            stored, original, ..
        } = self.edited;
        for _ in 0..ROUNDS {
            self.has_lost_race = false;
            // Neighbours in the source go together, so that its objects are rewritten once.
            let mut objects = stored.objects()?;
            objects.sort_by_cached_key(|object| {
                original.object_of(&stored.grid().cells_of(&stored.region(object)).start)
            });
            for object in objects {
                let read = || stored.for_each_chunk(&object, |at, edits| self.add(at, &edits));
                if let Some(version) = retry_conflicts(read)? {
                    self.read.push((object, version));
                }
            }
            self.store()?;
            if !self.has_lost_race {
                marks::forget_edits(&*self.edited.array)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn add(&mut self, chunk: &[u64], edits: &ChunkEdits) -> Result<()> {
        let stored = &self.edited.stored;
        let Some(hull) = hull_of(stored, chunk, edits) else {
            return Ok(());
        };
        let (size, selection) = (stored.dtype().size(), Selection::of_region(&hull));
        let in_chunk = Placement::chunk(stored.grid(), chunk, size);
        let in_hull = Placement::dense(&selection, size);
        let zeros = vec![0; hull.count() as usize * size];
        let (mut values, mut mask) = (zeros.clone(), zeros.clone());
        in_chunk.copy(edits.values(), &in_hull, &mut values);
        in_chunk.copy(edits.mask(), &in_hull, &mut mask);
        let mut runs = Vec::new();
        for_each_difference(&zeros, &mask, size, |bytes| {
            runs.push((bytes.start / size) as u64..(bytes.end / size) as u64);
        });

        self.voxels += runs.iter().map(|run| run.end - run.start).sum::<u64>();
        self.bytes += (values.len() + size_of_val(&runs[..]) + 4 * size_of::<Patch>()) as u64;
        self.patches.push(Patch::masked(&hull, values.into(), runs));
        if self.bytes >= self.most_bytes {
            self.store()?;
        }
        Ok(())
    }

    /// Writes the patches to the source, and then clears the shards that are wholly in it.
    fn store(&mut self) -> Result<()> {
        let patches = std::mem::take(&mut self.patches);
        self.bytes = 0;
        if !patches.is_empty() {
            self.write(&patches).map_err(|error| {
                error.within("the edits that are not stored are kept; run this again")
            })?;
        }
        self.claim.keep_alive();
        let stored = &self.edited.stored;
        let read = std::mem::take(&mut self.read);
        for cleared in fan_out(SHARDS_AT_ONCE, &read, |(at, version)| {
            stored.clear(at, version)
        }) {
            match cleared {
                Err(error) if error.kind() == Kind::Conflict => self.has_lost_race = true,
                cleared => cleared?,
            }
        }
        Ok(())
    }

    fn write(&self, patches: &[Patch]) -> Result<()> {
        if self.is_users_edit {
            return self.volume.write(patches);
        }
        let boxes = patches.iter().map(Patch::bounds).collect();
        let announcement = Announcement::new(&self.edited.original, Some(boxes))?;
        self.volume.store(patches).and(announcement.finish())
    }
}
