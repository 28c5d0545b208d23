//! Threads that write through two mounts into the same chunks, while both publish unasked.

use super::*;

const ROUNDS: u16 = 12;

fn value(x: usize, round: u16) -> u16 {
    1000 * x as u16 + round
}

/// Saves the plane at `x` again and again. It crosses the chunks of the other planes.
fn keep_saving(bench: &Bench, daemon: &Daemon, x: usize) {
    let plane_of = |all: Vec<u16>| -> Vec<u16> { all.into_iter().skip(x).step_by(7).collect() };
    for round in 1..=ROUNDS {
        let values = [value(x, round); VOXELS / 7];
        daemon.save(&format!("yz/x{x:04}.raw"), &values);
        if (usize::from(round) + x).is_multiple_of(3) {
            daemon.tree.sync().unwrap();
            assert_eq!(plane_of(bench.stored()), values);
        }
        assert_eq!(plane_of(daemon.voxels()), values);
    }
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
            scope.spawn(move || keep_saving(bench, daemon, x));
        }
    });
    for daemon in &daemons {
        assert_eq!(daemon.tree.close(), [""; 0]);
    }
    let expected: Vec<u16> = (0..VOXELS).map(|voxel| value(voxel % 7, ROUNDS)).collect();
    assert_eq!(bench.stored(), expected);
}

for_each_format!(racing_mounts_keep_their_voxels);
