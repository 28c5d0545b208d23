//! Voxels as numbers, for the real types.

use std::cmp::Ordering;

use half::f16;

use crate::error::{Result, fail};
use crate::index::Dtype;
use crate::view::number::{Conversion, to_floats};

pub(super) trait Number: Copy + ToString {
    fn load(bytes: &[u8]) -> Self;
    fn save(self, bytes: &mut [u8]);
    fn order(&self, other: &Self) -> Ordering;
    fn is_nan(self) -> bool;
    /// Integers round to nearest, halves to even.
    fn mean(values: &[Self]) -> Self;
}

macro_rules! bytes {
    () => {
        fn load(bytes: &[u8]) -> Self {
            Self::from_le_bytes(bytemuck::pod_read_unaligned(&bytes[..size_of::<Self>()]))
        }
        fn save(self, bytes: &mut [u8]) {
            bytes.copy_from_slice(&self.to_le_bytes());
        }
    };
}

macro_rules! integers {
    ($($type:ty: $sum:ty),+) => {$(impl Number for $type {
        bytes!();
        fn order(&self, other: &Self) -> Ordering {
            self.cmp(other)
        }
        fn is_nan(self) -> bool {
            false
        }
        fn mean(values: &[Self]) -> Self {
            let sum: $sum = values.iter().map(|&value| <$sum>::from(value)).sum();
            let count = values.len() as $sum;
            let (floor, rest) = (sum.div_euclid(count), sum.rem_euclid(count));
            (floor + <$sum>::from(2 * rest + (floor & 1) > count)) as Self
        }
    })+};
}
integers!(u8: i64, u16: i64, u32: i64, u64: i128, i8: i64, i16: i64, i32: i64, i64: i128);

macro_rules! floats {
    ($($type:ty: $round:expr),+) => {$(impl Number for $type {
        bytes!();
        fn order(&self, other: &Self) -> Ordering {
            self.total_cmp(other)
        }
        fn is_nan(self) -> bool {
            <$type>::is_nan(self)
        }
        fn mean(values: &[Self]) -> Self {
            let sum: f64 = values.iter().map(|&value| f64::from(value)).sum();
            $round(sum / values.len() as f64)
        }
    })+};
}
floats!(f16: f16::from_f64, f32: |value| value as f32, f64: std::convert::identity);

/// Evaluates `$body` with `$T` as the type of `$dtype`; bool is `u8`, and complex gives `$complex`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr, $complex:expr) => {
        with_number!(@ $dtype, $T, $body, $complex, Bool u8, U8 u8, U16 u16, U32 u32, U64 u64,
            I8 i8, I16 i16, I32 i32, I64 i64, F16 half::f16, F32 f32, F64 f64)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $complex:expr, $($name:ident $type:ty),+) => {
        match $dtype {
            $(Dtype::$name => {
                type $T = $type;
                $body
            })+
            Dtype::C64 | Dtype::C128 => $complex,
        }
    };
}
pub(super) use with_number;

/// Converts voxels, failing at the first value that `to` cannot hold. Only a float may be rounded,
/// and only to another float.
pub(super) fn convert(from: Dtype, source: &[u8], to: Dtype, target: &mut [u8]) -> Result<()> {
    const PIECE: usize = 1 << 16;
    if from == to {
        target.copy_from_slice(source);
        return Ok(());
    }
    let Ok(conversion) = Conversion::new(from, to) else {
        fail!(
            Unsupported,
            "{from} cannot become {to}; choose another --dtype"
        );
    };
    let pieces = source.chunks(PIECE * from.size());
    for (source, target) in pieces.zip(target.chunks_mut(PIECE * to.size())) {
        let refused = if conversion.is_lossless() {
            conversion.run(source, target);
            None
        } else if from.kind() == to.kind() && matches!(to.kind(), 'f' | 'c') {
            conversion.run(source, target);
            first_overflow(from, source, to).map(|value| format!("{value:e}"))
        } else {
            conversion.run_exactly(source, target).err()
        };
        if let Some(value) = refused {
            fail!(
                Invalid,
                "{to} cannot hold the value {value}; choose another --dtype"
            );
        }
    }
    Ok(())
}

/// The first finite value that would be infinite in the narrower float type `to`.
fn first_overflow(from: Dtype, voxels: &[u8], to: Dtype) -> Option<f64> {
    let most = match to {
        Dtype::F16 => f16::MAX.to_f64(),
        _ => f32::MAX.into(),
    };
    let mut values = to_floats(from, voxels).into_iter();
    values.find(|value| value.is_finite() && value.abs() > most)
}

/// One voxel as text that parses to exactly its value. `None` for a complex one.
pub(super) fn to_text(dtype: Dtype, voxel: &[u8]) -> Option<String> {
    if dtype.kind() == 'f' {
        return to_floats(dtype, voxel).first().map(f64::to_string);
    }
    with_number!(dtype, T => Some(T::load(voxel).to_string()), None)
}

/// The largest of some object ids.
pub(super) fn largest(dtype: Dtype, voxels: &[u8]) -> u64 {
    fn of<T: Number>(voxels: &[u8]) -> Option<u64> {
        let values = voxels.chunks_exact(size_of::<T>()).map(T::load);
        values.max_by(T::order)?.to_string().parse().ok()
    }
    with_number!(dtype, T => of::<T>(voxels), None).unwrap_or(0)
}
