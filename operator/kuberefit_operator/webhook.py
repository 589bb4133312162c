"""Answers the API server's admission reviews of new pods."""

import base64
import json

from kuberefit.errors import RefitError
from kuberefit.net.kube import Api, ApiError, Json, job_path, path
from kuberefit_operator import injection, metrics, names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.release import Release, recorded_in, release_of
from kuberefit_operator.settings import Settings

NO_SUCH_JOB = "which does not exist in namespace"


def review(body: Json, api: Api, settings: Settings) -> Json:
    request = body["request"]
    response = _decide(request, api, settings)
    metrics.ADMISSIONS.labels("allowed" if response["allowed"] else "refused").inc()
    return {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": request["uid"], **response},
    }


def _decide(request: Json, api: Api, settings: Settings) -> Json:
    pod, namespace = request["object"], request["namespace"]
    name = pod["metadata"]["labels"][names.JOB_LABEL]
    try:
        # Not from the watch, which may lag when a job and its pods are applied together.
        body = api.find(job_path(namespace, name)) if name else None
        job = RefitJob.parse(body) if body else None
        running = _running_release(api, job) if job else None
    except ApiError as error:
        return _refuse(503, f"cannot read RefitJob {name!r}: {error}")
    if not job or job.deleting:
        return _refuse(
            403,
            f"the label {names.JOB_LABEL} names RefitJob {name!r}, {NO_SUCH_JOB} {namespace!r}",
        )
    try:
        release = release_of(job, running, settings)
    except RefitError as error:
        return _refuse(403, str(error))
    response: Json = {"allowed": True, "warnings": injection.warnings(pod)}
    if patch := injection.inject(pod, job, release, settings, request["uid"]):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return response


def _running_release(api: Api, job: RefitJob) -> Release | None:
    live = api.find(path("apps/v1", "deployments", job.namespace, names.child(job.name)))
    owners = live["metadata"].get("ownerReferences", ()) if live else ()
    return recorded_in(live) if live and any(each["uid"] == job.uid for each in owners) else None


def _refuse(code: int, message: str) -> Json:
    return {"allowed": False, "status": {"code": code, "message": message}}
