"""Whatever is wrong with a folder of edits or its source: a clear error or the right voxels, and nothing is lost."""

import fcntl
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
import zarr
from support.edits import assert_shows, changed_voxels, listing, paint
from support.formats import amend, snapshot, volume
from support.harness import BINARY, read_volume, run, slicefs, wait_until
from support.safety import fill, in_parallel, needs_root, patch
from support.stores import assert_eio, chunk_files, info_of, make_zarr3, read
from support.views import assert_same


class Edited:
    """A store with the dataset `0`, and a folder with edits in two of its chunks."""

    def __init__(self, tmp_path, mount, store=None, **options):
        self.store, self.edits = store or tmp_path / "a.zarr", tmp_path / "mine"
        self.first = volume()
        make_zarr3(self.store / "0", self.first, **options)
        self.model = self.first.copy()
        mounted = mount(self.store, "--edits", self.edits)
        paint(mounted / "0", self.model, np.s_[1, :3, :3])
        paint(mounted / "0", self.model, np.s_[5, :3, :3])
        mounted.unmount()

    def check(self):
        assert_shows(self.edits, "0", self.model)

    @contextmanager
    def applying(self):
        """An `edits apply` that has stored the first chunk, and waits for another writer of the second."""
        with open(self.store / "0/c/1/0/0.__lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            with subprocess.Popen([BINARY, "edits", "apply", self.edits]) as process:
                try:
                    wait_until(lambda: (read(self.store / "0")[1] == self.model[1]).all(), 120)
                    yield process
                finally:
                    lock.close()


@pytest.fixture
def edited(tmp_path, mount):
    return Edited(tmp_path, mount)


def test_a_folder_that_is_not_for_this_source_is_refused(tmp_path, edited):
    other = make_zarr3(tmp_path / "b.zarr", volume())
    (tmp_path / "file").write_text("notes")
    before = snapshot(tmp_path)
    for source, edits, cause in [
        (other, edited.edits, f"holds the edits of {edited.store}"),
        (edited.store / "0", edited.edits, "holds the edits of"),
        (edited.store, other, "neither empty nor a folder of edits"),
        (edited.store, tmp_path / "file", "neither empty nor a folder of edits"),
        (edited.store, edited.store / "mine", "one in the other"),
        (edited.store, tmp_path, "one in the other"),
        (edited.edits, edited.edits, "--rw"),
    ]:
        assert cause in slicefs("run", source, "--edits", edits, "--", "true", status=1).stderr
    for action in ["list", "discard", "apply"]:
        assert "no folder of edits" in slicefs("edits", action, other, status=1).stderr
    assert "left alone" in slicefs("create", edited.edits, "--shape", "4,4", "--overwrite", status=1).stderr
    assert snapshot(tmp_path) == before

    record = edited.edits / "slicefs-edits.json"
    amend(record, lambda it: it["source"].update(address=str(edited.edits)))
    assert "edits lie over edits" in slicefs("info", edited.edits, status=1).stderr
    amend(record, lambda it: it.update(version=2))
    assert "version 2" in slicefs("info", edited.edits, status=1).stderr


def test_an_empty_path_discards_nothing(edited):
    assert "PATH is empty" in slicefs("edits", "discard", edited.edits, "", status=2).stderr
    edited.check()
    slicefs("edits", "discard", edited.edits)
    assert changed_voxels(edited.edits) == 0


def test_edits_go_on_with_a_source_that_has_moved(tmp_path, edited):
    project = tmp_path / "project"
    project.mkdir()
    store, edits = (place.rename(project / place.name) for place in [edited.store, edited.edits])
    for command in [["run", store, "--edits", edits, "--", "true"], ["edits", "list", edits]]:
        assert 'correct "address" in DIR/slicefs-edits.json' in slicefs(*command, status=1).stderr
    amend(edits / "slicefs-edits.json", lambda it: it["source"].update(address="../a.zarr"))
    project = project.rename(tmp_path / "moved again")
    slicefs("run", project / "a.zarr", "--edits", project / "mine", "--", "true")
    assert listing(project / "mine")["source"] == str(project / "a.zarr")
    assert_shows(project / "mine", "0", edited.model)


def test_recovery_asks_for_a_moved_folder_before_it_offers_to_discard(tmp_path, mount, edited):
    mounted = mount(edited.store, "--edits", edited.edits)
    with open(edited.edits / "0/slicefs-edits.zarr/c.0.0.0.0.__lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        paint(mounted / "0", edited.model, np.s_[2, :3, :3])
        mounted.destroy()
    away = edited.edits.rename(tmp_path / "away")
    assert "put it back" in slicefs("recover", status=1).stdout
    advice = slicefs("recover", "--apply", status=1).stderr
    assert advice.index("put that back") < advice.index("--discard")
    away.rename(edited.edits)
    slicefs("recover")
    edited.check()


def test_a_source_of_another_shape_or_type_is_named_and_a_grown_one_goes_on(tmp_path, mount, edited):
    dataset, kept = edited.store / "0", tmp_path / "kept"
    dataset.rename(kept)
    before = snapshot(edited.edits)
    for cause, voxels, chunks in [
        ("type", volume("i2"), (4, 8, 8)),
        ("shape", volume(shape=(7, 19, 28)), (4, 8, 8)),
        ("chunk shape", volume(), (4, 4, 4)),
    ]:
        make_zarr3(dataset, voxels, chunks)
        assert f"its {cause} was" in slicefs("cat", edited.edits, "0/volume.raw", status=1).stderr
        assert f"its {cause} was" in listing(edited.edits, status=1)["datasets"][0]["error"]
        assert f"its {cause} was" in slicefs("edits", "apply", edited.edits, status=1).stderr
        assert_same(read(dataset), voxels)
        shutil.rmtree(dataset)
    assert snapshot(edited.edits) == before

    kept.rename(dataset)
    zarr.open_array(dataset).resize((12, 19, 29))
    edited.model = np.pad(edited.model, [(0, 5), (0, 0), (0, 0)])
    mounted = mount(edited.store, "--edits", edited.edits)
    paint(mounted / "0", edited.model, np.s_[11, :2, :2])
    mounted.unmount()
    edited.check()
    assert changed_voxels(edited.edits) == 22

    shutil.rmtree(dataset)
    model = volume("u1")
    make_zarr3(dataset, model)
    slicefs("edits", "discard", edited.edits, "0")
    mounted = mount(edited.store, "--edits", edited.edits)
    paint(mounted / "0", model, np.s_[0, :2, :2])
    mounted.unmount()
    assert_shows(edited.edits, "0", model)


def test_a_source_or_folder_that_is_out_of_reach_loses_nothing(tmp_path, mount, edited):
    mounted = mount(edited.store, "--edits", edited.edits, "--refresh", "600")
    assert "error" not in info_of(mounted / "0")
    for place in [edited.store, edited.edits]:
        away = place.rename(tmp_path / "away")
        assert_eio(mounted / "0/z0001.raw")
        if place == edited.store:
            for command in [["info"], ["edits", "list"], ["edits", "apply"]]:
                assert "its source cannot be read" in slicefs(*command, edited.edits, status=1).stderr
        assert not place.exists()
        away.rename(place)
    edited.check()


def test_a_damaged_chunk_of_either_is_an_error_that_can_be_mended(mount, edited):
    (edited.store / "0/c/1/2/3").write_bytes(b"damaged")
    mounted = mount(edited.store, "--edits", edited.edits)
    assert_eio(mounted / "0/z0006.raw")
    (mounted / "0/z_4..+y_16..+x_24../volume.raw").write_bytes(edited.model[4:, 16:, 24:].tobytes())
    mounted.unmount()
    edited.check()

    shard = chunk_files(edited.edits / "0/slicefs-edits.zarr")[0]
    patch(shard, 12, b"damaged")
    for command in [["cat", edited.edits, "0/z0001.raw"], ["edits", "apply", edited.edits]]:
        assert shard.name in slicefs(*command, status=1).stderr
    slicefs("edits", "discard", edited.edits)
    assert changed_voxels(edited.edits) == 0


@needs_root
def test_a_disk_that_fills_up_during_apply(tmp_path, mount):
    disk = tmp_path / "disk"
    disk.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=1M", "tmpfs", disk)
    try:
        edited = Edited(tmp_path, mount, disk / "a.zarr")
        fill(disk)
        assert "free some space" in slicefs("edits", "apply", edited.edits, status=1).stderr
        edited.check()
        assert_same(read(edited.store / "0"), edited.first)
        (disk / "ballast").unlink()
        slicefs("edits", "apply", edited.edits)
        assert_same(read(edited.store / "0"), edited.model)
    finally:
        run("umount", "--lazy", disk)


def test_an_apply_that_is_killed_can_be_repeated_and_two_do_not_run_at_once(edited):
    with edited.applying() as process:
        assert "another `slicefs edits apply`" in slicefs("edits", "apply", edited.edits, status=1).stderr
        process.kill()
        process.wait()
    edited.check()
    slicefs("edits", "apply", edited.edits)
    assert_same(read(edited.store / "0"), edited.model)
    assert not list(edited.edits.rglob("c.*"))


def test_a_save_during_apply_wins_even_if_it_restores_the_old_voxels(mount, edited):
    mounted = mount(edited.store, "--edits", edited.edits)
    with edited.applying() as process:
        paint(mounted / "0", edited.model, np.s_[5, :3, :3])
        mounted.unmount()
    assert process.returncode == 0
    assert_same(edited.model[5], edited.first[5])
    assert_same(read(edited.store / "0"), edited.model)


def test_two_mounts_on_one_folder_keep_each_others_edits(tmp_path, mount):
    model, edits = volume(), tmp_path / "mine"
    source = make_zarr3(tmp_path / "a.zarr", model, shards=(8, 16, 16))
    mounts = [mount(source, "--edits", edits, "--refresh", "0") for _ in range(2)]

    def work(number):
        for z in range(number, len(model), 2):
            paint(mounts[number].path, model, np.s_[z, 5:18, 5:20])
            mounts[number].sync()

    in_parallel(lambda: work(0), lambda: work(1))
    for mounted in mounts:
        assert_same(read_volume(mounted.path), model)


def test_a_killed_mount_is_recovered_into_its_own_folder_only(tmp_path, mount, edited):
    def crash_after_saving():
        mounted = mount(edited.store, "--edits", edited.edits)
        with open(edited.edits / "0/slicefs-edits.zarr/c.0.0.0.0.__lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            paint(mounted / "0", edited.model, np.s_[2, :2, :2])
            mounted.destroy()

    before = snapshot(edited.store)
    crash_after_saving()
    slicefs("recover")
    edited.check()

    crash_after_saving()
    shutil.rmtree(edited.edits)
    slicefs("run", edited.store, "--edits", edited.edits, "--", "true")
    assert "held" in slicefs("recover", status=1).stdout
    assert changed_voxels(edited.edits) == 0 and snapshot(edited.store) == before
