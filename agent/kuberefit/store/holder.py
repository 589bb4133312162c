"""What a store does for one weight set, be it writing or following: it loads and serves."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Protocol

from kuberefit.errors import RefitError
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import MAX_STORED_REVISIONS, loaded_tiles, some
from kuberefit.net.timing import Backoff
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.store.copies import Copy, Update
from kuberefit.store.history import History
from kuberefit.store.membership import Membership
from kuberefit.store.objects import Damaged
from kuberefit.store.reading import CopyDamaged, fill
from kuberefit.store.record import Record
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.v1.rendezvous_pb2 import StoreState, StoreView

# A failure of a disk or a bucket may have cost a whole model's I/O.
STORE_BACKOFF = Backoff(0.1, 10.0)
# A copy's patches are written this long after a version, when the replicas are through with it.
QUIET_SECONDS = 1.0


class RestOfStore(Protocol):
    """The rest of the store, as the holder of one set sees it."""

    mover: Mover
    client: RendezvousClient
    membership: Membership


class Retries:
    """Counts failures in a row, and says when to try again."""

    def __init__(self) -> None:
        self.count, self.at = 0, -math.inf

    def fail(self, backoff: Backoff) -> None:
        self.count += 1
        self.at = time.monotonic() + backoff.delay(self.count)


class Holder:
    """Serves a set's revisions to the job. Only the store's thread calls it."""

    def __init__(self, name: str, history: History, store: RestOfStore) -> None:
        self.name, self.history, self._store = name, history, store
        self.view = StoreView()
        self.copy: Copy | None = None
        # The download that has failed, and can go on where it stopped.
        self._unfinished: tuple[Record, Update] | None = None
        self._loads = Retries()
        # Why the last task on the files has failed, if no damaged file explains it.
        self.trouble = ""
        self._changed_at = -math.inf

    @property
    def idle(self) -> bool:
        raise NotImplementedError

    @property
    def gone(self) -> bool:
        """Whether its set has been removed, and nothing is left to do about that."""
        return False

    def attend(self, now: float) -> None:
        raise NotImplementedError

    def audit(self) -> None:
        """Look what others have done to the files, and at a part of its own copy."""
        raise NotImplementedError

    def report(self) -> None:
        """Serve what is loaded, and tell the rendezvous how things stand."""
        copies = [each for each in self._copies if each and each.record]
        self._store.mover.expose(loaded_tiles(self.name), [each.tiles for each in copies])
        listed = self._listed()
        # While it cannot know what to drop, it may have more than it may list.
        del listed[1:-MAX_STORED_REVISIONS]
        state = StoreState(
            stored=[record.commit for record in listed],
            loaded=[each.record.commit for each in copies if each.record],
        )
        if self.history.kept:
            state.last_revisions[self.name] = max(self.history.kept.values())
        self._add_to(state)
        membership = self._store.membership
        membership.tell(self.name, state, self.history.folder, describe_damage(self.history))
        membership.note_outage(self.history.folder, self.trouble)

    def close(self) -> None:
        self._store.mover.expose(loaded_tiles(self.name), [])
        self._store.membership.forget(self.name, self.history.folder)

    @property
    def _copies(self) -> list[Copy | None]:
        return [self.copy]

    def _listed(self) -> list[Record]:
        return self.history.sound

    def _add_to(self, state: StoreState) -> None:
        pass

    @property
    def _policy(self) -> Policy:
        return self._store.membership.policy or Policy()

    @property
    def _is_behind(self) -> bool:
        return self.copy is not None and bool(self.copy.tiles.behind.any())

    def _catch_up(self, now: float) -> None:
        if self.copy and now > self._changed_at + QUIET_SECONDS:
            self.copy.tiles.catch_up()

    def _load(self, record: Record, base: Copy | None) -> Copy:
        """Return a copy of that revision, which is `base` itself if it has the same cut.

        Where a file turns out damaged it takes another route. Until it returns, `base` stays whole.
        """
        history = self.history
        self._store.mover.serve(self._policy.transport or "auto")
        unfinished, self._unfinished = self._unfinished, None
        if unfinished and base is None:
            base = unfinished[1].copy
        if unfinished and unfinished[0] is record and unfinished[1].copy.cut is record.cut:
            update = unfinished[1]
        else:
            copy = base.recut(record.cut) if base else Copy(history.storage, record.cut)
            update = Update(copy, record.read_digests())
        while True:
            try:
                with history.objects.reading():
                    fill(update, history, record)
                break
            except CopyDamaged:
                update = Update(update.copy, update.digests)
            except RefitError as error:
                if not (isinstance(error, Damaged) and history.condemn(error)):
                    self._unfinished = record, update
                    raise
                history.audit()
        update.copy.advance(update, record)
        self._changed_at = time.monotonic()
        return update.copy

    def _try(self, task: Callable[[], None], retries: Retries) -> bool:
        """Run a task on the files. Note why it has failed, unless a damaged file will say that."""
        try:
            task()
        except RefitError as error:
            retries.fail(STORE_BACKOFF)
            told = isinstance(error, Damaged) and self.history.lost
            self.trouble = "" if told else str(error)
            return False
        retries.count, self.trouble = 0, ""
        return True


def describe_damage(history: History) -> str:
    if not (lost := history.lost):
        return ""
    return f"{lost[min(lost)]} Revision {some(history.kept[n] for n in lost)} will not be served."
