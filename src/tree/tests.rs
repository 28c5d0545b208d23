//! The promises of the file operations, checked on a tree with no kernel. This file is the bench:
//! a small store in each writable format, and a daemon on it that can be killed.

mod crash;
mod disk;
mod model;
mod recovery;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Access, Caller, HandleId, Tree};
use crate::error::Result;
use crate::format::{Node, Source};
use crate::index::{Region, Selection};
use crate::volume::{Engine, Held, Patch, Settings, StateDir, Volume, WriteBack};

/// No axis is a multiple of its chunks.
const SHAPE: [u64; 3] = [5, 3, 7];
const PLANE: usize = 21;
const VOXELS: usize = 5 * PLANE;
const DATASET: &str = "store/color/1";
const CALLER: Caller = Caller {
    thread: 0,
    uid: 0,
    gid: 0,
};

#[derive(Clone, Copy, Debug)]
enum Format {
    Zarr2,
    Zarr3,
    Zarr3Sharded,
    N5,
    WkwRaw,
    WkwLz4,
    Precomputed,
    PrecomputedSharded,
    Hub,
}

/// One test for each format, which calls `$check` with it.
macro_rules! for_each_format {
    ($check:ident) => {
        for_each_format!($check: zarr2 Zarr2, zarr3 Zarr3, zarr3_sharded Zarr3Sharded, n5 N5, wkw_raw WkwRaw,
            wkw_lz4 WkwLz4, precomputed Precomputed, precomputed_sharded PrecomputedSharded, hub Hub);
    };
    ($check:ident: $($name:ident $format:ident),+) => {
        mod $check {
            $(#[test]
            fn $name() {
                super::$check(super::Format::$format);
            })+
        }
    };
}
use for_each_format;

impl Format {
    /// The files of an empty uint16 dataset, by their paths from its directory.
    fn metadata(self) -> Vec<(&'static str, Vec<u8>)> {
        let document = |path, value: Value| vec![(path, value.to_string().into_bytes())];
        let zarr3 = |chunk: [u64; 3], codecs: Value| {
            let grid = json!({"name": "regular", "configuration": {"chunk_shape": chunk}});
            let array = json!({"zarr_format": 3, "node_type": "array", "shape": SHAPE, "data_type": "uint16",
                "fill_value": 0, "chunk_grid": grid, "chunk_key_encoding": {"name": "default"}, "codecs": codecs});
            document("zarr.json", array)
        };
        let bytes = json!({"name": "bytes", "configuration": {"endian": "little"}});
        let wkw = |block_type: u8| {
            let layer = json!({"name": "color", "dataFormat": "wkw", "elementClass": "uint16", "mags": [{"mag": 1}],
                "boundingBox": {"topLeft": [1, 0, 2], "width": 7, "height": 3, "depth": 5}});
            let header = [b"WKW\x01\x11", &[block_type, 2, 2][..], &[0; 8]].concat();
            let properties = document(
                "../../datasource-properties.json",
                json!({"dataLayers": [layer]}),
            );
            [properties, vec![("header.wkw", header)]].concat()
        };
        let precomputed = |sharding: Value| {
            let scale = json!({"key": "1", "size": [7, 3, 5], "chunk_sizes": [[4, 4, 2]], "encoding": "raw",
                "resolution": [8, 8, 8], "voxel_offset": [-3, 0, 1], "sharding": sharding});
            document(
                "../info",
                json!({"data_type": "uint16", "num_channels": 1, "scales": [scale]}),
            )
        };
        match self {
            Self::Zarr2 => document(
                ".zarray",
                json!({"zarr_format": 2, "shape": SHAPE, "chunks": [2, 4, 4], "dtype": "<u2", "fill_value": 0,
                    "order": "C", "compressor": {"id": "zstd", "level": 1}, "filters": null}),
            ),
            Self::Zarr3 => zarr3([2, 4, 4], json!([bytes, {"name": "crc32c"}])),
            Self::Zarr3Sharded => zarr3(
                [4, 4, 4],
                json!([{"name": "sharding_indexed", "configuration":
                    {"chunk_shape": [2, 2, 4], "codecs": [bytes], "index_codecs": [bytes, {"name": "crc32c"}]}}]),
            ),
            Self::N5 => document(
                "attributes.json",
                json!({"dimensions": [7, 3, 5], "blockSize": [4, 4, 2], "dataType": "uint16",
                    "compression": {"type": "gzip"}}),
            ),
            Self::WkwRaw => wkw(1),
            Self::WkwLz4 => wkw(2),
            Self::Precomputed => precomputed(Value::Null),
            Self::PrecomputedSharded => {
                precomputed(json!({"@type": "neuroglancer_uint64_sharded_v1",
                "preshift_bits": 0, "minishard_bits": 1, "shard_bits": 1, "hash": "murmurhash3_x86_128"}))
            }
            Self::Hub => document(
                "info.json",
                json!({"shape": SHAPE, "chunk_shape": [2, 4, 4], "dtype": "<u2", "compress": "default"}),
            ),
        }
    }
}

/// A directory with `store` and `state` in it.
struct Bench(tempfile::TempDir);

impl Bench {
    fn new(format: Format) -> Self {
        // In memory, because these tests sync many thousands of times.
        let bench =
            Self(tempfile::tempdir_in(Path::new("/dev/shm").canonicalize().unwrap()).unwrap());
        for directory in [DATASET, "state"] {
            fs::create_dir_all(bench.path(directory)).unwrap();
        }
        for (name, bytes) in format.metadata() {
            fs::write(bench.path(DATASET).join(name), bytes).unwrap();
        }
        bench
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.root().join(relative)
    }

