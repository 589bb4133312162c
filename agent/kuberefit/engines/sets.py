"""A plugin's ranks: one for the default weight set, and one for each companion that turns up."""

import logging
import threading
from collections.abc import Callable, Sequence

from kuberefit.errors import RefitError
from kuberefit.rank.engine import EngineRank
from kuberefit.wire.protocol import DEFAULT_SET

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0

Follow = Callable[[Sequence[str]], None]


class SetRanks:
    """Any thread may call it. `make` gives a set's rank, which calls the function with the sets."""

    def __init__(self, make: Callable[[str, Follow], EngineRank]) -> None:
        self._make = make
        self._wanted: Sequence[str] = ()
        self._news, self._closed = threading.Event(), threading.Event()
        # Held while a rank is made or closed. Readers need none, since `ranks` is only replaced.
        self._changing = threading.Lock()
        self.ranks = {DEFAULT_SET: make(DEFAULT_SET, self._follow)}
        threading.Thread(target=self._register, name="kuberefit-sets", daemon=True).start()

    def rank(self, weight_set: str) -> EngineRank:
        """An update can name a set before the rendezvous has told of it."""
        if weight_set not in self.ranks:
            with self._changing:
                if self._closed.is_set():
                    raise RefitError("The engine is not connected to a kuberefit agent.")
                if weight_set not in self.ranks:
                    self.ranks = self.ranks | {weight_set: self._make(weight_set, self._follow)}
        return self.ranks[weight_set]

    def drop_if_unwanted(self, weight_set: str) -> None:
        """After an update, whose name may have been mistyped."""
        with self._changing:
            rank = self.ranks.get(weight_set)
            if rank and weight_set not in (DEFAULT_SET, *self._wanted) and rank.holds is None:
                self.ranks = {name: each for name, each in self.ranks.items() if each is not rank}
                rank.close()
                self._news.set()  # In case it has just become wanted.

    def close(self) -> None:
        self._closed.set()
        self._news.set()
        with self._changing:
            for rank in self.ranks.values():
                rank.close()

    def _follow(self, names: Sequence[str]) -> None:
        if names != self._wanted:
            self._wanted = list(names)
            self._news.set()

    def _register(self) -> None:
        while self._news.wait() and not self._closed.is_set():
            self._news.clear()
            for name in self._wanted:
                try:
                    self.rank(name)
                except Exception as error:  # If this thread ended, later sets would never come.
                    if not self._closed.wait(RETRY_SECONDS):
                        log.warning("Cannot register for the weight set %s: %s", name, error)
                    self._news.set()
