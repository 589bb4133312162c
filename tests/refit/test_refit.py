import gc
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from kuberefit import RefitTimeout, Shard
from kuberefit.net.address import Address
from kuberefit.net.transports.selector import TransportSelector
from kuberefit.rendezvous.client import RendezvousClient
from tests.refit.rig import WAIT, Engine, eventually, weights

LARGE = 100_000  # Rows. Each matrix then has several tiles.


@pytest.mark.parametrize("transport", ["memory", "nixl", "sendrecv"])
@pytest.mark.parametrize(
    ("sidecars", "mode", "snapshot"),
    [
        (False, "staged", True),
        (True, "staged", True),
        (True, "device", False),
        (False, "direct", False),
        (True, "direct", True),
    ],
)
def test_three_row_shards_reach_two_ranks_in_place(job, transport, sidecars, mode, snapshot):
    where = [job.pod(name).address if sidecars else job.address for name in "te"]
    trainer = job.trainer(3, LARGE, rendezvous=where[0], transport=transport, snapshot=snapshot)
    options = {"rendezvous": where[1], "transport": transport, "mode": mode, "group": "g"}
    ranks = [job.engine(rank, 2, LARGE, **options) for rank in range(2)]
    addresses = [[p.data_ptr() for p in model.parameters()] for model, _ in ranks]
    for version in (1, 2, 3):
        trainer.publish(version)
        reports = [receiver.update(version, WAIT) for _, receiver in ranks]
        assert trainer.wait(version).serving == ("e/g" if sidecars else "g",)
        assert all(model.holds(trainer.full) and r.version == version for model, r in ranks)
    assert addresses == [[p.data_ptr() for p in model.parameters()] for model, _ in ranks]
    report, own = reports[0], (LARGE * 16 + 16) * 4
    assert (report.version, report.revision, report.transport) == (3, 3, transport)
    assert report.needed_bytes == own
    # By now the cuts follow the ranks' edges, and a sidecar pulls once for both.
    assert report.wire_bytes == (2 * own - 64 if sidecars and mode != "direct" else own)


def test_update_without_a_version_installs_only_what_is_staged(job):
    model, receiver = job.engine()
    assert (receiver.update(), receiver.version) == (None, None)
    trainer = job.trainer()
    for version in (1, 2, 3):
        trainer.publish(version)
    job.client.wait(3, WAIT, state="staged")
    assert model.untouched
    assert receiver.update().version == 3
    assert model.holds(weights(3))
    assert receiver.update() is None


def test_the_nth_call_of_each_rank_gets_the_same_answer(job):
    trainer, ranks = job.trainer(), [job.engine(rank, 2, group="g")[1] for rank in range(2)]
    early = [ranks[0].update() for _ in range(3)]
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    late = [ranks[1].update() for _ in range(5)]
    early += [ranks[0].update() for _ in range(2)]
    for answers in (early, late):
        assert [report and report.version for report in answers] == [None, None, None, 1, None]


def test_a_retained_version_can_be_installed_again_and_an_older_one_is_refused(job):
    trainer, (model, receiver) = job.trainer(), job.engine()
    for version in (1, 2, 3):
        trainer.publish(version)
        receiver.update(version, WAIT)
    model.norm.zero_()
    assert receiver.update(3, WAIT).wire_bytes == 0
    assert model.holds(weights(3))
    assert receiver.update(2, WAIT).revision == 2
    assert model.holds(weights(2))
    with pytest.raises(Exception, match="Nobody holds version 1"):
        receiver.update(1, WAIT)


def test_a_version_is_not_committed_until_every_rank_has_published_it(job):
    trainer = job.trainer(2)
    trainer.ranks[0].publish(1)
    eventually(lambda: job.client.status().trainers[0].version == 1)
    with pytest.raises(RefitTimeout, match="trainer rank 1 to publish version 1"):
        job.client.wait(1, 0.1, state="committed")
    trainer.ranks[1].publish(1)
    assert job.client.wait(1, WAIT, state="committed").revision == 1
    with pytest.raises(RefitTimeout, match="1 replicas, of which 0"):
        trainer.wait(1, 0.1)


def test_overlapping_strided_and_empty_shards_are_put_together(job):
    full = weights(1)
    rest = {name: full[name] for name in ("by_columns", "norm")}
    matrix = full["by_rows"]
    parts = [
        [
            Shard(matrix[:8, :10].T.contiguous().T, (0, 0), (12, 16)),
            Shard(matrix[:0], (0, 0), (12, 16)),
        ],
        [Shard(matrix[6:], (6, 0), (12, 16)), Shard(matrix[:6, 7:], (0, 7), (12, 16))],
    ]
    for rank, shards in enumerate(parts):
        job.publisher({"by_rows": shards} | rest, rank=rank, world_size=2).publish(1)
    for mode in ("staged", "direct"):
        model, receiver = job.engine(mode=mode)
        receiver.update(1, WAIT)
        assert model.holds(full)


