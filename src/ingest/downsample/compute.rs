//! Computing the voxels of one level, or of some boxes of it, from the next finer level.
//!
//! The level's objects are stored in batches. Each is cut into *pieces* of a few chunks, which are
//! read, reduced and encoded in parallel. When the whole level is computed, the work follows the
//! objects that are stored, so a vast and almost empty image costs little.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use indicatif::ProgressBar;

use crate::error::{IoContext, Result};
use crate::format::{Array, Description};
use crate::index::{Grid, Position, Region, Selection};
use crate::ingest::reduce::Reduction;
use crate::ingest::work::{Resources, Share, buffer, progress_bar};
use crate::volume::marks::{Announcement, Boxes, Refresh};
use crate::volume::{Engine, Patch, Volume, fan_out};

const BATCH_BYTES: u64 = 64 << 20;
const BATCH_OBJECTS: u64 = 256;
/// Boxes that reach more objects than this are not listed; the whole level is computed instead.
const MOST_LISTED: u64 = 1 << 20;

/// Where the work is done.
#[derive(Clone, Copy)]
pub(super) struct Workplace<'a> {
    pub(super) resources: &'a Resources,
    /// Inside a mount, its engine, whose memory and counters are then used.
    pub(super) engine: Option<&'a Arc<Engine>>,
}

impl Workplace<'_> {
    /// With a cache of its own, so that it shows nothing that was read before.
    fn volume(&self, array: &Arc<dyn Array>) -> Arc<Volume> {
        match self.engine {
            Some(engine) => engine.volume(array.clone()),
            None => self.resources.volume(array.clone()),
        }
    }
}

/// A part of the level that one thread computes.
#[derive(Clone)]
struct Piece {
    region: Region,
    /// False if its object is absent, and may stay so where there is only the fill value.
    must_be_stored: bool,
}

pub(super) struct Computation<'a> {
    finer: Arc<Volume>,
    level: Arc<Volume>,
    reduction: Reduction,
    refresh: &'a Refresh,
    workplace: Workplace<'a>,
    /// The finer voxels that count. The padding around a webKnossos layer would darken its edges.
    source: Region,
    /// The voxels of the level that they go into.
    target: Region,
    objects: Grid,
    pieces: Grid,
}

impl<'a> Computation<'a> {
    pub(super) fn new(
        finer: &Arc<dyn Array>,
        level: &Arc<dyn Array>,
        reduction: Reduction,
        refresh: &'a Refresh,
        workplace: Workplace<'a>,
    ) -> Self {
        let (fine, coarse) = (finer.description(), level.description());
        let source = fine.data_region.clone();
        let source = source.unwrap_or_else(|| Region::whole(fine.shape()));
        let objects = coarse.object_grid().unwrap_or_else(|| coarse.grid.clone());
        Self {
            finer: workplace.volume(finer),
            level: workplace.volume(level),
            target: reduction.target_of(&source),
            pieces: piece_grid(coarse, &objects),
            source,
            objects,
            reduction,
            refresh,
            workplace,
        }
    }

    fn bytes(&self, shape: &[u64]) -> u64 {
        let item_size = self.level.description().dtype.size() as u64;
        Region::whole(shape).count().saturating_mul(item_size)
    }

    fn object_bytes(&self) -> u64 {
        let lengths = self.objects.cell.iter().zip(&self.objects.shape);
        let shape: Position = lengths.map(|(cell, all)| *cell.min(all)).collect();
        self.bytes(&shape).max(1)
    }

    fn batch_len(&self) -> usize {
        let bytes = BATCH_BYTES.min(self.workplace.resources.quarter());
        (bytes / self.object_bytes()).clamp(1, BATCH_OBJECTS) as usize
    }

    fn progress_bar(&self, objects: usize) -> ProgressBar {
        match self.workplace.engine {
            Some(_) => ProgressBar::hidden(),
            None => progress_bar(self.object_bytes().saturating_mul(objects as u64)),
        }
    }

