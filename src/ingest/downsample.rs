//! Building and refreshing the coarser levels of multiscale images, each from the one below.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::design::describe;
use super::images::find_images;
use super::pending::{check_writable, delete_renamed, open_array, preview, publish};
use super::reduce::{Method, Reduction};
use super::work::{Resources, Share, buffer, progress_bar};
use crate::error::{IoContext, Result, fail};
use crate::format::create::{Documents, Multiscale, coarser_shape};
use crate::format::{Array, Description, Source};
use crate::index::{Axis, Grid, Position, Region, Selection, choose_halving, spatial_axes};
use crate::storage::join;
use crate::volume::{Patch, clear_stale, fan_out, is_stale, mark_coarser_levels};

/// Each field is the flag of that name, which `slicefs downsample --help` explains.
#[derive(Debug)]
pub(crate) struct Downsample {
    pub(crate) dest: String,
    pub(crate) method: Option<Method>,
    pub(crate) level: Option<u64>,
    pub(crate) part: Option<Share>,
}

/// Calls `report` with a line for each level.
pub(crate) fn downsample(
    options: &Downsample,
    resources: &Resources,
    report: &mut dyn FnMut(String) -> Result<()>,
) -> Result<()> {
    let mut arrays = find_images(&Source::open(&options.dest)?)?;
    if arrays
        .iter()
        .any(|array| array.description().pyramid.is_some())
    {
        arrays.retain(|array| array.description().pyramid.is_some());
    }
    if arrays.is_empty() {
        fail!(
            NotFound,
            "{}: it holds no image; make one with `slicefs import`",
            options.dest
        );
    }
    for array in arrays {
        check_writable(&*array)?;
        let finest = array
            .description()
            .pyramid
            .as_ref()
            .map_or(array.directory(), |pyramid| &pyramid.levels[0]);
        build_levels(
            Multiscale::of(open_array(array.storage().clone(), finest)?)?,
            options,
            resources,
            report,
        )?;
    }
    Ok(())
}

fn build_levels(
    mut image: Multiscale,
    options: &Downsample,
    resources: &Resources,
    report: &mut dyn FnMut(String) -> Result<()>,
) -> Result<()> {
    let (finest, storage) = (image.finest.clone(), image.finest.storage().clone());
    let dtype = finest.description().dtype;
    let method = Method::choose(options.method, dtype, finest.description().is_labels)
        .map_err(|error| error.within(finest.address()))?;
    let mut below = finest.clone();
    let mut total: Position = finest.description().shape().iter().map(|_| 1).collect();
    for number in 1.. {
        let old = image
            .levels
            .get(number)
            .map(|key| open_array(storage.clone(), key))
            .transpose()?;
        let source = below.description();
        let factors = match &old {
            Some(old) => factors_between(source, old.description())
                .map_err(|error| error.within(old.address()))?,
            None => match choose_halving(
                source.shape(),
                &source.axes,
                &finest.description().grid.cell,
            ) {
                Some(factors) => factors,
                None if number == 1 || options.level.is_some() => {
                    return report(format!(
                        "{}: one chunk holds it, so no coarser level is needed",
                        below.address()
                    ));
                }
                None => break,
            },
        };
        total
            .iter_mut()
            .zip(&factors)
            .for_each(|(total, factor)| *total = total.saturating_mul(*factor));
        if let Some(wanted) = options.level.filter(|wanted| *wanted > number as u64) {
            match old {
                Some(old) if !is_stale(&*old)? => below = old,
                _ => fail!(
                    Invalid,
                    "{}: level {wanted} needs level {number}, which is not finished; run --level {number} first",
                    finest.address()
                ),
            }
            continue;
        }

        let shape = coarser_shape(source.shape(), &source.axes, &factors);
        let change = |documents: &mut Documents| image.set_level(documents, number, &total, &shape);
        let level = preview(&storage, &change)?;
        if level.description().shape() != &shape[..] || level.description().dtype != dtype {
            fail!(
                Unsupported,
                "{}: its shape or type does not follow from the level below; remove it",
                level.address()
            );
        }
        if options.part.is_some() && level.description().chunks_per_object.is_none() {
            fail!(
                Unsupported,
                "{}: parts would share its hashed shards; leave --part out",
                level.address()
            );
        }
        mark_coarser_levels(&*below)?;
        let phase = source
            .axes
            .iter()
            .zip(&factors)
            .map(|(axis, &factor)| axis.voxel_offset.rem_euclid(factor as i64) as u64);
        let reduction = Reduction {
            method,
            dtype,
            phase: phase.collect(),
            factors,
        };
        build_level(&below, &level, &reduction, options.part, resources)?;

        let parts = join(level.directory(), ".slicefs/downsample");
        if let Some(part) = options.part {
            let done = join(&parts, &format!("v1/{}-of-{}", method.name(), part.count));
            storage.put(&join(&done, &part.number.to_string()), b"")?;
            let left = part.count.saturating_sub(storage.list(&done)?.len() as u64);
            if left > 0 {
                return report(format!(
                    "{}: this part is done; the level is finished when all {} are",
                    level.address(),
                    part.count
                ));
            }
        }
        publish(&*storage, &change)?;
        old.map_or(Ok(()), |old| delete_renamed(&*old, &*level))?;
        below = open_array(storage.clone(), level.directory())?;
        clear_stale(&*below)?;
        storage.delete_tree(&parts)?;
        report(format!(
            "built {} by {}: {}",
            below.address(),
            method.name(),
            describe(&finest.description().axes, &shape, dtype)
        ))?;
        if options.level.is_some() {
            break;
        }
        if number == image.levels.len() {
            image.levels.push(below.directory().to_owned());
        }
    }
    Ok(())
}

