"""What an engine rank says of itself stays true, and takes no more memory with time."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kuberefit import UnsupportedReshard
from kuberefit.agent.connection import AgentConnection
from kuberefit.inference.agreement import Agreement, Calls
from kuberefit.inference.capture import capture
from kuberefit.inference.rank import EngineRank
from kuberefit.net.documents import encode_catalog
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.v1.rendezvous_pb2 import Decision, RankState
from kuberefit.v1.sidecar_pb2 import Capture, EngineRankView, ToRank
from tests.capture.rig import catalog_of
from tests.refit import hooks
from tests.refit.rig import WAIT, Engine, eventually, weights


def install(agreement, commit):
    agreement.handed = commit
    agreement.begin_call(commit.version)
    agreement.take(Decision(commit=commit))
    agreement.end_ask()
    agreement.installed(Refit(commit=commit))


def test_the_revision_that_a_rank_holds_follows_a_renumbering():
    agreement = Agreement(RankState(world_size=1))
    install(agreement, Commit(run_id="new", version=101, revision=1))
    agreement.see(EngineRankView(target=Commit(run_id="stored", version=100, revision=5)))
    assert agreement.state.holds.revision == 1
    agreement.see(EngineRankView(target=Commit(run_id="new", version=101, revision=2)))
    assert agreement.state.holds.revision == 2
    install(agreement, Commit(run_id="new", version=101, revision=1))
    assert agreement.state.holds.revision == 2
    behind = Commit(run_id="new", version=101, revision=3)
    agreement.see(EngineRankView(target=Commit(run_id="new", version=102), holds=behind))
    assert agreement.state.holds.revision == 3


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_a_ranks_state_does_not_grow_with_the_versions():
    agreement, connection = Agreement(RankState(world_size=1)), AgentConnection()
    calls, before = Calls(agreement, connection), resident_bytes()
    with connection.lock:
        for version in range(2000):
            install(agreement, Commit(run_id="run", run="x" * 50_000, version=version))
            calls.report()
    assert resident_bytes() - before < 30 << 20


@pytest.mark.parametrize("polls", [False, True], ids=["waiting", "polling"])
def test_a_group_that_cannot_take_a_version_yet_serves_on_and_takes_it_once_it_can(job, polls):
    trainer, models, fit = job.trainer(), [Engine(0, 2), Engine(1, 2)], [True]

    def check():
        if not fit[0]:
            raise UnsupportedReshard("It has another base.")

    def join(model):
        options = {"rendezvous": job.address, "transport": "memory", "guarded": model}
        options |= {"group": "g", "rank": model.rank, "world_size": 2}
        rank = EngineRank(lambda catalog: capture(model, None, catalog, check=check), **options)
        job.callback(rank.close)
        return rank

    def update(*arguments):
        with ThreadPoolExecutor() as pool:
            return [pool.submit(rank.update, *arguments) for rank in ranks]

    def served():
        update()
        return [rank.version for rank in ranks]

    ranks = [join(model) for model in models]
    trainer.publish(1)
    update(1, WAIT)
    fit[0] = False
    if polls:
        trainer.publish(2)
        eventually(lambda: all(rank._agreement.ready for rank in ranks))
        update()
    else:
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(rank.update, 2, WAIT) for rank in ranks]
            eventually(lambda: all(rank._agreement.in_call for rank in ranks))
            trainer.publish(2)
        assert all("another base" in str(call.exception()) for call in calls)
    with pytest.raises(UnsupportedReshard, match="another base"):
        trainer.wait(2)
    assert served() == [1, 1]
    fit[0] = True
    eventually(lambda: served() == [2, 2])
    assert all(model.holds(weights(2)) for model in models)


@pytest.mark.parametrize(("rows", "reason"), [(12, ""), (10, "UnsupportedReshard")])
def test_a_trial_gets_a_verdict_and_leaves_what_is_staged_as_it_is(job, monkeypatch, rows, reason):
    trainer, (model, receiver), sent = job.trainer(), job.engine(), []
    trainer.publish(1)
    eventually(lambda: hooks.agreement(receiver).ready)
    trial = Capture(catalog=encode_catalog(catalog_of(weights(2, rows))))
    with monkeypatch.context() as patches:
        patches.setattr(receiver._rank._connection, "send", sent.append)
        receiver._rank._hear(ToRank(trial=trial), {})
    assert [(m.WhichOneof("body"), m.verdict.failure.reason) for m in sent] == [("verdict", reason)]
    assert receiver.update(1, WAIT).version == 1 and model.holds(weights(1))
