"""Image programs and libraries read the right voxels and calibration from every layout."""

import io
import os
import re
from contextlib import contextmanager
from xml.etree import ElementTree

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageSequence
from support.harness import random_volume, run, slicefs
from support.layouts import calibrated, sparse_past_4_gib
from support.stores import info_of
from support.views import assert_same, listed, store

SHAPE = (5, 70, 90)
INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
REALS = [*INTEGERS, "float32", "float64"]
DTYPES = [*REALS, "bool", "float16", "complex64", "complex128"]
# What each layout shows for the types that it can hold.
SHOWN = {
    "npy": {dtype: dtype for dtype in DTYPES},
    "tif": {dtype: dtype for dtype in DTYPES} | {"bool": "uint8"},
    "imagej.tif": {dtype: dtype for dtype in ["uint8", "uint16", "int16", "float32"]} | {"bool": "uint8"},
    "mrc": {dtype: dtype for dtype in ["int8", "int16", "uint16", "float16", "float32", "complex64"]}
    | {"uint8": "uint16", "bool": "int8"},
    "nrrd": {dtype: dtype for dtype in REALS} | {"bool": "uint8"},
    "mha": {dtype: dtype for dtype in REALS} | {"bool": "uint8"},
    "nii": {dtype: dtype for dtype in DTYPES if dtype != "float16"} | {"bool": "uint8"},
}


