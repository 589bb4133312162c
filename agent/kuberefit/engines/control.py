"""Pauses an engine, has it install versions and resumes it, from inside its server.

The agent of rank 0 asks for that in one call on a Unix socket, whether it is a sidecar or embedded.
An install that has begun goes on to its end, also if that agent dies. An engine that holds a part
of a version stays paused, so that its requests outlast the repair.
"""

import asyncio
import json
import logging
import os
import re
import stat
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import wait
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer
from typing import Any, TypeVar

from google.protobuf.json_format import ParseDict

from kuberefit.agent.connection import locate
from kuberefit.agent.drivers import (
    BRIEF_SECONDS,
    LONGEST_MESSAGE,
    Deadline,
    Installed,
    StillServing,
    encode_error,
)
from kuberefit.engines.caches import Treatment, treatment
from kuberefit.engines.server import Server
from kuberefit.errors import InstallFailed, RefitError, RefitTimeout
from kuberefit.net import ASLEEP, WHOLE
from kuberefit.net.protocol import DEFAULT_TIMEOUT, DRAFT_SET, control_socket
from kuberefit.v1.fleet_pb2 import Commit, Fleet, Policy

log = logging.getLogger(__name__)

T = TypeVar("T")
# What the plugin says on each rank that answers.
States = list[dict[str, Any]]

# An agent calls every second while it has a version to install, unless installs are manual.
_FIRST_CALL_SECONDS = 10.0
_POLL_SECONDS = 0.1


class ServerDriver(ABC):
    """Takes an engine through an install, one at a time. Its methods block."""

    def __init__(self) -> None:
        self._installing = threading.Lock()
        # Set for as long as the engine stands still, which a failed install can prolong.
        self._still_since: float | None = None

    def awake(self, timeout: float) -> bool:
        return self._installing.locked() or not self._asleep(Deadline(timeout))

    def install(self, commits: Sequence[Commit], policy: Policy, timeout: float) -> Installed:
        """Install versions in their order, in one pause. An error that is raised is that of all."""
        plan = self._treatment(policy, all(commit.adapter for commit in commits))
        with self._turn(deadline := Deadline(timeout)):
            began = self._stop(plan, deadline)
            errors = self._update_each(commits, plan, deadline)
            # An update with no answer may yet begin.
            answered = all(isinstance(error, InstallFailed) for error in errors.values())
            if not errors:
                self._go_on(deadline)
            elif answered and self._resume_if_whole():
                errors = {name: StillServing(error) for name, error in errors.items()}
            return Installed(time.monotonic() - began, errors)

    def remove(self, names: Sequence[str], timeout: float) -> None:
        """Unload weight sets. An engine that one of them has left paused goes on."""
        with self._turn(deadline := Deadline(timeout)):
            try:
                self._unload(names, deadline)
            finally:
                stays_paused = self._still_since is not None and not self._resume_if_whole()
            if stays_paused and DRAFT_SET in names:
                raise InstallFailed("A half-written draft cannot be unloaded. Restart the engine.")

    @contextmanager
    def _turn(self, deadline: Deadline) -> Iterator[None]:
        if not self._installing.acquire(timeout=deadline.left):
            raise StillServing("The install of another weight set has not ended in time.")
        try:
            yield
        finally:
            self._installing.release()

    def _stop(self, plan: Treatment, deadline: Deadline) -> float:
        """Pause the engine, and return since when it has been standing still."""
        began = time.monotonic()
        try:
            self._pause(plan, deadline)
        except RefitError as error:
            # A pause with no answer may yet begin, so that is undone too.
            if self._resume_if_whole() and isinstance(error, InstallFailed):
                raise StillServing(error) from None
            raise
        if plan.in_flight == "Wait":  # Until now, it has been finishing its requests.
            began = time.monotonic()
        self._still_since = self._still_since or began
        return self._still_since

    def _update_each(
        self, commits: Sequence[Commit], plan: Treatment, deadline: Deadline
    ) -> dict[str, RefitError]:
        """Return the errors by weight set. A refusal of one set keeps no other out."""
        errors: dict[str, RefitError] = {}
        for number, commit in enumerate(commits):
            try:
                self._update(commit, plan, deadline)
            except InstallFailed as error:
                errors[commit.weight_set] = error
            except RefitError as error:
                return errors | {each.weight_set: error for each in commits[number:]}
        return errors

    def _go_on(self, deadline: Deadline) -> None:
        self._resume(Deadline(max(deadline.left, BRIEF_SECONDS)))
        self._still_since = None

    def _treatment(self, policy: Policy, only_adapters: bool) -> Treatment:
        return treatment(policy, only_adapters=only_adapters)

    def _unload(self, names: Sequence[str], deadline: Deadline) -> None:
        raise InstallFailed("This engine takes no weight set out.")

    def _resume_if_whole(self) -> bool:
        with suppress(RefitError):
            ranks = self._states(Deadline(BRIEF_SECONDS))
            if all(rank.get(WHOLE) and not rank.get(ASLEEP) for rank in ranks):
                self._resume(Deadline(BRIEF_SECONDS))
                self._still_since = None
                return True
        return False

    def _asleep(self, deadline: Deadline) -> bool:
        return any(rank.get(ASLEEP) for rank in self._states(deadline))

    @abstractmethod
    def _states(self, deadline: Deadline) -> States:
        """Ask the engine's ranks whether they are asleep, and whether their weights are whole."""

    @abstractmethod
    def _pause(self, plan: Treatment, deadline: Deadline) -> None:
        """Stop the engine, and treat its requests and caches as the plan says."""

    @abstractmethod
    def _update(self, commit: Commit, plan: Treatment, deadline: Deadline) -> None:
        """Install one version. InstallFailed means that the engine has answered with an error."""

    @abstractmethod
    def _resume(self, deadline: Deadline) -> None:
        """Have the engine serve again."""


