"""What the commands tell a person, and the life of the daemon."""

import fcntl
import json
import os
import pty
import re
import resource
import select
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from support import stores
from support.harness import (
    BINARY,
    PROJECT,
    is_mounted,
    is_running,
    random_volume,
    read_volume,
    run,
    slicefs,
    wait_until,
)
from support.programs import imagej_macro

VOLUME = random_volume((6, 10, 12), "uint16")


@pytest.fixture
def store(tmp_path):
    return stores.make_zarr3(tmp_path / "scan.zarr", VOLUME)


@pytest.fixture
def empty(tmp_path):
    """A mount point that the test expects to stay unused."""
    (tmp_path / "mnt").mkdir()
    yield tmp_path / "mnt"
    run("fusermount3", "-uz", tmp_path / "mnt", status=None)


def refusal(*arguments, status=1):
    done = slicefs(*arguments, status=status)
    (message,) = done.stderr.splitlines()
    assert not done.stdout
    return message


def kill(mounted):
    os.kill(mounted.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(mounted.pid))


@contextmanager
def publishing_held_up(store):
    """Takes the lock on the first chunk, as another writer of the store would."""
    with (store / "c/0/0/0.__lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def usual_log(mountpoint):
    return Path(os.environ["XDG_STATE_HOME"], "slicefs/logs", str(mountpoint)[1:].replace("/", "-") + ".log")


def test_info_draws_a_tree(tmp_path):
    root = tmp_path / "stores"
    stores.make_zarr3(root / "a/deep/one.zarr", VOLUME, shards=(4, 16, 16))
    stores.make_zarr2(root / "a/two\x1b[2J.zarr", VOLUME[0].astype("int8"), chunks=(5, 6))
    (stores.make_zarr2(root / "ab.zarr", VOLUME) / ".zarray").write_text("{")
    slicefs("create", root / "em.zarr", "--shape", "64,2048,1024", "--voxel-size", "40nm,8nm,8nm", "--dtype", "uint16")
    text = slicefs("info", root).stdout
    assert [line for line in text.splitlines() if "── " in line] == [
        "├── a",
        "│   ├── deep",
        "│   │   └── one.zarr",
        "│   └── two\\u{1b}[2J.zarr",
        "├── ab.zarr",
        "└── em.zarr",
        "    └── 0",
    ]
    for line in [
        "shape       6 x 10 x 12 (z, y, x), uint16, 1.41 KiB",
        "chunks      4 x 8 x 8 (z, y, x), in shards of 4 x 16 x 16",
        "format      zarr2, codec zlib",
        "voxel size  not stated",
        "shape       64 x 2048 x 1024 (z, y, x), uint16, 256.00 MiB",
        "voxel size  z 40 nm, y 8 nm, x 8 nm",
        "16-bit Unsigned, width 1024, height 2048, offset 0, images 64, gap 0, little-endian",
    ]:
        assert f"  {line}\n" in text
    assert re.search(r"error +\S*ab.zarr/.zarray", text) and "\x1b" not in text and "stale" not in text
    datasets = {each["path"]: each for each in json.loads(slicefs("info", root, "--json").stdout)["datasets"]}
    assert datasets["a/deep/one.zarr"]["shape"] == [6, 10, 12] and "error" in datasets["ab.zarr"]


def test_info_warns_of_metadata_that_it_passed_over(tmp_path):
    slicefs("create", tmp_path / "a", "--shape", "4,4,4", "--dtype", "uint8", "--format", "zarr2")
    (tmp_path / "a/.zattrs").write_text('{"multiscales": [],}')
    assert re.search(r"warning +.*\.zattrs", slicefs("info", tmp_path / "a/0").stdout)


def test_a_limit_on_file_size_fails_the_save_and_spares_the_daemon(store, mount):
    mounted = mount(store, "--rw", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)))
    with pytest.raises(OSError):
        (mounted / "z0000.raw").write_bytes(VOLUME[1].tobytes())
    assert mounted.status()["pid"] == mounted.pid
    assert np.array_equal(stores.read(store), VOLUME)


def test_info_names_stale_levels(tmp_path):
    store = tmp_path / "em.zarr"
    slicefs("create", store, "--shape", "8,64,64", "--chunks", "8,16,16", "--dtype", "uint8")
    slicefs("downsample", store)
    slicefs("run", store, "--rw", "--", "sh", "-c", "printf x | dd of={}/0/z0000.raw conv=notrunc")
    finest, *coarser = slicefs("info", store).stdout.split("── ")[1:]
    assert "  stale  " not in finest and coarser and all("`slicefs downsample`" in level for level in coarser)
    slicefs("downsample", store)
    assert "`slicefs downsample`" not in slicefs("info", store).stdout


