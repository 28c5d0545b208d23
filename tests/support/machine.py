"""A private view of this machine, in which a test may install packages, edit /etc and be another user.

It has its own mounts and processes. Its changes to the system go to overlays, and end with it.
"""

import os
import subprocess
from contextlib import contextmanager

import pytest

from support.harness import BINARY, run

USER = 65534
PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"

SETUP = """
# Copies of other tests' mounts would keep their daemons alive.
umount --all --lazy --no-canonicalize --types fuse.slicefs || true
mount -t tmpfs -o mode=755 tmpfs /run
touch /run/slicefs
mount --bind "$1" /run/slicefs
mount --bind "$2" /srv
for folder in /usr /etc /var; do
    mkdir -p /run/upper$folder /run/work$folder
    mount -t overlay -o lowerdir=$folder,upperdir=/run/upper$folder,workdir=/run/work$folder overlay $folder
done
mount -t tmpfs -o mode=755 tmpfs /mnt
# mount(8) clears HOME, so its helper looks root's home up, and would keep journals in the real one.
sed -i '/^root:/s#:/root:#:/run/root:#' /etc/passwd
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
: >/etc/fuse.conf
: >/etc/fstab
echo ready
exec cat
"""


class Machine:
    """`folder` is /srv inside. It is the ordinary user's home, and where scripts start."""

    def __init__(self, folder, pid):
        self.folder = folder
        self.enter = ["nsenter", f"--mount=/proc/{pid}/ns/mnt", f"--pid=/proc/{pid}/ns/pid_for_children"]

    def shell(self, script, prefix, environment, **options):
        command = [*self.enter, *prefix, "bash", "-euo", "pipefail", "-c", f"cd /srv\n{script}"]
        return run(*command, env={"PATH": PATH, "LC_ALL": "C.UTF-8", **environment}, **options)

    def root(self, script, **options):
        return self.shell(script, [], {"HOME": "/run/root"}, **options)

    def user(self, script, **options):
        become = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        return self.shell(script, become, {"HOME": "/srv", "TMPDIR": "/srv"}, **options)

    def give_files_to_user(self):
        run("chown", "-R", f"{USER}:{USER}", self.folder)


@contextmanager
def private_machine(folder):
    if os.geteuid() != 0:
        pytest.skip("only root can make a private mount namespace with a device node")
    folder.mkdir(mode=0o755)
    command = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-euc", SETUP, "-", BINARY, folder]
    # Closing its input ends the first process, and with it every other one inside.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "ready\n"
        yield Machine(folder, first.pid)
