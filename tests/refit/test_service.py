"""A failure ends with its cause, and only a write that began takes an engine out of service."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kuberefit import (
    IncompleteRefit,
    InstallFailed,
    RefitError,
    RefitTimeout,
    TransferFailed,
    UnsupportedReshard,
)
from kuberefit.agent.machines.pod import PodMachine
from kuberefit.inference.installer import Installer
from kuberefit.inference.rank import EngineRank
from kuberefit.inference.reader import TRIES
from kuberefit.net.mover import Mover
from kuberefit.net.timing import Silent
from kuberefit.rendezvous.client import RendezvousSession
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.relay import Relay
from tests.refit.rig import WAIT, DrivenEngine, Engine, Gate, eventually, is_waiting, weights


def failing(monkeypatch, owner, name, error, times=1):
    """The method raises that many times, and then works again."""
    original, left = getattr(owner, name), iter(range(times))

    def method(*arguments, **options):
        if next(left, None) is not None:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, method)


def unanswered(monkeypatch, error, times):
    """That many queries for tiles get the error for an answer."""
    query, left = Mover.query, iter(range(times))

    def answers(mover, questions, wait):
        lost = [error for _ in zip(questions, left, strict=False)]
        return lost + query(mover, questions[len(lost) :], wait)

    monkeypatch.setattr(Mover, "query", answers)


def serving(job, **options):
    """A trainer, and an engine in a pod that serves its version 1."""
    pod, trainer = job.pod("e"), job.trainer()
    model, receiver = job.engine(rendezvous=pod.address, **options)
    trainer.publish(1)
    receiver.update(1, WAIT)
    eventually(lambda: pod.ready)
    return trainer, pod, model, receiver


def driven(job):
    trainer, engine = job.trainer(), DrivenEngine(job)
    trainer.publish(1)
    trainer.wait(1)
    eventually(lambda: engine.pod.ready)
    return trainer, engine


# A failure is forgotten


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_version_that_the_loader_rejects_does_not_keep_out_the_next(job, mode):
    model, trainer = Engine(), job.trainer(require_finite=False)

    def load(pairs):
        for name, full in pairs:
            if not full.isfinite().all():
                raise ValueError(f"{name} is not finite")
            getattr(model, name).copy_(full)

    receiver = job.receiver(model, load=load, mode=mode)
    trainer.publish(1)
    receiver.update(1, WAIT)
    trainer.publish(2, weights(2) | {"norm": torch.full((16,), torch.nan)})
    with pytest.raises(UnsupportedReshard, match="norm is not finite"):
        receiver.update(2, WAIT)
    assert receiver.version == 1 and model.holds(weights(1))
    trainer.publish(3)
    receiver.update(3, WAIT)
    assert model.holds(weights(3)) and trainer.wait(3) and not job.client.status().replicas[0].error


def test_an_allocation_that_fails_once_is_tried_again_for_the_same_version(job, monkeypatch):
    failing(monkeypatch, Installer, "prepare", torch.OutOfMemoryError("CUDA out of memory"))
    trainer, (model, receiver) = job.trainer(), job.engine(mode="device")
    trainer.publish(1)
    assert eventually(receiver.update).version == 1 and model.holds(weights(1))


@pytest.mark.parametrize("remedy", ["call again", "invalidate", "next version"])
def test_a_refusal_ends_when_the_engines_own_model_is_mended(job, remedy):
    trainer, model = job.trainer(), Engine()
    model.extra = torch.nn.Parameter(torch.zeros(3))
    receiver = job.receiver(model)
    trainer.publish(version := 1)
    with pytest.raises(IncompleteRefit, match="extra"):
        receiver.update(1, WAIT)
    del model.extra
    if remedy == "call again":
        receiver.update(1, WAIT)
    else:
        receiver.invalidate() if remedy == "invalidate" else trainer.publish(version := 2)
        eventually(receiver.update)
    assert model.holds(weights(version))


def test_an_invalidated_engine_is_not_ready_until_it_has_its_version_again(job):
    _, pod, model, receiver = serving(job)
    model.norm.zero_()
    receiver.invalidate()
    assert (receiver.version, receiver.run, receiver.revision) == (None, None, None)
    eventually(lambda: not pod.ready)
    assert eventually(receiver.update).wire_bytes == 0 and model.holds(weights(1))
    eventually(lambda: pod.ready)


# An engine that is whole stays in service


def test_an_install_that_fails_before_any_write_leaves_the_engine_in_service(job, monkeypatch):
    trainer, pod, model, receiver = serving(job)
    failing(monkeypatch, Installer, "check", InstallFailed("The staging buffer has changed."))
    trainer.publish(2)
    with pytest.raises(InstallFailed):
        receiver.update(2, WAIT)
    assert "staging buffer" in eventually(lambda: job.replica("e").error)
    assert receiver.version == 1 and model.holds(weights(1))
    assert pod.ready and job.replica("e").ready
    receiver.update(2, WAIT)
    eventually(lambda: job.replica("e").error is None)


def test_a_driven_engine_that_kept_its_weights_stays_ready(job, monkeypatch):
    trainer, engine = driven(job)
    failing(monkeypatch, Installer, "check", InstallFailed("The staging buffer has changed."))
    engine.paused = gate = Gate(job, nth=2)
    trainer.publish(2)
    eventually(lambda: job.replica("e").error and job.replica("e").version == 1)
    assert engine.pod.ready and job.replica("e").ready
    gate.opened.set()
    trainer.wait(2)
    assert engine.model.holds(weights(2))


def test_a_paused_engine_does_not_wait_for_a_rendezvous_that_has_gone(job):
    trainer, engine = driven(job)
    engine.paused, engine.loaded = job.rendezvous.close, (done := threading.Event()).set
    trainer.publish(2)
    assert done.wait(WAIT) and engine.model.holds(weights(2))
    assert engine.pod.ready and engine.installs == 2


def test_a_new_sidecar_finds_its_engine_ready_though_nobody_holds_the_version(job):
    trainer, engine = driven(job)
    eventually(lambda: engine.rank._state.finished_turn)
    trainer.close()
    engine.pod.close()
    engine.pod.start()
    eventually(lambda: engine.pod.ready)
    assert engine.installs == 1 and engine.rank.version == 1


@pytest.mark.parametrize("answer", [False, InstallFailed("It answered 503."), KeyError("asleep")])
def test_an_engine_that_sleeps_or_errs_gives_a_reason_unless_the_gate_is_off(job, answer):
    def awake():
        if isinstance(answer, Exception):
            raise answer
        return answer

    _, engine = driven(job)
    engine.awake = awake
    reason = engine.pod.agent.why_not_ready("inference")
    assert "asleep" in reason or "503" in reason
    job.set_policy(engine="vllm", no_readiness_gate=True)
    eventually(lambda: engine.pod.ready)


def test_direct_mode_finds_a_lost_holder_before_it_writes(job, monkeypatch):
    trainer, _, model, receiver = serving(job, mode="direct")
    trainer.publish(2)
    job.client.wait(2, WAIT, state="staged")
    unanswered(monkeypatch, TransferFailed("Connection refused."), times=2 * TRIES)
    with pytest.raises(TransferFailed, match="refused"):
        receiver.update(2, WAIT)
    assert receiver.version == 1 and model.holds(weights(1))


@pytest.mark.parametrize("moment", ["before it writes", "in mid-write"])
def test_direct_mode_waits_out_a_holder_that_is_only_silent(job, wire, monkeypatch, moment):
    def fall_silent(*_):
        unanswered(monkeypatch, Silent("timed out"), times=3)
        wire.before = lambda *_: None
        raise Silent("Nothing has arrived.")

    trainer, _, model, receiver = serving(job, mode="direct")
    trainer.publish(2)
    job.client.wait(2, WAIT, state="staged")
    if moment == "in mid-write":
        wire.before = fall_silent
    else:
        unanswered(monkeypatch, Silent("timed out"), times=3)
    receiver.update(2, WAIT)
    assert model.holds(weights(2))


def test_direct_mode_waits_for_a_silent_holder_until_the_deadline_or_a_newer_version(
    job, monkeypatch
):
    trainer, _, model, receiver = serving(job, mode="direct")
    trainer.publish(2)
    job.client.wait(2, WAIT, state="staged")
    unanswered(monkeypatch, Silent("timed out"), times=10_000)
    with pytest.raises(TransferFailed):
        eventually(receiver.update)
    with pytest.raises(RefitTimeout):
        receiver.update(2, 0.5)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(receiver.update, 2, WAIT)
        eventually(lambda: receiver.version is None)
        trainer.publish(3)
        with pytest.raises(TransferFailed):
            update.result()
    assert receiver.version == 1 and model.holds(weights(1))


def test_replicas_wait_for_their_routes_however_long_those_take(job, wire, monkeypatch):
    pod, sent, route = job.pod("t"), [], Relay.route
    monkeypatch.setattr(Relay, "route", lambda *_: None)
    wire.after = lambda holder, read: sent.append((holder, int(read.sizes.sum())))
    trainer, engines = job.trainer(rendezvous=pod.address), [job.engine() for _ in range(4)]
    trainer.publish(1)
    time.sleep(1.5)
    monkeypatch.setattr(Relay, "route", route)
    job.set_policy(timeout_seconds=WAIT)  # A new policy sends every agent its view again.
    reports = [receiver.update(1, WAIT) for _, receiver in engines]
    assert sum(n for holder, n in sent if holder == pod.agent.id) == reports[0].needed_bytes


# Nobody waits for a party that is doing nothing


def test_a_waiting_update_holds_up_no_poll_and_no_look_and_ends_with_close(job):
    trainer, _, model, receiver = serving(job)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(receiver.update, 4, WAIT)
        eventually(lambda: is_waiting(receiver))
        assert receiver.update() is None and receiver.version == 1
        trainer.publish(2)
        assert eventually(receiver.update).version == 2 and model.holds(weights(2))
        with pytest.raises(RefitTimeout, match="another thread"):
            eventually(lambda: is_waiting(receiver)) and receiver.update(3, 0.1)
        trainer.publish(4)
        assert waiting.result().version == 4 and model.holds(weights(4))

        waiting = pool.submit(receiver.update, 5, WAIT)
        eventually(lambda: is_waiting(receiver))
        receiver.close()
        with pytest.raises(RefitError, match="closed"):
            waiting.result(WAIT / 2)


def test_a_group_installs_nothing_that_one_of_its_ranks_would_leave_out(job):
    trainer, ranks = job.trainer(), [job.engine(rank, 2, group="g")[1] for rank in range(2)]
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ranks[0].update, 2, WAIT)
        eventually(lambda: is_waiting(ranks[0]))
        assert ranks[0].update() is None
        job.client.status()
        with pytest.raises(RefitTimeout):
            ranks[1].update(1, 0.5)
        trainer.publish(2)
        assert ranks[1].update(2, WAIT).version == waiting.result().version == 2


def test_the_self_check_finds_state_that_capture_cannot_see(job):
    trainer, model = job.trainer(), Engine(0, 2)
    # It stays open, since closing it under a capture on another thread would crash.
    settings = sqlite3.connect(":memory:", check_same_thread=False)

    def load(pairs):
        (part,) = settings.execute("pragma user_version").fetchone()
        for name, full in pairs:
            getattr(model, name).copy_(Engine(part, 2).part(name, full))

    receiver = job.receiver(model, load=load, self_check=True)
    trainer.publish(1)
    receiver.update(1, WAIT)
    settings.execute("pragma user_version = 1")
    trainer.publish(2)
    with pytest.raises(InstallFailed):
        receiver.update(2, WAIT)
    assert receiver.version is None


def test_a_groups_poll_with_no_time_to_wait_still_gets_its_answer(job):
    trainer, ranks = job.trainer(), [job.engine(rank, 2, group="g")[1] for rank in range(2)]
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    assert [receiver.update(timeout=0).version for receiver in ranks] == [1, 1]


def test_a_groups_poll_waits_for_the_rendezvous_and_a_lone_ranks_does_not(job):
    trainer, (_, lone) = job.trainer(), job.engine()
    ranks = [job.engine(rank, 2, group="g") for rank in range(2)]
    trainer.publish(1)
    for receiver in (lone, *(receiver for _, receiver in ranks)):
        receiver.update(1, WAIT)
    trainer.publish(2)
    job.client.wait(2, WAIT, state="staged", min_replicas=2)
    job.rendezvous.close()
    assert lone.update() is None and lone.version == 1
    with pytest.raises(RefitTimeout, match="group's decision"):
        ranks[0][1].update(timeout=0.3)
    # For all that it knows, the other rank has had an answer.
    assert ranks[0][1].version is None
    trainer.publish(3)
    job.restart_rendezvous()

    def step():
        return [receiver.update() and receiver.version for _, receiver in ranks] == [3, 3]

    eventually(lambda: step() or all(receiver.version == 3 for _, receiver in ranks))
    assert all(model.holds(weights(3)) for model, _ in ranks)


def test_a_loader_that_hangs_in_its_capture_holds_no_call_past_its_deadline(job):
    model, gate = Engine(), Gate(job)
    receiver = job.receiver(model, load=lambda pairs: (gate(), model.load_weights(pairs)))
    job.trainer().publish(1)
    assert gate.reached.wait(WAIT)
    assert receiver.update() is None and receiver.version is None
    with pytest.raises(RefitTimeout):
        receiver.update(1, 0.2)
    gate.opened.set()
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


# An error of our own passes, or shows


@pytest.mark.parametrize(
    ("owner", "method"), [(RendezvousSession, "_take"), (EngineRank, "_see")], ids=["agent", "rank"]
)
def test_an_error_that_passes_ends_no_thread(job, monkeypatch, caplog, owner, method):
    trainer, pod, model, receiver = serving(job)
    failing(monkeypatch, owner, method, KeyError("a passing fault"))
    trainer.publish(2)
    eventually(lambda: "a passing fault" in caplog.text)
    assert eventually(receiver.update).version == 2 and model.holds(weights(2))
    assert not pod.agent.why_unhealthy()


def test_an_agent_that_crashes_fails_its_health_check_and_tells_its_ranks(job, monkeypatch):
    _, pod, _, receiver = serving(job)
    failing(monkeypatch, PodMachine, "see", KeyError("a lasting fault"), times=10_000)
    job.set_policy(timeout_seconds=77)
    assert "a lasting fault" in eventually(pod.agent.why_unhealthy)
    with pytest.raises(RefitError, match="a lasting fault"):
        receiver.update(2, WAIT)
    assert not pod.ready


def test_a_rendezvous_that_crashes_fails_its_health_check_and_tells_its_callers(job, monkeypatch):
    failing(monkeypatch, Directory, "tick", KeyError("a lasting fault"))
    eventually(lambda: not job.rendezvous._server.healthy)
    with pytest.raises(RefitTimeout, match="a lasting fault"):
        job.client.wait(1, 0.2)


@pytest.mark.parametrize("newer", [False, True])
def test_a_drivers_call_is_answered_though_a_dead_sidecars_call_has_used_its_decision(job, newer):
    trainer, engine = driven(job)

    def dead_sidecars_call():
        engine.paused = lambda: None
        engine.rank.update(2, WAIT)
        if newer:
            trainer.publish(3)
            job.client.wait(3, WAIT, state="committed")

    engine.paused = dead_sidecars_call
    trainer.publish(2)
    trainer.wait(2 + newer, 10)
    assert engine.model.holds(weights(2 + newer))
