//! What recovery makes of journals that are torn, damaged, overtaken or old.

use super::disk::Faults;
use super::*;
use crate::disk::Step;

const NONE: [&str; 0] = [];

fn planes(values: [u16; 5]) -> Vec<u16> {
    values.iter().flat_map(|value| [*value; PLANE]).collect()
}

/// A daemon was killed after saving slice 0 as ones and slice 4 as twos. Also gives its log's path.
fn killed() -> (Bench, PathBuf) {
    let bench = Bench::new(Format::Zarr2);
    let daemon = bench.mount();
    daemon.save("z0000.raw", &[1; PLANE]);
    daemon.save("z0004.raw", &[2; PLANE]);
    let log = bench.journals()[0].join("log");
    (bench, log)
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[track_caller]
fn assert_held(held: Vec<String>, reasons: &[&str]) {
    assert_eq!(held.len(), reasons.len(), "{held:?}");
    assert!(
        held.iter()
            .zip(reasons)
            .all(|(held, reason)| held.contains(reason)),
        "{held:?}"
    );
}

#[track_caller]
fn assert_ends_as(bench: &Bench, policy: Held, reasons: &[&str], expected: &[u16]) {
    assert_held(bench.recover(policy), reasons);
    assert_eq!(bench.stored(), expected);
    assert!(bench.journals().is_empty());
}

#[test]
fn a_torn_tail_is_dropped() {
    for zeros in [0, 4096] {
        let (bench, log) = killed();
        edit(&log, |bytes| {
            drop(bytes.splice(bytes.len() - 30.., vec![0; zeros]))
        });
        assert_ends_as(&bench, Held::Keep, &NONE, &planes([1, 0, 0, 0, 0]));
    }
}

#[test]
fn damage_in_the_middle_is_reported_and_the_journal_kept() {
    for (policy, reasons, last) in [(Held::Apply, &NONE[..], 2), (Held::Discard, &["line 3"], 0)] {
        let (bench, log) = killed();
        let text = fs::read_to_string(&log).unwrap().replace("z0000", "z0900");
        fs::write(&log, &text).unwrap();
        for _ in 0..2 {
            assert_held(bench.recover(Held::Keep), &["log is damaged at line 3"]);
            assert_eq!(
                (fs::read_to_string(&log).unwrap(), bench.stored()),
                (text.clone(), planes([0; 5]))
            );
        }
        assert_ends_as(&bench, policy, reasons, &planes([0, 0, 0, 0, last]));
    }
}

#[test]
fn damaged_voxels_are_never_published() {
    let (bench, log) = killed();
    edit(&log.with_file_name("0.data"), |bytes| bytes[9] ^= 4);
    for policy in [Held::Keep, Held::Apply] {
        assert_held(bench.recover(policy), &["z0000.raw: its voxels in"]);
    }
    assert_ends_as(
        &bench,
        Held::Discard,
        &["damaged"],
        &planes([0, 0, 0, 0, 2]),
    );
}

#[test]
fn the_journal_of_a_newer_version_is_left_alone() {
    let (bench, log) = killed();
    edit(&log, |bytes| bytes["slicefs journal ".len()] = b'3');
    for policy in [Held::Keep, Held::Apply, Held::Discard] {
        assert_held(bench.recover(policy), &["a newer slicefs"]);
        assert_eq!(fs::read_dir(log.parent().unwrap()).unwrap().count(), 3);
    }
}

#[test]
fn the_journal_of_a_live_mount_is_left_alone() {
    let bench = Bench::new(Format::Zarr2);
    let daemon = bench.mount();
    daemon.save("z0000.raw", &[1; PLANE]);
    assert_held(bench.recover(Held::Discard), &NONE);
    assert_eq!(
        (bench.stored(), daemon.voxels()),
        (planes([0; 5]), planes([1, 0, 0, 0, 0]))
    );
}

#[test]
fn only_the_objects_that_someone_changed_are_held() {
    for policy in [Held::Apply, Held::Discard] {
        let bench = Bench::new(Format::Zarr2);
        bench.mount().save("z0000.raw", &[1; PLANE]);
        bench.write_from_outside([(0, 9)]);
        let mut safe = planes([0; 5]);
        safe[0] = 9;
        for voxel in voxels_at(&[0], YS, &XS[4..]) {
            safe[voxel] = 1;
        }
        for _ in 0..2 {
            assert_held(
                bench.recover(Held::Keep),
                &["z0000.raw: someone else changed"],
            );
            assert_eq!(bench.stored(), safe);
        }
        match policy {
            Held::Apply => assert_ends_as(&bench, policy, &NONE, &planes([1, 0, 0, 0, 0])),
            _ => assert_ends_as(&bench, policy, &["0.0.0"], &safe),
        }
    }
}

#[test]
fn a_mount_leaves_held_writes_for_recover_to_decide() {
    let (bench, _) = killed();
    bench.write_from_outside([(0, 9)]);
    let daemon = bench.mount();
    assert_held(daemon.held.clone(), &["z0000.raw"]);
    assert_eq!((daemon.voxels()[0], daemon.voxels()[VOXELS - 1]), (9, 2));
    daemon.tree.sync().unwrap();
    assert_ends_as(&bench, Held::Apply, &NONE, &planes([1, 0, 0, 0, 2]));
}

#[test]
fn changed_metadata_holds_writes_and_changed_attributes_do_not() {
    let (bench, _) = killed();
    let metadata = bench.path(DATASET).join(".zarray");
    let text = fs::read_to_string(&metadata).unwrap();
    fs::write(&metadata, text.replace("<u2", "<i2")).unwrap();
    assert_held(bench.recover(Held::Apply), &["changed after this write"; 2]);
    fs::write(&metadata, text.replace("[2,4,4]", "[3,2,2]")).unwrap();
    assert_held(bench.recover(Held::Keep), &["changed after this write"; 2]);
    assert_ends_as(&bench, Held::Apply, &NONE, &planes([1, 0, 0, 0, 2]));

    let (bench, _) = killed();
    fs::write(bench.path(DATASET).join(".zattrs"), r#"{"note": 1}"#).unwrap();
    assert_ends_as(&bench, Held::Keep, &NONE, &planes([1, 0, 0, 0, 2]));
}

#[test]
fn writes_wait_for_a_store_that_is_away() {
    let (bench, _) = killed();
    fs::rename(bench.path("store"), bench.path("away")).unwrap();
    assert_held(bench.recover(Held::Keep), &["no such store"; 2]);
    assert!(!bench.path("store").exists());
    fs::rename(bench.path("away"), bench.path("store")).unwrap();
    assert_ends_as(&bench, Held::Keep, &NONE, &planes([1, 0, 0, 0, 2]));
}

#[test]
fn an_interrupted_publish_is_not_taken_for_another_writer() {
    // With a mount in between, the interrupted publish and the later write are in two journals.
    for remounts in [false, true] {
        let bench = Bench::new(Format::Zarr2);
        let mut daemon = bench.mount();
        daemon.save("z0000.raw", &[1; PLANE]);
        if remounts {
            drop(daemon);
            daemon = bench.mount();
        }
        let faults = Faults::on(
            bench.root(),
            Some(Box::new(|step, _| step == Step::SyncDirectory)),
        );
        daemon.tree.sync().unwrap_err();
        assert_eq!(bench.stored(), planes([1, 0, 0, 0, 0]));
        daemon.save("z0001.raw", &[2; PLANE]);
        drop((daemon, faults));
        assert_ends_as(&bench, Held::Keep, &NONE, &planes([1, 2, 0, 0, 0]));
    }
}

#[test]
fn an_interrupted_publish_is_remembered_when_its_object_is_written_again() {
    let bench = Bench::new(Format::Zarr2);
    let daemon = bench.mount();
    daemon.save("z0000.raw", &[1; PLANE]);
    let interrupts =
        |step, path: &Path| step == Step::SyncDirectory || path.ends_with("0.0.1.__lock");
    let faults = Faults::on(bench.root(), Some(Box::new(interrupts)));
    daemon.tree.sync().unwrap_err();
    drop(daemon);
    faults.lock().rule = Some(Box::new(|_, path| path.ends_with("0.0.1.__lock")));
    let daemon = bench.mount();
    daemon.save("z0000.raw", &[2; PLANE]);
    daemon.tree.sync().unwrap_err();
    drop((daemon, faults));
    assert_ends_as(&bench, Held::Keep, &NONE, &planes([2, 0, 0, 0, 0]));
}

#[test]
fn a_write_that_cannot_be_read_for_now_is_not_overtaken() {
    let bench = Bench::new(Format::Zarr2);
    let daemon = bench.mount();
    daemon.save("z0000.raw", &[1; PLANE]);
    daemon.save("z0001.raw", &[2; PLANE]);
    drop(daemon);
    let faults = Faults::on(
        bench.root(),
        Some(Box::new(|_, path| path.ends_with("0.data"))),
    );
    assert_held(bench.recover(Held::Keep), &["0.data"; 2]);
    drop(faults);
    assert_ends_as(&bench, Held::Keep, &NONE, &planes([1, 2, 0, 0, 0]));
}

#[test]
fn recovery_needs_no_room_in_the_state_directory() {
    let (bench, log) = killed();
    let _faults = Faults::on(
        bench.root(),
        Some(Box::new(|step, path| {
            step == Step::Write && path.ends_with("log")
        })),
    );
    assert_held(bench.recover(Held::Keep), &NONE);
    assert_eq!(bench.stored(), planes([1, 0, 0, 0, 2]));
    assert!(!log.with_file_name("0.data").exists());
}

#[test]
fn records_that_the_log_could_not_take_are_not_missed() {
    // Room comes either from deleting the published voxels, or only before the next write.
    for writes_again in [false, true] {
        let bench = Bench::new(Format::Zarr2);
        let daemon = bench.mount();
        daemon.save("z0000.raw", &[1; PLANE]);
        let payload = bench.journals()[0].join("0.data");
        let is_full =
            move |_, path: &Path| path.ends_with("log") && (writes_again || payload.exists());
        let faults = Faults::on(bench.root(), Some(Box::new(is_full)));
        daemon.tree.sync().unwrap();
        drop(faults);
        if writes_again {
            daemon.save("z0001.raw", &[2; PLANE]);
        }
        // The daemon dies before it can delete a journal that has drained.
        let faults = Faults::on(
            bench.root(),
            Some(Box::new(|_, path| path.starts_with("state"))),
        );
        drop(daemon);
        drop(faults);
        assert_ends_as(
            &bench,
            Held::Keep,
            &NONE,
            &planes([1, 2 * u16::from(writes_again), 0, 0, 0]),
        );
    }
}

#[test]
fn the_journals_of_several_mounts_are_replayed_in_order() {
    let bench = Bench::new(Format::Zarr3Sharded);
    let daemons = [bench.mount(), bench.mount()];
    for (daemon, z, value) in [(0, 0, 1), (1, 0, 2), (1, 1, 3), (0, 1, 4), (1, 2, 5)] {
        daemons[daemon].save(&format!("z{z:04}.raw"), &[value; PLANE]);
    }
    drop(daemons);
    assert_ends_as(&bench, Held::Keep, &NONE, &planes([2, 4, 5, 0, 0]));
}

#[test]
fn the_version_1_fixture_is_replayed() {
    let bench = Bench::new(Format::Zarr2);
    let (fixture, journal) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/journal/v1"),
        "state/journals/v1.journal",
    );
    fs::create_dir_all(bench.path(journal)).unwrap();
    for entry in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        fs::write(
            bench.path(journal).join(entry.file_name()),
            fs::read(entry.path()).unwrap(),
        )
        .unwrap();
    }
    // Only the store's address is changed.
    let log = bench.path(journal).join("log");
    let text = fs::read_to_string(&log).unwrap();
    let line = text.lines().nth(1).unwrap();
    let record = line[9..].replace("/data/scan.zarr", bench.path(DATASET).to_str().unwrap());
    fs::write(
        &log,
        text.replace(
            line,
            &format!("{:08x} {record}", crc32fast::hash(record.as_bytes())),
        ),
    )
    .unwrap();

    let mut expected = planes([0, 0, 0, 0, 4]);
    // Slice 0 had one of its two objects published, slice 1 was withdrawn, and slice 2 is flipped.
    for voxel in voxels_at(&[0], YS, &XS[4..]) {
        expected[voxel] = 1;
    }
    for (voxel, value) in voxels_at(&[2], &[2, 1, 0], XS).into_iter().zip(300..) {
        expected[voxel] = value;
    }
    assert_ends_as(&bench, Held::Keep, &NONE, &expected);
    assert!(bench.mount().tree.walk("out_blur/z0004.raw").is_ok());
}

