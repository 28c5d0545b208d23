//! The metadata of multiscale images: new ones, and further or larger levels of existing ones.
//! Nothing here writes; the caller is handed [`Documents`].

mod documents;
mod hub;
mod n5;
mod precomputed;
mod wkw;
mod zarr;

use std::sync::Arc;

use serde_json::Value;

use super::Array;
use super::json::{self, numbers};
use crate::error::{Result, error, fail};
use crate::index::{Axis, Dtype, Position, Unit};
use crate::storage::{Storage, join};
pub(crate) use documents::Documents;
pub(crate) use wkw::{layer_names, raise_largest_id};
pub(crate) use zarr::layer_key;

/// Below the root of an image, from the start of an import.
pub(crate) const IMPORT_RECORD: &str = ".slicefs/import/record.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Zarr3,
    Zarr2,
    N5,
    Wkw,
    Precomputed,
    Hub,
}

impl Format {
    pub(crate) const ALL: [Self; 6] = [
        Self::Zarr3,
        Self::Zarr2,
        Self::N5,
        Self::Wkw,
        Self::Precomputed,
        Self::Hub,
    ];

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|format| format.name().eq_ignore_ascii_case(name))
    }

    pub(crate) fn name(self) -> &'static str {
        ["zarr3", "zarr2", "n5", "wkw", "precomputed", "hub"][self as usize]
    }

    /// Whether a chunk is always `c,z,y,x` with every channel, in a world of whole voxels.
    pub(crate) fn is_volumetric(self) -> bool {
        matches!(self, Self::Wkw | Self::Precomputed)
    }

    /// The codecs for new images, the default first.
    pub(crate) fn codecs(self) -> &'static [&'static str] {
        match self {
            Self::Zarr3 => &["zstd", "gzip", "blosc", "none"],
            Self::Zarr2 => &["zstd", "gzip", "zlib", "blosc", "bzip2", "none"],
            Self::N5 => &["gzip", "zstd", "zlib", "blosc", "bzip2", "xz", "none"],
            Self::Wkw => &["lz4", "none"],
            Self::Precomputed => &["none", "compressed_segmentation", "png"],
            Self::Hub => &["zlib", "gzip", "lz4", "none"],
        }
    }

    pub(crate) fn holds(self, dtype: Dtype) -> bool {
        use Dtype::*;
        match self {
            Self::Zarr3 | Self::Zarr2 | Self::Hub => true,
            Self::N5 | Self::Wkw => !matches!(dtype, Bool | F16 | C64 | C128),
            Self::Precomputed => !matches!(dtype, Bool | F16 | C64 | C128 | F64 | I64),
        }
    }

    /// The format whose metadata lies directly in `directory`. A file that merely has such a name
    /// does not count, because `--overwrite` goes by this.
    pub(crate) fn of_store(storage: &dyn Storage, directory: &str) -> Option<Self> {
        let marks: [(_, _, &[&str]); 7] = [
            (Self::Wkw, super::webknossos::PROPERTIES, &["dataLayers"]),
            (Self::Zarr3, "zarr.json", &["zarr_format"]),
            (Self::Zarr2, ".zgroup", &["zarr_format"]),
            (Self::Zarr2, ".zarray", &["zarr_format"]),
            (Self::N5, "attributes.json", &["n5", "blockSize"]),
            (Self::Precomputed, "info", &["scales"]),
            (Self::Hub, "info.json", &["chunk_shape", "multiScale"]),
        ];
        marks.into_iter().find_map(|(format, name, keys)| {
            let document = json::read(storage, &join(directory, name)).ok()??;
            keys.iter()
                .any(|key| document.get(key).is_some())
                .then_some(format)
        })
    }
}

/// One of [`Format::codecs`].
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
}

