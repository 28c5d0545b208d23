//! The axis names and voxel sizes of a plain dataset, in the attributes of several programs.

use rust_hdf5::format::messages::link::LinkTarget;
use serde_json::Value;

use super::attributes::Attributes;
use super::group::Members;
use super::object::Object;
use crate::error::Result;
use crate::format::Description;
use crate::format::axes::{centred_scale, named};

/// `groups` are those that lead to the dataset, outermost first. `name` is its name in the last.
pub(super) fn describe(
    dataset: &Object,
    groups: &[Object],
    name: &str,
    description: &mut Description,
) -> Result<()> {
    let outcome = name_axes(dataset, groups, name, description);
    super::warn_if_failed(description, outcome)?;
    let outcome = set_element_size(dataset, description);
    super::warn_if_failed(description, outcome)?;
    let outcome = warn_of_packing(dataset, description);
    super::warn_if_failed(description, outcome)
}

/// NetCDF and NeXus can say how stored numbers become measured ones, and some readers apply that.
fn warn_of_packing(dataset: &Object, description: &mut Description) -> Result<()> {
    let attributes = Attributes::of(dataset)?;
    for (name, neutral) in [
        ("scale_factor", 1.0),
        ("scaling_factor", 1.0),
        ("add_offset", 0.0),
    ] {
        if let Some(&[value]) = attributes.numbers(name)?.as_deref()
            && value != neutral
        {
            description.warn(format!(
                "{dataset}: its {name} of {value} is not applied, so the values are the stored ones"
            ));
        }
    }
    Ok(())
}

fn name_axes(
    dataset: &Object,
    groups: &[Object],
    name: &str,
    description: &mut Description,
) -> Result<()> {
    let attributes = Attributes::of(dataset)?;
    let mut steps = Vec::new();
    let (attribute, names) = if let Some(tags) = attributes.text("axistags")? {
        let tags: Value = serde_json::from_str(&tags).unwrap_or_default();
        let mut names = Vec::new();
        for tag in tags["axes"].as_array().into_iter().flatten() {
            names.push(tag["key"].as_str().unwrap_or_default().to_owned());
            steps.push(tag["resolution"].as_f64().unwrap_or(0.0));
        }
        ("axistags", names)
    } else if let Some(labels) = attributes.texts("DIMENSION_LABELS")? {
        ("DIMENSION_LABELS", labels)
    } else if let Some(names) = nexus_axes(&attributes)? {
        ("axes", names)
    } else if let Some(names) = axes_of_signal(groups.last(), name)? {
        ("axes", names)
    } else if let Some(scales) = attributes.first_references("DIMENSION_LIST")? {
        ("DIMENSION_LIST", names_of_scales(&scales, dataset, groups)?)
    } else {
        return Ok(());
    };
    if names.len() != description.axes.len() {
        return Err(attributes.unusable(attribute, "does not have a name for each axis"));
    }
    description.axes = named(names.iter().map(|name| Some(name.as_str())));
    // ilastik writes 0 for a size that it does not know.
    for (axis, step) in description.axes.iter_mut().zip(steps) {
        axis.scale = centred_scale(step, 0.0, None);
    }
    Ok(())
}

/// A list, or one text such as `theta:y:x`.
fn nexus_axes(attributes: &Attributes) -> Result<Option<Vec<String>>> {
    let Some(texts) = attributes.texts("axes")? else {
        return Ok(None);
    };
    let names = texts.iter().flat_map(|text| text.split([':', ',']));
    Ok(Some(names.map(str::to_owned).collect()))
}

/// Newer NeXus files name the axes on the group, for the dataset that the group calls its signal.
fn axes_of_signal(group: Option<&Object>, name: &str) -> Result<Option<Vec<String>>> {
    let Some(group) = group else {
        return Ok(None);
    };
    let attributes = Attributes::of(group)?;
    if attributes.has("axes") && attributes.text("signal")?.as_deref() == Some(name) {
        return nexus_axes(&attributes);
    }
    Ok(None)
}

/// In NetCDF-4 an axis refers to a dataset in one of the groups above, and bears its name.
fn names_of_scales(
    scales: &[Option<u64>],
    dataset: &Object,
    groups: &[Object],
) -> Result<Vec<String>> {
    let mut names = vec![String::new(); scales.len()];
    for group in groups {
        if group.container.file.key() != dataset.container.file.key() {
            continue;
        }
        for (name, target) in &Members::of(group)?.links {
            if let LinkTarget::Hard { address } = target
                && let Some(axis) = scales.iter().position(|scale| *scale == Some(*address))
            {
                names[axis] = name.clone();
            }
        }
    }
    Ok(names)
}

/// Fiji's HDF5 plugin and ilastik state micrometres, in the order z, y, x.
fn set_element_size(dataset: &Object, description: &mut Description) -> Result<()> {
    const NAME: &str = "element_size_um";
    let attributes = Attributes::of(dataset)?;
    let Some(sizes) = attributes.numbers(NAME)? else {
        return Ok(());
    };
    if !(2..=3).contains(&sizes.len()) || !sizes.iter().all(|it| *it > 0.0 && it.is_finite()) {
        return Err(attributes.unusable(NAME, "is not two or three numbers above zero"));
    }
    for (size, name) in sizes.iter().rev().zip(["x", "y", "z"]) {
        if let Some(axis) = description.axes.iter_mut().find(|axis| axis.name == name) {
            axis.scale = centred_scale(*size, 0.0, Some("um"));
        }
    }
    if description.axes.iter().all(|axis| axis.scale.is_none()) {
        return Err(attributes.unusable(NAME, "is for axes named z, y and x, and it has none"));
    }
    Ok(())
}
