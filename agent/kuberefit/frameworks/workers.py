"""For a framework whose driver collects a note from each worker, and hands them all the notes.

One trainer rank's note tells the others where to meet, and which version the next sync is.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypedDict, TypeVar

import torch
from torch import nn

from kuberefit.errors import RefitError, Unreachable
from kuberefit.frameworks.gathered import Pairs, SplitPublisher
from kuberefit.frameworks.tensors import Batch, TensorStream
from kuberefit.publisher import Publisher
from kuberefit.rank.connection import locate
from kuberefit.rendezvous.server import Rendezvous

T = TypeVar("T")


class Note(TypedDict):
    # None where each worker has a sidecar, or has been told of a rendezvous.
    rendezvous: str | None
    run: str
    # Of the last sync. Steps can repeat or be missing, so syncs are counted instead.
    version: int


class SyncWorker:
    """One worker's part in each sync, as a trainer rank or as a taker of whole tensors.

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
        self._batch_bytes, self.timeout, self._options = batch_bytes, timeout, options
        self.note = Note(rendezvous=rendezvous, run=secrets.token_hex(6), version=0)
        self._hosted: Rendezvous | None = None
        self._publisher: Publisher | SplitPublisher | None = None
        self._stream: TensorStream | None = None

    def propose(self, host: Callable[[], str]) -> Note:
        """With no other rendezvous to go to, it starts one at the address that `host` gives."""
        try:
            locate(self.note["rendezvous"])
        except Unreachable:
            self._hosted = Rendezvous(host=host())
            self.note["rendezvous"] = self._hosted.address
        return self.note

    def adopt(self, note: Note) -> None:
        if note["run"] != self.note["run"]:
            self.close()
        self.note = Note(rendezvous=note["rendezvous"], run=note["run"], version=note["version"])

    async def publish(self, weights: nn.Module | Pairs, **options: Any) -> None:
        """A model's own shards, or else this rank's part of tensors that every rank is given."""
        self.note["version"] += 1
        meeting = {"rendezvous": self.note["rendezvous"], "run": self.note["run"]}
        options |= self._options | meeting

        def work() -> None:
            if isinstance(weights, nn.Module):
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
        parts = self._publisher, self._stream, self._hosted
        self._publisher = self._stream = self._hosted = None
        for part in filter(None, parts):
            part.close()


def _moved(batch: Batch, device: torch.device) -> Batch:
    return [(name, tensor.to(device)) for name, tensor in batch]


def own_device() -> torch.device:
    """The calling thread's."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return torch.device("cpu")
    return torch.device(kind.type, torch.accelerator.current_device_index())


async def on_own_device(work: Callable[[], T]) -> T:
    """Off the event loop. A new thread would start on device 0, and with gradients on."""
    device = own_device()

    def run() -> T:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        with torch.no_grad():
            return work()

    return await asyncio.to_thread(run)
