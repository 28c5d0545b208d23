//! The edits of one chunk, decoded.

use std::ops::Range;

use crate::format::zarr;
use crate::index::{Dtype, Lattice, Placement, fill};

/// Calls `visit` with the bytes of each longest run of voxels in which two buffers differ.
pub(crate) fn for_each_difference(
    old: &[u8],
    new: &[u8],
    item_size: usize,
    mut visit: impl FnMut(Range<usize>),
) {
    // Nearly everything is equal, and whole blocks are compared much faster than voxels.
    let block_len = 256 * item_size;
    let mut run = 0..0;
    for (block, (old, new)) in old.chunks(block_len).zip(new.chunks(block_len)).enumerate() {
        if old == new {
            continue;
        }
        let voxels = old.chunks(item_size).zip(new.chunks(item_size));
        for (number, (old, new)) in voxels.enumerate() {
            if old[0] == new[0] && old == new {
                continue;
            }
            let start = block * block_len + number * item_size;
            if start != run.end {
                if !run.is_empty() {
                    visit(run);
                }
                run = start..start;
            }
            run.end += item_size;
        }
    }
    if !run.is_empty() {
        visit(run);
    }
}

/// A chunk of values followed by a chunk of mask, in the same type. The mask is 1 where a voxel is
/// edited. Elsewhere both are 0, which compresses to almost nothing.
pub(crate) struct ChunkEdits {
    pub(super) bytes: Vec<u8>,
    dtype: Dtype,
}

impl ChunkEdits {
    pub(super) fn none(chunk_bytes: usize, dtype: Dtype) -> Self {
        let bytes = vec![0; 2 * chunk_bytes];
        Self { bytes, dtype }
    }

    fn chunk_bytes(&self) -> usize {
        self.bytes.len() / 2
    }

    pub(crate) fn values(&self) -> &[u8] {
        &self.bytes[..self.chunk_bytes()]
    }

    pub(crate) fn mask(&self) -> &[u8] {
        &self.bytes[self.chunk_bytes()..]
    }

    fn values_and_mask(&mut self) -> (&mut [u8], &mut [u8]) {
        let len = self.chunk_bytes();
        self.bytes.split_at_mut(len)
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self.mask() == *vec![0; self.chunk_bytes()]
    }

    /// Calls `visit` with the bytes of each run of edited voxels.
    pub(crate) fn for_each_run(&self, visit: impl FnMut(Range<usize>)) {
        let zeros = vec![0; self.chunk_bytes()];
        for_each_difference(&zeros, self.mask(), self.dtype.size(), visit);
    }

    /// How many voxels are edited.
    pub(crate) fn count(&self) -> u64 {
        let mut bytes = 0;
        self.for_each_run(|run| bytes += run.len());
        (bytes / self.dtype.size()) as u64
    }

    pub(crate) fn lay_over(&self, voxels: &mut [u8]) {
        self.for_each_run(|run| voxels[run.clone()].copy_from_slice(&self.values()[run]));
    }

    /// Adds the voxels in which `new` differs from `shown`.
    ///
    /// A voxel that gets the original's value back stays edited. `edits apply` may be putting its
    /// earlier value into the original at this moment, and that must not show through.
    pub(super) fn add_differences(&mut self, shown: &[u8], new: &[u8]) {
        let one = zarr::one(self.dtype);
        let (values, mask) = self.values_and_mask();
        for_each_difference(shown, new, one.len(), |run| {
            values[run.clone()].copy_from_slice(&new[run.clone()]);
            fill(&mut mask[run], &one);
        });
    }

    /// Makes every voxel that `placement` has an edit.
    pub(super) fn add_all(&mut self, placement: &Placement, new: &[u8]) {
        let one = zarr::one(self.dtype);
        let (values, mask) = self.values_and_mask();
        placement.copy(new, placement, values);
        placement.fill(placement.lattice(), &one, mask);
    }

    /// Takes back the edits within `part`. `placement` says where the chunk's voxels lie.
    pub(crate) fn remove(&mut self, placement: &Placement, part: &Lattice) {
        let zero = vec![0; self.dtype.size()];
        let (values, mask) = self.values_and_mask();
        placement.fill(part, &zero, values);
        placement.fill(part, &zero, mask);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_whole_voxels_and_join_across_blocks() {
        let (old, mut new) = (vec![0; 2000], vec![0; 2000]);
        for byte in [1, 510, 513, 514, 1999] {
            new[byte] = 1;
        }
        let mut runs = Vec::new();
        for_each_difference(&old, &new, 2, |run| runs.push(run));
        assert_eq!(runs, [0..2, 510..516, 1998..2000]);
    }

    #[test]
    fn a_voxel_set_to_zero_hides_the_original() {
        let mut edits = ChunkEdits::none(4, Dtype::U8);
        edits.add_differences(&[5, 5, 5, 5], &[5, 0, 7, 5]);
        edits.add_differences(&[5, 0, 7, 5], &[5, 0, 5, 5]);
        let mut later = [9; 4];
        edits.lay_over(&mut later);
        assert_eq!((later, edits.count()), ([9, 0, 5, 9], 2));
    }
}
