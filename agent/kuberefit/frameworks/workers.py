"""Syncs the workers of a framework whose driver passes a note from each to all the others.

One trainer rank's note tells the others where the rendezvous is, and which version comes next.
"""

import asyncio
import inspect
import secrets
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor, nn

from kuberefit.agent.connection import locate
from kuberefit.errors import RefitError, Unreachable
from kuberefit.frameworks.sync import (
    HoldAwareClient,
    Pairs,
    SplitPublisher,
    begins_a_run,
    close_all,
    outlasting_holds,
)
from kuberefit.inference.capture.recipe import Fetch
from kuberefit.inference.installer import Mode
from kuberefit.inference.rank import EngineRank
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.publisher import Publisher
from kuberefit.rendezvous.server import Rendezvous
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog
from kuberefit.trainer.sources.bridge import BridgedModel

Batch = list[tuple[str, Tensor]]

T = TypeVar("T")


class Note(TypedDict):
    # None where each worker has a sidecar, or has been told of a rendezvous.
    rendezvous: str | None
    run: str
    # One less than the next version.
    version: int


def for_step(note: Note, step: int | None) -> Note:
    """Make the next version that step. One that is not past the last begins a new run."""
    if step is None:
        return note
    run = secrets.token_hex(6) if begins_a_run(step, note["version"]) else note["run"]
    return Note(rendezvous=note["rendezvous"], run=run, version=step - 1)


def for_engines(note: Note) -> Note:
    """Copy a note for the engines' side, with an address that can neither publish nor steer."""
    return _limited(note, Access.READ)


def _limited(note: Note, access: Access) -> Note:
    rendezvous = note["rendezvous"]
    if rendezvous and isinstance(address := locate(rendezvous), Address):
        rendezvous = address.limited_to(access).reveal()
    return Note(rendezvous=rendezvous, run=note["run"], version=note["version"])


class SyncWorker:
    """One worker's part in each sync: it publishes as a trainer rank, or pulls whole tensors.

    `options` are those of `Publisher`.
    """

    def __init__(
        self,
        batch_bytes: int,
        *,
        rendezvous: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        # A mistyped option would otherwise show only at the first publish.
        inspect.signature(Publisher).bind(None, **options)
        self._batch_bytes, self.timeout, self._options = batch_bytes, timeout, options
        self.note = Note(rendezvous=rendezvous, run=secrets.token_hex(6), version=0)
        self._hosted: Rendezvous | None = None
        self._publisher: Publisher | SplitPublisher | None = None
        self._stream: TensorStream | None = None

    def propose(self, host: Callable[[], str]) -> Note:
        """Return a note for the trainer's ranks. With no rendezvous, start one at `host()`."""
        try:
            locate(self.note["rendezvous"])
        except Unreachable:
            self._hosted = Rendezvous(host=host())
            self.note["rendezvous"] = self._hosted.address
        return _limited(self.note, Access.PUBLISH)

    def adopt(self, note: Note) -> None:
        if note["run"] != self.note["run"]:
            stays = for_engines(note)["rendezvous"] == for_engines(self.note)["rendezvous"]
            if stays:
                self._end_run()
            else:
                self.close()
        self.note = Note(rendezvous=note["rendezvous"], run=note["run"], version=note["version"])

    async def publish(self, weights: nn.Module | BridgedModel | Pairs, **options: Any) -> None:
        """Publish a model's own shards, or this rank's part of tensors that all are given."""
        self.note["version"] += 1
        meeting = {"rendezvous": self.note["rendezvous"], "run": self.note["run"]}
        options |= self._options | meeting

        def work() -> None:
            if isinstance(weights, nn.Module | BridgedModel):
                self._publisher = self._publisher or Publisher(weights, **options)
                assert isinstance(self._publisher, Publisher)
                self._publisher.publish(self.note["version"])
            else:
                self._publisher = self._publisher or SplitPublisher(**options)
                if not isinstance(self._publisher, SplitPublisher):
                    raise RefitError("One worker cannot publish both shards and gathered tensors.")
                self._publisher.publish(self.note["version"], weights)

        await on_own_device(work)

    async def batches(self, device: torch.device) -> AsyncIterator[Batch]:
        self.note["version"] += 1
        transport = self._options.get("transport", "auto")
        stream = self._stream = self._stream or await asyncio.to_thread(
            TensorStream, self._batch_bytes, self.note["rendezvous"], transport
        )
        async for batch in stream.batches(self.note["version"], self.note["run"], self.timeout):
            yield await on_own_device(partial(_moved, batch, device))

    def close(self) -> None:
        self._end_run()
        hosted, self._hosted = self._hosted, None
        close_all(hosted)

    def _end_run(self) -> None:
        parts = self._publisher, self._stream
        self._publisher = self._stream = None
        close_all(*parts)


def _moved(batch: Batch, device: torch.device) -> Batch:
    return [(name, tensor.to(device)) for name, tensor in batch]


def own_device() -> torch.device:
    """Return the calling thread's device."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return torch.device("cpu")
    return torch.device(kind.type, torch.accelerator.current_device_index())


async def on_own_device(work: Callable[[], T]) -> T:
    """Run `work` off the event loop, on this thread's device and without gradients."""
    device = own_device()

    def run() -> T:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        with torch.no_grad():
            return work()

    return await asyncio.to_thread(run)


class TensorStream:
    """A receiver with no model and no staging. It pulls one batch while its caller has the last.

    A batch has up to `batch_bytes`, or else one tensor.
    """

    def __init__(self, batch_bytes: int, rendezvous: str | None, transport: str = "auto") -> None:
        self._rendezvous = rendezvous
        self._rank = EngineRank(
            lambda catalog: _EveryTensor(catalog, batch_bytes, _give),
            rendezvous=rendezvous,
            mode=Mode.DIRECT,
            transport=transport,
        )

    async def batches(self, version: int, run: str, timeout: float | None) -> AsyncIterator[Batch]:
        """Yield a version's tensors in host memory, checked, and in their published order."""
        handoff = _Handoff(partial(self._pull, version, run, timeout))
        handoff.start()
        try:
            while batch := await handoff.take():
                yield batch
                del batch
        finally:
            handoff.abandon()

    def close(self) -> None:
        self._rank.close()

    def _pull(self, version: int, run: str, timeout: float | None) -> None:
        with HoldAwareClient(self._rendezvous) as client:
            outlasting_holds(partial(client.wait, version, timeout, state="committed", run=run))
        self._rank.update(version, timeout, run)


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
        """Wait for the next batch. An empty one is the end."""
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
    """Stands for a loader's recipe. It needs every tensor whole, and hands them on in batches."""

    unused: tuple[str, ...] = ()
    unplaced: tuple[str, ...] = ()

    def __init__(self, catalog: Catalog, batch_bytes: int, give: Callable[[Batch], None]) -> None:
        self._catalog, self._batch_bytes, self._give = catalog, batch_bytes, give
        specs = catalog.tensors.items()
        self._sizes = {name: spec.nbytes for name, spec in specs}
        self.needs = {name: [Box.whole(spec.shape)] for name, spec in specs if self._sizes[name]}
        self.needed_bytes = sum(self._sizes.values())

    def stale(self) -> bool:
        return False

    def spot_check_stale(self) -> bool:
        return False

    def prove(self, fetch: Fetch) -> None:
        """Check nothing, since the framework's loader cannot be seen from here."""

    def check(self) -> None:
        pass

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
