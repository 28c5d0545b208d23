//! Hub 0.x: `info.json`, and pickled chunks that are named by their box.

mod create;
mod pickle;

use std::borrow::Cow;
use std::collections::HashSet;
use std::iter::successors;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use image::ImageFormat;
use serde_json::Value;

use super::array::write_single;
use super::compression::Compression;
use super::identity::DocumentState;
use super::metadata::{
    entry_name, field, is_within, optional, pyramid, read_if_ours, resolve, split, unless_denied,
};
use super::source::Member;
use super::table::StoreFormat;
use super::{
    Array, ChangedChunks, ChunkSink, Description, Located, MetadataEdit, Node, Place, Pyramid,
    StoredChunks, axes, json, listing, picture,
};
use crate::error::{Result, error, fail};
use crate::index::{Dtype, Grid, Placement, Position, Region, Selection};
use crate::storage::{ObjectWriter, Storage, Version, join};

const INFO: &str = "info.json";

pub(super) const FORMAT: StoreFormat = StoreFormat {
    markers: &[INFO],
    open,
    members: Some(members),
    creators: &[create::CREATOR],
};

enum Codec {
    Bytes(Compression),
    /// One RGB image for each index of the axes before the last three.
    Images(ImageFormat),
}

struct Hub {
    place: Place,
    description: Description,
    codec: Codec,
    big_endian: bool,
    /// For a ragged array, one row per sample, which holds its extent.
    extents: Option<Box<Hub>>,
}

fn read_info_with_state(
    storage: &dyn Storage,
    key: &str,
) -> Result<Option<(Value, DocumentState)>> {
    let marks = ["\"shape\"", "\"chunk_shape\"", "\"paths\""];
    read_if_ours(storage, &join(key, INFO), &marks)
}

/// `Null` if there is none.
fn read_info(storage: &dyn Storage, key: &str) -> Result<Value> {
    let info = read_info_with_state(storage, key)?;
    Ok(info.map(|(info, _)| info).unwrap_or_default())
}

