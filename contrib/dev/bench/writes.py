"""The writes and imports that are timed, and the mixed load whose memory is measured."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numcodecs
import tensorstore as ts
import tifffile
from reads import slice_files, stored_chunks
from volumes import CHUNK, DTYPES, Voxels, create, origin, shape_of, zarr3_metadata
from work import Work, run, touch_free_memory

RECHUNKED = (16, 256, 256)


def empty_copy(work: Work, store: str, name: str = "new", chunks: tuple[int, ...] = (CHUNK,) * 3) -> Any:
    return create(work.scratch / name, metadata=zarr3_metadata(shape_of(store), DTYPES[origin(store)], chunks=chunks))


def save_slices(folder: Path, store: str, voxels: Voxels) -> None:
    for z in range(shape_of(store)[0]):
        with (folder / f"z{z:04}.raw").open("wb") as file:
            file.write(voxels[z % len(voxels)].data)


def write(work: Work, store: str, cache: str = "1G") -> None:
    """Timed until the mount is gone, and everything is therefore stored."""
    voxels = work.volumes.voxels(origin(store)).copy()
    empty_copy(work, store)
    with work.mounted(work.scratch / "new", "--rw", "--cache-size", cache) as root:
        touch_free_memory()
        start = time.perf_counter()
        save_slices(root, store, voxels)
    work.figures["seconds"] = time.perf_counter() - start
    work.check_stored(store, work.scratch / "new")


def tensorstore_whole(work: Work, store: str) -> None:
    voxels, array = work.volumes.voxels(store).copy(), empty_copy(work, store)
    with work.timed():
        array.write(voxels).result()
    work.check_stored(store, work.scratch / "new")


def tensorstore_transactions(work: Work, store: str) -> None:
    voxels, array = work.volumes.voxels(store).copy(), empty_copy(work, store)
    with work.timed():
        for first in range(0, len(voxels), CHUNK):
            with ts.Transaction() as transaction:
                for z in range(first, first + CHUNK):
                    array.with_transaction(transaction)[z].write(voxels[z]).result()
    work.check_stored(store, work.scratch / "new")


def encode_alone(work: Work, store: str) -> None:
    codec = numcodecs.Zstd(level=3)

    def encode(chunks: list[bytes]) -> None:
        for chunk in chunks:
            codec.encode(chunk)

    work.on_all_cores([codec.decode(chunk) for chunk in stored_chunks(work, store)], encode)


def run_import(work: Work, source: str, store: str, chunks: tuple[int, ...] = (CHUNK,) * 3, cache: str = "1G") -> None:
    sides = ",".join(map(str, chunks))
    flags = ["--chunks", sides, "--shards", sides, "--codec", "zstd:3", "--cache-size", cache]
    # A child's own peak would start at this process's size, so a small program starts it.
    measured = ["time", "--format=%M", f"--output={work.scratch}/peak", work.binary]
    path = work.warm(source)
    with work.timed():
        run(*measured, "import", path, work.scratch / "new", *flags)
    work.figures["peak"] = int((work.scratch / "peak").read_text()) / 1024
    work.check_stored(store, work.scratch / "new/0")


def tensorstore_import(work: Work) -> None:
    files, array = sorted(work.warm("tiffs").iterdir()), empty_copy(work, "A")
    with work.timed():
        for z in range(0, len(files), CHUNK):
            array[z : z + CHUNK].write(tifffile.imread(files[z : z + CHUNK])).result()
    work.check_stored("A", work.scratch / "new")


def tensorstore_rechunk(work: Work) -> None:
    old, new = work.open_tensorstore("A"), empty_copy(work, "A", chunks=RECHUNKED)
    with work.timed():
        for z in range(0, old.shape[0], CHUNK):
            new[z : z + CHUNK].write(old[z : z + CHUNK].read().result()).result()
    work.check_stored("A", work.scratch / "new")


def mix(work: Work, cache: str) -> None:
    """In one mount and at once: three sweeps, a writer, and a listing of 100,000 slices."""
    folder = work.scratch / "stores"
    folder.mkdir()
    for store in ("A", "D", "many"):
        run("cp", "--archive", work.volumes / store, folder)
    empty_copy(work, "A", "stores/new")
    with work.mounted(folder, "--rw", "--cache-size", cache) as root, ThreadPoolExecutor(5) as pool, work.timed():
        sweeps = [("A", "xy"), ("A", "yz"), ("D", "xy")]
        jobs = [pool.submit(work.digest, slice_files(root / store, store, order)) for store, order in sweeps]
        writer = pool.submit(save_slices, root / "new", "A", work.volumes.voxels("A"))
        run("ls", "-l", root / "many")
        writer.result()
        found = [job.result() for job in jobs]
    work.check(found[0], work.planes("A"))
    work.check(found[2], work.planes("D"))
    work.check_stored("A", folder / "new")
