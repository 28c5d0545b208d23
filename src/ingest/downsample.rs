//! Building and refreshing the coarser levels of multiscale images, each from the one below.
//!
//! This file decides what to do for each level, and keeps its metadata and its marks. `compute`
//! makes the voxels. `volume::marks` explains how all this stays right while others write.

mod compute;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::design::describe;
use super::images::find_images;
use super::pending::{delete_renamed, preview, publish};
use super::reduce::{Method, Reduction};
use super::work::{Resources, Share};
use crate::error::{Result, fail};
use crate::format::create::{Documents, Format, Multiscale, coarser_shape};
use crate::format::{Array, Description, Source};
use crate::index::{Axis, Position, choose_halving, spatial_axes};
use crate::storage::{Part, join};
use crate::volume::Engine;
use crate::volume::marks::{self, Refresh};
use compute::{Computation, Workplace};

/// Where the parts of a shared run record that they are done, under the level that they build.
const PARTS: &str = ".slicefs/downsample";
/// A mount refreshes levels beside its other work, so the voxels in hand are kept few.
const MEMORY_IN_MOUNT: u64 = 32 << 20;

/// Each field is the flag of that name, which `slicefs downsample --help` explains.
#[derive(Debug, Default)]
pub(crate) struct Downsample {
    pub(crate) dest: String,
    pub(crate) method: Option<Method>,
    pub(crate) level: Option<u64>,
    pub(crate) part: Option<Share>,
    pub(crate) stale: bool,
}

/// Calls `report` with a line for each level.
pub(crate) fn downsample(
    options: &Downsample,
    resources: &Resources,
    report: &mut dyn FnMut(String) -> Result<()>,
) -> Result<()> {
    let mut arrays = find_images(&Source::open(&options.dest)?)?;
    let has_pyramid = |array: &Arc<dyn Array>| array.description().pyramid.is_some();
    if arrays.iter().any(has_pyramid) {
        arrays.retain(has_pyramid);
    }
    if arrays.is_empty() {
        fail!(
            NotFound,
            "{}: it holds no image; make one with `slicefs import`",
            options.dest
        );
    }
    let workplace = Workplace {
        resources,
        engine: None,
    };
    for array in arrays {
        Run::new(&array, options, workplace, report)?.all_levels()?;
    }
    Ok(())
}

/// `downsample` for the one image whose finest level this is.
pub(super) fn build_levels(
    finest: &Arc<dyn Array>,
    method: Option<Method>,
    resources: &Resources,
    report: &mut dyn FnMut(String) -> Result<()>,
) -> Result<()> {
    let options = Downsample {
        method,
        ..Downsample::default()
    };
    let workplace = Workplace {
        resources,
        engine: None,
    };
    Run::new(finest, &options, workplace, report)?.all_levels()?;
    Ok(())
}

/// What `mount --downsample` does: `downsample --stale` for the pyramid that `level` belongs to.
/// Says whether all its levels are then up to date.
pub(crate) fn refresh_levels(engine: &Arc<Engine>, level: &Arc<dyn Array>) -> Result<bool> {
    let settings = &engine.settings;
    let memory = settings.cache_bytes.min(MEMORY_IN_MOUNT);
    let workplace = Workplace {
        resources: &Resources::new(Some(memory), Some(settings.spill_dir.clone())),
        engine: Some(engine),
    };
    let options = Downsample {
        stale: true,
        ..Downsample::default()
    };
    let mut report = |line: String| {
        log::debug!("{line}");
        Ok(())
    };
    Run::new(level, &options, workplace, &mut report)?.all_levels()
}

/// The work on one image.
struct Run<'a> {
    options: &'a Downsample,
    workplace: Workplace<'a>,
    report: &'a mut dyn FnMut(String) -> Result<()>,
    finest: Arc<dyn Array>,
    /// The directories of the levels that exist, finest first.
    levels: Vec<String>,
    is_up_to_date: bool,
}

