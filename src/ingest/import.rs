//! `import`: what is left to do, and when the image is finished.
//!
//! `input` opens what is read, `target` decides what it becomes, and `transfer` moves the voxels.
//! Each slab leaves a mark in the destination, so a run that is repeated, and the parts of a shared
//! one, do only what is missing. Whoever finds every mark stores the metadata.

mod target;

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::json;

use super::design::{Design, describe};
use super::destination::{Destination, Mark, Record};
use super::downsample::build_levels;
use super::growth::{carry_over, clear_gap, shared_layer_end};
use super::input::{self, Input};
use super::names::Pattern;
use super::pending::{delete_renamed, preview, publish};
use super::reduce::Method;
use super::transfer::Transfer;
use super::work::{Resources, Share};
use crate::error::Result;
use crate::format::Array;
use crate::format::create::raise_largest_id;
use crate::index::{Dtype, Position};
use crate::volume::{Reservation, claim_append, claim_only_append, mark_coarser_levels};
use target::{Change, Target};

/// Each field is the flag of that name, which `slicefs import --help` explains.
#[derive(Clone, Debug)]
pub(crate) struct Import {
    pub(crate) sources: Vec<PathBuf>,
    pub(crate) dest: String,
    pub(crate) view: Option<String>,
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
    fn open_destination(&self) -> Result<Destination> {
        Destination::open(&self.dest, &self.design, self.append, self.overwrite)
    }

    /// The factor of `--target-mag` along an axis.
    fn mag(&self, axis: &str) -> u64 {
        let place = ["x", "y", "z"].iter().position(|name| *name == axis);
        match (self.target_mag, place) {
            (Some(factors), Some(place)) => factors[place],
            _ => 1,
        }
    }

    /// Equal for runs that may share their slabs. The input's voxels count slab by slab instead.
    fn request(&self, input: &dyn Input) -> String {
        let (method, design) = (self.method.map(Method::name), self.design.summary());
        let (start_z, channel, mag) = (self.start_z, self.channel, self.target_mag);
        json!([input.summary(), start_z, channel, mag, method, design]).to_string()
    }
}

/// Returns lines that say what was done.
pub(crate) fn import(options: &Import, resources: &Resources) -> Result<String> {
    let mut input = input::open(options, resources)?;
    let mut options = options.clone();
    let is_integer = |dtype: Dtype| matches!(dtype.kind(), 'i' | 'u');
    options.design.labels |=
        input.contents().is_labels && options.design.dtype.is_none_or(is_integer);
    let dest = options.open_destination()?;
    if let Some(record) = dest.record.as_ref().filter(|_| dest.is_unfinished()) {
        let is_as_begun = |input: &dyn Input| options.request(input) == record.request;
        if !is_as_begun(&*input)
            && let Some(begun) = input::reopen(&options, resources, is_as_begun)
        {
            input = begun;
        }
    }
    let run = Run {
        options: &options,
        input: &*input,
        dest,
        resources,
    };
    run.start_or_resume()
}

struct Run<'a> {
    options: &'a Import,
    input: &'a dyn Input,
    dest: Destination,
    resources: &'a Resources,
}

