//! Following readers from plane to plane, to decide what to prefetch and how to cache.
//!
//! A plane needs a little of every chunk in a *layer*. While the layers that are being read fit in
//! the cache, chunks are cached whole. A wider layer would be evicted before its next plane and be
//! decoded once per plane, so it is cached as *bands* instead: on disk if there is room, and thinner
//! than the chunks if there is not. Bands also serve planes that cut across the chunks' rows, where
//! each voxel would otherwise come from a cache line of its own.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Volume;
use super::cache::{Band, SLOT_BYTES, Unit};
use crate::index::{Grid, Lattice, Position, Region, Run, Selection};

/// An axis this short holds colour samples, and is neither rows nor columns.
const SAMPLES: u64 = 4;
const FOLLOWED: usize = 16;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(5);
/// A smaller layer stays in the processor's cache, however it is laid out.
const SMALLEST_REARRANGED: u64 = 8 << 20;
const LARGEST_BAND: u64 = 4 << 20;
/// Bounds the time that one read spends on queueing.
const PREFETCHED_AT_ONCE: u64 = 4096;

/// The file that a read is part of.
#[derive(Clone, Copy)]
pub(crate) struct Reading<'a> {
    /// Its voxels, in its own order.
    pub(crate) file: &'a Selection,
    /// This read starts where the last one ended.
    pub(crate) is_sequential: bool,
}

/// How a layer is cut into bands.
#[derive(Clone, PartialEq)]
struct Banding {
    grid: Grid,
    axis: usize,
    on_disk: bool,
    /// The chunks of the layer. Bands reach no further.
    layer: Region,
}

impl Banding {
    fn unit(&self, cell: &[u64]) -> Option<Unit> {
        let region = self.grid.region(cell).intersect(&self.layer)?;
        Some(Unit::Band(Box::new(Band {
            region,
            axis: self.axis,
            on_disk: self.on_disk,
        })))
    }
}

#[derive(Default)]
pub(super) struct Plan {
    banding: Option<Banding>,
    /// A stray read uses the bands that exist, and otherwise decodes only what it touches.
    loads_bands: bool,
    pub(super) prefetch: Vec<Unit>,
}

impl Plan {
    pub(super) fn units<'a>(
        &self,
        volume: &'a Volume,
        wanted: &Lattice,
    ) -> Box<dyn Iterator<Item = Unit> + 'a> {
        let grid = &volume.description().grid;
        let Some(banding) = &self.banding else {
            return Box::new(grid.cells_touching(wanted).map(Unit::Chunk));
        };
        // A read of several planes may reach into the next layer.
        let banding = Banding {
            layer: banding.layer.hull(&grid.enclosing(&wanted.bounds())),
            ..banding.clone()
        };
        let (wanted, loads_bands) = (wanted.clone(), self.loads_bands);
        let bands = banding
            .grid
            .cells_touching(&wanted)
            .filter_map(move |cell| banding.unit(&cell));
        Box::new(bands.flat_map(move |unit| match &unit {
            Unit::Band(band) if !loads_bands && !volume.engine.cache.contains(volume.id, &unit) => {
                let touched: Vec<_> = wanted
                    .clip(&band.region)
                    .iter()
                    .flat_map(|part| grid.cells_touching(part))
                    .collect();
                let is_all = touched.len() as u64 == grid.cells_of(&band.region).count();
                if is_all {
                    vec![unit]
                } else {
                    touched.into_iter().map(Unit::Chunk).collect()
                }
            }
            _ => vec![unit],
        }))
    }
}

/// One reader's way through a volume.
struct Sweep {
    volume: u64,
    axis: usize,
    plane: Lattice,
    /// The chunks that the plane touches, as voxels.
    layer: Region,
    layer_bytes: u64,
    is_banded: bool,
    /// The last move along the axis; 0 before the first.
    step: i64,
    /// How many planes of this layer it has moved on from.
    passed: u64,
    /// The cells that are being worked through, and how many of them and the next were requested.
    cells: Region,
    requested: u64,
    used: Instant,
}

impl Sweep {
    /// How far `plane` lies from this one's, if it differs along the axis alone.
    fn distance(&self, volume: u64, plane: &Lattice) -> Option<i64> {
        let is_parallel = |axis: usize| axis == self.axis || self.plane.0[axis] == plane.0[axis];
        (self.volume == volume
            && (0..plane.0.len()).all(is_parallel)
            && plane.0[self.axis].len == 1)
            .then(|| plane.0[self.axis].start as i64 - self.plane.0[self.axis].start as i64)
    }

