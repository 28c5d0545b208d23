"""Labels with large ids, edited through `as_` and `ids`."""

import csv
import shutil
from concurrent.futures import ThreadPoolExecutor

import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from support.harness import PROJECT, random_volume, read_volume, run, slicefs, wait_until
from support.views import assert_same, listed, store

A, B, C = 2**40 + 1, 2**40 + 2, 2**64 - 1


def table_of(folder):
    with open(folder / "ids.csv", newline="") as file:
        return {int(row["number"]): int(row["id"]) for row in csv.DictReader(file)}


def ids_in(folder):
    """The ids that a folder's numbers stand for."""
    numbers = read_volume(folder)
    assert numbers.dtype == "uint16"
    return np.vectorize(table_of(folder).get, ["uint64"])(numbers)


def assert_refused(mounted, name, voxels, reason):
    edit = mounted.path.parent / "edit.npy"
    np.save(edit, voxels)
    run("cp", edit, mounted / name, status=1)
    wait_until(lambda: any(reason in report for report in mounted.status()["rejected"]))


@pytest.fixture
def labels():
    labels = np.zeros((3, 6, 7), "uint64")
    labels[0, :2], labels[1, 2:4], labels[1, 4], labels[2, 1:3, 2:5] = 7, A, B, C
    return labels


