"""`slicefs create`."""

import numpy as np
import pytest
import zarr
from support.harness import random_volume, slicefs
from support.ingest import FORMATS, assert_same, files_of, multiscale, placement, read_levels, validate_ome
from support.stores import load

LEVELS = {"n5": "s0", "wkw": "color/1", "precomputed": "4_8_40"}
BOUNDS = ["--bounds", "80nm..0.2um,16..56nm,400..430", "--voxel-size", "40nm,8nm,4nm"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_new_image_is_empty_and_takes_slices(mount, dest, format):
    slicefs("create", dest, *BOUNDS, "--dtype", "uint16", "--format", format)
    assert_same(read_levels(dest)[0], np.zeros((3, 5, 8), "uint16"))
    mounted, volume = mount(dest, "--rw"), random_volume((3, 5, 8), "uint16")
    (mounted / LEVELS.get(format, "0") / "volume.raw").write_bytes(volume.tobytes())
    mounted.unmount()
    assert_same(read_levels(dest)[0], volume)


@pytest.mark.parametrize("source", FORMATS[:-1])
def test_bounds_and_like_keep_the_place_in_the_world(tmp_path, dest, source):
    slicefs("create", dest, *BOUNDS, "--dtype", "int16", "--format", source)
    slicefs("create", tmp_path / "copy", "--like", dest)
    assert placement(tmp_path / "copy") == ([40, 8, 4], [100, 20, 402])
    assert_same(read_levels(tmp_path / "copy")[0], np.zeros((3, 5, 8), "int16"))
    validate_ome(tmp_path / "copy")
    slicefs("create", tmp_path / "pc", "--like", dest / LEVELS.get(source, "0"), "--format", "precomputed")
    assert load(tmp_path / "pc/info")["scales"][0]["voxel_offset"] == [100, 2, 2]


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_fill_and_axes(dest, format):
    cases = [
        ("float32", "nan"),
        ("float16", "-inf"),
        ("int8", -3),
        ("uint64", 2**64 - 1),
        ("bool", 1),
        ("complex64", 1.5),
    ]
    for dtype, fill in cases:
        flags = ["--dtype", dtype, "--fill", fill, "--format", format, "--overwrite", "--labels"]
        slicefs("create", dest, "--shape", "2,3,4", "--axes", "tyx", *flags)
        assert_same(read_levels(dest)[0], np.full((2, 3, 4), fill, dtype))
    assert multiscale(dest)["axes"][0] == {"name": "t", "type": "time"}
    validate_ome(dest)


def test_classes_are_laid_out_as_by_cellmap_data(dest):
    bounds = ["--bounds", "1..2um,0..1um,-1..1um", "--voxel-size", "0.25um"]
    slicefs("create", dest, *bounds, "--classes", "mito,er")
    assert "exists" in slicefs("create", dest, *bounds, "--classes", "er", "--append", status=1).stderr
    slicefs("create", dest, *bounds, "--classes", "nuc", "--append")
    group = zarr.open_group(dest, mode="r", zarr_format=2)
    assert sorted(group) == ["er", "mito", "nuc"]
    for name in group:
        assert_same(group[name]["s0"][...], np.zeros((4, 4, 8), "float32"))
        assert placement(dest / name) == ([250] * 3, [1000, 0, -1000])
        assert {axis["unit"] for axis in multiscale(dest / name)["axes"]} == {"nanometer"}
        validate_ome(dest / name)


def test_a_terabyte_is_thousands_of_files(dest):
    slicefs("create", dest, "--shape", "2500,20000,20000", "--voxel-size", "32nm,4nm,4nm")
    array = zarr.open_array(dest / "0", mode="r")
    assert array.chunks == (16, 256, 256)
    assert np.prod(-(-np.array(array.shape) // array.shards)) < 5000
    assert len(files_of(dest)) == 2


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("", 2, "--shape"),
        ("--shape 0,4,4", 2, "above zero"),
        ("--shape 4x4x4", 2, "commas"),
        ("--shape 9999999999,9999999999,9999999999", 1, "limit"),
        ("--shape 4,4,9999999999 --format wkw", 1, "limit"),
        ("--shape 4,4,4 --chunks 99999", 1, "limit"),
        ("--shape 4,4,4 --chunks 2,2", 2, "z,y,x"),
        ("--shape 4,4,4 --chunks 3 --shards 4", 2, "multiple"),
        ("--shape 4,4,4 --shards 4 --format n5", 2, "zarr3"),
        ("--shape 4,4,4 --format wkw --chunks 3", 2, "powers of two"),
        ("--shape 4,4,4 --format n5 --dtype bool", 1, "cannot hold bool"),
        ("--shape 4,4,4 --format n5 --fill 1", 2, "no fill value"),
        ("--shape 4,4,4 --fill 256", 2, "cannot hold the value 256"),
        ("--shape 4,4,4 --voxel-size 0nm", 2, "above zero"),
        ("--shape 4,4,4 --voxel-size 8parsec", 2, "8nm"),
        ("--shape 4,4,4 --classes ../up", 2, "letters"),
        ("--bounds 0..1um,0..1um", 2, "--voxel-size"),
        ("--bounds 2..1um,0..1um --voxel-size 1um", 2, "low to high"),
        ("--bounds -1..1um,0..1um --voxel-size 1um --format wkw", 1, "voxel -1"),
    ],
)
def test_bad_options_write_nothing(dest, flags, status, cause):
    assert cause in slicefs("create", dest, *flags.split(), status=status).stderr
    assert not dest.exists()


def test_a_zip_is_not_made_a_folder(tmp_path):
    assert "read-only" in slicefs("create", tmp_path / "a.zarr.ZIP", "--shape", "4,4", status=1).stderr


def test_existing_data_is_refused(dest):
    slicefs("create", dest, "--shape", "4,4,4")
    before = files_of(dest)
    assert "--overwrite" in slicefs("create", dest, "--shape", "2,2", status=1).stderr
    slicefs("create", dest, "--shape", "2,2", "--append", status=1)
    assert files_of(dest) == before
