"""Notices when a model is no longer the one that was captured."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from kuberefit.capture.isolation.dryrun import DryRun
from kuberefit.capture.isolation.slots import layout_of
from kuberefit.capture.isolation.watch import Change
from kuberefit.capture.tracing.trace import bytes_of

# State that changes this often to no effect on the loader is the forward pass's, and is let be.
_STRIKES = 3


class Drift:
    """`after` is the drift that led to `run`, in which the loader did the same as before."""

    def __init__(self, run: DryRun, after: Drift | None = None) -> None:
        self._watches = run.consulted
        self._tables = run.trace.tables
        self._last: set[Change] = set()
        self._strikes: Counter[Change] = Counter()
        if after is not None:
            self._strikes = after._strikes + Counter(c for c in after._last if not c.rewritten)
        for watch in self._watches:
            watch.ignore(change for change, n in self._strikes.items() if n >= _STRIKES)
        written = {key for key, memory in run.trace.model.items() if memory.written}
        self._slots = [
            (slot, layout) for slot, layout in run.layouts if slot.parameter or layout[0] in written
        ]
        self.tensors = [t for t in run.tensors if t.untyped_storage()._cdata in written]
        self.devices = {tensor.device for tensor in self.tensors}

    def moved(self) -> bool:
        """Whether a tensor that the loader writes has been replaced, moved or reshaped."""
        return any(
            not isinstance(now := slot.now(), Tensor) or layout_of(now) != layout
            for slot, layout in self._slots
        )

    def changed(self) -> bool:
        """Whether anything else that the loader can consult has changed."""
        self._last = {change for watch in self._watches for change in watch.changes()}
        return bool(self._last) or any(
            memory.storage is not None and not torch.equal(bytes_of(memory.storage), values)
            for memory, values in self._tables.items()
        )
