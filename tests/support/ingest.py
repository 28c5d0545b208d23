"""Writes image stacks, and reads multiscale images without slicefs."""

import numpy as np
import tifffile
import zarr

from support import stores
from support.harness import random_volume, slicefs
from support.stores import load

FORMATS = ["zarr3", "zarr2", "n5", "wkw", "precomputed", "hub"]
VOLUME = random_volume((11, 13, 19), "uint16")


def small_objects(format):
    return ["--format", format, "--chunks", 4, *{"wkw": ["--cube-size", 8], "zarr3": ["--shards", 8]}.get(format, [])]


def refused(*arguments, status=1):
    return slicefs("import", *arguments, status=status).stderr


def write_sections(folder, volume, first=0):
    folder.mkdir(exist_ok=True)
    for number, section in enumerate(volume, first):
        tifffile.imwrite(folder / f"s{number}.tif", section)
    return folder


def files_of(store):
    return {str(path.relative_to(store)): path.read_bytes() for path in store.rglob("*") if path.is_file()}


def multiscale(store):
    attributes = zarr.open_group(store, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)["multiscales"][0]


def placement(store, level=0):
    """The scale and translation of an OME-Zarr level."""
    scale, translation = multiscale(store)["datasets"][level]["coordinateTransformations"]
    return scale["scale"], translation["translation"]


def validate_ome(store):
    from ome_zarr_models import v04, v05

    group = zarr.open_group(store, mode="r")
    (v05 if group.metadata.zarr_format == 3 else v04).Image.from_zarr(group)


def read_levels(store, layer="color"):
    """Every level, slowest axis first, read by the format's own library or by tensorstore."""
    if (store / "datasource-properties.json").exists():
        layers = load(store / "datasource-properties.json")["dataLayers"]
        [layer] = [entry for entry in layers if entry["name"] == layer]
        return [read_mag(store / mag["path"], layer["boundingBox"], np.array(mag["mag"])) for mag in layer["mags"]]
    if (store / "info").exists():
        return [stores.read(store / scale["key"]) for scale in load(store / "info")["scales"]]
    if (store / "attributes.json").exists():
        return [stores.read(level.parent) for level in sorted(store.glob("s[0-9]*/attributes.json"))]
    if (store / "info.json").exists():
        return [stores.read(store / path) for path in load(store / "info.json")["paths"].values()]
    group = zarr.open_group(store, mode="r")
    return [group[dataset["path"]][...] for dataset in multiscale(store)["datasets"]]


def read_mag(directory, box, mag):
    corner = np.array(box["topLeft"])
    start, end = corner // mag, -(-(corner + [box["width"], box["height"], box["depth"]]) // mag)
    return stores.read_wkw(directory, start[::-1], (end - start)[::-1])


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def reduced(volume, factors, method, phase=None):
    """NumPy's answer for blocks of `factors`, the first of which starts `phase` before the volume."""
    phase = phase or [0] * volume.ndim

    def combine(block):
        values, counts = np.unique(block, return_counts=True)
        mean = block.mean(dtype=np.float64) if method == "mean" else 0
        return {
            "mean": mean if volume.dtype.kind == "f" else np.rint(mean),
            "mode": values[counts.argmax()],
            "median": np.sort(block, axis=None)[(block.size - 1) // 2],
            "nearest": block[tuple((size - 1) // 2 for size in block.shape)],
            "max": values[-1],
            "min": values[0],
        }[method]

    out = np.empty([-(-(size + p) // f) for size, f, p in zip(volume.shape, factors, phase, strict=True)], volume.dtype)
    for index in np.ndindex(out.shape):
        out[index] = combine(
            volume[
                tuple(slice(max(i * f - p, 0), (i + 1) * f - p) for i, f, p in zip(index, factors, phase, strict=True))
            ]
        )
    return out