/// One level to make, and how it follows from the one below.
struct Step {
    number: usize,
    finer: Arc<dyn Array>,
    /// The level as it is, if it exists.
    old: Option<Arc<dyn Array>>,
    /// How much coarser it is than `finer`, and than the finest level.
    factors: Position,
    total_factors: Position,
}

impl<'a> Run<'a> {
    /// `array` is any level of the image.
    fn new(
        array: &Arc<dyn Array>,
        options: &'a Downsample,
        workplace: Workplace<'a>,
        report: &'a mut dyn FnMut(String) -> Result<()>,
    ) -> Result<Self> {
        array.sink()?;
        let finest = match array.description().pyramid {
            Some(_) => array.open_level(0)?,
            None => array.clone(),
        };
        let levels = match &finest.description().pyramid {
            Some(pyramid) => pyramid.levels.clone(),
            None => Multiscale::of(finest.clone())?.levels,
        };
        Ok(Self {
            options,
            workplace,
            report,
            finest,
            levels,
            is_up_to_date: true,
        })
    }

    /// Says whether the levels that it dealt with are up to date.
    fn all_levels(mut self) -> Result<bool> {
        let mut finer = self.finest.clone();
        let mut total_factors: Position = finer.description().shape().iter().map(|_| 1).collect();
        for number in 1.. {
            let Some(step) = self.step(number, finer, &total_factors)? else {
                break;
            };
            total_factors = step.total_factors.clone();
            let made = match (self.options.level, &step.old) {
                (Some(wanted), _) if wanted > number as u64 => Some(self.pass_over(&step, wanted)?),
                (_, Some(old)) if self.options.stale => Some(self.refresh(&step, old)?),
                _ => self.build(&step, self.method(self.options.method)?)?,
            };
            match made {
                Some(level) if self.options.level != Some(number as u64) => finer = level,
                _ => break,
            }
        }
        Ok(self.is_up_to_date)
    }

    /// `None` if there is to be no such level.
    fn step(
        &mut self,
        number: usize,
        finer: Arc<dyn Array>,
        finer_factors: &[u64],
    ) -> Result<Option<Step>> {
        let source = finer.description();
        let mut old = None;
        let factors = if let Some(key) = self.levels.get(number) {
            let old = old.insert(self.finest.place().open_beside(key)?);
            factors_between(source, old.description())
                .map_err(|error| error.within(old.address()))?
        } else {
            let chunk = &self.finest.description().grid.cell;
            let reason = match choose_halving(source.shape(), &source.axes, chunk) {
                Some(_) if self.finest.original().is_some() => Err(
                    "edits have only the levels of their source; apply or import them to build more",
                ),
                Some(factors) if !self.options.stale => Ok(factors),
                Some(_) => {
                    Err("it has no coarser level to refresh; leave --stale out to build one")
                }
                None => Err("one chunk holds it, so no coarser level is needed"),
            };
            match reason {
                Ok(factors) => factors,
                Err(reason) => {
                    if number == 1 || self.options.level.is_some() {
                        (self.report)(format!("{}: {reason}", finer.address()))?;
                    }
                    return Ok(None);
                }
            }
        };
        let pairs = finer_factors.iter().zip(&factors);
        Ok(Some(Step {
            total_factors: pairs.map(|(a, b)| a.saturating_mul(*b)).collect(),
            number,
            finer,
            old,
            factors,
        }))
    }

    fn method(&self, asked: Option<Method>) -> Result<Method> {
        let about = self.finest.description();
        Method::choose(asked, about.dtype, about.is_labels)
            .map_err(|error| error.within(self.finest.address()))
    }

    /// For a level below the only one that is wanted.
    fn pass_over(&self, step: &Step, wanted: u64) -> Result<Arc<dyn Array>> {
        let number = step.number;
        match &step.old {
            Some(old) if !marks::is_stale(&**old)? => Ok(old.clone()),
            _ => fail!(
                Invalid,
                "{}: level {wanted} needs level {number}, which is not finished; run --level \
                 {number} first",
                self.finest.address()
            ),
        }
    }

