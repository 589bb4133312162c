"""Opens a store, and holds what its weight sets share: threads, scratch room and progress."""

from __future__ import annotations

import errno
import json
import logging
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import release
from kuberefit.store.files import MARKER, Folder
from kuberefit.store.objects import BadStore, Damaged, Objects
from kuberefit.tiles.arena import THREADS
from kuberefit.tiles.host import HostArena, require_room
from kuberefit.v1.fleet_pb2 import Transfer

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

FORMAT = 2
# A new store keeps its whole copies in stretches of about this size.
STRETCH_BYTES = 32 << 20
# All that is allocated here takes at most so much private memory. The rest lies in temporary files.
PRIVATE_BYTES = 256 << 20
# The share of a disk past which a kubelet evicts the pods of its node.
FULLEST_DISK = 0.85
# Stretches that are worked on at once, and smaller reads that are under way at once.
WORKERS, READS = max(THREADS, 4), 16
_MARKER_BYTES = 4096


def objects_at(url: str) -> Objects:
    if "://" not in url:
        return Folder(url)
    from kuberefit.store.bucket import Bucket

    return Bucket(url)


def _spare_the_disk(nbytes: int) -> None:
    """Refuse a large temporary file that would make a kubelet evict the pods of its node."""
    disk = shutil.disk_usage(tempfile.gettempdir())
    if nbytes > disk.total / 100 and disk.free - nbytes < (1 - FULLEST_DISK) * disk.total:
        raise OSError(errno.ENOSPC, f"Its disk would be over {FULLEST_DISK:.0%} full")


class Storage:
    """A store's files, with the means to work on them. `check` raises when that work is to stop."""

    def __init__(
        self,
        objects: Objects,
        cache: DocumentCache | None = None,
        check: Callable[[], None] = lambda: None,
        on_progress: Callable[[Transfer], None] = lambda transfer: None,
    ) -> None:
        self.objects, self.cache, self.check = objects, cache or DocumentCache(), check
        # 0 until a marker has been read.
        self.format, self.stretch_bytes = 0, STRETCH_BYTES
        self._workers = ThreadPoolExecutor(WORKERS, "kuberefit-store")
        self._readers = ThreadPoolExecutor(READS, "kuberefit-store-read")
        self._on_progress, self._transfer = on_progress, Transfer()
        # Guards the progress, and the count of private memory.
        self._lock, self._private_bytes = threading.RLock(), 0
        self._warned = False

    def close(self) -> None:
        for pool in (self._workers, self._readers):
            pool.shutdown(wait=False, cancel_futures=True)

    def read_marker(self) -> bool:
        """Return whether there is a store. Raise unless this release can read it."""
        if (marker := self.objects.read_tagged(MARKER, _MARKER_BYTES)) is None:
            return False
        try:
            fields = json.loads(marker.data)
            found = fields["format"]
            stretch_bytes = fields["stretch_bytes"] if found == FORMAT else self.stretch_bytes
            if type(stretch_bytes) is not int or stretch_bytes < 1:
                raise ValueError
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Damaged(self.objects, MARKER, f"it should be like {self._marker()}") from None
        if found not in (1, FORMAT):
            raise BadStore(
                f"{self.objects.url} is a store of format {found!r:.20}, and kuberefit {release()} "
                f"reads only formats 1 and {FORMAT}. Use the release that wrote it, or a later one."
            )
        self.format, self.stretch_bytes = found, stretch_bytes
        return True

    def write_marker(self) -> None:
        self.objects.write(MARKER, [f"{self._marker()}\n".encode()])
        self.format = FORMAT

    def _marker(self) -> str:
        return json.dumps({"format": FORMAT, "stretch_bytes": self.stretch_bytes})

    # Threads

    def work(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Run a task on each item, several at once, and yield the results in order."""
        return self._in_order(self._workers, WORKERS + 1, task, items)

    def prefetch(
        self, task: Callable[[T], R], items: Iterable[T], ahead: int = READS
    ) -> Iterator[R]:
        """Do as `work` on the threads for reads, so that a task of `work` may call this."""
        return self._in_order(self._readers, ahead, task, items)

    def _in_order(
        self, pool: ThreadPoolExecutor, ahead: int, task: Callable[[T], R], items: Iterable[T]
    ) -> Iterator[R]:
        running: deque[Future[R]] = deque()
        try:
            for item in items:
                self.check()
                running.append(pool.submit(task, item))
                if len(running) >= ahead:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            # A task writes to memory that its caller may be about to let go of.
            wait([each for each in running if not each.cancel()])

    # Memory

    def allocate(self, nbytes: int) -> HostArena:
        """Make an arena, which is a temporary file unless the model is small."""
        with self._lock:
            private = self._private_bytes + nbytes <= PRIVATE_BYTES and 2 * nbytes <= PRIVATE_BYTES
            if private:
                self._count(nbytes)
                weakref.finalize(arena := HostArena(nbytes), self._count, -nbytes)
                return arena
        try:
            _spare_the_disk(nbytes)
            return HostArena.on_disk(nbytes)
        except OSError as error:
            require_room(nbytes)
            if not self._warned:
                self._warned = True
                log.warning(
                    "The weights lie in memory, since TMPDIR (%s) cannot take %d MiB: %s",
                    *(tempfile.tempdir, nbytes >> 20, error.strerror),
                )
            return HostArena(nbytes)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self._private_bytes += nbytes

    # Progress

    @contextmanager
    def showing(self, activity: str, total_bytes: int) -> Iterator[None]:
        self._transfer = Transfer(activity=activity, total_bytes=total_bytes)
        self.advance(0)
        try:
            yield
        finally:
            self._transfer = Transfer()
            self.advance(0)

    def advance(self, nbytes: int) -> None:
        """Note that so many bytes of the model are done."""
        with self._lock:
            transfer = self._transfer
            transfer.done_bytes = min(transfer.done_bytes + nbytes, transfer.total_bytes)
            self._on_progress(transfer)
