"""The benchmark's volumes: smooth structure plus noise, written by the peers' own libraries."""

import json
import os
import shutil
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorstore as ts
import tifffile
import wkw
from numpy.typing import NDArray

Voxels = NDArray[Any]
CHUNK = 64
SHAPES = {"A": (256, 1024, 1024), "D": (64, 4096, 4096), "labels": (256, 1024, 1024)}
DTYPES = {"A": "uint16", "D": "uint8", "labels": "uint32"}
# How often the volume "long" repeats A.
REPEATS = 4
ZSTD = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "zstd", "configuration": {"level": 3}}]
GZIP_SHARDS = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", "data_encoding": "gzip"} | {
    "preshift_bits": 6,
    "minishard_bits": 1,
    "shard_bits": 3,
}


def origin(store: str) -> str:
    """The name of the voxels that a store was made from."""
    return store if store in SHAPES else "A"


def shape_of(store: str) -> tuple[int, int, int]:
    depth, height, width = SHAPES[origin(store)]
    return (depth * REPEATS if store == "long" else depth, height, width)


def checksum(voxels: Voxels, running: int = 0) -> int:
    return zlib.crc32(np.ascontiguousarray(voxels).data, running)


def synthesise(name: str, path: Path) -> None:
    shape, is_wide = SHAPES[name], DTYPES[name] == "uint16"
    level, swing, noise = (2000, 800, 100) if is_wide else (128, 30, 12)
    voxels = np.empty(shape, DTYPES[name])
    rng = np.random.default_rng(0)
    y, x = (axis.astype("float32") for axis in np.ogrid[: shape[1], : shape[2]])
    for z in range(shape[0]):
        structure = np.sin(x / 90 + z / 40) * np.cos(y / 70 - z / 55)
        voxels[z] = level + swing * structure + noise * rng.standard_normal(shape[1:], "float32")
    with path.open("wb") as file:
        np.save(file, voxels)


