//! A small OME-Zarr pyramid that can be grown and made anew, in a folder of stores.

use bytes::Bytes;

use super::place::Folder;
use super::*;
use crate::ingest::{Downsample, Method, Resources, downsample};
use crate::volume::marks;

const FIRST_DEPTH: usize = 4;
const LARGEST_DEPTH: usize = 8;
const HEIGHT: usize = 4;
const WIDTH: usize = 6;
pub(super) const PLANE: usize = HEIGHT * WIDTH;
/// A chunk has whole columns.
const CHUNK_DEPTH: usize = 2;
const CHUNK_WIDTH: usize = 4;

/// A number for the chunk that a voxel lies in. Voxels are numbered in C order.
pub(super) fn chunk_of(voxel: usize) -> usize {
    voxel / PLANE / CHUNK_DEPTH * WIDTH + voxel % WIDTH / CHUNK_WIDTH
}

pub(super) fn voxels_in(region: &Region) -> Vec<usize> {
    let number = |at: &[u64]| at[0] as usize * PLANE + at[1] as usize * WIDTH + at[2] as usize;
    region.positions().map(|at| number(&at)).collect()
}

pub(super) struct Image {
    directory: tempfile::TempDir,
    place: Place,
    /// The folder of stores.
    data: Folder,
    pub(super) edits: Option<Edits>,
    depth: usize,
    /// How often it has been made. `None` if it has no creation id, as when others make it.
    creations: Option<u64>,
}

