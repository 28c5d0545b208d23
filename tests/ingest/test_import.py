"""`slicefs import`, read back by each format's own library."""

import hashlib
import json
import os
import pty
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from support.harness import BINARY, PROJECT, random_volume, run, slicefs
from support.ingest import (
    FORMATS,
    VOLUME,
    assert_same,
    files_of,
    multiscale,
    placement,
    read_levels,
    reduced,
    refused,
    small_objects,
    validate_ome,
    write_sections,
)


def axes_of(store):
    return "".join(axis["name"] for axis in multiscale(store)["axes"])


def peak_memory(*arguments):
    return int(run("/usr/bin/time", "-f", "%M", BINARY, *arguments).stderr.split()[-1]) << 10


def test_a_name_that_promises_another_format_is_warned_of(tmp_path, sections):
    for name, advice in [("a.n5", "--format n5"), ("a.TIF", "slicefs cat"), ("a.h5", "slicefs cat")]:
        assert advice in slicefs("import", sections, tmp_path / name).stderr
        assert (tmp_path / name / "zarr.json").exists()
    assert "its name" not in slicefs("import", sections, tmp_path / "a.zarr").stderr


def test_a_stray_copy_among_the_sections_is_named(tmp_path, dest):
    (tmp_path / "in").mkdir()
    for name in ["1", "2", "2 - Copy", "3"]:
        tifffile.imwrite(tmp_path / f"in/Coupe é {name}.TIF", VOLUME[0])
    assert "move Coupe é 2 - Copy.TIF away" in refused(tmp_path / "in", dest)


def test_corpus(corpus_stack, dest):
    pad = ["--pad"] if "samples" in corpus_stack else []
    slicefs("import", corpus_stack["root"] / corpus_stack["stack"], dest, *pad)
    axes = axes_of(dest)
    voxels = read_levels(dest)[0].transpose([axes.index(name) for name in corpus_stack["axes"]])
    assert (list(voxels.shape), voxels.dtype.name) == (corpus_stack["shape"], corpus_stack["dtype"])
    assert hashlib.sha256(voxels.tobytes()).hexdigest() == corpus_stack["sha256"]
    if "voxel_size" in corpus_stack:
        assert placement(dest)[0][-3:] == pytest.approx(corpus_stack["voxel_size"])
        assert multiscale(dest)["axes"][-1]["unit"] == "micrometer"
    validate_ome(dest)


@pytest.mark.parametrize(
    ("format", "codecs"),
    {
        "zarr3": "zstd:9 gzip blosc none",
        "zarr2": "zstd gzip zlib blosc bzip2 none",
        "n5": "gzip zstd zlib blosc bzip2 xz none",
        "wkw": "lz4 none",
        "precomputed": "none png",
        "hub": "zlib gzip lz4 none",
    }.items(),
)
def test_every_format_and_codec(sections, tmp_path, format, codecs):
    for codec in codecs.split():
        dest = tmp_path / codec
        slicefs("import", sections, dest, *small_objects(format), "--codec", codec, "--voxel-size", "40nm,8nm,4nm")
        assert_same(read_levels(dest)[0], VOLUME)
        assert not list(dest.rglob(".slicefs"))
    if format != "hub":
        level = {"n5": "s0", "wkw": "color/1", "precomputed": "4_8_40"}.get(format, "0")
        assert json.loads(slicefs("cat", dest / level, ".info.json").stdout)["voxel_size"] == [40, 8, 4]
    if format.startswith("zarr"):
        validate_ome(dest)


@pytest.mark.parametrize("format", FORMATS)
def test_colour_becomes_a_channel_axis_even_when_slabs_spill(tmp_path, dest, format):
    colour = random_volume((5, 13, 19, 3), "uint8")
    sections = write_sections(tmp_path / "rgb", colour)
    slicefs("import", sections, dest, "--format", format, "--cache-size", "4K")
    assert_same(read_levels(dest)[0], colour.transpose(3, 0, 1, 2))
    slicefs("import", sections, dest, "--format", format, "--overwrite", "--channel", 1)
    assert_same(read_levels(dest)[0], colour[..., 1])


