"""An agent's trigger in a cluster: its own RefitJob's targetRevision, for each weight set."""

import logging
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path

from kuberefit.net.kube import Api, ApiError, Json, job_path
from kuberefit.net.protocol import DEFAULT_SET
from kuberefit.net.timing import Backoff

log = logging.getLogger(__name__)

# Where the job's token Secret is mounted. The pod's own service account is the user's.
CREDENTIALS = Path("/var/run/secrets/kuberefit")

# A watch lasts up to this long, and the next goes on where it ended.
WATCH_SECONDS = 3600
# The API server sends a bookmark about once a minute, so a watch that is silent for longer is dead.
SILENCE_SECONDS = 150.0
# How long the watch may be behind the rendezvous before the job is read in another way.
LAG_SECONDS = 2.0
FIRST_RETRY_SECONDS = 0.4
LAST_RETRY_SECONDS = 10.0


class Trigger:
    """Calls `on_targets` with 0, and then with each new target. An idle job costs no requests.

    If the status is wiped or the job is deleted, the last targets stand.
    `expected` gives the targets that the operator has told the rendezvous, or 0.
    `on_problem` is told why the job cannot be read, and "" once it can.
    `on_outage` is told whether the job's status says that the rendezvous is down.
    """

    def __init__(
        self,
        job: tuple[str, str],
        kubeconfig: str | None,
        on_targets: Callable[[dict[str, int]], None],
        expected: Callable[[], dict[str, int]] = dict,
        on_problem: Callable[[str], None] = lambda problem: None,
        on_outage: Callable[[bool], None] = lambda down: None,
    ) -> None:
        self._job, self._kubeconfig = job, kubeconfig
        self._on_targets, self._expected, self._on_problem = on_targets, expected, on_problem
        self._on_outage = on_outage
        # RBAC grants list and watch of a single name only with this selector.
        self._path, self._selector = job_path(job[0]), f"metadata.name={job[1]}"
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._api: Api | None = None
        # With the resource version of the job that they were read from.
        self._targets, self._read_at = {DEFAULT_SET: 0}, 0
        on_targets(self._targets)
        for step in (self._follow, self._check):
            threading.Thread(target=self._repeat, args=(step,), name="trigger", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def _repeat(self, step: Callable[[], None]) -> None:
        backoff, failures = Backoff(FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS), 0
        while not self._stopped.is_set():
            began = time.monotonic()
            try:
                step()
            except Exception as error:  # If this thread ended, the pod would go stale in silence.
                log.warning("Cannot follow RefitJob %s/%s: %s", *self._job, error)
                self._on_problem(str(error))
                self._api = None  # The credentials may have been replaced.
                lasted = time.monotonic() - began > LAST_RETRY_SECONDS
                failures = 1 if lasted else failures + 1
                self._stopped.wait(backoff.delay(failures) * random.uniform(0.5, 1))

    def _follow(self) -> None:
        since = self._read(afresh=True)
        while not self._stopped.wait(0.01):
            for event in self._connect().watch(
                self._path,
                random.randint(WATCH_SECONDS // 2, WATCH_SECONDS),
                SILENCE_SECONDS,
                fieldSelector=self._selector,
                resourceVersion=since,
                allowWatchBookmarks="true",
            ):
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                since = event["object"]["metadata"]["resourceVersion"]
                self._on_problem("")
                self._see(event["object"])

    def _check(self) -> None:
        """Read the job directly when the watch lags the rendezvous, since it can die unnoticed."""
        backoff, tries, behind_at = Backoff(LAG_SECONDS, LAST_RETRY_SECONDS), 1, None
        while not self._stopped.wait(backoff.delay(tries)):
            targets, expected = self._targets, self._expected().items()
            behind = any(target not in (0, targets.get(name)) for name, target in expected)
            if stuck := behind and behind_at == targets:
                self._read(afresh=False)
            # If that has not helped, it is the operator's write that is held up.
            in_vain = stuck and self._targets == targets
            tries = tries + 1 if in_vain else 1
            behind_at = targets if behind else None

    def _read(self, afresh: bool) -> str:
        """Read the job, and return the resource version to watch from."""
        listed = self._connect().get(self._path, fieldSelector=self._selector)
        self._on_problem("")
        if afresh:
            self._read_at = 0  # A cluster that was restored from a backup counts anew.
        for job in listed["items"]:
            self._see(job)
        return str(listed["metadata"]["resourceVersion"])

    def _see(self, job: Json) -> None:
        status = job.get("status", {})
        sets = {DEFAULT_SET: status} | {each["name"]: each for each in status.get("weightSets", ())}
        found = {name: at for name, each in sets.items() if (at := each.get("targetRevision"))}
        version = int(job["metadata"]["resourceVersion"])
        with self._lock:
            if found and version > self._read_at and not self._stopped.is_set():
                # The operator cannot tell what is published while it has no rendezvous.
                said = ((each["type"], each["status"]) for each in status.get("conditions", ()))
                self._on_outage(("Published", "Unknown") in said)
                targets = {DEFAULT_SET: self._targets[DEFAULT_SET]} | found
                if targets != self._targets:
                    self._on_targets(targets)
                self._targets, self._read_at = targets, version

    def _connect(self) -> Api:
        api = self._api = self._api or (
            Api.from_kubeconfig(self._kubeconfig)
            if self._kubeconfig
            else Api.from_token(CREDENTIALS)
        )
        return api
