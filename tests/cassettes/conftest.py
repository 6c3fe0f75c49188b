import pytest

from support.upstream import Upstream


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cassette.json"
