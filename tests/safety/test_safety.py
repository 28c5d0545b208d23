"""Nothing is lost to crashes, racing writers, endings, full disks or damage."""

import errno
import itertools
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support import stores
from support.harness import BINARY, Mount, is_mounted, is_running, random_volume, read_volume, run, slicefs, wait_until
from support.safety import (
    BOTH_PATHS,
    Scan,
    ask_for_status,
    control_socket,
    fails_with,
    fill,
    in_parallel,
    name,
    needs_root,
    patch,
    snapshot,
)

NOBODY, LAB = 65534, 4321


@pytest.fixture
def scan(tmp_path):
    return Scan(tmp_path / "scan.zarr")


@pytest.fixture
def state(tmp_path):
    return tmp_path / "xdg-state/slicefs"


@pytest.fixture
def disk(tmp_path):
    """A tmpfs of 1 MiB."""
    (tmp_path / "disk").mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path / "disk")
    yield tmp_path / "disk"
    run("umount", "-l", tmp_path / "disk")


# Crashes


@pytest.mark.parametrize(
    "format, flags", [("zarr3", ()), ("zarr3-sharded", ("--buffered",))], ids=["chunks", "shards-buffered"]
)
def test_kill_9_under_load_loses_no_closed_slice_and_tears_none(format, flags, tmp_path, mount, state):
    pattern = random_volume((32, 48), "uint32")
    store = stores.FORMATS[format](tmp_path / "scan", np.stack([pattern] * 12), (4, 16, 16))
    closed, in_flight, stamps = [0] * 12, [0] * 12, itertools.count(1)
    mounted, rng = mount(store, "--rw", *flags), random.Random(0)

    def write(first):
        with suppress(OSError):
            for z in itertools.cycle(range(first, 12, 3)):
                stamp = in_flight[z] = next(stamps)
                with open(mounted / name(z), "wb" if stamp % 2 else "r+b", buffering=0) as file:
                    file.writelines(part.tobytes() for part in np.split(pattern + stamp, 4))
                    if stamp % 7 == 0:
                        os.fsync(file)
                closed[z] = stamp
        assert is_killed.is_set()

    def read():
        while not is_killed.is_set():
            planes = (stores.read(store) - pattern).reshape(12, 2, 16, 3, 16)
            assert (planes == planes[:, :, :1, :, :1]).all()

    def kill():
        try:
            enough = max(closed) + rng.randrange(1, 40)
            wait_until(lambda: max(closed) >= enough)
            time.sleep(rng.random() / 50)
        finally:
            is_killed.set()
            os.kill(mounted.pid, signal.SIGKILL)

    for crash in range(12):
        is_killed = threading.Event()
        in_parallel(lambda: write(0), lambda: write(1), lambda: write(2), read, kill)
        wait_until(lambda: not is_running(mounted.pid))
        if crash % 2:
            slicefs("recover")
            found = stores.read(store) - pattern
        # The dead mount is still in the way.
        slicefs("mount", store, mounted.path, "--rw", *flags)
        mounted.pid = mounted.status()["pid"]
        if not crash % 2:
            found = read_volume(mounted.path) - pattern
        for z, plane in enumerate(found):
            assert set(plane.flat) in ({closed[z]}, {in_flight[z]}), (crash, z)
            closed[z] = in_flight[z] = int(plane[0, 0])
    mounted.unmount()
    assert_array_equal(stores.read(store) - pattern, found)
    assert not os.listdir(state / "journals")


def test_a_daemon_can_be_killed_while_its_files_are_read_through_the_page_cache(tmp_path, mount):
    """The daemon has the kernel drop an outdated file's pages, which waits for the reads that are under way."""
    # Chunks this small make every read slow.
    store = tmp_path / "scan.zarr"
    zarr.create_array(store, shape=(64, 512, 512), chunks=(1, 2, 2), dtype="uint8")
    mounted = mount(store, "--rw", "--buffered", "--refresh", "0.1", "--cache-size", "64K")

    def read():
        with suppress(OSError), open(mounted / "volume.raw", "rb", buffering=0) as file:
            while True:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                os.pread(file.fileno(), 8 << 20, 0)

    def kill():
        try:
            for _ in range(15):
                patch(mounted / name(0), 0, b"xx")
                time.sleep(0.1)
            os.kill(mounted.pid, signal.SIGKILL)
            wait_until(lambda: not is_running(mounted.pid), seconds=60)
        finally:
            run("umount", "-f", mounted.path, status=None)

    in_parallel(read, kill)


