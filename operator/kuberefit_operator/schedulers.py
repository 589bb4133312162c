"""Fits a pod's sidecar to the scheduler that has made the pod, which its labels tell.

- KubeRay submits a RayJob once all its pods are Ready, and only then does an engine start.
- A JobSet can start one job only when another's pods are Ready, such as its trainer after its
  engines.
- A LeaderWorkerSet recreates a group when a container restarts, the sidecar included.
- Kueue takes a workload's quota from its templates, which lack the sidecar.
"""

from decimal import Decimal

from kubernetes.utils import parse_quantity

from kuberefit.net.kube import Api, ApiError, Json, path

_RAY = "ray.io/node-type"
_JOB_SET, _REPLICATED_JOB = (
    f"jobset.sigs.k8s.io/{each}-name" for each in ("jobset", "replicatedjob")
)
_JOB_SETS = "jobset.x-k8s.io/v1alpha2"
_GROUP = "leaderworkerset.sigs.k8s.io/name"
_KUEUE = "kueue.x-k8s.io/"


def is_awaited(pod: Json, namespace: str, api: Api) -> bool:
    """Tell whether its JobSet starts another job only once this pod is Ready."""
    labels = pod["metadata"]["labels"]
    if not (labels.get(_JOB_SET) and (own := labels.get(_REPLICATED_JOB))):
        return False
    try:
        spec = api.get(path(_JOB_SETS, "jobsets", namespace, labels[_JOB_SET]))["spec"]
    except ApiError as error:
        if error.code != 404:
            raise
        return False
    jobs = spec.get("replicatedJobs", [])
    if spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder":
        return any(job["name"] == own for job in jobs[:-1])
    awaited = (each for job in jobs for each in job.get("dependsOn", ()))
    return any((each["name"], each["status"]) == (own, "Ready") for each in awaited)


def flags(pod: Json, role: str, awaited: bool) -> list[str]:
    """Return the agent's flags for a pod with that role."""
    when_idle = _RAY in pod["metadata"]["labels"] or (awaited and role != "inference")
    wanted = {
        "--ready-when-idle": when_idle,
        "--ready-before-weights": awaited,
        "--supervise": counts_restarts(pod),
    }
    return [flag for flag, is_wanted in wanted.items() if is_wanted]


def counts_restarts(pod: Json) -> bool:
    return _GROUP in pod["metadata"]["labels"]


def has_a_quota(pod: Json) -> bool:
    metadata = pod["metadata"]
    marks = (*metadata["labels"], *(metadata.get("annotations") or ()))
    return any(each.startswith(_KUEUE) for each in marks)


def within_quota(pod: Json, resources: Json) -> tuple[Json, list[Json]]:
    """Take the sidecar's requests out of the largest container's, so that the pod's sum stays.

    Return the sidecar's resources, and a patch for that container. It gives up at most half.
    """
    limits, patch = resources.get("limits", {}), []
    requests = dict(resources.get("requests", {}))
    for name, unit in (("cpu", Decimal("0.001")), ("memory", Decimal(1))):
        wanted = parse_quantity(requests.get(name, limits.get(name, 0)))
        amounts = [_request(each, name) for each in pod["spec"]["containers"]]
        index = amounts.index(largest := max(amounts))
        share = min(wanted, largest / 2) // unit * unit
        # Also a request of 0 is written out, or the limit or a LimitRange would fill it in.
        requests[name] = f"{share:f}"
        if share:
            at = f"/spec/containers/{index}/resources/requests/{name}"
            patch.append({"op": "add", "path": at, "value": f"{largest - share:f}"})
    return resources | {"requests": requests}, patch


def _request(container: Json, name: str) -> Decimal:
    requests = (container.get("resources") or {}).get("requests") or {}
    amount: Decimal = parse_quantity(requests.get(name, 0))
    return amount
