"""The guide to sharing works as it is written."""

import re
import shutil

import zarr
from support.harness import PROJECT, random_volume, wait_until
from support.machine import private_machine
from support.samba import RECIPES, FileServer, unit_command
from support.smb_client import Client

# The private machine runs no systemd, so this does what the two units would.
SYSTEMCTL = f"""
systemctl() {{
    case $* in
        "enable --now slicefs-share") {unit_command("ExecStart")} ;;
        "restart smbd") smbd --daemon </dev/null >smbd.out 2>&1 ;;
        *) false ;;
    esac
}}
"""


def test_the_guide_leads_from_a_folder_of_stores_to_a_saved_slice(tmp_path):
    voxels = random_volume((4, 16, 16), "uint16")
    steps = re.findall(r"^```bash\n(.*?)^```$", (PROJECT / "docs/guides/share.md").read_text(), re.M | re.S)
    with private_machine(tmp_path / "machine") as machine:
        server = FileServer(machine)
        server.install()
        shutil.copytree(RECIPES, machine.folder / "contrib/share")
        zarr.create_group(machine.folder / "incoming/scan.zarr").create_array("0", data=voxels)
        machine.root(SYSTEMCTL + "".join(steps))
        wait_until(server.is_listening, 120)
        with Client(server, "member") as client:
            client.put("scan.zarr/0/z0000.raw", voxels[1].tobytes())
        assert (server.stored("scan.zarr/0")[0] == voxels[1]).all()
        assert (
            'slicefs_up{mountpoint="/mnt/volumes",source="/srv/stores"} 1\n'
            in (machine.folder / "slicefs.prom").read_text()
        )
