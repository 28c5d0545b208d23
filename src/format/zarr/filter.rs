//! The numcodecs filters that turn numbers into other numbers.

use half::f16;

use super::metadata::Codec;
use crate::error::Result;
use crate::index::Dtype;

/// A real type in one byte order.
#[derive(Clone, Copy)]
pub(super) struct Number {
    pub(super) dtype: Dtype,
    is_big_endian: bool,
}

pub(super) struct Filter {
    kind: Kind,
    pub(super) decoded: Number,
    pub(super) encoded: Number,
}

enum Kind {
    /// The first element, then each one's difference from the one before.
    Delta,
    /// `(value - offset) * scale`, rounded.
    Scaled {
        offset: f64,
        scale: f64,
    },
    Cast,
}

impl Filter {
    /// `dtype` is what the filter is given, should its settings not say.
    pub(super) fn new(codec: &Codec, dtype: Dtype) -> Result<Self> {
        let number = |setting: &str, default: Number| match codec.settings[setting].as_str() {
            Some(text) => Number::parse(text).ok_or_else(|| codec.misconfigured(setting)),
            None if default.dtype.kind() == 'c' => Err(codec.misconfigured(setting)),
            None => Ok(default),
        };
        let real = |setting| {
            codec.settings[setting]
                .as_f64()
                .ok_or_else(|| codec.misconfigured(setting))
        };
        let (kind, decoded, encoded) = match &*codec.name {
            "delta" => (Kind::Delta, "dtype", "astype"),
            "fixedscaleoffset" => (
                Kind::Scaled {
                    offset: real("offset")?,
                    scale: real("scale")?,
                },
                "dtype",
                "astype",
            ),
            "astype" => (Kind::Cast, "decode_dtype", "encode_dtype"),
            _ => (Kind::Cast, "dtype", "astype"),
        };
        let decoded = number(
            decoded,
            Number {
                dtype,
                is_big_endian: false,
            },
        )?;
        Ok(Self {
            kind,
            decoded,
            encoded: number(encoded, decoded)?,
        })
    }

    /// Only wrapping differences of integers give every value back.
    pub(super) fn is_lossless(&self) -> bool {
        matches!(self.kind, Kind::Delta)
            && self.is_integral()
            && self.encoded.dtype.size() >= self.decoded.dtype.size()
    }

    fn is_integral(&self) -> bool {
        self.decoded.dtype.kind() != 'f' && self.encoded.dtype.kind() != 'f'
    }

    pub(super) fn encoded_len(&self, decoded_len: usize) -> usize {
        decoded_len / self.decoded.dtype.size() * self.encoded.dtype.size()
    }

    pub(super) fn decode(&self, encoded: &[u8], out: &mut [u8]) {
        let pairs = encoded
            .chunks_exact(self.encoded.dtype.size())
            .zip(out.chunks_exact_mut(self.decoded.dtype.size()));
        let (mut integer_sum, mut sum) = (0i64, -0.0);
        for (from, to) in pairs {
            match self.kind {
                Kind::Delta if self.is_integral() => {
                    integer_sum = integer_sum.wrapping_add(self.encoded.bits(from));
                    self.decoded.set_bits(to, integer_sum);
                }
                Kind::Cast if self.is_integral() => {
                    self.decoded.set_bits(to, self.encoded.bits(from))
                }
                Kind::Delta => {
                    self.decoded.set(to, sum + self.encoded.get(from));
                    sum = self.decoded.get(to);
                }
                Kind::Scaled { offset, scale } => self
                    .decoded
                    .set(to, self.encoded.get(from) / scale + offset),
                Kind::Cast => self.decoded.set(to, self.encoded.get(from)),
            }
        }
    }

    /// For a filter that [`Self::is_lossless`].
    pub(super) fn encode(&self, raw: &[u8]) -> Vec<u8> {
        let mut encoded = vec![0; self.encoded_len(raw.len())];
        let mut previous = 0;
        for (from, to) in raw
            .chunks_exact(self.decoded.dtype.size())
            .zip(encoded.chunks_exact_mut(self.encoded.dtype.size()))
        {
            let value = self.decoded.bits(from);
            self.encoded.set_bits(to, value.wrapping_sub(previous));
            previous = value;
        }
        encoded
    }
}

impl Number {
    /// NumPy's type string or name.
    fn parse(text: &str) -> Option<Self> {
        let (dtype, is_big_endian) = match Dtype::from_type_string(text) {
            Some(parsed) => parsed,
            None => (Dtype::from_name(text)?, false),
        };
        (dtype.kind() != 'c').then_some(Self {
            dtype,
            is_big_endian,
        })
    }

    /// Sign-extended, if the type is a signed integer.
    fn bits(self, bytes: &[u8]) -> i64 {
        let push = |bits: i64, byte: &u8| bits << 8 | i64::from(*byte);
        let bits = if self.is_big_endian {
            bytes.iter().fold(0, push)
        } else {
            bytes.iter().rfold(0, push)
        };
        let spare = if self.dtype.kind() == 'i' {
            64 - 8 * bytes.len()
        } else {
            0
        };
        bits << spare >> spare
    }

    fn set_bits(self, bytes: &mut [u8], bits: i64) {
        let len = bytes.len();
        bytes.copy_from_slice(&bits.to_le_bytes()[..len]);
        if self.is_big_endian {
            bytes.reverse();
        }
    }

    fn get(self, bytes: &[u8]) -> f64 {
        let bits = self.bits(bytes);
        match self.dtype {
            Dtype::F16 => f16::from_bits(bits as u16).into(),
            Dtype::F32 => f32::from_bits(bits as u32).into(),
            Dtype::F64 => f64::from_bits(bits as u64),
            Dtype::U64 => bits as u64 as f64,
            _ => bits as f64,
        }
    }

    fn set(self, bytes: &mut [u8], value: f64) {
        let bits = match self.dtype {
            Dtype::F16 => f16::from_f64(value).to_bits().into(),
            Dtype::F32 => (value as f32).to_bits().into(),
            Dtype::F64 => value.to_bits() as i64,
            Dtype::U64 => value as u64 as i64,
            _ => value as i64,
        };
        self.set_bits(bytes, bits);
    }
}
