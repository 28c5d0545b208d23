"""A read costs the chunks that it touches, and prefetch at most as many again."""

import os

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_array_equal
from support.harness import random_volume, wait_until
from support.stores import make_zarr3

# Four layers of 32 x 16 chunks. A row of the file is one page.
SHAPE, CHUNKS, CHUNK_BYTES = (16, 2048, 1024), (4, 64, 64), 4 * 64 * 64 * 4
BOX = np.s_[4:8, 512:640, 512:640]


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    model = np.broadcast_to(random_volume(SHAPE[1:], "uint32"), SHAPE)
    return make_zarr3(tmp_path_factory.mktemp("volume") / "a.zarr", model, CHUNKS, compressor=None), model


def by_crop(root):
    return np.fromfile(root / "z_4..8+y_512..640+x_512..640/volume.raw", "uint32")


def by_pread(root):
    with open(root / "volume.raw", "rb", buffering=0) as file:
        starts = (4 * np.ravel_multi_index((z, y, 512), SHAPE) for z in range(4, 8) for y in range(512, 640))
        return np.frombuffer(b"".join(os.pread(file.fileno(), 4 * 128, start) for start in starts), "uint32")


def by_mapping(root):
    return np.array(np.load(root / "volume.npy", mmap_mode="r")[BOX])


def by_itk(root):
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(root / "volume.mha"))
    reader.SetExtractIndex((512, 512, 4))
    reader.SetExtractSize((128, 128, 4))
    return sitk.GetArrayFromImage(reader.Execute())


# ITK's buffer takes whole rows, and the kernel also reads around a mapped page: that makes 3 and 4 rows of
# 16 chunks. Reading the header takes another row. Prefetch may double each of these.
@pytest.mark.parametrize(("read", "touched"), [(by_crop, 4), (by_pread, 4), (by_itk, 64), (by_mapping, 80)])
def test_a_box_costs_the_chunks_under_the_bytes_that_are_asked_for(volume, mount, read, touched):
    store, model = volume
    root = mount(store, "--refresh", "600")
    assert_array_equal(read(root).ravel(), model[BOX].ravel())
    assert root.status()["chunks_decoded"] <= 2 * touched


def test_a_search_for_a_header_is_not_taken_for_the_start_of_a_sweep(tmp_path, mount):
    model = np.broadcast_to(random_volume((512, 512), "uint8"), (64, 512, 512))
    root = mount(make_zarr3(tmp_path / "a.zarr", model, (32, 32, 32), compressor=None), "--refresh", "600")
    with open(root / "volume.raw", "rb", buffering=0) as file:
        os.pread(file.fileno(), 8, model.nbytes - 8)
        for z in range(32, 60):
            assert os.pread(file.fileno(), 64 * 512, z * 512 * 512) == model[z, :64].tobytes()
    assert root.status()["chunks_decoded"] == 1 + 2 * 16


def test_voxels_in_adjacent_planes_cost_one_chunk(volume, mount):
    store, model = volume
    root = mount(store, "--refresh", "600")
    with open(root / "volume.raw", "rb", buffering=0) as file:
        for z in (4, 5, 6):
            start = 4 * np.ravel_multi_index((z, 1000, 1000), SHAPE)
            assert os.pread(file.fileno(), 4, start) == model[z, 1000, 1000].tobytes()
    status = root.status()
    assert (status["chunks_decoded"], status["prefetched_bytes"]) == (1, 0)


def test_status_counts_prefetch_until_it_is_used(volume, mount):
    store, model = volume
    root = mount(store, "--refresh", "600")

    def read(planes):
        for z in planes:
            assert (root / f"y_..256/z{z:04}.raw").read_bytes() == model[z, :256].tobytes()

    read(range(3))
    wait_until(lambda: root.status()["prefetch_unused_bytes"] > 0, 60)
    assert root.status()["prefetch_unused_bytes"] <= model[:3, :256].nbytes
    read(range(3, 16))
    status = root.status()
    assert status["prefetch_unused_bytes"] == 0 < status["prefetched_bytes"]
    assert status["chunks_decoded"] * CHUNK_BYTES == model[:, :256].nbytes


def test_tiles_over_chunks_of_one_plane_decode_each_once(tmp_path, mount):
    model = random_volume((32, 512, 512), "uint8")
    root = mount(make_zarr3(tmp_path / "a.zarr", model, (1, 512, 512)), "--cache-size", "4M", "--refresh", "600")
    tiles = [np.fromfile(file, "uint8") for file in sorted((root / "tiles_128").glob("*.raw"))]
    assert_array_equal(np.reshape(tiles, (4, 4, 32, 128, 128)).transpose(2, 0, 3, 1, 4).reshape(model.shape), model)
    assert root.status()["chunks_decoded"] == 32
