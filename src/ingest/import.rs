//! From image files to a multiscale image: what goes where, and when it is finished.

use std::path::PathBuf;

use serde_json::json;

use super::design::{Design, describe, warn_of_calibration};
use super::destination::{Destination, Record};
use super::growth::{carry_over, clear_gap};
use super::images::find_image;
use super::names::Pattern;
use super::pending::{check_writable, delete_renamed, preview, publish};
use super::reduce::Method;
use super::slabs::Transfer;
use super::stack::Stack;
use super::work::{Resources, Share};
use crate::error::{Result, error, fail};
use crate::format::Source;
use crate::format::create::{Documents, Multiscale, NewImage, raise_largest_id};
use crate::index::{Axis, Position, Region};
use crate::storage::join;
use crate::volume::mark_coarser_levels;

/// Each field is the flag of that name, which `slicefs import --help` explains.
#[derive(Debug)]
pub(crate) struct Import {
    pub(crate) images: Vec<PathBuf>,
    pub(crate) dest: String,
    pub(crate) pattern: Option<Pattern>,
    pub(crate) pad: bool,
    pub(crate) start_z: Option<u64>,
    pub(crate) channel: Option<u64>,
    pub(crate) target_mag: Option<[u64; 3]>,
    pub(crate) method: Option<Method>,
    pub(crate) design: Design,
    pub(crate) append: bool,
    pub(crate) overwrite: bool,
    pub(crate) part: Option<Share>,
}

impl Import {
    fn mag(&self, axis: &str) -> u64 {
        ["x", "y", "z"]
            .iter()
            .zip(self.target_mag.unwrap_or([1; 3]))
            .find(|(name, _)| **name == axis)
            .map_or(1, |(_, factor)| factor)
    }

    /// Equal for runs that may share their slabs. The files' contents count slab by slab instead.
    fn request(&self, stack: &Stack) -> String {
        let names: Vec<_> = stack.files.iter().map(|file| &*file.name).collect();
        let files = json!([
            names.len(),
            crc32fast::hash(names.join("\0").as_bytes()),
            describe(&stack.axes, &stack.shape, stack.dtype)
        ]);
        let method = self.method.map(Method::name);
        json!([
            files,
            self.start_z,
            self.channel,
            self.target_mag,
            method,
            self.design.summary()
        ])
        .to_string()
    }

    /// The axes that the stack brings, with their lengths.
    fn axes(&self, stack: &Stack) -> Result<Vec<(Axis, u64)>> {
        let mut axes: Vec<_> = stack
            .axes
            .iter()
            .cloned()
            .zip(stack.shape.iter().copied())
            .collect();
        if let Some(channel) = self.channel {
            let count = axes
                .iter()
                .find(|(axis, _)| axis.name == "c")
                .map_or(1, |(_, len)| *len);
            if channel >= count {
                fail!(
                    Invalid,
                    "{}: it has no channel {channel}; choose one from 0 to {}",
                    stack.files[0].path.display(),
                    count - 1
                );
            }
            axes.retain(|(axis, _)| axis.name != "c");
        }
        if (self.start_z.is_some() || self.append) && axes.iter().all(|(axis, _)| axis.name != "z")
        {
            axes.insert(0, (Axis::named("z"), 1));
        }
        Ok(axes)
    }
}

/// What an import makes.
enum Target {
    New(Box<NewImage>),
    /// More sections for an image, which then has this shape.
    Grown(Multiscale, Position),
}

impl Target {
    fn describe(&self, documents: &mut Documents, root: &str) -> Result<String> {
        match self {
            Self::New(image) => image.describe(documents, root),
            Self::Grown(image, shape) => {
                image.set_level(documents, 0, &vec![1; shape.len()], shape)
            }
        }
    }
}

