//! Reusing the memory of layers that a sweep has left behind.
//!
//! The kernel takes about as long to hand out fresh pages as a fast codec takes to fill them, and
//! most sweeps never come back. Once a reader does, the volume keeps its layers from then on.

use super::Volume;
use crate::index::Region;

/// Below this, little time is saved and little memory is held.
const SMALLEST_RECYCLED: u64 = 32 << 20;

#[derive(Default)]
pub(super) enum Recycled {
    #[default]
    Nothing,
    Within(Region),
    Regretted,
}

impl Volume {
    /// Notes that `layer` is being read, and drops `spent`, which is as large, from the cache.
    pub(super) fn recycle(&self, layer: &Region, spent: Option<Region>, layer_bytes: u64) {
        let mut recycled = self.recycled.lock();
        if matches!(&*recycled, Recycled::Within(hull) if hull.intersect(layer).is_some()) {
            *recycled = Recycled::Regretted;
        }
        // What was fetched from afar or spilled to disk is too dear to risk.
        let is_cheap = !self.is_remote() && layer_bytes <= self.engine.settings.cache_bytes / 2;
        let Some(spent) = spent.filter(|_| is_cheap && layer_bytes >= SMALLEST_RECYCLED) else {
            return;
        };
        *recycled = match &*recycled {
            Recycled::Nothing => Recycled::Within(spent.clone()),
            Recycled::Within(hull) => Recycled::Within(hull.hull(&spent)),
            Recycled::Regretted => return,
        };
        drop(recycled);
        let chunks = self
            .description()
            .grid
            .cells_touching(&(&spent).into())
            .map(|chunk| (chunk, None))
            .collect();
        self.replace_cached(&spent, chunks);
    }
}
