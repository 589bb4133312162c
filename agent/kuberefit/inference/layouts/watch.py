"""Sees what a post-load step does that no probe of its results can show.

The step may read another module's weights or another rank's, or keep a copy of its own where an
install cannot find it. Kernels that are launched past torch's dispatcher are not seen.
"""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kuberefit.inference.capture.trace import is_plain


class Collective(Exception):
    """Stops a step before it waits for other ranks, which may not be at the same probe."""


class StepWatch(TorchDispatchMode):
    """Notes the storages that operators read and write, and follows those of the parameters."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[int] = set()
        self.written: set[int] = set()
        # The storages with values that come of the parameters.
        self._derived: dict[int, StorageWeakRef] = {}
        # Whether an extension has made something of them that is no tensor, such as a handle.
        self._handed_over = False

    def follow(self, tensors: Iterable[object]) -> None:
        for storage in _storages(tensors):
            self._derived[storage._cdata] = StorageWeakRef(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if "c10d" in func.namespace or "all_reduce" in name or "all_gather" in name:
            raise Collective(name)
        result = func(*args, **(kwargs or {}))
        if func.is_view or name.endswith("_like") or name.startswith("new_"):
            return result
        names = (argument.name for argument in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        changed = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        outputs = [given.pop(key, None) for key in changed]
        read = {storage._cdata for storage in _storages(given.values())}
        self.read |= read
        self.written |= {storage._cdata for storage in _storages(outputs)}
        if not read.isdisjoint(self._derived):
            self.follow([result, outputs])
            opaque = any(not isinstance(leaf, Tensor | None) for leaf in tree_leaves(result))
            self._handed_over |= opaque and func.namespace != "aten"
        return result

    def keeps_more_than(self, found: Iterable[Tensor]) -> bool:
        """Whether values that come of the parameters live on outside those tensors."""
        known = {storage._cdata for storage in _storages(found)}
        others = [storage for key, storage in self._derived.items() if key not in known]
        if not all(storage.expired() for storage in others):
            gc.collect()
        return self._handed_over or not all(storage.expired() for storage in others)


def _storages(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    for leaf in tree_leaves(list(values)):
        if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.numel():
            yield leaf.untyped_storage()
