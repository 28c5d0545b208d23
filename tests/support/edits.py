"""What the tests of `--edits` share."""

import io
import json

import numpy as np

from support import stores
from support.harness import slicefs
from support.views import assert_same


def listing(edits, *flags, **options):
    return json.loads(slicefs("edits", "list", edits, "--json", *flags, **options).stdout)


def changed_voxels(edits, *flags):
    return listing(edits, *flags)["changed_voxels"]


def assert_shows(source, path, model):
    """Reads the dataset at `path` in a process of its own, which has nothing cached."""
    shown = slicefs("cat", source, f"{path}/volume.npy", text=False).stdout
    assert_same(np.load(io.BytesIO(shown)), model, path)


def paint(folder, model, index):
    """Changes every voxel of `model[index]`, which lies in one slice, and saves that whole slice."""
    model[index] = ~model[index]
    (folder / f"z{index[0]:04}.raw").write_bytes(model[index[0]].tobytes())


def stored_edits(folder):
    """The values and the mask of a dataset's edits, as tensorstore reads them."""
    array = folder / "slicefs-edits.zarr"
    start = stores.load(array / "zarr.json")["attributes"]["start"]
    values, mask = stores.read(array)[:, *(slice(at, None) for at in start)]
    return values, mask != 0


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
