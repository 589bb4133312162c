"""Makes one OpenTelemetry trace of each refit, in a trainer that has set OpenTelemetry up.

The first rank writes all of its spans, from what the replicas tell the rendezvous. So no other
process needs an exporter, and no two clocks are compared.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple

from kuberefit.errors import RefitError
from kuberefit.net.protocol import DEFAULT_NAME, install_path
from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.v1.rendezvous_pb2 import Moments, WaitRequest, WaitResponse

# One call of the rendezvous lasts so long, which is also how long `close` can take.
_CALL_SECONDS = 1.0


class _Pending(NamedTuple):
    span: Any
    version: int
    deadline: float


class Tracer:
    """Writes each refit's spans. Its thread calls `wait`, which asks about the rank's own run."""

    def __init__(self, weight_set: str, wait: Callable[[WaitRequest], WaitResponse]) -> None:
        self._weight_set, self._wait = weight_set, wait
        self._pending: SimpleQueue[_Pending | None] = SimpleQueue()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kuberefit-trace", daemon=True)

    @contextmanager
    def publishing(self, version: int, timeout: float) -> Iterator[None]:
        """Begin a trace, under the caller's own span if it has one."""
        about = {"version": version, "weight_set": self._weight_set or DEFAULT_NAME}
        span = (
            _start("refit", None, None, **about) if "opentelemetry.trace" in sys.modules else None
        )
        if span is None or not span.is_recording():
            yield
            return
        publish = _start("publish", span)
        try:
            yield
        except BaseException as error:
            publish.end()
            _fail(span, f"{type(error).__name__}: {error}")
            raise
        publish.end()
        self._pending.put(_Pending(span, version, time.monotonic() + timeout))
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        """End the traces that are open, with what is known of them now."""
        self._closed.set()
        if self._thread.is_alive():
            self._pending.put(None)
            self._thread.join(3 * _CALL_SECONDS)

    def _run(self) -> None:
        while pending := self._pending.get():
            self._follow(pending)

    def _follow(self, pending: _Pending) -> None:
        request = WaitRequest(version=pending.version, weight_set=self._weight_set, state="serving")
        request.min_replicas, request.reports, request.traces = 1, True, True
        while True:
            last = self._closed.is_set() or time.monotonic() > pending.deadline
            request.timeout_seconds = 0 if last else _CALL_SECONDS
            try:
                response = self._wait(request)
            except RefitError as error:
                response = WaitResponse(waiting_for=f"the rendezvous. {error}")
                self._closed.wait(request.timeout_seconds)
            if response.reached:
                return _finish(pending.span, response)
            if response.failure.reason:
                return _fail(pending.span, f"{response.failure.reason}: {response.failure.message}")
            if last:
                return _fail(pending.span, f"It was still waiting for {response.waiting_for}")


def _finish(span: Any, response: WaitResponse) -> None:
    now, ends = time.time(), []
    span.set_attribute("kuberefit.revision", response.commit.revision)
    if response.HasField("changed_share"):
        span.set_attribute("kuberefit.changed_share", response.changed_share)
    for name, moments in sorted(response.moments.items()):
        ends.append(now - moments.served_seconds_ago)
        _add_replica(span, name, response.reports[name], moments, now)
    span.end(_nanoseconds(max(ends, default=now)))


def _add_replica(parent: Any, name: str, refit: Refit, moments: Moments, now: float) -> None:
    """Lay the stages out backwards from the two moments that the rendezvous has noted."""
    served = now - moments.served_seconds_ago
    paused = served - refit.pause_seconds
    known = moments.HasField("staged_seconds_ago")
    at = min(now - moments.staged_seconds_ago, paused) if known else paused
    spans = [("pause", paused, served)]
    for stage in ("pull", "plan", "capture"):
        if seconds := refit.stages.get(stage):
            spans.append((stage, at - seconds, at))
            at -= seconds
    about = {"replica": name, "transport": refit.transport, "wire_bytes": refit.wire_bytes}
    about |= {"install_path": install_path([refit])[0], "install_seconds": refit.stages["install"]}
    replica = _start("replica", parent, min(at, paused), **about)
    for stage, began, ended in spans:
        _start(stage, replica, began).end(_nanoseconds(ended))
    replica.end(_nanoseconds(served))


def _start(name: str, parent: Any, at: float | None = None, **attributes: object) -> Any:
    trace = sys.modules["opentelemetry.trace"]
    return trace.get_tracer("kuberefit").start_span(
        name,
        trace.set_span_in_context(parent) if parent else None,
        attributes={f"kuberefit.{key}": value for key, value in attributes.items()},
        start_time=None if at is None else _nanoseconds(at),
    )


def _fail(span: Any, cause: str) -> None:
    span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR, cause)
    span.end()


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
