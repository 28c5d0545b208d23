"""HDF5 files that are damaged, incomplete, far away or changing."""

import errno
import os
import struct
import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from support.file_server import serve_files
from support.harness import Mount, random_volume, read_volume, run, slicefs, wait_until
from support.hdf5 import assert_unreadable, info_of

VOLUME = random_volume((4, 10, 12), "u2")


def write(path, values=VOLUME, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values, chunks=(1, 10, 12), **options)
    return path


def write_virtual(path, sources):
    layout = h5py.VirtualLayout((len(sources), *VOLUME.shape), "u2")
    for number, source in enumerate(sources):
        layout[number] = h5py.VirtualSource(str(source), "data", VOLUME.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)
    return path


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_what_cannot_be_read_is_named_and_hides_nothing(tmp_path, mount):
    with h5py.File(tmp_path / "mixed.h5", "w") as file:
        file["good"], file["text"], file["table"] = VOLUME, "words", np.zeros(3, "i4,f8")
        file["long"], file["null"] = np.zeros(3, np.longdouble), h5py.Empty("f4")
        file.create_dataset("lossy", data=VOLUME.astype("f4"), **hdf5plugin.Zfp())
        file.create_dataset("raw", (4,), "u1", external=[(str(tmp_path / "raw.bin"), 0, 4)])
        file["gone"], file["dangling"] = h5py.ExternalLink("gone.h5", "data"), h5py.SoftLink("/nowhere")
        file["circle"], file["outer circle"] = h5py.SoftLink("/circle"), h5py.ExternalLink("mixed.h5", "outer circle")
        file["g/back"] = file["/"]
        for name, source in [("itself", (4, 10, 12)), ("reshaped", (40, 12))]:
            layout = h5py.VirtualLayout(source, "u2")
            layout[...] = h5py.VirtualSource(".", name if name == "itself" else "good", VOLUME.shape)
            file.create_virtual_dataset(name, layout)
    mounted = mount(tmp_path / "mixed.h5")
    causes = {"text": "dtype", "table": "dtype", "long": "dtype", "null": "empty", "lossy": "32013", "raw": "external"}
    causes |= {"gone": "gone.h5", "dangling": "nowhere", "circle": "circle", "outer circle": "circle", "g/back": "back"}
    for name, cause in causes.items():
        assert name.split("/")[0] in os.listdir(mounted.path)
        error = info_of(mounted / name)["error"]
        assert cause in error and "mixed.h5" in error, error
    assert "reshape them" in info_of(mounted / "reshaped")["error"]
    assert_unreadable(mounted / "itself/volume.raw")
    np.testing.assert_array_equal(read_volume(mounted / "good"), VOLUME)


def test_damaged_files_fail_with_their_name(tmp_path):
    whole = write(tmp_path / "whole.h5", fletcher32=True).read_bytes()
    tree, heap = whole.index(b"TREE\x01"), whole.index(b"HEAP")
    first_key, first_child = tree + 24, tree + 24 + 40
    damage = {
        "cut": [],
        "no signature": [(0, b"text")],
        "huge heap": [(heap + 8, struct.pack("<Q", 1 << 40))],
        "tree cycle": [(tree + 5, b"\x01"), (first_child, struct.pack("<Q", tree))],
        "far chunk": [(first_child, struct.pack("<Q", 1 << 63))],
        "huge chunk": [(first_key, struct.pack("<I", 0xFFFFFFF0))],
        "keys out of order": [(first_key + 8, b"\x03")],
        "checksum": [(whole.index(VOLUME[0].tobytes()), b"\x00\x01\x02")],
    }
    for name, patches in damage.items():
        path = tmp_path / f"{name}.h5"
        path.write_bytes(whole if patches else whole[:-100])
        for offset, data in patches:
            patch(path, offset, data)
        error = slicefs("cat", path, "data/volume.raw", status=1, text=False).stderr.decode()
        assert path.name in error and "panick" not in error, error


def test_deeply_nested_types_do_not_overflow_the_stack(tmp_path, mount):
    """A long type is overwritten with lists of lists of lists."""
    path = tmp_path / "deep.h5"
    with h5py.File(path, "w") as file:
        file["data"] = np.zeros(1, [(f"field{number:04}", "u1") for number in range(1000)])
    start = path.read_bytes().index(b"field0000") - 8
    unsigned_byte = bytes([0x10, 0, 0, 0, 1, 0, 0, 0, 0, 0, 8, 0])
    patch(path, start, bytes([0x19, 0, 0, 0, 16, 0, 0, 0]) * 7000 + unsigned_byte)
    assert "deep.h5" in info_of(mount(path) / "data")["error"]


