"""Installing, mounting as an administrator or an ordinary user would, and what stands in their way."""

import filecmp
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import stores
from support.harness import BINARY, PROJECT, random_volume, run, wait_until
from support.machine import USER, private_machine

VOLUME = random_volume((6, 10, 12), "uint16")
EXAMPLES = PROJECT / "contrib/system"
QUICK_PACKING = {"DPKG_DEB_COMPRESSOR_LEVEL": "1", "GZIP": "-1"}


@pytest.fixture
def bare(tmp_path):
    """A machine without slicefs, whose user has `scan.zarr` and an empty `mnt`."""
    with private_machine(tmp_path / "home") as machine:
        stores.make_zarr3(machine.folder / "scan.zarr", VOLUME)
        (machine.folder / "mnt").mkdir()
        machine.give_files_to_user()
        yield machine


@pytest.fixture
def machine(bare):
    bare.root("ln -sf /run/slicefs /usr/local/bin/slicefs; ln -sf /run/slicefs /sbin/mount.slicefs")
    return bare


def first_slice_is_now_the_last(store):
    return np.array_equal(stores.read(store), VOLUME[[5, 1, 2, 3, 4, 5]])


def mount_entry(machine, path):
    return json.loads(machine.root(f"findmnt --json --mountpoint {path}").stdout)["filesystems"][0]


def test_mount_shows_the_source_and_type_and_is_writable_by_default(machine):
    machine.root("mount -t slicefs scan.zarr mnt")
    entry = mount_entry(machine, "mnt")
    assert (entry["source"], entry["fstype"]) == ("/srv/scan.zarr", "fuse.slicefs")
    assert "/srv/scan.zarr on /srv/mnt type fuse.slicefs (rw," in machine.root("mount | grep -a /srv/").stdout
    assert machine.root("df --output=source,fstype mnt").stdout.split()[2:] == ["/srv/scan.zarr", "fuse.slicefs"]
    assert "unmount it and mount it again" in machine.root("mount.slicefs scan.zarr mnt -o remount", status=2).stderr
    machine.root("cp mnt/z0005.raw mnt/z0000.raw; umount mnt")
    wait_until(lambda: first_slice_is_now_the_last(machine.folder / "scan.zarr"))


def test_the_helper_takes_the_flags_of_mount(machine):
    assert (
        "the nearest is 'cache_size'" in machine.root("mount -t slicefs -o cachesize=1G scan.zarr mnt", status=2).stderr
    )
    assert "no such store" in machine.root("mount -t slicefs /srv/absent mnt", status=1).stderr
    machine.root("mount --fake -t slicefs scan.zarr mnt")
    machine.root("findmnt --mountpoint mnt", status=1)
    machine.root("mount -svn -t slicefs -o ro,unknown,lazytime,noexec,view=npy scan.zarr mnt")
    assert "z0000.npy" in machine.root("ls mnt").stdout
    assert "Read-only file system" in machine.root("touch mnt/z0000.npy", status=1).stderr


