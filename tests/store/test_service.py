"""A store in a job: what it takes, and what a fleet gets from it."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from kuberefit import Client, RefitError, RefitTimeout, Shard
from kuberefit.agent import linger
from kuberefit.net import protocol
from kuberefit.rendezvous.client import RendezvousSession
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.store import holder, reading, service, writing
from kuberefit.store.keeper import Keeper
from kuberefit.store.objects import NoRoom
from kuberefit.store.writing import Upload
from tests.refit.rig import WAIT, Engine, Gate, Steps, eventually, weights
from tests.store.rig import Disk, RunningStore, arrays, file_in, flip, same
from tests.store.test_checkpoints import follow

ROWS = 2000


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def stored(job):
    return job.client.status().stored_revisions


class Training:
    """Steps that the store has taken, each with its weights."""

    def __init__(self, job, size=2, **options):
        self._job, self.trainer = job, job.trainer(size, ROWS, transport="auto", **options)
        self.steps, self.weights = Steps(self.trainer), {}

    def step(self, share=0.005, engines=()):
        version = self.steps.take(share)
        for receiver in engines:
            receiver.update(version, WAIT)
        revision = self._job.client.wait(version, WAIT, state="committed").revision
        eventually(lambda: revision in stored(self._job))
        self.weights[revision] = {name: each.clone() for name, each in self.steps.full.items()}
        return revision


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def no_room(*_):
    raise NoRoom("No space left on device.")


def engine(job, **options):
    return job.engine(rows=ROWS, transport="auto", **options)


def fill(job, path, count, revisions=10):
    """A store of that many versions, of which nothing else is left."""
    with RunningStore(job, path, revisions):
        training = Training(job)
        for _ in range(count):
            training.step()
        training.trainer.close()
    job.restart_rendezvous()
    return training.weights


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_fleet_starts_from_the_store_alone_and_a_pin_reaches_any_revision(job, path, mode):
    expected = fill(job, path, 12)
    RunningStore(job, path)
    pod = job.pod("e")
    model, receiver = engine(job, mode=mode, rendezvous=pod.address)
    eventually(receiver.update)
    assert (receiver.version, receiver.revision) == (12, 12) and model.holds(expected[12])
    assert job.client.status().retained_revisions == tuple(range(3, 13))
    for revision in (4, 11, 3):
        job.set_policy(hold_target=True, target_revision=revision)
        eventually(receiver.update)
        assert receiver.revision == revision and model.holds(expected[revision])
    assert not pod.failures("TransferFailed")

    job.set_policy()
    assert Training(job, size=3).step(engines=[receiver]) == 13


def test_it_pulls_and_writes_what_changed_also_when_the_cut_or_the_run_changes(job, path, caplog):
    caplog.set_level("INFO")
    RunningStore(job, path)
    training = Training(job)
    training.step()
    ranks = [engine(job, rank=rank, size=2, group="tp")[1] for rank in range(2)]
    eventually(lambda: training.trainer.view.edges)
    for _ in range(4):
        training.step()
    del ranks
    training.trainer.close()
    later = Training(job, size=3)
    later.steps.full = training.steps.full
    later.step()

    disk, nbytes = Disk(path).reopened(), 2 * ROWS * 16 * 4
    # The two ranks' edges may reach the trainer one after the other, which makes one more cut.
    assert len(disk.history.cuts) >= 3 and disk.nbytes < 1.1 * nbytes
    assert max(each.stat().st_size for each in disk.files("changes")) < 0.015 * nbytes
    pulled = [r.args[0] for r in caplog.records if r.getMessage().startswith("Pulled")]
    assert pulled[0] > nbytes and max(pulled[1:5]) < 0.015 * nbytes
    for revision, tensors in (training.weights | later.weights).items():
        assert same(disk.read(revision), {name: each.numpy() for name, each in tensors.items()})


def test_a_store_that_hangs_holds_up_neither_the_trainer_nor_the_replicas(job, path, monkeypatch):
    RunningStore(job, path)
    training, (model, receiver) = Training(job), engine(job)
    training.step(engines=[receiver])
    gate, take = Gate(job), Keeper._pull
    monkeypatch.setattr(Keeper, "_pull", lambda *arguments: gate() or take(*arguments))
    for _ in range(5):
        receiver.update(training.steps.take(), WAIT)
        assert training.trainer.wait(training.steps.version).serving
        assert gate.reached.wait(WAIT)
    eventually(lambda: not training.trainer.view.leased)
    gate.opened.set()
    eventually(lambda: 6 in stored(job))
    found = Disk(path).read(6)
    assert model.holds({name: torch.from_numpy(array) for name, array in found.items()})


def test_it_leaves_the_links_to_the_replicas_until_the_next_version_comes(job, path):
    store = RunningStore(job, path).store
    slow = job.pod("slow", trigger=0)
    engine(job, rendezvous=slow.address)
    steps = Steps(job.trainer(1, ROWS, transport="auto"))
    steps.take()
    eventually(lambda: "" in store.holders and store.holders[""].view.replicas_first)
    assert stored(job) == ()
    steps.take()
    eventually(lambda: stored(job) == (1,))
    slow.set_trigger(2)
    eventually(lambda: stored(job) == (1, 2))


def test_replicas_that_are_always_busy_do_not_starve_it(job, path):
    store = RunningStore(job, path).store
    engine(job, rendezvous=job.pod("slow", trigger=0).address)
    steps = Steps(job.trainer(1, ROWS, transport="auto", retain=1))
    steps.take()
    eventually(lambda: "" in store.holders and store.holders[""].yielding)
    steps.take()
    eventually(lambda: stored(job) == (2,))


def test_a_nearer_holder_goes_first_and_a_replica_says_when_it_waits_for_the_disk(
    job, path, monkeypatch
):
    fill(job, path, 3)
    job.set_policy(hold_target=True, target_revision=2)
    RunningStore(job, path)
    eventually(lambda: stored(job))
    gate, read = Gate(job), reading.read_stretch
    monkeypatch.setattr(reading, "read_stretch", lambda *arguments: gate() or read(*arguments))
    pods = [job.pod(name) for name in ("first", "second")]
    receiver = engine(job, rendezvous=pods[0].address)[1]
    eventually(lambda: "read revision 2 from its disk" in job.replica("first").waiting_for)
    gate.opened.set()
    receiver.update(2, WAIT)
    engine(job, rendezvous=pods[1].address)[1].update(2, WAIT)
    holders = [
        {each.labels["holder"] for each in pod.agent.metrics.pulled_bytes.collect()[0].samples}
        for pod in pods
    ]
    assert holders == [{"store"}, {"replica"}]


def test_the_pinned_revision_is_kept_while_the_trainer_goes_on(job, path):
    RunningStore(job, path, revisions=2)
    training = Training(job)
    training.step()
    job.set_policy(hold_target=True, target_revision=1)
    for _ in range(5):
        training.step()
    eventually(lambda: stored(job) == (1, 5, 6))
    model, receiver = engine(job)
    eventually(receiver.update)
    assert model.holds(training.weights[1])


def test_a_pinned_revision_is_kept_before_it_has_become_the_target(job, path):
    fill(job, path, 3)
    job.set_policy(hold_target=True, pin_revision=1)
    RunningStore(job, path, revisions=2)
    eventually(lambda: stored(job))
    Training(job).step()
    eventually(lambda: stored(job) == (1, 3, 4))


def test_a_replica_that_is_stuck_on_one_stored_revision_holds_up_no_rollback(job, path):
    expected = fill(job, path, 3)
    store = RunningStore(job, path).store
    model, receiver = engine(job, rendezvous=job.pod("good").address)
    eventually(receiver.update)
    engine(job, mode="direct", rendezvous=job.pod("stuck", trigger=2).address)
    eventually(lambda: [c.revision for c in store.membership.states[""].loaded] == [3, 2])
    job.set_policy(hold_target=True, target_revision=1)
    eventually(receiver.update)
    assert model.holds(expected[1])


@pytest.mark.parametrize("suspend", [False, True])
@pytest.mark.parametrize("stays_up", [False, True])
def test_a_store_that_comes_late_sends_no_replica_back_to_an_old_revision(
    job, path, monkeypatch, suspend, stays_up
):
    gate, converse = Gate(job), RendezvousSession._run_stream
    if stays_up:
        session, training = RunningStore(job, path).store.membership.session, Training(job)
        old = {training.step(): training.weights[number] for number in (1, 2, 3)}
        training.trainer.close()
        monkeypatch.setattr(session, "_run_stream", lambda: gate() or converse(session))
        job.restart_rendezvous()
    else:
        old = fill(job, path, 3)
    pod = job.pod("e", trigger=1)
    model, receiver = engine(job, rendezvous=pod.address)
    job.trainer(1, ROWS, seed=1, transport="auto").publish(7)
    receiver.update(7, WAIT)
    job.set_policy(target_revision=1, hold_target=suspend, suspend=suspend)
    gate.opened.set() if stays_up else RunningStore(job, path)
    eventually(lambda: stored(job) == (1, 2, 3, 4))
    late_model, late = engine(job, rendezvous=job.pod("late", trigger=1).address)
    eventually(late.update)
    assert late_model.holds(weights(7, ROWS, 1)) and receiver.update() is None
    assert job.replica("e").revision == 4

    job.set_policy(target_revision=4, hold_target=suspend, suspend=suspend)
    job.set_policy(target_revision=1, pin_revision=1, hold_target=True, suspend=suspend)
    eventually(receiver.update)
    assert model.holds(old[1])


def test_every_weight_set_is_kept(job, path):
    with RunningStore(job, path), job.publisher(weights(5), name="a/b", transport="auto") as other:
        other.publish(5)
        eventually(lambda: job.client.status().weight_sets["a/b"].stored_revisions)
    job.restart_rendezvous()
    RunningStore(job, path)
    model = Engine()
    job.receiver(model, name="a/b", transport="auto").update(5, WAIT)
    assert model.holds(weights(5))


def test_a_revision_that_is_damaged_on_the_disk_is_named_and_never_served(job, path):
    expected = fill(job, path, 3)
    flip(victim := file_in(path, "3.changes"), -1)
    RunningStore(job, path)
    model, receiver = engine(job)
    eventually(receiver.update)
    assert stored(job) == (1, 2) and model.holds(expected[2])
    assert job.client.status().warning == (
        f"{victim} is damaged: it does not match its checksum. Revision 3 will not be served."
    )


@pytest.mark.parametrize("name", ["1.0.whole", "2.changes"])
def test_a_store_makes_its_newest_revision_whole_again_from_its_own_copy(job, path, name):
    RunningStore(job, path, revisions=1)
    training = Training(job)
    training.step(), training.step()
    training.trainer.close()
    flip(file_in(path, name))
    eventually(lambda: Disk(path).reopened().revisions == [2])
    eventually(lambda: stored(job) == (2,) and not job.client.status().warning)
    assert same(Disk(path).read(2), {n: each.numpy() for n, each in training.weights[2].items()})


@pytest.mark.parametrize("name", ["1.0.whole", "2.changes"])
def test_no_version_builds_on_a_file_that_has_gone(job, path, name, monkeypatch):
    # A timed audit that came before the next version would mend the revision from the store's copy.
    monkeypatch.setattr(service, "AUDIT_SECONDS", 3600)
    RunningStore(job, path)
    training = Training(job)
    training.step(), training.step()
    file_in(path, name).unlink()
    assert training.step() in Disk(path).reopened().revisions
    assert name in job.client.status().warning


@pytest.mark.parametrize("name", ["3.changes", "3.record", "*.tiling"])
def test_the_number_of_a_damaged_revision_is_not_given_again(job, path, name):
    fill(job, path, 3)
    flip(file_in(path, name))
    RunningStore(job, path)
    eventually(lambda: job.client.status().warning)
    assert Training(job).step() == 4


def test_a_store_that_may_not_prune_lists_no_more_than_the_limit(job, path, monkeypatch):
    for module in (holder, protocol):
        monkeypatch.setattr(module, "MAX_STORED_REVISIONS", 2)
    RunningStore(job, path, revisions=2)
    training = Training(job)
    training.step()
    monkeypatch.setattr(Keeper, "_to_keep", lambda self, kept: kept)
    assert [training.step() for _ in range(5)][-1] == 6 and stored(job) == (1, 5, 6)


def test_a_full_disk_is_reported_until_there_is_room_again(job, path, monkeypatch):
    RunningStore(job, path)
    training = Training(job)
    training.step()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        training.steps.take()
        assert "No space left on device" in eventually(lambda: job.client.status().warning)
        assert stored(job) == (1,)
    revision = training.step()
    assert not job.client.status().warning
    expected = {name: each.numpy() for name, each in training.weights[revision].items()}
    assert same(Disk(path).read(revision), expected)


@pytest.mark.parametrize("differ", [False, True])
def test_shards_that_overlap_are_stored_only_if_they_agree(job, path, differ):
    RunningStore(job, path)
    full = torch.arange(60.0).reshape(10, 6)
    shards = [Shard(full[:6], (0, 0), (10, 6)), Shard(full[4:] + differ, (4, 0), (10, 6))]
    options = {"world_size": 2, "transport": "auto"}
    ranks = [job.publisher({"w": shard}, rank=n, **options) for n, shard in enumerate(shards)]
    for rank in ranks:
        rank.publish(1)
    if differ:
        for rank in ranks:
            with pytest.raises(RefitError, match="differ"):
                rank.wait(1, WAIT)
        assert not stored(job)
    else:
        eventually(lambda: stored(job))
        assert same(Disk(path).read(1), {"w": full.numpy()})


@pytest.mark.parametrize("failed", [None, "default", "other"])
def test_a_trainers_sidecar_lingers_until_the_store_has_its_last_version(
    job, path, monkeypatch, failed
):
    RunningStore(job, path)
    if failed:
        with monkeypatch.context() as patch, pytest.raises(RefitTimeout, match="No space left"):
            patch.setattr(Upload, "run", no_room)
            with job.publisher(weights(1), name=failed, transport="auto") as publisher:
                publisher.publish(1)
    gate, take = Gate(job), Keeper._pull
    monkeypatch.setattr(Keeper, "_pull", lambda *arguments: gate() or take(*arguments))
    pod = job.pod("t")
    trainer = job.trainer(rendezvous=pod.address, transport="auto")
    trainer.publish(1)
    trainer.close()
    eventually(lambda: job.client.status().revision == 1 + (failed == "default"))
    assert gate.reached.wait(WAIT)
    assert [each.what for each in linger.awaited_by(pod.agent)] == ["the store"]
    gate.opened.set()
    eventually(lambda: not linger.awaited_by(pod.agent))
    assert job.client.status().revision in stored(job)


def test_a_target_that_the_store_missed_is_not_replaced_by_an_older_revision(job, path):
    fill(job, path, 2)
    job.set_policy(target_revision=3)
    RunningStore(job, path)
    model, receiver = engine(job, rendezvous=job.pod("e", trigger=3).address)
    eventually(lambda: "revision 3, which nobody holds" in job.replica("e").waiting_for)
    with pytest.raises(RefitTimeout):
        receiver.update(2, 0.3)
    assert model.untouched


def test_the_commands_serve_a_store_of_format_1_under_a_spec_that_pins(job, path, program):
    shutil.copytree(Path(__file__).with_name("format_1"), path)
    spec, address = job.folder / "spec.yaml", job.folder / "address"
    body = {"apiVersion": "kuberefit.dev/v1alpha1", "kind": "RefitJob", "spec": {"pinRevision": 7}}
    spec.write_text(yaml.safe_dump(body))
    program("rendezvous", "--spec", spec, "--address-file", address)
    eventually(address.exists)
    store = program("store", path, "--rendezvous-file", address)
    model = torch.nn.ParameterList(
        torch.nn.Parameter(torch.from_numpy(0 * a if a.ndim else a.copy()), requires_grad=False)
        for a in arrays(1).values()
    )

    def load(pairs):
        for name, tensor in pairs:
            model[list(arrays(1)).index(name)].copy_(tensor)

    receiver = job.receiver(model, load=load, rendezvous=address.read_text(), transport="auto")
    eventually(receiver.update)
    assert same(dict(zip(arrays(7), (p.numpy() for p in model), strict=True)), arrays(7))
    with Client(address.read_text()) as client:
        assert client.status().stored_revisions == (7, 8, 9)
    store.terminate()
    assert store.wait(WAIT) == 0


@pytest.mark.parametrize("share", [0, 0.005, 1])
def test_a_bit_that_flips_in_the_stores_copy_never_reaches_its_files(job, path, share, monkeypatch):
    monkeypatch.setattr(writing, "RENEWAL_RECORDS", 1)
    store, training = RunningStore(job, path).store, Training(job)
    for _ in range(3):
        training.step(share)
        store.holders[""].copy.arena.array()[::7] ^= 1
    disk = Disk(path).reopened()
    assert disk.revisions == [1, 2, 3]
    for revision, tensors in training.weights.items():
        assert same(disk.read(revision), {name: each.numpy() for name, each in tensors.items()})


def test_a_pin_reaches_a_revision_whose_number_and_some_of_whose_tiles_a_later_run_has(job, path):
    RunningStore(job, path)
    later = weights(1) | {"by_rows": weights(2)["by_rows"]}
    for revision, tensors in enumerate([weights(1), later], 1):
        trainer = job.trainer(transport="auto")
        trainer.publish(1, tensors)
        eventually(lambda revision=revision: revision in stored(job))
        trainer.close()
    job.set_policy(target_revision=1, hold_target=True, pin_revision=1)
    model, receiver = job.engine(transport="auto")
    assert eventually(receiver.update).revision == 1 and model.holds(weights(1))


def test_it_has_each_version_that_only_live_tensors_and_a_direct_engine_hold(job, path):
    store = RunningStore(job, path).store
    eventually(lambda: store.membership.admitted)
    follow(job, Engine(), mode="direct")
    live = weights(1)
    publisher = job.publisher(live, snapshot=False, transport="auto")
    for version in (1, 2, 3):
        for name, tensor in weights(version).items():
            live[name].copy_(tensor)
        publisher.publish(version)
        publisher.wait(version, WAIT)
        assert version in stored(job)
    found = Disk(path).read(3)
    assert same(found, {name: each.numpy() for name, each in weights(3).items()})


def test_a_version_of_one_set_is_reported_without_the_others(job, path, monkeypatch):
    RunningStore(job, path)
    publishers = [job.publisher(weights(1), name=name, transport="auto") for name in "ab"]
    for publisher in publishers:
        publisher.publish(1)

    def revisions():
        return [each.stored_revisions for each in job.client.status().weight_sets.values()]

    eventually(lambda: revisions() == [(1,), (1,)])
    hear, listed = Directory.hear, set()

    def noting(self, session, request):
        listed.update(commit.weight_set for commit in request.state.store.stored)
        hear(self, session, request)

    monkeypatch.setattr(Directory, "hear", noting)
    publishers[1].publish(2)
    eventually(lambda: revisions() == [(1,), (1, 2)])
    assert listed == {"b"}
