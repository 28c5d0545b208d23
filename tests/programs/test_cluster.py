"""`slicefs run`, and the recipes of contrib/cluster on the engines that they are written for."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy.ndimage import maximum_filter
from support import slurm
from support.harness import BINARY, PROJECT, is_mounted, random_volume, run, slicefs, wait_until
from support.servers import read_back, upload

RECIPES = PROJECT / "contrib/cluster"
VOXELS = random_volume((8, 24, 30), "uint16")
TILES = "npy+tiles_8x12x8+halo_1"
INPUT, OUTPUT = f"raw/{TILES}", f"first/{TILES}+out"
# A 3 x 3 x 3 maximum that logs its tiles. If `TILE.hold` exists, it stalls once, half way through that save.
PROGRAM = f"""#!{sys.executable}
import os, sys, time
from pathlib import Path
import numpy as np
here, source, target = Path(__file__).parent, Path(sys.argv[1]), Path(sys.argv[2])
windows = np.lib.stride_tricks.sliding_window_view(np.pad(np.load(source), 1), (3, 3, 3))
with (here / "log").open("a") as log:
    log.write(target.name + "\\n")
with target.open("wb") as saved:
    if (hold := here / (target.name + ".hold")).exists():
        saved.write(source.read_bytes()[:500])
        saved.flush()
        hold.rename(here / "held")
        time.sleep(200)
    np.save(saved, windows.max((3, 4, 5)))
