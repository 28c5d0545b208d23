//! The shared indexer: all geometry, and no I/O.
//!
//! A [`Region`] is a box and a [`Lattice`] a box with steps. A [`Selection`] adds order: it says
//! which voxel of a dataset each element of a result is. A [`Placement`] says where the voxels of a
//! lattice lie in a buffer, so any two buffers can exchange the voxels that they share.
//!
//! A [`Grid`] cuts a dataset into chunks or shards, and a [`Tiling`] cuts a view into files. Both
//! call their pieces *cells*. All lists have the slowest axis first, which is *C order*.

mod channel;
mod chunking;
mod dtype;
mod grid;
mod lattice;
mod placement;
mod processor;
mod region;
mod schedule;
mod selection;
mod sieve;
mod span;
#[cfg(test)]
mod tests;
mod tiles;
mod transfer;
mod world;

pub(crate) use channel::Channel;
pub(crate) use chunking::{choose_chunk, choose_halving, choose_shard, spatial_axes};
pub(crate) use dtype::Dtype;
pub(crate) use grid::Grid;
pub(crate) use lattice::{Lattice, Run, gcd};
pub(crate) use placement::{Placement, fill};
pub(crate) use processor::CACHE_LINE;
pub(crate) use region::{Position, Region, element_count, flat_range_to_regions};
pub(crate) use schedule::Parts;
pub(crate) use selection::{Index, Selection};
pub(crate) use sieve::{Sieve, partition_point};
pub(crate) use span::Span;
pub(crate) use tiles::{Cut, Tiling};
pub(crate) use transfer::Transfer;
pub(crate) use world::{Axis, Scale, Unit};
