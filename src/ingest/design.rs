//! From the options that `create` and `import` share to an image that suits its format.

use serde_json::{Value, json};

use super::numbers::convert;
use crate::error::{Result, error, fail};
use crate::format::Description;
use crate::format::create::{Codec, Format, Grouping, NewImage};
use crate::index::{
    Axis, Dtype, Grid, Position, Scale, Unit, choose_chunk, choose_shard, spatial_axes,
};

/// A number, with a unit if one was given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Length {
    pub(crate) value: f64,
    pub(crate) unit: Option<Unit>,
}

impl Length {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let number = text.trim().trim_end_matches(char::is_alphabetic);
        let unit = &text.trim()[number.len()..];
        match (number.trim().parse::<f64>(), Unit::parse(unit)) {
            (Ok(value), parsed) if value.is_finite() && (parsed.is_some() || unit.is_empty()) => {
                Ok(Self {
                    value,
                    unit: parsed,
                })
            }
            _ => fail!(Usage, "write a length such as 8nm, 0.5um, 1mm or 13.48A"),
        }
    }
}

/// Each field is the flag of that name, which `slicefs create --help` explains.
#[derive(Clone, Debug)]
pub(crate) struct Design {
    pub(crate) format: Option<Format>,
    pub(crate) dtype: Option<Dtype>,
    pub(crate) voxel_size: Vec<Length>,
    pub(crate) chunks: Vec<u64>,
    pub(crate) shards: Vec<u64>,
    pub(crate) cube_size: Option<u64>,
    pub(crate) codec: Option<String>,
    pub(crate) fill: Option<String>,
    pub(crate) labels: bool,
    pub(crate) layer: Option<String>,
    pub(crate) ome_version: Option<String>,
}

/// Where an axis goes in a new image. OME-Zarr wants time, then channels, then space.
fn place_of(axis: &Axis, format: Format) -> usize {
    let place = ["t", "c", "z", "y", "x"]
        .iter()
        .position(|name| *name == axis.name);
    if format.is_volumetric() {
        place.unwrap_or(0)
    } else {
        place.map_or(1, |place| place.min(2))
    }
}

impl Design {
    pub(super) fn layer(&self) -> &str {
        self.layer.as_deref().unwrap_or("color")
    }

    /// The format of a new store, if none is given.
    pub(super) fn default_format(&self) -> Format {
        let chosen = self.ome_version.as_deref().unwrap_or_default();
        let fitting = Format::all().find(|format| format.ome_versions.contains(&chosen));
        fitting.unwrap_or(Format::DEFAULT)
    }

