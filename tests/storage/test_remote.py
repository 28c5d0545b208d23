"""Stores on an S3 server, reached as s3:// and as http://."""

import base64
import errno
import functools
import gzip
import http.server
import itertools
import os
import re
import ssl
import subprocess
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr
from support import stores
from support.harness import BINARY, mount_table, random_volume, read_volume, run, slicefs, wait_until
from support.s3_server import KEY_ID, SECRET_KEY
from support.servers import download, read_back, shows_or_fails, upload

VOXELS = random_volume((16, 48, 64), "uint16")
pytestmark = pytest.mark.usefixtures("proxy")


def write_array(path, voxels=VOXELS, **options):
    array = zarr.create_array(path, shape=VOXELS.shape, dtype=VOXELS.dtype, chunks=(8, 16, 16), **options)
    if voxels is not None:
        array[:] = voxels
    return path


@pytest.fixture(scope="module")
def store(minio, tmp_path_factory):
    """The folder of a group that is also at s3://public/group ä.zarr."""
    folder = tmp_path_factory.mktemp("group")
    zarr.create_group(folder)
    write_array(folder / "plain")
    write_array(folder / "sharded", shards=(16, 48, 64))
    with pytest.warns(UserWarning):
        zarr.consolidate_metadata(folder)
    upload(minio, folder, "group ä.zarr")
    return folder


GROUP = "s3://public/group ä.zarr"


def web_group(proxy):
    return f"http://127.0.0.1:{proxy.port}/public/group%20%C3%A4.zarr"


def cat(source, path="volume.raw", **options):
    return np.frombuffer(slicefs("cat", source, path, text=False, **options).stdout, "<u2").reshape(VOXELS.shape)


def be_impatient(monkeypatch):
    monkeypatch.setenv("SLICEFS_RETRY_TIME", "0.3")


def be_patient(monkeypatch):
    """No request times out, nor does a look-up before a save, which gets a tenth of this time."""
    monkeypatch.setenv("SLICEFS_REQUEST_TIMEOUT", "600")


@contextmanager
def serve(handler, certificate=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(128)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "fault", ["503-first", "429-first", "drop-first", "cut-first", "no-range", "gzip", "no-length"]
)
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_reads_survive(store, proxy, mount, scheme, fault):
    proxy.faults = {fault}
    mounted = mount(GROUP if scheme == "s3" else web_group(proxy))
    assert sorted(path.name for path in mounted.path.glob("[!.]*")) == ["plain", "sharded"]
    for name in ["plain", "sharded"]:
        np.testing.assert_array_equal(read_volume(mounted / name), VOXELS)
    assert len(proxy.struck) >= 24


@pytest.mark.parametrize("fault", ["403", "503", "cut", "silent"])
def test_a_chunk_that_cannot_be_fetched_is_an_error(store, proxy, mount, monkeypatch, fault):
    be_impatient(monkeypatch)
    if fault == "silent":
        monkeypatch.setenv("SLICEFS_REQUEST_TIMEOUT", "2")
    proxy.faults, proxy.only = {fault}, "/c/1/2/3 "
    mounted = None

    # On a busy machine any request can miss so short a timeout, so each step is repeated until it is through.
    def mounts():
        nonlocal mounted
        try:
            mounted = mount(f"{GROUP}/plain")
        except AssertionError as failure:
            if "the server was silent for 2 s" not in str(failure):
                raise
        return mounted

    def fails_and_names_the_chunk():
        with pytest.raises(OSError) as failure:
            (mounted / "z0008.raw").read_bytes()
        assert failure.value.errno == errno.EIO
        return "plain/c/1/2/3" in str(mounted.status()["errors"])

    wait_until(mounts)
    wait_until(fails_and_names_the_chunk)
    wait_until(lambda: shows_or_fails(mounted / "z0000.raw", VOXELS[0]), 60)
    proxy.faults = set()
    # A fetch may outlast the fault.
    wait_until(lambda: shows_or_fails(mounted / "volume.raw", VOXELS), 60)


