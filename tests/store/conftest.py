import pytest

from kuberefit.store import storage
from tests.refit.conftest import job, program  # noqa: F401
from tests.store.rig import Disk
from tests.support.buckets import Seaweed


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    """So that a small model takes several."""
    monkeypatch.setattr(storage, "STRETCH_BYTES", 4096)


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "store")


@pytest.fixture(scope="session")
def s3():
    with Seaweed() as server:
        yield server.start()
