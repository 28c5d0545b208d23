"""A store that goes away under a mount, as when its disk is unplugged."""

import errno

import pytest
from support.harness import random_volume
from support.stores import make_zarr3


def test_chunks_of_a_vanished_folder_are_an_error_and_not_fill(tmp_path, mount):
    model = random_volume((8, 8, 8), "uint8")
    store = make_zarr3(tmp_path / "a.zarr", model)
    root = mount(store, "--refresh", "600")
    store.rename(tmp_path / "away")
    with pytest.raises(OSError) as failure:
        (root / "z0000.raw").read_bytes()
    assert failure.value.errno == errno.EIO
    assert f"{store}: this folder is gone" in root.status()["errors"][0]
    (tmp_path / "away").rename(store)
    assert (root / "z0000.raw").read_bytes() == model[0].tobytes()
