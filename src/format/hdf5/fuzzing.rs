//! Feeds arbitrary bytes to the HDF5 reader, and to the parser of BigDataViewer's XML.

use std::collections::VecDeque;

use super::spim_data::SpimData;
use super::{PARSER_FAILED, children, open};
use crate::error::Result;
use crate::format::file::file_in_memory;
use crate::format::{Array, Node};
use crate::storage::join;

const NAME: &str = "fuzzed.h5";

/// Every error has to name the file, and none may stand for a panic.
pub(crate) fn fuzz(data: &[u8]) {
    if SpimData::starts(data) {
        SpimData::parse(&String::from_utf8_lossy(data)).ok();
    }
    for outcome in read_everything(data) {
        if let Err(error) = outcome {
            let message = error.to_string();
            assert!(message.contains(NAME), "{message}");
            assert!(!message.contains(PARSER_FAILED), "{message}");
        }
    }
}

/// Walks the groups, and gives an outcome for each dataset and for each failure.
fn read_everything(data: &[u8]) -> Vec<Result<()>> {
    const MAX_NODES: usize = 64;
    let file = file_in_memory(NAME, data);
    let (mut waiting, mut outcomes) = (VecDeque::from([String::new()]), Vec::new());
    for _ in 0..MAX_NODES {
        let Some(path) = waiting.pop_front() else {
            break;
        };
        match open(&file, &path) {
            Ok(Some(Node::Group)) => match children(&file, &path) {
                Ok(names) => waiting.extend(names.iter().map(|name| join(&path, name))),
                Err(error) => outcomes.push(Err(error)),
            },
            Ok(Some(Node::Array(array))) => outcomes.push(read_some_chunks(&*array)),
            Ok(Some(Node::Broken(error))) | Err(error) => outcomes.push(Err(error)),
            Ok(None) => {}
        }
    }
    outcomes
}

fn read_some_chunks(array: &dyn Array) -> Result<()> {
    let description = array.description();
    let cells = description.grid.cells();
    if cells.count() == 0 || description.chunk_bytes() > 1 << 20 {
        return Ok(());
    }
    let mut voxels = vec![0; description.chunk_bytes()];
    for number in [0, cells.count() / 2, cells.count() - 1] {
        let chunk = cells.nth(number);
        let stored = array.fetch(&array.object_of(&chunk), std::slice::from_ref(&chunk))?;
        for encoded in stored.chunks {
            if let Some(encoded) = encoded? {
                let decoded = array.decode(&chunk, &encoded, &mut voxels);
                decoded.map_err(|error| error.within(array.address()))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Each seed with the number of datasets in it.
    const SEEDS: [(&str, usize); 5] = [
        ("earliest.h5", 9),
        ("latest.h5", 9),
        ("virtual.h5", 3),
        ("imaris.h5", 1),
        ("bdv.h5", 1),
    ];

    fn seed(name: &str) -> Vec<u8> {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/seeds/hdf5");
        std::fs::read(format!("{folder}/{name}")).unwrap()
    }

    #[test]
    fn the_seeds_are_read_whole() {
        for (name, datasets) in SEEDS {
            let outcomes: Result<Vec<()>> = read_everything(&seed(name)).into_iter().collect();
            assert_eq!(outcomes.unwrap().len(), datasets, "{name}");
        }
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..Config::default()
        })]

        /// HDF5 files are mostly padding, so the damage is aimed near bytes that are in use.
        #[test]
        fn damage_gives_errors_that_name_the_file(
            (name, _) in prop::sample::select(&SEEDS[..]),
            changes in prop::collection::vec(
                (any::<Index>(), 0..8usize, prop_oneof![any::<u8>(), 0..4u8, Just(255)]),
                1..12,
            ),
        ) {
            let mut data = seed(name);
            let used: Vec<_> = (0..data.len() - 8).filter(|at| data[*at] != 0).collect();
            for (place, offset, byte) in changes {
                data[place.get(&used) + offset] = byte;
            }
            fuzz(&data);
        }
    }
}
