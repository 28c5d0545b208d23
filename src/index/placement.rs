//! Where voxels lie in a buffer.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::transfer::{Loop, Transfer};
use super::{Grid, Lattice, Run, Selection};

/// The byte position of each voxel of a lattice within some buffer or file.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    lattice: Lattice,
    /// Of the lattice's lowest voxel.
    offset: i64,
    /// Bytes from one voxel of the lattice to the next, per axis. Negative along a flipped axis.
    strides: SmallVec<[i64; 5]>,
    item_size: usize,
}

impl Placement {
    /// The result of `selection` in C order.
    pub(crate) fn dense(selection: &Selection, item_size: usize) -> Self {
        let spans = selection.spans();
        let mut strides = smallvec![0; spans.len()];
        let (mut offset, mut stride) = (0, item_size as i64);
        for &axis in selection.axes().iter().rev().flatten() {
            let len = spans[axis].len as i64;
            strides[axis] = stride * spans[axis].step.signum();
            if spans[axis].step < 0 {
                offset += (len - 1) * stride;
            }
            stride *= len;
        }
        Self {
            lattice: selection.lattice(),
            offset,
            strides,
            item_size,
        }
    }

    /// The dataset's voxels within a decoded chunk, which always has the cell's full shape.
    pub(crate) fn chunk(grid: &Grid, index: &[u64], item_size: usize) -> Self {
        let region = grid.region(index);
        let mut strides = smallvec![0; index.len()];
        let (mut offset, mut stride) = (0, item_size as i64);
        for axis in (0..index.len()).rev() {
            strides[axis] = stride;
            offset += ((region.start[axis] + grid.offset[axis]) % grid.cell[axis]) as i64 * stride;
            stride *= grid.cell[axis] as i64;
        }
        Self {
            lattice: (&region).into(),
            offset,
            strides,
            item_size,
        }
    }

    /// One voxel that stands for every voxel of `lattice`.
    pub(crate) fn constant(lattice: Lattice, item_size: usize) -> Self {
        Self {
            strides: smallvec![0; lattice.0.len()],
            lattice,
            offset: 0,
            item_size,
        }
    }

    pub(crate) fn lattice(&self) -> &Lattice {
        &self.lattice
    }

    /// The same voxels in a buffer that starts `bytes` earlier.
    pub(crate) fn shifted(mut self, bytes: i64) -> Self {
        self.offset += bytes;
        self
    }

    /// Only the voxels that are also in `wanted`.
    pub(crate) fn restrict(&self, wanted: &Lattice) -> Option<Self> {
        Some(self.narrowed(self.lattice.intersect(wanted)?))
    }

    fn narrowed(&self, subset: Lattice) -> Self {
        let (mut offset, mut strides) = (self.offset, SmallVec::new());
        for (axis, &run) in subset.0.iter().enumerate() {
            let (skipped, stride) = self.along(axis, run);
            offset += skipped;
            strides.push(stride);
        }
        Self {
            lattice: subset,
            offset,
            strides,
            item_size: self.item_size,
        }
    }

    /// For `some` of an axis's positions: the bytes from its first position to the first of those,
    /// and the bytes between two of those.
    fn along(&self, axis: usize, some: Run) -> (i64, i64) {
        let (all, stride) = (self.lattice.0[axis], self.strides[axis]);
        let bytes_over = |mut distance: u64| {
            // Dividing is slow, and seldom needed.
            if all.step > 1 {
                distance /= all.step;
            }
            distance as i64 * stride
        };
        let between = if some.len > 1 { some.step } else { 0 };
        (bytes_over(some.start - all.start), bytes_over(between))
    }

    /// The bytes from the first voxel in the buffer to the last.
    pub(crate) fn byte_range(&self) -> Range<u64> {
        let (mut low, mut high) = (self.offset, self.offset);
        for (run, stride) in self.lattice.0.iter().zip(&self.strides) {
            let first_to_last = (run.len as i64 - 1) * stride;
            low += first_to_last.min(0);
            high += first_to_last.max(0);
        }
        low as u64..high as u64 + self.item_size as u64
    }

    /// Cuts this in two across the buffer's slowest axis, unless it is a single voxel.
    pub(crate) fn halves(&self) -> Option<[Self; 2]> {
        let axes = (0..self.strides.len()).filter(|&axis| self.lattice.0[axis].len > 1);
        let axis = axes.max_by_key(|&axis| self.strides[axis].abs())?;
        let (mut low, mut high) = (self.lattice.clone(), self.lattice.clone());
        low.0[axis].len /= 2;
        high.0[axis].start += low.0[axis].len * low.0[axis].step;
        high.0[axis].len -= low.0[axis].len;
        Some([self.narrowed(low), self.narrowed(high)])
    }

    /// How the voxels that two buffers share get from the one laid out as `self` to the other.
    pub(crate) fn transfer(&self, to: &Self) -> Option<Transfer> {
        // This runs for every chunk of every read, so it builds no lattices.
        let (mut from_offset, mut to_offset) = (self.offset as isize, to.offset as isize);
        let mut loops = SmallVec::new();
        for (axis, (ours, theirs)) in self.lattice.0.iter().zip(&to.lattice.0).enumerate() {
            let shared = ours.intersect(*theirs)?;
            let (from_skipped, from_stride) = self.along(axis, shared);
            let (to_skipped, to_stride) = to.along(axis, shared);
            from_offset += from_skipped as isize;
            to_offset += to_skipped as isize;
            if shared.len > 1 {
                loops.push(Loop {
                    count: shared.len as usize,
                    from: from_stride as isize,
                    to: to_stride as isize,
                });
            }
        }
        Some(Transfer::new(from_offset, to_offset, self.item_size, loops))
    }

    /// Copies the voxels that `source`, laid out as `self`, shares with `target`, laid out as `to`.
    pub(crate) fn copy(&self, source: &[u8], to: &Self, target: &mut [u8]) {
        if let Some(transfer) = self.transfer(to) {
            transfer.copy(source, target);
        }
    }

    /// Sets the voxels of `part` in `target`, which is laid out as `self`, to `value`.
    pub(crate) fn fill(&self, part: &Lattice, value: &[u8], target: &mut [u8]) {
        const SHORTEST_ROW: usize = 64;
        let Some(part) = self.restrict(part) else {
            return;
        };
        // A transfer onto itself gives the pieces in which the part is contiguous.
        if let Some(rows) = part.transfer(&part)
            && rows.piece_len() >= SHORTEST_ROW
        {
            for (_, start) in rows.pieces() {
                fill(&mut target[start..][..rows.piece_len()], value);
            }
        } else {
            Self::constant(part.lattice.clone(), self.item_size).copy(value, &part, target);
        }
    }
}

/// Sets every voxel of `target` to `value`.
pub(crate) fn fill(target: &mut [u8], value: &[u8]) {
    if value.iter().all(|byte| *byte == value[0]) {
        target.fill(value[0]);
    } else {
        for voxel in target.chunks_exact_mut(value.len()) {
            voxel.copy_from_slice(value);
        }
    }
}
