"""Faults at chosen moments. tests/chaos brings them about at random, in real processes."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kuberefit import RefitError, RefitTimeout
from kuberefit.errors import CorruptTransfer, InstallFailed, TransferFailed
from kuberefit.net import sources, traffic
from kuberefit.net.mover import Mover
from tests.refit.rig import WAIT, DrivenEngine, Gate, eventually, flip, row_shards, weights
from tests.support.memory_transport import InProcessChannel

LARGE = 200_000


class Hung:
    """A read that neither ends nor can be cancelled, as over NIXL on TCP."""

    settled, connecting, landed_bytes = False, False, 0

    def wait(self, timeout):
        time.sleep(timeout)
        return False


def test_a_bit_that_flips_on_the_wire_is_pulled_again(job, wire):
    flips = iter([True])
    wire.after = lambda _, read: next(flips, False) and flip(read.local.addresses[0])
    trainer, (model, receiver) = job.trainer(), job.engine()
    trainer.publish(1)
    report = receiver.update(1, WAIT)
    assert model.holds(weights(1)) and report.wire_bytes > report.needed_bytes


def test_a_bit_that_keeps_flipping_is_blamed_on_its_tensor_and_holder(job, wire):
    wire.after = lambda _, read: flip(read.local.addresses[0])
    trainer, (model, receiver) = job.trainer(rendezvous=job.pod("t").address), job.engine()
    trainer.publish(1)
    with pytest.raises(CorruptTransfer, match=r"by_rows\[0:12, 0:16\].*trainer rank 0 \(pod t\)"):
        receiver.update(1, WAIT)
    assert model.untouched


@pytest.mark.parametrize("size", [1, 2])
def test_a_bit_that_flips_in_staging_is_caught_and_pulled_again(job, size):
    pod, trainer = job.pod("e"), job.trainer()
    ranks = [job.engine(rank, size, group="g", rendezvous=pod.address) for rank in range(size)]
    for version in (1, 2):
        trainer.publish(version)
        job.client.wait(version, WAIT, state="staged")
        for address in pod.staged_tiles:
            flip(address)
        for model, receiver in ranks:
            assert receiver.update(version, WAIT).version == version
            assert model.holds(weights(version))


def test_a_bit_that_flips_in_a_tile_which_is_not_sent_again_is_caught(job):
    pod = job.pod("e")
    trainer, (model, receiver) = job.trainer(), job.engine(rendezvous=pod.address)
    for version in (1, 2):
        trainer.publish(version, weights(1))
        receiver.update(version, WAIT)
        assert model.holds(weights(1))
        flip(pod.staged_tiles[1])


def test_a_flipped_bit_that_nobody_can_replace_is_never_served(job):
    pod = job.pod("e")
    trainer, (_, receiver) = job.trainer(), job.engine(rendezvous=pod.address)
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    trainer.close()
    flip(pod.staged_tiles[0])
    with pytest.raises(CorruptTransfer, match="changed in staging"):
        receiver.update()
    assert receiver.version is None and not pod.ready


def test_a_leased_snapshot_survives_the_trainers_steps(job, wire):
    gate = wire.before = Gate(job, nth=2)
    trainer, (model, receiver) = job.trainer(rows=LARGE), job.engine(rows=LARGE)
    trainer.publish(1)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(receiver.update, 1, WAIT)
        assert gate.reached.wait(WAIT)
        eventually(lambda: 1 in trainer.view.leased)
        for version in (2, 3, 4):
            trainer.publish(version)
        gate.opened.set()
        update.result()
    assert model.holds(weights(1, LARGE))


def test_a_reader_whose_lease_ends_half_way_discards_what_it_has(job, wire, monkeypatch):
    monkeypatch.setattr("kuberefit.trainer.rank.LEASE_SECONDS", 0.1)
    gate = wire.before = Gate(job, nth=2)
    trainer, (model, receiver) = job.trainer(rows=LARGE, retain=1), job.engine(rows=LARGE)
    trainer.publish(1)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(receiver.update, 1, WAIT)
        assert gate.reached.wait(WAIT)
        trainer.publish(2)
        gate.opened.set()
        with pytest.raises(RefitError, match="version 1"):
            update.result()
    assert model.untouched
    receiver.update(2, WAIT)
    assert model.holds(weights(2, LARGE))


def test_a_reader_that_is_not_told_of_the_overwrite_discards_what_it_has(job, wire, monkeypatch):
    monkeypatch.setattr("kuberefit.trainer.rank.LEASE_SECONDS", 0.1)
    trainer, (model, receiver) = job.trainer(rows=LARGE, retain=1), job.engine(rows=LARGE)
    # After the first refit, the tiles stay where they are.
    for version in (1, 2):
        trainer.publish(version)
        receiver.update(version, WAIT)
    gate = wire.before = Gate(job, nth=2)
    trainer.publish(3)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(receiver.update, 3, WAIT)
        assert gate.reached.wait(WAIT)
        trainer.silence(monkeypatch)
        trainer.publish(4)
        gate.opened.set()
        with pytest.raises(CorruptTransfer, match="version 3"):
            update.result()
    assert model.holds(weights(2, LARGE))


def test_a_sidecar_serves_the_last_version_of_a_rank_that_has_gone(job):
    trainer = job.trainer(2, rendezvous=job.pod("t").address)
    trainer.publish(1)
    job.client.wait(1, WAIT, state="committed")
    trainer.close()
    model, receiver = job.engine()
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


def test_a_read_goes_on_for_as_long_as_bytes_arrive(job, monkeypatch):
    monkeypatch.setattr(traffic, "STALL_SECONDS", 0.1)
    reads = []

    class Trickling(Hung):
        """It takes several times as long as a silent holder is given."""

        def wait(self, timeout):
            time.sleep(timeout)
            self.landed_bytes += 1
            self.settled = self.landed_bytes > 20
            return self.settled

    def trickle(channel, read, start=InProcessChannel.start):
        reads.append(start(channel, read))
        return Trickling()

    monkeypatch.setattr(InProcessChannel, "start", trickle)
    trainer, (model, receiver) = job.trainer(), job.engine()
    trainer.publish(1)
    receiver.update(1, WAIT)
    assert model.holds(weights(1)) and len(reads) == 1


def test_lent_weights_that_change_too_early_fail_their_digests(job, wire):
    gate = wire.before = Gate(job)
    trainer, (model, receiver) = job.trainer(snapshot=False), job.engine()
    trainer.publish(1)
    assert gate.reached.wait(WAIT)
    trainer.full["by_rows"] += 1
    gate.opened.set()
    with pytest.raises(CorruptTransfer, match="by_rows"):
        receiver.update(1, WAIT)
    assert model.untouched


def test_a_relay_that_moves_on_under_its_reader_is_not_called_corrupt(job, wire):
    relay, behind, trainer = job.pod("relay"), job.pod("behind", trigger=1), job.trainer()
    _, first = job.engine(rendezvous=relay.address)
    trainer.publish(1)
    first.update(1, WAIT)
    gate = Gate(job)
    wire.before = lambda holder, _: gate() if holder == relay.agent.id else None
    model, second = job.engine(rendezvous=behind.address)
    assert gate.reached.wait(WAIT)
    trainer.publish(2)
    first.update(2, WAIT)
    gate.opened.set()
    second.update(1, WAIT)
    assert model.holds(weights(1))
    assert behind.failures("CorruptTransfer") == 0


def test_a_relay_that_plans_the_next_version_passes_on_no_tile_as_the_last_one(job, monkeypatch):
    relay, behind = job.pod("relay"), job.pod("behind", trigger=1)
    trainer, (_, first) = job.trainer(2), job.engine(rendezvous=relay.address)
    trainer.publish(1)
    first.update(1, WAIT)
    asking, planned, query = Gate(job), threading.Event(), Mover.query

    def held_up(mover, questions, wait):
        holding, message = questions[0]
        if holding.contact.agent == relay.agent.id:
            asking()
        elif message.version == 2:
            planned.set()
            assert done.wait(WAIT)
        return query(mover, questions, wait)

    job.callback((done := threading.Event()).set)
    monkeypatch.setattr(Mover, "query", held_up)
    model, second = job.engine(rendezvous=behind.address)
    assert asking.reached.wait(WAIT)
    # The ranks swap their halves, so each tile's number comes to mean other rows.
    trainer.parts.reverse()
    trainer.publish(2)
    assert planned.wait(WAIT)
    asking.opened.set()
    second.update(1, WAIT)
    assert model.holds(weights(1))


def test_a_holder_that_hangs_holds_up_no_read_from_the_others(job, wire):
    pods, hung, sent = [job.pod(f"t{rank}") for rank in range(4)], Hung(), Counter()

    def hang_the_first(holder, read):
        sent[holder] += int(read.sizes.sum())
        return hung if holder == pods[0].agent.id else None

    wire.before, full = hang_the_first, weights(1, LARGE)
    for rank, pod in enumerate(pods):
        options = {"rank": rank, "world_size": 4, "rendezvous": pod.address}
        job.publisher(row_shards(full, rank, 4), **options).publish(1)
    engine = job.pod("e")
    job.engine(rows=LARGE, rendezvous=engine.address)
    share = sum(tensor.nbytes for tensor in full.values()) // 4
    eventually(lambda: all(sent[pod.agent.id] >= share for pod in pods[1:]))
    # The first attempt is still waiting for the one that hangs.
    assert engine.pulled_bytes == 0 and sent[pods[0].agent.id] < share


@pytest.mark.parametrize("restart", [False, True], ids=["", "across a restart"])
def test_staging_is_not_reused_until_the_slowest_rank_has_installed(job, restart):
    pod, trainer = job.pod("e"), job.trainer()
    (_, fast), (model, slow) = (job.engine(r, 2, group="g", rendezvous=pod.address) for r in (0, 1))
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    assert fast.update().version == 1
    if restart:
        job.restart_rendezvous()
    trainer.publish(2)
    job.client.wait(2, WAIT, state="committed")
    with pytest.raises(RefitTimeout):
        job.client.wait(2, 0.5, state="staged")
    assert slow.update().version == 1
    assert model.holds(weights(1))
    job.client.wait(2, WAIT, state="staged")


def test_a_restarted_engine_gets_its_weights_from_its_sidecar(job, wire):
    pod, trainer = job.pod("e"), job.trainer()
    _, receiver = job.engine(rendezvous=pod.address)
    trainer.publish(1)
    receiver.update(1, WAIT)
    eventually(lambda: pod.ready)
    receiver.close()
    trainer.close()
    eventually(lambda: not pod.ready)
    wire.before = lambda *_: pytest.fail("it pulled")
    model, receiver = job.engine(rendezvous=pod.address)
    job.client.wait(1, WAIT, state="staged")
    assert not pod.ready
    assert receiver.update(1, WAIT).wire_bytes == 0
    assert model.holds(weights(1))
    eventually(lambda: pod.ready)


def test_reallocated_parameters_are_not_ready_until_they_are_filled_again(job):
    pod, trainer = job.pod("e"), job.trainer()
    model, receiver = job.engine(rendezvous=pod.address)
    trainer.publish(1)
    receiver.update(1, WAIT)
    eventually(lambda: pod.ready)
    model.norm.data = model.norm.data * 0
    assert receiver.version is None
    eventually(lambda: not pod.ready)
    assert eventually(receiver.update).version == 1
    assert model.holds(weights(1))
    eventually(lambda: pod.ready)


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_new_replica_is_not_ready_until_it_holds_the_target(job, mode):
    trainer, pod = job.trainer(), job.pod("e", trigger=0)
    trainer.publish(5)
    _, receiver = job.engine(rendezvous=pod.address, mode=mode)
    with pytest.raises(RefitTimeout, match="targetRevision"):
        job.client.wait(5, WAIT, state="committed") and receiver.update(5, 0.5)
    pod.set_trigger(1)
    job.client.wait(5, WAIT, state="staged")
    assert not pod.ready
    receiver.update()
    eventually(lambda: pod.ready)


def test_an_install_that_fails_on_one_rank_is_done_again_by_all(job, monkeypatch):
    pod, trainer = job.pod("e"), job.trainer()
    ranks = [job.engine(rank, 2, group="g", rendezvous=pod.address) for rank in range(2)]
    trainer.publish(1)
    for _, receiver in ranks:
        receiver.update(1, WAIT)
    trainer.publish(2)
    ranks[0][1].update(2, WAIT)
    with monkeypatch.context() as patch:
        patch.setattr("kuberefit.kernels.install", lambda *_, **__: 1 / 0)
        with pytest.raises(InstallFailed, match="ZeroDivisionError"):
            ranks[1][1].update(2, WAIT)
    assert ranks[1][1].version is None
    eventually(lambda: not pod.ready and "InstallFailed" in (job.replica("e/g").error or ""))
    reports = eventually(lambda: (both := [r.update() for _, r in ranks]) != [None, None] and both)
    assert [report.version for report in reports] == [2, 2]
    assert all(model.holds(weights(2)) for model, _ in ranks)
    eventually(lambda: pod.ready)


def test_a_restarted_trainer_repeats_a_number_with_other_weights_and_ranks(job):
    old, (model, receiver) = job.trainer(2, delta=True), job.engine()
    for version in (4, 5):
        old.publish(version)
        first = receiver.update(version, WAIT)
    new = job.trainer(3, seed=1, delta=True, run="new", replace=True)
    with pytest.raises(RefitTimeout):
        job.client.wait(4, 0.2)
    new.publish(4)
    second = receiver.update(4, WAIT)
    assert model.holds(weights(4, run=1))
    assert second.run != first.run and second.revision == first.revision + 1
    with pytest.raises(RefitError, match="newer run"):
        old.wait(5)


def test_ranks_of_two_runs_are_never_combined(job):
    old = job.trainer(2, run="same-name")
    job.publisher(weights(1), rank=0, world_size=2, run="same-name", replace=True).publish(1)
    old.ranks[1].publish(1)
    with pytest.raises(RefitTimeout, match="rank 1 of 2 to register"):
        job.client.wait(1, 0.5, state="committed")


def test_a_patch_that_goes_wrong_is_replaced_by_the_whole_tile(job, wire):
    trainer, (model, receiver) = job.trainer(rows=1000, delta=True), job.engine(rows=1000)
    full = weights(1, 1000)
    trainer.publish(1)
    receiver.update(1, WAIT)
    for version, at in [
        (2, 1),
        (3, 2),
        (4, 4),
        (5, 9),
    ]:  # In its window, count, position and value.
        flips = iter([True])
        wire.after = lambda _, r, f=flips, at=at: next(f, False) and flip(r.local.addresses[0] + at)
        full["by_rows"][version, 0] = 0.5
        trainer.publish(version, full)
        assert receiver.update(version, WAIT).wire_bytes == 10 + full["by_rows"].nbytes
        assert model.holds(full)


def test_a_reader_goes_on_from_a_replica_when_the_trainer_dies(job, wire):
    pod = job.pod("t")
    trainer, (_, first) = job.trainer(rendezvous=pod.address), job.engine()
    trainer.publish(1)
    first.update(1, WAIT)

    def dead(holder, read):
        if holder == pod.agent.id:
            raise TransferFailed("Connection reset.")

    wire.before = dead
    for model, receiver in [job.engine(rank, 2, group="g", mode="direct") for rank in range(2)]:
        receiver.update(1, WAIT)
        assert model.holds(weights(1))


def test_a_sidecar_that_restarts_is_given_the_snapshots_again(job):
    pod = job.pod("t")
    trainer = job.trainer(2, rendezvous=pod.address)
    trainer.publish(1)
    job.client.wait(1, WAIT, state="committed")
    pod.close()
    trainer.publish(2)
    pod.start()
    model, receiver = job.engine()
    assert receiver.update(2, WAIT).revision == 2
    assert model.holds(weights(2))


def test_a_read_that_was_given_up_cannot_land_in_what_is_installed(job, wire, monkeypatch):
    monkeypatch.setattr(traffic, "STALL_SECONDS", 0.1)
    abandoned = []
    wire.before = lambda _, read: None if abandoned else abandoned.append(read) or Hung()
    pod = job.pod("e")
    trainer, (model, receiver) = job.trainer(), job.engine(rendezvous=pod.address)
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    flip(abandoned[0].local.addresses[0])
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


def test_direct_mode_does_not_retry_while_an_abandoned_read_could_land(job, wire, monkeypatch):
    monkeypatch.setattr(traffic, "STALL_SECONDS", 0.1)
    hung = Hung()
    wire.before = lambda *_: hung
    trainer, (model, receiver) = job.trainer(), job.engine(mode="direct")
    trainer.publish(1)
    with pytest.raises(TransferFailed, match="trainer rank 0"):
        receiver.update(1, WAIT)
    wire.before = lambda *_: None
    with pytest.raises(TransferFailed, match="may still land"):
        receiver.update(1, WAIT)
    assert receiver.version is None
    hung.settled = True
    receiver.update(1, WAIT)
    assert model.holds(weights(1))


def test_a_replica_that_is_stuck_does_not_hold_the_one_behind_it(job, wire, monkeypatch):
    monkeypatch.setattr(sources, "PROBE_SECONDS", 0.1)
    gate = wire.before = Gate(job, nth=2)
    trainer, _ = job.trainer(rows=LARGE), job.engine(rows=LARGE, group="stuck")
    trainer.publish(1)
    assert gate.reached.wait(WAIT)
    model, receiver = job.engine(rows=LARGE)
    receiver.update(1, WAIT / 2)
    assert model.holds(trainer.full)
    with pytest.raises(RefitTimeout, match="replica stuck, which waits for the pull"):
        trainer.wait(1, 0.2)
    gate.opened.set()


def test_versions_that_come_too_fast_are_skipped_and_do_not_starve_a_replica(job, wire):
    trainer, (model, receiver) = job.trainer(), job.engine()
    version, installed = 0, []

    def step_seconds():
        """A lease must reach the trainer within a step. On a busy machine that takes longer."""
        return 0.01 * 2 ** (version // 200)

    wire.before = lambda *_: time.sleep(10 * step_seconds())
    while len(installed) < 3:
        assert version < 1400
        trainer.publish(version := version + 1)
        time.sleep(step_seconds())
        if report := receiver.update():
            assert model.holds(weights(report.version))
            installed.append(report.version)
    assert installed[-1] > 3


def test_revisions_keep_growing_across_a_restart_of_rendezvous_and_trainer(job):
    old, (model, receiver) = job.trainer(), job.engine()
    for version in (1, 2, 3):
        old.publish(version)
        receiver.update(version, WAIT)
    old.close()
    job.restart_rendezvous()
    job.trainer(seed=1).publish(1)
    assert receiver.update(1, WAIT).revision == 4
    assert model.holds(weights(1, run=1))


def test_status_shows_the_transport_and_its_rate(job):
    trainer, (_, receiver) = (
        job.trainer(transport="sendrecv"),
        job.engine(transport="auto", group="g"),
    )
    trainer.publish(1)
    assert receiver.update(1, WAIT).transport == "sendrecv"
    trainer.wait(1)
    refit = job.replica("g").last_refit
    assert (refit.transport, refit.wire_bytes) == ("sendrecv", 1600) and refit.stages["pull"] > 0


def test_a_version_is_not_served_until_the_driver_has_dropped_the_caches(job):
    engine, trainer, broken = DrivenEngine(job), job.trainer(), threading.Event()
    pod, rank, model = engine.pod, engine.rank, engine.model

    def drop_the_caches():
        if broken.is_set():
            raise InstallFailed("The prefix cache is in use.")

    engine.loaded = drop_the_caches
    trainer.publish(1)
    trainer.wait(1)
    eventually(lambda: pod.ready)
    broken.set()
    trainer.publish(2)
    eventually(lambda: rank.version == 2 and not pod.ready)
    with pytest.raises(RefitTimeout, match="prefix cache"):
        trainer.wait(2, 0.3)
    broken.clear()
    trainer.wait(2)
    assert model.holds(weights(2))
    eventually(lambda: pod.ready)


def test_replicas_switch_in_waves_and_stay_ready(job):
    job.set_policy(max_unavailable="1")
    trainer = job.trainer()
    a, b = ([job.engine(rank, 2, group=name)[1] for rank in range(2)] for name in "ab")
    trainer.publish(1)
    for receiver in (a[0], b[0], a[1], b[1]):  # Those that serve nothing yet need no turn.
        receiver.update(1, WAIT)
    trainer.wait(1, min_replicas=2)
    trainer.publish(2)
    job.client.wait(2, WAIT, state="staged")
    assert a[0].update().version == 2
    assert [receiver.update() for receiver in b] == [None, None]
    assert job.replica("b").waiting_for == "its turn to pause"
    assert all(replica.ready for replica in job.client.status().replicas)
    a[1].update()
    assert [receiver.update(2, WAIT).version for receiver in b] == [2, 2]


def test_a_pinned_revision_is_kept_and_a_lagging_replica_is_not_ready(job):
    pod, trainer = job.pod("e", trigger=1), job.trainer()
    model, receiver = job.engine(rendezvous=pod.address)
    trainer.publish(1)
    receiver.update(1, WAIT)
    eventually(lambda: pod.ready)
    job.set_policy(target_revision=1, hold_target=True, max_version_lag=2)
    eventually(lambda: trainer.view.HasField("target"))
    for version in (2, 3, 4):
        trainer.publish(version)
        job.client.wait(version, WAIT, state="committed")
    assert job.client.status().retained_revisions == (1, 4)
    assert receiver.update() is None and pod.ready
    job.set_policy(target_revision=1, max_version_lag=2)
    pod.set_trigger(4)
    eventually(lambda: not pod.ready)
    assert eventually(receiver.update).version == 4
    job.set_policy(target_revision=1, hold_target=True, max_version_lag=2)
    pod.set_trigger(1)
    assert eventually(receiver.update).version == 1
    assert model.holds(weights(1))
    eventually(lambda: pod.ready)
