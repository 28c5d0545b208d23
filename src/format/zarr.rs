//! Zarr 2 and 3 arrays.

mod attributes;
mod chain;
mod checksum;
mod compressor;
pub(super) mod create;
mod fill;
mod filter;
mod group;
mod keys;
mod metadata;
mod shard;

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

use super::array::write_single;
use super::table::StoreFormat;
use super::{
    Array, ChangedChunks, ChunkSink, Description, Located, MetadataEdit, Node, Place, StoredChunks,
    json, listing,
};
use crate::error::Result;
use crate::index::{Dtype, Position};
use crate::storage::{ObjectWriter, Storage, Version, join};
use chain::Chain;
pub(super) use group::member_paths;
use keys::ChunkKeys;
use metadata::Metadata;
use shard::Shards;

pub(super) const FORMAT: StoreFormat = StoreFormat {
    markers: &["zarr.json", ".zarray", ".zgroup"],
    open,
    members: None,
    creators: &[create::VERSION_3, create::VERSION_2],
};

struct ZarrArray {
    place: Place,
    description: Description,
    keys: ChunkKeys,
    /// Codes one chunk: an inner one, where there are `shards`.
    chain: Chain,
    shards: Option<Shards>,
}

/// Version 3 wins where a directory holds both, as it does in zarr-python.
pub(super) fn open(storage: &Arc<dyn Storage>, key: &str) -> Result<Option<Node>> {
    let read = |name| json::read_with_state(&**storage, &join(key, name));
    let (name, document, state, attributes) =
        if let Some((mut document, state)) = read("zarr.json")? {
            if document["node_type"] == "group" {
                return Ok(Some(Node::Group));
            }
            let attributes = document.get_mut("attributes").map(Value::take);
            ("zarr.json", document, state, attributes)
        } else if let Some((document, state)) = read(".zarray")? {
            let attributes = json::read(&**storage, &join(key, ".zattrs"))?;
            (".zarray", document, state, attributes)
        } else {
            return Ok(storage.stat(&join(key, ".zgroup"))?.map(|_| Node::Group));
        };
    let mut array = ZarrArray::new(Place::of_folder(storage, key, state), &document)
        .map_err(|error| error.within(storage.address(&join(key, name))))?;
    array
        .keys
        .look_for_folders(&array.place, &mut array.description);
    attributes::apply(
        &**storage,
        key,
        &document,
        &attributes.unwrap_or_default(),
        &mut array.description,
    )?;
    Ok(Some(Node::Array(Arc::new(array))))
}

/// The array that `document` describes, which need not be stored. Its attributes are not looked at.
pub(super) fn array_of(place: Place, document: &Value) -> Result<Arc<dyn Array>> {
    Ok(Arc::new(ZarrArray::new(place, document)?))
}

/// One voxel of the value 1.
pub(super) fn one(dtype: Dtype) -> Vec<u8> {
    fill::parse(&1.into(), dtype).expect("every type has a 1")
}

impl ZarrArray {
    fn new(place: Place, document: &Value) -> Result<Self> {
        let Metadata {
            mut description,
            keys,
            codecs,
        } = Metadata::parse(document)?;
        let (shards, codecs) = match Shards::split(&codecs, &mut description)? {
            Some((shards, inner)) => (Some(shards), inner),
            None => (None, codecs),
        };
        description.check_limits()?;
        let chain = Chain::new(
            &codecs,
            &description.grid.cell,
            description.dtype,
            &description.fill,
        )?;
        description.codec = if shards.is_some() {
            format!("sharded({chain})")
        } else {
            chain.to_string()
        };
        description.read_only_reason = chain.read_only_reason();
        Ok(Self {
            place,
            description,
            keys,
            chain,
            shards,
        })
    }

    fn object_key(&self, object: &[u64]) -> String {
        join(self.place.directory(), &self.keys.key(object))
    }
}

impl Array for ZarrArray {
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
        let (storage, directory) = (self.place.storage(), self.place.directory());
        self.keys
            .find(object, |name| storage.version(&join(directory, name)))
    }

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        let storage = self.place.storage().as_ref();
        let at_most = self.chain.stored_limit();
        if let Some(shards) = &self.shards {
            return shards.fetch(storage, &self.object_key(object), chunks, at_most);
        }
        let found = self.keys.find(object, |name| {
            let key = join(self.place.directory(), name);
            let stored = StoredChunks::single(storage, &key, at_most)?;
            Ok(stored.version.is_some().then_some(stored))
        })?;
        Ok(found.unwrap_or_else(|| StoredChunks::absent(1)))
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        listing::objects(
            self,
            self.place.directory(),
            |at| self.object_key(at),
            |path| Some(listing::numbers(path).collect()),
        )
    }

    fn decode(&self, _chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        self.chain.decode(encoded, voxels)
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        Some(self)
    }
}

