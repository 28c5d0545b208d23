//! A small dataset in each writable format, with a state directory beside it.

use super::place::Folder;
use super::*;

/// No axis is a multiple of its chunks.
const SHAPE: [u64; 3] = [5, 3, 7];
pub(super) const ZS: &[usize] = &[0, 1, 2, 3, 4];
pub(super) const YS: &[usize] = &[0, 1, 2];
pub(super) const XS: &[usize] = &[0, 1, 2, 3, 4, 5, 6];
pub(super) const PLANE: usize = 21;
pub(super) const VOXELS: usize = 5 * PLANE;
pub(super) const DATASET: &str = "store/color/1";

/// What the first three slices of a source of edits hold. Its last objects are absent.
pub(super) const UNDER_EDITS: u16 = 0x0909;

/// The numbers of the voxels that these positions pick, in C order.
pub(super) fn voxels_at(zs: &[usize], ys: &[usize], xs: &[usize]) -> Vec<usize> {
    let mut voxels = Vec::new();
    for z in zs {
        for y in ys {
            voxels.extend(xs.iter().map(|x| z * PLANE + y * XS.len() + x));
        }
    }
    voxels
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Format {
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

/// Files by their paths in the store.
type Files = Vec<(&'static str, Vec<u8>)>;

fn document(path: &'static str, value: Value) -> Files {
    vec![(path, value.to_string().into_bytes())]
}

fn zarr3(chunk: [u64; 3], codecs: Value) -> Files {
    let array = json!({
        "zarr_format": 3, "node_type": "array", "shape": SHAPE, "data_type": "uint16",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default"}, "codecs": codecs, "fill_value": 0
    });
    document("color/1/zarr.json", array)
}

fn wkw(block_type: u8) -> Files {
    let layer = json!({
        "name": "color", "dataFormat": "wkw", "elementClass": "uint16", "mags": [{"mag": 1}],
        "boundingBox": {"topLeft": [1, 0, 2], "width": 7, "height": 3, "depth": 5}
    });
    let header = [b"WKW\x01\x11", &[block_type, 2, 2][..], &[0; 8]].concat();
    let mut files = document("datasource-properties.json", json!({"dataLayers": [layer]}));
    files.push(("color/1/header.wkw", header));
    files
}

fn precomputed(sharding: Value) -> Files {
    let scale = json!({
        "key": "1", "size": [7, 3, 5], "chunk_sizes": [[4, 4, 2]], "encoding": "raw",
        "resolution": [8, 8, 8], "voxel_offset": [-3, 0, 1], "sharding": sharding
    });
    let info = json!({"data_type": "uint16", "num_channels": 1, "scales": [scale]});
    document("color/info", info)
}

impl Format {
    /// Of an empty uint16 dataset.
    fn files(self) -> Files {
        let bytes = json!({"name": "bytes", "configuration": {"endian": "little"}});
        let checked = json!([bytes, {"name": "crc32c"}]);
        match self {
            Self::Zarr2 => document(
                "color/1/.zarray",
                json!({
                    "zarr_format": 2, "shape": SHAPE, "chunks": [2, 4, 4], "dtype": "<u2",
                    "compressor": {"id": "zstd", "level": 1}, "filters": null,
                    "fill_value": 0, "order": "C"
                }),
            ),
            Self::Zarr3 => zarr3([2, 4, 4], checked),
            Self::Zarr3Sharded => zarr3(
                [4, 4, 4],
                json!([{"name": "sharding_indexed", "configuration": {
                    "chunk_shape": [2, 2, 4], "codecs": [bytes], "index_codecs": checked
                }}]),
            ),
            Self::N5 => document(
                "color/1/attributes.json",
                json!({
                    "dimensions": [7, 3, 5], "blockSize": [4, 4, 2], "dataType": "uint16",
                    "compression": {"type": "gzip"}
                }),
            ),
            Self::WkwRaw => wkw(1),
            Self::WkwLz4 => wkw(2),
            Self::Precomputed => precomputed(Value::Null),
            Self::PrecomputedSharded => precomputed(json!({
                "@type": "neuroglancer_uint64_sharded_v1", "hash": "murmurhash3_x86_128",
                "preshift_bits": 0, "minishard_bits": 1, "shard_bits": 1
            })),
            Self::Hub => document(
                "color/1/info.json",
                json!({
                    "shape": SHAPE, "chunk_shape": [2, 4, 4], "dtype": "<u2", "compress": "default"
                }),
            ),
        }
    }
}

/// A scratch directory with `store` and `state` in it.
pub(super) struct Bench {
    pub(super) place: Place,
    pub(super) store: Folder,
    pub(super) edits: Option<Edits>,
    scratch: tempfile::TempDir,
}

impl Bench {
    pub(super) fn new(format: Format) -> Self {
        Self::at(Place::Local, format)
    }

    pub(super) fn at(place: Place, format: Format) -> Self {
        let scratch = scratch_directory();
        let store = Folder::new(place, scratch.path(), "store");
        fs::create_dir_all(scratch.path().join(DATASET)).unwrap();
        for (path, bytes) in format.files() {
            store.put(path, &bytes);
        }
        let mut bench = Self {
            place,
            store,
            edits: None,
            scratch,
        };
        if place == Place::Edits {
            bench.write_from_outside((0..3 * PLANE).map(|voxel| (voxel, UNDER_EDITS)));
            bench.edits = Some(Edits::new(
                &bench.path("store/edits"),
                &bench.store,
                "color",
            ));
        }
        bench
    }

    pub(super) fn root(&self) -> &Path {
        self.scratch.path()
    }

    pub(super) fn path(&self, relative: &str) -> PathBuf {
        self.root().join(relative)
    }

    fn source(&self) -> Source {
        let source = Source::open(&format!("{}/color/1", self.store.address)).unwrap();
        match &self.edits {
            Some(edits) => source.with_edits(&edits.address).unwrap(),
            None => source,
        }
    }

    pub(super) fn array(&self) -> Arc<dyn Array> {
        open_array(&self.source(), "")
    }

    pub(super) fn settings(&self) -> Settings {
        small_settings(self.root())
    }

    pub(super) fn stored(&self) -> Vec<u16> {
        read_all(self.array(), self.settings())
    }

    /// Each voxel is given by its number.
    pub(super) fn write_from_outside(&self, values: impl IntoIterator<Item = (usize, u16)>) {
        let mut patches = Vec::new();
        for (voxel, value) in values {
            let position = Region::whole(&SHAPE).nth(voxel as u64);
            let region = Region::from_ranges(position.into_iter().map(|at| at..at + 1));
            let selection = Selection::of_region(&region);
            patches.push(Patch::in_memory(selection, bytes_of(&[value]).into()));
        }
        let volume = Engine::new(self.settings()).volume(self.array());
        volume.store(&patches).unwrap();
    }

    pub(super) fn recover(&self, policy: Held) -> Vec<String> {
        recover(self.root(), self.settings(), policy).unwrap()
    }

    pub(super) fn mount(&self) -> Daemon {
        self.mount_with(self.settings(), Held::Keep)
    }

    pub(super) fn mount_with(&self, settings: Settings, policy: Held) -> Daemon {
        Daemon::start(self.source(), self.root(), Engine::new(settings), policy)
    }

    pub(super) fn journals(&self) -> Vec<PathBuf> {
        journals(self.root())
    }
}
