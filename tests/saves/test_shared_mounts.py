"""`mount --share`, used directly by ordinary users. A file server acts as each of them in the same way."""

import errno
import json
import os
import shutil
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from support.harness import BINARY, Mount, random_volume, run, slicefs, wait_until
from support.safety import fails_with, snapshot
from support.savers import SHAPE, scan_fixture, write  # noqa: F401
from support.views import assert_same, listed, store

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

OWNER, MEMBER, OUTSIDER, LAB = 5001, 5002, 5003, 5000
PLANE_BYTES = SHAPE[1] * SHAPE[2] * 2


def act_as(user, script, *arguments, status=0):
    groups = "--clear-groups" if user == OUTSIDER else f"--groups={LAB}"
    become = ["setpriv", f"--reuid={user}", f"--regid={user}", groups]
    return run(*become, "bash", "-ec", script, "-", *arguments, status=status, cwd="/", env={"LC_ALL": "C"})


def is_denied(user, script, *arguments):
    done = act_as(user, script, *arguments, status=None)
    return done.returncode != 0 and done.stdout == "" and "Permission denied" in done.stderr


def give(path, mode, owner=OWNER):
    """`mode` is that of the folders."""
    for each in [path, *path.rglob("*")]:
        os.chown(each, owner, LAB)
        each.chmod(mode if each.is_dir() else mode & 0o666)


class Site:
    """A folder of stores and its mount, in a place that every user can reach."""

    def __init__(self, folder):
        self.folder, self.stores, self.mount = folder, folder / "stores", Mount(folder / "mnt")
        self.voxels = random_volume(SHAPE, "uint16")
        self.stores.mkdir()
        for each in folder, self.stores:
            each.chmod(0o755)

    def __truediv__(self, name):
        return self.mount / name

    def add(self, name, mode):
        array = store(self.stores / name, self.voxels, (2, 64, 64), "zyx")
        give(self.stores / name, mode)
        return array

    def share(self, *flags):
        return self.mount.start(self.stores, "--share", "--rw", "--refresh", "0", *flags)

    def file(self, name, voxels):
        write(self.folder / name, voxels).chmod(0o644)
        return self.folder / name


@pytest.fixture
def site():
    site = Site(Path(tempfile.mkdtemp(prefix="share-")))
    yield site
    site.mount.destroy()
    shutil.rmtree(site.folder)


VIEWS = ["volume.raw", "tif/z0001.tif", "xz/raw/y0003.raw", "z_1..3/volume.npy", "info.json", ".info.json"]


def test_whoever_cannot_read_a_store_cannot_read_it_by_any_view_or_link(site):
    site.add("lab.zarr", 0o750)
    site.add("closed/open.zarr", 0o755)
    os.chown(site.stores / "closed", OWNER, LAB)
    (site.stores / "closed").chmod(0o750)
    site.add("metadata.zarr", 0o755)
    (site.stores / "metadata.zarr/zarr.json").chmod(0o640)
    (site.stores / "link.zarr").symlink_to("lab.zarr")
    (site.stores / "deep.zarr").symlink_to("closed/open.zarr")
    site.share()

    shown = (site / "lab.zarr/tif/z0001.tif").stat()
    assert (shown.st_uid, shown.st_gid, shown.st_mode & 0o777) == (OWNER, LAB, 0o640)
    for name in "lab.zarr", "closed/open.zarr", "metadata.zarr", "link.zarr", "deep.zarr":
        paths = [site / name / view for view in VIEWS]
        # The member goes first, so that the kernel knows the names and has the pages.
        act_as(MEMBER, 'cat "$@" > /dev/null; ls "${1%/*}/tif"', *paths)
        assert is_denied(OUTSIDER, 'cat "$@"', *paths), name
        assert is_denied(OUTSIDER, 'ls "$1/tif"', site / name), name

    give(site.stores / "lab.zarr", 0o755)
    act_as(OUTSIDER, 'cat "$1" > /dev/null', site / "lab.zarr/volume.raw")
    give(site.stores / "lab.zarr", 0o700)
    assert is_denied(MEMBER, 'cat "$1"', site / "lab.zarr/volume.raw")


def test_a_level_that_is_closed_is_left_out_of_an_open_one_s_ome_tiff(site):
    write(site.folder / "in/all.tif", random_volume((2, 600, 600), "uint8"))
    slicefs("import", site.folder / "in/all.tif", site.stores / "a.zarr")
    slicefs("downsample", site.stores / "a.zarr")
    give(site.stores / "a.zarr", 0o755)
    site.share()

    def level_count():
        with tifffile.TiffFile(site / "a.zarr/0/ome/z0000.ome.tif") as file:
            return len(file.series[0].levels)

    before = level_count()
    give(site.stores / "a.zarr/1", 0o700)
    assert level_count() == before - 1


