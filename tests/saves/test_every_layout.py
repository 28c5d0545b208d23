"""The layouts beyond raw, NumPy, TIFF and MRC follow the same rules of saving."""

import numpy as np
import pytest
from support.harness import random_volume, run
from support.savers import COPIERS, scan_fixture, shell  # noqa: F401
from support.views import store

# A plane is one whole tile of an OME-TIFF, so that the last third of every file holds voxels.
SHAPE = (3, 256, 256)
WHOLE = ["volume.nrrd", "volume.mha", "volume.nii", "volume.nii.gz", "volume.ome.tif", "volume.mrcs"]
NAMES = {name: ... for name in WHOLE} | {"z0002.ome.tif": 2, "png/z0002.png": 2}


@pytest.fixture
def other(tmp_path, mount):
    """A second dataset, whose files are saves for the first."""
    array = store(tmp_path / "other.zarr", random_volume(SHAPE, "uint16", 99), SHAPE)
    return array, mount(tmp_path / "other.zarr", "--refresh", "0")


def test_copies_are_stored_by_every_route(tmp_path, scan, other):
    scan, (array, source) = scan(shape=SHAPE), other
    for name, index in NAMES.items():
        copy = tmp_path / name.rpartition("/")[2]
        for copier in "cp", "mv within", "rsync --inplace, deltas", "cat >":
            array[index] = scan.edit(index)
            copy.write_bytes((source / name).read_bytes())
            shell(COPIERS[copier], copy, scan / name)
            scan.check(f"{copier} {name}")
    scan.finish()


def test_rsync_may_rewrite_a_part_of_a_tiled_or_compressed_file(tmp_path, scan, other):
    scan, (array, source) = scan(shape=SHAPE), other
    for name in "volume.ome.tif", "volume.nii.gz":
        scan.edit(np.s_[1, 100:110])
        array[...] = scan.voxels
        (copy := tmp_path / name).write_bytes((source / name).read_bytes())
        shell(COPIERS["rsync --inplace, deltas"], copy, scan / name)
        scan.check(name)
    scan.finish()


def test_a_part_of_a_file_stores_nothing(tmp_path, scan, other):
    scan, (_, source) = scan(shape=SHAPE), other
    for name in NAMES:
        content = (source / name).read_bytes()
        (part := tmp_path / "part").write_bytes(content[: len(content) * 2 // 3])
        run("cp", part, scan / name, status=1)
        assert scan.kept(name, "") == content[: len(content) * 2 // 3]
        scan.check(name)
    scan.finish_with_failure(*NAMES)


def test_a_copy_that_was_sized_and_cut_off_stores_nothing(scan, other):
    scan, (_, source) = scan(["--share", "--view", "raw"], shape=SHAPE), other
    for name in NAMES:
        content = (source / name).read_bytes()
        with pytest.raises(OSError, match="Invalid argument"), open(scan / name, "wb", buffering=0) as file:
            file.truncate(len(content))
            file.write(content[: len(content) * 2 // 3])
        scan.check(name)
    scan.finish_with_failure(*NAMES)
