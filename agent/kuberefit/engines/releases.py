"""Which releases of an engine a plugin works with."""

import logging
from functools import cache

from packaging.version import Version

from kuberefit.errors import RefitError

log = logging.getLogger(__name__)


@cache
def check_release(engine: str, found: str, oldest: str, newest: str) -> tuple[int, ...]:
    """Returns the numbers of `found`. A bound of "0.35" takes in 0.35.1, and its nightly builds."""
    numbers, low, high = (Version(text).release for text in (found, oldest, newest))
    supported = f"kuberefit works with {engine} {oldest} to {newest}, and this is {found}"
    if numbers[: len(low)] < low:
        raise RefitError(f"{supported}.")
    if numbers[: len(high)] > high:
        log.warning("%s. It will be tried.", supported)
    return numbers
