//! The indexer against a plain array that knows only single positions.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Each element is the position in the source that it came from.
#[derive(Clone, Debug, PartialEq)]
struct Plain {
    shape: Vec<u64>,
    elements: Vec<Vec<u64>>,
}

/// Every combination, in C order.
fn product(axes: &[Vec<u64>]) -> Vec<Vec<u64>> {
    axes.iter().fold(vec![vec![]], |heads, axis| {
        heads
            .iter()
            .flat_map(|head| axis.iter().map(move |at| [head, &[*at][..]].concat()))
            .collect()
    })
}

fn positions(shape: &[u64]) -> Vec<Vec<u64>> {
    product(
        &shape
            .iter()
            .map(|len| (0..*len).collect())
            .collect::<Vec<_>>(),
    )
}

fn flat(shape: &[u64], position: &[u64]) -> usize {
    shape
        .iter()
        .zip(position)
        .fold(0, |number, (len, at)| number * len + at) as usize
}

/// Python's `range(len)[start:stop:step]`, by walking.
fn walk(len: u64, start: Option<i64>, stop: Option<i64>, step: i64) -> Vec<u64> {
    let mut order: Vec<i64> = (0..len as i64).collect();
    if step < 0 {
        order.reverse();
    }
    let is_before = |at: i64, bound: i64| {
        let bound = if bound < 0 { bound + len as i64 } else { bound };
        if step > 0 { at < bound } else { at > bound }
    };
    order.retain(|&at| {
        start.is_none_or(|start| !is_before(at, start))
            && stop.is_none_or(|stop| is_before(at, stop))
    });
    order
        .into_iter()
        .step_by(step.unsigned_abs() as usize)
        .map(|at| at as u64)
        .collect()
}

impl Plain {
    fn whole(shape: &[u64]) -> Self {
        Self {
            shape: shape.into(),
            elements: positions(shape),
        }
    }

    fn of(selection: &Selection) -> Self {
        let source = |shown: Vec<u64>| {
            let along = |axis| {
                selection
                    .axes()
                    .iter()
                    .position(|each| *each == Some(axis))
                    .map_or(0, |at| shown[at])
            };
            selection
                .spans()
                .iter()
                .enumerate()
                .map(|(axis, span)| span.at(along(axis)))
                .collect()
        };
        Self {
            shape: selection.shape().to_vec(),
            elements: positions(&selection.shape())
                .into_iter()
                .map(source)
                .collect(),
        }
    }

    /// `None` where NumPy raises an error.
    fn select(&self, indexes: &[Index]) -> Option<Self> {
        let named = indexes
            .iter()
            .filter(|index| matches!(index, Index::At(_) | Index::Slice { .. }))
            .count();
        let mut indexes = indexes.to_vec();
        let gap = indexes.iter().position(|index| *index == Index::Ellipsis);
        indexes.splice(
            gap.map_or(indexes.len()..indexes.len(), |at| at..at + 1),
            vec![Index::ALL; self.shape.len().checked_sub(named)?],
        );
        let (mut shape, mut picks) = (Vec::new(), Vec::<Vec<u64>>::new());
        for index in indexes {
            let len = self.shape.get(picks.len()).copied().unwrap_or(0);
            match index {
                Index::Ellipsis | Index::Slice { step: 0, .. } => return None,
                Index::NewAxis => shape.push(1),
                Index::At(at) => {
                    picks.push(vec![(0..len).find(|&each| {
                        [0, len as i64].iter().any(|wrap| each as i64 - wrap == at)
                    })?])
                }
                Index::Slice { start, stop, step } => {
                    picks.push(walk(len, start, stop, step));
                    shape.push(picks[picks.len() - 1].len() as u64);
                }
            }
        }
        Some(Self {
            shape,
            elements: product(&picks)
                .iter()
                .map(|at| self.elements[flat(&self.shape, at)].clone())
                .collect(),
        })
    }
}

fn members(lattice: &Lattice) -> Vec<Vec<u64>> {
    let axis = |run: &Run| {
        (0..run.len)
            .map(|number| run.start + number * run.step)
            .collect()
    };
    product(&lattice.0.iter().map(axis).collect::<Vec<_>>())
}

fn inside(region: &Region) -> Vec<Vec<u64>> {
    members(&region.into())
}