def test_imagej_imports_with_the_settings_that_info_prints(tmp_path, mount):
    values = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5)
    dtypes = [f"{kind}{size}" for kind in "uif" for size in (1, 2, 4, 8) if f"{kind}{size}" != "f1"]
    arrays = {dtype: (values - (dtype[0] != "u") * 60).astype(dtype) for dtype in dtypes}
    arrays |= {"bool": values % 3 == 0, "big": values.astype(">u2"), "line": values[0, 0, 1].astype("u1")}
    for name, array in arrays.items():
        zarr.create_array(tmp_path / "stores" / name, data=array, zarr_format=2)
    mounted, macro = mount(tmp_path / "stores"), ""
    pattern = (
        r"on (\S+) in the mount\n[│ ]+(.*), width (\d+), height (\d+), offset (\d+), images (\d+), gap (\d+), (.*)"
    )
    for file, kind, *numbers, order in re.findall(pattern, slicefs("info", tmp_path / "stores").stdout):
        geometry = "width={} height={} offset={} number={} gap={}".format(*numbers)
        macro += f'run("Raw...", "open=[{mounted / file}] image=[{kind}] {geometry} {order}");'
        macro += f'run("32-bit"); saveAs("Tiff", "{tmp_path}/{file.split("/")[0]}.tif"); close();\n'
    imagej_macro(macro, tmp_path)
    for name, array in arrays.items():
        seen = tifffile.imread(tmp_path / f"{name}.tif")
        assert seen.shape[-1] == 5 and np.array_equal(seen.ravel(), array.ravel()), name


def test_info_says_when_imagej_cannot_import(tmp_path):
    slicefs("create", tmp_path / "wide.zarr", "--shape", "1,50000,50000", "--dtype", "uint8")
    assert "too large" in slicefs("info", tmp_path / "wide.zarr/0").stdout
    zarr.create_array(tmp_path / "waves.zarr", data=VOLUME.astype("complex64"))
    assert "no complex images" in slicefs("info", tmp_path / "waves.zarr").stdout


def test_status_says_what_is_wrong_and_what_to_do(store, mount, tmp_path):
    mounted = mount(store, "--rw", "--cache-size", "64M")
    assert slicefs("status", mounted.path).stdout.splitlines() == [
        f"{store} on {mounted.path} (writable, process {mounted.pid})",
        "cache:    0 B of 64.00 MiB, nothing read yet",
        "chunks:   0 decoded, 0 encoded",
        "pending:  nothing",
    ]
    read_volume(mounted.path)
    (tmp_path / "short").write_bytes(b"short")
    run("cp", tmp_path / "short", mounted / "z0005.raw", status=1)
    wait_until(lambda: mounted.status()["rejected"])
    with publishing_held_up(store):
        (mounted / "z0000.raw").write_bytes(VOLUME[1].tobytes())
        text, listed = slicefs("status", mounted.path).stdout, slicefs("status").stdout
    assert re.search(r"hit rate \d+\.\d%", text) and "`slicefs sync` publishes them" in text
    assert re.search(r"rejected: .*save it again.*\n  z0005.raw was not stored: .* kept as /", text)
    assert re.search(rf"{store} on {mounted.path} \(writable, .* pending, 1 rejected", listed)
    entry = {"mountpoint": str(mounted.path), "source": str(store), "alive": True}
    assert entry in json.loads(slicefs("status", "--json").stdout)
    reference = (PROJECT / "docs/commands.md").read_text()
    assert [field for field in [*mounted.status(), *entry] if f"`{field}`" not in reference] == []


def test_mounting_over_a_dead_mount_clears_it_and_recovers(store, mount):
    mounted = mount(store, "--rw")
    with publishing_held_up(store):
        (mounted / "z0000.raw").write_bytes(VOLUME[1].tobytes())
        kill(mounted)
    with pytest.raises(OSError, match="Transport endpoint is not connected"):
        os.listdir(mounted.path)
    assert "its daemon has died" in refusal("status", mounted.path)
    assert "whose daemon has died" in slicefs("mount", store, f"{mounted.path}/", "--rw").stderr
    mounted.unmount()
    assert not is_mounted(mounted.path)
    assert np.array_equal(stores.read(store), VOLUME[[1, 1, 2, 3, 4, 5]])


def test_unmounting_a_dead_mount_points_to_recover(store, mount):
    mounted = mount(store, "--rw")
    kill(mounted)
    assert "slicefs recover" in refusal("unmount", mounted.path) and not is_mounted(mounted.path)


