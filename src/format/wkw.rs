//! webKnossos' WKW. The chunk is the block and the object is the cube file. The grid starts at the
//! world's origin, and the dataset is a box within it.

mod cube;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;

use super::identity::DocumentState;
use super::packing::{self, morton};
use super::ranges::{self, IndexCache, Object};
use super::table::StoreFormat;
use super::{
    Array, ChangedChunks, ChunkSink, Description, Located, MetadataEdit, Node, Place, StoredChunks,
    listing,
};
use crate::error::{Kind, Result, fail};
use crate::index::{Dtype, Grid, Position, Region};
use crate::storage::{ObjectWriter, Part, Storage, Version, join};
use cube::{BlockType, Cube, Header};

pub(super) const HEADER: &str = "header.wkw";

pub(super) const FORMAT: StoreFormat = StoreFormat {
    markers: &[HEADER],
    open: |storage, key| Ok(open(storage, key, None)?.map(Node::Array)),
    members: None,
    creators: &[],
};

struct Wkw {
    place: Place,
    description: Description,
    /// The template for new cubes. Encoded chunks have its block type, whatever their cube's is.
    header: Header,
    cubes: IndexCache<Position, Cube>,
}

/// `bounds` is in z, y, x. Without it the dataset is the hull of its cubes.
pub(super) fn open(
    storage: &Arc<dyn Storage>,
    key: &str,
    bounds: Option<Region>,
) -> Result<Option<Arc<dyn Array>>> {
    let template = join(key, HEADER);
    let Some(fetched) = storage.get(&template, Part::Range(0..cube::HEADER_BYTES))? else {
        return Ok(None);
    };
    let header =
        Header::parse(&fetched.bytes).map_err(|error| error.within(storage.address(&template)))?;
    let (block, blocks) = (1 << header.block_bits, 1 << header.cube_bits);
    let bounds = match bounds {
        Some(bounds) => bounds,
        None => hull(&**storage, key, block * blocks)?,
    };

    let channels = header.channels as u64;
    let with_channels = |len: u64, spatial: &[u64]| {
        let mut list = Position::from(spatial);
        if channels > 1 {
            list.insert(0, len);
        }
        list
    };
    let grid = Grid {
        shape: with_channels(channels, &bounds.shape()),
        cell: with_channels(channels, &[block; 3]),
        offset: with_channels(0, &bounds.start),
    };
    let mut description = Description::new("wkw", grid, header.dtype);
    description.chunks_per_object = Some(with_channels(1, &[blocks; 3]));
    description.codec = header.block_type.name().into();
    description.encoding = header.compression().to_string();
    description.keeps_outside = true;
    description
        .check_limits()
        .map_err(|error| error.within(storage.address(&template)))?;
    for (axis, offset) in description.axes.iter_mut().zip(&description.grid.offset) {
        axis.voxel_offset = *offset as i64;
    }
    let place = Place::of_folder(storage, key, DocumentState::of(&fetched));
    let cubes = IndexCache::default();
    Ok(Some(Arc::new(Wkw {
        place,
        description,
        header,
        cubes,
    })))
}

/// The `header.wkw` of a new dataset. The sides of a block and a cube are powers of two, in voxels.
pub(super) fn new_header(
    [block, cube]: [u64; 2],
    is_compressed: bool,
    dtype: Dtype,
    channels: u64,
) -> Result<Vec<u8>> {
    if channels * dtype.size() as u64 > u8::MAX.into() {
        fail!(
            Unsupported,
            "WKW holds at most 255 bytes of channels in a voxel; choose another --format"
        );
    }
    let header = Header {
        block_bits: block.ilog2(),
        cube_bits: (cube / block).ilog2(),
        block_type: if is_compressed {
            BlockType::Lz4
        } else {
            BlockType::Raw
        },
        dtype,
        channels: channels as usize,
    };
    // It has no blocks, so their offset is 0.
    let mut bytes = header.bytes();
    bytes[8..].fill(0);
    Ok(bytes)
}

/// The smallest box that holds all cube files, whose side is `side`.
fn hull(storage: &dyn Storage, key: &str, side: u64) -> Result<Region> {
    let numbered = |directory: &str, prefix: char, suffix: &str| -> Result<Vec<(u64, String)>> {
        let parse = |name: &str| {
            let number = name
                .strip_prefix(prefix)?
                .strip_suffix(suffix)?
                .parse::<u32>()
                .ok()?;
            (name == format!("{prefix}{number}{suffix}"))
                .then(|| (number.into(), join(directory, name)))
        };
        Ok(storage
            .list(directory)?
            .iter()
            .filter_map(|entry| parse(&entry.name))
            .collect())
    };
    let mut hull = None::<Region>;
    for (z, plane) in numbered(key, 'z', "")? {
        for (y, row) in numbered(&plane, 'y', "")? {
            for (x, _) in numbered(&row, 'x', ".wkw")? {
                let cube =
                    Region::from_ranges([z, y, x].map(|index| index * side..(index + 1) * side));
                hull = Some(hull.map_or(cube.clone(), |hull| hull.hull(&cube)));
            }
        }
    }
    Ok(hull.unwrap_or_else(|| Region::whole(&[0; 3])))
}

