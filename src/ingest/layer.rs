//! A further image in a Zarr or N5 store. It takes what it can from the image that is there, as the
//! layers of a WKW dataset do.

use std::sync::Arc;

use super::design::Design;
use super::images::own_image;
use crate::error::{Result, fail};
use crate::format::create::{Format, Layers, NewImage};
use crate::format::{Array, Node, Source};
use crate::storage::{Storage, join};

pub(super) struct Layer {
    pub(super) key: String,
    is_ome_label: bool,
    /// The store's own image.
    host: Option<Arc<dyn Array>>,
}

impl Layer {
    /// The layer `name` of the store at `root`, which need not have it yet.
    pub(super) fn of(
        storage: &Arc<dyn Storage>,
        root: &str,
        format: Format,
        name: &str,
        labels: bool,
    ) -> Result<Self> {
        let source = Source::at(storage.clone(), root.to_owned());
        let address = storage.address(root);
        let Layers::Groups(layer_key) = format.layers else {
            fail!(
                Usage,
                "{address}: a {0} store is one layer; leave --layer out, and give a new DEST \
                 beside it with --format {0}",
                format.name()
            );
        };
        if matches!(source.node("")?, Some(Node::Array(_))) {
            fail!(
                Invalid,
                "{address}: it is a dataset, which has no layers; give the group above it as DEST"
            );
        }
        let is_level = name
            .strip_prefix('s')
            .unwrap_or(name)
            .parse::<u64>()
            .is_ok();
        if name == "labels" || is_level {
            fail!(
                Usage,
                "{} keeps the name {name} for a part of an image; choose another --layer",
                format.name()
            );
        }
        let key = layer_key(&**storage, root, name, labels)?;
        Ok(Self {
            is_ome_label: key != join(root, name),
            key,
            host: own_image(&source)?,
        })
    }

    /// Makes `image` fit this place.
    pub(super) fn adapt(&self, image: &mut NewImage, design: &Design) -> Result<()> {
        if self.is_ome_label && !"iu".contains(image.dtype.kind()) {
            fail!(
                Usage,
                "the labels of an OME-Zarr image are integers, not {}; give --dtype",
                image.dtype
            );
        }
        self.align(image, design);
        Ok(())
    }

    /// With sections of the same size, `image` takes the host's calibration where it has none, and
    /// its chunks unless `design` gives some. Both then get the same levels, as OME-Zarr's labels
    /// must.
    fn align(&self, image: &mut NewImage, design: &Design) {
        let Some(host) = self.host.as_ref().map(|host| host.description()) else {
            return;
        };
        // The number of each spatial axis in the image, and in the host.
        let mut shared = Vec::new();
        for (own, axis) in image.axes.iter().enumerate() {
            if !matches!(&*axis.name, "z" | "y" | "x") {
                continue;
            }
            let Some(other) = host.axes.iter().position(|it| it.name == axis.name) else {
                return;
            };
            let differs = axis.name != "z" && image.shape[own] != host.shape()[other];
            if differs || image.mag[own] != 1 {
                return;
            }
            shared.push((own, other));
        }
        let takes_scale = shared
            .iter()
            .all(|(own, _)| image.axes[*own].scale.is_none());
        let takes_chunks = !design.gives_chunks();
        let objects = host.object_grid().filter(|objects| *objects != host.grid);
        if takes_chunks {
            image.shard = objects.as_ref().map(|_| image.chunk.clone());
        }
        for (own, other) in shared {
            if takes_scale {
                image.axes[own].scale.clone_from(&host.axes[other].scale);
            }
            if takes_chunks {
                image.chunk[own] = host.grid.cell[other];
                if let (Some(shard), Some(objects)) = (&mut image.shard, &objects) {
                    shard[own] = objects.cell[other];
                }
            }
        }
    }
}