    fn source(&self) -> Source {
        Source::open(self.path(DATASET).to_str().unwrap()).unwrap()
    }

    fn settings(&self) -> Settings {
        let refresh = Some(Duration::from_secs(3600));
        Settings {
            cache_bytes: 1 << 20,
            threads: 1,
            spill_dir: self.root().into(),
            refresh,
            ..Settings::default()
        }
    }

    /// The dataset as another program sees it.
    fn outsider(&self) -> Arc<Volume> {
        match self.source().node("").unwrap() {
            Some(Node::Array(array)) => Engine::new(self.settings()).volume(array),
            Some(Node::Broken(error)) => panic!("{error}"),
            _ => panic!("the dataset is gone"),
        }
    }

    fn stored(&self) -> Vec<u16> {
        let mut bytes = [0; 2 * VOXELS];
        self.outsider()
            .read(&Selection::whole(&SHAPE), &mut bytes)
            .unwrap();
        values_of(&bytes)
    }

    fn write_from_outside(&self, values: impl IntoIterator<Item = (usize, u16)>) {
        let patch = |(voxel, value): (usize, u16)| {
            let region = Region::from_ranges(
                Region::whole(&SHAPE)
                    .nth(voxel as u64)
                    .into_iter()
                    .map(|at| at..at + 1),
            );
            Patch::in_memory(Selection::of_region(&region), bytes_of(&[value]).into())
        };
        self.outsider()
            .store(&values.into_iter().map(patch).collect::<Vec<_>>())
            .unwrap();
    }

    fn writeback(&self, engine: Arc<Engine>) -> Arc<WriteBack> {
        WriteBack::new(engine, StateDir::new(Some(&self.path("state"))).unwrap())
    }

    /// What `slicefs recover` does. Returns the reasons for what was held.
    fn recover(&self, policy: Held) -> Vec<String> {
        let writeback = self.writeback(Engine::new(self.settings()));
        let held = writeback.recover(policy, None).unwrap().held;
        writeback.sync(None).unwrap();
        writeback.close();
        held.iter().map(ToString::to_string).collect()
    }

    fn mount(&self) -> Daemon {
        self.mount_with(self.settings(), Held::Keep)
    }

    fn mount_with(&self, settings: Settings, policy: Held) -> Daemon {
        let engine = Engine::new(settings);
        let writeback = self.writeback(engine.clone());
        let held = writeback
            .recover(policy, None)
            .unwrap()
            .held
            .iter()
            .map(ToString::to_string)
            .collect();
        Daemon {
            tree: Tree::new(self.source(), engine, Some(writeback.clone()), "").unwrap(),
            writeback,
            held,
        }
    }

    fn journals(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("state/journals"))
            .into_iter()
            .flatten();
        entries
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().is_some())
            .collect()
    }
}

/// It publishes only when asked. Dropping it is `kill -9`.
struct Daemon {
    tree: Tree,
    writeback: Arc<WriteBack>,
    held: Vec<String>,
}

const IN_PLACE: Access = Access {
    reads: false,
    writes: true,
    truncates: false,
    appends: false,
};
const SAVE: Access = Access {
    truncates: true,
    ..IN_PLACE
};

impl Daemon {
    fn open(&self, path: &str, access: Access) -> Result<HandleId> {
        Ok(self
            .tree
            .open(self.tree.walk(path)?, access, CALLER)?
            .handle)
    }

    fn create(&self, path: &str) -> Result<HandleId> {
        let (folder, name) = split(path);
        Ok(self
            .tree
            .create(self.tree.walk(folder)?, name, SAVE, CALLER)?
            .1
            .handle)
    }

    fn close(&self, handle: HandleId) -> Result<()> {
        let outcome = self.tree.flush(handle, CALLER);
        self.tree.release(handle);
        outcome
    }

    fn save(&self, path: &str, values: &[u16]) {
        let handle = self.create(path).unwrap();
        self.tree
            .write(handle, 0, &bytes_of(values), Some(CALLER))
            .unwrap();
        self.close(handle).unwrap();
    }

    fn read(&self, path: &str, offset: usize, len: usize) -> Result<Vec<u8>> {
        let (handle, mut bytes) = (self.open(path, Access::default())?, vec![0xEE; len]);
        let outcome = self.tree.read(handle, offset as u64, &mut bytes);
        self.tree.release(handle);
        bytes.truncate(outcome?);
        Ok(bytes)
    }

    fn voxels(&self) -> Vec<u16> {
        values_of(&self.read("volume.raw", 0, 2 * VOXELS).unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.writeback.close();
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn bytes_of(values: &[u16]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

fn values_of(bytes: &[u8]) -> Vec<u16> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|pair| u16::from_le_bytes(*pair))
        .collect()
}

/// The numbers of the voxels that these positions pick, in C order.
fn voxels_at(zs: &[usize], ys: &[usize], xs: &[usize]) -> Vec<usize> {
    zs.iter()
        .flat_map(|z| {
            ys.iter()
                .flat_map(move |y| xs.iter().map(move |x| z * PLANE + y * 7 + x))
        })
        .collect()
}

const ZS: &[usize] = &[0, 1, 2, 3, 4];
const YS: &[usize] = &[0, 1, 2];
const XS: &[usize] = &[0, 1, 2, 3, 4, 5, 6];
