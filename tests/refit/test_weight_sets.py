"""Several models in one job, each with its own runs, versions and revisions."""

import pytest
from prometheus_client import CollectorRegistry

from kuberefit import RefitError, RefitTimeout
from kuberefit.cli.status_text import render
from kuberefit.rendezvous.metrics import FleetCollector
from tests.refit.rig import WAIT, eventually, weights


@pytest.fixture
def both(job):
    """A policy at version 2 and a teacher at version 7, with an engine each in one pod."""
    pod = job.pod("e")
    policy, teacher = job.trainer(size=2), job.trainer(size=2, seed=1, name="teacher")
    student, expert = (
        job.engine(rendezvous=pod.address),
        job.engine(rendezvous=pod.address, name="teacher"),
    )
    for version in (1, 2):
        policy.publish(version)
    teacher.publish(7)
    student[1].update(2, WAIT), expert[1].update(7, WAIT)
    policy.wait(2), teacher.wait(7)
    return pod, policy, teacher, student, expert


def test_a_teacher_of_the_same_architecture_never_reaches_the_policys_engine(job, both):
    _, policy, teacher, (student, takes_policy), (expert, takes_teacher) = both
    teacher.publish(8)
    takes_teacher.update(8, WAIT)
    assert takes_policy.update() is None
    assert student.holds(weights(2)) and expert.holds(weights(8, run=1))
    assert job.client.wait(8, WAIT, name="teacher").revision == 2
    with pytest.raises(RefitTimeout, match="publish version 8"):
        job.client.wait(8, 0.1, name="default")
    policy.publish(3)
    takes_policy.update(3, WAIT)
    assert student.holds(weights(3)) and expert.holds(weights(8, run=1))


def test_a_new_run_replaces_only_its_own_set(job, both):
    _, policy, teacher, _, (expert, takes_teacher) = both
    job.trainer(seed=2, name="teacher", replace=True).publish(1)
    takes_teacher.update(1, WAIT)
    assert expert.holds(weights(1, run=2))
    with pytest.raises(RefitError, match="has replaced this one"):
        teacher.wait(7)
    policy.publish(3)
    assert job.client.wait(3, WAIT, state="committed").revision == 3


def test_the_status_and_the_metrics_show_each_set_and_their_old_fields_the_default(job, both):
    with pytest.raises(RefitTimeout, match="Version 1 of taecher"):
        job.client.wait(1, 0, name="taecher")
    status = job.client.status()
    ((name, teacher),) = status.weight_sets.items()
    assert (status.version, status.revision, len(status.replicas)) == (2, 2, 1)
    assert (name, teacher.version, teacher.revision, teacher.replicas[0].version) == (
        "teacher",
        7,
        1,
        7,
    )
    fleet = job.rendezvous._server.fleet
    text = "\n".join(render(fleet()))
    assert text.index("version 2") < text.index("Weight set teacher") < text.index("version 7")
    registry = CollectorRegistry()
    registry.register(FleetCollector(fleet))
    value, of_teacher = registry.get_sample_value, {"weight_set": "teacher"}
    assert value("kuberefit_committed_version") == 2
    assert value("kuberefit_weight_set_committed_version", of_teacher) == 7
    assert value("kuberefit_weight_set_replicas", of_teacher | {"state": "serving"}) == 1


def test_each_set_has_its_own_lag_and_a_pod_is_ready_only_with_all_of_its_sets(job, both):
    pod, _, teacher, _, (_, takes_teacher) = both
    value = pod.agent.metrics.registry.get_sample_value
    eventually(lambda: pod.ready)
    teacher.publish(8)
    labels = {"weight_set": "teacher", "replica": "e"}
    eventually(lambda: value("kuberefit_weight_set_version_lag", labels) == 1)
    assert value("kuberefit_version_lag", {"replica": "e"}) == 0
    takes_teacher.invalidate()
    eventually(lambda: "(weight set teacher)" in pod.agent.why_not_ready("inference"))


def test_a_restarted_rendezvous_finds_every_set_again(job, both):
    _, _, teacher, _, (expert, takes_teacher) = both
    job.restart_rendezvous()
    teacher.publish(8)
    takes_teacher.update(8, WAIT)
    assert expert.holds(weights(8, run=1)) and takes_teacher.revision == 2
    assert job.client.wait(2, WAIT).revision == 2


def test_in_a_cluster_a_set_waits_for_a_trigger_of_its_own(job):
    pod = job.pod("e", trigger=5)
    model, receiver = job.engine(rendezvous=pod.address, name="teacher")
    job.trainer(name="teacher").publish(1)
    job.client.wait(1, WAIT, name="teacher", state="committed")
    with pytest.raises(RefitTimeout, match="targetRevision to move"):
        receiver.update(1, 1)
    pod.agent.set_triggers({"": 5, "teacher": 1})
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


@pytest.mark.parametrize("name", ["", "a\nb", "a" * 254, None, 3])
def test_a_wrong_name_is_refused_where_it_is_passed(job, name):
    for call in (job.trainer, job.engine, lambda name: job.client.wait(1, name=name)):
        with pytest.raises((TypeError, ValueError), match="name must"):
            call(name=name)
