"""`slicefs downsample`, with NumPy as the oracle."""

import json
import shutil

import numpy as np
import pytest
import zarr
from support.harness import PROJECT, random_volume, slicefs
from support.ingest import (
    FORMATS,
    assert_same,
    files_of,
    multiscale,
    placement,
    read_levels,
    reduced,
    validate_ome,
)
from support.stores import PROPERTIES, chunk_files, load, save

VOLUME = random_volume((7, 13, 19), "uint16")


def imported(dest, volume, *flags):
    np.save(dest.parent / "volume.npy", volume)
    slicefs("import", dest.parent / "volume.npy", dest, "--chunks", 4, *flags)


def assert_pyramid(levels, factors, method):
    assert len(levels) == len(factors) + 1
    for below, level, factor in zip(levels, levels[1:], factors, strict=False):
        assert_same(level, reduced(below, factor, method))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32"])
def test_methods(dest, dtype):
    imported(dest, (VOLUME[:, :7, :9] % 7 * 40 - (0 if dtype == "uint8" else 99.5)).astype(dtype))
    for method in ["mean", "mode", "median", "nearest", "max", "min"]:
        slicefs("downsample", dest, "--method", method)
        assert_pyramid(read_levels(dest), [(2, 2, 2)] * 2, method)


@pytest.mark.parametrize("format", FORMATS)
def test_levels_follow_anisotropy_and_growth(dest, format):
    extra = {"wkw": ["--cube-size", 8], "zarr3": ["--shards", 8]}.get(format, [])
    imported(dest, VOLUME, "--format", format, "--voxel-size", "20nm,8nm,8nm", *extra)
    slicefs("downsample", dest, "--cache-size", "1K")
    factors = [(2, 2, 2) if format == "hub" else (1, 2, 2), (2, 2, 2), (2, 2, 2)]
    assert_pyramid(read_levels(dest), factors, "mean")
    if format.startswith("zarr"):
        assert [placement(dest, level) for level in (1, 2)] == [([20, 16, 16], [0, 4, 4]), ([40, 32, 32], [10, 12, 12])]
        validate_ome(dest)
    if format == "n5":
        info = json.loads(slicefs("cat", dest, "s2/.info.json").stdout)
        assert (info["voxel_size"], info["origin"]) == ([40, 32, 32], [10, 12, 12])

    imported(dest, VOLUME[:4], "--append")
    assert "stale" in slicefs("info", dest).stdout
    slicefs("downsample", dest)
    assert_pyramid(read_levels(dest), factors, "mean")
    assert "stale" not in slicefs("info", dest).stdout


@pytest.mark.parametrize("format", FORMATS)
def test_labels_default_to_mode_and_channels_stay_apart(dest, format):
    labels = np.stack([VOLUME[:, :7, :7] % 3, VOLUME[:, 6:, :7] % 2]).astype("uint32") * 1000
    imported(dest, labels, "--format", format, "--labels")
    slicefs("downsample", dest)
    assert_pyramid(read_levels(dest), [(1, 2, 2, 2)], "mode")


@pytest.mark.parametrize(("format", "level"), [("wkw", "color/1"), ("precomputed", "1_1_1")])
def test_blocks_align_to_the_world(mount, dest, format, level):
    slicefs("create", dest, "--bounds", "3..9,1..8,4..11", "--voxel-size", "1nm", "--format", format, "--chunks", 4)
    mounted, volume = mount(dest, "--rw"), random_volume((6, 7, 7), "uint8")
    (mounted / level / "volume.raw").write_bytes(volume.tobytes())
    mounted.unmount()
    slicefs("downsample", dest)
    assert_same(read_levels(dest)[1], reduced(volume, (2, 2, 2), "mean", (1, 1, 0)))


