"""Gives a trainer's ranks their numbers, and a token that the ranks of no other launch have.

A rank of a failed launch can outlive it. Only the token, or a run's name that is new at each
launch, keeps that rank's shards out of the next launch's versions.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from kuberefit import arguments
from kuberefit.v1.rendezvous_pb2 import PublisherState


def place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size, which by default are torch.distributed's."""
    own, size = _in_group() or (0, 1)
    return arguments.ranks(
        own if rank is None else rank, size if world_size is None else world_size
    )


@contextmanager
def joining(identity: PublisherState) -> Iterator[None]:
    """Set the launch, and the run's name if it has none, for a rank that registers in this block.

    Every rank's Nth Publisher of a weight set gets the same token. The first rank proposes it
    through torch.distributed's store, and nobody waits.
    """
    if not _can_agree(identity):
        if identity.world_size > 1 and not identity.run:
            raise ValueError(
                f"These {identity.world_size} ranks are not in one torch.distributed group, so a "
                "rank of an earlier launch could be taken for one of them. Pass a run= that is "
                "alike on all ranks and new at each launch, such as a UUID from their driver."
            )
        yield
        return
    store = dist.distributed_c10d._get_default_store()
    # The store of an elastic agent can outlive the workers that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"kuberefit/{attempt}/{identity.weight_set}/{identity.world_size}"
    counter = f"{prefix}/publishers/{identity.rank}"
    nth = store.add(counter, 1)
    identity.launch = store.compare_set(f"{prefix}/run/{nth}", "", secrets.token_hex(6)).decode()
    identity.run = identity.run or identity.launch
    try:
        yield
    except BaseException:
        store.add(counter, -1)  # The rank's next try must meet the others' first.
        raise


def _in_group() -> tuple[int, int] | None:
    grouped = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if grouped else None


def _can_agree(identity: PublisherState) -> bool:
    if (group := _in_group()) is None:
        return False
    if (identity.rank, identity.world_size) == group:
        return True
    # With another numbering, the others are taken to be in this group, unless they have a name.
    return not identity.run and 1 < identity.world_size <= group[1]
