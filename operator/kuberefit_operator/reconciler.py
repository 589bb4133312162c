"""Carries out the core's decisions for one job, against the API server and the job's rendezvous.

Writing the status is on the path of every refit. Children, lists, nodes, labels and Events may be
slow or may keep failing, so each step has a thread of its own.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from kuberefit.errors import RefitError
from kuberefit.net.address import Address
from kuberefit.net.kube import API_VERSION, Api, ApiError, Json, job_path, path
from kuberefit.net.timing import Backoff
from kuberefit.rendezvous import location
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Fleet, Policy
from kuberefit_operator import conditions, core, metrics, names
from kuberefit_operator.children import Provisioner
from kuberefit_operator.conditions import Finding, Reason
from kuberefit_operator.job import JobStatus, RefitJob
from kuberefit_operator.lookups import Nodes, find_refusal
from kuberefit_operator.patcher import Patcher
from kuberefit_operator.pod import Pod
from kuberefit_operator.settings import Settings

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.2, 10.0


def repeat(
    name: str,
    step: Callable[[], None],
    pause: Callable[[], object],
    stopped: threading.Event,
    log: logging.Logger | logging.LoggerAdapter[logging.Logger],
    last_retry: float | None = None,
) -> threading.Thread:
    """Repeat a step on a thread. A failure is logged, counted under `name`, and backed off from."""

    def run() -> None:
        backoff, failures = Backoff(FIRST_RETRY_SECONDS, last_retry or LAST_RETRY_SECONDS), 0
        while not stopped.is_set():
            try:
                step()
            except Exception as error:
                log.warning("%s", error, exc_info=not isinstance(error, RefitError))
                metrics.ERRORS.labels(name).inc()
                failures += 1
                stopped.wait(backoff.delay(failures))
            else:
                failures = 0
                pause()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


RETRY_SECONDS = 0.5


class RendezvousLink:
    """Follows one rendezvous's fleet on a thread of its own, and calls `changed` there."""

    def __init__(self, address: Address, changed: Callable[[], object]) -> None:
        self.address = address
        # A string says why there is no fleet.
        self.fleet: Fleet | str = "it has not answered yet."
        self._changed = changed
        self._closed = threading.Event()
        self._connection = RendezvousClient(address)
        self._given: tuple[RendezvousClient, Policy] | None = None
        threading.Thread(target=self._follow, name=f"fleet of {address}", daemon=True).start()

    def set_policy(self, policy: Policy) -> None:
        """Make sure that the rendezvous has this policy, also if it has restarted."""
        connection = self._connection
        if self._given != (connection, policy):
            connection.set_policy(policy)
            self._given = connection, policy

    def close(self) -> None:
        self._closed.set()
        self._connection.close()

    def _follow(self) -> None:
        while True:
            with self._connection as connection:
                if self._closed.is_set():
                    return
                try:
                    for self.fleet in connection.watch():
                        self._changed()
                    self.fleet = "it has stopped."
                except RefitError as error:
                    self.fleet = str(error)
            self._changed()
            if self._closed.wait(RETRY_SECONDS):
                return
            # A new channel dials at once, where the old one would back off.
            self._connection = RendezvousClient(self.address)


# Deadlines and held-back writes fall due with no event to tell of it.
TICK_SECONDS = 0.5
# Finds what no watch shows: a child that was edited, a selected pod that lacks our label, a
# pod that was refused.
RESYNC_SECONDS = 20.0
# A fast trainer's refits would bury the warnings, so they get at most one Event in this time.
REFITTED_SECONDS = 60.0
MAX_WAITING_EVENTS = 256


