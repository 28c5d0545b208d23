//! webKnossos datasets. `datasource-properties.json` names layers and their mags, which show as
//! `<layer>/<mag>` wherever they are stored and in whichever format. Its lists are x, y, z.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};

use super::amended::{self, Amended};
use super::json::{self, items};
use super::metadata::{
    self, corner_scale, entry_name, field, is_within, resolve, split, unless_denied,
};
use super::source::Member;
use super::table::{self, STORE_FORMATS, StoreFormat};
use super::{Array, Description, MetadataEdit, Node, wkw};
use crate::error::{Kind, Result, error, fail};
use crate::index::{Axis, Dtype, Region};
use crate::storage::{self, Storage, join};

pub(super) const PROPERTIES: &str = "datasource-properties.json";
const SPATIAL: [&str; 3] = ["x", "y", "z"];

pub(super) const FORMAT: StoreFormat = StoreFormat {
    markers: &[PROPERTIES],
    open,
    members: Some(members),
};

/// One level of a layer.
struct Mag<'a> {
    factors: [u64; 3],
    entry: &'a Value,
}

impl Mag<'_> {
    fn long_name(&self) -> String {
        self.factors.map(|factor| factor.to_string()).join("-")
    }

    fn name(&self) -> String {
        mag_name(&self.factors)
    }

    /// Where it is stored; `None` if that is a URL.
    fn key(&self, storage: &dyn Storage, dataset: &str, layer: &str) -> Result<Option<String>> {
        if let Some(path) = self.entry["path"].as_str() {
            return Ok(resolve(
                dataset,
                path.strip_prefix("file://").unwrap_or(path),
            ));
        }
        let [usual, long] = [self.name(), self.long_name()].map(|name| join(layer, &name));
        let is_long =
            usual != long && !storage.is_directory(&usual)? && storage.is_directory(&long)?;
        Ok(Some(if is_long { long } else { usual }))
    }
}

/// `2` or `2-2-1`.
pub(super) fn mag_name(factors: &[u64]) -> String {
    let parts = if factors.iter().all(|factor| *factor == factors[0]) {
        &factors[..1]
    } else {
        factors
    };
    parts
        .iter()
        .map(u64::to_string)
        .collect::<Vec<_>>()
        .join("-")
}

/// Finest first.
fn mags(layer: &Value) -> Result<Vec<Mag<'_>>> {
    let listed = [("mags", "mag"), ("wkwResolutions", "resolution")];
    let entries = listed.into_iter().flat_map(|(list, name)| {
        items(&layer[list])
            .iter()
            .map(move |entry| (entry, &entry[name]))
    });
    let parse = |(entry, mag): (_, &Value)| match mag
        .as_u64()
        .map(|factor| [factor; 3])
        .or_else(|| json::integers(mag)?[..].try_into().ok())
    {
        Some(factors) if !factors.contains(&0) => Ok(Mag { factors, entry }),
        _ => fail!(
            Corrupt,
            "the mag {:.100} is not three whole numbers above zero; repair the file",
            mag.to_string()
        ),
    };
    let mut mags = entries.map(parse).collect::<Result<Vec<_>>>()?;
    mags.sort_by_key(|mag| {
        (
            mag.factors.into_iter().fold(1, u64::saturating_mul),
            mag.factors,
        )
    });
    mags.dedup_by_key(|mag| mag.factors);
    Ok(mags)
}

fn layer_name(layer: &Value) -> Option<String> {
    layer["name"].as_str().map(entry_name)
}

fn layer_number(properties: &Value, name: &str) -> Option<usize> {
    items(&properties["dataLayers"])
        .iter()
        .position(|layer| layer_name(layer).as_deref() == Some(name))
}

/// The properties above the directory `layer`, and its number in them. Damage there is the
/// dataset's to report, and no reason to lose what else lies below it.
fn find_layer(
    storage: &dyn Storage,
    layer: &str,
    needs_properties: impl Fn() -> bool,
) -> Result<Option<(Value, usize)>> {
    let Some((dataset, name)) = split(layer) else {
        return Ok(None);
    };
    match unless_denied(json::read(storage, &join(dataset, PROPERTIES))) {
        Err(error)
            if matches!(error.kind(), Kind::Corrupt | Kind::Unsupported) && !needs_properties() =>
        {
            Ok(None)
        }
        properties => Ok(properties?.and_then(|properties| {
            layer_number(&properties, name).map(|number| (properties, number))
        })),
    }
}

