"""What the operator makes for a job, what a job's credentials open, and what deletion leaves."""

import re
import sys
from dataclasses import replace

import pytest

from kuberefit.errors import Unauthorized, Unreachable
from kuberefit.net.address import Address
from kuberefit.net.kube import Api, ApiError, job_path, path
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Policy
from tests.operator.platform import OPERATOR, SYSTEM
from tests.support.control_plane import Clients, eventually, write_kubeconfig

KINDS = "secrets,serviceaccounts,roles,rolebindings,networkpolicies,services,deployments"


@pytest.fixture(scope="module")
def jobs(platform):
    namespace = platform.namespace("children")
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    platform.api.send("PATCH", f"/api/v1/namespaces/{namespace}", restricted, "merge-patch+json")
    jobs = [platform.create_job(namespace, name) for name in ("ours", "theirs")]
    for job in jobs:
        job.await_reason("Ready", "WaitingForTrainer")
    yield jobs
    platform.api.send("DELETE", job_path(namespace), None)


def children(job, kinds=KINDS):
    selector = f"--selector=kuberefit.dev/job={job.name}"
    return job.platform.clients.get(kinds, "-n", job.namespace, selector)["items"]


def test_a_job_with_no_spec_gets_children_that_it_owns(jobs):
    job = jobs[0]
    found = children(job)
    assert len(found) == 8
    for child in found:
        assert [o["uid"] for o in child["metadata"]["ownerReferences"]] == [
            job.body["metadata"]["uid"]
        ]
        assert "finalizers" not in child["metadata"]


def test_the_network_policy_selects_only_the_rendezvous(jobs):
    (policy,) = children(jobs[0], "networkpolicies")
    assert policy["spec"]["policyTypes"] == ["Ingress"]
    assert policy["spec"]["podSelector"]["matchLabels"] == {
        "kuberefit.dev/job": "ours",
        "kuberefit.dev/rendezvous": "true",
    }
    members, operator = policy["spec"]["ingress"][0]["from"]
    assert members == {"podSelector": {"matchLabels": {"kuberefit.dev/job": "ours"}}}
    (pod,) = jobs[0].platform.clients.get("pods", "-n", SYSTEM)["items"]
    assert operator["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_one_jobs_credential_does_not_open_anothers_rendezvous(jobs):
    ours, theirs = (job.address() for job in jobs)
    with RendezvousClient(ours) as connection:
        assert not connection.fleet().settling
    with (
        RendezvousClient(replace(theirs, token=ours.token)) as connection,
        pytest.raises(Unauthorized),
    ):
        connection.fleet()
    wrong = replace(theirs, certificate=ours.certificate)
    with RendezvousClient(wrong) as connection, pytest.raises(Unreachable):
        connection.fleet()


@pytest.mark.parametrize(("key", "access"), [("address", "publish"), ("read-address", "read")])
def test_no_address_that_a_pod_mounts_can_steer_the_job(jobs, key, access):
    assert jobs[0].secret("token") not in jobs[0].secret(key)
    with RendezvousClient(jobs[0].address(key)) as connection:
        connection.fleet()
        with pytest.raises(Unauthorized, match=f"token to {access} cannot"):
            connection.set_policy(Policy(suspend=True))


def test_a_secret_from_before_roles_keeps_its_identity_and_gains_the_new_address(jobs, platform):
    job, where = jobs[0], path("v1", "secrets", "children", "refit-ours")
    before = platform.api.get(where)["data"]
    old = replace(Address.parse(job.secret("address")), token=job.secret("token")).reveal()
    platform.patch(where, data={"read-address": None}, stringData={"address": old})
    eventually(lambda: platform.api.get(where)["data"] == before)


def test_an_agent_can_read_its_own_job_and_nothing_else(jobs, plane, tmp_path):
    token = jobs[0].secret("token", ".token")
    api = Api.from_kubeconfig(
        str(write_kubeconfig(tmp_path / "k", plane.server, token, plane.authority))
    )
    own = job_path("children", "ours")
    assert api.get(own)["metadata"]["name"] == "ours"
    for method, where in [
        ("GET", job_path("children", "theirs")),
        ("GET", job_path("children")),
        ("GET", path("v1", "secrets", "children", "refit-ours")),
        ("GET", path("v1", "pods", "children")),
        ("PUT", f"{own}/status"),
        ("DELETE", own),
    ]:
        with pytest.raises(ApiError) as refusal:
            api.send(method, where, {} if method == "PUT" else None)
        assert refusal.value.code == 403


def test_status_shows_the_conditions_to_one_who_may_only_read_the_job(jobs, plane, tmp_path):
    token = jobs[0].secret("token", ".token")
    viewer = Clients(
        write_kubeconfig(tmp_path / "k", plane.server, token, plane.authority), tmp_path
    )
    text = viewer.run(
        sys.executable, "-m", "kuberefit", "status", "ours", "-n", "children"
    ).decode()
    assert re.search(r"^Published +False +WaitingForTrainer", text, re.MULTILINE)
    assert "who may read the job's Secret" in text


@pytest.mark.parametrize(
    ("verb", "resource"),
    [("list", "secrets"), ("delete", "deployments"), ("delete", "pods"), ("patch", "refitjobs")],
)
def test_the_operator_lacks_rights_that_it_does_not_need(platform, verb, resource):
    group = {"deployments": "apps", "refitjobs": "kuberefit.dev"}.get(resource, "")
    spec = {
        "user": f"system:serviceaccount:{SYSTEM}:{OPERATOR}",
        "resourceAttributes": {"verb": verb, "group": group, "resource": resource},
    }
    where = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    assert not platform.api.send("POST", where, {"spec": spec})["status"]["allowed"]


def test_a_deleted_secret_comes_back_unchanged_and_an_edit_is_undone(jobs, platform):
    job, api = jobs[0], platform.api
    before = job.secret("address")
    where = path("v1", "secrets", job.namespace, "refit-ours")
    api.send("DELETE", where, None)
    service = path("v1", "services", job.namespace, "refit-ours")
    edit = {"spec": {"selector": {"kuberefit.dev/job": "theirs"}}}
    api.send("PATCH", service, edit, "merge-patch+json")
    eventually(lambda: api.find(where))
    eventually(lambda: api.get(service)["spec"]["selector"]["kuberefit.dev/job"] == "ours")
    assert job.secret("address") == before


def test_a_users_object_of_the_same_name_is_left_alone_and_named(jobs, platform):
    mine = {"metadata": {"name": "refit-clash"}, "stringData": {"token": "mine"}}
    platform.api.send("POST", path("v1", "secrets", "children"), mine)
    job = platform.create_job("children", "clash")
    assert "Secret refit-clash" in job.await_reason("Ready", "ProvisioningFailed")["message"]
    assert job.secret("token") == "mine"
    eventually(lambda: [e for e in job.events() if e["reason"] == "ProvisioningFailed"])


def test_deleting_a_job_leaves_nothing_behind(jobs, platform):
    job = jobs[1]
    platform.clients.kubectl("delete", "refitjob", "-n", job.namespace, job.name, "--timeout=30s")
    eventually(lambda: not children(job, f"{KINDS},replicasets,pods"))
    assert children(jobs[0])