    /// Computes the whole level, or one share of its objects.
    pub(super) fn everything(&self, part: Option<Share>) -> Result<()> {
        let sources = Presence::of(&**self.finer.array())?;
        let targets = Presence::of(&**self.level.array())?;
        let cells = self.objects.cells();
        let own = part.map_or(0..cells.count(), |part| part.of(cells.count()));
        // An object that exists is rewritten even if all below it is gone.
        let mut regions = targets.regions();
        for region in sources.regions() {
            regions.push(self.reduction.target_of(&region));
        }
        let whole = Region::whole(&self.objects.shape);
        let mut numbers = Vec::new();
        for region in regions.iter().filter_map(|region| region.intersect(&whole)) {
            let objects = self.objects.cells_of(&region).positions();
            let touched = objects.map(|object| cells.number_of(&object));
            numbers.extend(touched.filter(|number| own.contains(number)));
        }
        numbers.sort_unstable();
        numbers.dedup();

        let progress = self.progress_bar(numbers.len());
        let announcement = Announcement::new(self.level.array(), None)?;
        let threads = self.workplace.resources.threads(0);
        let stored = numbers.chunks(self.batch_len()).try_for_each(|batch| {
            let pieces = fan_out(threads, batch, |number| {
                self.pieces_of_object(&cells.nth(*number), &sources, &targets)
            });
            let pieces: Vec<Vec<Piece>> = pieces.into_iter().collect::<Result<_>>()?;
            self.store(&pieces.concat())?;
            announcement.keep_alive();
            progress.inc(batch.len() as u64 * self.object_bytes());
            Ok(())
        });
        stored.and(announcement.finish())
    }

    fn pieces_of_object(
        &self,
        object: &[u64],
        sources: &Presence,
        targets: &Presence,
    ) -> Result<Vec<Piece>> {
        let Some(object) = self.objects.region(object).intersect(&self.target) else {
            return Ok(Vec::new());
        };
        let must_be_stored = targets.touches(&object)?;
        let mut pieces = Vec::new();
        for (_, region) in parts_in_cells(&self.pieces, &object) {
            let source = self.reduction.source_of(&region, &self.source);
            if must_be_stored || sources.touches(&source)? {
                pieces.push(Piece {
                    region,
                    must_be_stored,
                });
            }
        }
        Ok(pieces)
    }

    /// Computes the voxels that `changed` boxes of the finer level go into.
    pub(super) fn boxes(&self, changed: &[Region]) -> Result<()> {
        // A level that another program made may be a voxel shorter than ours would be.
        let whole = Region::whole(&self.objects.shape);
        let mut targets = Vec::new();
        let mut reach = 0u64;
        for region in changed {
            if let Some(source) = region.intersect(&self.source)
                && let Some(target) = self.reduction.target_of(&source).intersect(&whole)
            {
                reach = reach.saturating_add(self.objects.cells_of(&target).count());
                targets.push(target);
            }
        }
        if reach > MOST_LISTED {
            return self.everything(None);
        }
        let mut objects = BTreeMap::<Position, Vec<Region>>::new();
        for target in &targets {
            for (object, part) in parts_in_cells(&self.objects, target) {
                objects.entry(object).or_default().push(part);
            }
        }

        let objects: Vec<Vec<Region>> = objects.into_values().collect();
        let progress = self.progress_bar(objects.len());
        for batch in objects.chunks(self.batch_len()) {
            let pieces: Vec<Piece> = batch
                .iter()
                .flat_map(|parts| self.pieces_of(parts))
                .collect();
            let mut written = Boxes::default();
            for piece in &pieces {
                written.add(piece.region.clone());
            }
            let announcement = Announcement::new(self.level.array(), Some(written.into_vec()))?;
            let stored = self.store(&pieces);
            stored.and(announcement.finish())?;
            progress.inc(batch.len() as u64 * self.object_bytes());
        }
        Ok(())
    }

    /// Pieces that cover `regions`, each as small as it can be.
    fn pieces_of(&self, regions: &[Region]) -> Vec<Piece> {
        let mut hulls = BTreeMap::<Position, Region>::new();
        for region in regions {
            for (cell, part) in parts_in_cells(&self.pieces, region) {
                let hull = hulls.entry(cell).or_insert_with(|| part.clone());
                *hull = hull.hull(&part);
            }
        }
        let piece = |region| Piece {
            region,
            must_be_stored: true,
        };
        hulls.into_values().map(piece).collect()
    }

