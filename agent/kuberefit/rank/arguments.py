"""Checks of the arguments that several public calls take."""

import math
import operator

from kuberefit.wire.protocol import DEFAULT_TIMEOUT


def version_number(version: int) -> int:
    number = operator.index(version)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"A version is a number from 0 to 2**63 - 1, not {number}.")
    return number


def seconds(timeout: float | None, default: float = 0) -> float:
    """`default` is the RefitJob's timeout, or 0 if it has none."""
    if timeout is not None and not 0 <= timeout < math.inf:
        raise ValueError(f"timeout must be a finite number of seconds, not {timeout}.")
    return (default or DEFAULT_TIMEOUT) if timeout is None else timeout
