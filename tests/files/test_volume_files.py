"""MRC, NRRD, MetaImage, NIfTI and .npy files, mounted in place and imported, against their own libraries."""

import gzip
import zlib

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support.file_server import serve_files
from support.harness import random_volume, slicefs
from support.hdf5 import assert_unreadable
from support.image_files import look_at
from support.ingest import assert_same, write_sections

VOLUME = random_volume((5, 6, 7), "int16")
IMPORTED = ["imported"]


@pytest.mark.parametrize("ending", ["nrrd", "nhdr", "mha", "mhd", "nii", "hdr"])
def test_files_by_itk(shelf, mount, ending):
    image = sitk.GetImageFromArray(VOLUME)
    image.SetSpacing([0.1, 0.25, 3])
    image.SetOrigin([1.5, -2, 30])
    sitk.WriteImage(image, shelf / f"plain.{ending}")
    seen = shelf.check(f"plain.{ending}", VOLUME, "zyx")
    assert (seen.info["voxel_size"], seen.info["origin"]) == ([3, 0.25, 0.1], [30, -2, 1.5])
    with serve_files(shelf.folder) as server:
        assert_same(look_at(mount(f"{server.url}/plain.{ending}") / "0").voxels, VOLUME)

    name = f"packed.{ending}" + (".gz" if ending in ("nii", "hdr") else "")
    sitk.WriteImage(image, shelf / name, useCompression=True)
    shelf.check(name, VOLUME, "zyx", ways=IMPORTED)
    assert "slicefs import" in slicefs("mount", shelf / name, shelf / "none", status=1).stderr

    colour = random_volume((4, 6, 7, 3), "uint8")
    sitk.WriteImage(sitk.GetImageFromArray(colour, isVector=True), shelf / f"colour.{ending}")
    shelf.check(f"colour.{ending}", colour, "zyxc")
    sitk.WriteImage(sitk.GetImageFromArray(colour, isVector=False), shelf / f"series.{ending}")
    shelf.check(f"series.{ending}", colour, "tzyx")
    for name, direction, warning in [
        ("flipped", [1, 0, 0, 0, 1, 0, 0, 0, -1], "flipped"),
        ("swapped", [0, 1, 0, 1, 0, 0, 0, 0, 1], "swapped"),
        ("oblique", [1, 0, 0, 0, 0.8, -0.6, 0, 0.6, 0.8], "oblique"),
    ]:
        image.SetDirection(direction)
        sitk.WriteImage(image, shelf / f"{name}.{ending}")
        seen = shelf.check(f"{name}.{ending}", VOLUME, "zyx", warning)
        assert seen.info["voxel_size"] == pytest.approx([3, 0.25, 0.1])


def test_nrrd_by_pynrrd_and_by_hand(shelf):
    for encoding in ["raw", "gzip", "bzip2"]:
        header = {"encoding": encoding, "spacings": [2, 3, 4], "units": ["nm"] * 3, "note": "a: b"}
        nrrd.write(str(shelf / f"{encoding}.nrrd"), VOLUME.astype(">i2"), header, index_order="C")
        ways = ["mounted", "imported"] if encoding == "raw" else IMPORTED
        assert shelf.check(f"{encoding}.nrrd", VOLUME, "zyx", ways=ways).scale("z") == (4, "nanometer")
    nrrd.write(str(shelf / "text.nrrd"), VOLUME, {"encoding": "ascii"})
    assert "'ascii' is not supported" in shelf.refused("text.nrrd")

    for z, plane in enumerate(VOLUME):
        (shelf / f"z{z + 8:03}.raw").write_bytes(b"junk" * z + plane.tobytes())
    start = (
        "NRRD0005\r\nType: short\r\ndimension: 3\r\nsizes: 7 6 5\r\nendian: little\r\nencoding: raw\r\nbyteskip: -1\r\n"
    )
    (shelf / "numbered.nhdr").write_text(start + "data file: z%03d.raw 12 8 -1\r\n")
    shelf.check("numbered.nhdr", VOLUME[::-1], "zyx")
    names = "".join(f"z{z:03}.raw\n" for z in range(8, 13))
    (shelf / "listed.nhdr").write_text(start + "  \ndata file: LIST\n" + names)
    shelf.check("listed.nhdr", VOLUME, "zyx")
    fields = "\ufeffNDims = 3\nDimSize = 7 6 5\nElementType = MET_SHORT\nHeaderSize = -1\nElementDataFile = LIST 2D\n"
    (shelf / "listed.mhd").write_text(fields + names)
    shelf.check("listed.mhd", VOLUME, "zyx")

    (shelf / "holed.nhdr").write_text(start + "data file: z%03d.raw 9 13 1\r\n")
    assert "'z013.raw', which is missing" in shelf.refused("holed.nhdr")
    assert (shelf.mount / "holed.nhdr/0/z0000.raw").read_bytes() == VOLUME[1].tobytes()
    assert_unreadable(shelf.mount / "holed.nhdr/0/z0004.raw")


