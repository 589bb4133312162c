import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from kuberefit.transport import memory
from tests.runtime.rig import Job


@pytest.fixture
def job():
    # pytest's own folders have names too long for a Unix socket.
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder)) as job:
        yield job


@pytest.fixture
def wire(monkeypatch):
    """Hooks on each read of the in-memory transport: `before(holder, read)` and `after(...)`."""
    hooks = SimpleNamespace(before=lambda holder, read: None, after=lambda holder, read: None)
    start = memory._Route.start

    def hooked(route, read):
        if (transfer := hooks.before(route._holder, read)) is None:
            transfer = start(route, read)
            hooks.after(route._holder, read)
        return transfer

    monkeypatch.setattr(memory._Route, "start", hooked)
    return hooks
