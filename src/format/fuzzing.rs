//! Feeds arbitrary metadata and objects to N5, WKW, precomputed and Hub.

use std::io::Cursor;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use super::{Array, ChangedChunks, Node, hub, n5, precomputed, wkw};
use crate::error::{Result, fail};
use crate::index::{Position, Region};
use crate::storage::{Entry, Fetched, Part, Receipt, Replacement, Stat, Storage, Version};

const DOCUMENTS: [&str; 4] = [
    "v/s/attributes.json",
    "v/s/header.wkw",
    "v/info",
    "v/s/info.json",
];
const SEPARATOR: &[u8] = b"\n--\n";

/// One metadata document, and the same bytes under the key of every object.
struct Store {
    document_key: &'static str,
    document: Bytes,
    object: Option<Bytes>,
}

impl Storage for Store {
    fn address(&self, key: &str) -> String {
        key.to_owned()
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        let found = if key == self.document_key {
            Some(&self.document)
        } else {
            self.object.as_ref()
        };
        Ok(found.map(|bytes| {
            let len = bytes.len() as u64;
            let range = if let Part::Range(range) = part {
                range.start.min(len)..range.end.min(len)
            } else {
                0..len
            };
            let stat = Stat {
                version: Version("1".into()),
                len,
                modified: SystemTime::UNIX_EPOCH,
            };
            Fetched {
                bytes: bytes.slice(range.start as usize..range.end as usize),
                stat,
            }
        }))
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        Ok(self
            .get(key, Part::Range(0..0))?
            .map(|fetched| fetched.stat))
    }

    fn list(&self, _directory: &str) -> Result<Vec<Entry>> {
        Ok(Vec::new())
    }

    fn is_directory(&self, _key: &str) -> Result<bool> {
        Ok(true)
    }

    fn replace(&self, key: &str, _replacement: Replacement) -> Result<Version> {
        fail!(ReadOnly, "{key}: formats do not write")
    }

    fn holds(&self, _key: &str, _receipt: &Receipt) -> Result<bool> {
        Ok(false)
    }

    fn delete(&self, key: &str) -> Result<()> {
        fail!(ReadOnly, "{key}: formats do not write")
    }
}

impl ChangedChunks for (Position, Bytes) {
    fn indexes(&self) -> &[Position] {
        std::slice::from_ref(&self.0)
    }

    fn encoded(&self, _number: usize) -> Result<Bytes> {
        Ok(self.1.clone())
    }
}

/// Only datasets that are quick to work on.
fn open(format: usize, document: &[u8], object: Option<&[u8]>) -> Option<Arc<dyn Array>> {
    let (document, object) = (
        Bytes::copy_from_slice(document),
        object.map(Bytes::copy_from_slice),
    );
    let storage: Arc<dyn Storage> = Arc::new(Store {
        document_key: DOCUMENTS[format],
        document,
        object,
    });
    let node = match format {
        0 => n5::open(&storage, "v/s"),
        1 => wkw::open(&storage, "v/s", Some(Region::whole(&[5, 6, 7])))
            .map(|array| array.map(Node::Array)),
        2 => precomputed::open(&storage, "v/s"),
        _ => hub::open(&storage, "v/s"),
    };
    let Ok(Some(Node::Array(array))) = node else {
        return None;
    };
    Some(array).filter(|array| {
        let description = array.description();
        let chunks: u64 = description.chunks_per_object.iter().flatten().product();
        description.chunk_bytes() as u64 * chunks <= 1 << 20
            && (1..=4096).contains(&description.grid.cells().count())
    })
}

fn read_first_chunk(array: &dyn Array) -> Result<Vec<u8>> {
    let chunk = array.description().grid.cells().nth(0);
    let mut voxels = vec![0; array.description().chunk_bytes()];
    if let Some(encoded) = array
        .fetch(&array.object_of(&chunk), std::slice::from_ref(&chunk))?
        .chunks
        .remove(0)?
    {
        array.decode(&chunk, &encoded, &mut voxels)?;
    }
    Ok(voxels)
}

