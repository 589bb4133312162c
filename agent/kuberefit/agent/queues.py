"""Runs slow work off the agent's loop."""

import threading
from collections import deque
from collections.abc import Callable, Hashable


class WorkQueues:
    """Work under one key runs in order, on a thread that ends when there is none left."""

    def __init__(self) -> None:
        self._idle = threading.Condition()
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}

    def add(self, key: Hashable, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        with self._idle:
            running = key in self._queues
            self._queues.setdefault(key, deque()).append(work)
        if not running:
            threading.Thread(
                target=self._run, args=(key,), name="kuberefit-job", daemon=True
            ).start()

    def wait(self, keys: Callable[[Hashable], bool], timeout: float) -> None:
        """Until the work under those keys is done."""
        with self._idle:
            self._idle.wait_for(lambda: not any(map(keys, self._queues)), timeout)

    def _run(self, key: Hashable) -> None:
        while True:
            with self._idle:
                if not self._queues[key]:
                    del self._queues[key]
                    self._idle.notify_all()
                    return
                work = self._queues[key].popleft()
            work()