def with_itk(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def with_pillow(path):
    with Image.open(path) as image:
        return np.squeeze([np.asarray(page) for page in ImageSequence.Iterator(image)])


def with_pynrrd(path):
    return nrrd.read(str(path), index_order="C")[0]


def with_nibabel(path):
    return np.asarray(nibabel.load(path).dataobj).T


READERS = {
    "npy": np.load,
    "tif": tifffile.imread,
    "imagej.tif": tifffile.imread,
    "mrc": mrcfile.read,
    "nrrd": with_pynrrd,
    "mha": with_itk,
    "nii": with_nibabel,
}


def with_vips(name, scratch):
    run("vips", "rawsave", name, scratch / "vips.raw")
    return (scratch / "vips.raw").read_bytes()


def with_imagemagick(name, depth, colours="gray"):
    return run("convert", name, "-depth", depth, "-endian", "LSB", f"{colours}:-", text=False).stdout


def with_libtiff(name, scratch):
    assert run("tiffcp", "-c", "zip", name, scratch / "libtiff.tif").stderr == ""
    return tifffile.imread(scratch / "libtiff.tif", is_imagej=False, is_ome=False)


@pytest.fixture
def scan(tmp_path, mount):
    """A calibrated uint16 volume, and its folder."""
    voxels = random_volume(SHAPE, "uint16")
    calibrated(tmp_path / "scan.zarr", voxels)
    return voxels, mount(tmp_path / "scan.zarr") / "0"


def test_each_layout_shows_each_type_exactly_or_says_why_not(tmp_path, mount):
    volumes = {dtype: random_volume((3, 6, 7), dtype) for dtype in DTYPES}
    for dtype, voxels in volumes.items():
        store(tmp_path / "stores" / dtype, voxels)
    mounted = mount(tmp_path / "stores")
    for dtype, voxels in volumes.items():
        for layout, read in READERS.items():
            path = mounted / dtype / f"volume.{layout}"
            assert path.exists() == (path.name in info_of(path.parent)["views"]) == (dtype in SHOWN[layout]), path
            if not path.exists():
                reason = f"{dtype}/{path.name}: .* cannot hold {dtype}; .*use .npy"
                assert any(re.search(reason, error) for error in mounted.status()["errors"]), reason
                continue
            shown = voxels.astype(SHOWN[layout][dtype])
            assert_same(read(path), shown, path)
            if layout in ("npy", "tif", "mrc"):
                assert_same(read(path.with_stem("z0002")), shown[2], path)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
def test_tiff_readers(tmp_path, mount, dtype):
    voxels = random_volume(SHAPE, dtype)
    calibrated(tmp_path / "scan.zarr", voxels)
    folder = mount(tmp_path / "scan.zarr") / "0"
    for name, expected in [("z0003.tif", voxels[3]), ("volume.tif", voxels), ("xz/y0069.tif", voxels[:, 69])]:
        path = folder / name
        assert with_vips(f"{path}[n=-1]", tmp_path) == expected.tobytes()
        assert_same(with_libtiff(path, tmp_path), expected)
        assert_same(with_itk(path), expected)
        assert_same(tifffile.memmap(path, mode="r"), expected)
        assert np.array_equal(with_pillow(path), expected)
        if voxels.dtype.kind == "u":
            assert with_imagemagick(path, 8 * voxels.itemsize) == expected.tobytes()


@pytest.mark.parametrize("flags", [[], ["--buffered"]], ids=["direct", "buffered"])
def test_mapped_readers(tmp_path, mount, flags):
    voxels = random_volume(SHAPE, "int16")
    store(tmp_path / "a.zarr", voxels, (2, 64, 64))
    mounted = mount(tmp_path / "a.zarr", *flags)
    assert_same(np.load(mounted / "volume.npy", mmap_mode="r"), voxels)
    assert_same(np.memmap(mounted / "volume.raw", "<i2", "r", shape=SHAPE), voxels)
    assert_same(np.fromfile(mounted / "be/z0001.raw", ">i2"), voxels[1].ravel().astype(">i2"))
    with mrcfile.mmap(mounted / "volume.mrc") as mapped:
        assert_same(mapped.data, voxels)


def test_folders_list_only_slices_so_they_open_as_series(tmp_path, mount, scan):
    voxels, folder = scan
    for layout in ["raw", "tif", "npy", "mrc"]:
        assert (folder / layout / "volume.tif").exists() and (folder / layout / "z0001.npy").exists()
        assert sorted(os.listdir(folder / layout)) == [".info.json", *(f"z000{z}.{layout}" for z in range(5))]
    viewed = mount(tmp_path / "scan.zarr", "--view", "tif") / "0"
    files = [str(viewed / name) for name in sorted(listed(viewed))]
    assert_same(tifffile.imread(files), voxels)
    assert_same(with_itk(files), voxels)
    assert with_imagemagick(viewed / "*.tif", 16) == voxels.tobytes()


def test_menu_lists_the_files_that_fit(tmp_path, mount, scan):
    voxels, folder = scan
    volumes = {f"volume.{layout}" for layout in ["raw", "ome.tif", "mrcs", "nii.gz", *READERS]}
    assert set(listed(folder / "menu")) == {"raw", "tif", "ome", "xz", "yz", "info.json", "README.txt", *volumes}
    assert_same(tifffile.imread(folder / "menu/tif/z0004.tif"), voxels[4])
    assert len(listed(folder / "menu/tif")) == len(voxels)
    assert (folder / "menu/info.json").read_text() == (folder / ".info.json").read_text()
    assert volumes - set(listed(folder / "as_uint64+menu")) == {
        f"volume.{layout}" for layout in ["mrc", "mrcs", "imagej.tif", "ome.tif"]
    }


@pytest.mark.parametrize(
    "view, index, step, origin",
    [
        (".", np.s_[:], (0.25, 0.5, 2), (1.5, -4, 10)),
        ("z_1..+y_10..by2+x_4..", np.s_[1:, 10::2, 4:], (0.25, 1, 2), (2.5, 1, 12)),
    ],
    ids=["whole", "crop"],
)
def test_headers_carry_voxel_size_unit_and_origin(scan, view, index, step, origin):
    voxels, folder = scan[0][index], scan[1] / view
    step, origin = np.array(step), np.array(origin)

    # ITK turns NIfTI's lengths into millimetres and flips its first two axes; MRC's are in Angstrom.
    for layout, factor, signs in [("mha", 1, 1), ("nrrd", 1, 1), ("mrc", 1e4, 1), ("nii", 1e-3, [-1, -1, 1])]:
        image = sitk.ReadImage(folder / f"volume.{layout}")
        assert_same(sitk.GetArrayFromImage(image), voxels, layout)
        assert image.GetSpacing() == pytest.approx(step * factor), layout
        assert image.GetOrigin() == pytest.approx(origin * factor * signs), layout

    header = nrrd.read_header(str(folder / "volume.nrrd"))
    assert np.array_equal(header["space directions"], np.diag(step))
    assert np.array_equal(header["space origin"], origin)
    assert header["space units"] == ["um"] * 3

    nifti = nibabel.load(folder / "volume.nii")
    assert np.array_equal(nifti.affine[:3], np.column_stack([np.diag(step), origin]))
    assert nifti.header.get_xyzt_units()[0] == "micron"

    for name, z in [("volume", origin[2]), ("z0003", 16)]:
        with mrcfile.open(folder / f"{name}.mrc") as mrc:
            assert mrc.voxel_size.item() == pytest.approx(step * 1e4)
            assert mrc.header.origin.item() == pytest.approx(np.array([*origin[:2], z]) * 1e4)
        with tifffile.TiffFile(folder / f"{name}.tif") as tiff:
            about = tiff.imagej_metadata
            assert (*(1 / np.array(tiff.pages[0].resolution)), about["spacing"]) == pytest.approx(step)
            assert about["unit"] == "um"
            assert [about[f"{axis}origin"] for axis in "xyz"] == pytest.approx(-np.array([*origin[:2], z]) / step)


def test_axes_and_spacing_can_be_declared_and_are_never_made_up(tmp_path, mount):
    voxels = random_volume((4, 6, 7, 3), "uint8")
    store(tmp_path / "a.zarr", voxels)
    folder = mount(tmp_path / "a.zarr") / "axes_zyxc"
    assert_same(tifffile.imread(folder / "rgb/volume.tif"), voxels)
    with tifffile.TiffFile(folder / "volume.tif") as tiff:
        assert tiff.series[0].axes == "ZCYX" and "unit" not in tiff.imagej_metadata
    assert "space units" not in nrrd.read_header(str(folder / "volume.nrrd"))
    assert nibabel.load(folder / "volume.nii").header.get_xyzt_units() == ("unknown", "unknown")
    for view, size in [
        ("c_0", (0, 0, 0)),
        ("c_0+spacing_13.48A", [13.48] * 3),
        ("spacing_40nmx8nmx4nm", (40, 80, 400)),
    ]:
        with mrcfile.open(folder / view / "volume.mrc") as mrc:
            assert mrc.voxel_size.item() == pytest.approx(size)


def test_mrc_is_valid_unflipped_and_has_a_way_in_for_bytes_and_labels(tmp_path, mount):
    labels = np.arange(210, dtype="uint64").reshape(5, 6, 7) * 300
    grey = (labels // 300 + 40).astype("uint8")
    store(tmp_path / "stores/labels", labels)
    store(tmp_path / "stores/grey", grey)
    mounted = mount(tmp_path / "stores")
    for name, expected in [
        ("grey/volume.mrc", grey),
        ("grey/z0004.mrc", grey[4]),
        ("labels/as_uint16/volume.mrc", labels),
        ("labels/as_float32/volume.mrc", labels),
    ]:
        complaints = io.StringIO()
        assert mrcfile.validate(mounted / name, complaints), complaints.getvalue()
        assert np.array_equal(with_itk(mounted / name).squeeze(), expected)
        with mrcfile.open(mounted / name) as mrc:
            assert np.array_equal(mrc.data, expected)
            assert mrc.header.dmean < mrc.header.dmax < mrc.header.dmin and mrc.header.rms < 0


def test_channels_and_time(tmp_path, mount):
    voxels = random_volume((2, 3, 4, 6, 7), "uint16")
    calibrated(tmp_path / "a.zarr", voxels, "tczyx")
    folder = mount(tmp_path / "a.zarr") / "0"
    assert_same(np.load(folder / "volume.npy"), voxels)
    assert_same(with_pynrrd(folder / "volume.nrrd"), voxels)
    assert_same(tifffile.imread(folder / "t0001_c0002_z0003.tif"), voxels[1, 2, 3])
    assert_same(mrcfile.read(folder / "volume.mrc"), voxels.reshape(6, 4, 6, 7))
    for name in ["volume.tif", "volume.imagej.tif"]:
        with tifffile.TiffFile(folder / name) as tiff:
            assert (tiff.series[0].axes, tiff.imagej_metadata["finterval"]) == ("TZCYX", 3)
            assert_same(tiff.asarray(), voxels.swapaxes(1, 2))
    assert_same(with_nibabel(folder / "volume.nii"), voxels.swapaxes(0, 1))
    assert nibabel.load(folder / "volume.nii").header.get_zooms() == (0.25, 0.5, 2, 3, 1)
    for layout in ["mha", "nrrd", "nii"]:
        assert_same(with_itk(folder / f"volume.{layout}"), np.moveaxis(voxels, 1, -1), layout)
        assert_same(with_itk(folder / f"t_1/volume.{layout}"), np.moveaxis(voxels[1], 0, -1), layout)
        assert_same(with_itk(folder / f"c_1/volume.{layout}"), voxels[:, 1], layout)
        assert_same(with_itk(folder / f"t_0+c_1+z_2/volume.{layout}"), voxels[0, 1, 2], layout)


@pytest.mark.parametrize("colours", ["rgb", "rgba"])
def test_colour(tmp_path, mount, colours):
    voxels = random_volume((len(colours), 2, 20, 30), "uint8")
    calibrated(tmp_path / "a.zarr", voxels, "czyx")
    folder = mount(tmp_path / "a.zarr") / "0/rgb"
    pixels = np.moveaxis(voxels, 0, -1)
    for path, expected in [(folder / "z0001.tif", pixels[1]), (folder / "volume.tif", pixels)]:
        for read in [tifffile.imread, with_pillow, with_itk]:
            assert_same(read(path), expected, read)
        assert with_vips(f"{path}[n=-1]", tmp_path) == with_imagemagick(path, 8, colours) == expected.tobytes()
    assert (folder / "z0001.raw").read_bytes() == pixels[1].tobytes()
    for layout in ["mha", "nrrd", "nii"]:
        assert_same(with_itk(folder / f"volume.{layout}"), pixels, layout)


@pytest.mark.parametrize(
    "shape, name, reason",
    [
        ((2, 3, 40000), "volume.nii", "NIfTI holds 32767 voxels along an axis, not 40000"),
        ((2, 50000, 50000), "volume.imagej.tif", "planes of up to 2 GiB"),
        ((1, 2, 2**31), "volume.mrc", "MRC holds 2147483647 voxels along an axis"),
        ((1, 2, 2**32), "z0000.tif", "TIFF holds 4294967295 voxels along an axis"),
        ((3, 2, 2), "axes_cyx+rgb/volume.mrc", "MRC has no colour"),
    ],
)
def test_a_shape_that_a_layout_cannot_hold_is_refused(tmp_path, mount, shape, name, reason):
    calibrated(tmp_path / "a.zarr", shape=shape, dtype="uint8", chunks=(1, 2, 1024))
    mounted = mount(tmp_path / "a.zarr")
    assert not (mounted / "0" / name).exists()
    assert any(reason in error for error in mounted.status()["errors"])
    assert reason in slicefs("cat", tmp_path / "a.zarr", f"0/{name}", status=1).stderr


@pytest.mark.parametrize("flags", [[], ["--buffered"]], ids=["direct", "buffered"])
def test_probing_headers_decodes_no_chunk(tmp_path, mount, flags):
    calibrated(tmp_path / "a.zarr", random_volume((40, 256, 384), "uint16"), chunks=(8, 256, 384))

    @contextmanager
    def probed():
        # Cached pages make the kernel read further ahead. A new mount has none, and none expires in mid-probe.
        mounted = mount(tmp_path / "a.zarr", "--refresh", 600, *flags)
        yield [*sorted((mounted / "0/tif").glob("*.tif")), mounted / "0/volume.tif"]
        assert mounted.status()["chunks_decoded"] == 0

    with probed() as files:
        described = run("tiffinfo", *files)
        assert (described.stdout.count("Image Width: 384 Image Length: 256"), described.stderr) == (80, "")
    with probed() as files:
        for path in files:
            with tifffile.TiffFile(path) as tiff:
                assert tiff.series[0].shape[-2:] == (256, 384)
    with probed() as files:
        for path in files:
            with Image.open(path) as image:
                assert image.size == (384, 256)
    with probed() as files:
        assert run("vipsheader", *files).stdout.count("384x256 ushort") == 41
    with probed() as files:
        assert run("identify", "-ping", *files).stdout.count("TIFF 384x256") == 80
        assert nibabel.load(files[-1].with_name("volume.nii")).shape == (384, 256, 40)
    mounted = mount(tmp_path / "a.zarr", *flags)
    tifffile.imread(mounted / "0/tif/z0000.tif")
    assert mounted.status()["chunks_decoded"] > 0


@pytest.mark.parametrize("flags", [[], ["--buffered"]], ids=["direct", "buffered"])
def test_walking_the_pages_of_a_deep_tiff_decodes_no_chunk(tmp_path, mount, flags):
    store(tmp_path / "a.zarr", random_volume((1000, 8, 8), "uint8"), (1000, 8, 8))
    mounted = mount(tmp_path / "a.zarr", *flags)
    # The directories end on either side of the edges of the kernel's readahead windows.
    for pages in [35, 36, 158, 245, 320, 325, 650, 970]:
        assert run("tiffinfo", mounted / f"z_..{pages}/volume.tif").stdout.count("Image Width") == pages
        with tifffile.TiffFile(mounted / f"z_-{pages}../volume.tif") as tiff:
            assert len(tiff.pages) == pages
        assert mounted.status()["chunks_decoded"] == 0, pages


def test_the_last_plane_past_4_gib(tmp_path, mount):
    last = random_volume((1000, 1030), "uint16")
    sparse_past_4_gib(tmp_path / "a.zarr", last)
    folder = mount(tmp_path / "a.zarr") / "0"

    big = folder / "volume.tif"
    with tifffile.TiffFile(big) as tiff:
        assert tiff.is_bigtiff and (tiff.series[0].axes, tiff.series[0].shape) == ("ZYX", (2100, 1000, 1030))
        assert_same(tiff.asarray(key=2099), last)
        pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")
    for axis, step, origin in zip("XYZ", (0.25, 0.5, 2), (1.5, -4, 10), strict=True):
        assert (float(pixels.get(f"PhysicalSize{axis}")), pixels.get(f"PhysicalSize{axis}Unit")) == (step, "µm")
        assert float(pixels.find("{*}Plane").get(f"Position{axis}")) == origin
    assert with_vips(f"{big}[page=2099]", tmp_path) == last.tobytes()
    assert with_imagemagick(f"{big}[2099]", 16) == last.tobytes()
    assert_same(with_libtiff(f"{big},2099", tmp_path), last)
    with Image.open(big) as image:
        image.seek(2099)
        assert_same(np.asarray(image), last)

    assert_same(tifffile.memmap(folder / "volume.imagej.tif", mode="r")[-1], last)
    assert_same(np.load(folder / "volume.npy", mmap_mode="r")[-1], last)
    assert_same(nibabel.load(folder / "volume.nii").dataobj[..., -1].T, last)
    with mrcfile.mmap(folder / "volume.mrc") as mrc:
        assert_same(mrc.data[-1], last)
    for layout in ["mha", "mrc", "nii"]:
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(folder / f"volume.{layout}"))
        reader.SetExtractIndex([0, 0, 2099])
        reader.SetExtractSize([1030, 1000, 1])
        assert_same(sitk.GetArrayFromImage(reader.Execute())[0], last, layout)

    # pynrrd loads whole files, so it parses the header of the large one and reads a crop.
    with open(folder / "volume.nrrd", "rb") as file:
        assert nrrd.read_header(file)["sizes"].tolist() == [1030, 1000, 2100]
        file.seek(2099 * last.nbytes, os.SEEK_CUR)
        assert file.read() == last.tobytes()
    assert_same(with_pynrrd(folder / "z_-1../volume.nrrd")[0], last)


def test_any_offset_of_a_terabyte_costs_only_its_chunks(tmp_path, mount):
    array = calibrated(tmp_path / "a.zarr", shape=(4096, 16384, 8192), dtype="uint16", chunks=(16, 16, 256))
    array[0, 0, :256] = array[-1, -1, -256:] = row = random_volume(256, "uint16")
    mounted = mount(tmp_path / "a.zarr")
    for layout in ["raw", *READERS]:
        with open(mounted / f"0/volume.{layout}", "rb", buffering=0) as file:
            assert file.seek(-row.nbytes, os.SEEK_END) + row.nbytes >= 2**40
            assert file.read(row.nbytes) == row.tobytes()
    assert mounted.status()["chunks_decoded"] == 1