@pytest.mark.parametrize("how", ["replaced", "rewritten"])
def test_open_files_are_stale_once_the_file_changes(tmp_path, mount, how):
    path = write(tmp_path / "scan.h5")
    mounted = mount(path, "--refresh", "0s")
    with open(mounted / "data/z0002.raw", "rb", buffering=0) as opened:
        if how == "replaced":
            write(tmp_path / "new.h5", VOLUME // 2).replace(path)
        else:
            write(path, VOLUME // 2, compression="gzip")
        with pytest.raises(OSError) as caught:
            opened.read()
        assert caught.value.errno == errno.ESTALE
    wait_until(lambda: (mounted / "data/z0002.raw").read_bytes() == (VOLUME[2] // 2).tobytes())


def test_a_missing_part_is_an_error_until_it_is_back(tmp_path, mount):
    write(tmp_path / "b.h5")
    mounted = mount(write_virtual(tmp_path / "all.h5", ["a.h5", "b.h5"]), "--refresh", "0s")
    assert_unreadable(mounted / "data/c_0/volume.raw")
    assert any("a.h5" in error for error in mounted.status()["errors"])
    np.testing.assert_array_equal(read_volume(mounted / "data/c_1"), VOLUME)
    write(tmp_path / "a.h5", VOLUME // 3)
    write(tmp_path / "new.h5", VOLUME // 2, compression="gzip").replace(tmp_path / "b.h5")
    wait_until(lambda: np.array_equal(read_volume(mounted / "data"), [VOLUME // 3, VOLUME // 2]))


def test_a_remote_file_leads_to_no_local_file_and_no_other_server(tmp_path, mount):
    (tmp_path / "served").mkdir()
    local = write(tmp_path / "local.h5")
    write(tmp_path / "served/near.h5")
    with serve_files(tmp_path / "served") as server, serve_files(tmp_path) as other:
        sources = ["near.h5", local, f"file://{local}", "../local.h5", f"{other.url}/local.h5"]
        write_virtual(tmp_path / "served/all.h5", sources)
        mounted = mount(f"{server.url}/all.h5/data")
        np.testing.assert_array_equal(read_volume(mounted / "c_0"), VOLUME)
        for number in range(1, len(sources)):
            with pytest.raises(OSError):
                read_volume(mounted / f"c_{number}")
        assert other.sent == []


@pytest.mark.parametrize("libver, maxshape", [("earliest", None), ("latest", None), ("latest", (None, None, 8192))])
def test_a_crop_of_a_terabyte_fetches_little_more_than_its_chunks(tmp_path, mount, libver, maxshape):
    cell = (16, 64, 64)
    with h5py.File(tmp_path / "huge.h5", "w", libver=libver) as file:
        shape = (8192, 8192, 8192)
        dataset = file.create_dataset("data", shape, "u2", chunks=cell, maxshape=maxshape, compression="lzf")
        dataset[:16, :64, :64] = 7
        _, chunk = dataset.id.read_direct_chunk((0, 0, 0))
        corners = [(16 * z, 64 * y, 64 * x) for z, y, x in np.ndindex(10, 100, 100)]
        for corner in corners:
            dataset.id.write_direct_chunk(corner, chunk)
    with serve_files(tmp_path) as server:
        shown = slicefs("cat", f"{server.url}/huge.h5/data", "y_6272..6528+x_1024..1280/z0070.raw", text=False).stdout
        assert np.frombuffer(shown, "u2").reshape(256, 256).tolist() == [[7] * 256] * 128 + [[0] * 256] * 128
        assert server.bytes_sent() <= 8 * len(chunk) + (512 << 10)
        server.sent.clear()
        mounted = mount(f"{server.url}/huge.h5")
        assert (mounted / "data/y_6272..6528+x_1024..1280/z0070.raw").read_bytes() == shown
        assert server.bytes_sent() <= 8 * len(chunk) + (2 << 20)


def test_tiny_chunks_share_their_requests(tmp_path):
    values = random_volume((10, 10, 10), "u2")
    with h5py.File(tmp_path / "tiny.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=(1, 1, 2), compression="gzip")
    with serve_files(tmp_path) as server:
        assert slicefs("cat", f"{server.url}/tiny.h5/data", "volume.raw", text=False).stdout == values.tobytes()
    assert len(server.sent) < 10


def write_links(path, target):
    """The dataset of the file `target`, by each kind of link."""
    write_virtual(path, [target])
    with h5py.File(path, "r+") as file:
        file["external"], file["group"] = h5py.ExternalLink(str(target), "data"), h5py.ExternalLink(str(target), "/")
        file["soft"] = h5py.SoftLink("/external")
    return [f"{path.name}/{name}/volume.raw" for name in ["data", "external", "group/data", "soft"]]


def test_other_users_are_led_to_no_file_outside_the_source(tmp_path, mount):
    source, private = tmp_path / "source", write(tmp_path / "private.h5")
    source.mkdir()
    write(source / "near.h5")
    (source / "symbolic.h5").symlink_to(private)
    inside = write_links(source / "inside.h5", "near.h5")
    outside = []
    for number, target in enumerate([private, "../private.h5", "symbolic.h5"]):
        outside += write_links(source / f"outside{number}.h5", target)
    own, shared = mount(source), mount(source, "--allow-other")
    for name in inside + outside:
        assert (own / name).read_bytes() == VOLUME.tobytes()
    for name in inside:
        assert (shared / name).read_bytes() == VOLUME.tobytes()
    for name in outside:
        with pytest.raises(OSError):
            (shared / name).read_bytes()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_shared_mount_honours_the_mode_of_each_linked_file():
    def is_read_by_a_stranger(path):
        stranger = ["setpriv", "--reuid=5003", "--regid=5003", "--clear-groups"]
        return run(*stranger, "cat", path, status=None, text=False, cwd="/").stdout == VOLUME.tobytes()

    with tempfile.TemporaryDirectory() as scratch:
        source, mounted = Path(scratch, "source"), Mount(Path(scratch, "mnt"))
        source.mkdir()
        names = {}
        for name, mode in {"open": 0o644, "closed": 0o600}.items():
            write(source / f"{name}.h5").chmod(mode)
            names[name] = write_links(source / f"to {name}.h5", f"{name}.h5")
            (source / f"to {name}.h5").chmod(0o644)
        for folder in source, source.parent:
            folder.chmod(0o755)
        try:
            mounted.start(source, "--share")
            for kind, paths in names.items():
                for name in paths:
                    assert (mounted / name).read_bytes() == VOLUME.tobytes()
                    assert is_read_by_a_stranger(mounted / name) == (kind == "open"), name
        finally:
            mounted.destroy()
