"""Host tensors for a real loader, whose memory serves again once the loader has let go of it.

Touching new pages takes longer than copying into them, and an install does that in the pause.
"""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor


class TensorPool:
    """It keeps as many buffers of each kind as were in use at once, and at most one for each name.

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
        """A tensor with any contents, to change or to keep. Its storage cannot be resized.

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
    """Those of one kind. A buffer comes back on whichever thread drops its last tensor."""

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
