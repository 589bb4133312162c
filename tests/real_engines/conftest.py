import tempfile

import pytest

from tests.real_engines.architectures import EXPERTS
from tests.real_engines.job import new_job
from tests.real_engines.ranks import Ranks, python

pytest.register_assert_rewrite(
    *(f"{__package__}.{kind}_checks" for kind in ("loader", "server", "cache"))
)


@pytest.fixture(scope="module")
def job():
    with new_job() as job:
        yield job


@pytest.fixture(scope="module")
def engines(job):
    """Starts ranks on demand and keeps the last ones, since an engine is slow to import."""
    running = {}

    def stop():
        while running:
            running.popitem()[1].__exit__()

    def ranks(engine, size):
        if (engine, size) not in running:
            stop()
            folder = tempfile.mkdtemp(dir=job.folder)
            running[engine, size] = Ranks(
                python(engine), f"{engine}_rank", size, folder, **job.environment
            )
        return running[engine, size]

    yield ranks
    stop()


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        names = metafunc.cls.architectures
        cases = [
            *(pytest.param(name, 1, False, id=f"tp1-{name}") for name in names),
            *(pytest.param(name, 2, False, id=f"tp2-{name}") for name in names),
            *(pytest.param(name, 2, True, id=f"ep2-{name}") for name in names if name in EXPERTS),
        ]
        metafunc.parametrize(("architecture", "size", "experts"), cases)
