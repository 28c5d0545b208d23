//! The shapes of a transfer's slabs, batches and pieces. Nothing here reads or writes.
//!
//! The input is cut into *units*, which can be read apart without decoding anything twice: its
//! chunks, or its planes. A piece is some units, and a batch is some of the array's objects. A slab
//! is some objects too, and ends where units end if it can.
//!
//! Import records know slabs by their numbers. So slabs depend on neither memory nor cores, and the
//! way in which they are chosen is part of the record's format.

use crate::index::{Grid, Position, Region, gcd};

/// Where units and objects do not end together, a slab is this many units long. One unit in so
/// many is then read for two slabs.
const UNITS_PER_SLAB: u64 = 16;
/// A slab takes in more of its planes until it has this size, or this many units.
const SLAB_BYTES: u64 = 256 << 20;
const SLAB_UNITS: u64 = 1 << 15;
/// Small units are read together up to this size.
const PIECE_BYTES: u64 = 256 << 10;
const BATCH_OBJECTS: u64 = 512;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) item_size: u64,
    /// What is decoded for one unit.
    pub(super) unit_bytes: u64,
    pub(super) batch_bytes: u64,
    /// The axes after this many are those of a plane.
    pub(super) page_rank: usize,
}

pub(super) struct Plan {
    written: Region,
    item_size: u64,
    objects: Grid,
    slabs: Grid,
    pieces: Grid,
    /// Along each axis.
    objects_per_batch: Position,
}

impl Plan {
    pub(super) fn new(written: Region, objects: Grid, units: &Grid, sizes: Sizes) -> Self {
        let slabs = choose_slabs(&written, &objects, units, sizes);
        let slab = clipped(&slabs, &written);
        let object_bytes = count(&clipped(&objects, &written)).saturating_mul(sizes.item_size);
        let batch_len = (sizes.batch_bytes / object_bytes).min(BATCH_OBJECTS);
        let piece_len = PIECE_BYTES / sizes.unit_bytes.max(1);
        Self {
            pieces: units.coarsened(&group(piece_len, &units.cell, &slab)),
            objects_per_batch: group(batch_len, &objects.cell, &slab),
            item_size: sizes.item_size,
            written,
            objects,
            slabs,
        }
    }

    /// Of the largest piece.
    pub(super) fn piece_bytes(&self) -> u64 {
        count(&clipped(&self.pieces, &self.written)).saturating_mul(self.item_size)
    }

    /// Of the largest batch.
    pub(super) fn batch_bytes(&self) -> u64 {
        let batches = self.objects.coarsened(&self.objects_per_batch);
        count(&clipped(&batches, &self.written)).saturating_mul(self.item_size)
    }

    pub(super) fn slab_count(&self) -> u64 {
        self.slabs.cells_of(&self.written).count()
    }

    pub(super) fn slab(&self, number: u64) -> Region {
        let index = self.slabs.cells_of(&self.written).nth(number);
        let cell = self.slabs.region(&index);
        cell.intersect(&self.written).unwrap_or(cell)
    }

    /// Its cells are the batches, and they start where the slab's first object does.
    fn batch_grid(&self, slab: &Region) -> Grid {
        let mut grid = self.objects.coarsened(&self.objects_per_batch);
        for (axis, first) in self.objects.cells_of(slab).start.iter().enumerate() {
            let per_batch = self.objects_per_batch[axis];
            let before = (per_batch - first % per_batch) % per_batch;
            grid.offset[axis] += before * self.objects.cell[axis];
        }
        grid
    }

    pub(super) fn batch_count(&self, slab: &Region) -> u64 {
        self.batch_grid(slab).cells_of(slab).count()
    }

    /// In C order.
    pub(super) fn batches(&self, slab: &Region) -> impl Iterator<Item = Region> {
        let grid = self.batch_grid(slab);
        let indexes = grid.cells_of(slab).positions();
        indexes.filter_map(move |index| grid.region(&index).intersect(slab))
    }

    /// The pieces that reach into `batch`. They end where its slab does.
    pub(super) fn pieces(&self, batch: &Region, slab: &Region) -> impl Iterator<Item = Region> {
        let indexes = self.pieces.cells_of(batch).positions();
        indexes.filter_map(|index| self.pieces.region(&index).intersect(slab))
    }

    /// Whether a piece of `batch` reaches into a later one. The last holds its far corner.
    pub(super) fn is_needed_after(piece: &Region, batch: &Region) -> bool {
        piece
            .end
            .iter()
            .zip(&batch.end)
            .any(|(piece, batch)| piece > batch)
    }
}

fn count(shape: &[u64]) -> u64 {
    Region::whole(shape).count()
}

/// The most of `written` that one cell can hold along each axis.
fn clipped(grid: &Grid, written: &Region) -> Position {
    let lengths = grid.cell.iter().zip(written.shape());
    lengths.map(|(cell, all)| all.min(*cell)).collect()
}

/// How many cells go together along each axis, to make at most `cells` that fit in `room`. Rows
/// are filled first.
fn group(mut cells: u64, cell: &[u64], room: &[u64]) -> Position {
    let mut factors = Position::from(cell);
    for axis in (0..cell.len()).rev() {
        factors[axis] = cells.clamp(1, room[axis].div_ceil(cell[axis]));
        cells /= factors[axis];
    }
    factors
}

