"""Decides whether an engine's server takes refits, before it starts its other processes.

Those inherit the outcome in their environment. Every process of an engine imports this, in use or
not, so it imports little.
"""

import atexit
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from kuberefit.errors import RefitError, Unreachable
from kuberefit.net import DEFAULT_SOCKET, VARIABLE

_INHERITED = "KUBEREFIT_SERVER"
# A pod's sidecar may be restarting.
_POD_SECONDS = 60.0
_CHECK_SECONDS = 60.0
_CHECK = """import sys, kuberefit
try:
    kuberefit.Client().close()
except kuberefit.RefitError as error:
    sys.exit(str(error))
"""


class Server(NamedTuple):
    """What a server's ranks register with: its name, and where their agent can call it."""

    name: str
    control: str = ""

    @classmethod
    def prepare(cls, port: object, *, follows: bool, listens: bool = True) -> Self:
        """Check that the job can be reached, and choose the name and the socket.

        A server that `follows` the job installs also where the job's spec names no engine.
        """
        from kuberefit.net.protocol import control_url

        sidecar, name = reach_the_job(), server_name(port)
        control = ""
        if listens:
            file = f"engine-{hashlib.sha256(name.encode()).hexdigest()[:8]}.sock"
            folder = sidecar.parent if sidecar else _private_folder()
            control = control_url(str(folder.absolute() / file), follows)
        server = cls(name, control)
        os.environ[_INHERITED] = json.dumps(server)
        return server

    @classmethod
    def inherited(cls) -> Self | None:
        text = os.environ.get(_INHERITED)
        return cls(*json.loads(text)) if text else None

    @staticmethod
    def forget() -> None:
        """Keep an engine that this process starts from being taken for an earlier one."""
        os.environ.pop(_INHERITED, None)


def finds_a_job() -> bool:
    return bool(os.environ.get(VARIABLE)) or DEFAULT_SOCKET.parent.is_dir()


def configured_url() -> str:
    return os.environ.get("KUBEREFIT_ENGINE_URL", "")


def server_name(port: object) -> str:
    """Name a server. The name outlives a restart, so the engine can reuse the sidecar's staging."""
    return f"{socket.gethostname()}-{urlsplit(configured_url()).port or port}"


def reach_the_job() -> Path | None:
    """Raise unless the sidecar or the rendezvous answers. Returns the sidecar's socket, if any."""
    from kuberefit.agent import connection

    # The rendezvous may have been started just before the server.
    named, deadline = os.environ.get(VARIABLE, ""), time.monotonic() + connection.CONNECT_SECONDS
    while connection.names_a_file(named) and time.monotonic() < deadline:
        if os.path.exists(named):
            break
        time.sleep(connection.RETRY_SECONDS)
    where = connection.locate(None)
    if not isinstance(where, Path):
        # In a process of its own, since gRPC would not work in the ranks that this one forks.
        command = [sys.executable, "-c", _CHECK]
        try:
            check = subprocess.run(command, capture_output=True, text=True, timeout=_CHECK_SECONDS)
        except subprocess.TimeoutExpired:
            raise Unreachable(f"The rendezvous at {where.target} does not answer.") from None
        if check.returncode:
            raise Unreachable(" ".join(check.stderr.splitlines()[-1:]))
        return None
    timeout = _POD_SECONDS if where == DEFAULT_SOCKET else connection.CONNECT_SECONDS
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection.dial_sidecar(where).close()
            return where
        except Unreachable:
            if time.monotonic() > deadline:
                raise
            time.sleep(connection.RETRY_SECONDS)


@contextmanager
def ending_a_command(is_command: bool) -> Iterator[None]:
    """Have an error end the engine's own command with one line. A program gets the exception."""
    try:
        yield
    except RefitError as error:
        if is_command:
            raise SystemExit(f"kuberefit: {error}") from None
        raise


def _private_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="kuberefit-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
