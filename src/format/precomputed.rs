//! Neuroglancer's precomputed volumes. One `info` describes every scale, with lists in x, y, z.

mod create;
mod encoding;
mod names;
mod segmentation;
mod shard;

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;
use smallvec::smallvec;

use super::compression::Compression;
use super::identity::DocumentState;
use super::metadata::{self, entry_name, field, is_within, optional, plain_dtype, resolve, split};
use super::source::Member;
use super::table::StoreFormat;
use super::{
    Array, ChangedChunks, ChunkSink, Description, Located, MetadataEdit, Node, Place, StoredChunks,
    json, listing, packing, picture,
};
use crate::error::{IoContext, Result, error, fail};
use crate::index::{Grid, Position};
use crate::storage::{ObjectWriter, Part, Storage, Version, join};
use encoding::Encoding;
use names::ChunkNames;
use shard::Sharding;

const INFO: &str = "info";
const VOLUME_TYPE: &str = "neuroglancer_multiscale_volume";
/// How many chunks are looked for, to name a new one like them.
const NAMES_SAMPLED: u64 = 64;

pub(super) const FORMAT: StoreFormat = StoreFormat {
    markers: &[INFO],
    open,
    members: Some(members),
    creators: &[create::CREATOR],
};

struct Precomputed {
    place: Place,
    /// It differs from where the scale is shown if its key is a longer path.
    chunk_directory: String,
    description: Description,
    encoding: Encoding,
    most_chunk_bytes: u64,
    sharding: Option<Sharding>,
    names: ChunkNames,
}

fn read_info(storage: &dyn Storage, key: &str) -> Result<Option<(Value, DocumentState)>> {
    let marks = [
        "\"scales\"",
        "\"data_type\"",
        "\"num_channels\"",
        "neuroglancer",
        "\"redirect\"",
    ];
    metadata::read_if_ours(storage, &join(key, INFO), &marks)
}

/// Refuses a volume whose chunks are somewhere else, where it would read as zeros.
fn check_chunks_are_here(storage: &dyn Storage, volume: &str, info: &Value) -> Result<()> {
    let elsewhere = match info["redirect"].as_str() {
        Some(target) if !target.is_empty() => target,
        // A Graphene volume keeps its chunks in `data_dir`.
        _ if info["graph"].is_object() => info["data_dir"].as_str().unwrap_or_default(),
        _ => return Ok(()),
    };
    let address = storage.address(volume);
    let target = elsewhere.trim_start_matches("precomputed://");
    let target = target.trim_start_matches("file://").trim_end_matches('/');
    if target.is_empty() || target == address {
        return Ok(());
    }
    fail!(
        Unsupported,
        "{address}: its info says that the volume is at '{target:.300}', which is not followed; mount that"
    )
}

/// Why a scale cannot be written, if so. `path` is its key.
fn read_only_reason(
    scale: &Value,
    encoding: &Encoding,
    path: &str,
    is_inside: bool,
) -> Option<String> {
    if scale["locked"] == true {
        Some("its info says \"locked\": true; unlock the scale to write".into())
    } else if encoding.is_lossy() {
        Some(picture::LOSSY.into())
    } else if !is_inside {
        Some(format!(
            "its key '{path}' leads outside the store; mount the store that holds it to write"
        ))
    } else if json::items(&scale["chunk_sizes"]).len() > 1 {
        let reason = "it has a copy for each of several chunk_sizes, which a write would leave \
                      different; keep one";
        Some(reason.into())
    } else {
        None
    }
}

/// Gives the spatial axes their `voxel_offset` and `resolution`.
fn calibrate(scale: &Value, offset: [i64; 3], description: &mut Description) -> Result<()> {
    let steps = description.voxel_size(&scale["resolution"], "resolution", 3..=3);
    let rank = description.axes.len();
    for (number, offset) in offset.into_iter().enumerate() {
        let len = description.shape()[rank - 1 - number];
        if offset.checked_add_unsigned(len).is_none() {
            fail!(
                Corrupt,
                "its voxel_offset {offset} is too large; repair the file"
            );
        }
        let axis = &mut description.axes[rank - 1 - number];
        axis.voxel_offset = offset;
        if let Some(steps) = &steps {
            axis.scale = super::axes::grid_scale(steps[number], offset, "nm");
        }
    }
    Ok(())
}

