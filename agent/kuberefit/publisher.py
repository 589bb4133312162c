"""The trainer's side of a refit."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import torch

from kuberefit import arguments
from kuberefit.client import wait_for
from kuberefit.net.protocol import MAX_RETAIN
from kuberefit.reports import Outcome
from kuberefit.trainer.rank import PublishOptions, TrainerRank, resolve
from kuberefit.trainer.snapshots import Keep
from kuberefit.trainer.sources.source import Source, Weights, WireDtype
from kuberefit.trainer.sources.tracing import Convert
from kuberefit.v1.rendezvous_pb2 import PublisherState, WaitRequest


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
        name: str = "default",
        adapter: str | Mapping[str, Any] | None = None,
        rendezvous: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        dtype: WireDtype = None,
        convert: Convert | None = None,
        snapshot: bool | Literal["device"] = True,
        retain: int = 2,
        delta: bool | None = None,
        transport: str = "auto",
        require_finite: bool = False,
        vocab_size: int | None = None,
    ) -> None:
        options = PublishOptions(
            keep=_keep(snapshot),
            retain=arguments.integer("retain", retain, 1, MAX_RETAIN),
            delta=None if delta is None else arguments.flag("delta", delta),
            require_finite=arguments.flag("require_finite", require_finite),
        )
        if dtype and not (isinstance(dtype, torch.dtype) or callable(dtype)):
            raise TypeError(f"dtype must be a torch dtype or a function, not {dtype!r:.80}.")
        arguments.function("convert", convert)
        tokens = None if vocab_size is None else arguments.integer("vocab_size", vocab_size, 1)
        self._weight_set = arguments.weight_set(name)
        source = Source(
            weights,
            dtype=dtype or None,
            convert=convert or None,
            vocab_size=tokens,
            adapter=adapter,
        )
        rank, world_size, run = resolve(rank, world_size, run)
        identity = PublisherState(rank=rank, world_size=world_size, run=run)
        identity.weight_set, identity.adapter = self._weight_set, adapter is not None
        self._rank = TrainerRank(source, identity, options, rendezvous, transport)

    def publish(self, version: int) -> None:
        """Offer the weights as they are now. Versions must grow.

        The weights may change again when this returns, or with `snapshot=False` when wait() does.
        It waits for other ranks only to gather the factors of a sharded adapter that it merges.
        """
        self._rank.publish(arguments.integer("version", version))

    def wait(
        self,
        version: int,
        timeout: float | None = None,
        *,
        min_replicas: int = 1,
        run: str | None = None,
    ) -> Outcome:
        """Wait until every live replica, and at least `min_replicas`, serves this version or a
        later one. The default run is its own, and the default timeout the RefitJob's, else 300
        seconds."""
        rank, client = self._rank, self._rank.client
        try:
            limit = arguments.seconds(timeout, rank.timeout_seconds)
            request = WaitRequest(
                state="serving", publisher=rank.instance, weight_set=self._weight_set
            )
            return wait_for(client, request, version, limit, min_replicas, run)
        finally:
            rank.take_back_lent()

    def close(self) -> None:
        """A sidecar goes on serving the last snapshots. An embedded agent ends with them."""
        self._rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _keep(snapshot: object) -> Keep:
    if isinstance(snapshot, str) and snapshot == "device":
        return Keep.DEVICE
    try:
        return Keep.HOST if arguments.flag("snapshot", snapshot) else Keep.LENT
    except TypeError:
        raise TypeError(
            f'snapshot must be True or False, or "device", not {snapshot!r:.80}.'
        ) from None
