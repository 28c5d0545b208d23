//! Metadata documents, as Python and editors really write them.

use serde_json::Value;

use super::identity::DocumentState;
use crate::error::{Result, error, fail};
use crate::index::Position;
use crate::limits::{MAX_METADATA_BYTES, MAX_METADATA_VALUES};
use crate::storage::{Part, Storage};

pub(crate) fn read(storage: &dyn Storage, key: &str) -> Result<Option<Value>> {
    Ok(read_with_state(storage, key)?.map(|(document, _)| document))
}

/// For a caller that will replace the document, or has to notice when someone else does.
pub(super) fn read_with_state(
    storage: &dyn Storage,
    key: &str,
) -> Result<Option<(Value, DocumentState)>> {
    let at_most = MAX_METADATA_BYTES;
    let Some(fetched) = storage.get(key, Part::Whole { at_most })? else {
        return Ok(None);
    };
    let document = parse(&fetched.bytes).map_err(|error| error.within(storage.address(key)))?;
    Ok(Some((document, DocumentState::of(&fetched))))
}

/// Python's bare `NaN`, `Infinity` and `-Infinity` become strings, which is how Zarr spells them.
pub(crate) fn parse(text: &[u8]) -> Result<Value> {
    let mut rest = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let mut strict = Vec::with_capacity(rest.len());
    let (mut in_string, mut values) = (false, 0);
    while let Some(&byte) = rest.first() {
        let mut len = 1;
        let mut quote: &[u8] = b"";
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => len = rest.len().min(2),
            b',' | b'[' | b'{' if !in_string => values += 1,
            b'N' | b'I' | b'-' if !in_string => {
                if let Some(word) = ["NaN", "Infinity", "-Infinity"]
                    .iter()
                    .find(|it| rest.starts_with(it.as_bytes()))
                {
                    (len, quote) = (word.len(), b"\"");
                }
            }
            _ => {}
        }
        for piece in [quote, &rest[..len], quote] {
            strict.extend_from_slice(piece);
        }
        rest = &rest[len..];
        // A parsed value takes some forty times the two bytes that it can be written in.
        if values > MAX_METADATA_VALUES {
            fail!(
                Unsupported,
                "it is over the limit of {MAX_METADATA_VALUES} values in one metadata document"
            );
        }
    }
    serde_json::from_slice(&strict)
        .map_err(|cause| error!(Corrupt, "not valid JSON ({cause}); repair or restore it"))
}

/// A whole number that is not negative, also where it is written as `2.0`.
pub(crate) fn whole(number: &Value) -> Option<u64> {
    with_whole_numbers(number).as_u64()
}

/// A copy of `value` in which numbers such as `2.0` have become integers. Programs that compute
/// their metadata, or pass it through JavaScript or MATLAB, write shapes that way.
pub(super) fn with_whole_numbers(value: &Value) -> Value {
    const EXACT_UP_TO: f64 = (1u64 << 53) as f64;
    if let Some(list) = value.as_array() {
        return list.iter().map(with_whole_numbers).collect();
    }
    match value.as_f64() {
        Some(real) if real.fract() == 0.0 && real.abs() < EXACT_UP_TO => (real as i64).into(),
        _ => value.clone(),
    }
}

/// A list of whole numbers, such as a shape.
pub(crate) fn integers(list: &Value) -> Option<Position> {
    list.as_array()?.iter().map(whole).collect()
}

pub(crate) fn numbers(list: &Value) -> Option<Vec<f64>> {
    list.as_array()?.iter().map(Value::as_f64).collect()
}

/// A list of numbers above zero, such as a voxel size.
pub(crate) fn lengths(list: &Value) -> Option<Vec<f64>> {
    numbers(list).filter(|lengths| lengths.iter().all(|length| *length > 0.0))
}

/// The items of a list; none of anything else.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_words_are_quoted_only_outside_strings() {
        let parsed = parse(
            "\u{feff}{\"a\\\"NaN\": [NaN, -Infinity, -1],\r\n\"b\": \"Infinity\\\\\"}".as_bytes(),
        );
        assert_eq!(
            parsed.unwrap(),
            serde_json::json!({"a\"NaN": ["NaN", "-Infinity", -1], "b": "Infinity\\"})
        );
        assert!(parse(b"\"\\").is_err());
    }
}
