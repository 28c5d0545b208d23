"""Fixtures shared by the tests that run the built binary."""

import json
import os
from pathlib import Path

import pytest
from support.harness import Mount
from support.image_files import shelf  # noqa: F401
from support.servers import minio, proxy  # noqa: F401


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """Keeps journals, logs and spill of each test apart from the user's own."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture
def mount(tmp_path):
    """`mount(source, *flags)` gives a serving Mount, which is removed however the test ends."""
    mounts = []

    def start(source, *flags, **options):
        mounted = Mount(tmp_path / f"mnt{len(mounts)}")
        mounts.append(mounted)
        return mounted.start(source, *flags, **options)

    yield start
    for mounted in mounts:
        mounted.destroy()


@pytest.fixture
def dest(tmp_path):
    """Where a command is to make its store."""
    return tmp_path / "out"


def pytest_generate_tests(metafunc):
    """Each of these arguments runs a test for each entry of the corpus in SLICEFS_CORPUS."""
    for name, listing, label in [
        ("corpus_array", "manifest.json", "{store}:{dataset}"),
        ("corpus_file", "files/manifest.json", "{store}:{dataset}"),
        ("corpus_instrument", "instruments/stacks.json", "{stack}"),
        ("corpus_stack", "stacks.json", "{stack}"),
    ]:
        if name not in metafunc.fixturenames:
            continue
        if root := os.environ.get("SLICEFS_CORPUS"):
            entries = [{**entry, "root": Path(root)} for entry in json.loads(Path(root, listing).read_text())]
            metafunc.parametrize(name, entries, ids=[label.format(**entry) for entry in entries])
        else:
            metafunc.parametrize(name, [pytest.param(None, marks=pytest.mark.skip(reason="SLICEFS_CORPUS is not set"))])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


def fail_if_skipped_in_ci(report):
    """CI has everything that the tests need, so a skip there would hide a hole."""
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a test may not be skipped in CI: {report.longrepr}"
    return report