impl Run<'_> {
    fn start_or_resume(mut self) -> Result<String> {
        let options = self.options;
        let request = options.request(self.input);
        let mut resumed = None;
        if let Some(record) = self.dest.record.clone().filter(|it| it.request == request) {
            match record.finished {
                None => resumed = Some(record),
                Some(_) if record.lacks_levels && options.part.is_none() && !options.overwrite => {
                    let line = format!("{}: its finest level is finished", self.dest.address());
                    return self.add_levels(line);
                }
                Some(stamp) if options.part.is_some() && stamp == self.input.whole_stamp()? => {
                    return Ok(self.already_finished());
                }
                Some(_) => {}
            }
        }
        let target = Target::choose(options, self.input.contents(), &self.dest, resumed.as_ref());
        // Before the record, so that whoever finds that unfinished also finds us at work.
        let claim = match target.as_ref().map(|target| &target.change) {
            Ok(Change::Grown { image, .. }) if resumed.is_none() && options.part.is_none() => {
                Some(claim_only_append(&*image.finest)?)
            }
            Ok(Change::Grown { image, .. }) => Some(claim_append(&*image.finest)?),
            _ => None,
        };
        // Before the look at the record, so that none is of a part that has begun since.
        let earlier_marks = self.dest.marks()?;
        if self.has_changed_since_opened(target.as_ref().ok())? {
            drop(claim);
            self.dest = options.open_destination()?;
            return self.start_or_resume();
        }
        let target = target?;
        let (dtype, is_labels) = target.voxel_type();
        let method = Method::choose(options.method, dtype, is_labels)?;

        let was_free = self.dest.is_free();
        if let Change::New(image) = &target.change
            && resumed.is_none()
            && options.overwrite
            && !was_free
        {
            self.dest.clear(image, &self.input.locations()?)?;
        }
        let root = self.dest.root.clone();
        let array = preview(&self.dest.storage, &|documents| {
            target.describe(documents, &root)
        })?;
        let record = Record::new(request, target.grows_from());
        if resumed.is_none() && !self.begin(record, &earlier_marks)? {
            return Ok(self.already_finished());
        }
        let axes = &array.description().axes;
        let factors: Position = axes.iter().map(|axis| options.mag(&axis.name)).collect();
        let (input, placed) = (self.input, &target.placed);
        let transfer = Transfer::new(
            input,
            array.clone(),
            placed,
            &factors,
            method,
            self.resources,
        );

        let count = transfer.slab_count();
        let own = options.part.map_or(0..count, |part| part.of(count));
        if let Change::Grown {
            image, sections, ..
        } = &target.change
        {
            self.reserve_last_layer(&*image.finest, *sections, &transfer)?;
        }
        let todo = self.slabs_to_do(&transfer, own.clone())?;
        if let Change::Grown {
            image, sections, ..
        } = &target.change
            && todo.contains(&0)
        {
            carry_over(&image.finest, &array, self.resources)?;
            if let Some(z) = axes.iter().position(|axis| axis.name == "z") {
                let skipped = *sections..placed.start[z] / factors[z];
                clear_gap(&array, z, skipped, self.resources)?;
            }
        }
        let is_new = matches!(target.change, Change::New(_));
        let may_hold_voxels = resumed.is_some() || !is_new;
        transfer.run(&todo, may_hold_voxels, &|mark, id| {
            if let Some(claim) = &claim {
                claim.keep_alive();
            }
            self.dest.add_mark(mark, id)
        })?;

        let marks = self.dest.marks()?;
        let others = (0..count).filter(|number| !own.contains(number));
        let missing = count_missing(&transfer, &marks, others)?;
        if missing > 0 && !self.was_finished_elsewhere(&*array)? {
            return Ok(format!(
                "{}: this part is done; other parts have {missing} of {count} slabs left",
                self.dest.address()
            ));
        }
        if missing == 0 {
            self.publish(&target, &*array, &marks)?;
        }

        let what = describe(axes, array.description().shape(), dtype);
        let mut line = format!("imported {}: {what}", array.address());
        let kept = own.count() - todo.len();
        if kept > 0 {
            line += &format!(" (resumed after {kept} of {count} slabs)");
        }
        let wants_levels = is_new && input.contents().has_levels;
        if options.part.is_some() {
            if missing == 0 {
                self.dest.finish(Some(input.whole_stamp()?))?;
            }
            if wants_levels {
                line += "; `slicefs downsample` builds its coarser levels";
            }
        } else if wants_levels {
            self.dest.finish_finest_level()?;
            return self.add_levels(line);
        } else {
            self.dest.finish(None)?;
        }
        Ok(line)
    }

    /// Takes the place of whatever import was there. False if other parts have finished this one.
    fn begin(&mut self, record: Record, earlier_marks: &BTreeSet<Mark>) -> Result<bool> {
        if record.grows_from.is_some() && self.dest.is_unfinished() {
            let address = self.dest.address();
            log::warn!("{address}: its unfinished append of other sections is given up");
        }
        for mark in earlier_marks {
            self.dest.forget_mark(*mark)?;
        }
        self.dest.begin(record)
    }

    fn already_finished(&self) -> String {
        format!("{} is already finished", self.dest.address())
    }

    /// Whether another run has got further while `target` was being chosen. An append would
    /// otherwise start at the wrong section.
    fn has_changed_since_opened(&self, target: Option<&Target>) -> Result<bool> {
        if self.dest.is_outdated()? {
            return Ok(true);
        }
        // An append without parts leaves no record behind.
        let Some(Change::Grown { image, .. }) = target.map(|target| &target.change) else {
            return Ok(false);
        };
        let latest = self.dest.image(self.options.design.layer())?;
        Ok(latest.description().shape() != image.finest.description().shape())
    }

    fn was_finished_elsewhere(&self, array: &dyn Array) -> Result<bool> {
        let (layer, shape) = (self.options.design.layer(), array.description().shape());
        self.dest.was_finished_elsewhere(layer, shape)
    }

    /// Keeps writers out of the objects that old and new sections share, also after this run.
    /// `sections` is how many the image had when the append began.
    fn reserve_last_layer(
        &self,
        old: &dyn Array,
        sections: u64,
        transfer: &Transfer,
    ) -> Result<()> {
        let shape = old.description().shape();
        // A run that was interrupted at its very end has stored the new shape already.
        let Some((z, end)) = shared_layer_end(old).filter(|(z, _)| shape[*z] == sections) else {
            return Ok(());
        };
        // Listed first, so that none is of a part that has made the reservation since.
        let marks = self.dest.marks()?;
        let reservation = Reservation::of(old, shape);
        if reservation.exists()? {
            return Ok(());
        }
        // It was deleted, or an older slicefs made none, so writers may have been in that layer.
        // The first slab stands for `carry_over` too.
        for mark in marks.range(..*Mark::all_of(transfer.slab_count()).start()) {
            if mark.slab == 0 || transfer.slab(mark.slab).start[z] < end {
                self.dest.forget_mark(*mark)?;
            }
        }
        reservation.make()
    }

    /// Those of `slabs` that have no mark, or whose input has changed since.
    fn slabs_to_do(&self, transfer: &Transfer, slabs: std::ops::Range<u64>) -> Result<Vec<u64>> {
        let marks = self.dest.marks()?;
        let mut todo = Vec::new();
        for number in slabs {
            if !is_done(transfer, &marks, number)? {
                // If the input were put back as it was, an old mark would vouch for the new voxels.
                for old in marks.range(Mark::all_of(number)) {
                    self.dest.forget_mark(*old)?;
                }
                todo.push(number);
            }
        }
        Ok(todo)
    }

    /// Stores the metadata, once every slab is there.
    fn publish(&self, target: &Target, array: &dyn Array, marks: &BTreeSet<Mark>) -> Result<()> {
        let mut largest_id = None;
        if array.description().tracks_largest_id {
            for mark in marks {
                largest_id = largest_id.max(self.dest.largest_id(*mark)?);
            }
        }
        if let Change::Grown { image, .. } = &target.change {
            mark_coarser_levels(&*image.finest)?;
        }
        if !self.was_finished_elsewhere(array)? {
            publish(&*self.dest.storage, &|documents| {
                let key = target.describe(documents, &self.dest.root)?;
                if let Some(id) = largest_id {
                    raise_largest_id(documents, &key, id)?;
                }
                Ok(key)
            })?;
        }
        if let Change::Grown {
            image, sections, ..
        } = &target.change
        {
            delete_renamed(&*image.finest, array)?;
            let mut old_shape = Position::from(array.description().shape());
            for (axis, len) in array.description().axes.iter().zip(&mut old_shape) {
                if axis.name == "z" {
                    *len = *sections;
                }
            }
            Reservation::of(&*image.finest, &old_shape).delete()?;
        }
        Ok(())
    }

    /// Builds the coarser levels anew. The input's own may be stale, and do not fit a view.
    fn add_levels(&self, mut lines: String) -> Result<String> {
        let finest = self.dest.image(self.options.design.layer())?;
        let method = self.options.method.or(self.input.contents().level_method);
        build_levels(&finest, method, self.resources, &mut |line| {
            lines += "\n";
            lines += &line;
            Ok(())
        })?;
        self.dest.finish(None)?;
        Ok(lines)
    }
}

fn has_mark(marks: &BTreeSet<Mark>, slab: u64) -> bool {
    marks.range(Mark::all_of(slab)).next().is_some()
}

fn is_done(transfer: &Transfer, marks: &BTreeSet<Mark>, slab: u64) -> Result<bool> {
    Ok(has_mark(marks, slab) && marks.contains(&transfer.mark(slab)?))
}

/// Checking a mark may take many requests, so that is left until no slab lacks one.
fn count_missing(
    transfer: &Transfer,
    marks: &BTreeSet<Mark>,
    slabs: impl Iterator<Item = u64> + Clone,
) -> Result<usize> {
    let mut missing = slabs.clone().filter(|slab| !has_mark(marks, *slab)).count();
    if missing == 0 {
        for slab in slabs {
            missing += usize::from(!is_done(transfer, marks, slab)?);
        }
    }
    Ok(missing)
}
