import pytest
from support.samba import file_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It starts with an empty landing folder. Each test adds stores of its own."""
    with file_server(tmp_path_factory.mktemp("samba") / "machine", "--refresh", "0.2") as server:
        yield server
