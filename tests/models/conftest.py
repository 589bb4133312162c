import pytest

from kuberefit import Rendezvous
from tests.refit.conftest import job  # noqa: F401


@pytest.fixture
def address():
    with Rendezvous() as rendezvous:
        yield rendezvous.address
