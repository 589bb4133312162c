"""The agent as a sidecar: its Unix socket, and how it serves the last version before it stops."""

import logging
import os
import socket
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path

from kuberefit.agent.loop import Agent
from kuberefit.agent.pipe import SocketPipe
from kuberefit.errors import RefitError
from kuberefit.rendezvous.steering import by_set
from kuberefit.v1.fleet_pb2 import REPLICA_STATE_STAGED, Fleet
from kuberefit.v1.rendezvous_pb2 import WaitRequest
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


POLL_SECONDS = 0.25
# A rendezvous that is away for longer has probably been deleted with its job.
UNREACHABLE_SECONDS = 60.0
# What a trainer sent just before it exited may be unread. One that stays this long has not exited.
HANG_UP_SECONDS = 2.0


def _others_can_replace_files_in(folder: Path) -> bool:
    info = folder.stat()
    open_to_all = info.st_mode & stat.S_IWOTH and not info.st_mode & stat.S_ISVTX
    return bool(open_to_all) or info.st_uid not in (0, os.geteuid())


def serve_last_version(agent: Agent, interrupted: Callable[[float], bool]) -> None:
    """Return once the replicas or the store have the trainer's last version.

    `interrupted` waits for that many seconds, and returns true to end it early. In a pod, the
    kubelet ends it with the grace period.
    """
    began = answered = time.monotonic()
    logged = ""
    while time.monotonic() - answered < UNREACHABLE_SECONDS and not agent.why_unhealthy():
        try:
            awaited = _arriving(agent, time.monotonic() - began) or _awaited(agent)
            if not awaited:
                return
            answered = time.monotonic()
        except RefitError as error:
            awaited = f"an answer. {error}"
        if awaited != logged:
            log.info("Serving the last version before stopping. Waiting for %s", awaited)
            logged = awaited
        if interrupted(POLL_SECONDS):
            return


def _arriving(agent: Agent, waited: float) -> str:
    """Say what keeps the trainer's last version out of the agent's state, if anything does."""
    if waited < HANG_UP_SECONDS and not all(each.detached for each in agent.state().publishers):
        return "the trainer to hang up"
    return "its memory to be registered" if agent.registering() else ""


def _awaited(agent: Agent) -> str:
    for publisher in agent.state().publishers:
        if not publisher.snapshots:
            continue
        request = WaitRequest(
            version=max(snapshot.version for snapshot in publisher.snapshots),
            state="staged",
            min_replicas=1,
            publisher=publisher.instance,
            weight_set=publisher.weight_set,
        )
        response = agent.client.wait(request)
        fleet = by_set(agent.client.fleet()).get(publisher.weight_set, Fleet())
        if is_being_stored(fleet):
            return "the store"
        if any(response.commit.revision in store.revisions for store in fleet.stores):
            pass  # Replicas that have yet to begin can read it there.
        elif response.failure.reason:
            # With nothing to wait for, it is the version that has failed. Else it is a replica.
            if response.waiting_for and not _the_sound_replicas_have_it(fleet):
                return response.waiting_for
        elif not response.reached:
            return response.waiting_for or "the replicas"
        # A replica in direct mode reads during its install.
        view = agent.view().publishers.get(publisher.instance)
        if view and view.leased:
            return "the replicas to end their reads"
    return ""


def is_being_stored(fleet: Fleet) -> bool:
    """Whether a store has yet to take the newest version of that weight set, and is able to."""
    return any(store.behind and not store.failed_on_latest for store in fleet.stores)


def _the_sound_replicas_have_it(fleet: Fleet) -> bool:
    sound = [replica for replica in fleet.replicas if not replica.HasField("failure")]
    held = (each.target if each.state == REPLICA_STATE_STAGED else each.serving for each in sound)
    return bool(sound) and all(commit == fleet.latest for commit in held)
