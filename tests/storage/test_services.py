"""What Amazon's, Google's and Microsoft's services do differently from a plain S3 server."""

import functools
import gzip
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import brotli
import numpy as np
import pytest
import zarr
from numcodecs import Zstd
from numpy.testing import assert_array_equal
from support import stores
from support.cloud import EVERYBODY, GOOGLE_OWNER, GOOGLE_PUBLIC
from support.harness import random_volume, read_volume, slicefs, wait_until
from support.servers import shows_or_fails

VOXELS = random_volume((4, 16, 32), "uint16")
CODINGS = {
    "gzip": (gzip.compress, gzip.decompress),
    "br": (brotli.compress, brotli.decompress),
    "zstd": (Zstd().encode, Zstd().decode),
}


def write_array(path, voxels=VOXELS, chunks=(1, 16, 16), **options):
    """Zarr 2, unless `options` say otherwise. A chunk is its voxels' bytes."""
    options = {"zarr_format": 2, "compressors": None} | options
    zarr.create_array(path, shape=voxels.shape, dtype=voxels.dtype, chunks=chunks, **options)[:] = voxels
    return path


def cat(*arguments):
    return slicefs("cat", *arguments, text=False).stdout


def test_two_mounts_merge_their_slices_past_googles_cache(google, mount, tmp_path):
    google.cache = {}
    source = google.upload(write_array(tmp_path / "a", VOXELS[::-1], (4, 16, 16)), "a")
    assert cat(source, "volume.raw") == VOXELS[::-1].tobytes()
    mounts = [mount(source, "--rw", "--state-dir", tmp_path / f"state{number}") for number in range(2)]
    for z, plane in enumerate(VOXELS):
        (mounts[z % 2] / f"z{z:04}.raw").write_bytes(plane.tobytes())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda mounted: mounted.unmount(), mounts))
    assert cat(source, "volume.raw") == VOXELS.tobytes()
    assert_array_equal(zarr.open_array(google.download(tmp_path / "copy") / "a")[:], VOXELS)


@pytest.mark.parametrize("kind", ["zarr2", "n5", "precomputed", "precomputed-gz"])
def test_a_store_opens_where_absent_keys_give_403(s3, tmp_path, kind):
    model = random_volume((8, 16, 16), "uint16")
    path = stores.FORMATS[kind](tmp_path / "a", model).relative_to(tmp_path / "a") / "volume.raw"
    s3.upload(tmp_path / "a", "a")
    s3.is_public, s3.may_list = True, False
    # A gzipped chunk is first looked for under its bare name, which is absent.
    flags = ["--absent-on-403"] if kind == "precomputed-gz" else []
    for source in ["s3://bucket/a", f"{s3.url}/bucket/a"]:
        assert cat(source, path, *flags) == model.tobytes()
    s3.refuses = lambda key: True
    for flags in [[], ["--absent-on-403"]]:
        assert "403" in slicefs("info", "s3://bucket/a", *flags, status=1).stderr


def test_only_the_flag_makes_403_an_absent_chunk(s3, mount, tmp_path):
    source = s3.upload(write_array(tmp_path / "a", fill_value=7), "a")
    del s3.objects["a/1.0.0"]
    s3.may_list = False
    assert "--absent-on-403" in slicefs("cat", source, "z0001.raw", status=1).stderr
    expected = VOXELS.copy()
    expected[1, :, :16] = 7
    assert cat(source, "volume.raw", "--absent-on-403") == expected.tobytes()

    mounted = mount(source, "-o", "rw,absent_on_403")
    assert_array_equal(read_volume(mounted.path), expected)
    (mounted / "z0001.raw").write_bytes(VOXELS[1].tobytes())
    mounted.unmount()
    assert s3.objects["a/1.0.0"].body == VOXELS[1, :, :16].tobytes()


def test_lost_access_never_shows_as_the_fill_value(s3, mount, tmp_path):
    """Access goes when a chunk is first asked for, by a read or by read-ahead, and returns so many requests later.

    After one request, the check that follows the refusal succeeds. That alone must not make the chunk absent.
    """
    plane, outages = VOXELS[:1, :, :16], [1, 2, 3, 4, math.inf]
    zarr.create_group(tmp_path / "g", zarr_format=2)
    for requests in outages:
        write_array(tmp_path / f"g/{requests}", plane, fill_value=7)
    s3.may_list = False
    mounted = mount(s3.upload(tmp_path / "g", "g"), "--absent-on-403", "--refresh", "3600")

    def lose_access(chunk, requests):
        refused = []

        def refuses(key):
            if (refused or key == chunk) and len(refused) < requests:
                refused.append(key)
                return True
            return False

        s3.refuses = refuses
        return refused

    for requests in outages:
        refused = lose_access(f"g/{requests}/0.0.0", requests)
        reads = functools.partial(shows_or_fails, mounted / f"{requests}/z0000.raw", plane)
        assert not reads() or requests < math.inf
        assert refused
        s3.refuses = lambda key: False
        # A fetch that began during the outage may still be under way.
        wait_until(reads, 60)


