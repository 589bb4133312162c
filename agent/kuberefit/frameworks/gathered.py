"""For a framework that hands every trainer rank each tensor whole, one after another."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from kuberefit.publisher import Publisher
from kuberefit.trainer.rank import resolve
from kuberefit.trainer.sources.shard import Shard

Pairs = Iterable[tuple[str, Tensor]]


class SplitPublisher:
    """Each rank keeps an equal part of each tensor, and lets go of the rest before the next comes.

    The options are those of `Publisher`.
    """

    def __init__(self, **options: Any) -> None:
        place = resolve(options.get("rank"), options.get("world_size"), run="")
        self._rank, self._world_size, _ = place
        self._pairs: Pairs = ()
        self.publisher = Publisher(self._parts, **options)

    def publish(self, version: int, pairs: Pairs) -> None:
        self._pairs = pairs
        try:
            self.publisher.publish(version)
        finally:
            self._pairs = ()

    def close(self) -> None:
        self.publisher.close()

    def _parts(self) -> Iterator[tuple[str, Tensor | Shard]]:
        for name, whole in self._pairs:
            yield name, part_of(whole, self._rank, self._world_size)


def part_of(whole: Tensor, index: int, count: int) -> Tensor | Shard:
    """One of `count` equal parts, as a view. A tensor that cannot be cut is given whole."""
    if not whole.ndim or not whole.numel():
        return whole
    # The first dim that has something for every rank, so that parts are long runs of memory.
    dim = max(range(whole.ndim), key=lambda dim: min(whole.shape[dim], count))
    start, stop = (whole.shape[dim] * number // count for number in (index, index + 1))
    offset = [start if each == dim else 0 for each in range(whole.ndim)]
    return Shard(whole.detach().narrow(dim, start, stop - start), offset, whole.shape)
