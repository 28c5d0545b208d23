//! Files with no pattern: one section each, in natural order.
//!
//! Names that seem to mean more than that, such as channels or a grid, are refused, because
//! stacking them along z would give a wrong image without a word.

use std::collections::{BTreeMap, BTreeSet};

use super::{Arrangement, Numbered, Token, decimal, gaps, tokens};
use crate::error::{Result, fail};

/// The names without their endings, as tokens. A *field* is a place in those lists.
struct Stems {
    texts: Vec<String>,
    tokens: Vec<Vec<Token>>,
}

impl Stems {
    fn of(names: &[String]) -> Self {
        let mut texts = Vec::new();
        for name in names {
            texts.push(
                name.rsplit_once('.')
                    .map_or(&**name, |(stem, _)| stem)
                    .to_owned(),
            );
        }
        let tokens = texts.iter().map(|text| tokens(text)).collect();
        Self { texts, tokens }
    }

    /// How many different pairs of values two fields have.
    fn distinct(&self, a: usize, b: usize) -> usize {
        let pairs = self.tokens.iter().map(|stem| (stem.get(a), stem.get(b)));
        pairs.collect::<BTreeSet<_>>().len()
    }

    /// The fields that are not the same in all names, each with the number of its values.
    fn varying_fields(&self) -> Vec<(usize, usize)> {
        let fields = 0..self.tokens.iter().map(Vec::len).max().unwrap_or(0);
        let counted = fields.map(|field| (field, self.distinct(field, field)));
        counted.filter(|(_, count)| *count > 1).collect()
    }

    /// Whether there is one name for each combination of the values of two fields.
    fn form_a_grid(&self, varying: &[(usize, usize)]) -> bool {
        let count = self.tokens.len();
        for &(a, rows) in varying {
            for &(b, columns) in varying {
                if rows * columns == count && self.distinct(a, b) == count {
                    return true;
                }
            }
        }
        false
    }

    /// Whether one of `words` stands before `field`, as `ch` does in `a_ch_2`.
    fn follows(&self, field: usize, words: &[&str]) -> bool {
        let before = field
            .checked_sub(1)
            .and_then(|field| self.tokens[0].get(field));
        let Some(Token::Text(text)) = before else {
            return false;
        };
        let text = text.trim_end_matches(['_', '-', ' ']);
        let word = text.rsplit(|letter: char| !letter.is_alphabetic()).next();
        word.is_some_and(|word| words.contains(&word))
    }

    /// `None` unless the field is a number in every name.
    fn numbering(&self, field: usize, order: &[usize]) -> Option<Vec<Numbered>> {
        let numbered = |&file: &usize| match self.tokens[file].get(field) {
            Some(&Token::Number(number)) => Some(Numbered { number, file }),
            _ => None,
        };
        order.iter().map(numbered).collect()
    }

    /// Whether the names have fractions, such as `z_0.15` and `z_0.2`, that `order` puts the wrong
    /// way round.
    fn misorder_fractions(&self, order: &[usize]) -> bool {
        let values = order.iter().map(|&file| last_fraction(&self.texts[file]));
        let Some(values) = values.collect::<Option<Vec<_>>>() else {
            return false;
        };
        !values.is_sorted() && values.iter().collect::<BTreeSet<_>>().len() == values.len()
    }

    fn wording(&self, file: usize) -> impl Iterator<Item = &Token> {
        let tokens = self.tokens[file].iter();
        tokens.filter(|token| matches!(token, Token::Text(_)))
    }

    /// The first file that is worded unlike the rest, if more than half are worded alike.
    fn stray(&self, order: &[usize]) -> Option<usize> {
        let mut counts = BTreeMap::<Vec<&Token>, usize>::new();
        for &file in order {
            *counts.entry(self.wording(file).collect()).or_default() += 1;
        }
        let (usual, _) = counts
            .into_iter()
            .find(|(_, count)| 2 * count > order.len())?;
        let is_unusual = |file: &usize| !self.wording(*file).eq(usual.iter().copied());
        order.iter().copied().find(is_unusual)
    }
}

/// The number around the last point of `stem`, if a digit follows that.
fn last_fraction(stem: &str) -> Option<Token> {
    let is_digit = |letter: char| letter.is_ascii_digit();
    let (before, after) = stem.rsplit_once('.')?;
    if !after.starts_with(is_digit) {
        return None;
    }
    let start = before.trim_end_matches(is_digit).len();
    decimal(&stem[start..]).map(|(value, _)| value)
}

pub(in crate::ingest) fn in_sequence(names: &[String]) -> Result<Arrangement> {
    let stems = Stems::of(names);
    let mut order: Vec<_> = (0..names.len()).collect();
    order.sort_by_key(|&file| &stems.tokens[file]);
    if names.len() == 1 {
        return Ok(Arrangement {
            axes: Vec::new(),
            order,
            warnings: Vec::new(),
        });
    }
    let (first, last) = (&names[order[0]], &names[order[names.len() - 1]]);
    let varying = stems.varying_fields();
    // The fields that differ in every name. If there are none, the next test holds too.
    let mut counters = Vec::new();
    for &(field, count) in &varying {
        if count == names.len() {
            counters.push(field);
        }
    }
    let all_follow = |words: &[&str]| counters.iter().all(|&field| stems.follows(field, words));
    if all_follow(&["c", "ch", "channel"]) || stems.form_a_grid(&varying) {
        let stray = match stems.stray(&order) {
            Some(file) => format!("move {} away if it is no section, or ", names[file]),
            None => String::new(),
        };
        fail!(
            Invalid,
            "the names from {first} to {last} do not simply count sections; {stray}say what they \
             mean with --pattern, such as 't{{t}}_c{{c}}_z{{z}}'"
        );
    }

    // Of a section number and a time stamp, the section number spans less.
    let numberings = counters
        .iter()
        .filter_map(|&field| stems.numbering(field, &order));
    let span = |all: &Vec<Numbered>| all[0].number.abs_diff(all[all.len() - 1].number);
    let mut warnings = gaps(&numberings.min_by_key(span).unwrap_or_default(), names);
    if counters.len() == 1 && !warnings.is_empty() && stems.misorder_fractions(&order) {
        fail!(
            Invalid,
            "the names from {first} to {last} seem to hold fractions; give --pattern with the \
             text before the number, such as 'z_{{z}}'"
        );
    }
    if all_follow(&["t", "tp", "time", "frame"]) {
        warnings.push(format!(
            "{first} to {last} become z; if they are time points, give --pattern with {{t}}"
        ));
    }
    let differs = |pair: &&[usize]| !stems.wording(pair[0]).eq(stems.wording(pair[1]));
    if let Some(pair) = order.windows(2).find(differs) {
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
