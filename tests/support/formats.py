"""Volumes and edits that the tests of the formats share."""

import errno
from functools import partial

import numpy as np
import pytest

from support.harness import random_volume
from support.stores import (
    load,
    make_precomputed,
    save,
)

SHAPE = (7, 19, 29)
INTEGERS = [f"{kind}{size}" for kind in "ui" for size in (1, 2, 4, 8)]
segmentation = partial(make_precomputed, encoding="compressed_segmentation")


def volume(dtype="u2", shape=SHAPE, seed=0):
    return random_volume(shape, dtype, seed)


def labels(dtype, shape=SHAPE, seed=0):
    """From one label in the first plane to many in the last, so that blocks need every index width."""
    ids = volume(dtype, (256,), seed)
    kinds = (4 ** np.arange(shape[-3]) // 4).clip(1, 256)[:, None, None]
    return ids[volume("u1", shape, seed) % kinds]


def patch(file, offset, data):
    with open(file, "r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def amend(file, change):
    document = load(file)
    change(document)
    save(file, document)


def snapshot(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def assert_refuses_writes(folder):
    with pytest.raises(OSError) as raised:
        patch(folder / "volume.raw", 0, b"\x55" * 8)
    assert raised.value.errno in (errno.EROFS, errno.EACCES), folder
    # `cp -f` goes on to unlink the file, and must not leave a gap in the stack.
    with pytest.raises(OSError) as raised:
        (folder / "volume.raw").unlink()
    assert raised.value.errno == errno.EROFS and (folder / "volume.raw").exists(), folder
