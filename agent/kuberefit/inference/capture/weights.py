"""Hands a loader its tensors, as pairs and by name, and makes each only when it is asked for.

Their buffers are pooled, since touching new pages takes longer than copying into them, and an
install does that in the pause.
"""

import mmap
import weakref
from collections import defaultdict
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    MutableMapping,
    Sequence,
)
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

Load = Callable[[Any], object]


class Weights(MutableMapping[str, Tensor]):
    """A mapping that iterates as pairs if `paired`, so that one object serves most loaders.

    A tensor of `kept` stays the same from one look-up to the next, as it would in a dict.
    """

    def __init__(
        self,
        names: Iterable[str],
        make: Callable[[str], Tensor],
        paired: bool,
        kept: Container[str] = (),
    ) -> None:
        self._tensors: dict[str, Tensor | None] = dict.fromkeys(names)
        self._make = make
        self._paired = paired
        self._kept = kept
        # The names that `next` has yet to give. A generator of pairs would make a reference cycle,
        # and the tensors would then stay until the cycle collector runs.
        self._coming: Iterator[str] | None = None
        # The name last handed out, or None once they all have been.
        self.last: str | None = None

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if tensor is None:
            tensor = self._make(name)
            if name in self._kept:
                self._tensors[name] = tensor
        self.last = name
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self._tensors[name] = tensor

    def __delitem__(self, name: str) -> None:
        del self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Any]:
        return self._stream() if self._paired else iter(self._tensors)

    def __next__(self) -> tuple[str, Tensor]:
        self._coming = self._coming or iter(list(self._tensors))
        self.last = name = next(self._coming, None)
        if name is None:
            raise StopIteration
        return self._pair(name)

    def keys(self) -> Any:
        return self._tensors.keys()

    def values(self) -> Any:
        return (tensor for _, tensor in self._stream())

    def items(self) -> Any:
        return self._stream()

    def copy(self) -> dict[str, Tensor]:
        return dict(self._stream())

    def _stream(self) -> Iterator[tuple[str, Tensor]]:
        for name in list(self._tensors):
            yield self._pair(name)
        self.last = None

    def _pair(self, name: str) -> tuple[str, Tensor]:
        tensor = self._tensors[name]
        self.last = name
        return name, self._make(name) if tensor is None else tensor


class TensorPool:
    """Reuses host buffers. It keeps as many of a kind as were in use at once, up to one a name.

    The memory is pageable: a loader's `non_blocking` copy from pinned memory could still be
    reading a buffer when the next tensor is written into it.
    """

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Buffers] = defaultdict(_Buffers)

    def empty(
        self,
        name: Hashable,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        stride: Sequence[int] | None = None,
        written: Hashable = None,
    ) -> Tensor:
        """Return a tensor with any contents, to change or keep. Its storage cannot be resized.

        `written` stands for the parts that will be written. Only tensors that agree in it share
        buffers, so a page that none of them writes never takes memory.
        """
        form = torch.empty(shape, dtype=dtype, device="meta")
        if stride is not None:
            form = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if not (nbytes := form.untyped_storage().nbytes()):
            return torch.empty_strided(shape, form.stride(), dtype=dtype, device="cpu")
        storage = self._kinds[dtype, form.shape, form.stride(), written].lend(name, nbytes)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, form.stride())


class _Buffers:
    """The buffers of one kind. Each comes back on whichever thread drops its last tensor."""

    def __init__(self) -> None:
        self._names: set[Hashable] = set()
        self._idle: list[mmap.mmap] = []

    def lend(self, name: Hashable, nbytes: int) -> torch.UntypedStorage:
        self._names.add(name)
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = _untouched(nbytes)
        # The storage holds this array for as long as any tensor, view or array refers to it.
        array = np.frombuffer(buffer, np.uint8)
        # By a weak reference, so that a tensor which outlives the pool holds only its own buffer.
        weakref.finalize(array, _Buffers._take_back, weakref.ref(self), buffer)
        return torch.from_numpy(array).untyped_storage()

    @staticmethod
    def _take_back(owner: "weakref.ref[_Buffers]", buffer: mmap.mmap) -> None:
        if (buffers := owner()) is not None and len(buffers._idle) < len(buffers._names):
            buffers._idle.append(buffer)


def _untouched(nbytes: int) -> mmap.mmap:
    buffer = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel that has no huge pages refuses this.
        buffer.madvise(mmap.MADV_NOHUGEPAGE)  # Else one written row could take 2 MiB.
    return buffer
