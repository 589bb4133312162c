import pytest

from kuberefit import Rendezvous
from tests.trainers.ranks import started


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    with started(tmp_path_factory.mktemp("gloo") / "store") as running:
        yield running


@pytest.fixture
def address():
    with Rendezvous() as rendezvous:
        yield rendezvous.address
