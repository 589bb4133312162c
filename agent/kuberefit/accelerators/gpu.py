"""What a refit needs of a GPU, as far as torch alone gives it. This is all of XPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kuberefit.errors import RefitError


class NoRoom(RefitError):
    """A device cannot spare the memory for a buffer."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        super().__init__(
            f"{device} cannot spare {nbytes:,} bytes for a refit. Leave that much of it free, or "
            "keep snapshots and staging in host memory."
        )


class Gpu:
    """One device. Any thread may use it."""

    # Whether transports can read and write its memory.
    reachable = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._torch: Any = torch.get_device_module(device)
        self._idle_streams: list[Any] = []

    @contextmanager
    def visiting(self) -> Iterator[None]:
        """Makes it this thread's device. A new thread would otherwise start one on device 0."""
        with self._torch.device(self.device):
            yield

    @contextmanager
    def working(self) -> Iterator[None]:
        """Work inside goes to a stream that no other thread has, and is done on leaving.

        It does not wait for what the caller has queued before: catch_up() does.
        """
        # Unlike no_grad, this may also write to parameters that an engine made in inference mode.
        with self.visiting(), torch.inference_mode():
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = self._new_stream()
            try:
                with self._torch.stream(stream):
                    yield
            finally:
                # Also after a failure, since the caller may then free or reuse the memory.
                stream.synchronize()
                self._idle_streams.append(stream)

    def catch_up(self) -> None:
        """Wait for the work on this thread's current stream."""
        with self.visiting():
            self._torch.current_stream(self.device).synchronize()

    def synchronize(self) -> None:
        """Wait for the work on all of the device's streams."""
        with self.visiting():
            self._torch.synchronize(self.device)

    def launch(self, kernel: Any, programs: int, *tensors: torch.Tensor, **constants: Any) -> None:
        """Queue a Triton kernel. Call it inside working()."""
        kernel[(programs,)](*tensors, **constants)

    def pin(self, address: int, nbytes: int) -> Callable[[], None] | None:
        """Let every GPU reach this host memory directly. Returns the undo, if it was pinned."""
        return None

    def allocate(self, nbytes: int) -> torch.Tensor:
        """A uint8 buffer, which is freed with its last view."""
        try:
            with self.working():
                return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError as error:
            raise NoRoom(self.device, nbytes) from error

    def can_register(self, address: int) -> bool:
        """Whether a transport can take the allocation that has this address."""
        return False

    def _new_stream(self) -> Any:
        return self._torch.Stream(self.device)