    /// Computes `pieces`, and stores them with one rewrite of each object.
    fn store(&self, pieces: &[Piece]) -> Result<()> {
        let resources = self.workplace.resources;
        let sizes = pieces.iter().map(|piece| self.bytes(&piece.region.shape()));
        let mut offsets = vec![0];
        for size in sizes {
            offsets.push(offsets[offsets.len() - 1] + size);
        }
        let mut spill = None;
        if offsets[pieces.len()] > 2 * resources.quarter() {
            spill = Some(resources.spill_file()?);
        }
        // A thread holds one piece, and the finer voxels that it is made from.
        let block = Region::whole(&self.reduction.factors).count();
        let piece_bytes = self.bytes(&self.pieces.cell);
        let threads = resources.threads(piece_bytes.saturating_mul(block.saturating_add(1)));
        let work: Vec<(&Piece, u64)> = pieces.iter().zip(offsets).collect();
        let patches = fan_out(threads, &work, |(piece, offset)| {
            self.compute(piece, spill.as_ref().map(|file| (file, *offset)))
        });
        let patches = patches.into_iter().filter_map(Result::transpose);
        self.level.store(&patches.collect::<Result<Vec<_>>>()?)?;
        self.refresh.keep_alive();
        Ok(())
    }

    /// `None` if it need not be stored. With `spill`, its voxels wait in that file, at that offset.
    fn compute(&self, piece: &Piece, spill: Option<(&Arc<File>, u64)>) -> Result<Option<Patch>> {
        let source = self.reduction.source_of(&piece.region, &self.source);
        let mut voxels = buffer(self.bytes(&source.shape()))?;
        self.finer
            .read(&Selection::of_region(&source), &mut voxels)?;
        // Within a shard, absent chunks show only as the fill value.
        let Description { fill, grid, .. } = self.level.description();
        if !piece.must_be_stored
            && self.objects != *grid
            && voxels.chunks_exact(fill.len()).all(|voxel| voxel == fill)
        {
            return Ok(None);
        }
        let mut reduced = buffer(self.bytes(&piece.region.shape()))?;
        self.reduction
            .apply(&source, &voxels, &piece.region, &mut reduced);
        let selection = Selection::of_region(&piece.region);
        let Some((file, offset)) = spill else {
            return Ok(Some(Patch::in_memory(selection, reduced.into())));
        };
        file.write_all_at(&reduced, offset)
            .at(self.workplace.resources.spill_name())?;
        Ok(Some(Patch::in_file(selection, file.clone(), offset)))
    }
}

/// Each cell of `grid` that `region` touches, with the part of `region` in it.
fn parts_in_cells(grid: &Grid, region: &Region) -> impl Iterator<Item = (Position, Region)> {
    grid.cells_of(region).positions().filter_map(|cell| {
        let part = grid.region(&cell).intersect(region)?;
        Some((cell, part))
    })
}

/// Which objects of an array are stored.
struct Presence<'a> {
    array: &'a dyn Array,
    /// `None` where they cannot be listed, and each has to be asked for.
    listed: Option<(Grid, HashSet<Position>)>,
}

impl<'a> Presence<'a> {
    fn of(array: &'a dyn Array) -> Result<Self> {
        let grid = array.description().object_grid();
        let listed = grid.zip(array.stored_objects()?);
        Ok(Self { array, listed })
    }

    /// Boxes that cover all that is stored.
    fn regions(&self) -> Vec<Region> {
        match &self.listed {
            Some((grid, objects)) => objects.iter().map(|object| grid.region(object)).collect(),
            None => vec![Region::whole(self.array.description().shape())],
        }
    }

    fn touches(&self, region: &Region) -> Result<bool> {
        if let Some((grid, stored)) = &self.listed {
            let mut objects = grid.cells_of(region).positions();
            return Ok(objects.any(|object| stored.contains(&object)));
        }
        for chunk in self.array.description().grid.cells_of(region).positions() {
            if self.array.version(&self.array.object_of(&chunk))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Chunks, taken together within an object until they are worth a thread's while.
fn piece_grid(description: &Description, objects: &Grid) -> Grid {
    const PIECE_BYTES: u64 = 256 << 10;
    let mut pieces = description.grid.clone();
    while Region::whole(&pieces.cell).count() * (description.dtype.size() as u64) < PIECE_BYTES {
        let growing = (0..pieces.cell.len())
            .rev()
            .filter(|&axis| pieces.cell[axis] < objects.cell[axis]);
        let Some(axis) = growing.min_by_key(|&axis| pieces.cell[axis]) else {
            break;
        };
        pieces.cell[axis] *= 2;
    }
    pieces
}
