//! The cache alone. The tests stand in for the loaders, and finish loads by hand.

use std::ops::Range;

use super::*;
use crate::budget::Use;
use crate::error::error;
use crate::index::Placement;
use crate::volume::buffers::Pool;

const DATASET: DatasetId = DatasetId(0);
const REFRESH: Duration = Duration::from_secs(60);
/// One plane of the first row of chunks.
const ROW: Ranges = [0..1, 0..4, 0..16];

type Ranges = [Range<u64>; 3];

fn region(ranges: &Ranges) -> Region {
    Region::from_ranges(ranges.clone())
}

fn form(join: u64, depth: Option<u64>) -> Form {
    Form {
        order: BlockOrder::default(),
        row_axis: 2,
        join,
        depth,
        needs_same_rows: false,
    }
}

/// A cache of a uint8 volume of 8 x 8 x 16, in chunks of 4 x 4 x 4.
struct Fixture {
    budget: Arc<Budget>,
    cache: Arc<Cache>,
    pool: Arc<Pool>,
    grid: Grid,
    now: Instant,
    not_before: Option<Instant>,
    hidden: Option<Region>,
    /// The objects that blocks may grow within, and the most chunks.
    growth: Option<(Grid, u64)>,
}

impl Fixture {
    fn new(limit: u64) -> Self {
        let budget = Budget::new(limit);
        Self {
            cache: Cache::new(&budget),
            pool: Pool::new(&budget),
            budget,
            grid: Grid::new(&[8, 8, 16], &[4, 4, 4]),
            now: Instant::now(),
            not_before: None,
            hidden: None,
            growth: None,
        }
    }

    fn find(&self, purpose: Purpose, form: Form, wanted: &Ranges) -> Found {
        let is_hidden = |part: &Lattice| {
            let hidden = self.hidden.as_ref();
            hidden.is_some_and(|hidden| hidden.contains(&part.bounds()))
        };
        let whole = region(wanted);
        let growth = self.growth.as_ref().map(|(objects, most_chunks)| Growth {
            objects,
            wanted: &whole,
            most_chunks: *most_chunks,
        });
        let query = Query {
            dataset: DATASET,
            grid: &self.grid,
            form: &form,
            growth,
            purpose,
            now: self.now,
            refresh: REFRESH,
            not_before: self.not_before,
            is_hidden: &is_hidden,
        };
        let rows: Vec<_> = form.rows(&self.grid, &(&region(wanted)).into()).collect();
        self.cache.find(&query, &rows)
    }

    fn read(&self, wanted: &Ranges) -> Found {
        self.find(Purpose::Read, form(1, None), wanted)
    }

    fn voxels(&self, block: &Block) -> Voxels {
        let len = block.region.count();
        let memory = Memory {
            buffer: self.pool.take(len as usize).unwrap(),
            _reservation: self.budget.charge(Use::Cached, len),
        };
        let placement: Placement = block.placement(1);
        let data = Data::Memory(Arc::new(memory));
        Voxels {
            parts: vec![Part { placement, data }],
            is_sparse: false,
            versions: Vec::new(),
            bookkeeping: self.budget.empty(Use::Cached),
        }
    }

    fn finish(&self, found: Found) {
        for load in found.loads {
            let voxels = Arc::new(self.voxels(&load.block));
            self.cache.finish(&load, Ok(voxels), self.now);
        }
    }

    /// How many voxels of `wanted` a read would get at once.
    fn ready(&self, wanted: &Ranges) -> u64 {
        let found = self.find(Purpose::Peek, form(1, Some(1)), wanted);
        found.pieces.iter().map(|piece| piece.lattice.count()).sum()
    }
}

fn blocks(found: &Found) -> Vec<Region> {
    let loads = found.loads.iter();
    loads.map(|load| load.block.region.clone()).collect()
}

