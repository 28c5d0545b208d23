//! An empty multiscale image, or one for each class.

use super::design::{Design, Length, describe, warn_of_calibration};
use super::destination::Destination;
use super::images::find_image;
use super::pending::{preview, publish};
use crate::error::{Result, error, fail};
use crate::format::create::{Documents, Format, NewImage, describe_class_group};
use crate::format::{Source, record_creation};
use crate::index::{Axis, Dtype, Scale, Unit, spatial_axes};
use crate::storage::join;

/// How far from a whole number of voxels a length may be, through rounding in its decimals.
const SLACK: f64 = 1e-6;

/// Each field is the flag of that name, which `slicefs create --help` explains.
#[derive(Debug)]
pub(crate) struct Create {
    pub(crate) dest: String,
    pub(crate) shape: Vec<u64>,
    pub(crate) bounds: Vec<(Length, Length)>,
    pub(crate) like: Option<String>,
    pub(crate) axes: Option<String>,
    pub(crate) classes: Vec<String>,
    pub(crate) design: Design,
    pub(crate) append: bool,
    pub(crate) overwrite: bool,
}

/// Returns a line that says what was made.
pub(crate) fn create(options: &Create) -> Result<String> {
    let mut dest = Destination::open(
        &options.dest,
        &options.design,
        options.append,
        options.overwrite,
    )?;
    let has_classes = !options.classes.is_empty();
    let format = if has_classes {
        options.design.format.unwrap_or(Format::OF_CLASSES)
    } else {
        dest.new_format
    };
    let mut image = design_image(options, format)?;
    if let Some(layer) = &dest.layer {
        layer.adapt(&mut image, &options.design)?;
    }
    let root = dest.root.clone();
    let roots = if has_classes {
        options
            .classes
            .iter()
            .map(|class| join(&root, class))
            .collect()
    } else {
        vec![root.clone()]
    };

    if !dest.is_free() {
        if options.overwrite {
            dest.clear(&image, &[])?;
        } else {
            check_room_to_append(options, &dest, &image)?;
        }
    }
    let change = |documents: &mut Documents| {
        let levels = roots
            .iter()
            .map(|root| image.describe(documents, root))
            .collect::<Result<Vec<_>>>()?;
        if has_classes {
            describe_class_group(documents, &root)?;
        }
        Ok(levels[0].clone())
    };
    let level = preview(&dest.storage, &change)?;
    publish(&*dest.storage, &change)?;
    // Publishing gave only the first class its creation id.
    for root in &roots[1..] {
        let key = image.describe(&mut Documents::new(&*dest.storage), root)?;
        record_creation(&*dest.storage, &key)?;
    }
    dest.finish(None)?;
    if !(options.append && dest.format.is_some()) {
        warn_of_calibration(&image);
    }
    let others = if roots.len() > 1 {
        " and the other classes"
    } else {
        ""
    };
    Ok(format!(
        "created {}{others}: {}",
        level.address(),
        describe(&image.axes, &image.shape, image.dtype)
    ))
}

/// Fails unless the classes or the layer can be added to the store at `dest`.
fn check_room_to_append(options: &Create, dest: &Destination, image: &NewImage) -> Result<()> {
    let taken = |address| error!(Exists, "{address}: it exists already; choose another name");
    if !options.append || dest.is_unfinished() {
        return Err(dest.occupied());
    }
    if dest.layer.is_some() {
        return Err(taken(dest.address()));
    }
    if dest.format != Some(image.format) || !(image.is_class || image.format.lists_layers()) {
        fail!(
            Exists,
            "{}: `create --append` adds --classes to Zarr 2, or a --layer in the store's own \
             format; give one, or choose another DEST",
            dest.address()
        );
    }
    let names = if image.is_class {
        &options.classes[..]
    } else {
        std::slice::from_ref(&image.layer)
    };
    for name in names {
        let key = join(&dest.root, name);
        if !dest.storage.list(&key)?.is_empty() {
            return Err(taken(dest.storage.address(&key)));
        }
    }
    Ok(())
}