def test_a_narrow_type_keeps_what_was_not_painted(tmp_path, mount, labels):
    array = store(tmp_path / "a.zarr", labels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    for number, (dtype, name) in enumerate([("uint16", "z0001.tif"), ("uint8", "z0001.tif"), ("float32", "z0001.tif")]):
        shown = tifffile.imread(mounted / f"as_{dtype}" / name)
        shown[1:3, number] = labels[1, 1:3, number] = 100 + number
        shown[4, number] = labels[1, 4, number] = 0
        tifffile.imwrite(mounted / f"as_{dtype}" / name, shown)
        assert_same(read_volume(mounted.path), labels, dtype)
    with mrcfile.mmap(mounted / "as_uint16/volume.mrc", "r+") as mrc:
        mrc.data[2, 1, 1:3] = labels[2, 1, 1:3] = 5
    mounted.sync()
    # This file shows nothing inexactly, so its highest value means itself.
    labels[0, 5] = 65535
    np.save(mounted / "as_uint16/z0000.npy", labels[0].astype("uint16"))
    mounted.unmount()
    assert_same(array[...], labels)


def test_a_save_that_is_flushed_before_it_is_filled_keeps_the_large_ids(tmp_path, mount, labels):
    array = store(tmp_path / "a.zarr", labels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    shown = read_volume(mounted / "as_uint16").copy()
    shown[0, 0, 0] = labels[0, 0, 0] = 9
    mapped = np.memmap(mounted / "as_uint16/volume.raw", "uint16", "w+", shape=labels.shape)
    mapped[...] = shown
    mapped.flush()
    del mapped
    mounted.unmount()
    assert_same(array[...], labels)


def test_a_file_of_numbers_that_is_saved_beside_its_folder_is_sent_back_there(tmp_path, mount, labels):
    array = store(tmp_path / "a.zarr", labels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    advice = "not uint64; save it into the folder that it was opened from, with its ids or as_ term"
    assert_refused(mounted, "y_0..4/volume.npy", read_volume(mounted / "y_0..4+ids"), advice)
    mounted.unmount(status=1)
    assert_same(array[...], labels)


def test_a_new_value_that_could_stand_for_several_is_refused(tmp_path, mount, labels):
    signed = labels.astype("int64")
    arrays = [store(tmp_path / "stores/u", labels), store(tmp_path / "stores/i", signed)]
    mounted = mount(tmp_path / "stores", "--rw")
    for name, value, reason in [
        ("u/as_uint16/z0001.npy", 65535, "65535 could stand for several uint64"),
        ("u/as_uint8/volume.npy", 255, "255 could stand for several uint64"),
        ("u/as_float32/z0001.npy", 2**25, "33554432 could stand for several uint64"),
        ("u/as_float32/z0000.npy", 0.5, "new value 0.5"),
        ("u/as_int16/z0000.npy", -1, "new value -1"),
        ("i/as_uint16/z0002.npy", 0, "0 could stand for several int64"),
    ]:
        shown = np.load(mounted / name)
        shown[..., 0, 0] = value
        if value == 0:
            # The slice shows -1 as 0, and a voxel that held something else gets that value.
            signed[2, 0, 0] = 3
            np.save(mounted / "i/z0002.npy", signed[2])
        assert_refused(mounted, name, shown, reason)
    # Without negative values in the file, 0 is just the background.
    shown = np.load(mounted / "i/as_uint16/z0001.npy")
    shown[2] = signed[1, 2] = 0
    np.save(mounted / "i/as_uint16/z0001.npy", shown)
    mounted.unmount(status=1)
    assert_same(arrays[0][...], labels)
    assert_same(arrays[1][...], signed)


def test_numbers_keep_their_meaning_across_saves_and_mounts(tmp_path, mount, labels):
    array = store(tmp_path / "a.zarr", labels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    folder = mounted / "ids"
    table = {0: 0, 1: 7, 2: A, 3: B, 4: C}
    assert table_of(folder) == table_of(folder / "tif/z_1..") == table
    assert listed(folder) == ["z0000.raw", "z0001.raw", "z0002.raw"]
    assert_same(ids_in(folder), labels)
    assert table_of(mounted / "z_1/ids") == {0: 0, 1: A, 2: B}

    numbers = tifffile.imread(folder / "volume.tif")
    numbers[numbers == 2], labels[labels == A] = 3, B
    numbers[0, 5], labels[0, 5] = 4, C
    tifffile.imwrite(folder / "volume.tif", numbers, photometric="minisblack")
    labels[2, 5] = 5
    np.save(mounted / "z0002.npy", labels[2])
    assert_same(ids_in(folder), labels)
    mounted.unmount()
    assert_same(array[...], labels)

    # The id that was merged away keeps its number, and so can be painted back.
    mounted = mount(tmp_path / "a.zarr", "--rw")
    assert table_of(mounted / "ids") == table | {5: 5}
    np.save(mounted / "ids/z0000.npy", np.full((6, 7), 2, "uint16"))
    mounted.unmount()
    assert (array[0] == A).all()


@pytest.mark.parametrize("view", ["ids", "z_0..3+ids", "z_1..+ids", "spacing_1um+z_1um..+ids"])
def test_numbers_keep_their_meaning_when_the_dataset_grows(tmp_path, mount, labels, view):
    array = store(tmp_path / "a.zarr", labels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    table = table_of(mounted / view)
    mounted.unmount()
    array.append(np.ones((1, 6, 7), "uint64"))
    array[0, 0, 0] = 2
    assert table.items() <= table_of(mount(tmp_path / "a.zarr", "--rw") / view).items()


def test_a_number_that_the_table_lacks_needs_a_start_for_new_ids(tmp_path, mount, labels):
    labels[0, 5, 6] = 9_000_001
    array = store(tmp_path / "a.zarr", labels)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    numbers = np.load(mounted / "ids/z0001.npy")
    numbers[2], numbers[3] = 60_000, 60_001
    assert_refused(mounted, "ids/z0001.npy", numbers, "60000 is not in ids.csv")
    assert_same(read_volume(mounted.path), labels)

    np.save(mounted / "ids_9000000/z0001.npy", numbers)
    labels[1, 2], labels[1, 3] = 9_000_000, 9_000_002
    # From now on the numbers are known, with or without the start.
    np.save(mounted / "ids/z0001.npy", numbers)
    assert table_of(mounted / "ids")[60_001] == 9_000_002
    # Another crop has its own table, and must not hand out the same ids.
    np.save(mounted / "z_2+y_5+ids_9000002/volume.npy", np.full(7, 60_000, "uint16"))
    labels[2, 5] = 9_000_003
    mounted.unmount()
    assert_same(array[...], labels)


def test_mounts_that_number_at_the_same_time_agree(tmp_path, mount):
    labels = random_volume((8, 5, 5), "uint64")
    store(tmp_path / "a.zarr", labels)
    # One table, to which each mount adds the ids of one slice after the other.
    folders = [mount(tmp_path / "a.zarr", "--rw") for _ in range(2)]
    orders = [range(8), range(7, -1, -1)]

    def read(mounted, order):
        return {z: np.load(mounted / f"ids+z_{z}/slice.npy") for z in order}

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(read, folders, orders)
    for z in range(8):
        assert_same(first[z], second[z])
    for mounted in folders:
        assert_same(ids_in(mounted / "ids"), labels)


def test_a_read_only_mount_numbers_in_memory(tmp_path, mount, labels):
    store(tmp_path / "a.zarr", labels, fill_value=A)
    mounted = mount(tmp_path / "a.zarr")
    assert_same(ids_in(mounted / "ids"), labels)
    padded = np.load(mounted / "ids+tiles_8+pad/z0000_y0000_x0000.npy")
    assert table_of(mounted / "ids")[padded[-1, -1, -1]] == A
    assert not (tmp_path / "a.zarr/.slicefs").exists()


def test_views_that_cannot_be_numbered_say_why(tmp_path, mount):
    many = np.arange(2 * 256 * 256, dtype="uint32").reshape(2, 256, 256)
    store(tmp_path / "stores/many", many, (1, 256, 256))
    store(tmp_path / "stores/real", many[:, :4, :4].astype("float32"))
    mounted = mount(tmp_path / "stores", "--rw")
    for name, reason in {
        "many/ids": "more than 65,535 ids; crop",
        "many/z_1+ids": "more than 65,535 ids; crop",
        "many/as_uint16+ids": "put it before as_",
        "many/z_0+ids_4294967296": "between 1 and 4294967295",
        "real/ids": "integer type",
    }.items():
        assert not (mounted / name).exists()
        assert reason in slicefs("cat", tmp_path / "stores", f"{name}/volume.raw", status=1).stderr
    assert_same(read_volume(mounted / "many/z_0+ids"), many[0].astype("uint16"))


def test_a_view_too_large_to_scan_is_numbered_as_it_is_read(tmp_path, mount):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(100_000,) * 3, chunks=(8,) * 3, dtype="uint64")
    array[-1, -1, -4:] = [B, 0, A, B]
    mounted = mount(tmp_path / "a.zarr", "--rw")
    assert table_of(mounted / "ids") == {0: 0}
    with open(mounted / "ids/z99999.raw", "rb", buffering=0) as file:
        file.seek(-8, 2)
        assert np.frombuffer(file.read(), "uint16").tolist() == [2, 0, 1, 2]
    wait_until(lambda: table_of(mounted / "ids") == {0: 0, 1: A, 2: B})


def test_version_1_of_the_table_is_read_and_written(tmp_path, mount, labels):
    fixture, folder = PROJECT / "tests/fixtures/ids/v1", tmp_path / "a.zarr/.slicefs/ids/v1"
    labels[1, 0, 0] = 2**32 + 1
    labels[labels == A] = labels[labels == B] = 0
    array = store(tmp_path / "a.zarr", labels)
    shutil.copytree(fixture, folder)
    mounted = mount(tmp_path / "a.zarr", "--rw")
    view = mounted / "z_1..+x_..7by2+ids_9000000"
    assert table_of(view) == {0: 0, 1: 7, 2: 2**32 + 1, 3: C, 60_000: 9_000_000}
    assert_same(ids_in(view), labels[1:, :, ::2])
    np.save(view / "z0001.npy", np.full((6, 4), 4, "uint16"))
    mounted.unmount()
    assert (array[1, :, ::2] == 9_000_002).all()
    name = "1..end_all_0..7by2.csv"
    assert (folder / name).read_text() == (fixture / name).read_text().replace("60000,", "4,9000002\n60000,")
    assert (folder / "issued.csv").read_text() == "first,last\n9000000,9000002\n"

    (folder / name).write_text("number,id\n1,7\n1,8\n")
    assert "damaged" in slicefs("cat", tmp_path / "a.zarr", f"{view.name}/volume.raw", status=1).stderr
