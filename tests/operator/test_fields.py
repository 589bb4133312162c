"""Each field of the spec, and the readiness rules, through one live RefitJob."""

import threading
import time
from contextlib import contextmanager

import pytest
import torch

from kuberefit.net.kube import job_path, path
from tests.operator.builders import SCHEMA
from tests.operator.platform import probe
from tests.support.control_plane import eventually

STATUS = SCHEMA["properties"]["status"]["properties"]
# Long enough for something that should not happen to show.
SETTLE_SECONDS = 0.6


def is_ready(pod):
    return probe(pod, "/readyz") is not None


@contextmanager
def stays_ready(*pods):
    stop, seen = threading.Event(), []

    def watch():
        while not stop.wait(0.02):
            seen.extend(map(is_ready, pods))

    eventually(lambda: all(map(is_ready, pods)))
    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert seen and all(seen)


def test_serve_initial_weights_and_the_gate_decide_readiness_before_the_first_commit(live):
    live.job.await_reason("Synced", "NoTarget")
    live.engine(live.a)
    assert not is_ready(live.a)
    assert is_ready(live.b), "Only a trainer has registered there."
    for field, value in (("serveInitialWeights", True), ("readinessGate", False)):
        live.job.set(inference={field: value})
        eventually(lambda: is_ready(live.a))
        live.job.await_reason("Ready", "WaitingForTrainer")
        live.job.set(inference={field: None})
        eventually(lambda: not is_ready(live.a))


def test_a_new_replica_is_not_ready_until_it_holds_the_current_version(live):
    first = live.engine(live.a)
    version = live.refit(first)
    late = live.engine(live.b, polling=False)
    live.job.await_reason("Synced", "Refitting")
    assert (is_ready(live.a), is_ready(live.b)) == (True, False)
    late.polling.set()
    eventually(lambda: is_ready(live.b))
    assert late.holds(version)
    live.job.await_status(replicas=2, readyReplicas=2, updatedReplicas=2)


def test_a_version_takes_at_most_four_status_writes_and_readiness_does_not_flap(live, proxy):
    engines = [live.engine(pod) for pod in (live.a, live.b) * 4]
    live.refit(*engines)
    live.job.await_status(replicas=8, readyReplicas=8, updatedReplicas=8)
    live.job.await_reason("Ready", "UpToDate")
    with stays_ready(live.a, live.b):
        for _ in range(3):
            proxy.writes.clear()
            live.refit(*engines)
            time.sleep(SETTLE_SECONDS)
            assert 2 <= sum(where.endswith("/status") for _, where in proxy.writes) <= 4


def test_every_status_field_survives_the_schema_and_an_idle_job_makes_no_writes(live, proxy):
    live.refit(live.engine(live.a))
    live.job.await_reason("Ready", "UpToDate")
    status = live.job.status
    assert status.keys() | {"weightSets"} == STATUS.keys()
    assert status["lastRefit"].keys() == STATUS["lastRefit"]["properties"].keys()
    time.sleep(SETTLE_SECONDS)
    proxy.writes.clear()
    time.sleep(3.5)  # Two resyncs, and each watch starts again.
    assert proxy.writes == []


def test_suspend_holds_the_engines_and_keeps_their_version_for_a_late_joiner(live):
    engine = live.engine(live.a)
    held = live.refit(engine)
    with stays_ready(live.a):
        live.job.set(suspend=True)
        newest = [live.commit() for _ in range(3)][-1]
        late = live.engine(live.b)
        eventually(lambda: late.holds(held))
        live.job.await_reason("Ready", "Suspended")
        assert engine.holds(held)
        live.job.set(suspend=False)
        live.served(newest, engine, late)


