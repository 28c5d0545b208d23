//! Finding the few cells that matter among very many.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Region;

/// The first number in `0..len` that is not `is_before`, or else `len`.
pub(crate) fn partition_point(len: u64, is_before: impl Fn(u64) -> bool) -> u64 {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        if is_before(middle) {
            low = middle + 1
        } else {
            high = middle
        }
    }
    low
}

/// Boxes of cells, to be walked in the C order of all cells.
pub(crate) struct Sieve {
    cells: Region,
    /// For each box, the numbers of its next cell, its first and its last. A box that is passed has no next.
    boxes: BinaryHeap<Reverse<[u64; 3]>>,
    asked: u64,
}

const PASSED: u64 = u64::MAX;

impl Sieve {
    pub(crate) fn new(cells: Region) -> Self {
        Self {
            cells,
            boxes: BinaryHeap::new(),
            asked: 0,
        }
    }

    pub(crate) fn add(&mut self, part: &Region) {
        if let Some(last) = part.count().checked_sub(1) {
            let first = self.cells.number_of(&part.start);
            self.boxes.push(Reverse([
                first,
                first,
                self.cells.number_of(&part.nth(last)),
            ]));
        }
    }

    /// The first cell from number `from` on that lies in a box. Going forwards is quickest.
    pub(crate) fn next(&mut self, from: u64) -> Option<u64> {
        if from < std::mem::replace(&mut self.asked, from) {
            self.boxes = self
                .boxes
                .iter()
                .map(|&Reverse([_, first, last])| Reverse([first, first, last]))
                .collect();
        }
        loop {
            let mut top = self.boxes.peek_mut()?;
            let [next, first, last] = top.0;
            if next >= from {
                return (next != PASSED).then_some(next);
            }
            top.0[0] = if from > last {
                PASSED
            } else {
                let end = self.cells.nth(last).iter().map(|index| index + 1).collect();
                let part = Region {
                    start: self.cells.nth(first),
                    end,
                };
                let number = |within: u64| self.cells.number_of(&part.nth(within));
                number(partition_point(part.count(), |within| {
                    number(within) < from
                }))
            };
        }
    }

    pub(crate) fn into_positions(mut self) -> impl Iterator<Item = super::Position> {
        let cells = self.cells.clone();
        std::iter::successors(self.next(0), move |number| self.next(number + 1))
            .map(move |number| cells.nth(number))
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
    boxes.iter().for_each(|part| sieve.add(part));
    let inside: Vec<u64> = boxes
        .iter()
        .flat_map(Region::positions)
        .map(|cell| cells.number_of(&cell))
        .collect();
    for from in (0..=120).chain((0..120).map(|step| step * 37 % 121)) {
        assert_eq!(
            sieve.next(from),
            inside
                .iter()
                .copied()
                .filter(|&number| number >= from)
                .min()
        );
    }
}