/// Returns a line that says what was done.
pub(crate) fn import(options: &Import, resources: &Resources) -> Result<String> {
    let stack = Stack::open(
        &options.images,
        options.pattern.as_ref(),
        options.pad,
        resources,
    )?;
    let mut dest = Destination::open(
        &options.dest,
        &options.design,
        options.append,
        options.overwrite,
    )?;
    let (request, stamp) = (options.request(&stack), stack.stamp(0..stack.files.len()));
    let resumed = dest.record.clone().filter(|record| {
        record.request == request
            && record
                .finished
                .is_none_or(|finished| finished == stamp && options.part.is_some())
    });
    if resumed
        .as_ref()
        .is_some_and(|record| record.finished.is_some())
    {
        return Ok(format!("{} is already finished", dest.address()));
    }
    let (target, placed, grows_from) = plan(options, &stack, &dest, resumed.as_ref())?;
    let (dtype, is_labels) = match &target {
        Target::New(image) => (image.dtype, image.is_labels),
        Target::Grown(image, _) => (
            image.finest.description().dtype,
            image.finest.description().is_labels,
        ),
    };
    let method = Method::choose(options.method, dtype, is_labels)?;

    if let Target::New(image) = &target
        && resumed.is_none()
        && options.overwrite
        && !dest.is_free()
    {
        let inside = |path: &PathBuf| {
            path.canonicalize()
                .is_ok_and(|path| path.starts_with(dest.address()))
        };
        if let Some(path) = stack
            .files
            .iter()
            .map(|file| &file.path)
            .find(|path| inside(path))
        {
            fail!(
                Invalid,
                "{}: --overwrite would delete it, as it lies in DEST; move the images out",
                path.display()
            );
        }
        dest.clear(image)?;
    }
    let root = dest.root.clone();
    let array = preview(&dest.storage, &|documents| {
        target.describe(documents, &root)
    })?;
    if resumed.is_none() {
        if dest.record.is_some() && options.part.is_none() {
            dest.forget_done()?;
        }
        dest.begin(Record::new(request, grows_from))?;
    }
    let description = array.description();
    let factors: Position = description
        .axes
        .iter()
        .map(|axis| options.mag(&axis.name))
        .collect();
    let transfer = Transfer::new(
        &stack,
        options.channel,
        array.clone(),
        &placed,
        &factors,
        method,
    );

    let count = transfer.slab_count();
    let own = options.part.map_or(0..count, |part| part.of(count));
    let mark = |number: u64| format!("{number}-{:08x}", transfer.stamp(number));
    let done = dest.done()?;
    let todo: Vec<_> = own
        .clone()
        .filter(|&number| !done.contains(&mark(number)))
        .collect();
    if let Target::Grown(image, _) = &target
        && todo.contains(&0)
    {
        carry_over(&image.finest, &array, resources)?;
        if let Some((z, sections)) = description
            .axes
            .iter()
            .position(|axis| axis.name == "z")
            .zip(grows_from)
        {
            clear_gap(&array, z, sections..placed.start[z] / factors[z], resources)?;
        }
    }
    transfer.run(&todo, resources, |number, largest_id| {
        dest.mark_done(&mark(number), largest_id)
    })?;

    let done = dest.done()?;
    let missing = (0..count)
        .filter(|&number| !done.contains(&mark(number)))
        .count();
    if missing > 0 && !dest.was_finished_elsewhere()? {
        return Ok(format!(
            "{}: this part is done; other parts have {missing} of {count} slabs left",
            dest.address()
        ));
    }
    if missing == 0 {
        let ids = done
            .iter()
            .filter(|_| transfer.tracks_ids)
            .map(|name| dest.largest_id(name));
        let largest_id = ids.collect::<Result<Vec<_>>>()?.into_iter().flatten().max();
        if let Target::Grown(image, _) = &target {
            mark_coarser_levels(&*image.finest)?;
        }
        if !dest.was_finished_elsewhere()? {
            publish(&*dest.storage, &|documents| {
                let key = target.describe(documents, &root)?;
                largest_id
                    .map_or(Ok(()), |id| raise_largest_id(documents, &key, id))
                    .map(|()| key)
            })?;
        }
        if let Target::Grown(image, _) = &target {
            delete_renamed(&*image.finest, &*array)?;
        }
        dest.finish(options.part.map(|_| stamp))?;
    }
    let kept = own.count() - todo.len();
    let kept = if kept > 0 {
        format!(" (resumed after {kept} of {count} slabs)")
    } else {
        String::new()
    };
    Ok(format!(
        "imported {}: {}{kept}",
        array.address(),
        describe(&description.axes, description.shape(), dtype)
    ))
}

/// Decides between a new image and more sections, and gives where the stack lies before
/// `--target-mag`, and the number of sections that were there. Writes nothing.
fn plan(
    options: &Import,
    stack: &Stack,
    dest: &Destination,
    resumed: Option<&Record>,
) -> Result<(Target, Region, Option<u64>)> {
    let axes = options.axes(stack)?;
    let appends = options.append && dest.format.is_some();
    let format = dest.new_format;
    if appends && dest.format != Some(format) {
        fail!(
            Invalid,
            "{}: it is not {}; leave --format out with --append",
            dest.address(),
            format.name()
        );
    }
    let layer = options.design.layer();
    let grows = match resumed {
        Some(record) => record.grows_from.is_some(),
        None if dest.is_free() || options.overwrite => false,
        None if appends => {
            // Sections that failed to arrive lie outside the image, and the next ones take their place.
            let replaces_failed = dest
                .record
                .as_ref()
                .is_some_and(|record| record.grows_from.is_some())
                && options.start_z.is_none()
                && options.part.is_none();
            let grows = !format.lists_layers() || dest.layers()?.iter().any(|name| name == layer);
            if dest.is_unfinished() && !(grows && replaces_failed) {
                return Err(dest.occupied());
            }
            if !grows
                && options.part.is_none()
                && !dest.storage.list(&join(&dest.root, layer))?.is_empty()
            {
                fail!(
                    Exists,
                    "{}: it is in the way; choose another --layer",
                    dest.storage.address(&join(&dest.root, layer))
                );
            }
            grows
        }
        None => return Err(dest.occupied()),
    };
    if grows {
        return plan_growth(
            options,
            stack,
            dest,
            &axes,
            resumed.and_then(|record| record.grows_from),
        );
    }

    let (mut axes, mut shape): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
    options.design.calibrate(&mut axes)?;
    let start = options.start_z.unwrap_or(0);
    for (axis, len) in axes.iter_mut().zip(&mut shape) {
        if axis.name == "z" {
            *len = len.saturating_add(start);
        }
    }
    if format.is_volumetric()
        && axes
            .iter()
            .any(|axis| axis.scale.as_ref().is_some_and(|scale| scale.centre != 0.0))
    {
        log::warn!(
            "the images' origin is not kept in {}; Zarr and N5 keep it",
            format.name()
        );
    }
    let (axes, dtype): (Vec<_>, _) = (
        axes.into_iter().zip(shape).collect(),
        options.design.dtype.unwrap_or(stack.dtype),
    );
    let mut image = options
        .design
        .image(format, &axes, dtype, &|axis| options.mag(axis))?;
    dest.layer
        .iter()
        .try_for_each(|layer| layer.adapt(&mut image, &options.design))?;
    // A further layer takes the voxel size of its dataset.
    if !appends {
        warn_of_calibration(&image);
    }
    let placed = image
        .axes
        .iter()
        .zip(&image.shape)
        .map(|(axis, &len)| if axis.name == "z" { start..len } else { 0..len });
    let placed = Region::from_ranges(placed);
    Ok((Target::New(Box::new(image)), placed, None))
}