/// The whole factors by which an existing level is coarser than the one below.
fn factors_between(fine: &Description, coarse: &Description) -> Result<Position> {
    if fine.axes.len() != coarse.axes.len() {
        fail!(Corrupt, "it has other axes than the level below; remove it");
    }
    let spatial = spatial_axes(&fine.axes);
    let factor = |axis: usize| {
        let step = |axes: &[Axis]| axes[axis].scale.as_ref().map(|scale| scale.step);
        let (long, short) = (fine.shape()[axis], coarse.shape()[axis]);
        let fits = |factor: u64| (long / factor..=long.div_ceil(factor)).contains(&short);
        let ratio = step(&coarse.axes)
            .zip(step(&fine.axes))
            .map(|(coarse, fine)| coarse / fine);
        let whole = |ratio: f64| (ratio.round() as u64).clamp(1, 1 << 10);
        match ratio {
            Some(ratio) if (ratio - whole(ratio) as f64).abs() < 1e-3 => Ok(whole(ratio)),
            // Some writers state the ratio of the shapes, which is uneven for odd lengths.
            Some(ratio) => match [2, whole(ratio)].into_iter().find(|factor| fits(*factor)) {
                Some(factor) => Ok(factor),
                None => fail!(
                    Unsupported,
                    "it is {ratio} times coarser than the level below, which is no whole number; remove it"
                ),
            },
            None if short >= long || !spatial.contains(&axis) => Ok(1),
            // If neither fits, sections were appended below, and uncalibrated levels halve.
            None if fine.axes[axis].name == "z" && coarse.format == "hub" => Ok(2),
            None => Ok([2, whole(long as f64 / short.max(1) as f64)]
                .into_iter()
                .find(|factor| fits(*factor))
                .unwrap_or(2)),
        }
    };
    (0..fine.axes.len()).map(factor).collect()
}

/// Which objects of an array are stored.
struct Presence<'a> {
    array: &'a dyn Array,
    listed: Option<(Grid, HashSet<Position>)>,
}

impl<'a> Presence<'a> {
    fn of(array: &'a dyn Array) -> Result<Self> {
        Ok(Self {
            array,
            listed: array
                .description()
                .object_grid()
                .zip(array.stored_objects()?),
        })
    }

    /// Boxes that cover all that is stored.
    fn regions(&self) -> impl Iterator<Item = Region> {
        let listed = self
            .listed
            .iter()
            .flat_map(|(grid, objects)| objects.iter().map(|object| grid.region(object)));
        listed.chain(
            self.listed
                .is_none()
                .then(|| Region::whole(self.array.description().shape())),
        )
    }

