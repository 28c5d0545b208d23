//! The metadata of multiscale images: new ones, and further or larger levels of existing ones.
//! Nothing here writes; the caller is handed [`Documents`].
//!
//! What differs between formats is in their [`Creator`]s, in the `create` module of each.

mod documents;
mod format;

use std::sync::Arc;

use serde_json::Value;

use super::metadata::parent;
use super::{Array, zarr};
use crate::error::{Result, error, fail};
use crate::index::{Axis, Channel, Dtype, Position, Unit};
use crate::storage::join;
pub(crate) use documents::Documents;
pub(crate) use format::{Creator, Format, Grouping, Layers};

pub(crate) use super::webknossos::create::{layer_names, raise_largest_id};

/// Below the root of an image, from the start of an import.
pub(crate) const IMPORT_RECORD: &str = ".slicefs/import/record.json";

/// One of [`Creator::codecs`].
#[derive(Clone, Debug)]
pub(crate) struct Codec {
    pub(crate) name: &'static str,
    pub(crate) level: i32,
}

/// An image of one level that suits its format. Lists are slowest axis first.
#[derive(Clone, Debug)]
pub(crate) struct NewImage {
    pub(crate) format: Format,
    /// Before `mag` is applied, as are `axes`.
    pub(crate) shape: Position,
    pub(crate) axes: Vec<Axis>,
    /// The factors by which the stored level is coarser.
    pub(crate) mag: Position,
    pub(crate) dtype: Dtype,
    /// As Zarr spells it. The other formats have only 0.
    pub(crate) fill: Value,
    pub(crate) chunk: Position,
    /// A Zarr 3 shard or a WKW cube, in voxels.
    pub(crate) shard: Option<Position>,
    pub(crate) codec: Codec,
    pub(crate) is_labels: bool,
    /// The WKW layer.
    pub(crate) layer: String,
    /// Follow cellmap-data, whose finest level is `s0`.
    pub(crate) is_class: bool,
    /// Empty, or one for each channel. Only OME-Zarr stores them.
    pub(crate) channels: Vec<Channel>,
    /// One of [`Creator::ome_versions`], if the user chose it.
    pub(crate) ome_version: Option<&'static str>,
}

impl NewImage {
    /// Adds the image at `root`, and gives the key of its level.
    pub(crate) fn describe(&self, documents: &mut Documents, root: &str) -> Result<String> {
        (self.format.describe)(self, documents, root)
    }

    pub(crate) fn level_shape(&self) -> Position {
        coarser_shape(&self.shape, &self.axes, &self.mag)
    }

    /// The stored level's voxel size and first centre along each axis; 1 and 0 where unknown.
    pub(super) fn placement(&self) -> (Vec<f64>, Vec<f64>) {
        let place = |(axis, &factor): (&Axis, &u64)| {
            let (step, centre) = axis
                .scale
                .as_ref()
                .map_or((1.0, 0.0), |scale| (scale.step, scale.centre));
            coarser_placement(step, centre, factor)
        };
        self.axes.iter().zip(&self.mag).map(place).unzip()
    }

    pub(super) fn channel_count(&self) -> u64 {
        if self.shape.len() == 4 {
            self.shape[0]
        } else {
            1
        }
    }

    /// The voxel size before `mag`, in nanometres. Formats that need one get 1 where it is unknown.
    pub(super) fn nanometres(&self) -> Vec<f64> {
        let edge = |axis: &Axis| {
            let Some(scale) = &axis.scale else { return 1.0 };
            scale
                .length_unit()
                .map_or(scale.step, |unit| unit.convert(scale.step, Unit::Nanometer))
        };
        self.axes.iter().map(edge).collect()
    }
}

/// Adds a Zarr 2 group that holds images.
pub(crate) fn describe_class_group(documents: &mut Documents, root: &str) -> Result<()> {
    zarr::create::describe_group(documents, Format::OF_CLASSES, root)
}

