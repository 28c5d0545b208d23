"""Many operations at once leave the right voxels, and the daemon serving."""

import fcntl
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import stores
from support.harness import PROJECT, random_volume, read_volume, run, wait_until
from support.safety import (
    BOTH_PATHS,
    in_parallel,
    name,
)


@BOTH_PATHS
def test_fsx(flags, tmp_path, mount):
    store = stores.make_sharded_zarr3(tmp_path / "scan.zarr", random_volume((5, 100, 130), "uint16"), (2, 48, 48))
    mounted = mount(store, "--rw", "--cache-size", "64K", *flags)
    weights = "close_open = 0\ntruncate = 0\nsendfile = 1\nposix_fadvise = 1\ncopy_file_range = 1"
    (tmp_path / "fsx.toml").write_text(f"blockmode = true\n[opsize]\nmax = 9000\n[weights]\n{weights}\n")
    fsx = PROJECT / "target/tools/fsx/bin/fsx"
    assert fsx.exists(), "run contrib/dev/install-fsx"
    for seed, file in enumerate(["volume.raw", name(3)]):
        run(fsx, "-f", tmp_path / "fsx.toml", "-P", tmp_path, "-N", 300, "-S", seed, mounted / file)
    left = read_volume(mounted.path)
    mounted.unmount()
    assert_array_equal(stores.read(store), left)


def resources(pid):
    """Descriptors, threads and MiB of memory."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return np.array([len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]), int(status["RssAnon"][:-2]) >> 10])


@BOTH_PATHS
def test_32_readers_and_writers_share_a_cache_of_a_few_chunks(flags, tmp_path, mount):
    pattern = random_volume((128, 128), "uint32")
    store = stores.make_zarr3(tmp_path / "scan.zarr", np.stack([pattern] * 16), (4, 64, 64))
    # glibc cannot trim the freed memory at the top of any arena but its first, and that would look like a leak.
    mounted = mount(store, "--rw", "--cache-size", "256K", *flags, env=os.environ | {"MALLOC_ARENA_MAX": "1"})
    closed = [0] * 16

    def write(z):
        for _ in range(10):
            with open(mounted / name(z), "r+b", buffering=0) as file:
                file.write((pattern + closed[z] + 1).tobytes())
                if (closed[z] + z) % 5 == 0:
                    os.fsync(file)
            closed[z] += 1

    def read(first):
        for z in (np.arange(10) * 5 + first) % 16:
            oldest = closed[z]
            with open(mounted / "volume.raw", "rb", buffering=0) as file:
                found = np.frombuffer(os.pread(file.fileno(), pattern.nbytes, z * pattern.nbytes), "uint32")
            stamps = found - pattern.ravel()
            assert oldest <= stamps.min() and stamps.max() <= closed[z] + 1

    used = []
    for _ in range(5):
        in_parallel(*(lambda job=job, z=z: job(z) for z in range(16) for job in (write, read)))
        mounted.sync()
        used.append(resources(mounted.pid))
    # Each round moves 20 MiB through 320 files.
    wait_until(lambda: (resources(mounted.pid) <= used[0] + [2, 2, 8]).all(), seconds=90)
    assert mounted.status()["errors"] == []
    mounted.unmount()
    assert (stores.read(store) - pattern == 50).all()


@pytest.mark.parametrize("blocked_in", ["write", "fsync"])
def test_blocked_writers_hold_up_no_reader(blocked_in, tmp_path, mount):
    pattern = random_volume((25, 32, 32), "uint16")
    store = stores.make_zarr3(tmp_path / "scan.zarr", pattern, pattern.shape)
    (chunk,) = stores.chunk_files(store)
    # This makes eight threads serve the kernel, and leaves the writers little room or enough.
    mounted = mount(store, "--rw", "--threads", "1", "--disk-size", "8K" if blocked_in == "write" else "1M")
    everyone = threading.Barrier(25)

    def write(z):
        with open(mounted / name(z), "r+b", buffering=0) as file:
            everyone.wait(90)
            file.write(pattern[z - 1].tobytes())
            os.fsync(file)

    with ThreadPoolExecutor(25) as pool, open(f"{chunk}.__lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        writers = [pool.submit(write, z) for z in range(1, 25)]
        everyone.wait(90)
        # A writer waits 4 seconds for room, but not counting the time that publishing takes.
        time.sleep(4.5 if blocked_in == "write" else 0.5)
        # Not in a child process, which would wait to close its copies of the writers' descriptors.
        assert pool.submit((mounted / name(0)).read_bytes).result(60) == pattern[0].tobytes()
        assert len(pool.submit(os.listdir, mounted.path).result(60)) == 26
        assert not any(writer.done() for writer in writers)
    for writer in writers:
        writer.result()
    mounted.unmount()
    assert_array_equal(stores.read(store)[1:], pattern[:-1])
