"""Runs a framework's weight sync: all ranks publish, and wait for the engines to serve.

A rank that raised alone would leave the others waiting in a collective for ever. So every step that
can fail goes through `together`.
"""

import inspect
import logging
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from kuberefit import arguments
from kuberefit.agent.drivers import Control, Deadline
from kuberefit.client import Client, FollowedAddress, HeldBack
from kuberefit.errors import InstallFailed, RefitError, RefitTimeout, Unauthorized, Unreachable
from kuberefit.net import ABOUT, NAME
from kuberefit.net.protocol import (
    DEFAULT_NAME,
    DEFAULT_TIMEOUT,
    agents_install,
    to_error,
    to_failure,
)
from kuberefit.net.timing import REMINDER_SECONDS
from kuberefit.publisher import Publisher
from kuberefit.rendezvous.client import RendezvousClient, RendezvousSession
from kuberefit.reports import Outcome
from kuberefit.trainer.formats import quantization_of
from kuberefit.trainer.launch import place
from kuberefit.trainer.sources.shard import Shard, part_of
from kuberefit.trainer.sources.source import Weights
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy
from kuberefit.v1.rendezvous_pb2 import Hello, View

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
# How long a sync waits for the replicas before it looks for one that has restarted.
_LOOK_SECONDS = 5.0
_TO_AGENTS = (
    "The engines are to install by themselves. Each needs this job's rendezvous, or its sidecar. "
    "To have the trainer install, set install: Manual."
)
_TO_US = (
    "The trainer installs only into the servers that its framework calls. Take any other replica "
    "out of the job, or start the servers with no --weight-transfer-config, so that all install "
    "by themselves."
)
T = TypeVar("T")
Pairs = Iterable[tuple[str, Tensor]]
Metrics = dict[str, float]
# Has the engines install a commit, within that many seconds.
Install = Callable[[Commit, float], None]
_OPTIONS = {*inspect.signature(Publisher).parameters, "timeout"}
_OPTIONS -= {"weights", "rank", "world_size", "run"}


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"{min(unknown)} is no option. They are {', '.join(sorted(_OPTIONS))}.")
    if not options.get("snapshot", True):
        raise ValueError(
            "snapshot=False is not possible under a framework, which changes the weights whenever "
            "it likes. Leave it out."
        )
    arguments.weight_set(options.get("name", DEFAULT_NAME))
    arguments.seconds(options.get("timeout"))


def begins_a_run(step: int, last: int | None) -> bool:
    """Tell whether a step needs a new run, since the versions of one run only go up."""
    return last is not None and step <= last


def together(work: Callable[[], T]) -> list[T]:
    """Run `work` on every rank, and return all results. If one rank fails, all of them raise."""
    if not dist.is_initialized():
        return [work()]
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = work()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, to_failure(error).SerializeToString()))
        raise
    dist.all_gather_object(outcomes, (result, b""))
    for rank, (_, said) in enumerate(outcomes):
        if said:
            failure = Failure.FromString(said)
            failure.message = f"Trainer rank {rank}: {failure.message}"
            raise to_error(failure)
    return [result for result, _ in outcomes]


def close_all(*parts: Any) -> None:
    """Close each part that is not None. A lost version is only logged, so no rank raises alone."""
    for part in filter(None, parts):
        try:
            part.close()
        except RefitError as error:
            log.error("%s", error)


