"""What a way to move weights looks like to the benchmark."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    """One refit, in seconds from the moment at which the trainer's new weights exist."""

    seconds: float = 0.0
    # How long the trainer could not train, and the engine could not serve.
    trainer_wait: float = 0.0
    pause: float = 0.0
    wire_bytes: int = 0
    transport: str = ""
    stages: dict[str, float] = field(default_factory=dict)


class Side:
    """A method's part in one rank."""

    def __init__(self, rank: Any) -> None:
        """The rank is the trainer's or the engine's."""

    def card(self) -> Any:
        """What the ranks of the other side need to know of this one."""

    def meet(self, cards: list[Any]) -> None:
        """Both sides do this at the same time."""

    def refit(self, version: int, start: float) -> Sample:
        """`start` is a moment from now on the monotonic clock, which all processes share."""
        return Sample()

    def close(self) -> None:
        """Release what it holds."""


@dataclass(frozen=True)
class Sides:
    """How to make each side: a subclass of Side, and its arguments after the rank."""

    trainer: tuple[Any, ...]
    engine: tuple[Any, ...]


@dataclass(frozen=True)
class Method:
    """A way to move weights: its name, and the code for each side."""

    name: str
    sides: tuple[type[Side], type[Side]] = (Side, Side)
    # A floor moves as many bytes as a refit, but does not put them in their places.
    floor: bool = False
    # It counts on finding the engine's model as it left it, so it cannot share one.
    own_model: bool = False

    def warm_ups(self, sparse: bool) -> int:
        """The refits that it takes to reach its steady speed."""
        return 1

    @contextmanager
    def open(self) -> Iterator[Sides]:
        """Whatever the two sides share, such as a folder or a rendezvous."""
        yield Sides((self.sides[0],), (self.sides[1],))


def sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.monotonic(), 0))


def since(moment: float) -> float:
    return time.monotonic() - moment
