"""Which rank of which run a Publisher is."""

import os
import secrets

import torch.distributed as dist

from kuberefit.wire import arguments


def resolve(rank: int | None, world_size: int | None, run: str | None) -> tuple[int, int, str]:
    """Fill in the defaults. The run is "" where the ranks have no way to agree on a name."""
    grouped = dist.is_available() and dist.is_initialized()
    default = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
    rank, world_size = arguments.ranks(
        default[0] if rank is None else rank, default[1] if world_size is None else world_size
    )
    if run is None:
        # A Publisher with another numbering may have peers that this store does not reach.
        run = _agree(rank) if grouped and (rank, world_size) == default else ""
    return rank, world_size, arguments.text("run", run)


def _agree(rank: int) -> str:
    """One name for every rank's Nth Publisher: the first to ask proposes it, and nobody waits."""
    store = dist.distributed_c10d._get_default_store()
    # The store of an elastic agent can outlive the workers that it restarts.
    attempt = f"kuberefit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    nth = store.add(f"{attempt}/publishers/{rank}", 1)
    return store.compare_set(f"{attempt}/run/{nth}", "", secrets.token_hex(6)).decode()
