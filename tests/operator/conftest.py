import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.operator.live import LiveJob
from tests.operator.platform import installed
from tests.operator.proxy import Proxy
from tests.support.control_plane import ControlPlane


@pytest.fixture(scope="package")
def plane():
    # pytest's own folders are too deep for the path of a Unix socket.
    with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder)) as plane:
        yield plane


@pytest.fixture(scope="package")
def proxy(plane):
    with closing(Proxy(plane)) as proxy:
        yield proxy


@pytest.fixture(scope="package")
def platform(plane, proxy):
    with installed(plane, module="tests.operator.hurried", server=proxy.url) as platform:
        yield platform


@pytest.fixture(scope="package")
def live_job(platform):
    with closing(LiveJob(platform)) as job:
        yield job


@pytest.fixture
def live(live_job, platform):
    yield live_job
    live_job.reset()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    platform = item.funcargs.get("platform") or item.funcargs.get("narrow")
    if report.failed and platform:
        for pod in platform.kubelet.running():
            report.sections.append((f"pod {pod.name}", pod.log[-1500:]))
    return report
