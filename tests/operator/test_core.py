"""The operator's decisions, with no cluster."""

import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuberefit.v1 import fleet_pb2 as pb
from kuberefit_operator import conditions
from kuberefit_operator.core import Observations, events, is_due, next_status
from kuberefit_operator.job import JobStatus, Selector
from tests.operator.builders import NOW, commit, fleet, job, pod, replica

TRAINER = {"selector": {"matchLabels": {"trains": "yes"}}}
ENGINE = {"selector": {"matchLabels": {"serves": "yes"}}}


def after(status, seen, pods=(), seconds=0, **spec):
    return next_status(
        job(status, **spec), pods, seen, NOW + timedelta(seconds=seconds), Observations()
    )


def story(status, kind="Ready"):
    condition = status.condition(kind)
    return condition.status, condition.reason


def serving(revision):
    return after(None, fleet([revision], replica("a", revision), replica("b", revision)))


def test_a_commit_becomes_the_target_and_the_job_stays_ready():
    status = after(serving(1), fleet([1, 2], replica("a", 2), replica("b", 1, 2)))
    assert (status.target_revision, status.target_version, status.run) == (2, 20, "run")
    assert (status.current_revision, status.current_version) == (1, 10)
    assert story(status) == ("True", "Refitting")
    assert story(status, "Synced") == ("False", "Refitting")


@pytest.mark.parametrize("reason", ["NotFinite", "CopiesDiffer", "VersionsLost", "NewcomerRefused"])
def test_a_trainers_warning_is_in_the_condition_and_an_event_and_the_job_stays_ready(reason):
    seen = fleet([1], replica("a", 1), replica("b", 1))
    seen.warning.reason, seen.warning.message = reason, "It is in {norm}.weight."
    status = after(serving(1), seen)
    assert story(status, "Published") == ("True", reason) and story(status) == ("True", "UpToDate")
    (event,) = events(job(serving(1)), status, NOW)
    assert (event["type"], event["reason"]) == ("Warning", reason)
    assert event["message"].endswith("It is in {norm}.weight.")


def test_the_current_version_moves_when_the_last_replica_serves_it():
    installing = replica("b", None, 2, ready=True)
    assert after(serving(1), fleet([1, 2], replica("a", 2), installing)).current_revision == 1
    status = after(serving(1), fleet([1, 2], replica("a", 2), replica("b", 2)))
    assert (status.current_version, status.updated_replicas) == (20, 2)
    refit = status.last_refit
    assert (refit.transport, refit.wire_bytes, refit.bytes_per_second) == ("nixl", 2000, 500)
    assert [event["reason"] for event in events(job(serving(1)), status, NOW)] == ["Refitted"]


def test_the_last_refit_says_how_the_replicas_installed_and_why():
    patched, rewritten = replica("a", 2), replica("b", 2)
    patched.last_refit.patched_bytes = rewritten.last_refit.rewritten_bytes = 9
    rewritten.last_refit.rewrite_reason = "it slept"
    for replicas, expected in [
        ([patched], ("patch", "")),
        ([rewritten], ("whole", "it slept")),
        ([patched, rewritten], ("mixed", "it slept")),
    ]:
        refit = after(serving(1), fleet([1, 2], *replicas)).last_refit
        assert (refit.install_path, refit.install_reason) == expected


def test_a_rollback_is_not_current_until_every_replica_has_gone_back():
    half = after(serving(2), fleet([1, 2], replica("a", 1), replica("b", 2, 1)), pinRevision=1)
    assert (half.target_revision, half.current_revision) == (1, 2)
    done = after(half, fleet([1, 2, 3], replica("a", 1), replica("b", 1)), pinRevision=1)
    assert (done.target_revision, done.current_revision) == (1, 1)
    assert story(done) == ("True", "Pinned")
    assert after(done, fleet([2, 3], replica("a", 1))).target_revision == 3


def test_a_pin_that_is_not_retained_leaves_the_target_and_lists_what_is():
    status = after(serving(5), fleet([5, 6], replica("a", 5)), pinRevision=2)
    assert status.target_revision == 5
    assert story(status) == ("False", "RevisionNotRetained")
    assert status.condition("Ready").message.endswith("5, 6.")


