"""The usual ways to refit, and the floors that no way can beat.

Each allocates and connects before the clock starts, and none verifies what it moves.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed
from safetensors import safe_open
from safetensors.torch import save_file

from kuberefit.cli.bench.pool import TIMEOUT_SECONDS
from kuberefit.cli.bench.ranks import Boxes, Rank, ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.rounds import Method, Sample, Side, Sides, since, sleep_until
from kuberefit.net.transports.selector import TransportSelector
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Endpoint

# torch's stubs leave out the constructors of its groups.
dist: Any = torch.distributed


@dataclass(frozen=True)
class WithFolder(Method):
    """A method whose sides share a folder on a memory file system."""

    @contextmanager
    def open(self) -> Iterator[Sides]:
        with tempfile.TemporaryDirectory(prefix="kuberefit-bench-", dir="/dev/shm") as folder:
            yield Sides((self.sides[0], Path(folder)), (self.sides[1], Path(folder)))


class _InGroup(Side):
    """A member of a gloo group of the trainer's ranks followed by the engine's."""

    def __init__(self, rank: ShardedTrainer | ShardedEngine, folder: Path) -> None:
        self.own, self.folder = rank, folder

    def contact(self) -> Boxes:
        return self.own.boxes()

    def connect(self, contacts: list[Boxes]) -> None:
        self.others = contacts
        self.place = self.own.rank + (len(contacts) if isinstance(self.own, ShardedEngine) else 0)
        self.everyone = self.join("everyone", self.place, self.own.size + len(contacts))

    def join(self, name: str, rank: int, size: int) -> Any:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=TIMEOUT_SECONDS)
        store = dist.FileStore(str(self.folder / name))
        return dist.ProcessGroupGloo(store, rank, size, options)

    def full_tensors(self) -> dict[str, torch.Tensor]:
        """Make views of two buffers in turn, so one tensor can travel while another is used."""
        shapes = {name: torch.Size(w.shape) for name, w in self.own.workload.weights.items()}
        buffers = torch.zeros(2, max(map(torch.Size.numel, shapes.values())), dtype=torch.bfloat16)
        return {
            name: buffers[number % 2, : shape.numel()].view(shape)
            for number, (name, shape) in enumerate(shapes.items())
        }


def _busy(start: float, wire_bytes: int = 0, transport: str = "") -> Sample:
    """Make the sample of an engine rank that could not serve from the start until now."""
    return Sample(since(start), 0, since(start), wire_bytes, transport)


class _BroadcastTrainer(_InGroup):
    """A trainer rank that helps to gather each full tensor, which rank 0 then broadcasts."""

    def connect(self, contacts: list[Boxes]) -> None:
        self._trainers = self.join("trainers", self.own.rank, self.own.size)
        self._engines = self.join("engines", 0, 1 + len(contacts)) if self.own.rank == 0 else None
        self._full = self.full_tensors()

    def refit(self, version: int, start: float) -> Sample:
        sleep_until(start)
        sending = None
        for name, full in self._full.items():
            self._trainers._allgather_base(full, self.own.held[name].tensor).wait()
            if sending:
                sending.wait()
            sending = self._engines.broadcast([full]) if self._engines else None
        if sending:
            sending.wait()
        return Sample(trainer_wait=since(start))


class _BroadcastEngine(_InGroup):
    """An engine rank that loads each full tensor as the broadcast brings it."""

    own: ShardedEngine

    def connect(self, contacts: list[Boxes]) -> None:
        self._engines = self.join("engines", 1 + self.own.rank, 1 + self.own.size)
        self._full = self.full_tensors()

    def refit(self, version: int, start: float) -> Sample:
        model: Any = self.own.model
        model.load_weights(self._arrivals())
        return _busy(start, self.own.workload.nbytes, "gloo")

    def _arrivals(self) -> Iterator[tuple[str, torch.Tensor]]:
        arrived: list[tuple[str, torch.Tensor]] = []
        for name, full in self._full.items():
            work = self._engines.broadcast([full])
            yield from arrived
            work.wait()
            arrived = [(name, full)]
        yield from arrived


class _FileTrainer(_InGroup):
    """A trainer rank that saves its shards to a safetensors file."""

    def refit(self, version: int, start: float) -> Sample:
        path = self.folder / f"{self.own.rank}.safetensors"
        path.unlink(missing_ok=True)
        sleep_until(start)
        save_file({name: tensor for name, (_, tensor) in self.own.held.items()}, path)
        waited = since(start)
        self.everyone.barrier().wait()
        return Sample(trainer_wait=waited)


class _FileEngine(_InGroup):
    """An engine rank that copies its slices out of the trainer's safetensors files."""

    def refit(self, version: int, start: float) -> Sample:
        self.everyone.barrier().wait()
        saved, nbytes = since(start), 0
        for rank, boxes in enumerate(self.others):
            with safe_open(self.folder / f"{rank}.safetensors", "pt") as file:
                for name, box, part in self.own.common(boxes):
                    part.copy_(file.get_slice(name)[box.within(boxes[name])])
                    nbytes += part.nbytes
        return replace(_busy(start, nbytes, "files"), pause=since(start) - saved)


