"""`slicefs import` from stores and container files, read back by each format's own library."""

import json
import shutil
from collections import Counter

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from support.file_server import serve_files
from support.harness import BINARY, random_volume, read_volume, run, slicefs
from support.hdf5 import info_of, write_big_data_viewer, write_imaris
from support.ingest import (
    FORMATS,
    VOLUME,
    assert_same,
    files_of,
    multiscale,
    placement,
    read_levels,
    reduced,
    refused,
    small_objects,
    validate_ome,
    write_sections,
)

CHANNELS = [
    {"Name": "DAPI", "Color": "0 0 1", "ColorRange": "10 900"},
    {"Name": "α-tubulin", "Color": "0 1 0", "ColorRange": "0 50"},
]


def write_zarr(path, values, chunks, **options):
    zarr.create_array(path, data=values, chunks=chunks, config={"write_empty_chunks": True}, **options)
    return path


def info(source):
    return json.loads(slicefs("cat", source, ".info.json").stdout)


def chunk_requests(server):
    return Counter(path for path in server.paths if "/c/" in path)


def test_imaris_becomes_a_calibrated_pyramid_with_its_channels(tmp_path, dest):
    finest = random_volume((2, 2, 5, 10, 20), "u2")
    write_imaris(tmp_path / "brain.ims", [finest, finest[..., ::2, ::2]], CHANNELS)
    assert slicefs("import", tmp_path / "brain.ims", dest, "--chunks", 8).stderr == ""
    levels = read_levels(dest)
    assert_same(levels[0], finest)
    assert_same(levels[1], reduced(finest, (1, 1, 1, 1, 2), "mean"))
    assert placement(dest) == ([1, 1, 4, 3, 2], [0, 0, 12, 1.5, 1])
    assert [axis.get("unit") for axis in multiscale(dest)["axes"]] == [None, None, *["micrometer"] * 3]
    assert info(dest / "0")["channels"] == info(tmp_path / "brain.ims/0")["channels"]
    assert [channel["name"] for channel in info(dest / "1")["channels"]] == ["DAPI", "α-tubulin"]
    assert not (dest / ".slicefs/import").exists()
    validate_ome(dest)

    slicefs("import", tmp_path / "brain.ims/1", dest, "--chunks", 4, "--channel", 1, "--overwrite")
    [only] = read_levels(dest)
    assert_same(only, finest[:, 1, :, ::2, ::2])
    assert info(dest / "0")["channels"] == [{"name": "α-tubulin", "color": "00FF00", "range": [0, 50]}]
    assert "channel 2" in refused(tmp_path / "brain.ims", dest, "--channel", 2, "--overwrite")


def test_an_import_that_stopped_among_the_coarser_levels_goes_on(tmp_path, dest):
    finest = random_volume((1, 1, 5, 10, 20), "u2")
    write_imaris(tmp_path / "brain.ims", [finest, finest[..., ::2, ::2]])
    arguments = ["import", tmp_path / "brain.ims", dest, "--chunks", 8]
    slicefs(*arguments, "--part", "1/1")
    assert len(read_levels(dest)) == 1
    record = dest / ".slicefs/import/record.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"lacks_levels": True}))
    assert "built" in slicefs(*arguments).stdout
    assert len(read_levels(dest)) > 1 and not record.exists()


@pytest.mark.parametrize("format", FORMATS)
def test_to_and_from_every_format(tmp_path, dest, format):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("data", data=VOLUME, chunks=(3, 5, 7), compression="gzip")
        file["data"].attrs["element_size_um"] = [0.04, 0.008, 0.004]
        file["angles"], file["title"] = np.arange(11), "a scan"
    slicefs("import", tmp_path / "scan.h5", dest, *small_objects(format), "--view", "y_2..+x_5..")
    assert_same(read_levels(dest)[0], VOLUME[:, 2:, 5:])
    slicefs("import", dest, tmp_path / "back", "--chunks", "1,11,14")
    assert_same(read_levels(tmp_path / "back")[0], VOLUME[:, 2:, 5:])
    if format != "hub":
        back = info(tmp_path / "back/0")
        nanometres = {"nanometer": 1, "micrometer": 1000}[back["unit"][0]]
        assert np.multiply(back["voxel_size"], nanometres) == pytest.approx([40, 8, 4])
        assert np.divide(back["origin"], back["voxel_size"]) == pytest.approx([0, 2, 5], abs=0.51)


