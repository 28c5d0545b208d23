//! OME-Zarr: 0.5 in Zarr 3, 0.4 in Zarr 2.

use serde_json::{Value, json};

use super::{
    Codec, Documents, Format, Level, Multiscale, NewImage, coarser_placement, file_name,
    not_multiscale, numbers, object, parent, wkw,
};
use crate::error::Result;
use crate::index::{Axis, spatial_axes};
use crate::storage::{Storage, join};

const LABELS: &str = "labels";

pub(super) fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
    let path = if image.is_class { "s0" } else { "0" };
    let key = join(root, path);
    let (scale, translation) = image.placement();
    let mut multiscale = json!({
        "name": file_name(root),
        "axes": image.axes.iter().map(axis).collect::<Vec<_>>(),
        "datasets": [{"path": path, "coordinateTransformations": transformations(&scale, &translation)}],
    });
    let mut attributes = json!({});
    if image.format == Format::Zarr3 {
        attributes["version"] = json!("0.5");
    } else {
        multiscale["version"] = json!("0.4");
    }
    attributes["multiscales"] = json!([multiscale]);
    if image.is_labels {
        attributes["image-label"] = if image.format == Format::Zarr3 {
            json!({})
        } else {
            json!({"version": "0.4"})
        };
    }
    if image.format == Format::Zarr3 {
        set(documents, &key, "zarr.json", &array3(image))?;
        let group =
            json!({"zarr_format": 3, "node_type": "group", "attributes": {"ome": attributes}});
        set(documents, root, "zarr.json", &group)?;
    } else {
        set(documents, &key, ".zarray", &array2(image))?;
        set(documents, root, ".zattrs", &attributes)?;
        describe_group(documents, Format::Zarr2, root)?;
    }
    let is_integer = "iu".contains(image.dtype.kind());
    if is_integer
        && file_name(parent(root)) == LABELS
        && is_image(documents, image.format, parent(parent(root)))
    {
        list_label(image.format, documents, root)?;
    }
    Ok(key)
}

/// The document that holds a group's attributes, and a JSON pointer to those of OME.
fn ome_section(format: Format) -> (&'static str, &'static str) {
    if format == Format::Zarr3 {
        ("zarr.json", "/attributes/ome")
    } else {
        (".zattrs", "")
    }
}

fn is_image(documents: &mut Documents, format: Format, key: &str) -> bool {
    let (name, section) = ome_section(format);
    let group = documents.get(&join(key, name)).ok().flatten();
    group.is_some_and(|group| group.pointer(&format!("{section}/multiscales")).is_some())
}

/// Where the layer `name` of a Zarr or N5 store is, or goes. OME-Zarr has a group for an image's labels.
pub(crate) fn layer_key(
    storage: &dyn Storage,
    format: Format,
    root: &str,
    name: &str,
    is_labels: bool,
) -> Result<String> {
    let (plain, label) = (join(root, name), join(&join(root, LABELS), name));
    let is_label = format != Format::N5
        && is_image(&mut Documents::new(storage), format, root)
        && (!storage.list(&label)?.is_empty() || (is_labels && storage.list(&plain)?.is_empty()));
    Ok(if is_label { label } else { plain })
}

/// Names the image at `root` in the labels group that it lies in, which is how viewers find it.
fn list_label(format: Format, documents: &mut Documents, root: &str) -> Result<()> {
    let ((name, section), key) = (ome_section(format), parent(root));
    describe_group(documents, format, key)?;
    let mut group = documents
        .get(&join(key, name))?
        .unwrap_or_else(|| json!({}));
    if format == Format::Zarr3 && group.pointer(section).is_none() {
        group["attributes"] = group
            .get("attributes")
            .filter(|own| own.is_object())
            .cloned()
            .unwrap_or_default();
        group["attributes"]["ome"] = json!({"version": "0.5"});
    }
    let ome = object(group.pointer_mut(section))?;
    let mut names = ome[LABELS].as_array().cloned().unwrap_or_default();
    if names.iter().all(|listed| listed != file_name(root)) {
        names.push(json!(file_name(root)));
    }
    ome[LABELS] = json!(names);
    set(documents, key, name, &group)
}

pub(super) fn describe_group(documents: &mut Documents, format: Format, key: &str) -> Result<()> {
    let (name, group) = match format {
        Format::Zarr3 => (
            "zarr.json",
            json!({"zarr_format": 3, "node_type": "group", "attributes": {}}),
        ),
        _ => (".zgroup", json!({"zarr_format": 2})),
    };
    if documents.get(&join(key, name))?.is_some() {
        Ok(())
    } else {
        set(documents, key, name, &group)
    }
}

