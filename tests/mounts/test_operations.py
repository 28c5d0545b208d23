"""What each file operation does to a raw slice, with direct I/O and through the page cache."""

import ctypes
import errno
import mmap
import os
import re
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import stores
from support.harness import random_volume, read_volume, run, slicefs, wait_until
from support.safety import as_bytes, fails_with, name, patch

SHAPE = (6, 50, 70)
CHUNKS = (4, 32, 32)
SLICE_BYTES = 50 * 70 * 2


class Scan:
    """A writable mount, and the voxels that it should hold."""

    def __init__(self, folder, mount, flags):
        self.folder = folder
        self.model = random_volume(SHAPE, "uint16")
        self.store = stores.make_zarr3(folder / "scan.zarr", self.model, CHUNKS)
        self.mounted = mount(self.store, "--rw", *flags)
        self.new = random_volume(SHAPE[1:], "uint16", seed=1)
        (folder / "new.raw").write_bytes(self.new.tobytes())
        (folder / "short.raw").write_bytes(self.new.tobytes()[:-2])
        (folder / "long.raw").write_bytes(self.new.tobytes() + b"xx")

    def __truediv__(self, file):
        return self.mounted / file

    def shell(self, script, status=0):
        """Runs beside new.raw, short.raw and long.raw, with the mount point in $M."""
        environment = os.environ | {"M": str(self.mounted.path), "LC_ALL": "C"}
        return run("bash", "-ec", script, cwd=self.folder, env=environment, status=status)

    def check(self, status=0):
        """The mount shows the model, and after unmounting so does the store. Returns what `unmount` said."""
        assert_array_equal(read_volume(self.mounted.path), self.model)
        said = self.mounted.unmount(status=status).stderr
        assert_array_equal(stores.read(self.store), self.model)
        return said


@pytest.fixture(params=[(), ("--buffered",)], ids=["default", "buffered"])
def start(request, tmp_path, mount):
    return lambda *flags: Scan(tmp_path, mount, (*request.param, *flags))


@pytest.fixture
def scan(start):
    return start()


def kept_files(said):
    return [Path(path).read_bytes() for path in re.findall(r"kept as (\S+)", said)]


def test_a_write_is_seen_by_its_file_then_by_the_mount_then_by_the_store(start):
    scan = start("--refresh", "600")
    others = ["volume.raw", "xz/y0000.raw", "z_1..2/z0001.raw", "z0001.npy"]
    assert not any(b"edited" in (scan / other).read_bytes() for other in others * 2)
    with open(scan / name(1), "r+b", buffering=0) as file:
        file.write(b"edited")
        assert os.pread(file.fileno(), 8, 0) == b"edited" + scan.model[1].tobytes()[6:8]
        assert_array_equal(read_volume(scan.mounted.path), scan.model)
    assert all(b"edited" in (scan / other).read_bytes() for other in others)
    as_bytes(scan.model[1])[:6] = list(b"edited")
    with open(scan / name(1), "rb") as file:
        os.fsync(file)
    assert_array_equal(stores.read(scan.store), scan.model)


def test_both_sync_commands_publish(scan):
    for z, sync in enumerate([scan.mounted.sync, lambda: run("sync", scan.mounted.path)]):
        scan.shell(f"cp new.raw $M/{name(z)}")
        scan.model[z] = scan.new
        sync()
        assert_array_equal(stores.read(scan.store), scan.model)
        assert scan.mounted.status()["pending_bytes"] == 0


def test_synchronous_writes_are_published_as_they_return(scan):
    for z, flag in enumerate([os.O_SYNC, os.O_DSYNC]):
        with open(os.open(scan / name(z), os.O_WRONLY | flag), "wb", buffering=0) as file:
            file.write(b"synced")
            as_bytes(scan.model[z])[:6] = list(b"synced")
            assert_array_equal(stores.read(scan.store), scan.model)


def test_complete_and_idle_chunks_are_published_unasked(scan):
    scan.model[3:] = scan.new
    scan.shell("for z in 3 4 5; do cp new.raw $M/z000$z.raw; done")
    wait_until(lambda: np.array_equal(stores.read(scan.store), scan.model))


