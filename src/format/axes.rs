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
        let is_taken = |name: &String| axes.iter().any(|axis| axis.name == *name);
        if let Some(name) = own.as_ref().filter(|name| !is_taken(name)) {
            axes.push(Axis::named(name));
            continue;
        }
        let mut name = default.name;
        let mut number = 0;
        while is_taken(&name) || wanted.iter().flatten().any(|other| *other == name) {
            name = format!("d{number}");
            number += 1;
        }
        axes.push(Axis::named(name));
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

/// Like [`centred_scale`], for a format that states where the first voxel's corner is.
pub(super) fn corner_scale(step: f64, corner: f64, unit: Option<&str>) -> Option<Scale> {
    Some(Scale {
        from_corner: true,
        ..centred_scale(step, corner + step / 2.0, unit)?
    })
}

/// The calibration of an axis whose first voxel has its corner `voxel_offset` steps from the origin.
pub(super) fn grid_scale(step: f64, voxel_offset: i64, unit: &str) -> Option<Scale> {
    Some(Scale {
        from_corner: true,
        ..centred_scale(step, (voxel_offset as f64 + 0.5) * step, Some(unit))?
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
