"""What every timed piece of work has at hand: volumes, a scratch folder, a clock and mounts.

Only the work itself is timed, not starting Python, mounting or opening an array. In the checking
round, whatever was read or stored is compared with the voxels that the volume was made from.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from volumes import CHUNK, Volumes, Voxels, checksum, origin, shape_of

CORES = len(os.sched_getaffinity(0))
PRECOMPUTED = ["precomputed", "precomputed-gzip"]
DRIVERS = {"B": "zarr", "n5": "n5", **dict.fromkeys(PRECOMPUTED, "neuroglancer_precomputed")}
# The daemon's threads that load chunks, of which a larger machine has more.
WORKERS = {"decode", "fetch"}
Figures = dict[str, float]


def touch_free_memory() -> None:
    """A virtual machine gives free memory back to its host, and whoever uses it next pays dearly."""
    np.empty(3 << 29, "uint8")[::4096] = 1


def files_of(path: Path) -> list[Path]:
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return list({file.stat().st_ino: file for file in files}.values())


def slabs(array: Any) -> Iterator[Voxels]:
    return (array[z : z + CHUNK].read().result() for z in range(0, array.shape[0], CHUNK))


class Work:
    def __init__(self, folder: Path, binary: Path, is_checked: bool) -> None:
        self.volumes, self.binary, self.is_checked = Volumes(folder / "volumes"), binary, is_checked
        self.scratch = folder / "scratch"
        self.daemon: Path | None = None
        self.figures: Figures = {}

    def warm(self, name: str) -> Path:
        """A volume whose files have just been read, since a busy system drops them from the page cache."""
        path, buffer = self.volumes / name, bytearray(1 << 20)
        for file in files_of(path):
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass
        os.sync()
        return path

    def evicted(self, name: str) -> Path:
        """A volume whose files are not in the page cache."""
        path = self.volumes / name
        os.sync()
        for file in files_of(path):
            with file.open("rb", buffering=0) as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return path

    def cpu_seconds(self) -> tuple[float, float]:
        """Of this thread and the daemon's but for its workers, and of those workers."""
        serial, parallel = time.thread_time(), 0.0
        for thread in self.daemon.glob("task/*") if self.daemon else []:
            try:
                name, times = (thread / "comm").read_text().strip(), (thread / "schedstat").read_text()
            except (FileNotFoundError, ProcessLookupError):
                continue
            if name in WORKERS:
                parallel += int(times.split()[0]) / 1e9
            else:
                serial += int(times.split()[0]) / 1e9
        return serial, parallel

    @contextmanager
    def timed(self) -> Iterator[None]:
        touch_free_memory()
        before = self.cpu_seconds()
        start = time.perf_counter()
        yield
        self.figures["seconds"] = time.perf_counter() - start
        serial, parallel = np.subtract(self.cpu_seconds(), before)
        self.figures |= {"serial": serial / (serial + parallel), "cpu": serial + parallel}

    def on_all_cores(self, items: list[Any], work: Callable[[list[Any]], None]) -> None:
        with ThreadPoolExecutor(CORES) as pool, self.timed():
            list(pool.map(work, [items[core::CORES] for core in range(CORES)]))

    def slicefs(self, *arguments: object) -> str:
        return run(self.binary, *arguments)

    @contextmanager
    def mounted(self, source: object, *flags: object) -> Iterator[Path]:
        path = self.scratch / "mnt"
        path.mkdir(exist_ok=True)
        self.slicefs("mount", source, path, "--state-dir", self.scratch / "state", "--spill-dir", self.scratch, *flags)
        try:
            self.daemon = Path(f"/proc/{json.loads(self.slicefs('status', path, '--json'))['pid']}")
            yield path
            self.slicefs("sync", path)
            status = json.loads(self.slicefs("status", path, "--json"))
            self.figures |= {"decoded": status["chunks_decoded"], "encoded": status["chunks_encoded"]}
            self.figures["unused"] = status.get("prefetch_unused_bytes", 0) / (1 << 20)
            self.figures["peak"] = int((self.daemon / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        finally:
            self.daemon = None
            self.slicefs("unmount", path)

    def open_tensorstore(self, store: str, cache_bytes: int = 0, place: str = "warm") -> Any:
        """`place` is `warm`, `evicted` or `bucket`."""
        kvstore = bucket_spec(f"{store}/") if place == "bucket" else f"file://{self.source(store, place)}/"
        spec = {"driver": DRIVERS.get(store, "zarr3"), "kvstore": kvstore, "recheck_cached_data": "open"}
        array = ts.open(spec, context=ts.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})).result()
        return array.T if store == "n5" else array.T[0] if store in PRECOMPUTED else array

    def source(self, store: str, place: str) -> str:
        if place == "bucket":
            return f"s3://private/{store}"
        return str(self.evicted(store) if place == "evicted" else self.warm(store))

    def planes(self, store: str) -> Iterator[Voxels]:
        """What a sweep of the store should give."""
        voxels = self.volumes.voxels(origin(store))
        return (voxels[z % len(voxels)] for z in range(shape_of(store)[0]))

    def consume(self, pieces: Iterable[Voxels], expected: Iterable[Voxels]) -> None:
        """Times the reading of `pieces`."""
        with self.timed():
            found = self.digest(pieces)
        self.check(found, expected)

    def digest(self, pieces: Iterable[Voxels]) -> int:
        running = 0
        for piece in pieces:
            running = checksum(piece, running) if self.is_checked else 0
        return running

    def check(self, found: int, expected: Iterable[Voxels]) -> None:
        if self.is_checked and found != self.digest(expected):
            raise ValueError("these are not the right voxels")

    def check_stored(self, store: str, path: Path) -> None:
        if self.is_checked:
            array = ts.open({"driver": "zarr3", "kvstore": f"file://{path}/"}).result()
            self.check(self.digest(slabs(array)), self.planes(store))

    def perform(self, function: Callable[..., None], arguments: dict[str, Any]) -> Figures:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        function(self, **arguments)
        # ext4 without a journal is slow to create files after deletions, so these are only emptied.
        for file in files_of(self.scratch):
            os.truncate(file, 0)
        spent = self.scratch.with_name("spent")
        spent.mkdir(exist_ok=True)
        self.scratch.rename(tempfile.mkdtemp(dir=spent))
        return self.figures


class ProgramFailed(Exception):
    pass


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise ProgramFailed(f"{command[0]} exited with {done.returncode}: {done.stderr}")
    return done.stdout


def bucket_spec(path: str) -> dict[str, Any]:
    service = {"endpoint": os.environ["AWS_ENDPOINT_URL"], "aws_region": os.environ["AWS_REGION"]}
    return {"driver": "s3", "bucket": "private", "path": path, "aws_credentials": {"type": "environment"}, **service}


def upload(work: Work, stores: list[str]) -> None:
    bucket = ts.KvStore.open(bucket_spec("")).result()
    for store in stores:
        for file in files_of(work.volumes / store):
            bucket[str(file.relative_to(work.volumes.folder))] = file.read_bytes()