def test_a_wrong_mount_point_is_refused(store, mount, tmp_path):
    (store / "inside").mkdir()
    (tmp_path / "link").symlink_to(store)
    for source, mountpoint, cause in [
        (store, store / "inside", "inside its own source"),
        (tmp_path / "link", store / "inside", "inside its own source"),
        (f"file://{store}", tmp_path / "link/inside", "inside its own source"),
        (store, tmp_path / "absent", "create it with mkdir"),
        (store, tmp_path, "not empty"),
        (tmp_path / "link", stores.make_zarr2(tmp_path / "other", VOLUME) / ".zarray", "not a folder"),
        (store, mount(store).path, "already mounted"),
    ]:
        message = refusal("mount", source, mountpoint)
        assert str(mountpoint) in message and cause in message


@pytest.mark.parametrize("flag", ["--state-dir", "--spill-dir", "--log-file"])
def test_the_daemon_keeps_no_files_inside_its_own_mount(store, empty, flag):
    assert f"{flag} is inside the mount point" in refusal("mount", store, empty, "--rw", flag, empty / "files")
    assert not os.listdir(empty)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--view", "xz+tiff"], "'tiff' is not a view term; the nearest is 'tif'"),
        (["-o", "veiw=tif"], "'veiw' is not an option; the nearest is 'view'"),
        (["-o", "auto_unmount"], "'auto_unmount' is not an option; see"),
        (["-o", "cache_size=much"], "such as 512M"),
        (["--umask", "1777"], "octal"),
        (["--rw", "-o", "ro"], "contradict"),
        (["--foregound"], "--foreground"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(store, empty, flags, cause):
    assert cause in refusal("mount", store, empty, *flags, status=2)


def test_run_says_where_the_command_goes(store):
    assert "put -- before the command" in refusal("run", store, "ls", "-l", "{}", status=2)


def test_a_folder_inside_a_mount_leads_to_its_mount_point(store, mount):
    mounted = mount(store)
    assert refusal("unmount", mounted / "tif").endswith(f"give its mount point, {mounted.path}")


def test_options_spell_flags(store, mount):
    mounted = mount(
        store, "-o", 'rw,comment="a,b",view=[1:3,:,::2],_netdev,nobootwait', "-o", "cache_size=32M,x-anything,ro"
    )
    assert np.array_equal(read_volume(mounted.path), VOLUME[1:3, :, ::2])
    assert (mounted.status()["cache_limit"], mounted.status()["writable"]) == (32 << 20, False)


def test_warnings_at_the_start_reach_whoever_mounts(tmp_path, empty):
    stores.make_precomputed(tmp_path / "lossy", VOLUME.astype("uint8"), encoding="jpeg")
    (scale,) = [path for path in (tmp_path / "lossy").iterdir() if path.is_dir()]
    assert "jpeg" in slicefs("mount", scale, empty, "--rw").stderr.lower()


def test_the_log_has_a_place_and_old_logs_go(store, mount, tmp_path):
    old, recent = usual_log("/old"), usual_log("/recent")
    old.parent.mkdir(parents=True)
    old.touch(), recent.touch(), os.utime(old, (0, 0))
    (store / "c/0/0/0").write_bytes(b"corrupt")
    usual, chosen = mount(store), mount(store, "--log-file", "chosen.log", cwd=tmp_path)
    for mounted, log in [(usual, usual_log(usual.path)), (chosen, tmp_path / "chosen.log")]:
        run("cat", mounted / "z0000.raw", status=1)
        assert re.match(r"\d{4}-\S+Z ERROR .*c/0/0/0", log.read_text())
    assert set(old.parent.iterdir()) == {recent, usual_log(usual.path)}


def test_a_dead_mount_is_not_answered_for_by_the_last_holder_of_its_device(store, mount, tmp_path):
    """The kernel gives a new mount the lowest free device, which is mostly the one that has just been freed."""
    other = stores.make_zarr3(tmp_path / "other.zarr", VOLUME)
    first = mount(store, "--rw")
    with publishing_held_up(store):
        (first / "z0000.raw").write_bytes(VOLUME[1].tobytes())
        run("fusermount3", "-u", first.path)
        wait_until(lambda: list(Path(os.environ["XDG_STATE_HOME"]).glob("slicefs/mounts/*.ending")))
        second = mount(other)
        kill(second)
        for command in ["status", "sync"]:
            assert "its daemon has died" in refusal(command, second.path)


def test_what_a_plain_umount_could_not_store_is_logged(store, mount):
    mounted = mount(store, "--rw")
    (mounted / "notes.txt").write_text("left behind")
    run("fusermount3", "-u", mounted.path)
    wait_until(lambda: not is_running(mounted.pid))
    assert "notes.txt" in usual_log(mounted.path).read_text()


def test_the_daemon_holds_nothing_of_its_launcher(store, mount):
    reader, writer = os.pipe()
    mounted = mount(store, pass_fds=[writer])
    os.close(writer)
    assert select.select([reader], [], [], 90)[0] and not os.read(reader, 1)
    os.close(reader)
    assert os.getsid(mounted.pid) == mounted.pid and os.readlink(f"/proc/{mounted.pid}/cwd") == "/"


def test_a_mount_point_need_not_be_utf_8(store, tmp_path):
    mountpoint = tmp_path / os.fsdecode(b"caf\xe9 1")
    mountpoint.mkdir()
    slicefs("mount", store, mountpoint)
    try:
        assert np.array_equal(read_volume(mountpoint), VOLUME)
    finally:
        slicefs("unmount", mountpoint)


def test_an_old_daemon_leaves_a_later_mount_alone(store, mount):
    first = mount(store)
    with (first / "z0000.raw").open("rb"):
        run("fusermount3", "-uz", first.path)
        old_pid = first.pid
        first.start(store)
        os.kill(old_pid, signal.SIGTERM)
        wait_until(lambda: not is_running(old_pid))
    assert np.array_equal(read_volume(first.path), VOLUME)


@pytest.mark.parametrize(("prefix", "ending"), [([], signal.SIGHUP), (["nohup"], signal.SIGTERM)])
def test_a_foreground_mount_ends_on_a_signal_unless_under_nohup(store, empty, prefix, ending):
    command = [*prefix, BINARY, "mount", store, empty, "--rw", "--foreground"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=hear_hangups) as daemon:
        try:
            wait_until(lambda: is_mounted(empty))
            if prefix:
                daemon.send_signal(signal.SIGHUP)
            (empty / "z0000.raw").write_bytes(VOLUME[1].tobytes())
        finally:
            daemon.send_signal(ending)
    assert daemon.returncode == 0 and not is_mounted(empty)
    assert np.array_equal(stores.read(store)[0], VOLUME[1])


def hear_hangups():
    """The tests themselves may be running under nohup."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@contextmanager
def on_a_terminal(*arguments, **environment):
    """Gives a function that returns what is shown, up to some text or to the end."""
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | environment
    process = subprocess.Popen([BINARY, *arguments], stdout=theirs, stderr=theirs, env=environment | {"TERM": "xterm"})
    os.close(theirs)

    def read(until=None):
        shown = b""
        with suppress(OSError):
            while until is None or until not in shown:
                shown += os.read(ours, 4096)
        return shown

    try:
        yield read
        read()
        assert process.wait(90) == 0
    finally:
        process.kill()
        os.close(ours)


@pytest.mark.parametrize("command", ["sync", "unmount", "recover"])
def test_slow_publishing_shows_progress(store, mount, command):
    mounted = mount(store, "--rw")
    with ExitStack() as terminal, publishing_held_up(store):
        (mounted / "z0000.raw").write_bytes(VOLUME[1].tobytes())
        if command == "recover":
            kill(mounted)
        read = terminal.enter_context(on_a_terminal(command, *[mounted.path] * (command != "recover")))
        assert re.search(rb"publishing .* \d/[1-4] objects", read(until=b"left"))
    assert np.array_equal(stores.read(store)[0], VOLUME[1])


def test_no_color_is_honoured():
    with on_a_terminal("--help") as read:
        assert b"\x1b[" in read()
    with on_a_terminal("--help", NO_COLOR="1") as read:
        shown = read()
        assert b"Usage" in shown and b"\x1b" not in shown


def test_output_survives_a_closed_pipe(store, mount):
    mounted = mount(store)
    reader, writer = os.pipe()
    os.close(reader)
    for arguments in [
        ["--help"],
        ["info", store],
        ["info", store, "--json"],
        ["status"],
        ["status", mounted.path],
        ["cat", store, "volume.raw"],
        ["tiles", store, "tiles_4"],
        ["recover"],
    ]:
        done = subprocess.run([BINARY, *arguments], stdout=writer, stderr=subprocess.PIPE, timeout=60)
        assert (done.returncode, done.stderr) == (0, b""), arguments
    assert subprocess.run([BINARY, "info", store / "absent"], stderr=writer, timeout=60).returncode == 1
    os.close(writer)
    with open("/dev/full", "w") as full:
        assert subprocess.run([BINARY, "info", store], stdout=full, timeout=60).returncode == 1