    /// The method that made an existing level.
    fn method_of(&self, step: &Step, level: &dyn Array) -> Result<Method> {
        let recorded = marks::method_above(&*step.finer)?;
        match (
            recorded.as_deref().and_then(Method::from_name),
            self.options.method,
        ) {
            (Some(known), Some(asked)) if known != asked => fail!(
                Invalid,
                "{}: it was made by {}, and must not mix two methods; leave out --method or --stale",
                level.address(),
                known.name()
            ),
            (None, None) => {
                let method = self.method(None)?;
                log::warn!(
                    "{}: the method that made it is unknown, so it is refreshed by {}; \
                     `slicefs downsample --method` rebuilds all of it by one method",
                    level.address(),
                    method.name()
                );
                Ok(method)
            }
            (known, asked) => self.method(known.or(asked)),
        }
    }

    /// Recomputes what is stale in an existing level, and gives the level.
    fn refresh(&mut self, step: &Step, level: &Arc<dyn Array>) -> Result<Arc<dyn Array>> {
        if !marks::is_stale(&**level)? {
            (self.report)(format!("{} is up to date", level.address()))?;
            return Ok(level.clone());
        }
        let method = self.method_of(step, &**level)?;
        let refresh = Refresh::begin(&step.finer, &**level, false)?;
        let Some(boxes) = refresh
            .boxes
            .as_ref()
            .filter(|_| !is_too_short(step, &**level))
        else {
            // Building makes a claim of its own, and must not find this one.
            drop(refresh);
            return Ok(self.build(step, method)?.unwrap_or_else(|| level.clone()));
        };
        if !boxes.is_empty() {
            check_type(step, &**level)?;
            warn_if_edited(&**level)?;
            self.computation(step, level, method, &refresh)
                .boxes(boxes)?;
        }
        let line = format!("refreshed {} by {}", level.address(), method.name());
        self.finish(refresh, &**level, line)?;
        Ok(level.clone())
    }

    /// Builds all of a level, and gives it. `None` if other parts of a shared run are not done yet.
    fn build(&mut self, step: &Step, method: Method) -> Result<Option<Arc<dyn Array>>> {
        let (storage, part) = (self.finest.storage().clone(), self.options.part);
        let source = step.finer.description();
        let shape = coarser_shape(source.shape(), &source.axes, &step.factors);
        let change = |documents: &mut Documents| {
            let mut image = Multiscale::of(self.finest.clone())?;
            image.levels = self.levels.clone();
            image.set_level(documents, step.number, &step.total_factors, &shape)
        };
        // A level of edits keeps the metadata of its source, even if that is a voxel shorter.
        let of_edits = step.old.as_ref().filter(|old| old.original().is_some());
        let level = match of_edits {
            Some(level) => level.clone(),
            None => preview(&storage, &change)?,
        };
        check_type(step, &*level)?;
        if of_edits.is_none() && level.description().shape() != &shape[..] {
            fail!(
                Unsupported,
                "{}: its shape does not follow from the level below; remove it",
                level.address()
            );
        }
        if part.is_some() && level.description().chunks_per_object.is_none() {
            fail!(
                Unsupported,
                "{}: parts would share its hashed shards; leave --part out",
                level.address()
            );
        }

        warn_if_edited(&*level)?;
        marks::mark_coarser_levels(&*step.finer)?;
        marks::record_method_above(&*step.finer, &method.name())?;
        let mut refresh = Refresh::begin(&step.finer, &*level, part.is_some())?;
        refresh.boxes = None;
        self.computation(step, &level, method, &refresh)
            .everything(part)?;
        if let Some(part) = part
            && !finish_part(&*level, method, part, &mut refresh.notes)?
        {
            (self.report)(format!(
                "{}: this part is done; the level is finished when all {} are",
                level.address(),
                part.count
            ))?;
            return Ok(None);
        }

        if of_edits.is_none() {
            publish(&*storage, &change)?;
        }
        match &step.old {
            Some(old) => delete_renamed(&**old, &*level)?,
            None => self.levels.push(level.directory().to_owned()),
        }
        let level = self.finest.place().open_beside(level.directory())?;
        marks::forget_edits(&*level)?;
        storage.delete_tree(&join(level.directory(), PARTS))?;
        let about = self.finest.description();
        let what = describe(&about.axes, &shape, about.dtype);
        let line = format!("built {} by {}: {what}", level.address(), method.name());
        self.finish(refresh, &*level, line)?;
        Ok(Some(level))
    }

