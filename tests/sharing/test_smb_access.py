"""Who may see what through Samba, and finding it by clicking."""

import io

import pytest
import tifffile
from numpy.testing import assert_array_equal
from smbprotocol.exceptions import AccessDenied, SMBResponseException
from support.harness import random_volume, run, wait_until
from support.samba import GROUP, OWNER, PASSWORD, PORT, RECIPES, file_server, unit_command
from support.smb_client import SAVES, Client

VOXELS = random_volume((8, 32, 48), "uint16")
FILES = [".info.json", "z0000.raw", "Z0000.TIFF", "volume.nrrd", "xz/y0000.tif", "z_2..4+as_float32/volume.raw"]


def test_a_store_that_a_user_cannot_read_stays_closed_by_any_view_or_link(server):
    server.add_store("private.zarr", VOXELS, "u=rwX,g=rX,o=")
    (server.stores / "link.zarr").symlink_to("private.zarr")
    server.add_store("public.zarr", VOXELS, "u=rwX,go=rX")
    with Client(server, "member") as member, Client(server, "outsider") as outsider:
        for store in "private.zarr", "link.zarr":
            # The member goes first, so that the kernel has every name in its cache.
            for name in FILES:
                assert member.get(f"{store}/{name}")
                with pytest.raises(AccessDenied):
                    outsider.get(f"{store}/{name}")
            for folder in store, f"{store}/tif", f"{store}/xz":
                assert member.list(folder)
                with pytest.raises(AccessDenied):
                    outsider.list(folder)
        assert outsider.get("public.zarr/z0003.raw") == VOXELS[3].tobytes()


def test_a_user_who_cannot_write_a_store_cannot_save_in_any_way(server):
    server.add_store("theirs.zarr", VOXELS, "u=rwX,go=rX")
    with Client(server, "member") as member:
        for save in SAVES.values():
            with pytest.raises(SMBResponseException):
                save(member, "theirs.zarr/z0000.raw", VOXELS[1].tobytes())
    assert_array_equal(server.stored("theirs.zarr"), VOXELS)


def test_the_owner_can_still_write_the_store_after_a_colleague_has_saved(server):
    server.add_store("empty.zarr", VOXELS * 0, chunks=(4, 16, 16))
    with Client(server, "member") as member:
        member.put("empty.zarr/z0005.raw", VOXELS[5].tobytes())
    assert_array_equal(server.stored("empty.zarr")[5], VOXELS[5])
    made = list((server.stores / "empty.zarr").rglob("*"))
    assert {(path.stat().st_uid, path.stat().st_gid) for path in made} == {(OWNER, GROUP)}
    for row, user in enumerate(["owner", "member"]):
        server.as_user(user, f"cd stores/empty.zarr/c/1/{row} && cp 0 new && mv new 0 && cat 1 >0")


def test_everything_can_be_reached_by_clicking_and_browsing_decodes_little(server):
    voxels = random_volume((8, 256, 256), "uint16")
    server.add_store("browse.zarr", voxels, chunks=(2, 64, 64))
    with Client(server, "member") as client:
        assert "browse.zarr" in client.list()
        menu = client.list("browse.zarr")
        assert {"tif", "ome", "xz", "yz", "volume.tif"} <= menu
        (guide,) = [name for name in menu if name.endswith(".txt")]
        assert b"z_" in client.get(f"browse.zarr/{guide}")

        before, files = server.status()["chunks_decoded"], sorted(client.list("browse.zarr/tif") - {".info.json"})
        for name in files:
            file = client.open(f"browse.zarr/tif/{name}")
            file.read(0, 4096)
            file.read(file.end_of_file - 512, 512)
            file.close()
        assert len(files) == 8 and server.status()["chunks_decoded"] - before <= 4 * len(files)
        assert_array_equal(tifffile.imread(io.BytesIO(client.get("browse.zarr/xz/y0007.tif"))), voxels[:, 7])


def test_sambas_own_client_copies_a_slice_out_and_back(server):
    server.add_store("copy.zarr", VOXELS)
    commands = "cd copy.zarr/tif; get z0001.tif /run/copy.tif; put /run/copy.tif z0000.tif"
    server.machine.root(f"smbclient //{server.address}/volumes -p {PORT} -t 90 -U member%{PASSWORD} -c '{commands}'")
    assert_array_equal(server.stored("copy.zarr")[0], VOXELS[1])


def test_a_share_with_edits_leaves_the_originals_untouched(tmp_path):
    with file_server(tmp_path / "machine", "--edits", "/srv/edits", "--refresh", "0.2") as server:
        server.add_store("scan.zarr", VOXELS)
        with Client(server, "member") as client:
            client.put("scan.zarr/z0000.raw", VOXELS[1].tobytes())
            assert client.get("scan.zarr/z0000.raw") == VOXELS[1].tobytes()
        assert_array_equal(server.stored("scan.zarr"), VOXELS)
        edited = server.machine.root("slicefs cat edits scan.zarr/z0000.raw", text=False)
        assert edited.stdout == VOXELS[1].tobytes()
        # The client's smbd works in the share, and keeps it busy until it has noticed that the client is gone.
        wait_until(lambda: "/mnt/volumes" not in server.machine.root("readlink /proc/[0-9]*/cwd || true").stdout)
        server.machine.root(unit_command("ExecStop"))


def test_samba_and_systemd_accept_the_recipes(server):
    checked = run("testparm", "--suppress-prompt", RECIPES / "smb.conf")
    assert "[volumes]" in checked.stdout and "Unknown parameter" not in checked.stderr
    (server.machine.folder / "slicefs-share.service").write_text((RECIPES / "slicefs-share.service").read_text())
    assert "slicefs-share" not in server.machine.root("systemd-analyze verify ./slicefs-share.service").stderr