def _flat_parts(rank: Rank, others: list[Boxes]) -> list[list[torch.Tensor]]:
    """For each rank of the other side, as many bytes of each weight as the two have in common.

    Each part is contiguous, as if the two sides' layouts were the kindest possible.
    """
    used = dict.fromkeys(rank.held, 0)
    parts: list[list[torch.Tensor]] = [[] for _ in others]
    for mine, theirs in zip(parts, others, strict=True):
        for name, box, _ in rank.common(theirs):
            flat = rank.held[name].tensor.view(-1)
            first = used[name] % len(flat)
            mine.append(flat[first : first + box.volume])
            used[name] += box.volume
    return parts


class _BareGloo(_InGroup):
    """A rank that sends or receives a refit's worth of bytes by gloo, and nothing else."""

    def connect(self, contacts: list[Boxes]) -> None:
        super().connect(contacts)
        self._parts = _flat_parts(self.own, contacts)

    def refit(self, version: int, start: float) -> Sample:
        sending = isinstance(self.own, ShardedTrainer)
        post, first = (self.everyone.send, self.own.size) if sending else (self.everyone.recv, 0)
        sleep_until(start)
        works = [
            post([part], peer, tag)
            for peer, parts in enumerate(self._parts, first)
            for tag, part in enumerate(parts)
        ]
        for work in works:
            work.wait()
        if sending:
            return Sample(trainer_wait=since(start))
        return _busy(start, sum(part.nbytes for parts in self._parts for part in parts), "gloo")


class Exposed(Side):
    """A rank whose live tensors are registered with a transport, and no agent."""

    def __init__(self, rank: Rank, name: str, transport: str) -> None:
        self.own, self.transport = rank, transport
        self.selector = TransportSelector(f"{name}-{type(rank).__name__}-{rank.rank}")
        for _, tensor in rank.held.values():
            self.expose(tensor)
        self.selector.serve(transport)
        self.selector.expect_reader(self.selector.domains)

    def expose(self, tensor: torch.Tensor) -> torch.Tensor:
        self.selector.register(Region(tensor.data_ptr(), tensor.nbytes, owner=tensor))
        return tensor

    def contact(self) -> tuple[bytes, Boxes, dict[str, int]]:
        addresses = {name: tensor.data_ptr() for name, (_, tensor) in self.own.held.items()}
        return self.selector.endpoint().SerializeToString(), self.own.boxes(), addresses

    def close(self) -> None:
        self.selector.close()


class BareReader(Exposed):
    """An engine rank that makes one read of each trainer rank, all in flight together."""

    def plan(self, contacts: list[Any]) -> list[list[tuple[int, int, int]]]:
        """List the remote address, local address and size of each span, by trainer rank."""
        spans: list[list[tuple[int, int, int]]] = []
        parts = _flat_parts(self.own, [boxes for _, boxes, _ in contacts])
        for (_, boxes, addresses), mine in zip(contacts, parts, strict=True):
            spans.append([])
            for (name, _, _), part in zip(self.own.common(boxes), mine, strict=True):
                skipped = self.own.rank * part.nbytes % (2 * boxes[name].volume)
                spans[-1].append((addresses[name] + skipped, part.data_ptr(), part.nbytes))
        return spans

    def install(self) -> None:
        """Put what was read in its place. The bare transport has no such step."""

    def connect(self, contacts: list[Any]) -> None:
        self._reads = [
            (
                self.selector.link(Endpoint.FromString(contact[0]), self.transport),
                np.array(spans).T.copy(),
            )
            for contact, spans in zip(contacts, self.plan(contacts), strict=True)
        ]

    def refit(self, version: int, start: float) -> Sample:
        sleep_until(start)
        for transfer in [link.read(*columns) for link, columns in self._reads]:
            if not transfer.wait(TIMEOUT_SECONDS):
                raise TimeoutError("a read has not landed")
        self.install()
        nbytes = sum(int(columns[2].sum()) for _, columns in self._reads)
        return _busy(start, nbytes, self._reads[0][0].name)


@dataclass(frozen=True)
class OverTransport(Method):
    """A method whose sides use one of kuberefit's transports with no agent."""

    transport: str = "auto"

    @contextmanager
    def open(self) -> Iterator[Sides]:
        yield Sides(*((side, self.name, self.transport) for side in self.sides))


class _Copier(Side):
    """A rank that copies its own bytes between two buffers that have been written before."""

    def __init__(self, rank: Rank) -> None:
        self._own = rank
        self._spares = [torch.zeros_like(tensor) for _, tensor in rank.held.values()]

    def refit(self, version: int, start: float) -> Sample:
        sleep_until(start)
        for spare, (_, tensor) in zip(self._spares, self._own.held.values(), strict=True):
            spare.copy_(tensor)
        if isinstance(self._own, ShardedTrainer):
            return Sample(seconds=since(start), trainer_wait=since(start))
        return _busy(start)


BROADCAST = WithFolder("all-gather, broadcast", (_BroadcastTrainer, _BroadcastEngine))
SAFETENSORS = WithFolder("safetensors in memory", (_FileTrainer, _FileEngine))
BARE_GLOO = WithFolder("bare gloo", (_BareGloo, _BareGloo), floor=True)
TRAINER_COPY = Method("plain copy, trainer", (_Copier, Side), floor=True)
ENGINE_COPY = Method("plain copy, engine", (Side, _Copier), floor=True)


def bare(transport: str, name: str = "bare transport") -> Method:
    return OverTransport(name, (Exposed, BareReader), floor=True, transport=transport)
