//! Choosing how a reader's layer is kept, so that each of its chunks is decoded once.
//!
//! | The layer fits | It is kept |
//! |---|---|
//! | in memory | whole. Chunks with short rows are joined into *strips*, whose rows can be lent |
//! | on the disk | whole and spilled, plane after plane, so that a plane is one read of the file |
//! | in neither | as *bands* of as many planes as fit. A chunk is then decoded once for each band |
//!
//! Planes that cut across the chunks' rows would take each voxel from a cache line of its own, so
//! their blocks are transposed.

use super::Room;
use super::track::{SAMPLES, Step, Track};
use crate::index::Region;
use crate::volume::cache::{BlockOrder, Form, bookkeeping_bytes};
use crate::volume::reading::sizes::{MOST_JOINED, Sizes};

/// The room that a track's layer takes, and that other tracks leave to it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Claim {
    pub(super) memory: u64,
    pub(super) disk: u64,
    /// Of one plane of the layer's chunks.
    pub(super) plane_bytes: u64,
    /// It gets only a share of what the others leave.
    is_shared: bool,
}

pub(super) struct Keeping {
    pub(super) form: Form,
    pub(super) lanes: u64,
    pub(super) claim: Claim,
    /// What is left for this reader's prefetch, in the place where its blocks go.
    pub(super) spare: u64,
    /// Memory that no layer needs.
    pub(super) free_memory: u64,
    /// Not even one plane fits.
    pub(super) overflows: bool,
}

impl Keeping {
    pub(super) fn is_whole_in_memory(&self) -> bool {
        !self.form.order.on_disk && self.form.depth.is_none()
    }
}

/// The size of what a reader will come back to.
struct Layer {
    chunks: u64,
    depth: u64,
    plane_bytes: u64,
    bookkeeping: u64,
    /// The reader takes most of its footprint, and not scattered parts of it.
    is_dense: bool,
    /// What is read at once or in order, flat.
    part: Region,
}

impl Layer {
    fn of(sizes: &Sizes, step: &Step, track: &Track) -> Self {
        let footprint = track.footprint();
        let is_whole = track.expects_whole_plane(step);
        let is_dense = is_whole || track.asked >= step.voxels_in(&footprint) / 2;
        let mut chunks = sizes.grid.count_touching(&step.plane);
        if !is_whole {
            chunks = chunks.min(sizes.grid.cells_of(&footprint).count());
        }
        if !is_dense {
            chunks = chunks.min(track.chunks_touched());
        }
        let depth = sizes.grid.cell[step.axis];
        Self {
            chunks,
            depth,
            plane_bytes: chunks.saturating_mul(sizes.chunk_bytes / depth).max(1),
            bookkeeping: chunks.saturating_mul(bookkeeping_bytes(1, 1)),
            is_dense,
            part: if track.reads_whole_planes {
                step.plane.bounds()
            } else {
                step.part.clone()
            },
        }
    }

    fn bytes(&self, depth: u64) -> u64 {
        self.plane_bytes.saturating_mul(depth)
    }
}

/// What is left of `room` beside the claims of `tracks`.
fn left_by<'a>(mut room: Room, tracks: impl IntoIterator<Item = &'a Track>) -> Room {
    for track in tracks {
        room.memory = room.memory.saturating_sub(track.claim.memory);
        room.disk = room.disk.saturating_sub(track.claim.disk);
    }
    room
}

pub(super) fn choose(
    sizes: &Sizes,
    room: Room,
    step: &Step,
    track: &Track,
    others: &[Track],
) -> Keeping {
    let margin = sizes.cache_bytes / 32;
    let room = Room {
        memory: room.memory.saturating_sub(sizes.work_bytes + margin),
        disk: room.disk - room.disk / 32,
    };
    let free = left_by(room, others);
    let layer = Layer::of(sizes, step, track);
    let padding = layer.chunks.saturating_mul(sizes.chunk_padding);
    let overhead = layer.bookkeeping.saturating_add(padding);
    let whole_bytes = layer.bytes(layer.depth).saturating_add(overhead);
    // A layer that is in memory stays there, though the room may have shrunk a little.
    let was_in_memory = track.claim.memory > 0 && !track.claim.is_shared;
    let slack = if was_in_memory { margin } else { 0 };

    let (mut depth, mut is_shared, mut overflows) = (layer.depth, false, false);
    let on_disk;
    if whole_bytes <= free.memory + slack || layer.chunks <= 1 {
        on_disk = neighbours_need_spill(sizes, step, free.memory, room.disk);
    } else if layer.bytes(depth) <= free.disk {
        on_disk = true;
    } else {
        let share = share_of(room, others);
        let mut in_memory = share.memory.saturating_sub(layer.bookkeeping) / layer.plane_bytes;
        let spilled = share.disk / layer.plane_bytes;
        // Bands are joined, and so have little padding. A whole layer may not be.
        if whole_bytes > share.memory {
            in_memory = in_memory.min(layer.depth - 1);
        }
        on_disk = in_memory < layer.depth && spilled > in_memory;
        let planes = if on_disk { spilled } else { in_memory };
        // Halved, so that the cut seldom changes when the room does.
        let bands = layer.depth.div_ceil(planes.max(1)).next_power_of_two();
        (depth, is_shared, overflows) = (layer.depth.div_ceil(bands), true, planes == 0);
    }

    let claim = Claim {
        memory: if on_disk {
            0
        } else if depth == layer.depth {
            whole_bytes
        } else {
            layer.bytes(depth).saturating_add(layer.bookkeeping)
        },
        disk: if on_disk { layer.bytes(depth) } else { 0 },
        plane_bytes: layer.plane_bytes,
        is_shared,
    };
    let free_memory = free.memory.saturating_sub(claim.memory);
    let spare = if on_disk {
        free.disk.saturating_sub(claim.disk)
    } else {
        free_memory
    };
    let moving = others.iter().filter(|other| other.direction != 0).count() as u64;
    let band = (depth < layer.depth).then_some(depth);
    let (form, lanes) = form(sizes, step, &layer, on_disk, band, free_memory);
    Keeping {
        form,
        lanes,
        claim,
        spare: spare / (moving + 1),
        free_memory,
        overflows,
    }
}

