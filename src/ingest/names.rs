//! What the names of image files say about their order and their axes.

mod pattern;
mod sequence;

use std::collections::BTreeSet;

pub(crate) use pattern::Pattern;
pub(super) use sequence::in_sequence;

/// Files laid out on a grid.
#[derive(Debug)]
pub(super) struct Arrangement {
    /// The name and length of each axis; none has length 1.
    pub(super) axes: Vec<(String, u64)>,
    /// Indexes into the names, in C order.
    pub(super) order: Vec<usize>,
    pub(super) warnings: Vec<String>,
}

/// A stretch of a name. The derived order is the natural one: `s2` before `s10`, in any case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    Number(u128),
    /// In billionths.
    Decimal(i128),
    Text(String),
}

const BILLION: f64 = 1e9;

/// The runs of digits in a name, and the text between them.
fn tokens(name: &str) -> Vec<Token> {
    let characters: Vec<_> = name.to_lowercase().chars().collect();
    let mut tokens = Vec::new();
    for run in characters.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        let run = String::from_iter(run);
        tokens.push(run.parse().map_or(Token::Text(run), Token::Number));
    }
    tokens
}

/// The number at the start of `text`, with its sign and fraction, and the rest.
fn decimal(text: &str) -> Option<(Token, &str)> {
    let digits_in = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let sign = usize::from(text.starts_with(['-', '+']));
    let mut end = sign + digits_in(&text[sign..]);
    if end == sign {
        return None;
    }
    if let Some(fraction) = text[end..].strip_prefix('.')
        && digits_in(fraction) > 0
    {
        end += 1 + digits_in(fraction);
    }
    let value: f64 = text[..end].parse().ok()?;
    Some((
        Token::Decimal((value * BILLION).round() as i128),
        &text[end..],
    ))
}

/// A file, by its index into the names, with the number that its name gives it.
#[derive(Clone, Copy)]
struct Numbered {
    number: u128,
    file: usize,
}

/// Warnings for the first few gaps in a numbering.
fn gaps(files: &[Numbered], names: &[String]) -> Vec<String> {
    const SHOWN: usize = 10;
    let (mut steps, mut gaps) = (BTreeSet::new(), Vec::new());
    for pair in files.windows(2) {
        let step = pair[0].number.abs_diff(pair[1].number);
        steps.insert(step);
        if step > 1 {
            gaps.push((&names[pair[0].file], &names[pair[1].file]));
        }
    }
    if let ([(a, b), _, ..], [step]) = (&gaps[..], &Vec::from_iter(steps)[..]) {
        return vec![format!(
            "the numbering goes in steps of {step}, as between {a} and {b}; the gaps are not filled"
        )];
    }
    let mut warnings = Vec::new();
    for (a, b) in gaps.iter().take(SHOWN) {
        warnings.push(format!(
            "the numbering has a gap between {a} and {b}; nothing is put in its place"
        ));
    }
    if gaps.len() > SHOWN {
        warnings.push(format!(
            "the numbering has {} more gaps",
            gaps.len() - SHOWN
        ));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Result;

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