#[test]
fn missing_chunks_become_blocks_of_the_form_asked_for() {
    // What is cached already, the form, what is read, and the blocks to load.
    let cases: [(Option<Ranges>, Form, Ranges, &[Ranges]); 7] = [
        (
            None,
            form(1, None),
            [1..2, 1..2, 3..5],
            &[[0..4, 0..4, 0..4], [0..4, 0..4, 4..8]],
        ),
        (None, form(4, None), ROW, &[[0..4, 0..4, 0..16]]),
        (
            None,
            form(4, None),
            [0..1, 0..1, 5..9],
            &[[0..4, 0..4, 4..12]],
        ),
        (
            None,
            form(2, None),
            [0..1, 0..1, 5..9],
            &[[0..4, 0..4, 4..8], [0..4, 0..4, 8..12]],
        ),
        (
            None,
            form(4, Some(2)),
            [1..3, 0..4, 0..16],
            &[[0..2, 0..4, 0..16], [2..4, 0..4, 0..16]],
        ),
        (
            Some([0..1, 0..1, 4..5]),
            form(4, None),
            ROW,
            &[[0..4, 0..4, 0..4], [0..4, 0..4, 8..16]],
        ),
        (Some(ROW), form(4, Some(2)), [3..4, 0..4, 0..16], &[]),
    ];
    for (cached, form, wanted, expected) in cases {
        let fixture = Fixture::new(1 << 20);
        if let Some(cached) = cached {
            fixture.finish(fixture.read(&cached));
        }
        let found = fixture.find(Purpose::Read, form, &wanted);
        assert_eq!(
            blocks(&found),
            Vec::from_iter(expected.iter().map(region)),
            "{wanted:?}"
        );
        let found_voxels: u64 = found.pieces.iter().map(|piece| piece.lattice.count()).sum();
        assert_eq!(found_voxels, region(&wanted).count(), "{wanted:?}");
    }
}

#[test]
fn blocks_grow_over_the_missing_rows_of_a_shard() {
    let half = [0..8, 0..8, 0..8];
    // What is cached already, the most chunks, what is read, and the blocks to load.
    let cases: [(Option<Ranges>, u64, Ranges, &[Ranges]); 4] = [
        (
            None,
            8,
            [0..8, 0..8, 0..16],
            &[half.clone(), [0..8, 0..8, 8..16]],
        ),
        (None, 8, [0..1, 0..8, 0..8], &[[0..4, 0..8, 0..8]]),
        (
            None,
            7,
            half.clone(),
            &[[0..4, 0..8, 0..8], [4..8, 0..8, 0..8]],
        ),
        (
            Some([7..8, 7..8, 0..8]),
            8,
            half.clone(),
            &[[0..4, 0..8, 0..8], [4..8, 0..4, 0..8]],
        ),
    ];
    for (cached, most_chunks, wanted, expected) in cases {
        let mut fixture = Fixture::new(1 << 20);
        if let Some(cached) = cached {
            fixture.finish(fixture.read(&cached));
        }
        fixture.growth = Some((fixture.grid.coarsened(&[2, 2, 2]), most_chunks));
        let found = fixture.find(Purpose::Read, form(2, None), &wanted);
        assert_eq!(
            blocks(&found),
            Vec::from_iter(expected.iter().map(region)),
            "{wanted:?}"
        );
    }
}