def test_dd_writes_in_place_at_any_offset_and_length(scan):
    for z, offset, length, block in [(0, 0, 1, 1), (1, 4095, 3, 1), (2, 63, 5001, 777), (3, SLICE_BYTES - 1, 1, 9)]:
        flags = "conv=notrunc iflag=count_bytes oflag=seek_bytes"
        scan.shell(f"dd if=new.raw of=$M/{name(z)} {flags} seek={offset} count={length} bs={block}")
        as_bytes(scan.model[z])[offset : offset + length] = as_bytes(scan.new)[:length]
    scan.shell(f"dd if=new.raw of=$M/volume.raw conv=notrunc oflag=seek_bytes seek={4 * SLICE_BYTES - 1001}")
    as_bytes(scan.model)[4 * SLICE_BYTES - 1001 :][:SLICE_BYTES] = as_bytes(scan.new)
    scan.check()


def test_mappings_write_in_place(scan):
    mapped = np.memmap(scan / name(0), "uint16", "r+", shape=SHAPE[1:])
    assert_array_equal(mapped, scan.model[0])
    mapped[30:34, 5] = scan.model[0, 30:34, 5] = 7
    mapped.flush()
    assert_array_equal(stores.read(scan.store), scan.model)
    mapped[-1] = scan.model[0, -1] = 8
    del mapped
    mapped = np.memmap(scan / name(1), "uint16", "w+", shape=SHAPE[1:])
    scan.model[1] = 0
    mapped[3] = scan.model[1, 3] = 9
    del mapped
    scan.check()


def test_pages_written_after_the_last_close_are_stored(scan):
    # Python's own mappings keep a descriptor open.
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    for z in range(SHAPE[0]):
        with open(scan / name(z), "r+b") as file:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = libc.mmap(None, ctypes.c_size_t(4096), access, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
        ctypes.memmove(address + 11, b"late", 4)
        assert libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(4096)) == 0
        as_bytes(scan.model[z])[11:15] = list(b"late")
        if z % 2:
            assert_array_equal(read_volume(scan.mounted.path), scan.model)
        else:
            os.close(os.open(scan / name(z), os.O_WRONLY | os.O_TRUNC))
    scan.check()


def test_a_raw_file_cannot_grow(scan):
    with open(scan / name(0), "r+b", buffering=0) as file:
        for offset in SLICE_BYTES - 1, SLICE_BYTES, 1 << 50:
            with fails_with(errno.EFBIG):
                os.pwrite(file.fileno(), b"xx", offset)
        with fails_with(errno.EFBIG):
            file.truncate(SLICE_BYTES + 1)
        file.write(b"ok")
    as_bytes(scan.model[0])[:2] = list(b"ok")
    assert "File too large" in scan.shell("echo more >> $M/z0001.raw", status=1).stderr
    assert [(scan / name(z)).stat().st_size for z in (0, 1)] == [SLICE_BYTES] * 2
    scan.check()


def test_writes_in_place_do_not_join_a_save_that_is_closed_but_not_released(scan):
    with open(scan / name(0), "wb") as file:
        file.write(scan.new.tobytes())
        copy = os.dup(file.fileno())
    with open(copy, "wb"), open(scan / name(0), "r+b", buffering=0) as file:
        with fails_with(errno.EFBIG):
            os.pwrite(file.fileno(), b"x", SLICE_BYTES)
        file.write(b"ok")
    scan.model[0] = scan.new
    as_bytes(scan.model[0])[:2] = list(b"ok")
    scan.check()


def test_only_writing_in_place_can_outgrow_the_journal(start):
    scan = start("--disk-size", "20K")
    (scan.folder / "all.raw").write_bytes(scan.model[::-1].tobytes())
    scan.shell("dd if=all.raw of=$M/volume.raw conv=notrunc bs=1001")
    scan.model = scan.model[::-1]
    with fails_with(errno.ENOSPC), open(scan / "volume.raw", "wb") as file:
        file.truncate(scan.model.nbytes)
    assert "--disk-size" in scan.check(status=1)