def test_a_view_imports_as_its_volume_reads(tmp_path, dest, mount):
    values = random_volume((9, 14, 17, 3), "uint16")
    source = write_zarr(tmp_path / "in.zarr", values, (4, 5, 6, 2), dimension_names=list("zyxc"))
    mounted = mount(source)
    for terms in [
        "tif",
        "z_3..+y_1..12by3+x_..by-2",
        "x_..by7+c_2",
        "xz+y_..by-1",
        "z_4+rgb",
        "range_100..40000+as_uint8",
        "[2:7,None,0,::-1]",
        "spacing_2nm+voxel_3nm",
        "spacing_4nmx2nmx2nm+as_float32+voxel_1.5nm+linear",
    ]:
        slicefs("import", source, dest, "--view", terms, "--chunks", 4, "--overwrite")
        shown, stored = info_of(mounted / terms), info(dest / "0")
        order = [shown["axes"].index(name) for name in stored["stored_axes"]]
        assert_same(read_levels(dest)[0], read_volume(mounted / terms).transpose(order))
    assert (stored["voxel_size"][-1], stored["origin"][-1]) == (1.5, shown["origin"][-1])
    assert "no axis t" in refused(source, dest, "--view", "t_0", "--overwrite")
    assert "leave ids out" in refused(source, dest, "--view", "ids", "--overwrite")
    refused(source, dest, "--view", "z_1..2..3", status=2)
    assert "--view" in refused(write_sections(tmp_path / "tiffs", VOLUME), dest, "--view", "z_1", status=2)


def test_a_reversed_axis_keeps_its_extent(tmp_path, dest):
    source = write_zarr(tmp_path / "in.zarr", VOLUME, (4, 4, 4))
    slicefs("import", source, dest, "--view", "spacing_2nm+x_10..2by-1")
    assert placement(dest) == ([2, 2, 2], [0, 0, 6])


def test_the_options_for_images_apply(tmp_path, dest):
    source = write_zarr(tmp_path / "in.zarr", VOLUME, (3, 5, 7))
    slicefs("import", source, dest, "--target-mag", "4-2-2", "--method", "max", "--dtype", "int32", "--chunks", 2)
    assert_same(read_levels(dest)[0], reduced(VOLUME, (2, 2, 4), "max").astype("int32"))
    slicefs("import", source, dest, "--start-z", 2, "--chunks", 4, "--fill", 9, "--overwrite")
    slicefs("import", source, dest, "--append", "--view", "y_..6+x_..8", "--pad", "--cache-size", "4K")
    padded = np.pad(VOLUME[:, :6, :8], [(0, 0), (0, 7), (0, 11)], constant_values=9)
    assert_same(read_levels(dest)[0], np.concatenate([np.full((2, 13, 19), 9, "u2"), VOLUME, padded]))
    message = refused(source, dest, "--dtype", "uint8", "--overwrite")
    assert "in.zarr" in message and "cannot hold" in message


def test_labels_stay_labels(tmp_path, dest):
    slicefs("import", write_sections(tmp_path / "in", VOLUME), tmp_path / "ids.zarr", "--labels")
    slicefs("import", tmp_path / "ids.zarr", dest, *small_objects("wkw"))
    [layer] = json.loads((dest / "datasource-properties.json").read_text())["dataLayers"]
    assert (layer["category"], layer["largestSegmentId"]) == ("segmentation", VOLUME.max())


