//! An array's `fill_value`. Writers are loose about its JSON type: 0.0 for an integer, 1 for a
//! bool, 0 for a complex number.

use half::f16;
use serde_json::Value;

use crate::index::Dtype;

/// One little-endian voxel; `None` if `fill` is no value of this type.
pub(super) fn parse(fill: &Value, dtype: Dtype) -> Option<Vec<u8>> {
    let size = dtype.size();
    if fill.is_null() {
        return Some(vec![0; size]);
    }
    match dtype.kind() {
        'b' => {
            let is_set = fill.as_bool().or(fill.as_f64().map(|number| number != 0.0));
            Some(vec![u8::from(is_set?)])
        }
        'f' => float(fill, size),
        'c' => match fill.as_array().map(Vec::as_slice) {
            Some([real, imaginary]) => {
                Some([float(real, size / 2)?, float(imaginary, size / 2)?].concat())
            }
            Some(_) => None,
            None => Some([float(fill, size / 2)?, vec![0; size / 2]].concat()),
        },
        kind => integer(fill, size, kind == 'i'),
    }
}

fn integer(fill: &Value, size: usize, is_signed: bool) -> Option<Vec<u8>> {
    let number = fill.as_number()?;
    let whole = number.as_f64().filter(|real| real.fract() == 0.0);
    let value = number.as_i128().or(whole.map(|real| real as i128))?;
    let count = 1i128 << (8 * size);
    let range = if is_signed {
        -count / 2..count / 2
    } else {
        0..count
    };
    range
        .contains(&value)
        .then(|| value.to_le_bytes()[..size].to_vec())
}

fn float(fill: &Value, size: usize) -> Option<Vec<u8>> {
    let value = match fill.as_str() {
        None => fill.as_f64()?,
        Some("NaN") => f64::NAN,
        Some("Infinity") => f64::INFINITY,
        Some("-Infinity") => f64::NEG_INFINITY,
        Some(text) => {
            let digits = text.strip_prefix("0x").filter(|it| it.len() == 2 * size)?;
            let bits = u64::from_str_radix(digits, 16).ok()?;
            return Some(bits.to_le_bytes()[..size].to_vec());
        }
    };
    Some(match size {
        2 => f16::from_f64(value).to_le_bytes().to_vec(),
        4 => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_spelling_gives_its_bytes_or_is_refused() {
        let cases: [(Value, Dtype, Option<&[u8]>); 12] = [
            (json!(null), Dtype::U16, Some(&[0, 0])),
            (json!(1), Dtype::Bool, Some(&[1])),
            (json!(-2.0), Dtype::I16, Some(&[0xfe, 0xff])),
            (json!(u64::MAX), Dtype::U64, Some(&[0xff; 8])),
            (json!(256), Dtype::U8, None),
            (json!(-1), Dtype::U8, None),
            (json!(0.5), Dtype::I32, None),
            (json!("NaN"), Dtype::F16, Some(&[0, 0x7e])),
            (json!("NaN"), Dtype::F32, Some(&[0, 0, 0xc0, 0x7f])),
            (json!("0x7fc00001"), Dtype::F32, Some(&[1, 0, 0xc0, 0x7f])),
            (json!("0x7fc0"), Dtype::F32, None),
            (json!(2), Dtype::C64, Some(&[0, 0, 0, 0x40, 0, 0, 0, 0])),
        ];
        for (fill, dtype, bytes) in cases {
            assert_eq!(parse(&fill, dtype).as_deref(), bytes, "{fill} as {dtype}");
        }
    }
}
