"""Programs save by their own routes, and what they save reaches the store whole."""

import errno
import os
import shutil

import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from support.harness import random_volume, run, wait_until
from support.layouts import calibrated, sparse_past_4_gib
from support.savers import (
    BOTH_CACHE_MODES,
    COPIERS,
    SHAPE,
    by_itk,
    scan_fixture,  # noqa: F401
    shell,
    write,
)
from support.views import assert_same, listed


@BOTH_CACHE_MODES
@pytest.mark.parametrize("layout", ["raw", "npy", "tif", "mrc"])
def test_copiers(tmp_path, scan, layout, flags):
    scan = scan(flags)
    for number, (copier, script) in enumerate(COPIERS.items()):
        for stem, index in [("z0002", 2), ("volume", ...)]:
            # Under a view of its own, each copier meets the computed file and not the last one's save.
            target = scan / f"spacing_{number + 1}nm/{stem}.{layout}"
            shell(script, write(tmp_path / target.name, scan.edit(index)), target)
            scan.check(f"{copier} {target}")
    scan.finish()


@BOTH_CACHE_MODES
def test_copiers_in_quick_succession_on_one_name(tmp_path, scan, flags):
    scan = scan(flags)
    for copier, script in COPIERS.items():
        source = tmp_path / "z0001.tif"
        tifffile.imwrite(source, scan.edit(1), compression=[None, "zlib"][scan.seed % 2])
        shell(script, source, scan / "z0001.tif")
        assert (scan / "z0001.tif").read_bytes() == source.read_bytes(), copier
        scan.check(copier)
    scan.finish()


@BOTH_CACHE_MODES
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_image_programs(tmp_path, scan, dtype, flags):
    scan, top = scan(flags, dtype), np.iinfo(dtype).max
    for script, index, change in [
        ("mogrify -flip $1/z0000.tif", 0, np.flipud),
        ("mogrify -negate $1/tif/*.tif", ..., np.invert),
        ("mogrify -flop $1/volume.tif", ..., lambda old: old[..., ::-1]),
        ("convert $1/z0001.tif -negate -compress lzw $1/z0001.tif", 1, np.invert),
        ("convert $1/tif/*.tif -reverse $1/volume.tif", ..., lambda old: old[::-1]),
        ("convert $1/z0000.tif -threshold 50% $1/z0000.tif", 0, lambda old: (old > top // 2) * top),
        ("vips invert $1/z0002.tif $1/z0003.tif", 3, lambda _: ~scan.voxels[2]),
        ("vips invert $1/z0002.tif $1/z0001.tif[tile,compression=deflate,bigtiff]", 1, lambda _: ~scan.voxels[2]),
        ("vips invert $1/volume.tif[n=-1] $2/v.v; vips copy $2/v.v $1/volume.tif", ..., np.invert),
        ("vips rawsave $1/z0000.tif $1/z0002.raw", 2, lambda _: scan.voxels[0]),
        ("tiffcp $1/volume.tif,1 $1/z0000.tif", 0, lambda _: scan.voxels[1]),
        ("tiffcp $1/z000{3,2,1,0}.tif $2/t.tif; tiffcp -c lzw $2/t.tif $1/volume.tif", ..., lambda old: old[::-1]),
        ("tiffset -s 315 somebody $1/be/z0003.tif", 3, lambda old: old),
    ]:
        assert shell(script, scan.mount.path, tmp_path).stderr == "", script
        scan.voxels[index] = change(scan.voxels[index]).copy()
        scan.check(script)
    assert sorted(listed(scan / "tif")) == [f"z000{z}.tif" for z in range(4)]
    scan.finish()


def by_pillow(path, new):
    first, *others = map(Image.fromarray, new.reshape(-1, *new.shape[-2:]))
    first.save(path, save_all=bool(others), append_images=others)


def by_tifffile_memmap(path, new):
    mapped = tifffile.memmap(path)
    mapped[...] = new
    mapped.flush()


def by_new_tifffile_memmap(path, new):
    tifffile.memmap(path, shape=new.shape, dtype=new.dtype, photometric="minisblack")[...] = new


def by_numpy_memmap(path, new):
    np.load(path, mmap_mode="r+")[...] = new


def by_new_numpy_memmap(path, new):
    np.lib.format.open_memmap(path, "w+", new.dtype, new.shape)[...] = new


def by_new_raw_memmap(path, new):
    np.memmap(path, new.dtype, "w+", shape=new.shape)[...] = new


def by_mrcfile_update(path, new):
    with mrcfile.open(path, "r+") as mrc:
        mrc.set_data(new)


def by_mrcfile_mmap(path, new):
    with mrcfile.mmap(path, "r+") as mrc:
        mrc.data[...] = new
        mrc.update_header_stats()


def by_new_mrcfile_mmap(path, new):
    with mrcfile.new_mmap(path, new.shape, mrc_mode=6, overwrite=True) as mrc:
        mrc.data[...] = new


LIBRARIES = [
    *((layout, write) for layout in ["raw", "npy", "tif", "mrc"]),
    ("tif", by_pillow),
    ("tif", by_itk),
    ("tif", by_tifffile_memmap),
    ("tif", by_new_tifffile_memmap),
    ("npy", by_numpy_memmap),
    ("npy", by_new_numpy_memmap),
    ("npy", lambda path, new: np.save(path, np.asfortranarray(new.astype(">u2")))),
    ("raw", by_new_raw_memmap),
    ("mrc", by_itk),
    ("mrc", by_mrcfile_update),
    ("mrc", by_mrcfile_mmap),
    ("mrc", by_new_mrcfile_mmap),
    ("mrc", lambda path, new: write(path, new.astype(">u2"))),
]


@BOTH_CACHE_MODES
@pytest.mark.parametrize("layout, save", LIBRARIES, ids=lambda each: getattr(each, "__name__", each))
def test_libraries(scan, layout, save, flags):
    scan = scan(flags)
    for stem, index in [("z0001", 1), ("z0001", 1), ("volume", ...), ("xz/y0005", np.s_[:, 5])]:
        save(scan / f"{stem}.{layout}", scan.edit(index))
        scan.check(stem)
    scan.finish()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "float32", "float64"])
