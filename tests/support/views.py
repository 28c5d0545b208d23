"""What the tests of views and tiles share."""

import os

import numpy as np
import zarr


def store(path, voxels, chunks=None, axes=None, **options):
    chunks = chunks or tuple(max(1, min(n, 5)) for n in voxels.shape)
    array = zarr.create_array(
        path, shape=voxels.shape, dtype=voxels.dtype, chunks=chunks, dimension_names=axes and list(axes), **options
    )
    array[...] = voxels
    return array


def listed(folder):
    return [name for name in os.listdir(folder) if not name.startswith(".")]


def assert_same(got, expected, note=""):
    np.testing.assert_array_equal(got, expected, err_msg=str(note), strict=True)
