//! Moving a stack into an array, a slab at a time. A slab is whole planes, as deep as one stored
//! object, so each object is written once and by one host.

mod planes;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel, sync_channel};

use bytes::Bytes;
use indicatif::ProgressBar;
use parking_lot::Mutex;

use super::reduce::{Method, Reduction};
use super::stack::Stack;
use super::work::{Resources, buffer, progress_bar};
use crate::error::Result;
use crate::format::{Array, Description};
use crate::index::{Grid, Position, Region, Selection};
use crate::volume::{Patch, fan_out};
use planes::{Room, Sheet};

/// Where a stack goes in an array. Regions here have the array's axes in the order of `order`.
pub(super) struct Transfer<'a> {
    stack: &'a Stack,
    channel: Option<u64>,
    array: Arc<dyn Array>,
    /// The array's axes as a slab holds them: those that count planes, then those of a plane.
    order: Vec<usize>,
    /// Of those axes.
    names: Vec<String>,
    page_rank: usize,
    /// Where the padded stack lies before it is reduced.
    placed: Region,
    reduction: Reduction,
    /// Its cells are the slabs.
    grid: Grid,
    /// What the stack becomes.
    written: Region,
    pub(super) tracks_ids: bool,
}

/// A decoded slab. `memory` shares the patch's voxels, so that the next slab can reuse them.
struct Slab {
    number: u64,
    patch: Patch,
    memory: Option<Bytes>,
    largest_id: u64,
}

impl<'a> Transfer<'a> {
    /// `placed` and `factors` have the array's axes in its own order.
    pub(super) fn new(
        stack: &'a Stack,
        channel: Option<u64>,
        array: Arc<dyn Array>,
        placed: &Region,
        factors: &[u64],
        method: Method,
    ) -> Self {
        let description = array.description();
        let in_plane = |axis: &usize| {
            stack.axes[stack.page_rank()..]
                .iter()
                .position(|own| own.name == description.axes[*axis].name)
        };
        let mut order: Vec<_> = (0..description.axes.len()).collect();
        order.sort_by_key(in_plane);
        let page_rank = order.iter().filter(|axis| in_plane(axis).is_none()).count();
        let arranged = |list: &[u64]| order.iter().map(|&axis| list[axis]).collect::<Position>();
        let objects = description
            .object_grid()
            .unwrap_or_else(|| description.grid.clone());
        let mut grid = Grid {
            shape: arranged(&objects.shape),
            cell: arranged(&objects.cell),
            offset: arranged(&objects.offset),
        };
        for axis in page_rank..order.len() {
            grid.cell[axis] = grid.shape[axis] + grid.offset[axis];
        }
        let (placed, factors) = (
            Region {
                start: arranged(&placed.start),
                end: arranged(&placed.end),
            },
            arranged(factors),
        );
        let written = Grid::new(&placed.end, &factors).cells_of(&placed);
        let reduction = Reduction {
            method,
            dtype: description.dtype,
            phase: factors.iter().map(|_| 0).collect(),
            factors,
        };
        let tracks_ids = description.tracks_largest_id;
        let names = order
            .iter()
            .map(|&axis| description.axes[axis].name.clone())
            .collect();
        Self {
            stack,
            channel,
            array,
            order,
            names,
            page_rank,
            placed,
            reduction,
            grid,
            written,
            tracks_ids,
        }
    }

    fn description(&self) -> &Description {
        self.array.description()
    }

    pub(super) fn slab_count(&self) -> u64 {
        self.grid.cells_of(&self.written).count()
    }

    fn slab(&self, number: u64) -> Region {
        let cell = self
            .grid
            .region(&self.grid.cells_of(&self.written).nth(number));
        cell.intersect(&self.written).unwrap_or(cell)
    }

    fn bytes(&self, region: &Region) -> u64 {
        region
            .count()
            .saturating_mul(self.description().dtype.size() as u64)
    }

    fn planes(&self, region: &Region) -> impl Iterator<Item = Region> + use<> {
        let (mut firsts, page_rank, end) = (region.clone(), self.page_rank, region.end.clone());
        (page_rank..region.rank()).for_each(|axis| firsts.end[axis] = firsts.start[axis] + 1);
        firsts.positions().map(move |start| {
            Region::from_ranges((0..start.len()).map(|axis| {
                start[axis]..if axis < page_rank {
                    start[axis] + 1
                } else {
                    end[axis]
                }
            }))
        })
    }