def test_tiff_encodings(tmp_path, scan, dtype):
    scan = scan(dtype=dtype)
    for byteorder in "<>":
        for pieces in [{"rowsperstrip": 3}, {"tile": (32, 48), "bigtiff": True}]:
            for compression, predictor in [(None, 0), ("packbits", 0), ("lzw", 0), ("lzw", 1), ("zlib", 1)]:
                options = pieces | {"byteorder": byteorder, "compression": compression, "predictor": bool(predictor)}
                tifffile.imwrite(scan / "z0002.tif", scan.edit(2), **options)
                scan.check(options)
    # libtiff's encoders are not tifffile's.
    for options in ["-B -c lzw:2 -r 7", "-t -w 32 -l 16 -c zip:2", "-8 -c packbits"]:
        run("tiffcp", *options.split(), write(tmp_path / "new.tif", scan.edit()), scan / "volume.tif")
        scan.check(options)
    scan.finish()


def test_hyperstacks_and_colour(scan):
    scan = scan(dtype="uint8", shape=(2, 3, 4, 6, 7), axes="tczyx")
    for kind in ["imagej", "ome"]:
        tifffile.imwrite(scan / "volume.tif", scan.edit().swapaxes(1, 2), metadata={"axes": "TZCYX"}, **{kind: True})
        scan.check(kind)
    write(scan / "volume.mrc", scan.edit().reshape(6, 4, 6, 7))
    scan.check()
    Image.fromarray(np.moveaxis(scan.edit(np.s_[1, :, 2]), 0, -1)).save(scan / "rgb/t0001_z0002.tif")
    tifffile.imwrite(
        scan / "rgb/t0000_z0003.tif", scan.edit(np.s_[0, :, 3]), photometric="rgb", planarconfig="separate"
    )
    scan.finish()


def test_pages_in_another_order_are_never_stored_as_they_come(scan):
    scan = scan(shape=(2, 2, 6, 7), axes="czyx")
    tifffile.imwrite(scan / "volume.tif", ~scan.voxels, ome=True, metadata={"axes": "CZYX"})
    scan.kept("volume.tif", "another order")
    scan.finish_with_failure("volume.tif")


