"""Virtual time, and the wires that carry messages through it."""

import heapq
import itertools
from collections import deque


class Clock:
    def __init__(self):
        self.now, self._events, self._order = 1e6, [], itertools.count()

    def after(self, seconds, event):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, event = heapq.heappop(self._events)
            event()
        self.now = end


class Wire:
    """One direction of a connection. It keeps the order of messages, as TCP does."""

    def __init__(self, clock, latency, whole=lambda: True):
        self._clock, self._latency, self._whole = clock, latency, whole
        self._queue, self._last, self._closed = deque(), 0, False

    def send(self, deliver):
        if not self._closed:
            self._last = max(self._last, self._clock.now + self._latency())
            self._queue.append((self._last, deliver))
            self._clock.after(self._last - self._clock.now, self._deliver)

    def close(self):
        """What is on its way is lost."""
        self._closed = True
        self._queue.clear()

    def _deliver(self):
        if self._queue and self._whole():
            self._queue.popleft()[1]()
        elif self._queue:
            self._clock.after(0.5, self._deliver)
