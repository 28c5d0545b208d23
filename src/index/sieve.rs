//! Finding the few cells that matter among very many.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Position, Region};

/// The first number in `0..len` that is not `is_before`, or else `len`.
pub(crate) fn partition_point(len: u64, is_before: impl Fn(u64) -> bool) -> u64 {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        if is_before(middle) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// Boxes of cells, to be walked in the C order of all cells. Cells go by their number in that order.
pub(crate) struct Sieve {
    cells: Region,
    /// The box whose next cell comes first is on top.
    boxes: BinaryHeap<Reverse<Cursor>>,
    /// What [`Self::next`] was last given.
    last_from: u64,
}

/// How far one box has been walked. The first field decides the order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    /// [`FINISHED`] once the walk has passed `last`.
    next: u64,
    first: u64,
    last: u64,
}

const FINISHED: u64 = u64::MAX;

impl Cursor {
    fn new(first: u64, last: u64) -> Self {
        Self {
            next: first,
            first,
            last,
        }
    }

    /// Moves to the box's first cell from number `from` on.
    fn advance(&mut self, cells: &Region, from: u64) {
        if from > self.last {
            self.next = FINISHED;
            return;
        }
        let part = Region {
            start: cells.nth(self.first),
            end: cells.nth(self.last).iter().map(|index| index + 1).collect(),
        };
        let number = |within: u64| cells.number_of(&part.nth(within));
        let passed = partition_point(part.count(), |within| number(within) < from);
        self.next = number(passed);
    }
}

impl Sieve {
    pub(crate) fn new(cells: Region) -> Self {
        Self {
            cells,
            boxes: BinaryHeap::new(),
            last_from: 0,
        }
    }

    pub(crate) fn add(&mut self, part: &Region) {
        if part.count() > 0 {
            let first = self.cells.number_of(&part.start);
            let last = self.cells.number_of(&part.nth(part.count() - 1));
            self.boxes.push(Reverse(Cursor::new(first, last)));
        }
    }

    /// The first cell from number `from` on that lies in a box. Going forwards is quickest.
    pub(crate) fn next(&mut self, from: u64) -> Option<u64> {
        if from < self.last_from {
            let rewound =
                |Reverse(old): &Reverse<Cursor>| Reverse(Cursor::new(old.first, old.last));
            self.boxes = self.boxes.iter().map(rewound).collect();
        }
        self.last_from = from;
        loop {
            let mut top = self.boxes.peek_mut()?;
            let next = top.0.next;
            if next >= from {
                return (next != FINISHED).then_some(next);
            }
            top.0.advance(&self.cells, from);
        }
    }

    pub(crate) fn into_positions(mut self) -> impl Iterator<Item = Position> {
        let cells = self.cells.clone();
        let numbers = std::iter::successors(self.next(0), move |number| self.next(number + 1));
        numbers.map(move |number| cells.nth(number))
    }
}

#[test]
fn a_sieve_gives_the_cells_of_its_boxes_from_any_start() {
    let cells = Region::whole(&[4, 5, 6]);
    let boxes = [
        [0..3, 1..2, 2..5],
        [2..4, 0..4, 4..5],
        [1..1, 0..5, 0..6],
        [3..4, 3..4, 0..6],
    ]
    .map(Region::from_ranges);
    let mut sieve = Sieve::new(cells.clone());
    for part in &boxes {
        sieve.add(part);
    }
    let inside: Vec<u64> = boxes
        .iter()
        .flat_map(Region::positions)
        .map(|cell| cells.number_of(&cell))
        .collect();
    for from in (0..=120).chain((0..120).map(|step| step * 37 % 121)) {
        let later = inside.iter().copied().filter(|&number| number >= from);
        assert_eq!(sieve.next(from), later.min());
    }
}
