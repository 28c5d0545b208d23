//! Voxels of one type as another.

use half::f16;

use crate::error::{Result, fail};
use crate::index::Dtype;

/// Voxels converted at a time, so that the wide numbers in between stay in the processor's cache.
const BLOCK: usize = 2048;

/// Evaluates `$body` with `$type` as the Rust type of an integer dtype. Each other dtype needs an
/// arm of its own.
macro_rules! match_integer {
    ($dtype:expr, $type:ident => $body:expr, $($other:pat => $value:expr),+ $(,)?) => {
        match $dtype {
            Dtype::Bool | Dtype::U8 => { type $type = u8; $body }
            Dtype::U16 => { type $type = u16; $body }
            Dtype::U32 => { type $type = u32; $body }
            Dtype::U64 => { type $type = u64; $body }
            Dtype::I8 => { type $type = i8; $body }
            Dtype::I16 => { type $type = i16; $body }
            Dtype::I32 => { type $type = i32; $body }
            Dtype::I64 => { type $type = i64; $body }
            $($other => $value),+
        }
    };
}

/// A pattern for the dtypes that are no integers.
macro_rules! floats {
    () => {
        Dtype::F16 | Dtype::F32 | Dtype::F64 | Dtype::C64 | Dtype::C128
    };
}

fn load<const N: usize, T>(bytes: &[u8], number: impl Fn([u8; N]) -> T) -> Vec<T> {
    let (voxels, _) = bytes.as_chunks();
    voxels.iter().map(|voxel| number(*voxel)).collect()
}

fn store<const N: usize, T: Copy>(numbers: &[T], out: &mut [u8], voxel: impl Fn(T) -> [u8; N]) {
    for (out, number) in out.as_chunks_mut().0.iter_mut().zip(numbers) {
        *out = voxel(*number);
    }
}

/// The least and greatest value of an integer type.
pub(super) fn limits(dtype: Dtype) -> Option<(i128, i128)> {
    let (low, high) = match_integer!(
        dtype,
        T => (T::MIN.into(), T::MAX.into()),
        floats!() => return None,
    );
    Some((low, if dtype == Dtype::Bool { 1 } else { high }))
}

/// Empty unless `dtype` is an integer type.
pub(super) fn to_integers(dtype: Dtype, bytes: &[u8]) -> Vec<i128> {
    match_integer!(
        dtype,
        T => load(bytes, |voxel| i128::from(T::from_le_bytes(voxel))),
        floats!() => Vec::new(),
    )
}

/// Saturates. Does nothing unless `dtype` is an integer type.
pub(super) fn from_integers(dtype: Dtype, numbers: &[i128], out: &mut [u8]) {
    let Some((low, high)) = limits(dtype) else {
        return;
    };
    match_integer!(
        dtype,
        T => store(numbers, out, |number| (number.clamp(low, high) as T).to_le_bytes()),
        floats!() => (),
    );
}

/// One voxel, for a message.
pub(super) fn to_text(dtype: Dtype, voxel: &[u8]) -> String {
    match limits(dtype) {
        Some(_) => to_integers(dtype, voxel)[0].to_string(),
        None => to_floats(dtype, voxel)[0].to_string(),
    }
}

/// A complex voxel gives two numbers.
pub(crate) fn to_floats(dtype: Dtype, bytes: &[u8]) -> Vec<f64> {
    match_integer!(
        dtype,
        T => load(bytes, |voxel| T::from_le_bytes(voxel) as f64),
        Dtype::F16 => load(bytes, |voxel| f16::from_le_bytes(voxel).to_f64()),
        Dtype::F32 | Dtype::C64 => load(bytes, |voxel| f32::from_le_bytes(voxel).into()),
        Dtype::F64 | Dtype::C128 => load(bytes, f64::from_le_bytes),
    )
}

/// Rounds halves to even and saturates. As an integer, NaN is 0.
pub(super) fn from_floats(dtype: Dtype, numbers: &[f64], out: &mut [u8]) {
    let within = |number: f64, most: f64| {
        if number.is_finite() {
            number.clamp(-most, most)
        } else {
            number
        }
    };
    if dtype == Dtype::Bool {
        return store(numbers, out, |number| [u8::from(number > 0.5)]);
    }
    let to_f16 = |number| f16::from_f64(within(number, f16::MAX.into())).to_le_bytes();
    let to_f32 = |number| (within(number, f32::MAX.into()) as f32).to_le_bytes();
    match_integer!(
        dtype,
        T => store(numbers, out, |number| (number.round_ties_even() as T).to_le_bytes()),
        Dtype::F16 => store(numbers, out, to_f16),
        Dtype::F32 | Dtype::C64 => store(numbers, out, to_f32),
        Dtype::F64 | Dtype::C128 => store(numbers, out, f64::to_le_bytes),
    );
}

