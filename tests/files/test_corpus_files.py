"""Every array of the container and image files in SLICEFS_CORPUS, from a disk and from a web server."""

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.file_server import serve_files
from support.harness import Mount, read_volume
from support.hdf5 import info_of


@pytest.fixture(scope="module", params=["disk", "http"])
def folder_of(request, tmp_path_factory):
    """Gives the folder of a file. A disk needs one mount for all, but a web server lists no files."""
    scratch, files = tmp_path_factory.mktemp("files"), Path(os.environ["SLICEFS_CORPUS"], "files")
    mounts = {}
    with ExitStack() as stack:
        server = stack.enter_context(serve_files(files))

        def mounted(source):
            if source not in mounts:
                mounts[source] = Mount(scratch / f"mnt{len(mounts)}")
                stack.callback(mounts[source].destroy)
                mounts[source].start(source, env={**os.environ, "XDG_STATE_HOME": scratch})
            return mounts[source].path

        yield lambda name: mounted(files) / name if request.param == "disk" else mounted(f"{server.url}/{name}")


def test_array(corpus_file, folder_of):
    entry = corpus_file
    folder = folder_of(entry["store"])
    for name in Path(entry["dataset"]).parts:
        assert name in os.listdir(folder)
        folder /= name
    shown, info = read_volume(folder), info_of(folder)
    stored = shown.transpose([info["axes"].index(name) for name in entry["axes"]])
    assert (info["stored_axes"], list(stored.shape), info["dtype"]) == (entry["axes"], entry["shape"], entry["dtype"])
    assert hashlib.sha256(stored.tobytes()).hexdigest() == entry["sha256"]
    assert "warning" not in info
    if "voxel_size" in entry:
        assert info["voxel_size"][-3:] == pytest.approx(entry["voxel_size"], rel=1e-6)
        assert set(info["unit"][-3:]) <= {entry["unit"], {"um": "micrometer", "A": "angstrom"}[entry["unit"]]}
