"""The effects around the core, for one job.

Writing the status is on the path of every refit. Children, lists and Events may be slow or may
keep failing, so each of the three steps has a thread of its own.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from kuberefit.errors import RefitError
from kuberefit.kube import API_VERSION, Api, ApiError, Json, job_path, path
from kuberefit.v1.fleet_pb2 import Fleet
from kuberefit.wire.address import Address
from kuberefit_operator import core, findings, metrics, names
from kuberefit_operator.events import events
from kuberefit_operator.job import RefitJob
from kuberefit_operator.link import Link
from kuberefit_operator.pod import Pod
from kuberefit_operator.provisioner import Provisioner
from kuberefit_operator.reasons import Finding, Reason
from kuberefit_operator.settings import Settings
from kuberefit_operator.status import Status

log = logging.getLogger(__name__)

# Deadlines and held-back writes fall due with no event to tell of it.
TICK_SECONDS = 0.5
# Finds what no watch shows: a child that was edited, a selected pod that lacks our label.
RESYNC_SECONDS = 30.0
LAST_RETRY_SECONDS = 10.0
MAX_WAITING_EVENTS = 256
OLD_CRD = "the RefitJob CRD is too old for weight sets. Apply this release's crds/refitjobs.yaml."


class Reconciler:
    def __init__(self, job: RefitJob, api: Api, settings: Settings) -> None:
        self.job = job
        self.stopped = threading.Event()
        self._api = api
        self._log = logging.LoggerAdapter(log, {"job": str(job)})
        self._provisioner = Provisioner(api, settings)
        self._lock = threading.Lock()
        self._pods: dict[str, Pod] = {}
        self._seen_during_list: set[str] = set()
        # Each stays until it has been posted.
        self._events: deque[Json] = deque(maxlen=MAX_WAITING_EVENTS)
        self._changed = threading.Event()
        self._next_resync = 0.0
        self._listed = False
        self._problem: Finding | None = None
        # When the API server last dropped status.weightSets from a write.
        self._sets_pruned_at = -math.inf
        self._link: Link | None = None
        self._last_fleet = datetime.now(UTC)
        # As if just written, so that a restart of the operator finds the fleet before it reports.
        self._writes, self._written = 0, time.monotonic()
        threading.Thread(target=self._follow_fleet, daemon=True).start()
        for step in (self._provision, self._post_events):
            threading.Thread(
                target=self._repeat, args=(step, self.stopped.wait), daemon=True
            ).start()

    def see_job(self, job: RefitJob) -> None:
        with self._lock:
            if job.resource_version <= self.job.resource_version:
                return
            if (job.trainers, job.engines) != (self.job.trainers, self.job.engines):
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
            if gone and pod.is_rendezvous:
                self._next_resync = 0
        self._changed.set()

    def _repeat(self, step: Callable[[], None], wait: Callable[[float], object]) -> None:
        failures = 0
        while not self.stopped.is_set():
            try:
                step()
            except Exception as error:
                self._log.warning("%s", error, exc_info=not isinstance(error, RefitError))
                metrics.ERRORS.labels(step.__name__.strip("_")).inc()
                failures = min(failures + 1, 10)
                self.stopped.wait(min(0.1 * 2**failures, LAST_RETRY_SECONDS))
            else:
                failures = 0
                wait(TICK_SECONDS)

    def _follow_fleet(self) -> None:
        self._repeat(self._report, self._changed.wait)
        self._connect(None)

    def _report(self) -> None:
        self._changed.clear()
        now = datetime.now(UTC).replace(microsecond=0)
        with self._lock:
            job, pods = self.job, list(self._pods.values())
        if not self._listed and not self._problem:
            return
        fleet = self._fleet(pods, now)
        problem = self._problem
        if time.monotonic() < self._sets_pruned_at + RESYNC_SECONDS:
            problem = problem or Reason.ProvisioningFailed(cause=OLD_CRD)
        status = core.next_status(job, pods, fleet, now, problem)
        if problem is not self._problem:
            status = replace(status, weight_sets=None)
        started = time.monotonic()
        if self._link and isinstance(fleet, Fleet):
            # First, so that no agent acts on a new target under an old policy.
            self._link.give(job.steering.policy_for(status.targets))
        if core.is_due(job.status, status, self._writes, started - self._written):
            self._write(job, status, now, started)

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
            return findings.no_rendezvous(pods, fleet, now - self._last_fleet)
        self._last_fleet = now
        return fleet

    def _connect(self, address: Address | None) -> None:
        if self._link and self._link.address != address:
            self._link.close()
            self._link = None
        if address and not self._link:
            self._link = Link(address, self._changed.set)

    def _write(self, job: RefitJob, status: Status, now: datetime, started: float) -> None:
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
        if status.weight_sets and "weightSets" not in stored.get("status", {}):
            self._sets_pruned_at = self._written
        metrics.STATUS_WRITES.inc()
        if status.targets != job.status.targets:
            self._writes = 1
            metrics.TRIGGER_SECONDS.observe(self._written - started)
        for event in events(job, status, now):
            self._log.info("%s: %s", event["reason"], event["message"])
            self._events.append(event)

    def _refresh(self) -> None:
        """A watch that starts again does not tell of what was deleted in between."""
        body = self._api.find(job_path(self.job.namespace, self.job.name))
        job = body and RefitJob.parse(body)
        if job and job.uid == self.job.uid and not job.deleting:
            self.see_job(job)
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
        self._problem, self._listed = None, True
        self._changed.set()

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