def test_suspend_holds_the_target_also_before_the_first():
    status = after(serving(1), fleet([1, 2], replica("a", 1)), suspend=True)
    assert (status.target_revision, story(status)) == (1, ("True", "Suspended"))
    assert after(None, fleet([1], replica("a")), suspend=True).target_revision is None


def test_the_target_outlives_the_trainer_and_never_goes_back_by_itself():
    assert after(serving(7), fleet([])).target_revision == 7
    assert after(serving(7), fleet([3])).target_revision == 7


def test_a_wiped_status_does_not_release_a_suspended_job():
    status = after(None, fleet([4, 6], replica("a", 4)), suspend=True)
    assert (status.target_revision, status.current_revision) == (4, 4)


def test_a_settling_rendezvous_changes_no_revision_and_no_count():
    status = after(serving(3), fleet([], settling=True))
    assert replace(status, conditions=()) == replace(serving(3), conditions=())
    assert story(status, "Synced") == ("Unknown", "Starting")


def test_a_failure_names_its_pod_and_its_cause_in_one_event():
    failure = pb.Failure(reason="IncompleteRefit", message="w would stay stale {0}" + "x" * 5000)
    broken = replica("g", 1, 2, pods=["p0", "p1"], failure=failure, failed_pod="p1")
    status = after(serving(1), fleet([1, 2], broken))
    assert story(status) == ("False", "IncompleteRefit")
    (event,) = events(job(serving(1)), status, NOW)
    assert event["type"] == "Warning"
    assert event["message"].startswith("Replica g in pod p1: w would stay stale {0}")
    assert len(event["message"]) == 1000
    assert events(job(status), after(status, fleet([1, 2], broken)), NOW) == []


def test_a_trainers_failure_reaches_the_status():
    failure = pb.Failure(reason="OutOfSharedMemory", message="needs 9 GiB")
    seen = fleet([1], replica("a", 1), trainers=[pb.Trainer(pod="t-3", rank=3, failure=failure)])
    assert after(None, seen).condition("Ready").message == "Trainer rank 3 in pod t-3: needs 9 GiB"
    assert story(after(None, fleet([], refusal=failure))) == ("False", "OutOfSharedMemory")


def test_a_refit_past_its_deadline_is_stalled_and_says_on_what():
    seen = fleet([1, 2], replica("a", 1, 2, waiting_for="rank 1 to call update()"))
    started = after(serving(1), seen, seconds=1000, timeoutSeconds=20)
    assert story(after(started, seen, seconds=1019, timeoutSeconds=20))[1] == "Refitting"
    stalled = after(started, seen, seconds=1021, timeoutSeconds=20)
    assert story(stalled) == ("False", "Stalled")
    assert "pod a: waiting for rank 1 to call update()" in stalled.condition("Ready").message
    assert after(stalled, seen, seconds=2000, timeoutSeconds=20) == stalled


def test_a_long_wait_for_the_trainer_does_not_count_towards_a_stall():
    idle = after(None, fleet([], replica("a")))
    seen = fleet([1], replica("a", None, 1))
    first = after(idle, seen, seconds=9000)
    assert story(after(first, seen, seconds=9001))[1] == "Refitting"


def test_replicas_that_keep_advancing_behind_a_fast_trainer_are_not_stalled():
    status = serving(1)
    for step in range(2, 9):
        status = after(status, fleet([step + 1], replica("a", step, step + 1)), seconds=step * 200)
        assert (status.current_revision, story(status)) == (step, ("True", "Refitting"))


def test_a_version_staged_for_a_manual_install_never_stalls():
    seen = fleet([1, 2], replica("a", 1, 2, state=pb.REPLICA_STATE_STAGED))
    manual = {"inference": {"engine": "vllm", "install": "Manual"}}
    status = after(after(serving(1), seen, **manual), seen, seconds=9000, **manual)
    assert story(status) == ("True", "AwaitingInstall")


def test_pods_that_take_no_part_are_named():
    seen = fleet([1], replica("a", 1))
    slow = [pod("slow")]
    assert story(after(None, seen, slow))[1] == "UpToDate"
    late = after(None, seen, slow, seconds=61).condition("Ready")
    assert (late.reason, "pod slow" in late.message) == ("AgentNotConnected", True)
    pulling = [pod("p", running_since=None, trouble="ImagePullBackOff")]
    assert "ImagePullBackOff" in after(None, seen, pulling).condition("Ready").message
    assert story(after(None, seen, [pod("old", has_sidecar=False, alive=False)]))[1] == "UpToDate"
    silent = after(None, seen, [pod("e", {"serves": "yes"})], inference=ENGINE)
    assert silent.condition("Synced").message == "No engine has registered in pod e."