@pytest.mark.parametrize("kind", sorted(stores.FORMATS.keys() - {"zarr3"}))
def test_every_format_in_a_bucket_and_on_the_web(minio, proxy, mount, tmp_path, kind):
    model = random_volume((8, 16, 16), "uint16")
    dataset = stores.FORMATS[kind](tmp_path / "a", model)
    path = dataset.relative_to(tmp_path / "a")
    mounted = mount(upload(minio, tmp_path / "a", kind), "--rw")
    np.testing.assert_array_equal(read_volume(mounted / path), model)
    model[3] += 1
    (mounted / path / "z0003.raw").write_bytes(model[3].tobytes())
    mounted.unmount()
    shown = slicefs("cat", f"http://127.0.0.1:{proxy.port}/public/{kind}", path / "volume.raw", text=False).stdout
    assert shown == model.tobytes()
    download(minio, kind, tmp_path / "copy")
    np.testing.assert_array_equal(stores.read(tmp_path / "copy" / path), model)


@pytest.mark.parametrize("kind", ["zarr3-sharded", "wkw-raw", "wkw-lz4", "precomputed-sharded"])
def test_a_chunk_of_a_large_object_is_read_by_range(tmp_path, kind):
    model = random_volume((8, 16, 16), "uint16")
    dataset = stores.FORMATS[kind](tmp_path / "a", model)
    ranges = []

    class Watched(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            path = Path(self.translate_path(self.path))
            if path.is_file() and path.stat().st_size > 1000:
                ranges.append(self.headers["Range"])
            super().do_GET()

    with serve(functools.partial(Watched, directory=tmp_path / "a")) as host:
        path = dataset.relative_to(tmp_path / "a") / "[:4,:4,:4]/volume.raw"
        assert slicefs("cat", f"http://{host}", path, text=False).stdout == model[:4, :4, :4].tobytes()
    assert ranges and None not in ranges


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_plain_http_lists_what_metadata_names_and_finds_the_rest(tmp_path, mount, zarr_format):
    image = tmp_path / "web/image"
    slicefs("create", image, "--shape", "8,8,8", "--dtype", "uint8", "--format", f"zarr{zarr_format}")
    write_array(image / "unnamed", zarr_format=zarr_format)
    plain = zarr.create_group(tmp_path / "web/plain", zarr_format=zarr_format)
    plain.create_group("deep").create_array("er", shape=(2, 2), dtype="uint8")
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(tmp_path / "web/plain")
    with serve(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "web")) as host:
        mounted = mount(f"http://{host}/image")
        assert os.listdir(mounted.path) == ["0"]
        np.testing.assert_array_equal(read_volume(mounted / "unnamed"), VOXELS)
        mounted = mount(f"http://{host}/plain")
        assert os.listdir(mounted.path) == ["deep"] and os.listdir(mounted / "deep") == ["er"]


def test_only_an_absent_chunk_is_fill(minio, tmp_path):
    (write_array(tmp_path / "a", fill_value=7) / "c/0/0/0").unlink()
    expected = VOXELS.copy()
    expected[:8, :16, :16] = 7
    np.testing.assert_array_equal(cat(upload(minio, tmp_path / "a", "holed")), expected)


def test_adjacent_chunks_of_a_shard_are_fetched_together(store, proxy):
    np.testing.assert_array_equal(cat(f"{GROUP}/sharded"), VOXELS)
    assert sum("/c/0/0/0" in request for request in proxy.requests) <= 8, "the shard holds 24 chunks"


def test_the_chunks_of_a_slice_are_in_flight_at_once(store, proxy, monkeypatch):
    be_patient(monkeypatch)
    proxy.faults, proxy.only = {"silent"}, "/plain/c/"
    with subprocess.Popen([BINARY, "cat", f"{GROUP}/plain", "z0000.raw"]) as reader:
        try:
            wait_until(lambda: len(proxy.struck) >= 12, 60)
        finally:
            reader.kill()


