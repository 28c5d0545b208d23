//! The public interface, used as another crate would.

use std::error::Error;
use std::fs;

use slicefs::ndarray::{Array3, array, s};
use slicefs::{MountOptions, Selection, Store};
use tempfile::TempDir;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn voxels() -> Array3<u16> {
    Array3::from_shape_fn((5, 6, 7), |(z, y, x)| (100 * z + 10 * y + x) as u16)
}

/// A group with the datasets `broken` and `em/raw`, whose chunks are bare big-endian slices.
fn sample() -> Outcome<(TempDir, Store)> {
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("scan.zarr");
    let metadata = r#"{"zarr_format": 2, "shape": [5, 6, 7], "chunks": [1, 6, 7], "dtype": ">u2",
        "fill_value": 0, "order": "C", "compressor": null, "filters": null}"#;
    let group = r#"{"zarr_format": 2}"#;
    fs::create_dir_all(root.join("em/raw"))?;
    fs::create_dir(root.join("broken"))?;
    for (key, text) in [
        (".zgroup", group),
        ("em/.zgroup", group),
        ("em/raw/.zarray", metadata),
        ("broken/.zarray", "{"),
    ] {
        fs::write(root.join(key), text)?;
    }
    for (z, slice) in voxels().outer_iter().enumerate() {
        let bytes: Vec<u8> = slice.iter().flat_map(|voxel| voxel.to_be_bytes()).collect();
        fs::write(root.join(format!("em/raw/{z}.0.0")), bytes)?;
    }
    Ok((scratch, Store::open(root.to_string_lossy())?))
}

fn message<T>(outcome: slicefs::Result<T>) -> String {
    outcome
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default()
}

#[test]
fn a_store_lists_and_describes_its_datasets() -> Outcome {
    let (scratch, store) = sample()?;
    assert_eq!(store.datasets()?, ["broken", "em/raw"]);
    let raw = store.dataset("em/raw")?;
    assert_eq!(
        (raw.shape(), raw.axes(), raw.dtype()),
        (&[5, 6, 7][..], vec!["z", "y", "x"], "uint16")
    );
    assert!(message(store.dataset("broken")).contains(".zarray"));
    assert!(message(store.dataset("em")).contains("no dataset 'em'"));
    assert!(store.dataset("../scan.zarr/em/raw").is_err());
    assert!(
        message(Store::open(
            scratch.path().join("missing").to_string_lossy()
        ))
        .contains("missing")
    );
    Ok(())
}

#[test]
fn selections_mean_what_they_do_in_numpy() -> Outcome {
    let (_scratch, store) = sample()?;
    let (raw, voxels) = (store.dataset("em/raw")?, voxels());
    assert_eq!(
        raw.read::<u16>(&Selection::all())?,
        voxels.view().into_dyn()
    );
    assert_eq!(
        raw.read::<u16>(&[1..3, 2..99].into_iter().collect())?,
        voxels.slice(s![1..3, 2.., ..]).into_dyn()
    );
    assert_eq!(
        raw.read::<u16>(&"-1, None, 2, 5::-2".parse()?)?,
        array![[425, 423, 421]].into_dyn()
    );
    assert_eq!(raw.read::<u16>(&"1, 2, 3".parse()?)?[[]], 123);
    assert_eq!(raw.read::<u16>(&"..., 3:3".parse()?)?.shape(), [5, 6, 0]);
    assert!(raw.read::<u16>(&"5".parse()?).is_err());
    assert!("1:2:3:4".parse::<Selection>().is_err());
    assert!(message(raw.read::<f32>(&Selection::all())).contains("uint16, not float32"));
    Ok(())
}

#[test]
fn a_write_is_in_the_store_when_it_returns() -> Outcome {
    let (scratch, store) = sample()?;
    let (raw, mut expected) = (store.dataset("em/raw")?, voxels());
    assert_eq!(
        raw.read::<u16>(&Selection::all())?,
        expected.view().into_dyn()
    );
    let values = array![[1u16, 2], [3, 4], [5, 6]];
    raw.write(&"1::-1, 0, :3".parse()?, &values.t())?;
    expected.slice_mut(s![..2;-1, 0, ..3]).assign(&values.t());
    raw.write(&"0, 0, 3:3".parse()?, &values.slice(s![..0, 0]))?;
    assert!(message(raw.write(&"0".parse()?, &values.view())).contains("[3, 2]"));
    assert_eq!(raw.read::<u16>(&Selection::all())?, expected.into_dyn());
    assert_eq!(
        fs::read(scratch.path().join("scan.zarr/em/raw/0.0.0"))?[..8],
        [0, 2, 0, 4, 0, 6, 0, 3]
    );
    Ok(())
}

#[test]
fn datasets_are_shared_between_threads() -> Outcome {
    let (_scratch, store) = sample()?;
    let (raw, expected) = (store.dataset("em/raw")?, voxels() + 1);
    std::thread::scope(|scope| {
        for y in 0..6 {
            let (raw, rows) = (&raw, expected.slice(s![.., y, ..]));
            scope.spawn(move || {
                raw.write(&format!(":, {y}").parse().unwrap(), &rows)
                    .unwrap()
            });
        }
    });
    assert_eq!(raw.read::<u16>(&Selection::all())?, expected.into_dyn());
    Ok(())
}

#[test]
fn a_mount_publishes_on_sync_unmount_and_drop() -> Outcome {
    let (scratch, store) = sample()?;
    let mountpoint = scratch.path().join("mnt");
    fs::create_dir(&mountpoint)?;
    let options = MountOptions::default()
        .state_dir(scratch.path().join("state"))
        .cache_size(1 << 20)
        .view("y_..1");
    let save = |value: u8| fs::write(mountpoint.join("em/raw/z0002.raw"), [value; 14]);
    let stored = || fs::read(scratch.path().join("scan.zarr/em/raw/2.0.0")).map(|bytes| bytes[0]);

    let mount = store.mount(&mountpoint, &options)?;
    assert_eq!(
        fs::read(mountpoint.join("em/raw/z0002.raw"))?[..4],
        [200, 0, 201, 0]
    );
    assert_eq!(
        save(1).map_err(|error| error.kind()),
        Err(std::io::ErrorKind::ReadOnlyFilesystem)
    );
    mount.unmount()?;

    let options = options.writable(true);
    let mount = store.mount(&mountpoint, &options)?;
    save(1)?;
    mount.sync()?;
    assert_eq!(stored()?, 1);
    save(2)?;
    drop(mount);
    assert_eq!(stored()?, 2);

    let mount = store.mount(&mountpoint, &options)?;
    save(3)?;
    fs::write(mountpoint.join("notes.txt"), "no slice")?;
    assert!(message(mount.unmount()).contains("notes.txt"));
    assert_eq!((stored()?, fs::read_dir(&mountpoint)?.count()), (3, 0));
    Ok(())
}
