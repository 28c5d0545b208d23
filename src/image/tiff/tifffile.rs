//! The description that tifffile writes: the shape of the array, as JSON.

use serde::Deserialize;

use super::coding::Form;
use super::meaning::{Meaning, Omission};
use crate::index::Axis;
use crate::limits::MAX_RANK;

/// tifffile's letters for an axis of which nothing is known.
const UNKNOWN_AXES: &str = "qi?";

#[derive(Deserialize)]
struct Shaped {
    shape: Vec<u64>,
    #[serde(default)]
    axes: String,
    #[serde(default)]
    truncated: bool,
}

/// `None` if the text is some other JSON, or its shape does not end in whole pages.
pub(super) fn read(text: &str, form: &Form) -> Option<Meaning> {
    let Shaped {
        mut shape,
        axes,
        truncated,
    } = serde_json::from_str(text).ok()?;
    let mut in_page = form.bytes() / form.dtype.size() as u64;
    while in_page > 1 {
        let length = shape.pop()?;
        if length == 0 || !in_page.is_multiple_of(length) {
            return None;
        }
        in_page /= length;
    }
    let axes = axes.to_lowercase();
    let letters = axes.chars().chain(std::iter::repeat('?'));
    let pages = letters.zip(shape).filter(|(_, length)| *length != 1);
    let pages: Vec<_> = pages.take(MAX_RANK).collect();
    let has = |letter: &char| pages.iter().any(|page| page.0 == *letter);
    let known = ['t', 'c', 'z'].iter().filter(|letter| has(letter)).count();
    let mut meaning = Meaning {
        named: known == pages.len() && known > 0,
        ..Meaning::default()
    };
    if truncated {
        meaning.omission = Omission::IfDirectoryIsFirst;
    }
    for (&(letter, length), default) in pages.iter().zip(Axis::defaults(pages.len() + 2)) {
        let name = if meaning.named {
            letter.into()
        } else {
            default.name
        };
        if name != letter.to_string() && !UNKNOWN_AXES.contains(letter) {
            let letter = letter.to_ascii_uppercase();
            meaning
                .warnings
                .push(format!("its axis {letter} is taken as {name}"));
        }
        meaning.pages.push((name, length));
    }
    Some(meaning)
}
