"""What particular programs do around a read or a save, and what docs/programs.md says about it."""

import sys

import numpy as np
import SimpleITK as sitk
import tifffile
from support.harness import random_volume, read_volume, run, slicefs
from support.layouts import calibrated
from support.views import assert_same, store


def test_run_fails_for_a_refused_save_and_not_for_the_statistics_of_gdal(tmp_path):
    voxels = random_volume((3, 6, 7), "uint16")
    array = store(tmp_path / "a.zarr", voxels)
    in_mount = ["run", tmp_path / "a.zarr", "--rw", "--"]
    shrink = "import sys, SimpleITK as s; s.WriteImage(s.ReadImage(sys.argv[1])[1:], sys.argv[1])"
    script = ["sh", "-c", '"$0" -c "$1" "$2/volume.mha" || true', sys.executable, shrink, "{}"]
    assert "shape" in slicefs(*in_mount, *script, status=1).stderr
    assert f"Maximum={voxels[1].max()}" in slicefs(*in_mount, "gdalinfo", "-stats", "{}/z0001.tif").stdout
    assert_same(array[...], voxels)


def test_itk_saves_mrc_without_a_word_from_the_mount(tmp_path):
    voxels = random_volume((3, 6, 7), "int16")
    array = store(tmp_path / "a.zarr", voxels)
    invert = "import sys, SimpleITK as s; s.WriteImage(s.BitwiseNot(s.ReadImage(sys.argv[1])), sys.argv[1])"
    done = slicefs("run", tmp_path / "a.zarr", "--rw", "--", sys.executable, "-c", invert, "{}/volume.mrc")
    assert done.stderr == ""
    assert_same(array[...], ~voxels)


def test_itk_sees_nifti_mirrored_and_in_millimetres(tmp_path, mount):
    calibrated(tmp_path / "a.zarr", random_volume((3, 6, 7), "uint8"))
    folder = mount(tmp_path / "a.zarr") / "0"
    nrrd, mha, nifti = (
        sitk.ReadImage(folder / f"volume.{ending}").TransformIndexToPhysicalPoint((6, 5, 2))
        for ending in ["nrrd", "mha", "nii"]
    )
    assert nrrd == mha == (3, -1.5, 14)
    assert np.allclose(nifti, np.multiply(nrrd, [-1e-3, -1e-3, 1e-3]))


def test_pages_in_colour_after_a_grey_one_are_stored_only_if_they_are_grey(tmp_path, mount):
    voxels = random_volume((3, 6, 7), "uint8")
    array = store(tmp_path / "a.zarr", np.zeros_like(voxels))
    mounted = mount(tmp_path / "a.zarr", "--rw")
    grey = np.repeat(voxels[1:, ..., None], 3, -1)
    tinted = grey.copy()
    tinted[-1, -1, -1, -1] ^= 1
    for appended, status in [(tinted, 1), (grey[:1], 1), (grey[[0, 1, 1]], 1), (grey, 0)]:
        assert not read_volume(mounted.path).any()
        with tifffile.TiffWriter(tmp_path / "stack.tif") as tiff:
            for page in [voxels[0], *appended]:
                tiff.write(page, metadata=None)
        run("cp", tmp_path / "stack.tif", mounted / "volume.tif", status=status)
    mounted.unmount()
    assert_same(array[...], voxels)


def test_a_png_with_few_greys_from_imagemagick_is_stored_or_refused_but_never_renumbered(tmp_path, mount):
    voxels = np.zeros((3, 40, 40), "uint8")
    voxels[0, :10], voxels[0, 10:20], voxels[1, :5] = 7, 200, 255
    array = store(tmp_path / "a.zarr", voxels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    target = mounted / "png/z0002.png"
    for source, options in [("z0000", ["-define", "png:color-type=3"]), ("z0001", [])]:
        run("convert", mounted / f"{source}.tif", *options, tmp_path / "few.png")
        run("cp", tmp_path / "few.png", target, status=1)
    run("convert", mounted / "z0000.tif", "-define", "png:color-type=0", "-define", "png:bit-depth=8", target)
    mounted.unmount()
    assert_same(array[...], voxels[[0, 1, 0]])
