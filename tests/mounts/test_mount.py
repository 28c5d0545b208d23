"""The tree of a mounted Zarr store, the commands around it, and their answers to bad input."""

import errno
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support import stores
from support.harness import (
    BINARY,
    is_mounted,
    is_running,
    mount_table,
    random_volume,
    read_volume,
    run,
    slicefs,
    wait_until,
)
from support.safety import as_bytes, fails_with, name, needs_root, patch, snapshot

VOXELS = random_volume((10, 20, 30), "uint16")


@pytest.fixture
def store(tmp_path):
    """Groups within groups, with a dataset that cannot be opened."""
    root = zarr.open_group(tmp_path / "my scän.zarr", mode="w")
    root.create_array("em/s0", data=VOXELS, chunks=(4, 8, 16))
    root.create_array("movie", data=random_volume((2, 3, 2, 4, 5), "float32"))
    root.create_array("photo", data=VOXELS[0] > 30000)
    root.create_array("broken", data=VOXELS)
    (tmp_path / "my scän.zarr/broken/zarr.json").write_text("{")
    return tmp_path / "my scän.zarr"


def names(folder):
    return sorted(os.listdir(folder))


def test_groups_are_folders_and_datasets_are_folders_of_slices(store, mount):
    mounted = mount(store)
    assert names(mounted.path) == ["broken", "em", "movie", "photo"]
    assert names(mounted / "em") == ["s0"]
    assert names(mounted / "em/s0") == [".info.json", *map(name, range(10))]
    assert b"".join((mounted / "em/s0" / name(z)).read_bytes() for z in range(10)) == VOXELS.tobytes()
    assert_array_equal(read_volume(mounted / "em/s0"), VOXELS)
    info = stores.load(mounted / "em/s0/.info.json")
    assert (info["shape"], info["axes"], info["dtype"]) == ([10, 20, 30], ["z", "y", "x"], "uint16")

    movie = zarr.open_array(store / "movie")[...]
    files = [f"t{t:04}_c{c:04}_z{z:04}.raw" for t, c, z in np.ndindex(2, 3, 2)]
    assert names(mounted / "movie") == [".info.json", *files]
    assert b"".join((mounted / "movie" / file).read_bytes() for file in files) == movie.tobytes()
    assert names(mounted / "photo") == [".info.json", "slice.raw"]
    assert (mounted / "photo/slice.raw").read_bytes() == (VOXELS[0] > 30000).tobytes()
    assert names(mounted / "broken") == [".info.json"]
    assert "zarr.json" in stores.load(mounted / "broken/.info.json")["error"]
    for missing in "z0010.raw", "z7.raw", "z00007.raw", "z-001.raw", "zarr.json", "c", os.fsdecode(b"\xff"):
        assert not (mounted / "em/s0" / missing).exists()


def test_ordinary_tools_see_each_voxel_once(store, mount, tmp_path):
    folder = mount(store / "em/s0").path
    stat = (folder / name(9)).stat()
    assert (stat.st_size, stat.st_blksize, stat.st_blocks, stat.st_mode & 0o777) == (1200, 4096, 3, 0o444)
    assert len(run("find", folder, "-type", "f").stdout.splitlines()) == 11
    assert int(run("du", "-sb", "--exclude=.*json", folder).stdout.split()[0]) == VOXELS.nbytes
    run("cp", "-r", folder, tmp_path / "copy")
    run("diff", "-r", folder, tmp_path / "copy")
    assert run("tail", "-c", 7, folder / "volume.raw", text=False).stdout == VOXELS.tobytes()[-7:]
    assert_array_equal(np.memmap(folder / name(7), "uint16", "r", shape=(20, 30)), VOXELS[7])


