"""HDF5 files that h5py writes read as h5py reads them."""

import os
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from support.harness import random_volume, read_volume
from support.hdf5 import assert_unreadable, info_of, set_texts, write_big_data_viewer, write_imaris

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {"shuffle": True},
    {"fletcher32": True},
    {"shuffle": True, **hdf5plugin.LZ4(nbytes=64)},
    {"fletcher32": True, **hdf5plugin.Zstd()},
    {**hdf5plugin.BZip2()},
    {**hdf5plugin.Blosc("zstd", shuffle=2)},
    {**hdf5plugin.Bitshuffle(nelems=16)},
    {**hdf5plugin.Bitshuffle(cname="zstd")},
    {**hdf5plugin.Bitshuffle(cname="none")},
]
DTYPES = ["u1", "i1", "<u2", ">u2", ">i2", "<i4", "<u8", ">i8", "<f2", "<f4", ">f4", ">f8", "?", "<c8", ">c16"]
VOLUME = random_volume((6, 10, 12), "u2")


def assert_as_h5py(folder, path, names):
    with h5py.File(path) as file:
        for name in names:
            expected, shown = file[name][()], read_volume(folder / name)
            assert shown.dtype == expected.dtype.newbyteorder("<"), name
            np.testing.assert_array_equal(shown, expected, name)


