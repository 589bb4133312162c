"""What the operator concludes from pods that end, and which release it gives new ones."""

from dataclasses import replace
from datetime import timedelta

import pytest

from kuberefit.errors import RefitError
from kuberefit.v1 import fleet_pb2 as pb
from kuberefit_operator import patcher
from kuberefit_operator.conditions import Reason
from kuberefit_operator.core import Observations, next_status
from kuberefit_operator.job import JobStatus, timestamp
from kuberefit_operator.pod import Pod
from kuberefit_operator.release import Release, recorded_in, release_of
from tests.operator import charts
from tests.operator.builders import NOW, fleet, job, replica

RUNNING = {"running": {"startedAt": timestamp(NOW)}}
KILLED = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}


def pod(name, sidecar, main=RUNNING, last=None, policy="Always", earlier=()):
    ours = {"name": "kuberefit-agent", "resources": {"limits": {"memory": "512Mi"}}}
    spec = {"initContainers": [ours], "containers": [{"name": "main"}], "restartPolicy": policy}
    status = {
        "phase": "Running",
        "initContainerStatuses": [
            *earlier,
            {"name": ours["name"], "state": sidecar, "lastState": last or {}},
        ],
        "containerStatuses": [{"name": "main", "state": main}],
    }
    return Pod.parse({"metadata": {"name": name}, "spec": spec, "status": status})


def condition(kind, pods, seen, status=None, seconds=0, refusal=None):
    now = NOW + timedelta(seconds=seconds)
    return next_status(job(status), pods, seen, now, Observations(refusal=refusal)).condition(kind)


@pytest.mark.parametrize("state", [KILLED, {"waiting": {"reason": "CrashLoopBackOff"}}, RUNNING])
def test_an_oom_kill_is_named_through_the_whole_crash_loop(state):
    ready = condition("Ready", [pod("e", state, last=KILLED)], fleet([1], replica("e")))
    assert ready.reason == "SidecarOutOfMemory"
    assert "pod e was OOMKilled, with a memory limit of 512Mi" in ready.message


@pytest.mark.parametrize(
    ("copier", "trouble", "limit"),
    [
        ({"waiting": {"reason": "ImagePullBackOff"}}, "ImagePullBackOff", ""),
        (KILLED, "OOMKilled", "512Mi"),
        ({"terminated": {"reason": "Completed", "exitCode": 0}}, "", ""),
    ],
)
def test_what_keeps_the_library_from_being_copied_counts_as_the_sidecars(copier, trouble, limit):
    earlier = [{"name": "kuberefit-library", "state": copier}]
    found = pod("e", {"waiting": {"reason": "PodInitializing"}}, earlier=earlier)
    assert (found.trouble, found.killed_at_limit) == (trouble, limit)


def test_an_oom_kill_is_forgotten_once_the_pod_serves_or_has_run_for_long():
    pods = [pod("e", RUNNING, last=KILLED)]
    assert condition("Ready", pods, fleet([1], replica("e", 1))).reason == "UpToDate"
    assert condition("Connected", pods, fleet([1], replica("e")), seconds=301).status == "True"


@pytest.mark.parametrize(
    ("code", "policy", "reason"),
    [
        (0, "Never", "TrainerFinished"),
        (0, "OnFailure", "TrainerFinished"),
        (1, "Never", "Committed"),
        (0, "Always", "Committed"),
    ],
)
def test_only_a_trainer_that_has_ended_well_and_for_good_has_finished(code, policy, reason):
    pods = [pod("t", RUNNING, {"terminated": {"exitCode": code}}, policy=policy)]
    seen = fleet([1], replica("e", 1), trainers=[pb.Trainer(pod="t", world_size=1)])
    assert condition("Published", pods, seen).reason == reason
    assert condition("Ready", pods, seen).reason == "UpToDate"


def test_a_finished_trainer_raises_no_fault_and_stays_finished_until_another_attaches():
    done = {"terminated": {"exitCode": 0, "reason": "Completed"}}
    seen = fleet([1], replica("e", 1))
    status = next_status(job(), [pod("t", done, done, policy="Never")], seen, NOW, Observations())
    assert status.condition("Connected").reason == "AgentsConnected"
    assert condition("Published", [], seen, status).message.endswith("last version is 10.")
    seen.trainers.add(pod="t2", attached=True)
    assert condition("Published", [], seen, status).reason == "Committed"


def test_an_earlier_runs_success_does_not_hide_a_crash():
    ends = (
        pod(f"t{code}", RUNNING, {"terminated": {"exitCode": code}}, policy="Never")
        for code in (0, 1)
    )
    pods = [replace(each, created=each.name) for each in ends]
    assert condition("Published", pods, fleet([1], replica("e", 1))).reason == "Committed"


def test_a_ready_pod_keeps_its_labels_while_its_agent_rejoins():
    labelled = {"kuberefit.dev/version": "10", "kuberefit.dev/revision": "1"}
    pods = [Pod("ready", labelled, ready=True), Pod("unready", labelled)]
    asking = job(inference={"labelPods": True})
    assert dict(patcher.label_changes(asking, pods, fleet([]))) == {
        "unready": dict.fromkeys(labelled)
    }
    assert dict(patcher.label_changes(job(), pods, fleet([]))).keys() == {"ready", "unready"}


def test_pods_that_are_refused_are_no_fault_of_a_job_that_has_all_that_it_needs():
    refusal = Reason.PodsRefused(who="ReplicaSet e", cause="exceeded quota")
    seen = fleet([1], replica("e", 1, ranks=1, world_size=1), trainers=[pb.Trainer(world_size=1)])
    assert condition("Ready", [], seen, refusal=refusal).reason == "UpToDate"
    seen.replicas[0].world_size = 2
    assert condition("Ready", [], seen, refusal=refusal).reason == "PodsRefused"


def deployment(annotations):
    containers = [{"image": "old/operator:mine"}]
    template = {"spec": {"containers": containers}}
    return {"metadata": {"annotations": annotations}, "spec": {"template": template}}


def test_a_job_keeps_its_release_and_its_images_until_its_spec_names_another():
    settings = charts.settings(image={"registry": "new"})
    record = {"kuberefit.dev/release": "0.2.0", "kuberefit.dev/agent-image": "old/agent:mine"}
    old = recorded_in(deployment(record))
    assert old == Release("0.2.0", "old/operator:mine", "old/agent:mine")
    assert release_of(job(), old, settings) == old
    assert release_of(job(release="0.20.0"), old, settings) == old
    current = release_of(job(), None, settings)
    assert (current.version, current.agent_image) == (settings.release, settings.agent_image)
    assert release_of(job(release=settings.release), old, settings) == current
    assert release_of(job(), replace(current, agent_image="typo"), settings) == current
    for lost in (job(release="0.2.0"), job(JobStatus(release="0.2.0"))):
        assert release_of(lost, None, settings).agent_image == "new/kuberefit-agent:0.2.0"


@pytest.mark.parametrize("record", [{}, {"kuberefit.dev/release": "0.1.0"}])
def test_a_job_on_a_release_that_is_too_old_is_left_alone_until_its_spec_names_another(record):
    settings, old = charts.settings(), recorded_in(deployment(record))
    with pytest.raises(RefitError, match=r"Set spec\.release"):
        release_of(job(), old, settings)
    assert release_of(job(release="0.2.0"), old, settings).version == "0.2.0"
