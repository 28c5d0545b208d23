"""PNG, gzipped NIfTI, MRC stacks and statistics, channels, the menu, and spellings."""

import gzip
import io
import os
import re

import mrcfile
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from imagecodecs import png_decode, png_encode
from support import stores
from support.harness import random_volume, read_volume, run, slicefs
from support.layouts import CHANNELS, calibrated, pyramid
from support.stores import info_of
from support.views import assert_same, listed, store


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_png_shows_and_takes_grey_and_colour(tmp_path, mount, dtype):
    voxels = random_volume((4, 2, 131, 301), dtype)
    array = calibrated(tmp_path / "a.zarr", voxels, "czyx")
    mounted = mount(tmp_path / "a.zarr", "--rw")
    pixels = np.moveaxis(voxels, 0, -1)
    assert listed(mounted / "0/rgb+png") == ["z0000.png", "z0001.png"]
    for name, shown in {
        "png/c0003_z0001.png": pixels[1, ..., 3],
        "c_..3+rgb+png/z0000.png": pixels[0, ..., :3],
        "rgb/png/z0001.png": pixels[1],
    }.items():
        assert_same(png_decode((mounted / "0" / name).read_bytes()), shown, name)
        shown[...] = ~shown
        (mounted / "0" / name).write_bytes(png_encode(np.ascontiguousarray(shown)))
    mounted.unmount()
    assert_same(array[...], voxels)


