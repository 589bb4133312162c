"""Workloads of a job whose pods the API server refuses, as a quota or a LimitRange makes it do.

Such a pod never exists. Only an Event of its controller tells of it.
"""

from kuberefit.net.kube import Api, Json, path
from kuberefit_operator import names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.reasons import Finding, Reason
from kuberefit_operator.webhook import NO_SUCH_JOB

_PLURALS = {
    ("apps/v1", "ReplicaSet"): "replicasets",
    ("apps/v1", "StatefulSet"): "statefulsets",
    ("batch/v1", "Job"): "jobs",
}


def find_refusal(api: Api, job: RefitJob) -> Finding | None:
    events = api.get(path("v1", "events", job.namespace), fieldSelector="reason=FailedCreate")
    by_time = sorted(events["items"], key=lambda event: event.get("lastTimestamp") or "")
    for event in {each["involvedObject"].get("uid"): each for each in by_time}.values():
        about, message = event["involvedObject"], event.get("message", "")
        plural = _PLURALS.get((about.get("apiVersion"), about.get("kind")))
        # One from before the job was applied is mended at the controller's next try.
        if plural is None or NO_SUCH_JOB in message:
            continue
        workload = api.find(path(about["apiVersion"], plural, job.namespace, about["name"]))
        if workload and workload["metadata"]["uid"] == about.get("uid") and _lacks_pods(workload):
            labels = workload["spec"]["template"]["metadata"].get("labels", {})
            if labels.get(names.JOB_LABEL) == job.name:
                return Reason.PodsRefused(who=f"{about['kind']} {about['name']}", cause=message)
    return None


def _lacks_pods(workload: Json) -> bool:
    spec, status = workload["spec"], workload.get("status", {})
    if workload["kind"] != "Job":
        return bool(status.get("replicas", 0) < spec["replicas"])
    over = spec.get("suspend") or any(c["status"] == "True" for c in status.get("conditions", ()))
    wanted = min(spec["parallelism"], spec.get("completions", spec["parallelism"]))
    return not over and status.get("active", 0) + status.get("succeeded", 0) < wanted
