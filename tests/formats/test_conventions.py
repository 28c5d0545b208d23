"""Versions, fields and layouts that change what voxels mean: each is honoured, refused or named in `warning`."""

import gzip
import json
import os
import shutil

import numpy as np
import pytest
import zarr
from support.file_server import serve_files
from support.formats import amend, assert_refuses_writes, patch, snapshot, volume
from support.harness import read_volume, slicefs
from support.stores import (
    PROPERTIES,
    assert_eio,
    chunk_files,
    info_of,
    load,
    make_n5,
    make_precomputed,
    make_wkw,
    make_zarr2,
    make_zarr3,
    read,
    save,
    sharding,
)

SPACE = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
CHANNEL = {"name": "c", "type": "channel"}


def make_nested(path, array):
    """As ome-zarr-py 0.10 wrote it: nested keys that the metadata does not announce."""
    keys = {"name": "v2", "separator": "/"}
    stored = zarr.create_array(
        path, shape=array.shape, chunks=(1, 8, 8), dtype=array.dtype, zarr_format=2, chunk_key_encoding=keys
    )
    stored[:] = array
    amend(path / ".zarray", lambda document: document.pop("dimension_separator"))


def read_nested(path):
    amend(path / ".zarray", lambda document: document.update(dimension_separator="/"))
    return read(path)


def test_nested_zarr2_chunks_are_found_without_a_separator(tmp_path, mount):
    root = tmp_path / "stores"
    models = {name: volume(shape=(20, 9, 11)) for name in ["full", "sparse", "unread", "mixed"]}
    models["sparse"][:18] = models["unread"][:18] = 0
    for name, model in models.items():
        make_nested(root / name, model)
    shutil.copy(root / "mixed/1/0/0", root / "mixed/0.0.0")
    mounted = mount(root, "--rw")
    assert "0.0.0" in info_of(mounted / "mixed")["warning"]
    for name, model in models.items():
        if name != "unread":
            np.testing.assert_array_equal(read_volume(mounted / name), model, name)
        model[2] = 7
        (mounted / name / "z0002.raw").write_bytes(model[2].tobytes())
    mounted.unmount()
    for name, model in models.items():
        np.testing.assert_array_equal(read_nested(root / name), model, name)


def test_nested_zarr2_chunks_are_found_on_a_server(tmp_path, mount):
    model = volume(shape=(3, 9, 11))
    model[0] = 0
    make_nested(tmp_path / "www/a", model)
    with serve_files(tmp_path / "www") as server:
        np.testing.assert_array_equal(read_volume(mount(f"{server.url}/a").path), model)


def assert_valid_06(group):
    """The form that the specification's image schema requires."""
    ome = load(group / "zarr.json")["attributes"]["ome"]
    [multiscale] = ome["multiscales"]
    systems = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
    assert ome["version"] == "0.6" and "axes" not in multiscale
    for level in multiscale["datasets"]:
        [sequence] = level["coordinateTransformations"]
        scale, translation = sequence["transformations"]
        assert (sequence["type"], scale["type"], translation["type"]) == ("sequence", "scale", "translation")
        assert sequence["input"] == {"path": level["path"]}
        assert len(scale["scale"]) == len(translation["translation"]) == len(systems[sequence["output"]["name"]])


def make_06(path, array, version="0.6", **multiscale):
    """A c, z, y, x image whose level is placed in the second of two coordinate systems."""
    make_zarr3(path / "s0", array, chunks=(1, 4, 8, 8))
    steps = [{"type": "scale", "scale": [1, 1, 1, 1.25]}, {"type": "translation", "translation": [0, 1, 2, 3]}]
    sequence = {"type": "sequence", "input": {"path": "s0"}, "output": {"name": "own"}, "transformations": steps}
    turned = {"name": "other", "axes": [CHANNEL, *SPACE[::-1]]}
    multiscale["coordinateSystems"] = [turned, {"name": "own", "axes": [CHANNEL, *SPACE]}]
    multiscale["datasets"] = [{"path": "s0", "coordinateTransformations": [sequence]}]
    ome = {"version": version, "multiscales": [multiscale]}
    save(path / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}})


def test_ome_zarr_06_is_read_and_gains_valid_levels(tmp_path, mount):
    store, model = tmp_path / "a.zarr", volume(shape=(2, 8, 16, 32))
    make_06(store, model)
    slicefs("downsample", store, "--method", "max")
    assert_valid_06(store)
    mounted = mount(store)
    fine, coarse = info_of(mounted / "s0"), info_of(mounted / "s1")
    assert (fine["axes"], fine["voxel_size"], fine["origin"][1:]) == (list("czyx"), [None, 1, 1, 1.25], [1, 2, 3])
    assert (coarse["voxel_size"], coarse["origin"][1:]) == ([None, 2, 2, 2.5], [1.5, 2.5, 3.625])
    assert "warning" not in fine and "micrometer" in json.dumps(fine)
    np.testing.assert_array_equal(read(store / "s1"), model.reshape(2, 4, 2, 8, 2, 16, 2).max((2, 4, 6)))


