"""The RefitJobs that the watches have shown. Each has a reconciler while this replica leads."""

import logging
import threading

from kuberefit.net.kube import Api
from kuberefit_operator import metrics, names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.nodes import Nodes
from kuberefit_operator.pod import Pod
from kuberefit_operator.reconciler import Reconciler
from kuberefit_operator.settings import Settings

log = logging.getLogger(__name__)


class Jobs:
    """Any thread may call it."""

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
        key = job.namespace, job.name
        with self._lock:
            known = self._known.get(key)
            same = known is not None and known.uid == job.uid
            if gone and same:
                del self._known[key]
                self._restart(key)
            elif not gone and (known is None or job.resource_version > known.resource_version):
                self._known[key] = job
                if not same:
                    self._restart(key)
                elif key in self._reconcilers:
                    self._reconcilers[key].see_job(job)

    def see_pod(self, namespace: str, pod: Pod, gone: bool) -> None:
        if reconciler := self._reconcilers.get((namespace, pod.labels.get(names.JOB_LABEL, ""))):
            reconciler.see_pod(pod, gone)

    def forget(self, namespace: str) -> None:
        """Those of all namespaces, if it is empty."""
        with self._lock:
            for key in [key for key in self._known if namespace in ("", key[0])]:
                del self._known[key]
                self._restart(key)

    def _restart(self, key: tuple[str, str]) -> None:
        if old := self._reconcilers.pop(key, None):
            old.stopped.set()
        if self._leading and (job := self._known.get(key)):
            self._reconcilers[key] = Reconciler(job, self._api, self._settings, self._nodes)
