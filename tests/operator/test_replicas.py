"""Two replicas of the operator, and the certificate that they share."""

import base64
import socket
import ssl
import time
from datetime import timedelta

import pytest

from kuberefit.net.certificates import self_signed
from kuberefit.net.kube import job_path, path
from tests.operator.live import scrape
from tests.operator.platform import OPERATOR, SYSTEM, pod_manifest
from tests.support.control_plane import eventually

HOST = f"{OPERATOR}.{SYSTEM}.svc"
SECRET = path("v1", "secrets", SYSTEM, f"{OPERATOR}-webhook")
WEBHOOK = f"/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/{OPERATOR}.{SYSTEM}"


@pytest.fixture(scope="module")
def operators(platform):
    platform.namespace("replicas")
    platform.scale_operator(0)
    platform.api.send("DELETE", SECRET, None)
    yield platform.scale_operator(2)
    platform.api.send("DELETE", job_path("replicas"), None)
    platform.scale_operator(0)
    platform.scale_operator(1)


def leads(pod):
    return any(s.name == "kuberefit_operator_leader" and s.value for s in scrape(pod))


def stored(platform):
    secret = platform.api.find(SECRET)
    return secret and ssl.PEM_cert_to_DER_cert(base64.b64decode(secret["data"]["tls.crt"]).decode())


def served(platform, pod):
    """Its certificate, which is checked as the API server would check it."""
    bundle = platform.api.get(WEBHOOK)["webhooks"][0]["clientConfig"]["caBundle"]
    context = ssl.create_default_context(cadata=base64.b64decode(bundle).decode())
    with context.wrap_socket(socket.create_connection((pod.ip, 9443)), server_hostname=HOST) as tls:
        return tls.getpeercert(binary_form=True)


def test_replicas_that_start_together_share_a_certificate_and_one_of_them_leads(
    platform, operators
):
    assert [served(platform, pod) for pod in operators] == [stored(platform)] * 2
    eventually(lambda: sorted(map(leads, operators)) == [False, True])


def test_a_new_jobs_rendezvous_is_made_once(platform, operators):
    for job in [platform.create_job("replicas", name) for name in "ab"]:
        job.await_reason("Ready", "WaitingForTrainer")
        deployment = platform.api.get(
            path("apps/v1", "deployments", "replicas", f"refit-{job.name}")
        )
        assert deployment["metadata"]["generation"] == 1


@pytest.mark.parametrize("fate", ["deleted", "damaged", "nearly expired"])
def test_the_certificate_is_renewed_and_no_pod_is_refused_meanwhile(platform, operators, fate):
    before = stored(platform)
    certificate, key = self_signed(HOST, timedelta(days=29))
    data = {"tls.crt": certificate, "tls.key": b"?" if fate == "damaged" else key}
    if fate == "deleted":
        platform.api.send("DELETE", SECRET, None)
    else:
        platform.patch(SECRET, data={k: base64.b64encode(v).decode() for k, v in data.items()})

    def renewed():
        pod = pod_manifest("p", {"kuberefit.dev/job": "a"})
        platform.api.send("POST", path("v1", "pods", "replicas"), pod, dryRun="All")
        time.sleep(0.1)
        return {served(platform, pod) for pod in operators} == {stored(platform)} != {before}

    eventually(renewed)
    assert stored(platform) != ssl.PEM_cert_to_DER_cert(certificate.decode())


def test_the_standby_takes_over_from_a_leader_that_dies(platform, operators):
    standby, leader = sorted(operators, key=leads)
    job = platform.create_job("replicas", "c")
    job.await_reason("Ready", "WaitingForTrainer")
    address = job.secret("address")
    leader.processes[0].kill()
    killed = time.monotonic()
    job.set(suspend=True)
    print(f"The standby answered {time.monotonic() - killed:.1f} s after the leader's death.")
    assert leads(standby)
    assert job.secret("address") == address