def test_a_header_on_a_server_never_leads_to_a_local_file(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "private.raw").write_bytes(b"secret")
    fields = "NRRD0004\ntype: uchar\ndimension: 2\nsizes: 3 2\nencoding: raw\ndata file: "
    with serve_files(tmp_path / "served") as server:
        for name in [tmp_path / "private.raw", f"file://{tmp_path}/private.raw", "../private.raw"]:
            (tmp_path / "served/a.nhdr").write_text(f"{fields}{name}\n")
            done = slicefs("cat", f"{server.url}/a.nhdr/0", "volume.raw", status=1)
            assert "a.nhdr" in done.stderr and "secret" not in done.stdout


def test_a_mount_for_others_serves_no_file_outside_its_source(tmp_path, mount):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/.zgroup").write_text('{"zarr_format": 2}')
    fields = "NRRD0004\ntype: uchar\ndimension: 2\nsizes: 3 2\nencoding: raw\ndata file: "
    for name, data in [("inside", "data.raw"), ("outside", "../data.raw")]:
        (tmp_path / "source" / data).write_bytes(b"voxels")
        (tmp_path / f"source/{name}.nhdr").write_text(f"{fields}{data}\n")
    own, shared = mount(tmp_path / "source"), mount(tmp_path / "source", "--allow-other")
    assert (own / "outside.nhdr/0/volume.raw").read_bytes() == b"voxels"
    assert (shared / "inside.nhdr/0/volume.raw").read_bytes() == b"voxels"
    assert_unreadable(shared / "outside.nhdr/0/volume.raw")


def test_a_palette_that_lists_greys_is_not_taken_for_them_silently(shelf):
    places = random_volume((6, 7), "uint8") % 3
    for name, palette, warning in [
        ("greys.png", [0] * 3 + [17] * 3 + [200] * 3, "list of greys"),
        ("labels.png", [0, 0, 0, 255, 0, 0, 0, 255, 0], None),
        ("inverted.png", np.repeat(np.arange(256)[::-1], 3).tolist(), None),
    ]:
        picture = Image.fromarray(places)
        picture.putpalette(palette)
        picture.save(shelf / name)
        shelf.check(name, places, "yx", warning, ways=IMPORTED)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_by_nibabel(shelf, kind):
    voxels, affine = random_volume((2, 3, 4, 5, 6), "uint16"), np.diag([0.5, 0.6, 2, 1])
    image = kind(voxels.T, affine, kind.header_class(endianness=">"), dtype="uint16")
    image.header.set_xyzt_units("micron", "msec")
    image.to_filename(shelf / "a.nii")
    assert shelf.check("a.nii", voxels, "ctzyx").scale("y") == (0.6, "micrometer")

    scaled = kind(np.linspace(-3, 900, 210).reshape(7, 6, 5), None, dtype="int16")
    scaled.set_qform(np.diag([2, 2, -2, 1]), 1)
    scaled.to_filename(shelf / "scaled.nii")
    values = nibabel.load(shelf / "scaled.nii").get_fdata().T.astype("float32")
    assert shelf.check("scaled.nii", values, "zyx", "flipped").scale("z")[0] == 2


def test_mrc_and_npy(shelf):
    with mrcfile.new(shelf / "swapped.map", VOLUME.astype(">i2")) as file:
        file.header.mapc, file.header.maps = 3, 1
    shelf.check("swapped.map", VOLUME, "zyx", "columns run along Z")
    large = random_volume((3, 300, 500), "uint16")
    for name, voxels in [
        ("c", large),
        ("f", np.asfortranarray(large.astype(">u2"))),
        ("thin", large.reshape(-1, 6, 5)),
    ]:
        np.save(shelf / f"{name}.npy", voxels)
        shelf.check(f"{name}.npy", voxels, "zyx", ways=["mounted"])
    with open(shelf / "twice.npy", "wb") as file:
        np.save(file, VOLUME)
        np.save(file, VOLUME)
    shelf.check("twice.npy", VOLUME, "zyx", "are not read")
    (shelf / "cut.npy").write_bytes((shelf / "c.npy").read_bytes()[:-1])
    assert "cut short" in slicefs("mount", shelf / "cut.npy", shelf / "none", status=1).stderr


