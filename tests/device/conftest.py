"""These tests run on the simulated GPU, or with KUBEREFIT_TEST_DEVICE=cuda on a real one."""

import gc

import pytest

from tests.device.choice import SIMULATED, chosen_device
from tests.device.simulated import machine
from tests.refit.conftest import job  # noqa: F401


def pytest_collection_modifyitems(items):
    """Those with the marker of the other kind are not for this run at all."""
    other = "gpu" if SIMULATED else "simulated"
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture(autouse=True)
def device():
    machine.settings = machine.Settings()
    machine.counts.clear()
    machine.faults.clear()
    yield chosen_device()
    gc.collect()
    assert not machine.faults