def test_direct_mode_takes_a_tensor_larger_than_its_scratch(job, monkeypatch):
    monkeypatch.setattr("kuberefit.tiles.uploader.BATCH_BYTES", 3 << 20)
    model = torch.nn.ParameterDict(
        {"cast": torch.zeros(LARGE, 16).double(), "computed": torch.zeros(LARGE, 8)}
    )

    def load(pairs):
        for name, full in pairs:
            if name == "by_rows":
                model["cast"].data.copy_(full)
            elif name == "by_columns":
                model["computed"].data.copy_(full[:, 8:] * 2)

    trainer, receiver = job.trainer(2, LARGE), job.receiver(model, load=load, mode="direct")
    for version in (1, 2):
        trainer.publish(version)
        receiver.update(version, WAIT)
        assert torch.equal(model["cast"], trainer.full["by_rows"].double())
        assert torch.equal(model["computed"], trainer.full["by_columns"][:, 8:] * 2)


def test_without_deltas_even_unchanged_tiles_are_sent(job):
    trainer, (_, receiver) = job.trainer(delta=False), job.engine()
    for version in (1, 2):
        trainer.publish(version, weights(1))
        report = receiver.update(version, WAIT)
        assert report.wire_bytes == report.needed_bytes


def test_trainers_send_one_copy_however_many_replicas_there_are(job, wire):
    pod, sent = job.pod("t"), []
    wire.after = lambda holder, read: sent.append((holder, int(read.sizes.sum())))
    trainer = job.trainer(2, LARGE, rendezvous=pod.address)
    engines = [job.engine(rows=LARGE) for _ in range(4)]
    trainer.publish(1)
    reports = [receiver.update(1, WAIT) for _, receiver in engines]
    assert all(model.holds(trainer.full) for model, _ in engines)
    assert sum(n for holder, n in sent if holder == pod.agent.id) == reports[0].needed_bytes


def test_a_late_joiner_of_another_shape_needs_no_trainer_even_after_a_restart(job):
    trainer, (_, receiver) = job.trainer(2), job.engine()
    trainer.publish(1)
    receiver.update(1, WAIT)
    trainer.close()
    job.restart_rendezvous()
    for model, late in [job.engine(rank, 2, group="g") for rank in range(2)]:
        assert late.update(1, WAIT).revision == 1
        assert model.holds(weights(1))


def test_a_warm_refit_allocates_registers_captures_and_plans_nothing(job, monkeypatch):
    trainer = job.trainer(2, rendezvous=job.pod("t").address)
    ranks = [
        job.engine(r, 2, group="g", rendezvous=job.pod(f"e{r}", replica="x").address)
        for r in (0, 1)
    ]

    def refit(version):
        trainer.publish(version)
        for _, receiver in ranks:
            receiver.update(version, WAIT)

    for version in range(1, 6):
        refit(version)
    calls = Counter()
    for owner, name in [
        ("kuberefit.tiles.host.HostArena", "__init__"),
        ("kuberefit.receiver", "capture"),
        ("kuberefit.net.staging", "plan"),
        ("kuberefit.trainer.snapshots", "cut"),
        ("kuberefit.net.sources", "assemble"),
    ]:
        monkeypatch.setattr(f"{owner}.{name}", lambda *_, name=name, **__: calls.update([name]))
    for name in ("find_holders", "fetch"):

        def counted(client, what, name=name, call=getattr(RendezvousClient, name)):  # noqa: B008
            if client.address.port == Address.parse(job.address).port:
                calls.update([name])
            return call(client, what)

        monkeypatch.setattr(RendezvousClient, name, counted)
    monkeypatch.setattr(TransportSelector, "register", lambda *_: calls.update(["register"]))
    for version in range(6, 9):
        refit(version)
    assert not calls
    assert all(model.holds(trainer.full) for model, _ in ranks)


def test_no_buffer_outlives_its_owners(job):
    def buffers():
        gc.collect()
        with open("/proc/self/maps") as maps:
            mapped = [line for line in maps if str(job.folder) in line]
        opened = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
        return mapped + [path for path in opened if str(job.folder) in path]

    pod = job.pod("p")
    trainer, (_, receiver) = job.trainer(rendezvous=pod.address), job.engine(rendezvous=pod.address)
    trainer.publish(1)
    receiver.update(1, WAIT)
    assert buffers()
    for part in (trainer, receiver, pod):
        part.close()
    eventually(lambda: not buffers(), 10)
    assert list(pod.folder.iterdir()) == []


def test_two_engines_share_a_sidecar(job):
    pod = job.pod("p")
    trainer = job.trainer(rendezvous=pod.address)
    models = [Engine(), Engine()]
    receivers = [job.receiver(model, rendezvous=pod.address) for model in models]
    trainer.publish(1)
    for receiver in receivers:
        receiver.update(1, WAIT)
    assert trainer.wait(1, min_replicas=2).serving == ("p", "p#1")
    assert all(model.holds(weights(1)) for model in models)


def test_a_client_needs_no_torch_and_importing_changes_nothing(job):
    script = f"""
import logging, os, sys
before = dict(os.environ)
import kuberefit
assert kuberefit.Client({job.address!r}).status().replicas == ()
kuberefit.Rendezvous()
assert "torch" not in sys.modules and not logging.root.handlers and os.environ == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=WAIT)