def test_gzip_around_any_kind(shelf):
    large, grey = random_volume((9, 300, 300), "uint16"), random_volume((6, 7), "uint8")
    tifffile.imwrite(shelf / "a.tif", large, rowsperstrip=100, compression="lzw")
    np.save(shelf / "a.npy", large)
    nrrd.write(str(shelf / "a.nrrd"), large, index_order="C")
    for ending in ["png", "bmp", "jpg"]:
        Image.fromarray(grey if ending != "jpg" else 0 * grey + 128).save(shelf / f"a.{ending}")
    for ending in ["tif", "npy", "nrrd", "png", "bmp", "jpg"]:
        plain = (shelf / f"a.{ending}").read_bytes()
        (shelf / f"a.{ending}.GZ").write_bytes(gzip.compress(plain[:50], 1) + gzip.compress(plain[50:], 1))
        voxels = large if ending in ("tif", "npy", "nrrd") else np.array(Image.open(shelf / f"a.{ending}"))
        shelf.check(f"a.{ending}.GZ", voxels, "zyx"[-voxels.ndim :], ways=IMPORTED)
    (shelf / "unpacked.npy.gz").write_bytes((shelf / "a.npy").read_bytes())
    shelf.check("unpacked.npy.gz", large, "zyx", ways=IMPORTED)


def test_bad_streams_are_refused(shelf, tmp_path):
    np.save(tmp_path / "a.npy", VOLUME)
    plain = (tmp_path / "a.npy").read_bytes()
    good = gzip.compress(plain, 0)
    fields = b"NDims = 3\nDimSize = 7 6 5\nElementType = MET_SHORT\nCompressedData = True\nElementDataFile = LOCAL\n"
    for name, content, cause in [
        ("bomb.npy.gz", good + gzip.compress(bytes(1 << 20)) * 2000, "expands past"),
        ("long.mha", fields + zlib.compress(VOLUME.tobytes() + b"\0"), "expands past"),
        ("short.mha", fields + zlib.compress(VOLUME.tobytes()[:-1]), "cut short"),
        ("cut.npy.gz", good[:-4], "cut short"),
        ("flipped.npy.gz", good[:200] + bytes([good[200] ^ 1]) + good[201:], "damaged"),
        ("huge.mha", fields.replace(b"7 6 5", b"70000 60000 5000") + zlib.compress(b"0"), "cut short"),
    ]:
        (shelf / name).write_bytes(content)
        message = slicefs("import", shelf / name, tmp_path / name, status=1).stderr
        assert name in message and cause in message, message


def test_in_a_folder_the_usual_kinds_come_first(shelf):
    write_sections(shelf / "mixed", VOLUME)
    (shelf / "mixed/s1.hdr").write_text("[MAIN]\n")
    (shelf / "only").mkdir()
    for folder in ("mixed", "only"):
        for z, plane in enumerate(VOLUME):
            nibabel.Nifti1Image(plane.T + 1, None).to_filename(shelf / folder / f"s{z}.nii.gz")
    shelf.check("mixed", VOLUME, "zyx", ways=IMPORTED)
    shelf.check("only", VOLUME + 1, "zyx", ways=IMPORTED)


def test_an_unknown_file_is_named_with_the_command_that_takes_it(shelf, tmp_path):
    def said(command, path):
        return slicefs(command, path, tmp_path / "none", status=1).stderr

    (tmp_path / "czi").mkdir()
    for name, content, words in [
        ("czi/a.czi", b"ZISRAWFILE" + bytes(99), "Zeiss CZI"),
        ("nikon", b"\xda\xce\xbe\x0a" + bytes(99), "Nikon ND2"),
        ("leica", b"\x70\0\0\0\x99\1\0\0\x2a" + bytes(99), "Leica LIF"),
        ("gatan", b"\0\0\0\4\0\0\0\0\0\0\7\7\0\0\0\1", "Gatan DM4"),
        ("IM0001", bytes(128) + b"DICM", "DICOM"),
        ("renamed.tif", b"ZISRAWFILE" + bytes(99), "not a TIFF file but a Zeiss CZI"),
        ("pointer.nrrd", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("renamed.npy", b"II*\0" + bytes(99), "rename it to end in .tif"),
        ("a.raw", b"12", "without a header"),
        ("notes", b"Some words", "no format"),
    ]:
        (tmp_path / name).write_bytes(content)
        for command in ("mount", "import"):
            for path in {tmp_path / name, tmp_path / name.split("/")[0]}:
                message = said(command, path)
                assert words in message and "`slicefs" not in message, message
    with serve_files(tmp_path) as server:
        assert "Zeiss CZI" in said("mount", f"{server.url}/czi/a.czi")
    assert "give the folder" in said("mount", shelf / ".zgroup")
    assert "slicefs import" in said("mount", write_sections(tmp_path / "sections", VOLUME))
    grey = random_volume((6, 7), "uint8")
    Image.fromarray(grey).save(shelf / "picture.dat", "png")
    assert "it is a PNG file" in said("mount", shelf / "picture.dat")
    shelf.check("picture.dat", grey, "yx", ways=IMPORTED)
    tifffile.imwrite(shelf / "stack.dat", VOLUME)
    assert slicefs("cat", shelf / "stack.dat/0", "volume.raw", text=False).stdout == VOLUME.tobytes()