fn axis(axis: &Axis) -> Value {
    let mut entry = json!({"name": axis.name});
    match &*axis.name {
        "t" => entry["type"] = json!("time"),
        "c" => entry["type"] = json!("channel"),
        "z" | "y" | "x" => entry["type"] = json!("space"),
        _ => {}
    }
    if let Some(scale) = &axis.scale
        && let Some(unit) = scale.unit.as_deref()
    {
        entry["unit"] = json!(match (scale.length_unit(), unit) {
            (Some(length), _) if axis.name != "t" => length.name(),
            (_, "s" | "sec") => "second",
            (_, "ms") => "millisecond",
            (_, "min") => "minute",
            (_, "h") => "hour",
            _ => unit,
        });
    }
    entry
}

fn transformations(scale: &[f64], translation: &[f64]) -> Value {
    json!([{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}])
}

fn array3(image: &NewImage) -> Value {
    let Codec { name, level } = image.codec;
    let bytes = json!({"name": "bytes", "configuration": {"endian": "little"}});
    let configuration = match name {
        "zstd" => json!({"level": level, "checksum": false}),
        "blosc" => {
            json!({"cname": "lz4", "clevel": level, "shuffle": "shuffle", "typesize": image.dtype.size(), "blocksize": 0})
        }
        _ => json!({"level": level}),
    };
    let mut codecs = if name == "none" {
        json!([bytes])
    } else {
        json!([bytes, {"name": name, "configuration": configuration}])
    };
    if image.shard.is_some() {
        codecs = json!([{"name": "sharding_indexed", "configuration": {
            "chunk_shape": image.chunk, "codecs": codecs, "index_codecs": [bytes, {"name": "crc32c"}], "index_location": "end",
        }}]);
    }
    json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": image.level_shape(),
        "data_type": image.dtype.name(),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": image.shard.as_ref().unwrap_or(&image.chunk)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": image.fill,
        "codecs": codecs,
        "attributes": {},
        "dimension_names": image.axes.iter().map(|axis| &axis.name).collect::<Vec<_>>(),
    })
}

fn array2(image: &NewImage) -> Value {
    let Codec { name, level } = image.codec;
    let compressor = match name {
        "none" => Value::Null,
        "blosc" => {
            json!({"id": "blosc", "cname": "lz4", "clevel": level, "shuffle": 1, "blocksize": 0})
        }
        "bzip2" => json!({"id": "bz2", "level": level}),
        _ => json!({"id": name, "level": level}),
    };
    json!({
        "zarr_format": 2,
        "shape": image.level_shape(),
        "chunks": image.chunk,
        "dtype": image.dtype.type_string(),
        "compressor": compressor,
        "fill_value": image.fill,
        "filters": null,
        "order": "C",
        "dimension_separator": "/",
    })
}

