//! A layer of a webKnossos dataset.

use serde_json::{Value, json};

use super::largest_id::raise_id;
use super::{PROPERTIES, mag_name, unknown_version};
use crate::error::{Result, error, fail};
use crate::format::create::{
    Creator, Documents, Grouping, Layers, Level, Multiscale, NewImage, not_multiscale, object, xyz,
};
use crate::format::description::later_version;
use crate::format::json::{self, numbers};
use crate::format::metadata::{file_name, parent};
use crate::format::wkw::{self, HEADER};
use crate::index::{Dtype, Unit};
use crate::storage::{Part, Storage, join};

pub(super) const CREATOR: Creator = Creator {
    name: "wkw",
    marks: &[(PROPERTIES, &["dataLayers"])],
    ending: Some("wkw"),
    codecs: &["lz4", "none"],
    lacks: &[Dtype::Bool, Dtype::F16, Dtype::C64, Dtype::C128],
    lowest_voxel: Some(0),
    has_fill_value: false,
    has_voxel_size: true,
    ome_versions: &[],
    grouping: Grouping::Cubes,
    layers: Layers::Listed,
    describe,
    set_level,
};

fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
    let (mag, block) = (xyz(&image.mag), xyz(&image.chunk)[0]);
    let cube = image.shard.as_ref().map_or(block, |cube| xyz(cube)[0]);
    let is_compressed = image.codec.name != "none";
    let header = wkw::new_header(
        [block, cube],
        is_compressed,
        image.dtype,
        image.channel_count(),
    )?;
    let key = join(root, &format!("{}/{}", image.layer, mag_name(&mag)));
    documents.set_bytes(&join(&key, HEADER), header)?;

    let size = xyz(&image.shape);
    let offsets: Vec<_> = image.axes.iter().map(|axis| axis.voxel_offset).collect();
    let mut layer = json!({
        "name": image.layer,
        "category": if image.is_labels { "segmentation" } else { "color" },
        "boundingBox": {"topLeft": xyz(&offsets), "width": size[0], "height": size[1], "depth": size[2]},
        "elementClass": match (image.dtype, image.channel_count()) {
            (Dtype::U8, 3) => "uint24",
            (Dtype::F32, _) => "float",
            (Dtype::F64, _) => "double",
            (dtype, _) => dtype.name(),
        },
        "dataFormat": "wkw",
        "numChannels": image.channel_count(),
        "mags": [{
            "mag": mag,
            "path": format!("./{}/{}", image.layer, mag_name(&mag)),
            "cubeLength": cube,
            "axisOrder": {"c": 0, "x": 1, "y": 2, "z": 3},
        }],
    });
    if image.is_labels {
        layer["largestSegmentId"] = json!(0);
    }
    let voxel = xyz(&image.nanometres());
    let mut properties = documents.get(&join(root, PROPERTIES))?.unwrap_or_else(|| {
        let scale = json!({"factor": voxel, "unit": "nanometer"});
        json!({"version": 1, "id": {"name": file_name(root), "team": ""}, "scale": scale, "dataLayers": []})
    });
    if let Some(version) = unknown_version(&properties) {
        fail!(
            Unsupported,
            "{}: no layer can be added, because {}; give a new DEST",
            documents.storage().address(root),
            later_version(version)
        );
    }
    if image.axes.iter().any(|axis| axis.scale.is_some()) {
        check_voxel_size(&properties["scale"], &voxel)
            .map_err(|error| error.within(documents.storage().address(root)))?;
    }
    let Some(layers) = properties["dataLayers"].as_array_mut() else {
        return not_multiscale();
    };
    layers.retain(|other| other["name"] != image.layer);
    layers.push(layer);
    documents.set(&join(root, PROPERTIES), &properties)?;
    Ok(key)
}

/// Fails unless a new layer's `voxel`, in nanometres, is the dataset's `scale`.
fn check_voxel_size(scale: &Value, voxel: &[f64]) -> Result<()> {
    let unit = scale["unit"].as_str().and_then(Unit::parse);
    let unit = unit.unwrap_or(Unit::Nanometer);
    let shared = numbers(scale.get("factor").unwrap_or(scale)).unwrap_or_default();
    let agrees = |(shared, own): (&f64, &f64)| {
        (unit.convert(*shared, Unit::Nanometer) / own - 1.0).abs() < 1e-4
    };
    if shared.iter().zip(voxel).all(agrees) {
        return Ok(());
    }
    let spell = |edge: &f64| format!("{edge}{}", unit.symbol());
    let edges: Vec<String> = shared.iter().rev().map(spell).collect();
    fail!(
        Invalid,
        "its layers share one voxel size, which the new one lacks; give --voxel-size {}",
        edges.join(",")
    )
}