def test_a_save_that_has_failed_is_hidden_before_it_is_closed(start):
    scan = start("--disk-size", "20K")
    with suppress(OSError), open(scan / "volume.raw", "wb") as file:
        with fails_with(errno.ENOSPC):
            file.truncate(scan.model.nbytes)
        with open(scan / "volume.raw", "rb", buffering=0) as other:
            seen = os.fstat(other.fileno()).st_size, other.read()
    assert seen == (scan.model.nbytes, scan.model.tobytes())
    scan.check(status=1)


SAVES = [
    "cp new.raw $F",
    "cp -p new.raw $F",
    "cp --remove-destination new.raw $F",
    "cat new.raw > $F",
    "dd if=new.raw of=$F bs=999 oflag=dsync",
    "rm $F; cp new.raw $F",
    "cp new.raw $F.tmp; mv $F.tmp $F",
    "cp new.raw moved.raw; mv moved.raw $F",
    "install new.raw $F",
    "rsync -I new.raw $F",
    "rsync -I --inplace new.raw $F",
    "tar cf - new.raw --transform s/new.raw/${F##*/}/ | tar xf - -C $M",
    "for i in 0 1 2 3 4 5 6; do dd if=new.raw bs=1000 skip=$i count=1; done > $F",
    ": > $F; for i in 0 1 2 3 4 5 6; do dd if=new.raw bs=1000 skip=$i count=1 >> $F || true; done",
    "cp short.raw $F || true; cp new.raw $F",
    "cp long.raw $F || true; cp new.raw $F",
]


def test_every_way_of_saving_stores_the_file(scan):
    for number, save in enumerate(SAVES):
        z = number % SHAPE[0]
        scan.model[z] = random_volume(SHAPE[1:], "uint16", seed=10 + number)
        (scan.folder / "new.raw").write_bytes(scan.model[z].tobytes())
        scan.shell(f"F=$M/{name(z)}; {save}; cmp new.raw $F")
        assert_array_equal(read_volume(scan.mounted.path), scan.model, save)
    scan.check()


def test_the_holes_of_a_save_are_zeros(scan):
    scan.shell(f"printf abcd > sparse.raw; truncate -s {SLICE_BYTES} sparse.raw")
    scan.shell("cp --sparse=always sparse.raw $M/z0000.raw")
    with open(scan / name(1), "wb", buffering=0) as file:
        os.pwrite(file.fileno(), b"abcd", SLICE_BYTES - 4)
    scan.model[:2] = 0
    as_bytes(scan.model[0])[:4] = as_bytes(scan.model[1])[-4:] = list(b"abcd")
    scan.check()


def test_a_killed_saver_stores_a_whole_file_and_not_a_part(scan):
    script = "exec 3> $M/{}; cat {} >&3; kill -9 $$"
    scan.shell(script.format(name(0), "new.raw"), status=-9)
    scan.shell(script.format(name(1), "short.raw"), status=-9)
    scan.model[0] = scan.new
    assert kept_files(scan.check(status=1)) == [scan.new.tobytes()[:-2]]


def test_truncating_changes_no_voxels(scan):
    scan.shell(f": > $M/z0000.raw; truncate -s 0 $M/z0001.raw; truncate -s {SLICE_BYTES} $M/z0001.raw")
    scan.shell("rm $M/z0002.raw; touch $M/z0002.raw")
    os.truncate(scan / name(3), 0)
    os.truncate(scan / name(3), SLICE_BYTES)
    with open(scan / name(4), "r+b") as file:
        file.truncate(100)
        file.truncate(SLICE_BYTES)
    scan.check()


def test_a_save_that_cannot_be_stored_fails_and_is_kept_and_reported(scan):
    assert "failed to close" in scan.shell("cp short.raw $M/z0000.raw", status=1).stderr
    assert "File too large" in scan.shell("cp long.raw $M/z0001.raw", status=1).stderr
    scan.shell("cp short.raw $M/part")
    with fails_with(errno.EINVAL):
        os.rename(scan / "part", scan / name(2))
    (scan / "part").unlink()
    wait_until(lambda: len(scan.mounted.status()["rejected"]) == 3)
    assert [report.split()[0] for report in scan.mounted.status()["rejected"]] == [name(0), name(1), name(2)]
    short, long, renamed = kept_files(scan.check(status=1))
    assert short == renamed == scan.new.tobytes()[:-2]
    assert long.startswith(scan.new.tobytes()[:4096])
    assert not os.path.ismount(scan.mounted.path)


