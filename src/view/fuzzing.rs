//! Any text as a path: no name may panic, and no file may reach outside its dataset.

use super::{Entry, View, VoxelFile, Voxels};
use crate::error::Result;
use crate::index::{Axis, Dtype, Position, Selection};

const SHAPE: [u64; 5] = [2, 3, 7, 11, 13];

struct Bounded;

impl Voxels for Bounded {
    fn read(&self, selection: &Selection, out: &mut [u8]) -> Result<()> {
        assert!(selection.fits(&SHAPE), "{selection:?}");
        assert_eq!(out.len() as u64, selection.count() * 2);
        out.fill(1);
        Ok(())
    }

    fn sample_shape(&self, _sample: &[u64]) -> Result<Position> {
        Ok([3, 5, 4, 9][..].into())
    }
}

/// Walks `data` as a path below a small dataset, and uses whatever it names.
pub(crate) fn fuzz(data: &[u8]) {
    let ragged = data.len().is_multiple_of(4).then_some(1);
    let mut view = View::new(
        &SHAPE,
        &Axis::defaults(SHAPE.len()),
        Dtype::U16,
        &[7, 0],
        ragged,
    );
    for name in String::from_utf8_lossy(data).split('/') {
        match view.lookup(name, &Bounded) {
            Ok(Some(Entry::Folder(inner))) => view = inner,
            Ok(Some(Entry::File(file))) => use_file(&file),
            Ok(None) => drop((view.explain_unknown(name), view.explain_typo(name))),
            Ok(Some(Entry::Info)) | Err(_) => {}
        }
    }
    view.info();
    for number in [0, view.listed_count() - 1] {
        let (name, is_folder) = view.listed(number);
        match view.lookup(&name, &Bounded) {
            Ok(Some(Entry::File(file))) => {
                assert!(view.uniform_file_len().is_none_or(|len| len == file.len()));
                use_file(&file);
            }
            Ok(Some(entry)) => assert_eq!(is_folder, matches!(entry, Entry::Folder(_))),
            Ok(None) => panic!("{name} is listed and unknown"),
            // A tile with halos on both sides may be too large for a layout that holds the first.
            Err(error) => assert_eq!(
                error.kind(),
                crate::error::Kind::Unsupported,
                "{name}: {error}"
            ),
        }
    }
}

fn use_file(file: &VoxelFile) {
    let voxels = file.container().voxel_range();
    let len = (voxels.end - voxels.start).min(480);
    if len == 0 {
        return;
    }
    assert!(file.source().fits(&SHAPE) && file.core().count() > 0 && file.needed().count() > 0);
    let mut bytes = vec![0; len as usize];
    for offset in [voxels.start.saturating_sub(3), voxels.end - len] {
        assert!(file.read(offset, &mut bytes, &Bounded).is_ok());
    }
    let store =
        &mut |selection: Selection, stored: &[u8]| Bounded.read(&selection, &mut stored.to_vec());
    drop(file.convert(0..len, &mut &bytes[..], &Bounded, store));
}

#[test]
fn mutated_paths_stay_within_the_dataset() {
    let terms = "tif npy mrc menu xz yz rgb be pad out linear z_1..6by2 y_..by-3 x_-9.. c_1 t_0 x_9nm..40nm y_2vx..9vx \
        [...,None,::-2] [1,:,-1] [None] axes_tzyxc axes_zyx spacing_8nm spacing_8nm spacing_1umx2umx3um as_uint8 \
        as_float32 range_1..90 voxel_3nm voxel_19nm tiles_4 tiles_1x5x20nm halo_2 halo_0x3x9 volume.tif t0001_c0002_z0003.raw";
    let terms: Vec<_> = terms.split(' ').collect();
    let splices = [
        "0",
        "-",
        "..",
        "9223372036854775807",
        "99999",
        "0.0000",
        "e300",
        "_",
        "é",
        "x",
        "by",
    ];
    let mut state = 1u64;
    let mut below = |count: usize| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 33) as usize % count
    };
    for _ in 0..3000 {
        let mut path = (0..=below(9))
            .map(|_| terms[below(terms.len())])
            .collect::<Vec<_>>()
            .join("/")
            .into_bytes();
        for _ in 0..below(4) {
            let digits: Vec<_> = (0..path.len())
                .filter(|&at| at == 0 || path[at].is_ascii_digit())
                .collect();
            let at = digits[below(digits.len())];
            path.splice(at..at, splices[below(splices.len())].bytes());
        }
        let outcome = std::panic::catch_unwind(|| fuzz(&path));
        assert!(outcome.is_ok(), "{}", String::from_utf8_lossy(&path));
    }
}
