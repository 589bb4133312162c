"""Each weight set in a RefitJob's status, and as a trigger."""

from contextlib import closing

from prometheus_client import CollectorRegistry

import kuberefit
from kuberefit.net.kube import job_path
from kuberefit_operator.core import events, is_due
from kuberefit_operator.job import JobStatus
from kuberefit_operator.metrics import JobCollector
from tests.operator.builders import NOW, SCHEMA, fleet, job, replica
from tests.operator.ranks import Engine, Trainer
from tests.operator.test_core import after, serving, story
from tests.support.control_plane import eventually


def with_math(math, default=None):
    whole = fleet([1], replica("a", 1), replica("b", 1)) if default is None else default
    whole.weight_sets["math"].CopyFrom(math)
    return whole


def test_a_set_has_its_own_revisions_and_the_other_fields_stay_the_default_sets():
    status = after(serving(1), with_math(fleet([3, 4], replica("a", 3, 4))))
    (math,) = status.weight_sets
    assert (math.name, math.target_revision, math.current_version, math.replicas) == (
        "math",
        4,
        30,
        1,
    )
    assert (status.target_revision, status.replicas) == (1, 2)
    assert story(math, "Synced") == ("False", "Refitting") and story(status) == ("True", "UpToDate")
    assert JobStatus.parse(status.to_json()) == status
    assert is_due(serving(1), status, writes=9, seconds=0)
    registry = CollectorRegistry()
    registry.register(JobCollector(lambda: [job(status)]))
    labels = {"namespace": "rl", "refitjob": "grpo"}
    value = registry.get_sample_value
    assert value("kuberefit_job_target_revision", labels) == 1
    assert value("kuberefit_job_weight_set_target_revision", labels | {"weight_set": "math"}) == 4


def test_a_sets_failure_is_in_its_conditions_and_an_event():
    refusal = {"reason": "UnsupportedReshard", "message": "The rank is too high."}
    status = after(serving(1), with_math(fleet([3], replica("a", None, 3, failure=refusal))))
    assert story(status.weight_sets[0]) == ("False", "UnsupportedReshard")
    assert story(status) == ("True", "UpToDate")
    (event,) = events(job(serving(1)), status, NOW)
    assert event["type"] == "Warning" and event["message"].startswith("Weight set math: Replica a")


def test_a_job_that_trains_only_an_adapter_is_ready_with_that():
    seen = with_math(fleet([3], replica("a", 3)), fleet([], replica("a")))
    assert story(after(None, seen)) == ("False", "WaitingForTrainer"), "as a teacher would be"
    seen.weight_sets["math"].latest.adapter = True
    status = after(None, seen)
    assert story(status) == ("True", "UpToDate") and status.target_revision is None
    assert "Weight set math" in status.condition("Ready").message


def test_suspend_holds_every_set_and_a_pin_only_the_default():
    before = after(serving(1), with_math(fleet([1], replica("a", 1))))
    seen = with_math(fleet([1, 2], replica("a", 1)), fleet([1, 2], replica("a", 1)))
    assert after(before, seen, suspend=True).targets == {"": 1, "math": 1}
    assert after(before, seen, pinRevision=1).targets == {"": 1, "math": 2}


def test_a_set_that_the_rendezvous_has_forgotten_keeps_its_target():
    before = after(serving(1), with_math(fleet([7], replica("a", 7))))
    assert after(before, fleet([1], replica("a", 1))).targets == {"": 1, "math": 7}


def test_a_removed_set_leaves_the_status_also_in_a_suspended_job():
    before, seen = after(serving(1), with_math(fleet([7], replica("a", 7)))), fleet([1])
    seen.removed["math"] = 7
    assert after(before, seen, suspend=True).targets == {"": 1}
    assert after(before, with_math(fleet([8]), seen)).targets == {"": 1, "math": 8}


def test_a_teachers_versions_reach_its_engine_through_the_refitjob(platform):
    refitjob = platform.create_job(platform.namespace("sets"), "grpo", {})
    (pod,) = refitjob.add_pods(a={})

    def teacher_status():
        status = platform.api.get(job_path("sets", "grpo")).get("status", {})
        return next(iter(status.get("weightSets", ())), {})

    policy, teacher = Trainer(pod), Trainer(pod, "teacher")
    with (
        closing(policy.publisher),
        closing(teacher.publisher),
        closing(Engine(pod)) as student,
        closing(Engine(pod, name="teacher")) as expert,
    ):
        policy.publish(), teacher.publish(), teacher.publish()
        eventually(lambda: teacher_status().get("currentVersion") == 2, "the teacher")
        refitjob.await_status(currentVersion=1)
        fields = SCHEMA["properties"]["status"]["properties"]["weightSets"]["items"]["properties"]
        assert teacher_status().keys() == fields.keys()
        assert student.holds(1) and expert.holds(2)

        refitjob.set(suspend=True)
        refitjob.await_reason("Synced", "Suspended")
        teacher.publish()
        with refitjob.rendezvous() as connection:
            eventually(lambda: connection.fleet().weight_sets["teacher"].latest.version == 3)
        policy.publish()
        with refitjob.rendezvous() as connection:
            eventually(lambda: connection.fleet().latest.version == 2)
        assert teacher_status()["targetVersion"] == 2 and expert.holds(2)
        refitjob.set(suspend=False)
        eventually(lambda: expert.holds(3) and student.holds(2), "both sets")
        with kuberefit.Client(pod.socket) as client:
            client.remove("teacher", 60)
        eventually(lambda: not teacher_status(), "the status to drop the set")
    refitjob.delete()
