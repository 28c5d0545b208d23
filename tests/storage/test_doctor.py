"""`slicefs doctor` finds what is amiss, gives each finding a remedy, and leaves nothing behind."""

import json

import pytest
import zarr
from support.harness import random_volume, slicefs
from support.machine import private_machine

VOXELS = random_volume((8, 256, 256), "uint16")


def write_store(path):
    """A layer of its chunks takes 512 KiB."""
    zarr.create_array(path, data=VOXELS, chunks=(4, 128, 128), compressors=None, zarr_format=2)
    return path


def findings(done, level, subject=""):
    """What a run says at one level about the subjects that start so, each with its remedy."""
    found = json.loads(done.stdout)["findings"]
    assert all(bool(finding["remedy"]) == (finding["level"] != "ok") for finding in found)
    assert done.returncode == any(finding["level"] == "problem" for finding in found)
    chosen = [finding for finding in found if finding["level"] == level and finding["subject"].startswith(subject)]
    return "\n".join(f"{finding['message']} -> {finding['remedy']}" for finding in chosen)


def doctor(*arguments, **options):
    return slicefs("doctor", "--json", *arguments, status=None, **options)


def test_a_healthy_machine_and_store_are_left_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    store = write_store(tmp_path / "a")
    before = sorted(tmp_path.rglob("*"))
    text = slicefs("doctor", store, "--rw", "--disk-size", "1M").stdout
    for line in ["/dev/fuse", "fusermount3", "a trial mount worked", "kernel", "locks work", "spill folder"]:
        assert line in text
    assert "dataset: it can be written" in text and "512.00 KiB, and fits the cache" in text
    assert sorted(tmp_path.rglob("*")) == before


def test_room_for_a_layer_and_for_the_journal(tmp_path):
    store = write_store(tmp_path / "a")
    assert "--cache-size 1M" in findings(doctor(store, "--cache-size", "511K"), "warning", "dataset")
    assert not findings(doctor(store, "--cache-size", "512K"), "warning", "dataset")
    assert "a crop" in findings(doctor(store, "--cache-size", "1K", "--disk-size", "1K"), "warning", "dataset")
    done = doctor("--disk-size", "900P")
    assert "--state-dir" in findings(done, "warning", "state") and "--spill-dir" in findings(done, "warning", "spill")
    assert "no such store" in findings(doctor(tmp_path / "absent"), "problem", "source")


def test_a_bucket_is_tried_for_its_voxels_and_for_writing(s3, tmp_path):
    source = s3.upload(write_store(tmp_path / "a"), "a")
    keys = set(s3.objects)
    assert "it can be written" in findings(doctor(source, "--rw"), "ok")
    assert set(s3.objects) == keys
    s3.refuses = lambda key: "probe" in key
    assert not findings(doctor(source), "problem")
    assert "403" in findings(doctor(source, "--rw"), "problem", "dataset")
    s3.refuses = lambda key: key == "a/0.0.0"
    assert "a/0.0.0: the server answered 403" in findings(doctor(source), "problem", "dataset")


@pytest.fixture
def machine(tmp_path):
    with private_machine(tmp_path / "home") as machine:
        write_store(machine.folder / "a")
        machine.give_files_to_user()
        yield machine


def test_each_obstacle_of_an_ordinary_user_gets_its_remedy(machine):
    def after(obstacle, flags=""):
        machine.root(obstacle)
        return machine.user(f"/run/slicefs doctor --json {flags}", status=None)

    assert not findings(after("", "a --rw"), "problem")
    assert "owner and mode" in findings(after("chown -R root a", "a --rw"), "problem", "dataset")
    done = after("mkdir closed; mkdir -m 777 /mnt/memory", "--state-dir closed/state --spill-dir /mnt/memory")
    assert "--state-dir" in findings(done, "problem", "state") and "in memory" in findings(done, "warning", "spill")
    done = after("chmod u-s /usr/bin/fusermount3")
    assert "not setuid root" in findings(done, "warning", "fusermount3") and findings(done, "problem", "mounting")
    assert "fuse3 package" in findings(after("rm /usr/bin/fusermount*"), "problem", "fusermount3")
    assert "chmod 666" in findings(after("chmod 600 /run/fuse"), "problem", "/dev/fuse")
    done = after("mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3")
    assert "--device /dev/fuse" in findings(done, "problem", "/dev/fuse")
