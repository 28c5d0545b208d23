"""Reads an image file in both of slicefs' ways, mounted and imported, and finds what they agree on."""

import itertools
import json
from dataclasses import dataclass

import numpy as np
import pytest
import zarr

from support.harness import read_volume, slicefs
from support.hdf5 import info_of
from support.ingest import assert_same


@dataclass
class Seen:
    """A level with its axes in stored order. `messages` are its warnings."""

    voxels: np.ndarray
    axes: str
    info: dict
    messages: str

    def along(self, axes):
        return self.voxels.transpose([self.axes.index(name) for name in axes])

    def scale(self, axis):
        """The voxel size and unit along an axis."""
        number = self.info["axes"].index(axis)
        return self.info["voxel_size"][number], self.info["unit"][number]


def look_at(level, messages=None):
    info = info_of(level)
    voxels = read_volume(level).transpose([info["axes"].index(name) for name in info["stored_axes"]])
    return Seen(voxels, "".join(info["stored_axes"]), info, info.get("warning", "") if messages is None else messages)


class Shelf:
    """A folder for image files and the stores made from them, and one mount of it."""

    def __init__(self, folder, mount):
        self.folder = folder
        folder.mkdir()
        (folder / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
        self.mount = mount(folder)
        self.numbers = itertools.count()

    def __truediv__(self, name):
        return self.folder / name

    def mounted(self, name, level="0"):
        return look_at(self.mount / name / level)

    def imported(self, name, *flags):
        store = f"imported{next(self.numbers)}.zarr"
        messages = slicefs("import", self / name, self / store, *flags).stderr
        seen = look_at(self.mount / store / "0", messages)
        assert_same(zarr.open_array(self / store / "0", mode="r")[...], seen.voxels)
        return seen

    def refused(self, name):
        message = slicefs("import", self / name, self / "refused.zarr", status=1).stderr
        assert name in message
        return message

    def check(self, name, voxels, axes, warning=None, ways=("mounted", "imported")):
        """Both ways give these voxels, with no warning but the one named. Returns the last."""
        before = None
        for way in ways:
            seen = getattr(self, way)(name)
            assert sorted(seen.axes) == sorted(axes), (name, way, seen.axes)
            assert_same(seen.along(axes), voxels.astype(voxels.dtype.newbyteorder("=")))
            assert warning in seen.messages if warning else not seen.messages, (name, way, seen.messages)
            if before:
                assert seen.axes == before.axes, name
                # OME-Zarr needs a colour and a range for each channel, so `import` adds those that a file lacks.
                for stated, kept in zip(before.info.get("channels", []), seen.info.get("channels", []), strict=True):
                    assert all(value in (None, kept[key]) for key, value in stated.items()), name
                if all(before.info.get("voxel_size") or [None]):
                    assert seen.info["voxel_size"] == pytest.approx(before.info["voxel_size"]), name
            before = seen
        return seen


@pytest.fixture
def shelf(tmp_path, mount):
    return Shelf(tmp_path / "Bilder é", mount)
