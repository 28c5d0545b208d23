//! N5. Its lists give the fastest axis first, so they are reversed here; the bytes need no transposing.

mod calibration;
mod create;
mod imagej;
mod lz4;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use serde_json::Value;

use super::array::write_single;
use super::compression::Compression;
use super::metadata::{field, optional, plain_dtype};
use super::table::StoreFormat;
use super::{
    Array, ChangedChunks, ChunkSink, Description, Located, MetadataEdit, Node, Place, StoredChunks,
    json, listing, packing,
};
use crate::error::{Result, error, fail};
use crate::index::{Dtype, Grid, Position};
use crate::storage::{ObjectWriter, Part, Storage, Version, join};

const ATTRIBUTES: &str = "attributes.json";

pub(super) const FORMAT: StoreFormat = StoreFormat {
    markers: &[ATTRIBUTES],
    open,
    members: None,
    creators: &[create::CREATOR],
};

struct N5 {
    place: Place,
    description: Description,
    compression: Compression,
    /// The `blockSize` of the compression, which only `lz4` needs.
    lz4_block_size: u32,
    writes_java_lz4: OnceLock<bool>,
}

pub(super) fn open(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Node>> {
    let document = join(key, ATTRIBUTES);
    let Some((attributes, state)) = json::read_with_state(&**storage, &document)? else {
        return Ok(None);
    };
    if attributes["dataType"].is_null()
        || (attributes["dimensions"].is_null() && attributes["blockSize"].is_null())
    {
        return Ok(None);
    }
    let mut array = N5::new(Place::of_folder(storage, key, state), &attributes)
        .map_err(|error| error.within(storage.address(&document)))?;
    calibration::apply(&**storage, key, &attributes, &mut array.description)?;
    Ok(Some(Node::Array(Arc::new(array))))
}

fn parse_compression(attributes: &Value, dtype: Dtype) -> Result<Compression> {
    let settings = &attributes["compression"];
    let name: String = match optional(attributes, "compressionType")? {
        Some(name) if settings.is_null() => name,
        _ => field(settings, "type").map_err(|error| error.within("compression"))?,
    };
    let number =
        |name, default: i32| optional(settings, name).map(|given| given.unwrap_or(default));
    Ok(match name.to_lowercase().as_str() {
        "raw" => Compression::None,
        "gzip" if settings["useZlib"] == true => Compression::Zlib {
            level: number("level", -1)?,
        },
        "gzip" => Compression::Gzip {
            level: number("level", -1)?,
        },
        "bzip2" => Compression::Bzip2 {
            level: number("blockSize", 9)?,
        },
        "xz" => Compression::Xz {
            preset: number("preset", 6)?,
        },
        "zstd" => Compression::Zstd {
            level: number("level", 3)?,
            checksum: false,
        },
        "lz4" => Compression::Lz4Block,
        "blosc" => Compression::Blosc {
            cname: optional(settings, "cname")?.unwrap_or_else(|| "blosclz".into()),
            level: number("clevel", 6)?,
            shuffle: match number("shuffle", 0)? {
                -1 if dtype.size() == 1 => 2,
                -1 => 1,
                shuffle => shuffle,
            },
            typesize: dtype.size(),
            blocksize: optional(settings, "blocksize")?.unwrap_or(0),
        },
        _ => fail!(
            Unsupported,
            "the compression '{name}' is not supported; convert the dataset to gzip or zstd"
        ),
    })
}

impl N5 {
    fn new(place: Place, attributes: &Value) -> Result<Self> {
        if attributes["isLabelMultiset"] == true {
            fail!(
                Unsupported,
                "label multisets are not supported; export them as plain labels"
            );
        }
        let reversed = |name| {
            field(attributes, name)
                .map(|list: Position| list.into_iter().rev().collect::<Position>())
        };
        let dtype = plain_dtype(&field::<String>(attributes, "dataType")?)?;
        let compression = parse_compression(attributes, dtype)?;
        let mut description = Description::new(
            "n5",
            Grid::new(&reversed("dimensions")?, &reversed("blockSize")?),
            dtype,
        );
        description.codec = compression.to_string();
        description.encoding = compression.to_string();
        description.check_limits()?;
        Ok(Self {
            place,
            description,
            compression,
            lz4_block_size: optional(&attributes["compression"], "blockSize")?.unwrap_or(1 << 16),
            writes_java_lz4: OnceLock::new(),
        })
    }

    /// The shape that a block's header gives, and the rest of the block.
    fn parse_header<'a>(&self, mut block: &'a [u8]) -> Result<(Position, &'a [u8])> {
        let cell = &self.description.grid.cell;
        let short = |_| {
            error!(
                Corrupt,
                "its header is cut short; restore it or overwrite all of it"
            )
        };
        let (mode, rank) = (
            block.try_get_u16().map_err(short)?,
            block.try_get_u16().map_err(short)?,
        );
        if mode != 0 || usize::from(rank) != cell.len() {
            fail!(
                Corrupt,
                "its header gives mode {mode} and rank {rank}, not 0 and {}; restore it",
                cell.len()
            );
        }
        let mut shape = (0..rank)
            .map(|_| block.try_get_u32().map(u64::from))
            .collect::<Result<Position, _>>()
            .map_err(short)?;
        shape.reverse();
        if shape
            .iter()
            .zip(cell)
            .any(|(len, most)| *len == 0 || len > most)
        {
            fail!(
                Corrupt,
                "its header gives the shape {shape:?}, but blocks are {cell:?}; restore it"
            );
        }
        Ok((shape, block))
    }

    /// Java and z5py both call their dialect `lz4`, and neither reads the other's. A stored block
    /// tells which one is in use; failing that, Java allows no `blockSize` below 64.
    fn writes_java_lz4(&self) -> bool {
        *self.writes_java_lz4.get_or_init(|| {
            let start =
                self.start_of_any_block(self.place.directory(), self.description.shape().len());
            let payload = start
                .as_ref()
                .and_then(|start| Some(self.parse_header(start).ok()?.1));
            payload.map_or(self.lz4_block_size >= 64, lz4::is_stream)
        })
    }

    /// The first bytes of some block that lies `depth` names below `key`.
    fn start_of_any_block(&self, key: &str, depth: usize) -> Option<Bytes> {
        let storage = self.place.storage();
        if depth == 0 {
            return Some(storage.get(key, Part::Range(0..256)).ok()??.bytes);
        }
        for entry in storage.list(key).ok()? {
            if entry.name.parse::<u64>().is_ok()
                && let Some(start) = self.start_of_any_block(&join(key, &entry.name), depth - 1)
            {
                return Some(start);
            }
        }
        None
    }

    fn object_key(&self, object: &[u64]) -> String {
        let mut names: Vec<String> = object.iter().rev().map(u64::to_string).collect();
        if names.is_empty() {
            names.push("0".into());
        }
        join(self.place.directory(), &names.join("/"))
    }
}