    /// The file and plane that make up one plane of `placed`.
    fn locate(&self, plane: &Region) -> (usize, u64) {
        let position = |name: &str| match self.names.iter().position(|own| own == name) {
            Some(axis) => plane.start[axis] - self.placed.start[axis],
            None => self.channel.filter(|_| name == "c").unwrap_or(0),
        };
        let page: Position = self.stack.axes[..self.stack.page_rank()]
            .iter()
            .map(|axis| position(&axis.name))
            .collect();
        self.stack.locate(&page)
    }

    /// Differs once a file of the slab is replaced.
    pub(super) fn stamp(&self, number: u64) -> u32 {
        let planes = self.planes(&self.reduction.source_of(&self.slab(number), &self.placed));
        self.stack.stamp(planes.map(|plane| self.locate(&plane).0))
    }

    /// Stores these slabs, decoding each while the one before is encoded. `stored` gets the number
    /// and the largest id of each.
    pub(super) fn run(
        &self,
        slabs: &[u64],
        resources: &Resources,
        stored: impl Fn(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let volume = resources.volume(self.array.clone());
        // Each byte counts half when it is decoded and half when it is stored.
        let progress = progress_bar(
            slabs
                .iter()
                .map(|&number| self.bytes(&self.slab(number)))
                .sum(),
        );
        std::thread::scope(|scope| {
            let (decoded, to_store) = sync_channel(0);
            let (used, spare) = channel();
            let progress = &progress;
            scope.spawn(move || {
                for &number in slabs {
                    let slab = self.decode_slab(number, &spare, resources, progress);
                    let has_failed = slab.is_err();
                    if decoded.send(slab).is_err() || has_failed {
                        break;
                    }
                }
            });
            // The next slab is taken only when this one's memory is free for the one after it.
            to_store.into_iter().try_for_each(|slab: Result<Slab>| {
                let Slab {
                    number,
                    patch,
                    memory,
                    largest_id,
                } = slab?;
                volume.store(&[patch])?;
                memory
                    .into_iter()
                    .for_each(|memory| drop(used.send(memory)));
                progress.inc(self.bytes(&self.slab(number)) / 2);
                stored(number, largest_id)
            })
        })
    }

    fn decode_slab(
        &self,
        number: u64,
        spare: &Receiver<Bytes>,
        resources: &Resources,
        progress: &ProgressBar,
    ) -> Result<Slab> {
        let region = self.slab(number);
        let planes: Vec<_> = self.planes(&region).enumerate().collect();
        let (slab_bytes, plane_bytes) = (self.bytes(&region), self.bytes(&planes[0].1));
        let section_bytes = Region::whole(&self.stack.shape[self.stack.page_rank()..])
            .count()
            .saturating_mul(self.stack.dtype.size() as u64);
        let sources = self.bytes(&self.reduction.source_of(&planes[0].1, &self.placed));
        let threads = resources.threads(section_bytes.saturating_add(sources).saturating_mul(2));
        let decode = |plane: &Region, room: Room| {
            let mut sheet = Sheet::new(
                room,
                resources,
                self.tracks_ids.then_some(self.description().dtype),
            );
            self.decode_plane(plane, &mut sheet)?;
            progress.inc(plane_bytes / 2);
            Ok(sheet.largest_id)
        };
        let mut ranges = vec![0..0; self.order.len()];
        self.order
            .iter()
            .enumerate()
            .for_each(|(own, &axis)| ranges[axis] = region.start[own]..region.end[own]);
        let selection = Selection::of_region(&Region::from_ranges(ranges)).transpose(&self.order);

        let spare = spare
            .try_recv()
            .ok()
            .and_then(|used| used.try_into_mut().ok());
        let (ids, patch, memory): (Vec<Result<u64>>, _, _) = if slab_bytes <= resources.quarter() {
            let mut voxels = match spare.filter(|spare| spare.len() as u64 == slab_bytes) {
                Some(spare) => Vec::from(spare),
                None => buffer(slab_bytes)?,
            };
            let slots: Vec<_> = voxels
                .chunks_exact_mut(plane_bytes as usize)
                .map(Mutex::new)
                .collect();
            let ids = fan_out(threads, &planes, |(number, plane)| {
                decode(plane, Room::Memory(&mut slots[*number].lock()))
            });
            let voxels = Bytes::from(voxels);
            (
                ids,
                Patch::in_memory(selection, voxels.clone()),
                Some(voxels),
            )
        } else {
            drop(spare);
            let file = resources.spill_file()?;
            let ids = fan_out(threads, &planes, |(number, plane)| {
                decode(plane, Room::Spill(&file, *number as u64 * plane_bytes))
            });
            (ids, Patch::in_file(selection, file, 0), None)
        };
        let largest_id = ids
            .into_iter()
            .try_fold(0, |largest, id| id.map(|id| id.max(largest)))?;
        Ok(Slab {
            number,
            patch,
            memory,
            largest_id,
        })
    }
}
