"""A trainer that ends while somebody has yet to take its last version."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from kuberefit import IncompleteRefit, RefitError, RefitTimeout, Unreachable, UnsupportedReshard
from kuberefit.agent import jobs, linger
from kuberefit.net.staging import Staging
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.directory import ledger
from tests.refit.rig import WAIT, Gate, eventually, row_shards, weights
from tests.refit.test_stopping import sidecar
from tests.store.rig import RunningStore

WAITING = "Serving the last version"


@pytest.fixture
def lingering(job, caplog, monkeypatch):
    """Calls a function on another thread, and returns its future once it waits for `what`."""
    caplog.set_level(logging.INFO, linger.log.name)
    monkeypatch.setattr(linger, "QUIET_SECONDS", 0)
    pool = ThreadPoolExecutor(1)

    def start(close, what):
        closing = pool.submit(close)
        eventually(lambda: closing.done() or f"Waiting for {what}" in caplog.text)
        assert not closing.done()
        return closing

    yield start
    pool.shutdown(wait=False)


def hold(job, monkeypatch, owner, name):
    gate, method = Gate(job), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: gate() or method(*arguments))
    return gate


@pytest.mark.parametrize("snapshot", [True, False])
def test_close_waits_for_a_replica_that_is_pulling(job, monkeypatch, lingering, snapshot):
    where = job.address if snapshot else job.pod("t").address
    trainer, (model, receiver) = job.trainer(snapshot=snapshot, rendezvous=where), job.engine()
    gate = hold(job, monkeypatch, Staging, "fetch")
    trainer.publish(1)
    closing = lingering(trainer.close, "replica")
    gate.opened.set()
    closing.result(WAIT)
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


def test_close_waits_for_an_engine_in_direct_mode_to_install(job, lingering):
    trainer, (model, receiver) = job.trainer(), job.engine(mode="direct")
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    closing = lingering(trainer.close, "replica")
    receiver.update(1, WAIT)
    closing.result(WAIT)
    assert model.holds(weights(1))


def test_close_outlasts_a_call_that_a_busy_rendezvous_answers_too_late(job, monkeypatch, lingering):
    trainer, (model, receiver) = job.trainer(), job.engine()
    proving = hold(job, monkeypatch, jobs.CheckShards, "run")
    trainer.publish(1)
    with monkeypatch.context() as patch:
        patch.setattr(RendezvousClient, "wait", Mock(side_effect=Unreachable("Deadline Exceeded")))
        closing = lingering(trainer.close, "the rendezvous")
    proving.opened.set()
    closing.result(WAIT)
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


def test_close_waits_for_the_store(job, monkeypatch, lingering):
    RunningStore(job, job.folder / "store")
    gate, trainer = hold(job, monkeypatch, Staging, "fetch"), job.trainer(transport="auto")
    trainer.publish(1)
    closing = lingering(trainer.close, "the store")
    gate.opened.set()
    closing.result(WAIT)
    assert job.client.status().stored_revisions == (1,)


def test_the_first_rank_to_close_waits_for_the_others_to_publish(job, lingering):
    trainer, (model, receiver) = job.trainer(2), job.engine()
    trainer.ranks[0].publish(1)
    closing = lingering(trainer.ranks[0].close, "trainer rank 1")
    trainer.ranks[1].publish(1)
    trainer.ranks[1].close()
    closing.result(WAIT)
    receiver.update(1, WAIT)
    assert model.holds(trainer.full)


def test_close_raises_at_its_deadline_and_has_closed_all_the_same(job, monkeypatch):
    job.set_policy(timeout_seconds=0.5)
    trainer, _ = job.trainer(), job.engine(group="slow")
    hold(job, monkeypatch, Staging, "fetch")
    trainer.publish(1)
    with pytest.raises(RefitTimeout, match=r"version 1 of default may be lost.* replica slow"):
        trainer.close()
    eventually(lambda: not job.client.status().trainers)


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("sidecar", [False, True], ids=["embedded", "sidecar"])
def test_close_raises_the_last_versions_refusal_unless_a_call_has(job, sidecar, told):
    job.engine()
    where = job.pod("t").address if sidecar else job.address
    half = job.publisher(row_shards(weights(1), 0, 2), rendezvous=where)
    half.publish(1)
    with pytest.raises(IncompleteRefit, match="by_rows"):
        half.wait(1, WAIT) if told else half.close()
    half.close()


@pytest.mark.parametrize("told", [False, True])
def test_close_raises_if_the_run_was_replaced_before_its_last_version_was_committed(job, told):
    early, late = job.trainer(2).ranks
    early.publish(1)
    job.trainer(run="successor", replace=True).publish(1)
    eventually(lambda: early._rank._view.publisher.dismissal.reason)
    with pytest.raises(RefitError, match="successor, has replaced this one"):
        early.publish(2) if told else early.close()
    early.close()
    late.close()


def test_close_is_quiet_however_long_ago_a_run_was_replaced_after_its_last_commit(job, monkeypatch):
    monkeypatch.setattr(ledger, "HISTORY", 1)
    replaced = job.trainer(2)
    replaced.publish(1)
    job.client.wait(1, WAIT, state="committed")
    successor = job.trainer(run="successor", replace=True)
    for version, rank in enumerate(replaced.ranks):
        successor.publish(version)
        job.client.wait(version, WAIT, state="committed")
        rank.close()
    assert job.client.status().revision == 3


def has_no_replica(job, trainer):
    trainer.publish(1)


def has_staged(job, trainer):
    job.engine()
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")


def has_refused(job, trainer):
    _, receiver = job.engine(rows=24)
    trainer.publish(1)
    with pytest.raises(UnsupportedReshard):
        receiver.update(1, WAIT)


def is_pinned(job, trainer):
    has_staged(job, trainer)
    job.set_policy(target_revision=1, hold_target=True, pin_revision=1)
    eventually(lambda: all(each._rank._view.publisher.hold_target for each in trainer.ranks))
    trainer.publish(2)
    job.client.wait(2, WAIT, state="committed")


def has_lost_a_rank(job, trainer):
    job.engine()
    trainer.ranks.pop().close()
    eventually(lambda: sum(each.attached for each in job.client.status().trainers) == 1)
    trainer.publish(1)


def has_ended(job, trainer):
    has_staged(job, trainer)
    eventually(lambda: not any(each._rank._view.publisher.leased for each in trainer.ranks))
    job.rendezvous.close()
    eventually(lambda: all(each._rank._view.offline.reason for each in trainer.ranks))


@pytest.mark.parametrize(
    "job_that", [has_no_replica, has_staged, has_refused, is_pinned, has_lost_a_rank, has_ended]
)
def test_close_waits_for_nobody_who_is_doing_nothing(job, monkeypatch, job_that):
    trainer, looks = job.trainer(2), []
    job_that(job, trainer)
    # The teardown replaces this function too, so it must be put back before then.
    with monkeypatch.context() as patch:
        patch.setattr(linger, "_wait", lambda look, *_: looks.append(look()))
        trainer.close()
    assert looks == [[]] * len(trainer.ranks)


def test_a_stopped_agent_waits_for_live_replicas_with_no_option(job, program, monkeypatch, capfd):
    agent, options = sidecar(job, program, "t", "--rendezvous", job.address)
    trainer, (model, receiver) = job.trainer(**options), job.engine(transport="sendrecv")
    gate = hold(job, monkeypatch, Staging, "fetch")
    trainer.publish(1)
    trainer.close()
    agent.terminate()
    eventually(lambda: agent.poll() is not None or WAITING in capfd.readouterr().err)
    gate.opened.set()
    assert agent.wait(WAIT) == 0
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


FORGETFUL = """
import logging, sys, kuberefit
from tests.refit.rig import weights
logging.basicConfig(level="INFO")
kuberefit.Publisher(weights(1), rendezvous=sys.stdin.read(), transport="sendrecv").publish(1)
"""


def test_a_program_that_ends_with_no_close_waits_too(job, monkeypatch):
    model, receiver = job.engine(transport="sendrecv")
    gate = hold(job, monkeypatch, Staging, "fetch")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORGETFUL], **pipes) as trainer:
        trainer.stdin.write(job.address)
        trainer.stdin.close()
        assert any(WAITING in line for line in trainer.stderr)
        gate.opened.set()
        assert trainer.wait(WAIT) == 0
    receiver.update(1, WAIT)
    assert model.holds(weights(1))