def synthesise_labels(path: Path) -> None:
    """Ten of the 1024 chunks hold objects."""
    voxels = np.lib.format.open_memmap(path, "w+", DTYPES["labels"], SHAPES["labels"])
    rng = np.random.default_rng(0)
    for z, y, x in rng.integers([side // CHUNK for side in voxels.shape], size=(10, 3)) * CHUNK:
        objects = rng.integers(1, 1000, (CHUNK // 8,) * 3).repeat(8, 0).repeat(8, 1).repeat(8, 2)
        voxels[z : z + CHUNK, y : y + CHUNK, x : x + CHUNK] = objects
    voxels.flush()


def zarr3_metadata(
    shape: tuple[int, ...], dtype: str, shards: list[int] | None = None, chunks: tuple[int, ...] = (CHUNK,) * 3
) -> dict[str, Any]:
    sharding = {"name": "sharding_indexed", "configuration": {"chunk_shape": chunks, "codecs": ZSTD}}
    grid = {"name": "regular", "configuration": {"chunk_shape": shards or chunks}}
    return {"shape": shape, "data_type": dtype, "chunk_grid": grid, "codecs": [sharding] if shards else ZSTD}


def create(path: Path, driver: str = "zarr3", **spec: Any) -> Any:
    return ts.open({"driver": driver, "kvstore": f"file://{path}/", **spec}, create=True).result()


class Volumes:
    """`volumes / name` is the path of a volume, which is made on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.makers: dict[str, Callable[[Path], None]] = {
            "A.npy": partial(synthesise, "A"),
            "D.npy": partial(synthesise, "D"),
            "labels.npy": synthesise_labels,
            "A.mhd": self.make_metaimage,
            "A.h5": self.make_hdf5,
            "labels": partial(self.make_zarr3, "labels", None),
            "A": partial(self.make_zarr3, "A", None),
            "B": self.make_zarr2,
            "C": partial(self.make_zarr3, "A", [128, 512, 512]),
            "D": partial(self.make_zarr3, "D", None),
            "long": self.make_long,
            "n5": self.make_n5,
            "precomputed": partial(self.make_precomputed, {}),
            "precomputed-gzip": partial(self.make_precomputed, {"sharding": GZIP_SHARDS}),
            "wkw": self.make_wkw,
            "tiffs": self.make_tiffs,
            "long-tiffs": self.make_long_tiffs,
            "many": partial(self.make_empty, (100_000, 64, 64)),
            "huge": partial(self.make_empty, (100_000,) * 3),
            "files": self.make_files,
        }

    def __truediv__(self, name: str) -> Path:
        path = self.folder / name
        if not path.exists():
            unfinished = self.folder / f"{name}.unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            self.makers[name](unfinished)
            unfinished.rename(path)
        return path

    def voxels(self, name: str) -> Voxels:
        return np.asarray(np.load(self / f"{name}.npy", mmap_mode="r"))

    def make_zarr3(self, name: str, shards: list[int] | None, path: Path) -> None:
        create(path, metadata=zarr3_metadata(SHAPES[name], DTYPES[name], shards)).write(self.voxels(name)).result()

    def make_empty(self, shape: tuple[int, ...], path: Path) -> None:
        create(path, metadata=zarr3_metadata(shape, "uint8"))

    def make_zarr2(self, path: Path) -> None:
        blosc = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
        metadata = {"shape": SHAPES["A"], "chunks": [CHUNK] * 3, "dtype": "<u2", "compressor": blosc, "fill_value": 0}
        create(path, "zarr", metadata=metadata).write(self.voxels("A")).result()

    def make_n5(self, path: Path) -> None:
        metadata = {"dimensions": SHAPES["A"][::-1], "blockSize": [CHUNK] * 3, "dataType": "uint16"}
        create(path, "n5", metadata=metadata | {"compression": {"type": "gzip"}}).T.write(self.voxels("A")).result()

    def make_precomputed(self, sharding: dict[str, Any], path: Path) -> None:
        volume = {"type": "image", "data_type": "uint16", "num_channels": 1}
        scale = {"key": "s0", "resolution": [8, 8, 8], "encoding": "raw", "chunk_size": [CHUNK] * 3}
        scale_metadata = scale | sharding | {"size": SHAPES["A"][::-1]}
        store = create(path, "neuroglancer_precomputed", multiscale_metadata=volume, scale_metadata=scale_metadata)
        store.T[0].write(self.voxels("A")).result()

    def make_wkw(self, path: Path) -> None:
        """One LZ4 cube of 1024^3 voxels in blocks of 32^3, as webKnossos writes them."""
        with wkw.Dataset.create(str(path / "raw"), wkw.Header(np.uint16)) as raw:
            raw.write((0, 0, 0), self.voxels("A").T)
            raw.compress(str(path / "color/1"), compress_files=True).close()
        shutil.rmtree(path / "raw")
        box = {"topLeft": [0, 0, 0], **dict(zip(["depth", "height", "width"], SHAPES["A"], strict=True))}
        layer = {"name": "color", "category": "color", "dataFormat": "wkw", "mags": [{"mag": [1, 1, 1]}]}
        properties = {"scale": [8, 8, 8], "dataLayers": [layer | {"boundingBox": box, "elementClass": "uint16"}]}
        (path / "datasource-properties.json").write_text(json.dumps(properties))

    def make_hdf5(self, path: Path) -> None:
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=self.voxels("A"), chunks=(CHUNK,) * 3, compression="gzip")

    def make_metaimage(self, path: Path) -> None:
        """A header for the voxels at the end of A.npy."""
        sides = " ".join(map(str, SHAPES["A"][::-1]))
        fields = {"NDims": 3, "DimSize": sides, "ElementType": "MET_USHORT", "HeaderSize": -1}
        fields["ElementDataFile"] = (self / "A.npy").name
        path.write_text("".join(f"{name} = {value}\n" for name, value in fields.items()))

    def make_long(self, path: Path) -> None:
        create(path, metadata=zarr3_metadata(shape_of("long"), "uint16"))
        layers = SHAPES["A"][0] // CHUNK
        for layer in range(REPEATS * layers):
            shutil.copytree(self / "A" / f"c/{layer % layers}", path / f"c/{layer}", copy_function=os.link)

    def make_tiffs(self, path: Path) -> None:
        path.mkdir()
        for z, section in enumerate(self.voxels("A")):
            tifffile.imwrite(path / f"z{z:04}.tif", section)

    def make_long_tiffs(self, path: Path) -> None:
        path.mkdir()
        for z, file in enumerate(REPEATS * sorted((self / "tiffs").iterdir())):
            os.link(file, path / f"z{z:04}.tif")

    def make_files(self, path: Path) -> None:
        path.mkdir()
        for z in range(100_000):
            (path / f"z{z:05}.raw").touch()
