"""TIFF files, mounted in place and imported, against tifffile, Pillow and vips."""

import errno
import os
import random
import struct
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.file_server import serve_files
from support.harness import random_volume, run, slicefs, wait_until
from support.hdf5 import assert_unreadable, info_of
from support.image_files import look_at
from support.ingest import assert_same


def smooth(shape):
    """Colours that a lossy codec keeps well."""
    y, x = np.indices(shape)
    return np.stack([40 + y // 2, 200 - x // 2, 90 + (x + y) // 8], axis=-1).astype("uint8")


def write_random_tiff(path, rng):
    """Returns the axes of the array that tifffile reads from it."""
    dtype = rng.choice(["uint8", "uint16", "int16", "uint32", "int64", "float16", "float32", "float64", "complex64"])
    pages = rng.choice(["", "Z", "CZ", "ZC", "TZ", "TCZ", "ZTC"])
    plane = rng.choice(["YX", "YX"] if "C" in pages else ["YX", "YXS", "SYX"])
    shape = [rng.randint(2, 70) if axis in "YX" else rng.randint(2, 4) for axis in pages + plane]
    options = {"byteorder": rng.choice("<>"), "bigtiff": rng.random() < 0.3, "photometric": "minisblack"}
    if "S" in plane:
        options["planarconfig"] = "contig" if plane == "YXS" else "separate"
    if rng.random() < 0.5:
        options["tile"] = (rng.choice([16, 32]), rng.choice([16, 48]))
    elif rng.random() < 0.7:
        options["rowsperstrip"] = rng.randint(1, 20)
    options["compression"] = rng.choice([None, None, "lzw", "zlib", "zstd", "lzma", "packbits"])
    if options["compression"] in ("lzw", "zlib", "zstd") and dtype not in ("complex64", "int64"):
        options["predictor"] = rng.random() < 0.5
    options["ome"] = dtype in ("uint8", "uint16", "float32") and rng.random() < 0.5
    voxels = random_volume(shape, dtype, rng.randrange(1000))
    tifffile.imwrite(path, voxels, metadata={"axes": pages + plane}, **options)
    return (pages + plane).lower().replace("s", "c")


def test_random_files_read_as_tifffile_reads_them(shelf):
    for seed in range(60):
        name = f"random{seed}.tif"
        axes = write_random_tiff(shelf / name, random.Random(seed))
        ways = ("mounted", "imported") if seed % 3 == 0 else ("mounted",)
        shelf.check(name, tifffile.imread(shelf / name), axes, ways=ways)


def test_large_strips_packed_bits_and_pages_with_a_depth(shelf):
    wide = random_volume((2, 700, 300), "uint16")
    with tifffile.TiffWriter(shelf / "wide.tif", byteorder=">") as file:
        file.write(wide[0], metadata=None)
        file.write(wide[1], metadata=None, rowsperstrip=7)
    assert shelf.check("wide.tif", wide, "zyx").voxels.shape == wide.shape
    tifffile.imwrite(shelf / "packed.tif", wide[:, :20, :21] >> 4, bitspersample=12)
    shelf.check("packed.tif", wide[:, :20, :21] >> 4, "zyx")
    deep = random_volume((2, 3, 21, 20, 35), "uint8")
    options = {"volumetric": True, "photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}
    tifffile.imwrite(shelf / "deep.tif", deep, tile=(16, 16, 16), **options)
    shelf.check("deep.tif", deep, "tczyx")


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt"])
def test_fax_compression(shelf, compression):
    mask = random_volume((45, 70), "bool")
    mask[10:30, 5:] = True
    Image.fromarray(mask).save(shelf / "mask.tif", compression=compression, strip_size=180)
    shelf.check("mask.tif", mask, "yx")
    Image.fromarray(mask).save(shelf / "in2d.tif", compression="group3", tiffinfo={292: 5})
    shelf.check("in2d.tif", mask, "yx")


def test_jpeg_2000_is_exact_where_it_is_lossless(shelf):
    cases = [("uint16", (2, 40, 50), "zyx"), ("int16", (40, 50), "yx"), ("uint8", (40, 50, 3), "yxc")]
    for number, (dtype, shape, axes) in enumerate(cases):
        voxels, name = random_volume(shape, dtype), f"{number}.tif"
        tile = None if number == 1 else (32, 32)
        tifffile.imwrite(shelf / name, voxels, compression="jpeg2000", tile=tile, rowsperstrip=16)
        shelf.check(name, voxels, axes)


def test_lossy_colour(shelf):
    colour = smooth((100, 140))
    tifffile.imwrite(shelf / "ycbcr.tif", colour, compression="jpeg", tile=(64, 64))
    tifffile.imwrite(shelf / "rgb.tif", colour, compression="jpeg", compressionargs={"outcolorspace": "rgb"})
    tifffile.imwrite(shelf / "wavelets.tif", colour, compression=33005, compressionargs={"level": 50}, tile=(64, 64))
    Image.fromarray(colour).save(shelf / "tables.tif", compression="jpeg", strip_size=16 * 420)
    # As in Aperio's slides: red, green and blue, in a stream that does not say so.
    tile = imagecodecs.jpeg8_encode(colour[:64, :64], colorspace="ycbcr", outcolorspace="ycbcr", subsampling="444")
    tile = tile[:2] + tile[4 + int.from_bytes(tile[4:6], "big") :]
    options = {"shape": (64, 64, 3), "dtype": "uint8", "tile": (64, 64), "compressionargs": {"outcolorspace": "rgb"}}
    tifffile.imwrite(shelf / "aperio.tif", iter([tile]), compression="jpeg", photometric="rgb", **options)
    for name in ["ycbcr.tif", "rgb.tif", "wavelets.tif", "tables.tif", "aperio.tif"]:
        expected = tifffile.imread(shelf / name)
        np.testing.assert_allclose(expected, colour[: len(expected), : expected.shape[1]].astype(int), atol=20)
        for seen in (shelf.mounted(name), shelf.imported(name)):
            np.testing.assert_allclose(seen.along("yxc").astype(int), expected, atol=3, err_msg=name)


def test_a_slide_shows_its_levels_and_no_previews(shelf):
    colour = random_volume((130, 203, 3), "uint8")
    with tifffile.TiffWriter(shelf / "slide.svs") as file:
        file.write(colour, tile=(64, 64), description="Aperio Image Library|AppMag = 20|MPP = 0.499", metadata=None)
        file.write(colour[::8, ::8], metadata=None)
        file.write(colour[::4, ::4], tile=(32, 32), metadata=None)
        file.write(colour[::16, ::16], tile=(16, 16), metadata=None)
        file.write(colour[:30, :30], subfiletype=1, metadata=None)
    assert sorted(os.listdir(shelf.mount / "slide.svs")) == ["0", "1", "2"]
    assert "slide.svs" not in os.listdir(shelf.mount.path)
    shelf.check("slide.svs", colour, "yxc")
    for level, factor in [("1", 4), ("2", 16)]:
        seen = shelf.mounted("slide.svs", level)
        assert_same(seen.along("yxc"), colour[::factor, ::factor])
        assert seen.scale("x")[0] == pytest.approx(0.499 * factor)
        assert seen.info["origin"][-1] == pytest.approx(0.499 * (factor - 1) / 2)


@pytest.mark.parametrize("options", ["", ",subifd"])
def test_pyramids_by_vips(shelf, tmp_path, options):
    tifffile.imwrite(tmp_path / "flat.tif", smooth((150, 210)))
    flags = f"[tile,tile-width=32,tile-height=32,pyramid,compression=deflate{options}]"
    run("vips", "copy", tmp_path / "flat.tif", f"{shelf / 'pyramid.tif'}{flags}")
    with tifffile.TiffFile(shelf / "pyramid.tif") as file:
        pages = [*file.pages, *(file.pages[0].pages or [])]
        assert len(os.listdir(shelf.mount / "pyramid.tif")) == len(pages) > 2
        for level, page in enumerate(pages):
            assert_same(shelf.mounted("pyramid.tif", str(level)).along("yxc"), page.asarray())


@pytest.mark.parametrize("ome", [False, True])
def test_several_images(shelf, ome):
    images = [random_volume((2, 20, 30), "uint16"), random_volume((5, 9, 7), "uint8")]
    with tifffile.TiffWriter(shelf / "two.tif", ome=ome) as file:
        for image in images:
            file.write(image, photometric="minisblack", metadata={"axes": "ZYX"})
    assert sorted(os.listdir(shelf.mount / "two.tif")) == ["s00", "s01"]
    for number, image in enumerate(images):
        assert_same(shelf.mounted("two.tif", f"s0{number}/0").voxels, image)
    message = shelf.refused("two.tif")
    assert "2 separate images" in message and "/s01" in message


def test_channels_by_imagej_and_ome(shelf):
    voxels, ramp = random_volume((3, 2, 8, 9), "uint16"), np.arange(256, dtype="uint8")
    tables = [np.stack([ramp, 0 * ramp, ramp]), np.stack([0 * ramp, ramp, 0 * ramp])]
    extras = {"axes": "ZCYX", "LUTs": tables, "Ranges": (10, 900, 0, 70.5), "Labels": ["DAPI", "µ-GFP"] * 3}
    channel = {"Name": ["DAPI", "µ-GFP"], "Color": [-16711681, 16711935]}
    expected = [("DAPI", "FF00FF"), ("µ-GFP", "00FF00")]
    for order in "<>":
        tifffile.imwrite(shelf / f"{order}.tif", voxels, imagej=True, byteorder=order, metadata=extras)
    tifffile.imwrite(shelf / "a.ome.tif", voxels, metadata={"axes": "ZCYX", "Channel": channel})
    for name in ["a.ome.tif", "<.tif", ">.tif"]:
        channels = shelf.check(name, voxels, "zcyx").info["channels"]
        assert [(each["name"], each["color"].lstrip("#").upper()) for each in channels] == expected
    assert [each["range"] for each in channels] == [[10, 900], [0, 70.5]]
    [picked] = shelf.imported("<.tif", "--channel", 1).info["channels"]
    assert picked["name"] == "µ-GFP"
    # What slicefs itself writes comes back too.
    for name in ["volume.tif", "volume.ome.tif"]:
        (shelf / name).write_bytes((shelf.mount / "<.tif/0" / name).read_bytes())
        assert shelf.check(name, voxels, "zcyx").info["channels"] == channels


def write_set(folder, voxels, companion=False):
    """An OME-TIFF set of t,z,y,x with a file for each time point."""
    folder.mkdir()
    times, sections, rows, columns = voxels.shape
    data = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="{sections}"><UUID FileName="t{t}.ome.tif">urn:uuid:{t}</UUID>'
        "</TiffData>"
        for t in range(times)
    )
    sizes = f'SizeX="{columns}" SizeY="{rows}" SizeZ="{sections}" SizeC="1" SizeT="{times}"'
    image = f'<Image><Pixels DimensionOrder="XYZCT" Type="uint16" {sizes}>{data}</Pixels></Image>'
    document = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">{}</OME>'.format
    if companion:
        (folder / "set.companion.ome").write_text(document("all", image))
        image = '<BinaryOnly MetadataFile="set.companion.ome" UUID="urn:uuid:all"/>'
    for t, stack in enumerate(voxels):
        tifffile.imwrite(folder / f"t{t}.ome.tif", stack, description=document(t, image), metadata=None)


@pytest.mark.parametrize("companion", [False, True])
def test_a_set_is_read_from_any_of_its_files(shelf, mount, companion):
    voxels = random_volume((3, 2, 8, 9), "uint16")
    write_set(shelf / "set", voxels, companion)
    shelf.check("set/t1.ome.tif", voxels, "tzyx")
    shelf.check("set", voxels, "tzyx", ways=["imported"])
    with serve_files(shelf.folder) as server:
        remote = mount(f"{server.url}/set/t0.ome.tif")
        assert_same(look_at(remote / "0").voxels, voxels)


def test_a_missing_file_of_a_set_spoils_only_its_own_planes(shelf):
    voxels = random_volume((3, 2, 8, 9), "uint16")
    write_set(shelf / "set", voxels)
    (shelf / "set/t0.ome.tif").unlink()
    level = shelf.mount / "set/t1.ome.tif/0"
    assert (level / "t_2/volume.raw").read_bytes() == voxels[2].tobytes()
    assert_unreadable(level / "t_0/volume.raw")
    shelf.check("set/t1.ome.tif", voxels[1], "zyx", "'t0.ome.tif', which is missing", ways=["imported"])


@pytest.mark.parametrize("replaced", ["t0.ome.tif", "t1.ome.tif"])
def test_a_replaced_file_is_stale(tmp_path, mount, replaced):
    old, new = (random_volume((2, 2, 300, 300), "uint16", seed) for seed in (0, 1))
    write_set(tmp_path / "old", old)
    write_set(tmp_path / "new", new)
    mounted = mount(tmp_path / "old/t0.ome.tif", "--refresh", "1s")
    t = int(replaced[1])
    path = mounted / f"0/t_{t}/volume.raw"
    with open(path, "rb", buffering=0) as file:
        os.replace(tmp_path / "new" / replaced, tmp_path / "old" / replaced)

        def shows_the_new_file():
            try:
                return path.read_bytes() == new[t].tobytes()
            except OSError as error:
                assert error.errno == errno.ESTALE
                return False

        wait_until(shows_the_new_file, 120)

        def is_stale():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            try:
                os.pread(file.fileno(), 4096, 0)
            except OSError as error:
                return error.errno == errno.ESTALE
            return False

        wait_until(is_stale, 120)


def test_a_changed_companion_file_is_noticed(tmp_path, mount):
    write_set(tmp_path / "set", random_volume((3, 2, 8, 9), "uint16"), companion=True)
    mounted = mount(tmp_path / "set/t0.ome.tif", "--refresh", "1s")
    assert b"GFP" not in (mounted / "0/.info.json").read_bytes()
    companion = tmp_path / "set/set.companion.ome"
    (tmp_path / "new").write_text(companion.read_text().replace("<TiffData", '<Channel Name="GFP"/><TiffData', 1))
    os.replace(tmp_path / "new", companion)

    def names_the_channel():
        with suppress(OSError):
            return b"GFP" in (mounted / "0/.info.json").read_bytes()

    wait_until(names_the_channel, 120)


def test_opening_reads_few_directories_and_a_crop_few_tiles(tmp_path):
    def fetched(name, path):
        with serve_files(tmp_path) as server:
            return slicefs("cat", f"{server.url}/{name}/0", path, text=False).stdout, server.bytes_sent()

    stack = random_volume((400, 128, 128), "uint16")
    tifffile.imwrite(tmp_path / "packed.tif", stack, compression="zlib")
    tifffile.imwrite(tmp_path / "plain.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    for name, z in [("packed.tif", 3), ("plain.tif", 398)]:
        voxels, sent = fetched(name, f"z{z:04}.raw")
        assert voxels == stack[z].tobytes() and sent < stack.nbytes / 8, name
    assert fetched("packed.tif", "z0399.raw")[0] == stack[-1].tobytes()

    # 65,536 tiles, of which all but two are left out.
    tile = random_volume((256, 256), "uint8")
    tiles = (tile if number in (0, 40_000) else None for number in range(1 << 16))
    tifffile.imwrite(tmp_path / "sparse.tif", tiles, shape=(1 << 16,) * 2, dtype="uint8", tile=tile.shape, bigtiff=True)
    y, x = (256 * index for index in divmod(40_000, 256))
    voxels, sent = fetched("sparse.tif", f"y_{y}..{y + 256}/x_{x}..{x + 300}/volume.raw")
    assert voxels == np.pad(tile, [(0, 0), (0, 44)]).tobytes() and sent < 300_000


def test_a_long_chain_of_directories_is_walked_once(tmp_path, mount):
    """Its blocks are more than the cache of a small mount keeps."""
    stack = random_volume((600, 128, 128), "uint16")
    tifffile.imwrite(tmp_path / "long.tif", stack, compression="packbits", metadata=None)
    with serve_files(tmp_path) as server:
        level = mount(f"{server.url}/long.tif", "--cache-size", "16M") / "0"
        assert (level / "z0599.raw").read_bytes() == stack[599].tobytes()
        assert server.bytes_sent() < 1.5 * stack.nbytes


def test_pages_beyond_the_description_are_never_passed_over_silently(shelf, mount, tmp_path):
    stack = random_volume((40, 8, 9), "uint8")
    with tifffile.TiffWriter(shelf / "long.tif") as file:
        file.write(stack[:30], compression="zlib", metadata={"axes": "TYX"})
        file.write(stack[30:], compression="zlib")
    assert "describes t=30 but has 40" in shelf.refused("long.tif")
    shelf.check("long.tif", stack, "zyx", "describes t=30 but has 40", ways=["mounted"])
    with serve_files(shelf.folder) as server:
        remote = mount(f"{server.url}/long.tif", "--log-file", tmp_path / "log")
        assert (remote / "0/volume.raw").read_bytes() == stack[:30].tobytes()
    assert "more pages follow the 30" in (tmp_path / "log").read_text()


def test_bad_files_are_named(shelf):
    stack = random_volume((3, 40, 50), "uint16")
    tifffile.imwrite(shelf / "good.tif", stack, photometric="minisblack", compression="zlib", metadata=None)
    good = (shelf / "good.tif").read_bytes()
    with tifffile.TiffFile(shelf / "good.tif") as file:
        first, second, last = file.pages
        link = last.offset + 2 + 12 * len(last.tags)

    def patched(offset, number):
        return good[:offset] + struct.pack("<I", number) + good[offset + 4 :]

    for name, content, cause in [
        ("loop.tif", patched(link, first.offset), "loop"),
        ("beyond.tif", patched(link, 1 << 30), "cut short"),
        ("cut.tif", good[: len(good) // 2], "cut short"),
        ("tall.tif", patched(first.tags["ImageLength"].valueoffset, 0), "0 or too large"),
        ("webp.tif", good.replace(b"\3\1\3\0\1\0\0\0\x08\0", b"\3\1\3\0\1\0\0\0\x51\xc3"), "compression 50001"),
        ("empty.tif", b"", "cut short"),
    ]:
        (shelf / name).write_bytes(content)
        for message in (shelf.refused(name), slicefs("mount", shelf / name, shelf / "none", status=1).stderr):
            assert name in message and cause in message, message

    (shelf / "garbled.tif").write_bytes(patched(second.dataoffsets[0] + 100, 0))
    level = shelf.mount / "garbled.tif/0"
    assert info_of(level)["shape"] == [3, 40, 50] and (level / "z0002.raw").read_bytes() == stack[2].tobytes()
    assert_unreadable(level / "z0001.raw")