fn name_of(scale: &Value) -> Option<String> {
    scale["key"].as_str().map(entry_name)
}

fn resolution(scale: &Value) -> Option<Vec<f64>> {
    json::lengths(&scale["resolution"]).filter(|steps| steps.len() == 3)
}

/// The scales, if `key` is a volume.
fn members(storage: &dyn Storage, key: &str) -> Result<Option<Vec<Member>>> {
    let Some((info, _)) = read_info(storage, key)? else {
        return Ok(None);
    };
    check_chunks_are_here(storage, key, &info)?;
    let Some(scales) = info["scales"].as_array() else {
        return Ok(None);
    };
    let names = scales.iter().filter_map(name_of);
    Ok(Some(names.map(|name| Member::under(key, name)).collect()))
}

/// Opens the scale that the `info` above `key` names.
pub(super) fn open(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Node>> {
    let Some((volume, name)) = split(key) else {
        return Ok(None);
    };
    let Some((info, state)) = metadata::unless_denied(read_info(&**storage, volume))? else {
        return Ok(None);
    };
    let mut scales: Vec<_> = json::items(&info["scales"]).iter().collect();
    let Some(scale) = scales
        .iter()
        .find(|scale| name_of(scale).as_deref() == Some(name))
    else {
        return Ok(None);
    };
    check_chunks_are_here(&**storage, volume, &info)?;
    let opened = Precomputed::new(
        Place::of_folder(storage, key, state.lying_above()),
        volume,
        &info,
        scale,
    );
    let mut array = opened.map_err(|error| {
        error.within(format_args!(
            "{}, scale {name}",
            storage.address(&join(volume, INFO))
        ))
    })?;

    // A scale without a resolution must not pass for the finest.
    let voxel_volume = |scale: &Value| Some(resolution(scale)?.iter().product::<f64>());
    if scales.iter().all(|scale| voxel_volume(scale).is_some()) {
        let volume_of = |scale: &Value| voxel_volume(scale).unwrap_or_default();
        scales.sort_by(|a, b| volume_of(a).total_cmp(&volume_of(b)));
    }
    let levels = scales
        .into_iter()
        .filter_map(name_of)
        .map(|name| join(volume, &name));
    array.description.pyramid = metadata::pyramid(levels.collect(), key);
    Ok(Some(Node::Array(Arc::new(array))))
}

impl Precomputed {
    fn new(place: Place, volume: &str, info: &Value, scale: &Value) -> Result<Self> {
        let dtype = plain_dtype(&field::<String>(info, "data_type")?)?;
        let channels: u64 = field(info, "num_channels")?;
        let chunk_sizes: Vec<[u64; 3]> = field(scale, "chunk_sizes")?;
        let cell = chunk_sizes
            .first()
            .ok_or_else(|| error!(Corrupt, "\"chunk_sizes\" is empty; repair the file"))?;
        let shown = |&[x, y, z]: &[u64; 3]| {
            Position::from(&[channels, z, y, x][usize::from(channels == 1)..])
        };
        let mut description = Description::new(
            "precomputed",
            Grid::new(&shown(&field(scale, "size")?), &shown(cell)),
            dtype,
        );
        description.check_limits()?;

        let offset: [i64; 3] = optional(scale, "voxel_offset")?.unwrap_or_default();
        calibrate(scale, offset, &mut description)?;
        if let Some(kind) = info["@type"].as_str().filter(|kind| *kind != VOLUME_TYPE) {
            description.note_later_version(format_args!("of the @type '{kind:.100}'"));
        }
        description.keys_state_extent = true;
        description.is_labels = info["type"]
            .as_str()
            .is_some_and(|kind| kind.eq_ignore_ascii_case("segmentation"));

        description.codec = field::<String>(scale, "encoding")?.to_lowercase();
        let encoding = Encoding::parse(&description.codec, scale, dtype, channels)?;
        let most_chunk_bytes =
            encoding.most_bytes(&description.grid.cell, description.chunk_bytes());
        let block_size = encoding.block_size();
        let sharding = match &scale["sharding"] {
            Value::Null => None,
            settings => Some(Sharding::parse(
                settings,
                description.grid.cells(),
                most_chunk_bytes,
            )?),
        };

        let path: String = field(scale, "key")?;
        let chunk_directory = resolve(volume, &path).ok_or_else(|| {
            error!(
                Unsupported,
                "its key '{path}' cannot be followed; make it a relative path"
            )
        })?;
        let sharded = sharding.as_ref().map(Sharding::fingerprint);
        description.encoding =
            serde_json::json!([description.codec, path, offset, block_size, sharded]).to_string();
        if let Some(sharding) = &sharding {
            description.chunks_per_object = None;
            if sharding.data_compression != Compression::None {
                description.codec += "+gzip";
            }
        }
        let is_inside = is_within(&chunk_directory, volume);
        if !is_inside {
            place.storage().check_linked(&chunk_directory)?;
        }
        description.read_only_reason = read_only_reason(scale, &encoding, &path, is_inside);
        Ok(Self {
            place,
            chunk_directory,
            description,
            encoding,
            most_chunk_bytes,
            sharding,
            names: ChunkNames::default(),
        })
    }

    fn new_ending(&self, storage: &dyn Storage) -> Result<&'static str> {
        let cells = self.description.grid.cells();
        let numbers = (0..cells.count()).step_by((cells.count() / NAMES_SAMPLED) as usize | 1);
        let sample = numbers.map(|number| self.object_key(&cells.nth(number)));
        self.names.new_ending(storage, sample)
    }

    /// The content of the chunk file `key`, without the compression that its name gives.
    fn expand_file(&self, chunk: &[u64], key: &str, file: Bytes) -> Result<Bytes> {
        let compression = names::compression(key)?;
        if compression == Compression::None {
            return Ok(file);
        }
        if !matches!(self.encoding, Encoding::Raw) {
            let at_most = self.most_chunk_bytes as usize;
            return Ok(compression.decompress(&file, at_most)?.into());
        }
        let Description { grid, dtype, .. } = &self.description;
        let mut raw = vec![0; grid.region(chunk).count() as usize * dtype.size()];
        compression.decompress_into(&file, &mut raw)?;
        Ok(raw.into())
    }

    fn data_compression(&self) -> Option<&Compression> {
        self.sharding
            .as_ref()
            .map(|sharding| &sharding.data_compression)
            .filter(|it| **it != Compression::None)
    }

    fn object_key(&self, object: &[u64]) -> String {
        if let Some(sharding) = &self.sharding {
            return join(&self.chunk_directory, &sharding.file_name(object[0]));
        }
        let region = self.description.grid.region(object);
        let mut ranges = Vec::new();
        for (number, axis) in self.description.axes.iter().enumerate().rev().take(3) {
            let start = axis.voxel_offset + region.start[number] as i64;
            let end = axis.voxel_offset + region.end[number] as i64;
            ranges.push(format!("{start}-{end}"));
        }
        join(&self.chunk_directory, &ranges.join("_"))
    }

    /// The chunk that a file with a name such as `0-64_-64-0_8-16` holds.
    fn chunk_named(&self, name: &str) -> Option<Position> {
        let Description { grid, axes, .. } = &self.description;
        let mut chunk: Position = axes.iter().map(|_| 0).collect();
        for (range, axis) in name.split('_').zip((0..axes.len()).rev()) {
            // The start may have a minus sign of its own.
            let dash = range.get(1..)?.find('-')? + 1;
            let start: i64 = range[..dash].parse().ok()?;
            let position = u64::try_from(start.checked_sub(axes[axis].voxel_offset)?).ok()?;
            chunk[axis] = position / grid.cell[axis];
        }
        Some(chunk)
    }
}

