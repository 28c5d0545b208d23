//! Axis names and scales from a store, made fit for file names and arithmetic.

use crate::index::{Axis, Scale};

const MAX_NAME_LEN: usize = 24;

/// Keeps lower-case ASCII letters, digits and inner `_`; `None` unless a letter comes first.
pub(super) fn safe_name(name: &str) -> Option<String> {
    let words: Vec<_> = name
        .split(|it: char| !it.is_ascii_alphanumeric())
        .filter(|it| !it.is_empty())
        .collect();
    let name: String = words
        .join("_")
        .to_ascii_lowercase()
        .chars()
        .take(MAX_NAME_LEN)
        .collect();
    Some(name.trim_end_matches('_').to_owned()).filter(|name| name.starts_with(char::is_alphabetic))
}

/// An axis whose name is missing, unusable or already taken gets the default for its position or,
/// if that is taken too, `d0`, `d1` ...
pub(super) fn named<'a>(names: impl IntoIterator<Item = Option<&'a str>>) -> Vec<Axis> {
    let wanted: Vec<_> = names
        .into_iter()
        .map(|name| name.and_then(safe_name))
        .collect();
    let mut axes: Vec<Axis> = Vec::new();
    for (own, default) in wanted.iter().zip(Axis::defaults(wanted.len())) {
        let spare = [default.name]
            .into_iter()
            .chain((0..).map(|number| format!("d{number}")));
        let spare = spare.filter(|name| !wanted.iter().flatten().any(|other| other == name));
        let name = own
            .clone()
            .into_iter()
            .chain(spare)
            .find(|name| axes.iter().all(|axis| axis.name != *name));
        axes.extend(name.map(Axis::named));
    }
    axes
}

/// `None` for numbers that calibrate nothing: a step that is not positive, or anything infinite.
pub(super) fn centred_scale(step: f64, centre: f64, unit: Option<&str>) -> Option<Scale> {
    let unit = unit.filter(|unit| !unit.is_empty()).map(str::to_owned);
    (step > 0.0 && step.is_finite() && centre.is_finite()).then_some(Scale {
        step,
        centre,
        unit,
        from_corner: false,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_become_safe_and_unique() {
        let given = [Some("../Time (s)\n"), Some("Z"), None, Some("z"), Some("9")];
        let names: Vec<_> = super::named(given)
            .into_iter()
            .map(|axis| axis.name)
            .collect();
        assert_eq!(names, ["time_s", "z", "d0", "y", "x"]);
    }
}
