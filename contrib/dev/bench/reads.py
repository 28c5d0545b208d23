"""The reads that are timed: through a mount, and by each peer."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import SimpleITK as sitk
import tensorstore as ts
import tifffile
import wkw
import zarr
from volumes import CHUNK, DTYPES, SHAPES, Voxels, origin, shape_of
from work import PRECOMPUTED, Work, files_of, run, slabs

DATASETS = {"wkw": "color/1", "A.h5": "data", **dict.fromkeys(PRECOMPUTED, "s0")}
# Four chunks of A.
BOX = np.s_[64:128, 512:640, 512:640]
# Some planes of 18 chunks of A, which the sweep with edits finds painted.
PAINTED = np.s_[60:68, 100:228, 100:228]
TILE = 512


def positions(store: str, order: str) -> list[tuple[int, int]]:
    """The axis and position of each slice that an order of reading takes."""
    shape = shape_of(store)
    if order == "random":
        return [(0, int(z)) for z in np.random.default_rng(1).permutation(shape[0])[:64]]
    axis = {"xz": 1, "yz": 2}.get(order, 0)
    return [(axis, position) for position in range(1 if order == "first" else shape[axis])]


def expected(work: Work, store: str, order: str) -> Iterator[Voxels]:
    voxels = work.volumes.voxels(origin(store))
    return (np.moveaxis(voxels, axis, 0)[at % voxels.shape[axis]] for axis, at in positions(store, order))


def slice_files(folder: Path, store: str, order: str = "xy", layout: str = "raw") -> Iterator[Voxels]:
    """`layout` is `raw`, `tif`, `volume`, or `small` for raw slices in reads of 8 KiB."""
    shape, dtype, wanted = shape_of(store), np.dtype(DTYPES[origin(store)]), positions(store, order)
    count = int(np.prod(shape)) // shape[wanted[0][0]]
    if layout == "volume":
        with (folder / "volume.raw").open("rb") as file:
            yield from (np.fromfile(file, dtype, count) for _ in wanted)
        return
    for axis, position in wanted:
        path = f"{folder}/{order + '/' if axis else ''}{'zyx'[axis]}{position:04}"
        if layout == "small":
            with open(f"{path}.raw", "rb", buffering=0) as small:
                yield from (np.frombuffer(piece, dtype) for piece in iter(lambda: small.read(8192), b""))
        else:
            yield np.fromfile(f"{path}.{layout}", "uint8")[-count * dtype.itemsize :]


def sweep(
    work: Work, store: str, order: str = "xy", layout: str = "raw", cache: str = "1G", place: str = "warm"
) -> None:
    with work.mounted(work.source(store, place), "--cache-size", cache) as root:
        folder = root / DATASETS.get(store, "")
        work.consume(slice_files(folder, store, order, layout), expected(work, store, order))


def sweep_with_edits(work: Work) -> None:
    source, flags = work.warm("A"), ["--edits", work.scratch / "edits", "--cache-size", "1G"]
    painted = np.load(work.volumes / "A.npy", mmap_mode="c")
    painted[PAINTED] = 7
    with work.mounted(source, *flags) as root:
        for z in range(PAINTED[0].start, PAINTED[0].stop):
            (root / f"z{z:04}.raw").write_bytes(painted[z].tobytes())
    with work.mounted(source, *flags) as root:
        work.consume(slice_files(root, "A"), painted)


def tensorstore_slices(work: Work, store: str, order: str = "xy") -> None:
    array = work.open_tensorstore(store, 1 << 30)
    slices = (array[ts.d[axis][at]].read().result() for axis, at in positions(store, order))
    work.consume(slices, expected(work, store, order))


def tensorstore_slabs(work: Work, store: str, place: str = "warm") -> None:
    work.consume(slabs(work.open_tensorstore(store, place=place)), work.planes(store))


def zarr_slabs(work: Work, store: str) -> None:
    """Through zarrs, with which zarr-python is about twice as fast as by itself."""
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    array = zarr.open_array(work.warm(store), mode="r")
    work.consume((np.asarray(array[z : z + CHUNK]) for z in range(0, array.shape[0], CHUNK)), work.planes(store))


def h5py_slabs(work: Work) -> None:
    with h5py.File(work.warm("A.h5")) as file:
        array = file["data"]
        work.consume((array[z : z + CHUNK] for z in range(0, len(array), CHUNK)), work.planes("A"))


def wkw_slabs(work: Work) -> None:
    depth, height, width = SHAPES["A"]
    with wkw.Dataset.open(str(work.warm("wkw") / "color/1")) as cubes:
        work.consume((cubes.read((0, 0, z), (width, height, 32)).T for z in range(0, depth, 32)), work.planes("A"))


def decode_alone(work: Work, store: str) -> None:
    """From memory into one buffer for each core."""
    codec = numcodecs.Blosc() if store == "B" else numcodecs.Zstd()

    def decode(chunks: list[bytes]) -> None:
        voxels = np.empty(CHUNK**3, DTYPES[origin(store)])
        for chunk in chunks:
            codec.decode(chunk, voxels)

    work.on_all_cores(stored_chunks(work, store), decode)


def stored_chunks(work: Work, store: str) -> list[bytes]:
    return [file.read_bytes() for file in files_of(work.volumes / store) if file.name[0].isdigit()]


def box_by_pread(path: Path) -> Iterator[Voxels]:
    _, height, width = SHAPES["A"]
    planes, rows, columns = BOX
    with path.open("rb", buffering=0) as file:
        first = path.stat().st_size - 2 * int(np.prod(SHAPES["A"]))
        for z in range(planes.start, planes.stop):
            starts = (first + 2 * ((z * height + y) * width + columns.start) for y in range(rows.start, rows.stop))
            pieces = [os.pread(file.fileno(), 2 * (columns.stop - columns.start), start) for start in starts]
            yield np.frombuffer(b"".join(pieces), "uint16")


def box_by_mapping(path: Path) -> Iterator[Voxels]:
    yield np.array(np.load(path, mmap_mode="r")[BOX])


def box_by_itk(path: Path) -> Iterator[Voxels]:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    reader.SetExtractIndex([side.start for side in BOX[::-1]])
    reader.SetExtractSize([side.stop - side.start for side in BOX[::-1]])
    yield sitk.GetArrayFromImage(reader.Execute())


def box(work: Work, name: str, is_mounted: bool, flags: tuple[str, ...] = ()) -> None:
    """From the file `name` of a mount, or by the same calls from a file on the local disk."""
    read = {"volume.raw": box_by_pread, "volume.npy": box_by_mapping, "volume.mha": box_by_itk}[name]
    wanted = [work.volumes.voxels("A")[BOX]]
    if is_mounted:
        with work.mounted(work.warm("A"), *flags) as root:
            work.consume(read(root / name), wanted)
    else:
        work.warm("A.npy")
        work.consume(read(work.volumes / ("A.mhd" if name == "volume.mha" else "A.npy")), wanted)


def tensorstore_box(work: Work) -> None:
    array = work.open_tensorstore("A")
    work.consume((array[box].read().result() for box in [BOX]), [work.volumes.voxels("A")[BOX]])


def random_tiles() -> list[tuple[int, slice, slice]]:
    depth, height, width = SHAPES["A"]
    corners = np.random.default_rng(2).integers([depth, height // TILE, width // TILE], size=(200, 3)).tolist()
    return [(z, slice(y * TILE, (y + 1) * TILE), slice(x * TILE, (x + 1) * TILE)) for z, y, x in corners]


def ome_tiles(work: Work) -> None:
    """Each is put together from the file's own, smaller tiles, as a viewer does."""

    def read(file: int, page: tifffile.TiffPage, offsets: Voxels, rows: slice, columns: slice) -> Voxels:
        side = page.tilewidth
        starts = offsets[rows.start // side : rows.stop // side, columns.start // side : columns.stop // side]
        pieces = [[os.pread(file, 2 * side * side, start) for start in row] for row in starts]
        return np.block([[np.frombuffer(piece, "uint16").reshape(side, side) for piece in row] for row in pieces])

    with work.mounted(work.warm("A"), "--cache-size", "1G") as root:
        with tifffile.TiffFile(root / "volume.ome.tif") as tiff:
            page = tiff.pages.first
            offsets = np.reshape([each.dataoffsets for each in tiff.pages], (len(tiff.pages), *page.chunked))
        with (root / "volume.ome.tif").open("rb", buffering=0) as file:
            tiles = (read(file.fileno(), page, offsets[z], rows, columns) for z, rows, columns in random_tiles())
            work.consume(tiles, (work.volumes.voxels("A")[tile] for tile in random_tiles()))


def tensorstore_tiles(work: Work) -> None:
    array, voxels = work.open_tensorstore("A", 1 << 30), work.volumes.voxels("A")
    work.consume((array[tile].read().result() for tile in random_tiles()), (voxels[tile] for tile in random_tiles()))


def list_slices(work: Work, is_mounted: bool) -> None:
    with work.mounted(work.volumes / "many") if is_mounted else nullcontext(work.volumes / "files") as folder:
        with work.timed():
            listed = run("ls", "-l", folder)
        if listed.count(".raw\n") != 100_000:
            raise ValueError(f"{folder}: this does not list 100,000 slices")


def copy_slices(work: Work, program: str, count: int, is_mounted: bool) -> None:
    """Copies TIFF slices, one process each, from a cold mount or from exported files."""
    with work.mounted(work.warm("A")) if is_mounted else nullcontext(work.warm("tiffs")) as folder, work.timed():
        for z in range(count):
            run(*program.split(), folder / f"z{z:04}.tif", work.scratch / f"{z}.tif")
    if work.is_checked:
        copies = (tifffile.imread(work.scratch / f"{z}.tif") for z in range(count))
        work.check(work.digest(copies), work.volumes.voxels("A")[:count])
