"""Whether the replica that a reader follows is holding it up."""

from enum import Enum, auto

# A reader behind a replica that is slower than usual tries the other holders after this long, then
# after twice as long, and so on. It leaves a parent that is this many times slower than they.
PROBE_SECONDS = 2.0
PROBE_ADVANTAGE = 4


class Following(Enum):
    PARENT = auto()
    # For one round, it reads a few tiles from the other holders to see how fast they are.
    PROBE = auto()
    NOBODY = auto()


class Pace:
    """`best_rate` is that of the reader's fastest large pull so far, in bytes a second, or 0."""

    def __init__(self, best_rate: float) -> None:
        self._best_rate, self._patience = best_rate, PROBE_SECONDS
        self._state = Following.PARENT
        # When this stretch began, with the bytes of tiles then lacking, and the bytes pulled.
        self._start: tuple[float, int, int] | None = None
        self._parent_rate = 0.0

    def step(self, now: float, lacking: int, pulled: int) -> Following:
        """Call it before each round."""
        began, lacked, had_pulled = self._start = self._start or (now, lacking, pulled)
        elapsed = max(now - began, 1e-6)
        rate = (lacked - lacking) / elapsed
        if self._state is Following.PROBE:
            faster = rate > PROBE_ADVANTAGE * self._parent_rate
            self._state = Following.NOBODY if faster else Following.PARENT
            self._start = now, lacking, pulled
        elif self._state is Following.PARENT and elapsed >= self._patience:
            as_usual = 0 < self._best_rate < PROBE_ADVANTAGE * (pulled - had_pulled) / elapsed
            self._state = Following.PARENT if as_usual else Following.PROBE
            self._parent_rate, self._patience = rate, 2 * self._patience
            self._start = now, lacking, pulled
        return self._state