/// The layers of a dataset, or the mags of a layer.
fn members(storage: &dyn Storage, key: &str) -> Result<Option<Vec<Member>>> {
    let Some(names) = member_names(storage, key)? else {
        return Ok(None);
    };
    let members = names.into_iter().map(|name| Member::under(key, name));
    Ok(Some(members.collect()))
}

fn member_names(storage: &dyn Storage, key: &str) -> Result<Option<Vec<String>>> {
    if let Some(properties) = json::read(storage, &join(key, PROPERTIES))? {
        return Ok(properties["dataLayers"]
            .as_array()
            .map(|layers| layers.iter().filter_map(layer_name).collect()));
    }
    let Some((properties, number)) = find_layer(storage, key, || false)? else {
        return Ok(None);
    };
    // A layer whose mags cannot be read shows its folders, and each of those gives the cause.
    let names: Vec<_> = mags(&properties["dataLayers"][number])
        .unwrap_or_default()
        .iter()
        .map(Mag::name)
        .collect();
    Ok((!names.is_empty()).then_some(names))
}

/// Opens `key` if it is a mag.
fn open(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Node>> {
    let Some((layer_key, name)) = split(key) else {
        return Ok(None);
    };
    // Without its box, WKW would show other voxels under the same names.
    let is_wkw = || matches!(storage.stat(&join(key, wkw::HEADER)), Ok(Some(_)));
    let Some((properties, number)) = find_layer(&**storage, layer_key, is_wkw)? else {
        return Ok(None);
    };
    let (dataset, layer_name) = split(layer_key).unwrap_or_default();
    let (layer, document) = (&properties["dataLayers"][number], join(dataset, PROPERTIES));
    let in_layer = |error: crate::Error| {
        error.within(format_args!(
            "{}, layer {layer_name}",
            storage.address(&document)
        ))
    };
    let mags = mags(layer).map_err(in_layer)?;
    let keys = mags
        .iter()
        .map(|mag| mag.key(&**storage, dataset, layer_key))
        .collect::<Result<Vec<_>>>()?;
    let by_name = mags.iter().position(|mag| mag.name() == name);
    let Some(level) = by_name.or_else(|| {
        keys.iter()
            .position(|stored| stored.as_deref() == Some(key))
    }) else {
        return Ok(None);
    };

    let (mag, bounds) = (&mags[level], bounds(layer, &mags[level]).map_err(in_layer)?);
    let Some(stored) = &keys[level] else {
        return Err(in_layer(error!(
            Unsupported,
            "the path of mag {name} is not followed; mount that place itself"
        )));
    };
    let inner = match wkw::open(
        storage,
        stored,
        Some(Region::from_ranges(
            (0..3)
                .rev()
                .map(|axis| bounds.start[axis]..bounds.end[axis]),
        )),
    )? {
        Some(array) => array,
        // This format is the first of the table, and the array is in one of the others.
        None => match table::open_first(&STORE_FORMATS[1..], storage, stored)? {
            Some(Node::Array(array)) => array,
            _ => {
                let address = storage.address(stored);
                return Err(in_layer(error!(
                    Corrupt,
                    "{address} holds no array; restore it"
                )));
            }
        },
    };

    let mut description = inner.description().clone();
    if !matches!(description.format, "wkw" | "precomputed") {
        name_axes(&*inner, layer, mag, &mut description);
    }
    calibrate(&properties["scale"], mag, &bounds, &mut description);
    let inside = keys.iter().flatten().filter(|key| is_within(key, dataset));
    description.pyramid = metadata::pyramid(inside.cloned().collect(), stored);
    description.is_labels = layer["category"] == "segmentation";
    let largest_id = description.is_labels.then(|| LargestId {
        document,
        layer: layer_name.to_owned(),
        seen: 0.into(),
    });
    // Recovery opens a dataset by its own path, from which these properties must be found again.
    if split(stored).is_none_or(|(parent, _)| parent != layer_key) && description.format == "wkw" {
        let reason = format!(
            "its path is not in the folder of the layer {layer_name}; move it there to write"
        );
        description.read_only_reason = Some(reason);
    }
    if description.is_labels
        && let Some(owner) = other_owner(&**storage, stored, dataset, layer_name)
    {
        let reason = format!(
            "it is linked to {owner}, whose largestSegmentId must be kept; mount that to write"
        );
        description.read_only_reason = Some(reason);
    }
    let array: Arc<dyn Array> = Arc::new(Amended {
        inner,
        description,
        largest_id,
    });
    Ok(Some(Node::Array(if is_within(stored, dataset) {
        array
    } else {
        amended::outside(array)
    })))
}

/// The other layer that the mag at `stored` belongs to, once symbolic links are followed.
fn other_owner(
    storage: &dyn Storage,
    stored: &str,
    dataset: &str,
    layer_name: &str,
) -> Option<String> {
    let resolved = |key: &str| {
        (!storage.is_remote())
            .then(|| storage::open(&storage.address(key)).ok())
            .flatten()
    };
    let ((disk, mag), (_, dataset)) = resolved(stored).zip(resolved(dataset))?;
    let (owner, _) = split(&mag).filter(|(owner, _)| *owner != join(&dataset, layer_name))?;
    find_layer(&*disk, owner, || false)
        .ok()
        .flatten()
        .map(|_| disk.address(owner))
}

/// The layer's box in the voxels of `mag`, rounded outwards.
fn bounds(layer: &Value, mag: &Mag) -> Result<Region> {
    let given: Value = field(layer, "boundingBox")?;
    if items(&given["topLeft"])
        .iter()
        .any(|at| at.as_i64().is_some_and(i64::is_negative))
    {
        fail!(
            Unsupported,
            "a boundingBox that starts below zero is not supported; move its topLeft to 0 or above"
        );
    }
    let start: [u32; 3] = field(&given, "topLeft")?;
    let size: [u32; 3] = [
        field(&given, "width")?,
        field(&given, "height")?,
        field(&given, "depth")?,
    ];
    Ok(Region::from_ranges((0..3).map(|axis| {
        let (start, size, factor) = (
            u64::from(start[axis]),
            u64::from(size[axis]),
            mag.factors[axis],
        );
        start / factor..if size == 0 {
            0
        } else {
            (start + size).div_ceil(factor)
        }
    })))
}

/// `axisOrder` counts in the order of the array's own metadata. Without it, an array that names no
/// axes is c, x, y, z in that order.
fn name_axes(array: &dyn Array, layer: &Value, mag: &Mag, description: &mut Description) {
    let rank = description.axes.len();
    let mut names: Vec<String> = (0..rank).map(|number| format!("d{number}")).collect();
    if let Some(order) = mag.entry["axisOrder"].as_object() {
        let additional = items(&layer["additionalAxes"])
            .iter()
            .filter_map(|axis| Some((axis["name"].as_str()?, &axis["index"])));
        for (name, index) in
            additional.chain(order.iter().map(|(name, index)| (name.as_str(), index)))
        {
            if let Some(slot) = index
                .as_u64()
                .and_then(|index| names.get_mut(index as usize))
            {
                *slot = super::axes::safe_name(name).unwrap_or_else(|| slot.clone());
            }
        }
    } else if names_its_axes(array) || rank < 2 {
        return;
    } else {
        let usual = &["c", "x", "y", "z"][usize::from(rank < 4)..(rank + 1).min(4)];
        names.splice(rank - usual.len().., usual.iter().map(ToString::to_string));
    }
    if description.format == "n5" {
        names.reverse();
    }
    if names.iter().collect::<HashSet<_>>().len() == rank {
        description
            .axes
            .iter_mut()
            .zip(names)
            .for_each(|(axis, name)| axis.name = name);
    }
}

fn names_its_axes(array: &dyn Array) -> bool {
    let Description { axes, format, .. } = array.description();
    let (file, list) = match *format {
        "zarr3" => ("zarr.json", "dimension_names"),
        "zarr2" => (".zattrs", "_ARRAY_DIMENSIONS"),
        _ => ("attributes.json", "axes"),
    };
    let is_listed = || {
        json::read(&**array.storage(), &join(array.directory(), file))
            .is_ok_and(|it| it.is_some_and(|it| it[list].is_array()))
    };
    *axes != Axis::defaults(axes.len()) || is_listed()
}

fn calibrate(scale: &Value, mag: &Mag, bounds: &Region, description: &mut Description) {
    let steps = description.voxel_size(scale.get("factor").unwrap_or(scale), "scale", 3..=3);
    let mut data = Region::whole(description.shape());
    for (number, axis) in description.axes.iter_mut().enumerate() {
        let Some(spatial) = SPATIAL.iter().position(|name| *name == axis.name) else {
            continue;
        };
        if let Some(steps) = &steps {
            let unit = scale["unit"].as_str().unwrap_or("nanometer");
            axis.scale = corner_scale(
                steps[spatial] * mag.factors[spatial] as f64,
                axis.voxel_offset,
                unit,
            );
        }
        let len = data.end[number];
        let position = |at: u64| {
            (at as i64)
                .saturating_sub(axis.voxel_offset)
                .clamp(0, len as i64) as u64
        };
        (data.start[number], data.end[number]) = (
            position(bounds.start[spatial]),
            position(bounds.end[spatial]),
        );
    }
    description.data_region =
        (data != Region::whole(description.shape()) && data.count() > 0).then_some(data);
}

/// Keeps a layer's `largestSegmentId` at least as large as every id written. webKnossos hands out
/// new ids above it, so one that is too small merges objects.
pub(super) struct LargestId {
    document: String,
    layer: String,
    seen: AtomicU64,
}

impl LargestId {
    pub(super) fn observe(&self, dtype: Dtype, voxels: &[u8]) {
        fn largest<const N: usize, T: Ord + TryInto<u64>>(
            voxels: &[u8],
            parse: impl Fn([u8; N]) -> T,
        ) -> u64 {
            voxels
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(parse)
                .max()
                .and_then(|id| id.try_into().ok())
                .unwrap_or(0)
        }
        let id = match dtype {
            Dtype::U8 => largest(voxels, u8::from_le_bytes),
            Dtype::U16 => largest(voxels, u16::from_le_bytes),
            Dtype::U32 => largest(voxels, u32::from_le_bytes),
            Dtype::U64 => largest(voxels, u64::from_le_bytes),
            Dtype::I8 => largest(voxels, i8::from_le_bytes),
            Dtype::I16 => largest(voxels, i16::from_le_bytes),
            Dtype::I32 => largest(voxels, i32::from_le_bytes),
            Dtype::I64 => largest(voxels, i64::from_le_bytes),
            _ => 0,
        };
        self.seen.fetch_max(id, Relaxed);
    }

    pub(super) fn edit(&self, storage: &dyn Storage) -> Result<Option<MetadataEdit>> {
        let seen = self.seen.load(Relaxed);
        let Some((mut properties, state)) = json::read_with_state(storage, &self.document)? else {
            fail!(
                Io,
                "{}: it is gone, so largestSegmentId cannot be kept; restore it",
                storage.address(&self.document)
            );
        };
        let Some(number) = layer_number(&properties, &self.layer) else {
            return Ok(None);
        };
        if !raise_id(&mut properties["dataLayers"][number], seen) {
            return Ok(None);
        }
        let bytes = format!("{properties:#}\n").into_bytes();
        Ok(Some(MetadataEdit {
            key: self.document.clone(),
            expected: Some(state.version().clone()),
            bytes,
        }))
    }
}

/// Makes the `largestSegmentId` of `layer` at least `id`, and says whether that changed it. Null says
/// that nobody knows, which a write does not change.
pub(super) fn raise_id(layer: &mut Value, id: u64) -> bool {
    const EXACT_IN_JAVASCRIPT: u64 = (1 << 53) - 1;
    let Some(stated) = layer.get_mut("largestSegmentId") else {
        return false;
    };
    let as_text = || stated.get("value").unwrap_or(stated).as_str()?.parse().ok();
    let as_number = stated.as_number().and_then(|known| {
        known
            .as_i128()
            .or(known.as_f64().map(|known| known as i128))
    });
    let known = as_number.or_else(as_text);
    let is_low = known.is_some_and(|known| known < id.into());
    if is_low {
        *stated = match id {
            0..=EXACT_IN_JAVASCRIPT => id.into(),
            _ => json!({"customJsonEncoding": "bigint", "value": id.to_string()}),
        };
    }
    is_low
}