fn design_image(options: &Create, format: Format) -> Result<NewImage> {
    let has_classes = !options.classes.is_empty();
    if has_classes && format != Format::OF_CLASSES {
        fail!(
            Usage,
            "--classes writes Zarr 2, which is what cellmap-data reads; leave --format out"
        );
    }
    let mut shape = options.shape.clone();
    let (mut axes, mut dtype) = (
        Axis::defaults(shape.len().max(options.bounds.len())),
        Dtype::U8,
    );
    let mut channels = Vec::new();
    if let Some(like) = &options.like {
        let array = find_image(&Source::open(like)?)?;
        let description = array.description();
        if !options.design.labels {
            channels.clone_from(&description.channels);
        }
        (shape, axes, dtype) = (
            description.shape().to_vec(),
            description.axes.clone(),
            description.dtype,
        );
    } else if axes.len() > if options.bounds.is_empty() { 5 } else { 3 } {
        fail!(
            Usage,
            "an image has at most the axes t,c,z,y,x, and bounds only along z,y,x; give fewer"
        );
    }
    if let Some(letters) = &options.axes {
        axes = parse_axes(letters, shape.len())?;
    }
    options.design.calibrate(&mut axes)?;
    let scales = axes.iter_mut().filter_map(|axis| axis.scale.as_mut());
    for (bounds, scale) in options.bounds.iter().zip(scales) {
        let (low, high) = in_unit_of(scale, bounds)?;
        shape.push(((high - low) / scale.step - SLACK).ceil() as u64);
        // cellmap-data takes the translation for the low corner, where OME means the first centre.
        scale.centre = if has_classes {
            low
        } else {
            low + scale.step / 2.0
        };
    }
    for number in spatial_axes(&axes) {
        let axis = &mut axes[number];
        if format.is_volumetric() {
            place_on_grid(axis, format)?;
        } else {
            axis.voxel_offset = 0;
        }
        if let Some(scale) = axis.scale.as_mut().filter(|_| has_classes)
            && let Some(unit) = scale.length_unit()
        {
            [scale.step, scale.centre] =
                [scale.step, scale.centre].map(|length| unit.convert(length, Unit::Nanometer));
            scale.unit = Some(Unit::Nanometer.name().into());
        }
    }
    let dtype = options
        .design
        .dtype
        .unwrap_or(if has_classes { Dtype::F32 } else { dtype });
    let axes: Vec<_> = axes.into_iter().zip(shape).collect();
    Ok(NewImage {
        is_class: has_classes,
        channels,
        ..options.design.image(format, &axes, dtype, &|_| 1)?
    })
}

fn parse_axes(letters: &str, rank: usize) -> Result<Vec<Axis>> {
    let letters = letters.to_lowercase().replace(',', "");
    let mut later = "tczyx".chars();
    let is_in_order = letters.chars().all(|it| later.any(|known| known == it));
    if letters.len() != rank || !is_in_order {
        fail!(
            Usage,
            "--axes needs one of the letters tczyx, in that order, for each length in --shape"
        );
    }
    Ok(letters.chars().map(Axis::named).collect())
}

/// One of `--bounds`, in the unit of its axis.
fn in_unit_of(scale: &Scale, (low, high): &(Length, Length)) -> Result<(f64, f64)> {
    let convert = |end: &Length| match end.unit {
        Some(own) => Some(own.convert(end.value, scale.length_unit()?)),
        None => Some(end.value),
    };
    match convert(low).zip(convert(high)) {
        Some((low, high)) if low < high => Ok((low, high)),
        _ => fail!(
            Usage,
            "each of --bounds must go from low to high, and has a unit only if --voxel-size has one"
        ),
    }
}

/// WKW and precomputed state an origin as a number of voxels.
pub(super) fn place_on_grid(axis: &mut Axis, format: Format) -> Result<()> {
    if let Some(scale) = axis.scale.as_ref().filter(|scale| scale.centre != 0.0) {
        let voxels = scale.centre / scale.step;
        axis.voxel_offset = (voxels + SLACK).floor() as i64;
        if (voxels - 0.5 - axis.voxel_offset as f64).abs() > SLACK {
            log::warn!(
                "{} places voxels on a grid, so the origin moves by part of a voxel along {}",
                format.name(),
                axis.name
            );
        }
    }
    let lowest = format.lowest_voxel.unwrap_or(i64::MIN);
    if !(lowest..=i32::MAX.into()).contains(&axis.voxel_offset) {
        fail!(
            Unsupported,
            "{} cannot start at voxel {} along {}; choose another --format",
            format.name(),
            axis.voxel_offset,
            axis.name
        );
    }
    Ok(())
}