impl Array for Precomputed {
    fn description(&self) -> &Description {
        &self.description
    }

    fn place(&self) -> &Place {
        &self.place
    }

    fn linked_files(&self) -> Result<Vec<String>> {
        if is_within(&self.chunk_directory, self.place.directory()) {
            return Ok(Vec::new());
        }
        Ok(vec![self.chunk_directory.clone()])
    }

    fn object_of(&self, chunk: &[u64]) -> Position {
        self.sharding.as_ref().map_or_else(
            || chunk.into(),
            |sharding| smallvec![sharding.place(chunk).0],
        )
    }

    fn object_address(&self, object: &[u64]) -> String {
        self.place.storage().address(&self.object_key(object))
    }

    fn version(&self, object: &[u64]) -> Result<Option<Version>> {
        let storage = self.place.storage().as_ref();
        if self.sharding.is_some() {
            return storage.version(&self.object_key(object));
        }
        let found = self.names.find(storage, &self.object_key(object), |key| {
            storage.version(key)
        })?;
        Ok(found.map(|(_, version)| version))
    }

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        let (storage, key) = (self.place.storage().as_ref(), self.object_key(object));
        if let Some(sharding) = &self.sharding {
            return sharding.fetch(storage, &key, chunks);
        }
        let at_most = self.most_chunk_bytes;
        let get = |key: &str| storage.get(key, Part::Whole { at_most });
        let Some((key, fetched)) = self.names.find(storage, &key, get)? else {
            return Ok(StoredChunks::absent(1));
        };
        let chunk = match self.expand_file(object, &key, fetched.bytes) {
            Ok(chunk) => Ok(Some(chunk)),
            Err(error) => Err(error.within(storage.address(&key))),
        };
        Ok(StoredChunks {
            version: Some(fetched.stat.version),
            chunks: vec![chunk],
        })
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        let (key_of, parse) = (
            |at: &[u64]| self.object_key(at),
            |name: &str| self.chunk_named(name),
        );
        listing::objects(self, &self.chunk_directory, key_of, parse)
    }

    fn decode(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        let (grid, item_size) = (&self.description.grid, self.description.dtype.size());
        let shape = grid.region(chunk).shape();
        packing::decode_clipped(&shape, &grid.cell, item_size, voxels, |out| {
            match (self.data_compression(), &self.encoding) {
                (None, encoding) => encoding.decode(encoded, &shape, item_size, out),
                (Some(compression), Encoding::Raw) => compression.decompress_into(encoded, out),
                (Some(compression), encoding) => {
                    let expanded =
                        compression.decompress(encoded, self.most_chunk_bytes as usize)?;
                    encoding.decode(&expanded, &shape, item_size, out)
                }
            }
        })
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        Some(self)
    }
}

