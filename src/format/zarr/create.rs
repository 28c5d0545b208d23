//! New OME-Zarr images and levels: 0.5 or 0.6 in Zarr 3, and 0.4 in Zarr 2.

use serde_json::{Value, json};

use super::group::check_group;
use crate::error::{Result, fail};
use crate::format::create::{
    Codec, Creator, Documents, Format, Grouping, Layers, Level, Multiscale, NewImage,
    not_multiscale, object,
};
use crate::format::description::later_version;
use crate::format::metadata::{file_name, parent};
use crate::format::{ome, webknossos};
use crate::index::spatial_axes;
use crate::storage::{Storage, join};

const LABELS: &str = "labels";

pub(in crate::format) const VERSION_3: Creator = Creator {
    name: "zarr3",
    marks: &[("zarr.json", &["zarr_format"])],
    ending: None,
    codecs: &["zstd", "gzip", "blosc", "none"],
    lacks: &[],
    lowest_voxel: None,
    has_fill_value: true,
    has_voxel_size: true,
    ome_versions: &["0.5", "0.6"],
    grouping: Grouping::Shards,
    layers: Layers::Groups(|storage, root, name, is_labels| {
        layer_key(storage, "zarr.json", root, name, is_labels)
    }),
    describe,
    set_level,
};

pub(in crate::format) const VERSION_2: Creator = Creator {
    name: "zarr2",
    marks: &[(".zgroup", &["zarr_format"]), (".zarray", &["zarr_format"])],
    ending: None,
    codecs: &["zstd", "gzip", "zlib", "blosc", "bzip2", "none"],
    lacks: &[],
    lowest_voxel: None,
    has_fill_value: true,
    has_voxel_size: true,
    ome_versions: &["0.4"],
    grouping: Grouping::None,
    layers: Layers::Groups(|storage, root, name, is_labels| {
        layer_key(storage, ".zattrs", root, name, is_labels)
    }),
    describe,
    set_level,
};

fn is_version_3(format: Format) -> bool {
    format.name == VERSION_3.name
}

fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
    let path = if image.is_class { "s0" } else { "0" };
    let key = join(root, path);
    let holder = attributes_file(image.format);
    let is_label = file_name(parent(root)) == LABELS;
    let host = if is_label {
        parent(parent(root))
    } else {
        parent(root)
    };
    let host = image_attributes(documents, host, holder);
    let version = choose_version(image, host.as_ref(), is_label)?;
    let section = ome::create::section(image, &version, file_name(root), path);
    if is_version_3(image.format) {
        set(documents, &key, "zarr.json", &array3(image))?;
        let group = json!({"zarr_format": 3, "node_type": "group", "attributes": {"ome": section}});
        set(documents, root, holder, &group)?;
    } else {
        set(documents, &key, ".zarray", &array2(image))?;
        set(documents, root, holder, &section)?;
        describe_group(documents, image.format, root)?;
    }
    if is_label && host.is_some() && "iu".contains(image.dtype.kind()) {
        list_label(image.format, &version, documents, root)?;
    }
    Ok(key)
}

/// All parts of one OME-Zarr have one version, so an image inside another, `host`, takes its 0.6.
fn choose_version(image: &NewImage, host: Option<&Value>, is_label: bool) -> Result<String> {
    if let Some(version) = host.and_then(ome::unknown_version).filter(|_| is_label) {
        let reason = later_version(format_args!("OME-Zarr {version}"));
        fail!(
            Unsupported,
            "labels cannot be added to this image, because {reason}; give a new DEST"
        );
    }
    let inherited = host.and_then(|host| host["ome"]["version"].as_str());
    let version = match (image.ome_version, inherited) {
        (Some(chosen), _) => chosen,
        (None, Some(version)) if version.starts_with("0.6") => "0.6",
        _ => image.format.ome_versions[0],
    };
    Ok(version.to_owned())
}

/// The document that holds a group's attributes.
fn attributes_file(format: Format) -> &'static str {
    if is_version_3(format) {
        "zarr.json"
    } else {
        ".zattrs"
    }
}

/// The attributes of the group at `key`, which are in the file `holder`, if it is an OME-Zarr image.
fn image_attributes(documents: &mut Documents, key: &str, holder: &str) -> Option<Value> {
    let document = documents.get(&join(key, holder)).ok()??;
    let attributes = if holder == "zarr.json" {
        document["attributes"].clone()
    } else {
        document
    };
    let is_image = ome::section(&attributes).get("multiscales").is_some();
    is_image.then_some(attributes)
}