@pytest.mark.parametrize("shards", [None, (16, 48, 32)])
def test_two_mounts_interleave_slices_in_the_same_chunks(minio, proxy, mount, tmp_path, shards):
    prefix = f"interleaved-{bool(shards)}"
    source = upload(minio, write_array(tmp_path / "a", None, shards=shards), prefix)
    mounts = [mount(source, "--rw", "--state-dir", tmp_path / f"state{number}") for number in range(2)]
    in_step = threading.Barrier(2, timeout=60)
    arrivals, has_rival, faults_for = itertools.count(), threading.Event(), proxy.faults_for

    def hold_first_upload_for_its_rival(line, headers):
        if line.startswith(b"PUT") and b"/c/0/0/0 " in line:
            if next(arrivals) > 0:
                has_rival.set()
            has_rival.wait(60)
        return faults_for(line, headers)

    proxy.faults_for = hold_first_upload_for_its_rival

    def write(number):
        for z in range(number, len(VOXELS), 2):
            (mounts[number] / f"z{z:04}.raw").write_bytes(VOXELS[z].tobytes())
            in_step.wait()
            mounts[number].sync()
        mounts[number].unmount()

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(2)))
    np.testing.assert_array_equal(read_back(minio, prefix), VOXELS)
    assert next(arrivals) > (16 if shards else 8), "no upload lost a race, so nothing was shown"


@pytest.mark.parametrize("daemon_dies_too", [False, True])
def test_a_server_stopped_in_mid_write_loses_nothing(minio, proxy, mount, tmp_path, monkeypatch, daemon_dies_too):
    be_impatient(monkeypatch)
    prefix = f"stopped-{daemon_dies_too}"
    source = upload(minio, write_array(tmp_path / "a", VOXELS[::-1]), prefix)
    be_patient(monkeypatch)
    is_uploading, has_stopped, faults_for = threading.Event(), threading.Event(), proxy.faults_for

    def hold_some_uploads_until_the_server_has_stopped(line, headers):
        if re.match(rb"PUT .*/c/\d/[12]/\d ", line):
            is_uploading.set()
            has_stopped.wait(240)
        return faults_for(line, headers)

    proxy.faults_for = hold_some_uploads_until_the_server_has_stopped
    mounted = mount(source, "--rw")
    for z in range(12):
        (mounted / f"z{z:04}.raw").write_bytes(VOXELS[z].tobytes())
    with ThreadPoolExecutor() as pool:
        syncing = pool.submit(mounted.sync, status=1)
        wait_until(is_uploading.is_set)
        minio.kill()
        has_stopped.set()
        try:
            assert prefix in syncing.result().stderr
            assert mounted.status()["pending_bytes"] > 0
            if daemon_dies_too:
                mounted.destroy()
        finally:
            minio.start()
    if daemon_dies_too:
        slicefs("recover")
    else:
        # Connections to the old server may use up the mount's short time for retries.
        wait_until(lambda: mounted.sync(status=None).returncode == 0, 120)
        mounted.unmount()
    np.testing.assert_array_equal(read_back(minio, prefix), np.concatenate([VOXELS[:12], VOXELS[::-1][12:]]))


@pytest.mark.parametrize("fault", ["silent", "503"])
def test_saves_reach_the_journal_without_waiting_for_a_server_that_is_down(
    minio, proxy, mount, tmp_path, monkeypatch, fault
):
    """A save that waited would outlast the test: the server comes back only after the last one."""
    # A request that misses the short timeout on a busy machine is therefore repeated, and does not fail.
    monkeypatch.setenv("SLICEFS_RETRY_TIME", "3600")
    monkeypatch.setenv("SLICEFS_REQUEST_TIMEOUT", "5")
    zarr.create_group(tmp_path / "a")
    write_array(tmp_path / "a/0", None)
    mounted = mount(upload(minio, tmp_path / "a", f"down-{fault}"), "--rw", "--refresh", "0")
    assert (mounted / "0").is_dir()
    proxy.faults = {fault}
    for z in [0, 8, 9]:
        VOXELS[z].tofile(tmp_path / "slice")
        run("cp", tmp_path / "slice", mounted / f"0/z{z:04}.raw", timeout=60)
        run("cmp", tmp_path / "slice", mounted / f"0/z{z:04}.raw", timeout=60)
    wait_until(lambda: proxy.struck)
    assert mounted.status()["pending_bytes"] == 3 * VOXELS[0].nbytes
    proxy.faults = set()
    mounted.unmount()
    np.testing.assert_array_equal(read_back(minio, f"down-{fault}/0")[[0, 8, 9]], VOXELS[[0, 8, 9]])


