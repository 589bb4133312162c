"""What the engines' drivers share."""

from abc import ABC, abstractmethod
from contextlib import suppress

from kuberefit.agent.drivers.http import Deadline
from kuberefit.agent.jobs import StillServing
from kuberefit.errors import InstallFailed, RefitError, RefitTimeout, Unreachable
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.wire.engine_words import UNTOUCHED

# For calls that do no work, and for clearing up once the install's own deadline has passed.
BRIEF_SECONDS = 5.0
# Less than the sidecar's readiness probe waits.
_PROBE_SECONDS = 3.0
# The ranks give up before the call does, so that the error names what they waited for.
_RANKS_SHARE = 0.9


class HttpDriver(ABC):
    """A driver for an engine that is steered through its HTTP server."""

    def awake(self) -> bool:
        try:
            return not self._asleep(Deadline(_PROBE_SECONDS))
        except Unreachable:
            return False
        except RefitTimeout:
            return True  # It is in a long step, which must not cost it its readiness.

    @abstractmethod
    def _asleep(self, deadline: Deadline) -> bool: ...


class Pausing(HttpDriver):
    """An engine that may hold a part of a version stays paused until an install succeeds."""

    def __init__(self) -> None:
        self._whole = True

    def install(self, commit: Commit, policy: Policy, timeout: float) -> None:
        deadline = Deadline(timeout)
        was_whole = self._whole
        try:
            self._pause(policy, deadline)
            self._whole = False
            self._update(commit, policy, deadline)
        except RefitError as error:
            self._whole = self._whole or (was_whole and UNTOUCHED in str(error))
            # Also after a pause that timed out, since that may yet take effect.
            if self._whole and self._resumed() and isinstance(error, InstallFailed):
                raise StillServing(error) from None
            raise
        self._whole = True
        self._resume(Deadline(max(deadline.left, BRIEF_SECONDS)))

    def _resumed(self) -> bool:
        with suppress(RefitError):
            if not self._asleep(Deadline(BRIEF_SECONDS)):
                self._resume(Deadline(BRIEF_SECONDS))
                return True
        return False

    @abstractmethod
    def _pause(self, policy: Policy, deadline: Deadline) -> None: ...

    @abstractmethod
    def _update(self, commit: Commit, policy: Policy, deadline: Deadline) -> None: ...

    @abstractmethod
    def _resume(self, deadline: Deadline) -> None: ...


def order(commit: Commit, seconds: float) -> dict[str, object]:
    """What the engine's plugin reads as an `Order`."""
    named = {"name": commit.weight_set} if commit.weight_set else {}
    return {"version": commit.version, "timeout": seconds * _RANKS_SHARE, **named}
