"""The operator and an agent's trigger, when the API server or the operator itself fails."""

import time
from contextlib import closing, contextmanager

import pytest

from kuberefit.agent import trigger
from kuberefit.net.kube import ApiError, job_path, path
from tests.operator.platform import pod_manifest, probe
from tests.operator.ranks import Trainer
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
    monkeypatch.setattr(trigger, "LAST_RETRY_SECONDS", 0.3)

    @contextmanager
    def follow(job, expected=int):
        kubeconfig = write_kubeconfig(tmp_path / "k", proxy.url, job.secret("token", ".token"))
        targets, name = [], (job.namespace, job.name)
        with closing(
            trigger.Trigger(
                name, str(kubeconfig), lambda new: targets.append(new[""]), lambda: {"": expected()}
            )
        ):
            yield targets

    return follow


@pytest.mark.parametrize("fault", FAULTS)
def test_a_change_during_a_fault_reaches_the_operator_and_the_agent(job, proxy, follow, fault):
    revision = 10 * (1 + FAULTS.index(fault))
    told_the_rendezvous = [0]
    with follow(job, lambda: told_the_rendezvous[0]) as targets:
        set_target(job, revision)
        eventually(lambda: revision in targets)
        with proxy.failing(fault):
            told_the_rendezvous[0] = revision + 1 if fault == "silent" else 0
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


def test_the_operator_outlives_watches_that_kopf_gives_up(job, platform, proxy):
    operator = platform.operator()
    logged = len(operator.log)
    with proxy.refusing("GET", "/api/v1/pods"):
        eventually(lambda: "Multidimensional multitasker has failed" in operator.log[logged:])
    later = platform.create_job("faults", "later")
    later.await_status(observedGeneration=1)
    platform.api.send("DELETE", job_path("faults", "later"), None)
    assert operator.processes[0].poll() is None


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
    with closing(trigger.Trigger(("a", "b"), None, lambda _: None)):
        eventually(lambda: f"token Secret is not mounted at {tmp_path}" in caplog.text)


def test_an_agent_lists_its_job_once_and_each_watch_goes_on_where_the_last_ended(
    job, proxy, follow, monkeypatch
):
    monkeypatch.setattr(trigger, "WATCH_SECONDS", 2)

    def reads(watching):
        ours = [each for each in proxy.reads if "metadata.name%3Dgrpo" in each]
        return [each for each in ours if ("watch=true" in each) == watching]

    proxy.reads.clear()
    with follow(job) as targets:
        eventually(lambda: len(reads(watching=True)) >= 3)
        set_target(job, 99)
        eventually(lambda: targets[-1] == 99)
    assert len(reads(watching=False)) == 1


def test_an_event_that_cannot_be_posted_at_first_is_not_lost(platform, proxy):
    with proxy.refusing("POST", "/events"):
        job = platform.create_job("faults", "unheard", {"suspend": True})
        eventually(lambda: proxy.faults_served >= 2)
    eventually(lambda: "Suspended" in [event["reason"] for event in job.events()])
    job.delete()


def test_a_job_whose_pods_cannot_be_listed_says_so(platform, proxy):
    with proxy.refusing("GET", "/namespaces/faults/pods"):
        job = platform.create_job("faults", "unlisted")
        job.await_reason("Connected", "ProvisioningFailed")
    job.await_reason("Connected", "AgentsConnected")
    job.delete()


def test_a_stopped_operator_holds_up_no_deletion_and_no_pod_of_others(job, platform):
    api = platform.api
    api.send("POST", PODS, pod_manifest("doomed", {"kuberefit.dev/job": "grpo"}))
    doomed = platform.create_job("faults", "doomed")
    doomed.await_status(observedGeneration=1)
    (process,) = platform.operator().processes
    process.terminate()
    assert process.wait(60) == 0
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


def test_a_trainer_whose_pod_is_being_deleted_keeps_no_replacement_out(platform):
    job = platform.create_job(platform.namespace("evicted"), "grpo")
    old, new = job.add_pods(old={}, new={})
    where, evicted = path("v1", "pods", job.namespace, "old"), Trainer(old)
    with evicted.publisher:
        evicted.publish()
        job.await_status(targetRevision=1)
        # The finalizer keeps it running, as its grace period would.
        platform.patch(where, metadata={"finalizers": ["example.com/slow"]})
        job.remove_pod("old")
        with (replacement := Trainer(new)).publisher:
            replacement.publish()
            job.await_status(targetRevision=2)
    platform.patch(where, metadata={"finalizers": None})
    job.delete()
