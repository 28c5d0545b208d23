"""A file server as the manual sets it up, inside a private machine: users, a shared mount, and smbd on loopback."""

import itertools
import json
import os
import shlex
import socket
from contextlib import contextmanager

import zarr

from support.harness import PROJECT, run, wait_until
from support.machine import private_machine

RECIPES = PROJECT / "contrib/share"
PASSWORD = "for-tests"
# Below the range from which the kernel picks ports. Each server has a loopback address of its own.
PORT = 4450
# The owner and the member are in the group.
OWNER, MEMBER, OUTSIDER, GROUP = 61001, 61002, 61003, 61000
SERVERS = itertools.count(1)

GLOBAL = """
[global]
server role = standalone server
interfaces = {address}/8
bind interfaces only = yes
smb ports = {port}
disable netbios = yes
multicast dns register = no
load printers = no
disable spoolss = yes
log file = /srv/smbd.log
"""

SETUP = f"""
install /run/slicefs /usr/bin/slicefs
echo "127.0.0.1 $(hostname)" >>/etc/hosts
echo lab:x:{GROUP}:owner,member >>/etc/group
mkdir -p /run/samba
cp smb.conf /etc/samba/smb.conf
for user in owner:x:{OWNER} member:x:{MEMBER} outsider:x:{OUTSIDER}; do
    echo "$user:${{user##*:}}::/nonexistent:/bin/false" >>/etc/passwd
    echo "$user:" >>/etc/group
    printf '{PASSWORD}\\n{PASSWORD}\\n' | smbpasswd -s -a "${{user%%:*}}"
done
"""


def unit_command(key):
    """The command that the systemd unit runs."""
    lines = (RECIPES / "slicefs-share.service").read_text().splitlines()
    (command,) = [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]
    return command.lstrip("-")


class FileServer:
    def __init__(self, machine):
        self.machine = machine
        self.stores = machine.folder / "stores"
        self.address = f"127.{next(SERVERS)}.{os.getpid() // 250 % 250}.{os.getpid() % 250 + 1}"

    def install(self):
        """What a server has before anything is shared: slicefs, Samba and people's accounts."""
        (self.machine.folder / "smb.conf").write_text(GLOBAL.format(address=self.address, port=PORT))
        self.machine.root(SETUP)

    def start(self, flags):
        self.install()
        self.machine.root(
            "mkdir stores /mnt/volumes; cat >>/etc/samba/smb.conf", input=(RECIPES / "smb.conf").read_text()
        )
        self.machine.root(f"{unit_command('ExecStart')} {shlex.join(flags)}")
        self.machine.root("smbd --daemon </dev/null >smbd.out 2>&1")
        wait_until(self.is_listening, 120)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.address, PORT)) == 0

    def add_store(self, name, voxels, mode="u=rwX,g=rwX,o=", chunks=None):
        """It appears whole, with its owner and mode, as a finished upload does."""
        upload = self.machine.folder / name
        chunks = chunks or (4, *voxels.shape[1:])
        zarr.create_array(upload, data=voxels, chunks=chunks, dimension_names=list("zyx"))
        run("chown", "-R", f"{OWNER}:{GROUP}", upload)
        run("chmod", "-R", mode, upload)
        upload.rename(self.stores / name)
        wait_until(lambda: name in self.machine.root("ls /mnt/volumes").stdout.split("\n"))

    def status(self):
        return json.loads(self.machine.root("slicefs status /mnt/volumes --json").stdout)

    def stored(self, name):
        """The store's voxels, once every client's files are closed and every save is published."""
        wait_until(lambda: self.status()["open_files"] == 0, 120)
        self.machine.root("slicefs sync /mnt/volumes")
        return zarr.open_array(self.stores / name, mode="r")[:]

    def as_user(self, user, script, **options):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        return self.machine.shell(script, become, {}, **options)


@contextmanager
def file_server(folder, *flags):
    with private_machine(folder) as machine:
        server = FileServer(machine)
        server.start(flags)
        yield server