fn object_with_first_chunk(array: &dyn Array, voxels: &[u8]) -> Result<Vec<u8>> {
    let chunk = array.description().grid.cells().nth(0);
    let (old, mut object) = (
        array.sink()?.locate(&array.object_of(&chunk))?,
        Cursor::new(Vec::new()),
    );
    array.sink()?.assemble(
        &old,
        &(chunk.clone(), array.sink()?.encode(&chunk, voxels, None)?),
        &mut object,
    )?;
    Ok(object.into_inner())
}

/// Takes a byte that picks the format, its metadata, [`SEPARATOR`] and an object. Whatever decodes
/// has to survive being written.
pub(crate) fn fuzz(data: &[u8]) {
    let Some((format, rest)) = data.split_first() else {
        return;
    };
    let Some(end) = rest
        .windows(SEPARATOR.len())
        .position(|window| window == SEPARATOR)
    else {
        return;
    };
    let (format, document) = (usize::from(*format) % DOCUMENTS.len(), &rest[..end]);
    let Some(array) = open(format, document, Some(&rest[end + SEPARATOR.len()..])) else {
        return;
    };
    if let Ok(voxels) = read_first_chunk(&*array)
        && let Ok(object) = object_with_first_chunk(&*array, &voxels)
        && let Some(written) = open(format, document, Some(&object))
    {
        let description = array.description();
        let is_whole = description
            .grid
            .region(&description.grid.cells().nth(0))
            .shape()
            == description.grid.cell;
        let read = read_first_chunk(&*written).expect("what was written decodes");
        assert!(read == voxels || !is_whole);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn seeds() -> Vec<Vec<u8>> {
        let n5 = |compression| json!({"dimensions": [9, 5], "blockSize": [8, 4], "dataType": "int16", "compression": compression});
        let hub = |codec| json!({"shape": [3, 4, 5, 3], "chunk_shape": [2, 3, 4, 3], "dtype": "|u1", "compress": codec});
        let precomputed = |dtype, encoding, sharding| {
            json!({"data_type": dtype, "num_channels": 2, "scales": [{"key": "s", "size": [9, 5, 4], "voxel_offset": [-3, 0, 1],
                "chunk_sizes": [[5, 4, 3]], "encoding": encoding, "compressed_segmentation_block_size": [4, 2, 2], "sharding": sharding}]})
        };
        let sharding = json!({"@type": "neuroglancer_uint64_sharded_v1", "preshift_bits": 0, "minishard_bits": 1, "shard_bits": 0, "hash": "murmurhash3_x86_128"});
        let documents = [
            (0, n5(json!({"type": "raw"}))),
            (0, n5(json!({"type": "lz4", "blockSize": 64}))),
            (
                2,
                precomputed("uint64", "compressed_segmentation", json!(null)),
            ),
            (
                2,
                precomputed("uint32", "compressed_segmentation", sharding),
            ),
            (2, precomputed("uint16", "png", json!(null))),
            (3, hub("default")),
            (3, hub("png")),
        ];
        let headers = [1, 2].map(|block_type| {
            (
                1,
                [b"WKW\x01\x11", &[block_type, 2, 4][..], &[0; 8]].concat(),
            )
        });
        let documents = documents
            .into_iter()
            .map(|(format, document)| (format, document.to_string().into_bytes()));
        let seed = |(format, document): (usize, Vec<u8>)| {
            let empty = open(format, &document, None).unwrap();
            let voxels: Vec<u8> = (0..empty.description().chunk_bytes())
                .map(|at| (at / 24 % 5) as u8)
                .collect();
            let object = object_with_first_chunk(&*empty, &voxels).unwrap();
            assert_eq!(
                read_first_chunk(&*open(format, &document, Some(&object)).unwrap()).unwrap(),
                voxels
            );
            [&[format as u8], &document[..], SEPARATOR, &object].concat()
        };
        documents.chain(headers).map(seed).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        #[test]
        fn mutated_stores_never_panic(
            mut data in proptest::sample::select(seeds()),
            edits in proptest::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9', Just(0), Just(255)]), 1..4),
            cut in proptest::option::weighted(0.1, any::<Index>()),
        ) {
            for (place, byte) in edits {
                *place.get_mut(&mut data) = byte;
            }
            data.truncate(cut.map_or(data.len(), |cut| cut.index(data.len())));
            fuzz(&data);
        }
    }
}