    /// Whether it is in the layer that `follower` would prefetch, and so decode again, in another form.
    fn holds_layer_after(&self, follower: &Self) -> bool {
        let (lower, upper) = if follower.step < 0 {
            (self, follower)
        } else {
            (follower, self)
        };
        self.is_banded != follower.is_banded
            && self.axis == follower.axis
            && self.distance(follower.volume, &follower.plane).is_some()
            && lower.layer.end[self.axis] == upper.layer.start[self.axis]
    }
}

#[derive(Default)]
pub(super) struct Sweeps(Mutex<Vec<Sweep>>);

impl Sweeps {
    pub(super) fn plan(
        &self,
        volume: &Volume,
        wanted: &Lattice,
        reading: Reading,
        can_lend: bool,
    ) -> Plan {
        let grid = &volume.description().grid;
        let Some((plane, axis)) = plane_of(grid, wanted, reading.file) else {
            return Plan::default();
        };
        let mut sweeps = self.0.lock();
        let (mut sweep, finished) = follow(&mut sweeps, volume, plane, axis);
        let in_memory = cached_bytes(sweeps.iter()).saturating_add(sweep.layer_bytes);
        let fits = |bytes: u64| bytes <= room_for_layers(volume);
        if sweep.cells.count() == 0 {
            let cuts_rows =
                grid.cell[axis] > SAMPLES && grid.cell[axis + 1..].iter().all(|len| *len == 1);
            sweep.is_banded = (!fits(in_memory)
                || (cuts_rows && sweep.layer_bytes >= SMALLEST_REARRANGED))
                && sweep.layer_bytes > volume.chunk_bytes as u64 + SLOT_BYTES;
        }
        let (banding, has_room_ahead) = match sweep.is_banded {
            true => banding(volume, &sweep, &sweeps),
            false => {
                let strips = can_lend
                    .then(|| strips(volume, &sweep, reading.file))
                    .flatten();
                (strips, fits(in_memory.saturating_add(sweep.layer_bytes)))
            }
        };
        let has_room_ahead =
            has_room_ahead && !sweeps.iter().any(|other| other.holds_layer_after(&sweep));
        let prefetch = prefetch(
            &mut sweep,
            volume,
            banding.as_ref(),
            wanted,
            reading,
            has_room_ahead,
        );
        let loads_bands = reading.is_sequential || sweep.step != 0;
        let is_alone = sweeps.iter().all(|other| other.volume != volume.id);
        let is_last = if sweep.step > 0 {
            sweep.layer.end[axis] == grid.shape[axis]
        } else {
            sweep.layer.start[axis] == 0
        };
        let spent = finished.filter(|_| is_alone && has_room_ahead && !is_last);
        let (layer, layer_bytes) = (sweep.layer.clone(), sweep.layer_bytes);
        sweeps.push(sweep);
        drop(sweeps);
        volume.recycle(&layer, spent, layer_bytes);
        Plan {
            banding,
            loads_bands,
            prefetch,
        }
    }
}

fn room_for_layers(volume: &Volume) -> u64 {
    volume.engine.settings.cache_bytes - volume.engine.settings.cache_bytes / 16
}

/// What the layers that are cached whole take.
fn cached_bytes<'a>(sweeps: impl Iterator<Item = &'a Sweep>) -> u64 {
    sweeps
        .filter(|sweep| !sweep.is_banded)
        .fold(0, |sum, sweep| sum.saturating_add(sweep.layer_bytes))
}

/// The plane of `file` that `wanted` starts in, and the axis that a reader will move along.
fn plane_of(grid: &Grid, wanted: &Lattice, file: &Selection) -> Option<(Lattice, usize)> {
    let mut plane = file.lattice();
    let mut in_plane = smallvec::SmallVec::<[usize; 4]>::new();
    for &axis in file.axes().iter().rev().flatten() {
        if in_plane
            .iter()
            .filter(|&&axis| plane.0[axis].len > SAMPLES)
            .count()
            < 2
        {
            in_plane.push(axis);
        }
    }
    let across = (0..plane.0.len()).filter(|axis| !in_plane.contains(axis));
    across.clone().for_each(|axis| {
        plane.0[axis] = Run {
            start: wanted.0[axis].start,
            step: 1,
            len: 1,
        }
    });
    let axis =
        across.max_by_key(|&axis| (grid.cell[axis].min(grid.shape[axis]), grid.shape[axis] > 1))?;
    Some((plane, axis))
}