"""


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(BINARY).parent}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield
    for path in tmp_path.glob("slicefs-*"):
        run("fusermount3", "-uz", path, status=None)


@pytest.fixture
def store(tmp_path):
    """The tiles cut through its chunks, so that jobs share them."""
    group = zarr.create_group(tmp_path / "my störe")
    for name in ["raw", "first", "second"]:
        group.create_array(name, shape=VOXELS.shape, dtype=VOXELS.dtype, chunks=(8, 16, 12))
    group["raw"][:] = VOXELS
    return tmp_path / "my störe"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "filter").write_text(PROGRAM)
    (tmp_path / "filter").chmod(0o755)
    return tmp_path / "filter"


def tiles_run():
    return Path("log").read_text().split()


def test_run_publishes_and_unmounts(store):
    done = slicefs(
        "run", store, "--rw", "--", "sh", "-c", 'cp {}/raw/z0003.raw "$SLICEFS_MOUNT"/first; cat; echo {}', input="in "
    )
    np.testing.assert_array_equal(zarr.open_array(store / "first")[3], VOXELS[3])
    echoed, mount_point = done.stdout.split()
    assert echoed == "in" and not is_mounted(mount_point) and not Path(mount_point).exists()


def test_run_is_silent_if_the_command_ends_as_it_closes_a_file(store):
    # Only in some runs does the unmount overtake the file's release.
    for _ in range(20):
        assert slicefs("run", store, "--rw", "--", "cp", "{}/raw/z0003.raw", "{}/first").stderr == ""


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_run_passes_the_status_on_and_still_publishes(store, ending, status):
    slicefs("run", store, "--rw", "--", "sh", "-c", "cp {}/raw/z0003.raw {}/first; " + ending, status=status)
    np.testing.assert_array_equal(zarr.open_array(store / "first")[3], VOXELS[3])


def test_run_fails_if_a_save_was_not_stored(store):
    done = slicefs("run", store, "--rw", "--", "sh", "-c", "echo short > {}/first/z0000.raw; true", status=1)
    assert "z0000.raw" in done.stderr


def test_run_fails_if_the_server_took_nothing_and_the_next_run_publishes(store, minio, proxy, monkeypatch):
    monkeypatch.setenv("SLICEFS_RETRY_TIME", "0.5")
    source = upload(minio, store, "refused")
    proxy.faults, proxy.only = {"403"}, "^PUT"
    done = slicefs("run", source, "--rw", "--", "cp", "{}/raw/z0003.raw", "{}/first", status=1)
    assert "403" in done.stderr and "slicefs recover" in done.stderr
    proxy.faults = set()
    slicefs("run", source, "--rw", "--", "true")
    np.testing.assert_array_equal(read_back(minio, "refused/first")[3], VOXELS[3])


def test_run_can_be_ended_while_it_waits_for_a_server(proxy, monkeypatch):
    monkeypatch.setenv("SLICEFS_REQUEST_TIMEOUT", "3600")
    proxy.faults = {"silent"}
    with subprocess.Popen([BINARY, "run", "s3://public/a", "--", "true"]) as job:
        try:
            wait_until(lambda: proxy.struck)
            job.terminate()
            assert job.wait(30) == -signal.SIGTERM
        finally:
            job.kill()


def test_run_names_a_missing_command(store, tmp_path):
    assert "no-such-program" in slicefs("run", store, "--", "no-such-program", status=127).stderr
    assert not list(tmp_path.glob("slicefs-*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_run_passes_signals_on_and_serves_to_the_end(store, number):
    script = f"trap 'cp {{}}/raw/z0003.raw {{}}/first; exit 3' {int(number)}; echo; while sleep 0.05; do :; done"
    command = ["env", "--default-signal", BINARY, "run", store, "--rw", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait(30) == 3
    np.testing.assert_array_equal(zarr.open_array(store / "first")[3], VOXELS[3])


def test_run_keeps_nohup(store):
    run("nohup", BINARY, "run", store, "--", "sh", "-c", "kill -HUP $$ $PPID; test -e {}/raw")


def test_gnu_parallel(store, program):
    for _ in range(2):
        run(RECIPES / "parallel.sh", store, INPUT, OUTPUT, program)
        assert len(tiles_run()) == 8
    np.testing.assert_array_equal(zarr.open_array(store / "first"), maximum_filter(VOXELS, 3))


def test_without_fuse(store, program, tmp_path):
    for part in ["1/2", "2/2", "1/2"]:
        run(RECIPES / "without-fuse.sh", store, INPUT, "results", part, program)
    assert len(tiles_run()) == 8
    slicefs("run", store, "--rw", "--", "cp", *(tmp_path / "results").iterdir(), f"{{}}/{OUTPUT}")
    np.testing.assert_array_equal(zarr.open_array(store / "first"), maximum_filter(VOXELS, 3))


def test_snakemake(store, program):
    config = ["mount={}", f"store={store}", f"tiles={TILES}", f"first={program}", f"second={program}"]
    for _ in range(2):
        slicefs("run", store, "--rw", "--", "snakemake", "-s", RECIPES / "Snakefile", "--cores", 3, "--config", *config)
        assert len(tiles_run()) == 16
    np.testing.assert_array_equal(zarr.open_array(store / "second"), maximum_filter(VOXELS, 5))


def test_slurm_array_on_s3_with_a_task_killed_and_requeued(store, program, minio, proxy, tmp_path_factory, monkeypatch):
    source = upload(minio, store, "slurm")
    stalled = slicefs("tiles", source, OUTPUT, "--part", "2/3").stdout.split()[-1]
    Path(f"{stalled}.hold").touch()

    with slurm.cluster(tmp_path_factory.mktemp("slurm"), monkeypatch):
        submit = ["sbatch", "--parsable", "--array=1-3", RECIPES / "slurm-array.sh", source, INPUT, OUTPUT, program]
        task = run(*submit).stdout.strip() + "_2"
        wait_until(Path("held").exists)
        slurm.kill_and_requeue(task)
        wait_until(lambda: not run("squeue", "--noheader").stdout)
        states = run("squeue", "--noheader", "--states=all", "--array", "--format=%T").stdout.split()
        printed = "".join(f"{path}:\n{path.read_text()}" for path in Path().glob("slurm-*.out"))
        assert states == ["COMPLETED"] * 3, printed
    assert tiles_run().count(stalled) == 2
    assert slicefs("tiles", source, OUTPUT, "--todo").stdout == ""
    np.testing.assert_array_equal(read_back(minio, "slurm/first"), maximum_filter(VOXELS, 3))