@pytest.mark.parametrize("shards", [[], ["--shards", 16]])
def test_absent_chunks_stay_absent(dest, shards):
    slicefs("create", dest, "--shape", "64,64,64", "--chunks", 8, "--fill", 5, *shards)
    zarr.open_array(dest / "0", mode="r+")[:8, :8, :8] = 9
    slicefs("downsample", dest)
    assert [len(files_of(dest / level / "c")) for level in "123"] == [1, 1, 1]
    assert_same(read_levels(dest)[3], np.pad([[[9]]], (0, 7), constant_values=5).astype("uint8"))
    (dest / "0/c/0/0/0").unlink()
    slicefs("downsample", dest)
    assert all((level == 5).all() for level in read_levels(dest))


@pytest.mark.parametrize("format", ["zarr3", "n5", "wkw"])
@pytest.mark.parametrize("obstacle", ["folder", "file", "broken link"])
def test_chunks_that_cannot_be_reached_are_not_taken_for_absent(dest, format, obstacle):
    imported(dest, VOLUME, "--format", format)
    file = chunk_files(dest / {"n5": "s0", "wkw": "color/1"}.get(format, "0"))[0]
    shutil.rmtree(file.parent)
    if obstacle == "folder":
        file.mkdir(parents=True)
    elif obstacle == "file":
        file.parent.touch()
    else:
        file.parent.symlink_to("unplugged")
    assert str(file.parent) in slicefs("downsample", dest, status=1).stderr


@pytest.mark.parametrize("format", FORMATS)
def test_a_vast_and_almost_empty_image_costs_only_what_is_stored(mount, dest, format):
    extra = {"wkw": ["--cube-size", 16], "zarr3": ["--shards", 16]}.get(format, [])
    bounds = ",".join(["-65536..65536" if format == "precomputed" else "0..131072"] * 3)
    slicefs("create", dest, "--bounds", bounds, "--voxel-size", "1nm", "--format", format, "--chunks", 8, *extra)
    mounted = mount(dest, "--rw")
    finest = {"n5": "s0", "wkw": "color/1", "precomputed": "1_1_1"}.get(format, "0")
    with open(mounted / finest / "z040000.raw", "r+b") as file:
        file.seek(131072 * 70000 + 999)
        file.write(b"\x09")
    mounted.unmount()
    slicefs("downsample", dest, "--method", "max")
    levels = json.loads(slicefs("info", dest, "--json").stdout)["datasets"]
    [coarsest] = [level["path"] for level in levels if level["shape"] == [8, 8, 8]]
    voxels = np.frombuffer(slicefs("cat", dest, f"{coarsest}/volume.raw", text=False).stdout, "u1").reshape(8, 8, 8)
    assert (voxels[2, 4, 0], voxels.sum()) == (9, 9)
    assert [len(chunk_files(dest / level["path"])) for level in levels] == [1] * 15


def test_parts(dest):
    imported(dest, VOLUME)
    slicefs("downsample", dest, "--part", "1/2", status=2)
    for level in (1, 2, 3):
        for part in (2, 3, 1):
            assert len(multiscale(dest)["datasets"]) == level
            assert "not finished" in slicefs("downsample", dest, "--level", level + 1, status=1).stderr
            slicefs("downsample", dest, "--level", level, "--part", f"{part}/3")
    assert_pyramid(read_levels(dest), [(2, 2, 2)] * 3, "mean")
    assert "no coarser level" in slicefs("downsample", dest, "--level", 4).stdout


@pytest.mark.parametrize(("format", "level"), [("zarr3", "0"), ("n5", "s0"), ("wkw", "color/1"), ("hub", "0")])
def test_a_write_through_the_mount_is_stale_until_downsample(mount, dest, format, level):
    imported(dest, VOLUME, "--format", format)
    slicefs("downsample", dest)
    assert "stale" not in slicefs("info", dest).stdout
    mounted = mount(dest, "--rw")
    (mounted / level / "z0002.raw").write_bytes(VOLUME[0].tobytes())
    mounted.sync()
    assert json.loads(slicefs("info", dest, "--json").stdout)["datasets"][1]["stale"]
    slicefs("downsample", dest)
    (mounted / level / "z0003.raw").write_bytes(VOLUME[0].tobytes())
    mounted.unmount()
    assert "stale" in slicefs("info", dest).stdout
    slicefs("downsample", dest, "--level", 2, status=1)
    slicefs("downsample", dest / level)
    assert "stale" not in slicefs("info", dest).stdout
    assert_pyramid(read_levels(dest), [(2, 2, 2)] * 3, "mean")


