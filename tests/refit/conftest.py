import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.refit.rig import Job
from tests.support.memory_transport import InProcessChannel


@pytest.fixture
def job():
    # pytest's own folders have names too long for a Unix socket.
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder)) as job:
        yield job


@pytest.fixture
def wire(monkeypatch):
    """Hooks on each read of the in-memory transport: `before(holder, read)` and `after(...)`."""
    hooks = SimpleNamespace(before=lambda holder, read: None, after=lambda holder, read: None)
    start = InProcessChannel.start

    def hooked(channel, read):
        if (transfer := hooks.before(channel.holder, read)) is None:
            transfer = start(channel, read)
            hooks.after(channel.holder, read)
        return transfer

    monkeypatch.setattr(InProcessChannel, "start", hooked)
    return hooks


@pytest.fixture
def program(job):
    """Starts the kuberefit command, and ends it with the test."""

    def start(*arguments):
        process = subprocess.Popen([sys.executable, "-m", "kuberefit", *map(str, arguments)])
        job.callback(process.wait)
        job.callback(process.kill)
        return process

    return start
