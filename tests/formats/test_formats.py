"""N5, WKW, precomputed, Hub and webKnossos through real mounts, against their own libraries."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import struct
from functools import partial
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import wkw
from support import stores
from support.formats import INTEGERS, SHAPE, amend, assert_refuses_writes, labels, patch, segmentation, snapshot, volume
from support.harness import read_volume, slicefs
from support.stores import (
    PROPERTIES,
    assert_eio,
    info_of,
    load,
    make_hub,
    make_n5,
    make_n5_lz4,
    make_precomputed,
    make_wkw,
    peak_memory,
    save,
    sharding,
)

BLOSC = {"type": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 1, "blocksize": 0}
WRITABLE = {
    "n5": {
        **{
            kind: (partial(make_n5, compression={"type": kind}), volume())
            for kind in ["raw", "gzip", "bzip2", "xz", "zstd"]
        },
        "zlib": (partial(make_n5, compression={"type": "gzip", "useZlib": True}), volume("f8")),
        "blosc": (partial(make_n5, compression=BLOSC), volume("i4")),
        "java-lz4": (make_n5_lz4, labels("u8")),
        "z5py-lz4": (partial(make_n5_lz4, dialect="z5py"), labels("u2")),
        "plane": (partial(make_n5, chunks=(8, 8)), volume("u1", (19, 29))),
        "channels": (partial(make_n5, chunks=(2, 4, 8, 8)), volume("f4", (3, *SHAPE))),
    },
    "wkw": {
        **{
            f"{kind}-{channels}": (partial(make_wkw, block_type=kind, offset=(14, 3, 21)), volume("u2", shape))
            for kind in ["raw", "lz4", "lz4hc"]
            for channels, shape in [(1, SHAPE), (3, (3, *SHAPE))]
        },
        **{
            dtype: (partial(make_wkw, block_type="lz4"), volume(dtype, (2, *SHAPE)))
            for dtype in [*INTEGERS, "f4", "f8"]
        },
    },
    "precomputed": {
        "raw": (partial(make_precomputed, offset=(3, -15, 1001)), volume("i2")),
        "channels": (make_precomputed, volume("f4", (2, *SHAPE))),
        "gz": (partial(make_precomputed, gz=True), volume()),
        "png": (partial(make_precomputed, encoding="png"), volume("u1")),
        **{
            f"png-{dtype}-{channels}": (partial(make_precomputed, encoding="png"), volume(dtype, (channels, *SHAPE)))
            for dtype, channels in [("u1", 3), ("u2", 2), ("u2", 4)]
        },
        "labels32": (segmentation, labels("u4", (2, *SHAPE))),
        "labels64": (partial(segmentation, compressed_segmentation_block_size=[8, 8, 8], gz=True), labels("u8")),
        "identity": (partial(make_precomputed, sharding=sharding("identity", "raw"), offset=(2, 5, 9)), volume()),
        "murmur": (partial(segmentation, sharding=sharding(preshift_bits=0, shard_bits=5)), labels("u8")),
        "one-shard": (
            partial(make_precomputed, sharding=sharding(minishard_bits=0, shard_bits=0)),
            volume("u1", (2, *SHAPE)),
        ),
    },
    "hub": {
        **{codec: (partial(make_hub, compress=codec), volume()) for codec in stores.HUB_CODECS},
        "big-endian": (partial(make_hub, protocol=3), volume(">i4")),
        "protocol5": (partial(make_hub, protocol=5), volume("f2")),
        "png": (partial(make_hub, compress="png", chunks=(4, 8, 8, 3)), volume("u1", (*SHAPE, 3))),
    },
}


@pytest.mark.parametrize("start", ["stored", "absent"])
@pytest.mark.parametrize("format", WRITABLE)
def test_writes_are_read_back_by_the_format_s_own_library(format, start, tmp_path, mount):
    root, expected = tmp_path / "stores", {}
    for name, (make, array) in WRITABLE[format].items():
        directory = make(root / name, array)
        for file in stores.chunk_files(directory) if start == "absent" else []:
            file.unlink()
        expected[directory] = array.astype(array.dtype.newbyteorder("<")) * (start == "stored") + array.dtype.type(0)
    metadata = {file: data for file, data in snapshot(root).items() if "info" in file.name or file.suffix == ".json"}

    mounted = mount(root, "--rw")
    for directory, array in expected.items():
        folder = mounted / directory.relative_to(root)
        np.testing.assert_array_equal(read_volume(folder), array, str(directory))
        # Both runs end in the middle of a row, and the second touches the last edge chunk.
        new, flat = labels(array.dtype, (5, 1, array.size), 1)[4, 0], array.reshape(-1)
        for run in [slice(array.size // 5, array.size // 3), slice(array.size - 41, array.size)]:
            flat[run] = new[run]
            patch(folder / "volume.raw", run.start * array.itemsize, flat[run].tobytes())
    mounted.unmount()

    for directory, array in expected.items():
        np.testing.assert_array_equal(stores.read(directory), array, str(directory))
    assert {file: file.read_bytes() for file in metadata} == metadata


def test_a_write_keeps_the_dialect(tmp_path, mount):
    root, old, new = tmp_path / "stores", labels("u2"), labels("u2", seed=1)
    # Only its blocks show that z5py wrote this one.
    z5py = make_n5_lz4(root / "z5py", old, dialect="z5py", block_size=65536)
    version1 = make_n5(root / "version1", old, compression={"type": "raw"})
    amend(version1 / "attributes.json", lambda it: it.update(compressionType=it.pop("compression")["type"]))
    gzipped = make_precomputed(root / "gzipped", old, gz=True)
    names = stores.chunk_files(gzipped)
    names[0].unlink()
    mixed = make_precomputed(root / "mixed", old)
    codecs = {".gz": gzip, ".xz": lzma, ".bz2": bz2}
    for file, (suffix, codec) in zip(stores.chunk_files(mixed), codecs.items(), strict=False):
        file.with_name(file.name + suffix).write_bytes(codec.compress(file.read_bytes()))
        file.unlink()
    mixed_names = stores.chunk_files(mixed)

    mounted = mount(root, "--rw")
    for name in ["z5py", "version1", "mixed/s0"]:
        np.testing.assert_array_equal(read_volume(mounted / name), old)
    for name in ["z5py", "version1", "mixed/s0", "gzipped/s0"]:
        patch(mounted / name / "volume.raw", 0, new.tobytes())
    mounted.unmount()

    assert (stores.chunk_files(gzipped), stores.chunk_files(mixed)) == (names, mixed_names)
    for file in (file for file in mixed_names if file.suffix):
        file.with_suffix("").write_bytes(codecs[file.suffix].decompress(file.read_bytes()))
        file.unlink()
    amend(version1 / "attributes.json", lambda it: it.update(compression={"type": it.pop("compressionType")}))
    for array in [stores.read_n5_lz4(z5py, "z5py"), *map(stores.read, [version1, gzipped, mixed])]:
        np.testing.assert_array_equal(array, new)


def test_wkw_cubes_keep_their_own_block_type_and_the_voxels_outside_the_box(tmp_path, mount):
    root, world = tmp_path / "stores", volume(shape=(16, 32, 32))
    box = {"topLeft": [5, 6, 3], "width": 21, "height": 20, "depth": 9}
    raw, packed = (make_wkw(root / kind, world, block_type=kind, boundingBox=box) for kind in ["raw", "lz4"])
    cubes = [directory / "z0/y0/x1.wkw" for directory in (raw, packed)]
    for cube, content in zip(cubes, [cube.read_bytes() for cube in reversed(cubes)], strict=True):
        cube.write_bytes(content)

    mounted, new = mount(root, "--rw"), volume(shape=(9, 20, 21), seed=1)
    for kind in ["raw", "lz4"]:
        np.testing.assert_array_equal(read_volume(mounted / kind / "color/1"), world[3:12, 6:26, 5:26])
        patch(mounted / kind / "color/1/volume.raw", 0, new.tobytes())
    mounted.unmount()

    world[3:12, 6:26, 5:26] = new
    for directory in (raw, packed):
        np.testing.assert_array_equal(stores.read_wkw(directory, (0, 0, 0), world.shape), world)
    assert [cube.read_bytes()[5] for cube in cubes] == [2, 1]


@pytest.mark.parametrize("block_type", ["raw", "lz4"])
def test_wkw_cubes_of_real_size_stay_small(block_type, tmp_path, mount):
    array = volume("u1", (2, 40, 70))
    directory = make_wkw(tmp_path / "store", array, block_type=block_type, offset=(500, 0, 1000))
    shutil.rmtree(directory)
    header = wkw.Header(np.uint8, block_len=32, file_len=32, block_type=1 if block_type == "raw" else 2)
    wkw.Dataset.create(str(directory), header).close()

    mounted = mount(directory, "--rw")
    for z, plane in enumerate(array):
        (mounted / f"z{z:04}.raw").write_bytes(plane.tobytes())
        mounted.sync()
    assert mounted.status()["chunks_encoded"] <= 2 * 6
    mounted.unmount()

    np.testing.assert_array_equal(stores.read(directory), array)
    for cube in (directory / f"z0/y0/x{x}.wkw" for x in (0, 1)):
        assert cube.stat().st_blocks * 512 < (1 << 20 if block_type == "raw" else 6 << 20)
        assert block_type != "raw" or cube.stat().st_size == 16 + (1 << 30)


def test_a_cube_is_rebuilt_in_less_memory_than_it_takes(tmp_path, mount):
    array = np.tile(volume("u1", (32, 512, 512)), (16, 1, 1))
    directory = make_wkw(tmp_path / "store", array, block=32, blocks=16, block_type="lz4")
    mounted = mount(directory, "--rw", "--cache-size", "16M")
    idle = peak_memory(mounted)
    patch(mounted / "z0200.raw", 1000, b"\x01\x02")
    mounted.sync()
    assert mounted.status()["chunks_encoded"] == 1
    assert peak_memory(mounted) - idle < (directory / "z0/y0/x0.wkw").stat().st_size / 4
    array[200].flat[1000:1002] = 1, 2
    assert np.array_equal(stores.read(directory), array)


def test_largest_segment_id_stays_true_and_other_keys_stay(tmp_path, mount):
    huge = {"customJsonEncoding": "bigint", "value": str(2**60 + 1)}
    cases = {"raised": (7, 900, 900), "kept": (1000, 900, 1000), "unknown": (None, 900, None)}
    cases |= {"huge": (7, 2**60 + 1, huge), "huge-kept": (huge, 2**60, huge)}
    cases |= {"float": (7.0, 900, 900), "text": ("7", 900, 900)}
    root, expected = tmp_path / "stores", {}
    for name, (before, _, after) in cases.items():
        keys = {"category": "segmentation", "largestSegmentId": before, "mappings": ["agglomerate ü"]}
        make_wkw(root / name, np.full(SHAPE, 7, "u8"), block_type="lz4", layer="cells", **keys)
        expected[name] = load(root / name / PROPERTIES)
        expected[name]["dataLayers"][0]["largestSegmentId"] = after

    mounted = mount(root, "--rw")
    for name, (_, written, _) in cases.items():
        patch(mounted / name / "cells/1/z0003.raw", 80, struct.pack("<Q", written))
    mounted.unmount()

    assert {name: load(root / name / PROPERTIES) for name in cases} == expected


def test_a_segmentation_linked_from_another_dataset_is_written_only_there(tmp_path, mount):
    root = tmp_path / "stores"
    for name in ("owner", "moved"):
        make_wkw(root / name, np.full(SHAPE, 7, "u8"), layer="cells", category="segmentation", largestSegmentId=7)
    (root / "linked").mkdir()
    (root / "linked/cells").symlink_to("../owner/cells")
    shutil.copy(root / "owner" / PROPERTIES, root / "linked")
    (root / "alias").symlink_to("owner")
    (root / "moved/cells").symlink_to((root / "moved/cells").rename(tmp_path / "cells"))

    mounted = mount(root, "--rw")
    assert_refuses_writes(mounted / "linked/cells/1")
    assert "owner/cells" in json.dumps(info_of(mounted / "linked/cells/1"))
    for name in ("alias", "moved"):
        patch(mounted / name / "cells/1/z0003.raw", 80, struct.pack("<Q", 900))
    mounted.unmount()
    for name in ("owner", "moved"):
        assert load(root / name / PROPERTIES)["dataLayers"][0]["largestSegmentId"] == 900


def test_what_cannot_be_shown_is_named_and_never_zeros(tmp_path, mount):
    root, array = tmp_path / "stores", volume()
    for file in stores.chunk_files(make_precomputed(root / "brotli", array)):
        file.rename(f"{file}.br")
    for file in stores.chunk_files(make_precomputed(root / "zst", array)):
        file.rename(f"{file}.zst").write_bytes(numcodecs.Zstd().encode(Path(f"{file}.zst").read_bytes()))
    make_wkw(root / "negative", array)
    amend(root / "negative" / PROPERTIES, lambda it: it["dataLayers"][0]["boundingBox"].update(topLeft=[-3, 0, 0]))

    mounted = mount(root)
    assert_eio(mounted / "brotli/s0/z0000.raw")
    assert "Brotli" in json.dumps(mounted.status()["errors"])
    assert np.array_equal(read_volume(mounted / "zst/s0"), array)
    assert "below zero" in info_of(mounted / "negative/color/1")["error"]


def test_webknossos_layers_of_other_formats_have_rows_of_y(tmp_path, mount):
    root, array = tmp_path / "dataset", volume("u4")
    cxyz = array.T[None]
    stores.make_zarr3(root / "zarr3/1", cxyz, (1, 8, 8, 4))
    stores.make_zarr2(root / "zarr2/1", array.T)
    stores.make_zarr2(root / "ordered/1-1-1", array)
    make_n5(root / "n5/s0", cxyz.T, (4, 8, 8, 1))
    make_precomputed(root / "precomputed", array)
    mags = {"zarr3": {}, "zarr2": {}, "ordered": {"axisOrder": {"x": 2, "y": 1, "z": 0}}}
    mags |= {"n5": {"path": "./n5/s0"}, "precomputed": {"path": "./precomputed/s0"}}
    common = {"category": "segmentation", "largestSegmentId": 0}
    common["boundingBox"] = {"topLeft": [5, 3, 2], "width": 21, "height": 11, "depth": 4}
    layers = [{"name": name, "mags": [{"mag": [1, 1, 1], **mag}], **common} for name, mag in mags.items()]
    save(root / PROPERTIES, {"scale": [11.24, 12.5, 28], "dataLayers": layers})

    mounted, plane = mount(root, "--rw"), volume("u4", SHAPE[1:], 1)
    assert sorted(os.listdir(mounted.path)) == sorted(mags)
    for name in mags:
        assert os.listdir(mounted / name) == ["1"]
        folder = mounted / name / "1"
        info = info_of(folder)
        steps = dict(zip(info["axes"], info["voxel_size"], strict=True))
        assert [steps[axis] for axis in "xyz"] == [11.24, 12.5, 28], name
        assert all(term in json.dumps(info) for term in ["x_5..26", "y_3..14", "z_2..6"]), info
        assert info["crop"] in slicefs("info", root / name).stdout
        assert read_volume(folder / info["crop"]).tobytes() == array[2:6, 3:14, 5:26].tobytes()
        (file,) = folder.glob("*z0003*.raw")
        assert file.read_bytes() == array[3].tobytes(), name
        file.write_bytes(plane.tobytes())
    mounted.unmount()

    array[3] = plane
    for place, expected in {"zarr3/1": cxyz, "zarr2/1": array.T, "n5/s0": cxyz.T, "precomputed/s0": array}.items():
        np.testing.assert_array_equal(stores.read(root / place), expected)
    assert all(layer["largestSegmentId"] >= plane.max() for layer in load(root / PROPERTIES)["dataLayers"])


def test_lossy_and_duplicated_data_is_read_only_and_says_why(tmp_path, mount):
    root = tmp_path / "stores"
    make_precomputed(root / "jpeg", volume("u1"), encoding="jpeg")
    make_hub(root / "hub", volume("u1", (*SHAPE, 3)), (4, 8, 8, 3), "jpeg")
    make_precomputed(root / "copies", volume())
    amend(root / "copies/info", lambda it: it["scales"][0]["chunk_sizes"].append([32, 32, 1]))
    cut = stores.chunk_files(make_precomputed(root / "cut", volume("u1"), encoding="jpeg"))[0]
    cut.write_bytes(cut.read_bytes()[:-30])
    before = snapshot(root)

    mounted = mount(root, "--rw")
    for name, reason in {"jpeg/s0": "JPEG", "hub": "JPEG", "copies/s0": "chunk_sizes"}.items():
        assert reason in json.dumps(info_of(mounted / name))
        assert_refuses_writes(mounted / name)
    assert_eio(mounted / "cut/s0/z0000.raw")
    mounted.unmount()
    assert snapshot(root) == before


def test_paths_that_leave_the_store_are_read_and_never_written(tmp_path, mount):
    root, elsewhere, array = tmp_path / "stores", tmp_path / "elsewhere", volume()
    make_precomputed(elsewhere / "precomputed", array)
    make_wkw(elsewhere / "wkw", array)
    make_hub(elsewhere / "hub", array)
    make_precomputed(root / "precomputed", array)
    scale = {"key": "../../elsewhere/precomputed/s0", "resolution": [8, 12, 40]}
    amend(root / "precomputed/info", lambda it: it["scales"].append(it["scales"][0] | scale))
    mags = [{"mag": [1, 1, 1]}, {"mag": [2, 2, 2], "path": str(elsewhere / "wkw/color/1")}]
    make_wkw(root / "near", array, mags=mags)
    make_wkw(root / "far", array, mags=[{"mag": [1, 1, 1], "path": "../../elsewhere/wkw/color/1"}])
    save(root / "up/info.json", {"paths": {"images": "../elsewhere/hub"}})
    save(root / "rooted/info.json", {"paths": {"images": "elsewhere/hub"}})
    before = snapshot(elsewhere)

    mounted = mount(root, "--rw")
    for name in ["precomputed/elsewhere_precomputed_s0", "far/color/1", "up/images", "rooted/images"]:
        np.testing.assert_array_equal(read_volume(mounted / name), array)
        assert "outside the store" in json.dumps(info_of(mounted / name))
        assert_refuses_writes(mounted / name)
    # A write marks the coarser levels as stale, which must stop at the store's edge too.
    for name in ["precomputed/s0", "near/color/1"]:
        patch(mounted / name / "z0000.raw", 0, b"\x01\x02")
    mounted.unmount()
    assert snapshot(elsewhere) == before


def test_hub_datasets_show_the_arrays_that_they_point_at(tmp_path, mount):
    root, array = tmp_path / "bucket", volume()
    images = make_hub(root / "toy/images", array)
    save(root / "toy/set:train/info.json", {"paths": {"pictures": "toy/images", "lost": "toy/gone"}})

    mounted = mount(root, "--rw")
    assert sorted(os.listdir(mounted / "toy/set:train")) == ["lost", "pictures"]
    assert "toy/gone" in info_of(mounted / "toy/set:train/lost")["error"]
    np.testing.assert_array_equal(read_volume(mounted / "toy/images"), array)
    array[2] = 5
    (mounted / "toy/set:train/pictures/z0002.raw").write_bytes(array[2].tobytes())
    np.testing.assert_array_equal(read_volume(mounted / "toy/images"), array)
    mounted.unmount()
    np.testing.assert_array_equal(stores.read(images), array)


def test_ragged_samples_have_their_real_size(tmp_path, mount):
    array, extents = volume(shape=(5, 20, 30)), np.array([[20, 30], [7, 9], [13, 1], [21, 30], [-1, 4]], "i4")
    directory = make_hub(tmp_path / "ragged", array, (2, 12, 16), darray="darray")
    make_hub(directory / "darray", extents, (2, 1), "default")

    mounted = mount(directory, "--rw")
    np.testing.assert_array_equal(read_volume(mounted.path), array)
    for number, (rows, columns) in enumerate(extents[:3]):
        assert (mounted / f"z{number:04}.raw").read_bytes() == array[number, :rows, :columns].tobytes()
        np.testing.assert_array_equal(np.load(mounted / f"z{number:04}.npy"), array[number, :rows, :columns])
    for impossible in ["z0003.raw", "z0004.raw"]:
        assert "darray" in slicefs("cat", directory, impossible, status=1).stderr
    array[1, :7, :9] = volume(shape=(7, 9), seed=1)
    (mounted / "z0001.raw").write_bytes(array[1, :7, :9].tobytes())
    mounted.unmount()

    np.testing.assert_array_equal(stores.read(directory), array)
    np.testing.assert_array_equal(stores.read(directory / "darray"), extents)