@pytest.mark.parametrize(
    ("chunks", "flags"),
    [
        ((1, 96, 96), ["--chunks", 16]),
        ((16, 16, 16), ["--chunks", "1,96,96"]),
        ((40, 96, 1), ["--chunks", "8,8,96"]),
        ((7, 25, 30), ["--chunks", 8, "--shards", 16]),
        ((16, 16, 16), ["--chunks", 16, "--view", "z_3..+y_5..+x_..by-1"]),
        ((5, 32, 32), ["--chunks", 16, "--view", "x_..by3+as_float32"]),
    ],
)
def test_each_chunk_is_fetched_once_even_when_pieces_spill(tmp_path, dest, chunks, flags):
    """Nothing is kept that was not decoded, so the server's count is that of the decoder."""
    values = random_volume((40, 96, 96), "uint16")
    source = write_zarr(tmp_path / "in.zarr", values, chunks)
    with serve_files(tmp_path) as server:
        slicefs("import", f"{server.url}/in.zarr", dest, *flags, "--cache-size", "256K")
    requests = chunk_requests(server)
    assert set(requests.values()) == {1} and len(requests) == len(files_of(source)) - 1
    expected = slicefs("cat", source, f"{flags[-1] if '--view' in flags else 'raw'}/volume.raw", text=False)
    assert read_levels(dest)[0].tobytes() == expected.stdout


def test_planes_become_cubes_within_the_cache(tmp_path):
    def peak(name, shape):
        source = zarr.create_array(tmp_path / name, shape=shape, chunks=(1, *shape[1:]), dtype="uint8")
        source[0] = 7
        for z in range(1, shape[0]):
            shutil.copytree(tmp_path / name / "c/0", tmp_path / name / f"c/{z}")
        flags = ["--chunks", "128,256,256", "--cache-size", "64M"]
        done = run("/usr/bin/time", "-f", "%M", BINARY, "import", tmp_path / name, tmp_path / f"{name}.out", *flags)
        assert zarr.open_group(tmp_path / f"{name}.out")["0"][-1, -1, -1] == 7
        return int(done.stderr.split()[-1]) << 10

    assert peak("large", (128, 1024, 2048)) < peak("small", (2, 8, 8)) + (64 << 20)


def test_absent_chunks_stay_absent_and_the_fill_value_is_kept(tmp_path, dest):
    source = zarr.create_array(
        tmp_path / "in.zarr", shape=(8, 512, 512), chunks=(1, 256, 256), dtype="f4", fill_value=np.nan
    )
    source[5, 300:, :3] = 2
    slicefs("import", tmp_path / "in.zarr", dest, "--chunks", "1,256,256")
    assert_same(read_levels(dest)[0], source[...])
    assert list(files_of(dest / "0/c")) == ["5/1/0"]
    slicefs("import", tmp_path / "in.zarr", dest, "--format", "n5", "--codec", "zstd", "--overwrite")
    assert_same(read_levels(dest)[0], source[...])


def test_a_failed_import_resumes_and_redoes_what_has_changed(tmp_path, dest):
    values = VOLUME.copy()
    source = write_zarr(tmp_path / "in.zarr", values, (2, 13, 19))
    damaged, arguments = source / "c/5/0/0", [source, dest, "--chunks", "2,8,8"]
    intact = damaged.read_bytes()
    damaged.write_bytes(intact[:-9])
    assert "c/5/0/0" in refused(*arguments)
    assert "unfinished" in refused(*arguments, "--view", "z_1..")
    damaged.write_bytes(intact)
    values[0], values[2:4] = 7, 0
    zarr.open_array(source)[0] = 7
    (source / "c/1/0/0").unlink()
    assert "resumed after 3 of 6" in slicefs("import", *arguments).stdout
    assert_same(read_levels(dest)[0], values)


