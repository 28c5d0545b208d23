"""Bio-Formats and slide viewers read the OME-TIFF of a mount, at any size."""

import os
import struct
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.harness import random_volume, run, slicefs
from support.layouts import CHANNELS, pyramid
from support.programs import BIOFORMATS_JAR, drive
from support.stores import info_of, peak_memory
from support.views import assert_same, listed

NANOMETRES = {"z": 40.0, "y": 8.0, "x": 4.0}


def unrelated_levels(shapes, dtype):
    """Each has its own noise, so that a level cannot pass for another."""
    return [random_volume(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def levels_of(path):
    with tifffile.TiffFile(path) as tiff:
        return [level.asarray() for level in tiff.series[0].levels]


def assert_levels(path, expected):
    found = levels_of(path)
    assert [level.shape for level in found] == [level.shape for level in expected], path
    for level, wanted in zip(found, expected, strict=True):
        assert_same(level, wanted, path)


def test_bioformats_finds_axes_sizes_channels_levels_and_voxels(tmp_path, mount):
    stacks = {
        "z": ("zyx", "uint16", [(3, 300, 520), (3, 150, 260), (3, 75, 130)], (2100, 1000, 1030)),
        "tcz": ("tczyx", "uint16", [(2, 3, 4, 40, 60), (2, 3, 4, 20, 30)], (4, 3, 50, 2000, 2000)),
        "rgb": ("czyx", "uint8", [(3, 2, 270, 300), (3, 2, 135, 150)], (3, 4, 20_000, 20_000)),
    }
    jobs, expectations = [], []
    for kind, (axes, dtype, shapes, large) in stacks.items():
        for unit, symbol, steps in [
            ("nanometer", "nm", NANOMETRES),
            ("micrometer", "µm", {"z": 2, "y": 0.5, "x": 0.25}),
        ]:
            options = {"axes": axes, "steps": steps, "unit": unit, "channels": CHANNELS if kind == "tcz" else None}
            small = unrelated_levels(shapes, dtype)
            pyramid(tmp_path / f"stores/{kind}-{unit}", small, **options)
            half = (*large[:-2], large[-2] // 2, large[-1] // 2)
            arrays = pyramid(tmp_path / f"stores/{kind}-{unit}-large", [large, half], dtype=dtype, **options)
            assert arrays[0].nbytes > 2**32
            last_plane = (slice(None), -1) if kind == "rgb" else (-1,) * (len(axes) - 2)
            corners = unrelated_levels([(3, 16, 16) if kind == "rgb" else (16, 16)] * 2, dtype)
            for array, corner in zip(arrays, corners, strict=True):
                array[(*last_plane, slice(-16, None), slice(-16, None))] = corner

            folder = "0/rgb" if kind == "rgb" else "0"
            for store, file, level_shapes, voxels in [
                (f"{kind}-{unit}", "volume.ome.tif", shapes, small),
                (f"{kind}-{unit}-large", "volume.ome.tif", [large, half], corners),
                (f"{kind}-{unit}-large", "volume.tif", [large], corners[:1]),
            ]:
                job = {
                    "do": "read",
                    "path": tmp_path / "mnt0" / store / folder / file,
                    "out": tmp_path / f"{len(jobs)}.npz",
                }
                jobs.append(job | ({"side": 16, "last_plane_only": True} if "large" in store else {}))
                expectations.append((kind, [[steps[axis], symbol] for axis in "xyz"], level_shapes, voxels))
    mount(tmp_path / "stores")

    answers = drive("with_bioformats", jobs, BIOFORMATS_JAR)
    for job, answer, (kind, sizes, shapes, voxels) in zip(jobs, answers, expectations, strict=True):
        as_tczyxs = {"z": lambda s: [1, 1, *s, 1], "tcz": lambda s: [*s, 1], "rgb": lambda s: [1, 1, *s[1:], 3]}[kind]
        assert (answer["format"], answer["shapes"]) == ("OME-TIFF", list(map(as_tczyxs, shapes))), job
        assert answer["sizes"] == sizes, job
        assert answer["origin"] == [[at, sizes[0][1]] for at in (1.5, -4, 10)], job
        if kind == "tcz":
            assert answer["channels"] == [[name, color] for name, color, _ in CHANNELS], job
            assert answer["interval"] == [3, "s"], job
        for level, expected in zip(np.load(job["out"]).values(), voxels, strict=True):
            assert_same(np.squeeze(level), np.moveaxis(expected, 0, -1) if kind == "rgb" else expected, job)


def test_the_xml_is_valid_and_keeps_names_as_text(tmp_path, mount):
    awkward = [("</Channel>&#0;\x01\n'", "FFFFFF", (-1.5, 1e30)), *CHANNELS[1:]]
    pyramid(tmp_path / "stores/a", [random_volume((2, 3, 2, 20, 30), "float32")], "tczyx", channels=awkward)
    pyramid(tmp_path / "stores/b", [random_volume((3, 20, 30), "uint8")], "cyx", unit="angstrom")
    pyramid(tmp_path / "stores/c", [(5000, 1000, 1000)], dtype="int8", unit="furlong")
    mounted = mount(tmp_path / "stores")
    names = ["a/0/volume.ome.tif", "a/0/t0001_c0001_z0000.ome.tif", "b/0/rgb/volume.ome.tif", "c/0/volume.tif"]
    for number, name in enumerate(names):
        with tifffile.TiffFile(mounted / name) as tiff:
            (tmp_path / f"{number}.xml").write_text(tiff.ome_metadata)
    with zipfile.ZipFile(BIOFORMATS_JAR) as jar:
        (tmp_path / "xml.xsd").write_bytes(jar.read("released-schema/external/xml.xsd"))
        schema = jar.read("released-schema/2016-06/ome.xsd")
    (tmp_path / "ome.xsd").write_bytes(schema.replace(b"http://www.w3.org/2001/xml.xsd", b"xml.xsd"))
    run("xmllint", "--nonet", "--noout", "--schema", tmp_path / "ome.xsd", *tmp_path.glob("*.xml"))

    whole, one = (ElementTree.parse(tmp_path / f"{number}.xml") for number in range(2))
    assert [each.get("Name") for each in whole.iterfind(".//{*}Channel")] == [
        "</Channel>&#0;  '",
        *(c[0] for c in CHANNELS[1:]),
    ]
    assert [float(each.text) for each in whole.iterfind(".//{*}M")] == [end for c in awkward for end in c[2]]
    assert [each.get("Name") for each in one.iterfind(".//{*}Channel")] == [CHANNELS[1][0]]


def test_levels_follow_crops_and_views(tmp_path, mount):
    fine, half, quarter = unrelated_levels([(8, 301, 520), (4, 151, 260), (2, 75, 130)], "uint16")
    pyramid(tmp_path / "a.zarr", [fine, half, quarter])
    mounted = mount(tmp_path / "a.zarr")
    folder, z = mounted / "0", np.arange(8)
    assert_levels(folder / "volume.ome.tif", [fine, half[z // 2], quarter[z // 4]])
    assert_levels(mounted / "1/volume.ome.tif", [half, quarter[z[:4] // 2]])
    assert_levels(mounted / "2/volume.ome.tif", [quarter])
    assert listed(folder / "ome") == [f"z000{n}.ome.tif" for n in z]
    assert {entry.stat().st_size for entry in os.scandir(folder / "ome") if entry.name[0] == "z"} == {
        len((folder / "z0005.ome.tif").read_bytes())
    }
    for view, expected in {
        "ome/z0005": [fine[5], half[2], quarter[1]],
        "y_100..200+x_256../z0005": [fine[5, 100:200, 256:], half[2, 50:100, 128:], quarter[1, 25:50, 64:]],
        "x_..by-2+y_..40/z0000": [fine[0, :40, ::-2], half[0, :20, ::-2], quarter[0, :10, ::-2]],
        "xz/y0008": [fine[:, 8], half[:, 4], quarter[:, 2]],
        "y_..40+as_float32/z0000": [level.astype("float32") for level in (fine[0, :40], half[0, :20], quarter[0, :10])],
        "voxel_2umx1.5umx0.75um/z0000": [fine[0, 1:300:3, 1:519:3]],
    }.items():
        assert_levels(folder / f"{view}.ome.tif", expected)
    assert_same(tifffile.imread(folder / "tiles_1x300x300+pad/z0000_y0000_x0300.ome.tif")[:, :220], fine[0, :300, 300:])


def test_stale_levels_show_what_they_hold_until_they_are_refreshed(tmp_path, mount):
    old = np.full((1, 64, 64), 10, "uint8")
    pyramid(tmp_path / "a.zarr", [old, old[:, ::2, ::2]])
    mounted = mount(tmp_path / "a.zarr", "--rw")
    tifffile.imwrite(mounted / "0/z0000.ome.tif", old[0] + 10, tile=(16, 16), compression="zlib")
    mounted.unmount()
    mounted = mount(tmp_path / "a.zarr")
    assert info_of(mounted / "1")["stale"]
    assert_levels(mounted / "0/z0000.ome.tif", [old[0] + 10, old[0, ::2, ::2]])
    slicefs("downsample", tmp_path / "a.zarr")
    assert_same(levels_of(mount(tmp_path / "a.zarr") / "0/z0000.ome.tif")[1], old[0, ::2, ::2] + 10)


def by_openslide(path, left, top, out):
    run("openslide-write-png", path, left, top, 0, 512, 512, out.with_suffix(".png"))
    return np.asarray(Image.open(out.with_suffix(".png")).convert("RGB"))


def by_vips(path, left, top, out):
    run("vips", "crop", path, out, left, top, 512, 512)
    return tifffile.imread(out)


def by_gdal(path, left, top, out):
    run("gdal_translate", "-q", "-srcwin", left, top, 512, 512, path, out)
    return tifffile.imread(out)


@pytest.mark.parametrize("read, is_rgb", [(by_openslide, True), (by_vips, False), (by_gdal, False)])
def test_a_region_of_a_huge_slice_costs_few_chunks(tmp_path, mount, read, is_rgb):
    samples = (3,) if is_rgb else ()
    (array,) = pyramid(
        tmp_path / "a.zarr",
        [(*samples, 60_000, 60_000)],
        "cyx"[not is_rgb :],
        chunks=(*samples, 256, 256),
        dtype="uint8",
    )
    # Only stored chunks are decoded, so those all around the region are stored too.
    array[..., 29_440:31_488, 38_912:43_008] = random_volume((*samples, 2048, 4096), "uint8") // 64
    mounted = mount(tmp_path / "a.zarr")
    region = read(mounted / ("0/rgb" if is_rgb else "0") / "slice.ome.tif", 40_000, 30_100, tmp_path / "region.tif")
    expected = array[..., 30_100:30_612, 40_000:40_512]
    assert_same(region, np.moveaxis(expected, 0, -1) if is_rgb else expected)
    assert 9 <= mounted.status()["chunks_decoded"] <= 16


def test_any_tile_of_100_teravoxels_costs_its_own_chunks(tmp_path, mount):
    shapes = [(10_000 >> level, 100_000 >> level, 100_000 >> level) for level in range(3)]
    arrays = pyramid(tmp_path / "a.zarr", shapes, chunks=(1, 256, 256), dtype="uint8")
    for array in arrays:
        array[-2:, -512:, -512:] = random_volume((2, 512, 512), "uint8", array.shape[0])
    mounted = mount(tmp_path / "a.zarr")
    idle = peak_memory(mounted)
    with open(mounted / "0/volume.ome.tif", "rb", buffering=0) as file:

        def numbers(form, offset):
            return struct.unpack(form, os.pread(file.fileno(), struct.calcsize(form), offset))

        def directory(offset):
            (count,) = numbers("<Q", offset)
            fields = [numbers("<HHQQ", offset + 8 + 20 * field) for field in range(count)]
            return {tag: (length, value) for tag, _, length, value in fields}, *numbers("<Q", offset + 8 + 20 * count)

        (first,) = numbers("<Q", 8)
        last, following = directory(first + 9_999 * (directory(first)[1] - first))
        assert following == 0
        pages = [last, *(directory(offset)[0] for offset in numbers("<2Q", last[330][1]))]
        assert mounted.status()["chunks_decoded"] == 0
        for page, array in zip(pages, arrays, strict=True):
            (count, table), edge = page[324], array.shape[-1] % 256
            (offset,) = numbers("<Q", table + 8 * (count - 1))
            tile = np.frombuffer(os.pread(file.fileno(), 256 * 256, offset), "uint8").reshape(256, 256)
            assert_same(tile[:edge, :edge], array[-1, -edge:, -edge:])
    assert mounted.status()["chunks_decoded"] == 3
    # The tables of tiles alone would take 12 GB.
    assert peak_memory(mounted) - idle < 64 << 20