def test_other_kinds_of_file(tmp_path, dest):
    def imported(*inputs):
        slicefs("import", *inputs, dest, "--overwrite")
        return read_levels(dest)[0]

    np.save(tmp_path / "v.npy", np.asfortranarray(VOLUME.astype(">u2")))
    assert_same(imported(tmp_path / "v.npy"), VOLUME)
    with mrcfile.new(tmp_path / "v.REC", VOLUME) as mrc:
        mrc.set_extended_header(np.zeros(128, "V1"))
        mrc.voxel_size = 13.5
    assert_same(imported(tmp_path / "v.REC"), VOLUME)
    assert (placement(dest)[0], multiscale(dest)["axes"][0]["unit"]) == ([13.5] * 3, "angstrom")
    for extension, tolerance in [("BMP", 0), ("png", 0), ("jpg", 2)]:
        files = [tmp_path / f"s{number}.{extension}" for number in (8, 9, 10)]
        for file, section in zip(files, VOLUME, strict=False):
            Image.fromarray(section.astype("uint8")).save(file)
        expected = np.stack([Image.open(file) for file in files])
        np.testing.assert_allclose(imported(*sorted(files)).astype(int), expected, atol=tolerance)
    assert imported(files[0]).shape == (13, 19)


def test_names_on_a_grid_need_a_pattern(tmp_path, dest):
    volume = random_volume((2, 3, 4, 5, 6), "uint8")
    for t, c, z in np.ndindex(2, 3, 4):
        tifffile.imwrite(tmp_path / f"run7_z{z + 8}_T{t}_c{c}_raw.tif", volume[t, c, z])
    assert "--pattern" in refused(tmp_path, dest)
    assert "same place" in refused(tmp_path, dest, "--pattern", "z{z}")
    assert "no axis like 't'" in refused(tmp_path, dest, "--pattern", "z{z}_t{t}_c{c}", "--format", "wkw")
    assert not dest.exists()
    slicefs("import", tmp_path, dest, "--pattern", "z{z}_t{t}_c{c}")
    assert_same(read_levels(dest)[0], volume)
    slicefs("import", tmp_path, dest, "--pattern", "z{z}_t{t}_c{c}", "--channel", 2, "--overwrite")
    assert_same(read_levels(dest)[0], volume[:, 2])
    assert axes_of(dest) == "tzyx"
    (tmp_path / "run7_z9_T1_c2_raw.tif").unlink()
    assert "t=1, c=2, z=9" in refused(tmp_path, dest, "--pattern", "z{z}_t{t}_c{c}", "--overwrite")


def test_several_stacks_need_a_pattern(tmp_path, dest):
    for number in (1, 2):
        tifffile.imwrite(tmp_path / f"w{number}.tif", VOLUME + number)
    assert "--pattern" in refused(tmp_path, dest)
    slicefs("import", tmp_path, dest, "--pattern", "w{c}")
    assert_same(read_levels(dest)[0], np.stack([VOLUME + 1, VOLUME + 2]))


def test_parts_of_an_ome_set_are_never_flattened(tmp_path, dest):
    volume = random_volume((2, 3, 4, 5, 6), "uint8")
    description = tifffile.OmeXml()
    description.addimage("uint8", volume.shape, (24, 1, 1, 5, 6, 1), axes="TCZYX")

    def write(path, pages):
        path.parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, pages, photometric="minisblack", description=description.tostring(), metadata=None)

    for number, plane in enumerate(volume.reshape(-1, 5, 6)):
        write(tmp_path / f"planes/p{number}.ome.tif", plane)
    for number, point in enumerate(volume):
        write(tmp_path / f"points/p{number}.ome.tif", point.reshape(-1, 5, 6))
    for source in ["planes", "points/p0.ome.tif"]:
        message = refused(tmp_path / source, dest)
        assert "t=2, c=3, z=4" in message and "--pattern" in message
    slicefs("import", tmp_path / "points", dest, "--pattern", "p{t}")
    assert_same(read_levels(dest)[0], volume)


