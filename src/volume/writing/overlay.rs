//! The pending voxels that one read has to lay over those of the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Patch;
use super::commit::Piece;
use crate::error::Result;
use crate::index::{Lattice, Placement};

/// Patches, oldest first, each with the parts of it that count.
///
/// A patch counts only within the objects that still wait for it. Elsewhere the store may already
/// hold something newer.
#[derive(Default)]
pub(in crate::volume) struct Overlay(BTreeMap<(u64, usize), (Arc<Patch>, Vec<Lattice>)>);

impl Overlay {
    /// Adds what the `pieces` of one object, oldest first, write of `wanted`. No voxel may be in
    /// the `wanted` of two calls.
    pub(super) fn add(&mut self, pieces: &[Piece], wanted: &Lattice) {
        for piece in pieces.iter().rev() {
            let Some(part) = piece.patch().lattice.intersect(wanted) else {
                continue;
            };
            let hides_older = part.count() == wanted.count();
            let (_, parts) = self
                .0
                .entry((piece.commit.time, piece.patch))
                .or_insert_with(|| (piece.patch().clone(), Vec::new()));
            parts.push(part);
            if hides_older {
                break;
            }
        }
    }

    pub(in crate::volume) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether one patch gives all of `wanted`, so that the store need not be read for it.
    pub(in crate::volume) fn covers(&self, wanted: &Lattice) -> bool {
        self.0.values().any(|(patch, parts)| {
            let shared = parts.iter().filter_map(|part| part.intersect(wanted));
            patch.lattice.contains(wanted)
                && shared.map(|shared| shared.count()).sum::<u64>() == wanted.count()
        })
    }

    pub(in crate::volume) fn apply(
        &self,
        item_size: usize,
        target: &Placement,
        out: &mut [u8],
    ) -> Result<()> {
        for (patch, parts) in self.0.values() {
            let targets: Vec<Placement> = parts
                .iter()
                .filter_map(|part| target.restrict(part))
                .collect();
            patch.visit(target.lattice(), item_size, &mut |source, values| {
                for target in &targets {
                    source.copy(values, target, out);
                }
            })?;
        }
        Ok(())
    }
}
