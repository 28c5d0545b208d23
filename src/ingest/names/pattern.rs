//! `--pattern`: the user says which parts of the names count which axes.

use std::collections::BTreeMap;

use super::{Arrangement, BILLION, Numbered, Token, decimal, gaps, tokens};
use crate::error::{Result, fail};
use crate::index::{Position, Region};

const AXES: [&str; 3] = ["t", "c", "z"];
const CHANNEL_AXIS: usize = 1;

/// What a name has for each of [`AXES`]. An axis may stand in a pattern several times.
type Key = [Vec<Token>; 3];

/// What a field may match beside digits.
#[derive(Clone, Copy)]
struct Syntax {
    /// A channel may be a word such as `DAPI`.
    words: bool,
    /// `t` and `z` may have a sign and a fraction.
    decimals: bool,
}

/// Text with `{t}`, `{c}` and `{z}` for numbers and `*` for anything, matched anywhere in a name.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    text: String,
}

impl Pattern {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        let mut literal = text.clone();
        for axis in AXES {
            literal = literal.replace(&format!("{{{axis}}}"), "");
        }
        if literal == text || literal.contains(['{', '}']) || text.contains("}{") {
            fail!(
                Usage,
                "write {{t}}, {{c}} or {{z}} where the names have a number, with text between, as \
                 in 'c{{c}}_z{{z}}'"
            );
        }
        Ok(Self { text })
    }

    /// A `-` or `.` is part of a number only if that places more files, since both also separate.
    pub(in crate::ingest) fn arrange(&self, names: &[String]) -> Result<Arrangement> {
        let whole = self.arrange_with(names, false);
        let placed = whole.as_ref().map_or(0, |whole| whole.order.len());
        if placed < names.len()
            && let Ok(decimal) = self.arrange_with(names, true)
            && decimal.order.len() > placed
        {
            return Ok(decimal);
        }
        whole
    }

    /// Each part between two `*` matches at the first place where it can.
    fn find(&self, name: &str, syntax: Syntax) -> Option<Key> {
        let name = name.to_lowercase();
        let (mut key, mut rest) = (Key::default(), &name[..]);
        for part in self.text.split('*').filter(|part| !part.is_empty()) {
            let mut starts = rest.char_indices().map(|(start, _)| &rest[start..]);
            (key, rest) = starts.find_map(|text| match_start(part, text, key.clone(), syntax))?;
        }
        Some(key)
    }

    /// The files that match, by their keys, and a warning if some do not.
    fn match_all(
        &self,
        names: &[String],
        decimals: bool,
    ) -> Result<(BTreeMap<Key, usize>, Option<String>)> {
        let text = &self.text;
        let (mut files, mut unmatched) = (BTreeMap::new(), Vec::new());
        for (file, name) in names.iter().enumerate() {
            let find = |words| self.find(name, Syntax { words, decimals });
            let Some(key) = find(false).or_else(|| find(true)) else {
                unmatched.push(name);
                continue;
            };
            if let Some(other) = files.insert(key, file) {
                fail!(
                    Invalid,
                    "{} and {name} take the same place under --pattern '{text}'; add what tells \
                     them apart",
                    names[other]
                );
            }
        }
        if files.is_empty() {
            let name = &names[0];
            fail!(
                Invalid,
                "no name, such as {name}, matches --pattern '{text}'; check its spelling"
            );
        }
        let warning = unmatched.first().map(|name| {
            let count = unmatched.len();
            format!("files that do not match --pattern are passed over: {count}, such as {name}")
        });
        Ok((files, warning))
    }

    fn arrange_with(&self, names: &[String], decimals: bool) -> Result<Arrangement> {
        let (files, warning) = self.match_all(names, decimals)?;
        // The sorted values of each axis, each with the first file that has it.
        let values = [0, 1, 2].map(|axis| {
            let mut values = BTreeMap::new();
            for (key, &file) in &files {
                values.entry(&key[axis][..]).or_insert(file);
            }
            Vec::from_iter(values)
        });
        let shape: Position = values.iter().map(|values| values.len() as u64).collect();
        for index in Region::whole(&shape).positions() {
            let key = [0, 1, 2].map(|axis| values[axis][index[axis] as usize].0.to_vec());
            if !files.contains_key(&key) {
                fail!(
                    Invalid,
                    "no file has {} under --pattern '{}'; add it, or narrow the pattern",
                    spell(&key),
                    self.text
                );
            }
        }
        let (mut axes, mut warnings) = (Vec::new(), Vec::from_iter(warning));
        for (axis, values) in values.iter().enumerate() {
            if values.len() > 1 {
                axes.push((AXES[axis].to_owned(), values.len() as u64));
            }
            // Channels are often numbered by wavelength.
            if axis != CHANNEL_AXIS {
                warnings.extend(gaps(&numbering(values), names));
            }
        }
        Ok(Arrangement {
            axes,
            order: files.values().copied().collect(),
            warnings,
        })
    }
}

/// Matches `part`, which has no `*`, at the start of `text`. Gives `key` with the fields that it
/// found, and the rest of the text.
fn match_start<'a>(
    mut part: &str,
    mut text: &'a str,
    mut key: Key,
    syntax: Syntax,
) -> Option<(Key, &'a str)> {
    while let Some((literal, field)) = part.split_once('{') {
        let (name, after_field) = field.split_once('}')?;
        let axis = AXES.iter().position(|axis| *axis == name)?;
        text = text.strip_prefix(literal)?;
        if syntax.decimals && axis != CHANNEL_AXIS {
            let value;
            (value, text) = decimal(text)?;
            key[axis].push(value);
        } else {
            let takes_letters = syntax.words && axis == CHANNEL_AXIS;
            let belongs = |it: char| it.is_ascii_digit() || (takes_letters && it.is_alphabetic());
            let rest = text.trim_start_matches(belongs);
            if rest.len() == text.len() {
                return None;
            }
            key[axis].extend(tokens(&text[..text.len() - rest.len()]));
            text = rest;
        }
        part = after_field;
    }
    Some((key, text.strip_prefix(part)?))
}

/// Such as `c=1, z=7`.
fn spell(key: &Key) -> String {
    let spell_token = |token: &Token| match token {
        Token::Number(number) => number.to_string(),
        Token::Decimal(number) => (*number as f64 / BILLION).to_string(),
        Token::Text(text) => text.clone(),
    };
    let mut parts = Vec::new();
    for (axis, tokens) in AXES.iter().zip(key) {
        if !tokens.is_empty() {
            let value: String = tokens.iter().map(spell_token).collect();
            parts.push(format!("{axis}={value}"));
        }
    }
    parts.join(", ")
}

/// Numbers the sorted values of an axis. Decimals count one for each of their usual steps.
fn numbering(values: &[(&[Token], usize)]) -> Vec<Numbered> {
    let (mut whole, mut decimals) = (Vec::new(), Vec::new());
    for &(value, file) in values {
        match *value {
            [Token::Number(number)] => whole.push(Numbered { number, file }),
            [Token::Decimal(number)] => decimals.push((number as f64, file)),
            _ => {}
        }
    }
    let mut steps: Vec<_> = decimals
        .windows(2)
        .map(|pair| pair[1].0 - pair[0].0)
        .collect();
    steps.sort_by(f64::total_cmp);
    let Some(usual) = steps.get(steps.len().saturating_sub(1) / 2) else {
        return whole;
    };
    let (mut counted, mut number, mut last) = (Vec::new(), 0, decimals[0].0);
    for (value, file) in decimals {
        number += if value - last > 1.5 * usual { 2 } else { 1 };
        last = value;
        counted.push(Numbered { number, file });
    }
    counted
}
