"""Registers one rank of an engine for each weight set that the job gives it."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kuberefit.errors import RefitError
from kuberefit.inference.rank import EngineRank
from kuberefit.net.protocol import DEFAULT_SET

log = logging.getLogger(__name__)

Follow = Callable[[Sequence[str]], None]

_RETRY_SECONDS = 1.0


class SetRanks:
    """Keeps an EngineRank for each weight set that the engine takes. Any thread may call it.

    `make` builds a set's rank, which calls the given function with the names of the job's sets.
    """

    def __init__(self, make: Callable[[str, Follow], EngineRank]) -> None:
        self._make = make
        self._wanted: Sequence[str] = ()
        self._changed, self._closed = threading.Event(), threading.Event()
        # Held while a rank is made or closed. Readers need none, since `ranks` is only replaced.
        self._changing = threading.RLock()
        # The set that is being updated.
        self._in_use = DEFAULT_SET
        self.ranks = {DEFAULT_SET: make(DEFAULT_SET, self._follow)}
        threading.Thread(target=self._register, name="kuberefit-sets", daemon=True).start()

    @contextmanager
    def using(self, weight_set: str) -> Iterator[EngineRank]:
        """Give a set's rank. It is made here if an update comes before the rendezvous's news."""
        self._in_use = weight_set
        try:
            yield self._rank(weight_set)
        finally:
            self._in_use = DEFAULT_SET
            if weight_set != DEFAULT_SET and weight_set not in self._wanted:
                self._changed.set()

    def drop(self, weight_set: str) -> None:
        """Close a set's rank. It gets a new one if the job has such a set, now or later."""
        with self._changing:
            if rank := self.ranks.get(weight_set):
                self.ranks = {name: each for name, each in self.ranks.items() if each is not rank}
                rank.say_goodbye()
                rank.close()
        self._changed.set()

    def close(self) -> None:
        self._closed.set()
        self._changed.set()
        with self._changing:
            for rank in self.ranks.values():
                rank.close()

    def _rank(self, weight_set: str) -> EngineRank:
        if rank := self.ranks.get(weight_set):
            return rank
        with self._changing:
            if self._closed.is_set():
                raise RefitError("The engine is not connected to a kuberefit agent.")
            if weight_set not in self.ranks:
                self.ranks = self.ranks | {weight_set: self._make(weight_set, self._follow)}
            return self.ranks[weight_set]

    def _follow(self, names: Sequence[str]) -> None:
        if names != self._wanted:
            self._wanted = list(names)
            self._changed.set()

    def _register(self) -> None:
        while self._changed.wait() and not self._closed.is_set():
            self._changed.clear()
            self._drop_strays()
            for name in self._wanted:
                try:
                    if name not in self.ranks and name in self._wanted:
                        self._rank(name)
                except Exception as error:  # If this thread ended, later sets would never come.
                    if not self._closed.wait(_RETRY_SECONDS):
                        log.warning("Cannot register for the weight set %s: %s", name, error)
                    self._changed.set()

    def _drop_strays(self) -> None:
        """Close the ranks that were made for a mistyped name, or for a set as it was removed."""
        for name in self.ranks.keys() - {DEFAULT_SET, *self._wanted}:
            with self._changing:
                rank = self.ranks.get(name)
                if rank and rank.unused and name != self._in_use:
                    self.drop(name)
