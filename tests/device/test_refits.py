"""Whole refits between devices are exact, in every pairing of snapshot and mode."""

import threading

import pytest
import torch

from kuberefit import NotFinite
from kuberefit.agent.drivers import StillServing
from kuberefit.errors import RefitError, TransferFailed
from kuberefit.inference.capture import capture
from kuberefit.inference.in_place import WhyWhole
from kuberefit.inference.rank import EngineRank
from kuberefit.net import fetch
from kuberefit.net.timing import Silent
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.tiles import accelerators
from tests.device.rig import (
    AUTO,
    MODES,
    NIXL,
    PLAIN,
    SNAPSHOTS,
    Engine,
    Trainer,
    engine,
    install,
    refit,
    warm,
)
from tests.refit import hooks
from tests.refit.rig import WAIT, Gate, OneByOne, eventually


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_a_pod_of_two_ranks_takes_sparse_and_dense_versions(job, device, snapshot, mode):
    trainer = Trainer(job, device, 2, snapshot=snapshot, rendezvous=job.pod("t").address, **NIXL)
    options = {"mode": mode, "group": "g", "rendezvous": job.pod("e").address, **NIXL}
    ranks = [engine(job, device, rank, 2, **options) for rank in range(2)]
    addresses = [p.data_ptr() for model, _ in ranks for p in model.parameters()]

    _, _, sparse, dense = (refit(trainer, ranks, share) for share in (1, 0.01, 0.01, 1))

    assert dense.patched_bytes == 0
    assert sparse.patched_bytes >= (2560 if snapshot else 0)
    assert (sparse.wire_bytes < dense.wire_bytes / 3) == bool(snapshot)
    assert [p.data_ptr() for model, _ in ranks for p in model.parameters()] == addresses


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_embedded_agents_take_versions_by_sendrecv(job, device, snapshot, mode):
    trainer = Trainer(job, device, shapes=PLAIN, snapshot=snapshot, transport="sendrecv")
    rank = engine(job, device, shapes=PLAIN, mode=mode, transport="sendrecv")
    for share in (1, 0.01):
        assert refit(trainer, [rank], share).transport == "sendrecv"


@pytest.mark.parametrize("mode", MODES)
def test_parameters_that_something_else_wrote_to_are_mended(job, device, mode):
    trainer, rank = warm(job, device, mode=mode)
    rank[0].rows[3].fill_(9)
    report = refit(trainer, [rank])
    assert (report.rewrite_reason, report.rewritten_bytes) == (WhyWhole.MENDED, rank[0].rows.nbytes)


@pytest.mark.parametrize("mode", MODES)
def test_a_replica_that_skipped_versions_catches_up_by_patches(job, device, mode, monkeypatch):
    monkeypatch.setattr("kuberefit.tiles.patch_log.MIN_ARENA_BYTES", 128)
    trainer, rank = warm(job, device, mode=mode)
    trainer.step(), trainer.step()
    assert refit(trainer, [rank]).rewritten_bytes == 0


@pytest.mark.parametrize("mode", MODES)
def test_trainer_ranks_that_swap_their_rows_still_give_the_right_weights(job, device, mode):
    trainer = Trainer(job, device, 2, shapes=PLAIN, **NIXL)
    ranks = [engine(job, device, shapes=PLAIN, mode=mode, **NIXL)]
    for _ in range(2):
        refit(trainer, ranks)
    first, second = trainer.shards
    numbers = hooks.tile_numbers(ranks[0][1])
    for name in PLAIN:
        first[name], second[name] = second[name], first[name]
    for _ in range(2):
        refit(trainer, ranks)
    assert hooks.tile_numbers(ranks[0][1]) != numbers


@pytest.mark.parametrize("mode", ["staged", "device"])
def test_an_engine_that_slept_is_filled_from_staging(job, device, mode):
    trainer, rank = warm(job, device, mode=mode)
    for parameter in rank[0].parameters():
        parameter.zero_()
    rank[1].invalidate()
    report = refit(trainer, [rank])
    assert report.patched_bytes == 0 and report.wire_bytes < report.rewritten_bytes / 10


def test_damaged_staging_on_the_device_is_pulled_again(job, device):
    trainer, (model, receiver) = warm(job, device, mode="device")
    version = trainer.step(1)
    eventually(lambda: hooks.agreement(receiver).ready)
    hooks.gpu_staging(receiver).tensor[100:200].zero_()
    report = install(receiver, version)
    assert model.holds(trainer.full) and report.wire_bytes > report.needed_bytes