def test_pad_start_and_dtype(sections, dest):
    tifffile.imwrite(sections / "s4.tif", VOLUME[4, :7, :9])
    message = refused(sections, dest)
    assert "s4.tif" in message and "--pad" in message and not dest.exists()
    slicefs("import", sections, dest, "--pad", "--start-z", 6, "--dtype", "float32", "--fill", -1, "--chunks", 4)
    expected = np.concatenate([np.full((6, 13, 19), -1), VOLUME]).astype("float32")
    expected[10, 7:] = expected[10, :, 9:] = -1
    assert_same(read_levels(dest)[0], expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "s4.tif"), (b"<html>", "not a TIFF"), (VOLUME[4].astype("uint8"), "uint8"), (None, "s4.tif")],
    ids=["empty", "text", "type", "truncated"],
)
def test_a_bad_section_stops_the_import_before_anything_is_written(sections, dest, content, cause):
    file = sections / "s4.tif"
    if isinstance(content, np.ndarray):
        tifffile.imwrite(file, content)
    else:
        file.write_bytes(file.read_bytes()[:-100] if content is None else content)
    message = refused(sections, dest)
    assert "s4.tif" in message and cause in message and not dest.exists()


def test_signed_and_fractional_numbers_in_names(tmp_path, dest):
    for angle, section in zip(["-3", "-1.5", "0", "1.5"], VOLUME, strict=False):
        tifffile.imwrite(tmp_path / f"tilt_{angle}.tif", section)
    assert "--pattern" in refused(tmp_path, dest)
    assert slicefs("import", tmp_path, tmp_path / "tilt_0.tif", dest, "--pattern", "tilt_{z}").stderr == ""
    assert_same(read_levels(dest)[0], VOLUME[:4])


def test_mistaken_arguments_are_explained(sections, tmp_path):
    store = tmp_path / "em.n5"
    assert "--format n5" in slicefs("import", sections, store).stderr
    before = files_of(store)
    assert "one level" in refused(sections, store / "0", "--overwrite")
    assert files_of(store) == before


def test_a_gap_is_a_warning(sections, dest):
    (sections / "s9.tif").unlink()
    assert "s8.tif and s10.tif" in slicefs("import", sections, dest).stderr
    assert_same(read_levels(dest)[0], np.delete(VOLUME, 9, axis=0))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(np.uint16(256), "uint8"), (np.int8(-1), "uint64"), (np.float32(0.5), "int32"), (np.float64(1e300), "float32")],
)
def test_values_never_wrap(tmp_path, dest, value, dtype):
    np.save(tmp_path / "v.npy", np.full((2, 2), value))
    message = refused(tmp_path / "v.npy", dest, "--dtype", dtype)
    assert "v.npy" in message and "cannot hold" in message


@pytest.mark.parametrize("format", FORMATS)
def test_an_unfinished_import_shows_as_such_and_resumes(tmp_path, dest, format):
    volume = VOLUME % 256
    sections = write_sections(tmp_path / "in", volume)
    tifffile.imwrite(sections / "s9.tif", VOLUME[9])
    arguments = [sections, dest, *small_objects(format), "--dtype", "uint8"]
    assert "s9.tif" in refused(*arguments)
    assert not [path for path in dest.iterdir() if path.is_file()]
    info = slicefs("info", dest, status=None)
    assert "unfinished" in info.stdout + info.stderr
    assert "unfinished" in refused(*arguments, "--start-z", 1)
    assert "unfinished" in slicefs("downsample", dest, status=1).stderr
    volume[0] = 7
    write_sections(sections, volume[9:10], 9)
    if format == "n5":
        write_sections(sections, volume[:1])
    else:
        volume[0] = VOLUME[0] % 256
    assert "resumed" in slicefs("import", *arguments).stdout
    assert_same(read_levels(dest)[0], volume.astype("uint8"))


