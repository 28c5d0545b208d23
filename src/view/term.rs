//! The syntax of view names. What the terms do is in `View::apply`.
//!
//! Windows allows no colon in a name and no dot at its end, so `z_10..` can be spelt `z_10..end`,
//! and `[10:20:2]` can be spelt `[10..20by2]`.

use super::layout::Layout;
use super::typo;
use crate::error::{Error, Result, error};
use crate::index::{Dtype, Index, Unit};

#[derive(Clone)]
pub(super) enum Term {
    Layout(&'static Layout),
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
    Stats,
    Ids {
        /// The lowest id that a number may get which the table lacks.
        first_new: Option<u64>,
    },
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

impl Amount {
    pub(super) fn voxels(self) -> Option<i64> {
        match self {
            Self::Voxels(count) => Some(count),
            Self::Stored(_) | Self::World(_) => None,
        }
    }
}

/// The terms of `a+b/c`.
pub(super) fn parse_path(path: &str) -> Result<Vec<Term>> {
    let mut terms = Vec::new();
    for component in path.split('/').filter(|component| !component.is_empty()) {
        terms.extend(parse(component)?);
    }
    Ok(terms)
}

/// The terms of one path component.
pub(super) fn parse(name: &str) -> Result<Vec<Term>> {
    if let Some(list) = in_brackets(name) {
        let items: Vec<String> = list.split(',').map(with_colons).collect();
        return Ok(vec![Term::Brackets(Index::parse_list(&items.join(","))?)]);
    }
    name.split('+')
        .map(|text| parse_term(text).ok_or_else(|| explain(text)))
        .collect()
}

/// Turns `10..20by2` into NumPy's `10:20:2`.
fn with_colons(item: &str) -> String {
    if item.contains("..") && !item.contains("...") {
        item.replace("..", ":")
            .replace("end", "")
            .replace("by", ":")
    } else {
        item.to_owned()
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
    let Some((word, value)) = text.split_once('_') else {
        return keyword(text);
    };
    Some(match word {
        "axes" => {
            if value.is_empty() || !value.bytes().all(|byte| byte.is_ascii_alphabetic()) {
                return None;
            }
            Term::Axes(value.to_lowercase())
        }
        "as" => Term::As(Dtype::from_name(value)?),
        "range" => {
            let (low, high) = value.split_once("..")?;
            Term::Range(decimal(low)?, decimal(high)?)
        }
        "spacing" => Term::Spacing(sizes(value, length)?),
        "voxel" => Term::Voxel(sizes(value, length)?),
        "tiles" => Term::Tiles(sizes(value, amount)?),
        "halo" => Term::Halo(sizes(value, amount)?),
        "out" => Term::Out(output_name(value)?),
        "ready" => Term::Ready(output_name(value)?),
        "ids" => Term::Ids {
            first_new: Some(value.parse().ok()?),
        },
        _ => axis_term(text)?,
    })
}

/// A list such as `64x256x256`.
fn sizes<T>(text: &str, size: fn(&str) -> Option<T>) -> Option<Vec<T>> {
    text.split('x').map(size).collect()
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
        "stats" => Term::Stats,
        "ids" => Term::Ids { first_new: None },
        _ => Term::Layout(Layout::with_term(text)?),
    })
}

/// The name becomes a directory in the store. `out_1.tif` is someone's scratch file.
fn output_name(name: &str) -> Option<String> {
    let is_file = name
        .rsplit_once('.')
        .is_some_and(|(_, extension)| Layout::with_extension(extension).is_some());
    let is_plain = name
        .chars()
        .all(|character| character == '.' || is_axis_character(character));
    (is_plain && !is_file && !name.is_empty() && !name.starts_with('.')).then(|| name.to_owned())
}

fn axis_term(text: &str) -> Option<Term> {
    let (axis, subscript) = text.rsplit_once('_')?;
    if axis.is_empty() || !axis.chars().all(is_axis_character) {
        return None;
    }
    let axis = axis.to_owned();
    let Some((start, rest)) = subscript.split_once("..") else {
        return Some(Term::At {
            axis,
            at: amount(subscript)?,
        });
    };
    let (stop, step) = rest.split_once("by").unwrap_or((rest, "1"));
    let start = match start {
        "" => None,
        text => Some(amount(text)?),
    };
    let stop = match stop {
        "" | "end" => None,
        text => Some(amount(text)?),
    };
    Some(Term::Crop {
        axis,
        start,
        stop,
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
