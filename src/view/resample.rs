//! Voxels of another size, computed for just the part that is read.
//!
//! A [`Stretch`] maps each *new* voxel of one axis to the one or two *old* voxels around its centre.
//! To fill a box of new voxels, the [`Resampler`] reads the smallest box of old ones that they need,
//! and resamples it one axis after the other. A box that would need too many is halved first.

use super::dimension::snap;
use super::number::{from_floats, to_floats};
use crate::error::Result;
use crate::index::{Dtype, Placement, Run, Selection, Span};

/// The most old voxels that are read at a time.
const MAX_OLD_VOXELS: u64 = 1 << 20;
/// A part is split, so as to pass over old voxels, if it spans more than this many for each new one.
const MAX_OLD_PER_NEW: u64 = 256;
/// Along one axis. Beyond this, a float cannot tell their centres apart.
const MAX_NEW_VOXELS: f64 = (1u64 << 52) as f64;

/// One resampled axis. The new voxels go on past the view on both sides, for halos to reach into.
#[derive(Clone, Debug)]
pub(super) struct Stretch {
    /// The old view, continued to the ends of its source.
    old: Span,
    /// Which of those the old view has.
    old_view: Span,
    /// Old voxels per new one.
    ratio: f64,
    /// Which of the new voxels the view has.
    view: Span,
    /// Of all the new voxels.
    len: u64,
}

/// The two old voxels that a new one lies between, and the share of the second in it.
#[derive(Clone, Copy)]
struct Tap {
    low: u64,
    high: u64,
    weight: f64,
}

impl Stretch {
    /// `None` unless at least one new voxel fits, and their number can be counted.
    pub(super) fn new(view: Span, source_len: u64, ratio: f64) -> Option<Self> {
        let ratio = if ratio > 0.5 { snap(ratio) } else { ratio };
        let (old, before) = view.continued(source_len);
        let counts = [before, view.len, old.len - before - view.len]
            .map(|len| snap(len as f64 / ratio).floor());
        let [new_before, new_inside, _] = counts;
        let len: f64 = counts.iter().sum();
        if !(ratio > 0.0 && new_inside >= 1.0 && len < MAX_NEW_VOXELS) {
            return None;
        }
        Some(Self {
            old,
            old_view: Span::dense(before, view.len),
            ratio,
            view: Span::dense(new_before as u64, new_inside as u64),
            len: len as u64,
        })
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn view(&self) -> Span {
        self.view
    }

    /// The centre of new voxel 0 and the step to the next, in the old source's positions.
    pub(super) fn grid(&self) -> (f64, f64) {
        let first = self.old_view.start as f64 + self.centre(0) - 0.5;
        (
            self.old.start as f64 + first * self.old.step as f64,
            self.ratio * self.old.step as f64,
        )
    }

    /// In old voxels from the view's low edge.
    fn centre(&self, position: u64) -> f64 {
        (position as f64 - self.view.start as f64 + 0.5) * self.ratio
    }

    fn tap(&self, position: u64, linear: bool) -> Tap {
        let centre = self.centre(position);
        // A centre that lies on a boundary belongs to the upper voxel, whatever rounding did to it.
        let at = if linear {
            centre - 0.5
        } else {
            (centre + 1e-9).floor()
        };
        let is_inside = (self.view.start..self.view.start + self.view.len).contains(&position);
        // A voxel of the view takes nothing from outside it, whereas one of a halo may.
        let allowed = if is_inside {
            self.old_view
        } else {
            Span::whole(self.old.len)
        };
        let last = allowed.at(allowed.len - 1);
        let at = (at + self.old_view.start as f64).clamp(allowed.start as f64, last as f64);
        Tap {
            low: (at as u64).min(last),
            high: (at.ceil() as u64).min(last),
            weight: at.fract(),
        }
    }

    /// The elements of `old` that `run` is made from.
    fn needs(&self, run: Run, linear: bool) -> Span {
        let (first, last) = (self.tap(run.start, linear), self.tap(run.end() - 1, linear));
        // If every new voxel takes the same one of a whole number of old ones, the rest is skipped.
        let stride = self.ratio * run.step as f64;
        if !linear
            && self.ratio.fract() == 0.0
            && (last.low - first.low) as f64 == stride * (run.len - 1) as f64
        {
            return Span {
                start: first.low,
                step: stride as i64,
                len: run.len,
            };
        }
        Span::dense(first.low, last.high - first.low + 1)
    }
}

/// The old voxels that `selection` is made from, with its order of axes.
pub(super) fn hull(
    stretches: &[Option<Stretch>],
    linear: bool,
    selection: &Selection,
) -> Selection {
    let mut old = selection.clone();
    for (axis, stretch) in stretches.iter().enumerate() {
        if let Some(stretch) = stretch {
            let needed = stretch.needs(selection.spans()[axis].ascending(), linear);
            old.set_span(axis, stretch.old.compose(needed));
        }
    }
    old
}

pub(super) struct Resampler<'a> {
    /// One for each source axis.
    pub(super) stretches: &'a [Option<Stretch>],
    pub(super) linear: bool,
    pub(super) dtype: Dtype,
    pub(super) read_old: &'a dyn Fn(&Selection, &mut [u8]) -> Result<()>,
}

