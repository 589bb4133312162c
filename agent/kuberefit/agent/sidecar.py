"""The agent's Unix socket. Whoever can open it is one of the pod's containers."""

import logging
import socket
import threading
from pathlib import Path

from kuberefit.agent.loop import Agent
from kuberefit.errors import RefitError
from kuberefit.v1.sidecar_pb2 import ToAgent
from kuberefit.wire.pipe import SocketPipe

log = logging.getLogger(__name__)


class Sidecar:
    """Hands each caller to the agent, on a thread of its own."""

    def __init__(self, agent: Agent, path: Path) -> None:
        self._agent, self._path = agent, path
        self._closed = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            # A folder that we make is private. A pod's volume is open to all its containers.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    raise RefitError(f"Another agent is listening on {path}.")
            if path.is_socket():
                path.unlink()
            self._listener.bind(str(path))
            path.chmod(0o666)
        except OSError as error:
            raise RefitError(f"Cannot listen on {path}: {error}") from None
        self._listener.listen(socket.SOMAXCONN)
        self._thread = threading.Thread(target=self._accept, name="kuberefit-sidecar", daemon=True)
        self._thread.start()

    @property
    def listening(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._closed.set()
        self._path.unlink(missing_ok=True)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._agent.attend(SocketPipe(self._listener.accept()[0], ToAgent.FromString))
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads, for now.
                if not self._closed.wait(0.1):
                    log.warning("A rank could not be accepted: %s", error)