/// Takes out the sweep that `plane` continues, or starts one. Also gives the layer that it has
/// just left, if it read all of that.
fn follow(
    sweeps: &mut Vec<Sweep>,
    volume: &Volume,
    plane: Lattice,
    axis: usize,
) -> (Sweep, Option<Region>) {
    let used = Instant::now();
    sweeps.retain(|sweep| used.duration_since(sweep.used) < FORGOTTEN_AFTER);
    let grid = &volume.description().grid;
    let layer = grid.enclosing(&plane.bounds());
    let is_near = |sweep: &Sweep, distance: i64| distance.abs() <= 2 || distance == sweep.step;
    let candidates = sweeps
        .iter()
        .enumerate()
        .filter(|(_, sweep)| sweep.axis == axis);
    let nearest = candidates
        .filter_map(|(number, sweep)| Some((number, sweep, sweep.distance(volume.id, &plane)?)))
        .filter(|(_, sweep, distance)| sweep.layer == layer || is_near(sweep, *distance))
        .min_by_key(|(_, sweep, distance)| (sweep.layer != layer, distance.abs()))
        .map(|(number, sweep, distance)| {
            (
                number,
                if is_near(sweep, distance) {
                    distance
                } else {
                    0
                },
            )
        });
    if let Some((number, moved)) = nearest {
        let sweep = sweeps.remove(number);
        let step = if moved == 0 { sweep.step } else { moved };
        let passed = sweep.passed + u64::from(moved.abs() == 1);
        let shape = sweep.layer.shape();
        // Other channels in the same chunks are still to be read.
        let has_more = (0..shape.len())
            .any(|other| other != axis && plane.0[other].len == 1 && shape[other] > 1);
        let finished = (sweep.layer != layer && passed == shape[axis] && !has_more)
            .then(|| sweep.layer.clone());
        let passed = if sweep.layer == layer { passed } else { 0 };
        return (
            Sweep {
                plane,
                layer,
                used,
                step,
                passed,
                ..sweep
            },
            finished,
        );
    }
    if sweeps.len() == FOLLOWED {
        sweeps.remove(0);
    }
    let chunks = grid
        .cells_of(&layer)
        .shape()
        .iter()
        .zip(&plane.0)
        .map(|(cells, run)| run.len.min(*cells))
        .product::<u64>();
    let layer_bytes = chunks.saturating_mul(volume.chunk_bytes as u64 + SLOT_BYTES);
    let (volume, cells, (is_banded, step, passed, requested)) =
        (volume.id, Region::whole(&[0]), Default::default());
    (
        Sweep {
            volume,
            axis,
            plane,
            layer,
            layer_bytes,
            is_banded,
            step,
            passed,
            cells,
            requested,
            used,
        },
        None,
    )
}

/// Strips, as the bands of a layer that fits in the cache.
fn strips(volume: &Volume, sweep: &Sweep, file: &Selection) -> Option<Banding> {
    let strips = volume
        .strips
        .as_ref()
        .filter(|_| sweep.layer_bytes >= SMALLEST_REARRANGED)?;
    let banding = || Banding {
        grid: strips.grid.clone(),
        axis: 0,
        on_disk: false,
        layer: sweep.layer.clone(),
    };
    strips
        .suit(file, &sweep.layer, volume.workers().count)
        .then(banding)
}

