"""What a real API server lets the operator's own service account do, in dry runs."""

import copy
from dataclasses import replace

import pytest

from kuberefit.net.kube import Api, ApiError, job_path, path
from kuberefit.rendezvous.identity import Identity
from kuberefit_operator import children
from kuberefit_operator.job import RefitJob
from kuberefit_operator.release import Release
from kuberefit_operator.watches import Jobs
from tests.operator import builders, charts
from tests.operator.platform import OPERATOR, SYSTEM, pod_manifest
from tests.support.control_plane import write_kubeconfig

# It has no RefitJob.
NAMESPACE = "bystander"
RELEASE = Release("0.3.0", "operator:1", "agent:1")
POD = "spec.template.spec"


@pytest.fixture(scope="module")
def operator(platform, plane):
    platform.namespace(NAMESPACE)
    account = path("v1", "serviceaccounts", SYSTEM, OPERATOR)
    token = platform.api.send("POST", f"{account}/token", {})["status"]["token"]
    file = write_kubeconfig(plane.folder / "operator", plane.server, token, plane.authority)
    return Api.from_kubeconfig(str(file))


def child(kind):
    job = replace(builders.job(store={"claimName": "theirs"}), namespace=NAMESPACE)
    if kind == "store":
        return children.store(job, RELEASE, charts.settings())
    made = children.children(job, Identity.generate(), RELEASE, charts.settings())
    return copy.deepcopy([each for each in made if each["kind"] == kind][-1])


def create(api, body):
    return api.send("POST", children._path_of(body).rpartition("/")[0], body, dryRun="All")


def patch(api, where, body):
    return api.send("PATCH", where, body, "strategic-merge-patch+json", dryRun="All")


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("Secret", "metadata.annotations", {"kubernetes.io/service-account.name": "default"}),
        ("ServiceAccount", "metadata.name", "admin"),
        ("Role", "rules", [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["patch"]}]),
        ("Service", "spec.externalIPs", ["192.0.2.1"]),
        ("NetworkPolicy", "spec.podSelector", {}),
        ("Deployment", f"{POD}.automountServiceAccountToken", True),
        ("Deployment", f"{POD}.serviceAccountName", "admin"),
        ("Deployment", f"{POD}.hostPID", True),
        ("Deployment", f"{POD}.containers.0.securityContext.runAsNonRoot", False),
        ("Deployment", f"{POD}.containers.0.envFrom", [{"secretRef": {"name": "theirs"}}]),
        ("Deployment", f"{POD}.volumes.0.secret", {"secretName": "theirs"}),
        ("Deployment", f"{POD}.volumes.0", {"name": "identity", "hostPath": {"path": "/"}}),
    ],
)
def test_it_can_make_a_jobs_objects_and_nothing_more_powerful(operator, kind, field, value):
    create(operator, body := child(kind))
    *parents, last = [int(each) if each.isdigit() else each for each in field.split(".")]
    holder = body
    for each in parents:
        holder = holder[each]
    holder[last] = value
    with pytest.raises(ApiError, match=r"ValidatingAdmissionPolicy 'confined\."):
        create(operator, body)


def test_it_runs_no_store_where_there_is_no_job(operator):
    with pytest.raises(ApiError, match=r"ValidatingAdmissionPolicy 'stores\."):
        create(operator, child("store"))
    (unlabelled := child("store"))["metadata"]["labels"].pop("kuberefit.dev/store")
    with pytest.raises(ApiError, match="not kuberefit's"):
        create(operator, unlabelled)


@pytest.mark.parametrize("name", ["theirs", "refit-theirs"])
def test_it_can_read_no_secret_of_anothers(operator, platform, name):
    secrets = path("v1", "secrets", NAMESPACE)
    platform.api.send("POST", secrets, {"metadata": {"name": name}, "stringData": {"a": "b"}})
    labels = {"app.kubernetes.io/managed-by": "kuberefit", "kuberefit.dev/job": "theirs"}
    with pytest.raises(ApiError, match="cannot get"):
        operator.get(f"{secrets}/{name}")
    for body in ({}, {"metadata": {"labels": labels}}):
        with pytest.raises(ApiError, match="not kuberefit's"):
            patch(operator, f"{secrets}/{name}", body)


def test_of_a_pod_it_changes_only_its_own_labels(operator, platform):
    platform.api.send("POST", path("v1", "pods", NAMESPACE), pod_manifest("p", {"app": "a"}))
    where = path("v1", "pods", NAMESPACE, "p")
    patch(operator, where, {"metadata": {"labels": {"kuberefit.dev/version": "7"}}})
    for body in (
        {"spec": {"containers": [{"name": "main", "image": "other"}]}},
        {"metadata": {"labels": {"app": None}}},
        {"metadata": {"annotations": {"a": "b"}}},
    ):
        with pytest.raises(ApiError, match="only its own labels"):
            patch(operator, where, body)


def test_it_cannot_point_its_webhook_at_anything_else(operator):
    kind = "admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations", None
    where, name = path(*kind, f"{OPERATOR}.{SYSTEM}"), {"name": "sidecar.kuberefit.dev"}
    patch(operator, where, {"webhooks": [name | {"clientConfig": {"caBundle": ""}}]})
    for change in (
        {"objectSelector": {"matchExpressions": None}},
        {"clientConfig": {"service": {"name": "other"}}},
    ):
        with pytest.raises(ApiError, match="only the caBundle"):
            patch(operator, where, {"webhooks": [name | change]})


def test_the_rendezvous_is_open_to_nobody_but_the_job_and_the_operator(operator):
    (rule,) = create(operator, child("NetworkPolicy"))["spec"]["ingress"]
    assert [each["port"] for each in rule["ports"]] == [7630, 7631] and len(rule["from"]) == 2


def test_after_a_restore_it_follows_the_job_that_is_there_whatever_its_resource_version(platform):
    created = platform.create_job(platform.namespace("restored"), "grpo")
    try:
        live = RefitJob.parse(platform.api.get(job_path("restored", "grpo")))
        jobs = Jobs(platform.api, charts.settings())
        lost = replace(live, uid="made after the backup", resource_version=10**9)
        for event in (lost, live, lost):
            jobs.see_job(event, gone=False)
        assert jobs._known["restored", "grpo"] == live
    finally:
        created.delete()