class LoopDriver(ServerDriver):
    """Calls an engine on its server's event loop, in which it must be made."""

    engine: str

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()

    def _call(self, step: str, call: Coroutine[Any, Any, T], deadline: Deadline) -> T:
        """Wait for a call. A late one is not cancelled, or its answer would be the next one's."""
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        if not wait([future], deadline.left).done:
            raise RefitTimeout(f"{self.engine} did not {step} in time.")
        try:
            return future.result()
        except Exception as error:
            raise InstallFailed(f"{self.engine} failed to {step}. {error}") from error


class ControlSocket(ThreadingUnixStreamServer):
    """Takes an agent's calls. Whoever may use the `sidecar`'s socket may connect, or else our user.

    Of a server's several HTTP processes, the last to listen gets all the calls.
    """

    daemon_threads = True
    # Each weight set asks whether the engine is awake.
    request_queue_size = 1024

    def __init__(self, driver: ServerDriver, path: Path, sidecar: Path | None) -> None:
        self.driver, self._path = driver, path
        self.called = False
        fresh = path.with_name(f".{os.getpid():x}.sock")
        try:
            fresh.unlink(missing_ok=True)
            super().__init__(str(fresh), _Call, bind_and_activate=False)
            self.server_bind()
            _admit(fresh, sidecar)  # Nobody can connect before listen().
            self.server_activate()
            self._inode = fresh.stat().st_ino
            fresh.replace(path)
        except OSError as error:
            raise RefitError(f"Cannot listen for the agent on {path}: {error}") from None
        threading.Thread(
            target=self.serve_forever, args=(_POLL_SECONDS,), name="kuberefit-control", daemon=True
        ).start()

    def close(self) -> None:
        with suppress(OSError):
            if self._path.stat().st_ino == self._inode:
                self._path.unlink()
        self.shutdown()
        self.server_close()


def _admit(path: Path, sidecar: Path | None) -> None:
    path.chmod(0o600)
    if sidecar is not None:
        agents = sidecar.stat()
        path.chmod(stat.S_IMODE(agents.st_mode))
        with suppress(PermissionError):  # Only root can have reached another user's closed socket.
            os.chown(path, agents.st_uid, -1)


class _Call(StreamRequestHandler):
    server: ControlSocket
    timeout = BRIEF_SECONDS

    def handle(self) -> None:
        self.server.called = True
        try:
            answer = self._answer(json.loads(self.rfile.readline(LONGEST_MESSAGE)))
        except Exception as error:
            answer = encode_error(error)
        with suppress(OSError):  # The agent has died, or given up.
            self.wfile.write(json.dumps(answer).encode() + b"\n")

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        driver, timeout = self.server.driver, request["timeout"]
        if "remove" in request:
            driver.remove(request["remove"], timeout)
            return {}
        if "commits" not in request:
            return {"awake": driver.awake(timeout)}
        commits = [ParseDict(c, Commit(), ignore_unknown_fields=True) for c in request["commits"]]
        policy = ParseDict(request["policy"], Policy(), ignore_unknown_fields=True)
        return driver.install(commits, policy, timeout).encode()


def listen(driver: ServerDriver, server: Server) -> ControlSocket:
    where = locate(None)
    sidecar = where if isinstance(where, Path) else None
    return ControlSocket(driver, Path(control_socket(server.control)), sidecar)


def listen_while_serving(app: Any, make_driver: Callable[[], ServerDriver], server: Server) -> None:
    """Have a FastAPI app take the agent's calls, from just before it opens its port."""
    lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def listening(app: Any) -> AsyncIterator[Any]:
        with closing(listen(make_driver(), server)) as calls:
            await catch_up(calls, server.name)
            async with lifespan(app) as state:
                yield state

    app.router.lifespan_context = listening


async def catch_up(calls: ControlSocket, name: str) -> None:
    """Wait until a server with no sidecar holds the job's versions, if it installs them itself.

    No readiness probe hides such a server, which would else answer from its checkpoint meanwhile.
    """
    if isinstance(address := locate(None), Path):
        return
    from kuberefit.rendezvous.client import RendezvousClient

    began = time.monotonic()
    with RendezvousClient(address) as rendezvous:
        while time.monotonic() < began + (DEFAULT_TIMEOUT if calls.called else _FIRST_CALL_SECONDS):
            with suppress(RefitError):
                if not _is_behind(await asyncio.to_thread(rendezvous.fleet), name):
                    return
            await asyncio.sleep(_POLL_SECONDS)
    if calls.called:
        log.error("The server opens its port, though it has yet to take the job's weights.")


def _is_behind(fleet: Fleet, name: str) -> bool:
    """Tell whether one of the server's replicas holds no version, and could take one."""
    # Plugins put the engine's name first, and vLLM's adds its data-parallel index.
    ours = re.compile(rf"[a-z]+-{re.escape(name)}(-\d+)?")
    return any(
        ours.fullmatch(replica.name) and not replica.serving.revision
        for each in (fleet, *fleet.weight_sets.values())
        for replica in each.replicas
        if each.retained and (replica.failure.transient or not replica.failure.reason)
    )
