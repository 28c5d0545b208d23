"""Linux's own SMB client, under QEMU. It needs a large download, so only contrib/dev/check-smb-client runs it."""

import hashlib
import shutil
import subprocess

import tifffile
from numpy.testing import assert_array_equal
from support.harness import PROJECT, random_volume, run
from support.samba import PASSWORD, PORT, file_server

ROOT = PROJECT / "target/tools/qemu"
BUSYBOX = ROOT / "bin/busybox"
MODULES = "virtio_pci virtio_net cifs nls_utf8 cmac ccm gcm ctr ecb ghash-generic sha512_generic"
REFRESH = 2

INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /owner /member
mount -t proc proc /proc
depmod
modprobe -a {MODULES}
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
for user in owner member; do
    mount -t cifs //10.0.2.100/volumes /$user -o user=$user,pass={PASSWORD},nosharesock
done
cp /wrong.tif /member/scan.zarr/tif/z0001.tif
echo "RESULT wrong $?"
exec 3</owner/scan.zarr/z0002.raw
echo "RESULT before $(md5sum </owner/scan.zarr/z0002.raw)"
cp /right.tif /member/scan.zarr/tif/z0002.tif
echo "RESULT right $?"
sleep {REFRESH}
echo "RESULT after $(md5sum </owner/scan.zarr/z0002.raw)"
exec 3<&-
umount /owner /member
poweroff -f
"""


def pack_guest(tree):
    """An initramfs of busybox, the modules that the client needs, and what is already in `tree`."""
    (modules,) = (ROOT / "lib/modules").iterdir()
    run(BUSYBOX, "depmod", "-b", ROOT, modules.name)
    wanted = {f"{name}.ko" for name in MODULES.split()}
    for line in (modules / "modules.dep").read_text().splitlines():
        files = line.replace(":", "").split()
        if files[0].rpartition("/")[2] in wanted:
            for file in files:
                copy = tree / "lib/modules" / modules.name / file
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(modules / file, copy)
    (tree / "bin").mkdir()
    shutil.copy(BUSYBOX, tree / "bin")
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    image = tree.with_suffix(".cpio")
    image.write_bytes(run(BUSYBOX, "cpio", "-o", "-H", "newc", input=names.encode(), text=False, cwd=tree).stdout)
    return image


def boot(image, server):
    """The guest reaches nothing but the server."""
    (kernel,) = ROOT.glob("boot/vmlinuz-*")
    forward = f"guestfwd=tcp:10.0.2.100:445-cmd:{BUSYBOX} nc {server.address} {PORT}"
    options = f"""
        -accel tcg -m 256 -nodefaults -display none -serial stdio -no-reboot -kernel {kernel} -initrd {image}
        -L {ROOT}/usr/share/qemu -L {ROOT}/usr/share/seabios -device virtio-net-pci,netdev=lan,romfile=
    """.split()
    options += ["-netdev", f"user,id=lan,restrict=on,ipv6=off,{forward}"]
    options += ["-append", "console=ttyS0 quiet panic=-1 cryptomgr.notests"]
    libraries = [f"{ROOT}/{folder}" for folder in ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu", "usr/lib"]]
    environment = {"LD_LIBRARY_PATH": ":".join(libraries), "QEMU_MODULE_DIR": f"{libraries[0]}/qemu"}
    qemu = ROOT / "usr/bin/qemu-system-x86_64"
    return run(qemu, *options, env=environment, stdin=subprocess.DEVNULL, timeout=280).stdout


def test_a_wrong_save_fails_and_a_colleagues_save_shows(tmp_path):
    voxels, tree = random_volume((4, 256, 256), "uint16"), tmp_path / "guest"
    tree.mkdir()
    tifffile.imwrite(tree / "wrong.tif", voxels[0].astype("float32"))
    tifffile.imwrite(tree / "right.tif", voxels[0])
    with file_server(tmp_path / "machine", "--refresh", str(REFRESH)) as server:
        server.add_store("scan.zarr", voxels)
        console = boot(pack_guest(tree), server)
        results = dict(line.split()[1:3] for line in console.splitlines() if line.startswith("RESULT"))
        before, after = (hashlib.md5(voxels[z].tobytes()).hexdigest() for z in (2, 0))
        assert results == {"wrong": "1", "before": before, "right": "0", "after": after}, console
        assert_array_equal(server.stored("scan.zarr"), voxels[[0, 1, 0, 3]])
