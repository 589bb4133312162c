import pytest

from kuberefit import Rendezvous


@pytest.fixture
def address():
    with Rendezvous() as rendezvous:
        yield rendezvous.address