/// The room for a layer that does not fit whole. Thinner bands cost decodes, so they make way only
/// for readers that have moved.
fn share_of(room: Room, others: &[Track]) -> Room {
    let moving = others.iter().filter(|other| other.direction != 0);
    let sharers = moving.clone().filter(|other| other.claim.is_shared).count() as u64 + 1;
    let left = left_by(room, moving.filter(|other| !other.claim.is_shared));
    Room {
        memory: left.memory / sharers.next_power_of_two(),
        disk: left.disk / sharers.next_power_of_two(),
    }
}

/// Whether the file is a tile that takes a small part of many chunks. The next tiles need the same
/// chunks, and would find them evicted from memory.
fn neighbours_need_spill(sizes: &Sizes, step: &Step, memory: u64, disk: u64) -> bool {
    let grid = &sizes.grid;
    let is_narrow = |axis: usize| {
        let run = step.plane.0[axis];
        run.len > SAMPLES && 2 * (run.end() - run.start) <= grid.cell[axis].min(grid.shape[axis])
    };
    if step.is_slice || !(0..grid.cell.len()).any(is_narrow) {
        return false;
    }
    let chunks = grid.count_touching(&step.file.lattice());
    let bytes = chunks.saturating_mul(sizes.chunk_bytes);
    chunks > 1 && memory < bytes && bytes <= disk
}

/// The form of the blocks, and how many of them may be loaded at once.
fn form(
    sizes: &Sizes,
    step: &Step,
    layer: &Layer,
    on_disk: bool,
    depth: Option<u64>,
    free_memory: u64,
) -> (Form, u64) {
    let (grid, axis) = (&sizes.grid, step.axis);
    let row_axis = sizes.row_axis(Some(axis));
    let mut form = sizes.plain_form(row_axis.unwrap_or(axis));
    let is_large =
        layer.is_dense && layer.bytes(layer.depth) >= sizes.tuning.smallest_rearranged_layer;
    let cuts_rows = grid.cell[axis] > SAMPLES
        && grid.cell[axis + 1..].iter().all(|len| *len == 1)
        && grid.cell[..axis].iter().any(|len| *len > 1)
        && !sizes.has_huge_chunks();
    let is_by_plane = on_disk || depth.is_some() || (cuts_rows && is_large);
    if is_by_plane {
        form.depth = depth;
        form.order = BlockOrder {
            slowest: axis,
            is_transposed: cuts_rows,
            on_disk,
        };
    }
    form.needs_same_rows = is_large;
    let Some(row_axis) = row_axis else {
        form.join = 1;
        return (form, sizes.lanes);
    };

    let mut block_bytes = sizes
        .tuning
        .largest_block
        .min(sizes.cache_bytes / 4 / sizes.busy_lanes());
    if on_disk {
        // A block is in memory until it is written, and must not push another reader's layer out.
        block_bytes = block_bytes.min(free_memory / 2 / sizes.busy_lanes());
    }
    let most = (block_bytes / sizes.chunk_bytes).clamp(1, MOST_JOINED);
    // Equal blocks can take over each other's buffers.
    let join = sizes.cells[row_axis].div_ceil(sizes.cells[row_axis].div_ceil(most));
    if join <= form.join
        || !(is_by_plane || (is_large && strips_pay(sizes, step, layer, row_axis, join)))
    {
        return (form, sizes.lanes);
    }
    form.join = join;
    let mut lanes = sizes.lanes;
    if on_disk {
        lanes = lanes.min(free_memory / 2 / (join * sizes.chunk_bytes));
    }
    (form, lanes)
}

/// Joining costs the decoders a copy. It pays if the reader can then lend rows that it would have had
/// to gather by itself. A remote store needs its chunks fetched side by side instead.
fn strips_pay(sizes: &Sizes, step: &Step, layer: &Layer, row_axis: usize, join: u64) -> bool {
    let (grid, file) = (&sizes.grid, step.file);
    let row_bytes = grid.cell[row_axis..].iter().product::<u64>() * sizes.item_size;
    let is_lent = |chunks: u64| chunks * row_bytes >= sizes.tuning.shortest_lent_row;
    let joined = grid.cells_of(&layer.part).shape()[row_axis].min(join);
    !sizes.is_remote
        && file.axes().iter().flatten().is_sorted()
        && file.spans()[row_axis..].iter().all(|span| span.step == 1)
        && !is_lent(1)
        && (is_lent(joined) || joined == sizes.cells[row_axis])
}
