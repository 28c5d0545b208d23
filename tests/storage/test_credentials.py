"""Credentials as institutions issue them: by commands, by token services, and with an end."""

import base64
import errno
import itertools
import json
import os
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

import pytest
import zarr
from support.cloud import Cloud
from support.harness import random_volume, run, slicefs, wait_until
from support.servers import environment_for

VOXELS = random_volume((1, 8, 8), "uint8")


def add_store(cloud, tmp_path):
    """A group of datasets with one chunk each, so that reading one fetches nothing of another."""
    group = zarr.create_group(tmp_path / "g")
    for name in "abc":
        group.create_array(name, data=VOXELS, chunks=VOXELS.shape, compressors=None)
    return cloud.upload(tmp_path / "g", "g")


def assert_readable(source):
    assert slicefs("cat", source, "a/volume.raw", text=False).stdout == VOXELS.tobytes()


def reads(path):
    try:
        shown = path.read_bytes()
    except OSError:
        return False
    assert shown == VOXELS.tobytes()
    return True


class Login:
    """A command on PATH that notes its arguments, and prints what `give` was last given or else fails."""

    def __init__(self, folder, name, monkeypatch):
        folder.mkdir()
        self.path, self.output, self.calls = folder / name, folder / "output", folder / "calls"
        script = f'echo "$@" >>"{self.calls}"\ncat "{self.output}" 2>/dev/null && exit\n'
        self.path.write_text(f"#!/bin/sh\n{script}echo The session has expired >&2\nexit 255\n")
        self.path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def give(self, text):
        self.output.with_suffix(".new").write_text(text)
        self.output.with_suffix(".new").rename(self.output)

    def give_keys(self, key_id, **more):
        keys = {"AccessKeyId": key_id, "SecretAccessKey": "hush", "SessionToken": "hush-token"}
        self.give(json.dumps({"Version": 1} | keys | more))


