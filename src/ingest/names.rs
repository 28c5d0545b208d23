//! What the names of image files say about their order and their axes.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Result, fail};
use crate::index::{Position, Region};

/// A stretch of a name. The derived order is the natural one: `s2` before `s10`, in any case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    Number(u128),
    /// In billionths.
    Decimal(i128),
    Text(String),
}

const BILLION: f64 = 1e9;

/// The number at the start of `text`, with its sign and fraction, and the rest.
fn decimal(text: &str) -> Option<(Token, &str)> {
    let digits = |from: usize| from + text[from..].bytes().take_while(u8::is_ascii_digit).count();
    let start = usize::from(text.starts_with(['-', '+']));
    let whole = Some(digits(start)).filter(|end| *end > start)?;
    let end = if text[whole..].starts_with('.') && digits(whole + 1) > whole + 1 {
        digits(whole + 1)
    } else {
        whole
    };
    Some((
        Token::Decimal((text[..end].parse::<f64>().ok()? * BILLION).round() as i128),
        &text[end..],
    ))
}

/// Whether the names have fractions, such as `z_0.15` and `z_0.2`, that `order` puts the wrong way round.
fn misorders_fractions(stems: &[&str], order: &[usize]) -> bool {
    let fraction = |stem: &str| {
        let point = stem
            .rfind('.')
            .filter(|point| stem[point + 1..].starts_with(|c: char| c.is_ascii_digit()))?;
        Some(
            decimal(
                &stem[stem[..point]
                    .trim_end_matches(|c: char| c.is_ascii_digit())
                    .len()..],
            )?
            .0,
        )
    };
    let Some(values) = order
        .iter()
        .map(|&file| fraction(stems[file]))
        .collect::<Option<Vec<_>>>()
    else {
        return false;
    };
    !values.is_sorted() && values.iter().collect::<BTreeSet<_>>().len() == values.len()
}

fn tokens(name: &str) -> Vec<Token> {
    let characters: Vec<_> = name.to_lowercase().chars().collect();
    let runs = characters
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
        .map(String::from_iter);
    runs.map(|run| run.parse().map_or(Token::Text(run), Token::Number))
        .collect()
}

/// Files laid out on a grid.
#[derive(Debug)]
pub(super) struct Arrangement {
    /// The name and length of each axis; none has length 1.
    pub(super) axes: Vec<(String, u64)>,
    /// Indexes into the names, in C order.
    pub(super) order: Vec<usize>,
    pub(super) warnings: Vec<String>,
}