fn plan_growth(
    options: &Import,
    stack: &Stack,
    dest: &Destination,
    axes: &[(Axis, u64)],
    grows_from: Option<u64>,
) -> Result<(Target, Region, Option<u64>)> {
    let is_wkw = dest.lists_layers();
    let key = if is_wkw {
        join(&dest.root, options.design.layer())
    } else {
        dest.root.clone()
    };
    let finest = find_image(&Source::at(dest.storage.clone(), key))?;
    check_writable(&*finest)?;
    let old = finest.description();
    let refuse = |cause: &str| {
        let (names, lengths): (Vec<_>, Vec<_>) = axes.iter().cloned().unzip();
        let (old, new) = (
            describe(&old.axes, old.shape(), old.dtype),
            describe(&names, &lengths, stack.dtype),
        );
        Err(error!(
            Invalid,
            "{}: it is {old} and the images are {new}; {cause}",
            finest.address()
        ))
    };
    let Some(z) = old.axes.iter().position(|axis| axis.name == "z") else {
        return refuse(
            "only an image with a z axis grows, so import the first section with --start-z 0",
        );
    };
    if old.data_region.is_some()
        || old.chunks_per_object.is_none()
        || old
            .pyramid
            .as_ref()
            .is_some_and(|pyramid| pyramid.level > 0)
    {
        return refuse("this store's layout cannot grow, so import into a new one");
    }
    if options.design.dtype.unwrap_or(stack.dtype) != old.dtype {
        return refuse(&format!("give --dtype {}", old.dtype));
    }
    if axes
        .iter()
        .any(|(axis, _)| old.axes.iter().all(|own| own.name != axis.name))
    {
        return refuse("they must have the same axes");
    }
    let (sections, mag) = (grows_from.unwrap_or(old.shape()[z]), options.mag("z"));
    let start = options.start_z.unwrap_or(sections.saturating_mul(mag));
    if start / mag < sections {
        return refuse("--start-z must lie after the sections that are there");
    }
    let mut placed = Region::whole(old.shape());
    for (number, axis) in old.axes.iter().enumerate() {
        let (len, mag) = (
            axes.iter()
                .find(|(own, _)| own.name == axis.name)
                .map_or(1, |(_, len)| *len),
            options.mag(&axis.name),
        );
        let (room, is_padded) = (old.shape()[number], matches!(&*axis.name, "y" | "x"));
        (placed.start[number], placed.end[number]) = match len.div_ceil(mag) {
            _ if number == z => (start, start.saturating_add(len)),
            needed if needed == room => (0, len),
            needed if needed < room && is_padded && options.pad => (0, room.saturating_mul(mag)),
            needed if needed < room && is_padded => {
                return refuse("give --pad to fill up the smaller sections");
            }
            _ => return refuse("an image grows only along z"),
        };
    }
    let mut asked = old.axes.clone();
    options.design.calibrate(&mut asked)?;
    if options.target_mag.is_none()
        && !asked
            .iter()
            .zip(&old.axes)
            .all(|(asked, own)| same_step(asked, own))
    {
        log::warn!(
            "{}: it keeps its own voxel size, which is not that of --voxel-size",
            finest.address()
        );
    }
    let mut shape = Position::from(old.shape());
    shape[z] = placed.end[z].div_ceil(mag);
    Ok((
        Target::Grown(Multiscale::of(finest.clone())?, shape),
        placed,
        Some(sections),
    ))
}

fn same_step(a: &Axis, b: &Axis) -> bool {
    let (Some(a), Some(b)) = (&a.scale, &b.scale) else {
        return a.scale.is_none() == b.scale.is_none();
    };
    let step = a
        .length_unit()
        .zip(b.length_unit())
        .map_or(a.step, |(own, other)| own.convert(a.step, other));
    (step / b.step - 1.0).abs() < 1e-4
}
