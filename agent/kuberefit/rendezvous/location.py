"""Where a pod is, as domains that lie within each other, and how near two pods are."""

from collections.abc import Iterable
from functools import reduce

from kuberefit.errors import RefitError
from kuberefit.net.protocol import MAX_NAME_LENGTH, require, require_names
from kuberefit.v1 import fleet_pb2 as pb

MAX_LEVELS = 8

# Each domain's key and value, widest first. Empty if nothing is known.
Location = tuple[tuple[str, str], ...]


def parse(text: str) -> Location:
    """Read the form zone=a,rack=7."""
    domains: dict[str, str] = {}
    for part in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, part.partition("="))
        if not (key and value) or key in domains:
            raise RefitError("it has the form zone=a,rack=7, with each key once")
        domains[key] = value
    if len(domains) > MAX_LEVELS or len(text) > MAX_NAME_LENGTH:
        raise RefitError(f"the limit is {MAX_LEVELS} domains and {MAX_NAME_LENGTH} characters")
    return tuple(domains.items())


def decode(message: pb.Location) -> Location:
    require(len(message.domains) <= MAX_LEVELS, f"a location has over {MAX_LEVELS} domains")
    for domain in message.domains:
        require_names(domain.key, domain.value)
    return tuple((domain.key, domain.value) for domain in message.domains)


def encode(location: Location) -> pb.Location:
    return pb.Location(domains=[pb.Domain(key=key, value=value) for key, value in location])


def nearness(one: Location, other: Location) -> int:
    """Count the domains that they share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((level for level, (a, b) in pairs if a != b), min(len(one), len(other)))


def common(locations: Iterable[Location]) -> Location:
    """Return the narrowest domain that has them all."""
    return reduce(lambda one, other: one[: nearness(one, other)], set(locations) or {()})


def crossed(holder: Location, reader: Location) -> str:
    """Return the key of the widest domain that bytes enter on their way, if any is known."""
    level = nearness(holder, reader)
    return reader[level][0] if level < min(len(holder), len(reader)) else ""
