"""Fixtures for stores behind servers. All of them listen on loopback."""

import errno
import os
import select
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote
from xml.etree import ElementTree

import pytest
import tensorstore as ts

from support.proxy import Proxy
from support.s3_server import TESTS_USE_MINIO, S3Server, client_environment

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """The S3 server, be it MinIO or MiniStack."""
    with S3Server(tmp_path_factory.mktemp("s3"), TESTS_USE_MINIO) as server:
        yield server


@contextmanager
def environment_for(port, monkeypatch, home):
    """Leads every bucket and metadata service to `port`, and to none of the user's own accounts.

    A request for any other host ends at a socket on loopback, and fails the test.
    """
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_", "GCE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        environment = client_environment(port) | {
            "GOOGLE_BASE_URL": f"http://127.0.0.1:{port}",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{port}",
            "GCE_METADATA_HOST": f"127.0.0.1:{port}",
            "GCE_METADATA_IP": f"127.0.0.1:{port}",
            "HOME": str(home),
            "ALL_PROXY": f"http://127.0.0.1:{trap.getsockname()[1]}",
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield
        assert not select.select([trap], [], [], 0)[0], f"a request left loopback: {trap.accept()[0].recv(80)}"


@pytest.fixture
def proxy(minio, monkeypatch, tmp_path):
    """Stands before the S3 server, and the environment leads to it."""
    with Proxy(minio.port) as started, environment_for(started.port, monkeypatch, tmp_path):
        yield started


def fetch(request):
    with DIRECT.open(request) as reply:
        return reply.read()


def upload(minio, folder, prefix):
    """Copies a folder into the public bucket, and gives its URL."""

    def put(path):
        url = f"http://127.0.0.1:{minio.port}/public/{quote(f'{prefix}/{path.relative_to(folder)}')}"
        headers = {"Content-Type": "application/octet-stream"}
        fetch(urllib.request.Request(url, path.read_bytes(), headers, method="PUT"))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(put, (path for path in folder.rglob("*") if path.is_file())))
    return f"s3://public/{prefix}"


def download(minio, prefix, folder):
    """Copies what the public bucket holds under `prefix`, which is fewer than 1,000 objects."""
    bucket = f"http://127.0.0.1:{minio.port}/public"
    listing = ElementTree.fromstring(fetch(f"{bucket}?prefix={quote(prefix)}/"))
    for key in (element.text for element in listing.iterfind("{*}Contents/{*}Key")):
        path = folder / key.removeprefix(f"{prefix}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(fetch(f"{bucket}/{quote(key)}"))


def read_back(minio, prefix, driver="zarr3"):
    """What tensorstore finds in the public bucket."""
    kvstore = f"http://127.0.0.1:{minio.port}/public/{prefix}/"
    return ts.open({"driver": driver, "kvstore": kvstore}).result().read().result()


def shows_or_fails(file, voxels):
    """Whether the file could be read. It has to hold these voxels, or else fail with EIO."""
    try:
        shown = file.read_bytes()
    except OSError as error:
        assert error.errno == errno.EIO
        return False
    assert shown == voxels.tobytes()
    return True
