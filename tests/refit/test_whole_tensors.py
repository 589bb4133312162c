"""Where a framework has only gathered tensors to give, and wants whole ones back.

NeMo-RL's transport is called here as NeMo-RL's source calls it.
"""

import asyncio
import threading
import weakref
from functools import partial

import pytest
import torch

import kuberefit
from kuberefit import RefitTimeout
from kuberefit.frameworks import nemo_rl
from kuberefit.frameworks.sync import SplitPublisher
from kuberefit.frameworks.workers import Note, TensorStream, for_engines
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from tests.refit import hooks
from tests.refit.rig import WAIT

ROWS = 64
LAYER_BYTES = ROWS * 8 * 4


def model(seed):
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    layers = {f"layers.{n}": randn(ROWS, 8) for n in range(12)}
    odd = {"experts": randn(2, 9, 5), "scale": randn(()), "none": torch.empty(0, 3)}
    return layers | odd | {"few": torch.arange(2) + seed, "head": layers["layers.0"]}


class Census:
    """The most tensors that were alive at once."""

    def __init__(self):
        self._seen, self.most = [], 0

    def note(self, tensor):
        self._seen.append(weakref.ref(tensor.untyped_storage()))
        self.most = max(self.most, len({id(each()) for each in self._seen if each()}))
        return tensor


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


async def collect(batches):
    return {name: tensor async for batch in batches for name, tensor in batch}


@pytest.fixture
def ranks(job):
    options = {"rendezvous": job.address, "world_size": 4, "run": "r", "transport": "memory"}
    ranks = [SplitPublisher(rank=rank, **options) for rank in range(4)]
    for rank in ranks:
        job.callback(rank.close)
    return ranks


@pytest.fixture
def stream(job):
    stream = TensorStream(2 * LAYER_BYTES, job.address, "memory")
    job.callback(stream.close)
    return stream


def publish(ranks, version):
    for rank in ranks:
        rank.publish(version, iter(model(version).items()))


def test_a_rank_keeps_its_share_and_holds_no_gathered_tensor_for_long(ranks):
    census, whole = Census(), model(1)
    ranks[1].publish(1, ((name, census.note(tensor.clone())) for name, tensor in whole.items()))
    assert census.most <= 2
    (snapshot,) = hooks.snapshots(ranks[1].publisher)
    kept = snapshot.plan.layout
    total = sum(tensor.nbytes for tensor in whole.values())
    assert 0.24 * total < kept.shards.nbytes(kept.catalog).sum() < 0.26 * total


def test_a_taker_gets_every_tensor_and_holds_three_batches_at_most(ranks, stream, monkeypatch):
    census, empty = Census(), torch.empty

    def counted(*shape, **options):
        tensor = empty(*shape, **options)
        return census.note(tensor) if tuple(tensor.shape) == (ROWS, 8) else tensor

    async def take(version):
        found = {}
        async for batch in stream.batches(version, "r", WAIT):
            await asyncio.sleep(0.02)
            found |= {name: tensor.clone() for name, tensor in batch}
        return found

    monkeypatch.setattr(torch, "empty", counted)
    for version in (1, 2):
        publish(ranks, version)
        assert_same(asyncio.run(take(version)), model(version))
    assert 2 <= census.most <= 6


def test_a_taker_that_gives_up_can_take_the_version_again(ranks, stream):
    async def give_up():
        batches = stream.batches(1, "r", WAIT)
        await anext(batches)
        await batches.aclose()

    publish(ranks, 1)
    asyncio.run(give_up())
    assert_same(asyncio.run(collect(stream.batches(1, "r", WAIT))), model(1))


def test_a_version_that_never_comes_is_an_error_in_the_caller(stream):
    with pytest.raises(RefitTimeout, match="Version 1 is not committed"):
        asyncio.run(collect(stream.batches(1, "r", 0.2)))


def test_a_taker_outlasts_a_suspension_and_says_why_it_waits(job, ranks, stream, caplog):
    job.set_policy(suspend=True, hold_target=True)
    publish(ranks, 1)
    threading.Timer(2.5, job.set_policy).start()
    assert_same(asyncio.run(collect(stream.batches(1, "r", 1))), model(1))
    assert "is pinned or suspended" in caplog.text


def test_nemo_rls_workers_meet_with_no_address_given_and_leave_their_loop_free(monkeypatch):
    monkeypatch.delenv("KUBEREFIT_RENDEZVOUS", raising=False)
    monkeypatch.setattr(nemo_rl, "_node_address", lambda: "127.0.0.1")
    workers = [nemo_rl.Transport(bucket_size=4096, release_after_refit=True) for _ in range(4)]

    def connect(policies, rollouts):
        metadata = [dict(each.prepare(), rank=0) for each in (*policies, *rollouts)]
        assert {Address.parse(note["rendezvous"]).access for note in metadata} == {Access.READ}
        # The policy workers' process group, whose first rank comes first here.
        gathered = []
        monkeypatch.setattr(nemo_rl, "together", lambda work: gathered.append(work()) or gathered)
        sizes = {"train_world_size": 2, "rollout_world_size": len(rollouts), "metadata": metadata}
        for rank, each in enumerate(policies):
            each.init_policy_process_group(worker_rank=rank, **sizes)
        for rank, each in enumerate(rollouts):
            each.init_rollout_process_group(rollout_rank=rank, **sizes)
        assert Address.parse(gathered[0]["rendezvous"]).access is Access.PUBLISH

    async def sync(policies, rollouts, step):
        loop, loop_ran = asyncio.get_running_loop(), threading.Event()

        def gather():
            loop.call_soon_threadsafe(loop_ran.set)
            assert loop_ran.wait(WAIT)
            yield from model(step).items()

        takes = [collect(each.receive_weight_batches()) for each in rollouts]
        results = await asyncio.gather(*takes, *(each.send_weights(gather()) for each in policies))
        for found in results[: len(rollouts)]:
            assert_same(found, model(step))

    try:
        # The second rollout comes late, and a step is synced twice.
        for rollouts, steps in [(workers[2:3], [1, 2]), (workers[2:], [2, 3])]:
            connect(workers[:2], rollouts)
            for step in steps:
                asyncio.run(sync(workers[:2], rollouts, step))
            for each in workers:
                each.finalize()
    finally:
        for each in reversed(workers):
            each._worker.close()


def test_a_mistyped_option_is_refused_as_the_worker_is_made():
    with pytest.raises(TypeError, match="dtpye"):
        nemo_rl.Transport(1 << 20, dtpye=torch.bfloat16)


def test_a_note_for_the_engines_can_only_read():
    with kuberefit.Rendezvous() as rendezvous:
        note = Note(rendezvous=rendezvous.address, run="run", version=3)
        limited = for_engines(note)
        assert Address.parse(limited["rendezvous"]).access is Access.READ
        assert limited | {"rendezvous": rendezvous.address} == note
    for elsewhere in (None, "unix:///run/agent.sock"):
        assert for_engines(note | {"rendezvous": elsewhere})["rendezvous"] == elsewhere
