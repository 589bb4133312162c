"""Tells each of SGLang's pipeline stages how an install ended on the others.

A stage passes a request on only after it has handled it, so stages cannot meet in a collective.
Each rank leaves its outcome in the process group's store, and reads the rest at a later request.
"""

import json

import torch.distributed as dist

from kuberefit.engines.base import Outcome


class StageOutcomes:
    """Exchanges the outcomes of one install after another. Every rank must post each."""

    def __init__(self) -> None:
        self._store = dist.distributed_c10d._get_default_store()
        self._posted = 0

    def post(self, outcome: Outcome) -> None:
        self._posted += 1
        self._store.set(_key(self._posted, dist.get_rank()), json.dumps(outcome))

    def collect(self) -> list[Outcome]:
        """Wait for all ranks' outcomes of the last install. Call it once before the next post."""
        keys = [_key(self._posted, rank) for rank in range(dist.get_world_size())]
        outcomes = [Outcome(*json.loads(self._store.get(key))) for key in keys]
        # Every rank has posted again, so all have read the outcomes before these.
        self._store.delete_key(_key(self._posted - 1, dist.get_rank()))
        return outcomes


def _key(install: int, rank: int) -> str:
    return f"kuberefit/install-{install}/{rank}"