def test_a_png_beside_a_slice_never_replaces_it(tmp_path, mount):
    voxels = random_volume((2, 6, 7), "uint8")
    array = store(tmp_path / "a.zarr", voxels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    for name in ["z0001.png", "tif/z0001.png", "png/volume.png"]:
        assert not (mounted / name).exists()
        (mounted / name).write_bytes(png_encode(~voxels[1]))
    for view, reason in [("as_float32+png", "PNG cannot hold float32"), ("tiles_2+png", "PNG holds one plane")]:
        assert reason in slicefs("cat", tmp_path / "a.zarr", f"{view}/volume.raw", status=1).stderr
    mounted.unmount(status=1)
    assert_same(array[...], voxels)


def test_the_gzipped_nifti_is_the_plain_one(tmp_path, mount):
    voxels = random_volume((5, 70, 91), "int16")
    calibrated(tmp_path / "a.zarr", voxels)
    folder = mount(tmp_path / "a.zarr") / "0"
    plain = (folder / "volume.nii").read_bytes()
    assert gzip.decompress((folder / "volume.nii.gz").read_bytes()) == plain
    assert run("gzip", "-dc", folder / "volume.nii.gz", text=False).stdout == plain
    for view in ["x_..by-1", "y_..by-1", "z_..by-1", "x_..by-1+y_..by-1", "[::-1,::-1,::-1]"]:
        header = nibabel.load(folder / view / "volume.nii.gz").header
        assert header["qform_code"] > 0 and np.allclose(header.get_qform(), header.get_sform()), view


def test_tiny_voxels_open_in_older_itk(tmp_path, mount):
    store(tmp_path / "a.zarr", random_volume((3, 6, 7), "uint8"))
    path = mount(tmp_path / "a.zarr") / "spacing_4nm/volume.nii"
    assert "Size = 7 6 3" in run("plastimatch", "header", path).stdout


def test_the_padding_of_nrrd_is_one_line(tmp_path, mount):
    store(tmp_path / "a.zarr", random_volume((3, 6, 7), "uint8"))
    header = (mount(tmp_path / "a.zarr") / "volume.nrrd").read_bytes()[: -3 * 6 * 7]
    assert header.count(b"\n#") == 1 and header.count(b"\n") < 20


def probe(path):
    """What a file manager reads to tell what a file is."""
    with open(path, "rb", buffering=0) as file:
        file.read(4096)
        file.seek(max(0, path.stat().st_size - 4096))
        file.read(4096)


@pytest.mark.parametrize("chunks", [(1, 256, 512), (32, 64, 64)])
def test_browsing_decodes_a_few_chunks_for_each_file(tmp_path, mount, chunks):
    calibrated(tmp_path / "a.zarr", np.ones((64, 1024, 1024), "uint8"), chunks=chunks)
    # The other files end in voxels, and raw files start with them too.
    for patterns, most_for_each in [
        (["volume.ome.tif", "volume.nii.gz", "ome/z*", "png/z*"], 0),
        (["volume.*"], 4),
        (["tif/z*"], 2),
        (["raw/z*"], 4),
    ]:
        mounted = mount(tmp_path / "a.zarr")
        paths = [path for pattern in patterns for path in sorted((mounted / "0/menu").glob(pattern))]
        assert len(paths) >= 10
        for path in paths:
            probe(path)
        assert mounted.status()["chunks_decoded"] <= most_for_each * len(paths), patterns


def test_an_mrcs_is_a_stack_of_images(tmp_path, mount):
    voxels = random_volume((5, 6, 7), "float32")
    calibrated(tmp_path / "a.zarr", voxels)
    path = mount(tmp_path / "a.zarr") / "0/volume.mrcs"
    assert mrcfile.validate(path, io.StringIO())
    with mrcfile.open(path) as mrc:
        assert mrc.is_image_stack() and mrc.voxel_size.item() == (2500, 5000, 20000)
        assert_same(mrc.data, voxels)


def test_int8_mrc_is_signed_in_itk(tmp_path, mount):
    voxels = random_volume((3, 6, 7), "int8")
    voxels[0] = np.abs(voxels[0] // 2)
    array = store(tmp_path / "a.zarr", voxels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    assert sitk.ReadImage(mounted / "stats/z0000.mrc").GetPixelID() == sitk.sitkInt8
    image = sitk.ReadImage(mounted / "volume.mrc")
    assert_same(sitk.GetArrayFromImage(image), voxels)
    # ITK has no way to write int8 as MRC.
    sitk.WriteImage(sitk.Cast(sitk.Maximum(image, -6), sitk.sitkInt16), mounted / "as_int16/volume.mrc")
    mounted.unmount()
    assert_same(array[...], np.maximum(voxels, -6))


def statistics(path):
    with mrcfile.open(path, header_only=True) as mrc:
        return [float(mrc.header[field]) for field in ["dmin", "dmax", "dmean", "rms"]]


def test_statistics_are_exact_for_a_few_chunks_and_sampled_for_many(tmp_path, mount):
    small = random_volume((4, 9, 10), "float32")
    small[1, 2, 3] = np.nan
    store(tmp_path / "stores/small", small)
    ramp = np.linspace(0, 300, 24)[:, None, None]
    large = (random_volume((24, 160, 160), "float32") + ramp + 1e4).astype("float32")
    store(tmp_path / "stores/large", large, (4, 16, 16))
    mounted = mount(tmp_path / "stores")

    minimum, maximum, mean, deviation = statistics(mounted / "large/stats/volume.mrcs")
    assert mounted.status()["chunks_decoded"] <= 32
    assert large.min() <= minimum < mean - 2 * deviation and mean + 2 * deviation < maximum <= large.max()
    assert abs(mean - large.mean()) < 0.1 * large.std() and deviation == pytest.approx(large.std(), rel=0.1)
    for name, voxels in {"volume.mrc": small, "z0002.mrc": small[2], "x_..0by-2/volume.mrc": small[..., :0:-2]}.items():
        exact = [measure(voxels) for measure in [np.nanmin, np.nanmax, np.nanmean, np.nanstd]]
        assert statistics(mounted / "small/stats" / name) == pytest.approx(exact, rel=1e-4), name
    assert mrcfile.validate(mounted / "small/stats/z0002.mrc", io.StringIO())


def test_channels_follow_the_view(tmp_path, mount):
    pyramid(tmp_path / "a.zarr", [random_volume((3, 2, 6, 7), "uint16")], "czyx", channels=CHANNELS)
    folder = mount(tmp_path / "a.zarr") / "0"
    channels = [{"name": name, "color": color, "range": list(ends)} for name, color, ends in CHANNELS]
    assert info_of(folder)["channels"] == channels
    assert info_of(folder / "c_..by-2+as_float32")["channels"] == channels[::-2]
    assert info_of(folder / "c_1")["channels"] == [channels[1]]
    assert info_of(folder / "c_1+range_0..9")["channels"] == [channels[1] | {"range": None}]
    assert "channels" not in info_of(folder / "axes_zcyx")

    with tifffile.TiffFile(folder / "volume.tif") as tiff:
        about = tiff.imagej_metadata
    assert about["Labels"] == [name for name, _, _ in CHANNELS] * 2
    assert list(about["Ranges"]) == [end for _, _, ends in CHANNELS for end in ends]
    assert [bytes(table[:, -1]).hex().upper() for table in about["LUTs"]] == [color for _, color, _ in CHANNELS]
    with tifffile.TiffFile(folder / "c0002_z0001.tif") as tiff:
        assert (tiff.imagej_metadata["min"], tiff.imagej_metadata["max"]) == CHANNELS[2][2]


@pytest.mark.parametrize("name", ["volume.ome.tif", "volume.tif"])
@pytest.mark.parametrize("dtype", ["uint16", "int16"])
def test_channels_survive_import(tmp_path, mount, dest, name, dtype):
    voxels = random_volume((3, 2, 6, 7), dtype)
    pyramid(tmp_path / "a.zarr", [voxels], "czyx", channels=CHANNELS)
    folder = mount(tmp_path / "a.zarr") / "0"
    (tmp_path / name).write_bytes((folder / name).read_bytes())
    slicefs("import", tmp_path / name, dest)
    imported = mount(dest) / "0"
    assert info_of(imported)["channels"] == info_of(folder)["channels"]
    assert_same(tifffile.imread(imported / "volume.tif"), voxels.swapaxes(0, 1))


def test_everything_in_the_menu_can_be_clicked_and_its_examples_typed(tmp_path, mount):
    voxels = random_volume((4, 6, 7), "uint8")
    store(tmp_path / "a.zarr", voxels)
    root = mount(tmp_path / "a.zarr", "--view", "menu").path
    folders = {os.path.relpath(folder, root) for folder, _, _ in os.walk(root)}
    assert folders == {
        os.path.normpath(f"{plane}/{name}") for plane in [".", "xz", "yz"] for name in ["", "raw", "tif", "ome"]
    }
    assert_same(tifffile.imread(root / "xz/ome/y0005.ome.tif"), voxels[:, 5])
    examples = re.findall(r"^\w_0\.\.\S+$", (root / "README.txt").read_text(), re.MULTILINE)
    expected = [voxels, voxels[:, :3, :4], voxels, voxels[..., ::2]]
    for example, shown in zip(examples, expected, strict=True):
        assert_same(tifffile.imread(root / example / "volume.tif"), shown, example)


def test_every_selection_has_a_spelling_that_windows_allows(tmp_path, mount):
    voxels = random_volume((4, 6, 7), "uint8")
    store(tmp_path / "a.zarr", voxels)
    mounted = mount(tmp_path / "a.zarr")
    for name, expected in {
        "z_1..end": voxels[1:],
        "x_..endby-2+y_-2..end": voxels[:, -2:, ::-2],
        "spacing_1um+z_2um..end": voxels[2:],
        "[1..3,...,..by-2]": voxels[1:3, ..., ::-2],
        "[None,..,2..end,-1]": voxels[None, :, 2:, -1],
    }.items():
        assert not re.search(r'[<>:"|?*]|[. ]$', name)
        assert_same(read_volume(mounted / name), expected, name)


def test_a_crop_outside_the_volume_names_the_valid_range(tmp_path):
    calibrated(tmp_path / "a.zarr", random_volume((4, 6, 7), "uint8"))
    dataset = stores.make_precomputed(tmp_path / "b", random_volume((4, 6, 7), "uint8"), offset=(1200, -5, 30))
    for source, view, valid in [
        ("a.zarr", "0/y_100..200", "y_0..6, or y_-4.25um..-1.25um"),
        ("a.zarr", "0/z_1..3/z_50um..60um", "z_0..2, or z_11um..15um"),
        ("a.zarr", "0/z_1um", "z_0..4, or z_9um..17um"),
        ("a.zarr", "0/[:,:,9:]", "x_0..7"),
        ("b", f"{dataset.name}/z_0vx..10vx", "z_0..4, or z_1200vx..1204vx"),
    ]:
        assert valid in slicefs("cat", tmp_path / source, f"{view}/volume.raw", status=1).stderr
