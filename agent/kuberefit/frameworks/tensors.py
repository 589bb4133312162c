"""For a framework that wants whole tensors back, to load them by itself."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress

import torch
from torch import Tensor

from kuberefit.capture.recipes.recipe import Fetch
from kuberefit.errors import RefitError
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog
from kuberefit.rank.engine import EngineRank
from kuberefit.rank.installer import Mode

Batch = list[tuple[str, Tensor]]


class TensorStream:
    """A receiver with no model and no staging. It pulls one batch while its caller has the last.

    A batch has up to `batch_bytes`, or else one tensor.
    """

    def __init__(self, batch_bytes: int, rendezvous: str | None, transport: str = "auto") -> None:
        self._rank = EngineRank(
            lambda catalog: _EveryTensor(catalog, batch_bytes, _give),
            rendezvous=rendezvous,
            mode=Mode.DIRECT,
            transport=transport,
        )

    async def batches(self, version: int, run: str, timeout: float | None) -> AsyncIterator[Batch]:
        """In host memory, checked, and in the order in which they were published."""
        handoff = _Handoff(lambda: self._rank.update(version, timeout, run))
        handoff.start()
        try:
            while batch := await handoff.take():
                yield batch
                del batch
        finally:
            handoff.abandon()

    def close(self) -> None:
        self._rank.close()


def _give(batch: Batch) -> None:
    handoff = threading.current_thread()
    assert isinstance(handoff, _Handoff)
    handoff.give(batch)


class _Handoff(threading.Thread):
    """Runs `work`, whose batches it passes to a coroutine. It waits until each has been taken."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="kuberefit-stream", daemon=True)
        self._next: Future[Batch] = Future()
        self._taken = threading.Semaphore(0)
        self._abandoned = False
        self._work = work

    async def take(self) -> Batch:
        """Empty at the end."""
        batch = await asyncio.shield(asyncio.wrap_future(self._next))
        self._next = Future()
        self._taken.release()
        return batch

    def abandon(self) -> None:
        self._abandoned = True
        self._taken.release()

    def give(self, batch: Batch) -> None:
        if not self._abandoned:
            self._next.set_result(batch)
            self._taken.acquire()
        if self._abandoned:
            raise RefitError("The framework has stopped taking the tensors.")

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:
            if not self._abandoned:
                self._next.set_exception(error)
        else:
            with suppress(RefitError):
                self.give([])


class _EveryTensor:
    """In place of a loader's recipe: it needs all of everything, and copies nothing by itself."""

    unused: tuple[str, ...] = ()

    def __init__(self, catalog: Catalog, batch_bytes: int, give: Callable[[Batch], None]) -> None:
        self._catalog, self._batch_bytes, self._give = catalog, batch_bytes, give
        specs = catalog.tensors.items()
        self._sizes = {name: spec.nbytes for name, spec in specs}
        self.needs = {name: [Box.whole(spec.shape)] for name, spec in specs if self._sizes[name]}
        self.needed_bytes = sum(self._sizes.values())

    def stale(self) -> bool:
        return False

    def stale_at_a_glance(self) -> bool:
        return False

    def prove(self, fetch: Fetch) -> None:
        """What the framework's loader does with the tensors cannot be seen from here."""

    def copies(self, name: str, box: Box, data: Tensor) -> list[tuple[Tensor, Tensor]]:
        return []

    def install(self, copy: Callable[[], None], fetch: Fetch) -> None:
        names = self._catalog.every_name
        batch: Batch = []
        held = 0
        for name, (dtype, shape) in self._catalog.tensors.items():
            if batch and held + self._sizes[name] > self._batch_bytes:
                self._give(batch)
                batch, held = [], 0
            whole = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            for box in self.needs.get(name, ()):
                fetch(name, box, whole)
            batch += ((each, whole) for each in names[name])
            held += self._sizes[name]
        if batch:
            self._give(batch)
