"""Saves through Samba, as Windows and macOS programs make them, whole and cut short."""

import io
import itertools

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from smbprotocol.exceptions import SMBResponseException
from support.harness import random_volume, wait_until
from support.samba import MEMBER
from support.smb_client import IN_PLACE, OPEN, OVERWRITE, SAVES, WRITE, Client, Vanished, write

PLANE = (32, 48)


def volume(depth, seed):
    """Without zeros, so that a hole cannot pass for voxels."""
    return random_volume((depth, *PLANE), "uint16", seed) | 1


def file_of(plane, layout="tif"):
    if layout == "raw":
        return plane.tobytes()
    tifffile.imwrite(file := io.BytesIO(), plane)
    return file.getvalue()


def cut_short(server, requests, save):
    """Whether the client vanished before its save was done."""
    with Client(server, "member") as client:
        client.vanish_after(requests)
        try:
            save(client)
        except Vanished:
            return True
    return False


@pytest.mark.parametrize("layout", ["raw", "tif"])
def test_every_kind_of_save_lands_and_one_that_is_cut_short_leaves_old_or_new_voxels(server, layout):
    assert len(SAVES) == 19
    name, old, new = f"kinds-{layout}.zarr", volume(200, 1), volume(200, 2)
    server.add_store(name, old)
    slices, attempts = itertools.count(), []
    for kind, save in SAVES.items():
        for requests in itertools.count(1):
            z = next(slices)
            path, data = f"{name}/{layout}/z{z:04}.{layout}", file_of(new[z], layout)
            is_cut = cut_short(server, requests, lambda client: save(client, path, data))  # noqa: B023
            attempts.append((kind, requests, is_cut, z))
            if not is_cut:
                break

    stored, wrong = server.stored(name), []
    for kind, requests, is_cut, z in attempts:
        allowed = [new[z], old[z]] if is_cut else [new[z]]
        if kind in IN_PLACE and is_cut and layout == "raw":
            allowed.append(np.concatenate([new[z, :16], old[z, 16:]]))
        if not any(np.array_equal(stored[z], plane) for plane in allowed):
            wrong.append((kind, requests, is_cut))
    assert not wrong
    untouched = next(slices)
    assert_array_equal(stored[untouched:], old[untouched:])


def test_a_wrong_file_fails_in_its_first_write_and_leaves_a_note_until_a_good_save(server):
    old = volume(4, 3)
    server.add_store("wrong.zarr", old)
    path, note = "wrong.zarr/tif/z0001.tif", "z0001.tif.NOT-SAVED.txt"
    with Client(server, "member") as client:
        file = client.open(path, WRITE, OVERWRITE)
        with pytest.raises(SMBResponseException):
            file.write(file_of(old[0].astype("float32")), 0)
    assert_array_equal(server.stored("wrong.zarr"), old)

    def refusals():
        return [found for found in server.status()["refusals"] if found["path"].startswith("wrong.zarr")]

    wait_until(refusals)
    (refusal,) = refusals()
    assert (refusal["path"], refusal["uid"], refusal["user"]) == (path, MEMBER, "member")

    with Client(server, "member") as client:
        assert note in client.list("wrong.zarr/tif")
        assert b"float32" in client.get(f"wrong.zarr/tif/{note}")
        client.put(path, file_of(old[0]))
        wait_until(lambda: note not in client.list("wrong.zarr/tif"))
    assert_array_equal(server.stored("wrong.zarr"), old[[0, 0, 2, 3]])


def test_a_cancelled_copy_stores_nothing_even_after_a_flush(server):
    old = volume(8, 4)
    server.add_store("cancelled.zarr", old)
    with Client(server) as client:
        file = client.open("cancelled.zarr/volume.raw", WRITE, OVERWRITE)
        client.set_length(file, old.nbytes)
        write(file, volume(2, 5).tobytes())
        file.flush()
    assert_array_equal(server.stored("cancelled.zarr"), old)


def test_a_volume_left_open_for_writing_holds_nobody_up(server):
    old, new = volume(4, 6), volume(1, 7)[0]
    server.add_store("open.zarr", old)
    with Client(server, "owner") as idle, Client(server, "member") as saver:
        idle.open("open.zarr/volume.tif", WRITE, OPEN)
        saver.put("open.zarr/tif/z0002.tif", file_of(new))
        assert idle.get("open.zarr/z0002.raw") == new.tobytes()
    assert_array_equal(server.stored("open.zarr"), [old[0], old[1], new, old[3]])


def test_two_people_on_one_slice_never_mix_their_voxels(server):
    old, (first, second) = volume(4, 8), volume(2, 9)
    server.add_store("two.zarr", old)
    half = first.nbytes // 2
    with Client(server, "owner") as one, Client(server, "member") as other:
        file = one.open("two.zarr/z0001.raw", WRITE, OVERWRITE)
        file.write(first.tobytes()[:half], 0)
        with pytest.raises(SMBResponseException):
            other.put("two.zarr/tif/z0001.tif", file_of(second))
        other.put("two.zarr/tif/z0002.tif", file_of(second))
        file.write(first.tobytes()[half:], half)
        file.close()
    assert_array_equal(server.stored("two.zarr"), [old[0], first, second, old[3]])