def test_rw_warns_of_a_store_that_cannot_be_written(store, proxy, monkeypatch):
    assert "plain HTTP is read-only" in slicefs("run", web_group(proxy), "--rw", "--", "true").stderr
    assert not slicefs("run", GROUP, "--rw", "--", "true").stderr
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no credentials were found" in slicefs("run", GROUP, "--rw", "--", "true").stderr


def test_a_server_that_ignores_conditions_is_found_out(proxy, minio, monkeypatch):
    # Unsigned, because a signature covers the headers that the proxy removes.
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    proxy.faults = {"no-conditions"}
    create = ["create", "s3://public/careless", "--shape", "2,3,4", "--dtype", "uint8"]
    assert "SLICEFS_SINGLE_WRITER" in slicefs(*create, status=1).stderr
    monkeypatch.setenv("SLICEFS_SINGLE_WRITER", "true")
    slicefs(*create)
    assert read_back(minio, "careless/0").shape == (2, 3, 4)


def test_import_and_downsample_write_to_a_bucket(minio, tmp_path):
    np.save(tmp_path / "stack.npy", VOXELS)
    slicefs("import", tmp_path / "stack.npy", "s3://public/imported", "--chunks", "8,16,16")
    slicefs("downsample", "s3://public/imported", "--method", "max")
    np.testing.assert_array_equal(read_back(minio, "imported/0"), VOXELS)
    assert read_back(minio, "imported/1")[0, 0, 0] == VOXELS[:2, :2, :2].max()


def test_credentials(store, proxy, minio, tmp_path, monkeypatch):
    slicefs("create", "s3://private/a", "--shape", "2,3,4", "--dtype", "uint8")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "set both" in slicefs("info", "s3://private/a", status=1).stderr
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    np.testing.assert_array_equal(cat(f"{GROUP}/plain"), VOXELS)
    assert "403, and no credentials were found" in slicefs("info", "s3://private/a", status=1).stderr
    assert "credentials" in slicefs("create", "s3://public/b", "--shape", "2,3", "--dtype", "uint8", status=1).stderr

    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id = {KEY_ID}\r\naws_secret_access_key={SECRET_KEY}\r\n"
    (tmp_path / ".aws/credentials").write_text(f"\ufeff[lab]\r\n{keys}")
    (tmp_path / ".aws/config").write_text("[profile lab]\nregion = us-east-1\n")
    for profile, status, expected in [("lab", 0, "uint8"), ("lba", 1, "'lba'")]:
        monkeypatch.setenv("AWS_PROFILE", profile)
        done = slicefs("info", "s3://private/a", status=status)
        assert expected in done.stdout + done.stderr


def test_a_web_identity_is_exchanged_for_keys(proxy, tmp_path, monkeypatch):
    slicefs("create", "s3://private/role", "--shape", "2,3,4", "--dtype", "uint8")

    class Tokens(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert (
                "WebIdentityToken=hush"
                in self.path + self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
            )
            keys = f"<AccessKeyId>{KEY_ID}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>"
            keys += "<SessionToken></SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>"
            result = "AssumeRoleWithWebIdentityResult"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"<R><{result}><Credentials>{keys}</Credentials></{result}></R>".encode())

    (tmp_path / "token").write_text("hush")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/lab")
    with serve(Tokens) as host:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://{host}")
        assert "uint8" in slicefs("info", "s3://private/role").stdout


