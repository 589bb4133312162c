"""Checks that an engine or a framework is of a release that kuberefit works with."""

import logging
from functools import cache

from packaging.version import Version

from kuberefit.errors import RefitError

log = logging.getLogger(__name__)

# The oldest and the newest, by the engine's package.
SUPPORTED = {"vllm": ("0.24", "0.36"), "sglang": ("0.5.12", "1.0")}


def is_within(found: str, oldest: str, newest: str) -> bool:
    """Compare releases. A bound of "0.35" takes in 0.35.1, and its nightly builds."""
    numbers, low, high = (Version(text).release for text in (found, oldest, newest))
    return low <= numbers[: len(low)] and numbers[: len(high)] <= high


@cache
def check_release(engine: str, found: str, oldest: str, newest: str) -> tuple[int, ...]:
    """Refuse an older release, warn of a newer one, and return the numbers of `found`."""
    numbers = Version(found).release
    supported = f"kuberefit works with {engine} {oldest} to {newest}, and this is {found}"
    if numbers < Version(oldest).release:
        raise RefitError(f"{supported}.")
    if not is_within(found, oldest, newest):
        log.warning("%s. It will be tried.", supported)
    return numbers


def check_vllm(found: str) -> None:
    if not found.startswith(("0.1.dev", "dev")):  # A build from a clone with no tags.
        check_release("vLLM", found, *SUPPORTED["vllm"])
