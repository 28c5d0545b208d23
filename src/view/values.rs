//! The steps between a dataset's voxels and those that a view shows, and the way back for saves.
//!
//! A narrow type shows several stored values alike, so a save must not simply convert back. A voxel
//! that is saved with the value that it showed keeps its stored value. Only the changed ones are
//! converted, and each has to be exact in the stored type.

use super::Voxels;
use super::ids::Numbering;
use super::number::{Conversion, is_same_value, to_floats, to_text};
use super::resample::{self, Resampler, Stretch};
use crate::error::{Result, error, fail};
use crate::index::{Dtype, Placement, Selection};

/// Each step holds a buffer while it reads from the one before.
const MAX_STEPS: usize = 8;

#[derive(Clone, Debug)]
enum Step {
    /// `ids`. It can only be the first step.
    Number(Numbering),
    Convert(Conversion),
    /// `range_`, whose type a later `as_` may still choose.
    Stretch(Conversion),
    /// To the type that a layout stores, which holds every value.
    Widen(Conversion),
    Resample(Vec<Option<Stretch>>),
}

impl Step {
    fn conversion(&self) -> Option<Conversion> {
        match self {
            Self::Convert(conversion) | Self::Stretch(conversion) | Self::Widen(conversion) => {
                Some(*conversion)
            }
            Self::Number(_) | Self::Resample(_) => None,
        }
    }

    /// The type that the step gives, if it chooses one.
    fn dtype(&self) -> Option<Dtype> {
        match self {
            Self::Number(_) => Some(Dtype::U16),
            Self::Convert(conversion) | Self::Stretch(conversion) | Self::Widen(conversion) => {
                Some(conversion.to)
            }
            Self::Resample(_) => None,
        }
    }
}

/// Reads stored voxels: those of the dataset, or of one of its levels.
pub(crate) type ReadStored<'a> = &'a dyn Fn(&Selection, &mut [u8]) -> Result<()>;

/// In what ways some stored voxels are shown as other values than they have.
#[derive(Clone, Copy, Default)]
pub(super) struct Inexactness {
    pub(super) any: bool,
    /// Some are shown as a greater value, as negative ones are in an unsigned type.
    pub(super) raised: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Values {
    stored: Dtype,
    stored_fill: Vec<u8>,
    steps: Vec<Step>,
    linear: bool,
}

impl Values {
    pub(super) fn new(stored: Dtype, fill: &[u8]) -> Self {
        Self {
            stored,
            stored_fill: fill.to_vec(),
            steps: Vec::new(),
            linear: false,
        }
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.dtype_after(&self.steps)
    }

    fn dtype_after(&self, steps: &[Step]) -> Dtype {
        let last_chosen = steps.iter().rev().find_map(Step::dtype);
        last_chosen.unwrap_or(self.stored)
    }

    fn conversions(&self) -> impl DoubleEndedIterator<Item = Conversion> {
        self.steps.iter().filter_map(Step::conversion)
    }