def test_a_source_that_cannot_be_reached_fails_the_mount(store, minio, proxy, tmp_path, monkeypatch):
    be_impatient(monkeypatch)

    def refusal(source):
        return slicefs("run", source, "--", "true", status=1).stderr

    assert "no such store" in refusal("s3://public/nothing")
    assert "NoSuchBucket" in refusal("s3://no-such-bucket/a")
    for fault in ["403", "503"]:
        proxy.faults = {fault}
        assert fault in refusal(GROUP) and fault in refusal(web_group(proxy))
    proxy.faults = set()
    assert "does not speak TLS" in refusal(f"https://127.0.0.1:{minio.port}/public")
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    assert "AWS_ALLOW_HTTP" in refusal(GROUP)


class Guarded(http.server.SimpleHTTPRequestHandler):
    """Python's own file server, which ignores Range and has no ETag, behind a login and a token."""

    def send_head(self):
        login = "Basic " + base64.b64encode(b"hush-user:hush@word").decode()
        if self.headers["Authorization"] == login and self.path.endswith("?token=hush") and "/1/2/3" not in self.path:
            return super().send_head()
        return self.send_error(403, explain=f"{self.path} {self.headers}")


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_secrets_are_used_and_never_shown(store, proxy, mount, tmp_path, scheme):
    proxy.faults, proxy.only = {"403"}, "/c/1/2/3"
    with serve(functools.partial(Guarded, directory=store)) as host:
        source = GROUP if scheme == "s3" else f"http://hush-user:hush%40word@{host}/?token=hush"
        mounted = mount(source, "--log-file", tmp_path / "log")
        np.testing.assert_array_equal(read_volume(mounted / "sharded"), VOXELS)
        with pytest.raises(OSError):
            (mounted / "plain/z0008.raw").read_bytes()
        shown = [mounted.status(), mount_table(), (mounted / "plain/.info.json").read_text()]
        shown += [slicefs("info", source, "--json").stdout, slicefs("cat", source, "plain/z0008.raw", status=1).stderr]
        for wrong in [
            f"http://a:hush@{host}/a?hush",
            "http://a:hush@127.0.0.1:x/",
            "s3://a:hush@public",
            "s3://public/a?hush",
        ]:
            shown += [
                slicefs("info", wrong, status=1).stderr,
                slicefs("mount", wrong, tmp_path / "no", status=1).stderr,
            ]
        mounted.unmount(status=None)
    assert "403" in (tmp_path / "log").read_text()
    shown += [path.read_text(errors="replace") for path in tmp_path.rglob("*") if path.is_file()]
    for secret in ["hush", KEY_ID, SECRET_KEY, "Signature="]:
        assert secret not in str(shown)


def test_https_checks_the_certificate(store, tmp_path, monkeypatch):
    certificate = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    request += " -addext basicConstraints=critical,CA:FALSE"
    run("openssl", *request.split(), "-out", certificate[0], "-keyout", certificate[1])
    with serve(functools.partial(http.server.SimpleHTTPRequestHandler, directory=store), certificate) as host:
        assert "SSL_CERT_FILE" in slicefs("info", f"https://{host}/plain", status=1).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
        np.testing.assert_array_equal(cat(f"https://{host}/plain"), VOXELS)


def test_precomputed_chunks_stored_with_content_encoding(minio, proxy, tmp_path):
    spec = {"driver": "neuroglancer_precomputed", "kvstore": f"file://{tmp_path}/a/"}
    spec["scale_metadata"] = {"key": "s0", "chunk_size": [32, 48, 8], "encoding": "raw"}
    ts.open(spec, create=True, dtype="uint16", shape=[64, 48, 16, 1]).result()[..., 0] = VOXELS.T
    for path in [tmp_path / "a/info", *(tmp_path / "a/s0").iterdir()]:
        key = f"public/gzipped/{path.relative_to(tmp_path / 'a')}"
        assert minio.send("PUT", key, gzip.compress(path.read_bytes()), "Content-Encoding: gzip")
    for source in ["s3://public/gzipped", f"http://127.0.0.1:{proxy.port}/public/gzipped"]:
        np.testing.assert_array_equal(cat(source, "s0/volume.raw"), VOXELS)