class Reconciler:
    """Runs one job's steps, from when it is made until `stopped` is set."""

    def __init__(self, job: RefitJob, api: Api, settings: Settings, nodes: Nodes) -> None:
        self.job = job
        self.stopped = threading.Event()
        self._api, self._nodes = api, nodes
        self._log = logging.LoggerAdapter(log, {"job": str(job)})
        self._provisioner = Provisioner(api, settings)
        self._patcher = Patcher(api, job.namespace, self._see_labels)
        self._lock = threading.Lock()
        self._pods: dict[str, Pod] = {}
        self._seen_during_list: set[str] = set()
        # Each stays until it has been posted.
        self._events: deque[Json] = deque(maxlen=MAX_WAITING_EVENTS)
        self._refitted_at = -math.inf
        self._changed, self._reported = threading.Event(), threading.Event()
        self._next_resync = 0.0
        self._listed = False
        self._problem: Finding | None = None
        self._refusal: Finding | None = None
        # By the pod's name, and with what the status says of that.
        self._located: tuple[dict[str, location.Location], Finding | None] = {}, None
        self._link: RendezvousLink | None = None
        self._last_fleet = datetime.now(UTC)
        # As if just written, so that a restart of the operator finds the fleet before it reports.
        self._writes, self._written = 0, time.monotonic()
        wakers = {self._report: self._changed, self._patch_pods: self._reported}
        self._threads = []
        for step in (*wakers, self._provision, self._locate, self._post_events):
            pause = partial(wakers.get(step, self.stopped).wait, TICK_SECONDS)
            name = step.__name__.strip("_")
            self._threads.append(repeat(name, step, pause, self.stopped, self._log))
        threading.Thread(target=self._disconnect_at_the_end, daemon=True).start()

    def see_job(self, job: RefitJob, read_after: RefitJob | None = None) -> None:
        """Take a newer state of the job. One that was read after the last has its place anyway."""
        with self._lock:
            # A cluster that was restored from a backup counts anew.
            if job.resource_version <= self.job.resource_version and self.job is not read_after:
                return
            if (job.generation, job.rotation) != (self.job.generation, self.job.rotation):
                self._next_resync = 0
            self.job = job
        self._changed.set()

    def see_pod(self, pod: Pod, gone: bool) -> None:
        with self._lock:
            self._seen_during_list.add(pod.name)
            if gone:
                self._pods.pop(pod.name, None)
            else:
                self._pods[pod.name] = pod
            if gone and (pod.is_rendezvous or pod.is_store):
                self._next_resync = 0
        self._changed.set()

    def _see_labels(self, patched: Pod) -> None:
        """Note a patch's result, so that it is not sent again before the watch has shown it."""
        with self._lock:
            if pod := self._pods.get(patched.name):
                self._pods[pod.name] = replace(pod, labels=patched.labels)

    def _disconnect_at_the_end(self) -> None:
        for thread in self._threads:
            thread.join()
        self._connect(None)

    def _job_and_pods(self) -> tuple[RefitJob, list[Pod]]:
        with self._lock:
            return self.job, list(self._pods.values())

    def _report(self) -> None:
        self._changed.clear()
        now = datetime.now(UTC).replace(microsecond=0)
        job, pods = self._job_and_pods()
        if not self._listed and not self._problem:
            return
        fleet = self._fleet(pods, now)
        self._reported.set()
        (locations, located), running = self._located, self._provisioner.release
        observed = core.Observations(
            self._problem,
            self._refusal,
            located,
            running.version if running else None,
            self._provisioner.renewed_at,
            self._provisioner.store_refusal,
        )
        status = core.next_status(job, pods, fleet, now, observed)
        started = time.monotonic()
        if self._link and isinstance(fleet, Fleet):
            policy = job.steering.policy_for(status.targets)
            for name, where in locations.items():
                policy.locations[name].CopyFrom(location.encode(where))
            policy.terminating.extend(sorted(p.name for p in pods if not (p.alive or p.outcome)))
            # First, so that no agent acts on a new target under an old policy.
            self._link.set_policy(policy)
        if core.is_due(job.status, status, self._writes, started - self._written):
            self._write(job, status, now, started)

    def _locate(self) -> None:
        job, pods = self._job_and_pods()
        before = self._located
        if job.topology_keys:
            self._located = self._nodes.locate(pods, job.topology_keys)
        else:
            self._located = {}, None
        if self._located != before:
            self._changed.set()

    def _patch_pods(self) -> None:
        self._reported.clear()
        renewed_at, link = self._provisioner.renewed_at, self._link
        job, pods = self._job_and_pods()
        if link and isinstance(fleet := link.fleet, Fleet) and not fleet.settling:
            self._patcher.label(job, pods, fleet)
        self._patcher.refresh_secrets(pods, renewed_at)

    def _fleet(self, pods: list[Pod], now: datetime) -> Fleet | Finding:
        # By the pod's address, which is good before DNS and the Service have caught up.
        running = [pod for pod in pods if pod.is_rendezvous and pod.alive and pod.running_since]
        ip = max(running, key=lambda pod: pod.running_since or now).ip if running else ""
        identity = self._provisioner.identity
        if ip and identity:
            self._connect(Address(ip, names.RENDEZVOUS_PORT, identity.token, identity.certificate))
        else:
            self._connect(None)
        fleet = self._link.fleet if self._link else "its pod has no address."
        if isinstance(fleet, str):
            return conditions.no_rendezvous(pods, fleet, now - self._last_fleet)
        self._last_fleet = now
        return fleet

    def _connect(self, address: Address | None) -> None:
        if self._link and self._link.address != address:
            self._link.close()
            self._link = None
        if address and not self._link:
            self._link = RendezvousLink(address, self._changed.set)

    def _write(self, job: RefitJob, status: JobStatus, now: datetime, started: float) -> None:
        # The resource version keeps an operator that is being replaced from undoing a newer write.
        metadata = {"name": job.name, "resourceVersion": str(job.resource_version)}
        body = {"apiVersion": API_VERSION, "kind": "RefitJob", "metadata": metadata}
        where = job_path(job.namespace, job.name) + "/status"
        try:
            stored = self._api.send("PUT", where, body | {"status": status.to_json()})
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            self._refresh()
            return
        self.see_job(RefitJob.parse(stored))
        self._written = time.monotonic()
        self._writes += 1
        metrics.STATUS_WRITES.inc()
        if status.targets != job.status.targets:
            self._writes = 1
            metrics.TRIGGER_SECONDS.observe(self._written - started)
        for event in core.events(job, status, now):
            self._log.info("%s: %s", event["reason"], event["message"])
            if event["reason"] == core.REFITTED:
                if started < self._refitted_at + REFITTED_SECONDS:
                    continue
                self._refitted_at = started
            self._events.append(event)

    def _refresh(self) -> None:
        """Read the job anew, since a watch that restarts misses what was deleted in between."""
        last = self.job
        body = self._api.find(job_path(last.namespace, last.name))
        job = body and RefitJob.parse(body)
        if job and job.uid == self.job.uid and not job.deleting:
            self.see_job(job, read_after=last)
        else:
            self.stopped.set()

    def _provision(self) -> None:
        if time.monotonic() >= self._next_resync:
            self._next_resync = time.monotonic() + RESYNC_SECONDS
            try:
                self._resync()
            except BaseException:
                self._next_resync = 0
                raise

    def _post_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            try:
                self._api.send("POST", path("v1", "events", self.job.namespace), event)
            except ApiError as error:
                if error.code not in (400, 422):  # Such an Event would hold up all the others.
                    self._events.appendleft(event)
                raise

    def _resync(self) -> None:
        self._refresh()
        if self.stopped.is_set():
            return
        try:
            self._list_pods()
            self._provisioner.provision(self.job)
        except RefitError as error:
            self._problem = Reason.ProvisioningFailed(cause=error)
            raise
        # Before the first report, which would otherwise take the locations from the rendezvous.
        with suppress(ApiError):
            self._locate()
        self._problem, self._listed = None, True
        self._changed.set()
        self._refusal = find_refusal(self._api, self.job)

    def _list_pods(self) -> None:
        job = self.job
        selectors = [f"{names.JOB_LABEL}={job.name}"]
        selectors += [f"{each},!{names.JOB_LABEL}" for each in (job.trainers, job.engines) if each]
        with self._lock:
            self._seen_during_list.clear()
        where = path("v1", "pods", job.namespace)
        lists = [self._api.get(where, labelSelector=each)["items"] for each in selectors]
        listed = {pod.name: pod for items in lists for pod in map(Pod.parse, items)}
        with self._lock:
            newer = self._seen_during_list
            kept = {name: pod for name, pod in self._pods.items() if name in newer}
            self._pods = {name: pod for name, pod in listed.items() if name not in newer} | kept