@pytest.fixture
def aws(s3, tmp_path, monkeypatch):
    """Stands for Amazon's command. The environment has no keys, and chooses the profile `lab`."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    (tmp_path / ".aws").mkdir()
    s3.keys = {"first": "hush"}
    return Login(tmp_path / "my tools", "aws", monkeypatch)


def write_profile(tmp_path, text):
    (tmp_path / ".aws/config").write_text(f"[profile lab]\n{text}\n")


def test_each_kind_of_profile_asks_its_command_once(s3, aws, tmp_path):
    source = add_store(s3, tmp_path)
    aws.give_keys("first", Expiration="2099-01-01T00:00:00+02:00")
    export = "configure export-credentials --format=process --profile=lab\n"
    for profile, call in [
        ("sso_session = campus\nsso_account_id = 1\nsso_role_name = reader", export),
        ("role_arn = arn:aws:iam::1:role/lab\naws_access_key_id = own\naws_secret_access_key = own", export),
        ("login_session = arn:aws:iam::1:user/me", export),
        (f'credential_process = "{aws.path}" --as "the lab"', "--as the lab\n"),
    ]:
        write_profile(tmp_path, profile)
        aws.calls.write_text("")
        assert_readable(source)
        assert aws.calls.read_text() == call


def test_keys_are_renewed_while_mounted(s3, aws, mount, tmp_path):
    # A relative path, although the daemon leaves the folder that it starts in.
    write_profile(tmp_path, "credential_process = './my tools/aws'")
    aws.give_keys("first")
    mounted = mount(add_store(s3, tmp_path), "--rw", "--log-file", tmp_path / "log", cwd=tmp_path)
    assert reads(mounted / "a/z0000.raw")

    aws.give_keys("second")
    s3.keys = {"second": "hush"}
    assert reads(mounted / "b/z0000.raw")

    # With the login gone, a save waits in the journal.
    aws.output.unlink()
    s3.keys = {"third": "hush"}
    assert not reads(mounted / "c/z0000.raw")
    (mounted / "a/z0000.raw").write_bytes(VOXELS[:, ::-1].tobytes())
    assert "The session has expired" in mounted.sync(status=1).stderr
    aws.give_keys("third")
    wait_until(lambda: reads(mounted / "c/z0000.raw"), 90)
    mounted.unmount()
    assert s3.objects["g/a/c/0/0/0"].body == VOXELS[:, ::-1].tobytes()
    assert "hush" not in (tmp_path / "log").read_text()


def test_a_token_that_expires_is_replaced_though_the_server_still_takes_it(google, google_file, mount, tmp_path):
    google_file.write_text(json.dumps(user(google)))
    numbers = itertools.count()
    google.token_services["/token"] = lambda *_: {"access_token": str(next(numbers)), "expires_in": 1}
    google.accepts_token = lambda token: True
    mounted = mount(add_store(google, tmp_path), "--refresh", "0")
    wait_until(
        lambda: os.listdir(mounted.path) and len({request.login for request in google.requests} - {None}) > 1, 90
    )


def test_keys_that_are_changed_in_the_file_are_read_again(s3, aws, mount, tmp_path):
    write_profile(tmp_path, "aws_access_key_id = first\naws_secret_access_key = hush")
    mounted = mount(add_store(s3, tmp_path))
    write_profile(tmp_path, "aws_access_key_id = second\naws_secret_access_key = hush")
    s3.keys = {"second": "hush"}
    assert reads(mounted / "a/z0000.raw")


def test_unusable_aws_credentials_are_explained_and_never_block_public_data(s3, aws, tmp_path):
    source = add_store(s3, tmp_path)
    for profile, output, explanation in [
        ("sso_session = campus", None, "The session has expired; log in again"),
        ("credential_process = no-such-command --password hush", None, "`no-such-command` is needed"),
        ("credential_process = aws", "hush", "did not print keys"),
        ("aws_access_key_id = gone\naws_secret_access_key = hush", None, "ExpiredToken"),
        ("aws_access_key_id = first\naws_secret_access_key = wrong", None, "SignatureDoesNotMatch"),
        ("aws_access_key_id = first", None, "set both"),
    ]:
        write_profile(tmp_path, profile)
        if output:
            aws.give(output)
        s3.is_public, s3.may_list = False, True
        message = slicefs("info", source, status=1).stderr
        assert explanation in message and "hush" not in message
        s3.is_public = True
        assert_readable(source)
        s3.may_list = False
        assert_readable(source)


def test_a_404_for_strangers_is_not_an_absent_chunk_when_keys_have_expired(s3, mount, tmp_path):
    s3.hides_from_strangers = True
    # From the start, so that the chunk cannot be fetched ahead.
    s3.refuses = lambda key: "/c/0/" in key
    mounted = mount(add_store(s3, tmp_path), "--refresh", "3600")
    with (mounted / "a/z0000.raw").open("rb") as file:
        s3.keys = {}
        with pytest.raises(OSError) as failure:
            file.read()
    assert failure.value.errno == errno.EIO


def test_aws_ca_bundle(tmp_path, monkeypatch):
    certificate = tmp_path / "campus ca.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    run("openssl", *request.split(), "-out", certificate[0], "-keyout", certificate[1])
    with Cloud(certificate=certificate) as cloud, environment_for(cloud.server_port, monkeypatch, tmp_path):
        monkeypatch.setenv("AWS_ENDPOINT_URL", cloud.url)
        source = add_store(cloud, tmp_path)
        assert "certificate" in slicefs("info", source, status=1).stderr
        (tmp_path / ".aws").mkdir()
        (tmp_path / ".aws/config").write_text(f"[default]\nca_bundle = {certificate[0]}\n")
        assert_readable(source)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate[1]))
        assert "holds no certificate" in slicefs("info", source, status=1).stderr
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate[0]))
        assert_readable(source)


@pytest.fixture
def google_file(google, tmp_path, monkeypatch):
    """Where `gcloud auth application-default login` leaves its file."""
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    (tmp_path / ".config/gcloud").mkdir(parents=True)
    return tmp_path / ".config/gcloud/application_default_credentials.json"


def user(google):
    """A login whose refresh token the stand-in trades for `user-token`."""

    def refresh(_, body):
        expected = {"grant_type": "refresh_token", "client_id": "1", "client_secret": "a&b", "refresh_token": "hush"}
        return {"access_token": "user-token", "expires_in": 3600} if dict(parse_qsl(body)) == expected else None

    google.token_services["/token"] = refresh
    secrets = {"client_id": "1", "client_secret": "a&b", "refresh_token": "hush"}
    return {"type": "authorized_user", "token_uri": f"{google.url}/token"} | secrets


def test_a_google_service_account_signs_its_own_token(google, google_file, tmp_path):
    account = {"type": "service_account", "client_email": "a@example.org", "private_key_id": "1"}
    google_file.write_text(json.dumps(account | {"private_key": run("openssl", "genrsa", "2048").stdout}))
    claims = lambda token: json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))  # noqa: E731
    google.accepts_token = lambda token: claims(token)["iss"] == "a@example.org"
    assert_readable(add_store(google, tmp_path))


def test_an_impersonated_service_account_is_renewed(google, google_file, mount, tmp_path):
    current = ["first"]

    def impersonate(headers, body):
        if headers["Authorization"] != "Bearer user-token" or json.loads(body)["delegates"] != ["between"]:
            return None
        return {"accessToken": current[0], "expireTime": (datetime.now(UTC) + timedelta(hours=1)).isoformat()}

    google.token_services["/lab:generateAccessToken"] = impersonate
    google.accepts_token = lambda token: token == current[0]
    file = {"type": "impersonated_service_account", "source_credentials": user(google), "delegates": ["between"]}
    file["service_account_impersonation_url"] = f"{google.url}/lab:generateAccessToken"
    google_file.write_text(json.dumps(file))
    mounted = mount(add_store(google, tmp_path))
    assert reads(mounted / "a/z0000.raw")
    current[0] = "second"
    assert reads(mounted / "b/z0000.raw")


def test_other_google_identities_ask_gcloud(google, google_file, tmp_path, monkeypatch):
    gcloud = Login(tmp_path / "sdk", "gcloud", monkeypatch)
    gcloud.give("token\n")
    google_file.write_text('{"type": "external_account"}')
    assert_readable(add_store(google, tmp_path))
    assert gcloud.calls.read_text() == "auth application-default print-access-token\n"


def test_unusable_google_credentials_are_explained_and_never_block_public_data(google, google_file, tmp_path):
    source = add_store(google, tmp_path)
    for text, explanation in [
        ("hush", "cannot be read"),
        (json.dumps(user(google) | {"refresh_token": "revoked"}), "application-default login"),
        (json.dumps(user(google)), "401"),
    ]:
        google_file.write_text(text)
        google.is_public = False
        message = slicefs("info", source, status=1).stderr
        assert explanation in message and "hush" not in message
        google.is_public = True
        assert_readable(source)


def assert_only_the_flag_asks_the_machine(cloud, source):
    assert "no credentials were found" in slicefs("info", source, status=1).stderr
    assert not {f"/{request.key}" for request in cloud.requests} & cloud.token_services.keys()
    assert slicefs("cat", source, "a/volume.raw", "--instance-metadata", text=False).stdout == VOXELS.tobytes()


def test_the_role_of_an_amazon_machine_is_used_and_renewed(s3, aws, mount, tmp_path):
    """The environment names the stand-in as the machine's metadata service."""
    write_profile(tmp_path, "")

    def keys(headers, _):
        if headers["X-aws-ec2-metadata-token"] != "session":
            return None
        (key_id,) = s3.keys
        return {"AccessKeyId": key_id, "SecretAccessKey": "hush", "Token": "t", "Expiration": "2099-01-01T00:00:00Z"}

    roles = "/latest/meta-data/iam/security-credentials/"
    s3.token_services = {"/latest/api/token": lambda *_: "session", roles: lambda *_: "lab", f"{roles}lab": keys}
    source = add_store(s3, tmp_path)
    assert_only_the_flag_asks_the_machine(s3, source)
    mounted = mount(source, "--instance-metadata")
    s3.keys = {"second": "hush"}
    assert reads(mounted / "b/z0000.raw")


def test_the_account_of_a_google_machine_is_used(google, google_file, tmp_path):
    """The environment names the stand-in as the machine's metadata service."""
    path = "/computeMetadata/v1/instance/service-accounts/default/token"
    google.token_services[path] = lambda *_: {"access_token": "token", "expires_in": 3600}
    assert_only_the_flag_asks_the_machine(google, add_store(google, tmp_path))
