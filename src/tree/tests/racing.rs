//! Threads that write through two mounts into the same chunks, while both publish unasked.

use super::*;

fn rounds(bench: &Bench) -> u16 {
    if bench.place == Place::Bucket { 3 } else { 12 }
}

fn value(x: usize, round: u16) -> u16 {
    1000 * x as u16 + round
}

fn plane_at(x: usize, all: Vec<u16>) -> Vec<u16> {
    all.into_iter().skip(x).step_by(XS.len()).collect()
}

/// Saves the plane at `x` again and again. It crosses the chunks of the other planes.
fn keep_saving(bench: &Bench, daemon: &Daemon, x: usize) {
    for round in 1..=rounds(bench) {
        let values = [value(x, round); VOXELS / 7];
        daemon.save(&format!("yz/x{x:04}.raw"), &values);
        if (usize::from(round) + x).is_multiple_of(3) {
            daemon.tree.sync().unwrap();
            assert_eq!(plane_at(x, bench.stored()), values);
        }
        assert_eq!(plane_at(x, daemon.voxels()), values);
    }
}

/// Edits the first plane and takes that back, and later applies what the others have saved so far.
fn keep_discarding_and_applying(bench: &Bench, edits: &Edits, daemon: &Daemon) {
    let original = plane_at(0, original_voxels(&*bench.array(), bench.settings()));
    for round in 1..=rounds(bench) {
        daemon.save("yz/x0000.raw", &[round; VOXELS / 7]);
        daemon.tree.sync().unwrap();
        discard(&bench.array(), &Region::from_ranges([0..5, 0..3, 0..1]));
        assert_eq!(plane_at(0, bench.stored()), original);
        edits.assert_source_is_untouched();
        if round.is_multiple_of(4) {
            edits.apply().unwrap();
        }
    }
    daemon.save("yz/x0000.raw", &[value(0, rounds(bench)); VOXELS / 7]);
}

pub(super) fn racing_mounts_keep_their_voxels(place: Place, format: Format) {
    let bench = Bench::at(place, format);
    let daemons = [2500, 1 << 20].map(|cache_bytes| {
        let settings = Settings {
            cache_bytes,
            threads: 2,
            ..bench.settings()
        };
        let daemon = bench.mount_with(settings, Held::Keep);
        daemon.writeback.start_publishing().unwrap();
        daemon
    });
    std::thread::scope(|scope| {
        for &x in XS {
            let (bench, daemon) = (&bench, &daemons[x % 2]);
            scope.spawn(move || match &bench.edits {
                Some(edits) if x == 0 => keep_discarding_and_applying(bench, edits, daemon),
                _ => keep_saving(bench, daemon, x),
            });
        }
    });
    for daemon in &daemons {
        assert_eq!(daemon.tree.close(), [""; 0]);
    }
    let expected: Vec<u16> = (0..VOXELS)
        .map(|voxel| value(voxel % 7, rounds(&bench)))
        .collect();
    assert_eq!(bench.stored(), expected);
    if let Some(edits) = &bench.edits {
        edits.assert_source_is_untouched();
        edits.apply().unwrap();
        assert_eq!(original_voxels(&*bench.array(), bench.settings()), expected);
    }
}

for_each_format!(racing_mounts_keep_their_voxels);