def test_a_petavoxel_array_is_served_from_a_small_cache(tmp_path, mount):
    array = zarr.create_array(tmp_path / "huge.zarr", shape=(100_000,) * 3, chunks=(64,) * 3, dtype="uint8")
    array[-1, -1, -4:] = [1, 2, 3, 4]
    mounted = mount(tmp_path / "huge.zarr", "--rw", "--cache-size", "64M")
    assert mounted.status()["chunks_decoded"] == 0
    assert names(mounted.path) == [".info.json", *(f"z{z:05}.raw" for z in range(100_000))]
    for file, size in ("z99999.raw", 10**10), ("volume.raw", 10**15):
        assert (mounted / file).stat().st_size == size
        assert run("tail", "-c", 6, mounted / file, text=False).stdout == bytes([0, 0, 1, 2, 3, 4])
    with open(mounted / "volume.raw", "r+b", buffering=0) as file:
        for offset in 10**15 - 6, 0, 5 * 10**14:
            os.pwrite(file.fileno(), b"\x09", offset)
    assert mounted.status()["cache_bytes"] <= 64 << 20
    peak = Path(f"/proc/{mounted.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    assert int(peak) << 10 <= 192 << 20
    mounted.unmount()
    assert [*array[-1, -1, -6:], array[0, 0, 0], array[50_000, 0, 0]] == [9, 0, 1, 2, 3, 4, 9, 9]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shards": (8, 16, 16)},
        {"zarr_format": 2, "order": "F", "dtype": ">u2"},
        {"fill_value": 77},
    ],
    ids=["plain", "sharded", "f-order", "fill"],
)
def test_random_writes_match_a_numpy_model(options, tmp_path, mount):
    store = tmp_path / "scan.zarr"
    array = zarr.create_array(store, **{"shape": (9, 21, 27), "chunks": (4, 8, 8), "dtype": "uint16"} | options)
    array[:4, :10] = random_volume((4, 10, 27), "uint16")
    model = np.ascontiguousarray(array[...], "<u2")
    mounted, rng = mount(store, "--rw"), np.random.default_rng(1)
    for number in range(1, 301):
        z = rng.integers(len(model))
        file, voxels = ("volume.raw", model) if number % 3 == 0 else (name(z), model[z])
        offset = rng.integers(voxels.nbytes)
        data = rng.bytes(min(rng.choice([1, 3, 60, 1500]), voxels.nbytes - offset))
        patch(mounted / file, offset, data)
        as_bytes(voxels)[offset : offset + len(data)] = list(data)
        assert (mounted / name(z)).read_bytes() == model[z].tobytes()
        if number % 100 == 0:
            with open(mounted / "volume.raw", "rb") as volume:
                os.fsync(volume)
            assert_array_equal(array[...], model)
            assert_array_equal(stores.read(store), model)


def test_a_read_only_mount_changes_nothing(store, mount):
    before, mounted = snapshot(store), mount(store)
    file = mounted / "em/s0" / name(0)
    for change in [
        lambda: patch(file, 0, b"x"),
        lambda: file.write_bytes(VOXELS[1].tobytes()),
        lambda: os.truncate(file, 0),
        file.unlink,
        (mounted / "scratch").touch,
    ]:
        with fails_with(errno.EROFS):
            change()
    assert_array_equal(read_volume(file.parent), VOXELS)
    mounted.sync()
    mounted.unmount()
    assert snapshot(store) == before


def test_a_writable_mount_that_is_only_read_changes_nothing(store, mount):
    before, mounted = snapshot(store), mount(store, "--rw")
    with open(mounted / "em/s0/volume.raw", "r+b") as file:
        assert file.read() == VOXELS.tobytes()
    mounted.unmount()
    assert snapshot(store) == before


def test_status_sync_and_unmount(store, mount):
    mounted = mount(store, "--rw")
    read_volume(mounted / "em/s0")
    status = mounted.status()
    assert status["cache_bytes"] >= VOXELS.nbytes
    expected = {"chunks_decoded": 18, "chunks_encoded": 0, "pending_bytes": 0, "rejected": [], "errors": []}
    assert {key: status[key] for key in expected} == expected
    patch(mounted / "em/s0" / name(0), 0, b"xx")
    mounted.sync(cwd=store)
    assert mounted.status()["chunks_encoded"] == 1
    assert str(store) in slicefs("status", f"{mounted.path.name}/", cwd=mounted.path.parent).stdout
    mounted.unmount()
    assert not is_mounted(mounted.path)
    wait_until(lambda: not is_running(mounted.pid))
    for command in "status", "sync", "unmount":
        assert "not mounted" in slicefs(command, mounted.path, status=1).stderr