impl NewImage {
    /// Adds the image at `root`, and gives the key of its level.
    pub(crate) fn describe(&self, documents: &mut Documents, root: &str) -> Result<String> {
        match self.format {
            Format::Zarr3 | Format::Zarr2 => zarr::describe(self, documents, root),
            Format::N5 => n5::describe(self, documents, root),
            Format::Wkw => wkw::describe(self, documents, root),
            Format::Precomputed => precomputed::describe(self, documents, root),
            Format::Hub => hub::describe(self, documents, root),
        }
    }

    pub(crate) fn level_shape(&self) -> Position {
        coarser_shape(&self.shape, &self.axes, &self.mag)
    }

    /// The stored level's voxel size and first centre along each axis; 1 and 0 where unknown.
    fn placement(&self) -> (Vec<f64>, Vec<f64>) {
        let place = |(axis, &factor): (&Axis, &u64)| {
            let (step, centre) = axis
                .scale
                .as_ref()
                .map_or((1.0, 0.0), |scale| (scale.step, scale.centre));
            coarser_placement(step, centre, factor)
        };
        self.axes.iter().zip(&self.mag).map(place).unzip()
    }

    fn channels(&self) -> u64 {
        if self.shape.len() == 4 {
            self.shape[0]
        } else {
            1
        }
    }

    /// The voxel size before `mag`, in nanometres. Formats that need one get 1 where it is unknown.
    fn nanometres(&self) -> Vec<f64> {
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
    zarr::describe_group(documents, Format::Zarr2, root)
}

/// Blocks of `factors` voxels are aligned to the store's own voxel coordinates, and partial ones count.
pub(crate) fn coarser_shape(shape: &[u64], axes: &[Axis], factors: &[u64]) -> Position {
    let len = |axis: usize| {
        let phase = axes[axis].voxel_offset.rem_euclid(factors[axis] as i64) as u64;
        shape[axis].saturating_add(phase).div_ceil(factors[axis])
    };
    (0..shape.len()).map(len).collect()
}

fn coarser_placement(step: f64, centre: f64, factor: u64) -> (f64, f64) {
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
    format: Format,
}

/// One level of a [`Multiscale`], as it should be.
struct Level<'a> {
    number: usize,
    /// Relative to the finest level.
    factors: &'a [u64],
    shape: &'a [u64],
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
        let level = Level {
            number,
            factors,
            shape,
        };
        let key = match self.format {
            Format::Zarr3 | Format::Zarr2 => zarr::set_level(self, documents, &level),
            Format::N5 => n5::set_level(self, documents, &level),
            Format::Wkw => wkw::set_level(self, documents, &level),
            Format::Precomputed => precomputed::set_level(self, documents, &level),
            Format::Hub => hub::set_level(self, documents, &level),
        };
        key.map_err(|error| error.within(self.finest.address()))
    }

    /// The key of a level of an image whose levels are called `<prefix>0`, `<prefix>1` and so on.
    fn numbered_key(&self, prefix: &str, number: usize) -> Result<String> {
        let key = |number| join(parent(&self.levels[0]), &format!("{prefix}{number}"));
        match self.levels.get(number) {
            Some(key) => Ok(key.clone()),
            None if self.levels[0] == key(0) => Ok(key(number)),
            None => not_multiscale(),
        }
    }
}

fn not_multiscale<T>() -> Result<T> {
    fail!(
        Unsupported,
        "it is not a level of a multiscale image; make one with `slicefs create --like` and copy it there"
    )
}

fn parent(key: &str) -> &str {
    key.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn file_name(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

fn reversed<T: Clone>(list: &[T]) -> Vec<T> {
    list.iter().rev().cloned().collect()
}

/// The last three of a list, x first.
fn xyz<T: Clone>(list: &[T]) -> Vec<T> {
    list.iter().rev().take(3).cloned().collect()
}

/// Indexing a `Value` for writing panics on the wrong type, so what comes from a store passes here.
fn object(value: Option<&mut Value>) -> Result<&mut Value> {
    value
        .filter(|value| value.is_object())
        .ok_or_else(|| error!(Corrupt, "its metadata lacks an entry; repair it"))
}