def test_killed_and_rerun_equals_uninterrupted(tmp_path):
    sections = write_sections(tmp_path / "in", random_volume((100, 16, 16), "uint16"))
    whole, killed = tmp_path / "a/out", tmp_path / "b/out"
    slicefs("import", sections, whole, "--chunks", "1,16,16")
    # strace kills it as it makes the folder of one chunk, so it cannot end first.
    killer = ["strace", "-f", "-P", killed / "0/c/50", "-e", "trace=/^mkdir", "-e", "inject=/^mkdir:signal=KILL"]
    run(*killer, BINARY, "import", sections, killed, "--chunks", "1,16,16", status=-9)
    assert not (killed / "0/zarr.json").exists()
    assert "resumed" in slicefs("import", sections, killed, "--chunks", "1,16,16").stdout
    assert files_of(killed) == files_of(whole)


@pytest.mark.parametrize("cache_size", ["2G", "256"])
def test_a_record_of_version_1_resumes(tmp_path, dest, cache_size):
    np.save(tmp_path / "v.npy", VOLUME)
    os.utime(tmp_path / "v.npy", ns=(10**18, 10**18))
    shutil.copytree(PROJECT / "tests/fixtures/import-v1", dest / ".slicefs/import")
    done = slicefs("import", tmp_path / "v.npy", dest, "--chunks", 4, "--cache-size", cache_size)
    assert "resumed after 1 of 3" in done.stdout
    assert_same(read_levels(dest)[0][4:], VOLUME[4:])
    (dest / ".slicefs/import").mkdir(parents=True)
    (dest / ".slicefs/import/record.json").write_text('{"version": 2}')
    assert "version 2" in refused(tmp_path / "v.npy", dest)


@pytest.mark.parametrize("format", FORMATS)
def test_parts_in_any_order_never_share_an_object(sections, dest, format):
    def objects():
        return {
            path: path.stat().st_mtime_ns for path in dest.rglob("*") if path.is_file() and ".slicefs" not in path.parts
        }

    before = {}
    for part in (3, 1, 2):
        assert not [path for path in before if path.parent == dest]
        slicefs("import", sections, dest, *small_objects(format), "--part", f"{part}/3", "--start-z", 7)
        assert before.items() < objects().items()
        before = objects()
    assert_same(read_levels(dest)[0][7:], VOLUME)
    again = slicefs("import", sections, dest, *small_objects(format), "--part", "1/3", "--start-z", 7)
    assert "already finished" in again.stdout


def test_parts_at_once_even_more_than_slabs(sections, tmp_path, dest):
    more = write_sections(tmp_path / "more", VOLUME[::-1])
    with ThreadPoolExecutor(5) as pool:
        for source, flags in [(sections, []), (more, ["--append"])]:
            common = ["import", source, dest, *small_objects("hub"), *flags, "--part"]
            for job in [pool.submit(slicefs, *common, f"{part}/5") for part in range(1, 6)]:
                job.result()
    assert_same(read_levels(dest)[0], np.concatenate([VOLUME, VOLUME[::-1]]))


@pytest.mark.parametrize(("format", "method"), [("wkw", "median"), ("zarr3", "mean"), ("precomputed", "nearest")])
def test_target_mag(sections, dest, format, method):
    flags = ["--target-mag", "4-2-2", "--method", method, "--voxel-size", "10nm"]
    slicefs("import", sections, dest, *small_objects(format), *flags)
    assert_same(read_levels(dest)[0], reduced(VOLUME, (2, 2, 4), method))
    assert (dest / {"wkw": "color/4-2-2", "precomputed": "40_20_20"}.get(format, "0")).is_dir()
    if format == "zarr3":
        assert placement(dest) == ([20, 20, 40], [5, 5, 15])


