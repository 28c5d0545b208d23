//! The syntax of view names. What the terms do is in `apply`.

use super::layout::Layout;
use super::typo;
use crate::error::{Error, Result, error};
use crate::index::{Dtype, Index, Unit};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Term {
    Layout(Layout),
    Menu,
    /// The names of the rows' and the columns' axes.
    Plane([&'static str; 2]),
    Brackets(Vec<Index>),
    At {
        axis: String,
        at: Amount,
    },
    Crop {
        axis: String,
        start: Option<Amount>,
        stop: Option<Amount>,
        step: i64,
    },
    Axes(String),
    Spacing(Vec<Length>),
    Rgb,
    BigEndian,
    As(Dtype),
    Range(f64, f64),
    Voxel(Vec<Length>),
    Linear,
    Tiles(Vec<Amount>),
    Halo(Vec<Amount>),
    Pad,
    Out(String),
    Ready(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Length(pub(super) f64, pub(super) Unit);

/// A position or a size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Amount {
    /// In the enclosing view's voxels.
    Voxels(i64),
    /// In the store's own voxels.
    Stored(i64),
    World(Length),
}

/// The terms of one path component.
pub(super) fn parse(name: &str) -> Result<Vec<Term>> {
    match in_brackets(name) {
        Some(list) => Ok(vec![Term::Brackets(Index::parse_list(list)?)]),
        None => name
            .split('+')
            .map(|text| parse_term(text).ok_or_else(|| explain(text)))
            .collect(),
    }
}

/// As [`parse`], without the search for what was meant, which costs far more than parsing.
pub(super) fn recognise(name: &str) -> Option<Vec<Term>> {
    if in_brackets(name).is_some() {
        parse(name).ok()
    } else {
        name.split('+').map(parse_term).collect()
    }
}

fn in_brackets(name: &str) -> Option<&str> {
    name.strip_prefix('[')?.strip_suffix(']')
}

fn explain(text: &str) -> Error {
    if text.contains('[') {
        return error!(
            Invalid,
            "'{text}': brackets must be a whole component; join them with /"
        );
    }
    error!(
        Invalid,
        "'{text}' is not a view term; the nearest is '{}'",
        typo::nearest_term(text)
    )
}

pub(super) fn is_axis_character(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '-')
}

fn parse_term(text: &str) -> Option<Term> {
    match text.split_once('_') {
        None => keyword(text),
        Some(("axes", letters)) => (!letters.is_empty()
            && letters.bytes().all(|byte| byte.is_ascii_alphabetic()))
        .then(|| Term::Axes(letters.to_lowercase())),
        Some(("as", name)) => Dtype::from_name(name).map(Term::As),
        Some(("range", ends)) => ends
            .split_once("..")
            .and_then(|(low, high)| Some(Term::Range(decimal(low)?, decimal(high)?))),
        Some(("spacing", sizes)) => sizes
            .split('x')
            .map(length)
            .collect::<Option<_>>()
            .map(Term::Spacing),
        Some(("voxel", sizes)) => sizes
            .split('x')
            .map(length)
            .collect::<Option<_>>()
            .map(Term::Voxel),
        Some(("tiles", sizes)) => sizes
            .split('x')
            .map(amount)
            .collect::<Option<_>>()
            .map(Term::Tiles),
        Some(("halo", sizes)) => sizes
            .split('x')
            .map(amount)
            .collect::<Option<_>>()
            .map(Term::Halo),
        Some(("out", name)) => output_name(name).map(Term::Out),
        Some(("ready", name)) => output_name(name).map(Term::Ready),
        Some(_) => axis_term(text),
    }
}

fn keyword(text: &str) -> Option<Term> {
    Some(match text {
        "menu" => Term::Menu,
        "xz" => Term::Plane(["z", "x"]),
        "yz" => Term::Plane(["z", "y"]),
        "rgb" => Term::Rgb,
        "be" => Term::BigEndian,
        "linear" => Term::Linear,
        "pad" => Term::Pad,
        "out" => Term::Out("default".into()),
        _ => Term::Layout(slice_layout(text)?),
    })
}

pub(super) fn slice_layout(extension: &str) -> Option<Layout> {
    [Layout::Raw, Layout::Tif, Layout::Npy, Layout::Mrc]
        .into_iter()
        .find(|layout| layout.extension() == extension)
}

/// The name becomes a directory in the store. `out_1.tif` is someone's scratch file.
fn output_name(name: &str) -> Option<String> {
    let is_file = name
        .rsplit_once('.')
        .is_some_and(|(_, extension)| Layout::from_extension(extension).is_some());
    let is_plain = name
        .chars()
        .all(|character| character == '.' || is_axis_character(character));
    (is_plain && !is_file && !name.is_empty() && !name.starts_with('.')).then(|| name.to_owned())
}

fn axis_term(text: &str) -> Option<Term> {
    let (axis, subscript) = text.rsplit_once('_')?;
    let axis =
        (!axis.is_empty() && axis.chars().all(is_axis_character)).then(|| axis.to_owned())?;
    let Some((start, rest)) = subscript.split_once("..") else {
        return Some(Term::At {
            axis,
            at: amount(subscript)?,
        });
    };
    let (stop, step) = rest.split_once("by").unwrap_or((rest, "1"));
    let end = |text: &str| {
        if text.is_empty() {
            Some(None)
        } else {
            amount(text).map(Some)
        }
    };
    Some(Term::Crop {
        axis,
        start: end(start)?,
        stop: end(stop)?,
        step: integer(step)?,
    })
}

fn amount(text: &str) -> Option<Amount> {
    match text.strip_suffix("vx") {
        Some(digits) => integer(digits).map(Amount::Stored),
        None => integer(text)
            .map(Amount::Voxels)
            .or_else(|| length(text).map(Amount::World)),
    }
}

fn length(text: &str) -> Option<Length> {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    Some(Length(decimal(number)?, Unit::parse(unit)?))
}

/// Saturates, since NumPy takes ends of any size.
fn integer(text: &str) -> Option<i64> {
    text.parse::<i128>()
        .ok()
        .map(|number| number.clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64)
}

fn decimal(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}
