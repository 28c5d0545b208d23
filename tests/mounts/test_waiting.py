"""One slow dataset never stops another, and whoever waits for it can give up."""

import functools
import http.server
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import zarr
from support.harness import random_volume, run, wait_until

SHAPE, CHUNKS = (256, 32, 32), (4, 32, 32)
# Says that it was signalled, and goes on.
PATIENT_READER = """
import os, signal, sys, ctypes
signal.signal(signal.SIGUSR1, lambda *_: None)
buffer = ctypes.create_string_buffer(2048)
# Python's own read would hide an EINTR by trying again.
count = ctypes.CDLL(None).read(os.open(sys.argv[1], os.O_RDONLY), buffer, 2048)
sys.stdout.buffer.write(buffer.raw[: max(count, 0)])
"""


class Server(http.server.ThreadingHTTPServer):
    """Holds each request whose path contains `stalled` until `resume` is set."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        self.stalled, self.held, self.resume = None, set(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/g.zarr"


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.server.stalled and self.server.stalled in self.path:
            self.server.held.add(self.path)
            self.server.resume.wait()
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def voxels():
    return random_volume(SHAPE, "uint16")


@pytest.fixture
def server(tmp_path, voxels, monkeypatch):
    # A request that is held must not time out, however slowly the test runs.
    monkeypatch.setenv("SLICEFS_REQUEST_TIMEOUT", "600")
    group = zarr.create_group(tmp_path / "www/g.zarr")
    for name in "slow", "good":
        group.create_array(name, data=voxels, chunks=CHUNKS)
    with Server(tmp_path / "www") as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.resume.set()
        server.shutdown()


def start(*command):
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        # A shell's background jobs inherit an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def has_waiting_signal(process):
    return "ShdPnd:\t0000000000000000" not in Path(f"/proc/{process.pid}/status").read_text()


@pytest.mark.parametrize("flags", [[], ["--buffered"]], ids=["direct", "buffered"])
def test_readers_of_a_stalled_dataset_do_not_stop_another(server, voxels, mount, flags):
    mounted = mount(server.url, "--threads", "2", *flags)
    server.stalled = "slow/c/"
    depths = range(0, 256, 8)
    readers = [start("cat", mounted / f"slow/z{z:04}.raw") for z in depths]
    # More than there are threads to read the kernel's requests.
    wait_until(lambda: len(server.held) >= 12)

    assert run("cat", mounted / "good/z0101.raw", text=False).stdout == voxels[101].tobytes()
    assert "z0255.raw" in run("ls", mounted / "good").stdout
    assert mounted.status()["pid"] == mounted.pid
    assert all(reader.poll() is None for reader in readers)

    server.resume.set()
    for z, reader in zip(depths, readers, strict=True):
        assert reader.communicate()[0] == voxels[z].tobytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
@pytest.mark.parametrize("stalled", ["slow/c/", "slow/zarr.json"], ids=["read", "lookup"])
def test_a_signal_ends_a_reader_that_waits(server, voxels, mount, number, stalled):
    mounted = mount(server.url)
    server.stalled = stalled
    reader = start("cat", mounted / "slow/z0040.raw")
    wait_until(lambda: server.held)
    reader.send_signal(number)
    assert reader.communicate(timeout=90)[0] == b""
    assert reader.returncode == -number
    # So it was not the store's timeout that let it go.
    assert mounted.status()["errors"] == []

    server.resume.set()
    assert (mounted / "slow/z0040.raw").read_bytes() == voxels[40].tobytes()
    mounted.unmount()


def test_a_signal_that_the_program_handles_does_not_fail_its_read(server, voxels, mount):
    mounted = mount(server.url)
    server.stalled = "slow/c/"
    reader = start(sys.executable, "-c", PATIENT_READER, mounted / "slow/z0040.raw")
    wait_until(lambda: server.held)
    reader.send_signal(signal.SIGUSR1)
    # The kernel delivers interrupts before other requests.
    assert (mounted / "good/z0000.raw").read_bytes() == voxels[0].tobytes()
    assert has_waiting_signal(reader)
    server.resume.set()
    assert reader.communicate()[0] == voxels[40].tobytes()