def test_the_example_fstab(machine):
    shutil.copytree(machine.folder / "scan.zarr", machine.folder / "labels.zarr")
    fstab = (EXAMPLES / "fstab").read_text().replace("/data", "/srv").replace("=1000", f"={USER}")
    (machine.folder / "fstab").write_text(fstab.replace("s3://bucket/em.zarr", "/srv/scan.zarr"))
    machine.root("cp fstab /etc; mkdir /mnt/{scan,labels,em}; mount -a; mount -a; mount /mnt/em")
    targets = machine.root("findmnt -nlt fuse.slicefs -o target").stdout.split()
    assert sorted(path for path in targets if path.startswith("/mnt/")) == ["/mnt/em", "/mnt/labels", "/mnt/scan"]
    assert json.loads(machine.root("slicefs status /mnt/em --json").stdout)["cache_limit"] == 8 << 30
    assert "z0000.tif" in machine.user("ls /mnt/scan").stdout
    assert machine.user("cat /mnt/scan/volume.raw", text=False).stdout == VOLUME.tobytes()
    modes = machine.root("stat -c '%a %u %g' /mnt/labels /mnt/labels/z0000.raw").stdout.splitlines()
    assert modes == [f"770 {USER} {USER}", f"660 {USER} {USER}"]
    stranger = "setpriv --reuid=4242 --regid=4242 --clear-groups cat /mnt/labels/z0000.raw"
    assert "Permission denied" in machine.root(stranger, status=1).stderr
    machine.user("cp /mnt/labels/z0005.raw /mnt/labels/z0000.raw")
    assert "run the command as that user" in machine.user("slicefs unmount /mnt/labels", status=1).stderr
    assert machine.user("slicefs status").stdout == "You have no slicefs mounts.\n"
    machine.root("slicefs unmount /mnt/labels; test -d /var/lib/slicefs/journals")
    assert first_slice_is_now_the_last(machine.folder / "labels.zarr")


def test_a_user_mounts_from_fstab(machine):
    machine.root("echo '/srv/scan.zarr /srv/mnt slicefs ro,user,noauto 0 0' >/etc/fstab")
    assert machine.user("mount /srv/mnt; cat mnt/volume.raw", text=False).stdout == VOLUME.tobytes()
    machine.user("slicefs unmount mnt")


def test_the_example_units(machine):
    """No systemd runs here, so it checks the files, and the test runs the commands that they stand for."""
    shutil.copytree(EXAMPLES, machine.folder / "units")
    machine.root("ln -sf /run/slicefs /usr/bin/slicefs")
    verdict = machine.root("systemd-analyze verify units/mnt-scan.mount units/slicefs-labels.service")
    assert "mnt-scan" not in verdict.stderr and "slicefs" not in verdict.stderr

    def settings(name):
        lines = (EXAMPLES / name).read_text().replace("/data", "/srv").replace("%h", "/srv").splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    machine.root("mkdir {Where}; mount {What} {Where} -t {Type} -o {Options}".format_map(settings("mnt-scan.mount")))
    assert "z0000.tif" in machine.user("ls /mnt/scan").stdout
    service = settings("slicefs-labels.service")
    machine.user(f"cp -r scan.zarr labels.zarr; mkdir labels; {service['ExecStart']}")
    machine.user(f"cp labels/z0005.raw labels/z0000.raw; {service['ExecStop'].lstrip('-')}")
    assert first_slice_is_now_the_last(machine.folder / "labels.zarr")


def test_the_daemon_mounts_from_within_the_process_group_of_autofs(machine):
    """Any other group would wait at the trigger for the very mount that it is making."""
    entry = (EXAMPLES / "auto.slicefs").read_text().splitlines()[-1].replace("/data/&", "/srv/scan").split()
    options, source = entry[1].removeprefix("-fstype=slicefs,"), entry[2].removeprefix(":")
    script = f"mount -t slicefs -o {options} {source} /srv/mnt && ls mnt && slicefs unmount mnt"
    traced = machine.root(f"strace -f --seccomp-bpf -e trace=mount,setsid,setpgid -o trace sh -c '{script}'")
    assert "z0000.tif" in traced.stdout
    calls = [line.split()[1].split("(")[0] for line in (machine.folder / "trace").read_text().splitlines()]
    assert [call for call in calls if call.isalpha()] == ["mount", "setsid"]