fn index() -> impl Strategy<Value = Index> {
    let extreme = || proptest::sample::select(vec![i64::MIN, i64::MIN + 1, i64::MAX]);
    let bound = || proptest::option::of(prop_oneof![12 => -8..8i64, 1 => extreme()]);
    let step = prop_oneof![6 => Just(1), 12 => -3..4i64, 1 => extreme()];
    prop_oneof![
        3 => prop_oneof![12 => -4..4i64, 1 => extreme()].prop_map(Index::At),
        8 => (bound(), bound(), step).prop_map(|(start, stop, step)| Index::Slice { start, stop, step }),
        3 => (-3..4i64).prop_map(|step| Index::Slice { start: None, stop: None, step }),
        1 => Just(Index::Ellipsis),
        1 => Just(Index::NewAxis),
    ]
}

fn shape() -> impl Strategy<Value = Vec<u64>> {
    vec(1..7u64, 0..5)
}

fn lattice(rank: usize) -> impl Strategy<Value = Lattice> {
    vec((0..6u64, 1..7u64, 1..7u64), rank).prop_map(|runs| {
        Lattice(
            runs.into_iter()
                .map(|(start, step, len)| Run { start, step, len })
                .collect(),
        )
    })
}

fn region(rank: usize) -> impl Strategy<Value = Region> {
    vec((0..6u64, 0..8u64), rank)
        .prop_map(|axes| Region::from_ranges(axes.into_iter().map(|(at, len)| at..at + len)))
}

/// Of a 3-dimensional array, never empty, and with its axes in any order.
fn selection() -> impl Strategy<Value = Selection> {
    (
        lattice(3),
        vec(any::<bool>(), 3),
        Just(vec![0, 1, 2]).prop_shuffle(),
    )
        .prop_map(|(lattice, flips, order)| {
            let flip = |flips: &bool| Index::Slice {
                start: None,
                stop: None,
                step: if *flips { -1 } else { 1 },
            };
            Selection::of_lattice(&lattice)
                .select(&flips.iter().map(flip).collect::<Vec<_>>())
                .unwrap()
                .transpose(&order)
        })
}

/// A grid, and a lattice within it.
fn grid() -> impl Strategy<Value = (Grid, Lattice)> {
    (lattice(2), vec((0..3u64, 1..6u64, 0..9u64), 2)).prop_map(|(lattice, axes)| {
        let shape = lattice
            .0
            .iter()
            .zip(&axes)
            .map(|(run, axis)| run.end() + axis.0)
            .collect();
        let (cell, offset) = axes.iter().map(|axis| (axis.1, axis.2)).unzip();
        (
            Grid {
                shape,
                cell,
                offset,
            },
            lattice,
        )
    })
}

