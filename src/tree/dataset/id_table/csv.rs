//! The text of a table of ids, and of `issued.csv`. Each is a heading and rows of two integers.

use std::collections::HashSet;

use rangemap::RangeInclusiveSet;

const PAIRS_HEADING: &str = "number,id";
const ISSUED_HEADING: &str = "first,last";

/// Each id with its number, sorted. `None` if the text is damaged.
pub(super) fn parse_pairs(bytes: &[u8]) -> Option<Vec<(i128, u16)>> {
    let (mut pairs, mut numbers, mut ids) = (Vec::new(), HashSet::new(), HashSet::new());
    for (number, id) in parse_rows(bytes, PAIRS_HEADING)? {
        let number = u16::try_from(number).ok()?;
        if number == 0 || id == 0 || !numbers.insert(number) || !ids.insert(id) {
            return None;
        }
        pairs.push((id, number));
    }
    pairs.sort_unstable();
    Some(pairs)
}

pub(super) fn pairs_text(pairs: &[(i128, u16)]) -> String {
    let mut rows: Vec<_> = pairs
        .iter()
        .map(|&(id, number)| (number.into(), id))
        .collect();
    rows.sort_unstable();
    text(PAIRS_HEADING, rows)
}

/// `None` if the text is damaged.
pub(super) fn parse_issued(bytes: &[u8]) -> Option<RangeInclusiveSet<i128>> {
    let mut issued = RangeInclusiveSet::new();
    for (first, last) in parse_rows(bytes, ISSUED_HEADING)? {
        if !(0 < first && first <= last && last <= u64::MAX.into()) {
            return None;
        }
        issued.insert(first..=last);
    }
    Some(issued)
}

pub(super) fn issued_text(issued: &RangeInclusiveSet<i128>) -> String {
    let rows = issued.iter().map(|range| (*range.start(), *range.end()));
    text(ISSUED_HEADING, rows.collect())
}

fn parse_rows(bytes: &[u8], heading: &str) -> Option<Vec<(i128, i128)>> {
    let text = str::from_utf8(bytes).ok()?;
    // A spreadsheet that has saved the file puts a byte order mark in front.
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    if lines.next() != Some(heading) {
        return None;
    }
    let mut rows = Vec::new();
    for line in lines.filter(|line| !line.trim().is_empty()) {
        let (left, right) = line.split_once(',')?;
        rows.push((left.trim().parse().ok()?, right.trim().parse().ok()?));
    }
    Some(rows)
}

fn text(heading: &str, rows: Vec<(i128, i128)>) -> String {
    let mut text = format!("{heading}\n");
    for (left, right) in rows {
        text += &format!("{left},{right}\n");
    }
    text
}

/// Whatever is accepted must come back the same once it has been written.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(data: &[u8]) {
    if let Some(pairs) = parse_pairs(data) {
        assert_eq!(parse_pairs(pairs_text(&pairs).as_bytes()), Some(pairs));
    }
    if let Some(issued) = parse_issued(data) {
        assert_eq!(parse_issued(issued_text(&issued).as_bytes()), Some(issued));
    }
}

#[test]
fn a_table_is_read_as_people_save_it_and_refused_if_it_is_ambiguous() {
    let saved = "\u{feff}number,id\r\n2, -5\r\n1,7\r\n\r\n".as_bytes();
    assert_eq!(parse_pairs(saved), Some(vec![(-5, 2), (7, 1)]));
    for rows in [
        "1,7\n1,8",
        "1,7\n2,7",
        "0,7",
        "1,0",
        "65536,7",
        "1,1.1E+12",
        "1",
    ] {
        assert_eq!(parse_pairs(format!("number,id\n{rows}").as_bytes()), None);
    }
}
