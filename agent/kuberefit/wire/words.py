"""Wording that the rendezvous, the agents and the commands share."""

from collections.abc import Iterable
from itertools import islice

from kuberefit.v1.fleet_pb2 import Fleet, Refit, ReplicaState

SHOWN = 5


def state_name(state: int) -> str:
    return ReplicaState.Name(state).removeprefix("REPLICA_STATE_").lower()


def some(items: Iterable[object]) -> str:
    first = [str(item) for item in islice(items, SHOWN + 1)]
    return ", ".join(first[:SHOWN]) + (" and more" if len(first) > SHOWN else "")


def install_path(refits: Iterable[Refit]) -> tuple[str, str]:
    """How these installs wrote their tiles, "patch", "whole" or "mixed", and why not as patches."""
    refits = list(refits)
    worst = max(refits, key=lambda refit: refit.rewritten_bytes, default=Refit())
    if not worst.rewritten_bytes:
        return "patch" if any(refit.patched_bytes for refit in refits) else "", ""
    return "mixed" if any(r.patched_bytes for r in refits) else "whole", worst.rewrite_reason


def store_problem(fleet: Fleet) -> str:
    return next(filter(None, (each.failure.message or each.damage for each in fleet.stores)), "")
