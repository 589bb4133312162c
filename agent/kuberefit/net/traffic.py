"""Reads from many holders at once, in batches that are handed on as they land."""

from __future__ import annotations

import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kuberefit.errors import TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net.timing import SilenceTimer, Silent
from kuberefit.net.transports.base import Link, Transfer
from kuberefit.tiles.arena import THREADS
from kuberefit.v1.rendezvous_pb2 import Holding

# A batch is checked while the next one travels, and takes about this long. Large batches save
# calls. Small ones are still in cache when they are checked, and reach the next replica sooner.
BATCH_SECONDS = 0.025
MIN_BATCH_BYTES, MAX_BATCH_BYTES = 1 << 20, 8 << 20
# Bytes that come by RDMA or land on a device pass no cache, and can come so fast that the calls
# for each batch would limit them. Such a batch is as much as all holders bring in BULK_SECONDS, or
# less if one batch from each would then take over TURN_SECONDS.
BULK_SECONDS, TURN_SECONDS = 0.004, 0.25
# In bytes a second: what such a link is taken to bring at the least.
MIN_BULK_RATE = 4e9
MAX_BULK_BYTES = 2 << 30
# Enough for RDMA, if the sink has threads of its own. More would only fight over the GIL.
RDMA_THREADS = 2
# For each thread, and at the least for each holder.
IN_FLIGHT = 2
# With no byte from anyone for this long, whoever still owes one is given up.
STALL_SECONDS = 5.0
# How long a thread waits for one of its batches before it looks at the next.
POLL_SECONDS = 0.02


@dataclass(eq=False)
class Reads:
    """What is read from one holder: for each of some tiles, its bytes or its patches."""

    holding: Holding
    link: Link
    # How many of the spans belong to each tile. None if each has one.
    counts: Ints | None
    remote: Ints
    local: Ints
    sizes: Ints
    # Called, on any thread, with each run of tiles that has landed. False ends these reads.
    landed: Callable[[slice], bool]
    # Whether `landed` spreads a large batch over the cores by itself.
    spreads: bool = False
    error: TransferFailed | None = None
    nbytes: int = 0
    in_flight: int = 0
    # Transfers that were given up, and may still be writing.
    given_up: list[Transfer] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._starts = _starts(self.sizes)
        self._first_spans = None if self.counts is None else _starts(self.counts)
        if self._first_spans is not None:
            self._starts = self._starts[self._first_spans]
        self._tiles = len(self._starts) - 1
        # Noted now, since a link that is given up may turn to another transport.
        self.rdma = self.link.rdma
        self._offloaded = self.link.offloaded(int(self.local[0]))
        self._next_tile, self._began = 0, time.monotonic()

    @property
    def queued(self) -> bool:
        return self._next_tile < self._tiles and not self.error

    @property
    def settled(self) -> bool:
        return all(transfer.settled for transfer in self.given_up)

    def skip_rest(self) -> None:
        self._next_tile = self._tiles

    def next_batch(self, bulk_bytes: int) -> slice:
        rate = self.nbytes / (time.monotonic() - self._began)
        nbytes = int(min(max(rate * BATCH_SECONDS, MIN_BATCH_BYTES), MAX_BATCH_BYTES))
        first = self._next_tile
        if self._offloaded:
            # A small remainder would cost as many calls as a whole batch.
            left = self.bytes_of(slice(first, self._tiles))
            nbytes = max(nbytes, left if left < 1.25 * bulk_bytes else bulk_bytes)
        # NumPy's search would let go of the GIL, while the caller holds the traffic's lock.
        past = bisect_right(self._starts, self._starts[first] + nbytes, first) - 1
        self._next_tile = max(past, first + 1)
        return slice(first, self._next_tile)

    def start(self, tiles: slice) -> Transfer:
        first = self._first_spans
        spans = tiles if first is None else slice(first[tiles.start], first[tiles.stop])
        return self.link.read(self.remote[spans], self.local[spans], self.sizes[spans])

    def bytes_of(self, tiles: slice) -> int:
        return int(self._starts[tiles.stop] - self._starts[tiles.start])


