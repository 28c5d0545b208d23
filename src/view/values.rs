//! The steps between a dataset's voxels and those that a view shows.

use super::Voxels;
use super::number::Conversion;
use super::resample::{self, Resampler, Stretch};
use crate::error::{Result, error, fail};
use crate::index::{Dtype, Placement, Selection};

/// Each step holds a buffer while it reads from the one before.
const MAX_STEPS: usize = 8;

#[derive(Clone, Debug)]
enum Step {
    Convert(Conversion),
    /// `range_`, whose type a later `as_` may still choose.
    Stretch(Conversion),
    /// To the type that a layout stores, exactly or not at all.
    Widen(Conversion),
    Resample(Vec<Option<Stretch>>),
}

#[derive(Clone, Debug)]
pub(super) struct Values {
    stored: Dtype,
    stored_fill: Vec<u8>,
    steps: Vec<Step>,
    linear: bool,
}

impl Step {
    fn conversion(&self) -> Option<Conversion> {
        match self {
            Self::Convert(conversion) | Self::Stretch(conversion) | Self::Widen(conversion) => {
                Some(*conversion)
            }
            Self::Resample(_) => None,
        }
    }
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
        steps
            .iter()
            .rev()
            .find_map(Step::conversion)
            .map_or(self.stored, |conversion| conversion.to)
    }

    pub(super) fn is_plain(&self) -> bool {
        self.steps.is_empty()
    }

    pub(super) fn is_resampled(&self) -> bool {
        self.steps
            .iter()
            .any(|step| matches!(step, Step::Resample(_)))
    }

    pub(super) fn read_only_reason(&self) -> Option<&'static str> {
        self.steps.iter().find_map(|step| match step.conversion() {
            None => Some("a resampled view is read-only; save through a view without voxel_"),
            Some(conversion) => conversion.range.and(Some(
                "a stretched view is read-only; save through a view without range_",
            )),
        })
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
        self.steps
            .iter_mut()
            .rfind(|step| step.conversion().is_some())
    }

    pub(super) fn convert_to(&mut self, dtype: Dtype) -> Result<()> {
        let conversion = Conversion::new(self.dtype(), dtype)?;
        match self.last_conversion() {
            Some(step @ &mut Step::Stretch(stretch)) => {
                *step = Step::Convert(Conversion {
                    to: dtype,
                    ..stretch
                })
            }
            _ if conversion.from == dtype => {}
            _ => self.push(Step::Convert(conversion))?,
        }
        Ok(())
    }

    /// `as_` and `range_` make one conversion, in either order.
    pub(super) fn stretch_range(&mut self, low: f64, high: f64) -> Result<()> {
        let (dtype, range) = (self.dtype(), Some((low, high)));
        if !(high - low).is_normal() || dtype.kind() == 'c' {
            fail!(
                Invalid,
                "range_ needs two different ends, and voxels that are not complex"
            );
        }
        match self.last_conversion() {
            Some(step @ &mut Step::Convert(conversion @ Conversion { range: None, .. })) => {
                // Floats end up between 0 and 1, which a further `as_` must not round to two values.
                let kind = if dtype.kind() == 'f' {
                    Step::Stretch
                } else {
                    Step::Convert
                };
                *step = kind(Conversion {
                    range,
                    ..conversion
                });
            }
            _ => self.push(Step::Stretch(Conversion {
                from: dtype,
                to: dtype,
                range,
            }))?,
        }
        Ok(())
    }

    pub(super) fn resample(&mut self, stretches: Vec<Option<Stretch>>) -> Result<()> {
        self.push(Step::Resample(stretches))
    }

    pub(super) fn interpolate(&mut self) {
        self.linear = true;
    }

    pub(super) fn widened(&self, dtype: Dtype) -> Result<Self> {
        let mut wider = self.clone();
        wider
            .steps
            .push(Step::Widen(Conversion::new(self.dtype(), dtype)?));
        Ok(wider)
    }

    pub(super) fn fill(&self) -> Vec<u8> {
        self.steps.iter().filter_map(Step::conversion).fold(
            self.stored_fill.clone(),
            |voxel, conversion| {
                let mut converted = vec![0; conversion.to.size()];
                conversion.run(&voxel, &mut converted);
                converted
            },
        )
    }

    /// The dataset's voxels that `selection` is made from.
    pub(super) fn source(&self, selection: &Selection) -> Selection {
        self.steps
            .iter()
            .rev()
            .fold(selection.clone(), |selection, step| match step {
                Step::Resample(stretches) => resample::hull(stretches, self.linear, &selection),
                _ => selection,
            })
    }

    pub(super) fn read(
        &self,
        selection: &Selection,
        out: &mut [u8],
        voxels: &dyn Voxels,
    ) -> Result<()> {
        self.read_after(&self.steps, selection, out, voxels)
    }

    fn read_after(
        &self,
        steps: &[Step],
        selection: &Selection,
        out: &mut [u8],
        voxels: &dyn Voxels,
    ) -> Result<()> {
        let Some((step, earlier)) = steps.split_last() else {
            return voxels.read(selection, out);
        };
        let dtype = self.dtype_after(earlier);
        let read_old = &|selection: &Selection, out: &mut [u8]| {
            self.read_after(earlier, selection, out, voxels)
        };
        let old = || {
            let mut old = vec![0; selection.count() as usize * dtype.size()];
            read_old(selection, &mut old).map(|()| old)
        };
        match step {
            Step::Resample(stretches) => Resampler { stretches, linear: self.linear, dtype, read_old }
                .fill(&Placement::dense(selection, dtype.size()), out),
            Step::Convert(conversion) | Step::Stretch(conversion) => old().map(|old| conversion.run(&old, out)),
            Step::Widen(conversion) => conversion.run_exactly(&old()?, out).map_err(|value| {
                let to = conversion.to;
                error!(Unsupported, "this layout stores {to}, which cannot hold the value {value}; use npy, or as_{to}")
            }),
        }
    }

    /// What to store in `selection` so that it shows `shown`. No information may be lost either way:
    /// two labels that a narrow type shows alike would otherwise be merged by saving them.
    pub(super) fn to_stored(
        &self,
        selection: &Selection,
        mut shown: Vec<u8>,
        voxels: &dyn Voxels,
    ) -> Result<Vec<u8>> {
        let convert = |conversion: Conversion, voxels: &[u8], which: &str| {
            let mut out = vec![0; selection.count() as usize * conversion.to.size()];
            conversion.run_exactly(voxels, &mut out).map(|()| out).map_err(|value| {
                let to = conversion.to;
                error!(Invalid, "the {which} value {value} is not exact as {to}; edit through a type that holds it")
            })
        };
        for conversion in self.steps.iter().rev().filter_map(Step::conversion) {
            shown = convert(conversion.reversed(), &shown, "new")?;
        }
        if self
            .steps
            .iter()
            .filter_map(Step::conversion)
            .any(|conversion| !conversion.is_lossless())
        {
            let mut old = vec![0; shown.len()];
            voxels.read(selection, &mut old)?;
            for conversion in self.steps.iter().filter_map(Step::conversion) {
                old = convert(conversion, &old, "replaced")?;
            }
        }
        Ok(shown)
    }
}
