"""What makes slicefs fast, as counts: decodes, encodes, memory and threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.harness import random_volume, run, wait_until
from support.stores import make_zarr3, peak_memory, read

MIB = 1 << 20
# Two layers of 8 MiB, each of 64 chunks.
SHAPE, CHUNKS, CHUNK_COUNT = (64, 512, 512), (32, 64, 64), 128
PATHS = pytest.mark.parametrize("path", [[], ["--buffered"]], ids=["direct", "buffered"])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    model = random_volume(SHAPE, "uint8")
    return make_zarr3(tmp_path_factory.mktemp("wide") / "a.zarr", model, CHUNKS), model


def sweep(root, model, order):
    for z in order:
        assert (root / f"z{z:04}.raw").read_bytes() == model[z].tobytes(), z


def save_in_turn(root, files, planes):
    """Saves and syncs. Gives the most times that a chunk can have been published before it was complete.

    That is 0, unless the machine has held this writer up for the 2 seconds after which an idle chunk is published.
    """
    times = [time.monotonic()]
    for file, plane in zip(files, planes, strict=True):
        file.write_bytes(plane.tobytes())
        times.append(time.monotonic())
    wait_until(lambda: root.status()["open_files"] == 0, 60)
    times.append(time.monotonic())
    root.sync()
    # From the start of one save to the end of the next. The first may be published apart from those before it.
    return 2 * sum(end - start >= 2 for start, end in zip(times, times[2:], strict=False))


def test_concurrent_misses_share_one_decode(wide, mount):
    store, model = wide
    root = mount(store)
    with ThreadPoolExecutor(8) as readers:
        list(readers.map(lambda _: sweep(root, model, range(64)), range(8)))
    assert root.status()["chunks_decoded"] == CHUNK_COUNT


@PATHS
@pytest.mark.parametrize("order", [range(64), range(63, -1, -1)], ids=["forwards", "backwards"])
def test_a_layer_wider_than_the_cache_is_decoded_once(wide, mount, tmp_path, path, order):
    store, model = wide
    root = mount(store, "--cache-size", "2M", "--spill-dir", tmp_path / "spill", *path)
    sweep(root, model, order)
    status = root.status()
    assert status["chunks_decoded"] <= 1.05 * CHUNK_COUNT
    assert status["cache_bytes"] <= 2 * MIB < status["spill_bytes"]
    assert list((tmp_path / "spill").iterdir()) == []


@pytest.mark.parametrize("cache", ["2M", "10M", "12M", "16M", "20M"])
@pytest.mark.parametrize(
    "planes", [(range(32), range(32, 64)), (range(31, -1, -1), range(63, 31, -1))], ids=["up", "down"]
)
@pytest.mark.parametrize("turns", [1, -1], ids=["lower first", "upper first"])
def test_two_readers_at_different_depths_do_not_thrash(wide, mount, cache, planes, turns):
    store, model = wide
    root = mount(store, "--cache-size", cache)
    sweep(root, model, [z for pair in zip(*planes, strict=True) for z in pair[::turns]])
    assert root.status()["chunks_decoded"] <= 1.05 * CHUNK_COUNT


def test_without_room_to_spill_bands_of_planes_are_kept(wide, mount):
    store, model = wide
    root = mount(store, "--cache-size", "4M", "--disk-size", "1M")
    sweep(root, model, range(64))
    status = root.status()
    # Eight planes fit, so each chunk is decoded for 4 bands and not for 32 planes.
    assert status["chunks_decoded"] <= 4.2 * CHUNK_COUNT
    assert status["cache_bytes"] <= 4 * MIB and status["spill_bytes"] <= MIB


def test_glances_at_crops_do_not_thin_the_bands_of_a_sweep(wide, mount):
    store, model = wide
    root = mount(store, "--cache-size", "4M", "--disk-size", "1M", "--refresh", "600")
    for crop in ("x_..448", "y_..448"):
        (root / crop / "z0040.raw").read_bytes()
    before = root.status()["chunks_decoded"]
    sweep(root, model, range(64))
    assert root.status()["chunks_decoded"] - before <= 4.2 * CHUNK_COUNT


def test_channels_that_share_chunks_are_decoded_once(tmp_path, mount):
    model = np.broadcast_to(random_volume((2, 1, 2048, 2048), "uint8"), (2, 16, 2048, 2048))
    root = mount(make_zarr3(tmp_path / "a.zarr", model, (2, 4, 512, 512), compressor=None), "--refresh", "600")
    for c, z in np.ndindex(2, 16):
        assert (root / f"c{c:04}_z{z:04}.raw").read_bytes() == model[c, z].tobytes()
    assert root.status()["chunks_decoded"] == 64


def test_buffers_of_changing_sizes_stay_within_the_cache_and_a_margin(tmp_path, mount):
    model = np.broadcast_to(random_volume((1100, 1301), "uint16"), (32, 1100, 1301))
    store = make_zarr3(tmp_path / "a.zarr", model, (32, 64, 64), compressor=None)
    root = mount(store, "--cache-size", "32M", "--disk-size", "16M")
    for rows in (1100, 900, 700, 1100):
        sweep(root / f"y_..{rows}", model[:, :rows], range(10))
    assert peak_memory(root) <= (32 + 64) * MIB


@pytest.mark.parametrize(("term", "axis"), [("xz", 1), ("yz", 2)])
def test_other_planes_are_read_and_written_chunk_by_chunk(tmp_path, mount, term, axis):
    old, new = (random_volume((32, 32, 32), "uint16", seed) for seed in (0, 1))
    store = make_zarr3(tmp_path / "a.zarr", old, (16, 16, 16))
    root = mount(store, "--rw", "--refresh", "600")
    files = sorted((root / term).glob("*.raw"))
    assert [file.read_bytes() for file in files] == [plane.tobytes() for plane in np.moveaxis(old, axis, 0)]
    early = save_in_turn(root, files, np.moveaxis(new, axis, 0))
    status = root.status()
    assert 8 <= status["chunks_encoded"] <= 8 * (1 + early)
    assert 8 <= status["chunks_decoded"] <= 8 * (1 + 2 * early)
    assert np.array_equal(read(store), new)


@PATHS
@pytest.mark.parametrize("shards", [None, (64, 256, 256)], ids=["plain", "sharded"])
def test_writing_slice_by_slice_encodes_each_chunk_once(tmp_path, mount, path, shards):
    model = random_volume(SHAPE, "uint8")
    store = make_zarr3(tmp_path / "a.zarr", np.ones(SHAPE, "uint8"), CHUNKS, shards)
    root = mount(store, "--rw", "--cache-size", "2M", *path)
    early = save_in_turn(root, [root / f"z{z:04}.raw" for z in range(len(model))], model)
    status = root.status()
    assert CHUNK_COUNT <= status["chunks_encoded"] <= CHUNK_COUNT * (1 + early)
    assert status["chunks_decoded"] <= CHUNK_COUNT * 2 * early
    assert np.array_equal(read(store), model)


def test_memory_stays_within_the_cache_and_a_margin(tmp_path, mount):
    shape = (32, 2048, 2048)
    store = make_zarr3(tmp_path / "a.zarr", np.zeros(shape, "uint8"), (32, 128, 128))
    model = np.broadcast_to(random_volume(shape[1:], "uint8"), shape)
    root = mount(store, "--rw", "--cache-size", "16M")
    for z, plane in enumerate(model):
        (root / f"z{z:04}.raw").write_bytes(plane.tobytes())
    root.sync()
    sweep(root, model, range(32))
    assert peak_memory(root) <= (16 + 64) * MIB


@pytest.mark.parametrize("threads", [1, 3])
def test_the_threads_flag_sets_the_decoders(wide, mount, threads):
    store, model = wide
    root = mount(store, "--threads", threads)
    sweep(root, model, range(2))

    def names():
        for task in Path(f"/proc/{root.pid}/task").iterdir():
            # Threads that answered a request may end at any moment.
            with suppress(FileNotFoundError, ProcessLookupError):
                yield (task / "comm").read_text()

    # Until a new thread first runs, it has the name of the one that started it.
    wait_until(lambda: list(names()).count("decode\n") == threads)


def test_a_sweep_reuses_memory_until_a_reader_comes_back(tmp_path, mount):
    shape = (32, 2048, 2048)
    model = np.broadcast_to(random_volume(shape[1:], "uint8"), shape)
    root = mount(make_zarr3(tmp_path / "a.zarr", model, (8, 256, 256), compressor=None), "--refresh", "600")
    sweep(root, model, range(32))
    status = root.status()
    # Of its four layers, two were dropped to make room for the one ahead.
    assert status["chunks_decoded"] == 256 and status["cache_bytes"] // MIB == 64
    sweep(root, model, [*range(32), *range(32)])
    assert root.status()["chunks_decoded"] == 256 + 128


@pytest.mark.parametrize(
    ("view", "select"),
    [
        ("yz", lambda array: array.transpose(2, 0, 1)),
        ("y_..by-1", lambda array: array[:, ::-1]),
        ("z_..by-1+y_1..", lambda array: array[::-1, 1:]),
    ],
)
def test_flipped_and_transposed_layers_are_exact(tmp_path, mount, view, select):
    model = random_volume((24, 512, 96), "uint64")
    root = mount(make_zarr3(tmp_path / "a.zarr", model, (16, 64, 96), compressor=None))
    for _ in range(2):
        assert (root / view / "volume.raw").read_bytes() == select(model).tobytes()
    planes = b"".join(file.read_bytes() for file in sorted((root / view).glob("*.raw")))
    assert planes == select(model).tobytes()


def test_a_long_listing_takes_no_round_trip_for_each_file(tmp_path, mount):
    root = mount(make_zarr3(tmp_path / "a.zarr", np.zeros((2000, 1, 1), "uint8"), (2000, 1, 1)), "--refresh", "600")

    def reads_by_the_daemon():
        return int(Path(f"/proc/{root.pid}/io").read_text().split("syscr:")[1].split()[0])

    before = reads_by_the_daemon()
    assert run("ls", "-l", root.path).stdout.count(".raw\n") == 2000
    assert reads_by_the_daemon() - before < 1000
