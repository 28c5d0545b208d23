"""Fixtures shared by the tests of `import`."""

import pytest
from support.ingest import VOLUME, write_sections


@pytest.fixture
def sections(tmp_path):
    return write_sections(tmp_path / "Schnitte é", VOLUME)
