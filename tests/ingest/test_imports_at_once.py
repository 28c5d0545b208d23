"""Imports, and parts of one, that meet in one destination."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support.harness import BINARY, run, slicefs, wait_until
from support.ingest import VOLUME, assert_same, read_levels, write_sections

RECORD, DONE = ".slicefs/import/record.json", ".slicefs/import/done"


@contextmanager
def lagging(path, call, trace, *arguments):
    """Runs slicefs, which stands still for some seconds after it has made that system call on `path`.

    On a slow machine it may go on before the block has ended, so what is asserted has to hold then too.
    """
    delay = ["-P", path, "-e", f"trace={call}", "-e", f"inject={call}:delay_exit=3s:when=1"]
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, "strace", "-f", "-qq", "-o", trace, *delay, BINARY, *arguments, status=None)
        wait_until(lambda: job.done() or (trace.exists() and "DELAYED" in trace.read_text()))
        yield job
    assert "DELAYED" in trace.read_text()


def assert_succeeded(job):
    assert job.result().returncode == 0, job.result().stderr


def test_a_part_whose_last_mark_is_cleared_away_at_once_succeeds(sections, tmp_path, dest):
    slicefs("import", sections, tmp_path / "trial", "--chunks", 8, "--part", "1/2")
    [mark] = (tmp_path / "trial" / DONE).iterdir()
    command = ["import", sections, dest, "--chunks", 8, "--part"]
    with lagging(dest / DONE / f"{mark.name}.__lock", "/^rename", tmp_path / "trace", *command, "1/2") as first:
        slicefs(*command, "2/2")
    assert_succeeded(first)
    assert_same(read_levels(dest)[0], VOLUME)


def test_a_part_that_starts_as_the_others_finish_appends_nothing(sections, tmp_path, dest):
    slicefs("import", sections, dest, "--chunks", 8)
    command = ["import", sections, dest, "--append", "--part"]
    with lagging(dest / RECORD, "openat", tmp_path / "trace", *command, "1/9") as late:
        slicefs(*command, "1/1")
    assert_succeeded(late)
    assert_same(read_levels(dest)[0], np.concatenate([VOLUME, VOLUME]))
    assert not list(dest.rglob(f"from-{2 * len(VOLUME)}x*"))


def test_marks_that_an_earlier_import_left_vouch_for_nothing(sections, tmp_path, dest):
    slicefs("import", write_sections(tmp_path / "first", VOLUME[:5]), dest, "--chunks", 8)
    append = ["import", sections, dest, "--append"]
    slicefs(*append, "--part", "1/2")
    marks = shutil.copytree(dest / DONE, tmp_path / "marks")
    slicefs(*append, "--part", "2/2")
    # As a repeated part leaves them, if the others finish while it is at work.
    shutil.copytree(marks, dest / DONE)
    for part in ["1/2", "2/2"]:
        slicefs(*append, "--start-z", 21, "--part", part)
    assert_same(read_levels(dest)[0][21:], VOLUME)


@pytest.mark.parametrize(("path", "call"), [(RECORD, "openat"), (f"{RECORD}.__lock", "/^rename")])
def test_of_two_appends_at_once_each_is_whole_or_refused(sections, tmp_path, dest, path, call):
    slicefs("import", sections, dest, "--chunks", 8)
    long, short = VOLUME[::-1], VOLUME[:3] // 2
    folders = write_sections(tmp_path / "long", long), write_sections(tmp_path / "short", short)
    with lagging(dest / path, call, tmp_path / "trace", "import", folders[0], dest, "--append") as first:
        second = slicefs("import", folders[1], dest, "--append", status=None)
    added = []
    for done, voxels in [(first.result(), long), (second, short)]:
        if done.returncode == 0:
            added.append(voxels)
        else:
            assert "another `import --append` is adding to it" in done.stderr
    stored = read_levels(dest)[0]
    assert any(np.array_equal(stored, np.concatenate([VOLUME, *order])) for order in [added, added[::-1]])


def test_an_append_that_gives_an_unfinished_one_up_says_so(sections, tmp_path, dest):
    slicefs("import", sections, dest, "--chunks", 8)
    slicefs("import", sections, dest, "--append", "--part", "1/2")
    assert "given up" in slicefs("import", write_sections(tmp_path / "short", VOLUME[:3]), dest, "--append").stderr
    assert_same(read_levels(dest)[0], np.concatenate([VOLUME, VOLUME[:3]]))