def test_an_ordinary_user_can_do_everything(machine):
    store = "'my scan, é.zarr'"
    machine.user(f"mv scan.zarr {store}; slicefs mount {store} mnt --rw")
    entry = mount_entry(machine, "/srv/mnt")
    assert (entry["source"], entry["fstype"]) == ("/srv/my scan, é.zarr", "fuse.slicefs")
    assert f"user_id={USER}" in entry["options"]
    assert machine.user("slicefs status").stdout == "/srv/my scan, é.zarr on /srv/mnt (writable)\n"
    assert "the mount is busy" in machine.user("slicefs unmount mnt <mnt/z0000.raw", status=1).stderr

    pid = json.loads(machine.user("slicefs status mnt --json").stdout)["pid"]
    machine.user(f"cp mnt/z0005.raw mnt/z0000.raw; kill -9 {pid}")
    wait_until(lambda: "its daemon has died" in machine.user("slicefs status").stdout)
    machine.user(f"slicefs mount {store} mnt --rw; slicefs sync mnt")
    assert first_slice_is_now_the_last(machine.folder / store.strip("'"))
    machine.root("slicefs status mnt")
    machine.user("slicefs unmount mnt; slicefs recover")

    assert machine.user(f"slicefs run {store} -- cat {{}}/z0001.raw", text=False).stdout == VOLUME[1].tobytes()
    pid = json.loads(machine.user(f"slicefs mount {store} mnt; slicefs status mnt --json").stdout)["pid"]
    machine.user(f"kill {pid}")
    wait_until(lambda: machine.user("slicefs status --json").stdout == "[]\n")


def test_allow_other_needs_a_line_in_fuse_conf(machine):
    command = "slicefs mount scan.zarr mnt --allow-other"
    assert "add the line user_allow_other to /etc/fuse.conf" in machine.user(command, status=1).stderr
    machine.root("echo user_allow_other >>/etc/fuse.conf")
    machine.user(command)
    assert machine.root("cat mnt/volume.raw", text=False).stdout == VOLUME.tobytes()


NO_DEVICE = "mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3"
NO_HELPER = "rm /usr/bin/fusermount*"
WITHOUT_SYS_ADMIN = "setpriv --bounding-set=-sys_admin"


@pytest.mark.parametrize(
    ("obstacle", "who", "prefix", "remedy"),
    [
        (NO_HELPER, "user", "", "install the fuse3 package"),
        (NO_DEVICE, "user", "", "--device /dev/fuse --cap-add SYS_ADMIN"),
        (NO_DEVICE, "root", "", "--device /dev/fuse --cap-add SYS_ADMIN"),
        ("chmod 600 /run/fuse", "user", "", "chmod 666 /dev/fuse"),
        ("chmod u-s /usr/bin/fusermount3", "user", "", "setuid root"),
        ("chown root mnt", "user", "", "a folder that you may write to"),
        ("", "root", WITHOUT_SYS_ADMIN, "--cap-add SYS_ADMIN"),
        (NO_HELPER, "root", WITHOUT_SYS_ADMIN, "--cap-add SYS_ADMIN"),
    ],
    ids=["fuse3", "device", "device-root", "device-mode", "setuid", "folder", "capability", "capability-fuse3"],
)
def test_each_obstacle_gets_its_remedy(machine, obstacle, who, prefix, remedy):
    machine.root(obstacle)
    (message,) = getattr(machine, who)(f"{prefix} slicefs mount scan.zarr mnt", status=1).stderr.splitlines()
    assert "/srv/mnt" in message and remedy in message


def test_root_needs_no_fusermount(machine):
    script = f"{NO_HELPER}; slicefs mount scan.zarr mnt; cat mnt/volume.raw; slicefs unmount mnt"
    assert machine.root(script, text=False).stdout == VOLUME.tobytes()


def check_installed(machine):
    """Runs the demo and a real mount as the ordinary user, with whichever slicefs is on PATH."""
    assert "z0063.raw" in machine.user("slicefs demo demo; ls demo/0; slicefs unmount demo").stdout
    machine.user("slicefs mount scan.zarr mnt --rw; cp mnt/z0005.raw mnt/z0000.raw; slicefs unmount mnt")
    assert first_slice_is_now_the_last(machine.folder / "scan.zarr")


