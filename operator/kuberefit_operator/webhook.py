"""Answers the API server's admission reviews of new pods."""

import base64
import json

from kuberefit.kube import Api, ApiError, Json, job_path
from kuberefit_operator import injection, metrics, names
from kuberefit_operator.job import RefitJob
from kuberefit_operator.settings import Settings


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
    except ApiError as error:
        return _refuse(503, f"cannot read RefitJob {name!r}: {error}")
    job = body and RefitJob.parse(body)
    if not job or job.deleting:
        return _refuse(
            403,
            f"the label {names.JOB_LABEL} names RefitJob {name!r}, "
            f"which does not exist in namespace {namespace!r}",
        )
    response: Json = {"allowed": True, "warnings": injection.warnings(pod)}
    if patch := injection.inject(pod, job, settings, request["uid"]):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return response


def _refuse(code: int, message: str) -> Json:
    return {"allowed": False, "status": {"code": code, "message": message}}
