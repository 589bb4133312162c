"""Work that must not grow faster than the job. It is counted, and never timed."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kuberefit.agent.loop import Agent
from kuberefit.agent.machines.pod import PodMachine
from kuberefit.inference.preparer import Preparer
from kuberefit.net import offers
from kuberefit.net.fetch import TileSetSink
from kuberefit.rendezvous.directory import observe
from tests.refit.rig import WAIT, eventually


def layers(count):
    return torch.nn.ModuleList(torch.nn.Linear(4, 4, bias=False) for _ in range(count))


def test_all_ranks_that_wait_share_each_look_at_the_fleet(job, monkeypatch):
    trainer, (_, receiver) = job.trainer(16), job.engine()
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    askers, meant, progress = set(), observe.run_meant, observe.progress
    evaluated_for = set()

    def note_asker(weights, request):
        askers.add(request.publisher)
        return meant(weights, request)

    def note_evaluation(weights, request, run_id):
        evaluated_for.add(request.publisher)
        return progress(weights, request, run_id)

    monkeypatch.setattr(observe, "run_meant", note_asker)
    monkeypatch.setattr(observe, "progress", note_evaluation)
    with ThreadPoolExecutor(16) as pool:
        waits = [pool.submit(rank.wait, 1, WAIT) for rank in trainer.ranks]
        eventually(lambda: len(askers) == 16)
        receiver.update(1, WAIT)
        assert {wait.result().version for wait in waits} == {1}
    # One is for rank 0, which also gets the reports.
    assert len(evaluated_for) == 2


def test_a_relays_reader_looks_at_each_tile_a_few_times_however_many_rounds_it_takes(
    job, monkeypatch
):
    monkeypatch.setattr(offers, "HEAD_TILES", 4)
    trainer, first, second = layers(400), layers(400), layers(400)
    job.publisher(trainer).publish(1)
    job.receiver(first).update(1, WAIT)
    looks, lacking = Counter(), TileSetSink.lacking

    def count(sink, among):
        found = lacking(sink, among)
        looks.update(rounds=1, tiles=len(found.rows))
        return found

    monkeypatch.setattr(TileSetSink, "lacking", count)
    job.receiver(second).update(1, WAIT)
    assert all(map(torch.equal, trainer.parameters(), second.parameters()))
    assert looks["rounds"] >= 100 and looks["tiles"] <= 5 * 400


def test_direct_mode_plans_nothing_in_its_pause_for_a_loader_that_computes(job, monkeypatch):
    trainer, engine = layers(8), layers(8)

    def load(weights):
        for name, weight in weights:
            engine.get_parameter(name).data.copy_(weight * 2)

    publisher, receiver = job.publisher(trainer), job.receiver(engine, load=load, mode="direct")
    publisher.publish(1)
    job.client.wait(1, WAIT, state="staged")
    for name in ("net.staging.plan", "tiles.tiling.pack", "net.sources.assemble"):
        monkeypatch.setattr(f"kuberefit.{name}", lambda *_: pytest.fail("it has planned"))
    receiver.update(1, WAIT)
    assert all(map(torch.equal, (2 * p for p in trainer.parameters()), engine.parameters()))


def test_only_an_agents_loop_changes_its_machines_so_they_need_no_lock(job, monkeypatch):
    threads = set()
    for name in ("hear", "see", "advance", "leave"):

        def noted(*arguments, method=getattr(PodMachine, name)):  # noqa: B008
            threads.add(threading.current_thread().name)
            return method(*arguments)

        monkeypatch.setattr(PodMachine, name, noted)
    trainer, (_, receiver) = job.trainer(), job.engine(rendezvous=job.pod("e").address)
    trainer.publish(1)
    receiver.update(1, WAIT)
    assert threads == {"kuberefit-agent"}


def test_a_rank_whose_greeting_is_heard_late_is_captured_once(job, monkeypatch):
    asked, captures = threading.Event(), []
    ask, capture = Agent._ask, Preparer.capture

    def held(agent, question):
        from_a_rank = threading.current_thread().name == "kuberefit-rank"
        if from_a_rank and question.args[1].HasField("needs"):
            assert asked.wait(WAIT)
        return ask(agent, question)

    def noted(preparer, request):
        captures.append(request.key)
        asked.set()
        capture(preparer, request)

    monkeypatch.setattr(Agent, "_ask", held)
    monkeypatch.setattr(Preparer, "capture", noted)
    job.trainer().publish(1)
    _, receiver = job.engine()
    receiver.update(1, WAIT)
    assert len(captures) == 1
