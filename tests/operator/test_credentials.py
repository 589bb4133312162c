"""A job's credentials change under its running pods, and no process restarts."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import kuberefit
from kuberefit.errors import Unreachable
from kuberefit.net.kube import job_path, path
from kuberefit.rendezvous.client import RendezvousClient
from tests.operator.ranks import Engine, Trainer
from tests.support.control_plane import eventually

NAMESPACE = "credentials"
SPEC = {"inference": {"selector": {"matchLabels": {"app": "engine"}}}}


@pytest.fixture(scope="module")
def fleet(platform):
    job = platform.create_job(platform.namespace(NAMESPACE), "grpo", SPEC)
    pods = job.add_pods(trainer={}, engine={"app": "engine"})
    trainer = Trainer(pods[0])
    with (
        closing(Engine(pods[1])) as engine,
        trainer.publisher,
        kuberefit.Client(pods[1].socket) as client,
    ):

        def refit():
            version = trainer.publish()
            # Both call the rendezvous themselves, with what their sidecars have told them.
            trainer.publisher.wait(version, 120)
            client.wait(version, 120)
            assert engine.holds(version)
            job.await_status(currentVersion=version)

        refit()
        yield job, refit
    job.delete()


def delete_secret(platform, name):
    platform.api.send("DELETE", path("v1", "secrets", NAMESPACE, name), None)


def test_an_annotation_rotates_them_and_the_old_ones_stop_working(platform, fleet):
    job, refit = fleet
    old, rendezvous = job.address(), platform.kubelet.pod(NAMESPACE, "refit-")
    annotations = {"kuberefit.dev/rotate": "monday"}
    platform.patch(job_path(NAMESPACE, "grpo"), metadata={"annotations": annotations})
    eventually(lambda: rendezvous.log.count("Listening at") == 2)
    refit()
    new = job.address()
    assert new.token != old.token and new.certificate != old.certificate
    with RendezvousClient(old) as client, pytest.raises(Unreachable, match="other credentials"):
        client.fleet()
    job.set(timeoutSeconds=200)
    refit()
    assert job.address() == new
    assert platform.kubelet.running(NAMESPACE, "refit-") == [rendezvous]


def test_pods_rejoin_a_job_that_was_deleted_and_created_again(platform, fleet):
    job, refit = fleet
    revision = job.status["currentRevision"]
    platform.api.send("DELETE", job_path(NAMESPACE, "grpo"), None)
    eventually(lambda: not platform.kubelet.running(NAMESPACE, "refit-"))
    platform.create_job(NAMESPACE, "grpo", SPEC)
    refit()
    assert job.status["currentRevision"] > revision


def test_secrets_that_were_lost_while_the_operator_was_down_are_replaced(platform, fleet):
    job, refit = fleet
    old = job.address()
    with platform.operator_stopped():
        delete_secret(platform, "refit-grpo")
        delete_secret(platform, "refit-grpo.token")
    eventually(lambda: platform.api.find(path("v1", "secrets", NAMESPACE, "refit-grpo")))
    refit()
    assert job.address() != old


def test_an_agent_that_may_not_read_its_job_is_named_until_it_may(platform, proxy, fleet):
    job, refit = fleet
    pod = platform.kubelet.pod(NAMESPACE, "engine")
    kubeconfig, logged = pod.folder / "kubeconfig", len(pod.log)
    eventually(lambda: job.secret("token", ".token") in kubeconfig.read_text())
    good = kubeconfig.read_text()
    kubeconfig.write_text(good.replace(job.secret("token", ".token"), "lost"))
    with proxy.failing("expired"):  # Its watch would go on under the token that it began with.
        platform.patch(job_path(NAMESPACE, "grpo"), spec={"timeoutSeconds": 201})
        eventually(lambda: "Unauthorized" in pod.log[logged:])
    with ThreadPoolExecutor() as pool:
        refitting = pool.submit(refit)
        message = job.await_reason("Ready", "JobUnreadable")["message"]
        kubeconfig.write_text(good)
        refitting.result()
    assert message == "Replica engine in pod engine cannot read this RefitJob: Unauthorized"
    job.await_reason("Ready", "UpToDate")
