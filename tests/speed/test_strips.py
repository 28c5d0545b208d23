"""Layers that are large enough to be cached as strips, and lent to the kernel from there."""

import os

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support import stores
from support.harness import random_volume, read_volume, wait_until
from support.safety import BOTH_PATHS, name, patch

# Two layers of 9 MiB, with partial chunks on every axis.
SHAPE, CHUNKS, CHUNK_COUNT = (14, 500, 1100), (8, 64, 64), 2 * 8 * 18
ROW_BYTES = 2 * SHAPE[2]


@pytest.fixture
def model():
    return random_volume(SHAPE, "uint16")


@pytest.fixture
def store(tmp_path, model):
    return stores.make_zarr3(tmp_path / "a.zarr", model, CHUNKS)


def sweep(root, model):
    for z, plane in enumerate(model):
        assert (root / name(z)).read_bytes() == plane.tobytes(), z


@BOTH_PATHS
def test_every_view_is_served_from_one_decode(store, model, mount, flags):
    root = mount(store, "--refresh", "600", *flags)
    sweep(root, model)
    assert_array_equal(tifffile.imread(root / "z0009.tif"), model[9])
    assert_array_equal(np.load(root / "z0003.npy"), model[3])
    assert_array_equal(read_volume(root.path), model)
    assert_array_equal(read_volume(root / "xz"), model.transpose(1, 0, 2))
    assert_array_equal(read_volume(root / "y_..by-1+x_7..1090"), model[:, ::-1, 7:1090])
    assert (root / "be" / name(13)).read_bytes() == model[13].byteswap().tobytes()
    assert root.status()["chunks_decoded"] == CHUNK_COUNT
    assert root.status()["cache_bytes"] < 1.02 * CHUNK_COUNT * np.prod(CHUNKS) * 2


def test_chunks_that_a_crop_has_cached_are_not_decoded_again(store, model, mount):
    root = mount(store, "--refresh", "600")
    assert_array_equal(read_volume(root / "y_100..300+x_500..600"), model[:, 100:300, 500:600])
    sweep(root, model)
    assert root.status()["chunks_decoded"] == CHUNK_COUNT


def test_reads_may_start_and_end_anywhere(store, model, mount):
    root, rng, whole = mount(store), np.random.default_rng(0), model.tobytes()
    sweep(root, model)
    # Whole chunks would hold a fifth more, for their parts beyond the edges.
    assert root.status()["cache_bytes"] < 1.02 * model.nbytes
    with open(root / "volume.raw", "rb", buffering=0) as file:
        for offset, count in zip(rng.integers(len(whole), size=60), rng.integers(3 << 20, size=60), strict=True):
            assert os.pread(file.fileno(), count, offset) == whole[offset : offset + count], (offset, count)


@pytest.mark.parametrize("kind", ["zarr3-sharded", "n5", "precomputed"])
def test_other_formats_and_absent_chunks(tmp_path, model, mount, kind):
    model[:8, 64:128], model[8:, 128:192, 64:256] = 0, 0
    store = stores.FORMATS[kind](tmp_path / "a", model, CHUNKS)
    sweep(mount(store), model)


def test_a_write_replaces_what_was_cached(store, model, mount):
    root = mount(store, "--rw", "--refresh", "600")
    sweep(root, model)
    patch(root / name(2), 70 * ROW_BYTES + 200, b"\1\0" * 100)
    model[2, 70, 100:200] = 1
    sweep(root, model)
    root.sync()
    sweep(root, model)
    assert_array_equal(stores.read(store), model)


def test_a_change_from_outside_is_seen(store, model, mount):
    root = mount(store, "--refresh", "1")
    sweep(root, model)
    model[9, 499, 1099] += 1
    stores.open_tensorstore(store)[9].write(model[9]).result()
    wait_until(lambda: (root / name(9)).read_bytes() == model[9].tobytes())


def test_a_damaged_chunk_fails_only_the_reads_that_need_it(store, model, mount):
    (store / "c/1/3/5").write_bytes(b"damaged")
    root = mount(store, "--refresh", "600")
    sweep(root, model[:8])
    for z in range(8, 14):
        stores.assert_eio(root / name(z))
    with open(root / name(9), "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 640, 200 * ROW_BYTES) == model[9, 200, :320].tobytes()
    assert_array_equal(read_volume(root / "x_384.."), model[..., 384:])
    assert root.status()["chunks_decoded"] < 1.2 * CHUNK_COUNT
