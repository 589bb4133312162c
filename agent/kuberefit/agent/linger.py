"""Keeps a trainer's last version readable until the live replicas and the stores have taken it.

A party that is at work is given the job's timeout. One that is only expected, such as a rendezvous
that is away, is given much less. Nobody waits for a replica that has staged the version, has
refused it, or is held on another by a pin.
"""

import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from kuberefit.agent.attachment import Attachment
from kuberefit.agent.loop import Agent
from kuberefit.errors import RefitError, RefitTimeout
from kuberefit.net.protocol import DEFAULT_NAME, DEFAULT_TIMEOUT, key, needs_remedy, timeout_of
from kuberefit.net.timing import Backoff
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1 import fleet_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import PublisherState, PublisherView, WaitRequest, WaitResponse
from kuberefit.v1.sidecar_pb2 import TrainerRankView

log = logging.getLogger(__name__)

POLLS = Backoff(0.01, 0.5)
# How long a party is waited for that should begin at any moment, and has not.
IDLE_SECONDS = 10.0
# In a cluster, a rendezvous that is away for longer has probably been deleted with its job.
UNREACHABLE_SECONDS = 60.0
# What a trainer sent just before it exited may be unread. One that stays this long has not exited.
HANG_UP_SECONDS = 2.0
# How long a rank that leaves its last version to a sidecar waits to hear that it is committed.
COMMIT_SECONDS = 2.0
# A shorter wait is not logged.
QUIET_SECONDS = 0.5


class LastVersion(NamedTuple):
    """The newest version that a trainer rank offers, and what the rendezvous has told the rank."""

    rank: PublisherState
    version: int
    view: PublisherView

    def request(self, state: str = "staged") -> WaitRequest:
        rank = self.rank
        return WaitRequest(
            version=self.version,
            state=state,
            publisher=rank.instance,
            weight_set=rank.weight_set,
        )

    def __str__(self) -> str:
        return f"version {self.version} of {self.rank.weight_set or DEFAULT_NAME}"


class Awaited(NamedTuple):
    """Says who has yet to take a version, and for how long it is worth waiting for that alone."""

    last: LastVersion
    what: str
    seconds: float = math.inf


def linger(
    attachment: Attachment,
    identity: PublisherState,
    version: int,
    view: Callable[[], TrainerRankView],
    lent: bool,
) -> pb.Failure:
    """Wait before a trainer rank leaves, unless a sidecar serves on. Raise if the wait fails.

    Return why the version will never be committed, or else an empty Failure.
    """
    agent = attachment.agent

    def awaited() -> list[Awaited]:
        last = LastVersion(identity, version, view().publisher)
        if agent:
            return _look(agent, [last], IDLE_SECONDS)
        if lent:
            return _ask(attachment.client(), [last], IDLE_SECONDS)
        offline = attachment.connection.offline
        return [Awaited(last, f"its sidecar. {offline.message}", IDLE_SECONDS)] if offline else []

    _wait(awaited, view().timeout_seconds or DEFAULT_TIMEOUT, threading.Event().wait)
    if view().offline.reason:
        return pb.Failure()
    request = LastVersion(identity, version, view().publisher).request("committed")
    request.timeout_seconds = 0 if agent or lent else COMMIT_SECONDS
    try:
        response = attachment.client().wait(request)
    except RefitError:
        return pb.Failure()  # The rendezvous has gone, and with it any verdict.
    return pb.Failure() if key(response.commit) or response.removed else response.failure


def serve_last_version(
    agent: Agent, interrupted: Callable[[float], bool], until_held: bool = False
) -> None:
    """Wait before a sidecar stops. Raise if the wait fails.

    `interrupted` waits for that many seconds, and returns true to end it early. With `until_held`
    it also waits for a first replica to come, and has no deadline but a pod's grace period.
    """
    began = time.monotonic()
    while not agent.why_unhealthy() and _arriving(agent, time.monotonic() - began):
        if interrupted(POLLS.first):
            return
    if not agent.why_unhealthy():
        seconds = math.inf if until_held else timeout_of(agent.view().policy)
        _wait(partial(awaited_by, agent, until_held), seconds, interrupted)