/// Blocks of `factors` voxels are aligned to the store's own voxel coordinates, and partial ones count.
pub(crate) fn coarser_shape(shape: &[u64], axes: &[Axis], factors: &[u64]) -> Position {
    let len = |axis: usize| {
        let phase = axes[axis].voxel_offset.rem_euclid(factors[axis] as i64) as u64;
        shape[axis].saturating_add(phase).div_ceil(factors[axis])
    };
    (0..shape.len()).map(len).collect()
}

pub(super) fn coarser_placement(step: f64, centre: f64, factor: u64) -> (f64, f64) {
    (
        step * factor as f64,
        centre + step * (factor - 1) as f64 / 2.0,
    )
}

/// An existing multiscale image.
pub(crate) struct Multiscale {
    pub(crate) finest: Arc<dyn Array>,
    /// The storage key of each level, finest first.
    pub(crate) levels: Vec<String>,
    pub(super) format: Format,
}

/// One level of a [`Multiscale`], as it should be.
pub(super) struct Level<'a> {
    pub(super) number: usize,
    /// Relative to the finest level.
    pub(super) factors: &'a [u64],
    pub(super) shape: &'a [u64],
}

impl Multiscale {
    pub(crate) fn of(finest: Arc<dyn Array>) -> Result<Self> {
        let description = finest.description();
        let format = Format::from_name(description.format).ok_or_else(|| {
            error!(
                Unsupported,
                "{}: slicefs cannot add to {} data; import it into a store first",
                finest.address(),
                description.format
            )
        })?;
        let alone = || vec![finest.directory().to_owned()];
        let levels = description
            .pyramid
            .as_ref()
            .map_or_else(alone, |pyramid| pyramid.levels.clone());
        Ok(Self {
            finest,
            levels,
            format,
        })
    }

    /// Gives level `number`, an existing one or the next, this shape, and places it `factors` times
    /// coarser than the finest. Returns its key. Keys that slicefs does not know are kept.
    pub(crate) fn set_level(
        &self,
        documents: &mut Documents,
        number: usize,
        factors: &[u64],
        shape: &[u64],
    ) -> Result<String> {
        if let Some(reason) = &self.finest.description().fixed_metadata_reason {
            // A level that needs no change of metadata can still be computed again.
            if let Some(key) = self.levels.get(number)
                && self.finest.place().open_beside(key)?.description().shape() == shape
            {
                return Ok(key.clone());
            }
            fail!(
                Unsupported,
                "{}: it cannot grow or gain levels, because {reason}; import it into a new store",
                self.finest.address()
            );
        }
        let level = Level {
            number,
            factors,
            shape,
        };
        let key = (self.format.set_level)(self, documents, &level);
        key.map_err(|error| error.within(self.finest.address()))
    }

    /// The key of a level of an image whose levels are called `<prefix>0`, `<prefix>1` and so on.
    pub(super) fn numbered_key(&self, prefix: &str, number: usize) -> Result<String> {
        let key = |number| join(parent(&self.levels[0]), &format!("{prefix}{number}"));
        match self.levels.get(number) {
            Some(key) => Ok(key.clone()),
            None if self.levels[0] == key(0) => Ok(key(number)),
            None => not_multiscale(),
        }
    }
}

pub(super) fn not_multiscale<T>() -> Result<T> {
    fail!(
        Unsupported,
        "it is not a level of a multiscale image; make one with `slicefs create --like` and copy it there"
    )
}

pub(super) fn reversed<T: Clone>(list: &[T]) -> Vec<T> {
    list.iter().rev().cloned().collect()
}

/// The last three of a list, x first.
pub(super) fn xyz<T: Clone>(list: &[T]) -> Vec<T> {
    list.iter().rev().take(3).cloned().collect()
}

/// Indexing a `Value` for writing panics on the wrong type, so what comes from a store passes here.
pub(super) fn object(value: Option<&mut Value>) -> Result<&mut Value> {
    value
        .filter(|value| value.is_object())
        .ok_or_else(|| error!(Corrupt, "its metadata lacks an entry; repair it"))
}