def test_the_sidecar_has_the_last_version_after_the_trainer_has_gone(job, device):
    pod = job.pod("t")
    trainer = Trainer(job, device, snapshot="device", rendezvous=pod.address, **NIXL)
    for share in (1, 0.01, 0.01, 0.3, 0.01, 0.01):
        trainer.step(share)
    trainer.close()
    for mode in MODES:
        model, receiver = engine(job, device, mode=mode, **NIXL)
        install(receiver, trainer.version)
        assert model.holds(trainer.full)


def test_a_fault_in_the_hosts_snapshot_does_not_stay(job, device, monkeypatch):
    monkeypatch.setattr("kuberefit.trainer.snapshots.SCRUB_VERSIONS", 3)
    trainer = Trainer(job, device, shapes=PLAIN, snapshot="device", retain=1, **NIXL)
    job.client.wait(trainer.step(), state="committed", timeout=WAIT)
    hooks.snapshot_arena(trainer.ranks[0]).array()[10] ^= 1
    for _ in range(3):
        trainer.step(0)
    model, receiver = engine(job, device, shapes=PLAIN, **NIXL)
    report = install(receiver, trainer.version)
    assert model.holds(trainer.full) and report.wire_bytes == report.needed_bytes


def test_a_refused_version_leaves_the_next_one_its_patches(job, device):
    trainer, rank = warm(job, device, require_finite=True)
    shard = trainer.shards[0]["columns"].tensor
    kept = shard.clone()
    shard[1, 5:9].fill_(torch.inf)
    with pytest.raises(NotFinite, match="columns"):
        trainer.publish()
    shard.copy_(kept)
    assert refit(trainer, [rank]).rewritten_bytes == 0


def test_replicas_pass_tiles_on_from_their_devices(job, device):
    trainer = Trainer(job, device, shapes=PLAIN, snapshot=False, **NIXL)
    options = {"shapes": PLAIN, "mode": "device", **NIXL}
    first = engine(job, device, rendezvous=job.pod("a").address, **options)
    refit(trainer, [first])
    trainer.close()

    model, receiver = engine(job, device, rendezvous=job.pod("b").address, **options)
    report = install(receiver, trainer.version)

    assert model.holds(trainer.full) and report.trainer_bytes == 0


def test_whole_tiles_leave_the_trainer_once_for_several_replicas(job, device):
    trainer = Trainer(job, device, shapes=PLAIN, snapshot="device", **NIXL)
    replicas = [engine(job, device, shapes=PLAIN, mode="device", **NIXL) for _ in range(3)]
    for _ in range(3):
        version = trainer.step(1)
        reports = [install(receiver, version) for _, receiver in replicas]
    assert all(model.holds(trainer.full) for model, _ in replicas)
    assert sum(report.trainer_bytes for report in reports) == reports[0].needed_bytes


@pytest.mark.parametrize("mode", MODES)
def test_a_model_may_have_parameters_on_the_host_too(job, device, mode):
    trainer = Trainer(job, device, snapshot="device", **NIXL)
    model = Engine(device)
    for name in ("columns", "transposed"):
        setattr(model, name, torch.nn.Parameter(getattr(model, name).cpu(), requires_grad=False))
    rank = model, job.receiver(model, mode=mode, **NIXL)
    for share in (1, 0.01):
        refit(trainer, [rank], share)


@pytest.mark.parametrize("mode", ["Staged", "Device", "Direct"])
def test_the_sidecar_pauses_an_engine_in_the_mode_that_the_job_names(job, device, mode):
    job.set_policy(engine="vllm", mode=mode)
    model, paused_for = Engine(device, shapes=PLAIN), []

    class Driver(OneByOne):
        def awake(self):
            return True

        def install_one(self, commit, policy, timeout):
            paused_for.append(commit.version)
            try:
                # An engine's own thread has set its device, on which its loader relies.
                with accelerators.visiting({device}):
                    rank.update(commit.version, timeout)
            except RefitError as error:
                raise StillServing(error) from None
            return 0.0

    pod = job.pod("e", make_driver=lambda *_: Driver())
    options = {"mode": None, "control": "engine", "devices": lambda: {device}, **NIXL}
    rank = EngineRank(lambda c: capture(model, None, c), rendezvous=pod.address, **options)
    job.callback(rank.close)
    assert not pod.ready
    trainer = Trainer(job, device, shapes=PLAIN, snapshot="device", **NIXL)
    for _ in range(2):
        trainer.step(1)
        trainer.wait()

    assert model.holds(trainer.full) and paused_for == [1, 2] and eventually(lambda: pod.ready)
    assert (pod.pulled_bytes > 0) == (mode == "Staged")
    assert (rank._state.direct, rank._state.HasField("mover")) == (
        mode == "Direct",
        mode == "Device",
    )