def test_only_a_writable_mount_replays_and_it_serves_meanwhile(scan, mount):
    old, mounted = scan.model.copy(), mount(scan.path, "--rw")
    with scan.locked():
        scan.save(mounted, 1, 5)
        os.kill(mounted.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(mounted.pid))
        assert "slicefs recover" in mounted.unmount(status=1).stderr
        assert "slicefs recover" in slicefs("run", scan.path, "--", "true").stderr
        assert_array_equal(read_volume(mount(scan.path).path), old)
        assert_array_equal(read_volume(mounted.start(scan.path, "--rw").path), scan.model)
        assert_array_equal(stores.read(scan.path), old)
    wait_until(lambda: mounted.status()["pending_bytes"] == 0)
    scan.check()


def test_recover_leaves_a_living_mount_alone(scan, mount):
    mounted = mount(scan.path, "--rw")
    with scan.locked():
        scan.save(mounted, 1)
        assert slicefs("recover", "--discard").stdout == "Nothing to recover.\n"
    mounted.unmount()
    scan.check()


@pytest.mark.parametrize("decision", ["--apply", "--discard"])
def test_writes_are_held_back_from_an_object_that_someone_changed(decision, scan, mount, state):
    scan.crash_after_saving(mount(scan.path, "--rw"), 1, 5)
    ours = scan.model[1].copy()
    scan.model[1:3] = 9
    stores.open_tensorstore(scan.path)[1:3].write(9).result()
    for _ in range(2):
        listed = slicefs("recover", status=1).stdout
        assert name(1) in listed and str(scan.chunks[0]) in listed and name(5) not in listed
        scan.check()
    mounted = mount(scan.path, "--rw")
    assert_array_equal(read_volume(mounted.path), scan.model)
    assert name(1) in mounted.status()["errors"][0]
    mounted.unmount()
    slicefs("recover", decision)
    if decision == "--apply":
        scan.model[1] = ours
    scan.check()
    assert not os.listdir(state / "journals")


@pytest.mark.parametrize("dtype", ["uint16", "int16"])
def test_writes_are_held_back_from_a_dataset_that_was_replaced(dtype, scan, mount):
    scan.crash_after_saving(mount(scan.path, "--rw"), 1)
    shutil.rmtree(scan.path)
    assert name(1) in slicefs("recover", status=1).stdout
    ours, scan.model = scan.model[1], np.ones(scan.model.shape, dtype)
    stores.make_zarr3(scan.path, scan.model, (2, 32, 32))
    assert name(1) in slicefs("recover", status=1).stdout
    scan.check()
    slicefs("recover", "--apply", status=0 if dtype == "uint16" else 1)
    if dtype == "uint16":
        scan.model[1] = ours
    slicefs("recover", "--discard")
    assert slicefs("recover").stdout == "Nothing to recover.\n"
    scan.check()


def test_a_torn_tail_is_dropped_and_damage_in_the_middle_keeps_the_journal(scan, mount, state):
    old = scan.model.copy()
    scan.crash_after_saving(mount(scan.path, "--rw"), 1, 2, 5)
    (log,) = state.glob("journals/*/log")
    intact = log.read_bytes()
    log.write_bytes(intact.replace(b"z0001", b"z0007"))
    before = snapshot(log.parent)
    assert "damaged" in slicefs("recover", status=1).stdout
    assert snapshot(log.parent) == before
    assert_array_equal(stores.read(scan.path), old)
    log.write_bytes(intact[: intact.index(b"z0005")])
    slicefs("recover")
    scan.model[5] = old[5]
    scan.check()


