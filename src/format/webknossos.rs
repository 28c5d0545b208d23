//! webKnossos datasets. `datasource-properties.json` names layers and their mags, which show as
//! `<layer>/<mag>` wherever they are stored and in whichever format. Its lists are x, y, z.

pub(super) mod create;
mod geometry;
pub(super) mod largest_id;

use std::sync::Arc;

use serde_json::Value;

use super::amended::{self, Amended};
use super::description::later_version;
use super::json::{self, items};
use super::metadata::{self, entry_name, field, is_within, resolve, split, unless_denied};
use super::source::Member;
use super::table::{self, STORE_FORMATS, StoreFormat};
use super::{Array, Description, Node, wkw};
use crate::error::{Kind, Result, error, fail};
use crate::index::Region;
use crate::storage::{self, Storage, join};
use largest_id::LargestId;

pub(super) const PROPERTIES: &str = "datasource-properties.json";
/// The last `version` of the properties that slicefs knows.
const LAST_VERSION: u64 = 1;

pub(super) const FORMAT: StoreFormat = StoreFormat {
    markers: &[PROPERTIES],
    open,
    members: Some(members),
    creators: &[create::CREATOR],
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

/// One factor for all axes, or a list of three.
fn parse_mag(mag: &Value) -> Result<[u64; 3]> {
    let factors = match json::whole(mag) {
        Some(factor) => Some([factor; 3]),
        None => json::integers(mag).and_then(|list| list[..].try_into().ok()),
    };
    match factors {
        Some(factors) if !factors.contains(&0) => Ok(factors),
        _ => fail!(
            Corrupt,
            "the mag {:.100} is not three whole numbers above zero; repair the file",
            mag.to_string()
        ),
    }
}

/// Finest first.
fn mags(layer: &Value) -> Result<Vec<Mag<'_>>> {
    let mut mags = Vec::new();
    for (list, field) in [("mags", "mag"), ("wkwResolutions", "resolution")] {
        for entry in items(&layer[list]) {
            let factors = parse_mag(&entry[field])?;
            mags.push(Mag { factors, entry });
        }
    }
    let volume = |mag: &Mag| mag.factors.into_iter().fold(1, u64::saturating_mul);
    mags.sort_by_key(|mag| (volume(mag), mag.factors));
    mags.dedup_by_key(|mag| mag.factors);
    Ok(mags)
}

/// What to call the version of these properties, if slicefs does not know it.
fn unknown_version(properties: &Value) -> Option<String> {
    let version = json::whole(&properties["version"]).filter(|version| *version > LAST_VERSION)?;
    Some(format!("version {version} of {PROPERTIES}"))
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
/// dataset's to report, and is an error here only if the layer `needs_properties`.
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
    if !is_within(stored, dataset) {
        storage.check_linked(stored)?;
    }
    let inner = open_array(storage, stored, &bounds)?.ok_or_else(|| {
        let address = storage.address(stored);
        in_layer(error!(Corrupt, "{address} holds no array; restore it"))
    })?;

    let mut description = inner.description().clone();
    if !matches!(description.format, "wkw" | "precomputed") {
        geometry::name_axes(&*inner, layer, mag, &mut description);
    }
    let shares_array = geometry::select_channels(layer, mag, &mut description).map_err(in_layer)?;
    geometry::calibrate(&properties["scale"], mag, &bounds, &mut description);
    description.is_labels = layer["category"] == "segmentation";
    description.tracks_largest_id = description.is_labels;
    warn_of_unknown(&properties, layer, &mut description);

    // Layers that share an array are told apart by the keys that they are shown at.
    let (place, levels) = if shares_array {
        let shown = |mag: &Mag| join(layer_key, &mag.name());
        (
            inner.place().shown_at(shown(mag)),
            mags.iter().map(shown).collect(),
        )
    } else {
        let inside = keys.iter().flatten().filter(|key| is_within(key, dataset));
        (inner.place().clone(), inside.cloned().collect())
    };
    description.pyramid = metadata::pyramid(levels, place.directory());

    // Recovery opens a dataset by its own path, from which these properties must be found again.
    if metadata::parent(place.directory()) != layer_key && description.format == "wkw" {
        description.read_only_reason = Some(format!(
            "its path is not in the folder of the layer {layer_name}; move it there to write"
        ));
    }
    if description.is_labels
        && !shares_array
        && let Some(owner) = other_owner(&**storage, stored, dataset, layer_name)
    {
        description.read_only_reason = Some(format!(
            "it is linked to {owner}, whose largestSegmentId must be kept; mount that to write"
        ));
    }
    let largest_id = description
        .is_labels
        .then(|| LargestId::new(document, layer_name));
    let mut array: Arc<dyn Array> = Arc::new(Amended {
        inner,
        place,
        description,
        largest_id,
    });
    if !is_within(stored, dataset) {
        array = amended::outside(array);
    }
    Ok(Some(Node::Array(array)))
}

/// The array of a mag, in whichever format. `bounds` is in x, y, z.
fn open_array(
    storage: &Arc<dyn Storage>,
    key: &str,
    bounds: &Region,
) -> Result<Option<Arc<dyn Array>>> {
    let zyx = (0..3)
        .rev()
        .map(|axis| bounds.start[axis]..bounds.end[axis]);
    if let Some(array) = wkw::open(storage, key, Some(Region::from_ranges(zyx)))? {
        return Ok(Some(array));
    }
    // This format is the first of the table, and the array is in one of the others.
    match table::open_first(&STORE_FORMATS[1..], storage, key)? {
        Some(Node::Array(array)) => Ok(Some(array)),
        _ => Ok(None),
    }
}

fn warn_of_unknown(properties: &Value, layer: &Value, description: &mut Description) {
    if !items(&layer["coordinateTransformations"]).is_empty() {
        description.warn("the coordinateTransformations of its layer are not applied");
    }
    let Some(version) = unknown_version(properties) else {
        return;
    };
    description.note_later_version(&version);
    if description.tracks_largest_id {
        let reason = later_version(version);
        description.read_only_reason =
            Some(format!("{reason}, so largestSegmentId cannot be kept"));
    }
}

/// The other layer that the mag at `stored` belongs to, once symbolic links are followed.
fn other_owner(
    storage: &dyn Storage,
    stored: &str,
    dataset: &str,
    layer_name: &str,
) -> Option<String> {
    if storage.is_remote() {
        return None;
    }
    let (disk, real_mag) = storage::open(&storage.address(stored)).ok()?;
    let (_, real_dataset) = storage::open(&storage.address(dataset)).ok()?;
    let (owner, _) = split(&real_mag)?;
    if owner == join(&real_dataset, layer_name) {
        return None;
    }
    find_layer(&*disk, owner, || false).ok()??;
    Some(disk.address(owner))
}

/// The layer's box in the voxels of `mag`, rounded outwards.
fn bounds(layer: &Value, mag: &Mag) -> Result<Region> {
    let given: Value = field(layer, "boundingBox")?;
    if items(&given["topLeft"])
        .iter()
        .any(|at| at.as_f64().is_some_and(|at| at < 0.0))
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
    let range = |axis: usize| {
        let (start, factor) = (u64::from(start[axis]), mag.factors[axis]);
        let end = match size[axis] {
            0 => 0,
            size => (start + u64::from(size)).div_ceil(factor),
        };
        start / factor..end
    };
    Ok(Region::from_ranges((0..3).map(range)))
}