def test_only_those_who_can_write_a_store_can_save_and_its_owner_keeps_it(site):
    site.add("read.zarr", 0o755)
    zarr.create_array(site.stores / "lab.zarr", shape=SHAPE, chunks=(2, 64, 64), dtype="uint16")
    give(site.stores / "lab.zarr", 0o775)
    before, new = snapshot(site.stores / "read.zarr"), site.file("new.tif", ~site.voxels[1])
    site.share("--log-file", site.folder / "log")

    for user, name in (MEMBER, "read.zarr"), (OUTSIDER, "lab.zarr"):
        for script in 'cp "$1" "$2"', 'cp "$1" "$2.part"', 'rm -f "$2"', 'mv "$2" "$2~"', 'truncate -s 0 "$2"':
            assert is_denied(user, script, new, site / name / "tif/z0001.tif"), script
    act_as(MEMBER, 'cp "$1" "$2"', new, site / "lab.zarr/tif/z0001.tif")
    site.mount.unmount()

    assert snapshot(site.stores / "read.zarr") == before
    assert_same(zarr.open_array(site.stores / "lab.zarr")[1], ~site.voxels[1])
    made = [site.stores / "lab.zarr/c", *(site.stores / "lab.zarr/c").rglob("*")]
    assert {(each.stat().st_uid, each.stat().st_gid) for each in made} == {(OWNER, LAB)}
    assert {each.stat().st_mode & 0o777 for each in made} == {0o775, 0o664}
    assert f"lab.zarr/tif/z0001.tif was saved by {MEMBER}" in (site.folder / "log").read_text()


def test_a_refusal_leaves_a_note_until_a_good_save_or_its_deletion(site):
    array = site.add("a.zarr", 0o775)
    wrong, good = site.file("wrong.tif", site.voxels[0].T), site.file("good.tif", ~site.voxels[1])
    folder = site.share() / "a.zarr/tif"
    notes = [f"z000{z}.tif.NOT-SAVED.txt" for z in (0, 1)]
    for z in 0, 1:
        act_as(MEMBER, 'cp "$1" "$2"', wrong, folder / f"z000{z}.tif", status=1)
    wait_until(lambda: set(notes) <= set(os.listdir(folder)), 60)
    text = act_as(MEMBER, 'cat "$1"', folder / notes[0]).stdout
    assert "shape [90, 70], not [70, 90]" in text and f"written by {MEMBER}" in text
    assert_same(tifffile.imread(folder / "z0000.tif"), site.voxels[0])

    first, _ = site.mount.status()["refusals"]
    assert (first["path"], first["uid"], first["user"]) == ("a.zarr/tif/z0000.tif", MEMBER, str(MEMBER))
    assert datetime.fromisoformat(first["time"]).tzinfo and "shape" in first["cause"]
    assert f"{MEMBER} at {first['time']}" in slicefs("status", site.mount.path).stdout

    act_as(MEMBER, 'rm "$1"; cp "$2" "$3"', folder / notes[0], good, folder / "z0001.tif")
    assert sorted(listed(folder)) == [f"z000{z}.tif" for z in range(4)]
    assert "z0000.tif" in site.mount.unmount(status=1).stderr
    site.voxels[1] = ~site.voxels[1]
    assert_same(array[...], site.voxels)


@pytest.fixture
def shared_scan(scan):
    return scan(["--share", "--view", "raw"])


def test_holes_are_never_stored(shared_scan):
    scan = shared_scan
    with fails_with(errno.EINVAL), open(scan / "volume.raw", "wb", buffering=0) as file:
        file.truncate(scan.voxels.nbytes)
        file.write(bytes(PLANE_BYTES))
        os.fsync(file)
        assert_same(scan.array[...], scan.voxels)
    scan.kept("volume.raw", "before all its voxels were written")

    with open(scan / "z0001.raw", "wb") as file:
        file.truncate(PLANE_BYTES)
    scan.mount.sync()
    assert_same(scan.array[...], scan.voxels)
    with open(scan / "z0001.raw", "r+b") as file:
        file.write(scan.edit(1).tobytes())
    scan.finish_with_failure("volume.raw")


def test_names_resolve_in_any_case(shared_scan):
    scan = shared_scan
    assert (scan / "VOLUME.RAW").read_bytes() == scan.voxels.tobytes()
    assert_same(tifffile.imread(scan / "Z0001.TIFF"), scan.voxels[1])
    tifffile.imwrite(scan / "Z0001.Tiff", scan.edit(1))
    write(scan / "new.raw", scan.edit(2)).rename(scan / "Z0002.RAW")
    (scan / "Z0003.RAW").unlink()
    assert not (scan / "z0003.raw").exists()
    (scan / "Z0003.raw").write_bytes(scan.edit(3).tobytes())
    assert sorted(listed(scan.mount.path)) == [f"z000{z}.raw" for z in range(4)]
    scan.finish()


