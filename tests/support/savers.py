"""What the tests of stored and of refused saves share."""

import re
from contextlib import suppress
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from support.harness import random_volume, read_volume, run, wait_until
from support.views import assert_same, store

# A plane spans several pages, strips and chunks, and ends within one of each.
SHAPE = (4, 70, 90)
BOTH_CACHE_MODES = pytest.mark.parametrize("flags", [[], ["--buffered"]], ids=["direct", "buffered"])


class Scan:
    """A writable mount of one dataset, and the voxels that it should hold."""

    def __init__(self, tmp_path, mount, flags=(), dtype="uint16", shape=SHAPE, axes=None):
        self.voxels = random_volume(shape, dtype)
        self.array = store(tmp_path / "a.zarr", self.voxels, (*[3] * (len(shape) - 2), 64, 64), axes)
        self.mount = mount(tmp_path / "a.zarr", "--rw", *flags)
        self.seed = 0

    def __truediv__(self, name):
        return self.mount / name

    def edit(self, index=...):
        """New voxels, which are from now on expected at `index`."""
        self.seed += 1
        self.voxels[index] = new = random_volume(self.voxels[index].shape, self.voxels.dtype, self.seed)
        return new

    def check(self, note=""):
        assert_same(read_volume(self.mount.path), self.voxels, note)

    def finish(self):
        self.check()
        self.mount.unmount()
        assert_same(self.array[...], self.voxels)

    def kept(self, name, reason):
        """The bytes of the copy that `status` names.

        If a program opens its file twice, the second release replaces the report and the copy of the first.
        """
        reports, copies = [], []

        def is_kept():
            reports[:] = [report for report in self.mount.status()["rejected"] if report.startswith(f"{name} ")]
            if len(reports) == 1 and re.search(reason, reports[0]):
                with suppress(FileNotFoundError):
                    copies.append(Path(reports[0].split("kept as ")[1]).read_bytes())
            return copies

        try:
            wait_until(is_kept, 60)
        except AssertionError as error:
            error.add_note(f"wanted one report of {name} with {reason!r} and its copy, and found {reports}")
            raise
        return copies[0]

    def finish_with_failure(self, *names):
        self.check()
        message = self.mount.unmount(status=1).stderr
        assert all(name in message for name in names), message
        assert_same(self.array[...], self.voxels)


@pytest.fixture(name="scan")
def scan_fixture(tmp_path, mount):
    return lambda *arguments, **options: Scan(tmp_path, mount, *arguments, **options)


def write(path, voxels):
    """In the layout that the name says."""
    path.parent.mkdir(exist_ok=True)
    match path.suffix:
        case ".raw":
            path.write_bytes(voxels.tobytes())
        case ".npy":
            np.save(path, voxels)
        case ".tif":
            tifffile.imwrite(path, voxels, photometric="minisblack")
        case ".mrc":
            mrcfile.write(path, voxels, overwrite=True)
    return path


def shell(script, *arguments, **options):
    return run("bash", "-ec", script, "bash", *arguments, **options)


# Each puts the file $1 at $2, which has the same base name.
COPIERS = {
    "cp": 'cp "$1" "$2"',
    "cp -a": 'cp -a "$1" "$2"',
    "cp --remove-destination": 'cp --remove-destination "$1" "$2"',
    "mv": 'cp "$1" "$1.moved"; mv "$1.moved" "$2"',
    "mv within": 'cp "$1" "$2.part"; mv "$2.part" "$2"',
    "install": 'install -m 644 "$1" "$2"',
    "tar": 'tar -C "${1%/*}" -c "${1##*/}" | tar -C "${2%/*}" -x',
    "rsync": 'rsync -aI "$1" "$2"',
    "rsync --inplace": 'rsync -I --inplace "$1" "$2"',
    "rsync --inplace, deltas": 'rsync -I --inplace --no-whole-file "$1" "$2"',
    "dd": 'dd if="$1" of="$2"',
    "dd oflag=dsync": 'dd if="$1" of="$2" bs=5001 oflag=dsync',
    "cat >": 'cat "$1" > "$2"',
    "loop >": 'for n in {0..4}; do dd if="$1" bs=11001 skip=$n count=1; done > "$2"',
}


def by_itk(path, new):
    sitk.WriteImage(sitk.GetImageFromArray(new), path)
