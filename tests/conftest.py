import os
import signal
import sys
from unittest import mock

import pytest
from hypothesis import settings

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("UCX_NET_DEVICES", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("KUBEREFIT_RENDEZVOUS", None)

# A shell starts background jobs with Ctrl-C ignored, and programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    import tests.support.memory_transport  # noqa: F401


# These folders take longest, so they begin first. The tests of each share processes.
SHARING = ("operator", "chaos", "trainers", "cli")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For pytest-xdist, which gives each group to one worker. Any other file is a group."""

    def place(item):
        folder = item.path.parent.name
        return SHARING.index(folder) if folder in SHARING else len(SHARING)

    items.sort(key=place)
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in SHARING else f"{folder}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """A test may leave replicas stuck, for which a Publisher that a fixture closes would wait."""
    with mock.patch("kuberefit.agent.linger._wait") as replacement:
        result = yield
        restored = sys.modules["kuberefit.agent.linger"]._wait is not replacement
    assert not restored, "A fixture has put linger._wait back, so later tests get its stand-in."
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may skip in CI: {report.longrepr}"
    return report
