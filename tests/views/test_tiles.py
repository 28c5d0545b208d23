"""Tiles, output folders and their records, through real mounts."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from scipy.ndimage import median_filter
from support import stores
from support.harness import PROJECT, random_volume, read_volume, run, slicefs, wait_until
from support.servers import read_back, upload
from support.views import assert_same, listed, store


def corner(name):
    return [int(number) for number in re.findall(r"[zyx](\d+)", name)]


def tiles(*arguments):
    return slicefs("tiles", *arguments).stdout.split()


def records(dataset):
    folder = dataset / ".slicefs/out"
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_cores_halos_and_padding(tmp_path, mount):
    model = random_volume((2, 2, 7, 13, 11), "uint16")
    store(tmp_path / "a.zarr", model, fill_value=77)
    root = mount(tmp_path / "a.zarr")
    padded = np.pad(model[1], [(0, 0), *[(9, 9)] * 3], constant_values=77)
    crop = root / "t_1..+y_3..12+npy+tiles_4x5x6"
    corners = list(itertools.product([0, 4], [3, 8], [0, 6]))
    assert listed(crop) == [f"t0001_z{z:04}_y{y:04}_x{x:04}.npy" for z, y, x in corners]
    for name, (z, y, x) in zip(listed(crop), corners, strict=True):
        core = model[1, :, z : z + 4, y : min(y + 5, 12), x : x + 6]
        assert_same(np.load(crop / name), core)
        missing = [(0, full - n) for full, n in zip((2, 4, 5, 6), core.shape, strict=True)]
        assert_same(np.load(crop / "pad" / name), np.pad(core, missing, constant_values=77))
        wide = model[1, :, z : z + 4, y - 2 : y + 7, max(x - 1, 0) : x + 7]
        assert_same(np.load(crop / "halo_0x2x1" / name), wide)
        assert_same(tifffile.imread(crop / "halo_0x2x1" / name.replace("npy", "tif")), wide.swapaxes(0, 1))
        assert_same(np.load(crop / "halo_2+pad" / name), padded[:, z + 7 : z + 15, y + 7 : y + 16, x + 7 : x + 17])
    backwards = np.load(root / "[0,0,0,8:2:-2]/tiles_2x20+halo_1/y0000_x0000.npy")
    assert_same(backwards, model[0, 0, 0, 10:2:-2])


@pytest.mark.parametrize("terms", ["halo_2", "halo_1x0x3+pad", "x_..by-2+halo_1+as_int32", "pad"])
def test_a_saved_tile_stores_its_core_alone(tmp_path, mount, terms):
    model = random_volume((7, 9, 11), "uint8")
    array = store(tmp_path / "a.zarr", model)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    folder = mounted / f"npy+tiles_4+{terms}"
    view = model[..., ::-2] if "by-2" in terms else model
    names = listed(folder)
    assert listed(folder / "out") == listed(folder / "ready_default") == []
    for value, name in enumerate(names):
        np.save(folder / "out" / name, np.full_like(np.load(folder / name), value))
        view[tuple(slice(at, at + 4) for at in corner(name))] = value
    assert listed(folder / "out") == listed(folder / "ready_default") == names
    mounted.unmount()
    assert_same(array[...], model)


def test_out_and_ready_follow_what_was_saved(tmp_path, mount):
    model = random_volume((4, 8, 12), "uint8")
    array = store(tmp_path / "a.zarr", model)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    out, ready = mounted / "tiles_4+out_first", mounted / "tiles_4x8x3+halo_1+ready_first"
    for y, x in itertools.product([0, 4], [0, 4]):
        assert not (out / f"z0000_y{y:04}_x{x:04}.raw").exists()
        (out / f"z0000_y{y:04}_x{x:04}.raw").write_bytes(bytes(64))
    model[..., :8] = 0
    assert listed(ready) == ["z0000_y0000_x0000.raw", "z0000_y0000_x0003.raw"]
    assert not (ready / "z0000_y0000_x0006.raw").exists()
    assert len(listed(mounted / "x_..8" / ready.name)) == 3
    assert listed(mounted / "tiles_4+out_second") == listed(mounted / "out_first") == []

    (out / "z0000_y0004_x0004.raw").unlink()
    assert len(listed(out)) == 3
    assert listed(ready) == ["z0000_y0000_x0000.raw"]
    (tmp_path / "short").write_bytes(bytes(63))
    run("cp", tmp_path / "short", out / "z0000_y0000_x0008.raw", status=1)
    wait_until(lambda: not (out / "z0000_y0000_x0008.raw").exists(), 60)
    assert len(listed(out)) == 3
    mounted.unmount(status=1)
    assert_same(array[...], model)
    assert records(tmp_path / "a.zarr") == [f"first/v1/4x4x4_0x0x0/{start}" for start in ["0x0x0", "0x0x4", "0x4x0"]]


def test_a_saved_tile_keeps_its_time_while_others_are_saved(tmp_path, mount):
    store(tmp_path / "a.zarr", np.zeros((4, 4, 8), "uint8"))
    mounted = mount(tmp_path / "a.zarr", "--rw")
    first, second = (mounted / f"tiles_4+out/z0000_y0000_x{x:04}.raw" for x in [0, 4])
    first.write_bytes(bytes(64))
    saved = first.stat().st_mtime_ns
    second.write_bytes(bytes(64))
    assert first.stat().st_mtime_ns == saved < second.stat().st_mtime_ns
    first.write_bytes(bytes(64))
    assert first.stat().st_mtime_ns > second.stat().st_mtime_ns


def test_forgetting_part_of_a_record_keeps_the_rest(tmp_path, mount):
    store(tmp_path / "a.zarr", np.zeros((3, 4, 5), "uint8"))
    mounted = mount(tmp_path / "a.zarr", "--rw")
    (mounted / "out/volume.raw").write_bytes(bytes(60))
    mounted.sync()
    (mounted / "out/z0001.raw").unlink()
    assert listed(mounted / "out") == ["z0000.raw", "z0002.raw"]


def test_records_of_version_1_are_understood(tmp_path):
    store(tmp_path / "a.zarr", np.zeros((4, 8, 10), "uint8"))
    shutil.copytree(PROJECT / "tests/fixtures/records", tmp_path / "a.zarr/.slicefs/out/job")
    assert tiles(tmp_path / "a.zarr", "x_1..+tiles_4+out_job", "--todo") == [
        "z0000_y0000_x0005.raw",
        "z0000_y0004_x0001.raw",
        "z0000_y0004_x0009.raw",
    ]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_several_mounts_fill_one_output(tmp_path, mount, zarr_format):
    model = random_volume((8, 12, 12), "uint16")
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=zarr_format)
    group.create_array("result", shape=model.shape, dtype=model.dtype, chunks=(5, 7, 12))
    mounts = [mount(tmp_path / "a.zarr", "--rw") for _ in range(3)]
    path = "result/npy+tiles_4+out_job"

    def work(part):
        for name in tiles(tmp_path / "a.zarr", path, "--todo", "--part", f"{part + 1}/3"):
            np.save(mounts[part] / path / name, model[tuple(slice(at, at + 4) for at in corner(name))])
        mounts[part].sync()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert tiles(tmp_path / "a.zarr", path, "--todo") == []
    wait_until(lambda: len(listed(mounts[0] / path)) == 18)
    assert listed(mounts[0].path) == ["result"]
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    assert [name for name, _ in group.members(max_depth=None)] == ["result"]
    assert group["result"].nchunks_initialized == 4
    assert_same(group["result"][...], model)


@pytest.mark.parametrize("kind", ["n5", "wkw-lz4", "precomputed", "precomputed-sharded", "hub"])
def test_records_leave_other_formats_readable(tmp_path, mount, kind):
    model = random_volume((8, 16, 16), "uint8")
    dataset = stores.FORMATS[kind](tmp_path / "a", np.ones_like(model))
    mounted = mount(tmp_path / "a", "--rw")
    path = dataset.relative_to(tmp_path / "a") / "tiles_8+out_job"
    for name in tiles(tmp_path / "a", path, "--todo"):
        (mounted / path / name).write_bytes(model[tuple(slice(at, at + 8) for at in corner(name))].tobytes())
    mounted.unmount()
    assert len(records(dataset)) == 4 and tiles(tmp_path / "a", path, "--todo") == []
    assert_same(stores.read(dataset), model)


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_a_tile_that_another_mount_made_ready_has_its_new_voxels(tmp_path, mount, request, place):
    model = random_volume((4, 4, 12), "uint8")
    source = tmp_path / "a.zarr"
    store(source, np.zeros_like(model), model.shape)
    if place == "bucket":
        request.getfixturevalue("proxy")
        source = upload(request.getfixturevalue("minio"), source, "stages")
    first, second = mount(source, "--rw"), mount(source, "--refresh", 600)
    ready = second / "npy+tiles_4+ready_first"
    # A bucket's records are listed once in a refresh time, so there only the first look is sure to find them.
    for x in [0, 4, 8] if place == "folder" else [4]:
        assert not read_volume(second / f"x_{x}..").any()
        # Not np.save, whose close holds the interpreter's lock, and so stops the proxy.
        (first / f"tiles_4+out_first/z0000_y0000_x{x:04}.raw").write_bytes(model[..., x : x + 4].tobytes())
        first.sync()
        assert tiles(source, ready.name)[-1] == f"z0000_y0000_x{x:04}.npy"
        assert_same(np.load(ready / f"z0000_y0000_x{x:04}.npy"), model[..., x : x + 4])


def test_a_record_follows_its_voxels(tmp_path, mount, minio, proxy, monkeypatch):
    monkeypatch.setenv("SLICEFS_RETRY_TIME", "0.5")
    store(tmp_path / "a.zarr", np.zeros((4, 4, 8), "uint8"), (4, 4, 2))
    source = upload(minio, tmp_path / "a.zarr", "order")
    mounted = mount(source, "--rw")
    proxy.faults, proxy.only = {"503"}, "PUT .*/c/0/0/1 "
    (mounted / "tiles_4+out/z0000_y0000_x0000.raw").write_bytes(bytes([1] * 64))
    mounted.sync(status=1)
    assert len(tiles(source, "tiles_4+out", "--todo")) == 2
    proxy.faults = set()
    mounted.sync()
    assert tiles(source, "tiles_4+out", "--todo") == ["z0000_y0000_x0004.raw"]
    (mounted / "tiles_4+out/z0000_y0000_x0000.raw").unlink()
    assert len(tiles(source, "tiles_4+out", "--todo")) == 2
    assert read_back(minio, "order")[..., :4].all()


def test_a_killed_pipeline_resumes_and_equals_the_whole_filter(tmp_path, mount):
    model = random_volume((20, 30, 34), "uint16")
    store(tmp_path / "in.zarr", model, (7, 9, 11))
    result = zarr.create_array(tmp_path / "out.zarr", shape=model.shape, dtype=model.dtype, chunks=(16, 8, 20))
    source, target = mount(tmp_path / "in.zarr"), mount(tmp_path / "out.zarr", "--rw")
    terms = "tif+tiles_10x16x12+halo_1"
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def make():
        makefile = PROJECT / "contrib/pipeline/Makefile"
        return ["make", "-j4", "-f", makefile, f"IN={source.path}", f"OUT={target.path}", f"TILES={terms}"]

    # The last tile is held up, so that the run cannot end before it is killed.
    stalled = [*make(), f"--eval={target / terms}+out_median/z0010_y0016_x0024.tif: ; sleep 600", "all"]
    with subprocess.Popen(stalled, env=environment, start_new_session=True, stdout=subprocess.DEVNULL) as workers:
        try:
            wait_until(lambda: len(listed(target / terms / "halo_0+ready_median")) >= 4, 90)
        finally:
            os.killpg(workers.pid, signal.SIGKILL)
            target.destroy()
    target = mount(tmp_path / "out.zarr", "--rw")
    done = len(listed(target / f"{terms}+out_median"))
    assert 4 <= done < 12
    assert run(*make(), env=environment).stdout.count("median.py") == 12 - done
    target.unmount()
    assert_same(result[...], median_filter(model, size=3))


def test_ten_million_tiles_cost_no_memory(tmp_path, mount):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(1000, 2000, 5000), chunks=(10, 10, 10), dtype="uint8")
    array[-10:, -10:, -10:] = 5
    mounted = mount(tmp_path / "a.zarr")
    assert (mounted / "tiles_10/z0990_y1990_x4990.raw").read_bytes() == bytes([5] * 1000)

    def resident_kib():
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{mounted.pid}/status").read_text())[1])

    with os.scandir(mounted / "tiles_10") as entries:
        names = (entry.name for entry in entries if not entry.name.startswith("."))
        assert next(itertools.islice(names, 10_000, None)) == "z0000_y0200_x0000.raw"
        before = resident_kib()
        assert next(itertools.islice(names, 89_999, None)) == "z0010_y0000_x0000.raw"
        assert resident_kib() - before < 2048
    # The end of the listing is reached without going through the rest.
    folder = os.open(mounted / "tiles_10", os.O_RDONLY)
    try:
        os.lseek(folder, 10_000_001, os.SEEK_SET)
        assert os.listdir(folder) == ["z0990_y1990_x4980.raw", "z0990_y1990_x4990.raw"]
    finally:
        os.close(folder)


def vast(tmp_path, mount):
    """A writable mount with 10^12 tiles of 2 x 2 x 2, which nothing could try one by one."""
    zarr.create_array(tmp_path / "a.zarr", shape=(20_000,) * 3, chunks=(4, 4, 4), dtype="uint8")
    return mount(tmp_path / "a.zarr", "--rw")


def test_parts_and_ready_tiles_of_a_vast_volume_are_found_without_trying_the_rest(tmp_path, mount):
    source, mounted = tmp_path / "a.zarr", vast(tmp_path, mount)
    assert tiles(source, "tiles_2+ready_job") == []
    last = tiles(source, "tiles_2+out_job", "--todo", "--part", f"{10**9}/{10**9}")
    assert len(last) == 1000 and last == sorted(last) and last[-1] == "z19998_y19998_x19998.raw"
    (mounted / "z_10000..10008+y_500..508+x_19992../out_job/volume.raw").write_bytes(bytes(512))
    mounted.sync()
    for terms, count in {
        "tiles_2": 64,
        "tiles_2+halo_1": 12,
        "z_..by-1+x_..by-2+tiles_2": 32,
        "yz+tiles_3": 12,
        "y_501+tiles_2": 16,
        "y_499+tiles_2": 0,
        "spacing_1nm+y_..by-1+voxel_2nm+tiles_2": 8,
    }.items():
        assert len(tiles(source, f"{terms}+ready_job")) == count, terms


def test_out_and_ready_of_a_vast_volume_list_without_trying_every_tile(tmp_path, mount):
    mounted = vast(tmp_path, mount)
    out, ready = mounted / "tiles_2+out_job", mounted / "tiles_2+ready_job"
    assert listed(out) == listed(ready) == []
    names = [f"z{at:05}_y{at * 7 % 20_000:05}_x{at:05}.raw" for at in [0, 2, 9000, 19_998]]
    for name in names[:2]:
        (out / name).write_bytes(bytes(8))
    mounted.sync()
    (out / names[3]).write_bytes(bytes(8))
    with open(out / names[2], "wb") as unfinished:
        assert listed(out) == names
        assert listed(ready) == [*names[:2], names[3]]
        unfinished.write(bytes(8))
    # More than one answer to the kernel holds, with a gap after each.
    (mounted / "z_100..160+y_..60+x_500..502/out_job/volume.raw").write_bytes(bytes(7200))
    assert len(listed(out)) == len(listed(ready)) == 904


def test_a_tile_decodes_only_the_chunks_that_it_touches(tmp_path, mount):
    store(tmp_path / "a.zarr", random_volume((40, 40, 40), "uint8"), (8, 8, 8))
    mounted = mount(tmp_path / "a.zarr")
    (mounted / "tiles_8/z0016_y0016_x0016.raw").read_bytes()
    assert mounted.status()["chunks_decoded"] == 1
    (mounted / "tiles_8+halo_0x1x1/z0016_y0016_x0016.tif").read_bytes()
    assert mounted.status()["chunks_decoded"] == 9


def test_the_tiles_command(tmp_path, mount):
    source = tmp_path / "a.zarr"
    zarr.create_array(source, shape=(16, 24, 22), chunks=(4, 4, 4), shards=(8, 8, 8), dtype="uint8")
    names = tiles(source, "tif+tiles_4")
    assert names == listed(mount(source) / "tif+tiles_4")

    for count, spread in [(2, 0), (3, 0), (5, 8), (18, 0), (50, 1)]:
        parts = [tiles(source, "tif+tiles_4", "--part", f"{k + 1}/{count}") for k in range(count)]
        assert sorted(itertools.chain(*parts)) == names
        assert max(map(len, parts)) - min(map(len, parts)) <= spread
        shards = [{tuple(at // 8 for at in corner(name)) for name in part} for part in parts]
        assert count > 18 or sum(map(len, shards)) == 18

    outward = tiles(source, "tif+tiles_4", "--from", "z0004_y0008_x0020.tif")
    distances = [np.abs(np.subtract(corner(name), [4, 8, 20])).max() for name in outward]
    assert sorted(outward) == names and distances == sorted(distances)

    described = json.loads(slicefs("tiles", source, "z_3+y_2..+tiles_12+halo_3", "--json").stdout)
    assert described[1] == {
        "name": "y0002_x0012.raw",
        "core": {"y": [2, 14], "x": [12, 22]},
        "extent": {"y": [0, 17], "x": [9, 22]},
        "neighbours": ["y0002_x0000.raw", "y0014_x0000.raw", "y0014_x0012.raw"],
    }
    for flags in [["--part", "0/2"], ["--part", "3/2"], ["--todo"]]:
        slicefs("tiles", source, "tiles_4", *flags, status=2)
    assert "z = 1" in slicefs("tiles", source, "tiles_4", "--from", "z0001_y0000_x0000.raw", status=1).stderr