def add_random_dataset(file, name, rng):
    shape = tuple(int(length) for length in rng.integers(1, 14, rng.integers(1, 5)))
    values = random_volume(shape, rng.choice(DTYPES), rng.integers(1000))
    values[..., : shape[-1] // 2] = values.flat[0]
    options = {"fillvalue": values.flat[-1]} if values.dtype.kind in "iuf" else {}
    if rng.random() < 0.85:
        options["chunks"] = tuple(int(rng.integers(1, length + 1)) for length in shape)
        options["maxshape"] = tuple(rng.choice([length, length, length + 9, None]) for length in shape)
        options |= FILTERS[rng.integers(len(FILTERS))]
    dataset = file.create_dataset(name, shape, values.dtype, **options)
    for _ in range(rng.integers(4)):
        box = tuple(slice(rng.integers(length), None) for length in shape)
        dataset[box] = values[box]


@pytest.mark.parametrize("seed, libver, userblock", [(1, "earliest", 0), (2, "v110", 1024), (3, "latest", 0)])
def test_random_files(tmp_path, mount, seed, libver, userblock):
    rng, path = np.random.default_rng(seed), tmp_path / "random.h5"
    names = [f"group {number % 3}/d{number}" for number in range(60)]
    with h5py.File(path, "w", libver=libver, userblock_size=userblock, track_order=seed == 3) as file:
        for name in names:
            add_random_dataset(file, name, rng)
    mounted = mount(path)
    assert len(os.listdir(mounted / "group 1")) == 20
    assert_as_h5py(mounted.path, path, names)


def test_long_indexes_with_pages_that_were_never_written(tmp_path, mount):
    path, places = tmp_path / "long.h5", [0, 3, 4, 300, 1024, 70_001, 131_100, 135_000, 299_999]
    shapes = {"fixed": (300_000, 2), "extensible": (None, 2), "tree": (None, None)}
    with h5py.File(path, "w", libver="latest") as file:
        for name, maxshape in shapes.items():
            dataset = file.create_dataset(
                name, (300_000, 2), "u4", chunks=(1, 2), maxshape=maxshape, fillvalue=5, compression="gzip"
            )
            for place in [*places, *range(2000, 2400)]:
                dataset[place] = place + 10
    mounted = mount(path)
    for name in shapes:
        for place in [*places, 2222, 5, 1025, 9000, 133_500, 200_000, 299_998]:
            value = place + 10 if place in [*places, 2222] else 5
            assert read_volume(mounted / name / f"y_{place}..{place + 1}").tolist() == [[value] * 2], (name, place)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_rarer_layouts_and_types(tmp_path, mount, libver):
    path = tmp_path / "rare.HDF5"
    with h5py.File(path, "w", libver=libver) as file:
        file["type"] = np.dtype(">u2")
        file.create_dataset("committed", data=VOLUME, dtype=file["type"])
        file["runs"] = random_volume((2, 1001, 701), "u2")
        file["scalar"], file["no rows"] = 3.5, np.zeros((0, 4))
        file.create_dataset("enum", data=VOLUME % 3, dtype=h5py.enum_dtype({"a": 0, "b": 1, "c": 2}, "i2"))
        file.create_dataset("szip", data=VOLUME // 999, compression="szip")
        file.create_dataset("scaled", data=VOLUME // 999, scaleoffset=0)
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_chunk((3, 4, 5))
        settings.set_fletcher32()
        settings.set_filter(hdf5plugin.LZ4_ID)
        settings.set_deflate(1)
        file.create_dataset("checksum first", data=VOLUME, dcpl=settings)
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=VOLUME, dcpl=settings)
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_chunk((4, 4, 5))
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        file.create_dataset("implicit index", data=VOLUME, dcpl=settings)
        file.create_dataset("single chunk", data=VOLUME, chunks=VOLUME.shape, compression="gzip")
        masked = file.create_dataset("masked", data=VOLUME, chunks=(1, 10, 12), shuffle=True, compression="gzip")
        masked.id.write_direct_chunk((1, 0, 0), VOLUME[0].tobytes(), filter_mask=3)
        masked.id.write_direct_chunk((2, 0, 0), zlib.compress(VOLUME[0].tobytes()), filter_mask=1)
        names = [name for name in file if name != "type"]
    assert_as_h5py(mount(path).path, path, names)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_virtual_datasets(tmp_path, mount, libver):
    path = tmp_path / "master.h5"
    for number, options in enumerate([FILTERS[2], FILTERS[2], {"dtype": ">u2"}]):
        with h5py.File(tmp_path / f"part{number}.h5", "w") as file:
            part = file.create_dataset(
                "data", VOLUME.shape, **{"dtype": "u2", **options}, chunks=(2, 4, 5), fillvalue=number
            )
            part[:4] = VOLUME[:4] >> number
    a, b, c = (h5py.VirtualSource(f"part{number}.h5", "data", VOLUME.shape) for number in range(3))
    s = np.s_
    datasets = {
        "frames": ((20, 10, 12), "u2", [(s[:6], a), (s[6:12], b), (s[13:19], c)]),
        "interleaved": ((18, 10, 12), "u2", [(s[0::3], a), (s[1::3], b), (s[2::3], c)]),
        "tiles": ((6, 23, 27), "u2", [(s[:, :10, :12], a), (s[:, 13:, 15:], b), (s[1:4, 11:13, 1:25:2], c[:3, 4:6])]),
        "new axis": ((2, 6, 10, 12), "u2", [(s[0], a), (s[1], b)]),
        "planes": ((2, 5, 6), "u2", [(s[0], a[1, ::2, ::2]), (s[1], b[:5, 3, 6:])]),
        "clipped": (VOLUME.shape, "i1", [(s[:], a)]),
        "floats": (VOLUME.shape, "f4", [(s[:], c)]),
        "nested": ((8, 10, 12), "u2", [(s[:], h5py.VirtualSource(".", "frames", (20, 10, 12))[3:11])]),
        "unmapped": ((2, 3, 4), "u2", []),
    }
    with h5py.File(path, "w", libver=libver) as file:
        for name, (shape, dtype, mappings) in datasets.items():
            layout = h5py.VirtualLayout(shape, dtype)
            for box, source in mappings:
                layout[box] = source
            file.create_virtual_dataset(name, layout, fillvalue=77)
    assert_as_h5py(mount(path).path, path, datasets)


def test_links(tmp_path, mount):
    (tmp_path / "raw data").mkdir()
    with h5py.File(tmp_path / "raw data/größe.h5", "w") as file:
        file["g/data"], file["up"] = VOLUME, h5py.ExternalLink("../beside.h5", "data")
    with h5py.File(tmp_path / "beside.h5", "w") as file:
        file["data"] = VOLUME
    with h5py.File(tmp_path / "main.nxs", "w") as file:
        file["group"] = h5py.ExternalLink("raw data/größe.h5", "/g")
        file["twice"] = h5py.ExternalLink("raw data/größe.h5", "up")
        file["moved"] = h5py.ExternalLink(str(tmp_path / "detector/beside.h5"), "data")
        file["windows"] = h5py.ExternalLink("D:\\scans\\beside.h5", "data")
        file["a/soft"], file["a/relative"] = h5py.SoftLink("/group/data"), h5py.SoftLink("soft")
    (tmp_path / "stray.h5").write_bytes(b"")
    mounted = mount(tmp_path / "main.nxs")
    for name in ["group/data", "twice", "moved", "windows", "a/soft", "a/relative"]:
        np.testing.assert_array_equal(read_volume(mounted / name), VOLUME)
    assert not (mounted / "other").exists()
    np.testing.assert_array_equal(read_volume(mount(tmp_path / "main.nxs/group/data").path), VOLUME)


def test_axes_and_voxel_sizes(tmp_path, mount):
    with h5py.File(tmp_path / "axes.h5", "w", libver="latest") as file:
        for name in ["labels", "nexus/data", "nexus/other", "scales", "wrong"]:
            file[name] = VOLUME
        for dimension, label in zip(file["labels"].dims, "XYZ", strict=True):
            dimension.label = label
        file["labels"].attrs.update({f"note {number}": number for number in range(30)}, element_size_um=[3, 2, 1])
        file["nexus"].attrs.update(signal="data", axes=["rotation angle", ".", "."])
        for dimension, name in zip(file["scales"].dims, ["time", "lat", "lon"], strict=True):
            file[name] = np.arange(3)
            file[name].make_scale()
            dimension.attach_scale(file[name])
        file["scales"].attrs.update(scale_factor=0.01, add_offset=0)
        file["wrong"].attrs.update(element_size_um=[1, -1, 1])
    mounted = mount(tmp_path / "axes.h5")
    labels = info_of(mounted / "labels")
    assert (labels["stored_axes"], labels["voxel_size"], labels["unit"]) == (["x", "y", "z"], [3, 2, 1], ["um"] * 3)
    assert info_of(mounted / "nexus/data")["axes"] == ["rotation_angle", "y", "x"]
    assert info_of(mounted / "nexus/other")["axes"] == ["z", "y", "x"]
    assert info_of(mounted / "scales")["axes"] == ["time", "lat", "lon"]
    assert "scale_factor of 0.01" in info_of(mounted / "scales")["warning"]
    assert "element_size_um" in info_of(mounted / "wrong")["warning"]


def test_imaris(tmp_path, mount):
    finest = random_volume((11, 2, 5, 10, 20), "u2")
    levels = [finest, *[finest[..., ::2, ::2]] * 10]
    write_imaris(tmp_path / "brain.ims", [finest, *(level[:1] for level in levels[1:])])
    with h5py.File(tmp_path / "brain.ims", "r+") as file:
        del file["DataSet/ResolutionLevel 0/TimePoint 4/Channel 1"]
        set_texts(file["DataSet/ResolutionLevel 9/TimePoint 0/Channel 0"], ImageSizeX=99)
    mounted = mount(tmp_path / "brain.ims")
    assert sorted(os.listdir(mounted.path), key=int) == [str(number) for number in range(11)]
    info = info_of(mounted / "0")
    assert (info["axes"], info["voxel_size"][2:], info["origin"][2:]) == (list("tczyx"), [4, 3, 2], [12, 1.5, 1])
    np.testing.assert_array_equal(read_volume(mounted / "0/t_5..11"), finest[5:])
    np.testing.assert_array_equal(read_volume(mounted / "10"), levels[10][0])
    assert info_of(mounted / "10")["voxel_size"][1:] == [4, 6, 4]
    assert_unreadable(mounted / "0/t_4/c_1/volume.raw")
    assert_unreadable(mounted / "9/volume.raw")


def test_big_data_viewer(tmp_path, mount):
    (tmp_path / "lab").mkdir()
    xml = write_big_data_viewer(tmp_path / "lab/my embryo", {4: VOLUME, 6: VOLUME // 2, 7: VOLUME}, "3-6")
    expected = [0 * VOLUME, VOLUME, 0 * VOLUME, VOLUME // 2]
    mounted = mount(tmp_path / "lab")
    assert "my embryo.h5" in os.listdir(mounted.path)
    for name in [xml.name, "my embryo.h5"]:
        assert os.listdir(mounted / name) == ["s00"]
        info = info_of(mounted / name / "s00/0")
        assert (info["dtype"], info["axes"], info["voxel_size"][1:]) == ("uint16", list("tzyx"), [2, 0.5, 0.25])
        np.testing.assert_array_equal(read_volume(mounted / name / "s00/0"), expected)
    xml.unlink()
    alone = mount(tmp_path / "lab/my embryo.h5") / "s00/0"
    np.testing.assert_array_equal(read_volume(alone), [VOLUME, VOLUME // 2, VOLUME])
    assert "my embryo.xml" in info_of(alone)["warning"]
