"""The regions that an agent has registered."""

import itertools
import threading
from collections import Counter

from kuberefit.transport.base import Region
from kuberefit.transport.regions import Registered


class Registry:
    """Counts the uses of each of an agent's regions, and gives it a key.

    Its table is built when it is next wanted, so thousands of registrations stay cheap.
    """

    def __init__(self, agent: str) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._keys: dict[Region, int] = {}
        self._uses: Counter[int] = Counter()
        self._counter = itertools.count(1)
        self._table: Registered | None = None

    def add(self, region: Region, key: int | None = None) -> int | None:
        """The region's key, if it is new."""
        with self._lock:
            key = self._keys.setdefault(region, next(self._counter) if key is None else key)
            self._uses[key] += 1
            self._table = None
            return key if self._uses[key] == 1 else None

    def remove(self, region: Region) -> int | None:
        """The region's key, if that was its last use."""
        with self._lock:
            if (key := self._keys.get(region)) is None:
                return None
            self._uses[key] -= 1
            if self._uses[key]:
                return None
            del self._keys[region], self._uses[key]
            self._table = None
            return key

    def clear(self) -> None:
        with self._lock:
            self._keys, self._uses, self._table = {}, Counter(), None

    def table(self) -> Registered:
        with self._lock:
            if self._table is None:
                regions = {key: region for region, key in self._keys.items()}
                self._table = Registered(self._agent, regions)
            return self._table
