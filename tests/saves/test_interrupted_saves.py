"""A save that is cut off stores no zeros, and one that is still under way stores only what is synced."""

import errno
import io
import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import tifffile
from support.harness import is_running, run, slicefs, wait_until
from support.machine import private_machine
from support.safety import fails_with
from support.savers import BOTH_CACHE_MODES, SHAPE, scan_fixture  # noqa: F401
from support.views import assert_same, store

PLANE_BYTES = SHAPE[1] * SHAPE[2] * 2
VOLUME_BYTES = SHAPE[0] * PLANE_BYTES

# Each gives the file `path` its full size, and writes ones to its first plane.
HALF_WRITERS = {
    "ftruncate/raw": f"f = open(path, 'wb', 0); f.truncate({VOLUME_BYTES}); f.write(plane.tobytes())",
    "fallocate/raw": f"f = open(path, 'wb', 0); os.posix_fallocate(f.fileno(), 0, {VOLUME_BYTES}); f.write(plane)",
    "memmap/raw": f"a = np.memmap(path, 'u2', 'w+', shape={SHAPE}); a[0] = 1",
    "open_memmap/npy": f"a = np.lib.format.open_memmap(path, 'w+', 'u2', {SHAPE}); a[0] = 1",
    "tifffile/tif": f"import tifffile; a = tifffile.memmap(path, shape={SHAPE}, dtype='u2', photometric=1); a[0] = 1",
}


def half_write(writer, path, ending, status):
    start = f"import os, sys, numpy as np; path = sys.argv[1]; plane = np.ones({SHAPE[1:]}, 'u2')"
    run(sys.executable, "-c", f"{start}\n{HALF_WRITERS[writer]}\n{ending}", path, status=status)


def own_name(number, writer):
    """Under a view of its own, each writer gets a report of its own."""
    return f"spacing_{number + 1}nm/volume.{writer.split('/')[1]}"


@pytest.mark.parametrize("flags, signal", [([], 9), (["--buffered"], 15)], ids=["direct", "buffered"])
def test_a_killed_writer_stores_nothing(scan, flags, signal):
    scan, names = scan(flags), []
    for number, writer in enumerate(HALF_WRITERS):
        names.append(own_name(number, writer))
        half_write(writer, scan / names[-1], f"os.kill(os.getpid(), {signal})", -signal)
        assert b"\1\0" * 100 in scan.kept(names[-1], "its writer was killed"), writer
    scan.finish_with_failure(*names)


@pytest.mark.parametrize(
    "writer, ending",
    [
        ("open_memmap/npy", "del a"),
        ("memmap/raw", "os._exit(3)"),
        ("ftruncate/raw", "try: os.kill(os.getpid(), 2); input()\nexcept KeyboardInterrupt: f.close()"),
    ],
    ids=["closed", "exited", "caught Ctrl-C"],
)
def test_a_writer_that_ends_by_itself_stores_its_holes_as_zeros(scan, writer, ending):
    scan = scan()
    # A shell's background jobs inherit an ignored Ctrl-C.
    ending = f"import signal; signal.signal(2, signal.default_int_handler)\n{ending}"
    half_write(writer, scan / own_name(0, writer), ending, 3 if "_exit" in ending else 0)
    scan.voxels[0], scan.voxels[1:] = 1, 0
    scan.finish()