def test_appending_after_a_failed_save_changes_no_voxels(start):
    scan = start("--refresh", "600")
    scan.shell("cat long.raw > $M/z0000.raw", status=1)
    wait_until(lambda: scan.mounted.status()["rejected"])
    assert "File too large" in scan.shell("echo more >> $M/z0000.raw", status=1).stderr
    scan.check(status=1)


def test_a_file_keeps_the_saver_s_bytes_until_its_voxels_are_written_through_another_name(scan):
    with open(scan / name(0), "wb", buffering=0) as file:
        file.write(b"half")
        assert (scan / name(0)).read_bytes() == b"half"
        with fails_with(errno.EINVAL):
            file.close()
    assert (scan / name(0)).read_bytes() == b"half"
    patch(scan / "volume.raw", 0, b"other!")
    as_bytes(scan.model)[:6] = list(b"other!")
    assert (scan / name(0)).read_bytes() == scan.model[0].tobytes()
    assert kept_files(scan.check(status=1)) == [b"half"]


def test_an_emptied_file_shows_its_voxels_again(scan):
    scan.shell(": > $M/z0000.raw")
    wait_until(lambda: (scan / name(0)).stat().st_size == SLICE_BYTES)
    assert (scan / name(0)).read_bytes() == scan.model[0].tobytes()


def test_other_names_are_scratch_files(scan):
    scan.shell("cd $M; echo one > a; echo two >> a; mv a .b; cp .b c; cp .b z9999.tmp; truncate -s 3 c; rm z9999.tmp")
    assert ((scan / ".b").read_bytes(), (scan / "c").read_bytes()) == (b"one\ntwo\n", b"one")
    assert not (scan / "a").exists()
    assert sorted(os.listdir(scan.mounted.path)) == [".b", ".info.json", *map(name, range(SHAPE[0]))]
    with open(scan / "gone", "w+b", buffering=0) as file:
        (scan / "gone").unlink()
        file.write(b"still here")
        assert os.pread(file.fileno(), 99, 0) == b"still here"
    assert kept_files(scan.check(status=1)) == [b"one\ntwo\n", b"one"]


def test_rm_hides_a_name_until_it_is_created_or_remounted(scan):
    scan.shell("rm $M/z000[0-4].raw; cp new.raw $M/z0001.raw")
    scan.model[1] = scan.new
    assert sorted(os.listdir(scan.mounted.path)) == [".info.json", name(1), name(5)]
    with fails_with(errno.ENOENT):
        (scan / name(0)).read_bytes()
    scan.check()
    assert (scan.mounted.start(scan.store) / name(0)).read_bytes() == scan.model[0].tobytes()


def test_names_cannot_be_moved_or_linked_and_modes_are_not_stored(scan):
    file, before = scan / name(0), (scan / name(0)).stat()
    for refused in [
        lambda: file.rename(scan / name(1)),
        lambda: (scan / "xz").rmdir(),
        lambda: os.link(file, scan / "link"),
        lambda: os.symlink(file, scan / "link"),
    ]:
        with fails_with(errno.EPERM):
            refused()
    file.chmod(0o400)
    os.chown(file, 12, 34)
    os.utime(file, (5, 5))
    assert file.stat() == before
    scan.check()


def test_a_second_writer_of_the_same_voxels_waits_and_then_gets_ebusy(scan):
    with open(scan / name(0), "r+b") as first:
        patch(scan / name(1), 0, b"\0\0")
        with fails_with(errno.EBUSY):
            open(scan / "xz/y0003.raw", "r+b").close()
        threading.Timer(0.1, first.close).start()
        patch(scan / "volume.raw", 0, b"\0\0")
    scan.model[:2, 0, 0] = 0
    scan.check()


