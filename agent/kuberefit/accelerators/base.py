"""What a refit needs of a device, and the two kinds that need nothing from a vendor's library."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

import torch


class Accelerator:
    """The CPU. Other devices override what they do differently."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copying(self) -> AbstractContextManager[None]:
        """Copies made inside come after the caller's queued work, and are done on leaving."""
        return nullcontext()

    def synchronize(self) -> None:
        """Wait for the work on all of the device's streams."""

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        """Let the device reach this host memory directly. Returns the undo."""
        return lambda: None

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Bytes that a network card can register."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)


class Streamed(Accelerator):
    """A device whose work is queued. This is all of XPU, for which torch cannot pin a mapping."""

    @cached_property
    def _stream(self) -> torch.Stream:
        return torch.Stream(self.device)

    @contextmanager
    def copying(self) -> Iterator[None]:
        self._stream.wait_stream(torch.accelerator.current_stream(self.device))
        try:
            with self._stream:
                yield
        finally:
            # Also after a failure, since the caller may then free or reuse either side.
            self._stream.synchronize()

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)