    fn computation<'r>(
        &self,
        step: &Step,
        level: &Arc<dyn Array>,
        method: Method,
        refresh: &'r Refresh,
    ) -> Computation<'r>
    where
        'a: 'r,
    {
        let source = step.finer.description();
        let mut phase = Position::new();
        for (axis, &factor) in source.axes.iter().zip(&step.factors) {
            phase.push(axis.voxel_offset.rem_euclid(factor as i64) as u64);
        }
        let reduction = Reduction {
            method,
            dtype: source.dtype,
            factors: step.factors.clone(),
            phase,
        };
        Computation::new(&step.finer, level, reduction, refresh, self.workplace)
    }

    fn finish(&mut self, refresh: Refresh, level: &dyn Array, mut line: String) -> Result<()> {
        if !refresh.finish(level)? {
            self.is_up_to_date = false;
            line.push_str("; it stays stale, because someone else is writing to this image");
        }
        (self.report)(line)
    }
}

/// Whether the finer level has grown since this one was made.
fn is_too_short(step: &Step, level: &dyn Array) -> bool {
    let (fine, coarse) = (
        step.finer.description().shape(),
        level.description().shape(),
    );
    (0..fine.len()).any(|axis| coarse[axis] < fine[axis] / step.factors[axis])
}

fn check_type(step: &Step, level: &dyn Array) -> Result<()> {
    if level.description().dtype != step.finer.description().dtype {
        fail!(
            Unsupported,
            "{}: its type is not that of the level below; remove it",
            level.address()
        );
    }
    Ok(())
}

fn warn_if_edited(level: &dyn Array) -> Result<()> {
    if marks::was_edited(level)? {
        log::warn!(
            "{}: this level was edited, and what is recomputed overwrites those edits",
            level.address()
        );
    }
    Ok(())
}

/// Records that one part of a shared run is done, and says whether all are.
///
/// Each part lists the notes that it has dealt with. Once all are done, `notes` keeps only those
/// that every part lists: the others came while the run was under way.
fn finish_part(
    level: &dyn Array,
    method: Method,
    part: Share,
    notes: &mut BTreeSet<String>,
) -> Result<bool> {
    let storage = level.storage();
    let run = format!("{PARTS}/v1/{}-of-{}", method.name(), part.count);
    let folder = join(level.directory(), &run);
    let lines: String = notes.iter().flat_map(|name| [name, "\n"]).collect();
    storage.put(&join(&folder, &part.number.to_string()), lines.as_bytes())?;
    let mut done = storage.list(&folder)?;
    done.retain(|entry| entry.name.parse::<u64>().is_ok());
    if (done.len() as u64) < part.count {
        return Ok(false);
    }
    for entry in done {
        let key = join(&folder, &entry.name);
        let fetched = storage.get(&key, Part::Whole { at_most: 1 << 28 })?;
        let bytes = fetched.map(|fetched| fetched.bytes).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let theirs: BTreeSet<&str> = text.lines().collect();
        notes.retain(|name| theirs.contains(name.as_str()));
    }
    Ok(true)
}

/// The whole factors by which an existing level is coarser than the one below.
fn factors_between(fine: &Description, coarse: &Description) -> Result<Position> {
    if fine.axes.len() != coarse.axes.len() {
        fail!(Corrupt, "it has other axes than the level below; remove it");
    }
    let spatial = spatial_axes(&fine.axes);
    let can_state_size = Format::from_name(coarse.format).is_none_or(|it| it.has_voxel_size);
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
            None if fine.axes[axis].name == "z" && !can_state_size => Ok(2),
            None => Ok([2, whole(long as f64 / short.max(1) as f64)]
                .into_iter()
                .find(|factor| fits(*factor))
                .unwrap_or(2)),
        }
    };
    (0..fine.axes.len()).map(factor).collect()
}
