"""The record of what a function did with placeholders."""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.capture.tracing.memory import Area, Memory, MemoryKind, view_of
from kuberefit.capture.tracing.overlap import meetings

# Integer tensors up to this size are taken to be tables that steer the loader, like expert maps.
TABLE_BYTES = 1 << 20
MARK = 0x3D

_thread = threading.local()
_installs: list[None] = []

# A loader that asks for more values than this is taken to be looping on a guess.
MAX_GUESSES = 100_000


class Untraceable(Exception):
    """The function needs more than a placeholder can give."""


class Effect(enum.Enum):
    COPY = enum.auto()
    ZERO = enum.auto()
    COMPUTE = enum.auto()


class TracedStep(NamedTuple):
    effect: Effect
    reads: tuple[Area, ...]
    writes: tuple[Area, ...]
    # Whether what the writes leave is independent of what was there before.
    replaces: bool = True


class Trace:
    """Any thread may add to it. `guess` answers for unknown values; with None, asking raises."""

    def __init__(self, guess: int | None = None) -> None:
        self.steps: list[TracedStep] = []
        self.guess = guess
        # Why the steps may not be those that real values lead to.
        self.doubt: str | None = None
        self.guesses = 0
        # Whether a placeholder has stood in for a Python number.
        self.numbers = False
        self.finished = False
        # The model's storages by their identity, which meta storages have too.
        self.model: dict[int, Memory] = {}
        # The model's tables that were looked up, with the bytes that they held.
        self.tables: dict[Memory, Tensor] = {}
        # Bytes handed out in place of the model's, by address or as an array.
        self.lent: dict[Memory, Tensor] = {}
        self.kept: list[Tensor] = []
        self.sources: dict[str, Area] = {}
        # The source and the target of a copy whose shapes did not match.
        self.misfit: tuple[Area, Area] | None = None
        # Sources that were joined, and so must all be real or all be placeholders.
        self.joined: list[tuple[str, ...]] = []
        self.made: list[weakref.ref[Tensor]] = []
        # By id, what no placeholder can stand for: live modules, and tensors that are not plain.
        self.untouchable: set[int] = set()
        self.home = threading.get_ident()
        self._scratch: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory]
        self._scratch = weakref.WeakKeyDictionary()
        # In a rehearsal, the name of each real source, and those that have been used.
        self.real: weakref.WeakKeyDictionary[torch.UntypedStorage, str]
        self.real = weakref.WeakKeyDictionary()
        self.touched: set[str] = set()

    def own(self, tensor: Tensor) -> Area:
        """The area of a tensor of the live model."""
        storage = tensor.untyped_storage()
        memory = self.model.get(storage._cdata)
        if memory is None:
            memory = self.model[storage._cdata] = Memory(
                MemoryKind.MODEL, tensor.dtype, storage=storage
            )
        return Area(memory, view_of(tensor), tensor.dtype)

    def find(self, tensor: Tensor) -> Area | None:
        """The area of a real tensor that is the model's, or has been given unknown values."""
        if not is_plain(tensor):
            return None
        storage = tensor.untyped_storage()
        if self.real and storage in self.real:
            self.touched.add(self.real[storage])
        memory = self.model.get(storage._cdata) or self._scratch.get(storage)
        return None if memory is None else Area(memory, view_of(tensor), tensor.dtype)

    def adopt(self, tensor: Tensor) -> Area:
        """Stop trusting the values of a real tensor, since a write to it is only recorded."""
        if current() is not self:
            self.doubt = self.doubt or "fills a tensor of its own on another thread"
        self._scratch[tensor.untyped_storage()] = memory = Memory(MemoryKind.SCRATCH, tensor.dtype)
        return Area(memory, view_of(tensor), tensor.dtype)

    def record(self, step: TracedStep) -> frozenset[Area]:
        """Add a step. Returns the areas of the model that its results come from."""
        upstream: frozenset[Area] = frozenset()
        for read in step.reads:
            if read.memory.kind is MemoryKind.MODEL and not read.view.empty:
                upstream |= {read}
            elif read.memory.upstream:
                upstream |= read.memory.upstream
        for write in step.writes:
            memory = write.memory
            memory.written = True
            if memory in self.tables:
                self.doubt = self.doubt or "looks up a table that it also changes"
            if upstream and memory.kind is not MemoryKind.MODEL:
                memory.upstream |= upstream
            elif upstream and any(_near(write, earlier) for earlier in upstream):
                step = step._replace(replaces=False)
        self.steps.append(step)
        return upstream

    def known(self, area: Area) -> bool:
        """Whether the values can be read: those of a table that the loader leaves alone."""
        memory = area.memory
        if memory.storage is None or memory.written or memory.storage.device.type == "meta":
            return False
        if memory not in self.tables:
            if not is_table(memory.dtype, memory.storage.nbytes()):
                return False
            self.tables[memory] = bytes_of(memory.storage).clone()
        return True

    def lend(self, memory: Memory, values: Tensor | None) -> None:
        """Make bytes to hand out for the model's: `values`, or else a mark that shows writes."""
        assert memory.storage is not None
        own = bytes_of(memory.storage)
        self.lent[memory] = torch.full_like(own, MARK) if values is None else values.clone()

    def unknown(self, what: str) -> int:
        """A value to go on with, where the function asks for one that is not there."""
        self.doubt = self.doubt or what
        self.guesses += 1
        # An exception could strand whoever waits for a worker, and guesses could loop for ever.
        at_home = threading.get_ident() == self.home
        if (self.guess is None and at_home) or self.guesses > MAX_GUESSES:
            raise Untraceable(what)
        return self.guess or 0

    def refuse(self, what: str) -> Untraceable:
        self.doubt = self.doubt or what
        return Untraceable(what)


def current() -> Trace | None:
    """The trace that guards this thread."""
    trace: Trace | None = getattr(_thread, "trace", None)
    return None if trace is None or trace.finished else trace


def set_current(trace: Trace | None) -> None:
    _thread.trace = trace


def is_straggler() -> bool:
    """Whether this thread was started by a loader whose trace has ended, as when it failed."""
    return getattr(_thread, "trace", None) is not None and current() is None and not _installs


@contextmanager
def installing() -> Iterator[None]:
    """While the real loader runs, the workers that it kept from its capture are its own again."""
    _installs.append(None)
    try:
        yield
    finally:
        _installs.pop()


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is a strided view of a storage of its own."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
    )


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor, or those inside it if it wraps others as a DTensor does."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for own in inner if isinstance(own, Tensor) for part in plain_parts(own)]
    return [tensor]


def is_table(dtype: torch.dtype, nbytes: int) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex) and nbytes <= TABLE_BYTES


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _near(first: Area, second: Area) -> bool:
    if first.memory is not second.memory or first.view.empty:
        return False
    return any(meetings([first.bytes, second.bytes]))
