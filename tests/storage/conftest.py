"""The stand-ins for Amazon's and Google's services. The environment leads to them, with credentials."""

import pytest
from support.cloud import Cloud
from support.servers import environment_for


@pytest.fixture
def s3(monkeypatch, tmp_path):
    with Cloud() as cloud, environment_for(cloud.server_port, monkeypatch, tmp_path):
        yield cloud


@pytest.fixture
def google(monkeypatch, tmp_path):
    with Cloud(is_google=True) as cloud, environment_for(cloud.server_port, monkeypatch, tmp_path):
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "token")
        yield cloud


@pytest.fixture(params=["s3", "google"])
def cloud(request):
    return request.getfixturevalue(request.param)
