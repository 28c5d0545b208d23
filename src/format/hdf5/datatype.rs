//! Which HDF5 datatypes are voxels, and turning one into another.

use half::f16;
use rust_hdf5::format::messages::datatype::{ByteOrder, DatatypeMessage};

use super::container::little_endian;
use crate::index::Dtype;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct VoxelType {
    pub(super) dtype: Dtype,
    pub(super) is_big_endian: bool,
}

impl VoxelType {
    /// `None` for anything but a number in one of the usual layouts.
    pub(super) fn of(datatype: &DatatypeMessage) -> Option<Self> {
        match datatype {
            // h5py stores NumPy's bool like this.
            DatatypeMessage::Enum { base, members }
                if base.element_size() == 1
                    && members.len() == 2
                    && members.iter().all(|member| {
                        matches!(
                            (&*member.name, &member.value[..]),
                            ("FALSE", [0]) | ("TRUE", [1])
                        )
                    }) =>
            {
                Self::new('b', 1, ByteOrder::LittleEndian)
            }
            DatatypeMessage::Enum { base, .. } => Self::of_plain(base),
            DatatypeMessage::Compound { size, members } => {
                let [real, imaginary] = &members[..] else {
                    return None;
                };
                let part = Self::of_plain(&real.datatype)?;
                let names = (&*real.name, &*imaginary.name);
                let is_complex = matches!(names, ("r", "i") | ("real", "imag"))
                    && Self::of_plain(&imaginary.datatype) == Some(part)
                    && (real.offset, imaginary.offset as usize) == (0, part.dtype.size())
                    && *size as usize == 2 * part.dtype.size();
                let dtype = match part.dtype {
                    Dtype::F32 if is_complex => Dtype::C64,
                    Dtype::F64 if is_complex => Dtype::C128,
                    _ => return None,
                };
                Some(Self { dtype, ..part })
            }
            _ => Self::of_plain(datatype),
        }
    }

    fn of_plain(datatype: &DatatypeMessage) -> Option<Self> {
        match *datatype {
            // A camera's 12 bits in 16 read as they are, unless a sign would have to be extended.
            DatatypeMessage::FixedPoint {
                size,
                byte_order,
                signed,
                bit_offset: 0,
                bit_precision,
                ..
            } if !signed || u64::from(bit_precision) == 8 * u64::from(size) => {
                Self::new(if signed { 'i' } else { 'u' }, size, byte_order)
            }
            DatatypeMessage::BitField {
                size,
                byte_order,
                bit_offset: 0,
                ..
            } => Self::new('u', size, byte_order),
            DatatypeMessage::FloatingPoint {
                size, byte_order, ..
            } if datatype.ieee_format().is_some() => Self::new('f', size, byte_order),
            _ => None,
        }
    }

    fn new(kind: char, size: u32, order: ByteOrder) -> Option<Self> {
        let (dtype, _) = Dtype::from_type_string(&format!("{kind}{size}"))?;
        let is_big_endian = match order {
            ByteOrder::LittleEndian => false,
            ByteOrder::BigEndian => size > 1,
            ByteOrder::Vax => return None,
        };
        Some(Self {
            dtype,
            is_big_endian,
        })
    }

    /// The same bits, taken as unsigned.
    pub(super) fn unsigned(self) -> Self {
        let dtype = match self.dtype {
            Dtype::I8 => Dtype::U8,
            Dtype::I16 => Dtype::U16,
            Dtype::I32 => Dtype::U32,
            Dtype::I64 => Dtype::U64,
            other => other,
        };
        Self { dtype, ..self }
    }

    /// Turns stored voxels into little-endian ones, and also back.
    pub(super) fn to_little_endian(self, voxels: &mut [u8]) {
        if self.is_big_endian {
            self.dtype.swap_bytes(voxels);
        }
    }
}

/// A few words for a type that is no voxel.
pub(super) fn describe(datatype: &DatatypeMessage) -> String {
    match datatype {
        DatatypeMessage::FixedString { .. } | DatatypeMessage::VarLenString { .. } => "text".into(),
        DatatypeMessage::Compound { .. } => "a record of several fields".into(),
        DatatypeMessage::Array { .. } | DatatypeMessage::VarLenSequence { .. } => "a list".into(),
        DatatypeMessage::Reference { .. } => "a reference".into(),
        DatatypeMessage::Opaque { .. } => "opaque bytes".into(),
        number => format!("{} bytes in an unusual layout", number.element_size()),
    }
}

/// A voxel's value, which no type that we read can overflow or round.
#[derive(Clone, Copy)]
enum Value {
    Integer(i128),
    Float(f64),
}

impl Value {
    /// Of a complex voxel, the real part.
    fn read(dtype: Dtype, voxel: &[u8]) -> Self {
        let bits = little_endian(&voxel[..voxel.len().min(8)]);
        match dtype {
            Dtype::F16 => Self::Float(f16::from_bits(bits as u16).into()),
            Dtype::F32 | Dtype::C64 => Self::Float(f32::from_bits(bits as u32).into()),
            Dtype::F64 | Dtype::C128 => Self::Float(f64::from_bits(bits)),
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => {
                let unused = 64 - 8 * voxel.len();
                Self::Integer(((bits << unused) as i64 >> unused).into())
            }
            _ => Self::Integer(bits.into()),
        }
    }

    fn float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    fn integer(self) -> i128 {
        match self {
            Self::Integer(value) => value,
            Self::Float(value) => value as i128,
        }
    }
}

pub(super) fn numbers(dtype: Dtype, voxels: &[u8]) -> Vec<f64> {
    let number = |voxel| Value::read(dtype, voxel).float();
    voxels.chunks_exact(dtype.size()).map(number).collect()
}

/// Converts real numbers as the HDF5 library does between a virtual dataset and its sources:
/// fractions are cut off, and a value out of range becomes the nearest one in range.
pub(super) fn convert(from: Dtype, voxels: &[u8], to: Dtype) -> Vec<u8> {
    let bits = 8 * to.size().min(8);
    let (lowest, highest) = match to.kind() {
        'b' => (0, 1),
        'i' => (-1i128 << (bits - 1), (1i128 << (bits - 1)) - 1),
        _ => (0, (1i128 << bits) - 1),
    };
    let mut converted = Vec::with_capacity(voxels.len() / from.size() * to.size());
    for voxel in voxels.chunks_exact(from.size()) {
        let value = Value::read(from, voxel);
        match to {
            Dtype::F16 => converted.extend(f16::from_f64(value.float()).to_le_bytes()),
            Dtype::F32 => converted.extend((value.float() as f32).to_le_bytes()),
            Dtype::F64 => converted.extend(value.float().to_le_bytes()),
            _ => {
                let value = value.integer().clamp(lowest, highest);
                converted.extend(&value.to_le_bytes()[..to.size()]);
            }
        }
    }
    converted
}
