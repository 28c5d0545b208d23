"""Saves of NRRD, MetaImage and NIfTI, which can say that their voxels are flipped, permuted or scaled."""

import gzip
import re
import zlib

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from support.harness import random_volume, read_volume, run, wait_until
from support.layouts import calibrated
from support.views import assert_same, store

NAMES = ["volume.nrrd", "volume.mha", "volume.nii", "volume.nii.gz"]
# Equal lengths, so that the shape gives no permutation away.
CUBE = (5, 5, 5)


def itk_saves(path, voxels, compress=False):
    old = sitk.ReadImage(path)
    image = sitk.GetImageFromArray(voxels, isVector=old.GetNumberOfComponentsPerPixel() > 1)
    image.CopyInformation(old)
    sitk.WriteImage(image, path, compress)


@pytest.mark.parametrize("compress", [False, True])
def test_itk_saves_views_channels_and_colour(tmp_path, mount, compress):
    voxels = random_volume((2, 3, 3, 3, 3), "uint8")
    array = calibrated(tmp_path / "a.zarr", voxels, "tczyx")
    mounted = mount(tmp_path / "a.zarr", "--rw")
    views = {
        "t_0+c_1": voxels[0, 1],
        "t_0+c_0+z_2": voxels[0, 0, 2],
        "t_1+c_2+x_..by-1+z_..by-1": voxels[1, 2, ::-1, :, ::-1],
        "t_1+c_0+yz": voxels[1, 0].transpose(2, 0, 1),
        "c_1": voxels[:, 1],
        "t_0": np.moveaxis(voxels[0], 0, -1),
        "t_1+rgb": np.moveaxis(voxels[1], 0, -1),
        ".": np.moveaxis(voxels, 1, -1),
    }
    for seed, (name, view) in enumerate(((name, view) for name in NAMES for view in views), 1):
        if view == "t_1+rgb" and ".nii" in name:
            # SimpleITK has no colour type, and saves vectors, whose parts NIfTI keeps in separate volumes.
            continue
        views[view][...] = random_volume(views[view].shape, "uint8", seed)
        itk_saves(mounted / "0" / view / name, views[view], compress)
        assert_same(read_volume(mounted / "0"), voxels, (name, view))
    mounted.unmount()
    assert_same(array[...], voxels)


@pytest.mark.parametrize("shape, axes", [((3, 2, 4, 5), "zcyx"), ((2, 9, 1000, 1000), "czyx")])
def test_channels_that_itk_has_interleaved_are_put_back(tmp_path, mount, shape, axes):
    voxels = random_volume(shape, "uint8") // 128
    array = store(tmp_path / "a.zarr", np.zeros_like(voxels), shape, axes)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    header = {"kinds": ["vector", "domain", "domain", "domain"]}
    interleaved = np.moveaxis(voxels, axes.index("c"), -1)
    nrrd.write(str(mounted / "volume.nrrd"), interleaved, header, index_order="C", compression_level=1)
    mounted.unmount()
    assert_same(array[...], voxels)


def test_either_nifti_reads_right_just_after_a_save_of_the_other(tmp_path, mount):
    calibrated(tmp_path / "a.zarr", random_volume(CUBE, "uint16"))
    folder = mount(tmp_path / "a.zarr", "--rw") / "0"
    # Given the gzipped name, ITK takes the header from that file and the voxels from the plain one.
    for seed, saved in enumerate(NAMES[2:] * 2, 1):
        voxels = random_volume(CUBE, "uint16", seed)
        itk_saves(folder / saved, voxels)
        for name in NAMES[2:]:
            assert_same(sitk.GetArrayFromImage(sitk.ReadImage(folder / name)), voxels, (saved, name))


def metaimage(voxels, body=None, **fields):
    fields = {"NDims": 3, "DimSize": " ".join(map(str, voxels.shape[::-1])), "ElementType": "MET_SHORT"} | fields
    header = "".join(f"{key} = {value}\n" for key, value in fields.items()) + "ElementDataFile = LOCAL\n"
    return header.encode() + (body or voxels.tobytes())