pub(super) fn open(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Node>> {
    let Some((info, state)) = read_info_with_state(&**storage, key)? else {
        return Ok(None);
    };
    if info["chunk_shape"].is_null() {
        return Ok(None);
    }
    let opened = Hub::new(Place::of_folder(storage, key, state), &info)
        .and_then(|array| array.with_extents(&info));
    let mut array = opened.map_err(|error| error.within(storage.address(&join(key, INFO))))?;
    // Hub has none of these keys, and passes over them; `slicefs create` writes them.
    let group = split(key)
        .and_then(|(group, _)| read_info(&**storage, group).ok())
        .unwrap_or_default();
    array.description.pyramid = numbered_levels(&**storage, key, group["multiScale"] == true);
    array.description.is_labels = !group["image-label"].is_null();
    if json::items(&info["axes"]).len() == array.description.axes.len() {
        array.description.axes = axes::named(json::items(&info["axes"]).iter().map(Value::as_str));
    }
    Ok(Some(Node::Array(Arc::new(array))))
}

/// The arrays that a Hub dataset points at.
///
/// Its paths start at the store's root, which nothing records: it is taken to be the nearest
/// directory from which they lead to the most arrays.
pub(super) fn members(storage: &dyn Storage, key: &str) -> Result<Option<Vec<Member>>> {
    let info = read_info(storage, key)?;
    let Some(paths) = info["paths"].as_object() else {
        return Ok(None);
    };
    let (mut root, mut most) = (key, 0);
    for candidate in successors(Some(key), |key| Some(split(key)?.0)) {
        let mut found = 0;
        for member in paths
            .values()
            .filter_map(|path| resolve(candidate, path.as_str()?))
        {
            found += usize::from(unless_denied(storage.stat(&join(&member, INFO)))?.is_some());
        }
        if found > most {
            (root, most) = (candidate, found);
        }
        if most == paths.len() {
            break;
        }
    }
    let member = |(name, path): (&String, &Value)| {
        let key = resolve(root, path.as_str()?)?;
        Some(Member {
            name: entry_name(name),
            outside: !is_within(&key, root),
            key,
        })
    };
    Ok((most > 0).then(|| paths.iter().filter_map(member).collect()))
}

/// Hub has no pyramids. Arrays named `0`, `1`, ... are taken for one if their group says so, or
/// as long as each halves the last.
fn numbered_levels(storage: &dyn Storage, key: &str, is_declared: bool) -> Option<Pyramid> {
    let (group, name) = split(key)?;
    name.parse::<u8>().ok()?;
    let (mut levels, mut finer) = (Vec::new(), None::<Position>);
    loop {
        let level = join(group, &levels.len().to_string());
        let info = read_info(storage, &level).unwrap_or_default();
        let Some(shape) = json::integers(&info["shape"]) else {
            break;
        };
        if !is_declared && finer.is_some_and(|finer| !is_halved(&finer, &shape)) {
            break;
        }
        levels.push(level);
        finer = Some(shape);
    }
    pyramid(levels, key)
}

/// Whether `coarser` is half of `finer` along some axes, and the same along the others.
fn is_halved(finer: &[u64], coarser: &[u64]) -> bool {
    let fits = |(fine, coarse): (&u64, &u64)| [*fine, fine / 2, fine.div_ceil(2)].contains(coarse);
    finer != coarser && finer.len() == coarser.len() && finer.iter().zip(coarser).all(fits)
}

impl Hub {
    fn new(place: Place, info: &Value) -> Result<Self> {
        let spelt: String = field(info, "dtype")?;
        let (dtype, big_endian) = parse_dtype(&spelt).ok_or_else(|| {
            error!(
                Unsupported,
                "the dtype '{spelt}' is not supported; only numeric arrays are"
            )
        })?;
        let grid = Grid::new(
            &field::<Position>(info, "shape")?,
            &field::<Position>(info, "chunk_shape")?,
        );
        let name = optional::<String>(info, "compress")?.unwrap_or_else(|| "default".into());
        // Hub's levels run from 0 to 1, and 0.5 is each library's default.
        let effort = optional::<f64>(info, "compresslevel")?.unwrap_or(0.5);
        let zlib_level = if effort < 0.5 {
            12.0 * effort
        } else {
            4.5 + 3.0 * effort
        };
        let codec = match name.as_str() {
            "default" => Codec::Bytes(Compression::None),
            "gzip" => Codec::Bytes(Compression::Gzip {
                level: (18.0 * effort).round().min(9.0) as i32,
            }),
            "zlib" => Codec::Bytes(Compression::Zlib {
                level: zlib_level.round() as i32,
            }),
            "lz4" => Codec::Bytes(Compression::Lz4Frame),
            "png" | "jpeg" if dtype != Dtype::U8 || !matches!(grid.cell[..], [.., _, _, 3]) => {
                fail!(
                    Corrupt,
                    "{name} needs uint8 chunks that end in rows, columns and 3 channels; repair the file"
                )
            }
            "png" => Codec::Images(ImageFormat::Png),
            "jpeg" => Codec::Images(ImageFormat::Jpeg),
            _ => fail!(
                Unsupported,
                "the codec '{name}' is not supported; convert the array to zlib or lz4"
            ),
        };
        let mut description = Description::new("hub", grid, dtype);
        description.encoding = format!("{name} {}", if big_endian { "big" } else { "little" });
        description.read_only_reason = (name == "jpeg").then(|| picture::LOSSY.into());
        description.codec = if name == "default" {
            "raw".into()
        } else {
            name
        };
        description.keys_state_extent = true;
        description.check_limits()?;
        Ok(Self {
            place,
            description,
            codec,
            big_endian,
            extents: None,
        })
    }

    fn with_extents(mut self, info: &Value) -> Result<Self> {
        let Some(path) = optional::<String>(info, "darray")? else {
            return Ok(self);
        };
        let Some(key) = resolve(self.place.directory(), &path)
            .filter(|key| is_within(key, self.place.directory()))
        else {
            fail!(
                Corrupt,
                "its table of sample shapes '{path}' lies outside the array; repair the file"
            );
        };
        let table = read_info(&**self.place.storage(), &key)
            .and_then(|info| Self::new(Place::new(self.place.storage(), &key), &info));
        let table = table.map_err(|error| error.within(join(&path, INFO)))?;
        let shape = self.description.shape();
        let fits = |(row, samples): (&u64, &[u64])| {
            shape.starts_with(samples) && *row == (shape.len() - samples.len()) as u64
        };
        if !table.description.shape().split_last().is_some_and(fits)
            || !"iu".contains(table.description.dtype.kind())
        {
            fail!(
                Corrupt,
                "its table of sample shapes '{path}' does not fit the shape {shape:?}; restore it"
            );
        }
        self.description.sample_rank = Some(table.description.shape().len() - 1);
        self.extents = Some(Box::new(table));
        Ok(self)
    }

    fn object_key(&self, object: &[u64]) -> String {
        let region = self.description.grid.region(object);
        let ranges: Vec<_> = region
            .start
            .iter()
            .zip(&region.end)
            .map(|(start, end)| format!("{start}-{end}"))
            .collect();
        join(
            self.place.directory(),
            &format!("chunks/{}", ranges.join("_")),
        )
    }

    fn image_count(&self) -> Option<usize> {
        let leading = self.description.grid.cell.iter().rev().skip(3);
        matches!(self.codec, Codec::Images(_)).then(|| leading.product::<u64>() as usize)
    }

    /// The integers along the last axis, at `leading`.
    fn row(&self, leading: &[u64]) -> Result<Position> {
        let Description { grid, dtype, .. } = &self.description;
        let mut wanted = Region::whole(&grid.shape);
        for (axis, at) in leading.iter().enumerate() {
            (wanted.start[axis], wanted.end[axis]) = (*at, at + 1);
        }
        let mut bytes = vec![0; wanted.count() as usize * dtype.size()];
        let target = Placement::dense(&Selection::of_region(&wanted), dtype.size());
        for chunk in grid.cells_of(&wanted).positions() {
            let Some(encoded) = self.fetch(&chunk, &[])?.chunks.remove(0)? else {
                continue;
            };
            let mut voxels = vec![0; self.description.chunk_bytes()];
            let decoded = self.decode(&chunk, &encoded, &mut voxels);
            decoded.map_err(|error| {
                error.within(self.place.storage().address(&self.object_key(&chunk)))
            })?;
            Placement::chunk(grid, &chunk, dtype.size()).copy(&voxels, &target, &mut bytes);
        }
        Ok(bytes
            .chunks(dtype.size())
            .map(|mut item| item.get_uint_le(dtype.size()))
            .collect())
    }
}

/// `info.json` has NumPy's type strings, and chunks have its names for the little-endian types.
fn parse_dtype(text: &str) -> Option<(Dtype, bool)> {
    let (dtype, big_endian) =
        Dtype::from_type_string(text).or_else(|| Some((Dtype::from_name(text)?, false)))?;
    Some((dtype, big_endian && dtype.size() > 1))
}

impl Array for Hub {
    fn description(&self) -> &Description {
        &self.description
    }

    fn place(&self) -> &Place {
        &self.place
    }

    fn object_of(&self, chunk: &[u64]) -> Position {
        self.description.object_of(chunk)
    }

    fn object_address(&self, object: &[u64]) -> String {
        self.place.storage().address(&self.object_key(object))
    }

    fn version(&self, object: &[u64]) -> Result<Option<Version>> {
        self.place.storage().version(&self.object_key(object))
    }

    fn fetch(&self, object: &[u64], _chunks: &[Position]) -> Result<StoredChunks> {
        let image_headers = self.image_count().unwrap_or(0) * 1024;
        let at_most = (self.description.chunk_bytes() * 4 + image_headers + (1 << 20)) as u64;
        let key = self.object_key(object);
        let mut stored = StoredChunks::single(self.place.storage().as_ref(), &key, at_most)?;
        // To Hub, an empty file is an absent chunk.
        if matches!(&stored.chunks[0], Ok(Some(bytes)) if bytes.is_empty()) {
            stored.chunks[0] = Ok(None);
        }
        Ok(stored)
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        // A name gives the start and the end of the chunk along each axis.
        let parse = |name: &str| {
            let starts = listing::numbers(name).step_by(2);
            let starts = starts.zip(&self.description.grid.cell);
            Some(starts.map(|(start, len)| start / len).collect())
        };
        let chunks = join(self.place.directory(), "chunks");
        listing::objects(self, &chunks, |at| self.object_key(at), parse)
    }

    fn decode(&self, _chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        let Description { grid, dtype, .. } = &self.description;
        let chunk = pickle::parse(encoded, self.image_count())?;
        let spelt = String::from_utf8_lossy(&chunk.dtype[..chunk.dtype.len().min(32)]);
        let Some((_, big_endian)) = parse_dtype(&spelt).filter(|(stored, _)| stored == dtype)
        else {
            fail!(
                Corrupt,
                "it holds '{spelt}' where {dtype} is expected; restore it or overwrite all of it"
            );
        };
        if chunk.shape != grid.cell || chunk.payloads.len() != self.image_count().unwrap_or(1) {
            fail!(
                Corrupt,
                "it holds {:?} where {:?} is expected; restore it",
                chunk.shape,
                grid.cell
            );
        }
        let piece = voxels.len() / chunk.payloads.len();
        for (payload, out) in chunk.payloads.iter().zip(voxels.chunks_mut(piece)) {
            match &self.codec {
                Codec::Bytes(compression) => compression.decompress_into(payload, out)?,
                Codec::Images(format) => picture::decode(*format, payload, 3, 1, out)?,
            }
        }
        if big_endian {
            dtype.swap_bytes(voxels);
        }
        Ok(())
    }

    fn sample_shape(&self, sample: &[u64]) -> Result<Position> {
        let most = &self.description.shape()[sample.len()..];
        let Some(table) = &self.extents else {
            return Ok(most.into());
        };
        let shape = table.row(sample)?;
        if shape.iter().zip(most).any(|(len, most)| len > most) {
            let address = self.place.storage().address(table.place.directory());
            fail!(
                Corrupt,
                "{address}: sample {sample:?} has the shape {shape:?}, beyond {most:?}; restore this table"
            );
        }
        Ok(shape)
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        Some(self)
    }
}

impl ChunkSink for Hub {
    fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located> {
        Located::at(storage, self.object_key(object))
    }

    fn stored_version(&self, fetched: Option<Version>) -> Option<Version> {
        fetched
    }

    fn needs_old_chunks(&self) -> bool {
        false
    }

    fn encode(&self, _chunk: &[u64], voxels: &[u8], _old: Option<&Bytes>) -> Result<Bytes> {
        let Description { grid, dtype, .. } = &self.description;
        let (mut voxels, mut spelt) = (Cow::from(voxels), dtype.name().to_owned());
        if self.big_endian {
            dtype.swap_bytes(voxels.to_mut());
            spelt = dtype.type_string().replace('<', ">");
        }
        let payloads: Vec<Cow<[u8]>> = match &self.codec {
            Codec::Bytes(Compression::None) => vec![voxels],
            Codec::Bytes(compression) => vec![compression.compress(&voxels)?.into()],
            Codec::Images(ImageFormat::Png) => {
                let images = voxels.chunks(voxels.len() / self.image_count().unwrap_or(1));
                let encode = |image| {
                    picture::encode_png(image, grid.cell[grid.cell.len() - 2], 3, 1).map(Cow::from)
                };
                images.map(encode).collect::<Result<_>>()?
            }
            Codec::Images(_) => fail!(ReadOnly, "{}", picture::LOSSY),
        };
        let payloads = payloads.iter().map(AsRef::as_ref).collect();
        let chunk = pickle::Chunk {
            shape: grid.cell.clone(),
            dtype: spelt.as_bytes(),
            payloads,
        };
        Ok(pickle::write(&chunk, self.image_count().is_some()).into())
    }

    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        write_single(&self.place, old, changed, out)
    }

    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        Ok(None)
    }
}
