//! Choosing the shapes of chunks, shards and pyramid levels.

use super::{Axis, Position, element_count};

const CHUNK_BYTES: u64 = 1 << 20;
const SHARD_BYTES: u64 = 256 << 20;
/// Smaller arrays make few enough files without shards.
const SHARDED_FROM_BYTES: u64 = 4 << 30;

fn bytes(shape: &[u64], item_size: usize) -> u64 {
    element_count(shape)
        .unwrap_or(u64::MAX)
        .saturating_mul(item_size as u64)
}

/// The numbers of the axes named `z`, `y` and `x`, or else of the last three.
pub(crate) fn spatial_axes(axes: &[Axis]) -> Vec<usize> {
    let named: Vec<_> = (0..axes.len())
        .filter(|&axis| matches!(&*axes[axis].name, "z" | "y" | "x"))
        .collect();
    if named.is_empty() {
        (axes.len().saturating_sub(3)..axes.len()).collect()
    } else {
        named
    }
}

/// A voxel's edges in one unit. Unless all spatial ones are known, it counts as a cube.
fn voxel_edges(axes: &[Axis]) -> Vec<f64> {
    let edge = |axis: &Axis| {
        let scale = axis.scale.as_ref()?;
        Some(
            scale
                .length_unit()
                .map_or(scale.step, |unit| {
                    unit.convert(scale.step, super::Unit::Nanometer)
                })
                .abs(),
        )
    };
    let known = spatial_axes(axes)
        .iter()
        .all(|&axis| axes[axis].scale.is_some());
    axes.iter()
        .map(|axis| edge(axis).filter(|_| known).unwrap_or(1.0))
        .collect()
}

/// A chunk of up to 1 MiB that is about a cube in the world, and one position along other axes.
pub(crate) fn choose_chunk(shape: &[u64], axes: &[Axis], item_size: usize) -> Position {
    let (spatial, edges) = (spatial_axes(axes), voxel_edges(axes));
    let mut chunk: Position = shape.iter().map(|_| 1).collect();
    while bytes(&chunk, item_size) < CHUNK_BYTES {
        let extent = |axis: &usize| chunk[*axis] as f64 * edges[*axis];
        let growing = spatial
            .iter()
            .rev()
            .copied()
            .filter(|&axis| chunk[axis] < shape[axis]);
        let Some(shortest) = growing.min_by(|a, b| extent(a).total_cmp(&extent(b))) else {
            break;
        };
        chunk[shortest] *= 2;
    }
    chunk
}

/// The shard of a large array. It grows across the sections before it grows through them, so that
/// few sections complete it.
pub(crate) fn choose_shard(
    shape: &[u64],
    axes: &[Axis],
    chunk: &[u64],
    item_size: usize,
) -> Option<Position> {
    if bytes(shape, item_size) <= SHARDED_FROM_BYTES {
        return None;
    }
    let mut shard: Position = chunk.into();
    while bytes(&shard, item_size) < SHARD_BYTES {
        let growing = (0..shape.len())
            .rev()
            .filter(|&axis| shard[axis] < shape[axis]);
        let next = growing.min_by_key(|&axis| {
            if matches!(&*axes[axis].name, "y" | "x") {
                shard[axis]
            } else {
                u64::MAX
            }
        });
        shard[next?] *= 2;
    }
    Some(shard)
}

/// The factors from a level to the next, or `None` once a chunk holds it. An axis is halved unless
/// that takes the voxel further from a cube.
pub(crate) fn choose_halving(shape: &[u64], axes: &[Axis], chunk: &[u64]) -> Option<Position> {
    let edges = voxel_edges(axes);
    // Two voxels either side of the world's origin never merge.
    let mut spatial = spatial_axes(axes);
    spatial.retain(|&axis| shape[axis] > 2 || (shape[axis] == 2 && axes[axis].voxel_offset != -1));
    if spatial.iter().all(|&axis| shape[axis] <= chunk[axis]) {
        return None;
    }
    let finest = spatial
        .iter()
        .map(|&axis| edges[axis])
        .fold(f64::INFINITY, f64::min);
    let is_halved =
        |axis| spatial.contains(&axis) && edges[axis] <= finest * std::f64::consts::SQRT_2;
    Some(
        (0..shape.len())
            .map(|axis| if is_halved(axis) { 2 } else { 1 })
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::index::Scale;

    fn axes(edges: [f64; 3]) -> Vec<Axis> {
        let scale = |step| {
            Some(Scale {
                step,
                centre: 0.0,
                unit: Some("nm".into()),
                from_corner: false,
            })
        };
        Axis::defaults(3)
            .into_iter()
            .zip(edges)
            .map(|(axis, step)| Axis {
                scale: scale(step),
                ..axis
            })
            .collect()
    }

    #[test]
    fn chunks_follow_the_voxel() {
        assert_eq!(
            choose_chunk(&[999; 3], &axes([8.0; 3]), 4)[..],
            [64, 64, 64]
        );
        assert_eq!(
            choose_chunk(&[999; 3], &axes([32.0, 4.0, 4.0]), 1)[..],
            [16, 256, 256]
        );
        assert_eq!(
            choose_chunk(&[3, 5, 9, 7], &Axis::defaults(4), 1)[..],
            [1, 8, 16, 8]
        );
    }

    #[test]
    fn only_large_arrays_get_shards() {
        let shard = |len| choose_shard(&[len; 3], &axes([1.0; 3]), &[64, 128, 128], 1);
        assert_eq!(shard(1000), None);
        assert_eq!(shard(10_000).unwrap()[..], [64, 2048, 2048]);
    }

    #[test]
    fn halving_makes_voxels_cubes_and_ends() {
        let halving = |shape: [u64; 3], edges| {
            choose_halving(&shape, &axes(edges), &[8; 3]).map(|f| f.to_vec())
        };
        assert_eq!(halving([99; 3], [40.0, 8.0, 8.0]), Some(vec![1, 2, 2]));
        assert_eq!(halving([99; 3], [40.0, 32.0, 32.0]), Some(vec![2, 2, 2]));
        assert_eq!(halving([99, 1, 1], [40.0, 8.0, 8.0]), Some(vec![2, 1, 1]));
        assert_eq!(halving([8; 3], [1.0; 3]), None);
    }
}