/// The x,y,z factors that the directory of a level is named after.
fn mag_of(level: &str) -> Result<Vec<u64>> {
    match file_name(level)
        .split('-')
        .map(str::parse)
        .collect::<Result<Vec<u64>, _>>()
        .as_deref()
    {
        Ok(&[factor]) => Ok(vec![factor; 3]),
        Ok(mag @ [_, _, _]) => Ok(mag.to_vec()),
        _ => not_multiscale(),
    }
}

/// The mag that is `factors` (x,y,z) coarser than the level at `finest`.
fn coarser_mag(finest: &str, factors: &[u64]) -> Result<Vec<u64>> {
    let pairs = mag_of(finest)?.into_iter().zip(factors);
    Ok(pairs
        .map(|(own, factor)| own.saturating_mul(*factor))
        .collect())
}

/// Lets `edit` change the properties' entry for the layer that `level` lies in, if there is one.
fn edit_layer(
    documents: &mut Documents,
    level: &str,
    edit: impl FnOnce(&mut Value) -> Result<()>,
) -> Result<bool> {
    let key = join(parent(parent(level)), PROPERTIES);
    let Some(mut properties) = documents.get(&key)? else {
        return Ok(false);
    };
    let mut layers = properties["dataLayers"]
        .as_array_mut()
        .into_iter()
        .flatten();
    let Some(layer) = layers.find(|layer| layer["name"] == file_name(parent(level))) else {
        return Ok(false);
    };
    edit(layer)?;
    documents.set(&key, &properties)?;
    Ok(true)
}

/// Lists the mag that is `factors` (x,y,z) coarser than `finest` and gives its name, if that lies in
/// a webKnossos dataset.
pub(in crate::format) fn add_mag(
    documents: &mut Documents,
    finest: &str,
    factors: &[u64],
) -> Result<Option<String>> {
    let mut name = None;
    edit_layer(documents, finest, |layer| {
        let mag = coarser_mag(finest, factors)?;
        let (list, field) = if layer["mags"].is_array() {
            ("mags", "mag")
        } else {
            ("wkwResolutions", "resolution")
        };
        let Some(mags) = layer[list].as_array_mut() else {
            return not_multiscale();
        };
        let mut entry = object(mags.first_mut())?.clone();
        entry[field] = json!(mag);
        if let Some(path) = entry.get_mut("path") {
            *path = json!(format!(
                "./{}/{}",
                file_name(parent(finest)),
                mag_name(&mag)
            ));
        }
        if mags
            .iter()
            .all(|other| json::with_whole_numbers(&other[field]) != entry[field])
        {
            mags.push(entry);
        }
        name = Some(mag_name(&mag));
        Ok(())
    })?;
    Ok(name)
}

fn set_level(image: &Multiscale, documents: &mut Documents, level: &Level) -> Result<String> {
    let finest = &image.levels[0];
    if level.number == 0 {
        // All mags share the layer's box, which only ever grows along z.
        let (axes, mag) = (&image.finest.description().axes, mag_of(finest)?);
        let end = xyz(axes)[2]
            .voxel_offset
            .saturating_add_unsigned(xyz(level.shape)[2])
            .saturating_mul(mag[2] as i64);
        let is_listed = edit_layer(documents, finest, |layer| {
            let bounds = object(layer.get_mut("boundingBox"))?;
            bounds["depth"] =
                json!(end.saturating_sub(json::whole(&bounds["topLeft"][2]).unwrap_or(0) as i64));
            Ok(())
        })?;
        if !is_listed {
            fail!(
                Unsupported,
                "no {PROPERTIES} states its extent; import into a new store"
            );
        }
    }
    if let Some(key) = image.levels.get(level.number) {
        return Ok(key.clone());
    }
    let factors = xyz(level.factors);
    let mag = coarser_mag(finest, &factors)?;
    let key = join(parent(finest), &mag_name(&mag));
    let header = documents
        .storage()
        .get(&join(finest, HEADER), Part::Range(0..16))?;
    let header = header.ok_or_else(|| error!(NotFound, "its {HEADER} is missing; restore it"))?;
    documents.set_bytes(&join(&key, HEADER), header.bytes.to_vec())?;
    match add_mag(documents, finest, &factors)? {
        Some(_) => Ok(key),
        None => not_multiscale(),
    }
}

/// Sees that the `largestSegmentId` of the layer that `level` lies in, if known, is at least `id`.
pub(crate) fn raise_largest_id(documents: &mut Documents, level: &str, id: u64) -> Result<()> {
    let raise = |layer: &mut Value| {
        raise_id(layer, id);
        Ok(())
    };
    edit_layer(documents, level, raise)?;
    Ok(())
}

/// The layers that the dataset at `root` lists.
pub(crate) fn layer_names(storage: &dyn Storage, root: &str) -> Result<Vec<String>> {
    let properties = Documents::new(storage)
        .get(&join(root, PROPERTIES))?
        .unwrap_or_default();
    let layers = properties["dataLayers"].as_array().into_iter().flatten();
    Ok(layers
        .filter_map(|layer| Some(layer["name"].as_str()?.to_owned()))
        .collect())
}
