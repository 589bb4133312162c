"""Lets an orchestrator that holds no weights watch a job. It needs no torch."""

import logging
import time
from pathlib import Path
from typing import Literal, Protocol, Self

from kuberefit import arguments
from kuberefit.agent.connection import (
    CONNECT_SECONDS,
    RETRY_SECONDS,
    AgentConnection,
    dial_sidecar,
    locate,
)
from kuberefit.errors import RefitError, RefitTimeout, Unreachable
from kuberefit.net.address import Address
from kuberefit.net.protocol import DEFAULT_SET, MAX_REPLICAS, to_error
from kuberefit.net.timing import REMINDER_SECONDS
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.reports import Outcome, Status
from kuberefit.v1.rendezvous_pb2 import RemoveRequest, WaitRequest, WaitResponse

log = logging.getLogger(__name__)

STATES = ("committed", "staged", "serving")
# A long wait is a series of calls, so that a rendezvous that has stopped is noticed.
CALL_SECONDS = 10.0


class HeldBack(RefitError):
    """A pin or a suspension keeps a version from the replicas. No public call raises it."""


class Client:
    """Watches a job, and waits for its versions. Only `remove` needs the token to publish.

    Args:
        rendezvous: The job's address, a file that has it, or a sidecar's socket as `unix:///path`.
            By default it is `$KUBEREFIT_RENDEZVOUS`, or else the pod's sidecar.
    """

    # Whether a wait raises HeldBack, and does not go on until its timeout.
    _ends_when_held = False

    def __init__(self, rendezvous: str | None = None) -> None:
        self._address = FollowedAddress(rendezvous)
        self._connection = RendezvousClient(self._address)
        try:
            self.status()
        except BaseException:
            self.close()
            raise

    def status(self) -> Status:
        """Return every trainer rank and replica, and what each is waiting for."""
        deadline = time.monotonic() + CONNECT_SECONDS
        while True:
            try:
                return Status.of(self._connection.fleet())
            except Unreachable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_SECONDS)

    def wait(
        self,
        version: int,
        timeout: float | None = None,
        *,
        state: Literal["committed", "staged", "serving"] = "serving",
        min_replicas: int = 1,
        run: str | None = None,
        name: str = "default",
    ) -> Outcome:
        """Wait until every live replica has brought this version, or a later one, to `state`.

        Args:
            version: The trainer's number for it.
            timeout: Seconds until `RefitTimeout` is raised, 300 by default.
            state: "committed" by all trainer ranks, "staged" beside the engines, or "serving".
            min_replicas: How many replicas there must be at least.
            run: The trainer's run that `version` belongs to, by default the newest.
            name: The weight set.
        """
        if state not in STATES:
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {state!r}.")
        request = WaitRequest(state=state, weight_set=arguments.weight_set(name), reports=True)
        limit, ends = arguments.seconds(timeout), self._ends_when_held
        return wait_for(self._connection, request, version, limit, min_replicas, run, ends)

    def remove(self, name: str, timeout: float | None = None) -> None:
        """Take a weight set out of the job's engines, agents and store, and free its name.

        Its trainer's run ends. The call returns once every live replica has let go of the set.

        Args:
            name: The weight set, which cannot be the default one.
            timeout: Seconds until `RefitTimeout` is raised, 300 by default. The removal goes on.
        """
        if (weight_set := arguments.weight_set(name)) == DEFAULT_SET:
            raise ValueError("The default weight set cannot be removed.")
        remove(self._connection, weight_set, arguments.seconds(timeout))

    def close(self) -> None:
        """Disconnect from the job, which goes on."""
        self._connection.close()
        self._address.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def remove(connection: RendezvousClient, weight_set: str, timeout: float) -> None:
    """Remove a weight set, and wait for its holders to let go of it."""
    request, deadline = RemoveRequest(weight_set=weight_set), time.monotonic() + timeout
    while True:
        # The first answer comes at once. With it, a rendezvous that restarts can be told again.
        begun, left = bool(request.removal.revision), max(deadline - time.monotonic(), 0)
        request.timeout_seconds = min(left, CALL_SECONDS) if begun else 0
        try:
            response = connection.remove(request)
        except Unreachable as error:
            cause = str(error)
        else:
            if response.failure.reason:
                raise to_error(response.failure)
            if not response.waiting_for:
                return
            request.removal.CopyFrom(response.removal)
            cause = f"Still waiting for {response.waiting_for}."
        if time.monotonic() >= deadline:
            raise RefitTimeout(
                f"The weight set {weight_set} is not removed after {timeout:g} s. {cause}"
            )
        if begun or not request.removal.revision:
            time.sleep(RETRY_SECONDS)


class Waiter(Protocol):
    """Makes one call of the rendezvous's Wait."""

    @property
    def address(self) -> Address: ...

    def wait(self, request: WaitRequest) -> WaitResponse: ...


def wait_for(
    connection: Waiter,
    request: WaitRequest,
    version: int,
    timeout: float,
    min_replicas: int,
    run: str | None,
    ends_when_held: bool = False,
) -> Outcome:
    """Check the user's arguments, add them to `request`, and wait for its outcome.

    Only a caller that asks for reports logs a wait that lasts, so a trainer says it once.
    """
    request.version, request.run = arguments.integer("version", version), arguments.text("run", run)
    request.min_replicas = arguments.integer("min_replicas", min_replicas, 0, MAX_REPLICAS)
    began = reminded = time.monotonic()
    of = f" of {request.weight_set}" if request.weight_set else ""
    late, deadline = f"Version {version}{of} is not {request.state}", began + timeout
    while True:
        request.timeout_seconds = min(max(deadline - time.monotonic(), 0), CALL_SECONDS)
        try:
            response = connection.wait(request)
        except Unreachable as error:
            cause = str(error)
            time.sleep(min(RETRY_SECONDS, request.timeout_seconds))
        else:
            if response.failure.reason:
                raise to_error(response.failure)
            if response.held and ends_when_held:
                raise HeldBack(
                    f"Version {version}{of} waits, because the job at {connection.address} is "
                    "pinned or suspended."
                )
            if response.reached:
                return Outcome._of(response)
            cause = (
                f"Still waiting for {response.waiting_for}. The rendezvous is {connection.address}."
            )
        if (now := time.monotonic()) >= deadline:
            raise RefitTimeout(f"{late} after {timeout:g} s. {cause}")
        if request.reports and now - reminded >= REMINDER_SECONDS:
            reminded = now
            log.warning("%s after %.0f s. %s", late, now - began, cause)


class FollowedAddress:
    """Returns the rendezvous's address when called. One that comes from a sidecar can change."""

    def __init__(self, rendezvous: str | None) -> None:
        self._where, self._sidecar = locate(rendezvous), AgentConnection()
        if isinstance(path := self._where, Path):
            try:
                self._sidecar.open(lambda: dial_sidecar(path))
            except BaseException:
                self.close()
                raise

    def __call__(self) -> Address:
        return self._where if isinstance(self._where, Address) else self._sidecar.address

    def close(self) -> None:
        self._sidecar.close()
