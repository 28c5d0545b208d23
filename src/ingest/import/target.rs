//! What an import makes: a new image, or more sections for one. Nothing here writes.

use super::Import;
use crate::error::{Error, Result, error, fail};
use crate::format::Description;
use crate::format::create::{Documents, Format, Multiscale, NewImage};
use crate::index::{Axis, Dtype, Position, Region, spatial_axes};
use crate::ingest::create::place_on_grid;
use crate::ingest::design::{Design, describe, warn_of_calibration};
use crate::ingest::destination::{Destination, Record};
use crate::ingest::input::Contents;
use crate::storage::join;

pub(super) struct Target {
    pub(super) change: Change,
    /// Where the input lies in the image, before `--target-mag`.
    pub(super) placed: Region,
}

pub(super) enum Change {
    New(Box<NewImage>),
    Grown {
        image: Multiscale,
        /// How many it had.
        sections: u64,
        /// What it then has.
        shape: Position,
    },
}

impl Target {
    /// `resumed` is the record of an earlier run of the same import.
    pub(super) fn choose(
        options: &Import,
        input: &Contents,
        dest: &Destination,
        resumed: Option<&Record>,
    ) -> Result<Self> {
        let mut axes = input.axes.clone();
        let needs_z = options.start_z.is_some() || options.append;
        if needs_z && axes.iter().all(|(axis, _)| axis.name != "z") {
            axes.insert(0, (Axis::named("z"), 1));
        }
        let appends = options.append && dest.format.is_some();
        if appends && dest.format != Some(dest.new_format) {
            fail!(
                Invalid,
                "{}: it is not {}; leave --format out with --append",
                dest.address(),
                dest.new_format.name()
            );
        }
        let grows = match resumed {
            Some(record) => record.grows_from.is_some(),
            None if dest.is_free() || options.overwrite => false,
            None if appends => appends_sections(options, dest)?,
            None => return Err(dest.occupied()),
        };
        if grows {
            let sections = resumed.and_then(|record| record.grows_from);
            return grown(options, &axes, input.dtype, dest, sections);
        }
        let target = new_image(options, axes, input, dest)?;
        // A further layer takes the voxel size of its dataset.
        if let (Change::New(image), false) = (&target.change, appends) {
            warn_of_calibration(image);
        }
        Ok(target)
    }

    /// The image's type, and whether it holds labels.
    pub(super) fn voxel_type(&self) -> (Dtype, bool) {
        match &self.change {
            Change::New(image) => (image.dtype, image.is_labels),
            Change::Grown { image, .. } => {
                let description = image.finest.description();
                (description.dtype, description.is_labels)
            }
        }
    }

    pub(super) fn grows_from(&self) -> Option<u64> {
        match self.change {
            Change::New(_) => None,
            Change::Grown { sections, .. } => Some(sections),
        }
    }

    /// Makes the change of metadata, and gives the key of the finest level.
    pub(super) fn describe(&self, documents: &mut Documents, root: &str) -> Result<String> {
        match &self.change {
            Change::New(image) => image.describe(documents, root),
            Change::Grown { image, shape, .. } => {
                image.set_level(documents, 0, &vec![1; shape.len()], shape)
            }
        }
    }
}

/// Whether `--append` adds sections to an image of the store, and not a layer beside its images.
fn appends_sections(options: &Import, dest: &Destination) -> Result<bool> {
    let layer = options.design.layer();
    let grows = !dest.new_format.lists_layers() || dest.layers()?.iter().any(|name| name == layer);
    // Sections that failed to arrive lie outside the image, and the next ones take their place.
    let replaces_failed = dest
        .record
        .as_ref()
        .is_some_and(|it| it.grows_from.is_some())
        && options.start_z.is_none()
        && options.part.is_none();
    if dest.is_unfinished() && !(grows && replaces_failed) {
        return Err(dest.occupied());
    }
    let key = join(&dest.root, layer);
    if !grows && options.part.is_none() && !dest.storage.list(&key)?.is_empty() {
        let address = dest.storage.address(&key);
        fail!(
            Exists,
            "{address}: it is in the way; choose another --layer"
        );
    }
    Ok(grows)
}

fn new_image(
    options: &Import,
    axes: Vec<(Axis, u64)>,
    input: &Contents,
    dest: &Destination,
) -> Result<Target> {
    let (format, start) = (dest.new_format, options.start_z.unwrap_or(0));
    let (mut axes, mut shape): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
    options.design.calibrate(&mut axes)?;
    for (axis, len) in axes.iter().zip(&mut shape) {
        if axis.name == "z" {
            *len = len.saturating_add(start);
        }
    }
    set_origin(options, input, format, &mut axes);

    let axes: Vec<_> = axes.into_iter().zip(shape).collect();
    let dtype = options.design.dtype.unwrap_or(input.dtype);
    let image_of = |design: &Design| design.image(format, &axes, dtype, &|axis| options.mag(axis));
    let mut image = image_of(&options.design)?;
    // The input's fill value is kept where the format and the type can hold it.
    let with_its_fill = Design {
        fill: options.design.fill.clone().or(input.fill.clone()),
        ..options.design.clone()
    };
    if let Ok(filled) = image_of(&with_its_fill) {
        image = filled;
    }
    if !image.is_labels {
        image.channels.clone_from(&input.channels);
    }
    if format.ome_versions.is_empty() && image.channels.iter().any(|it| it.name.is_some()) {
        let name = format.name();
        log::warn!("the names and colours of channels are not kept in {name}; Zarr keeps them");
    }
    if let Some(layer) = &dest.layer {
        layer.adapt(&mut image, &options.design)?;
    }
    let mut placed = Region::whole(&image.shape);
    if let Some(z) = image.axes.iter().position(|axis| axis.name == "z") {
        placed.start[z] = start;
    }
    Ok(Target {
        change: Change::New(Box::new(image)),
        placed,
    })
}

