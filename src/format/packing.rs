//! How formats lay chunks out: clipped at the edge, with channels interleaved, in Morton order.

use std::borrow::Cow;

use crate::error::Result;
use crate::index::{Grid, Placement, Position};

fn dense(shape: &[u64], item_size: usize) -> Placement {
    let first: Position = shape.iter().map(|_| 0).collect();
    Placement::chunk(&Grid::new(shape, shape), &first, item_size)
}

/// Fills `voxels`, of shape `cell`, from a chunk that is stored with the smaller or equal shape
/// `stored`. `decode` is handed a buffer of that shape, which is `voxels` itself where possible.
pub(super) fn decode_clipped(
    stored: &[u64],
    cell: &[u64],
    item_size: usize,
    voxels: &mut [u8],
    decode: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let len = stored.iter().product::<u64>() as usize * item_size;
    if stored.get(1..) == cell.get(1..) || len == 0 {
        voxels[len..].fill(0);
        return decode(&mut voxels[..len]);
    }
    let mut clipped = vec![0; len];
    decode(&mut clipped)?;
    voxels.fill(0);
    dense(stored, item_size).copy(&clipped, &dense(cell, item_size), voxels);
    Ok(())
}

/// The corner of shape `stored` of `voxels`, which has shape `cell`.
pub(super) fn clip<'a>(
    stored: &[u64],
    cell: &[u64],
    item_size: usize,
    voxels: &'a [u8],
) -> Cow<'a, [u8]> {
    let len = stored.iter().product::<u64>() as usize * item_size;
    if stored.get(1..) == cell.get(1..) || len == 0 {
        return voxels[..len].into();
    }
    let mut clipped = vec![0; len];
    dense(cell, item_size).copy(voxels, &dense(stored, item_size), &mut clipped);
    clipped.into()
}

/// Fills `planar`, one channel after another, from the interleaved voxels that `decode` gives.
pub(super) fn decode_interleaved(
    channels: usize,
    item_size: usize,
    planar: &mut [u8],
    decode: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    if channels == 1 {
        return decode(planar);
    }
    let mut interleaved = vec![0; planar.len()];
    decode(&mut interleaved)?;
    transpose(&interleaved, channels, item_size, planar);
    Ok(())
}

pub(super) fn interleave(channels: usize, item_size: usize, planar: &[u8]) -> Cow<'_, [u8]> {
    if channels == 1 {
        return planar.into();
    }
    let mut interleaved = vec![0; planar.len()];
    transpose(
        planar,
        planar.len() / item_size / channels,
        item_size,
        &mut interleaved,
    );
    interleaved.into()
}

/// Puts the columns of `matrix`, which is not empty, into `out` one after another.
pub(super) fn transpose(matrix: &[u8], columns: usize, item_size: usize, out: &mut [u8]) {
    fn items<const N: usize>(matrix: &[u8], columns: usize, out: &mut [u8]) {
        let (matrix, out) = (matrix.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        for (column, line) in out.chunks_exact_mut(matrix.len() / columns).enumerate() {
            for (item, row) in line.iter_mut().zip(matrix.chunks_exact(columns)) {
                *item = row[column];
            }
        }
    }
    match item_size {
        1 => items::<1>(matrix, columns, out),
        2 => items::<2>(matrix, columns, out),
        4 => items::<4>(matrix, columns, out),
        _ => items::<8>(matrix, columns, out),
    }
}

/// Interleaves the low `bits[axis]` bits of each coordinate, the last axis lowest. An axis that has
/// run out of bits takes no more room. The bits add up to at most 64.
pub(super) fn morton(position: &[u64], bits: &[u32]) -> u64 {
    let (mut code, mut used) = (0, 0);
    for bit in 0..bits.iter().copied().max().unwrap_or(0) {
        for (coordinate, axis_bits) in position.iter().rev().zip(bits.iter().rev()) {
            if bit < *axis_bits {
                code |= (coordinate >> bit & 1) << used;
                used += 1;
            }
        }
    }
    code
}