def test_the_debian_package(bare):
    run(PROJECT / "contrib/deb/build", BINARY, bare.folder, env=os.environ | QUICK_PACKING)
    # Container images tell dpkg to leave manuals out.
    bare.root("dpkg --install --no-triggers --force-unsafe-io --path-include='*' slicefs_*.deb")
    assert {"fuse3", "libc6"} <= set(
        bare.root("dpkg-deb --field slicefs_*.deb Depends").stdout.replace(",", "").split()
    )
    check_installed(bare)
    for kind in ["slicefs", "fuse.slicefs"]:
        assert "z0000.tif" in bare.root(f"mount -t {kind} -o ro,view=tif scan.zarr mnt; ls mnt; umount mnt").stdout
    pages = bare.user("for page in slicefs slicefs-mount mount.slicefs; do man --warnings $page; done")
    assert pages.stdout.count("EXAMPLE") == 3 and "--cache-size" in pages.stdout and not pages.stderr
    complete = """
        . /usr/share/bash-completion/completions/slicefs
        COMP_WORDS=(slicefs mount --ca) COMP_CWORD=2
        _slicefs slicefs --ca mount
        echo "${COMPREPLY[@]}"
    """
    assert bare.user(complete).stdout == "--cache-size\n"
    bare.root("test -s /usr/share/zsh/vendor-completions/_slicefs -a -s /usr/share/fish/*/slicefs.fish")
    bare.root("dpkg --purge --no-triggers slicefs; test ! -e /usr/bin/slicefs -a ! -L /sbin/mount.slicefs -a -L /sbin")


@pytest.fixture
def build_folder():
    """Has the compiled dependencies. In the real one, cargo would replace the binary under the other tests."""
    with tempfile.TemporaryDirectory(dir=PROJECT / "target") as folder:
        ours, theirs = PROJECT / "target/debug", Path(folder, "debug")
        theirs.mkdir()
        run("cp", "--archive", "--link", ours / "deps", theirs)
        run("cp", "--archive", ours / "build", ours / ".fingerprint", theirs)
        yield folder


@pytest.mark.timeout(900)
def test_cargo_installs_the_packaged_crate(bare, build_folder, tmp_path):
    run("cargo", "package", "--locked", "--no-verify", "--allow-dirty", "--target-dir", tmp_path, cwd=PROJECT)
    (archive,) = tmp_path.glob("package/*.crate")
    run("tar", "xf", archive, "-C", tmp_path)
    flags = ["--locked", "--debug", "--target-dir", build_folder, "--root", bare.folder / "installed"]
    environment = os.environ | {"CARGO_INCREMENTAL": "0"}
    run("cargo", "install", "--path", tmp_path / archive.stem, *flags, env=environment, timeout=840)
    shutil.rmtree(tmp_path / archive.stem)
    bare.root("install installed/bin/slicefs /usr/local/bin")
    check_installed(bare)


@pytest.fixture
def cargo_that_has_built(tmp_path):
    """An environment whose cargo answers a request to compile with the program under test, and is else the real one."""
    metadata = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=PROJECT).stdout)
    (package,) = metadata["packages"]
    (target,) = [target for target in package["targets"] if target["kind"] == ["bin"]]
    (tmp_path / "target/debug").mkdir(parents=True)
    program = shutil.copy(BINARY, tmp_path / "target/debug/slicefs")
    artifact = {"reason": "compiler-artifact", "package_id": package["id"], "target": target, "features": []}
    artifact |= {"manifest_path": package["manifest_path"], "filenames": [str(program)], "executable": str(program)}
    artifact |= {"fresh": True, "profile": {"opt_level": "0", "debuginfo": 0, "test": False}}
    artifact["profile"] |= {"debug_assertions": True, "overflow_checks": True}
    (tmp_path / "artifact.json").write_text(json.dumps(artifact) + "\n")
    cargo = tmp_path / "bin/cargo"
    cargo.parent.mkdir()
    cargo.write_text(
        f'#!/bin/sh\n[ "$1" = rustc ] && exec cat "{tmp_path}/artifact.json"\nexec "{shutil.which("cargo")}" "$@"\n'
    )
    cargo.chmod(0o755)
    path = f"{cargo.parent}:{os.environ['PATH']}"
    return os.environ | {"PATH": path, "CARGO": str(cargo), "CARGO_TARGET_DIR": str(tmp_path / "target")}