@needs_root
@pytest.mark.parametrize("way", ["recover", "mount"])
def test_recovery_works_on_a_full_state_disk(way, scan, disk, mount):
    scan.crash_after_saving(mount(scan.path, "--rw", "--state-dir", disk), 1, 5)
    fill(disk)
    if way == "recover":
        slicefs("recover", "--state-dir", disk)
    else:
        mount(scan.path, "--rw", "--state-dir", disk).unmount()
    scan.check()
    assert not os.listdir(disk / "journals")


def test_writing_goes_on_after_the_state_directory_is_deleted(scan, mount, state):
    mounted = mount(scan.path, "--rw")
    scan.save(mounted, 1)
    mounted.sync()
    shutil.rmtree(state)
    scan.crash_after_saving(mounted, 5)
    slicefs("recover")
    scan.check()


# Racing writers


@pytest.mark.parametrize("format", stores.FORMATS)
def test_racing_writers_all_keep_their_voxels(format, tmp_path, mount):
    """Three mounts, and tensorstore where it can write the format, take turns by slice within each chunk."""
    model = random_volume((16, 16, 16), "uint16")
    # Absent objects make them race to create, too.
    model[8:] = 0
    dataset = stores.FORMATS[format](tmp_path / "scan", model)
    folders = [mount(tmp_path / "scan", "--rw") / dataset.relative_to(tmp_path / "scan") for _ in range(3)]

    def through(folder):
        def write(z):
            with open(folder / name(z), "r+b", buffering=0) as file:
                file.write(model[z].tobytes())
                os.fsync(file)

        return write

    writers = [through(folder) for folder in folders]
    if format not in ("wkw-raw", "wkw-lz4", "precomputed-gz", "hub"):
        writers.append(lambda z: stores.open_tensorstore(dataset)[z].write(model[z]).result())
    for seed in range(1, 5):
        model = random_volume(model.shape, "uint16", seed)
        shares = [(write, range(first, 16, len(writers))) for first, write in enumerate(writers)]
        in_parallel(*(lambda share=share: list(map(*share)) for share in shares))
        assert_array_equal(stores.read(dataset), model)
    assert not list(dataset.rglob("*.__lock"))


# Endings


@pytest.mark.parametrize("ending", ["umount", "SIGTERM", "SIGINT", "SIGHUP"])
def test_every_ending_publishes(ending, scan, mount, state):
    mounted = mount(scan.path, "--rw")
    with scan.locked():
        scan.save(mounted, 1, 5)
        if ending == "umount":
            run("fusermount3", "-u", mounted.path)
        else:
            os.kill(mounted.pid, signal.Signals[ending])
        wait_until(lambda: not is_mounted(mounted.path))
    wait_until(lambda: not is_running(mounted.pid))
    scan.check()
    assert not os.listdir(state / "journals")


def test_a_signal_ends_a_busy_mount_and_stores_what_was_written(scan, mount):
    mounted = mount(scan.path, "--rw")
    with open(mounted / name(1), "r+b", buffering=0) as file:
        file.write(bytes(4))
        os.kill(mounted.pid, signal.SIGTERM)
        wait_until(lambda: not is_running(mounted.pid))
        with fails_with(errno.ENOTCONN):
            file.close()
    scan.model[1, 0, :2] = 0
    scan.check()


def test_unmounting_a_busy_mount_says_so_and_loses_nothing(scan, mount):
    mounted = mount(scan.path, "--rw")
    scan.save(mounted, 5)
    with open(mounted / name(1), "wb", buffering=0) as file:
        file.write(bytes(100))
        assert "busy" in mounted.unmount(status=1).stderr
        scan.check()
        file.write(bytes(scan.model[1].nbytes - 100))
    scan.model[1] = 0
    mounted.unmount()
    scan.check()


