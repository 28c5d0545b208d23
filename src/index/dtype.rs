//! The numeric types of a voxel. In memory they are always little-endian.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Dtype {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    F32,
    F64,
    C64,
    C128,
}

impl Dtype {
    pub(crate) const ALL: [Self; 14] = {
        use Dtype::*;
        [
            Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, F32, F64, C64, C128,
        ]
    };

    /// NumPy's name, its kind letter and the size in bytes.
    const fn facts(self) -> (&'static str, char, usize) {
        match self {
            Self::Bool => ("bool", 'b', 1),
            Self::U8 => ("uint8", 'u', 1),
            Self::U16 => ("uint16", 'u', 2),
            Self::U32 => ("uint32", 'u', 4),
            Self::U64 => ("uint64", 'u', 8),
            Self::I8 => ("int8", 'i', 1),
            Self::I16 => ("int16", 'i', 2),
            Self::I32 => ("int32", 'i', 4),
            Self::I64 => ("int64", 'i', 8),
            Self::F16 => ("float16", 'f', 2),
            Self::F32 => ("float32", 'f', 4),
            Self::F64 => ("float64", 'f', 8),
            Self::C64 => ("complex64", 'c', 8),
            Self::C128 => ("complex128", 'c', 16),
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        self.facts().0
    }

    /// NumPy's kind letter: `b`, `u`, `i`, `f` or `c`.
    pub(crate) const fn kind(self) -> char {
        self.facts().1
    }

    pub(crate) const fn size(self) -> usize {
        self.facts().2
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|dtype| dtype.name().eq_ignore_ascii_case(name))
    }

    /// NumPy's little-endian type string, such as `<u2` or `|u1`.
    pub(crate) fn type_string(self) -> String {
        let order = if self.size() == 1 { '|' } else { '<' };
        format!("{order}{}{}", self.kind(), self.size())
    }

    /// Parses a NumPy type string into the type and whether it is big-endian.
    pub(crate) fn from_type_string(text: &str) -> Option<(Self, bool)> {
        let code = text.strip_prefix(['<', '>', '|', '=']).unwrap_or(text);
        let dtype = Self::ALL
            .into_iter()
            .find(|dtype| dtype.type_string()[1..] == *code)?;
        Some((dtype, text.starts_with('>')))
    }

    /// Turns whole voxels from one byte order into the other.
    pub(crate) fn swap_bytes(self, voxels: &mut [u8]) {
        fn swap<const N: usize>(bytes: &mut [u8]) {
            let (numbers, _) = bytes.as_chunks_mut::<N>();
            for number in numbers {
                number.reverse();
            }
        }
        // The two parts of a complex number are swapped each by itself.
        match self {
            Self::Bool | Self::U8 | Self::I8 => {}
            Self::U16 | Self::I16 | Self::F16 => swap::<2>(voxels),
            Self::U32 | Self::I32 | Self::F32 | Self::C64 => swap::<4>(voxels),
            Self::U64 | Self::I64 | Self::F64 | Self::C128 => swap::<8>(voxels),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(self.name())
    }
}
