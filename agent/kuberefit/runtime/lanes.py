"""Reads from many holders at once, in batches that are handed on as they land."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kuberefit.errors import TransferFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.base import Link, Transfer
from kuberefit.v1.rendezvous_pb2 import Holding

# A batch is digested while the next one travels. It takes about this long: large batches save
# calls, and on a slow link small ones show sooner that the holder is alive.
BATCH_SECONDS = 0.1
MIN_BATCH_BYTES, MAX_BATCH_BYTES = 4 << 20, 16 << 20
IN_FLIGHT = 2
MAX_THREADS = min(8, len(os.sched_getaffinity(0)))
# With no batch from anyone for this long, whoever still owes one is given up.
STALL_SECONDS = 5.0


@dataclass(eq=False)
class Lane:
    """What is read from one holder. `rows` are the caller's numbers for the spans."""

    holding: Holding
    link: Link
    rows: Ints
    remote: Ints
    local: Ints
    sizes: Ints
    error: TransferFailed | None = None
    nbytes: int = 0
    # The first span that has not been posted.
    cursor: int = 0
    # After a failure, these may still be writing.
    posted: deque[tuple[slice, Transfer]] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self._starts, self._began = np.cumsum(self.sizes) - self.sizes, time.monotonic()

    @property
    def queued(self) -> bool:
        return self.cursor < len(self.sizes)

    def skip_rest(self) -> None:
        self.cursor = len(self.sizes)

    def next_batch(self) -> slice:
        rate = self.nbytes / (time.monotonic() - self._began)
        nbytes = int(min(max(rate * BATCH_SECONDS, MIN_BATCH_BYTES), MAX_BATCH_BYTES))
        first = self.cursor
        self.cursor = int(self._starts.searchsorted(self._starts[first] + nbytes))
        return slice(first, self.cursor)


class Traffic:
    """Runs lanes to their end. `check` may raise, which stops them once their reads have landed."""

    def __init__(self, landed: Callable[[Lane, slice], None], check: Callable[[], None]) -> None:
        self._landed, self._check = landed, check
        self._progress = time.monotonic()
        self._errors: list[BaseException] = []

    def run(self, lanes: Sequence[Lane]) -> None:
        count = min(len(lanes), MAX_THREADS)
        # Measured: when the calling thread drives lanes too, NIXL copies for one at a time.
        threads = [
            threading.Thread(target=self._drive, args=(lanes[n::count],), daemon=True)
            for n in range(count)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _drive(self, lanes: Sequence[Lane]) -> None:
        while lanes := [
            a for a in lanes if not a.error and (a.posted or (a.queued and not self._errors))
        ]:
            for step in (self._post, self._collect):
                for lane in lanes:
                    try:
                        if not lane.error:
                            step(lane)
                    except TransferFailed as error:
                        lane.error = error
                    except BaseException as error:
                        self._errors.append(error)

    def _post(self, lane: Lane) -> None:
        while lane.queued and len(lane.posted) < IN_FLIGHT and not self._errors:
            self._check()
            batch = lane.next_batch()
            transfer = lane.link.read(lane.remote[batch], lane.local[batch], lane.sizes[batch])
            lane.posted.append((batch, transfer))
            self._progress = time.monotonic()
            if transfer.settled:  # It was done in the call, so there is nothing to overlap.
                return

    def _collect(self, lane: Lane) -> None:
        if not lane.posted:
            return
        batch, transfer = lane.posted[0]
        while not transfer.wait(max(self._progress + STALL_SECONDS - time.monotonic(), 0)):
            if time.monotonic() >= self._progress + STALL_SECONDS:
                raise TransferFailed(f"Nothing has arrived for {STALL_SECONDS:g} s.")
        lane.posted.popleft()
        lane.nbytes += int(lane.sizes[batch].sum())
        self._landed(lane, batch)
        self._progress = time.monotonic()