/// A voxel of `size` bytes that tells its position.
fn voxel(position: &[u64], size: usize) -> Vec<u8> {
    (0..size)
        .map(|byte| {
            position
                .iter()
                .fold(byte as u64 + 1, |hash, at| hash * 37 + at) as u8
        })
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn selections_of_selections_mean_what_numpy_means(
        shape in shape(),
        subscripts in vec(vec(index(), 0..4), 1..8),
    ) {
        let (mut selection, mut plain) = (Selection::whole(&shape), Plain::whole(&shape));
        for indexes in subscripts {
            match (selection.select(&indexes), plain.select(&indexes)) {
                (Ok(selected), Some(expected)) => {
                    prop_assert_eq!(&Plain::of(&selected), &expected);
                    prop_assert_eq!(selected.count(), expected.elements.len() as u64);
                    let mut sorted = expected.elements.clone();
                    sorted.sort();
                    prop_assert_eq!(members(&selected.lattice()), sorted);
                    if selected.count() > 0 {
                        prop_assert!(selected.fits(&shape));
                        (selection, plain) = (selected, expected);
                    }
                }
                // The one departure from NumPy.
                (Err(error), Some(empty)) => prop_assert!(
                    empty.elements.is_empty() && error.to_string().contains("added axis")
                ),
                (selected, None) => prop_assert!(selected.is_err()),
            }
        }
    }

    #[test]
    fn subscripts_are_parsed_as_python_spells_them(indexes in vec(index(), 1..5)) {
        let bound = |bound: Option<i64>| bound.map_or(String::new(), |at| at.to_string());
        let spell = |index: &Index| match *index {
            Index::At(at) => at.to_string(),
            Index::Slice {
                start,
                stop,
                step: 1,
            } => format!("{}:{}", bound(start), bound(stop)),
            Index::Slice { start, stop, step } => {
                format!("{}:{}:{step}", bound(start), bound(stop))
            }
            Index::Ellipsis => "...".into(),
            Index::NewAxis => "None".into(),
        };
        let text = indexes.iter().map(spell).collect::<Vec<_>>().join(", ");
        prop_assert_eq!(Index::parse_list(&text).unwrap(), indexes);
    }

    #[test]
    fn selections_of_the_longest_axis_do_not_overflow(
        subscripts in vec(index(), 1..5),
        len in 1u64 << 62..1 << 63,
    ) {
        let mut selection = Selection::whole(&[len]);
        for index in subscripts {
            let Some(selected) = selection
                .select(&[index])
                .ok()
                .filter(|selected| selected.count() > 0)
            else {
                continue;
            };
            prop_assert!(
                selected.fits(&[len])
                    && selection.lattice().0[0].end() >= selected.lattice().0[0].end()
            );
            let bytes = Placement::dense(&selected, 1).byte_range();
            prop_assert_eq!(bytes, 0..selected.count());
            selection = selected;
        }
    }

    #[test]
    fn a_byte_range_is_a_few_boxes_in_order(
        shape in shape(),
        selected in selection(),
        ends in (0..400u64, 0..400u64),
    ) {
        for selection in [Selection::whole(&shape), selected] {
            let (shape, plain, count) =
                (selection.shape(), Plain::of(&selection), selection.count());
            let range = ends.0 % count..ends.0 % count + ends.1;
            let regions = flat_range_to_regions(&shape, range.clone());
            prop_assert!(regions.len() < (2 * shape.len()).max(2));
            let mut next = range.start;
            for region in regions {
                prop_assert_eq!(Region::whole(&shape).number_of(&region.start), next);
                let expected = &plain.elements[next as usize..][..region.count() as usize];
                prop_assert_eq!(Plain::of(&selection.crop(&region)).elements, expected);
                next += region.count();
            }
            prop_assert_eq!(next, range.end.min(count));
        }
    }

    #[test]
    fn boxes_are_sets_of_positions(
        (a, b) in (0..4usize).prop_flat_map(|rank| (region(rank), region(rank))),
    ) {
        let (in_a, in_b) = (inside(&a), inside(&b));
        prop_assert_eq!(
            &a.positions()
                .map(|position| position.to_vec())
                .collect::<Vec<_>>(),
            &in_a
        );
        prop_assert!(
            in_a.iter()
                .zip(0..)
                .all(|(position, number)| a.number_of(position) == number)
        );
        let (shared, rest): (Vec<_>, Vec<_>) = in_a
            .into_iter()
            .partition(|position| in_b.contains(position));
        prop_assert_eq!(
            a.intersect(&b).map(|both| inside(&both)),
            Some(shared).filter(|shared| !shared.is_empty())
        );
        let mut left: Vec<_> = a.without(&b).iter().flat_map(inside).collect();
        left.sort();
        prop_assert_eq!(left, rest);
    }

    #[test]
    fn lattices_are_sets_of_positions(
        (a, b, window) in (0..3usize).prop_flat_map(|rank| (lattice(rank), lattice(rank), region(rank))),
    ) {
        let within = |others: Vec<Vec<u64>>| {
            Some(
                members(&a)
                    .into_iter()
                    .filter(|at| others.contains(at))
                    .collect::<Vec<_>>(),
            )
            .filter(|all| !all.is_empty())
        };
        prop_assert_eq!(
            a.intersect(&b).map(|shared| members(&shared)),
            within(members(&b))
        );
        prop_assert_eq!(
            a.clip(&window).map(|clipped| members(&clipped)),
            within(inside(&window))
        );
        prop_assert_eq!(a.contains(&b), within(members(&b)) == Some(members(&b)));
    }

    #[test]
    fn every_voxel_lies_in_one_cell_of_a_grid((grid, lattice) in grid()) {
        let cell_of = |at: &Vec<u64>| {
            (0..2)
                .map(|axis| (at[axis] + grid.offset[axis]) / grid.cell[axis])
                .collect::<Position>()
        };
        let mut covered = 0;
        for cell in grid.cells().positions() {
            let voxels = inside(&grid.region(&cell));
            prop_assert!(
                !voxels.is_empty()
                    && voxels.iter().all(|at| cell_of(at) == cell
                        && at[0] < grid.shape[0]
                        && at[1] < grid.shape[1])
            );
            covered += voxels.len() as u64;
        }
        prop_assert_eq!(covered, grid.shape[0] * grid.shape[1]);
        let touched: std::collections::BTreeSet<_> =
            members(&lattice).iter().map(cell_of).collect();
        prop_assert_eq!(
            grid.cells_touching(&lattice).collect::<Vec<_>>(),
            Vec::from_iter(touched)
        );
    }

    #[test]
    fn chunks_put_together_give_the_selection((grid, lattice) in grid()) {
        let selection = Selection::of_lattice(&lattice).transpose(&[1, 0]);
        let mut out = vec![0; 2 * lattice.count() as usize];
        for cell in grid.cells_touching(&lattice) {
            let source = |at: Vec<u64>| {
                let position = |axis: usize| {
                    (cell[axis] * grid.cell[axis] + at[axis]).checked_sub(grid.offset[axis])
                };
                position(0)
                    .zip(position(1))
                    .map_or(vec![0; 2], |(y, x)| voxel(&[y, x], 2))
            };
            let chunk: Vec<u8> = positions(&grid.cell).into_iter().flat_map(source).collect();
            Placement::chunk(&grid, &cell, 2).copy(
                &chunk,
                &Placement::dense(&selection, 2),
                &mut out,
            );
        }
        prop_assert_eq!(
            out,
            Plain::of(&selection)
                .elements
                .iter()
                .flat_map(|at| voxel(at, 2))
                .collect::<Vec<_>>()
        );
    }

    #[test]
    fn interleaved_transfers_and_their_pieces_move_the_same_bytes(
        (grid, lattice) in grid(),
        absent in 0..8usize,
    ) {
        let target = Placement::dense(&Selection::of_lattice(&lattice), 2);
        let cells: Vec<_> = grid
            .cells_touching(&lattice)
            .enumerate()
            .filter(|(number, _)| *number != absent)
            .collect();
        let chunk_bytes = 2 * grid.cell.iter().product::<u64>() as usize;
        let chunks: Vec<u8> = (0..(cells.len() + 1) * chunk_bytes)
            .map(|at| (at % 251) as u8)
            .collect();
        let placed = |(number, cell): &(usize, Position)| {
            Placement::chunk(&grid, cell, 2).shifted((number * chunk_bytes) as i64)
        };
        let transfers = || {
            cells
                .iter()
                .filter_map(|cell| placed(cell).transfer(&target))
        };
        let [mut expected, mut copied, mut pieced] =
            [(); 3].map(|()| vec![0xFF; 2 * lattice.count() as usize]);
        transfers().for_each(|transfer| transfer.copy(&chunks, &mut expected));
        for transfer in Transfer::interleave(transfers()) {
            transfer.copy(&chunks, &mut copied);
            let len = transfer.piece_len();
            transfer
                .pieces()
                .into_iter()
                .for_each(|(from, to)| pieced[to..][..len].copy_from_slice(&chunks[from..][..len]));
        }
        prop_assert_eq!((&copied, &pieced), (&expected, &expected));
    }

    #[test]
    fn a_copy_moves_the_shared_voxels_and_no_others(
        from in selection(),
        other in selection(),
        corner in region(3),
        size in proptest::sample::select(vec![1, 2, 4, 8, 16]),
    ) {
        let source = Plain::of(&from).elements;
        let bytes: Vec<u8> = source.iter().flat_map(|at| voxel(at, size)).collect();
        let placement = Placement::dense(&from, size);
        prop_assert_eq!(placement.byte_range(), 0..bytes.len() as u64);
        for to in [
            other,
            Selection::of_region(&corner),
            from.clone(),
            Selection::of_lattice(&from.lattice()),
        ] {
            let value = |at: &Vec<u64>| {
                if source.contains(at) {
                    voxel(at, size)
                } else {
                    vec![0xEE; size]
                }
            };
            let expected: Vec<u8> = Plain::of(&to).elements.iter().flat_map(value).collect();
            for parts in [
                vec![placement.clone()],
                placement
                    .halves()
                    .map_or(vec![placement.clone()], Vec::from),
            ] {
                let mut out = vec![0xEE; expected.len()];
                parts
                    .iter()
                    .for_each(|part| part.copy(&bytes, &Placement::dense(&to, size), &mut out));
                prop_assert_eq!(&out, &expected);
            }
        }
    }
}

#[test]
fn counts_that_overflow_never_pass_for_small_ones() {
    assert_eq!(element_count(&[1 << 32, 1 << 32]), None);
    assert_eq!(element_count(&[1 << 32, 1 << 32, 0]), Some(0));
    assert_eq!(Selection::whole(&[1 << 32, 1 << 32]).count(), u64::MAX);
    let grid = Grid::new(&[i64::MAX as u64], &[1 << 31]);
    assert_eq!(grid.region(&[(1 << 32) - 1]).count(), (1 << 31) - 1);
}
