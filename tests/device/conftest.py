"""These tests run on the simulated GPU, or with KUBEREFIT_TEST_DEVICE=cuda on a real one."""

import ctypes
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
    chosen, machine.settings = chosen_device(), machine.Settings()
    disturbed = machine.counter("disturbed_recordings") if SIMULATED else ctypes.c_long()
    disturbed.value = 0
    machine.counts.clear()
    machine.faults.clear()
    yield chosen
    gc.collect()
    assert not machine.faults and not disturbed.value
