//! The promises of the file operations, checked on trees with no kernel.
//!
//! | Module | What it tests |
//! |---|---|
//! | `model` | One mount against a plain array, under random operations and failing disks |
//! | `racing` | Threads that write through two mounts into the same chunks |
//! | `mounts` | Several mounts, with links, growth, recreation, crashes and `downsample` |
//! | `crash` | A crash or power loss after every step of one script |
//! | `recovery` | Journals that are torn, damaged, overtaken or old |
//!
//! The other modules are their tools.

mod bench;
mod crash;
mod daemon;
mod dice;
mod disk;
mod edits;
mod image;
mod model;
mod mounts;
mod place;
mod racing;
mod recovery;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Access, Caller, HandleId, Tree};
use crate::error::Result;
use crate::format::{Array, Node, Source};
use crate::index::{Region, Selection};
use crate::volume::{Engine, Held, Patch, Settings, Tuning};
use bench::{Bench, DATASET, Format, PLANE, VOXELS, XS, YS, ZS, voxels_at};
use daemon::{CALLER, Daemon, IN_PLACE, SAVE, journals, recover};
use dice::{Dice, History, seeds};
use edits::{Edits, discard, original_voxels};
use place::Place;

/// A test for each writable format and for edits, which calls `$check` with it.
macro_rules! for_each_format {
    ($check:ident) => {
        for_each_format!($check:
            zarr2 Local Zarr2,
            zarr3 Local Zarr3,
            zarr3_sharded Local Zarr3Sharded,
            n5 Local N5,
            wkw_raw Local WkwRaw,
            wkw_lz4 Local WkwLz4,
            precomputed Local Precomputed,
            precomputed_sharded Local PrecomputedSharded,
            hub Local Hub,
            edits Edits Zarr3Sharded
        );
    };
    ($check:ident: $($name:ident $place:ident $format:ident),+) => {
        mod $check {
            $(#[test]
            fn $name() {
                super::$check(super::Place::$place, super::Format::$format);
            })+
        }
    };
}
use for_each_format;

#[test]
fn the_promises_hold_in_a_bucket() {
    place::with_bucket("tree::tests::the_promises_hold_in_a_bucket", || {
        model::the_tree_matches_a_plain_array(Place::Bucket, Format::Zarr3Sharded);
        racing::racing_mounts_keep_their_voxels(Place::Bucket, Format::Zarr2);
        mounts::no_write_is_lost_or_goes_over_newer_work(Place::Bucket);
        crash::every_crash_keeps_the_promises(Place::Bucket, Format::Zarr2);
    });
}

/// A directory with an empty `state` in it. It is in memory, because these tests sync many
/// thousands of times.
fn scratch_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir_in(Path::new("/dev/shm").canonicalize().unwrap()).unwrap();
    fs::create_dir(directory.path().join("state")).unwrap();
    directory
}

/// With thresholds so low that the reads of a tiny dataset take every path.
fn small_settings(spill_dir: &Path) -> Settings {
    Settings {
        cache_bytes: 1 << 20,
        threads: 1,
        spill_dir: spill_dir.into(),
        refresh: Some(Duration::from_secs(3600)),
        tuning: Tuning::tiny(),
        ..Settings::default()
    }
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(120));
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn open_array(source: &Source, path: &str) -> Arc<dyn Array> {
    match source.node(path).unwrap() {
        Some(Node::Array(array)) => array,
        Some(Node::Broken(error)) => panic!("{error}"),
        _ => panic!("the dataset is gone"),
    }
}

/// As another program would, with nothing cached.
fn read_all(array: Arc<dyn Array>, settings: Settings) -> Vec<u16> {
    let whole = Selection::whole(array.description().shape());
    let mut bytes = vec![0; 2 * whole.count() as usize];
    let volume = Engine::new(settings).volume(array);
    volume.read(&whole, &mut bytes).unwrap();
    values_of(&bytes)
}

fn bytes_of(values: &[u16]) -> Vec<u8> {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes());
    bytes.collect()
}

fn values_of(bytes: &[u8]) -> Vec<u16> {
    let pairs = bytes.as_chunks().0.iter();
    pairs.map(|pair| u16::from_le_bytes(*pair)).collect()
}