def test_a_foreground_mount_ends_with_its_unmount(store, tmp_path):
    (tmp_path / "mnt").mkdir()
    with subprocess.Popen([BINARY, "mount", store.as_uri(), "mnt", "--foreground"], cwd=tmp_path) as daemon:
        try:
            wait_until((tmp_path / "mnt/em").exists)
            assert json.loads(slicefs("status", tmp_path / "mnt", "--json").stdout)["pid"] == daemon.pid
            slicefs("unmount", tmp_path / "mnt")
            assert daemon.wait(90) == 0
        finally:
            daemon.terminate()


def test_info_and_cat_need_no_mount(store):
    datasets = json.loads(slicefs("info", store, "--json").stdout)["datasets"]
    assert [dataset["path"] for dataset in datasets] == ["broken", "em/s0", "movie", "photo"]
    assert "error" in datasets[0] and datasets[1]["shape"] == [10, 20, 30]
    assert "em/s0" in slicefs("info", store).stdout
    assert slicefs("cat", store, "em/s0/z0007.raw", text=False).stdout == VOXELS[7].tobytes()
    assert slicefs("cat", store / "em/s0", "volume.raw", text=False).stdout == VOXELS.tobytes()
    for path in "em/s0/z0010.raw", "em/s9/z0000.raw", "em/s0":
        assert path in slicefs("cat", store, path, status=1).stderr


def assert_refused(done, cause):
    (line,) = done.stderr.splitlines()
    assert cause in line and "; " in line, line


@pytest.mark.parametrize("mode", [(), ("--foreground",)], ids=["background", "foreground"])
def test_bad_input_is_one_line_with_cause_and_remedy(mode, store, tmp_path, mount):
    for folder in "mnt", "full", "empty":
        (tmp_path / folder).mkdir()
    (tmp_path / "full/notes.txt").touch()
    (store / "inside").mkdir()
    taken = mount(store).path
    for arguments, status, cause in [
        (["missing.zarr", "mnt"], 1, "missing.zarr"),
        (["full/notes.txt", "mnt"], 1, "notes.txt"),
        (["empty", "mnt"], 1, "empty"),
        ([store, "mnt", "--bogus"], 2, "--bogus"),
        ([store, "mnt", "--cache-size", "lots"], 2, "--cache-size"),
        ([store, "mnt", "--view", "nonsense"], 2, "nonsense"),
        ([store, "mnt", "-o", "bogus"], 2, "bogus"),
        ([store], 2, "MOUNTPOINT"),
        ([store, "nowhere"], 1, "does not exist"),
        ([store, "full"], 1, "not empty"),
        ([store, "full/notes.txt"], 1, "not a folder"),
        ([store, store / "inside"], 1, "inside its own source"),
        ([store, taken], 1, "already mounted"),
        ([store, "mnt", "--rw", "--state-dir", "mnt/state"], 1, "--state-dir"),
        ([store, "mnt", "--spill-dir", "full/notes.txt"], 1, "this is a file"),
    ]:
        assert_refused(slicefs("mount", *arguments, *mode, cwd=tmp_path, status=status), cause)
        assert mount_table().count(f" {tmp_path}/") == 1
        assert names(tmp_path / "mnt") == []


@needs_root
def test_a_missing_fuse_device_is_named(store, tmp_path):
    (tmp_path / "mnt").mkdir()
    script = 'mount -t tmpfs none /dev && touch /dev/null && exec "$@"'
    done = run("unshare", "--mount", "sh", "-c", script, "sh", BINARY, "mount", store, tmp_path / "mnt", status=1)
    assert_refused(done, "/dev/fuse")
