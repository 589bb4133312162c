"""Keeps the answers to waits and watches, and works out again only those of sets that changed."""

import asyncio
from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

from kuberefit.net.protocol import DEFAULT_SET, copy
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.v1.fleet_pb2 import Fleet
from kuberefit.v1.rendezvous_pb2 import WaitRequest, WaitResponse, WatchResponse

# A long wait is a series of calls. Its version counts as awaited from each one to the next.
MAX_CALL_SECONDS, NEXT_CALL_SECONDS = 60.0, 2.0


class PendingWait:
    """Holds the answer to a Wait. `over` is set while waiting longer would not change it."""

    def __init__(self, evaluate: Callable[[], WaitResponse], kept_in: object) -> None:
        self._evaluate, self.over = evaluate, asyncio.Event()
        self._kept_in = kept_in  # This keeps its table alive, which `Waits` holds weakly.
        self.reconsider()

    def reconsider(self) -> None:
        self.answer = self._evaluate()
        if self.answer.reached or self.answer.failure.reason:
            self.over.set()
        else:
            self.over.clear()


_OfOneSet = WeakValueDictionary[tuple[object, ...], PendingWait]


class Waits:
    """Lets callers that wait for the same thing share one evaluation of it.

    A wait lives as long as a caller holds it, and a set's table as long as one of its waits does.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._sets: WeakValueDictionary[str, _OfOneSet] = WeakValueDictionary()

    def ask(self, request: WaitRequest) -> PendingWait:
        look_up, name = self._directory.look_up, request.weight_set
        # A publisher's run never changes. The newest run, or the last of a name, may.
        is_own = request.publisher and not request.run
        own = observe.run_meant(look_up(name), request) if is_own else ""

        def evaluate() -> WaitResponse:
            weights = look_up(name)
            return observe.progress(weights, request, own or observe.run_meant(weights, request))

        if request.state != "committed" and not request.traces:
            weights = look_up(name)
            at = own or observe.run_meant(weights, request), request.version
            weights.note_wait(
                at, min(request.timeout_seconds, MAX_CALL_SECONDS) + NEXT_CALL_SECONDS
            )
        about = request.run, "" if request.run else own or request.publisher
        wants = request.reports, request.traces
        key = *about, request.version, request.state, request.min_replicas, *wants
        table = self._sets.setdefault(name, WeakValueDictionary())
        return table.get(key) or table.setdefault(key, PendingWait(evaluate, table))

    def reconsider(self, names: Iterable[str]) -> None:
        for pending in self._of(names):
            pending.reconsider()

    def interrupt(self) -> None:
        for pending in self._of(list(self._sets)):
            pending.over.set()

    def _of(self, names: Iterable[str]) -> list[PendingWait]:
        tables = filter(None, map(self._sets.get, names))
        return [pending for table in tables for pending in table.values()]


class Watch:
    """Gives the whole fleet first. With `partial`, it then gives only the sets that changed."""

    def __init__(self, directory: Directory, partial: bool) -> None:
        self._directory, self._partial = directory, partial
        # The sets that may have changed since the last response.
        self.touched = set(directory.sets)
        # What the caller knows, by weight set.
        self._told: dict[str, Fleet] = {}

    def take(self) -> WatchResponse | None:
        """Return the next response, if there is news."""
        first, touched, self.touched = not self._told, self.touched - {DEFAULT_SET}, set()
        fleet = observe.fleet(self._directory, touched)
        sets = {name: copy(each) for name, each in fleet.weight_sets.items()}
        fleet.ClearField("weight_sets")
        sets[DEFAULT_SET] = copy(fleet)
        changed = {name: each for name, each in sets.items() if each != self._told.get(name)}
        gone = sorted(name for name in touched - sets.keys() if self._told.pop(name, None))
        if not (changed or gone):
            return None
        self._told |= changed
        response = WatchResponse(fleet=fleet, partial=self._partial and not first, gone_sets=gone)
        for name, each in (changed if response.partial else self._told).items():
            if name != DEFAULT_SET:
                response.fleet.weight_sets[name].CopyFrom(each)
        return response