    fn ome_version(&self, format: Format) -> Result<Option<&'static str>> {
        let Some(chosen) = &self.ome_version else {
            return Ok(None);
        };
        match format.ome_versions.iter().find(|known| *known == chosen) {
            Some(version) => Ok(Some(version)),
            None => fail!(
                Usage,
                "--ome-version {chosen} needs --format {}, not {}",
                self.default_format().name(),
                format.name()
            ),
        }
    }

    pub(super) fn gives_chunks(&self) -> bool {
        !(self.chunks.is_empty() && self.shards.is_empty())
    }

    /// All that decides what is stored, spelt the same by every version.
    pub(super) fn summary(&self) -> Value {
        let voxel: Vec<_> = self
            .voxel_size
            .iter()
            .map(|length| (length.value, length.unit.map(Unit::symbol)))
            .collect();
        let (format, dtype) = (self.format.map(Format::name), self.dtype.map(Dtype::name));
        let mut summary = vec![
            json!(format),
            json!(dtype),
            json!(voxel),
            json!(self.chunks),
            json!(self.shards),
            json!(self.cube_size),
            json!(self.codec),
            json!(self.fill),
            json!(self.labels),
            json!(self.layer),
        ];
        if let Some(version) = &self.ome_version {
            summary.push(json!(version));
        }
        summary.into()
    }

    /// Gives the spatial axes the size of `--voxel-size`, in one unit.
    pub(super) fn calibrate(&self, axes: &mut [Axis]) -> Result<()> {
        let (sizes, spatial) = (&self.voxel_size, spatial_axes(axes));
        let Some(unit) = sizes.last().map(|size| size.unit) else {
            return Ok(());
        };
        let fits = sizes.len() == 1 || (spatial.len()..=3).contains(&sizes.len());
        if !fits
            || sizes
                .iter()
                .any(|size| size.value <= 0.0 || (unit.is_none() && size.unit.is_some()))
        {
            fail!(
                Usage,
                "--voxel-size needs one length above zero, or one for each spatial axis, such as 40nm,8nm,8nm"
            );
        }
        for (&axis, size) in spatial.iter().rev().zip(sizes.iter().rev().cycle()) {
            let step = size
                .unit
                .zip(unit)
                .map_or(size.value, |(own, shared)| own.convert(size.value, shared));
            axes[axis].scale = Some(Scale {
                step,
                centre: 0.0,
                unit: unit.map(|unit| unit.name().into()),
                from_corner: false,
            });
        }
        Ok(())
    }

    /// `axes` may be in any order. `mag` gives the factor of an axis by its name.
    pub(super) fn image(
        &self,
        format: Format,
        axes: &[(Axis, u64)],
        dtype: Dtype,
        mag: &dyn Fn(&str) -> u64,
    ) -> Result<NewImage> {
        let name = format.name();
        let mut axes = axes.to_vec();
        if format.is_volumetric() {
            axes.retain(|(axis, len)| *len != 1 || place_of(axis, format) > 1);
            if let Some((axis, _)) = axes.iter().find(|(axis, _)| place_of(axis, format) == 0) {
                fail!(
                    Unsupported,
                    "{name} has no axis like '{}'; choose another --format",
                    axis.name
                );
            }
            for missing in ["z", "y", "x"] {
                if axes.iter().all(|(axis, _)| axis.name != missing) {
                    axes.push((Axis::named(missing), 1));
                }
            }
        }
        axes.sort_by_key(|(axis, _)| place_of(axis, format));
        let (axes, shape): (Vec<_>, Position) = axes.into_iter().unzip();
        if shape.len() < 2 || shape.contains(&0) {
            fail!(
                Invalid,
                "an image needs two axes or more and no empty one, but its shape would be {shape:?}"
            );
        }
        if format.is_volumetric() && shape.iter().any(|len| *len > i32::MAX as u64) {
            fail!(
                Unsupported,
                "{name} has a limit of {} voxels along an axis; choose another --format",
                i32::MAX
            );
        }
        if format.lacks.contains(&dtype) {
            fail!(
                Unsupported,
                "{name} cannot hold {dtype}; choose another --dtype or --format"
            );
        }
        for (flag, given, needed) in [
            ("--shards", !self.shards.is_empty(), Grouping::Shards),
            ("--cube-size", self.cube_size.is_some(), Grouping::Cubes),
        ] {
            if given && format.grouping != needed {
                let fitting = Format::all().filter(|other| other.grouping == needed);
                let fitting: Vec<_> = fitting.map(Format::name).collect();
                fail!(
                    Usage,
                    "{flag} needs --format {}, not {name}",
                    fitting.join(" or ")
                );
            }
        }
        let mut image = NewImage {
            format,
            mag: axes.iter().map(|axis| mag(&axis.name)).collect(),
            codec: self.codec(format, dtype)?,
            fill: self.fill(format, dtype)?,
            chunk: Position::new(),
            shard: None,
            is_labels: self.labels,
            layer: self.layer().to_owned(),
            is_class: false,
            channels: Vec::new(),
            ome_version: self.ome_version(format)?,
            shape,
            axes,
            dtype,
        };
        self.cut(&mut image)?;
        let mut description = Description::new(name, Grid::new(&image.shape, &image.chunk), dtype);
        if let Some(shard) = &image.shard {
            description.chunks_per_object = Some(
                shard
                    .iter()
                    .zip(&image.chunk)
                    .map(|(shard, chunk)| shard / chunk)
                    .collect(),
            );
        }
        description
            .check_limits()
            .map_err(|error| error.within("the new image"))?;
        if image.codec.name == "png" && image.shape.len() == 4 && image.shape[0] > 4 {
            fail!(
                Usage,
                "png holds at most 4 channels; choose another --codec"
            );
        }
        Ok(image)
    }

    /// Sets the chunk and the shard.
    fn cut(&self, image: &mut NewImage) -> Result<()> {
        let (format, shape, size) = (image.format, image.level_shape(), image.dtype.size());
        let rank = shape.len();
        let spatial = spatial_axes(&image.axes);
        let per_axis = |flag: &str, given: &[u64], others: &[u64]| {
            if given.len() == rank {
                return Ok(Position::from(given));
            }
            if given.len() != 1 && !(spatial.len()..=3).contains(&given.len()) {
                let names: Vec<_> = image.axes.iter().map(|axis| &*axis.name).collect();
                fail!(
                    Usage,
                    "{flag} needs one length, or one for each of the axes {}",
                    names.join(",")
                );
            }
            let mut lengths = Position::from(others);
            for (&axis, &len) in spatial.iter().rev().zip(given.iter().rev().cycle()) {
                lengths[axis] = len;
            }
            Ok(lengths)
        };
        let mut axes = image.axes.clone();
        for (axis, &factor) in axes.iter_mut().zip(&image.mag) {
            if let Some(scale) = &mut axis.scale {
                scale.step *= factor as f64;
            }
        }
        let chosen = choose_chunk(&shape, &axes, size);
        let mut chunk = match (&self.chunks[..], format.grouping) {
            ([], Grouping::Cubes) => per_axis("", &[32], &chosen)?,
            ([], _) => chosen,
            (given, _) => per_axis("--chunks", given, &chosen)?,
        };
        if format.is_volumetric() && rank == 4 {
            chunk[0] = shape[0];
        }
        image.shard = match format.grouping {
            Grouping::Cubes => {
                let side = self.cube_side(&shape, &axes, &chunk)?;
                Some(per_axis("--cube-size", &[side], &chunk)?)
            }
            Grouping::Shards if !self.shards.is_empty() => {
                let shard = per_axis("--shards", &self.shards, &chunk)?;
                self.fit_into_shard(&mut chunk, &shard)?;
                Some(shard)
            }
            Grouping::Shards if self.chunks.is_empty() => choose_shard(&shape, &axes, &chunk, size),
            _ => None,
        };
        image.chunk = chunk;
        Ok(())
    }

    /// By default a cube holds the whole image, up to 1024 voxels a side.
    fn cube_side(&self, shape: &[u64], axes: &[Axis], chunk: &[u64]) -> Result<u64> {
        const LARGEST: u64 = 1 << 15;
        let (spatial, block) = (spatial_axes(axes), chunk[chunk.len() - 1]);
        let mut needed = block.min(LARGEST);
        for &axis in &spatial {
            let end = shape[axis].saturating_add_signed(axes[axis].voxel_offset);
            needed = needed.max(end.min(1024));
        }
        let cube = self.cube_size.unwrap_or(needed.next_power_of_two());
        let is_cubic = spatial.iter().all(|&axis| chunk[axis] == block);
        let are_powers = block.is_power_of_two() && cube.is_power_of_two();
        if !is_cubic || !are_powers || !(block..=LARGEST).contains(&cube) {
            fail!(
                Usage,
                "WKW needs cubes whose sides are powers of two, such as --chunks 32 --cube-size 1024"
            );
        }
        Ok(cube)
    }

    /// Shortens a chunk that slicefs chose until it divides the shard. One that was given has to.
    fn fit_into_shard(&self, chunk: &mut [u64], shard: &[u64]) -> Result<()> {
        for (chunk, shard) in chunk.iter_mut().zip(shard) {
            if self.chunks.is_empty() {
                let divides = |len: &u64| shard.is_multiple_of(*len);
                *chunk = (1..=*chunk).rev().find(divides).unwrap_or(1);
            } else if !shard.is_multiple_of(*chunk) {
                fail!(
                    Usage,
                    "--shards has {shard} voxels where --chunks has {chunk}; make it a multiple"
                );
            }
        }
        Ok(())
    }

    fn codec(&self, format: Format, dtype: Dtype) -> Result<Codec> {
        let packs_ids = format.codecs.contains(&"compressed_segmentation")
            && matches!(dtype, Dtype::U32 | Dtype::U64);
        let usual = if packs_ids && self.labels {
            "compressed_segmentation"
        } else {
            format.codecs[0]
        };
        let text = self.codec.as_deref().unwrap_or(usual).to_lowercase();
        let (name, level) = text
            .split_once(':')
            .map_or((&*text, None), |(name, level)| (name, Some(level)));
        let name = if name == "raw" { "none" } else { name };
        let Some(&name) = format.codecs.iter().find(|known| **known == name) else {
            fail!(
                Usage,
                "{} has no --codec {name}; choose one of {}",
                format.name(),
                format.codecs.join(", ")
            );
        };
        if (name == "compressed_segmentation" && !packs_ids)
            || (name == "png" && !matches!(dtype, Dtype::U8 | Dtype::U16))
        {
            fail!(Usage, "--codec {name} cannot hold {dtype}; choose another");
        }
        let (usual, highest) = match name {
            "zstd" => (1, 22),
            "gzip" | "zlib" | "blosc" | "bzip2" | "xz" | "png" => (5, 9),
            _ if level.is_some() => {
                fail!(Usage, "--codec {name} has no levels; leave the level out")
            }
            _ => (1, 1),
        };
        match level.map_or(Ok(usual), str::parse) {
            Ok(level) if (1..=highest).contains(&level) => Ok(Codec { name, level }),
            _ => fail!(
                Usage,
                "--codec {name} has the levels 1 to {highest}; choose one, as in {name}:{usual}"
            ),
        }
    }

    fn fill(&self, format: Format, dtype: Dtype) -> Result<Value> {
        let text = self.fill.as_deref().unwrap_or("0");
        let (from, bytes, value) = match (text.parse(), text.parse(), text.parse()) {
            (Ok(value), _, _) => (Dtype::I64, i64::to_le_bytes(value), json!(value)),
            (_, Ok(value), _) => (Dtype::U64, u64::to_le_bytes(value), json!(value)),
            (_, _, Ok(value)) => {
                let spelt = match value {
                    f64::INFINITY => json!("Infinity"),
                    f64::NEG_INFINITY => json!("-Infinity"),
                    _ if value.is_nan() => json!("NaN"),
                    _ if matches!(dtype.kind(), 'f' | 'c') => json!(value),
                    _ => json!(value as i64),
                };
                (Dtype::F64, f64::to_le_bytes(value), spelt)
            }
            _ => fail!(
                Usage,
                "--fill {text} is not a number; give one such as 0, -1 or nan"
            ),
        };
        if bytes != [0; 8] && !format.has_fill_value {
            fail!(
                Usage,
                "{} has no fill value but 0; leave --fill out, or choose Zarr",
                format.name()
            );
        }
        let real = match dtype {
            Dtype::C64 => Dtype::F32,
            Dtype::C128 => Dtype::F64,
            real => real,
        };
        convert(from, &bytes, real, &mut vec![0; real.size()])
            .map_err(|error| error!(Usage, "--fill: {error}"))?;
        let value = if dtype == Dtype::Bool {
            json!(bytes != [0; 8])
        } else {
            value
        };
        Ok(if dtype.kind() == 'c' {
            json!([value, 0])
        } else {
            value
        })
    }
}

