"""ImageJ corrects labels with large ids that lie on a web server."""

import numpy as np
import tifffile
from support.file_server import serve_files
from support.harness import read_volume, slicefs
from support.layouts import calibrated
from support.programs import imagej_macro
from support.views import assert_same

KEPT, MERGED, OTHER = 2**32 + 1, 2**40 + 7, 2**63 + 5


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_imagej_merges_two_ids_and_every_level_shows_it(tmp_path, mount):
    labels = np.zeros((8, 128, 128), "uint64")
    labels[:, 16:48, 16:40], labels[:, 16:48, 40:64], labels[:, 56:120, 8:104] = KEPT, MERGED, OTHER
    served = tmp_path / "served/labels.zarr"
    calibrated(served, labels, chunks=(8, 32, 32))
    slicefs("downsample", served)
    before = contents(served)
    crop = "0/y_8..72+x_8..72+ids"

    with serve_files(served.parent) as server:
        mounted = mount(f"{server.url}/labels.zarr", "--edits", tmp_path / "mine", "--downsample")
        assert (mounted / crop / "ids.csv").read_text() == f"number,id\n0,0\n1,{KEPT}\n2,{MERGED}\n3,{OTHER}\n"
        # The second save comes from the image that is still open, after the first has changed the ids in the crop.
        imagej_macro(
            f"""
            open("{mounted / crop}/volume.tif");
            for (z = 1; z <= 4; z++) {{ setSlice(z); changeValues(2, 2, 1); }}
            run("Save");
            for (z = 5; z <= 8; z++) {{ setSlice(z); changeValues(2, 2, 1); }}
            run("Save");
            """,
            tmp_path,
        )
        mounted.unmount()

        labels[labels == MERGED] = KEPT
        calibrated(tmp_path / "expected.zarr", labels, chunks=(8, 32, 32))
        slicefs("downsample", tmp_path / "expected.zarr")
        expected = mount(tmp_path / "expected.zarr")
        levels = sorted(path.name for path in served.iterdir() if path.name.isdigit())
        assert len(levels) >= 3
        for again in [mount(tmp_path / "mine"), mount(f"{server.url}/labels.zarr", "--edits", tmp_path / "mine")]:
            for level in levels:
                shown = read_volume(again / level)
                assert set(np.unique(shown).tolist()) == {0, KEPT, OTHER}, level
                assert_same(shown, read_volume(expected / level), level)
            assert set(np.unique(tifffile.imread(again / crop / "volume.tif"))) == {0, 1, 3}
            again.unmount()
    assert contents(served) == before
