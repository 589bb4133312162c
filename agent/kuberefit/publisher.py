"""The trainer's side of a refit."""

from typing import Self

from kuberefit.client import wait_for
from kuberefit.rank.arguments import seconds, version_number
from kuberefit.rank.trainer import TrainerRank
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.report import Outcome
from kuberefit.trainers.identity import resolve
from kuberefit.trainers.source import Convert, Source, Weights, WireDtype
from kuberefit.v1.rendezvous_pb2 import PublisherState
from kuberefit.wire.protocol import MAX_RETAIN


class Publisher:
    """Publishes one trainer rank's shards. Make one on every rank.

    `weights` is a module, a mapping, or a function that returns a mapping or pairs. Its values are
    tensors, DTensors, a `Shard` or a list of them, and it is read afresh at each publish.
    docs/trainers.md describes the other arguments.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        rendezvous: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        dtype: WireDtype = None,
        convert: Convert | None = None,
        snapshot: bool = True,
        retain: int = 2,
        delta: bool | None = None,
        transport: str = "auto",
    ) -> None:
        if not 1 <= retain <= MAX_RETAIN:
            raise ValueError(f"retain must be from 1 to {MAX_RETAIN}, not {retain}.")
        source = Source(weights, dtype=dtype, convert=convert)
        rank, world_size, run = resolve(rank, world_size, run)
        self._client: RendezvousClient | None = None
        self._rank = TrainerRank(
            source,
            PublisherState(rank=rank, world_size=world_size, run=run),
            rendezvous=rendezvous,
            transport=transport,
            slots=retain if snapshot else 1,
            lend=not snapshot,
            delta=delta,
        )

    def publish(self, version: int) -> None:
        """Offer the weights as they are now. Versions must grow. It never waits for other ranks.

        The weights may change again when this returns, or with `snapshot=False` when wait() does.
        """
        self._rank.publish(version_number(version))

    def wait(self, version: int, timeout: float | None = None, *, min_replicas: int = 1) -> Outcome:
        """Wait until every live replica, and at least `min_replicas`, serves this version or a
        later one. The default timeout is the RefitJob's, else 300 seconds."""
        rank, address = self._rank, self._rank.address
        try:
            self._client = self._client or RendezvousClient(address)
            limit = seconds(timeout, rank.timeout_seconds)
            return wait_for(self._client, version, limit, "serving", min_replicas, rank.instance)
        finally:
            rank.take_back_lent()

    def close(self) -> None:
        """A sidecar goes on serving the last snapshots. An embedded agent ends with them."""
        self._rank.close()
        if self._client:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
