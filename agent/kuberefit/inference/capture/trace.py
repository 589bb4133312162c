"""Traces: the record of what a loader did with placeholders, and of the memory that it used.

A memory is a published tensor, a lazy copy of some, a storage of the model, or scratch. An area is
a strided view of one, and a step reads and writes areas. Where the loader asks for a value that is
not there, the trace notes a doubt: real values might have led to other steps.
"""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kuberefit.inference.capture.tables import Offsets, pieces
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.views import MAX_PIECES, View, footprint, in_bytes, meetings, place

# Integer tensors up to this size are taken to be tables that steer the loader, like expert maps.
TABLE_BYTES = 1 << 20
# Fills bytes whose values must not matter, so that a write or a read of them shows.
MARK = 0x3D
# A loader that asks for more values than this is taken to be looping on a guess.
MAX_GUESSES = 100_000
_thread = threading.local()
_installs: list[None] = []


class MemoryKind(enum.Enum):
    SOURCE = enum.auto()  # a published tensor
    COPY = enum.auto()  # sources rearranged or cast, by clone, to, cat, reshape or a table
    MODEL = enum.auto()  # a storage of the live model
    SCRATCH = enum.auto()  # anything computed


@dataclass(eq=False, slots=True)
class Memory:
    kind: MemoryKind
    dtype: torch.dtype
    # A source or a copy is dense in this shape.
    shape: tuple[int, ...] = ()
    # The sources that a source or a copy is made of.
    sources: tuple[str, ...] = ()
    # What a copy holds in each of its boxes.
    parts: tuple[tuple[Box, Area], ...] = ()
    # For a copy by tables, which has one part: the part's index for each index of each dimension.
    tables: tuple[Ints | None, ...] = ()
    # What scratch holds that is a real tensor of the loader's own, as `constant_of` gives it.
    constant: Tensor | None = None
    storage: torch.UntypedStorage | None = None
    # The areas of the model that scratch was computed from.
    upstream: frozenset[Area] = frozenset()
    # What the operator that made it read.
    operands: tuple[Area, ...] = ()
    written: bool = False


class Area(NamedTuple):
    memory: Memory
    view: View
    dtype: torch.dtype

    @property
    def bytes(self) -> View:
        return in_bytes(self.view, self.dtype.itemsize)

    @property
    def in_memory(self) -> bool:
        """Whether it has elements of the live model, on a device that holds values."""
        storage = self.memory.storage
        return storage is not None and storage.device.type != "meta" and not self.view.empty

    def live(self) -> Tensor:
        """Return the live model's own elements."""
        assert self.memory.storage is not None
        return over(self.memory.storage, self.view, self.dtype)


class Flow(NamedTuple):
    """Elements of a source that land in `target` after a cast to each of `casts` in turn."""

    source: Area
    target: View
    casts: tuple[torch.dtype, ...] = ()
    # If given, `target` is in the dense tensor that these map.
    offsets: Offsets | None = None

    @property
    def name(self) -> str:
        return self.source.memory.sources[0]


