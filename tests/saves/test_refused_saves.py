"""A save that cannot be stored changes nothing, and is kept and reported."""

import os

import numpy as np
import pytest
import tifffile
from support.harness import random_volume, run, wait_until
from support.layouts import calibrated
from support.savers import (
    BOTH_CACHE_MODES,
    COPIERS,
    SHAPE,
    scan_fixture,  # noqa: F401
    shell,
    write,
)
from support.views import assert_same, listed


def wrong_files(folder):
    """Pairs of a file, named like the one that it cannot replace, and the reason."""
    plane = random_volume(SHAPE[1:], "uint16", 9)

    def cut(name, length):
        os.truncate(path := write(folder / name, plane), length)
        return path

    def disguised(name, content):
        (folder / name).write_bytes(content)
        return folder / name

    damaged = folder / "z0003.tif"
    tifffile.imwrite(damaged, plane, compression="zlib")
    return [
        (write(folder / "z0000.tif", plane.T), r"shape \[90, 70\], not \[70, 90\]"),
        (write(folder / "z0001.tif", plane.view("int16")), "int16, not uint16"),
        (disguised("z0002.tif", b"These are notes, and no image.\n"), "not a TIFF"),
        (disguised("z0003.tif", damaged.read_bytes()[:-9000] + b"\xff" * 9000), "damaged"),
        (cut("volume.tif", 9000), "cut short"),
        (write(folder / "z0000.npy", plane[1:]), r"shape \[69, 90\]"),
        (write(folder / "z0001.npy", plane.astype("float64")), "float64, not uint16"),
        (cut("z0002.npy", 9000), "cut short"),
        (write(folder / "volume.npy", plane), r"shape \[70, 90\], not \[4, 70, 90\]"),
        (write(folder / "z0000.mrc", np.stack([plane, plane])), r"shape \[2, 70, 90\]"),
        (write(folder / "z0001.mrc", plane.astype("float32")), "float32, not uint16"),
        (disguised("z0002.mrc", b"These are notes, and no image.\n"), "not an MRC"),
        (cut("z0000.raw", 12599), "12599 bytes.* 12600"),
        (cut("z0001.raw", 12601), "exactly 12600 bytes"),
    ]


@BOTH_CACHE_MODES
def test_wrong_files_fail_cp_and_are_kept_and_reported(tmp_path, scan, flags):
    scan, wrong = scan(flags), wrong_files(tmp_path)
    for source, reason in wrong:
        run("cp", source, scan / source.name, status=1)
        assert scan.kept(source.name, reason) == source.read_bytes()
        scan.check(source)
    scan.finish_with_failure(*(source.name for source, _ in wrong))
    assert len(list((tmp_path / "xdg-state").glob("**/rejected/*"))) == len(wrong)


@BOTH_CACHE_MODES
@pytest.mark.parametrize("name", ["z0000.tif", "z0000.raw"])
def test_a_wrong_file_changes_nothing_by_any_route(tmp_path, scan, name, flags):
    scan = scan(flags)
    source = write(tmp_path / name, ~scan.voxels[0, 1:])
    for number, (copier, script) in enumerate(COPIERS.items()):
        target = f"spacing_{number + 1}nm/{name}"
        done = shell(script, source, scan / target, status=None)
        # The shell opens a redirected file, and ignores `close`.
        assert done.returncode != 0 or copier.endswith(">"), copier
        # A wrong header stops the copy at its first write. In place, old bytes follow the new.
        kept, content = scan.kept(target, "shape"), source.read_bytes()
        assert len(kept) >= 512 and kept[: len(content)] == content[: len(kept)], copier
        scan.check(copier)
    scan.finish_with_failure(name)


def test_programs_that_ignore_close_are_reported_until_a_good_save(tmp_path, scan):
    scan = scan()
    shell('head -c 9000 "$1" > "$2" || true', scan / "z0000.tif", scan / "z0001.tif")
    assert scan.kept("z0001.tif", "cut short").startswith(b"II")
    scan.check()
    write(scan / "z0001.tif", scan.edit(1))
    assert scan.mount.status()["rejected"] == []
    scan.finish()


def test_a_refused_rename_stays_reported_when_the_old_image_is_rewritten_as_gimp_does(scan):
    scan = scan()
    temporary = write(scan / "temporary.tif", scan.voxels[0, :9])
    with pytest.raises(OSError, match="Invalid argument"):
        temporary.rename(scan / "z0001.tif")
    temporary.unlink()
    tifffile.imwrite(scan / "z0001.tif", scan.voxels[1], description="now with metadata")
    scan.kept("z0001.tif", "shape")
    write(scan / "z0001.tif", scan.edit(1))
    scan.finish()