/// One section per file, in natural order, unless the names suggest more than one series.
pub(super) fn in_sequence(names: &[String]) -> Result<Arrangement> {
    let texts: Vec<_> = names
        .iter()
        .map(|name| name.rsplit_once('.').map_or(&**name, |(stem, _)| stem))
        .collect();
    let stems: Vec<_> = texts.iter().map(|stem| tokens(stem)).collect();
    let mut order: Vec<_> = (0..names.len()).collect();
    order.sort_by_key(|&file| &stems[file]);
    if names.len() == 1 {
        return Ok(Arrangement {
            axes: Vec::new(),
            order,
            warnings: Vec::new(),
        });
    }
    let fields = 0..stems.iter().map(Vec::len).max().unwrap_or(0);
    let distinct = |a: usize, b: usize| {
        stems
            .iter()
            .map(|stem| (stem.get(a), stem.get(b)))
            .collect::<BTreeSet<_>>()
            .len()
    };
    let varying: Vec<_> = fields
        .map(|field| (field, distinct(field, field)))
        .filter(|(_, count)| *count > 1)
        .collect();
    let counters: Vec<_> = varying
        .iter()
        .filter(|(_, count)| *count == names.len())
        .map(|(field, _)| *field)
        .collect();
    let is_product = |(a, m): &(usize, usize)| {
        varying
            .iter()
            .any(|(b, n)| m * n == names.len() && distinct(*a, *b) == m * n)
    };
    let (first, last) = (&names[order[0]], &names[order[names.len() - 1]]);
    let follows = |field: &usize, words: &[&str]| {
        let Some(Token::Text(before)) = field.checked_sub(1).and_then(|field| stems[0].get(field))
        else {
            return false;
        };
        let word = before
            .trim_end_matches(['_', '-', ' '])
            .rsplit(|c: char| !c.is_alphabetic())
            .next();
        word.is_some_and(|word| words.contains(&word))
    };
    if counters
        .iter()
        .all(|field| follows(field, &["c", "ch", "channel"]))
        || varying.iter().any(is_product)
    {
        fail!(
            Invalid,
            "the names from {first} to {last} do not simply count sections; say what they mean with --pattern, such as 't{{t}}_c{{c}}_z{{z}}'"
        );
    }

    let number = |file: usize, field: usize| match stems[file].get(field) {
        Some(Token::Number(number)) => Some(*number),
        _ => None,
    };
    // Of a section number and a time stamp, the section number spans less.
    let numbered = |field: &usize| {
        order
            .iter()
            .map(|&file| Some((number(file, *field)?, file)))
            .collect::<Option<Vec<_>>>()
    };
    let counter = counters
        .iter()
        .filter_map(numbered)
        .min_by_key(|all| all[0].0.abs_diff(all[all.len() - 1].0));
    let mut warnings = counter.map_or_else(Vec::new, |counter| gaps(&counter, names));
    if counters.len() == 1 && !warnings.is_empty() && misorders_fractions(&texts, &order) {
        fail!(
            Invalid,
            "the names from {first} to {last} seem to hold fractions; give --pattern with the text before the number, such as 'z_{{z}}'"
        );
    }
    if counters
        .iter()
        .all(|field| follows(field, &["t", "tp", "time", "frame"]))
    {
        warnings.push(format!(
            "{first} to {last} become z; if they are time points, give --pattern with {{t}}"
        ));
    }
    let wording = |file: usize| {
        stems[file]
            .iter()
            .filter(|token| matches!(token, Token::Text(_)))
    };
    if let Some(pair) = order
        .windows(2)
        .find(|pair| !wording(pair[0]).eq(wording(pair[1])))
    {
        let (a, b) = (&names[pair[0]], &names[pair[1]]);
        warnings.push(format!(
            "{a} and {b} are named differently, yet follow each other; --pattern picks one series"
        ));
    }
    Ok(Arrangement {
        axes: vec![("z".into(), names.len() as u64)],
        order,
        warnings,
    })
}

