"""The manual stays true: its `sh` blocks run, its links lead somewhere, and it names every flag."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.harness import BINARY, PROJECT, mount_table, random_volume, run, slicefs
from support.hdf5 import write_imaris
from support.programs import IMAGEJ_JAR, display

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def script_of(page):
    blocks = re.findall(r"^( *)```sh\n(.*?)^\1```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return "".join(re.sub(f"(?m)^{indent}", "", block) for indent, block in blocks)


def mounts_below(folder):
    paths = [line.split()[1].replace("\\040", " ") for line in mount_table().splitlines()]
    return [path for path in paths if Path(path).is_relative_to(folder)]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    slicefs("demo", folder / "mnt", env=os.environ | {"TMPDIR": str(folder), "XDG_STATE_HOME": str(folder)})
    slicefs("unmount", folder / "mnt")
    (store,) = folder.glob("slicefs-demo-*/*.zarr")
    return store


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """`fiji FILE` is ImageJ, which opens the file out of sight, and fails unless that gives an image.

    `fiji -batch MACRO` runs a macro.
    """
    folder = tmp_path_factory.mktemp("programs")
    (folder / "open.ijm").write_text('open(getArgument()); print("opened " + getWidth() + " wide");')
    with display() as environment:
        imagej = f"env DISPLAY={environment['DISPLAY']} timeout 200 java -XX:TieredStopAtLevel=1 -jar {IMAGEJ_JAR}"
        (folder / "fiji").write_text(
            f"""#!/bin/sh
            [ "$1" != -batch ] || exec {imagej} -batch "$(realpath "$2")"
            {imagej} -batch {folder}/open.ijm "$(realpath "$1")" | grep '^opened [1-9]'
            """
        )
        (folder / "fiji").chmod(0o755)
        yield folder


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_shell_examples_run(page, sample, programs, tmp_path):
    script = script_of(page)
    assert not re.search(r"\b(s3|gs|https?)://", script), "an example that needs a server belongs in a console block"
    for name in ["work", "home", "tmp"]:
        (tmp_path / name).mkdir()
    shutil.copytree(sample, tmp_path / "work/scan.zarr")
    write_imaris(tmp_path / "work/brain.ims", [random_volume((1, 2, 8, 30, 40), "uint16")])
    path = os.pathsep.join(map(str, [Path(BINARY).parent, programs, Path(sys.executable).parent, os.environ["PATH"]]))
    environment = os.environ | {"PATH": path, "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    # A file, since a pipe would be held open by whatever a failed example left running.
    with (tmp_path / "transcript").open("w") as transcript:
        streams = {"stdin": subprocess.DEVNULL, "stdout": transcript, "stderr": transcript}
        shell = subprocess.Popen(
            ["bash", "-eux", "-c", script], cwd=tmp_path / "work", env=environment, process_group=0, **streams
        )
    try:
        status = shell.wait(240)
    finally:
        left = mounts_below(tmp_path)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        for mountpoint in left:
            run("fusermount3", "-uz", mountpoint, status=None)
    assert status == 0, (tmp_path / "transcript").read_text(errors="replace")[-4000:]
    assert not left, "the examples must unmount what they mount"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_every_command_has_an_example_and_every_flag_is_in_the_manual():
    manual, reference = "".join(page.read_text() for page in PAGES), (PROJECT / "docs/commands.md").read_text()
    commands = set(re.findall(r"^  ([a-z]+)  ", slicefs("--help").stdout, re.MULTILINE)) - {"help"}
    assert {"mount", "tiles", "demo"} <= commands
    for command in commands:
        text = slicefs(command, "--help").stdout
        assert f"slicefs {command}" in text.partition("\nExample")[2]
        assert f"`slicefs {command}" in reference
        flags = set(re.findall(r"^ {2,6}(?:-\w, )?(--[\w-]+)", text, re.MULTILINE))
        assert flags and not flags - set(re.findall(r"--[\w-]+", reference if command == "mount" else manual))
