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
