"""What keeps a job's pods from existing is named in its status, until it is mended."""

import pytest

from kuberefit.net.kube import path
from tests.operator.platform import pod_manifest

LABELS = {"kuberefit.dev/job": "grpo"}


def workload(kind):
    pod = pod_manifest("", LABELS)
    spec = {"template": {"metadata": {"labels": LABELS}, "spec": pod["spec"]}}
    if kind == "jobs":
        pod["spec"]["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": LABELS}
    return {"metadata": {"name": "work"}, "spec": spec}


def test_a_quota_that_refuses_the_rendezvous_is_named_and_the_spec_can_meet_it(platform):
    namespace = platform.namespace("quota")
    quota = {
        "metadata": {"name": "team"},
        "spec": {"hard": {"limits.cpu": 8, "limits.memory": "8Gi"}},
    }
    platform.api.send("POST", path("v1", "resourcequotas", namespace), quota)
    platform.clients.kubectl("wait", "-n", namespace, "quota/team", "--for=jsonpath={.status.used}")
    job = platform.create_job(namespace, "grpo")
    message = job.await_reason("Ready", "PodsRefused")["message"]
    assert "failed quota: team: must specify limits.cpu for: rendezvous" in message
    job.set(rendezvous={"resources": {"limits": {"cpu": 0.5, "memory": "256Mi"}}})
    job.await_reason("Ready", "WaitingForTrainer")
    job.set(release="0.20.0")
    assert (
        "not know spec.release 0.20.0" in job.await_reason("Ready", "ProvisioningFailed")["message"]
    )
    job.set(release=None)
    job.await_reason("Ready", "WaitingForTrainer")
    job.delete()


@pytest.fixture(scope="module")
def limited(platform):
    job = platform.create_job(platform.namespace("limits"), "grpo")
    job.await_reason("Ready", "WaitingForTrainer")
    limits = [{"type": "Container", "default": {"memory": "256Mi"}}]
    body = {"metadata": {"name": "small"}, "spec": {"limits": limits}}
    platform.api.send("POST", path("v1", "limitranges", "limits"), body)
    yield job
    job.delete()


@pytest.mark.parametrize(("group", "kind"), [("apps/v1", "deployments"), ("batch/v1", "jobs")])
def test_a_limit_range_that_makes_the_sidecar_invalid_is_named(platform, limited, group, kind):
    platform.api.send("POST", path(group, kind, "limits"), workload(kind))
    message = limited.await_reason("Ready", "PodsRefused")["message"]
    assert " work" in message
    assert '"512Mi": must be less than or equal to memory limit of 256Mi' in message
    platform.api.send("DELETE", path(group, kind, "limits", "work"), None)
    limited.await_reason("Ready", "WaitingForTrainer")