class Sync:
    """Syncs one run of a trainer. Every rank of the default process group makes and calls one.

    Rank 0 calls `install` for each version, unless the engines install by themselves. A sync
    returns once they are at most `max_lag` versions behind.
    """

    def __init__(self, options: Mapping[str, Any], install: Install, max_lag: int = 0) -> None:
        check_options(options)
        self._options, self._install = dict(options), install
        self._timeout: float | None = self._options.pop("timeout", None)
        self._name: str = options.get("name", DEFAULT_NAME)
        self._max_lag = max_lag
        # The last version that this run has tried to publish.
        self._version: int | None = None
        self._new_publisher: Callable[..., Publisher] | None = None
        # On rank 0, the versions that the engines are not yet known to serve, oldest first.
        self._deliveries: deque[_Delivery] = deque()
        # The framework's server installs by itself, also where the job's spec names no engine.
        self._follows = False
        self._publisher: Publisher | None = None
        self._watch: _PolicyWatch | None = None
        self._client: Client | None = None
        self._leads = not dist.is_initialized() or dist.get_rank() == 0
        try:
            self._run = together(self._connect)[0]
        except BaseException:
            self.close()
            raise

    @property
    def automatic(self) -> bool:
        """Whether the engines install by themselves. Only rank 0 knows."""
        assert self._watch is not None
        return agents_install(self._watch.policy, self._follows)

    @property
    def timeout(self) -> float:
        """The seconds that the engines may take over one sync. Only rank 0 knows."""
        assert self._watch is not None
        return arguments.seconds(self._timeout, self._watch.policy.timeout_seconds)

    def start(self, weights: Weights, server: str = "", **defaults: Any) -> None:
        """Make the Publisher. `defaults` are its arguments, which the user's options override.

        `server` is the URL of one of the engines, if rank 0 knows it. If that engine's checkpoint
        is quantised, the weights go out in its format.
        """
        together(lambda: self._ask_who_installs(server))
        if checkpoint := together(lambda: self._quantised_checkpoint(server))[0]:
            defaults["quantize"] = checkpoint
        self._new_publisher = partial(Publisher, weights, **defaults | self._options)
        together(self._attach)

    def send(self, step: int | None = None, served: Callable[[], None] = lambda: None) -> Metrics:
        """Publish the weights, and return the figures for the framework's log.

        The version is `step`, or with none the count of the syncs. A step that is not past the
        last one begins a new run. On rank 0, another thread calls `served` once all engines do.
        """
        if self._publisher is None:
            raise RefitError("The weight sync has been shut down. Make a new one.")
        began, last = time.monotonic(), self._version
        version = (last or 0) + 1 if step is None else step
        repeats = begins_a_run(version, last)
        # An install by the trainer names its version, which a newer one would take the place of.
        alone = bool(self._max_lag) and together(lambda: self._leads and not self.automatic)[0]
        metrics = self.settle() if self._max_lag and (repeats or alone) else {}
        if repeats:
            self._run = together(lambda: secrets.token_hex(6))[0]
            together(self._attach)
        # Noted first, so that a retry of a step that has failed begins a new run.
        self._version = version
        publisher = self._publisher
        together(lambda: publisher.publish(version))
        if self._leads:
            deliver = partial(outlasting_holds, partial(self._deliver, version, self._run))
            self._deliveries.append(_Delivery(deliver, served, began))
        # Before a run's first version, the engines' weights are of no known step.
        metrics |= self.settle(0 if last is None or repeats else self._max_lag)
        return metrics | {f"{NAME}/trainer_wait_seconds": time.monotonic() - began}

    def settle(self, lag: int = 0) -> Metrics:
        """Wait until the engines are at most `lag` versions behind. Return the newest's figures."""
        metrics: Metrics = {}
        # The other ranks wait in a collective, which must not last for as long as a pin may.
        while True:
            behind, metrics = together(partial(self._collect, lag, metrics))[0]
            if behind <= lag:
                return metrics | {f"{NAME}/lag": behind}

    def close(self) -> None:
        close_all(self._publisher, self._watch, self._client)
        self._publisher = self._client = None

    def _attach(self) -> None:
        assert self._new_publisher is not None
        if self._publisher:
            with suppress(RefitError):  # The sync that has failed has raised it.
                self._publisher._rank.close(wait=False)
        self._publisher = self._new_publisher(run=self._run)

    def _collect(self, lag: int, metrics: Metrics) -> tuple[int, Metrics]:
        """Wait for a while, and count the versions that are still on their way."""
        pending = self._deliveries
        while pending and pending[0].ends_within(_LOOK_SECONDS if len(pending) > lag else 0):
            metrics = pending.popleft().result()
        return len(pending), metrics

    def _connect(self) -> str:
        if self._leads:
            rendezvous = self._options.get("rendezvous")
            self._client = HoldAwareClient(rendezvous)
            self._watch = _PolicyWatch(rendezvous)
        return secrets.token_hex(6)

    def _ask_who_installs(self, server: str) -> None:
        if self._leads and server and not self.automatic:
            self._follows = bool(about(server, Deadline(self.timeout)).get("follows"))

    def _quantised_checkpoint(self, server: str) -> str:
        """Return the checkpoint that `quantize=` is to default to, or "" for none.

        The framework's own server is asked. A replica's word must not choose what all are sent.
        """
        is_the_model = self._name == DEFAULT_NAME and self._options.get("adapter") is None
        if not (self._leads and server and is_the_model) or "quantize" in self._options:
            return ""
        # Where sidecars install, a Service may hide the server until it has a version.
        deadline = Deadline(_LOOK_SECONDS if self.automatic else self.timeout)
        ask = partial(Control("vLLM", server, {}).get, "/v1/models", deadline)
        try:
            model = (ask() if self.automatic else until_reached(ask, deadline))["data"][0]["root"]
            if not (isinstance(model, str) and quantization_of(model)):
                return ""
        except (RefitError, LookupError, TypeError) as error:
            if isinstance(error, Unreachable) and not self.automatic:
                raise
            # A quantised engine will refuse the version, and name the argument to add.
            log.info("The engine's checkpoint is taken to be unquantised. %s", error)
            return ""
        log.info("The weights go out in the format of %s. quantize=None turns that off.", model)
        return model

    def _deliver(self, version: int, run: str) -> Outcome:
        client, deadline = self._client, Deadline(self.timeout)
        if client is None:
            raise RefitError("The weight sync has been shut down.")
        wait = partial(client.wait, version, run=run, name=self._name)
        try:
            if self.automatic:
                return wait(deadline.left)
            commit = Commit(version=version, run=run)
            return self._install_everywhere(client, commit, wait, deadline)
        except RefitTimeout as error:
            raise RefitTimeout(f"{error} {_TO_AGENTS if self.automatic else _TO_US}") from None

    def _install_everywhere(
        self, client: Client, commit: Commit, wait: Callable[..., Outcome], deadline: Deadline
    ) -> Outcome:
        """Have the framework's servers install, and return once every live replica serves."""
        commit.weight_set = arguments.weight_set(self._name)
        commit.adapter = self._options.get("adapter") is not None

        def install() -> None:
            # The engines go on serving meanwhile, and a refusal comes before any pause.
            wait(deadline.left, state="staged")
            self._install(commit, deadline.left)

        until_reached(install, deadline)
        reminded = time.monotonic()
        while deadline.left > _LOOK_SECONDS:
            try:
                return wait(_LOOK_SECONDS)
            except RefitTimeout as why:
                if time.monotonic() - reminded >= REMINDER_SECONDS:
                    reminded = time.monotonic()
                    log.warning("%s The sync waits for another %.0f s.", why, deadline.left)
            # A server that has restarted since the install needs another.
            job = client.status()
            replicas = job.weight_sets.get(self._name, job).replicas
            if any(each.version is None and not each.remote for each in replicas):
                until_reached(install, deadline)
        return wait(deadline.left)