    fn touches(&self, region: &Region) -> Result<bool> {
        if let Some((grid, objects)) = &self.listed {
            return Ok(grid
                .cells_of(region)
                .positions()
                .any(|object| objects.contains(&object)));
        }
        for chunk in self.array.description().grid.cells_of(region).positions() {
            if self.array.version(&self.array.object_of(&chunk))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Reduces pieces of a few chunks in parallel, and stores them in batches of whole objects.
fn build_level(
    below: &Arc<dyn Array>,
    level: &Arc<dyn Array>,
    reduction: &Reduction,
    part: Option<Share>,
    resources: &Resources,
) -> Result<()> {
    const BATCH_BYTES: u64 = 64 << 20;
    const BATCH_OBJECTS: u64 = 256;
    let description = level.description();
    let (from, to) = (
        resources.volume(below.clone()),
        resources.volume(level.clone()),
    );
    // The padding around a webKnossos layer's box would darken its edges.
    let within = below
        .description()
        .data_region
        .clone()
        .unwrap_or_else(|| Region::whole(below.description().shape()));
    let wanted = reduction.target_of(&within);
    let bytes = |shape: &[u64]| {
        Region::whole(shape)
            .count()
            .saturating_mul(description.dtype.size() as u64)
    };
    let objects = description
        .object_grid()
        .unwrap_or_else(|| description.grid.clone());
    let is_sharded = objects != description.grid;
    let pieces = piece_grid(description, &objects);
    let threads = resources.threads(
        bytes(&pieces.cell)
            .saturating_mul(Region::whole(&reduction.factors).count().saturating_add(1)),
    );
    let cells = objects.cells();
    let own = part.map_or(0..cells.count(), |part| part.of(cells.count()));
    let object_bytes = bytes(
        &objects
            .cell
            .iter()
            .zip(description.shape())
            .map(|(a, b)| *a.min(b))
            .collect::<Position>(),
    )
    .max(1);
    let batch_len = (BATCH_BYTES.min(resources.quarter()) / object_bytes).clamp(1, BATCH_OBJECTS);
    let share = bytes(description.shape()) / cells.count().max(1);
    // An object that exists is rewritten even if all below it is gone.
    let (sources, targets) = (Presence::of(&**below)?, Presence::of(&**level)?);
    let regions = sources
        .regions()
        .map(|region| reduction.target_of(&region))
        .chain(targets.regions());
    let numbers = regions
        .flat_map(|region| objects.cells_of(&region).positions())
        .map(|at| cells.number_of(&at));
    let numbers = Vec::from_iter(
        numbers
            .filter(|number| own.contains(number))
            .collect::<BTreeSet<_>>(),
    );
    let progress = progress_bar(numbers.len() as u64 * share);

    for batch in numbers.chunks(batch_len as usize) {
        let survey = |number: &u64| {
            let mut todo = Vec::new();
            let Some(object) = objects.region(&cells.nth(*number)).intersect(&wanted) else {
                return Ok(todo);
            };
            let exists = targets.touches(&object)?;
            for piece in pieces
                .cells_of(&object)
                .positions()
                .filter_map(|at| pieces.region(&at).intersect(&object))
            {
                if exists || sources.touches(&reduction.source_of(&piece, &within))? {
                    todo.push((piece, exists));
                }
            }
            Ok(todo)
        };
        let todo = fan_out(resources.threads(0), batch, survey)
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .concat();
        let spill = (object_bytes > 2 * resources.quarter() && !todo.is_empty())
            .then(|| resources.spill_file())
            .transpose()?;
        let todo: Vec<_> = todo
            .into_iter()
            .zip((0..).map(|number| number * bytes(&pieces.cell)))
            .collect();
        let patches = fan_out(threads, &todo, |((piece, exists), offset)| {
            let source = reduction.source_of(piece, &within);
            let (mut voxels, mut reduced) = (
                buffer(bytes(&source.shape()))?,
                buffer(bytes(&piece.shape()))?,
            );
            from.read(&Selection::of_region(&source), &mut voxels)?;
            // Within a shard, absent chunks show only as the fill value.
            if is_sharded
                && !exists
                && voxels
                    .chunks_exact(description.fill.len())
                    .all(|voxel| voxel == description.fill)
            {
                return Ok(None);
            }
            reduction.apply(&source, &voxels, piece, &mut reduced);
            let selection = Selection::of_region(piece);
            let Some(file) = &spill else {
                return Ok(Some(Patch::in_memory(selection, reduced.into())));
            };
            file.write_all_at(&reduced, *offset)
                .at(resources.spill_name())?;
            Ok(Some(Patch::in_file(selection, file.clone(), *offset)))
        });
        to.store(
            &patches
                .into_iter()
                .filter_map(Result::transpose)
                .collect::<Result<Vec<_>>>()?,
        )?;
        progress.inc(batch.len() as u64 * share);
    }
    Ok(())
}

/// Chunks, taken together within an object until they are worth a thread's while.
fn piece_grid(description: &Description, objects: &Grid) -> Grid {
    const PIECE_BYTES: u64 = 256 << 10;
    let mut pieces = description.grid.clone();
    while Region::whole(&pieces.cell).count() * (description.dtype.size() as u64) < PIECE_BYTES {
        let growing = (0..pieces.cell.len())
            .rev()
            .filter(|&axis| pieces.cell[axis] < objects.cell[axis]);
        let Some(axis) = growing.min_by_key(|&axis| pieces.cell[axis]) else {
            break;
        };
        pieces.cell[axis] *= 2;
    }
    pieces
}