def test_create_and_import_make_06_on_request_and_labels_follow(tmp_path, dest):
    np.save(tmp_path / "a.npy", volume(shape=(8, 16, 16)))
    slicefs("import", tmp_path / "a.npy", dest, "--ome-version", "0.6", "--voxel-size", "2um", "--chunks", "4")
    slicefs("create", dest, "--like", dest, "--layer", "cells", "--labels", "--append")
    slicefs("downsample", dest)
    slicefs("create", tmp_path / "new", "--shape", "2,4,8,8", "--ome-version", "0.6")
    for group in [dest, dest / "labels/cells", tmp_path / "new"]:
        assert_valid_06(group)
    assert load(dest / "labels/zarr.json")["attributes"]["ome"] == {"version": "0.6", "labels": ["cells"]}
    refused = slicefs("create", tmp_path / "n5", "--shape", "8,8", "--format", "n5", "--ome-version", "0.6", status=2)
    assert "needs --format zarr3" in refused.stderr


def test_channels_are_read_from_omero_and_kept_by_like(tmp_path, dest):
    store = tmp_path / "a.zarr"
    make_06(store, volume(shape=(2, 4, 8, 8)))
    window = {"min": 0, "max": 65535, "start": 5, "end": 900}
    channels = [
        {"label": label, "color": color, "window": window} for label, color in [("Ø", "0000FF"), ("b", "FF8000")]
    ]
    amend(store / "zarr.json", lambda group: group["attributes"]["ome"].update(omero={"channels": channels}))
    slicefs("create", dest, "--like", store)
    assert load(dest / "zarr.json")["attributes"]["ome"]["omero"]["channels"] == [
        channel | {"active": True} for channel in channels
    ]


def test_n5_channels_have_neuroglancers_labels(tmp_path):
    store = make_n5(tmp_path / "a", volume(shape=(2, 4, 8, 8)), (1, 4, 8, 8), coordinateArrays={"c": ["DAPI", "GFP"]})
    channels = json.loads(slicefs("cat", store, ".info.json").stdout)["channels"]
    assert [channel["name"] for channel in channels] == ["DAPI", "GFP"]


def test_a_crop_outside_the_volume_and_a_server_mounted_rw_say_what_is_so(tmp_path, mount):
    store = make_zarr3(tmp_path / "www/a", volume())
    assert "z_0..7" in slicefs("cat", store, "z_10..20/volume.raw", status=1).stderr
    with serve_files(tmp_path / "www") as server:
        mounted = mount(f"{server.url}/a", "--rw")
        assert not mounted.status()["writable"] and "read-only" in slicefs("status", mounted.path).stdout


def test_a_later_version_is_a_warning_and_its_metadata_is_left_alone(tmp_path, mount):
    root, model = tmp_path / "stores", volume(shape=(8, 16, 32))
    make_06(root / "ome", model[None], version="0.9.dev1")
    make_n5(root / "n5/a/b/s0", model)
    save(root / "n5/attributes.json", {"n5": "5.0.0"})
    make_precomputed(root / "pc", model)
    amend(root / "pc/info", lambda info: info.update({"@type": "neuroglancer_multiscale_volume_v2"}))
    make_wkw(root / "wk", model, category="segmentation", largestSegmentId=1)
    amend(root / "wk" / PROPERTIES, lambda properties: properties.update(version=2))
    before = snapshot(root)
    mounted = mount(root, "--rw")
    cases = {"ome/s0": "0.9.dev1", "n5/a/b/s0": "N5 5.0.0", "pc/s0": "volume_v2", "wk/color/1": "version 2"}
    for path, version in cases.items():
        assert version in info_of(mounted / path)["warning"]
        np.testing.assert_array_equal(read_volume(mounted / path).reshape(model.shape), model)
        assert version in slicefs("downsample", root / path.split("/")[0], status=1).stderr
    assert_refuses_writes(mounted / "wk/color/1")
    for store, layer in [("ome", ["--labels"]), ("wk", [])]:
        add = ["create", root / store, "--shape", "8,16,32", "--append", "--layer", "more", *layer]
        assert "does not know" in slicefs(*add, status=1).stderr
    assert snapshot(root) == before