def test_agents_are_not_missing_just_after_the_rendezvous_has_restarted():
    restart = NOW + timedelta(seconds=500)
    pods = [pod("old"), pod("r", {"kuberefit.dev/rendezvous": "true"}, running_since=restart)]
    reasons = [story(after(None, fleet([]), pods, at), "Connected")[1] for at in (510, 561)]
    assert reasons == ["AgentsConnected", "AgentNotConnected"]


def test_a_rendezvous_that_cannot_start_gives_its_pods_reason():
    stuck = [pod("r", {"kuberefit.dev/rendezvous": "true"}, trouble="ErrImagePull")]
    assert "pod r is in ErrImagePull" in conditions.no_rendezvous(stuck, "", timedelta()).message
    assert conditions.no_rendezvous([], "", timedelta(seconds=5)).reason == "Starting"
    assert "has no pod" in conditions.no_rendezvous([], "", timedelta(seconds=61)).message


@given(st.data(), st.integers(1, 40), st.floats(0, 5))
def test_a_version_takes_at_most_four_writes_however_its_replicas_fare(data, count, pace):
    """Failures are reported again only after 30 s, so the runs that have them are shorter."""
    failing = data.draw(st.booleans())
    replicas = [replica(f"e{n}", 1) for n in range(count)]
    status, writes, written, clock = after(None, fleet([1], *replicas)), 0, -100.0, 0.0
    steps = [(0, replicas[0])]
    for n in data.draw(st.permutations(range(count))):
        steps.append((n, replica(f"e{n}", 1, 2, pulled_bytes=n)))
        if failing:
            reason = data.draw(st.sampled_from(["TransferFailed", "InstallFailed"]))
            steps.append((n, replica(f"e{n}", None, 2, failure=pb.Failure(reason=reason))))
        steps += [(n, replica(f"e{n}", None, 2, ready=True)), (n, replica(f"e{n}", 2))]
    for n, changed in steps:
        replicas[n] = changed
        clock += min(pace, (29 if failing else 290) / len(steps))
        new = after(status, fleet([1, 2], *replicas), seconds=clock)
        if is_due(status, new, writes, clock - written):
            status, writes, written = new, writes + 1, clock
    assert writes <= (4 if failing else 2)
    assert (status.current_revision, status.updated_replicas) == (2, count)
    assert after(status, fleet([1, 2], *replicas), seconds=clock + 3600) == status


def test_the_status_survives_json():
    assert JobStatus.parse(serving(3).to_json()) == serving(3)
    assert serving(3).to_json()["targetVersion"] == commit(3).version


@pytest.mark.parametrize(
    ("spec", "roles"),
    [
        ({}, ["auto", "auto", "auto", "auto"]),
        ({"trainer": TRAINER}, ["auto", "trainer", "auto", "trainer"]),
        ({"inference": ENGINE}, ["trainer", "trainer", "inference", "inference"]),
        ({"trainer": TRAINER, "inference": ENGINE}, ["trainer", "trainer", "inference", "auto"]),
    ],
)
def test_selectors_decide_a_pods_role(spec, roles):
    labels = [{}, {"trains": "yes"}, {"serves": "yes"}, {"trains": "yes", "serves": "yes"}]
    assert [job(**spec).role(each) for each in labels] == roles


@pytest.mark.parametrize(
    ("operator", "values", "text", "matches"),
    [
        ("In", ["a", "b"], "k in (a,b)", [False, True, False]),
        ("NotIn", ["a"], "k notin (a)", [True, False, True]),
        ("Exists", [], "k", [False, True, True]),
        ("DoesNotExist", [], "!k", [True, False, False]),
    ],
)
def test_match_expressions_mean_what_they_do_in_kubernetes(operator, values, text, matches):
    selector = Selector.parse(
        {"matchExpressions": [{"key": "k", "operator": operator, "values": values}]}
    )
    assert str(selector) == text
    assert [selector.matches(each) for each in ({}, {"k": "a"}, {"k": "z"})] == matches


def test_the_operator_imports_no_torch():
    code = "import sys, kuberefit_operator.server; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