/// The `(number, file)` of sorted values. Decimals count one for each of their usual steps.
fn numbering(values: &[(&Vec<Token>, usize)]) -> Vec<(u128, usize)> {
    let (mut whole, mut decimals) = (Vec::new(), Vec::new());
    for (value, file) in values {
        match value[..] {
            [Token::Number(number)] => whole.push((number, *file)),
            [Token::Decimal(number)] => decimals.push((number as f64, *file)),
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
    let counted = decimals
        .iter()
        .scan((0, decimals[0].0), |(count, last), &(number, file)| {
            (*count, *last) = (
                *count + if number - *last > 1.5 * usual { 2 } else { 1 },
                number,
            );
            Some((*count, file))
        });
    counted.collect()
}

/// Warnings for the first few gaps among `(number, file)`.
fn gaps(numbered: &[(u128, usize)], names: &[String]) -> Vec<String> {
    const SHOWN: usize = 10;
    let gaps: Vec<_> = numbered
        .windows(2)
        .filter(|pair| pair[0].0.abs_diff(pair[1].0) > 1)
        .collect();
    let steps: BTreeSet<_> = numbered
        .windows(2)
        .map(|pair| pair[0].0.abs_diff(pair[1].0))
        .collect();
    if let ([first, _, ..], [step]) = (&gaps[..], &Vec::from_iter(steps)[..]) {
        let [a, b] = [0, 1].map(|side| &names[first[side].1]);
        return vec![format!(
            "the numbering goes in steps of {step}, as between {a} and {b}; the gaps are not filled"
        )];
    }
    let warn = |pair: &&[(u128, usize)]| {
        format!(
            "the numbering has a gap between {} and {}; nothing is put in its place",
            names[pair[0].1], names[pair[1].1]
        )
    };
    let more =
        (gaps.len() > SHOWN).then(|| format!("the numbering has {} more gaps", gaps.len() - SHOWN));
    gaps.iter().take(SHOWN).map(warn).chain(more).collect()
}

/// Text with `{t}`, `{c}` and `{z}` for numbers and `*` for anything, matched anywhere in a name.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    text: String,
}

impl Pattern {
    const AXES: [&str; 3] = ["t", "c", "z"];

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        let literal = Self::AXES.iter().fold(text.clone(), |text, axis| {
            text.replace(&format!("{{{axis}}}"), "")
        });
        if literal == text || literal.contains(['{', '}']) || text.contains("}{") {
            fail!(
                Usage,
                "write {{t}}, {{c}} or {{z}} where the names have a number, with text between, as in 'c{{c}}_z{{z}}'"
            );
        }
        Ok(Self { text })
    }

    /// What each of [`Self::AXES`] matches. With `words`, a channel may be a word such as `DAPI`.
    /// With `decimals`, `t` and `z` may have a sign and a fraction.
    fn find(&self, name: &str, words: bool, decimals: bool) -> Option<[Vec<Token>; 3]> {
        let name = name.to_lowercase();
        let (mut found, mut rest) = (<[Vec<Token>; 3]>::default(), &name[..]);
        for part in self.text.split('*').filter(|part| !part.is_empty()) {
            (found, rest) = rest.char_indices().find_map(|(start, _)| {
                let (mut found, mut part, mut rest) = (found.clone(), part, &rest[start..]);
                while let Some((literal, field)) = part.split_once('{') {
                    let axis = Self::AXES.iter().position(|axis| field.starts_with(axis))?;
                    let belongs =
                        |c: char| c.is_ascii_digit() || (words && axis == 1 && c.is_alphabetic());
                    rest = rest.strip_prefix(literal)?;
                    if decimals && axis != 1 {
                        let (value, after) = decimal(rest)?;
                        found[axis].push(value);
                        (part, rest) = (&field[2..], after);
                        continue;
                    }
                    let (value, after) =
                        rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
                    (!value.is_empty()).then(|| found[axis].extend(tokens(value)))?;
                    (part, rest) = (&field[2..], after);
                }
                Some((found, rest.strip_prefix(part)?))
            })?;
        }
        Some(found)
    }

    /// A `-` or `.` is part of a number only if that places more files, since both also separate.
    pub(super) fn arrange(&self, names: &[String]) -> Result<Arrangement> {
        let whole = self.arrange_with(names, false);
        let placed = whole.as_ref().map_or(0, |whole| whole.order.len());
        let decimal = (placed < names.len())
            .then(|| self.arrange_with(names, true).ok())
            .flatten();
        decimal
            .filter(|decimal| decimal.order.len() > placed)
            .map_or(whole, Ok)
    }

    fn arrange_with(&self, names: &[String], decimals: bool) -> Result<Arrangement> {
        let text = &self.text;
        let (mut files, mut unmatched) = (BTreeMap::new(), Vec::new());
        for (file, name) in names.iter().enumerate() {
            let Some(key) = self
                .find(name, false, decimals)
                .or_else(|| self.find(name, true, decimals))
            else {
                unmatched.push(name);
                continue;
            };
            if let Some(other) = files.insert(key, file) {
                fail!(
                    Invalid,
                    "{} and {name} take the same place under --pattern '{text}'; add what tells them apart",
                    names[other]
                );
            }
        }
        if files.is_empty() {
            fail!(
                Invalid,
                "no name, such as {}, matches --pattern '{text}'; check its spelling",
                names[0]
            );
        }
        let mut warnings = Vec::new();
        if let Some(name) = unmatched.first() {
            warnings.push(format!(
                "files that do not match --pattern are passed over: {}, such as {name}",
                unmatched.len()
            ));
        }
        // Each value of each axis, with the first file that has it.
        let values = [0, 1, 2].map(|axis| {
            let values: BTreeMap<_, _> = files
                .iter()
                .rev()
                .map(|(key, file)| (&key[axis], *file))
                .collect();
            values.into_iter().collect::<Vec<_>>()
        });
        let shape: Position = values.iter().map(|values| values.len() as u64).collect();
        let key = |at: &Position| [0, 1, 2].map(|axis| values[axis][at[axis] as usize].0.clone());
        if let Some(missing) = Region::whole(&shape)
            .positions()
            .map(|at| key(&at))
            .find(|key| !files.contains_key(key))
        {
            let spell = |token: &Token| match token {
                Token::Number(number) => number.to_string(),
                Token::Decimal(number) => (*number as f64 / BILLION).to_string(),
                Token::Text(text) => text.clone(),
            };
            let parts = Self::AXES
                .iter()
                .zip(&missing)
                .filter(|(_, value)| !value.is_empty());
            let parts: Vec<_> = parts
                .map(|(axis, value)| {
                    format!("{axis}={}", String::from_iter(value.iter().map(spell)))
                })
                .collect();
            fail!(
                Invalid,
                "no file has {} under --pattern '{text}'; add it, or narrow the pattern",
                parts.join(", ")
            );
        }
        // Channels are often numbered by wavelength, so only t and z have gaps.
        for values in [&values[0], &values[2]] {
            warnings.extend(gaps(&numbering(values), names));
        }
        let axes = Self::AXES
            .iter()
            .zip(shape)
            .filter(|(_, len)| *len > 1)
            .map(|(axis, len)| (axis.to_string(), len));
        Ok(Arrangement {
            axes: axes.collect(),
            order: files.values().copied().collect(),
            warnings,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arranged(pattern: &str, names: &str) -> Result<Arrangement> {
        let names: Vec<_> = names.split(' ').map(|name| format!("{name}.tif")).collect();
        if pattern.is_empty() {
            in_sequence(&names)
        } else {
            Pattern::parse(pattern)?.arrange(&names)
        }
    }

    #[test]
    fn a_sequence_is_in_natural_order() {
        let plain = arranged("", "S10 s9 s11").unwrap();
        assert_eq!((plain.order, plain.warnings.len()), (vec![1, 0, 2], 0));
        assert!(
            arranged("", "s1_120005 s2_120107 s3_120300")
                .unwrap()
                .warnings
                .is_empty()
        );
        assert!(arranged("", "s1 s2 s5").unwrap().warnings[0].contains("s2.tif and s5.tif"));
    }

    #[test]
    fn even_steps_and_time_points_are_one_warning_each() {
        assert!(
            matches!(&arranged("", "s0 s5 s10 s15").unwrap().warnings[..], [only] if only.contains("steps of 5"))
        );
        assert!(
            matches!(&arranged("", "a_t0 a_t1").unwrap().warnings[..], [only] if only.contains("{t}"))
        );
    }

    #[test]
    fn signs_and_fractions_count_where_whole_numbers_do_not_fit() {
        let tilts = arranged("tilt_{z}", "tilt_3 tilt_-3 tilt_0 tilt_-6.01 tilt_+9").unwrap();
        assert_eq!(tilts.order, [3, 1, 2, 0, 4]);
        assert!(
            matches!(&tilts.warnings[..], [only] if only.contains("tilt_3.tif and tilt_+9.tif"))
        );
        let depths = "z_0.2um z_0.15um z_0.1um";
        assert!(
            arranged("", depths)
                .unwrap_err()
                .to_string()
                .contains("fractions")
        );
        assert_eq!(arranged("z_{z}um", depths).unwrap().order, [2, 1, 0]);
        for (pattern, names) in [
            ("{z}.tif", "s-10 s-9"),
            ("{z}.tif", "v2.10 v2.9"),
            ("", "v2.10 v2.9"),
        ] {
            assert_eq!(arranged(pattern, names).unwrap().order, [1, 0], "{names}");
        }
    }

    #[test]
    fn several_series_are_no_sequence() {
        for names in [
            "c0z0 c0z1 c1z0",
            "dapi_1 dapi_2 gfp_1 gfp_2",
            "1_c0z0 2_c0z1 3_c1z0 4_c1z1",
            "s1 s01",
            "a_ch0 a_ch1",
        ] {
            assert!(
                arranged("", names)
                    .unwrap_err()
                    .to_string()
                    .contains("--pattern"),
                "{names}"
            );
        }
    }

    #[test]
    fn patterns_give_axes() {
        let grid = arranged(
            "z{z}*C{c}",
            "a_z10_x_c0 a_z9_x_c0 a_z9_x_c1 a_z10_x_c1 other",
        )
        .unwrap();
        assert_eq!(
            (grid.axes, grid.order),
            (vec![("c".into(), 2), ("z".into(), 2)], vec![1, 0, 2, 3])
        );
        assert_eq!(
            arranged("_{c}_z{z}", "é_GFP_z1 é_DAPI_z1").unwrap().order,
            [1, 0]
        );
        assert_eq!(
            arranged("b{z}s{z}", "b2s1 b1s2 b1s1").unwrap().order,
            [2, 1, 0]
        );
        assert!(
            arranged("c{c}z{z}", "c0z0 c0z1 c1z0")
                .unwrap_err()
                .to_string()
                .contains("c=1, z=1")
        );
        assert!(
            ["z", "{q}", "{z}{c}", "{z}{"]
                .iter()
                .all(|text| Pattern::parse(text).is_err())
        );
    }
}
