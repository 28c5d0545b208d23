//! Choosing the shapes of chunks, shards and pyramid levels.

use super::{Axis, Position, Unit, element_count};

const CHUNK_BYTES: u64 = 1 << 20;
const SHARD_BYTES: u64 = 256 << 20;
/// Smaller arrays make few enough files without shards.
const SHARDED_FROM_BYTES: u64 = 4 << 30;

fn bytes(shape: &[u64], item_size: usize) -> u64 {
    let count = element_count(shape).unwrap_or(u64::MAX);
    count.saturating_mul(item_size as u64)
}

/// The numbers of the axes named `z`, `y` and `x`, or else of the last three.
pub(crate) fn spatial_axes(axes: &[Axis]) -> Vec<usize> {
    let mut named: Vec<usize> = (0..axes.len()).collect();
    named.retain(|&axis| matches!(&*axes[axis].name, "z" | "y" | "x"));
    if named.is_empty() {
        (axes.len().saturating_sub(3)..axes.len()).collect()
    } else {
        named
    }
}

/// A voxel's edges in one unit. Unless all spatial ones are known, it counts as a cube.
fn voxel_edges(axes: &[Axis]) -> Vec<f64> {
    let mut edges = vec![1.0; axes.len()];
    let is_unknown = |axis: usize| axes[axis].scale.is_none();
    if spatial_axes(axes).into_iter().any(is_unknown) {
        return edges;
    }
    for (edge, axis) in edges.iter_mut().zip(axes) {
        let Some(scale) = &axis.scale else { continue };
        *edge = match scale.length_unit() {
            Some(unit) => unit.convert(scale.step.abs(), Unit::Nanometer),
            None => scale.step.abs(),
        };
    }
    edges
}

/// A chunk of up to 1 MiB that is about a cube in the world, and one position along other axes.
pub(crate) fn choose_chunk(shape: &[u64], axes: &[Axis], item_size: usize) -> Position {
    let edges = voxel_edges(axes);
    let mut chunk: Position = shape.iter().map(|_| 1).collect();
    // Fastest first, so that it wins among equals.
    let mut growing = spatial_axes(axes);
    growing.reverse();
    while bytes(&chunk, item_size) < CHUNK_BYTES {
        growing.retain(|&axis| chunk[axis] < shape[axis]);
        let extent = |axis: usize| chunk[axis] as f64 * edges[axis];
        let by_extent = |a: &&usize, b: &&usize| extent(**a).total_cmp(&extent(**b));
        let Some(&shortest) = growing.iter().min_by(by_extent) else {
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
    let mut growing: Vec<usize> = (0..shape.len()).rev().collect();
    while bytes(&shard, item_size) < SHARD_BYTES {
        growing.retain(|&axis| shard[axis] < shape[axis]);
        let is_in_section = |axis: &&usize| matches!(&*axes[**axis].name, "y" | "x");
        let in_section = growing.iter().filter(is_in_section);
        let shortest = in_section.min_by_key(|&&axis| shard[axis]);
        let next = *shortest.or(growing.first())?;
        shard[next] *= 2;
    }
    Some(shard)
}

/// The factors from a level to the next, or `None` once a chunk holds it. An axis is halved unless
/// that takes the voxel further from a cube.
pub(crate) fn choose_halving(shape: &[u64], axes: &[Axis], chunk: &[u64]) -> Option<Position> {
    let edges = voxel_edges(axes);
    // Levels are aligned to coordinate 0, so the voxels at -1 and 0 stay two at every level.
    let mut spatial = spatial_axes(axes);
    spatial.retain(|&axis| shape[axis] > 2 || (shape[axis] == 2 && axes[axis].voxel_offset != -1));
    if spatial.iter().all(|&axis| shape[axis] <= chunk[axis]) {
        return None;
    }
    let spatial_edges = spatial.iter().map(|&axis| edges[axis]);
    let finest = spatial_edges.fold(f64::INFINITY, f64::min);
    let mut factors: Position = shape.iter().map(|_| 1).collect();
    for axis in spatial {
        if edges[axis] <= finest * std::f64::consts::SQRT_2 {
            factors[axis] = 2;
        }
    }
    Some(factors)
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
