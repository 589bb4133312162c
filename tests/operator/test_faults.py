"""The operator and an agent's trigger, when the API server or the operator itself fails."""

import threading
import time
from contextlib import contextmanager

import pytest

from kuberefit.agent import trigger
from kuberefit.kube import ApiError, job_path, path
from tests.operator.platform import pod_manifest, probe
from tests.support.control_plane import eventually, write_kubeconfig

PODS = path("v1", "pods", "faults")
FAULTS = ["silent", "expired", 403, 429, 500]


@pytest.fixture(scope="module")
def job(platform):
    spec = {"inference": {"selector": {"matchLabels": {"app": "engine"}}}}
    job = platform.create_job(platform.namespace("faults"), "grpo", spec)
    job.await_reason("Ready", "WaitingForTrainer")
    yield job
    job.delete()


def set_target(job, revision):
    """The operator never lowers a target by itself, so it lets this one stand."""
    where = job_path(job.namespace, job.name) + "/status"
    patch = {"status": revision and {"targetRevision": revision}}
    job.platform.api.send("PATCH", where, patch, "merge-patch+json")


@pytest.fixture
def follow(proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(trigger, "WATCH_SECONDS", 2)
    monkeypatch.setattr(trigger, "LAST_RETRY_SECONDS", 0.3)

    @contextmanager
    def follow(job):
        kubeconfig = write_kubeconfig(tmp_path / "k", proxy.url, job.secret("token", ".token"))
        targets, stop = [], threading.Event()
        arguments = (job.namespace, job.name, str(kubeconfig), targets.append, stop)
        threading.Thread(target=trigger.follow, args=arguments, daemon=True).start()
        try:
            yield targets
        finally:
            stop.set()

    return follow


@pytest.mark.parametrize("fault", FAULTS, ids=[f"k{1 + (n > 1)}-{x}" for n, x in enumerate(FAULTS)])
def test_a_change_during_a_fault_reaches_the_operator_and_the_agent(job, proxy, follow, fault):
    revision = 10 * (1 + FAULTS.index(fault))
    with follow(job) as targets:
        set_target(job, revision)
        eventually(lambda: revision in targets)
        with proxy.failing(fault):
            set_target(job, revision + 1)
            patch = {"spec": {"timeoutSeconds": revision}}
            changed = job.platform.api.send(
                "PATCH", job_path("faults", "grpo"), patch, "merge-patch+json"
            )
            eventually(lambda: proxy.faults_served >= (8 if isinstance(fault, int) else 2))
        job.await_status(observedGeneration=changed["metadata"]["generation"])
        eventually(lambda: targets[-1] == revision + 1)
        # A new job shows that the operator's watch works again, and not only its resync.
        name = f"after-{fault}"
        job.platform.create_job("faults", name).await_status(observedGeneration=1)
        job.platform.api.send("DELETE", job_path("faults", name), None)


def test_a_wiped_status_or_a_deleted_job_withdraws_no_target(job, platform, follow):
    brief = platform.create_job("faults", "brief")
    brief.await_reason("Ready", "WaitingForTrainer")
    with follow(brief) as targets:
        set_target(brief, 7)
        eventually(lambda: 7 in targets)
        set_target(brief, None)
        set_target(brief, 5)
        eventually(lambda: 5 in targets)
        set_target(brief, None)
        platform.api.send("DELETE", job_path("faults", "brief"), None)
        time.sleep(0.5)
        assert targets == [0, 7, 5]


def test_an_agent_without_the_jobs_token_says_where_it_belongs(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(trigger, "CREDENTIALS", tmp_path)
    stop = threading.Event()
    threading.Timer(0.1, stop.set).start()
    trigger.follow("a", "b", None, lambda _: None, stop)
    assert f"token Secret is not mounted at {tmp_path}" in caplog.text


def test_a_stopped_operator_holds_up_no_deletion_and_no_pod_of_others(job, platform):
    api = platform.api
    api.send("POST", PODS, pod_manifest("doomed", {"kuberefit.dev/job": "grpo"}))
    doomed = platform.create_job("faults", "doomed")
    doomed.await_status(observedGeneration=1)
    with platform.operator_stopped():
        for where in (f"{PODS}/doomed", job_path("faults", "doomed")):
            api.send("DELETE", where, None)
            assert api.find(where) is None
        api.send("POST", PODS, pod_manifest("plain", {}))
        with pytest.raises(ApiError, match="failed calling webhook"):
            api.send("POST", PODS, pod_manifest("member", {"kuberefit.dev/job": "grpo"}))
        old = platform.kubelet.pod("faults", "refit-grpo")
        job.remove_pod(old.name)
        eventually(lambda: platform.kubelet.running("faults", "refit-grpo") not in ([], [old]))
    # Leaving the block has shown that the operator's own pod starts without the webhook.
    assert probe(platform.operator(), "/healthz")


def test_a_selected_pod_with_no_sidecar_is_named(job, platform):
    platform.api.send("POST", PODS, pod_manifest("forgotten", {"app": "engine"}))
    assert "pod forgotten." in job.await_reason("Connected", "SidecarMissing")["message"]
    assert job.condition("Ready")["status"] == "False"
    eventually(
        lambda: [
            e for e in job.events() if (e["type"], e["reason"]) == ("Warning", "SidecarMissing")
        ]
    )
    job.remove_pod("forgotten")
    job.await_reason("Connected", "AgentsConnected")
