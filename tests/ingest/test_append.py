"""`--append`: more sections, and further layers."""

import numpy as np
import pytest
import zarr
from support.harness import read_volume, slicefs
from support.ingest import (
    FORMATS,
    VOLUME,
    assert_same,
    files_of,
    multiscale,
    read_levels,
    reduced,
    refused,
    small_objects,
    validate_ome,
    write_sections,
)
from support.stores import load

IDS = VOLUME.astype("uint32") % 5


@pytest.mark.parametrize("format", FORMATS)
def test_append_grows_the_image(tmp_path, dest, format):
    slicefs("import", write_sections(tmp_path / "a", VOLUME[:5]), dest, *small_objects(format))
    slicefs("import", write_sections(tmp_path / "b", VOLUME[5:6]), dest, "--append")
    smaller = write_sections(tmp_path / "c", VOLUME[6:, :9])
    assert "--pad" in refused(smaller, dest, "--append")
    assert "--start-z" in refused(smaller, dest, "--append", "--pad", "--start-z", 2)
    assert "--dtype uint16" in refused(write_sections(tmp_path / "d", VOLUME.astype("uint8")), dest, "--append")
    slicefs("import", smaller, dest, "--append", "--pad", "--start-z", 9)
    expected = np.zeros((14, 13, 19), "uint16")
    expected[:6], expected[9:, :9] = VOLUME[:6], VOLUME[6:, :9]
    assert_same(read_levels(dest)[0], expected)


def test_a_failed_append_leaves_the_image_as_it_was(tmp_path, sections, dest):
    first = VOLUME[:5].astype("uint8")
    slicefs("import", write_sections(tmp_path / "a", first), dest, "--chunks", 4)
    write_sections(sections, VOLUME[:8] % 256)
    refused(sections, dest, "--append", "--dtype", "uint8")
    assert_same(read_levels(dest)[0], first)
    slicefs("import", tmp_path / "a", dest, "--append")
    assert_same(read_levels(dest)[0], np.concatenate([first, first]))


def test_wkw_layers(sections, tmp_path, dest):
    slicefs("import", sections, dest, "--format", "wkw", "--voxel-size", "40nm,8nm,8nm")
    labels = ["import", sections, dest, *small_objects("wkw"), "--layer", "cells", "--labels", "--dtype", "uint32"]
    assert "40nm,8nm,8nm" in slicefs(*labels, "--append", "--voxel-size", "1nm", status=1).stderr
    for part in (2, 1):
        assert slicefs(*labels, "--append", "--part", f"{part}/2").stderr == ""
    slicefs("import", write_sections(tmp_path / "new", VOLUME[:3]), dest, "--overwrite")
    assert_same(read_levels(dest)[0], VOLUME[:3])
    assert_same(read_levels(dest, "cells")[0], VOLUME.astype("uint32"))
    cells = load(dest / "datasource-properties.json")["dataLayers"][0]
    assert (cells["category"], cells["largestSegmentId"]) == ("segmentation", VOLUME.max())


@pytest.mark.parametrize("format", FORMATS)
def test_sections_of_a_failed_append_never_show_in_a_later_gap(tmp_path, dest, format):
    np.save(tmp_path / "good.npy", good := VOLUME[:3].astype("uint8"))
    np.save(tmp_path / "bad.npy", np.concatenate([VOLUME % 256, VOLUME % 256, VOLUME[:1]]))
    slicefs("import", tmp_path / "good.npy", dest, *small_objects(format))
    refused(tmp_path / "bad.npy", dest, "--append", "--dtype", "uint8")
    assert "--overwrite" not in refused(tmp_path / "good.npy", dest, "--append", "--start-z", 18)
    slicefs("import", tmp_path / "good.npy", dest, "--append")
    slicefs("import", tmp_path / "good.npy", dest, "--append", "--start-z", 18)
    assert_same(read_levels(dest)[0], np.concatenate([good, good, np.zeros((12, 13, 19), "uint8"), good]))


def level_of(mounted, format):
    return mounted / {"n5": "s0", "wkw": "color/1", "precomputed": "1_1_1"}.get(format, "0")


def save(level, volume, sections):
    for z in sections:
        volume[z] = 100 + z
        (level / f"z{z:04}.raw").write_bytes(volume[z].tobytes())


@pytest.mark.parametrize("format", FORMATS)
def test_a_save_between_the_parts_of_an_append_loses_neither(tmp_path, dest, mount, format):
    """Sections 8 and 9 are all that their chunks hold, so saving both needs nothing of the old chunks."""
    volume = np.concatenate([VOLUME, VOLUME[::-1]])
    slicefs("import", write_sections(tmp_path / "a", volume[:10]), dest, *small_objects(format))
    append = ["import", write_sections(tmp_path / "b", volume[10:]), dest, "--append", "--part"]
    mounted = mount(dest, "--rw")
    level = level_of(mounted, format)
    assert "this part is done" in slicefs(*append, "1/2").stdout

    save(level, volume, [7, 8, 9])
    if format == "wkw":
        mounted.sync()
    else:
        assert "unfinished `import --append`" in mounted.sync(status=1).stderr
    assert_same(read_levels(dest)[0][:8], volume[:8])
    assert_same(read_volume(level).reshape(volume[:10].shape), volume[:10])

    slicefs(*append, "2/2")
    mounted.unmount()
    assert_same(read_levels(dest)[0], volume)
    assert not list(dest.rglob("from-*"))