def _starts(sizes: Ints) -> Ints:
    """Return where each begins if they lie back to back, and then where the last ends."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=starts[1:])
    return starts


class _Batch(NamedTuple):
    """Tiles that are on their way, with how many bytes of them had come at the last look."""

    reads: Reads
    tiles: slice
    transfer: Transfer
    seen: int = 0


class Traffic:
    """Runs reads to their end. `check` may raise, which stops them once their batches have landed.

    Any thread takes the next batch of any holder, so one holder can keep all of them busy, and one
    that hangs holds up only its own batches. `rate` is in bytes a second: at first that of the
    reader's last traffic, and then its own.
    """

    def __init__(self, reads: Sequence[Reads], check: Callable[[], None], rate: float = 0) -> None:
        self._waiting, self._check, self.rate = deque(reads), check, rate
        nbytes = sum(int(each.sizes.sum()) for each in reads)
        most = RDMA_THREADS if all(each.rdma and each.spreads for each in reads) else THREADS
        self._threads = min(most, nbytes // MIN_BATCH_BYTES + 1)
        self._bulk_seconds = min(BULK_SECONDS, TURN_SECONDS / max(len(reads), 1))
        # Each holder and each thread has enough for one to be checked while others travel.
        batches = (IN_FLIGHT + 1) * max(len(reads), self._threads)
        self._max_bulk_bytes = min(MAX_BULK_BYTES, nbytes // batches)
        self._landed_bytes, self._began = 0, time.monotonic()
        self._per_thread = -(-IN_FLIGHT * max(len(reads), self._threads) // self._threads)
        self._per_holder = -(-IN_FLIGHT * max(len(reads), self._threads) // max(len(reads), 1))
        self._lock = threading.Condition()
        # Of its threads.
        self._begun = self._ended = 0
        self._silence = SilenceTimer()
        self._errors: list[BaseException] = []

    def run(self) -> None:
        # Measured: when the calling thread reads too, NIXL copies for one at a time.
        try:
            for _ in range(self._threads):
                threading.Thread(target=self._work, name="kuberefit-read", daemon=True).start()
            self._await(lambda: self._ended == self._threads)
        except BaseException as interrupt:
            # A thread that has not begun yet will post nothing. Thread.join() would not do here:
            # once it has been interrupted, it returns at once.
            self._errors.insert(0, interrupt)
            self._await(lambda: self._ended == self._begun)
        if self._errors:
            raise self._errors[0]

    def _await(self, condition: Callable[[], bool]) -> None:
        with self._lock:
            self._lock.wait_for(condition)

    def _work(self) -> None:
        with self._lock:
            self._begun += 1
        mine: deque[_Batch] = deque()
        while True:
            try:
                self._post(mine)
                if not mine:
                    break
                if (batch := self._collect(mine.popleft())) is not None:
                    mine.append(batch)
            except BaseException as error:
                self._errors.append(error)
        with self._lock:
            self._ended += 1
            self._lock.notify()

    def _post(self, mine: deque[_Batch]) -> None:
        while len(mine) < self._per_thread and not self._errors:
            self._check()
            if (taken := self._take()) is None:
                return
            reads, tiles = taken
            try:
                mine.append(_Batch(reads, tiles, reads.start(tiles)))
            except TransferFailed as error:
                reads.error = error
                continue
            if mine[-1].transfer.settled:  # It was done in the call, so check it while in cache.
                mine.rotate()
                return

    def _take(self) -> tuple[Reads, slice] | None:
        """Take the next batch of the holder whose turn it is."""
        with self._lock:
            for _ in range(len(self._waiting)):
                reads = self._waiting.popleft()
                if reads.queued:
                    self._waiting.append(reads)
                    if reads.in_flight < self._per_holder:
                        reads.in_flight += 1
                        bulk = int(max(self.rate, MIN_BULK_RATE) * self._bulk_seconds)
                        return reads, reads.next_batch(min(bulk, self._max_bulk_bytes))
        return None

    def _collect(self, batch: _Batch) -> _Batch | None:
        """Hand on a batch that has landed, or return it if it is still on its way."""
        reads, tiles, transfer, seen = batch
        try:
            if not transfer.wait(POLL_SECONDS):
                if transfer.landed_bytes > seen or transfer.connecting:
                    self._silence.renew()
                elif self._silence.waited() > STALL_SECONDS:
                    raise Silent(f"Nothing has arrived for {STALL_SECONDS:g} s.")
                return batch._replace(seen=transfer.landed_bytes)
        except TransferFailed as error:
            reads.error = reads.error or error
            reads.given_up.append(transfer)
            return None
        self._silence.renew()
        go_on = reads.landed(tiles)
        with self._lock:
            reads.in_flight -= 1
            reads.nbytes += (nbytes := reads.bytes_of(tiles))
            self._landed_bytes += nbytes
            self.rate = self._landed_bytes / (time.monotonic() - self._began)
            if not go_on:
                reads.skip_rest()
        return None