class HoldAwareClient(Client):
    """Ends a wait with HeldBack while the job is pinned or suspended. See `outlasting_holds`."""

    _ends_when_held = True


def outlasting_holds(wait: Callable[[], T]) -> T:
    """Begin a wait anew, with its whole timeout, for as long as the job is pinned or suspended."""
    reminded = -math.inf
    while True:
        try:
            return wait()
        except HeldBack as why:
            if time.monotonic() - reminded >= REMINDER_SECONDS:
                reminded = time.monotonic()
                log.warning("%s The sync goes on when that ends.", why)
        time.sleep(_RETRY_SECONDS)


class _Delivery:
    """Brings one version into service, on a thread that does not keep the program alive."""

    def __init__(
        self, deliver: Callable[[], Outcome], served: Callable[[], None], began: float
    ) -> None:
        self._metrics: Future[Metrics] = Future()

        def run() -> None:
            try:
                outcome = deliver()
                served()
                seconds = {f"{NAME}/sync_seconds": time.monotonic() - began}
                self._metrics.set_result(metrics_of(outcome) | seconds)
            except BaseException as error:
                self._metrics.set_exception(error)

        threading.Thread(target=run, name="kuberefit-sync", daemon=True).start()

    def ends_within(self, seconds: float) -> bool:
        return bool(futures.wait([self._metrics], seconds).done)

    def result(self) -> Metrics:
        return self._metrics.result()


