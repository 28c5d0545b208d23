"""A volume that is filled plane by plane through a memory map costs no more than its planes."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.harness import random_volume

SHAPE, DEPTH = (48, 128, 128), 4


def flush_each_plane(path, volume):
    mapped = np.lib.format.open_memmap(path, "w+", volume.dtype, volume.shape)
    for z, plane in enumerate(volume):
        mapped[z] = plane
        mapped.flush()


def reopen_for_each_plane(path, volume):
    np.lib.format.open_memmap(path, "w+", volume.dtype, volume.shape)
    for z, plane in enumerate(volume):
        np.load(path, mmap_mode="r+")[z] = plane


@pytest.mark.parametrize("fill", [flush_each_plane, reopen_for_each_plane])
def test_a_chunk_is_encoded_for_its_own_planes_and_not_for_all(fill, tmp_path, mount):
    array = zarr.create_array(tmp_path / "scan.zarr", shape=SHAPE, chunks=(DEPTH, *SHAPE[1:]), dtype="uint8")
    volume = random_volume(SHAPE, "uint8")
    mounted = mount(tmp_path / "scan.zarr", "--rw")
    fill(mounted / "volume.npy", volume)
    mounted.sync()
    # At worst: each of its planes, the two beside it that share a page with them, and the zeros of
    # the new file, each published once while an older write is unfinished and once after it.
    assert mounted.status()["chunks_encoded"] <= 2 * (DEPTH + 3) * array.nchunks
    mounted.unmount()
    assert_array_equal(array[...], volume)