/// Says what the format makes of a calibration that it cannot state as it is.
pub(super) fn warn_of_calibration(image: &NewImage) {
    let spatial = || {
        spatial_axes(&image.axes)
            .into_iter()
            .map(|axis| image.axes[axis].scale.as_ref())
    };
    if !image.format.has_voxel_size && spatial().any(|scale| scale.is_some()) {
        log::warn!(
            "{} stores no voxel size; choose another --format to keep it",
            image.format.name()
        );
    } else if image.format.is_volumetric() && spatial().any(|scale| scale.is_none()) {
        log::warn!(
            "{} needs a voxel size, so an unknown one is stated as 1 nm; --voxel-size sets it",
            image.format.name()
        );
    } else if image.format.is_volumetric()
        && spatial().any(|scale| scale.and_then(Scale::length_unit).is_none())
    {
        log::warn!(
            "the voxel size is taken to be in nanometres; give --voxel-size a unit, as in 8nm"
        );
    }
}

/// Such as `z,y,x = 64,512,512 uint8`.
pub(super) fn describe(axes: &[Axis], shape: &[u64], dtype: Dtype) -> String {
    let (names, lengths): (Vec<_>, Vec<_>) = axes
        .iter()
        .zip(shape)
        .map(|(axis, len)| (&*axis.name, len.to_string()))
        .unzip();
    format!("{} = {} {dtype}", names.join(","), lengths.join(","))
}
