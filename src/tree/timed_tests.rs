//! The rules that take 30 seconds. The tree learns the time from `tick`, so these tests only have
//! to name a moment before or after that.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use serde_json::json;

use super::dataset::Mounted;
use super::{Access, Caller, Ino, Tree};
use crate::error::{Kind, Result};
use crate::format::Source;
use crate::volume::{Engine, Settings, StateDir, WriteBack};

const PLANE_BYTES: usize = 64;
const DISK_BYTES: usize = 64 << 10;
const ROOT: Caller = Caller {
    thread: 0,
    uid: 0,
    gid: 0,
};

/// A writable tree on an empty dataset of four planes.
struct Bench {
    tree: Tree,
    /// Before anything has happened to the tree.
    started: Instant,
    folder: tempfile::TempDir,
}

impl Bench {
    fn new(is_shared: bool) -> Self {
        Self::in_folder(tempfile::tempdir().unwrap(), is_shared)
    }

    fn in_folder(folder: tempfile::TempDir, is_shared: bool) -> Self {
        let store = folder.path().join("store");
        let array = json!({
            "zarr_format": 2, "shape": [4, 8, 8], "chunks": [1, 8, 8], "dtype": "|u1",
            "fill_value": 0, "order": "C", "compressor": null, "filters": null,
        });
        fs::create_dir(&store).unwrap();
        fs::write(store.join(".zarray"), array.to_string()).unwrap();
        let engine = Engine::new(Settings {
            disk_bytes: DISK_BYTES as u64,
            ..Settings::default()
        });
        let state = StateDir::new(Some(&folder.path().join("state"))).unwrap();
        let writeback = WriteBack::new(engine.clone(), state);
        let source = Source::open(store.to_str().unwrap()).unwrap();
        let mounted = Mounted::new(source, engine, true, is_shared, "");
        Self {
            started: Instant::now(),
            tree: Tree::of(mounted, Some(writeback)).unwrap(),
            folder,
        }
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let access = Access {
            truncates: true,
            ..Access::default()
        };
        let handle = self.tree.create(Ino::ROOT, name, access, ROOT)?.1.handle;
        let written = self.tree.write(handle, 0, bytes, Some(ROOT));
        let closed = self.tree.flush(handle, ROOT);
        self.tree.release(handle);
        written.and(closed)
    }

    fn has(&self, path: &str) -> bool {
        self.tree.walk(path).is_ok()
    }

    fn tick_just_before_30_seconds(&self) {
        self.tree.tick(self.started + Duration::from_millis(29_999));
    }

    fn tick_after_30_seconds(&self) {
        self.tree.tick(Instant::now() + Duration::from_secs(30));
    }

    fn kept_bytes(&self) -> Vec<u64> {
        let files = fs::read_dir(self.folder.path().join("state/rejected"));
        let files = files.into_iter().flatten().flatten();
        files.map(|file| file.metadata().unwrap().len()).collect()
    }
}

#[test]
fn rm_hides_a_name_for_30_seconds_only_on_a_shared_mount() {
    for is_shared in [false, true] {
        let bench = Bench::new(is_shared);
        bench.tree.unlink(Ino::ROOT, "z0001.raw", ROOT).unwrap();
        bench.tick_just_before_30_seconds();
        assert!(!bench.has("z0001.raw"));
        bench.tick_after_30_seconds();
        assert_eq!(bench.has("z0001.raw"), is_shared);
    }
}

#[test]
fn a_stray_file_gets_a_note_after_30_seconds_and_takes_it_along() {
    let bench = Bench::new(true);
    bench.write("result.tif", b"work").unwrap();
    bench.write("Thumbs.db", b"litter").unwrap();
    bench.tick_just_before_30_seconds();
    assert!(!bench.has("result.tif.NOT-SAVED.txt"));
    bench.tick_after_30_seconds();
    assert!(bench.has("result.tif.NOT-SAVED.txt") && bench.has(".unsaved/result.tif"));
    assert!(!bench.has("Thumbs.db.NOT-SAVED.txt"));
    assert_eq!(bench.kept_bytes(), [4]);

    bench.tree.unlink(Ino::ROOT, "result.tif", ROOT).unwrap();
    assert!(!bench.has("result.tif.NOT-SAVED.txt"));
    assert!(bench.kept_bytes().is_empty());
    assert!(bench.tree.close().is_empty());
}

