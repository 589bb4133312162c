"""The one file that changes: it names the kept revisions, and the process that may write.

A revision is committed by replacing the head, on the condition that it is still the one that the
writer last saw. Each writer takes a new epoch, which is in the names of all its files. So one that
has been replaced, and does not know it yet, can neither commit nor overwrite anything.

In a folder, a lock keeps a second writer out. In a bucket, the writer rewrites the head every few
seconds, and a newcomer takes over only from one that has stopped doing so. No clocks are compared.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kuberefit.net.protocol import MAX_NAME_LENGTH, MAX_REMOVALS, copy
from kuberefit.store.files import MARKER
from kuberefit.store.objects import BadStore, Conflict, Damaged, Missing, Tagged, sealed
from kuberefit.store.record import (
    EPOCH_SHIFT,
    SETS,
    FileKind,
    Numbered,
    folder_of,
    is_a_sets_folder,
)
from kuberefit.store.storage import FORMAT, Storage
from kuberefit.v1.store_pb2 import KeptRevisions, StoredHead

HEAD = "head"
# Holds the name of the job whose versions these are.
OWNER = "job"
# A writer or a reader shows this often that it is alive, and counts as gone after the second.
BEAT_SECONDS, LEASE_SECONDS = 3.0, 15.0
MAX_HEAD_BYTES = 64 << 20
_ATTEMPTS = 5


class NotTheWriter(BadStore):
    """This process may not write to the store, and trying again does not help."""


def parse_head(storage: Storage, found: Tagged | None) -> StoredHead:
    if found is None:
        raise Missing(storage.objects, HEAD)
    head = storage.objects.unsealed(HEAD, found.data, StoredHead)
    if not all(map(is_a_sets_folder, head.sets)):
        raise Damaged(storage.objects, HEAD, "it names a folder that is no weight set's")
    return head


def head_or_listing(storage: Storage, found: Tagged | None) -> StoredHead:
    """Return the head. Format 1 has none, and one can be lost, so then the records are listed."""
    if storage.format == FORMAT:
        with suppress(Damaged):
            return parse_head(storage, found)
    head, objects = StoredHead(), storage.objects
    for folder in filter(is_a_sets_folder, (f"{SETS}/{n}" for n in objects.folders_in(SETS))):
        files = filter(None, map(Numbered.parse, objects.files_in(folder)))
        if numbers := sorted(each.number for each in files if each.kind is FileKind.RECORD):
            head.sets[folder].numbers.extend(numbers)
            head.epoch = max(head.epoch, numbers[-1] >> EPOCH_SHIFT)
    return head


def read_owner(storage: Storage) -> str:
    """Read the name of the job that the store belongs to, or "" if it has none yet."""
    found = storage.objects.read_tagged(OWNER, 4 * MAX_NAME_LENGTH)
    return found.data.decode("utf-8-sig", "replace").strip() if found else ""


class Writer:
    """Holds the right to write to a store. Any thread may call it."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._objects = storage, storage.objects
        self._name, self._lock = secrets.token_hex(8), threading.Lock()
        self.head, self.owner = StoredHead(), ""
        self._found: Tagged | None = None
        self._written_at = 0.0

    def claim(self, pause: Callable[[float], None] = time.sleep) -> None:
        """Become the writer, and make or migrate the store. `pause` may raise to give up."""
        storage, objects = self._storage, self._objects
        if refusal := objects.probe():
            raise NotTheWriter(refusal)
        storage.read_marker()
        found = objects.read_tagged(HEAD, MAX_HEAD_BYTES)
        head = head_or_listing(storage, found)
        if head.writer not in ("", self._name) and not objects.is_local:
            found = self._outlast(found, pause)
            head = head_or_listing(storage, found)
        # With the time in it, a store that is emptied and begun again repeats no name.
        head.epoch, head.writer = max(head.epoch + 1, int(time.time())), self._name
        with self._lock:
            self._found = found
            try:
                self._swap(head)
            except Conflict:
                raise self.refusal() from None
        if storage.format != FORMAT:
            storage.write_marker()

    def commit(self, weight_set: str, kept: dict[int, int]) -> None:
        """Keep those records of a set, each with its revision. With none, the set is removed."""
        with self._lock:
            head, folder = copy(self.head), folder_of(weight_set)
            head.sets.pop(folder, None)
            head.removed.pop(weight_set, None)
            if kept:
                listed = KeptRevisions(numbers=kept.keys(), revisions=kept.values())
                head.sets[folder].CopyFrom(listed)
            else:
                head.removed[weight_set] = max(head.removed.values(), default=0) + 1
            if len(head.removed) > MAX_REMOVALS:
                del head.removed[min(head.removed, key=head.removed.__getitem__)]
            self._replace(head)

    def beat(self) -> None:
        """Show that the writer is alive if that is due, and mend a head that has been damaged."""
        with self._lock:
            if time.monotonic() < self._written_at + BEAT_SECONDS:
                return
            local = self._objects.is_local
            if not local or self._objects.read_tagged(HEAD, MAX_HEAD_BYTES) != self._found:
                self._replace(copy(self.head))
            self._written_at = time.monotonic()

    def release(self) -> None:
        """Let the next writer begin at once."""
        with self._lock, suppress(BadStore):
            if self.head.writer == self._name:
                head = copy(self.head)
                head.writer = ""
                self._swap(head)

    def adopt(self, job: str) -> None:
        """Give a store that has no owner this job's name."""
        if job and not read_owner(self._storage):
            self._objects.write(OWNER, [f"{job}\n".encode()])
        self.owner = job

    def restore(self) -> None:
        """Make it a store again, if somebody has emptied or removed it."""
        self._objects.keep_locked()
        if self._objects.read_tagged(MARKER, MAX_HEAD_BYTES) is None:
            self._storage.write_marker()
            self.adopt(self.owner)

    def _outlast(self, found: Tagged | None, pause: Callable[[float], None]) -> Tagged | None:
        """Watch another writer's head for a whole lease, unless that writer lets go of it first."""
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            pause(BEAT_SECONDS / 10)
            now = self._objects.read_tagged(HEAD, MAX_HEAD_BYTES, found)
            if now != found:
                if head_or_listing(self._storage, now).writer:
                    raise self.refusal()
                return now
        return found

    def _replace(self, head: StoredHead) -> None:
        if self.head.writer != self._name:
            raise self.refusal()
        for _ in range(_ATTEMPTS):
            with suppress(Conflict):
                return self._swap(head)
            # The head has been damaged, or a write has landed whose answer was lost.
            found = self._objects.read_tagged(HEAD, MAX_HEAD_BYTES)
            with suppress(Damaged):
                theirs = parse_head(self._storage, found)
                if theirs.epoch >= head.epoch and theirs.writer != self._name:
                    self.head.writer = ""
                    raise self.refusal()
            self._found = found
            self.restore()
        raise BadStore(f"{self._objects.where(HEAD)} keeps changing under its writer.")

    def _swap(self, head: StoredHead) -> None:
        head.serial += 1
        data, old = sealed(head), self._found.tag if self._found else None
        self._found = Tagged(data, self._objects.swap(HEAD, data, old))
        self.head, self._written_at = head, time.monotonic()

    def refusal(self) -> NotTheWriter:
        return NotTheWriter(
            f"Another store is running on {self._objects.url}. To take its versions, follow it."
        )