pub(super) fn set_level(
    image: &Multiscale,
    documents: &mut Documents,
    level: &Level,
) -> Result<String> {
    let (array_name, group_name) = if image.format == Format::Zarr3 {
        ("zarr.json", "zarr.json")
    } else {
        (".zarray", ".zattrs")
    };
    let existing = image.levels.get(level.number);
    let mut array = documents.require(&join(existing.unwrap_or(&image.levels[0]), array_name))?;
    array["shape"] = json!(level.shape);
    if let Some(key) = existing {
        set(documents, key, array_name, &array)?;
        if level.number == 0 {
            return Ok(key.clone());
        }
    }

    let (root, mut group, pointer) = find_multiscale(documents, &image.levels[0], group_name)?;
    let Some(datasets) = group.pointer_mut(&pointer).and_then(Value::as_array_mut) else {
        return not_multiscale();
    };
    let key = match existing {
        Some(key) => key.clone(),
        None => {
            let axes = &image.finest.description().axes;
            let factor = |name| {
                spatial_axes(axes)
                    .into_iter()
                    .find(|&axis| axes[axis].name == name)
                    .map_or(1, |axis| level.factors[axis])
            };
            let last = datasets
                .last()
                .and_then(|dataset| dataset["path"].as_str())
                .unwrap_or_default();
            let mag = wkw::add_mag(documents, &image.levels[0], &["x", "y", "z"].map(factor))?;
            let path = mag.unwrap_or_else(|| next_path(last, level.number));
            let key = join(root, &path);
            if let Some(attributes) = array.get_mut("attributes") {
                *attributes = json!({});
            }
            documents.add(&join(&key, array_name), &array)?;
            set(documents, &key, array_name, &array)?;
            describe_group(documents, image.format, parent(&key))?;
            datasets.truncate(level.number);
            datasets.push(json!({"path": path}));
            key
        }
    };
    // Before 0.4 there are no transformations.
    let finest = &datasets[0]["coordinateTransformations"];
    if let Some(scale) = numbers(&finest[0]["scale"]) {
        let translation =
            numbers(&finest[1]["translation"]).unwrap_or_else(|| vec![0.0; scale.len()]);
        let placed = scale.iter().zip(translation).zip(level.factors);
        let (scale, translation): (Vec<_>, Vec<_>) = placed
            .map(|((&step, centre), &factor)| coarser_placement(step, centre, factor))
            .unzip();
        object(datasets.get_mut(level.number))?["coordinateTransformations"] =
            transformations(&scale, &translation);
    }
    // The group may itself hold consolidated metadata that has changed since it was read.
    let datasets = json!(datasets);
    let mut group = documents.require(&join(root, group_name))?;
    if let Some(slot) = group.pointer_mut(&pointer) {
        *slot = datasets;
    }
    set(documents, root, group_name, &group)?;
    Ok(key)
}

/// The group that lists `finest` first, its document, and a JSON pointer to that list.
fn find_multiscale<'a>(
    documents: &mut Documents,
    finest: &'a str,
    name: &str,
) -> Result<(&'a str, Value, String)> {
    for root in [parent(finest), parent(parent(finest))] {
        let Some(group) = documents.get(&join(root, name))? else {
            continue;
        };
        for list in [
            "/attributes/ome/multiscales",
            "/attributes/multiscales",
            "/multiscales",
        ] {
            let lists_finest = |multiscale: &Value| {
                let path = multiscale["datasets"][0]["path"].as_str();
                path.is_some_and(|path| {
                    join(root, path.trim_start_matches("./").trim_matches('/')) == finest
                })
            };
            if let Some(number) = group
                .pointer(list)
                .and_then(|all| all.as_array()?.iter().position(lists_finest))
            {
                return Ok((root, group, format!("{list}/{number}/datasets")));
            }
        }
    }
    not_multiscale()
}

/// `s3` after `s2`, and `scale3/image` after `scale2/image`.
fn next_path(last: &str, number: usize) -> String {
    match last.split_once(&(number - 1).to_string()) {
        Some((before, after)) if !last.contains("..") && !last.starts_with('/') => {
            format!("{before}{number}{after}")
        }
        _ => number.to_string(),
    }
}

/// Sets the document `name` of `node`, and its copies in the consolidated metadata of the groups above.
fn set(documents: &mut Documents, node: &str, name: &str, document: &Value) -> Result<()> {
    let is_v3 = name == "zarr.json";
    documents.set(&join(node, name), document)?;
    let mut copy = document.clone();
    if let Some(members) = copy.pointer_mut("/consolidated_metadata/metadata") {
        *members = json!({});
    }
    let (holder, pointer) = if is_v3 {
        (name, "/consolidated_metadata/metadata")
    } else {
        (".zmetadata", "/metadata")
    };
    // Two steps up may be groups that are yet to be described; beyond them the hierarchy is unbroken.
    let mut group = node;
    for steps in 0.. {
        let path = node[group.len()..].trim_start_matches('/');
        let key = join(group, holder);
        // Whatever lies above the store may well be unreadable.
        if let Ok(Some(mut consolidated)) = documents.get(&key)
            && let Some(members) = consolidated
                .pointer_mut(pointer)
                .and_then(Value::as_object_mut)
            && !(is_v3 && steps == 0)
        {
            members.insert(
                if is_v3 {
                    path.to_owned()
                } else {
                    join(path, name)
                },
                copy.clone(),
            );
            documents.set(&key, &consolidated)?;
        }
        let is_group = |documents: &mut Documents| {
            matches!(
                documents.get(&join(group, if is_v3 { name } else { ".zgroup" })),
                Ok(Some(_))
            )
        };
        if group.is_empty() || (steps > 2 && !is_group(documents)) {
            break;
        }
        group = parent(group);
    }
    Ok(())
}
