//! The planner alone: series of reads, and the forms and prefetches that it answers with.

use std::collections::HashSet;
use std::ops::Range;

use super::*;
use crate::format::Description;
use crate::index::{Dtype, Grid, Position, Span};
use crate::volume::reading::Tuning;

const MIB: u64 = 1 << 20;
/// Four layers of 128 MiB, each of 16 x 16 chunks.
const SHAPE: [u64; 3] = [256, 1024, 1024];
const CUBE: [u64; 3] = [64, 64, 64];

type Ranges = [Range<u64>; 3];

/// Reads of a uint16 volume on two cores.
struct Reads {
    planner: Planner,
    sizes: Sizes,
    room: Room,
    time: Instant,
    touched: HashSet<Position>,
    prefetched: HashSet<Position>,
    /// What the planner would drop from the cache.
    passed: Vec<Region>,
    last: Option<Plan>,
}

impl Reads {
    fn new(chunk: [u64; 3], memory: u64, disk: u64, is_remote: bool) -> Self {
        let description = Description::new("zarr3", Grid::new(&SHAPE, &chunk), Dtype::U16);
        let tuning = Tuning::default();
        Self {
            planner: Planner::default(),
            sizes: Sizes::new(DatasetId(0), &description, is_remote, memory, 2, tuning),
            room: Room { memory, disk },
            time: Instant::now(),
            touched: HashSet::new(),
            prefetched: HashSet::new(),
            passed: Vec::new(),
            last: None,
        }
    }

    fn roomy() -> Self {
        Self::new(CUBE, 1024 * MIB, 0, false)
    }

    fn read(&mut self, file: &Selection, wanted: Ranges, is_sequential: bool) {
        let wanted = Lattice::from(&Region::from_ranges(wanted));
        let read = Read {
            wanted: &wanted,
            file,
            is_sequential,
            time: self.time,
        };
        let plan = self.planner.plan(&self.sizes, self.room, &read);
        let grid = &self.sizes.grid;
        self.touched.extend(grid.cells_touching(&wanted));
        for guess in &plan.prefetch {
            assert!(Region::whole(&SHAPE).contains(&guess.bounds()));
            let chunks = grid.cells_touching(guess);
            self.prefetched
                .extend(chunks.filter(|chunk| !self.touched.contains(chunk)));
        }
        self.passed.extend(plan.passed.clone());
        self.last = Some(plan);
    }

    /// Reads whole slice files across `axis`, each in two halves.
    fn slices(&mut self, axis: usize, positions: impl IntoIterator<Item = u64>) {
        let order: Vec<usize> = (0..3).filter(|other| *other != axis).collect();
        for position in positions {
            let mut file = Selection::whole(&SHAPE).transpose(&order);
            let span = Span {
                start: position,
                step: 1,
                len: 1,
            };
            file.set_span(axis, span);
            let half = SHAPE[order[0]] / 2;
            for start in [0, half] {
                let mut wanted = SHAPE.map(|len| 0..len);
                wanted[axis] = position..position + 1;
                wanted[order[0]] = start..start + half;
                self.read(&file, wanted, start > 0);
            }
        }
    }

    /// Reads a box of the volume's one file, row by row.
    fn rows(&mut self, [planes, rows, columns]: Ranges) {
        let file = Selection::whole(&SHAPE);
        for z in planes {
            for y in rows.clone() {
                self.read(&file, [z..z + 1, y..y + 1, columns.clone()], false);
            }
        }
    }

    /// Reads a box that is a file of its own.
    fn tile(&mut self, ranges: Ranges) {
        let file = Selection::of_region(&Region::from_ranges(ranges.clone()));
        self.read(&file, ranges, false);
    }

    fn unused(&self) -> usize {
        self.prefetched.difference(&self.touched).count()
    }

    fn form(&self) -> Form {
        self.last.as_ref().unwrap().form
    }
}

#[test]
fn a_layer_is_kept_where_it_fits() {
    // Memory and disk in MiB, and the axis of the sweep. Then whether the blocks are spilled, how
    // many planes they hold, whether they are transposed, and whether chunks are joined.
    let cases = [
        (1024, 0, 0, (false, None, false, true)),
        (160, 4096, 0, (false, None, false, true)),
        (64, 4096, 0, (true, None, false, true)),
        (64, 0, 0, (false, Some(16), false, true)),
        (16, 100, 0, (true, Some(32), false, true)),
        (1, 0, 0, (false, Some(1), false, false)),
        (1024, 0, 1, (false, None, false, true)),
        (1024, 0, 2, (false, None, true, true)),
    ];
    for (memory, disk, axis, expected) in cases {
        let mut reads = Reads::new(CUBE, memory * MIB, disk * MIB, false);
        reads.slices(axis, 0..4);
        let Form {
            order, depth, join, ..
        } = reads.form();
        let found = (order.on_disk, depth, order.is_transposed, join > 1);
        assert_eq!(found, expected, "{memory} MiB, {disk} MiB, axis {axis}");
    }
}

#[test]
fn a_layer_fits_only_with_the_padding_of_its_chunks() {
    // 441 chunks of 25,000 bytes are 10.5 MiB, and over 12 MiB in whole pages.
    let mut reads = Reads::new([5, 50, 50], 1024 * MIB, 0, true);
    let working = reads.sizes.work_bytes + reads.sizes.cache_bytes / 32;
    reads.room.memory = working + 11 * MIB + MIB / 2;
    reads.slices(0, 0..2);
    assert!(reads.form().depth.is_some());
}

#[test]
fn remote_chunks_are_fetched_side_by_side() {
    let mut reads = Reads::new(CUBE, 1024 * MIB, 0, true);
    reads.slices(0, 0..4);
    assert_eq!((reads.form().join, reads.last.unwrap().lanes), (1, 64));
}

