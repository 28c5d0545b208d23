"""The ways in which instruments and programs say what a TIFF's pages are."""

import hashlib
import json
import shutil
import struct

import numpy as np
import pytest
import tifffile
from support.harness import random_volume


def test_corpus(corpus_instrument, shelf):
    entry, name = corpus_instrument, corpus_instrument["stack"]
    folder = name.split("/")[0]
    shutil.copytree(entry["root"] / "instruments" / folder, shelf / folder, copy_function=shutil.copyfile)
    if entry.get("message_will_do"):
        assert "3 frames" in shelf.refused(name)
        return
    ways = [shelf.imported(name)]
    if (shelf / name).is_file() and not name.endswith(".gz"):
        ways.append(shelf.mounted(name))
    for seen in ways:
        assert (list(seen.axes), list(seen.voxels.shape)) == (entry["axes"], entry["shape"])
        assert (seen.voxels.dtype.name, seen.messages) == (entry["dtype"], "")
        if entry.get("lossy"):
            assert np.abs(np.moveaxis(seen.voxels, 0, -1).astype(int) - [10, 20, 30, 40]).max() <= 2
        else:
            assert hashlib.sha256(seen.voxels.tobytes()).hexdigest() == entry["sha256"]
        if folder == "zeiss_lsm":
            assert [seen.scale(axis)[0] for axis in "zyx"] == [1, 0.2, 0.2]


def write_pages(path, pages, **options):
    tifffile.imwrite(path, pages.reshape(-1, *pages.shape[-2:]), photometric="minisblack", metadata=None, **options)


def test_sem_pixel_sizes(shelf):
    plane = random_volume((8, 9), "uint8")
    fei = b"[Scan]\r\nPixelWidth=2.5e-009\r\nPixelHeight=3e-009\r\n"
    zeiss = b"0\r\nAP_PIXEL_SIZE\r\nPixel Size = 9 nm\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 1.25 \xb5m\r\n"
    for tag, text, sizes, unit in [(34682, fei, [3, 2.5], "nanometer"), (34118, zeiss, [1.25, 1.25], "micrometer")]:
        write_pages(shelf / f"{tag}.tif", plane, extratags=[(tag, "B", len(text), text)], resolution=(96, 96))
        seen = shelf.check(f"{tag}.tif", plane, "yx")
        assert [seen.scale(axis) for axis in "yx"] == [(size, unit) for size in sizes]


def test_scanimage(shelf):
    frames = random_volume((12, 2, 8, 9), "int16")
    for number, (settings, shape, axes, warning) in enumerate(
        [
            ("numSlices = 5\nSI.hStackManager.enable = false", (12,), "t", None),
            ("numSlices = 3\nSI.hStackManager.framesPerSlice = 4", (3, 4), "zt", None),
            ("actualNumSlices = 4\nSI.hFastZ.enable = true", (3, 4), "tz", None),
            ("numSlices = 5\nSI.hFastZ.enable = true\nSI.hFastZ.numFramesPerVolume = 6", (2, 6), "tz", "flew back"),
            ("numSlices = 5", (12,), "t", "not whole volumes"),
        ]
    ):
        software = f"SI.hChannels.channelSave = [1;3]\nSI.hStackManager.{settings}"
        write_pages(shelf / f"{number}.tif", frames, software=software)
        shelf.check(f"{number}.tif", frames.reshape(*shape, 2, 8, 9), f"{axes}cyx", warning)


def test_what_is_not_understood_is_said(shelf):
    pages = random_volume((6, 8, 9), "uint8")
    ome = tifffile.OmeXml()
    ome.addimage("uint8", (2, 3, 8, 9), (6, 1, 1, 8, 9, 1), axes="ZAYX")
    for number, (options, warning) in enumerate(
        [
            ({"description": "state.acq.numberOfChannelsSave=2"}, "ScanImage 3"),
            ({"description": "ImageJ=1.53t\nimages=6\ncf=1\nc0=2\n"}, "calibration function"),
            ({"description": "ImageJ=1.53t\nimages=9\n"}, "counts 9 planes"),
            ({"description": "ImageJ=1.53t\nimages=9\nslices=9\n"}, "describes z=9"),
            ({"description": "ImageJ=1.53t\nimages=6\nchannels=2\nslices=2\n"}, "do not add up"),
            ({"description": '{"shape": [6, 8, 9], "axes": "EYX"}'}, "axis E is taken as z"),
            ({"description": ome.tostring()}, "folds a further axis"),
            ({"extratags": [(274, "H", 1, 4, False)]}, "flipped or turned"),
        ]
    ):
        write_pages(shelf / f"{number}.tif", pages, **options)
        shelf.check(f"{number}.tif", pages, "zyx", warning)


def write_ndtiff(folder, places, planes):
    """Two files, with the planes in the order given and an index of their `places`."""
    folder.mkdir()
    settings = json.dumps({"PixelSize_um": 0.65, "z-step_um": 2}).encode()
    index = b""
    half = len(planes) // 2
    for name, part in [("a_NDTiffStack.tif", slice(half)), ("a_NDTiffStack_1.tif", slice(half, None))]:
        # tifffile cannot leave room behind the header, so the header leads to a copy of the first directory.
        write_pages(folder / name, planes[part], description=" " * 200, extratags=[(51123, "s", 0, '{"Frame": 0}')])
        with tifffile.TiffFile(folder / name) as file:
            offsets = [page.dataoffsets[0] for page in file.pages]
            first = file.pages[0]
            kept = [tag.offset for tag in first.tags if tag.code not in (270, 282, 283, 305)]
            link = first.offset + 2 + 12 * len(first.tags)
        old = (folder / name).read_bytes()
        directory = struct.pack("<H", len(kept)) + b"".join(old[at : at + 12] for at in kept) + old[link : link + 4]
        header = b"II*\0" + struct.pack("<6I", len(old), 483729, 3, 3, 2355492, len(settings)) + settings
        (folder / name).write_bytes(header + old[len(header) :] + directory)
        for place, offset in zip(places[part], offsets, strict=True):
            for text in (json.dumps(place), name):
                index += struct.pack("<I", len(text)) + text.encode()
            index += struct.pack("<8I", offset, 9, 8, 1, 0, 0, 0, 0)
    (folder / "NDTiff.index").write_bytes(index + bytes(100))


@pytest.mark.filterwarnings("ignore")
def test_ndtiff(shelf):
    voxels = random_volume((2, 3, 2, 8, 9), "uint16")
    places = [{"time": t, "z": z - 1, "channel": ["GFP", "DAPI"][c]} for t, z, c in np.ndindex(2, 3, 2)]
    planes = voxels.reshape(-1, 8, 9)
    write_ndtiff(shelf / "whole", places, planes)
    np.testing.assert_array_equal(tifffile.imread(shelf / "whole/a_NDTiffStack.tif"), voxels)
    seen = shelf.check("whole/a_NDTiffStack.tif", voxels, "tzcyx")
    assert [channel["name"] for channel in seen.info["channels"]] == ["GFP", "DAPI"]
    assert [seen.scale(axis)[0] for axis in "zx"] == [2, 0.65]
    shelf.check("whole", voxels, "tzcyx", ways=["imported"])

    write_ndtiff(shelf / "positions", [{"position": number % 2, "z": number // 2} for number in range(12)], planes)
    np.testing.assert_array_equal(shelf.mounted("positions/a_NDTiffStack.tif", "s01/0").voxels, planes[1::2])
    write_ndtiff(shelf / "stopped", places[:10], planes[:10])
    shelf.check("stopped/a_NDTiffStack.tif", planes[:5], "zyx", "lacks some planes")