def test_a_pin_rolls_back_and_outlasts_newer_versions(live):
    engine = live.engine(live.a)
    live.job.set(inference={"maxVersionLag": 1})
    good = live.refit(engine)
    revision = live.job.status["currentRevision"]
    live.refit(engine)
    with stays_ready(live.a):
        live.job.set(pinRevision=revision)
        live.served(good, engine)
        newest = [live.commit() for _ in range(3)][-1]
        late = live.engine(live.b)
        live.served(good, engine, late)
        live.job.await_reason("Ready", "Pinned")

        live.job.set(pinRevision=revision + 1000)
        live.job.await_reason("Ready", "RevisionNotRetained")
        assert engine.holds(good)
    live.job.set(pinRevision=None)
    live.served(newest, engine, late)


def test_a_replica_past_the_lag_limit_is_not_ready_and_past_the_deadline_is_stalled(live):
    engine = live.engine(live.a)
    live.job.set(inference={"maxVersionLag": 1}, timeoutSeconds=2)
    live.refit(engine)
    engine.polling.clear()
    time.sleep(0.1)
    with stays_ready(live.a):
        live.job.await_status(targetVersion=live.commit())
        assert "in pod a" in live.job.await_reason("Ready", "Stalled")["message"]
    newest = live.commit()
    eventually(lambda: not is_ready(live.a))
    engine.polling.set()
    live.served(newest, engine)
    eventually(lambda: is_ready(live.a))


@pytest.mark.parametrize(("limit", "at_once"), [(1, 1), ("50%", 2)])
def test_replicas_switch_in_waves(live, limit, at_once):
    engines = [live.engine(pod) for pod in (live.a, live.b) * 2]
    live.job.set(inference={"maxUnavailable": limit})
    live.refit(*engines)
    paused, release = [], threading.Event()
    for engine in engines:
        engine.on_install = lambda: (paused.append(1), release.wait(60))
    version = live.commit()
    eventually(lambda: len(paused) >= at_once)
    time.sleep(SETTLE_SECONDS)
    count = len(paused)
    release.set()
    assert count == at_once
    live.served(version, *engines)


def test_a_replica_that_spans_pods_is_one_replica_and_is_ready_only_when_whole(live):
    first = live.engine(live.a, group="tp", rank=0, world_size=2)
    version = live.commit()
    time.sleep(SETTLE_SECONDS)
    assert (first.receiver.version, is_ready(live.a)) == (None, False)
    second = live.engine(live.b, group="tp", rank=1, world_size=2)
    live.served(version, first, second)
    live.job.await_status(replicas=1, readyReplicas=1)
    eventually(lambda: is_ready(live.a) and is_ready(live.b))
    second.close()
    eventually(lambda: not is_ready(live.a))


def test_a_restarted_engine_is_not_ready_until_it_has_the_same_version_again(live):
    engine = live.engine(live.a, group="restarts")
    version = live.refit(engine)
    engine.close()
    eventually(lambda: not is_ready(live.a))
    pulled = live.pulled_bytes()
    restarted = live.engine(live.a, group="restarts", polling=False)
    time.sleep(SETTLE_SECONDS)
    assert not is_ready(live.a)
    restarted.polling.set()
    eventually(lambda: is_ready(live.a))
    assert restarted.holds(version)
    assert live.pulled_bytes() == pulled


def test_an_engine_that_reallocates_its_parameters_gets_the_same_version_again(live):
    engine = live.engine(live.a)
    version = live.refit(engine)
    engine.polling.clear()
    time.sleep(0.1)
    engine.model.weight = torch.nn.Parameter(torch.zeros(64, 32), requires_grad=False)
    assert engine.receiver.version is None
    eventually(lambda: not is_ready(live.a))
    engine.polling.set()
    eventually(lambda: is_ready(live.a))
    assert engine.holds(version)


