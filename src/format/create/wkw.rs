//! A layer of a webKnossos dataset.

use serde_json::{Value, json};

use super::{
    Documents, Level, Multiscale, NewImage, file_name, not_multiscale, numbers, object, parent, xyz,
};
use crate::error::{Result, error, fail};
use crate::format::webknossos::{PROPERTIES, mag_name, raise_id};
use crate::index::{Dtype, Unit};
use crate::storage::{Part, Storage, join};

const HEADER: &str = "header.wkw";

pub(super) fn describe(image: &NewImage, documents: &mut Documents, root: &str) -> Result<String> {
    let (mag, block) = (xyz(&image.mag), xyz(&image.chunk)[0]);
    let cube = image.shard.as_ref().map_or(block, |cube| xyz(cube)[0]);
    let types = {
        use Dtype::*;
        [U8, U16, U32, U64, F32, F64, I8, I16, I32, I64]
    };
    let Ok(voxel_bytes) = u8::try_from(image.channels() * image.dtype.size() as u64) else {
        fail!(
            Unsupported,
            "WKW holds at most 255 bytes of channels in a voxel; choose another --format"
        );
    };
    let mut header = b"WKW\x01".to_vec();
    header.extend([
        (block.ilog2() | (cube / block).ilog2() << 4) as u8,
        if image.codec.name == "none" { 1 } else { 2 },
        types
            .iter()
            .position(|dtype| *dtype == image.dtype)
            .map_or(0, |number| number as u8 + 1),
        voxel_bytes,
    ]);
    header.resize(16, 0);
    let key = join(root, &format!("{}/{}", image.layer, mag_name(&mag)));
    documents.set_bytes(&join(&key, HEADER), header)?;

    let (size, offsets) = (
        xyz(&image.shape),
        image
            .axes
            .iter()
            .map(|axis| axis.voxel_offset)
            .collect::<Vec<_>>(),
    );
    let mut layer = json!({
        "name": image.layer,
        "category": if image.is_labels { "segmentation" } else { "color" },
        "boundingBox": {"topLeft": xyz(&offsets), "width": size[0], "height": size[1], "depth": size[2]},
        "elementClass": match (image.dtype, image.channels()) {
            (Dtype::U8, 3) => "uint24",
            (Dtype::F32, _) => "float",
            (Dtype::F64, _) => "double",
            (dtype, _) => dtype.name(),
        },
        "dataFormat": "wkw",
        "numChannels": image.channels(),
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
    let scale = &properties["scale"];
    let unit = scale["unit"]
        .as_str()
        .and_then(Unit::parse)
        .unwrap_or(Unit::Nanometer);
    let shared = numbers(scale.get("factor").unwrap_or(scale)).unwrap_or_default();
    let agrees = |(shared, own): (&f64, &f64)| {
        (unit.convert(*shared, Unit::Nanometer) / own - 1.0).abs() < 1e-4
    };
    if image.axes.iter().any(|axis| axis.scale.is_some()) && !shared.iter().zip(&voxel).all(agrees)
    {
        let shared: Vec<_> = shared
            .iter()
            .rev()
            .map(|edge| format!("{edge}{}", unit.symbol()))
            .collect();
        let (address, shared) = (documents.storage().address(root), shared.join(","));
        fail!(
            Invalid,
            "{address}: its layers share one voxel size, which the new one lacks; give --voxel-size {shared}"
        );
    }
    let Some(layers) = properties["dataLayers"].as_array_mut() else {
        return not_multiscale();
    };
    layers.retain(|other| other["name"] != image.layer);
    layers.push(layer);
    documents
        .set(&join(root, PROPERTIES), &properties)
        .map(|()| key)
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
    documents.set(&key, &properties).map(|()| true)
}

/// Lists the mag that is `factors` (x,y,z) coarser than `finest` and gives its name, if that lies in
/// a webKnossos dataset.
pub(super) fn add_mag(
    documents: &mut Documents,
    finest: &str,
    factors: &[u64],
) -> Result<Option<String>> {
    let mut name = None;
    edit_layer(documents, finest, |layer| {
        let mag: Vec<_> = mag_of(finest)?
            .iter()
            .zip(factors)
            .map(|(own, factor)| own.saturating_mul(*factor))
            .collect();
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
        if mags.iter().all(|other| other[field] != entry[field]) {
            mags.push(entry);
        }
        name = Some(mag_name(&mag));
        Ok(())
    })?;
    Ok(name)
}

pub(super) fn set_level(
    image: &Multiscale,
    documents: &mut Documents,
    level: &Level,
) -> Result<String> {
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
            bounds["depth"] = json!(end.saturating_sub(bounds["topLeft"][2].as_i64().unwrap_or(0)));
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
    let mag: Vec<_> = mag_of(finest)?
        .iter()
        .zip(&factors)
        .map(|(own, factor)| own.saturating_mul(*factor))
        .collect();
    let key = join(parent(finest), &mag_name(&mag));
    let header = documents
        .storage()
        .get(&join(finest, HEADER), Part::Range(0..16))?;
    let header = header.ok_or_else(|| error!(NotFound, "its {HEADER} is missing; restore it"))?;
    documents.set_bytes(&join(&key, HEADER), header.bytes.to_vec())?;
    add_mag(documents, finest, &factors)?.map_or_else(not_multiscale, |_| Ok(key))
}

/// Sees that the `largestSegmentId` of the layer that `level` lies in, if known, is at least `id`.
pub(crate) fn raise_largest_id(documents: &mut Documents, level: &str, id: u64) -> Result<()> {
    let raise = |layer: &mut Value| {
        raise_id(layer, id);
        Ok(())
    };
    edit_layer(documents, level, raise).map(drop)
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