#[test]
fn a_stray_file_that_cannot_be_kept_frees_its_room_and_says_so() {
    let bench = Bench::new(false);
    bench.write("large.bin", &[7; DISK_BYTES / 2]).unwrap();
    bench.tick_just_before_30_seconds();
    assert!(bench.has("large.bin"));
    bench.tick_after_30_seconds();
    assert!(!bench.has("large.bin") && bench.kept_bytes().is_empty());
    assert_eq!(bench.tree.space().1, DISK_BYTES as u64);
    let failures = bench.tree.close();
    assert!(matches!(&failures[..], [only] if only.contains("nor could it be kept")));
}

#[test]
fn an_unfinished_save_gets_its_note_only_when_it_is_given_up() {
    let bench = Bench::new(true);
    let ino = bench.tree.walk("z0001.raw").unwrap();
    let access = Access {
        writes: true,
        truncates: true,
        ..Access::default()
    };
    let handle = bench.tree.open(ino, access, ROOT).unwrap().handle;
    let len = PLANE_BYTES as u64;
    bench.tree.truncate(ino, Some(handle), len, ROOT).unwrap();
    bench.tree.flush(handle, ROOT).unwrap();
    bench.tree.release(handle);
    bench.tick_just_before_30_seconds();
    assert!(bench.tree.has_draft(ino) && !bench.has("z0001.raw.NOT-SAVED.txt"));
    bench.tick_after_30_seconds();
    assert!(!bench.tree.has_draft(ino) && bench.has("z0001.raw.NOT-SAVED.txt"));

    bench.write("z0001.raw", &[1; PLANE_BYTES]).unwrap();
    assert!(!bench.has("z0001.raw.NOT-SAVED.txt"));
    assert!(bench.tree.close().is_empty());
}

#[test]
fn the_user_of_a_shared_mount_gets_the_quota_back_with_the_stray_file() {
    let bench = Bench::new(true);
    bench.write("first.bin", &[7; DISK_BYTES / 2]).unwrap();
    let refusal = bench.write("second.bin", &[7; DISK_BYTES / 3]).unwrap_err();
    assert_eq!(refusal.kind(), Kind::NoSpace);
    bench.tick_after_30_seconds();
    bench.write("third.bin", &[7; DISK_BYTES / 2]).unwrap();
}

#[test]
fn a_ledger_of_version_1_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().canonicalize().unwrap().join("store");
    let ledger = include_str!("../../tests/fixtures/reports-v1");
    let ledger = ledger.replace("/data/scan.zarr", store.to_str().unwrap());
    fs::create_dir_all(folder.path().join("state/reports")).unwrap();
    fs::write(folder.path().join("state/reports/a1b2c3"), ledger).unwrap();
    let bench = Bench::in_folder(folder, false);
    let refusals = bench.tree.status().refusals;
    assert!(matches!(&refusals[..], [only] if only.path == "z0002.raw" && only.uid == 1000));
    assert!(bench.tree.close().is_empty());
}

#[test]
fn a_release_that_panics_is_not_waited_for_without_end() {
    let bench = Bench::new(false);
    let ino = bench.tree.walk("z0001.raw").unwrap();
    let access = Access {
        writes: true,
        ..Access::default()
    };
    bench.tree.open(ino, access, ROOT).unwrap();
    let release = || (bench.tree.saves.writers).while_leaving(ino, || panic!("on purpose"));
    assert!(catch_unwind(AssertUnwindSafe(release)).is_err());
    let refusal = bench
        .write("volume.raw", &[1; 4 * PLANE_BYTES])
        .unwrap_err();
    assert_eq!(refusal.kind(), Kind::Busy);
}

#[test]
fn a_blank_save_leaves_the_journal_while_it_is_open_again() {
    let bench = Bench::new(false);
    let (tree, len) = (&bench.tree, PLANE_BYTES as u64);
    let ino = tree.walk("z0001.raw").unwrap();
    let open = |truncates| {
        let access = Access {
            writes: true,
            truncates,
            ..Access::default()
        };
        tree.open(ino, access, ROOT).unwrap().handle
    };
    let close = |handle| {
        tree.flush(handle, ROOT).unwrap();
        tree.release(handle);
    };
    let first = open(true);
    tree.truncate(ino, Some(first), len, ROOT).unwrap();
    close(first);
    assert_eq!(tree.status().pending_bytes, len);
    let second = open(false);
    assert_eq!(tree.status().pending_bytes, 0);
    close(second);
    assert_eq!(tree.status().pending_bytes, len);
}