/// The bands for a wide layer that shares the room with others, and whether the next fit as well.
fn banding(volume: &Volume, sweep: &Sweep, others: &[Sweep]) -> (Option<Banding>, bool) {
    let (engine, grid, axis) = (&volume.engine, &volume.description().grid, sweep.axis);
    let shape = sweep.layer.shape();
    let plane_bytes = (sweep.layer.count() / shape[axis]).saturating_mul(volume.item_size() as u64);
    // Thinner bands cost decodes, so they make room only for readers that have moved.
    let moving = || others.iter().filter(|other| other.step != 0);
    // Rounded, so that readers who come and go seldom change the cut and orphan what is cached.
    let sharers = (moving().filter(|other| other.is_banded).count() as u64 + 1).next_power_of_two();
    let planes_in = |bytes: u64| (bytes - bytes / 32) / sharers / plane_bytes;
    let (on_disk, full_depth) = (
        planes_in(engine.cache.disk_room()),
        grid.cell[axis].min(grid.shape[axis]),
    );
    let taken = if on_disk >= full_depth {
        cached_bytes(others.iter())
    } else {
        cached_bytes(moving())
    };
    let in_memory = planes_in(
        room_for_layers(volume)
            .saturating_sub(taken)
            .min(engine.settings.cache_bytes / 4 * 3),
    );
    let spills = in_memory < full_depth && on_disk > in_memory;
    let room = if spills { on_disk } else { in_memory.max(1) };
    let depth = if room >= full_depth {
        grid.cell[axis]
    } else {
        full_depth.div_ceil(full_depth.div_ceil(room).next_power_of_two())
    };

    let band_bytes =
        (engine.settings.cache_bytes / (4 * volume.workers().count as u64)).min(LARGEST_BAND);
    let mut chunks = (band_bytes / volume.chunk_bytes as u64).max(1);
    let mut factors: Position = shape.iter().map(|_| 1).collect();
    let cells = grid.cells_of(&sweep.layer).shape();
    for along in (0..shape.len())
        .rev()
        .filter(|&along| sweep.plane.0[along].step <= grid.cell[along])
    {
        factors[along] = chunks.min(cells[along]);
        chunks /= factors[along];
    }
    let mut grid = grid.coarsened(&factors);
    grid.cell[axis] = depth;
    volume.has_bands.store(true, Relaxed);
    let banding = Banding {
        grid,
        axis,
        on_disk: spills,
        layer: sweep.layer.clone(),
    };
    (Some(banding), room >= 2 * depth)
}

/// What to request now, beyond `wanted`: the rest of this plane's cells, and then the next layer's.
fn prefetch(
    sweep: &mut Sweep,
    volume: &Volume,
    banding: Option<&Banding>,
    wanted: &Lattice,
    reading: Reading,
    has_room_ahead: bool,
) -> Vec<Unit> {
    let (chunk_grid, axis) = (&volume.description().grid, sweep.axis);
    let grid = banding.map_or(chunk_grid, |banding| &banding.grid);
    let cells = grid.cells_of(&sweep.plane.bounds());
    let count = cells.count();
    if cells != sweep.cells {
        (sweep.requested, sweep.cells) = (0, cells.clone());
    }
    let Some(touched) = grid.cells_of(&wanted.bounds()).intersect(&cells) else {
        return Vec::new();
    };
    let skips_cells = sweep
        .plane
        .0
        .iter()
        .zip(&chunk_grid.cell)
        .any(|(run, cell)| run.step > *cell);
    if skips_cells || (sweep.step == 0 && !reading.is_sequential) {
        return Vec::new();
    }
    let done = cells.number_of(&touched.nth(touched.count() - 1)) + 1;
    let ahead = match (sweep.step != 0, has_room_ahead) {
        (true, true) => 2 * count,
        (_, true) => (done + 2 * touched.count()).min(count),
        (_, false) => {
            let unit_bytes = grid.cell.iter().product::<u64>() * volume.item_size() as u64;
            (done + (2 * touched.count()).min(volume.engine.settings.cache_bytes / 4 / unit_bytes))
                .min(count)
        }
    };
    let numbers =
        sweep.requested.max(done)..ahead.min(sweep.requested.max(done) + PREFETCHED_AT_ONCE);
    if numbers.is_empty() {
        return Vec::new();
    }
    sweep.requested = numbers.end;

    // A file of several planes is not read past its own end; a slice is followed by its neighbours.
    let run = reading.file.lattice().0[axis];
    let limit = if run.len > 1 {
        run.start..run.end()
    } else {
        0..grid.shape[axis]
    };
    let here = grid.region(&cells.start);
    let next = if sweep.step > 0 {
        Some(here.end[axis])
    } else {
        here.start[axis].checked_sub(1)
    };
    let next = next
        .filter(|next| limit.contains(next) && sweep.step.unsigned_abs() <= grid.cell[axis])
        .map(|next| {
            let mut plane = sweep.plane.bounds();
            (plane.start[axis], plane.end[axis]) = (next, next + 1);
            (
                grid.cells_of(&plane),
                banding.map(|banding| Banding {
                    layer: chunk_grid.enclosing(&plane),
                    ..banding.clone()
                }),
            )
        });
    let unit = |number: u64| {
        let (cells, banding) = if number < count {
            (&cells, banding)
        } else {
            next.as_ref().map(|(c, b)| (c, b.as_ref()))?
        };
        let cell = cells.nth(number % count);
        banding.map_or_else(
            || Some(Unit::Chunk(cell.clone())),
            |banding| banding.unit(&cell),
        )
    };
    numbers.filter_map(unit).collect()
}