def view_of(tensor: Tensor) -> View:
    return View(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def strided(tensor: Tensor, view: View) -> Tensor:
    """Make another view of the tensor's storage."""
    return tensor.as_strided(view.shape, view.strides, view.offset)


def over(storage: torch.UntypedStorage, view: View, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, view.offset, view.shape, view.strides)


def flows(area: Area, target: View) -> list[Flow] | None:
    """Find how `area` comes from sources, paired with `target`. None if it is more than a copy."""
    memory = area.memory
    if memory.written or not memory.sources:
        return None
    if memory.kind is MemoryKind.SOURCE:
        return [Flow(area, target)]
    parents = _parents(area, target)
    if parents is None:
        return None
    found = []
    for parent, part, offsets in parents:
        above = flows(parent, part)
        if above is None:
            return None
        cast = () if parent.dtype == memory.dtype else (memory.dtype,)
        for source, own, casts, inner in above:
            both = offsets.after(inner) if offsets and inner else offsets or inner
            if offsets and both is None:
                return None
            found.append(Flow(source, own, casts + cast, both))
    return found


def sources_under(area: Area) -> list[Area]:
    """Find the areas of sources whose values can show in `area`."""
    if area.view.empty:
        return []
    if area.memory.kind is MemoryKind.SOURCE:
        return [area]
    parents = _parents(area, area.view) if area.memory.parts else []
    whole = area.memory.operands or [parent for _, parent in area.memory.parts]
    above = whole if parents is None else [parent for parent, _, _ in parents]
    return [source for parent in above for source in sources_under(parent)]


def _parents(area: Area, target: View) -> list[tuple[Area, View, Offsets | None]] | None:
    memory = area.memory
    lattices = place(area.view, memory.shape, target) if area.dtype == memory.dtype else None
    if lattices is None:
        return None
    found: list[tuple[Area, View, Offsets | None]] = []
    if memory.tables:
        ((_, parent),) = memory.parts
        for lattice in lattices:
            own = pieces(lattice, memory.tables, parent.view)
            if own is None or len(found) + len(own) > MAX_PIECES:
                return None
            found += [
                (parent._replace(view=view), paired, offsets) for view, paired, offsets in own
            ]
        return found
    for box, parent in memory.parts:
        for part in (part for lattice in lattices for part in lattice.clip(box)):
            view, paired = part.views(parent.view, box.offset)
            found.append((parent._replace(view=view), paired, None))
    return found


def boxes_of(area: Area) -> tuple[tuple[Box, ...], int]:
    """Return boxes of a source that cover `area`, and the distinct bytes that it reads."""
    memory, view, dtype = area
    own, seen = memory.dtype.itemsize, dtype.itemsize
    if seen >= own:
        boxes, count = footprint(view.subdivide(seen // own) if seen > own else view, memory.shape)
        return boxes, count * own
    boxes, count = footprint(view, (*memory.shape, own // seen))
    return tuple(Box(offset[:-1], shape[:-1]) for offset, shape in boxes), count * seen


class Untraceable(Exception):
    """The function needs more than a placeholder can give."""


class Effect(enum.Enum):
    COPY = enum.auto()
    FILL = enum.auto()
    COMPUTE = enum.auto()
    ASK = enum.auto()  # a question whose answer is yes or no


class Call(NamedTuple):
    """An operator and its arguments, with an area or a `constant_of` for each tensor."""

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


class TracedStep(NamedTuple):
    effect: Effect
    reads: tuple[Area, ...]
    writes: tuple[Area, ...]
    # Whether what the writes leave is independent of what was there before.
    replaces: bool = True
    # The number that a fill writes.
    value: complex = 0
    call: Call | None = None
    # The scratch that the call returns.
    results: tuple[Area, ...] = ()


class Trace:
    """Records steps from any thread. `guess` stands for unknown values, and None refuses them.

    With `answers`, a question of yes or no is a step, and no cause for doubt.
    """

    def __init__(
        self, guess: int | None = None, answers: Callable[[Trace, TracedStep], bool] | None = None
    ) -> None:
        self.answers = answers
        # Whether an index by a known table is a lazy copy, and whether there has been one.
        self.follows_tables = self.indexed = False
        # The code that the loader has run, with its globals. None while that is not recorded.
        self.executed: dict[CodeType, dict[str, Any]] | None = None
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
        # Whether a step was taken on a thread of the loader's, which a failed trial would end.
        self.threaded = False
        self._scratch: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory]
        self._scratch = weakref.WeakKeyDictionary()
        # In a dry run on real sources, the name of each, and those that have been used.
        self.real: weakref.WeakKeyDictionary[torch.UntypedStorage, str]
        self.real = weakref.WeakKeyDictionary()
        self.touched: set[str] = set()

    def own(self, tensor: Tensor) -> Area:
        """Return the area of a tensor of the live model."""
        storage = tensor.untyped_storage()
        memory = self.model.get(storage._cdata)
        if memory is None:
            memory = self.model[storage._cdata] = Memory(
                MemoryKind.MODEL, tensor.dtype, storage=storage
            )
        return Area(memory, view_of(tensor), tensor.dtype)

    def source(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Area:
        """Return the area of a whole published tensor, which is the same each time."""
        if (area := self.sources.get(name)) is None:
            memory = Memory(MemoryKind.SOURCE, dtype, shape, (name,))
            area = self.sources[name] = Area(memory, View.dense(shape), dtype)
        return area

    def on_loaders_thread(self) -> bool:
        """Whether an exception here would end a thread of the loader's, unlike a pool's."""
        if threading.get_ident() == self.home:
            return False
        return current() is not self or "run" in vars(threading.current_thread())

    def find(self, tensor: Tensor) -> Area | None:
        """Return the area of a real tensor that is the model's, or was given unknown values."""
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

    def record(self, step: TracedStep) -> None:
        self.threaded |= self.on_loaders_thread()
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
        for result in step.results:
            result.memory.upstream = upstream
        self.steps.append(step)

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
        """Note a doubt, and guess a value that the loader asks for and that is not there."""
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
    """Return the trace that guards this thread."""
    trace: Trace | None = getattr(_thread, "trace", None)
    return None if trace is None or trace.finished else trace


def set_current(trace: Trace | None) -> None:
    _thread.trace = trace


def is_straggler() -> bool:
    """Whether this thread was started by a loader whose trace has ended, as when it failed."""
    return getattr(_thread, "trace", None) is not None and current() is None and not _installs


@contextmanager
def installing() -> Iterator[None]:
    """Let the threads that the loader kept from its capture write, while the real loader runs."""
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
    """Return the tensor, or those inside it if it wraps others as a DTensor does."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for own in inner if isinstance(own, Tensor) for part in plain_parts(own)]
    return [tensor]


def is_table(dtype: torch.dtype, nbytes: int) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex) and nbytes <= TABLE_BYTES


def constant_of(tensor: Tensor) -> Tensor:
    """Return a dense copy of a real tensor on the CPU, or a meta tensor in place of a large one."""
    if is_plain(tensor) and not tensor.is_meta and tensor.nbytes <= TABLE_BYTES:
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _near(first: Area, second: Area) -> bool:
    if first.memory is not second.memory or first.view.empty:
        return False
    return any(meetings([first.bytes, second.bytes]))


@cache
def lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source in (target, torch.bool):
        return True
    if target == torch.bool or source.is_complex or "float4" in f"{source}{target}":
        return False
    if not (target.is_floating_point or target.is_complex):
        if source.is_floating_point:
            return False
        have, room = torch.iinfo(source), torch.iinfo(target)
        return room.min <= have.min and have.max <= room.max
    to = torch.finfo(target)
    if not source.is_floating_point:
        return torch.iinfo(source).max <= 2 / to.eps
    of = torch.finfo(source)
    return to.eps <= of.eps and of.max <= to.max and to.tiny * to.eps <= of.tiny * of.eps


def collapses(source: torch.dtype, casts: Sequence[torch.dtype], target: torch.dtype) -> bool:
    """Whether one cast from `source` to `target` gives what `casts` and then `target` give."""
    steps = list(casts)
    while steps and steps[-1] == target:
        steps.pop()
    # A float that is out of an integer's range, or an integer made a float, casts by its type.
    floats = source.is_floating_point and target.is_floating_point
    return not steps or (floats and all(lossless(source, step) for step in steps))


class TracedTensor(Tensor):
    """A tensor that stands for an area of a trace's memory. `Placeholder` is the one subclass."""

    # Slots, because loaders copy one parameter's `__dict__` to another.
    __slots__ = ("_area", "_device", "_trace")
    _area: Area
    _trace: Trace
    _device: torch.device

    def _sibling(self, area: Area, device: torch.device) -> Tensor:
        """Make a placeholder for another area of the same trace."""
        raise NotImplementedError

    @staticmethod
    def _for_model(trace: Trace, live: Tensor) -> Tensor:
        """Make a placeholder, in `trace`, for a tensor of the live model."""
        raise NotImplementedError
