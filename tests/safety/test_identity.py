"""A write reaches the dataset that it was made for, and never goes over newer work."""

import errno
import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr
from numpy.testing import assert_array_equal
from support import stores
from support.harness import BINARY, random_volume, read_volume, slicefs, wait_until
from support.ingest import FORMATS, read_levels, small_objects, write_sections
from support.safety import Scan, fails_with, name, waiting_at
from support.servers import read_back, upload


@pytest.fixture
def scan(tmp_path):
    return Scan(tmp_path / "scan.zarr")


@pytest.fixture
def journals(tmp_path):
    return tmp_path / "xdg-state/slicefs/journals"


def crash_after_saving(mounted, path, data):
    """Closing a copy of the descriptor journals the save, which is not published while the file is open."""
    file = os.open(mounted / path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(file, data)
    os.close(os.dup(file))
    mounted.destroy()
    with suppress(OSError):
        os.close(file)


@contextmanager
def unwritable(chunk):
    obstacle = Path(f"{chunk}.__lock")
    obstacle.mkdir()
    yield
    obstacle.rmdir()


def is_stopped(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return all("State:\tT" in status.read_text() for status in Path(f"/proc/{pid}/task").glob("*/status"))
    return False


# Newer work


def test_an_adopted_write_is_held_if_newer_work_comes_before_it_is_published(scan, mount):
    old = random_volume((64, 64), "uint16", 99)
    crash_after_saving(mount(scan.path, "--rw"), name(1), old.tobytes())
    with unwritable(scan.chunks[0]):
        adopter = mount(scan.path, "--rw")
        assert (adopter / name(1)).read_bytes() == old.tobytes()
        os.kill(adopter.pid, signal.SIGSTOP)
        wait_until(lambda: is_stopped(adopter.pid), seconds=90)
    later = mount(scan.path, "--rw")
    scan.save(later, 1)
    later.unmount()
    os.kill(adopter.pid, signal.SIGCONT)

    # The adopter's own write to that chunk is not held up.
    scan.save(adopter, 2)
    adopter.sync()
    scan.check()
    assert any(f"held back: {name(1)}" in error for error in adopter.status()["errors"])
    assert_array_equal(read_volume(adopter.path), scan.model)
    adopter.unmount()
    assert name(1) in slicefs("recover", status=1).stdout
    slicefs("recover", "--apply")
    scan.model[1] = old
    scan.check()


def test_another_stores_backlog_costs_a_mount_nothing(scan, tmp_path, mount):
    scan.chunks[0].write_bytes(b"damaged")
    mounted = mount(scan.path, "--rw")
    with scan.locked():
        scan.save(mounted, 0, 1, 2, 5)
        mounted.destroy()

    healthy = Scan(tmp_path / "healthy.zarr")
    other = mount(healthy.path, "--rw", "--disk-size", "24K")
    assert other.status()["pending_bytes"] == 0
    healthy.save(other, 0)
    other.sync()
    healthy.check()
    assert_array_equal(stores.open_tensorstore(scan.path)[4:].read().result(), scan.model[4:])
    slicefs("run", healthy.path, "--rw", "--", "true")

    # What could not be published is left for a mount of its own store, even while the other runs.
    mounted = mount(scan.path, "--rw")
    scan.save(mounted, 3)
    mounted.unmount()
    other.unmount()
    scan.check()


# Links


def test_a_dataset_is_the_same_through_a_link(tmp_path, mount):
    scan = Scan(tmp_path / "data/scan.zarr")
    (tmp_path / "data/latest").symlink_to("scan.zarr")
    mounted = mount(tmp_path / "data", "--rw")
    with scan.locked():
        for first, second in ("scan.zarr", "latest"), ("latest", "scan.zarr"):
            scan.save(mounted / first, 1)
            scan.save(mounted / second, 1)
            assert_array_equal(read_volume(mounted / first), scan.model)
        with open(mounted / "scan.zarr" / name(6), "r+b", buffering=0) as file:
            file.write(scan.model[6].tobytes())
            with fails_with(errno.EBUSY):
                open(mounted / "latest" / name(6), "r+b").close()
    mounted.unmount()
    scan.check()


def test_recovery_finds_the_dataset_that_a_link_used_to_lead_to(tmp_path, mount):
    first, second = (Scan(tmp_path / "data" / folder) for folder in ["first.zarr", "second.zarr"])
    link = tmp_path / "data/latest"
    link.symlink_to("first.zarr")
    first.model[1] = 7
    crash_after_saving(mount(tmp_path / "data", "--rw"), f"latest/{name(1)}", first.model[1].tobytes())
    link.unlink()
    link.symlink_to("second.zarr")
    slicefs("recover")
    first.check()
    second.check()


# Recreation


@pytest.mark.parametrize("maker", ["slicefs", "tensorstore", "zarr"])
def test_a_write_is_not_replayed_into_a_dataset_that_was_made_anew(maker, dest, mount):
    def make():
        if maker == "slicefs":
            slicefs("create", dest, "--shape", "8,8,8", "--chunks", 4, "--overwrite")
        elif maker == "zarr":
            zarr.create_array(dest / "0", shape=(8, 8, 8), chunks=(4, 4, 4), dtype="uint8", overwrite=True)
        else:
            spec = {"driver": "zarr3", "kvstore": f"file://{dest}/0/"}
            ts.open(spec, create=True, delete_existing=True, shape=(8, 8, 8), dtype=ts.uint8).result()

    make()
    crash_after_saving(mount(dest, "--rw"), "0/out_job/z0001.raw", b"\7" * 64)
    make()
    mounted = mount(dest, "--rw")
    assert "made anew" in mounted.status()["errors"][0]
    mounted.unmount()
    assert not stores.read(dest / "0").any()
    assert len(slicefs("tiles", dest, "0/out_job", "--todo").stdout.split()) == 8
    slicefs("recover", "--apply")
    assert stores.read(dest / "0").sum() == 7 * 64


def test_a_write_returns_to_the_server_that_it_was_made_for(scan, minio, proxy, mount, monkeypatch):
    url = upload(minio, scan.path, "endpoint")
    scan.model[1] = 7
    crash_after_saving(mount(url, "--rw"), name(1), scan.model[1].tobytes())
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        assert slicefs("recover").stdout == "Published 1 write.\n"
    assert_array_equal(read_back(minio, "endpoint"), scan.model)


# Growth


@pytest.mark.parametrize("format", FORMATS)
def test_writes_and_open_files_outlast_an_append(format, tmp_path, dest, mount):
    """Six sections leave the last chunks half full, and some formats store those under another name later."""
    volume = random_volume((11, 8, 8), "uint8")
    slicefs("import", write_sections(tmp_path / "first", volume[:6]), dest, "--format", format, "--chunks", 4)
    mounted = mount(dest, "--rw", "--refresh", 0)
    level = mounted / {"n5": "s0", "wkw": "color/1", "precomputed": "1_1_1"}.get(format, "0")
    more = write_sections(tmp_path / "second", volume[6:])
    # It is started first, because starting a program closes a copy of each descriptor, which commits.
    command = ["sh", "-c", 'read go && exec "$@"', "-", BINARY, "import", more, dest, "--append"]
    appender = subprocess.Popen(command, stdin=subprocess.PIPE)
    with open(level / "volume.raw", "rb", buffering=0) as reader:
        with open(level / name(5), "r+b", buffering=0) as writer:
            volume[5, 0] = 7
            writer.write(volume[5, 0].tobytes())
            appender.communicate(b"\n", timeout=120)
            assert appender.returncode == 0
        assert reader.read() == volume[:6].tobytes()
    wait_until(lambda: (level / name(10)).exists())
    volume[10] = 9
    (level / name(10)).write_bytes(volume[10].tobytes())
    mounted.unmount()
    assert_array_equal(read_levels(dest)[0], volume)


@pytest.mark.parametrize(
    "format, level, metadata",
    [("zarr3", "0", "0/zarr.json"), ("n5", "s0", "s0/attributes.json"), ("precomputed", "1_1_1", "info")],
)
def test_a_save_in_the_middle_of_an_append_loses_neither(format, level, metadata, tmp_path, dest, mount):
    """The old sections share their objects with the new ones, which are stored while the shape is still the old."""
    volume, log = random_volume((7, 8, 8), "uint8"), tmp_path / "log"
    slicefs("import", write_sections(tmp_path / "first", volume[:2]), dest, *small_objects(format))
    mounted = mount(dest, "--rw", "--log-file", log)
    more = write_sections(tmp_path / "second", volume[2:])
    with waiting_at(dest / metadata, "import", more, dest, "--append") as appender:
        volume[:2] = 7
        (mounted / level / "volume.raw").write_bytes(volume[:2].tobytes())
        syncing = subprocess.Popen([BINARY, "sync", mounted.path])
        wait_until(lambda: "waiting for `import --append`" in log.read_text(), seconds=90)
    assert (appender.returncode, syncing.wait(120)) == (0, 0)
    assert_array_equal(read_levels(dest)[0], volume)


def test_a_dead_mounts_write_is_replayed_after_growth(tmp_path, mount):
    array = zarr.create_array(tmp_path / "scan.zarr", data=random_volume((8, 8, 8), "uint8"), chunks=(4, 8, 8))
    crash_after_saving(mount(tmp_path / "scan.zarr", "--rw"), name(1), b"\7" * 64)
    array.append(np.ones((4, 8, 8), "uint8"))
    slicefs("recover")
    assert (array[1] == 7).all() and (array[8:] == 1).all()


# Hosts


def test_the_journal_of_another_host_is_taken_only_when_its_heartbeat_has_stopped(scan, mount, journals):
    """The lock of a dead mount is as invisible as that of a living one on another host."""
    crash_after_saving(mount(scan.path, "--rw"), name(1), bytes(scan.model[1].nbytes))
    (journal,) = journals.iterdir()
    journal = journal.rename(journals / "abc@node7@another-boot@41.journal")
    stop = threading.Event()

    def beat():
        while not stop.wait(0.05):
            os.utime(journal)

    os.utime(journal)
    heart = threading.Thread(target=beat)
    heart.start()
    try:
        assert slicefs("recover", "--discard").stdout == "Nothing to recover.\n"
        assert slicefs("run", scan.path, "--", "true").stderr == ""
        slicefs("run", scan.path, "--rw", "--", "true")
    finally:
        stop.set()
        heart.join()
    scan.check()
    os.utime(journal, (0, journal.stat().st_mtime - 61))
    slicefs("recover")
    scan.model[1] = 0
    scan.check()


def test_a_mount_keeps_up_its_heartbeat_and_notices_that_its_journal_was_taken(scan, mount, journals):
    mounted = mount(scan.path, "--rw")
    file = os.open(mounted / name(1), os.O_WRONLY)
    os.write(file, bytes(2))
    (journal,) = journals.iterdir()
    os.utime(journal, (0, 0))
    wait_until(lambda: journal.stat().st_mtime > 0)
    journal.rename(journals / "abc@node7@another-boot@41.journal")
    with fails_with(errno.EIO):
        os.close(file)
    scan.save(mounted, 5)
    mounted.unmount(status=1)
    scan.check()