def glibc_functions(path):
    """The name of each that a file defines or cannot do without, and whether glibc 2.28 has that version of it."""
    for line in run("objdump", "--dynamic-syms", path).stdout.splitlines():
        found = re.search(r"GLIBC_2\.(\d+)\S*\s+(\w+)$", line)
        is_optional = "*UND*" in line and line.split()[1] == "w"
        if found and not is_optional:
            yield found[2], int(found[1]) <= 28


def test_the_program_calls_only_functions_that_glibc_2_28_has():
    """Otherwise the release's wheel does not link. glibc keeps every older version of a function."""
    libraries = re.findall(r"=> (\S+/lib[cm]\.so\.6)", run("ldd", BINARY).stdout)
    old = {name for library in libraries for name, is_old in glibc_functions(library) if is_old}
    called = dict(glibc_functions(BINARY))
    assert "malloc" in old and "malloc" in called
    # The C headers of 2.28 turn these into calls under other names.
    renamed = re.compile(r"[fl]?stat(at)?(64)?|__isoc23_\w+")
    assert [name for name, is_old in called.items() if not (is_old or name in old or renamed.fullmatch(name))] == []


def test_the_wheel_and_the_files_of_a_release(cargo_that_has_built, tmp_path):
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    environment = cargo_that_has_built | {"MATURIN_PEP517_ARGS": "--profile dev --compression-method stored"}
    flags = ["--no-build-isolation", "--no-deps", "--no-index", "--wheel-dir", tmp_path / "built"]
    run(*pip, "wheel", *flags, PROJECT, env=environment, timeout=280)
    (wheel,) = (tmp_path / "built").iterdir()
    assert any(name.endswith("share/man/man1/slicefs-mount.1") for name in zipfile.ZipFile(wheel).namelist())
    dist = tmp_path / "dist"
    run(PROJECT / "contrib/release/build", "--wheel", wheel, dist, env=environment | QUICK_PACKING, timeout=280)
    checked = run("sha256sum", "--check", "SHA256SUMS", cwd=dist).stdout
    assert sorted(re.findall(r"\.(\w+): OK", checked)) == ["deb", "gz", "txt", "whl"]
    licences = (dist / "THIRD-PARTY-LICENSES.txt").read_text()
    assert all(text in licences for text in ["fuser v", "snappy/COPYING", "Francesc Alted", "Rust Standard Library"])
    assert "proptest" not in licences

    fresh, unpacked = tmp_path / "fresh", tmp_path / "unpacked"
    run(sys.executable, "-m", "venv", "--without-pip", fresh)
    run(*pip, "--python", fresh / "bin/python", "install", "--no-index", dist / wheel.name)
    unpacked.mkdir()
    run("tar", "xf", *dist.glob("*.tar.gz"), "--strip-components=1", "-C", unpacked)
    for prefix in [fresh, unpacked]:
        assert filecmp.cmp(prefix / "bin/slicefs", BINARY, shallow=False)
        assert (prefix / "share/doc/slicefs/THIRD-PARTY-LICENSES.txt").read_text() == licences
        assert (prefix / "share/bash-completion/completions/slicefs").stat().st_size

    stores.make_zarr3(tmp_path / "scan.zarr", VOLUME)
    as_new_user = {"cwd": tmp_path, "env": {"PATH": f"{fresh}/bin:/usr/bin:/bin", "HOME": str(tmp_path)}}
    assert run("man", "--where", "slicefs-mount", **as_new_user).stdout.startswith(str(fresh))
    run("slicefs", "run", "scan.zarr", "--rw", "--", "cp", "{}/z0005.raw", "{}/z0000.raw", **as_new_user)
    assert first_slice_is_now_the_last(tmp_path / "scan.zarr")
