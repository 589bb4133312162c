"""A release for listed namespaces, with the user's certificate, from install to uninstall.

It has a control plane of its own. The tests are steps, and run in order.
"""

import base64
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest

from kuberefit.net.certificates import self_signed
from kuberefit.net.kube import ApiError, job_path, path
from tests.operator import charts
from tests.operator.live import scrape
from tests.operator.platform import OPERATOR, RELEASE, SYSTEM, Job, installed, pod_manifest
from tests.support.control_plane import ControlPlane, eventually

CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/refitjobs.kuberefit.dev"
SECRET = path("v1", "secrets", SYSTEM, "mine")
FIRST, SECOND = (self_signed(f"{OPERATOR}.{SYSTEM}.svc", timedelta(days)) for days in (1, 2))


def secret_data(pair):
    return dict(
        zip(("tls.crt", "tls.key"), (base64.b64encode(x).decode() for x in pair), strict=True)
    )


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("values") / "ca.crt"
    bundle.write_bytes(FIRST[0] + SECOND[0])
    certificate = ["--set=certificate.secretName=mine", f"--set-file=certificate.caBundle={bundle}"]
    return ["--set=namespaces={gone,team}", *certificate]


@pytest.fixture(scope="module")
def narrow(values):
    with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder)) as plane:
        for name in ("gone", "team", SYSTEM):
            plane.api.send("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        secret = {"metadata": {"name": "mine"}, "data": secret_data(FIRST)}
        plane.api.send("POST", path("v1", "secrets", SYSTEM), secret)
        with installed(plane, *values, module="tests.operator.hurried") as platform:
            platform.create_job("team", "grpo")
            yield platform


def admit(platform, namespace):
    pod = pod_manifest("p", {"kuberefit.dev/job": "grpo"})
    return platform.api.send("POST", path("v1", "pods", namespace), pod, dryRun="All")


def gauge(platform, name, **labels):
    samples = scrape(platform.operator())
    return sum(
        s.value for s in samples if (s.name, s.labels) == (f"kuberefit_operator_{name}", labels)
    )


def test_a_labelled_pod_is_refused_where_it_would_get_no_sidecar(narrow):
    assert admit(narrow, "team")["spec"]["initContainers"]
    with pytest.raises(ApiError, match="not among the kuberefit chart's namespaces"):
        admit(narrow, "default")


def test_the_users_certificate_is_followed_with_no_restart(narrow):
    operator, before = narrow.operator(), gauge(narrow, "certificate_expiry_seconds")
    narrow.patch(SECRET, data=secret_data(SECOND))
    narrow.patch(path("v1", "pods", SYSTEM, operator.name), metadata={"annotations": {"a": "b"}})
    eventually(lambda: gauge(narrow, "certificate_expiry_seconds") > before)
    assert admit(narrow, "team")
    assert narrow.operator() is operator


def test_a_job_says_that_nodes_cannot_be_read_and_still_knows_the_hosts(narrow, values):
    job = Job(narrow, "team", "grpo")
    job.add_pods(p0={"node": "n0"})
    assert "readNodes" in job.await_reason("Located", "NodesUnreadable")["message"]
    job.await_reason("Connected", "AgentsConnected")
    narrow.clients.helm("upgrade", *RELEASE, *values, "--set=operator.readNodes=true")
    job.await_reason("Located", "PodsLocated")
    job.remove_pod("p0")


def test_a_deleted_namespace_stops_no_other_and_is_served_again_once_it_can_be(narrow, values):
    (process,) = narrow.operator().processes
    narrow.api.send("DELETE", "/api/v1/namespaces/gone", None)
    eventually(lambda: gauge(narrow, "namespace_refused", namespace="gone"))
    narrow.create_job("team", "later").await_status(observedGeneration=1)
    assert admit(narrow, "team")
    eventually(lambda: not narrow.api.find("/api/v1/namespaces/gone"))
    narrow.namespace("gone")
    narrow.clients.helm("upgrade", *RELEASE, *values)
    narrow.create_job("gone", "back").await_status(observedGeneration=1)
    assert process.poll() is None


def test_applying_the_rendered_chart_again_changes_nothing(narrow, values, tmp_path):
    file = tmp_path / "all.yaml"
    for action in ("apply", "diff"):  # The second fails if anything would change.
        file.write_text(charts.template(*RELEASE[2:], *values))
        narrow.clients.kubectl(action, "--server-side", "-f", file)
    assert admit(narrow, "team")


def test_the_jobs_survive_turning_the_crd_off_also_if_it_is_that_of_the_first_release(
    narrow, values
):
    narrow.patch(CRD, metadata={"annotations": {"helm.sh/resource-policy": None}})
    for _ in range(2):
        narrow.clients.helm("upgrade", *RELEASE, *values, "--set=installCRD=false")
        assert "deletionTimestamp" not in narrow.api.get(CRD)["metadata"]
    assert "CustomResourceDefinition" not in narrow.clients.helm(
        "get", "manifest", "kuberefit", "-n", SYSTEM
    )
    assert narrow.api.get(job_path("team", "grpo"))
    assert narrow.clients.get("clusterrole", "kuberefit-edit")


def test_the_jobs_survive_an_uninstall_which_takes_the_lease(narrow, values):
    narrow.clients.helm("upgrade", *RELEASE, *values)
    lease = path("coordination.k8s.io/v1", "leases", SYSTEM, OPERATOR)
    assert narrow.api.find(lease)
    narrow.clients.helm("uninstall", "kuberefit", "-n", SYSTEM)
    eventually(lambda: not narrow.api.find(lease))
    assert "deletionTimestamp" not in narrow.api.get(job_path("team", "grpo"))["metadata"]
    assert narrow.kubelet.running("team", "refit-grpo")
