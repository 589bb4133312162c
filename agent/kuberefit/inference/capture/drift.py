"""Notices drift: a change of the model that makes its capture stale.

A missed change would send cached copies to the wrong memory, but a full check takes long on a large
model. So there is also a spot check, which looks at one part and costs the same for any model. Each
spot check takes the next part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from operator import getitem, is_
from typing import TypeVar

import torch
from torch import Tensor, nn

from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.reach import PART_ENTRIES, Change, Watch
from kuberefit.inference.capture.slots import TensorSlot, layout_of
from kuberefit.inference.capture.trace import Memory, bytes_of, is_plain
from kuberefit.tiles.tensors import TensorFingerprint

T = TypeVar("T")

# State that changes this often to no effect on the loader is the forward pass's. Spot checks then
# ignore it, and so does the full check unless the loader can read it.
_MAX_HARMLESS = 3
# How much one spot check covers.
_SPOT_CHECK_TENSORS = 256
_SPOT_CHECK_TABLES = 4


class Drift:
    """Compares a model with its state at a dry run.

    `after` is the Drift whose change led to `run`, in which the loader did the same as before.
    """

    def __init__(self, run: DryRun, after: Drift | None = None) -> None:
        self._watches = [watch for watches in run.watches for watch in watches]
        self._tables = list(run.trace.tables.items())
        self._last: set[Change] = set()
        self._harmless: Counter[Change] = Counter()
        if after is not None:
            self._harmless = after._harmless + Counter(c for c in after._last if not c.rewritten)
        self._frequent = {change for change, n in self._harmless.items() if n >= _MAX_HARMLESS}
        unread = {change for change in self._frequent if not run.consulted.can_read(change)}
        # What the loader changes at each run is its log, and not a cache that it depends on.
        self._notes = run.notes
        for watch in self._watches:
            watch.ignore(unread | (run.notes & after._notes if after else set()))
        written = {key for key, memory in run.trace.model.items() if memory.written}
        slots = [
            (slot, layout) for slot, layout in run.layouts if slot.parameter or layout[0] in written
        ]
        self._places = [_CapturedSlots(part) for part in _in_parts(slots, _SPOT_CHECK_TENSORS)]
        self.tensors = [t for t in run.tensors if t.untyped_storage()._cdata in written]
        self.devices = {tensor.device for tensor in self.tensors}

        self._next_places = cycle(self._places)
        self._next_tables = cycle(_in_parts(self._tables, _SPOT_CHECK_TABLES))
        self._next_watches = [cycle(_turns(watches)) for watches in run.watches]

    def moved(self) -> bool:
        """Whether a tensor that the loader writes has been replaced, moved or reshaped."""
        return any(places.moved() for places in self._places)

    def spot_check_moved(self) -> bool:
        return any(places.moved() for places in islice(self._next_places, 1))

    def changed(self) -> bool:
        """Whether anything else that the loader can consult has changed."""
        self._last = {change for watch in self._watches for change in watch.changes()}
        return bool(self._last) or _differ(self._tables)

    def spot_check_changed(self) -> bool:
        watches = [watch for turns in self._next_watches for watch in islice(turns, 1) if watch]
        changed = any(watch.changes() - self._frequent for watch in watches)
        return changed or _differ(next(self._next_tables, ()))


class _CapturedSlots:
    """Tells whether some of the model's slots still hold the tensors that were captured."""

    def __init__(self, slots: Sequence[tuple[TensorSlot, tuple[object, ...]]]) -> None:
        self._slots = slots
        simple = all(is_plain(slot.tensor) and type(slot.holder) is dict for slot, _ in slots)
        self._tensors = [slot.tensor for slot, _ in slots] if simple else None
        self._holders, self._keys = [s.holder for s, _ in slots], [s.key for s, _ in slots]
        # A captured storage stays alive, so its address is enough to tell it.
        self._fingerprint = TensorFingerprint(zip(*(form[1:] for _, form in slots), strict=False))

    def moved(self) -> bool:
        return not self._untouched() and any(
            not isinstance(now := slot.now(), Tensor) or layout_of(now) != layout
            for slot, layout in self._slots
        )

    def _untouched(self) -> bool:
        if (tensors := self._tensors) is None:
            return False
        try:
            in_their_slots = all(map(is_, map(getitem, self._holders, self._keys), tensors))
            return in_their_slots and self._fingerprint.matches(tensors)
        except KeyError:
            return False


class ModulePaths:
    """Notices a replaced module above a parameter, for a recipe that watches no other state."""

    def __init__(self, model: nn.Module) -> None:
        links = [
            (parent._modules, key, child)
            for parent in model.modules()
            if type(parent._modules) is dict
            for key, child in parent._modules.items()
            if child is not None and next(child.parameters(), None) is not None
        ]
        self._parts = _in_parts(links, _SPOT_CHECK_TENSORS)
        self._next_parts = cycle(self._parts)

    def replaced(self, spot_check: bool) -> bool:
        parts = islice(self._next_parts, 1) if spot_check else self._parts
        return any(holder.get(key) is not child for part in parts for holder, key, child in part)


def _turns(watches: Sequence[Watch]) -> Iterator[Watch | None]:
    """Yield a watch for each spot check. One as large as several parts then skips that many."""
    for watch in watches:
        yield watch
        yield from [None] * ((watch.entries - 1) // PART_ENTRIES)


def _in_parts(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def _differ(tables: Sequence[tuple[Memory, Tensor]]) -> bool:
    return any(
        memory.storage is not None and not torch.equal(bytes_of(memory.storage), values)
        for memory, values in tables
    )
