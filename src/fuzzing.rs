//! The entry points of `tests/fuzz`, one for each target. Each harness lies beside its parser.

#[cfg(test)]
mod mutation;

/// Makes the entry point of each target, and the test that feeds it mutated seeds.
macro_rules! targets {
    ($($name:ident => $harness:path,)*) => {
        $(
            #[cfg(fuzzing)]
            pub fn $name(data: &[u8]) {
                $harness(data);
            }

            #[cfg(test)]
            #[test]
            fn $name() {
                mutation::run(stringify!($name), $harness);
            }
        )*

        #[cfg(test)]
        const TARGETS: &[&str] = &[$(stringify!($name)),*];
    };
}

targets! {
    buckets => crate::storage::fuzz,
    formats => crate::format::fuzzing::fuzz,
    hdf5 => crate::format::hdf5::fuzzing::fuzz,
    ids => crate::tree::fuzz_id_tables,
    images => crate::image::fuzz,
    journal => crate::volume::fuzz_journal,
    names => crate::view::fuzzing::fuzz,
    remote => crate::storage::fuzz_remote,
    zarr => crate::format::fuzz_zarr,
}

/// No ordinary build compiles `tests/fuzz`, so this is what keeps it in step with the table.
#[test]
fn each_target_has_its_program() {
    let read = |path: &str| std::fs::read_to_string(mutation::folder().join(path)).unwrap();
    let manifest = read("Cargo.toml");
    assert_eq!(manifest.matches("[[bin]]").count(), TARGETS.len());
    for name in TARGETS {
        let path = format!("targets/{name}.rs");
        assert!(manifest.contains(&format!("name = \"{name}\"\npath = \"{path}\"")));
        assert!(read(&path).contains(&format!("slicefs::fuzzing::{name}(data)")));
        assert!(read("README.md").contains(&format!("| `{name}` |")));
    }
}