impl ChunkSink for ZarrArray {
    fn locate_in(&self, storage: &dyn Storage, object: &[u64]) -> Result<Located> {
        let directory = self.place.directory();
        let look = |name: &str| storage.version(&join(directory, name));
        let version = self.keys.find(object, look)?;
        self.keys.settle(storage, directory)?;
        let key = self.object_key(object);
        Ok(Located { key, version })
    }

    fn stored_version(&self, fetched: Option<Version>) -> Option<Version> {
        fetched
    }

    fn needs_old_chunks(&self) -> bool {
        false
    }

    fn encode(&self, _chunk: &[u64], voxels: &[u8], _old: Option<&Bytes>) -> Result<Bytes> {
        Ok(self.chain.encode(voxels)?.into())
    }

    fn assemble(
        &self,
        old: &Located,
        changed: &dyn ChangedChunks,
        out: &mut dyn ObjectWriter,
    ) -> Result<()> {
        let Some(shards) = &self.shards else {
            return write_single(&self.place, old, changed, out);
        };
        let at_most = self.chain.stored_limit();
        shards.assemble(self.place.storage().as_ref(), old, changed, at_most, out)
    }

    fn metadata_edit(&self) -> Result<Option<MetadataEdit>> {
        Ok(None)
    }
}

/// Takes a metadata document, a NUL and the bytes of a chunk.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(data: &[u8]) {
    let (text, chunk) = data.split_at(
        data.iter()
            .position(|byte| *byte == 0)
            .unwrap_or(data.len()),
    );
    let Ok(document) = json::parse(text) else {
        return;
    };
    let Ok(Metadata {
        mut description,
        codecs,
        ..
    }) = Metadata::parse(&document)
    else {
        return;
    };
    let _ = Shards::split(&codecs, &mut description.clone());
    if description.check_limits().is_err() || description.chunk_bytes() > 1 << 20 {
        return;
    }
    super::ome::describe(&document["attributes"], "", "0", &mut description);
    let Ok(chain) = Chain::new(
        &codecs,
        &description.grid.cell,
        description.dtype,
        &description.fill,
    ) else {
        return;
    };
    let mut voxels: Vec<u8> = chunk
        .iter()
        .copied()
        .chain(std::iter::repeat(1))
        .take(description.chunk_bytes())
        .collect();
    let original = voxels.clone();
    let _ = chain.decode(chunk.get(1..).unwrap_or_default(), &mut voxels);
    if chain.read_only_reason().is_none()
        && let Ok(encoded) = chain.encode(&original)
    {
        chain
            .decode(&encoded, &mut voxels)
            .expect("what was encoded decodes");
        assert!(voxels == original);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const SEEDS: [&str; 2] = [
        r#"{"zarr_format":2,"shape":[9,8],"chunks":[4,6],"dtype":">u2","fill_value":3,"order":"F","filters":[{"id":
        "delta","dtype":">u2"},{"id":"shuffle","elementsize":2}],"compressor":{"id":"blosc","clevel":5,"shuffle":1}}"#,
        r#"{"zarr_format":3,"node_type":"array","shape":[9,8],"data_type":"int16","fill_value":1,"chunk_grid":{"name":
        "regular","configuration":{"chunk_shape":[4,6]}},"chunk_key_encoding":{"name":"default"},"codecs":[{"name":
        "transpose","configuration":{"order":[1,0]}},{"name":"sharding_indexed","configuration":{"chunk_shape":[3,2],
        "codecs":[{"name":"bytes"},{"name":"numcodecs.lz4"}],"index_codecs":[{"name":"bytes"}]}}]}"#,
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1500, ..Default::default() })]
        #[test]
        fn mutated_arrays_are_refused_or_round_trip(
            seed in 0..2usize,
            digits in prop::collection::vec((0..40usize, b'0'..=b'9'), 0..4),
            chunk in prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 0..200),
        ) {
            let mut data = SEEDS[seed].as_bytes().to_vec();
            prop_assert!(super::Metadata::parse(&super::json::parse(&data).unwrap()).is_ok());
            for (nth, digit) in digits {
                if let Some(byte) = data.iter_mut().filter(|byte| byte.is_ascii_digit()).nth(nth) {
                    *byte = digit;
                }
            }
            super::fuzz(&[data, vec![0], chunk].concat());
        }
    }
}