def test_an_open_file_blocks_others_only_once_it_is_written(site):
    array = site.add("a.zarr", 0o775)
    new = site.file("new.raw", ~site.voxels[1])
    folder = site.share() / "a.zarr"
    with open(folder / "volume.raw", "r+b", buffering=0):
        act_as(MEMBER, 'cp "$1" "$2"', new, folder / "raw/z0001.raw")
        with open(folder / "raw/z0002.raw", "r+b", buffering=0) as first:
            first.write(b"\0\0")
            assert "busy" in act_as(MEMBER, 'cp "$1" "$2"', new, folder / "raw/z0002.raw", status=1).stderr
            assert "open for writing" in (folder / "raw/z0002.raw.NOT-SAVED.txt").read_text()
            act_as(MEMBER, 'cp "$1" "$2"', new, folder / "raw/z0003.raw")
            assert site.mount.status()["open_files"] >= 2
    site.mount.unmount(status=1)
    site.voxels[[1, 3]], site.voxels[2, 0, 0] = ~site.voxels[1], 0
    assert_same(array[...], site.voxels)


def test_a_stray_file_is_listed_where_its_author_can_click_to_it(site):
    site.add("a.zarr", 0o775)
    folder = site.share() / "a.zarr/tif"
    act_as(MEMBER, 'echo words > "$1/notes.txt"', folder)
    assert ".unsaved" in os.listdir(folder) and "notes.txt" not in os.listdir(folder)
    assert (folder / ".unsaved/notes.txt").stat().st_uid == MEMBER
    assert act_as(MEMBER, 'cd "$1/.unsaved"; cat notes.txt; rm notes.txt', folder).stdout == "words\n"
    assert ".unsaved" not in os.listdir(folder)
    site.mount.unmount()


def test_one_user_s_large_files_leave_room_for_the_others(site):
    array = site.add("a.zarr", 0o775)
    folder = site.share("--disk-size", "200K") / "a.zarr/raw"
    assert "No space" in act_as(MEMBER, 'dd if=/dev/zero of="$1" bs=1k count=999', folder / "film.avi", status=1).stderr
    act_as(OWNER, 'cp "$1" "$2"', site.file("new.raw", ~site.voxels[1]), folder / "z0001.raw")
    assert "film.avi" in site.mount.unmount(status=1).stderr
    assert_same(array[1], ~site.voxels[1])


def test_stores_appear_in_an_empty_folder_that_fstab_shares(site):
    (helper := site.folder / "mount.slicefs").symlink_to(BINARY)
    site.mount.path.mkdir()
    run(helper, site.stores, site.mount.path, "-o", "ro,share,refresh=0")
    site.mount.pid = site.mount.status()["pid"]
    assert act_as(MEMBER, 'ls "$1"', site.mount.path).stdout == ""
    site.add("new.zarr", 0o750)
    assert {"new.zarr", "tif", "xz", "volume.tif"} <= set(act_as(MEMBER, 'ls "$1" "$1"/*', site / "").stdout.split())


def test_probing_every_file_of_a_menu_decodes_a_few_of_its_128_chunks(site):
    store(site.stores / "a.zarr", np.ones((16, 512, 512), "uint16"), (2, 128, 128), "zyx")
    folder, served = site.share() / "a.zarr", 0
    for path in folder.iterdir():
        if path.is_file():
            with open(path, "rb", buffering=0) as file:
                tail = max(os.fstat(file.fileno()).st_size - 512, 0)
                served += len(os.pread(file.fileno(), 512, 0)) + len(os.pread(file.fileno(), 512, tail))
    status = site.mount.status()
    assert 0 < status["chunks_decoded"] <= 32
    assert status["bytes_served"] == served > 10_000


def test_status_gives_the_age_of_the_oldest_unpublished_write(shared_scan):
    scan = shared_scan
    assert scan.mount.status()["oldest_pending_seconds"] is None
    # A save is not published while a copy of its descriptor is open.
    with open(scan / "z0001.raw", "wb", buffering=0) as file:
        file.write(scan.edit(1).tobytes())
        os.close(os.dup(file.fileno()))
        status = json.loads(slicefs("status", scan.mount.path, "--json").stdout)
        assert status["oldest_pending_seconds"] > 0 and status["open_files"] == 1
        text = slicefs("status", scan.mount.path).stdout
        assert "1 open" in text and "the oldest" in text
    scan.finish()


def test_allow_other_warns_of_a_store_that_it_opens_and_follows_no_link_out_of_the_source(site):
    site.add("a.zarr", 0o755)
    store(site.folder / "elsewhere.zarr", np.ones(SHAPE, "uint16"))
    (site.stores / "link.zarr").symlink_to(site.folder / "elsewhere.zarr")
    site.mount.path.mkdir()
    assert slicefs("mount", site.stores, site.mount.path, "--allow-other").stderr == ""
    assert act_as(OUTSIDER, 'cat "$1"', site / "link.zarr/volume.raw", status=1).stdout == ""
    site.mount.unmount()

    give(site.stores / "a.zarr", 0o750)
    warning = slicefs("mount", site.stores, site.mount.path, "--allow-other").stderr
    site.mount.unmount()
    assert "a.zarr: --allow-other opens this store" in warning
    assert slicefs("mount", site.stores, site.mount.path, "--allow-other", "--gid", LAB, "--umask", "027").stderr == ""
    site.mount.unmount()