#[test]
fn a_change_drops_the_blocks_of_its_chunks_whatever_their_form() {
    let all = [0..8, 0..8, 0..16];
    // The form, what changes, and how many of the 1024 voxels stay cached.
    let cases = [
        (form(1, None), [0..1, 0..1, 0..1], 1024 - 64),
        (form(1, None), [3..5, 0..1, 0..1], 1024 - 128),
        (form(2, None), [0..1, 0..1, 4..5], 1024 - 128),
        (form(4, None), [7..8, 7..8, 15..16], 1024 - 256),
        (form(4, Some(1)), [0..1, 0..1, 0..1], 1024 - 256),
        (form(1, None), [8..12, 0..8, 0..16], 1024),
        (form(2, Some(2)), [0..1 << 40, 0..8, 0..16], 0),
    ];
    for (form, changed, left) in cases {
        let fixture = Fixture::new(1 << 20);
        fixture.finish(fixture.find(Purpose::Read, form, &all));
        fixture.cache.invalidate(DatasetId(1), &region(&all));
        fixture.cache.invalidate(DATASET, &region(&changed));
        assert_eq!(fixture.ready(&all), left, "{changed:?}");
        assert_eq!(fixture.cache.counts().memory_bytes, left);
        assert_eq!(fixture.budget.used(Use::Cached), left);
    }
}

#[test]
fn a_lookup_and_a_change_take_as_many_steps_however_much_is_cached() {
    let steps = [8, 800].map(|depth| {
        let mut fixture = Fixture::new(1 << 20);
        fixture.grid = Grid::new(&[800, 8, 16], &[4, 4, 4]);
        let mut transposed = form(2, Some(2));
        (transposed.row_axis, transposed.order.slowest) = (1, 2);
        transposed.order.is_transposed = true;
        fixture.finish(fixture.find(Purpose::Read, transposed, &[0..depth, 0..8, 0..16]));
        let before = fixture.cache.table.lock().steps();
        fixture.read(&ROW);
        fixture.cache.invalidate(DATASET, &region(&ROW));
        fixture.cache.table.lock().steps() - before
    });
    assert!(steps[0] == steps[1] && steps[0] <= 12, "{steps:?}");
}

#[test]
fn a_load_that_a_change_overtakes_reaches_only_those_who_wait() {
    let fixture = Fixture::new(1 << 20);
    let (first, second) = (fixture.read(&ROW), fixture.read(&ROW));
    assert_eq!((first.loads.len(), second.loads.len()), (4, 0));
    fixture.cache.invalidate(DATASET, &region(&ROW));
    fixture.finish(first);
    for piece in second.pieces {
        assert!(matches!(piece.source, Source::Loading(load) if load.outcome().is_some()));
    }
    assert_eq!(fixture.ready(&ROW), 0);
}

#[test]
fn a_failure_is_not_kept() {
    let fixture = Fixture::new(1 << 20);
    for load in fixture.read(&ROW).loads {
        let failure = Err(error!(Io, "on purpose"));
        fixture.cache.finish(&load, failure, fixture.now);
    }
    assert_eq!(fixture.read(&ROW).loads.len(), 4);
}

#[test]
fn voxels_are_checked_again_once_they_are_too_old() {
    let second = Duration::from_secs(1);
    // How much later the read comes, from when on it trusts voxels, and the loads that it needs.
    let cases = [
        (REFRESH - second, None, 0),
        (REFRESH, None, 4),
        (second, Some(Duration::ZERO), 0),
        (second, Some(second), 4),
    ];
    for (later, not_before, loads) in cases {
        let mut fixture = Fixture::new(1 << 20);
        fixture.finish(fixture.read(&ROW));
        fixture.not_before = not_before.map(|after| fixture.now + after);
        fixture.now += later;
        let found = fixture.read(&ROW);
        assert_eq!(found.loads.len(), loads, "{later:?} {not_before:?}");
        assert!(
            found
                .loads
                .iter()
                .all(|load| fixture.cache.outdated(load).is_some())
        );
    }
}

#[test]
fn a_load_that_started_too_early_is_not_shared() {
    let mut fixture = Fixture::new(1 << 20);
    let first = fixture.read(&ROW);
    let started = first.loads[0].start().unwrap();
    fixture.not_before = Some(started + Duration::from_nanos(1));
    assert_eq!(blocks(&fixture.read(&ROW)), blocks(&first)[..1]);
}