impl Resampler<'_> {
    /// Computes the voxels that `part` places in `out`.
    pub(super) fn fill(&self, part: &Placement, out: &mut [u8]) -> Result<()> {
        let new = Selection::of_lattice(part.lattice());
        let old = hull(self.stretches, self.linear, &new);
        // The most voxels that are held between the passes along two axes.
        let mut peak = 1u64;
        for (old_len, new_len) in old.shape().into_iter().zip(new.shape()) {
            peak = peak.saturating_mul(old_len.max(new_len));
        }
        let is_sparse = old.count() / MAX_OLD_PER_NEW > new.count().max(4);
        if (peak > MAX_OLD_VOXELS || is_sparse)
            && let Some([low, high]) = part.halves()
        {
            self.fill(&low, out)?;
            return self.fill(&high, out);
        }
        let size = self.dtype.size();
        let mut voxels = vec![0; old.count() as usize * size];
        (self.read_old)(&old, &mut voxels)?;
        if self.linear {
            let numbers = self.gather(to_floats(self.dtype, &voxels), &old, part, blend);
            voxels.resize(new.count() as usize * size, 0);
            from_floats(self.dtype, &numbers, &mut voxels);
        } else {
            voxels = self.gather(voxels, &old, part, |_, low, _, out| {
                out.extend_from_slice(low)
            });
        }
        Placement::dense(&new, size).copy(&voxels, part, out);
        Ok(())
    }

    /// Resamples one axis after the other. `mix` appends the new row that two old rows give.
    fn gather<T>(
        &self,
        mut items: Vec<T>,
        old: &Selection,
        new: &Placement,
        mix: impl Fn(Tap, &[T], &[T], &mut Vec<T>),
    ) -> Vec<T> {
        // The items of one position along the current axis follow each other, in a row.
        let mut row_len = items.len();
        for (axis, stretch) in self.stretches.iter().enumerate() {
            let (block_len, old_len) = (row_len, old.spans()[axis].len as usize);
            row_len /= old_len;
            let Some(stretch) = stretch else { continue };
            let run = new.lattice().0[axis];
            let needed = stretch.needs(run, self.linear);
            let row_start =
                |index: u64| ((index - needed.start) / needed.step as u64) as usize * row_len;
            let mut taps = Vec::new();
            for number in 0..run.len {
                let tap = stretch.tap(run.at(number), self.linear);
                taps.push((tap, row_start(tap.low), row_start(tap.high)));
            }
            let mut mixed = Vec::with_capacity(items.len() / old_len * taps.len());
            for block in items.chunks(block_len) {
                for &(tap, low, high) in &taps {
                    let (low, high) = (&block[low..][..row_len], &block[high..][..row_len]);
                    mix(tap, low, high, &mut mixed);
                }
            }
            items = mixed;
        }
        items
    }
}

fn blend(tap: Tap, low: &[f64], high: &[f64], out: &mut Vec<f64>) {
    if tap.weight == 0.0 {
        // An infinite neighbour must not turn an exact hit into NaN.
        out.extend_from_slice(low);
        return;
    }
    let mix = |(low, high): (&f64, &f64)| low * (1.0 - tap.weight) + high * tap.weight;
    out.extend(low.iter().zip(high).map(mix));
}