def test_what_is_not_honoured_is_named(tmp_path, mount):
    root, model = tmp_path / "stores", volume()
    attributes = {
        "scale_factor": {"scale_factor": 0.01},
        "element_size_um": {"element_size_um": [2, 1, 1]},
        "_ARRAY_DIMENSIONS": {"_ARRAY_DIMENSIONS": ["y", "x"]},
        "offset": {"resolution": [1, 2, 3], "offset": [1]},
    }
    for name, document in attributes.items():
        save(make_zarr2(root / name, model) / ".zattrs", document)
    affine = {"type": "affine", "input": {"name": "own"}, "output": {"name": "other"}}
    make_06(root / "affine", model[None], coordinateTransformations=[affine])
    make_06(root / "flipped", model[None])
    (root / "flipped/zarr.json").write_text((root / "flipped/zarr.json").read_text().replace("1.25", "-1.25"))
    make_n5(root / "axes", model)
    amend(root / "axes/attributes.json", lambda document: document.update(axes=["x", "y"]))
    make_wkw(root / "moved", model, coordinateTransformations=[{"type": "affine"}])
    save(make_zarr2(root / "_Unsigned", volume("i2")) / ".zattrs", {"_Unsigned": "true"})
    save(make_zarr2(root / "layout/0", model).parent / ".zattrs", {"multiscales": {"layout": [{"asset": "0"}]}})
    make_06(root / "order", model[None])
    amend(root / "order/s0/zarr.json", lambda array: array.update(dimension_names=list("cxyz")))
    make_06(root / "stain", model[None])
    (root / "stain/zarr.json").write_text((root / "stain/zarr.json").read_text().replace('"c"', '"stain"'))
    systems = [{"type": "scale", "scale": [2, 2, 2], "output": {"name": name}} for name in ["global", "aligned"]]
    multiscale = {"axes": SPACE, "datasets": [{"path": "0"}], "coordinateTransformations": systems}
    save(make_zarr2(root / "spatialdata/0", model).parent / ".zattrs", {"multiscales": [multiscale]})
    warnings = {name: name for name in [*attributes, "axes", "_Unsigned"]}
    warnings |= {"layout/0": "not OME's", "order/s0": "c,x,y,z", "stain/s0": "'stain'", "spatialdata/0": "'global'"}
    warnings |= {"affine/s0": "affine", "flipped/s0": "-1.25", "moved/color/1": "coordinateTransformations"}

    make_zarr3(root / "setting", model)
    amend(root / "setting/zarr.json", lambda array: array["codecs"][0]["configuration"].update(order="F"))
    make_zarr3(root / "grid", model)
    amend(root / "grid/zarr.json", lambda array: array["chunk_grid"]["configuration"].update(origin=[1, 1, 1]))
    patch(make_wkw(root / "wkw2", model) / "header.wkw", 3, b"\2")
    make_precomputed(root / "redirect", model)
    amend(root / "redirect/info", lambda info: info.update(redirect="gs://bucket/moved"))
    errors = {"setting": "'order'", "grid": "'origin'", "wkw2/color/1": "version 2", "redirect": "gs://bucket/moved"}

    for shard in chunk_files(make_precomputed(root / "split", model, sharding=sharding())):
        shard.rename(shard.with_suffix(".index"))
    mounted = mount(root)
    for path, cause in warnings.items():
        assert cause in info_of(mounted / path)["warning"], path
    for path, cause in errors.items():
        assert cause in info_of(mounted / path)["error"], path
    assert_eio(mounted / "split/s0/z0000.raw")
    assert "two files" in mounted.status()["errors"][0]


def test_tensorstore_units_calibrate_a_plain_array(tmp_path, mount):
    store = make_zarr3(tmp_path / "a", volume())
    amend(store / "zarr.json", lambda array: array.update(attributes={"dimension_units": [None, "4.5 nm", "um"]}))
    assert info_of(mount(store).path)["voxel_size"] == [None, 4.5, 1]


