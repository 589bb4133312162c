"""Watches RefitJobs and their pods through kopf, and keeps a reconciler for each job.

Only kopf's `on.event` handlers are used. They see every change, and keep neither finalizers nor
annotations on what they watch.
"""

import asyncio
import logging
import socket
import threading
from contextlib import suppress
from typing import Any

import kopf

from kuberefit.errors import RefitError
from kuberefit.net.kube import API_VERSION, Api, ApiError, job_path, path
from kuberefit_operator import metrics, names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.lookups import Nodes
from kuberefit_operator.pod import Pod
from kuberefit_operator.reconciler import Reconciler
from kuberefit_operator.settings import Settings

log = logging.getLogger(__name__)


class Jobs:
    """Runs a reconciler for each known job while this replica leads. Any thread may call it."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings, self._nodes = api, settings, Nodes(api)
        self._lock = threading.Lock()
        self._leading = False
        # Both by the namespace and the name.
        self._known: dict[tuple[str, str], RefitJob] = {}
        self._reconcilers: dict[tuple[str, str], Reconciler] = {}

    def reconciled(self) -> list[RefitJob]:
        with self._lock:
            return [each.job for each in self._reconcilers.values() if not each.stopped.is_set()]

    def lead(self, leading: bool) -> None:
        with self._lock:
            if leading != self._leading:
                log.info("Leading" if leading else "No longer leading")
                metrics.LEADER.set(leading)
                self._leading = leading
                for key in self._known:
                    self._restart(key)

    def see_job(self, job: RefitJob, gone: bool) -> None:
        """Take an event. It may ask the API server, so no event loop calls it."""
        key = job.namespace, job.name
        known = self._known.get(key)
        if known and known.uid != job.uid and not (gone or self._exists(job)):
            return
        with self._lock:
            known = self._known.get(key)
            same = known is not None and known.uid == job.uid
            if gone and same:
                del self._known[key]
                self._restart(key)
            elif not gone:
                self._known[key] = job
                if not same:
                    self._restart(key)
                elif key in self._reconcilers:
                    self._reconcilers[key].see_job(job)

    def see_pod(self, namespace: str, pod: Pod, gone: bool) -> None:
        if reconciler := self._reconcilers.get((namespace, pod.labels.get(names.JOB_LABEL, ""))):
            reconciler.see_pod(pod, gone)

    def forget(self, namespace: str) -> None:
        """Drop the jobs of a namespace, or of all if it is empty."""
        with self._lock:
            for key in [key for key in self._known if namespace in ("", key[0])]:
                del self._known[key]
                self._restart(key)

    def _exists(self, job: RefitJob) -> bool:
        """Tell which of two jobs of one name is there. After a restore, that can be the older."""
        try:
            live = self._api.find(job_path(job.namespace, job.name))
        except ApiError:
            return True  # If it is not, its reconciler stops, and the next event mends that.
        return live is not None and live["metadata"]["uid"] == job.uid

    def _restart(self, key: tuple[str, str]) -> None:
        if old := self._reconcilers.pop(key, None):
            old.stopped.set()
        if self._leading and (job := self._known.get(key)):
            self._reconcilers[key] = Reconciler(job, self._api, self._settings, self._nodes)


# A watch can die without a sound, so this bounds how late a change can be seen.
WATCH_SECONDS = 20
# How often it asks which namespaces it may watch.
PROBE_SECONDS = 10.0
# kopf's waits between the tries of one request. A probe comes before they are used up.
BACKOFFS: tuple[float, ...] = (1, 1, 2, 3, 5, 8)


class Watches:
    """Runs kopf's watches. kopf ends all when one is refused, so they restart without that one.

    The namespace "" stands for the whole cluster.
    """

    def __init__(self, api: Api, settings: Settings, jobs: Jobs) -> None:
        self._api, self._jobs = api, jobs
        self._namespaces = settings.namespaces or [""]
        # Why each is not watched.
        self._refused: dict[str, str] = {}
        # kopf is kept off the main thread, since it cancels every task of its loop as it ends.
        logging.getLogger("kopf._core.reactor.running").addFilter(
            lambda record: not str(record.msg).startswith("OS signals are ignored")
        )

    @property
    def _allowed(self) -> list[str]:
        return [each for each in self._namespaces if each not in self._refused]

    def check(self) -> None:
        """Raise if there is nothing that it may watch."""
        self._probe()
        if not self._allowed:
            raise RefitError(f"Cannot list RefitJobs: {self._refused[self._namespaces[0]]}")

    def step(self) -> None:
        """Watch until that fails, or until the namespaces that it may watch have changed."""
        self._probe()
        if self._allowed:
            asyncio.run(self._watch(self._allowed))

    def _probe(self) -> None:
        for namespace in self._namespaces:
            try:
                self._api.get(job_path(namespace), limit="1")
                self._api.get(path("v1", "pods", namespace), limit="1")
            except ApiError as error:
                if error.code not in (403, 404):
                    raise
                cause = "the CRD is not installed." if error.code == 404 else str(error)
                if self._refused.get(namespace) != cause:
                    log.warning("Not watching %s: %s", namespace or "the cluster", cause)
                self._refused[namespace] = cause
                self._jobs.forget(namespace)
            else:
                self._refused.pop(namespace, None)
            metrics.NAMESPACE_REFUSED.labels(namespace).set(namespace in self._refused)

    async def _watch(self, namespaces: list[str]) -> None:
        registry, over = kopf.OperatorRegistry(), asyncio.Event()

        async def note_the_end(**_: Any) -> None:
            over.set()

        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.cleanup(registry=registry)(note_the_end)
        kopf.on.event(API_VERSION, "refitjobs", registry=registry)(self._job_changed)
        kopf.on.event("v1", "pods", registry=registry)(self._pod_changed)
        running = asyncio.create_task(
            kopf.operator(
                registry=registry,
                settings=_kopf_settings(),
                standalone=True,
                # By default kopf asks for the user's name, which a container's user may not have.
                identity=socket.gethostname(),  # type: ignore[arg-type]
                clusterwide=namespaces == [""],
                namespaces=list(filter(None, namespaces)),
                stop_flag=over,
            )
        )
        running.add_done_callback(lambda _: over.set())
        while namespaces == self._allowed and not await _is_set(over, PROBE_SECONDS):
            with suppress(ApiError):
                await asyncio.to_thread(self._probe)
        over.set()
        await asyncio.wait([running], timeout=1)
        # Once a watch has failed, the others can outlive a cancellation, and kopf never returns.
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=0.1)
        if not running.cancelled() and (error := running.exception()):
            raise RefitError(f"The watches have failed, and will start again: {error}")

    async def _job_changed(self, event: Any, **_: Any) -> None:
        job = RefitJob.parse(event["object"])
        gone = event["type"] == "DELETED" or job.deleting
        await asyncio.to_thread(self._jobs.see_job, job, gone)

    async def _pod_changed(self, event: Any, namespace: str | None, **_: Any) -> None:
        self._jobs.see_pod(namespace or "", Pod.parse(event["object"]), event["type"] == "DELETED")


async def _is_set(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning needs cluster-wide rights, which an operator for listed namespaces does not have.
    settings.scanning.disabled = True
    settings.networking.request_timeout = 30
    settings.networking.error_backoffs = BACKOFFS
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS * 1.25
    settings.watching.label_selectors["v1", "pods"] = names.JOB_LABEL
    return settings
