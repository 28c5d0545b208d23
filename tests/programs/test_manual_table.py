"""Every program in the table of docs/programs.md opens the files that it lists, and saves those that it lists.

Each program is a function that copies pairs of files, and returns the voxel size that it found in each, or None. A file
is opened by copying it to a format that is easy to check, and saved by copying it over the same file of an empty store.
"""

import json
import re
from dataclasses import dataclass

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support.harness import random_volume, run
from support.layouts import calibrated
from support.programs import BIOFORMATS_JAR, drive, imagej_macro, manual_table
from support.views import assert_same

SHAPE = (8, 70, 90)
PROGRAMS = {}


@dataclass
class Program:
    copy: object
    checked_as: str
    dtype: str


def program(name, checked_as, dtype="uint16", one_by_one=True):
    """Registers `copy(source, destination)`, or if not `one_by_one`, `copy(pairs, scratch)`."""

    def register(copy):
        each = lambda pairs, _: [copy(*pair) for pair in pairs]  # noqa: E731
        PROGRAMS[name] = Program(each if one_by_one else copy, checked_as, dtype)

    return register


@program("ImageJ", ".tif", one_by_one=False)
def _(pairs, scratch):
    size = 'getVoxelSize(x, y, z, unit); print("[" + x + "," + y + "," + z + "]");'
    printed = imagej_macro("".join(f'open("{a}"); {size} saveAs("Tiff", "{b}"); close();' for a, b in pairs), scratch)
    return [json.loads(line) for line in printed.splitlines() if line.startswith("[")]


@program("Bio-Formats", ".npz", one_by_one=False)
def _(pairs, _):
    jobs = [
        {"do": "read", "path": a, "out": b}
        if b.suffix == ".npz"
        else {"do": "convert", "arguments": ["-overwrite", a, b]}
        for a, b in pairs
    ]
    answers = drive("with_bioformats", jobs, BIOFORMATS_JAR)
    assert all(answers)
    return [None if answer is True else [size and size[0] for size in answer["sizes"]] for answer in answers]


@program("OpenSlide", ".png", "rgb")
def _(source, destination):
    run("openslide-write-png", source, 0, 0, 0, SHAPE[2], SHAPE[1], destination)
    properties = dict(re.findall(r"(.*): '(.*)'", run("openslide-show-properties", source).stdout))
    assert properties["tiff.ResolutionUnit"] == "centimeter"
    return [1e4 / float(properties[f"tiff.{axis}Resolution"]) for axis in "XY"]


@program("vips", ".raw")
def _(source, destination):
    pages = "[n=-1]" if source.name.startswith("volume") else ""
    run("vips", "rawsave" if destination.suffix == ".raw" else "copy", f"{source}{pages}", destination)


@program("ImageMagick", ".gray")
def _(source, destination):
    run("convert", source, "-depth", 16, "-endian", "LSB", destination)


@program("libtiff", ".tif")
def _(source, destination):
    run("tiffcp", "-c", "lzw", source, destination)


@program("GDAL", ".tif")
def _(source, destination):
    run("gdal_translate", "-q", source, destination)


@program("ffmpeg", ".raw")
def _(source, destination):
    form = ["-f", "rawvideo", "-pix_fmt", "gray16le"] if destination.suffix == ".raw" else ["-update", 1]
    run("ffmpeg", "-nostdin", "-v", "error", "-y", "-i", source, *form, destination)


@program("Octave", ".raw", one_by_one=False)
def _(pairs, _):
    script = ""
    for source, destination in pairs:
        script += f'a = imread("{source}", "Index", "all");'
        if destination.suffix == ".raw":
            script += f'f = fopen("{destination}", "w"); fwrite(f, permute(a, [2 1 3 4]), "uint16"); fclose(f);'
        else:
            script += f'imwrite(a(:, :, 1, 1), "{destination}");'
            script += f'for z = 2:size(a, 4) imwrite(a(:, :, 1, z), "{destination}", "WriteMode", "append"); end;'
    run("octave-cli", "--norc", "--no-history", "--eval", script)
    return [None] * len(pairs)


@program("OpenCV", ".npy", one_by_one=False)
def _(pairs, _):
    return drive("with_pictures", pairs, "opencv")


@program("scikit-image", ".npy", one_by_one=False)
def _(pairs, _):
    return drive("with_pictures", pairs, "scikit-image")


@program("VTK", ".npy", one_by_one=False)
def _(pairs, _):
    return drive("with_vtk", pairs)


@program("3D Slicer", ".npy", one_by_one=False)
def _(pairs, _):
    sizes = drive("with_slicer", pairs)
    return [in_micrometres(source, size) for (source, _), size in zip(pairs, sizes, strict=True)]


def in_micrometres(source, size):
    """ITK gives NIfTI's lengths in millimetres, and those of NRRD and MetaImage as they stand."""
    return np.multiply(size, 1000 if ".nii" in source.name else 1)


