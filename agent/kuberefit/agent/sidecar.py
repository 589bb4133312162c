"""The agent as a sidecar: its Unix socket, on which ranks connect."""

import logging
import os
import socket
import stat
import threading
from pathlib import Path

from kuberefit.agent.loop import Agent
from kuberefit.agent.pipe import SocketPipe
from kuberefit.errors import RefitError
from kuberefit.v1.sidecar_pb2 import ToAgent

log = logging.getLogger(__name__)


class Sidecar:
    """Accepts ranks on a Unix socket, and hands each to the agent.

    Whoever connects is told the agent's token, so only its own user may, unless it is `shared`.
    """

    def __init__(self, agent: Agent, path: Path, shared: bool = False) -> None:
        self._agent, self._path = agent, path
        self._closed = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not shared and _others_can_replace_files_in(path.parent):
                raise RefitError(
                    f"Another user could replace {path}, and so get this job's weights. Choose "
                    "a folder that only you can write to, or pass --share-socket."
                )
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    raise RefitError(f"Another agent is listening on {path}.")
            if path.is_socket():
                path.unlink()
            self._listener.bind(str(path))
            path.chmod(0o666 if shared else 0o600)  # Nobody can connect before listen().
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


def _others_can_replace_files_in(folder: Path) -> bool:
    info = folder.stat()
    open_to_all = info.st_mode & stat.S_IWOTH and not info.st_mode & stat.S_ISVTX
    return bool(open_to_all) or info.st_uid not in (0, os.geteuid())
