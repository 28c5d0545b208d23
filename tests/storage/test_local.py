"""Local stores: locks on shared file systems, other writers' lock files, permissions and links."""

import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorstore as ts
import zarr
from numpy.testing import assert_array_equal
from support.harness import random_volume, read_volume, run, slicefs, wait_until

OLD, NEW = (random_volume((8, 8, 8), "uint8", seed) for seed in (1, 2))


@pytest.fixture(scope="module")
def network_file_system(tmp_path_factory):
    """`network_file_system(**variables)` gives the environment in which slicefs meets one."""
    library = tmp_path_factory.mktemp("preload") / "network_file_system.so"
    run("cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("network_file_system.c"), "-ldl")
    return lambda **variables: os.environ | {"LD_PRELOAD": str(library)} | variables


def write_store(path):
    """It has one chunk, `0.0.0`, which is its voxels' bytes."""
    zarr.create_array(path, data=OLD, chunks=OLD.shape, compressors=None, zarr_format=2)
    return path


def write_precomputed(path, key):
    """Its one chunk is in the folder that `key` leads to."""
    scale = {"key": key, "size": [8, 8, 8], "chunk_sizes": [[8, 8, 8]], "resolution": [1, 1, 1], "encoding": "raw"}
    path.mkdir(parents=True)
    (path / "info").write_text(
        json.dumps({"type": "image", "data_type": "uint8", "num_channels": 1, "scales": [scale]})
    )
    (path / key).mkdir()
    OLD.tofile(path / key / "0-8_0-8_0-8")


def with_new_slices(*slices):
    voxels = OLD.copy()
    voxels[list(slices)] = NEW[list(slices)]
    return voxels


def test_a_lock_file_that_has_become_the_chunk_is_not_written(network_file_system, mount, tmp_path):
    store = write_store(tmp_path / "a")
    (store / "0.0.0.__lock").write_bytes(with_new_slices(5).tobytes())
    mounted = mount(store, "--rw", env=network_file_system(LOCKS="stale"))
    (mounted / "z0000.raw").write_bytes(NEW[0].tobytes())
    mounted.unmount()
    assert_array_equal(zarr.open_array(store)[:], with_new_slices(0, 5))


def test_a_writer_that_holds_a_lock_file_without_locking_it_is_waited_for(network_file_system, mount, tmp_path):
    store, attempts = write_store(tmp_path / "a"), tmp_path / "attempts"
    attempts.touch()
    mounted = mount(store, "--rw", env=network_file_system(LOCKS_LOG=str(attempts)))
    with ThreadPoolExecutor() as pool, (store / "0.0.0.__lock").open("xb", buffering=0) as lock:
        lock.write(with_new_slices(5).tobytes())
        (mounted / "z0000.raw").write_bytes(NEW[0].tobytes())
        unmounting = pool.submit(mounted.unmount)
        wait_until(lambda: attempts.stat().st_size >= 3, 60)
        assert (store / "0.0.0").read_bytes() == OLD.tobytes()
        os.rename(lock.name, store / "0.0.0")
        unmounting.result()
    assert_array_equal(zarr.open_array(store)[:], with_new_slices(0, 5))


def test_tensorstore_in_lockfile_mode_writes_the_same_chunk(mount, tmp_path):
    store = write_store(tmp_path / "a")
    context = ts.Context({"file_io_locking": {"mode": "lockfile"}})
    rival = ts.open({"driver": "zarr", "kvstore": f"file://{store}/"}, context=context).result()
    mounted = mount(store, "--rw")
    writes = [rival[z].write(NEW[z]) for z in range(1, 8, 2)]
    for z in range(0, 8, 2):
        (mounted / f"z{z:04}.raw").write_bytes(NEW[z].tobytes())
        mounted.sync()
    for write in writes:
        write.result()
    assert_array_equal(zarr.open_array(store)[:], NEW)


def test_without_locks_only_a_single_writer_may_write(network_file_system, tmp_path):
    store = write_store(tmp_path / "a")
    NEW[0].tofile(tmp_path / "slice")
    environment = network_file_system(LOCKS="none")
    assert "SLICEFS_SINGLE_WRITER" in slicefs("run", store, "--rw", "--", "true", env=environment).stderr
    create = ["create", tmp_path / "b", "--shape", "2,3,4", "--dtype", "uint8"]
    assert "has no locks" in slicefs(*create, env=environment, status=1).stderr
    assert "has no locks" in slicefs("doctor", store, "--rw", env=environment, status=1).stdout
    save = ["run", store, "--rw", "--", "cp", tmp_path / "slice", "{}/z0000.raw"]
    assert "Read-only file system" in slicefs(*save, env=environment, status=1).stderr

    (store / "0.0.0.__lock").write_text("left by a crash")
    environment["SLICEFS_SINGLE_WRITER"] = "true"
    assert not slicefs(*save, env=environment).stderr
    assert_array_equal(zarr.open_array(store)[:], with_new_slices(0))
    assert not list(store.glob("*lock"))


def test_links_out_of_the_source_are_not_followed_for_other_users(mount, tmp_path):
    source, private = tmp_path / "source", write_store(tmp_path / "private")
    write_store(source / "own")
    (source / "near").symlink_to("own")
    (source / "far").symlink_to(private)
    (write_store(source / "leaky") / "0.0.0").unlink()
    (source / "leaky/0.0.0").symlink_to(private / "0.0.0")
    write_precomputed(source / "keyed", "../../scale")
    (source / "layers").mkdir()
    box = {"topLeft": [0, 0, 0], "width": 8, "height": 8, "depth": 8}
    layer = {"name": "color", "category": "color", "elementClass": "uint8", "dataFormat": "zarr", "boundingBox": box}
    layer["mags"] = [{"mag": [1, 1, 1], "path": str(private), "axisOrder": {"z": 0, "y": 1, "x": 2}}]
    properties = {"id": {"name": "layers", "team": ""}, "scale": [1, 1, 1], "dataLayers": [layer]}
    (source / "layers/datasource-properties.json").write_text(json.dumps(properties))
    datasets = json.loads(slicefs("info", source, "--json").stdout)["datasets"]
    outside = [dataset["path"] for dataset in datasets if dataset["path"] not in ["own", "near"]]
    assert len(outside) == 4
    for name in outside:
        assert slicefs("cat", source, f"{name}/volume.raw", text=False).stdout == OLD.tobytes()

    mounted = mount(source, "--allow-other")
    assert_array_equal(read_volume(mounted / "near"), OLD)
    for name in outside:
        with pytest.raises(OSError):
            (mounted / name / "volume.raw").read_bytes()
    assert "leads outside the source" in str(mounted.status()["errors"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_shared_store_is_as_closed_as_the_folder_that_its_metadata_leads_to(mount, tmp_path):
    source = tmp_path / "source"
    for name, mode in [("open", 0o755), ("closed", 0o700)]:
        write_precomputed(source / name, f"../.{name}")
        (source / f".{name}").chmod(mode)
    # The folders above a source count too, and those of pytest are private.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        mounted = mount(shutil.move(source, folder), "--share")
        stranger = ["setpriv", "--reuid=5003", "--regid=5003", "--clear-groups", "cat"]
        for name, expected in [("open", OLD.tobytes()), ("closed", b"")]:
            (scale,) = (path for path in (mounted / name).iterdir() if path.is_dir())
            assert (scale / "volume.raw").read_bytes() == OLD.tobytes()
            assert run(*stranger, "volume.raw", cwd=scale, text=False, status=None).stdout == expected
        mounted.unmount()
