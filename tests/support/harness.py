"""Runs the slicefs binary, and mounts with it."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

PROJECT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("SLICEFS_BINARY", str(PROJECT / "target/debug/slicefs"))


def run(*command, status=0, text=True, timeout=120, **options):
    """Runs a program and checks its exit status, unless `status` is None."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=text, timeout=timeout, check=False, **options
    )
    assert status is None or done.returncode == status, f"{command} exited {done.returncode}: {done.stderr}"
    return done


def slicefs(*arguments, **options):
    return run(BINARY, *arguments, **options)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)


def is_running(pid):
    """False also for a process that has ended and that nobody has reaped."""
    try:
        return any(
            (task / "stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
            for task in Path(f"/proc/{pid}/task").iterdir()
        )
    except (FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}").exists()


def mount_table():
    """It lists other tests' mounts too, whose names need not be UTF-8."""
    return os.fsdecode(Path("/proc/self/mounts").read_bytes())


def is_mounted(path):
    escaped = str(path).replace(" ", "\\040")
    return any(line.split()[1] == escaped for line in mount_table().splitlines())


def random_volume(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.newbyteorder("="), True).astype(
            dtype
        )
    return (rng.random(shape) > 0.5) if dtype.kind == "b" else (rng.standard_normal(shape) * 100).astype(dtype)


def read_volume(folder):
    """The array that a dataset or view folder shows as volume.raw."""
    info = json.loads((folder / ".info.json").read_text())
    assert "error" not in info, info["error"]
    return np.frombuffer((folder / "volume.raw").read_bytes(), info["dtype"]).reshape(info["shape"])


class Mount:
    """A background mount. `mounted / "z0000.raw"` is a path inside it."""

    def __init__(self, path):
        self.path = path
        self.pid = None

    def __truediv__(self, name):
        return self.path / name

    def start(self, source, *flags, **options):
        self.path.mkdir(exist_ok=True)
        slicefs("mount", source, self.path, *flags, **options)
        self.pid = self.status()["pid"]
        return self

    def status(self):
        return json.loads(slicefs("status", self.path, "--json").stdout)

    def sync(self, **options):
        return slicefs("sync", self.path, **options)

    def unmount(self, **options):
        return slicefs("unmount", self.path, **options)

    def destroy(self):
        """Ends the daemon as a crash would, and clears the mount point."""
        if self.pid and is_running(self.pid):
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            wait_until(lambda: not is_running(self.pid))
        self.pid = None
        if is_mounted(self.path):
            run("fusermount3", "-uz", self.path, status=None)
