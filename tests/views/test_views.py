"""Views through real mounts, against NumPy and SciPy."""

import errno
import io
import os

import mrcfile
import nrrd
import numpy as np
import pytest
import tifffile
import zarr
from scipy.ndimage import map_coordinates
from support import stores
from support.harness import random_volume, read_volume, slicefs
from support.stores import info_of
from support.views import assert_same, listed, store


def calibrated(path, voxels, scale, translation=(0, 0, 0), unit="nanometer"):
    transforms = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
    multiscale = {
        "axes": [{"name": name, "type": "space", "unit": unit} for name in "zyx"],
        "datasets": [{"path": "0", "coordinateTransformations": transforms}],
    }
    zarr.create_group(path, attributes={"ome": {"version": "0.5", "multiscales": [multiscale]}})
    store(path / "0", voxels, tuple(max(5, n // 4) for n in voxels.shape), "zyx")
    return path / "0"


def random_index(rng, length):
    """A position, or a slice that is not empty; its ends may be negative or out of range."""
    if rng.random() < 0.15:
        return int(rng.choice([-length, rng.integers(-length, length)]))
    while True:
        start, stop = (None if rng.random() < 0.4 else int(rng.integers(-length - 3, length + 4)) for _ in range(2))
        index = slice(start, stop, int(rng.choice([1, 1, 2, 3, -1, -2])))
        if range(length)[index]:
            return index


def spell(index, between, before_step):
    if not isinstance(index, slice):
        return "..." if index is Ellipsis else str(index)
    start, stop = ("" if end is None else end for end in (index.start, index.stop))
    return f"{start}{between}{stop}{before_step}{index.step}"


def random_view(rng, array, axes):
    """A path component, and the NumPy view and the axes that it stands for."""
    if rng.random() < 0.5:
        picks = {name: random_index(rng, n) for name, n in zip(axes, array.shape, strict=True) if rng.random() < 0.7}
        name = "+".join(f"{axis}_{spell(index, '..', 'by')}" for axis, index in picks.items()) or "raw"
        indexes = [picks.get(axis, slice(None)) for axis in axes]
        spelt = [*indexes, Ellipsis]
    else:
        indexes = [random_index(rng, length) for length in array.shape]
        first, last = sorted(rng.integers(0, len(axes) + 1, 2))
        spelt = [*indexes[:first], Ellipsis, *indexes[last:]]
        indexes[first:last] = [slice(None)] * (last - first)
        if "n" not in axes and rng.random() < 0.3:
            spelt, indexes, axes = [None, *spelt], [None, *indexes], ["n", *axes]
        name = f"[{','.join(spell(index, ':', ':') for index in spelt)}]"
    return name, array[tuple(spelt)], [a for a, index in zip(axes, indexes, strict=True) if not isinstance(index, int)]


@pytest.mark.parametrize("seed", range(2))
def test_random_nested_views_read_and_write_as_numpy(tmp_path, mount, seed):
    rng = np.random.default_rng(seed)
    model = random_volume((3, 9, 14, 17), "uint16", seed)
    array = store(tmp_path / "a.zarr", model, (2, 4, 5, 6), shards=(2, 8, 10, 12) if seed else None)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    for case in range(80):
        outer, view, axes = random_view(rng, model, list("czyx"))
        inner, view, axes = random_view(rng, view, axes)
        folder = mounted / outer / inner
        assert info_of(folder)["axes"] == axes, folder
        assert_same(read_volume(folder), view, folder)
        names = listed(folder)
        assert names == sorted(names)
        assert b"".join((folder / name).read_bytes() for name in names) == view.tobytes(), folder

        new = random_volume((view.size,), "uint16", case).reshape(view.shape)
        if case % 2:
            np.save(folder / "volume.npy", new)
        else:
            content = bytearray(view.tobytes())
            start, stop = sorted(rng.integers(0, len(content) + 1, 2))
            content[start:stop] = new.tobytes()[start:stop]
            with open(folder / "volume.raw", "r+b") as file:
                file.seek(start)
                file.write(content[start:stop])
            new = np.frombuffer(content, "uint16").reshape(view.shape)
        view[...] = new
        assert_same(read_volume(mounted.path), model, folder)
    mounted.unmount()
    assert_same(array[...], model)


@pytest.mark.parametrize("layout", ["npy", "tif", "mrc", "raw"])
def test_terms_compose_with_each_other_and_every_layout(tmp_path, mount, layout):
    model = random_volume((6, 20, 22), "uint8")
    array = zarr.open_array(calibrated(tmp_path / "a.zarr", model, [40, 8, 8]))
    mounted = mount(tmp_path / "a.zarr/0", "--rw")
    folder = mounted / f"y_16nm..144nm+as_int16/[::-1,...,1::2]/xz+{layout}+tiles_4x3x5+halo_1"
    dataset = model[::-1, :, 1::2].swapaxes(0, 1)
    name = f"y0006_z0003_x0011.{layout}"
    read = {"npy": np.load, "tif": tifffile.imread, "mrc": mrcfile.read}.get(layout)
    tile = read(folder / name) if read else np.fromfile(folder / name, "int16").reshape(6, 4, 7)
    assert_same(tile, dataset[5:11, 2:6, 4:11].astype("int16"))

    write = {
        "npy": np.save,
        "tif": lambda path, voxels: tifffile.imwrite(path, voxels, photometric="minisblack"),
        "mrc": mrcfile.write,
        "raw": lambda path, voxels: voxels.tofile(path),
    }
    write[layout](folder / "out" / name, tile // 2)
    dataset[6:10, 3:6, 5:10] //= 2
    assert listed(folder / "out") == [name]
    mounted.unmount()
    assert_same(array[...], model)


def test_store_coordinates_include_the_offset(tmp_path, mount):
    model = random_volume((6, 14, 17), "uint8")
    dataset = stores.make_precomputed(tmp_path / "a", model, offset=(1200, -5, 30))
    mounted = mount(tmp_path / "a", "--rw")
    folder = mounted / dataset.name / "z_1201vx..1204vx+y_-3vx..2vx+x_40vx.."
    assert_same(read_volume(folder), model[1:4, 2:7, 10:])
    assert info_of(folder)["voxel_offset"] == [1201, -3, 40]
    assert info_of(folder)["origin"] == pytest.approx(np.multiply([1201, -3, 40], info_of(folder)["voxel_size"]))
    (folder / "z0002.raw").write_bytes(bytes(35))
    model[2, 2:7, 10:] = 0
    mounted.unmount()
    assert_same(stores.read(dataset), model)


def test_other_planes_and_names(tmp_path, mount):
    model = random_volume((6, 14, 17), "int16")
    array = store(tmp_path / "a.zarr", model)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    assert listed(mounted / "xz") == [f"y{y:04}.raw" for y in range(14)]
    assert (mounted / "xz/y0012.raw").read_bytes() == model[:, 12].tobytes()
    assert_same(tifffile.imread(mounted / "yz+tif/x0012.tif"), model[:, :, 12])
    assert_same(read_volume(mounted / "yz/z_..by-1"), model[::-1].transpose(2, 0, 1))
    assert (mounted / "be/z0001.raw").read_bytes() == model[1].astype(">i2").tobytes()
    assert listed(mounted / "z_1..by2+npy") == ["z0001.npy", "z0003.npy", "z0005.npy"]
    assert listed(mounted / "z_4..2by-1") == ["z0000.raw", "z0001.raw"]
    assert listed(mounted / "z_3") == ["slice.raw"]
    assert not any((mounted / name).exists() for name in ["z1.raw", "z00001.raw", "z_1..by2/z0002.raw"])
    assert {"raw", "tif", "volume.tif", "volume.nrrd", "info.json"} <= set(listed(mounted / "menu"))
    assert listed(mounted / "menu/tif") == listed(mounted / "tif")

    model[:, 3] += 1
    (mounted / "xz/y0003.raw").write_bytes(model[:, 3].tobytes())
    model[:, :, 16] += 2
    tifffile.imwrite(mounted / "yz/x0016.tif", model[:, :, 16])
    model[2] += 3
    (mounted / "be/z0002.raw").write_bytes(model[2].astype(">i2").tobytes())
    mounted.unmount()
    assert_same(array[...], model)


def test_unusual_axes_and_ranks(tmp_path, mount):
    colour = random_volume((4, 6, 7, 3), "uint8")
    store(tmp_path / "all/colour", colour)
    store(tmp_path / "all/xyz", colour[..., 0], axes="xyz")
    store(tmp_path / "all/odd", colour[..., 0], axes=["../a b", "row", "col"])
    store(tmp_path / "all/line", colour[0, 0, :, 0])
    store(tmp_path / "all/point", np.array(5, "int32"))
    store(tmp_path / "all/no_slices", colour[:0, ..., 0])
    store(tmp_path / "all/no_rows", colour[:, :0, :, 0])
    root = mount(tmp_path / "all")
    assert_same(read_volume(root / "colour/axes_zyxc"), colour.transpose(0, 3, 1, 2))
    assert_same(tifffile.imread(root / "colour/axes_zyxc+rgb/z0002.tif"), colour[2])
    assert_same(np.load(root / "colour/axes_zyxc+rgb+tiles_4/z0000_y0004_x0004.npy"), colour[:, 4:, 4:])
    assert_same(read_volume(root / "xyz"), colour[..., 0].T)
    assert listed(root / "odd")[1] == "a_b0001.raw"
    assert_same(np.load(root / "odd/a_b_1+col_2../slice.npy"), colour[1, :, 2:, 0])
    assert_same(np.load(root / "line/tiles_4+halo_1/x0004.npy"), colour[0, 0, 3:, 0])
    assert_same(np.load(root / "point/slice.npy"), np.array(5, "int32"))
    assert listed(root / "no_slices") == listed(root / "no_slices/tif") == listed(root / "no_rows/tiles_2") == []
    assert [(root / "no_rows" / name).read_bytes() for name in listed(root / "no_rows")] == [b""] * 4


def test_world_coordinates_and_true_origins(tmp_path, mount):
    model = random_volume((8, 20, 30), "uint8")
    root = mount(calibrated(tmp_path / "a.zarr", model, [40, 8, 0.1], [1000, -16, 0]))
    for name, expected in {
        "z_1.04um..1.2um": model[1:5],
        "z_1041nm..1201nm": model[2:6],
        "y_-8nm..160A+x_0.3nm..0.7nm": model[:, 1:4, 3:7],
        "z_..by-1/z_1.04um..1.2um": model[4:0:-1],
        "z_2../z_3vx..6vxby2": model[3:6:2],
        "z_1.07um": model[2],
        "z_..by-1/z_2vx": model[2],
        "spacing_2um/y_..1um": model[:, :3],
    }.items():
        assert_same(read_volume(root / name), expected, name)
    view = root / "z_2..by3+y_..by-1+x_10.."
    assert info_of(view)["voxel_size"] == pytest.approx([120, -8, 0.1])
    assert info_of(view)["origin"] == pytest.approx([1080, 136, 1])
    header = nrrd.read_header(str(view / "volume.nrrd"))
    assert np.diag(header["space directions"]) == pytest.approx([0.1, -8, 120])
    assert header["space origin"] == pytest.approx([1, 136, 1080])
    assert info_of(root / "z_2..+voxel_80nmx4nmx0.1nm")["origin"] == pytest.approx([1100, -18, 0])
    assert info_of(root / "tiles_80nmx80nmx1nm+halo_9nm")["tile"] == [2, 10, 10]
    assert info_of(root / "tiles_80nmx80nmx1nm+halo_9nm")["halo"] == [1, 2, 90]


@pytest.mark.parametrize("size", [2.31245, float(np.float32(2.31245))])
def test_counts_tolerate_rounding(tmp_path, mount, size):
    model = random_volume((8, 8, 1800), "uint8")
    root = mount(calibrated(tmp_path / "a.zarr", model, [size] * 3, unit="angstrom"))
    assert_same(read_volume(root / "voxel_18.4996A"), model[4::8, 4::8, 4::8])


def resampled(voxels, old, new, order):
    centres = [(np.arange(int(n * a / b)) + 0.5) * b / a - 0.5 for n, a, b in zip(voxels.shape, old, new, strict=True)]
    return map_coordinates(voxels, np.meshgrid(*centres, indexing="ij"), order=order, mode="nearest")


def test_resampling_equals_scipy(tmp_path, mount):
    model = random_volume((9, 31, 26), "uint16")
    root = mount(calibrated(tmp_path / "a.zarr", model, [40, 8, 8]))
    crops = [("raw", model, (40, 8, 8)), ("z_1..8+y_3..by2+x_..4by-1", model[1:8, 3::2, :4:-1], (40, 16, 8))]
    for crop, voxels, old in crops:
        for new in [(8, 8, 8), (16, 16, 16), (25, 11, 5), (120, 50, 24)]:
            view = root / crop / ("voxel_" + "x".join(f"{size}nm" for size in new))
            nearest, linear = resampled(voxels, old, new, 0), resampled(voxels.astype(float), old, new, 1)
            assert_same(read_volume(view), nearest, view)
            assert_same(read_volume(view / "z_..by-2+x_1..by3+xz"), nearest[::-2, :, 1::3].swapaxes(0, 1), view)
            assert_same(np.load(view / "tiles_2+halo_0x1x0/z0000_y0002_x0002.npy")[:, :2], nearest[:2, 1:3, 2:4], view)
            np.testing.assert_allclose(read_volume(view / "linear"), linear, rtol=0, atol=0.500001)
            np.testing.assert_allclose(read_volume(view.parent / f"as_float64+linear+{view.name}"), linear, atol=1e-6)
    twice = resampled(resampled(model, (40, 8, 8), [12] * 3, 0), [12] * 3, [30] * 3, 0)
    assert_same(read_volume(root / "voxel_12nm/voxel_30nm"), twice)
    # A halo goes on past the crop that was resampled.
    tile = np.load(root / "y_8..16+voxel_16nm+tiles_99+halo_2/z0000_y0000_x0000.npy")
    assert_same(tile, resampled(model, (40, 8, 8), [16] * 3, 0)[:, 2:10])


def test_resampling_computes_only_what_is_read(tmp_path, mount):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(100_000,) * 3, chunks=(16,) * 3, dtype="uint8")
    array[-16:, -16:, -16:] = 9
    root = mount(tmp_path / "a.zarr")
    with open(root / "spacing_8nm+voxel_3nm+linear/volume.raw", "rb") as file:
        assert file.seek(-4, os.SEEK_END) == 266_666**3 - 4
        assert file.read() == bytes([9] * 4)
    assert root.status()["chunks_decoded"] == 1
    assert read_volume(root / "spacing_8nm+voxel_200um").shape == (4, 4, 4)


def test_conversions(tmp_path, mount):
    values = np.array([[-1e300, -3.5, -0.5, 0.5, 1.5, 100, 254.5, 2050, 4000, 1e9, np.inf, np.nan]])
    store(tmp_path / "a.zarr", values)
    root = mount(tmp_path / "a.zarr")
    assert_same(read_volume(root / "as_uint8"), np.rint(np.nan_to_num(values).clip(0, 255)).astype("uint8"))
    unit = (values.clip(100, 4000) - 100) / 3900
    for name in ["range_100..4000+as_int16", "as_int16/range_100..4000", "as_float32/range_100..4000+as_int16"]:
        assert_same(read_volume(root / name), np.rint(np.nan_to_num(unit * 65535 - 32768)).astype("int16"))
    assert_same(read_volume(root / "range_100..4000"), unit)
    assert_same(read_volume(root / "as_float32")[:, 1:], values[:, 1:].astype("float32"))


def test_coarse_resampling_passes_over_the_chunks_between_its_voxels(tmp_path, mount):
    model = random_volume((20_000,), "uint8")
    store(tmp_path / "a.zarr", model, (200,))
    mounted = mount(tmp_path / "a.zarr")
    centres = ((np.arange(9) + 0.5) * 2000.5).astype(int)
    assert (mounted / "spacing_1nm+voxel_2000.5nm/volume.raw").read_bytes() == model[centres].tobytes()
    assert mounted.status()["chunks_decoded"] == 9


def test_names_that_cannot_be_served_say_why(tmp_path, mount):
    store(tmp_path / "a.zarr", random_volume((4, 6, 7), "float64"))
    mounted = mount(tmp_path / "a.zarr")
    for name, reason in {
        "q_1..2": "no axis q",
        "z_4": "position 4 is outside",
        "z_-5": "position -5 is outside",
        "z0004.raw": "z = 4",
        "z_..by0": "step is 0",
        "z_3..1": "empty",
        "[0,0,0,0]": "4 indexes",
        "x_1um..2um": "no voxel size",
        "voxel_8nm": "no voxel size",
        "spacing_1nm+voxel_1um": "no voxel of this size fits",
        "tiles_0": "above 0",
        "tiles_2x2": "one for each of z, y, x",
        "axes_zzx": "different letters",
        "rgb": "axis named c",
        "range_3..3": "different ends",
        "volume.mrc": "float64",
    }.items():
        with pytest.raises(FileNotFoundError):
            (mounted / name).stat()
        assert reason in slicefs("status", mounted.path).stdout, name
        path = name if name.endswith((".raw", ".mrc")) else f"{name}/volume.raw"
        assert reason in slicefs("cat", tmp_path / "a.zarr", path, status=1).stderr
    piped = slicefs("cat", tmp_path / "a.zarr", "z_1/x_..by-1/slice.npy", text=False).stdout
    assert_same(np.load(io.BytesIO(piped)), zarr.open_array(tmp_path / "a.zarr")[1][:, ::-1])


def test_a_mistyped_term_names_itself_and_the_nearest(tmp_path, mount):
    source = tmp_path / "all"
    store(source / "a", random_volume((4, 6, 7), "uint8"))
    mounted = mount(source)
    for typo, nearest in {
        "tiff": "tif",
        "liner": "linear",
        "tils_4": "tiles_256",
        "tiles256": "tiles_256",
        "tile_4x4x4": "tiles_256",
        "Halo_2": "halo_16",
        "voxle_8nm": "voxel_8nm",
        "voxel_8": "voxel_8nm",
        "as_unit16": "as_uint16",
        "float32": "as_float32",
        "ot_job": "out_NAME",
        "z_1-4": "z_1..4",
        "y_1:3": "z_100..200",
        "x1..3": "z_100..200",
    }.items():
        assert not (mounted / f"a/npy+{typo}").exists()
        for message in [
            mounted.status()["errors"][-1],
            slicefs("cat", source, f"a/npy+{typo}/volume.raw", status=1).stderr,
            slicefs("run", source, "--view", f"npy+{typo}", "--", "true", status=None).stderr,
        ]:
            assert typo in message and f"'{nearest}'" in message
    for path, hint in {
        "z0001.tiff": "like z0000.raw (.raw, .tif",
        "y_2..+tiles_2/z0_y2_x0.raw": "like z0000_y0002_x0000.raw",
        "[np.newaxis]/volume.raw": "'np.newaxis' is not an integer",
    }.items():
        assert hint in slicefs("cat", source, f"a/{path}", status=1).stderr
    assert "'tiff'" in slicefs("status", mounted.path).stdout
    reported = mounted.status()["errors"]
    for probe in [".git", "Thumbs.db", "z0001.tif.aux.xml", "volume.tfw", "z0001.raw~", "sedA1b2C3", "Makefile"]:
        assert not (mounted / "a" / probe).exists()
    assert mounted.status()["errors"] == reported


def test_an_axis_may_be_spelt_like_a_keyword(tmp_path, mount):
    model = random_volume((4, 6, 7), "uint8")
    store(tmp_path / "all/flat", model[0])
    store(tmp_path / "all/tilts", model, axes=["angle", "y", "x"])
    mounted = mount(tmp_path / "all", "--view", "angle_2")
    assert_same(read_volume(mounted / "tilts"), model[2])
    assert "no axis angle" in info_of(mounted / "flat")["error"]


def test_a_scratch_file_may_be_spelt_like_a_term(tmp_path, mount):
    array = store(tmp_path / "a.zarr", np.zeros((4, 6, 7), "uint8"))
    mounted = mount(tmp_path / "a.zarr", "--rw")
    (mounted / "tmpk3v_41").write_bytes(bytes([9] * 42))
    (mounted / "tmpk3v_41").rename(mounted / "z0001.raw")
    mounted.unmount()
    assert (array[1] == 9).all()


def test_views_that_refuse_writes(tmp_path, mount):
    model = random_volume((4, 6, 7), "uint8")
    array = store(tmp_path / "a.zarr", model)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    for name in ["range_0..9/z0000.raw", "spacing_8nm+voxel_8nm/z0000.raw", "tiles_4+halo_1/z0000_y0000_x0000.raw"]:
        for mode in ["r+b", "wb"]:
            with pytest.raises(OSError) as refusal:
                (mounted / name).open(mode)
            assert refusal.value.errno in (errno.EROFS, errno.EACCES)
    assert mounted.unmount(status=1).stderr.count("was not stored") == 3
    assert_same(array[...], model)