def awaited_by(agent: Agent, until_held: bool = False) -> list[Awaited]:
    """List all that a sidecar's trainers still wait for."""
    views = agent.view().publishers
    distinct = {}
    for rank in (each for each in agent.state().publishers if each.snapshots):
        version = max(snapshot.version for snapshot in rank.snapshots)
        last = LastVersion(rank, version, views.get(rank.instance) or PublisherView())
        distinct[rank.weight_set, last.view.run_id, version] = last
    outage_seconds = UNREACHABLE_SECONDS if until_held else IDLE_SECONDS
    return _look(agent, list(distinct.values()), outage_seconds, until_held)


_at_exit: dict[object, Callable[[], None]] = {}


def linger_at_exit(wait: Callable[[], None]) -> Callable[[], object]:
    """Have `wait` called when the program ends, and return the function that takes that back."""
    _at_exit[token := object()] = wait
    return partial(_at_exit.pop, token, None)


def _exit() -> None:
    for wait in list(_at_exit.values()):
        try:
            wait()
        except RefitError as error:
            log.error("%s", error)


# By atexit's turn Python 3.12 starts no threads, and multiprocessing's children never get there.
threading._register_atexit(_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_at_exit.clear)


def _wait(
    look: Callable[[], list[Awaited]], seconds: float, interrupted: Callable[[float], bool]
) -> None:
    began, logged = time.monotonic(), ""
    since: dict[tuple[str, float], float] = {}
    for polls in itertools.count(1):
        if not (awaited := look()):
            return
        now, first = time.monotonic(), max(awaited, key=lambda each: each.seconds)
        # Whoever is only expected may be waiting for those at work, so its time begins after them.
        stage = first.last.rank.weight_set, first.seconds
        since = {stage: since.get(stage, now)}
        if now - began >= seconds or now - since[stage] >= first.seconds:
            raise RefitTimeout(
                f"The trainer has ended, and {first.last} may be lost. After {now - began:.0f} s "
                f"it was still waiting for {first.what.rstrip('.')}. To see a version through, "
                "call wait() before close()."
            )
        if first.what != logged and now - began > QUIET_SECONDS:
            log.info("Serving the last version before stopping. Waiting for %s", first.what)
            logged = first.what
        if interrupted(POLLS.delay(polls)):
            return


def _arriving(agent: Agent, waited: float) -> bool:
    """Tell whether a trainer's last version may be on its way into the agent's state."""
    if waited < HANG_UP_SECONDS and not all(each.detached for each in agent.state().publishers):
        return True
    return agent.registering()


def _look(
    agent: Agent, versions: Sequence[LastVersion], outage_seconds: float, until_held: bool = False
) -> list[Awaited]:
    """Ask the rendezvous. While that is away, go by what it last told the agent."""

    def had_readers(last: LastVersion) -> bool:
        if agent.joined:
            return True  # Only that call has failed.
        view = agent.view()
        own = view.publishers.get(last.rank.instance) or PublisherView()
        committed = any(key(commit) == (own.run_id, last.version) for commit in view.commits)
        wanted = bool(own.edges or last.rank.earlier_runs)
        return until_held or bool(own.leased) or (wanted and not committed)

    return _ask(agent.client, versions, outage_seconds, until_held, had_readers)


def _ask(
    client: RendezvousClient,
    versions: Sequence[LastVersion],
    outage_seconds: float,
    until_held: bool = False,
    had_readers: Callable[[LastVersion], bool] = lambda last: True,
) -> list[Awaited]:
    if not versions:
        return []
    try:
        # In this order, so that the fleet has each commit of which a response knows.
        responses, whole = [client.wait(last.request()) for last in versions], client.fleet()
    except RefitError as error:
        cause = f"the rendezvous. {error}"
        return [Awaited(last, cause, outage_seconds) for last in versions if had_readers(last)]
    asked = zip(versions, responses, strict=True)
    return [each for pair in asked for each in _awaited(*pair, whole, until_held)]