def test_mtime_follows_the_mount_writes_and_outside_changes(start):
    times = [time.time_ns()]
    scan = start("--refresh", "0.1")

    def moves_on():
        (scan / name(0)).read_bytes()
        return (scan / name(0)).stat().st_mtime_ns > times[-1]

    for change in [
        lambda: None,
        lambda: (patch(scan / name(0), 0, b"xx"), scan.mounted.sync()),
        lambda: stores.open_tensorstore(scan.store)[0].write(3).result(),
    ]:
        change()
        # Cached chunks expire one by one, and each that has changed moves the time. So all are
        # checked in one read, and then the kernel's copy of the time expires too.
        time.sleep(0.15)
        (scan / name(0)).read_bytes()
        time.sleep(0.15)
        wait_until(moves_on)
        times.append((scan / name(0)).stat().st_mtime_ns)
        time.sleep(0.25)
        assert not moves_on()


def test_outside_changes_show_after_the_refresh_time(start, mount):
    scan = start("--refresh", "0.1")
    patient = mount(scan.store, "--refresh", "600")
    assert_array_equal(read_volume(patient.path), scan.model)
    with open(scan / name(0), "rb", buffering=0) as held:
        mapped = np.memmap(scan / name(1), "uint16", "r", shape=SHAPE[1:])
        assert held.read() + mapped.tobytes() + (scan / name(2)).read_bytes() == scan.model[:3].tobytes()
        stores.open_tensorstore(scan.store)[:3].write(scan.new).result()
        time.sleep(0.15)
        assert (scan / name(2)).read_bytes() == scan.new.tobytes()
        wait_until(lambda: os.pread(held.fileno(), SLICE_BYTES, 0) == mapped.tobytes() == scan.new.tobytes())
    assert_array_equal(read_volume(patient.path), scan.model)


def test_a_file_that_is_read_without_pause_shows_changes_to_chunks_that_were_evicted(start):
    scan = start("--refresh", "0.5", "--cache-size", "16K", "--disk-size", "1K")
    with open(scan / name(0), "rb", buffering=0) as held:
        mtime = os.fstat(held.fileno()).st_mtime_ns

        def shows(voxels):
            found = os.pread(held.fileno(), SLICE_BYTES, 0)
            times.add(os.fstat(held.fileno()).st_mtime_ns)
            (scan / name(5)).read_bytes()
            return found == voxels.tobytes()

        times = set()
        for _ in range(8):
            assert shows(scan.model[0])
            time.sleep(0.1)
        assert times == {mtime}
        stores.open_tensorstore(scan.store)[0].write(scan.new).result()
        wait_until(lambda: shows(scan.new))


def test_changed_metadata_makes_open_files_stale_but_attributes_do_not(start):
    scan = start("--refresh", "0.1")

    def is_stale(file):
        try:
            return os.pread(file.fileno(), 100, 0) != scan.model[0].tobytes()[:100] and pytest.fail("wrong voxels")
        except OSError as error:
            assert error.errno == errno.ESTALE
            return True

    with open(scan / name(0), "rb", buffering=0) as reader, open(scan / name(1), "r+b", buffering=0) as writer:
        metadata = stores.load(scan.store / "zarr.json")
        for change in {"attributes": {"note": "new"}}, {"fill_value": 1}:
            time.sleep(0.15)
            assert not is_stale(reader)
            stores.save(scan.folder / "zarr.json", metadata | change)
            os.replace(scan.folder / "zarr.json", scan.store / "zarr.json")
        wait_until(lambda: is_stale(reader))
        with fails_with(errno.ESTALE):
            writer.write(b"xx")
    assert (scan / name(0)).read_bytes() == scan.model[0].tobytes()

    shutil.rmtree(scan.store)
    scan.model = random_volume((3, 10, 12), "float32")
    stores.make_zarr3(scan.store, scan.model)
    time.sleep(0.15)
    assert (scan / name(0)).read_bytes() == scan.model[0].tobytes()
    assert len(os.listdir(scan.mounted.path)) == 4
    scan.check()


def test_run_fails_after_a_rejected_save(tmp_path):
    store = stores.make_zarr3(tmp_path / "scan.zarr", random_volume(SHAPE, "uint16"), CHUNKS)
    done = slicefs("run", store, "--rw", "--", "sh", "-c", 'echo x > "$0"/z0000.raw; true', "{}", status=1)
    assert kept_files(done.stderr)[-1] == b"x\n"