def test_parts_share_the_chunks_and_notice_a_change(tmp_path, dest):
    source = write_zarr(tmp_path / "in.zarr", VOLUME, (2, 7, 7))
    with serve_files(tmp_path) as server:

        def part(number):
            return slicefs("import", f"{server.url}/in.zarr", dest, "--chunks", 4, "--part", f"{number}/3").stdout

        assert "2 of 3 slabs left" in part(3)
        assert "1 of 3 slabs left" in part(1)
        zarr.open_array(source)[0, 0, 0] = VOLUME[0, 0, 0] // 2
        assert "1 of 3 slabs left" in part(2)
        assert set(chunk_requests(server).values()) == {1}
        assert "imported" in part(1)
        assert "already finished" in part(2)
    assert_same(read_levels(dest)[0], zarr.open_array(source)[...])


def test_a_source_is_never_overwritten(tmp_path, dest):
    slicefs("import", write_sections(tmp_path / "in", VOLUME), dest)
    with h5py.File(dest / "part.h5", "w") as file:
        file["data"] = VOLUME
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["data"] = h5py.ExternalLink("out/part.h5", "data")
    (tmp_path / "link").symlink_to(dest)
    before = files_of(dest)
    for source in [dest, dest / "0", tmp_path / "link", dest / "part.h5", tmp_path / "master.h5"]:
        assert "lies in DEST" in refused(source, dest, "--overwrite")
    assert files_of(dest) == before


def test_edits_are_flattened_but_not_onto_their_own_source(tmp_path, dest, mount):
    store, edits, expected = tmp_path / "em.zarr", tmp_path / "edits", VOLUME.copy()
    slicefs("import", write_sections(tmp_path / "in", VOLUME), store, "--chunks", 8)
    slicefs("downsample", store)
    mounted = mount(store, "--edits", edits)
    expected[3, 2:9] = 0
    (mounted / "0/z0003.raw").write_bytes(expected[3].tobytes())
    mounted.unmount()
    assert "lies in DEST" in refused(edits, store, "--overwrite")
    slicefs("import", edits, dest, "--chunks", 8)
    assert_same(read_levels(dest)[0], expected)
    assert_same(read_levels(dest)[1], reduced(expected, (2, 2, 2), "mean"))
    assert_same(read_levels(store)[0], VOLUME)


def test_which_dataset_a_source_stands_for(tmp_path, dest):
    def imported(source):
        done = slicefs("import", source, dest, "--overwrite")
        return read_levels(dest)[0], done.stderr

    store = tmp_path / "em.zarr"
    slicefs("import", write_sections(tmp_path / "in", VOLUME), store)
    slicefs("create", store, "--like", store, "--append", "--layer", "cells", "--labels")
    tifffile.imwrite(store / "preview.tif", VOLUME[0])
    voxels, warning = imported(store)
    assert_same(voxels, VOLUME)
    assert "'labels'" in warning
    assert_same(imported(write_big_data_viewer(tmp_path / "embryo", {0: VOLUME}, "0"))[0], VOLUME)
    tifffile.imwrite(tmp_path / "stack.tif", VOLUME)
    assert_same(imported(tmp_path / "stack.tif/0")[0], VOLUME)

    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["exchange/data"], file["exchange/data_dark"] = VOLUME, VOLUME[:2]
        file["empty"] = np.zeros((0, 4))
    assert "exchange/data_dark" in refused(tmp_path / "scan.h5", dest, "--overwrite")
    assert "no voxels" in refused(tmp_path / "scan.h5/empty", dest, "--append")
    assert_same(imported(tmp_path / "scan.h5/exchange/data")[0], VOLUME)
    assert "nothing.zarr" in refused(tmp_path / "nothing.zarr", dest, "--overwrite")


def test_a_pyramid_in_one_tiff_stays_a_pyramid(tmp_path, dest):
    plane = random_volume((48, 64), "uint8")
    with tifffile.TiffWriter(tmp_path / "slide.ome.tif") as file:
        file.write(plane, tile=(16, 16), subifds=1)
        file.write(plane[::2, ::2], tile=(16, 16), subfiletype=1)
    slicefs("import", tmp_path / "slide.ome.tif", dest, "--chunks", 32)
    finest, coarser = read_levels(dest)
    assert_same(finest, plane)
    assert_same(coarser, reduced(plane, (2, 2), "mean"))
