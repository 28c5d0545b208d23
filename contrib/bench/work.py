"""The pieces of work that are timed. Each runs in a process of its own.

Only the work itself is timed, not starting Python, mounting or opening an array. In the checking
round, whatever was read or stored is compared with the voxels that the volume was made from.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
import tifffile
import wkw
from volumes import CHUNK, DTYPES, SHAPES, Volumes, Voxels, checksum, create, zarr3_metadata

CORES = len(os.sched_getaffinity(0))
PRECOMPUTED = ["precomputed", "precomputed-gzip"]
DRIVERS = {"B": "zarr", "n5": "n5", **dict.fromkeys(PRECOMPUTED, "neuroglancer_precomputed")}
DATASETS = {"wkw": "color/1", **dict.fromkeys(PRECOMPUTED, "s0")}
Figures = dict[str, float]


def origin(store: str) -> str:
    return "D" if store == "D" else "A"


def planes(store: str, order: str) -> list[tuple[int, int]]:
    """The axis and position of each slice that an order of reading takes."""
    shape = SHAPES[origin(store)]
    if order == "random":
        return [(0, int(z)) for z in np.random.default_rng(1).permutation(shape[0])[:64]]
    axis = {"xz": 1, "yz": 2}.get(order, 0)
    count = 1 if order == "first" else shape[axis] * (10 if store == "A10" else 1)
    return [(axis, position) for position in range(count)]


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def touch_free_memory() -> None:
    """A virtual machine gives free memory back to its host, and whoever uses it next pays dearly."""
    np.empty(3 << 29, "uint8")[::4096] = 1


class WarmVolumes(Volumes):
    """Reads a volume's files before it is used, since a busy system drops them from the page cache."""

    def __truediv__(self, name: str) -> Path:
        path = super().__truediv__(name)
        buffer = bytearray(1 << 20)
        for file in {file.stat().st_ino: file for file in path.rglob("*") if file.is_file()}.values():
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass
        os.sync()
        return path