impl ChunkSink for Precomputed {
    fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located> {
        let key = self.object_key(object);
        if let Some(sharding) = &self.sharding {
            let located = Located::at(storage, key)?;
            sharding.check_layout(storage, &located.key, located.version.is_some())?;
            return Ok(located);
        }
        let (key, version) = match self.names.find(storage, &key, |key| storage.version(key))? {
            Some((stored, version)) => (stored, Some(version)),
            None => (key + self.new_ending(storage)?, None),
        };
        Ok(Located { key, version })
    }

    fn stored_version(&self, fetched: Option<Version>) -> Option<Version> {
        fetched
    }

    fn needs_old_chunks(&self) -> bool {
        false
    }

    fn encode(&self, chunk: &[u64], voxels: &[u8], _old: Option<&Bytes>) -> Result<Bytes> {
        let (grid, item_size) = (&self.description.grid, self.description.dtype.size());
        let shape = grid.region(chunk).shape();
        let voxels = packing::clip(&shape, &grid.cell, item_size, voxels);
        let encoded = self.encoding.encode(voxels, &shape, item_size)?;
        if encoded.len() as u64 > self.most_chunk_bytes {
            fail!(
                TooLarge,
                "a chunk grows to {} bytes when encoded; use segmentation blocks no larger than chunks",
                encoded.len()
            );
        }
        Ok(match self.data_compression() {
            Some(compression) => compression.compress(&encoded)?.into(),
            None => encoded.into_owned().into(),
        })
    }

    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        if let Some(sharding) = &self.sharding {
            return sharding.assemble(&**self.place.storage(), old, changed, out);
        }
        let address = self.place.storage().address(&old.key);
        let bytes = match names::compression(&old.key).map_err(|error| error.within(&address))? {
            Compression::None => changed.encoded(0)?,
            compression => compression.compress(&changed.encoded(0)?)?.into(),
        };
        out.write_all(&bytes).at(address)
    }

    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        Ok(None)
    }
}
