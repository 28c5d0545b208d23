"""What the tests of readers and savers share."""

import zarr

UNITS = {"t": "second", "z": "micrometer", "y": "micrometer", "x": "micrometer"}
STEPS = {"t": 3.0, "c": 1.0, "z": 2.0, "y": 0.5, "x": 0.25}
ORIGINS = {"t": 0.0, "c": 0.0, "z": 10.0, "y": -4.0, "x": 1.5}
TYPES = {"t": "time", "c": "channel"}


def calibrated(path, voxels=None, axes="zyx", **options):
    """An OME-Zarr image with STEPS and ORIGINS. Returns its one level, `0`, which is sparse without `voxels`."""
    described = [{"name": a, "type": TYPES.get(a, "space")} | ({"unit": UNITS[a]} if a in UNITS else {}) for a in axes]
    transformations = [
        {"type": "scale", "scale": [STEPS[axis] for axis in axes]},
        {"type": "translation", "translation": [ORIGINS[axis] for axis in axes]},
    ]
    image = {"axes": described, "datasets": [{"path": "0", "coordinateTransformations": transformations}]}
    group = zarr.create_group(path, attributes={"ome": {"version": "0.5", "multiscales": [image]}})
    if voxels is not None:
        options = {"data": voxels, "chunks": (*[2] * (voxels.ndim - 2), 64, 64)} | options
    return group.create_array("0", dimension_names=list(axes), **options)


def sparse_past_4_gib(path, last_plane):
    """2,100 planes of 1000 x 1030 uint16, of which only the last is stored."""
    array = calibrated(path, shape=(2100, 1000, 1030), dtype="uint16", chunks=(1, 500, 1030))
    assert array.nbytes - last_plane.nbytes > 2**32
    array[-1] = last_plane


def pyramid(path, levels, axes="zyx", steps=None, unit="micrometer", channels=None, chunks=None, dtype=None):
    """An OME-Zarr image whose levels halve y and x, and z if that shrinks. Returns their arrays.

    Each of `levels` is its voxels, or a shape for a level in which nothing is stored.
    """
    steps = STEPS | (steps or {})
    units = dict.fromkeys("zyx", unit) | {"t": "second"}
    described = [{"name": a, "type": TYPES.get(a, "space")} | ({"unit": units[a]} if a in units else {}) for a in axes]
    shapes = [getattr(level, "shape", level) for level in levels]
    datasets = []
    for number, shape in enumerate(shapes):
        factors = [1 if length == full else 2**number for length, full in zip(shape, shapes[0], strict=True)]
        transformations = [
            {"type": "scale", "scale": [steps[axis] * factor for axis, factor in zip(axes, factors, strict=True)]},
            {"type": "translation", "translation": [ORIGINS[axis] for axis in axes]},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transformations})
    ome = {"version": "0.5", "multiscales": [{"axes": described, "datasets": datasets}]}
    if channels:
        ome["omero"] = {
            "channels": [
                {"label": name, "color": color, "window": {"start": low, "end": high, "min": low, "max": high}}
                for name, color, (low, high) in channels
            ]
        }
    group = zarr.create_group(path, attributes={"ome": ome})
    options = {"chunks": chunks or (*[2] * (len(axes) - 2), 128, 128), "dimension_names": list(axes)}
    return [
        group.create_array(str(number), shape=level, dtype=dtype, **options)
        if isinstance(level, tuple)
        else group.create_array(str(number), data=level, **options)
        for number, level in enumerate(levels)
    ]


# Name, colour and display range.
CHANNELS = [
    ("DAPI", "0000FF", (100, 4000)),
    ('GFP <488 nm> & "µ"', "00FF00", (0, 2500)),
    ("核 mCherry", "FF0080", (7, 60000)),
]