/// Where the layer `name` of a store is, or goes. OME-Zarr has a group for an image's labels.
fn layer_key(
    storage: &dyn Storage,
    holder: &str,
    root: &str,
    name: &str,
    is_labels: bool,
) -> Result<String> {
    let (plain, label) = (join(root, name), join(&join(root, LABELS), name));
    let is_label = image_attributes(&mut Documents::new(storage), root, holder).is_some()
        && (!storage.list(&label)?.is_empty() || (is_labels && storage.list(&plain)?.is_empty()));
    Ok(if is_label { label } else { plain })
}

/// Names the image at `root` in the labels group that it lies in, which is how viewers find it.
fn list_label(format: Format, version: &str, documents: &mut Documents, root: &str) -> Result<()> {
    let (holder, key) = (attributes_file(format), parent(root));
    describe_group(documents, format, key)?;
    let mut group = documents
        .get(&join(key, holder))?
        .unwrap_or_else(|| json!({}));
    let section = if is_version_3(format) {
        check_group(&group)?;
        if !group["attributes"].is_object() {
            group["attributes"] = json!({});
        }
        if group["attributes"]["ome"].is_null() {
            group["attributes"]["ome"] = json!({"version": version});
        }
        object(group.pointer_mut("/attributes/ome"))?
    } else {
        &mut group
    };
    let mut names = section[LABELS].as_array().cloned().unwrap_or_default();
    if names.iter().all(|listed| listed != file_name(root)) {
        names.push(json!(file_name(root)));
    }
    section[LABELS] = json!(names);
    set(documents, key, holder, &group)
}

/// Makes `key` a group, unless it is one.
pub(in crate::format) fn describe_group(
    documents: &mut Documents,
    format: Format,
    key: &str,
) -> Result<()> {
    let (name, group) = if is_version_3(format) {
        let group = json!({"zarr_format": 3, "node_type": "group", "attributes": {}});
        ("zarr.json", group)
    } else {
        (".zgroup", json!({"zarr_format": 2}))
    };
    if documents.get(&join(key, name))?.is_some() {
        return Ok(());
    }
    set(documents, key, name, &group)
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

fn set_level(image: &Multiscale, documents: &mut Documents, level: &Level) -> Result<String> {
    let (array_name, group_name) = if is_version_3(image.format) {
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
            let mag = webknossos::create::add_mag(
                documents,
                &image.levels[0],
                &["x", "y", "z"].map(factor),
            )?;
            let path = mag.unwrap_or_else(|| next_path(last, level.number));
            let key = join(root, &path);
            if let Some(attributes) = array.get_mut("attributes") {
                *attributes = json!({});
            }
            // Left unsaid, the separator of an empty level would be a dot, whatever the others have.
            let first: Vec<u64> = level.shape.iter().map(|_| 0).collect();
            if !is_version_3(image.format)
                && array["dimension_separator"].is_null()
                && image.finest.object_address(&first).ends_with("/0/0")
                && first.len() > 1
            {
                array["dimension_separator"] = json!("/");
            }
            documents.add(&join(&key, array_name), &array)?;
            set(documents, &key, array_name, &array)?;
            describe_group(documents, image.format, parent(&key))?;
            datasets.truncate(level.number);
            datasets.push(json!({"path": path}));
            key
        }
    };
    let finest = datasets[0].clone();
    ome::create::place_level(
        &finest,
        object(datasets.get_mut(level.number))?,
        level.factors,
    )?;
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
                let path = ome::path_below(&multiscale["datasets"][0]["path"]);
                path.is_some_and(|path| join(root, &path) == finest)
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
    let (holder, pointer, marker) = if is_v3 {
        (name, "/consolidated_metadata/metadata", name)
    } else {
        (".zmetadata", "/metadata", ".zgroup")
    };
    let mut group = node;
    for steps in 0.. {
        let path = node[group.len()..].trim_start_matches('/');
        // Zarr 3 lists a member by its path, and never the group itself. Zarr 2 lists documents.
        let listed_as = if is_v3 {
            path.to_owned()
        } else {
            join(path, name)
        };
        let key = join(group, holder);
        // Whatever lies above the store may well be unreadable.
        if !listed_as.is_empty()
            && let Ok(Some(mut consolidated)) = documents.get(&key)
            && let Some(Value::Object(members)) = consolidated.pointer_mut(pointer)
        {
            members.insert(listed_as, copy.clone());
            documents.set(&key, &consolidated)?;
        }
        // Up to two steps up, groups may be yet to be described. Beyond, a gap ends the store.
        let is_in_store = steps <= 2 || matches!(documents.get(&join(group, marker)), Ok(Some(_)));
        if group.is_empty() || !is_in_store {
            break;
        }
        group = parent(group);
    }
    Ok(())
}