fn choose_slabs(written: &Region, objects: &Grid, units: &Grid, sizes: Sizes) -> Grid {
    let mut slabs = objects.clone();
    let unit_counts = units.cells_of(written).shape();
    for (axis, &unit_count) in unit_counts.iter().enumerate() {
        if unit_count == 1 {
            slabs.cell[axis] = objects.shape[axis] + objects.offset[axis];
            continue;
        }
        let (object, unit) = (objects.cell[axis], units.cell[axis]);
        // If an object and a unit ever start together, they do again after this many objects.
        let period = unit / gcd(unit, object);
        let most = (UNITS_PER_SLAB * unit).div_ceil(object);
        let starts_a_unit = |number: &u64| {
            (number * object + units.offset[axis]) % unit == objects.offset[axis] % unit
        };
        if period <= most
            && let Some(first) = (0..period).find(starts_a_unit)
        {
            slabs.cell[axis] = period * object;
            slabs.offset[axis] += (period - first) % period * object;
        } else {
            slabs.cell[axis] = most * object;
        }
    }
    let is_small = |slabs: &Grid| {
        let shape = clipped(slabs, written);
        let lengths = shape.iter().zip(&units.cell);
        let in_units: Position = lengths.map(|(len, unit)| len.div_ceil(*unit)).collect();
        count(&shape).saturating_mul(sizes.item_size) < SLAB_BYTES && count(&in_units) < SLAB_UNITS
    };
    for axis in (sizes.page_rank..written.rank()).rev() {
        while slabs.cell[axis] < written.end[axis] + slabs.offset[axis] && is_small(&slabs) {
            slabs.cell[axis] *= 2;
        }
    }
    slabs
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn plan(written: &Region, objects: &Grid, units: &Grid, batch_bytes: u64) -> Plan {
        let sizes = Sizes {
            item_size: 2,
            unit_bytes: 2 * count(&units.cell),
            batch_bytes,
            page_rank: 1,
        };
        Plan::new(written.clone(), objects.clone(), units, sizes)
    }

    /// How often the average unit is read. It checks that every object is written once, and that
    /// each piece is let go by the last batch that needs it.
    fn reads_per_unit(plan: &Plan, units: &Grid) -> f64 {
        let (mut reads, mut written, mut voxels) = (0, HashSet::new(), 0);
        for slab in (0..plan.slab_count()).map(|number| plan.slab(number)) {
            let mut is_kept = HashMap::new();
            assert_eq!(plan.batches(&slab).count() as u64, plan.batch_count(&slab));
            for batch in plan.batches(&slab) {
                voxels += batch.count();
                for object in plan.objects.cells_of(&batch).positions() {
                    assert!(written.insert(object));
                }
                for piece in plan.pieces(&batch, &slab) {
                    assert!(2 * piece.count() <= plan.piece_bytes());
                    match is_kept.insert(piece.clone(), Plan::is_needed_after(&piece, &batch)) {
                        Some(was_kept) => assert!(was_kept),
                        None => reads += units.cells_of(&piece).count(),
                    }
                }
            }
            assert!(!is_kept.into_values().any(|is_kept| is_kept));
        }
        assert_eq!(voxels, plan.written.count());
        reads as f64 / units.cells_of(&plan.written).count() as f64
    }

    #[test]
    fn units_are_read_about_once_between_any_shapes() {
        let shape = [1700, 2000, 3000];
        let (plane, cube) = ([1, 2000, 3000], [128; 3]);
        for (unit, crop, object, most) in [
            (plane, 0, cube, 1.0),
            (cube, 0, plane, 1.0),
            (cube, 0, [256, 1024, 1024], 1.0),
            ([96; 3], 0, cube, 1.0),
            ([256; 3], 128, cube, 1.0),
            ([1700, 2000, 1], 0, [256, 256, 3000], 1.0),
            ([101; 3], 0, cube, 1.2),
            (cube, 5, cube, 1.2),
        ] {
            let (whole, mut units) = (Region::whole(&shape), Grid::new(&shape, &unit));
            units.offset.fill(crop);
            let plan = plan(&whole, &Grid::new(&shape, &object), &units, 32 << 20);
            let reads = reads_per_unit(&plan, &units);
            assert!(
                (1.0..=most).contains(&reads),
                "{unit:?} {object:?}: {reads}"
            );
        }
    }

    #[test]
    fn the_slabs_of_image_files_are_whole_planes_and_one_object_deep() {
        let shape = [100, 50_000, 50_000];
        let (units, objects) = (
            Grid::new(&shape, &[1, 50_000, 50_000]),
            Grid::new(&shape, &[32; 3]),
        );
        let plan = plan(
            &Region::whole(&shape).with_range(0, 40..100),
            &objects,
            &units,
            1 << 20,
        );
        assert_eq!(plan.slab_count(), 3);
        assert_eq!(plan.slab(0), Region::whole(&shape).with_range(0, 40..64));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_grids_are_covered_once(
            // The length and start of what is written, and the cell and offset of each grid.
            axes in prop::array::uniform3(
                (1..30u64, 0..9u64, 1..12u64, 0..20u64, 1..12u64, 0..12u64),
            ),
            batch_bytes in 0..4000u64,
        ) {
            let written = Region::from_ranges(axes.map(|(len, start, ..)| start..start + len));
            let mut objects = Grid::new(&written.end, &axes.map(|axis| axis.2));
            let mut units = Grid::new(&written.end, &axes.map(|axis| axis.4));
            objects.offset = axes.iter().map(|axis| axis.3).collect();
            units.offset = axes.iter().map(|axis| axis.5).collect();
            let reads = reads_per_unit(&plan(&written, &objects, &units, batch_bytes), &units);
            prop_assert!(reads >= 1.0);
        }
    }
}