/// Gives the axes their first voxel's coordinate, in a format whose world is of whole voxels.
fn set_origin(options: &Import, input: &Contents, format: Format, axes: &mut [Axis]) {
    let may_place = format.is_volumetric()
        && input.has_place
        && options.design.voxel_size.is_empty()
        && options.start_z.is_none();
    let spatial = spatial_axes(axes);
    let mut is_placed = may_place;
    for (number, axis) in axes.iter_mut().enumerate() {
        if is_placed && spatial.contains(&number) {
            // Blocks of `--target-mag` start at the input's first voxel.
            is_placed = place_on_grid(axis, format).is_ok()
                && axis.voxel_offset % options.mag(&axis.name) as i64 == 0;
        } else {
            axis.voxel_offset = 0;
        }
    }
    if is_placed {
        return;
    }
    let mut has_origin = false;
    for axis in axes {
        axis.voxel_offset = 0;
        has_origin |= axis.scale.as_ref().is_some_and(|scale| scale.centre != 0.0);
    }
    if has_origin && format.is_volumetric() {
        let name = format.name();
        log::warn!("the images' origin is not kept in {name}; Zarr and N5 keep it");
    }
}

/// `sections` is how many the image had when this import began, if it is being resumed.
fn grown(
    options: &Import,
    axes: &[(Axis, u64)],
    dtype: Dtype,
    dest: &Destination,
    sections: Option<u64>,
) -> Result<Target> {
    let finest = dest.image(options.design.layer())?;
    finest.sink()?;
    let old = finest.description();
    let refusal = |remedy: &str| -> Error {
        let (names, lengths): (Vec<_>, Vec<_>) = axes.iter().cloned().unzip();
        error!(
            Invalid,
            "{}: it is {} and the images are {}; {remedy}",
            finest.address(),
            describe(&old.axes, old.shape(), old.dtype),
            describe(&names, &lengths, dtype)
        )
    };
    let Some(z) = old.axes.iter().position(|axis| axis.name == "z") else {
        return Err(refusal(
            "only an image with a z axis grows, so import the first section with --start-z 0",
        ));
    };
    let is_coarse = old
        .pyramid
        .as_ref()
        .is_some_and(|pyramid| pyramid.level > 0);
    if is_coarse || old.data_region.is_some() || old.chunks_per_object.is_none() {
        return Err(refusal(
            "this store's layout cannot grow, so import into a new one",
        ));
    }
    if options.design.dtype.unwrap_or(dtype) != old.dtype {
        return Err(refusal(&format!("give --dtype {}", old.dtype)));
    }
    let sections = sections.unwrap_or(old.shape()[z]);
    let placed = place_sections(options, axes, old, sections).map_err(refusal)?;

    let mut asked = old.axes.clone();
    options.design.calibrate(&mut asked)?;
    let agrees = asked
        .iter()
        .zip(&old.axes)
        .all(|(a, b)| has_same_step(a, b));
    if options.target_mag.is_none() && !agrees {
        log::warn!(
            "{}: it keeps its own voxel size, which is not that of --voxel-size",
            finest.address()
        );
    }
    let mut shape = Position::from(old.shape());
    shape[z] = placed.end[z].div_ceil(options.mag("z"));
    let change = Change::Grown {
        image: Multiscale::of(finest.clone())?,
        sections,
        shape,
    };
    Ok(Target { change, placed })
}

/// Where new sections lie in the image `old`, or else what is to be done about them.
fn place_sections(
    options: &Import,
    axes: &[(Axis, u64)],
    old: &Description,
    sections: u64,
) -> Result<Region, &'static str> {
    let is_known = |axis: &Axis| old.axes.iter().any(|own| own.name == axis.name);
    if !axes.iter().all(|(axis, _)| is_known(axis)) {
        return Err("they must have the same axes");
    }
    let start = options
        .start_z
        .unwrap_or(sections.saturating_mul(options.mag("z")));
    if start / options.mag("z") < sections {
        return Err("--start-z must lie after the sections that are there");
    }
    let mut ranges = Vec::new();
    for (axis, &room) in old.axes.iter().zip(old.shape()) {
        let own = axes.iter().find(|(own, _)| own.name == axis.name);
        let (len, mag) = (own.map_or(1, |(_, len)| *len), options.mag(&axis.name));
        let needed = len.div_ceil(mag);
        ranges.push(match &*axis.name {
            "z" => start..start.saturating_add(len),
            _ if needed == room => 0..len,
            "y" | "x" if needed < room && options.pad => 0..room.saturating_mul(mag),
            "y" | "x" if needed < room => return Err("give --pad to fill up the smaller sections"),
            _ => return Err("an image grows only along z"),
        });
    }
    Ok(Region::from_ranges(ranges))
}

fn has_same_step(a: &Axis, b: &Axis) -> bool {
    let (Some(a), Some(b)) = (&a.scale, &b.scale) else {
        return a.scale.is_none() == b.scale.is_none();
    };
    let step = match (a.length_unit(), b.length_unit()) {
        (Some(own), Some(other)) => own.convert(a.step, other),
        _ => a.step,
    };
    (step / b.step - 1.0).abs() < 1e-4
}
