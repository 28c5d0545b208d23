"""Every array of the corpus in SLICEFS_CORPUS, read through one mount of the folder that holds the stores."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from support.harness import Mount, read_volume, slicefs


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("corpus")
    mounted = Mount(scratch / "mnt")
    try:
        yield mounted.start(Path(os.environ["SLICEFS_CORPUS"], "stores"), env={**os.environ, "XDG_STATE_HOME": scratch})
    finally:
        mounted.destroy()


def sha256(array):
    return hashlib.sha256(np.ascontiguousarray(array)).hexdigest()


def stored_axes(entry, info):
    """The mount's axes in the manifest's order. Where the manifest's letters are only labels, the order is the same."""
    if entry["format"] != "hub" and sorted(entry["axes"]) == sorted(info["axes"]):
        return [info["axes"].index(name) for name in entry["axes"]]
    return list(range(len(info["axes"])))


def slices_of(folder):
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def check_calibration(entry, info, order):
    for field in ["voxel_size", "origin"]:
        if field in entry:
            for axis, expected in zip(order[-len(entry[field]) :], entry[field], strict=True):
                if info["axes"][axis] != "c":
                    assert info[field][axis] == pytest.approx(expected), f"{field} of {info['axes'][axis]}"
    if "unit" in entry:
        assert {unit for name, unit in zip(info["axes"], info["unit"], strict=True) if name in "zyx"} == {entry["unit"]}


def test_array(corpus_array, stores):
    entry = corpus_array
    folder = stores.path
    for name in Path(entry["store"], entry["dataset"]).relative_to("stores").parts:
        # A slice folder lists only slices, so a ragged array's table of sizes is unlisted.
        assert name in os.listdir(folder) or name == "darray"
        folder /= name
    info = json.loads((folder / ".info.json").read_text())
    if entry["expect"] == "skip":
        assert "dtype" in info["error"]
        assert os.listdir(folder) == [".info.json"]
        return

    shown = read_volume(folder)
    order = stored_axes(entry, info)
    stored = shown.transpose(order)
    assert (info["format"], info["dtype"], list(stored.shape)) == (entry["format"], entry["dtype"], entry["shape"])
    if entry.get("lossy"):
        reference = np.fromfile(entry["root"] / entry["decoded"], entry["dtype"]).reshape(entry["shape"])
        assert np.abs(stored.astype(int) - reference).max() <= 2
    else:
        assert sha256(stored) == entry["sha256"]
    check_calibration(entry, info, order)
    if "voxel_size" in entry:
        alone = slicefs("cat", entry["root"] / entry["store"] / entry["dataset"], ".info.json")
        assert json.loads(alone.stdout) == info

    if "samples" not in entry:
        assert b"".join(path.read_bytes() for path in slices_of(folder)) == shown.tobytes()
    for sample in entry.get("samples", []):
        prefix = "_".join(f"{name}{at:04}" for name, at in zip(info["axes"], sample["index"], strict=False))
        voxels = b"".join(path.read_bytes() for path in slices_of(folder) if path.name.startswith(prefix))
        assert hashlib.sha256(voxels).hexdigest() == sample["sha256"], sample