@pytest.mark.parametrize("flags", [(), ("--rw",)], ids=["read-only", "writable"])
def test_a_mount_straight_after_umount_waits_for_the_old_daemon(flags, scan, tmp_path, mount):
    mounted = mount(scan.path, "--rw")
    with ThreadPoolExecutor(1) as pool:
        with scan.locked():
            scan.save(mounted, 1)
            run("fusermount3", "-u", mounted.path)
            mount(Scan(tmp_path / "scan.zarr2").path)
            seen = pool.submit(lambda: read_volume(mount(scan.path, *flags).path))
            time.sleep(0.5)
        assert_array_equal(seen.result(), scan.model)


# Full disks


@needs_root
def test_a_full_store_disk_fails_sync_and_keeps_the_writes(disk, mount):
    scan = Scan(disk / "scan.zarr")
    old, mounted = scan.model.copy(), mount(scan.path, "--rw")
    fill(disk)
    scan.save(mounted, 1, 5)
    said = mounted.sync(status=1).stderr
    assert str(disk) in said and "No space left" in said
    with open(mounted / name(1), "rb") as file, fails_with(errno.ENOSPC):
        os.fsync(file)
    assert mounted.status()["pending_bytes"] == 2 * old[0].nbytes
    assert_array_equal(read_volume(mounted.path), scan.model)
    assert_array_equal(stores.read(scan.path), old)
    run("mount", "-o", "remount,size=2m", disk)
    mounted.sync()
    scan.check()

    fill(disk)
    scan.save(mounted, 2)
    assert "slicefs recover" in mounted.unmount(status=1).stderr
    wait_until(lambda: not is_running(mounted.pid))
    assert "No space left" in slicefs("recover", status=1).stderr
    (disk / "ballast").unlink()
    slicefs("recover")
    scan.check()


@needs_root
def test_a_writable_mount_of_a_store_that_cannot_be_written_warns(disk):
    store = Scan(disk / "scan.zarr").path
    assert slicefs("run", store, "--rw", "--", "true").stderr == ""
    run("mount", "-o", "remount,ro", disk)
    assert "may not write" in slicefs("run", store, "--rw", "--", "true").stderr


@pytest.mark.parametrize("bound", ["flag", pytest.param("disk", marks=needs_root)])
def test_a_full_state_directory_blocks_writers_and_then_gives_enospc(bound, request, tmp_path, mount):
    flags = ("--disk-size", "600K") if bound == "flag" else ("--state-dir", request.getfixturevalue("disk"))
    scan = Scan(tmp_path / "scan.zarr", side=256)
    mounted = mount(scan.path, "--rw", *flags)
    # No chunk is ever complete, so only the want of room publishes these.
    scan.save(mounted, *[0, 4] * 10)
    mounted.sync()
    obstacles = [Path(f"{chunk}.__lock") for chunk in scan.chunks]
    for obstacle in obstacles:
        obstacle.mkdir()
    with fails_with(errno.ENOSPC):
        scan.save(mounted, *range(8))
    for obstacle in obstacles:
        obstacle.rmdir()
    assert_array_equal(read_volume(mounted.path), scan.model)
    mounted.sync()
    scan.check()
    scan.save(mounted, *range(8))
    mounted.unmount()
    scan.check()


# Damage


@BOTH_PATHS
def test_damage_is_eio_for_the_reads_that_touch_it_and_is_never_cached(flags, scan, tmp_path, mount):
    intact, smaller = scan.chunks[0].read_bytes(), Scan(tmp_path / "smaller.zarr", side=32).chunks[0].read_bytes()
    mounted = mount(scan.path, "--refresh", "600", "--log-file", tmp_path / "log", *flags)
    for damaged in intact[:-100], b"garbled" + intact[7:], smaller, intact + smaller, b"":
        scan.chunks[0].write_bytes(damaged)
        for file in name(3), "volume.raw":
            with fails_with(errno.EIO):
                (mounted / file).read_bytes()
        with open(mounted / "volume.raw", "rb", buffering=0) as file:
            assert os.pread(file.fileno(), 1 << 20, scan.model[:4].nbytes) == scan.model[4:].tobytes()
    errors = mounted.status()["errors"]
    assert errors and all(str(scan.chunks[0]) in error for error in errors)
    assert str(scan.chunks[0]) in (tmp_path / "log").read_text()
    scan.chunks[0].write_bytes(intact)
    assert_array_equal(read_volume(mounted.path), scan.model)