def _awaited(
    last: LastVersion, response: WaitResponse, whole: pb.Fleet, until_held: bool
) -> Iterator[Awaited]:
    if last.view.dismissal.reason:
        return
    name = last.rank.weight_set
    fleet = (whole.weight_sets.get(name) or pb.Fleet()) if name else whole
    if whole.settling:
        yield Awaited(last, "agents to rejoin the restarted rendezvous", IDLE_SECONDS)
    if not (key(response.commit) or response.failure.reason):
        readers = until_held or fleet.replicas or whole.stores
        if readers or (last.rank.adapter and whole.replicas):
            yield from _of_ranks(last, fleet, response.waiting_for)
    own, latest = last.view.run_id or response.commit.run_id, fleet.latest
    if not own or latest.run_id != own or latest not in fleet.retained:
        return
    yield from _of_stores(last, fleet)
    stored = any(latest.revision in store.revisions for store in fleet.stores)
    live = [replica for replica in fleet.replicas if replica.ranks == replica.world_size]
    lacking = [replica for replica in live if not _has(replica, latest)]
    for replica in lacking:
        what = f"replica {replica.name}, which waits for {replica.waiting_for or 'its next step'}"
        if _is_reading(replica) and replica.target.run_id == own:
            yield Awaited(last, what)
        elif not (stored or _is_excused(replica, latest, last.view)):
            yield Awaited(last, what, math.inf if until_held else IDLE_SECONDS)
    if stored:
        return
    if not (lacking or response.reached or response.failure.reason) and key(response.commit):
        yield Awaited(last, response.waiting_for, IDLE_SECONDS)  # An engine is yet to register.
    if until_held and len(lacking) == len(live):
        yield Awaited(last, "a replica or a store to take it")


def _of_ranks(last: LastVersion, fleet: pb.Fleet, waiting_for: str) -> Iterator[Awaited]:
    """Wait for the commit, unless a rank has gone without publishing the version."""
    if not last.view.run_id:  # The fleet may still list another run's ranks.
        yield Awaited(last, waiting_for, IDLE_SECONDS)
    elif len(fleet.trainers) >= last.rank.world_size and all(
        each.attached or (each.HasField("version") and each.version >= last.version)
        for each in fleet.trainers
    ):
        yield Awaited(last, waiting_for)


def _of_stores(last: LastVersion, fleet: pb.Fleet) -> Iterator[Awaited]:
    if any(store.behind and not store.failed_on_latest for store in fleet.stores):
        yield Awaited(last, "the store")
    for store in fleet.stores:
        if store.failed_on_latest and fleet.latest.revision not in store.revisions:
            seconds = IDLE_SECONDS if store.failure.transient else 0
            yield Awaited(last, f"the store, which has failed: {store.failure.message}", seconds)


def _has(replica: pb.Replica, commit: pb.Commit) -> bool:
    """Tell whether a replica needs no holder of that commit any more."""
    in_hand = replica.state in (pb.REPLICA_STATE_STAGED, pb.REPLICA_STATE_INSTALLING)
    staged = in_hand and replica.target == commit and not replica.direct
    return staged or replica.serving == commit


def _is_reading(replica: pb.Replica) -> bool:
    return replica.state in (pb.REPLICA_STATE_PULLING, pb.REPLICA_STATE_INSTALLING)


def _is_excused(replica: pb.Replica, commit: pb.Commit, view: PublisherView) -> bool:
    """Tell whether a replica is held on another commit, or has refused this one."""
    if replica.target != commit:
        return view.hold_target
    failure = replica.failure
    return bool(failure.reason) and (needs_remedy(failure) or not failure.transient)
