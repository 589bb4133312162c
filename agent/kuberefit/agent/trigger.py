"""An agent's trigger in a cluster: its own RefitJob's status.targetRevision."""

import logging
import random
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from kuberefit.kube import Api, ApiError, Json, job_path

log = logging.getLogger(__name__)

# Where the job's token Secret is mounted. The pod's own service account is the user's.
CREDENTIALS = Path("/var/run/secrets/kuberefit")

# A watch can die without a sound, so this bounds how late a target can be seen.
WATCH_SECONDS = 20
FIRST_RETRY_SECONDS = 0.2
LAST_RETRY_SECONDS = 10.0


def follow(
    namespace: str,
    name: str,
    kubeconfig: str | None,
    on_target: Callable[[int], None],
    stop: threading.Event,
) -> None:
    """Call `on_target` with 0, then with each new target, until `stop` is set.

    A target is never withdrawn: if the status is wiped or the job is deleted, the last one stands.
    """
    target = 0
    on_target(target)
    api: Api | None = None
    delay = FIRST_RETRY_SECONDS
    while not stop.is_set():
        try:
            api = api or (
                Api.from_kubeconfig(kubeconfig) if kubeconfig else Api.from_token(CREDENTIALS)
            )
            for job in _states(api, namespace, name):
                if stop.is_set():
                    return
                revision = job.get("status", {}).get("targetRevision", 0)
                if revision not in (0, target):
                    target = revision
                    on_target(target)
            delay = FIRST_RETRY_SECONDS
        except Exception as error:  # If this thread ended, the pod would go stale in silence.
            log.warning("Cannot follow RefitJob %s/%s: %s", namespace, name, error)
            api = None  # The credentials may have been replaced.
            delay = min(delay * 2, LAST_RETRY_SECONDS)
        stop.wait(delay * random.uniform(0.5, 1) if api is None else 0.01)


def _states(api: Api, namespace: str, name: str) -> Iterator[Json]:
    """The job now, and after each change, for as long as one watch lasts."""
    # RBAC grants list and watch of a single name only with this selector.
    only = f"metadata.name={name}"
    listed = api.get(job_path(namespace), fieldSelector=only)
    yield from listed["items"]
    since = listed["metadata"]["resourceVersion"]
    for event in api.watch(
        job_path(namespace), WATCH_SECONDS, fieldSelector=only, resourceVersion=since
    ):
        if event["type"] == "ERROR":
            raise ApiError(event["object"]["code"], event["object"]["message"])
        yield event["object"]