#[test]
fn a_second_reader_spills_and_leaves_the_first_its_memory() {
    let mut reads = Reads::new(CUBE, 200 * MIB, 4096 * MIB, false);
    for z in 0..8 {
        let are_spilled = [z, 128 + z].map(|z| {
            reads.slices(0, [z]);
            reads.form().order.on_disk
        });
        assert_eq!(are_spilled, [false, true]);
    }
}

#[test]
fn prefetch_follows_what_is_read() {
    type Case = (&'static str, fn(&mut Reads), Range<usize>, Range<usize>);
    // The reads, how many chunks are prefetched, and how many of those are never read.
    let cases: [Case; 14] = [
        ("one slice", |reads| reads.slices(0, [70]), 128..129, 0..1),
        (
            "the head of a slice",
            |reads| {
                let slice = Region::from_ranges([70..71, 0..1024, 0..1024]);
                let head = [70..71, 0..64, 0..1024];
                reads.read(&Selection::of_region(&slice), head, false);
            },
            0..1,
            0..1,
        ),
        (
            "two voxels",
            |reads| reads.rows([70..72, 9..10, 9..10]),
            0..1,
            0..1,
        ),
        (
            "a box",
            |reads| reads.rows([64..128, 512..640, 512..640]),
            0..5,
            0..5,
        ),
        (
            "a box after a search for a header",
            |reads| {
                for (z, y) in [(0, 0), (0, 1000), (1, 0), (2, 0), (63, 1023)] {
                    reads.rows([z..z + 1, y..y + 1, 0..4]);
                }
                reads.rows([4..64, 512..640, 512..640]);
            },
            0..8,
            0..8,
        ),
        (
            "two boxes far apart",
            |reads| {
                for z in 0..256 {
                    reads.rows([z..z + 1, 0..16, 0..512]);
                    reads.rows([z..z + 1, 1000..1016, 512..1024]);
                }
            },
            0..49,
            0..1,
        ),
        (
            "a column",
            |reads| reads.rows([0..256, 9..10, 9..10]),
            2..3,
            0..1,
        ),
        ("a sweep", |reads| reads.slices(0, 0..256), 750..900, 0..1),
        (
            "a sweep down",
            |reads| reads.slices(0, (0..256).rev()),
            750..900,
            0..1,
        ),
        (
            "a sweep along x",
            |reads| reads.slices(2, 0..1024),
            900..1024,
            0..1,
        ),
        // Eight planes are as many bytes as 32 chunks. The other 128 are half of the first slice.
        (
            "a sweep that stops",
            |reads| reads.slices(0, 0..8),
            129..161,
            1..33,
        ),
        (
            "scattered slices",
            |reads| reads.slices(0, [200, 3, 130, 77]),
            512..513,
            0..1,
        ),
        (
            "tiles in a line",
            |reads| (0..8).for_each(|x| reads.tile([0..64, 0..128, 128 * x..128 * x + 128])),
            20..21,
            0..1,
        ),
        (
            "scattered tiles",
            |reads| {
                for x in [5, 0, 7, 1, 4] {
                    reads.tile([0..64, 0..128, 128 * x..128 * x + 128]);
                }
            },
            0..1,
            0..1,
        ),
    ];
    for (name, read, prefetched, unused) in cases {
        let mut reads = Reads::roomy();
        read(&mut reads);
        let found = (reads.prefetched.len(), reads.unused());
        assert!(
            prefetched.contains(&found.0) && unused.contains(&found.1),
            "{name}: {found:?}"
        );
    }
}

#[test]
fn wherever_a_sweep_stops_it_has_read_more_than_it_leaves_unused() {
    for chunk in [CUBE, [1, 1024, 1024], [1, 128, 128], [16, 256, 256]] {
        let mut reads = Reads::new(chunk, 1024 * MIB, 0, false);
        for z in 0..100 {
            reads.slices(0, [z]);
            let unused = reads.unused() as u64 * reads.sizes.chunk_bytes;
            assert!(unused <= (z + 1) * 2 * MIB, "{chunk:?}, after plane {z}");
        }
    }
}

#[test]
fn narrow_tiles_spill_the_planes_that_their_neighbours_need() {
    for (memory, is_spilled) in [(64, true), (1024, false)] {
        let mut reads = Reads::new([1, 1024, 1024], memory * MIB, 4096 * MIB, false);
        reads.tile([0..256, 0..256, 0..256]);
        assert_eq!(reads.form().order.on_disk, is_spilled);
    }
}

#[test]
fn only_layers_that_a_lone_local_sweep_has_finished_are_recycled() {
    for (is_remote, step, passed) in [(false, 1, 2), (true, 1, 0), (false, 2, 0)] {
        let mut reads = Reads::new(CUBE, 1024 * MIB, 0, is_remote);
        reads.slices(0, (0..256).step_by(step));
        assert_eq!(
            reads.passed.len(),
            passed,
            "remote: {is_remote}, step: {step}"
        );
    }
}

#[test]
fn recycling_stops_once_a_reader_comes_back() {
    let planes = |range| Region::whole(&SHAPE).with_range(0, range);
    let mut recycling = Recycling::default();
    // The planes that are read, the layer that was passed, and whether it is dropped.
    let steps = [
        (63..65, Some(0..64), false),
        (64..65, Some(0..64), true),
        (10..11, None, false),
        (128..129, Some(64..128), false),
    ];
    for (wanted, passed, is_dropped) in steps {
        let passed = passed.map(planes);
        let dropped = recycling.follow(&(&planes(wanted)).into(), passed.as_ref());
        assert_eq!(dropped.is_some(), is_dropped);
    }
}
