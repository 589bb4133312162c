"""Finds a published tensor for which no rank of a replica has a place.

A pipeline stage lacks the other stages' tensors, so no rank can tell this by itself.
"""

from bisect import bisect_right
from collections.abc import Sequence

from kuberefit.errors import UnsupportedReshard
from kuberefit.net.protocol import to_failure
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import Span


def refusal(ranks: Sequence[Sequence[Span]]) -> Failure | None:
    """Return why a replica must not take a version, given what each of its ranks lacks of it."""
    if not all(ranks):
        return None
    # Whatever all ranks lack begins where some rank's span does.
    starts = {span.start: span.first for spans in ranks for span in spans}
    for start in sorted(starts):
        if all(_covers(spans, start) for spans in ranks):
            return to_failure(
                UnsupportedReshard(
                    f"No rank of the engine has a place for {starts[start]}, so it would serve "
                    "another model than the trainer's. Build both from one config, or list what "
                    "the engine is meant to leave out in ignore= or KUBEREFIT_IGNORE."
                )
            )
    return None


def _covers(spans: Sequence[Span], number: int) -> bool:
    after = bisect_right(spans, number, key=lambda span: span.start)
    return after > 0 and number < spans[after - 1].stop
