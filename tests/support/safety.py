"""What the tests of mounts, file operations and safety share."""

import ctypes
import errno
import fcntl
import itertools
import os
import selectors
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support import stores
from support.harness import BINARY, random_volume

BOTH_PATHS = pytest.mark.parametrize("flags", [(), ("--buffered",)], ids=["default", "buffered"])
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a tmpfs or act as another user")


@contextmanager
def fails_with(code):
    with pytest.raises(OSError) as raised:
        yield
    assert errno.errorcode[raised.value.errno] == errno.errorcode[code]


def name(z):
    return f"z{z:04}.raw"


def patch(file, offset, data):
    """Writes in place, and closes."""
    with open(file, "r+b", buffering=0) as opened:
        assert os.pwrite(opened.fileno(), data, offset) == len(data)


def as_bytes(array):
    """A flat, writable view of the array, as `volume.raw` has it."""
    return array.reshape(-1).view(np.uint8)


def snapshot(folder):
    """Every name below a folder, with its time of change and its content."""
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


class Scan:
    """A store of two chunks, with slices 0 to 3 in the first, and the voxels that it should hold."""

    def __init__(self, path, side=64):
        self.model = random_volume((8, side, side), "uint16")
        self.path = stores.make_zarr3(path, self.model, (4, side, side))
        self.chunks = stores.chunk_files(path)
        self.seeds = itertools.count(1)

    def save(self, mounted, *slices):
        for z in slices:
            voxels = random_volume(self.model.shape[1:], "uint16", next(self.seeds))
            (mounted / name(z)).write_bytes(voxels.tobytes())
            self.model[z] = voxels

    @contextmanager
    def locked(self, chunks=2):
        """Keeps everyone from publishing, as another writer in the middle of the chunks would."""
        with ExitStack() as stack:
            for chunk in self.chunks[:chunks]:
                fcntl.lockf(stack.enter_context(open(f"{chunk}.__lock", "w")), fcntl.LOCK_EX)
            yield

    def crash_after_saving(self, mounted, *slices):
        with self.locked():
            self.save(mounted, *slices)
            mounted.destroy()

    def check(self):
        assert_array_equal(stores.read(self.path), self.model)


@contextmanager
def holding(file):
    """Keeps writers from replacing `file`. Gives a function that waits until one has tried."""
    file.parent.mkdir(parents=True, exist_ok=True)
    libc, in_open = ctypes.CDLL(None), 0x20
    with open(f"{file}.__lock", "w") as lock, open(libc.inotify_init1(os.O_CLOEXEC), "rb") as events:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert libc.inotify_add_watch(events.fileno(), os.fsencode(lock.name), in_open) >= 0

        def wait_for_writer():
            with selectors.DefaultSelector() as selector:
                selector.register(events, selectors.EVENT_READ)
                assert selector.select(90), f"nobody tried to replace {file}"

        yield wait_for_writer


@contextmanager
def waiting_at(file, *arguments):
    """Runs slicefs until it waits to replace `file`, and lets it end afterwards."""
    with holding(file) as wait_for_writer:
        process = subprocess.Popen([BINARY, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
        try:
            wait_for_writer()
            yield process
        except BaseException:
            process.kill()
            raise
    process.wait(120)


def fill(disk):
    with fails_with(errno.ENOSPC), open(disk / "ballast", "ab", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))


def in_parallel(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def control_socket(pid):
    own = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        # The daemon closes a connection only after its client has had the answer.
        with suppress(FileNotFoundError):
            own.add(os.readlink(link))
    rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
    (address,) = {"\0" + row[7][1:] for row in rows if f"socket:[{row[6]}]" in own and len(row) > 7}
    return address


def ask_for_status(address, user):
    with socket.socket(socket.AF_UNIX) as client:
        os.seteuid(user)
        try:
            client.connect(address)
        finally:
            os.seteuid(0)
        with suppress(ConnectionError):
            client.sendall(b'"status"\n')
            return client.recv(1 << 16)
    return b""