impl Image {
    pub(super) fn new(place: Place, seed: u64) -> Self {
        let directory = scratch_directory();
        let data = Folder::new(place, directory.path(), "data");
        // In a bucket, nothing else tells an image from an equal one that was made a moment before.
        let has_id = place == Place::Bucket || seed.is_multiple_of(2);
        let mut image = Self {
            directory,
            place,
            data,
            edits: None,
            depth: FIRST_DEPTH,
            creations: has_id.then_some(0),
        };
        fs::create_dir(image.root().join("other")).unwrap();
        fs::write(image.root().join("other/.zgroup"), r#"{"zarr_format": 2}"#).unwrap();
        std::os::unix::fs::symlink("scan.zarr", image.root().join("data/latest")).unwrap();
        image.recreate();
        if place == Place::Edits {
            image.edits = Some(Edits::new(
                &image.root().join("edits"),
                &image.data,
                "scan.zarr",
            ));
        }
        image
    }

    pub(super) fn root(&self) -> &Path {
        self.directory.path()
    }

    pub(super) fn settings(&self) -> Settings {
        Settings {
            refresh: Some(Duration::ZERO),
            ..small_settings(self.root())
        }
    }

    pub(super) fn source(&self) -> Source {
        let source = Source::open(&self.data.address).unwrap();
        match &self.edits {
            Some(edits) => source.with_edits(&edits.address).unwrap(),
            None => source,
        }
    }

    pub(super) fn other_store(&self) -> Source {
        Source::open(self.root().join("other").to_str().unwrap()).unwrap()
    }

    /// By which the image can be reached in [`Self::source`].
    pub(super) fn names(&self) -> &[&str] {
        match self.place {
            Place::Bucket => &["scan.zarr"],
            _ => &["scan.zarr", "latest"],
        }
    }

    pub(super) fn any_box(&self, dice: &mut Dice) -> Region {
        let ranges = [self.depth, HEIGHT, WIDTH].map(|len| dice.range(0..len));
        Region::from_ranges(ranges.map(|range| range.start as u64..range.end as u64))
    }

    fn put(&self, name: &str, document: Value) {
        let path = format!("scan.zarr/{name}");
        self.data.put(&path, document.to_string().as_bytes());
    }

    fn put_shape(&self) {
        let array = json!({
            "zarr_format": 2, "shape": [self.depth, HEIGHT, WIDTH], "dtype": "<u2", "order": "C",
            "chunks": [CHUNK_DEPTH, HEIGHT, CHUNK_WIDTH], "dimension_separator": "/",
            "fill_value": 0, "compressor": null, "filters": null
        });
        self.put("0/.zarray", array);
    }

    /// Deletes it, and makes an empty one with the first shape.
    pub(super) fn recreate(&mut self) {
        self.data.delete("scan.zarr");
        let axes = ["z", "y", "x"].map(|name| json!({"name": name, "type": "space"}));
        let scale = json!({"type": "scale", "scale": [1, 1, 1]});
        let finest = json!({"path": "0", "coordinateTransformations": [scale]});
        let image = json!({"version": "0.4", "axes": axes, "datasets": [finest]});
        self.put(".zgroup", json!({"zarr_format": 2}));
        self.put(".zattrs", json!({"multiscales": [image]}));
        if let Some(count) = self.creations {
            self.creations = Some(count + 1);
            self.put(
                "0/.slicefs/creation.json",
                json!({"version": 1, "id": count.to_string()}),
            );
        }
        self.depth = FIRST_DEPTH;
        self.put_shape();
        self.downsample(false).unwrap();
    }

    /// Adds empty slices as `import --append` would, and gives the new depth.
    pub(super) fn grow(&mut self, slices: usize) -> usize {
        marks::mark_coarser_levels(&*self.array()).unwrap();
        self.depth = LARGEST_DEPTH.min(self.depth + slices);
        self.put_shape();
        self.depth
    }

    pub(super) fn array(&self) -> Arc<dyn Array> {
        open_array(&self.source(), "scan.zarr/0")
    }

    pub(super) fn finest(&self) -> Vec<u16> {
        read_all(self.array(), self.settings())
    }

    pub(super) fn write(&self, region: &Region, value: u16) {
        let voxels = Bytes::from(bytes_of(&vec![value; region.count() as usize]));
        let patch = Patch::in_memory(Selection::of_region(region), voxels);
        let volume = Engine::new(self.settings()).volume(self.array());
        volume.write(&[patch]).unwrap();
    }

    pub(super) fn downsample(&self, only_stale: bool) -> Result<()> {
        match &self.edits {
            Some(edits) => self.downsample_in(&edits.address, only_stale),
            None => self.downsample_in(&self.data.address, only_stale),
        }
    }

    /// Applies the edits, and refreshes the levels of their source.
    pub(super) fn apply(&self) -> Result<()> {
        let edits = self.edits.as_ref().unwrap();
        edits.apply()?;
        edits.allow(|| self.downsample_in(&self.data.address, true))
    }

    fn downsample_in(&self, folder: &str, only_stale: bool) -> Result<()> {
        let options = Downsample {
            dest: format!("{folder}/scan.zarr"),
            method: (!only_stale).then_some(Method::Max),
            stale: only_stale,
            ..Downsample::default()
        };
        let resources = Resources::new(Some(1 << 20), Some(self.root().into()));
        downsample(&options, &resources, &mut |_| Ok(()))
    }

    fn coarser_levels(&self) -> Vec<Arc<dyn Array>> {
        let finest = self.array();
        let count = finest.description().pyramid.as_ref().unwrap().levels.len();
        assert!(count > 1);
        (1..count)
            .map(|number| finest.open_level(number).unwrap())
            .collect()
    }

    pub(super) fn is_stale(&self) -> bool {
        let mut levels = self.coarser_levels().into_iter();
        levels.any(|level| marks::is_stale(&*level).unwrap())
    }

    /// Each level that does not count as stale must have the largest value of each block.
    pub(super) fn check_levels(&self, finest: &[u16]) {
        let whole = Region::whole(&[self.depth as u64, HEIGHT as u64, WIDTH as u64]);
        for level in self.coarser_levels() {
            let mut with_original = [&level].into_iter().chain(level.original());
            if with_original.any(|each| marks::is_stale(&**each).unwrap()) {
                continue;
            }
            let about = level.description();
            let cells = Region::whole(about.shape());
            let mut expected = vec![0; cells.count() as usize];
            for (mut at, value) in whole.positions().zip(finest) {
                for (at, axis) in at.iter_mut().zip(&about.axes) {
                    *at /= axis.scale.as_ref().unwrap().step as u64;
                }
                let largest = &mut expected[cells.number_of(&at) as usize];
                *largest = (*largest).max(*value);
            }
            let found = read_all(level.clone(), self.settings());
            assert_eq!(
                found,
                expected,
                "{} is wrong, and not stale",
                level.address()
            );
        }
    }
}