@pytest.mark.parametrize(("axes", "own", "swapping"), [("czyx", "ZCYX", "TZYX"), ("tzyx", "TZYX", "ZCYX")])
def test_named_axes_of_one_length_do_not_change_places(tmp_path, scan, axes, own, swapping):
    scan, new = scan(shape=(3, 3, 6, 7), axes=axes), tmp_path / "new.tif"
    for declared in [own, "TCYX", "ZYX", None]:
        pages = scan.edit().swapaxes(0, 1) if axes == "czyx" else scan.edit()
        pages = pages.reshape(9, 6, 7) if declared == "ZYX" else pages
        options = {"ome": True, "metadata": {"axes": declared}} if declared else {}
        tifffile.imwrite(new, pages, photometric="minisblack", **options)
        run("cp", new, scan / "volume.ome.tif")
        scan.check(declared)
    tifffile.imwrite(scan / "volume.ome.tif", ~scan.voxels, photometric="minisblack", metadata={"axes": swapping})
    scan.kept("volume.ome.tif", f"its axes are {swapping}; save it with the axes {own}")
    scan.finish_with_failure("volume.ome.tif")


def test_a_hyperstack_of_another_shape_is_told_the_order_of_the_axes(scan):
    scan = scan(shape=(3, 4, 6, 7), axes="czyx")
    # The lengths show which axis is which, whatever they are called.
    pages = scan.edit().swapaxes(0, 1)
    tifffile.imwrite(scan / "volume.ome.tif", pages, photometric="minisblack", metadata={"axes": "TZYX"})
    scan.check()
    tifffile.imwrite(scan / "volume.ome.tif", ~scan.voxels, photometric="minisblack", metadata={"axes": "CZYX"})
    scan.kept("volume.ome.tif", "with the axes ZCYX")
    scan.finish_with_failure("volume.ome.tif")


def test_bytes_and_labels_come_back_from_mrc_tools(tmp_path, scan):
    scan = scan(dtype="uint8")
    by_mrcfile_mmap(scan / "volume.mrc", scan.edit())
    write(scan / "z0001.mrc", scan.edit(1))
    by_itk(scan / "z0002.mrc", scan.edit(2).astype("uint16"))
    with pytest.raises(RuntimeError, match="Could not write"):
        by_itk(scan / "z0000.mrc", ~scan.voxels[0])
    scan.kept("z0000.mrc", "mode 0.*save it as uint16")
    run("cp", write(tmp_path / "wide.mrc", np.full(SHAPE[1:], 256, "uint16")), scan / "z0003.mrc", status=1)
    scan.kept("z0003.mrc", "256")
    scan.finish_with_failure("z0000.mrc", "z0003.mrc")


@BOTH_CACHE_MODES
def test_in_place_writes(tmp_path, scan, flags):
    scan = scan(flags)
    for z, layout in enumerate(["raw", "npy", "tif", "mrc"]):
        path, plane = scan / f"z000{z}.{layout}", scan.voxels[z].reshape(-1).view("uint8")
        start = path.stat().st_size - plane.size
        run("dd", f"of={path}", "bs=1", f"seek={start + 4095}", "conv=notrunc", input="edit")
        plane[4095:4099] = list(b"edit")
        scan.check(layout)
    with open(scan / "z0000.raw", "ab", buffering=0) as file, pytest.raises(OSError) as refusal:
        file.write(b"more")
    assert refusal.value.errno == errno.EFBIG
    scan.finish()


@BOTH_CACHE_MODES
def test_mapped_writes_past_4_gib(tmp_path, mount, flags):
    last = random_volume((1000, 1030), "uint16")
    sparse_past_4_gib(tmp_path / "a.zarr", last)
    mounted = mount(tmp_path / "a.zarr", "--rw", *flags)
    np.load(mounted / "0/volume.npy", mmap_mode="r+")[-1, 100, 5:9] = last[100, 5:9] = 1
    tifffile.memmap(mounted / "0/volume.tif")[-1, 400, 5:9] = last[400, 5:9] = 2
    with mrcfile.mmap(mounted / "0/volume.mrc", "r+") as mrc:
        mrc.data[-1, -1, -4:] = last[-1, -4:] = 3
        mrc.header.origin.x = 7
    mounted.unmount()
    assert_same(zarr.open(tmp_path / "a.zarr/0")[-1], last)
    assert [path.name for path in (tmp_path / "a.zarr/0/c").iterdir()] == ["2099"]