def test_n5_from_fiji_has_its_axes_and_sizes_at_every_level(tmp_path, mount):
    root, model = tmp_path / "stores", volume(shape=(8, 2, 16, 32))
    imagej = {"pixelWidth": 0.5, "pixelHeight": 0.5, "pixelDepth": 0.5, "pixelUnit": "micron", "xOrigin": -4.0}
    make_n5(root / "imagej/s0", model, (4, 1, 8, 8), numChannels=2, numSlices=8, numFrames=1, **imagej)
    # Fiji lists an OME multiscale fastest axis first, and Python programs slowest first.
    for name, step in [("ome", -1), ("ome-python", 1)]:
        make_n5(root / name / "s0", model, (4, 1, 8, 8))
        transforms = [
            {"type": "scale", "scale": [0.5, 1, 0.5, 0.5][::step]},
            {"type": "translation", "translation": [0, 0, 0, 2][::step]},
        ]
        axes = [SPACE[0], CHANNEL, *SPACE[1:]][::step]
        multiscale = {
            "version": "0.4",
            "axes": axes,
            "datasets": [{"path": "s0", "coordinateTransformations": transforms}],
        }
        save(root / name / "attributes.json", {"multiscales": [multiscale]})
    slicefs("downsample", root, "--method", "max")
    mounted = mount(root)
    for name in ["imagej", "ome", "ome-python"]:
        fine, coarse = info_of(mounted / name / "s0"), info_of(mounted / name / "s1")
        assert fine["axes"] == coarse["axes"] == list("zcyx") and "warning" not in fine | coarse, name
        assert (fine["voxel_size"], fine["origin"][3]) == ([0.5, None, 0.5, 0.5], 2), name
        assert (coarse["voxel_size"], coarse["origin"][3]) == ([1, None, 1, 1], 2.25), name
        np.testing.assert_array_equal(read(root / name / "s1"), model.reshape(4, 2, 2, 8, 2, 16, 2).max((1, 4, 6)))


@pytest.mark.parametrize("channels_in_a_chunk", [1, 5])
def test_webknossos_layers_that_share_an_array_have_their_own_channels(tmp_path, mount, channels_in_a_chunk):
    store, model = tmp_path / "dataset", volume("u1", (5, 9, 8, 7))
    make_zarr3(store / "shared/1", model, chunks=(channels_in_a_chunk, 4, 8, 8))

    order = {"c": 0, "x": 1, "y": 2, "z": 3}

    def layer(name, first, **keys):
        mag = {"mag": [1, 1, 1], "path": "./shared/1", "channelIndex": first, "axisOrder": order}
        box = {"topLeft": [0, 0, 0], "width": 9, "height": 8, "depth": 7}
        return {"name": name, "category": "color", "boundingBox": box, "mags": [mag], **keys}

    layers = [layer("first", 0), layer("rgb", 1, elementClass="uint24"), layer("last", 4), layer("beyond", 5)]
    save(store / PROPERTIES, {"scale": [1, 1, 1], "dataLayers": layers})
    mounted = mount(store, "--rw")
    assert "channelIndex 5" in info_of(mounted / "beyond/1")["error"]
    for name, channels in {"first": model[:1], "rgb": model[1:4], "last": model[4:]}.items():
        np.testing.assert_array_equal(read_volume(mounted / name / "1"), channels.transpose(0, 3, 2, 1), name)
    for name, channels in {"first": model[:1], "last": model[4:]}.items():
        channels[:] = len(name)
        (mounted / name / "1/volume.raw").write_bytes(channels.tobytes())
    mounted.unmount()
    np.testing.assert_array_equal(read(store / "shared/1"), model)


def test_a_locked_scale_is_read_only_and_the_newer_of_two_chunk_files_counts(tmp_path, mount):
    root, model = tmp_path / "stores", volume(shape=(4, 8, 16))
    make_precomputed(root / "locked", model)
    amend(root / "locked/info", lambda info: info["scales"][0].update(locked=True))
    files = chunk_files(make_precomputed(root / "twice", model))
    for file, age in zip(files, [-100, 100], strict=True):
        copy = file.with_name(file.name + ".gz")
        copy.write_bytes(gzip.compress(bytes(file.stat().st_size)))
        os.utime(file, (1000, 1000))
        os.utime(copy, (1000 - age, 1000 - age))
    mounted = mount(root, "--rw")
    assert_refuses_writes(mounted / "locked/s0")
    model[:, :, :8] = 0
    np.testing.assert_array_equal(read_volume(mounted / "twice/s0"), model)
    model[1] = 9
    (mounted / "twice/s0/z0001.raw").write_bytes(model[1].tobytes())
    mounted.unmount()
    np.testing.assert_array_equal(read_volume(mount(root / "twice/s0").path), model)


def test_whole_numbers_may_be_written_as_decimals(tmp_path, mount):
    root, model = tmp_path / "stores", volume(shape=(8, 16, 32))
    datasets = [
        make_zarr2(root / "zarr", model),
        make_n5(root / "n5/s0", model),
        make_precomputed(root / "pc", model, offset=(0, -2, 4), sharding=sharding()),
        make_wkw(root / "wk", model, offset=(2, 4, 6)),
    ]
    for name in ["zarr/.zarray", "n5/s0/attributes.json", "pc/info", f"wk/{PROPERTIES}"]:
        save(root / name, json.loads((root / name).read_text(), parse_int=float))
    for name in ["n5", "pc", "wk"]:
        slicefs("downsample", root / name)
    mounted = mount(root)
    for dataset in datasets:
        np.testing.assert_array_equal(read_volume(mounted / dataset.relative_to(root)), model, str(dataset))