@BOTH_CACHE_MODES
def test_a_saver_that_is_killed_halfway_changes_nothing(tmp_path, scan, flags):
    scan = scan(flags)
    names = [f"{layout}/volume.{layout}" for layout in ["raw", "npy", "tif", "mrc"]]
    for name in names:
        source = write(tmp_path / name, ~scan.voxels)
        shell('exec > "$2"; head -c 30000 "$1"; kill -9 $$', source, scan / name, status=-9)
        assert scan.kept(name, "bytes") == source.read_bytes()[:30000]
    scan.finish_with_failure(*names)


def test_a_signed_image_from_imagej_is_not_taken_for_an_unsigned_one(tmp_path, scan):
    scan = scan()
    description = "ImageJ=1.53t\ncf=0\nc0=-32768.0\nc1=1.0\nvunit=Gray Value\n"
    tifffile.imwrite(tmp_path / "signed.tif", scan.voxels[0], description=description, metadata=None)
    run("cp", tmp_path / "signed.tif", scan / "z0001.tif", status=1)
    scan.kept("z0001.tif", "holds int16, not uint16")
    scan.finish_with_failure("z0001.tif")


def test_a_colour_table_is_dropped_unless_it_holds_the_values(tmp_path, scan):
    scan, ramp = scan(dtype="uint8"), np.arange(256)
    for table in [[ramp, ramp[::-1], ramp * 7 % 256], [np.clip(3 * ramp - 99, 0, 255)] * 3, [ramp[::-1]] * 3]:
        colours = (np.array(table) * 257).astype("uint16")
        tifffile.imwrite(scan / "z0000.tif", scan.edit(0), photometric="palette", colormap=colours)
        scan.check()
    source = write(tmp_path / "z0001.tif", scan.voxels[1] // 2 + 9)
    run("mogrify", "-type", "Palette", source)
    assert not np.array_equal(tifffile.imread(source), scan.voxels[1] // 2 + 9)
    run("cp", source, scan / source.name, status=1)
    scan.kept(source.name, "palette")
    scan.finish_with_failure(source.name)


def test_stray_names_are_kept_and_reported(tmp_path, scan):
    scan = scan()
    names = ["z0001-1.tif", "z1.tif", "Résultat final.png", "z0001.tiff", "z0001.TIF"]
    for name in names:
        (scan / name).write_text(name)
    (scan / "removed.txt").write_text("gone before the end")
    (scan / "removed.txt").unlink()
    assert sorted(listed(scan.mount.path)) == [f"z000{z}.raw" for z in range(4)]
    reports = set()

    def are_all_reported():
        # `status` passes over a file that the daemon is looking at in that moment.
        reports.update(scan.mount.status()["rejected"])
        return len(reports) >= len(names)

    wait_until(are_all_reported, 60)
    for name, report in zip(sorted(names), sorted(reports), strict=True):
        assert report.startswith(f"{name} is not stored: this is not the name of a slice")
        assert ("did you mean z0001.tif?" in report) == (name in ["z1.tif", "z0001.tiff", "z0001.TIF"]), report
    scan.finish_with_failure(*names)
    assert sorted(path.read_text() for path in (tmp_path / "xdg-state").glob("**/rejected/*")) == sorted(names)


def test_sync_succeeds_and_warns_of_each_refusal_that_stands(tmp_path, scan):
    scan = scan()
    run("cp", write(tmp_path / "wrong.tif", scan.voxels[0].T), scan / "z0001.tif", status=1)
    scan.kept("z0001.tif", "was not stored")
    assert scan.mount.sync().stderr.startswith("slicefs: warning: z0001.tif was not stored")
    tifffile.imwrite(scan / "z0001.tif", scan.edit(1))
    assert scan.mount.sync().stderr == ""
    scan.finish()


def test_a_read_only_view_refuses_at_once(tmp_path, scan):
    scan, name = scan(), "range_0..9+as_uint8/volume.raw"
    done = run("cp", write(tmp_path / "new.raw", scan.voxels.astype("uint8")), scan / name, status=1)
    assert "Read-only file system" in done.stderr
    scan.finish_with_failure(name)


def test_rm_rf_erases_no_voxel(tmp_path, mount):
    voxels = random_volume(SHAPE, "uint16")
    array = calibrated(tmp_path / "a.zarr", voxels)
    before = {path: path.read_bytes() for path in (tmp_path / "a.zarr").rglob("*") if path.is_file()}
    mounted = mount(tmp_path / "a.zarr", "--rw")
    run("rm", "-rf", mounted / "0/tif", mounted / "0/menu", mounted / "0/volume.npy", mounted.path, status=1)
    assert listed(mounted / "0") == []
    assert_same(tifffile.imread(mounted / "0/volume.tif"), voxels)
    mounted.unmount()
    assert {path: path.read_bytes() for path in (tmp_path / "a.zarr").rglob("*") if path.is_file()} == before
    assert_same(array[...], voxels)