def test_a_rank_gives_up_its_pull_of_a_version_that_a_new_run_has_replaced(
    job, device, monkeypatch
):
    trainer = Trainer(job, "cpu", shapes=PLAIN, **AUTO)
    replicas = [engine(job, device, shapes=PLAIN, mode="device", **AUTO) for _ in range(2)]
    for _ in range(2):
        refit(trainer, replicas, 1)
    gate, run = Gate(job), fetch._run

    def held_up(sources, reads, *rest):
        if reads[0].holding.HasField("trainer_rank"):
            gate()
        return run(sources, reads, *rest)

    monkeypatch.setattr(fetch, "_run", held_up)
    trainer.step(1)
    assert gate.reached.wait(WAIT)
    eventually(lambda: all(hooks.is_preparing(rank) for _, rank in replicas))
    trainer.ranks[0]._rank.close(wait=False)  # As if it had died.
    gate.opened.set()

    trainer = Trainer(job, "cpu", shapes=PLAIN, run="new", **AUTO)
    version = trainer.step(1)
    for model, receiver in replicas:
        receiver.update(version, WAIT, run="new")
        assert model.holds(trainer.full)


def test_a_holder_that_falls_silent_for_a_while_fails_no_pull_to_the_gpu(job, device, monkeypatch):
    trainer, rank = warm(job, device, snapshot=True, mode="device")
    mover, silences = hooks.own_mover(rank[1]), [Silent("It is busy.")] * 4
    query = mover.query

    def hesitant(questions, wait):
        if threading.current_thread().name == "kuberefit-stage" and questions and silences:
            return [silences.pop()] * len(questions)
        return query(questions, wait)

    monkeypatch.setattr(mover, "query", hesitant)
    refit(trainer, [rank], 1)
    assert not silences


@pytest.mark.parametrize("failing", ["register", "post"])
def test_where_nixl_cannot_reach_the_trainers_gpu_its_host_serves(
    job, device, monkeypatch, failing
):
    real = getattr(NixlAgent, failing)

    def without_gpudirect(agent, key, what):
        registers_copy = failing == "register" and (what.nbytes, what.device) == (5120, str(device))
        if registers_copy or (failing == "post" and not what.remote.on_host):
            raise TransferFailed("NIXL could not.")
        return real(agent, key, what)

    monkeypatch.setattr(NixlAgent, failing, without_gpudirect)
    warm(job, device, mode="direct")


def test_a_gpu_that_fails_before_the_pass_beside_the_trainer_is_reported(job, device, monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access")

    trained = torch.nn.Linear(96, 16).to(device)
    optimizer = torch.optim.SGD(trained.parameters(), foreach=False)
    publisher = job.publisher(trained, optimizer=optimizer, **NIXL)
    monkeypatch.setattr(accelerators.Gpu, "mark", lambda _: fail)
    publisher.publish(1)
    for waiter in (job.client, publisher):
        with pytest.raises(RefitError, match="illegal memory access"):
            waiter.wait(1, WAIT)


@pytest.mark.parametrize("snapshot", [True, "device"])
def test_a_pass_beside_the_trainer_follows_the_work_queued_before_the_call(job, device, snapshot):
    trained, ours = torch.nn.Linear(96, 16).to(device), torch.nn.Linear(96, 16)
    trained.register_buffer("seen", torch.zeros(4).to(device))
    ours.register_buffer("seen", torch.zeros(4))
    optimizer = torch.optim.SGD(trained.parameters(), foreach=False)
    publisher = job.publisher(trained, optimizer=optimizer, snapshot=snapshot, **NIXL)
    receiver = job.receiver(ours, **NIXL)
    for version in (1, 2, 3):
        optimizer.step()
        trained.weight.data.fill_(version)
        trained.seen.fill_(version)
        publisher.publish(version)
        trained.seen.fill_(-1)
        receiver.update(version, WAIT)
        assert (ours.weight == version).all() and (ours.seen == version).all()
