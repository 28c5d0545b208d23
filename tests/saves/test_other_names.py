"""Backups, temporary folders, litter and stray files beside slices, and what each does to the exit status."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from support.harness import random_volume, run, slicefs, wait_until
from support.machine import private_machine
from support.safety import fails_with
from support.savers import SHAPE, scan_fixture, shell, write  # noqa: F401
from support.views import assert_same, listed, store

LITTER = [".DS_Store", "._z0001.tif", "Thumbs.db", "desktop.ini", "z0001.tif.aux.xml", "z0001.tif:Zone.Identifier"]


def test_a_backup_keeps_the_old_voxels_and_may_be_left_over(scan):
    scan = scan()
    for z in 0, 1:
        path, backup, old = scan / f"z000{z}.tif", scan / f"z000{z}.tif~RF1.TMP", scan.voxels[z].copy()
        temporary = write(scan / "new.tif", scan.edit(z))
        path.rename(backup)
        assert not path.exists()
        temporary.rename(path)
        scan.mount.sync()
        assert_same(scan.array[...], scan.voxels)
        assert_same(tifffile.imread(backup), old)
    backup.unlink()
    # A program that gives up renames its backup back.
    (scan / "z0002.npy").rename(scan / "z0002.npy~")
    (scan / "z0002.npy~").rename(scan / "z0002.npy")
    assert scan.mount.status()["rejected"] == []
    scan.finish()


def test_a_slice_cannot_be_renamed_onto_another_or_without_room_for_its_backup(scan):
    scan = scan(["--disk-size", "64K"])
    for old, new in [("z0000.raw", "z0001.raw"), ("z0000.raw", "z0000.tif"), ("volume.raw", "volume.bak")]:
        with fails_with(errno.EPERM):
            (scan / old).rename(scan / new)
    scan.finish()


def test_a_save_may_come_from_a_temporary_folder(scan):
    scan = scan()
    (folder := scan / "z0001.tif.sb-1a2b3c4d-AbCdEf").mkdir()
    write(folder / "z0001.tif", scan.edit(1))
    assert os.listdir(folder) == ["z0001.tif"]
    with fails_with(errno.ENOTEMPTY):
        folder.rmdir()
    (folder / "z0001.tif").rename(scan / "z0001.tif")
    folder.rmdir()
    (scan / "left over").mkdir()
    scan.finish()


def test_litter_is_accepted_and_dropped(tmp_path, scan):
    scan = scan()
    for name in LITTER:
        (scan / name).write_text(name)
        assert (scan / name).read_text() == name
    run("gdalinfo", "-stats", scan / "z0002.tif")
    assert (scan / "z0002.tif.aux.xml").exists()
    assert os.listdir(scan / ".unsaved") == scan.mount.status()["rejected"] == []
    scan.finish()
    assert not list((tmp_path / "xdg-state").glob("**/rejected/*"))


def test_a_stray_file_can_be_read_and_removed_under_unsaved(scan):
    scan = scan()
    for name in "notes.txt", "tif/result.tif", "tif/second.tif":
        (scan / name).write_text(name)
    assert os.listdir(scan / ".unsaved") == ["notes.txt"]
    assert sorted(os.listdir(scan / "tif/.unsaved")) == ["result.tif", "second.tif"]
    assert (scan / "tif/.unsaved/result.tif").read_text() == "tif/result.tif"
    (scan / "tif/.unsaved/result.tif").unlink()
    assert not (scan / "tif/result.tif").exists()
    (scan / "notes.txt").unlink()
    tifffile.imwrite(scan / "tif/.unsaved/second.tif", scan.edit(3))
    (scan / "tif/.unsaved/second.tif").rename(scan / "tif/z0003.tif")
    scan.finish()


@pytest.mark.parametrize(
    "copy_back",
    [
        'cp -r "$2/." "$1"',
        'rsync -aI "$2/" "$1"',
        'rsync -aI --delay-updates "$2/" "$1"',
        'tar -cC "$2" . | tar -xC "$1"',
    ],
)
def test_a_folder_is_copied_out_and_back(tmp_path, scan, copy_back):
    scan, copy = scan(["--view", "tif"]), tmp_path / "copy"
    run("cp", "-r", scan.mount.path, copy)
    info = (copy / ".info.json").read_text()
    (copy / ".info.json").write_text("{}")
    for z, plane in enumerate(scan.edit()):
        write(copy / f"z000{z}.tif", plane)
    assert shell(copy_back, scan.mount.path, copy).stderr == ""
    assert (scan / ".info.json").read_text() == info
    assert sorted(os.listdir(scan.mount.path)) == sorted(os.listdir(copy))
    scan.finish()


def test_rsync_by_checksum_copies_an_outside_change(tmp_path, scan):
    scan = scan(["--refresh", "0"])
    for _ in range(2):
        scan.array[2] = scan.edit(2)
        run("rsync", "-ac", f"{scan.mount.path}/", tmp_path / "copy")
        assert (tmp_path / "copy/z0002.raw").read_bytes() == scan.voxels[2].tobytes()


ITK = "import sys, SimpleITK as s; s.WriteImage(s.ReadImage(sys.argv[1])[{}], sys.argv[2])"


@pytest.mark.parametrize(
    "command, status",
    [
        ([sys.executable, "-c", ITK.format(":, ::-1"), "{}/volume.mrc", "{}/volume.mrc"], 0),
        (["sh", "-c", '"$@"; true', "-", sys.executable, "-c", ITK.format(":9"), "{}/volume.mha", "{}/volume.mha"], 1),
        (["gdalinfo", "-stats", "{}/z0000.tif"], 0),
        (["sh", "-c", 'cd "$0"; cp z0000.raw z0009.raw; true', "{}"], 1),
        (["sh", "-c", 'cd "$0"; cp z0000.raw range_0..9+as_uint8/volume.raw; true', "{}"], 1),
    ],
    ids=["mrc from ITK", "wrong mha", "aux.xml", "no such slice", "read-only view"],
)
def test_run_fails_exactly_when_a_save_was_refused(tmp_path, command, status):
    store(tmp_path / "a.zarr", random_volume(SHAPE, "uint16"))
    done = slicefs("run", tmp_path / "a.zarr", "--rw", "--", *command, status=status)
    assert ("not stored" in done.stderr) == bool(status), done.stderr


def test_a_refused_open_counts_until_a_good_save_follows(scan):
    scan = scan()
    with open(scan / "volume.raw", "r+b"), fails_with(errno.EBUSY):
        (scan / "z0001.raw").write_bytes(b"")
    (refusal,) = scan.mount.status()["refusals"]
    assert (refusal["path"], refusal["uid"], refusal["kept"]) == ("z0001.raw", os.getuid(), None)
    assert "open for writing" in refusal["cause"]
    write(scan / "z0001.raw", scan.edit(1))
    scan.finish()


def test_the_reports_of_a_dead_mount_are_listed_and_fail_nothing(tmp_path, scan):
    scan = scan()
    shell('echo short > "$1"', scan / "z0001.raw")
    wait_until(lambda: any(ledger.stat().st_size for ledger in tmp_path.glob("xdg-state/*/reports/*")), 60)
    scan.kept("z0001.raw", "6 bytes")
    scan.mount.destroy()
    scan.mount.start(tmp_path / "a.zarr", "--rw")
    assert scan.kept("z0001.raw", "by an earlier mount.*6 bytes") == b"short\n"
    scan.finish()


def test_kept_files_stay_within_a_quarter_of_the_disk_size(tmp_path, scan):
    scan = scan(["--disk-size", "100K"])
    names = [f"z000{z}.raw" for z in range(4)]
    for name in names:
        with fails_with(errno.EINVAL):
            (scan / name).write_bytes(b"x" * 12000)
        wait_until(lambda name=name: name in str(scan.mount.status()["rejected"]), 60)
    refusals = scan.mount.status()["refusals"]
    assert [refusal["kept"] is not None for refusal in refusals] == [True, True, False, False]
    assert all("nor could it be kept" in refusal["cause"] for refusal in refusals[2:])
    scan.finish_with_failure(*names)
    assert sum(path.stat().st_size for path in tmp_path.glob("xdg-state/*/rejected/*")) == 24000


def test_a_store_that_the_mounter_may_not_write_shows_read_only_modes_and_fails_at_open(tmp_path):
    with private_machine(tmp_path / "srv") as machine:
        machine.give_files_to_user()
        store(machine.folder / "a.zarr", np.ones(SHAPE, "uint16"))
        run("chmod", "-R", "a+rX", machine.folder / "a.zarr")
        done = machine.user("""
            mkdir mnt; /run/slicefs mount a.zarr mnt --rw
            stat -c %A mnt mnt/z0001.raw
            (exec 3<> mnt/z0001.raw) || true
            cp mnt/z0000.raw mnt/z0001.raw || true
            /run/slicefs unmount mnt || echo failed
        """)
    assert done.stdout.split() == ["dr-xr-xr-x", "-r--r--r--", "failed"]
    assert done.stderr.count("Read-only file system") == 2


def test_inode_numbers_outlive_a_mount_and_extended_attributes_do_not(tmp_path, scan):
    scan = scan()
    names = ["tif", "tif/z0002.tif", "volume.raw", ".info.json"]
    numbers = {name: (scan / name).stat().st_ino for name in names}
    assert len(set(numbers.values())) == len(names)
    os.setxattr(scan / "volume.raw", "user.DOSATTRIB", b"0x20")
    os.setxattr(temporary := write(scan / "new.tif", scan.edit(2)), "user.origin", b"here")
    temporary.rename(scan / "tif/z0002.tif")
    assert os.getxattr(scan / "volume.raw", "user.DOSATTRIB") == b"0x20"
    assert os.listxattr(scan / "tif/z0002.tif") == ["user.origin"]
    os.removexattr(scan / "tif/z0002.tif", "user.origin")
    with fails_with(errno.ENODATA):
        os.getxattr(scan / "tif/z0002.tif", "user.origin")
    scan.finish()

    scan.mount.start(tmp_path / "a.zarr")
    assert len(listed(scan / "tif")) == 4
    assert {name: (scan / name).stat().st_ino for name in reversed(names)} == numbers
    assert os.listxattr(scan / "volume.raw") == []


def test_removals_that_wait_for_the_store_do_not_stop_reads(tmp_path, scan):
    scan = scan(["--threads", "1"])
    jobs = [scan / f"out_job{number}/z0000.raw" for number in range(12)]

    def waits(process):
        return process.poll() is not None or Path(f"/proc/{process.pid}/wchan").read_text() == "request_wait_answer"

    # A removal first publishes the file's save, which waits for another writer's lock on a chunk.
    with open(tmp_path / "a.zarr/c/0/0/0.__lock", "wb") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        for job in jobs:
            job.write_bytes(scan.edit(0).tobytes())
        removals = [subprocess.Popen(["rm", job]) for job in jobs]
        wait_until(lambda: all(map(waits, removals)), 60)
        assert run("cat", scan / "z0003.raw", text=False).stdout == scan.voxels[3].tobytes()
        assert all(removal.poll() is None for removal in removals)
    assert [removal.wait(120) for removal in removals] == [0] * len(jobs)
    assert not any(job.exists() for job in jobs)
    scan.finish()