@pytest.mark.parametrize("format", ["zarr3", "n5", "precomputed"])
def test_an_append_that_was_given_up_stores_the_shared_layer_again(tmp_path, dest, mount, format):
    """With the file deleted, the store is also as version 1 of the import record leaves it."""
    volume = np.concatenate([VOLUME, VOLUME[::-1], VOLUME])
    slicefs("import", write_sections(tmp_path / "a", volume[:10]), dest, *small_objects(format))
    append = ["import", write_sections(tmp_path / "b", volume[10:]), dest, "--append"]
    assert "this part is done" in slicefs(*append, "--part", "2/3").stdout
    assert "this part is done" in slicefs(*append, "--part", "1/3").stdout
    mounted = mount(dest, "--rw")
    save(level_of(mounted, format), volume, [8, 9])
    [reservation] = dest.rglob("from-*")
    assert str(reservation) in mounted.sync(status=1).stderr
    reservation.unlink()
    mounted.unmount()
    assert_same(read_levels(dest)[0], volume[:10])

    assert "resumed after" in slicefs(*append).stdout
    assert_same(read_levels(dest)[0], volume)


def test_another_voxel_size_is_a_warning(sections, dest):
    slicefs("import", sections, dest, "--voxel-size", "8nm")
    assert slicefs("import", sections, dest, "--append", "--voxel-size", "0.008um").stderr == ""
    assert "keeps its own voxel size" in slicefs("import", sections, dest, "--append", "--voxel-size", "4nm").stderr


@pytest.mark.parametrize("format", ["zarr3", "zarr2", "n5"])
def test_layers_of_zarr_and_n5(sections, tmp_path, dest, format):
    slicefs("import", sections, dest, *small_objects(format), "--voxel-size", "8nm")
    first, rest = write_sections(tmp_path / "first", IDS[:9]), write_sections(tmp_path / "rest", IDS[9:])
    assert "--append" in refused(first, dest, "--layer", "cells")
    assert "another --layer" in refused(first, dest, "--append", "--layer", "1", status=2)
    for part in (2, 1):
        slicefs("import", first, dest, "--append", "--layer", "cells", "--labels", "--part", f"{part}/2")
    slicefs("import", rest, dest, "--append", "--layer", "cells")
    slicefs("import", first, dest, "--append", "--layer", "stain")
    slicefs("import", sections, dest, "--overwrite", "--layer", "stain")
    empty = ["create", dest, "--like", dest, "--append", "--layer", "mito", "--labels"]
    slicefs(*empty)
    assert "exists" in slicefs(*empty, status=1).stderr
    slicefs("downsample", dest)

    labels = dest if format == "n5" else dest / "labels"
    assert_same(read_levels(dest / "stain")[0], VOLUME)
    assert_same(read_levels(labels / "mito")[0], np.zeros_like(VOLUME))
    cells = read_levels(labels / "cells")
    assert_same(cells[0], IDS)
    assert_same(cells[1], reduced(IDS, (2, 2, 2), "mode"))
    assert [level.shape for level in cells] == [level.shape for level in read_levels(dest)]
    if format == "n5":
        assert load(dest / "cells/s0/attributes.json")["pixelResolution"] == {"dimensions": [8, 8, 8], "unit": "nm"}
    else:
        attributes = zarr.open_group(labels, mode="r").attrs.asdict()
        assert attributes.get("ome", attributes)["labels"] == ["cells", "mito"]
        assert multiscale(labels / "cells")["datasets"] == multiscale(dest)["datasets"]
        assert "integers" in refused(
            first, dest, "--append", "--layer", "p", "--labels", "--dtype", "float32", status=2
        )
        validate_ome(dest)
        validate_ome(labels / "cells")
    slicefs("import", sections, dest, "--append")
    assert_same(read_levels(dest)[0], np.concatenate([VOLUME, VOLUME]))


@pytest.mark.parametrize("format", ["precomputed", "hub"])
def test_a_store_of_one_layer_says_where_another_goes(sections, dest, format):
    assert "--format wkw" in refused(sections, dest, "--layer", "cells", status=2)
    slicefs("import", sections, dest, "--format", format)
    before = files_of(dest)
    for flag in ["--append", "--overwrite"]:
        assert "new DEST beside it" in refused(sections, dest, flag, "--layer", "cells", status=2)
    assert files_of(dest) == before
