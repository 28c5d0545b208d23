"""`status --prometheus`, as Prometheus' own parser reads it."""

import os
import signal

import zarr
from prometheus_client.parser import text_string_to_metric_families
from support.harness import is_running, random_volume, run, slicefs, wait_until


def scrape(mounted):
    text = slicefs("status", mounted.path, "--prometheus").stdout
    return {sample.name: sample for family in text_string_to_metric_families(text) for sample in family.samples}


def test_it_gives_the_numbers_of_the_json(mount, tmp_path):
    voxels, store = random_volume((2, 8, 16), "uint16"), tmp_path / 'a "b" \\ µ.zarr'
    zarr.create_array(tmp_path / "plain.zarr", data=voxels, chunks=voxels.shape)
    (tmp_path / "plain.zarr").rename(store)
    mounted = mount(store, "--rw")
    assert (mounted / "z0000.raw").read_bytes() == voxels[0].tobytes()
    run("cp", store / "zarr.json", mounted / "z0001.tif", status=1)
    # A file stops counting as open before its refusal is reported.
    wait_until(lambda: (status := mounted.status())["open_files"] == 0 and status["refusals"], 60)

    with (mounted / "z0001.raw").open("rb"):
        status, samples = mounted.status(), scrape(mounted)
    assert samples["slicefs_up"].labels == {"mountpoint": str(mounted.path), "source": str(store)}
    values = {name.removeprefix("slicefs_").removesuffix("_total"): sample.value for name, sample in samples.items()}
    assert values.keys() - status.keys() == {"up"}
    assert values["bytes_served"] == status["bytes_served"] >= voxels[0].nbytes
    expected = {"up": 1, "writable": 1, "open_files": 1, "refusals": 1, "chunks_decoded": 1, "pending_bytes": 0}
    assert {name: values[name] for name in expected} == expected


def test_a_dead_mount_is_down(mount, tmp_path):
    zarr.create_array(tmp_path / "scan.zarr", shape=(2, 2, 2), dtype="uint8")
    mounted = mount(tmp_path / "scan.zarr")
    os.kill(mounted.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(mounted.pid), 60)
    assert {name: sample.value for name, sample in scrape(mounted).items()} == {"slicefs_up": 0}