def test_only_a_store_is_overwritten(sections, tmp_path, dest):
    slicefs("import", sections, dest, "--chunks", 4)
    before = files_of(dest)
    message = refused(sections, dest)
    assert "--append" in message and "--overwrite" in message
    refused(sections, dest, "--overwrite", "--codec", "png", status=2)
    assert files_of(dest) == before
    assert "lies in DEST" in refused(write_sections(dest / "raw", VOLUME), dest, "--overwrite")
    (dest / "link").symlink_to(sections)
    slicefs("import", sections, dest, "--overwrite", "--format", "n5")
    assert sorted(path.name for path in dest.iterdir()) == ["attributes.json", "s0"]

    (sections / "info.json").write_text('{"paths": {"notes": "here"}}')
    before = files_of(sections)
    assert len(before) == 12
    for other in (sections, sections / "s1.tif"):
        assert "nor a store" in refused(sections, other, "--overwrite")
    assert files_of(sections) == before


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_consolidated_metadata_stays_true(sections, dest, version):
    zarr.open_group(dest, mode="w", zarr_format=version)
    zarr.consolidate_metadata(dest)
    slicefs("import", sections, dest / "em", "--format", f"zarr{version}", "--chunks", 8)
    zarr.open_group(dest / "em", mode="r+").attrs["owner"] = "lab"
    zarr.consolidate_metadata(dest / "em")
    slicefs("import", sections, dest / "em", "--append")
    slicefs("downsample", dest / "em")
    for group in (zarr.open_consolidated(dest)["em"], zarr.open_consolidated(dest / "em")):
        assert [group[level].shape for level in "012"] == [(22, 13, 19), (11, 7, 10), (6, 4, 5)]
        assert group.attrs.asdict() == zarr.open_group(dest / "em", use_consolidated=False).attrs.asdict()
        assert group.attrs["owner"] == "lab"


def test_memory_does_not_follow_the_stack(tmp_path):
    def peak(count):
        np.lib.format.open_memmap(tmp_path / "v.npy", "w+", "uint8", (count, 512, 512)).flush()
        flags = ["--chunks", "16,256,256", "--cache-size", "32M"]
        return peak_memory("import", tmp_path / "v.npy", tmp_path / str(count), *flags)

    assert peak(640) < peak(64) + (16 << 20)


def test_memory_is_the_cache_and_one_section_whatever_is_done_to_it(tmp_path):
    section = 3000 * 4000 * 8
    np.lib.format.open_memmap(tmp_path / "v.npy", "w+", "uint64", (2, 3000, 4000)).flush()
    flags = ["--dtype", "int64", "--target-mag", "8-8-2", "--method", "nearest", "--cache-size", "16M"]
    np.save(tmp_path / "small.npy", np.zeros((2, 8, 8), "uint64"))
    idle = peak_memory("import", tmp_path / "small.npy", tmp_path / "small", *flags)
    assert peak_memory("import", tmp_path / "v.npy", tmp_path / "out", *flags) < idle + section + (16 << 20)


def test_sections_wider_than_a_band_and_than_the_cache(tmp_path, dest):
    colour = random_volume((3, 302, 500, 3), "uint8")
    sections = write_sections(tmp_path / "in", colour)
    tifffile.imwrite(sections / "s1.tif", colour[1, :200, :77])
    colour[1, 200:] = colour[1, :, 77:] = 0
    flags = ["--pad", "--dtype", "uint16", "--cache-size", "64K", "--overwrite", "--channel", 2]
    slicefs("import", sections, dest, *flags, "--target-mag", "2", "--method", "max")
    blocks = np.pad(colour[..., 2], [(0, 1), (0, 0), (0, 0)]).reshape(2, 2, 151, 2, 250, 2)
    assert_same(read_levels(dest)[0], blocks.max(axis=(1, 3, 5)).astype("uint16"))
    slicefs("import", sections, dest, *flags)
    assert_same(read_levels(dest)[0], colour[..., 2].astype("uint16"))
    message = refused(sections, dest, "--pad", "--overwrite", "--cache-size", "64K", "--spill-dir", tmp_path / "gone")
    assert "gone" in message and "--spill-dir" in message


def test_progress_shows_on_a_terminal(sections, dest):
    ours, theirs = pty.openpty()
    with subprocess.Popen([BINARY, "import", sections, dest], stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    assert b"/s" in shown and b"left" in shown