def test_an_ordinary_user_s_mount_knows_when_another_user_s_writer_is_killed(tmp_path):
    with private_machine(tmp_path / "srv") as machine:
        array = store(machine.folder / "a.zarr", np.ones(SHAPE, "uint16"))
        machine.give_files_to_user()
        machine.root("echo user_allow_other > /etc/fuse.conf")
        machine.user("mkdir mnt; /run/slicefs mount a.zarr mnt --rw --allow-other")
        sparse = f"open F, '>', shift; truncate F, {PLANE_BYTES}; syswrite F, chr(7);"
        machine.root(f'perl -e "{sparse} kill 9, \\$\\$" mnt/z0000.raw || true; perl -e "{sparse}" mnt/z0001.raw')
        assert "its writer was killed" in machine.user("/run/slicefs unmount mnt", status=1).stderr
    assert [int(plane.sum()) for plane in array[:2]] == [PLANE_BYTES // 2, 7]


def test_a_save_that_is_unlinked_or_sized_by_path_stores_no_holes(scan):
    scan = scan()
    with fails_with(errno.EINVAL), open(scan / "z0000.raw", "wb", buffering=0) as file:
        file.truncate(PLANE_BYTES)
        file.write(b"half")
        (scan / "z0000.raw").unlink()
    assert scan.kept("z0000.raw", "it was removed").startswith(b"half")

    with fails_with(errno.EINVAL), open(scan / "z0001.raw", "wb", buffering=0) as file:
        os.truncate(scan / "z0001.raw", PLANE_BYTES)
        file.write(b"half")
    assert scan.kept("z0001.raw", "set by path").startswith(b"half")

    with suppress(OSError), open(scan / "z0002.raw", "wb", buffering=0) as file:
        run("truncate", "-s", PLANE_BYTES, scan / "z0002.raw")
        file.write(b"half")
    scan.kept("z0002.raw", "set by path")

    # With every voxel written, it does not matter how the file got its size.
    with open(scan / "z0003.raw", "wb", buffering=0) as file:
        os.truncate(scan / "z0003.raw", PLANE_BYTES)
        file.write(scan.edit(3).tobytes())
    scan.finish_with_failure("z0000.raw", "z0001.raw", "z0002.raw")


@BOTH_CACHE_MODES
def test_fsync_stores_what_is_written_and_a_kill_then_stores_no_more(scan, flags):
    scan = scan(flags)
    ending = "os.fsync(f.fileno()); f.write(plane.tobytes()); os.kill(os.getpid(), 9)"
    half_write("ftruncate/raw", scan / "volume.raw", ending, -9)
    scan.voxels[0] = 1
    assert_same(scan.array[...], scan.voxels)
    scan.kept("volume.raw", "killed")
    scan.finish_with_failure("volume.raw")


def test_holes_keep_their_old_voxels_until_the_save_ends(scan):
    scan = scan()
    mapped = np.memmap(scan / "volume.raw", "u2", "w+", shape=scan.voxels.size)
    # A mapping is written in whole pages, and NumPy writes the last byte.
    written = np.s_[4096:8192]
    mapped[written] = scan.voxels.reshape(-1)[written] = 7
    mapped.flush()
    scan.mount.sync()
    assert_same(scan.array[...], scan.voxels)
    del mapped
    scan.voxels[...] = 0
    scan.voxels.reshape(-1)[written] = 7
    scan.finish()


def test_a_save_of_nothing_but_holes_stores_zeros(scan):
    scan = scan()
    for z, publish in enumerate([lambda path: run("sync", path), lambda _: scan.mount.sync(), lambda _: None]):
        with open(path := scan / f"z000{z}.raw", "wb") as file:
            file.truncate(PLANE_BYTES)
        scan.voxels[z] = 0
        scan.check()
        publish(path)
        assert_same(scan.array[:2], scan.voxels[:2])
    scan.finish()


def test_a_crash_stores_no_zeros_of_a_blank_file_that_was_opened_again(scan):
    scan = scan()
    path = scan / "z0001.raw"
    # While another process has it open for writing, no stall lets the blank file's 5 seconds pass.
    holder = ["bash", "-c", 'exec 3<> "$0"; echo; read', path]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with open(path, "wb") as file:
            file.truncate(PLANE_BYTES)
        assert scan.mount.status()["pending_bytes"] == PLANE_BYTES
        descriptor = os.open(path, os.O_RDWR)
        os.kill(scan.mount.pid, 9)
        wait_until(lambda: not is_running(scan.mount.pid), 60)
        with suppress(OSError):
            os.close(descriptor)
    slicefs("recover")
    assert_same(scan.array[...], scan.voxels)


def test_fsync_of_another_slice_does_not_store_a_save_that_is_later_refused(scan):
    scan = scan()
    # All three slices lie in the same chunks.
    with open(scan / "z0002.raw", "rb") as reader, open(scan / "z0001.raw", "wb", buffering=0) as writer:
        refused = os.open(scan / "z0000.raw", os.O_WRONLY | os.O_TRUNC)
        os.write(refused, bytes(PLANE_BYTES))
        os.close(os.dup(refused))
        writer.write(scan.edit(1).tobytes())
        os.fsync(writer)
        os.fsync(reader)
        assert_same(scan.array[...], scan.voxels)
    with fails_with(errno.EFBIG):
        os.write(refused, b"more")
    with fails_with(errno.EFBIG):
        os.close(refused)
    scan.finish_with_failure("z0000.raw")


def tiff_bytes(voxels, **options):
    tifffile.imwrite(file := io.BytesIO(), voxels, photometric="minisblack", **options)
    return file.getvalue()


def test_a_wrong_save_fails_in_its_first_write_or_in_fsync(scan):
    scan = scan()
    np.save(npy := io.BytesIO(), scan.voxels[0].astype("float32"))
    wrong_starts = {
        "z0000.tif": tiff_bytes(scan.voxels[0].T)[:1000],
        "z0001.tif": tiff_bytes(scan.voxels[0].astype("uint8"))[:1000],
        "z0002.npy": npy.getvalue()[:128],
    }
    for name, start in wrong_starts.items():
        with suppress(OSError), open(scan / name, "wb", buffering=0) as file:
            failure = None
            try:
                file.write(start)
            except OSError as error:
                failure = error.errno
        assert failure == errno.EINVAL, name

    # Only the whole file shows that it has a page too many.
    descriptor = os.open(scan / "volume.tif", os.O_WRONLY | os.O_TRUNC)
    content = tiff_bytes(np.concatenate([scan.voxels, scan.voxels[:1]]), metadata=None)
    os.write(descriptor, content[:1000])
    os.fsync(descriptor)
    os.write(descriptor, content[1000:])
    with fails_with(errno.EINVAL):
        os.fsync(descriptor)
    with fails_with(errno.EINVAL):
        os.close(descriptor)
    scan.finish_with_failure(*wrong_starts, "volume.tif")


def test_a_stack_may_be_saved_one_page_for_each_open(scan):
    scan = scan()
    for z, plane in enumerate(scan.edit()):
        with open(scan / "volume.tif", "r+b" if z else "w+b") as file:
            tifffile.imwrite(file, plane, append=z > 0, metadata=None)
    assert scan.mount.status()["rejected"] == []
    scan.finish()


def test_a_stack_that_is_never_completed_is_reported(scan):
    scan = scan()
    two_pages = tiff_bytes(~scan.voxels[:2], metadata=None)
    with open(scan / "volume.tif", "w+b") as file:
        file.write(two_pages)
    with fails_with(errno.EINVAL), open(scan / "tif/volume.tif", "wb") as file:
        file.write(two_pages)
    assert scan.kept("volume.tif", "shape") == scan.kept("tif/volume.tif", "shape") == two_pages
    scan.finish_with_failure("volume.tif", "tif/volume.tif")


def test_a_file_may_be_sized_closed_and_then_written(scan):
    scan = scan()
    for name, content in [("z0001.tif", tiff_bytes(scan.edit(1))), ("z0002.raw", scan.edit(2).tobytes())]:
        with open(scan / name, "wb") as file:
            file.truncate(len(content))
        with open(scan / name, "r+b") as file:
            file.write(content)
    scan.finish()


def test_a_save_that_is_open_at_a_forced_unmount_stores_no_holes(tmp_path, scan):
    scan = scan()
    holder = (
        f"f = open({str(scan / 'z0000.raw')!r}, 'wb', 0); f.truncate({PLANE_BYTES}); f.write(b'half');"
        "print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        os.kill(scan.mount.pid, 15)
        wait_until(lambda: list(tmp_path.glob("xdg-state/*/rejected/*")), 60)
        writer.kill()
    wait_until(lambda: not is_running(scan.mount.pid), 60)
    assert_same(scan.array[...], scan.voxels)


def test_writes_go_on_while_the_dataset_grows(scan):
    scan = scan(["--refresh", "0"])
    with open(scan / "z0001.raw", "r+b", 0) as patched, open(scan / "z0002.raw", "wb", 0) as saved:
        with open(scan / "volume.raw", "rb") as reader:
            patched.write(b"\7\0")
            content = scan.edit(2).tobytes()
            saved.write(content[:100])
            scan.array.resize((7, *SHAPE[1:]))
            assert "z0006.raw" in os.listdir(scan.mount.path)
            assert (scan / "volume.raw").stat().st_size == 7 * PLANE_BYTES
            assert len(reader.read()) == VOLUME_BYTES
        patched.write(b"\7\0")
        saved.write(content[100:])
    scan.voxels[1, 0, :2] = 7
    scan.voxels = np.concatenate([scan.voxels, np.zeros_like(scan.voxels[:3])])
    scan.finish()