@program("plastimatch", ".mha")
def _(source, destination):
    run("plastimatch", "convert", "--input", source, "--output-img", destination)
    spacing = re.search(r"Spacing = (.*)", run("plastimatch", "header", source).stdout).group(1)
    # It prints four decimals, which is too few for millimetres.
    return None if ".nii" in source.name else [float(step) for step in spacing.split()]


@program("unu", ".nrrd")
def _(source, destination):
    run("teem-unu", "save", "-i", source, "-f", "nrrd", "-e", "gzip", "-en", "big", "-o", destination)
    return np.diag(nrrd.read_header(str(destination))["space directions"])


@program("RELION", ".mrc", "float32")
def _(source, destination):
    if destination.suffix != source.suffix:
        destination = destination.with_suffix(source.suffix)
        run("relion_image_handler", "--i", source, "--o", destination)
        destination.rename(destination.with_suffix(".mrc"))
    else:
        run("relion_image_handler", "--i", source, "--o", destination)
    angstrom = re.search(r"angpix = *([\d.]+)", run("relion_image_handler", "--i", source, "--stats").stdout).group(1)
    return [float(angstrom) / 1e4]


@program("ITK", ".npy")
def _(source, destination):
    image = sitk.ReadImage(source)
    if destination.suffix == ".npy":
        np.save(destination, sitk.GetArrayFromImage(image))
    else:
        sitk.WriteImage(image, destination)
    return None if source.suffix in (".tif", ".mrc") else in_micrometres(source, image.GetSpacing())


@program("nibabel", ".npy")
def _(source, destination):
    image = nibabel.load(source)
    if destination.suffix == ".npy":
        np.save(destination, np.asarray(image.dataobj).T)
    else:
        nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine), destination)
    return image.header.get_zooms()


@program("pynrrd", ".npy")
def _(source, destination):
    voxels, header = nrrd.read(str(source), index_order="C")
    if destination.suffix == ".npy":
        np.save(destination, voxels)
    else:
        nrrd.write(str(destination), voxels, header, index_order="C")
    return np.diag(header["space directions"])


@program("mrcfile", ".npy")
def _(source, destination):
    with mrcfile.open(source) as mrc:
        if destination.suffix == ".npy":
            np.save(destination, mrc.data)
        else:
            mrcfile.write(destination, mrc.data, overwrite=True)
        return np.divide(mrc.voxel_size.item(), 1e4)


@program("tifffile", ".npy")
def _(source, destination):
    (np.save if destination.suffix == ".npy" else tifffile.imwrite)(destination, tifffile.imread(source))


@program("Pillow", ".npy")
def _(source, destination):
    with Image.open(source) as image:
        if destination.suffix == ".npy":
            np.save(destination, np.asarray(image))
        else:
            image.save(destination)


@program("NumPy", ".npy")
def _(source, destination):
    np.save(destination, np.load(source, mmap_mode="r"))


LOADERS = {
    ".npy": np.load,
    ".npz": lambda path: np.load(path)["arr_0"],
    ".tif": tifffile.imread,
    ".png": lambda path: np.asarray(Image.open(path).convert("RGB")),
    ".mha": lambda path: sitk.GetArrayFromImage(sitk.ReadImage(path)),
    ".nrrd": lambda path: nrrd.read(str(path), index_order="C")[0],
    ".mrc": mrcfile.read,
}


def test_the_table_has_the_programs_that_are_tested():
    assert sorted(manual_table()) == sorted(PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_opens_and_saves_what_the_table_says(tmp_path, mount, name):
    (opens, saves), tested = manual_table()[name], PROGRAMS[name]
    assert opens
    if tested.dtype == "rgb":
        stored, axes = random_volume((3, *SHAPE), "uint8"), "czyx"
        voxels = np.moveaxis(stored, 0, -1)
    else:
        stored = voxels = random_volume(SHAPE, tested.dtype)
        axes = "zyx"
    calibrated(tmp_path / "stores/full", stored, axes)
    empty = [calibrated(tmp_path / f"stores/{n}", np.zeros_like(stored), axes) for n in range(len(saves))]
    mounted = mount(tmp_path / "stores", "--rw")

    pairs = [(mounted / "full/0" / file, tmp_path / f"read{n}{tested.checked_as}") for n, file in enumerate(opens)]
    pairs += [(mounted / "full/0" / file, mounted / f"{n}/0" / file) for n, file in enumerate(saves)]
    sizes = tested.copy(pairs, tmp_path)
    mounted.unmount()

    shown = lambda file: np.s_[:] if "volume" in file else 7  # noqa: E731
    for file, (_, copy), size in zip(opens, pairs, sizes, strict=False):
        expected = voxels[shown(file)]
        if copy.suffix in LOADERS:
            assert np.array_equal(np.squeeze(LOADERS[copy.suffix](copy)), expected), file
        else:
            assert copy.read_bytes() == expected.tobytes(), file
        if size is not None:
            assert list(size) == pytest.approx([0.25, 0.5, 2][: len(size)], rel=1e-5), file
    assert len(sizes) == len(pairs)
    for file, array in zip(saves, empty, strict=True):
        expected = np.zeros_like(stored)
        expected[shown(file)] = stored[shown(file)]
        assert_same(array[...], expected, file)