def test_a_replacement_is_stored_as_the_old_object_was(cloud, mount, tmp_path):
    source = cloud.upload(write_array(tmp_path / "a", chunks=(1, 16, 32)), "a")
    if cloud.is_google:
        group = '<Entry><Scope type="GroupByEmail"><EmailAddress>lab@example.org</EmailAddress></Scope></Entry>'
        acls = [GOOGLE_OWNER + GOOGLE_PUBLIC, GOOGLE_OWNER + group, GOOGLE_OWNER]
    else:
        owner = {("FULL_CONTROL", 'id="me"')}
        acls = [owner | {("READ", EVERYBODY)}, owner | {("READ", 'id="lab"'), ("READ", 'id="guest"')}, owner]
    before = {}
    for z, (name, (encode, _)) in enumerate(CODINGS.items()):
        headers = {"content-encoding": name, "cache-control": f"max-age={z}", "content-type": "image/x.raw"}
        before[z] = cloud.put(f"a/{z}.0.0", encode(VOXELS[z].tobytes()), headers, acls[z])
    mounted = mount(source, "--rw")
    assert_array_equal(read_volume(mounted.path), VOXELS)
    for z in range(4):
        (mounted / f"z{z:04}.raw").write_bytes(np.full_like(VOXELS[z], z + 1).tobytes())
    mounted.unmount()
    for z, (_, decode) in enumerate(CODINGS.values()):
        after = cloud.objects[f"a/{z}.0.0"]
        assert (after.headers, after.acl) == (before[z].headers, before[z].acl)
        assert bytes(decode(after.body)) == np.full_like(VOXELS[z], z + 1).tobytes() and len(after.body) < 100
    assert cloud.objects["a/3.0.0"].body == np.full_like(VOXELS[3], 4).tobytes()


def test_an_acl_that_may_not_be_set_is_reported_and_the_voxels_are_stored(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "AES256")
    source = s3.upload(write_array(tmp_path / "a", chunks=(1, 16, 32)), "a")
    s3.objects["a/0.0.0"].acl |= {("READ", EVERYBODY)}
    s3.refuses_acls = True
    VOXELS[1].tofile(tmp_path / "slice")
    slicefs("run", source, "--rw", "--log-file", tmp_path / "log", "--", "cp", tmp_path / "slice", "{}/z0000.raw")
    assert "a/0.0.0: its ACL cannot be kept" in (tmp_path / "log").read_text()
    assert s3.objects["a/0.0.0"].body == VOXELS[1].tobytes()
    assert s3.objects["a/0.0.0"].headers["x-amz-server-side-encryption"] == "AES256"


@pytest.mark.parametrize("name", CODINGS)
def test_an_encoded_object_that_is_cut_short_is_an_error(s3, tmp_path, name):
    source = s3.upload(write_array(tmp_path / "a"), "a")
    s3.put("a/0.0.0", CODINGS[name][0](s3.objects["a/0.0.0"].body)[:-20], {"content-encoding": name})
    assert f"a/0.0.0: its {name} encoding is damaged" in slicefs("cat", source, "z0000.raw", status=1).stderr


def test_a_zip_opens_by_a_url_that_is_signed_for_get(s3, tmp_path):
    shutil.make_archive(tmp_path / "a.zarr", "zip", write_array(tmp_path / "a"))
    s3.put("a.zarr.zip", (tmp_path / "a.zarr.zip").read_bytes())
    s3.is_public, s3.refuses_head = True, True
    s3.refuses = lambda key: key != "a.zarr.zip"
    assert cat(f"{s3.url}/bucket/a.zarr.zip?Signature=1", "volume.raw") == VOXELS.tobytes()


def test_a_shards_index_is_read_alone_where_suffix_ranges_are_ignored(s3, tmp_path):
    voxels = random_volume((8, 256, 256), "uint8")
    source = s3.upload(write_array(tmp_path / "a", voxels, (8, 16, 16), zarr_format=3, shards=voxels.shape), "a")
    s3.ignores_suffix_ranges = True
    assert cat(source, "[:,:16,:16]/volume.raw") == voxels[:, :16, :16].tobytes()
    size, index_bytes = len(s3.objects["a/c/0/0/0"].body), 256 * 16 + 4
    ranges = [request.range for request in s3.requests if request[:2] == ("GET", "a/c/0/0/0")]
    assert f"bytes={size - index_bytes}-{size - 1}" in ranges and None not in ranges


def test_keys_that_no_path_can_name_leave_the_others_listed(cloud, mount, tmp_path):
    zarr.create_group(tmp_path / "g", zarr_format=2)
    write_array(tmp_path / "g/a & ä")
    source = cloud.upload(tmp_path / "g", "g")
    for key in ["g//stray", "g/", "g/../up", "g/./here", "g/a & ä//0"]:
        cloud.put(key, b"")
    mounted = mount(source)
    assert os.listdir(mounted.path) == ["a & ä"]
    assert_array_equal(read_volume(mounted / "a & ä"), VOXELS)