def test_big_endian_files_and_copies_are_stored(tmp_path, mount):
    calibrated(tmp_path / "a.zarr", random_volume(CUBE, "int16"))
    folder = mount(tmp_path / "a.zarr", "--rw") / "0"
    for seed, name in enumerate(NAMES, 1):
        voxels = random_volume(CUBE, "int16", seed)
        swapped, path = voxels.astype(">i2"), folder / name
        before, copy = read_volume(folder), path.read_bytes()
        if name == "volume.nrrd":
            nrrd.write(str(path), swapped, {"encoding": "raw"}, index_order="C")
        elif name == "volume.mha":
            path.write_bytes(metaimage(swapped, BinaryDataByteOrderMSB=True))
        else:
            header = nibabel.Nifti1Header(endianness=">")
            nibabel.save(nibabel.Nifti1Image(swapped.T, np.eye(4), header, dtype="int16"), path)
        assert_same(read_volume(folder), voxels, name)
        path.write_bytes(copy)
        assert_same(read_volume(folder), before, name)


def test_what_would_be_mirrored_scaled_or_damaged_is_refused(tmp_path, mount):
    voxels = random_volume(CUBE, "int16")
    array = calibrated(tmp_path / "a.zarr", voxels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    folder, cases = mounted / "0", []

    def case(name, reason):
        """A new file outside the mount, which is to be refused as `name`."""
        cases.append((tmp_path / f"{len(cases)}-{name}", name, reason))
        return cases[-1][0]

    for name in NAMES:
        image = sitk.ReadImage(folder / name)
        sitk.WriteImage(sitk.Flip(image, [False, True, False]), case(name, "flipped"))
        sitk.WriteImage(sitk.PermuteAxes(image, [2, 1, 0]), case(name, "permuted"))
        sitk.WriteImage(image[:, :, :4], case(name, "shape"))
        sitk.WriteImage(sitk.Cast(image, sitk.sitkFloat32), case(name, "float32"))
    nifti = nibabel.load(folder / "volume.nii")
    nibabel.save(nifti.slicer[::-1, ::-1], case("volume.nii", "flipped"))
    scaled = nibabel.Nifti1Image(voxels.T, nifti.affine)
    scaled.header.set_slope_inter(2, 5)
    nibabel.save(scaled, case("volume.nii.gz", "slope 2"))
    run("teem-unu", "flip", "-a", 2, "-i", folder / "volume.nrrd", "-o", case("volume.nrrd", "flipped"))
    run("teem-unu", "swap", "-a", 0, 1, "-i", folder / "volume.nrrd", "-o", case("volume.nrrd", "permuted"))
    case("volume.mha", "oblique").write_bytes(metaimage(voxels, TransformMatrix="0.6 0.8 0 -0.8 0.6 0 0 0 1"))

    plain = nibabel.Nifti1Image(~voxels.T, nifti.affine).to_bytes()
    damaged = bytearray(gzip.compress(plain, compresslevel=0))
    damaged[-20] ^= 1
    case("volume.nii.gz", "damaged").write_bytes(damaged)
    case("volume.nii.gz", "cut short|damaged").write_bytes(gzip.compress(plain)[:-12])
    case("volume.nii.gz", "").write_bytes(gzip.compress(plain + bytes(1 << 22)))
    case("volume.mha", "").write_bytes(metaimage(voxels, zlib.compress(bytes(1 << 22)), CompressedData=True))
    (tmp_path / "outside.raw").write_bytes((~voxels).tobytes())
    detached = metaimage(voxels).split(b"LOCAL")[0] + f"{tmp_path}/outside.raw\n".encode()
    case("volume.mha", "another file").write_bytes(detached)

    for number, (path, name, reason) in enumerate(cases):
        # Each under a name of its own, so that each leaves its own report.
        view = f"z_..{100 + number}/{name}"
        run("cp", path, folder / view, status=1)
        wait_until(lambda: any(view in report for report in mounted.status()["rejected"]))  # noqa: B023
        (report,) = [report for report in mounted.status()["rejected"] if view in report]
        assert re.search(reason, report), report
    mounted.unmount(status=1)
    assert_same(array[...], voxels)
