//! What a mistyped name was meant to be.

use super::layout::Layout;
use super::term::{self, Term};
use crate::index::Dtype;

/// One of each kind of term, but for the layouts.
const EXAMPLES: &str = "menu xz yz rgb be linear pad stats ids out axes_zyxc spacing_13.48A as_uint8 \
    range_100..4000 voxel_8nm tiles_256 halo_16 out_NAME ready_NAME volume.raw";
const CROP: &str = "z_100..200";
/// The likeness from which two words are taken for spellings of one.
const ALIKE: f64 = 0.6;
/// Over twice the length of any keyword or type, so no longer word is like one.
const LONGEST_WORD: usize = 24;

/// The candidate of the highest likeness, and of several the first.
fn best<T: Copy>(
    candidates: impl Iterator<Item = T>,
    likeness: impl Fn(T) -> f64,
) -> Option<(T, f64)> {
    candidates
        .map(|each| (each, likeness(each)))
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
}

fn likeness(a: &str, b: &str) -> f64 {
    // Every name that is not found comes here, and the cost grows with both lengths.
    let longer = a.chars().count().max(b.chars().count());
    if longer > LONGEST_WORD {
        return 0.0;
    }
    1.0 - strsim::osa_distance(&a.to_lowercase(), &b.to_lowercase()) as f64 / longer.max(1) as f64
}

fn first_word(text: &str) -> &str {
    text.split(|letter: char| !letter.is_alphabetic())
        .next()
        .unwrap_or_default()
}

/// The example whose keyword is spelt most like that of `text`, and their likeness.
fn nearest_example(text: &str) -> (&'static str, f64) {
    let score = |example: &str| {
        let has_other_form = example.contains('_') != text.contains('_');
        likeness(first_word(text), first_word(example)) - if has_other_form { 0.01 } else { 0.0 }
    };
    let layouts = Layout::all().filter_map(Layout::term);
    best(layouts.chain(EXAMPLES.split(' ')), score).unwrap_or((CROP, 0.0))
}

/// `z_1..4` for `z_1-4`.
fn with_dots(text: &str) -> Option<String> {
    let (start, stop) = text.rsplit_once('-')?;
    let range = format!("{start}..{stop}");
    term::recognise(&range).map(|_| range)
}

/// A valid term to offer for one that does not parse.
pub(super) fn nearest_term(text: &str) -> String {
    if let Some(range) = with_dots(text) {
        return range;
    }
    let (example, score) = nearest_example(text);
    let last_word = text.rsplit('_').next().unwrap_or_default();
    let type_names = Dtype::ALL.into_iter().map(Dtype::name);
    if let Some((name, fit)) = best(type_names, |name| likeness(last_word, name))
        && (fit >= ALIKE || text.starts_with("as_"))
    {
        return format!("as_{name}");
    }
    let looks_like_crop =
        text.contains(['_', ':']) || text.contains("..") || first_word(text).len() == 1;
    if score < ALIKE && looks_like_crop {
        CROP.into()
    } else {
        example.into()
    }
}

/// `tils_4` parses as a position along an axis `tils`. This gives the term that such an axis resembles.
pub(super) fn term_like_axis(axis: &str) -> Option<&'static str> {
    let (example, score) = nearest_example(&format!("{axis}_"));
    (axis.len() > 1 && score >= ALIKE).then_some(example)
}

pub(super) fn may_be_misspelt(term: &Term) -> bool {
    matches!(term, Term::At { axis, .. } | Term::Crop { axis, .. } if term_like_axis(axis).is_some())
}

/// The dots in `x_..by2`, `spacing_1.5nm` and `[np.newaxis]` do not start an extension.
pub(super) fn has_extension(name: &str) -> bool {
    let split = name.rsplit_once('.');
    !name.ends_with(']')
        && split.is_some_and(|(stem, extension)| {
            !stem.ends_with('.') && extension.starts_with(char::is_alphabetic)
        })
}

/// Whether a name that does not parse is an attempt at a view, and not one of the many files that
/// programs look for.
pub(super) fn is_attempt(name: &str, is_axis: impl Fn(&str) -> bool) -> bool {
    let resembles_term = |text: &str| {
        term::recognise(text).is_some()
            || nearest_example(text).1 >= 0.5
            || is_axis(first_word(text))
            || Dtype::from_name(text).is_some()
    };
    name.starts_with('[')
        || (!has_extension(name) && !name.starts_with('.') && name.split('+').any(resembles_term))
}
