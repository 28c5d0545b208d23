"""Whatever grows with use stays within --cache-size plus 64 MiB, and makes nothing else dearer."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_array_equal
from support import stores
from support.harness import random_volume, wait_until
from support.stores import make_zarr3, peak_memory

MIB = 1 << 20


def empty_store(path, shape, chunks):
    metadata = {"zarr_format": 2, "shape": shape, "chunks": chunks, "dtype": "|u1", "fill_value": 0, "order": "C"}
    stores.save(path / ".zarray", metadata | {"compressor": None, "filters": None})
    return path


def test_memory_of_absent_chunks(tmp_path, mount):
    root = mount(empty_store(tmp_path / "a.zarr", (10_000, 12_800, 12_800), (64, 64, 64)), "--cache-size", "8M")
    for z in range(0, 4 * 64, 64):
        assert (root / f"y_..by100+x_..by100/z{z:04}.raw").read_bytes() == bytes(128 * 128)
    assert peak_memory(root) <= (8 + 64) * MIB


def test_memory_of_names(tmp_path, mount):
    root = mount(empty_store(tmp_path / "a.zarr", (40_000, 16, 16), (64, 16, 16)), "--cache-size", "8M")
    for z in range(40_000):
        assert os.stat(f"{root.path}/z{z:05}.raw").st_size == 256
    assert peak_memory(root) <= (8 + 64) * MIB


def test_memory_of_ranges(tmp_path, mount):
    store = empty_store(tmp_path / "a.zarr", (48, 1024, 2048), (16, 256, 256))
    root = mount(store, "--rw", "--cache-size", "8M")
    with open(root / "volume.raw", "r+b", buffering=0) as file:
        for row in range(48 * 1024):
            os.pwrite(file.fileno(), b"\1" * 64, row * 2048 + 128)
    root.sync()
    assert peak_memory(root) <= (8 + 64) * MIB
    assert stores.read(store)[..., 128:192].all()


def test_memory_of_many_readers_of_large_chunks(tmp_path, mount):
    model = np.broadcast_to(random_volume((512, 512), "uint64"), (64, 512, 512))
    store = make_zarr3(tmp_path / "a.zarr", model, (64, 128, 128))
    root = mount(store, "--cache-size", "32M", "--threads", "16")
    with ThreadPoolExecutor(8) as readers:
        planes = readers.map(lambda z: (root / f"z{z:04}.raw").read_bytes(), range(24))
        assert set(planes) == {model[0].tobytes()}
    assert peak_memory(root) <= (32 + 64 + 2 * 8) * MIB


def test_memory_of_a_shard_that_is_read_and_saved(tmp_path, mount):
    model = np.broadcast_to(random_volume((2048, 2048), "uint8"), (32, 2048, 2048))
    store = make_zarr3(tmp_path / "a.zarr", model, (8, 256, 512), shards=model.shape, compressor=None)
    root = mount(store, "--rw", "--cache-size", "48M")
    for z in range(32):
        file = root / f"z{z:04}.raw"
        file.write_bytes((~np.fromfile(file, "uint8")).tobytes())
    root.sync()
    assert peak_memory(root) <= (48 + 64) * MIB
    assert_array_equal(stores.read(store), ~model)


def test_saves_and_lookups_leave_other_cached_chunks_alone(tmp_path, mount):
    model = random_volume((32, 64, 64), "uint8")
    root = mount(make_zarr3(tmp_path / "a.zarr", model, (8, 16, 16)), "--rw", "--refresh", "600")

    def misses_of_reading_again():
        before = root.status()["cache_misses"]
        assert (root / "z_8../volume.raw").read_bytes() == model[8:].tobytes()
        assert (root / "z_8../yz/x0005.raw").read_bytes() == model[8:, :, 5].tobytes()
        return root.status()["cache_misses"] - before

    assert misses_of_reading_again() > 0
    (root / "z0000.raw").write_bytes(bytes(64 * 64))
    root.sync()
    for job in range(300):
        assert not (root / f"out_job{job}/z0000.raw").exists()
    assert misses_of_reading_again() == 0
    assert root.status()["chunks_encoded"] == 16


def test_spilling_resumes_after_a_failure(tmp_path, mount):
    model = np.broadcast_to(random_volume((512, 512), "uint8"), (96, 512, 512))
    store = make_zarr3(tmp_path / "a.zarr", model, (32, 64, 64))
    root = mount(store, "--cache-size", "2M", "--spill-dir", tmp_path / "spill", "--refresh", "600")

    def read(z):
        assert (root / f"z{z:04}.raw").read_bytes() == model[z].tobytes()
        return root.status()

    (tmp_path / "spill").rename(tmp_path / "away")
    assert read(0)["spill_bytes"] == 0
    (tmp_path / "away").rename(tmp_path / "spill")
    # In turns, so that each read finds the other's planes in the cache and has to load its own.
    wait_until(lambda: read(0)["spill_bytes"] + read(31)["spill_bytes"] + read(16)["spill_bytes"] > 0, 60)
    before = root.status()["cache_misses"]
    for z in range(64, 95):
        assert (root / f"z{z:04}.raw").read_bytes() == model[z].tobytes()
    assert read(95)["cache_misses"] - before <= 64
