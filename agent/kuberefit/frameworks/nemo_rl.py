"""NeMo-RL's `refit_transport`. It is written against NeMo-RL's source, and has not run in it."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import torch.distributed as dist

from kuberefit.frameworks.sync import Pairs, together
from kuberefit.frameworks.workers import Batch, Note, SyncWorker, for_engines, own_device

# NeMo-RL sizes its buckets by a GPU's memory, but these batches wait in the host's.
MAX_BATCH_BYTES = 1 << 30


class Transport:
    """Publishes from NeMo-RL's policy workers, and hands whole tensors to its rollout workers.

    Args:
        bucket_size: The bytes in a batch of tensors, up to MAX_BATCH_BYTES.
        release_after_refit: NeMo-RL passes it, and it is ignored.
        options: Arguments of `Publisher`, and `timeout`, the seconds that a pull may take.
    """

    cleanup_after_load = True
    shard_expert_weights = False

    def __init__(self, bucket_size: int, release_after_refit: bool = False, **options: Any) -> None:
        # Rollout workers keep no version, so a patch would be of no use to them.
        options = {"delta": False} | options
        self._worker = SyncWorker(min(bucket_size, MAX_BATCH_BYTES), **options)
        self._place: dict[str, int] = {}
        self._proposal = self._worker.note

    def prepare(self) -> Note:
        """Propose a rendezvous. A worker does not know its side yet, so every rank 0 proposes.

        NeMo-RL's driver hands each note to every worker, so its address can only read.
        """
        first = not dist.is_initialized() or dist.get_rank() == 0
        self._proposal = self._worker.propose(_node_address) if first else self._worker.note
        return for_engines(self._proposal)

    def init_policy_process_group(
        self, *, worker_rank: int, train_world_size: int, metadata: Sequence[Note], **_: object
    ) -> None:
        """Take the address to publish from the first policy worker, through their own group."""
        self._place = {"rank": worker_rank, "world_size": train_world_size}
        note = metadata[0]
        if note["rendezvous"]:
            proposals = together(lambda: self._proposal if worker_rank == 0 else None)
            note = next(filter(None, proposals), note)
        self._worker.adopt(note)

    def init_rollout_process_group(self, *, metadata: Sequence[Note], **_: object) -> None:
        self._worker.adopt(metadata[0])

    def get_target_weight_layout(self) -> None:
        """Return no layout, since every engine rank takes every tensor."""

    async def send_weights(self, weights: Pairs) -> None:
        await self._worker.publish(weights, **self._place)

    def receive_weight_batches(self) -> AsyncIterator[Batch]:
        return self._worker.batches(own_device())

    def finalize(self) -> None:
        """Keep the connections, since NeMo-RL may call this after each refit."""


def _node_address() -> str:
    import ray

    return str(ray.util.get_node_ip_address()).strip("[]")