def test_a_damaged_chunk_is_replaced_only_when_all_its_voxels_are_written(tmp_path, mount):
    # The chunk reaches past the array on every axis.
    model = random_volume((3, 10, 10), "uint16")
    store = stores.make_zarr3(tmp_path / "scan.zarr", model[::-1], (4, 16, 16))
    (chunk,) = stores.chunk_files(store)
    chunk.write_bytes(b"garbled")
    mounted = mount(store, "--rw")
    for z in range(3):
        (mounted / name(z)).write_bytes(model[z].tobytes())
        assert (mounted / name(z)).read_bytes() == model[z].tobytes()
        if z < 2:
            assert str(chunk) in mounted.sync(status=1).stderr
            assert chunk.read_bytes() == b"garbled"
    mounted.unmount()
    assert_array_equal(stores.read(store), model)


# Other users


@pytest.fixture
def public():
    """A folder that other users can reach, with a copy of the program."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copy(BINARY, Path(folder, "slicefs"))
        yield Path(folder)


def as_colleague(*command, **options):
    return run(*command, user=NOBODY, group=NOBODY, extra_groups=[LAB], env=os.environ | {"LC_ALL": "C"}, **options)


@needs_root
@pytest.mark.parametrize("writer", ["root", "colleague"])
def test_edits_never_lock_colleagues_out(writer, public, mount):
    scan = Scan(public / "scan.zarr")
    shutil.rmtree(scan.path / "c/1")
    scan.model[4:] = 0
    run("chown", "-R", f"1234:{LAB}", scan.path)
    run("chmod", "-R", "g+w", scan.path)
    (scan.path / "c").chmod(0o2775)
    scan.chunks[0].chmod(0o464)
    mounted = mount(scan.path, "--rw", "--state-dir", public / "state", umask=0o007)
    if writer == "root":
        scan.save(mounted, 1, 5)
        mounted.unmount()
    else:
        # Recovery publishes as a mount does, and needs no right to /dev/fuse. The crash leaves root's lock behind.
        (scan.path / "c/1").touch()
        with scan.locked(1):
            scan.save(mounted, 1, 5)
            mounted.destroy()
        (scan.path / "c/1").unlink()
        # Another user's lock file is waited for, for a minute, unless it is old.
        os.utime(f"{scan.chunks[0]}.__lock", (0, 0))
        run("chown", "-R", NOBODY, public / "state")
        as_colleague(public / "slicefs", "recover", "--state-dir", public / "state", umask=0o007)
    scan.check()
    found = [(path.stat().st_mode & 0o7777, path.stat().st_gid) for path in [*scan.chunks, scan.path / "c/1/0"]]
    assert found == [(0o464, LAB), (0o660, LAB), (0o2770, LAB)]


@needs_root
@pytest.mark.parametrize("flags", [(), ("--allow-other",)], ids=["private", "allow-other"])
def test_only_the_mounting_user_gets_in(flags, scan, public):
    mounted = Mount(public / "mnt")
    try:
        mounted.start(scan.path, "--rw", "--state-dir", public / "state", *flags, umask=0)
        (mounted / "scratch").write_text("private")
        read = as_colleague("cat", mounted / name(0), status=0 if flags else 1, text=False)
        assert read.stdout == (scan.model[0].tobytes() if flags else b"")
        assert "Permission denied" in as_colleague("truncate", "-s0", mounted / name(0), status=1).stderr
        for command in "status", "sync", "unmount":
            assert "as that user" in as_colleague(public / "slicefs", command, mounted.path, status=1).stderr
        assert b"pid" in ask_for_status(control_socket(mounted.pid), 0)
        assert ask_for_status(control_socket(mounted.pid), NOBODY) == b""
        for folder in public / "state", *(public / "state").iterdir():
            assert "Permission denied" in as_colleague("ls", folder, status=2).stderr
        as_colleague(public / "slicefs", "recover", "--state-dir", public / "state", status=1)
    finally:
        mounted.destroy()
