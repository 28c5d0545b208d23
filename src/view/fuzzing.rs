//! Any text as a path: no name may panic, and no file may reach outside its dataset.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{Dataset, Entry, IdTable, Level, View, VoxelFile, Voxels};
use crate::error::Result;
use crate::index::{Axis, Channel, Dtype, Lattice, Position, Selection};

const SHAPE: [u64; 5] = [2, 3, 7, 11, 13];
const COARSER_SHAPE: [u64; 5] = [2, 3, 3, 6, 6];

/// A dataset of ones, which checks that every read lies within it.
struct Bounded;

impl Voxels for Bounded {
    fn read(&self, selection: &Selection, out: &mut [u8]) -> Result<()> {
        self.read_level(0, selection, out)
    }

    fn read_level(&self, level: usize, selection: &Selection, out: &mut [u8]) -> Result<()> {
        assert!(
            selection.fits(&[SHAPE, COARSER_SHAPE][level]),
            "{selection:?}"
        );
        assert_eq!(out.len() as u64, selection.count() * 2);
        out.fill(1);
        Ok(())
    }

    fn sample_shape(&self, _sample: &[u64]) -> Result<Position> {
        Ok([3, 5, 4, 9][..].into())
    }

    fn coarser_levels(&self) -> Result<Vec<Level>> {
        Ok(vec![Level {
            number: 1,
            shape: COARSER_SHAPE[..].into(),
            axes: Axis::defaults(SHAPE.len()),
        }])
    }

    fn id_table(&self, _name: &str) -> Result<Arc<dyn IdTable>> {
        Ok(Arc::new(SameNumbers))
    }
}

/// Gives each id as its own number.
struct SameNumbers;

impl IdTable for SameNumbers {
    fn numbers_of(&self, ids: &[i128]) -> Result<Vec<u16>> {
        Ok(ids.iter().map(|&id| id as u16).collect())
    }

    fn ids_of(&self, numbers: &[u16], _new: Option<RangeInclusive<i128>>) -> Result<Vec<i128>> {
        Ok(numbers.iter().map(|&number| number.into()).collect())
    }

    fn pairs(&self) -> Result<Vec<(u16, i128)>> {
        Ok(Vec::new())
    }

    fn was_scanned(&self, _voxels: &Lattice) -> bool {
        false
    }

    fn note_scanned(&self, _voxels: &Lattice) {}
}

/// Walks `data` as a path below a small dataset, and uses whatever it names.
pub(crate) fn fuzz(data: &[u8]) {
    let ragged = data.len().is_multiple_of(4).then_some(1);
    let channel = Channel {
        name: Some("<one>".into()),
        color: Some([0, 255, 0]),
        range: Some([0.0, 9.0]),
    };
    let mut view = View::new(Dataset {
        shape: SHAPE[..].into(),
        axes: Axis::defaults(SHAPE.len()),
        dtype: Dtype::U16,
        fill: vec![7, 0],
        chunk: [1, 2, 4, 6, 8][..].into(),
        channels: vec![channel; SHAPE[1] as usize],
        sample_rank: ragged,
    });
    for name in String::from_utf8_lossy(data).split('/') {
        match view.lookup(name, &Bounded) {
            Ok(Some(Entry::Folder(inner))) => view = inner,
            Ok(Some(Entry::File(file))) => use_file(&file),
            Ok(None) => {
                view.explain_unknown(name);
                view.explain_typo(name);
                view.usual_spelling(name);
            }
            Ok(Some(Entry::Info | Entry::Text(_))) | Err(_) => {}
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
    let len = file.voxel_bytes().min(480);
    if len == 0 {
        return;
    }
    assert!(file.source().fits(&SHAPE) && file.core().count() > 0 && file.needed().count() > 0);
    let mut bytes = vec![0; len as usize];
    let first_voxel = file.plain_range().map_or(0, |voxels| voxels.start);
    for offset in [0, first_voxel.saturating_sub(3), file.len() - len] {
        assert!(file.read(offset, &mut bytes, &Bounded).is_ok());
    }
    let store =
        &mut |selection: Selection, stored: &[u8]| Bounded.read(&selection, &mut stored.to_vec());
    // A refusal is as good an outcome as any other here.
    let _ = file.convert(0..len, &mut &bytes[..], &Bounded, store);
}

#[test]
fn mutated_paths_stay_within_the_dataset() {
    let terms = "tif npy mrc ome ome png stats ids ids_5 volume.ome.tif volume.nii.gz \
        [..2,1..end] menu xz yz rgb be pad out linear z_1..6by2 y_..by-3 x_-9.. c_1 t_0 \
        x_9nm..40nm y_2vx..9vx [...,None,::-2] [1,:,-1] [None] axes_tzyxc axes_zyx \
        spacing_8nm spacing_8nm spacing_1umx2umx3um as_uint8 as_float32 range_1..90 \
        voxel_3nm voxel_19nm tiles_4 tiles_1x5x20nm halo_2 halo_0x3x9 volume.tif \
        t0001_c0002_z0003.raw";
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