def metrics_of(outcome: Outcome) -> Metrics:
    """Give the longest pause of any replica, the bytes of all, and the share that has changed."""
    reports = outcome.reports.values()
    figures = {
        "pause_seconds": max((report.pause_seconds for report in reports), default=None),
        "wire_bytes": sum(report.wire_bytes for report in reports) if reports else None,
        "changed_share": outcome.changed_share,
    }
    return {f"{NAME}/{name}": value for name, value in figures.items() if value is not None}


def about(server: str, deadline: Deadline) -> dict[str, Any]:
    """Ask the plugin in a vLLM server for its settings. Returns {} if none answers there."""
    try:
        answer = until_reached(partial(Control("vLLM", server, {}).get, ABOUT, deadline), deadline)
    except (InstallFailed, Unauthorized):
        return {}
    return answer if isinstance(answer, dict) and "follows" in answer else {}


def until_reached(call: Callable[[], T], deadline: Deadline) -> T:
    """Make a call again for as long as its server is away, as it is while it restarts."""
    warned = False
    while True:
        try:
            return call()
        except Unreachable as error:
            if deadline.left < 2 * _RETRY_SECONDS:
                raise
            if not warned:
                warned = True
                log.warning("%s. Trying again for %.0f s.", str(error).rstrip("."), deadline.left)
        time.sleep(_RETRY_SECONDS)


class _PolicyWatch:
    """Follows the job's policy, by joining as an agent with no ranks. Any thread may read it."""

    def __init__(self, rendezvous: str | None) -> None:
        self._address = FollowedAddress(rendezvous)
        self._policy, self._known = Policy(), threading.Event()
        hello = Hello(agent=secrets.token_hex(8))
        self._session = RendezvousSession(
            RendezvousClient(self._address), hello, self._on_view, lambda failure: None
        )
        self._session.thread.start()

    @property
    def policy(self) -> Policy:
        if not self._known.wait(DEFAULT_TIMEOUT):
            raise RefitTimeout("The rendezvous has not been told the job's spec by the operator.")
        return self._policy

    def close(self) -> None:
        self._session.close()
        self._address.close()

    def _on_view(self, view: View) -> None:
        if view.HasField("policy"):
            self._policy = view.policy
            self._known.set()


class SplitPublisher:
    """Publishes tensors that a framework hands to every rank whole, one after another.

    Each rank keeps an equal part of a tensor, and lets go of the rest before the next comes. The
    options are those of `Publisher`.
    """

    def __init__(self, **options: Any) -> None:
        self._rank, self._world_size = place(options.get("rank"), options.get("world_size"))
        self._pairs: Pairs = ()
        self.publisher = Publisher(self._parts, **options)

    def publish(self, version: int, pairs: Pairs) -> None:
        self._pairs = pairs
        try:
            self.publisher.publish(version)
        finally:
            self._pairs = ()

    def close(self) -> None:
        self.publisher.close()

    def _parts(self) -> Iterator[tuple[str, Tensor | Shard]]:
        for name, whole in self._pairs:
            yield name, part_of(whole, self._rank, self._world_size)
