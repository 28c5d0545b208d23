"""Coarser levels follow edits: `downsample --stale` and `mount --downsample`."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
import zarr
from support.harness import PROJECT, random_volume, read_volume, slicefs, wait_until
from support.ingest import FORMATS, assert_same, files_of, read_levels, small_objects
from support.safety import fails_with, holding, waiting_at

VOLUME = random_volume((7, 13, 19), "uint16")


def imported(dest, *flags, volume=VOLUME):
    np.save(dest.parent / "volume.npy", volume)
    slicefs("import", dest.parent / "volume.npy", dest, *(flags or ["--chunks", 4]))


def stale_levels(dest):
    datasets = json.loads(slicefs("info", dest, "--json").stdout)["datasets"]
    return [dataset["path"] for dataset in datasets if dataset.get("stale")]


def assert_as_after_a_full_run(dest, *flags):
    assert stale_levels(dest) == []
    copy = dest.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(dest, copy)
    slicefs("downsample", copy, *flags)
    for found, expected in zip(read_levels(dest), read_levels(copy), strict=True):
        assert_same(found, expected)


def paint(mount, dest, path, count, value=60000):
    mounted = mount(dest, "--rw")
    (mounted / path).write_bytes(np.full(count, value, "uint16").tobytes())
    mounted.unmount()


@pytest.mark.parametrize("format", FORMATS)
def test_stale_boxes_are_recomputed_by_the_levels_own_method(format, dest, mount):
    imported(dest, *small_objects(format))
    slicefs("downsample", dest, "--method", "median")
    mounted = mount(dest, "--rw")
    finest = mounted / {"n5": "s0", "wkw": "color/1", "precomputed": "1_1_1"}.get(format, "0")
    for path, count in [("y_3..5+x_7..9/z0003.raw", 4), ("x_17../xz/y0012.raw", 14), ("x_1..by5/z0006.raw", 52)]:
        (finest / path).write_bytes(random_volume(count, "uint16", count).tobytes())
    mounted.unmount()
    assert len(stale_levels(dest)) == 3
    assert "made by median" in slicefs("downsample", dest, "--stale", "--method", "max", status=1).stderr
    assert slicefs("downsample", dest, "--stale").stderr == ""
    assert_as_after_a_full_run(dest, "--method", "median")
    before = files_of(dest)
    assert slicefs("downsample", dest, "--stale").stdout.count("up to date") == 3
    assert files_of(dest) == before


@pytest.mark.parametrize("shards", [[], ["--shards", "8,128,128"]], ids=["chunks", "shards"])
def test_a_mount_refreshes_only_the_chunks_above_an_edit(shards, dest, mount):
    imported(dest, "--chunks", "4,64,64", *shards, volume=random_volume((8, 256, 256), "uint8"))
    slicefs("downsample", dest, "--method", "nearest")
    mounted = mount(dest, "--rw", "--downsample", "--refresh", 600)
    old = read_volume(mounted / "1")
    # Opening a level makes the mount look at its pyramid, which must not meet the write halfway.
    os.listdir(mounted / "0")
    mounted.sync()
    (mounted / "0/y_16..48+x_112..144/z0000.raw").write_bytes(b"\xff" * 1024)
    mounted.sync()
    # The edit crosses one border between chunks at levels 0 and 1, and none at level 2.
    assert mounted.status()["chunks_encoded"] == 2 + 2 + 1
    assert_as_after_a_full_run(dest, "--method", "nearest")
    assert (read_volume(mounted / "1") != old).any()
    assert_same(read_volume(mounted / "1"), read_levels(dest)[1])
    with fails_with(errno.EROFS):
        open(mounted / "1/z0000.raw", "r+b").close()
    mounted.unmount()


def test_a_mount_refreshes_when_idle_and_at_its_end(dest, mount):
    imported(dest)
    slicefs("downsample", dest, "--method", "max")
    slicefs("mount", dest, dest.parent, "--downsample", status=2)
    mounted = mount(dest, "--rw", "--downsample")
    (mounted / "0/volume.raw").write_bytes(np.full_like(VOLUME, 5).tobytes())
    wait_until(lambda: (read_volume(mounted / "3") == 5).all(), seconds=90)
    (mounted / "0/z0002.raw").write_bytes(VOLUME[0].tobytes())
    mounted.unmount()
    assert_as_after_a_full_run(dest, "--method", "max")


@pytest.mark.parametrize("is_first_run", [False, True], ids=["existing-levels", "new-levels"])
def test_a_write_during_downsample_leaves_the_levels_stale(is_first_run, dest, mount):
    imported(dest)
    if not is_first_run:
        slicefs("downsample", dest)
    with waiting_at(dest / "1/c/0/0/0", "downsample", dest) as process:
        paint(mount, dest, "0/z0000.raw", 13 * 19)
    assert process.returncode == 0 and "stays stale" in process.stdout.read()
    assert stale_levels(dest) == ["1", "2", "3"]
    slicefs("downsample", dest, "--stale")
    assert_as_after_a_full_run(dest)


def test_levels_stay_stale_while_a_write_is_being_published_and_not_after_its_mount_died(dest, mount):
    imported(dest)
    slicefs("downsample", dest)
    mounted = mount(dest, "--rw")
    with holding(dest / "0/c/0/0/0") as wait_for_writer:
        (mounted / "0/z_..4+y_..4+x_..4/volume.raw").write_bytes(bytes(128))
        wait_for_writer()
        slicefs("downsample", dest)
        assert stale_levels(dest) == ["1", "2", "3"]
        mounted.destroy()
    slicefs("recover")
    slicefs("downsample", dest, "--stale")
    assert not read_levels(dest)[1][:2, :2, :2].any()
    assert_as_after_a_full_run(dest)


def test_a_write_between_the_parts_of_a_run_is_not_forgotten(dest, mount):
    imported(dest)
    slicefs("downsample", dest, "--level", 1, "--part", "1/2")
    paint(mount, dest, "0/z0000.raw", 13 * 19)
    slicefs("downsample", dest, "--level", 1, "--part", "2/2")
    assert stale_levels(dest) == ["1"]
    for part in "1/2", "2/2":
        slicefs("downsample", dest, "--level", 1, "--part", part)
    assert stale_levels(dest) == []


def test_an_edited_level_is_carried_upward_and_overwritten_with_a_warning(dest, mount):
    imported(dest)
    slicefs("downsample", dest, "--method", "max")
    paint(mount, dest, "1/y_0..1+x_0..1/z0000.raw", 1, 65535)
    assert stale_levels(dest) == ["2", "3"]
    assert slicefs("downsample", dest, "--stale").stderr == ""
    assert [level[0, 0, 0] for level in read_levels(dest)[1:]] == [65535] * 3
    assert f"{dest}/1: this level was edited" in slicefs("downsample", dest).stderr
    assert slicefs("downsample", dest).stderr == ""


def test_a_level_of_unknown_origin_takes_the_default_method_and_keeps_the_rest(dest, mount):
    imported(dest)
    slicefs("downsample", dest, "--level", 1)
    shutil.rmtree(dest / "0/.slicefs")
    zarr.open_array(dest / "1", mode="r+")[...] = 1
    paint(mount, dest, "0/z_..2+y_..2+x_..2/volume.raw", 8, 9)
    assert "unknown, so it is refreshed by mean" in slicefs("downsample", dest, "--stale").stderr
    _, level = read_levels(dest)
    assert (level[0, 0, 0], level.sum()) == (9, level.size + 8)


@pytest.mark.parametrize("cause", ["mark of version 1", "damaged note", "append"])
def test_a_whole_level_is_rebuilt_where_boxes_are_not_known(cause, dest):
    imported(dest)
    slicefs("downsample", dest, "--method", "min")
    zarr.open_array(dest / "0", mode="r+")[...] = VOLUME[::-1]
    if cause == "append":
        imported(dest, "--append")
    elif cause == "damaged note":
        (dest / "0/.slicefs/changed").mkdir(exist_ok=True)
        (dest / "0/.slicefs/changed" / ("0" * 24)).write_text("{")
    else:
        shutil.copy(PROJECT / "tests/fixtures/level-v1/stale", dest / "1/.slicefs")
    slicefs("downsample", dest, "--stale")
    assert_as_after_a_full_run(dest, "--method", "min")


def test_the_marks_of_version_2_are_understood(dest):
    imported(dest)
    slicefs("downsample", dest, "--level", 1)
    zarr.open_array(dest / "0", mode="r+")[...] = 0
    shutil.copytree(PROJECT / "tests/fixtures/level-v2", dest, dirs_exist_ok=True, copy_function=old_copy)
    assert stale_levels(dest) == ["1"]
    done = slicefs("downsample", dest, "--stale")
    assert "by max" in done.stdout and "was edited" in done.stderr
    assert stale_levels(dest) == []
    assert np.argwhere(read_levels(dest)[1] == 0).tolist() == [[0, 0, 0], [1, 2, 5]]


def old_copy(source, target):
    """A note whose writer is on another host lapses with age."""
    shutil.copy(source, target)
    os.utime(target, (0, 0))