#[test]
fn hidden_chunks_are_not_loaded() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.hidden = Some(region(&[0..1, 0..4, 4..14]));
    let found = fixture.find(Purpose::Read, form(4, None), &ROW);
    let expected = [[0..4, 0..4, 0..4], [0..4, 0..4, 12..16]];
    assert_eq!(blocks(&found), expected.each_ref().map(region));
}

#[test]
fn the_block_used_longest_ago_is_evicted() {
    let fixture = Fixture::new(3 * 64);
    let chunk = |x: u64| [0..4, 0..4, 4 * x..4 * x + 4];
    for x in [0, 1, 2, 0, 3] {
        fixture.finish(fixture.read(&chunk(x)));
    }
    assert_eq!(
        [0, 1, 2, 3].map(|x| fixture.ready(&chunk(x))),
        [64, 0, 64, 64]
    );
    assert_eq!(fixture.budget.peak(), 3 * 64);
}

#[test]
fn absent_chunks_are_remembered_within_a_bound() {
    let fixture = Fixture::new(1 << 30);
    let most = fixture.budget.limit() / 12;
    for load in fixture.read(&[0..8, 0..8, 0..16]).loads {
        let absent = Voxels {
            parts: Vec::new(),
            is_sparse: true,
            versions: vec![None],
            bookkeeping: fixture.budget.charge(Use::Bookkeeping, most / 5),
        };
        fixture
            .cache
            .finish(&load, Ok(Arc::new(absent)), fixture.now);
    }
    assert_eq!(fixture.ready(&[0..8, 0..8, 0..16]), 5 * 64);
    assert!(fixture.budget.used(Use::Bookkeeping) <= most);
}

#[test]
fn prefetch_counts_as_unused_until_it_is_read() {
    let fixture = Fixture::new(1 << 20);
    let counts = || {
        let counts = fixture.cache.counts();
        (counts.prefetched_bytes, counts.unused_bytes)
    };
    let prefetch = fixture.find(Purpose::Prefetch, form(1, None), &ROW);
    // A read that catches up has the load queued again, as urgent, but only once.
    let first = [0..1, 0..1, 0..1];
    assert_eq!([0, 1].map(|_| fixture.read(&first).loads.len()), [1, 0]);
    fixture.finish(prefetch);
    assert_eq!(counts(), (256, 192));
    fixture.read(&[0..1, 0..1, 0..8]);
    assert_eq!(counts(), (256, 128));
    fixture.cache.invalidate(DATASET, &region(&ROW));
    assert_eq!(counts(), (256, 128));
}

#[test]
fn a_load_is_cancelled_when_its_last_reader_gives_up() {
    let fixture = Fixture::new(1 << 20);
    let leaving = fixture.read(&ROW);
    let queued: Vec<_> = leaving.loads.iter().map(Arc::downgrade).collect();
    let _staying = fixture.read(&[0..1, 0..1, 0..1]);
    leaving.loads[1].start();
    drop(leaving.pieces);
    fixture.cache.cancel(leaving.loads);
    let are_left: Vec<_> = queued.iter().map(|load| load.strong_count() > 0).collect();
    assert_eq!(are_left, [true, true, false, false]);
    assert_eq!(fixture.read(&ROW).loads.len(), 2);
}

#[test]
fn of_two_writers_the_earlier_never_has_its_voxels_cached_last() {
    let fixture = Fixture::new(1 << 20);
    let chunk = [0..4, 0..4, 0..4];
    assert!(fixture.cache.cached_chunk(DATASET, &[0, 0, 0]).is_none());
    fixture.finish(fixture.read(&chunk));
    let [earlier, later] = [0, 1].map(|_| fixture.cache.cached_chunk(DATASET, &[0, 0, 0]).unwrap());
    for (old, cached) in [(later, 64), (earlier, 0)] {
        fixture
            .cache
            .replace(&old, fixture.voxels(&old.block), fixture.now);
        assert_eq!(fixture.ready(&chunk), cached);
    }
}
