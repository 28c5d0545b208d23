"""`--edits`: a source of any kind is edited through a mount, and stays as it was."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import google_crc32c
import h5py
import numpy as np
import pytest
import tifffile
import zarr
from support import stores
from support.edits import assert_shows, changed_voxels, listing, paint, size_of, stored_edits
from support.file_server import serve_files
from support.formats import amend, snapshot, volume
from support.harness import PROJECT, Mount, read_volume, slicefs
from support.servers import upload
from support.stores import FORMATS, info_of, load, make_precomputed, make_wkw, make_zarr3, read
from support.views import assert_same


def test_every_format_is_edited_listed_and_applied(tmp_path, mount):
    root, edits = tmp_path / "stores", tmp_path / "mine"
    first = volume()
    directories = [make(root / name, first) for name, make in FORMATS.items()]
    directories += [
        make_wkw(root / "wkw-far", first, offset=(37, 70, 5)),
        make_precomputed(root / "precomputed-far", first, offset=(-3, 100, 7)),
    ]
    paths = sorted(str(directory.relative_to(root)) for directory in directories)
    before, model = snapshot(root), first.copy()
    model[2, 3:12, 5:20] = 0
    model[6, -1, -1] += 1
    count = int((model != first).sum())

    mounted = mount(root, "--edits", edits)
    for path in paths:
        assert info_of(mounted / path) == json.loads(slicefs("cat", root, f"{path}/.info.json").stdout), path
        for z in [2, 4, 6]:
            (mounted / path / f"z{z:04}.raw").write_bytes(model[z].tobytes())
    mounted.sync()
    for path in paths:
        assert_same(read_volume(mounted / path), model, path)
    found = listing(edits)
    assert found["changed_voxels"] == count * len(paths) and found["source"] == str(root)
    assert [dataset["path"] for dataset in found["datasets"]] == paths
    for dataset in found["datasets"]:
        path = dataset["path"]
        assert (dataset["changed_voxels"], dataset["slices"]) == (count, ["z0002", "z0006"]), path
        assert [(box["start"], box["end"]) for box in dataset["boxes"]] == [
            ([2, 3, 5], [3, 12, 20]),
            ([6, 18, 28], [7, 19, 29]),
        ], path
        values, mask = stored_edits(edits / path)
        assert_same(mask, model != first, path)
        assert_same(np.where(mask, values, first), model, path)
    mounted.unmount()
    assert snapshot(root) == before

    slicefs("edits", "apply", edits)
    assert changed_voxels(edits) == 0 and not list(edits.rglob("c.*"))
    for directory in directories:
        assert_same(read(directory), model, directory)


def test_sources_that_cannot_be_written_are_edited(tmp_path, mount):
    root, edits = tmp_path / "stores", tmp_path / "mine"
    first = volume("u1")
    make_precomputed(root / "jpeg", first, encoding="jpeg")
    shutil.make_archive(root / "a.zarr", "zip", make_zarr3(tmp_path / "plain/0", first).parent)
    with h5py.File(root / "scan.h5", "w") as file:
        file.create_dataset("exchange/data", data=first, chunks=(2, 8, 8), compression="gzip")
        file["flat"] = first
    tifffile.imwrite(root / "stack.tif", first, photometric="minisblack", rowsperstrip=4)
    before = snapshot(root)
    mounted, models = mount(root, "--edits", edits), {}
    for path in ["jpeg/s0", "a.zarr.zip/0", "scan.h5/exchange/data", "scan.h5/flat", "stack.tif/0"]:
        assert "read_only" not in info_of(mounted / path)
        models[path] = read_volume(mounted / path).copy()
        paint(mounted / path, models[path], np.s_[3, 2:17, 6:9])
    mounted.unmount()
    for path, model in models.items():
        assert_shows(edits, path, model)
    assert changed_voxels(edits) == 45 * len(models)
    for path in sorted(models):
        message = slicefs("edits", "apply", edits, status=1).stderr
        assert f"`slicefs import {edits / path} new.zarr`" in message and "--edits" not in message
        assert changed_voxels(edits) == 45 * len(models)
        slicefs("edits", "discard", edits, path)
        del models[path]
    assert snapshot(root) == before


def test_every_type_is_stored_as_standard_zarr(tmp_path, mount):
    root, edits, models = tmp_path / "stores", tmp_path / "mine", {}
    for dtype in ["bool", "int8", "uint64", "float16", "float32", "complex128"]:
        models[dtype] = np.ones((2, 5, 6), dtype)
        zarr.create_array(root / dtype, shape=(2, 5, 6), chunks=(2, 4, 4), dtype=dtype, fill_value=1)
    mounted = mount(root, "--edits", edits)
    for dtype, model in models.items():
        model[1, 2:, 3:] = 0
        (mounted / dtype / "volume.raw").write_bytes(model.tobytes())
    mounted.unmount()
    for dtype, model in models.items():
        assert_shows(edits, dtype, model)
        values, mask = zarr.open_array(edits / dtype / "slicefs-edits.zarr", mode="r")[...]
        assert_same(mask, (model == 0).astype(dtype))
        assert not values.any()


def test_a_single_value_is_edited(tmp_path, mount):
    source, edits = tmp_path / "a.zarr", tmp_path / "mine"
    zarr.create_array(source, shape=(), dtype="u2")[()] = 7
    mounted = mount(source, "--edits", edits)
    assert read_volume(mounted.path) == 7
    (mounted / "volume.raw").write_bytes(bytes(2))
    mounted.unmount()
    assert changed_voxels(edits) == 1
    slicefs("edits", "apply", edits)
    assert zarr.open_array(source)[()] == 0


def test_only_edited_voxels_hide_the_source_and_only_they_are_applied(tmp_path, mount):
    model, edits = volume() | 1, tmp_path / "mine"
    source = make_zarr3(tmp_path / "a.zarr", model)
    mounted = mount(source, "--edits", edits)
    model[1, 4:6, 4:6] = 0
    tifffile.imwrite(mounted / "volume.tif", model, photometric="minisblack")
    mounted.unmount()
    assert len(list(edits.rglob("c.*"))) == 1

    later = volume(seed=1) | 1
    stores.open_tensorstore(source).write(later).result()
    later[1, 4:6, 4:6] = 0
    assert_shows(edits, "", later)
    slicefs("edits", "apply", edits)
    assert_same(read(source), later)


def test_discard_takes_a_view_a_file_a_dataset_or_everything(tmp_path, mount):
    root, edits, first = tmp_path / "stores", tmp_path / "mine", volume()
    for name in ["a", "group/b", "group/c", "d"]:
        stores.make_sharded_zarr3(root / name, first)
    mounted = mount(root, "--edits", edits, "--refresh", "0")
    for name in ["a", "group/b", "group/c", "d"]:
        (mounted / name / "out_job/volume.raw").write_bytes((~first).tobytes())
    model = ~first
    # The mount has had no time to publish, and the commands have to see to that.
    for path, index in [
        ("a/z_3", np.s_[3]),
        ("./a/z0005.tif", np.s_[5]),
        ("a/xz+x_2..9/y0004.npy", np.s_[:, 4, 2:9]),
        ("a/[::2,::3,::-5]/", np.s_[::2, ::3, ::-5]),
    ]:
        slicefs("edits", "discard", edits, path)
        model[index] = first[index]
        assert_shows(edits, "a", model)
    assert_same(read_volume(mounted / "a"), model)
    assert "z0003.raw" in slicefs("tiles", edits, "a/out_job", "--todo").stdout
    assert slicefs("tiles", edits, "d/out_job", "--todo").stdout == ""
    assert "a/z_99" in slicefs("edits", "discard", edits, "a/z_99", status=1).stderr
    assert "'e'" in slicefs("edits", "discard", edits, "e", status=1).stderr

    (root / "link").symlink_to("group")
    assert f"{2 * first.size} edited voxels" in slicefs("edits", "discard", edits, "link").stdout
    assert [dataset["path"] for dataset in listing(edits)["datasets"]] == ["a", "d"]
    [box] = listing(edits)["datasets"][1]["boxes"]
    assert box["view"] in slicefs("edits", "list", edits).stdout
    slicefs("edits", "discard", edits, box["view"])
    assert [dataset["path"] for dataset in listing(edits)["datasets"]] == ["a"]
    slicefs("edits", "discard", edits)
    assert changed_voxels(edits) == 0 and not list(edits.rglob("c.*"))
    assert_same(read_volume(mounted / "a"), first)


def test_the_folder_is_a_source_wherever_it_is_moved(tmp_path, mount, dest):
    model, edits = volume(), tmp_path / "mine"
    make_zarr3(tmp_path / "a.zarr/0", model)
    (tmp_path / "a.zarr/latest").symlink_to("0")
    write = "import sys; open(sys.argv[1], 'r+b').write(bytes(4))"
    slicefs("run", "a.zarr", "--edits", "mine", "--", sys.executable, "-c", write, "{}/latest/z0001.raw", cwd=tmp_path)
    model[1, 0, :2] = 0
    moved = edits.rename(tmp_path / "moved")
    assert_shows(moved, "0", model)
    assert_shows(moved / "latest", "", model)
    assert [it["path"] for it in json.loads(slicefs("info", moved, "--json").stdout)["datasets"]] == ["0", "latest"]
    slicefs("import", moved / "0", dest)
    assert_same(read(dest / "0"), model)
    slicefs("import", moved / "0", tmp_path / "a.zarr", "--overwrite", status=1)

    mounted = mount(moved, "--rw")
    paint(mounted / "0", model, np.s_[2, :3])
    mounted.unmount()
    mounted = mount(moved, "--edits", tmp_path / "second")
    above = model.copy()
    paint(mounted / "0", above, np.s_[2, 2:5])
    mounted.unmount()
    assert_shows(moved, "0", model)
    slicefs("edits", "apply", tmp_path / "second")
    assert_shows(moved, "0", above)
    assert "mount it by itself" in slicefs("cat", tmp_path, "moved/.info.json").stdout


def test_a_web_server_is_edited_and_its_password_is_not_recorded(tmp_path, mount):
    model, edits = volume(shape=(8, 32, 64)), tmp_path / "mine"
    stores.make_sharded_zarr3(tmp_path / "www/a", model)
    with serve_files(tmp_path / "www") as server:
        url = f"{server.url}/a"
        mounted = mount(url.replace("//", "//me:secret@"), "--edits", edits)
        assert_same(read_volume(mounted.path), model)
        assert [path.name for path in edits.iterdir()] == ["slicefs-edits.json"]
        assert load(edits / "slicefs-edits.json")["source"] == {"address": url}
        assert mounted.status()["chunks_decoded"] == 2 * 4 * 8
        paint(mounted.path, model, np.s_[5, 10:20, 30:50])
        mounted.unmount()
        assert_shows(edits, "", model)
        assert changed_voxels(edits, "--source", url) == 200
        assert "read-only" in slicefs("edits", "apply", edits, status=1).stderr
        assert not [path for path in edits.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


def test_the_folder_and_the_source_may_be_buckets(tmp_path, mount, minio, proxy):
    model, edits = volume(), "s3://private/mine"
    source = upload(minio, make_zarr3(tmp_path / "a", model), "edited")
    first = model.copy()
    mounted = mount(source, "--edits", edits)
    paint(mounted.path, model, np.s_[1, :, 3:5])
    paint(mounted.path, model, np.s_[5, :, 3:5])
    mounted.unmount()
    assert_shows(edits, "", model)
    assert_shows(source, "", first)
    slicefs("edits", "discard", edits, "z_5")
    model[5] = first[5]
    assert changed_voxels(edits) == 38
    slicefs("edits", "apply", edits)
    assert changed_voxels(edits) == 0
    assert_shows(source, "", model)


def test_what_apply_leaves_in_a_bucket_does_not_bind_the_source(tmp_path, mount, minio, proxy):
    model, source, edits = volume(), tmp_path / "a.zarr", "s3://private/rechunked"
    for chunks, shards in [((4, 8, 8), None), ((2, 4, 4), (4, 8, 8))]:
        make_zarr3(source / "0", model, chunks, shards)
        mounted = mount(source, "--edits", edits)
        assert_same(read_volume(mounted / "0"), model)
        paint(mounted / "0", model, np.s_[1, :, 3:5])
        mounted.unmount()
        assert_shows(edits, "0", model)
        slicefs("edits", "apply", edits)
        assert_same(read(source / "0"), model)
        assert listing(edits)["datasets"] == []
        shutil.rmtree(source / "0")


def test_a_small_edit_of_a_huge_shard_is_small(tmp_path, mount):
    source, edits = tmp_path / "a.zarr", tmp_path / "mine"
    slicefs("create", source, "--shape", "1024,1024,1024", "--chunks", 64, "--shards", 1024, "--codec", "none")
    slicefs("downsample", source)
    # A sparse file of 4,096 chunks of zeros, and their index.
    index = np.array([[number << 18, 1 << 18] for number in range(4096)], "<u8").tobytes()
    (source / "0/c/0/0").mkdir(parents=True)
    with open(source / "0/c/0/0/0", "wb") as shard:
        shard.seek(1 << 30)
        shard.write(index + google_crc32c.value(index).to_bytes(4, "little"))

    mounted = mount(source, "--edits", edits)
    plane = np.fromfile(mounted / "0/z0007.raw", "u1").reshape(1024, 1024)
    plane[48:80, 48:80] = 200
    (mounted / "0/z0007.raw").write_bytes(plane.tobytes())
    mounted.unmount()
    assert changed_voxels(edits) == 32 * 32

    mounted = mount(source, "--edits", edits, "--downsample")
    assert info_of(mounted / "4")["shape"] == [64, 64, 64]
    mounted.sync()
    assert mounted.status()["chunks_encoded"] == 4, "one for each coarser level"
    mounted.unmount()
    assert len(listing(edits)["datasets"]) == 5 and size_of(edits) < 128 << 10


def test_refreshed_levels_live_in_the_folder_and_follow_a_discard(tmp_path, mount):
    source, edits = tmp_path / "a.zarr", tmp_path / "mine"
    first = volume(shape=(8, 16, 16)) // 2
    np.save(tmp_path / "a.npy", first)
    slicefs("import", tmp_path / "a.npy", source, "--chunks", 4)
    slicefs("downsample", source, "--method", "max")
    before, model = snapshot(source), first.copy()

    def coarsest(voxels):
        return voxels.reshape(2, 4, 4, 4, 4, 4).max((1, 3, 5))

    def is_stale(place):
        return json.loads(slicefs("cat", place, "2/.info.json").stdout).get("stale", False)

    def edit(*flags):
        mounted = mount(source, "--edits", edits, *flags)
        model[1, 2:5, 2:5], model[6, 9] = 60000, 50000
        (mounted / "0/volume.raw").write_bytes(model.tobytes())
        mounted.unmount()

    edit()
    assert is_stale(edits) and not is_stale(source)
    assert "by max" in slicefs("downsample", edits, "--stale").stdout
    assert_shows(edits, "2", coarsest(model))
    slicefs("edits", "discard", edits, "0/z_6")
    model[6] = first[6]
    assert is_stale(edits)
    slicefs("downsample", edits, "--method", "max")
    assert_shows(edits, "2", coarsest(model))
    away = source.rename(tmp_path / "away")
    slicefs("edits", "discard", edits, "0")
    away.rename(source)
    assert is_stale(edits)
    slicefs("edits", "discard", edits)
    assert not is_stale(edits) and snapshot(source) == before

    edit("--downsample")
    slicefs("edits", "apply", edits)
    assert_same(read(source / "2"), coarsest(model))
    assert not is_stale(source) and not is_stale(edits) and changed_voxels(edits) == 0


@pytest.fixture
def public_mount():
    """A mount point in a folder that other users can enter, as they cannot pytest's own."""
    with tempfile.TemporaryDirectory(prefix="edits-") as folder:
        os.chmod(folder, 0o755)
        mounted = Mount(Path(folder, "mnt"))
        yield mounted
        mounted.destroy()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_shared_mount_lets_those_edit_who_may_write_the_store(public_mount):
    model, edits = volume(), public_mount.path.with_name("mine")
    source = make_zarr3(public_mount.path.with_name("a.zarr"), model)
    os.chown(source, 1234, 1234)
    before = snapshot(source)
    mounted = public_mount.start(source, "--edits", edits, "--share")

    def save(user, z):
        command = ["tee", mounted / f"z{z:04}.raw"]
        options = {"input": bytes(model[z].nbytes), "capture_output": True, "timeout": 120}
        return subprocess.run(command, user=user, group=user, extra_groups=[], check=False, **options).returncode

    assert (save(1234, 1), save(4321, 2)) == (0, 1)
    mounted.unmount()
    model[1] = 0
    assert_shows(edits, "", model)
    assert snapshot(source) == before


def test_a_folder_of_version_1_still_reads_and_applies(tmp_path):
    edits = shutil.copytree(PROJECT / "tests/fixtures/edits-v1", tmp_path / "mine")
    model = np.arange(4 * 6 * 10, dtype="u2").reshape(4, 6, 10)
    source = make_zarr3(tmp_path / "a.zarr/0", model, chunks=(2, 4, 4), shards=(2, 4, 8))
    amend(edits / "slicefs-edits.json", lambda record: record["source"].update(address=str(source.parent)))
    model[1, 2:5, 3:9], model[3, 0, 0] = 0, 999
    assert_shows(edits, "0", model)
    assert changed_voxels(edits) == 19
    slicefs("edits", "apply", edits)
    assert_same(read(source), model)