#[test]
fn a_panic_while_publishing_is_reported_and_publishing_goes_on() {
    let bench = Bench::new(Format::Zarr2);
    let daemon = bench.mount();
    let panics = |step, path: &Path| {
        assert!(
            step != Step::Write || !path.starts_with("store"),
            "as planned"
        );
        false
    };
    let faults = Faults::on(bench.root(), None);
    daemon.save("z_..2/volume.raw", &[1; 2 * PLANE]);
    faults.lock().rule = Some(Box::new(panics));
    daemon.writeback.start_publishing().unwrap();
    let is_reported = |error: &String| error.contains("a bug in slicefs");
    wait_until(|| daemon.tree.status().errors.iter().any(is_reported));
    faults.lock().rule = None;
    assert_eq!(daemon.voxels(), planes([1, 1, 0, 0, 0]));
    wait_until(|| daemon.tree.status().pending_bytes == 0);
    assert_eq!(bench.stored(), planes([1, 1, 0, 0, 0]));
}

#[test]
fn a_sync_makes_the_withdrawal_of_a_save_durable() {
    let bench = Bench::new(Format::Zarr2);
    let daemon = bench.mount();
    let is_log_synced = |step, path: &Path| step == Step::SyncFile && path.ends_with("log");
    let attempts = Faults::on(bench.root(), Some(Box::new(is_log_synced)));
    let cut = daemon.open("z0000.raw", SAVE).unwrap();
    daemon.write(cut, 0, &bytes_of(&[1; PLANE]));
    daemon.tree.flush(cut, CALLER).unwrap();
    daemon.truncate("z0000.raw", Some(cut), 10);
    daemon.close(cut).unwrap_err();
    assert_eq!(attempts.lock().count, 0);
    daemon.tree.sync().unwrap();
    assert_eq!(attempts.lock().count, 1);
}

#[test]
fn an_edit_that_was_undone_before_it_was_published_does_not_come_back() {
    let bench = Bench::at(Place::Edits, Format::Zarr2);
    let (daemon, mut expected) = (bench.mount(), bench.stored());
    daemon.save("z0000.raw", &[1; PLANE]);
    // Only one of the slice's two chunks is set back, and published.
    let undone = daemon.open("x_..4/z0000.raw", SAVE).unwrap();
    daemon.write(undone, 0, &bytes_of(&[expected[0]; 12]));
    daemon.tree.fsync(undone).unwrap();
    drop(daemon);
    for voxel in voxels_at(&[0], YS, &XS[4..]) {
        expected[voxel] = 1;
    }
    assert_ends_as(&bench, Held::Keep, &NONE, &expected);
}

#[test]
fn a_dead_mounts_edit_does_not_go_over_a_newer_one_that_was_applied() {
    let bench = Bench::at(Place::Edits, Format::Zarr2);
    bench.mount().save("x_..4/z0000.raw", &[1; 12]);
    bench.write_from_outside([(0, 2)]);
    bench.edits.as_ref().unwrap().apply().unwrap();
    let applied = bench.stored();
    assert_ends_as(&bench, Held::Discard, &["someone else changed"], &applied);
}