@BOTH_CACHE_MODES
def test_holes_are_zeros_but_truncating_writes_nothing(tmp_path, scan, flags):
    scan = scan(flags)
    with open(tmp_path / "sparse.raw", "wb") as file:
        file.seek(20000)
        file.write(b"\1\2")
        file.truncate(scan.voxels.nbytes)
    shell(': > "$1/z0000.tif"; truncate -s 0 "$1/z0001.raw"; touch "$1/z0002.npy"', scan.mount.path)
    scan.check()
    run("cp", "--sparse=always", tmp_path / "sparse.raw", scan / "volume.raw")
    scan.voxels[...] = np.fromfile(tmp_path / "sparse.raw", "<u2").reshape(SHAPE)
    scan.finish()


@BOTH_CACHE_MODES
def test_a_save_may_be_closed_reopened_and_finished(tmp_path, scan, flags):
    scan = scan(flags)
    for z, layout in enumerate(["raw", "npy", "tif", "mrc"]):
        source = write(tmp_path / f"new.{layout}", scan.edit(z))
        shell('{ head -c 3001 "$1"; } > "$2"; tail -c +3002 "$1" >> "$2"', source, scan / f"z000{z}.{layout}")
    scan.check()
    for z, plane in enumerate(scan.edit()):
        write(tmp_path / "page.tif", plane)
        run("tiffcp", *["-a"][:z], tmp_path / "page.tif", scan / "volume.tif")
    scan.finish()
    assert not list((tmp_path / "xdg-state").glob("**/rejected/*"))


@BOTH_CACHE_MODES
def test_a_file_renamed_while_open_and_then_rewritten_as_gimp_does(scan, flags):
    scan = scan(flags)
    with open(scan / ".goutputstream-AB12CD", "xb") as file:
        os.fchown(file.fileno(), os.getuid(), os.getgid())
        os.fchmod(file.fileno(), 0o644)
        tifffile.imwrite(file, scan.edit(1))
        file.flush()
        os.fsync(file.fileno())
        os.rename(file.name, scan / "z0001.tif")
        scan.check()
    tifffile.imwrite(scan / "z0001.tif", scan.edit(1), description="now with metadata")
    scan.finish()


@BOTH_CACHE_MODES
def test_a_save_keeps_its_own_bytes_until_the_voxels_change(tmp_path, scan, flags):
    scan = scan(flags)
    computed = (scan / "z0001.tif").stat().st_size
    source = write(tmp_path / "new.tif", scan.edit(1))
    shutil.copy2(source, scan / "z0001.tif")
    assert (scan / "z0001.tif").read_bytes() == source.read_bytes()
    write(scan / "z0001.raw", scan.edit(1))
    assert_same(tifffile.imread(scan / "z0001.tif"), scan.voxels[1])
    assert (scan / "z0001.tif").stat().st_size == computed
    scan.finish()


def test_stored_and_refused_saves_give_way_to_the_computed_file(tmp_path, mount):
    calibrated(tmp_path / "a.zarr", random_volume(SHAPE, "uint16"))
    folder = mount(tmp_path / "a.zarr", "--rw") / "0"
    path, refused, new = folder / "z0001.tif", folder / "z0002.tif", random_volume(SHAPE[1:], "uint16", 1)
    header, old = path.read_bytes()[: -new.nbytes], refused.read_bytes()
    run("cp", write(tmp_path / "small.tif", new[:9]), refused, status=1)
    tifffile.imwrite(path, new, imagej=True, resolution=(7, 7), metadata={"unit": "mm"})
    wait_until(lambda: path.read_bytes() == header + new.tobytes() and refused.read_bytes() == old)
    wait_until(lambda: np.array_equal(zarr.open(tmp_path / "a.zarr/0")[1], new))