impl Wkw {
    fn block_number(&self, chunk: &[u64]) -> u64 {
        morton(chunk, &[self.header.cube_bits; 3])
    }

    fn cube(&self, index: &[u64], object: Object) -> Result<Arc<Cube>> {
        if let Some(cube) = self.cubes.get(&index.into(), object.version) {
            return Ok(cube);
        }
        let cube = Cube::read(object, &self.header)?;
        let bytes = cube.table_bytes();
        Ok(self
            .cubes
            .insert(index.into(), object.version.clone(), cube, bytes))
    }

    /// The cube that holds `chunk`, if all its blocks but the `changed` ones can be copied.
    fn intact_cube(
        &self,
        chunk: &[u64],
        file: Object,
        changed: &BTreeMap<u64, usize>,
    ) -> Result<Arc<Cube>> {
        let cube = self.cube(&self.object_of(chunk), file)?;
        cube.check_kept(file, changed)?;
        Ok(cube)
    }

    /// Whether `changed` holds every block of its cube that lies in the box.
    fn covers_cube(&self, changed: &[Position]) -> bool {
        let Description {
            grid,
            chunks_per_object,
            ..
        } = &self.description;
        let cube = grid
            .coarsened(chunks_per_object.as_deref().unwrap_or_default())
            .region(&self.object_of(&changed[0]));
        grid.cells_of(&cube).count() == changed.len() as u64
    }

    fn object_key(&self, object: &[u64]) -> String {
        let zyx = &object[object.len() - 3..];
        join(
            self.place.directory(),
            &format!("z{}/y{}/x{}.wkw", zyx[0], zyx[1], zyx[2]),
        )
    }
}

impl Array for Wkw {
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

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        let guess = self
            .cubes
            .latest(&object.into())
            .map(|(version, _)| version);
        ranges::fetch_indexed(
            &**self.place.storage(),
            &self.object_key(object),
            guess,
            chunks.len(),
            |file| {
                let cube = self.cube(object, file)?;
                let places = chunks
                    .iter()
                    .map(|chunk| cube.block(file, self.block_number(chunk)).map(Some))
                    .collect();
                let recode = |block: Result<Option<Bytes>>| {
                    block?
                        .map(|block| cube.header.recode(block, &self.header))
                        .transpose()
                };
                Ok(file.read_chunks(places)?.into_iter().map(recode).collect())
            },
        )
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        let channel = (self.header.channels > 1).then_some(0);
        listing::objects(
            self,
            self.place.directory(),
            |at| self.object_key(at),
            |path| Some(channel.into_iter().chain(listing::numbers(path)).collect()),
        )
    }

    fn decode(&self, _chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        let Header {
            channels, dtype, ..
        } = self.header;
        packing::decode_interleaved(channels, dtype.size(), voxels, |out| {
            self.header.compression().decompress_into(encoded, out)
        })
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        Some(self)
    }
}

impl ChunkSink for Wkw {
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
        let Header {
            channels, dtype, ..
        } = self.header;
        Ok(self
            .header
            .compression()
            .compress(&packing::interleave(channels, dtype.size(), voxels))?
            .into())
    }

    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        let indexes = changed.indexes();
        let numbers = indexes
            .iter()
            .enumerate()
            .map(|(at, chunk)| (self.block_number(chunk), at))
            .collect();
        let mut kept = None;
        if let Some(version) = &old.version {
            let file = Object {
                storage: &**self.place.storage(),
                key: &old.key,
                version,
            };
            match self.intact_cube(&indexes[0], file, &numbers) {
                Ok(cube) => kept = Some((file, cube)),
                Err(error) if error.kind() == Kind::Corrupt && self.covers_cube(indexes) => {}
                Err(error) => return Err(error),
            }
        }
        let header = kept.as_ref().map_or(self.header, |(_, cube)| cube.header);
        let rebuild = cube::Rebuild {
            header,
            old: kept.as_ref().map(|(file, cube)| (*file, &**cube)),
            changed: &numbers,
            encoded: &|at| self.header.recode(changed.encoded(at)?, &header),
            address: self.place.storage().address(&old.key),
        };
        rebuild.write(out)
    }

    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        Ok(None)
    }
}
