"""Checks of the public calls' arguments, so that a wrong one is named where it is passed."""

import math
import operator
from numbers import Real
from typing import Any

from kuberefit.net.protocol import (
    DEFAULT_NAME,
    DEFAULT_SET,
    DEFAULT_TIMEOUT,
    MAX_NAME_LENGTH,
    MAX_WORLD_SIZE,
)

# A set's name goes into the RefitJob's status, the metrics' labels and an engine's list of models.
MAX_SET_NAME_LENGTH = 253


def integer(name: str, value: Any, low: int = 0, high: int = (1 << 63) - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r:.80}.") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}.")
    return number


def flag(name: str, value: Any) -> bool:
    """Check a boolean. Text such as "false" would count as true, so it is refused."""
    if isinstance(value, str) and value.lower() not in ("", "1", "true", "yes", "on"):
        raise TypeError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def text(name: str, value: Any) -> str:
    """Check a string and its length. None counts as empty."""
    value = value.decode() if isinstance(value, bytes) else value or ""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r:.80}.")
    if len(value) > MAX_NAME_LENGTH:
        raise ValueError(f"{name} must have at most {MAX_NAME_LENGTH} characters.")
    return value


def weight_set(name: Any) -> str:
    """Check a weight set's name, and return it as messages spell it."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r:.80}.")
    if not (0 < len(name) <= MAX_SET_NAME_LENGTH and name.isprintable()):
        raise ValueError(
            f"name must have 1 to {MAX_SET_NAME_LENGTH} printable characters, not {name!r:.80}."
        )
    return DEFAULT_SET if name == DEFAULT_NAME else name


def function(name: str, value: Any) -> None:
    if value and not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r:.80}.")


def ranks(rank: Any, world_size: Any) -> tuple[int, int]:
    rank = integer("rank", rank, -(1 << 63))
    world_size = integer("world_size", world_size, 0, MAX_WORLD_SIZE)
    if not 0 <= rank < world_size:
        raise ValueError(f"Rank {rank} is not one of the {world_size} that world_size gives.")
    return rank, world_size


def seconds(timeout: Any, default: float = 0, most: float = math.inf) -> float:
    """Check a timeout. None becomes `default`, the RefitJob's, or DEFAULT_TIMEOUT if that is 0."""
    if timeout is None:
        return min(default or DEFAULT_TIMEOUT, most)
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r:.80}.")
    if not 0 <= (limit := float(timeout)) < math.inf:
        raise ValueError(f"timeout must be a finite number of seconds, not {timeout}.")
    if limit > most:
        raise ValueError(f"timeout must be at most {most:g} seconds, not {timeout}.")
    return limit