def test_a_failed_install_takes_the_pod_out_and_the_status_names_it(live):
    engine = live.engine(live.a)
    live.refit(engine)
    engine.on_install = lambda: 1 / 0
    version = live.commit()
    message = live.job.await_reason("Ready", "InstallFailed")["message"]
    assert "in pod a" in message
    assert "ZeroDivisionError" in message
    assert not is_ready(live.a)
    engine.on_install = lambda: None
    live.served(version, engine)
    eventually(lambda: is_ready(live.a))


def test_pods_carry_the_version_that_they_serve_while_the_spec_asks_for_it(live, platform):
    def labelled(version, revision):
        selector = f"kuberefit.dev/version={version},kuberefit.dev/revision={revision}"
        pods = platform.api.get(path("v1", "pods", "fields"), labelSelector=selector)["items"]
        return [pod["metadata"]["name"] for pod in pods]

    def unlabelled():
        where = path("v1", "pods", "fields")
        return not platform.api.get(where, labelSelector="kuberefit.dev/version")["items"]

    first, second = live.engine(live.a), live.engine(live.b)
    old = live.refit(first, second), live.job.status["currentRevision"]
    assert unlabelled()
    live.job.set(inference={"labelPods": True})
    eventually(lambda: labelled(*old) == ["a", "b"])
    second.polling.clear()
    time.sleep(0.1)
    new = live.commit(), old[1] + 1
    eventually(lambda: (labelled(*new), labelled(*old)) == (["a"], ["b"]))
    second.close()
    eventually(lambda: not labelled(*old))
    live.job.set(inference={"labelPods": False})
    eventually(unlabelled)


def test_a_fast_trainers_refits_do_not_each_get_an_event(live):
    engine = live.engine(live.a)
    before = len(live.job.events())
    for _ in range(6):
        live.refit(engine)
    assert len(live.job.events()) - before < 4


@pytest.mark.parametrize("transport", ["sendrecv", "nixl"])
def test_the_transport_is_the_one_asked_for(live, transport):
    engine = live.engine(live.a)
    live.job.set(transport=transport)
    live.refit(engine)
    assert live.job.status["lastRefit"]["transport"] == transport


def test_a_wiped_status_is_rebuilt_with_no_transfer(live, platform):
    engine = live.engine(live.a)
    version = live.refit(engine)
    live.job.set(suspend=True)
    live.commit()
    before, pulled = live.job.status, live.pulled_bytes()
    where = job_path(live.job.namespace, live.job.name)
    with stays_ready(live.a):
        with platform.operator_stopped():
            platform.api.send(
                "PATCH", where, {"metadata": {"annotations": None}}, "merge-patch+json"
            )
            platform.api.send("PATCH", f"{where}/status", {"status": None}, "merge-patch+json")
            assert live.job.status == {}
        kept = ("run", "targetRevision", "targetVersion", "currentRevision", "currentVersion")
        live.job.await_status(**{name: before[name] for name in kept})
    assert engine.holds(version)
    assert live.pulled_bytes() == pulled


def test_a_new_rendezvous_pod_changes_nothing_and_revisions_go_on(live):
    engine = live.engine(live.a)
    live.refit(engine)
    revision = live.job.status["currentRevision"]
    with stays_ready(live.a):
        live.job.remove_pod(live.job.platform.kubelet.pod("fields", "refit-").name)
        live.served(live.trainer.publish(), engine)
    assert live.job.status["currentRevision"] > revision


def test_the_sidecar_drives_a_named_engine_as_the_spec_says_unless_install_is_manual(live):
    vllm = live.vllm(live.a)
    driven = {"engine": "vllm", "inFlight": "Abort", "resetCache": False}
    live.job.set(inference=driven)
    live.refit(vllm)
    assert ("pause", "Abort", True) in vllm.calls

    live.job.set(inference={"install": "Manual"})
    time.sleep(SETTLE_SECONDS)
    vllm.calls.clear()
    version = live.commit()
    live.job.await_reason("Ready", "AwaitingInstall")
    assert vllm.calls == []
    vllm.rank.update(version, 60)
    live.served(version, vllm)
