"""Damaged objects and metadata in N5, WKW, precomputed and Hub stores."""

import gzip
import json
import os
import pickle
import shutil
import struct
import zlib
from functools import partial

import numpy as np
import pytest
from support import stores
from support.formats import amend, patch, segmentation, volume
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
    sharding,
)


class Touch:
    """Unpickling this would make a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def put(offset, data):
    return lambda old: old[:offset] + data + old[offset + len(data) :]


def repickle(**changes):
    return lambda old: pickle.dumps(pickle.loads(old) | changes)


def test_damage_is_eio_for_the_reads_that_touch_it(tmp_path, mount):
    huge = struct.pack("<Q", 2**62)
    lz4_wkw = partial(make_wkw, block_type="lz4")
    sharded = partial(make_precomputed, sharding=sharding("identity", "raw", 0, 0, 6))
    raw_n5 = partial(make_n5, compression={"type": "raw"})
    builders = {**stores.FORMATS, "precomputed-sharded": sharded, "java": make_n5_lz4, "labels": segmentation}
    cases = {f"{name}-cut": (make, lambda old: old[:40]) for name, make in builders.items() if "zarr" not in name}
    cases |= {
        "n5-empty": (make_n5, lambda old: b""),
        "n5-mode": (raw_n5, put(1, b"\x02")),
        "n5-rank": (raw_n5, put(2, b"\xff\xff")),
        "n5-huge-block": (raw_n5, put(4, b"\x7f\xff\xff\xff")),
        "n5-small-block": (raw_n5, put(7, b"\x07")),
        "n5-bomb": (make_n5, lambda old: old[:16] + gzip.compress(bytes(1 << 24))),
        "java-length": (make_n5_lz4, put(29, b"\xff\xff\xff\x7f")),
        "java-checksum": (make_n5_lz4, put(33, b"\x01\x02\x03")),
        "wkw-magic": (make_wkw, put(0, b"XYZ")),
        "wkw-sides": (lz4_wkw, put(4, b"\xff")),
        "wkw-dtype": (make_wkw, put(6, b"\x05")),
        "wkw-first-block": (make_wkw, put(8, b"\x14")),
        "wkw-table-huge": (lz4_wkw, put(16, huge)),
        "wkw-table-zero": (lz4_wkw, put(16, bytes(8))),
        "precomputed-long": (make_precomputed, lambda old: old + bytes(4)),
        "labels-channel": (segmentation, put(0, b"\xff\xff\xff\xff")),
        "labels-table": (segmentation, put(4, b"\xff\xff\xff")),
        "labels-width": (segmentation, put(7, b"\x03")),
        "labels-indexes": (segmentation, put(8, b"\xff\xff\xff\x7f")),
        "shard-end": (sharded, put(8, huge)),
        "shard-start": (sharded, put(0, huge)),
        "shard-id": (sharded, lambda old: old[:-24] + huge + old[-16:]),
        "shard-other-id": (sharded, lambda old: old[:-24] + b"\x01" + old[-23:]),
        "shard-gap": (sharded, lambda old: old[:-16] + huge + old[-8:]),
        "shard-size": (sharded, lambda old: old[:-8] + huge),
        "hub-shape": (make_hub, repickle(shape=(8, 4, 8))),
        "hub-dtype": (make_hub, repickle(dtype="float32")),
        "hub-length": (make_hub, lambda old: b"\x80\x04\x8e" + huge),
        "hub-code": (make_hub, repickle(extra=Touch(tmp_path / "executed"))),
    }
    root, array, damaged = tmp_path / "stores", volume("u4", (20, 8, 8)), {}
    for name, (make, damage) in cases.items():
        directory = make(root / name, array)
        file = stores.chunk_files(directory)[0]
        file.write_bytes(damage(file.read_bytes()))
        damaged[directory.relative_to(root)] = file

    mounted = mount(root, "--rw")
    for place, file in damaged.items():
        assert_eio(mounted / place / "z0000.raw")
        assert str(file).removesuffix(".gz") in json.dumps(mounted.status()["errors"])
        assert (mounted / place / "z0019.raw").read_bytes() == array[19].tobytes(), place
    assert not (tmp_path / "executed").exists()

    # Writing every voxel needs nothing of the old objects.
    for place in damaged:
        patch(mounted / place / "volume.raw", 0, array[::-1].tobytes())
    mounted.unmount()
    for place in damaged:
        np.testing.assert_array_equal(stores.read(root / place), array[::-1], str(place))


def folder_for_file(file):
    file.unlink()
    file.mkdir()
    return file


def file_for_folder(file):
    shutil.rmtree(file.parent)
    file.parent.touch()
    return file.parent


@pytest.mark.parametrize("obstruct", [folder_for_file, file_for_folder])
def test_an_object_with_something_else_in_its_way_is_not_absent(tmp_path, mount, obstruct):
    root, array, obstacles = tmp_path / "stores", volume("u4", (20, 8, 8)), {}
    for name, make in stores.FORMATS.items():
        directory = make(root / name, array)
        file = stores.chunk_files(directory)[0]
        if obstruct is folder_for_file or file.parent != directory:
            obstacles[directory.relative_to(root)] = obstruct(file)
    assert len(obstacles) >= 6

    mounted = mount(root, "--rw")
    for place, obstacle in obstacles.items():
        assert_eio(mounted / place / "z0000.raw")
        assert str(obstacle) in json.dumps(mounted.status()["errors"])
    place = next(place for place in obstacles if place.parts[0] == "wkw-raw")
    patch(mounted / place / "volume.raw", 0, array.tobytes())
    assert "was expected here" in slicefs("sync", mounted.path, status=1).stderr

    (os.rmdir if obstruct is folder_for_file else os.unlink)(obstacles[place])
    mounted.unmount()
    np.testing.assert_array_equal(stores.read(root / place), array)


def test_small_chunks_that_expand_to_a_gibibyte_are_refused(tmp_path, mount):
    bomb = gzip.compress(bytes(1 << 24)) * 64
    size = struct.pack(">IIBBBBB", 1 << 15, 1 << 15, 8, 0, 0, 0, 0)
    header = b"IHDR" + size + struct.pack(">I", zlib.crc32(b"IHDR" + size))
    shard = struct.pack("<QQ", 0, len(bomb)) + bomb
    in_shard = struct.pack("<QQ", len(bomb), len(bomb) + 24) + bomb + struct.pack("<QQQ", 0, 0, len(bomb))
    one_shard = sharding("identity", "gzip", 0, 0, 0)
    cases = {
        "n5": (make_n5, lambda old: old[:16] + bomb),
        "hub": (partial(make_hub, compress="gzip"), repickle(data=bomb)),
        "gz": (partial(make_precomputed, gz=True), lambda old: bomb),
        "png": (partial(make_precomputed, encoding="png"), put(12, header)),
        "index": (partial(make_precomputed, sharding=one_shard), lambda old: shard),
        "data": (
            partial(make_precomputed, sharding=one_shard | {"minishard_index_encoding": "raw"}),
            lambda old: in_shard,
        ),
    }
    root, places = tmp_path / "stores", []
    for name, (make, damage) in cases.items():
        # Chunks are large enough that no bomb is turned away for its stored size alone.
        directory = make(root / name, np.ones((4, 512, 512), "u1"), (4, 512, 512))
        (file,) = stores.chunk_files(directory)
        file.write_bytes(damage(file.read_bytes()))
        places.append(directory.relative_to(root))
    mounted = mount(root)
    for place in places:
        assert_eio(mounted / place / "z0000.raw")
    assert peak_memory(mounted) < 300 << 20


@pytest.mark.parametrize("format", ["wkw-raw", "wkw-lz4", "precomputed-sharded"])
def test_a_damaged_object_is_not_replaced_by_part_of_it(format, tmp_path, mount):
    directory = stores.FORMATS[format](tmp_path / "store", volume(shape=(16, 16, 16)))
    for file in stores.chunk_files(directory):
        file.write_bytes(file.read_bytes()[:-10])
    before = [file.read_bytes() for file in stores.chunk_files(directory)]

    mounted = mount(directory, "--rw")
    patch(mounted / "volume.raw", 0, bytes(4 * 16 * 16 * 2))
    assert str(directory) in mounted.sync(status=1).stderr
    assert [file.read_bytes() for file in stores.chunk_files(directory)] == before


def test_bad_metadata_is_named_and_hides_no_sibling(tmp_path, mount):
    root, array = tmp_path / "stores", volume()
    cases = {
        "snappy": (make_n5, "attributes.json", lambda it: it.update(compression={"type": "snappy"})),
        "object": (make_n5, "attributes.json", lambda it: it.update(dataType="object")),
        "above zero": (make_n5, "attributes.json", lambda it: it.update(blockSize=[0, 8, 8])),
        "limit": (make_n5, "attributes.json", lambda it: it.update(dimensions=[2**40] * 3)),
        "dimensions": (make_n5, "attributes.json", lambda it: it.update(dimensions=[-1, 2, 3])),
        "crackle": (make_precomputed, "info", lambda it: it["scales"][0].update(encoding="crackle")),
        "voxel_offset": (make_precomputed, "info", lambda it: it["scales"][0].update(voxel_offset=[2**63 - 1] * 3)),
        "minishard_bits": (
            make_precomputed,
            "info",
            lambda it: it["scales"][0].update(sharding=sharding(minishard_bits=60)),
        ),
        "sha1": (make_precomputed, "info", lambda it: it["scales"][0].update(sharding=sharding("sha1"))),
        "shape [1, 0, 1]": (make_precomputed, "info", lambda it: it["scales"][0].update(chunk_sizes=[[1, 0, 1]])),
        "for a file": (make_precomputed, "info", lambda it: it["scales"][0].update(size=[2**30] * 3)),
        "shape [0, 1, 1]": (make_hub, "info.json", lambda it: it.update(chunk_shape=[0, 1, 1])),
        "rechunk": (make_hub, "info.json", lambda it: it.update(chunk_shape=[2**32] * 3)),
        "<U5": (make_hub, "info.json", lambda it: it.update(dtype="<U5")),
        "webp": (make_hub, "info.json", lambda it: it.update(compress="webp")),
        "outside": (make_hub, "info.json", lambda it: it.update(darray="../0")),
        "mag [1.5,1,1]": (make_wkw, PROPERTIES, lambda it: it["dataLayers"][0].update(mags=[{"mag": [1.5, 1, 1]}])),
        "topLeft": (make_wkw, PROPERTIES, lambda it: it["dataLayers"][0]["boundingBox"].update(topLeft=[-4, 0, 0])),
    }
    broken, good = {}, []
    for number, (cause, (make, document, change)) in enumerate(cases.items()):
        broken[cause] = make(root / str(number), array)
        amend(root / str(number) / document, change)
    broken["voxel type"] = make_wkw(root / "header", array)
    patch(broken["voxel type"] / "header.wkw", 6, b"\x63")
    broken["chunks of [32768, 32768, 32768]"] = make_wkw(root / "sides", array)
    patch(root / "sides/color/1/header.wkw", 4, b"\xff")
    for make, document in {make: document for make, document, _ in cases.values()}.items():
        store = root / f"édité {make.__name__}"
        good.append(make(store, array))
        edited = json.dumps(dict(reversed(load(store / document).items())), indent=1)
        (store / document).write_text("\ufeff" + edited, "utf-8", newline="\r\n")
    (root / "info").write_text("Scanned on Tuesday.\n")
    (root / "info.json").write_text('{"operator": "night shift"}')

    mounted = mount(root)
    for cause, directory in broken.items():
        folder = mounted / directory.relative_to(root)
        assert os.listdir(folder) == [".info.json"], cause
        assert cause in info_of(folder)["error"].replace(str(root), "")
    for directory in good:
        np.testing.assert_array_equal(read_volume(mounted / directory.relative_to(root)), array)


@pytest.mark.parametrize("wrong", [["4", "6", "40"], [4, None, 40], [4, 0, 40], [4, 6, 40, 1], "4nm"])
def test_a_voxel_size_that_cannot_be_used_is_a_warning(tmp_path, wrong):
    cases = [
        (make_wkw, PROPERTIES, lambda it: it.update(scale=wrong)),
        (make_wkw, PROPERTIES, lambda it: it["scale"].update(factor=wrong)),
        (make_precomputed, "info", lambda it: it["scales"][0].update(resolution=wrong)),
        (make_n5, "attributes.json", lambda it: it.update(pixelResolution={"dimensions": wrong})),
        (make_n5, "attributes.json", lambda it: it.update(transform={"scale": wrong})),
    ]
    for number, (make, document, change) in enumerate(cases):
        make(tmp_path / str(number), volume())
        amend(tmp_path / str(number) / document, change)
    datasets = json.loads(slicefs("info", tmp_path, "--json").stdout)["datasets"]
    assert len(datasets) == len(cases)
    for dataset in datasets:
        assert json.dumps(wrong, separators=(",", ":")) in dataset["warning"]
        assert dataset["voxel_size"] == [None] * 3


def test_a_scale_without_a_resolution_is_never_taken_for_the_finest(tmp_path):
    slicefs("create", tmp_path, "--shape", "8,8,8", "--chunks", 4, "--format", "precomputed")
    slicefs("downsample", tmp_path)
    amend(tmp_path / "info", lambda it: it["scales"][1].update(resolution=["2", "2", "2"]))
    before = load(tmp_path / "info")
    assert 'resolution of scale "2_2_2"' in slicefs("downsample", tmp_path, status=1).stderr
    assert load(tmp_path / "info") == before