/// The magnitude from which a type skips whole numbers.
fn first_skipping(dtype: Dtype) -> f64 {
    let digits = match_integer!(
        dtype,
        T => T::BITS,
        Dtype::F16 => f16::MANTISSA_DIGITS,
        Dtype::F32 | Dtype::C64 => f32::MANTISSA_DIGITS,
        Dtype::F64 | Dtype::C128 => f64::MANTISSA_DIGITS,
    );
    (1u128 << digits) as f64
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Conversion {
    pub(super) from: Dtype,
    pub(super) to: Dtype,
    /// The values that become the least and greatest of the type; for floats, 0 and 1.
    pub(super) range: Option<(f64, f64)>,
}

impl Conversion {
    pub(crate) fn new(from: Dtype, to: Dtype) -> Result<Self> {
        if (from.kind() == 'c') != (to.kind() == 'c') {
            fail!(
                Unsupported,
                "{from} cannot be shown as {to}; complex voxels convert only to complex types"
            );
        }
        Ok(Self {
            from,
            to,
            range: None,
        })
    }

    pub(super) fn reversed(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            range: None,
        }
    }

    /// Whether every value is sure to survive.
    pub(crate) fn is_lossless(self) -> bool {
        match (limits(self.from), limits(self.to)) {
            (Some(from), Some(to)) => to.0 <= from.0 && from.1 <= to.1,
            (None, Some(_)) => false,
            // A wider float has more digits than any narrower type.
            (Some(_) | None, None) => self.to.size() > self.from.size(),
        }
    }

    /// The first of the converted `voxels` that several values would be converted to. The lowest
    /// value of an integer type, which is 0 in most, counts only if `with_lowest`.
    pub(super) fn first_ambiguous(self, voxels: &[u8], with_lowest: bool) -> Option<&[u8]> {
        if self.is_lossless() {
            return None;
        }
        let position = match (limits(self.from), limits(self.to)) {
            (Some(from), Some((low, high))) => {
                let is_saturated = |value: &i128| {
                    (*value == high && from.1 > high)
                        || (with_lowest && *value == low && from.0 < low)
                };
                to_integers(self.to, voxels).iter().position(is_saturated)
            }
            (Some(_), None) => {
                let limit = first_skipping(self.to);
                let is_coarse = |value: &f64| value.abs() >= limit;
                to_floats(self.to, voxels).iter().position(is_coarse)
            }
            // Every value has neighbours that are rounded to it.
            (None, _) => Some(0),
        };
        voxels.chunks(self.to.size()).nth(position?)
    }

    pub(crate) fn run(self, voxels: &[u8], out: &mut [u8]) {
        let are_integers = limits(self.from).is_some() && limits(self.to).is_some();
        let blocks = voxels.chunks(BLOCK * self.from.size());
        for (voxels, out) in blocks.zip(out.chunks_mut(BLOCK * self.to.size())) {
            if are_integers && self.range.is_none() {
                // Labels have more digits than a float holds.
                from_integers(self.to, &to_integers(self.from, voxels), out);
                continue;
            }
            let mut numbers = to_floats(self.from, voxels);
            if let Some((first, last)) = self.range {
                let (low, high) =
                    limits(self.to).map_or((0.0, 1.0), |(low, high)| (low as f64, high as f64));
                for number in &mut numbers {
                    *number =
                        ((*number - first) / (last - first)).clamp(0.0, 1.0) * (high - low) + low;
                }
            }
            from_floats(self.to, &numbers, out);
        }
    }

    /// Converts, and gives as text the first value that would not come back unchanged.
    pub(crate) fn run_exactly(self, voxels: &[u8], out: &mut [u8]) -> Result<(), String> {
        self.run(voxels, out);
        let mut back = vec![0; voxels.len()];
        self.reversed().run(out, &mut back);
        if back == voxels {
            return Ok(());
        }
        let size = self.from.size();
        for (voxel, returned) in voxels.chunks(size).zip(back.chunks(size)) {
            if !is_same_value(self.from, voxel, returned) {
                return Err(to_text(self.from, voxel));
            }
        }
        Ok(())
    }
}

/// Among floats, zero and NaN each have several spellings.
pub(super) fn is_same_value(dtype: Dtype, a: &[u8], b: &[u8]) -> bool {
    if a == b || limits(dtype).is_some() {
        return a == b;
    }
    let mut pairs = to_floats(dtype, a).into_iter().zip(to_floats(dtype, b));
    pairs.all(|(a, b)| a == b || (a.is_nan() && b.is_nan()))
}