class Work:
    def __init__(self, folder: str, binary: str, is_checked: bool) -> None:
        self.volumes, self.binary, self.is_checked = WarmVolumes(Path(folder, "volumes")), binary, is_checked
        self.folder, self.scratch = Path(folder), Path(folder, "scratch")
        self.figures: Figures = {}

    @contextmanager
    def timed(self) -> Iterator[None]:
        touch_free_memory()
        start = time.perf_counter()
        yield
        self.figures["seconds"] = time.perf_counter() - start

    def slicefs(self, *arguments: object) -> str:
        return subprocess.run([self.binary, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout

    @contextmanager
    def mounted(self, source: object, *flags: str) -> Iterator[Path]:
        path = self.scratch / "mnt"
        path.mkdir()
        self.slicefs("mount", source, path, "--state-dir", self.scratch / "state", "--spill-dir", self.scratch, *flags)
        try:
            yield path
            self.slicefs("sync", path)
            status = json.loads(self.slicefs("status", path, "--json"))
            self.figures |= {"decoded": status["chunks_decoded"], "encoded": status["chunks_encoded"]}
            self.figures["peak"] = peak_mib(status["pid"])
        finally:
            self.slicefs("unmount", path)

    def consume(self, store: str, order: str, pieces: Iterable[Voxels]) -> None:
        with self.timed():
            found = self.digest(pieces)
        self.check(store, order, found)

    def digest(self, pieces: Iterable[Voxels]) -> int:
        running = 0
        for piece in pieces:
            running = checksum(piece, running) if self.is_checked else 0
        return running

    def check(self, store: str, order: str, found: int) -> None:
        if self.is_checked:
            voxels = self.volumes.voxels(origin(store))
            wanted = (np.moveaxis(voxels, axis, 0)[at % voxels.shape[axis]] for axis, at in planes(store, order))
            if found != self.digest(wanted):
                raise SystemExit(f"{store}: these are not the right voxels")

    def check_stored(self, store: str, path: Path) -> None:
        if self.is_checked:
            self.check(
                store, "xy", self.digest(slabs(ts.open({"driver": "zarr3", "kvstore": f"file://{path}/"}).result()))
            )

    def open_tensorstore(self, store: str, cache_bytes: int = 0, bucket: str = "") -> Any:
        kvstore: Any = f"file://{self.volumes / store}/"
        if bucket:
            kvstore = {"driver": "s3", "bucket": bucket, "path": f"{store}/", "aws_region": os.environ["AWS_REGION"]}
            kvstore |= {"endpoint": os.environ["AWS_ENDPOINT_URL"], "aws_credentials": {"type": "environment"}}
        spec = {"driver": DRIVERS.get(store, "zarr3"), "kvstore": kvstore, "recheck_cached_data": "open"}
        array = ts.open(spec, context=ts.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})).result()
        return array.T if store == "n5" else array.T[0] if store in PRECOMPUTED else array

    def read_mount(
        self, store: str, order: str = "xy", layout: str = "raw", cache: str = "1G", bucket: str = ""
    ) -> None:
        """`layout` is `raw`, `tif`, `volume`, or `small` for raw slices in reads of 8 KiB."""
        shape, dtype = SHAPES[origin(store)], np.dtype(DTYPES[origin(store)])
        wanted = planes(store, order)
        count = int(np.prod(shape)) // shape[wanted[0][0]]

        def slices(folder: Path) -> Iterator[Voxels]:
            if layout == "volume":
                with (folder / "volume.raw").open("rb") as file:
                    yield from (np.fromfile(file, dtype, count) for _ in wanted)
                return
            for axis, position in wanted:
                path = folder / (order if axis else "") / f"{'zyx'[axis]}{position:04}"
                if layout == "small":
                    with path.with_suffix(".raw").open("rb", buffering=0) as small:
                        yield from (np.frombuffer(piece, dtype) for piece in iter(lambda: small.read(8192), b""))
                else:
                    yield np.fromfile(path.with_suffix(f".{layout}"), "uint8")[-count * dtype.itemsize :]

        source = f"s3://{bucket}/{store}" if bucket else self.volumes / store
        with self.mounted(source, "--cache-size", cache) as root:
            self.consume(store, order, slices(root / DATASETS.get(store, "")))

    def read_tensorstore_slices(self, store: str, order: str = "xy") -> None:
        array = self.open_tensorstore(store, 1 << 30)
        self.consume(store, order, (array[ts.d[axis][at]].read().result() for axis, at in planes(store, order)))

    def read_tensorstore_slabs(self, store: str, bucket: str = "") -> None:
        self.consume(store, "xy", slabs(self.open_tensorstore(store, bucket=bucket)))

    def read_zarr_slabs(self, store: str, with_zarrs: bool) -> None:
        import zarr

        if with_zarrs:
            zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
        array = zarr.open_array(self.volumes / store, mode="r")
        self.consume(store, "xy", (np.asarray(array[z : z + CHUNK]) for z in range(0, array.shape[0], CHUNK)))

    def read_wkw_slabs(self) -> None:
        depth, height, width = SHAPES["A"]
        with wkw.Dataset.open(str(self.volumes / "wkw" / "color/1")) as cubes:
            self.consume("wkw", "xy", (cubes.read((0, 0, z), (width, height, 32)).T for z in range(0, depth, 32)))

    def on_all_cores(self, items: list[Any], work: Callable[[list[Any]], None]) -> None:
        with ThreadPoolExecutor(CORES) as pool, self.timed():
            list(pool.map(work, [items[core::CORES] for core in range(CORES)]))

    def decode_alone(self, store: str) -> None:
        """From memory into one buffer for each core."""
        import numcodecs

        files = (self.volumes / store).rglob("[0-9]*")
        codec = numcodecs.Blosc() if store == "B" else numcodecs.Zstd()

        def decode(chunks: list[bytes]) -> None:
            voxels = np.empty(CHUNK**3, DTYPES[origin(store)])
            for chunk in chunks:
                codec.decode(chunk, voxels)

        self.on_all_cores([file.read_bytes() for file in files if file.is_file()], decode)

    def encode_alone(self, store: str) -> None:
        import numcodecs

        codec = numcodecs.Zstd(level=3)

        def encode(chunks: list[bytes]) -> None:
            for chunk in chunks:
                codec.encode(chunk)

        files = (self.volumes / store).rglob("[0-9]*")
        self.on_all_cores([codec.decode(file.read_bytes()) for file in files if file.is_file()], encode)

    def empty_copy(self, store: str) -> Any:
        _, *plane = SHAPES[origin(store)]
        shape = (len(planes(store, "xy")), *plane)
        return create(self.scratch / "new", metadata=zarr3_metadata(shape, DTYPES[origin(store)]))

    def write_mount(self, store: str, cache: str = "1G") -> None:
        voxels = self.volumes.voxels(origin(store)).copy()
        self.empty_copy(store)
        with self.mounted(self.scratch / "new", "--rw", "--cache-size", cache) as root:
            touch_free_memory()
            start = time.perf_counter()
            for _, z in planes(store, "xy"):
                with (root / f"z{z:04}.raw").open("wb") as file:
                    file.write(voxels[z % len(voxels)].data)
        self.figures["seconds"] = time.perf_counter() - start
        self.check_stored(store, self.scratch / "new")

    def write_tensorstore(self, store: str, is_whole: bool) -> None:
        voxels, array = self.volumes.voxels(store).copy(), self.empty_copy(store)
        with self.timed():
            if is_whole:
                array.write(voxels).result()
            for first in [] if is_whole else range(0, len(voxels), CHUNK):
                with ts.Transaction() as transaction:
                    for z in range(first, first + CHUNK):
                        array.with_transaction(transaction)[z].write(voxels[z]).result()
        self.check_stored(store, self.scratch / "new")

    def list_folder(self, folder: Path) -> None:
        with self.timed():
            listed = subprocess.run(["ls", "-l", folder], check=True, capture_output=True).stdout
        if listed.count(b".raw\n") != 100_000:
            raise SystemExit(f"{folder}: this does not list 100,000 slices")

    def list_mount(self) -> None:
        with self.mounted(self.volumes / "many") as root:
            self.list_folder(root)

    def list_disk(self) -> None:
        self.list_folder(self.volumes / "files")

    def mount_alone(self, store: str) -> None:
        source = self.volumes / store
        start = time.perf_counter()
        with self.mounted(source):
            self.figures["seconds"] = time.perf_counter() - start

    def run_program(self, program: str, is_mounted: bool) -> None:
        """Copies 64 TIFF slices, one process each, from a cold mount or from exported files."""

        def copy(folder: Path) -> None:
            with self.timed():
                for z in range(CHUNK):
                    subprocess.run([*program.split(), folder / f"z{z:04}.tif", self.scratch / f"{z}.tif"], check=True)

        if is_mounted:
            with self.mounted(self.volumes / "A") as root:
                copy(root)
        else:
            copy(self.volumes / "tiffs")
        copies = (tifffile.imread(self.scratch / f"{z}.tif") for z in range(CHUNK))
        if self.is_checked and self.digest(copies) != checksum(self.volumes.voxels("A")[:CHUNK]):
            raise SystemExit(f"{program}: these are not the right voxels")

    def import_slicefs(self, store: str, cache: str = "1G") -> None:
        images = self.volumes / ("tiffs10" if store == "A10" else "tiffs")
        flags = ["--chunks", "64,64,64", "--shards", "64,64,64", "--codec", "zstd:3", "--cache-size", cache]
        # A child's own peak would start at this process's size, so a small program starts it.
        command = ["time", "--format=%M", f"--output={self.scratch}/peak", self.binary, "import"]
        with self.timed():
            subprocess.run([*command, str(images), str(self.scratch / "new"), *flags], check=True, capture_output=True)
        self.figures["peak"] = int((self.scratch / "peak").read_text()) / 1024
        self.check_stored(store, self.scratch / "new/0")

    def import_tensorstore(self) -> None:
        files, array = sorted((self.volumes / "tiffs").iterdir()), self.empty_copy("A")
        with self.timed():
            for z in range(0, len(files), CHUNK):
                array[z : z + CHUNK].write(tifffile.imread(files[z : z + CHUNK])).result()
        self.check_stored("A", self.scratch / "new")

    def import_webknossos(self) -> None:
        python, script = self.folder / "webknossos/bin/python", Path(__file__).with_name("webknossos_import.py")
        command = [python, script, self.volumes / "tiffs", self.scratch / "new"]
        self.figures["seconds"] = float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])
        if self.is_checked:
            (level,) = (self.scratch / "new").glob("*/1")
            array = ts.open({"driver": "zarr3", "kvstore": f"file://{level}/"}).result()[0].T
            self.check("A", "xy", self.digest(slabs(array[: SHAPES["A"][0]])))


def slabs(array: Any) -> Iterator[Voxels]:
    return (array[z : z + CHUNK].read().result() for z in range(0, array.shape[0], CHUNK))


def retire(folder: Path) -> None:
    """Empties files in place of deleting them: ext4 without a journal is slow to create files after deletions."""
    for file in folder.rglob("*"):
        if file.is_file():
            os.truncate(file, 0)
    spent = folder.with_name("spent")
    spent.mkdir(exist_ok=True)
    folder.rename(tempfile.mkdtemp(dir=spent))


def main() -> None:
    settings, name, arguments = json.loads(sys.argv[1])
    work = Work(*settings)
    shutil.rmtree(work.scratch, ignore_errors=True)
    work.scratch.mkdir(parents=True)
    getattr(work, name)(**arguments)
    retire(work.scratch)
    print(json.dumps(work.figures))


if __name__ == "__main__":
    main()