    /// Whether the view shows the stored bytes.
    pub(super) fn is_plain(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether different stored values are always shown as different ones.
    pub(super) fn is_lossless(&self) -> bool {
        self.conversions().all(Conversion::is_lossless)
    }

    pub(super) fn is_resampled(&self) -> bool {
        let mut steps = self.steps.iter();
        steps.any(|step| matches!(step, Step::Resample(_)))
    }

    fn is_stretched(&self) -> bool {
        self.conversions().any(|each| each.range.is_some())
    }

    pub(super) fn numbering(&self) -> Option<&Numbering> {
        let Step::Number(numbering) = self.steps.first()? else {
            return None;
        };
        Some(numbering)
    }

    /// Whether a shown value is on the scale of the stored one, so that display ranges apply.
    pub(super) fn keeps_meaning(&self) -> bool {
        !self.is_stretched() && self.numbering().is_none()
    }

    /// Whether the steps can be applied to a coarser level too. Its voxels lie elsewhere, and
    /// near the edge of a crop it has ids that the crop lacks.
    pub(super) fn works_on_levels(&self) -> bool {
        !self.is_resampled() && self.numbering().is_none()
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.is_resampled() {
            fail!(
                ReadOnly,
                "a resampled view is read-only; save through a view without voxel_"
            );
        }
        if self.is_stretched() {
            fail!(
                ReadOnly,
                "a stretched view is read-only; save through a view without range_"
            );
        }
        Ok(())
    }

    fn push(&mut self, step: Step) -> Result<()> {
        if self.steps.len() >= MAX_STEPS {
            fail!(
                Unsupported,
                "a view takes at most {MAX_STEPS} of as_, range_ and voxel_; leave some out"
            );
        }
        self.steps.push(step);
        Ok(())
    }

    fn last_conversion(&mut self) -> Option<&mut Step> {
        let mut steps = self.steps.iter_mut();
        steps.rfind(|step| step.conversion().is_some())
    }

    /// `ids`, with the name of the view's table.
    pub(super) fn number_ids(&mut self, table: String, first_new: Option<u64>) -> Result<()> {
        if let Some(Step::Number(numbering)) = self.steps.first_mut() {
            *numbering = numbering.with_first_new(first_new)?;
            return Ok(());
        }
        if !self.is_plain() {
            fail!(
                Invalid,
                "ids numbers the stored labels; put it before as_, range_ and voxel_"
            );
        }
        let numbering = Numbering::new(self.stored, table, first_new)?;
        self.push(Step::Number(numbering))
    }

    /// `as_`.
    pub(super) fn convert_to(&mut self, dtype: Dtype) -> Result<()> {
        let conversion = Conversion::new(self.dtype(), dtype)?;
        if let Some(step) = self.last_conversion()
            && let Step::Stretch(stretch) = *step
        {
            *step = Step::Convert(Conversion {
                to: dtype,
                ..stretch
            });
        } else if conversion.from != dtype {
            self.push(Step::Convert(conversion))?;
        }
        Ok(())
    }

    /// `range_`. It makes one conversion with an `as_`, in either order.
    pub(super) fn stretch_range(&mut self, low: f64, high: f64) -> Result<()> {
        let (dtype, range) = (self.dtype(), Some((low, high)));
        if !(high - low).is_normal() || dtype.kind() == 'c' {
            fail!(
                Invalid,
                "range_ needs two different ends, and voxels that are not complex"
            );
        }
        if let Some(step) = self.last_conversion()
            && let Step::Convert(conversion) = *step
            && conversion.range.is_none()
        {
            let stretched = Conversion {
                range,
                ..conversion
            };
            // Floats end up between 0 and 1, which a further `as_` must not round to two values.
            *step = if dtype.kind() == 'f' {
                Step::Stretch(stretched)
            } else {
                Step::Convert(stretched)
            };
            return Ok(());
        }
        self.push(Step::Stretch(Conversion {
            from: dtype,
            to: dtype,
            range,
        }))
    }

    /// `voxel_`.
    pub(super) fn resample(&mut self, stretches: Vec<Option<Stretch>>) -> Result<()> {
        self.push(Step::Resample(stretches))
    }

    /// `linear`.
    pub(super) fn interpolate(&mut self) {
        self.linear = true;
    }

    pub(super) fn widened(&self, dtype: Dtype) -> Result<Self> {
        let mut wider = self.clone();
        let conversion = Conversion::new(self.dtype(), dtype)?;
        wider.steps.push(Step::Widen(conversion));
        Ok(wider)
    }

    /// The fill value, as it is shown.
    pub(super) fn fill(&self, voxels: &dyn Voxels) -> Result<Vec<u8>> {
        self.show(self.stored_fill.clone(), voxels)
    }

    /// Applies every step but resampling.
    fn show(&self, mut values: Vec<u8>, voxels: &dyn Voxels) -> Result<Vec<u8>> {
        let count = values.len() / self.stored.size();
        if let Some(numbering) = self.numbering() {
            let mut numbers = vec![0; count * Dtype::U16.size()];
            numbering.show(&values, &mut numbers, voxels)?;
            values = numbers;
        }
        for conversion in self.conversions() {
            let mut converted = vec![0; count * conversion.to.size()];
            conversion.run(&values, &mut converted);
            values = converted;
        }
        Ok(values)
    }

    /// The dataset's voxels that `selection` is made from.
    pub(super) fn source(&self, selection: &Selection) -> Selection {
        let mut source = selection.clone();
        for step in self.steps.iter().rev() {
            if let Step::Resample(stretches) = step {
                source = resample::hull(stretches, self.linear, &source);
            }
        }
        source
    }

    /// Fills `out` with what `selection` shows, given a way to `read` what is stored.
    pub(super) fn read(
        &self,
        selection: &Selection,
        out: &mut [u8],
        read: ReadStored,
        voxels: &dyn Voxels,
    ) -> Result<()> {
        self.read_after(&self.steps, selection, out, read, voxels)
    }

    fn read_after(
        &self,
        steps: &[Step],
        selection: &Selection,
        out: &mut [u8],
        read: ReadStored,
        voxels: &dyn Voxels,
    ) -> Result<()> {
        let Some((step, earlier)) = steps.split_last() else {
            return read(selection, out);
        };
        let dtype = self.dtype_after(earlier);
        let read_old = &|selection: &Selection, out: &mut [u8]| {
            self.read_after(earlier, selection, out, read, voxels)
        };
        let old = || -> Result<Vec<u8>> {
            let mut old = vec![0; selection.count() as usize * dtype.size()];
            read_old(selection, &mut old)?;
            Ok(old)
        };
        match step {
            Step::Number(numbering) => numbering.show(&old()?, out, voxels),
            Step::Convert(conversion) | Step::Stretch(conversion) => {
                conversion.run(&old()?, out);
                Ok(())
            }
            Step::Widen(conversion) => conversion.run_exactly(&old()?, out).map_err(|value| {
                let to = conversion.to;
                error!(
                    Unsupported,
                    "this layout stores {to}, which cannot hold the value {value}; use npy, or \
                     as_{to}"
                )
            }),
            Step::Resample(stretches) => {
                let resampler = Resampler {
                    stretches,
                    linear: self.linear,
                    dtype,
                    read_old,
                };
                resampler.fill(&Placement::dense(selection, dtype.size()), out)
            }
        }
    }

    /// Adds to `found` the ways in which the voxels of `selection` are shown inexactly.
    pub(super) fn find_inexact(
        &self,
        selection: &Selection,
        voxels: &dyn Voxels,
        found: &mut Inexactness,
    ) -> Result<()> {
        let count = selection.count() as usize;
        let before_conversions = &self.steps[..usize::from(self.numbering().is_some())];
        let mut values = vec![0; count * self.dtype_after(before_conversions).size()];
        let read = &|selection: &Selection, out: &mut [u8]| voxels.read(selection, out);
        self.read_after(before_conversions, selection, &mut values, read, voxels)?;
        for conversion in self.conversions() {
            let mut shown = vec![0; count * conversion.to.size()];
            if conversion.run_exactly(&values, &mut shown).is_err() {
                let before = to_floats(conversion.from, &values);
                let mut pairs = before.into_iter().zip(to_floats(conversion.to, &shown));
                found.any = true;
                found.raised |= pairs.any(|(before, after)| before < after);
            }
            values = shown;
        }
        Ok(())
    }

    /// What to store in `selection` so that it shows `shown`. `inexactness` tells how the saved file
    /// showed its voxels before, and is asked only if that matters.
    pub(super) fn to_stored(
        &self,
        selection: &Selection,
        shown: Vec<u8>,
        voxels: &dyn Voxels,
        inexactness: &mut dyn FnMut() -> Result<Inexactness>,
    ) -> Result<Vec<u8>> {
        if self.is_lossless() {
            return self.convert_back(shown, voxels, inexactness);
        }
        let (dtype, stored_size) = (self.dtype(), self.stored.size());
        let mut stored = vec![0; selection.count() as usize * stored_size];
        voxels.read(selection, &mut stored)?;
        let showed = self.show(stored.clone(), voxels)?;
        let (mut places, mut changed) = (Vec::new(), Vec::new());
        let pairs = showed.chunks(dtype.size()).zip(shown.chunks(dtype.size()));
        for (place, (old, new)) in pairs.enumerate() {
            if !is_same_value(dtype, old, new) {
                places.push(place);
                changed.extend_from_slice(new);
            }
        }
        let changed = self.convert_back(changed, voxels, inexactness)?;
        for (place, value) in places.into_iter().zip(changed.chunks(stored_size)) {
            stored[place * stored_size..][..stored_size].copy_from_slice(value);
        }
        Ok(stored)
    }

    fn convert_back(
        &self,
        mut values: Vec<u8>,
        voxels: &dyn Voxels,
        inexactness: &mut dyn FnMut() -> Result<Inexactness>,
    ) -> Result<Vec<u8>> {
        let count = values.len() / self.dtype().size();
        for conversion in self.conversions().rev() {
            let Conversion { from, to, .. } = conversion;
            let mut back = vec![0; count * from.size()];
            if let Err(value) = conversion.reversed().run_exactly(&values, &mut back) {
                fail!(
                    Invalid,
                    "the new value {value} is not exact as {from}; edit through a type that \
                     holds it"
                );
            }
            // Such a value was probably copied from a voxel whose true value is another.
            if conversion.first_ambiguous(&values, true).is_some() {
                let found = inexactness()?;
                if found.any
                    && let Some(value) = conversion.first_ambiguous(&values, found.raised)
                {
                    fail!(
                        Invalid,
                        "the new value {} could stand for several {from} values, since this file \
                         shows some inexactly as {to}; edit labels under ids, or through a type \
                         that holds them",
                        to_text(to, value)
                    );
                }
            }
            values = back;
        }
        match self.numbering() {
            Some(numbering) => numbering.store(&values, voxels),
            None => Ok(values),
        }
    }
}
