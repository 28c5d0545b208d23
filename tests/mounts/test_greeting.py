"""On a terminal, `mount` says what it found and what to open."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from support.harness import BINARY, Mount, random_volume, slicefs


@pytest.fixture
def greet(tmp_path):
    mounted = Mount(tmp_path / "my mnt")
    mounted.path.mkdir()

    def mount_on_a_terminal(source):
        ours, theirs = pty.openpty()
        subprocess.run([BINARY, "mount", source, "my mnt"], stdout=theirs, cwd=tmp_path, check=True, timeout=120)
        os.close(theirs)
        text = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                text += more
        os.close(ours)
        mounted.pid = mounted.status()["pid"]
        return text.decode().splitlines()

    yield mount_on_a_terminal
    mounted.destroy()


def test_it_lists_the_datasets_and_names_the_finest_stack_that_fits(greet, tmp_path):
    voxels, group = random_volume((4, 8, 16), "uint16"), zarr.create_group(tmp_path / "scan.zarr")
    group.create_array("0", shape=(4096, 8192, 16384), chunks=(64, 64, 64), dtype="uint16")
    group.create_array("1\x1b[2J/broken", data=voxels)
    (tmp_path / "scan.zarr/1\x1b[2J/broken/zarr.json").write_text("{")
    group.create_array("2", data=voxels)
    lines = greet("scan.zarr")
    assert lines[:2] == ["scan.zarr is mounted on my mnt", "  my mnt/0  4096 x 8192 x 16384 (z, y, x), uint16"]
    assert "cannot be opened" in lines[2] and "\x1b" not in lines[2]
    assert lines[-3:] == ["  my mnt/2/volume.tif", "When you are done:", "  slicefs unmount 'my mnt'"]
    assert_array_equal(tifffile.imread(tmp_path / lines[-3].strip()), voxels)


def test_of_a_large_volume_it_names_one_slice(greet, tmp_path):
    zarr.create_array(tmp_path / "scan.zarr", shape=(9000, 512, 512), chunks=(1, 512, 512), dtype="uint8")
    assert "  my mnt/tif/z0000.tif" in greet("scan.zarr")


def test_a_script_is_told_nothing(tmp_path):
    zarr.create_array(tmp_path / "scan.zarr", shape=(2, 2, 2), dtype="uint8")
    (tmp_path / "mnt").mkdir()
    said = slicefs("mount", tmp_path / "scan.zarr", tmp_path / "mnt")
    slicefs("unmount", tmp_path / "mnt")
    assert (said.stdout, said.stderr) == ("", "")


def test_mount_and_cat_pass_a_warning_on(greet, tmp_path):
    pages = random_volume((4, 8, 16), "uint16")
    description = "ImageJ=1.53t\nimages=3\nframes=3\n"
    tifffile.imwrite(tmp_path / "odd.tif", pages, description=description, metadata=None, photometric="minisblack")
    warning = json.loads(slicefs("cat", tmp_path / "odd.tif", "0/.info.json").stdout)["warning"]
    assert f"    warning: {warning}" in greet("odd.tif")
    copied = slicefs("cat", tmp_path / "odd.tif", "0/volume.raw", text=False)
    assert (copied.stdout, copied.stderr.decode()) == (pages.tobytes(), f"slicefs: warning: {warning}\n")