impl Array for N5 {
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
        let at_most = self.description.chunk_bytes() as u64 * 4 + (1 << 20);
        StoredChunks::single(
            self.place.storage().as_ref(),
            &self.object_key(object),
            at_most,
        )
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        listing::objects(
            self,
            self.place.directory(),
            |at| self.object_key(at),
            |path| Some(listing::numbers(path).rev().collect()),
        )
    }

    fn decode(&self, _chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        let Description { grid, dtype, .. } = &self.description;
        let (shape, payload) = self.parse_header(encoded)?;
        packing::decode_clipped(&shape, &grid.cell, dtype.size(), voxels, |out| {
            match self.compression {
                Compression::Lz4Block if lz4::is_stream(payload) => {
                    lz4::decompress_into(payload, out)?
                }
                _ => self.compression.decompress_into(payload, out)?,
            }
            dtype.swap_bytes(out);
            Ok(())
        })
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        Some(self)
    }
}

impl ChunkSink for N5 {
    fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located> {
        Located::at(storage, self.object_key(object))
    }

    fn stored_version(&self, fetched: Option<Version>) -> Option<Version> {
        fetched
    }

    fn needs_old_chunks(&self) -> bool {
        false
    }

    fn encode(&self, chunk: &[u64], voxels: &[u8], _old: Option<&Bytes>) -> Result<Bytes> {
        let Description { grid, dtype, .. } = &self.description;
        let shape = grid.region(chunk).shape();
        let mut values = packing::clip(&shape, &grid.cell, dtype.size(), voxels);
        if dtype.size() > 1 {
            dtype.swap_bytes(values.to_mut());
        }
        // Mode 0 and the rank, of two bytes each, and then the block's own shape.
        let mut block = vec![0, 0, 0, shape.len() as u8];
        for len in shape.iter().rev() {
            block.extend((*len as u32).to_be_bytes());
        }
        match self.compression {
            Compression::None => block.extend_from_slice(&values),
            Compression::Lz4Block if self.writes_java_lz4() => {
                lz4::compress(&values, self.lz4_block_size, &mut block)
            }
            _ => block.extend(self.compression.compress(&values)?),
        }
        Ok(block.into())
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
