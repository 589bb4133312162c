"""What update() and wait() return."""

from __future__ import annotations

from dataclasses import dataclass

from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.wire.words import install_path


@dataclass(frozen=True)
class Report:
    """How one install went."""

    version: int
    run: str
    revision: int
    transport: str
    # The distinct source bytes that the loader reads.
    needed_bytes: int
    # What the agent pulled, once for all of this replica's ranks that it serves.
    wire_bytes: int
    # The sum of the stages. The time that a staged version waited for update() is not in it.
    seconds: float
    pause_seconds: float
    stages: dict[str, float]
    # How the parameters were written: "patch", "whole" or "mixed", and why not all as patches.
    install_path: str = ""
    install_reason: str = ""

    @classmethod
    def _of(cls, refit: Refit) -> Report:
        path, reason = install_path([refit])
        return cls(
            version=refit.commit.version,
            run=refit.commit.run,
            revision=refit.commit.revision,
            transport=refit.transport,
            needed_bytes=refit.needed_bytes,
            wire_bytes=refit.wire_bytes,
            seconds=refit.seconds,
            pause_seconds=refit.pause_seconds,
            stages=dict(sorted(refit.stages.items())),
            install_path=path,
            install_reason=reason,
        )


@dataclass(frozen=True)
class Outcome:
    """How a wait ended. The version is the one waited for, or a later one if that was skipped."""

    version: int
    run: str
    revision: int
    # The replicas that serve it or a later version.
    serving: tuple[str, ...]
    # The replicas that have died or fallen silent since the version before it was committed.
    dropped: tuple[str, ...]