def test_a_stale_mark_and_a_part_record_of_version_1_count(dest):
    imported(dest, VOLUME)
    slicefs("downsample", dest, "--level", 1)
    shutil.copytree(PROJECT / "tests/fixtures/level-v1", dest / "1/.slicefs", dirs_exist_ok=True)
    assert json.loads(slicefs("cat", dest, "1/.info.json").stdout)["stale"]
    assert "built" in slicefs("downsample", dest, "--level", 1, "--part", "2/2").stdout
    assert files_of(dest / "1/.slicefs") == {}


def test_an_image_from_another_writer_keeps_its_keys_and_naming(dest):
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    datasets = [{"path": "scale0/image", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}]
    attributes = {
        "multiscales": [{"version": "0.4", "axes": axes, "datasets": datasets, "by": "x"}],
        "omero": {"id": 1},
    }
    group = zarr.open_group(dest, mode="w", zarr_format=2, attributes=attributes)
    group.create_array("scale0/image", data=VOLUME, chunks=(8, 8, 8))
    group.create_array("tables/names", shape=(2,), dtype="<U3")
    assert "tables/names" in slicefs("downsample", dest).stderr
    assert_pyramid(read_levels(dest), [(2, 2, 2)] * 2, "mean")
    assert (multiscale(dest)["datasets"][2]["path"], multiscale(dest)["by"]) == ("scale2/image", "x")
    assert load(dest / ".zattrs")["omero"] == {"id": 1}


def test_the_padding_around_a_webknossos_box_does_not_count(dest):
    imported(dest.with_name("color"), np.pad(np.full((3, 5, 5), 200, "uint8"), [(0, 13), (1, 10), (0, 11)]))
    dest.mkdir()
    layer = dest.with_name("color").rename(dest / "color")
    (layer / "0").rename(layer / "1")
    (layer / "zarr.json").write_text((layer / "zarr.json").read_text().replace('"path": "0"', '"path": "1"'))
    box = {"topLeft": [0, 1, 0], "width": 5, "height": 5, "depth": 3}
    layers = [{"name": "color", "category": "color", "boundingBox": box, "mags": [{"mag": [1, 1, 1]}]}]
    save(dest / PROPERTIES, {"scale": [1, 1, 1], "dataLayers": layers})
    slicefs("downsample", dest)
    assert_same(read_levels(layer)[1], np.pad(np.full((2, 3, 3), 200, "uint8"), [(0, 6), (0, 5), (0, 5)]))


def test_every_class_gets_levels(dest):
    slicefs("create", dest, "--shape", "8,8,8", "--chunks", 4, "--classes", "mito,er")
    slicefs("downsample", dest)
    assert sorted(path.parent.parent.name for path in dest.glob("*/s1/.zarray")) == ["er", "mito"]


def test_what_cannot_be_downsampled_is_left_alone(tmp_path, dest):
    zarr.create_array(tmp_path / "bare", data=VOLUME, chunks=(4, 4, 4))
    assert "not a level" in slicefs("downsample", tmp_path / "bare", status=1).stderr
    imported(dest, VOLUME)
    (dest / "0/c/1/1/1").write_bytes(b"damaged")
    assert "c/1/1/1" in slicefs("downsample", dest, status=1).stderr
    assert len(multiscale(dest)["datasets"]) == 1
    zarr.create_array(dest / "1", data=VOLUME)
    before = files_of(dest)
    assert "in the way" in slicefs("downsample", dest, status=1).stderr
    assert files_of(dest) == before
